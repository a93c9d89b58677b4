"""Who goes next, and where. Owners take turns, and a stream that waits blocks no other upstream."""

import contextlib
import functools
import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import msgspec
import trio

from supervisor.config import Config
from supervisor.core.health import Pace, Replica
from supervisor.core.memory import Memory, Shares
from supervisor.core.records import ReplicaStatus, WaitingFor
from supervisor.net.alarm import Alarm

# Hedges that may be made before any are earned, and requests that earn one more.
_FIRST_HEDGES = 5
_REQUESTS_PER_HEDGE = 10

# Steps of this size cover a line evenly, however many are taken.
_GOLDEN_RATIO = 0.618034

_MOST_CONVERSATIONS = 10_000
# How much busier than the others a replica may be, and still be chosen for its warm cache.
_WORTH_OF_CACHE = 2


@functools.lru_cache
def roughly(seconds: float) -> float:
    """To one digit, so that streams with like limits stand in one line."""
    return float(f"{seconds:.1g}")


class Target(NamedTuple):
    """An upstream as a stream knows it, which a reload does not change."""

    name: str
    urls: tuple[str, ...]


class Demand(NamedTuple):
    """What a stream asks of the scheduler. Streams that ask the same stand in one line."""

    # Where it may go, the best first.
    targets: tuple[Target, ...]
    # How long it would wait out an outage, and a 429 before turning to a fallback.
    max_outage: float
    longest_wait: float
    # The upstream at which it has a model or key of its own, and which.
    scope: tuple[str, Hashable] | None = None
    # The replicas that cannot serve it, whatever the wait for another.
    excluded: frozenset[Replica] = frozenset()


class Place(msgspec.Struct, eq=False, kw_only=True):
    """A place in line for one attempt, and then at a replica. It must be given to `leave`."""

    owner: str | None
    demand: Demand
    # The memory that it needs to run.
    size: int
    # When its stream was accepted.
    accepted: float
    conversation: Hashable = None
    # A replica that it has just tried, or is trying.
    avoid: Replica | None = None
    # Only one that had to line up has this to wait for.
    granted: trio.Event | None = None
    line: Demand | None = None
    # Orders one owner's places across lines.
    rank: int = 0
    seat: "Seat | None" = None
    held_for: WaitingFor | None = None
    was_sent_back: bool = False
    is_seated: bool = False
    has_slot: bool = False


class Seat(NamedTuple):
    """Room at one replica. `number` is the replica's index in its upstream's `url`."""

    upstream: str
    number: int
    url: str
    replica: Replica
    # The same, unless it has been failing only for the request's own model or key.
    health: Replica
    pace: Pace
    is_probe: bool
    since: float


class _Wait(NamedTuple):
    upstream: str
    reason: WaitingFor
    until: float = math.inf


