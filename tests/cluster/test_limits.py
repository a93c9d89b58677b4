"""Limits over several nodes. These nodes live in the test's process, around a real store."""

import contextlib
import itertools
import signal
import time
import types
from collections import Counter
from pathlib import Path

import attrs
import pytest
import trio

from supervisor import Config, Price, Refused, RetryPolicy, StreamError
from supervisor.cluster.ledger import SharedLedger
from supervisor.cluster.node import open_node
from supervisor.config import Budget, ClusterConfig, HttpConfig, KeyConfig
from supervisor.opening import open_supervisor
from supervisor.service.streams import StreamService
from supervisor.testing import MockUpstream, http_error, repeat, stall, usage, wait
from tests.harness.cluster import Wire
from tests.harness.daemon import PATIENCE, eventually
from tests.harness.streams import replicas

ANN = "key:ann"
# A cent for each token.
PRICE = Price(input=10_000, output=10_000)
A_DOLLAR = [usage(10, 90), "Hi."]


class TappedWire(Wire):
    """It counts the `scripts` that are sent. While it `is_deaf`, their replies are lost."""

    scripts, is_deaf = 0, False

    async def _copy(self, source, target, scope):
        async def tapped():
            for_node = source.socket.getpeername()[1] == self._port
            async for data in source:
                self.scripts += data.count(b"\r\nEVAL")
                if for_node and self.is_deaf:
                    return
                yield data

        async with contextlib.aclosing(tapped()) as pieces:
            await super()._copy(pieces, target, scope)


@attrs.define
class Member:
    service: StreamService
    wire: TappedWire
    node: object

    async def ask(self, prompt="Hello", owner=None, **fields):
        with trio.fail_after(PATIENCE):
            return await self.service.supervisor.complete(prompt, owner=owner, **fields)

    async def submit(self, prompt="Hello", **fields):
        return await self.service.supervisor.submit(prompt, **fields)

    @property
    def upstream(self):
        return self.service.supervisor.statistics().upstreams["main"]

    @property
    def spent(self):
        return self.service.accounts.budgets(None)[0]["spent"]


@pytest.fixture
def members(valkey, nursery):
    """`await members(2, mock)` starts two more. Other keywords are the upstream's."""

    async def live(mock, config, lease, task_status):
        wire = await TappedWire(valkey).serve(nursery)
        settings = ClusterConfig(url=wire.url, lease=lease)
        async with (
            open_node(settings, None, Path()) as node,
            open_supervisor(config, transport=mock) as supervisor,
        ):
            ledger = SharedLedger(node)
            service = StreamService(supervisor, types.SimpleNamespace(ledger=ledger))
            service.accounts.configure(config)
            async with ledger.serve(service):
                task_status.started(Member(service, wire, node))
                try:
                    await trio.sleep_forever()
                finally:
                    wire.cut(silently=False)

    async def start(count, mock, key=None, lease=10, hosts=("mock",), **fields):
        config = Config(
            upstreams={"main": replicas(*hosts, price=PRICE, repetition="off", **fields)},
            retry=RetryPolicy(backoff=0.01),
            http=HttpConfig(),
            keys={"ann": KeyConfig(sha256="0" * 64, **key or {})},
        )
        is_first = not await valkey.command("DBSIZE")
        started = [await nursery.start(live, mock, config, lease) for _ in range(count)]
        if is_first:
            # This spares the half second for which a new store waits for its nodes.
            await valkey.command("HSET", "{streamsup}:board", "since", 0)
        return started

    return start


def busy(seconds):
    """An upstream that stalls on the prompt "stall", and notes the `most` that it had at once."""

    def turn(request):
        mock.most = max(mock.most, mock.active)
        return [stall()] if prompt_of(request) == "stall" else [wait(seconds), *A_DOLLAR]

    mock = MockUpstream(turn)
    mock.most = 0
    return mock


def prompt_of(request):
    return request.json["messages"][-1]["content"]


