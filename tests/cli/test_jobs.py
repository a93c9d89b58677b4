import os
import pwd
import re

import trio

from supervisor.cli import exits
from supervisor.testing import MockUpstream, cut, http_error, raw, repeat, say, stall, think, usage
from tests.cli.running import OTHER, prompt_of, started, streamsup
from tests.harness.daemon import eventually

USER = pwd.getpwuid(os.geteuid()).pw_name
LABEL = "[red]a\x1b[2J[/b]"
SPARE = '[upstreams.spare]\nurl = "$URL/v1"\nmodel = "m2"'


async def submit(*arguments):
    ran = await streamsup("submit", *arguments)
    assert re.fullmatch(r"[0-9a-f]{16}\n", ran.out), ran.err
    return ran.out.strip()


async def test_the_life_of_a_job(serve):
    busy = http_error(503, headers={"x-request-id": "req_1"})
    await serve([busy], ["Wrong", cut()], [usage(7, 3), "Right"], extra=SPARE)
    id = await submit("Why?", "--label", LABEL, "--idempotency-key", "k", "--fallback", "spare")
    again = ["--fallback", "spare", "--label", LABEL, "--idempotency-key", "k"]
    assert await submit("Why?", *again) == id
    other = await streamsup("submit", "How?", *again)
    assert (other.status, other.out, id in other.err) == (2, "", True)

    assert (await streamsup("wait", id[:6])).out == f"{id} completed\n"
    ran = await streamsup("follow", id[:6])
    assert (ran.status, ran.out, ran.err) == (0, "Right", "")

    shown = (await streamsup("show", id[:6])).out
    assert re.search(
        r"1 .* mock +m +HTTP 503 +req_1\n2 .* truncated .*\n3 .* spare .* completed", shown
    )
    assert "7 input, 0 cached, 0 cache write, 3 output" in shown
    assert shown.endswith("Prompt\nWhy?\n\nAnswer\nRight\n")
    listed = (await streamsup("ps")).out.splitlines()[1].split()
    assert listed[:2] + listed[4:] == [id, "completed", "3", USER, "spare", "m2", "[red]a␛[2J[/b]"]
    assert (await streamsup("show", id, "--json")).json[0]["label"] == LABEL

    assert (await streamsup("rm", "nonsense", id)).complains(2, "nonsense")
    assert (await streamsup("ps", "--json")).json == []


async def test_no_id_means_the_latest_stream(serve):
    await serve(lambda request: [stall() if prompt_of(request) == "Hang" else prompt_of(request)])
    assert (await streamsup("wait")).complains(2, "you have no streams")
    first, second = await submit("Hang"), await submit("Second")
    assert (await streamsup("wait")).out == f"{second} completed\n"
    assert (await streamsup("follow")).out == "Second"
    assert (await streamsup("rm", second)).status == 0
    assert (await streamsup("show", "--json")).json[0]["id"] == first


async def test_a_finish_that_we_do_not_know_is_cut_short(serve):
    await serve([raw(OTHER)])
    id = await submit("hi")
    waited = await streamsup("wait", id)
    assert waited.status == 3 and waited.out.startswith(f"{id} completed/other")
    assert (await streamsup("follow", id)).complains(3, "a_new_word")


def test_the_detail_of_a_cut_is_printed():
    end = {"status": "completed", "finish": "other", "detail": "it said pause_turn"}
    assert "it said pause_turn" in exits.complaint(end)
    assert exits.report(end) == "completed/other: it said pause_turn"


async def test_cancel_ends_a_job_and_leaving_follow_does_not(serve):
    mock = await serve(["Once", stall()])
    id = await submit("hi")
    async with started("follow", id) as follow:
        await follow.until("Once")
    assert [s["phase"] for s in (await streamsup("ps", "--json")).json] == ["answering"]
    assert (await streamsup("rm", id)).complains(2, "cancel it first")
    async with started("wait", id, "--json") as waiting:
        assert (await streamsup("cancel", id[:4], "--json")).json == [{"id": id}]
        ran = await waiting.finish()
    assert (ran.status, ran.json[0]["end"]["status"]) == (130, "cancelled")
    await mock.wait_closed()


