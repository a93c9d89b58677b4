"""Taking turns at measuring, and reporting medians against targets."""

import os
import statistics

ROUNDS = int(os.environ.get("ROUNDS", "3"))
PEERS = {"openai SDK", "anthropic SDK", "bare aiohttp loop", "LiteLLM proxy", "llm"}
PEERS |= {"TensorZero", "vllm-router"}


class Table:
    has_peers = True
    rounds = ROUNDS

    def __init__(self):
        self.figures = {}
        self.missed = []

    def wanted(self, contenders):
        return {n: each for n, each in contenders.items() if self.has_peers or n not in PEERS}

    def compare(self, title, unit, contenders, rounds=ROUNDS):
        """Call each contender once per round, and return the median of each by name."""
        samples = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, measure in contenders.items():
                samples[name].append(measure())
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
