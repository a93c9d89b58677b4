"""The daemon and the command line, beside LiteLLM proxy and `llm`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import re
import sqlite3
import statistics
import subprocess
import time

from bench.library import burst_load, paced_load
from bench.rig import BIN


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def doors(rig, table):
    def cost(server, reader, load, repeats=1, **changes):
        load = dataclasses.replace(load, requests=repeats, **changes)

        def measure():
            before = server.cpu()
            rig.read(reader, load)
            return (server.cpu() - before) / (load.total + load.warm_up().total) * 1e6

        return measure

    peer = rig.litellm() if table.has_peers else contextlib.nullcontext()
    with rig.daemon(http=True) as ours, peer as litellm:
        for name, load, least in [("burst", burst_load(rig), 50), ("paced", paced_load(rig), 8)]:
            # CPU time is counted in 10 ms steps, so our short burst is repeated.
            repeats = 1 if load.rate else 5
            socket = {"reader": "peers.control_socket", "url": ours.socket, "repeats": repeats}
            contenders = {
                "socket": cost(ours, load=load, **socket),
                "socket, stored": cost(ours, load=load, store=True, **socket),
                "HTTP door": cost(ours, "peers.bare_aiohttp", load, repeats, url=ours.url),
            }
            if litellm:
                contenders["LiteLLM proxy"] = cost(
                    litellm, "peers.bare_aiohttp", load, url=litellm.url
                )
            got = table.compare(f"Daemon, {name}", "µs of the server's CPU per chunk", contenders)
            theirs = got["LiteLLM proxy"]
            table.target(
                f"socket, {name}, times better than LiteLLM", theirs / got["socket"], least=least
            )
            table.target(
                f"HTTP, {name}, times better than LiteLLM", theirs / got["HTTP door"], least=8
            )
            table.target(
                f"storing, {name}, adds", got["socket, stored"] / got["socket"] - 1, most=0.5
            )


def idle(rig, table):
    servers = table.wanted({"streamsup": rig.daemon, "LiteLLM proxy": rig.litellm})
    start_up, memory, wake_ups = {}, {}, {}
    for _ in range(table.rounds):
        for name, start in servers.items():
            with start() as server:
                time.sleep(3)
                before = server.wake_ups()
                time.sleep(5)
                wake_ups.setdefault(name, []).append(server.wake_ups() - before)
                start_up.setdefault(name, []).append(server.start_up)
                memory.setdefault(name, []).append(server.memory() / 2**20)
    for title, unit, samples in [("Start-up", "s", start_up), ("Idle memory", "MiB", memory)]:
        got = table.show(title, unit, samples)
        table.target(
            f"{title}, times better than LiteLLM", got["LiteLLM proxy"] / got["streamsup"], least=8
        )
    table.target(
        "idle wake-ups", table.show("Idle wake-ups", "in 5 s", wake_ups)["streamsup"], most=0
    )


def detached(rig, table):
    def run(count):
        with rig.daemon() as daemon:
            cpu, memory = daemon.cpu(), daemon.memory()
            submit_many(daemon, count, "events=30 rate=1")
            peak, waits, most = 0, [], 0
            while True:
                began = time.perf_counter()
                running = daemon.ask(op="status", limit=100)["running"]
                waits.append(time.perf_counter() - began)
                peak, most = max(peak, daemon.memory()), max(most, running)
                if not running:
                    break
                time.sleep(1)
            cpu = daemon.cpu() - cpu
            [usage] = daemon.ask(op="usage")["groups"]
            assert usage["completed"] == most == count, (usage, most)
            shown = daemon.ask(op="show", id=daemon.ask(op="list")["streams"][0]["id"])
            assert len(shown["result"]["text"]) == 30 * 12
        return cpu / count * 1e3, (peak - memory) / count / 1024, max(waits) * 1e3

    runs = {f"{count:,} streams": [] for count in (1000, 10_000)}
    for _ in range(table.rounds):
        for count, results in zip((1000, 10_000), runs.values(), strict=True):
            results.append(run(count))
    cpu, memory, _ = (
        table.show(
            f"Detached streams, {what}", unit, {n: [r[i] for r in rs] for n, rs in runs.items()}
        )
        for i, (what, unit) in enumerate(
            [("CPU", "ms each"), ("memory", "KiB each"), ("slowest status", "ms")]
        )
    )
    table.target("KiB per stream at 10,000", memory["10,000 streams"], most=60)
    table.target(
        "cost at 10,000 over that at 1,000", cpu["10,000 streams"] / cpu["1,000 streams"], most=1.3
    )


def submit_many(daemon, count, prompt):
    def submit(_):
        assert daemon.ask(op="submit", prompt=prompt, detach=True)["type"] == "accepted"

    with concurrent.futures.ThreadPoolExecutor(50) as pool:
        list(pool.map(submit, range(count)))


def fill_journal(rig, state_dir, count):
    """Run one stored stream, and copy it."""
    with rig.daemon(state_dir=state_dir) as daemon:
        id = daemon.ask(op="submit", prompt="events=3", detach=True)["id"]
        while not daemon.ask(op="list")["streams"]:
            time.sleep(0.01)
    with contextlib.closing(sqlite3.connect(state_dir / "journal.db")) as db, db:
        names = "SELECT name FROM pragma_table_info('streams') WHERE name NOT IN ('n', 'id')"
        columns = ", ".join(name for (name,) in db.execute(names))
        db.execute("PRAGMA cache_size = -1000000")
        db.execute(
            "WITH RECURSIVE copies(i) AS (VALUES (2) UNION SELECT i + 1 FROM copies WHERE i < ?)"
            f" INSERT INTO streams (id, {columns})"
            f" SELECT lower(hex(randomblob(8))), {columns} FROM copies, streams WHERE id = ?",
            (count, id),
        )
        db.execute(
            "INSERT INTO content SELECT id, last_seq, lines FROM streams, content"
            " WHERE stream = :id AND id != :id",
            {"id": id},
        )


def journal(rig, table):
    sizes = {f"{count:,} past streams": rig.home / str(count) for count in (10_000, 1_000_000)}
    for state_dir in sizes.values():
        if not state_dir.exists():
            fill_journal(rig, state_dir, int(state_dir.name))
    samples = {what: {name: [] for name in sizes} for what in ("start-up", "list", "show")}
    for _ in range(table.rounds):
        for name, state_dir in sizes.items():
            with rig.daemon(state_dir=state_dir) as daemon:
                samples["start-up"][name].append(daemon.start_up * 1e3)
                ids = [row["id"] for row in daemon.ask(op="list", before=5000)["streams"]]
                for op, requests in [("list", [{}] * 50), ("show", [{"id": id} for id in ids])]:
                    times = [seconds(functools.partial(daemon.ask, op=op, **r)) for r in requests]
                    samples[op][name].append(statistics.median(times) * 1e3)
    for what, measured in samples.items():
        small, large = table.show(f"Journal, {what}", "ms", measured).values()
        table.target(f"{what} at 1,000,000 over that at 10,000", large / small, most=1.25)


def ask(rig, table):
    model = {"model_id": "m", "model_name": "m", "api_base": f"{rig.url}/v1"}
    (rig.home / "extra-openai-models.yaml").write_text(json.dumps([model]))

    def timed(*argv):
        def run():
            env = os.environ | rig.env | {"LLM_USER_PATH": str(rig.home)}
            done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
            assert re.fullmatch(rb"\d{12}\n?", done.stdout), done

        warm_up = functools.cache(run)

        def measure():
            warm_up()
            return seconds(run) * 1e3

        return measure

    with rig.daemon() as daemon:
        contenders = {
            "streamsup ask": timed(BIN / "streamsup", "ask", "--socket", daemon.socket, "events=1"),
            "streamsup ask, standalone": timed(
                BIN / "streamsup", "ask", "--url", f"{rig.url}/v1", "--model", "m", "events=1"
            ),
            "llm": timed(BIN / "llm", "--no-log", "-m", "m", "events=1"),
        }
        got = table.compare("A one-token prompt", "ms", contenders, rounds=11)
    table.target("ask, times quicker than llm", got["llm"] / got["streamsup ask"], least=5)


SCENARIOS = (doors, idle, detached, journal, ask)
