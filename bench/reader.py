"""Runs one reader on one load in this process, and prints its report."""

import json
import sys

from bench.load import Load

if __name__ == "__main__":
    side, name = sys.argv[1].split(".")
    load = Load(**json.loads(sys.argv[2]))
    if side == "threads":
        from bench import threads

        report = getattr(threads, name)(load)
    elif side == "ours":
        import trio

        from bench import ours

        report = trio.run(getattr(ours, name), load)
    else:
        import uvloop

        from bench import peers

        report = uvloop.run(getattr(peers, name)(load))
    print(json.dumps(report))
