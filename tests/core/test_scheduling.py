"""The queue while its upstreams are down, busy or rate-limited."""

import collections
import contextlib
import math

import httpx
import pytest
import trio

from supervisor import Limits, Refused, RetryPolicy, StreamError, Timeouts
from supervisor.testing import MockUpstream, http_error, reset, stall, wait
from tests.harness.streams import COMPLETED, outcome, read, replicas, supervise, upstream

RETRY = RetryPolicy()
DOWN = [http_error(503)]


def answer(seconds=1):
    return [wait(seconds), "Hi"]


def limited(seconds):
    return [http_error(429, headers={"retry-after": str(seconds)})]


def prompt_of(request):
    return request.json["messages"][0]["content"]


def by_host(mock):
    return collections.Counter(request.url.host for request in mock.requests)


async def submit(sup, count, **fields):
    return [await sup.submit(f"prompt {n}", **fields) for n in range(count)]


async def ended(handle):
    with contextlib.suppress(StreamError):
        await handle.wait()
    return handle.result


async def outcomes(handles):
    return collections.Counter([outcome(await ended(handle)) for handle in handles])


class NotListening(httpx.AsyncBaseTransport):
    """Refuses connections until the time `until`."""

    def __init__(self, mock, until):
        self.mock, self.until, self.refused = mock, until, 0

    async def handle_async_request(self, request):
        if trio.current_time() < self.until:
            self.refused += 1
            raise httpx.ConnectError("connection refused")
        return await self.mock.handle_async_request(request)


@pytest.mark.parametrize(("status", "start"), [(503, 0), (503, 30), (500, 30)])
async def test_a_deep_queue_pauses_for_an_outage(autojump_clock, status, start):
    def is_out(time):
        return start <= time < start + 15

    mock = MockUpstream(lambda request: [http_error(status)] if is_out(request.time) else answer())
    async with supervise(mock, upstream(concurrency=4), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 1000)) == {COMPLETED: 1000}
    assert sum(is_out(request.time) for request in mock.requests) < 30
    # The work itself takes 250 s.
    assert trio.current_time() < 275


async def test_a_stream_that_joins_an_old_outage_gets_its_whole_wait(autojump_clock):
    transport = NotListening(MockUpstream(answer()), until=1000)
    async with supervise(transport, upstream(concurrency=4), retry=RETRY) as sup:
        early = await submit(sup, 1)
        await trio.sleep(940)
        assert await outcomes(await submit(sup, 100)) == {COMPLETED: 100}
        assert await outcomes(early) == {("failed", "connect"): 1}


@pytest.mark.parametrize("concurrency", [1, 2, 4])
@pytest.mark.parametrize("failure", [[stall()], [wait(60), http_error(504)]])
async def test_a_slow_outage_costs_none_of_its_first_witnesses(
    autojump_clock, failure, concurrency
):
    mock = MockUpstream(lambda request: failure if request.time < 800 else answer())
    async with supervise(mock, upstream(concurrency=concurrency), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 20)) == {COMPLETED: 20}


@pytest.mark.parametrize("failure", [DOWN, [http_error(500)], [reset()]])
async def test_a_retry_waits_for_a_busy_replica_rather_than_a_broken_one(autojump_clock, failure):
    mock = MockUpstream(lambda request: failure if request.url.host == "b" else answer(20))
    async with supervise(mock, replicas("a", "b", concurrency=1), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 3, max_outage="off")) == {COMPLETED: 3}


async def test_one_owners_streams_go_in_order_whatever_they_ask(autojump_clock):
    mock, kinds = MockUpstream(answer()), [{}, {}, {"max_outage": 5}, {"timeouts": {"think": 30}}]
    async with supervise(mock, upstream(concurrency=1)) as sup:
        for n in range(12):
            await sup.submit(str(n), **kinds[n % 4])
    assert list(map(prompt_of, mock.requests)) == [str(n) for n in range(12)]


