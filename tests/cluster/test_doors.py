"""Real daemons' doors, with a conversation that moves between them."""

import signal

from supervisor.testing import call_tool, stall, think
from tests.cli.running import streamsup
from tests.gateway.door import HELLO, TOKEN, Door
from tests.gateway.sdks import open_sdks, results_for
from tests.gateway.test_conversations import SIGNATURE
from tests.gateway.test_keys import auth, key


async def test_a_conversation_moves_between_nodes_and_each_tells_of_the_other(cluster, nursery):
    doors = [Door(cluster.add(), nursery) for _ in range(2)]
    await doors[0].start_mock([think("Hm."), call_tool("weather", "{}")], ["Mild."], [stall()])
    doors[1].upstream_url, mock = doors[0].upstream_url, doors[0].mock
    for door in doors:
        door.configure(http=key("ann") + cluster.table())
        await door.daemon.start()
    async with open_sdks(doors[0].url, TOKEN) as here, open_sdks(doors[1].url, TOKEN) as there:
        heard = await here("chat", "anthropic")
        await there("chat", "anthropic", [*HELLO, *heard.turn, *results_for("chat", heard)])
    assert SIGNATURE in mock.requests[-1].body.decode()

    a, b = (door.daemon for door in doors)
    assert (await doors[0].request("GET", "/v1/streams", headers=auth("ann"))).json()["nodes"] == []
    await doors[1].detach()
    await mock.wait_for_requests(3)
    status = await a.ask(op="status")
    assert status["upstreams"]["mock"]["active"] == sum(n["running"] for n in status["nodes"]) == 1
    await b.stop(signal.SIGKILL)
    rows = [
        line.split() for line in (await streamsup("top", "--socket", a.socket)).out.splitlines()
    ]
    assert [str(b.process.pid), "silent", "-", "-"] in [row[1:] for row in rows]
    assert ["(this", "one)", str(a.process.pid), "up", "0", "0"] in [row[1:] for row in rows]
