"""What becomes of a model that loops, or thinks for too long."""

import functools

import pytest

from supervisor import BadRequest, ConfigError, Request, RetryPolicy, Timeouts
from supervisor.testing import (
    MockUpstream,
    call_tool,
    http_error,
    loop,
    parse_script,
    ping,
    repeat,
    reset,
    stall,
    think,
    wait,
    wrap_up,
)
from tests.harness import streams
from tests.harness.streams import BASES, COMPLETED, outcome, read, result_of, supervise

upstream = functools.partial(streams.upstream, repetition=None)

LOOPED = ("failed", "repetition")
REFRAIN = " and round it goes,"
PONDERING = [think("First,", " the facts."), repeat(ping(), every=1)]
SERVERS = {
    "llama.cpp": {"prefill": True},
    "vllm": {"prefill": "vllm"},
    "vllm, opened by its template": {"prefill": "vllm", "reasoning_tags": ["", "</think>"]},
    "ollama": {"dialect": "ollama"},
}


def retries(chunks):
    return [(c.upstream, c.reason, c.discard) for c in chunks if c.type == "retry"]


@pytest.mark.parametrize("dialect", BASES)
async def test_a_loop_is_stopped_and_its_socket_closed(nursery, dialect):
    mock = MockUpstream(["So:", loop(REFRAIN)])
    async with supervise(None, upstream(await nursery.start(mock.serve), dialect)) as sup:
        _, result = await read(sup)
        await mock.wait_closed()
    assert outcome(result) == LOOPED
    assert f"in its answer, repeating {REFRAIN!r}" in result.end.detail
    assert result.text.startswith("So:" + REFRAIN * 200)


async def test_a_loop_in_a_calls_arguments_gives_no_call():
    result = await result_of(
        MockUpstream([call_tool("f", '{"a": [', *["0, "] * 2000, "0]}")]), upstream()
    )
    assert (outcome(result), result.tool_calls) == (LOOPED, [])


@pytest.mark.parametrize(
    ("configured", "asked", "expected"),
    [
        (None, None, LOOPED),
        ("off", None, COMPLETED),
        (None, "off", COMPLETED),
        (20_000, None, COMPLETED),
        (20_000, 1000, LOOPED),
        ("off", "1000", LOOPED),
    ],
)
async def test_the_limit_is_set_on_an_upstream_or_a_request(configured, asked, expected):
    mock = MockUpstream([repeat(REFRAIN, times=500)])
    result = await result_of(mock, upstream(repetition=configured), repetition=asked)
    assert outcome(result) == expected


@pytest.mark.parametrize("value", [0, 99, -1, 10**9, True, 4096.5, "4k", "", []])
def test_a_bad_limit_is_refused(value):
    with pytest.raises(BadRequest, match=r"repetition: expected 100 to 1000000 characters"):
        Request(prompt="Hi", repetition=value)


@pytest.mark.parametrize(
    ("recover", "fallback", "hosts"),
    [
        ("fail", ["b"], "a"),
        ("continue", ["b"], "a"),
        ("restart", ["b"], "ab"),
        ("restart", [], "aaa"),
    ],
)
async def test_recover_decides_after_a_loop_in_the_answer(autojump_clock, recover, fallback, hosts):
    mock = MockUpstream(lambda r: [loop(REFRAIN, every=0.01)] if r.url.host == "a" else "Hi")
    upstreams = {name: upstream(f"http://{name}", prefill=True) for name in "ab"}
    async with supervise(mock, upstreams, retry=RetryPolicy()) as sup:
        _, result = await read(sup, recover=recover, fallback=fallback)
        assert sup.statistics().upstreams["a"].replicas[0].health == "up"
    assert "".join(request.url.host for request in mock.requests) == hosts
    assert result.text == "Hi" if hosts == "ab" else outcome(result) == LOOPED