async def together(nodes, count, **fields):
    """Ask the nodes in turn, all at once, and count the outcomes."""
    outcomes = Counter()

    async def ask(number, node):
        try:
            outcomes[(await node.ask(f"{number % len(nodes)}", **fields)).end.status] += 1
        except StreamError as error:
            outcomes[error.result.end.reason] += 1
        except Refused as error:
            outcomes[error.code] += 1

    async with trio.open_nursery() as nursery:
        for pair in zip(range(count), itertools.cycle(nodes)):
            nursery.start_soon(ask, *pair)
    return outcomes


@pytest.mark.parametrize("settings", [{"concurrency": 2}, {"key": {"concurrency": 2}}], ids=str)
async def test_nodes_share_a_concurrency_and_take_turns(members, settings):
    nodes = await members(3, mock := busy(0.01), **settings)
    assert await together(nodes, 60, owner=ANN) == {"completed": 60}
    assert mock.most == 2
    assert min(Counter(map(prompt_of, mock.requests[:30]))[n] for n in "012") >= 5


async def test_each_replica_has_its_own_seats_and_a_hedge_takes_one(members):
    a, b = await members(2, mock := busy(0), hosts=("one", "two"), concurrency=1, hedge_after=0.01)
    hedged = await a.submit("stall")
    await eventually(lambda: [replica.elsewhere for replica in b.upstream.replicas] == [1, 1])
    waiting = await b.submit()
    assert (b.upstream.waiting, len(mock.requests)) == ({"concurrency": 1}, 2)
    hedged.cancel()
    assert (await waiting.wait()).text == "Hi."


async def test_nodes_share_an_upstream_s_rate(members):
    nodes = await members(3, mock := busy(0), requests_per_minute=7)
    outcomes = await together(nodes, 30, timeouts={"queue": 1})
    assert (outcomes, len(mock.requests)) == ({"completed": 7, "queue": 23}, 7)
    [late] = await members(1, mock, requests_per_minute=7)
    await late.submit()
    assert late.upstream.waiting == {"requests_per_minute": 1}


async def test_nodes_share_a_key_s_rate(members):
    nodes = await members(3, busy(0), key={"requests_per_minute": 7})
    assert await together(nodes, 30, owner=ANN) == {"completed": 7, "rate_limit_exceeded": 23}
    with pytest.raises(Refused, match=r"7 requests a minute; wait [1-6][0-9] s"):
        await nodes[2].ask(owner=ANN)


