"""Real daemons' doors, with a conversation that moves between them."""

from supervisor.testing import call_tool, think
from tests.gateway.door import HELLO, TOKEN, Door
from tests.gateway.sdks import open_sdks, results_for
from tests.gateway.test_conversations import SIGNATURE


async def test_a_conversation_s_next_turn_can_reach_another_node(cluster, nursery):
    doors = [Door(cluster.add(), nursery) for _ in range(2)]
    await doors[0].start_mock([think("Hm."), call_tool("weather", "{}")])
    doors[1].upstream_url, mock = doors[0].upstream_url, doors[0].mock
    for door in doors:
        door.configure(http=cluster.table())
        await door.daemon.start()
    async with open_sdks(doors[0].url, TOKEN) as here, open_sdks(doors[1].url, TOKEN) as there:
        heard = await here("chat", "anthropic")
        await there("chat", "anthropic", [*HELLO, *heard.turn, *results_for("chat", heard)])
    assert SIGNATURE in mock.requests[-1].body.decode()
