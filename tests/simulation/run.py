"""`python -m tests.simulation.run SEEDS`: a count of seeds from 0, or a range such as 17-17."""

import multiprocessing
import os
import signal
import sys
import traceback

from tests.simulation.checks import complaints
from tests.simulation.play import Play

# Seconds of CPU, after which a seed is taken to be spinning within one instant.
LONGEST_PLAY = 60


def judge(seed):
    """What is wrong with `seed`, in lines that name it."""
    try:
        found = complaints(Play(seed))
    except Exception:
        found = [traceback.format_exc()]
    return [f"seed {seed}: {complaint}" for complaint in found]


def _judge_in_time(seed):
    def give_up(*_):
        raise TimeoutError(f"still playing after {LONGEST_PLAY} s")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, LONGEST_PLAY)
    try:
        return judge(seed)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(argument):
    first, is_range, last = argument.partition("-")
    seeds = range(int(first), int(last) + 1) if is_range else range(int(first))
    failed = 0
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        for played, found in enumerate(pool.imap(_judge_in_time, seeds), 1):
            failed += bool(found)
            for line in found:
                print(line, flush=True)
            if played % 100 == 0 or played == len(seeds):
                print(f"{played} of {len(seeds)} seeds played, {failed} failed", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