class UpstreamLimiter:
    """Owns what the streams of one upstream share: its limits, its replicas and its paces."""

    def __init__(self) -> None:
        self.concurrency = math.inf
        self.requests_per_minute: int | None = None
        self.replicas: defaultdict[str, Replica] = defaultdict(Replica)
        self.pace = Pace()
        # Only for the models and keys of requests that have had a 429.
        self.own_paces: dict[Hashable, Pace] = {}
        # Likewise for those that have found it unavailable: how each replica is for them alone.
        self.own_health: dict[Hashable, defaultdict[str, Replica]] = {}
        self.starts: deque[float] = deque()
        self.hedges = float(_FIRST_HEDGES)
        # The attempts that their readers hold up, each with the way to hurry it.
        self.blocked: set[trio.CancelScope] = set()
        self.conversations: OrderedDict[Hashable, Replica] = OrderedDict()
        # In a cluster: the starts kept for nodes that asked first, and whether any node waits.
        self.promised_starts = 0
        self.is_wanted_elsewhere = False

    @property
    def is_limited(self) -> bool:
        return self.concurrency < math.inf or self.requests_per_minute is not None

    def next_start(self) -> float:
        if self.requests_per_minute is None:
            return -math.inf
        if (rate := self.requests_per_minute - self.promised_starts) < 1:
            return math.inf
        return self.starts[-rate] + 60 if len(self.starts) >= rate else -math.inf

    def note_start(self, now: float) -> None:
        self.hedges = min(self.hedges + 1 / _REQUESTS_PER_HEDGE, 2 * _FIRST_HEDGES)
        if self.requests_per_minute is not None:
            self.starts.append(now)
            self.forget_old_starts(now)

    def forget_old_starts(self, now: float) -> None:
        while self.starts and self.starts[0] <= now - 60:
            self.starts.popleft()

    def forget_start(self, started: float) -> None:
        self.hedges -= 1 / _REQUESTS_PER_HEDGE
        with contextlib.suppress(ValueError):
            self.starts.remove(started)

    def health(self, url: str, scope: Hashable) -> Replica:
        own, shared = self.own_health.get(scope), self.replicas[url]
        return shared if own is None or shared.state == "down" else own[url]

    def start_own_health(self, url: str, scope: Hashable) -> Replica:
        if scope not in self.own_health:
            now, known = trio.current_time(), self.own_health.items()
            self.own_health = {
                key: views for key, views in known if any(v.is_ailing(now) for v in views.values())
            }
            self.own_health[scope] = defaultdict(Replica)
        return self.own_health[scope][url]

    def pace_to_teach(self, scope: Hashable) -> Pace:
        now = trio.current_time()
        if scope is not None and scope not in self.own_paces:
            paces = self.own_paces.items()
            self.own_paces = {key: pace for key, pace in paces if not pace.is_forgotten(now)}
            self.own_paces[scope] = Pace()
        return self.own_paces.get(scope, self.pace)


