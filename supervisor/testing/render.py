"""Turns a request and some steps into what a server does: send a head, write, wait, end. No I/O."""

import functools
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import attrs
import httpx
import trio

from ..wire.payload import encode
from . import steps
from .dialects import dialect_for
from .reply import BROKEN_JSON, MockReply
from .steps import Ending, Step, Wait, leaves


@attrs.frozen
class ReceivedRequest:
    _url: str
    path: str
    """Without the query."""
    method: str
    headers: dict[str, str]
    """With lower-case names."""
    body: bytes
    time: float = attrs.field(factory=trio.current_time)

    @property
    def url(self) -> httpx.URL:
        return httpx.URL(self._url)

    @property
    def dialect(self) -> str:
        return dialect_for(self.path).dialect

    @property
    def is_wrap_up(self) -> bool:
        """Whether its last message is the assistant's, and is a closed think block."""
        match self.json:
            case {"messages": [*_, {"role": "assistant", "content": str(text)} as last]}:
                has_field = bool(last.get("reasoning_content") or last.get("thinking"))
                return text.isspace() if has_field else text.rstrip().endswith("</think>")
        return False

    @functools.cached_property
    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None


_BURST_BYTES = 64 * 1024


@attrs.frozen
class Head:
    status: int
    headers: dict[str, str]


@attrs.frozen
class Write:
    """Events to send together. A repeat reuses one, and with it the encoded forms."""

    events: tuple[bytes, ...]

    @functools.cached_property
    def body(self) -> bytes:
        return b"".join(self.events)

    @functools.cached_property
    def chunked(self) -> bytes:
        return b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in self.events)


Action: TypeAlias = Head | Write | Wait | Ending


