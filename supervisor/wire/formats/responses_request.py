"""Requests of OpenAI's Responses API."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import msgspec

from supervisor.config import Upstream
from supervisor.request import parse_json
from supervisor.structure import Invalid, expect, within
from supervisor.wire.dialect import present
from supervisor.wire.formats.history import ALWAYS_PARALLEL, History, Part, function, text_part
from supervisor.wire.formats.state import (
    OURS,
    TokenReader,
    call_key,
    items_of,
    key_of,
    mark_strangers,
)
from supervisor.wire.native import (
    Fields,
    NativeRequest,
    Recall,
    Translation,
    encoded,
    field,
    parsed,
    skim,
)
from supervisor.wire.payload import objects, to_json

_TOKENS = re.compile(rb'("encrypted_content": ?")([\w+/=-]++)')
_IN_THINK_TAGS = re.compile(r"<(think|thinking)>.*</\1>", re.DOTALL)
_REFERENCE = b'"item_reference"'

# These name what one upstream has stored.
_STORED = ("previous_response_id", "conversation", "prompt")
_PARAMS = {"max_output_tokens": "max_tokens"}
_PARAMS |= {name: name for name in ("temperature", "top_p", "user", "prompt_cache_key")}
_READ = {*_PARAMS, "model", "stream", "instructions", "input", "tools", "tool_choice", "text"}
_READ |= {"reasoning", "parallel_tool_calls", "store", "include"}

_CALLS = {"function": "function_call", "custom": "custom_tool_call"}
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class ClientTool(NamedTuple):
    """The tool that a function stands for. `call` is the type of the item that calls it."""

    call: str
    name: str
    namespace: str | None = None
    # Whether it asks for arguments that only OpenAI's API can encrypt.
    has_secrets: bool = False


_TOOL_SEARCH = ClientTool("tool_search_call", "tool_search")


@attrs.frozen(kw_only=True)
class ResponsesRequest(NativeRequest):
    dialect = "openai-responses"
    history = "input"
    passed_headers = ("openai-beta",)

    @classmethod
    def read(
        cls, body: Fields, upstream: str, upstreams: Mapping[str, Upstream], recall: Recall
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {"body": body}
        is_native = upstreams[upstream].dialect == cls.dialect
        if field(body, "background", bool):
            raise Invalid("is not supported; POST /v1/streams detaches a stream", "background")
        for name in _STORED:
            if field(body, name, object):
                if not is_native:
                    raise Invalid(f"only an upstream of the {cls.dialect} dialect takes this", name)
                fields["fallback"] = ()
        if id := field(body, "previous_response_id", str):
            body["previous_response_id"] = encoded(_name_at(upstream, id, recall))
        if _REFERENCE in bytes(body.get("input", b"")):
            items = field(body, "input", object)
            if isinstance(items, list):
                body["input"] = encoded([_recalled(item, recall) for item in items])
        if is_native and "input" in body:
            mark_strangers(body, "input", _TOKENS, upstream, upstreams, recall)
        # A native upstream's request is searched only once a fallback has left something to find.
        if not returns_reasoning(body) and (not is_native or recall(lost_reasoning_key(upstream))):
            _restore_reasoning(body, recall)
        match field(body, "text", dict):
            case {"format": {"type": "json_schema", "strict": True} as wanted}:
                fields["schema"] = expect(wanted.get("schema"), dict, "text", "format", "schema")
        return fields

    def defaults(self, empty: dict[str, Any], upstream: Upstream) -> dict[str, Any]:
        # Whether a response is stored is for the client to say.
        unasked = {"store", "include"} - upstream.params.keys()
        return {k: v for k, v in super().defaults(empty, upstream).items() if k not in unasked}

    def last_role(self) -> str:
        if self.fallback == () and "input" not in self.body:
            return "user"
        last = skim(self.body, "input", list[msgspec.Raw] | str)[-1]
        match last if isinstance(last, str) else parse_json(bytes(last)):
            case {"role": "assistant"}:
                return "assistant"
            case {"type": str(kind)} if kind.endswith("_output"):
                return "tool"
        return "user"

    def history_for(self, upstream: str) -> list[Any] | None:
        if upstream == self.upstream and OURS.encode() not in bytes(self.body.get("input", b"")):
            return None
        if not isinstance(given := field(self.body, "input", object), list):
            return None
        items: list[Part] = []
        tokens = TokenReader(str(self.upstream))
        for is_reply, run in itertools.groupby(objects(given), _is_of_reply):
            group = list(run)
            items += self._own_reply(group, upstream, tokens) if is_reply else group
        return items

    def _own_reply(self, reply: list[Part], upstream: str, tokens: TokenReader) -> list[Part]:
        """One earlier reply, for `upstream`. An id names what one upstream made, and reasoning is
        accepted only along with the id of the item that followed it."""
        states = tokens.read_reply(item.get("encrypted_content") for item in reply)
        restored = items_of(states, upstream)
        kept: list[Part] = []
        due = [i for i in restored if i.get("type") == "reasoning" and i.get("encrypted_content")]
        ids: dict[str, list[object]] = {}
        for item in reversed(restored):
            ids.setdefault(str(item.get("type")), []).append(item.get("id"))
        is_own = upstream == tokens.first
        for item, state in zip(reply, states, strict=True):
            kind = item.get("type")
            if kind in ("reasoning", "compaction"):
                is_own = tokens.is_from(upstream, state)
                if is_own and isinstance(state, tuple):
                    kept.append(item | {"encrypted_content": state[1] or None})
                elif kind == "compaction":
                    raise Invalid("holds a summary that only another upstream can read", "input")
            elif is_own and state and OURS not in str(item.get("id")):
                kept.append(item)
            elif kind == "item_reference":
                _lose(item)
            elif OURS in str(item.get("id", OURS)) and (known := ids.get(str(kind))):
                kept += [*due, item | {"id": known.pop()}]
                due = []
            elif not _is_hosted(item):
                while kept and kept[-1].get("type") == "reasoning" and "id" in kept[-1]:
                    kept.pop()
                kept.append(_unsigned(item))
        return kept

    def client_tools(self) -> dict[str, ClientTool]:
        """The tool that each name in a reply stands for."""
        tools = [tool for tool, _ in self._offered() if tool]
        return {tool.name: tool for tool in tools} | {_flat_name(tool): tool for tool in tools}

    def reasoning_key(self, call: Part) -> str:
        """What to remember the reply's reasoning under, given its first function call."""
        earlier = _function_calls(objects(field(self.body, "input", object)))
        return _reasoning_key(call, len(earlier), self.opening())

    def _offered(self) -> Iterator[tuple[ClientTool | None, Part]]:
        yield from _tools(field(self.body, "tools", list))
        for item in objects(field(self.body, "input", object)):
            if item.get("type") in ("additional_tools", "tool_search_output"):
                yield from _tools(item.get("tools"))

    def translated(self, dialect: str) -> Translation:
        body = parsed(self.body)
        for name in _STORED:
            if body.get(name):
                raise Invalid("cannot be translated", name)
        history, given = History(dialect, str(self.upstream)), body.get("input")
        if body.get("instructions"):
            history.add("system", within("instructions", _parts, body["instructions"]))
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        for number, item in enumerate(items := expect(given, list, "input")):
            within(f"input.{number}", self._add, history, item)

        offered = list(self._offered())
        tools = {_flat_name(tool): _function(tool, fields) for tool, fields in offered if tool}
        dropped = {str(fields.get("type"))[:40] for tool, fields in offered if not tool}
        dropped |= {name[:40] for name, value in body.items() if value and name not in _READ}
        text = expect(body.get("text") or {}, dict, "text")
        reasoning = expect(body.get("reasoning") or {}, dict, "reasoning")
        for item in items:
            match item:
                case {"type": "configuration_update", "reasoning": {"effort": str(effort)}}:
                    reasoning = {"effort": effort}
        params = {ours: body.get(theirs) for theirs, ours in _PARAMS.items()}
        params["reasoning_effort"] = history.effort(reasoning.get("effort"))
        if tools and body.get("parallel_tool_calls") is False:
            params["parallel_tool_calls"] = None if dialect in ALWAYS_PARALLEL else False
        choice, tools = _tool_choice(body.get("tool_choice"), tools)
        request = self.rebuilt(
            messages=history.messages(),
            tools=list(tools.values()),
            tool_choice=choice,
            params=present(**params, verbosity=text.get("verbosity")),
            schema=_schema(text.get("format")),
            check_schema=self.schema is not None,
        )
        return Translation(request, tuple(dropped))

    def _add(self, history: History, item: Any) -> None:
        match item:
            case {"role": "assistant", "content": content}:
                for part in _parts(content):
                    history.say(part)
            case {"type": "additional_tools"}:
                pass
            case {"type": "configuration_update"}:
                if item.get("tools") or item.get("text"):
                    raise Invalid("only an update of the reasoning effort can be translated")
            case {"role": "user" | "system" | "developer" as role, "content": content}:
                history.add("user" if role == "user" else "system", _parts(content))
            case {"type": "agent_message", "content": content}:
                history.add("user", _parts(content))
            case {"type": "function_call" | "custom_tool_call" as kind, "name": str(name)}:
                name = _flat_name(ClientTool(kind, name, item.get("namespace")))
                arguments = item.get("arguments")
                if kind == "custom_tool_call":
                    arguments = to_json({"input": item.get("input")})
                history.call(item.get("call_id"), name, arguments)
            case {"type": "tool_search_call", "execution": "client"}:
                history.call(item.get("call_id"), _TOOL_SEARCH.name, to_json(item.get("arguments")))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                if id := item.get("call_id"):
                    history.add("tool", _parts(output), tool_call_id=id)
                else:
                    # No call asked for it, and no other format has such a result.
                    origin = text_part(f"Output of the tool {item.get('name')}:")
                    history.add("user", [origin, *_parts(output)])
            case {"type": "tool_search_output", "execution": "client"}:
                names = [_flat_name(tool) for tool, _ in _tools(item.get("tools")) if tool]
                found = text_part(f"Tools that are now available: {', '.join(names) or 'none'}.")
                history.add("tool", [found], tool_call_id=item.get("call_id"))
            case {"type": "reasoning"}:
                state = history.tokens.read(item.get("encrypted_content"))
                if isinstance(state, list):
                    history.keep(state)
                elif history.dialect == self.dialect:
                    history.place(state[0], item | {"encrypted_content": state[1]})
            case {"type": "item_reference"}:
                _lose(item)
            case dict() if _is_hosted(item):
                pass
            case _:
                kind = str(expect(item, dict).get("type", "message"))[:40]
                raise Invalid(f"this {kind!r} item is malformed, or only OpenAI's API takes it")


