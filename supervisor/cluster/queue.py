"""The shared queue of detached streams: putting them in, claiming them, and handing them back.

It decides nothing about when a stream runs. A node claims a few of each owner's for each upstream,
and its scheduler has them take turns, wait and fall back, as it does on its own.
"""

import contextlib
import logging
import math
import time
from collections import Counter
from typing import Any

import msgspec
import trio

from supervisor.chunks import Chunk, End, replace
from supervisor.cluster.link import Script, StoreFull
from supervisor.cluster.node import RETRY_INTERVAL, Node
from supervisor.cluster.records import decode_record, read_page
from supervisor.cluster.rollout import Origin, Rollout
from supervisor.cluster.writer import ClusterWriter, Holding
from supervisor.core import tracing
from supervisor.core.memory import Shares
from supervisor.core.records import Phase, StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused
from supervisor.service.recording import interrupted_end, stored_request, unrun_end
from supervisor.service.store import Idempotency, Record
from supervisor.wire.failures import Failure

logger = logging.getLogger("supervisor.cluster")

_ACCEPT = Script("streams", "accept", needs_room=True)
_RELEASE, _DEFER = Script("streams", "release"), Script("streams", "defer")

# How many streams of a line a node holds beyond those that it runs, and claims at once in all.
_AHEAD = 4
_AT_ONCE = 64
# How many more streams than another a node may run, before it passes on those that it is sent.
_IMBALANCE = 16
# Beats between checks that the store and the node agree on what the node holds.
_BEATS_PER_CHECK = 10

_UNSURE = "the stream may yet run; an idempotency key makes it safe to send again"


class _Terms(msgspec.Struct):
    """The fields of a request that matter here."""

    recover: str | None = None
    timeouts: dict[str, float | str] = {}


