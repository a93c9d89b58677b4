"""Streams by id, live or past."""

import contextlib
import hmac
import re
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import attrs
import msgspec
import trio

from supervisor.chunks import Chunk, End
from supervisor.core.log import Cursor
from supervisor.core.records import Phase, StreamRecord
from supervisor.core.supervisor import Supervisor
from supervisor.errors import BadRequest, Refused
from supervisor.request import Request
from supervisor.result import Result, condensed, is_hole
from supervisor.service.accounts import Accounts
from supervisor.service.clients import ClientBuffers
from supervisor.service.states import StateMemory
from supervisor.service.store import Feed, Idempotency, Record, Store
from supervisor.wire.formats.texts import LongTexts

_ID_LENGTH = 16
_MAX_KEY = 256
_NOT_ENDED = "that stream has not ended; cancel it first"


class Replay(msgspec.Struct):
    """Reads an ended stream from the store, as a `Cursor` reads a live one."""

    _store: Store
    id: str
    _end: End
    _after: int

    async def receive(self) -> list[Chunk]:
        batch = await self._store.chunks_after(self.id, self._after, self._end)
        self._after = batch[-1].seq
        return batch

    async def feed(self, consume: Callable[[list[Chunk]], bool]) -> None:
        consume(await self.receive())


@attrs.define(eq=False, repr=False)
class _Repeated(Exception):
    """Keeps a stream from starting, as its idempotency key has started another."""

    first: Record


