"""One budget for what the daemon holds while clients keep it waiting, at whichever door."""

import contextlib
import logging
import math
from collections.abc import AsyncIterator
from typing import Self

import attrs
import trio

from supervisor.config import Limits
from supervisor.core.log import Cursor
from supervisor.core.supervisor import Supervisor
from supervisor.net.alarm import Alarm

logger = logging.getLogger("supervisor")

# One read or write's worth never has to be given up for other clients' sake.
SMALL = 64 * 1024

# Seconds for which a client must have been stuck to lose its reply to a shortage of memory.
_STUCK = 0.2
# Seconds for one that has given way to let go of what it held.
_UNWINDING = 0.05


@attrs.define(eq=False)
class Stall:
    """A context manager for one wait on a client. If it has to give way, `scope` is cancelled."""

    _buffers: "ClientBuffers"
    size: int
    scope: trio.CancelScope
    # The live stream that the client is reading, whose output stays in memory for its sake.
    cursor: Cursor | None
    is_reply: bool
    since: float = math.inf

    def __enter__(self) -> Self:
        self._buffers.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._buffers.remove(self)


class ClientBuffers:
    """Owns the count of half-sent requests and unread replies. It works while `alarm` runs.

    Whoever has been stuck longest gives way: when these pass their share of the memory, when
    the memory as a whole is short, and after `limits.reader_patience`.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self.alarm = Alarm(self._lose_patience)
        self._supervisor = supervisor
        self._memory = supervisor.memory
        self._stalls: dict[Stall, None] = {}
        self._large_size = 0
        self._freed_at = -math.inf
        self._replying = trio.Lock()
        # Of clients that have just given way, whose streams are still to be cancelled.
        self._leaving: list[Cursor] = []
        self._memory.reclaim = self._reclaim

    @property
    def limits(self) -> Limits:
        return self._supervisor.config.limits

    def receiving(self, size: int, scope: trio.CancelScope) -> Stall:
        return Stall(self, size, scope, None, is_reply=False)

    def sending(self, size: int, scope: trio.CancelScope, cursor: Cursor | None = None) -> Stall:
        return Stall(self, size, scope, cursor, is_reply=True)

    @contextlib.asynccontextmanager
    async def turn_to_reply(self, size: int) -> AsyncIterator[None]:
        """For making a reply, which is not counted until it is sent. Large ones take turns."""
        async with self._replying if size > SMALL else contextlib.nullcontext():
            while size > SMALL and (self._is_over_share() or trio.current_time() < self._freed_at):  # noqa: ASYNC110
                await trio.sleep(_UNWINDING)
            yield

    async def let_stalls_show(self) -> None:
        """Call before admitting a request, lest it be refused for a client about to give way."""
        if self._stalls and self._memory.used > 0.875 * self._memory.limit:
            await trio.sleep(_STUCK)

    def add(self, stall: Stall) -> None:
        stall.since = trio.current_time()
        self._memory.used += stall.size
        if stall.size > SMALL:
            self._large_size += stall.size
            self._make_room()
        self._stalls[stall] = None
        self._ring_by(stall.since + self._supervisor.config.limits.reader_patience)

    def remove(self, stall: Stall) -> None:
        if stall in self._stalls:
            del self._stalls[stall]
            self._memory.used -= stall.size
            if stall.size > SMALL:
                self._large_size -= stall.size

    def _is_over_share(self) -> bool:
        size = self._large_size
        return size > 0 and size > self._supervisor.config.limits.bytes_in_transit

    def _ring_by(self, deadline: float) -> None:
        is_short = self._is_over_share() or self._memory.used > self._memory.limit
        soon = trio.current_time() + _STUCK
        self.alarm.ring_by(soon if is_short else max(deadline, soon))

    def _evict(self, stall: Stall) -> None:
        if stall.is_reply:
            logger.warning(
                "disconnected a client that had been stuck for %.1f s, of stream %s",
                trio.current_time() - stall.since,
                stall.cursor.id if stall.cursor else "-",
            )
        self.remove(stall)
        self._freed_at = trio.current_time() + _UNWINDING
        stall.scope.cancel()
        if stall.cursor is not None:
            stall.cursor.close()

    def _make_room(self) -> None:
        if self._is_over_share():
            stuck_since = trio.current_time() - _STUCK
            for stall in [stall for stall in self._stalls if stall.size > SMALL]:
                # A request can be sent again, but a reply may be the only copy.
                if self._is_over_share() and not (stall.is_reply and stall.since > stuck_since):
                    self._evict(stall)
        self._reclaim(self._memory.limit)

    def _reclaim(self, size: float) -> int:
        stuck_since = trio.current_time() - _STUCK
        self._leaving = [cursor for cursor in self._leaving if cursor.about_to_free]
        coming = sum(cursor.about_to_free for cursor in self._leaving)
        while self._memory.used - coming > size:
            # A small request that is half sent holds nothing worth having.
            holders = (stall for stall in self._stalls if stall.is_reply or stall.size > SMALL)
            if (stall := next(holders, None)) is None:
                break
            self.alarm.ring_by(trio.current_time() + _STUCK)
            if stall.since > stuck_since:
                break
            self._evict(stall)
            if stall.cursor is not None and stall.cursor.about_to_free:
                self._leaving.append(stall.cursor)
                coming += stall.cursor.about_to_free
        return coming

    def _lose_patience(self) -> None:
        now, patience = trio.current_time(), self._supervisor.config.limits.reader_patience
        self._make_room()
        self._leaving.clear()
        for stall in [stall for stall in self._stalls if stall.is_reply]:
            ended_at = -math.inf if stall.cursor is None else stall.cursor.ended_at
            # A stream that is still live may end at any moment.
            deadline = max(stall.since, min(ended_at, now)) + patience
            if deadline <= now:
                self._evict(stall)
            else:
                self._ring_by(deadline)
