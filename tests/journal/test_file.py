"""The file: its format, and refusing one that cannot be trusted."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from supervisor.journal.database import FORMAT_VERSION, open_connections
from tests.daemon.scripted import finished, prompts, refused_start, sql, text_of
from tests.gateway.test_keys import key

FIXTURES = Path(__file__).parent / "formats"


def restore(daemon, version=1):
    daemon.state_dir.mkdir()
    path = daemon.state_dir / "journal.db"
    execute(path, (FIXTURES / f"{version}.sql").read_text())
    return path


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xa5" * 4096)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_what_a_release_stored_reads_back_whole(daemon, mock, version):
    """Never regenerate `formats/`: add to it. A new format must migrate every old one."""
    restore(daemon, version)
    await daemon.start(mock.url, '[journal]\nretain = "off"\nretain_records = "off"')
    expected = json.loads((FIXTURES / f"{version}.json").read_text())
    for id, stream in expected["ended"].items():
        for old, new in zip(stream["chunks"], await daemon.read(op="attach", id=id), strict=True):
            assert includes(new, old)
        assert includes(await daemon.ask(op="show", id=id), stream["show"])
    assert (await daemon.ask(op="show", id=expected["deleted"]))["code"] == "not_found"

    running = await daemon.read(op="attach", id=expected["running"])
    assert (text_of(running), running[-1]["reason"]) == ("partial", "interrupted")
    assert text_of(await daemon.read(op="attach", id=expected["queued"])) == "later"
    assert prompts(mock) == ["say later"]


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
async def test_so_does_what_a_key_has_spent(daemon, mock, version):
    execute(restore(daemon, version), f"UPDATE spending SET day = {time.time() // 86400:.0f}")
    await daemon.start(
        mock.url, '[http]\nlisten = "127.0.0.1:0"\n' + key("ann", "budget.month = 5")
    )
    [budget] = (await daemon.ask(op="usage"))["budgets"]
    assert budget["spent"] == json.loads((FIXTURES / f"{version}.json").read_text())["spent"] > 0


async def test_old_records_keep_their_usage_and_have_no_cost(daemon, mock):
    path = restore(daemon)
    execute(path, "DELETE FROM streams WHERE ended IS NULL")
    [before] = sql(daemon, "SELECT count(*), sum(input_tokens), sum(output_tokens) FROM streams")
    price = 'price = { input = 1, output = 2 }\n[journal]\nretain_records = "off"'
    await daemon.start(mock.url, price)
    [old] = (await daemon.ask(op="usage", since="off"))["groups"]
    assert (old["streams"], old["input_tokens"], old["output_tokens"]) == before
    assert (old["cost"], old["cost_unknown"], old["cache_write_tokens"]) == (None, before[0], None)
    await finished(daemon, "say a b")
    [both] = (await daemon.ask(op="usage", since="off"))["groups"]
    assert (both["cost"], both["cost_unknown"]) == (pytest.approx(14e-6), before[0])


# Opens a copy of a journal for each statement that opening runs, and is killed at that statement.
KILLED_AT_EACH_STATEMENT = """
import itertools, os, pathlib, shutil, signal, sqlite3, sys
from supervisor.journal.database import open_connections

def connect(*args, connect=sqlite3.connect, **options):
    db = connect(*args, **options)
    db.set_trace_callback(lambda sql: next(left) or os.kill(os.getpid(), signal.SIGKILL))
    return db

sqlite3.connect = connect
for number in itertools.count():
    copy = shutil.copytree(sys.argv[1], pathlib.Path(sys.argv[2], str(number)))
    if os.fork() == 0:
        left = itertools.count(number, -1)
        with open_connections(copy):
            os._exit(0)
    if os.wait()[1] == 0:
        break
