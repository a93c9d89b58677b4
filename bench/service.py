"""The daemon and the command line, beside LiteLLM proxy and `llm`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import sqlite3
import statistics
import tempfile
import time
import zlib
from pathlib import Path

from bench.library import burst_load, paced_load
from bench.rig import ROOT

JOURNALS = ROOT / ".cache/journals"


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def doors(rig, table):
    def cost(server, reader, load, **changes):
        load = dataclasses.replace(load, **changes)

        def measure():
            before = server.cpu()
            rig.read(reader, load)
            return (server.cpu() - before) / (load.total + load.warm_up().total) * 1e6

        return measure

    peer = rig.litellm() if table.has_peers else contextlib.nullcontext()
    with rig.daemon(http=True) as ours, peer as litellm:
        bursts = dataclasses.replace(burst_load(rig), requests=5)
        for name, load, least in [("burst", bursts, 50), ("paced", paced_load(rig), 8)]:
            socket = {"reader": "peers.control_socket", "url": ours.socket}
            contenders = {
                "socket": cost(ours, load=load, **socket),
                "socket, stored": cost(ours, load=load, store=True, **socket),
                "HTTP door": cost(ours, "peers.bare_aiohttp", load, url=ours.url),
            }
            if litellm:
                # Streams as long as ours, and still more of them than it can keep up with.
                fewer = {"streams": 100 if load.rate else 1, "requests": 1, "url": litellm.url}
                contenders["LiteLLM proxy"] = cost(litellm, "peers.bare_aiohttp", load, **fewer)
            title = f"Daemon, {name}", "µs of the server's CPU per chunk"
            got = table.compare(*title, contenders, None if load.rate else table.brief_rounds)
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
    started = {name: [] for name in servers}

    def each(figure):
        return {name: list(map(figure, group)) for name, group in started.items()}

    # They start one by one, and then idle side by side.
    with contextlib.ExitStack() as stack:
        for _ in range(table.brief_rounds):
            for name, start in servers.items():
                enter = functools.partial(stack.enter_context, start())
                started[name].append(table.take(enter, alone=True))
        # Trio's spare threads end 10 s after the last work of starting up.
        time.sleep(13)
        before = {s.url: s.wake_ups() for group in started.values() for s in group}
        time.sleep(5)
        wake_ups = each(lambda server: server.wake_ups_since(before[server.url]))
        start_up, memory = each(lambda s: s.start_up), each(lambda s: s.memory() / 2**20)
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
            peak = most = 0
            while True:
                running = daemon.ask(op="status", limit=100)["running"]
                peak, most = max(peak, daemon.memory()), max(most, running)
                if not running:
                    break
                time.sleep(1)
            cpu = daemon.cpu() - cpu
            [usage] = daemon.ask(op="usage")["groups"]
            assert usage["completed"] == most == count, (usage, most)
            shown = daemon.ask(op="show", id=daemon.ask(op="list")["streams"][0]["id"])
            assert len(shown["result"]["text"]) == 30 * 12
        return cpu / count * 1e3, (peak - memory) / count / 1024

    # One round, as each figure is already the mean of a thousand streams or more.
    runs = {
        f"{count:,} streams": [table.take(functools.partial(run, count), alone=count > 1000)]
        for count in (1000, 10_000)
    }
    cpu, memory = (
        table.show(
            f"Detached streams, {what}", unit, {n: [r[i] for r in rs] for n, rs in runs.items()}
        )
        for i, (what, unit) in enumerate([("CPU", "ms each"), ("memory", "KiB each")])
    )
    table.target("KiB per stream at 10,000", memory["10,000 streams"], most=60)
    table.target(
        "cost at 10,000 over that at 1,000", cpu["10,000 streams"] / cpu["1,000 streams"], most=1.3
    )


def status(rig, table):
    """It is asked for every 20 ms, from the first stream's start until the last one's end."""

    def slowest(count, events):
        with rig.daemon() as daemon, concurrent.futures.ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(submit_many, daemon, count, f"events={events} rate=1")
            longest = most = 0
            while True:
                is_last, began = submitting.done(), time.perf_counter()
                running = daemon.ask(op="status", limit=100)["running"]
                longest, most = max(longest, time.perf_counter() - began), max(most, running)
                if is_last and not running:
                    break
                time.sleep(0.02)
            submitting.result()
            assert most == count, most
        return longest * 1e3

    contenders = {
        f"{count:,} streams": functools.partial(slowest, count, events)
        for count, events in [(1000, 8), (10_000, 30)]
    }
    table.compare("Detached streams, slowest status", "ms", contenders, alone=True)


def submit_many(daemon, count, prompt):
    def submit(_):
        assert daemon.ask(op="submit", prompt=prompt, detach=True)["type"] == "accepted"

    with concurrent.futures.ThreadPoolExecutor(50) as pool:
        list(pool.map(submit, range(count)))


def filled_journal(rig, count):
    """A state directory with one stored stream, and copies of it. It is kept for the day."""
    state_dir = Path(tempfile.mkdtemp(dir=rig.home))
    with rig.daemon(state_dir=state_dir) as daemon:
        id = daemon.ask(op="submit", prompt="events=3", detach=True)["id"]
        while not daemon.ask(op="list")["streams"]:
            time.sleep(0.01)
    with contextlib.closing(sqlite3.connect(state_dir / "journal.db")) as db:
        schema = zlib.crc32(repr(db.execute("SELECT sql FROM sqlite_master").fetchall()).encode())
    today = JOURNALS / time.strftime("%F")
    kept = today / f"{'tree' if rig.code == ROOT else rig.code.name}-{schema}-{count}"
    if not kept.exists():
        for day in set(JOURNALS.glob("*")) - {today}:
            shutil.rmtree(day, ignore_errors=True)
        copy_stream(state_dir, id, count)
        today.mkdir(parents=True, exist_ok=True)
        Path(shutil.move(state_dir, today / state_dir.name)).rename(kept)
        # Or the first daemon to open it would wait for the disk.
        os.sync()
    return kept


def copy_stream(state_dir, id, count):
    with contextlib.closing(sqlite3.connect(state_dir / "journal.db")) as db, db:
        names = "SELECT name FROM pragma_table_info('streams') WHERE name NOT IN ('n', 'id')"
        columns = ", ".join(name for (name,) in db.execute(names))
        db.execute("PRAGMA cache_size = -1000000")
        # No log of what is written. The daemon turns its own on again.
        db.execute("PRAGMA journal_mode = OFF")
        db.execute(
            "WITH RECURSIVE copies(i) AS (VALUES (2) UNION SELECT i + 1 FROM copies WHERE i < ?)"
            f" INSERT INTO streams (id, {columns})"
            f" SELECT lower(hex(randomblob(8))), {columns} FROM copies, streams WHERE id = ?",
            (count, id),
        )
        db.execute(
            "INSERT INTO content SELECT id, last_seq, lines FROM streams, content"
            " WHERE stream = :id AND id != :id ORDER BY id",
            {"id": id},
        )


def journal(rig, table):
    def times(state_dir):
        with rig.daemon(state_dir=state_dir) as daemon:
            ids = [row["id"] for row in daemon.ask(op="list", before=5000)["streams"]]
            taken = {"start-up": daemon.start_up}
            for op, requests in [("list", [{}] * 200), ("show", [{"id": id} for id in ids * 4])]:
                asks = (functools.partial(daemon.ask, op=op, **request) for request in requests)
                taken[op] = statistics.median(map(seconds, asks))
            return taken

    sizes = {f"{n:,} past streams": filled_journal(rig, n) for n in (10_000, 1_000_000)}
    runs = {name: [] for name in sizes}
    for _ in range(table.brief_rounds):
        for name, state_dir in sizes.items():
            runs[name].append(table.take(functools.partial(times, state_dir), alone=True))
    for what in ("start-up", "list", "show"):
        measured = {name: [run[what] * 1e3 for run in runs[name]] for name in runs}
        small, large = table.show(f"Journal, {what}", "ms", measured).values()
        table.target(f"{what} at 1,000,000 over that at 10,000", large / small, most=1.25)


def ask(rig, table):
    model = {"model_id": "m", "model_name": "m", "api_base": f"{rig.url}/v1"}
    (rig.home / "extra-openai-models.yaml").write_text(json.dumps([model]))

    def timed(*argv):
        def run():
            output, _ = rig.command(*argv, env={"LLM_USER_PATH": str(rig.home)})
            assert re.fullmatch(r"\d{12}\n?", output), output

        warm_up = functools.cache(run)

        def measure():
            warm_up()
            return seconds(run) * 1e3

        return measure

    with rig.daemon() as daemon:
        contenders = {
            "streamsup ask": timed("streamsup", "ask", "--socket", daemon.socket, "events=1"),
            "streamsup ask, standalone": timed(
                "streamsup", "ask", "--url", f"{rig.url}/v1", "--model", "m", "events=1"
            ),
            "llm": timed("llm", "--no-log", "-m", "m", "events=1"),
        }
        got = table.compare(
            "A one-token prompt", "ms", contenders, 4 * table.rounds - 1, alone=True
        )
    # `llm` has no daemon, so only the first of these is like for like.
    ratio = got["llm"] / got["streamsup ask, standalone"]
    table.target("ask, standalone, times quicker than llm", ratio, least=1)
    ratio = got["llm"] / got["streamsup ask"]
    table.target("ask, through a running daemon, times quicker than llm", ratio, least=5)


SCENARIOS = (doors, idle, detached, status, journal, ask)
