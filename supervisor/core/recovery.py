"""What a stream's attempts have shown: the facts for `decide`, and news for the other streams."""

import random
from typing import cast

import msgspec
import trio

from supervisor.chunks import AttemptRecord, Citation, Finish, Opaque, Raw, Reasoning, Retry, Text
from supervisor.core.attempt import Attempt
from supervisor.core.decision import SILENCES, NextAttempt, Situation, decide, wait_after
from supervisor.core.health import NO_REPLICAS, Outage, Pace, Replica, Sign
from supervisor.core.log import StreamLog
from supervisor.core.plan import Plan
from supervisor.core.prepared import NO_PREFILL, Prefill
from supervisor.core.scheduler import Scheduler
from supervisor.wire.failures import Failure
from supervisor.wire.loops import without_loop

# How often a stream may be let off for 429s, a crowded server or outages that have since ended.
_MOST_EXCUSES = 20


class _Setback(msgspec.Struct, frozen=True, kw_only=True):
    """A failed attempt. Whether it counts can change, as others fare well or badly after it."""

    started: float
    detail: str
    was_probe: bool
    had_content: bool
    was_crowded_out: bool
    was_unsuited: bool
    is_own_mistake: bool
    sign: Sign
    outage: Outage | None
    # For a 429: the pace that it taught, and the wait that it asked for.
    pace: Pace | None
    wait: float

    @property
    def casts_suspicion(self) -> bool:
        # Where answers break off, that others have begun theirs shows nothing.
        if self.outage is None or self.sign is Sign.SURE or self.had_content:
            return False
        return self.outage.is_over and not self.outage.is_confirmed

    def is_excused(self, is_patient: bool) -> bool:
        if self.pace is not None:
            return self.pace.last_answer >= self.started - 1
        outage = self.outage
        return self.was_crowded_out or (
            is_patient and outage is not None and outage.is_proven and outage.is_over
        )


