"""Submit, cancel and status, and what becomes of a stream when its client leaves."""

import json
import signal

import pytest
import trio

from tests.daemon.scripted import BLOCK, counted, detach, outcome, prompts, reaches, text_of
from tests.harness.daemon import eventually


async def test_one_connection_serves_request_after_request(daemon, mock):
    await daemon.start(mock.url)
    async with daemon.connect() as client:
        first = await client.ask(op="submit", prompt="say Hello world")
        *texts, end = await client.until_end()
        assert first["type"] == "accepted"
        assert texts == [
            {"type": "text", "seq": 1, "text": "Hello"},
            {"type": "text", "seq": 2, "text": "world"},
        ]
        wanted = {"seq": 3, "status": "completed", "finish": "stop", "upstream": "mock"}
        assert wanted.items() <= end.items()
        assert (await client.ask(op="nonsense"))["code"] == "bad_request"

        # Sent ahead, they are answered in order.
        await client.send(op="submit", prompt="cut partial")
        await client.send(op="submit", prompt="count 3")
        await client.send(op="status")
        broken = await client.until_end()
        assert (text_of(broken), outcome(broken)) == ("partial", ("failed", "truncated"))
        assert text_of(await client.until_end()) == "0 1 2 "
        assert (await client.receive())["streams"] == []


async def test_a_client_that_has_finished_speaking_gets_its_replies(daemon, mock):
    await daemon.start(mock.url)
    async with daemon.connect() as client:
        # The last line needs no line break.
        await client.stream.send_all(
            b'{"op":"submit","prompt":"count 20 0.005"}\n\r\n{"op":"submit","prompt":"stall"}'
        )
        await client.stream.send_eof()
        assert text_of(await client.until_end()) == "".join(counted(20))
        id = (await client.receive())["id"]
        await reaches(daemon, id, phase="thinking")
        await daemon.ask(op="cancel", id=id)
        assert outcome(await client.until_end()) == ("cancelled", "client")
        assert await client.receive() is None


async def test_hanging_up_cancels_at_every_stage(daemon, mock):
    await daemon.start(mock.url, "concurrency = 1")
    for number, (prompt, half_close) in enumerate(
        [("mute", False), ("stall", False), ("stall word", False), ("stall word", True)], 1
    ):
        async with daemon.connect() as client:
            id = (await client.ask(op="submit", prompt=prompt))["id"]
            await mock.wait_for_requests(number)
            if half_close:
                await client.stream.send_eof()
                await reaches(daemon, id, phase="answering")
        await eventually(lambda: mock.open_connections == 0)
        assert outcome(await daemon.read(op="attach", id=id)) == ("cancelled", "client")

    ahead = await detach(daemon, "stall")
    async with daemon.connect() as client:
        id = (await client.ask(op="submit", prompt="say queued"))["id"]
        await reaches(daemon, id, phase="queued")
    assert outcome(await daemon.read(op="attach", id=id)) == ("cancelled", "client")
    await daemon.ask(op="cancel", id=ahead)
    assert text_of(await daemon.read(op="submit", prompt="say next")) == "next"
    assert "say queued" not in prompts(mock)


async def test_cancel_answers_once_the_socket_is_closed(daemon, mock):
    await daemon.start(mock.url)
    async with daemon.connect() as owner, daemon.connect() as other:
        id = (await owner.ask(op="submit", prompt="stall partial"))["id"]
        assert (await owner.receive())["text"] == "partial"
        await other.send(op="cancel", id=id)
        await other.send(op="status")
        assert await other.receive() == {"type": "ok", "id": id}
        assert (await other.receive())["open_connections"] == 0
        assert outcome(await owner.until_end()) == ("cancelled", "client")
        assert await other.ask(op="cancel", id=id[:8]) == {"type": "ok", "id": id}
        for unknown in ("0" * 16, "", "%", "é"):
            assert (await other.ask(op="cancel", id=unknown))["code"] == "not_found"


async def test_status_says_what_each_stream_is_waiting_for(daemon, mock):
    await daemon.start(mock.url, "concurrency = 2")
    thinking = await detach(daemon, "stall", timeouts={"think": 200}, label="slow")
    answering = await detach(daemon, "stall word", timeouts={"idle": 100})
    queued = await detach(daemon, "say later")

    seen = await reaches(daemon, thinking, phase="thinking")
    assert (seen["label"], seen["clock"], seen["think_limit"]) == ("slow", "think", 200)
    assert seen["think"] > 0
    assert 0 < seen["deadline"] < 200
    seen = await reaches(daemon, answering, phase="answering")
    assert (seen["clock"], seen["seq"], seen["blocking_sink"]) == ("idle", 1, None)
    assert seen["last_event"] >= 0
    seen = await reaches(daemon, queued, phase="queued")
    assert (seen["clock"], seen["deadline"]) == (None, None)

    status = await daemon.ask(op="status", limit=2)
    assert {s["id"] for s in status["streams"]} == {thinking, answering}
    wanted = {"protocol": 1, "pid": daemon.process.pid, "running": 2, "queued": 1, "problems": []}
    assert wanted.items() <= status.items()


async def test_a_reader_that_stops_slows_only_its_own_stream(daemon, mock):
    blocks = 60_000
    await daemon.start(mock.url, "[limits]\noutput_bytes = 1_000_000_000")
    await daemon.read(op="submit", prompt="flood 2000")
    memory, sent = daemon.resident_bytes, mock.bytes_sent
    async with daemon.connect() as slow:
        id = (await slow.ask(op="submit", prompt=f"flood {blocks}"))["id"]

        async def upstream_is_stuck():
            before = mock.bytes_sent
            await trio.sleep(0.2)
            return mock.bytes_sent == before

        await reaches(daemon, id, phase="blocked", blocking_sink="reader")
        await eventually(upstream_is_stuck)
        assert text_of(await daemon.read(op="submit", prompt="count 3")) == "0 1 2 "
        # The kernel's buffers take a few megabytes of the 70.
        assert mock.bytes_sent - sent < blocks * len(BLOCK) / 2
        assert daemon.resident_bytes - memory < 10 << 20
        assert (await reaches(daemon, id, phase="blocked"))["seq"] < 5000

        for seq in range(1, blocks + 1):
            assert await slow.receive() == {"type": "text", "seq": seq, "text": BLOCK}
        assert outcome(await slow.until_end()) == ("completed", None)


@pytest.mark.parametrize(
    "first", [{"op": "status"}, {"op": "nonsense"}, {"op": "submit", "prompt": "flood 5000"}]
)
async def test_jobs_that_were_sent_ahead_run_though_their_client_has_left(daemon, mock, first):
    await daemon.start(mock.url)
    jobs = [{"op": "submit", "prompt": f"say {n}", "detach": True} for n in range(20)]
    daemon.process.send_signal(signal.SIGSTOP)
    async with daemon.connect() as client:
        await client.stream.send_all("".join(f"{json.dumps(r)}\n" for r in [first, *jobs]).encode())
    daemon.process.send_signal(signal.SIGCONT)

    async def have_all_run():
        return {job["prompt"] for job in jobs} <= set(prompts(mock))

    await eventually(have_all_run)
