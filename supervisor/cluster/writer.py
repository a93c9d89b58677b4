"""Recording a node's live streams, all in one script at each of its periodic writes."""

import functools
import itertools
import logging
import math
from typing import Any, NamedTuple, Protocol

import attrs
import msgspec
import trio

from supervisor.chunks import End, encode_lines, replace
from supervisor.cluster.link import Script
from supervisor.cluster.node import RETRY_INTERVAL, Node, Ride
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
_LOST = "its node was cut off from the cluster for longer than cluster.lease"
# Past so many bytes, the rest waits for the next write. A change to a record counts as so many.
_ROUND_BYTES = 2 << 20
_CHANGE_BYTES = 4 << 10
# No text can hold this, as its quotes would be escaped.
_TOOL_CALL = b'{"type":"tool_call","seq":'


class _Update(NamedTuple):
    """What one write is to store of a stream: up to `seq`, and so many of its `changes`."""

    holding: "Holding"
    seq: int
    changes: int = 0
    is_last: bool = False


@attrs.define(eq=False)
class Holding:
    """A stream that this node answers for. One with a `line` could be run by any node."""

    record: Record
    line: str | None = None
    # Of a kept stream. Its log is the only buffer: what fails to be written is taken from it again.
    request: bytes | None = None
    cursor: Cursor | None = None
    end: End | None = None
    # Of one with a `line`: the `Origin` that accepted it, in JSON.
    origin: bytes = b""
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
            "origin": self.origin.decode() or None,
            "request": self.request and self.request.decode(),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def change(self, *, leaves: bool) -> dict[str, Any]:
        """Its record as it is now. If it `leaves`, it goes back to the shared queue."""
        record = self.record
        change = {
            "record": msgspec.json.encode(record).decode(),
            "state": record.state,
            "kept": record.kept,
            "leaves": leaves,
        }
        return change if self.is_known else change | self.introduction()

    def unfinished(self) -> dict[str, Any]:
        """As `change`, while there are more chunks to store: its record must not get ahead."""
        record = replace(self.record, state="running", end=None, ended=None)
        return attrs.evolve(self, record=record).change(leaves=False)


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
        # Where among the streams the last write had to stop.
        self._first = 0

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
            await self._commit(holding)
        return holding.record.kept

    async def waiting(self, stream: StreamRecord) -> None:
        if (holding := self._enter(stream)).line is not None:
            self.unstarted[stream.id] = holding
            self._change(holding, replace(holding.record, state="queued"))

    async def ending(self, stream: StreamRecord, end: End) -> None:
        if (holding := self._enter(stream)).record.kept:
            self.finish(holding, end)
            await self._commit(holding)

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
                raise Failure("interrupted", _LOST)
            record = self.record_of(stream)
            self.hold(Holding(record, request=stream.request if record.kept else None))
        return self.held[stream.id]

    def _change(self, holding: Holding, record: Record) -> None:
        holding.record, self._changed[record.id] = record, holding
        holding.changes += 1
        self._node.flusher.poke()

    async def _commit(self, holding: Holding) -> None:
        """A lease bounds this, as a node that cannot write loses its streams. One that only this
        node can run does not wait for a store that is away."""
        changes, is_shared = holding.changes, holding.line is not None
        self._node.hurry()
        while holding.stored < changes and (is_shared or not self._node.problem):
            if self.held.get(holding.record.id) is not holding:
                if is_shared:
                    raise Failure("interrupted", _LOST)
                return
            with trio.move_on_after(math.inf if is_shared else RETRY_INTERVAL):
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
            if holding.line is not None:
                self._lose(holding)

    def _lose(self, holding: Holding) -> None:
        id = holding.record.id
        if holding.line is not None:
            self._supervisor.abandon(id)
        elif holding.end is None:
            # Its own end then puts its record right.
            self._supervisor.fail(id, Failure("interrupted", _LOST))
            self._changed.pop(id, None)
            self._followed.pop(id, None)
            return
        self._drop(holding)

    def _ride(self) -> Ride | None:
        sent: list[_Update] = []
        updates: list[tuple[Any, ...]] = []
        size, node, changed = 0, self._node, self._changed
        holdings = list((self._followed | changed).items())
        first, self._first = self._first, 0
        for n, (id, holding) in enumerate(holdings[first:] + holdings[:first], first):
            cursor, seq = holding.cursor, holding.seq
            leaves = cursor is not None and cursor.is_finished and holding.end is None
            has_changed = leaves or id in changed
            if not has_changed and cursor is not None and cursor.length == seq:
                continue
            if size > _ROUND_BYTES:
                self._first = n % len(holdings)
                node.hurry()
                break
            last, lines, is_whole = self._collect(holding)
            size += len(lines)
            if not is_whole:
                node.hurry()
            if holding.is_known and not (has_changed and is_whole):
                updates.append((id, seq, last, lines.decode()))
                sent.append(_Update(holding, last))
                continue
            change = holding.change(leaves=leaves) if is_whole else holding.unfinished()
            size += _CHANGE_BYTES + len(change.get("request", ""))
            updates.append((id, seq, last, lines.decode(), change))
            is_last = is_whole and (leaves or holding.end is not None)
            sent.append(_Update(holding, last, holding.changes if is_whole else 0, is_last))
        if self._followed:
            node.flusher.poke()
        unwanted, wish = list(self.unwanted), self._claimer.wish()
        lists, self._wants_list = self._wants_list, False
        if not (updates or unwanted or wish or lists):
            return None
        work = {"updates": updates, "unwanted": unwanted, "wish": wish or False, "lists": lists}
        args = node.name, next(self._rounds), msgspec.msgpack.encode(work)
        return Ride(_WRITE, args, functools.partial(self._done, node.name, sent, unwanted))

    def _collect(self, holding: Holding) -> tuple[int, bytes, bool]:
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
                if last == cursor.length:
                    break
                if len(lines) > ROW_BYTES:
                    return last, lines, False
        if (end := holding.end) and holding.record.kept and end.seq > last:
            return end.seq, lines + encode_lines([end]), True
        return last, lines, True

    def _done(self, name: str, sent: list[_Update], unwanted: list[str], reply: Any) -> None:
        if reply is None or isinstance(reply, Refused) or name != self._node.name:
            self.list_holdings()
            return
        unwritten, claims, has_more, listed = reply
        self._is_dropping, reasons = False, {id.decode(): why for id, why in unwritten}
        self.unwanted.difference_update(unwanted)
        for holding, last, changes, is_last in sent:
            if self.held.get(id := holding.record.id) is not holding:
                continue
            if (why := reasons.get(id)) == b"lost":
                self._lose(holding)
            elif why is not None:
                holding.is_known = why != b"missing"
                holding.seq = why if holding.is_known else 0
                self._change(holding, holding.record)
                self._node.hurry()
            elif is_last:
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
