import asyncio
import json

import attrs
import httpx
import pytest
import trio
import trio.testing

import supervisor
from supervisor import BadRequest, ConfigError, Refused, Request, StreamError, Text, Timeouts
from supervisor.testing import (
    MockUpstream,
    call_tool,
    cut,
    finish,
    refuse,
    repeat,
    say,
    stall,
    think,
    usage,
    wait,
)
from supervisor.wire.dialects import DIALECTS
from tests.harness.servers import WHOLE
from tests.harness.streams import COMPLETED, outcome, read, result_of, supervise, upstream


async def test_a_stream_from_first_chunk_to_end():
    mock = MockUpstream(
        [think("Hm"), say("A", "B"), call_tool("f", '{"x"', ":1}"), usage(7, 5, 2, 1)]
    )
    async with supervise(mock) as sup:
        chunks, result = await read(sup, system="Be brief", params={"temperature": 0})
    assert [c.type for c in chunks if c.type not in ("tool_delta", "opaque")] == [
        "reasoning", "text", "text", "tool_call", "end",
    ]  # fmt: skip
    assert (result.text, result.reasoning, result.end.finish) == ("AB", "Hm", "tool_calls")
    assert result.end.usage == supervisor.Usage(7, 5, 2, 1)
    assert (result.end.upstream, result.end.model, result.end.attempts) == ("mock", "m", 1)
    call = {"id": "call_0", "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}}
    assert json.loads(json.dumps(result.message))["tool_calls"] == [call]
    sent = mock.requests[0].json
    assert (sent["messages"][0]["content"], sent["temperature"]) == ("Be brief", 0)


async def test_chunks_batches_and_text_share_one_position(autojump_clock):
    async with supervise(MockUpstream([say(*"abcde"), think("hm"), wait(1), "f"])) as sup:
        async with sup.stream("Hi") as stream:
            assert await anext(stream) == Text(1, "a")
            batch = await anext(stream.batches())
            rest = [text async for text in stream.text()]
    assert [chunk.text for chunk in batch if chunk.type == "text"] + rest == list("bcdef")


@pytest.mark.parametrize("view", [aiter, supervisor.Stream.batches, supervisor.Stream.text])
async def test_half_an_answer_raises_however_it_is_read(view):
    async with supervise(MockUpstream(["Half", cut()])) as sup:
        with pytest.raises(StreamError, match="failed/truncated: mock: ") as caught:
            async with sup.stream("Hi") as stream:
                async for _ in view(stream):
                    pass
        assert caught.value.result.text == "Half"
        with pytest.raises(StreamError):
            await sup.complete("Hi")


async def test_text_refuses_a_restart():
    async with supervise(MockUpstream("Hi")) as sup, sup.stream("Hi", recover="restart") as stream:
        with pytest.raises(BadRequest, match="cannot take text back"):
            stream.text()


async def test_cancelling_one_read_loses_nothing(autojump_clock):
    async with supervise(MockUpstream([say(*"abcdef", every=1)])) as sup:
        async with sup.stream("Hi") as stream:
            text, pieces = "", stream.text()
            while len(text) < 6:
                with trio.move_on_after(0.5):
                    text += await anext(pieces)
    assert text == "abcdef"


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()])])
async def test_the_callers_exception_comes_out_as_itself(error):
    mock = MockUpstream(["a", stall()])
    with pytest.raises(type(error)) as caught:
        async with supervise(mock) as sup:
            handle = await sup.submit("other")
            async with sup.stream("Hi") as stream:
                await anext(stream)
                raise error
    assert caught.value is error and error.__context__ is None
    assert outcome(stream.result) == ("cancelled", "client")
    assert outcome(handle.result) == ("cancelled", "shutdown")
    assert mock.open_connections == 0


async def test_leaving_normally_waits_for_submitted_streams(autojump_clock):
    async with supervise(MockUpstream([wait(100), "late"])) as sup:
        kept, dropped = await sup.submit("a"), await sup.submit("b")
        with pytest.raises(RuntimeError, match="not ended"):
            _ = kept.result
        with trio.move_on_after(1):
            await kept.wait()
        dropped.cancel()
        with pytest.raises(StreamError, match="cancelled/client"):
            await dropped.wait()
    assert (kept.result.text, kept.id != dropped.id) == ("late", True)
    kept.cancel()
    assert outcome(await kept.wait()) == COMPLETED
    with pytest.raises(Refused, match="shutting down"):
        await sup.complete("too late")


async def test_run_supervisor_borrows_a_nursery():
    mock = MockUpstream("Hi", [stall()])
    async with mock.listen() as url, trio.open_nursery() as nursery:
        config = supervisor.Config(upstreams={"mock": upstream(url)})
        sup = await nursery.start(supervisor.run_supervisor, config)
        assert (await sup.complete("Hi")).text == "Hi"
        handle = await sup.submit("Hi")
        await mock.wait_for_requests(2)
        nursery.cancel_scope.cancel()
    assert outcome(handle.result) == ("cancelled", "shutdown")


async def test_any_httpx_transport_will_do():
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=WHOLE))
    assert (await result_of(transport)).text == "Hi"
    async with MockUpstream("Hi").listen() as url, httpx.AsyncHTTPTransport() as stock:
        assert (await result_of(stock, upstream(url))).text == "Hi"


def test_outside_trio():
    async def main():
        async with supervise():
            pass

    with pytest.raises(RuntimeError, match=r"supervisor\.aio"):
        asyncio.run(main())