async def test_answers_that_were_under_way_do_not_end_an_outage(autojump_clock):
    def restarting(request):
        if request.time < 1:
            return [wait(len(mock.requests)), "Hi", wait(0.5), "!"]
        return [wait(0.1), http_error(500)] if request.time < 40 else answer()

    mock = MockUpstream(restarting)
    async with supervise(mock, retry=RETRY) as sup:
        handles = await submit(sup, 30)
        await trio.sleep(1)
        handles += await submit(sup, 6)
        assert await outcomes(handles) == {COMPLETED: 36}


async def test_a_server_that_breaks_off_every_answer_is_out(autojump_clock):
    def crashing(request):
        return [wait(0.1), "H", wait(0.1), reset()] if request.time < 60 else answer()

    async with supervise(MockUpstream(crashing), upstream(concurrency=4), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 100)) == {COMPLETED: 100}


async def test_after_one_crash_the_first_token_resumes_the_queue(autojump_clock):
    def crashed_once(request):
        return [wait(1), "H", wait(9), reset()] if request.time < 10 else ["H", wait(100), "i"]

    async with supervise(MockUpstream(crashed_once), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 20)) == {COMPLETED: 20}
    assert trio.current_time() < 120


@pytest.mark.parametrize("count", [1, 4, 300])
async def test_a_queue_waits_for_a_server_that_is_not_up_yet(autojump_clock, count):
    transport = NotListening(MockUpstream(answer()), until=20)
    async with supervise(transport, upstream(concurrency=4), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, count)) == {COMPLETED: count}
    assert transport.refused < 30
    assert transport.mock.requests[0].time < 31


@pytest.mark.parametrize("count", [1, 50])
async def test_an_outage_longer_than_the_think_budget_is_still_only_queueing(autojump_clock, count):
    transport = NotListening(MockUpstream(answer()), until=800)
    async with supervise(transport, upstream(concurrency=4), retry=RETRY) as sup:
        handles = await submit(sup, count, timeouts=Timeouts(think=30, total=60))
        await trio.sleep(400)
        assert sup.statistics().upstreams["mock"].replicas[0].health == "down"
        assert {stream.waiting_for for stream in sup.statistics().streams} <= {"outage", None}
        assert await outcomes(handles) == {COMPLETED: count}
        assert sup.statistics().upstreams["mock"].replicas[0].health == "up"
    for handle in handles:
        timings = handle.result.end.timings
        assert timings.queued > 790 and timings.total < 12


async def test_the_queue_fails_once_an_outage_outlasts_max_outage(autojump_clock):
    policy = RetryPolicy(max_outage="2m")
    async with supervise(MockUpstream(DOWN), upstream(concurrency=4), retry=policy) as sup:
        handles = await submit(sup, 50)
        await trio.sleep(119)
        assert len(sup.statistics().streams) == 50
        assert await outcomes(handles) == {("failed", "http"): 50}
    assert trio.current_time() < 180


async def test_somebody_who_waits_for_the_answer_fails_within_seconds(autojump_clock):
    async with supervise(MockUpstream(DOWN), upstream(concurrency=4), retry=RETRY) as sup:
        handles = await submit(sup, 100)
        await trio.sleep(60)
        _, result = await read(sup)
        assert (outcome(result), result.end.attempts) == (("failed", "http"), 3)
        impatient = await sup.submit("Hi", max_outage="off")
        assert outcome(await ended(impatient)) == ("failed", "http")
        assert trio.current_time() < 70
        for handle in handles:
            handle.cancel()


@pytest.mark.parametrize("breakage", [[http_error(500)], DOWN, [reset()], [stall()]])
@pytest.mark.parametrize("concurrency", [1, 4])
async def test_a_request_that_breaks_a_healthy_server_pauses_nobody(
    autojump_clock, breakage, concurrency
):
    mock = MockUpstream(lambda request: breakage if prompt_of(request) == "poison" else answer())
    server = upstream(concurrency=concurrency, timeouts=Timeouts(idle=3))
    async with supervise(mock, server, retry=RETRY) as sup:
        poison = await sup.submit("poison")
        assert await outcomes(await submit(sup, 40)) == {COMPLETED: 40}
        assert trio.current_time() <= (40 + 9) / concurrency + 2
        end = (await ended(poison)).end
    assert end.status != "completed" and end.attempts == 3


