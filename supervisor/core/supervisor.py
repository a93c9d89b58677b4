"""The supervisor: it takes requests, and runs each as a task in its nursery."""

import contextlib
import itertools
import math
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import TYPE_CHECKING, Unpack

import attrs
import httpx
import trio

from supervisor.chunks import Chunk
from supervisor.config import Config, Overflow
from supervisor.core.endpoint import Endpoints, digest_of
from supervisor.core.log import READER_CAPACITY, Cursor
from supervisor.core.memory import QUEUED_OVERHEAD, Memory
from supervisor.core.plan import Plan
from supervisor.core.reading import Handle, Stream, current_caller
from supervisor.core.records import (
    Allowance,
    Ended,
    Phase,
    Recorder,
    SinkTotals,
    Statistics,
    StreamProgress,
    StreamRecord,
    UpstreamStatus,
    WaitingFor,
)
from supervisor.core.scheduler import Scheduler
from supervisor.core.schema import SchemaChecker
from supervisor.core.sink import CAPACITY, PATIENCE, Sink, SinkFunction, own_sinks
from supervisor.core.stream import Shared, StreamTask
from supervisor.core.tracing import Tracer
from supervisor.errors import BadRequest, ConfigError, Refused
from supervisor.net.transport import Transport
from supervisor.request import Recover, Request, RequestFields
from supervisor.result import Result
from supervisor.structure import unknown
from supervisor.typed import Value
from supervisor.wire.failures import Failure

if TYPE_CHECKING:
    from supervisor.core.counting import TokenCount
    from supervisor.core.sharing import Board, SharedLimits


