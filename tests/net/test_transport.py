import base64
import contextlib
import gzip
import os
import socket
import struct
import zlib

import httpx
import pytest
import trio
import trio.testing

import supervisor
from supervisor import BadRequest, ConfigError, Limits
from supervisor.core.background import open_background
from supervisor.net.route import Route
from supervisor.net.transport import StaleConnection, Transport
from supervisor.testing import (
    MockUpstream,
    finish,
    http_error,
    raw,
    repeat,
    respond,
    say,
    stall,
    think,
    wait,
    wrap_up,
)
from tests.harness.daemon import eventually
from tests.harness.servers import TEXT, WHOLE, ConnectProxy, read_head, serve, serve_bytes
from tests.harness.streams import COMPLETED, outcome, read, result_of, supervise, upstream

OK = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"


def sized(body, head=OK):
    return head + b"content-length: %d\r\n\r\n" % len(body) + body


async def result_from(nursery, reply, **options):
    return await result_of(None, upstream(await serve_bytes(nursery, reply, **options)))


async def test_a_connection_is_kept_alive(nursery):
    mock = MockUpstream("Hi")
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        for _ in range(5):
            assert (await sup.complete("Hi")).text == "Hi"
    assert mock.connections == 1
    await mock.wait_closed()


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_dead_kept_alive_connection_costs_no_attempt(nursery, noticed):
    mock = MockUpstream("Hi")
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        await sup.complete("Hi")
        mock.drop_idle()
        if noticed:
            await eventually(lambda: not sup.statistics().open_connections)
        result = await sup.complete("Hi")
    assert (result.text, result.end.attempts, mock.connections) == ("Hi", 1, 2)


async def hangs_up_on_reuse(nursery, heads):
    async def handler(stream):
        heads.append(await read_head(stream))
        await stream.send_all(sized(WHOLE))
        if head := await read_head(stream):
            heads.append(head)

    return upstream(await serve(nursery, handler))


async def test_a_request_that_a_kept_alive_server_drops_is_sent_once(nursery):
    heads = []
    async with supervise(None, await hangs_up_on_reuse(nursery, heads)) as sup:
        await sup.complete("Hi")
        _, result = await read(sup)
    assert (outcome(result), len(heads)) == (("failed", "connect"), 2)
    assert "kept-alive" in result.end.detail


async def test_its_retry_is_announced_and_gets_a_fresh_connection(nursery):
    heads, twice = [], supervisor.RetryPolicy(attempts=2, backoff=0.01)
    async with supervise(None, await hangs_up_on_reuse(nursery, heads), retry=twice) as sup:
        for handle in [await sup.submit("Hi") for _ in range(3)]:
            await handle.wait()
        assert sup.statistics().idle_connections == 3
        chunks, result = await read(sup)
        assert sup.statistics().idle_connections == 1
    assert [chunk.type for chunk in chunks] == ["retry", "text", "end"]
    assert (outcome(result), result.end.attempts, len(heads)) == (COMPLETED, 2, 5)


async def test_a_dead_connection_does_not_use_up_a_wrap_up(autojump_clock):
    class DiesOnce(httpx.AsyncBaseTransport):
        requests = 0

        async def handle_async_request(self, request):
            self.requests += 1
            if self.requests == 2:
                raise StaleConnection("the server closed the connection")
            return await mock.handle_async_request(request)

    mock = MockUpstream([wrap_up("42"), think("Hmm"), stall()])
    server = upstream(dialect="ollama", wrap_up=True, timeouts=supervisor.Timeouts(think=5))
    async with supervise(DiesOnce(), server, retry=supervisor.RetryPolicy()) as sup:
        result = await sup.complete("Hi")
    assert (result.reasoning, result.text, result.end.attempts) == ("Hmm", "42", 3)


@pytest.mark.parametrize("ending", ["close", "reset"])
async def test_a_hang_up_that_the_poller_has_yet_to_see_is_noticed(nursery, ending):
    streams = []

    async def handler(stream):
        streams.append(stream)
        await read_head(stream)
        await stream.send_all(sized(WHOLE))
        await trio.sleep_forever()

    async def trace(event, details):
        pass

    url, transport = await serve(nursery, handler), Transport()
    request = httpx.Request("GET", url, extensions={"route": Route(), "trace": trace})
    with contextlib.closing(transport):
        async with open_background() as background:
            background.start_soon(transport.run)
            assert await (await transport.handle_async_request(request)).aread() == WHOLE
            assert transport.idle_connections == 1
            if ending == "reset":
                streams[0].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            streams[0].socket.close()
            assert await (await transport.handle_async_request(request)).aread() == WHOLE
    assert len(streams) == 2


