"""Live streams, as seen from any node: following, showing, listing and cancelling them."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import msgspec
import trio

from supervisor.chunks import Chunk, End, load_chunk
from supervisor.cluster.link import Script
from supervisor.cluster.node import RETRY_INTERVAL, Node
from supervisor.cluster.queue import SharedQueue
from supervisor.cluster.records import load_records, read_page
from supervisor.cluster.writer import ClusterWriter
from supervisor.core.log import Cursor
from supervisor.core.records import (
    Phase,
    Statistics,
    StreamProgress,
    StreamStatus,
    UpstreamStatus,
    matches_search,
)
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused
from supervisor.result import condensed
from supervisor.service.recording import load_rows
from supervisor.service.store import NodeStatus, Record

_HOLDER, _CANCEL = Script("streams", "holder_of"), Script("streams", "cancel")
_QUEUED, _REQUEST = Script("streams", "queued"), Script("streams", "request")

# What waits for a follower that is behind, and the largest request to send from node to node.
_UNREAD_BYTES = 64 << 10
_LARGEST_REQUEST = 4 << 20
# Seconds for which a node holds a question for chunks, if it has none yet.
_LONG_POLL = 0.5
# The queued streams that a search looks through.
_MOST_SEARCHED = 2000

_decode_news = msgspec.msgpack.Decoder(list[tuple[str, int, int, str]]).decode


class _Report(msgspec.Struct):
    """A node's answer to the question `status`."""

    name: str
    is_draining: bool
    found: Statistics


class _Follower:
    """Reads a stream as a `Cursor` does. A cancel loses nothing."""

    def __init__(self, node: Node, id: str, after: int) -> None:
        self._node, self._id, self._after = node, id, after

    async def feed(self, consume: Callable[[list[Chunk]], bool]) -> None:
        # A store that has lost the stream is soon told of it again, if its node lives.
        patience = trio.current_time() + self._node.lease
        while True:
            try:
                if batch := await self.receive(wait=True):
                    consume(batch)
                    return
            except Refused as error:
                is_gone = error.code == "not_found" and trio.current_time() > patience
                if is_gone or self._node.is_fenced:
                    raise
                await trio.sleep(RETRY_INTERVAL)

    async def receive(self, *, wait: bool) -> list[Chunk]:
        """The next batch, which may be empty."""
        if batch := await self._fetch(wait):
            self._after = batch[-1].seq
        return batch

    async def _fetch(self, wait: bool) -> list[Chunk]:
        raise NotImplementedError

    def _gone(self) -> Refused:
        return Refused("not_found", f"the store no longer has the stream {self._id}")


class _StoreFollower(_Follower):
    """Of a kept stream. It is sent each row as that is stored, and fetches any that it misses."""

    def __init__(self, node: Node, id: str, after: int) -> None:
        super().__init__(node, id, after)
        self._rows: list[tuple[int, str]] = []
        self._size = 0
        # The store's last `seq`, while this follower has or has been sent all up to there.
        self._level: int | None = None
        self._news = 0
        self._woken = trio.lowlevel.ParkingLot()

    def offer(self, before: int, last: int, lines: str) -> None:
        if before == self._level and lines and self._size < _UNREAD_BYTES and last > self._after:
            self._rows.append((last, lines))
            self._level, self._size = last, self._size + len(lines)
            self._woken.unpark_all()
        else:
            self.doubt()

    def doubt(self) -> None:
        self._level, self._news = None, self._news + 1
        self._woken.unpark_all()

    async def _fetch(self, wait: bool) -> list[Chunk]:
        if wait and self._level is not None and not self._rows:
            await self._woken.park()
        if self._rows:
            rows, self._rows, self._size = self._rows, [], 0
            return load_rows(rows, self._after, None)
        news = self._news
        watcher = [self._node.name] if wait else []
        if (page := await read_page(self._node.link, self._id, self._after, *watcher)) is None:
            raise self._gone()
        is_level = not page.chunks or page.chunks[-1].seq == page.seq
        if wait and is_level and not page.has_ended and news == self._news:
            self._level = page.seq
        return page.chunks


class _NodeFollower(_Follower):
    """Of a stream whose content is not to be stored. It asks the node that runs it."""

    def __init__(self, node: Node, id: str, after: int, peers: "ClusterPeers") -> None:
        super().__init__(node, id, after)
        self._peers, self._token = peers, os.urandom(8).hex()
        self._holder: str | None = None

    async def _fetch(self, wait: bool) -> list[Chunk]:
        if holder := self._holder or await self._peers.holder_of(self._id):
            question = [self._token, self._id, self._after, _LONG_POLL * wait]
            answer = await self._node.ask(holder, "read", question, self._node.lease / 2 + 1)
            self._holder = None if answer is None else holder
            if answer is not None:
                return list(filter(None, map(load_chunk, answer)))
        if (page := await read_page(self._node.link, self._id, self._after)) is None:
            raise self._gone()
        if wait and not page.has_ended:
            await trio.sleep(RETRY_INTERVAL)
        return page.chunks


