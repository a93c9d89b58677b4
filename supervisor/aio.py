"""The library on asyncio and uvloop. The core runs as a guest of your event loop."""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import os
import signal
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

import outcome
import trio

from supervisor import opening
from supervisor.bridge import Block, Front, Portal, calling, closed, now
from supervisor.control import client
from supervisor.control.client import Client
from supervisor.core.background import AsyncOnly
from supervisor.core.reading import Chunks, Handle, Stream
from supervisor.core.sink import (
    SinkFunction,
    SinkOptions,
    StreamInfo,
    bridged_info,
    cancel_stream_of,
)
from supervisor.core.supervisor import Supervisor
from supervisor.errors import SupervisorError
from supervisor.net.connection import host_watcher
from supervisor.sync import TrioThread
from supervisor.typed import Value

__all__ = ["AsyncioClient", "AsyncioSupervisor", "connect", "open_supervisor"]

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

# Seconds. A request takes dozens of Trio's ticks, and on a busy loop each turn is a long wait.
_TURN = 0.02


# Each of these makes a call for asyncio of one for Trio, with its signature and its docstring.


def _opening(
    function: Callable[P, AbstractAsyncContextManager[Any, None]], front: Callable[[Portal, Any], T]
) -> Callable[P, AbstractAsyncContextManager[T, None]]:
    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[T, None]:
        return _Entered(None, function(*args, **options), front)

    return call


def _streaming(
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[Stream[Value]]],
) -> Callable[Concatenate[Front, P], AbstractAsyncContextManager[Stream[Value], None]]:
    @functools.wraps(method)
    def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> "_Entered[Stream[Value]]":
        manager = self._portal.stream(self._bind(method, *args, **fields))
        return _Entered(self._portal, manager, lambda portal, stream: stream)

    return call


