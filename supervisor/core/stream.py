"""The life of one stream: queue, attempts, exactly one end."""

import logging
import math
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

import httpx
import msgspec
import trio

from supervisor.chunks import Chunk, End, Reason, Retry, Timings, Usage
from supervisor.core import tracing
from supervisor.core.attempt import Attempt
from supervisor.core.clocks import NEVER, Thinking, timed_out
from supervisor.core.log import StreamLog
from supervisor.core.memory import RUNNING_OVERHEAD, Memory
from supervisor.core.plan import Plan
from supervisor.core.prepared import PreparedRequest
from supervisor.core.prices import cost_of, is_free
from supervisor.core.race import SHUTDOWN, Race
from supervisor.core.records import (
    MOVES,
    Activity,
    Ended,
    Phase,
    Recorder,
    StreamProgress,
    StreamRecord,
    StreamStatus,
    matches_search,
)
from supervisor.core.recovery import Recovery
from supervisor.core.scheduler import Place, Scheduler
from supervisor.core.schema import SchemaChecker, invalid
from supervisor.core.sink import Sink, StreamSinks
from supervisor.net.waiters import Waiters
from supervisor.result import Result
from supervisor.typed import Conversion
from supervisor.wire.failures import Failure

if TYPE_CHECKING:
    from supervisor.core.sharing import SharedLimits

logger = logging.getLogger("supervisor")

_LIVE = (Phase.QUEUED, Phase.ATTEMPTING, Phase.BACKOFF)
_CANCELLED = Failure("client", "cancelled by its client", "cancelled")


class Shared(msgspec.Struct, kw_only=True):
    """What the streams of one supervisor have in common."""

    nursery: trio.Nursery
    transport: httpx.AsyncBaseTransport
    scheduler: Scheduler
    memory: Memory
    schemas: SchemaChecker
    # For the sinks of streams that end without ever having had a slot.
    sink_turns: trio.CapacityLimiter
    recorder: Recorder | None = None
    limits: "SharedLimits | None" = None
    tracer: tracing.Tracer = tracing.applications_tracer
    subscribers: list[Callable[[Ended], None]] = []


