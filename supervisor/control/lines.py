"""Lines over a client's non-blocking socket."""

import socket

import trio

from supervisor.errors import Refused
from supervisor.service.clients import SMALL, ClientBuffers
from supervisor.service.sockets import ClientSocket


class LineSocket(ClientSocket):
    def __init__(self, sock: socket.socket, clients: ClientBuffers) -> None:
        super().__init__(sock, clients)
        self._buffer = bytearray()
        self._scanned = 0
        self._skipping = False

    async def receive(self, limit: int) -> bytes:
        """The next line; what is left at EOF; then nothing.

        Raises `Refused` as soon as a line cannot be held, and then skips the rest of it.
        """
        buffer = self._buffer
        while (end := buffer.find(b"\n", self._scanned)) < 0 or end > limit:
            if len(buffer) > limit:
                self._skip(end)
                raise Refused("too_large", f"the line is over limits.request_bytes ({limit})")
            self._scanned = len(buffer)
            if not await self._wait_for_more():
                self._skip(end)
                raise Refused("overloaded", "too many large requests are arriving; try again later")
            if not self._fill():
                return self._take(len(buffer))
        return self._take(end + 1)

    async def _wait_for_more(self) -> bool:
        """False if the half-sent line had to be given up."""
        if len(self._buffer) <= SMALL:
            await trio.lowlevel.wait_readable(self.socket)
            return True
        with trio.CancelScope() as scope, self._clients.receiving(len(self._buffer), scope):
            await trio.lowlevel.wait_readable(self.socket)
        return not scope.cancel_called

    def _fill(self) -> bool:
        try:
            data = self.socket.recv(SMALL)
        except BlockingIOError:
            return True
        if not data:
            return False
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        self._buffer += data
        return True

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._scanned = 0
        return taken

    def _skip(self, end: int) -> None:
        self._skipping = end < 0
        self._take(len(self._buffer) if end < 0 else end + 1)
