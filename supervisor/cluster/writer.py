"""Recording a node's live streams, all in one script at each of its periodic writes."""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import msgspec
import trio

from supervisor.chunks import End, encode_lines, replace
from supervisor.cluster.link import Script
from supervisor.cluster.node import Node, Ride
from supervisor.config import JournalConfig
from supervisor.core.log import Cursor
from supervisor.core.records import Ended, StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused
from supervisor.service.recording import (
    BACKLOG_SHARE,
    BATCH,
    ROW_BYTES,
    ended_record,
    live_record,
    memory_for,
)
from supervisor.service.store import Record
from supervisor.wire.failures import Failure

logger = logging.getLogger("supervisor.cluster")

_WRITE = Script("streams", "write")
# Past so many bytes in one write, each stream adds one batch at most.
_ROUND_BYTES = 2 << 20
# No text can hold this, as its quotes would be escaped.
_TOOL_CALL = b'{"type":"tool_call","seq":'

Update = tuple[Any, ...]


@attrs.define(eq=False)
class Holding:
    """A stream that this node answers for. One with a `line` could be run by any node."""

    record: Record
    line: str | None = None
    # Of a kept stream. Its log is the only buffer: what fails to be written is taken from it again.
    request: bytes | None = None
    cursor: Cursor | None = None
    end: End | None = None
    # Whether the store knows of it, and the last `seq` that it has.
    is_known: bool = False
    seq: int = 0
    # How often the record has changed, and how many of those changes the store has.
    changes: int = 0
    stored: int = 0
    moved: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)

    def introduction(self) -> dict[str, Any]:
        """What the store needs in order to know of it."""
        record = self.record
        fields = {
            "owner": record.owner,
            "created": repr(record.created),
            "key": record.idempotency_key,
            "line": self.line,
            "request": self.request and self.request.decode(),
        }
        return {name: value for name, value in fields.items() if value is not None}


class Claimer(Protocol):
    """Takes streams from the shared queue, as a part of each write."""

    def wish(self) -> dict[str, Any] | None: ...

    def note_claims(self, claims: list[Any], has_more: bool) -> None: ...

    def is_busy_with(self, id: str) -> bool:
        """Whether the stream is on its way to being held."""


