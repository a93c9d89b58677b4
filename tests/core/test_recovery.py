import itertools

import pytest
import trio

from supervisor import Retry, RetryPolicy, Timeouts, Usage
from supervisor.testing import (
    MockUpstream,
    bad_json,
    call_tool,
    error,
    finish,
    hang_connect,
    http_error,
    raw,
    repeat,
    reset,
    say,
    stall,
    think,
    usage,
)
from tests.harness.streams import COMPLETED, outcome, read, supervise, upstream

DOWN = [http_error(503)]
THOUGHTS = [repeat(think("hm"), every=1)]


def fleet(scripts, retry=None, **settings):
    """A mock and a supervisor for upstreams named as in `scripts`, each with its list of turns.

    The first has `settings`, and the rest as its fallbacks.
    """
    turns = {name: itertools.chain(t, itertools.repeat(t[-1])) for name, t in scripts.items()}
    mock = MockUpstream(lambda request: next(turns[request.url.host]))
    first, *others = scripts
    upstreams = {first: upstream(f"http://{first}", **{"fallback": others} | settings)}
    upstreams |= {name: upstream(f"http://{name}", model=f"{name}-model") for name in others}
    return mock, supervise(mock, upstreams, retry=retry or RetryPolicy())


def hosts(mock):
    return "".join(request.url.host for request in mock.requests)


def retries(chunks):
    return [chunk for chunk in chunks if chunk.type == "retry"]


async def test_back_off_doubles_with_jitter_and_then_falls_back(autojump_clock):
    mock, opening = fleet({"a": [DOWN], "b": [[http_error(401)]], "c": ["Hi"]})
    async with opening as sup:
        chunks, result = await read(sup)
    assert (hosts(mock), result.text, result.end.attempts) == ("aaabc", "Hi", 5)
    assert (result.end.upstream, result.end.model) == ("c", "c-model")
    announced = retries(chunks)
    assert [(r.attempt, r.upstream, r.discard) for r in announced] == [
        (2, "a", False), (3, "a", False), (4, "b", False), (5, "c", False),
    ]  # fmt: skip
    delays = [retry.delay for retry in announced]
    assert 0.5 <= delays[0] <= 1 <= delays[1] <= 2 and delays[2:] == [0, 0]
    assert [r.time for r in mock.requests] == pytest.approx([0, *itertools.accumulate(delays)])
    assert [record.http_status for record in result.end.timeline] == [503, 503, 503, 401, 200]


async def test_the_detail_names_each_upstream_that_failed(autojump_clock):
    _, opening = fleet({"a": [[http_error(401, "Bad key")]], "b": [[http_error(404, "No model")]]})
    async with opening as sup:
        end = (await read(sup))[1].end
    assert end.detail.startswith("b: HTTP 404: No model") and "a: HTTP 401: Bad key" in end.detail


@pytest.mark.parametrize(("hint", "expected"), [(40, "aa"), (700, "ab")])
async def test_a_wait_hint_is_honoured_within_the_budget(autojump_clock, hint, expected):
    busy = [http_error(429, headers={"retry-after": str(hint)})]
    mock, opening = fleet({"a": [busy, "Hi"], "b": ["Hi"]})
    async with opening as sup:
        await sup.complete("Hi")
    assert (hosts(mock), trio.current_time()) == (expected, 40 if hint == 40 else 0)


async def test_a_hint_beyond_the_budget_ends_the_stream_at_once(autojump_clock):
    _, opening = fleet({"a": [[http_error(429, headers={"retry-after": "30"})]]})
    async with opening as sup:
        _, result = await read(sup, timeouts=Timeouts(total=20))
    assert (outcome(result), result.end.cause) == (("failed", "http"), "rate_limit")
    assert trio.current_time() == 0


async def test_all_streams_share_a_429s_wait(autojump_clock):
    mock, opening = fleet({"a": [[http_error(429, headers={"retry-after": "20"})], "Hi"]})
    async with opening as sup:
        await sup.submit("first")
        await trio.sleep(1)
        assert sup.statistics().streams[0].phase == "backoff"
        assert sup.statistics().upstreams["a"].held == 19
        await sup.complete("second")
    refused, first_back, second_back = (request.time for request in mock.requests)
    assert (refused, first_back) == (0, 20)
    assert 20 < second_back < 22


