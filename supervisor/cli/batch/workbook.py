"""Reading and writing .xlsx. Only this module needs the extra `[sheets]`."""

import contextlib
import datetime
import functools
import itertools
import json
import os
import re
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, BinaryIO, TextIO
from xml.etree.ElementTree import iterparse

from supervisor.cli.batch.records import Cell, Number
from supervisor.errors import BadRequest
from supervisor.structure import unknown

try:
    import openpyxl
    import xlfmt  # type: ignore[import-untyped]
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.styles import Alignment, Font
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format
    from openpyxl.utils import get_column_letter, range_boundaries
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, to_excel
    from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
except ImportError:
    raise BadRequest(".xlsx needs an extra: pip install 'stream-supervisor[sheets]'") from None

# Excel's limits. It counts a cell's text in UTF-16, and keeps 15 digits of a number.
_MOST_ROWS = 2**20
_LONGEST_CELL = 32_767
_TOO_MANY_DIGITS = 10**15

# Ours, for reading. A real workbook unpacks to some 10 times its size.
_MOST_BYTES = 256 * 2**20
_ALWAYS_BYTES, _MOST_PACKING = 16 * 2**20, 100
_MOST_CELLS = 20_000_000

# Built-in formats, by id: those that each computer shows in its own way, and one that openpyxl
# misspells.
_DAY = "yyyy-mm-dd"
_BUILT_IN = {
    **dict.fromkeys((14, *range(27, 32), 36, 50, 51, 54, 57, 58), _DAY),
    **dict.fromkeys((22, 34, 35, 52, 53, 55, 56), f"{_DAY} hh:mm"),
    32: "hh:mm",
    33: "hh:mm:ss",
    47: "mm:ss.0",
}
# In a format: what is quoted, escaped or in brackets, or else one character.
_FORMAT_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|\.0|.')
_DAYS_FROM_1900_TO_1904, _SECONDS_A_DAY = 1462, 86_400

# `General` would show a long id as 1.23E+11, and in LibreOffice true as 1.
_PLAIN: dict[type, str] = {int: "0", bool: '"TRUE";"TRUE";"FALSE"'}
_WRAPPED = Alignment(wrap_text=True, vertical="top")
_LINE_HEIGHT, _MOST_LINES_SHOWN = 15, 5
_OVERFLOW = "Long cells"

