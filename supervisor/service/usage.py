"""The groups of a `usage` report, whichever store adds them up."""

from typing import Any, get_args

import attrs

from supervisor.chunks import Status, Usage
from supervisor.service.store import Record

_MAX_GROUPS = 10_000

# The field of a record that each grouping goes by.
GROUPINGS = {"user": "owner", "upstream": "upstream", "model": "model", "label": "label"}
STATUSES = get_args(Status)
TOKENS = tuple(attrs.fields_dict(Usage))

# A token count or a cost is None if it is known for no stream of the group.
FIGURES = ("streams", *STATUSES, "unknown", *TOKENS, "cost", "cost_unknown", "cost_estimated")
Figures = list[float | None]

# Of the time that leads each name in a series, so that names sort by it.
DIGITS = 12


class Groups:
    """The groups that come first by name past `after`, and one sum for all that follow them.

    With `every`, a name has a group for each period of so many seconds.
    """

    def __init__(self, by: str, after: str | None, every: int | None) -> None:
        self.field, self.after, self.every = GROUPINGS[by], after, every
        # Once there are too many groups, the last name that is still among them.
        self.last: str | None = None
        self._groups: dict[str | None, Figures] = {}
        self._rest: Figures | None = None

    def add(self, name: str | None, figures: Figures, *, is_rest: bool) -> None:
        if is_rest:
            self._rest = _sum(self._rest, figures)
        else:
            self._groups[name] = _sum(self._groups.get(name), figures)

    def add_record(self, record: Record) -> None:
        """For a store that cannot do sums itself."""
        name: str | None = getattr(record, self.field)
        if self.every is not None:
            start = f"{int(record.created) // self.every * self.every:0{DIGITS}}"
            name = start if name is None else f"{start} {name}"
        if (end := record.end) is None or not (self.after is None or _is_past(name, self.after)):
            return
        figures: Figures = [
            1,
            *(int(end.status == status) for status in STATUSES),
            int(end.usage is None),
            *(abs(getattr(end.usage, kind)) if end.usage else None for kind in TOKENS),
            end.cost,
            int(end.cost is None),
            int(end.cost_estimated),
        ]
        self.add(name, figures, is_rest=_is_past(name, self.last))

    def trim(self) -> None:
        """Call this after every so many are added."""
        if len(self._groups) > _MAX_GROUPS:
            self.last, *others = self._names()[_MAX_GROUPS - 1 :]
            for group in others:
                self._rest = _sum(self._rest, self._groups.pop(group))

    def result(self) -> list[dict[str, Any]]:
        groups = [_group(name, self._groups[name]) for name in self._names()]
        for group in groups if self.every else ():
            start, space, name = group["name"].partition(" ")
            group |= {"start": int(start), "name": name if space else None}
        if self._rest is not None:
            groups.append(_group("(the rest)", self._rest) | {"after": self.last})
        return groups

    def _names(self) -> list[str | None]:
        """In SQLite's order."""
        named = sorted(name for name in self._groups if name is not None)
        return [None, *named] if None in self._groups else [*named]


def _is_past(name: str | None, other: str | None) -> bool:
    return name is not None and other is not None and name > other


def _sum(these: Figures | None, those: Figures) -> Figures:
    if these is None:
        return those
    return [b if a is None else a + (b or 0) for a, b in zip(these, those, strict=True)]


def _group(name: str | None, figures: Figures) -> dict[str, Any]:
    return {"name": name, **dict(zip(FIGURES, figures, strict=True))}
