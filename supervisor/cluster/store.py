"""The store that a cluster's nodes share."""

import contextlib
import math
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
import trio

from supervisor.chunks import Chunk, End, replace
from supervisor.cluster.ledger import SharedLedger
from supervisor.cluster.link import Script
from supervisor.cluster.links import SharedLinks
from supervisor.cluster.node import Node, open_node
from supervisor.cluster.peers import ClusterPeers
from supervisor.cluster.queue import SharedQueue
from supervisor.cluster.records import load_records, read_page, read_records
from supervisor.cluster.writer import ClusterWriter
from supervisor.config import ClusterConfig, JournalConfig
from supervisor.core.records import StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused
from supervisor.request import Request
from supervisor.service.recording import check_storing, load_rows
from supervisor.service.store import Idempotency, Record
from supervisor.service.usage import Groups

_FIND, _FIND_BY_KEY = Script("streams", "find"), Script("streams", "find_by_key")
_LATEST, _PAGE = Script("streams", "latest"), Script("streams", "page")
_REQUEST, _CREATED_AFTER = Script("streams", "request"), Script("streams", "created_after")
_DELETE, _PRUNE = Script("streams", "delete"), Script("streams", "prune")

_RECORDS_PER_STEP = 500


class ClusterStore:
    """A `Store` in Valkey."""

    def __init__(self, node: Node, config: JournalConfig) -> None:
        self.ledger = SharedLedger(node)
        self.links = SharedLinks(node)
        self.peers: ClusterPeers
        self._queue: SharedQueue
        self._node, self._link = node, node.link
        self._writer = ClusterWriter(node, config)
        self._pruning, self._reporting = trio.Lock(), trio.Lock()

    @property
    def problem(self) -> str | None:
        return self._node.problem

    @property
    def secret(self) -> bytes:
        return self._node.secret

    async def recover(self, supervisor: Supervisor) -> None:
        node = self._node
        self._queue = SharedQueue(node, self._writer, supervisor)
        self.peers = ClusterPeers(node, self._writer, self._queue, supervisor)
        self._writer.record(supervisor, self._queue)
        node.on_beat.append(lambda: node.nursery.start_soon(self._prune))
        await node.announce()

    def configure(self, config: JournalConfig) -> None:
        self._writer.config = config

    def set_aside(self, *, running_too: bool) -> None:
        self._queue.set_aside(running_too=running_too)

    def check(self, request: Request) -> None:
        check_storing(request, self._writer.config)

    def record_of(self, stream: StreamRecord) -> Record:
        return self._writer.record_of(stream)

    async def accept(self, stream: StreamRecord, idempotency: Idempotency | None) -> Record | None:
        return await self._queue.accept(stream, idempotency)

    async def find_by_key(self, owner: str, idempotency_key: str) -> Record | None:
        found = await read_records(self._link, _FIND_BY_KEY, owner, idempotency_key)
        return found[0] if found else None

    async def find(self, prefix: str, owner: str | None) -> list[Record]:
        await self._writer.settle()
        found = await read_records(self._link, _FIND, prefix, owner or "")
        if found and found[0].id == prefix and (found[0].end or found[0].kept):
            return found
        # A node writes the record of a stream that is not kept a moment late.
        live = {record.id: record for record in await self.peers.find(prefix, owner)}
        stored = await read_records(self._link, _FIND, prefix, owner or "")
        return list((live | {record.id: record for record in stored}).values())[:2]

    async def latest(self, owner: str) -> Record | None:
        await self._catch_up()
        found = await read_records(self._link, _LATEST, owner)
        return found[0] if found else None

    async def request(self, id: str) -> bytes | None:
        request: bytes | None = await self._link.run(_REQUEST, id)
        return request

    async def chunks_after(self, id: str, after: int, end: End) -> list[Chunk]:
        page = await read_page(self._link, id, after)
        return page.chunks if page and page.chunks else load_rows([], after, end)

    async def cancel_queued(self, record: Record) -> None:
        await self.peers.cancel(record)

    async def delete(self, id: str) -> None:
        for record in await read_records(self._link, _FIND, id, ""):
            end = record.end
            assert end is not None
            spent = {"usage": end.usage, "cost": end.cost, "cost_estimated": end.cost_estimated}
            end = replace(End(seq=end.seq, status=end.status), **spent)
            blank = {"label": None, "idempotency_key": None, "fingerprint": None}
            left = replace(record, state="deleted", end=end, **blank)
            await self._link.run(_DELETE, id, msgspec.json.encode(left))

    async def page(
        self, owner: str | None, before: int | None, limit: int
    ) -> tuple[list[Record], int | None]:
        await self._catch_up()
        start = "+inf" if before is None else before
        found, cursor = await self._link.run(_PAGE, owner or "", start, limit)
        return load_records(found), cursor and int(cursor)

    async def usage(
        self, owner: str | None, by: str, since: float, after: str | None, every: int | None
    ) -> list[dict[str, Any]]:
        await self._catch_up()
        groups, start = Groups(by, after, every), repr(math.nextafter(since, -math.inf))
        async with self._reporting:
            while start is not None:
                found, start = await self._link.run(
                    _CREATED_AFTER, owner or "", start, _RECORDS_PER_STEP
                )
                for record in load_records(found):
                    groups.add_record(record)
                groups.trim()
        return groups.result()

    async def _catch_up(self) -> None:
        """Have every node write what it has, as a client may have seen a stream end there."""
        await self._writer.settle()
        await self.peers.find("-", None)

    async def _prune(self) -> None:
        if self._pruning.locked():
            return
        async with self._pruning:
            config = self._writer.config
            # Lua cannot read infinity.
            limits = [min(limit, 1e12) for limit in (config.retain, config.retain_records)]
            with contextlib.suppress(Refused):
                while await self._link.run(_PRUNE, *limits, config.retain_bytes):
                    pass


@contextlib.asynccontextmanager
async def open_cluster_store(
    cluster: ClusterConfig, password: str | None, config: JournalConfig, state_dir: Path
) -> AsyncIterator[ClusterStore]:
    async with open_node(cluster, password, state_dir) as node:
        yield ClusterStore(node, config)
