"""One request to one upstream, from connecting to its last chunk."""

import contextlib
from typing import Any, Protocol

import httpx
import trio

from supervisor.chunks import AttemptRecord, Packed, Reason
from supervisor.core.bill import Bill
from supervisor.core.clocks import AttemptClocks, Stage, timed_out
from supervisor.core.prepared import PreparedRequest
from supervisor.core.scheduler import Place
from supervisor.core.tracing import Span
from supervisor.net.exchange import Body
from supervisor.net.transport import (
    CONNECTING,
    SENDING,
    NoDescriptor,
    StaleConnection,
    UntrustedCertificate,
)
from supervisor.wire.dialect import Decoder
from supervisor.wire.failures import Failure, http_failure, retry_after
from supervisor.wire.loops import Loop, LoopGuard
from supervisor.wire.output import ReplyBuilder
from supervisor.wire.tap import TappedAttempt

_ERROR_BODY_BYTES = 64 * 1024
_ERROR_BODY_SECONDS = 2
_LONGEST_QUOTE = 80

_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-goog-request-id")

_ADVICE = {
    "auth": "check the upstream's key (api_key_env, or --api-key-env with --url)",
    "billing": "check the account's balance and quota",
    "context": "shorten the prompt, or choose a model with a larger context",
    "rate_limit": "try again later, or set the upstream's requests_per_minute",
}


class Audience(Protocol):
    """All that an attempt knows of its stream."""

    def take(self, attempt: "Attempt", batch: list[Packed], size: int) -> bool:
        """Take the chunks, if any, of `size` bytes that were read. False asks for a pause."""

    async def wait_for_room(self, attempt: "Attempt") -> None: ...

    def claim(self, size: int) -> None:
        """Raise `Failure`, unless `size` more bytes may be used for a moment."""

    def look_again(self) -> None:
        """A deadline has come nearer."""

    def note_hang_up(self) -> None: ...


