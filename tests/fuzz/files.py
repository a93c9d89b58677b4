"""What must hold for any bytes in a user's file: it is read, or refused with an error of ours.

Each target returns what it has read, so that a test can see that its seeds get that far.
"""

import contextlib
import functools
import io
import json
import tempfile
import zipfile
from pathlib import Path

import openpyxl

from supervisor import ConfigError, load_config
from supervisor.cli.batch.results import ResultsFile
from supervisor.cli.batch.source import InputFile, Template, open_sheet
from supervisor.errors import BadRequest
from supervisor.testing import ScriptError, parse_script

CONFIG = b"""
default = "a"
timeouts = { idle = "5m", think = "off" }
limits = { memory_bytes = 64_000_000 }
[upstreams.a]
url = ["http://127.0.0.1:1/v1", "https://user:secret@b.example"]
models = ["gpt-*"]
fallback = ["b"]
params = { temperature = 0.5 }
price = { input = 1, output = 2 }
[upstreams.b]
dialect = "anthropic"
url = "http://[::1]:2"
api_key_file = "key"
[sinks.log]
type = "command"
argv = ["cat"]
[http]
listen = "127.0.0.1:8000"
token_env = "TOKEN"
[keys.ann]
token_file = "ann"
budget = { day = 5 }
"""

ROWS = {
    "csv": [b'Title\r\n\r\nid;Prompt\r\n1;"a ""b""\nc"\r\n2;d\r\n', b"sep=,\nprompt,id\nHi,7\n"],
    "tsv": [b"id\tprompt\n1\tHi\n"],
    "jsonl": [b'{"id":1,"prompt":"Hi"}\n\n{"id":"b","prompt":"\\ud83d"}\n', b'[{"prompt":"a"},{}]'],
}

SCRIPT = b'["Hi",[{"think":["a","b"],"every":1},{"repeat":["x"],"times":2}],[{"http_error":429}]]'

_SHEET = "xl/worksheets/sheet1.xml"


@contextlib.contextmanager
def _saved(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


def config(data):
    with _saved(data) as path, contextlib.suppress(ConfigError):
        return load_config(path).default_upstream


def _survey(source):
    digests, _ = source.survey()
    assert list(digests) == [str(row.id) for row in source.rows()]
    assert source.lines_above_header() >= 0
    return digests


def rows(format, data):
    template = None if format == "jsonl" else Template("{prompt}")
    with _saved(data) as path, contextlib.suppress(BadRequest):
        return _survey(InputFile(path, format, template, None))


@functools.cache
def _workbook():
    """Its files, by name."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in (["id", "prompt", "n"], [1, "Hi", 0.5], [2, "=B2", True]):
        book.active.append(row)
    book.active["C2"].number_format = "yyyy-mm-dd"
    book.active.merge_cells("B2:B3")
    book.save(saved)
    with zipfile.ZipFile(saved) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def sheet_seed():
    return _workbook()[_SHEET]


def sheet(data):
    """`data` is the sheet's XML, as a changed archive would only fail its checksum."""
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        for name, content in (_workbook() | {_SHEET: data}).items():
            archive.writestr(name, content)
    with _saved(saved.getvalue()) as path, contextlib.suppress(BadRequest):
        with open_sheet(path, None) as opened:
            return _survey(InputFile(path, "xlsx", Template("{prompt}"), None, sheet=opened))


def results(data):
    with _saved(data) as path, contextlib.suppress(BadRequest):
        with contextlib.closing(ResultsFile(path)) as file:
            lines = list(file.lines())
            file.prepare(lambda line: True)
            assert [line.id for line in file.lines()] == [line.id for line in lines]
            return lines


def results_seed():
    made = {"source": "in.csv", "template": "t", "upstream": "a", "model": None, "options": "o"}
    line = {"id": 1, "batch": made, "line": 2, "input": {"prompt": "Hi"}, "text": "Ho"}
    line |= {"tool_calls": [], "end": {"type": "end", "seq": 2, "status": "completed"}}
    encoded = json.dumps(line, separators=(",", ":")).encode() + b"\n"
    return encoded * 2 + encoded[:40]


def script(data):
    # That step would read the file that it names.
    if b"replay" not in data:
        with contextlib.suppress(ScriptError):
            return parse_script(data)
    return None
