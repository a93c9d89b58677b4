"""What deleting and expiry leave in the journal's files."""

import contextlib
import random
import sqlite3
import stat

import trio

from tests.daemon.scripted import (
    counted,
    detach,
    finished,
    reconfigure,
    sql,
    state_bytes,
    text_of,
)
from tests.harness.daemon import eventually

RESERVE = 1 << 20


async def kept(daemon):
    return {s["id"] for s in (await daemon.ask(op="list"))["streams"] if s["kept"]}


async def test_delete_leaves_nothing_that_can_be_read(daemon, mock):
    """Streams that run together share pages, from which SQLite's own deletion leaves scraps."""
    await daemon.start(mock.url)
    ids = [await detach(daemon, f"count {20 + n} 0.005") for n in range(120)]
    await eventually(lambda: daemon.log.count("end=completed") == len(ids))
    keys = dict(sql(daemon, "SELECT stream, secret FROM keys"))
    assert len(set(keys.values())) == len(ids)
    assert b"count 2" not in state_bytes(daemon)

    assert stat.S_IMODE(daemon.state_dir.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in daemon.state_dir.iterdir()} == {0o600}

    survivor = ids.pop(0)
    for id in random.Random(1).sample(ids, len(ids)):
        assert keys[id].encode() in state_bytes(daemon)
        assert await daemon.ask(op="delete", id=id) == {"type": "ok", "id": id}
        assert keys[id].encode() not in state_bytes(daemon)
    assert sql(daemon, "SELECT DISTINCT stream FROM content") == [(survivor,)]
    assert text_of(await daemon.read(op="attach", id=survivor)) == "".join(counted(20))
    for op in ("show", "attach", "delete"):
        assert (await daemon.ask(op=op, id=ids[0]))["code"] == "not_found"
    assert await kept(daemon) == {survivor}
    assert (await daemon.ask(op="usage"))["groups"][0]["streams"] == 120

    await finished(daemon, "say a")
    assert sql(daemon, "SELECT count(*) FROM keys") == [(120,)]


async def test_delete_follows_cancel_and_outwaits_a_backup(daemon, mock):
    await daemon.start(mock.url)
    id = await detach(daemon, "stall word", idempotency_key="k")
    async with daemon.connect() as client:
        assert "cancel it first" in (await client.ask(op="delete", id=id))["message"]
        await client.send(op="cancel", id=id)
        await client.send(op="delete", id=id)
        assert [await client.receive(), await client.receive()] == [{"type": "ok", "id": id}] * 2

    again = await finished(daemon, "say word", idempotency_key="k")
    assert again != id
    [(key,)] = sql(daemon, "SELECT secret FROM keys WHERE stream = ?", again)
    with contextlib.closing(sqlite3.connect(daemon.state_dir / "journal.db")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM content").fetchall()
        assert "a copy stays" in (await daemon.ask(op="delete", id=again))["message"]
        await finished(daemon, "say meanwhile")
    await eventually(lambda: key.encode() not in state_bytes(daemon))


async def test_expiry_gives_its_room_back(daemon, mock):
    await daemon.start(mock.url, "[journal]\nretain_bytes = 2_500_000")
    live = await detach(daemon, "stall word")
    ids = [await finished(daemon, "flood 1000") for _ in range(4)]

    async def only(ids):
        return await kept(daemon) == set(ids)

    await eventually(lambda: only(ids[2:]))
    gap, end = await daemon.read(op="attach", id=ids[0])
    assert (gap["reason"], gap["count"], end["status"]) == ("not_stored", 1000, "completed")
    assert len(text_of(await daemon.read(op="attach", id=ids[2]))) == 1_000_000

    await reconfigure(daemon, mock.url, '[journal]\nretain = "10ms"')
    await eventually(lambda: only([]))
    await eventually(lambda: len(state_bytes(daemon)) - RESERVE < 500_000)
    assert len((await daemon.ask(op="list"))["streams"]) == 4
    assert sql(daemon, "SELECT DISTINCT stream FROM content") == [(live,)]
    assert sql(daemon, "SELECT bytes FROM totals") == [(0,)]

    await reconfigure(daemon, mock.url)
    await daemon.ask(op="cancel", id=live)
    await daemon.stop()
    await trio.sleep(0.01)
    await daemon.start(mock.url, '[journal]\nretain_records = "10ms"')
    await eventually(lambda: sql(daemon, "SELECT id FROM streams") == [(live,)])