class StreamService:
    """Starts, finds, follows, cancels, lists and deletes streams. Methods raise `Refused`.

    A `viewer` is an owner, who finds only their own streams, or None, who finds them all. Another
    owner's stream is `not_found`, so that ids cannot be probed.
    """

    def __init__(self, supervisor: Supervisor, store: Store) -> None:
        self.supervisor = supervisor
        self.store = store
        self.clients = ClientBuffers(supervisor)
        self.states = StateMemory(lambda: supervisor.config.limits.memory_bytes // 16)
        self.accounts = Accounts(store.ledger)
        supervisor.limit_with(self.accounts.open_tab)
        self._key_locks = weakref.WeakValueDictionary[tuple[str, str], trio.Lock]()

    @contextlib.asynccontextmanager
    async def start(self, request: Request, owner: str, overhead: int) -> AsyncIterator[Cursor]:
        """Run a stream for the length of the block. Read its cursor up to the `End`.

        `overhead` is the memory that the caller's connection takes meanwhile.
        """
        self.store.check(request)
        cursor = await self.supervisor.start_attached(request, owner, overhead)
        del request
        try:
            yield cursor
        finally:
            cursor.close()
            if cursor.end is None:
                with trio.CancelScope(shield=True):
                    await self.supervisor.cancel(cursor.id)

    async def detach(self, request: Request, owner: str, key: str | None = None) -> str:
        """Commit and start a stream, and return its id: the first one's, if `key` was used."""
        self.store.check(request)
        idempotency = None if key is None else self._idempotency(request, owner, key)
        starting = self.supervisor.start_detached(request, owner)
        del request
        try:
            if idempotency is None:
                return await self._commit(starting, None)
            async with self._key_locks.setdefault((owner, idempotency.key), trio.Lock()):
                if (first := await self.store.find_by_key(owner, idempotency.key)) is None:
                    return await self._commit(starting, idempotency)
        except _Repeated as repeated:
            first = repeated.first
        assert idempotency is not None
        # A record that 0.1.0 wrote has no fingerprint.
        if first.fingerprint not in (None, idempotency.fingerprint):
            raise Refused(
                "conflict",
                f"that idempotency key started the stream {first.id}, with a different request",
            )
        return first.id

    async def find(self, prefix: str, viewer: str | None) -> Record:
        """The one stream whose id is, or starts with, `prefix`. If it has no `end`, and is not
        set aside, it is live until the caller's next checkpoint."""
        if live := self._live(prefix, viewer):
            return live
        found: dict[str, Record | None] = {}
        if re.fullmatch(r"[0-9a-f]+", prefix):
            ids = self.supervisor.ids if len(prefix) < _ID_LENGTH else ()
            found = {id: None for id in ids if id.startswith(prefix) and self._live(id, viewer)}
            found |= {record.id: record for record in await self.store.find(prefix, viewer)}
        if len(found) > 1:
            raise BadRequest(f"more than one stream's id starts with {prefix}")
        if not found and self.store.problem:
            raise Refused("storage", self.store.problem)
        if not found:
            raise Refused("not_found", f"no stream of yours has the id {prefix[:40]!r}")
        id, record = found.popitem()
        return record if record and (record.end or id == prefix) else await self.find(id, viewer)

    async def latest(self, owner: str) -> str:
        """The id of the stream that `owner` started last."""
        live = (self._live(id, owner) for id in reversed(list(self.supervisor.ids)))
        found = [next(filter(None, live), None), await self.store.latest(owner)]
        if not any(found):
            raise Refused("not_found", "you have no streams; start one with `streamsup submit`")
        return max(filter(None, found), key=lambda stream: stream.created).id

    @contextlib.contextmanager
    def follow(self, stream: Record, after: int = 0) -> Iterator[Feed]:
        """The chunks past `after`. The `End` always comes, even if its `seq` is not past that."""
        if stream.end is not None:
            yield Replay(self.store, stream.id, stream.end, after)
        elif (peers := self.store.peers) and (stream.kept or stream.id not in self.supervisor.ids):
            with peers.follow(stream, after) as feed:
                yield feed
        elif cursor := self.supervisor.follow(stream.id, after):
            with contextlib.closing(cursor):
                yield cursor
        else:
            raise self._unwritten()

    async def cancel(self, stream: Record) -> None:
        """Return once its socket is closed, and no later daemon would run it."""
        if (peers := self.store.peers) and stream.end is None:
            # First, as another node would run it again if the store had no note of this.
            await peers.cancel(stream)
        await self.supervisor.cancel(stream.id)
        if not peers and stream.state == "queued" and stream.detached:
            await self.supervisor.wait_until_over(stream.id)
            if (stream := await self.find(stream.id, None)).end is None:
                await self.store.cancel_queued(stream)

    async def describe(self, stream: Record, texts: LongTexts) -> dict[str, Any]:
        """Its `request` and its `result` so far, each None if it was not kept, and its `end`."""
        result, end = None, stream.end
        if end is None and (live := self.supervisor.record(stream.id)):
            request: bytes | None = live.request
            cursor = self.supervisor.follow(stream.id)
            assert cursor is not None
            with contextlib.closing(cursor):
                async with self.clients.turn_to_reply(cursor.resident + len(live.request)):
                    texts.size = cursor.resident
                    result = cursor.so_far(texts.join)
        elif end is None and (peers := self.store.peers):
            request, chunks = await peers.so_far(stream)
            result = _result_of([*chunks, End(seq=0, status="failed")], texts)
        else:
            async with self.clients.turn_to_reply(stream.bytes):
                request = await self.store.request(stream.id)
                if stream.kept and end is not None:
                    result, end = await self._read_back(stream.id, end, texts)
        # Here, as a daemon with no HTTP door needs the doors' formats for nothing else.
        from supervisor.wire.formats.stored import shown_request

        shown = attrs.filters.exclude("end", "opaque", "_conversion")
        return {
            "end": end,
            "request": request and shown_request(request),
            "result": result and attrs.asdict(result, recurse=False, filter=shown),
        }

    async def delete(self, stream: Record) -> None:
        if stream.end is None and (live := self.supervisor.record(stream.id)):
            if live.phase not in (Phase.ENDING, Phase.ENDED):
                raise BadRequest(_NOT_ENDED)
            # A cancel is confirmed a moment before the end is written.
            await self.supervisor.wait_until_over(stream.id)
            stream = await self.find(stream.id, None)
        if stream.end is None:
            raise BadRequest(_NOT_ENDED) if self.store.peers else self._unwritten()
        await self.store.delete(stream.id)

    def _live(self, id: str, viewer: str | None) -> Record | None:
        stream = self.supervisor.record(id)
        if stream is None or stream.phase in (Phase.ENDED, Phase.WITHDRAWN):
            return None
        return self.store.record_of(stream) if viewer in (None, stream.owner) else None

    def _idempotency(self, request: Request, owner: str, key: str) -> Idempotency:
        if not 0 < len(key) <= _MAX_KEY:
            raise BadRequest(f"idempotency_key: must have 1 to {_MAX_KEY} characters")
        # With a plain hash, a record would confirm a guess at its prompt. With the owner and the
        # key in it, equal prompts do not show either.
        said = msgspec.json.encode([owner, key, request.to_json()], order="sorted")
        return Idempotency(key, hmac.digest(self.store.secret, said, "sha256")[:16].hex())

    async def _commit(
        self,
        starting: contextlib.AbstractAsyncContextManager[StreamRecord],
        idempotency: Idempotency | None,
    ) -> str:
        async with starting as stream:
            if first := await self.store.accept(stream, idempotency):
                raise _Repeated(first)
        return stream.id

    async def _read_back(self, id: str, end: End, texts: LongTexts) -> tuple[Result | None, End]:
        chunks: list[Chunk] = []
        replay = Replay(self.store, id, end, 0)
        while not (chunks and isinstance(last := chunks[-1], End)):
            chunks += condensed(await replay.receive())
        return _result_of(chunks, texts), last

    def _unwritten(self) -> Refused:
        """Why a stream that is not running has no end in the store."""
        if self.supervisor.draining and not self.store.problem:
            return Refused("draining", "the stream stays queued until the next start")
        return Refused("storage", self.store.problem or "the stream's end could not be written")


def _result_of(chunks: list[Chunk], texts: LongTexts) -> Result | None:
    texts.size = sum(sys.getsizeof(getattr(chunk, "text", "")) for chunk in chunks)
    # With a hole, as when it is erased meanwhile, the text would pass for the whole.
    return None if any(map(is_hole, chunks)) else Result.from_packed(chunks, texts.join)
