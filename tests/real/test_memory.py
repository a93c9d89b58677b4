"""The resident memory of a real daemon, at its peak and over that of the idle one.

Run with `-s` to see the figures.
"""

import collections
import contextlib
import json
import math
import re
import signal
import socket

import pytest
import trio

from supervisor.testing import MockUpstream, call_tool, raw, say, stall, think, wait
from supervisor.wire.formats.state import TokenReader
from tests.daemon.scripted import detach, reaches
from tests.gateway.door import Door, chat_bytes, head, read_until
from tests.harness.daemon import eventually

MB = 1_000_000

TOOL = {
    "description": "Looks something up",
    "parameters": {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]},
}
TOOLS = [{"type": "function", "function": {"name": f"tool_{i}", **TOOL}} for i in range(40)]


def asking(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}], **fields}


SHAPES = {
    "tiny": asking("Hi"),
    "tools": asking("Hi", tools=TOOLS),
    "emoji": asking("🙂" + "x" * 100_000),
}

EVENT = b'data: {"choices":[{"delta":{"content":"%*d"}}]}\n\n'
ESSAY = [EVENT % (-25, i) for i in range(100)]
LONG = b"".join(EVENT % (-8000, i) for i in range(1000))
STOP = b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


def turn(request):
    match request.json["messages"][-1]["content"].split(maxsplit=1)[0]:
        case "hold":
            return ["Held", stall()]
        case "long":
            return [raw(LONG), raw(STOP)]
        case "unfinished":
            return [raw(LONG), stall()]
        case "essay":
            return [raw(b"".join(ESSAY)), wait(0.5), raw(STOP)]
    return "Hi"


class Rig(Door):
    """A daemon that has served one request at each door, and is idle."""

    async def start(self, limit, extra="", *turns):
        self.limit = limit
        await self.open(*turns or [turn], extra=f"{extra}\n[limits]\nmemory_bytes = {limit}")
        assert (await self.chat()).status_code == 200
        await self.daemon.read(op="attach", id=await detach(self.daemon, "Hi"))
        self.idle = self.daemon.resident_bytes
        self.daemon.forget_peak()

    async def status(self):
        return await self.daemon.ask(op="status", limit=0)

    async def until(self, **wanted):
        async def is_so():
            return wanted.items() <= (await self.status()).items()

        await eventually(is_so)

    async def peak(self):
        """As a multiple of the limit."""
        counted = (await self.status())["memory_bytes"]
        peak = self.daemon.peak_resident_bytes - self.idle
        print(f"\npeak {peak / MB:.1f} MB, {peak / self.limit:.2f} of the limit; counted {counted}")
        return peak / self.limit

    async def hold_the_place(self):
        id = await detach(self.daemon, "hold")
        await reaches(self.daemon, id, phase="answering")
        return id

    async def fill_detached(self, fields, most=math.inf):
        """Submit until refused, from several connections so that commits are shared."""
        ids = []

        async def submit():
            async with self.daemon.connect() as client:
                while "id" in (reply := await client.ask(op="submit", detach=True, **fields)):
                    ids.append(reply["id"])
                    if len(ids) >= most:
                        return
            assert reply["code"] == "overloaded"

        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(submit)
        return ids

    async def deaf_at_the_door(self, clients, data):
        stream = await clients.enter_async_context(self.connect(data))
        # Or the kernel would read megabytes on its behalf.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        return stream

    async def deaf_at_the_socket(self, clients, **message):
        client = await clients.enter_async_context(self.daemon.connect())
        await client.send(**message)
        return client


@pytest.fixture
async def rig(daemon, nursery):
    return Rig(daemon, nursery)


