"""A node or the store fails, in one way at a time."""

import signal

import pytest
import trio
import trustme

from tests.daemon.scripted import counted, detach, finished, outcome, reaches, text_of
from tests.harness.cluster import Valkey, Wire, free_port, kill
from tests.harness.daemon import eventually

real = pytest.mark.real


async def stored(daemon, id, count, after=0):
    """The first chunks, which are then in the store."""
    async with daemon.connect() as client:
        await client.send(op="attach", id=id, after=after)
        return [await client.receive() for _ in range(count)]


async def problems(daemon, are_any):
    async def look():
        return bool((await daemon.ask(op="status", limit=0))["problems"]) == are_any

    await eventually(look)


async def test_a_stream_outlives_its_node_as_its_recover_says(cluster, mock):
    plain = f'prefill = true\n[upstreams.plain]\nurl = "{mock.url}/v1"\nmodel = "m"\n'
    [a] = await cluster.start(1, mock.url, plain, lease=2)
    ids = {
        how: await detach(a, "stall say", recover=how) for how in ("restart", "continue", "fail")
    }
    ids["unable"] = await detach(a, "stall say", recover="continue", upstream="plain")
    ids["not kept"] = await detach(a, "stall say", store=False)
    ids["cancelled"] = await detach(a, "stall say")
    for id in ids.values():
        await stored(a, id, 1)
    [b] = await cluster.start(1, mock.url, plain, lease=2)
    await a.stop(signal.SIGKILL)

    assert (await b.ask(op="cancel", id=ids["cancelled"]))["type"] == "ok"
    assert outcome(await b.read(op="attach", id=ids["cancelled"])) == ("cancelled", "client")
    for how in "restart", "continue":
        text, retry = await stored(b, ids[how], 2)
        assert (text["text"], retry["reason"], retry["attempt"]) == ("say", "interrupted", 2)
        assert retry["discard"] == (how == "restart")
    for how in "fail", "unable", "not kept":
        assert outcome(await b.read(op="attach", id=ids[how])) == ("failed", "interrupted")
    await eventually(lambda: len(mock.requests) >= 8)
    assert {"role": "assistant", "content": "say"} in [
        r.json["messages"][-1] for r in mock.requests
    ]


async def test_a_stream_is_not_taken_over_more_often_than_it_has_attempts(cluster, mock):
    [a] = await cluster.start(1, mock.url, "[retry]\nattempts = 2", daemon="drain = 0.01")
    id = await detach(a, "stall word")
    for count in 1, 3:
        await stored(a, id, count)
        await a.stop()
        await a.start()
    chunks = await a.read(op="attach", id=id)
    assert (outcome(chunks), chunks[-1]["cost"], len(mock.requests)) == (
        ("failed", "interrupted"),
        None,
        2,
    )


async def test_attached_streams_go_on_while_the_store_is_away(cluster, mock):
    [a] = await cluster.start(1, mock.url, lease=1)
    detached = await detach(a, "stall word")
    await stored(a, detached, 1)
    async with a.connect() as client:
        long = (await client.ask(op="submit", prompt="stall word"))["id"]
        await a.ask(op="list")
        await cluster.valkey.stop()
        await problems(a, True)
        assert (await a.ask(op="submit", prompt="say a", detach=True))["code"] == "storage"
        await eventually(lambda: "lost its lease" in a.log)
        accepted, *chunks = await a.read(op="submit", prompt="count 3", store=True)
        assert outcome(chunks) == ("completed", None)
        assert [stream["id"] for stream in (await a.ask(op="status"))["streams"]] == [long]

        await cluster.valkey.start()
        await problems(a, False)
        assert await a.read(op="attach", id=accepted["id"]) == chunks
        assert (await stored(a, detached, 2))[1]["reason"] == "interrupted"
        await a.ask(op="cancel", id=long)
        assert outcome(await client.until_end()) == ("cancelled", "client")
    assert (await a.ask(op="show", id=long))["end"]["status"] == "cancelled"


async def test_a_stream_that_is_accepted_during_a_shutdown_runs_elsewhere(cluster, mock, nursery):
    wire = await Wire(cluster.valkey).serve(nursery)
    a = await cluster.add().start(mock.url, cluster.table(600, wire.url), daemon="drain = 0.01")
    wire.trigger = b"say word"
    async with a.connect() as client:
        await client.send(op="submit", prompt="say word", detach=True)
        await eventually(lambda: wire.is_cut)
        a.process.send_signal(signal.SIGTERM)
        await eventually(lambda: "draining" in a.log)
        await trio.sleep(0.1)
        wire.mend()
        id = (await client.receive())["id"]
    assert await a.process.wait() == 0
    await a.start()
    assert text_of(await a.read(op="attach", id=id)) == "word"


async def test_a_full_store_refuses_new_streams_and_lets_the_others_end(cluster, mock):
    [a] = await cluster.start(1, mock.url)
    id = await detach(a, "count 20 0.01")
    await cluster.valkey.command("CONFIG", "SET", "maxmemory", "1")
    assert "is full" in (await a.ask(op="submit", prompt="say a", detach=True))["message"]
    assert text_of(await a.read(op="attach", id=id)) == "".join(counted(20))
    assert (await a.ask(op="delete", id=id))["type"] == "ok"


