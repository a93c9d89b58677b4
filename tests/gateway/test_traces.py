"""Spans from the daemon at a real receiver, and from the library through an application's SDK."""

import json
import socket
import sys

import httpx
import pytest
import trio

from supervisor import ConfigError
from supervisor.daemon.trace_settings import read_trace_settings
from supervisor.testing import MockUpstream, http_error, say, stall, usage
from tests.cli.running import streamsup
from tests.gateway.door import AUTH, CHAT, HELLO
from tests.harness.collector import open_collector, plain
from tests.harness.daemon import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
SECRET = [{"role": "user", "content": "a private question"}]


@pytest.fixture
def collector():
    with open_collector() as seen:
        seen.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": seen.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        yield seen


async def test_a_retried_stream_is_one_span_with_two_children_and_no_content(door, collector):
    refusal = http_error(503, body="cannot answer a private question")
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=a%20b", "OTEL_RESOURCE_ATTRIBUTES": "zone=eu"}
    answer, price = [say("a private answer"), usage(7, 3)], "price = { input = 1e3, output = 1e3 }"
    await door.open([refusal], answer, extra=price, env=collector.env | env)
    reply = await door.chat(TRACED | {"tracestate": "a=b", "baggage": "user=x"}, messages=SECRET)
    await eventually(lambda: len(collector.spans) == 3)

    first, second, stream = collector.spans
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert (stream.name, stream.parent_span_id.hex()) == ("chat m", PARENT)
    assert [span.kind == span.SPAN_KIND_CLIENT for span in collector.spans] == [False, False, True]
    assert first.parent_span_id == second.parent_span_id == stream.span_id
    assert stream.start_time_unix_nano < first.end_time_unix_nano < second.start_time_unix_nano
    assert [span.status.message for span in collector.spans] == ["http", "", ""]
    assert plain(first.attributes) == {
        "streamsup.upstream": "mock",
        "server.address": "127.0.0.1",
        "server.port": httpx.URL(door.upstream_url).port,
        "http.response.status_code": 503,
        "error.type": "http",
    }
    attributes = plain(stream.attributes)
    assert attributes.pop("gen_ai.response.time_to_first_chunk") > 0
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 3,
        "streamsup.id": reply.headers["x-streamsup-id"],
        "streamsup.cost": pytest.approx(0.01),
        "streamsup.owner": "http",
        "streamsup.upstream": "mock",
        "streamsup.status": "completed",
    }
    for request, span in zip(door.mock.requests, (first, second), strict=True):
        assert request.headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
        assert (request.headers["tracestate"], request.headers.get("baggage")) == ("a=b", None)
    for path, headers, body in collector.posts:
        assert (path, headers["x-team"], b"private" in body) == ("/v1/traces", "a b", False)
    assert collector.resource.items() >= {"service.name": "stream-supervisor", "zone": "eu"}.items()


async def test_each_request_has_its_own_parent_and_exit_sends_what_is_left(door, tls):
    with open_collector(tls[0]) as collector:
        env = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/own",
            "OTEL_EXPORTER_OTLP_CERTIFICATE": str(tls[1]),
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
            "OTEL_SERVICE_NAME": "gateway",
        }
        await door.open("a", env=env)
        unsampled = {"traceparent": f"00-{TRACE}-{PARENT}-00"}
        async with httpx.AsyncClient(base_url=door.url, headers=AUTH) as one_connection:
            for headers in (TRACED | {"tracestate": "b@d"}, {}, {"traceparent": "x"}, unsampled):
                body = {"model": "mock", "messages": HELLO}
                assert (await one_connection.post(CHAT, json=body, headers=headers)).is_success
        await door.daemon.read(op="submit", prompt="Hello", **TRACED)
        assert not collector.spans
        assert await door.daemon.stop() == 0
    streams = [span for span in collector.spans if span.name == "chat m"]
    assert [span.parent_span_id.hex() for span in streams] == [PARENT, "", "", PARENT]
    assert len({span.trace_id for span in streams}) == 3
    assert door.mock.requests[3].headers["traceparent"].endswith("-00")
    assert (collector.posts[0][0], collector.resource["service.name"]) == ("/own", "gateway")
    assert "b@d" not in door.daemon.log


async def test_spans_wait_for_a_busy_collector_and_a_cancel_is_no_error(door, collector):
    collector.statuses += [503, 429]
    await door.open([say("a"), stall()], env=collector.env)
    id = (await door.detach())["id"]
    await eventually(lambda: door.mock.requests)
    await door.request("DELETE", f"/v1/streams/{id}")
    await eventually(lambda: len(collector.spans) == 2)
    attempt, stream = collector.spans
    assert plain(attempt.attributes)["streamsup.stopped"] == "client"
    assert plain(stream.attributes)["streamsup.status"] == "cancelled"
    assert attempt.status.code == stream.status.code == 0
    assert door.daemon.log.count("cannot send spans") == 1


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
async def test_a_dead_collector_holds_up_neither_streams_nor_shutdown(door, listens):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:hunter2@127.0.0.1:{dead.getsockname()[1]}",
            # Whatever waited for an export would outlast this test's patience.
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
        }
        await door.open("a", env=env)
        for _ in range(5):
            assert (await door.chat()).is_success
        assert await door.daemon.stop() == 0
    assert "10 spans never reached the collector" in door.daemon.log
    assert "hunter2" not in door.daemon.log


