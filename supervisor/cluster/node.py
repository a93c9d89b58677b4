"""One daemon's place in a cluster: its lease, its inbox, and its periodic write."""

import contextlib
import hashlib
import itertools
import logging
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec
import trio

from supervisor.cluster.link import AWAY, Argument, Link, Script
from supervisor.config import ClusterConfig
from supervisor.core.background import Flusher, open_support
from supervisor.errors import ConfigError, Refused

logger = logging.getLogger("supervisor.cluster")

FORMAT = 1

# Seconds: between writes, between tries while the store is away, and for another node to answer.
_WRITE_INTERVAL = 0.05
RETRY_INTERVAL = 0.1
_ANSWER_LIMIT = 1.0
# The share of a lease after which a node that could not renew it stops its streams.
_SAFE_SHARE = 0.8

_JOIN, _BEAT = Script("node", "join"), Script("node", "beat")
_FORMAT = Script("node", "format_of_keys")
_RETIRE, _FORGET = Script("node", "retire"), Script("node", "forget")
_TELL, _ANNOUNCE = Script("node", "tell"), Script("node", "announce")

Hook = Callable[[], object]


class Ride(NamedTuple):
    """A part of the periodic write. `done` is given its reply, or a `Refused`."""

    script: Script
    args: Sequence[Argument]
    done: Callable[[Any], None]