class Recovery:
    """Owns the history of one stream's attempts, and knows what its reader holds."""

    def __init__(self, id: str, plan: Plan, scheduler: Scheduler) -> None:
        self.timeline: list[AttemptRecord] = []
        self.prefill = NO_PREFILL
        self.last_replica: Replica | None = None
        self.excluded = NO_REPLICAS
        # The replicas that lacked the key, the model or the path.
        self._unsuited = NO_REPLICAS
        # Of the last attempt: our word for its finish and the provider's, and the reason.
        self.finish: tuple[Finish | None, str | None] = None, None
        self._why_cut = ""
        self._dollars: float | None = None
        self._has_unknown_cost = self.is_cost_estimated = False
        self._id = id
        self.accepted = trio.current_time()
        self._plan = plan
        self._scheduler = scheduler
        self._handover = plan.handover
        self._setbacks: dict[str, list[_Setback]] = {}
        # Since the last decision, the upstreams whose failure may pass. With twins, two can.
        self._may_recover: list[str] = []
        self._has_wrapped_up = False
        # What the reader holds, since the last discard.
        self._has_content = self._has_answer = self._has_thoughts = False
        self._only_text = True
        self._loop = ""

    @property
    def continues(self) -> bool:
        return self.prefill != NO_PREFILL

    @property
    def cost(self) -> float | None:
        """Dollars over all attempts. Where nothing has a price, not even a refusal reads as 0."""
        if self._has_unknown_cost:
            return None
        if self._dollars is None and self._plan.tariff_at(self._plan.first):
            return 0.0
        return self._dollars

    def note(self, attempt: Attempt, failure: Failure | None, origin: float) -> None:
        """Record how an attempt ended, for this stream and for the others of its upstream."""
        reply, seat = attempt.reply, attempt.seat
        self.timeline.append(record := attempt.record(failure.reason if failure else None, origin))
        if record.cost is not None:
            self._dollars = (self._dollars or 0.0) + record.cost
            self.is_cost_estimated |= record.cost_estimated
        elif attempt.bill.is_owed(record.reason, attempt.status):
            self._has_unknown_cost = True
        if attempt.is_heard:
            self.finish = cast(Finish, reply.finish_reason), reply.finish_raw
            self._why_cut = reply.finish_detail
            self._has_answer |= bool(reply.answers)
            self._has_thoughts |= bool(reply.thoughts)
            self._loop = attempt.loop.unit if attempt.loop else self._loop
            self._has_content |= bool(reply.answers or reply.thoughts or reply.states or reply.gaps)
            self._only_text &= reply.only_text and not reply.gaps
        if failure is None or failure.reason == "invalid":
            own = self._scheduler.limiters[seat.upstream].own_health.get(self._plan.scope)
            for health in (seat.replica, own[seat.url]) if own is not None else (seat.replica,):
                health.note_completion(attempt.started)
        if failure is not None and failure.reason == "hedged":
            if attempt.place.has_slot:
                # It is the first of the two, so it had a head start.
                seat.health.note_letdown(self._plan.config.retry, trio.current_time())
        elif failure is not None:
            setback, self.last_replica = self._report(attempt, failure), seat.replica
            self._setbacks.setdefault(seat.upstream, []).append(setback)
            if setback.was_unsuited:
                self._unsuited |= {seat.replica}
            if failure.transient:
                self._may_recover.append(seat.upstream)

    async def next_attempt(
        self, failure: Failure, log: StreamLog, budget: float
    ) -> NextAttempt | None:
        situation, plan = self._situation(budget), self._plan
        self._may_recover.clear()
        # Translating is dear, so an upstream is ruled out only once it has been chosen.
        while step := decide(failure, situation, plan.config.retry, random.random()):
            if await plan.try_prepare(step.upstreams[0], self._prefill_for(step, log)):
                break
            situation = situation.without(step.upstreams[0])
        return step

    def take(self, step: NextAttempt, log: StreamLog) -> bool:
        """Commit to `step`, and say whether the reader must discard what it holds."""
        if step.wraps_up:
            # The replica that has the reasoning in its cache is not one to avoid.
            self._has_wrapped_up, self.last_replica = True, None
        elif step.fresh_budget:
            self._handover = None
        self.prefill = self._prefill_for(step, log)
        self.excluded = NO_REPLICAS
        if step.only_other_replicas and self.last_replica:
            self.excluded = self._unsuited | {self.last_replica}
        if step.continues:
            return False
        discard = self._has_content
        self._has_content = self._has_answer = self._has_thoughts = self._has_wrapped_up = False
        self._only_text = True
        return discard

    async def take_over(self, log: StreamLog) -> tuple[str, bool]:
        """After another daemon's attempt was cut off: where the next one goes, and whether the
        reader must discard what it holds. Raises `Failure` if there is to be none."""
        plan, held, times = self._plan, set[type](), 1
        self._has_unknown_cost = True
        for chunk in log.items:
            if type(chunk) is Retry:
                times += chunk.reason == "interrupted"
                held = set() if chunk.discard else held
            elif type(chunk) is not Raw:
                held.add(type(chunk))
        # The limit also stops a request that brings down every node that takes it.
        if plan.recover != "fail" and times < plan.config.retry.attempts:
            if plan.recover == "restart" or held <= {Reasoning, Opaque}:
                return plan.first, bool(held)
            self.prefill = Prefill(log.so_far().text)
            self._has_content = self._has_answer = True
            for name in plan.route:
                if not (
                    plan.config.upstreams[name].prefill and held <= {Text, Reasoning, Citation}
                ):
                    plan.rule_out(name, "it cannot carry on from the answer so far")
                elif plan.may_go_to(name):
                    await plan.try_prepare(name, self.prefill)
            if able := list(filter(plan.may_go_to, plan.route)):
                return able[0], False
        raise Failure("interrupted", "its node stopped before it had ended")

    def explain(self, upstream: str, failure: Failure | None) -> str | None:
        """The `detail` of the end: what went wrong last, and then with the other upstreams."""
        if failure is None:
            is_cut = self.finish[0] == "other"
            return self._plan.redact(f"{upstream}: the model {self._why_cut}") if is_cut else None
        is_ours = failure.reason in ("sink", "storage", "budget", "forbidden", "interrupted")
        if is_ours or failure.status == "cancelled":
            return failure.detail
        earlier = [
            f"{name}: {setbacks[-1].detail}"
            for name, setbacks in self._setbacks.items()
            if name != upstream or failure.reason == "queue"
        ]
        return self._plan.redact(
            ". Before that, ".join([f"{upstream}: {failure.detail}", *earlier])
        )

    def _prefill_for(self, step: NextAttempt, log: StreamLog) -> Prefill:
        if not step.wraps_up:
            return Prefill(log.so_far().text) if step.continues else NO_PREFILL
        thoughts = log.so_far().reasoning
        return Prefill(thoughts=without_loop(thoughts, self._loop) if self._loop else thoughts)

    def _situation(self, budget: float) -> Situation:
        plan, name, now = self._plan, self.timeline[-1].upstream, trio.current_time()
        demand = plan.demand(plan.route)._replace(longest_wait=budget)

        def is_passed_over(name: str) -> bool:
            return self._scheduler.is_passed_over(plan.target(name), demand, now)

        # The first upstream is among them, last, if it was passed over.
        untried = [n for n in (*plan.route[1:], plan.first) if n != name and self._is_untried(n)]
        untried.sort(key=is_passed_over)
        may_continue = plan.recover == "continue" and self._has_answer and self._only_text
        last, replicas = self._setbacks[name][-1], self._scheduler.limiters[name].replicas
        others = {replicas[url] for url in plan.target(name).urls} - self._unsuited
        states = {replica.state for replica in others if replica is not self.last_replica}
        awaited = [n for n in dict.fromkeys((*plan.route, name)) if self._is_worth_waiting(n, now)]
        return Situation(
            upstream=name,
            tries=self._tries(name),
            cooling=self.last_replica is not None and is_passed_over(name),
            has_other_replica="up" in states,
            may_suit_other_replica=(
                last.was_unsuited and not self.continues and bool(states - {"down"})
            ),
            is_own_mistake=last.is_own_mistake,
            was_crowded_out=last.was_crowded_out and self._has_excuses(name),
            fallbacks=tuple(untried),
            worth_waiting_for=tuple(awaited),
            handover=self._handover,
            can_wrap_up=(
                plan.config.upstreams[name].wrap_up
                and self._has_thoughts
                and not self._has_wrapped_up
            ),
            was_wrapping_up=bool(self.prefill.thoughts),
            recover=plan.recover,
            answered=self._has_answer,
            can_continue=frozenset(
                n for n in (name, *plan.route) if may_continue and plan.config.upstreams[n].prefill
            ),
            budget=budget,
        )

    def _is_untried(self, name: str) -> bool:
        """A twin that failed first has not had its retries yet."""
        allowed = self._plan.config.retry.attempts if name in self._may_recover else 1
        return self._tries(name) < allowed

    def _tries(self, name: str) -> int:
        setbacks, is_patient = self._setbacks.get(name, ()), self._plan.max_outage > 0
        if not self._has_excuses(name):
            return len(setbacks)
        return sum(not setback.is_excused(is_patient) for setback in setbacks)

    def _is_suspect(self, name: str) -> bool:
        """Whether `name` has twice failed this request, and gone on to answer others."""
        occasions = {
            id(setback.outage if setback.outage and setback.outage.is_proven else setback)
            for setback in self._setbacks.get(name, ())
            if setback.casts_suspicion
        }
        return len(occasions) >= 2

    def _has_excuses(self, name: str) -> bool:
        # A whole outage is one excuse, however many probes it took.
        occasions = {id(setback.outage or setback) for setback in self._setbacks.get(name, ())}
        return len(occasions) <= _MOST_EXCUSES

    def _is_worth_waiting(self, name: str, now: float) -> bool:
        """Whether `name` last failed in a way that will pass, and this stream can wait for that."""
        if not (self._plan.max_outage and (setbacks := self._setbacks.get(name))):
            return False
        last, max_outage = setbacks[-1], self._plan.max_outage
        # With one attempt, a request that the server may have seen is sent again only as a probe.
        if self._plan.config.retry.attempts == 1 and not (last.was_probe or last.sign is Sign.SURE):
            return False
        if last.pace is not None:
            since = next(setback.started for setback in setbacks if setback.pace is not None)
            return now + last.wait < since + max_outage
        if (outage := last.outage) is None or not self._has_excuses(name):
            return False
        if outage.is_over:
            return outage.is_proven
        # With no other witness, the server's word will do. So will a queue that has yet to find
        # out, if nobody has been answered since this stream first failed.
        is_likely = last.sign is Sign.LIKELY or (
            setbacks[0].outage is outage and self._scheduler.is_awaited(name)
        )
        is_believed = outage.is_proven or (is_likely and not self._is_suspect(name))
        return is_believed and now < outage.patience_ends(self.accepted, max_outage)

    def _report(self, attempt: Attempt, failure: Failure) -> _Setback:
        """Tell the upstream's other streams. One request's own timeout or mistake says nothing
        of the upstream, and its own key or model speaks only for those that choose the same."""
        plan, seat, now = self._plan, attempt.seat, trio.current_time()
        limiter, policy = self._scheduler.limiters[seat.upstream], plan.config.retry
        sign, outage, pace, wait = _sign(attempt, failure), None, None, 0.0
        scope = plan.scope if seat.upstream == plan.first else None
        is_silent = failure.reason in (*SILENCES, "think") and attempt.first_content is None
        was_crowded_out = is_silent and seat.replica.note_silence(
            attempt.started, now - attempt.started, attempt.answers_before
        )
        if failure.cause == "rate_limit":
            wait = wait_after(failure, self._tries(seat.upstream) + 1, policy, jitter=1)
            pace = limiter.pace_to_teach(scope)
            pace.note_refusal(self._id, wait, seat.since, now)
        is_own_clock = failure.status == "timed_out" and failure.reason in plan.own_limits
        is_blameless = (
            was_crowded_out or attempt.is_blameless or (is_own_clock and sign is not Sign.SURE)
        )
        is_no_witness = (
            sign in (Sign.MAYBE, Sign.LIKELY)
            and not seat.is_probe
            and self._is_suspect(seat.upstream)
        )
        # A server that lacks the configured model fails every request alike.
        is_about_request = failure.cause in (None, "request", "context") and attempt.status != 404
        if is_blameless or is_no_witness or is_about_request:
            outage = seat.health.outage if sign is not Sign.NONE else None
        elif scope is None or sign is not Sign.NONE:
            is_shared = scope is None or sign is Sign.SURE or seat.replica.state == "down"
            health = seat.replica if is_shared else limiter.start_own_health(seat.url, scope)
            known = [setback.outage for setback in self._setbacks.get(seat.upstream, ())]
            is_news = health.outage is None or health.outage not in known
            outage = health.note_failure(
                self._id, sign, policy, attempt.started, now, is_news=is_news
            )
            if outage and seat.is_probe and not known:
                outage.is_confirmed = True
            if attempt.first_content is not None:
                health.note_broken_answer(attempt.started, now)
        return _Setback(
            started=attempt.started,
            detail=failure.detail,
            was_probe=seat.is_probe,
            had_content=attempt.first_content is not None,
            was_crowded_out=was_crowded_out,
            was_unsuited=attempt.status in (401, 403, 404, 405) and not failure.transient,
            is_own_mistake=self.blames_request(attempt, failure),
            sign=sign,
            outage=outage,
            pace=pace,
            wait=wait,
        )

    def blames_request(self, attempt: Attempt, failure: Failure) -> bool:
        """What a fallback refuses may be its own shortcoming, and so may a wrong URL or model."""
        if failure.cause != "request" or attempt.seat.upstream != self._plan.first:
            return False
        status = attempt.status or 0
        if status == 404:
            return self._plan.has_own_model
        return status != 405 and not 300 <= status < 400


def _sign(attempt: Attempt, failure: Failure) -> Sign:
    if failure.cause != "unavailable" or not failure.transient or attempt.is_blameless:
        return Sign.NONE
    if attempt.was_unreachable:
        return Sign.SURE
    return Sign.LIKELY if attempt.status in (502, 503, 529) else Sign.MAYBE
