"""The HTTP door and its metrics, put together. Import this only for a config that has `[http]`."""

import functools
import math
import os
import socket
from collections.abc import Iterator
from typing import get_args

import attrs
import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from supervisor.chunks import WHOLE_FINISHES, End, Usage
from supervisor.config import HttpConfig
from supervisor.core.records import Ended, Health, UpstreamStatus, WaitingFor
from supervisor.gateway.access import Access, StreamSecrets
from supervisor.gateway.app import Gateway
from supervisor.gateway.server import HttpServer
from supervisor.service.callers import Caller
from supervisor.service.streams import StreamService

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
# Streams are counted this many at a time, which takes half as long as one by one.
_GROUP = 64

# Each name after `streamsup_`, the attribute of a statistic that it shows, and its help.
_GAUGES = [
    ("streams_running", "running", "Streams that have left the queue."),
    ("streams_queued", "queued", "Streams waiting for a slot."),
    ("memory_bytes", "memory_bytes", "Requests and output held."),
    ("upstream_sockets_open", "open_connections", "Open upstream sockets, idle ones included."),
    ("upstream_sockets_idle", "idle_connections", "Upstream sockets kept for reuse."),
]
_UPSTREAM_GAUGES = [
    ("upstream_active", "active", "Attempts in progress."),
    ("upstream_queued", "queued", "Streams waiting for their turn."),
    ("upstream_cooldown_seconds", "cooldown", "Time left of being passed over."),
    ("upstream_held_seconds", "held", "Time left of the wait that a 429 asked for."),
]
_BUDGET_GAUGES = {"limit": "A key's budget.", "spent": "What it has spent in this period."}
_SINK_COUNTERS = [
    ("sink_blocked_seconds", "blocked", "Time that streams waited for the sink."),
    ("sink_dropped_chunks", "dropped", "Chunks dropped on overflow."),
    ("sink_errors", "errors", "Streams on which the sink failed."),
]

# The values of `reason`, so that each counter is there, at zero, before it first counts.
_SILENCES = ("first_token", "idle", "stall", "think")
_FAULTS = ("connect", "http", "upstream", "truncated", "malformed", "empty", "repetition")
_OUTCOMES = {
    "completed": (*WHOLE_FINISHES, "length", "content_filter", "other"),
    "timed_out": ("queue", "connect", *_SILENCES, "total"),
    "failed": (*_FAULTS, "too_large", "sink", "storage", "budget", "forbidden", "internal"),
    "cancelled": ("client", "shutdown", "revoked"),
}


