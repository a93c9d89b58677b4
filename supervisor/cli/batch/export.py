"""`--export`: the rows of IN in their order, each beside its answer from OUT."""

import contextlib
import csv
import io
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from supervisor.cli import exits
from supervisor.cli.batch.records import Cell, fold
from supervisor.cli.batch.results import ResultLine, ResultsFile
from supervisor.cli.batch.source import InputFile, Row
from supervisor.errors import BadRequest, SupervisorError

_MOST_COLUMNS = 16_384

# What a spreadsheet would calculate, also in full-width signs. A signed number is only that.
_CURRENCY = "[$\xa2-\xa5\u20a0-\u20c0]"
_SIGNED = rf"[-+]({_CURRENCY}\s?)?[0-9.,]+([Ee][-+]?[0-9]+)?(\s?(%|{_CURRENCY}))?"
_FORMULA = re.compile(rf"(?!{_SIGNED}\Z)[\s\0]*[-+=@\uff0b\uff0d\uff1d\uff20]")

# An export's modification time ends in these nanoseconds, until anything else writes to it.
_UNTOUCHED_NS = 123_456_000


class _Outcome(NamedTuple):
    answer: str
    status: str
    detail: str


class Export:
    """The table to write. It holds where each row's line is in OUT, and never all their text."""

    def __init__(
        self, source: InputFile, results: ResultsFile, schema: object, limit: int | None
    ) -> None:
        self.statuses: Counter[str] = Counter()
        self._source, self._results, self._limit = source, results, limit
        self._header = source.header()
        self._places = results.places()
        # A table's columns keep their order, with or without a title.
        keys = dict.fromkeys(self._header.keys if self._header else ())
        fields = dict.fromkeys(_fields_of(schema))
        for row in itertools.islice(source.rows(), limit):
            keys.update(dict.fromkeys(row.input or ()))
            fields.update(dict.fromkeys(_fields_of(row.fields.get("schema"))))
        self._keys, self._fields = list(keys), list(fields)
        if len(keys) + len(_Outcome._fields) + len(fields) > _MOST_COLUMNS:
            raise BadRequest(f"the export would have more than {_MOST_COLUMNS:,} columns")

    def write(self, path: Path) -> None:
        titles = self._header.titles if self._header else []
        titles = _joined([*titles, *self._keys[len(titles) :]], [*_Outcome._fields, *self._fields])
        is_csv = path.suffix.lower() == ".csv"
        rows = itertools.chain[Sequence[Cell]]([titles], self._rows(typed=not is_csv))
        with _replacing(path, mode_of=self._results.name) as file:
            if is_csv:
                # Whoever saves with semicolons has a spreadsheet that expects them.
                is_semicolon = self._header and self._header.delimiter == ";"
                _write_csv(file, rows, ";" if is_semicolon else ",")
            else:
                from supervisor.cli.batch.workbook import write_workbook

                write_workbook(file, rows)

    def _rows(self, *, typed: bool) -> Iterator[list[Cell]]:
        """If `typed`, a sheet's numbers and dates are themselves, and not their text."""
        sheet, header = self._source.sheet, self._header
        numbers = enumerate(sheet.numbers() if sheet and typed else (), 1)
        for row in itertools.islice(self._source.rows(), self._limit):
            cells = {key: _cell(value) for key, value in (row.input or {}).items()}
            for index, number in next((n for at, n in numbers if at == row.line), {}).items():
                assert header is not None
                cells[header.keys[index] if index < len(header.keys) else f"#{index + 1}"] = number
            place = self._places.get(str(row.id))
            line = None if place is None else self._results.line_at(place)
            outcome = _outcome(self._source, row, line)
            self.statuses[outcome.status] += 1
            has_fields = self._fields and outcome.status == "completed"
            values = _object_in(outcome.answer) if has_fields else {}
            yield [
                *(cells.get(key, "") for key in self._keys),
                *outcome,
                *(_cell(values.get(field)) for field in self._fields),
            ]