async def test_a_node_writes_again_what_the_store_has_lost(cluster, mock):
    [a] = await cluster.start(1, mock.url)
    id = await detach(a, "count 60 0.01")
    await stored(a, id, 5)
    await cluster.valkey.command("DEL", *[f"{{streamsup}}:{kind}:{id}" for kind in "src"])
    await eventually(lambda: "end=completed" in a.log)
    assert text_of(await a.read(op="attach", id=id)) == "".join(counted(60))
    assert len(mock.requests) == 1


@real
async def test_a_node_that_is_cut_off_closes_its_sockets_and_ends_nothing(cluster, mock, nursery):
    wire = await Wire(cluster.valkey).serve(nursery)
    a = await cluster.add().start(mock.url, cluster.table(2, wire.url))
    id = await detach(a, "stall word")
    await stored(a, id, 1)
    async with a.connect() as client:
        attached = (await client.ask(op="submit", prompt="stall word"))["id"]
        [b] = await cluster.start(1, mock.url, lease=2)
        await a.ask(op="list")
        wire.cut(silently=True)
        await stored(b, id, 3)
        assert (await a.ask(op="status"))["open_connections"] == 1
        assert outcome(await b.read(op="attach", id=attached)) == ("failed", "interrupted")
        wire.mend()
        assert outcome(await client.until_end()) == ("failed", "interrupted")
    assert f"id={id}" not in a.log
    await problems(a, False)
    await reaches(a, id, seq=3)


@real
async def test_retain_bytes_bounds_the_stores_memory(cluster, mock):
    async def used():
        script = """local n = 0
            for _, key in ipairs(redis.call('KEYS', '*')) do
              n = n + redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0)
            end
            return n"""
        return await cluster.valkey.command("EVAL", script, 0)

    async def is_within():
        return 250_000 < await used() < 550_000

    [a] = await cluster.start(1, mock.url, "[journal]\nretain_bytes = 500_000")
    for n in range(500):
        await finished(a, "count 50", idempotency_key=str(n))
    await eventually(is_within)
    assert 50 < (await a.ask(op="usage"))["groups"][0]["streams"] < 500


@real
async def test_a_password_tls_and_a_unix_socket(cluster, mock, home):
    authority, valkey = trustme.CA(), cluster.valkey
    authority.cert_pem.write_to_path(str(home / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        str(home / "pem")
    )
    await valkey.stop()
    valkey.password, port = "made-up/secret", free_port()
    await valkey.start(
        f"unixsocket {home}/valkey.sock",
        f"tls-port {port}",
        f"tls-cert-file {home}/pem",
        f"tls-key-file {home}/pem",
        "tls-auth-clients no",
        "user ann on >hers ~{streamsup}:* &{streamsup}:* +@all -@admin",
    )
    (home / "password").write_text("made-up/secret\n")
    tables = [
        cluster.table(url=f"rediss://127.0.0.1:{port}/2")
        + f'ca_file = "{home}/ca.pem"\npassword_env = "IT"',
        cluster.table(url=f"unix://{home}/valkey.sock?db=2") + f'password_file = "{home}/password"',
        cluster.table(url=f"redis://ann:hers@127.0.0.1:{valkey.port}/2"),
    ]
    nodes = [
        await cluster.add().start(mock.url, table, env={"IT": valkey.password}) for table in tables
    ]
    for sender, reader in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        id = await detach(sender, "count 3 0.05")
        assert text_of(await reader.read(op="attach", id=id)) == "0 1 2 "
    await valkey.stop()
    for node in nodes:
        await problems(node, True)
        said = node.log + str(await node.ask(op="list"))
        assert "secret" not in said and "hers" not in said


@real
async def test_streams_carry_on_through_a_sentinel_failover(cluster, mock, home):
    primary, replica, sentinel = cluster.valkey, Valkey(home / "replica"), Valkey(home / "sentinel")
    await primary.command("CONFIG", "SET", "repl-diskless-sync-delay", "0")
    try:
        await replica.start(f"replicaof 127.0.0.1 {primary.port}")
        await eventually(lambda: primary.command("WAIT", 1, 100))
        await sentinel.start(
            f"sentinel monitor Main 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds Main 1000",
            options=["--sentinel"],
        )
        await eventually(lambda: sentinel.command("SENTINEL", "REPLICAS", "Main"))
        table = cluster.table(20, "redis://Main") + f'sentinels = ["127.0.0.1:{sentinel.port}"]'
        a, b = [await cluster.add().start(mock.url, table) for _ in "ab"]
        ids = [await detach(a, "count 300 0.02") for _ in range(5)]
        async with b.connect() as follower:
            first = await follower.ask(op="attach", id=ids[0])
            await trio.sleep(0.5)
            await primary.stop()
            chunks = [first, *await follower.until_end()]
        assert (text_of(chunks), outcome(chunks)) == ("".join(counted(300)), ("completed", None))
        for id in [*ids, await finished(b, "count 300")]:
            assert text_of(await a.read(op="attach", id=id)) == "".join(counted(300))
        assert len(mock.requests) == 6
    finally:
        for server in replica, sentinel:
            await kill(server.process)
