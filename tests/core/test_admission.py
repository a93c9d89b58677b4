import contextlib
import gc

import pytest
import trio
import trio.testing

from supervisor import Limits, Refused
from supervisor.core.log import StreamLog
from supervisor.testing import MockUpstream, cut, error, raw, repeat, stall, wait
from tests.harness.servers import TEXT
from tests.harness.streams import COMPLETED, outcome, read, result_of, supervise, upstream


def prompts(mock):
    return [request.json["messages"][0]["content"] for request in mock.requests]


async def test_streams_beyond_the_limit_queue_and_beyond_the_queue_are_refused(autojump_clock):
    mock = MockUpstream([wait(10), "a"])
    async with supervise(mock, limits=Limits(streams=2, queue=3)) as sup:
        for number in range(5):
            await sup.submit(str(number))
        with pytest.raises(Refused, match=r"limits\.queue") as caught:
            await sup.submit("one too many")
    assert caught.value.code == "overloaded"
    assert [request.time for request in mock.requests] == [0, 0, 10, 10, 20]
    statistics = sup.statistics()
    assert (statistics.running, statistics.queued, statistics.memory_bytes) == (0, 0, 0)


async def test_a_stream_keeps_its_slot_until_its_sinks_exit(autojump_clock):
    async def lingering(info, chunks):
        await trio.sleep(20)

    mock = MockUpstream("a")
    async with supervise(mock, limits=Limits(streams=1)) as sup:
        sup.add_sink("lingering", lingering)
        await sup.complete("a")
        assert (await sup.complete("b")).end.timings.queued == 20


@pytest.mark.parametrize("limit", ["streams", "concurrency"])
async def test_owners_take_turns(autojump_clock, limit):
    mock = MockUpstream([wait(1), "a"])
    target = upstream(concurrency=1 if limit == "concurrency" else None)
    async with supervise(
        mock, target, limits=Limits(streams=1 if limit == "streams" else 99)
    ) as sup:
        for number in range(5):
            await sup.submit(f"a{number}", owner="ann")
        for number in range(2):
            await sup.submit(f"b{number}", owner="bob")
    assert prompts(mock) == ["a0", "a1", "b0", "a2", "b1", "a3", "a4"]


async def test_an_owner_gains_no_turns_by_asking_for_several_upstreams(autojump_clock):
    mock, upstreams = MockUpstream([wait(1), "a"]), {name: upstream() for name in "wxyz"}
    async with supervise(mock, upstreams, limits=Limits(streams=1)) as sup:
        for name in "wxyz" * 2:
            await sup.submit("ann", owner="ann", upstream=name)
        for _ in range(3):
            await sup.submit("bob", owner="bob")
    assert prompts(mock)[:7] == ["ann", "ann", "bob", "ann", "bob", "ann", "bob"]


async def test_a_backlog_for_one_upstream_does_not_block_another(autojump_clock):
    upstreams = {"busy": upstream(concurrency=1), "free": upstream()}
    async with supervise(MockUpstream([wait(10), "a"]), upstreams, limits=Limits(streams=2)) as sup:
        for _ in range(10):
            await sup.submit("backlog")
        assert (await sup.complete("Hi", upstream="free")).end.timings.queued == 0


async def test_requests_per_minute(autojump_clock):
    mock = MockUpstream("a")
    async with supervise(mock, upstream(requests_per_minute=2)) as sup:
        await sup.submit("first")
        await trio.sleep(10)
        for _ in range(4):
            await sup.submit("more")
    assert [request.time for request in mock.requests] == [0, 10, 60, 70, 120]


async def test_output_past_the_limit_ends_the_stream():
    mock = MockUpstream([repeat("é" * 50)])
    result = await result_of(mock, config={"limits": Limits(output_bytes=1_000_000)})
    assert outcome(result) == ("failed", "too_large")
    assert "limits.output_bytes" in result.end.detail
    assert 1_000_000 < len(result.text.encode()) < 1_070_000


async def test_memory_refuses_new_streams_and_stops_only_the_greedy(autojump_clock):
    def turn(request):
        if b"greedy" in request.body:
            return [repeat("x" * 1000, every=0.01)]
        return [stall()] if b"large" in request.body else [repeat("y", every=0.01, times=300)]

    async with supervise(MockUpstream(turn), limits=Limits(memory_bytes=200_000)) as sup:
        modest = await sup.submit("modest")
        _, greedy = await read(sup, "greedy")
        assert outcome(greedy) == ("failed", "too_large")
        assert outcome(await modest.wait()) == COMPLETED

        holder = await sup.submit("large" * 15_000)
        with pytest.raises(Refused, match=r"limits\.memory_bytes"):
            await sup.submit("large" * 15_000)
        holder.cancel()


async def test_output_is_counted_for_as_long_as_a_reader_holds_it():
    async with supervise(MockUpstream("x" * 100_000)) as sup:
        async with sup.stream("Hi"):
            await sup.wait_idle()
            assert sup.statistics().memory_bytes > 100_000
        assert sup.statistics().memory_bytes == 0


@pytest.mark.parametrize("ending", [[], [cut()], [stall()], [error("Oops")]])
async def test_output_is_freed_without_the_garbage_collector(nursery, ending):
    def count_logs(id):
        return sum(isinstance(o, StreamLog) and o.id == id for o in gc.get_objects())

    async def sink(info, chunks):
        counts.append(count_logs(info.id))
        async for _ in chunks:
            pass

    counts, mock = [], MockUpstream(["a", *ending])
    gc.disable()
    try:
        async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
            sup.add_sink("sink", sink)
            limits = {"idle": 0.05} if ending == [stall()] else None
            id = (await sup.submit("Hi", timeouts=limits)).id
            await sup.wait_idle()
            await trio.testing.wait_all_tasks_blocked()
            assert [*counts, count_logs(id)] == [1, 0]
    finally:
        gc.enable()


async def test_half_read_events_count_against_memory():
    mock = MockUpstream([raw(b"data: "), repeat(raw(b"x" * 65536), times=100), stall()])
    result = await result_of(mock, config={"limits": Limits(memory_bytes=1_000_000)})
    assert "limits.memory_bytes" in result.end.detail


async def test_an_oversized_event_does_not_take_earlier_ones_along():
    mock = MockUpstream([raw(TEXT + b"data: " + b"x" * 2000)])
    result = await result_of(mock, config={"limits": Limits(event_bytes=1000)})
    assert (outcome(result), result.text) == (("failed", "too_large"), "Hi")


async def test_a_stream_that_has_ended_unread_does_not_keep_its_turn_to_grow(autojump_clock):
    mock = MockUpstream(lambda r: "Hi" if b"short" in r.body else [repeat("x" * 1000, times=800)])
    limits = Limits(memory_bytes=12_000_000)
    async with (
        supervise(mock, upstream(concurrency=4), limits=limits) as sup,
        contextlib.AsyncExitStack() as unread,
    ):
        for _ in range(10):
            await unread.enter_async_context(sup.stream("long"))
        await sup.complete("short")
        assert trio.current_time() < 4