def check_target(path: Path, *inputs: Path) -> None:
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise BadRequest("--export takes a file whose name ends in .csv or .xlsx")
    if not os.access(os.path.dirname(os.path.realpath(path)) + "/", os.W_OK | os.X_OK):
        raise BadRequest(f"cannot write {path}, as its folder is missing or is not yours to write")
    if os.path.exists(path) and not path.is_file():
        raise BadRequest(f"{path} is not a regular file; choose another --export")
    if any(os.path.exists(path) and os.path.exists(p) and path.samefile(p) for p in inputs):
        raise BadRequest(f"{path} is the input or the results; choose another --export")
    old = path.stat() if os.path.exists(path) else None
    if old and old.st_size and old.st_mtime_ns % 10**9 != _UNTOUCHED_NS:
        raise BadRequest(
            f"{path} is not an export, or has been edited since; delete it, or choose another"
            " --export"
        )


def _outcome(source: InputFile, row: Row, line: ResultLine | None) -> _Outcome:
    if row.problem is not None:
        return _Outcome("", "failed", row.problem)
    if line is None:
        return _Outcome("", "not_run", "")
    if str(line.end.reason) == "bad_row" or not source.is_unchanged(line.input, row.digest):
        return _Outcome("", "changed", "the row has changed since it was run")
    end = msgspec.to_builtins(line.end)
    if line.end.status != "completed":
        return _Outcome("", "failed", exits.report(end))
    calls = [f"{call.name}({call.arguments})" for call in line.tool_calls]
    answer = "\n".join(filter(None, [line.text, *calls]))
    if line.refusal:
        return _Outcome(answer, "refused", line.refusal)
    if exits.is_cut(line.end.finish, calls=line.tool_calls):
        return _Outcome(answer, "cut_short", exits.complaint(end) or "a tool call is not complete")
    return _Outcome(answer, "completed", "")


def _fields_of(schema: Any) -> Iterator[str]:
    """The properties at the top of a schema, with those of what it refers to or combines."""
    todo, seen = [schema], set()
    for node in todo:
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(properties := node.get("properties"), dict):
            yield from properties
        if ref := re.fullmatch(r"#/([^/]+)/([^/]+)", str(node.get("$ref"))):
            todo += [table.get(ref[2])] if isinstance(table := schema.get(ref[1]), dict) else []
        for key in ("allOf", "anyOf", "oneOf"):
            todo += node[key] if isinstance(node.get(key), list) else []


def _object_in(answer: str) -> dict[str, Any]:
    # An answer is not always checked: a row may turn that off, and format 1 had no check.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(answer), dict):
            return value
    return {}


def _cell(value: object) -> Cell:
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _joined(titles: list[str], added: list[str]) -> list[str]:
    """The input's `titles` as they are, and then `added`, with a number on any that is taken."""
    taken = set(map(fold, titles))
    for title in added:
        numbered = itertools.chain([title], (f"{title}_{n}" for n in itertools.count(2)))
        titles.append(next(name for name in numbered if fold(name) not in taken))
        taken.add(fold(titles[-1]))
    return titles


def _write_csv(file: IO[bytes], rows: Iterable[Iterable[Cell]], delimiter: str) -> None:
    def inert(cell: Cell) -> Cell:
        if isinstance(cell, bool):
            return str(cell).upper()
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    # Without the byte-order mark, Excel does not take it for UTF-8.
    text = io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(inert, row) for row in rows)
    finally:
        text.detach()


@contextlib.contextmanager
def _replacing(path: Path, mode_of: Path) -> Iterator[IO[bytes]]:
    """A file that has no name until it is whole, and then takes the place of `path`."""
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryFile(dir=target.parent) as draft:
            yield draft
            draft.seek(0)
            fd, named = tempfile.mkstemp(".tmp", f".{target.name[:64]}.", target.parent)
            try:
                with open(fd, "wb") as copy:
                    shutil.copyfileobj(draft, copy)
                    copy.flush()
                    os.fsync(fd)
                shutil.copymode(target if target.exists() else mode_of, named)
                now = int(time.time()) * 10**9 + _UNTOUCHED_NS
                os.utime(named, ns=(now, now))
                os.replace(named, target)
            finally:
                Path(named).unlink(missing_ok=True)
    except OSError as error:
        raise SupervisorError(f"cannot write {path}: {error.strerror}") from None
