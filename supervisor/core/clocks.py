"""The clocks: four for each attempt, and `think` and `total` for the stream.

A read only notes the time. The stream's task sleeps until the nearest deadline, which is brought
forward when one comes sooner. One that has moved away expires, finds nothing due, and is set again.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Self, cast

import trio

from supervisor.chunks import Cause, Clock
from supervisor.wire.failures import Failure
from supervisor.wire.output import ReplyBuilder

# When a clock runs out, and its name. One with no name only ends the wait for trailing events.
Expiry = tuple[float, str]
NEVER: Expiry = math.inf, ""

_COMPLAINTS = {
    "queue": "no slot came free within",
    "connect": "could not connect within",
    "first_token": "no first token within",
    "idle": "silent for",
    "stall": "no content for",
    "think": "still thinking after",
    "total": "not finished after",
}


def timed_out(clock: str, limit: float) -> Failure:
    detail = f"{_COMPLAINTS[clock]} {limit:g} s; raise timeouts.{clock} to wait longer"
    transient = clock not in ("queue", "think", "total")
    cause: Cause | None = "unavailable" if transient else None
    return Failure(cast(Clock, clock), detail, "timed_out", transient, cause)


class Stage(enum.Enum):
    CONNECTING = enum.auto()
    SENT = enum.auto()
    FLOWING = enum.auto()
    BLOCKED = enum.auto()
    FINISHED = enum.auto()
    MARKED = enum.auto()


# Seconds to wait after a finish reason, for the usage and the end marker; and after the marker,
# for the end of the HTTP response, without which the connection cannot be used again.
_LAST_WAITS = {Stage.FINISHED: 2.0, Stage.MARKED: 0.05}


class AttemptClocks:
    """Owns `connect`, `first_token`, `idle` and `stall`. The `stage` says which of them run."""

    __slots__ = (
        "_content", "_entered", "_idle_since", "_now", "_on_sooner", "_stall_since", "last_event",
        "limits", "stage",
    )  # fmt: skip

    def __init__(self, limits: Mapping[str, float], on_sooner: Callable[[], None]) -> None:
        self.limits = limits
        self.last_event: float | None = None
        self._on_sooner = on_sooner
        # A third of the cost of `trio.current_time`, for what every read does.
        self._now = trio.lowlevel.current_clock().current_time
        self._content = 0
        # Until a transport says that it is connecting, assume that it need not.
        self.stage = Stage.SENT
        self._entered = self._idle_since = self._stall_since = self._now()

    def enter(self, stage: Stage) -> None:
        is_sooner, self.stage = stage is not self.stage, stage
        self._entered = self._idle_since = self._stall_since = self._now()
        if is_sooner:
            self._on_sooner()

    def note_events(self, reply: ReplyBuilder, is_last: bool) -> None:
        """A read has finished at least one event. After the last, nothing is left to wait for."""
        self.last_event = self._idle_since = self._now()
        content = reply.answers + reply.thoughts
        if is_new := content != self._content:
            self._content, self._stall_since = content, self._idle_since
        if (reply.finish_reason is not None or reply.ended) and reply.is_over:
            if reply.ended and is_last:
                self.stage, self._entered = Stage.MARKED, self._idle_since
            elif is_new or reply.ended or self.stage is not Stage.FINISHED:
                self.enter(Stage.MARKED if reply.ended else Stage.FINISHED)
        elif is_new and self.stage is not Stage.FLOWING:
            before, self.stage = self.stage, Stage.FLOWING
            if before is not Stage.SENT:
                self._on_sooner()

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Stop them all: a full reader is not the upstream's fault."""
        stage, self.stage, began = self.stage, Stage.BLOCKED, self._now()
        try:
            yield
        finally:
            self.stage, lost = stage, self._now() - began
            self._entered += lost
            self._idle_since += lost
            self._stall_since += lost
            self._on_sooner()

    def next_expiry(self) -> Expiry:
        stage, limits, entered = self.stage, self.limits, self._entered
        if stage is Stage.SENT or stage is Stage.FLOWING:
            first = entered + limits["first_token"] if stage is Stage.SENT else math.inf
            idle, stall = self._idle_since + limits["idle"], self._stall_since + limits["stall"]
            return min((first, "first_token"), (idle, "idle"), (stall, "stall"))
        if stage is Stage.CONNECTING:
            return entered + limits["connect"], "connect"
        return NEVER if stage is Stage.BLOCKED else (entered + _LAST_WAITS[stage], "")


