"""JSON as servers really send it."""

import codecs
import json
from collections.abc import Callable, Collection, Iterator
from types import UnionType
from typing import Annotated, Any, Generic, TypeVar

import msgspec

T = TypeVar("T")
Struct = TypeVar("Struct", bound=msgspec.Struct)

# A number of tokens. The bound keeps sums of them within what SQLite and JavaScript can hold.
Count = Annotated[int, msgspec.Meta(ge=-(2**48), le=2**48)]

# In characters, how much of a long text is copied at once.
PART = 64 * 1024

# Some gateways parse each token as JSON, so that a digit arrives as a number.
_TEXT_FIELDS = {"content", "text", "delta", "refusal", "arguments", "partial_json", "id"}
_TEXT_FIELDS |= {"reasoning", "reasoning_content", "thinking"}
# The model's own JSON, where a number is a number.
_DATA_FIELDS = ("args", "arguments", "input")
_AS_WRITTEN = {"parse_int": str, "parse_float": str}

UNDECODED = (ValueError, RecursionError, msgspec.DecodeError)

_encode = msgspec.json.Encoder().encode
_skim = msgspec.json.Decoder(msgspec.Raw).decode
# What `parse_leniently` takes and msgspec does not, each with a stand-in that fits the same places.
_CONTROLS = bytes.maketrans(bytes(range(32)), b"xxxxxxxxx  xx xxxxxxxxxxxxxxxxxx")
_STAND_INS = {
    rb"\ud": rb"\u0",
    rb"\uD": rb"\u0",
    b"-Infinity": b"[]",
    b"Infinity": b"[]",
    b"NaN": b"[]",
}


class Malformed(Exception):
    """An event starts as JSON and cannot be read, so part of the answer may be lost."""


def starts_as_json(data: bytes) -> bool:
    return data.lstrip().startswith((b"{", b"[")) and data.strip() != b"[DONE]"


def parse_leniently(data: bytes | str, **options: Any) -> Any:
    """Parse what msgspec refuses: lone surrogates, bad UTF-8, `NaN`, raw control characters."""
    text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
    try:
        return json.loads(text, strict=False, **options)
    except (ValueError, RecursionError):
        raise Malformed from None


def json_or_text(data: bytes | str) -> Any:
    try:
        return parse_leniently(data)
    except Malformed:
        return data if isinstance(data, str) else data.decode(errors="replace")


def is_whole_json(data: bytes | str) -> bool:
    """Whether `parse_leniently` would take `data`. No values are built, so any size will do."""
    if is_strict_json(data):
        return True
    sent = data.encode(errors="replace") if isinstance(data, str) else data
    plain = sent.translate(_CONTROLS)
    for odd, stand_in in _STAND_INS.items():
        # One byte is found far more quickly than several.
        if odd[0] in plain:
            plain = plain.replace(odd, stand_in)
    if isinstance(data, bytes):
        plain = plain.removeprefix(codecs.BOM_UTF8)
    return (plain != sent or not data.isascii()) and is_strict_json(plain)


def is_strict_json(data: bytes | str) -> bool:
    try:
        _skim(data)
    except UNDECODED:
        return False
    return True


def mend(text: str) -> str:
    """Join surrogate pairs and replace stray halves, so that `text` can be encoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def count_halves(json: bytes) -> int:
    """About how many surrogates are escaped in `json`, alone or in pairs."""
    return json.count(rb"\ud") + json.count(rb"\uD")


def parse_mended(text: str) -> Any:
    """Like `parse_leniently`, for a value that will be sent on, and so must be valid Unicode."""
    value = parse_leniently(text)
    if "\\ud" not in text and "\\uD" not in text:
        return value
    try:
        return json.loads(mend(to_json(value)))
    except RecursionError:
        raise Malformed from None


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        # Only surrogates fail to encode, and Python's escape for them is also JSON's.
        return to_json(value).encode(errors="backslashreplace")


def in_parts(pieces: list[str]) -> Iterator[str]:
    """The text that `pieces` make up, in parts of about `PART` characters."""
    part, size = [], 0
    for first in range(0, len(pieces), 64):
        some = pieces[first : first + 64]
        # A step for each of millions of short pieces would hold up the event loop.
        for text in ["".join(some)] if sum(map(len, some)) <= PART else some:
            for start in range(0, len(text), PART):
                part.append(text[start : start + PART])
                if (size := size + len(part[-1])) >= PART:
                    yield "".join(part)
                    part, size = [], 0
    yield "".join(part)


def objects(value: object) -> list[dict[str, Any]]:
    """The objects in what should be one, or a list of them."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def updated(old: Struct, new: Struct) -> Struct:
    """`old`, with the fields that `new` has."""
    fields = msgspec.structs.asdict(new).items()
    return msgspec.structs.replace(old, **{k: v for k, v in fields if v is not None})


def reshape(value: object, shape: type[T]) -> T:
    """Parsed JSON as `shape`. Raises `Malformed`."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise Malformed from None


class Parser(Generic[T]):
    """Reads payloads into a `msgspec.Struct` that names only the fields in use.

    With `types`, an event whose `type` is not among them is free to have any other shape.
    """

    def __init__(self, shape: type[T] | UnionType, types: Collection[str] = ()) -> None:
        self._shape: Any = shape
        self._types = types
        self.decode: Callable[[bytes], T] = msgspec.json.Decoder(shape).decode

    def parse(self, data: bytes) -> T | None:
        """The payload, or None if it is not meant for us. Raises `Malformed`."""
        try:
            return self.decode(data)
        except UNDECODED:
            return self.salvage(data)

    def salvage(self, data: bytes) -> T | None:
        """`parse`, for a payload that `decode` has refused."""
        if not starts_as_json(data):
            return None
        value = _with_text(parse_leniently(data), parse_leniently(data, **_AS_WRITTEN))
        try:
            parsed: T = reshape(value, self._shape)
        except Malformed:
            kind = value.get("type") if self._types and isinstance(value, dict) else None
            if not isinstance(kind, str) or kind == "error" or kind in self._types:
                raise
            return None
        return parsed


def _with_text(value: Any, as_written: Any, key: str = "") -> Any:
    """`value`, with what should be text turned back into the characters that were sent."""
    if isinstance(value, list):
        return [_with_text(*pair) for pair in zip(value, as_written, strict=True)]
    if isinstance(value, dict) and key not in _DATA_FIELDS:
        return {name: _with_text(item, as_written[name], name) for name, item in value.items()}
    if isinstance(value, int | float) and key in _TEXT_FIELDS:
        return as_written if isinstance(as_written, str) else to_json(value)
    return value
