"""An HTTP/1.1 server: one task for each connection, which answers its requests in turn.

It has no access log, since the URL of a stream's events holds its secret.
"""

import contextlib
import logging
import math
import socket
from collections.abc import Awaitable, Callable

import trio

from supervisor.core.background import open_background
from supervisor.errors import Refused
from supervisor.gateway.exchange import Connection, Exchange
from supervisor.net.accepting import FIRST_READ, Hangups, accept_forever
from supervisor.net.parser import HttpRequest
from supervisor.service.clients import ClientBuffers, IdleConnections

logger = logging.getLogger("supervisor.gateway")

# Seconds. A client or proxy should give up an idle connection first, or its next request can
# cross our close; most do within a minute.
_KEEP_ALIVE = 75
# From a head's first byte to its last.
_HEAD = 30
# For a client to finish sending what we did not want. Closing on it resets the connection, and it
# might never see why.
_LINGER = 5
_LAST_REPLIES = 2
# For a connection that is new or busy to send one more request, and be told not to send another.
_HAND_OVER = 1

_UNSENT_BYTES = 16 * 1024


class HttpServer:
    """Owns the connections, and gives each request to `answer`."""

    def __init__(
        self, answer: Callable[[Exchange], Awaitable[None]], clients: ClientBuffers
    ) -> None:
        self._answer = answer
        self._clients = clients
        self._accepting = trio.CancelScope()
        self._refuses = False
        self._closing = trio.Event()
        self._stopped = trio.Event()
        self._idle = IdleConnections(clients)

    async def serve(self, listener: socket.socket, *, is_shared: bool = False) -> None:
        """Serve until `stop`, and then for a moment, for the replies under way."""
        with contextlib.closing(Hangups(half_close_counts=True)) as hangups:
            async with open_background() as background, trio.open_nursery() as connections:
                background.start_soon(hangups.run)
                with self._accepting:
                    await accept_forever(
                        listener,
                        lambda sock: self._serve_connection(sock, hangups),
                        connections,
                        complaint="HTTP clients have to wait: out of file descriptors",
                        is_shared=is_shared,
                    )
                if self._refuses:
                    listener.close()
                await self._closing.wait()
                self._idle.close(idle_for=0)
                await self._stopped.wait()
                connections.cancel_scope.relative_deadline = _LAST_REPLIES

    async def hand_over(self) -> None:
        """Send clients to the others who accept from this listener. Replies under way run on."""
        self._accepting.cancel()
        await trio.sleep(_HAND_OVER)
        self._closing.set()

    def stop_listening(self) -> None:
        """Refuse connections, which a load balancer can safely make to another node instead."""
        self._refuses = True
        self._accepting.cancel()

    def stop(self) -> None:
        self._accepting.cancel()
        self._closing.set()
        self._stopped.set()

    async def _serve_connection(self, sock: socket.socket, hangups: Hangups) -> None:
        client = Connection(sock, self._clients)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Or the kernel would take megabytes for a client that is not reading.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            with client.scope, hangups.call_at_hangup(sock, client.note_hangup):
                while not self._closing.is_set():
                    if not await self._reply(await self._next_request(client), client):
                        sock.shutdown(socket.SHUT_WR)
                        client.scope.relative_deadline = _LINGER
                        while await client.receive_some(FIRST_READ):
                            pass
                        break
        except OSError:
            pass
        except Exception:
            logger.exception("an HTTP connection hit a bug, and was closed")
        finally:
            client.close()

    async def _next_request(self, client: Connection) -> HttpRequest:
        parser, scope = client.parser, client.scope
        if parser.requests:
            # Requests that were sent ahead must not keep other clients waiting.
            await trio.lowlevel.checkpoint()
            return parser.requests.popleft()
        self._idle.add(scope)
        try:
            scope.relative_deadline = _KEEP_ALIVE
            await client.receive()
            if not parser.requests:
                scope.relative_deadline = _HEAD
            while not parser.requests:
                await client.receive(held=parser.head_size)
        except Refused as error:
            parser.fail(error)
        finally:
            self._idle.remove(scope)
        scope.deadline = math.inf
        return parser.requests.popleft()

    async def _reply(self, request: HttpRequest, client: Connection) -> bool:
        """Returns whether the connection can take another request."""
        request.keeps_alive &= not self._accepting.cancel_called
        exchange = Exchange(request, client)
        await self._answer(exchange)
        client.is_watched = False
        await exchange.finish()
        if exchange.keeps_alive and not request.is_complete:
            with trio.move_on_after(_LINGER):
                await exchange.skip_body()
        return exchange.keeps_alive and request.is_complete
