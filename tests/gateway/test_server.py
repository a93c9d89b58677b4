"""HTTP itself, over real sockets."""

import re
import socket

import pytest
import trio

import supervisor
from supervisor.config import JournalConfig
from supervisor.gateway.access import Access, StreamSecrets
from supervisor.gateway.app import Gateway
from supervisor.gateway.server import HttpServer
from supervisor.journal.journal import open_journal
from supervisor.service.callers import Caller, hash_of
from supervisor.service.streams import StreamService
from supervisor.testing import MockUpstream, say, stall
from tests.gateway.door import CHAT, TOKEN, chat_bytes, events, head, read_until
from tests.harness.daemon import PATIENCE, eventually

HEALTH = head("GET", "/healthz")
LAST = head("GET", "/v1/models", connection="close")
BODY = chat_bytes().partition(b"\r\n\r\n")[2]


def turn(request):
    match request.json["messages"][0]["content"]:
        case "hold":
            return ["Held", stall()]
        case "paced":
            return [say(*map(str, range(50)), every=0.002)]
    return "Hi."


def asking(prompt):
    return chat_bytes(messages=[{"role": "user", "content": prompt}], stream=True)


class Server:
    async def run(self, home, task_status):
        upstreams = {"mock": supervisor.Upstream(url="http://m", model="m")}
        config = supervisor.Config(
            upstreams=upstreams, limits=supervisor.Limits(memory_bytes=1_000_000)
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with (
                open_journal(home, JournalConfig()) as journal,
                supervisor.open_supervisor(config, transport=MockUpstream(turn)) as self.sup,
            ):
                service, self._address = StreamService(self.sup, journal), listener.getsockname()
                access = Access(callers={hash_of(TOKEN): Caller("http")})
                gateway = Gateway(service, access, StreamSecrets(b""), bytes)
                task_status.started(self)
                await HttpServer(gateway.answer, service.clients).serve(listener)

    async def connect(self, data=b""):
        stream = await trio.open_tcp_stream(*self._address)
        await stream.send_all(data)
        return stream

    async def ask(self, data):
        """All that comes before the server closes the connection."""
        async with await self.connect(data) as client:
            return await read_all(client)


async def read_all(client):
    with trio.fail_after(PATIENCE):
        return b"".join([data async for data in client])


def statuses(replies):
    return [int(status) for status in re.findall(rb"^HTTP/1.1 (\d+)", replies, re.MULTILINE)]


@pytest.fixture
async def server(home, nursery, caplog):
    yield await nursery.start(Server().run, home)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


async def test_requests_that_are_sent_ahead_are_answered_in_order(server):
    unread = head("POST", "/nowhere", content_length=len(HEALTH)) + HEALTH
    sent = [asking("Hi"), unread, chat_bytes(), head("HEAD", "/healthz"), LAST, HEALTH]
    replies = await server.ask(b"".join(sent))
    assert statuses(replies) == [200, 404, 200, 200, 200]
    assert replies.index(b"[DONE]") < replies.index(b"not_found") < replies.index(b"total_tokens")
    assert b'"ok"' not in replies


async def test_a_chunked_body_can_come_a_byte_at_a_time(server):
    chunks = b"".join(b"%x;a=b\r\n%b\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:]))
    request = head("POST", CHAT, transfer_encoding="chunked") + chunks + b"0\r\nx: y\r\n\r\n"
    async with await server.connect() as client:
        for byte in request + LAST:
            await client.send_all(bytes([byte]))
        replies = await read_all(client)
    assert statuses(replies) == [200, 200] and b"Hi." in replies


async def test_a_client_is_told_to_continue_only_if_its_body_is_wanted(server):
    expecting = {"expect": "100-continue", "content_length": len(BODY)}
    async with await server.connect(head("POST", CHAT, **expecting)) as client:
        assert await read_until(client, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        await client.send_all(BODY + LAST)
        assert statuses(await read_all(client)) == [200, 200]
    for changes, status in [({"authorization": "no"}, 401), ({"content_length": 2**40}, 413)]:
        reply = await server.ask(head("POST", CHAT, **expecting | changes))
        assert statuses(reply) == [status] and b"connection: close" in reply


async def test_http_1_0_gets_no_chunks_and_one_reply(server):
    reply = await server.ask(asking("Hi").replace(b"1.1\r\nhost: door", b"1.0") + HEALTH)
    assert b"transfer-encoding" not in reply and reply.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("offer", ["h2c", "TLS/1.2"])
async def test_an_offer_to_upgrade_is_ignored(server, offer):
    offering = head("POST", CHAT, connection="upgrade", upgrade=offer, content_length=len(BODY))
    replies = await server.ask(offering + BODY + LAST)
    assert statuses(replies) == [200, 200] and b"Hi." in replies


@pytest.mark.parametrize(
    "rest",
    [
        b"content-length: 0\r\ncontent-length: 5\r\n\r\n0\r\n\r\n",
        b"content-length: 5, 5\r\n\r\n0\r\n\r\n",
        b"content-length: +5\r\n\r\n0\r\n\r\n",
        b"content-length : 5\r\n\r\n0\r\n\r\n",
        b"content-length: 99999999999999999999\r\n\r\n",
        b"content-length: 5\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
        b"transfer-encoding: chunked\r\ncontent-length: 5\r\n\r\n0\r\n\r\n",
        b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"transfer-encoding: chunked\r\ntransfer-encoding: identity\r\n\r\n0\r\n\r\n",
        b"transfer-encoding:\r\n chunked\r\n\r\n0\r\n\r\n",
        b"transfer-encoding: chunked\r\n\r\n1\nx\n0\n\n",
        b"transfer-encoding: chunked\r\n\r\n1\r\nxyz0\r\n\r\n",
        b"x: y\ncontent-length: 5\r\n\r\n0\r\n\r\n",
        b"x: y\r\n content-length: 5\r\n\r\n0\r\n\r\n",
        b"host: other\r\n\r\n",
    ],
)
async def test_a_request_that_could_be_read_two_ways_ends_the_connection(server, rest):
    replies = await server.ask(HEALTH + head("POST", "/healthz")[:-2] + rest + LAST)
    assert statuses(replies) == [200, 400]


async def test_a_head_is_bounded(server):
    assert statuses(await server.ask(head("GET", "/healthz", x="a" * 60_000) + LAST)) == [200, 200]
    for request in [
        head("GET", "/healthz", x="a" * 70_000),
        head("GET", "/" + "a" * 70_000),
        head("GET", "/healthz", **{f"x{number}": 1 for number in range(200)}),
        b"GET / HTTP/1.1\r\nendless: " + b"a" * 200_000,
        b"\r\n" * 100_000,
    ]:
        assert statuses(await server.ask(request)) == [431]
    assert server.sup.statistics().memory_bytes == 0


async def test_a_client_that_has_finished_sending_is_still_answered(server):
    async with await server.connect(asking("hold")) as reader:
        await read_until(reader, b"Held")
        [stream] = server.sup.statistics().streams
        sent = HEALTH + head("DELETE", f"/v1/streams/{stream.id}") + HEALTH
        async with await server.connect(sent) as client:
            await client.send_eof()
            assert statuses(await read_all(client)) == [200, 204, 200]
        await read_until(reader, b'"code":"client"')


@pytest.mark.parametrize("ahead", [b"", HEALTH * 300], ids=["alone", "with more behind it"])
@pytest.mark.parametrize("leave", [trio.SocketStream.aclose, trio.SocketStream.send_eof])
async def test_a_hang_up_cancels_a_silent_stream(server, ahead, leave):
    async with await server.connect(asking("hold") + ahead) as client:
        await read_until(client, b"Held")
        await leave(client)
        with trio.fail_after(10):
            await server.sup.wait_idle()


async def test_half_a_body_and_a_hang_up_leave_nothing_behind(server):
    async with await server.connect(head("POST", CHAT, content_length=90_000) + b" " * 50_000):
        await eventually(lambda: server.sup.statistics().memory_bytes > 50_000)
    await eventually(lambda: server.sup.statistics().memory_bytes == 0)


async def test_the_longest_idle_connections_go_when_there_are_too_many(server, mock_clock):
    # An eighth of the memory holds ten.
    clients = [await server.connect() for _ in range(12)]
    for client in clients:
        await client.send_all(HEALTH)
        await read_until(client, b"}")
    mock_clock.jump(2)
    assert statuses(await server.ask(LAST)) == [200]
    assert await read_all(clients[0]) == b""
    await clients[-1].send_all(LAST)
    assert statuses(await read_all(clients[-1])) == [200]
    for client in clients:
        await client.aclose()


async def test_chunks_are_written_without_waking_the_connection(server):
    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += task.name.startswith("supervisor.gateway.server")

    trio.lowlevel.add_instrument(steps := Steps())
    async with await server.connect(asking("paced")) as client:
        reply = await read_until(client, b"[DONE]")
    assert len(events(reply.decode())) > 50 and 0 < steps.count < 15
