"""Remembered opaque state, of which every node has a copy, so that no request waits to fetch it."""

from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from supervisor.cluster.board import StoreBoard
from supervisor.service.states import StateMemory

_BATCH_BYTES = 1 << 20

_decode = msgspec.msgpack.Decoder(list[tuple[str, str, bytes]]).decode


class SharedStates(StateMemory):
    """Owns what has yet to be sent to the other nodes, which is within the same limit again."""

    def __init__(self, limit: Callable[[], int], board: StoreBoard) -> None:
        super().__init__(limit)
        self._board = board
        # Entries are numbered. Each of these has its number.
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._unsent_bytes = self._remembered = self._sending = self._sent = 0
        # Versions on the board: of the last batch that this node added, and the last that it read.
        self._added = self.seen = 0
        self._has_read = False

    def remember(self, owner: str, key: str, parts: Iterable[bytes]) -> bool:
        super().remember(owner, key, parts)
        if (value := self.recall(owner, key)) is None:
            return False
        self._remembered += 1
        self._unsent.append((self._remembered, msgspec.msgpack.encode((owner, key, value))))
        self._unsent_bytes += len(self._unsent[-1][1])
        while self._unsent_bytes > self.limit():
            self._unsent_bytes -= len(self._unsent.popleft()[1])
        return True

    async def spread(self) -> None:
        number, version = self._remembered, 0

        def is_everywhere() -> bool:
            nonlocal version
            version = version or (self._added if self._sent >= number else 0)
            return bool(version) and self._board.have_all_read(version)

        await self._board.wait_until(is_everywhere)

    # The rest is for the board.

    @property
    def has_news(self) -> bool:
        """A node that has added some waits to hear that this one has read them."""
        return self._has_read or bool(self._unsent)

    def next_batch(self) -> bytes:
        batch, size = [], 0
        for number, entry in self._unsent:
            self._sending = number
            batch.append(msgspec.Raw(entry))
            if (size := size + len(entry)) >= _BATCH_BYTES:
                break
        return msgspec.msgpack.encode(batch) if batch else b""

    def note_call(self, added: int, batches: list[bytes], seen: int) -> None:
        self._added, self._sent, self.seen = added or self._added, self._sending, seen
        while self._unsent and self._unsent[0][0] <= self._sent:
            self._unsent_bytes -= len(self._unsent.popleft()[1])
        self._has_read = bool(batches)
        for batch in batches:
            for owner, key, value in _decode(batch):
                super().remember(owner, key, [value])
