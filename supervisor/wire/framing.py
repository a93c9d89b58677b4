"""Cutting a response body into events: capped, and linear however the bytes arrive."""

import codecs
import io
import itertools
import operator
import re
from collections.abc import Collection, Iterator
from typing import Any, Protocol, cast

from supervisor.wire.failures import MAX_VALUES, Failure, too_large
from supervisor.wire.payload import is_whole_json, starts_as_json

# An event's name (empty if it has none) and its data.
Event = tuple[bytes, bytes]

# Stands for a comment or an event without data: a sign of life, and no more.
# No real event's name can hold a line break.
HEARTBEAT: Event = (b"heartbeat\n", b"")

_LF, _CR = b"\n\r"
# Of a usual line of data. Making a slice each time is a tenth of framing it.
_VALUE = slice(len("data: "), -1)
_value_of = operator.itemgetter(_VALUE)

_USUAL_EVENT = re.compile(rb"(?:event: (.*+)\n)?data: (.*+)\n\n").fullmatch
_LONGEST_USUAL = 1024
# A longer line is left where it was gathered. New memory for a copy would add a third to its cost.
_LONGEST_COPIED = 512 * 1024

_STUCK_MARKER = rb"(?<=\})\s{0,8}(data: ?)?\[DONE\]\s{0,8}\Z"

# What has been held back as one event or reply, and is not one, is read again line by line: all
# at once, so only up to this many lines.
_MOST_LINES = 10_000

_SSE_START = rb"(\xef\xbb\xbf)?\s{0,8}(data|event|id|retry|):"
_NEXT_OBJECT = rb"\}\r?\n\{"


class Framer(Protocol):
    def buffered(self) -> int:
        """The bytes held of an event that is not finished."""

    def feed(self, data: bytes) -> list[Event]:
        """The events that `data` finishes. Raises `Failure` if one is over the limit."""

    def close(self) -> list[Event]:
        """The events that the end of the body finishes."""


class _Gathered(bytearray):
    """A line that came in pieces. It can stand in for `bytes`, as what is cut from it is that."""

    __slots__ = ()

    def __getitem__(self, at: Any) -> Any:
        part = memoryview(self)[at]
        return part if isinstance(part, int) else bytes(part)


class _Lines:
    """Splits at CR, LF and CRLF, and nowhere else. Each line comes out ending in LF."""

    __slots__ = ("_after_cr", "_first", "limit", "tail")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.tail = _Gathered()
        self._after_cr = False
        self._first = True

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr and data:
            self._after_cr = False
            data = data.removeprefix(b"\n")
        if not data:
            return []
        if _CR in data:
            self._after_cr = data[-1] == _CR
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # This searches with memchr, and is four times as quick as `splitlines`.
        lines = io.BytesIO(data).readlines()
        rest = b"" if data[-1] == _LF else lines.pop()
        if self.tail and lines:
            self.tail += lines[0]
            self.check(len(self.tail) - 1)
            if len(self.tail) > _LONGEST_COPIED:
                lines[0], self.tail = cast("bytes", self.tail), _Gathered()
            else:
                lines[0] = bytes(self.tail)
                self.tail.clear()
        if rest:
            self.tail += rest
            self.check(len(self.tail))
        if len(data) > self.limit:
            self.check(max(map(len, lines), default=0) - 1)
        if self._first and lines:
            self._first = False
            if lines[0].startswith(codecs.BOM_UTF8):
                lines[0] = lines[0][len(codecs.BOM_UTF8) :]
        return lines

    def rest(self) -> bytes:
        return bytes(self.tail).removeprefix(codecs.BOM_UTF8 if self._first else b"")

    def check(self, size: int) -> None:
        if size > self.limit:
            raise too_large("an event", "event_bytes", self.limit)