class ClusterPeers:
    """The `Peers` of a node. It also answers theirs."""

    def __init__(
        self, node: Node, writer: ClusterWriter, queue: SharedQueue, supervisor: Supervisor
    ) -> None:
        self._node, self._writer, self._queue, self._supervisor = node, writer, queue, supervisor
        self._followers: defaultdict[str, set[_StoreFollower]] = defaultdict(set)
        # For each follower on another node: a cursor, and when it was last used.
        self._lent: dict[str, tuple[Cursor, float]] = {}
        node.handlers["rows"] = self._note_rows
        node.handlers["cancel"] = lambda id: node.nursery.start_soon(supervisor.cancel, id.decode())
        for hooks in (node.on_missed, node.on_fenced):
            hooks.append(self._doubt)
        node.on_beat.append(self._close_unused)
        node.answerers |= {
            "find": self._answer_find,
            "read": self._answer_read,
            "request": self._answer_request,
            "progress": self._answer_progress,
            "status": self._answer_status,
            "cancel": supervisor.cancel,
        }

    @property
    def trouble(self) -> str | None:
        return self._node.link.problem or self._node.problem or self._node.warning

    @contextlib.contextmanager
    def follow(self, stream: Record, after: int) -> Iterator[_Follower]:
        if not stream.kept:
            yield _NodeFollower(self._node, stream.id, after, self)
            return
        self._followers[stream.id].add(follower := _StoreFollower(self._node, stream.id, after))
        try:
            yield follower
        finally:
            self._followers[stream.id].remove(follower)
            if not self._followers[stream.id]:
                del self._followers[stream.id]

    async def find(self, prefix: str, owner: str | None) -> list[Record]:
        """Those that are live on other nodes. Each has by then written all that has ended."""
        answers = await self._node.ask_others("find", [prefix, owner])
        return [msgspec.convert(record, Record) for _, records in answers for record in records]

    async def holder_of(self, id: str) -> str | None:
        if holder := await self._node.link.run(_HOLDER, id):
            return str(holder.decode())
        answers = await self._node.ask_others("find", [id, None])
        return next((name for name, records in answers if records), None)

    async def so_far(self, stream: Record) -> tuple[bytes | None, list[Chunk]]:
        request = await self._node.link.run(_REQUEST, stream.id)
        if request is None and (text := await self._ask_holder(stream.id, "request")):
            request = text.encode()
        progress = await self.progress(stream)
        chunks: list[Chunk] = []
        with self.follow(stream, 0) as follower:
            # However fast it grows, this stops where it had got to when asked.
            while batch := await follower.receive(wait=False):
                chunks += condensed(batch)
                if type(batch[-1]) is End or (progress and batch[-1].seq >= progress.status.seq):
                    break
        return request, chunks

    async def progress(self, stream: Record) -> StreamProgress | None:
        answer = await self._ask_holder(stream.id, "progress")
        return answer and msgspec.convert(answer, StreamProgress)

    async def cancel(self, stream: Record) -> None:
        node, pause = self._node, 0.005
        if not (stream.kept and stream.detached) and (
            stream.id in self._supervisor.ids or stream.id in self._writer.held
        ):
            return
        # The store notes the cancel, for whichever node takes over if this one is dead.
        found = await node.link.run(_CANCEL, stream.id)
        with trio.move_on_after(3 * node.lease), contextlib.suppress(Refused):
            while found:
                has_ended, holder = found
                if has_ended:
                    return
                if holder is None:
                    self._queue.claim(stream.id)
                await trio.sleep(pause := min(2 * pause, 0.25))
                found = await node.link.run(_CANCEL, stream.id)
            await node.ask_others("cancel", stream.id)
            return
        raise Refused("storage", "the cancel is noted, but the stream's node has not confirmed it")

    async def statistics(
        self, own: Statistics, limit: int, owner: str | None, search: str
    ) -> tuple[Statistics, list[NodeStatus]]:
        answers = await self._node.ask_others("status", [limit, owner, search])
        others = msgspec.convert(answers, list[_Report])
        reports = [_Report(self._node.name, self._supervisor.draining, own), *others]
        running, queued = (
            sum(r.found.running for r in reports),
            sum(r.found.queued for r in reports),
        )
        streams = [stream for report in reports for stream in report.found.streams]
        with contextlib.suppress(Refused):
            most = _MOST_SEARCHED if search and limit else max(0, limit - len(streams))
            count, found = await self._node.link.run(_QUEUED, owner or "", most)
            queued += count
            streams += [_waiting(r) for r in load_records(found) if _mentions(r, search)]
        # One that is moving between nodes can be in two answers.
        streams = list({stream.id: stream for stream in reversed(streams)}.values())
        streams.sort(key=lambda stream: (stream.phase == "queued", -stream.age))
        upstreams = {
            name: _add_up(
                upstream, [r.found.upstreams[name] for r in others if name in r.found.upstreams]
            )
            for name, upstream in own.upstreams.items()
        }
        whole = attrs.evolve(
            own, running=running, queued=queued, streams=streams[:limit], upstreams=upstreams
        )
        return whole, [self._status_of(name, reports) for name in self._node.peers]

    def _status_of(self, name: str, reports: list[_Report]) -> NodeStatus:
        facts = {fact: self._node.peers[name][fact] for fact in ("host", "pid", "started")}
        if report := next((report for report in reports if report.name == name), None):
            facts["state"] = "draining" if report.is_draining else "up"
            facts |= {"running": report.found.running, "queued": report.found.queued}
        return NodeStatus(name=name, is_this_one=self._node.is_self(name), **facts)

    async def _ask_holder(self, id: str, kind: str) -> Any:
        holder = await self.holder_of(id)
        return holder and await self._node.ask(holder, kind, id)

    def _note_rows(self, body: bytes) -> None:
        for id, before, last, lines in _decode_news(body):
            for follower in self._followers.get(id, ()):
                follower.offer(before, last, lines)

    def _doubt(self) -> None:
        for followers in self._followers.values():
            for follower in followers:
                follower.doubt()

    def _close_unused(self) -> None:
        patience = self._supervisor.config.limits.reader_patience
        is_short = not self._supervisor.memory.can_start(0)
        for token, (cursor, used) in list(self._lent.items()):
            if trio.current_time() - used > (self._node.lease if is_short else patience):
                del self._lent[token]
                cursor.close()

    async def _answer_find(self, question: list[Any]) -> tuple[str, list[Record]]:
        prefix, owner = question
        ids = self._supervisor.ids
        found = [prefix] if prefix in ids else [id for id in ids if id.startswith(prefix)]
        records = [
            self._writer.record_of(stream)
            for stream in filter(None, map(self._supervisor.record, found))
            if owner in (None, stream.owner) and stream.phase not in (Phase.ENDED, Phase.WITHDRAWN)
        ]
        await self._writer.settle()
        return self._node.name, records[:2]

    async def _answer_read(self, question: list[Any]) -> list[Chunk] | None:
        """The cursor keeps the stream's log for this follower, even once it has ended."""
        token, id, after, wait = question
        cursor = self._lent.pop(token)[0] if token in self._lent else self._supervisor.follow(id)
        if cursor is None:
            await self._writer.settle()
            return None
        cursor.position = after
        batch: list[Chunk] = []
        with trio.move_on_after(wait or RETRY_INTERVAL), contextlib.suppress(Refused):
            batch = await cursor.receive()
        is_over = type(batch[-1]) is End if batch else cursor.is_finished
        if is_over or token in self._lent:
            cursor.close()
        else:
            self._lent[token] = cursor, trio.current_time()
        return None if is_over and not batch else batch

    async def _answer_request(self, id: str) -> str | None:
        stream = self._supervisor.record(id)
        return (
            stream.request.decode() if stream and len(stream.request) < _LARGEST_REQUEST else None
        )

    async def _answer_progress(self, id: str) -> StreamProgress | None:
        return self._supervisor.progress(id)

    async def _answer_status(self, question: list[Any]) -> _Report:
        limit, owner, search = question
        found = self._supervisor.statistics(limit=limit, owner=owner, search=search)
        return _Report(self._node.name, self._supervisor.draining, found)


