"""Clients that stop reading, at the socket and at the door."""

import contextlib
import functools
import itertools
import json
import socket

import pytest
import trio

from supervisor.testing import say, stall
from tests.daemon.scripted import detach, finished, outcome, reaches, text_of
from tests.gateway.door import Door, chat_bytes, events
from tests.harness.daemon import PATIENCE, eventually


def tokens(count, size):
    return [f"{i:<{size}}" for i in range(count)]


def turn(request):
    """The prompt "3 10" gets three tokens of ten characters."""
    match request.json["messages"][0]["content"].split():
        case [count, size]:
            return [say(*tokens(int(count), int(size)))]
        case ["hold"]:
            return ["Held", stall()]
    return "Hi"


class Reader:
    received = b""

    async def sip(self):
        """Read at 32 KiB a second."""
        while True:
            self.received += await self._stream.receive_some(8 * 1024)
            await trio.sleep(0.25)

    async def read(self):
        """The whole answer, or None if the daemon hung up first."""
        with trio.fail_after(PATIENCE):
            rest = b"".join([data async for data in self._stream])
        return self._answer((self.received + rest).decode())


class AtTheSocket(Reader):
    async def ask(self, door, stack, prompt):
        client = await stack.enter_async_context(door.daemon.connect())
        await client.send(op="submit", prompt=prompt)
        self._stream = client.stream
        await self._stream.send_eof()

    def _answer(self, reply):
        chunks = [json.loads(line) for line in reply.split("\n")[:-1]]
        if chunks[-1]["type"] != "end":
            return None
        assert outcome(chunks) == ("completed", None)
        return text_of(chunks)


class AtTheDoor(Reader):
    async def ask(self, door, stack, prompt):
        request = chat_bytes(messages=[{"role": "user", "content": prompt}], stream=True)
        # So that the reply has no chunked framing, and ends with the connection.
        request = request.replace(b"HTTP/1.1", b"HTTP/1.0", 1)
        self._stream = await stack.enter_async_context(door.connect(request))
        self._stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)

    def _answer(self, reply):
        if not reply.endswith("data: [DONE]\n\n"):
            return None
        return "".join(e["choices"][0]["delta"].get("content", "") for e in events(reply)[:-1])


@pytest.fixture
async def door(daemon, nursery):
    return Door(daemon, nursery)


@pytest.fixture(params=[AtTheSocket, AtTheDoor])
async def stop_reading(request, door):
    async def ask(prompt):
        await (reader := request.param()).ask(door, stack, prompt)
        return reader

    async with contextlib.AsyncExitStack() as stack:
        yield ask


async def until(daemon, condition):
    async def look():
        return condition(await daemon.ask(op="status"))

    await eventually(look)


async def until_ended(daemon, count):
    async def look():
        return sum(bool(s["end"]) for s in (await daemon.ask(op="list"))["streams"]) == count

    await eventually(look)


# More than the kernel holds for a connection: in many chunks, and in too few to block a stream.
MANY, FEW = (1000, 8000), (100, 80_000)


def prompt(shape):
    return "{} {}".format(*shape)


async def test_a_reader_that_stops_gives_up_its_place_and_loses_nothing(door, stop_reading):
    await door.open(turn, extra="concurrency = 1")
    stopped = await stop_reading(prompt(MANY))
    await until(door.daemon, lambda now: [s["phase"] for s in now["streams"]] == ["blocked"])
    assert (await door.chat()).status_code == 200
    assert await stopped.read() == "".join(tokens(*MANY))
    await until(door.daemon, lambda now: now["memory_bytes"] == 0)


async def test_those_who_never_read_give_way_the_longest_stuck_first(door, stop_reading):
    await door.open(turn, extra="[limits]\nmemory_bytes = 30_000_000\nreader_grace = 0.5")
    readers = []
    for count in range(1, 7):
        readers.append(await stop_reading(prompt(FEW)))
        await until_ended(door.daemon, count)
        # The kernel may take a little more after one grace, which starts a reader's wait anew.
        await trio.sleep(0.75)
    assert (await door.chat()).status_code == 200
    assert await readers[0].read() is None
    assert await readers[-1].read() == "".join(tokens(*FEW))
    records = (await door.daemon.ask(op="list"))["streams"]
    assert [record["end"]["status"] for record in records] == ["completed"] * 7


