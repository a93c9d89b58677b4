"""A client's socket, at whichever door: written without waiting for as long as it has room."""

import functools
import math
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator

import trio

from supervisor.chunks import Chunk, End
from supervisor.config import Limits
from supervisor.core.log import Cursor
from supervisor.errors import Refused
from supervisor.net.accepting import FIRST_READ
from supervisor.service.clients import CONNECTION_OVERHEAD, ClientBuffers, Stall
from supervisor.service.store import Feed

# What is long comes in parts, each made only once the client has taken the one before.
Rendered = bytes | Iterator[bytes]
Render = Callable[[list[Chunk]], Rendered]

# Seconds. Proxies and clients drop a reply that is silent for much longer.
_SILENCE = 15
# A peer that has taken more may have grown its buffer, and must read more before we can tell. So
# its grace is given again for every so many bytes, up to a point.
_BYTES_PER_GRACE = 1024 * 1024
_MOST_GRACES = 12
_TOGETHER = 16 * 1024


class ClientSocket:
    """Methods raise `OSError`, also if the client does not read and has to give way."""

    __slots__ = ("_clients", "_sent", "socket")

    def __init__(self, sock: socket.socket, clients: ClientBuffers) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._clients = clients
        self._sent = 0

    @property
    def limits(self) -> Limits:
        return self._clients.limits

    def check_size(self, size: int, whole: bytes = b"") -> None:
        """Refuse a request before it is parsed, which takes several times its `size`."""
        limits = self._clients.limits
        if size > (limit := limits.request_bytes):
            raise Refused("too_large", f"the request is larger than limits.request_bytes ({limit})")
        if 8 * size > (limit := limits.memory_bytes):
            # For the sake of one character, Python may take four bytes for each.
            parts = 5 if whole.isascii() and b"\\u" not in whole else 8
            if parts * size > limit:
                share = f"1/{parts} of limits.memory_bytes ({limit})"
                raise Refused("too_large", f"the request is larger than {share}")

    async def receive_some(self, size: int, *, held: int | None = None) -> bytes:
        """Empty at the end. Raises `Refused` if the `held` bytes of a request must be given up."""
        if held is None or held + size <= 2 * FIRST_READ:
            while True:
                await trio.lowlevel.wait_readable(self.socket)
                try:
                    return self.socket.recv(size)
                except BlockingIOError:
                    pass
        data = await self._clients.wait(
            # The read is counted beforehand, as many clients can become ready at once.
            Stall(held + size + CONNECTION_OVERHEAD, self.limits.reader_grace),
            functools.partial(trio.lowlevel.wait_readable, self.socket),
            functools.partial(self.socket.recv, size),
        )
        if data is None:
            raise Refused("overloaded", "too many large requests are arriving; try again later")
        return data

    async def send(
        self, *pieces: bytes | bytearray | memoryview, cursor: Cursor | None = None, held: int = 0
    ) -> None:
        """This is a checkpoint only if the peer is behind, or memory is `held` for the rest of
        the reply, which is then counted throughout. `cursor` is where the pieces came from."""
        for rest in pieces:
            sent: int | None = 0 if held else self._send_some(rest)
            while sent is not None and sent < len(rest):
                rest = memoryview(rest)[sent:]
                graces = min(1 + self._sent / _BYTES_PER_GRACE, _MOST_GRACES)
                grace = graces * self.limits.reader_grace
                sent = await self._clients.wait(
                    Stall(held + sum(map(len, pieces)), grace, is_reply=True, cursor=cursor),
                    functools.partial(trio.lowlevel.wait_writable, self.socket),
                    functools.partial(self.socket.send, rest),
                )
                self._sent += sent or 0
            if sent is None:
                raise ConnectionError("the peer does not read its reply")

    async def send_parts(self, parts: Iterable[bytes], held: int) -> None:
        for part in parts:
            await self.send(part, held=held)

    async def relay(
        self,
        chunks: Feed,
        render: Render,
        keep_alive: Callable[[], Rendered] | None = None,
        before_last: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Send `render` of each batch up to the `End`, and `keep_alive()` after each silence.

        While the socket has room, whoever writes a chunk to the log sends it too, and this task
        sleeps. It takes over for what the socket will not take, and raises what `render` raised.
        An `End` that is rendered in parts waits for `before_last`.
        """
        cursor = chunks if isinstance(chunks, Cursor) else None
        silence = _SILENCE if keep_alive else math.inf
        now = trio.lowlevel.current_clock().current_time
        unsent, is_over, wrote_at = b"", False, now()
        rendered: Rendered = b""

        def write(batch: list[Chunk]) -> bool:
            nonlocal rendered, unsent, is_over, wrote_at
            is_over = type(batch[-1]) is End
            if not isinstance(more := render(batch), bytes):
                rendered = more
                return False
            unsent += more
            if cursor and cursor.end and not is_over and len(unsent) < _TOGETHER:
                # The rest is at hand, and a write costs more than many events.
                return True
            if unsent:
                unsent, wrote_at = unsent[self._send_some(unsent) :], now()
            return not unsent

        while not is_over:
            with trio.move_on_at(wrote_at + silence):
                await chunks.feed(write)
            if keep_alive and not (unsent or rendered or is_over) and now() >= wrote_at + silence:
                rendered, wrote_at = keep_alive(), now()
            if unsent or rendered:
                await self.send(unsent, cursor=cursor)
                if is_over and rendered and before_last:
                    await before_last()
                for part in [rendered] if isinstance(rendered, bytes) else rendered:
                    await self.send(part, cursor=cursor)
                    await trio.lowlevel.checkpoint()
                unsent, rendered, wrote_at = b"", b"", now()

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()

    def _send_some(self, data: bytes | bytearray | memoryview) -> int:
        try:
            sent = self.socket.send(data)
        except BlockingIOError:
            return 0
        self._sent += sent
        return sent
