"""Nothing that a client sends, or fails to send or read, harms the daemon or other clients."""

import contextlib
import json

from tests.daemon.scripted import detach, finished, outcome, prompts, reaches, text_of
from tests.harness.daemon import eventually

JUNK = [
    b"GET / HTTP/1.1",
    b"\xff\xfe\x00\x01",
    b"[]",
    b"null",
    b"{}",
    b'{"op":"status"} {"op":"status"}',
    b'{"op":["status"]}',
    b'{"op":"submit","prompt":"\\ud800"}',
    b'{"op":"submit","prompt":"say a","params":{"t":NaN}}',
    b'{"op":"submit","prompt":"say a","params":{"t":1e999}}',
    b'{"op":"status","limit":' + b"9" * 5000 + b"}",
    b"[" * 100_000,
    b'{"op":' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    b'{"op":"submit","prompt":"say a","metadata":' + b'{"a":' * 200 + b"1" + b"}" * 201,
]

# Each operation, with arguments that work, and the names of all that it takes.
ARGUMENTS = {
    "submit": (
        {"prompt": "say a", "detach": True},
        "prompt messages system tools tool_choice schema upstream model fallback params timeouts"
        " check_schema recover sinks raw store label metadata detach idempotency_key",
    ),
    "attach": ({"id": "0"}, "id after"),
    "cancel": ({}, "id"),
    "show": ({}, "id"),
    "delete": ({}, "id"),
    "status": ({}, "limit"),
    "list": ({}, "limit before"),
    "usage": ({}, "by since after"),
}
ODD_VALUES = [None, True, -1, 1.5, 10**30, "", "\0", [], [None], [[]], [{}], {}, {"": None}]


async def test_junk_is_refused_and_the_connection_goes_on(daemon, mock):
    await daemon.start(mock.url)
    async with daemon.connect() as client:
        for line in JUNK:
            await client.stream.send_all(line + b"\n")
            assert (await client.receive())["code"] == "bad_request", line[:80]
        assert "'status'" in (await client.ask(op="statsu"))["message"]
        for op in [*ARGUMENTS, "reload"]:
            reply = await client.ask(op=op, colour="red")
            assert (reply["code"], "'colour'" in reply["message"]) == ("bad_request", True)
        for fields in ({"timeouts": {"idle": -1}}, {"idempotency_key": "not detached"}):
            assert (await client.ask(op="submit", prompt="a", **fields))["code"] == "bad_request"
        assert mock.requests == []

        for op, (good, names) in ARGUMENTS.items():
            for name in names.split():
                for value in ODD_VALUES:
                    reply = await client.ask(op=op, **good | {name: value})
                    assert reply is not None, (op, name, value, daemon.log)
        assert (await client.ask(op="status"))["problems"] == []


async def test_a_client_chooses_by_name_only_and_cannot_raise_total(daemon, mock):
    extra = 'api_key_env = "KEY"\ntimeouts = {total = 100, idle = "off", think = "off"}'
    await daemon.start(mock.url, extra, env={"KEY": "the-daemons-key"})
    for fields, code in [
        ({"url": mock.url}, "bad_request"),
        ({"headers": {"x": "y"}}, "bad_request"),
        ({"api_key": "mine"}, "bad_request"),
        ({"api_key_env": "HOME"}, "bad_request"),
        ({"owner": "uid:1"}, "bad_request"),
        ({"sinks": [str(daemon.home / "out")]}, "bad_request"),
        ({"sinks": [{"type": "command", "argv": ["true"]}]}, "bad_request"),
        ({"upstream": {"url": mock.url}}, "bad_request"),
        ({"upstream": mock.url}, "unknown_upstream"),
        ({"fallback": [mock.url]}, "unknown_upstream"),
    ]:
        assert (await daemon.ask(op="submit", prompt="say a", **fields))["code"] == code
    assert mock.requests == []

    await daemon.read(op="submit", prompt="say a", params={"headers": {"authorization": "mine"}})
    assert mock.requests[0].headers["authorization"] == "Bearer the-daemons-key"
    for total in (5000, "off"):
        id = await detach(daemon, "stall", timeouts={"total": total})
        assert (await reaches(daemon, id, clock="total"))["deadline"] <= 100
    lowered = await daemon.read(op="submit", prompt="stall", timeouts={"total": 0.05})
    assert outcome(lowered) == ("timed_out", "total")


async def test_an_oversized_line_is_skipped_and_not_kept(daemon, mock):
    await daemon.start(mock.url, "[limits]\nrequest_bytes = 1000\nqueue = 1\nstreams = 1")
    async with daemon.connect() as client:
        await client.stream.send_all(b'{"op":"status"}'.ljust(1000) + b"\n")
        assert (await client.receive())["type"] == "status"
        await client.stream.send_all(b'{"op":"status"}'.ljust(1001) + b"\n")
        assert (await client.receive())["code"] == "too_large"

        memory = daemon.resident_bytes
        for _ in range(50):
            await client.stream.send_all(b"x" * (1 << 20))
        assert (await client.receive())["code"] == "too_large"
        assert daemon.resident_bytes - memory < 10 << 20
        await client.stream.send_all(b"\n")
        assert (await client.ask(op="status"))["type"] == "status"

    await detach(daemon, "stall")
    await detach(daemon, "say queued")
    assert (await daemon.ask(op="submit", prompt="say more"))["code"] == "overloaded"


async def test_clients_that_never_speak_or_never_read_hold_up_nobody(daemon, mock):
    await daemon.start(mock.url)
    descriptors = daemon.descriptors
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(daemon.connect()) for _ in range(100)]
        await clients[0].stream.send_all(b'{"op":"sta')
        await clients[1].stream.send_all(b'{"op":"status"}\n' * 4000)
        await clients[2].send(op="submit", prompt="flood 50000")
        assert text_of(await daemon.read(op="submit", prompt="say served")) == "served"
        assert "say served" in prompts(mock)
    await eventually(lambda: daemon.descriptors - mock.open_connections <= descriptors)

    async with daemon.connect() as silent, daemon.connect() as deaf:
        await deaf.stream.send_all(b'{"op":"status"}\n' * 4000)
        assert (await silent.ask(op="status"))["type"] == "status"
        assert await daemon.stop() == 0


async def test_stuck_clients_give_way_when_memory_is_short(daemon, mock):
    # Connections may hold a quarter of `memory_bytes` between them.
    await daemon.start(mock.url, "[limits]\nmemory_bytes = 12_000_000\nreader_grace = 0.2")
    request = json.dumps({"op": "submit", "prompt": "say big", "system": "s" * 1_900_000}).encode()
    async with daemon.connect() as stuck, daemon.connect() as busy:
        await stuck.stream.send_all(request[:-10])
        await busy.stream.send_all(request + b"\n")
        assert text_of(await busy.until_end()) == "big"
        assert (await stuck.receive())["code"] == "overloaded"
        await stuck.stream.send_all(request[-10:] + b"\n")
        assert (await stuck.ask(op="status"))["type"] == "status"

    id = await finished(daemon, "flood 2000")
    async with daemon.connect() as deaf, daemon.connect() as other, daemon.connect() as reader:
        for client in (deaf, other):
            await client.send(op="show", id=id)
            await client.stream.receive_some(1)
        # Nobody loses a reply until somebody else needs the room.
        await daemon.wait_until_at_rest()
        assert "disconnected" not in daemon.log
        assert len((await reader.ask(op="show", id=id))["result"]["text"]) == 2_000_000
        assert await deaf.receive() is None
