"""What the formats share in writing a reply, and in passing on one that an upstream wrote."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Protocol

import attrs
import msgspec

from supervisor.chunks import Citation, Opaque, Packed, Reasoning, Refusal, ToolCall, Usage
from supervisor.result import Result
from supervisor.wire.formats.state import State, seal, token_key
from supervisor.wire.formats.texts import LongTexts
from supervisor.wire.native import Fields
from supervisor.wire.payload import UNDECODED, encode, json_or_text
from supervisor.wire.tap import Tapped, TappedAttempt

Json = dict[str, Any]
Prose = Literal["text", "reasoning", "refusal"]


def named_event(type: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (type.encode(), encode({"type": type, **fields}))


class Fault(Protocol):
    """An error to write. Without a `type`, it gets the format's usual one for its status."""

    @property
    def status(self) -> int: ...
    @property
    def message(self) -> str: ...
    @property
    def code(self) -> str | int | None: ...
    @property
    def type(self) -> str | None: ...


@attrs.define
class ReplyBlock:
    """A run of one kind of prose, one tool call, or opaque state that has no reasoning to go with.

    `token` is what goes in the format's field for such state.
    """

    kind: Prose | Literal["tool", "state"]
    index: int
    pieces: list[object] = attrs.Factory(list)
    id: str = ""
    name: str = ""
    call_index: int = 0
    token: str = ""
    sources: list[Citation] = attrs.Factory(list)
    # Of the text that those cover.
    length: int = 0
    # All of a delta's event that comes before its text, which is rendered once.
    lead: bytes = b""

    @property
    def text(self) -> str:
        return "".join(map(str, self.pieces))

    @property
    def arguments(self) -> Any:
        """A tool call's parsed arguments, or None if they are not whole JSON."""
        value = json_or_text(self.text or "{}")
        return None if isinstance(value, str) else value


