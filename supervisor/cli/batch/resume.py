"""Setting OUT beside IN and the config: what is done, what is to do, and whether they belong
together."""

import itertools
from typing import Any, NamedTuple, Self

import attrs
import msgspec

from supervisor.chunks import End, Usage
from supervisor.cli import exits
from supervisor.cli.batch.records import fold
from supervisor.cli.batch.results import Provenance, ResultLine, ResultsFile
from supervisor.cli.batch.source import InputFile, Row
from supervisor.cli.requests import Fields
from supervisor.control.client import Client
from supervisor.core.supervisor import Supervisor
from supervisor.errors import BadRequest


@attrs.frozen
class UpstreamSnapshot:
    """What a runner's config said when the batch began, which the batch is held to."""

    # Where a row goes unless it says otherwise.
    chosen: str
    # By name. A daemon that has not been restarted since an upgrade may give no digests.
    models: dict[str, str | None]
    digests: dict[str, str | None]
    # Nor does that daemon take a request's `max_outage`.
    can_wait: bool

    @classmethod
    async def of(cls, runner: Supervisor | Client, common: Fields) -> Self:
        statuses: dict[str, dict[str, Any]]
        if isinstance(runner, Client):
            statuses = (await runner.request("status", limit=0))["upstreams"]
        else:
            statuses = attrs.asdict(runner.statistics(limit=0))["upstreams"]
        default = next(name for name, status in statuses.items() if status["default"])
        return cls(
            chosen=common.get("upstream", default),
            models={name: status["model"] for name, status in statuses.items()},
            digests={name: status.get("digest") for name, status in statuses.items()},
            can_wait="replicas" in statuses[default],
        )

    def confirm(self, end: End, fields: Fields, *, pinned: bool) -> str | None:
        """The digest of the upstream that has answered `fields`, which are `pinned` if they could
        go only to the chosen one. Raises `BadRequest` if a reload has changed where they went."""
        name, made_with = end.upstream or "", end.timeline[-1].digest
        model = self.models.get(name)
        if (
            (pinned and name != self.chosen)
            or end.model not in (model, fields.get("model", model))
            or self.digests.get(name) not in (made_with, None)
        ):
            raise BadRequest(
                f"stopped, as the daemon's settings for {name} have changed; go back to the old"
                " ones, or choose another -o"
            )
        return made_with


_SETTINGS = {
    "template": "another template",
    "upstream": "another --upstream or --url",
    "model": "another --model",
    "options": "another --system, --schema or --param",
}


def own_route(fields: Fields) -> Fields:
    """The fields by which a row chooses for itself where it goes."""
    return {fold(k): v for k, v in fields.items() if fold(k) in ("upstream", "model", "fallback")}


class _Origin(NamedTuple):
    """The upstream that answered a row. None is what was not the config's, or was not recorded."""

    name: str
    model: str | None
    digest: str | None

    def differs(self, now: UpstreamSnapshot, name: str) -> str | None:
        """How, if it differs from the upstream that now has `name`."""
        if self.model and (model := now.models.get(name)) not in (self.model, None):
            return f"by the model {self.model}, not {model}"
        if self.digest and now.digests.get(name) not in (self.digest, None):
            return f"with another url, dialect or params than {name} has now"
        return None


