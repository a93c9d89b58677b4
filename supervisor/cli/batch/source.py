"""IN, as rows with ids and requests. It is read again for each pass."""

import codecs
import contextlib
import difflib
import functools
import json
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import attrs

from supervisor.cli.batch.records import (
    Header,
    InputRecord,
    across_merges,
    count_titles,
    find_header,
    fold,
    read_json,
    read_table,
)
from supervisor.cli.requests import Fields
from supervisor.errors import BadRequest
from supervisor.request import COMMON_PARAMS, Request, digest
from supervisor.structure import unknown

if TYPE_CHECKING:
    from supervisor.cli.batch.workbook import Sheet

# Not `str.format`, which would read the dots and colons in a column's name as its own syntax.
_HOLE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def _lookup(row: Mapping[str, Any], name: str) -> Any:
    """The value of a field, by its exact name if there is one such; None if there is none."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if fold(key) == fold(name)), None)


class Template:
    """A prompt with `{field}` holes."""

    def __init__(self, text: str) -> None:
        self.text = text
        names = (hole[1] for hole in _HOLE.finditer(text) if hole[1] is not None)
        self.fields = list(dict.fromkeys(names))
        if not self.fields:
            raise BadRequest("--template has no {field}, so every row would get the same prompt")
        if any(not name.strip() or '"' in name for name in self.fields):
            raise BadRequest("--template: write {{ and }} for braces that are part of the prompt")

    def fill(self, row: Mapping[str, Any]) -> str:
        values = {}
        for name in self.fields:
            if (value := _lookup(row, name)) is None:
                raise BadRequest(f"has no {name!r}")
            values[name] = (
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
        if not any(value.strip() for value in values.values()):
            raise BadRequest(f"has nothing in {', '.join(map(repr, values))}")
        return _HOLE.sub(lambda hole: values[hole[1]] if hole[1] else hole[0][0], self.text)


FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv"}
FORMATS |= {".xlsx": "xlsx", ".xlsm": "xlsx"}


@contextlib.contextmanager
def open_sheet(path: Path, name: str | None) -> Iterator["Sheet"]:
    from supervisor.cli.batch.workbook import Sheet

    with contextlib.closing(Sheet()) as sheet:
        with _reading(path), path.open("rb") as file:
            sheet.load(file, name)
        yield sheet


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.exists() and not path.is_file():
            raise BadRequest("must be a regular file, since it is read more than once")
        yield
    except OSError as error:
        raise BadRequest(f"cannot read {path}: {error.strerror}") from None
    except BadRequest as error:
        raise BadRequest(f"{path}: {error}") from None


def text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


@attrs.frozen
class Row:
    """It has the `fields` of a request, or else a `problem`."""

    id: str | int
    line: int
    place: str
    input: dict[str, Any] | None
    fields: Fields = attrs.Factory(dict)
    problem: str | None = None
    # The keys of a request's row that are no part of the request.
    carried: Sequence[str] = ()

    @property
    def digest(self) -> str:
        """Of its request, so that the rest of the row may change. If it has none, of it all."""
        return digest(self.fields if self.problem is None else [self.input])


@attrs.frozen
class InputFile:
    """Methods raise `BadRequest` for what is wrong with the whole file.

    With `id_column` None, ids come from an `id` field if the first row has one. Otherwise, and
    with an empty `id_column`, rows are numbered.
    """

    path: Path
    format: str
    template: Template | None
    id_column: str | None
    encoding: str = "utf-8"
    # What is read in place of `path`, if that is a workbook.
    sheet: "Sheet | None" = None

    def rows(self) -> Generator[Row, None, None]:
        id_column = self.id_column
        with self._open() as file:
            for number, record in enumerate(self._records(file), 1):
                if id_column is None and record.values is not None:
                    id_column = "id" if "id" in map(fold, record.values) else ""
                yield self._row(record, number, id_column)

    def survey(self) -> tuple[dict[str, str], set[str]]:
        """Check the whole file. Gives each row's digest, by id and in order, and the keys that
        are only carried along."""
        carried: set[str] = set()
        digests: dict[str, str] = {}
        first_bad: Row | None = None
        usable = False
        for row in self.rows():
            if (key := str(row.id)) in digests:
                first = next(other.place for other in self.rows() if str(other.id) == key)
                raise BadRequest(
                    f"{self.path}: {first} and {row.place} have the same id, {row.id!r:.60};"
                    " make ids unique, or number the rows with --id-column ''"
                )
            digests[key] = row.digest
            carried.update(row.carried)
            usable |= row.problem is None
            first_bad = first_bad or row
        if first_bad is None:
            raise BadRequest(f"{self.path} has no rows")
        if not usable:
            raise BadRequest(f"{self.path}: no row can be used: {self._explain(first_bad)}")
        return digests, carried

    def is_unchanged(self, earlier: dict[str, Any] | None, row_digest: str | None) -> bool:
        """Whether a row asks for the same as it did when its input was `earlier`."""
        with contextlib.suppress(BadRequest):
            if digest(self._request(earlier or {})[0]) == row_digest:
                return True
        return digest([earlier]) == row_digest

    def header(self) -> Header | None:
        with self._open() as file:
            return None if self.format == "jsonl" else self._find_header(file)

    def lines_above_header(self) -> int:
        """How many lines that are not blank are passed over, as a title."""
        header = self.header()
        with self._open() as file:
            return count_titles(file, header) if header else 0

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with _reading(self.path):
                with self.sheet.open() if self.sheet else self.path.open(encoding=encoding) as file:
                    yield file
        except UnicodeError:
            raise BadRequest(
                f"{self.path} is not {self.encoding.upper()} text; name what it is with --encoding,"
                " such as cp1252 or utf-16"
            ) from None

    def _needed(self) -> list[str]:
        return [*(self.template.fields if self.template else ()), *filter(None, [self.id_column])]

    def _records(self, file: TextIO) -> Iterator[InputRecord]:
        if self.format == "jsonl":
            return read_json(file)
        return read_table(file, self._find_header(file))

    def _find_header(self, file: TextIO) -> Header:
        header = find_header(file, self.format, self._needed())
        if self.sheet is None:
            return header
        return across_merges(file, header, self.sheet.merges, [*self._needed(), "id"])

    def _request(self, values: dict[str, Any]) -> tuple[Fields, list[str]]:
        if self.template is None:
            return _request_in(values, self.id_column or "id")
        return {"prompt": self.template.fill(values)}, []

    def _row(self, record: InputRecord, number: int, id_column: str | None) -> Row:
        values, problem = record.values, record.problem
        id = _id(values, id_column) if id_column else None if id_column is None else number
        fields: Fields = {}
        carried: list[str] = []
        try:
            if values is not None and problem is None:
                if id is None:
                    raise BadRequest(f"has no string or whole number in {id_column!r}")
                fields, carried = self._request(values)
        except BadRequest as error:
            problem = str(error)
        place = record.place
        problem = problem and f"{place} {problem}"
        return Row(
            place if id is None else id, record.line, place, values, fields, problem, carried
        )

    def _explain(self, row: Row) -> str:
        if row.input is None:
            return row.problem or ""
        for name in self._needed():
            if fold(name) not in map(fold, row.input):
                return unknown("field", name, list(row.input)[:20])
        if self.template is None and not {"prompt", "messages"} & set(map(fold, row.input)):
            return f"{row.place} has no prompt or messages; build prompts with --template"
        return row.problem or ""


def _id(values: dict[str, Any] | None, column: str) -> str | int | None:
    value = _lookup(values or {}, column)
    if isinstance(value, str):
        return value.strip() or None
    return value if type(value) is int else None


_FIELDS = frozenset(attrs.fields_dict(Request))

# Data sets have these too. They shape no answer, so a value of another type is just data.
_TAGS = {"label": str, "metadata": dict}

# Keys that were surely meant for the model, whose answer without them would be a wrong one.
_MISPLACED = (*COMMON_PARAMS, "max_completion_tokens", "response_format", "system_prompt")
_SHAPING = ("system", "schema", "params", "tools", "tool_choice", "model", "upstream")


def _request_in(row: dict[str, Any], id_column: str) -> tuple[Fields, list[str]]:
    """The request in a JSON row, and the keys that are only carried along. Raises `BadRequest`."""
    fields: Fields = {}
    carried = []
    for key, value in row.items():
        if (name := fold(key)) == fold(id_column):
            continue
        shadowed = name != key and (name in row or name in fields)
        if _is_for_request(name) and isinstance(value, _TAGS.get(name, object)) and not shadowed:
            fields[name] = value
        else:
            carried.append(key)
    try:
        request = Request.from_json(fields)
    except BadRequest as error:
        raise BadRequest(f"is not a request: {error}") from None
    contents = [m.get("content") for m in request.messages or [{"content": request.prompt}]]
    if not any(c.strip() if isinstance(c, str) else c for c in contents):
        raise BadRequest("has an empty prompt")
    return request.to_json(), carried


@functools.lru_cache(maxsize=1024)
def _is_for_request(name: str) -> bool:
    """Misplaced and misspelt names are, so that the request refuses them."""
    alike = [field for field in _SHAPING if abs(len(field) - len(name)) <= 1]
    misspelt = difflib.get_close_matches(name, alike, cutoff=0.8)
    return name in _FIELDS or name in _MISPLACED or bool(misspelt)