"""


def test_a_kill_in_mid_migration_loses_nothing(tmp_path):
    def contents(db):
        tables = "streams", "content", "keys"
        return [[dict(row) for row in db.execute(f"SELECT * FROM {name}")] for name in tables]

    def connect(directory):
        db = sqlite3.connect(directory / "journal.db")
        db.row_factory = sqlite3.Row
        return contextlib.closing(db)

    (original := tmp_path / "original").mkdir()
    with connect(original) as db:
        db.executescript((FIXTURES / "1.sql").read_text())
        before = contents(db)
    script = [sys.executable, "-c", KILLED_AT_EACH_STATEMENT, original, tmp_path / "copies"]
    subprocess.run(script, check=True)
    left_at = set()
    for copy in (tmp_path / "copies").iterdir():
        with connect(copy) as db:
            left_at.add(db.execute("PRAGMA user_version").fetchone()[0])
        with open_connections(copy) as (_, db, _, _):
            assert includes(contents(db), before)
            assert db.execute("SELECT count(cost) FROM streams").fetchone()[0] == 0
    assert left_at == {1, FORMAT_VERSION}


async def test_keys_work_in_a_journal_without_fingerprints(daemon, mock):
    path = restore(daemon)
    execute(path, f"UPDATE streams SET idempotency_key = id, owner = 'uid:{os.getuid()}'")
    old, *_ = json.loads((FIXTURES / "1.json").read_text())["ended"]
    submit = {"op": "submit", "prompt": "say a", "detach": True}
    for _ in range(2):
        await daemon.start(mock.url, '[journal]\nretain_records = "off"')
        # There is nothing to compare its request with.
        assert (await daemon.ask(**submit, idempotency_key=old))["id"] == old
        assert (await daemon.ask(**submit, idempotency_key="new"))["type"] == "accepted"
        assert (await daemon.ask(**submit, idempotency_key="new", label="b"))["code"] == "conflict"
        await daemon.stop()


def includes(new, old):
    """Later versions may add fields, but not lose or change any."""
    if isinstance(old, dict):
        return all(name in new and includes(new[name], old[name]) for name in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: execute(path, "PRAGMA user_version = 9"), "format 9, from a newer version"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "another program"),
        (lambda path: path.write_bytes(b"not a database\n" * 99), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "is damaged"),
        (lambda path: overwrite(path, 5 * 4096), "is damaged"),
    ],
    ids=["newer", "foreign", "garbage", "truncated", "overwritten"],
)
async def test_a_journal_that_cannot_be_trusted_is_left_untouched(daemon, mock, spoil, complaint):
    daemon.configure(mock.url)
    spoil(path := restore(daemon))
    before = path.read_bytes()
    status, message = await refused_start(daemon)
    assert (status, complaint in message, str(path) in message) == (1, True, True), message
    assert path.read_bytes() == before
    assert {p.name for p in daemon.state_dir.iterdir()} == {"journal.db", "journal.lock"}
    assert mock.requests == []


async def test_a_newer_format_is_seen_even_if_only_the_wal_says_so(daemon, mock):
    daemon.configure(mock.url)
    path = restore(daemon)
    crashed = daemon.home / "crashed"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA user_version = 9;")
        shutil.copytree(daemon.state_dir, crashed)
    shutil.rmtree(daemon.state_dir)
    crashed.rename(daemon.state_dir)
    before = {file: file.read_bytes() for file in (path, Path(f"{path}-wal"))}
    assert "newer version" in (await refused_start(daemon))[1]
    assert {file: file.read_bytes() for file in before} == before


async def test_two_daemons_cannot_share_a_journal(daemon, mock):
    await daemon.start(mock.url)
    status, message = await refused_start(daemon, "--socket", daemon.home / "other")
    assert (status, "another daemon is using" in message) == (1, True)
    id = await finished(daemon, "say mine")
    await daemon.stop(signal.SIGKILL)
    await daemon.start()
    assert text_of(await daemon.read(op="attach", id=id)) == "mine"


async def test_one_mangled_entry_spoils_no_other(daemon, mock):
    await daemon.start(mock.url)
    bad, good = await finished(daemon, "say a"), await finished(daemon, "say b")
    await daemon.stop()
    mangle = f"UPDATE content SET lines = randomblob(40) WHERE stream = '{bad}'"
    execute(daemon.state_dir / "journal.db", mangle)
    await daemon.start()
    for op in ("attach", "show"):
        assert (await daemon.ask(op=op, id=bad))["code"] == "storage"
    assert text_of(await daemon.read(op="attach", id=good)) == "b"
    assert (await daemon.ask(op="delete", id=bad))["type"] == "ok"


async def test_damage_that_is_found_later_stops_the_writing(daemon, mock):
    await daemon.start(mock.url)
    await finished(daemon, "say a")
    await daemon.stop()
    await daemon.start()
    # The second page is SQLite's own map, and the third holds the records.
    overwrite(daemon.state_dir / "journal.db", 2 * 4096)
    assert "is damaged" in (await daemon.ask(op="list"))["message"]
    assert "is damaged" in (await daemon.ask(op="status"))["problems"][0]
    assert (await daemon.ask(op="submit", prompt="say b", detach=True))["code"] == "storage"
    assert text_of(await daemon.read(op="submit", prompt="say served")) == "served"
    assert await daemon.stop() == 0
