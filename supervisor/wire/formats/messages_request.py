"""Requests of Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from supervisor.config import Upstream
from supervisor.errors import Refused
from supervisor.request import parse_json
from supervisor.structure import Invalid, expect, within
from supervisor.wire.dialect import Call, Dialect, Post, present
from supervisor.wire.formats.history import ALWAYS_PARALLEL, History, Part, function, text_part
from supervisor.wire.formats.messages_reply import TOKEN_FIELDS
from supervisor.wire.formats.state import OURS, TokenReader, given_id, items_of, mark_strangers
from supervisor.wire.native import Fields, NativeRequest, Recall, Translation, field, parsed, skim
from supervisor.wire.payload import objects, to_json

_TOKENS = re.compile(rb'("signature": ?"|"redacted_thinking", ?"data": ?")([\w+/=-]++)')
# It changes with every request, which defeats a server's cache of prefixes.
_BILLING_LINE = "x-anthropic-billing-header:"

_PARAMS = {"stop_sequences": "stop"} | {n: n for n in ("max_tokens", "temperature", "top_p")}
_READ = {*_PARAMS, "model", "stream", "system", "messages", "tools", "tool_choice", "metadata"}
_READ |= {"thinking", "output_config", "output_format", "cache_control"}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
# The largest budget for thinking that each effort stands for.
_BUDGETS = {"low": 4000, "medium": 16_000}


@attrs.frozen(kw_only=True)
class MessagesRequest(NativeRequest):
    dialect = "anthropic"
    passed_headers = ("anthropic-version", "anthropic-beta")

    @classmethod
    def read(
        cls, body: Fields, upstream: str, upstreams: Mapping[str, Upstream], recall: Recall
    ) -> dict[str, Any]:
        if "messages" not in body:
            raise Invalid("'messages' is required")
        if upstreams[upstream].dialect == cls.dialect:
            mark_strangers(body, "messages", _TOKENS, upstream, upstreams, recall)
        wanted = (field(body, "output_config", dict) or {}).get("format")
        for output in objects(wanted or field(body, "output_format", dict)):
            return {"body": body, "schema": expect(output.get("schema"), dict, "format", "schema")}
        return {"body": body}

    def passed(
        self, dialect: type[Dialect], call: Call, name: str, upstream: Upstream
    ) -> tuple[Call, Post] | None:
        if "max_tokens" in upstream.drop_params:
            # The limit that takes its place has to exceed the budget.
            call = replace(call, params=present(thinking=field(self.body, "thinking", dict)))
        return super().passed(dialect, call, name, upstream)

    def last_role(self) -> str:
        match parse_json(bytes(skim(self.body, "messages", list[msgspec.Raw])[-1])):
            case {"role": "assistant"}:
                return "assistant"
            case {"content": [{"type": "tool_result"}, *_]}:
                return "tool"
        return "user"

    def history_for(self, upstream: str) -> list[Any] | None:
        if upstream == self.upstream and OURS.encode() not in bytes(self.body["messages"]):
            return None
        messages, tokens = [], TokenReader(str(self.upstream))
        for message in field(self.body, "messages", list) or ():
            match message:
                case {"role": "assistant", "content": list(blocks)}:
                    if content := _own_blocks(objects(blocks), upstream, tokens):
                        messages.append(message | {"content": content})
                case _:
                    messages.append(message)
        return messages

    def translated(self, dialect: str) -> Translation:
        body = parsed(self.body)
        if any(thread.get("type") != "create" for thread in objects(body.get("thread"))):
            # At this code, clients send the whole conversation, of which this is only the end.
            problem = "thread: this upstream keeps no conversations; send all the messages"
            raise Refused("thread_unsupported_request", problem)
        history = History(dialect, str(self.upstream))
        system = within("system", _parts, body.get("system") or [])
        if system := [p for p in system if not p.get("text", "").startswith(_BILLING_LINE)]:
            history.add("system", system)
        for number, message in enumerate(expect(body["messages"], list, "messages")):
            within(f"messages.{number}", self._add, history, message)

        offered = objects(body.get("tools"))
        tools = [
            function(t.get("name"), t.get("description"), t["input_schema"], t.get("strict"))
            | _cache_mark(t)
            for t in offered
            if "input_schema" in t
        ]
        dropped = {str(tool.get("type"))[:40] for tool in offered if "input_schema" not in tool}
        dropped |= {name[:40] for name, value in body.items() if value and name not in _READ}
        choice = expect(body.get("tool_choice") or {}, dict, "tool_choice")
        params = {ours: body.get(theirs) for theirs, ours in _PARAMS.items()}
        params["reasoning_effort"] = history.effort(_effort(body, dialect))
        if tools and choice.get("disable_parallel_tool_use"):
            params["parallel_tool_calls"] = None if dialect in ALWAYS_PARALLEL else False
        messages = history.messages()
        if messages and body.get("cache_control"):
            messages[-1] |= _cache_mark(body)
        request = self.rebuilt(
            messages=messages,
            tools=tools,
            tool_choice=_tool_choice(choice, tools),
            params=present(**params),
        )
        return Translation(request, tuple(dropped))

    def _add(self, history: History, message: object) -> None:
        match message:
            case {"role": "assistant", "content": content}:
                for block in _blocks(content):
                    self._add_own(history, block)
            case {"role": "user" | "system" as role, "content": content}:
                blocks = _blocks(content)
                for block in blocks:
                    if block.get("type") == "tool_result":
                        id = given_id(block.get("tool_use_id"))
                        history.add("tool", _result(block), tool_call_id=id)
                if parts := _parts([b for b in blocks if b.get("type") != "tool_result"]):
                    history.add(role, parts)
            case _:
                raise Invalid("expected a role of user, assistant or system, and content")

    def _add_own(self, history: History, block: Part) -> None:
        issuer = str(self.upstream)
        match block:
            case {"type": "text", "text": str(text)}:
                history.say(text_part(text) | _cache_mark(block))
                return
            case {"type": "tool_use"}:
                id, arguments = given_id(block.get("id")), to_json(block.get("input") or {})
                history.call(id, block.get("name"), arguments, **_cache_mark(block))
                return
            case {"type": "compaction", "content": str(summary)} if history.dialect != self.dialect:
                history.say(text_part(summary))
            case {"type": "thinking" | "redacted_thinking" as kind}:
                if isinstance(state := history.tokens.read(block.get(TOKEN_FIELDS[kind])), list):
                    history.keep(state)
                    return
                issuer, block = state[0], block | {TOKEN_FIELDS[kind]: state[1]}
        # It is thinking, or the work of the server's own tools.
        if history.dialect == self.dialect:
            history.place(issuer, block)


def _own_blocks(blocks: list[Part], upstream: str, tokens: TokenReader) -> list[Part]:
    names = [TOKEN_FIELDS.get(str(block.get("type")), "") for block in blocks]
    read = tokens.read_reply(block.get(name) for block, name in zip(blocks, names, strict=True))
    kept = items_of(read, upstream)
    # The work of a server's own tools is state too. Thinking tells whose.
    is_own = upstream == tokens.first
    for block, name, state in zip(blocks, names, read, strict=True):
        if name:
            is_own = tokens.is_from(upstream, state)
            if is_own and isinstance(state, tuple):
                kept.append(block | {name: state[1]})
        elif block.get("type") == "text" and not str(block.get("text")).strip():
            continue
        elif is_own and state:
            kept.append(block)
        elif block.get("type") in ("text", "tool_use", "compaction"):
            kept.append({key: value for key, value in block.items() if key != "citations"})
    return kept


def _blocks(content: object) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    return [expect(block, dict, "content") for block in expect(content, list, "content")]


def _parts(content: object) -> list[Part]:
    parts: list[Part] = []
    for block in _blocks(content):
        if more := _parts_of(block):
            parts += [*more[:-1], more[-1] | _cache_mark(block)]
    return parts


def _parts_of(block: Part) -> list[Part]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [text_part(text)] if text else []
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return [{"type": "image_url", "image_url": {"url": url}}]
        case {"type": "document", "source": {"type": "url", "url": str(url)}}:
            return [{"type": "file", "file": {"file_url": url}}]
        case {"type": kind, "source": {"type": "base64", "media_type": media, "data": data}}:
            url = f"data:{media};base64,{data}"
            if kind == "image":
                return [{"type": "image_url", "image_url": {"url": url}}]
            name = block.get("title") or "document.pdf"
            return [{"type": "file", "file": {"file_data": url, "filename": name}}]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [*_parts(block.get("title") or ""), text_part(text)]
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _parts(block.get("title") or "") + _parts(content)
        case {"type": "search_result", "content": content}:
            return [text_part(f"{block.get('title')} ({block.get('source')})"), *_parts(content)]
        case {"type": "tool_reference", "tool_name": name}:
            return [text_part(f"The tool {name} is available.")]
    kind = str(block.get("type"))[:40]
    raise Invalid(f"this {kind!r} block is malformed, or only Anthropic's API takes it", "content")


def _result(block: Part) -> list[Part]:
    parts = [text_part("Error:")] * bool(block.get("is_error")) + _parts(block.get("content") or "")
    return [*parts[:-1], parts[-1] | _cache_mark(block)] if parts else []


def _cache_mark(block: Part) -> Part:
    return present(cache_control=block.get("cache_control"))


def _tool_choice(choice: dict[str, Any], tools: list[Part]) -> object:
    if choice.get("type") != "tool":
        return _CHOICES.get(str(choice.get("type"))) if tools else None
    if all(tool["function"].get("name") != choice.get("name") for tool in tools):
        raise Invalid("names no tool that this upstream can call", "tool_choice")
    return {"type": "function", "function": {"name": choice.get("name")}}


def _effort(body: dict[str, Any], dialect: str) -> object:
    match body:
        case {"thinking": {"type": "disabled"}}:
            # Many of the others' models refuse to be told so.
            return "none" if dialect in ("ollama", "anthropic") else None
        case {"output_config": {"effort": effort}}:
            return effort
        case {"thinking": {"budget_tokens": int(budget)}}:
            return next((word for word, most in _BUDGETS.items() if budget <= most), "high")
    return None
