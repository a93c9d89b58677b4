"""Taking turns at measuring, and reporting medians against targets."""

import concurrent.futures
import os
import statistics

ROUNDS = int(os.environ.get("ROUNDS") or 3)
PEERS = {"openai SDK", "anthropic SDK", "bare aiohttp loop", "LiteLLM proxy", "llm"}
PEERS |= {"TensorZero", "vllm-router"}


def at_once(actions, most=None):
    with concurrent.futures.ThreadPoolExecutor(most or len(actions)) as pool:
        return [future.result() for future in [pool.submit(action) for action in actions]]


class Table:
    has_peers = True
    rounds = cpu_rounds = brief_rounds = ROUNDS

    def __init__(self):
        self.figures = {}
        self.missed = []

    def wanted(self, contenders):
        return {n: each for n, each in contenders.items() if self.has_peers or n not in PEERS}

    def take(self, measure, *, alone=False):
        """Take one sample. Another revision's is taken at the same moment, unless `alone`."""
        return measure()

    def compare(self, title, unit, contenders, rounds=None, *, together=False, alone=False):
        """Call each contender once per round, and return the median of each by name.

        They take turns, unless they are to run `together`, which calls for a shared rig.
        """
        contenders = self.wanted(contenders)
        samples = {name: [] for name in contenders}
        for _ in range(rounds or (self.rounds if alone else self.cpu_rounds)):
            if together and self.has_peers:
                figures = at_once(contenders.values())
            else:
                figures = [self.take(each, alone=alone) for each in contenders.values()]
            for values, figure in zip(samples.values(), figures, strict=True):
                values.append(figure)
        return self.show(title, unit, samples)

    def show(self, title, unit, samples):
        print(f"\n{title} ({unit})")
        medians = self.figures[title] = {}
        for name, values in samples.items():
            medians[name] = statistics.median(values)
            spread = f"{min(values):.4g} to {max(values):.4g}" if len(values) > 1 else "one run"
            print(f"  {name:<34}{medians[name]:>10.4g}   {spread}", flush=True)
        return medians

    def target(self, what, value, *, least=None, most=None):
        met = value >= least if most is None else value <= most
        goal = f"at least {least:g}" if most is None else f"at most {most:g}"
        line = f"{what}: {value:.3g}, wanted {goal}"
        print(f"  {'met   ' if met else 'MISSED'} {line}", flush=True)
        if not met:
            self.missed.append(line)
