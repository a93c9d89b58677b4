import signal

from supervisor.chunks import encode_lines
from supervisor.journal.content import room_for
from supervisor.journal.writer import room_for_record
from supervisor.service.store import Record
from tests.daemon.scripted import BLOCK, detach, outcome, prompts, reaches, sql, text_of
from tests.harness.daemon import eventually


async def begin_drain(daemon):
    daemon.process.send_signal(signal.SIGTERM)
    await eventually(lambda: "draining" in daemon.log)


async def test_a_drain_finishes_what_runs_and_leaves_the_queue_for_the_next_start(daemon, mock):
    await daemon.start(mock.url, "concurrency = 1", daemon='drain = "off"')
    async with daemon.connect() as reader, daemon.connect() as follower:
        id = (await reader.ask(op="submit", prompt="flood 5000"))["id"]
        await reaches(daemon, id, phase="blocked")
        queued = await detach(daemon, "say tomorrow", idempotency_key="k")
        unwanted = await detach(daemon, "say never")
        await follower.send(op="attach", id=queued)
        await begin_drain(daemon)

        assert (await follower.receive())["code"] == "draining"
        assert (await daemon.ask(op="status"))["draining"]
        for fields in ({"op": "submit", "prompt": "say no"}, {"op": "reload"}):
            assert (await daemon.ask(**fields))["code"] == "draining"
        assert await detach(daemon, "say tomorrow", idempotency_key="k") == queued
        assert (await daemon.ask(op="show", id=queued))["state"] == "queued"
        assert (await daemon.ask(op="cancel", id=unwanted))["type"] == "ok"

        chunks = await reader.until_end()
        assert (text_of(chunks), outcome(chunks)) == (BLOCK * 5000, ("completed", None))
    assert await daemon.process.wait() == 0

    await daemon.start()
    assert text_of(await daemon.read(op="attach", id=queued)) == "tomorrow"
    assert outcome(await daemon.read(op="attach", id=unwanted)) == ("cancelled", "client")
    assert prompts(mock) == ["flood 5000", "say tomorrow"]
    # Every row is counted once, whichever daemon wrote it, and so is each record.
    room = sum(room_for(length) for (length,) in sql(daemon, "SELECT length(lines) FROM content"))
    for id in (queued, unwanted):
        shown = await daemon.ask(op="show", id=id)
        record = Record(**{name: shown[name] for name in Record.__struct_fields__})
        room += room_for_record(record, encode_lines([shown["end"]]))
    assert sql(daemon, "SELECT bytes FROM totals") == [(room,)]


async def test_what_outlasts_the_drain_is_cancelled_and_keeps_its_partial(daemon, mock):
    await daemon.start(mock.url, daemon="drain = 0.1")
    id = await detach(daemon, "stall detached")
    await reaches(daemon, id, seq=1)
    async with daemon.connect() as client:
        await client.ask(op="submit", prompt="stall attached")
        assert (await client.receive())["text"] == "attached"
        assert await daemon.stop() == 0
        assert outcome(await client.until_end()) == ("cancelled", "shutdown")
    await daemon.start()
    chunks = await daemon.read(op="attach", id=id)
    assert (text_of(chunks), outcome(chunks)) == ("detached", ("cancelled", "shutdown"))


async def test_a_second_signal_skips_the_wait(daemon, mock):
    await daemon.start(mock.url, daemon='drain = "off"')
    async with daemon.connect() as client:
        id = (await client.ask(op="submit", prompt="stall"))["id"]
        await begin_drain(daemon)
        daemon.process.send_signal(signal.SIGHUP)
        await reaches(daemon, id, phase="thinking")
        assert await daemon.stop(signal.SIGINT) == 0
        assert outcome(await client.until_end()) == ("cancelled", "shutdown")
