"""The door's parser, on any bytes and however they are cut, with h11 as a second opinion."""

import contextlib
import random

import h11
import pytest

from supervisor.net.parser import RequestParser
from tests.wire.reading import split

DECOY = b"GET /decoy HTTP/1.1\r\nhost: a\r\n\r\n"
EXTRAS = [b"", b"x-a: 1\r\nX-A:\t2 \r\n", b"connection: upgrade\r\nupgrade: h2c\r\n"]
MISCHIEF = [b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b",", b"0", b"f", b"\xff", b";"]
MISCHIEF += [b"content-length: 3\r\n", b"transfer-encoding: chunked\r\n"]


def some_request(rng):
    """Its bytes, and its path and body."""
    path = f"/{rng.randrange(1000)}"
    body = rng.choice([b"", DECOY, b"0\r\n\r\n", rng.randbytes(rng.randrange(200))])
    if rng.random() < 0.5:
        rest = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    else:
        pieces = (piece for piece in split(body, rng) if piece)
        chunks = (b"%X%b\r\n%b\r\n" % (len(p), rng.choice([b"", b";a=b"]), p) for p in pieces)
        trailer = rng.choice([b"", b"authorization: late\r\n"])
        rest = b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (b"".join(chunks), trailer)
    start = b"POST %b?q=1 HTTP/1.1\r\nHost: a\r\n" % path.encode()
    return start + rng.choice(EXTRAS) + rest, (path, body)


SEEDS = [some_request(random.Random(seed))[0] + DECOY for seed in range(8)]


def parse(pieces):
    """The requests that the server would get to."""
    parser, served = RequestParser(), []
    for piece in pieces:
        parser.feed(piece)
    for request in parser.requests:
        request.fault = request.fault and request.fault.code
        served.append(request)
        if not request.keeps_alive:
            break
    return served


def bodies_by_h11(data):
    with contextlib.suppress(h11.RemoteProtocolError):
        while data:
            connection, body = h11.Connection(h11.SERVER), b""
            connection.receive_data(data)
            while not isinstance(event := connection.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    return
                body += event.data if isinstance(event, h11.Data) else b""
            yield body
            data = connection.trailing_data[0]


def check_requests(data):
    requests = parse([data])
    assert parse(split(data, random.Random(len(data)))) == requests
    for request, body in zip(requests, bodies_by_h11(data), strict=False):
        assert request.fault or (request.is_complete and request.body == body)


@pytest.mark.parametrize("seed", range(4))
def test_requests_come_out_as_they_went_in(seed):
    rng = random.Random(seed)
    for _ in range(50):
        sent, expected = zip(*(some_request(rng) for _ in range(4)), strict=True)
        requests = parse(split(b"".join(sent), rng))
        assert [(r.path, r.body) for r in requests] == list(expected)
        assert all(r.is_complete and "authorization" not in r.headers for r in requests)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_request_is_refused_or_read_as_others_read_it(seed):
    rng = random.Random(seed)
    for _ in range(250):
        data = bytearray(some_request(rng)[0] + DECOY)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(2)] = rng.choice(MISCHIEF)
        check_requests(bytes(data))
