"""Budgets, under parallel requests, hang-ups, a crash and the calendar."""

import calendar
import contextlib
import random
import signal
import time
from collections import Counter

import attrs
import pytest
import trio

from supervisor import Config, Price, Refused, Request, RetryPolicy
from supervisor.config import Budget, HttpConfig, JournalConfig, KeyConfig
from supervisor.journal.journal import open_journal
from supervisor.opening import open_supervisor
from supervisor.service.streams import StreamService
from supervisor.testing import MockUpstream, cut, http_error, repeat, say, stall, usage, wait
from tests.cli.running import streamsup
from tests.gateway.door import chat_bytes, events, read_until
from tests.gateway.test_keys import auth, code, key, reload, start
from tests.harness.daemon import eventually
from tests.harness.streams import upstream

# A cent for each token.
PRICE = "price = { input = 10000, output = 10000 }"
AS_ANN = (b"door-token-5f1c", b"token-of-ann")


def prompt(tokens):
    return [{"role": "user", "content": "word" * tokens}]


def answer(tokens):
    return say(*["word"] * tokens)


async def spent(door):
    [budget] = (await door.daemon.ask(op="usage"))["budgets"]
    return budget["spent"]


@pytest.mark.parametrize(("asked", "answered"), [(10, 90), (20_000, 10)])
async def test_parallel_requests_do_not_overspend(door, asked, answered):
    each = (asked + answered) / 100
    turn = [usage(asked, answered), answer(answered)]
    await door.open(turn, extra=PRICE, http=key("ann", f"budget = {{ day = {10 * each} }}"))
    request, replies = chat_bytes(messages=prompt(asked)).replace(*AS_ANN), Counter()

    async def ask():
        async with door.connect(request) as client:
            reply = await read_until(client, b"}}")
        replies[int(reply.split()[1]), b"insufficient_quota" in reply] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(ask)
    assert replies == {(200, False): 10, (429, True): 190}
    assert (len(door.mock.requests), await spent(door)) == (10, pytest.approx(10 * each))


@pytest.mark.parametrize(("asked", "answered"), [(10, 90), (20_000, 10)])
async def test_hanging_up_before_the_usage_does_not_overspend(door, asked, answered):
    each = (asked + answered) / 100
    turn = [answer(answered - 1), "last", stall()]
    await door.open(turn, extra=PRICE, http=key("ann", f"budget = {{ month = {10 * each} }}"))
    request = chat_bytes(messages=prompt(asked), stream=True).replace(*AS_ANN)

    async def ask():
        async with door.connect(request) as client:
            seen = b""
            while b'"last"' not in seen and b"insufficient_quota" not in seen:
                seen += await read_until(client, b"}")

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(ask)
    await eventually(lambda: door.daemon.log.count("end=cancelled") == len(door.mock.requests))
    # By the upstream's count, and not by ours.
    assert 10 <= len(door.mock.requests) <= 12
    [group] = (await door.daemon.ask(op="usage"))["groups"]
    assert group["cost"] == pytest.approx(await spent(door))
    assert group["cost_estimated"] == len(door.mock.requests)


async def test_an_endless_answer_is_ended(door):
    turn = [repeat("word", every=0.001)]
    await door.open(turn, extra=PRICE, http=key("ann", "budget = { day = 2 }"))
    *said, last = events((await door.chat(auth("ann"), stream=True)).text)
    assert (last["error"]["code"], len(said) > 150) == ("insufficient_quota", True)
    await eventually(lambda: door.mock.open_connections == 0)
    assert await spent(door) >= 2.2
    [record] = (await door.daemon.ask(op="list"))["streams"]
    assert (record["end"]["status"], record["end"]["reason"]) == ("failed", "budget")


async def test_spending_survives_a_kill(door, monkeypatch):
    turns = [usage(10, 90), "Hi."], [usage(10, 90), "Hi."], [stall()]
    await door.open(*turns, extra=PRICE, http=key("ann", "budget = { day = 3 }"))
    for _ in range(2):
        assert (await door.chat(auth("ann"))).status_code == 200
        await door.daemon.stop(signal.SIGKILL)
        await door.daemon.start()
    assert await spent(door) == pytest.approx(2)

    # So does that of a stream that was running.
    await start(door, "ann", prompt="word" * 100)
    await eventually(lambda: len(door.mock.requests) == 3)
    await door.daemon.ask(op="list")
    await door.daemon.stop(signal.SIGKILL)
    await door.daemon.start()
    reply = await door.chat(auth("ann"))
    assert (code(reply), reply.headers["x-should-retry"]) == ((429, "insufficient_quota"), "false")
    assert (int(reply.headers["retry-after"]) + time.time() + 600) % 86400 < 1200
    assert "T00:00:00Z" in reply.text
    assert (
        'budget_spent_dollars{owner="key:ann",period="day"} 3.'
        in (await door.request("GET", "/metrics")).text
    )
    monkeypatch.setenv("STREAMSUP_CONFIG", str(door.daemon.config))
    assert "$3.00 a day" in (await streamsup("usage", "--by", "user")).out


async def test_a_budget_needs_a_price_that_cannot_be_dodged(door):
    settings = f'fallback = ["gemini"]\n{PRICE}'
    await door.open([http_error(503)], extra=settings, http=key("ann", "budget = { day = 1 }"))
    reply = await door.chat(auth("ann"), model="gemini")
    assert (code(reply), "price of gemini/m is unknown" in reply.text) == ((403, "forbidden"), True)
    for params in ({"stream_options": None}, {"stream_options": {"include_usage": False}}):
        assert code(await start(door, "ann", params=params)) == (403, "forbidden")
    reply = await door.chat(auth("ann"), messages=prompt(200))
    assert (code(reply), "the whole budget" in reply.text) == ((429, "insufficient_quota"), True)
    assert door.mock.requests == []
    quiet = {"stream": True, "stream_options": {"include_usage": False}}
    assert (await door.chat(auth("ann"), **quiet)).status_code == 502
    assert door.mock.requests[0].json["stream_options"] == {"include_usage": True}
    assert {request.dialect for request in door.mock.requests} == {"openai"}
    assert await spent(door) == pytest.approx(0)