class NdjsonFramer:
    """One JSON value to a line."""

    def __init__(self, limit: int) -> None:
        self._lines = _Lines(limit)
        # A value printed over several lines, as a proxy's error often is.
        self._spread = bytearray()

    def buffered(self) -> int:
        return len(self._lines.tail) + len(self._spread)

    def feed(self, data: bytes) -> list[Event]:
        events: list[Event] = []
        for line in self._lines.feed(data):
            if self._spread or line == b"{\n":
                self._spread += line
                self._lines.check(len(self._spread))
                if line == b"}\n":
                    events.append((b"", bytes(self._spread)))
                    self._spread.clear()
            else:
                events.append(HEARTBEAT if line == b"\n" else (b"", line[:-1]))
        return events

    def close(self) -> list[Event]:
        rest = bytes(self._spread) + self._lines.rest()
        return [(b"", rest)] if is_whole_json(rest) else []


class SseFramer:
    """Server-sent events.

    With `json`, a payload that is whole on its first line is delivered without waiting for a
    blank line, and JSON outside any field counts as data. Real servers need both.
    """

    __slots__ = ("_data", "_early", "_json", "_lines", "_more", "_name", "_spans_lines", "_usual")

    def __init__(self, limit: int, *, json: bool = True) -> None:
        self._lines = _Lines(limit)
        self._json = json
        self._name = b""
        # The event in progress: its first line of data, and the lines after that.
        self._data: bytes | None = None
        self._more = bytearray()
        self._spans_lines = False
        # The payload that was delivered ahead of its blank line, in case its name follows.
        self._early: bytes | None = None
        # How long a read may be and still be taken for one usual event. Between events, not 0.
        self._usual = 0

    def buffered(self) -> int:
        return len(self._lines.tail) + len(self._data or b"") + len(self._more)

    def feed(self, data: bytes) -> list[Event]:
        # At real token rates, nearly every read is one event.
        if len(data) < self._usual and _CR not in data and (usual := _USUAL_EVENT(data)):
            return [usual.groups(b"")]  # type: ignore[list-item]
        events: list[Event] = []
        lines = self._lines.feed(data)
        self._read(self._read_plain_run(lines, events) if len(lines) > 8 else lines, events)
        if self._data is not None:
            self._deliver_early(events)
        self._usual = min(self._lines.limit, _LONGEST_USUAL) if data[-2:] == b"\n\n" else 0
        return events

    def close(self) -> list[Event]:
        events = self.feed(b"\n") if self._lines.rest() else []
        self._dispatch(events)
        # The end may have been cut, so it is kept only from where it shows itself to be whole.
        while events and not _is_whole(*events[-1]):
            events.pop()
        return events

    def _read_plain_run(self, lines: list[bytes], events: list[Event]) -> list[bytes]:
        """Take the events in bulk if each is one line of data, and all or none have a name before
        it. Returns the lines that are left."""
        if b"\n" not in lines[:4]:
            return lines
        start = lines.index(b"\n") + 1
        step = 2 if lines[start + 1] == b"\n" else 3
        blanks = lines[start - 1 :: step]
        stop = start + step * (len(blanks) - 1)
        values = lines[start + step - 2 : stop : step]
        if blanks.count(b"\n") < len(blanks) or not _all_are(b"data", values):
            return lines
        names: Iterator[bytes] = itertools.repeat(b"")
        if step == 3:
            name_in = {line: line[7:-1] for line in set(lines[start:stop:step])}
            if not _all_are(b"event", name_in):
                return lines
            names = map(name_in.__getitem__, lines[start:stop:step])
        self._read(lines[:start], events)
        events += zip(names, map(_value_of, values), strict=False)
        return lines[stop:]

    def _read(self, lines: list[bytes], events: list[Event]) -> None:
        for line in lines:
            if line[0] == _LF:
                if self._data is None or self._spans_lines:
                    self._dispatch(events)
                else:
                    events.append((self._name, self._data))
                    self._name = b""
                    self._data = self._early = None
            elif self._data is None and b"data: " <= line < b"data:!":
                # That says `startswith(b"data: ")`, in half the time.
                self._data = line[_VALUE]
            elif self._data is None and line[:7] == b"event: ":
                self._name = line[7:-1]
            else:
                self._deliver_early(events)
                self._field(line[:-1], events)

    def _field(self, line: bytes, events: list[Event]) -> None:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._add(value)
        elif field == b"event":
            self._name = value
        elif not field:
            events.append(HEARTBEAT)
        elif field == b"error":
            events.append((field, value))
        elif field in (b"id", b"retry"):
            pass
        elif self._json and (self._data is not None or starts_as_json(line)):
            self._add(line)

    def _add(self, line: bytes) -> None:
        if self._data is None:
            self._data = line
        else:
            self._spans_lines = True
            self._more += b"\n" + line
            self._lines.check(len(self._data) + len(self._more))

    def _deliver_early(self, events: list[Event]) -> None:
        if not self._json or self._data is None or self._spans_lines:
            return
        if not self._data or (starts_as_json(self._data) and not is_whole_json(self._data)):
            self._spans_lines = True
        else:
            events.append((self._name, self._data))
            self._name, self._early, self._data = b"", self._data, None

    def _dispatch(self, events: list[Event]) -> None:
        if self._data is not None:
            data = b"".join((self._data, self._more))
            is_broken = self._json and self._more and not is_whole_json(without_marker(data))
            if is_broken and _is_quick_to_read(data):
                # One broken event must not take the whole ones behind it along.
                events += [(self._name, line) for line in data.split(b"\n")]
            else:
                events.append((self._name, data))
        elif self._name in (b"done", b"error"):
            events.append((self._name, self._early or b""))
        elif self._early is None:
            events.append(HEARTBEAT)
        self._name = b""
        self._data = self._early = None
        self._more.clear()
        self._spans_lines = False


