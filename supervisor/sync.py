"""The library for plain code: scripts, threads and notebooks. The core runs in its own thread."""

import atexit
import contextlib

# Or our thread would import it as it connects, and a child forked then would find half of it.
import encodings.idna  # noqa: F401
import functools
import inspect
import math
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, Self, TypeVar, Unpack

import outcome
import trio

from supervisor import opening
from supervisor.bridge import Block, Front, Job, Portal, calling, now
from supervisor.chunks import Chunk, End
from supervisor.control import client
from supervisor.control.client import Client
from supervisor.core.reading import Chunks, Handle, Stream, next_in_hand
from supervisor.core.sink import SinkFunction, SinkOptions, StreamFacts, StreamInfo, bridged_info
from supervisor.core.supervisor import Supervisor
from supervisor.errors import BadRequest, SupervisorError
from supervisor.result import Result
from supervisor.typed import Value

__all__ = [
    "SyncChunks",
    "SyncClient",
    "SyncHandle",
    "SyncStream",
    "SyncStreamInfo",
    "SyncSupervisor",
    "connect",
    "open_supervisor",
]

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class _Blocking(Generic[T]):
    def __init__(self, iterator: AsyncIterator[T]) -> None:
        self._next = iterator.__anext__

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return now(self._next())
        except StopAsyncIteration:
            raise StopIteration from None


class SyncChunks(_Blocking[Chunk]):
    """An iterator of chunks."""

    def __init__(self, chunks: Chunks) -> None:
        super().__init__(chunks)
        self._chunks = chunks

    def __next__(self) -> Chunk:
        return next_in_hand(self._chunks) or super().__next__()

    def batches(self) -> Iterator[list[Chunk]]:
        """The same chunks, as many at a time as arrived together."""
        return _Blocking(self._chunks.batches())


class SyncHandle(Generic[Value]):
    """A stream that runs without a reader."""

    def __init__(self, handle: Handle[Value]) -> None:
        self.id = handle.id
        self._handle = handle

    @property
    def result(self) -> Result[Value]:
        """The result, however the stream ended. Raises `RuntimeError` until it has."""
        return self._handle.result

    def cancel(self) -> None:
        """End the stream as `cancelled`, from any thread. Harmless if it has ended."""
        self._handle.cancel()

    def wait(self) -> Result[Value]:
        """Wait for the end, and raise `StreamError` unless the stream completed."""
        return now(self._handle.wait())


class SyncStream(SyncChunks, SyncHandle[Value]):
    """A stream being read. Iteration yields the `End`, then raises `StreamError` unless it says
    completed."""

    def __init__(self, stream: Stream[Value]) -> None:
        SyncChunks.__init__(self, stream)
        SyncHandle.__init__(self, stream)
        self._stream = stream

    def text(self) -> Iterator[str]:
        """The answer's text alone."""
        return _Blocking(self._stream.text())


class SyncStreamInfo(StreamFacts):
    """What a plain sink is told of its stream."""

    def wait_for_end(self) -> End | None:
        return now(self._wait_for_end())


# Each of these makes a blocking call of one for Trio, with its signature and its docstring.


def _opening(
    function: Callable[P, AbstractAsyncContextManager[Any, None]], front: Callable[[Portal, Any], T]
) -> Callable[P, AbstractContextManager[T, None]]:
    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> AbstractContextManager[T, None]:
        portal = _PlainPortal()
        return _Held(portal, function(*args, **options), lambda core: front(portal, core))

    return call


def _streaming(
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[Stream[Value]]],
) -> Callable[Concatenate[Front, P], AbstractContextManager[SyncStream[Value], None]]:
    @functools.wraps(method)
    def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> "_Held[SyncStream[Value]]":
        manager = self._portal.stream(self._bind(method, *args, **fields))
        return _Held(self._portal, manager, SyncStream)

    return call


def _awaiting(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Front, P], T]:
    @functools.wraps(method)
    def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> T:
        return now(self._portal.run(self._bind(method, *args, **fields)))

    return call


def _submitting(
    method: Callable[Concatenate[Any, P], Awaitable[Handle[Value]]], *, is_ours: bool
) -> Callable[Concatenate[Front, P], SyncHandle[Value]]:
    @functools.wraps(method)
    def call(self: Front, /, *args: P.args, **fields: P.kwargs) -> SyncHandle[Value]:
        submit = self._bind(method, *args, **fields)
        return SyncHandle(now(self._portal.submit(submit, is_ours=is_ours)))

    return call


class SyncSupervisor(Front):
    """A `Supervisor` whose calls block. Any number of threads may share it."""

    stream = _streaming(Supervisor.stream)
    complete = _awaiting(Supervisor.complete)
    submit = _submitting(Supervisor.submit, is_ours=True)
    remove_sink = calling(Supervisor.remove_sink)
    statistics = calling(Supervisor.statistics)

    def add_sink(
        self,
        name: str,
        function: Callable[[SyncStreamInfo, SyncChunks], None],
        **options: Unpack[SinkOptions],
    ) -> None:
        """Run `function(info, chunks)` in a thread for each stream from now on."""
        calling(Supervisor.add_sink)(self, name, self._portal.sink(function), **options)


