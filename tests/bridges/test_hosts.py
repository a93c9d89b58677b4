"""The bridges in the programs that people have, and what they leave behind there."""

import asyncio
import concurrent.futures
import contextlib
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import trio
import uvicorn

import supervisor
from supervisor import Refused, aio, sync
from supervisor.testing import MockUpstream, repeat, say, stall
from tests.bridges.ways import LOOPS, WAYS, config_for, sockets_to
from tests.harness.daemon import PATIENCE, Daemon
from tests.harness.streams import outcome

BRIDGES = [name for name in WAYS if name != "trio"]


@pytest.fixture(scope="module")
def url(elsewhere):
    turns = {"stall": [say("a"), stall()], "paced": [say(*"abcdefghij", every=0.03)]}
    return elsewhere.serve(
        MockUpstream(lambda request: turns.get(request.json["messages"][-1]["content"], "Hello"))
    )


@pytest.fixture(autouse=True)
def leaves_nothing(url, monkeypatch):
    def state():
        return signal.getsignal(signal.SIGINT), signal.set_wakeup_fd(-1), sys.get_asyncgen_hooks()

    # Trio keeps an idle worker for ten seconds, in case it is wanted again.
    monkeypatch.setattr("trio._core._thread_cache.IDLE_TIMEOUT", 0.01)
    before, threads = state(), set(threading.enumerate())
    yield
    assert (state(), sockets_to(url), trio.lowlevel.in_trio_run()) == (before, 0, False)
    for thread in set(threading.enumerate()) - threads:
        assert thread.name.startswith("Trio thread")
        thread.join(PATIENCE)
        assert not thread.is_alive()


async def ask(way, url):
    async with way.open(url) as sup:
        assert (await sup.complete("Hi")).text == "Hello"


@pytest.mark.parametrize("name", BRIDGES)
def test_two_at_once_and_one_after_another(name, url):
    async def main():
        async with contextlib.AsyncExitStack() as later:
            async with way.open(url) as first:
                second = await later.enter_async_context(way.open(url))
                assert (await first.complete("Hi")).text == "Hello"
            assert (await second.complete("Hi")).text == "Hello"
        await ask(way, url)
        await way.together(*[again_and_again] * 3)

    async def again_and_again():
        for _ in range(3):
            await ask(way, url)

    way = WAYS[name]
    way.run(main)
    way.run(lambda: ask(way, url))


def test_one_in_each_thread(url):
    async def main(way):
        async with way.open(url) as sup:
            all_open.wait(PATIENCE)
            return (await sup.complete("Hi")).text

    ways = [*WAYS.values()] * 2
    all_open = threading.Barrier(len(ways))
    with concurrent.futures.ThreadPoolExecutor(len(ways)) as pool:
        texts = pool.map(lambda way: way.run(lambda: main(way)), ways)
        assert list(texts) == ["Hello"] * len(ways)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_hosts_signal_handlers_and_plain_calls_still_work(loop, url):
    async def main():
        signalled = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
        async with aio.open_supervisor(config_for(url)) as sup:
            await ask(WAYS["threads"], url)
            with pytest.raises(RuntimeError, match=r"supervisor\.sync is for threads"):
                await asyncio.to_thread(asyncio.run, sup.complete("Hi"))
            signal.raise_signal(signal.SIGUSR1)
            await signalled.wait()
        asyncio.get_running_loop().remove_signal_handler(signal.SIGUSR1)

    LOOPS[loop].run(main)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_shuts_down_closes_what_was_left_open(loop, url):
    async def main():
        sup = await aio.open_supervisor(config_for(url)).__aenter__()
        stream = await sup.stream("stall").__aenter__()
        await anext(stream)
        return sup, stream

    sup, stream = LOOPS[loop].run(main)
    assert stream.result.end.status == "cancelled"
    with pytest.raises(Refused, match="has ended"):
        LOOPS[loop].run(lambda: sup.complete("Hi"))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_sink_keeps_its_own_timeouts_and_gets_the_end_when_its_loop_shuts_down(loop, url):
    async def sink(info, chunks):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        async for chunk in chunks:
            kept.append(chunk)

    async def main():
        sup = await aio.open_supervisor(config_for(url)).__aenter__()
        await sup.submit("stall", sinks=[sink])
        await LOOPS[loop].until(lambda: kept)

    kept = []
    with asyncio.Runner(loop_factory=LOOPS[loop].new_loop) as runner:
        runner.run(main())
    assert (kept[0].text, kept[1].reason) == ("a", "shutdown")


def test_a_generator_that_another_thread_began_does_not_hold_up_the_exit(elsewhere, monkeypatch):
    def chunks():
        with sup.stream("Hi") as stream:
            yield from stream

    monkeypatch.setattr("supervisor.core.supervisor.PATIENCE", 0.05)
    with sync.open_supervisor(
        config_for(elsewhere.serve(MockUpstream([repeat("a")])), repetition="off")
    ) as sup:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(next, generator := chunks()).result()
    with pytest.raises(supervisor.StreamError, match="cancelled/shutdown"):
        list(generator)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_generator_that_is_dropped_closes_its_socket(loop, url):
    async def texts(sup):
        async with sup.stream("stall") as stream:
            async for text in stream.text():
                yield text

    async def main():
        async with way.open(url) as sup:
            async for _ in texts(sup):
                break
            await way.until(lambda: not sockets_to(url) and len(asyncio.all_tasks()) == 1)

    way = LOOPS[loop]
    way.run(main)


