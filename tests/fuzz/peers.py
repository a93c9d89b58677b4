"""What must hold for any bytes from a server or a client, beside a model's events and a request."""

import contextlib
import gzip
import json
import random

import httpx
import msgspec
import trio

from supervisor import Refused, Request, SupervisorError
from supervisor.control.client_protocol import Operation
from supervisor.core.validation import find_problem, is_cheap
from supervisor.gateway.settings import settings_in
from supervisor.net.exchange import Body, ClientExchange
from supervisor.structure import Invalid
from supervisor.wire.tokens import count_in
from tests.wire.reading import split

_ZIPPED = gzip.compress(b"data: Hi\n\n", mtime=0)
RESPONSES = [
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
    b"2;a=b\r\nHi\r\n0\r\nx: y\r\n\r\n",
    b"HTTP/1.0 429 Slow\r\nretry-after: 1\r\n\r\n{}",
    b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: %d\r\n\r\n%b"
    % (len(_ZIPPED), _ZIPPED),
]
REPLIES = b"""{"type":"accepted","id":"a"}
{"type":"text","seq":1,"text":"Hi"}
{"type":"error","code":"draining","message":"soon"}
{"type":"error","code":"bad_request","message":"no"}
"""
SETTINGS = b"idle: 5m\nthink: off\nrepetition: 4096\nfallback: a, b\nlabel: x\nrecover: fail"
CHECKED = b"""{"type":"object","properties":{"a":{"$ref":"#/$defs/n"}},"required":["a"],\
"$defs":{"n":{"anyOf":[{"type":"integer","minimum":1},{"enum":["x",null]}]}}}
{"a":0}"""


class _Recorded:
    """A connection that has `pieces` to read, and then closes."""

    def __init__(self, pieces):
        self.at_eof, self.on_readable, self._pieces = False, None, iter(pieces)

    def listen(self, on_readable):
        self.on_readable = on_readable

    def receive_nowait(self):
        self.at_eof = (piece := next(self._pieces, None)) is None
        return piece or b""

    async def send_all(self, *pieces):
        pass

    def close(self):
        pass

    async def play(self):
        while True:
            await trio.lowlevel.checkpoint()
            if self.on_readable:
                self.on_readable()


async def _body_of(pieces):
    connection, received = _Recorded(pieces), []
    exchange = ClientExchange(connection, lambda connection: None)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(connection.play)
        try:
            async with Body(await exchange.start(b"", b"")) as body:
                await body.feed(lambda data, is_last: received.append(data) is None)
        except httpx.RequestError:
            received = None
        nursery.cancel_scope.cancel()
    return received and b"".join(received)


def http_response(data):
    pieces = split(data, random.Random(len(data)), cuts=5)
    assert trio.run(_body_of, pieces) == trio.run(_body_of, [data])


def daemon_replies(data):
    operation = Operation("socket", "attach", {"id": "a"})
    operation.connected()
    operation.outgoing()
    with contextlib.suppress(SupervisorError):
        for piece in filter(None, split(data, random.Random(len(data)))):
            operation.feed(piece)
            assert all("type" in reply for reply in operation.take())


def door_settings(data):
    pairs = (line.partition(": ") for line in data.decode("latin-1").split("\n"))
    with contextlib.suppress(Refused, Invalid):
        fields = settings_in({f"x-streamsup-{name}": value for name, _, value in pairs})
        asked = Request(prompt="Hi", **fields)
        assert Request.from_json(asked.to_json()) == asked


def schema_check(data):
    """A schema on the first line, and an answer. One that may take long goes to a worker."""
    schema, _, answer = data.decode(errors="replace").partition("\n")
    try:
        asked = Request(prompt="Hi", schema=json.loads(schema))
        schema = msgspec.json.encode(asked.schema or {}).decode()
    except (ValueError, RecursionError, Refused):
        return
    if find_problem(schema, None) is None and is_cheap(schema, answer):
        assert find_problem(schema, answer) != ""


def token_count(data):
    assert (count_in(data) or 0) >= 0
