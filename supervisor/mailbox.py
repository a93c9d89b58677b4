"""Carrying a stream's chunks from Trio's side to a host that is not on Trio."""

import abc
import contextlib
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import trio

from supervisor.chunks import Chunk
from supervisor.core.log import Cursor, block_has_ended
from supervisor.core.reading import Receiver
from supervisor.errors import SupervisorError


class Bell(Protocol):
    """Trio's side rings it, and the host waits. Waking up does not mean that there is news."""

    def ring(self) -> None: ...

    def wait(self) -> Awaitable[None]: ...


class Host(abc.ABC):
    """How an asyncio loop or a plain thread reaches Trio's side, and waits for it."""

    @abc.abstractmethod
    def new_bell(self) -> Bell: ...

    @abc.abstractmethod
    def soon(self, function: Callable[..., object], *args: Any) -> None:
        """Have `function` called on Trio's side, in order. Raises `trio.RunFinishedError`."""

    @abc.abstractmethod
    def problem(self) -> str | None:
        """Why the present caller cannot wait for Trio's side, if so."""

    def check_caller(self) -> None:
        if problem := self.problem():
            raise RuntimeError(problem)


class Mailbox:
    """Owns the batches on their way to the host, so that an interrupted read loses none.

    Trio's side fills it once the host asks, until it is `window` chunks ahead.
    """

    __slots__ = (
        "_allowed", "_ask_at", "_batches", "_bell", "_error", "_filler", "_host", "_receiver",
        "_sent", "_taken", "_window",
    )  # fmt: skip

    def __init__(self, host: Host, receiver: Receiver, window: int) -> None:
        self._host = host
        self._receiver = receiver
        self._window = window
        self._batches: deque[Sequence[Chunk]] = deque()
        self._error: Exception | None = None
        self._bell = host.new_bell()
        # Counts of chunks. The first two are the host's, and the others are Trio's.
        self._taken = self._ask_at = self._sent = self._allowed = 0
        self._filler = trio.lowlevel.ParkingLot()

    async def receive(self) -> Sequence[Chunk]:
        while not self._batches:
            if self._error is None:
                self._host.check_caller()
                if self._taken >= self._ask_at:
                    self._ask_for_more()
                await self._bell.wait()
            # Another thread may have put in the last batch just before the error.
            elif not self._batches:
                self._bell.ring()
                # A copy, whose traceback makes no cycle that would keep the stream's output.
                raise copy.copy(self._error)
        self._taken += len(self._batches[0])
        return self._batches.popleft()

    async def fill(self) -> None:
        receiver = self._receiver
        try:
            while True:
                while self._sent >= self._allowed:
                    await self._filler.park()
                if type(receiver) is Cursor:
                    # The call that reads the socket then rings the bell, and no task is woken.
                    await receiver.feed(self._put)
                else:
                    self._put(await receiver.receive())
        except (trio.EndOfChannel, trio.ClosedResourceError, SupervisorError) as error:
            self._error = copy.copy(error)
            self._bell.ring()

    def close(self) -> None:
        self._error = self._error or block_has_ended()
        self._bell.ring()

    def _put(self, batch: Sequence[Chunk]) -> bool:
        # One large batch is no reason to stop, as the host may well take it before the next.
        has_room = self._sent < self._allowed
        self._batches.append(batch)
        self._sent += len(batch)
        self._bell.ring()
        return has_room

    def _ask_for_more(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._host.soon(self._allow, self._taken + self._window)
        # Early, so that the filler never has to stop for a reader who keeps up.
        self._ask_at = self._taken + self._window - self._window // 2

    def _allow(self, count: int) -> None:
        self._allowed = count
        self._filler.unpark()