@pytest.mark.parametrize("switch", [{}, {"OTEL_SDK_DISABLED": "true"}])
async def test_switched_off_it_imports_and_sends_nothing(door, collector, switch):
    await door.open("a", env=(switch and collector.env) | switch | {"PYTHONPROFILEIMPORTTIME": "1"})
    await door.chat(TRACED)
    await door.daemon.stop()
    assert "supervisor.core.tracing" in door.daemon.log
    assert "opentelemetry" not in door.daemon.log
    assert "traceparent" not in door.mock.requests[0].headers
    assert not collector.posts


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "expected http/protobuf"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4318", "expected a URL"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hunter2", "expected NAME=VALUE"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/nowhere", "cannot load it"),
        ("OTEL_BSP_SCHEDULE_DELAY", "soon", "expected a number"),
        ("OTEL_TRACES_SAMPLER", "ratio", "expected always_on"),
        ("OTEL_TRACES_SAMPLER_ARG", "10%", "expected a number from 0 to 1"),
        ("OTEL_TRACES_SAMPLER_ARG", "10", "expected a number from 0 to 1"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_named(monkeypatch, name, value, complaint):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"{name}: {complaint}") as caught:
        read_trace_settings()
    assert "hunter2" not in str(caught.value)


async def test_check_reads_the_variables_too(door, monkeypatch):
    await door.start_mock("a")
    door.configure()
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    ran = await streamsup("check", "--config", door.daemon.config)
    assert (ran.status, "OTEL_TRACES_EXPORTER" in ran.err) == (2, True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'stream-supervisor\[otel\]'"):
        read_trace_settings()


# In its own process, as a provider is set once and for all.
APPLICATION = """
import asyncio, sys, trio, supervisor, supervisor.aio, supervisor.sync
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Printer(SpanProcessor):
    def on_end(self, span):
        print(span.to_json(indent=None))
        if span.name != "job":
            raise RuntimeError("a processor's bug")

url, socket = sys.argv[1:]
config = supervisor.Config(
    upstreams={"mock": supervisor.Upstream(url=url, model="m")},
    retry=supervisor.RetryPolicy(backoff=0.01),
)

async def main():
    async with supervisor.open_supervisor(config) as sup, supervisor.connect(socket) as client:
        await sup.complete("untraced")
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(Printer())
        with trace.get_tracer("app").start_as_current_span("job"):
            assert (await sup.complete("a private question")).text == "a"
            await client.complete("through the daemon")

async def on_asyncio():
    async with supervisor.aio.open_supervisor(config) as sup:
        with trace.get_tracer("app").start_as_current_span("job"):
            await sup.complete("a")

trio.run(main)
asyncio.run(on_asyncio())
with supervisor.sync.open_supervisor(config) as sup:
    with trace.get_tracer("app").start_as_current_span("job"), sup.stream("a") as stream:
        stream.wait()
"""


async def test_the_library_and_its_client_trace_under_the_callers_span(daemon, nursery, collector):
    mock = MockUpstream("a", [http_error(503)], "a")
    url = await nursery.start(mock.serve)
    await daemon.start(url, env=collector.env)
    argv = [sys.executable, "-W", "error", "-c", APPLICATION, f"{url}/v1", daemon.socket]
    done = await trio.run_process(argv, capture_stdout=True, capture_stderr=True)
    first, second, stream, job, *bridged = map(json.loads, done.stdout.splitlines())
    assert [span["name"] for span in bridged] == ["attempt mock", "chat m", "job"] * 2
    for child, parent in (bridged[1:3], bridged[4:6]):
        assert child["parent_id"] == parent["context"]["span_id"]

    assert (stream["name"], stream["kind"]) == ("chat m", "SpanKind.CLIENT")
    assert stream["parent_id"] == job["context"]["span_id"]
    assert first["parent_id"] == second["parent_id"] == stream["context"]["span_id"]
    assert [span["status"]["status_code"] for span in (first, second)] == ["ERROR", "UNSET"]
    assert stream["attributes"]["gen_ai.response.finish_reasons"] == ["stop"]
    assert b"private" not in done.stdout
    assert "traceparent" not in mock.requests[0].headers
    assert second["context"]["span_id"][2:] in mock.requests[2].headers["traceparent"]
    await eventually(lambda: len(collector.spans) == 2)
    assert collector.spans[1].parent_span_id.hex() == job["context"]["span_id"][2:]
