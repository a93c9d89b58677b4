"""Adding up tokens and cost, a few records at a time so that other reads can come in between."""

import math
from sqlite3 import Connection

import msgspec

from supervisor.journal.queries import owned_by
from supervisor.service.usage import DIGITS, FIGURES, STATUSES, TOKENS, Groups

# Records to a step, which takes some 10 ms. Labels are not in the index, and each may be a group.
_STEP, _LABEL_STEP = 20_000, 2000

# Of the records with one name and one status.
_FIGURES = {
    "streams": "count(*)",
    **{status: f"iif(status = '{status}', count(*), 0)" for status in STATUSES},
    "unknown": "count(*) - count(input_tokens)",
    # A sum of integers could overflow.
    **{name: f"CAST(sum(CAST({name} AS REAL)) AS INTEGER)" for name in TOKENS},
    "cost": "sum(cost)",
    "cost_unknown": "count(*) - count(cost)",
    "cost_estimated": "ifnull(sum(cost_estimated), 0)",
}
_SUMS = ", ".join(_FIGURES[name] for name in FIGURES)


class Tally:
    def __init__(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> None:
        self._owner, self._since, self.groups = owner, since, Groups(by, after, every)
        self._column, self._step = self.groups.field, _LABEL_STEP if by == "label" else _STEP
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
            self.steps = range(first, last + 1, self._step)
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
            self.steps = range(start, last + 1, self._step)
        return bool(found == _STEP)

    def add(self, db: Connection, start: int) -> None:
        name = self._column
        has_index = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'for_usage'").fetchone()
        way = "INDEXED BY for_usage" if has_index else "NOT INDEXED"
        key, groups = f"0 AS is_rest, {name} AS name", "2"
        if self.groups.last is not None:
            key = f"{name} > :last IS TRUE AS is_rest, iif({name} > :last, NULL, {name}) AS name"
            groups = "1, 2"
        # One row for them all, as fetching each would give up the GIL.
        (found,) = db.execute(
            f"SELECT json_group_array(json_array(is_rest, name, json(figures))) FROM ("
            f" SELECT {key}, json_array({_SUMS}) AS figures FROM streams {way}"
            f" WHERE n >= :start AND n < :start + {self._step} AND status IS NOT NULL"
            f" AND created >= :since AND (:after IS NULL OR {name} > :after)"
            f" {owned_by(self._owner)} GROUP BY {groups}, status)",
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
