"""What a caller asks for: messages, params and time limits, each checked on the way in."""

import codecs
import hashlib
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, cast, get_origin

import attrs
import msgspec

from supervisor.errors import BadRequest, Refused
from supervisor.structure import (
    Invalid,
    checked,
    checked_if_set,
    expect,
    holds_more_values,
    parse_duration,
    parse_wait,
    plain_json,
    structure,
    unknown,
)
from supervisor.typed import ClassSchema, Value, schema_of

T = TypeVar("T")

Recover = Literal["fail", "restart", "continue"]
Message = dict[str, Any]
# A sink's name or, in the library, its function of (info, chunks).
SinkChoice = str | Callable[[Any, Any], object]

_RESERVED_PARAMS = ("stream", "model", "messages", "n")
COMMON_PARAMS = ("max_tokens", "temperature", "top_p", "stop", "seed", "reasoning_effort")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_LABEL = 256
_MAX_NAMES = 1000
_REPETITIONS = range(100, 1_000_001)
# In all the fields together.
MAX_REQUEST_VALUES = 250_000

DATA_URL = r"data:([^;,]++)(?:;[^;,]++){0,16};base64,"

# An answer that was whole does not depend on these, and one raises them for those that were not.
_CAPS = frozenset(
    {
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
        "maxOutputTokens",
        "num_predict",
        "num_ctx",
    }
)
# Where Ollama and Gemini keep such params.
PARAM_TABLES = ("options", "generationConfig")


def _limit(value: float | str | None) -> float | None:
    if value is None:
        return None
    seconds = parse_duration(value)
    if seconds == 0:
        raise ValueError('a timeout must be above zero; "off" disables it')
    return seconds


@attrs.frozen(kw_only=True, field_transformer=checked)
class Timeouts:
    """A limit for each clock. None inherits; "off" or `math.inf` disables."""

    queue: float | None = attrs.field(default=None, converter=_limit)
    connect: float | None = attrs.field(default=None, converter=_limit)
    first_token: float | None = attrs.field(default=None, converter=_limit)
    idle: float | None = attrs.field(default=None, converter=_limit)
    stall: float | None = attrs.field(default=None, converter=_limit)
    think: float | None = attrs.field(default=None, converter=_limit)
    total: float | None = attrs.field(default=None, converter=_limit)

    def chosen(self) -> dict[str, float]:
        """The limits that are set here, by clock."""
        if self is _NO_TIMEOUTS:
            return {}
        return {name: limit for name in CLOCKS if (limit := getattr(self, name)) is not None}

    def over(self, base: Self) -> Self:
        """These limits, with `base` filling in those that are not set."""
        return attrs.evolve(base, **self.chosen())

    def to_json(self) -> dict[str, float | str]:
        # JSON has no infinity.
        return {
            name: "off" if limit == math.inf else limit for name, limit in self.chosen().items()
        }


CLOCKS = tuple(attrs.fields_dict(Timeouts))
_NO_TIMEOUTS = Timeouts()

DEFAULT_TIMEOUTS = Timeouts(
    queue=600, connect=10, first_token="off", idle=300, stall="off", think=600, total=3600
)


def parse_object(data: bytes) -> dict[str, Any]:
    """Parse a client's JSON object, in bounded time, or raise `Refused`."""
    return cast("dict[str, Any]", parse_json(data, dict[str, Any]))


def limit_values(data: bytes) -> None:
    if holds_more_values(data, MAX_REQUEST_VALUES):
        raise Refused("too_large", f"the request holds more than {MAX_REQUEST_VALUES} values")


def parse_json(data: bytes, shape: Any = Any) -> Any:
    """Like `parse_object`, for any value."""
    limit_values(data)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=shape)
    except RecursionError:
        raise BadRequest("the request is nested too deeply") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise BadRequest(f"expected one JSON object, in UTF-8: {error}") from None


def check_params(params: Mapping[str, Any]) -> dict[str, Any]:
    table = _table(params)
    for name in _RESERVED_PARAMS:
        if name in table:
            raise Invalid(f"{name!r} is set by the supervisor, and cannot be a param")
    if "max_tokens" in table and expect(table["max_tokens"], int, "max_tokens") < 1:
        raise Invalid("must be above zero", "max_tokens")
    return table


def without_caps(params: dict[str, Any]) -> dict[str, Any]:
    """`params`, less the limits on the length of an answer and of its context."""
    rest = {name: value for name, value in params.items() if name not in _CAPS}
    for name in PARAM_TABLES:
        if isinstance(rest.get(name), dict) and (table := without_caps(rest.pop(name))):
            rest[name] = table
    return rest


def digest(value: object) -> str:
    """Tells whether two answers were made from the same things. Results files hold these, so a
    value's digest must never change."""
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=8).hexdigest()


