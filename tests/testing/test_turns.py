"""What each step sends, seen in memory and on virtual time."""

import json
import tracemalloc
import zlib

import httpx
import pytest
import trio

from supervisor.testing import (
    MockUpstream,
    bad_json,
    call_tool,
    close,
    cut,
    error,
    finish,
    hang_connect,
    http_error,
    ping,
    raw,
    refuse,
    repeat,
    replay,
    reset,
    respond,
    say,
    stall,
    think,
    wait,
)

CHAT = "/v1/chat/completions"
PATHS = {
    "openai": CHAT,
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:streamGenerateContent?alt=sse",
    "ollama": "/api/chat",
    "sse": "/anything",
}
DONE = b"event: done\ndata: [DONE]\n\n"


async def send(mock, path="/", *, stream=True, **options):
    body = {"model": "m", "stream": stream}
    request = httpx.Request("POST", f"http://mock{path}", json=body, **options)
    return await mock.handle_async_request(request)


async def pieces(turn, path="/", **options):
    response = await send(MockUpstream(turn), path, **options)
    return [piece async for piece in response.stream]


async def body(turn, path="/", **options):
    return b"".join(await pieces(turn, path, **options))


async def test_turns_go_in_order_and_the_last_repeats():
    mock = MockUpstream("a", lambda request: request.json["model"], [say("c")])
    bodies = [await (await send(mock)).aread() for _ in range(4)]
    assert bodies == [b"data: %b\n\n%b" % (text, DONE) for text in (b"a", b"m", b"c", b"c")]
    assert (mock.connections, mock.open_connections, mock.active) == (4, 0, 0)
    assert mock.bytes_sent == sum(map(len, bodies))


@pytest.mark.parametrize("dialect", PATHS)
async def test_every_dialect_plays_every_kind_of_event(dialect):
    mock = MockUpstream(
        [think("hm"), "a\u2028b", refuse("nope"), ping(), call_tool("f", '{"cut'), bad_json()]
    )
    sent = await (await send(mock, PATHS[dialect])).aread()
    assert mock.requests[0].dialect == dialect
    assert all(text.encode() in sent for text in ("hm", "a\u2028b", "nope", '{"id":"broken"'))


async def test_an_openai_event_has_a_realistic_size_and_escapes_surrogates():
    event = (await pieces([say("a", "\ud83d")], CHAT))[1]
    assert 260 < len(event) < 310
    assert rb'"content":"\ud83d"' in event


async def test_pacing(autojump_clock):
    mock = MockUpstream([wait(5), say("a", "b", every=2), repeat("c", every=10, times=3)])
    response = await send(mock)
    assert trio.current_time() == 5
    assert [trio.current_time() async for _ in response.stream] == [5, 7, 7, 17, 27, 27]


async def test_a_cancelled_read_loses_neither_data_nor_time(autojump_clock):
    stream = (await send(MockUpstream([respond(), wait(10), "a"]))).stream
    with trio.move_on_after(4):
        await anext(stream)
    assert (await anext(stream), trio.current_time()) == (b"data: a\n\n", 10)


@pytest.mark.parametrize(("step", "traced"), [(hang_connect(), 1), (stall(), 2)])
async def test_hanging_before_the_head(autojump_clock, step, traced):
    events = []

    async def trace(name, info):
        events.append(name)

    mock = MockUpstream([step])
    with pytest.raises(trio.TooSlowError), trio.fail_after(1000):
        await send(mock, extensions={"trace": trace})
    expected = ["connection.connect_tcp.started", "http11.send_request_headers.started"]
    assert events == expected[:traced]
    assert (mock.open_connections, mock.active) == (0, 0)


@pytest.mark.parametrize(
    ("turn", "reasons", "markers"),
    [
        (["a"], 1, 1),
        ([], 1, 1),
        (["a", cut()], 0, 0),
        (["a", error("x")], 0, 0),
        (["a", finish(marker=False)], 1, 0),
        (["a", finish(marker=False), ping(), finish()], 1, 1),
        ([raw(b"x"), wait(0), repeat(raw(b"y"), times=2)], 0, 0),
    ],
)
async def test_how_a_turn_ends(turn, reasons, markers):
    sent = await body(turn, CHAT)
    assert (sent.count(b'"finish_reason":"stop"'), sent.count(b"[DONE]")) == (reasons, markers)


@pytest.mark.parametrize("times", [0, 1, 2, 3, 20_000])
async def test_a_repeat_is_counted_exactly(times):
    sent = await body([repeat("x", "y", times=times)], CHAT)
    assert sent.count(b'"content":"x"') == sent.count(b'"content":"y"') == times
    assert b'"completion_tokens":%d,' % (2 * times) in sent


@pytest.mark.parametrize("steps", [["x"], [think("t"), "x"], [repeat("x", times=3)]])
async def test_an_endless_repeat_is_pulled_and_stays_small(steps):
    mock = MockUpstream([repeat(*steps)])
    stream = (await send(mock, PATHS["anthropic"])).stream
    tracemalloc.start()
    try:
        read = sum([len(await anext(stream)) for _ in range(2000)])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 300_000
    assert (mock.bytes_sent, mock.active) == (read, 1)
    await stream.aclose()
    await mock.wait_idle()


@pytest.mark.parametrize(
    ("step", "raised"), [(reset(), httpx.ReadError), (close(), httpx.RemoteProtocolError)]
)
@pytest.mark.parametrize("before", [[], ["a"]])
async def test_broken_connections(before, step, raised):
    with pytest.raises(raised):
        await body([*before, step])


async def test_a_whole_reply():
    forced = await body([respond(content_type="application/json"), say("a", "b")], CHAT)
    assert forced == await body([say("a", "b"), ping()], CHAT, stream=False)
    assert json.loads(forced)["choices"][0]["message"]["content"] == "ab"
    assert forced.startswith(await body([say("a", "b"), cut()], CHAT, stream=False))


async def test_http_errors():
    mock = MockUpstream(
        http_error(429, "Pay up", code="insufficient_quota", headers={"Retry-After": "3"}),
        http_error(502, body="<html>", headers={"Content-Type": "text/html"}),
    )
    first, second = await send(mock, CHAT), await send(mock, CHAT)
    assert (first.status_code, first.headers["retry-after"]) == (429, "3")
    assert json.loads(await first.aread())["error"]["code"] == "insufficient_quota"
    assert (second.headers["content-type"], await second.aread()) == ("text/html", b"<html>")


async def test_gzip_is_flushed_per_event():
    inflater = zlib.decompressobj(wbits=31)
    sent = await pieces([respond(gzip=True), say("a", "b")])
    assert [inflater.decompress(p) for p in sent] == [b"data: a\n\n", b"data: b\n\n", DONE, b""]
    assert inflater.eof


async def test_replay(tmp_path):
    path = tmp_path / "reply.ndjson"
    path.write_bytes(b"abcde")
    assert await pieces(replay(path, split=2)) == [b"ab", b"cd", b"e"]
    assert await pieces(replay(b"abcde", split=[0, 1, 5])) == [b"a", b"bcde"]
    response = await send(MockUpstream(replay(path)))
    assert response.headers["content-type"] == "application/x-ndjson"


@pytest.mark.parametrize("turn", [["a", respond()], [ping(), http_error(500)], [stall], [3]])
def test_an_impossible_turn_is_refused(turn):
    with pytest.raises((TypeError, ValueError)):
        MockUpstream(turn)
