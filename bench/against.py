"""The working tree beside an earlier revision, in the same run."""

import collections
import math
import statistics
import time

from bench import scheduling
from bench.library import CAPACITY, aio, guard, sync
from bench.rig import ROOT, export, open_rig
from bench.table import ROUNDS, Table

TOLERANCE = 0.05

# A difference that small needs many rounds to show, so a quick scenario gets more of them.
MOST_ROUNDS = 5 * ROUNDS
SECONDS = 30 * ROUNDS


class Samples(Table):
    """Takes one sample of each of our rows whenever a scenario runs, and prints nothing."""

    has_peers = False
    rounds = 1

    def __init__(self):
        self.tables = collections.defaultdict(lambda: collections.defaultdict(list))

    def compare(self, title, unit, contenders, rounds=None):
        return super().compare(title, unit, self.wanted(contenders), self.rounds)

    def show(self, title, unit, samples):
        for name, values in samples.items():
            self.tables[title, unit][name] += values
        # Scenarios go on to work out their targets, for which no figure is needed here.
        return collections.defaultdict(lambda: math.nan, dict.fromkeys(samples, math.nan))

    def target(self, what, value, *, least=None, most=None):
        """Targets are judged beside the peers."""


def compare(revision, scenarios):
    old_code, worse = export(revision), []
    print(f"The working tree in {ROOT}, against {revision} in {old_code}")
    with open_rig() as rig:
        rigs = rig.measuring(old_code), rig.measuring(ROOT)
        for scenario in scenarios:
            if (scenario in (*scheduling.SCENARIOS, guard) and not rigs[0].has_replicas()) or (
                scenario in (aio, sync) and not (old_code / "supervisor/bridge.py").exists()
            ):
                print(f"\nLeft out: {scenario.__name__}, as {revision} lacks what it measures")
                continue
            old, new = take_turns(scenario, rigs)
            for (title, unit), rows in new.tables.items():
                print(f"\n{title} ({unit})\n  {'':<30}{revision:>28.26}{'working tree':>28}  ratio")
                for name, values in rows.items():
                    before = old.tables[title, unit][name]
                    ratio = ratio_of(statistics.median(values), statistics.median(before))
                    loss = 1 - ratio if title == CAPACITY else ratio - 1
                    verdict = "WORSE" if loss > TOLERANCE else "ok"
                    figures = f"{summary(before):>28}{summary(values):>28}"
                    print(f"  {name:<30}{figures}{ratio:>7.3f}  {verdict}", flush=True)
                    if loss > TOLERANCE:
                        worse.append(f"{title} ({unit}), {name}: {ratio:.3f}")
    print(f"\nRows more than {TOLERANCE:.0%} worse: {len(worse)}", *worse, sep="\n  ")


def take_turns(scenario, rigs):
    samples = [Samples() for _ in rigs]
    turns, deadline = list(zip(rigs, samples, strict=True)), time.monotonic() + SECONDS
    for done in range(MOST_ROUNDS):
        if done >= ROUNDS and time.monotonic() > deadline:
            break
        for rig, table in turns:
            scenario(rig, table)
        # So that neither always goes first.
        turns.reverse()
    return samples


def ratio_of(new, old):
    if not old:
        return math.inf if new else 1
    return new / old


def summary(values):
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
