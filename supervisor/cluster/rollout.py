"""What becomes of a stream that this node cannot run, while the nodes' configs differ.

It goes to a line of its own kind, whose name lists the configs that have refused it. It ends once
every live node's has, unless the node that accepted it may yet come back.
"""

import hashlib
import math
import time
from typing import Any

import attrs
import msgspec
import trio

from supervisor.cluster.node import Node
from supervisor.config import Config
from supervisor.core.supervisor import Supervisor


class Origin(msgspec.Struct, frozen=True):
    """A node's config: its digest, `since` when that node has had it, and its default sinks."""

    seat: str
    config: str
    since: float
    sinks: tuple[str, ...]


class Rollout:
    """Owns the lines that this node leaves alone until some node's config comes or goes."""

    def __init__(self, node: Node, supervisor: Supervisor) -> None:
        self.unfit: set[str] = set()
        self._node, self._supervisor = node, supervisor
        self._config: Config | None = None
        self._own = Origin(node.seat, "", 0, ())
        # When this node gave up each of its earlier configs, and since when it has missed others.
        self._given_up: dict[str, float] = {}
        self._missed: dict[Origin, float] = {}
        self._view: Any = None
        node.describers.append(lambda: {"origin": self.own})
        node.on_beat.append(self._review)

    @property
    def own(self) -> Origin:
        if (config := self._supervisor.config) is not self._config:
            self._config = config
            if (digest := _digest_of(config)) != self._own.config:
                self._given_up[self._own.config] = now = time.time()
                sinks = tuple(name for name, sink in config.sinks.items() if sink.default)
                self._own = Origin(self._node.seat, digest, now, sinks)
        return self._own

    def missing_sinks(self, origin: Origin) -> set[str]:
        """The default sinks that the stream was promised, and that only other nodes have."""
        missing = set(origin.sinks).difference(self.own.sinks)
        if missing and self.is_replaced(origin):
            return missing if any(missing.issubset(n.sinks) for n in self._live()) else set()
        return missing

    def is_replaced(self, origin: Origin) -> bool:
        """Whether the node that had that config has said what it has now, or this one left it."""
        return self._is_back(origin) or self._given_up.get(origin.config, -math.inf) > origin.since

    def next_line(self, line: str, origin: Origin) -> str | None:
        """Where a stream is to wait that this node has refused; None if there is no hope for it."""
        owner, upstream, *rest = line.split("\n")
        refusers = {*rest[1:], self.own.config}
        if all(node.config in refusers for node in self._live()):
            if self.is_replaced(origin):
                return None
            self._missed.setdefault(origin, trio.current_time())
            if origin in self._overdue():
                return None
        line = "\n".join([owner, upstream, f"{origin.seat} {origin.since}", *sorted(refusers)])
        self.unfit.add(line)
        return line

    def _is_back(self, origin: Origin) -> bool:
        return any(n.seat == origin.seat and n.since >= origin.since for n in self._live())

    def _live(self) -> list[Origin]:
        others = [
            msgspec.convert(about["origin"], Origin)
            for name, about in self._node.peers.items()
            if "origin" in about and not (about.get("draining") or self._node.is_self(name))
        ]
        return [self.own, *others]

    def _overdue(self) -> set[Origin]:
        start = trio.current_time() - self._supervisor.config.retry.max_outage
        return {origin for origin, since in self._missed.items() if since <= start}

    def _review(self) -> None:
        for origin in list(filter(self._is_back, self._missed)):
            del self._missed[origin]
        if (view := (self._live(), self._overdue())) != self._view:
            self._view = view
            self.unfit.clear()


def _digest_of(config: Config) -> str:
    """Of what can refuse a stream. Reprs leave secrets out, but `params` could hold one."""
    upstreams = {name: attrs.evolve(each, params={}) for name, each in config.upstreams.items()}
    parts = upstreams, config.default, config.timeouts, config.limits, config.keys, config.sinks
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
