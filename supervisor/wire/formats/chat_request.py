"""Requests of OpenAI's chat API. What cannot be honoured is refused."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import msgspec
from msgspec.structs import replace

from supervisor.chunks import ToolCall
from supervisor.config import Upstream
from supervisor.structure import Invalid, checked, expect, structure, unknown, within
from supervisor.wire.dialect import HINTS, Call, Dialect, Post, overlaid
from supervisor.wire.formats.state import call_key, is_good_id
from supervisor.wire.hints import phrase
from supervisor.wire.hosts import ANY_ID, host_of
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
from supervisor.wire.payload import UNDECODED

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
# Calls with a weak id take longer to look up, so only those in the latest messages are.
_MOST_COMPARED = 1000
_NOT_PARAMS = ("model", "stream", "stream_options", "messages", "tools")

# What these ask for has no place in a stream's chunks. Each has a value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "audio": None,
    "moderation": None,
    "functions": [],
    "function_call": "none",
}
# Only OpenAI's own dialects have these, and some other servers would ignore them in silence.
_OPENAI_ONLY: dict[str, object] = {
    "logit_bias": {},
    "prediction": None,
    "prompt_cache_retention": None,
    "safety_identifier": None,
    "service_tier": "auto",
    "store": False,
    "web_search_options": None,
}


@attrs.frozen(field_transformer=checked)
class _StreamOptions:
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


# A conversation that any server takes as it is. The text is skipped, and not parsed.


class _PlainFunction(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw


class _PlainCall(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    id: str
    type: Literal["function"]
    function: _PlainFunction


class _PlainMessage(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: msgspec.Raw = msgspec.Raw()
    name: str = ""
    tool_call_id: str = ""
    tool_calls: tuple[_PlainCall, ...] = ()
    reasoning_content: str = ""
    cache_control: msgspec.Raw = msgspec.Raw()


class _Named(msgspec.Struct, gc=False):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b'""')


class _WithFunction(msgspec.Struct, gc=False):
    """A tool, or a call of one."""

    function: _Named
    id: str = ""


class _WithCalls(msgspec.Struct, gc=False):
    tool_calls: list[_WithFunction] | None = None
    opaque: msgspec.Raw = msgspec.Raw()


_plain_messages = msgspec.json.Decoder(list[_PlainMessage]).decode
_functions = msgspec.json.Decoder(list[_WithFunction] | None).decode
_calls = msgspec.json.Decoder(list[_WithCalls]).decode


@attrs.frozen(kw_only=True)
class ChatRequest(NativeRequest):
    """Its params are our own, so `body` keeps only the messages and the tools."""

    dialect = "openai"
    has_portable_params = True

    @classmethod
    def read(
        cls, body: Fields, upstream: str, upstreams: Mapping[str, Upstream], recall: Recall
    ) -> dict[str, Any]:
        rest = {name: value for name, value in body.items() if name not in _NOT_PARAMS}
        params, dialect = _without_nulls(parsed(rest)), upstreams[upstream].dialect
        _refuse(params, _UNSUPPORTED, "the supervisor does not support this field")
        if dialect not in ("openai", "openai-responses"):
            _refuse(params, _OPENAI_ONLY, f"the {dialect} dialect cannot express this field")
        limit = params.pop("max_completion_tokens", None)
        if limit is not None and params.setdefault("max_tokens", limit) != limit:
            raise Invalid("differs from max_tokens; give one of them", "max_completion_tokens")
        fields = {"tool_choice": params.pop("tool_choice", None)}
        if (wanted := params.pop("response_format", None)) is not None:
            fields["schema"], more = within("response_format", _output_format, wanted, dialect)
            # Only strict mode promises a match, so a client of the others may be ready for less.
            is_schema = wanted["type"] == "json_schema"
            fields["check_schema"] = is_schema and wanted["json_schema"].get("strict") is True
            if clash := more.keys() & params.keys():
                raise Invalid("cannot be combined with response_format", *clash)
            params |= more
        kept: Fields = {name: body[name] for name in ("messages", "tools") if name in body}
        if "messages" in kept:
            _restore_states(kept, recall)
        return {**fields, "body": kept, "params": params}

    def translated(self, dialect: str) -> Translation:
        messages = expect(field(self.body, "messages", list), list, "messages")
        tools = field(self.body, "tools", list)
        return Translation(self.rebuilt(messages=list(map(_as_sent_back, messages)), tools=tools))

    def passed(
        self, dialect: type[Dialect], call: Call, name: str, upstream: Upstream
    ) -> tuple[Call, Post] | None:
        try:
            messages = _plain_messages(self.body.get("messages", b""))
            tools = _functions(self.body.get("tools", b"null")) or ()
        except UNDECODED:
            return None
        host = host_of(call.url, call.model or "")
        unwanted = HINTS.intersection((*host.lacks, *upstream.drop_params))
        if not messages or (tools and host.wants_reasoning) or self.mentions(unwanted):
            return None
        if host.ids is not ANY_ID:
            ids = [use.id for message in messages for use in message.tool_calls]
            if len({id for id in ids if re.fullmatch(host.ids.pattern, id)}) < len(ids):
                return None
        is_fallback, never = name != self.upstream, upstream.drop_params
        call, post = phrase(dialect, call, upstream.params, never, is_fallback=is_fallback)
        body = post.body | {"messages": self.body["messages"]}
        if tools and "tools" in body:
            body |= overlaid({"tools": field(self.body, "tools", list)}, {"tools": body["tools"]})
        elif tools:
            body["tools"] = self.body["tools"]
        outline = replace(
            call,
            messages=[{"role": messages[-1].role}],
            tools=[{"function": {"name": tool.function.name}} for tool in tools],
        )
        return outline, replace(post, body=body)

    def state_key(self, call: ToolCall) -> str:
        """What to remember a reply's state under, given its first call. Few clients return
        `opaque`, but all of them return the calls."""
        place = len(skim(self.body, "messages", list[msgspec.Raw]))
        return call_key(call.id, call.name, call.arguments, place, self.opening())


def includes_usage(body: Fields) -> bool:
    if (given := field(body, "stream_options", object)) is None:
        return False
    options = within("stream_options", structure, given, _StreamOptions)
    if options.include_obfuscation:
        raise Invalid("is not supported", "stream_options", "include_obfuscation")
    return bool(options.include_usage)


def _string_in(raw: msgspec.Raw) -> str:
    try:
        return msgspec.json.decode(raw, type=str)
    except UNDECODED:
        return ""


def _restore_states(body: Fields, recall: Recall) -> None:
    """Give each message that has lost its `opaque` what is remembered for its first call."""
    try:
        messages = _calls(body["messages"])
    except UNDECODED:
        return
    found: dict[int, bytes] = {}
    opening = None
    for place, message in enumerate(messages):
        if message.tool_calls and not message.opaque:
            call, arguments = message.tool_calls[0], ""
            if not is_good_id(call.id):
                if place < len(messages) - _MOST_COMPARED:
                    continue
                opening = ChatRequest(body=body).opening() if opening is None else opening
                arguments = _string_in(call.function.arguments)
            key = call_key(call.id, call.function.name, arguments, place, opening or "")
            if states := recall(key):
                found[place] = states
    if found:
        raw = skim(body, "messages", list[msgspec.Raw])
        for place, states in found.items():
            raw[place] = msgspec.Raw(b'%b,"opaque":%b}' % (bytes(raw[place])[:-1], states))
        body["messages"] = encoded(raw)


def _refuse(body: dict[str, Any], harmless: Mapping[str, object], why: str) -> None:
    for name, value in harmless.items():
        if body.pop(name, value) != value:
            raise Invalid(why, name)


def _output_format(wanted: object, dialect: str) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """A schema, which fallbacks get too, and params for what only OpenAI's dialects can say."""
    table = expect(wanted, dict)
    kind, kinds = table.get("type"), ("text", "json_object", "json_schema")
    if kind not in kinds:
        raise Invalid(unknown("type", kind, kinds))
    if kind == "text":
        return None, {}
    if kind == "json_object":
        # Many servers know this mode and no schemas. The nulls remove what the dialect adds.
        removed = dict.fromkeys(("name", "schema", "strict"))
        params: dict[str, dict[str, Any]] = {
            "openai": {"response_format": {"type": kind, "json_schema": None}},
            "openai-responses": {"text": {"format": {"type": kind, **removed}}},
        }
        return {"type": "object"}, params.get(dialect, {})
    details = _without_nulls(expect(table.get("json_schema"), dict, "json_schema"))
    schema = expect(details.pop("schema", None), dict, "json_schema", "schema")
    if dialect == "openai":
        return schema, {"response_format": {"json_schema": details}}
    if dialect == "openai-responses":
        return schema, {"text": {"format": details}}
    # The others are always strict, and have no use for a name.
    return _without_nulls({"description": details.get("description")}) | schema, {}


def _as_sent_back(message: Any) -> Any:
    """A message less what we or an SDK added to it for the caller, which upstreams reject."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return message
    # `opaque` marks a reply of ours, and holds whatever reasoning its upstream wants back.
    is_ours = "opaque" in message
    added = ("parsed", "annotations", *(_REASONING_FIELDS if is_ours else ()))
    message = {"content": None} | _without_nulls(message, *added)
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [_call_as_sent_back(call, is_ours) for call in calls]
    return message


def _call_as_sent_back(call: Any, is_ours: bool) -> Any:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    return _without_nulls(call, "index", "extra_content" if is_ours else "") | {
        "function": _without_nulls(function, "parsed_arguments")
    }


def _without_nulls(table: dict[str, Any], *others: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None and key not in others}
