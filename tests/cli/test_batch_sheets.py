"""Workbooks as the input of a batch."""

import csv
import datetime
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.datetime import MAC_EPOCH

FORMATS = Path(__file__).parent / "formats"
LEAP_DAY = datetime.datetime(2024, 2, 29, 10, 30, 45)


def book_of(*rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    return book


def saved(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def prompts(rehearse):
    def prompts(book, *arguments, template="{text}"):
        status, report, err = rehearse("in.xlsx", saved(book), *arguments, template=template)
        assert status == 0, err
        return [row["prompt"] for row in report["first"]]

    return prompts


@pytest.mark.parametrize(
    ("value", "format", "shown"),
    [
        (7, "00000", "00007"),
        ("007", "@", "007"),
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (0.256, "0.0%", "25.6%"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
        (1234.5, "[$-409]#,##0.00", "1,234.50"),
        (123456789012, "[$-409]General", "123456789012"),
        (LEAP_DAY, "mm-dd-yy", "2024-02-29"),
        (LEAP_DAY, "dd.mm.yyyy hh:mm", "29.02.2024 10:30"),
        (LEAP_DAY, "d. mmm yy, h:mm:ss.0 AM/PM", "29. Feb 24, 10:30:45.0 AM"),
        (LEAP_DAY, '[$-411]ggge"年"m"月"d"日"', "2024-02-29"),
        (LEAP_DAY.time(), "h:mm", "10:30"),
        (LEAP_DAY.time(), "h AM/PM", "10 AM"),
        (1.5, "[h]:mm", "36:00"),
        (-1.5, "[h]:mm", "-36:00"),
        (-400, "yyyy-mm-dd", "1898-11-25"),
        (20240229, "yyyy-mm-dd", "20240229"),
        ("a_x000D_\nb_x001B__x005F_x0041_", "General", "a\nb\x1b_x0041_"),
    ],
)
def test_a_cell_reads_as_it_is_shown(prompts, value, format, shown):
    book = book_of(["text"], [value])
    book.active["A2"].number_format = format
    assert prompts(book) == [shown]


def test_dates_that_count_from_1904(prompts):
    book = book_of(["text"], [LEAP_DAY], [datetime.timedelta(hours=36)], [45351])
    book.epoch = MAC_EPOCH
    assert prompts(book) == ["2024-02-29 10:30:45", "36:00:00", "45351"]


def test_a_workbook_of_libreoffices_reads_as_its_own_csv(rehearse):
    table = (FORMATS / "libreoffice.csv").read_text()
    header = next(row for row in csv.reader(io.StringIO(table)) if "ID" in row)
    template = "|".join(f"{{{name}}}" for name in header)
    _, report, _ = rehearse("in.csv", table, template=template)
    workbook = (FORMATS / "libreoffice.xlsx").read_bytes()
    assert rehearse("in.xlsx", workbook, template=template)[:2] == (0, report)
    assert [row["id"] for row in report["first"]] == ["00007", "00008", "00420"]


def test_titles_empty_rows_and_merged_cells(prompts):
    rows = [["Text"], [], [None, "Team", "Review"], [None, None, "Text", "Stars"]]
    rows += [[None, "Red", "one"], [None, None, "two"], [], [], [None, "Blue", "three", 5, "note"]]
    book = book_of(*rows, merged=["A1:D1", "B3:B4", "C3:D3", "B5:B7"])
    assert prompts(book, template="{team} {text}") == ["Red one", "Red two", "Blue three"]


def test_a_header_of_two_rows_is_not_sent(prompts):
    rows = [["id", "text", "Score"], [None, None, "min", "max"], [1, "a", 2, 3]]
    book = book_of(*rows, merged=["A1:A2", "B1:B2", "C1:D1"])
    for template, prompt in [("{text}", "a"), ("{score}", "2"), ("{text}{max}", "a3")]:
        assert prompts(book, template=template) == [prompt]
    labelled = book_of(["May", "text"], [None, "a"], [None, "b"], merged=["A1:A3"])
    assert prompts(labelled) == ["a", "b"]


def test_choosing_a_sheet(rehearse, prompts):
    book = book_of(["text"], ["hidden"])
    for name in ("May", "June"):
        book.create_sheet(name).append(["text"])
        book[name].append([name])
    book["Sheet"].sheet_state, book.active = "hidden", 1
    assert (prompts(book), prompts(book, "--sheet", "june")) == (["May"], ["June"])
    assert "reading the sheet 'May'; --sheet chooses 'June'" in rehearse("in.xlsx", saved(book))[2]
    assert "choose from June" in rehearse("in.xlsx", saved(book), "--sheet", "Jun")[2]


def test_a_formula_that_has_no_value_is_refused(rehearse):
    status, _, err = rehearse("in.xlsx", saved(book_of(["text"], ["x"], ["=1+1"])))
    assert (status, "A3 has never been calculated" in err) == (2, True)


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(rehearse):
    file = io.BytesIO(saved(book_of(["text"], ["x"])))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", bytes(24 * 2**20))
    status, _, err = rehearse("in.xlsx", file.getvalue())
    assert (status, "would unpack to 24 MB" in err) == (2, True)


def test_only_a_workbook_needs_the_extra(tmp_path):
    (tmp_path / "openpyxl.py").write_text("raise ImportError")
    (tmp_path / "in.csv").write_text("prompt\nHi\n")

    def run(name):
        command = [sys.executable, "-m", "supervisor.cli", "batch", name, "-o", "out", "--dry-run"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run("in.csv").returncode == 0
    assert "pip install 'stream-supervisor[sheets]'" in run("in.xlsx").stderr
