"""`usage` when there are more groups than a reply holds."""

import json

import pytest

from tests.cli.running import streamsup
from tests.daemon.scripted import finished
from tests.journal.test_file import execute


async def with_labels(daemon, mock, count, label):
    """Start with one unlabelled stream, and `count` copies. `label` is SQL, in terms of `i`."""
    await daemon.start(mock.url)
    id = await finished(daemon, "say a b")
    await daemon.stop()
    same = "owner, detached, created, state, ended, status, input_tokens, output_tokens"
    execute(
        daemon.state_dir / "journal.db",
        f"WITH RECURSIVE copies(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM copies LIMIT {count})"
        f" INSERT INTO streams (id, label, kept, bytes, {same})"
        f" SELECT printf('%016x', i), {label}, 0, 0, {same} FROM copies, streams WHERE n = 1",
    )
    await daemon.start()
    return id


async def test_every_page_adds_up_and_leads_to_the_next(daemon, mock):
    # Each label twice, far apart, and in no order.
    await with_labels(daemon, mock, 50_000, "printf('é\"%05d', i * 7919 % 25000)")
    listed, page = [], {}
    while True:
        groups = (await daemon.ask(op="usage", by="label", **page))["groups"]
        left = 50_001 - sum(group["streams"] for group in listed)
        for figure, each in [("streams", 1), ("completed", 1), ("output_tokens", 2)]:
            assert sum(group[figure] for group in groups) == each * left
        if "after" not in groups[-1]:
            listed += groups
            break
        assert (len(groups), groups[-1]["name"]) == (10_001, "(the rest)")
        assert groups[-1]["cached_tokens"] is None
        listed, page = listed + groups[:-1], {"after": groups[-1]["after"]}
    expected = [(None, 1), *((f'é"{n:05}', 2) for n in range(25_000))]
    assert [(group["name"], group["streams"]) for group in listed] == expected


async def test_the_command_says_that_there_is_more(daemon, mock, monkeypatch):
    await with_labels(daemon, mock, 10_002, "printf('job %05d', i)")
    monkeypatch.setenv("STREAMSUP_CONFIG", str(daemon.config))
    first = await streamsup("usage", "--by", "label", "--json")
    assert json.loads(first.out.splitlines()[-1])["streams"] == 3
    assert "--after 'job 09999'" in first.err
    rest = await streamsup("usage", "--by", "label", "--after", "job 09999")
    names = [line.split()[1] for line in rest.out.splitlines()[1:]]
    assert (names, rest.err) == (["10000", "10001", "10002"], "")


async def test_spending_and_outcomes_over_time(daemon, mock, monkeypatch):
    free = f'[upstreams.free]\nurl = "{mock.url}/v1"\nmodel = "m"'
    await daemon.start(mock.url, f"price = {{ input = 1000, output = 2000 }}\n{free}")
    old = [await finished(daemon, prompt) for prompt in ("say a", "reject no")]
    priced = await finished(daemon, "say a b", label="x y")
    await finished(daemon, "say a", upstream="free")
    await daemon.stop()
    execute(
        daemon.state_dir / "journal.db",
        f"UPDATE streams SET created = 86400 * iif(id IN {tuple(old)}, 19000.5, 19002)",
    )
    daemon.config.write_text(daemon.config.read_text() + '[journal]\nretain_records = "off"')
    await daemon.start()

    async def series(by, *fields):
        groups = (await daemon.ask(op="usage", by=by, since="off", every=86400))["groups"]
        return [(g["start"] / 86400, g["name"], *(g[name] for name in fields)) for g in groups]

    assert await series("upstream", "completed", "failed", "cost", "cost_unknown") == [
        (19000, "mock", 1, 1, pytest.approx(0.012), 0),
        (19002, "free", 1, 0, None, 1),
        (19002, "mock", 1, 0, pytest.approx(0.014), 0),
    ]
    assert await series("label", "streams") == [
        (19000, None, 2),
        (19002, None, 1),
        (19002, "x y", 1),
    ]

    monkeypatch.setenv("STREAMSUP_CONFIG", str(daemon.config))
    lines = (await streamsup("usage", "--since", "off")).out.splitlines()
    assert [line.split()[-1] for line in lines[:3]] == ["COST", "unknown", "$0.026"]
    assert (await streamsup("usage", "--since", "off", "--by", "user")).out.count("$0.026+") == 1
    assert "$0.014" in (await streamsup("show", priced)).out


async def test_records_count_in_whatever_order_they_were_created(daemon, mock):
    await with_labels(daemon, mock, 30_000, "NULL")
    backwards = "UPDATE streams SET created = created - iif(n <= 5, 7200, n / 1000.0)"
    execute(daemon.state_dir / "journal.db", backwards)
    [group] = (await daemon.ask(op="usage", since="1h"))["groups"]
    assert group["streams"] == 30_001 - 5


@pytest.mark.parametrize("has_index", [True, False])
async def test_each_grouping_adds_up_over_many_records(daemon, mock, has_index):
    await with_labels(daemon, mock, 45_000, "NULL")
    execute(
        daemon.state_dir / "journal.db",
        "UPDATE streams SET owner = n % 3, upstream = n % 5, model = n % 7, output_tokens = n,"
        " status = iif(n % 2, 'completed', 'failed');" + "DROP INDEX by_group" * (not has_index),
    )
    for by, count in [("user", 3), ("upstream", 5), ("model", 7)]:
        groups = (await daemon.ask(op="usage", by=by))["groups"]
        members = {str(r): [n for n in range(1, 45_002) if n % count == r] for r in range(count)}
        assert [(g["name"], g["streams"], g["completed"], g["output_tokens"]) for g in groups] == [
            (name, len(ns), sum(n % 2 for n in ns), sum(ns)) for name, ns in members.items()
        ]


async def test_a_disk_too_full_for_the_index_gives_the_same_figures(daemon, mock):
    await with_labels(daemon, mock, 50, "NULL")
    with_index = await daemon.ask(op="usage")
    execute(daemon.state_dir / "journal.db", "DROP INDEX by_group")
    assert await daemon.ask(op="usage") == with_index
    assert with_index["groups"][0]["streams"] == 50
