"""The working tree beside an earlier revision.

A scenario runs for both at once, in two threads that meet at each sample.
"""

import collections
import contextlib
import functools
import math
import statistics
import threading

from bench.library import CAPACITY
from bench.rig import Lacking
from bench.table import ROUNDS, Table, at_once

TOLERANCE = 0.05


class Side(Table):
    """Keeps one revision's samples of our rows, and prints nothing."""

    has_peers = False
    # A difference of 5% takes more rounds to show, and yet more if a sample is over in a moment.
    cpu_rounds, brief_rounds = 2 * ROUNDS - 1, 7 * ROUNDS

    def __init__(self, number, meeting, ended):
        self.tables = {}
        self._number, self._meeting, self._ended, self._taken = number, meeting, ended, 0

    def play(self, scenario, rig):
        # The meeting breaks when the other side fails, and that side says why.
        with contextlib.suppress(threading.BrokenBarrierError):
            try:
                scenario(rig, self)
            except BaseException:
                self._meeting.abort()
                raise
            self._ended.set()
            self._meeting.wait()

    def take(self, measure, *, alone=False):
        self._meeting.wait()
        if self._ended.is_set():
            raise Lacking
        # AB BA BA AB…, so that neither goes first more often, whatever the number of rows.
        own_turn = (self._number + self._taken.bit_count()) % 2 if alone else 0
        self._taken += 1
        for turn in (0, 1):
            if turn == own_turn:
                sample = measure()
            self._meeting.wait()
        return sample

    def show(self, title, unit, samples):
        self.tables[title, unit] = samples
        # Scenarios go on to work out their targets, for which no figure is needed here.
        return collections.defaultdict(lambda: math.nan, dict.fromkeys(samples, math.nan))

    def target(self, what, value, *, least=None, most=None):
        """Targets are judged beside the peers."""


def compare(scenario, revision, rigs):
    """Print the scenario's rows for the old and the new rig, and return those that got worse."""
    meeting, ended, worse = threading.Barrier(2), threading.Event(), []
    old, new = sides = [Side(number, meeting, ended) for number in (0, 1)]
    at_once([functools.partial(s.play, scenario, r) for s, r in zip(sides, rigs, strict=True)])
    for (title, unit), rows in old.tables.items():
        print(f"\n{title} ({unit})\n  {'':<30}{revision:>28.26}{'working tree':>28}  ratio")
        for name, before in rows.items():
            after = new.tables[title, unit][name]
            ratio = statistics.median(map(ratio_of, after, before))
            loss = 1 - ratio if title == CAPACITY else ratio - 1
            verdict = "WORSE" if loss > TOLERANCE else "ok"
            print(f"  {name:<30}{summary(before):>28}{summary(after):>28}{ratio:>7.3f}  {verdict}")
            if loss > TOLERANCE:
                worse.append(f"{title} ({unit}), {name}: {ratio:.3f}")
    return worse


def ratio_of(new, old):
    if not old:
        return math.inf if new else 1
    return new / old


def summary(values):
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