async def test_a_loop_in_reasoning_is_a_spent_think_budget(autojump_clock):
    mock = MockUpstream([loop(REFRAIN, every=0.01, reasoning=True)], "Hi")
    upstreams = {"a": upstream("http://a", on_think_timeout="b"), "b": upstream("http://b")}
    async with supervise(mock, upstreams) as sup:
        chunks, result = await read(sup)
    assert retries(chunks) == [("b", "repetition", True)]
    assert (result.text, result.reasoning) == ("Hi", "")


@pytest.mark.parametrize("server", SERVERS)
async def test_a_spent_think_budget_is_wrapped_up(autojump_clock, server):
    mock = MockUpstream([wrap_up(wait(8), "\n\n", "It is", " 42."), *PONDERING])
    async with supervise(mock, upstream(wrap_up=True, **SERVERS[server])) as sup:
        chunks, result = await read(sup, timeouts=Timeouts(think=10))
    assert retries(chunks) == [("mock", "think", False)]
    assert (result.text, result.reasoning) == ("It is 42.", "First, the facts.")
    assert [attempt.reason for attempt in result.end.timeline] == ["think", None]
    assert result.end.timings.think == 18

    body = mock.requests[1].json
    question, block = body["messages"]
    thoughts = (
        "First, the facts.\n\nMy time for thinking is up, so I will now answer with what I have."
    )
    assert question == {"role": "user", "content": "Hi"}
    assert block == {"role": "assistant"} | {
        "llama.cpp": {"reasoning_content": thoughts, "content": "\n\n"},
        "ollama": {"thinking": thoughts, "content": "\n\n"},
    }.get(server, {"content": f"<think>\n{thoughts}\n</think>\n\n"})
    assert body.get("continue_final_message", False) == server.startswith("vllm")


@pytest.mark.parametrize("server", ["llama.cpp", "ollama"])
async def test_a_wrapped_up_tool_turn_keeps_its_reasoning_for_the_next(autojump_clock, server):
    mock = MockUpstream([wrap_up(call_tool("f", "{}")), *PONDERING])
    async with supervise(mock, upstream(wrap_up=True, **SERVERS[server])) as sup:
        result = await sup.complete("Hi", timeouts=Timeouts(think=10))
    [state] = result.message["opaque"]
    assert "First, the facts." in str(state["data"])


async def test_a_loop_is_left_out_of_what_is_wrapped_up(autojump_clock):
    mock = MockUpstream([wrap_up("42"), think("Well:"), loop(REFRAIN, 0.01, reasoning=True)])
    async with supervise(mock, upstream(dialect="ollama", wrap_up=True)) as sup:
        chunks, result = await read(sup)
    assert (retries(chunks), result.text) == ([("mock", "think", False)], "42")
    assert result.end.timeline[0].reason == "repetition"
    thoughts = mock.requests[1].json["messages"][-1]["thinking"]
    assert thoughts.startswith(f"Well:{REFRAIN}\n\nMy time")


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (PONDERING, "think"),
        ([loop(REFRAIN, 0.001, reasoning=True)], "repetition"),
        ([http_error(400)], "http"),
        (["\n\n"], "empty"),
    ],
)
@pytest.mark.parametrize("handover", ["b", None])
async def test_a_wrap_up_is_tried_once_and_then_comes_the_handover(
    autojump_clock, failure, reason, handover
):
    mock = MockUpstream(lambda r: [wrap_up(*failure), *PONDERING] if r.url.host == "a" else "Hi")
    first = upstream("http://a", "ollama", wrap_up=True, on_think_timeout=handover)
    async with supervise(mock, {"a": first, "b": upstream("http://b")}, retry=RetryPolicy()) as sup:
        chunks, result = await read(sup, timeouts=Timeouts(think=10))
    assert [attempt.reason for attempt in result.end.timeline[:2]] == ["think", reason]
    if handover:
        assert retries(chunks) == [("a", "think", False), ("b", reason, True)]
        assert (result.text, result.reasoning) == ("Hi", "")
        assert len(mock.requests[2].json["messages"]) == 1
    else:
        assert (result.end.reason, result.end.attempts) == (reason, 2)
        assert result.reasoning.startswith("First, the facts.")