async def test_idle_connections_expire(nursery, mock_clock):
    mock = MockUpstream("Hi")
    mock_clock.rate = 1
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        await sup.complete("Hi")
        assert sup.statistics().idle_connections == 1
        mock_clock.jump(31)
        await mock.wait_closed()


async def test_a_response_that_outlasts_its_end_marker_is_not_pooled(nursery):
    mock = MockUpstream(["Hi", finish(), stall()])
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        assert (await sup.complete("Hi")).text == "Hi"
        assert sup.statistics().open_connections == 0


async def test_a_cancel_closes_a_socket_that_a_child_process_shares(nursery):
    mock = MockUpstream(["Hi", stall()])
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        async with sup.stream("Hi") as stream:
            await anext(stream)
            copies = [os.dup(fd) for fd in sockets_to(mock.url)]
        await mock.wait_closed()
    assert len(copies) == 1
    os.close(copies[0])


def sockets_to(url):
    for fd in map(int, os.listdir("/dev/fd")):
        try:
            with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as sock:
                if url.endswith(f":{sock.getpeername()[1]}"):
                    yield fd
        except (OSError, IndexError):
            pass


async def test_tls_is_verified(nursery, tls, monkeypatch):
    mock = MockUpstream([repeat("0123456789", times=20_000)])
    url = await nursery.start(mock.serve, "127.0.0.1", 0, tls[0])

    untrusted = await result_of(None, upstream(url), config={"retry": supervisor.RetryPolicy()})
    assert (outcome(untrusted), untrusted.end.attempts) == (("failed", "connect"), 1)
    assert "not trusted" in untrusted.end.detail and "ca_file" in untrusted.end.detail
    misnamed = await result_of(
        None, upstream(url.replace("127.0.0.1", "localhost"), ca_file=tls[1])
    )
    assert "mismatch" in misnamed.end.detail
    assert not mock.requests

    prompt = "long " * 500_000
    trusted = await result_of(None, upstream(url, ca_file=tls[1]), prompt=prompt)
    assert trusted.text == "0123456789" * 20_000
    assert mock.requests[0].json["messages"][0]["content"] == prompt
    monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
    assert outcome(await result_of(None, upstream(url))) == COMPLETED


