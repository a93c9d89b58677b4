"""After a failure, what next? These rules are pure functions of a `Situation`."""

import functools

import msgspec

from supervisor.config import RetryPolicy
from supervisor.request import Recover
from supervisor.wire.failures import Failure

SILENCES = ("first_token", "idle", "stall")
# Another upstream is a better bet than this one again.
_MOVE_ON = (*SILENCES, "repetition")
_UPSTREAM_FAULTS = ("connect", "http", "upstream", "truncated", "malformed", "empty", *_MOVE_ON)
_WORTH_ANOTHER_TRY = (*_UPSTREAM_FAULTS, "invalid")

# Seconds: between tries, and between those of a stream that is waiting out an outage.
_LONGEST_BACKOFF = 60.0
_LONGEST_PAUSE = 10.0


class Situation(msgspec.Struct, frozen=True, kw_only=True):
    """The facts that `decide` goes by."""

    upstream: str
    # The attempts on it that count, and whether it is now being passed over.
    tries: int = 1
    cooling: bool = False
    has_other_replica: bool = False
    # Whether its replica lacked the key, the model or the path, and another is yet to be asked.
    may_suit_other_replica: bool = False
    # Whether the request itself is at fault, or only stood too long in the server's own queue.
    is_own_mistake: bool = False
    was_crowded_out: bool = False
    # Those not yet tried that may take the request, the best first.
    fallbacks: tuple[str, ...] = ()
    # Those that are out or rate-limited, if this stream can wait for them.
    worth_waiting_for: tuple[str, ...] = ()
    # The `on_think_timeout` upstream, until it has been used.
    handover: str | None = None
    # Whether this upstream can be made to answer from its reasoning, and whether it just was.
    can_wrap_up: bool = False
    was_wrapping_up: bool = False
    recover: Recover = "fail"
    # Whether the reader holds any answer, and the upstreams that could carry on from it.
    answered: bool = False
    can_continue: frozenset[str] = frozenset()
    # Seconds left on the think and total clocks, whichever has fewer.
    budget: float = float("inf")
    # False once this upstream is ruled out, as when a reload has forbidden it.
    may_repeat: bool = True

    def without(self, name: str) -> "Situation":
        return msgspec.structs.replace(
            self,
            fallbacks=tuple(other for other in self.fallbacks if other != name),
            worth_waiting_for=tuple(other for other in self.worth_waiting_for if other != name),
            handover=None if self.handover == name else self.handover,
            may_repeat=self.may_repeat and name != self.upstream,
            can_continue=self.can_continue - {name},
            can_wrap_up=self.can_wrap_up and name != self.upstream,
            may_suit_other_replica=self.may_suit_other_replica and name != self.upstream,
        )


class NextAttempt(msgspec.Struct, frozen=True):
    """Where it may go, the best first, and after how long.

    If it `continues`, it carries on from the output so far: from the reasoning if it `wraps_up`,
    and else from the answer. If it `is_queueing`, the stream is only waiting for its upstream,
    and the time since it last left the queue is not held against it.
    """

    upstreams: tuple[str, ...]
    delay: float = 0.0
    continues: bool = False
    wraps_up: bool = False
    fresh_budget: bool = False
    is_queueing: bool = False
    only_other_replicas: bool = False


def decide(
    failure: Failure, now: Situation, policy: RetryPolicy, jitter: float
) -> NextAttempt | None:
    """The next attempt, or None if the stream ends here. `jitter` is between 0 and 1."""
    if now.was_wrapping_up:
        return _after_wrap_up(failure, now, policy, jitter)
    if now.was_crowded_out and now.may_repeat and not (now.fallbacks or now.answered):
        return NextAttempt((now.upstream,), is_queueing=True)
    if failure.reason in ("think", "repetition") and not now.answered:
        if now.can_wrap_up:
            return NextAttempt((now.upstream,), continues=True, wraps_up=True, fresh_budget=True)
        return _hand_over(now)
    if now.may_suit_other_replica and policy.attempts > 1:
        return NextAttempt((now.upstream, *now.fallbacks), only_other_replicas=True)
    return _try_again(failure, now, policy, jitter)


def _hand_over(now: Situation) -> NextAttempt | None:
    return None if now.handover is None else NextAttempt((now.handover,), fresh_budget=True)


def _after_wrap_up(
    failure: Failure, now: Situation, policy: RetryPolicy, jitter: float
) -> NextAttempt | None:
    step = _try_again(failure, now, policy, jitter)
    if now.answered:
        may_restart = now.recover == "restart" and _may_try_again(failure, now)
        return (_hand_over(now) if may_restart else None) or step
    if failure.reason not in ("think", *_WORTH_ANOTHER_TRY):
        return None
    if now.handover or not (failure.transient and failure.cause in ("unavailable", "rate_limit")):
        return _hand_over(now)
    # With nobody to hand over to, the reasoning is worth another try.
    if step and step.upstreams[0] == now.upstream:
        return msgspec.structs.replace(
            step, upstreams=(now.upstream,), continues=True, wraps_up=True
        )
    return step


def _may_try_again(failure: Failure, now: Situation) -> bool:
    if failure.reason not in _WORTH_ANOTHER_TRY or (now.is_own_mistake and not failure.transient):
        return False
    # Once there is an answer, the reader decides. One with a hole in it has been delivered whole.
    if now.answered and (now.recover == "fail" or failure.reason == "malformed"):
        return False
    is_bad_answer = now.answered and failure.reason in ("repetition", "invalid")
    return not (is_bad_answer and now.recover == "continue")


def _try_again(
    failure: Failure, now: Situation, policy: RetryPolicy, jitter: float
) -> NextAttempt | None:
    """The same upstream, or else a fallback, or else one that is worth waiting for."""
    if not _may_try_again(failure, now):
        return None
    continues = now.answered and now.recover == "continue"

    def able(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if not continues or name in now.can_continue)

    fallbacks, awaited = able(now.fallbacks), able(now.worth_waiting_for)
    is_elsewhere = now.has_other_replica and failure.cause != "rate_limit"
    delay = 0.0 if is_elsewhere else wait_after(failure, now.tries, policy, jitter)
    # Better to wait for a replica that is busy than to spend every attempt on this one.
    again = functools.partial(NextAttempt, only_other_replicas=is_elsewhere)
    moves_on = now.cooling or (failure.reason in _MOVE_ON and not now.has_other_replica)
    if (
        failure.transient
        and now.may_repeat
        and now.tries < policy.attempts
        and delay < now.budget
        and able((now.upstream,))
        and not (fallbacks and moves_on)
    ):
        is_queueing = now.upstream in awaited
        return again((now.upstream, *fallbacks), delay, continues, is_queueing=is_queueing)
    if fallbacks:
        return NextAttempt(fallbacks, 0.0, continues, is_queueing=now.upstream in awaited)
    if awaited:
        delay = delay if failure.wait and len(awaited) == 1 else min(delay, _LONGEST_PAUSE)
        # With `backoff = "off"`, this would otherwise spin.
        return again(awaited, max(delay, 0.25), continues, is_queueing=True)
    return None


def wait_after(failure: Failure, tries: int, policy: RetryPolicy, jitter: float) -> float:
    """The server's hint, or else a back-off that doubles, less up to half for jitter."""
    if failure.wait is not None:
        return float(failure.wait)
    doubled = policy.backoff * 2.0 ** min(max(tries, 1) - 1, 30)
    return min(doubled, max(_LONGEST_BACKOFF, policy.backoff)) * (1 - jitter / 2)
