"""Adding up tokens and cost, a few records at a time so that other reads can come in between."""

import math
from sqlite3 import Connection
from typing import Any, get_args

import msgspec

from supervisor.chunks import Status
from supervisor.journal.queries import TOKENS, owned_by

_MAX_GROUPS = 10_000
_RECORDS_PER_STEP = 2000

_GROUPINGS = {"user": "owner", "upstream": "upstream", "model": "model", "label": "label"}

# A token count or a cost is None if it is known for no stream of the group.
_FIGURES = {
    "streams": "count(*)",
    **{status: f"sum(status = '{status}')" for status in get_args(Status)},
    "unknown": "sum(input_tokens IS NULL)",
    **{name: f"iif(count({name}), CAST(total({name}) AS INTEGER), NULL)" for name in TOKENS},
    "cost": "sum(cost)",
    "cost_unknown": "sum(cost IS NULL)",
    "cost_estimated": "sum(cost_estimated IS TRUE)",
}
Figures = list[float | None]

# Of the time that leads each name in a series, so that names sort by it.
_DIGITS = 12


class Tally:
    """The groups that come first by name past `after`, and one sum for all that follow them.

    With `every`, a name has a group for each period of so many seconds.
    """

    def __init__(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> None:
        self._owner, self._since, self._after, self._every = owner, since, after, every
        self._column = _GROUPINGS[by]
        if every is not None:
            start = f"printf('%0{_DIGITS}d', CAST(created AS INTEGER) / :every * :every)"
            self._column = f"({start} || ifnull(' ' || {self._column}, ''))"
        # What to call `add` with, as far as the records created up to that time show.
        self.steps, self._searched = range(0), math.nextafter(since, -math.inf)
        self._groups: dict[str | None, Figures] = {}
        self._rest: Figures | None = None
        # Once there are too many groups, the last name that is still among them.
        self._last: str | None = None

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
            f" json_array({', '.join(_FIGURES.values())}) AS figures FROM streams NOT INDEXED"
            f" WHERE n >= :start AND n < :start + {_RECORDS_PER_STEP} AND ended IS NOT NULL"
            f" AND created >= :since AND (:after IS NULL OR {name} > :after)"
            f" {owned_by(self._owner)} GROUP BY 1, 2)",
            {
                "start": start,
                "owner": self._owner,
                "since": self._since,
                "after": self._after,
                "last": self._last,
                "every": self._every,
            },
        ).fetchone()
        for is_rest, group, figures in msgspec.json.decode(found):
            if is_rest:
                self._rest = _sum(self._rest, figures)
            else:
                self._groups[group] = _sum(self._groups.get(group), figures)
        if len(self._groups) > _MAX_GROUPS:
            self._last, *others = self._names()[_MAX_GROUPS - 1 :]
            for group in others:
                self._rest = _sum(self._rest, self._groups.pop(group))

    def result(self) -> list[dict[str, Any]]:
        groups = [_group(name, self._groups[name]) for name in self._names()]
        for group in groups if self._every else ():
            start, space, name = group["name"].partition(" ")
            group |= {"start": int(start), "name": name if space else None}
        if self._rest is not None:
            groups.append(_group("(the rest)", self._rest) | {"after": self._last})
        return groups

    def _names(self) -> list[str | None]:
        """In SQLite's order."""
        named = sorted(name for name in self._groups if name is not None)
        return [None, *named] if None in self._groups else [*named]


def _sum(these: Figures | None, those: Figures) -> Figures:
    if these is None:
        return those
    return [b if a is None else a + (b or 0) for a, b in zip(these, those, strict=True)]


def _group(name: str | None, figures: Figures) -> dict[str, Any]:
    return {"name": name, **dict(zip(_FIGURES, figures, strict=True))}
