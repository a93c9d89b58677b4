"""The daemon's log. It holds no prompt, no output and no provider's words."""

import collections
import contextlib
import logging
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from supervisor.core.records import Ended

logger = logging.getLogger("supervisor.streams")

_BACKLOG = 10_000
# Waking the thread costs more than a tenth of a short request. So once this many lines have come
# within twice the pause, it pauses between writes.
_BUSY_LINES = 10
_PAUSE = 0.05
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


def log_stream(event: Ended) -> None:
    end = event.end
    first_token = end.timings.first_token
    http_status = end.timeline[-1].http_status if end.reason == "http" else None
    logger.log(
        logging.INFO if end.status in ("completed", "cancelled") else logging.WARNING,
        "stream id=%s owner=%s upstream=%s end=%s%s attempts=%d first_token=%s duration=%.3f"
        " chars=%d",
        event.stream.id,
        event.stream.owner,
        end.upstream,
        f"{end.status}/{end.reason or end.finish}",
        f" http={http_status}" if http_status else "",
        end.attempts,
        "-" if first_token is None else f"{first_token:.3f}",
        end.timings.total,
        event.characters,
    )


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
        self._journald = journald
        self._dropped = 0
        self.setFormatter(_Formatter(None if journald else "%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() >= _BACKLOG:
            self._dropped += 1
            return
        try:
            lines = self.format(record).splitlines()
        except Exception:
            # A Python sink's bad format string must not become its stream's failure.
            lines = [f"cannot format a message from {record.pathname}:{record.lineno}"]
        if self._dropped:
            lines.append(f"{self._dropped} lines were dropped while nothing read this log")
            self._dropped = 0
        prefix = f"<{_PRIORITIES.get(record.levelno, 3)}>" if self._journald else ""
        self.lines.put("".join(f"{prefix}{line}\n" for line in lines))

    def write_lines(self) -> None:
        recent = collections.deque([-math.inf], _BUSY_LINES)
        lines: list[str | None] = []
        while None not in lines:
            if time.monotonic() - recent[0] < 2 * _PAUSE:
                time.sleep(_PAUSE)
            lines = [self.lines.get()]
            lines += [self.lines.get() for _ in range(self.lines.qsize())]
            recent += [time.monotonic()] * len(lines)
            # Not sys.stderr, whose lock this thread could be holding when the process exits.
            data = memoryview("".join(filter(None, lines)).encode(errors="replace"))
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    stderr = os.fstat(sys.stderr.fileno())
    handler = _Handler(
        journald=os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    )
    thread = threading.Thread(target=handler.write_lines, name="log", daemon=True)
    thread.start()
    logging.getLogger().addHandler(handler)
    logging.getLogger("supervisor").setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        handler.lines.put(None)
        thread.join(timeout=2)