@pytest.fixture
async def clients():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def test_a_queue_that_is_topped_up_all_completes(rig):
    await rig.start(20 * MB, "concurrency = 1")
    holder, fields = await rig.hold_the_place(), {"prompt": "essay " * 3400}
    ids = await rig.fill_detached(fields)
    await rig.daemon.ask(op="cancel", id=holder)
    rig.configure(extra=f"[limits]\nmemory_bytes = {rig.limit}")
    await rig.daemon.ask(op="reload")
    while len(ids) < 900:
        ids += await rig.fill_detached(fields, most=900 - len(ids))
        await trio.sleep(0.05)
    await rig.until(memory_bytes=0)
    assert await rig.peak() <= 1.5
    [usage] = (await rig.daemon.ask(op="usage"))["groups"]
    assert usage["completed"] == len(ids) + 2


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_full_queue_of_detached_streams_and_a_restart(rig, shape):
    await rig.start(20 * MB, "concurrency = 1")
    await rig.hold_the_place()
    ids = await rig.fill_detached(SHAPES[shape])
    assert len(ids) > 40
    assert await rig.peak() <= 1.5

    await rig.daemon.stop(signal.SIGKILL)
    await rig.daemon.start()
    await rig.until(memory_bytes=0, queued=0)
    assert await rig.peak() <= 1.5
    [usage] = (await rig.daemon.ask(op="usage"))["groups"]
    assert usage["completed"] == len(ids) + 2


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_full_queue_at_the_socket(rig, clients, shape):
    await rig.start(20 * MB, "concurrency = 1")
    holder, waiting = await rig.hold_the_place(), []
    while True:
        client = await rig.deaf_at_the_socket(clients, op="submit", **SHAPES[shape])
        if (reply := await client.receive())["type"] == "error":
            break
        waiting.append(client)
    assert reply["code"] == "overloaded" and len(waiting) > 30
    assert await rig.peak() <= 1

    await rig.daemon.ask(op="cancel", id=holder)
    for client in waiting:
        assert (await client.until_end())[-1]["status"] == "completed"
    await rig.until(memory_bytes=0)


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_full_queue_at_the_door(rig, clients, shape):
    await rig.start(20 * MB, "concurrency = 1")
    holder = await rig.hold_the_place()
    request = chat_bytes(**SHAPES[shape])
    waiting = []

    async def verdict():
        if client.socket.is_readable():
            return "refused"
        return (await rig.status())["queued"] > len(waiting)

    while True:
        client = await rig.deaf_at_the_door(clients, request)
        if await eventually(verdict) == "refused":
            break
        waiting.append(client)
    assert b'"overloaded"' in await read_until(client, b"}}") and len(waiting) > 30
    assert await rig.peak() <= 1

    await rig.daemon.ask(op="cancel", id=holder)
    for client in waiting:
        assert (await read_until(client, b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    await rig.until(memory_bytes=0)


@pytest.mark.parametrize("short", [0, 100_000], ids=["alone", "after short ones"])
async def test_long_chunks_on_their_way_to_the_journal(rig, short):
    events = EVENT % (-1, 1) * short + b"".join(EVENT % (-600_000, i) for i in range(40))
    await rig.start(64 * MB, "", "Hi", "Hi", [raw(events), raw(STOP)])
    id = await detach(rig.daemon, "long")
    await rig.until(running=0, queued=0)
    assert await rig.peak() <= 1
    *chunks, end = await rig.daemon.read(op="attach", id=id)
    assert sum(len(chunk.get("text", "")) for chunk in chunks) == short + 40 * 600_000
    assert end["status"] == "completed"


@pytest.mark.parametrize("way", ["socket", "door"])
async def test_late_readers_of_long_chunks_that_follow_short_ones(rig, way):
    events = EVENT % (-1, 1) * 100_000 + b"".join(EVENT % (-600_000, i) for i in range(40))
    await rig.start(64 * MB, "", "Hi", "Hi", [raw(events), stall()])
    await reaches(rig.daemon, id := await detach(rig.daemon, "long"), seq=100_040)
    async with contextlib.AsyncExitStack() as clients:
        for _ in range(3):
            if way == "socket":
                await rig.deaf_at_the_socket(clients, op="attach", id=id, after=99_990)
            else:
                request = head("GET", f"/v1/streams/{id}/events", last_event_id=99_990)
                await rig.deaf_at_the_door(clients, request)
        await rig.daemon.wait_until_at_rest()
        assert await rig.peak() <= 1


async def never_read(rig, clients, how):
    """Thirty clients ask for 8 MB each. Return once the daemon has done all that it can."""
    id = None
    if how.endswith("stored"):
        id = await detach(rig.daemon, "long")
        await rig.until(running=0, queued=0)
    elif how.endswith("unfinished"):
        await reaches(rig.daemon, id := await detach(rig.daemon, "unfinished"), seq=1000)
    for _ in range(30):
        if how.endswith("live"):
            id = await detach(rig.daemon, "long")
        if how in ("door whole", "door streamed"):
            request = chat_bytes(**asking("long"), stream=how == "door streamed")
            await rig.deaf_at_the_door(clients, request)
        elif how.startswith("door"):
            await rig.deaf_at_the_door(clients, head("GET", f"/v1/streams/{id}/events"))
        elif how == "socket submit":
            await rig.deaf_at_the_socket(clients, op="submit", prompt="long")
        else:
            await rig.deaf_at_the_socket(clients, op=how.split()[1], id=id)
    await rig.daemon.wait_until_at_rest()


@pytest.mark.parametrize(
    "how",
    [
        *(f"door {what}" for what in ("whole", "streamed", "live", "stored")),
        *(f"socket {what}" for what in ("submit", "attach live", "attach stored")),
        *("socket show stored", "socket show unfinished"),
    ],
)
async def test_clients_that_never_read_a_long_reply(rig, clients, how):
    await rig.start(150 * MB)
    await never_read(rig, clients, how)
    assert (await rig.chat()).status_code == 200
    assert await rig.peak() <= 1
    ends = [record["end"] for record in (await rig.daemon.ask(op="list"))["streams"]]
    assert {end["status"] for end in ends if end} == {"completed"}
    await clients.aclose()
    for stream in (await rig.daemon.ask(op="status"))["streams"]:
        await rig.daemon.ask(op="cancel", id=stream["id"])
    await rig.until(memory_bytes=0)


@pytest.mark.parametrize("how", ["queued", "at the socket", "at the door", "running over TLS"])
async def test_a_stream_is_counted_at_what_it_takes(rig, clients, nursery, tls, how):
    url = await nursery.start(MockUpstream(turn).serve, "127.0.0.1", 0, tls[0])
    secure = f'[upstreams.tls]\nurl = "{url}/v1"\nmodel = "m"\nca_file = "{tls[1]}"'
    await rig.start(2000 * MB, f"concurrency = 1\n{secure}")
    await rig.hold_the_place()
    count, sizes = 400 if how == "queued" else 120, []
    # The first round pays for what all share.
    for total in (count, 2 * count):
        for _ in range(count):
            if how == "at the door":
                await rig.deaf_at_the_door(clients, chat_bytes())
            elif how == "at the socket":
                await rig.deaf_at_the_socket(clients, op="submit", prompt="Hi")
            else:
                await detach(rig.daemon, "hold", upstream="mock" if how == "queued" else "tls")
        await rig.until(**{"running": total + 1} if "running" in how else {"queued": total})
        await rig.daemon.wait_until_at_rest()
        sizes.append((rig.daemon.resident_bytes, (await rig.status())["memory_bytes"]))
    taken, counted = ((after - before) / count for before, after in zip(*sizes, strict=True))
    print(f"\neach takes {taken / 1024:.1f} KiB, and counts as {counted / 1024:.1f}")
    assert 0.7 < taken / counted < 1.25


@pytest.mark.parametrize("size", [60_000, 100_000])
@pytest.mark.parametrize("where", ["door", "socket"])
async def test_many_uploads_at_once(rig, clients, where, size):
    await rig.start(20 * MB, "concurrency = 1")
    await rig.hold_the_place()
    fields = asking("x" * size)
    if where == "door":
        request, verdict = chat_bytes(**fields), b"overloaded"
        streams = [await clients.enter_async_context(rig.connect()) for _ in range(300)]
    else:
        request, verdict = json.dumps({"op": "submit", **fields}).encode() + b"\n", b"\n"
        opened = [await clients.enter_async_context(rig.daemon.connect()) for _ in range(300)]
        streams = [client.stream for client in opened]
    for piece in (request[:-10], request[-10:]):
        for stream in streams:
            await stream.send_all(piece)
        await rig.daemon.wait_until_at_rest()
    assert await rig.peak() <= 1.25
    # Each is either queued or told.
    told = [stream for stream in streams if stream.socket.is_readable()]
    replies = [await read_until(stream, verdict) for stream in told]
    queued = (await rig.status())["queued"]
    assert queued > 20 and queued + sum(b"overloaded" in reply for reply in replies) == 300


# One emoji makes Python take four bytes for each character, and JSON takes six for these.
AWKWARD = ["🙂", *(f"{i}" + "x" * 3500 + "\x01" * 500 for i in range(2000))]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", asking("Hi")),
        ("chat/completions", asking("Hi", stream=True)),
        ("messages", asking("Hi", max_tokens=9)),
        ("messages", asking("Hi", max_tokens=9, model="anthropic")),
        ("responses", {"input": "Hi"}),
        ("responses", {"input": "Hi", "stream": True}),
    ],
)
async def test_one_reply_of_half_the_limit(rig, path, fields):
    await rig.start(16 * MB, "", "Hi", "Hi", AWKWARD)
    reply = await rig.request("POST", f"/v1/{path}", json={"model": "mock", **fields})
    assert reply.status_code == 200 and reply.content.count(b"x" * 3500) >= 2000
    assert await rig.peak() <= 1.25
    await rig.until(memory_bytes=0)