class Thinking(enum.Enum):
    NO = enum.auto()
    YES = enum.auto()
    # Heartbeats in mid-answer: thinking if reasoning follows, and not if the answer does.
    MAYBE = enum.auto()


class StreamClocks:
    """Owns `think` and `total`. They stand still except within a `with running(…)` block."""

    __slots__ = (
        "_now", "_running_since", "_spent_on_old_budgets", "_think_spent", "_thinking_since",
        "_total_spent", "think_limit", "thinking", "total_limit",
    )  # fmt: skip

    def __init__(self, total: float) -> None:
        self.total_limit = total
        self.think_limit = math.inf
        self.thinking = Thinking.NO
        self._total_spent = self._think_spent = self._spent_on_old_budgets = 0.0
        # When the present stretch of running, and of thinking, began.
        self._running_since = self._thinking_since = math.inf
        self._now = trio.lowlevel.current_clock().current_time

    @property
    def elapsed(self) -> float:
        return self._total_spent + max(0.0, self._now() - self._running_since)

    @property
    def think_spent(self) -> float:
        """Seconds of the present budget that are gone."""
        return self._think_spent + max(0.0, self._now() - self._thinking_since)

    @property
    def think_in_all(self) -> float:
        return self._spent_on_old_budgets + self.think_spent

    @property
    def budget_left(self) -> float:
        """The longest wait that would leave any time for another attempt."""
        return min(self.total_limit - self.elapsed, self.think_limit - self.think_spent)

    def renew_think_budget(self) -> None:
        self._spent_on_old_budgets, self._think_spent = self.think_in_all, 0.0

    def forgive(self) -> None:
        """Take all the time so far for queueing."""
        self._total_spent = self._think_spent = self._spent_on_old_budgets = 0.0

    def running(self, thinking: Thinking) -> Self:
        self.thinking = thinking
        return self

    def __enter__(self) -> None:
        self._running_since = self._now()
        self._thinking_since = math.inf if self.thinking is Thinking.NO else self._running_since

    def __exit__(self, *_: object) -> None:
        self._turn(Thinking.NO)
        self._total_spent, self._running_since = self.elapsed, math.inf

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Stop `think` alone."""
        since, began = self._thinking_since, trio.current_time()
        self._thinking_since = math.inf
        try:
            yield
        finally:
            self._thinking_since = since + trio.current_time() - began

    def note_events(self, *, answered: bool, thought: bool, answering: bool) -> bool:
        """Of one read: whether it had any answer, any reasoning, and an answer last of all.
        Returns whether the deadline may have come nearer."""
        before = self.thinking
        if thought and self.thinking is Thinking.MAYBE:
            self.thinking = Thinking.YES
        if answered:
            if self.thinking is Thinking.MAYBE:
                self._thinking_since = math.inf
            self._turn(Thinking.NO)
            # Only a busy event loop lets an answer in past the limit, which is not its fault.
            self._think_spent = min(self._think_spent, self.think_limit)
        if not answering and self.thinking is Thinking.NO:
            self._turn(Thinking.YES if thought else Thinking.MAYBE)
        return self.thinking not in (before, Thinking.NO)

    def _turn(self, thinking: Thinking) -> None:
        self._think_spent, self.thinking = self.think_spent, thinking
        self._thinking_since = math.inf if thinking is Thinking.NO else self._now()

    def next_expiry(self) -> Expiry:
        # A pause that may yet cost nothing does not depend on what was spent before it.
        spent = 0.0 if self.thinking is Thinking.MAYBE else self._think_spent
        think = self._thinking_since + self.think_limit - spent
        total = self._running_since + self.total_limit - self._total_spent
        return (think, "think") if think <= total else (total, "total")


def time_to_catch_up(deadline: float) -> float:
    """A loop that is late for `deadline` has been busy, and what arrived meanwhile was in time.
    These seconds are for taking that in."""
    late = trio.current_time() - deadline
    return min(max(8 * late, 0.01), 1.0) if late > 1e-6 else 0.0
