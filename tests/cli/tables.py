"""A .csv or an .xlsx, as a list of rows."""

import contextlib
import csv

import openpyxl
from openpyxl.utils.escape import unescape


def write_table(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(path)


def read_table(path, sheet="Results"):
    """A formula reads as nothing, since none has been calculated."""
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))
    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        rows = [
            [unescape(v) if isinstance(v, str) else "" if v is None else v for v in row]
            for row in book[sheet].values
        ]
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]
