"""Readers on uvloop: this library, the vendors' SDKs, and the barest loops that can read."""

import asyncio
import functools
import ssl

import aiohttp
import orjson

from bench.formats import FORMATS, request_fields
from bench.load import AUTH, TOKEN, Tally


async def measure(load, read):
    async def drive(load):
        async def work():
            for _ in range(load.requests):
                await read(load, tally)

        tally = Tally(load)
        await asyncio.gather(*(work() for _ in range(load.streams)))
        return tally.report()

    if not load.is_warm:
        await drive(load.warm_up())
    return await drive(load)


def question(load):
    return {"model": "m", "stream": True, "messages": [{"role": "user", "content": load.prompt}]}


def trust(load):
    return ssl.create_default_context(cafile=load.ca_file)


async def aio(load):
    import supervisor.aio
    from bench import ours

    async with ours.open_for(load, supervisor.aio) as sup:
        return await measure(load, functools.partial(ours.by_chunk, sup))


async def openai_sdk(load):
    import openai

    async def read(load, tally):
        async for event in await client.chat.completions.create(**question(load)):
            if event.choices and (text := event.choices[0].delta.content):
                tally.add(text)

    http = openai.DefaultAsyncHttpxClient(verify=trust(load))
    async with openai.AsyncOpenAI(
        base_url=f"{load.url}/v1", api_key=TOKEN, http_client=http
    ) as client:
        return await measure(load, read)


async def anthropic_sdk(load):
    import anthropic

    async def read(load, tally):
        async for event in await client.messages.create(**question(load), max_tokens=1000):
            if event.type == "content_block_delta":
                tally.add(event.delta.text)

    async with anthropic.AsyncAnthropic(base_url=load.url, api_key=TOKEN) as client:
        return await measure(load, read)


async def bare_aiohttp(load):
    path, make_request, text_of = FORMATS[load.dialect]

    @functools.cache
    def body(load):
        return orjson.dumps({"model": load.model, "stream": True, **make_request(load)})

    async def read(load, tally):
        async with session.post(load.url + path, data=body(load)) as response:
            assert response.ok, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {") and (text := text_of(orjson.loads(line[6:]))):
                    tally.add(text)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=trust(load)),
        headers=AUTH | {"content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        return await measure(load, read)


async def control_socket(load):
    """A client of our daemon; `load.url` is the path of its socket."""

    async def read(load, tally):
        reader, writer = await asyncio.open_unix_connection(load.url)
        request = {"prompt": load.prompt, "store": load.store, **request_fields(load)}
        writer.write(orjson.dumps({"op": "submit", **request}))
        writer.write_eof()
        async for line in reader:
            if (chunk := orjson.loads(line))["type"] == "text":
                tally.add(chunk["text"])
            elif chunk["type"] == "tool_call":
                tally.count += 1
        assert chunk.get("status") == "completed", chunk
        writer.close()

    return await measure(load, read)


async def follower(load):
    """Detaches each stream at one node and follows it at another. `load.url` has both sockets."""

    async def ask(path, **message):
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(orjson.dumps(message))
        writer.write_eof()
        async for line in reader:
            yield orjson.loads(line)
        writer.close()

    async def read(load, tally):
        here, there = load.url.split()
        [accepted] = [r async for r in ask(here, op="submit", prompt=load.prompt, detach=True)]
        async for chunk in ask(there, op="attach", id=accepted["id"]):
            if chunk["type"] == "text":
                tally.add(chunk["text"])
        assert chunk.get("status") == "completed", chunk

    return await measure(load, read)
