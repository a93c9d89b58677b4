"""How an upstream is doing: each replica's health and load, and the pace that its 429s teach.

There is no I/O here and no clock: every method is told the time.
"""

import enum
import math
from collections import deque
from typing import Literal

import msgspec

from supervisor.config import RetryPolicy

State = Literal["up", "suspect", "down"]
_Event = Literal["failed", "kept failing", "answered", "completed"]

# Any other event leaves the state as it is.
_MOVES: dict[tuple[State, _Event], State] = {
    ("up", "failed"): "suspect",
    ("up", "kept failing"): "down",
    ("suspect", "kept failing"): "down",
    ("suspect", "completed"): "up",
    ("down", "answered"): "suspect",
    ("down", "completed"): "up",
}

# Seconds between the probes of a paused queue, at least and at most.
_PROBE_INTERVALS = 0.25, 5.0
# Seconds without a request after which what we knew of an upstream is out of date.
_MEMORY = 120.0
# One stray Retry-After should not shut an upstream for a day.
_LONGEST_HOLD = 300.0


class Sign(enum.IntEnum):
    """How surely a failure shows that the server is out, and that the request is not to blame."""

    # Such as a 429 or a bad key: the server is there.
    NONE = 0
    # A 500, silence or a broken stream, which one request can cause.
    MAYBE = 1
    # It says itself that it is unavailable.
    LIKELY = 2
    # It could not be reached, so it never saw the request.
    SURE = 3


class Outage(msgspec.Struct, eq=False):
    """A run of failures with no answer between them. `is_proven` once no request can be blamed."""

    began: float
    last_failure: float
    # When the first request to fail was sent.
    first_sent: float = -math.inf
    failures: int = 0
    is_proven: bool = False
    # A probe that had never failed before did, so it is not just a few requests that fail.
    is_confirmed: bool = False
    is_over: bool = False
    _streams: set[str] = msgspec.field(default_factory=set)

    def add(self, stream: str, sign: Sign, policy: RetryPolicy, now: float) -> None:
        self.failures, self.last_failure = self.failures + 1, now
        if not self.is_proven:
            self._streams.add(stream)
            witnesses = {Sign.SURE: 1, Sign.LIKELY: 2}.get(sign, max(2, policy.cooldown_after))
            self.is_proven = len(self._streams) >= witnesses

    def patience_ends(self, accepted: float, max_outage: float) -> float:
        """A stream that came late waits as long as the others did."""
        return max(self.began, accepted) + max_outage


