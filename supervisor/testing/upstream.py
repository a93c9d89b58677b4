"""The mock's public face."""

import contextlib
import ssl
from collections.abc import AsyncIterator, Callable

import httpx
import trio

from supervisor.core.background import open_background

from .playback import MockState, answer_in_memory
from .render import ReceivedRequest
from .server import MockServer, open_listener
from .steps import Turn


class MockUpstream(MockState, httpx.AsyncBaseTransport):
    """An LLM server that does as it is told: an httpx transport, which can also serve a port.

    Each request gets the next turn, and the last turn repeats. A function in place of a turn is
    called with the request, and returns the turn. With `record=False`, `requests` stays empty.
    """

    def __init__(
        self, *turns: Turn | Callable[[ReceivedRequest], Turn], record: bool = True
    ) -> None:
        if not turns:
            raise TypeError("MockUpstream needs at least one turn")
        super().__init__(turns, record)
        self._servers: list[MockServer] = []
        self._url: str | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await answer_in_memory(self, request)

    async def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        ssl_context: ssl.SSLContext | None = None,
        *,
        task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Serve until cancelled, which closes every connection. Starts with the URL."""
        with open_listener(host, port) as listener:
            async with trio.open_nursery() as nursery:
                server = MockServer(self, listener, ssl_context, nursery)
                self._servers.append(server)
                try:
                    self._url = server.url
                    task_status.started(server.url)
                    await server.accept_forever()
                finally:
                    self._servers.remove(server)

    @contextlib.asynccontextmanager
    async def listen(
        self, host: str = "127.0.0.1", port: int = 0, ssl_context: ssl.SSLContext | None = None
    ) -> AsyncIterator[str]:
        """Serve for the length of the block, and give its URL."""
        async with open_background() as nursery:
            yield await nursery.start(self.serve, host, port, ssl_context)

    @property
    def url(self) -> str:
        """The address that the mock last began to serve, such as `http://127.0.0.1:40123`."""
        if self._url is None:
            raise RuntimeError("the mock has no URL until serve() or listen() has started")
        return self._url

    async def wait_closed(self) -> None:
        """Wait until no connection is open, counting those not yet accepted."""

        def all_closed() -> bool:
            for server in self._servers:
                server.accept_waiting()
            return not self.open_connections

        await self._wait_until(all_closed)

    def drop_idle(self) -> None:
        """Close the connections that are being kept alive between requests."""
        for server in self._servers:
            server.drop_idle()
