"""A batch that is killed twice, meets an outage and is exported, at any size."""

import collections
import signal

import trio

from supervisor.testing import MockUpstream, http_error, stall
from tests.cli.running import prompt_of, read_lines, started, streamsup
from tests.cli.tables import read_table, write_table
from tests.harness.daemon import PATIENCE

PROBE = "Say OK."


async def survive_kills_and_an_outage(daemon, via, *, rows, jobs, outage):
    suffix = {"daemon": "csv", "standalone": "xlsx"}[via]
    table, out, export = (daemon.home / n for n in (f"in.{suffix}", "out.jsonl", f"out.{suffix}"))
    cells = [[f"{n:06}", f"text {n}"] for n in range(rows)]
    write_table(table, [["id", "text"], *cells])
    answered, refused = collections.Counter(), set()
    # The mock hangs past `kill_at`, so that a kill always finds requests in flight.
    kill_at, due = None, trio.Event()
    down_at, up_again, probed = rows * 3 // 4, None, False

    def turn(request):
        nonlocal up_again, probed
        prompt = prompt_of(request)
        if len(answered) >= down_at:
            up_again = up_again or trio.current_time() + outage
            if trio.current_time() < up_again or not probed:
                probed |= prompt == PROBE
                refused.add(prompt)
                return [http_error(503)]
        if prompt != PROBE:
            answered[prompt] += 1
        if kill_at and len(answered) >= kill_at:
            due.set()
            return ["Half", stall()]
        return [prompt.upper()]

    async with MockUpstream(turn, record=False).listen() as url:
        daemon.configure(url, "[retry]\nattempts = 1")
        batch = ["batch", table, "-o", out, "-t", "Say {text}", "-j", jobs]
        batch += ["--config", daemon.config]
        if via == "daemon":
            await daemon.start()
        else:
            batch.append("--standalone")

        for kill_at in (rows // 4, rows // 2):  # noqa: B007
            async with started(*batch) as running:
                with trio.fail_after(PATIENCE + rows / 100):
                    await due.wait()
                running.process.send_signal(signal.SIGKILL)
            due = trio.Event()
        kill_at = None
        async with started(*batch) as running:
            await running.process.wait()
            ran = await running.finish()

    assert ran.status == 0, ran.err
    assert "paused" in ran.err
    lines = read_lines(out)
    assert len(lines) == rows
    assert {line["id"]: line["text"] for line in lines} == {
        f"{n:06}": f"SAY TEXT {n}" for n in range(rows)
    }
    assert answered.total() - rows <= 2 * jobs
    assert len(refused - {PROBE}) <= jobs

    ran = await streamsup(*batch, "--export", export, patience=PATIENCE + rows / 100)
    assert ran.complains(0, f"{rows:,} completed")
    assert read_table(export)[1:] == [
        [id, text, f"SAY {text.upper()}", "completed", ""] for id, text in cells
    ]