async def test_a_429_for_a_requests_own_key_holds_nobody_else(autojump_clock):
    mock, opening = fleet({"a": [[http_error(429, headers={"retry-after": "20"})], "Hi"]})
    async with opening as sup:
        await sup.submit("first", api_key="mine")
        await trio.sleep(1)
        await sup.complete("second")
    assert [request.time for request in mock.requests] == [0, 1, 20]


async def test_silence_goes_straight_to_a_fallback_if_there_is_one(autojump_clock):
    mock, opening = fleet({"a": [[stall()]], "b": ["Hi"]})
    async with opening as sup:
        await sup.complete("Hi", timeouts=Timeouts(idle=5))
        _, alone = await read(sup, timeouts=Timeouts(idle=5), fallback=[])
    assert (hosts(mock), outcome(alone)) == ("abaaa", ("timed_out", "idle"))


async def test_a_connect_timeout_is_retried(autojump_clock):
    mock, opening = fleet({"a": [[hang_connect()], "Hi"], "b": ["Hi"]})
    async with opening as sup:
        await sup.complete("Hi")
    assert hosts(mock) == "aa"


async def test_fallbacks_are_not_transitive_and_a_request_replaces_them(autojump_clock):
    mock = MockUpstream([http_error(401)])
    upstreams = {
        "a": upstream("http://a", fallback=["b"]),
        "b": upstream("http://b", fallback=["c"]),
        "c": upstream("http://c"),
    }
    async with supervise(mock, upstreams) as sup:
        for fallback in (None, ["c", "a"], []):
            await read(sup, fallback=fallback)
    assert hosts(mock) == "ab" + "ac" + "a"


async def test_a_fallback_that_cannot_express_the_request_is_skipped(autojump_clock):
    mock = MockUpstream(lambda request: DOWN if request.url.host == "a" else "Hi")
    upstreams = {
        "a": upstream("http://a", fallback=["b", "c"]),
        "b": upstream("http://b", "sse"),
        "c": upstream("http://c"),
    }
    async with supervise(mock, upstreams) as sup:
        await sup.complete("Hi", tools=[{"type": "function", "function": {"name": "f"}}])
    assert hosts(mock) == "ac"


async def test_overrides_reach_the_first_upstream_only(autojump_clock):
    mock, opening = fleet({"a": [[http_error(401)]], "b": ["Hi"]}, params={"seed": 1, "top_p": 1})
    async with opening as sup:
        params = {"max_tokens": 9, "seed": 2, "top_k": 3}
        await sup.complete("Hi", model="mine", api_key="sk-mine", params=params)
    first, second = mock.requests
    assert [first.json[k] for k in ("model", "seed", "top_p", "max_tokens")] == ["mine", 2, 1, 9]
    assert (second.json["model"], second.json["max_tokens"]) == ("b-model", 9)
    assert (first.json["top_k"], second.json["seed"]) == (3, 2)
    assert "top_k" not in second.json and "authorization" not in second.headers


async def test_reasoning_is_discarded_without_asking(autojump_clock):
    _, opening = fleet({"a": [[think("old"), reset()], [think("new"), "Hi"]]})
    async with opening as sup:
        chunks, result = await read(sup)
    assert ([r.discard for r in retries(chunks)], result.reasoning) == ([True], "new")


async def test_after_an_answer_the_default_depends_on_who_reads(autojump_clock):
    _, opening = fleet({"a": [["Hel", reset()], "Hello"] * 3})
    async with opening as sup:
        assert (await sup.complete("Hi")).text == "Hello"
        assert (await (await sup.submit("Hi")).wait()).text == "Hello"
        _, result = await read(sup)
    assert (outcome(result), result.text) == (("failed", "truncated"), "Hel")


