"""A real daemon in its own process, and a bare connection to it."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import trio

from tests.harness.forking import STREAMSUP as STREAMSUP, open_streamsup

# Only reached when something hangs.
PATIENCE = 60


async def eventually(condition):
    """Wait until `condition`, a plain or an async function, gives something true; return that."""
    with trio.fail_after(PATIENCE):
        while True:
            value = condition()
            if value := (await value if hasattr(value, "__await__") else value):
                return value
            await trio.sleep(0.01)


class Connection:
    """Speaks the protocol as `socat` would, with none of the product's client code."""

    def __init__(self, stream):
        self.stream = stream
        self._buffer = bytearray()

    async def send(self, **message):
        await self.stream.send_all(json.dumps(message).encode() + b"\n")

    async def receive(self):
        """The next reply, or None once the daemon has closed the connection."""
        with trio.fail_after(PATIENCE):
            while (end := self._buffer.find(b"\n")) < 0:
                if not (data := await self.stream.receive_some()):
                    return None
                self._buffer += data
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return json.loads(line)

    async def ask(self, **message):
        await self.send(**message)
        return await self.receive()

    async def until_end(self):
        replies = [await self.receive()]
        while replies[-1]["type"] not in ("end", "error"):
            replies.append(await self.receive())
        return replies


class HeldSockets:
    """Passes listening sockets to a command as systemd does, with their names."""

    def __init__(self, **sockets):
        self.descriptors = [sock.fileno() for sock in sockets.values()]
        variables = f"LISTEN_PID=$$ LISTEN_FDS={len(sockets)} LISTEN_FDNAMES={':'.join(sockets)}"
        moves = " ".join(f"{new}<&{old}" for new, old in enumerate(self.descriptors, 3))
        self.wrapper = ["bash", "-c", f'{variables} exec "$@" {moves}', "-"]


class Daemon:
    def __init__(self, home):
        self.home = home
        self.config = home / "config.toml"
        self.socket = home / "sock"
        self.state_dir = home / "state"
        self.process = None
        # More tables, for every config that it is given.
        self.tables = ""
        self._log = home / "log"

    def configure(self, url, extra="", *, daemon=""):
        """`extra` follows the table of the default upstream, `mock`, so it may add keys to it."""
        self.config.write_text(
            f'default = "mock"\n'
            f'[daemon]\nsocket = "{self.socket}"\nstate_dir = "{self.state_dir}"\n{daemon}\n'
            f'[upstreams.mock]\nurl = "{url}/v1"\nmodel = "m"\nrepetition = "off"\n{extra}\n'
            + self.tables
        )

    async def start(
        self, url=None, extra="", *, daemon="", env=None, wrapper=(), wait=True, held=None
    ):
        """Without `url`, start with the config as it is. `held` is a `HeldSockets` to pass."""
        if url is not None:
            self.configure(url, extra, daemon=daemon)
        starts = self.log.count("ready on")
        wrapper = held.wrapper if held else wrapper
        with self._log.open("ab") as log:
            self.process = await open_streamsup(
                *["serve", "--config", self.config],
                wrapper=wrapper,
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=env,
                pass_fds=held.descriptors if held else (),
            )
        if wait:
            await eventually(
                lambda: self.log.count("ready on") > starts or self.process.returncode is not None
            )
            assert self.process.returncode is None, self.log
        return self

    async def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        with trio.fail_after(PATIENCE):
            return await self.process.wait()

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGESIZE")

    @property
    def peak_resident_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    def forget_peak(self):
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    async def wait_until_at_rest(self):
        """Until it has used next to no CPU for longer than any of its pauses."""

        def ticks():
            return sum(map(int, Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]))

        async def rests():
            before = ticks()
            await trio.sleep(0.7)
            return ticks() - before <= 2

        await eventually(rests)

    @property
    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    @contextlib.asynccontextmanager
    async def connect(self):
        async with await trio.open_unix_socket(self.socket) as stream:
            yield Connection(stream)

    async def ask(self, **message):
        async with self.connect() as connection:
            return await connection.ask(**message)

    async def read(self, **message):
        """Send a `submit` or an `attach`, and return every reply."""
        async with self.connect() as connection:
            await connection.send(**message)
            return await connection.until_end()