async def test_connection_errors_say_what_to_check(nursery):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        refused = await result_of(None, upstream(f"http://{address}"))
    assert outcome(refused) == ("failed", "connect")
    assert f"mock: cannot connect to {address}: Connection refused" in refused.end.detail

    async def plain(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    url = (await serve(nursery, plain)).replace("http:", "https:")
    assert "is it really https" in (await result_of(None, upstream(url))).end.detail


async def test_https_goes_through_a_tunnel(nursery, tls):
    mock, proxy = MockUpstream("Hi"), ConnectProxy()
    url = await nursery.start(mock.serve, "127.0.0.1", 0, tls[0])
    via = (await serve(nursery, proxy.handle)).replace("//", "//ann:p%40ss@")
    result = await result_of(None, upstream(url, ca_file=tls[1], proxy=via, api_key="sk-secret"))
    assert result.text == "Hi"
    [head] = proxy.heads
    assert base64.b64encode(b"ann:p@ss").decode() in head and "sk-secret" not in head
    assert "proxy-authorization" not in mock.requests[0].headers


async def test_a_refused_tunnel_is_reported(nursery):
    via = await serve_bytes(nursery, b"HTTP/1.1 407 Who are you\r\n\r\n")
    result = await result_of(None, upstream("https://llm.invalid", proxy=via))
    assert "the proxy refused the tunnel with HTTP 407" in result.end.detail


async def test_the_environment_names_a_proxy_but_never_for_loopback(nursery, monkeypatch):
    proxy, direct = MockUpstream("proxied"), MockUpstream("direct")
    monkeypatch.setenv("HTTP_PROXY", await nursery.start(proxy.serve))
    url = await nursery.start(direct.serve)
    assert (await result_of(None, upstream("http://llm.invalid"))).text == "proxied"
    assert proxy.requests[0].url == "http://llm.invalid/v1/chat/completions"
    for host in ("127.0.0.1", "localhost"):
        assert (await result_of(None, upstream(url.replace("127.0.0.1", host)))).text == "direct"


@pytest.mark.parametrize(
    ("host", "no_proxy"),
    [("llm.invalid", "*"), ("a.llm.invalid", "x, .llm.invalid"), ("192.0.2.7", "192.0.2.0/24")],
)
async def test_no_proxy_exempts_a_host(monkeypatch, host, no_proxy):
    # In memory, so that nothing is sent to these hosts.
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(ConfigError, match="must be an http:// URL"):
        await result_of(MockUpstream("Hi"), upstream(f"http://{host}"))
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (await result_of(MockUpstream("Hi"), upstream(f"http://{host}"))).text == "Hi"


@pytest.mark.parametrize("hang_up", [True, False])
@pytest.mark.parametrize("status", [401, 413])
async def test_a_reply_to_an_unfinished_upload_is_read(nursery, status, hang_up):
    async def handler(stream):
        await read_head(stream)
        await stream.send_all(sized(b'{"error":"No thanks"}', b"HTTP/1.1 %d No\r\n" % status))
        if not hang_up:
            await trio.sleep_forever()

    url = await serve(nursery, handler)
    result = await result_of(None, upstream(url), prompt="x" * 20_000_000)
    assert f"HTTP {status}: No thanks" in result.end.detail


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"\r\n" + WHOLE,
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: x\r\n\r\n" + sized(WHOLE),
        sized(WHOLE) + b"trailing junk",
        sized(WHOLE) + sized(TEXT),
        sized(
            gzip.compress(TEXT) + gzip.compress(WHOLE[len(TEXT) :]),
            OK + b"content-encoding: gzip\r\n",
        ),
        sized(zlib.compress(WHOLE), OK + b"Content-Encoding: Deflate\r\n"),
    ],
    ids=["until close", "1xx", "junk after", "two responses", "gzip members", "deflate"],
)
async def test_unusual_but_whole_responses(nursery, reply):
    result = await result_from(nursery, reply)
    assert (outcome(result), result.text) == (COMPLETED, "Hi")


@pytest.mark.parametrize(
    ("reply", "reason", "words"),
    [
        (b"", "connect", "closed the connection"),
        (b"SSH-2.0-OpenSSH\r\n", "connect", "not valid HTTP"),
        (OK + b"x: " + b"y" * 400_000, "connect", "headers are longer"),
        (sized(WHOLE)[:-60], "truncated", "closed the connection"),
        (OK + b"transfer-encoding: chunked\r\n\r\nzz\r\n", "truncated", "not valid HTTP"),
        (sized(b"junk" * 9, OK + b"content-encoding: gzip\r\n"), "malformed", "corrupt"),
        (sized(b"junk", OK + b"content-encoding: br\r\n"), "malformed", "'br'"),
        (sized(b"", b"HTTP/1.1 308 Moved\r\nlocation: /x\r\n"), "http", "redirects are not"),
    ],
    ids=lambda value: str(value)[-24:],
)
async def test_broken_responses(nursery, reply, reason, words):
    result = await result_from(nursery, reply)
    assert outcome(result) == ("failed", reason)
    assert words in result.end.detail


async def test_a_compression_bomb_stops_at_the_limit(nursery):
    bomb = gzip.compress(b"data: " + b"x" * 50_000_000, 1)
    url = await serve_bytes(nursery, sized(bomb, OK + b"content-encoding: gzip\r\n"))
    result = await result_of(None, upstream(url), config={"limits": Limits(event_bytes=100_000)})
    assert outcome(result) == ("failed", "too_large")


async def test_an_endless_error_body_is_cut_short(nursery):
    mock = MockUpstream([respond(500, "text/plain"), repeat(raw(b"oops " * 1000))])
    result = await result_of(None, upstream(await nursery.start(mock.serve)))
    assert outcome(result) == ("failed", "http")
    assert "HTTP 500: oops" in result.end.detail and len(result.end.detail) < 3000
    await mock.wait_closed()


async def test_an_error_body_that_never_comes_is_not_waited_for(autojump_clock):
    result = await result_of(MockUpstream([respond(503), wait(200)]))
    assert (result.end.detail, trio.current_time()) == ("mock: HTTP 503", 2)


