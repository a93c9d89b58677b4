"""The daemon's spans, sent to a collector as OTLP over HTTP. Import this only if they are wanted.

The SDK gives the sampler and the resource. Its spans and exporter are not used: they take over
twice the CPU, wake an idle daemon, and wait for a dead collector at exit.
"""

import contextlib
import gzip
import logging
import math
import os
import random
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx
import trio
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Decision, Sampler

from supervisor.config import public_url
from supervisor.core.background import Flusher, open_background
from supervisor.core.otel import context_of
from supervisor.core.tracing import Describe, Tracer, caller
from supervisor.daemon.trace_settings import TraceSettings
from supervisor.errors import ConfigError

logger = logging.getLogger("supervisor.daemon")

_NAME = "stream-supervisor"
_WORTH_RETRYING = (429, 502, 503, 504)
# Seconds that a collector has at exit, counted from the start of the oldest unanswered export.
_LAST_EXPORT = 1
_LARGEST = 2**63 - 1
_CLIENT, _INTERNAL = trace_pb2.Span.SPAN_KIND_CLIENT, trace_pb2.Span.SPAN_KIND_INTERNAL

# A Python sink may seed the shared one.
_random = random.Random(os.urandom(32))


class _Span:
    """Only notes its facts. They are encoded later, many at a time, while the caches are warm."""

    __slots__ = (
        "_describe", "_ended", "_exporter", "_id", "_kind", "_name", "_parent_id", "_started",
        "_state", "_trace_id",
    )  # fmt: skip

    def __init__(
        self,
        exporter: "_Exporter | None",
        name: str,
        kind: trace_pb2.Span.SpanKind.ValueType,
        trace_id: bytes,
        parent_id: bytes,
        state: str,
    ) -> None:
        # None if the trace is not sampled.
        self._exporter = exporter
        self._name, self._kind, self._state = name, kind, state
        self._trace_id, self._parent_id = trace_id, parent_id
        self._id = (_random.getrandbits(64) or 1).to_bytes(8)
        self._started = time.time_ns()

    def headers(self) -> dict[str, str]:
        ids = f"{self._trace_id.hex()}-{self._id.hex()}"
        headers = {"traceparent": f"00-{ids}-{'01' if self._exporter else '00'}"}
        return headers | {"tracestate": self._state} if self._state else headers

    def start_child(self, name: str) -> "_Span":
        return _Span(self._exporter, name, _INTERNAL, self._trace_id, self._id, self._state)

    def end(self, describe: Describe) -> None:
        self._ended, self._describe = time.time_ns(), describe
        if self._exporter:
            self._exporter.take(self)

    def add_to(self, spans: Any) -> None:
        span = spans.add(
            trace_id=self._trace_id,
            span_id=self._id,
            parent_span_id=self._parent_id,
            trace_state=self._state,
            name=self._name,
            kind=self._kind,
            start_time_unix_nano=self._started,
            end_time_unix_nano=self._ended,
        )
        attributes, error = self._describe()
        _add_attributes(span.attributes, attributes)
        if error:
            span.status.code, span.status.message = trace_pb2.Status.STATUS_CODE_ERROR, error


def _add_attributes(to: Any, attributes: Mapping[str, object]) -> None:
    for key, value in attributes.items():
        if type(value) is str:
            to.add(key=key).value.string_value = value
        elif type(value) is int:
            # Token counts are the upstream's word.
            to.add(key=key).value.int_value = value if abs(value) < _LARGEST else _LARGEST
        elif type(value) is float:
            to.add(key=key).value.double_value = value
        elif type(value) is tuple:
            to.add(key=key).value.array_value.values.add(string_value=value[0])


def read_sdk_settings() -> tuple[resource_pb2.Resource, Sampler]:
    """What the SDK makes of the variables that it reads itself. Raises `ConfigError`."""
    encoded = resource_pb2.Resource()
    try:
        resource = Resource.create().merge(Resource({"service.name": _NAME}))
        resource = resource.merge(OTELResourceDetector().detect())
        _add_attributes(encoded.attributes, resource.attributes)
        return encoded, TracerProvider(shutdown_on_exit=False).sampler
    except ValueError as error:
        raise ConfigError(f"an OTEL_ variable cannot be used: {error}") from None


