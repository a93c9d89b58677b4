import pytest
import trio

from supervisor import RetryPolicy, Timeouts
from supervisor.testing import (
    MockUpstream,
    call_tool,
    http_error,
    ping,
    repeat,
    reset,
    say,
    stall,
    think,
    wait,
)
from tests.harness.streams import COMPLETED, outcome, read, replicas, supervise, upstream


def hosts(**scripts):
    return MockUpstream(lambda request: scripts[request.url.host])


def timeline(result):
    return sorted((attempt.replica, attempt.reason) for attempt in result.end.timeline)


@pytest.mark.parametrize("slow", [[stall()], [repeat(ping(), every=0.5)], [wait(3.5), "Slow"]])
async def test_a_silent_attempt_gets_a_twin_and_readers_see_only_the_winner(autojump_clock, slow):
    mock = hosts(a=slow, b=[wait(1), say("Qui", "ck", every=1)])
    async with supervise(mock, replicas("a", "b", hedge_after="2s")) as sup:
        async with sup.stream("Hi") as stream:
            assert (await anext(stream)).text == "Qui"
            await trio.sleep(0.01)
            assert mock.open_connections == 1
            assert [chunk.type async for chunk in stream] == ["text", "end"]
    end = stream.result.end
    assert [request.time for request in mock.requests] == [0, 2]
    assert timeline(stream.result) == [(0, "hedged"), (1, None)]
    assert (end.timings.first_token, end.timeline[-1].first_token) == (3, 1)


@pytest.mark.parametrize("content", ["Hi", think("Hm"), call_tool("f", "{}")])
async def test_the_first_attempt_can_still_win(autojump_clock, content):
    mock = hosts(a=[wait(3), content, wait(5), "!"], b=[wait(2), "Twin"])
    async with supervise(mock, replicas("a", "b", hedge_after=2)) as sup:
        result = await sup.complete("Hi")
    assert "Twin" not in result.text
    assert timeline(result) == [(0, None), (1, "hedged")]


async def test_twins_that_answer_in_the_same_instant_are_never_mixed(autojump_clock):
    mock = hosts(a=[wait(3), say(*"aaaa")], b=[wait(1), say(*"bbbb")])
    for _ in range(20):
        async with supervise(mock, replicas("a", "b", hedge_after=2)) as sup:
            _, result = await read(sup, raw=True)
        assert result.text == "ab"[result.end.timeline[-1].replica] * 4


@pytest.mark.parametrize(
    ("a", "b", "reasons"),
    [
        ([wait(3), reset()], [wait(5), "Hi"], [(0, "connect"), (1, None)]),
        ([wait(5), "Hi"], [http_error(503)], [(0, None), (1, "http")]),
        ([wait(3)], [wait(5), "Hi"], [(0, "empty"), (1, None)]),
    ],
)
async def test_if_one_twin_fails_the_other_carries_on(autojump_clock, a, b, reasons):
    async with supervise(hosts(a=a, b=b), replicas("a", "b", hedge_after=2)) as sup:
        chunks, result = await read(sup)
    assert [chunk.type for chunk in chunks] == ["text", "end"]
    assert timeline(result) == reasons


async def test_if_both_fail_there_is_one_retry(autojump_clock):
    mock = MockUpstream([wait(3), http_error(503)], [wait(3), http_error(503)], "Hi")
    async with supervise(mock, replicas("a", "b", hedge_after=2), retry=RetryPolicy()) as sup:
        chunks, result = await read(sup)
    assert [chunk.type for chunk in chunks] == ["retry", "text", "end"]
    assert chunks[0].attempt == result.end.attempts == 3


async def test_a_clock_of_the_whole_stream_ends_both(autojump_clock):
    mock = MockUpstream([stall()])
    async with supervise(mock, replicas("a", "b", hedge_after=2)) as sup:
        _, result = await read(sup, timeouts=Timeouts(think=10))
        assert (mock.open_connections, trio.current_time()) == (0, 10)
    assert timeline(result) == [(0, "think"), (1, "think")]


