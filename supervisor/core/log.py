"""A stream's log of chunks, which has one writer, and the cursors by which everybody reads it."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import cast

import trio

from supervisor.chunks import (
    Chunk,
    End,
    Gap,
    Opaque,
    Packed,
    Retry,
    ToolCall,
    is_all_text,
    replace,
    unpack,
)
from supervisor.config import Overflow
from supervisor.core.memory import Memory
from supervisor.errors import Refused
from supervisor.net.waiters import Waiters
from supervisor.result import Join, Result

READER_CAPACITY = 256

# Roughly what Python needs to hold a chunk, beyond its text.
_CHUNK_OVERHEAD = 100
# What a reader is handed at once, in chunks and roughly in bytes.
_LONGEST_BATCH = 1024
_BATCH_BYTES = 256 * 1024
# What is on its way to a disk is held twice more: encoded, and as a row.
_STORE_COPIES = 2
_NEVER_DROPPED = (Retry, ToolCall, Opaque)


def block_has_ended() -> Exception:
    return trio.ClosedResourceError("the stream's block has ended; see its .result")


def _characters(items: list[Packed]) -> int:
    # As a rule they are all strings, and no other chunk has a length.
    with contextlib.suppress(TypeError):
        return sum(map(len, cast("list[str]", items)))
    return sum([len(i if isinstance(i, str) else getattr(i, "text", "")) for i in items])


class StreamLog:
    """Owns a stream's chunks. A chunk's `seq` is its place here, and the `end` comes last.

    They count against the memory until the stream and every cursor have let go.
    """

    __slots__ = (
        "_batch_length", "_copies", "_memory", "_newest", "_result", "_stored", "cursors", "end",
        "ended_at", "id", "is_closed", "items", "moved", "resident",
    )  # fmt: skip

    def __init__(self, id: str, memory: Memory) -> None:
        self.id = id
        self.items: list[Packed] = []
        self.end: End | None = None
        self.is_closed = False
        self.ended_at = math.inf
        self.cursors: list[Cursor] = []
        self._batch_length = _LONGEST_BATCH
        # Where the chunks of the last `append` begin.
        self._newest = math.inf
        # Whoever waits for a cursor to make room, or to close, waits here.
        self.moved = Waiters()
        self.resident = 0
        self._memory = memory
        # How many chunks a store has written, if one follows, and the count for the rest.
        self._stored: int | None = None
        self._copies = 0
        self._result: Result | None = None

    @property
    def is_blocked(self) -> bool:
        return any(cursor.is_full for cursor in self.cursors)

    def append(self, batch: list[Packed]) -> bool:
        """Never waits. Returns False if a cursor that blocks is now full."""
        self._newest = len(self.items)
        self.items += batch
        room = True
        for cursor in self.cursors:
            if not cursor.wake():
                room = False
        return room

    def batch_at(self, start: int, most: int = _LONGEST_BATCH) -> list[Packed]:
        """No more than a reader can safely copy at once."""
        batch = self.items[start : start + min(most, self._batch_length)]
        # That goes by the average chunk. A reader who is behind may have come to far longer ones.
        while start < self._newest and len(batch) > 1 and _characters(batch) > _BATCH_BYTES:
            del batch[len(batch) // 2 :]
        return batch

    def count(self, size: int) -> None:
        """Say how many bytes the stream now holds, apart from the chunks' own overhead."""
        resident = size + _CHUNK_OVERHEAD * len(self.items)
        self._memory.used += resident - self.resident
        self.resident = resident
        fitting = _BATCH_BYTES * len(self.items) // (resident or 1)
        self._batch_length = max(fitting, 1) if self.items else _LONGEST_BATCH
        if self._stored is not None:
            self.note_stored(self._stored)

    def note_stored(self, count: int) -> None:
        """A store has written `count` chunks. The copies that it will make of the rest are counted
        now, so that a stream waits for a slow disk when memory is short."""
        self._stored, length = count, len(self.items)
        copies = _STORE_COPIES * self.resident * (length - count) // (length or 1)
        if copies != self._copies:
            self._memory.count_copies(copies - self._copies)
            self._copies = copies

    def close(self, end: End | None) -> None:
        """Nothing more will be written. Only a stream that is set aside has no `end`."""
        self.end, self.is_closed = end, True
        self.note_stored(len(self.items))
        for cursor in self.cursors:
            cursor.finish(end)
        self.ended_at = trio.current_time()
        self._release_if_unread()

    def remove(self, cursor: "Cursor") -> None:
        # A new list, as this can happen while they are being woken.
        self.cursors = [other for other in self.cursors if other is not cursor]
        self.moved.wake()
        self._release_if_unread()

    def result(self) -> Result:
        if self.end is None:
            raise RuntimeError("the stream has not ended yet")
        self._result = self._result or Result.from_packed([*self.items, self.end])
        return self._result

    def so_far(self, join: Join = "".join) -> Result:
        """The output up to now. Its `end` means nothing unless the stream has ended."""
        return Result.from_packed([*self.items, self.end or End(seq=0, status="failed")], join)

    def characters(self) -> int:
        """How much text, reasoning and refusal there is."""
        return _characters(self.items)

    def add(self, cursor: "Cursor") -> None:
        if self.is_closed and not self.cursors:
            self._memory.used += self.resident
        self.cursors.append(cursor)

    def _release_if_unread(self) -> None:
        if self.is_closed and not self.cursors:
            self._memory.free(self.resident)