_ROW, _FORMULA, _VALUE, _MERGE, _STRING, _RUN, _TEXT = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "f", "v", "mergeCell", "si", "r", "t")
)
# A workbook spells what XML cannot hold as `_x001B_`, and so must also escape such a spelling.
_ESCAPES = re.compile("(?:_x[0-9A-Fa-f]{4}_)+")
_TO_ESCAPE = re.compile("[\0-\b\v-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class Sheet:
    """One sheet as it is shown, copied once to nameless files that have a line for each row."""

    def __init__(self) -> None:
        self.name = ""
        # The visible sheets that it was taken from among, if none was named.
        self.others: list[str] = []
        # The first column and the lines of each merged cell that has several lines.
        self.merges: list[tuple[int, range]] = []
        self._texts = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._numbers = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def close(self) -> None:
        self._texts.close()
        self._numbers.close()

    def open(self) -> TextIO:
        """Each line is a JSON array of the texts in a row. Opening it again spoils this reader."""
        os.lseek(self._texts.fileno(), 0, os.SEEK_SET)
        return open(self._texts.fileno(), closefd=False)

    def numbers(self) -> Iterator[dict[int, Number]]:
        """For each row, the numbers and dates behind its texts, by the index of their column."""
        self._numbers.seek(0)
        for line in self._numbers:
            yield {index: Number(*number) for index, number in json.loads(line)}

    def load(self, file: BinaryIO, name: str | None) -> None:
        """Raises `BadRequest` if the workbook cannot be read, or has no sheet of that `name`."""
        try:
            # openpyxl warns of each feature that it would not save again.
            with warnings.catch_warnings(action="ignore"):
                self._copy(self._rows(file, name))
        except BadRequest:
            raise
        except Exception as error:  # On a damaged file, openpyxl may raise anything.
            raise BadRequest(
                f"cannot be read as a workbook ({error!s:.100}); save it again as .xlsx, with no"
                " password"
            ) from None

    def _rows(self, file: BinaryIO, name: str | None) -> Iterator[tuple[int, dict[int, Any]]]:
        reader = _Reader(file, read_only=True, data_only=True, keep_links=False)
        _check_size(reader.archive, os.fstat(file.fileno()).st_size)
        reader.read()
        # Or else it makes dates of numbers, and `#VALUE!` of a 20240229 in a column of dates.
        reader.wb._date_formats = set()  # type: ignore[attr-defined]
        sheets = {sheet.title: sheet for sheet in reader.wb.worksheets}
        if name is None:
            name, *self.others = (n for n, s in sheets.items() if s.sheet_state == "visible")
        found = next((sheet for n, sheet in sheets.items() if n.lower() == name.lower()), None)
        if found is None:
            raise BadRequest(unknown("sheet", name, sheets))
        self.name = found.title
        merges = reader.scan(found.title)
        self.merges = [(x - 1, range(top, end + 1)) for x, top, _, end in merges if end > top]
        # The size that a sheet states may be wrong, and would hide the rest.
        found.reset_dimensions()
        return _with_merges(found.iter_rows(), merges)

    def _copy(self, rows: Iterable[tuple[int, dict[int, Any]]]) -> None:
        cells = size = 0
        for line, (cost, row) in enumerate(rows, 1):
            texts, numbers = [""] * (max(row, default=-1) + 1), []
            for index, cell in row.items():
                if isinstance(cell.value, str):
                    texts[index] = _unescaped(cell.value)
                else:
                    numbers.append((index, number := _number_in(cell)))
                    texts[index] = _shown(*number)
            cells, size = cells + cost, size + sum(map(len, texts))
            if line > _MOST_ROWS or cells > _MOST_CELLS or size > _MOST_BYTES:
                raise _too_large(f"has too many cells, or too much text, by row {line:,}")
            print(json.dumps(texts), file=self._texts)
            print(json.dumps(numbers), file=self._numbers)
        self._texts.flush()


class _Reader(ExcelReader):
    """Adds what openpyxl leaves out when it reads row by row."""

    def read_strings(self) -> None:
        # Its own way takes the `_x005F_` off an escape, and keeps the rest.
        if part := self.package.find(SHARED_STRINGS):  # type: ignore[no-untyped-call]
            for node in self._elements(part.PartName[1:], _STRING):
                runs = (node, *node.findall(_RUN))
                self.shared_strings.append("".join(run.findtext(_TEXT, "") for run in runs))

    def scan(self, name: str) -> list[Any]:
        """The bounds of a sheet's merged cells. Refuses a formula that would read as nothing."""
        path = next(rel.target for sheet, rel in self.parser.find_sheets() if sheet.name == name)
        # Some programs write 0 for each formula, and ask whoever opens the file to work them out.
        is_stale = b'fullCalcOnLoad="1"' in self.archive.read(self.parser.workbook_part_name)
        merges = []
        for node in self._elements(path, _ROW, _MERGE):
            if node.tag == _MERGE:
                merges.append(range_boundaries(node.get("ref")))
            for cell in (cell for cell in node if cell.find(_FORMULA) is not None):
                value = cell.findtext(_VALUE)
                if not (value or cell.get("t") == "str") or (is_stale and value == "0"):
                    raise BadRequest(
                        f"the formula in {cell.get('r', 'a cell')} has never been calculated; open"
                        " the file in a spreadsheet program, recalculate it and save it"
                    )
        return merges

    def _elements(self, path: str, *tags: str) -> Iterator[Any]:
        with self.archive.open(path) as part:
            for _, node in iterparse(part):
                if node.tag in tags:
                    yield node
                    node.clear()


def _check_size(archive: zipfile.ZipFile, packed: int) -> None:
    # `zipfile` holds a part to the size that it states. Pictures are never unpacked.
    size = sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename)
    if size > min(_MOST_BYTES, _ALWAYS_BYTES + _MOST_PACKING * packed):
        raise _too_large(f"would unpack to {size / 2**20:,.0f} MB")


def _too_large(how: str) -> BadRequest:
    return BadRequest(f"{how}; save the sheet as CSV, which may be of any size")


def _with_merges(
    rows: Iterable[Sequence[Any]], merges: list[Any]
) -> Iterator[tuple[int, dict[int, Any]]]:
    """How many cells each row took to read, and those that are filled, by column.

    A merged cell is in its first column, in each of its rows that has something of its own.
    """
    starting = defaultdict(list)
    for left, top, right, bottom in merges:
        starting[top].append((range(left - 1, right), bottom))
    spanning: list[tuple[range, int, Any]] = []
    for line, cells in enumerate(rows, 1):
        row = {index: cell for index, cell in enumerate(cells) if cell.value is not None}
        spanning = [span for span in spanning if span[1] >= line]
        new = [(columns, last, row.get(columns[0])) for columns, last in starting.pop(line, ())]
        spanning += new
        cost = len(cells) + sum(len(columns) for columns, *_ in spanning)
        # LibreOffice keeps what a merged cell covers.
        for columns, *_ in spanning if cost <= _MOST_CELLS else ():
            for index in columns:
                row.pop(index, None)
        if row or any(cell for *_, cell in new):
            row |= {columns[0]: cell for columns, _, cell in spanning if cell}
        yield cost, row


def _unescaped(text: str) -> str:
    def decode(escapes: re.Match[str]) -> str:
        return bytes.fromhex(re.sub("[_x]", "", escapes[0])).decode("utf-16-be", "replace")

    return _ESCAPES.sub(decode, text).replace("\r\n", "\n")


def _number_in(cell: Any) -> Number:
    value, format = cell.value, _BUILT_IN.get(cell.style_array.numFmtId, cell.number_format)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        value = to_excel(value)  # type: ignore[no-untyped-call]
    elif cell.parent.parent.epoch == MAC_EPOCH and value >= 1 and is_date_format(format):
        value += 0 if is_timedelta_format(format) else _DAYS_FROM_1900_TO_1904
    return Number(value, format)


