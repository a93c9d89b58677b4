"""A client's socket, at whichever door: written without waiting for as long as it has room."""

import math
import socket
from collections.abc import Callable

import trio

from supervisor.chunks import Chunk, End
from supervisor.core.log import Cursor
from supervisor.service.clients import ClientBuffers
from supervisor.service.streams import Replay

Render = Callable[[list[Chunk]], bytes]

# Seconds. Proxies and clients drop a reply that is silent for much longer.
_SILENCE = 15


class ClientSocket:
    """Methods raise `OSError`, also if the client does not read and has to give way."""

    def __init__(self, sock: socket.socket, clients: ClientBuffers) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._clients = clients

    async def receive_some(self, size: int) -> bytes:
        """Empty at the end."""
        while True:
            await trio.lowlevel.wait_readable(self.socket)
            try:
                return self.socket.recv(size)
            except BlockingIOError:
                pass

    async def receive_more(self, size: int) -> bytes:
        if data := await self.receive_some(size):
            return data
        raise ConnectionError("the peer has hung up")

    async def send(
        self, *pieces: bytes | bytearray | memoryview, cursor: Cursor | None = None
    ) -> None:
        """This is a checkpoint only if the peer is behind. `cursor` is where they came from."""
        size = sum(map(len, pieces))
        for rest in pieces:
            while (sent := self._send_some(rest)) < len(rest):
                rest = memoryview(rest)[sent:]
                with trio.CancelScope() as scope, self._clients.sending(size, scope, cursor):
                    await trio.lowlevel.wait_writable(self.socket)
                if scope.cancel_called:
                    raise ConnectionError("the peer does not read its reply")

    async def relay(
        self, chunks: Cursor | Replay, render: Render, keep_alive: Callable[[], bytes] | None = None
    ) -> None:
        """Send `render` of each batch up to the `End`, and `keep_alive()` after each silence.

        While the socket has room, whoever writes a chunk to the log sends it too, and this task
        sleeps. It takes over for what the socket will not take, and raises what `render` raised.
        """
        cursor = chunks if isinstance(chunks, Cursor) else None
        silence = _SILENCE if keep_alive else math.inf
        unsent, is_over, wrote_at = b"", False, trio.current_time()

        def write(batch: list[Chunk]) -> bool:
            nonlocal unsent, is_over, wrote_at
            is_over = type(batch[-1]) is End
            if data := render(batch):
                unsent, wrote_at = data[self._send_some(data) :], trio.current_time()
            return not unsent

        while not is_over:
            with trio.move_on_at(wrote_at + silence):
                await chunks.feed(write)
            if keep_alive and not (unsent or is_over) and trio.current_time() >= wrote_at + silence:
                unsent = keep_alive()
                wrote_at = trio.current_time()
            if unsent:
                await self.send(unsent, cursor=cursor)
                unsent, wrote_at = b"", trio.current_time()

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()

    def _send_some(self, data: bytes | bytearray | memoryview) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
