"""What the daemon has run: `ps`, `show` and `usage`."""

import shlex
import time
from collections.abc import Iterator

import click
from rich.table import Table
from rich.text import Text

from supervisor.cli import exits, options, wording
from supervisor.cli.destination import BlockingClient, Destination
from supervisor.cli.tables import Cell, TrimmedTable, make_console, state, table
from supervisor.cli.terminal import harmless, note, one_line, print_json
from supervisor.control.client_protocol import Reply

# The most that the daemon gives at a time.
_MOST_LIVE = 10_000
_PAGE = 1000

_WIDE = 110

# What a daemon leaves out if it has not been restarted since an upgrade.
_WITHOUT_COST = {"cache_write_tokens": None, "cost": None, "cost_unknown": 0, "cost_estimated": 0}


@click.command(epilog=options.examples("streamsup ps", "streamsup ps -n 0 --json | jq -r .id"))
@click.option(
    "-n",
    "--last",
    type=click.IntRange(min=0),
    metavar="N",
    default=20,
    help="How many ended streams to list. [20]",
)
@click.option("-a", "--all", "everything", is_flag=True, help="List every ended stream.")
@options.as_json
@options.daemon
def ps(last: int, everything: bool, as_json: bool, destination: Destination) -> None:
    """List the live streams, and then the latest that ended."""
    with destination.connect() as client:
        live = client.request("status", limit=_MOST_LIVE)["streams"]
        ended = _ended(client, None if everything else last)
    if len(live) == _MOST_LIVE:
        note(f"only the first {_MOST_LIVE:,} live streams are listed")
    # A stream can end between the two questions.
    over = {stream["id"] for stream in ended}
    streams = [stream for stream in live if stream["id"] not in over] + ended
    if as_json:
        print_json(*streams)
    elif not streams:
        note("no streams; start one with `streamsup submit`")
    else:
        console = make_console()
        rows = [_row(stream, wide=console.width >= _WIDE) for stream in streams]
        elastic = {"USER", "UPSTREAM", "MODEL", "LABEL"}
        console.print(table(rows, numbers={"AGE", "TOOK", "TOKENS"}, elastic=elastic))


def _ended(client: BlockingClient, most: int | None) -> list[Reply]:
    streams: list[Reply] = []
    before = None
    while limit := _PAGE if most is None else min(_PAGE, most - len(streams)):
        page = client.request("list", limit=limit, before=before)
        streams += page["streams"]
        if (before := page["next"]) is None:
            break
    return streams


def _row(stream: Reply, *, wide: bool) -> dict[str, Cell]:
    end = stream.get("end")
    row: dict[str, Cell] = {
        "ID": stream["id"] if wide else stream["id"][:8],
        "STATE": state(exits.outcome(end) if end else wording.phase(stream)),
        "AGE": wording.span(time.time() - stream["created"] if end else stream["age"]),
        "TOOK": wording.span(end["timings"]["total"]) if end and exits.was_timed(end) else None,
        "TOKENS": end and end["usage"] and f"{end['usage']['output_tokens']:,}",
        "USER": wording.user_name(stream["owner"]),
        "UPSTREAM": stream["upstream"],
        "MODEL": stream["model"],
        "LABEL": stream["label"],
    }
    if not wide:
        del row["TOKENS"], row["MODEL"]
    return row


_TIMINGS = ("queued", "first_token", "think", "total")


@click.command(
    epilog=options.examples("streamsup show 3fa9", "streamsup show 3fa9 --json | jq .end.usage")
)
@options.one_id
@options.as_json
@options.daemon
def show(id: str | None, as_json: bool, destination: Destination) -> None:
    """Show one stream: its attempts, its prompt and its answer.

    With no ID, it is your latest stream.
    """
    with destination.connect() as client:
        stream = client.request("show", id=id)
    if as_json:
        print_json(stream)
        return

    console = make_console()
    facts = Table.grid(padding=(0, 2))
    for name, value in _facts(stream):
        if value:
            facts.add_row(Text(name, "bold"), value if isinstance(value, Text) else one_line(value))
    console.print(TrimmedTable(facts))
    if timeline := stream["end"] and stream["end"]["timeline"]:
        rows = [_attempt(number, attempt) for number, attempt in enumerate(timeline, 1)]
        console.print()
        console.print(table(rows, numbers={"AT", "TOOK"}, elastic={"UPSTREAM", "MODEL"}))
    for heading, text in _content(stream):
        if text:
            console.print(f"\n{heading}", style="bold")
            console.print(harmless(text), soft_wrap=True)


def _facts(stream: Reply) -> Iterator[tuple[str, Cell]]:
    end = stream["end"]
    yield "id", stream["id"]
    yield "state", state(exits.outcome(end) if end else stream["state"])
    yield "detail", end and end["detail"]
    yield "label", stream["label"]
    yield "user", wording.user_name(stream["owner"])
    yield "upstream", stream["upstream"]
    yield "model", stream["model"]
    yield "created", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(stream["created"]))
    if end:
        timings = (f"{name} {wording.span(end['timings'][name])}" for name in _TIMINGS)
        if exits.was_timed(end):
            yield "timings", ", ".join(timings).replace("_", " ")
        counts = (f"{end['usage'].get(f'{kind}_tokens', 0):,} {kind}" for kind in wording.TOKENS)
        yield "tokens", ", ".join(counts).replace("_", " ") if end["usage"] else "unknown"
        yield "cost", wording.dollars(end.get("cost"), is_estimate=end.get("cost_estimated", False))
        for sink, error in end["sink_errors"].items():
            yield "sink error", f"{sink}: {error}" if error else sink
    if stream["result"] is None:
        yield "content", "not kept, or expired"


