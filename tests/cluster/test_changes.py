"""Nodes whose configs differ, links that are revoked, and what clients see of an outage."""

import shutil
import signal

import httpx
import pytest

from supervisor.testing import say, stall
from tests.daemon.scripted import detach, outcome, reaches, reconfigure
from tests.gateway.door import Door
from tests.gateway.test_keys import auth, key
from tests.harness.daemon import eventually

ONE_SLOT = "[limits]\nstreams = 1\n"
AUDIT = '[sinks.audit]\ntype = "jsonl"\npath = "audit"\n'


async def open_doors(cluster, nursery, tables, *turns, extra=""):
    doors = [Door(cluster.add(), nursery) for _ in tables]
    await doors[0].start_mock(*turns)
    for door, table in zip(doors, tables, strict=True):
        door.upstream_url, door.mock = doors[0].upstream_url, doors[0].mock
        door.daemon.tables = cluster.table(lease=2)
        door.configure(http=table, extra=extra, daemon="drain = 0.01")
        await door.daemon.start()
    return doors


async def reload(door, table):
    door.configure(http=table)
    assert (await door.daemon.ask(op="reload"))["type"] == "ok"


async def post(door):
    reply = await door.request("POST", "/v1/streams", json={"prompt": "Hi"}, headers=auth("ann"))
    return reply.json()


async def answers(door, stream, status):
    async def look():
        reply = await door.request("GET", stream["events_url"], headers={})
        return reply.status_code == status and (status != 200 or '"end"' in reply.text)

    await eventually(look)


async def is_set_aside(cluster):
    """Whether the queue has a line of streams that some config has refused."""
    lines = await cluster.valkey.command("ZRANGE", "{streamsup}:lines", 0, -1)
    return any(line.count(b"\n") > 1 for line in lines)


@pytest.mark.parametrize(
    "other",
    [key("ann", 'upstreams = ["sse"]') + AUDIT, AUDIT, key("ann")],
    ids=["allow-list", "key", "sink"],
)
async def test_a_stream_waits_for_the_only_node_that_can_run_it(cluster, nursery, other):
    tables = [key("ann") + AUDIT, other]
    a, b = await open_doors(cluster, nursery, tables, [stall()], [say("Yes")])
    id = (await post(a))["id"]
    await a.mock.wait_for_requests(1)
    await a.daemon.stop()
    await eventually(lambda: is_set_aside(cluster))
    await a.daemon.start()
    assert outcome(await b.daemon.read(op="attach", id=id)) == ("completed", None)
    assert '"completed"' in (a.daemon.state_dir / "audit").read_text()


async def test_it_ends_once_that_node_is_back_without_its_key(cluster, nursery):
    a, b = await open_doors(cluster, nursery, [key("ann"), ""], [stall()])
    id = (await post(a))["id"]
    await a.daemon.stop()
    await eventually(lambda: is_set_aside(cluster))
    a.configure()
    await a.daemon.start()
    assert outcome(await b.daemon.read(op="attach", id=id)) == ("cancelled", "revoked")


async def test_it_waits_no_longer_than_max_outage_or_its_own_limit(cluster, mock):
    [a] = await cluster.start(1, mock.url, ONE_SLOT + AUDIT, daemon="drain = 0.01")
    patient = await detach(a, "mute")
    impatient = await detach(a, "mute", timeouts={"queue": 1.5})
    await a.stop()
    [b] = await cluster.start(1, mock.url, lease=2)
    assert outcome(await b.read(op="attach", id=impatient)) == ("timed_out", "queue")
    await reconfigure(b, mock.url, "[retry]\nmax_outage = 0.1" + cluster.table(2))
    chunks = await b.read(op="attach", id=patient)
    assert outcome(chunks) == ("failed", "interrupted")
    assert "max_outage" in chunks[-1]["detail"] and "'audit'" in chunks[-1]["detail"]


async def test_revoked_links_stay_so_on_every_node(cluster, nursery):
    a, b = await open_doors(cluster, nursery, [key("ann")] * 2, [say("Yes")])

    async def restart(door, table):
        await door.daemon.stop()
        door.configure(http=table)
        await door.daemon.start()

    for change in reload, restart:
        await answers(b, stream := await post(a), 200)
        for table in "", key("ann"):
            await change(a, table)
        for door in a, b:
            await answers(door, stream, 401)
    await answers(b, stream := await a.detach(), 200)
    await cluster.valkey.command("ZINCRBY", "{streamsup}:revoked", 1, "*")
    for door in a, b:
        await answers(door, stream, 401)


async def test_an_outage_that_ends_with_an_empty_store(cluster, nursery):
    tables, valkey = [key("ann")] * 2, cluster.valkey
    turns = [stall()], [say("Yes")]
    a, b = await open_doors(cluster, nursery, tables, *turns, extra="concurrency = 1")
    stream = await post(a)
    await a.mock.wait_for_requests(1)

    async def knows():
        status = await b.daemon.ask(op="status")
        return status["upstreams"]["mock"]["active"] == 1

    await eventually(knows)
    await valkey.stop()
    assert (await a.daemon.ask(op="cancel", id=stream["id"]))["code"] == "storage"
    assert "end=cancelled" not in a.daemon.log
    # The seat of a detached stream is free once that must have stopped.
    assert (await b.chat()).status_code == 200
    events = await b.request("GET", stream["events_url"], headers={})
    assert (events.status_code, events.text) == (200, "retry: 1000\n: storage\n\n")
    status = await b.request("GET", "/v1/streams", headers=auth("ann"))
    assert status.json()["problems"]
    assert str(valkey.port) not in f"{status.json()['problems']} {await post(b)}"
    assert str(valkey.port) in (await b.daemon.ask(op="status"))["problems"][0]

    await b.daemon.stop(signal.SIGKILL)
    a.daemon.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(valkey.home / "appendonlydir")
    await valkey.start()
    await b.daemon.start()
    a.daemon.process.send_signal(signal.SIGCONT)
    await answers(a, await post(b), 200)


async def test_a_draining_node_refuses_connections(cluster, nursery):
    door = Door(cluster.add(), nursery)
    await door.open([stall()], http=cluster.table())
    await door.detach()
    await door.mock.wait_for_requests(1)
    door.daemon.process.send_signal(signal.SIGTERM)
    await eventually(lambda: "draining" in door.daemon.log)
    assert (await door.daemon.ask(op="status"))["draining"]
    with pytest.raises(httpx.ConnectError):
        await door.chat()


async def test_text_from_before_a_takeover_counts_against_the_memory(cluster, mock):
    [a] = await cluster.start(1, mock.url, daemon="drain = 0.01")
    id = await detach(a, "stall " + "x" * 300_000)

    async def held(seq):
        await reaches(a, id, seq=seq)
        # Copies on their way to the store count too, for a moment.
        await a.wait_until_at_rest()
        return (await a.ask(op="status"))["memory_bytes"]

    before = await held(1)
    await a.stop()
    await a.start()
    assert await held(3) > before + 250_000
