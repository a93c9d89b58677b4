"""A daemon with an HTTP door in front of the mock, and clients for it."""

import contextlib
import json
import re

import httpx
import openai
import trio

from supervisor.testing import MockUpstream
from tests.harness.daemon import PATIENCE

TOKEN = "door-token-5f1c"
AUTH = {"authorization": f"Bearer {TOKEN}"}
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


class Door:
    """The upstream `mock` speaks `openai`, and each other dialect has one of its own name."""

    def __init__(self, daemon, nursery):
        self.daemon = daemon
        self.token_file = daemon.home / "token"
        self.token_file.write_text(f"{TOKEN}\n")
        self._nursery = nursery

    async def open(self, *turns, extra="", http="", daemon="", listen="127.0.0.1:0", **options):
        await self.start_mock(*turns)
        self.configure(extra=extra, http=http, daemon=daemon, listen=listen)
        await self.daemon.start(**options)

    async def start_mock(self, *turns):
        self.mock = MockUpstream(*turns)
        self.upstream_url = await self._nursery.start(self.mock.serve)

    def configure(self, *, extra="", http="", daemon="", listen="127.0.0.1:0"):
        others = "".join(
            f'[upstreams.{name}]\ndialect = "{name}"\nurl = "{self.upstream_url}"\nmodel = "m"\n'
            for name in ("openai-responses", "anthropic", "gemini", "ollama", "sse")
        )
        self.daemon.configure(
            self.upstream_url,
            f"{extra}\n{others}[retry]\nbackoff = 0.01\ncooldown_after = 1000\n"
            f'[http]\nlisten = "{listen}"\ntoken_file = "token"\n{http}',
            daemon=daemon,
        )

    @property
    def url(self):
        return re.findall(r"serving HTTP at (\S+)", self.daemon.log)[-1]

    @property
    def port(self):
        return httpx.URL(self.url).port

    async def request(self, method, path, *, headers=AUTH, **options):
        async with httpx.AsyncClient(base_url=self.url, timeout=PATIENCE, verify=False) as client:
            return await client.request(method, path, headers=headers, **options)

    async def chat(self, headers=None, **fields):
        body = {"model": "mock", "messages": HELLO, **fields}
        return await self.request("POST", CHAT, headers=AUTH | (headers or {}), json=body)

    async def detach(self, **fields):
        reply = await self.request("POST", "/v1/streams", json={"prompt": "Hello", **fields})
        assert reply.status_code == 201, reply.text
        return reply.json()

    async def sdk(self, use):
        """Call `use` with the official client, which retries as it does by default."""

        def run():
            with openai.OpenAI(base_url=f"{self.url}/v1", api_key=TOKEN) as client:
                return use(client)

        return await trio.to_thread.run_sync(run)

    @contextlib.asynccontextmanager
    async def connect(self, data=b""):
        async with await trio.open_tcp_stream("127.0.0.1", self.port) as stream:
            await stream.send_all(data)
            yield stream

    async def phases(self):
        return [stream["phase"] for stream in (await self.daemon.ask(op="status"))["streams"]]


def head(method, path, **headers):
    fields = {"host": "door", **AUTH, **headers}
    lines = [
        f"{method} {path} HTTP/1.1",
        *(f"{k.replace('_', '-')}: {v}" for k, v in fields.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def chat_bytes(**fields):
    body = json.dumps({"model": "mock", "messages": HELLO, **fields}).encode()
    return head("POST", CHAT, content_length=len(body)) + body


async def read_until(stream, marker):
    received = bytearray()
    with trio.fail_after(PATIENCE):
        while True:
            start = max(0, len(received) - len(marker))
            data = await stream.receive_some()
            assert data, received[-2000:]
            received += data
            if received.find(marker, start) >= 0:
                return bytes(received)


def events(text):
    """The data of each event, parsed unless it is `[DONE]`."""
    found = re.findall(r"^data: ([^\n]*)$", text, re.MULTILINE)
    return [data if data == "[DONE]" else json.loads(data) for data in found]
