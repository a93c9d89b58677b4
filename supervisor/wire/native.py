"""A request in a door's own format. It is parsed no further than its upstream makes necessary."""

import codecs
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import attrs
import msgspec
from msgspec.structs import replace

from supervisor.config import Upstream
from supervisor.errors import BadRequest, Refused
from supervisor.request import MAX_REQUEST_VALUES, Request, limit_values, parse_json, parse_object
from supervisor.structure import Invalid, expect
from supervisor.wire.dialect import Call, Dialect, Post, merged, overlaid, present
from supervisor.wire.hints import names_of, phrase, rejected
from supervisor.wire.payload import count_halves, objects
from supervisor.wire.tap import Tap

T = TypeVar("T")

# The fields of a request, each still as the client wrote it.
Fields = dict[str, msgspec.Raw]
# Gives what was remembered under a key, if it still is.
Recall = Callable[[str], bytes | None]

_MOST_FIELDS = 1000

# The hints that lie deep in a request, and the keys that lead to them. Any other key may lead to
# a schema or to a call's arguments, where the same words are the user's own.
_DEEP_HINTS = frozenset({"cache_control", "strict", "detail"})
_NESTS = ("content", "output", "source", "tools", "tool_references")

# The escape of a surrogate that has no partner after it, or none before it.
_LONE_HALF = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]\w\w)"
)
_MOST_HALVES = 100_000
# Of those that have their partner, all must be looked at to find one that has not.
_MOST_PAIRED = 1_000_000


class Translation(NamedTuple):
    """`dropped` names what only the format's own vendor could have acted on."""

    request: Request
    dropped: tuple[str, ...] = ()


class _Spoken(msgspec.Struct, gc=False):
    role: str | None = None
    content: msgspec.Raw = msgspec.Raw(b"null")


class _Stored(msgspec.Struct):
    format: str
    body: Fields
    headers: dict[str, str]


@attrs.frozen(kw_only=True)
class NativeRequest(Request):
    """The conversation is in `body`. The fields of `Request` hold the route and the limits.

    A subclass reads one format. Its methods raise `Refused`.
    """

    # The dialect that speaks this format, and the field that holds the conversation.
    dialect: ClassVar[str]
    history: ClassVar[str] = "messages"
    passed_headers: ClassVar[tuple[str, ...]] = ()
    # Whether its params were meant for any model, and not just for those of the format's vendor.
    has_portable_params: ClassVar[bool] = False

    body: Fields = attrs.field(repr=False)
    headers: dict[str, str] = attrs.field(factory=dict, repr=False)
    tap: Tap = attrs.field(factory=Tap, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        """It has neither a prompt nor messages."""

    @classmethod
    def read(
        cls, body: Fields, upstream: str, upstreams: Mapping[str, Upstream], recall: Recall
    ) -> dict[str, Any]:
        """The fields of a request for `upstream`. Its `body` stands alone: what the client left
        to our memory is back in it."""
        raise NotImplementedError

    def translated(self, dialect: str) -> Translation:
        """The request in our own terms, for an upstream of `dialect`."""
        raise NotImplementedError

    def passed(
        self, dialect: type[Dialect], call: Call, name: str, upstream: Upstream
    ) -> tuple[Call, Post] | None:
        """The request as it came, for the upstream `name`, which speaks its format. None if it has
        to be rebuilt. `call` lacks the conversation, and what returns has only its outline."""
        never = {*upstream.drop_params}
        if name != self.upstream:
            asked = replace(call, params={**self.body})
            never |= {*rejected(asked, self.body)} - {"stop"}
        call = replace(call, schema=None) if call.schema else call
        call, post = phrase(dialect, call, upstream.params, never, is_fallback=False)
        body: dict[str, Any] = {**self.body}
        # The price goes by these.
        body |= {
            key: field(self.body, key, str) for key in ("service_tier", "speed") if key in body
        }
        if (history := self.history_for(name)) is not None:
            body[self.history] = history
        dropped = set[str]()
        if hints := never & _DEEP_HINTS:
            for key in body.keys() & {self.history, "system", "tools"}:
                dropped |= _remove_hints(body, key, hints)
        for key, default in self.defaults(post.body, upstream).items():
            if key not in body:
                body[key] = default
            elif key == "tools":
                body |= overlaid({key: default}, {key: field(body, key, list)})
            elif isinstance(default, dict):
                body[key] = merged(default, field(self.body, key, dict) or {})
        dropped |= {name for name in never if _remove(body, names_of(name))}
        if "max_tokens" in never:
            # A dialect that cannot do without a limit has put in its own.
            body |= present(max_tokens=post.body.get("max_tokens"))
        outline = replace(
            call,
            messages=[{"role": self.last_role()}],
            params={"stop": field(self.body, "stop_sequences", list)},
        )
        # These two come last, since some servers take a name in any letter case, and the last one.
        for key in ("stream", "model"):
            body.pop(key, None)
            body[key] = post.body[key]
        headers = post.headers | self.headers
        names = tuple(sorted(dropped))
        return outline, Post(url=post.url, headers=headers, body=body, dropped=names)

    def defaults(self, empty: dict[str, Any], upstream: Upstream) -> dict[str, Any]:
        """What the upstream's params add to a body, given the one for an `empty` conversation."""
        return {k: v for k, v in empty.items() if k not in (self.history, "stream", "model")}

    def history_for(self, upstream: str) -> list[Any] | None:
        """The conversation with no state but that of `upstream`; None if it is so already."""
        return None

    def last_role(self) -> str:
        """Who spoke last: `user`, `assistant` or `tool`."""
        return "user"

    def opening(self) -> str:
        """The text of the first user message, which is the same in every turn."""
        try:
            messages = skim(self.body, self.history, list[_Spoken] | str)
        except Invalid:
            return ""
        first = next((m for m in messages if isinstance(m, str) or m.role == "user"), "")
        content = first if isinstance(first, str) else parse_json(bytes(first.content))
        if isinstance(content, str):
            return content
        return "".join(str(part.get("text", "")) for part in objects(content))

    def mentions(self, keys: Collection[str]) -> bool:
        """Whether any of these keys may occur in the conversation or the tools."""
        parts = (self.history, "tools") if keys else ()
        return any(_mentions(self.body.get(part, b""), keys) for part in parts)

    def rebuilt(self, **fields: Any) -> Request:
        """A plain request with these fields, and with this one's route and limits."""
        return Request.from_json(super().to_json() | fields)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"native": _Stored(self.dialect, self.body, self.headers)}

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """The reverse of encoding `to_json`."""
        fields = msgspec.json.decode(encoded, type=Fields)
        stored = msgspec.json.decode(fields.pop("native"), type=_Stored)
        settings = {name: msgspec.json.decode(value) for name, value in fields.items()}
        return cls(body=stored.body, headers=stored.headers, **settings)

    def shown(self) -> Request:
        """For people and sinks, who know only our own terms."""
        try:
            return self.translated("").request
        except Refused:
            return self.rebuilt(prompt=str(self.body.get(self.history, b""), "utf-8"))


