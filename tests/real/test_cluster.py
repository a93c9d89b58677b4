"""Three nodes behind nginx, a page in Chromium, and the demo."""

import os
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import trio

from supervisor.testing import say, stall, usage
from tests.cli.running import streamsup
from tests.gateway.door import TOKEN, Door, chat_bytes, read_until
from tests.gateway.test_budgets import AS_ANN, PRICE, answer, prompt, spent
from tests.gateway.test_keys import key
from tests.harness.cluster import SERVER, free_port, kill
from tests.harness.daemon import eventually
from tests.real.programs import program
from tests.real.test_page import Tab, chromium  # noqa: F401

# ruff: noqa: F811 (a test's argument names the imported fixture)

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream nodes {{ {servers} }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://nodes; proxy_http_version 1.1; proxy_read_timeout 70m; }}
    location = /browser.html {{ root {examples}; }}
  }}
}}
"""
WORDS = [f"word{number} " for number in range(40)]


class Site:
    """`doors` are the nodes' own."""

    def __init__(self, cluster, nursery):
        self.doors, self.port = [Door(cluster.add(), nursery) for _ in range(3)], free_port()
        self.url, self.nginx, self._cluster = f"http://127.0.0.1:{self.port}", None, cluster

    async def open(self, *turns, extra="", keys="", others=""):
        """`others` is said to nginx of each node but the first."""
        first, home = self.doors[0], self._cluster.home
        await first.start_mock(*turns)
        self.mock, http = first.mock, f'cors_origins = ["{self.url}"]\n{keys}'
        async with trio.open_nursery() as nursery:
            for door in self.doors:
                door.upstream_url = first.upstream_url
                door.configure(extra=extra, http=http + self._cluster.table(lease=3))
                nursery.start_soon(door.daemon.start)
        servers = [f"server 127.0.0.1:{d.port} {others * (d is not first)};" for d in self.doors]
        examples = Path(__file__).parents[2] / "examples"
        config = NGINX.format(servers=" ".join(servers), port=self.port, examples=examples)
        (home / "nginx.conf").write_text(config)
        self.nginx = await trio.lowlevel.open_process(
            [program("nginx"), "-e", "stderr", "-p", home, "-c", "nginx.conf"],
            stdin=subprocess.DEVNULL,
        )

        def listens():
            assert self.nginx.returncode is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        await eventually(listens)


@pytest.fixture
async def site(cluster, nursery):
    site = Site(cluster, nursery)
    try:
        yield site
    finally:
        await kill(site.nginx)


async def test_a_page_follows_a_stream_whose_node_is_killed(site, chromium):
    # The browser's own connection is to the first node, too.
    await site.open(["A false start. ", stall()], [say(*WORDS, every=0.02)], others="backup")
    tab, first = Tab(chromium), site.doors[0].daemon
    await trio.to_thread.run_sync(chromium.get, f"{site.url}/browser.html")
    fill = "for (const [id, value] of arguments) document.getElementById(id).value = value"
    await tab.run(fill, ["door", site.url], ["token", TOKEN], ["prompt", "Hello"])
    await tab.run("document.getElementById('ask').click()")
    await tab.wait_for("#answer", "A false start.")
    nodes = (await first.ask(op="status"))["nodes"]
    assert [node["pid"] for node in nodes if node["running"]] == [first.process.pid]
    await first.stop(signal.SIGKILL)
    await tab.wait_for("#status", "completed")
    assert await tab.run("return document.getElementById('answer').textContent") == "".join(WORDS)
    assert len(site.mock.requests) == 2

    await tab.open(f"{site.url}/#nodes")
    await tab.wait_for("tbody", str(site.doors[1].daemon.process.pid))
    assert [row.split().count("up") for row in await tab.texts("tbody tr")] == [1, 1]


async def test_a_budget_holds_across_nodes(site):
    keys = key("ann", "budget = { day = 10 }")
    await site.open([usage(10, 90), answer(90)], extra=PRICE, keys=keys)
    request, replies = chat_bytes(messages=prompt(10)).replace(*AS_ANN), Counter()

    async def ask():
        async with await trio.open_tcp_stream("127.0.0.1", site.port) as client:
            await client.send_all(request)
            reply = await read_until(client, b"}}")
        replies[int(reply.split()[1]), b"insufficient_quota" in reply] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(ask)
    sent = len(site.mock.requests)
    assert 10 <= sent <= 12
    assert replies == {(200, False): sent, (429, True): 200 - sent}
    for door in site.doors:
        assert "owner=key:ann" in door.daemon.log

        async def knows(door=door):
            return await spent(door) == pytest.approx(sent)

        await eventually(knows)


async def test_the_demo(has_valkey):
    ran = await streamsup("demo", "--cluster", env={"PATH": os.path.dirname(SERVER)})
    assert (ran.status, "has taken it over" in ran.out) == (0, True), ran
    ran = await streamsup("demo", "--cluster", env={"PATH": "/nowhere"})
    assert "apt install valkey-server" in ran.err
