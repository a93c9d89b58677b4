"""The mock on a port: accepting connections, and HTTP/1.1 on each."""

import contextlib
import logging
import socket
import ssl
import struct

import attrs
import httpx
import trio

from supervisor.net.parser import HttpRequest, RequestParser

from .playback import MockState, Playback
from .render import Head, ReceivedRequest, Write
from .steps import Ending, http_error

logger = logging.getLogger("supervisor.testing")

_MAX_REQUEST_BYTES = 256 * 1024 * 1024
_MAX_PIPELINED = 64
# A reset discards whatever is still on its way, so give the client this long to read.
_RESET_DELAY = 0.02


class MockConnection:
    def __init__(
        self, state: MockState, sock: socket.socket, ssl_context: ssl.SSLContext | None
    ) -> None:
        self._state = state
        self._socket = trio.socket.from_stdlib_socket(sock)
        self._stream: trio.abc.Stream = trio.SocketStream(self._socket)  # Sets TCP_NODELAY.
        if ssl_context:
            self._stream = trio.SSLStream(
                self._stream, ssl_context, server_side=True, https_compatible=True
            )
        self._scheme = "https" if ssl_context else "http"
        self._idle = False

    async def run(self) -> None:
        """Answer requests until either side has had enough, then close the socket."""
        send, receive = trio.open_memory_channel[tuple[ReceivedRequest, bool]](_MAX_PIPELINED)
        with self._socket:
            try:
                async with trio.open_nursery() as nursery:
                    # Reading never pauses, so a hang-up is seen whatever the turn is doing.
                    nursery.start_soon(self._read_requests, send, nursery.cancel_scope)
                    async for request, keep_alive in receive:
                        if not (await self._answer(request) and keep_alive):
                            break
                        self._idle = True
                    nursery.cancel_scope.cancel()
            except* trio.BrokenResourceError:
                pass

    def drop_if_idle(self) -> None:
        if self._idle:
            # The client sees the FIN at once, and our reader sees an EOF.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    async def _read_requests(
        self, send: trio.MemorySendChannel[tuple[ReceivedRequest, bool]], scope: trio.CancelScope
    ) -> None:
        parser = RequestParser()
        requests = parser.requests
        with contextlib.suppress(trio.WouldBlock):
            async for data in self._stream:
                self._idle = False
                parser.feed(bytes(data))
                while requests and requests[0].is_complete:
                    request = requests.popleft()
                    send.send_nowait((self._received(request), request.keeps_alive))
                if requests and (requests[0].fault or len(requests[0].body) > _MAX_REQUEST_BYTES):
                    break
        scope.cancel()

    def _received(self, request: HttpRequest) -> ReceivedRequest:
        url, headers = request.target.decode("latin-1"), request.headers
        if url.startswith("/"):  # A client that takes us for a proxy sends the whole URL.
            url = f"{self._scheme}://{headers.get('host', '')}{url}"
        return ReceivedRequest(url, request.path, request.method, headers, bytes(request.body))

    async def _answer(self, request: ReceivedRequest) -> bool:
        """Play a turn, and return whether the connection can serve another."""
        self._idle = False
        with contextlib.ExitStack() as stack:
            try:
                playback = stack.enter_context(self._state.turn(request))
                if playback.hangs_connecting:
                    raise ValueError("hang_connect() works only in memory")
            except Exception as exc:
                # A script that trips over one odd request must not end every other stream.
                logger.exception("The mock's script failed on %s", request.path)
                failure = http_error(500, f"The mock's script failed: {exc!r}")
                playback = Playback((failure,), request)
            return await self._play(playback)

    async def _play(self, playback: Playback) -> bool:
        head = await playback.next()
        if not isinstance(head, Head):
            return await self._end(head is Ending.RESET, delay=0)
        chunked = "content-length" not in head.headers and head.status not in (204, 304)
        unsent = _encode_head(head, chunked)
        if not isinstance(playback.upcoming, Write | Ending) or _breaks(playback.upcoming):
            await self._stream.send_all(unsent)
            unsent = b""
        while True:
            action = await playback.next()
            if _breaks(action):
                return await self._end(action is Ending.RESET, delay=_RESET_DELAY)
            if isinstance(action, Write):
                unsent += action.chunked if chunked else action.body
            # The last chunk leaves with the last event, so whoever has read that can reuse the
            # connection without a race.
            done = playback.upcoming is Ending.CLEAN
            await self._stream.send_all(unsent + b"0\r\n\r\n" if done and chunked else unsent)
            unsent = b""
            if isinstance(action, Write):
                self._state.bytes_sent += len(action.body)
            if done:
                return head.headers.get("connection") != "close"

    async def _end(self, reset: bool, delay: float) -> bool:
        if reset:
            await trio.sleep(delay)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return False


def _breaks(action: object) -> bool:
    return action is Ending.CLOSE or action is Ending.RESET


def _encode_head(head: Head, chunked: bool) -> bytes:
    headers = head.headers | {"transfer-encoding": "chunked"} if chunked else head.headers
    lines = [f"HTTP/1.1 {head.status} {httpx.codes.get_reason_phrase(head.status)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


_BACKLOG = 65535  # The kernel lowers this to its own limit.


@attrs.define(eq=False)
class MockServer:
    _state: MockState
    _listener: socket.socket
    _ssl_context: ssl.SSLContext | None
    _nursery: trio.Nursery
    _connections: set[MockConnection] = attrs.field(init=False, factory=set)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        scheme = "https" if self._ssl_context else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    async def accept_forever(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._listener)
            if not self.accept_waiting():
                await trio.sleep(0.05)

    def accept_waiting(self) -> bool:
        """Accept and count all that the kernel holds; false if that has to be tried again.

        This is synchronous so that `wait_closed` can call it, and not overlook a connection
        that its client has opened and the accept loop has yet to see.
        """
        while True:
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                return True
            except OSError:  # Out of descriptors, or the client has already gone.
                return False
            cleanup = contextlib.ExitStack()
            cleanup.enter_context(self._state.connection())
            connection = MockConnection(self._state, sock, self._ssl_context)
            self._connections.add(connection)
            cleanup.callback(self._connections.remove, connection)
            self._nursery.start_soon(_run, connection, cleanup)

    def drop_idle(self) -> None:
        for connection in self._connections:
            connection.drop_if_idle()


async def _run(connection: MockConnection, cleanup: contextlib.ExitStack) -> None:
    with cleanup:
        await connection.run()


def open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setblocking(False)
    return listener