@attrs.define
class ResumePlan:
    """Which rows are to do. It holds ids and digests, and never a row's text."""

    _results: ResultsFile
    _inputs: dict[str, str]
    # The ids to run. `total` also counts those within the limit that are done.
    todo: set[str]
    total: int
    # Completed lines whose rows are no longer in IN. They are kept.
    orphans: int = 0
    # Completed lines that are to be replaced, since their rows now ask for something else.
    changed: int = 0
    # Rows that count as done, though their answers were cut short or refused.
    cut_short: int = 0
    # Of all the completed lines, as far as they say. `measured` of them have a usage.
    usage: Usage | None = None
    measured: int = 0
    cost: float | None = None
    # Dollars for all lines, with the failed and the replaced ones.
    spent: float = 0.0
    # By id, the dollars for each line that stays until a new one has been written.
    to_replace: dict[str, float] = attrs.Factory(dict)
    # Of earlier rows: of all, and of those that had no route of their own.
    _origins: set[_Origin] = attrs.Factory(set)
    _chosen: set[_Origin] = attrs.Factory(set)

    @classmethod
    def build(
        cls,
        results: ResultsFile,
        source: InputFile,
        inputs: dict[str, str],
        provenance: Provenance,
        *,
        same_options: str,
        limit: int | None,
        redo: bool,
    ) -> Self:
        """Raises `BadRequest` if carrying on would mix two jobs in one file.

        `same_options` is another digest that a line may have for `provenance.options`.
        """
        todo = set(itertools.islice(inputs, limit))
        plan = cls(results, inputs, todo, len(todo))
        other_source, shares_rows = None, False
        for line in results.lines():
            key = str(line.id)
            plan.spent += line.spent
            if key in todo and _is_of_value(line):
                plan.to_replace[key] = line.spent
            # Failed lines bind nobody: mending the model's name is how one gets past them.
            if not _completed(line):
                continue
            plan.usage = Usage.sum([plan.usage, line.end.usage])
            plan.measured += line.end.usage is not None
            if line.end.cost is not None:
                plan.cost = (plan.cost or 0.0) + line.end.cost
            unchanged = source.is_unchanged(line.input, inputs.get(key))
            cut = key in todo and exits.is_cut(line.end.finish, line.refusal, line.tool_calls)
            # Nor do those that are to be redone, which may take another setting to succeed.
            if not (redo and cut):
                plan._bind(line, provenance, same_options)
            if line.batch.source != provenance.source:
                other_source = line.batch.source
            shares_rows |= unchanged
            if key not in inputs:
                plan.orphans += 1
            elif not unchanged:
                plan.changed += key in todo
            elif not (redo and cut):
                todo.discard(key)
                plan.to_replace.pop(key, None)
                plan.cut_short += cut
        # A moved file agrees with its results. Another file would overwrite them.
        if other_source is not None and (plan.changed or not shares_rows):
            raise plan._mismatch(f"from {other_source}")
        return plan

    def _bind(self, line: ResultLine, provenance: Provenance, same_options: str) -> None:
        if line.batch.options == same_options:
            provenance = msgspec.structs.replace(provenance, options=same_options)
        for setting, words in _SETTINGS.items():
            if getattr(line.batch, setting) != getattr(provenance, setting):
                raise self._mismatch(f"with {words}")
        route = {} if provenance.template else own_route(line.input or {})
        model = None if provenance.model or "model" in route else line.end.model
        origin = _Origin(line.end.upstream or "", model, line.batch.config)
        self._origins.add(origin)
        if not route:
            self._chosen.add(origin)

    def surveyed(self, row: Row) -> bool:
        """Whether `row` is still as it was when the file was checked."""
        return self._inputs.get(str(row.id)) == row.digest

    def keeps(self, line: ResultLine) -> bool:
        """Before a run, only failures that cost nothing go: of rows to do, or now gone."""
        key = str(line.id)
        return _is_of_value(line) or (key in self._inputs and key not in self.todo)

    def check_config(self, now: UpstreamSnapshot, *, pinned: bool) -> None:
        """Raise `BadRequest` if the config no longer means what made earlier rows.

        Unless rows are `pinned` to the chosen upstream, a fallback may have made any of them.
        """
        for origin in self._origins:
            if how := origin.differs(now, origin.name):
                raise self._mismatch(how)
        # The default may be another upstream by now, or the same one under another name.
        differences = [origin.differs(now, now.chosen) for origin in self._chosen]
        if pinned and differences and all(differences):
            raise self._mismatch(min(filter(None, differences)))

    def _mismatch(self, how: str) -> BadRequest:
        name = self._results.name
        return BadRequest(f"{name} holds answers made {how}; go back to that, or choose another -o")


def _is_of_value(line: ResultLine) -> bool:
    return _completed(line) or line.spent > 0


def _completed(line: ResultLine) -> bool:
    return line.end.status == "completed"