class Cursor:
    """Owns one reader's place in a log. Whoever opens one must `close` it.

    With a `capacity`, it blocks the stream when it is that many chunks behind. Without one it only
    follows. The `end` always comes, even if its `seq` is not past `after`.
    """

    __slots__ = (
        "_capacity", "_consume", "_consumer_error", "_gave_end", "_items", "_log", "_waiting",
        "end", "id", "is_closed", "is_finished", "leaves_packed", "position",
    )  # fmt: skip

    def __init__(self, log: StreamLog, after: int = 0, capacity: float = math.inf) -> None:
        self.id = log.id
        self.position = after
        # Set as soon as the stream has ended, however much is still to be read.
        self.end = log.end
        self.is_finished = log.is_closed
        self.is_closed = False
        # For a reader that needs no `seq`, and takes a bare string for text.
        self.leaves_packed = False
        self._log = log
        self._items = log.items
        self._capacity = capacity
        self._waiting = Waiters()
        self._gave_end = False
        # Of a reader who waits in `feed`.
        self._consume: Callable[[list[Chunk]], bool] | None = None
        self._consumer_error: Exception | None = None
        log.add(self)

    @property
    def ended_at(self) -> float:
        return self._log.ended_at

    @property
    def length(self) -> int:
        """How many chunks the stream has had, but for its `end`."""
        return len(self._items)

    @property
    def resident(self) -> int:
        return self._log.resident

    @property
    def holds(self) -> int:
        """The bytes that stay for this reader's sake. Once it is closed, those that are about to
        go with the stream that it has abandoned."""
        if self._log.is_closed:
            return 0 if self.is_closed else self.resident
        return self.resident if self._capacity < math.inf else 0

    @property
    def is_full(self) -> bool:
        return len(self._items) - self.position >= self._capacity and not self.is_closed

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> list[Chunk]:
        """The next batch. Raises `trio.EndOfChannel` after the last. A cancel loses nothing."""
        items = self._items
        if self.position < len(items):
            await trio.lowlevel.checkpoint()
        elif self.is_finished:
            # Only the end is left, which need not wait for others to have a turn.
            await trio.lowlevel.checkpoint_if_cancelled()
        while self.position >= len(items) and not self.is_finished:
            await self._waiting.wait()
        return self._take()

    async def feed(self, consume: Callable[[list[Chunk]], bool]) -> None:
        """Give `consume` batches, until it returns False or has had the `end`, or sooner.

        While this waits, the log's writer calls `consume` and wakes no task. What `consume` raises
        is raised here, and never there. A cancel loses nothing.
        """
        if self.position < len(self._items) or self.is_finished:
            consume(await self.receive())
            return
        self._consume = consume
        try:
            await self._waiting.wait()
        finally:
            self._consume = None
            if self._consumer_error is not None:
                raise self._consumer_error

    def note_stored(self) -> None:
        """All that `take_packed` has given so far has been written."""
        self._log.note_stored(self.position)

    def take_packed(self, most: int) -> list[Packed]:
        """Some of what is new but the `end`, with text left as bare strings. For a store."""
        start = self.position
        batch = self._log.batch_at(start, most)
        self.position += len(batch)
        if is_all_text(batch):
            return list(batch)
        numbered = enumerate(batch, start + 1)
        return [item if isinstance(item, str) else replace(item, seq=n) for n, item in numbered]

    def so_far(self, join: Join = "".join) -> Result:
        return self._log.so_far(join)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = self.is_finished = True
            self._consumer_error = None
            self._log.remove(self)
            self._waiting.wake()

    def wake(self) -> bool:
        """The log has grown. Returns whether there is room for more."""
        items = self._items
        if (consume := self._consume) is not None:
            try:
                while self.position < len(items):
                    if not consume(self._take()):
                        break
                else:
                    if not self.is_finished:
                        # It has had all there is, and its task can sleep on.
                        return True
                    consume(self._last_batch())
            except Exception as error:
                self._consumer_error = error
            self._consume = None
        self._waiting.wake()
        return len(items) - self.position < self._capacity

    def finish(self, end: End | None) -> None:
        """Nothing more will come but `end`."""
        if not self.is_finished:
            self.end, self.is_finished = end, True
            self.wake()

    def _take(self) -> list[Chunk]:
        start, count = self.position, len(self._items)
        if self.is_closed or start >= count:
            return self._last_batch()
        if count - start >= self._capacity:
            self._log.moved.wake()
        batch = self._log.batch_at(start)
        self.position += len(batch)
        return batch if self.leaves_packed else unpack(batch, start)  # type: ignore[return-value]

    def _last_batch(self) -> list[Chunk]:
        if self.is_closed:
            raise block_has_ended()
        if self.end is None:
            raise Refused("draining", "the stream stays queued until the next start")
        if self._gave_end:
            raise trio.EndOfChannel
        self._gave_end = True
        return [self.end]


