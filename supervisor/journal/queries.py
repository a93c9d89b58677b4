"""The journal's SQL for records. Each function blocks, and takes the connection to use.

`owner` None means everybody's streams. `step` is the most rows or pages to change at once.
"""

import contextlib
import itertools
import sqlite3
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any

import msgspec

from supervisor.chunks import End
from supervisor.config import JournalConfig
from supervisor.journal.content import Row, delete_replaced, masked
from supervisor.journal.ledger import Spending
from supervisor.service.store import Record
from supervisor.service.usage import TOKENS

_MAX_INTEGER = 2**53


_PLAIN = tuple(name for name in Record.__struct_fields__ if name != "end")
COLUMNS = (*_PLAIN, "status", *TOKENS, "cost", "cost_estimated", "summary")
_SELECT = f"SELECT {', '.join(_PLAIN)}, summary, n FROM streams"
_decode_end = msgspec.json.Decoder(End).decode


def _from_row(row: sqlite3.Row) -> Record:
    """Of a row that `_SELECT` found. A look-up by name would go through all its columns."""
    fields = dict(zip(_PLAIN, row, strict=False))
    fields["detached"], fields["kept"] = bool(fields["detached"]), bool(fields["kept"])
    return Record(**fields, end=row[-2] and _decode_end(row[-2]))


def _to_row(record: Record) -> tuple[Any, ...]:
    """The values of `COLUMNS`."""
    end = record.end
    usage = end.usage if end else None
    # The counts are the upstream's word, and SQLite refuses or overflows on absurd ones.
    tokens = [min(abs(getattr(usage, name)), _MAX_INTEGER) if usage else None for name in TOKENS]
    summary = msgspec.json.encode(end).decode() if end else None
    cost = (end.cost, end.cost_estimated) if end else (None, None)
    return *(getattr(record, name) for name in _PLAIN), end and end.status, *tokens, *cost, summary


_PUT_CONTENT = "INSERT OR REPLACE INTO content"
_LARGE_ROW = 16 * 1024
_ROWS_PER_STATEMENT = 200

# A trigger does the rest.
_ERASED = "kept = 0, bytes = 0"

_CHANGES = ", ".join(f"{c} = excluded.{c}" for c in COLUMNS[COLUMNS.index("state") :])
_UPSERT = f"ON CONFLICT (id) DO UPDATE SET {_CHANGES} WHERE state != 'deleted'"


def write(
    db: Connection,
    retracted: Sequence[str],
    records: Sequence[Record],
    rows: Sequence[Row],
    spending: Sequence[Spending],
) -> None:
    _insert(db, "INSERT OR REPLACE INTO spending", spending)
    for id in retracted:
        db.execute(f"UPDATE streams SET {_ERASED} WHERE id = ?", (id,))
        db.execute("DELETE FROM streams WHERE id = ?", (id,))
    _upsert(db, records)
    _insert(db, _PUT_CONTENT, masked(db, [row for row in rows if len(row[2]) <= _LARGE_ROW]))
    # One at a time, as each cached statement keeps a copy of the values that it was last given.
    for row in masked(db, [row for row in rows if len(row[2]) > _LARGE_ROW]):
        _insert(db, _PUT_CONTENT, [row])
    delete_replaced(db, rows)


def write_ends(db: Connection, step: int, records: Sequence[Record]) -> list[Record]:
    """Write, and return, the first of `records` whose streams the journal takes to be live."""
    (live,) = db.execute(
        "SELECT json_group_array(id) FROM streams INDEXED BY unfinished WHERE ended IS NULL"
    ).fetchone()
    ids = set(msgspec.json.decode(live))
    _upsert(db, some := [record for record in records if record.id in ids][:step])
    return some


def probe(db: Connection) -> None:
    """Change nothing, in a way that needs room on the disk."""
    db.execute("UPDATE totals SET bytes = bytes + 1")
    db.execute("UPDATE totals SET bytes = bytes - 1")


def _upsert(db: Connection, records: Sequence[Record]) -> None:
    _insert(db, f"INSERT INTO streams ({', '.join(COLUMNS)})", map(_to_row, records), _UPSERT)


def _insert(db: Connection, start: str, rows: Iterable[Sequence[Any]], finish: str = "") -> None:
    # Not executemany, which gives up the GIL for each row and then has to win it back.
    rows = iter(rows)
    while some := list(itertools.islice(rows, _ROWS_PER_STATEMENT)):
        marks = ", ".join([f"({_marks(some[0])})"] * len(some))
        db.execute(f"{start} VALUES {marks} {finish}", [value for row in some for value in row])


def unfinished(db: Connection) -> list[Record]:
    rows = db.execute(f"{_SELECT} INDEXED BY unfinished WHERE ended IS NULL ORDER BY n")
    return [_from_row(row) for row in rows]


