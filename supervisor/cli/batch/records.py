"""Reading JSONL and tables as they are really saved, one record at a time."""

import csv
import functools
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

import attrs
import msgspec

from supervisor.errors import BadRequest
from supervisor.structure import expect, plain_json, unknown

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
# In place of a delimiter: each line of a workbook's sheet comes as a JSON array.
_SHEET = ""

# How far down a header is looked for.
_HEAD_LINES = 30

# Excel's way to name the delimiter, on the first line.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?(\1| )*$', re.IGNORECASE)

# Python's own JSON writes a missing number as NaN.
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")

csv.field_size_limit(sys.maxsize)


def fold(name: str) -> str:
    """A field's name, less what differs between two savings of one sheet."""
    return " ".join(name.split()).lower()


class Number(NamedTuple):
    """A number or a date in a workbook, and the format in which it is shown."""

    value: float
    format: str


Cell = str | float | Number


class InputRecord(NamedTuple):
    """`values` holds whatever could be read, even if there is a `problem`."""

    line: int
    values: dict[str, Any] | None
    problem: str | None = None
    # Its number in a JSON array, where it may share its line.
    item: int | None = None

    @property
    def place(self) -> str:
        return f"line {self.line}" if self.item is None else f"item {self.item}"


def read_json(file: TextIO) -> Iterator[InputRecord]:
    """An object on each line, or one array of objects."""
    first = next(filter(None, map(str.strip, file)), "")
    file.seek(0)
    if first == "{":
        raise BadRequest("is one JSON object; make it an array, or put one object on each line")
    return _read_array(file.read()) if re.match(r"\[\s*(\{|\]?$)", first) else _read_lines(file)


def _read_lines(file: TextIO) -> Iterator[InputRecord]:
    for number, line in enumerate(file, 1):
        # Files joined by `cat` have a byte-order mark at each seam.
        if text := line.removeprefix("\ufeff").strip():
            try:
                yield _record(number, _JSON.decode(text))
            except json.JSONDecodeError as error:
                yield InputRecord(number, None, _not_json(error))
            except (ValueError, RecursionError) as error:
                yield InputRecord(number, None, f"is not a row ({error})")


def _read_array(text: str) -> Iterator[InputRecord]:
    try:
        count = len(_JSON.decode(text))
    except json.JSONDecodeError as error:
        raise BadRequest(f"line {error.lineno} {_not_json(error)}") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"is not an array of rows ({error})") from None
    # Again, item by item, to learn their lines.
    line, counted, end = 1, 0, 0
    for item in range(1, count + 1):
        before = _BEFORE_ITEM.match(text, end)
        assert before is not None
        line, counted = line + text.count("\n", counted, before.end()), before.end()
        value, end = _JSON.raw_decode(text, before.end())
        yield _record(line, value)._replace(item=item)


def _record(line: int, value: object) -> InputRecord:
    try:
        values = expect(plain_json(value), dict)
        # Whatever is read here must also be writable to OUT.
        msgspec.json.encode(values)
    except UnicodeEncodeError:
        return InputRecord(line, None, "has half of a surrogate pair, as in a cut emoji")
    except ValueError as error:
        return InputRecord(line, None, f"is not a row ({error})")
    return InputRecord(line, values)


def _not_json(error: json.JSONDecodeError) -> str:
    return f"is not JSON ({error.msg} at column {error.colno})"


@attrs.frozen
class Header:
    line: int
    titles: list[str]
    delimiter: str
    spaced: bool = False

    @functools.cached_property
    def names(self) -> list[str]:
        return list(map(fold, self.titles))

    @functools.cached_property
    def keys(self) -> list[str]:
        """Of a row's values. Columns that share a name, or lack one, gain their number."""
        first = {name: number for number, name in reversed(list(enumerate(self.names, 1)))}
        return [
            name if name and first[name] == number else f"{name}#{number}"
            for number, name in enumerate(self.names, 1)
        ]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(file: TextIO, format: str, needed: Collection[str]) -> Header:
    """The first line that can be the header: it has the `needed` columns. Rewinds `file`."""
    wanted = set(map(fold, needed))
    candidates = _readings(file, format)
    file.seek(0)
    if not candidates:
        raise BadRequest("has no rows")
    widths = {(c.line, c.delimiter): c.width for c in candidates}

    def merit(header: Header) -> tuple[int, int, int]:
        # Of equals, `max` takes the first, which has the format's own delimiter.
        return len(wanted.intersection(header.names)), -header.line, min(2, header.width)

    def is_data(header: Header) -> bool:
        # A value can be a column's name, but the line above it is just as wide.
        return 1 < header.width <= widths.get((header.line - 1, header.delimiter), 0)

    possible = list(itertools.filterfalse(is_data, candidates))
    header = max(possible, key=merit)
    wide = next((c for c in possible if c.width > 1 and wanted.issubset(c.names)), None)
    if wide is not None and _is_title(header, wide, candidates):
        header = wide
    for name in map(fold, needed):
        if name not in header.names:
            columns = [column[:40] for column in header.names[:20] if column]
            problem = unknown("column", name, columns)
            hint = "; build prompts with --template '{COLUMN}'" if name == "prompt" else ""
            raise BadRequest(f"header on line {header.line}: {problem}{hint}")
        if header.names.count(name) > 1:
            raise BadRequest(f"has two columns named {name!r}; rename one")
    return header


