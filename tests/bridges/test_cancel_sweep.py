"""Cancel through a bridge at every step of the core, and see the socket closed at the next line."""

import asyncio
import contextlib
import functools
import itertools
import signal
import threading

import pytest
import trio

import supervisor
from supervisor.testing import MockUpstream, repeat, say, stall
from tests.bridges.ways import LOOPS, config_for, sockets_to
from tests.core.test_interrupts import interrupt_at
from tests.net.test_cancel_sweep import AtStep, no_collector  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_collector")

# Each sweep goes on until the answer has come before the cancel this often.
PAST_THE_ANSWER = 3


@pytest.fixture(scope="module")
def server(elsewhere, tls):
    """Over TLS, which has the most steps."""
    url = elsewhere.serve(MockUpstream([say("a"), stall()]), tls[0])
    return url, config_for(url, ca_file=tls[1])


@pytest.fixture(autouse=True)
def shortest_turns(monkeypatch):
    """So that the loop gets in between any two ticks, as it may on a slow machine."""
    monkeypatch.setattr(supervisor.aio, "_TURN", 0)


class Sweep:
    """Acts at a step of Trio's scheduler, or else soon after the answer, when the steps run out."""

    def __init__(self):
        self.answers = 0
        self.instrument = None

    def __iter__(self):
        for self._step in itertools.count(1):
            yield
            if self.answers == PAST_THE_ANSWER:
                assert self._step > 6
                return

    def arm(self, action):
        self._pending = [action]
        self.instrument = AtStep(self._step, self._act)
        return self.instrument

    def note_answer(self):
        self.answers += len(self._pending)
        self._act()

    def _act(self):
        with contextlib.suppress(IndexError):
            self._pending.pop()()


async def read(sup, sweep):
    async with sup.stream("Hi") as stream:
        async for _ in stream:
            sweep.note_answer()


async def complete(sup, sweep):
    async def sink(info, chunks):
        if (await anext(chunks)).type == "text":
            sweep.note_answer()

    await sup.complete("Hi", sinks=[sink])


@pytest.mark.parametrize("call", [read, complete])
@pytest.mark.parametrize("how", ["cancel", "cancel again and again", "timeout"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_task_that_is_cancelled(loop, how, call, server):
    async def attempt(sup):
        task, now = asyncio.current_task(), asyncio.get_running_loop().time

        def keep_cancelling():
            if task.cancel():
                task.get_loop().call_soon(keep_cancelling)

        try:
            async with asyncio.timeout(None) as timeout:
                actions = {"cancel": task.cancel, "timeout": lambda: timeout.reschedule(now())}
                trio.lowlevel.add_instrument(sweep.arm(actions.get(how, keep_cancelling)))
                await call(sup, sweep)
        except expected:
            trio.lowlevel.remove_instrument(sweep.instrument)
            return sockets_to(url), sup.statistics().streams

    async def main():
        async with supervisor.aio.open_supervisor(config) as sup:
            for _ in sweep:
                assert await asyncio.create_task(attempt(sup)) == (0, [])

    expected = TimeoutError if how == "timeout" else asyncio.CancelledError
    (url, config), sweep = server, Sweep()
    LOOPS[loop].run(main)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cancelled_read_loses_nothing(loop, elsewhere):
    async def main():
        async with LOOPS[loop].open(url) as sup, sup.stream("Hi") as stream:
            for turns in itertools.cycle(range(4)):
                reading = asyncio.ensure_future(anext(stream))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if reading.cancel():
                    await asyncio.wait([reading])
                    assert reading.cancelled()
                elif (chunk := reading.result()).type == "end":
                    return
                else:
                    texts.append(chunk.text)

    sent, texts = [str(n) for n in range(30)], []
    url = elsewhere.serve(MockUpstream([say(*sent, every=0.001)]))
    LOOPS[loop].run(main)
    assert texts == sent


def test_a_cancelled_submit_leaves_no_stream_that_nobody_holds(server):
    async def main():
        async with supervisor.aio.open_supervisor(server[1]) as sup:
            for turns in itertools.count():
                submitting = asyncio.create_task(sup.submit("Hi"))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not submitting.cancel():
                    submitting.result().cancel()
                    return
                await asyncio.wait([submitting])
                await way.until(lambda: not sup.statistics().streams)

    way = LOOPS["asyncio"]
    way.run(main)


@pytest.mark.parametrize("loop", LOOPS)
def test_ctrl_c_on_asyncio(loop, server):
    async def main():
        try:
            async with supervisor.aio.open_supervisor(config) as sup:
                trio.lowlevel.add_instrument(sweep.arm(lambda: signal.raise_signal(signal.SIGINT)))
                await read(sup, sweep)
        finally:
            assert (sockets_to(url), trio.lowlevel.in_trio_run()) == (0, False)

    (url, config), sweep = server, Sweep()
    for _ in sweep:
        with pytest.raises(KeyboardInterrupt):
            LOOPS[loop].run(main)


def test_ctrl_c_on_a_bare_loop_waits_until_the_core_is_between_steps(server):
    async def main():
        async with supervisor.aio.open_supervisor(config) as sup:
            trio.lowlevel.add_instrument(sweep.arm(interrupt))
            await read(sup, sweep)

    def interrupt():
        signal.raise_signal(signal.SIGINT)

    (url, config), sweep = server, Sweep()
    for _ in sweep:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(main())
            with pytest.raises(KeyboardInterrupt):
                loop.run_until_complete(task)
            task.cancel()
            with contextlib.suppress(KeyboardInterrupt):
                loop.run_until_complete(asyncio.gather(task, return_exceptions=True))
        assert (sockets_to(url), trio.lowlevel.in_trio_run()) == (0, False)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_plain_code_at_each_step_of_the_core(server, monkeypatch):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    class Steps(trio.abc.Instrument):
        def before_task_step(self, task):
            if sweep.instrument:
                sweep.instrument.before_task_step(task)

    (url, config), sweep = server, Sweep()
    monkeypatch.setattr(trio, "run", functools.partial(trio.run, instruments=[Steps()]))
    with supervisor.sync.open_supervisor(config) as sup:
        for _ in sweep:
            with pytest.raises(KeyboardInterrupt):
                sweep.arm(interrupt)
                with sup.stream("Hi") as stream:
                    for _ in stream:
                        sweep.note_answer()
            assert (sockets_to(url), sup.statistics().streams) == (0, [])


@pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_ctrl_c_in_plain_code_at_each_call_of_the_bridge(elsewhere):
    url, answers = elsewhere.serve(MockUpstream([repeat("a", every=0.001)])), 0
    config, threads = config_for(url), set(threading.enumerate())
    for call in itertools.count(1):
        with pytest.raises(KeyboardInterrupt), interrupt_at(call):
            with supervisor.sync.open_supervisor(config) as sup, sup.stream("Hi") as stream:
                for _ in stream:
                    answers += 1
        assert sockets_to(url) == 0
        assert not [t for t in set(threading.enumerate()) - threads if "Trio" not in t.name]
        if answers > 30:
            break
