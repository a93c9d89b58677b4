"""What mypy and pyright make of a user's program."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PROGRAM = """
from dataclasses import dataclass
from typing import Any, TypedDict, assert_type

import supervisor


@dataclass
class Review:
    stars: int


class Table(TypedDict):
    stars: int


async def use(api: supervisor.Supervisor | supervisor.Client) -> supervisor.Result:
    result = await api.complete("Hi", schema=Review)
    assert_type(result.value, Review)
    assert_type((await api.complete("Hi", schema=Table)).value, Table)
    assert_type((await api.complete("Hi", schema={"type": "object"})).value, Any)
    assert_type((await api.complete("Hi")).value, Any)
    assert_type((await (await api.submit("Hi", schema=Review)).wait()).value, Review)
    assert_type((await api.complete(supervisor.Request(prompt="Hi", schema=Review))).value, Review)
    async with api.stream("Hi", schema=Review) as stream:
        assert_type(stream.result.value, Review)
    end = result.end
    print(end.status == "failed", end.reason == "idle", end.finish == "stop", end.cause == "auth")
    print(result.value.starz)  # wrong
    print(end.status == "complete")  # wrong
    print(end.reason == "timeout")  # wrong
    print(end.finish == "lenght")  # wrong
    print(end.cause == "ratelimit")  # wrong
    return result


async def on_asyncio(config: supervisor.Config) -> None:
    async def sink(info: supervisor.StreamInfo, chunks: supervisor.Chunks) -> None: ...

    async with supervisor.aio.open_supervisor(config) as sup, supervisor.aio.connect() as client:
        sup.add_sink("sink", sink, capacity=1)
        assert_type(sup.statistics(limit=1), supervisor.Statistics)
        assert_type((await sup.complete("Hi", schema=Review, sinks=[sink])).value, Review)
        assert_type((await client.complete("Hi", schema=Table)).value, Table)
        assert_type((await sup.complete("Hi")).value, Any)
        assert_type((await (await sup.submit("Hi", schema=Review, owner="a")).wait()).value, Review)
        async with client.stream(supervisor.Request(prompt="Hi", schema=Review)) as stream:
            assert_type(stream.result.value, Review)
        await client.complete("Hi", owner="a")  # wrong
        await sup.complete("Hi", sytem="Be brief")  # wrong


def in_plain_code(config: supervisor.Config) -> None:
    def sink(info: supervisor.sync.SyncStreamInfo, chunks: supervisor.sync.SyncChunks) -> None: ...

    with supervisor.sync.open_supervisor(config) as sup, supervisor.sync.connect() as client:
        sup.add_sink("sink", sink, required=True)
        assert_type(sup.complete("Hi", schema=Review, sinks=[sink]).value, Review)
        assert_type(client.complete("Hi", schema=Table).value, Table)
        assert_type(sup.complete("Hi").value, Any)
        assert_type(client.submit("Hi", schema=Review, idempotency_key="a").wait().value, Review)
        with sup.stream("Hi", schema=Review) as stream:
            assert_type(next(stream.text()), str)
            assert_type(stream.result.value, Review)
        print(sup.complete("Hi", schema=Review).value.starz)  # wrong
        sup.add_sink("sink", sink, capacty=1)  # wrong
"""


CHECKERS = [["mypy", "--strict"], ["basedpyright", "--pythonpath", sys.executable]]


@pytest.mark.parametrize("checker", CHECKERS, ids=lambda checker: checker[0])
def test_values_are_typed_and_typos_are_caught(checker, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\ncache_dir = {ROOT}/.mypy_cache"
    )
    settings = {"typeCheckingMode": "strict", "extraPaths": [str(ROOT)]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", *checker, "program.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"program\.py:(\d+).* error", said)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, said