async def test_continue_sends_the_partial_and_repeats_nothing(autojump_clock):
    turns = [["One", reset()], [" two", reset()], [" three"]]
    mock, opening = fleet({"a": turns}, prefill=True)
    async with opening as sup:
        chunks, result = await read(sup, recover="continue")
    assert (outcome(result), result.text) == (COMPLETED, "One two three")
    assert [r.discard for r in retries(chunks)] == [False, False]
    assert mock.requests[2].json["messages"][-1] == {"role": "assistant", "content": "One two"}


@pytest.mark.parametrize(
    ("dialect", "prefill", "second"),
    [("openai", "mistral", say("On", "e ", "two")), ("anthropic", True, say(" two"))],
)
async def test_a_continuation_that_echoes_is_trimmed(autojump_clock, dialect, prefill, second):
    mock = MockUpstream(["One ", reset()], [second])
    async with supervise(
        mock, upstream("http://a", dialect, prefill=prefill), retry=RetryPolicy()
    ) as sup:
        assert (await sup.complete("Hi", recover="continue")).text == "One two"


@pytest.mark.parametrize(
    ("turn", "prefill"),
    [(["a"], False), (["a", call_tool("f", "{")], True), (["a", bad_json(), "b"], True)],
    ids=["no prefill", "half a call", "a hole"],
)
async def test_what_cannot_be_continued_fails(autojump_clock, turn, prefill):
    mock, opening = fleet({"a": [[*turn, reset()]], "b": ["Hi"]}, prefill=prefill)
    async with opening as sup:
        _, result = await read(sup, recover="continue")
    assert (result.end.status, hosts(mock)) == ("failed", "a")


async def test_a_malformed_event_is_announced_and_the_rest_delivered(autojump_clock):
    mock, opening = fleet({"a": [["a", bad_json(), "b"]], "b": ["Hi"]})
    async with opening as sup:
        chunks, result = await read(sup, recover="restart")
    assert [chunk.type for chunk in chunks] == ["text", "gap", "text", "end"]
    assert (outcome(result), result.text, hosts(mock)) == (("failed", "malformed"), "ab", "a")


async def test_usage_is_summed_over_the_attempts_that_reported_any(autojump_clock):
    spoiled = ["a", usage(3, 4), finish(marker=False), error("Oops")]
    _, opening = fleet({"a": [spoiled, DOWN, ["b", usage(10, 20)], [http_error(400)]]})
    async with opening as sup:
        assert (await sup.complete("Hi")).end.usage == Usage(13, 24)
        assert (await read(sup))[1].end.usage is None


async def test_an_overthinker_is_handed_over_once_with_a_fresh_budget(autojump_clock):
    scripts = {"a": [THOUGHTS], "b": [[say("H", "i", every=1)], THOUGHTS]}
    mock, opening = fleet(scripts, fallback=[], on_think_timeout="b", timeouts=Timeouts(think=30))
    async with opening as sup:
        chunks, result = await read(sup)
        assert retries(chunks) == [Retry(len(chunks) - 3, 2, "b", "think", 0, True)]
        assert (result.text, result.reasoning) == ("Hi", "")

        _, result = await read(sup, timeouts=Timeouts(think=10))
        assert (outcome(result), result.end.timings.think) == (("timed_out", "think"), 20)
        await read(sup, fallback=[])
    assert hosts(mock) == "ab" + "ab" + "a"


async def test_a_stream_that_has_answered_is_not_handed_over(autojump_clock):
    mock, opening = fleet({"a": [["Hi", *THOUGHTS]], "b": ["Hi"]}, on_think_timeout="b")
    async with opening as sup:
        _, result = await read(sup, recover="restart")
    assert (outcome(result), hosts(mock)) == (("timed_out", "think"), "a")