def _attempt(number: int, attempt: Reply) -> dict[str, Cell]:
    reason = attempt["reason"]
    if reason == "http":
        reason = f"HTTP {attempt['http_status']}"
    return {
        "TRY": str(number),
        "AT": wording.span(attempt["started"]),
        "TOOK": wording.span(attempt["duration"]),
        "UPSTREAM": attempt["upstream"],
        "MODEL": attempt["model"],
        "ENDED": Text(one_line(reason), "red") if reason else state("completed"),
        "REQUEST ID": attempt["request_id"],
    }


def _content(stream: Reply) -> Iterator[tuple[str, str | None]]:
    request, result = stream["request"] or {}, stream["result"] or {}
    yield "System", request.get("system")
    yield "Prompt", request.get("prompt")
    for message in request.get("messages", ()):
        content = message.get("content")
        if isinstance(content, list):
            content = "\n".join(map(_part, content))
        yield message["role"].title(), content
    yield "Reasoning", result.get("reasoning")
    yield "Answer", result.get("text")
    yield "Refusal", result.get("refusal")
    sources = (filter(None, [s["title"], s["url"]]) for s in result.get("citations", ()))
    yield "Sources", "\n".join(map(" ".join, sources))
    for call in result.get("tool_calls", ()):
        yield "Tool call", f"{call['name']}({call['arguments']})"


def _part(part: object) -> str:
    match part:
        case {"text": str(text)}:
            return text
        case {"type": kind}:
            return f"[{kind}]"
    return str(part)


@click.command(epilog=options.examples("streamsup usage --by user --since 7d"))
@click.option(
    "--by",
    type=click.Choice(["user", "upstream", "model", "label"]),
    default="upstream",
    help="What to group by. [upstream]",
)
@click.option("--since", metavar="TIME", default="30d", help="How far back to go. [30d]")
@click.option("--after", metavar="NAME", help="Only the names that sort after this one.")
@options.as_json
@options.daemon
def usage(by: str, since: str, after: str | None, as_json: bool, destination: Destination) -> None:
    """Add up the tokens that ended streams used, and their cost.

    Input includes the cache's reads and writes, and output the reasoning tokens.
    """
    with destination.connect() as client:
        page = {} if after is None else {"after": after}
        reply = client.request("usage", by=by, since=since, **page)
    groups = [group if "cost" in group else group | _WITHOUT_COST for group in reply["groups"]]
    if by == "user":
        groups = [g | {"name": wording.user_name(g["name"]), "owner": g["name"]} for g in groups]
    if as_json:
        print_json(*groups)
    elif groups:
        _print_usage(by, groups)
        if by == "user":
            _print_budgets(reply.get("budgets", []))
    else:
        note(f"no stream has ended in the last {since}" + (" under a later name" if page else ""))
    if groups and (last := groups[-1].get("after")) is not None:
        note(f"too many to list: the last line adds up the rest; see --after {shlex.quote(last)}")


def _print_usage(by: str, groups: list[Reply]) -> None:
    rows = [{by.upper(): group["name"], **_figures(group)} for group in groups]
    is_priced = any(group["cost"] is not None for group in groups)
    has_writes = any(group["cache_write_tokens"] for group in groups)
    for row in rows:
        if not has_writes:
            del row["CACHE WRITE"]
        if not is_priced:
            del row["COST"]
    console = make_console()
    console.print(table(rows, numbers=_figures(groups[0]), elastic={by.upper()}))
    notes = {"unknown": "reported no usage; + marks a total that lacks some"}
    if is_priced:
        notes["cost_unknown"] = "had no price, or met a crash; + marks a cost that lacks some"
        notes["cost_estimated"] = "ended before the usage came; ~ marks a cost with estimates"
    counts = {words: sum(group[name] for group in groups) for name, words in notes.items()}
    if lines := [f"{wording.count(n, 'stream')} {words}." for words, n in counts.items() if n]:
        console.print("\n".join(["", *lines]), style="dim")


def _print_budgets(budgets: list[Reply]) -> None:
    rows: list[dict[str, Cell]] = [
        {
            "KEY": budget["owner"],
            "BUDGET": f"{wording.dollars(budget['limit'])} a {budget['period']}",
            "SPENT": wording.dollars(budget["spent"]),
            "RENEWS IN": wording.span(budget["renews"] - time.time()),
        }
        for budget in budgets
    ]
    if rows:
        (console := make_console()).print()
        console.print(table(rows, numbers={"SPENT", "RENEWS IN"}, elastic={"KEY"}))


def _figures(group: Reply) -> dict[str, Cell]:
    figures: dict[str, Cell] = {n.upper(): f"{group[n]:,}" for n in ("streams", "completed")}
    for kind in wording.TOKENS:
        tokens, mark = group[f"{kind}_tokens"], "+" if group["unknown"] else ""
        heading = kind.upper().replace("_", " ")
        figures[heading] = "unknown" if tokens is None else f"{tokens:,}{mark}"
    cost = wording.dollars(group["cost"], is_estimate=group["cost_estimated"] > 0)
    return figures | {"COST": cost + "+" * (0 < group["cost_unknown"] < group["streams"])}