def item_key(id: object) -> str:
    return key_of("item", id)


def lost_reasoning_key(upstream: str | None) -> str:
    return f"reasoning for {upstream}"


def returns_reasoning(body: Fields) -> bool:
    """A client that asks for encrypted reasoning sends it back."""
    return b"reasoning.encrypted_content" in bytes(body.get("include", b""))


def _function_calls(items: list[Part]) -> list[Part]:
    return [item for item in items if item.get("type") == "function_call"]


def _reasoning_key(call: Part, place: int, opening: str) -> str:
    id, name, arguments = (str(call.get(key)) for key in ("call_id", "name", "arguments"))
    return key_of("reasoning", call_key(id, name, arguments, place, opening))


def _restore_reasoning(body: Fields, recall: Recall) -> None:
    """Give each reply that has lost its reasoning what is remembered for its first call."""
    given = field(body, "input", object)
    if not _function_calls(items := objects(given)) or items != given:
        return
    restored: list[Part] = []
    place, opening = 0, ResponsesRequest(body=body).opening()
    for _, group in itertools.groupby(items, _is_of_reply):
        calls = _function_calls(run := list(group))
        is_bare = calls and all(item.get("type") != "reasoning" for item in run)
        if is_bare and (known := recall(_reasoning_key(calls[0], place, opening))):
            # Some clients send its words back in tags, as if the model had said them.
            said = [item for item in run if not _IN_THINK_TAGS.fullmatch(str(item.get("content")))]
            run = msgspec.json.decode(known) + said
        restored += run
        place += len(calls)
    if restored != items:
        body["input"] = encoded(restored)


