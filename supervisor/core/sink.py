"""A registered sink, its task for one stream, and all the sinks of one stream."""

import contextlib
import functools
import logging
import math
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypedDict, TypeVar, cast

import attrs
import trio

from supervisor.chunks import End
from supervisor.config import Overflow, positive
from supervisor.core.log import SinkCursor, StreamLog
from supervisor.core.reading import Chunks
from supervisor.core.records import SinkTotals
from supervisor.errors import SupervisorError
from supervisor.request import Request
from supervisor.structure import Invalid, checked, parse_duration
from supervisor.wire.failures import Failure

logger = logging.getLogger("supervisor.sinks")

CAPACITY, PATIENCE = 256, 30


@attrs.frozen
class StreamFacts:
    """What a sink of any kind is told of its stream. `request` has no key."""

    id: str
    owner: str | None
    label: str | None
    # Parsed, a request can take twenty times the room, so that waits until a sink asks.
    _read_request: Callable[[], Request] = attrs.field(repr=False)
    _cursor: SinkCursor = attrs.field(repr=False)
    _wait_for_end: Callable[[], Awaitable[End | None]] = attrs.field(repr=False)
    _abort: Callable[[Failure], None] = attrs.field(repr=False)

    @property
    def end(self) -> End | None:
        """The stream's `end` as soon as there is one, however many chunks are still to be read."""
        return self._cursor.end

    @functools.cached_property
    def request(self) -> Request:
        return self._read_request()

    @property
    def metadata(self) -> dict[str, Any]:
        return self.request.metadata


class StreamInfo(StreamFacts):
    """What an async sink is told of its stream."""

    async def wait_for_end(self) -> End | None:
        """Wait for `end`. None means that the stream was set aside for the next daemon."""
        return await self._wait_for_end()


Facts = TypeVar("Facts", bound=StreamFacts)


def bridged_info(info: StreamInfo, kind: type[Facts], run: Callable[..., Awaitable[Any]]) -> Facts:
    """`info` for a sink that is not on Trio, and waits for what is by `run(async_function)`."""
    wait = functools.partial(run, info.wait_for_end)
    return kind(
        info.id, info.owner, info.label, info._read_request, info._cursor, wait, info._abort
    )


def cancel_stream_of(info: StreamInfo) -> None:
    """For a sink that is not on Trio, and whose host wants it to end."""
    info._abort(Failure("shutdown", "the task of one of its sinks was cancelled", "cancelled"))


SinkFunction = Callable[[StreamInfo, Chunks], Awaitable[None]]


class SinkOptions(TypedDict, total=False):
    """The keywords of `add_sink`, for type checkers."""

    capacity: int
    overflow: Overflow
    patience: float | str
    required: bool
    default: bool


def _callable(function: SinkFunction) -> SinkFunction:
    if not callable(function):
        raise Invalid("expected an async function of (info, chunks)")
    return function


@attrs.frozen(kw_only=True, field_transformer=checked, eq=False, repr=False)
class Sink:
    """A sink as it was registered, with its `totals` over all streams."""

    name: str
    function: SinkFunction = attrs.field(converter=_callable)
    capacity: int = attrs.field(validator=positive)
    overflow: Overflow
    patience: float = attrs.field(converter=parse_duration, validator=positive)
    required: bool
    default: bool
    totals: SinkTotals


def own_sinks(request: Request) -> list[Sink]:
    """The functions among a request's `sinks`. They are required, so that a caller who has the end
    knows that they took everything."""
    return [
        Sink(
            name=getattr(function, "__name__", type(function).__name__),
            function=cast(SinkFunction, function),
            capacity=CAPACITY,
            overflow="block",
            patience=PATIENCE,
            required=True,
            default=False,
            totals=SinkTotals(),
        )
        for function in request.sinks
        if callable(function)
    ]


class Described(Protocol):
    """What sinks need of a stream's plan."""

    owner: str | None
    label: str | None

    def shown_request(self) -> Request: ...


class SinkTask:
    """Owns one sink's run for one stream: its cursor, its cancel scope and its error."""

    def __init__(
        self, sink: Sink, plan: Described, log: StreamLog, abort: Callable[[Failure], None]
    ) -> None:
        self.sink = sink
        self.cursor = SinkCursor(log, sink.capacity, sink.overflow)
        # Shielded, so that it still gets the end when everything else is cancelled.
        self.scope = trio.CancelScope(shield=True)
        self.has_started = self.has_turn = False
        self.error: str | None = None
        self.has_exited = False
        self._abort = abort
        self._info = StreamInfo(
            log.id,
            plan.owner,
            plan.label,
            plan.shown_request,
            self.cursor,
            self.cursor.wait_for_end,
            abort,
        )
        self._chunks = Chunks(self.cursor)

    @property
    def progress(self) -> tuple[int, int]:
        """Changes whenever the sink takes a chunk."""
        return self.cursor.position, self._chunks.unread

    @property
    def failure(self) -> Failure | None:
        """What this sink's error means for its stream."""
        if self.error is None or not self.sink.required:
            return None
        return Failure("sink", f"the required sink {self.sink.name!r} failed: {self.error}")

    @trio.lowlevel.enable_ki_protection
    async def run(
        self, turns: trio.CapacityLimiter | None, on_change: Callable[[], object]
    ) -> None:
        self.has_started = True
        try:
            with self.scope:
                async with contextlib.nullcontext() if turns is None else turns:
                    self.has_turn = True
                    await self._call()
        except Exception as error:
            self._fail(f"{type(error).__name__}: {error}"[:500], _without_content(error))
            logger.debug("the traceback of sink %s", self.sink.name, exc_info=error)
        finally:
            self.has_exited = True
            self.sink.totals.dropped += self.cursor.dropped
            self.cursor.close()
            on_change()

    def give_up(self, why: str) -> None:
        """The stream need not wait for the cancel, which a sink in a thread is slow to heed."""
        self._fail(why, why)
        self.scope.cancel()
        self.cursor.close()

    @trio.lowlevel.disable_ki_protection
    async def _call(self) -> None:
        await self.sink.function(self._info, self._chunks)

    def _fail(self, error: str, for_log: str) -> None:
        if self.error is None and not self.scope.cancel_called:
            self.error = error.encode(errors="replace").decode()
            self.sink.totals.errors += 1
            logger.error("sink %s failed on stream %s: %s", self.sink.name, self._info.id, for_log)
            if failure := self.failure:
                self._abort(failure)


