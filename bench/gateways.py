"""The HTTP doors, beside two gateways in Rust. vllm-router is the floor: it only copies bytes."""

import contextlib
import dataclasses
import json
import socket
import subprocess

import psutil

from bench.isolation import running
from bench.library import burst_load, paced_load
from bench.load import Load
from bench.rig import ROOT, Server, free_port, wait_until

GATEWAYS = ROOT / ".cache/gateways/bin"
SHARING = "paced, sharing a core"
# Each load, and the most that we may take of TensorZero's CPU.
LOADS = {"paced": 1, SHARING: 1, "20 events": 1, "burst": 0.25, "1 MB request": None}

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
{gateway}
[models.m]
routing = ["m"]
[models.m.providers.m]
type = "openai"
api_base = {url}
model_name = "m"
api_key_location = "none"
"""


@contextlib.contextmanager
def tensorzero(home, url, settings="", gateway="", core=None):
    config = home / "tensorzero.toml"
    config.write_text(
        TENSORZERO_CONFIG.format(url=json.dumps(f"{url}/v1"), gateway=gateway) + settings
    )
    argv = GATEWAYS / "python", "-c", TENSORZERO, config
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with running(*argv, cwd=home, core=core, **pipes) as process:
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
    where = {"cwd": rig.home, "core": rig.core, "stdout": subprocess.DEVNULL}
    with running(GATEWAYS / "python", GATEWAYS / "vllm-router", *argv, **where) as process:
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close(), process)
        yield Server(psutil.Process(process.pid), 0, f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def under(rig, name):
    """The rig for the load of this name, the load, and its unit.

    Only paced servers run at the same moment. Busy ones would slow each other down.
    """
    with rig.sharing() if name == SHARING else contextlib.nullcontext(rig) as rig:
        load, unit = {
            "paced": (paced_load(rig, 300), "chunk"),
            SHARING: (paced_load(rig), "chunk"),
            "20 events": (Load(rig.url, events=20, requests=500), "request"),
            "burst": (dataclasses.replace(burst_load(rig), requests=3), "chunk"),
            "1 MB request": (Load(rig.url, events=20, requests=30, turns=250), "request"),
        }[name]
        yield rig, load, unit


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
    models = {"TensorZero": "tensorzero::model_name::m"}
    for name, most in LOADS.items():
        if name == "paced" and rig.is_shared:
            continue
        with under(rig, name) as (here, load, unit), contextlib.ExitStack() as stack:
            starters = {
                "chat door": here.daemon(http=True),
                "TensorZero": tensorzero(here.home, here.url, core=here.core),
                "vllm-router": vllm_router(here),
            }
            contenders = {
                which: cost(
                    here, stack.enter_context(start), load, unit, model=models.get(which, "m")
                )
                for which, start in table.wanted(starters).items()
            }
            title = f"Gateways, {name}", f"µs of CPU per {unit}"
            rounds = table.brief_rounds if name == "burst" else None
            got = table.compare(*title, contenders, rounds, together=name == SHARING)
        if most:
            share = got["chat door"] / got["TensorZero"]
            table.target(f"{name}, share of TensorZero's CPU", share, most=most)


def agent_doors(rig, table):
    """The upstream `m` speaks the chat format, so these doors have to translate for it."""
    rig.needs("gateway/doors.py")
    for door, dialect in {"Messages": "anthropic", "Responses": "openai-responses"}.items():
        for name in [name for name in LOADS if name != "paced"]:
            with under(rig, name) as (here, load, unit), contextlib.ExitStack() as stack:
                contenders = {}
                for how, model in [("passed through", dialect), ("translated", "m")]:
                    daemon = stack.enter_context(here.daemon(http=True, dialects=[dialect]))
                    contenders[how] = cost(here, daemon, load, unit, dialect=dialect, model=model)
                title = f"{door} door, {name}", f"µs of CPU per {unit}"
                table.compare(*title, contenders, together=name == SHARING)


SCENARIOS = (gateways, agent_doors)