def poisoned(breakage):
    def turn(request):
        is_bad = request.url.host != "b" and prompt_of(request) == "poison"
        return breakage if is_bad else answer()

    return MockUpstream(turn)


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize("count", [2, 6, 30])
async def test_a_run_of_bad_requests_does_not_pass_for_an_outage(autojump_clock, status, count):
    mock = poisoned([http_error(status)])
    async with supervise(mock, upstream(concurrency=4), retry=RETRY) as sup:
        bad = [await sup.submit("poison") for _ in range(count)]
        assert await outcomes(await submit(sup, 200)) == {COMPLETED: 200}
        assert trio.current_time() < 70
        assert await outcomes(bad) == {("failed", "http"): count}
    assert trio.current_time() < 90 and len(mock.requests) < 200 + 8 * count


@pytest.mark.parametrize("status", [500, 503])
async def test_bad_requests_do_not_keep_others_at_the_fallback(autojump_clock, status):
    upstreams = {"a": upstream("http://a", fallback=["b"]), "b": upstream("http://b")}
    async with supervise(poisoned([http_error(status)]), upstreams, retry=RETRY) as sup:
        bad = [await sup.submit("poison", fallback=[], owner="x") for _ in range(6)]
        served = ""
        for _ in range(30):
            await trio.sleep(9)
            served += (await sup.complete("Hi", owner="y")).end.upstream
        assert await outcomes(bad) == {("failed", "http"): 6}
    assert served.endswith("a" * 15) and trio.current_time() == 300


async def test_a_request_that_alone_gets_429s_holds_the_others_once(autojump_clock):
    async with supervise(poisoned(limited(30)), upstream(concurrency=4), retry=RETRY) as sup:
        bad = await sup.submit("poison")
        assert await outcomes(await submit(sup, 100)) == {COMPLETED: 100}
        assert trio.current_time() < 100
        bad.cancel()


@pytest.mark.parametrize("failure", [[http_error(500)], DOWN, ["Half", wait(0.5), reset()]])
async def test_a_server_that_comes_and_goes_fails_no_stream(autojump_clock, failure):
    def turn(request):
        # It settles before the queue has too few streams left to bear witness.
        is_out = request.time % 20 >= 10 and request.time < 90
        return failure if is_out else answer()

    async with supervise(MockUpstream(turn), upstream(concurrency=4), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 250)) == {COMPLETED: 250}


async def test_a_probe_that_hangs_is_not_the_only_one(autojump_clock):
    mock = MockUpstream(lambda r: DOWN if r.time < 30 else [stall()] if r.time < 58 else answer())
    async with supervise(mock, upstream(concurrency=8), retry=RETRY) as sup:
        handles = await submit(sup, 40)
        await trio.sleep(120)
        assert len(sup.statistics().streams) <= 4
        assert await outcomes(handles) == {COMPLETED: 40}


@pytest.mark.parametrize("status", [401, 404])
@pytest.mark.parametrize("model", [None, "chosen"])
async def test_a_replica_that_lacks_the_key_or_the_model_costs_no_stream(
    autojump_clock, status, model
):
    mock = MockUpstream(lambda r: [http_error(status)] if r.url.host == "a" else answer())
    async with supervise(mock, replicas("a", "b", concurrency=2), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 60, model=model)) == {COMPLETED: 60}