def _add_up(own: UpstreamStatus, others: list[UpstreamStatus]) -> UpstreamStatus:
    """The load is that of all nodes, and the health is as this one finds it."""
    everywhere, replicas = [own, *others], []
    for n, replica in enumerate(own.replicas):
        told = sum(each.active for other in others for each in other.replicas[n : n + 1])
        # A node that is silent still has its seats.
        replicas.append(attrs.evolve(replica, elsewhere=max(replica.elsewhere, told)))
    return attrs.evolve(
        own,
        active=own.active + sum(replica.elsewhere for replica in replicas),
        queued=sum(each.queued for each in everywhere),
        waiting=dict(sum((Counter(each.waiting) for each in everywhere), Counter())),
        replicas=replicas,
    )


def _mentions(record: Record, search: str) -> bool:
    return matches_search(search, record.id, record.label, record.owner, record.upstream)


def _waiting(record: Record) -> StreamStatus:
    """Of a stream that no node holds."""
    return StreamStatus(
        id=record.id,
        owner=record.owner,
        label=record.label,
        detached=True,
        upstream=record.upstream or "",
        model=record.model,
        phase="queued",
        waiting_for="turn",
        age=max(0.0, time.time() - record.created),
        seq=0,
        last_event=None,
        think=0.0,
        think_limit=None,
        deadline=None,
        clock=None,
        blocking_sink=None,
    )
