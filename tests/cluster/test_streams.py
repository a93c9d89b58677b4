"""Any node serves any stream, and all work on one queue."""

import signal

import httpx
import pytest
import trio

from tests.daemon.scripted import (
    counted,
    detach,
    finished,
    outcome,
    prompts,
    reaches,
    refused_start,
    text_of,
)
from tests.harness.cluster import free_port
from tests.harness.daemon import eventually

ONE_SLOT = "[limits]\nstreams = 1\n"


@pytest.mark.parametrize(
    "how",
    [{"detach": True}, {"detach": True, "store": False}, {"store": True}, {}],
    ids=["detached", "detached-not-kept", "attached-kept", "attached"],
)
async def test_a_live_stream_is_followed_shown_and_cancelled_from_another_node(cluster, mock, how):
    a, b = await cluster.start(2, mock.url)
    async with a.connect() as client, b.connect() as follower:
        id = (await client.ask(op="submit", prompt="stall so far", **how))["id"]
        await follower.send(op="attach", id=id[:12], after=1)
        assert await follower.receive() == {"type": "text", "seq": 2, "text": "far"}
        shown = await b.ask(op="show", id=id)
        assert (shown["request"]["prompt"], shown["result"]["text"]) == ("stall so far", "sofar")
        assert shown["owner"].startswith("user:")
        assert shown["progress"]["status"]["phase"] == "answering"
        assert (await reaches(b, id))["seq"] == 2
        assert "cancel it first" in (await b.ask(op="delete", id=id))["message"]
        if not how.get("store", how.get("detach")):
            assert await cluster.valkey.command("KEYS", "*:[rc]:*") == []
            assert not any(
                b"sofar" in f.read_bytes() or b'"far"' in f.read_bytes()
                for f in cluster.valkey.home.glob("*/*")
            )

        assert (await b.ask(op="cancel", id=id))["type"] == "ok"
        end = await follower.receive()
        assert (end["seq"], end["status"], end["reason"]) == (3, "cancelled", "client")
    assert [stream["id"] for stream in (await b.ask(op="list"))["streams"]] == [id]
    assert (await b.ask(op="delete", id=id))["type"] == "ok"
    assert (await a.ask(op="show", id=id))["code"] == "not_found"


async def test_a_follower_elsewhere_gets_all_of_a_stream_that_is_not_kept(cluster, mock):
    a, b = await cluster.start(2, mock.url, ONE_SLOT)
    ahead = await detach(a, "mute", store=False)
    id = await detach(a, "count 3000", store=False)
    async with b.connect() as follower:
        await follower.send(op="attach", id=id)
        await trio.sleep(0.3)
        await b.ask(op="cancel", id=ahead)
        assert text_of(await follower.until_end()) == "".join(counted(3000))


async def test_one_key_at_two_nodes_starts_one_stream(cluster, mock):
    nodes, ids = await cluster.start(2, mock.url), set()

    async def submit(node, key):
        ids.add((key, await finished(node, f"say {key}", idempotency_key=key)))

    async with trio.open_nursery() as nursery:
        for key in "abcdefgh":
            for node in nodes:
                nursery.start_soon(submit, node, key)
    assert len(ids) == len(mock.requests) == 8


async def test_all_nodes_work_on_one_queue_within_its_limit(cluster, mock):
    a, b = await cluster.start(2, mock.url, ONE_SLOT + "queue = 20")
    running = [await detach(a, "stall a"), await detach(a, "stall b")]
    for id in running:
        await reaches(a, id, phase="answering")
    queued = [await detach((a, b)[n % 2], f"say {n}") for n in range(19)]
    impatient = await detach(a, "say never", timeouts={"queue": 0.2})
    assert outcome(await b.read(op="attach", id=impatient)) == ("timed_out", "queue")
    queued.append(await detach(a, "say last"))
    for node in a, b:
        assert (await node.ask(op="submit", prompt="say", detach=True))["code"] == "overloaded"
    status = await b.ask(op="status")
    assert (status["running"], status["queued"]) == (2, 20)
    assert [stream["id"] for stream in status["streams"]] == running + queued

    assert (await b.ask(op="cancel", id=(last := queued.pop())))["type"] == "ok"
    assert outcome(await a.read(op="attach", id=last)) == ("cancelled", "client")
    # One slot is enough for them all, also for those that the other node had claimed.
    await b.ask(op="cancel", id=running[0])
    for id in queued:
        assert outcome(await a.read(op="attach", id=id)) == ("completed", None)
    assert sorted(prompts(mock)[2:]) == sorted(f"say {n}" for n in range(19))


async def test_owners_take_turns_and_an_events_url_opens_at_any_node(cluster, mock):
    doors, env = [f"127.0.0.1:{free_port()}" for _ in "ab"], {"TOKEN": "made-up"}
    for door in doors:
        http = f'[http]\nlisten = "{door}"\n[keys.ann]\ntoken_env = "TOKEN"\n'
        await cluster.start(1, mock.url, ONE_SLOT + http, env=env)
    a, b = cluster.daemons
    running = [await detach(node, "mute") for node in (a, b)]
    await eventually(lambda: len(mock.requests) == 2)
    many = [await detach(a, "say mine") for _ in range(30)]
    async with httpx.AsyncClient() as client:
        key = {"authorization": "Bearer made-up"}
        made = await client.post(
            f"http://{doors[0]}/v1/streams", json={"prompt": "say hers"}, headers=key
        )
        for id in running:
            await a.ask(op="cancel", id=id)
        events = await client.get(f"http://{doors[1]}{made.json()['events_url']}")
        assert '"text":"hers"' in events.text
    await a.read(op="attach", id=many[-1])
    assert prompts(mock).index("say hers") < 25


async def test_a_drain_hands_back_its_queue_and_then_what_it_runs(cluster, mock):
    [a] = await cluster.start(1, mock.url, "[limits]\nstreams = 2", daemon="drain = 0.1")
    running = await detach(a, "stall word")
    last_try = await detach(a, "stall word", recover="fail")
    queued = [await detach(a, f"say {n}") for n in range(8)]
    await reaches(a, running, seq=1)
    assert await a.stop() == 0

    [b] = await cluster.start(1, mock.url, lease=3600)
    for n, id in enumerate(queued):
        assert [chunk.get("text") for chunk in await b.read(op="attach", id=id)] == [str(n), None]
    assert outcome(await b.read(op="attach", id=last_try)) == ("cancelled", "shutdown")
    await reaches(b, running, seq=3)


async def test_a_journal_is_left_as_it_is_and_must_have_no_queue(cluster, mock):
    daemon = await cluster.add().start(mock.url, ONE_SLOT, daemon="drain = 0.01")
    await detach(daemon, "mute")
    queued = await detach(daemon, "say a")
    await daemon.stop()
    daemon.configure(mock.url, cluster.table())
    status, said = await refused_start(daemon)
    assert status == 2 and "has queued streams (1)" in said

    await daemon.start(mock.url, env={"PYTHONPROFILEIMPORTTIME": "1"}, wrapper=["env"])
    await daemon.read(op="attach", id=queued)
    await daemon.stop()
    assert "supervisor.journal.writer" in daemon.log
    assert "redis" not in daemon.log and "supervisor.cluster" not in daemon.log
    before = {file: file.read_bytes() for file in daemon.state_dir.iterdir()}
    await daemon.start(mock.url, cluster.table())
    await finished(daemon, "say b")
    await daemon.stop(signal.SIGKILL)
    assert "is left as it is" in daemon.log
    assert {file: file.read_bytes() for file in daemon.state_dir.iterdir()} == before
