"""Recording live streams. Content is taken from each stream's log, a group at a time."""

import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import attrs
import trio

from supervisor.chunks import End, encode_lines, replace
from supervisor.config import JournalConfig
from supervisor.core.background import Flusher
from supervisor.core.log import Cursor
from supervisor.core.records import Ended, StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused, SupervisorError
from supervisor.journal import queries
from supervisor.journal.content import Row, Tail, room_for
from supervisor.journal.database import Database
from supervisor.journal.ledger import LocalLedger
from supervisor.service.recording import (
    BACKLOG_SHARE,
    BATCH,
    END_AS_RECORDED,
    ROW_BYTES,
    ended_record,
    live_record,
    memory_for,
    text_length,
)
from supervisor.service.store import Idempotency, Record
from supervisor.wire.failures import Failure

logger = logging.getLogger("supervisor.journal")

# Seconds between groups: as a rule, and while the disk is refusing them.
_INTERVAL = 0.05
_RETRY_INTERVAL = 1.0

# Roughly what Python needs for a row, beyond its text.
_ROW_MEMORY = 300
# The bytes after which other tasks get a turn.
_TURN_BYTES = 1 << 20

# Seconds after which a commit that somebody waits for counts as failed.
_COMMIT_LIMIT = 30
_SPENDING_LIMIT = 5
_TOO_SLOW = f"the journal took over {_COMMIT_LIMIT} s to write"


async def in_time(wait: Callable[[], Awaitable[None]], seconds: int = _COMMIT_LIMIT) -> bool:
    """Whether `wait` returns within `seconds`. It is cancelled and called again every second, so
    that however long the whole process stands still, that costs one second at most."""
    for _ in range(seconds):
        with trio.move_on_after(1):
            await wait()
            return True
    return False


@attrs.define(eq=False, repr=False)
class _Entry:
    """A live stream. `size` is the room for its final rows."""

    record: Record
    size: int = 0
    tail: Tail = attrs.Factory(lambda self: Tail(self.record.id), takes_self=True)
    # How much of the log had been taken when it last went back to the queue.
    seq: int = 0