async def test_a_replica_that_once_lacked_the_model_restarts_no_answer(autojump_clock):
    scripts = iter([[http_error(404)], DOWN, ["Half", reset()], ["Whole"]])
    mock = MockUpstream(lambda request: next(scripts))
    async with supervise(mock, replicas("a", "b"), retry=RetryPolicy(attempts=5)) as sup:
        _, result = await read(sup, recover="fail")
    assert [request.url.host for request in mock.requests] == ["a", "b", "a"]
    assert (outcome(result), result.text) == (("failed", "truncated"), "Half")


async def test_what_every_replica_lacks_is_asked_once_of_each(autojump_clock):
    mock = MockUpstream([http_error(404, "model 'smoll' not found")])
    async with supervise(mock, replicas("a", "b", "c"), retry=RETRY) as sup:
        _, result = await read(sup, model="smoll")
    assert (outcome(result), by_host(mock)) == (("failed", "http"), dict.fromkeys("abc", 1))


@pytest.mark.parametrize("hedge_after", [None, 2])
async def test_a_silent_replica_is_shunned(autojump_clock, hedge_after):
    mock = MockUpstream(lambda request: [stall()] if request.url.host == "a" else answer())
    async with supervise(mock, replicas("a", "b", hedge_after=hedge_after), retry=RETRY) as sup:
        for n in range(60):
            await sup.complete(f"prompt {n}")
    assert by_host(mock)["a"] == 2


async def test_a_queue_moves_to_a_narrow_fallback_and_back(autojump_clock):
    def turn(request):
        return DOWN if request.url.host == "a" and 20 < request.time < 700 else answer(10)

    mock = MockUpstream(turn)
    upstreams = {
        "a": upstream("http://a", fallback=["b"], concurrency=8),
        "b": upstream("http://b", concurrency=2),
    }
    async with supervise(mock, upstreams, retry=RETRY) as sup:
        handles = await submit(sup, 200, timeouts=Timeouts(think=60))
        assert await outcomes(handles) == {COMPLETED: 200}
    served = collections.Counter(handle.result.end.upstream for handle in handles)
    assert served["b"] > 120 and served["a"] > 50
    assert {request.url.host for request in mock.requests if request.time > 750} == {"a"}


async def test_a_long_hold_sends_the_queue_to_a_free_fallback_at_once(autojump_clock):
    mock = MockUpstream(lambda request: limited(3600) if request.url.host == "a" else answer())
    upstreams = {
        "a": upstream("http://a", fallback=["b"], concurrency=1),
        "b": upstream("http://b"),
    }
    async with supervise(mock, upstreams, retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 6)) == {COMPLETED: 6}
    assert (by_host(mock), trio.current_time()) == ({"a": 1, "b": 6}, 1)


def per_second(rate):
    counts = collections.Counter()

    def admits(now):
        counts[math.floor(now)] += 1
        return counts[math.floor(now)] <= rate

    return admits


def token_bucket(rate):
    tokens, last = rate, 0

    def admits(now):
        nonlocal tokens, last
        tokens, last = min(rate, tokens + (now - last) * rate), now
        if admitted := tokens >= 1:
            tokens -= 1
        return admitted

    return admits


@pytest.mark.parametrize("limiter", [per_second, token_bucket])
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(("count", "rate"), [(200, 20), (200, 3), (500, 50)])
async def test_429s_teach_a_pace(autojump_clock, limiter, attached, count, rate):
    admits, ends, paces = limiter(rate), [], []
    mock = MockUpstream(lambda request: answer(0.1) if admits(request.time) else limited(1))

    async def run():
        result = (await read(sup))[1] if attached else await (await sup.submit("Hi")).wait()
        ends.append(outcome(result))
        paces.append(sup.statistics(limit=0).upstreams["mock"].pace)

    async with supervise(mock, retry=RETRY) as sup, trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(run)
    assert ends == [COMPLETED] * count
    assert trio.current_time() < 1.5 * count / rate
    # The first burst cannot be helped.
    assert len(mock.requests) < 2.1 * count
    assert rate / 4 < paces[-1] < 2 * rate


