import json
import shutil
import signal
from pathlib import Path

import pytest

from supervisor.testing import MockUpstream, call_tool, finish, http_error, raw, refuse, stall
from tests.cli.ordeal import PROBE, survive_kills_and_an_outage
from tests.cli.running import OTHER, prompt_of, read_lines, started, streamsup
from tests.cli.tables import read_table

SMALL_DISK = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh"]


def shout(request):
    return [prompt_of(request).upper()]


class Files:
    def __init__(self, home):
        self.table, self.out = home / "in.csv", home / "out.jsonl"
        self.table.write_text("id,text\na,one\nb,two\nc,three\n")
        self.command = ["batch", self.table, "-o", self.out, "-t", "{text}!"]

    async def run(self, *more, **options):
        return await streamsup(*self.command, *more, **options)

    @property
    def texts(self):
        return sorted((line["id"], line["text"]) for line in read_lines(self.out))


@pytest.fixture
def files(home):
    return Files(home)


async def test_kills_and_an_outage_leave_each_row_once(daemon, via):
    await survive_kills_and_an_outage(daemon, via, rows=200, jobs=8, outage=0)


async def test_resuming_repairs_retries_and_skips(serve, files, home):
    mock = await serve(["ONE!"], ["TWO!"], [http_error(400)], shout, via="standalone")
    assert (await files.run("-j", 1, "--limit", 2)).status == 0
    assert (await files.run()).status == 1

    real = files.out.rename(home / "real.jsonl")
    files.out.symlink_to(real)
    real.chmod(0o640)
    real.write_bytes(real.read_bytes() + b'{"id":"d","bat')
    files.table.write_text("id,text\nb,deux\nc,three\nd,four\n")
    ran = await files.run("--json")
    assert (ran.status, ran.json[0]["completed"]) == (0, 3)
    assert files.texts == [("a", "ONE!"), ("b", "DEUX!"), ("c", "THREE!"), ("d", "FOUR!")]
    assert (files.out.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)

    assert (await files.run("--json")).json[0]["skipped"] == 3
    assert len(mock.requests) == 6


async def test_a_row_that_misses_its_schema_fails_and_is_run_again(serve, files):
    answers = {"one!": "1", "two!": "two", "three!": "3"}
    mock = await serve(lambda request: [answers[prompt_of(request)]], via="standalone")
    schema = ["--schema", '{"type": "integer"}']
    assert (await streamsup("ask", "two!", *schema)).status == 1
    assert (await files.run(*schema)).status == 1
    assert b'"invalid"' in files.out.read_bytes()

    answers["two!"], sent = "2", len(mock.requests)
    assert (await files.run(*schema)).status == 0
    assert (files.texts, len(mock.requests)) == ([("a", "1"), ("b", "2"), ("c", "3")], sent + 1)


async def test_another_job_is_refused(serve, files, daemon, home):
    mock = await serve(shout)
    await files.run("--limit", 2)
    before = files.out.read_bytes()
    assert (await files.run("-t", "{text}?")).complains(2, "another template")
    assert (await files.run("-m", "other")).complains(2, "another --model")
    (home / "other.csv").write_text("id,text\na,uno\n")
    other = await streamsup("batch", home / "other.csv", *files.command[2:])
    assert other.complains(2, "from in.csv")

    daemon.config.write_text(daemon.config.read_text().replace('"m"', '"m2"'))
    assert (await files.run("--standalone")).complains(2, "by the model m, not m2")
    await daemon.ask(op="reload")
    assert (await files.run()).complains(2, "by the model m, not m2")
    assert len(mock.requests) == 2
    assert files.out.read_bytes() == before


@pytest.mark.parametrize("content", ["notes", '{"id":1,"text":"mine"}', '{"id":1}\n{"id":', None])
async def test_a_file_that_is_not_ours_is_left_alone(files, content):
    if content is None:
        files.out.hardlink_to(files.table)
    else:
        files.out.write_text(content)
    before = files.out.read_bytes()
    assert (await files.run()).complains(2, "choose another -o")
    assert files.out.read_bytes() == before


