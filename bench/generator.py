"""The upstream of the benchmarks, in a process of its own.

It sends the mock's bytes, but from a bare uvloop server: the mock would spend more on pacing an
event than its readers do on reading it. A prompt such as "events=100 rate=50" says what to send.
Each paced event's text is the time it was written.
"""

import asyncio
import collections
import concurrent.futures
import functools
import json
import random
import re
import resource
import ssl
import sys
import time

import httptools
import httpx
import trio
import uvloop

from supervisor.testing import MockUpstream, call_tool, say

STAMP = b"#" * 12
TICK = 0.001


def now_us():
    return time.monotonic_ns() // 1000


def http_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""


@functools.cache
def reply_parts(path, size, cjk, tool, schema):
    """The mock's reply on `path`: all before a text event, that event, and those after it."""

    async def fetch():
        text = STAMP.decode().ljust(size, "語" if cjk else "x")
        steps = [say('{"path": "', text, '"}') if schema else say(text)]
        if tool:
            steps.append(call_tool("read", '{"path": "', *(f"dir{n}/" for n in range(18)), '"}'))
        mock = MockUpstream(steps)
        async with httpx.AsyncClient(transport=mock) as client:
            return await client.post(f"http://mock{path}", json={"model": "m", "stream": True})

    # Not in this thread, where Trio would take over uvloop's signal handling.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        response = pool.submit(trio.run, fetch).result()
    content_type = response.headers["content-type"]
    pattern = rb".+?\n" if "ndjson" in content_type else rb".+?\r?\n\r?\n"
    events = re.findall(pattern, response.content, re.DOTALL)
    at = next(index for index, event in enumerate(events) if STAMP in event)
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {content_type}\r\ntransfer-encoding: chunked\r\n\r\n"
    return (
        head.encode() + b"".join(map(http_chunk, events[:at])),
        http_chunk(events[at]),
        tuple(events[at + 1 :]),
    )


@functools.lru_cache(maxsize=64)
def burst_of(event, count, lap):
    """Each text differs from the last, and each lap from the last few, or it would be a loop."""
    numbers = range(lap * count, (lap + 1) * count)
    return b"".join(event.replace(STAMP, b"%012d" % number) for number in numbers)


@functools.lru_cache(maxsize=64)
def closing_of(events, laps):
    """The Responses dialect ends by stating the whole text again, which must be what was sent."""
    if any(STAMP in event for event in events):
        numbers = (n for count, lap in laps for n in range(lap * count, (lap + 1) * count))
        text = b"".join(b"%012d" % number for number in numbers)
        events = [event.replace(STAMP, text) for event in events]
    return b"".join(map(http_chunk, events)) + b"0\r\n\r\n"


class Pacer:
    """Gives each stream a random millisecond of its period, so that they do not move in step."""

    def __init__(self):
        self._due = collections.defaultdict(list)
        self._tick = None
        self.worst_lag = 0

    def add(self, connection, period):
        if self._tick is None:
            self._tick = int(time.monotonic() / TICK)
            asyncio.get_running_loop().call_soon(self._run)
        self._due[self._tick + random.randrange(period)].append((connection, period))

    def _run(self):
        now = int(time.monotonic() / TICK)
        self.worst_lag = max(self.worst_lag, now - self._tick)
        # A tick at a time, even when late, so that no two events share a write.
        if self._tick <= now:
            for entry in self._due.pop(self._tick, ()):
                if entry[0].send_one():
                    self._due[self._tick + entry[1]].append(entry)
            self._tick += 1
        if self._due:
            asyncio.get_running_loop().call_later(0 if self._tick <= now else TICK, self._run)
        else:
            self._tick = None


class Connection(asyncio.Protocol):
    pacer = Pacer()
    closed_at = {}  # noqa: RUF012

    def connection_made(self, transport):
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)
        self._left, self._paused, self._paced, self._tag = 0, False, False, None

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        self._left = 0
        if self._tag is not None:
            self.closed_at[self._tag] = now_us()

    def on_url(self, url):
        self._path, self._body = url.decode(), []

    def on_body(self, body):
        self._body.append(body)

    def on_message_complete(self):
        if self._path == "/report":
            body = json.dumps({"closed_at": self.closed_at, "lag_ms": self.pacer.worst_lag})
            self.closed_at.clear()
            self.pacer.worst_lag = 0
            head = f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n"
            self._transport.write((head + body).encode())
            return
        if self._path in ("/v1/traces", "/health"):
            self._transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            return
        if not (order := re.search(rb"events=\d+( \w+=\d+)*", b"".join(self._body))):
            self._transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
            return
        options = {
            name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", order[0].decode())
        }
        opening, self._event, self._closing = reply_parts(
            self._path, *(options.get(name, 0) for name in ("size", "cjk", "tool", "schema"))
        )
        self._left, self._tag = options["events"], options.get("tag")
        self._laps = []
        self._paced = bool(options.get("rate"))
        self._transport.write(opening)
        if self._paced:
            self.pacer.add(self, round(1 / options["rate"] / TICK))
        else:
            self._flood()

    def send_one(self):
        if self._left:
            self._send(self._event.replace(STAMP, b"%012d" % (now_us() % 10**12)), 1)
        return self._left > 0

    def pause_writing(self):
        self._paused = True

    def resume_writing(self):
        self._paused = False
        if not self._paced:
            self._flood()

    def _flood(self):
        if self._left and not self._paused:
            count = min(self._left, 1 + 200_000 // len(self._event))
            self._laps.append((count, self._left // count % 4))
            self._send(burst_of(self._event, *self._laps[-1]), count)
            asyncio.get_running_loop().call_soon(self._flood)

    def _send(self, data, count):
        self._left -= count
        if not self._transport.is_closing():
            closing = b"" if self._left else closing_of(self._closing, tuple(self._laps))
            self._transport.write(data + closing)


async def main(certificate):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)
    serve = functools.partial(
        asyncio.get_running_loop().create_server, Connection, "127.0.0.1", 0, backlog=65535
    )
    servers = [await serve(), await serve(ssl=tls)]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    uvloop.run(main(sys.argv[1]))
