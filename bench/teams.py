"""What keys, prices and traces add at the door, and what a long report does to other requests."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import time

import httpx

from bench.gateways import SHARING, cost, under
from bench.load import AUTH, p99
from bench.service import filled_journal, seconds

FEATURES = {
    "none": {},
    "keys and prices": {"team": True},
    "keys, prices and traces": {"team": True, "traces": True},
}
RECORDS = 1_000_000


def teams(rig, table):
    rig.needs("service/accounts.py")
    # With the ten that warm up, these make four whole batches of spans.
    for name, requests, rounds, most in [("20 events", 1014, 5, 0.15), (SHARING, 1, 2, 0.03)]:
        with under(rig, name) as (here, load, unit), contextlib.ExitStack() as stack:
            daemons = {
                which: stack.enter_context(here.daemon(http=True, **features))
                for which, features in FEATURES.items()
            }
            load = dataclasses.replace(load, requests=requests)
            contenders = {which: cost(here, each, load, unit) for which, each in daemons.items()}
            title = f"Teams, {name}", f"µs of CPU per {unit}"
            got = table.compare(*title, contenders, rounds * table.rounds, together=name == SHARING)
            [budget, _] = daemons["keys and prices"].ask(op="usage")["budgets"]
            assert budget["spent"] > 0, budget
        added = got["keys, prices and traces"] / got["none"] - 1
        table.target(f"keys, prices and traces, {name}, add", added, most=most)


def report(rig, table):
    """Requests that go through the door, and read the journal, while `usage` adds it all up."""
    state_dir = filled_journal(rig, RECORDS)
    samples = [wait_beside_usage(rig, table, state_dir) for _ in range(table.brief_rounds)]
    took, runs = zip(*samples, strict=True)
    table.show("Usage over 1,000,000 records", "s", {"streamsup": took})
    table.show("Other requests, p99", "ms", {n: [p99(run[n]) for run in runs] for n in runs[0]})
    longest = max(max(*run["chat, beside usage"], *run["list, beside usage"]) for run in runs)
    table.target("the slowest request beside usage, ms", longest, most=250)


def wait_beside_usage(rig, table, state_dir):
    chat = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "events=20"}]}
    with (
        rig.daemon(http=True, state_dir=state_dir) as daemon,
        httpx.Client(base_url=daemon.url, headers=AUTH, trust_env=False) as client,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        requests = {
            "chat": lambda: client.post("/v1/chat/completions", json=chat).raise_for_status(),
            "list": lambda: daemon.ask(op="list", limit=1)["streams"],
        }
        waits = {f"{name}, {when}": [] for name in requests for when in ("alone", "beside usage")}

        def sample(names, when, is_over):
            for name in itertools.cycle(names):
                waits[f"{name}, {when}"].append(seconds(requests[name]) * 1e3)
                if is_over():
                    return

        def beside_usage(names):
            began, adding = time.monotonic(), pool.submit(daemon.ask, op="usage", by="user")
            sample(names, "beside usage", adding.done)
            assert sum(group["streams"] for group in adding.result()["groups"]) >= RECORDS
            return time.monotonic() - began

        def alone():
            until = time.monotonic() + 0.25
            sample(requests, "alone", lambda: time.monotonic() > until)

        # Each `list` waits for the disk, so two revisions take short turns to see the same one.
        for _ in range(12):
            table.take(alone, alone=True)
        took = table.take(lambda: beside_usage(requests), alone=True)
        # A `list` that waits for the whole report lets no chat be sent meanwhile.
        waits["chat, beside usage"].clear()
        table.take(lambda: beside_usage(["chat"]), alone=True)
        return took, waits


SCENARIOS = (teams, report)