class Node:
    """Owns the lease. Its `name` is new each time it joins, and the store takes no write under a
    name whose lease it has ended. The lists and tables of functions are for others to add to."""

    def __init__(self, link: Link, lease: float, state_dir: Path, nursery: trio.Nursery) -> None:
        self.link, self.lease, self.nursery = link, lease, nursery
        self.name = ""
        # Unlike its name, this outlasts a restart.
        place = os.fsencode(f"{socket.gethostname()} {state_dir.absolute()}")
        self.seat = hashlib.sha256(place).hexdigest()[:16]
        # What is wrong with the store, though it can be used.
        self.warning: str | None = None
        self.secret = os.urandom(32)
        self.is_fenced = True
        # What each live node, this one too, last said of itself through its `describers`.
        self.peers: dict[str, dict[str, Any]] = {}
        about = {"host": socket.gethostname(), "pid": os.getpid(), "started": time.time()}
        self.describers: list[Callable[[], dict[str, Any]]] = [lambda: about]
        self.on_fenced: list[Hook] = []
        self.on_joined: list[Hook] = []
        self.on_beat: list[Hook] = []
        # These release what a dead node held. Any node may call them, and more than once.
        self.on_reap: list[Callable[[str], Awaitable[object]]] = []
        # Messages are never stored, so some are lost. `on_missed` is called after any such time.
        self.handlers: dict[str, Callable[[bytes], object]] = {
            "ask": lambda body: nursery.start_soon(self._answer, *msgspec.json.decode(body)),
            "answer": self._note_answer,
        }
        self.on_missed: list[Hook] = []
        self.answerers: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        self.riders: list[Callable[[], Ride | None]] = []
        self.flusher = Flusher(self._write, _WRITE_INTERVAL)
        self._process = f"{about['host']}-{os.urandom(4).hex()}"
        self._joins, self._numbers = itertools.count(1), itertools.count()
        self._questions: dict[int, trio.MemorySendChannel[Any]] = {}
        self._interval = min(1.0, lease / 10)
        self._safe = trio.CancelScope()
        self._safe_until = self._reaps_from = self._fails_since = math.inf
        self._beat_wanted = trio.Event()
        self._reaping = trio.Lock()

    @property
    def problem(self) -> str | None:
        """In words for any client."""
        if self.link.problem:
            return AWAY
        return "this node has lost its lease" if self.is_fenced else None

    def is_self(self, name: str) -> bool:
        """Whether `name` is, or once was, this node's."""
        return name.partition("/")[0] == self._process

    def hurry(self) -> None:
        self.flusher.poke().urgent.set()

    async def tell(self, name: str, kind: str, body: bytes = b"") -> bool:
        """Whether the node was listening."""
        return bool(await self.link.run(_TELL, name, kind, body))

    async def ask(self, name: str, kind: str, question: Any, limit: float = _ANSWER_LIMIT) -> Any:
        """What that node's answerer for `kind` returns, or None if it is silent."""
        number = next(self._numbers)
        self._questions[number], answers = trio.open_memory_channel[Any](1)
        try:
            with trio.move_on_after(limit):
                body = msgspec.json.encode([self.name, number, kind, question])
                if await self.tell(name, "ask", body):
                    return await answers.receive()
            return None
        finally:
            self._questions.pop(number, None)

    async def ask_others(self, kind: str, question: Any) -> list[Any]:
        """The answers of those that give one."""
        answers = []

        async def ask(name: str) -> None:
            with contextlib.suppress(Refused):
                if (answer := await self.ask(name, kind, question)) is not None:
                    answers.append(answer)

        async with trio.open_nursery() as nursery:
            for name in itertools.filterfalse(self.is_self, self.peers):
                nursery.start_soon(ask, name)
        return answers

    async def start(self) -> None:
        await self.link.check()
        await self.link.subscribe(f"in:{self._process}")
        await self._join()
        self.handlers["nodes"] = lambda _: self._beat_wanted.set()
        for task in (self._keep_lease, self._listen, self.flusher.run):
            self.nursery.start_soon(task)

    async def announce(self) -> None:
        """Have the other nodes know what this one's `describers` now say."""
        with contextlib.suppress(Refused):
            await self.link.run(_ANNOUNCE, self.name, *self._terms())

    async def leave(self) -> None:
        """Write what is left, and let the others have what this node holds."""
        with trio.move_on_after(2 * self.link.timeout, shield=True), contextlib.suppress(Refused):
            await self.flusher.settle()
            self.nursery.cancel_scope.cancel()
            await self.link.run(_RETIRE, self.name)
            await self._release(self.name)

    async def _keep_lease(self) -> NoReturn:
        while True:
            with trio.CancelScope(deadline=self._safe_until) as self._safe:
                while await self._beat():
                    pass
            self.is_fenced, self._reaps_from, self._fails_since = True, math.inf, math.inf
            logger.warning("node %s has lost its lease, and gives up its streams", self.name)
            _call_all(self.on_fenced)
            while self.is_fenced:
                await trio.sleep(RETRY_INTERVAL)
                with self._noting_problems():
                    await self.link.check()
                    await self._join()
            _call_all(self.on_joined)

    async def _join(self) -> None:
        name, began = f"{self._process}/{next(self._joins)}", trio.current_time()
        found, *rest = await self.link.probe(_JOIN, name, *self._terms(), FORMAT, self.secret)
        if not rest:
            raise _unreadable(self.link, found)
        self.name, self.secret, self.is_fenced = name, rest[0], False
        logger.info("joined the cluster at %s as node %s", self.link.url, name)
        self._note_beat(began, *rest[1])

    async def _beat(self) -> bool:
        """False if the store has ended the lease."""
        with trio.move_on_after(RETRY_INTERVAL if self.link.problem else self._interval):
            await self._beat_wanted.wait()
        self._beat_wanted, began = trio.Event(), trio.current_time()
        with self._noting_problems():
            reply = await self.link.probe(
                _BEAT, self.name, *self._terms(), int(began >= self._reaps_from)
            )
            if reply is None:
                return False
            self._note_beat(began, *reply)
        return True

    def _terms(self) -> tuple[int, bytes]:
        about = {key: value for describe in self.describers for key, value in describe().items()}
        return round(self.lease * 1000), msgspec.json.encode(about)

    def _note_beat(
        self, began: float, about: list[bytes], dead: list[bytes], memory: bytes
    ) -> None:
        if (warning := self.link.warning_in(memory)) and warning != self.warning:
            logger.error("%s", warning)
        self.warning = warning
        self._safe.deadline = self._safe_until = began + _SAFE_SHARE * self.lease
        # After the store has been away, every lease has run out. The others get time to renew.
        self._reaps_from = min(self._reaps_from, began + self.lease)
        names = map(bytes.decode, about[::2])
        self.peers = dict(sorted(zip(names, map(msgspec.json.decode, about[1::2]), strict=True)))
        if dead and self.on_reap and not self._reaping.locked():
            self.nursery.start_soon(self._reap, [name.decode() for name in dead])
        _call_all(self.on_beat)

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        before = self.link.problem
        try:
            yield
        except Refused as error:
            self.link.problem, self._reaps_from = str(error), math.inf
            if before is None or (isinstance(error, ConfigError) and before != str(error)):
                logger.error("%s; trying again", error)
        if before is not None and self.link.problem is None:
            logger.warning("the store can be used again")

    async def _reap(self, names: list[str]) -> None:
        async with self._reaping:
            with contextlib.suppress(Refused):
                for name in names:
                    await self._release(name)
                    if not self.is_self(name):
                        logger.warning("node %s is gone, and what it held is released", name)

    async def _release(self, name: str) -> None:
        for release in self.on_reap:
            await release(name)
        await self.link.run(_FORGET, name)

    async def _listen(self) -> NoReturn:
        while True:
            with contextlib.suppress(Refused):
                while messages := await self.link.receive(self._interval + self.link.timeout):
                    for message in messages:
                        kind, _, body = message.partition(b" ")
                        if handler := self.handlers.get(kind.decode()):
                            handler(body)
            self._beat_wanted.set()
            while True:
                await trio.sleep(RETRY_INTERVAL)
                with contextlib.suppress(Refused):
                    await self.link.subscribe(f"in:{self._process}")
                    break
            _call_all(self.on_missed)

    async def _answer(self, asker: str, number: int, kind: str, question: Any) -> None:
        with contextlib.suppress(Refused):
            answerer = self.answerers.get(kind)
            answer = await answerer(question) if answerer else None
            await self.tell(asker, "answer", msgspec.json.encode([number, answer]))

    def _note_answer(self, body: bytes) -> None:
        number, answer = msgspec.json.decode(body)
        if waiting := self._questions.pop(number, None):
            waiting.send_nowait(answer)

    async def _write(self) -> None:
        if (problem := self.problem) is not None:
            self.flusher.poke()
            raise Refused("storage", problem)
        if not (rides := [ride for rider in self.riders if (ride := rider())]):
            return
        try:
            replies = await self.link.run_all([ride[:2] for ride in rides])
        except Refused as error:
            replies = [error] * len(rides)
        for ride, reply in zip(rides, replies, strict=True):
            ride.done(reply)
        for reply in replies:
            if isinstance(reply, Refused):
                self._note_unwritten(reply)
                raise reply
        self._fails_since = math.inf

    def _note_unwritten(self, error: Refused) -> None:
        now = trio.current_time()
        if self._fails_since == math.inf:
            logger.warning("a write failed, and will be made again: %s", error.__cause__ or error)
            self._fails_since = now
        elif now > self._fails_since + self.lease:
            # Its heartbeats get through, but its streams would do better on another node.
            self._safe.cancel()
        self._beat_wanted.set()
        self.flusher.poke()


def _call_all(hooks: list[Hook]) -> None:
    for hook in hooks:
        hook()


def _unreadable(link: Link, found: bytes) -> ConfigError:
    return ConfigError(
        f"cluster: the keys at {link.url} have format {found.decode()}, and this"
        f" version reads {FORMAT}; upgrade it. They have been left untouched"
    )


async def check_store(config: ClusterConfig, password: str | None) -> None:
    """Raises as `open_node` would, and writes nothing."""
    with contextlib.closing(Link(config, password)) as link:
        await link.check()
        await link.subscribe("check")
        if (found := await link.probe(_FORMAT)) not in (None, b"%d" % FORMAT):
            raise _unreadable(link, found)


@contextlib.asynccontextmanager
async def open_node(
    config: ClusterConfig, password: str | None, state_dir: Path
) -> AsyncIterator[Node]:
    """Raises `Refused` if the store is away, and `ConfigError` if it is not one to use."""
    with contextlib.closing(Link(config, password)) as link:
        async with open_support() as nursery:
            node = Node(link, config.lease, state_dir, nursery)
            await node.start()
            try:
                yield node
            finally:
                await node.leave()