@pytest.mark.parametrize("model", [None, "another"])
async def test_a_429_holds_every_node_and_teaches_each_a_pace(members, model):
    mock = MockUpstream([http_error(429, headers={"retry-after": "1.5"})], A_DOLLAR)
    a, b = await members(2, mock)
    refused = await a.submit(model=model)
    await eventually(lambda: a.service.supervisor.progress(refused.id).timeline)
    # What one node spends reaches the other no sooner than its hold.
    a.service.store.ledger.spend(ANN, today := int(time.time() // 86400), 1, is_urgent=True)
    await eventually(lambda: today in b.service.store.ledger.standing(ANN).spent)
    await b.ask(model="a third")
    await b.ask(model=model)
    first, unheld, *held = (request.time for request in mock.requests)
    assert unheld < held[0] and min(held) > first + 1.2
    assert (b.upstream.pace is None) == bool(model)


@pytest.mark.parametrize(("asked", "answered"), [(10, 90), (20_000, 10)])
async def test_parallel_requests_on_three_nodes_do_not_overspend(members, asked, answered):
    each = (asked + answered) / 100
    mock = MockUpstream([usage(asked, answered), repeat("word", every=0, times=answered)])
    nodes = await members(3, mock, key={"budget": Budget(day=10 * each)})
    outcomes = await together(nodes, 200, owner=ANN, system="word" * asked)
    assert outcomes.keys() <= {"completed", "budget", "insufficient_quota"}
    assert 10 <= outcomes["completed"] <= len(mock.requests) <= 12
    await eventually(lambda: max(n.spent for n in nodes) - min(n.spent for n in nodes) < 1e-6)
    assert 10 * each - 1e-6 <= nodes[0].spent <= 12 * each


async def test_spending_on_one_node_ends_a_stream_on_another(members):
    mock = MockUpstream(["Hm.", stall()], [usage(10, 20_000), "Hi."])
    a, b = await members(2, mock, key={"budget": Budget(day=100)})
    quiet = await a.submit(owner=ANN)
    await eventually(lambda: mock.requests)
    await b.ask(owner=ANN)
    with trio.fail_after(PATIENCE), pytest.raises(StreamError, match="failed/budget"):
        await quiet.wait()


ALL = {"concurrency": 9, "requests_per_minute": 99}


@pytest.mark.parametrize(
    ("settings", "trips"), [({}, 0), (ALL | {"key": ALL | {"budget": Budget(day=99)}}, 1)]
)
async def test_round_trips_before_a_request_is_sent(members, settings, trips):
    counts = []

    def turn(_):
        counts.append(node.wire.scripts)
        return A_DOLLAR

    [node] = await members(1, MockUpstream(turn), **settings)
    for _ in range(6):
        await trio.sleep(0.05)
        node.wire.scripts = 0
        await node.ask(owner=ANN)
    # A heartbeat, or the last stream's leaving, can fall among them.
    assert min(counts) == trips


async def test_the_seats_of_a_node_that_is_gone_come_back(members):
    a, b = await members(2, mock := busy(0), concurrency=1, lease=1)
    await a.submit("stall")
    await eventually(lambda: mock.requests)
    a.wire.cut(silently=False)
    await b.ask()
    assert len(b.node.peers) == 1


@pytest.mark.parametrize("fault", ["cut", "silent", "deaf"])
async def test_without_the_store_streams_go_on_and_are_settled_once(members, fault):
    a, b = await members(2, mock := busy(0.01), key={"budget": Budget(day=99)}, concurrency=2)
    await b.submit("stall")
    await eventually(lambda: mock.requests)
    await a.ask(owner=ANN)
    if fault == "deaf":
        a.wire.is_deaf = True
    else:
        a.wire.cut(silently=fault == "silent")
    assert await together([a], 4, owner=ANN) == {"completed": 4}
    assert mock.most == 2
    # One that another node could take over must not start on a guess.
    detached = await a.submit(owner=ANN)
    await eventually(lambda: a.upstream.waiting == {"cluster": 1})
    a.wire.is_deaf = False
    if a.wire.is_cut:
        a.wire.mend()
    await detached.wait()
    await b.ask(owner=ANN)
    await eventually(lambda: (a.spent, b.spent) == pytest.approx((7, 7)))


async def test_a_store_that_lost_everything_learns_it_again_before_granting(members, valkey):
    settings = {"key": {"budget": Budget(day=99)}, "concurrency": 1}
    a, b = await members(2, mock := busy(0), **settings)
    await a.ask(owner=ANN)
    holder = await a.submit("stall")
    await eventually(lambda: mock.active)
    a.wire.cut(silently=False)
    await valkey.stop(signal.SIGKILL)
    await valkey.start("appendonly no")
    await eventually(lambda: b.node.name.endswith("/2"))
    # This one has never heard of the node that has the seat.
    [c] = await members(1, mock, **settings)
    waiting = await c.submit(owner=ANN)
    await trio.sleep(0.8)
    a.wire.mend()
    await eventually(lambda: c.upstream.waiting == {"concurrency": 1})
    holder.cancel()
    await waiting.wait()
    assert (mock.most, c.spent) == (1, pytest.approx(2))


async def test_state_reaches_every_node_and_is_never_stored(members, valkey):
    a, b = await members(2, mock := busy(0))
    await eventually(lambda: len(a.node.peers) == 2)
    value = b"private" * 15_000
    for number in range(30):
        assert a.service.states.remember(ANN, f"{number}", [value])
        await a.service.states.spread()
        assert b.service.states.recall(ANN, f"{number}") == value
    [late] = await members(1, mock)
    assert {late.service.states.recall(ANN, f"{number}") for number in range(30)} == {value}
    assert not late.service.states.recall("key:bob", "0")
    assert sum(path.stat().st_size for path in valkey.home.rglob("*.aof")) < len(value)

    for cut in (a, b):
        cut.wire.cut(silently=False)
        await eventually(lambda cut=cut: cut.node.problem)
        a.service.states.remember(ANN, key := cut.node.name, [b"1"])
        await a.service.states.spread()
        cut.wire.mend()
        await eventually(lambda key=key: b.service.states.recall(ANN, key))
