"""The frozen values by which the rest of the program knows streams."""

import enum
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import attrs
import msgspec

from supervisor.chunks import AttemptRecord, End, Timings
from supervisor.config import Upstream
from supervisor.core.prices import Tariff
from supervisor.errors import Refused
from supervisor.wire.failures import Failure


class Phase(enum.StrEnum):
    QUEUED = enum.auto()
    ATTEMPTING = enum.auto()
    BACKOFF = enum.auto()
    # Its sockets are closed and its outcome is settled, but the `end` is not out yet.
    ENDING = enum.auto()
    ENDED = enum.auto()
    # Taken out with no `end`, for another daemon to run.
    WITHDRAWN = enum.auto()


MOVES = {
    Phase.QUEUED: {Phase.ATTEMPTING, Phase.ENDING, Phase.WITHDRAWN},
    Phase.ATTEMPTING: {Phase.BACKOFF, Phase.ENDING, Phase.WITHDRAWN},
    Phase.BACKOFF: {Phase.QUEUED, Phase.ENDING, Phase.WITHDRAWN},
    Phase.ENDING: {Phase.ENDED, Phase.WITHDRAWN},
    Phase.ENDED: set(),
    Phase.WITHDRAWN: set(),
}


@attrs.frozen(kw_only=True, eq=False, repr=False)
class StreamRecord:
    """A stream at one moment. `created` is a Unix time, and `request` is JSON with no key."""

    id: str
    owner: str | None
    label: str | None
    detached: bool
    store: bool | None
    created: float
    request: bytes
    phase: Phase
    upstream: str
    model: str | None
    end: End | None


class Ended(msgspec.Struct, frozen=True):
    """The stream is sending its `end`, after so many `characters` of prose."""

    stream: StreamRecord
    end: End
    characters: int


class Recorder(Protocol):
    """Is told of a stream's moves before they take effect, and may raise `Failure` to end it."""

    async def starting(self, stream: StreamRecord) -> bool:
        """The stream has left the queue, and is about to send a request. Returns whether `ending`
        is to be called."""

    async def waiting(self, stream: StreamRecord) -> None:
        """The stream is back in the queue with no output, and could be run afresh."""

    async def ending(self, stream: StreamRecord, end: End) -> None:
        """The stream is about to send `end`. This call is shielded, so it must be brief."""


# The one count that nobody holds: a topic's requests in the last minute.
STARTS = "starts"


class Claim(NamedTuple):
    """Add `amount` to a topic's count if its sum over a cluster's nodes is below `ceiling`. That
    sum takes in what is promised to other nodes, and all that they have in the topic `plus`."""

    topic: str
    count_name: str
    amount: float
    ceiling: float
    plus: str = ""


class Stake(msgspec.Struct):
    """One node's counts in a topic. With `wants` it stands in the topic's line of nodes, and it
    keeps its place there while it `is_asking`."""

    has: dict[str, float] = {}
    wants: dict[str, float] = {}
    is_asking: bool = False


class Others(NamedTuple):
    """The other nodes' `stakes` in a topic, those that are `ahead` of this node in its line, and
    the ages of all nodes' `starts` that it has not been told of before."""

    stakes: list[Stake]
    ahead: list[Stake]
    starts: list[float]

    def total(self, count: str) -> float:
        return sum(stake.has.get(count, 0) for stake in self.stakes)

    def promised(self, count: str) -> float:
        return sum(stake.wants.get(count, 0) for stake in self.ahead)


class Spender(Protocol):
    """All that an allowance knows of its stream."""

    def abort(self, failure: Failure) -> None: ...

    def is_at_free_model(self) -> bool:
        """Whether what it is asking, or waits to ask, has a price of zero."""


