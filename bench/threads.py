"""Readers in plain code, with a thread for each stream."""

import concurrent.futures

from bench import ours
from bench.formats import request_fields
from bench.load import TOKEN, Tally
from bench.peers import question


def measure(load, read):
    def drive(load):
        def work(_):
            # Each thread counts for itself, as `+=` is not atomic.
            own = Tally(load)
            for _ in range(load.requests):
                read(load, own)
            return own.count

        tally = Tally(load)
        with concurrent.futures.ThreadPoolExecutor(load.streams) as pool:
            tally.count = sum(pool.map(work, range(load.streams)))
        return tally.report()

    drive(load.warm_up())
    return drive(load)


def sync(load):
    import supervisor.sync

    def read(load, tally):
        with sup.stream(load.prompt, **request_fields(load)) as stream:
            for chunk in stream:
                if chunk.type == "text":
                    tally.add(chunk.text)
                elif chunk.type == "tool_call":
                    tally.count += 1

    with ours.open_for(load, supervisor.sync) as sup:
        return measure(load, read)


def openai_sdk(load):
    import openai

    def read(load, tally):
        for event in client.chat.completions.create(**question(load)):
            if event.choices and (text := event.choices[0].delta.content):
                tally.add(text)

    with openai.OpenAI(base_url=f"{load.url}/v1", api_key=TOKEN) as client:
        return measure(load, read)
