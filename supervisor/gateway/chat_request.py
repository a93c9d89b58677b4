"""From a request of OpenAI's chat API to one of ours. What cannot be honoured is refused."""

from collections.abc import Mapping
from typing import Any

import attrs

from supervisor.config import Config
from supervisor.errors import BadRequest
from supervisor.gateway.routing import route
from supervisor.request import CLOCKS, Request
from supervisor.structure import Invalid, checked, expect, structure, unknown, within

HEADER_PREFIX = "x-streamsup-"
_HEADER_FIELDS = (*CLOCKS, "repetition", "fallback", "label", "recover")
_HEADERS = [HEADER_PREFIX + name.replace("_", "-") for name in _HEADER_FIELDS]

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


@attrs.frozen(kw_only=True)
class ChatRequest:
    """`model` is as the client wrote it."""

    request: Request
    model: str
    stream: bool
    include_usage: bool


@attrs.frozen(field_transformer=checked)
class _StreamOptions:
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


def read_chat(body: Mapping[str, Any], headers: Mapping[str, str], config: Config) -> ChatRequest:
    """Raises `Refused`."""
    try:
        return _read({k: v for k, v in body.items() if v is not None}, headers, config)
    except Invalid as error:
        raise BadRequest(str(error)) from None


def _read(body: dict[str, Any], headers: Mapping[str, str], config: Config) -> ChatRequest:
    """Takes from `body` what it knows. The rest are params."""
    name = expect(body.pop("model", None), str, "model")
    upstream, model = route(name, config)
    dialect = config.upstreams[upstream].dialect
    _refuse(body, _UNSUPPORTED, "the supervisor does not support this field")
    if dialect not in ("openai", "openai-responses"):
        _refuse(body, _OPENAI_ONLY, f"the {dialect} dialect cannot express this field")

    stream = expect(body.pop("stream", False), bool, "stream")
    options = within("stream_options", structure, body.pop("stream_options", {}), _StreamOptions)
    if options.include_obfuscation:
        raise Invalid("is not supported", "stream_options", "include_obfuscation")
    limit = body.pop("max_completion_tokens", None)
    if limit is not None and body.setdefault("max_tokens", limit) != limit:
        raise Invalid("differs from max_tokens; give one of them", "max_completion_tokens")
    messages = expect(body.pop("messages", None), list, "messages")
    fields = {
        "upstream": upstream,
        "model": model,
        "messages": [_as_sent_back(message) for message in messages],
        "tools": body.pop("tools", None),
        "tool_choice": body.pop("tool_choice", None),
        "recover": "fail" if stream else "restart",
        **_from_headers(headers),
    }
    if (wanted := body.pop("response_format", None)) is not None:
        fields["schema"], params = within("response_format", _output_format, wanted, dialect)
        # Only strict mode promises a match, so a client of the others may be ready for less.
        is_strict = wanted["type"] == "json_schema" and wanted["json_schema"].get("strict") is True
        fields["check_schema"] = is_strict
        if clash := params.keys() & body.keys():
            raise Invalid("cannot be combined with response_format", *clash)
        body |= params
    if stream and fields["recover"] == "restart":
        raise Invalid("a streamed reply cannot take text back, so it cannot restart")
    return ChatRequest(
        request=Request.from_json({**fields, "params": body}),
        model=name,
        stream=stream,
        include_usage=bool(options.include_usage),
    )


def _refuse(body: dict[str, Any], harmless: Mapping[str, object], why: str) -> None:
    for name, value in harmless.items():
        if body.pop(name, value) != value:
            raise Invalid(why, name)


def _from_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for header, value in headers.items():
        if not header.startswith(HEADER_PREFIX):
            continue
        if header not in _HEADERS:
            raise Invalid(unknown("header", header, _HEADERS))
        name = header.removeprefix(HEADER_PREFIX).replace("-", "_")
        if name in CLOCKS:
            fields.setdefault("timeouts", {})[name] = value
        elif name == "fallback":
            fields[name] = [] if value == "off" else [item.strip() for item in value.split(",")]
        else:
            fields[name] = value
    return fields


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
    added = ("parsed", "annotations", *(["reasoning_content"] if "opaque" in message else ()))
    message = {"content": None} | _without_nulls(message, *added)
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [_call_as_sent_back(call) for call in calls]
    return message


def _call_as_sent_back(call: Any) -> Any:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    return _without_nulls(call, "index") | {
        "function": _without_nulls(function, "parsed_arguments")
    }


def _without_nulls(table: dict[str, Any], *others: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None and key not in others}
