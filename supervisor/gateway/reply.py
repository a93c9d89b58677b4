"""From a stream's chunks to the reply at a door: passed on if it can be, and otherwise written."""

from collections.abc import Callable, Iterable, Sequence

import attrs

from supervisor.chunks import End, Opaque, Packed, Reasoning, Refusal, Retry, ToolDelta
from supervisor.core.log import Cursor
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.problems import Problem
from supervisor.result import Result
from supervisor.service.sockets import Rendered
from supervisor.wire.formats.texts import LongTexts
from supervisor.wire.formats.writer import EventRelay, Json, ReplyWriter
from supervisor.wire.tap import Tap, TappedAttempt

_CONTENT = (str, Reasoning, Refusal, ToolDelta)
_ONE_WRITE = 1 << 19


@attrs.define
class DoorReply:
    """Use `render` and `keep_alive` for a streamed reply, or else `gather` and then `whole`."""

    _writer: ReplyWriter
    _make_relay: type[EventRelay]
    _stream: Cursor
    _tap: Tap
    # The upstream that the request's `model` named.
    _first: str
    _exchange: Exchange
    _remember: Callable[[str, Iterable[bytes]], bool]
    # The attempt that the client is hearing, and if its events are passed on, their relay.
    _source: TappedAttempt | None = None
    _relay: EventRelay | None = None
    _retries: int = 0
    _asked_model: str = attrs.Factory(lambda self: self._writer.model, takes_self=True)
    # Whether the other nodes of a cluster must hear of what was remembered before the client does.
    must_spread: bool = False
    _texts: LongTexts = attrs.Factory(lambda self: self._writer.texts, takes_self=True)

    def __attrs_post_init__(self) -> None:
        self._stream.leaves_packed = True

    def render(self, batch: Sequence[Packed]) -> Rendered:
        relay = self._relay
        if type(end := batch[-1]) is End:
            data = self._ending(end)
            if self.must_spread:
                return self._texts.fill(data)
        elif relay is None or (self._retries < self._tap.retries and Retry in map(type, batch)):
            data = self._written(batch)
        else:
            # A client that is far behind gets its events at the pace of the chunks.
            data = relay.take(2 * len(batch) + 2 if relay.source.size > _ONE_WRITE else None)
        return self._texts.fill(data) if self._texts.mark else data

    def keep_alive(self) -> Rendered:
        data = (self._relay.take() if self._relay else b"") + self._writer.keep_alive()
        return self._texts.fill(data) if self._texts else data

    def gather(self, batch: Sequence[Packed]) -> bool:
        if (sources := self._tap.sources) and sources[-1] is not self._source:
            self._writer.has_opened, self._writer.upstream_id = False, ""
            self._hear(sources[-1])
        if self._relay is not None:
            self._relay.fold()
        return True

    def whole(self) -> Json:
        self.gather([])
        result = self._result()
        whole = (self._relay and self._relay.whole()) or self._writer.whole_of(result)
        self._note_issued()
        return whole

    def _written(self, batch: Sequence[Packed]) -> bytes:
        events: list[bytes] = []
        writer = self._writer
        self._texts.size = self._stream.resident
        for chunk in batch:
            if self._source is None and isinstance(chunk, _CONTENT):
                events += self._go_on()
            if type(chunk) is Retry:
                self._source, self._retries = None, self._retries + 1
                events += self._leave_relay()
                events += writer.discard(chunk) if chunk.discard else ()
            elif self._relay is not None:
                continue
            elif type(chunk) is str:
                events += writer.say("text", chunk)
            elif isinstance(chunk, Reasoning | Refusal):
                events += writer.say(chunk.type, chunk.text)
            elif type(chunk) is Opaque:
                writer.keep(chunk)
        return b"".join(events) + (self._relay.take() if self._relay else b"")

    def _ending(self, end: End) -> bytes:
        writer = self._writer
        if end.status != "completed":
            before = b"".join(self._leave_relay())
            return before + writer.break_off(Problem.of_end(end, self._tap))
        events = self._go_on() if self._source is None else []
        result, relay = self._result(), self._relay
        events += [relay.take(), *relay.ending(result)] if relay else writer.ending(result)
        self._note_issued()
        return b"".join(events)

    def _result(self) -> Result:
        self._texts.size = self._stream.resident
        result = self._stream.so_far(self._texts.join)
        self._writer.prepare(self._tap.request, result)
        return result

    def _go_on(self) -> list[bytes]:
        """Hear the attempt that the chunks have come to. The stream may be further on."""
        sources = self._tap.sources
        source = next((s for s in sources if s.retries == self._retries), sources[-1])
        events = self._writer.make_way() if source.events is not None else []
        self._hear(source)
        return events

    def _hear(self, source: TappedAttempt) -> None:
        self._source, is_first = source, source.upstream == self._first
        self._writer.model = self._asked_model if is_first else source.upstream
        self._exchange.reply_headers["x-streamsup-upstream"] = source.upstream
        can_pass = source.events is not None
        self._relay = (
            self._make_relay(self._writer, source, is_first=is_first) if can_pass else None
        )

    def _leave_relay(self) -> list[bytes]:
        relay, self._relay = self._relay, None
        return [relay.take(), *relay.hand_over()] if relay else []

    def _note_issued(self) -> None:
        for key, value in (*self._writer.issued(), *(self._relay.issued() if self._relay else ())):
            self.must_spread |= self._remember(key, self._texts.fill(value))
