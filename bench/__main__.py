"""`python -m bench [--against REVISION] [SCENARIO…]`: measure, and say what fell short."""

import argparse
import importlib.metadata
import platform
import sys
import time
import traceback

from bench import (
    against,
    chart,
    cluster,
    crowd,
    gateways,
    library,
    scheduling,
    service,
    teams,
    ways,
)
from bench.isolation import run
from bench.rig import LITELLM, ROOT, Lacking, export, open_rig
from bench.table import Table

scenarios = {
    each.__name__: each
    for part in (library, scheduling, service, crowd, ways, gateways, teams, cluster)
    for each in part.SCENARIOS
}
parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("--against", metavar="REVISION", help="compare with it, and not with peers")
parser.add_argument("only", nargs="*", metavar="SCENARIO")
options = parser.parse_args()
if unknown := set(options.only) - set(scenarios):
    sys.exit(f"no such scenario: {', '.join(unknown)}; choose from {', '.join(scenarios)}")
chosen = [scenarios[name] for name in options.only or scenarios]
failed = []


def for_each_scenario(play):
    for scenario in chosen:
        began, outcome = time.monotonic(), "took"
        try:
            play(scenario)
        except Lacking:
            outcome = "is left out, as a revision lacks what it measures, after"
        except Exception:
            # The scenarios that follow are still worth their time.
            traceback.print_exc()
            failed.append(scenario.__name__)
            outcome = "FAILED after"
        print(f"\n[{scenario.__name__} {outcome} {time.monotonic() - began:.0f} s]", flush=True)


def beside_revision(rig, revision):
    old_code, worse = export(revision), []
    print(f"The working tree in {ROOT}, against {revision} in {old_code}")
    with rig.sharing() as shared:
        rigs = shared.measuring(old_code), shared.measuring(ROOT)
        for_each_scenario(lambda each: worse.extend(against.compare(each, revision, rigs)))
    print(f"\nRows more than {against.TOLERANCE:.0%} worse: {len(worse)}", *worse, sep="\n  ")


def beside_peers(rig):
    packages = ("trio", "httpx", "msgspec", "openai", "anthropic", "aiohttp", "uvloop", "llm")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    ask = "import importlib.metadata as m, sys; print(sys.argv[1], m.version(sys.argv[1]))"
    for name, python in [
        ("litellm", LITELLM.with_name("python")),
        ("tensorzero", gateways.GATEWAYS / "python"),
        ("vllm-router", gateways.GATEWAYS / "python"),
    ]:
        if python.exists():
            versions.append(run(python, "-c", ask, name)[0].strip())
    print(f"Python {platform.python_version()}", *versions, sep=", ")

    rig, table = rig.measuring(ROOT), Table()
    for_each_scenario(lambda scenario: scenario(rig, table))
    print(f"\nTargets missed: {len(table.missed)}", *table.missed, sep="\n  ")
    if not (options.only or failed):
        (ROOT / "docs/performance.svg").write_text(chart.draw(table.figures))


with open_rig() as rig:
    if options.against:
        beside_revision(rig, options.against)
    else:
        beside_peers(rig)
if failed:
    sys.exit(f"failed: {', '.join(failed)}")
