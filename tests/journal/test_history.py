"""Past streams: list, show, usage, delete, and what is kept for how long."""

import contextlib
import random
import sqlite3
import stat

import trio

from tests.daemon.scripted import (
    counted,
    detach,
    finished,
    reaches,
    reconfigure,
    sql,
    state_bytes,
    text_of,
)
from tests.harness.daemon import eventually

RESERVE = 1 << 20


async def kept(daemon):
    return {s["id"] for s in (await daemon.ask(op="list"))["streams"] if s["kept"]}


async def test_list_show_and_usage(daemon, mock):
    await daemon.start(mock.url)
    ids = [await finished(daemon, f"count {n}", label=f"n{n % 2}") for n in range(1, 18)]
    failed = await finished(daemon, "reject no", label="n0")
    live = await detach(daemon, "stall so far", idempotency_key="k")

    pages = [await daemon.ask(op="list", limit=6)]
    while pages[-1]["next"] is not None:
        pages.append(await daemon.ask(op="list", limit=6, before=pages[-1]["next"]))
    assert [len(page["streams"]) for page in pages] == [6, 6, 6]
    assert [s["id"] for page in pages for s in page["streams"]] == [failed, *reversed(ids)]

    shown = await daemon.ask(op="show", id=ids[2][:10])
    assert shown["request"] == {"prompt": "count 3", "label": "n1"}
    assert shown["result"] == {
        "text": "0 1 2 ",
        "reasoning": "",
        "refusal": "",
        "tool_calls": [],
        "citations": [],
    }
    assert (shown["state"], shown["end"]["usage"]["output_tokens"]) == ("ended", 3)
    assert "no" in (await daemon.ask(op="show", id=failed))["end"]["detail"]
    await reaches(daemon, live, seq=2)
    shown = await daemon.ask(op="show", id=live)
    assert (shown["state"], shown["end"], shown["idempotency_key"]) == ("running", None, "k")
    assert shown["result"]["text"] == "sofar"

    # There are more streams than first digits.
    shared = next(id[0] for id in ids if sum(other[0] == id[0] for other in ids) > 1)
    assert (await daemon.ask(op="show", id=shared))["code"] == "bad_request"

    even, odd = (await daemon.ask(op="usage", by="label"))["groups"]
    assert even == {
        "name": "n0",
        "streams": 9,
        "completed": 8,
        "unknown": 1,
        "input_tokens": 80,
        "output_tokens": sum(range(2, 18, 2)),
        "cached_tokens": 0,
        "reasoning_tokens": 0,
        "cache_write_tokens": 0,
        "timed_out": 0,
        "failed": 1,
        "cancelled": 0,
        "cost": None,
        "cost_unknown": 9,
        "cost_estimated": 0,
    }
    assert (odd["streams"], odd["output_tokens"]) == (9, sum(range(1, 18, 2)))
    assert (await daemon.ask(op="usage", since=0))["groups"] == []

    assert stat.S_IMODE(daemon.state_dir.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in daemon.state_dir.iterdir()} == {0o600}


async def test_store_decides_whose_content_is_kept(daemon, mock):
    await daemon.start(mock.url)
    for setting, asked, for_detached, for_attached in [
        ("detached", None, True, False),
        ("detached", True, True, True),
        ("detached", False, False, False),
        ("all", None, True, True),
        ("all", False, False, False),
        ("none", None, False, False),
    ]:
        await reconfigure(daemon, mock.url, f'[journal]\nstore = "{setting}"')
        detached = await finished(daemon, "say a b", store=asked)
        attached = (await daemon.read(op="submit", prompt="say a b", store=asked))[0]["id"]
        for id, is_kept in [(detached, for_detached), (attached, for_attached)]:
            shown = await daemon.ask(op="show", id=id)
            *chunks, end = await daemon.read(op="attach", id=id)
            assert (end["seq"], end["usage"]["output_tokens"], shown["kept"]) == (3, 2, is_kept)
            if is_kept:
                assert (text_of(chunks), shown["request"]["prompt"]) == ("ab", "say a b")
            else:
                assert chunks == [{"type": "gap", "seq": 2, "reason": "not_stored", "count": 2}]
                assert (shown["request"], shown["result"]) == (None, None)
                assert sql(daemon, "SELECT * FROM content WHERE stream = ?", id) == []
    for detached in (True, False):
        reply = await daemon.ask(op="submit", prompt="say a", store=True, detach=detached)
        assert reply["code"] == "forbidden"


async def test_delete_leaves_nothing_that_can_be_read(daemon, mock):
    """Streams that run together share pages, from which SQLite's own deletion leaves scraps."""
    await daemon.start(mock.url)
    ids = [await detach(daemon, f"count {20 + n} 0.005") for n in range(120)]
    await eventually(lambda: daemon.log.count("end=completed") == len(ids))
    keys = dict(sql(daemon, "SELECT stream, secret FROM keys"))
    assert len(set(keys.values())) == len(ids)
    assert b"count 2" not in state_bytes(daemon)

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


async def test_retention_by_size_then_age_spares_live_streams(daemon, mock):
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