class Metrics(Collector):
    """Counts the streams that end from now on. It costs nothing per chunk.

    Every label is an owner, a name from the config or a word of our own. No client wrote one.
    """

    def __init__(self, service: StreamService) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._supervisor, self._accounts = service.supervisor, service.accounts
        self._registry = registry = CollectorRegistry()

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, ["upstream", *labels], "streamsup", registry=registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(
                name, help, ["upstream"], "streamsup", registry=registry, buckets=_SECONDS
            )

        self._streams = counter("streams", "Streams that have ended.", "status", "reason")
        self._retries = counter("retries", "Failed attempts that another followed.", "reason")
        self._tokens = counter("tokens", "Tokens, as upstreams report them.", "kind")
        self._cost = counter("cost_dollars", "What attempts cost, where that is known.", "owner")
        self._unpriced = counter("unknown_cost_streams", "Streams whose cost is unknown.")
        self._hedges = counter("hedges_lost", "Attempts stopped since their twin was quicker.")
        self._first_token = histogram("first_token_seconds", "From a request to its first content.")
        self._timings = {
            "queued": histogram("queue_seconds", "Time spent waiting for a slot."),
            "think": histogram("think_seconds", "Time spent thinking."),
            "total": histogram("duration_seconds", "From the queue to the end."),
        }
        # `labels` checks, converts and locks each time, and a stream has a dozen of them.
        self._child = functools.cache(lambda metric, *labels: metric.labels(*labels))
        registry.register(self)
        self._uncounted: list[tuple[End, str | None]] = []
        service.supervisor.subscribe(self._note)

    def render(self) -> bytes:
        self._catch_up()
        for upstream in self._supervisor.config.upstreams:
            self._start_at_zero(upstream)
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        statistics = self._supervisor.statistics(limit=0)
        for name, attribute, help in _GAUGES:
            yield GaugeMetricFamily(f"streamsup_{name}", help, getattr(statistics, attribute))
        for kind, table, label, entries in (
            (GaugeMetricFamily, _UPSTREAM_GAUGES, "upstream", statistics.upstreams),
            (CounterMetricFamily, _SINK_COUNTERS, "sink", statistics.sinks),
        ):
            for name, attribute, help in table:
                family = kind(f"streamsup_{name}", help, labels=[label])
                for key, entry in entries.items():
                    family.add_metric([key], getattr(entry, attribute))
                yield family
        yield from _scheduling(statistics.upstreams)
        for name, help in _BUDGET_GAUGES.items():
            family = GaugeMetricFamily(
                f"streamsup_budget_{name}_dollars", help, labels=["owner", "period"]
            )
            for budget in self._accounts.budgets(None):
                family.add_metric([budget["owner"], budget["period"]], budget[name])
            yield family

    def _start_at_zero(self, upstream: str) -> None:
        for status, reasons in _OUTCOMES.items():
            for reason in reasons:
                self._streams.labels(upstream, status, reason)
        for reason in (*_FAULTS, *_SILENCES):
            self._retries.labels(upstream, reason)
        for name in attrs.fields_dict(Usage):
            self._tokens.labels(upstream, name.removesuffix("_tokens"))
        for metric in (self._unpriced, self._hedges, self._first_token, *self._timings.values()):
            metric.labels(upstream)

    def _note(self, event: Ended) -> None:
        self._uncounted.append((event.end, event.stream.owner))
        if len(self._uncounted) >= _GROUP:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._uncounted:
            self._count(*self._uncounted.pop())

    def _count(self, end: End, owner: str | None) -> None:
        child = self._child
        child(self._streams, end.upstream, end.status, end.reason or end.finish).inc()
        for name, histogram in self._timings.items():
            child(histogram, end.upstream).observe(getattr(end.timings, name))
        if end.cost is None:
            child(self._unpriced, end.upstream).inc()
        last_start = max((attempt.started for attempt in end.timeline), default=0)
        for attempt in end.timeline:
            # A twin that failed while the other carried on was not followed by anything.
            was_followed = attempt.started + attempt.duration < last_start
            if attempt.reason == "hedged":
                child(self._hedges, attempt.upstream).inc()
            elif was_followed:
                child(self._retries, attempt.upstream, attempt.reason).inc()
            if attempt.cost is not None:
                child(self._cost, attempt.upstream, owner).inc(attempt.cost)
            if attempt.first_token is not None:
                child(self._first_token, attempt.upstream).observe(attempt.first_token)
            for name in attrs.fields_dict(Usage) if attempt.usage else ():
                if count := getattr(attempt.usage, name):
                    child(self._tokens, attempt.upstream, name.removesuffix("_tokens")).inc(count)


def _scheduling(upstreams: dict[str, UpstreamStatus]) -> list[Metric]:
    """A replica is labelled by its index, since its URL can hold a secret."""

    def gauge(name: str, help: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"streamsup_{name}", help, labels=["upstream", *labels])

    pace = gauge("upstream_pace", "Requests a second that 429s have taught.")
    waiting = gauge("upstream_waiting", "Queued streams, by what they wait for.", "reason")
    health = gauge("replica_health", "1 for the state that it is in.", "replica", "state")
    active = gauge("replica_active", "Attempts in progress.", "replica")
    limit = gauge("replica_limit", "Attempts that it is sent at once, at most.", "replica")
    for name, upstream in upstreams.items():
        pace.add_metric([name], upstream.pace or math.inf)
        for reason in get_args(WaitingFor):
            waiting.add_metric([name, reason], upstream.waiting.get(reason, 0))
        for number, replica in enumerate(upstream.replicas):
            labels = [name, str(number)]
            active.add_metric(labels, replica.active)
            limit.add_metric(labels, replica.limit or math.inf)
            for state in get_args(Health):
                health.add_metric([*labels, state], replica.health == state)
    return [pace, waiting, health, active, limit]


class Door:
    """Lets nobody in until `admit`."""

    def __init__(self, service: StreamService, listener: socket.socket) -> None:
        self._listener = listener
        self._secrets = StreamSecrets(os.urandom(32))
        self._gateway = Gateway(service, Access(), self._secrets, Metrics(service).render)
        self._server = HttpServer(self._gateway.answer, service.clients)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def admit(
        self, http: HttpConfig, callers: dict[str, Caller], url_key: bytes, marks: dict[str, str]
    ) -> None:
        self._secrets.key = url_key
        self._gateway.access = Access(
            callers=callers, marks=marks, origins=frozenset(http.cors_origins)
        )

    async def serve(self, is_shared: bool) -> None:
        await self._server.serve(self._listener, is_shared=is_shared)

    async def hand_over(self) -> None:
        await self._server.hand_over()

    def stop_listening(self) -> None:
        self._server.stop_listening()

    def stop(self) -> None:
        self._server.stop()
