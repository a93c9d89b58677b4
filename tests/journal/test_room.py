"""The room that the journal takes: on the disk, and in memory while the disk is failing."""

import contextlib
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from tests.daemon.scripted import (
    BLOCK,
    counted,
    detach,
    finished,
    outcome,
    reconfigure,
    sql,
    text_of,
)
from tests.daemon.test_shortages import problems, recovered
from tests.harness.daemon import eventually

SIZE = 6 << 20
EXPIRED = '[journal]\nretain = "10ms"'


class Tmpfs:
    """A small file system in namespaces of its own, which any user may make."""

    def __init__(self, daemon, stack):
        daemon.state_dir.mkdir()
        script = f'mount -t tmpfs -o size={SIZE} tmpfs "$0" && echo mounted && exec cat'
        argv = ["unshare", "-rm", "sh", "-c", script, daemon.state_dir]
        holder = stack.enter_context(subprocess.Popen(argv, stdin=-1, stdout=-1))
        if not holder.stdout.readline():
            pytest.skip("this machine allows no user namespaces")
        self.wrapper = ["nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials"]
        self._directory = Path(f"/proc/{holder.pid}/root{daemon.state_dir}")

    def take_what_is_left(self):
        with contextlib.suppress(OSError), (self._directory / "other").open("ab", 0) as file:
            while True:
                file.write(bytes(4096))


class SizeLimit:
    def __init__(self, daemon, stack):
        self.wrapper = ["prlimit", f"--fsize={SIZE // 2}"]

    def take_what_is_left(self):
        pass


@pytest.fixture(params=[Tmpfs, SizeLimit])
def disk(request, daemon):
    with contextlib.ExitStack() as stack:
        yield request.param(daemon, stack)


async def fill(daemon, disk):
    """Store streams until one is refused or fails, and return the ids of the others."""
    ids = []
    while True:
        chunks = await daemon.read(op="submit", prompt="flood 100", store=True)
        if outcome(chunks) != ("completed", None):
            assert outcome(chunks) == ("failed", "storage")
            disk.take_what_is_left()
            return ids
        ids.append(chunks[0]["id"])


async def is_empty(daemon):
    return not any(stream["kept"] for stream in (await daemon.ask(op="list"))["streams"])


async def works_again(daemon, mock):
    await eventually(lambda: is_empty(daemon))
    await recovered(daemon)
    await reconfigure(daemon, mock.url)
    id = await finished(daemon, "flood 500")
    assert text_of(await daemon.read(op="attach", id=id)) == BLOCK * 500


@pytest.mark.parametrize("stop", [None, signal.SIGTERM, signal.SIGKILL])
async def test_a_journal_that_filled_its_disk_frees_itself(daemon, mock, disk, stop):
    await daemon.start(mock.url, wrapper=disk.wrapper)
    assert len(await fill(daemon, disk)) > 10
    if stop is None:
        # A smaller write may have fitted in the meantime.
        while not (said := await problems(daemon)):
            await fill(daemon, disk)
        assert "the journal cannot be used" in said[0]
        await reconfigure(daemon, mock.url, EXPIRED)
    else:
        await daemon.stop(stop)
        disk.take_what_is_left()
        await daemon.start(mock.url, EXPIRED, wrapper=disk.wrapper)
    await works_again(daemon, mock)


@pytest.mark.parametrize("restart", [False, True])
async def test_so_does_one_that_a_single_stream_filled(daemon, mock, disk, restart):
    await daemon.start(mock.url, EXPIRED, wrapper=disk.wrapper)
    if restart:
        await reconfigure(daemon, mock.url)
    chunks = await daemon.read(op="submit", prompt="flood 20000", store=True)
    assert outcome(chunks) == ("failed", "storage")
    if restart:
        await daemon.stop(signal.SIGKILL)
        disk.take_what_is_left()
        await daemon.start(mock.url, EXPIRED, wrapper=disk.wrapper)
    await works_again(daemon, mock)


