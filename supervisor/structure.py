"""Strict conversion of untrusted TOML and JSON into attrs values."""

import functools
import math
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import attrs
import cattrs
import cattrs.cols
import cattrs.gen

from supervisor.errors import BadRequest, ConfigError

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]
_Field: TypeAlias = "attrs.Attribute[Any]"

# A `KeyError` is how cattrs says that a required key is missing.
_CATTRS_ERRORS = (cattrs.BaseValidationError, cattrs.ForbiddenExtraKeysError, KeyError)

MAX_DEPTH = 64
MAX_VALUES = 200_000

_SCALARS = (str, int, bool, type(None))
_CONTAINERS = (dict, list, tuple, Mapping)

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"{}[,'))
_PIECE = 4096
# A skip that would end in a backslash is not taken, and so is searched again for each piece.
_LONGEST_SKIP = 64 * _PIECE

_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d{1,400}+(?:\.\d{0,400}+)?|\.\d{1,400}+) ?(ms|[smhd]?)")

_WORDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    tuple: "a list",
    dict: "a table of names and values",
    type(None): "null",
}


class Invalid(ConfigError):
    """A value is wrong. `path` leads to it. The value is never quoted: it could be a key.

    Whoever reads a request turns this into a `BadRequest`.
    """

    def __init__(self, problem: str, *path: str) -> None:
        super().__init__(f"{'.'.join(path)}: {problem}" if path else problem)
        self.problem = problem
        self.path = path

    def under(self, *path: str) -> "Invalid":
        return Invalid(self.problem, *path, *self.path)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is not a known `what`, and suggest the nearest that is."""
    # Here, as only a mistake needs it.
    import difflib

    name, known = str(name)[:80], sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), known, n=1):
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; " + (
        f"choose from {', '.join(known)}" if known else "none is set up"
    )


def expect(value: Any, kind: type[T], *path: str) -> T:
    if not isinstance(value, kind) or (type(value) is bool and kind is not bool):
        found = _WORDS.get(type(value), type(value).__name__)
        raise Invalid(f"expected {_WORDS.get(kind, kind.__name__)}, not {found}", *path)
    return value


def within(key: str, convert: Callable[..., T], *args: Any) -> T:
    """Call `convert`, adding `key` to the path of what it finds wrong."""
    try:
        return convert(*args)
    except ValueError as error:
        raise _explained(error).under(key) from None


def punctuation(json: bytes) -> tuple[bytes, bytes]:
    """The `{`, `}`, `[` and `,` outside the strings of `json`, found without building values.

    Also returns the quote and the backslash that are still open, to put before the next piece.
    """
    if b"\\" in json:
        json = json.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    # Two quotes in a row change nothing, and without them there is little left to split.
    runs = json.translate(None, _NOT_PUNCTUATION).replace(b'""', b"").split(b'"')
    still_open = b'"' * (len(runs) % 2 == 0) + b"\\" * json.endswith(b"\\")
    return b"".join(runs[::2]), still_open


def holds_more_values(json: bytes, limit: int) -> bool:
    """Whether `json` holds more than `limit` values. An empty list or object counts twice.

    Parsing takes its time by the value, and a limit on bytes lets millions of them through.
    """
    return len(json) > limit and count_values(json, limit) > limit


def count_values(json: bytes, enough: float = math.inf) -> int:
    """A piece at a time, and no further than the piece that brings more than `enough`."""
    count, start, rest = 0, 0, b""
    while start < len(json) and count <= enough:
        marks, rest = punctuation(rest + json[start : start + _PIECE])
        count, start = count + len(marks) - marks.count(b"}"), start + _PIECE
        if rest == b'"':
            # Most of a long event is the inside of one string, such as a picture.
            quote = json.find(b'"', start, start + _LONGEST_SKIP)
            stop = start + _LONGEST_SKIP if quote < 0 else quote
            start = start if json[stop - 1 : stop] == b"\\" else stop
    return count


def plain_json(value: Any) -> Any:
    """A copy of `value` that is sure to be JSON, and that its owner can no longer change."""
    room = MAX_VALUES

    def copy(value: Any, depth: int) -> Any:
        nonlocal room
        if not isinstance(value, _CONTAINERS):
            if isinstance(value, _SCALARS) or (isinstance(value, float) and math.isfinite(value)):
                return value
            what = value if isinstance(value, float) else f"a value of type {type(value).__name__}"
            raise Invalid(f"{what} cannot be written as JSON")
        if depth >= MAX_DEPTH:
            raise Invalid(f"nested more than {MAX_DEPTH} deep")
        if (room := room - len(value)) < 0:
            raise Invalid(f"holds more than {MAX_VALUES} values")
        if isinstance(value, (list, tuple)):
            return [item if type(item) in _SCALARS else copy(item, depth + 1) for item in value]
        table = dict(value)
        for key, item in table.items():
            if type(key) is not str:
                expect(key, str)
            if type(item) not in _SCALARS:
                table[key] = copy(item, depth + 1)
        return table

    return copy(value, 0)


def structure(data: Any, cls: type[T], noun: str = "key") -> T:
    """Build `cls` from parsed TOML or JSON, or raise `Invalid`. Nothing is coerced.

    An attrs class must be `checked`. `noun` is what a message calls one of its fields.
    """
    try:
        return _CONVERTER.structure(data, cls)
    except _CATTRS_ERRORS as error:
        raise _explained(error, noun) from None


def checked(_: type, fields: list[_Field]) -> list[_Field]:
    """A `field_transformer` that holds each field to its converter, or else to its type, whether
    the value comes from Python or from a file."""
    return [field.evolve(converter=_field_check(field, in_request=False)) for field in fields]


def checked_if_set(_: type, fields: list[_Field]) -> list[_Field]:
    """Like `checked`, but None stands for the default, and a mistake is a `BadRequest`."""
    return [f.evolve(converter=_field_check(f, in_request=True), default=None) for f in fields]


def _field_check(field: Any, *, in_request: bool) -> Callable[[Any], Any]:
    default, factory, hook = field.default, getattr(field.default, "factory", None), None

    def check(value: Any) -> Any:
        nonlocal hook
        if value is None and in_request:
            return factory() if factory else default
        try:
            if field.converter:
                return field.converter(value)
            hook = hook or _CONVERTER.get_structure_hook(field.type)
            return hook(value, field.type)
        except (ValueError, *_CATTRS_ERRORS) as error:
            mistake = _explained(error).under(field.name)
            raise BadRequest(str(mistake)) if in_request else mistake from None

    return check


def parse_duration(value: float | str) -> float:
    """Seconds from a number, from text such as "90s" or "5m", or from "off" (infinity)."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text == "off":
            return math.inf
        if match := _DURATION.fullmatch(text):
            return float(match[1]) * _UNITS[match[2]]
    elif type(value) is not bool and isinstance(value, int | float) and value >= 0:
        return float(value) if value < 1e300 else math.inf
    raise ValueError(f'expected seconds, a duration such as "5m", or "off", not {value!r:.40}')