class SyncClient(Front):
    """A `Client` whose calls block. Any number of threads may share it."""

    stream = _streaming(Client.stream)
    complete = _awaiting(Client.complete)
    submit = _submitting(Client.submit, is_ours=False)
    attach = _streaming(Client.attach)
    request = _awaiting(Client.request)


open_supervisor = _opening(opening.open_supervisor, SyncSupervisor)
connect = _opening(client.connect, SyncClient)


class _Held(AbstractContextManager[T, None]):
    def __init__(
        self, portal: Portal, manager: AbstractAsyncContextManager[U], wrap: Callable[[U], T]
    ) -> None:
        # A generator, which also cleans up when Ctrl-C lands between `with` and its methods.
        @contextlib.contextmanager
        def hold() -> Iterator[T]:
            block = Block(portal, manager)
            try:
                yield wrap(now(block.enter()))
                now(block.leave())
            finally:
                try:
                    now(block.stop())
                finally:
                    if portal.is_closed and isinstance(portal, TrioThread):
                        portal.join()

        self._hold = hold()

    def __enter__(self) -> T:
        if isinstance(value := self._hold.__enter__(), Front):
            # Or `open_supervisor(…).__enter__()` would close as soon as it had opened.
            value._keeps = self._hold
        return value

    def __exit__(self, *error: Any) -> None:
        self._hold.__exit__(*error)

    async def __aenter__(self) -> NoReturn:
        raise RuntimeError("this needs a plain `with`; on asyncio, use the one in supervisor.aio")

    async def __aexit__(self, *error: object) -> None:
        pass


class _ThreadBell:
    # Ctrl-C could leave a `threading.Event` locked, but cannot land inside a `SimpleQueue`.
    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    async def wait(self) -> None:
        self._rings.get()


_running: set["TrioThread"] = set()


class TrioThread(Portal):
    """Owns the thread in which Trio runs for one supervisor or client."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.Thread(target=self._run, name="stream-supervisor", daemon=True)
        self._token: trio.lowlevel.TrioToken | None = None
        self._started = _ThreadBell()

    def start(self, job: Job[Any]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        super().start(job)

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        while self._token is None:
            if self.is_closed or self._thread not in threading.enumerate():
                raise trio.RunFinishedError
            now(self._started.wait())
        self._token.run_sync_soon(function, *args)

    def problem(self) -> str | None:
        if self.is_forked:
            return "this was opened before a fork; open another in the child process"
        if self._is_inside:
            return "a config's sink runs on the supervisor's own loop, and so cannot wait for it"
        return None

    async def main(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._started.ring()
        await super().main()

    def join(self) -> None:
        if not (self.is_forked or self._is_inside):
            self._thread.join()

    @property
    def _is_inside(self) -> bool:
        return threading.get_ident() == self._thread.ident and self in _running

    def _run(self) -> None:
        _running.add(self)
        self.note_stopped(outcome.capture(trio.run, self.main))
        _running.remove(self)
        self._started.ring()


class _PlainPortal(TrioThread):
    def __init__(self) -> None:
        super().__init__()
        # `limits.streams` bounds them. A limit here would leave streams waiting for their sinks.
        self._sink_threads = trio.CapacityLimiter(math.inf)

    def new_bell(self) -> _ThreadBell:
        return _ThreadBell()

    def caller(self) -> object:
        return threading.current_thread()

    def call(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return function() if self._is_inside else now(self.run(call))

    def sink(self, function: Callable[..., Any]) -> SinkFunction:
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_kind(function) for is_kind in kinds):
            raise BadRequest(_NOT_PLAIN)
        return super().sink(function)

    async def call_sink(
        self, function: Callable[..., Any], info: StreamInfo, chunks: Chunks
    ) -> None:
        def call() -> None:
            try:
                value = function(bridged_info(info, SyncStreamInfo, self.run), SyncChunks(chunks))
            except (SystemExit, KeyboardInterrupt) as error:
                raise SupervisorError(f"it raised {type(error).__name__}") from error
            if inspect.iscoroutine(value):
                value.close()
            if (
                inspect.iscoroutine(value)
                or inspect.isgenerator(value)
                or inspect.isasyncgen(value)
            ):
                raise SupervisorError(_NOT_PLAIN)

        await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._sink_threads)


_NOT_PLAIN = "a sink of supervisor.sync is a plain function, with no `async` and no `yield`"


@atexit.register
def _close_at_exit() -> None:
    """Sinks get their `end` even if a supervisor was never closed."""
    for portal in list(_running):
        if not portal.is_forked:
            with contextlib.suppress(trio.RunFinishedError):
                portal.soon(portal.cancel_all)
            portal.join()