def split_fields(data: bytes) -> Fields:
    """Cut a client's JSON object into its fields, and build none of their values."""
    # Counting commas is far quicker, and what is parsed later is counted then.
    if len(data) > MAX_REQUEST_VALUES and data.count(b",") > MAX_REQUEST_VALUES // 2:
        limit_values(data)
    try:
        if not data.isascii():
            data.decode()
        body = _split(data.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError, msgspec.DecodeError):
        if (mended := mend_escapes(data)) != data:
            return split_fields(mended)
        # This has the words for it.
        parse_object(data)
        raise BadRequest("expected one JSON object, in UTF-8") from None
    if len(body) > _MOST_FIELDS:
        raise Refused("too_large", f"the request has more than {_MOST_FIELDS} fields")
    return body


_split = msgspec.json.Decoder(Fields).decode


def mend_escapes(data: bytes) -> bytes:
    """JSON with U+FFFD for each half of an emoji, which JavaScript leaves where it cuts a text."""
    # An escaped backslash starts no escape.
    plain = data.replace(b"\\\\", b"  ")
    if count_halves(plain) > _MOST_PAIRED:
        raise Refused("too_large", f"the request has lone surrogates among over {_MOST_PAIRED}")
    mended = bytearray(data)
    for count, half in enumerate(_LONE_HALF.finditer(plain)):
        if count == _MOST_HALVES:
            raise Refused("too_large", f"the request has more than {count} lone surrogates")
        mended[half.start() : half.end()] = rb"\ufffd"
    return bytes(mended)


def field(body: Fields, name: str, kind: type[T]) -> T | None:
    """One field, parsed. None if it is null or absent."""
    value = parse_json(bytes(body[name])) if name in body else None
    return value if value is None or kind is object else expect(value, kind, name)


def parsed(body: Fields) -> dict[str, Any]:
    """All the fields, which are so held to the limit on values together."""
    return parse_object(msgspec.json.encode(body)) if body else {}


def skim(body: Fields, name: str, shape: Any) -> Any:
    """A field as `shape`, which leaves most of it raw. It must be there, and not be empty."""
    try:
        value = msgspec.json.decode(body.get(name, b"null"), type=shape)
    except (RecursionError, msgspec.DecodeError) as error:
        raise Invalid(str(error), name) from None
    if not value:
        raise Invalid("is empty", name)
    return [value] if isinstance(value, str) else value


def encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _mentions(raw: msgspec.Raw | bytes, keys: Collection[str]) -> bool:
    return bool(re.search(b'"(%b)"' % "|".join(map(re.escape, keys)).encode(), raw))


def _remove_hints(body: dict[str, Any], key: str, hints: set[str]) -> set[str]:
    """Take `hints` out of one field, and say which of them were there."""
    found = set[str]()
    if _mentions(data := msgspec.json.encode(body[key]), hints):
        tables = [*objects(value := parse_json(data))]
        while tables:
            table = tables.pop()
            found |= {hint for hint in hints if table.pop(hint, None)}
            tables += [inner for nest in _NESTS if nest in table for inner in objects(table[nest])]
        body[key] = encoded(value)
    return found


def _remove(body: dict[str, Any], places: list[str]) -> bool:
    """Take out what is at these dotted places, and say whether anything was."""
    was_there = False
    for place in places:
        key, _, inner = place.partition(".")
        if key in body and not inner:
            was_there, _ = True, body.pop(key)
        elif key in body:
            table = parse_json(msgspec.json.encode(body[key]))
            if isinstance(table, dict) and table.pop(inner, None) is not None:
                was_there, body[key] = True, table
    return was_there
