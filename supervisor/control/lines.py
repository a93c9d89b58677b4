"""Lines over a client's non-blocking socket."""

import socket

from supervisor.errors import Refused
from supervisor.service.clients import SMALL, ClientBuffers
from supervisor.service.sockets import FIRST_READ, ClientSocket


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
            try:
                size = min(max(len(buffer), FIRST_READ), SMALL)
                if not self._add(await self.receive_some(size, held=len(buffer))):
                    return self._take(len(buffer))
            except Refused:
                self._skip(end)
                raise
        return self._take(end + 1)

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
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._scanned = 0
        return taken

    def _skip(self, end: int) -> None:
        self._skipping = end < 0
        self._take(len(self._buffer) if end < 0 else end + 1)
