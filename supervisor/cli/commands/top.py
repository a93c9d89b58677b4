"""`top`, and the frames that it draws from the daemon's status."""

import contextlib
import os
import select
import termios
import time
import tty
from collections.abc import Callable, Iterator

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from supervisor.cli import options, wording
from supervisor.cli.destination import Destination
from supervisor.cli.tables import Cell, make_console, state, table
from supervisor.cli.terminal import STDIN, STDOUT, is_live, one_line, print_json
from supervisor.control.client_protocol import Reply


@click.command(epilog=options.examples("streamsup top", "streamsup top --json | jq .upstreams"))
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    metavar="SECONDS",
    default=1.0,
    help="The time between two looks. [1]",
)
@click.option("--once", is_flag=True, help="Print one frame, as in a pipe.")
@options.as_json
@options.daemon
def top(interval: float, once: bool, as_json: bool, destination: Destination) -> None:
    """Watch the live streams, and see why one is quiet.

    QUIET is the age of the last event, THINK the seconds of the think budget that are spent, and
    DEADLINE the clock that will expire first. Press q to leave.
    """
    console, statuses = make_console(), _statuses(destination)
    status = next(statuses)
    if once or as_json or not is_live(STDOUT):
        if status["streams"]:
            # A rate takes two looks.
            time.sleep(interval)
            status = next(statuses)
        if as_json:
            print_json(status)
        else:
            console.print(_frame(status, console.width))
        return

    with (
        _keyboard() as wait_for_quit,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(_frame(status, console.width, console.height), refresh=True)
            if wait_for_quit(interval):
                return
            status = next(statuses)


def _statuses(destination: Destination) -> Iterator[Reply]:
    earlier: tuple[Reply, float] | None = None
    while True:
        with destination.connect() as client:
            status = client.request("status")
        now = time.monotonic()
        if earlier is not None:
            _add_rates(status, earlier[0], now - earlier[1])
        earlier = status, now
        yield status


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits some seconds for a key, and says whether that was q."""
    keys = [STDIN] if os.isatty(STDIN) else []

    def wait_for_quit(seconds: float) -> bool:
        pressed = select.select(keys, [], [], seconds)[0]
        return bool(pressed) and os.read(STDIN, 64)[:1] in (b"q", b"Q", b"")

    with contextlib.ExitStack() as stack:
        if keys:
            stack.callback(termios.tcsetattr, STDIN, termios.TCSADRAIN, termios.tcgetattr(STDIN))
            tty.setcbreak(STDIN)
        yield wait_for_quit


_UPSTREAM_ROWS, _NODE_ROWS = 8, 4

# The columns that appear only from a certain width on.
_NEEDS_WIDTH = {"UPSTREAM": 96, "AGE": 104, "USER": 120, "MODEL": 130}


def _add_rates(status: Reply, earlier: Reply, seconds: float) -> None:
    """Give each stream a `rate`, in chunks a second. Most servers send a chunk per token."""
    before = {stream["id"]: stream["seq"] for stream in earlier["streams"]}
    for stream in status["streams"]:
        if stream["id"] in before:
            stream["rate"] = (stream["seq"] - before[stream["id"]]) / seconds
        elif 0 < stream["age"] <= seconds:
            stream["rate"] = stream["seq"] / stream["age"]
        else:
            stream["rate"] = None


def _frame(status: Reply, width: int, height: int | None = None) -> RenderableType:
    busiest = sorted(status["upstreams"].items(), key=lambda item: _is_quiet(item[1]))
    upstreams = [row for item in busiest for row in _upstream(*item)]
    upstreams = upstreams[: max(_UPSTREAM_ROWS, height // 3) if height else None]
    troubled = sorted(status.get("nodes", ()), key=lambda node: node["state"] == "up")
    nodes = list(map(_node, troubled))[: max(_NODE_ROWS, height // 5) if height else None]
    parts: list[RenderableType] = [
        _summary(status),
        *(Text(one_line(problem), "red", no_wrap=True) for problem in status["problems"]),
        "",
        *([table(nodes, numbers={"PID", "RUNNING", "QUEUED"}, elastic={"NODE"}), ""] * bool(nodes)),
        table(upstreams, numbers={"ACTIVE", "LIMIT", "QUEUED"}, elastic={"UPSTREAM", "STATE"}),
        "",
    ]
    # Beside `parts`: the tables' rows, the streams' heading, and the count of those left out.
    room = None if height is None else max(1, height - len(parts) - len(upstreams + nodes) - 2)
    rows = [_stream(stream, width) for stream in status["streams"][:room]]
    if not rows:
        return Group(*parts, Text("No live streams.", "dim"))
    elastic = {"LABEL", "UPSTREAM", "USER", "MODEL"}
    parts.append(table(rows, numbers={"TOK/S", "QUIET", "AGE"}, elastic=elastic))
    if (hidden := status["running"] + status["queued"] - len(rows)) > 0:
        parts.append(Text(f"and {hidden:,} more", "dim"))
    return Group(*parts)


def _is_quiet(upstream: Reply) -> bool:
    is_well = all(replica["health"] == "up" for replica in upstream.get("replicas", ()))
    return is_well and not any(upstream[key] for key in ("active", "queued", "held", "cooldown"))


def _summary(status: Reply) -> Text:
    figures = (
        f"  {status['running']:,} running, {status['queued']:,} queued,"
        f" {wording.count(status['open_connections'], 'connection')},"
        f" {status['memory_bytes'] / 1e6:.1f} MB held"
    )
    if nodes := status.get("nodes"):
        figures = figures.replace(
            " queued,", f" queued on {wording.count(len(nodes), 'node')}; here"
        )
    draining = "  draining" if status["draining"] else ""
    return Text.assemble(("streamsup", "bold"), figures, (draining, "yellow"), no_wrap=True)


def _node(node: Reply) -> dict[str, Cell]:
    return {
        "NODE": node["host"] + (" (this one)" if node["is_this_one"] else ""),
        "PID": str(node["pid"]),
        "STATE": state(node["state"]),
        "RUNNING": None if node["running"] is None else f"{node['running']:,}",
        "QUEUED": None if node["queued"] is None else f"{node['queued']:,}",
    }


def _upstream(name: str, upstream: Reply) -> Iterator[dict[str, Cell]]:
    """Its row, and one for each replica if it has several. An older daemon tells of none."""
    replicas = upstream.get("replicas", [])
    notes = [f"rate limited for {wording.span(upstream['held'])}"] if upstream["held"] else []
    if pace := upstream.get("pace"):
        notes.append(f"paced at {pace:.1f}/s" if pace >= 1 else f"paced at {pace * 60:.1f}/min")
    if waiting := upstream.get("waiting"):
        notes.append("waiting for " + ", ".join(waiting))
    yield _load(name, upstream | replicas[0] if len(replicas) == 1 else upstream, notes)
    for number, replica in enumerate(replicas if len(replicas) > 1 else ()):
        yield _load(f"{name}[{number}]", replica, [])


def _load(name: str, load: Reply, notes: list[str]) -> dict[str, Cell]:
    if load["cooldown"]:
        notes = [f"cooling down for {wording.span(load['cooldown'])}", *notes]
    return {
        "UPSTREAM": name,
        "HEALTH": state(load["health"]) if "health" in load else None,
        "ACTIVE": f"{load['active'] + load.get('elsewhere', 0):,}",
        "LIMIT": f"{load['limit']:,}" if load.get("limit") else None,
        "QUEUED": f"{load['queued']:,}" if "queued" in load else None,
        "STATE": Text("; ".join(notes), "yellow") if notes else Text("open", "green"),
    }


def _stream(stream: Reply, width: int) -> dict[str, Cell]:
    rate, phase = stream.get("rate"), state(wording.phase(stream))
    phase.truncate(width // 4, overflow="ellipsis")
    row: dict[str, Cell] = {
        "ID": stream["id"][: 6 if width < 96 else 8],
        "LABEL": stream["label"],
        "USER": wording.user_name(stream["owner"]),
        "UPSTREAM": stream["upstream"],
        "MODEL": stream["model"],
        "PHASE": phase,
        "AGE": wording.span(stream["age"]),
        "TOK/S": None if rate is None else f"{rate:.0f}",
        "QUIET": wording.span(stream["last_event"]),
        "THINK": _budget(stream["think"], stream["think_limit"], max(6, min(20, width // 12))),
        "DEADLINE": stream["clock"] and f"{stream['clock']} {wording.span(stream['deadline'])}",
    }
    return {name: cell for name, cell in row.items() if width >= _NEEDS_WIDTH.get(name, 0)}


def _budget(spent: float, limit: float | None, width: int) -> Cell:
    if limit is None:
        return wording.span(spent) if spent else None
    share = min(1.0, spent / limit)
    filled = round(share * width)
    full, empty = "■·" if (os.device_encoding(STDOUT) or "utf").lower().startswith("utf") else "#."
    colour = "red" if share > 0.8 else "yellow" if share > 0.5 else "cyan"
    return Text.assemble(
        (full * filled, colour), (empty * (width - filled), "dim"), f" {spent:.0f}/{limit:g}"
    )