def _name_at(upstream: str, id: str, recall: Recall) -> str:
    """What `upstream` calls the response that the client knows as `id`."""
    known = recall(key_of("response", id))
    issuer, id = msgspec.json.decode(known) if known else (upstream, id)
    if issuer != upstream or OURS in id:
        problem = "that response is not stored at this upstream; send the whole conversation"
        raise Invalid(problem, "previous_response_id")
    return id


def _recalled(item: object, recall: Recall) -> object:
    match item:
        case {"type": "item_reference", "id": id} if known := recall(item_key(id)):
            return msgspec.Raw(known)
    return item


def _lose(reference: Mapping[str, Any]) -> None:
    """Do without an item that is no longer remembered. Only reasoning can be done without."""
    if not str(reference.get("id")).startswith("rs_"):
        raise Invalid("an item_reference is to an unknown item; send the item itself", "input")


def _is_of_reply(item: Part) -> bool:
    if "role" in item:
        return bool(item["role"] == "assistant")
    return not str(item.get("type")).endswith(("_output", "_response", "_update", "agent_message"))


def _is_hosted(item: Part) -> bool:
    """Whether this is the work of a tool that the server ran."""
    kind = str(item.get("type"))
    is_call = kind.endswith("_call") and "call_id" not in item
    return is_call or kind == "mcp_list_tools" or item.get("execution") == "server"


