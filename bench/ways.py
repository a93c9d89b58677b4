"""Each feature through each way in. The upstream always speaks the chat format."""

import dataclasses
import json
import tempfile
from pathlib import Path

from bench.formats import request_fields
from bench.load import Load

UNIT = "µs of CPU per request"
LIBRARIES = {"Trio": "ours.chunks", "asyncio": "peers.aio", "plain code": "threads.sync"}
DOORS = {"chat": "openai", "Messages": "anthropic", "Responses": "openai-responses"}


def features(rig):
    small = Load(rig.url, events=20, requests=300)
    return {
        "text": small,
        "tool call": dataclasses.replace(small, tool=True),
        "schema": dataclasses.replace(small, schema=True),
        "1 MB prompt": dataclasses.replace(small, requests=40, padding=1_000_000),
        "10,000 events": dataclasses.replace(small, requests=10, events=10_000),
    }


def in_library(rig, reader, load):
    return lambda: rig.read(reader, load)["cpu"] / load.requests * 1e6


def in_daemon(rig, daemon, reader, load, **changes):
    load = dataclasses.replace(load, is_warm=True, **changes)

    def measure():
        rig.read(reader, dataclasses.replace(load, requests=2))
        before = daemon.cpu()
        rig.read(reader, load)
        return (daemon.cpu() - before) / load.requests * 1e6

    return measure


def standalone(rig, *arguments, stdin=None):
    return rig.command("streamsup", *arguments, "--url", f"{rig.url}/v1", "-m", "m", stdin=stdin)


def in_ask(rig, load):
    """The whole process, start-up and all."""

    def measure():
        fields, options = request_fields(load), []
        if load.schema:
            options = ["--schema", json.dumps(fields["schema"])]
        if load.tool:
            options = ["--json", "-p", f"tools={json.dumps(fields['tools'])}"]
        with tempfile.TemporaryFile("w+") as prompt:
            prompt.write(load.prompt)
            prompt.seek(0)
            output, cpu = standalone(rig, "ask", *options, stdin=prompt)
        assert '"tool_call"' in output if load.tool else len(output) >= 12 * load.events, output
        return cpu * 1e6

    return measure


def in_batch(rig, load):
    """What a row adds to a batch."""

    def cpu_for(rows):
        with tempfile.TemporaryDirectory() as directory:
            source, results = Path(directory, "in.jsonl"), Path(directory, "out.jsonl")
            source.write_text(
                f"{json.dumps({'prompt': load.prompt, **request_fields(load)})}\n" * rows
            )
            output, cpu = standalone(rig, "batch", source, "-o", results, "--json")
        assert json.loads(output)["completed"] == rows, output
        return cpu

    rows = 3 * load.requests
    return lambda: (cpu_for(rows + 1) - cpu_for(1)) / rows * 1e6


def ways(rig, table):
    rig.needs("bridge.py")
    columns = {}
    with rig.daemon(http=True) as daemon:
        for feature, load in features(rig).items():
            contenders = {name: in_library(rig, reader, load) for name, reader in LIBRARIES.items()}
            contenders["socket"] = in_daemon(
                rig, daemon, "peers.control_socket", load, url=daemon.socket
            )
            for name, dialect in DOORS.items():
                where = {"url": daemon.url, "dialect": dialect}
                contenders[f"{name} door"] = in_daemon(
                    rig, daemon, "peers.bare_aiohttp", load, **where
                )
            contenders |= {"ask": in_ask(rig, load), "batch": in_batch(rig, load)}
            columns[feature] = table.compare(f"Ways in, {feature}", UNIT, contenders, rounds=1)
        [usage] = daemon.ask(op="usage")["groups"]
        assert usage["completed"] == usage["streams"], usage
    if table.has_peers:
        print(
            "\n| ms of CPU per request |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns)
        )
        for way in contenders:
            print(f"| {way} |", *(f"{each[way] / 1000:.3g} |" for each in columns.values()))


SCENARIOS = (ways,)
