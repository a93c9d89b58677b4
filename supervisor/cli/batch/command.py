"""`batch`: the rows that are to do, from IN through some workers into OUT."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import attrs
import click
import msgspec
import trio

from supervisor.cli import exits, options, wording
from supervisor.cli.batch.cost import Estimate, PriceLookup, Spending
from supervisor.cli.batch.export import Export, check_target
from supervisor.cli.batch.progress import BatchProgress
from supervisor.cli.batch.results import Provenance, ResultsFile
from supervisor.cli.batch.resume import ResumePlan, UpstreamSnapshot, own_route
from supervisor.cli.batch.sender import Sender, merged
from supervisor.cli.batch.source import FORMATS, InputFile, Row, Template, open_sheet, text_encoding
from supervisor.cli.destination import Destination
from supervisor.cli.outcomes import unsent
from supervisor.cli.requests import Fields, check_unicode, text_or_file
from supervisor.cli.standalone import standalone_config
from supervisor.cli.terminal import note, print_json, print_text
from supervisor.config import Config
from supervisor.control.client import connect
from supervisor.core.background import open_background
from supervisor.core.prices import how_to_price
from supervisor.core.schema import SchemaChecker
from supervisor.errors import BadRequest, SupervisorError
from supervisor.opening import open_supervisor
from supervisor.request import Request, digest, without_caps
from supervisor.structure import parse_duration

# Seconds of results that a power cut may cost.
_SYNC_INTERVAL = 2


@attrs.frozen(kw_only=True)
class BatchJob:
    """One run of a batch."""

    source: InputFile
    results: ResultsFile
    plan: ResumePlan
    provenance: Provenance
    common: Fields
    jobs: int
    max_outage: float

    async def run(self, where: Path | Config, progress: BatchProgress) -> None:
        """Through the daemon at a socket, or standalone with a config."""
        replaceable = len(self.plan.to_replace)
        try:
            await self._send_all(where, progress)
        finally:
            if len(self.plan.to_replace) < replaceable:
                self.results.prepare(lambda _: True)
        self.results.sync()
        if progress.figures()["left"]:
            raise progress.spending.why_stopped()

    async def _send_all(self, where: Path | Config, progress: BatchProgress) -> None:
        opening = connect(where) if isinstance(where, Path) else open_supervisor(where)
        async with opening as runner, open_background() as background:
            upstreams = await UpstreamSnapshot.of(runner, self.common)
            self.plan.check_config(upstreams, pinned=not self.common["fallback"])
            self.results.prepare(self.plan.keeps)
            background.start_soon(self._keep_synced)
            sender = Sender(
                runner,
                self.common,
                self.max_outage,
                progress.announce,
                progress.spending.count,
                upstreams.can_wait,
            )
            with contextlib.closing(self.source.rows()) as everything:
                rows = self.pending(everything)
                async with trio.open_nursery() as workers:
                    for _ in range(min(self.jobs, len(self.plan.todo))):
                        workers.start_soon(self._work, rows, sender, upstreams, progress)

    def pending(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Each row that is to do, once."""
        todo = self.plan.todo
        while todo:
            # A save in place can splice two versions into a row that was in neither.
            if (row := next(rows, None)) is None or not self.plan.surveyed(row):
                raise SupervisorError(f"{self.source.path} changed while it was being read")
            if (key := str(row.id)) in todo:
                todo.remove(key)
                yield row

    async def _work(
        self,
        rows: Iterator[Row],
        sender: Sender,
        upstreams: UpstreamSnapshot,
        progress: BatchProgress,
    ) -> None:
        for row in rows:
            if row.problem is None:
                async with progress.spending.room_for_row() as has_room:
                    if not has_room:
                        return
                    result = await sender.send(row.fields)
                    if result.end.status == "completed":
                        progress.spending.note_answer(result.end)
            else:
                await trio.lowlevel.checkpoint()
                result = unsent("bad_row", row.problem)
            provenance = self.provenance
            if result.end.status == "completed":
                pinned = not (self.common["fallback"] or own_route(row.fields))
                config = upstreams.confirm(result.end, self.common | row.fields, pinned=pinned)
                provenance = msgspec.structs.replace(provenance, config=config)
            replaced = self.plan.to_replace.pop(str(row.id), 0.0)
            # Before the next row is taken, so that a kill repeats at most one row per worker.
            self.results.append(row, provenance, result, replaced)
            progress.count(row.id, result)

    async def _keep_synced(self) -> None:
        while True:
            await trio.sleep(_SYNC_INTERVAL)
            await trio.to_thread.run_sync(self.results.sync)


_PREVIEWS = 3