class StreamTask:
    """Owns one stream's phase, its place and its outcome. Only it and its race write to its log.

    It takes its place in the queue when made. Call `live` to run it, and `release` in any case.
    """

    def __init__(self, id: str, plan: Plan, sinks: list[Sink], shared: Shared) -> None:
        self.id = id
        self.plan = plan
        self.phase = Phase.QUEUED
        self.log = StreamLog(id, shared.memory)
        self._shared = shared
        self._scope = trio.CancelScope()
        self._moved = Waiters()
        self._aborted: Failure | None = None
        self._sinks = StreamSinks(sinks, self.log, self.abort)
        self._race = Race(plan, self.log, self._sinks, shared.scheduler, shared.memory)
        self._recovery = Recovery(id, plan, shared.scheduler)
        self._may_withdraw = self._is_abandoned = self._was_interrupted = False
        self._commits_end = shared.recorder is not None
        self._conversion: Conversion | None = None
        self._span: tracing.Span | None = None
        # Of attempts that an earlier daemon made.
        self._earlier_attempts = 0
        self._route = plan.route
        self._place = place = self._new_place(plan.route)
        if (allowance := plan.allowance) is None or allowance.join(
            plan.expected_cost() if allowance.has_budget else 0.0,
            lambda: shared.scheduler.let_go(self._place),
            self,
        ):
            shared.scheduler.join(place)
        else:
            shared.scheduler.hold(place)
            allowance.review()
        if not self.has_place:
            plan.trim()

    @property
    def has_place(self) -> bool:
        return self._place.seat is not None

    @property
    def ended(self) -> bool:
        return self.log.is_closed

    def resume_after(self, earlier: list[Chunk], waited: float, was_interrupted: bool) -> None:
        """Take up the log that an earlier daemon left."""
        self._place.accepted = self._recovery.accepted = self._recovery.accepted - waited
        self._was_interrupted = was_interrupted
        self.log.items += earlier
        if earlier:
            self._race.count_earlier(sum(map(_size_of, earlier)))
        self._earlier_attempts = sum(type(chunk) is Retry for chunk in earlier)

    async def admit(self, limits: "SharedLimits") -> None:
        if allowance := self.plan.allowance:
            await limits.admit(self._place, allowance, is_attached=not self.plan.detached)

    async def live(self) -> None:
        # This stands if a cancellation from outside cuts us short.
        failure: Failure | None = SHUTDOWN
        try:
            self._span = tracing.start_stream(self._shared.tracer, self.plan)
            with self._scope:
                if self._was_interrupted:
                    await self._take_over()
                while True:
                    attempt = await self._wait_in_queue()
                    failed = await self._race.run(attempt, self, self._shared.transport)
                    del attempt
                    if failed is None:
                        break
                    await self._back_off(failed)
            failure = self._aborted
        except Exception as error:
            failure = self._aborted or self._as_failure(error)
        finally:
            self._shared.scheduler.leave(self._place, keep_slot=True, unused=True)
            if self.plan.allowance:
                self.plan.allowance.close()
            if not (self._is_abandoned or self.phase is Phase.WITHDRAWN):
                await self._end(failure)
            if self._span and not self.ended:
                tracing.end_stream(self._span, self.id, self.plan, None)

    async def _take_over(self) -> None:
        """Announce another attempt, as another daemon's was cut off, or else raise `Failure`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        upstream, discard = await self._recovery.take_over(self.log)
        self._earlier_attempts += 1
        await self._announce_retry(upstream, "interrupted", 0.0, discard)

    async def _announce_retry(
        self, upstream: str, reason: Reason, delay: float, discard: bool
    ) -> None:
        """Tell the readers; and the recorder too, if the stream could now be run afresh."""
        number = self._earlier_attempts + len(self._recovery.timeline) + 1
        if tap := self.plan.tap:
            tap.retries += 1
        self.log.append([Retry(0, number, upstream, reason, delay, discard)])
        if self._shared.recorder is not None and not self._recovery.continues:
            await self._shared.recorder.waiting(self.record())

    async def _wait_in_queue(self) -> Attempt:
        """Wait for a seat at an upstream that can take the request, and get ready to send it."""
        scheduler, limit = self._shared.scheduler, self.plan.queue_limit
        limits = self._shared.limits
        while True:
            if (granted := self._place.granted) is not None and not granted.is_set():
                with trio.move_on_after(max(0.0, limit - self._time_queued())):
                    await granted.wait()
                if not self.has_place:
                    raise timed_out("queue", limit)
            await trio.lowlevel.checkpoint_if_cancelled()
            if request := await self._prepare(self._place):
                if limits is None or await limits.confirm(
                    self._place, self.plan.allowance, may_guess=not self.plan.detached
                ):
                    break
                continue
            if not any(map(self.plan.may_go_to, self._route)):
                raise Failure("forbidden", self.plan.why_not(self._route[0]))
            scheduler.leave(self._place, unused=True)
            self._place = scheduler.join(self._new_place(self._route), in_front=True)
        if refusal := self._unaffordable(request):
            raise refusal
        self._move_to(Phase.ATTEMPTING)
        self._sinks.start(self._shared.nursery, self.plan, None)
        if self._shared.recorder is not None:
            self._commits_end = await self._shared.recorder.starting(self.record())
        return Attempt(request, self._place, self._race, self._span)

    async def _back_off(self, failure: Failure) -> None:
        """Announce the next attempt and get in line for it, or else raise `failure`."""
        recovery, clocks, scheduler = self._recovery, self._race.clocks, self._shared.scheduler
        if (step := await recovery.next_attempt(failure, self.log, clocks.budget_left)) is None:
            raise failure
        self._move_to(Phase.BACKOFF)
        self.plan.trim()
        scheduler.leave(self._place)
        reason = "think" if step.wraps_up and step.fresh_budget else failure.reason
        discard = recovery.take(step, self.log)
        if step.fresh_budget:
            clocks.renew_think_budget()
        await self._announce_retry(step.upstreams[0], reason, step.delay, discard)
        if self._may_withdraw:
            self.withdraw()
        with clocks.running(Thinking.YES):
            await trio.sleep(step.delay)
        if step.is_queueing and not step.continues:
            clocks.forgive()
            self._race.first_token = None
        self._move_to(Phase.QUEUED)
        self._route = step.upstreams
        self._place = scheduler.join(self._new_place(self._route), in_front=True)

    async def make_twin(self, first: Attempt) -> Attempt | None:
        name, scheduler = first.seat.upstream, self._shared.scheduler
        fallbacks = () if self._recovery.continues else self._route[self._route.index(name) + 1 :]
        place = self._new_place((name, *filter(self.plan.may_go_to, fallbacks))[:2])
        place.avoid = first.seat.replica
        if not scheduler.join_as_twin(place, name):
            return None
        twin, limits = None, self._shared.limits
        try:
            if (
                (request := await self._prepare(place))
                and (limits is None or await limits.confirm(place, None, may_guess=False))
                and not (first.is_heard or first.is_stopping or self._unaffordable(request))
            ):
                twin = Attempt(request, place, self._race, self._span)
        finally:
            if twin is None:
                scheduler.leave(place, unused=True)
        return twin

    async def check(self, answer: str) -> Failure | None:
        self._conversion = None
        failure = await self._shared.schemas.judge(self.plan.encoded, answer)
        if failure is None and self.plan.class_schema:
            self._conversion = self.plan.class_schema.convert(answer)
            return invalid(self._conversion.problem)
        return failure

    def is_to_blame(self, attempt: Attempt, failure: Failure) -> bool:
        return not failure.transient and self._recovery.blames_request(attempt, failure)

    def retire(self, attempt: Attempt, failure: Failure | None) -> None:
        self._recovery.note(attempt, self._aborted or failure, self._race.origin)
        self._shared.scheduler.leave(attempt.place, keep_slot=True)
        if self.plan.allowance:
            attempt.bill.charge(self.plan.allowance, self._recovery.timeline[-1].cost, is_last=True)
        if attempt.span:
            tracing.end_attempt(attempt.span, self._recovery.timeline[-1], attempt.seat.url)

    def is_at_free_model(self) -> bool:
        names = [attempt.upstream for attempt in self._race.running()] or [self._target()[0]]
        return all(is_free(self.plan.tariff_at(name)) for name in names)

    def _prepare(self, place: Place) -> Awaitable[PreparedRequest | None]:
        """None if the request cannot go to the upstream of `place`."""
        assert place.seat is not None
        return self.plan.try_prepare(place.seat.upstream, self._recovery.prefill, place.seat.number)

    def _unaffordable(self, request: PreparedRequest) -> Failure | None:
        if (allowance := self.plan.allowance) is None or not allowance.has_budget:
            return None
        return allowance.refusal(cost_of(request.tariff, request.guessed_tokens))

    def _new_place(self, route: tuple[str, ...]) -> Place:
        plan = self.plan
        return Place(
            owner=plan.owner,
            demand=plan.demand(route, self._recovery.excluded),
            size=RUNNING_OVERHEAD + plan.spare,
            accepted=self._recovery.accepted,
            conversation=plan.conversation,
            avoid=self._recovery.last_replica,
        )

    async def _end(self, failure: Failure | None) -> None:
        """No cancellation gets into this."""
        self._move_to(Phase.ENDING)
        allowance = self.plan.allowance
        if not (self._sinks.are_any or self._commits_end or (allowance and allowance.is_unsaved)):
            self._close(self._make_end(failure))
            return
        with trio.CancelScope(shield=True):
            end = await self._settle(failure)
            if not self._is_abandoned:
                self._close(end)
                await self._sinks.wait_for_exits()

    async def _settle(self, failure: Failure | None) -> End:
        """Offer the end to the required sinks and the store, whose failure changes it."""
        sinks, recorder, clocks = self._sinks, self._shared.recorder, self._race.clocks
        sinks.start(self._shared.nursery, self.plan, self._shared.sink_turns)
        if failure is not None and failure.status == "cancelled":
            sinks.start_grace()
        with clocks.running(Thinking.NO):
            await sinks.catch_up()
            end = self._make_end(failure)
            if lapse := await sinks.end_required(end, clocks.total_limit - clocks.elapsed):
                end = self._make_end(lapse)
            try:
                if recorder is not None:
                    await recorder.ending(self.record(), end)
            except Exception as error:
                end = self._make_end(self._as_failure(error))
            if self.plan.allowance:
                await self.plan.allowance.save()
        return end

    def cancel(self, reason: Literal["client", "shutdown"] = "client") -> None:
        if reason == "shutdown" or self.phase is not Phase.ENDED:
            self._sinks.start_grace()
        self.abort(SHUTDOWN if reason == "shutdown" else _CANCELLED)

    def abort(self, failure: Failure) -> None:
        """End the stream with `failure`, unless its outcome is already settled."""
        if self._aborted is None and self.phase in _LIVE:
            self._aborted = failure
            self._scope.cancel()
            self._race.cut()

    def withdraw(self) -> None:
        """Take the stream out with no `end`, for another day, once it waits with no output."""
        self._may_withdraw = True
        is_waiting = self.phase in (Phase.QUEUED, Phase.BACKOFF)
        if is_waiting and not (self._aborted or self._recovery.continues):
            self._move_to(Phase.WITHDRAWN)
            self._scope.cancel()

    def abandon(self) -> None:
        """Close its sockets and take it out with no `end`, as another daemon is to carry on."""
        self._is_abandoned = True
        self._scope.cancel()

    async def leave(self) -> None:
        """Cancel the stream unless it has ended, and wait for its end even if cancelled in turn.

        The socket closes at once. Only a slow required sink adds to that, by its grace at most.
        """
        if MOVES[self.phase]:
            self.cancel()
            with trio.CancelScope(shield=True):
                await self.wait_until_over()

    def release(self) -> None:
        """Leave nobody waiting, even if a bug kept the end from being sent."""
        self._shared.scheduler.leave(self._place, unused=True)
        self._sinks.close()
        if self.plan.allowance:
            self.plan.allowance.close()
        if not self.log.is_closed:
            self.log.close(None)
            self.phase = Phase.WITHDRAWN
            self._moved.wake()

    async def wait_until_hung_up(self) -> None:
        while self.phase in _LIVE:
            await self._moved.wait()

    async def wait_until_over(self) -> None:
        while MOVES[self.phase]:
            await self._moved.wait()

    async def wait(self) -> Result:
        if not MOVES[self.phase]:
            await trio.lowlevel.checkpoint()
        await self.wait_until_over()
        return self.result()

    def result(self) -> Result:
        return self.log.result().converted(self._conversion)

    def record(self) -> StreamRecord:
        plan, (upstream, model) = self.plan, self._target()
        return StreamRecord(
            id=self.id,
            owner=plan.owner,
            label=plan.label,
            detached=plan.detached,
            store=plan.store,
            created=plan.created,
            request=plan.encoded,
            phase=self.phase,
            upstream=upstream,
            model=model,
            end=self.log.end,
        )

    def status(self) -> StreamStatus:
        now, race, (upstream, model) = trio.current_time(), self._race, self._target()
        activity: Activity
        waiting_for = self._shared.scheduler.waiting_for(self._place)[1]
        if (phase := self.phase) is Phase.ATTEMPTING:
            activity, (deadline, clock) = race.activity(), race.next_named_expiry()
        elif phase is Phase.QUEUED:
            activity, clock = "queued", "queue"
            deadline = now + self.plan.queue_limit - self._time_queued()
        elif phase is Phase.BACKOFF:
            activity, (deadline, clock) = "backoff", race.next_named_expiry()
        else:
            activity, (deadline, clock) = "blocked", NEVER
        blocker = self._sinks.blocked_by() if activity == "blocked" else None
        if activity == "blocked" and phase is Phase.ATTEMPTING and not blocker:
            waiting_for = "memory"
        last_event = race.last_event
        return StreamStatus(
            id=self.id,
            owner=self.plan.owner,
            label=self.plan.label,
            detached=self.plan.detached,
            upstream=upstream,
            model=model,
            phase=activity,
            waiting_for=waiting_for,
            age=now - self._recovery.accepted,
            seq=len(self.log.items) + (self.log.end is not None),
            last_event=None if last_event is None else now - last_event,
            think=race.clocks.think_spent,
            think_limit=_finite(race.clocks.think_limit),
            deadline=_finite(max(0.0, deadline - now)),
            clock=clock if deadline < math.inf else None,
            blocking_sink=blocker,
        )

    def progress(self) -> StreamProgress:
        timeline = tuple(self._recovery.timeline)
        return StreamProgress(self.status(), timeline, self._race.running(), self._timings())

    def mentions(self, search: str) -> bool:
        upstream = self._race.upstream or self._route[0]
        return matches_search(search, self.id, self.plan.label, self.plan.owner, upstream)

    def _timings(self) -> Timings:
        race, clocks = self._race, self._race.clocks
        began = _finite(race.origin - self._recovery.accepted)
        return Timings(
            self._time_queued(), race.first_token, clocks.think_in_all, clocks.elapsed, began
        )

    def _move_to(self, phase: Phase) -> None:
        assert phase in MOVES[self.phase], f"{self.phase} to {phase}"
        self.phase = phase
        self._moved.wake()

    def _time_queued(self) -> float:
        """All the time in which no other clock ran."""
        return max(0.0, trio.current_time() - self._recovery.accepted - self._race.clocks.elapsed)

    def _target(self) -> tuple[str, str | None]:
        """The upstream that it is at, waits for, or was at last; and the model there."""
        timeline, place = self._recovery.timeline, self._place
        if running := self._race.upstream:
            name = running
        elif timeline and not (place.line or place.is_seated):
            name = timeline[-1].upstream
        else:
            name = self._shared.scheduler.waiting_for(place)[0]
        return name, self.plan.model_at(name)

    def _make_end(self, failure: Failure | None) -> End:
        recovery, (upstream, model) = self._recovery, self._target()
        finish, finish_raw = (None, None) if failure else recovery.finish
        cost = recovery.cost
        if failure and (tap := self.plan.tap):
            tap.code, tap.wait = failure.code and self.plan.redact(failure.code), failure.wait
        return End(
            seq=len(self.log.items) + 1,
            status=failure.status if failure else "completed",
            reason=failure.reason if failure else None,
            detail=recovery.explain(upstream, failure),
            cause=failure.cause if failure else None,
            finish=finish,
            finish_raw=finish_raw,
            usage=Usage.sum([record.usage for record in recovery.timeline]),
            cost=cost,
            cost_estimated=bool(cost) and recovery.is_cost_estimated,
            upstream=upstream,
            model=model,
            attempts=len(recovery.timeline),
            timeline=tuple(recovery.timeline),
            timings=self._timings(),
            sink_errors=self._sinks.errors(),
        )

    def _close(self, end: End) -> None:
        if subscribers := self._shared.subscribers:
            event = Ended(self.record(), end, self.log.characters())
            for subscriber in subscribers:
                try:
                    subscriber(event)
                except Exception:
                    logger.exception("a subscriber failed on stream %s", self.id)
        if self._span:
            tracing.end_stream(self._span, self.id, self.plan, end)
        self.log.close(end)
        self._move_to(Phase.ENDED)

    def _as_failure(self, error: Exception) -> Failure:
        if isinstance(error, Failure):
            return error.bare()
        logger.error("stream %s hit a bug", self.id, exc_info=error)
        return Failure("internal", f"a bug in the supervisor or a dialect: {error!r}")


def _finite(seconds: float) -> float | None:
    return seconds if seconds < math.inf else None


def _size_of(chunk: Chunk) -> int:
    """Of a chunk that was read from a store, and shares nothing with a reply."""
    text = getattr(chunk, "text", None)
    return len(msgspec.json.encode(chunk)) if text is None else sys.getsizeof(text)