class Replica:
    """Owns the health and the load of one server."""

    def __init__(self) -> None:
        self.state: State = "up"
        self.outage: Outage | None = None
        self.active = 0
        # In a cluster: the seats that other nodes have, and those kept for nodes that asked first.
        self.elsewhere = self.promised = 0
        self.probes = 0
        self.last_start = self.cool_until = self.probe_at = self.shunned_until = -math.inf
        self._letdowns = 0
        # How many requests it can take without their timing out in a queue of its own.
        self.window = math.inf
        self.answers = 0
        self._last_wait = self._too_long = 0.0
        # The latest start of any attempt that has been answered.
        self._reached = -math.inf
        # Since the last completion: how many failures, and two of the streams that had them.
        self._failures = 0
        self._failed: set[str] = set()
        # Also since then: when an answer first broke off, and whether one begun later did too.
        self._first_break, self._breaks_answers = math.inf, False

    def is_cooling(self, now: float) -> bool:
        return self.state == "down" and (now < self.cool_until or self.probes > 0)

    def next_probe(self) -> float:
        """A probe that hangs is joined by another, after ever longer waits."""
        patience = _PROBE_INTERVALS[1] * 2.0 ** min(self.probes - 1, 10)
        return max(self.probe_at, self.last_start + patience) if self.probes else self.probe_at

    def is_ailing(self, now: float) -> bool:
        return self.outage is not None and now < self.outage.last_failure + _MEMORY

    def paused_until(self, accepted: float, max_outage: float) -> float:
        """Until when those who can wait out an outage leave this server to one probe at a time."""
        outage = self.outage
        is_out = self.state == "down" and outage is not None and outage.is_proven
        return outage.patience_ends(accepted, max_outage) if outage and is_out else -math.inf

    def note_answer(self, started: float, waited: float) -> None:
        """An attempt has had its first content."""
        # While it is not down, nobody is kept waiting by doubting an answer that may break too.
        is_doubted = self._breaks_answers if self.state == "down" else self._first_break < math.inf
        if not (is_doubted or self._predates_outage(started)):
            self._move("answered")
            self._end_outage()
        self.answers, self._last_wait = self.answers + 1, waited
        self._letdowns, self.shunned_until = 0, -math.inf
        self._reached = max(self._reached, started)
        if waited < self._too_long / 2 and self.active + 1 > self.window:
            self.window += 1 / self.window

    def note_completion(self, started: float) -> None:
        if not self._predates_outage(started):
            self._move("completed")
            self._end_outage()
            self._failures, self._failed = 0, set()
            self._first_break, self._breaks_answers = math.inf, False

    def note_letdown(self, policy: RetryPolicy, now: float) -> None:
        """It failed, or lost to a twin. For a while, one that is no busier is preferred."""
        self.shunned_until = now + policy.cooldown * 2 ** min(self._letdowns, 4)
        self._letdowns += 1

    def note_broken_answer(self, started: float, now: float) -> None:
        """If it goes on breaking them off, only a whole answer shows that it is back."""
        self._breaks_answers |= started >= self._first_break
        self._first_break = min(self._first_break, now)

    def note_failure(
        self,
        stream: str,
        sign: Sign,
        policy: RetryPolicy,
        started: float,
        now: float,
        *,
        is_news: bool,
    ) -> Outage | None:
        """Returns the outage that this may be part of. A stream failing again is no news."""
        self.note_letdown(policy, now)
        self._failures += 1
        if len(self._failed) < 2:
            self._failed.add(stream)
        # One request that fails again and again says nothing about the others.
        is_shared = sign is Sign.SURE or len(self._failed) >= min(2, policy.cooldown_after)
        if self._failures >= policy.cooldown_after and is_shared:
            if is_news or sign is Sign.SURE or self.state != "down":
                self.cool_until = now + policy.cooldown
            self._move("kept failing")
        else:
            self._move("failed")
        if sign is Sign.NONE or (self.outage and started > self.outage.last_failure + _MEMORY):
            self._end_outage()
        if sign is not Sign.NONE:
            self.outage = self.outage or Outage(now, now, started)
            self.outage.add(stream, sign, policy, now)
            least, most = _PROBE_INTERVALS
            self.probe_at = now + min(max((now - self.outage.began) / 2, least), most)
        return self.outage

    def note_silence(self, started: float, waited: float, answers_before: int) -> bool:
        """An attempt has timed out with no content. Says whether it was only standing in the
        server's own queue, as shown by earlier ones that were answered after nearly as long."""
        served, was_overtaken = self.answers - answers_before, self._reached > started + waited / 10
        if not served or was_overtaken or self._last_wait < waited / 3:
            return False
        self.window, self._too_long = max(1, min(self.window, served // 2)), waited
        return True

    def _predates_outage(self, started: float) -> bool:
        """A server that takes no new requests may still finish those that it has."""
        return self.outage is not None and started < self.outage.first_sent

    def _end_outage(self) -> None:
        if self.outage is not None:
            self.outage.is_over, self.outage = True, None

    def _move(self, event: _Event) -> None:
        self.state = _MOVES.get((self.state, event), self.state)


# Shared, as each empty set takes 216 bytes.
NO_REPLICAS = frozenset[Replica]()


class Pace:
    """Owns what 429s have taught: a hold, and then a rate that grows until the next one."""

    def __init__(self) -> None:
        self.rate = math.inf
        self.held_until = self.asked_until = self.last_answer = -math.inf
        # As asked of this node itself, and not of another in its cluster.
        self.refused_until = -math.inf
        self._next_start = self._cut_at = -math.inf
        # What the server was taking, a second, when it last refused.
        self._ceiling = 0.0
        # When recent requests started, and which of those were refused.
        self._starts: deque[float] = deque(maxlen=4096)
        self._refusals: deque[float] = deque(maxlen=4096)
        self._wait = 0.0
        self._last_refused = ""

    def opens_at(self) -> float:
        return max(self.held_until, self._next_start)

    def is_forgotten(self, now: float) -> bool:
        return now > max(self.opens_at(), self.asked_until) + _MEMORY

    def note_start(self, now: float) -> None:
        if self.is_forgotten(now):
            self.rate = math.inf
        elif self._wait:
            self._learn(now)
        self._starts.append(now)
        self._next_start = now + 1 / self.rate

    def forget_start(self, started: float) -> None:
        """Nothing was sent after all, so the next may go in its place."""
        if self._starts[-1] == started:
            self._next_start = started

    def note_answer(self, now: float) -> None:
        self.last_answer = now
        if now >= self.held_until:
            self.asked_until = -math.inf
        if self.rate < math.inf and now >= self.held_until:
            # Quickly back to what it is known to take, warily past that, and then quicker again.
            excess = self.rate / self._ceiling - 0.95 if self._ceiling else -1
            self.rate += 0.5 if excess < 0 else min(0.5, 0.01 + excess / 10)
            self._next_start = min(self._next_start, self._starts[-1] + 1 / self.rate)
            if self.rate > max(100 * self._ceiling, 1000):
                self.rate = math.inf

    def note_refusal(self, stream: str, wait: float, started: float, now: float) -> None:
        if stream == self._last_refused and self.last_answer > self._cut_at:
            # Only this one is being refused, which is no reason to hold the others.
            return
        self._last_refused, self.refused_until = stream, max(self.refused_until, now + wait)
        self._refusals.append(started)
        self.hold(wait, now, started)

    def hold(self, wait: float, now: float, started: float | None = None) -> None:
        """For a 429 to a request that `started` then, or to one of another node."""
        # Those that were already under way tell of the old rate, which has been halved once.
        is_news = now >= self.held_until if started is None else started > self._cut_at
        self.asked_until = max(self.asked_until, now + wait)
        self.held_until = max(self.held_until, now + min(wait, _LONGEST_HOLD))
        if is_news:
            self._cut_at, self._wait = now, max(min(wait, _LONGEST_HOLD), 0.05)

    def _learn(self, now: float) -> None:
        """Set the rate as a hold ends. By now it is known which requests were refused."""
        wait, self._wait = self._wait, 0.0
        since = self._cut_at - 5 * max(wait, 1)
        starts = [start for start in self._starts if start >= since]
        taken = max(0, len(starts) - sum(start >= since for start in self._refusals))
        self._ceiling = taken / max(self._cut_at - starts[0], wait) if taken else 0.0
        self.rate = max(min(self.rate, self._ceiling) / 2, 1 / max(wait, 1))