@pytest.mark.parametrize("failure", [http_error(503), http_error(429), reset()])
@pytest.mark.parametrize("handover", ["b", None])
async def test_a_wrap_up_that_meets_a_passing_fault(autojump_clock, failure, handover):
    mock = MockUpstream(PONDERING, [failure], [wrap_up("Wrapped"), "Handed over"])
    first = upstream("http://a", "ollama", wrap_up=True, on_think_timeout=handover)
    async with supervise(mock, {"a": first, "b": upstream("http://b")}, retry=RetryPolicy()) as sup:
        result = await sup.complete("Hi", timeouts=Timeouts(think=10))
    expected = ("", "Handed over") if handover else ("First, the facts.", "Wrapped")
    assert (result.reasoning, result.text) == expected


async def test_a_wrapped_up_answer_that_fails_is_handed_over(autojump_clock):
    mock = MockUpstream(lambda r: [wrap_up("[]"), *PONDERING] if r.url.host == "a" else "{}")
    first = upstream("http://a", "ollama", wrap_up=True, on_think_timeout="b")
    async with supervise(mock, {"a": first, "b": upstream("http://b")}, retry=RetryPolicy()) as sup:
        result = await sup.complete("Hi", timeouts=Timeouts(think=10), schema={"type": "object"})
    assert [attempt.reason for attempt in result.end.timeline] == ["think", "invalid", None]


async def test_each_restart_is_wrapped_up_until_the_fallback_takes_over(autojump_clock):
    mock = MockUpstream(lambda r: [wrap_up("[]"), *PONDERING] if r.url.host == "a" else "{}")
    first = upstream("http://a", "ollama", wrap_up=True, fallback=["b"])
    async with supervise(mock, {"a": first, "b": upstream("http://b")}, retry=RetryPolicy()) as sup:
        result = await sup.complete("Hi", timeouts=Timeouts(think=10), schema={"type": "object"})
    assert [attempt.reason for attempt in result.end.timeline] == ["think", "invalid"] * 2 + [None]
    assert (result.reasoning, result.text) == ("", "{}")


@pytest.mark.parametrize(
    ("steps", "fields"),
    [
        ([stall()], {}),
        (["The answer is", *PONDERING], {}),
        (PONDERING, {"messages": [{"role": r, "content": "Hi"} for r in ("user", "assistant")]}),
    ],
)
async def test_only_reasoning_that_no_answer_has_followed_is_wrapped_up(
    autojump_clock, steps, fields
):
    mock = MockUpstream(steps)
    async with supervise(mock, upstream(dialect="ollama", wrap_up=True)) as sup:
        _, result = await read(sup, None if fields else "Hi", timeouts={"think": 10}, **fields)
    assert (outcome(result), len(mock.requests)) == (("timed_out", "think"), 1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "for llama.cpp set prefill = true"),
        ({"prefill": "deepseek"}, "closed think block"),
        ({"dialect": "anthropic", "prefill": True}, "the anthropic dialect cannot"),
        ({"dialect": "ollama", "stream": False}, "no think budget"),
        ({"prefill": "vllm", "reasoning_tags": []}, "reasoning_tags cannot be empty"),
    ],
)
def test_an_upstream_that_cannot_wrap_up_says_why(settings, reason):
    with pytest.raises(ConfigError, match=f"wrap_up: .*{reason}"):
        upstream(wrap_up=True, **settings)


async def test_a_script_can_loop_and_wrap_up():
    script = '[[{"wrap_up": ["42"]}, {"loop": "round and round ", "reasoning": true}]]'
    mock = MockUpstream(*parse_script(script))
    assert (await result_of(mock, upstream(dialect="ollama", wrap_up=True))).text == "42"


@pytest.mark.parametrize(("times", "expected"), [(99, COMPLETED), (150, ("failed", "repetition"))])
async def test_a_loop_of_large_deltas_that_ends_by_itself(times, expected, autojump_clock):
    mock = MockUpstream([repeat("again, " * 500, every=0.01, times=times)])
    assert outcome(await result_of(mock, upstream(), recover="fail")) == expected