async def test_follow_never_passes_off_discarded_text_as_the_answer(daemon, nursery):
    spare = MockUpstream(["Right"])
    first = trio.CancelScope()
    mock = MockUpstream(["Wrong", stall()])

    async def serve_first(task_status):
        with first:
            await mock.serve(task_status=task_status)

    extra = f'fallback = ["spare"]\n{SPARE}\n[retry]\nattempts = 1'
    extra = extra.replace("$URL", await nursery.start(spare.serve))
    await daemon.start(await nursery.start(serve_first), extra)
    follow = ["follow", await submit("hi", "--socket", daemon.socket), "--socket", daemon.socket]
    async with (
        started(*follow) as piped,
        started(*follow, columns=200) as watched,
        started(*follow, "--buffer") as buffered,
    ):
        await piped.until("Wrong")
        await watched.until("Wrong")
        first.cancel()
        ran = await piped.finish()
        assert ran.complains(1, "restarted", "--buffer")
        assert ran.out == "Wrong"
        assert re.search(r"(?s)Wrong\r\n.*restarted.*Right", (await watched.finish()).out)
        assert (await buffered.finish()).out == "Right"


async def test_usage_tells_unknown_from_zero_and_unstored_from_empty(serve):
    await serve([usage(1200, 5), "Hi"], [http_error(400)])
    for label in ("paid", "broken"):
        await streamsup("ask", "hi", "--label", label)
    rows = [line.split() for line in (await streamsup("usage", "--by", "label")).out.splitlines()]
    assert rows[1:3] == [
        ["broken", "1", "0", *["unknown"] * 4],
        ["paid", "1", "1", "1,200", "0", "5", "0"],
    ]
    by_user = (await streamsup("usage", "--by", "user", "--since", "1h")).out.splitlines()[1]
    assert by_user.split()[:4] == [USER, "2", "1", "1,200+"]

    paid = (await streamsup("ps", "--json")).json[1]["id"]
    assert (await streamsup("follow", paid)).complains(1, "not kept")


async def test_top_says_why_each_stream_is_quiet(serve, daemon):
    turns = {
        "talk": [repeat(say("la"), every=0.01)],
        "think": [repeat(think("hm"), every=0.05)],
        "flood": [repeat(say("x" * 1000))],
    }
    sink = 'type = "python"\nfunction = "supervisor.cli.commands.demo:slow_sink"\ndefault = false'
    # A blocked stream reads on if another wants its place, so it has an upstream to itself.
    extra = f"concurrency = 2\n{SPARE}\n[sinks.audit]\n{sink}"
    await serve(lambda r: turns[prompt_of(r)], extra=extra)
    await submit("talk", "--label", LABEL)
    await submit("think", "--think", "120")
    await submit("flood", "--sink", "audit", "--no-store", "-u", "spare", "--repetition", "off")
    await submit("talk")

    async def settled():
        streams = (await daemon.ask(op="status"))["streams"]
        return [s["phase"] for s in streams] == ["answering", "thinking", "blocked", "queued"]

    await eventually(settled)
    async with started("top", "--interval", "0.2", columns=200) as top:
        await top.until("blocked: audit")
        await top.type("q")
        ran = await top.finish()
    assert ran.status == 0
    assert "[red]a␛[2J[/b]" in ran.out

    out = (await streamsup("top", "--interval", "0.1")).out
    assert re.search(r"\nmock +up +2 +2 +1 +waiting for concurrency\n", out)
    assert "queued: concurrency" in out and "queued: concurrency" in (await streamsup("ps")).out
    assert re.search(r"thinking .* \d+/120 +think ", out)
    assert "blocked: audit" in out

    async def rates():
        streams = (await streamsup("top", "--json", "--interval", "0.1")).json[0]["streams"]
        return streams[0]["rate"] > 0 and streams[3]["rate"] == 0

    await eventually(rates)
