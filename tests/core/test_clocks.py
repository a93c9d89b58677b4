"""Each clock: when it fires, and when it must not."""

import math
import socket

import pytest
import trio
import trio.testing

from supervisor import Limits, RetryPolicy, Timeouts
from supervisor.testing import (
    MockUpstream,
    call_tool,
    error,
    finish,
    hang_connect,
    http_error,
    ping,
    raw,
    repeat,
    respond,
    say,
    stall,
    think,
    wait,
)
from tests.harness.servers import TEXT, WHOLE
from tests.harness.streams import COMPLETED, outcome, read, result_of, supervise, upstream

PINGS = repeat(ping(), every=1)
THOUGHTS = repeat(think("hm"), every=1)
STEADY = repeat("word", every=1, times=100)


@pytest.mark.parametrize(
    ("turn", "limits", "clock", "when"),
    [
        ([hang_connect()], {}, "connect", 10),
        ([hang_connect()], {"connect": 50, "idle": 5}, "connect", 50),
        ([stall()], {}, "idle", 300),
        ([respond(), stall()], {"idle": 5}, "idle", 5),
        ([wait(3), "a", wait(4), ping(), stall()], {"idle": 5}, "idle", 12),
        (["a", raw(b"data: {"), repeat(raw(b" "), every=1)], {"idle": 5}, "idle", 5),
        ([PINGS], {"first_token": 7}, "first_token", 7),
        ([PINGS], {"stall": 7}, "stall", 7),
        ([wait(2), think("hm"), PINGS], {"stall": 7, "first_token": 3}, "stall", 9),
        ([PINGS], {}, "think", 600),
        ([THOUGHTS], {"think": 30, "stall": 5}, "think", 30),
        ([stall()], {"think": 30}, "think", 30),
        ([wait(10), "a", wait(100), THOUGHTS], {"think": 30}, "think", 130),
        (["a", wait(100), PINGS], {"think": 5}, "think", 105),
        ([repeat("a", wait(1), think("hm"), wait(4))], {"think": 10}, "think", 13),
        ([repeat("a", wait(1), ping(), wait(31))], {"think": 30}, "think", 31),
        ([wait(20), "a", ping(), wait(15), THOUGHTS], {"think": 30}, "think", 35),
        ([repeat("word", every=1)], {}, "total", 3600),
        ([repeat("word", every=1)], {"total": "1m"}, "total", 60),
    ],
)
async def test_fires(autojump_clock, turn, limits, clock, when):
    mock = MockUpstream(turn)
    result = await result_of(mock, timeouts=Timeouts(**limits))
    assert outcome(result) == ("timed_out", clock)
    assert result.end.timings.total == pytest.approx(when)
    assert result.end.detail.startswith("mock: ") and f"timeouts.{clock}" in result.end.detail
    assert mock.open_connections == 0


@pytest.mark.parametrize(
    ("turn", "limits"),
    [
        ([STEADY], {"connect": 2, "first_token": 2, "idle": 2, "stall": 2, "think": 2}),
        ([repeat(ping(), every=4, times=20), "a"], {"idle": 5}),
        ([wait(50), "a"], {"connect": 1}),
        ([think("hm"), wait(50), "a"], {"first_token": 1}),
        (["a", wait(200), "b"], {"think": 1}),
        ([repeat("a", wait(1), ping(), wait(9), times=20), "b"], {"think": 10}),
        ([repeat("a", repeat(ping(), every=5, times=5), times=100)], {}),
        ([wait(25), "a", ping(), wait(25), "b"], {"think": 30}),
        ([call_tool("f", "{"), wait(50), finish("length")], {"think": 5}),
        ([wait(100_000), "a"], {"idle": "off", "think": "off", "total": math.inf}),
    ],
)
async def test_does_not_fire(autojump_clock, turn, limits):
    assert outcome(await result_of(MockUpstream(turn), timeouts=Timeouts(**limits))) == COMPLETED


async def test_timings(autojump_clock):
    turn = [wait(2), think("hm"), wait(3), "a", wait(20), "b", wait(1), think("so"), wait(4), "c"]
    timings = (await result_of(MockUpstream(turn))).end.timings
    assert (timings.queued, timings.first_token, timings.think, timings.total) == (0, 2, 9, 30)


async def test_the_nearest_limit_wins_but_an_owner_cannot_raise_total(autojump_clock):
    upstreams = {"plain": upstream(), "own": upstream(timeouts=Timeouts(idle=20))}
    limits = Timeouts(idle=10, total=100)
    async with supervise(MockUpstream([stall()]), upstreams, timeouts=limits) as sup:
        for fields, when in [
            ({}, 10),
            ({"upstream": "own"}, 20),
            ({"upstream": "own", "timeouts": Timeouts(idle=30)}, 30),
            ({"timeouts": Timeouts(idle="off", total=200)}, 200),
            ({"timeouts": Timeouts(idle="off", total="off"), "owner": "ann"}, 100),
            ({"timeouts": Timeouts(idle="off", total=50), "owner": "ann"}, 50),
        ]:
            assert (await read(sup, **fields))[1].end.timings.total == when


