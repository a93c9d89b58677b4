"""The daemon under thousands of live streams.

Their clients are one bare epoll loop, as they must share the other core with the upstream.
"""

import functools
import json
import os
import re
import select
import socket
import sys
import time

from bench.load import TOKEN, cpu_of, p99, peak_memory

STREAMS, RATE = int(os.environ.get("CROWD") or 5000), 10
OPENED_PER_SECOND, SECONDS = 1000, 10
STAMP = re.compile(rb'"(?:text|content)":"(\d{12})"')
# A core that is busier than this may have been the limit.
BUSY = 90


def crowd(rig, table):
    def measure(door):
        with rig.daemon(http=True) as daemon:
            pids, memory = [daemon.process.pid, rig.generator.pid], daemon.memory()
            order = [getattr(daemon, door), STREAMS, *pids]
            report = rig.run(__name__, "watch", order, is_client=True)
            peak = peak_memory(daemon.process.pid)
            return report | {"peak": peak / 2**20, "each": (peak - memory) / STREAMS / 1024}

    with rig.sharing() as rig:
        reports = {
            name: table.take(functools.partial(measure, door), alone=True)
            for name, door in [("socket", "socket"), ("HTTP door", "url")]
        }
    for key, what, unit in [
        ("cost", "CPU", "µs of the daemon's per chunk"),
        ("daemon", "the daemon's core", "% busy"),
        ("peak", "memory", "MiB at the peak"),
        ("each", "memory per stream", "KiB"),
        ("p99", "p99 delay", "ms"),
    ]:
        table.show(
            f"{STREAMS:,} live streams, {what}", unit, {n: [r[key]] for n, r in reports.items()}
        )
    for name, report in reports.items():
        is_limit = report["load"] > BUSY or (report["arrived"] < 99 and report["daemon"] < BUSY)
        print(
            f"  {name}: {report['arrived']:.1f}% of the chunks arrived, and the upstream and the"
            f" clients took {report['load']:.0f}% of their core"
            + ": THE LOAD MAY HAVE BEEN THE LIMIT"
            * is_limit
        )


SCENARIOS = (crowd,)


def connect(address):
    prompt = f"events=1000000 rate={RATE}"
    if not address.startswith("http://"):
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(address)
        sock.sendall(json.dumps({"op": "submit", "prompt": prompt}).encode() + b"\n")
        return sock
    host = address.removeprefix("http://")
    body = json.dumps(
        {"model": "m", "stream": True, "messages": [{"role": "user", "content": prompt}]}
    )
    sock = socket.create_connection(host.split(":"))
    sock.sendall(
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {TOKEN}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    return sock


def watch(address, streams, daemon, generator):
    """Open the streams, and measure from a second after the last one's first chunk."""

    def read_for(seconds):
        delays, until = [], time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            for descriptor, _ in poll.poll(left):
                data = os.read(descriptor, 65536)
                assert data, "the daemon closed a stream"
                now = time.monotonic_ns() // 1000 % 10**12
                for stamp in STAMP.findall(data):
                    delays.append(now - int(stamp))
                    live.add(descriptor)
        return delays

    def clocks():
        return time.monotonic(), cpu_of(daemon), cpu_of(generator) + time.process_time()

    poll, sockets, live, deadline = select.epoll(), [], set(), time.monotonic() + 60
    while len(live) < streams:
        assert time.monotonic() < deadline, f"only {len(live)} streams began"
        for _ in range(min(streams - len(sockets), OPENED_PER_SECOND // 50)):
            sockets.append(connect(address))
            poll.register(sockets[-1], select.EPOLLIN)
        read_for(1 / 50)
    read_for(1)
    before, delays, after = clocks(), read_for(SECONDS), clocks()
    wall, cpu, load = (late - early for early, late in zip(before, after, strict=True))
    return {
        "cost": cpu / len(delays) * 1e6,
        "daemon": cpu / wall * 100,
        "load": load / wall * 100,
        "arrived": len(delays) / (streams * RATE * wall) * 100,
        "p99": p99(delays) / 1000,
    }


if __name__ == "__main__":
    print(json.dumps(watch(*json.loads(sys.argv[2]))))