class ClusterWriter:
    """The supervisor's `Recorder`. Only a stream that another node could take over waits for the
    store. The others go on while it is away, and are written afterwards."""

    def __init__(self, node: Node, config: JournalConfig) -> None:
        self.config = config
        self.held: dict[str, Holding] = {}
        # Those of them that any node could run, and that have not started.
        self.unstarted: dict[str, Holding] = {}
        # Streams that the store counts as this node's, and that it is to put back.
        self.unwanted: set[str] = set()
        self._node = node
        self._supervisor: Supervisor
        self._claimer: Claimer
        self._followed: dict[str, Holding] = {}
        self._changed: dict[str, Holding] = {}
        # The bytes of each stream that has ended, and is yet to be written.
        self._backlog: dict[str, int] = {}
        self._backlog_size = 0
        self._is_dropping = self._wants_list = False
        self._rounds = itertools.count(1)

    def record(self, supervisor: Supervisor, claimer: Claimer) -> None:
        """Write down the streams of `supervisor` from now on."""
        self._supervisor, self._claimer, node = supervisor, claimer, self._node
        supervisor.record_with(self)
        supervisor.subscribe(self._ended)
        node.riders.append(self._ride)
        node.on_fenced.append(self._give_up)
        node.on_joined.append(self.recheck)
        node.on_missed.append(self.recheck)

    def record_of(self, stream: StreamRecord) -> Record:
        holding = self.held.get(stream.id)
        return live_record(stream, self.config, holding.record if holding else None)

    def hold(self, holding: Holding) -> None:
        """Record a stream of the supervisor's from now on."""
        id = holding.record.id
        self.held[id] = holding
        if holding.line is not None:
            self.unstarted[id] = holding
        if holding.record.kept:
            holding.cursor, self._followed[id] = self._supervisor.follow(id, holding.seq), holding
            self._node.flusher.poke()

    def finish(self, holding: Holding, end: End) -> None:
        id, holding.end = holding.record.id, end
        self.held[id] = holding
        self.unstarted.pop(id, None)
        self._change(holding, ended_record(holding.record, end))

    def recheck(self) -> None:
        """The store may have lost writes, or made some that were never confirmed."""
        for holding in self.held.values():
            self._change(holding, holding.record)
        self.list_holdings()

    def list_holdings(self) -> None:
        """Have the store put back any stream that it wrongly counts as this node's."""
        self._wants_list = True
        self._node.flusher.poke()

    async def settle(self) -> None:
        """Wait until every change to a record has been tried."""
        if self._changed:
            await self._node.flusher.settle()

    async def starting(self, stream: StreamRecord) -> bool:
        holding = self._enter(stream)
        self.unstarted.pop(stream.id, None)
        self._change(holding, replace(holding.record, state="running"))
        if holding.line is not None:
            # A stream that still read as queued would be sent again with no `retry`.
            await self._commit(holding, lambda: True)
        return holding.record.kept

    async def waiting(self, stream: StreamRecord) -> None:
        if (holding := self._enter(stream)).line is not None:
            self.unstarted[stream.id] = holding
            self._change(holding, replace(holding.record, state="queued"))

    async def ending(self, stream: StreamRecord, end: End) -> None:
        if (holding := self._enter(stream)).record.kept:
            self.finish(holding, end)
            await self._commit(holding, lambda: bool(holding.line) or not self._node.problem)

    def _ended(self, event: Ended) -> None:
        if (holding := self.held.get(id := event.stream.id)) is None:
            return
        if holding.end is None:
            self.finish(holding, event.end)
        content = len(holding.request or b"") + (holding.cursor.resident if holding.cursor else 0)
        self._backlog[id] = memory_for(holding.record) + content
        self._backlog_size += self._backlog[id]
        limit = self._supervisor.config.limits.memory_bytes * BACKLOG_SHARE
        while self._backlog_size > limit and self._node.problem:
            if not self._is_dropping:
                logger.error("the store's backlog is full; dropping streams that were not written")
            self._is_dropping = True
            self._drop(self.held[next(iter(self._backlog))])

    def _enter(self, stream: StreamRecord) -> Holding:
        if stream.id not in self.held:
            if stream.detached:
                raise Failure("interrupted", "its node lost its hold on it")
            record = self.record_of(stream)
            self.hold(Holding(record, request=stream.request if record.kept else None))
        return self.held[stream.id]

    def _change(self, holding: Holding, record: Record) -> None:
        holding.record, self._changed[record.id] = record, holding
        holding.changes += 1
        self._node.flusher.poke()

    async def _commit(self, holding: Holding, is_worth_waiting: Callable[[], bool]) -> None:
        """A lease bounds this, as a node that cannot write loses its streams."""
        changes = holding.changes
        self._node.hurry()
        while holding.stored < changes and is_worth_waiting():
            if self.held.get(holding.record.id) is not holding:
                if holding.line is None:
                    return
                raise Failure("interrupted", "its node lost its hold on it")
            await holding.moved.park()

    def _drop(self, holding: Holding) -> None:
        id = holding.record.id
        for table in (self.held, self.unstarted, self._followed, self._changed):
            table.pop(id, None)
        self._backlog_size -= self._backlog.pop(id, 0)
        if holding.cursor is not None:
            holding.cursor.close()
        holding.moved.unpark_all()

    def _give_up(self) -> None:
        self.unwanted.clear()
        for holding in list(self.held.values()):
            holding.moved.unpark_all()
            if holding.line is not None:
                self._lose(holding)

    def _lose(self, holding: Holding) -> None:
        id = holding.record.id
        if holding.line is not None:
            self._supervisor.abandon(id)
        elif holding.end is None:
            # Its own end then puts its record right.
            why = "its node was cut off from the cluster for longer than cluster.lease"
            self._supervisor.fail(id, Failure("interrupted", why))
            self._changed.pop(id, None)
            self._followed.pop(id, None)
            return
        self._drop(holding)

    def _ride(self) -> Ride | None:
        sent: list[tuple[Holding, int, int | None]] = []
        updates: list[Update] = []
        size, node = 0, self._node
        for id, holding in (self._followed | self._changed).items():
            last, lines, is_whole = self._collect(holding, ROW_BYTES if size < _ROUND_BYTES else 0)
            size += len(lines)
            leaves = bool((cursor := holding.cursor) and cursor.is_finished and not holding.end)
            update: Update = (id, holding.seq, last, lines.decode())
            if not is_whole:
                node.hurry()
            if (is_whole and (leaves or id in self._changed)) or not holding.is_known:
                # Where it is only being introduced, the record must not get ahead of the chunks.
                record = holding.record
                record = (
                    record if is_whole else replace(record, state="running", end=None, ended=None)
                )
                change = {
                    "record": msgspec.json.encode(record).decode(),
                    "state": record.state,
                    "kept": record.kept,
                    "leaves": leaves and is_whole,
                }
                update += (change if holding.is_known else change | holding.introduction(),)
                size += 0 if holding.is_known else len(holding.request or b"")
                is_last = is_whole and (leaves or holding.end is not None)
                sent.append((holding, last, None if is_last else holding.changes * is_whole))
            elif lines:
                sent.append((holding, last, 0))
            else:
                continue
            updates.append(update)
        if self._followed:
            node.flusher.poke()
        unwanted, wish = list(self.unwanted), self._claimer.wish()
        lists, self._wants_list = self._wants_list, False
        if not (updates or unwanted or wish or lists):
            return None
        work = {"updates": updates, "unwanted": unwanted, "wish": wish or False, "lists": lists}
        args = node.name, next(self._rounds), msgspec.msgpack.encode(work)
        return Ride(_WRITE, args, functools.partial(self._done, node.name, sent, unwanted))

    def _collect(self, holding: Holding, most: int) -> tuple[int, bytes, bool]:
        """The next row's last `seq` and its lines, and whether there is no more to take."""
        lines, last = b"", holding.seq
        if cursor := holding.cursor:
            cursor.position = last
            while items := cursor.take_packed(BATCH):
                more = encode_lines(items)
                # A reader may run a call, so it is stored with the end or not at all.
                if holding.end is None and _TOOL_CALL in more:
                    return last, lines, True
                lines, last = lines + more, cursor.position
                if len(items) < BATCH:
                    break
                if len(lines) > most:
                    return last, lines, False
        if (end := holding.end) and holding.record.kept and end.seq > last:
            return end.seq, lines + encode_lines([end]), True
        return last, lines, True

    def _done(
        self,
        name: str,
        sent: list[tuple[Holding, int, int | None]],
        unwanted: list[str],
        reply: Any,
    ) -> None:
        """Each of `sent` has the `seq` and the changes that it was to store, or None for all."""
        if reply is None or isinstance(reply, Refused) or name != self._node.name:
            self.list_holdings()
            for holding, _, _ in sent:
                holding.moved.unpark_all()
            return
        unwritten, claims, has_more, listed = reply
        self._is_dropping, reasons = False, {id.decode(): why for id, why in unwritten}
        self.unwanted.difference_update(unwanted)
        for holding, last, changes in sent:
            if self.held.get(id := holding.record.id) is not holding:
                continue
            if (why := reasons.get(id)) == b"lost":
                self._lose(holding)
            elif why is not None:
                holding.is_known = why != b"missing"
                holding.seq = why if holding.is_known else 0
                self._change(holding, holding.record)
                self._node.hurry()
            elif changes is None:
                holding.stored = holding.changes
                self._drop(holding)
            else:
                self._note_stored(holding, last, changes)
        self._claimer.note_claims(claims, bool(has_more))
        for id in map(bytes.decode, listed):
            if id not in self.held and not self._claimer.is_busy_with(id):
                self.unwanted.add(id)
                self._node.hurry()

    def _note_stored(self, holding: Holding, last: int, changes: int) -> None:
        holding.is_known, holding.seq = True, last
        if cursor := holding.cursor:
            cursor.position = last
            cursor.note_stored()
        if changes:
            holding.stored = changes
            holding.moved.unpark_all()
            if changes == holding.changes:
                self._changed.pop(holding.record.id, None)