class SinkCursor(Cursor):
    """A cursor that feeds a sink over a bounded channel, and blocks or drops when that is full.

    The channel holds at most `capacity` chunks and one batch more. What is dropped is simply never
    sent, and the reading side announces the hole.
    """

    def __init__(self, log: StreamLog, capacity: int, overflow: Overflow) -> None:
        super().__init__(log, capacity=capacity if overflow == "block" else math.inf)
        # Batches, each with the `seq` before it.
        self._send, self._receive = trio.open_memory_channel[tuple[int, list[Packed]]](capacity)
        self._size = capacity
        self._overflow = overflow
        self._offered = self._in_channel = 0
        self.dropped = 0
        self.is_receiving = False
        self.wake()

    def wake(self) -> bool:
        items = self._items
        while self._in_channel >= self._size and self._overflow == "drop_oldest":
            self._in_channel -= len(self._receive.receive_nowait()[1])
        while self._in_channel < self._size and (start := self._offered) < len(items):
            batch = self._log.batch_at(start) if self._overflow == "block" else items[start:]
            self._offered += len(batch)
            self._in_channel += len(batch)
            self._send.send_nowait((start, batch))
        if self._overflow != "block":
            self._offered = len(items)
        if self.is_finished and self._offered == len(items):
            self._send.close()
        return len(items) - self.position < self._capacity

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> list[Chunk]:
        self.is_receiving = True
        try:
            start, batch = await self._receive.receive()
        except trio.EndOfChannel:
            return self._skip_to(len(self._items)) + self._last_batch()
        finally:
            self.is_receiving = False
        if len(self._items) - self.position >= self._capacity:
            self._log.moved.wake()
        chunks = unpack(batch, start)
        if start > self.position:
            chunks[:0] = self._skip_to(start)
        self.position += len(batch)
        self._in_channel -= len(batch)
        if self._offered < len(self._items):
            self.wake()
        return chunks

    async def wait_for_end(self) -> End | None:
        await trio.lowlevel.checkpoint()
        while not self.is_finished:
            await self._waiting.wait()
        return self.end

    def finish(self, end: End | None) -> None:
        super().finish(end)
        self._waiting.wake()

    def close(self) -> None:
        super().close()
        self._receive.close()

    def _skip_to(self, position: int) -> list[Chunk]:
        """What must be kept of the dropped chunks, with a gap for each run of the rest."""
        kept: list[Chunk] = []
        skipped = self._items[self.position : position]
        for keep, group in itertools.groupby(skipped, lambda c: isinstance(c, _NEVER_DROPPED)):
            run = list(group)
            if keep:
                kept += unpack(run, self.position)
            else:
                kept.append(Gap(self.position + len(run), "overflow", len(run)))
                self.dropped += len(run)
            self.position += len(run)
        return kept