async def test_a_new_budget_counts_what_was_spent_before_it(door):
    await door.open([usage(10, 90), "Hi."], extra=PRICE, http=key("ann"))
    assert (await door.chat(auth("ann"))).status_code == 200
    for dollars, status in ((1, 429), (2, 200)):
        await reload(door, extra=PRICE, http=key("ann", f"budget = {{ day = {dollars} }}"))
        assert (await door.chat(auth("ann"))).status_code == status


async def test_a_spent_budget_leaves_free_models_open(door):
    turns = [usage(10, 190), "Hi."], ["Hi."], [http_error(503)]
    await door.open(*turns)
    free = f'[upstreams.free]\nurl = "{door.upstream_url}/v1"\nmodel = "f"\nfallback = ["mock"]\n'
    extra = f"{PRICE}\n{free}price = {{ input = 0, output = 0 }}"
    await reload(door, extra=extra, http=key("ann", "budget = { day = 1 }"))
    replies = [await door.chat(auth("ann"), model=m) for m in ("mock", "mock", "free", "free")]
    assert [reply.status_code for reply in replies] == [200, 429, 200, 502]
    # The fallback that costs money is passed over.
    assert {request.json["model"] for request in door.mock.requests[1:]} == {"f"}


@contextlib.asynccontextmanager
async def in_process(home, mock, settings=None, **limits):
    """Ann's way to start a stream, at a dollar for each token of an answer."""
    keys = {"ann": KeyConfig(sha256="0" * 64, **limits)}
    priced = attrs.evolve(upstream(price=Price(input=0, output=1e6)), **settings or {})
    config = Config(
        upstreams={"mock": priced},
        retry=RetryPolicy(backoff=0, cooldown_after=999),
        http=HttpConfig(),
        keys=keys,
    )
    async with (
        open_journal(home, JournalConfig()) as journal,
        open_supervisor(config, transport=mock) as sup,
    ):
        (service := StreamService(sup, journal)).accounts.configure(config)

        async def ask():
            async with service.start(Request(prompt="Hi"), "key:ann", 0) as stream:
                while stream.end is None:
                    await stream.receive()
                return stream.end

        ask.service = service
        yield ask


@pytest.mark.parametrize(("dollars", "running"), [(200, 1), (20_000, 5)])
async def test_running_streams_are_ended_together_at_a_tenth_over(home, dollars, running):
    mock, ends = MockUpstream([repeat("word" * (dollars // 200), wait(0.001))]), []

    async def run():
        ends.append(await ask())

    async with in_process(home, mock, budget=Budget(day=dollars)) as ask:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(run)
    assert ({end.reason for end in ends}, len(mock.requests)) == ({"budget"}, running)
    # An event is 0.5% of the budget, and each stream may have had two more.
    assert 1.1 <= sum(end.cost for end in ends) / dollars < 1.1 + 0.011 * running


async def test_the_ledger_agrees_with_the_ends_through_retries_hedges_and_cancels(home):
    rng, ends = random.Random(1), []
    turns = [[http_error(503)], [answer(9), cut()], [wait(0.05), answer(5)], [answer(7), stall()]]
    mock = MockUpstream(lambda _: rng.choice([*turns, [answer(30), usage(1, 20)]]))
    hedged = {"url": ["http://a/v1", "http://b/v1"], "hedge_after": 0.01}

    async def run():
        with trio.move_on_after(rng.uniform(0, 1)):
            await ask()

    async with in_process(home, mock, hedged, budget=Budget(day=50_000), concurrency=8) as ask:
        ask.service.supervisor.subscribe(lambda event: ends.append(event.end))
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(run)
        await ask.service.supervisor.wait_idle()
        standing = ask.service.store.ledger.standing("key:ann")
        assert ask.service.supervisor.statistics().queued == 0
    assert (standing.running, standing.reserved) == (0, 0)
    assert sum(standing.spent.values()) == pytest.approx(sum(end.cost for end in ends))
    assert sum(standing.spent.values()) > 0


async def test_budgets_and_rates_renew_on_time(home, monkeypatch):
    mock = MockUpstream([usage(1, 1), "Hi."])

    async def ask(*times):
        """In a new daemon. None for each request that is answered, or the seconds to wait."""
        waits = []
        async with in_process(
            home, mock, budget=Budget(day=2, month=3), requests_per_minute=2
        ) as ask_once:
            for when in times:
                now = calendar.timegm(time.strptime(when, "%Y-%m-%d %H:%M:%S"))
                monkeypatch.setattr(time, "time", lambda now=now: now)
                try:
                    waits.append((await ask_once()).reason)
                except Refused as error:
                    waits.append(error.wait)
        return waits

    monkeypatch.setattr(time, "time", lambda: calendar.timegm((2028, 2, 1, 0, 0, 0)))
    assert await ask("2028-02-01 00:00:00", "2028-02-01 12:00:00") == [None, None]
    assert await ask("2028-02-01 23:59:59", "2028-02-02 00:00:00") == [1, None]
    assert await ask("2028-02-28 00:00:00", "2028-02-29 23:59:59") == [2 * 86400, 1]
    late = ["2028-03-01 23:59:30", "2028-03-01 23:59:50", "2028-03-02 00:00:29"]
    assert await ask(*late, "2028-03-02 00:00:30") == [None, None, 1, None]
