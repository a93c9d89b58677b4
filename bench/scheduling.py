"""The scheduler: what hedging does for the slowest requests, and what a long queue costs.

Each measurement runs in a fresh process, as `python -m bench.scheduling NAME ARGUMENT`.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import statistics
import sys
import time

import httpx
import trio

import supervisor
from bench.load import p99
from bench.table import at_once
from supervisor.testing import MockUpstream, wait

REQUESTS, PER_SECOND = 1000, 40
USUAL_WAIT, LONG_WAIT, LONG_SHARE = 0.1, 5, 0.05
HEDGE_AFTER = 0.5

QUEUE_LENGTHS = 1000, 100_000
GRANTS, SAMPLES = 1000, 3
# What sets the nth waiting stream apart from the others.
CROWDS = {
    "all alike": lambda n: {},
    "each its own owner": lambda n: {"owner": f"user{n}"},
    "each its own model": lambda n: {"model": f"model{n}"},
    "each its own timeouts": lambda n: {
        "timeouts": supervisor.Timeouts(queue=spread(n), think=spread(n), total=spread(n))
    },
    "each its own max_outage": lambda n: {"max_outage": spread(n)},
}
ANSWER = b'data: {"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


def hedging(rig, table):
    rig.needs("core/race.py")
    # These spend their time waiting, so all the rounds run at once.
    measures = [
        functools.partial(rig.run, __name__, "time_first_tokens", [seed, hedge_after])
        for seed in range(table.rounds)
        for hedge_after in (None, HEDGE_AFTER)
    ]
    reports = table.take(functools.partial(at_once, measures), alone=True)
    runs = {"without hedging": reports[::2], "with hedging": reports[1::2]}
    _, slowest, sent = (
        table.show(f"Two replicas, {what}", unit, {n: [r[what] for r in runs[n]] for n in runs})
        for what, unit in [("p50", "ms"), ("p99", "ms"), ("requests", f"for {REQUESTS:,} streams")]
    )
    plain, hedged = runs
    table.target("hedging, times lower p99", slowest[plain] / slowest[hedged], least=5)
    table.target("hedging, more requests", sent[hedged] / sent[plain] - 1, most=0.1)


def grants(rig, table):
    rig.needs("core/race.py")
    # Filling a queue takes half a minute, so there is one on each core.
    measures = [functools.partial(rig.run, __name__, "time_grants", [crowd]) for crowd in CROWDS]
    reports = table.take(functools.partial(at_once, measures, 1 if rig.is_shared else 2))
    for crowd, samples in zip(CROWDS, reports, strict=True):
        short, long = table.show(f"A queue, {crowd}", "µs of CPU per stream", samples).values()
        table.target(f"{crowd}, cost at 100,000 over that at 1,000", long / short, most=1.25)


SCENARIOS = (hedging, grants)


async def time_first_tokens(seed, hedge_after):
    def turn(request):
        return [wait(LONG_WAIT if dice.random() < LONG_SHARE else USUAL_WAIT), "a"]

    async def ask(prompt):
        began = trio.current_time()
        async with sup.stream(prompt) as stream:
            async for _ in stream.text():
                waits.append((trio.current_time() - began) * 1e3)

    dice, waits = random.Random(seed), []
    replicas = MockUpstream(turn), MockUpstream(turn)
    async with contextlib.AsyncExitStack() as stack:
        urls = [f"{await stack.enter_async_context(mock.listen())}/v1" for mock in replicas]
        upstream = supervisor.Upstream(url=urls, model="m", hedge_after=hedge_after)
        config = supervisor.Config(upstreams={"bench": upstream})
        async with supervisor.open_supervisor(config) as sup, trio.open_nursery() as nursery:
            for number in range(REQUESTS):
                nursery.start_soon(ask, f"Question {number}")
                await trio.sleep(1 / PER_SECOND)
    assert len(waits) == REQUESTS
    sent = sum(len(mock.requests) for mock in replicas)
    print(json.dumps({"p50": statistics.median(waits), "p99": p99(waits), "requests": sent}))


def spread(number):
    """Seconds from ten minutes to an hour, evenly mixed and never the same twice."""
    return 600 + number * 0.618033988749895 % 1 * 3000


async def time_grants(crowd):
    """One stream is answered and one joins, in turn, so that the queue keeps its length."""

    async def answer(request):
        await permits.receive()
        headers = {"content-type": "text/event-stream"}
        return httpx.Response(200, headers=headers, stream=httpx.ByteStream(ANSWER))

    async def submit():
        await sup.submit("Hi", **CROWDS[crowd](next(numbers)))

    async def cost():
        began = time.process_time()
        for _ in range(GRANTS):
            await permit.send(None)
            await submit()
        return (time.process_time() - began) / GRANTS * 1e6

    (permit, permits), numbers, samples = trio.open_memory_channel(0), itertools.count(), {}
    config = supervisor.Config(
        upstreams={"bench": supervisor.Upstream(url="http://mock/v1", model="m", concurrency=1)},
        limits=supervisor.Limits(queue=2 * max(QUEUE_LENGTHS), memory_bytes=8 << 30),
    )
    async with supervisor.open_supervisor(config, transport=httpx.MockTransport(answer)) as sup:
        for length in QUEUE_LENGTHS:
            for _ in range(length - sup.statistics(limit=0).queued):
                await submit()
            samples[f"{length:,} waiting"] = [await cost() for _ in range(SAMPLES)]
            assert abs(sup.statistics(limit=0).queued - length) <= 2
        print(json.dumps(samples), flush=True)
        # Ending so many streams one by one is slow, and is not what is measured.
        os._exit(0)


if __name__ == "__main__":
    measure = {each.__name__: each for each in (time_first_tokens, time_grants)}[sys.argv[1]]
    trio.run(measure, *json.loads(sys.argv[2]))
