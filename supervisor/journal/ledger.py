"""The standing of each key, for a daemon on its own: in memory, with its spending on the disk."""

import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from sqlite3 import Connection

from supervisor.service.store import DAY, RATE_WINDOW, Standing

# An owner, a day, and all the dollars of that day.
Spending = tuple[str, int, float]

# No budget looks back further.
_DAYS_KEPT = 32


class LocalLedger:
    """A `Ledger`. It calls `poke` to have what is `unsaved` written soon."""

    def __init__(self, poke: Callable[[], object], commit: Callable[[], Awaitable[None]]) -> None:
        self._poke, self._commit = poke, commit
        self._standings: defaultdict[str, Standing] = defaultdict(Standing)
        self._requests: defaultdict[str, deque[float]] = defaultdict(deque)
        self._unsaved: dict[tuple[str, int], float] = {}

    def standing(self, owner: str) -> Standing:
        return self._standings[owner]

    def recent_requests(self, owner: str, now: float) -> Sequence[float]:
        times = self._requests[owner]
        # A clock that is set back would otherwise shut the key out until it has caught up.
        while times and not now - RATE_WINDOW < times[0] <= now:
            times.popleft()
        return times

    def count_request(self, owner: str, now: float) -> None:
        self._requests[owner].append(now)

    def hold(self, owner: str, streams: int, dollars: float) -> None:
        standing = self._standings[owner]
        standing.running += streams
        standing.reserved = standing.reserved + dollars if standing.running else 0.0

    def spend(self, owner: str, day: int, dollars: float, *, is_urgent: bool) -> None:
        spent = self._standings[owner].spent
        if day not in spent and len(spent) > _DAYS_KEPT:
            del spent[min(spent)]
        self._unsaved[owner, day] = spent[day] = max(0.0, spent.get(day, 0.0) + dollars)
        if is_urgent:
            self._poke()

    async def commit(self) -> None:
        self._poke()
        await self._commit()

    def load(self, db: Connection) -> None:
        for owner, day, dollars in db.execute(
            "SELECT * FROM spending WHERE day >= ?", (_oldest(),)
        ):
            self._standings[owner].spent[day] = dollars

    def unsaved(self) -> list[Spending]:
        return [(*key, dollars) for key, dollars in self._unsaved.items()]

    def note_saved(self, rows: Iterable[Spending]) -> None:
        for owner, day, dollars in rows:
            if self._unsaved[owner, day] == dollars:
                del self._unsaved[owner, day]


def prune_spending(db: Connection, step: int) -> None:
    db.execute("DELETE FROM spending WHERE day < ?", (_oldest(),))


def _oldest() -> int:
    return int(time.time() // DAY) - _DAYS_KEPT