def parse_wait(value: float | str) -> float:
    """A duration in which "off" means no waiting at all."""
    seconds = parse_duration(value)
    return 0.0 if seconds == math.inf else seconds


def _explained(error: BaseException, noun: str = "key") -> Invalid:
    """The first mistake that `error` stands for, in our words."""
    match error:
        case Invalid():
            return error
        case cattrs.ForbiddenExtraKeysError(cl=cls, extra_fields=keys):
            known = attrs.fields_dict(cls).keys() - _private_fields(cls)
            return Invalid(unknown(noun, min(map(str, keys)), known))
        case KeyError():
            return Invalid(f"{error} is required")
        case cattrs.BaseValidationError():
            # Without any words, what is left of cattrs's message is the place: " @ ['name']".
            place = cattrs.transform_error(error, "", lambda *_: "")[0]
            return _explained(error.exceptions[0]).under(place.removeprefix(" @ [")[:-1].strip("'"))
    return Invalid(str(error))


def _private_fields(cls: type) -> list[str]:
    """Those that can be set from Python alone, such as a key."""
    return [field.name for field in attrs.fields(cls) if "private" in field.metadata]


# cattrs would make a number of "4", and a list of a string's letters. So each hook below looks at
# the type of the data, before cattrs's own hook does the work. Generating one takes up to a
# millisecond, so that waits for the first table that needs it.


def _class_hook(cls: type) -> _Hook:
    @functools.cache
    def generated() -> _Hook:
        omitted: dict[str, Any] = dict.fromkeys(_private_fields(cls), cattrs.override(omit=True))
        # Each field's converter names the field, so cattrs need not.
        return cattrs.gen.make_dict_structure_fn(
            cls,
            _CONVERTER,
            _cattrs_forbid_extra_keys=True,
            _cattrs_detailed_validation=False,
            _cattrs_use_linecache=False,
            **omitted,
        )

    return lambda data, _: data if isinstance(data, cls) else generated()(expect(data, dict), cls)


def _table_hook(cls: Any) -> _Hook:
    generated = functools.cache(lambda: cattrs.cols.mapping_structure_factory(cls, _CONVERTER))
    return lambda data, _: generated()(data, cls) if expect(data, dict) else {}


def _tuple_hook(cls: Any) -> _Hook:
    hook = cattrs.cols.homogenous_tuple_structure_factory(cls, _CONVERTER)
    return lambda data, _: hook(data if isinstance(data, tuple) else expect(data, list), cls)


def _is_literal(cls: Any) -> bool:
    return getattr(cls, "__origin__", None) is typing.Literal


def _one_of(data: Any, literal: Any) -> Any:
    if data not in (choices := typing.get_args(literal)):
        raise Invalid(unknown("value", expect(data, str), choices))
    return data


_CONVERTER = cattrs.BaseConverter(prefer_attrib_converters=True)
for _kind in (str, int, bool):
    _CONVERTER.register_structure_hook(_kind, expect)
_CONVERTER.register_structure_hook_factory(attrs.has, _class_hook)
_CONVERTER.register_structure_hook_factory(cattrs.cols.is_mapping, _table_hook)
_CONVERTER.register_structure_hook_factory(cattrs.cols.is_sequence, _tuple_hook)
_CONVERTER.register_structure_hook_func(_is_literal, _one_of)
