"""Clients coming to the daemon's doors, and going."""

import contextlib
import logging
import math
import select
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

import trio

logger = logging.getLogger("supervisor")

# So much of a request is taken before anybody has agreed to hold it.
FIRST_READ = 8 * 1024

# One per turn of a busy event loop would be too few, and no limit would let a flood hold it.
_AT_A_TIME = 256
# Or the first process to wake would take a client's whole pool of connections.
_AT_A_TIME_IF_SHARED = 4

_PAUSE = 0.05
_WARNING_INTERVAL = 60


async def accept_forever(
    listener: socket.socket,
    serve: Callable[[socket.socket], Awaitable[None]],
    nursery: trio.Nursery,
    *,
    complaint: str,
    make_room: Callable[[], bool] = lambda: False,
    is_shared: bool = False,
) -> NoReturn:
    """Start `serve(sock)` for each client.

    When descriptors run out, `complaint` is logged now and then. Clients wait, unless
    `make_room` says that it has freed one.
    """
    listener.setblocking(False)
    warned = -math.inf
    while True:
        await trio.lowlevel.wait_readable(listener)
        # Without a descriptor, `accept` fails even if nobody waits. Only the first surely does.
        certain = True
        for _ in range(_AT_A_TIME_IF_SHARED if is_shared else _AT_A_TIME):
            try:
                nursery.start_soon(serve, listener.accept()[0])
                certain = False
            except (BlockingIOError, ConnectionError):
                break
            except OSError:
                if not certain:
                    break
                if trio.current_time() > warned + _WARNING_INTERVAL:
                    warned = trio.current_time()
                    logger.error(complaint)
                # With no checkpoint before the next `accept`, nothing else can take it.
                if not make_room():
                    await trio.sleep(_PAUSE)
                    break


class Hangups:
    """Notices that a client has gone, without reading what it has sent. It works during `run`.

    On a Unix socket, that can be told from having finished speaking. Over TCP it cannot, so there
    a `half_close_counts`. Without epoll, a hang-up is noticed at the next write.
    """

    def __init__(self, *, half_close_counts: bool = False) -> None:
        self._epoll = select.epoll() if sys.platform == "linux" else None
        self._half_close_counts = half_close_counts
        self._callbacks: dict[int, Callable[[], None]] = {}

    @contextlib.contextmanager
    def move_on_at_hangup(self, sock: socket.socket) -> Iterator[trio.CancelScope]:
        with trio.CancelScope() as scope, self.call_at_hangup(sock, scope.cancel):
            yield scope

    @contextlib.contextmanager
    def call_at_hangup(self, sock: socket.socket, callback: Callable[[], None]) -> Iterator[None]:
        if self._epoll is None:
            yield
            return
        # A full hang-up is reported without being asked for.
        fd, events = sock.fileno(), select.EPOLLRDHUP if self._half_close_counts else 0
        self._epoll.register(fd, select.EPOLLONESHOT | events)
        self._callbacks[fd] = callback
        try:
            yield
        finally:
            del self._callbacks[fd]
            self._epoll.unregister(fd)

    async def run(self) -> None:
        while self._epoll is not None:
            await trio.lowlevel.wait_readable(self._epoll.fileno())
            for fd, _ in self._epoll.poll(0):
                self._callbacks[fd]()

    def close(self) -> None:
        if self._epoll is not None:
            trio.lowlevel.notify_closing(self._epoll.fileno())
            self._epoll.close()
