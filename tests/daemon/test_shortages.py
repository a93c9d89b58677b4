"""Out of disk or descriptors, the daemon says so, still answers, and recovers by itself."""

import contextlib
import json
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from tests.daemon.scripted import BLOCK, detach, finished, outcome, prompts, text_of
from tests.harness.daemon import eventually


async def problems(daemon):
    return (await daemon.ask(op="status"))["problems"]


async def recovered(daemon):
    async def is_well():
        return not await problems(daemon)

    await eventually(is_well)


class SmallDisk:
    """A tmpfs of its own if one can be mounted, and otherwise a limit on the size of files."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._ballast = daemon.state_dir / "ballast"
        daemon.state_dir.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", daemon.state_dir]
        self.mounted = subprocess.run(mount, capture_output=True).returncode == 0

    def fill(self):
        if self.mounted:
            with contextlib.suppress(OSError):
                self._ballast.write_bytes(bytes(8 << 20))
        else:
            # The log is a file too, and stays shorter than this.
            self.limit_files(4096)

    def free(self):
        if self.mounted:
            self._ballast.unlink()
        else:
            self.limit_files(resource.RLIM_INFINITY)

    def close(self):
        if self.mounted:
            subprocess.run(["umount", "--lazy", self._daemon.state_dir], check=True)

    def limit_files(self, size):
        limits = (size, resource.RLIM_INFINITY)
        resource.prlimit(self._daemon.process.pid, resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def disk(daemon):
    with contextlib.closing(SmallDisk(daemon)) as disk:
        yield disk


async def test_a_full_disk(daemon, mock, disk):
    await daemon.start(mock.url)
    before = await finished(daemon, "say before")
    stored = await detach(daemon, "endless")
    async with daemon.connect() as follower:
        first = await follower.ask(op="attach", id=stored)
        disk.fill()
        chunks = [first, *await follower.until_end()]
    assert outcome(chunks) == ("failed", "storage")

    async def refuses_and_says_why():
        # Big, as emptying the WAL can make room for a small one.
        big = {"op": "submit", "prompt": "say refused", "system": BLOCK * 2000}
        assert (await daemon.ask(**big, detach=True, idempotency_key="k"))["code"] == "storage"
        return await problems(daemon)

    assert "the journal cannot be used" in (await eventually(refuses_and_says_why))[0]
    await eventually(lambda: "ERROR the journal cannot be used" in daemon.log)
    accepted, *unstored = await daemon.read(op="submit", prompt="say goes on")
    assert (text_of(unstored), outcome(unstored)) == ("goeson", ("completed", None))
    assert text_of(await daemon.read(op="attach", id=before)) == "before"

    disk.free()
    await recovered(daemon)
    await eventually(lambda: "can be written again" in daemon.log)
    await finished(daemon, "say after", idempotency_key="k")
    await daemon.stop(signal.SIGKILL)
    await daemon.start()
    assert await daemon.read(op="attach", id=stored) == chunks
    assert (await daemon.ask(op="show", id=accepted["id"]))["end"]["status"] == "completed"
    assert prompts(mock) == ["say before", "endless", "say goes on", "say after"]


async def test_a_stream_whose_end_cannot_be_written_is_not_shown_as_running(daemon, mock, disk):
    await daemon.start(mock.url)
    id = await detach(daemon, "endless")
    async with daemon.connect() as follower:
        await follower.ask(op="attach", id=id)
        # On a disk that is only full, the reserve has room for an end.
        disk.limit_files(4096)
        *_, end = await follower.until_end()
    for content in (True, False):
        assert (await daemon.ask(op="show", id=id, content=content)).get("code") == "storage"
    disk.limit_files(resource.RLIM_INFINITY)
    await recovered(daemon)
    assert (await daemon.ask(op="show", id=id))["end"] == end


async def test_a_full_disk_that_refused_one_request_recovers_without_another(daemon, mock, disk):
    await daemon.start(mock.url)
    disk.fill()
    reply = await daemon.ask(op="submit", prompt="say a", system=BLOCK * 1000, detach=True)
    assert reply["code"] == "storage"
    disk.free()
    await recovered(daemon)
    assert (await daemon.ask(op="show", id="0"))["code"] == "not_found"
    assert await daemon.stop() == 0
    await daemon.start()
    assert (await daemon.ask(op="list"))["streams"] == mock.requests == []


async def test_a_full_disk_under_a_jsonl_sink_leaves_whole_lines(daemon, mock, disk):
    await daemon.start(mock.url, '[sinks.audit]\ntype = "jsonl"\npath = "audit.jsonl"')
    await daemon.read(op="submit", prompt="say before")
    disk.fill()
    *_, end = await daemon.read(op="submit", prompt="flood 1000")
    assert (end["status"], end["reason"], list(end["sink_errors"])) == ("failed", "sink", ["audit"])
    disk.free()
    assert outcome(await daemon.read(op="submit", prompt="say after")) == ("completed", None)
    lines = list(map(json.loads, (daemon.state_dir / "audit.jsonl").read_text().splitlines()))
    assert text_of(lines).replace(BLOCK, "") == "beforeafter"
    assert [line["status"] for line in lines if line["type"] == "end"] == ["completed"] * 2


async def test_an_exhausted_descriptor_table(daemon, mock):
    await daemon.start(mock.url, "[retry]\nattempts = 1")
    usual = daemon.descriptors
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (usual + 20, usual + 20))
    async with contextlib.AsyncExitStack() as stack:
        replies = []
        while not replies or replies[-1]["type"] != "error":
            client = await stack.enter_async_context(daemon.connect())
            replies.append(await client.ask(op="submit", prompt="stall word"))
            if replies[-1]["type"] == "accepted":
                replies.append(await client.receive())
        assert (replies[-1]["code"], replies[1]["text"]) == ("overloaded", "word")
        assert "out of file descriptors" in replies[-1]["message"]
        assert "out of file descriptors" in (await problems(daemon))[0]

        # Silent clients take the descriptors that were kept back, until they are shown out.
        for _ in range(10):
            await stack.enter_async_context(daemon.connect())
        async with daemon.connect() as operator:
            assert (await operator.ask(op="status"))["running"] >= 9
            assert (await operator.ask(op="list"))["type"] == "list"
        assert "ERROR out of file descriptors" in daemon.log
    await recovered(daemon)
    await eventually(lambda: daemon.descriptors == usual)
    assert text_of(await daemon.read(op="attach", id=await detach(daemon, "say well"))) == "well"


async def test_a_crowd_that_takes_every_descriptor_is_refused_and_not_accepted(daemon, mock):
    await daemon.start(mock.url)
    limit = daemon.descriptors + 20
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    async with contextlib.AsyncExitStack() as stack:
        # So that it finds them all waiting at once.
        daemon.process.send_signal(signal.SIGSTOP)
        clients = [await stack.enter_async_context(daemon.connect()) for _ in range(22)]
        for client in clients:
            await client.send(op="submit", prompt="say a")
        daemon.process.send_signal(signal.SIGCONT)
        assert [(await client.receive()).get("code") for client in clients] == ["overloaded"] * 22
    await recovered(daemon)
    assert text_of(await daemon.read(op="submit", prompt="say well")) == "well"


async def test_a_lack_of_descriptors_is_not_held_against_the_upstream(daemon, mock):
    await daemon.start(mock.url, "[retry]\nattempts = 1")
    limit = daemon.descriptors + 21
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(daemon.connect()) for _ in range(20)]
        for client in clients:
            await client.ask(op="status")
        # One descriptor is left, and each of them is accepted before any has taken it.
        daemon.process.send_signal(signal.SIGSTOP)
        for client in clients:
            await client.send(op="submit", prompt="stall word")
        daemon.process.send_signal(signal.SIGCONT)
        replies = [await client.receive() for client in clients]
        accepted = [c for c, reply in zip(clients, replies, strict=True) if "id" in reply]
        ends = {c: chunk for c in accepted if (chunk := await c.receive())["type"] == "end"}
        assert len(ends) == len(accepted) - 1 > 5
        assert all("out of file descriptors; raise" in end["detail"] for end in ends.values())
        [upstream] = (await next(iter(ends)).ask(op="status"))["upstreams"].values()
        assert [replica["health"] for replica in upstream["replicas"]] == ["up"]


async def test_the_descriptor_table_need_not_grow_while_it_serves(daemon, mock):
    def table_size():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return re.search(r"FDSize:\s*(\d+)", status)[1]

    await daemon.start(mock.url)
    at_first = table_size()
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(300):
            client = await stack.enter_async_context(daemon.connect())
            await client.ask(op="status")
        assert table_size() == at_first


async def test_the_soft_limit_on_descriptors_is_raised(daemon, mock):
    await daemon.start(mock.url, wrapper=["sh", "-c", 'ulimit -Sn 100 && exec "$@"', "sh"])
    soft, hard = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    assert soft == hard
