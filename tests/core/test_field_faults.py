"""Faults of transport and time that users of other clients have hit, in every dialect.

Faults of parsing are in tests/wire.
"""

import contextlib
import json

import httpx
import pytest
import trio

from supervisor import Limits, RetryPolicy, Timeouts
from supervisor.testing import (
    MockUpstream,
    call_tool,
    close,
    cut,
    error,
    finish,
    http_error,
    ping,
    raw,
    repeat,
    reset,
    respond,
    say,
    stall,
    think,
    usage,
    wait,
)
from tests.harness.streams import BASES, COMPLETED, outcome, read, result_of, supervise, upstream

RETRYING = {"retry": RetryPolicy()}


@pytest.fixture(params=BASES)
def dialect(request):
    return request.param


async def play(dialect, *turns, **fields):
    mock = MockUpstream(*turns)
    result = await result_of(mock, upstream(dialect=dialect), **fields)
    assert mock.open_connections == 0
    return result


async def over_a_socket(dialect, nursery, turn, **fields):
    mock = MockUpstream(turn)
    result = await result_of(None, upstream(await nursery.start(mock.serve), dialect), **fields)
    await mock.wait_closed()
    return result


async def test_a_large_event(dialect, nursery):
    assert (await over_a_socket(dialect, nursery, ["x" * 5_000_000])).text == "x" * 5_000_000


async def test_an_endless_line(dialect, nursery):
    turn = ["a", raw(b"data: "), repeat(raw(b"x" * 65536))]
    result = await over_a_socket(
        dialect, nursery, turn, config={"limits": Limits(event_bytes=2**20)}
    )
    assert (outcome(result), result.text) == (("failed", "too_large"), "a")
    assert "limits.event_bytes" in result.end.detail


async def test_gzip_gives_each_event_at_once(dialect, nursery):
    mock = MockUpstream([respond(gzip=True), say("a", "b", every=0.01), stall()])
    async with supervise(None, upstream(await nursery.start(mock.serve), dialect)) as sup:
        async with sup.stream("Hi") as stream:
            assert [(await anext(stream)).text for _ in range(2)] == ["a", "b"]


@pytest.mark.parametrize(("stall_limit", "clock"), [(None, "think"), (60, "stall")])
async def test_pings_do_not_keep_a_dead_stream_alive(dialect, autojump_clock, stall_limit, clock):
    turn = ["a", repeat(ping(), every=5)]
    result = await play(dialect, turn, timeouts=Timeouts(stall=stall_limit))
    assert (outcome(result), result.text) == (("timed_out", clock), "a")


@pytest.mark.parametrize("after", [stall(), repeat(ping(), every=0.1)])
async def test_an_end_marker_is_not_waited_for(dialect, autojump_clock, after):
    # Plain SSE has a marker and no finish reason.
    result = await play(dialect, ["a", finish(marker=dialect == "sse"), after])
    assert (outcome(result), result.text) == (COMPLETED, "a")
    assert trio.current_time() <= 2


@pytest.mark.parametrize("ending", [cut(), close(), reset()])
async def test_truncation_is_never_success(dialect, nursery, ending):
    result = await over_a_socket(dialect, nursery, ["a", call_tool("f", '{"x":'), ending])
    assert (outcome(result), result.text, result.tool_calls) == (("failed", "truncated"), "a", [])


async def test_an_empty_200(dialect):
    assert outcome(await play(dialect, [respond(), cut()])) == ("failed", "truncated")


async def test_an_error_inside_a_200(dialect):
    result = await play(dialect, ["a", error("The GPU melted")])
    assert (outcome(result), result.text) == (("failed", "upstream"), "a")
    assert "The GPU melted" in result.end.detail


@pytest.mark.parametrize("dialect", [name for name in BASES if name != "sse"])
async def test_a_transient_error_inside_a_200_is_retried(dialect, autojump_clock):
    busy = error("Busy", "overloaded_error", 503 if dialect == "gemini" else None)
    result = await play(dialect, [busy], "Hi", config=RETRYING)
    assert (result.text, result.end.attempts) == ("Hi", 2)


@pytest.mark.parametrize(
    ("recover", "text"), [("fail", "Hel"), ("continue", "Hel"), ("restart", "Hello")]
)
async def test_a_retry_never_repeats_text(dialect, autojump_clock, recover, text):
    result = await play(dialect, ["Hel", reset()], "Hello", config=RETRYING, recover=recover)
    assert (result.text, result.end.status == "completed") == (text, text == "Hello")


