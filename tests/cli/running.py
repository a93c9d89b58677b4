"""`streamsup` in a process of its own, with pipes or with a terminal."""

import contextlib
import fcntl
import json
import os
import pty
import struct
import subprocess
import termios

import attrs
import trio

from tests.harness.daemon import PATIENCE
from tests.harness.forking import open_streamsup

# An answer whose finish is `other`.
OTHER = (
    b'data: {"choices":[{"delta":{"content":"Part"},"finish_reason":"a_new_word"}]}\n\n'
    b"data: [DONE]\n\n"
)


@attrs.frozen
class Ran:
    status: int
    stdout: bytes
    err: str

    @property
    def out(self):
        return self.stdout.decode()

    @property
    def json(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    def complains(self, status, *words):
        """Whether it failed with one line, which has all of `words`."""
        assert (self.status, len(self.err.splitlines())) == (status, 1), self.err
        assert all(word in self.err for word in words), self.err
        return True


async def streamsup(*arguments, stdin=b"", env=None, wrapper=(), patience=PATIENCE):
    async def feed():
        with contextlib.suppress(trio.BrokenResourceError):
            async with process.stdin:
                await process.stdin.send_all(stdin)

    async def drain(pipe, into):
        async for data in pipe:
            into += data

    out, err = bytearray(), bytearray()
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with trio.fail_after(patience):
        async with _ending(
            await open_streamsup(*arguments, env=env, wrapper=wrapper, **pipes)
        ) as process:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(feed)
                nursery.start_soon(drain, process.stdout, out)
                nursery.start_soon(drain, process.stderr, err)
            ran = Ran(await process.wait(), bytes(out), err.decode())
    assert "Traceback" not in ran.err, ran.err
    return ran


@contextlib.asynccontextmanager
async def _ending(process):
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                await pipe.aclose()


class Running:
    def __init__(self, process, output):
        self.process = process
        self.seen = b""
        self._output = output

    async def until(self, text):
        """Read on until `text` has been written."""
        with trio.fail_after(PATIENCE):
            while text.encode() not in self.seen:
                assert await self._read(), self.seen

    async def type(self, keys):
        await self._output.send_all(keys.encode())

    async def finish(self):
        err = b""
        with trio.fail_after(PATIENCE):
            while await self._read():
                pass
            if self.process.stderr is not None:
                async for data in self.process.stderr:
                    err += data
            status = await self.process.wait()
        assert b"Traceback" not in err + self.seen, (err + self.seen).decode()
        return Ran(status, self.seen, err.decode())

    async def _read(self):
        # A terminal whose program has gone gives an error in place of an end of file.
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            data = await self._output.receive_some()
            self.seen += data
            return data
        return b""


@contextlib.asynccontextmanager
async def started(*arguments, columns=None, env=None, stdin=subprocess.DEVNULL):
    """With `columns`, it runs on a terminal that wide, and stderr is part of what is seen."""
    environment = {"TERM": "xterm", "NO_COLOR": ""} | (env or {})
    files = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if columns:
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        files = dict.fromkeys(files, theirs)
        environment |= {"COLUMNS": str(columns), "LINES": "24", "LC_ALL": "C.UTF-8"}
    process = await open_streamsup(*arguments, env=environment, **files)
    if columns:
        os.close(theirs)
    output = trio.lowlevel.FdStream(ours) if columns else process.stdout
    async with output, _ending(process):
        yield Running(process, output)


def prompt_of(request):
    return request.json["messages"][-1]["content"]


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
