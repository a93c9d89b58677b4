"""Readers that use this library through its public API, with the default clocks on."""

import contextlib
import dataclasses
import time

import httpx
import trio

import supervisor
from bench.formats import request_fields
from bench.load import Tally, p99


def open_for(load, way=supervisor):
    base = load.url + ("/v1" if load.dialect.startswith("openai") else "")
    settings = {"dialect": load.dialect, "ca_file": load.ca_file}
    settings |= {} if load.guard else {"repetition": "off"}
    upstream = supervisor.Upstream(url=base, model="m", **settings)
    return way.open_supervisor(supervisor.Config(upstreams={"bench": upstream}))


async def by_chunk(sup, load, tally):
    async with sup.stream(load.prompt, **request_fields(load)) as stream:
        async for chunk in stream:
            if chunk.type == "text":
                tally.add(chunk.text)
            elif chunk.type == "tool_call":
                tally.count += 1


async def by_batch(sup, load, tally):
    async with sup.stream(load.prompt) as stream:
        async for batch in stream.batches():
            for chunk in batch:
                if chunk.type == "text":
                    tally.add(chunk.text)


async def drive(sup, load, read):
    async def work():
        for _ in range(load.requests):
            await read(sup, load, tally)

    tally = Tally(load)
    async with trio.open_nursery() as nursery:
        for _ in range(load.streams):
            nursery.start_soon(work)
    return tally.report()


async def measure(load, read):
    async with open_for(load) as sup:
        await drive(sup, load.warm_up(), read)
        return await drive(sup, load, read)


async def chunks(load):
    return await measure(load, by_chunk)


async def batches(load):
    return await measure(load, by_batch)


async def sinks(load):
    """No reader, and `load.sinks` sinks that each look at every chunk."""

    async def sink(info, chunks):
        async for batch in chunks.batches():
            for chunk in batch:
                if chunk.type == "text":
                    tally.count += 1

    async with open_for(load) as sup:
        await drive(sup, load.warm_up(), by_chunk)
        for number in range(load.sinks):
            sup.add_sink(str(number), sink)
        tally = Tally(dataclasses.replace(load, requests=load.sinks))
        for _ in range(load.streams):
            await sup.submit(load.prompt)
    return tally.report()


async def beside_a_firehose(load):
    async def firehose():
        flood = dataclasses.replace(load, events=500_000, rate=0, delays=False)
        while True:
            await by_chunk(sup, flood, Tally(flood))

    async with open_for(load) as sup, trio.open_nursery() as nursery:
        nursery.start_soon(firehose)
        report = await drive(sup, load, by_chunk)
        nursery.cancel_scope.cancel()
    return report


async def cancels(load):
    """The time from leaving a stream's block until the server sees the close, beside `load`."""

    async def live():
        await by_chunk(sup, load, Tally(load))

    left_at = {}
    async with open_for(load) as sup, trio.open_nursery() as nursery:
        for _ in range(load.streams):
            nursery.start_soon(live)
        await trio.sleep(2 if load.streams else 0)
        for tag in range(300):
            async with sup.stream(f"events=1000 rate=200 tag={tag}") as stream:
                await anext(stream)
                left_at[str(tag)] = time.monotonic_ns() // 1000
        assert sup.statistics().running >= load.streams, "the other streams ended too soon"
        nursery.cancel_scope.cancel()
    await trio.sleep(0.5)
    with contextlib.closing(httpx.Client(trust_env=False)) as client:
        closed_at = client.get(f"{load.url}/report").json()["closed_at"]
    return {"p99_ms": p99([closed_at[tag] - left for tag, left in left_at.items()]) / 1000}
