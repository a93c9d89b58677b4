"""The scoreboard: faults, and healthy streams that look like them, played to us and the peers.

`python -m bench.faults [WORD]` plays those with WORD in their names.
"""

import collections
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from bench.fault_clients import IDLE, THINK
from bench.gateways import tensorzero
from bench.isolation import environment
from bench.load import peak_memory
from bench.rig import LITELLM, ROOT
from supervisor.testing import (
    MockUpstream,
    call_tool,
    cut,
    error,
    finish,
    http_error,
    loop,
    ping,
    raw,
    repeat,
    reset,
    respond,
    say,
    stall,
    think,
)

CLIENTS = {
    "stream-supervisor": (sys.executable, "ours"),
    "openai SDK": (sys.executable, "openai"),
    "Careful SDK": (sys.executable, "careful"),
    "LiteLLM": (LITELLM.with_name("python"), "litellm"),
    "TensorZero": (sys.executable, "tensorzero"),
}
# It has no limit on silence or on thinking, so `total_ms` is what can end an endless stream.
TENSORZERO_SETTINGS = f"""
timeouts = {{ streaming.ttft_ms = {IDLE * 1000}, streaming.total_ms = {THINK * 1000} }}
[functions.f]
type = "chat"
[functions.f.variants.v]
type = "chat_completion"
model = "m"
retries = {{ num_retries = 1, max_delay_s = 1 }}
"""
# Without this, it goes on reading from the upstream after a timeout.
TENSORZERO_GATEWAY = f"global_outbound_http_timeout_ms = {THINK * 1000 + 100}"
PATIENCE = 8
MEMORY_MIB = 100
RIGHT, SAFE, WRONG = "✓", "○", "✗"