async def test_billing_is_not_taken_for_a_rate_limit(dialect, autojump_clock):
    broke = http_error(429, body={"error": {"code": "insufficient_quota", "message": "Pay up"}})
    end = (await play(dialect, [broke], config=RETRYING)).end
    assert (end.reason, end.cause, end.attempts) == ("http", "billing", 1)


@pytest.mark.parametrize("dialect", [name for name in BASES if name != "sse"])
@pytest.mark.parametrize("how", ["asked for", "unasked"])
async def test_a_json_body_gives_what_a_stream_would(dialect, how):
    turn = [think("hm"), "Hi", call_tool("f", '{"x":1}'), usage(3, 4)]
    streamed = await play(dialect, turn)
    if how == "asked for":
        whole = await result_of(MockUpstream(turn), upstream(dialect=dialect, stream=False))
    else:
        whole = await play(dialect, [respond(content_type="application/json"), *turn])

    def gist(result):
        calls = [(call.name, call.arguments.replace(" ", "")) for call in result.tool_calls]
        return (
            outcome(result),
            result.text,
            result.reasoning,
            calls,
            result.end.finish,
            result.end.usage,
        )

    assert gist(whole) == gist(streamed)


async def test_a_login_page(dialect):
    result = await play(dialect, [respond(content_type="text/html"), raw(b"<h1>Log in</h1>")])
    assert result.end.status == "failed" and "text/html" in result.end.detail


@pytest.mark.parametrize("dialect", [name for name in BASES if name != "sse"])
async def test_inline_reasoning_spends_the_think_budget(dialect, autojump_clock):
    turn = [say("<thi", "nk>"), repeat("hm", every=1)]
    tagged = upstream(dialect=dialect, reasoning_tags=["<think>", "</think>"])
    result = await result_of(MockUpstream(turn), tagged, timeouts=Timeouts(think=9.5))
    assert (outcome(result), result.text, result.reasoning) == (
        ("timed_out", "think"),
        "",
        "hm" * 10,
    )


async def test_a_dead_kept_alive_connection(dialect, nursery):
    mock = MockUpstream("Hi")
    async with supervise(None, upstream(await nursery.start(mock.serve), dialect)) as sup:
        await sup.complete("Hi")
        mock.drop_idle()
        assert (await read(sup))[1].end.attempts == 1
    assert mock.connections == 2


@pytest.mark.parametrize("how", ["break", "raise", "cancel", "before headers"])
async def test_the_reader_leaves(dialect, nursery, how):
    mock = MockUpstream([stall()] if how == "before headers" else ["a", wait(1000)])
    async with supervise(None, upstream(await nursery.start(mock.serve), dialect)) as sup:
        with trio.CancelScope() as scope, contextlib.suppress(KeyError):
            async with sup.stream("Hi") as stream:
                await (mock.wait_for_requests(1) if how == "before headers" else anext(stream))
                if how == "raise":
                    raise KeyError
                if how == "cancel":
                    scope.cancel()
                    await anext(stream)
        assert sup.statistics().open_connections == 0
        await mock.wait_closed()
    assert outcome(stream.result) == ("cancelled", "client")


async def test_a_stream_that_is_labelled_as_json_still_streams(dialect, autojump_clock):
    async def mislabel(request):
        response = await mock.handle_async_request(request)
        response.headers["content-type"] = "application/json"
        return response

    mock = MockUpstream([say(*"abcdefgh", every=1)])
    transport = httpx.MockTransport(mislabel)
    result = await result_of(transport, upstream(dialect=dialect), timeouts=Timeouts(idle=3))
    assert (outcome(result), result.text) == (COMPLETED, "abcdefgh")


@pytest.mark.parametrize("thoughts", ["", "<think>Hm</think>"])
@pytest.mark.parametrize(
    ("ending", "expected"), [(" more", COMPLETED), (None, ("failed", "malformed"))]
)
async def test_a_long_answer_that_is_restated_is_compared_whole(thoughts, ending, expected):
    def event(**choice):
        return raw(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

    words = [f"w{n} " for n in range(2000)]
    stated = "".join([thoughts, *words]) + ending if ending else "".join(["other", *words, "!"])
    steps = [event(delta={"content": word}) for word in [thoughts, *words]]
    steps.append(event(message={"content": stated}, finish_reason="stop"))
    result = await result_of(MockUpstream(steps))
    assert (outcome(result), result.text) == (expected, "".join(words) + (ending or ""))