async def test_out_is_locked_across_a_rewrite_and_ctrl_c_is_clean(serve, files):
    mock = await serve([http_error(400)], [stall()], via="standalone")
    await files.run("--limit", 1)
    async with started(*files.command, columns=80) as first:
        await mock.wait_for_requests(4)
        await first.until("0/3")
        assert (await files.run()).complains(2, "another batch")
        first.process.send_signal(signal.SIGINT)
        assert (await first.finish()).status == 130
    await mock.wait_closed()


async def test_bad_rows_fail_alone(serve, home):
    def turn(request):
        return [http_error(500)] if prompt_of(request) == "poison" else shout(request)

    spare = 'fallback = ["spare"]\n[upstreams.spare]\nurl = "$URL/v1"\nmodel = "spare"'
    mock = await serve(turn, extra=spare)
    rows = [
        {"id": 1, "prompt": "fine", "params": {"seed": 4}},
        {"id": 2, "promt": "typo"},
        {"id": 3, "prompt": "poison"},
        {"id": 4, "prompt": "lost", "upstream": "nowhere"},
    ]
    (home / "in.jsonl").write_text("\n".join([*map(json.dumps, rows), "", "{oops"]))
    ran = await streamsup("batch", home / "in.jsonl", "-o", home / "out", "-p", "top_p=1", "-j", 1)
    assert ran.status == 1
    lines = read_lines(home / "out")
    assert [(line["id"], line["end"]["reason"]) for line in lines] == [
        (1, None),
        (2, "bad_row"),
        (3, "http"),
        (4, "unknown_upstream"),
        ("line 6", "bad_row"),
    ]
    assert (lines[0]["input"], lines[0]["text"], lines[0]["tool_calls"]) == (rows[0], "FINE", [])
    assert lines[1]["end"]["detail"].startswith("line 2 ")
    assert (mock.requests[0].json["seed"], mock.requests[0].json["top_p"]) == (4, 1)
    assert {request.json["model"] for request in mock.requests} == {"m"}


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (http_error(401), "key"),
        (http_error(429, code="insufficient_quota"), "balance"),
        (http_error(503), "--max-outage"),
    ],
)
async def test_trouble_that_will_not_pass_stops_the_batch(serve, files, error, words):
    mock = await serve(["ONE!"], [error], via="standalone")
    ran = await files.run("-j", 1, "--max-outage", "0")
    assert ran.status == 1
    assert words in ran.err
    assert {prompt_of(request) for request in mock.requests} == {"one!", "two!", PROBE}
    assert files.texts == [("a", "ONE!")]


async def test_a_full_disk_stops_the_batch_with_whole_lines(serve, files):
    mock = await serve(["ONE!"], ["x" * 9000], via="standalone")
    ran = await files.run("-j", 1, wrapper=SMALL_DISK)
    assert ran.status == 1
    assert "cannot write" in ran.err
    assert (files.texts, len(mock.requests)) == ([("a", "ONE!")], 2)


async def test_a_rewrite_that_fails_leaves_the_old_file(serve, files, home):
    await serve(["x" * 9000], [http_error(400)], via="standalone")
    # With stderr closed, its number is free for OUT to take, along with the notes.
    await files.run("-j", 1, wrapper=["sh", "-c", 'exec "$@" 2>&-', "sh"])
    assert len(files.texts) == 3
    before = files.out.read_bytes(), sorted(home.iterdir())
    assert (await files.run(wrapper=SMALL_DISK)).complains(1, "cannot write")
    assert (files.out.read_bytes(), sorted(home.iterdir())) == before


async def test_a_restart_of_the_daemon_is_an_outage(serve, files, daemon):
    mock = await serve([stall()], shout)
    async with started(*files.command, "-j", 1) as batch:
        await mock.wait_for_requests(1)
        await daemon.stop(signal.SIGKILL)
        await daemon.start()
        assert (await batch.finish()).status == 0
    assert files.texts == [("a", "ONE!"), ("b", "TWO!"), ("c", "THREE!")]


async def test_a_row_that_changes_in_mid_run_is_not_sent(serve, files):
    def table(word):
        return "id,text\n" + "".join(f"{n},{word} {'x' * 5000}\n" for n in range(20))

    def save_in_place(request):
        files.table.write_text(table("newer"))
        return "Done"

    files.table.write_text(table("old"))
    mock = await serve(save_in_place, "Done", via="standalone")
    ran = await files.run("-j", 1)
    assert ran.status == 1 and "changed while it was being read" in ran.err
    assert {prompt_of(request) for request in mock.requests} == {f"old {'x' * 5000}!"}


