"""What keys, prices and traces add at the door, and what a long report does to other requests."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import time

import httpx

from bench.gateways import cost, loads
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
    with rig.sharing() as rig, contextlib.ExitStack() as stack:
        daemons = {
            name: stack.enter_context(rig.daemon(http=True, **features))
            for name, features in FEATURES.items()
        }
        # Traces are sent in batches, so there must be enough requests for several.
        for name, requests, most in [("20 events", 2000, 0.15), ("paced", 1, 0.03)]:
            load, unit, _ = loads(rig)[name]
            load = dataclasses.replace(load, requests=requests)
            contenders = {which: cost(rig, each, load, unit) for which, each in daemons.items()}
            got = table.compare(
                f"Teams, {name}", f"µs of CPU per {unit}", contenders, together=True
            )
            added = got["keys, prices and traces"] / got["none"] - 1
            table.target(f"keys, prices and traces, {name}, add", added, most=most)
        [budget, _] = daemons["keys and prices"].ask(op="usage")["budgets"]
        assert budget["spent"] > 0, budget


def report(rig, table):
    """Requests that go through the door, and read the journal, while `usage` adds it all up."""
    state_dir = filled_journal(rig, RECORDS)
    took, waits = table.take(lambda: wait_beside_usage(rig, state_dir), alone=True)
    table.show("Usage over 1,000,000 records", "s", {"streamsup": [took]})
    table.show("Other requests, p99", "ms", {name: [p99(each)] for name, each in waits.items()})
    longest = max(*waits["chat, beside usage"], *waits["list, beside usage"])
    table.target("the slowest request beside usage, ms", longest, most=250)


def wait_beside_usage(rig, state_dir):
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

        def sample(when, is_over):
            for name in itertools.cycle(requests):
                waits[f"{name}, {when}"].append(seconds(requests[name]) * 1e3)
                if is_over():
                    return

        until = time.monotonic() + 2
        sample("alone", lambda: time.monotonic() > until)
        began, adding = time.monotonic(), pool.submit(daemon.ask, op="usage", by="user")
        sample("beside usage", adding.done)
        assert sum(group["streams"] for group in adding.result()["groups"]) >= RECORDS
        return time.monotonic() - began, waits


SCENARIOS = (teams, report)
