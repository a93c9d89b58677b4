"""Accepting clients, and keeping any one of them from harming the rest."""

import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import trio

from supervisor.chunks import encode_lines
from supervisor.control.lines import LineSocket
from supervisor.control.listener import Reserve, peer_uid
from supervisor.control.session import Session
from supervisor.core.background import open_background
from supervisor.errors import Refused
from supervisor.net.accepting import Hangups, accept_forever
from supervisor.request import parse_object
from supervisor.service.clients import IdleConnections
from supervisor.service.streams import StreamService

logger = logging.getLogger("supervisor.control")

_NO_DESCRIPTORS = "out of file descriptors; raise LimitNOFILE, or lower limits.streams"

# Seconds for clients to read their last replies at shutdown.
_LAST_REPLIES = 2


class ControlServer:
    def __init__(
        self, service: StreamService, config_path: Path, reload: Callable[[], Awaitable[list[str]]]
    ) -> None:
        self.service = service
        self.config_path = config_path
        self.reload = reload
        self.hangups = Hangups()
        self._reserve = Reserve()
        self._idle = IdleConnections(service.clients)
        self._accepting = trio.CancelScope()

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `stop`, and then until the replies under way are sent."""
        with contextlib.closing(self.hangups), contextlib.closing(self._reserve):
            async with open_background() as background, trio.open_nursery() as clients:
                background.start_soon(self.hangups.run)
                with self._accepting:
                    await accept_forever(
                        listener,
                        self._serve_client,
                        clients,
                        complaint=_NO_DESCRIPTORS,
                        make_room=self._make_room,
                    )
                self._idle.close(idle_for=0)
                clients.cancel_scope.relative_deadline = _LAST_REPLIES

    def stop(self) -> None:
        self._accepting.cancel()

    def problems(self) -> list[str]:
        shortage = None if self._has_descriptors() else _NO_DESCRIPTORS
        store = self.service.store
        trouble = store.peers.trouble if store.peers else store.problem
        return [problem for problem in (shortage, trouble) if problem]

    def check_descriptors(self) -> None:
        if not self._has_descriptors():
            raise Refused("overloaded", f"the daemon is {_NO_DESCRIPTORS}")

    def _has_descriptors(self) -> bool:
        if self._reserve.is_ample():
            return True
        self.service.supervisor.close_idle_connections()
        return self._reserve.is_ample()

    def _make_room(self) -> bool:
        self.service.supervisor.close_idle_connections()
        self._idle.close()
        return self._reserve.spend()

    async def _serve_client(self, sock: socket.socket) -> None:
        lines = LineSocket(sock, self.service.clients)
        try:
            session = Session(lines, peer_uid(sock), self)
            is_open = True
            while is_open and not self._accepting.cancel_called:
                # What a client sent before it left is carried out, though no reply can reach it.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    is_open = await self._answer_next(session, lines)
        except OSError:
            pass
        except Exception:
            logger.exception("a control connection hit a bug, and was closed")
        finally:
            lines.close()
            if not self._accepting.cancel_called:
                self._reserve.refill()

    async def _answer_next(self, session: Session, lines: LineSocket) -> bool:
        """False if there are no more requests."""
        try:
            if (fields := await self._next_request(lines)) is None:
                return False
            await session.answer(fields)
            return True
        except Refused as error:
            reply = {"type": "error", "code": error.code, "message": error.message}
        # A client that is slow to read must not keep its request in memory.
        fields = None
        await lines.send(encode_lines([reply]))
        return True

    async def _next_request(self, lines: LineSocket) -> dict[str, Any] | None:
        while line := await self._next_line(lines):
            if not line.isspace():
                return parse_object(line)
        return None

    async def _next_line(self, lines: LineSocket) -> bytes:
        with trio.CancelScope() as scope:
            self._idle.add(scope)
            try:
                return await lines.receive()
            finally:
                self._idle.remove(scope)
        return b""
