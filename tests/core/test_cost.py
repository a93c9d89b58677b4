"""What a stream costs: by `price`, as genai-prices has it, or by an estimate."""

import json
import random
from pathlib import Path

import genai_prices
import pytest
import trio
from genai_prices.data_snapshot import get_snapshot

from supervisor import ConfigError, Price, RetryPolicy, Upstream, Usage
from supervisor.core.prices import PriceList, _listed_rates, _listing
from supervisor.testing import MockUpstream, cut, http_error, raw, respond, say, stall, usage, wait
from tests.harness.streams import BASES, read, result_of, supervise, upstream

RECORDINGS = Path(__file__).resolve().parents[3] / "shared" / "recordings"

# A dollar for each token in, and ten for each out.
DOLLARS = Price(input=1e6, output=1e7, cached=1e5)
HOSTS = {
    "openai": "https://api.openai.com",
    "openai-responses": "https://api.openai.com",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}
FLAVORS = {"openai": "chat", "openai-responses": "responses"}


async def end_of(*turns, upstreams=None, **fields):
    transport = MockUpstream(*turns)
    return (await result_of(transport, upstreams or upstream(price=DOLLARS), **fields)).end


async def test_a_price_counts_each_kind_of_token_once():
    end = await end_of([usage(100, 20, cached=60, reasoning=5), "Hi."])
    assert (end.cost, end.cost_estimated, end.timeline[0].cost) == (40 + 6 + 200, False, 246)


@pytest.mark.parametrize("price", [{"input": 1}, {"input": -1, "output": 1}, {"input": "1"}])
def test_a_price_is_checked(price):
    with pytest.raises(ConfigError, match="price"):
        upstream(price=price)


async def test_every_attempt_counts_and_a_refusal_is_free():
    turns = [http_error(503)], [say("x" * 400), cut()], [usage(7, 1), "Hi."]
    retry = RetryPolicy(attempts=3, backoff=0)
    end = await end_of(*turns, config={"retry": retry}, recover="restart", prompt="y" * 4000)
    refused, broken, whole = end.timeline
    assert (refused.cost, whole.cost, broken.usage) == (0, 17, None)
    assert broken.cost == pytest.approx(1000 + 100 * 10, rel=0.03)
    assert (end.cost, end.cost_estimated) == (broken.cost + 17, True)


@pytest.mark.parametrize("dialect", BASES)
@pytest.mark.parametrize("extra", [{}, {"raw": True}])
async def test_hanging_up_is_charged_by_an_estimate(dialect, extra):
    mock = MockUpstream([usage(1000, 0), say(*["word"] * 50), stall()])
    async with supervise(mock, upstream(dialect=dialect, price=DOLLARS)) as sup:
        async with sup.stream("y" * 4000, **extra) as stream:
            seen = 0
            async for chunk in stream:
                if (seen := seen + (chunk.type == "text")) == 50:
                    break
    end = stream.result.end
    assert (end.cost, end.cost_estimated) == (pytest.approx(1000 + 500, rel=0.05), True)


@pytest.mark.parametrize(("url", "tokens"), [(HOSTS["openai"], 3000), ("http://slow.lan", 1)])
async def test_hanging_up_does_not_make_hidden_reasoning_free(autojump_clock, url, tokens):
    price = Price(input=0, output=1e6)
    end = await end_of([wait(60), "42", cut()], upstreams=upstream(url, price=price))
    assert (end.cost, end.cost_estimated) == (pytest.approx(tokens, rel=0.01), True)


async def test_a_picture_is_not_estimated_by_its_length(autojump_clock):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
    messages = [{"role": "user", "content": [picture]}]
    end = await end_of([respond(), stall()], prompt=None, messages=messages)
    assert 1000 < end.cost < 3000


async def test_unknown_is_never_zero():
    def pair(first, second):
        return {"a": upstream(fallback=["b"], price=first), "b": upstream(price=second)}

    answer = [usage(7, 1), "Hi."]
    for turn in (answer, [http_error(400)]):
        assert (await end_of(turn, upstreams=upstream())).cost is None
    assert (await end_of(answer, upstreams=upstream(price=Price(input=0, output=0)))).cost == 0
    assert (await end_of([http_error(503)], answer, upstreams=pair(None, DOLLARS))).cost == 17
    assert (await end_of([http_error(503)], answer, upstreams=pair(DOLLARS, None))).cost is None
    end = await end_of(["Hi", cut()], answer, upstreams=pair(None, DOLLARS), recover="restart")
    assert (end.status, end.cost) == ("completed", None)


async def test_a_stream_that_never_left_the_queue_is_free():
    mock = MockUpstream([stall()])
    async with supervise(mock, upstream(price=DOLLARS, concurrency=1)) as sup:
        async with sup.stream("first"), sup.stream("second") as queued:
            await trio.testing.wait_all_tasks_blocked()
    assert (queued.result.end.cost, queued.result.end.cost_estimated) == (0, False)


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:11434",
        "https://gpu.lan/v1",
        "https://api.deepseek.com.lan/v1",
        "https://api.deepseek.com@gpu.lan/v1",
        "https://gpu.lan/https://api.deepseek.com",
    ],
)
def test_a_local_model_never_gets_a_clouds_price(url):
    def tariff(url):
        return PriceList(Upstream(url=url), url).tariff("deepseek-reasoner", {})

    assert tariff("https://api.deepseek.com/v1") is not None
    assert tariff(url) is None


