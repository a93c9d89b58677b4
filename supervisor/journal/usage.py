"""Adding up tokens and cost, a few records at a time so that other reads can come in between."""

import math
from sqlite3 import Connection

import msgspec

from supervisor.journal.queries import owned_by
from supervisor.service.usage import DIGITS, FIGURES, STATUSES, TOKENS, Groups

_RECORDS_PER_STEP = 2000

_FIGURES = {
    "streams": "count(*)",
    **{status: f"sum(status = '{status}')" for status in STATUSES},
    "unknown": "sum(input_tokens IS NULL)",
    **{name: f"iif(count({name}), CAST(total({name}) AS INTEGER), NULL)" for name in TOKENS},
    "cost": "sum(cost)",
    "cost_unknown": "sum(cost IS NULL)",
    "cost_estimated": "sum(cost_estimated IS TRUE)",
}
_SUMS = ", ".join(_FIGURES[name] for name in FIGURES)


class Tally:
    def __init__(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> None:
        self._owner, self._since, self.groups = owner, since, Groups(by, after, every)
        self._column = self.groups.field
        if every is not None:
            start = f"printf('%0{DIGITS}d', CAST(created AS INTEGER) / :every * :every)"
            self._column = f"({start} || ifnull(' ' || {self._column}, ''))"
        # What to call `add` with, as far as the records created up to that time show.
        self.steps, self._searched = range(0), math.nextafter(since, -math.inf)

    def find_steps(self, db: Connection) -> bool:
        """Look further for the first record that counts. False once `steps` is settled."""
        # Records are only nearly in order of creation. Of those created at one time, any that
        # this passes over come later.
        limit = 10 * _RECORDS_PER_STEP
        found, first, latest, last = db.execute(
            "SELECT count(*), min(n), max(created), (SELECT max(n) FROM streams) FROM ("
            " SELECT n, created FROM streams INDEXED BY by_created WHERE created > ?"
            " ORDER BY created LIMIT ?)",
            (self._searched, limit),
        ).fetchone()
        if found:
            self._searched, start = latest, min(first, self.steps.start if self.steps else first)
            self.steps = range(start, last + 1, _RECORDS_PER_STEP)
        return bool(found == limit)

    def add(self, db: Connection, start: int) -> None:
        name = self._column
        # One row for them all, as fetching each would give up the GIL.
        (found,) = db.execute(
            "SELECT json_group_array(json_array(is_rest, name, json(figures))) FROM ("
            f" SELECT {name} > :last IS TRUE AS is_rest, iif({name} > :last, NULL, {name}) AS name,"
            f" json_array({_SUMS}) AS figures FROM streams NOT INDEXED"
            f" WHERE n >= :start AND n < :start + {_RECORDS_PER_STEP} AND ended IS NOT NULL"
            f" AND created >= :since AND (:after IS NULL OR {name} > :after)"
            f" {owned_by(self._owner)} GROUP BY 1, 2)",
            {
                "start": start,
                "owner": self._owner,
                "since": self._since,
                "after": self.groups.after,
                "last": self.groups.last,
                "every": self.groups.every,
            },
        ).fetchone()
        for is_rest, group, figures in msgspec.json.decode(found):
            self.groups.add(group, figures, is_rest=is_rest)
        self.groups.trim()
