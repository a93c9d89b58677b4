"""The default store: its answers, picking up after a crash, and housekeeping."""

import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NoReturn

import trio

from supervisor.chunks import Chunk, End
from supervisor.config import JournalConfig
from supervisor.core.background import open_support
from supervisor.core.records import StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused
from supervisor.journal import content, queries
from supervisor.journal.database import Database, open_database
from supervisor.journal.ledger import prune_spending
from supervisor.journal.usage import Tally
from supervisor.journal.writer import Writer, in_time
from supervisor.request import Request
from supervisor.service.recording import check_storing, interrupted_end, stored_request, unrun_end
from supervisor.service.store import Idempotency, Record

logger = logging.getLogger("supervisor.journal")

# Seconds between rounds of housekeeping: while the journal changes, and while it is at rest.
_BUSY_INTERVAL = 1
_RESTING_INTERVAL = 60

_CLOSING_LIMIT = 10


class Journal:
    """A `Store` in SQLite."""

    peers = None

    def __init__(self, database: Database, config: JournalConfig) -> None:
        self.database = database
        self.secret = database.secret
        self.writer = Writer(database, config)
        self.ledger = self.writer.ledger
        self._supervisor: Supervisor
        # Whether the WAL may hold erased content. The last daemon may have died before a scrub.
        self._needs_scrub = True
        self._untidy_because: str | None = None
        # One report at a time bounds their memory, and how long any other read waits.
        self._reporting = trio.Lock()

    @property
    def problem(self) -> str | None:
        return self.database.damage or self.writer.problem or self._untidy_because

    def check(self, request: Request) -> None:
        check_storing(request, self.writer.config)

    def record_of(self, stream: StreamRecord) -> Record:
        return self.writer.record_of(stream)

    async def accept(self, stream: StreamRecord, idempotency: Idempotency | None) -> None:
        await self.writer.accept(stream, idempotency)

    async def find_by_key(self, owner: str, idempotency_key: str) -> Record | None:
        record = await self.database.read(queries.find_by_key, owner, idempotency_key)
        return None if record is None or self.writer.is_retracted(record.id) else record

    async def find(self, prefix: str, owner: str | None) -> list[Record]:
        await self.writer.settle()
        return await self.database.read(queries.find, prefix, owner)

    async def request(self, id: str) -> bytes | None:
        return await self.database.read(content.request, id)

    async def chunks_after(self, id: str, after: int, end: End) -> list[Chunk]:
        return await self.database.read(content.chunks_after, id, after, end)

    async def latest(self, owner: str) -> Record | None:
        await self.writer.settle()
        return await self.database.read(queries.latest, owner)

    async def page(
        self, owner: str | None, before: int | None, limit: int
    ) -> tuple[list[Record], int | None]:
        await self.writer.settle()
        return await self.database.read(queries.page, owner, before, limit)

    async def usage(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> list[dict[str, Any]]:
        await self.writer.settle()
        async with self._reporting:
            tally = Tally(owner, by, since, after, every)
            while await self.database.read(tally.find_steps):
                pass
            for start in tally.steps:
                await self.database.read(tally.add, start)
            return tally.groups.result()

    async def recover(self, supervisor: Supervisor) -> None:
        """Start to record. Run the streams that the last daemon left queued, and end those that
        it was running."""
        self._supervisor = supervisor
        self.writer.record(supervisor)
        for record, seq, size, stored in await self.database.read(_leftovers):
            detail = "the daemon stopped before this stream had ended"
            if stored is not None:
                try:
                    request = stored_request(stored)
                    earlier = await self._chunks_up_to(record.id, seq)
                    async with supervisor.start_detached(
                        request, record.owner, id=record.id, created=record.created, earlier=earlier
                    ):
                        self.writer.resume(record, size, seq)
                    continue
                except Refused as error:
                    detail = f"the daemon restarted, and can no longer run this stream: {error}"
            self.writer.finish(record, interrupted_end(record, seq + 1, detail), size)
        await self.writer.settle()

    def set_aside(self, *, running_too: bool) -> None:
        supervisor = self._supervisor
        for stream in filter(None, map(supervisor.record, () if running_too else supervisor.ids)):
            if stream.detached and self.record_of(stream).kept:
                supervisor.withdraw(stream.id)

    async def cancel_queued(self, record: Record) -> None:
        if self.problem is not None:
            raise Refused("storage", self.problem)
        seq, size = await self.database.read(content.extent, record.id)
        self.writer.finish(record, unrun_end(record, seq + 1), size)
        await self.writer.settle()
        if self.writer.problem is not None:
            raise Refused("storage", self.writer.problem)

    async def delete(self, id: str) -> None:
        while not await self.database.erase(queries.delete, id):
            pass
        self._needs_scrub = True
        self.writer.changed.set()
        await self.database.erase(queries.shrink)
        if not await self._scrub():
            raise Refused(
                "storage",
                "deleted, but a copy stays until another program stops reading the journal",
            )

    def configure(self, config: JournalConfig) -> None:
        self.writer.config = config
        self.writer.changed.set()

    async def keep_house(self) -> NoReturn:
        records_due = trio.current_time()
        while True:
            self.writer.changed = trio.Event()
            # That search is the slower one.
            if records_too := trio.current_time() >= records_due:
                records_due = trio.current_time() + _RESTING_INTERVAL
            try:
                await self._tidy(records_too=records_too)
                self._untidy_because = None
            except Refused as error:
                if self.problem is None:
                    logger.error("%s; trying again every second", error)
                self._untidy_because = str(error)
            if not self._needs_scrub and self.problem is None:
                with trio.move_on_after(min(_RESTING_INTERVAL, self.writer.config.retain / 10)):
                    await self.writer.changed.wait()
            await trio.sleep(_BUSY_INTERVAL)

    async def _chunks_up_to(self, id: str, seq: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        while (after := chunks[-1].seq if chunks else 0) < seq:
            chunks += await self.chunks_after(id, after, End(seq=seq + 1, status="failed"))
        return [chunk for chunk in chunks if type(chunk) is not End]

    async def _tidy(self, *, records_too: bool) -> None:
        """Erase what has expired, and give its room back."""
        database = self.database
        prunes = [queries.prune_content] + ([queries.prune_records] if records_too else [])
        for prune in prunes:
            while await database.erase(prune, self.writer.config):
                self._needs_scrub = True
                # At once, since the next step can then be a larger one.
                await database.erase(queries.shrink)
        if records_too:
            await database.erase(prune_spending)
        is_sparse = await database.read(queries.is_sparse)
        if self._needs_scrub or self.problem is not None or is_sparse:
            while await database.erase(queries.shrink):
                pass
            await self._scrub()
        # Raises if the disk is too full to store anything, though nothing may have tried to.
        await database.write(lambda db: None)

    async def _scrub(self) -> bool:
        scrubbed = await self.database.empty_wal()
        self._needs_scrub = not scrubbed
        return scrubbed


def _leftovers(db: Connection) -> list[tuple[Record, int, int, bytes | None]]:
    """The streams that never ended, how much of each is stored, and the requests yet to run."""
    return [
        (
            record,
            *content.extent(db, record.id),
            content.request(db, record.id) if record.state == "queued" else None,
        )
        for record in queries.unfinished(db)
    ]


@contextlib.asynccontextmanager
async def open_journal(state_dir: Path, config: JournalConfig) -> AsyncIterator[Journal]:
    """Raises `Refused` if the journal is damaged, too new, or in use by another daemon."""
    async with open_database(state_dir) as database, open_support() as nursery:
        journal = Journal(database, config)
        await database.read(journal.ledger.load)
        nursery.start_soon(journal.writer.flusher.run)
        nursery.start_soon(journal.writer.watch)
        nursery.start_soon(journal.keep_house)
        try:
            yield journal
        finally:
            with trio.CancelScope(shield=True):
                await in_time(journal.writer.flusher.settle, _CLOSING_LIMIT)