def _without_content(error: BaseException) -> str:
    """What went wrong and where. A foreign exception's message could quote the model."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if type(error) is SupervisorError:
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" at {p.filename}:{p.lineno}" for p in place)


# Seconds that the sinks of a cancelled stream share. Should the required ones use it all,
# the others still get a moment to take the end.
_GRACE = 5.0
_LAST_MOMENT = 0.5


class StreamSinks:
    """Owns the sink tasks of one stream, and decides how long the stream waits for each."""

    def __init__(self, sinks: list[Sink], log: StreamLog, abort: Callable[[Failure], None]) -> None:
        self.are_any = bool(sinks)
        self._unstarted = sinks
        self._log = log
        self._abort = abort
        self._tasks: list[SinkTask] = []
        self._grace_ends = math.inf

    def start(
        self, nursery: trio.Nursery, plan: Described, turns: trio.CapacityLimiter | None
    ) -> None:
        """With `turns`, each sink waits for one of those before it is called."""
        sinks, self._unstarted = self._unstarted, []
        for sink in sinks:
            self._tasks.append(task := SinkTask(sink, plan, self._log, self._abort))
            name = f"sink {sink.name} of {self._log.id}"
            nursery.start_soon(task.run, turns, self._log.moved.wake, name=name)

    def blocked_by(self) -> str | None:
        for task in self._tasks:
            if task.cursor.is_full:
                return task.sink.name
        return "reader" if any(cursor.is_full for cursor in self._log.cursors) else None

    def errors(self) -> dict[str, str]:
        return {task.sink.name: task.error for task in self._tasks if task.error is not None}

    async def wait_for_room(self) -> None:
        while self.blocked_by() is not None:
            await self._outwait(lambda task: task.cursor.is_full)
            if self.blocked_by() is not None:
                await self._log.moved.wait()

    async def catch_up(self) -> None:
        """Let the sinks that are keeping up take what is left, so that a failure is listed."""
        last = len(self._log.items)
        while any(
            not task.has_started or (task.cursor.is_receiving and task.cursor.position < last)
            for task in self._tasks
        ):
            await trio.lowlevel.checkpoint()

    async def end_required(self, end: End, seconds: float) -> Failure | None:
        """Give the required sinks the end, and wait `seconds` for them, or at least the grace.
        Says if one failed."""
        if not (required := [task for task in self._tasks if task.sink.required]):
            return None
        for task in required:
            task.cursor.finish(end)
        await self._outwait(
            lambda task: task.sink.required and not task.has_exited and task.error is None,
            trio.current_time() + max(seconds, _GRACE),
        )
        return next(filter(None, (task.failure for task in required)), None)

    async def wait_for_exits(self) -> None:
        if self._tasks:
            self._grace_ends = max(self._grace_ends, trio.current_time() + _LAST_MOMENT)
            await self._outwait(lambda task: not task.has_exited)

    def start_grace(self) -> None:
        self._grace_ends = min(self._grace_ends, trio.current_time() + _GRACE)
        self._log.moved.wake()

    def close(self) -> None:
        # The stream's own method would make a cycle, and leave its output to the collector.
        self._abort = lambda failure: None
        while self._tasks:
            task = self._tasks.pop()
            task.scope.cancel()
            task.cursor.close()

    async def _outwait(
        self, holds_us_up: Callable[[SinkTask], bool], deadline: float = math.inf
    ) -> None:
        """Wait until no sink holds us up. One that takes nothing for its patience is given up
        on, and all are at `deadline` or when the grace ends."""
        waited = 0.0
        last_seen: dict[SinkTask, tuple[object, float]] = {}
        while tasks := list(filter(holds_us_up, self._tasks)):
            now, deadline = trio.current_time(), min(deadline, self._grace_ends)
            nap = math.inf
            for task in tasks:
                if task.error is not None:
                    continue
                progress, since = last_seen.get(task, (None, waited))
                if progress != task.progress or not task.has_turn:
                    progress, since = last_seen[task] = task.progress, waited
                patience = task.sink.patience
                if now >= deadline:
                    task.give_up("did not finish in the time that its stream had left")
                elif waited >= since + patience - 1e-6:
                    task.give_up(f"took nothing for {patience:g} s, its patience")
                # Looking in now and then spares every sink a timestamp per chunk.
                nap = min(nap, deadline - now, since + patience - waited, patience / 10)
            try:
                with trio.move_on_after(max(nap, 0)):
                    await self._log.moved.wait()
            finally:
                # Time in which the whole process stood still is not the sinks' fault.
                waited += (slept := min(trio.current_time() - now, max(nap, 0)))
                for task in tasks:
                    task.sink.totals.blocked += slept
