"""Lines over a client's non-blocking socket."""

import contextlib
import socket

import trio

from supervisor.errors import Refused
from supervisor.net.accepting import FIRST_READ
from supervisor.service.clients import SMALL, ClientBuffers
from supervisor.service.sockets import ClientSocket


class LineSocket(ClientSocket):
    def __init__(self, sock: socket.socket, clients: ClientBuffers) -> None:
        super().__init__(sock, clients)
        self._buffer = bytearray()
        self._scanned = 0
        self._skipping = False
        self._is_new = True

    async def receive(self) -> bytes:
        """The next line; what is left at EOF; then nothing.

        Raises `Refused` as soon as a line cannot be held, and then skips the rest of it.
        """
        buffer = self._buffer
        if self._is_new:
            # A request mostly comes with its connection, and each turn of a busy loop takes long.
            self._is_new = False
            with contextlib.suppress(BlockingIOError):
                buffer += self.socket.recv(FIRST_READ)
        else:
            # Requests sent ahead are already here, and must not keep other clients waiting.
            await trio.lowlevel.checkpoint()
        try:
            while (end := buffer.find(b"\n", self._scanned)) < 0:
                self.check_size(len(buffer))
                self._scanned = len(buffer)
                size = min(max(len(buffer), FIRST_READ), SMALL)
                if not self._add(await self.receive_some(size, held=len(buffer))):
                    break
        except Refused:
            self._skipping = True
            self._take(len(buffer))
            raise
        line = self._take(end + 1 or len(buffer))
        self.check_size(len(line) - (end >= 0), line)
        return line

    def _add(self, data: bytes) -> bool:
        """False at the end."""
        if not data:
            return False
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        self._buffer += data
        return True

    def _take(self, size: int) -> bytes:
        taken = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        self._scanned = 0
        return taken
