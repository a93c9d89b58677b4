"""What a trace says of a stream and its attempts, whoever makes the spans. It holds no content."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Protocol

import httpx

from supervisor.chunks import AttemptRecord, End
from supervisor.core.plan import Plan

Attributes = dict[str, str | int | float | tuple[str]]
# Gives a span's attributes, and its error if it has one. It holds only small, frozen values.
Describe = Callable[[], tuple[Attributes, str | None]]

HEADERS = ("traceparent", "tracestate")
# As W3C allows, a longer value is not passed on.
_LONGEST_HEADER = 512

# The `HEADERS` of the remote caller whose request the current task is serving.
caller: ContextVar[Mapping[str, str] | None] = ContextVar("caller", default=None)

# The conventions' names, where they differ from the dialect's.
_PROVIDERS = {"openai-responses": "openai", "gemini": "gcp.gemini"}


class Span(Protocol):
    """No method raises."""

    def headers(self) -> dict[str, str]:
        """The `HEADERS` that make this the parent of an upstream's spans."""

    def start_child(self, name: str) -> "Span": ...

    def end(self, describe: Describe) -> None: ...


# Starts a client span of this name, under the caller's. None if nobody is tracing.
Tracer = Callable[[str], Span | None]


def applications_tracer(name: str) -> Span | None:
    """The `Tracer` of the OpenTelemetry API, which an application that traces has imported."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from supervisor.core import otel

    return otel.start_span(name)


def applications_headers() -> dict[str, str]:
    """The `HEADERS` of the application's current span, if it has one."""
    if "opentelemetry.trace" not in sys.modules:
        return {}
    from supervisor.core import otel

    return otel.headers_of(None)


def note_caller(fields: Mapping[str, str]) -> None:
    """Put the streams that this task starts from now on under the span that `fields` name."""
    if "traceparent" in fields:
        caller.set({n: fields[n] for n in HEADERS if 0 < len(fields.get(n, "")) <= _LONGEST_HEADER})
    elif caller.get():
        caller.set(None)


def start_stream(tracer: Tracer, plan: Plan) -> Span | None:
    model = plan.model_at(plan.first)
    return tracer(f"chat {model}" if model else "chat")


def end_stream(span: Span, id: str, plan: Plan, end: End | None) -> None:
    """There is no `end` if the stream was set aside for the next daemon."""
    upstream = (end and end.upstream) or plan.first
    dialect = plan.config.upstreams[upstream].dialect
    facts = id, plan.owner, plan.label, plan.model_at(plan.first), upstream, dialect, end
    span.end(functools.partial(_describe_stream, *facts))


def _describe_stream(
    id: str,
    owner: str | None,
    label: str | None,
    model: str | None,
    upstream: str,
    dialect: str,
    end: End | None,
) -> tuple[Attributes, str | None]:
    found = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(dialect, dialect),
        "gen_ai.request.model": model,
        "streamsup.id": id,
        "streamsup.owner": owner,
        "streamsup.label": label,
        "streamsup.upstream": upstream,
        "streamsup.status": end.status if end else "withdrawn",
    }
    attributes: Attributes = {name: value for name, value in found.items() if value is not None}
    return _with_reason(attributes | _outcome(end), end.reason) if end else (attributes, None)


def _outcome(end: End) -> Attributes:
    """Never the `detail`, which can quote the prompt or the answer."""
    attributes: Attributes = {}
    if end.finish:
        attributes["gen_ai.response.finish_reasons"] = (end.finish,)
    if end.model and end.attempts:
        attributes["gen_ai.response.model"] = end.model
    if (first_token := end.timings.first_token) is not None:
        attributes["gen_ai.response.time_to_first_chunk"] = first_token
    if end.cost is not None:
        attributes["streamsup.cost"] = end.cost
    if usage := end.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        if usage.cached_tokens:
            attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
        if usage.cache_write_tokens:
            attributes["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens
        if usage.reasoning_tokens:
            attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
    return attributes


def end_attempt(span: Span, record: AttemptRecord, url: str) -> None:
    span.end(functools.partial(_describe_attempt, record, url))


def _describe_attempt(record: AttemptRecord, url: str) -> tuple[Attributes, str | None]:
    attributes: Attributes = {"streamsup.upstream": record.upstream}
    attributes["server.address"], attributes["server.port"] = _server(url)
    if record.http_status is not None:
        attributes["http.response.status_code"] = record.http_status
    if record.request_id:
        attributes["streamsup.request_id"] = record.request_id
    return _with_reason(attributes, record.reason)


def _with_reason(attributes: Attributes, reason: str | None) -> tuple[Attributes, str | None]:
    is_error = reason not in (None, "client", "shutdown", "revoked", "hedged")
    if reason:
        attributes["error.type" if is_error else "streamsup.stopped"] = reason
    return attributes, reason if is_error else None


@functools.lru_cache(maxsize=256)
def _server(address: str) -> tuple[str, int]:
    url = httpx.URL(address)
    return url.host, url.port or (443 if url.scheme == "https" else 80)
