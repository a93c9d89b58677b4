"""`demo --cluster`: a stream outlives the daemon that was running it."""

import contextlib
import secrets
import shutil
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from supervisor.chunks import Retry, Text
from supervisor.cli import exits
from supervisor.cli.commands.demo import open_directory, run_daemon, run_server
from supervisor.cli.terminal import print_text
from supervisor.config import ClusterConfig
from supervisor.control.client import connect
from supervisor.daemon.cluster_settings import check_cluster
from supervisor.errors import ConfigError
from supervisor.testing import MockUpstream, ReceivedRequest, Turn, say

_ANSWER = (
    "Sunlight has every colour in it. Air scatters the short waves far more than the long ones,"
    " so blue light reaches you from all over the sky."
)
_LEASE = 3
_KILL_AFTER = len(_ANSWER) // 3

_CONFIG = """
[daemon]
state_dir = "{name}"

[upstreams.demo]
url = "{upstream}/v1"
model = "demo"
prefill = true

[cluster]
url = "{store}"
lease = {lease}
"""

_NO_SERVER = """the demo needs valkey-server or redis-server on the PATH. To get one:
  Debian, Ubuntu:  sudo apt install valkey-server (or, on older releases, redis-server)
  Fedora:          sudo dnf install valkey
  macOS:           brew install valkey
  conda:           conda install -c conda-forge valkey-server"""


async def perform() -> int:
    if not (server := shutil.which("valkey-server") or shutil.which("redis-server")):
        raise ConfigError(_NO_SERVER)
    check_cluster(ClusterConfig(url="redis://127.0.0.1"))
    async with contextlib.AsyncExitStack() as stack:
        directory = stack.enter_context(open_directory())
        store = await stack.enter_async_context(_run_store(server, directory))
        upstream = await stack.enter_async_context(MockUpstream(_play).listen())
        print_text(f"Started {Path(server).name} at {store.partition('@')[2]}.\n")
        nodes = {}
        for name in "ABC":
            config = _CONFIG.format(name=name, upstream=upstream, store=store, lease=_LEASE)
            nodes[name] = await stack.enter_async_context(run_daemon(config, directory / name))
            print_text(f"Started node {name}, process {nodes[name][1].pid}.\n")
        return await _kill_in_mid_answer(nodes)


async def _kill_in_mid_answer(nodes: dict[str, tuple[Path, trio.Process]]) -> int:
    async def find_runner() -> str:
        async with connect(nodes[reader][0]) as client:
            everyone = (await client.request("status"))["nodes"]
        running = {node["pid"] for node in everyone if node["running"]}
        return next((name for name, (_, process) in nodes.items() if process.pid in running), "")

    reader = "A"
    async with connect(nodes["A"][0]) as client:
        id = (await client.submit("Why is the sky blue?", recover="continue")).id
    while not (victim := await find_runner()):  # noqa: ASYNC110
        await trio.sleep(0.05)
    reader, text = "B" if victim == "C" else "C", ""
    print_text(f"\nNode {victim} is running a stream, which we read from node {reader}:\n\n  ")
    async with connect(nodes[reader][0]) as client, client.attach(id) as stream:
        async for chunk in stream:
            if isinstance(chunk, Text):
                print_text(chunk.text)
                text += chunk.text
            elif isinstance(chunk, Retry):
                text = "" if chunk.discard else text
                print_text(f"Node {await find_runner()} has taken it over:\n\n  ")
            if len(text) > _KILL_AFTER and (process := nodes[victim][1]).returncode is None:
                process.kill()
                await process.wait()
                print_text(f"\n\nKilled node {victim}. Its lease of {_LEASE} s runs out...\n")
    verdict = "whole, with no word lost or repeated" if text == _ANSWER else "WRONG"
    print_text(f"\n\nThe stream completed. Its text is {verdict}.\n")
    return exits.OK if text == _ANSWER else exits.FAILED


def _play(request: ReceivedRequest) -> Turn:
    last = request.json["messages"][-1]
    rest = _ANSWER.removeprefix(last["content"] if last["role"] == "assistant" else "")
    first, *others = rest.split(" ")
    return [say(first, *(f" {word}" for word in others), every=0.15)]


@contextlib.asynccontextmanager
async def _run_store(server: str, directory: Path) -> AsyncIterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, password = probe.getsockname()[1], secrets.token_hex(16)
    settings = f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\ndir {directory}\n'
    await trio.Path(config := directory / "store.conf").write_text(settings)
    async with run_server([server, str(config)], b"Ready to accept"):
        yield f"redis://:{password}@127.0.0.1:{port}"
