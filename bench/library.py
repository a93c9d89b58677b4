"""The library, beside the SDKs."""

import dataclasses
import functools
import math

from bench.load import Load

# Few enough for three contenders to keep up on one core.
SHARED_STREAMS = 120

CAPACITY = "Most streams at 50 events a second"
CPU = "µs of CPU per event"
DIALECTS = ("openai", "openai-responses", "anthropic", "gemini", "ollama", "sse")
READERS = {
    "stream-supervisor": "ours.chunks",
    "openai SDK": "peers.openai_sdk",
    "bare aiohttp loop": "peers.bare_aiohttp",
}


def cost(rig, reader, load, **changes):
    load = dataclasses.replace(load, **changes)
    return lambda: rig.read(reader, load)["cpu"] / load.total * 1e6


def burst_load(rig):
    # Two bursts are compared at the same moment only if they last long enough to overlap.
    return Load(rig.url, streams=4, events=10_000, requests=5 if rig.is_shared else 1)


def paced_load(rig, streams=400):
    return Load(rig.url, streams=SHARED_STREAMS if rig.is_shared else streams, events=250, rate=50)


def burst(rig, table):
    readers = READERS | {"stream-supervisor, batches()": "ours.batches"}
    contenders = {n: cost(rig, r, burst_load(rig)) for n, r in readers.items()}
    got = table.compare("Burst", CPU, contenders, rounds=3 * table.rounds)
    table.target(
        "burst, times better than the SDK", got["openai SDK"] / got["stream-supervisor"], least=15
    )
    ratio = got["bare aiohttp loop"] / got["stream-supervisor, batches()"]
    table.target("batches(), times better than the bare loop", ratio, least=2)


def texts(rig, table):
    """Other texts than the twelve ASCII characters of every other row."""
    for name, changes, least in [
        ("Chinese", {"size": 16, "cjk": 1}, 15),
        ("4 KB events", {"size": 4000}, 7),
    ]:
        contenders = {n: cost(rig, r, burst_load(rig), **changes) for n, r in READERS.items()}
        got = table.compare(f"Burst, {name}", CPU, contenders)
        ratio = got["openai SDK"] / got["stream-supervisor"]
        table.target(f"{name}, times better than the SDK", ratio, least=least)


def guard(rig, table):
    rig.needs("wire/loops.py")
    for name, changes in [("12 characters", {}), ("4 KB", {"size": 4000})]:
        contenders = {
            state: cost(rig, "ours.chunks", burst_load(rig), guard=state == "on", **changes)
            for state in ("on", "off")
        }
        got = table.compare(f"The loop guard, events of {name}", CPU, contenders, 3 * table.rounds)
        table.target(f"guard on over off, {name}", got["on"] / got["off"], most=1.05)


def dialects(rig, table):
    contenders = {
        name: cost(rig, "ours.chunks", burst_load(rig), dialect=name) for name in DIALECTS
    }
    contenders["anthropic SDK"] = cost(rig, "peers.anthropic_sdk", burst_load(rig))
    got = table.compare("Burst, by dialect", CPU, contenders)
    table.target("dearest dialect over openai", max(map(got.get, DIALECTS)) / got["openai"], most=2)


def paced(rig, table):
    for name, where in [("TCP", {}), ("TLS", {"url": rig.tls_url, "ca_file": rig.ca_file})]:
        contenders = {n: cost(rig, r, paced_load(rig), **where) for n, r in READERS.items()}
        got = table.compare(f"Paced, {name}", CPU, contenders)
        ratio = got["openai SDK"] / got["stream-supervisor"]
        table.target(f"paced over {name}, times better than the SDK", ratio, least=2.5)


def aio(rig, table):
    loads = [
        ("burst", burst_load(rig), 12),
        ("paced", paced_load(rig, 300), 2.5),
    ]
    bridge(rig, table, "aio", "peers", "On uvloop", loads)


def sync(rig, table):
    loads = [
        ("burst", Load(rig.url, events=10_000, requests=4), 10),
        ("50 paced threads", Load(rig.url, streams=50, events=200, rate=50), 1),
    ]
    bridge(rig, table, "sync", "threads", "In plain code", loads)


def bridge(rig, table, ours, module, title, loads):
    """`module` has a reader for the bridge, and one for the SDK of the same kind."""
    rig.needs("bridge.py")
    readers = {f"supervisor.{ours}": f"{module}.{ours}", "openai SDK": f"{module}.openai_sdk"}
    for name, load, least in loads:
        contenders = {n: cost(rig, r, load) for n, r in readers.items()}
        got = table.compare(f"{title}, {name}", CPU, contenders)
        ratio = got["openai SDK"] / got[f"supervisor.{ours}"]
        table.target(f"{ours}, {name}, times better than the SDK", ratio, least=least)


