"""The same behaviour on Trio, asyncio, uvloop and threads, embedded and through a daemon."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import tempfile
import types
from pathlib import Path

import attrs
import pytest

from supervisor import BadRequest, ConfigError, DaemonUnavailable, Refused, Request, StreamError
from supervisor.core.log import StreamLog
from supervisor.testing import MockUpstream, cut, repeat, say, stall, think
from tests.bridges.ways import WAYS, sockets_to
from tests.harness.daemon import Daemon
from tests.harness.streams import COMPLETED, outcome, read

NUMBERS = [f"{n} " for n in range(1500)]
TURNS = {
    "Hi": [think("Hm"), say("Hel", "lo", every=0.001)],
    "count": [say(*NUMBERS)],
    "flood": [repeat("x" * 4000)],
    "cut": ["Half", cut()],
    "stall": [say("a"), stall()],
    "rate": ['{"stars": 4}'],
}


@dataclasses.dataclass
class Review:
    stars: int


@pytest.fixture(scope="module")
def servers(elsewhere):
    mock = MockUpstream(lambda request: TURNS[request.json["messages"][-1]["content"]])
    url = elsewhere.serve(mock)
    with tempfile.TemporaryDirectory(prefix="ssup", dir="/tmp") as home:
        daemon = elsewhere.run(Daemon(Path(home)).start, url, "[retry]\nattempts = 1")
        yield types.SimpleNamespace(mock=mock, url=url, socket=daemon.socket)
        elsewhere.run(daemon.stop)
        assert "Traceback" not in daemon.log


def in_every_way(*places):
    """Run `test(way, open, servers)`, where `open()` gives a supervisor or a client."""

    def decorate(test):
        @pytest.mark.parametrize("place", places)
        @pytest.mark.parametrize("name", WAYS)
        def run(name, place, servers):
            async def main():
                await test(way, functools.partial(*opener), servers)
                await way.until(lambda: not servers.mock.active)

            way = WAYS[name]
            opener = (way.open, servers.url) if place == "here" else (way.connect, servers.socket)
            way.run(main)
            assert not sockets_to(servers.url)

        return run

    return decorate


embedded, remote = in_every_way("here"), in_every_way("daemon")
anywhere = in_every_way("here", "daemon")


def collector(way, kept):
    async def collect(info, chunks):
        async for chunk in chunks:
            kept.append(chunk)

    return way.sink(collect)


@anywhere
async def test_the_three_calls(way, open, servers):
    async with open() as sup:
        chunks, result = await read(sup)
        assert [chunk.type for chunk in chunks] == ["reasoning", "text", "text", "end"]
        assert (result.reasoning, result.text, outcome(result)) == ("Hm", "Hello", COMPLETED)
        assert (await sup.complete(Request(prompt="Hi"))).text == "Hello"
        assert (await sup.complete("rate", schema=Review)).value == Review(4)
        handle = await sup.submit("rate", schema=Review)
        assert (await handle.wait()).value == handle.result.value == Review(4)


@anywhere
async def test_the_ways_of_reading_share_a_position(way, open, servers):
    async with open() as sup, sup.stream("count") as stream:
        texts = [(await anext(stream)).text, await anext(stream.text())]
        texts += [chunk.text for chunk in await anext(stream.batches())]
        assert texts + [text async for text in stream.text()] == NUMBERS
        assert [chunk async for chunk in stream] == []
    assert (await stream.wait()).text == "".join(NUMBERS)


@anywhere
async def test_errors(way, open, servers):
    async with open() as sup:
        with pytest.raises(StreamError) as caught:
            await sup.complete("cut")
        assert (caught.value.result.text, caught.value.result.end.reason) == ("Half", "truncated")
        with pytest.raises(StreamError):
            async with sup.stream("stall", timeouts={"idle": 0.05}) as stream:
                await stream.wait()
        assert stream.result.end.reason == "idle"
        with pytest.raises(BadRequest, match="sytem"):
            await sup.complete("Hi", sytem="Be brief")
        with pytest.raises(Refused, match="nowhere"):
            async with sup.stream("Hi", upstream="nowhere"):
                pass


@anywhere
async def test_leaving_a_block_closes_the_socket(way, open, servers):
    async with open() as sup:
        for error in (None, KeyError("mine"), KeyboardInterrupt()):
            caught = None
            try:
                async with sup.stream("stall") as stream:
                    async for _ in stream:
                        with pytest.raises(RuntimeError, match="not ended"):
                            _ = stream.result
                        if error:
                            raise error
                        break
            except (KeyError, KeyboardInterrupt) as raised:
                caught = raised
            assert (sockets_to(servers.url), caught) == (0, error)
            assert (stream.result.text, outcome(stream.result)) == ("a", ("cancelled", "client"))
            await way.until(lambda: not servers.mock.active)


@anywhere
async def test_cancel(way, open, servers):
    async with open() as sup:
        handle = await sup.submit("stall")
        async with sup.stream("stall") as stream:
            await anext(stream)
            for each in (handle, stream):
                each.cancel()
                with pytest.raises(StreamError):
                    await each.wait()
                assert outcome(each.result) == ("cancelled", "client")
    handle.cancel()


@anywhere
async def test_a_reader_that_stops_holds_back_only_its_own_upstream(way, open, servers):
    async with open() as sup, sup.stream("flood") as stream:
        await anext(stream)

        async def flood():
            if hasattr(sup, "statistics"):
                streams = map(attrs.asdict, sup.statistics().streams)
            else:
                streams = (await sup.request("status"))["streams"]
            return next(each for each in streams if each["id"] == stream.id)

        while (before := await flood())["phase"] != "blocked":
            await way.sleep(0.01)
        assert (await sup.complete("Hi")).text == "Hello"
        assert (await flood())["seq"] < 1500
        async for chunk in stream:
            if chunk.seq > before["seq"] + 50:
                break


@anywhere
async def test_output_is_freed_without_the_collector(way, open, servers):
    async def read_and_forget(prompt, leaves_early):
        with contextlib.suppress(StreamError):
            async with sup.stream(prompt, sinks=[way.sink(ignore)]) as stream:
                async for _ in stream:
                    if leaves_early:
                        break
        with contextlib.suppress(StreamError):
            await sup.complete(prompt)

    async def ignore(info, chunks):
        async for _ in chunks:
            pass

    def logs():
        return sum(type(each) is StreamLog for each in gc.get_objects(generation=0))

    async with open() as sup:
        gc.disable()
        try:
            gc.collect(0)
            for case in [("Hi", False), ("Hi", True), ("cut", False)]:
                await read_and_forget(*case)
            await way.until(lambda: not logs())
        finally:
            gc.enable()


@anywhere
async def test_many_at_once(way, open, servers):
    async def ask():
        texts.append((await read(sup))[1].text)

    texts = []
    async with open() as sup:
        await way.together(*[ask] * 8)
    assert texts == ["Hello"] * 8


@anywhere
async def test_a_function_is_a_sink_for_one_stream(way, open, servers):
    async def describe(info, chunks):
        facts.append((info.label, info.request.prompt, await info.wait_for_end(), caller.get()))

    caller, facts, first, second = contextvars.ContextVar("caller"), [], [], []
    async with open() as sup:
        caller.set("me")
        chunks, _ = await read(sup, "count", sinks=[collector(way, first)])
        assert first == chunks
        request = Request(prompt="Hi", label="mine", sinks=[way.sink(describe)])
        end = (await sup.complete(request)).end
        assert facts == [("mine", "Hi", end, "me")]
        async with sup.stream("stall", sinks=[collector(way, second)]) as stream:
            await anext(stream)
        assert (second[0].text, second[1].status, first) == ("a", "cancelled", chunks)


@anywhere
async def test_a_function_that_fails_fails_its_stream(way, open, servers):
    async def early(info, chunks):
        raise KeyError("no")

    async def late(info, chunks):
        assert (await info.wait_for_end()).status == "failed"

    async with open() as sup:
        for prompt, sink in [("stall", early), ("Hi", late)]:
            chunks, result = await read(sup, prompt, sinks=[way.sink(sink)])
            assert (outcome(result), chunks[-1]) == (("failed", "sink"), result.end)
            assert list(result.end.sink_errors) == [sink.__name__]


@embedded
async def test_leaving_waits_for_submitted_streams_and_their_sinks(way, open, servers):
    everything, own = [], []
    async with open() as sup:
        sup.add_sink("all", collector(way, everything), capacity=4)
        with pytest.raises(ConfigError):
            sup.add_sink("text", "no function")
        handle = await sup.submit("count", sinks=[collector(way, own)])
        sup.remove_sink("all")
    assert [chunk.text for chunk in everything[:-1]] == NUMBERS
    assert (own, await handle.wait()) == (everything, handle.result)
    with pytest.raises(Refused) as caught:
        await sup.complete("Hi")
    assert caught.value.code == "draining"


@embedded
async def test_an_exception_ends_streams_and_sinks_get_the_end(way, open, servers):
    kept = []
    with pytest.raises(KeyError):
        async with open() as sup:
            sup.add_sink("all", collector(way, kept))
            handle = await sup.submit("stall")
            await way.until(lambda: kept)
            raise KeyError
    assert (outcome(handle.result), kept[-1]) == (("cancelled", "shutdown"), handle.result.end)


@anywhere
async def test_an_exception_ends_the_calls_of_others(way, open, servers):
    async def owner():
        with pytest.raises(KeyError):
            async with open() as sup:
                opened.append(sup)
                await way.until(lambda: kept)
                raise KeyError

    async def other():
        await way.until(lambda: opened)
        with pytest.raises(StreamError, match="cancelled/shutdown"):
            await opened[0].complete("stall", sinks=[collector(way, kept)])
        with pytest.raises(Refused, match=r"has ended|shutting down"):
            await opened[0].complete("Hi")

    opened, kept = [], []
    await way.together(owner, other)
    assert kept[-1].reason == "shutdown"


@embedded
async def test_leaving_ends_a_suspended_block_and_waits_for_a_sinks(way, open, servers):
    async def ask_again(info, chunks):
        async with sup.stream("count") as inner:
            texts.append(await anext(inner.text()))
            await way.until(lambda: texts and "flood" not in labels())
            texts.extend([text async for text in inner.text()])

    def labels():
        return [stream.label for stream in sup.statistics().streams]

    texts = []
    async with contextlib.AsyncExitStack() as generator:
        async with open() as sup:
            stream = await generator.enter_async_context(sup.stream("flood", label="flood"))
            await sup.submit("Hi", sinks=[way.sink(ask_again)])
            await way.until(lambda: texts)
        assert (outcome(stream.result), texts) == (("cancelled", "shutdown"), NUMBERS)


@embedded
async def test_a_slow_sink_drops_or_is_given_up_on(way, open, servers):
    async def late(info, chunks):
        await info.wait_for_end()
        kept.extend([chunk async for chunk in chunks])

    async def stuck(info, chunks):
        await way.until(lambda: results)

    kept, results = [], []
    async with open() as sup:
        sup.add_sink("late", way.sink(late), capacity=4, overflow="drop_newest")
        sup.add_sink("stuck", way.sink(stuck), capacity=4, patience=0.05)
        results.append(await sup.complete("count"))
    assert "patience" in results[0].end.sink_errors["stuck"]
    counts = [chunk.count if chunk.type == "gap" else 1 for chunk in kept]
    assert list(itertools.accumulate(counts)) == [chunk.seq for chunk in kept]
    assert [chunk.type for chunk in kept[-2:]] == ["gap", "end"]


@remote
async def test_what_only_a_client_does(way, open, servers):
    async with open() as client:
        handle = await client.submit("Hi", idempotency_key=repr(way))
        assert (await client.submit("Hi", idempotency_key=repr(way))).id == handle.id
        async with client.attach(handle.id, after=2) as stream:
            assert [text async for text in stream.text()] == ["lo"]
        with pytest.raises(BadRequest, match="outlives"):
            await client.submit("Hi", sinks=[collector(way, [])])
    with pytest.raises(DaemonUnavailable):
        async with way.connect(servers.socket.with_name("none")):
            pass