async def test_a_namesake_in_another_folder_overwrites_nothing(serve, files, home):
    await serve(shout, via="standalone")
    await files.run()
    before = files.out.read_bytes()
    (home / "feb").mkdir()
    (home / "feb/in.csv").write_text("id,text\na,one\nb,other\n")
    ran = await streamsup("batch", home / "feb/in.csv", *files.command[2:])
    assert ran.complains(2, "from in.csv") and files.out.read_bytes() == before


async def test_an_edit_that_spoils_an_answered_row_is_noticed(serve, files):
    await serve(shout, via="standalone")
    await files.run()
    files.table.write_text("id,text\na,one\nb,two, and more\nc,three\n")
    assert (await files.run("--json")).json[0]["failed"] == 1


async def test_quotes_in_unquoted_tsv_do_not_swallow_rows(home):
    (home / "in.tsv").write_text('id\tprompt\n1\t"Best ever\n2\tfine\n3\tit is 15"\n4\tok\n')
    ran = await streamsup("batch", home / "in.tsv", "-o", home / "out.jsonl", "--dry-run")
    assert ran.complains(2, "line 2 opens a quote")


async def test_another_url_is_another_job(files):
    async with MockUpstream("A").listen() as first, MockUpstream("B").listen() as second:
        assert (await files.run("--url", f"{first}/v1", "-m", "m", "--limit", 1)).status == 0
        assert (await files.run("--url", f"{second}/v1", "-m", "m")).complains(2, "--url")


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("in.csv", 'Title\n\nn,prompt\n1,a\n,\n2,"b\nb"\n\n3,c\n4,\n', [4, 6, 9, 10]),
        ("in.jsonl", '\n{"prompt": "a", "n": 1}\n\n{oops\n', [2, 4]),
        ("in.json", '[{"prompt": "a", "n": 1}, 7,\n\n {\n"prompt": "b"}\n]', [1, 1, 3]),
    ],
)
async def test_each_result_has_its_line(serve, home, name, content, lines):
    await serve(shout, via="standalone")
    (home / name).write_text(content)
    await streamsup("batch", home / name, "-o", home / "out", "-j", 1)
    results = read_lines(home / "out")
    assert [result["line"] for result in results] == lines
    assert (results[0]["text"], str(results[0]["input"]["n"])) == ("A", "1")


@pytest.mark.parametrize(
    "turn",
    [
        ["Part", finish("length")],
        ["Part", finish("content_filter")],
        [raw(OTHER)],
        [refuse("No.")],
        [call_tool("f", '{"x')],
    ],
)
async def test_rows_that_were_cut_or_refused_are_told_of_until_redone(serve, files, turn):
    mock = await serve(["ONE!"], turn, shout, via="standalone")
    assert (await files.run("-j", 1)).complains(3, "1 of them cut short", "--redo")
    assert (await files.run()).complains(3, "1 of those cut short", "--redo")
    assert (await files.run("--limit", 1, "--redo")).status == 0
    assert len(mock.requests) == 3
    assert (await files.run("--redo", "--max-tokens", 99, "-p", "num_ctx=9000")).status == 0
    assert files.texts == [("a", "ONE!"), ("b", "TWO!"), ("c", "THREE!")]
    assert len(mock.requests) == 4


async def test_only_rows_that_stay_bind_a_redo(serve, files):
    await serve([refuse("No.")], shout, via="standalone")
    assert (await files.run("--limit", 1)).status == 3
    assert (await files.run("-s", "Please.")).complains(2, "another --system")
    assert (await files.run("-s", "Please.", "--redo")).status == 0
    assert (await files.run("--redo")).complains(2, "another --system")


SPARE = 'params = {seed = 1}\n[upstreams.spare]\nurl = "$URL/spare/v1"\nmodel = "m"'


async def edit_config(daemon, text):
    daemon.config.write_text(text)
    if daemon.process:
        assert (await daemon.ask(op="reload"))["type"] == "ok"