@click.command(
    epilog=options.examples(
        "streamsup batch reviews.csv -o out.jsonl --template 'Classify: {text}' --dry-run",
        "streamsup batch reviews.xlsx -o out.jsonl --template-file prompt.txt",
        "streamsup batch reviews.xlsx -o out.jsonl --template-file prompt.txt --export out.xlsx",
        "streamsup batch requests.jsonl -o out.jsonl -j 64",
    )
)
@click.argument("path", metavar="IN", type=options.FILE)
@click.option("-o", "--output", type=options.FILE, required=True, help="The JSONL file to fill.")
@click.option("-t", "--template", help="The prompt, with a {field} for each value of the row.")
@click.option("--template-file", type=options.FILE, help="A file that holds the template.")
@click.option(
    "--export", type=options.FILE, help="Send nothing; write rows and answers to a .csv or .xlsx."
)
@click.option("--id-column", metavar="NAME", help="What names a row. [id, or else its number]")
@click.option(
    "--format", type=click.Choice(["jsonl", "csv", "tsv", "xlsx"]), help="[by the suffix of IN]"
)
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook to read. [the first]")
@click.option(
    "--encoding",
    type=text_encoding,
    metavar="NAME",
    default="utf-8",
    help="That of IN, such as cp1252. [utf-8]",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(min=1), metavar="N", default=16, help="Rows at once. [16]"
)
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N rows.")
@click.option(
    "--max-outage",
    type=parse_duration,
    metavar="TIME",
    default="12h",
    help="Stop after a pause this long. [12h]",
)
@click.option(
    "--max-cost",
    type=click.FloatRange(min=0),
    metavar="DOLLARS",
    help="Stop once the output has cost this.",
)
@click.option("--redo", is_flag=True, help="Run again the rows that were cut short or refused.")
@click.option("--dry-run", is_flag=True, help="Check, count and estimate, but send nothing.")
@options.as_json
@options.request
@options.daemon_or_standalone
def batch(
    path: Path,
    output: Path,
    template: str | None,
    template_file: Path | None,
    export: Path | None,
    id_column: str | None,
    format: str | None,
    sheet: str | None,
    encoding: str,
    jobs: int,
    limit: int | None,
    max_outage: float,
    max_cost: float | None,
    redo: bool,
    dry_run: bool,
    as_json: bool,
    fields: Fields,
    destination: Destination,
) -> int:
    """Run a file of prompts. Run it again to resume.

    IN is JSONL, a JSON array, CSV, TSV or .xlsx. Without --template, a JSON row is a request, and
    a table needs a column named prompt. An outage pauses the batch. Fallbacks are used only if you
    name them. To get the answers as a table, add --export to the same command.
    """
    if str(output) == "-" or FORMATS.get(output.suffix.lower()) not in (None, "jsonl"):
        raise BadRequest(
            "-o is a JSONL file, which a later run resumes; try -o out.jsonl, and then --export"
        )
    if os.path.exists(output) and os.path.exists(path) and output.samefile(path):
        raise BadRequest(f"{output} is the input; choose another -o")
    if export is not None:
        check_target(export, path, output)
        if dry_run:
            raise BadRequest("give --export or --dry-run, not both")
        if not os.path.exists(output):
            raise BadRequest(f"there is no {output} to export; first run this without --export")
    template = text_or_file("--template", template, template_file)
    source = _source(path, format, template, id_column, sheet, encoding)
    common = merged({"fallback": [], "timeouts": {"queue": "off"}}, fields)
    Request.from_json(common | {"prompt": ""})
    inputs, carried = source.survey()
    if carried:
        note(f"{path}: carried along, and not sent: {', '.join(sorted(carried)):.200}")
    if title := source.lines_above_header():
        note(f"{path}: passing over {wording.count(title, 'line')} above the header")

    provenance = _provenance(source, output, fields, destination.url)
    with contextlib.closing(ResultsFile(output, read_only=export is not None)) as results:
        plan = ResumePlan.build(
            results,
            source,
            inputs,
            provenance,
            same_options=_options_with_caps(fields),
            limit=limit,
            redo=redo,
        )
        if plan.orphans:
            note(f"{output} keeps {wording.count(plan.orphans, 'answer')} to rows not in {path}")
        if plan.changed:
            note(f"the input of {wording.count(plan.changed, 'answered row')} has changed")
        if export is not None:
            return _export(Export(source, results, fields.get("schema"), limit), export, as_json)
        job = BatchJob(
            source=source,
            results=results,
            plan=plan,
            provenance=provenance,
            common=common,
            jobs=jobs,
            max_outage=max_outage,
        )
        if dry_run:
            return trio.run(_dry_run, job, _estimate(job, destination, fields), as_json)
        where = destination.daemon_socket() or standalone_config(destination, fields)
        # Without a template, each row may name a model of its own.
        if max_cost is not None and source.template and not PriceLookup(where).rates(common):
            raise BadRequest(f"--max-cost needs the model's price; {how_to_price()}")
        return _perform(job, where, max_cost, as_json)


