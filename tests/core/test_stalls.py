"""No request or reply holds the event loop for long. A step's cost is its thread's CPU time."""

import contextlib
import gc
import json
import time

import pytest
import trio

from supervisor import BadRequest, RetryPolicy
from supervisor.testing import MockUpstream
from supervisor.wire.dialects import dialect_named
from tests.harness.servers import serve_bytes
from tests.harness.streams import outcome, read, result_of, supervise, upstream


class Stopwatch(trio.abc.Instrument):
    longest = began = 0

    def before_task_step(self, task):
        self.began = time.thread_time()

    def after_task_step(self, task):
        if self.began:
            self.longest = max(self.longest, time.thread_time() - self.began)


@contextlib.asynccontextmanager
async def no_stall():
    # As in the daemon: what the test run has left behind is not for the collector to walk.
    gc.freeze()
    trio.lowlevel.add_instrument(stopwatch := Stopwatch())
    try:
        await trio.lowlevel.checkpoint()
        yield
        await trio.lowlevel.checkpoint()
    finally:
        trio.lowlevel.remove_instrument(stopwatch)
        gc.unfreeze()
    print(f"the longest step took {stopwatch.longest:.3f} s")
    assert stopwatch.longest < 0.25


HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"


def event(**choice):
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


async def test_an_event_of_half_a_million_lines(nursery):
    url = await serve_bytes(nursery, HEAD + b"data: {\n" + b"{\n" * 500_000 + b"\n")
    async with no_stall():
        assert outcome(await result_of(None, upstream(url))) == ("failed", "too_large")


async def test_thirty_megabytes_of_tool_arguments(nursery):
    parts = ['{"a":[', *(f'{{"b":[{i}]}},' * 2500 for i in range(100, 1100)), "1]}"]
    functions = [{"name": "f"}, *({"arguments": part} for part in parts)]
    events = [event(delta={"tool_calls": [{"index": 0, "function": f}]}) for f in functions]
    url = await serve_bytes(nursery, b"".join([HEAD, *events, event(finish_reason="tool_calls")]))
    async with no_stall():
        [call] = (await result_of(None, upstream(url))).tool_calls
    assert call.complete and call.arguments == "".join(parts)


async def test_a_long_conversation_with_three_fallbacks_that_fail(nursery, monkeypatch):
    translated = []
    dialects = ["openai", "anthropic", "gemini", "ollama"]
    for name in dialects:
        dialect = dialect_named(name)

        def request(call, name=name, translate=dialect.request):
            translated.append(name)
            return translate(call)

        monkeypatch.setattr(dialect, "request", request)

    url = await serve_bytes(
        nursery, b"HTTP/1.1 503 Busy\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
    )
    upstreams = {name: upstream(url, name) for name in dialects}
    messages = [{"role": ("user", "assistant")[i % 2], "content": "Hi"} for i in range(66_001)]
    retry = RetryPolicy(attempts=2, backoff=0.001)
    async with supervise(None, upstreams, retry=retry) as sup, no_stall():
        _, result = await read(sup, None, messages=messages, fallback=dialects[1:])
    assert outcome(result) == ("failed", "http")
    assert [attempt.upstream for attempt in result.end.timeline] == [
        n for n in dialects for _ in "12"
    ]
    assert translated == dialects


async def test_millions_of_names():
    names = ["a"] * 7_900_000
    async with supervise(MockUpstream("Hi")) as sup, no_stall():
        with pytest.raises(BadRequest, match="more than 1000 names"):
            await sup.complete("Hi", fallback=names)
