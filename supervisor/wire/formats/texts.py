"""A reply's long texts, left in the pieces that their stream holds until the client takes them.

Joined, a text takes as much memory again, or four times that if it has one emoji. As JSON it takes
up to six times more. So the reply is made with a short stand-in for each, filled in as it is sent.
"""

import re
import secrets
from collections.abc import Iterator

import msgspec

# In characters, what is encoded at once.
_PART = 64 * 1024
_LONG = 4 * _PART


class LongTexts:
    """True once it has made a stand-in. Before a `join`, set `size` to what the pieces take."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def join(self, pieces: list[str]) -> str:
        """Their text, or a stand-in for it."""
        is_long = self.size > _LONG and sum(map(len, pieces[:_PART])) >= _PART
        # Writers must still see that a text is blank.
        if not (is_long and any(map(str.strip, pieces))):
            return "".join(pieces)
        self._pieces[stand_in := secrets.token_hex(16)] = pieces
        return stand_in

    def length(self, text: str) -> int:
        return sum(map(len, self._pieces.get(text, [text])))

    def fill(self, encoded: bytes) -> Iterator[bytes]:
        """JSON with the texts in place of their stand-ins, a part at a time."""
        parts = re.split(f"({'|'.join(self._pieces)})".encode(), encoded) if self else [encoded]
        for index, part in enumerate(parts):
            if index % 2:
                texts = _in_parts(self._pieces[part.decode()])
                yield from (msgspec.json.encode(text)[1:-1] for text in texts)
            else:
                yield part


def _in_parts(pieces: list[str]) -> Iterator[str]:
    part, size = [], 0
    for piece in pieces:
        for start in range(0, len(piece), _PART):
            part.append(piece[start : start + _PART])
            if (size := size + len(part[-1])) >= _PART:
                yield "".join(part)
                part, size = [], 0
    yield "".join(part)