@pytest.mark.parametrize(
    ("turn", "value"),
    [
        (['{"a": ', "1}"], {"a": 1}),
        (["12", finish("length")], None),
        (["12", cut()], None),
        (["NaN"], None),
    ],
)
async def test_json_is_whole_or_raises(turn, value):
    result = await result_of(MockUpstream(turn))
    if value is None:
        with pytest.raises(ValueError, match=r"cut short|not JSON"):
            result.json()
    else:
        assert result.json() == value


async def test_a_refusal_and_a_cut_call_are_kept_apart():
    assert (await result_of(MockUpstream([refuse("No")]))).message["refusal"] == "No"
    result = await result_of(MockUpstream([call_tool("f", '{"x'), finish("length")]))
    assert [call.complete for call in result.tool_calls] == [False]
    assert "tool_calls" not in result.message


async def test_raw_events_come_only_when_asked_for():
    async with supervise(MockUpstream("Hi")) as sup:
        plain, _ = await read(sup)
        chunks, _ = await read(sup, raw=True)
    assert [c.type for c in plain] == ["text", "end"]
    assert [c.data for c in chunks if c.type == "raw"][-1] == "[DONE]"


async def test_a_request_keeps_its_own_copy():
    mock, messages = MockUpstream("Hi"), [{"role": "user", "content": "before"}]
    async with supervise(mock) as sup:
        await sup.submit(messages=messages)
        messages[0]["content"] = "after"
    assert mock.requests[0].json["messages"][0]["content"] == "before"


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"upstream": "mokc"}, "unknown_upstream", "did you mean 'mock'"),
        ({"fallback": ["other"]}, "unknown_upstream", "'other'"),
        ({"sinks": ["audit"]}, "bad_request", "unknown sink"),
        ({"prompt": "\ud83d"}, "bad_request", "not valid Unicode"),
        ({"prompt": "x" * 2000}, "too_large", "limits.request_bytes"),
    ],
)
async def test_refusals(fields, code, words):
    mock = MockUpstream("Hi")
    async with supervise(mock, limits=supervisor.Limits(request_bytes=1000)) as sup:
        with pytest.raises(Refused, match=words) as caught:
            await sup.complete(Request(**{"prompt": "Hi"} | fields))
        assert sup.statistics().memory_bytes == 0
    assert (caught.value.code, mock.requests) == (code, [])


async def test_an_upstream_without_its_key_does_not_stop_the_others(monkeypatch):
    mock = MockUpstream("Hi")
    upstreams = {"a": upstream(), "b": upstream(api_key_env="B_KEY")}
    async with supervise(mock, upstreams) as sup:
        await sup.complete("Hi")
        with pytest.raises(ConfigError, match="set the environment variable B_KEY"):
            await sup.complete("Hi", upstream="b")
        monkeypatch.setenv("B_KEY", "sk-b\n")
        await sup.complete("Hi", upstream="b")
    assert [r.headers.get("authorization") for r in mock.requests] == [None, "Bearer sk-b"]


async def test_a_bug_in_a_dialect_ends_only_its_stream(caplog, monkeypatch):
    class Broken(supervisor.Dialect):
        @classmethod
        def request(cls, call):
            return supervisor.Post(url=call.url, body={})

        def event(self, name, data):
            self.out.text("so far")
            raise ZeroDivisionError

    monkeypatch.setitem(DIALECTS, "broken", Broken)
    async with MockUpstream(["Hi", stall()], "Hi").listen() as url:
        upstreams = {"bad": attrs.evolve(upstream(url), dialect="broken"), "good": upstream(url)}
        async with supervise(None, upstreams) as sup:
            _, result = await read(sup)
            assert sup.statistics().open_connections == 0
            assert (await sup.complete("Hi", upstream="good")).text == "Hi"
    assert (outcome(result), result.text) == (("failed", "internal"), "so far")
    assert "ZeroDivisionError" in caplog.text


async def test_a_cancel_closes_the_socket_before_any_other_task_runs():
    mock = MockUpstream(["Hi", stall()])
    async with mock.listen() as url, supervise(None, upstream(url)) as sup:
        async with sup.stream("Hi") as stream:
            await anext(stream)
            assert sup.statistics().open_connections == 1
            stream.cancel()
            assert sup.statistics().open_connections == 0
    assert (outcome(stream.result), stream.result.text) == (("cancelled", "client"), "Hi")


async def test_statistics_say_why_a_stream_is_quiet(autojump_clock):
    mock = MockUpstream([wait(2), think("hm"), wait(8), repeat("a", every=1, times=5)])
    async with supervise(mock, upstream(concurrency=1), timeouts=Timeouts(think=60)) as sup:
        first, _ = await sup.submit("a", label="one"), await sup.submit("b")
        await trio.sleep(5)
        statistics = sup.statistics()
        one, two = statistics.streams
        assert (one.id, one.label, one.phase, two.phase) == (first.id, "one", "thinking", "queued")
        assert (one.last_event, one.think, one.clock, one.deadline) == (3, 5, "think", 55)
        assert (statistics.running, statistics.queued) == (1, 1)
        assert statistics.upstreams["mock"].queued == 1
        await trio.sleep(6.5)
        one = sup.statistics().streams[0]
        assert (one.phase, one.think, one.clock) == ("answering", 10, "idle")
