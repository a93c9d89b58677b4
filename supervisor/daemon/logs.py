"""The daemon's log. It holds no prompt, no output and no provider's words."""

import collections
import contextlib
import functools
import logging
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from supervisor.core.records import Ended

_BACKLOG = 10_000
# Waking the thread takes the GIL from the streams. So beyond this many lines in a second, those of
# streams may wait for the pause.
_BUSY_LINES = 10
_PAUSE = 0.25
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


class _Formatter(logging.Formatter):
    def formatException(self, exc_info: Any) -> str:
        """Where it was raised, but not its message, which could quote a prompt or an answer."""
        error = exc_info[1]
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        frames = traceback.format_tb(getattr(error, "__traceback__", None))
        return "".join(["Traceback (most recent call last):\n", *frames, type(error).__name__])


class _Handler(logging.Handler):
    """Hands lines to a thread, since a write to a full pipe would stop every stream."""

    def __init__(self, *, journald: bool) -> None:
        super().__init__()
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.urgent = threading.Event()
        self._journald = journald
        self._dropped = 0
        self.setFormatter(_Formatter())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:
            # A Python sink's bad format string must not become its stream's failure.
            text = f"cannot format a message from {record.pathname}:{record.lineno}"
        self._add(record.levelno, text)
        self.urgent.set()

    def log_stream(self, event: Ended) -> None:
        """Not through a logger, whose record would cost a tenth of a short request."""
        stream, end, timings = event.stream, event.end, event.end.timings
        http_status = end.timeline[-1].http_status if end.reason == "http" else None
        http = f" http={http_status}" if http_status else ""
        first_token = "-" if timings.first_token is None else f"{timings.first_token:.3f}"
        self._add(
            logging.INFO if end.status in ("completed", "cancelled") else logging.WARNING,
            f"stream id={stream.id} owner={stream.owner} upstream={end.upstream}"
            f" end={end.status}/{end.reason or end.finish}{http} attempts={end.attempts}"
            f" first_token={first_token} duration={timings.total:.3f} chars={event.characters}",
        )

    def _add(self, level: int, text: str) -> None:
        if self.lines.qsize() >= _BACKLOG:
            self._dropped += 1
            return
        if not self._journald:
            second, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
            text = f"{_local_time(second)},{milliseconds:03} {logging.getLevelName(level)} {text}"
        lines = text.splitlines()
        if self._dropped:
            lines.append(f"{self._dropped} lines were dropped while nothing read this log")
            self._dropped = 0
        prefix = f"<{_PRIORITIES.get(level, 3)}>" if self._journald else ""
        self.lines.put("".join(f"{prefix}{line}\n" for line in lines))

    def write_lines(self) -> None:
        recent = collections.deque([-math.inf], _BUSY_LINES)
        lines: list[str | None] = []
        while None not in lines:
            if time.monotonic() - recent[0] < 1:
                self.urgent.wait(_PAUSE)
            self.urgent.clear()
            lines = [self.lines.get()]
            lines += [self.lines.get() for _ in range(self.lines.qsize())]
            recent += [time.monotonic()] * len(lines)
            # Not sys.stderr, whose lock this thread could be holding when the process exits.
            data = memoryview("".join(filter(None, lines)).encode(errors="replace"))
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@functools.lru_cache(1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


@contextlib.contextmanager
def log_to_stderr() -> Iterator[Callable[[Ended], None]]:
    """Yields the subscriber that logs each stream."""
    stderr = os.fstat(sys.stderr.fileno())
    handler = _Handler(
        journald=os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    )
    thread = threading.Thread(target=handler.write_lines, name="log", daemon=True)
    thread.start()
    logging.getLogger().addHandler(handler)
    logging.getLogger("supervisor").setLevel(logging.INFO)
    try:
        yield handler.log_stream
    finally:
        logging.getLogger().removeHandler(handler)
        handler.lines.put(None)
        handler.urgent.set()
        thread.join(timeout=2)
