"""Counting the rows, and showing how far along they are."""

from typing import Self

from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.table import Column
from rich.text import Text

from supervisor.chunks import Usage
from supervisor.cli import exits, wording
from supervisor.cli.batch.cost import Spending
from supervisor.cli.tables import make_console
from supervisor.cli.terminal import note, one_line
from supervisor.result import Result

# OUT has the rest.
_FAILURES_SHOWN = 5


class BatchProgress:
    """The counts of one run. As a context manager, it shows a bar on a terminal."""

    def __init__(
        self,
        total: int,
        todo: int,
        cut_short_before: int,
        usage_before: Usage | None,
        spending: Spending,
    ) -> None:
        self.spending = spending
        self.total, self.skipped = total, total - todo
        self.completed = self.failed = self.cut_short = 0
        self.cut_short_before = cut_short_before
        self.usage: Usage | None = None
        self._usage_before = usage_before
        self._lacks_usage = False
        self.is_paused = False
        self._bad_rows = False
        console = make_console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.completed:,}/{task.total:,}", table_column=Column(no_wrap=True)),
            BarColumn(bar_width=max(10, min(60, console.width - 86))),
            _Figures(self),
            console=console,
            transient=True,
            disable=not console.is_interactive,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=total, completed=self.skipped)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def any_cut(self) -> bool:
        return bool(self.cut_short or self.cut_short_before)

    def count(self, id: str | int, result: Result) -> None:
        end = result.end
        if not self._bar.disable:
            self._bar.advance(self._task)
        self.usage = Usage.sum([self.usage, end.usage])
        if end.status == "completed":
            self._lacks_usage |= end.usage is None
            self.completed += 1
            self.cut_short += exits.is_cut(end.finish, result.refusal, result.tool_calls)
            return
        self.failed += 1
        self._bad_rows |= str(end.reason) == "bad_row"
        if self.failed <= _FAILURES_SHOWN:
            self._note(f"row {id!r:.60} failed: {end.detail}")

    def announce(self, outage: str | None) -> None:
        self.is_paused = outage is not None
        self._note(f"paused until this clears: {outage}" if outage else "resumed")

    def figures(self) -> dict[str, float | None]:
        return {
            "rows": self.total,
            "completed": self.completed,
            "skipped": self.skipped,
            "failed": self.failed,
            "cut_short": self.cut_short,
            "cut_short_before": self.cut_short_before,
            "left": self.total - self.skipped - self.completed - self.failed,
            "input_tokens": self.usage.input_tokens if self.usage else None,
            "output_tokens": self.usage.output_tokens if self.usage else None,
            "cost": self.spending.of_this_run,
        }

    def summary(self) -> str:
        figures = self.figures()
        words = {"cut_short": "of them cut short or refused", "skipped": "done before"}
        words |= {
            "cut_short_before": "of those cut short or refused",
            "failed": "failed",
            "left": "left",
        }
        parts = [f"{figures[name]:,} {word}" for name, word in words.items() if figures[name]]
        counts = ", ".join([f"{self.completed:,} completed", *parts])
        advice = "; run this again to finish" if self.failed or figures["left"] else ""
        if self._bad_rows:
            advice = "; mend the bad rows, and run this again"
        if self.any_cut:
            advice += "; --redo sends the cut and refused rows again"
        return f"{wording.count(self.total, 'row')}: {counts}{self._tokens()}{advice}"

    def _tokens(self) -> str:
        def spent(usage: Usage) -> str:
            return f"{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"

        parts = (
            [("at least " if self._lacks_usage else "") + spent(self.usage)] if self.usage else []
        )
        if (spending := self.spending).known is not None:
            cost = wording.dollars(spending.known, is_estimate=spending.is_estimate)
            parts.append(f"cost {'at least ' * spending.lacks_some}{cost}")
        if self._usage_before:
            cost = "" if spending.earlier is None else f", for {wording.dollars(spending.earlier)}"
            parts.append(f"earlier answers took {spent(self._usage_before)}{cost}")
        return "".join(f"; {part}" for part in parts)

    def _note(self, message: str) -> None:
        if self._bar.disable:
            note(message)
        else:
            self._bar.console.print(f"streamsup: {one_line(message)}")


class _Figures(ProgressColumn):
    def __init__(self, progress: BatchProgress) -> None:
        super().__init__(Column(no_wrap=True))
        self._progress = progress

    def render(self, task: Task) -> Text:
        failed = self._progress.failed
        text = Text.assemble((f"{failed:,} failed", "red" if failed else "dim"), "  ")
        if usage := self._progress.usage:
            text.append(f"{wording.rounded(usage.input_tokens + usage.output_tokens)} tokens  ")
        if cost := self._progress.spending.known:
            text.append(f"{wording.dollars(cost)}  ")
        if self._progress.is_paused:
            return text.append("paused, probing", "yellow")
        if not task.speed:
            return text.append("starting", "dim")
        rate = f"{task.speed:,.1f} rows/s" if task.speed >= 1 else f"{task.speed * 60:.1f} rows/min"
        return text.append(f"{rate}  {wording.span(task.time_remaining)} left")
