"""Adding up tokens and cost, a few records at a time so that other reads can come in between."""

import math
from sqlite3 import Connection

import msgspec

from supervisor.journal.database import USAGE_BLOCK, USAGE_ORDER
from supervisor.journal.queries import owned_by
from supervisor.service.usage import DIGITS, FIGURES, STATUSES, TOKENS, Groups

# Records to a step, which takes some 5 ms. Labels are not in the index, and each may be a group.
_STEP, _LABEL_STEP = USAGE_BLOCK, 2000

# Of the records that are alike in `USAGE_ORDER` and in name.
_PARTS = {
    "streams": "count(*)",
    **{status: f"iif(status = '{status}', count(*), 0)" for status in STATUSES},
    "unknown": "count(*) - count(input_tokens)",
    # A sum of integers could overflow.
    **{name: f"sum(CAST({name} AS REAL))" for name in TOKENS},
    "cost": "sum(cost)",
    "cost_unknown": "count(*) - count(cost)",
    "cost_estimated": "ifnull(sum(cost_estimated), 0)",
}
_PART = ", ".join(f"{_PARTS[name]} AS {name}" for name in FIGURES)
_SUMS = ", ".join(f"CAST(sum({n}) AS INTEGER)" if n in TOKENS else f"sum({n})" for n in FIGURES)


class Tally:
    def __init__(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> None:
        self._owner, self._since, self.groups = owner, since, Groups(by, after, every)
        self._column, self._step = self.groups.field, _LABEL_STEP if by == "label" else _STEP
        self._order = USAGE_ORDER if by != "label" and every is None else "name, status"
        if every is not None:
            start = f"printf('%0{DIGITS}d', CAST(created AS INTEGER) / :every * :every)"
            self._column = f"({start} || ifnull(' ' || {self._column}, ''))"
        # What to call `add` with, as far as the records created up to that time show.
        self.steps, self._searched = range(0), math.nextafter(since, -math.inf)

    def find_steps(self, db: Connection) -> bool:
        """Look further for the first record that counts. False once `steps` is settled."""
        oldest, first, last = db.execute(
            "SELECT (SELECT min(created) FROM streams), (SELECT min(n) FROM streams),"
            " (SELECT max(n) FROM streams)"
        ).fetchone()
        if oldest is not None and oldest >= self._since:
            self.steps = self._steps(first, last)
            return False
        # Records are only nearly in order of creation. Of those created at one time, any that
        # this passes over come later.
        found, first, latest = db.execute(
            "SELECT count(*), min(n), max(created) FROM ("
            " SELECT n, created FROM streams INDEXED BY by_created WHERE created > ?"
            " ORDER BY created LIMIT ?)",
            (self._searched, _STEP),
        ).fetchone()
        if found:
            self._searched, start = latest, min(first, self.steps.start if self.steps else first)
            self.steps = self._steps(start, last)
        return bool(found == _STEP)

    def add(self, db: Connection, start: int) -> None:
        name, way, block = self._column, "NOT INDEXED", ""
        has_index = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'by_group'").fetchone()
        if has_index and self._step == USAGE_BLOCK:
            way, block = "INDEXED BY by_group", f"n / {USAGE_BLOCK} = :start / {USAGE_BLOCK}"
        parts = (
            f"SELECT {name} AS name, {_PART} FROM streams {way}"
            f" WHERE {block or f'n >= :start AND n < :start + {self._step}'}"
            " AND status IS NOT NULL AND created >= :since"
            f" AND (:after IS NULL OR {name} > :after) {owned_by(self._owner)}"
            f" GROUP BY {self._order}"
        )
        # One row for them all, as fetching each would give up the GIL.
        (found,) = db.execute(
            "SELECT json_group_array(json_array(is_rest, shown, json(figures))) FROM ("
            " SELECT name > :last IS TRUE AS is_rest, iif(name > :last, NULL, name) AS shown,"
            f" json_array({_SUMS}) AS figures FROM ({parts}) GROUP BY 1, 2)",
            {
                "start": start,
                "owner": self._owner,
                "since": self._since,
                "after": self.groups.after,
                "last": self.groups.last,
                "every": self.groups.every,
            },
        ).fetchone()
        for is_in_rest, group, figures in msgspec.json.decode(found):
            self.groups.add(group, figures, is_rest=is_in_rest)
        self.groups.trim()

    def _steps(self, first: int, last: int) -> range:
        return range(first - first % self._step, last + 1, self._step)
