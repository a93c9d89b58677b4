"""What `aio` and `sync` share: running Trio's side of a call for a host that is not on Trio.

The host is asyncio, or plain threads. Its side is written once, as coroutines that only ever wait
for a `Bell`. A thread's bell blocks, so for `sync` they run to their end in one step.
"""

import abc
import contextlib
import contextvars
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import outcome
import trio

from supervisor.core.background import open_background
from supervisor.core.log import READER_CAPACITY
from supervisor.core.reading import (
    Chunks,
    Handle,
    Source,
    Stream,
    host_caller,
    replace_receiver,
    replace_source,
)
from supervisor.core.sink import SinkFunction, StreamInfo
from supervisor.errors import Refused
from supervisor.mailbox import Host, Mailbox
from supervisor.request import Request
from supervisor.result import Result
from supervisor.typed import Value

P = ParamSpec("P")
T = TypeVar("T")


def closed() -> Refused:
    return Refused("draining", "the block of this supervisor or client has ended")


def now(call: Awaitable[T]) -> T:
    """The value of a coroutine that never suspends."""
    try:
        call.send(None)  # type: ignore[attr-defined]
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("only a bell may be waited for")


class Portal(Host):
    """Owns one run of Trio, which starts with its first job and stops after its last."""

    def __init__(self) -> None:
        self.is_closed = False
        self._pid = os.getpid()
        self._jobs: set[Job[Any]] = set()
        self._emptied = trio.Event()

    @abc.abstractmethod
    def call(self, function: Callable[[], T]) -> T:
        """Call a plain function on Trio's side."""

    @abc.abstractmethod
    def caller(self) -> object:
        """The host's present thread or task."""

    @abc.abstractmethod
    async def call_sink(self, function: Any, info: StreamInfo, chunks: Chunks) -> None:
        """From Trio's side, run a sink of the host's kind."""

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    # The host's side.

    def start(self, job: "Job[Any]") -> None:
        self.check_caller()
        try:
            self.soon(self._spawn, job)
        except trio.RunFinishedError:
            job.finish(closed())

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Call an async function on Trio's side. If the host is interrupted, it is cancelled."""
        job = Job(self, function)
        try:
            self.start(job)
            return await job.result()
        finally:
            await job.stop()

    async def submit(
        self, call: Callable[[], Awaitable[Handle[Value]]], *, is_ours: bool
    ) -> Handle[Value]:
        """If this is interrupted nobody gets the handle, so a stream that is ours is cancelled."""
        handles: list[Handle[Value]] = []

        async def submit() -> None:
            handles.append(self.handle(await call()))

        try:
            await self.run(submit)
        except BaseException:
            if handles and is_ours:
                handles[0].cancel()
            raise
        return handles[0]

    def handle(self, handle: Handle[Value]) -> Handle[Value]:
        """Make `handle` the host's to use."""
        replace_source(handle, lambda source: _BridgedSource(self, source))
        return handle

    def sink(self, function: Callable[..., Any]) -> SinkFunction:
        """A sink for the core that runs the host's `function`."""

        async def sink(info: StreamInfo, chunks: Chunks) -> None:
            # Nothing is read ahead, as a sink's capacity and its patience count what it takes.
            async with self._lend(chunks, 1):
                await self.call_sink(function, info, chunks)

        sink.__name__ = getattr(function, "__name__", type(function).__name__)
        # What is no function at all is the core's to refuse.
        return sink if callable(function) else function

    # Trio's side.

    @contextlib.asynccontextmanager
    async def stream(
        self, call: Callable[[], AbstractAsyncContextManager[Stream[Value]]]
    ) -> AsyncIterator[Stream[Value]]:
        async with call() as stream, self._lend(stream, READER_CAPACITY):
            self.handle(stream)
            yield stream

    @contextlib.asynccontextmanager
    async def _lend(self, chunks: Chunks, window: int) -> AsyncIterator[None]:
        """Within the block, `chunks` is the host's to read."""
        mailbox = replace_receiver(chunks, lambda receiver: Mailbox(self, receiver, window))
        try:
            async with open_background() as nursery:
                nursery.start_soon(mailbox.fill)
                yield
        finally:
            mailbox.close()

    async def main(self) -> None:
        await self._emptied.wait()

    def note_stopped(self, ending: outcome.Outcome[Any]) -> None:
        """The last job's caller waits for this, so that it leaves nothing behind."""
        self.is_closed = True
        while self._jobs:
            self._jobs.pop().finish(ending.error if isinstance(ending, outcome.Error) else None)

    def cancel(self, job: "Job[Any]") -> None:
        job.cancel()
        if job not in self._jobs and not job.is_done:
            # An interrupt came before it could be started.
            self._jobs.add(job)
            self._retire(job)

    def cancel_all(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _spawn(self, job: "Job[Any]") -> None:
        if self.is_closed:
            job.finish(closed())
        else:
            self._jobs.add(job)
            trio.lowlevel.spawn_system_task(self._work, job, context=job.context)

    async def _work(self, job: "Job[Any]") -> None:
        await job.work()
        self._retire(job)

    def _retire(self, job: "Job[Any]") -> None:
        if len(self._jobs) > 1:
            self._jobs.remove(job)
            job.finish(None)
        else:
            self.is_closed = True
            self._emptied.set()


class Front:
    """What the host holds of a supervisor or a client. Its methods are made from the core's."""

    def __init__(self, portal: Portal, core: Any) -> None:
        self._portal = portal
        self._core = core
        # What must live as long as this does.
        self._keeps: object = None

    def _bind(self, method: Callable[..., T], /, *args: Any, **fields: Any) -> Callable[[], T]:
        """The call for Trio's side to make, with sinks that can run there."""
        prompt = args[0] if args else fields.get("prompt")
        sinks = fields.get("sinks", prompt.sinks if isinstance(prompt, Request) else ())
        if isinstance(sinks, list | tuple) and any(map(callable, sinks)):
            fields["sinks"] = [self._portal.sink(each) for each in sinks]
        return functools.partial(method, self._core, *args, **fields)


def calling(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Front, P], T]:
    @functools.wraps(method)
    def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> T:
        return self._portal.call(self._bind(method, *args, **fields))

    return call


