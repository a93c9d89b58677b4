"""Detached streams: accepted once, and followed from anywhere."""

import random
import signal

import trio

from tests.daemon.scripted import BLOCK, counted, detach, finished, outcome, prompts, reaches
from tests.harness.daemon import eventually


async def test_a_key_starts_one_stream_however_it_is_repeated(daemon, mock):
    await daemon.start(mock.url)
    ids = {"a": set(), "b": set()}

    async def submit(key):
        ids[key].add(await finished(daemon, f"say {key}", idempotency_key=key))

    async with trio.open_nursery() as nursery:
        for key in "ab" * 20:
            nursery.start_soon(submit, key)
    await daemon.stop(signal.SIGKILL)
    await daemon.start()
    await submit("a")
    assert (len(ids["a"]), len(ids["b"]), ids["a"] == ids["b"]) == (1, 1, False)
    assert sorted(prompts(mock)) == ["say a", "say b"]

    # A refusal does not use a key up.
    fields = {"op": "submit", "prompt": "say c", "detach": True, "idempotency_key": "c"}
    assert (await daemon.ask(**fields, upstream="nowhere"))["code"] == "unknown_upstream"
    assert (await daemon.ask(**fields))["type"] == "accepted"
    assert (await daemon.ask(**fields | {"idempotency_key": "k" * 257}))["code"] == "bad_request"


async def test_a_key_with_another_request_is_refused_even_once_the_content_is_gone(daemon, mock):
    async def submit(key, prompt="say a", **fields):
        fields = {"prompt": prompt, "store": key != "unkept", "metadata": {"x": 1, "y": 2}} | fields
        return await daemon.ask(op="submit", detach=True, idempotency_key=key, **fields)

    async def check():
        for key, id in ids.items():
            assert (await submit(key, metadata={"y": 2, "x": 1}))["id"] == id
            for other in await submit(key, "say b"), await submit(key, params={"seed": 1}):
                assert (other["code"], id in other["message"]) == ("conflict", True)

    async def records():
        return [await daemon.ask(op="show", id=id) for id in ids.values()]

    async def all_erased():
        return not any(record["kept"] for record in await records())

    await daemon.start(mock.url)
    ids = {key: (await submit(key))["id"] for key in ("kept", "unkept")}
    await check()
    for id in ids.values():
        await daemon.read(op="attach", id=id)
    await daemon.stop()
    await daemon.start(mock.url, "[journal]\nretain_bytes = 1")
    await eventually(all_erased)
    await check()
    assert prompts(mock) == ["say a", "say a"]

    # The journal alone neither shows that two prompts are equal, nor confirms the right guess.
    assert len({record["fingerprint"] for record in await records()}) == 2
    await daemon.stop()
    assert (daemon.state_dir / "requests.key").stat().st_mode & 0o777 == 0o600
    (daemon.state_dir / "requests.key").unlink()
    await daemon.start()
    assert (await submit("kept"))["code"] == "conflict"


async def test_followers_see_each_chunk_once_wherever_they_join(daemon, mock):
    count, chance = 300, random.Random(1)
    await daemon.start(mock.url)
    id = await detach(daemon, f"count {count} 0.002")
    whole = [{"type": "text", "seq": n, "text": text} for n, text in enumerate(counted(count), 1)]
    ends = []

    async def follow(delay, after):
        await trio.sleep(delay)
        *texts, end = await daemon.read(op="attach", id=id, after=after)
        assert texts == whole[after:]
        ends.append(end)

    afters = [0, count, count + 1, count + 50, *(chance.randrange(count) for _ in range(40))]
    async with trio.open_nursery() as nursery:
        for after in afters:
            nursery.start_soon(follow, chance.random(), after)
    for after in afters:
        await follow(0, after)
    assert (ends[0]["seq"], ends[0]["status"]) == (count + 1, "completed")
    assert ends == [ends[0]] * len(ends)


async def test_a_follower_neither_slows_nor_cancels_a_stream(daemon, mock):
    blocks = 5000
    await daemon.start(mock.url, "concurrency = 1")
    ahead = await detach(daemon, "stall word")
    id = await detach(daemon, f"flood {blocks}")
    async with daemon.connect() as leaver:
        assert (await leaver.ask(op="attach", id=ahead))["text"] == "word"
    await reaches(daemon, ahead, phase="answering")

    async with daemon.connect() as slow:
        await slow.send(op="attach", id=id)
        await daemon.ask(op="cancel", id=ahead)
        await eventually(lambda: f"id={id}" in daemon.log)
        chunks = await slow.until_end()
        assert outcome(chunks) == ("completed", None)
        assert [(c["seq"], c["text"]) for c in chunks[:-1]] == list(enumerate([BLOCK] * blocks, 1))
        assert (await slow.ask(op="status"))["memory_bytes"] == 0


async def test_a_retry_and_a_failure_read_back_as_they_were_sent(daemon, mock):
    await daemon.start(mock.url, "[retry]\nattempts = 2\nbackoff = 0")
    accepted, *live = await daemon.read(
        op="submit", prompt="cut part", recover="restart", store=True, raw=True
    )
    assert {chunk["type"] for chunk in live} == {"raw", "text", "retry", "end"}
    await daemon.stop(signal.SIGKILL)
    await daemon.start()
    assert await daemon.read(op="attach", id=accepted["id"]) == live
    shown = await daemon.ask(op="show", id=accepted["id"])
    assert (shown["result"]["text"], shown["end"]) == ("part", live[-1])
