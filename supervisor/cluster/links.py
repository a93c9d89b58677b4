"""What every node signs an `events_url` with, and which of those links are revoked."""

import contextlib
import hmac
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec
import trio

from supervisor.cluster.link import Script
from supervisor.cluster.node import Node
from supervisor.errors import Refused

_REVOCATIONS = Script("node", "revocations")
_EVERYBODY = "*"

# It is given the key to sign with, and a mark for each owner.
Admit = Callable[[bytes, dict[str, str]], None]


class SharedLinks:
    """Owns a copy of how often each owner's links were revoked. The store and the nodes each keep
    the highest count that they have seen, so a store that loses its data revives no link."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._revoked = Counter[str]()
        self._owners: list[str] = []
        self._stored: list[str] | None = None
        self._admit: Admit = lambda *_: None
        self._syncing = trio.Lock()

    async def configure(self, owners: Iterable[str], admit: Admit) -> None:
        """Revoke the links of those that are left out. Calls `admit` now, and at each change."""
        if self._note_beat not in self._node.on_beat:
            self._node.on_beat.append(self._note_beat)
            self._node.on_joined.append(self._announce)
        before, self._owners, self._admit = self._owners, list(owners), admit
        self._revoked.update(set(before).difference(self._owners))
        self._announce()
        await self._sync()

    def _note_beat(self) -> None:
        if not self._syncing.locked():
            self._node.nursery.start_soon(self._sync)

    async def _sync(self) -> None:
        async with self._syncing:
            owners, node = self._owners, self._node
            news = b"" if owners == self._stored else msgspec.msgpack.encode(owners)
            with contextlib.suppress(Refused):
                known = msgspec.msgpack.encode(dict(self._revoked))
                flat = await node.link.run(_REVOCATIONS, node.seat, news, known)
                found = zip(map(bytes.decode, flat[::2]), map(int, flat[1::2]), strict=True)
                self._stored = owners
                if (revoked := self._revoked | Counter(dict(found))) != self._revoked:
                    self._revoked = revoked
                    self._announce()

    def _announce(self) -> None:
        def sign(owner: str) -> bytes:
            said = f"events_url {owner} {self._revoked[owner]}"
            return hmac.digest(self._node.secret, said.encode(), "sha256")

        self._admit(sign(_EVERYBODY), {owner: sign(owner)[:8].hex() for owner in self._owners})
