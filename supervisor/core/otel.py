"""Spans through the OpenTelemetry API, for an application that has set up a provider."""

import logging
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from supervisor.core.tracing import Describe, caller

logger = logging.getLogger("supervisor")

# Not the global propagator: that would send the application's baggage to every provider.
_W3C = TraceContextTextMapPropagator()
_TRACER = trace.get_tracer("stream-supervisor")


class ApiSpan:
    """The application's samplers and processors run in here. Their bugs fail no stream."""

    def __init__(self, name: str, parent: Context | None, kind: trace.SpanKind) -> None:
        try:
            self._span = _TRACER.start_span(name, parent, kind)
        except Exception:
            logger.exception("a span could not be started")
            self._span = trace.INVALID_SPAN

    def headers(self) -> dict[str, str]:
        return headers_of(trace.set_span_in_context(self._span))

    def start_child(self, name: str) -> "ApiSpan":
        return ApiSpan(name, trace.set_span_in_context(self._span), trace.SpanKind.INTERNAL)

    def end(self, describe: Describe) -> None:
        attributes, error = describe()
        try:
            self._span.set_attributes(attributes)
            if error:
                self._span.set_status(trace.StatusCode.ERROR, error)
            self._span.end()
        except Exception:
            logger.exception("a span could not be ended")


def start_span(name: str) -> ApiSpan | None:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    remote = caller.get()
    return ApiSpan(name, context_of(remote) if remote else None, trace.SpanKind.CLIENT)


def context_of(headers: Mapping[str, str]) -> Context:
    return _W3C.extract(headers)


def headers_of(context: Context | None) -> dict[str, str]:
    headers: dict[str, str] = {}
    _W3C.inject(headers, context)
    return headers
