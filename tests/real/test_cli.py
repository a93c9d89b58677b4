import json
import signal
from pathlib import Path

import httpx
import pytest
import trio

from supervisor import load_config
from tests.cli.ordeal import survive_kills_and_an_outage
from tests.cli.running import read_lines, started, streamsup
from tests.harness.daemon import eventually

LONG = ["Write a very long story about a dragon, in twenty chapters.", "-p", "temperature=0"]

both_ways = pytest.mark.parametrize("via", ["daemon", "standalone"])


async def ask_command(via, daemon, ollama, url=None):
    url = url or ollama.url
    if via == "standalone":
        return ["ask", "--url", f"{url}/v1", "--model", ollama.model]
    await daemon.start(url)
    return ["ask", "--socket", daemon.socket, "--model", ollama.model]


@both_ways
async def test_ask_streams(via, daemon, ollama, tap):
    ask = await ask_command(via, daemon, ollama, tap.url)
    options = ["-p", "temperature=0", "-p", "max_tokens=30", "--json"]
    ran = await streamsup(*ask, "What is the capital of France?", *options)
    *pieces, end = ran.json
    assert (ran.status, end["finish"]) in [(0, "stop"), (3, "length")]
    assert len(pieces) > 1
    assert "".join(piece["text"] for piece in pieces) == tap.said


@both_ways
async def test_ask_times_out(via, daemon, ollama):
    ask = await ask_command(via, daemon, ollama)
    with ollama.paused():
        assert (await streamsup(*ask, *LONG, "--total", "0.1")).complains(124, "timed_out/total")


@both_ways
async def test_ctrl_c_cancels_ask(via, daemon, ollama):
    async with started(*await ask_command(via, daemon, ollama), *LONG) as ask:
        await ask.until(" ")
        with ollama.paused():
            ask.process.send_signal(signal.SIGINT)
            ran = await ask.finish()
    assert (ran.status, ran.err) == (130, "")
    if via == "daemon":
        await eventually(lambda: "end=cancelled/client" in daemon.log)
        assert (await daemon.ask(op="status"))["open_connections"] == 0


@both_ways
async def test_a_batch_of_50000_survives_two_kills_and_an_outage_and_is_exported(via, daemon):
    with trio.fail_after(1200):
        await survive_kills_and_an_outage(daemon, via, rows=50_000, jobs=16, outage=10)


@pytest.mark.parametrize("shape", ["one message", "a history"])
async def test_the_shipped_config_never_lets_ollama_cut_a_prompt(ollama, home, shape):
    shipped = await trio.Path(Path(__file__).parents[2] / "config.toml").read_text()
    # Its port is what makes it Ollama's, and the private server has another.
    assert (
        load_config(Path(__file__).parents[2] / "config.toml").upstreams["local"].dialect
        == "ollama"
    )
    config = shipped.replace("http://127.0.0.1:11434", ollama.url).replace(
        "# dialect", "dialect", 1
    )
    await trio.Path(home / "config.toml").write_text(config)
    # Reading a prompt as long as the usual window takes this model two minutes.
    narrow = {"model": "narrow", "from": ollama.model, "parameters": {"num_ctx": 256}}
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        (await client.post(f"{ollama.url}/api/create", json=narrow)).raise_for_status()
    turns = [{"role": ("user", "assistant")[n % 2], "content": "cat " * 30} for n in range(11)]
    fields = {"messages": turns} if shape == "a history" else {"prompt": "cat " * 330}
    await trio.Path(home / "in.jsonl").write_text(json.dumps(fields))

    async def end(*options):
        where = "--config", home / "config.toml", "-m", "narrow", "--max-tokens", 2
        await streamsup(
            "batch", home / "in.jsonl", "-o", home / "out", *where, *options, patience=900
        )
        return read_lines(home / "out")[-1]["end"]

    failed = await end()
    assert (failed["status"], failed["cause"]) == ("failed", "context")
    assert "num_ctx" in failed["detail"]
    assert (await end("-p", "num_ctx=1024"))["usage"]["input_tokens"] > 330
