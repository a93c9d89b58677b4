"""The tutorial's commands run in one shell, and print what it says that they print."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
DONE = "the step is done"


def on_free_ports(text):
    with contextlib.ExitStack() as held:
        for port in set(re.findall(r"127\.0\.0\.1:(\d+)", text)):
            free = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            text = re.sub(rf"\b{port}\b", str(free), text)
    return text


def steps(text):
    """Each block of commands, with the lines that are shown after it."""
    found = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            found.append((block, [DONE]))
        else:
            found[-1][1].extend(block.splitlines())
    return found


def is_printed(line, output):
    """An ellipsis stands for any text, and the widths of columns may differ."""
    pattern = ".*".join(re.escape(part.strip()) for part in re.sub(" +", " ", line).split("…"))
    return re.search(pattern, re.sub(" +", " ", output))


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
async def test_the_tutorial(home):
    (installing, _), *rest = steps(on_free_ports(TUTORIAL.read_text()))
    assert "pip install" in installing
    assert len(rest) > 10
    shell = await trio.lowlevel.open_process(
        ["bash"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=home,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        start_new_session=True,
    )
    try:
        for commands, shown in rest:
            # The braces keep the commands from reading the shell's own input.
            await shell.stdin.send_all(f"{{\n{commands}}} </dev/null; echo {DONE}\n".encode())
            output, missing = b"", shown
            with trio.move_on_after(60):
                while missing and (data := await shell.stdout.receive_some()):
                    output += data
                    text = output.decode(errors="replace")
                    missing = [line for line in missing if not is_printed(line, text)]
            assert not missing, f"{commands}\n{output.decode()}"
            assert b"Traceback" not in output
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        await shell.stdin.aclose()
        await shell.stdout.aclose()
        await shell.wait()
