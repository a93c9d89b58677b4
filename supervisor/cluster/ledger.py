"""The standing of each key, over all the nodes of a cluster."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from supervisor.cluster.board import StoreBoard
from supervisor.cluster.node import Node
from supervisor.cluster.states import SharedStates
from supervisor.core.records import Others, Stake
from supervisor.service.accounts import Accounts
from supervisor.service.callers import KEY_PREFIX
from supervisor.service.store import RESERVED, RUNNING, Ledger, spending_topic
from supervisor.service.streams import StreamService

logger = logging.getLogger("supervisor.cluster")

_OWN = ""


class SharedLedger(Ledger):
    """Adds the other nodes' counts to this one's. It works within `serve`.

    Each process posts the total that it has spent on a day, so posting again adds nothing.
    """

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.is_urgent = False
        self._node, self._board = node, StoreBoard(node)
        self._accounts = Accounts(self)
        # By owner, day and process.
        self._shares: defaultdict[str, dict[int, dict[str, float]]] = defaultdict(dict)
        self._unsaved: set[tuple[str, int]] = set()
        # How many changes there have been, how many of them are being saved, and how many are.
        self._changes = self._saving = self._saved = 0
        # By owner: the streams and dollars that other nodes hold.
        self._elsewhere: dict[str, tuple[int, float]] = {}
        # The owners who may have a stake, and those whose standing another node has changed.
        self._active: set[str] = set()
        self._to_review: set[str] = set()

    @contextlib.asynccontextmanager
    async def serve(self, service: StreamService) -> AsyncIterator[None]:
        """Share all of the service's limits, and its opaque state, for the length of the block."""
        self._accounts = service.accounts
        service.states = states = SharedStates(service.states.limit, self._node)
        await states.start()
        await self._board.start(self, service.supervisor.share_limits(self._board))
        try:
            yield
        finally:
            await self.commit()
            if self._saved < self._changes:
                logger.error("the store is away, so keys' latest spending here is not counted")

    def hold(self, owner: str, streams: int, dollars: float) -> None:
        super().hold(owner, streams, dollars)
        if streams:
            self.note_waiting(owner)

    def note_waiting(self, owner: str) -> None:
        self._active.add(owner)
        self._board.touch()

    def spend(self, owner: str, day: int, dollars: float, *, is_urgent: bool) -> None:
        if dollars:
            own = self._shares[owner].get(day, {}).get(_OWN, 0.0)
            self._set_share(owner, day, _OWN, max(0.0, own + dollars))
            self._unsaved.add((owner, day))
            self._changes += 1
        if is_urgent:
            self.is_urgent = True
            self._board.hurry()

    async def commit(self) -> None:
        changes = self._changes
        await self._board.wait_until(lambda: self._saved >= changes)

    # The rest is for the board.

    def take_unsaved(self, *, is_whole: bool) -> dict[str, float]:
        """By topic. After a call that fails, the next one `is_whole`."""
        days, self._unsaved = self._unsaved, set()
        if is_whole:
            days = {(owner, day) for owner, shares in self._shares.items() for day in shares}
        self._saving, self.is_urgent = self._changes, False
        shares = ((owner, day, self._shares[owner].get(day, {})) for owner, day in days)
        return {spending_topic(o, day): share[_OWN] for o, day, share in shares if _OWN in share}

    def note_saved(self) -> None:
        self._saved = self._saving

    def learn_spending(self, topic: str, shares: dict[str, float]) -> None:
        """A share that the store has lost is still counted here."""
        _, day, owner = topic.split(":", 2)
        for process, dollars in shares.items():
            self._set_share(owner, int(day), process, dollars)
            self._to_review.add(owner)

    def stakes(self) -> Iterator[tuple[str, Stake]]:
        for owner in list(self._active):
            account = self._accounts.get(owner)
            if account and (account.running or account.waiting):
                yield owner, account.stake()
            else:
                self._active.remove(owner)

    def learn(self, topic: str, others: Others) -> None:
        if not topic.startswith(KEY_PREFIX):
            return
        streams, dollars = (others.total(n) + others.promised(n) for n in (RUNNING, RESERVED))
        before = self._elsewhere.get(topic, (0, 0.0))
        self._elsewhere[topic] = int(streams), dollars
        super().hold(topic, int(streams) - before[0], dollars - before[1])
        now = time.time()
        for age in others.starts:
            self.count_request(topic, now - age)
        # This drops the old ones, which nothing else does on a node that the key never calls.
        self.recent_requests(topic, now)
        self._to_review.add(topic)

    def review(self) -> None:
        while self._to_review:
            if account := self._accounts.get(self._to_review.pop()):
                account.review()

    def _set_share(self, owner: str, day: int, process: str, dollars: float) -> None:
        days = self._shares[owner]
        shares = days.setdefault(day, {})
        self._add_spending(owner, day, dollars - shares.get(process, 0.0))
        shares[process] = dollars
        if len(days) > len(spent := self.standing(owner).spent):
            self._shares[owner] = {day: days[day] for day in spent}