def _awaiting(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Front, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> T:
        return await self._portal.run(self._bind(method, *args, **fields))

    return call


def _submitting(
    method: Callable[Concatenate[Any, P], Awaitable[Handle[Value]]], *, is_ours: bool
) -> Callable[Concatenate[Front, P], Coroutine[Any, Any, Handle[Value]]]:
    @functools.wraps(method)
    async def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> Handle[Value]:
        return await self._portal.submit(self._bind(method, *args, **fields), is_ours=is_ours)

    return call


class AsyncioSupervisor(Front):
    """A `Supervisor` for the tasks of one asyncio loop."""

    stream = _streaming(Supervisor.stream)
    complete = _awaiting(Supervisor.complete)
    submit = _submitting(Supervisor.submit, is_ours=True)
    remove_sink = calling(Supervisor.remove_sink)
    statistics = calling(Supervisor.statistics)

    def add_sink(self, name: str, function: SinkFunction, **options: Unpack[SinkOptions]) -> None:
        """Run `function(info, chunks)` in an asyncio task for each stream from now on."""
        calling(Supervisor.add_sink)(self, name, self._portal.sink(function), **options)


class AsyncioClient(Front):
    """A `Client` for the tasks of one asyncio loop."""

    stream = _streaming(Client.stream)
    complete = _awaiting(Client.complete)
    submit = _submitting(Client.submit, is_ours=False)
    attach = _streaming(Client.attach)
    request = _awaiting(Client.request)


open_supervisor = _opening(opening.open_supervisor, AsyncioSupervisor)
connect = _opening(client.connect, AsyncioClient)


class _Entered(AsyncOnly[T]):
    # Not a generator. A loop that shuts down closes all of those at once, whatever holds what.
    def __init__(
        self,
        portal: Portal | None,
        manager: AbstractAsyncContextManager[U],
        wrap: Callable[[Portal, U], T],
    ) -> None:
        self._portal = portal
        self._manager = manager
        self._wrap = wrap

    async def __aenter__(self) -> T:
        portal = self._portal or await _portal_of_this_loop()
        self._block = Block(portal, self._manager)
        try:
            return self._wrap(portal, await self._block.enter())
        except BaseException:
            await self._block.stop()
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None:
                await self._block.leave()
        finally:
            await self._block.stop()


class _LoopBell:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: list[asyncio.Future[None]] = []

    def ring(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def wait(self) -> asyncio.Future[None]:
        if self._waiters:
            self._waiters = [waiter for waiter in self._waiters if not waiter.done()]
        self._waiters.append(waiter := self._loop.create_future())
        return waiter


class _SinkTask(asyncio.Task[None]):
    """As on Trio, a sink is shielded so that it gets the end. A cancel from outside it, such as
    that of `asyncio.run` for every task that is left, goes to its stream."""

    def __init__(
        self, sink: Coroutine[Any, Any, None], id: str, cancel: Callable[[], None]
    ) -> None:
        self._cancel_stream = cancel
        (context := contextvars.copy_context()).run(_within_sink.set, cancel)
        super().__init__(sink, name=f"a sink of {id}", context=context)

    def cancel(self, msg: object = None) -> bool:
        # Its own timeouts and task groups call this too, in its context.
        if self.done() or _within_sink.get(None) is self._cancel_stream:
            return super().cancel(msg)
        self._cancel_stream()
        return True

    def give_up(self) -> None:
        super().cancel()


_within_sink: contextvars.ContextVar[object] = contextvars.ContextVar("within_sink")
_this_thread = threading.local()
_WRONG_LOOP = "use this only on the event loop that opened it; supervisor.sync is for threads"


async def _portal_of_this_loop() -> Portal:
    if trio.lowlevel.in_trio_task():
        raise RuntimeError("this call is for asyncio; on Trio, use the one in supervisor itself")
    while guest := getattr(_this_thread, "guest", None):
        assert isinstance(guest, _Guest)
        if guest.loop is not asyncio.get_running_loop():
            break
        if not guest.is_closed:
            return guest
        await guest.stopped.wait()
    if trio.lowlevel.in_trio_run():
        return _Neighbour()
    _this_thread.guest = guest = _Guest()
    return guest


class _LoopPortal(Portal):
    """Runs sinks on its loop, and closes with it."""

    def __init__(self) -> None:
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self.stopped = asyncio.Event()
        self._keeper = self._close_with_the_loop()
        now(anext(self._keeper))

    def caller(self) -> object:
        # Not the task itself, whose result may hold what holds this.
        return (task := asyncio.current_task()) and weakref.ref(task)

    async def call_sink(self, function: SinkFunction, info: StreamInfo, chunks: Chunks) -> None:
        async def run() -> None:
            await function(bridged_info(info, StreamInfo, self.run), chunks)

        def start() -> None:
            cancel = functools.partial(self._tell, cancel_stream_of, info)
            tasks.append(_SinkTask(run(), info.id, cancel))
            tasks[0].add_done_callback(lambda _: self._tell(done.set))

        tasks: list[_SinkTask] = []
        done = trio.Event()
        self.loop.call_soon_threadsafe(start, context=contextvars.copy_context())
        try:
            await done.wait()
        except trio.Cancelled:
            self.loop.call_soon_threadsafe(lambda: tasks[0].give_up())
            with trio.CancelScope(shield=True):
                await self._wait_for_sink(done)
            if tasks and tasks[0].done() and not tasks[0].cancelled():
                # Or asyncio would log it, with a message that could quote the model.
                tasks[0].exception()
            raise
        if tasks[0].cancelled():
            raise SupervisorError("its task was cancelled")
        # `SystemExit` and `KeyboardInterrupt` have already gone through the loop.
        if error := tasks[0].exception():
            raise error if isinstance(error, Exception) else SupervisorError(repr(error))

    async def _wait_for_sink(self, done: trio.Event) -> None:
        await done.wait()

    def _tell(self, function: Callable[..., object], *args: Any) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self.soon(function, *args)

    def _let_loop_go(self) -> None:
        self.stopped.set()
        # It is running already if the loop's shutdown is what stopped us.
        with contextlib.suppress(RuntimeError):
            now(self._keeper.aclose())

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        """Closing its generators is the only notice that a loop gives of shutting down."""
        try:
            yield
        finally:
            self._tell(self.cancel_all)
            await self.stopped.wait()


class _Neighbour(_LoopPortal, TrioThread):
    """Trio in another thread. This one's run was left open by a parent process or another loop,
    and Trio has no way to drop it."""

    def new_bell(self) -> "_NeighboursBell":
        return _NeighboursBell(self.loop)

    def call(self, function: Callable[[], T]) -> T:
        self.check_caller()
        try:
            return trio.from_thread.run_sync(function, trio_token=self._token)
        except trio.RunFinishedError:
            raise closed() from None

    def problem(self) -> str | None:
        with contextlib.suppress(RuntimeError):
            if self.is_closed or asyncio.get_running_loop() is self.loop:
                return super().problem()
        return _WRONG_LOOP

    def note_stopped(self, ending: outcome.Outcome[Any]) -> None:
        _call_unless_closed(self.loop, self._let_loop_go)
        super().note_stopped(ending)

    async def _wait_for_sink(self, done: trio.Event) -> None:
        # At exit, the loop may never run again.
        while self.loop.is_running() and not done.is_set():
            with trio.move_on_after(0.1):
                await done.wait()


class _NeighboursBell(_LoopBell):
    def ring(self) -> None:
        _call_unless_closed(self._loop, super().ring)


def _call_unless_closed(loop: asyncio.AbstractEventLoop, function: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function)


class _Guest(_LoopPortal):
    """Owns Trio's run on one loop. A thread can have only one, which all that is open shares."""

    def __init__(self) -> None:
        super().__init__()
        self._is_stepping = False
        self._turn_ends = 0.0
        self._ticks: list[Callable[[], object]] = []
        self._pollers: dict[int, Callable[[], None]] = {}
        # Trio would take over a default handler, and then keep Ctrl-C from the host.
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, self._interrupt)
        trio.lowlevel.start_guest_run(
            self.main,
            run_sync_soon_threadsafe=lambda tick: self.loop.call_soon_threadsafe(
                self._take_turn, tick
            ),
            run_sync_soon_not_threadsafe=self._tick_soon,
            done_callback=self.note_stopped,
            host_uses_signal_set_wakeup_fd=True,
        )
        host_watcher.set(self._watch)

    def new_bell(self) -> _LoopBell:
        return _LoopBell(self.loop)

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        if self.stopped.is_set():
            raise trio.RunFinishedError
        if self.problem() is None:
            function(*args)
        else:
            self.loop.call_soon_threadsafe(function, *args)

    def call(self, function: Callable[[], T]) -> T:
        if self.stopped.is_set():
            raise closed()
        self.check_caller()
        return function()

    def problem(self) -> str | None:
        # `get_running_loop` would make a system call, for every read.
        if getattr(_this_thread, "guest", None) is self or self.stopped.is_set():
            return None
        return _WRONG_LOOP

    def note_stopped(self, ending: outcome.Outcome[Any]) -> None:
        super().note_stopped(ending)
        _this_thread.guest = None
        self._let_loop_go()
        if signal.getsignal(signal.SIGINT) == self._interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def close_at_exit(self) -> None:
        if not (self.loop.is_closed() or self.loop.is_running()):
            self.cancel_all()
            self.loop.run_until_complete(self.stopped.wait())

    @contextlib.contextmanager
    def _watch(self, fd: int, on_readable: Callable[[], None]) -> Iterator[None]:
        self.loop.add_reader(fd, self._step, on_readable)
        self._pollers[fd] = on_readable
        try:
            yield
        finally:
            del self._pollers[fd]
            self.loop.remove_reader(fd)

    def _take_turn(self, tick: Callable[[], object]) -> None:
        """Run Trio's scheduler until it has nothing to do, or for `_TURN`."""

        def run() -> None:
            # The loop may have been held up, and what came meanwhile must count before any clock.
            for read in self._pollers.values():
                read()
            self._turn_ends = time.monotonic() + _TURN
            tick()
            while self._ticks:
                self._ticks.pop()()

        self._step(run)

    def _tick_soon(self, tick: Callable[[], object]) -> None:
        if time.monotonic() < self._turn_ends:
            self._ticks.append(tick)
        else:
            self.loop.call_soon(self._take_turn, tick)

    def _step(self, function: Callable[[], object]) -> None:
        self._is_stepping = True
        try:
            function()
        finally:
            self._is_stepping = False

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """Ctrl-C as Python has it, but never in the middle of the core's work."""
        if not self._is_stepping:
            raise KeyboardInterrupt
        self.loop.call_soon_threadsafe(signal.default_int_handler, number, None)


@atexit.register
def _close_at_exit() -> None:
    if guest := getattr(_this_thread, "guest", None):
        guest.close_at_exit()


os.register_at_fork(after_in_child=lambda: vars(_this_thread).clear())