def names(value: Sequence[str]) -> tuple[str, ...]:
    if isinstance(value, list | tuple) and len(value) > _MAX_NAMES:
        raise Invalid(f"holds more than {_MAX_NAMES} names")
    return tuple(dict.fromkeys(structure(value, tuple[str, ...])))


def _sinks(value: Sequence[SinkChoice]) -> tuple[SinkChoice, ...]:
    if not isinstance(value, list | tuple):
        raise Invalid("expected a list")
    return (*names([each for each in value if not callable(each)]), *filter(callable, value))


def parse_repetition(value: int | str | None) -> int | Literal["off"] | None:
    """Characters. From a header or a flag, they come as text."""
    if value is None or value == "off":
        return None if value is None else "off"
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value):
        value = int(value)
    if type(value) is not int or value not in _REPETITIONS:
        raise Invalid(f'expected {_REPETITIONS[0]} to {_REPETITIONS[-1]} characters, or "off"')
    return value


def _label(value: str) -> str:
    if len(expect(value, str)) > _MAX_LABEL:
        raise Invalid(f"longer than {_MAX_LABEL} characters")
    return value


def _table(value: Any) -> dict[str, Any]:
    return expect(plain_json(value), dict)


def _schema(value: Any) -> dict[str, Any]:
    if isinstance(value, type) or get_origin(value):
        return schema_of(value)
    return value if isinstance(value, ClassSchema) else _table(value)


def _each(items: list[Any], check: Callable[[dict[str, Any]], object], *path: str) -> list[Any]:
    for index, item in enumerate(items):
        try:
            check(expect(item, dict))
        except Invalid as error:
            raise error.under(*path, str(index)) from None
    return items


def _need(table: dict[str, Any], key: str, kind: type[T], *path: str) -> T:
    if key not in table:
        raise Invalid(f"{key!r} is required", *path)
    return expect(table[key], kind, *path, key)


def _may(table: dict[str, Any], key: str, kind: type[T], *path: str) -> T | None:
    return None if table.get(key) is None else expect(table[key], kind, *path, key)


def _messages(value: Iterable[Mapping[str, Any]]) -> list[Message]:
    if not (messages := expect(plain_json(value), list)):
        raise Invalid("is empty")
    return _each(messages, _check_message)


def _check_message(message: Message) -> None:
    """Dialects rely on the shape that this vouches for. Unknown keys and types are theirs."""
    if (role := message.get("role")) not in _ROLES:
        raise Invalid(unknown("role", _need(message, "role", str), _ROLES))
    if states := message.get("opaque"):
        _each(expect(states, list, "opaque"), lambda state: _need(state, "data", dict), "opaque")
    if isinstance(content := message.get("content"), list):
        _each(content, _check_part, "content")
    elif content is None and role != "assistant":
        raise Invalid("'content' is required")
    elif content is not None and not isinstance(content, str):
        raise Invalid("expected a string or a list of parts", "content")
    _may(message, "refusal", str)
    if calls := _may(message, "tool_calls", list):
        if role != "assistant":
            raise Invalid("only an assistant message has tool_calls")
        _each(calls, _check_tool_call, "tool_calls")
    if role == "tool":
        _need(message, "tool_call_id", str)
        _may(message, "name", str)


def _check_part(part: dict[str, Any]) -> None:
    url = None
    match kind := _need(part, "type", str):
        case "text" | "refusal":
            _need(part, kind, str)
        case "image_url" if isinstance(part.get(kind), str):
            url = part[kind]
        case "image_url":
            url = _need(_need(part, kind, dict), "url", str, kind)
            _may(part[kind], "detail", str, kind)
        case "input_audio":
            url = f"data:audio/{_need(_need(part, kind, dict), 'format', str, kind)};base64,"
            _need(part[kind], "data", str, kind)
        case "file":
            url = _may(_need(part, kind, dict), "file_data", str, kind)
            _may(part[kind], "filename", str, kind)
            _may(part[kind], "file_url", str, kind)
    if url and url.startswith("data:") and not re.match(DATA_URL, url):
        raise Invalid("expected a data URL of the form data:TYPE;base64,DATA")


def _function(table: dict[str, Any]) -> dict[str, Any] | None:
    """The named function in a tool, a tool call or a tool choice, unless it has another type."""
    if _may(table, "type", str) not in (None, "function"):
        return None
    if not _need(function := _need(table, "function", dict), "name", str, "function"):
        raise Invalid("is empty", "function", "name")
    return function


def _check_tool_call(call: dict[str, Any]) -> None:
    if function := _function(call):
        _may(function, "arguments", str, "function")
        _need(call, "id", str)


def _check_tool(tool: dict[str, Any]) -> None:
    if function := _function(tool):
        for key, kind in (("parameters", dict), ("description", str), ("strict", bool)):
            _may(function, key, kind, "function")