@functools.lru_cache(maxsize=4096, typed=True)
def _shown(value: float, format: str) -> str:
    format, step = _for_xlfmt(format)
    if format.lower() not in ("general", "@") or type(value) is bool:
        with contextlib.suppress(ArithmeticError, ValueError):
            whole = round(value * _SECONDS_A_DAY) // step * step / _SECONDS_A_DAY if step else value
            text = str(xlfmt.format_value(whole, format)).strip()
            if value >= 0 or text != "########":
                return text
            # A date or a time below zero, which Excel cannot show and LibreOffice can.
            if is_timedelta_format(format):
                return f"-{_shown(-value, format)}"
            return str(WINDOWS_EPOCH + datetime.timedelta(value)).removesuffix(" 00:00:00")
    # What fits on the screen depends on the column's width, and an id needs all its digits.
    return str(value) if type(value) is int else f"{value:.15G}"


@functools.lru_cache(maxsize=256)
def _for_xlfmt(format: str) -> tuple[str, int]:
    """A format that xlfmt gets right, and the seconds to cut a time down to, if any.

    It takes a language, `[$-409]`, for a dollar, knows no eras, drops the dots of a date, and
    rounds 10:30:45 up to 10:31.
    """
    parts = [part for part in _FORMAT_PART.findall(format) if not part.startswith("[$-")]
    if not is_date_format(format):
        return "".join(parts), 0
    codes = "".join(p for p in map(str.lower, parts) if re.fullmatch(r"\w|\[[hms]+]", p))
    if re.search("g+e|bb", codes):
        return _DAY, 0
    step = 0 if "s" in codes else 60 if re.search(r"h]?m|\[m", codes) else 3600 * ("h" in codes)
    return "".join(r"\." if part == "." else part for part in parts), step


def write_workbook(file: IO[bytes], rows: Iterator[Sequence[Cell]]) -> None:
    """The first row is the header. Text too long for its cell goes on in a second sheet."""
    book = openpyxl.Workbook(write_only=True)
    book.properties.creator = "streamsup"
    sheet = book.create_sheet("Results")
    head = list(itertools.islice(rows, 100))
    for number, column in enumerate(zip(*head, strict=True), 1):
        widest = max(len(_shown(*c) if isinstance(c, Number) else str(c)) for c in column)
        sheet.column_dimensions[get_column_letter(number)].width = min(60, max(8, widest) + 3)
    sheet.freeze_panes = "A2"

    def cell_for(value: Cell, line: int, column: int) -> Any:
        if isinstance(value, int | float):
            value = Number(value, "General")
        if isinstance(value, Number):
            if abs(value.value) < _TOO_MANY_DIGITS:
                return _number_cell(sheet, value)
            value = _shown(*value)
        text, *rest = _pieces(value)
        if rest:
            more = book[_OVERFLOW] if _OVERFLOW in book else book.create_sheet(_OVERFLOW)
            place = f"{get_column_letter(column)}{line}"
            more.append([place, *(_text_cell(more, piece) for piece in rest)])
            text += f" [goes on in the sheet {_OVERFLOW}, at {place}]"
        cell = _text_cell(sheet, text) if text else None
        if cell and line == 1:
            cell.font = Font("Calibri", 11, bold=True)
        return cell

    try:
        for line, row in enumerate(itertools.chain(head, rows), 1):
            if line > _MOST_ROWS:
                raise BadRequest(f"a sheet holds {_MOST_ROWS - 1:,} rows; export to .csv")
            # LibreOffice does not fit a row to its text, and would draw one over another.
            if breaks := max(cell.count("\n") if isinstance(cell, str) else 0 for cell in row):
                sheet.row_dimensions[line].height = _LINE_HEIGHT * min(
                    breaks + 1, _MOST_LINES_SHOWN
                )
            sheet.append([cell_for(value, line, column) for column, value in enumerate(row, 1)])
            sheet.row_dimensions.pop(line, None)
    finally:
        for each in book:
            each.close()
    book.save(file)


def _number_cell(sheet: Any, number: Number) -> Any:
    cell = WriteOnlyCell(sheet, number.value)
    is_plain = number.format == "General"
    cell.number_format = _PLAIN.get(type(number.value), "General") if is_plain else number.format
    return cell


def _text_cell(sheet: Any, text: str) -> Any:
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"
    if "\n" in text:
        cell.alignment = _WRAPPED
    if text.startswith(("=", "+", "-", "@")):
        # This keeps it text even after somebody has edited the cell.
        cell.quotePrefix = True
    return cell


def _pieces(text: str) -> Iterator[str]:
    """`text`, escaped, in one piece if a cell can hold it."""
    start, size = 0, _LONGEST_CELL
    while True:
        piece = _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text[start : start + size])
        is_last = start + size >= len(text)
        # The first of several must leave room to say so.
        if len(piece.encode("utf-16-le")) // 2 > _LONGEST_CELL - (0 if is_last else 100):
            size = size * 9 // 10
            continue
        yield piece
        if is_last:
            return
        start += size
