"""Starts `streamsup` as a fork of a process that has done the imports, which take most of its time.

The fork is a whole process, with its own arguments, environment, files and exit. Whatever must be
settled before Python starts gets a new interpreter instead, and so do all the `real` tests.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import trio

STREAMSUP = [sys.executable, "-W", "error", "-m", "supervisor.cli"]

_IMPORTED = "cli.batch.command cli.commands.check daemon.process daemon.door wire.dialects.openai"

# tests/conftest.py turns this on.
is_on = False


def _read_at_start(env):
    return {name: value for name, value in env.items() if re.match("PYTHON|L[CD]_|LANG|TZ", name)}


_USUAL = _read_at_start(os.environ)


async def open_streamsup(*arguments, env=None, wrapper=(), pass_fds=(), **files):
    """Like `trio.lowlevel.open_process`. `env` is added to ours."""
    arguments, env = list(map(str, arguments)), os.environ | (env or {})
    if not is_on or wrapper or _read_at_start(env) != _USUAL:
        command = [*wrapper, *STREAMSUP, *arguments]
        return await trio.lowlevel.open_process(command, env=env, pass_fds=pass_fds, **files)
    return Fork(json.dumps([arguments, env, os.getcwd()]).encode(), files)


class Fork:
    """As much of `trio.Process` as the tests use."""

    stdin = stdout = stderr = _status = None

    def __init__(self, order, files):
        # This brings its pid, and later its status.
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        fds = [theirs.detach()]
        for usual, name in enumerate(["stdin", "stdout", "stderr"]):
            fds.append(self._open(name, files.get(name, usual)))
        socket.send_fds(_template(), [order], fds)
        for fd in fds:
            os.close(fd)
        self.pid = int(self._news.recv(16))
        self._news.setblocking(False)

    def _open(self, name, file):
        if file == subprocess.DEVNULL:
            return os.open(os.devnull, os.O_RDWR)
        if file != subprocess.PIPE:
            return os.dup(file if isinstance(file, int) else file.fileno())
        ours, theirs = reversed(os.pipe()) if name == "stdin" else os.pipe()
        setattr(self, name, trio.lowlevel.FdStream(ours))
        return theirs

    @property
    def returncode(self):
        if self._status is None:
            with contextlib.suppress(BlockingIOError):
                self._status = int(self._news.recv(16))
                trio.lowlevel.notify_closing(self._news)
                self._news.close()
        return self._status

    async def wait(self):
        while self.returncode is None:
            with contextlib.suppress(trio.ClosedResourceError):
                await trio.lowlevel.wait_readable(self._news)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _template():
    """A socket to the process that is forked, which exits when that closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-W", "error", "-m", __name__]
        process = subprocess.Popen(command, stdin=theirs, cwd=Path(__file__).parents[2])
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _take_orders():
    """Returns in each fork, once it is ready to be the command."""
    for name in _IMPORTED.split():
        importlib.import_module(f"supervisor.{name}")
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            order, fds, _, _ = socket.recv_fds(orders, 1 << 20, 4)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not order:
                sys.exit()
            if not os.fork():
                break
            for fd in fds:
                os.close(fd)
    # Only a parent can learn a status, so each command has one of its own.
    news, *standard = fds
    if pid := os.fork():
        os.closerange(0, news)
        os.closerange(news + 1, max(fds) + 1)
        with contextlib.suppress(OSError):
            os.write(news, b"%d" % pid)
            os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, fd in enumerate(standard):
        os.dup2(fd, number)
    for fd in fds:
        os.close(fd)
    # The old ones remember what kind of file they had.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv[1:], env, directory = json.loads(order)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(directory)


if __name__ == "__main__":
    _take_orders()
    runpy.run_module("supervisor.cli", run_name="__main__")
