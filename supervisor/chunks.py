"""What a stream delivers. Each chunk is one JSON object on every wire."""

import itertools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeGuard

import attrs
import msgspec

Status = Literal["completed", "timed_out", "failed", "cancelled"]

if TYPE_CHECKING:
    Clock = Literal["queue", "connect", "first_token", "idle", "stall", "think", "total"]
    Reason = (
        Clock
        # Of a failure: the upstream's, the answer's, and our own.
        | Literal["http", "upstream", "truncated", "malformed"]
        | Literal["empty", "repetition", "invalid", "too_large"]
        | Literal["sink", "storage", "budget", "forbidden", "interrupted", "internal"]
        # Of a cancel, and of an attempt that lost to its twin.
        | Literal["client", "shutdown", "revoked", "hedged"]
    )
    GapReason = Literal["malformed", "not_stored", "overflow", "skipped"]
    Cause = Literal["auth", "billing", "rate_limit", "unavailable", "context", "request"]
    Finish = Literal["stop", "tool_calls", "length", "content_filter", "other"]
else:
    # A later daemon may send other words, which msgspec would refuse to read as a `Literal`.
    Clock = Reason = GapReason = Cause = Finish = str

# Any other finish means that the answer was cut short.
WHOLE_FINISHES = ("stop", "tool_calls")


# Chunks are structs, since a frozen attrs class takes several times as long to make.
class _Chunk(msgspec.Struct, frozen=True, gc=False):
    seq: int


class Text(_Chunk, frozen=True, tag="text"):
    """A piece of the answer."""

    type: ClassVar[Literal["text"]] = "text"
    text: str


class Reasoning(_Chunk, frozen=True, tag="reasoning"):
    """A piece of the model's thinking."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str


class Refusal(_Chunk, frozen=True, tag="refusal"):
    """A piece of the model's refusal to answer."""

    type: ClassVar[Literal["refusal"]] = "refusal"
    text: str


class ToolDelta(_Chunk, frozen=True, tag="tool_delta"):
    """A fragment of a tool call's arguments: for showing progress, not for running."""

    type: ClassVar[Literal["tool_delta"]] = "tool_delta"
    index: int
    id: str
    name: str
    arguments: str


class ToolCall(_Chunk, frozen=True, tag="tool_call"):
    """A tool call, sent once the stream has completed. Run it only if it is `complete`."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    index: int
    id: str
    name: str
    arguments: str
    complete: bool


class Citation(_Chunk, frozen=True, tag="citation"):
    """A source of the answer. A document that came with the prompt has only a title."""

    type: ClassVar[Literal["citation"]] = "citation"
    url: str | None
    title: str | None


class Opaque(_Chunk, frozen=True, tag="opaque"):
    """Provider state that the next turn sends back, and only to the same upstream."""

    type: ClassVar[Literal["opaque"]] = "opaque"
    upstream: str
    data: dict[str, Any]


class Raw(_Chunk, frozen=True, tag="raw"):
    """An upstream event as it came."""

    type: ClassVar[Literal["raw"]] = "raw"
    event: str
    data: str


class Retry(_Chunk, frozen=True, tag="retry"):
    """Another attempt starts after `delay`. With `discard`, forget all earlier content."""

    type: ClassVar[Literal["retry"]] = "retry"
    attempt: int
    upstream: str
    reason: Reason
    delay: float
    discard: bool


class Gap(_Chunk, frozen=True, tag="gap"):
    """`count` chunks or events are missing here."""

    type: ClassVar[Literal["gap"]] = "gap"
    reason: GapReason
    count: int


@attrs.frozen
class Usage:
    """Token counts. Input includes the tokens read from a cache and those written to one, and
    output the reasoning tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0

    @classmethod
    def sum(cls, usages: Iterable[Self | None]) -> Self | None:
        """Add up the usages that are known; None if none is."""
        known = [usage for usage in usages if usage is not None]
        if len(known) < 2:
            return known[0] if known else None
        return cls(*map(sum, zip(*map(_counts, known), strict=True)))