def _all_are(field: bytes, lines: Collection[bytes]) -> bool:
    """Whether each line is the field, a colon, a space and a value. `!` follows the space."""
    return min(lines) >= field + b": " and max(lines) < field + b":!"


def _is_quick_to_read(data: bytes) -> bool:
    lines = max(data.count(b"\n"), data.count(b"\r"))
    # Strings count too, since a broken line may leave one open and so hide the values after it.
    return lines < _MOST_LINES and (lines < 2 or sum(map(data.count, b"{[,")) <= MAX_VALUES)


def _is_whole(name: bytes, data: bytes) -> bool:
    is_marker = name in (b"done", b"error") or data.strip() == b"[DONE]"
    return is_marker or (starts_as_json(data) and is_whole_json(without_marker(data)))


def without_marker(data: bytes) -> bytes:
    """JSON less the end marker that some gateways stick to it."""
    marker = re.compile(_STUCK_MARKER).search(data, max(0, len(data) - 32))
    return data[: marker.start()] if marker else data


class WholeFramer:
    """A body that is one JSON reply, named `REPLY`; or a stream that was labelled as one."""

    REPLY = b"reply\n"

    def __init__(self, limit: int, otherwise: Framer) -> None:
        self._limit = limit
        self._otherwise = otherwise
        self._body = bytearray()
        self._is_stream = False

    def buffered(self) -> int:
        return len(self._body) + self._otherwise.buffered()

    def feed(self, data: bytes) -> list[Event]:
        if self._is_stream:
            return self._otherwise.feed(data)
        held = len(self._body)
        self._body += data
        # One JSON value never has an object straight after another.
        find_next = re.compile(_NEXT_OBJECT).search
        if re.match(_SSE_START, self._body) or find_next(self._body, max(0, held - 3)):
            if not _is_quick_to_read(bytes(self._body[:held])):
                raise Failure("malformed", "its body is neither one JSON reply nor a stream")
            self._is_stream, data, self._body = True, bytes(self._body), bytearray()
            return self._otherwise.feed(data)
        if len(self._body) > self._limit:
            raise too_large("the reply", "event_bytes", self._limit)
        return []

    def close(self) -> list[Event]:
        body = bytes(self._body).removeprefix(codecs.BOM_UTF8)
        if is_whole_json(reply := without_marker(body)):
            return [(self.REPLY, reply)]
        if not _is_quick_to_read(body):
            return []
        return self._otherwise.feed(body) + self._otherwise.close()