def find(db: Connection, prefix: str, owner: str | None) -> list[Record]:
    """At most two of the streams whose ids start with `prefix`."""
    rows = db.execute(
        f"{_SELECT} WHERE id >= :prefix AND id < :prefix || 'g' AND state != 'deleted'"
        " AND (:owner IS NULL OR +owner = :owner) LIMIT 2",
        {"prefix": prefix, "owner": owner},
    )
    return [_from_row(row) for row in rows]


def latest(db: Connection, owner: str) -> Record | None:
    # `n` is only nearly the order of creation, but it says how far back to look.
    row = db.execute(
        f"{_SELECT} INDEXED BY by_created WHERE owner = :owner AND state != 'deleted'"
        " AND created >= (SELECT created FROM streams WHERE owner = :owner AND state != 'deleted'"
        " ORDER BY n DESC LIMIT 1) ORDER BY created DESC LIMIT 1",
        {"owner": owner},
    ).fetchone()
    return _from_row(row) if row else None


def find_by_key(db: Connection, owner: str, key: str) -> Record | None:
    sql = f"{_SELECT} WHERE owner = ? AND idempotency_key = ?"
    row = db.execute(sql, (owner, key)).fetchone()
    return _from_row(row) if row else None


def page(
    db: Connection, owner: str | None, before: int | None, limit: int
) -> tuple[list[Record], int | None]:
    """Ended streams, newest first, and the `before` that gives the next page."""
    rows = db.execute(
        f"{_SELECT} WHERE state = 'ended' AND n < :before {owned_by(owner)}"
        " ORDER BY n DESC LIMIT :limit + 1",
        {"owner": owner, "before": 2**62 if before is None else before, "limit": limit},
    ).fetchall()
    cursor = rows[limit - 1]["n"] if len(rows) > limit else None
    return [_from_row(row) for row in rows[:limit]], cursor


def delete(db: Connection, step: int, id: str) -> bool:
    """Erase all but what `usage` adds up. False if that takes another step."""
    if is_done := _delete_content(db, step, [id]):
        db.execute(
            f"UPDATE streams SET {_ERASED}, state = 'deleted', label = NULL,"
            " idempotency_key = NULL, fingerprint = NULL, summary = NULL WHERE id = ?",
            (id,),
        )
    return is_done


def prune_content(db: Connection, step: int, config: JournalConfig) -> bool:
    """Erase some of what is too old or too much, the oldest first. False if there was none."""
    excess = db.execute("SELECT bytes FROM totals").fetchone()[0] - config.retain_bytes
    oldest = db.execute(
        "SELECT id, bytes, ended FROM streams WHERE kept AND ended IS NOT NULL"
        " ORDER BY ended LIMIT ?",
        (step,),
    )
    stale: list[str] = []
    with contextlib.closing(oldest):
        for id, size, ended in oldest:
            if excess <= 0 and ended >= time.time() - config.retain:
                break
            stale.append(id)
            excess -= size
    if stale:
        _delete_content(db, step, stale)
        db.execute(
            f"UPDATE streams SET {_ERASED} WHERE id IN ({_marks(stale)})"
            " AND NOT EXISTS (SELECT 1 FROM content WHERE stream = id)",
            stale,
        )
    return bool(stale)


def prune_records(db: Connection, step: int, config: JournalConfig) -> bool:
    """As `prune_content`, for the rows that have no content left."""
    gone = db.execute(
        "DELETE FROM streams WHERE n IN (SELECT n FROM streams INDEXED BY by_created"
        " WHERE created < ? AND ended IS NOT NULL AND NOT kept LIMIT ?)",
        (time.time() - config.retain_records, step),
    )
    return gone.rowcount > 0


def _delete_content(db: Connection, step: int, ids: Sequence[str]) -> bool:
    """False if there may be more. Left to the trigger, it would take any amount of room."""
    # To zero whole pages would take their room again in the WAL. They are masked, and `shrink`
    # gives them back.
    db.execute("PRAGMA secure_delete = FAST")
    try:
        gone = db.execute(
            "DELETE FROM content WHERE rowid IN (SELECT content.rowid FROM json_each(?)"
            " CROSS JOIN content ON stream = value LIMIT ?)",
            (msgspec.json.encode(ids).decode(), step),
        )
    finally:
        db.execute("PRAGMA secure_delete = ON")
    return gone.rowcount < step


def is_sparse(db: Connection) -> bool:
    """Whether more of the file lies unused than is worth keeping for new rows."""
    sql = "SELECT freelist_count > page_count / 10 FROM pragma_freelist_count, pragma_page_count"
    return bool(db.execute(sql).fetchone()[0])


def shrink(db: Connection, step: int) -> bool:
    """Give some unused pages back. False if that was all."""
    (before,) = db.execute("PRAGMA freelist_count").fetchone()
    db.executescript(f"PRAGMA incremental_vacuum({step})")
    return bool(0 < db.execute("PRAGMA freelist_count").fetchone()[0] < before)


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def owned_by(owner: str | None) -> str:
    return "" if owner is None else "AND owner = :owner"
