"""Joining, the lease, and stores that are not fit to use."""

import signal

import pytest

from tests.cli.running import streamsup
from tests.daemon.scripted import refused_start
from tests.harness.daemon import eventually

PASSWORD = "hunter2-hunter2"


async def test_a_paused_node_is_reaped_and_joins_again_under_a_new_name(cluster, mock):
    a, _ = await cluster.start(2, mock.url, lease=1)

    async def nodes(count):
        async def look():
            names = await cluster.valkey.command("ZRANGE", "{streamsup}:nodes", 0, -1)
            return len(names) == count and set(names)

        return await eventually(look)

    before = await nodes(2)
    a.process.send_signal(signal.SIGSTOP)
    gone = before - await nodes(1)
    a.process.send_signal(signal.SIGCONT)
    assert not gone & await nodes(2)
    assert await a.stop() == 0
    await nodes(1)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("CONFIG SET maxmemory-policy allkeys-lru", "set that to noeviction"),
        ("SET {streamsup}:format 2", "have format 2"),
        ("CONFIG SET requirepass another", "does not let this user in"),
    ],
)
async def test_a_store_that_is_not_fit_is_refused(cluster, command, complaint):
    valkey, daemon = cluster.valkey, cluster.add()
    await valkey.command("CONFIG", "SET", "requirepass", PASSWORD)
    valkey.password = PASSWORD
    await valkey.command(*command.split())
    daemon.configure(
        "http://unused", cluster.table(url=valkey.url.replace("//", f"//:{PASSWORD}@"))
    )
    status, said = await refused_start(daemon)
    assert status == 2 and complaint in said and PASSWORD not in said
    checked = await streamsup("check", "--config", daemon.config)
    assert checked.status == 2 and complaint in checked.err and PASSWORD not in checked.err


async def test_a_store_that_becomes_unfit_is_reported(cluster, mock):
    [node] = await cluster.start(1, mock.url, lease=2)
    for setting, complaint in ("maxmemory 1", "is full"), ("maxmemory-policy volatile-lru", "drop"):
        await cluster.valkey.command("CONFIG", "SET", *setting.split())
        await eventually(lambda complaint=complaint: complaint in node.log)
        assert complaint in (await node.ask(op="status"))["problems"][0]