class ReplyWriter(abc.ABC):
    """One reply in the making. The methods that add to it return the events to send."""

    dialect: ClassVar[str]
    content_type: ClassVar[str] = "text/event-stream"
    marker: ClassVar[tuple[bytes, ...]] = ()

    def __init__(self, id: str, model: str, created: int) -> None:
        self.id, self.model, self.created = id, model, created
        # The id that the client has been given in place of ours, if any.
        self.upstream_id = ""
        self.usage: Usage | None = None
        self.blocks: list[ReplyBlock] = []
        self.texts = LongTexts()
        self.has_opened = False
        # The block that is open, and the index of the next.
        self.block: ReplyBlock | None = None
        self.next_index = 0
        self.calls = 0
        # Not every upstream can be told that the client takes one call at a time.
        self.most_calls: int | None = None
        # The opaque state that has not gone out yet.
        self.states: list[State] = []
        # The blocks that are done, as they were sent, if the format's last event repeats them.
        self.output: list[Json] = []

    def say(self, kind: Prose, text: str) -> list[bytes]:
        if (block := self.block) is None or block.kind != kind:
            return [*self.enter(ReplyBlock(kind, self.next_index)), *self.say(kind, text)]
        block.pieces.append(text)
        return self.delta(block, text)

    def call_tool(self, id: str, name: str, fragments: Iterable[str]) -> list[bytes]:
        block = ReplyBlock("tool", self.next_index, [*fragments], id, name, self.calls)
        self.calls += 1
        events = self.enter(block)
        for fragment in block.pieces:
            events += self.delta(block, str(fragment))
        return events

    def keep(self, state: Opaque) -> None:
        self.states.append({"upstream": state.upstream, "data": state.data})

    def discard(self, retry: object) -> list[bytes]:
        """The reasoning so far was of an attempt that failed. It cannot be taken back, but its
        state must not return."""
        self.states = [None] if self.has_opened else []
        return self.leave() if self.has_opened else []

    def make_way(self) -> list[bytes]:
        """End what has been written, before an attempt whose events bring their own state."""
        events = self.leave() if self.block else []
        has_discard, self.states = None in self.states, []
        if has_discard:
            events += self.enter(ReplyBlock("state", self.next_index, token=seal([None])))
            events += self.leave()
        return events

    def finish(self, reason: str) -> list[bytes]:
        return self.leave() + self.closing(reason)

    def ending(self, result: Result) -> list[bytes]:
        """All that follows the prose of a stream that has completed.

        Calls are sent only now. Clients run one as soon as it is whole, and its stream could
        still have failed.
        """
        self.usage, calls = result.end.usage, calls_to_send(result)[: self.most_calls]
        if self.block is not None and self.block.kind == "text" and result.citations:
            self.block.sources = [source for source in result.citations if source.url]
            self.block.length = sum(self.texts.length(str(piece)) for piece in self.block.pieces)
        events = self.leave()
        # State after the last words is never needed, and clients take the last block as the answer.
        if self.states and (calls or not result.text):
            events += self.enter(ReplyBlock("state", self.next_index, token=self.sign()))
        for call in calls:
            events += self.call_tool(call.id, call.name, [self.texts.join([call.arguments])])
        return [*events, *self.finish(reason_of(result)), *self.marker]

    def whole_of(self, result: Result) -> Json:
        """The reply to a stream that has completed, in one piece."""
        for state in result.opaque:
            self.keep(state)
        prose: list[tuple[Prose, str]] = [
            ("reasoning", result.reasoning),
            ("refusal", result.refusal),
            ("text", result.text),
        ]
        for kind, text in prose:
            if text:
                self.say(kind, text)
        self.ending(result)
        return self.whole(reason_of(result))

    def text_of(self, *kinds: Prose) -> str:
        return "".join(block.text for block in self.blocks if block.kind in kinds)

    def open(self) -> list[bytes]:
        was_open, self.has_opened = self.has_opened, True
        return [] if was_open else self.opening()

    def enter(self, block: ReplyBlock) -> list[bytes]:
        events = self.leave()
        self.blocks.append(block)
        self.block, self.next_index = block, block.index + 1
        return events + self.block_start(block)

    def leave(self) -> list[bytes]:
        if (block := self.block) is None:
            return self.open()
        self.block = None
        if self.texts.size:
            # The events that end a block may repeat its text.
            block.pieces = [self.texts.join(list(map(str, block.pieces)))]
        if block.kind == "reasoning":
            block.token = self.sign()
        return self.block_stop(block)

    def sign(self) -> str:
        states, self.states = self.states, []
        return seal(states, self.texts)

    # A format overrides what follows.

    def heed(self, body: Fields) -> None:
        """Note what a client's request asks of the reply's form."""

    def prepare(self, request: bytes, result: Result) -> None:
        """The stream has completed. Take what its end needs from the encoded `request`."""

    def frame(self, payload: bytes) -> bytes:
        return b"data: %b\n\n" % payload

    def opening(self) -> list[bytes]:
        return []

    def block_start(self, block: ReplyBlock) -> list[bytes]:
        return []

    def block_stop(self, block: ReplyBlock) -> list[bytes]:
        return []

    def ping(self) -> bytes:
        return b": keep-alive\n\n"

    def keep_alive(self) -> bytes:
        """What keeps this format's clients waiting."""
        return self.ping()

    def error_event(self, error: Fault) -> bytes:
        return self.frame(encode(self.error_body(error)))

    def break_off(self, error: Fault) -> bytes:
        """End a reply that has begun, in the way that makes this format's clients try again."""
        return self.error_event(error)

    @classmethod
    def error_body(cls, error: Fault) -> Json:
        """The body of a failed request. This is the one that OpenAI's two formats share."""
        usual = "server_error" if error.status >= 500 else "invalid_request_error"
        type = error.type or _ERROR_TYPES.get(error.status, usual)
        fields = {"message": error.message, "type": type, "param": None, "code": error.code}
        return {"error": fields | reason_field(error)}

    def issued(self) -> Iterator[tuple[str, bytes]]:
        """What a later request may leave to our memory, each with its key."""
        return iter(())

    @abc.abstractmethod
    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        """The events for one more piece of `block`."""

    @abc.abstractmethod
    def closing(self, reason: str) -> list[bytes]:
        """The events that carry the finish reason and the usage."""

    @abc.abstractmethod
    def whole(self, reason: str) -> Json:
        """The reply in one piece."""


_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def reason_field(error: Fault) -> Json:
    """Our own word for a failure, where a provider's has taken its place as the code."""
    reason = getattr(error, "reason", None)
    return {} if reason in (None, error.code) else {"reason": reason}


def reason_of(result: Result) -> str:
    return "length" if result.end.finish == "other" else str(result.end.finish)


def calls_to_send(result: Result) -> list[ToolCall]:
    # If nothing cut them short and the model wrote bad JSON, its caller has to see that.
    return [
        call for call in result.tool_calls if call.complete or reason_of(result) == "tool_calls"
    ]


