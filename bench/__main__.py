"""`python -m bench [--against REVISION] [SCENARIO…]`: measure, and say what fell short."""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys

from bench import against, chart, gateways, library, scheduling, service, teams
from bench.rig import LITELLM, ROOT, open_rig
from bench.table import Table

scenarios = {
    each.__name__: each
    for part in (library, scheduling, service, gateways, teams)
    for each in part.SCENARIOS
}
parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("--against", metavar="REVISION", help="compare with it, and not with peers")
parser.add_argument("only", nargs="*", metavar="SCENARIO")
options = parser.parse_args()
if unknown := set(options.only) - set(scenarios):
    sys.exit(f"no such scenario: {', '.join(unknown)}; choose from {', '.join(scenarios)}")
chosen = [scenarios[name] for name in options.only or scenarios]

if options.against:
    against.compare(options.against, chosen)
    sys.exit()

if gateways.gateways in chosen and not gateways.has_only_loopback():
    argv = gateways.in_isolation([sys.executable, "-m", "bench", *sys.argv[1:]])
    os.execvp(argv[0], argv)

packages = ("trio", "httpx", "msgspec", "openai", "anthropic", "aiohttp", "uvloop", "llm")
versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
ask = "import importlib.metadata as m, sys; print(sys.argv[1], m.version(sys.argv[1]))"
for name, python in [
    ("litellm", LITELLM.with_name("python")),
    ("tensorzero", gateways.GATEWAYS / "python"),
    ("vllm-router", gateways.GATEWAYS / "python"),
]:
    if python.exists():
        versions.append(subprocess.check_output([python, "-c", ask, name], text=True).strip())
print(f"Python {platform.python_version()}", *versions, sep=", ")

table = Table()
with open_rig() as rig:
    for scenario in chosen:
        scenario(rig.measuring(ROOT), table)
print(f"\nTargets missed: {len(table.missed)}", *table.missed, sep="\n  ")
if not options.only:
    (ROOT / "docs/performance.svg").write_text(chart.draw(table.figures))
