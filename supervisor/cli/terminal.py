"""Writing text that others wrote: harmless on a terminal, and exact anywhere else."""

import contextlib
import io
import json
import os
import select
import sys
from collections.abc import Callable

STDIN = 0
STDOUT = 1
STDERR = 2

# Control characters become their pictures, so that what the model sent can still be seen.
_HARMLESS: dict[int, str | None] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): None,
}
# These reverse the rest of a line, which in a table is somebody else's text.
_BIDI = dict.fromkeys([*range(0x202A, 0x202F), *range(0x2066, 0x206A)])


def prepare_standard_streams() -> None:
    # If one is closed, the next socket or file takes its number, and gets what is printed.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(fd)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def one_line(text: str) -> str:
    return harmless(" ".join(text.split())).translate(_BIDI)


def is_live(fd: int) -> bool:
    """Whether lines written to `fd` can be redrawn."""
    return os.isatty(fd) and os.environ.get("TERM") != "dumb"


def write(fd: int, text: str) -> None:
    """Write our own text, escapes and all. Unbuffered, and in UTF-8 unless to a terminal."""
    data = memoryview(text.encode(os.device_encoding(fd) or "utf-8", "replace"))
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


def print_text(text: str) -> None:
    write(STDOUT, harmless(text) if os.isatty(STDOUT) else text)


def json_encoder() -> Callable[[object], str]:
    """For stdout. Only the ASCII form escapes the C1 controls, which a terminal acts on."""
    return json.JSONEncoder(ensure_ascii=os.isatty(STDOUT)).encode


def print_json(*values: object) -> None:
    write(STDOUT, "".join(f"{line}\n" for line in map(json_encoder(), values)))


def note(message: str) -> None:
    with contextlib.suppress(OSError):
        write(STDERR, f"streamsup: {one_line(message)}\n")


def check_reader() -> None:
    """Raise `BrokenPipeError` if stdout's reader has gone, without waiting for a write to fail."""
    poll = select.poll()
    poll.register(STDOUT, 0)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
        raise BrokenPipeError
