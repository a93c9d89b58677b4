"""Tasks that work in the background: nurseries for context managers, and writing in groups."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, ParamSpec, TypeVar

import msgspec
import trio

from supervisor.errors import SupervisorError

P = ParamSpec("P")
T = TypeVar("T")


def require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("this call is for Trio; on asyncio, use the one in supervisor.aio")


class AsyncOnly(AbstractAsyncContextManager[T, None]):
    """Tells plain code where to go."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError("this needs `async with`; in plain code, use the one in supervisor.sync")

    def __exit__(self, *error: object) -> None:
        pass


class _Delegating(AsyncOnly[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    def __aenter__(self) -> Coroutine[Any, Any, T]:
        return self._manager.__aenter__()

    def __aexit__(self, *error: Any) -> Any:
        return self._manager.__aexit__(*error)


def refusing_plain_with(
    function: Callable[P, AbstractAsyncContextManager[T]],
) -> Callable[P, AbstractAsyncContextManager[T, None]]:
    return functools.wraps(function)(lambda *args, **kwargs: _Delegating(function(*args, **kwargs)))


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are cancelled when the block ends.

    What the block raises comes out as itself, and so does a lone exception from a task.
    """
    errors: list[BaseException] = []
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            except BaseException as error:
                # Kept from the nursery, which would wrap it, and copy it if it is a group.
                if any(isinstance(leaf, trio.Cancelled) for leaf in _leaves(error)):
                    raise
                errors.append(error)
            nursery.cancel_scope.cancel()
    except (BaseExceptionGroup, trio.Cancelled) as group:
        errors += [leaf for leaf in _leaves(group) if not isinstance(leaf, trio.Cancelled)]
        if not errors:
            raise
    # Ctrl-C can land in any task, and whatever else went wrong then followed from it.
    for failure in errors:
        if isinstance(failure, KeyboardInterrupt):
            raise failure
    if errors:
        raise errors[0] if len(errors) == 1 else BaseExceptionGroup("several errors", errors)


@contextlib.asynccontextmanager
async def open_support() -> AsyncIterator[trio.Nursery]:
    """As `open_background`, but its tasks keep running until the block has ended, even when that
    is cancelled: they are what its clean-up relies on."""

    async def hold(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        async with trio.open_nursery() as inner:
            inner.cancel_scope.shield = True
            task_status.started(inner)
            await trio.sleep_forever()

    async with open_background() as outer:
        with trio.CancelScope(shield=True):
            inner: trio.Nursery = await outer.start(hold)
        try:
            yield inner
        finally:
            inner.cancel_scope.cancel()


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


class Round(msgspec.Struct, eq=False):
    """One flush, and everything that was handed in before it began."""

    wanted: trio.Event = msgspec.field(default_factory=trio.Event)
    urgent: trio.Event = msgspec.field(default_factory=trio.Event)
    done: trio.Event = msgspec.field(default_factory=trio.Event)
    problem: str | None = None

    async def wait(self) -> None:
        """Hurry this round, and raise `SupervisorError` if it fails."""
        self.urgent.set()
        await self.done.wait()
        if self.problem is not None:
            raise SupervisorError(self.problem)


class Flusher:
    """`flush` must take its work before its first checkpoint, and fail with `SupervisorError`."""

    def __init__(self, flush: Callable[[], Awaitable[None]], interval: float) -> None:
        self.interval = interval
        self._flush = flush
        self._next = Round()
        self._last: Round | None = None

    def poke(self) -> Round:
        """Say that there is work, and get the round that will write it."""
        self._last = self._next
        self._next.wanted.set()
        return self._next

    @property
    def is_settled(self) -> bool:
        return self._last is None or self._last.done.is_set()

    async def settle(self) -> None:
        """Wait until all the work so far has been tried."""
        if self._last is not None:
            with contextlib.suppress(SupervisorError):
                await self._last.wait()

    async def run(self) -> NoReturn:
        while True:
            round = self._next
            await round.wanted.wait()
            with trio.move_on_after(self.interval):
                await round.urgent.wait()
            self._next = Round()
            try:
                await self._flush()
            except SupervisorError as error:
                round.problem = str(error)
            round.done.set()
