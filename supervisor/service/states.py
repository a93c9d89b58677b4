"""Opaque state that clients do not send back, remembered for their next turn."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from supervisor.errors import Refused

# Bytes that an entry takes beyond its value.
_OVERHEAD = 250


class StateMemory:
    """Holds `limit()` bytes at most. Past that, the owner who holds most loses what they have
    used least recently, so nobody can crowd the others out."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit = limit
        self._entries: dict[str, OrderedDict[str, bytes]] = {}
        self._sizes: Counter[str] = Counter()
        self._total = 0

    def recall(self, owner: str, key: str) -> bytes | None:
        if (entries := self._entries.get(owner)) is None or key not in entries:
            return None
        entries.move_to_end(key)
        return entries[key]

    def for_request(self, owner: str, limit: int) -> Callable[[str], bytes | None]:
        """`recall`, for a request that may grow by `limit` bytes. One key can be named often."""

        def recall(key: str) -> bytes | None:
            nonlocal limit
            value = self.recall(owner, key)
            if (limit := limit - len(value or b"")) < 0:
                raise Refused("too_large", "with what it refers to, the request is too large")
            return value

        return recall

    def remember(self, owner: str, key: str, parts: Iterable[bytes]) -> bool:
        """Returns whether to await `spread` before the client gets the reply."""
        if self.recall(owner, key) is not None:
            self._forget(owner, key)
        value = bytearray()
        for part in parts:
            if len(value) + len(part) + _OVERHEAD > self.limit():
                return False
            value += part
        self._entries.setdefault(owner, OrderedDict())[key] = bytes(value)
        self._count(owner, len(value) + _OVERHEAD)
        while self._total > self.limit():
            [(largest, _)] = self._sizes.most_common(1)
            self._forget(largest, next(iter(self._entries[largest])))
        return False

    async def spread(self) -> None:
        """In a cluster, wait briefly until the other nodes have all that has been remembered."""

    def _forget(self, owner: str, key: str) -> None:
        self._count(owner, -len(self._entries[owner].pop(key)) - _OVERHEAD)
        if not self._entries[owner]:
            del self._entries[owner], self._sizes[owner]

    def _count(self, owner: str, size: int) -> None:
        self._sizes[owner] += size
        self._total += size