async def test_a_429_for_a_chosen_model_holds_only_that_model(autojump_clock):
    def turn(request):
        return limited(60) if request.json["model"] == "big" and request.time < 60 else "Hi"

    mock = MockUpstream(turn)
    async with supervise(mock, retry=RETRY) as sup:
        held = [await sup.submit("Hi", model="big")]
        await trio.sleep(1)
        held.append(await sup.submit("Hi", model="big"))
        await sup.complete("Hi")
        await sup.complete("Hi", model="small")
        assert trio.current_time() == 1
        assert sup.statistics().streams[-1].waiting_for == "rate_limit"
        assert await outcomes(held) == {COMPLETED: 2}
    assert [r.time >= 60 for r in mock.requests if r.json["model"] == "big"] == [False, True, True]


@pytest.mark.parametrize("status", [500, 503])
async def test_an_outage_of_a_chosen_model_pauses_only_that_model(autojump_clock, status):
    def is_out(request):
        return request.json["model"] == "big" and request.time < 600

    mock = MockUpstream(lambda request: [http_error(status)] if is_out(request) else answer())
    upstreams = {
        "a": upstream("http://a", concurrency=4, fallback=["b"]),
        "b": upstream("http://b"),
    }
    async with supervise(mock, upstreams, retry=RETRY) as sup:
        handles = await submit(sup, 200, model="big", fallback=[])
        for model in (None, "small") * 5:
            await trio.sleep(50)
            end = (await sup.complete("Hi", model=model)).end
            assert (end.upstream, end.timings.queued) == ("a", 0)
        assert await outcomes(handles) == {COMPLETED: 200}
    assert sum(map(is_out, mock.requests)) < 150
    assert trio.current_time() < 670


async def test_a_full_queue_refuses_only_the_owner_who_holds_most(autojump_clock):
    upstreams = {"a": upstream("http://a", concurrency=1), "b": upstream("http://b", concurrency=1)}
    async with supervise(MockUpstream(answer()), upstreams, limits=Limits(queue=20)) as sup:
        handles = await submit(sup, 21, owner="greedy")
        with pytest.raises(Refused, match="the queue is full"):
            await sup.submit("Hi", owner="greedy")
        others = await submit(sup, 3, owner="other", upstream="b")
        others += await submit(sup, 1, owner="third")
        assert await outcomes(others) == {COMPLETED: 4}
        assert trio.current_time() == 3
        assert await outcomes(handles) == {COMPLETED: 21}


async def test_streams_that_wait_out_a_429_hold_no_slot(autojump_clock):
    mock = MockUpstream(lambda r: limited(100) if r.url.host == "a" and r.time < 100 else "Hi")
    upstreams = {"a": upstream("http://a"), "b": upstream("http://b")}
    async with supervise(mock, upstreams, retry=RETRY, limits=Limits(streams=4)) as sup:
        handles = await submit(sup, 8)
        await trio.sleep(1)
        await sup.complete("Hi", upstream="b")
        assert trio.current_time() == 1
        assert await outcomes(handles) == {COMPLETED: 8}


async def test_refusals_spend_none_of_requests_per_minute(autojump_clock):
    mock, server = MockUpstream(answer()), upstream(requests_per_minute=3)
    async with supervise(mock, server, limits=Limits(streams=1, queue=1)) as sup:
        handles = await submit(sup, 2)
        for _ in range(3):
            with pytest.raises(Refused, match="the queue is full"):
                await sup.submit("Hi")
        await outcomes(handles)
        await sup.complete("Hi")
        await sup.complete("Hi")
    assert [request.time for request in mock.requests] == [0, 1, 2, 60]


