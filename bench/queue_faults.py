"""Faults that meet a whole queue, played to us and to LiteLLM's router."""

import collections
import json
import sys

import trio

from bench.faults import CLIENTS, started
from bench.queue_clients import ANSWER
from supervisor.testing import MockUpstream, http_error

CONTENDERS = {
    "stream-supervisor": (*CLIENTS["stream-supervisor"], {}),
    "LiteLLM Router": (*CLIENTS["LiteLLM"], {}),
    "LiteLLM Router, `num_retries=20`": (*CLIENTS["LiteLLM"], {"num_retries": 20}),
}
PATIENCE = 300


def outage():
    def turn(request):
        is_out = request.time < mock.requests[0].time + 15
        return [http_error(503)] if is_out else [ANSWER]

    mock = MockUpstream(turn)
    return mock


def rate_limit():
    def turn(request):
        if len(taken) == taken.maxlen and request.time < taken[0] + 1:
            return [http_error(429, headers={"Retry-After": "1"})]
        taken.append(request.time)
        return [ANSWER]

    taken = collections.deque(maxlen=20)
    return MockUpstream(turn)


FAULTS = {
    "15 s of 503s": (outage, {"streams": 1000, "concurrency": 4}),
    "20 a second, then 429s": (rate_limit, {"streams": 200, "concurrency": None}),
}


async def play(mock, python, client, options):
    """How many streams completed, in how many seconds of CPU and of the clock."""
    async with mock.listen() as url:
        arguments = client, f"{url}/v1", json.dumps(options)
        async with started(python, "bench.queue_clients", *arguments) as reader:
            began = trio.current_time()
            with trio.fail_after(PATIENCE):
                return *json.loads(await reader.next()), trio.current_time() - began


async def main():
    lost = 0
    print("\n| Fault | Client | Completed | Requests | Time | CPU |\n|---|---|--:|--:|--:|--:|")
    for fault, (make_mock, load) in FAULTS.items():
        for name, (python, client, settings) in CONTENDERS.items():
            mock, streams = make_mock(), load["streams"]
            completed, cpu, seconds = await play(mock, python, client, load | settings)
            figures = f"{completed:,} of {streams:,} | {len(mock.requests):,} | {seconds:.1f} s"
            print(f"| {fault} | {name} | {figures} | {cpu:.1f} s |", flush=True)
            if client == "ours":
                lost += streams - completed
    return not lost


if __name__ == "__main__":
    sys.exit(not trio.run(main))