class EventRelay(abc.ABC):
    """Passes on the events of an upstream that speaks the client's format.

    Those that would let a client act, on a call or on the finish, are held until the stream has
    completed. If it is tried again instead, `writer` goes on from where the events left off.
    """

    __slots__ = ("held", "is_first", "source", "writer")

    # Whether it has `fold` and `whole`, and can follow the events of an earlier attempt.
    can_fold: ClassVar[bool] = False

    def __init__(self, writer: ReplyWriter, source: TappedAttempt, *, is_first: bool) -> None:
        self.writer, self.source = writer, source
        # Only the first upstream's state goes out untouched.
        self.is_first = is_first
        self.held: list[Any] = []

    def take(self, most: int | None = None) -> bytes:
        """The events that may go out now, from the `most` oldest."""
        source = self.source
        waiting = source.events or []
        data = b"".join(self.sort(waiting if most is None else waiting[:most]))
        del waiting[:most]
        if not (waiting or self.held):
            source.size = 0
        return data

    def write(self, made: Iterable[Packed]) -> list[bytes]:
        """Have the writer say what was read from an event which cannot pass."""
        events: list[bytes] = []
        for chunk in made:
            if isinstance(chunk, str):
                events += self.writer.say("text", chunk)
            elif isinstance(chunk, Reasoning | Refusal):
                events += self.writer.say(chunk.type, chunk.text)
            elif isinstance(chunk, Opaque):
                self.writer.keep(chunk)
        return events

    def fold(self) -> None:
        """Take the events for a reply in one piece, in place of `take`."""

    def whole(self) -> Json | None:
        """What those add up to. None if they lack what it takes."""
        return None

    def issued(self) -> Iterator[tuple[str, bytes]]:
        """Like the writer's."""
        return iter(())

    @abc.abstractmethod
    def sort(self, events: list[Tapped]) -> list[bytes]:
        """Hold those that must wait, and return the rest."""

    @abc.abstractmethod
    def ending(self, result: Result) -> list[bytes]:
        """All that is left, once the stream has completed."""

    @abc.abstractmethod
    def hand_over(self) -> list[bytes]:
        """The attempt has failed. Tell the writer what the client has seen."""


class TypedRelay(EventRelay):
    """For the formats whose events have a `type`, which is also their name."""

    held: list[bytes]
    can_fold = True
    # The names of the events that need no look, if chunks were read from them.
    deltas: frozenset[bytes]
    # The field that numbers the blocks.
    index_field: ClassVar[str]

    def __init__(self, writer: ReplyWriter, source: TappedAttempt, *, is_first: bool) -> None:
        super().__init__(writer, source, is_first=is_first)
        # Of the block that is open: the chunks read from it, and its latest delta.
        self.said: list[Any] = []
        self.last_delta = b""
        # The state that went out untouched.
        self.tokens: list[str] = []
        # After an earlier attempt, or to fill a silence, the reply may have been opened already.
        self.was_opened, self.first_index = writer.has_opened, writer.next_index
        if self.first_index:
            self.deltas = frozenset()

    def sort(self, events: list[Tapped]) -> list[bytes]:
        ready: list[bytes] = []
        held, deltas = self.held, self.deltas
        for name, data, made in events:
            if made and name in deltas and b"\n" not in data:
                (held or ready).append(b"event: %b\ndata: %b\n\n" % (name, data))
                self.said += made
                self.last_delta = data
            elif (event := parse_event(data)) is None or event["type"] == "message":
                # It may be a whole reply, which came without being labelled as one.
                ready += self.write(made)
            else:
                self.said += made
                must_wait = self.must_wait(event)
                moved = self._moved(event) if self.first_index else event
                edited = self.edit(moved, is_seen=not (held or must_wait))
                (held if held or must_wait else ready).extend(_framed(edited, event, data))
        return ready

    def issued(self) -> Iterator[tuple[str, bytes]]:
        return ((token_key(token), self.source.upstream.encode()) for token in self.tokens)

    def _moved(self, event: Json) -> Json:
        if isinstance(index := event.get(self.index_field), int):
            return event | {self.index_field: self.first_index + index}
        return event

    @abc.abstractmethod
    def must_wait(self, event: Json) -> bool:
        """Whether this event, and so all after it, is held."""

    @abc.abstractmethod
    def edit(self, event: Json, *, is_seen: bool) -> list[Json]:
        """Note an event, and return those to send for it. `event` itself goes as it came."""


def parse_event(data: bytes) -> Json | None:
    try:
        event = msgspec.json.decode(data)
    except UNDECODED:
        event = json_or_text(data)
    kind = event.get("type") if isinstance(event, dict) else None
    return event if isinstance(kind, str) and kind.isprintable() else None


def _framed(events: list[Json], original: Json, data: bytes) -> list[bytes]:
    is_one_line = b"\n" not in data
    return [
        b"event: %b\ndata: %b\n\n"
        % (event["type"].encode(), data if event is original and is_one_line else encode(event))
        for event in events
    ]