class Renderer:
    def __init__(self, turn: tuple[Step, ...], request: ReceivedRequest) -> None:
        self._turn = turn
        flat = list(leaves(turn))
        usage = next((step for step in reversed(flat) if isinstance(step, steps.SetUsage)), None)
        body = request.json if isinstance(request.json, dict) else {}
        self._reply = MockReply(request.path, body, usage)

        self._respond = next((s for s in flat if isinstance(s, steps.Respond)), steps.Respond())
        chosen_type = self._respond.content_type
        self._streams = self._reply.streams and not (chosen_type or "").startswith(
            "application/json"
        )
        recorded_type = next((s.content_type for s in flat if isinstance(s, steps.RawBytes)), None)
        usual_type = self._reply.writer.content_type if self._streams else "application/json"
        self._content_type = chosen_type or recorded_type or usual_type

        sending = [step for step in flat if not isinstance(step, Wait)]
        verbatim = sending and all(isinstance(s, steps.RawBytes | steps.Respond) for s in sending)
        self._needs_finish = not verbatim
        self._head_sent = False

    def actions(self) -> Iterator[Action]:
        """Yield the turn's actions lazily. The first `Ending` is the last action that counts."""
        return _gzipped(self._whole_turn()) if self._respond.gzip else self._whole_turn()

    def _whole_turn(self) -> Iterator[Action]:
        yield from self._play(self._turn)
        if self._needs_finish:
            yield from self._finish(self._reply.natural_reason, marker=True)
        yield from self._head()
        yield Ending.CLEAN

    def _play(self, turn: Iterable[Step]) -> Iterator[Action]:
        reply = self._reply
        for step in turn:
            match step:
                case steps.Say(kind, texts, every):
                    for position, text in enumerate(texts):
                        if position and every:
                            yield Wait(every)
                        yield from self._stream(reply.say(kind, text))
                case steps.CallTool():
                    for event in reply.call_tool(step):
                        yield from self._stream([event])
                case steps.Ping():
                    yield from self._stream([reply.writer.ping()])
                case steps.Finish(reason, marker):
                    yield from self._finish(reason, marker=marker)
                case steps.Error():
                    self._needs_finish = False
                    yield from self._either(
                        reply.writer.error_event(step), encode(reply.writer.error_body(step))
                    )
                case steps.BadJson():
                    yield from self._either(reply.bad_json(), BROKEN_JSON)
                case steps.RawBytes(pieces):
                    for piece in pieces:
                        yield from self._write([piece])
                case steps.Respond():
                    yield from self._head()
                case steps.HttpError():
                    yield from self._http_error(step)
                case steps.Repeat():
                    yield from self._repeat(step)
                case Ending():
                    yield from self._stop(step)
                case Wait():
                    yield step

    def _head(self) -> Iterator[Action]:
        if not self._head_sent:
            self._head_sent = True
            headers = {"content-type": self._content_type}
            if self._respond.gzip:
                headers["content-encoding"] = "gzip"
            yield Head(self._respond.status, headers | dict(self._respond.headers))

    def _write(self, events: Iterable[bytes]) -> Iterator[Action]:
        yield from self._head()
        if kept := tuple(filter(None, events)):  # An empty HTTP chunk would end the body.
            yield Write(kept)

    def _stream(self, events: list[bytes]) -> Iterable[Action]:
        return self._write(events) if self._streams else ()

    def _either(self, event: bytes, body: bytes) -> Iterator[Action]:
        return self._write([event if self._streams else body])

    def _finish(self, reason: steps.Reason, *, marker: bool) -> Iterator[Action]:
        reply, events = self._reply, []
        if self._needs_finish:
            events = (
                reply.writer.finish(reason)
                if self._streams
                else [encode(reply.writer.whole(reason))]
            )
        self._needs_finish = False
        if marker and self._streams:
            events += reply.writer.marker
        return self._write(events)

    def _stop(self, ending: Ending) -> Iterator[Action]:
        if not self._streams and self._needs_finish and self._reply.writer.blocks:
            body = encode(self._reply.writer.whole("stop"))
            yield from self._write([body[: len(body) // 2]])
        if ending is Ending.CLEAN:
            yield from self._head()
        yield ending

    def _http_error(self, step: steps.HttpError) -> Iterator[Action]:
        body = self._reply.writer.error_body(step.error) if step.body is None else step.body
        if isinstance(body, str):
            body = body.encode()
        self._respond = steps.Respond(step.error.status, headers=step.headers)
        self._content_type = "application/json"
        yield from self._write([body if isinstance(body, bytes) else encode(body)])
        yield Ending.CLEAN

    def _repeat(self, step: steps.Repeat) -> Iterator[Action]:
        if step.times == 0:
            return
        # The first pass differs from the others: it may send the head and open a block.
        yield from self._play(step.steps)
        left = None if step.times is None else step.times - 1
        if left != 0 and _renders_alike(step.steps):
            actions = list(self._play(step.steps))
            if left is not None:
                texts = [t for s in step.steps if isinstance(s, steps.Say) for t in s.texts]
                self._reply.say_again(texts, left - 1)
            yield from _cycle([Wait(step.every), *actions] if step.every else actions, left)
            return
        for _ in _passes(left):
            yield Wait(step.every)
            yield from self._play(step.steps)
            if left is None:
                self._reply.forget()


def _renders_alike(body: tuple[Step, ...]) -> bool:
    """Whether every pass after the first gives the same bytes, as none opens a new block."""
    simple = steps.Say | steps.Ping | steps.RawBytes | steps.BadJson | Wait
    kinds = {step.kind for step in body if isinstance(step, steps.Say)}
    return len(kinds) <= 1 and all(isinstance(step, simple) for step in body)


def _passes(times: int | None) -> Iterable[int]:
    return itertools.count() if times is None else range(times)


def _cycle(actions: list[Action], times: int | None) -> Iterator[Action]:
    events = tuple(event for a in actions if isinstance(a, Write) for event in a.events)
    if any(isinstance(action, Wait) for action in actions):
        for _ in _passes(times):
            yield from actions
    elif events:
        per_burst = max(1, _BURST_BYTES // sum(map(len, events)))
        bursts, rest = (None, 0) if times is None else divmod(times, per_burst)
        burst = Write(events * per_burst)
        for _ in _passes(bursts):
            yield burst
        if rest:
            yield Write(events * rest)
    elif times is None:
        yield Wait(math.inf)


def _gzipped(actions: Iterator[Action]) -> Iterator[Action]:
    compressor = zlib.compressobj(wbits=zlib.MAX_WBITS | 16)

    def compress(event: bytes) -> bytes:
        return compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH)

    for action in actions:
        if action is Ending.CLEAN:
            yield Write((compressor.flush(),))
        yield Write(tuple(map(compress, action.events))) if isinstance(action, Write) else action