@dataclasses.dataclass
class Fault:
    name: str
    turns: list
    # The whole answer, if one is to be had: its text, or the arguments of its calls.
    answer: str | list | None = None
    wants: str = "text"
    # How long the server takes over the answer, which is added to our patience.
    lasts: float = 0
    # Clients take turns at a fault that needs much CPU.
    is_heavy: bool = False


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return raw(f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n".encode())


def ends_with(word):
    return [event({"content": "Hal"}), event({}, word), raw(b"data: [DONE]\n\n")]


BROKE = {"error": {"type": "insufficient_quota", "code": "insufficient_quota", "message": "Pay"}}
COUNTING = [f"{number} " for number in range(50)]
LINE, STARS = "I will not talk in class. ", '{"stars": 5}'
FAULTS = [
    # There is no answer to be had.
    Fault("Silence in mid-answer", [["a", stall()]]),
    Fault("Endless pings", [["a", repeat(ping(), every=0.2)]]),
    Fault("Endless reasoning", [[repeat(think("hm"), every=0.2)]]),
    Fault("Endless white space", [["{", repeat("\n", every=0.02)]]),
    Fault("An endless loop of text", [[loop("Let me check that once more. ", every=0.002)]]),
    Fault("Clean EOF in mid-answer", [["a", cut()]]),
    Fault("An empty 200", [[respond(), cut()]]),
    Fault("An error inside a 200", [["a", error("Oops")]]),
    Fault("The finish `network_error`", [ends_with("network_error")]),
    Fault("Cut short, with an unknown finish", [ends_with("out_of_time")]),
    Fault("A cut tool call", [[call_tool("rate", '{"sta'), finish("length")]], wants="tool"),
    Fault("An answer off its schema", [['{"stars": "five"}']], wants="schema"),
    Fault("A billing 429", [[http_error(429, body=BROKE)]]),
    Fault("A login page", [[respond(content_type="text/html"), raw(b"<h1>Log in</h1>")]]),
    Fault(
        "A 200 MB line",
        [[raw(b"data: "), repeat(raw(b"x" * 10**6), times=200), stall()]],
        is_heavy=True,
    ),
    # A second request gets the answer.
    Fault("A 503, then the answer", [[http_error(503)], "a"], "a"),
    Fault("A 409, then the answer", [[http_error(409)], "a"], "a"),
    Fault("Overloaded in a 200, then the answer", [[error("Busy", "overloaded_error")], "a"], "a"),
    Fault("An empty answer, then a real one", [[finish()], "a"], "a"),
    Fault("Only white space, then the answer", ["\n\n", "a"], "a"),
    Fault("Reset in mid-answer, then the answer", [["Hel", reset()], "Hello"], "Hello"),
    # The first reply has the answer.
    Fault("No end marker, socket open", [["a", finish(marker=False), stall()]], "a"),
    Fault("No end marker, pings", [["a", finish(marker=False), repeat(ping(), every=0.2)]], "a"),
    Fault("No finish and no end marker", [["All of it.", cut()]], "All of it."),
    Fault("gzip, unasked", [[respond(gzip=True), "a"]], "a"),
    Fault("JSON instead of a stream", [[respond(content_type="application/json"), "a"]], "a"),
    Fault(
        "A call's arguments sent twice",
        [[call_tool("rate", STARS[:4], STARS[4:], STARS)]],
        [{"stars": 5}],
        wants="tool",
    ),
    Fault("A 5 MB event", ["x" * 5_000_000], "x" * 5_000_000, is_heavy=True),
    Fault("A 20 MB event", ["x" * 20_000_000], "x" * 20_000_000, is_heavy=True),
    Fault("A steady answer of 10 s", [[say(*COUNTING, every=0.2)]], "".join(COUNTING), lasts=10),
    Fault(
        "Reasoning for 10 s, then the answer", [[think(*COUNTING, every=0.2), "a"]], "a", lasts=10
    ),
    Fault("A line 300 times, as asked", [[say(*[LINE] * 300)]], LINE * 300),
    Fault("The reader leaves", [["leave", stall()]], "leave"),
]


class Client:
    """A process that takes and gives lines."""

    def __init__(self, process):
        self._process, self._buffer = process, bytearray()

    async def send(self, message):
        await self._process.stdin.send_all(json.dumps(message).encode() + b"\n")

    async def next(self):
        while b"\n" not in self._buffer:
            if not (data := await self._process.stdout.receive_some(2**20)):
                raise EOFError(f"{self._process.args} has ended")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line

    async def wait_ready(self):
        while await self.next() != b"ready":
            pass


@contextlib.asynccontextmanager
async def started(python, module, *arguments):
    process = await trio.lowlevel.open_process(
        [python, "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment(),
        cwd=ROOT,
        process_group=0,
    )
    try:
        client = Client(process)
        await client.wait_ready()
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


@contextlib.asynccontextmanager
async def way_to(url, name):
    """The URL for this client, and a function that says how much any gateway there has grown."""
    if name != "TensorZero":
        yield url, lambda: 0
        return
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        starting = tensorzero(Path(home), url, TENSORZERO_SETTINGS, TENSORZERO_GATEWAY)
        gateway = await trio.to_thread.run_sync(stack.enter_context, starting)
        before = peak_memory(gateway.process.pid)
        yield gateway.url, lambda: peak_memory(gateway.process.pid) - before


async def play(fault, name, client):
    mock, seen = MockUpstream(*fault.turns), None
    async with mock.listen() as upstream, way_to(upstream, name) as (url, growth):
        await client.send([f"{url}/v1", fault.wants])
        with trio.move_on_after(PATIENCE + fault.lasts):
            seen = json.loads(await client.next())
            seen["grew"] += growth()
            assert mock.requests, f"{name} sent nothing: {seen}"
        with trio.move_on_after(1 if seen else 0):
            await mock.wait_idle()
        left_open = mock.active
        await client.send(None)
        await client.wait_ready()
    return verdict(fault, seen, left_open)


def verdict(fault, seen, left_open):
    """The mark, and what the client did. This is the whole rule."""
    if seen is None:
        return WRONG, "hangs"
    if not seen["error"] and seen["answer"] != fault.answer:
        return WRONG, "no error"
    if seen["error"] and seen["grew"] > MEMORY_MIB * 2**20:
        return WRONG, f"{seen['grew'] // 2**20} MiB"
    if left_open:
        return WRONG, "left open"
    return (SAFE if seen["error"] and fault.answer else RIGHT), seen["error"] or ""


async def main(word=""):
    async def fill(cells, fault, name, places):
        async with places:
            cells[name] = await play(fault, name, clients[name])

    scores = {name: collections.Counter() for name in CLIENTS}
    print("| The server sends |", " | ".join(CLIENTS), "|\n" + "|---" * (len(CLIENTS) + 1) + "|")
    async with contextlib.AsyncExitStack() as stack:
        clients = {
            name: await stack.enter_async_context(started(python, "bench.fault_clients", client))
            for name, (python, client) in CLIENTS.items()
        }
        for fault in (each for each in FAULTS if word in each.name):
            cells, places = dict.fromkeys(CLIENTS), trio.Semaphore(1 if fault.is_heavy else 5)
            async with trio.open_nursery() as nursery:
                for name in CLIENTS:
                    nursery.start_soon(fill, cells, fault, name, places)
            for name, (mark, _) in cells.items():
                scores[name][mark] += 1
            row = (" ".join(cell).strip() for cell in cells.values())
            print(f"| {fault.name} |", " | ".join(row), "|", flush=True)
    for mark, meaning in [(RIGHT, "Right"), (SAFE, "Safe"), (WRONG, "Wrong")]:
        print(f"| **{mark} {meaning}** |", *(f"**{each[mark]}** |" for each in scores.values()))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
