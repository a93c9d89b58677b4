"""One budget for what the daemon holds while clients keep it waiting, at whichever door."""

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import msgspec
import trio

from supervisor.config import Limits
from supervisor.core.log import Cursor
from supervisor.core.supervisor import Supervisor

logger = logging.getLogger("supervisor")

T = TypeVar("T")

# One write's worth never has to wait for other clients' sake.
SMALL = 64 * 1024
# Resident bytes of a connection that has no stream.
CONNECTION_OVERHEAD = 12 * 1024

# Seconds for one that has given way to let go of what it held.
_UNWINDING = 0.05
# Seconds. A connection that is idle for less may have a request on its way.
_IDLE_ENOUGH = 1


class Stall(msgspec.Struct, eq=False):
    """One wait on a client, for whom `size` bytes are held. After `grace` it is stuck."""

    size: int
    grace: float
    is_reply: bool = False
    # The stream that the client is reading, whose output stays in memory for its sake.
    cursor: Cursor | None = None
    since: float = msgspec.field(default_factory=trio.current_time)
    scope: trio.CancelScope = msgspec.field(default_factory=trio.CancelScope)


class ClientBuffers:
    """Owns the count of half-sent requests and unread replies, and decides who gives way.

    A request can be sent again, so it gives way as soon as such requests pass their share. A reply
    may be the only copy: work waits for a client that reads, and only one that is stuck loses it.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._memory = supervisor.memory
        self._requests: dict[Stall, None] = {}
        self._replies: set[Stall] = set()
        self._stuck: dict[Stall, None] = {}
        self._requests_size = self._large_replies_size = 0
        self._freed_at = -math.inf
        self._replying = trio.Lock()
        # Of clients that have just given way, whose streams are still to be cancelled.
        self._leaving: list[Cursor] = []
        self._memory.reclaim, self._memory.held_for_clients = self._reclaim, self._held

    @property
    def limits(self) -> Limits:
        return self._supervisor.config.limits

    @contextlib.asynccontextmanager
    async def turn_to_reply(self, size: int) -> AsyncIterator[None]:
        """For making a reply, which is not counted until it is sent. Large ones take turns."""
        async with self._replying if size > SMALL else contextlib.nullcontext():
            while size > SMALL and (self._has_too_many_replies() or self._is_unwinding()):
                self._reclaim(self._memory.limit)
                await trio.sleep(_UNWINDING)
            yield

    async def wait(
        self, stall: Stall, until_ready: Callable[[], Awaitable[None]], attempt: Callable[[], T]
    ) -> T | None:
        """The first `attempt()` that would not block, or None if the client has to give way."""
        self._count(stall, stall.size)
        try:
            self._reclaim(self._memory.limit)
            pause = max(min(stall.grace, self.limits.reader_patience), _UNWINDING)
            with stall.scope:
                while True:
                    # A socket takes more long before it is called writable, so we also try then.
                    with trio.move_on_after(pause):
                        await until_ready()
                    await trio.lowlevel.checkpoint_if_cancelled()
                    with contextlib.suppress(BlockingIOError):
                        return attempt()
                    self._judge(stall)
            return None
        finally:
            self._forget(stall)

    def _judge(self, stall: Stall) -> None:
        now = trio.current_time()
        # A stream that is still live has not ended yet, however long its reader pauses.
        ended_at = -math.inf if stall.cursor is None else stall.cursor.ended_at
        if stall.is_reply and now >= max(stall.since, ended_at) + self.limits.reader_patience:
            self._evict(stall)
        elif now >= stall.since + stall.grace:
            self._stuck[stall] = None
            self._reclaim(self._memory.limit)

    def _reclaim(self, size: float) -> int:
        self._leaving = [cursor for cursor in self._leaving if cursor.holds]
        coming = sum(cursor.holds for cursor in self._leaving)
        while stall := self._next_to_go(is_short=self._memory.used - coming > size):
            self._evict(stall)
            if stall.cursor is not None and stall.cursor.holds:
                self._leaving.append(stall.cursor)
                coming += stall.cursor.holds
        return coming

    def _next_to_go(self, *, is_short: bool) -> Stall | None:
        if len(self._requests) > 1 and self._requests_size > self._memory.limit // 4:
            return next(iter(self._requests))
        if is_short:
            return next(iter(self._stuck), None)
        if self._replying.locked() and self._has_too_many_replies():
            return next((s for s in self._stuck if s.is_reply and s.size > SMALL), None)
        return None

    def _held(self) -> int:
        logs = {stall.cursor.id: stall.cursor.holds for stall in self._replies if stall.cursor}
        replies = sum(stall.size for stall in self._replies)
        return self._requests_size + replies + sum(logs.values())

    def _has_too_many_replies(self) -> bool:
        return self._large_replies_size > self._memory.limit // 4

    def _is_unwinding(self) -> bool:
        return trio.current_time() < self._freed_at

    def _evict(self, stall: Stall) -> None:
        if stall.is_reply:
            logger.warning(
                "disconnected a client that had been stuck for %.1f s, of stream %s",
                trio.current_time() - stall.since,
                stall.cursor.id if stall.cursor else "-",
            )
        self._forget(stall)
        self._freed_at = trio.current_time() + _UNWINDING
        stall.scope.cancel()
        if stall.cursor is not None:
            stall.cursor.close()

    def _forget(self, stall: Stall) -> None:
        if stall in self._replies or stall in self._requests:
            self._count(stall, -stall.size)
            self._replies.discard(stall)
            self._requests.pop(stall, None)
            self._stuck.pop(stall, None)

    def _count(self, stall: Stall, size: int) -> None:
        self._memory.used += size
        if stall.is_reply:
            self._replies.add(stall)
            self._large_replies_size += size * (stall.size > SMALL)
        else:
            self._requests[stall] = None
            self._requests_size += size


class IdleConnections:
    """Owns one door's connections that are between requests. Each is closed by its scope."""

    def __init__(self, clients: ClientBuffers) -> None:
        self._clients = clients
        self._since: dict[trio.CancelScope, float] = {}

    def add(self, scope: trio.CancelScope) -> None:
        self.close(keep=self._clients.limits.memory_bytes // 8 // CONNECTION_OVERHEAD)
        self._since[scope] = trio.current_time()

    def remove(self, scope: trio.CancelScope) -> None:
        self._since.pop(scope, None)

    def close(self, *, idle_for: float = _IDLE_ENOUGH, keep: int = 0) -> None:
        """The longest idle go first."""
        while len(self._since) > keep:
            scope, since = next(iter(self._since.items()))
            if since > trio.current_time() - idle_for:
                break
            del self._since[scope]
            scope.cancel()