async def test_a_header_cannot_be_split():
    mock = MockUpstream("Hi")
    for settings in ({"headers": {"x-a": "secret\r\nx-b: c"}}, {"api_key": "secret\nx-b: c"}):
        with pytest.raises(ConfigError, match="line break") as caught:
            await result_of(mock, upstream(**settings))
        assert "secret" not in str(caught.value)
    with pytest.raises(BadRequest, match="line break"):
        await result_of(mock, api_key="secret\r\nx-b: c")
    assert not mock.requests


async def test_credentials_are_sent_but_never_shown():
    def echo(request):
        return [http_error(401, f"Bad key in {request.headers} at {request.url}")]

    mock = MockUpstream(echo)
    target = supervisor.Upstream(
        url="http://ann:hunter22@mock/v1?key=query-secret",
        model="m",
        headers={"X-Api-Token": "header-secret"},
    )
    async with supervise(mock, {"a": target, "b": upstream(api_key="sk-configured")}) as sup:
        shown = repr(sup.config)
        for fields in ({}, {"upstream": "b"}, {"upstream": "b", "api_key": "sk-requested"}):
            shown += repr(await read(sup, **fields)) + repr(supervisor.Request(prompt="", **fields))
    basic = base64.b64encode(b"ann:hunter22").decode()
    sent = [request.headers["authorization"] for request in mock.requests]
    assert sent == [f"Basic {basic}", "Bearer sk-configured", "Bearer sk-requested"]
    for secret in ("hunter22", basic, "query-secret", "header-secret", "sk-conf", "sk-req"):
        assert secret not in shown


async def test_a_reader_that_stops_holds_the_server_back(nursery):
    times = 100_000
    mock = MockUpstream([repeat("word ", times=times)], [say("other")])
    async with supervise(None, upstream(await nursery.start(mock.serve))) as sup:
        async with sup.stream("Hi") as stream:
            await eventually(lambda: sup.statistics().streams[0].phase == "blocked")
            await trio.testing.wait_all_tasks_blocked(0.05)
            [status] = sup.statistics().streams
            assert (status.blocking_sink, mock.active) == ("reader", 1)
            assert status.seq < 1000
            assert (await sup.complete("Hi")).text == "other"
            assert (await stream.wait()).text == "word " * times


async def test_a_request_that_the_server_sat_on_is_not_repeated_in_silence(nursery, mock_clock):
    heads = []

    async def handler(stream):
        heads.append(await read_head(stream))
        await stream.send_all(sized(WHOLE))
        heads.append(await read_head(stream))
        mock_clock.jump(5)

    async with supervise(None, upstream(await serve(nursery, handler))) as sup:
        await sup.complete("Hi")
        _, result = await read(sup)
    assert (outcome(result), len(heads)) == (("failed", "connect"), 2)


@pytest.mark.parametrize("padding", [0, 1970, 1985])
async def test_no_part_of_an_echoed_key_is_shown(padding):
    mock = MockUpstream(
        lambda request: [http_error(404, f"{'. ' * (padding // 2)}{request.url.query}")]
    )
    target = supervisor.Upstream(url="http://mock/v1?code=SECRET%2BSECRET%3DSECRET", model="m")
    assert "SEC" not in (await result_of(mock, target)).end.detail


async def test_junk_after_a_whole_compressed_answer_is_ignored(nursery):
    reply = sized(gzip.compress(WHOLE) + b"junk", OK + b"content-encoding: gzip\r\n")
    assert outcome(await result_from(nursery, reply)) == COMPLETED


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("length", [0, 5, len(WHOLE), 10_000])
async def test_chunks_overrule_a_length_and_the_connection_is_not_reused(nursery, length, order):
    framing = [b"Content-Length: %d\r\n" % length, b"Transfer-Encoding: chunked\r\n"][::order]
    reply = OK + b"".join(framing) + b"\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(WHOLE), WHOLE)
    async with supervise(None, upstream(await serve_bytes(nursery, reply, hang_up=False))) as sup:
        assert (await sup.complete("Hi")).text == "Hi"
        assert sup.statistics().open_connections == 0


@pytest.mark.parametrize("has_epoll", [True, False])
async def test_more_sockets_than_one_pass_reads_all_get_their_turn(has_epoll, monkeypatch, nursery):
    if not has_epoll:
        monkeypatch.delattr("select.epoll", raising=False)
    url = await nursery.start(MockUpstream("Hi there").serve)
    async with supervise(None, upstream(url)) as sup:
        handles = [await sup.submit("Hi") for _ in range(100)]
        assert [(await handle.wait()).text for handle in handles] == ["Hi there"] * 100
