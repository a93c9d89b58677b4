"""One HTTP request and its reply: its body, within limits, and a whole reply or a stream."""

import contextlib
import email.utils
import functools
import http.client
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qs

import msgspec
import trio

from supervisor.chunks import Chunk, End
from supervisor.errors import Refused
from supervisor.net.parser import HttpRequest, RequestParser
from supervisor.request import parse_object
from supervisor.service.callers import Caller
from supervisor.service.clients import SMALL, ClientBuffers
from supervisor.service.sockets import ClientSocket, Render, Rendered
from supervisor.service.store import Feed
from supervisor.wire.formats.texts import LongTexts
from supervisor.wire.native import mend_escapes
from supervisor.wire.payload import is_strict_json

# Seconds of silence after which a half-sent body gives up its room.
_PATIENCE = 60

SSE_COMMENT = b": keep-alive\n\n"
# Without the second, nginx holds events back to fill its buffer.
_EVENT_FIELDS = "content-type: text/event-stream; charset=utf-8\r\nx-accel-buffering: no\r\n"
_LAST_CHUNK = b"0\r\n\r\n"

_ENCODER = msgspec.json.Encoder()


class Connection(ClientSocket):
    """Owns a client's requests as they arrive, and the `scope` that ends the connection.

    TCP does not tell a client that has gone from one that has only finished sending. So what it
    has sent is still answered, and its hang-up cancels only an answer that is being watched.
    """

    def __init__(self, sock: socket.socket, clients: ClientBuffers) -> None:
        super().__init__(sock, clients)
        self.parser = RequestParser()
        self.scope = trio.CancelScope()
        self.is_watched = self._has_hung_up = False

    async def receive(self, *, held: int | None = None) -> None:
        if not (data := await self.receive_some(self.parser.read_size, held=held)):
            raise ConnectionError("the peer has hung up")
        self.parser.feed(data)

    def watch(self) -> None:
        self.is_watched = True
        if self._has_hung_up:
            self.scope.cancel()

    def note_hangup(self) -> None:
        self._has_hung_up = True
        if self.is_watched:
            self.scope.cancel()


