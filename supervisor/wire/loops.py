"""Telling when a model has begun to repeat itself exactly, from a bounded tail of its output."""

import bisect
import itertools
import operator
from collections.abc import Hashable
from typing import NamedTuple

from supervisor.chunks import Packed, Reasoning, Refusal, ToolDelta, is_all_text

LONGEST_PERIOD = 8192
_PERIODS = 4
# Text that comes in a few large pieces was not being written as we watched.
_DELTAS = 100

# The last so many characters are looked for earlier on, at so many places, every so many.
_NEEDLE = 64
_CANDIDATES = 8
_STRIDE = 256
# Among deltas of this size, a place is sampled every so many, which no loop fits between.
_LARGE_DELTA, _BETWEEN_SAMPLES = 2048, 80

_MOST_TAILS = 8
# Grok sends this while it thinks in private.
_KEEP_ALIVE = "Thinking... "

_TEXT, _INDEX, _ARGUMENTS = map(operator.attrgetter, ("text", "index", "arguments"))


class Loop(NamedTuple):
    """`unit` is what repeats, from where it first began."""

    place: str
    unit: str


def find_period(text: str, end: int, least: int) -> int | None:
    """The period with which `text[:end]` repeats, over its last `least` characters and 4 periods.

    0 means that it does not. None means that its ending is new, so that it will not soon either.
    """
    needle, floor = text[end - _NEEDLE : end], max(0, end - _NEEDLE - LONGEST_PERIOD)
    found = end - _NEEDLE
    for tried in range(_CANDIDATES):
        if (found := text.rfind(needle, floor, found + _NEEDLE - 1)) < 0:
            return 0 if tried else None
        period = end - _NEEDLE - found
        start = end - max(least, _PERIODS * period)
        if start >= 0 and text.startswith(text[start + period : end], start):
            return period
    return 0


def without_loop(text: str, unit: str) -> str:
    """`text` up to the end of the first `unit`, if it goes on to repeat that."""
    start = text.find(unit * _PERIODS)
    return text if start < 0 else text[: start + len(unit)]


def _start_of_loop(text: str, end: int, period: int) -> int:
    def repeats_from(start: int) -> bool:
        return text.startswith(text[start + period : end], start)

    return bisect.bisect_left(range(end - period), True, key=repeats_from)


def _last(count: int, pieces: list[str]) -> str:
    """The last `count` characters of the text that `pieces` make up."""
    ending: list[str] = []
    for piece in reversed(pieces):
        ending.append(piece[-count:])
        if (count := count - len(piece)) <= 0:
            break
    return "".join(reversed(ending))