async def test_an_upstream_that_keeps_failing_cools_down(autojump_clock):
    policy = RetryPolicy(attempts=2, cooldown_after=3, cooldown=60)
    mock, opening = fleet({"a": [DOWN] * 5 + ["Hi"], "b": ["Hi"]}, policy)

    async def route(**fields):
        mock.requests.clear()
        await read(sup, **fields)
        return hosts(mock)

    async with opening as sup:
        assert [await route() for _ in range(3)] == ["aab", "ab", "b"]
        assert sup.statistics().upstreams["a"].cooldown == 60
        assert await route(fallback=[]) == "aa"
        await trio.sleep(61)
        assert [await route() for _ in range(2)] == ["a", "a"]


async def test_a_requests_own_mistakes_cool_nothing_down(autojump_clock):
    policy = RetryPolicy(attempts=1, cooldown_after=1)
    _, opening = fleet({"a": [[stall()], [http_error(400)], [http_error(401)], DOWN]}, policy)
    async with opening as sup:
        for fields in (
            {"timeouts": Timeouts(idle=0.1)},
            {},
            {"api_key": "wrong"},
            {"model": "huge"},
        ):
            await read(sup, **fields)
            assert sup.statistics().upstreams["a"].cooldown == 0


async def test_a_cancel_cuts_a_back_off_short(autojump_clock):
    _, opening = fleet({"a": [[http_error(503, headers={"retry-after": "100"})]]})
    async with opening as sup, sup.stream("Hi") as stream:
        assert (await anext(stream)).delay == 100
    assert (outcome(stream.result), trio.current_time()) == (("cancelled", "client"), 0)


async def test_a_wait_longer_than_the_budget_sends_later_streams_to_the_fallback(autojump_clock):
    mock, opening = fleet({"a": [[http_error(429, headers={"retry-after": "3600"})]], "b": ["Hi"]})
    async with opening as sup:
        for _ in range(3):
            await sup.complete("Hi")
    assert (hosts(mock), trio.current_time()) == ("abbb", 0)


async def test_waiting_for_a_place_between_attempts_is_not_thinking(autojump_clock):
    scripts = {"a": [DOWN, [say("x", "y", every=100)]], "b": ["Hi"]}
    _, opening = fleet(scripts, fallback=[], on_think_timeout="b", concurrency=1)
    async with opening as sup:
        waiting = await sup.submit("first", timeouts=Timeouts(think=10))
        await sup.submit("takes the place")
        end = (await waiting.wait()).end
    assert (end.upstream, end.timings.think < 2, end.timings.queued > 98) == ("a", True, True)


async def test_a_dead_attempts_opaque_state_is_discarded(autojump_clock):
    block = b'"index":0,"content_block":{"type":"redacted_thinking","data":"dead"}'
    events = b'data: {"type":"content_block_start",%s}\n\n' % block
    events += b'data: {"type":"content_block_stop","index":0}\n\n'
    mock = MockUpstream([raw(events), reset()], "Hi")
    async with supervise(mock, upstream(dialect="anthropic"), retry=RetryPolicy()) as sup:
        chunks, result = await read(sup)
    assert (chunks[0].type, result.message) == ("opaque", {"role": "assistant", "content": "Hi"})


async def test_an_echo_that_does_not_come_is_never_guessed_at(autojump_clock):
    _, opening = fleet({"a": [["Then we left. ", reset()], "They stayed."]}, prefill="mistral")
    async with opening as sup:
        _, result = await read(sup, recover="continue")
    assert (outcome(result), result.text) == (("failed", "malformed"), "Then we left. ")


async def test_a_long_prompt_reaches_the_fallback_and_a_sink_whole(autojump_clock):
    prompt, seen = 'A "line" 😀\n' * 5000, []

    async def sink(info, chunks):
        seen.append((info.request.prompt, info.request.system))

    mock, supervising = fleet({"a": [DOWN], "b": [[say("Hi")]]})
    async with supervising as sup:
        _, result = await read(sup, prompt, system="Be brief", sinks=[sink])
        assert outcome(result) == COMPLETED
        # With no sink, nothing asks for the request until the fallback does.
        await read(sup, prompt, system="Be brief", upstream="a", fallback=["b"])
    assert seen == [(prompt, "Be brief")]
    said = {tuple(m["content"] for m in request.json["messages"]) for request in mock.requests}
    assert said == {("Be brief", prompt)}