class Job(Generic[T]):
    """Owns one Trio task that works for the host. Whoever makes one must `stop` it."""

    def __init__(self, portal: Portal, function: Callable[[], Awaitable[T]]) -> None:
        self._scope = trio.CancelScope()
        self.context = contextvars.copy_context()
        self.is_done = False
        self._values: list[T] = []
        self._error: BaseException | None = None
        self._portal = portal
        self._function = function
        self._bell = portal.new_bell()

    async def work(self) -> None:
        try:
            with self._scope:
                self._values.append(await self._function())
        except BaseException as error:
            self._error = error
        finally:
            # A `Block` is in a cycle with this, which would keep its stream's output.
            del self._function

    def cancel(self) -> None:
        self._scope.cancel()

    def finish(self, error: BaseException | None) -> None:
        self._error, self.is_done = error or self._error, True
        self._bell.ring()

    async def result(self) -> T:
        await self._wait()
        self._raise_any_error()
        if not self._values:
            raise closed()
        return self._values.pop()

    async def stop(self) -> None:
        """Cancel the task, and wait for its clean-up, which is bounded. A further interruption
        waits too, so that whoever catches it finds the socket closed."""
        if self.is_done or self._portal.is_forked:
            return
        try:
            self._portal.soon(self._portal.cancel, self)
        except trio.RunFinishedError:
            return
        interruption = None
        while not (self.is_done or self._portal.problem()):
            try:
                await self._bell.wait()
            except GeneratorExit:
                raise
            except BaseException as error:
                interruption = error
        if interruption is not None:
            raise interruption

    async def _wait(self) -> None:
        while not self.is_done:
            await self._bell.wait()

    def _raise_any_error(self) -> None:
        error, self._error = self._error, None
        try:
            if error is not None:
                raise error
        finally:
            # Its traceback holds this frame, and a cycle would keep its stream's output.
            del error


class Block(Job[None], Generic[T]):
    """Owns an `async with` block on Trio's side, which stays open while the host is in its own."""

    def __init__(self, portal: Portal, manager: AbstractAsyncContextManager[T]) -> None:
        super().__init__(portal, self._hold)
        self._manager = manager
        self._entered: list[T] = []
        self._released = trio.Event()

    async def enter(self) -> T:
        self.context.run(host_caller.set, self._portal.caller())
        self._portal.start(self)
        while not (self._entered or self.is_done):
            await self._bell.wait()
        if not self._entered:
            await self.result()
        return self._entered[0]

    async def leave(self) -> None:
        """End the block normally. Without this, `stop` ends it as an exception would."""
        if not (self.is_done or self._portal.is_forked):
            self._portal.check_caller()
            with contextlib.suppress(trio.RunFinishedError):
                self._portal.soon(self._released.set)
            await self._wait()

    async def stop(self) -> None:
        await super().stop()
        if self._entered and self.is_done:
            self._raise_any_error()

    def cancel(self) -> None:
        # A stream's block ends the same either way, and an exception that passes through
        # `contextlib` leaves a cycle.
        if self._entered and isinstance(self._entered[0], Stream):
            self._released.set()
        else:
            super().cancel()

    async def _hold(self) -> None:
        async with self._manager as value:
            self._entered.append(value)
            self._bell.ring()
            await self._released.wait()


class _BridgedSource:
    """What has ended needs no Trio, and so can be asked after the run is over."""

    def __init__(self, portal: Portal, source: Source) -> None:
        self.id = source.id
        self._portal = portal
        self._source = source

    @property
    def ended(self) -> bool:
        return self._source.ended

    def result(self) -> Result:
        if not self.ended:
            raise RuntimeError("the stream has not ended yet")
        return self._source.result()

    def cancel(self) -> None:
        if not self.ended:
            self._portal.call(self._source.cancel)

    async def wait(self) -> Result:
        return self.result() if self.ended else await self._portal.run(self._source.wait)
