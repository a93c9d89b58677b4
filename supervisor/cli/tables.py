"""Tables, whose cells may hold anybody's text."""

import os
import re
from collections.abc import Collection, Iterable, Mapping

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from supervisor.cli.terminal import STDERR, STDOUT, one_line

Cell = str | Text | None

_STYLES = {
    "answering": "green",
    "thinking": "cyan",
    "connecting": "blue",
    "queued": "dim",
    "backoff": "yellow",
    "blocked": "magenta",
    "completed": "green",
    "timed_out": "yellow",
    "failed": "red",
    "cancelled": "dim",
    "up": "green",
    "suspect": "yellow",
    "down": "red",
    "draining": "yellow",
    "silent": "red",
}

# A pipe has no edge to cut a line at.
_UNBOUNDED = 10_000


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not (console.is_terminal or os.isatty(STDERR if stderr else STDOUT)):
        console.width = _UNBOUNDED
    return console


def state(words: str) -> Text:
    """A phase, an outcome or a replica's health, in its colour."""
    return Text(one_line(words), _STYLES.get(re.split("[/: ]", words)[0], ""))


class TrimmedTable:
    """A table without the spaces that rich leaves at the end of each line."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for segments in console.render_lines(self._table, options.reset_height(), pad=False):
            line = Text.assemble(*((s.text, s.style or "") for s in segments), no_wrap=True)
            line.rstrip()
            yield line


def table(
    rows: Iterable[Mapping[str, Cell]],
    *,
    numbers: Collection[str] = (),
    elastic: Collection[str] = (),
) -> RenderableType:
    """Rows map headings to cells. The `elastic` columns are cut short when room runs out."""
    result = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    for row in rows:
        for heading in () if result.columns else row:
            result.add_column(
                Text(heading, no_wrap=True),
                justify="right" if heading in numbers else "left",
                no_wrap=heading not in elastic,
            )
        result.add_row(*map(_cell, row.values()))
    return TrimmedTable(result)


def _cell(value: Cell) -> Text:
    text = value if isinstance(value, Text) else Text(one_line("-" if value is None else value))
    text.no_wrap = True
    return text
