"""What the service needs of a store, and what a store knows of each stream."""

import abc
import bisect
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import msgspec

from supervisor.chunks import Chunk, End
from supervisor.config import JournalConfig
from supervisor.core.records import Statistics, StreamProgress, StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.request import Request

# In seconds.
DAY = 86400
RATE_WINDOW = 60
# No budget looks back further.
DAYS_KEPT = 32

# The counts in a key's topic, by which the nodes of a cluster share its `Standing`.
RUNNING, RESERVED = "running", "reserved"
SPENDING = "spent:"


def spending_topic(owner: str, day: int) -> str:
    return f"{SPENDING}{day}:{owner}"


class Idempotency(msgspec.Struct, frozen=True):
    """A caller's key, and the fingerprint of the request that came with it."""

    key: str
    fingerprint: str


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """Times are Unix times. `kept` says whether the store has the request and the chunks."""

    id: str
    owner: str | None
    idempotency_key: str | None = None
    fingerprint: str | None = None
    label: str | None
    detached: bool
    created: float
    state: Literal["queued", "running", "ended", "deleted"]
    kept: bool
    upstream: str | None
    model: str | None
    bytes: int = 0
    ended: float | None = None
    end: End | None = None


class Standing(msgspec.Struct):
    """A key's dollars `spent` on each recent day, counted from 1970 in UTC; its `running` streams,
    and the dollars that they have `reserved` beyond what they have spent."""

    spent: dict[int, float] = {}
    running: int = 0
    reserved: float = 0.0


class Ledger(abc.ABC):
    """The counts that keys' limits go by. It knows no limit, and never fails.

    Each change is an addition, which shows at once. A subclass stores the spending.
    """

    def __init__(self) -> None:
        self._standings: defaultdict[str, Standing] = defaultdict(Standing)
        self._requests: defaultdict[str, deque[float]] = defaultdict(deque)

    def standing(self, owner: str) -> Standing:
        return self._standings[owner]

    def recent_requests(self, owner: str, now: float) -> Sequence[float]:
        """The Unix times of those counted in the last `RATE_WINDOW`, oldest first."""
        times = self._requests[owner]
        # A clock that is set back would otherwise shut the key out until it has caught up.
        while times and times[-1] > now:
            times.pop()
        while times and times[0] <= now - RATE_WINDOW:
            times.popleft()
        return times

    def count_request(self, owner: str, when: float) -> None:
        times = self._requests[owner]
        # Searching a deque is slow, and only another node's requests come out of order.
        times.insert(bisect.bisect(times, when) if times and when < times[-1] else len(times), when)

    def forget_request(self, owner: str, when: float) -> None:
        with contextlib.suppress(ValueError):
            self._requests[owner].remove(when)

    def hold(self, owner: str, streams: int, dollars: float) -> None:
        """Add to `running` and `reserved`. These last only as long as their daemon."""
        standing = self._standings[owner]
        standing.running += streams
        standing.reserved = standing.reserved + dollars if standing.running else 0.0

    def note_waiting(self, owner: str) -> None:
        """A stream of theirs is waiting for its turn."""

    @abc.abstractmethod
    def spend(self, owner: str, day: int, dollars: float, *, is_urgent: bool) -> None:
        """Unless it `is_urgent`, storing it can wait until some stream starts or ends."""

    @abc.abstractmethod
    async def commit(self) -> None:
        """Wait, within a bound, until all that has been spent would survive a crash."""

    def _add_spending(self, owner: str, day: int, dollars: float) -> float:
        """Returns the total of that day."""
        spent = self._standings[owner].spent
        if day not in spent and len(spent) > DAYS_KEPT:
            del spent[min(spent)]
        spent[day] = total = max(0.0, spent.get(day, 0.0) + dollars)
        return total


class Feed(Protocol):
    """Gives a stream's chunks, as `Cursor.feed` does."""

    async def feed(self, consume: Callable[[list[Chunk]], bool]) -> None: ...


class NodeStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A `silent` node still has its lease, but did not answer. `started` is a Unix time."""

    name: str
    host: str
    pid: int
    started: float
    is_this_one: bool
    state: Literal["up", "draining", "silent"] = "silent"
    running: int | None = None
    queued: int | None = None


class Peers(Protocol):
    """The live streams of all the daemons that share a store, and those that wait for any."""

    @property
    def trouble(self) -> str | None:
        """What is wrong with the store, even if it can be used. This may give its address."""

    def follow(self, stream: Record, after: int) -> contextlib.AbstractContextManager[Feed]:
        """Of a kept stream, it gives only what the store has, so that no `seq` is given twice."""

    async def so_far(self, stream: Record) -> tuple[bytes | None, list[Chunk]]:
        """Its request, and chunks that add up to its output."""

    async def progress(self, stream: Record) -> StreamProgress | None: ...

    async def cancel(self, stream: Record) -> None:
        """Return once it has ended, or only this daemon could have run it."""

    async def statistics(
        self, own: Statistics, limit: int, owner: str | None, search: str
    ) -> tuple[Statistics, list[NodeStatus]]:
        """`own`, with all the others' streams; and each node."""


class Store(Protocol):
    """Any method may raise `Refused`. Reads see all that was written before they began.

    An `owner` of None stands for everybody. A store learns of running streams for itself, as the
    supervisor's `Recorder` and one of its subscribers.
    """

    @property
    def problem(self) -> str | None:
        """Why it cannot be written, while that is so."""

    @property
    def secret(self) -> bytes:
        """Random, the same after a restart, and not to be found among the records."""

    @property
    def ledger(self) -> Ledger: ...

    @property
    def peers(self) -> Peers | None:
        """None if no other daemon shares it."""

    async def recover(self, supervisor: Supervisor) -> None:
        """Start to record, and see to the streams that earlier daemons have left."""

    def configure(self, config: JournalConfig) -> None: ...

    def set_aside(self, *, running_too: bool) -> None:
        """Take out of the supervisor the streams that another daemon could run. A drain calls this
        as it begins, and with `running_too` when its time is up."""

    def check(self, request: Request) -> None:
        """Refuse a request that asks for what this store does not do."""

    def record_of(self, stream: StreamRecord) -> Record: ...

    async def accept(self, stream: StreamRecord, idempotency: Idempotency | None) -> Record | None:
        """Commit a detached stream, which has not started yet. If another daemon has just used the
        key, return that stream instead."""

    async def find_by_key(self, owner: str, idempotency_key: str) -> Record | None: ...

    async def find(self, prefix: str, owner: str | None) -> list[Record]:
        """At most two of the streams whose ids start with `prefix`."""

    async def latest(self, owner: str) -> Record | None:
        """The stream of `owner` that was created last."""

    async def request(self, id: str) -> bytes | None: ...

    async def chunks_after(self, id: str, after: int, end: End) -> list[Chunk]:
        """The next batch of an ended stream, with a gap for what is missing. `end` is its
        record's, and stands in if the stream's own is not stored."""

    async def cancel_queued(self, record: Record) -> None:
        """End a stream that a drain has set aside, so that the next daemon does not run it."""

    async def delete(self, id: str) -> None: ...

    async def page(
        self, owner: str | None, before: int | None, limit: int
    ) -> tuple[list[Record], int | None]:
        """Ended streams, newest first, and the `before` that gives the next page."""

    async def usage(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> list[dict[str, Any]]:
        """Totals for the names past `after`, in order. If there are too many, the last group adds
        up all that are left, and has the `after` that gives those.

        With `every`, each name has a group for each period of so many seconds in which it had
        streams, with the Unix time of its `start`. They are in order of that first.
        """
