"""The processes under measurement."""

import compileall
import contextlib
import dataclasses
import functools
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import trustme

from bench.isolation import environment, run, running
from bench.load import TOKEN, cpu_of

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[1]
LITELLM = ROOT / ".cache/litellm/bin/litellm"

# The token is then that of a key with every kind of limit, none of which is reached.
TEAM = """[keys.bench]
upstreams = ["m"]
budget = { day = 100, month = 1000 }
requests_per_minute = 1_000_000
concurrency = 10_000
"""

# Where contenders share a core, the upstream and the clients of a server have another.
LOAD_CORE, SHARED_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


class Lacking(Exception):
    """The revision does not have what a scenario measures."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(ready, process):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return ready()
        time.sleep(0.005)
    raise RuntimeError(f"{process.args} did not start")


def export(revision):
    """A directory that holds the package as it was at a git revision."""
    git = functools.partial(subprocess.run, cwd=ROOT, stdout=subprocess.PIPE)
    found = git(["git", "rev-parse", "--verify", "-q", f"{revision}^{{commit}}"], text=True)
    if found.returncode:
        sys.exit(f"no such git revision: {revision}")
    commit = found.stdout.strip()
    directory = ROOT / ".cache/revisions" / commit
    directory.mkdir(parents=True, exist_ok=True)
    archive = git(["git", "archive", commit, "supervisor"], check=True).stdout
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory


@dataclasses.dataclass
class Server:
    process: psutil.Process
    start_up: float
    url: str
    socket: str = ""

    def cpu(self):
        return sum(cpu_of(each.pid) for each in (self.process, *self.process.children()))

    def memory(self):
        return self.process.memory_info().rss

    def wake_ups(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return {task: int(task.read_text().split()[2]) for task in tasks}

    def wake_ups_since(self, before):
        now = self.wake_ups()
        ended = before.keys() - now.keys()
        return len(ended) + sum(count - before.get(task, 0) for task, count in now.items())

    def ask(self, **message):
        with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rwb") as file:
            sock.connect(self.socket)
            file.write(json.dumps(message).encode() + b"\n")
            file.flush()
            return json.loads(file.readline())


@dataclasses.dataclass
class Rig:
    home: Path
    url: str
    tls_url: str
    ca_file: str
    generator: psutil.Process
    # The directory whose `supervisor` package is measured.
    code: Path = ROOT
    # The core to which what is measured is pinned, if it is.
    core: int | None = None

    @property
    def env(self):
        # Without a safe path, `python -m` would prefer the package in the current directory.
        return {"PYTHONPATH": f"{self.code}{os.pathsep}{ROOT}", "PYTHONSAFEPATH": "1"}

    def measuring(self, code):
        """A rig with the same upstream for the package in `code`, once that is seen to run."""
        rig = dataclasses.replace(self, code=code, home=Path(tempfile.mkdtemp(dir=self.home)))
        compileall.compile_dir(code / "supervisor", quiet=1)
        env = environment(rig.env | {"PYTHONVERBOSE": "1"})
        for argv in ([sys.executable, "-m", "bench.ours"], [BIN / "streamsup", "--help"]):
            log = subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stderr
            loaded = set(re.findall(r"matches (.*)/supervisor/__init__\.py$", log, re.MULTILINE))
            if loaded != {str(code)}:
                raise RuntimeError(f"{argv} runs the package in {loaded}, not the one in {code}")
        return rig

    @contextlib.contextmanager
    def sharing(self):
        """A rig whose contenders share one core, so that whatever slows one slows them all."""
        before = self.generator.cpu_affinity()
        self.generator.cpu_affinity([LOAD_CORE])
        try:
            yield dataclasses.replace(self, core=SHARED_CORE)
        finally:
            self.generator.cpu_affinity(before)

    @property
    def is_shared(self):
        return self.core is not None

    def has(self, path):
        return (self.code / "supervisor" / path).exists()

    def needs(self, path):
        if not self.has(path):
            raise Lacking

    def read(self, reader, load):
        """Run `reader`, such as "ours.chunks", in a fresh process."""
        is_client = load.url not in (self.url, self.tls_url)
        return self.run("bench.reader", reader, dataclasses.asdict(load), is_client=is_client)

    def run(self, module, name, argument, *, is_client=False):
        argv = sys.executable, "-m", module, name, json.dumps(argument)
        core = LOAD_CORE if is_client and self.is_shared else self.core
        return json.loads(run("timeout", "600", *argv, env=self.env, core=core)[0])

    def command(self, program, *arguments, env=None, stdin=None):
        """The output of a command such as `streamsup`, and its seconds of CPU."""
        env = self.env | (env or {})
        return run(BIN / program, *arguments, env=env, stdin=stdin, core=self.core)

    def generator_lag(self):
        """The most milliseconds that the generator was behind since this was last asked."""
        return httpx.get(f"{self.url}/report", trust_env=False).json()["lag_ms"]

    @contextlib.contextmanager
    def daemon(
        self, *, http=False, state_dir=None, traces=False, team=False, dialects=(), extra=""
    ):
        home, port = Path(tempfile.mkdtemp(dir=self.home)), free_port()
        (home / "config.toml").write_text(
            f'default = "m"\n[daemon]\nsocket = "sock"\nstate_dir = "{state_dir or "state"}"\n'
            # A million records are more than is kept by default, and would be pruned meanwhile.
            f"[journal]\nretain_bytes = {10 << 30}\n"
            f'[upstreams.m]\nurl = "{self.url}/v1"\nmodel = "m"\n'
            + ("price = { input = 3, output = 15 }\n" if team else "")
            + extra
            + "".join(
                f'[upstreams.{name}]\ndialect = "{name}"\nurl = "{self.url}/v1"\nmodel = "m"\n'
                for name in dialects
            )
            + (
                f'[http]\nlisten = "127.0.0.1:{port}"\n{TEAM if team else ""}token_env = "TOKEN"\n'
                if http
                else ""
            )
        )
        argv, began = (
            (BIN / "streamsup", "serve", "--config", home / "config.toml"),
            time.monotonic(),
        )
        env = self.env | {"TOKEN": TOKEN, "OTEL_EXPORTER_OTLP_ENDPOINT": self.url if traces else ""}
        with running(*argv, env=env, core=self.core, stderr=subprocess.DEVNULL) as process:
            server = Server(
                psutil.Process(process.pid), 0, f"http://127.0.0.1:{port}", f"{home}/sock"
            )
            wait_until(lambda: server.ask(op="status"), process)
            server.start_up = time.monotonic() - began
            yield server

    @contextlib.contextmanager
    def litellm(self):
        config, port = self.home / "litellm.yaml", free_port()
        upstream = {"model": "openai/m", "api_base": f"{self.url}/v1", "api_key": "none"}
        settings = {
            "model_list": [{"model_name": "m", "litellm_params": upstream}],
            "general_settings": {"master_key": TOKEN, "disable_spend_logs": True},
            "litellm_settings": {"telemetry": False},
        }
        config.write_text(json.dumps(settings))
        argv = LITELLM, "--config", config, "--host", "127.0.0.1", "--port", str(port)
        quiet, began = (
            {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
            time.monotonic(),
        )
        with running(*argv, **quiet) as process:
            wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close(), process)
            yield Server(
                psutil.Process(process.pid), time.monotonic() - began, f"http://127.0.0.1:{port}"
            )


@contextlib.contextmanager
def open_rig():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        home, authority = Path(directory), trustme.CA()
        authority.cert_pem.write_to_path(home / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        certificate.write_to_path(home / "server.pem")
        argv = sys.executable, "-m", "bench.generator", home / "server.pem"
        with running(*argv, cwd=ROOT, stdout=subprocess.PIPE) as generator:
            plain, secure = generator.stdout.readline().split()
            urls = f"http://127.0.0.1:{plain}", f"https://127.0.0.1:{secure}"
            yield Rig(home, *urls, f"{home}/ca.pem", psutil.Process(generator.pid))