def across_merges(
    file: TextIO, header: Header, merges: Iterable[tuple[int, range]], needed: Collection[str]
) -> Header:
    """`header` with the rows below that its cells are merged into, and so belong to it.

    `merges` has the column and the lines of each. Rewinds `file`.
    """
    wanted, names = set(map(fold, needed)), header.names
    down = [
        (names[column], lines[-1])
        for column, lines in merges
        if header.line in lines[:-1] and column < len(names) and names[column]
    ]
    # A label down the side of the table is merged too, but with rows of data.
    ends = [end for name, end in down if name in wanted or 2 * len(down) > header.width]
    if not ends:
        return header
    rows = map(json.loads, itertools.islice(file, header.line, last := min(ends)))
    titles = []
    for column in itertools.zip_longest(header.titles, *rows, fillvalue=""):
        joined = " ".join(filter(None, dict.fromkeys(column)))
        titles.append(joined if wanted.isdisjoint([fold(column[0]), fold(joined)]) else column[0])
    file.seek(0)
    return attrs.evolve(header, line=last, titles=titles)


def count_titles(file: TextIO, header: Header) -> int:
    """How many of the lines above `header` say something."""
    above = itertools.islice(file, header.line - 1)
    if header.delimiter == _SHEET:
        return sum(any(map(str.strip, json.loads(line))) for line in above)
    return sum(bool(line.strip(",;|\t \n")) and not _SEP_LINE.match(line) for line in above)


def _readings(file: TextIO, format: str) -> list[Header]:
    """Each line near the top that is not blank, split by each delimiter that it might use."""
    head = itertools.islice(file, _HEAD_LINES)
    lines = [(number, line.removeprefix("\ufeff")) for number, line in enumerate(head, 1)]
    if format == "xlsx":
        rows = (Header(number, json.loads(line), _SHEET) for number, line in lines)
        return [row for row in rows if row.width]
    delimiters = _DELIMITERS[format]
    if lines and (declared := _SEP_LINE.match(lines[0][1])):
        lines, delimiters = lines[1:], declared[1]
    return [
        Header(number, cells, delimiter, f"{delimiter} " in line)
        for number, line in lines
        for delimiter in delimiters
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if any(map(str.strip, cells))
    ]


def _is_title(lone: Header, wide: Header, readings: list[Header]) -> bool:
    """Whether a column's name, alone on its line, is a title over the `wide` header below it.

    It is if a spreadsheet has padded it with empty cells, or if only blank lines follow it.
    """
    if lone.width > 1 or lone.line >= wide.line:
        return False
    padded = lone.delimiter == wide.delimiter and (len(lone.names) > 1 or lone.delimiter == _SHEET)
    between = range(lone.line + 1, wide.line)
    filled = {r.line for r in readings if r.delimiter == wide.delimiter}
    return padded or (bool(between) and filled.isdisjoint(between))


def read_table(file: TextIO, header: Header) -> Iterator[InputRecord]:
    """The records below `header`."""
    names = header.keys
    # Some programs end every row but the header with a delimiter.
    head = itertools.islice(_split(itertools.islice(file, header.line, None), header), _HEAD_LINES)
    widths = (len(c) for _, c in head if isinstance(c, list) and any(c) and not _repeats(header, c))
    padded_width = min(widths, default=0)
    file.seek(0)
    for line, cells in _split(itertools.islice(file, header.line, None), header):
        if isinstance(cells, str):
            yield InputRecord(line, None, cells)
        elif any(map(str.strip, cells)) and not _repeats(header, cells):
            pairs = enumerate(zip(names, cells, strict=False))
            values = {name: cell for index, (name, cell) in pairs if cell or header.names[index]}
            problem = None
            past = enumerate(cells[len(names) :], len(names) + 1)
            if header.delimiter == _SHEET:
                values |= {f"#{n}": cell for n, cell in past if cell}
            elif len(cells) > len(names) and not _is_padded(cells, len(names), padded_width):
                values |= {f"#{n}": cell for n, cell in past}
                problem = (
                    f"has {len(cells)} cells and the header {len(names)};"
                    f" put a cell that holds {header.delimiter!r} in quotes"
                )
            yield InputRecord(line, values, problem)


def _is_padded(cells: list[str], columns: int, width: int) -> bool:
    """Whether the cells past the last column are padding. A delimiter in a cell's text leaves an
    empty one there too, if the last column is empty, and mostly has a space after it."""
    is_split = any(cell.startswith(" ") for cell in cells[1:columns])
    return len(cells) <= width and not (is_split or any(map(str.strip, cells[columns:])))


def _repeats(header: Header, cells: list[str]) -> bool:
    """Whether this is the header again, as in two files joined together."""
    return header.width > 1 and list(map(fold, cells)) == header.names


def _split(lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line, and its cells or else what is wrong with it."""
    if header.delimiter == _SHEET:
        for line, cells in enumerate(map(json.loads, lines), header.line + 1):
            yield line, cells and cells + [""] * (len(header.names) - len(cells))
        return
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = 'has a stray quote; put the cell in quotes, and write "" for each " in it'
            if header.line + reader.line_num > line:
                # There is no telling how many rows that quote has swallowed.
                raise BadRequest(f"line {line} {problem}") from None
            yield line, problem
        else:
            if header.delimiter == "\t" and any(_holds_rows(cell, header) for cell in cells):
                raise BadRequest(
                    f"line {line} opens a quote that takes in the rows below it; put the cell in"
                    ' quotes and write "" for each " in it, or save the file as CSV'
                )
            yield line, cells


def _holds_rows(cell: str, header: Header) -> bool:
    """Many programs write TSV with no quoting, where a cell may start with a quote of its own."""
    below, tabs = cell.split("\n")[1:], len(header.names) - 1
    return bool(below and tabs) and all(
        line.count("\t") == tabs and not line.startswith("\t") for line in below
    )