def _tools(value: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return _each(expect(plain_json(value), list), _check_tool)


def _tool_choice(value: str | Mapping[str, Any]) -> str | dict[str, Any]:
    if isinstance(value, str):
        return structure(value, Literal["auto", "none", "required"])  # type: ignore[arg-type]
    _function(choice := _table(value))
    return choice


@attrs.frozen(kw_only=True, field_transformer=checked_if_set)
class Request(Generic[Value]):
    """One call to a model. It keeps its own copy of what it is given.

    `messages`, `tools` and `tool_choice` have the shape of OpenAI's chat API. `model`,
    `api_key` and `params` (but for those that shape the answer) apply to the first upstream only.
    `schema` may be given as a class, and then holds that class's JSON Schema.
    """

    prompt: str | None = None
    messages: list[Message] | None = attrs.field(default=None, converter=_messages)
    system: str | None = None
    tools: list[dict[str, Any]] | None = attrs.field(default=None, converter=_tools)
    tool_choice: str | dict[str, Any] | None = attrs.field(default=None, converter=_tool_choice)
    # The cast hides the converter, through which type checkers would lose `Value`.
    schema: type[Value] | Mapping[str, Any] | None = cast(
        Any, attrs.field(default=None, converter=_schema)
    )
    check_schema: bool | None = None
    upstream: str | None = None
    model: str | None = attrs.field(default=None, converter=_label)
    fallback: Sequence[str] | None = attrs.field(default=None, converter=names)
    params: dict[str, Any] = attrs.field(factory=dict, converter=check_params)
    timeouts: Timeouts = _NO_TIMEOUTS
    repetition: int | Literal["off"] | None = attrs.field(default=None, converter=parse_repetition)
    recover: Recover | None = None
    max_outage: float | None = attrs.field(default=None, converter=parse_wait)
    sinks: Sequence[SinkChoice] = attrs.field(default=(), converter=_sinks)
    raw: bool = False
    store: bool | None = None
    label: str | None = attrs.field(default=None, converter=_label)
    metadata: dict[str, Any] = attrs.field(factory=dict, converter=_table)
    api_key: str | None = attrs.field(default=None, repr=False, metadata={"private": True})

    def __attrs_post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise BadRequest("give either a prompt or messages")
        if self.check_schema is False and self.class_schema:
            raise BadRequest("check_schema: an answer cannot become an instance unchecked")

    @property
    def class_schema(self) -> ClassSchema | None:
        return self.schema if isinstance(self.schema, ClassSchema) else None

    @classmethod
    def of(cls, prompt: "str | Self | None", /, **fields: Any) -> Self:
        """A request from a prompt, or from another request, and more fields."""
        _refuse_params(fields)
        for name in fields:
            if name not in _FIELDS:
                raise BadRequest(unknown("field", name, _FIELDS))
        if isinstance(prompt, cls):
            return attrs.evolve(prompt, **fields) if fields else prompt
        return cls(**fields) if prompt is None else cls(prompt=prompt, **fields)  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """A request from somebody else's JSON, which can never carry a key."""
        try:
            return structure(fields, cls, "field")
        except Invalid as error:
            _refuse_params(fields)
            raise BadRequest(str(error)) from None

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as plain JSON, without the key or a sink's function."""
        fields = {
            name: list(value) if type(value) is tuple else value
            for name, value in zip(_WIRE_FIELDS, _wire_values(self), strict=True)
            if value is not None and (value or name not in _EMPTY_MEANS_UNSET)
        }
        if self.sinks:
            fields["sinks"] = [name for name in self.sinks if isinstance(name, str)]
        if self.timeouts is not _NO_TIMEOUTS and (limits := self.timeouts.to_json()):
            fields["timeouts"] = limits
        return fields


class RequestFields(TypedDict, Generic[Value], total=False):
    """The fields of a `Request` as keywords, for type checkers."""

    messages: Sequence[Mapping[str, Any]] | None
    system: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    schema: type[Value] | Mapping[str, Any] | None
    check_schema: bool | None
    upstream: str | None
    model: str | None
    fallback: Sequence[str] | None
    params: Mapping[str, Any] | None
    timeouts: Timeouts | Mapping[str, float | str] | None
    repetition: int | Literal["off"] | None
    recover: Recover | None
    max_outage: float | str | None
    sinks: Sequence[SinkChoice] | None
    raw: bool
    store: bool | None
    label: str | None
    metadata: Mapping[str, Any] | None
    api_key: str | None


def _refuse_params(fields: Iterable[str]) -> None:
    for name in fields:
        if name in COMMON_PARAMS:
            raise BadRequest(f"{name!r} is a setting of the model; put it in params") from None


_FIELDS = tuple(attrs.fields_dict(Request))
_WIRE_FIELDS = tuple(name for name in _FIELDS if name not in ("api_key", "timeouts"))
_wire_values = operator.attrgetter(*_WIRE_FIELDS)
_EMPTY_MEANS_UNSET = frozenset({"params", "sinks", "raw", "metadata"})