async def test_a_config_that_changed_is_another_job(serve, files, daemon, via):
    mock = await serve(shout, via=via, extra=SPARE)
    await files.run("--limit", 1)
    config, before = daemon.config.read_text(), files.out.read_bytes()
    for old, new in [
        ("seed = 1", "seed = 2"),
        ('/v1"', '/other/v1"'),
        ('/v1"', '/v1?api-version=2"'),
        ("params", 'dialect = "openai-responses"\nparams'),
        ('default = "mock"', 'default = "spare"'),
    ]:
        await edit_config(daemon, config.replace(old, new, 1))
        assert (await files.run()).complains(2, "another url, dialect or params")
    assert (len(mock.requests), files.out.read_bytes()) == (1, before)

    # None of these changes an answer that was whole.
    for old, new in [
        ("mock", "renamed"),
        ("seed = 1}", "seed = 1, max_tokens = 9, options = {num_ctx = 9}}\nconcurrency = 2"),
        ("params", 'headers = {x-key = "SECRET"}\nparams'),
        ("http://", "http://user:SECRET@"),
        ('/v1"', '/v1/?key=SECRET"'),
    ]:
        config = config.replace(old, new)
    await edit_config(daemon, config)
    assert (await files.run("--json")).json[0]["completed"] == 2


@pytest.mark.parametrize("change", [("/spare/", "/other/"), ('"m"', '"m2"')])
async def test_so_is_a_change_to_an_upstream_that_rows_name(serve, daemon, home, change):
    await serve(shout, via="standalone", extra=SPARE)
    (home / "in.jsonl").write_text('{"prompt": "a", "upstream": "spare"}\n' * 2)
    batch = ["batch", home / "in.jsonl", "-o", home / "out"]
    assert (await streamsup(*batch, "--limit", 1)).status == 0
    await edit_config(daemon, daemon.config.read_text().replace(*change))
    assert (await streamsup(*batch)).complains(2, "choose another -o")


@pytest.mark.parametrize("change", [("seed = 1", "seed = 2"), ('"m"', '"m2"')])
async def test_a_reload_in_mid_run_mixes_nothing(serve, files, daemon, change):
    mock = await serve(["ONE!"], [stall()], shout, extra=SPARE)
    async with started(*files.command, "-j", 1) as batch:
        await mock.wait_for_requests(2)
        daemon.config.write_text(daemon.config.read_text().replace(*change))
        await daemon.stop(signal.SIGKILL)
        await daemon.start()
        ran = await batch.finish()
    assert ran.status == 2 and "have changed" in ran.err
    assert files.texts == [("a", "ONE!")]


async def test_results_of_format_1_resume_whole(serve, home, via):
    """`1.jsonl` has the answers to `1.csv`: whole, cut, refused, failed, whole, and none yet."""
    mock = await serve(shout, via=via)
    for name in ("1.csv", "1.jsonl"):
        shutil.copy(Path(__file__).parent / "formats" / name, home)
    out = home / "1.jsonl"
    old = out.read_bytes().splitlines()
    batch = ["batch", home / "1.csv", "-o", out, "-t", "{text}!", "-j", 1, "-s", "Be brief."]
    batch += ["-p", "seed=1", "-p", 'options={"num_ctx": 4096}', "--max-tokens", 9]
    assert (await streamsup(*batch, "-p", "seed=2")).complains(2, "--param")
    assert (await streamsup(*batch, "--export", home / "export.csv")).status == 0
    *_, answers, statuses, _ = zip(*read_table(home / "export.csv")[1:], strict=True)
    assert answers == ("ONE!", "TW", "", "", "FIVÉ!", "")
    assert statuses == ("completed", "cut_short", "refused", "failed", "completed", "not_run")

    assert (await streamsup(*batch)).complains(3, "2 completed, 4 done before, 2 of those cut")
    assert out.read_bytes().splitlines()[:4] == [*old[:3], old[4]]
    assert (await streamsup(*batch, "--redo")).status == 0
    assert out.read_bytes().splitlines()[:2] == [old[0], old[4]]
    assert [prompt_of(request) for request in mock.requests] == ["four!", "six!", "two!", "three!"]
    assert sorted(line["id"] for line in read_lines(out)) == [1, 2, 3, 4, 5, 6]