def _unsigned(item: Part) -> Part:
    """An item as a client would have written it."""
    match item:
        case {"role": "assistant", "content": list(parts)}:
            text = "".join(str(p.get("text") or p.get("refusal") or "") for p in objects(parts))
            return _without(item, "id", "status") | {"content": text}
    return _without(item, "id")


def _without(item: Mapping[str, Any], *names: str) -> Part:
    return {name: value for name, value in item.items() if name not in names}


def _parts(content: object) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part) for part in expect(content, list, "content")]


def _part(part: Any) -> Part:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text) | present(cache_control=part.get("cache_control"))
        case {"type": "input_image", "image_url": str(url)}:
            detail = part.get("detail") if part.get("detail") in ("low", "high") else None
            return {"type": "image_url", "image_url": present(url=url, detail=detail)}
        case {"type": "input_file", "file_data": str(data)}:
            return {"type": "file", "file": present(file_data=data, filename=part.get("filename"))}
        case {"type": "input_file", "file_url": str(url)}:
            return {"type": "file", "file": {"file_url": url}}
    kind = str(expect(part, dict, "content").get("type"))[:40]
    raise Invalid(f"this {kind!r} part is malformed, or only OpenAI's API takes it", "content")


def _tools(
    declared: object, namespace: str | None = None
) -> Iterator[tuple[ClientTool | None, Part]]:
    """Each tool with its declaration. None stands for one that cannot be made a function."""
    for fields in objects(declared):
        match fields:
            case {"type": "namespace", "name": str(name)} if namespace is None:
                yield from _tools(fields.get("tools"), name)
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                plain = _unencrypted(fields)
                yield ClientTool(_CALLS[kind], name, namespace, plain is not fields), plain
            case {"type": "tool_search", "execution": "client"}:
                yield _TOOL_SEARCH, fields
            case _:
                yield None, fields


def _unencrypted(tool: Part) -> Part:
    match tool:
        case {"parameters": {"properties": dict(known)} as schema}:
            secrets = {n: p for n, p in known.items() if isinstance(p, dict) and "encrypted" in p}
            if plain := {name: _without(part, "encrypted") for name, part in secrets.items()}:
                return tool | {"parameters": schema | {"properties": known | plain}}
    return tool


def _flat_name(tool: ClientTool) -> str:
    if not tool.namespace:
        return tool.name
    name = f"{tool.namespace}__{tool.name}"
    fitting = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if name == fitting[:64] else f"{fitting[-55:]}_{key_of(name)[:8]}"


def _function(tool: ClientTool, fields: Part) -> Part:
    name, description = _flat_name(tool), fields.get("description")
    if tool.call != "custom_tool_call":
        return function(name, description, fields.get("parameters"), fields.get("strict"))
    match fields:
        case {"format": {"syntax": syntax, "definition": grammar}}:
            rule = f"`input` must follow this {syntax} grammar:\n{grammar}"
            description = f"{description or ''}\n\n{rule}".lstrip()
    return function(name, description, _FREE_TEXT, False)


def _tool_choice(choice: Any, tools: dict[str, Part]) -> tuple[object, dict[str, Part]]:
    """The choice, and the tools that it leaves."""
    match choice:
        case None | str():
            return choice if tools else None, tools
        case {"type": "allowed_tools"}:
            allowed = {_flat_name(tool) for tool, _ in _tools(choice.get("tools")) if tool}
            return _tool_choice(
                choice.get("mode"), {n: t for n, t in tools.items() if n in allowed}
            )
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            if (name := _flat_name(ClientTool(kind, name, choice.get("namespace")))) in tools:
                return {"type": "function", "function": {"name": name}}, tools
    raise Invalid("names no tool that this upstream can call", "tool_choice")


def _schema(wanted: object) -> object:
    match wanted:
        case {"type": "json_schema", "schema": schema}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    return None