@pytest.mark.parametrize(("fallback", "answered_by"), [(None, "b"), ([], "a")])
async def test_a_twin_goes_to_the_fallback_only_if_the_prompt_may(
    autojump_clock, fallback, answered_by
):
    mock = hosts(a=[wait(9), "a"], b=["b"])
    first = upstream("http://a", fallback=["b"], hedge_after=2)
    async with supervise(mock, {"a": first, "b": upstream("http://b", model="other")}) as sup:
        result = await sup.complete("Hi", fallback=fallback)
    assert result.text == result.end.upstream == mock.requests[-1].url.host == answered_by
    assert result.end.model == mock.requests[-1].json["model"]


async def test_a_twin_waits_for_a_free_place(autojump_clock):
    mock = MockUpstream([stall()], ["Busy", wait(6)], "Twin")
    async with supervise(mock, replicas("a", "b", concurrency=1, hedge_after=2)) as sup:
        silent = await sup.submit("one")
        await trio.sleep(0.25)
        await sup.submit("two")
        assert (await silent.wait()).text == "Twin"
    assert [request.time for request in mock.requests] == [0, 0.25, 6.5]


@pytest.mark.parametrize("fallback", [False, True])
async def test_at_most_a_tenth_of_requests_are_hedged(autojump_clock, fallback):
    mock = MockUpstream([wait(5), "Hi"])
    first = replicas("a", "b", hedge_after=1)
    if fallback:
        first = upstream("http://a", fallback=["b"], hedge_after=1)
    async with supervise(mock, {"a": first, "b": upstream("http://b")}) as sup:
        for n in range(300):
            assert outcome(await sup.complete(f"prompt {n}")) == COMPLETED
    assert 330 <= len(mock.requests) <= 335


async def test_nothing_is_hedged_by_default(autojump_clock):
    mock = MockUpstream([wait(100), "Hi"])
    async with supervise(mock, replicas("a", "b")) as sup:
        assert (await sup.complete("Hi")).end.attempts == 1


@pytest.mark.parametrize("fallback_fails_after", [0.5, 3])
async def test_a_twin_that_fails_does_not_cost_the_first_its_retries(
    autojump_clock, fallback_fails_after
):
    def turn(request):
        if request.url.host == "b":
            return [wait(fallback_fails_after), http_error(401)]
        return "Hi" if request.time else [wait(3), http_error(503)]

    upstreams = {
        "a": upstream("http://a", fallback=["b"], hedge_after=2),
        "b": upstream("http://b"),
    }
    async with supervise(MockUpstream(turn), upstreams, retry=RetryPolicy()) as sup:
        _, result = await read(sup)
    assert (outcome(result), result.end.upstream) == (COMPLETED, "a")


async def test_the_winner_is_the_one_that_status_names_and_whose_clocks_run(autojump_clock):
    upstreams = {
        "a": upstream("http://a", fallback=["plain", "b"], hedge_after=2),
        "plain": upstream("http://plain", "sse"),
        "b": upstream("http://b", timeouts=Timeouts(think=20)),
    }
    mock = hosts(a=[stall()], b=[repeat(think("hm"), every=1)])
    async with supervise(mock, upstreams) as sup:
        handle = await sup.submit("Hi", tools=[{"type": "function", "function": {"name": "f"}}])
        await trio.sleep(10)
        assert sup.statistics().streams[0].upstream == "b"
    assert (outcome(handle.result), trio.current_time()) == (("timed_out", "think"), 20)


async def test_a_twin_on_a_fallback_does_not_hide_a_mistyped_model(autojump_clock):
    mock = hosts(a=[wait(1.5), http_error(404, "model not found")], b=[wait(3), "Cloud"])
    upstreams = {"a": replicas("a", hedge_after=1, fallback=["b"]), "b": replicas("b")}
    async with supervise(mock, upstreams) as sup:
        _, result = await read(sup, model="smoll")
    assert (outcome(result), result.end.upstream, result.text) == (("failed", "http"), "a", "")
    assert "model not found" in result.end.detail