@pytest.mark.parametrize("rest", [0.06, 0], ids=["80% busy", "always busy"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_busy_loop_causes_no_false_timeout(loop, rest, url):
    async def hog():
        while True:
            # Longer than `idle`. Sleeping holds the loop, and spares the CPU.
            time.sleep(0.24)  # noqa: ASYNC251
            await asyncio.sleep(rest)

    async def one(sup, delay):
        await asyncio.sleep(delay)
        limits = {"connect": 0.5, "first_token": 0.2, "idle": 0.2, "stall": 0.2}
        return (await sup.complete("paced", timeouts=limits)).text

    async def main():
        async with aio.open_supervisor(config_for(url)) as sup:
            await sup.complete("Hi")
            busy = asyncio.create_task(hog())
            texts = await asyncio.gather(*(one(sup, 0.24 + n * 0.006) for n in range(10)))
            assert texts == ["abcdefghij"] * 10
            with pytest.raises(supervisor.StreamError) as caught:
                await sup.complete("stall", timeouts={"idle": 0.05})
            assert caught.value.result.end.reason == "idle"
            busy.cancel()

    LOOPS[loop].run(main)


@pytest.mark.parametrize("loop", LOOPS)
def test_uvicorn_starts_and_shuts_down_with_a_stream_open(loop, url, home, monkeypatch):
    async def main():
        serving = asyncio.create_task(server.serve())
        await way.until(lambda: server.started)
        reader, writer = await asyncio.open_connection(*server.servers[0].sockets[0].getsockname())
        with contextlib.closing(writer):
            writer.write(b"GET /ask?prompt=stall HTTP/1.1\r\nhost: here\r\n\r\n")
            await reader.readuntil(b'data: "a"')
            server.should_exit = True
            await serving

    (daemon := Daemon(home)).configure(url)
    monkeypatch.setenv("STREAMSUP_CONFIG", str(daemon.config))
    app = runpy.run_path(Path(__file__).parents[2] / "examples/fastapi_app.py")["app"]
    settings = uvicorn.Config(app, port=0, ws="none", log_config=None, timeout_graceful_shutdown=0)
    way, server = LOOPS[loop], uvicorn.Server(settings)
    way.run(main)


def test_another_thread_can_cancel_a_read_that_blocks(url):
    with sync.open_supervisor(config_for(url)) as sup, sup.stream("stall") as stream:
        next(stream)
        canceller = threading.Thread(target=stream.cancel)
        canceller.start()
        assert next(stream).status == "cancelled"
        canceller.join()


def test_a_plain_sink_cannot_be_async_or_end_the_supervisor(url):
    async def not_plain(info, chunks):
        pass

    def generator(info, chunks):
        yield

    async def both(info, chunks):
        yield

    with sync.open_supervisor(config_for(url)) as sup:
        for sink in (unfit := [not_plain, generator, both]):
            with pytest.raises(supervisor.BadRequest, match="plain function"):
                sup.add_sink("sink", sink)
        for sink in (*(lambda *args, f=f: f(*args) for f in unfit), lambda *args: sys.exit()):
            with pytest.raises(supervisor.StreamError) as caught:
                sup.complete("Hi", sinks=[sink])
            assert outcome(caught.value.result) == ("failed", "sink")


def test_the_wrong_module_names_the_right_one(url):
    async def enter(manager):
        async with manager:
            pass

    for name, argument in [("open_supervisor", config_for(url)), ("connect", "/nowhere")]:
        on_trio, on_asyncio, plain = (getattr(m, name) for m in (supervisor, aio, sync))
        for function in (on_trio, plain):
            with pytest.raises(RuntimeError, match=r"supervisor\.aio"):
                asyncio.run(enter(function(argument)))
        for function in (on_trio, on_asyncio):
            with pytest.raises(RuntimeError, match=r"supervisor\.sync"), function(argument):
                pass
        with pytest.raises(RuntimeError, match="supervisor itself"):
            trio.run(enter, on_asyncio(argument))


PROGRAM = """
import os, sys, supervisor

config = supervisor.Config(upstreams={"m": supervisor.Upstream(url=sys.argv[1], model="m")})
print(sorted({"supervisor.aio", "supervisor.sync", "asyncio"} & set(sys.modules)), flush=True)

sup = supervisor.sync.open_supervisor(config).__enter__()
sup.add_sink("last", lambda info, chunks: print(list(chunks)[-1].reason, flush=True))
sup.submit("stall")
if os.fork() == 0:
    try:
        sup.complete("Hi")
    except RuntimeError as error:
        print("fork" in str(error))
    with supervisor.sync.open_supervisor(config) as own:
        print(own.complete("Hi").text)
    sys.exit()
os.wait()
"""


def test_a_script_that_forks_and_never_closes(url):
    argv = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, f"{url}/v1"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout.split(), done.stderr) == (["[]", "True", "Hello", "shutdown"], "")


LEFT_OPEN = """
import asyncio, multiprocessing, os, sys, supervisor

config = supervisor.Config(upstreams={"m": supervisor.Upstream(url=sys.argv[1], model="m")})

async def sink(info, chunks):
    print([chunk async for chunk in chunks][-1].status, flush=True)

async def use():
    async with supervisor.aio.open_supervisor(config) as sup:
        print((await sup.complete("Hi", sinks=[sink])).text, sup.statistics().queued, flush=True)
    sup = await supervisor.aio.open_supervisor(config).__aenter__()
    await sup.submit("stall", sinks=[sink])

async def parent():
    await supervisor.aio.open_supervisor(config).__aenter__()
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(use()))
    child.start()
    child.join()

loop = asyncio.new_event_loop()
loop.run_until_complete(parent())
loop.close()
asyncio.run(use())
os._exit(0)
"""


def test_a_supervisor_left_open_by_a_parent_or_a_closed_loop_is_not_in_the_way(url):
    argv = [sys.executable, "-c", LEFT_OPEN, f"{url}/v1"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.split() == ["completed", "Hello", "0", "cancelled"] * 2, done.stderr
