"""A stream's attempts while they run: against its clocks and each other, and into its log."""

import contextlib
import math
import operator
import sys
from typing import Protocol

import httpx
import trio

from supervisor.chunks import AttemptRecord, Packed
from supervisor.core.attempt import Attempt
from supervisor.core.clocks import (
    Expiry,
    Stage,
    StreamClocks,
    Thinking,
    time_to_catch_up,
    timed_out,
)
from supervisor.core.log import StreamLog
from supervisor.core.memory import Growth, Memory
from supervisor.core.plan import Plan
from supervisor.core.records import Activity
from supervisor.core.scheduler import Scheduler
from supervisor.core.sink import StreamSinks
from supervisor.net.waiters import Waiters
from supervisor.wire.failures import Failure, too_large

# Bytes read between two checks of the limits on output and memory.
_COUNT_EVERY = 8192
# Seconds between two looks at the memory, and for a seat for a twin.
_LOOK_AGAIN = 0.5

SHUTDOWN = Failure("shutdown", "the supervisor shut down", "cancelled")

_IS_HEARD = operator.attrgetter("is_heard")


class Runner(Protocol):
    """What a race needs of its stream."""

    async def make_twin(self, first: Attempt) -> Attempt | None:
        """A second attempt, if it can start now."""

    async def check(self, answer: str) -> Failure | None:
        """Judge a whole answer by the request's schema."""

    def is_to_blame(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether the request's own mistake is why it failed."""

    def retire(self, attempt: Attempt, failure: Failure | None) -> None:
        """Record the end of an attempt, and give up its seat."""

    def abort(self, failure: Failure) -> None: ...


class Race:
    """Owns `think` and `total`, watches every deadline, and writes what is read to the log.

    It runs one attempt, and with hedging a twin. The first to bring content is heard from then
    on, and the other is stopped.
    """

    __slots__ = (
        "_alarm", "_answers", "_attempts", "_count_after", "_counted", "_earlier_resident",
        "_earlier_size", "_hedge_at", "_log", "_may_grow", "_memory", "_plan", "_runner",
        "_scheduler", "_sinks", "_thoughts", "_uncounted", "_watcher", "clocks", "first_token",
        "origin",
    )  # fmt: skip

    def __init__(
        self, plan: Plan, log: StreamLog, sinks: StreamSinks, scheduler: Scheduler, memory: Memory
    ) -> None:
        self.clocks = StreamClocks(plan.total_limit)
        # When the first attempt began, and the seconds of `total` until the first content.
        self.origin = math.inf
        self.first_token: float | None = None
        self._plan = plan
        self._log = log
        self._sinks = sinks
        self._scheduler = scheduler
        self._memory = memory
        # These two are set only within `run`.
        self._runner: Runner | None = None
        self._attempts: list[Attempt] = []
        self._alarm: trio.CancelScope
        self._watcher = Waiters()
        self._hedge_at = math.inf
        # Of the attempt that is heard: its answers and thoughts as of the last read.
        self._answers = self._thoughts = 0
        self._may_grow = True
        # Bytes read: those of this run that are counted, the rest, and how many those may be.
        self._count_after: float = _COUNT_EVERY
        self._counted = self._uncounted = self._earlier_size = self._earlier_resident = 0

    @property
    def last_event(self) -> float | None:
        times = [at for attempt in self._attempts if (at := attempt.clocks.last_event) is not None]
        return max(times) if times else None

    @property
    def upstream(self) -> str | None:
        """That of the attempt that is heard, or else of the oldest that is running."""
        attempts = [attempt for attempt in self._attempts if attempt.is_heard] or self._attempts
        return attempts[0].seat.upstream if attempts else None

    async def run(
        self, first: Attempt, runner: Runner, transport: httpx.AsyncBaseTransport
    ) -> Failure | None:
        """Return once every attempt has hung up and is retired, with all that the last one read
        in the log. None means that its answer is whole."""
        hedge_after = first.request.endpoint.upstream.hedge_after or math.inf
        self.origin, self._hedge_at = min(self.origin, first.started), first.started + hedge_after
        self.clocks.think_limit = first.request.limits["think"]
        self._answers = self._thoughts = self._counted = 0
        self._runner, self._attempts = runner, [first]
        # With no twin to fear, nothing needs to be held back.
        first.is_heard = hedge_after == math.inf
        failure: Failure | None = SHUTDOWN
        try:
            with self.clocks.running(Thinking.YES if first.request.streams else Thinking.NO):
                async with trio.open_nursery() as nursery:
                    self._meter(first)
                    nursery.start_soon(first.run, transport)
                    while twin := await self._watch(runner):
                        self._meter(twin)
                        nursery.start_soon(twin.run, transport)
            [last] = self._attempts
            if not last.is_heard:
                self._hear(last)
            self._is_within_limit(last)
            # Tool calls go out only if nothing can still come between them and `completed`.
            await trio.lowlevel.checkpoint_if_cancelled()
            failure = last.conclude() or await self._check(last, runner)
            if failure is None and self._plan.tap:
                self._plan.tap.note(last.source)
            if failure is None and (calls := last.reply.take()):
                self._log.append(calls)
        finally:
            for attempt in sorted(self._attempts, key=_IS_HEARD):
                self._earlier_size += attempt.reply.size
                self._earlier_resident += attempt.reply.resident + attempt.source.size
                runner.retire(attempt, failure)
            self._log.count(self._plan.extra_size + self._earlier_resident)
            self._memory.pass_turn(self._log.id)
            self._runner, self._attempts = None, []
        return failure

    def cut(self) -> None:
        for attempt in self._attempts:
            attempt.cut()

    def count_earlier(self, size: int) -> None:
        """The log holds so many bytes from another daemon's attempts."""
        self._earlier_resident += size
        self._log.count(self._plan.extra_size + self._earlier_resident)

    async def _check(self, attempt: Attempt, runner: Runner) -> Failure | None:
        """Hold the answer, with all that it continues, to the schema. Only `total` runs."""
        if not self._plan.checks_schema or attempt.reply.finish_reason != "stop":
            return None
        if (output := self._log.so_far()).refusal and not output.text:
            return None
        held = self._earlier_resident + attempt.reply.resident + sys.getsizeof(output.text)
        self._log.count(self._plan.extra_size + held)
        with self.clocks.running(Thinking.NO), trio.move_on_at(self.clocks.next_expiry()[0]):
            return await runner.check(output.text)
        return self._timed_out("total")

    async def _watch(self, runner: Runner) -> Attempt | None:
        """Enforce the deadlines until the last attempt has hung up, or there is a twin to start."""
        while True:
            if len(self._attempts) > 1:
                self._judge_hung_up_twins(runner)
            if len(self._attempts) == 1 and self._attempts[0].has_hung_up:
                return None
            with trio.move_on_at(max(self._next_deadline(), trio.current_time())) as self._alarm:
                await self._watcher.wait()
            if self._alarm.cancelled_caught and self._next_deadline() <= trio.current_time():
                with trio.move_on_after(time_to_catch_up(self._alarm.deadline)):
                    await self._watcher.wait()
                self._expire()
                if twin := await self._hedge(runner):
                    return twin

    def _judge_hung_up_twins(self, runner: Runner) -> None:
        """One that failed or lost is retired. One that is whole with no content has won, and so
        has one that found a mistake in the request, which a fallback's answer would hide."""
        for attempt in [attempt for attempt in self._attempts if attempt.has_hung_up]:
            if len(self._attempts) == 1 or attempt.is_heard:
                continue
            failure, upstreams = attempt.conclude(), {a.seat.upstream for a in self._attempts}
            is_open = len(upstreams) > 1 and not any(map(_IS_HEARD, self._attempts))
            if failure and not (is_open and runner.is_to_blame(attempt, failure)):
                self._attempts.remove(attempt)
                runner.retire(attempt, failure)
            else:
                self._hear(attempt)

    async def _hedge(self, runner: Runner) -> Attempt | None:
        first = self._attempts[0]
        if trio.current_time() < self._hedge_at or first.is_stopping:
            return None
        self._hedge_at, twin = math.inf, None
        # Translating a large request for it can take a while.
        with trio.move_on_at(self._next_deadline()):
            twin = await runner.make_twin(first)
        if twin is not None:
            self._attempts.append(twin)
        elif not first.is_heard:
            self._hedge_at = trio.current_time() + _LOOK_AGAIN
        return twin

    def _expire(self) -> None:
        now = trio.current_time()
        deadline, clock = self.clocks.next_expiry()
        for attempt in self._attempts:
            own_deadline, own_clock = attempt.clocks.next_expiry()
            if deadline <= min(now, own_deadline):
                attempt.stop(self._timed_out(clock))
            elif own_deadline <= now:
                attempt.expire(own_clock)

    def _timed_out(self, clock: str) -> Failure:
        if clock == "think":
            return timed_out(clock, self.clocks.think_limit)
        failure = timed_out(clock, self.clocks.total_limit)
        if self._plan.total_was_lowered:
            failure.detail = (
                f"not finished after {self.clocks.total_limit:g} s, to which the request's total"
                " was lowered; only the daemon's config can raise timeouts.total"
            )
        return failure

    # The next five are the attempts' `Audience`.

    def take(self, attempt: Attempt, batch: list[Packed], size: int) -> bool:
        reply = attempt.reply
        if reply.answering and attempt.is_answering:
            self._answers, self._thoughts = reply.answers, reply.thoughts
        elif attempt.has_events or batch:
            self._note_events(attempt)
            if not attempt.is_heard:
                attempt.unheard, batch = attempt.unheard + batch, []
        room = self._log.append(batch) if batch else True
        self._uncounted += size
        if self._uncounted > self._count_after and not self._count(attempt):
            return False
        return room

    async def wait_for_room(self, attempt: Attempt) -> None:
        """If another stream needs this one's seat, it reads ahead of its readers, into the log."""
        if self._log.is_blocked:
            # That is all it takes for a reader that keeps up.
            await trio.lowlevel.checkpoint()
        if self._may_grow and not self._log.is_blocked:
            return
        thinking = self.clocks.blocked() if attempt.is_heard else contextlib.nullcontext()
        with attempt.clocks.blocked(), thinking:
            with self._scheduler.move_on_if_wanted(attempt.seat):
                await self._sinks.wait_for_room()
            while not self._count(attempt):  # noqa: ASYNC110
                await trio.sleep(_LOOK_AGAIN)

    def claim(self, size: int) -> None:
        if not self._memory.may_copy(size):
            what = "what must be held of the reply in one piece"
            raise too_large(what, "memory_bytes", self._memory.limit)

    def look_again(self) -> None:
        if self._watcher and (deadline := self._next_deadline()) < self._alarm.deadline:
            self._alarm.deadline = max(deadline, trio.current_time())

    def note_hang_up(self) -> None:
        self._watcher.wake()

    def activity(self) -> Activity:
        stages = [attempt.clocks.stage for attempt in self._attempts]
        if Stage.BLOCKED in stages:
            return "blocked"
        if stages.count(Stage.CONNECTING) == len(stages):
            return "connecting"
        return "answering" if self._answers and self.clocks.thinking is Thinking.NO else "thinking"

    def running(self) -> tuple[AttemptRecord, ...]:
        return tuple(attempt.record(None, self.origin) for attempt in self._attempts)

    def next_named_expiry(self) -> Expiry:
        nearest = self.clocks.next_expiry()
        for attempt in self._attempts:
            if (own := attempt.clocks.next_expiry())[1] and own[0] < nearest[0]:
                nearest = own
        return nearest

    def _next_deadline(self) -> float:
        deadline = math.inf
        for attempt in self._attempts:
            if not attempt.is_stopping:
                own, shared = attempt.clocks.next_expiry()[0], self.clocks.next_expiry()[0]
                deadline = min(deadline, own, shared, self._hedge_at)
        return deadline

    def _note_events(self, attempt: Attempt) -> None:
        reply, clocks = attempt.reply, self.clocks
        if attempt.first_content is None and (reply.answers or reply.thoughts):
            attempt.note_first_content()
            self._scheduler.grant()
            if not any(map(_IS_HEARD, self._attempts)):
                self._hear(attempt)
            if attempt.is_heard and self._plan.tap:
                self._plan.tap.note(attempt.source)
            if attempt.is_heard and self.first_token is None:
                self.first_token = clocks.elapsed
        if attempt.first_answer is None and reply.answers:
            attempt.first_answer = trio.current_time() - attempt.started
            attempt.bill.note_first_answer(attempt.first_answer)
        if not attempt.is_heard:
            return
        answered, thought = reply.answers != self._answers, reply.thoughts != self._thoughts
        self._answers, self._thoughts = reply.answers, reply.thoughts
        is_over = reply.is_over
        if clocks.note_events(
            answered=answered or is_over, thought=thought, answering=reply.answering or is_over
        ):
            self.look_again()
        attempt.is_answering = reply.answers > 0 and clocks.thinking is Thinking.NO

    def _hear(self, winner: Attempt) -> None:
        self._hedge_at, winner.is_heard = math.inf, True
        self.clocks.think_limit = winner.request.limits["think"]
        if winner.unheard:
            self._log.append(winner.unheard)
            winner.unheard = []
        for attempt in self._attempts:
            if attempt is not winner:
                attempt.lose()

    def _meter(self, attempt: Attempt) -> None:
        if (allowance := self._plan.allowance) and not attempt.is_stopping and allowance.has_budget:
            self._count_after = min(_COUNT_EVERY, attempt.bill.meter(allowance, self._counted))

    def _count(self, attempt: Attempt) -> bool:
        """Count what is held against the limits, and say whether more may be read now."""
        self._counted += self._uncounted
        reply, self._uncounted = attempt.reply, 0
        held = self._earlier_resident + reply.resident + attempt.buffered + attempt.source.size
        self._log.count(self._plan.extra_size + held)
        if reply.on_logged is not None:
            reply.on_logged(self._log.items)
        self._meter(attempt)
        growth = self._memory.may_grow(self._log.id, self._log.resident)
        self._may_grow = self._is_within_limit(attempt) and growth is Growth.GO
        if growth is Growth.STOP and not attempt.has_hung_up:
            self._abort(too_large("all output together", "memory_bytes", self._memory.limit))
        return self._may_grow

    def _is_within_limit(self, attempt: Attempt) -> bool:
        """Whether the output is. If not, the stream is aborted."""
        limit = self._plan.config.limits.output_bytes
        if not (is_within := self._earlier_size + attempt.reply.size <= limit):
            self._abort(too_large("the output", "output_bytes", limit))
        return is_within

    def _abort(self, failure: Failure) -> None:
        assert self._runner is not None
        self._runner.abort(failure)
