"""The standing of each key, for a daemon on its own: in memory, with its spending on the disk."""

import time
from collections.abc import Awaitable, Callable, Iterable
from sqlite3 import Connection

from supervisor.service.store import DAY, DAYS_KEPT, Ledger

# An owner, a day, and all the dollars of that day.
Spending = tuple[str, int, float]


class LocalLedger(Ledger):
    """It calls `poke` to have what is `unsaved` written soon."""

    def __init__(self, poke: Callable[[], object], commit: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self._poke, self._commit = poke, commit
        self._unsaved: dict[tuple[str, int], float] = {}

    def spend(self, owner: str, day: int, dollars: float, *, is_urgent: bool) -> None:
        self._unsaved[owner, day] = self._add_spending(owner, day, dollars)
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
    return int(time.time() // DAY) - DAYS_KEPT