async def test_a_price_is_for_the_upstreams_own_model_and_those_not_listed():
    mock = MockUpstream([usage(1000, 0), "Hi."])
    own = upstream(HOSTS["openai"], model="gpt-4o-mini", price=DOLLARS)
    async with supervise(mock, own) as sup:
        costs = [(await read(sup, model=m))[1].end.cost for m in (None, "made-up", "gpt-4o")]
    assert costs == [1000, 1000, pytest.approx(listed("openai", "gpt-4o", input_tokens=1000))]


async def test_a_dearer_service_tier_is_charged():
    cloud, params = upstream(HOSTS["openai"], model="gpt-5"), {"service_tier": "priority"}
    end = await end_of([usage(1000, 0), "Hi."], upstreams=cloud, params=params)
    assert end.cost == pytest.approx(listed("openai", "gpt-5", params, input_tokens=1000))
    assert end.cost > listed("openai", "gpt-5", input_tokens=1000)


def listed(provider, model, context=None, **counts):
    counted = genai_prices.Usage(**counts)
    price = genai_prices.calc_price(counted, model, provider_id=provider, price_context=context)
    return float(price.total_price)


def test_every_listed_model_costs_what_genai_prices_says():
    rng, compared = random.Random(1), 0
    for provider in get_snapshot().providers:
        for model in rng.sample(provider.models, min(len(provider.models), 40)):
            if (listing := _listing(provider.id, model.id.lower())) is None:
                continue
            ours = Usage(rng.choice([9000, 300_000]), 700, 4000, 300, 2000)
            theirs = listed(
                provider.id,
                model.id,
                input_tokens=ours.input_tokens,
                output_tokens=700,
                cache_read_tokens=4000,
                cache_write_tokens=2000,
                cache_write_1h_tokens=500,
                output_reasoning_tokens=300,
                web_searches=2,
            )
            cost = _listed_rates(listing, {}, ours.input_tokens).cost(ours, 500, 2)
            assert cost == pytest.approx(theirs), (provider.id, model.id)
            compared += 1
    assert compared > 500


async def compare(dialect, body):
    """Our end for a stream, and what genai-prices makes of its usage; None if it is not listed."""
    lines = [line[5:] for line in body.decode().split("\n") if line.startswith("data: {")]
    whole = {}
    for event in map(json.loads, lines):
        event = event.get("response") or event.get("message") or event
        counts = {name: n for name, n in (event.get("usage") or {}).items() if n is not None}
        whole |= event | {"usage": whole.get("usage", {}) | counts}
    try:
        extracted = genai_prices.extract_usage(
            whole, provider_api_url=HOSTS[dialect], api_flavor=FLAVORS.get(dialect, "default")
        )
        theirs = float(extracted.calc_price().total_price)
    except (LookupError, ValueError):
        return None
    cloud = upstream(HOSTS[dialect], dialect, model=whole.get("model") or whole["modelVersion"])
    return await end_of([raw(body)], upstreams=cloud), theirs


CACHED = {"cached_tokens": 3000, "cache_write_tokens": 2000}
WITH_CACHE_WRITES = {
    "anthropic": [
        {
            "type": "message_start",
            "message": {
                "model": "claude-sonnet-4-5",
                "usage": {
                    "input_tokens": 1000,
                    "cache_read_input_tokens": 3000,
                    "cache_creation_input_tokens": 2000,
                    "cache_creation": {"ephemeral_1h_input_tokens": 1500},
                },
            },
        },
        {"type": "content_block_start", "content_block": {"type": "text", "text": "Hi."}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 50, "server_tool_use": {"web_search_requests": 2}},
        },
        {"type": "message_stop"},
    ],
    "openai": [
        {
            "model": "gpt-5",
            "choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}],
            "usage": {
                "prompt_tokens": 6000,
                "completion_tokens": 50,
                "prompt_tokens_details": CACHED,
            },
        }
    ],
    "openai-responses": [
        {"type": "response.output_text.delta", "delta": "Hi."},
        {
            "type": "response.completed",
            "response": {
                "model": "gpt-5",
                "usage": {
                    "input_tokens": 6000,
                    "output_tokens": 50,
                    "input_tokens_details": CACHED,
                },
            },
        },
    ],
}


@pytest.mark.parametrize("dialect", WITH_CACHE_WRITES)
async def test_cache_writes_are_counted_and_charged(dialect):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in WITH_CACHE_WRITES[dialect])
    end, theirs = await compare(dialect, body.encode())
    assert end.usage == Usage(6000, 50, cached_tokens=3000, cache_write_tokens=2000)
    assert (end.cost, end.cost_estimated) == (pytest.approx(theirs), False)


@pytest.mark.skipif(not RECORDINGS.is_dir(), reason=f"no recordings in {RECORDINGS}")
async def test_recorded_streams_cost_what_genai_prices_says():
    usages = []
    for dialect in HOSTS:
        for path in sorted((RECORDINGS / dialect).glob("*.sse")):
            if (found := await compare(dialect, path.read_bytes())) and not found[0].reason:
                assert found[0].cost == pytest.approx(found[1]), path.name
                usages.append(found[0].usage)
    total = Usage.sum(usages)
    assert len(usages) > 20
    assert total.cached_tokens and total.cache_write_tokens and total.reasoning_tokens
