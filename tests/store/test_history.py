"""Past streams: list, show, usage, delete, and what is kept for how long."""

import pytest

from tests.daemon.scripted import detach, finished, reaches, reconfigure, text_of
from tests.harness.daemon import eventually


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


async def test_store_decides_whose_content_is_kept(daemon, mock, holds_content):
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
                assert not await holds_content(id)
    for detached in (True, False):
        reply = await daemon.ask(op="submit", prompt="say a", store=True, detach=detached)
        assert reply["code"] == "forbidden"


async def test_a_deleted_stream_shows_only_in_usage(daemon, mock, holds_content):
    await daemon.start(mock.url, "price = { input = 1000, output = 2000 }")
    other = await finished(daemon, "say a", label="x y")
    id = await detach(daemon, "stall word", idempotency_key="k", label="secret")
    await reaches(daemon, id, seq=1)
    assert "cancel it first" in (await daemon.ask(op="delete", id=id))["message"]
    await daemon.ask(op="cancel", id=id)
    cost = (await daemon.ask(op="show"))["end"]["cost"]
    assert await holds_content(id)
    assert await daemon.ask(op="delete", id=id) == {"type": "ok", "id": id}

    assert not await holds_content(id)
    for op in ("show", "attach", "delete"):
        assert (await daemon.ask(op=op, id=id))["code"] == "not_found"
    assert [stream["id"] for stream in (await daemon.ask(op="list"))["streams"]] == [other]
    assert (await daemon.ask(op="show"))["id"] == other
    groups = (await daemon.ask(op="usage", by="label", every=2**31))["groups"]
    assert [(g["start"], g["name"], g["cancelled"], g["cost"]) for g in groups] == [
        (0, None, 1, pytest.approx(cost)),
        (0, "x y", 0, pytest.approx(0.012)),
    ]
    later = (await daemon.ask(op="usage", by="label", after="x"))["groups"]
    assert [group["name"] for group in later] == ["x y"]
    assert await finished(daemon, "say b", idempotency_key="k") != id


async def test_retention_spares_live_streams(daemon, mock, holds_content):
    await daemon.start(mock.url, "[journal]\nretain_bytes = 280_000")
    live = await detach(daemon, "stall word")
    ids = [await finished(daemon, "flood 100", idempotency_key=str(n)) for n in range(4)]

    async def lists(expected):
        streams = (await daemon.ask(op="list"))["streams"]
        return [stream["kept"] for stream in streams] == expected

    await eventually(lambda: lists([True, True, False, False]))
    gap, end = await daemon.read(op="attach", id=ids[0])
    assert (gap["reason"], gap["count"], end["status"]) == ("not_stored", 100, "completed")
    assert len(text_of(await daemon.read(op="attach", id=ids[2]))) == 100_000

    await daemon.ask(op="cancel", id=await detach(daemon, "mute"))
    await reconfigure(daemon, mock.url, '[journal]\nretain = "10ms"')
    await eventually(lambda: lists([False] * 5))
    assert [await holds_content(id) for id in (ids[3], live)] == [False, True]

    await daemon.ask(op="cancel", id=live)
    await daemon.stop()
    await daemon.start(mock.url, '[journal]\nretain = "1ms"\nretain_records = "1ms"')
    await eventually(lambda: lists([]))
    assert await finished(daemon, "say b", idempotency_key="0") not in ids