class Attempt:
    """Owns one socket, one place at an upstream, and its own clocks. It knows of no other attempt.

    Run `run` as a task, and call `expire` when its clocks say so. Once it has hung up, `conclude`.
    """

    __slots__ = (
        "_audience", "_body", "_broken_by", "_decoder", "_error", "_failure", "_guard", "_headers",
        "_is_concluded", "_scope", "answers_before", "bill", "clocks", "first_answer",
        "first_content", "has_events", "has_hung_up", "is_answering", "is_blameless", "is_heard",
        "loop", "place", "reply", "request", "seat", "source", "span", "started", "status",
        "unheard", "was_unreachable",
    )  # fmt: skip

    def __init__(
        self, request: PreparedRequest, place: Place, audience: Audience, parent: Span | None
    ) -> None:
        self.request = request
        assert place.seat is not None
        self.place, self.seat = place, place.seat
        self.span = parent and parent.start_child(f"attempt {self.seat.upstream}")
        self.reply = ReplyBuilder(request.expected, audience.claim)
        self.clocks = AttemptClocks(request.limits, audience.look_again)
        self.started = trio.current_time()
        self.bill = Bill(request, self.reply)
        self.answers_before = self.seat.replica.answers
        self.first_content: float | None = None
        self.first_answer: float | None = None
        self.status: int | None = None
        self.loop: Loop | None = None
        self.has_hung_up = self.has_events = False
        self.was_unreachable = False
        # Whether it failed in a way that says nothing about the server.
        self.is_blameless = False
        # The audience's: whether its chunks go to the log, whether more of its answer changes
        # none of the stream's clocks, and the chunks that wait to be heard.
        self.is_heard = self.is_answering = False
        self.unheard: list[Packed] = []
        self.source = TappedAttempt(request.endpoint.name, [] if request.keeps_events else None)
        self._audience = audience
        self._scope = trio.CancelScope()
        self._body: Body | None = None
        self._decoder: Decoder | None = None
        self._guard = LoopGuard(request.repetition) if request.repetition else None
        self._headers: dict[str, str] = {}
        self._error: Exception | None = None
        self._failure: Failure | None = None
        self._broken_by: str | None = None
        self._is_concluded = False

    @property
    def is_stopping(self) -> bool:
        return self.has_hung_up or self._scope.cancel_called

    @property
    def buffered(self) -> int:
        """The bytes held of an event that is still arriving, and of the output's tail."""
        if self._decoder is None:
            return 0
        return self._decoder.buffered() + (self._guard.held if self._guard else 0)

    @trio.lowlevel.enable_ki_protection
    async def run(self, transport: httpx.AsyncBaseTransport) -> None:
        """However this ends, the socket is closed or back in the pool."""
        try:
            with self._scope:
                await self._exchange(transport)
        except Exception as error:
            self._error = error
        finally:
            self.has_hung_up, self.has_events = True, False
            self._body = self._decoder = self.reply.on_logged = None
            read = len(self.reply.batch)
            self.reply.flush()
            if self.source.events is not None and (late := self.reply.batch[read:]):
                self.source.events.append((b"", b"", late))
            self._audience.take(self, self.reply.take(), 0)
            self._audience.note_hang_up()

    def expire(self, clock: str) -> None:
        self.was_unreachable = clock == "connect"
        self.stop(timed_out(clock, self.clocks.limits[clock]) if clock else None)

    def stop(self, failure: Failure | None) -> None:
        """Hang up. A reply that has had its end marker is judged on its merits all the same."""
        if not (self.reply.ended or self.is_stopping):
            self._error = failure
        self._scope.cancel()

    def cut(self) -> None:
        """Its stream has been cancelled. The model need not go on until this task has its turn."""
        if self._body is not None:
            self._body.cut()

    def lose(self) -> None:
        self._error = self._error or Failure("hedged", "its twin was quicker")
        self._scope.cancel()

    def note_first_content(self) -> None:
        now = trio.current_time()
        self.first_content = now - self.started
        for health in {self.seat.replica, self.seat.health}:
            health.note_answer(self.started, self.first_content)
        self.seat.pace.note_answer(now)

    def conclude(self) -> Failure | None:
        """None if the answer is whole, which leaves its tool calls in `reply`. Raises a bug."""
        error, self._error = self._error, None
        try:
            if error is not None:
                raise error
            if not (self._is_concluded or self._failure):
                self._is_concluded = True
                self._complete()
        except Failure as failure:
            self._advise(failure)
            self._failure = failure.bare()
        finally:
            del error
        return self._failure

    def record(self, reason: Reason | None, origin: float) -> AttemptRecord:
        usage, seat, request = self.reply.usage, self.seat, self.request
        cost, is_estimate = self.bill.cost(usage)
        if cost and not self.bill.is_owed(reason, self.status):
            cost, is_estimate = 0.0, False
        request_id = next(filter(None, map(self._headers.get, _REQUEST_ID_HEADERS)), None)
        return AttemptRecord(
            upstream=request.endpoint.name,
            replica=seat.number,
            model=request.model,
            digest=request.endpoint.digest,
            started=self.started - origin,
            duration=trio.current_time() - self.started,
            first_token=self.first_content,
            first_answer=self.first_answer,
            reason=reason,
            http_status=self.status,
            request_id=request_id and request_id[:200],
            usage=usage,
            dropped=request.dropped,
            cost=cost,
            cost_estimated=is_estimate,
        )

    async def _exchange(self, transport: httpx.AsyncBaseTransport) -> None:
        request = self.request
        try:
            response = await transport.handle_async_request(
                request.http_request(self._trace, self.span.headers() if self.span else {})
            )
        except UntrustedCertificate as error:
            raise Failure("connect", str(error)) from None
        except (StaleConnection, NoDescriptor) as error:
            self.is_blameless, wait = True, 0 if isinstance(error, StaleConnection) else None
            raise Failure("connect", str(error), "failed", True, "unavailable", wait) from None
        except httpx.TransportError as error:
            is_connecting = self.clocks.stage is Stage.CONNECTING
            self.was_unreachable = is_connecting or isinstance(error, httpx.ConnectError)
            detail = f"{str(error) or type(error).__name__}; check its url, and that it is running"
            raise Failure("connect", detail, transient=True, cause="unavailable") from None

        async with Body(response) as body:
            self._body, self.status, self._headers = body, response.status_code, body.headers
            if not response.is_success:
                raise await self._refusal(response.status_code, body)
            # Thousands of streams would each keep a second copy of the headers.
            del response
            content_type = body.headers.get("content-type", "")
            self._decoder = decoder = Decoder(
                request.endpoint.dialect,
                self.reply,
                content_type,
                request.event_limit,
                request.raw,
                self.source if request.keeps_events else None,
            )
            try:
                while await body.feed(self._step):
                    await self._audience.wait_for_room(self)
            except httpx.DecodingError as error:
                if not self.reply.ended:
                    raise Failure("malformed", f"the reply cannot be read: {error}") from None
            except httpx.TransportError as error:
                self._broken_by = str(error) or type(error).__name__
            if not self.reply.ended:
                decoder.close()

    def _step(self, data: bytes, is_last: bool) -> bool:
        """Bytes in, chunks out. Returns whether there is room for more."""
        reply = self.reply
        if reply.ended or self._decoder is None:
            return True
        self.has_events = self._decoder.feed(data)
        if self.has_events:
            self.clocks.note_events(reply, is_last)
        batch = reply.take()
        has_room = self._audience.take(self, batch, len(data))
        if (guard := self._guard) is not None:
            guard.unread += batch
            if reply.size >= guard.due and (loop := guard.look(reply.size, is_last=reply.is_over)):
                self.loop = loop
                raise _looping(loop)
        return has_room or reply.ended

    def _complete(self) -> None:
        reply = self.reply
        try:
            reply.complete(broken=self._broken_by is not None)
        except Failure as failure:
            if self._broken_by is not None:
                failure.detail += f" ({self._broken_by})"
            elif not (reply.answers or reply.thoughts or reply.finish_reason):
                kind = self._headers.get("content-type") or "no content type"
                failure.detail += (
                    f", and its body ({kind}) held no answer; check its url and dialect"
                )
            raise

    async def _refusal(self, status: int, body: Body) -> Failure:
        text = bytearray()

        def collect(data: bytes, is_last: bool) -> bool:
            text.extend(data)
            return len(text) < _ERROR_BODY_BYTES

        # The status alone will do if the rest does not come.
        with trio.move_on_after(_ERROR_BODY_SECONDS), contextlib.suppress(httpx.RequestError):
            await body.feed(collect)
        url = self.request.expected.url
        return http_failure(status, body.headers, bytes(text[:_ERROR_BODY_BYTES]), url)

    def _advise(self, failure: Failure) -> None:
        """Add what to do about it, and how long to wait."""
        if failure.reason not in ("http", "upstream"):
            return
        if failure.wait is None:
            failure.wait = retry_after(self._headers)
        advice, dialect = _ADVICE.get(failure.cause or ""), self.request.endpoint.upstream.dialect
        if failure.cause == "context" and dialect == "ollama":
            advice = "raise the param num_ctx, which is the size of Ollama's window in tokens"
        elif not advice and self.status in (404, 405):
            lacks_version = dialect.startswith("openai") and "/v1" not in self.request.expected.url
            advice = "check the model's name and the url"
            advice += ", which usually ends in /v1" if lacks_version else ""
        elif not advice and 300 <= (self.status or 0) < 400:
            advice = "redirects are not followed, so set url to the final address"
        if advice:
            failure.detail = f"{failure.detail.rstrip('.')}; {advice}"

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event == CONNECTING:
            self.clocks.enter(Stage.CONNECTING)
        elif event in (SENDING, "http2.send_request_headers.started"):
            self.bill.was_sent = True
            self.clocks.enter(Stage.SENT)


def _looping(loop: Loop) -> Failure:
    quote = repr(loop.unit[:_LONGEST_QUOTE]) + "..." * (len(loop.unit) > _LONGEST_QUOTE)
    detail = (
        f"the model began to loop in its {loop.place}, repeating {quote}; sample with a higher"
        ' temperature, or if that was meant, set repetition higher or to "off"'
    )
    return Failure("repetition", detail, transient=True)
