"""Remembered opaque state, of which every node has a copy, so that no request waits to fetch it.

It can hold the content of streams that are not kept, so it travels as messages and is never stored.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import trio

from supervisor.cluster.node import Node
from supervisor.errors import Refused
from supervisor.service.states import StateMemory

# Valkey disconnects a subscriber that it has too much for.
_BATCH_BYTES, _LARGEST = 1 << 20, 4 << 20
# Seconds that the end of a reply waits for the other nodes, and a node for a whole copy.
_PATIENCE, _COPY_LIMIT = 1.0, 5.0

# An owner, a key and a value.
_Entry = tuple[str, str, bytes]
_Name = tuple[str, str]


class SharedStates(StateMemory):
    def __init__(self, limit: Callable[[], int], node: Node) -> None:
        super().__init__(limit)
        self._node = node
        # Those that are about to be sent, and those that some node may lack after that.
        self._unsent: list[_Name] = []
        self._unconfirmed: dict[_Name, None] = {}
        self._sent, self._last_sent = trio.Event(), trio.Event()
        self._last_sent.set()
        self._is_behind = True
        self._sending, self._mending = trio.Lock(), trio.Lock()

    async def start(self) -> None:
        node = self._node
        node.answerers |= {"states": self._receive, "all_states": self._send_all}
        node.on_missed.append(self._note_missed)
        node.on_beat.append(self._note_beat)
        with trio.move_on_after(_PATIENCE):
            await self._mend()

    def remember(self, owner: str, key: str, parts: Iterable[bytes]) -> bool:
        super().remember(owner, key, parts)
        if self.recall(owner, key) is None:
            return False
        if not self._unsent:
            self._node.nursery.start_soon(self._send)
        self._unsent.append((owner, key))
        self._last_sent = self._sent
        return True

    async def spread(self) -> None:
        if not self._node.problem:
            with trio.move_on_after(_PATIENCE, shield=True):
                await self._last_sent.wait()

    def _forget(self, owner: str, key: str) -> None:
        super()._forget(owner, key)
        self._unconfirmed.pop((owner, key), None)

    def _note_missed(self) -> None:
        self._is_behind = True

    def _note_beat(self) -> None:
        if (self._is_behind or self._unconfirmed) and not self._mending.locked():
            self._node.nursery.start_soon(self._mend)

    async def _send(self) -> None:
        async with self._sending:
            names, sent, self._unsent, self._sent = self._unsent, self._sent, [], trio.Event()
            await self._tell_all(names)
            sent.set()

    async def _tell_all(self, names: list[_Name]) -> None:
        for batch in self._batches(names):
            answers = await self._node.ask_others("states", batch)
            if len(answers) < len(self._node.peers) - 1:
                self._unconfirmed |= {(owner, key): None for owner, key, _ in batch}

    async def _mend(self) -> None:
        """Fetch a whole copy if messages may have been lost, and repeat those of this node."""
        async with self._mending:
            if self._is_behind and await self._catch_up():
                self._is_behind = False
            names, self._unconfirmed = list(self._unconfirmed), {}
            await self._tell_all(names)

    async def _receive(self, batch: Any) -> bool:
        for owner, key, value in msgspec.convert(batch, list[_Entry]):
            super().remember(owner, key, [value])
        return True

    async def _catch_up(self) -> bool:
        node = self._node
        others = list(itertools.filterfalse(node.is_self, node.peers))
        # At random, so that one that is paused is not always the first.
        for name in random.sample(others, len(others)):
            with contextlib.suppress(Refused):
                if await node.ask(name, "all_states", node.name, _COPY_LIMIT):
                    return True
        return not others

    async def _send_all(self, asker: str) -> bool:
        names = [(owner, key) for owner, entries in self._entries.items() for key in entries]
        for batch in self._batches(names):
            if not await self._node.ask(asker, "states", batch):
                return False
        return True

    def _batches(self, names: Iterable[_Name]) -> Iterator[list[_Entry]]:
        batch, size = list[_Entry](), 0
        for owner, key in names:
            value = self._entries[owner].get(key) if owner in self._entries else None
            if value is not None and len(value) <= _LARGEST:
                batch.append((owner, key, value))
                if (size := size + len(owner) + len(key) + len(value)) >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch
