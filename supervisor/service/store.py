"""What the service needs of a store, and what a store knows of each stream."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import msgspec

from supervisor.chunks import Chunk, End
from supervisor.core.records import StreamRecord
from supervisor.request import Request

# In seconds.
DAY = 86400
RATE_WINDOW = 60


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


class Ledger(Protocol):
    """The counts that keys' limits go by. It knows no limit, and never fails.

    Each change is an addition, which shows at once.
    """

    def standing(self, owner: str) -> Standing: ...

    def recent_requests(self, owner: str, now: float) -> Sequence[float]:
        """The Unix times of those counted in the last `RATE_WINDOW`, oldest first."""

    def count_request(self, owner: str, now: float) -> None: ...

    def hold(self, owner: str, streams: int, dollars: float) -> None:
        """Add to `running` and `reserved`. These last only as long as their daemon."""

    def spend(self, owner: str, day: int, dollars: float, *, is_urgent: bool) -> None:
        """Unless it `is_urgent`, storing it can wait until some stream starts or ends."""

    async def commit(self) -> None:
        """Wait, within a bound, until all that has been spent would survive a crash."""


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

    def check(self, request: Request) -> None:
        """Refuse a request that asks for what this store does not do."""

    def record_of(self, stream: StreamRecord) -> Record: ...

    async def accept(self, stream: StreamRecord, idempotency: Idempotency | None) -> None:
        """Commit a detached stream, which has not started yet."""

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
