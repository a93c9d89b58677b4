import functools
import os
import re
import signal
import sys
from pathlib import Path

import httpx
import pytest
import trio

from supervisor.testing import MockUpstream, call_tool, cut, say, stall
from tests.harness.daemon import PATIENCE, eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(daemon):
    async def run(*argv):
        env = os.environ | {"STREAMSUP_CONFIG": str(daemon.config)}
        return await trio.run_process(
            [sys.executable, "-W", "error", *argv],
            cwd=EXAMPLES,
            env=env,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )

    return run


async def test_agent(run, daemon, nursery):
    mock = MockUpstream(
        [call_tool("multiply", '{"a": 1234, "b": 5678}')],
        lambda request: f"It is {request.json['messages'][-1]['content']}.",
    )
    daemon.configure(await nursery.start(mock.serve))
    assert (await run("agent.py")).stdout == b"It is 7006652.\n"


async def test_custom_sink(run, daemon, nursery):
    daemon.configure(await nursery.start(MockUpstream([say("One. T", "wo.")]).serve))
    lines = (await run("custom_sink.py")).stdout.decode().splitlines()
    assert sorted(lines) == ["cats: One.", "cats: Two.", "owls: One.", "owls: Two."]


async def test_race(run, daemon, nursery):
    slow, quick = [await nursery.start(MockUpstream(turn).serve) for turn in ([stall()], "Red")]
    daemon.configure(slow, f'[upstreams.quick]\nurl = "{quick}/v1"\nmodel = "m"')
    assert (await run("race.py")).stdout == b"quick: Red\n"


async def test_typed_answer(run, daemon, nursery):
    mock = MockUpstream('{"stars": 2, "complaints": ["slow", "loud"]}')
    daemon.configure(await nursery.start(mock.serve))
    assert (await run("typed_answer.py", "Slow and loud")).stdout == b"** slow, loud\n"
    assert "complaints" in str(mock.requests[0].json["response_format"])


async def test_fastapi_app_under_uvicorn(daemon, nursery):
    mock = MockUpstream([say("One\n", "two")], ["Half", cut()], [say("Endless"), stall()])
    daemon.configure(await nursery.start(mock.serve))
    argv = [sys.executable, "-W", "error", "-m", "uvicorn", "fastapi_app:app", "--port", "0"]
    with (log := daemon.home / "uvicorn").open("w") as file:
        start = functools.partial(
            trio.run_process,
            [*argv, "--ws", "none", "--no-access-log"],
            cwd=EXAMPLES,
            env=os.environ | {"STREAMSUP_CONFIG": str(daemon.config)},
            stderr=file,
        )
        uvicorn = await nursery.start(start)
    [url] = await eventually(lambda: re.findall(r"running on (\S+)", log.read_text()))

    async with httpx.AsyncClient(base_url=url, timeout=PATIENCE) as browser:
        assert "EventSource" in (await browser.get("/")).text
        whole, half = [(await browser.get("/ask?prompt=Hi")).text for _ in range(2)]
    assert re.findall("data: (.*)", whole) == ['"One\\n"', '"two"', '""']
    assert "event: end" in half and "truncated" in half
    async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port) as tab:
        await tab.send_all(b"GET /ask?prompt=Hi HTTP/1.1\r\nhost: here\r\n\r\n")
        while b"Endless" not in await tab.receive_some():
            pass
        assert mock.active == 1
    await eventually(lambda: not mock.open_connections)

    uvicorn.send_signal(signal.SIGINT)
    assert await uvicorn.wait() == 0
    assert "Application shutdown complete" in log.read_text()
    assert all(line.startswith("INFO") for line in log.read_text().splitlines()), log.read_text()


async def test_virtual_time(run):
    done = await run("-m", "pytest", "-q", "-p", "no:cacheprovider", "test_virtual_time.py")
    assert b"1 passed" in done.stdout


async def test_stdlib_client(run, daemon, nursery):
    await daemon.start(await nursery.start(MockUpstream("Whole", ["Half", cut()]).serve))
    # Without site-packages, so that it can import nothing else.
    whole, half = [await run("-S", "stdlib_client.py", daemon.socket, "Hi") for _ in range(2)]
    assert (whole.returncode, whole.stdout) == (0, b"Whole\n")
    assert (half.returncode, half.stdout) == (1, b"Half")