class Allowance(Protocol):
    """What one stream's owner may use and spend. Amounts are in dollars."""

    @property
    def has_budget(self) -> bool: ...

    @property
    def has_changed(self) -> bool:
        """Whether what was allowed when the stream arrived may no longer be."""

    def admit(self, first: Tariff | None) -> None:
        """Count a new request, whose `first` upstream has that tariff, or raise `Refused`."""

    def objection(
        self, name: str, upstream: Upstream, model: str | None, tariff: Tariff | None
    ) -> str | None:
        """Why the stream may not ask the upstream `name` for `model`, if it may not."""

    def may_use_any_model(self, name: str) -> bool: ...

    def join(self, expected: float, go: Callable[[], None], stream: Spender) -> bool:
        """Whether the stream has its turn now. If not, call `review` when ready for `go`.

        `stream` may be called at any time until `close`.
        """

    def review(self) -> None: ...

    def refusal(self, dollars: float) -> Failure | None:
        """Why an attempt whose prompt costs so much may not start, if it may not."""

    def charge(self, dollars: float, *, is_last: bool) -> None:
        """Add to what an attempt has cost."""

    def leeway(self) -> float:
        """How much a running attempt may owe before it must be charged."""

    def close(self) -> None:
        """Give up the turn. Doing so twice is harmless."""

    @property
    def is_unsaved(self) -> bool:
        """Whether `save` has anything to wait for."""

    async def save(self) -> None:
        """The stream is about to send `end`. This call is shielded, so it must be brief."""

    # The rest is for a cluster, where `admit` and `join` go by a copy of the counts.

    def rate_claims(self) -> list[Claim]: ...

    def forget_request(self) -> None:
        """Undo `admit`'s count, as the store has either counted the request or refused it."""

    def rate_refusal(self) -> Refused: ...

    def claims(self) -> list[Claim]:
        """Those for its turn, until `confirm`."""

    def confirm(self) -> None: ...

    def wait_again(self) -> None:
        """Give the turn back, and be the next to get `go`."""


Activity = Literal["queued", "connecting", "thinking", "answering", "blocked", "backoff"]
Health = Literal["up", "suspect", "down"]
WaitingFor = Literal[
    "key", "slot", "concurrency", "requests_per_minute", "rate_limit", "outage", "memory", "turn",
    "cluster",
]  # fmt: skip


@attrs.frozen(kw_only=True)
class StreamStatus:
    """Times are seconds: since something happened, or until `clock` expires at `deadline`."""

    id: str
    owner: str | None
    label: str | None
    detached: bool
    upstream: str
    model: str | None
    phase: Activity
    waiting_for: WaitingFor | None
    age: float
    seq: int
    last_event: float | None
    think: float
    think_limit: float | None
    deadline: float | None
    clock: str | None
    blocking_sink: str | None


class StreamProgress(msgspec.Struct, frozen=True):
    """A live stream so far. `timeline` has the attempts that are over, and `running` the others."""

    status: StreamStatus
    timeline: tuple[AttemptRecord, ...]
    running: tuple[AttemptRecord, ...]
    timings: Timings


@attrs.frozen(kw_only=True)
class ReplicaStatus:
    """`limit` is how many requests it is sent at once: its `concurrency`, or fewer if it queues.
    Beside those `active` here, so many are `elsewhere` in a cluster, if it has a limit."""

    health: Health
    active: int
    elsewhere: int
    limit: int | None
    cooldown: float


@attrs.frozen(kw_only=True)
class UpstreamStatus:
    """`held` and `cooldown` are the seconds left of a 429's wait, and of being passed over.

    `waiting` counts the `queued` streams by what they wait for.
    `pace` is the requests a second that 429s have taught, if they have.
    `digest` changes with the settings, other than `model`, that shape the upstream's answers.
    """

    model: str | None
    digest: str
    default: bool
    active: int
    queued: int
    waiting: dict[WaitingFor, int]
    held: float
    cooldown: float
    pace: float | None
    replicas: list[ReplicaStatus]


@attrs.define
class SinkTotals:
    """Over all streams: seconds spent waiting for the sink, chunks dropped, and failures."""

    blocked: float = 0.0
    dropped: int = 0
    errors: int = 0


@attrs.frozen(kw_only=True)
class Statistics:
    """`open_connections` includes the `idle_connections` that are kept alive for reuse."""

    running: int
    queued: int
    memory_bytes: int
    open_connections: int
    idle_connections: int
    streams: list[StreamStatus]
    upstreams: dict[str, UpstreamStatus]
    sinks: dict[str, SinkTotals]


def matches_search(search: str, *names: str | None) -> bool:
    """Whether any of a stream's id, label, owner and upstream has `search`, in any letter case."""
    return any(search.casefold() in name.casefold() for name in filter(None, names))
