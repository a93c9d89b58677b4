"""Putting right what providers do to text when they cut it into events."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from supervisor.wire.failures import Failure
from supervisor.wire.payload import PART, in_parts, mend

THINK_TAGS = ("<think>", "</think>")

_LONGEST_SPACE = 256
# Two texts that begin with this many of the same characters are the same reasoning.
_SAME_START = 16
_SPACES = " \t\r\n"
_BLANK_LINES = r"\A\s*\n"

# Pieces of prose, each with whether it is reasoning.
Pieces = list[tuple[bool, str]]


def join_surrogates(half: str, text: str) -> tuple[str, str]:
    """Mend `text`, which follows `half`. Returns it, and any half that now awaits its pair."""
    text = half + text
    if "\ud800" <= text[-1:] <= "\udbff":
        return mend(text[:-1]), text[-1]
    return mend(text), ""


def opening_for(closing_tag: str) -> str:
    return closing_tag.replace("/", "", 1) if "/" in closing_tag else ""


class Opening:
    """The text before an answer has begun: white space, and reasoning between `tags`.

    However the tags are cut, they are found. An empty first tag means that the prompt opened it.
    Once this is `over`, all is text.

    After reasoning in a field, an opening tag may be the answer's first word. What follows is then
    held until the closing tag, or the end, shows which it was.
    """

    __slots__ = (
        "_blanks", "_close", "_closed", "_field_start", "_follows_thoughts", "_in_doubt",
        "_is_implied", "_open", "_partial", "_twins", "is_inside", "over",
    )  # fmt: skip

    def __init__(self, tags: tuple[str, ...], *, follows_thoughts: bool = False) -> None:
        self.over = False
        self._follows_thoughts = follows_thoughts
        self._open, self._close = tags or ("", "")
        self._is_implied = bool(self._close) and not (self._open or follows_thoughts)
        if self._close and not self._open:
            # The model may write it all the same.
            self._open = opening_for(self._close)
        self.is_inside = self._closed = False
        self._field_start = ""
        self._in_doubt: list[str] = []
        self._blanks: list[str] = []
        self._partial = ""
        self._twins = _Twins()

    def feed(self, piece: str) -> Pieces:
        text, self._partial = self._partial + piece, ""
        if self.is_inside:
            return self._think(text)
        if not (start := text.lstrip()):
            self._blanks.append(text)
            return []
        if self._open and not self._closed:
            if start.startswith(self._open):
                self._blanks.clear()
                self._in_doubt = [""] if self._field_start else []
                return self._think(start.removeprefix(self._open))
            if self._open.startswith(start):
                self._blanks.append(text.removesuffix(start))
                self._partial = start
                return []
        if self._is_implied and not self._closed:
            return self._think(self._after_blanks(text))
        self.over = True
        return [(False, self._after_blanks(text))]

    def reasoning(self, piece: str) -> str:
        """What is new in reasoning that came in a field of its own."""
        # A server that has such a field has taken the reasoning out of the text.
        self._is_implied = False
        if len(self._field_start) < _SAME_START:
            self._field_start += _squeezed(piece)[:_SAME_START]
        return self._twins.news("field", piece) if self._close else piece

    def flush(self, *, blanks: bool, whole: bool) -> Pieces:
        """What was held back. White space with nothing after it is given only with `blanks`.
        `whole` says that the text has ended where the model meant it to."""
        held, self._partial = self._partial, ""
        if self._in_doubt:
            held = "".join([*self._in_doubt, held])
            start = _squeezed(held)[: len(self._field_start)]
            if whole and not self._field_start.startswith(start):
                return [(False, self._open + held)]
            held = self._twins.news("tags", held)
        if self.is_inside or (self._is_implied and not self._closed):
            return [(True, held)]
        return [(False, self._after_blanks(held))] if held or blanks else []

    def _think(self, text: str) -> Pieces:
        thought, closed, rest = text.partition(self._close)
        self.is_inside, self._closed = not closed, bool(closed)
        if closed:
            thought, self._in_doubt = "".join([*self._in_doubt, thought]), []
            return [(True, self._twins.news("tags", thought)), *self.feed(rest)]
        sizes = range(min(len(self._close) - 1, len(text)), 0, -1)
        held = next((size for size in sizes if text.endswith(self._close[:size])), 0)
        thought, self._partial = text[: len(text) - held], text[len(text) - held :]
        if self._in_doubt:
            self._in_doubt.append(thought)
            return []
        return [(True, self._twins.news("tags", thought))]

    def _after_blanks(self, text: str) -> str:
        text, self._blanks = "".join([*self._blanks, text]), []
        return re.sub(_BLANK_LINES, "", text) if self._closed or self._follows_thoughts else text


class _Twins(msgspec.Struct):
    """Tells reasoning once when it comes from two sources, however their white space differs."""

    _leader: str = ""
    # What the leader has said and the other has not: as it came, and without white space.
    _said: list[str] = []
    _ahead: str = ""
    _matched: int = 0
    # The last character told, and the white space that the other has said since it matched.
    _last: str = ""
    _space: str = ""

    def news(self, source: str, piece: str) -> str:
        if self._leader not in ("", source):
            if (piece := self._beyond_leader(piece)) and self._matched == len(self._ahead):
                self._leader = source
        elif piece.strip():
            self._leader = source
        if self._leader == source:
            self._said.append(piece)
        self._last = piece[-1:] or self._last
        return piece

    def _beyond_leader(self, piece: str) -> str:
        wanted = _squeezed(piece)
        if len(wanted) > len(self._ahead) - self._matched:
            self._ahead = self._ahead[self._matched :] + _squeezed("".join(self._said))
            self._said, self._matched = [], 0
        known = self._ahead[self._matched : self._matched + len(wanted)]
        if not wanted.startswith(known):
            return piece
        self._matched += len(known)
        end = len(piece.rstrip()) if known == wanted else _end_of(piece, len(known))
        rest = ("" if known else self._space) + piece[end:]
        if known == wanted:
            self._space = rest[-_LONGEST_SPACE:]
            return ""
        self._space = ""
        return rest.lstrip() if self._last.isspace() else rest


def _squeezed(text: str) -> str:
    # Several times as quick as any method of `str`.
    kept = text.encode(errors="surrogatepass").translate(None, _SPACES.encode())
    return kept.decode(errors="surrogatepass")


def _end_of(text: str, count: int) -> int:
    """Where the first `count` characters of `text` that are not white space end."""
    # By halves, since a step for each word would hold up the event loop.
    start, end = 0, len(text) if count else 0
    while end - start > 1:
        middle = (start + end) // 2
        found = middle - start - sum(text.count(space, start, middle) for space in _SPACES)
        if found < count:
            start, count = middle, count - found
        else:
            end = middle
    return end


class Transcript:
    """The `pieces` of a text so far, for when a server states the whole of it again."""

    __slots__ = ("_close", "_compared", "_log", "_make_room", "_shared", "pieces")

    def __init__(self, tags: tuple[str, ...], make_room: Callable[[int, bool], None]) -> None:
        self.pieces: list[str] = []
        self._close = tags[1] if tags else ""
        self._make_room = make_room
        self._compared = 0
        # Where in the log the pieces before those are. None once they have parted ways.
        self._log: list[Any] = []
        self._shared: range | None = range(0)

    def share(self, log: list[Any]) -> None:
        """Let go of the pieces if `log`, which only grows, ends with them, as it mostly does."""
        if self._shared is not None and self.pieces:
            start = self._shared.stop if self._shared else len(log) - len(self.pieces)
            if log[start:] == self.pieces:
                self._log, self._shared = log, range(start - len(self._shared), len(log))
                self.pieces.clear()
            else:
                self.take_back()

    def take_back(self) -> None:
        """After `share`, call this before anything reads `pieces`."""
        if self._shared:
            self.pieces[:0] = self._log[self._shared.start : self._shared.stop]
        self._shared = None

    def rest_of(self, whole: str) -> str:
        """Take in what `whole` adds, and return it. Raises `Failure` if it is another text."""
        # The sizes are compared first, so that a flood of short ones stays cheap.
        if not whole or 4 * len(whole) < self._compared:
            return ""
        self._compared = sum(map(len, self.pieces))
        if (rest := _beyond(self.pieces, whole)) is None:
            rest = self._rest_of_altered(whole)
        if rest:
            self.pieces.append(rest)
        return rest

    def _rest_of_altered(self, whole: str) -> str:
        self._make_room(3 * (self._compared + len(whole)), whole.isascii())
        given = "".join(self.pieces), whole
        mended = mend(given[0]), mend(whole)
        # Only one of the two may have the reasoning.
        answers = tuple(text.split(self._close, 1)[-1] for text in mended if self._close)
        for said, stated in dict.fromkeys([mended, answers or mended]):
            if (said, stated) != given and (rest := _beyond([said], stated)) is not None:
                return rest
            if _squeezed(said).endswith(_squeezed(stated)):
                return ""
        raise Failure("malformed", "its whole message differs from the text that it streamed")


def _beyond(said: list[str], whole: str) -> str | None:
    """What `whole` has after `said`, whatever their white space. None if they disagree.

    Both may be long, so neither is copied at once.
    """
    end = 0
    for part in in_parts(said):
        if not whole.startswith(part, end):
            break
        end += len(part)
    else:
        return whole[end:]
    # The part of `whole` that the comparison has come to, and what of that is still to match.
    window, ahead, end = "", "", 0
    for known in map(_squeezed, in_parts(said)):
        while len(ahead) < len(known) and end < len(whole):
            window = whole[end : end + PART]
            ahead, end = ahead + _squeezed(window), end + len(window)
        if not ahead.startswith(known):
            return "" if known.startswith(ahead) else None
        ahead = ahead[len(known) :]
    rest = whole[end - len(window) + _end_of(window, len(_squeezed(window)) - len(ahead)) :]
    return rest.lstrip() if said[-1][-1:].isspace() else rest


class Echo:
    """Drops the start of a continuation for as long as it repeats text already delivered."""

    def __init__(self, expected: str) -> None:
        self._expected = expected
        self._matched = 0
        self.over = not expected
        self.is_inside = False

    def feed(self, piece: str) -> Pieces:
        ahead = self._expected[self._matched : self._matched + len(piece)]
        differences = (i for i, char in enumerate(ahead) if char != piece[i])
        same = len(ahead) if piece.startswith(ahead) else next(differences)
        self._matched += same
        self.over = same < len(piece) or self._matched == len(self._expected)
        if self.over and self._expected[self._matched :].strip():
            # There is no telling a changed echo from new text, so either guess could be wrong.
            raise Failure("malformed", "it did not repeat the prefix, as its prefill style should")
        return [(False, piece[same:])] if self.over else []

    def reasoning(self, piece: str) -> str:
        return piece

    def flush(self, *, blanks: bool, whole: bool) -> Pieces:
        return []