def short(rig, table):
    load = Load(rig.url, events=20, requests=1000)
    contenders = {
        n: lambda r=r: rig.read(r, load)["cpu"] / load.requests * 1e6 for n, r in READERS.items()
    }
    got = table.compare(
        "20-event requests", "µs of CPU per request", contenders, table.brief_rounds
    )
    table.target(
        "short requests, times better than the SDK",
        got["openai SDK"] / got["stream-supervisor"],
        least=5,
    )


def highest(passes, number, step):
    """The highest number that passes, to within 5%."""
    low, high = 0, math.inf
    while high > max(low * 1.05, low + 1):
        low, high = (number, high) if passes(number) else (low, number)
        if high == math.inf:
            number = math.ceil(low * step)
        else:
            number = round((low * high) ** 0.5) if low else math.floor(high / step)
        if not number:
            break
    return low


def capacity(rig, table):
    def most_streams(reader):
        def keeps_up(streams):
            load = Load(rig.url, streams=streams, events=250, rate=50, delays=True)
            rig.generator_lag()
            report = rig.read(reader, load)
            # A generator that falls behind offers less than the load, so that proves nothing.
            if (lag := rig.generator_lag()) > 250:
                print(f"  the generator fell {lag} ms behind at {streams} streams")
                return False
            return report["p99_ms"] < 50

        # The first round searches widely, and each of the others starts from the last one's answer.
        start, step = (found[reader], 1.1) if reader in found else (500, 1.45)
        found[reader] = highest(keeps_up, start, step)
        return found[reader]

    found, names = {}, ("stream-supervisor", "openai SDK")
    contenders = {name: functools.partial(most_streams, READERS[name]) for name in names}
    got = table.compare(CAPACITY, "p99 delay under 50 ms", contenders, alone=True)
    table.target("capacity, times the SDK's", got["stream-supervisor"] / got["openai SDK"], least=4)


def sinks(rig, table):
    with rig.sharing() as shared:
        # These streams are submitted all at once, so they are made longer and not repeated.
        bursts = Load(rig.url, streams=4, events=50_000)
        for name, load in [("burst", bursts), ("paced", paced_load(shared))]:
            contenders = {f"{n} sinks": cost(shared, "ours.sinks", load, sinks=n) for n in (1, 5)}
            got = table.compare(f"Sinks, {name}", CPU, contenders, together=True)
            each = (got["5 sinks"] - got["1 sinks"]) / 4 / got["1 sinks"]
            table.target(f"each further sink, {name}, over the one-sink cost", each, most=0.25)


def latency(rig, table):
    def delay(reader, **load):
        return lambda: rig.read(reader, Load(rig.url, **load))["p99_ms"]

    idle = {"cancel, idle": delay("ours.cancels", streams=0, events=0)}
    busy = {
        "cancel, among 2,000 streams": delay("ours.cancels", streams=2000, events=9999, rate=10),
        "delay beside a firehose": delay(
            "ours.beside_a_firehose", streams=100, events=250, rate=50, delays=True
        ),
    }
    got = table.compare("Latency, idle", "p99, ms", idle, table.brief_rounds, alone=True)
    got = got | table.compare("Latency, busy", "p99, ms", busy, alone=True)
    for name, most in zip(got, (5, 50, 50), strict=True):
        table.target(f"{name}, ms", got[name], most=most)


def scaling(rig, table):
    for what, reader, field, usual, load in [
        ("prompt", "ours.chunks", "padding", 1_000_000, Load(rig.url, events=20, requests=20)),
        ("event", "ours.chunks", "size", 1_000_000, Load(rig.url, events=3, requests=5)),
        ("answer", "ours.chunks", "events", 100_000, Load(rig.url, events=0)),
        ("sinks", "ours.sinks", "sinks", 10, Load(rig.url, events=200, streams=200)),
    ]:
        loads = {f"{n:,}": dataclasses.replace(load, **{field: n}) for n in (usual, usual * 10)}
        reports = {
            name: [table.take(functools.partial(rig.read, reader, load)) for _ in range(rounds)]
            for (name, load), rounds in zip(
                loads.items(), (table.brief_rounds, table.cpu_rounds), strict=True
            )
        }
        for unit, key, scale in [("ms of CPU", "cpu", 1e3), ("MiB at the peak", "grew", 2**-20)]:
            samples = {name: [r[key] * scale for r in runs] for name, runs in reports.items()}
            small, large = table.show(f"Ten times the {what}", unit, samples).values()
            # Growth below a few MiB hides in memory that the process already had.
            floor = 4 if key == "grew" else 0
            table.target(f"{what} x10, {unit}, times", large / max(small, floor), most=15)


SCENARIOS = (
    burst,
    texts,
    guard,
    dialects,
    paced,
    aio,
    sync,
    short,
    capacity,
    sinks,
    latency,
    scaling,
)
