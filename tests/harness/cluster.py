"""A real Valkey, or else Redis, and several daemons around it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import redis
import trio
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.daemon import Daemon, eventually
from tests.harness.servers import serve

_PATH = f"{os.environ['PATH']}:{Path(__file__).parents[2] / '.cache/valkey/bin'}"
SERVER = shutil.which("valkey-server", path=_PATH) or shutil.which("redis-server", path=_PATH)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def kill(process):
    if process is not None and process.returncode is None:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


class Valkey:
    """It logs each write before it answers, so that killing it loses nothing."""

    def __init__(self, home):
        home.mkdir()
        self.home, self.port = home, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process = self.password = None

    async def start(self, *settings, options=()):
        """Each of `settings` is a line of its config."""
        usual = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.home}", "logfile log"]
        if not options:
            usual += ['save ""', "appendonly yes", "appendfsync no"]
        if self.password:
            usual += [f"requirepass {self.password}"]
        (config := self.home / "conf").write_text("\n".join([*usual, *settings, ""]))
        self.process = await trio.lowlevel.open_process(
            [SERVER, config, *options], stdin=subprocess.DEVNULL
        )

        async def answers():
            assert self.process.returncode is None, (self.home / "log").read_text()
            try:
                return await self.command("PING")
            except redis.ConnectionError:
                return False

        await eventually(answers)
        return self

    async def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        await self.process.wait()

    async def command(self, *words):
        def run():
            options = {"password": self.password, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
            with redis.Redis("127.0.0.1", self.port, **options) as client:
                return client.execute_command(*words)

        return await trio.to_thread.run_sync(run)


class Wire:
    """A node's way to the store, which can be cut."""

    def __init__(self, valkey):
        self._port, self._scopes = valkey.port, set()
        self.url, self.is_cut, self._is_silent = None, False, False
        # Bytes before which it is cut, once.
        self.trigger = None

    async def serve(self, nursery):
        self.url = (await serve(nursery, self._carry)).replace("http", "redis")
        return self

    def cut(self, *, silently):
        """If `silently`, nothing is closed, and what is sent meanwhile arrives after `mend`."""
        self.is_cut, self._is_silent, self._mended = True, silently, trio.Event()
        for scope in () if silently else self._scopes:
            scope.cancel()

    def mend(self):
        self.is_cut = False
        self._mended.set()

    async def _carry(self, client):
        if self.is_cut and not self._is_silent:
            return
        with contextlib.suppress(OSError), trio.CancelScope() as scope:
            async with await trio.open_tcp_stream("127.0.0.1", self._port) as server:
                self._scopes.add(scope)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._copy, client, server, scope)
                    nursery.start_soon(self._copy, server, client, scope)
        self._scopes.discard(scope)

    async def _copy(self, source, target, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                if self.trigger and self.trigger in data:
                    self.trigger = None
                    self.cut(silently=True)
                if self.is_cut:
                    await self._mended.wait()
                await target.send_all(data)
        scope.cancel()


class Cluster:
    def __init__(self, home, valkey):
        self.home, self.valkey = home, valkey
        self.daemons = []

    def add(self):
        """A daemon that is not started yet."""
        (home := self.home / f"node{len(self.daemons)}").mkdir()
        self.daemons.append(Daemon(home))
        return self.daemons[-1]

    def table(self, lease=10, url=None):
        return f'\n[cluster]\nurl = "{url or self.valkey.url}"\nlease = {lease}\n'

    async def start(self, count, url, extra="", *, lease=10, **options):
        """Start `count` more daemons, as `Daemon.start` does."""
        daemons = [self.add() for _ in range(count)]

        async def start(daemon):
            await daemon.start(url, extra + self.table(lease), **options)

        async with trio.open_nursery() as nursery:
            for daemon in daemons:
                nursery.start_soon(start, daemon)
        return daemons

    async def close(self):
        for daemon in self.daemons:
            await kill(daemon.process)