class Supervisor:
    """Get one from `open_supervisor` or `run_supervisor`.

    `stream`, `complete` and `submit` take a prompt or a `Request`, and any of a request's fields
    by keyword. They raise `Refused` if the request is not accepted. `owner` names the user on
    whose behalf it is made: owners take turns in the queue, and cannot raise `total`.
    """

    # Ctrl-C is kept out of the bookkeeping, here and in each task that this starts. It reaches the
    # main task, and streams then end as on any other exception.

    def __init__(
        self, config: Config, nursery: trio.Nursery, transport: httpx.AsyncBaseTransport
    ) -> None:
        self._endpoints = Endpoints(config)
        self.memory = Memory(config.limits.memory_bytes)
        self._shared = Shared(
            nursery=nursery,
            transport=transport,
            scheduler=Scheduler(config, self.memory),
            memory=self.memory,
            schemas=SchemaChecker(nursery),
            sink_turns=trio.CapacityLimiter(config.limits.streams),
        )
        self._own_transport = transport if isinstance(transport, Transport) else None
        # From being accepted until their sinks exit.
        self._streams: dict[str, StreamTask] = {}
        self._request_sizes: dict[str, int] = {}
        # Of each `stream` block that is open: who entered it, and its stream.
        self._readers: dict[Cursor, tuple[object, StreamTask]] = {}
        self._emptied = trio.lowlevel.ParkingLot()
        self._sinks: dict[str, Sink] = {}
        self._sink_totals: defaultdict[str, SinkTotals] = defaultdict(SinkTotals)
        self._allowance_for: Callable[[str | None, bool], Allowance | None] = lambda *_: None
        self.draining = False
        nursery.start_soon(self._shared.scheduler.alarm.run)

    @contextlib.asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def stream(
        self,
        prompt: str | Request[Value] | None = None,
        *,
        owner: str | None = None,
        **fields: Unpack[RequestFields[Value]],
    ) -> AsyncIterator[Stream[Value]]:
        """Start a stream to read. Leaving the block cancels it, and closes its socket first."""
        task = self._start(await self._accept(Request.of(prompt, **fields), owner, "fail"))
        del prompt, fields
        cursor = Cursor(task.log, capacity=READER_CAPACITY)
        self._readers[cursor] = current_caller(), task
        try:
            yield Stream(task, cursor, may_restart=task.plan.recover == "restart")
        finally:
            del self._readers[cursor]
            cursor.close()
            await task.leave()

    @trio.lowlevel.enable_ki_protection
    async def complete(
        self,
        prompt: str | Request[Value] | None = None,
        *,
        owner: str | None = None,
        **fields: Unpack[RequestFields[Value]],
    ) -> Result[Value]:
        """Return the whole result, or raise `StreamError`. If cancelled, so is the stream."""
        task = self._start(await self._accept(Request.of(prompt, **fields), owner, "restart"))
        del prompt, fields
        try:
            return (await task.wait()).check()
        finally:
            await task.leave()

    @trio.lowlevel.enable_ki_protection
    async def submit(
        self,
        prompt: str | Request[Value] | None = None,
        *,
        owner: str | None = None,
        **fields: Unpack[RequestFields[Value]],
    ) -> Handle[Value]:
        """Start a stream that runs on by itself, for its sinks and its `Handle`."""
        await trio.lowlevel.checkpoint()
        request = Request.of(prompt, **fields)
        return Handle(self._start(await self._accept(request, owner, "restart", detached=True)))

    def add_sink(
        self,
        name: str,
        function: SinkFunction,
        *,
        capacity: int = CAPACITY,
        overflow: Overflow = "block",
        patience: float | str = PATIENCE,
        required: bool = False,
        default: bool = True,
    ) -> None:
        """Run `function(info, chunks)` for each stream from now on.

        Unless it is a `default` sink, it runs only for the requests that name it.
        """
        if name in self._sinks:
            raise ConfigError(f"there already is a sink named {name!r}")
        self._sinks[name] = Sink(
            name=name,
            function=function,
            capacity=capacity,
            overflow=overflow,
            patience=patience,
            required=required,
            default=default,
            totals=self._sink_totals[name],
        )

    def remove_sink(self, name: str) -> None:
        """Streams that were accepted before this keep the sink."""
        del self._sinks[name]

    def statistics(
        self, *, limit: int | None = None, owner: str | None = None, search: str = ""
    ) -> Statistics:
        """A snapshot. It lists running streams first, no more than `limit` in all, and only
        those of `owner` if one is given, and with `search` in their id, label, owner or upstream.
        """
        config, scheduler, own = self.config, self._shared.scheduler, self._own_transport

        def listed(*, are_queued: bool) -> Iterator[StreamTask]:
            queued, ended = Phase.QUEUED, Phase.ENDED
            return (
                task
                for task in self._streams.values()
                if (task.phase is queued) is are_queued
                and task.phase is not ended
                and owner in (None, task.plan.owner)
                and (not search or task.mentions(search))
            )

        tasks = itertools.chain(listed(are_queued=False), listed(are_queued=True))
        queued = scheduler.queued_by_upstream()
        return Statistics(
            running=self.memory.running,
            queued=scheduler.queue.total,
            memory_bytes=self._shared.memory.used,
            open_connections=own.open_connections if own else 0,
            idle_connections=own.idle_connections if own else 0,
            streams=[task.status() for task in itertools.islice(tasks, limit)],
            upstreams={name: self._status_of(name, queued[name]) for name in config.upstreams},
            sinks={name: attrs.evolve(sink.totals) for name, sink in self._sinks.items()},
        )

    # What follows is for services built on a supervisor. They know a stream by its id, and are
    # given only cursors and frozen values. An id that is not live is harmless.

    @property
    def config(self) -> Config:
        return self._endpoints.config

    @property
    def ids(self) -> Collection[str]:
        return self._streams.keys()

    async def reconfigure(self, config: Config) -> None:
        """Use `config` for new streams. Raises `ConfigError`, changing nothing, if an upstream
        of it cannot be used."""
        endpoints = Endpoints(config)
        await trio.to_thread.run_sync(endpoints.check)
        self._endpoints = endpoints
        self.memory.limit = config.limits.memory_bytes
        self._shared.sink_turns.total_tokens = config.limits.streams
        self._shared.scheduler.configure(config)

    def subscribe(self, subscriber: Callable[[Ended], None]) -> None:
        self._shared.subscribers.append(subscriber)

    def record_with(self, recorder: Recorder) -> None:
        self._shared.recorder = recorder

    def limit_with(self, allowance_for: Callable[[str | None, bool], Allowance | None]) -> None:
        """It is given each stream's owner and whether it is new, and may raise `Refused`."""
        self._allowance_for = allowance_for

    def share_limits(self, board: "Board") -> "SharedLimits":
        """Count upstreams' limits together with the other nodes at `board`."""
        from supervisor.core.sharing import SharedLimits

        self._shared.limits = SharedLimits(self._shared.scheduler, board)
        return self._shared.limits

    def trace_with(self, tracer: Tracer) -> None:
        self._shared.tracer = tracer

    @trio.lowlevel.enable_ki_protection
    async def start_attached(self, request: Request, owner: str, overhead: int) -> Cursor:
        """Start a stream that waits for the cursor's reader, whose connection takes `overhead`."""
        task = self._start(await self._accept(request, owner, "fail", overhead=overhead))
        return Cursor(task.log, capacity=READER_CAPACITY)

    @contextlib.asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def start_detached(
        self,
        request: Request,
        owner: str | None,
        *,
        id: str = "",
        created: float = 0,
        earlier: list[Chunk] | None = None,
        waited: float = 0,
        was_interrupted: bool = False,
    ) -> AsyncIterator[StreamRecord]:
        """Accept `request` or raise `Refused`. It starts after the block, unless that raises.

        A stream that an earlier daemon accepted has its `id`, and its `earlier` chunks. It was
        promised a place, so no limit refuses it. It may have `waited` in a queue already. If it
        `was_interrupted` in mid-attempt, its `recover` says whether there is another.
        """
        task = await self._accept(request, owner, "restart", detached=True, id=id, created=created)
        del request
        try:
            task.resume_after(earlier or [], waited, was_interrupted)
            yield task.record()
        except BaseException:
            self._forget(task)
            raise
        self._start(task)

    async def count_tokens(self, request: Request, owner: str) -> "TokenCount":
        """How many tokens the request's prompt has at its first upstream. No stream is started."""
        from supervisor.core.counting import count_tokens

        plan = Plan(
            request,
            self._endpoints,
            owner=owner,
            detached=False,
            recover="fail",
            created=0,
            allowance=self._allowance_for(owner, False),
        )
        size = 2 * plan.size + QUEUED_OVERHEAD
        self.memory.admit(owner, size)
        try:
            prepared = await plan.prepare(plan.first, request=request)
            del request
            return await count_tokens(prepared, self._shared.transport)
        finally:
            self.memory.count_request(owner, -size)

    def record(self, id: str) -> StreamRecord | None:
        return self._streams[id].record() if id in self._streams else None

    def progress(self, id: str) -> StreamProgress | None:
        return self._streams[id].progress() if id in self._streams else None

    def follow(self, id: str, after: int = 0) -> Cursor | None:
        """A cursor that never slows the stream."""
        return Cursor(self._streams[id].log, after) if id in self._streams else None

    async def cancel(self, id: str) -> None:
        """Return once the stream's socket is closed."""
        if task := self._streams.get(id):
            task.cancel()
            await task.wait_until_hung_up()

    async def wait_until_over(self, id: str) -> None:
        if task := self._streams.get(id):
            await task.wait_until_over()

    def fail(self, id: str, failure: Failure) -> None:
        if task := self._streams.get(id):
            task.abort(failure)

    def withdraw(self, id: str) -> None:
        """If the stream is still queued, take it out with no `end`, to be run another day."""
        if task := self._streams.get(id):
            task.withdraw()

    def abandon(self, id: str) -> None:
        """Take the stream out with no `end`, whatever it is doing."""
        if task := self._streams.get(id):
            task.abandon()

    def close_idle_connections(self) -> None:
        if self._own_transport is not None:
            self._own_transport.close_idle()

    def shut_down(self) -> None:
        """Refuse new streams, and end the live ones as `cancelled`/`shutdown`."""
        self.draining = True
        for task in self._streams.values():
            task.cancel("shutdown")

    async def wait_idle(self) -> None:
        """Wait until no stream is live."""
        while self._streams:
            await self._emptied.park()

    async def finish(self) -> None:
        """As `wait_idle`, but end the streams whose blocks are suspended, as in a generator: the
        caller's own, and any that its reader holds back for as long as a sink may."""
        caller, stuck = current_caller(), dict[Cursor, int]()
        while self._streams:
            for cursor, (reader, task) in self._readers.items():
                if not task.ended and (reader == caller or stuck.get(cursor) == cursor.position):
                    task.cancel("shutdown")
            stuck = {cursor: cursor.position for cursor in self._readers if cursor.is_full}
            with trio.move_on_after(PATIENCE):
                await self.wait_idle()

    async def _accept(
        self,
        request: Request,
        owner: str | None,
        recover: Recover,
        *,
        detached: bool = False,
        id: str = "",
        created: float = 0,
        overhead: int = 0,
    ) -> StreamTask:
        await trio.lowlevel.checkpoint_if_cancelled()
        sinks = [s for name, s in self._sinks.items() if s.default or name in request.sinks]
        if request.sinks:
            for name in request.sinks:
                if isinstance(name, str) and name not in self._sinks:
                    raise BadRequest(unknown("sink", name, self._sinks))
            sinks += own_sinks(request)
        plan = Plan(
            request,
            self._endpoints,
            owner=owner,
            detached=detached,
            recover=recover,
            created=created or time.time(),
            allowance=self._allowance_for(owner, not id),
        )
        # As much again for its translation.
        size = 2 * plan.size + QUEUED_OVERHEAD + overhead
        (self.memory.count_request if id else self.memory.admit)(owner, size)
        try:
            await plan.prepare(plan.first, request=request)
            fault = None
            if plan.checks_schema and not self.draining:
                fault = await self._shared.schemas.fault_of_schema(plan.encoded)
            if self.draining:
                raise Refused("draining", "the supervisor is shutting down")
            if fault:
                raise BadRequest(f"schema: {fault}")
        except BaseException:
            self.memory.count_request(owner, -size)
            raise
        can_queue = bool(id) or self._shared.scheduler.queue.admits(
            owner, 1, plan.config.limits.queue
        )
        task = StreamTask(id or os.urandom(8).hex(), plan, sinks, self._shared)
        self._streams[task.id], self._request_sizes[task.id] = task, size
        if not (can_queue or task.has_place):
            self._forget(task)
            raise Refused("overloaded", "the queue is full (limits.queue); try again later")
        if self._shared.limits is not None:
            try:
                await task.admit(self._shared.limits)
            except BaseException:
                self._forget(task)
                raise
        return task

    def _status_of(self, name: str, waiting: dict[WaitingFor, int]) -> UpstreamStatus:
        upstream, scheduler, now = (
            self.config.upstreams[name],
            self._shared.scheduler,
            trio.current_time(),
        )
        pace = scheduler.limiters[name].pace
        replicas = [scheduler.replica_status(name, url) for url in upstream.urls]
        return UpstreamStatus(
            model=upstream.model,
            digest=digest_of(upstream),
            default=name == self.config.default_upstream,
            active=sum(replica.active for replica in scheduler.limiters[name].replicas.values()),
            queued=sum(waiting.values()),
            waiting=dict(waiting),
            held=max(0.0, pace.held_until - now),
            cooldown=min(replica.cooldown for replica in replicas),
            pace=None if pace.rate == math.inf or pace.is_forgotten(now) else pace.rate,
            replicas=replicas,
        )

    def _start(self, task: StreamTask) -> StreamTask:
        self._shared.nursery.start_soon(self._supervise, task, name=f"stream {task.id}")
        return task

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, task: StreamTask) -> None:
        try:
            await task.live()
        finally:
            self._forget(task)

    def _forget(self, task: StreamTask) -> None:
        self.memory.count_request(task.plan.owner, -self._request_sizes.pop(task.id))
        task.release()
        del self._streams[task.id]
        if self._emptied and not self._streams:
            self._emptied.unpark_all()