LINES = [f"{i} " + "x" * 3800 + '"\n' * 50 for i in range(1000)]
DOORS = {
    "chat/completions": asking("Hi"),
    "messages": asking("Hi", max_tokens=9),
    "responses": {"input": "Hi"},
}


def long_turn(kind, lines):
    """The steps, and the long string that the client must get."""
    if "call" in kind:
        fragments = ['{"input":"', *(json.dumps(line)[1:-1] for line in lines), '"}']
        fragments[1:2] = lines[:1] if kind == "wide call" else fragments[1:2]
        whole = "".join(lines if kind == "parsed call" else fragments)
        return [call_tool("f", *fragments)], whole
    steps = [say(*lines)] if kind.endswith("text") else [think(*lines), call_tool("f", "{}")]
    return steps, "".join(lines)


def strings_in(reply):
    """Those in a reply's JSON and its sealed state. The pieces of a field also come joined."""
    found = collections.defaultdict(list)

    def note(table):
        for key, value in table.items():
            found[key] += [value] if isinstance(value, str) else []
        return table

    for data in re.findall(r"^(?:data: )?(\{.*)", reply.text, re.MULTILINE):
        json.loads(data, object_hook=note)
    for token in found["signature"] + found["encrypted_content"]:
        json.loads(json.dumps(TokenReader("").read(token)), object_hook=note)
    return [text for texts in found.values() for text in (*texts, "".join(texts))]