def _source(
    path: Path,
    format: str | None,
    template: str | None,
    id_column: str | None,
    sheet_name: str | None,
    encoding: str,
) -> InputFile:
    if (format := format or FORMATS.get(path.suffix.lower())) is None:
        raise BadRequest(f"{path}: give --format, or save it as .jsonl, .json, .csv, .tsv or .xlsx")
    if template is None and format != "jsonl":
        template = "{prompt}"
    filler = None if template is None else Template(check_unicode(template, "--template"))
    if format != "xlsx":
        if sheet_name is not None:
            raise BadRequest(f"{path} is not a workbook; leave out --sheet")
        return InputFile(path, format, filler, id_column, encoding)
    sheet = click.get_current_context().with_resource(open_sheet(path, sheet_name))
    if sheet.others:
        others = ", ".join(map(repr, sheet.others))
        note(f"{path}: reading the sheet {sheet.name!r}; --sheet chooses {others:.200}")
    return InputFile(path, format, filler, id_column, sheet=sheet)


def _provenance(source: InputFile, output: Path, fields: Fields, url: str | None) -> Provenance:
    place = os.path.relpath(os.path.realpath(source.path), Path(os.path.realpath(output)).parent)
    place += f"#{source.sheet.name}" if source.sheet else ""
    return Provenance(
        source=os.fsencode(place).decode(errors="replace"),
        template=digest(source.template.text) if source.template else "",
        upstream=digest(url.rstrip("/")) if url else fields.get("upstream"),
        model=fields.get("model"),
        options=_options(fields, without_caps(fields.get("params", {}))),
    )


def _options(fields: Fields, params: Fields) -> str:
    return digest([fields.get("system"), fields.get("schema"), params])


def _options_with_caps(fields: Fields) -> str:
    """In a line that has no `config`, `options` covers every cap but `max_tokens`."""
    return _options(
        fields, {k: v for k, v in fields.get("params", {}).items() if k != "max_tokens"}
    )


def _perform(job: BatchJob, where: Path | Config, max_cost: float | None, as_json: bool) -> int:
    plan, spending = job.plan, Spending(job.plan.cost, job.plan.spent, max_cost)
    progress = BatchProgress(plan.total, len(plan.todo), plan.cut_short, plan.usage, spending)
    finished = False
    try:
        with progress:
            trio.run(job.run, where, progress)
        finished = True
    finally:
        if as_json:
            print_json(progress.figures())
        elif finished or progress.completed or progress.failed:
            note(progress.summary())
    return exits.FAILED if progress.failed else exits.CUT_SHORT if progress.any_cut else exits.OK


def _export(export: Export, path: Path, as_json: bool) -> int:
    export.write(path)
    if as_json:
        print_json({"rows": export.statuses.total(), **export.statuses})
    else:
        counts = ", ".join(f"{n:,} {status}" for status, n in export.statuses.most_common())
        note(f"{path} has {wording.count(export.statuses.total(), 'row')}: {counts}")
    return exits.OK


def _estimate(job: BatchJob, destination: Destination, fields: Fields) -> Estimate:
    """A file can be checked with no daemon or config, and then has no price."""
    prices, plan = PriceLookup(None), job.plan
    with contextlib.suppress(SupervisorError):
        found = PriceLookup(destination.daemon_socket() or standalone_config(destination, fields))
        found.rates(job.common)
        prices = found
    return Estimate(prices, plan.usage.output_tokens // plan.measured if plan.usage else None)


async def _dry_run(job: BatchJob, estimate: Estimate, as_json: bool) -> int:
    total, todo = job.plan.total, len(job.plan.todo)
    previews: list[Fields] = []
    bad = 0
    async with open_background() as background:
        checker, faults = SchemaChecker(background), dict[str, str | None]()

        async def fault_of(fields: Fields) -> str | None:
            if "schema" not in fields or fields.get("check_schema") is False:
                return None
            if (key := digest(fields["schema"])) not in faults:
                faults[key] = await checker.fault_of_schema(msgspec.json.encode(fields))
            return faults[key]

        if fault := await fault_of(job.common):
            raise BadRequest(f"schema: {fault}")
        for row in job.pending(job.source.rows()):
            fault = await fault_of(row.fields)
            if problem := row.problem or (fault and f"{row.place} has a bad schema: {fault}"):
                bad += 1
                note(problem)
                continue
            estimate.add(merged(job.common, row.fields))
            if len(previews) < _PREVIEWS:
                previews.append({"id": row.id, **row.fields})
    if as_json:
        figures = {"rows": total, "to_send": todo - bad, "skipped": total - todo, "bad": bad}
        print_json(figures | {"estimate": estimate.figures(), "first": previews})
    else:
        print_json(*previews)
        counts = f"{todo - bad:,} to send, {total - todo:,} done before, {bad:,} bad"
        print_text(f"{wording.count(total, 'row')}: {counts}\n")
        if todo > bad:
            note(estimate.summary(todo - bad))
    return exits.FAILED if bad else exits.OK
