"""Limits that several nodes share. The rules stay with the scheduler and the accounts.

Each node posts its `Stake` in a topic, such as an upstream or a key, on a `Board`, and sees a copy
of the others'. It seats a stream by that copy. Before the stream is sent, the board checks its
`Claim`s against the true counts, and if they fail, the stream goes back to the front of its line.
"""

import bisect
import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

import trio

from supervisor.core.health import Replica
from supervisor.core.records import STARTS, Allowance, Claim, Others, Stake
from supervisor.core.scheduler import Place, Scheduler, Seat, UpstreamLimiter

_TOPIC = "upstream:"
_HOLD = "hold:"


class Board(Protocol):
    def touch(self) -> None:
        """A stake may have changed."""

    def ask(self, stages: list[list[Claim]], answer: Callable[[int | None], None]) -> None:
        """Each stage is granted whole or not at all, and only if those before it are. `answer`
        is told how many were, once the copies are fresh; or None if the store is away."""

    @property
    def clock_offset(self) -> float:
        """Added to Trio's time, it gives the store's."""


class SharedLimits:
    """Owns which of the scheduler's seats are confirmed, and keeps it told of other nodes."""

    def __init__(self, scheduler: Scheduler, board: Board) -> None:
        self._scheduler, self._board = scheduler, board
        self._confirmed: dict[Place, Replica] = {}
        self._seats: Counter[Replica] = Counter()
        # Those that wait for the store to come back.
        self._parked: dict[Place, None] = {}
        self._known_holds: dict[str, set[tuple[str, float]]] = {}
        scheduler.on_change = self._note_change

    async def admit(self, place: Place, allowance: Allowance, *, is_attached: bool) -> None:
        """Count a new request against its key's rate, or raise `Refused`. If it has a seat and is
        about to use it, that is confirmed in the same round trip."""
        if rate := allowance.rate_claims():
            seat = place.seat if is_attached else None
            if await self._ask([rate], place, seat, allowance, may_guess=True) == 0:
                raise allowance.rate_refusal()

    async def confirm(self, place: Place, allowance: Allowance | None, *, may_guess: bool) -> bool:
        """Whether the seat and the key's turn stand. If not, a first attempt is queued again.

        While the store is away they stand only for one that `may_guess`.
        """
        if place not in self._confirmed:
            await self._ask([], place, place.seat, allowance, may_guess=may_guess)
        return place in self._confirmed

    def stakes(self) -> Iterator[tuple[str, Stake]]:
        now, queued = trio.current_time(), self._scheduler.queued_by_upstream()
        for name, limiter in self._scheduler.limiters.items():
            stake, replicas = Stake(), limiter.replicas.items()
            for scope, pace in ((None, limiter.pace), *limiter.own_paces.items()):
                # A hold that is over at once still teaches a pace.
                if now < min(pace.refused_until, pace.held_until) + 1:
                    count = f"{_HOLD}{scope[1] if isinstance(scope, tuple) else ''}"
                    stake.has[count] = pace.refused_until + self._board.clock_offset
            for url, replica in replicas if limiter.is_limited else ():
                if seats := self._seats[replica]:
                    stake.has[_count_of(url)] = seats
                stake.is_asking |= replica.active > seats
            if limiter.is_limited and queued[name].keys() & {"concurrency", "requests_per_minute"}:
                stake.wants[STARTS] = 1
                for url, replica in replicas:
                    if replica.state != "down" and replica.active + 1 <= replica.window:
                        stake.wants[_count_of(url)] = 1
            yield _TOPIC + name, stake

    def learn(self, topic: str, others: Others) -> None:
        """Follow this with `review`."""
        if not topic.startswith(_TOPIC):
            return
        name, now = topic.removeprefix(_TOPIC), trio.current_time()
        limiter = self._scheduler.limiters[name]
        for url, replica in limiter.replicas.items():
            replica.elsewhere = int(others.total(_count_of(url)))
            replica.promised = int(others.promised(_count_of(url)))
        limiter.promised_starts = int(others.promised(STARTS))
        limiter.is_wanted_elsewhere = any(stake.wants for stake in others.stakes)
        for age in others.starts:
            bisect.insort(limiter.starts, now - age)
        limiter.forget_old_starts(now)
        self._learn_holds(name, limiter, others)

    def review(self) -> None:
        """The store has answered."""
        parked, self._parked = self._parked, {}
        for place in reversed(parked):
            self._scheduler.let_go(place)
        self._scheduler.grant()
        for name, limiter in self._scheduler.limiters.items():
            if limiter.is_wanted_elsewhere:
                self._scheduler.hurry(name, "concurrency")

    def _learn_holds(self, name: str, limiter: UpstreamLimiter, others: Others) -> None:
        """Each node holds back and cuts its own pace, which cuts their sum by as much."""
        now, counts = trio.current_time(), (item for s in others.stakes for item in s.has.items())
        holds = {(count, until) for count, until in counts if count.startswith(_HOLD)}
        for count, until in holds - self._known_holds.get(name, set()):
            scope = count.removeprefix(_HOLD)
            pace = limiter.pace_to_teach((name, scope) if scope else None)
            pace.hold(max(0.0, until - self._board.clock_offset - now), now)
        self._known_holds[name] = holds

    async def _ask(
        self,
        first: list[list[Claim]],
        place: Place,
        seat: Seat | None,
        allowance: Allowance | None,
        *,
        may_guess: bool,
    ) -> int | None:
        claims = [*self._claims(seat), *(allowance.claims() if allowance else ())] if seat else []
        stages, granted, answered = [*first, claims] if claims else first, None, trio.Event()

        # Called by the board, so that what the store has granted is in the very next stake.
        def answer(count: int | None) -> None:
            nonlocal granted
            granted = count
            answered.set()
            if first and allowance and count is not None:
                allowance.forget_request()
            if seat is None or not place.is_seated or (first and count == 0):
                return
            if count == len(stages) or (count is None and may_guess):
                self._confirmed[place] = seat.replica
                self._seats[seat.replica] += 1
                if count:
                    # The store's own note of this start has come with its answer.
                    with contextlib.suppress(ValueError):
                        self._scheduler.limiters[seat.upstream].starts.remove(seat.since)
                if allowance:
                    allowance.confirm()
            elif place.has_slot:
                self._send_back(place, allowance, is_away=count is None)

        if stages:
            self._board.ask(stages, answer)
            await answered.wait()
        else:
            answer(0)
        return granted

    def _claims(self, seat: Seat) -> Iterator[Claim]:
        limiter, topic = self._scheduler.limiters[seat.upstream], _TOPIC + seat.upstream
        if limiter.is_limited:
            yield Claim(topic, _count_of(seat.url), 1, limiter.concurrency)
        if limiter.requests_per_minute:
            yield Claim(topic, STARTS, 1, limiter.requests_per_minute)

    def _send_back(self, place: Place, allowance: Allowance | None, *, is_away: bool) -> None:
        self._scheduler.send_back(place, "cluster" if is_away else "key")
        if is_away:
            self._parked[place] = None
        elif allowance and allowance.claims():
            allowance.wait_again()
        else:
            self._scheduler.let_go(place)

    def _note_change(self, place: Place) -> None:
        self._parked.pop(place, None)
        if (replica := self._confirmed.pop(place, None)) is not None:
            self._seats[replica] -= 1
        self._board.touch()


@functools.lru_cache(maxsize=4096)
def _count_of(url: str) -> str:
    """A URL can hold a secret."""
    return hashlib.blake2b(url.encode(), digest_size=6).hexdigest()