async def test_slow_readers_keep_their_answers_while_a_stuck_one_gives_way(door, nursery):
    await door.open(turn)
    *slow, stuck = AtTheSocket(), AtTheDoor(), AtTheSocket()
    async with contextlib.AsyncExitStack() as stack:
        async with trio.open_nursery() as sipping:
            for count, reader in enumerate([*slow, stuck], 1):
                await reader.ask(door, stack, prompt(FEW))
                if reader is not stuck:
                    sipping.start_soon(reader.sip)
                await until_ended(door.daemon, count)
            # Even the two that read hold more than this, so there is no end to the shortage.
            door.configure(extra="[limits]\nmemory_bytes = 10_000_000")
            await door.daemon.ask(op="reload")
            late = AtTheSocket()
            await late.ask(door, stack, "1 5")
            await eventually(lambda: "disconnected a client" in door.daemon.log)
            await trio.sleep(2)
            sipping.cancel_scope.cancel()
        assert await stuck.read() is None
        for reader in slow:
            assert await reader.read() == "".join(tokens(*FEW))
        assert await late.read() == "0    "


async def test_no_more_give_way_than_it_takes(door, stop_reading):
    await door.open(turn, extra="[limits]\nmemory_bytes = 60_000_000\nreader_grace = 0.1")
    for count in range(1, 4):
        await stop_reading("1000 20000")
        await until(
            door.daemon,
            lambda now, n=count: [s["phase"] for s in now["streams"]] == ["blocked"] * n,
        )
    await door.daemon.wait_until_at_rest()
    used = (await door.daemon.ask(op="status"))["memory_bytes"]
    door.configure(extra=f"[limits]\nmemory_bytes = {int(used / 0.8)}\nreader_grace = 0.1")
    await door.daemon.ask(op="reload")
    assert (await door.chat()).status_code == 200
    # Which one it is depends on when the kernel last took more for each.
    await door.daemon.wait_until_at_rest()
    assert await door.phases() == ["blocked"] * 2
    assert door.daemon.log.count("disconnected a client") == 1


async def test_patience_runs_out_only_once_the_stream_has_ended(door, stop_reading):
    await door.open(turn, extra="[limits]\nreader_patience = 0.3")
    live = await stop_reading(prompt(MANY))
    await until(door.daemon, lambda now: [s["phase"] for s in now["streams"]] == ["blocked"])
    await door.daemon.wait_until_at_rest()
    held = (await door.daemon.ask(op="status"))["memory_bytes"]

    ended = await stop_reading(prompt(FEW))
    await until_ended(door.daemon, 1)
    await until(door.daemon, lambda now: now["memory_bytes"] < held + 1_000_000)
    assert await ended.read() is None
    assert await live.read() == "".join(tokens(*MANY))


async def test_large_replies_that_are_being_read_all_arrive(door):
    await door.open(turn, extra="[limits]\nmemory_bytes = 16_000_000")
    id, texts = await finished(door.daemon, "30 80000"), []

    async def show():
        texts.append((await door.daemon.ask(op="show", id=id))["result"]["text"])

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(show)
    assert texts == ["".join(tokens(30, 80_000))] * 10


async def test_streams_that_time_out_in_the_queue_take_turns_at_a_command_sink(door):
    script = "echo 1 >> log; cat > /dev/null; sleep 0.02; echo -1 >> log"
    sink = f'[sinks.cmd]\ntype = "command"\nargv = {json.dumps(["sh", "-c", script])}'
    await door.open(turn, extra=f"concurrency = 1\n[limits]\nstreams = 4\n{sink}\ndefault = false")
    await reaches(door.daemon, await detach(door.daemon, "hold"), phase="answering")
    async with trio.open_nursery() as nursery:
        for _ in range(150):
            nursery.start_soon(
                functools.partial(detach, door.daemon, "Hi", sinks=["cmd"], timeouts={"queue": 0.2})
            )
    log = door.daemon.state_dir / "log"
    await eventually(lambda: log.exists() and len(log.read_text().split()) == 300)
    assert max(itertools.accumulate(map(int, log.read_text().split()))) <= 4
    assert "sink cmd failed" not in door.daemon.log