class Writer:
    """The supervisor's `Recorder`. `problem` says why writes are failing, while they are."""

    def __init__(self, database: Database, config: JournalConfig) -> None:
        self.config = config
        self.problem: str | None = None
        self.flusher = Flusher(self._flush, _INTERVAL)
        self.ledger = LocalLedger(self.flusher.poke, self._commit_spending)
        # Set by each write, for housekeeping to wait on and replace.
        self.changed = trio.Event()
        self._database = database
        self._entries: dict[str, _Entry] = {}
        self._cursors: dict[str, Cursor] = {}
        self._grown: list[str] = []
        self._supervisor: Supervisor
        self._records: dict[str, Record] = {}
        self._content: dict[tuple[str, int], Row] = {}
        self._flushing = trio.Event()
        # Bytes since other tasks had a turn, the backlog was measured, and a group was written.
        self._encoded = self._unmeasured = self._grouped = 0
        # Requests that were refused, though their rows may have reached the disk.
        self._retracted: set[str] = set()

    def record(self, supervisor: Supervisor) -> None:
        """Write down the streams of `supervisor` from now on."""
        self._supervisor = supervisor
        supervisor.record_with(self)
        supervisor.subscribe(self._ended)

    def record_of(self, stream: StreamRecord) -> Record:
        entry = self._entries.get(stream.id)
        return live_record(stream, self.config, entry.record if entry else None)

    def is_retracted(self, id: str) -> bool:
        return id in self._retracted

    async def settle(self) -> None:
        """Wait until everything so far has been tried, or raise `Refused`."""
        if not (self.flusher.is_settled or await in_time(self.flusher.settle)):
            raise Refused("storage", _TOO_SLOW)

    async def watch(self) -> NoReturn:
        """Notice a disk that hangs, even if nobody is waiting for it."""
        while True:
            await self._flushing.wait()
            self._flushing = trio.Event()
            await trio.sleep(1)
            if not await in_time(self.flusher.settle):
                self._note_failure(_TOO_SLOW)

    async def accept(self, stream: StreamRecord, idempotency: Idempotency | None) -> None:
        """Commit a detached request, or raise `Refused`."""
        if self.problem is not None:
            raise Refused("storage", self.problem)
        entry = self._enter(stream)
        if idempotency is not None:
            entry.record = replace(
                entry.record, idempotency_key=idempotency.key, fingerprint=idempotency.fingerprint
            )
        self._write(entry.record)
        try:
            # Were this cut short, the row might be committed for a stream that never ran.
            with trio.CancelScope(shield=True):
                await self._commit()
        except Failure as failure:
            del self._entries[stream.id]
            self._records.pop(stream.id, None)
            self._content.pop((stream.id, 0), None)
            self._retracted.add(stream.id)
            self.flusher.poke()
            raise Refused("storage", failure.detail) from None

    def resume(self, record: Record, size: int, seq: int) -> None:
        """Take up a stream that an earlier daemon left queued."""
        self._entries[record.id] = _Entry(record, size, Tail(record.id, first_seq=seq + 1), seq)

    async def starting(self, stream: StreamRecord) -> bool:
        if (entry := self._enter(stream)).record.state != "running":
            entry.record = replace(entry.record, state="running")
            self._write(entry.record)
            if entry.record.kept and (cursor := self._supervisor.follow(stream.id, entry.seq)):
                self._cursors[stream.id] = cursor
                # After a crash, a stream that still read as queued would be sent a second time.
                await self._commit()
        return entry.record.kept

    async def waiting(self, stream: StreamRecord) -> None:
        entry = self._enter(stream)
        if stream.detached and entry.record.kept:
            await self._stop_following(entry)
            if entry.tail.has_news:
                self._add(entry, *entry.tail.next_row(entry.seq))
            entry.record = replace(entry.record, state="queued")
            self._write(entry.record)

    async def ending(self, stream: StreamRecord, end: End) -> None:
        entry = self._enter(stream)
        if entry.record.kept:
            # What this leaves in the tail shares a row with the end.
            await self._stop_following(entry)
            self.finish(entry.record, end, entry.size)
            try:
                await self._commit()
            except Failure:
                self._content.pop((stream.id, end.seq), None)
                raise
            del self._entries[stream.id]

    def finish(self, record: Record, end: End, size: int) -> None:
        """Write the end of a stream whose final rows take `size` bytes."""
        record = ended_record(record, end)
        if record.kept:
            entry, line = self._entries.get(record.id) or _Entry(record), encode_lines([end])
            stored = END_AS_RECORDED if end == record.end else line
            row = self._content[record.id, end.seq] = entry.tail.merged(end.seq, stored)
            size += room_for(len(row[2])) + room_for_record(record, line)
        self._write(replace(record, bytes=size))

    def _ended(self, event: Ended) -> None:
        # A stored stream is still here only if its commit failed, which changed its end.
        if entry := self._entries.get(event.stream.id):
            self.finish(entry.record, event.end, entry.size)
            del self._entries[event.stream.id]
            if self.problem is not None:
                self._unmeasured += memory_for(entry.record) + entry.size + len(entry.tail.lines)
                if self._unmeasured > self._backlog_limit / 10:
                    self._trim_backlog()

    def _enter(self, stream: StreamRecord) -> _Entry:
        if stream.id not in self._entries:
            record = replace(self.record_of(stream), state="queued")
            self._entries[stream.id] = _Entry(record)
            if record.kept:
                row = stream.id, 0, stream.request, None
                self._add(self._entries[stream.id], row, room_for(len(stream.request)))
        return self._entries[stream.id]

    async def _stop_following(self, entry: _Entry) -> None:
        if cursor := self._cursors.pop(entry.record.id, None):
            while self._collect(cursor):
                await trio.lowlevel.cancel_shielded_checkpoint()
                if self._is_group_full:
                    self.flusher.poke()
                    with trio.CancelScope(shield=True):
                        await in_time(self.flusher.settle)
            entry.seq = cursor.position
            cursor.close()

    def _collect(self, cursor: Cursor) -> bool:
        """Move what is new to the stream's tail. True if other tasks should have a turn first."""
        while items := cursor.take_packed(BATCH):
            entry, lines = self._entries[cursor.id], encode_lines(items)
            entry.tail.lines += lines
            if len(entry.tail.lines) >= ROW_BYTES:
                self._add(entry, *entry.tail.next_row(cursor.position))
            self._encoded += len(lines)
            self._grouped += len(lines)
            if self._encoded >= _TURN_BYTES:
                self._encoded = 0
                return True
            if cursor.position == cursor.length:
                break
        return False

    def _add(self, entry: _Entry, row: Row, room: int) -> None:
        self._content[row[:2]] = row
        entry.size += room

    def _write(self, record: Record) -> None:
        self._records[record.id] = record
        self.flusher.poke()

    async def _commit(self) -> None:
        try:
            if not await in_time(self.flusher.poke().wait):
                raise Failure("storage", _TOO_SLOW)
        except SupervisorError as error:
            raise Failure("storage", str(error)) from None

    async def _commit_spending(self) -> None:
        # A disk that fails holds up no answer. The ledger goes on counting, and is written later.
        if self.problem is None:
            await in_time(self.flusher.settle, _SPENDING_LIMIT)

    async def _flush(self) -> None:
        self._flushing.set()
        # Most streams have nothing new. Those that had last time are told that it is written.
        grown = [id for id, cursor in self._cursors.items() if cursor.position < cursor.length]
        due, self._grown = dict.fromkeys([*self._grown, *grown]), grown
        for id in due:
            if (cursor := self._cursors.get(id)) is None:
                continue
            cursor.note_stored()
            while id in self._cursors and self._collect(cursor):
                await trio.lowlevel.checkpoint()
                if self._is_group_full:
                    break
            if id in self._cursors and (entry := self._entries[id]).tail.has_news:
                self._add(entry, *entry.tail.next_row(cursor.position))
        if self._cursors:
            self.flusher.poke()
        records, self._records = self._records, {}
        content, self._content, self._grouped = self._content, {}, 0
        retracted = list(self._retracted)
        self.changed.set()
        rows, spending = list(content.values()), self.ledger.unsaved()
        try:
            if retracted or records or rows or spending:
                await self._database.write(
                    queries.write, retracted, list(records.values()), rows, spending
                )
            if self.problem is not None and not (records or rows):
                await self._database.write(queries.probe)
        except Refused as error:
            self._records, self._content = records | self._records, content | self._content
            del records, content, rows
            self._note_failure(str(error))
            await self._write_ends()
            raise
        self._retracted.difference_update(retracted)
        self.ledger.note_saved(spending)
        if self.problem is not None:
            logger.warning("the journal can be written again")
            self.problem, self.flusher.interval = None, _INTERVAL

    async def _write_ends(self) -> None:
        """The streams that filled the disk cannot be erased until it says that they have ended."""
        ended = [r for r in self._records.values() if r.kept and r.id not in self._entries]
        if ended and not self._database.room.is_nearly_spent:
            ended.sort(key=lambda record: -record.bytes)
            for record in await self._database.erase(queries.write_ends, ended):
                self._records.pop(record.id, None)

    def _note_failure(self, problem: str) -> None:
        if self.problem is None:
            logger.error("%s; streams that need it will fail until it can be written", problem)
        self.problem, self.flusher.interval = problem, _RETRY_INTERVAL
        self.flusher.poke()
        # A request may have been refused while this very write had it in hand.
        for id in self._retracted:
            self._records.pop(id, None)
            self._content.pop((id, 0), None)
        for id, _ in self._content:
            if id in self._cursors:
                self._supervisor.fail(id, Failure("storage", problem))
        self._trim_backlog()

    @property
    def _is_group_full(self) -> bool:
        """The rest then waits in its log, where it takes as little as a sixth of its JSON."""
        return self.problem is None and self._grouped > self._backlog_limit / 2

    @property
    def _backlog_limit(self) -> float:
        return self._supervisor.config.limits.memory_bytes * BACKLOG_SHARE

    def _trim_backlog(self) -> None:
        """What has to be given up reads as a gap, or as a stream that was interrupted.

        Live streams lose nothing: a commit that they wait for must be whole if it succeeds.
        """
        self._unmeasured = 0
        keys = [key for key in self._content if key[0] not in self._entries]
        records = [record for id, record in self._records.items() if id not in self._entries]
        # A tenth is left for the streams that end before this is done again.
        excess = sum(map(memory_for, records)) - 0.9 * self._backlog_limit
        if keys and excess + sum(_ROW_MEMORY + len(self._content[key][2]) for key in keys) > 0:
            logger.error("the journal's backlog is full; dropping content that was not written")
            for key in keys:
                del self._content[key]
        if excess > 0:
            logger.error("the journal's backlog is full; dropping records that were not written")
            # Those with content go last, as it cannot expire without them.
            for record in sorted(records, key=lambda record: record.kept):
                del self._records[record.id]
                if (excess := excess - memory_for(record)) <= 0:
                    break


def room_for_record(record: Record, end: bytes) -> int:
    """What it takes in the file, with its key and index entries."""
    return 400 + len(end) + text_length(record)
