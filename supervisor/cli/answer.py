"""Printing one stream, the same from a daemon and from this process."""

import contextlib
import os
import stat
import time
from collections.abc import Sequence
from typing import Literal, Self

from supervisor.cli import exits, wording
from supervisor.cli.destination import BlockingClient, Destination
from supervisor.cli.terminal import (
    STDERR,
    STDOUT,
    check_reader,
    harmless,
    is_live,
    json_encoder,
    note,
    one_line,
    print_text,
    write,
)
from supervisor.control.client_protocol import Reply
from supervisor.errors import SupervisorError

# Seconds between two looks at the stream, and so before the first: a quick answer shows none.
REFRESH = 0.3

_ERASE = "\r\x1b[K"


class StatusLine:
    """What a stream is doing, redrawn on stderr; it makes way for text, reasoning and notes."""

    def __init__(self) -> None:
        self._live = is_live(STDERR)
        self._dim = "\x1b[2m{}\x1b[0m" if self._live and not os.environ.get("NO_COLOR") else "{}"
        self._status_due = time.monotonic() + REFRESH
        self._status_shown = False
        # The descriptor whose last line is unfinished, where a redraw would wipe it out.
        self._unfinished: int | None = None
        self._piped = False

    @property
    def wants_status(self) -> bool:
        free = self._unfinished is None and not self._piped
        return self._live and free and time.monotonic() >= self._status_due

    def show_status(self, text: str) -> None:
        width = os.get_terminal_size(STDERR).columns or 80
        write(STDERR, _ERASE + self._dim.format(one_line(text)[: width - 1]))
        self._status_shown = True
        self._status_due = time.monotonic() + REFRESH

    def show_reasoning(self, text: str) -> None:
        self._make_way(STDERR, text)
        write(STDERR, self._dim.format(harmless(text)))

    def note(self, message: str) -> None:
        self.clear()
        if self._piped and self._live:
            write(STDERR, "\n")
        note(message)

    def before_answer(self, text: str) -> None:
        """`text` is about to be written to stdout."""
        if os.isatty(STDOUT):
            self._make_way(STDOUT, text)
            self._status_due = time.monotonic() + REFRESH
        else:
            self.clear()
            # The other end of a pipe may be printing to this terminal, out of our sight.
            self._piped = not stat.S_ISREG(os.fstat(STDOUT).st_mode)

    def clear(self) -> None:
        """Leave the cursor at the start of an empty line."""
        if self._status_shown:
            write(STDERR, _ERASE)
        if self._unfinished is not None:
            write(self._unfinished, "\n")
        self._status_shown, self._unfinished = False, None

    def _make_way(self, fd: int, text: str) -> None:
        if self._unfinished != fd:
            self.clear()
        self._unfinished = None if text.endswith("\n") else fd


# When text is printed: as it comes, at the end, or at the end and only if it completed.
Release = Literal["live", "end", "success"]


class AnswerPrinter:
    """Takes chunks as JSON objects until `end` is set. Use it as a context manager."""

    def __init__(self, *, release: Release, reasoning: bool, as_json: bool) -> None:
        self.status_line = StatusLine()
        self.end: Reply | None = None
        self.seq = 0
        # The upstream that the request was for, if an answer from another is worth a word.
        self.asked: str | None = None
        self._release = release
        self._reasoning = reasoning
        self._as_json = as_json
        self._encode = json_encoder()
        self._held: list[str] = []
        self._printed = False
        self._refusal: list[str] = []
        self._tools: list[str] = []
        self._has_broken_call = False
        self._sources: list[str] = []
        self._not_stored = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.status_line.clear()

    def take(self, chunks: Sequence[Reply], status: Reply | None = None) -> None:
        """Call this every `REFRESH` seconds at least, with the stream's status if it is wanted."""
        if self.status_line.wants_status and status is not None:
            self.status_line.show_status(wording.activity(status) if status else "waiting")
        for chunk in chunks:
            self._read(chunk)
        completed = self.end and self.end["status"] == "completed"
        if completed or self._release == "live" or (self.end and self._release == "end"):
            self._print()
        if self.end is None:
            check_reader()

    def relay(self, client: BlockingClient, id: str, destination: Destination) -> None:
        """Take the rest of the stream that `client` is reading."""
        while self.end is None:
            chunks = client.receive(REFRESH)
            self.take(chunks, _status(id, destination) if self.status_line.wants_status else None)

    def conclude(self) -> int:
        """Say what is amiss, if anything, and give the exit status."""
        assert self.end is not None
        status = exits.for_end(self.end)
        if self.end["status"] == "completed" and self.asked not in (None, self.end["upstream"]):
            model = f" ({self.end['model']})" if self.end["model"] else ""
            self.status_line.note(
                f"{self.end['upstream']}{model} answered in place of {self.asked}"
            )
        for number, source in enumerate(() if self._as_json else self._sources, 1):
            self.status_line.note(f"source {number}: {source}")
        if self._tools and not self._as_json:
            self.status_line.note(
                f"the model called {', '.join(self._tools)}; --json shows the calls"
            )
        if complaint := exits.complaint(self.end):
            self.status_line.note(complaint)
        if self._not_stored:
            self.status_line.note("the stream's output was not kept (see --store), or has expired")
            return status or exits.FAILED
        if self._refusal:
            self.status_line.note(f"the model refused: {''.join(self._refusal)}")
            return status or exits.CUT_SHORT
        return status or (exits.CUT_SHORT if self._has_broken_call else exits.OK)

    def _read(self, chunk: Reply) -> None:
        self.seq = chunk["seq"]
        match chunk["type"]:
            case "text" if not self._as_json:
                self._held.append(chunk["text"])
            case "reasoning" if self._reasoning:
                self.status_line.show_reasoning(chunk["text"])
            case "refusal":
                self._refusal.append(chunk["text"])
            case "citation":
                self._sources.append(" ".join(filter(None, [chunk["title"], chunk["url"]])))
            case "tool_call":
                self._tools.append(chunk["name"] + ("" if chunk["complete"] else " (incomplete)"))
                self._has_broken_call |= not chunk["complete"]
            case "gap" if chunk["reason"] == "not_stored":
                self._not_stored = True
            case "retry" if chunk["discard"]:
                self._refusal.clear()
                self._sources.clear()
                if not self._as_json:
                    self._discard()
            case "end":
                self.end = chunk
        if self._as_json:
            self._held.append(f"{self._encode(chunk)}\n")

    def _discard(self) -> None:
        self._held.clear()
        if not self._printed:
            return
        if not os.isatty(STDOUT):
            raise SupervisorError(
                "the stream restarted, so the text printed so far is not its answer;"
                " follow it again with --buffer"
            )
        self.status_line.note("the stream restarted; the text above is not part of the answer")
        self._printed = False

    def _print(self) -> None:
        if self._held:
            text, self._held, self._printed = "".join(self._held), [], True
            self.status_line.before_answer(text)
            print_text(text)


def _status(id: str, destination: Destination) -> Reply:
    """Empty if the daemon does not list the stream."""
    # A draining daemon may take no new connection, and the stream itself is none the worse.
    with contextlib.suppress(SupervisorError), destination.connect() as client:
        return next((s for s in client.request("status")["streams"] if s["id"] == id), {})
    return {}