class Scheduler:
    """Owns the queue. A slot of `limits.streams` and a seat are granted together.

    The upstream is chosen only then, so a queue moves to its fallback and back by itself.
    """

    def __init__(self, config: Config, memory: Memory) -> None:
        self.limiters: defaultdict[str, UpstreamLimiter] = defaultdict(UpstreamLimiter)
        self._held: Counter[tuple[str, WaitingFor]] = Counter()
        self.queue = Shares()
        self._memory = memory
        self._slots = 0
        self._is_granting = False
        self._probe_point = 0.0
        # Within a line, owners take turns. Each owner's places are in order.
        self._lines: dict[Demand, OrderedDict[str | None, OrderedDict[Place, None]]] = {}
        self._lengths: Counter[Demand] = Counter()
        # Between lines too: of the owners at their heads, the one with the lowest ticket is next.
        self._tickets: dict[str | None, int] = {}
        self._next_ticket = itertools.count()
        # For the waits that end with time.
        self.alarm = Alarm(self.grant)
        # Told of each place that lines up or leaves.
        self.on_change: Callable[[Place], None] | None = None
        memory.on_freed = self.grant
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._slots = config.limits.streams
        for name, upstream in config.upstreams.items():
            self.limiters[name].concurrency = upstream.concurrency or math.inf
            self.limiters[name].requests_per_minute = upstream.requests_per_minute
            for url in upstream.urls:
                self.limiters[name].replicas.setdefault(url, Replica())
        self.grant()

    def join(self, place: Place, *, in_front: bool = False) -> Place:
        now = trio.current_time()
        if not self._lines and isinstance(seat := self._choose(place, now), Seat):
            self._admit(place, seat, now)
        else:
            place.granted = trio.Event()
            self._line_up(place, self._line_for(place), in_front)
            self.grant()
        return place

    def hold(self, place: Place, reason: WaitingFor = "key") -> None:
        """Count it as queued, but keep it out of line until `let_go`."""
        place.granted = trio.Event()
        self._count_held(place, reason, 1)

    def send_back(self, place: Place, reason: WaitingFor) -> None:
        """Take back a seat that another node had taken. After `let_go`, it is first in line."""
        self.leave(place, unused=True)
        place.seat, place.was_sent_back = None, True
        self.hold(place, reason)

    def let_go(self, place: Place) -> None:
        if place.held_for:
            self._count_held(place, place.held_for, -1)
            self._line_up(place, self._line_for(place), place.was_sent_back)
            self.grant()

    def _count_held(self, place: Place, reason: WaitingFor, change: int) -> None:
        place.held_for = reason if change > 0 else None
        self.queue.add(place.owner, change)
        self._held[place.demand.targets[0].name, reason] += change
        if self.on_change:
            self.on_change(place)

    def join_as_twin(self, place: Place, hedged: str) -> bool:
        """Seat a second attempt of a running stream now, or not at all."""
        limiter, now = self.limiters[hedged], trio.current_time()
        for target in place.demand.targets if limiter.hedges >= 1 else ():
            seat = self._seat_at(target, place, now, is_twin=True)
            if isinstance(seat, Seat):
                limiter.hedges -= 1 + (target.name == hedged) / _REQUESTS_PER_HEDGE
                self._take(place, seat, now)
                return True
        return False

    def leave(self, place: Place, *, keep_slot: bool = False, unused: bool = False) -> None:
        """With `unused`, nothing was sent, so the request does not count against the rate."""
        if place.held_for:
            self._count_held(place, place.held_for, -1)
        if not (place.line or place.is_seated or (place.has_slot and not keep_slot)):
            return
        if place.line is not None:
            self._step_out(place, place.line)
        if place.is_seated and (seat := place.seat):
            place.is_seated = False
            seat.replica.active -= 1
            seat.health.probes -= seat.is_probe
            if unused:
                self.limiters[seat.upstream].forget_start(seat.since)
                seat.pace.forget_start(seat.since)
        if place.has_slot and not keep_slot:
            place.has_slot = False
            self._memory.running -= 1
            self._memory.used -= place.size
        if self.on_change:
            self.on_change(place)
        self.grant()

    @contextlib.contextmanager
    def move_on_if_wanted(self, seat: Seat) -> Iterator[None]:
        """Cut the block short once another stream waits for this one's seat or slot."""
        blocked = self.limiters[seat.upstream].blocked
        with trio.CancelScope() as scope:
            blocked.add(scope)
            try:
                self.grant()
                yield
            finally:
                blocked.discard(scope)

    def is_passed_over(self, target: Target, demand: Demand, now: float) -> bool:
        limiter = self.limiters[target.name]
        if self._pace(target.name, demand).asked_until - now >= demand.longest_wait:
            return True
        return all(limiter.health(url, demand.scope).is_cooling(now) for url in target.urls)

    def is_awaited(self, name: str) -> bool:
        return any(line.targets[0].name == name for line in self._lines)

    def waiting_for(self, place: Place) -> tuple[str, WaitingFor | None]:
        """The upstream that `place` is at or would go to, and what it is waiting for."""
        if place.seat is not None:
            return place.seat.upstream, None
        if place.held_for:
            return place.demand.targets[0].name, place.held_for
        choice = self._choose(place, trio.current_time())
        return choice.upstream, choice.reason if isinstance(choice, _Wait) else "turn"

    def queued_by_upstream(self) -> defaultdict[str, Counter[WaitingFor]]:
        counts: defaultdict[str, Counter[WaitingFor]] = defaultdict(Counter)
        for line, length in self._lengths.items():
            upstream, reason = self.waiting_for(self._first_in(line))
            counts[upstream][reason or "turn"] += length
        for (upstream, reason), length in (+self._held).items():
            counts[upstream][reason] = length
        return counts

    def replica_status(self, name: str, url: str) -> ReplicaStatus:
        limiter, now = self.limiters[name], trio.current_time()
        replica = limiter.replicas[url]
        limit = min(limiter.concurrency, replica.window)
        return ReplicaStatus(
            health=replica.state,
            active=replica.active,
            elsewhere=replica.elsewhere,
            limit=int(limit) if limit < math.inf else None,
            cooldown=max(0.0, replica.cool_until - now) if replica.state == "down" else 0.0,
        )

    def grant(self) -> None:
        """Seat everybody who can go now. Call this whenever that may have changed."""
        if self._is_granting or not self._lines:
            return
        # Making room in memory calls back here.
        self._is_granting = True
        try:
            while self._grant_one(trio.current_time()):
                pass
        finally:
            self._is_granting = False

    def _grant_one(self, now: float) -> bool:
        waits = []
        heads = [(self._first_in(line), line) for line in self._lines]
        heads.sort(key=lambda head: (self._tickets[head[0].owner], head[0].rank))
        for place, line in heads:
            if (own_line := self._line_for(place)) != line:
                self._step_out(place, line)
                self._line_up(place, own_line, in_front=False)
                return True
            choice = self._choose(place, now)
            if isinstance(choice, _Wait):
                waits.append(choice)
                continue
            if choice.is_probe and place.demand.max_outage:
                place, choice = self._choose_probe(place, line, choice, now)
            for owners in self._lines.values():
                if place.owner in owners:
                    owners.move_to_end(place.owner)
            self._tickets[place.owner] = next(self._next_ticket)
            self._step_out(place, line)
            self._admit(place, choice, now)
            return bool(self._lines)
        for wait in waits:
            self.alarm.ring_by(wait.until)
            self.hurry(wait.upstream, wait.reason)
        return False

    def _choose_probe(
        self, first: Place, line: Demand, seat: Seat, now: float
    ) -> tuple[Place, Seat]:
        """Probes come from all along the line, as its head may be what breaks the server."""
        places = self._lines[line][first.owner]
        self._probe_point = (self._probe_point + _GOLDEN_RATIO) % 1
        other = next(itertools.islice(places, int(self._probe_point * len(places)), None))
        choice = self._choose(other, now)
        return (other, choice) if isinstance(choice, Seat) else (first, seat)

    def hurry(self, upstream: str, reason: WaitingFor) -> None:
        """Somebody waits there, so streams that their readers hold up should read ahead."""
        if reason in ("slot", "concurrency") and self._memory.has_room():
            for name, limiter in self.limiters.items():
                while limiter.blocked and (reason == "slot" or name == upstream):
                    limiter.blocked.pop().cancel()

    def _choose(self, place: Place, now: float) -> Seat | _Wait:
        demand, targets = place.demand, place.demand.targets
        choice = (
            self._seat_at(targets[0], place, now) if len(targets) == 1 else self._best(place, now)
        )
        if isinstance(choice, _Wait):
            # An upstream that is passed over now may be the answer before this wait is up.
            sooner = self._next_return(demand, now) if len(targets) > 1 else math.inf
            return choice._replace(until=sooner) if sooner < choice.until else choice
        if self._memory.running >= self._slots:
            return _Wait(choice.upstream, "slot")
        if not self._memory.can_start(place.size):
            return _Wait(choice.upstream, "memory", now + 1)
        return choice

    def _best(self, place: Place, now: float) -> Seat | _Wait:
        """The first target that is not passed over; or if all are, the first that has a seat."""
        waits = []
        for target in place.demand.targets:
            if not self.is_passed_over(target, place.demand, now):
                choice = self._seat_at(target, place, now)
                if not (isinstance(choice, _Wait) and choice.reason == "outage"):
                    return choice
        for target in place.demand.targets:
            if isinstance(choice := self._seat_at(target, place, now), Seat):
                return choice
            waits.append(choice)
        return waits[0]._replace(until=min(wait.until for wait in waits))

    def _seat_at(
        self, target: Target, place: Place, now: float, *, is_twin: bool = False
    ) -> Seat | _Wait:
        limiter, pace = self.limiters[target.name], self._pace(target.name, place.demand)
        if (opens_at := pace.opens_at()) > now:
            return _Wait(target.name, "rate_limit", opens_at)
        if (opens_at := limiter.next_start()) > now:
            return _Wait(target.name, "requests_per_minute", opens_at)
        scope, options, is_any_well = place.demand.scope, [], is_twin
        for number, url in enumerate(target.urls):
            if (replica := limiter.replicas[url]) not in place.demand.excluded:
                options.append((number, url, replica, health := limiter.health(url, scope)))
                is_any_well |= health.state != "down"
        warm = limiter.conversations.get(place.conversation)
        best, best_rank, until = None, None, math.inf
        reason: WaitingFor = "outage"
        for number, url, replica, health in options:
            is_down, load = health.state == "down", replica.active + replica.elsewhere
            if is_down and (usable_at := _usable_at(health, place, is_any_well)) > now:
                until = min(until, usable_at)
            elif (
                load + replica.promised >= limiter.concurrency
                or replica.active + 1 > replica.window
            ):
                reason = "concurrency"
            elif not (is_twin and (replica is place.avoid or is_down)):
                is_shunned = now < health.shunned_until
                bias = 0.5 if is_shunned else -(_WORTH_OF_CACHE + 0.5) * (replica is warm)
                rank = replica is place.avoid, load + bias, replica.last_start
                if best_rank is None or rank < best_rank:
                    best = Seat(target.name, number, url, replica, health, pace, is_down, now)
                    best_rank = rank
        return best or _Wait(target.name, reason, until)

    def _next_return(self, demand: Demand, now: float) -> float:
        times = []
        for name, urls in demand.targets:
            times.append(self._pace(name, demand).asked_until - demand.longest_wait + 1e-3)
            for url in urls:
                replica = self.limiters[name].health(url, demand.scope)
                times += (
                    (replica.cool_until, replica.next_probe()) if replica.state == "down" else ()
                )
        return min((time for time in times if time > now), default=math.inf)

    def _admit(self, place: Place, seat: Seat, now: float) -> None:
        self._take(place, seat, now)
        place.has_slot = True
        self._memory.running += 1
        self._memory.used += place.size
        if place.granted is not None:
            place.granted.set()

    def _take(self, place: Place, seat: Seat, now: float) -> None:
        limiter = self.limiters[seat.upstream]
        place.seat, place.is_seated = seat, True
        seat.replica.active += 1
        seat.health.probes += seat.is_probe
        seat.replica.last_start = seat.health.last_start = now
        seat.pace.note_start(now)
        limiter.note_start(now)
        if place.conversation is not None and len(limiter.replicas) > 1:
            limiter.conversations[place.conversation] = seat.replica
            limiter.conversations.move_to_end(place.conversation)
            if len(limiter.conversations) > _MOST_CONVERSATIONS:
                limiter.conversations.popitem(last=False)

    def _pace(self, name: str, demand: Demand) -> Pace:
        limiter, scope = self.limiters[name], demand.scope
        if scope is None or scope[0] != name:
            return limiter.pace
        # Until it has had a 429 of its own there is nothing to remember.
        return limiter.own_paces.get(scope) or Pace()

    def _line_for(self, place: Place) -> Demand:
        """Each grant looks at every line, so a model or key gets its own only while it is held."""
        demand, scope = place.demand, place.demand.scope
        if (rounded := roughly(demand.max_outage)) != demand.max_outage:
            demand = demand._replace(max_outage=rounded)
        if scope is None:
            return demand
        limiter = self.limiters[scope[0]]
        is_held = scope in limiter.own_paces or scope in limiter.own_health
        return demand if is_held else demand._replace(scope=(scope[0], None))

    def _first_in(self, line: Demand) -> Place:
        return next(iter(next(iter(self._lines[line].values()))))

    def _line_up(self, place: Place, line: Demand, in_front: bool) -> None:
        places = self._lines.setdefault(line, OrderedDict()).setdefault(place.owner, OrderedDict())
        places[place], place.line = None, line
        places.move_to_end(place, last=not in_front)
        self._lengths[line] += 1
        self.queue.add(place.owner, 1)
        ticket = next(self._next_ticket)
        place.rank = -ticket if in_front else ticket
        self._tickets.setdefault(place.owner, ticket)
        if self.on_change:
            self.on_change(place)

    def _step_out(self, place: Place, line: Demand) -> None:
        owners, place.line = self._lines[line], None
        del owners[place.owner][place]
        if not owners[place.owner]:
            del owners[place.owner]
        self._lengths[line] -= 1
        if not owners:
            del self._lines[line], self._lengths[line]
        if not self.queue.add(place.owner, -1):
            del self._tickets[place.owner]


def _usable_at(down: Replica, place: Place, is_any_well: bool) -> float:
    """From when a replica that is down may be tried. It gets one probe at a time."""
    if is_any_well:
        return math.inf if down.probes else max(down.cool_until, down.probe_at)
    return min(down.paused_until(place.accepted, place.demand.max_outage), down.next_probe())