async def test_think_is_a_sum_over_attempts_and_back_offs(autojump_clock):
    mock = MockUpstream([wait(4), http_error(503, headers={"retry-after": "3"})], [THOUGHTS])
    result = await result_of(mock, config={"retry": RetryPolicy()}, timeouts=Timeouts(think=10))
    assert (outcome(result), result.end.attempts) == (("timed_out", "think"), 2)
    assert result.end.timings.total == result.end.timings.think == 10


async def test_queue(autojump_clock):
    async with supervise(
        MockUpstream([repeat("a", every=1, times=1000)]), limits=Limits(streams=1)
    ) as sup:
        await sup.submit("first")
        detached = await sup.submit("second", timeouts=Timeouts(total=1500))
        _, result = await read(sup)
        assert (outcome(result), result.end.timings.queued) == (("timed_out", "queue"), 600)
        assert result.end.attempts == 0
        assert (await detached.wait()).end.timings.queued > 990


async def test_a_reply_in_one_piece_has_only_connect_and_total(autojump_clock):
    whole, limits = upstream(stream=False), Timeouts(first_token=1, idle=1, stall=1, think=1)
    assert (await result_of(MockUpstream([wait(3000), "a"]), whole, timeouts=limits)).text == "a"
    for turn, clock in [([stall()], "total"), ([hang_connect()], "connect")]:
        assert (await result_of(MockUpstream(turn), whole, timeouts=limits)).end.reason == clock


async def test_an_answer_that_goes_on_after_a_finish_reason_is_not_cut(autojump_clock):
    early = b'data: {"choices":[{"delta":{"content":"Oh "},"finish_reason":"stop"}]}\n\n'
    turn = [raw(early), wait(1), raw(TEXT), wait(30), raw(WHOLE)]
    result = await result_of(MockUpstream(turn))
    assert (outcome(result), result.text) == (COMPLETED, "Oh HiHi")


@pytest.mark.parametrize("first", [say("a"), think("a")])
async def test_a_full_sink_stops_every_clock_but_total(autojump_clock, first):
    limits = Timeouts(first_token=2, idle=2, stall=2, think=20, total=1000)
    turn = [repeat(first, every=0.01, times=600), "end"]
    async with supervise(MockUpstream(turn), timeouts=limits) as sup:
        async with sup.stream("Hi") as stream:
            await trio.sleep(900)
            assert (await stream.wait()).end.timings.think < 7
        async with sup.stream("Hi") as stream:
            await trio.sleep(2000)
        assert (outcome(stream.result), stream.result.end.timings.total) == (
            ("timed_out", "total"),
            1000,
        )


@pytest.mark.parametrize("clock", ["first_token", "idle", "stall", "think", "total"])
@pytest.mark.parametrize("head_sent", [False, True])
async def test_data_that_waits_for_a_busy_loop_is_in_time(mock_clock, clock, head_sent):
    """The reply is in the socket's buffer while the loop does not run, until past the deadline."""
    head = b"HTTP/1.1 200 OK\r\n\r\n"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with supervise(None, upstream(url), timeouts=Timeouts(**{clock: 5})) as sup:
            handle = await sup.submit("Hi")
            await trio.lowlevel.wait_readable(listener)
            with listener.accept()[0] as server:
                await trio.lowlevel.wait_readable(server)
                server.recv(10_000)
                server.sendall(head if head_sent else b"")
                await trio.testing.wait_all_tasks_blocked(0.01)

                server.sendall((b"" if head_sent else head) + b": padding\n" * 8000 + WHOLE)
                mock_clock.jump(60)
            assert (await handle.wait()).text == "Hi"


async def test_a_connection_that_waits_for_a_busy_loop_is_in_time(mock_clock, nursery):
    mock = MockUpstream("Hi")
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        handle = await sup.submit("Hi")

        class BusyWhileConnecting(trio.abc.Instrument):
            def after_task_step(self, task):
                if sup.statistics().streams[0].clock == "connect":
                    trio.lowlevel.remove_instrument(self)
                    mock_clock.jump(60)

        trio.lowlevel.add_instrument(BusyWhileConnecting())
        assert (await handle.wait()).text == "Hi"
        assert trio.current_time() >= 60


async def test_a_finish_reason_does_not_excuse_what_was_never_read(autojump_clock):
    finished = TEXT * 300 + b'data: {"choices":[{"finish_reason":"stop"}]}\n\n'
    async with supervise(MockUpstream([raw(finished), error("Oops")])) as sup:
        async with sup.stream("Hi") as stream:
            await trio.sleep(4000)
    assert outcome(stream.result) == ("timed_out", "total")
