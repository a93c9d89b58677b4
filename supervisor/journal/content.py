"""Requests and chunks, stored so that they can be erased for certain.

Even with `secure_delete`, SQLite leaves stray copies of the rows that it moves between pages. So
each stream's content is masked with a key of its own, whose row never moves, and erasing the
stream overwrites that key. This hides nothing from whoever can read the file until then.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from sqlite3 import Connection

import attrs
import msgspec

from supervisor.chunks import Chunk, End
from supervisor.service.recording import load_rows

# A stream's id, the last `seq` in the lines (0 for the request), and the lines. Last comes the
# first `seq` in the lines, if they replace rows that were written before, and otherwise None.
Row = tuple[str, int, bytes, int | None]

_PAGE_BYTES = 256 * 1024

# A row of this many bytes is final. Shorter ones are merged once there are so many.
_FINAL_BYTES = 8 * 1024
_MAX_LOOSE_ROWS = 32

_ROWS = "SELECT secret, last_seq, lines FROM content JOIN keys USING (stream) WHERE stream = ?"


def room_for(length: int) -> int:
    """What a row takes in the file, with its index entry and the unused part of its last page."""
    return length + 80 + min(length, 4096) // 2


@attrs.define(eq=False, repr=False)
class Tail:
    """A stream's lines since its last final row, from which its next rows are made.

    A row costs ten times as much room as a token. So a slow stream's rows are loose: every so
    often, and at the end, one row replaces them. Its last `seq` is always a new one, since two
    texts under one mask would give each other away.
    """

    id: str
    lines: bytearray = attrs.Factory(bytearray)
    _first_seq: int = 1
    _written: int = 0
    _loose_rows: int = 0

    def next_row(self, last_seq: int) -> tuple[Row, int]:
        """A row with what has been added to `lines`, and its room if it is final, or else 0."""
        is_final = len(self.lines) >= _FINAL_BYTES
        if is_final or self._loose_rows >= _MAX_LOOSE_ROWS:
            row, self._loose_rows = self.merged(last_seq), 0
        else:
            row = self.id, last_seq, bytes(self.lines[self._written :]), None
            self._loose_rows += 1
        if is_final:
            self.lines, self._first_seq = bytearray(), last_seq + 1
        self._written = len(self.lines)
        return row, room_for(len(row[2])) if is_final else 0

    @property
    def has_news(self) -> bool:
        return len(self.lines) > self._written

    def merged(self, last_seq: int, more: bytes = b"") -> Row:
        lines = b"".join([self.lines, more])
        return self.id, last_seq, lines, self._first_seq if self._written else None


def masked(db: Connection, rows: Sequence[Row]) -> Iterator[tuple[str, int, bytes]]:
    """The rows as they are stored. A stream without a key has been erased, and gets none."""
    if not rows:
        return iter(())
    # One row for them all, as fetching each would give up the GIL.
    (found,) = db.execute(
        "SELECT json_group_object(stream, secret) FROM keys"
        " WHERE stream IN (SELECT value FROM json_each(?))",
        (msgspec.json.encode([row[0] for row in rows]).decode(),),
    ).fetchone()
    keys = msgspec.json.decode(found)
    return ((id, seq, _mask(keys[id], seq, lines)) for id, seq, lines, _ in rows if id in keys)


def delete_replaced(db: Connection, rows: Sequence[Row]) -> None:
    if spans := [(id, first, last) for id, last, _, first in rows if first is not None]:
        db.execute(
            "DELETE FROM content WHERE rowid IN (SELECT content.rowid FROM json_each(?)"
            " CROSS JOIN content ON stream = json_extract(value, '$[0]')"
            " AND last_seq >= json_extract(value, '$[1]')"
            " AND last_seq < json_extract(value, '$[2]'))",
            (msgspec.json.encode(spans).decode(),),
        )


def extent(db: Connection, id: str) -> tuple[int, int]:
    """The last `seq` that is stored of a stream, and the room that its rows take."""
    (last, lengths) = db.execute(
        "SELECT max(last_seq), json_group_array(length(lines)) FROM content WHERE stream = ?", (id,)
    ).fetchone()
    return last or 0, sum(map(room_for, msgspec.json.decode(lengths)))


def request(db: Connection, id: str) -> bytes | None:
    row = db.execute(f"{_ROWS} AND last_seq = 0", (id,)).fetchone()
    return _mask(*row) if row else None


def lines_after(db: Connection, id: str, seq: int) -> list[tuple[int, bytes]]:
    """The next rows of chunks, starting at or before the one after `seq`, by their last `seq`."""
    page, size = [], 0
    rows = db.execute(f"{_ROWS} AND last_seq > ? ORDER BY last_seq", (id, seq))
    with contextlib.closing(rows):
        for row in rows:
            page.append((row["last_seq"], _mask(*row)))
            if (size := size + len(row["lines"])) > _PAGE_BYTES:
                break
    return page


def _mask(secret: str, last_seq: int, data: bytes) -> bytes:
    """Its own inverse."""
    pad = hashlib.shake_128(f"{secret}:{last_seq}".encode()).digest(len(data))
    if len(data) <= _PAGE_BYTES:
        return _xor(data, pad)
    # In pieces, between which other threads can run.
    pieces = (slice(start, start + _PAGE_BYTES) for start in range(0, len(data), _PAGE_BYTES))
    return b"".join([_xor(data[piece], pad[piece]) for piece in pieces])


def _xor(data: bytes, pad: bytes) -> bytes:
    return (int.from_bytes(data) ^ int.from_bytes(pad)).to_bytes(len(data))


def chunks_after(db: Connection, id: str, after: int, end: End) -> list[Chunk]:
    return load_rows(lines_after(db, id, min(after, end.seq - 1)), after, end)