class Exchange:
    """Header names are in lower case, in the request's `headers` and in `reply_headers`.

    Methods raise `OSError` if the client has gone, or has to give way. Once the body is read, or a
    `relay` has begun, a hang-up cancels the caller.
    """

    __slots__ = (
        "_client", "_owes_continue", "_owes_last_chunk", "caller", "headers", "method", "path",
        "reply_headers", "request", "started",
    )  # fmt: skip

    # Set before an endpoint is called, unless its route needs nothing.
    caller: Caller

    def __init__(self, request: HttpRequest, client: Connection) -> None:
        self.request = request
        self.method, self.path, self.headers = request.method, request.path, request.headers
        self.reply_headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
        # Whether the head is out. Until then, any reply is still possible.
        self.started = False
        self._client = client
        self._owes_last_chunk = False
        self._owes_continue = (
            request.is_http_1_1 and self.headers.get("expect", "").lower() == "100-continue"
        )

    @property
    def keeps_alive(self) -> bool:
        # A client that was never told to go on may send its body, or may not.
        return self.request.keeps_alive and (self.request.is_complete or not self._owes_continue)

    def parameter(self, name: str) -> str:
        return parse_qs(self.request.query.decode("latin-1")).get(name, [""])[0]

    async def read_body(self) -> bytes:
        """The body, once. Raises `Refused` as soon as it cannot be taken."""
        request = self.request
        try:
            while True:
                self._client.check_size(max(request.length or 0, len(request.body)))
                if request.fault is not None:
                    raise request.fault
                if request.is_complete:
                    self._client.watch()
                    self._client.check_size(len(body := bytes(request.body)), body)
                    return body
                if self._owes_continue:
                    self._owes_continue = False
                    await self._client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
                await self._wait_for_body()
        finally:
            request.body.clear()

    async def read_json(self) -> dict[str, Any]:
        data = await self.read_body()
        return parse_object(data if is_strict_json(data) else mend_escapes(data))

    def require_client(self) -> None:
        """Notice a hang-up now, and not a moment later. The body must have been read."""
        with contextlib.suppress(BlockingIOError):
            if not self._client.socket.recv(1, socket.MSG_PEEK):
                raise ConnectionError("the peer has hung up")

    async def skip_body(self) -> None:
        while not (self.request.is_complete or self.request.fault):
            await self._client.receive()
            self.request.body.clear()

    async def reply(self, status: int, body: bytes | bytearray, content_type: str) -> None:
        head = self._head(
            status, f"content-type: {content_type}\r\ncontent-length: {len(body)}\r\n"
        )
        if self.method == "HEAD":
            await self._client.send(head)
        elif len(body) <= SMALL:
            await self._client.send(head + body)
        else:
            await self._client.send(head, body)

    def reply_json(
        self, status: int, value: object, texts: LongTexts | None = None
    ) -> Awaitable[None]:
        """Encodes `value` at once, so that the caller can let go of it before waiting."""
        body = bytearray()
        _ENCODER.encode_into(value, body)
        body += b"\n"
        if texts:
            return self._reply_long(status, bytes(body), texts)
        return self.reply(status, body, "application/json")

    async def reply_empty(self) -> None:
        await self._client.send(self._head(204, ""))

    async def relay(
        self,
        chunks: Feed,
        render: Render,
        keep_alive: Callable[[], Rendered] = lambda: SSE_COMMENT,
        before_last: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Reply with server-sent events: `render` of each batch, of which `[End]` is the last, and
        `keep_alive()` after each long silence. `render` is called by whoever writes the chunks.

        The head goes out with the first bytes. If the stream fails before that, its `End` is not
        rendered and the reply is left unstarted, so that the failure can have a status.
        """

        def framed(data: Rendered) -> Rendered:
            return self._frame(data) if isinstance(data, bytes) else map(self._frame, data)

        def frame(batch: list[Chunk]) -> Rendered:
            if type(end := batch[-1]) is not End:
                if isinstance(data := render(batch), bytes):
                    return self._frame(data) if data else b""
                return framed(data)
            if not (self.started or end.status == "completed"):
                return b""
            last = framed(render(batch))
            return last + self._last_chunk() if isinstance(last, bytes) else last

        self._client.watch()
        await self._client.relay(chunks, frame, lambda: framed(keep_alive()), before_last)

    async def write(self, events: bytes) -> None:
        """Send server-sent events, ahead of a `relay` or after one that raised."""
        await self._client.send(self._frame(events))

    async def finish(self) -> None:
        if self._owes_last_chunk:
            await self._client.send(self._last_chunk())

    def _head(self, status: int, fields: str) -> bytes:
        if self.started:
            raise RuntimeError("the reply has already started")
        own = "".join([f"{name}: {value}\r\n" for name, value in self.reply_headers.items()])
        if not own.count("\n") == own.count("\r") == len(self.reply_headers):
            raise ValueError("a header of the reply holds a line break")
        self.started = True
        line = f"HTTP/1.1 {status} {http.client.responses.get(status, '')}"
        closing = "" if self.keeps_alive else "connection: close\r\n"
        return f"{line}\r\ndate: {_date(int(time.time()))}\r\n{own}{fields}{closing}\r\n".encode()

    def _open_ended_head(self, status: int, fields: str) -> bytes:
        # HTTP/1.0 has no chunks. Its reply ends with the connection.
        self._owes_last_chunk = chunked = self.request.is_http_1_1
        return self._head(status, fields + "transfer-encoding: chunked\r\n" * chunked)

    async def _reply_long(self, status: int, body: bytes, texts: LongTexts) -> None:
        head = self._open_ended_head(status, "content-type: application/json\r\n")
        await self._client.send(head, held=texts.size)
        await self._client.send_parts(map(self._frame, texts.fill(body)), texts.size)

    def _frame(self, data: bytes) -> bytes:
        if not self.started:
            return self._open_ended_head(200, _EVENT_FIELDS) + self._frame(data)
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self._owes_last_chunk else data

    def _last_chunk(self) -> bytes:
        is_owed, self._owes_last_chunk = self._owes_last_chunk, False
        return _LAST_CHUNK if is_owed else b""

    async def _wait_for_body(self) -> None:
        with trio.move_on_after(_PATIENCE):
            return await self._client.receive(held=len(self.request.body))
        raise Refused("request_timeout", f"no more of the body came for {_PATIENCE} s")


@functools.lru_cache(1)
def _date(second: int) -> str:
    return email.utils.formatdate(second, usegmt=True)
