"""The HTTP doors, beside two gateways in Rust. vllm-router is the floor: it only copies bytes."""

import contextlib
import dataclasses
import json
import socket
import subprocess
import sys

import httpx
import psutil

from bench.library import burst_load, paced_load
from bench.load import Load
from bench.peers import AUTH
from bench.rig import ROOT, Server, free_port, wait_until

GATEWAYS = ROOT / ".cache/gateways/bin"

TENSORZERO = """
import signal, sys, tensorzero
gateway = tensorzero._start_http_gateway(
    config_file=sys.argv[1], clickhouse_url=None, postgres_url=None, valkey_url=None,
    async_setup=False,
)
print(gateway.base_url, file=sys.stderr, flush=True)
signal.pause()
"""
TENSORZERO_CONFIG = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false
[models.m]
routing = ["m"]
[models.m.providers.m]
type = "openai"
api_base = {url}
model_name = "m"
api_key_location = "none"
"""


def has_only_loopback():
    return [name for name, status in psutil.net_if_stats().items() if status.isup] == ["lo"]


def in_isolation(argv):
    return ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *argv]


@contextlib.contextmanager
def stranger(rig, *argv, **options):
    """Somebody else's program gets no environment, and no way off the machine."""
    if not has_only_loopback():
        sys.exit("the other gateways are run only in a network namespace that has just loopback")
    with subprocess.Popen(
        argv, env={}, cwd=rig.home, stdout=subprocess.DEVNULL, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def tensorzero(rig):
    config = rig.home / "tensorzero.toml"
    config.write_text(TENSORZERO_CONFIG.format(url=json.dumps(f"{rig.url}/v1")))
    argv = GATEWAYS / "python", "-c", TENSORZERO, config
    with stranger(rig, *argv, stderr=subprocess.PIPE) as process:
        if not (url := process.stderr.readline().strip()).startswith("http://"):
            raise RuntimeError(f"TensorZero did not start: {url}\n{process.stderr.read()}")
        yield Server(psutil.Process(process.pid), 0, url.removesuffix("/v1"))


@contextlib.contextmanager
def vllm_router(rig):
    port = free_port()
    options = {
        "host": "127.0.0.1",
        "port": port,
        "prometheus-host": "127.0.0.1",
        "prometheus-port": free_port(),
        "worker-urls": rig.url,
        "policy": "round_robin",
        "log-level": "error",
    }
    argv = (f"--{name}={value}" for name, value in options.items())
    with stranger(rig, GATEWAYS / "vllm-router", *argv) as process:
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close(), process)
        yield Server(psutil.Process(process.pid), 0, f"http://127.0.0.1:{port}")


def loads(rig):
    """Each with its unit, and the most that we may take of TensorZero's CPU."""
    return {
        "paced": (dataclasses.replace(paced_load(rig), streams=300), "chunk", 1),
        "20 events": (Load(rig.url, events=20, requests=500), "request", 1),
        "burst": (dataclasses.replace(burst_load(rig), requests=3), "chunk", 0.25),
        "1 MB request": (Load(rig.url, events=20, requests=30, turns=250), "request", None),
    }


def cost(rig, server, load, unit, **changes):
    load = dataclasses.replace(load, url=server.url, **changes)
    count = sum(
        part.total // (part.events if unit == "request" else 1) for part in (load, load.warm_up())
    )

    def measure():
        before = server.cpu()
        rig.read("peers.bare_aiohttp", load)
        return (server.cpu() - before) / count * 1e6

    return measure


def gateways(rig, table):
    with contextlib.ExitStack() as stack:
        starters = table.wanted({"TensorZero": tensorzero, "vllm-router": vllm_router})
        peers = {name: stack.enter_context(start(rig)) for name, start in starters.items()}
        ours = stack.enter_context(rig.daemon(http=True))
        for name, (load, unit, most) in loads(rig).items():
            contenders = {"chat door": cost(rig, ours, load, unit)}
            for peer, server in peers.items():
                model = "tensorzero::model_name::m" if peer == "TensorZero" else "m"
                contenders[peer] = cost(rig, server, load, unit, model=model)
            got = table.compare(f"Gateways, {name}", f"µs of CPU per {unit}", contenders)
            if most:
                share = got["chat door"] / got["TensorZero"]
                table.target(f"{name}, share of TensorZero's CPU", share, most=most)


def agent_doors(rig, table):
    """The upstream `m` speaks the chat format, so these doors have to translate for it."""
    doors = {"Messages": "anthropic", "Responses": "openai-responses"}
    with rig.daemon(http=True, dialects=doors.values()) as ours:
        if httpx.post(f"{ours.url}/v1/messages", headers=AUTH, trust_env=False).status_code == 404:
            print("\nLeft out: agent_doors, as this revision has no such doors")
            return
        for name, (load, unit, _) in loads(rig).items():
            contenders = {
                f"{door}, {how}": cost(rig, ours, load, unit, dialect=dialect, model=model)
                for door, dialect in doors.items()
                for how, model in [("passed through", dialect), ("translated", "m")]
            }
            table.compare(f"Agents' doors, {name}", f"µs of CPU per {unit}", contenders)


SCENARIOS = (gateways, agent_doors)
