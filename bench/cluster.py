"""A cluster: what it adds to a node, how far its followers lag, and what Valkey spends."""

import contextlib
import dataclasses
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time

import httpx

from bench.isolation import running
from bench.library import burst_load, paced_load
from bench.load import AUTH, Load, cpu_of
from bench.rig import ROOT, free_port, wait_until

# Seconds that are added to each round trip, to count them by.
DELAY = 0.1
LIMITS = "concurrency = 10_000\nrequests_per_minute = 1_000_000\n"


@dataclasses.dataclass
class Valkey:
    pid: int
    port: int

    def table(self, port=None):
        return f'[cluster]\nurl = "redis://127.0.0.1:{port or self.port}"\n'

    def cpu(self):
        return cpu_of(self.pid)

    def idle_cpu(self):
        """Seconds a second."""
        time.sleep(0.5)
        before = self.cpu()
        time.sleep(4)
        return (self.cpu() - before) / 4


@contextlib.contextmanager
def open_valkey(rig):
    """With the log that the manual asks for, which it syncs each second."""
    rig.needs("cluster/store.py")
    found = shutil.which("valkey-server") or ROOT / ".cache/valkey/bin/valkey-server"
    if not (program := shutil.which(found) or shutil.which("redis-server")):
        raise RuntimeError("this needs valkey-server or redis-server on the PATH")
    port, home = free_port(), tempfile.mkdtemp(dir=rig.home)
    settings = f"--bind 127.0.0.1 --port {port} --dir {home} --appendonly yes".split()
    with running(program, *settings, "--save", "", stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close(), process)
        yield Valkey(process.pid, port)


@contextlib.contextmanager
def far_from(port):
    """A port that leads to `port`, with each request `DELAY` late."""

    def copy(source, target, delay):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                time.sleep(delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def carry(client, *_):
        with socket.create_connection(("127.0.0.1", port)) as store:
            threading.Thread(target=copy, args=(store, client, 0), daemon=True).start()
            copy(client, store, DELAY)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), carry) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def spent_by(servers, rig, reader, load):
    """The reader's report, and the seconds of CPU that each server took meanwhile."""
    before = [server.cpu() for server in servers]
    report = rig.read(reader, dataclasses.replace(load, is_warm=True))
    return report, [server.cpu() - cpu for server, cpu in zip(servers, before, strict=True)]


def kept(rig, table, valkey):
    def cost(daemon, load):
        load = dataclasses.replace(load, url=daemon.socket, store=True)
        rig.read("peers.control_socket", load.warm_up())
        return lambda: (
            spent_by([daemon], rig, "peers.control_socket", load)[1][0] / load.total * 1e6
        )

    with rig.daemon() as alone, rig.daemon(extra=valkey.table()) as node:
        for name, load in [("burst", burst_load(rig)), ("paced", paced_load(rig, 200))]:
            contenders = {"SQLite": cost(alone, load), "Valkey": cost(node, load)}
            got = table.compare(
                f"A kept stream, {name}", "µs of the daemon's CPU per chunk", contenders
            )
            table.target(f"a cluster, {name}, adds", got["Valkey"] / got["SQLite"] - 1, most=0.25)


def followed(rig, table, valkey):
    """Detached streams that one node is given, and another is asked for."""
    unused = valkey.idle_cpu()
    with rig.daemon(extra=valkey.table()) as a, rig.daemon(extra=valkey.table()) as b:
        url = f"{a.socket} {b.socket}"
        paced = dataclasses.replace(paced_load(rig, 100), url=url, delays=True)
        short = Load(url, events=20, streams=10, requests=30)
        rig.read("peers.follower", paced.warm_up())
        lags, per_second, per_stream = [], [], []
        for _ in range(table.rounds):
            _, [cpu] = spent_by([valkey], rig, "peers.follower", short)
            per_stream.append(cpu / (short.streams * short.requests) * 1e6)
            report, [cpu] = spent_by([valkey], rig, "peers.follower", paced)
            lags.append(report["p99_ms"])
            per_second.append(
                (cpu * 1e6 / paced.streams - per_stream[-1]) * paced.rate / paced.events
            )
        idle = (valkey.idle_cpu() - unused) / 2 * 1e6
    got = table.show("A follower on another node", "ms behind the upstream, p99", {"lag": lags})
    table.target("a follower's lag, ms", got["lag"], most=100)
    return {
        "a detached stream": per_stream,
        "each second that it runs": per_second,
        "a second of an idle node": [idle],
    }


def limited(rig, table, valkey):
    """Attached streams, one at a time, so that no two share a call."""
    settings = {"http": True, "team": True, "extra": LIMITS + valkey.table()}
    with rig.daemon(**settings) as a, rig.daemon(**settings):
        load = Load(a.url, events=20, requests=300)
        rig.read("peers.bare_aiohttp", load.warm_up())
        runs = [spent_by([valkey], rig, "peers.bare_aiohttp", load) for _ in range(table.rounds)]
    return {"an attached stream with limits": [cpu / load.requests * 1e6 for _, [cpu] in runs]}


def round_trips(rig, table, valkey):
    chat = {
        "model": "m",
        "stream": True,
        "messages": [{"role": "user", "content": "events=2 rate=50"}],
    }

    def trips(client):
        time.sleep(3 * DELAY)
        began = time.monotonic()
        with client.stream("POST", "/v1/chat/completions", json=chat) as reply:
            waited = time.monotonic() - began
            reply.raise_for_status().read()
        return waited // DELAY

    samples = {}
    for name, limits in [("no limit", ""), ("every limit", LIMITS)]:
        with (
            far_from(valkey.port) as port,
            rig.daemon(http=True, team=bool(limits), extra=limits + valkey.table(port)) as node,
            httpx.Client(base_url=node.url, headers=AUTH, trust_env=False) as client,
        ):
            samples[name] = [trips(client) for _ in range(8)][1:]
    got = table.show("Before an attached stream is sent", "round trips to the store", samples)
    table.target("round trips with no limit", got["no limit"], most=0)
    table.target("round trips with every limit", got["every limit"], most=1)


def cluster(rig, table):
    costs = {}
    # The nodes are killed, and a store of its own spares each part the wait for their leases.
    for part in (kept, followed, limited, round_trips):
        with open_valkey(rig) as valkey:
            costs |= part(rig, table, valkey) or {}
    table.show("Valkey's CPU", "µs", costs)


SCENARIOS = (cluster,)
