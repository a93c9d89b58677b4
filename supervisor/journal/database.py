"""The journal's file: its format, opening it only if it is in that format, and its connections."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import msgspec
import trio

from supervisor.errors import Refused
from supervisor.journal.room import Room
from supervisor.locations import lasting_key

_NAME = "journal.db"
_APPLICATION_ID = int.from_bytes(b"ssup")

# Checking every page takes time in proportion, so a larger file has only its roots checked.
_CHECK_WHOLE_BELOW = 32 << 20

# As long as a stream's id, and half as long as a key.
_VACANT = "-" * 16

# Format 1. A new journal starts as this, and is migrated like an old one.
_SCHEMA = f"""
BEGIN;
CREATE TABLE streams (
    n INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    owner TEXT,
    idempotency_key TEXT,
    label TEXT,
    detached INTEGER NOT NULL,
    created REAL NOT NULL,
    state TEXT NOT NULL,  -- queued, running, ended or deleted
    kept INTEGER NOT NULL,  -- whether it has content
    upstream TEXT,
    model TEXT,
    bytes INTEGER NOT NULL,  -- of content, counted once it has ended
    ended REAL,
    status TEXT,
    input_tokens INTEGER,
    output_tokens INTEGER,
    cached_tokens INTEGER,
    reasoning_tokens INTEGER,
    summary TEXT  -- the end chunk, less any words that could quote content
);
CREATE INDEX by_owner ON streams (owner, n);
CREATE INDEX by_created ON streams (created);
CREATE UNIQUE INDEX by_key ON streams (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX unfinished ON streams (n) WHERE ended IS NULL;
CREATE INDEX with_content ON streams (ended) WHERE kept AND ended IS NOT NULL;

-- The request at last_seq 0, then the chunks up to each last_seq, as masked JSON lines.
CREATE TABLE content (
    stream TEXT NOT NULL,
    last_seq INTEGER NOT NULL,
    lines BLOB NOT NULL,
    PRIMARY KEY (stream, last_seq)
);

-- Rows are appended or overwritten at the same size, never deleted, so that SQLite moves none.
CREATE TABLE keys (slot INTEGER PRIMARY KEY, stream TEXT NOT NULL, secret TEXT NOT NULL);
CREATE INDEX by_stream ON keys (stream);
CREATE TRIGGER make_key AFTER INSERT ON streams WHEN new.kept BEGIN
    INSERT INTO keys (stream, secret) SELECT '{_VACANT}', '{_VACANT * 2}'
        WHERE NOT EXISTS (SELECT 1 FROM keys WHERE stream = '{_VACANT}');
    UPDATE keys SET stream = new.id, secret = hex(randomblob(16))
        WHERE slot = (SELECT min(slot) FROM keys WHERE stream = '{_VACANT}');
END;
CREATE TRIGGER erase AFTER UPDATE OF kept ON streams WHEN old.kept AND NOT new.kept BEGIN
    UPDATE keys SET stream = '{_VACANT}', secret = '{_VACANT * 2}' WHERE stream = old.id;
    DELETE FROM content WHERE stream = old.id;
END;

CREATE TABLE totals (bytes INTEGER NOT NULL);
INSERT INTO totals VALUES (0);
CREATE TRIGGER count_new AFTER INSERT ON streams WHEN new.bytes
    BEGIN UPDATE totals SET bytes = bytes + new.bytes; END;
CREATE TRIGGER count_changed AFTER UPDATE OF bytes ON streams WHEN new.bytes != old.bytes
    BEGIN UPDATE totals SET bytes = bytes + new.bytes - old.bytes; END;

PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""

# What leads to each later format. In old records, a new column is null: unknown.
_MIGRATIONS = {
    2: """
ALTER TABLE streams ADD COLUMN fingerprint TEXT;
ALTER TABLE streams ADD COLUMN cache_write_tokens INTEGER;
ALTER TABLE streams ADD COLUMN cost REAL /* in US dollars */;
ALTER TABLE streams ADD COLUMN cost_estimated INTEGER;

-- For budgets. It has running streams too, and does not depend on how long records are kept.
CREATE TABLE spending (
    owner TEXT NOT NULL,
    day INTEGER NOT NULL,  -- since 1970, in UTC
    dollars REAL NOT NULL,
    PRIMARY KEY (day, owner)
) WITHOUT ROWID;
""",
}
FORMAT_VERSION = max(_MIGRATIONS)

# All that `usage` reads but the label, in a tenth of the table's size. Each block of records is in
# the order of its groups, so nothing is left to sort. It only saves time, so it is no part of the
# format, and a disk may be too full for it.
USAGE_BLOCK, USAGE_ORDER = 20_000, "owner, upstream, model, status"
_USAGE_INDEX = f"""
CREATE INDEX IF NOT EXISTS by_group ON streams (
    n / {USAGE_BLOCK}, {USAGE_ORDER}, created, input_tokens, output_tokens, cached_tokens,
    reasoning_tokens, cache_write_tokens, cost, cost_estimated
) WHERE status IS NOT NULL
"""

_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 2000;
PRAGMA journal_size_limit = 16777216;
"""


@contextlib.contextmanager
def open_connections(
    state_dir: Path,
) -> Iterator[tuple[sqlite3.Connection, sqlite3.Connection, Room, bytes]]:
    """A connection to write with, one to read with, their room and a secret. Raises `Refused`."""
    path = state_dir.absolute() / _NAME
    with contextlib.ExitStack() as stack:
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.callback(os.close, lock := _open_private(path.with_suffix(".lock")))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # SQLite gives its other files the mode of this one. This is closed after the
            # connections, as closing it drops their locks.
            stack.callback(os.close, file := _open_private(path))
            # Even opening the journal takes room.
            path.with_suffix(".reserve").unlink(missing_ok=True)
            is_new = _inspect(path)
            writer = stack.enter_context(_connect(path, "mode=rw"))
            writer.executescript(
                f"PRAGMA auto_vacuum = INCREMENTAL; {_SETTINGS} {_SCHEMA}" if is_new else _SETTINGS
            )
            _migrate(writer)
            secret = lasting_key(state_dir / "requests.key")
            reader = stack.enter_context(_connect(path, "mode=ro"))
            # Reading opens its descriptors now, while there are some to be had.
            reader.executescript("PRAGMA temp_store = MEMORY; SELECT * FROM totals;")
            stack.callback(os.close, reserve := _open_private(path.with_suffix(".reserve")))
            room = Room(file, reserve, reader.execute("PRAGMA page_size").fetchone()[0])
            with contextlib.suppress(OSError):
                room.fill_reserve()
        except BlockingIOError:
            raise Refused(
                "storage", f"another daemon is using {state_dir}; stop it, or set daemon.state_dir"
            ) from None
        except OSError as error:
            raise Refused("storage", f"cannot use {error.filename}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise Refused("storage", f"cannot use the journal {path}: {error}") from None
        yield writer, reader, room, secret


def _migrate(db: sqlite3.Connection) -> None:
    """Each step is one transaction, so a crash leaves one whole format or the next."""
    (found,) = db.execute("PRAGMA user_version").fetchone()
    for version in range(found + 1, FORMAT_VERSION + 1):
        db.executescript(f"BEGIN; {_MIGRATIONS[version]} PRAGMA user_version = {version}; COMMIT;")
    db.execute("PRAGMA synchronous = NORMAL")
    with _unless_full():
        db.execute(_USAGE_INDEX)
    db.execute("PRAGMA synchronous = FULL")


def count_queued(state_dir: Path) -> int | None:
    """How many streams the journal's next daemon would run; None if there is no journal.

    Raises `Refused` if a daemon would refuse it for its contents. Changes nothing.
    """
    if not os.path.exists(path := state_dir.absolute() / _NAME):
        return None
    try:
        if _inspect(path):
            return None
        with _connect_to_look(path) as db:
            queued = "ended IS NULL AND state = 'queued' AND detached AND kept"
            return int(db.execute(f"SELECT count(*) FROM streams WHERE {queued}").fetchone()[0])
    except sqlite3.Error as error:
        raise Refused("storage", f"cannot use the journal {path}: {error}") from None


def _connect_to_look(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return _connect(path, "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1")


def _inspect(path: Path) -> bool:
    """Say whether the file is new, or refuse it. Changes nothing."""

    def refuse(why: str) -> Refused:
        return Refused("storage", f"the journal {path} {why}. It has been left untouched")

    try:
        with _connect_to_look(path) as db:
            (application,) = db.execute("PRAGMA application_id").fetchone()
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if not application and not db.execute("SELECT 1 FROM sqlite_schema").fetchone():
                return True
            if application != _APPLICATION_ID:
                raise refuse("belongs to another program; choose another state_dir")
            if version > FORMAT_VERSION:
                raise refuse(f"has format {version}, from a newer version; upgrade to read it")
            if version < 1:
                raise refuse(damaged(f"format {version}"))
            for table in ("streams", "content", "keys", "totals"):
                db.execute(f"SELECT * FROM {table} ORDER BY rowid DESC LIMIT 1").fetchall()
            if path.stat().st_size < _CHECK_WHOLE_BELOW:
                (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise refuse(damaged(verdict.splitlines()[-1]))
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if not is_damage(error):
            raise
        raise refuse(damaged(error)) from None
    return False


def is_damage(error: Exception) -> bool:
    """Whether the file is at fault, and not the disk or the machine."""
    # The queries are fixed, so a plain error means a mangled schema; one with no code, bad data.
    return _code(error) in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    """Leave the block quietly if it finds no room."""
    try:
        yield
    except sqlite3.Error as error:
        # To SQLite, a quota or a limit on a file's size is an I/O error.
        if _code(error) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise


def damaged(evidence: object) -> str:
    return f"is damaged ({evidence}); to start a new one, move journal.db* aside and restart"


def _open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _connect(path: Path, options: str) -> contextlib.closing[sqlite3.Connection]:
    # Used from worker threads, one at a time.
    db = sqlite3.connect(
        f"{path.as_uri()}?{options}", uri=True, check_same_thread=False, isolation_level="IMMEDIATE"
    )
    db.row_factory = sqlite3.Row
    return contextlib.closing(db)


P = ParamSpec("P")
T = TypeVar("T")

Query = Callable[Concatenate[sqlite3.Connection, P], T]

_CLOSING_LIMIT = 10

# How many rows or pages a step of erasing may change: as a rule, and on the reserve.
_STEP = 500
_SMALL_STEPS = (32, 4)


class Database:
    """Queries raise `Refused`. Once one has started, a cancel waits for it.

    Reads have their own connection, so that they hold up no commit. `secret` is kept beside the
    file, so that a copy of the file does not have it.
    """

    def __init__(
        self, writer: sqlite3.Connection, reader: sqlite3.Connection, room: Room, secret: bytes
    ) -> None:
        self.secret = secret
        self.damage: str | None = None
        self.room = room
        self._writer, self._reader = writer, reader
        # Our own, as slow DNS look-ups can use up Trio's.
        self._write_turn = trio.CapacityLimiter(1)
        self._read_turn = trio.CapacityLimiter(1)

    async def read(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lambda: query(self._reader, *args, **kwargs), self._read_turn)

    async def write(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a transaction, unless it would leave too little room to erase anything."""

        def transaction() -> T:
            self.room.fill_reserve()
            with self._writer as db:
                result = query(db, *args, **kwargs)
                self.room.claim(db)
                return result

        return await self._change(transaction)

    async def erase(
        self, query: Query[Concatenate[int, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a transaction that leads to more room, with as large a step as the disk allows."""

        def transaction(step: int) -> T:
            with self._writer as db:
                return query(db, step, *args, **kwargs)

        def small_transaction() -> T:
            with self._using_reserve():
                for step in _SMALL_STEPS:
                    with _unless_full():
                        return transaction(step)
                return transaction(1)

        def large_transaction() -> list[T]:
            with _unless_full():
                return [transaction(_STEP)]
            return []

        if done := await self._change(large_transaction):
            return done[0]
        async with self._read_turn:
            return await self._change(small_transaction)

    async def empty_wal(self) -> bool:
        """So that it has no old pages, and takes no room. False if a reader is in the way."""

        def checkpoint() -> bool:
            with _unless_full():
                return self._checkpoint()
            with self._using_reserve():
                return self._checkpoint()

        async with self._read_turn:
            return await self._change(checkpoint)

    @contextlib.contextmanager
    def _using_reserve(self) -> Iterator[None]:
        self.room.release_reserve()
        try:
            with _unless_full():
                self._checkpoint()
            yield
        finally:
            with _unless_full():
                self._checkpoint()
            with contextlib.suppress(OSError):
                self.room.fill_reserve()

    def _checkpoint(self) -> bool:
        # Commits queue behind this, so it cannot wait long for a backup to finish reading.
        self._writer.execute("PRAGMA busy_timeout = 50")
        try:
            return not self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            self._writer.execute("PRAGMA busy_timeout = 5000")

    async def _change(self, change: Callable[[], T]) -> T:
        if self.damage is not None:
            # Writing to a damaged file could lose what can still be rescued.
            raise Refused("storage", self.damage)
        return await self._run(change, self._write_turn)

    async def _run(self, query: Callable[[], T], turn: trio.CapacityLimiter) -> T:
        try:
            return await trio.to_thread.run_sync(query, limiter=turn)
        except OSError as error:
            raise Refused("storage", f"the journal cannot be used: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise Refused("storage", "a stream's entry in the journal is damaged") from None
        except sqlite3.Error as error:
            if not is_damage(error):
                raise Refused("storage", f"the journal cannot be used: {error}") from None
            self.damage = f"the journal {damaged(error)}"
            raise Refused("storage", self.damage) from None


@contextlib.asynccontextmanager
async def open_database(state_dir: Path) -> AsyncIterator[Database]:
    stack = contextlib.ExitStack()
    connections = await trio.to_thread.run_sync(stack.enter_context, open_connections(state_dir))
    try:
        yield Database(*connections)
    finally:
        # Closing only tidies up: what has been committed is safe without it.
        with trio.move_on_after(_CLOSING_LIMIT, shield=True):
            await trio.to_thread.run_sync(stack.close, abandon_on_cancel=True)