async def test_delete_works_on_a_full_disk(daemon, mock, disk):
    await daemon.start(mock.url, wrapper=disk.wrapper)
    survivor, *ids = await fill(daemon, disk)
    for id in ids:
        if id in ids[:3]:
            disk.take_what_is_left()
        assert await daemon.ask(op="delete", id=id) == {"type": "ok", "id": id}
    await recovered(daemon)
    assert text_of(await daemon.read(op="attach", id=survivor)) == BLOCK * 100
    await finished(daemon, "flood 100")


async def test_a_daemon_that_starts_on_a_full_disk_says_so(daemon, mock):
    with contextlib.ExitStack() as stack:
        disk = Tmpfs(daemon, stack)
        await daemon.start(mock.url, wrapper=disk.wrapper)
        id = await finished(daemon, "say before")
        await daemon.stop()
        disk.take_what_is_left()
        await daemon.start(wrapper=disk.wrapper)
        assert "No space left" in (await eventually(lambda: problems(daemon)))[0]
        assert text_of(await daemon.read(op="attach", id=id)) == "before"


async def test_slow_streams_take_the_room_that_is_counted(daemon, mock):
    tokens = 70
    await daemon.start(mock.url)
    ids = [await detach(daemon, f"count {tokens} 0.05") for _ in range(200)]
    await eventually(lambda: daemon.log.count("end=completed") == len(ids))
    streams = (await daemon.ask(op="list", limit=200))["streams"]
    room = sum(stream["bytes"] for stream in streams)
    assert sql(daemon, "SELECT bytes FROM totals") == [(room,)]
    # Counting many small rows would be honest too, but they are merged.
    assert room < len(ids) * (2800 + 12 * tokens)
    for id in ids[::20]:
        assert text_of(await daemon.read(op="attach", id=id)) == "".join(counted(tokens))
    await daemon.stop()
    assert 0.7 * room < (daemon.state_dir / "journal.db").stat().st_size < 1.5 * room


@pytest.mark.parametrize(("prompt", "has_words"), [("say a b", False), ("reject Nope", True)])
async def test_an_end_is_stored_twice_only_for_words_that_a_record_leaves_out(
    daemon, mock, prompt, has_words
):
    await daemon.start(mock.url)
    accepted, *live = await daemon.read(op="submit", prompt=prompt, store=True)
    assert ("Nope" in (live[-1]["detail"] or "")) == has_words
    await daemon.stop()
    [(content, summary)] = sql(
        daemon, "SELECT sum(length(lines)), length(summary) FROM content, streams"
    )
    assert (content > summary) == has_words

    await daemon.start()
    for after in range(len(live)):
        assert await daemon.read(op="attach", id=accepted["id"], after=after) == live[after:]


async def test_no_mask_is_used_for_two_texts(daemon, mock):
    """Scraps of the two would give each other away, even once the key is erased."""
    await daemon.start(mock.url)
    await detach(daemon, "count 3000 0.001")
    seen = set()

    def look():
        seen.update(rows := sql(daemon, "SELECT last_seq, lines FROM content"))
        return (3001,) in [row[:1] for row in rows] and rows

    assert len(await eventually(look)) < 6 < len(seen)
    assert len(dict(seen)) == len(seen)


async def test_what_waits_for_a_failing_disk_is_a_share_of_the_memory(daemon, mock):
    memory = 4_000_000
    await daemon.start(mock.url, f"[limits]\nmemory_bytes = {memory}")
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4096, unlimited))
    async with daemon.connect() as client:
        for _ in range(20):
            await client.send(op="submit", prompt="say a", system=BLOCK * 100, store=True)
            assert outcome(await client.until_end()) == ("failed", "storage")
        for _ in range(500):
            await client.send(op="submit", prompt="say a")
            assert outcome(await client.until_end()) == ("completed", None)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    await recovered(daemon)
    [(content,)] = sql(daemon, "SELECT total(length(lines)) FROM content")
    [(records, kept)] = sql(daemon, "SELECT count(*), sum(kept) FROM streams")
    assert (kept, records > 100) == (20, True)
    assert content + 1500 * records <= memory / 8
