"""A workload, and what a reader reports of it."""

import dataclasses
import functools
import re
import time
from pathlib import Path

TOKEN = "sk-bench-token"
AUTH = {"authorization": f"Bearer {TOKEN}"}


@dataclasses.dataclass(frozen=True)
class Load:
    """`streams` tasks, each of which makes `requests` requests in turn, of `events` events."""

    url: str
    events: int
    streams: int = 1
    requests: int = 1
    rate: int = 0
    size: int = 0
    cjk: int = 0
    padding: int = 0
    # Earlier turns of an agent, each a tool call and its result, of 4 kB.
    turns: int = 0
    dialect: str = "openai"
    model: str = "m"
    ca_file: str | None = None
    sinks: int = 0
    store: bool = False
    delays: bool = False
    guard: bool = True
    # The request has a tool, and the answer ends with a call of it, in 20 pieces.
    tool: bool = False
    # The request has a schema, and the texts are inside a JSON object.
    schema: bool = False
    # The server has been warmed up, and is to get nothing but this load.
    is_warm: bool = False

    @functools.cached_property
    def prompt(self):
        order = f"events={self.events} rate={self.rate} size={self.size} cjk={self.cjk}"
        return f"{order} tool={self.tool:d} schema={self.schema:d}." + "x" * self.padding

    @property
    def total(self):
        """The texts and tool calls that must arrive."""
        return self.streams * self.requests * (self.events + self.tool + 2 * self.schema)

    def warm_up(self):
        return dataclasses.replace(
            self, events=20, streams=2, requests=5, rate=0, size=0, padding=0, delays=False
        )


class Tally:
    """Counts the texts that arrive and, if asked, how long after they were sent."""

    def __init__(self, load):
        self.count = 0
        self._load = load
        self._delays = []
        # The first second is the opening of every connection at once.
        self._from = time.monotonic_ns() // 1000 + 1_000_000 if load.delays else None
        self._memory = peak_memory()
        self._cpu, self._wall = time.process_time(), time.monotonic()

    def add(self, text):
        self.count += 1
        if self._from and (now := time.monotonic_ns() // 1000) > self._from:
            self._delays.append(now % 10**12 - int(text))

    def report(self):
        cpu, wall = time.process_time() - self._cpu, time.monotonic() - self._wall
        if self.count != self._load.total:
            raise AssertionError(f"{self.count} of {self._load.total} chunks arrived")
        return {
            "cpu": cpu,
            "wall": wall,
            "p99_ms": p99(self._delays) / 1000,
            "grew": peak_memory() - self._memory,
        }


def cpu_of(pid):
    """Seconds, from the clock of `clock_getcpuclockid`: /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def peak_memory(pid="self"):
    # Not getrusage, whose peak starts from that of the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def p99(values):
    return sorted(values)[len(values) * 99 // 100] if values else 0