class _Exporter:
    """Holds ended spans, up to a bound, until the collector has taken them."""

    def __init__(self, settings: TraceSettings, client: httpx.AsyncClient) -> None:
        self.flusher = Flusher(self._flush, settings.delay)
        self._settings, self._client = settings, client
        self._spans: list[_Span] = []
        self._lost = 0
        self._is_failing = False
        self._waiting_since = math.inf
        self._resource, self._sampler = read_sdk_settings()

    def start_span(self, name: str) -> _Span:
        context, parent_id, state = None, b"", ""
        trace_id = _random.getrandbits(128) or 1
        if headers := caller.get():
            parent = trace.get_current_span(context := context_of(headers)).get_span_context()
            if parent.is_valid:
                trace_id, parent_id = parent.trace_id, parent.span_id.to_bytes(8)
                state = parent.trace_state.to_header()
        exporter: _Exporter | None = self
        if parent_id or self._sampler is not DEFAULT_ON:
            decision = self._sampler.should_sample(context, trace_id, name).decision
            exporter = self if decision is Decision.RECORD_AND_SAMPLE else None
        return _Span(exporter, name, _CLIENT, trace_id.to_bytes(16), parent_id, state)

    def take(self, span: _Span) -> None:
        if (count := len(self._spans) + 1) > self._settings.queue_size:
            self._lost += 1
            return
        self._spans.append(span)
        if count in (1, self._settings.batch_size):
            self._schedule()

    async def finish(self) -> None:
        with trio.move_on_at(min(self._waiting_since, trio.current_time()) + _LAST_EXPORT):
            while self._spans and not self._is_failing:
                await self.flusher.settle()
        self._lost += len(self._spans)
        self._report_losses()

    async def _flush(self) -> None:
        batch = self._spans[: self._settings.batch_size]
        if batch and await self._send(batch):
            del self._spans[: len(batch)]
        if self._spans:
            self._schedule()

    def _schedule(self) -> None:
        round = self.flusher.poke()
        if len(self._spans) >= self._settings.batch_size and not self._is_failing:
            round.urgent.set()

    async def _send(self, batch: list[_Span]) -> bool:
        """False if it is worth sending again."""
        problem, is_settled = f"no reply in {self._settings.timeout:g} s", False
        body, self._waiting_since = self._encode(batch), trio.current_time()
        with trio.move_on_after(self._settings.timeout):
            try:
                reply = await self._client.post(self._settings.url, content=body)
                problem = "" if reply.is_success else f"HTTP {reply.status_code}"
                is_settled = reply.status_code not in _WORTH_RETRYING
            except httpx.HTTPError as error:
                problem = type(error).__name__
        self._waiting_since = math.inf
        if not problem:
            self._report_losses()
        elif not self._is_failing:
            logger.warning("cannot send spans to %s: %s", public_url(self._settings.url), problem)
        self._lost += len(batch) if problem and is_settled else 0
        self._is_failing = bool(problem)
        return is_settled

    def _encode(self, batch: list[_Span]) -> bytes:
        request = ExportTraceServiceRequest()
        ours = request.resource_spans.add(resource=self._resource)
        spans = ours.scope_spans.add(scope={"name": _NAME}).spans
        for span in batch:
            span.add_to(spans)
        body = request.SerializeToString()
        return gzip.compress(body, 1) if self._settings.gzip else body

    def _report_losses(self) -> None:
        if self._lost:
            logger.warning("%d spans never reached the collector", self._lost)
            self._lost = 0


@contextlib.asynccontextmanager
async def open_tracer(settings: TraceSettings) -> AsyncIterator[Tracer]:
    headers = {"user-agent": _NAME, **settings.headers, "content-type": "application/x-protobuf"}
    headers |= {"content-encoding": "gzip"} if settings.gzip else {}
    # It would quote each bad `tracestate` that a client sends.
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)
    transport = httpx.AsyncHTTPTransport(verify=settings.tls, proxy=settings.proxy)
    async with (
        # `_send` limits the whole exchange.
        httpx.AsyncClient(headers=headers, transport=transport, timeout=None) as client,
        open_background() as nursery,
    ):
        exporter = _Exporter(settings, client)
        nursery.start_soon(exporter.flusher.run)
        logger.info("sending spans to %s", public_url(settings.url))
        yield exporter.start_span
        await exporter.finish()