class _Tail:
    """The end of one kind of output. Places are counted from the start of all of it."""

    def __init__(self, least: int) -> None:
        self.text = ""
        self.length = 0
        self.due = self._least = least
        self._window = max(least, _PERIODS * LONGEST_PERIOD)
        self._deltas: list[str] = []
        # The period of the repetition that was seen at the last look, and where it began.
        self.period = self._start = 0

    def add_large(self, deltas: list[str]) -> str | None:
        """As `add`, but only a few places are copied and searched, unless one of those repeats."""
        stops = range(len(deltas) + 1, 1, -_BETWEEN_SAMPLES)
        endings = [_last(self._window, [self.text, *deltas][:stop]) for stop in stops]
        may_loop = len(self._deltas) + len(deltas) >= _DELTAS
        if self.period or any(may_loop and find_period(e, len(e), self._least) for e in endings):
            return next(filter(None, (self.add([delta]) for delta in deltas)), None)
        self.length += sum(map(len, deltas))
        self.due = max(self.due, self.length)
        self._keep(endings[0], deltas)
        return None

    def add(self, deltas: list[str]) -> str | None:
        """What repeats, if that makes a loop."""
        least, text = self._least, "".join([self.text, *deltas])
        self.length += (added := len(text) - len(self.text))
        # Let go first, so that the next tail takes this one's room and leaves no hole in the heap.
        offset, self.text = self.length - len(text), ""
        # Longer deltas need fewer looks, as a loop takes so many. But what they see must overlap.
        stride = max(_STRIDE, least // 16, min(least // 2, _DELTAS // 6 * added // len(deltas)))
        while (place := self.due) <= self.length:
            period = find_period(text, place - offset, least)
            if period and period != self.period:
                self._start = offset + _start_of_loop(text, place - offset, period)
            self.period = period or 0
            # A loop is four periods long, so three quarters of one must follow a new ending.
            self.due += max(stride, 3 * least // 4 - _NEEDLE if period is None else 0)
            if period and self._spans_enough(self._deltas + deltas, place):
                first = place - offset - period - (place - self._start) % period
                return text[first : first + period]
        self._keep(text, deltas)
        return None

    def _keep(self, text: str, deltas: list[str]) -> None:
        self.text = text[-self._window :]
        self._deltas = (self._deltas + deltas[-_DELTAS:])[-_DELTAS:]

    def _spans_enough(self, deltas: list[str], place: int) -> bool:
        before = self.length - sum(map(len, deltas))
        ends = list(itertools.accumulate(map(len, deltas), initial=before))
        count = bisect.bisect_left(ends, place)
        return count >= _DELTAS and ends[count - _DELTAS + 1] > self._start


class LoopGuard:
    """Watches the text, the reasoning and each call's arguments of one reply.

    Add each batch to `unread`, and call `look` once the reply's size has reached `due`.
    """

    __slots__ = ("_is_wary", "_least", "_size", "_tails", "due", "held", "unread")

    def __init__(self, least: int) -> None:
        self.unread: list[Packed] = []
        self.due = self._least = least
        # The most bytes that its tails take.
        self.held = self._size = 0
        # Whether something was repeating at the last look.
        self._is_wary = False
        self._tails: dict[Hashable, _Tail] = {}

    def look(self, size: int, *, is_last: bool = False) -> Loop | None:
        are_large = size - self._size >= _LARGE_DELTA * len(self.unread)
        if are_large and len(self.unread) < _DELTAS and not (is_last or self._is_wary):
            # Or every read would have a look. They can wait until they are as many as a loop takes.
            return None
        chunks, self.unread, self._size = self.unread, [], size
        for place, deltas in _by_place(chunks).items():
            if (tail := self._tails.get(place)) is None:
                tail = self._tails[place] = _Tail(self._least)
            if len(self._tails) > _MOST_TAILS:
                del self._tails[next(call for call in self._tails if isinstance(call, int))]
            if unit := tail.add_large(deltas) if are_large else tail.add(deltas):
                if not (place == "reasoning" and _is_keep_alive(unit)):
                    return Loop(place if isinstance(place, str) else "tool call", unit)
                del self._tails[place]
        self.due, self.held, self._is_wary = size + self._least, 0, False
        for tail in self._tails.values():
            self.due = min(self.due, size + tail.due - tail.length)
            self.held += len(tail.text) * (1 if tail.text.isascii() else 4)
            self._is_wary |= tail.period > 0
        return None


def _is_keep_alive(unit: str) -> bool:
    return len(unit) < 2 * len(_KEEP_ALIVE) and _KEEP_ALIVE.strip() in 2 * unit


def _by_place(chunks: list[Packed]) -> dict[Hashable, list[str]]:
    """The deltas of each kind of prose by its name, and of each call by its index."""
    if chunks and is_all_text(chunks):
        return {"answer": chunks}
    places: dict[Hashable, list[str]] = {}
    for kind, run in itertools.groupby(chunks, type):
        if kind is str:
            places.setdefault("answer", []).extend(run)  # type: ignore[arg-type]
        elif kind is Reasoning or kind is Refusal:
            places.setdefault(kind.__name__.lower(), []).extend(map(_TEXT, run))
        elif kind is ToolDelta:
            for index, pieces in itertools.groupby(run, _INDEX):
                places.setdefault(index, []).extend(map(_ARGUMENTS, pieces))
    return places