class SharedQueue:
    """Owns the streams that are on their way into this node, from a client or from the store."""

    def __init__(self, node: Node, writer: ClusterWriter, supervisor: Supervisor) -> None:
        self._node, self._writer, self._supervisor = node, writer, supervisor
        self._accepting: set[str] = set()
        # Each with its line.
        self._adopting: dict[str, str | None] = {}
        self._wanted: set[str] = set()
        self._rollout = Rollout(node, supervisor)
        self._has_more = True
        self._beats = 0
        node.describers.append(self._describe)
        node.handlers["work"] = lambda _: self._look()
        node.on_beat.append(self._review)
        node.on_reap.append(self._release)
        supervisor.subscribe(lambda _: node.hurry() if self._has_more else None)
        self._look()

    async def accept(self, stream: StreamRecord, idempotency: Idempotency | None) -> Record | None:
        record, node = replace(self._writer.record_of(stream), state="queued"), self._node
        if idempotency is not None:
            record = replace(
                record, idempotency_key=idempotency.key, fingerprint=idempotency.fingerprint
            )
        holding, name = Holding(record), node.name
        if record.kept:
            holding.line, holding.request = f"{record.owner}\n{stream.upstream}", stream.request
            holding.origin = msgspec.json.encode(self._rollout.own)
        self._accepting.add(record.id)
        try:
            # Were this cut short, the store might count on this node for a stream that it forgot.
            with trio.CancelScope(shield=True):
                verdict, *rest = await self._submit(holding, name)
        finally:
            self._accepting.discard(record.id)
        if verdict == b"repeat":
            return decode_record(rest[0])
        if holding.line and (verdict == b"queue" or node.is_fenced or node.name != name):
            # Not `withdraw`: a shutdown may have cancelled it meanwhile, and it must not end here.
            self._supervisor.abandon(record.id)
        else:
            holding.is_known = True
            self._writer.hold(holding)
            if holding.line and self._supervisor.draining:
                self._supervisor.abandon(record.id)
        return None

    def claim(self, id: str) -> None:
        """Take that stream out of turn, if no node holds it."""
        self._wanted.add(id)
        self._node.hurry()

    def set_aside(self, *, running_too: bool) -> None:
        for id, holding in list(self._writer.held.items()):
            if holding.line is None or holding.request is None or holding.end is not None:
                continue
            self._supervisor.withdraw(id)
            stream = self._supervisor.record(id)
            is_running = running_too and stream and stream.phase is not Phase.ENDING
            if is_running and msgspec.json.decode(holding.request, type=_Terms).recover != "fail":
                self._supervisor.abandon(id)

    def is_busy_with(self, id: str) -> bool:
        return id in self._accepting or id in self._adopting

    def wish(self) -> dict[str, Any] | None:
        supervisor, memory = self._supervisor, self._supervisor.memory
        may_claim = self._has_more and not supervisor.draining and memory.used < memory.limit / 2
        if not (may_claim or self._wanted):
            return None
        ids, self._wanted = list(self._wanted), set()
        most = _AT_ONCE if may_claim and not self._should_leave_to_others() else 0
        held = self._count_waiting() | Counter(dict.fromkeys(self._rollout.unfit, _AHEAD))
        due = max(0, _AT_ONCE - len(self._adopting)) if may_claim else 0
        return {"ids": ids, "due": due, "most": min(most, due), "ahead": _AHEAD, "held": held}

    def note_claims(self, claims: list[Any], has_more: bool) -> None:
        self._has_more = has_more
        for id, request, record, seq, line, cancelled, trace, origin in claims:
            if id.decode() in self._adopting:
                continue
            holding = Holding(decode_record(record), line and line.decode(), request)
            holding.is_known, holding.seq, holding.origin = True, int(seq), origin or b""
            self._adopting[id.decode()] = holding.line
            self._node.nursery.start_soon(self._adopt, holding, bool(cancelled), trace)

    async def _submit(self, holding: Holding, name: str) -> list[Any]:
        node, record, limits = self._node, holding.record, self._supervisor.config.limits
        if node.problem is not None:
            raise Refused("storage", node.problem)
        size, most_bytes = len(holding.request or b""), limits.memory_bytes // 2
        new = holding.introduction() | {"id": record.id}
        new["record"] = msgspec.json.encode(record).decode()
        progress = self._supervisor.progress(record.id)
        if waits := progress is None or progress.status.waiting_for is not None:
            new |= {"most": limits.queue - 1, "most_bytes": max(0, most_bytes - size)}
        if holding.line and holding.request:
            new["may_stay"] = self._may_keep(holding.line, waits)
            if (patience := _patience_of(holding.request)) < math.inf:
                new["due"] = repr(record.created + patience)
            if caller := tracing.caller.get():
                new["trace"] = msgspec.json.encode(caller).decode()
        give_up = trio.current_time() + node.lease
        while True:
            try:
                reply: list[Any] = await node.link.run(_ACCEPT, name, msgspec.msgpack.encode(new))
            except StoreFull:
                raise
            except Refused as error:
                if node.is_fenced or trio.current_time() > give_up:
                    raise Refused("storage", f"{error}; {_UNSURE}") from None
                await trio.sleep(RETRY_INTERVAL)
                continue
            if reply[0] == b"fenced":
                raise Refused("storage", f"this node has lost its lease; {_UNSURE}")
            if reply[0] != b"full":
                return reply
            counts, sizes = map(_shares, reply[1:])
            if not counts.admits(record.owner, 1, limits.queue):
                raise Refused("overloaded", "the queue is full (limits.queue); try again later")
            if sizes.total and not sizes.admits(record.owner, size, most_bytes):
                raise Refused("overloaded", "limits.memory_bytes is used up; try again later")
            new["most"] = max(new["most"], counts.total)
            new["most_bytes"] = max(new["most_bytes"], sizes.total)

    def _may_keep(self, line: str, waits: bool) -> bool:
        if waits:
            return self._count_waiting()[line] < _AHEAD and not self._should_leave_to_others()
        running = self._supervisor.memory.running
        return all(running <= other["running"] + _IMBALANCE for other in self._others_with_room())

    def _count_waiting(self) -> Counter[str | None]:
        """One that is backing off does not stand in the way of those behind it."""
        counts = Counter[str | None](filter(None, self._adopting.values()))
        for id, holding in self._writer.unstarted.items():
            if counts[holding.line] < _AHEAD and (stream := self._supervisor.record(id)):
                counts[holding.line] += stream.phase is Phase.QUEUED
        return counts

    def _describe(self) -> dict[str, Any]:
        supervisor = self._supervisor
        return {
            "running": supervisor.memory.running,
            "draining": supervisor.draining,
            "has_room": self._has_room(),
        }

    def _has_room(self) -> bool:
        supervisor, memory = self._supervisor, self._supervisor.memory
        has_slot = memory.running < supervisor.config.limits.streams
        return has_slot and memory.used < memory.limit / 2 and not supervisor.draining

    def _others(self) -> list[dict[str, Any]]:
        peers = self._node.peers.items()
        return [about for name, about in peers if name != self._node.name and "running" in about]

    def _others_with_room(self) -> list[dict[str, Any]]:
        return [other for other in self._others() if other["has_room"]]

    def _should_leave_to_others(self) -> bool:
        return not self._has_room() and bool(self._others_with_room())

    def _look(self) -> None:
        self._has_more = True
        self._node.hurry()

    def _review(self) -> None:
        self._beats += 1
        if self._beats % _BEATS_PER_CHECK == 0:
            self._writer.list_holdings()
        for id in self._writer.unstarted if self._should_leave_to_others() else ():
            progress = self._supervisor.progress(id)
            if progress and progress.status.waiting_for in ("slot", "memory"):
                self._supervisor.withdraw(id)
        self._look()

    async def _release(self, name: str) -> None:
        while await self._node.link.run(_RELEASE, name):
            pass

    async def _adopt(self, holding: Holding, is_cancelled: bool, trace: bytes | None) -> None:
        id, name, node = holding.record.id, self._node.name, self._node
        try:
            end = await self._run(holding, name, is_cancelled, trace)
        except Exception as error:
            # Or it would bring down each node in turn.
            logger.exception("stream %s hit a bug", id)
            end = unrun_end(holding.record, holding.seq + 1, "failed", "internal", repr(error))
        finally:
            del self._adopting[id]
        if end is not None and name == node.name and not node.is_fenced:
            self._writer.finish(holding, end)
        elif id not in self._writer.held:
            self._writer.unwanted.add(id)
        node.hurry()

    async def _run(
        self, holding: Holding, name: str, is_cancelled: bool, trace: bytes | None
    ) -> End | None:
        """Start a stream that was claimed, or give the end that it must have, or do neither."""
        record, seq, supervisor, node = holding.record, holding.seq, self._supervisor, self._node
        if record.id in self._writer.held:
            return None
        if holding.line is None or holding.request is None:
            return interrupted_end(record, seq + 1, "its node stopped before it had ended")
        # This node may still be letting go of it.
        while record.id in supervisor.ids:  # noqa: ASYNC110
            await trio.sleep(0.001)
        if (earlier := await self._read_earlier(holding)) is None:
            return None
        tracing.note_caller(msgspec.json.decode(trace) if trace else {})
        rollout = self._rollout
        origin = msgspec.json.decode(holding.origin, type=Origin) if holding.origin else rollout.own
        try:
            if missing := rollout.missing_sinks(origin):
                raise Refused("bad_request", f"there is no default sink named {min(missing)!r}")
            async with supervisor.start_detached(
                stored_request(holding.request),
                record.owner,
                id=record.id,
                created=record.created,
                earlier=earlier,
                waited=0 if earlier else max(0.0, time.time() - record.created),
                was_interrupted=record.state == "running" and not is_cancelled,
            ):
                if name != node.name or node.is_fenced or supervisor.draining:
                    raise Refused("draining", "this node can no longer take it")
                self._writer.hold(holding)
                if is_cancelled:
                    end = unrun_end(record, seq + 1)
                    supervisor.fail(record.id, Failure("client", end.detail or "", end.status))
        except Refused as error:
            if is_cancelled:
                return unrun_end(record, seq + 1)
            if error.code != "draining":
                return await self._pass_on(holding, origin, error)
            await trio.sleep(RETRY_INTERVAL)
        return None

    async def _pass_on(self, holding: Holding, origin: Origin, error: Refused) -> End | None:
        """Leave a stream to a node with another config, or give the end that it must have."""
        record, seq, node = holding.record, holding.seq + 1, self._node
        assert holding.line is not None and holding.request is not None
        is_revoked, why = error.code == "invalid_token", error.message
        if line := self._rollout.next_line(holding.line, origin):
            patience = _patience_of(holding.request)
            if record.state == "queued" and time.time() >= record.created + patience:
                return unrun_end(record, seq, "timed_out", "queue", "no node took it in time")
            with contextlib.suppress(Refused):
                await node.link.run(_DEFER, node.name, record.id, line)
            return None
        if not self._rollout.is_replaced(origin):
            why = f"no node has {record.owner}" if is_revoked else why
            why = f"the node that accepted it was away for retry.max_outage, and {why}"
        elif is_revoked:
            return unrun_end(record, seq, "cancelled", "revoked", why)
        return interrupted_end(record, seq, f"no node can run this stream now: {why}")

    async def _read_earlier(self, holding: Holding) -> list[Chunk] | None:
        chunks: list[Chunk] = []
        with contextlib.suppress(Refused):
            while len(chunks) < holding.seq:
                page = await read_page(self._node.link, holding.record.id, len(chunks))
                if page is None or page.has_ended or not page.chunks:
                    return None
                chunks += page.chunks
            return chunks
        return None


def _patience_of(request: bytes) -> float:
    patience = msgspec.json.decode(request, type=_Terms).timeouts.get("queue")
    return patience if isinstance(patience, float) else math.inf


def _shares(flat: list[bytes]) -> Shares:
    shares = Shares()
    for owner, amount in zip(flat[::2], flat[1::2], strict=True):
        if owner:
            shares.add(owner.decode(), int(amount))
    return shares
