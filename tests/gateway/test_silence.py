"""What the door does while a stream or a client is silent, in virtual time."""

import functools
import json
import math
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
from supervisor.testing import MockUpstream, http_error, ping, repeat, replay, say, wait
from tests.gateway.door import TOKEN, chat_bytes, events, head
from tests.gateway.sdks import PATHS, body_for, open_sdks

REQUEST = chat_bytes(stream=True)
COMMENT = b": keep-alive\n\n"
CLOSED = "closed"


@pytest.fixture
async def converse(home):
    async with open_journal(home, JournalConfig()) as journal:
        yield functools.partial(converse_with, journal)


async def converse_with(journal, turn, *pieces, every=0, dialect="openai"):
    """What the door sends, and when: each status, the events of each read, and the close."""
    upstream = supervisor.Upstream(url="http://m", model="m", dialect=dialect)
    config = supervisor.Config(upstreams={"mock": upstream})
    start, sent = trio.current_time(), []

    def note(content):
        sent.append((pytest.approx(trio.current_time() - start, abs=0.1), content))

    async def speak(client):
        for piece in pieces:
            await client.send_all(piece)
            await trio.sleep(every)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with (
            supervisor.open_supervisor(config, transport=MockUpstream(turn)) as sup,
            await trio.open_tcp_stream(*listener.getsockname()) as client,
            trio.open_nursery() as nursery,
        ):
            service = StreamService(sup, journal)
            access = Access(callers={hash_of(TOKEN): Caller("http")})
            gateway = Gateway(service, access, StreamSecrets(b""), bytes)
            nursery.start_soon(HttpServer(gateway.answer, service.clients).serve, listener)
            nursery.start_soon(speak, client)
            async for data in client:
                if data.startswith(b"HTTP/"):
                    note(int(data.split()[1]))
                if found := re.findall(rb"^(?:event: .*\n)?(?:data)?: .*\n\n", data, re.MULTILINE):
                    note(b"".join(found))
            note(CLOSED)
            nursery.cancel_scope.cancel()
    return sent


async def test_a_comment_follows_every_15_s_of_silence(converse, autojump_clock):
    turn = [wait(40), say("a", "b", every=10), repeat(ping(), every=1, times=20)]
    *sent, _ = await converse(turn, REQUEST)
    assert sent[0] == (15, 200)
    assert [when for when, content in sent if content == COMMENT] == [15, 30, 65]
    assert sent[-1][1].endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "openai-responses"])
@pytest.mark.parametrize(("door", "filler"), [("messages", "ping"), ("responses", "keepalive")])
async def test_a_silent_minute_is_filled_with_the_format_s_own_event(
    converse, autojump_clock, door, filler, dialect
):
    body = json.dumps(body_for(door, model="mock", stream=True)).encode()
    request = head("POST", PATHS[door], content_length=len(body)) + body
    turn = [wait(61), say("a", "b", every=61)]
    _, *sent, _ = await converse(turn, request, dialect=dialect)
    filled = [when for when, content in sent if events(content.decode())[-1]["type"] == filler]
    assert filled == [15, 30, 45, 60, 76, 91, 106, 121]

    # The vendor's SDK takes all that, and finds the answer in it.
    whole = b"".join(content for _, content in sent)
    async with MockUpstream([replay(whole)]).listen() as url, open_sdks(url, TOKEN) as ask:
        autojump_clock.autojump_threshold = math.inf
        assert (await ask(door, "mock")).text == "ab"


async def test_a_failure_has_a_status_until_the_head_is_out(converse, autojump_clock):
    assert (await converse([wait(14), http_error(400)], REQUEST))[0] == (14, 400)
    status, comment, (_, last), _ = await converse([wait(16), http_error(400)], REQUEST)
    assert (status[1], comment[1]) == (200, COMMENT)
    assert [event["error"]["code"] for event in events(last.decode())] == ["upstream_request"]


async def test_a_body_that_stops_arriving_is_given_up(converse, autojump_clock):
    assert await converse(["Hi."], REQUEST[:-1]) == [(60, 408), (65, CLOSED)]


async def test_an_idle_connection_is_closed(converse, autojump_clock):
    assert await converse([]) == [(75, CLOSED)]
    sent = await converse([], *[head("GET", "/healthz")] * 2, every=70)
    assert sent == [(0, 200), (70, 200), (145, CLOSED)]


async def test_a_head_cannot_be_dribbled_for_ever(converse, autojump_clock):
    assert await converse([], b"GET / HTTP/1.1\r\n", *[b"a: b\r\n"] * 20, every=7) == [(30, CLOSED)]