@pytest.mark.parametrize(
    ("path", "model", "kind", "stream", "times"),
    [
        ("responses", "mock", "call", True, 4),
        ("responses", "mock", "parsed call", False, 1),
        ("responses", "mock", "reasoning", True, 5),
        ("responses", "openai-responses", "text", True, 4),
        ("responses", "openai-responses", "text", False, 1),
        ("responses", "openai-responses", "call", True, 4),
        ("chat/completions", "openai-responses", "text", True, 1),
        ("chat/completions", "mock", "call", True, 1),
        ("messages", "mock", "parsed call", False, 1),
        ("messages", "anthropic", "parsed call", False, 1),
        ("messages", "anthropic", "reasoning", True, 1),
        ("messages", "openai-responses", "reasoning", True, 2),
        ("chat/completions", "openai-responses", "reasoning", True, 2),
        # These do not fit.
        ("responses", "openai-responses", "wide text", False, 0),
        ("messages", "mock", "wide call", False, 0),
        ("chat/completions", "anthropic", "wide reasoning", False, 0),
    ],
)
async def test_a_quarter_of_the_limit_in_one_piece(rig, path, model, kind, stream, times):
    steps, whole = long_turn(kind, ["🙂", *LINES] if "wide" in kind else LINES)
    await rig.start(16 * MB, "", "Hi", "Hi", steps)
    fields = {"model": model, "stream": stream, **DOORS[path]}
    if (path, kind) == ("responses", "parsed call"):
        fields["tools"] = [{"type": "custom", "name": "f"}]
    reply = await rig.request("POST", f"/v1/{path}", json=fields)
    if times:
        assert strings_in(reply).count(whole) >= times
    else:
        assert reply.status_code == 502 and "in one piece" in reply.text
    assert await rig.peak() <= 1.5
    await rig.until(memory_bytes=0)


@pytest.mark.parametrize("ending", [[], [stall()]], ids=["stored", "live"])
async def test_showing_a_stream_of_half_the_limit(rig, ending):
    await rig.start(16 * MB, "", "Hi", "Hi", [*AWKWARD, *ending])
    id = await detach(rig.daemon, "Hi")
    await (reaches(rig.daemon, id, seq=len(AWKWARD)) if ending else rig.until(memory_bytes=0))
    at_the_door = (await rig.request("GET", f"/v1/streams/{id}")).json()
    for shown in (at_the_door, await rig.daemon.ask(op="show", id=id)):
        assert shown["result"]["text"] == "".join(AWKWARD)
    assert await rig.peak() <= 1.5


@pytest.mark.parametrize(("start", "parts"), [("Hi ", 5), ("Hi 🙂", 8)])
@pytest.mark.parametrize("where", ["door", "socket"])
async def test_the_largest_request_and_larger_ones(rig, where, start, parts):
    async def refusal(size):
        fields = asking(start + "x" * size)
        if where == "door":
            return (await rig.chat(**fields)).json().get("error", {}).get("code")
        return (await rig.daemon.ask(op="submit", detach=True, **fields)).get("code")

    await rig.start(16 * MB)
    assert await refusal(14 * MB) == await refusal(rig.limit // parts) == "too_large"
    assert await refusal(rig.limit // parts - 200) is None
    await rig.until(memory_bytes=0)
    assert await rig.peak() <= 1.5