async def test_replicas_share_the_work(autojump_clock):
    mock = MockUpstream(answer())
    async with supervise(mock, replicas("a", "b", concurrency=1)) as sup:
        handles = await submit(sup, 4)
        await trio.sleep(0.5)
        assert [replica.active for replica in sup.statistics().upstreams["mock"].replicas] == [1, 1]
        assert [s.waiting_for for s in sup.statistics().streams[2:]] == ["concurrency"] * 2
        assert await outcomes(handles) == {COMPLETED: 4}
    assert (by_host(mock), trio.current_time()) == ({"a": 2, "b": 2}, 2)
    hosts = {prompt_of(request): request.url.host for request in mock.requests}
    for n, handle in enumerate(handles):
        assert "ab"[handle.result.end.timeline[0].replica] == hosts[f"prompt {n}"]


async def test_a_conversation_stays_on_the_replica_that_has_it_cached(autojump_clock):
    mock = MockUpstream(answer())
    async with supervise(mock, replicas("a", "b", "c")) as sup:
        for opening in ("one", "two"):
            messages = [{"role": "user", "content": opening}]
            for _ in range(3):
                result = await sup.complete(messages=messages)
                messages += result.message, {"role": "user", "content": "Go on"}
    assert "".join(request.url.host for request in mock.requests) == "aaabbb"


@pytest.mark.parametrize("breakage", [DOWN, [reset()], [stall()]])
async def test_a_retry_goes_to_another_replica_at_once(autojump_clock, breakage):
    mock = MockUpstream(lambda request: breakage if request.url.host == "a" else "Hi")
    server = replicas("a", "b", timeouts=Timeouts(idle=5), fallback=["c"])
    async with supervise(mock, {"mock": server, "c": upstream("http://c")}, retry=RETRY) as sup:
        chunks, result = await read(sup)
    assert (chunks[0].type, chunks[0].delay) == ("retry", 0)
    assert [(a.upstream, a.replica) for a in result.end.timeline] == [("mock", 0), ("mock", 1)]


async def test_a_retry_waits_for_a_busy_replica_rather_than_an_unreachable_one(autojump_clock):
    class OneIsGone(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            if request.url.host == "b":
                raise httpx.ConnectError("connection refused")
            return await mock.handle_async_request(request)

    mock = MockUpstream(answer())
    async with supervise(OneIsGone(), replicas("a", "b", concurrency=1), retry=RETRY) as sup:
        assert await outcomes(await submit(sup, 20, max_outage="off")) == {COMPLETED: 20}


async def test_a_dead_replica_costs_no_stream_and_is_used_again_once_it_is_back(autojump_clock):
    mock = MockUpstream(lambda r: DOWN if r.url.host == "a" and r.time < 100 else answer())
    async with supervise(mock, replicas("a", "b", concurrency=2), retry=RETRY) as sup:
        handles = await submit(sup, 400, max_outage="off")
        assert await outcomes(handles) == {COMPLETED: 400}
    assert sum(r.url.host == "a" and r.time < 100 for r in mock.requests) < 12
    assert sum(r.url.host == "a" and r.time >= 100 for r in mock.requests) > 50


@pytest.mark.parametrize(
    ("failure", "fields", "hosts"),
    [
        (http_error(400), {}, "a"),
        (http_error(413, body="Request Entity Too Large"), {}, "a"),
        (http_error(422), {}, "a"),
        (http_error(400, code="content_policy_violation"), {}, "a"),
        (http_error(404, "model 'smoll' not found"), {"model": "smoll"}, "a"),
        (http_error(404, "model 'm' not found"), {}, "ab"),
        (http_error(400, code="context_length_exceeded"), {}, "ab"),
        (http_error(401), {}, "ab"),
    ],
)
async def test_a_requests_own_mistake_does_not_fall_back(autojump_clock, failure, fields, hosts):
    mock = MockUpstream(lambda request: [failure] if request.url.host == "a" else "Hi")
    upstreams = {"a": upstream("http://a", fallback=["b"]), "b": upstream("http://b")}
    async with supervise(mock, upstreams, retry=RETRY) as sup:
        result = await ended(await sup.submit("Hi", **fields))
    assert "".join(request.url.host for request in mock.requests) == hosts
    assert outcome(result) == (COMPLETED if hosts == "ab" else ("failed", "http"))