_counts = operator.attrgetter(*attrs.fields_dict(Usage))


@attrs.frozen
class Timings:
    """Seconds. `first_token` and `total` count from leaving the queue. `first_attempt` counts from
    being accepted, and each attempt's `started` from that."""

    queued: float = 0.0
    first_token: float | None = None
    think: float = 0.0
    total: float = 0.0
    first_attempt: float | None = None


@attrs.frozen(kw_only=True)
class AttemptRecord:
    """One request to one upstream. `reason` is None if it completed.

    `replica` is an index into the upstream's `url`. `dropped` names what it could not be told.
    `digest` is that of the upstream's settings at the time, as in its status.
    """

    upstream: str
    replica: int = 0
    model: str | None = None
    digest: str | None = None
    started: float = 0.0
    duration: float = 0.0
    first_token: float | None = None
    first_answer: float | None = None
    reason: Reason | None = None
    http_status: int | None = None
    request_id: str | None = None
    usage: Usage | None = None
    dropped: tuple[str, ...] = ()
    cost: float | None = None
    cost_estimated: bool = False


class End(_Chunk, frozen=True, kw_only=True, tag="end"):
    """How the stream ended. Always the last chunk, and sent exactly once.

    `cause` sorts an upstream's failure for programs. `cost` is in US dollars over all attempts,
    and None if it is unknown. It is estimated if an attempt ended before its usage came.
    """

    type: ClassVar[Literal["end"]] = "end"
    status: Status
    reason: Reason | None = None
    detail: str | None = None
    cause: Cause | None = None
    finish: Finish | None = None
    finish_raw: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    cost_estimated: bool = False
    upstream: str | None = None
    model: str | None = None
    attempts: int = 0
    timeline: tuple[AttemptRecord, ...] = ()
    timings: Timings = Timings()
    sink_errors: dict[str, str] = {}


Chunk = (
    Text | Reasoning | Refusal | ToolDelta | ToolCall | Citation | Opaque | Raw | Retry | Gap | End
)

CHUNK_TYPES: dict[str, type[Chunk]] = {cls.type: cls for cls in Chunk.__args__}

# Until it is read, a chunk's place gives its `seq`, which is left at 0, and a `Text` is just its
# string. That takes half the room, and lets an attempt make chunks without knowing of any other.
Packed = Chunk | str

replace = msgspec.structs.replace


_ONLY_TEXT = frozenset({str})


def is_all_text(items: list[Any]) -> TypeGuard[list[str]]:
    """Whether these are all text, which can then be handled in bulk."""
    if len(items) < 64 or type(sample := items[32]) is not str or len(sample) > 64:
        return _ONLY_TEXT.issuperset(map(type, items))
    # Joining short ones is four times as quick as asking for each one's type.
    try:
        "".join(items)
    except TypeError:
        return False
    return True


def unpack(items: list[Packed], seq: int) -> list[Chunk]:
    """The chunks that `items` stand for, given the `seq` of the chunk before them."""
    if len(items) == 1 and type(text := items[0]) is str:
        # As it nearly always is at real token rates.
        return [Text(seq + 1, text)]
    if is_all_text(items):
        return list(map(Text, itertools.count(seq + 1), items))
    return [
        Text(n, item) if isinstance(item, str) else item if item.seq else replace(item, seq=n)
        for n, item in enumerate(items, seq + 1)
    ]


_ENCODER = msgspec.json.Encoder()


def encode_lines(values: Iterable[object]) -> bytes:
    """Render chunks, or any other JSON-like values, one to a line."""
    return _ENCODER.encode_lines(values)


def load_chunk(fields: dict[str, Any]) -> Chunk | None:
    """Rebuild a chunk from its JSON object; None if a later version made up its type."""
    cls = CHUNK_TYPES.get(fields.get("type", ""))
    return None if cls is None else msgspec.convert(fields, cls)
