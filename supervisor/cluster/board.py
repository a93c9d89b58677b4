"""The board on which nodes share their limits, in Valkey. `core/sharing.py` explains it.

One call posts what has changed here, makes the claims that are waiting, and brings back what has
changed elsewhere. A node makes one such call at a time.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

import msgspec
import trio

from supervisor.cluster.link import Script
from supervisor.cluster.node import RETRY_INTERVAL, Node
from supervisor.core.records import Claim, Others, Stake
from supervisor.errors import Refused
from supervisor.service.store import SPENDING

if TYPE_CHECKING:
    from supervisor.cluster.ledger import SharedLedger

logger = logging.getLogger("supervisor.cluster")

# Seconds between two calls that nobody is waiting for.
_INTERVAL = 0.02
# How long the end of a stream waits for the store.
_PATIENCE = 1.0

_SYNC = Script("board", "sync")


class Party(Protocol):
    """Has stakes in some topics, and ignores the others."""

    def stakes(self) -> Iterable[tuple[str, Stake]]: ...

    def learn(self, topic: str, others: Others) -> None: ...

    def review(self) -> None:
        """Act on all that has been learnt."""


class _Posted(msgspec.Struct, omit_defaults=True):
    """A stake as the store has it. The lowest `ticket` is first in line."""

    has: dict[str, float] = {}
    wants: dict[str, float] = {}
    ticket: float = math.inf


_decode_topic = msgspec.msgpack.Decoder(dict[str, _Posted]).decode
_NOTHING = _Posted()


class _Ask(NamedTuple):
    stages: list[list[Claim]]
    answer: Callable[[int | None], None]


class StoreBoard:
    """Owns this node's copy of the topics, and the claims that are yet to be answered."""

    def __init__(self, node: Node) -> None:
        self.clock_offset = 0.0
        self._node, self._process = node, node.name.partition("/")[0]
        self._parties: list[Party] = []
        self._topics: dict[str, dict[str, _Posted]] = {}
        # The other live processes, and whether each has called of late.
        self._others: dict[str, bool] = {}
        self._asks: list[_Ask] = []
        self._epoch, self._version, self._numbers = "", 0, itertools.count(1)
        self._is_away = False
        self._stale_at = math.inf
        # Whether a call is due even if nothing has changed here, and whether it must post all.
        self._is_due = self._is_whole = True
        self._touched, self._hurried = trio.Event(), trio.Event()
        # Each is told after a call, and removed once it returns true.
        self._waiters: dict[trio.Event, Callable[[], bool]] = {}

    async def start(self, ledger: "SharedLedger", limits: Party) -> None:
        """Returns with a copy of the board, unless the store is away."""
        self._ledger, self._parties = ledger, [ledger, limits]
        node = self._node
        node.handlers["board"] = lambda _: self.call_soon()
        node.on_beat.append(self.call_soon)
        while self._is_due and not self._is_away:
            await self._sync()
        node.nursery.start_soon(self._run)

    def touch(self) -> None:
        self._touched.set()

    def call_soon(self) -> None:
        self._is_due = True
        self._touched.set()

    def ask(self, stages: list[list[Claim]], answer: Callable[[int | None], None]) -> None:
        if self._is_away or self._node.problem:
            answer(None)
        else:
            self._asks.append(_Ask(stages, answer))
            self.hurry()

    async def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Call the store until `is_done`. This is shielded and brief, and may give up."""
        if self._is_away or self._node.problem or is_done():
            return
        self._waiters[done := trio.Event()] = is_done
        self.hurry()
        with trio.move_on_after(_PATIENCE, shield=True):
            await done.wait()
        del self._waiters[done]

    def hurry(self) -> None:
        self._hurried.set()
        self.call_soon()

    async def _run(self) -> NoReturn:
        while True:
            stakes = (stake for topic in self._topics.values() for stake in topic.values())
            if not any(stake.wants for stake in stakes):
                with trio.move_on_after(_INTERVAL):
                    await self._hurried.wait()
            await self._touched.wait()
            self._touched, self._hurried = trio.Event(), trio.Event()
            if not await self._sync():
                await trio.sleep(RETRY_INTERVAL if self._is_away else _INTERVAL)

    async def _sync(self) -> bool:
        """False if the next call should not follow at once."""
        stakes = dict(self._changed_stakes())
        if not (stakes or self._is_due):
            return True
        asks, is_whole, self._is_due = list(self._asks), self._is_whole, False
        is_news = bool(stakes) or self._ledger.is_urgent
        spending = self._ledger.take_unsaved(is_whole=is_whole)
        request = {
            "process": self._process,
            "number": next(self._numbers),
            "epoch": self._epoch,
            "lease": self._node.lease * 1000,
            "peers": list(self._others),
            "version": self._version,
            "is_whole": is_whole,
            "is_news": is_news,
            "stakes": stakes | {name: _Posted({"dollars": d}) for name, d in spending.items()},
            "asks": [ask.stages for ask in asks],
        }
        try:
            reply = await self._node.link.run(_SYNC, msgspec.msgpack.encode(request))
        except Refused as error:
            if not (self._is_away or self._node.problem):
                logger.warning("limits go by the counts last known: %s", error.__cause__ or error)
            reply = None
        if not reply:
            self._is_whole, self._is_away = True, reply is None
            self.call_soon()
            if self._is_away:
                self._answer([None] * len(self._asks))
                self._forget_if_stale()
            return not self._is_away

        epoch, now, version, others, granted, changes = reply
        self._epoch, self._is_whole, self._is_away = epoch.decode(), False, False
        # It is kept steady, as a hold that is posted again would count twice.
        if abs((offset := now / 1000 - trio.current_time()) - self.clock_offset) > 0.25:
            self.clock_offset = offset
        self._stale_at = trio.current_time() + self._node.lease
        self._ledger.note_saved()
        self._learn(now, changes, others, asks, is_whole)
        self._version = version
        self._answer(granted)
        for party in self._parties:
            party.review()
        if self._asks:
            self.hurry()
        self.touch()
        # Claims are left unanswered while a store that has restarted learns what is held.
        return not asks or any(granted) or bool(granted and changes)

    def _forget_if_stale(self) -> None:
        """After a lease, others' detached streams have stopped, and the rest may have ended."""
        if trio.current_time() >= self._stale_at:
            self._stale_at = math.inf
            for party in self._parties:
                for name in self._topics:
                    party.learn(name, Others([], [], []))
                party.review()

    def _changed_stakes(self) -> Iterator[tuple[str, _Posted]]:
        stakes = {name: Stake() for name, topic in self._topics.items() if self._process in topic}
        for party in self._parties:
            stakes.update(party.stakes())
        for name, stake in stakes.items():
            posted = self._topics.get(name, {}).get(self._process, _NOTHING)
            wants = stake.wants or (posted.wants if stake.is_asking else {})
            if self._is_whole or (stake.has, wants) != (posted.has, posted.wants):
                yield name, _Posted(stake.has, wants)

    def _learn(
        self,
        now: int,
        changes: list[tuple[bytes, bytes | None, list[bytes]]],
        others: list[tuple[bytes, int]],
        asks: list[_Ask],
        is_whole: bool,
    ) -> None:
        before, self._others = self._others, {name.decode(): bool(calls) for name, calls in others}
        # A reload may have added a replica since its topic last changed.
        asked = [claim.topic for ask in asks for claims in ask.stages for claim in claims]
        starts: dict[str, list[float]] = {name: [] for name in asked}
        if is_whole or self._others != before:
            starts |= {name: [] for name in self._topics}
        if is_whole:
            self._topics.clear()
        for encoded, packed, versions in changes:
            name, topic = encoded.decode(), _decode_topic(packed) if packed else {}
            if name.startswith(SPENDING):
                topic.pop(self._process, None)
                self._ledger.learn_spending(name, {p: s.has["dollars"] for p, s in topic.items()})
                continue
            self._topics[name] = topic
            new = (version for version in map(float, versions) if version > self._version)
            starts[name] = [max(0.0, now / 1e3 - version / 1e6) for version in new]
        for name, ages in starts.items():
            known = self._others_in(name, ages)
            for party in self._parties:
                party.learn(name, known)
            if not self._topics.get(name):
                self._topics.pop(name, None)

    def _others_in(self, name: str, starts: list[float]) -> Others:
        topic, found = self._topics.get(name, {}), Others([], [], starts)
        ticket = topic.get(self._process, _NOTHING).ticket
        for process in topic.keys() & self._others.keys():
            posted, is_alert = topic[process], self._others[process]
            found.stakes.append(stake := Stake(posted.has, posted.wants if is_alert else {}))
            if posted.ticket < ticket:
                found.ahead.append(stake)
        return found

    def _answer(self, verdicts: list[int | None]) -> None:
        asks, self._asks = self._asks[: len(verdicts)], self._asks[len(verdicts) :]
        # Each that is refused goes to the front of its line, so the first goes there last.
        for ask, verdict in reversed(list(zip(asks, verdicts, strict=True))):
            ask.answer(verdict)
        for done, is_done in self._waiters.items():
            if self._is_away or is_done():
                done.set()
