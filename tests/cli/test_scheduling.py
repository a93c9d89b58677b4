"""What the commands make of the scheduler: outages, fallbacks, replicas and paces."""

import json
import re

import httpx
import pytest
import trio

from supervisor import RetryPolicy
from supervisor.cli.batch.sender import Sender
from supervisor.errors import Refused
from supervisor.testing import MockUpstream, finish, http_error, stall, think, wait
from tests.cli.ordeal import PROBE
from tests.cli.running import prompt_of, streamsup
from tests.harness.streams import COMPLETED, outcome, supervise, upstream

CLOUD = 'fallback = ["cloud"]\n[upstreams.cloud]\nurl = "$URL/cloud/v1"\nmodel = "big"'
IN_ITS_PLACE = "streamsup: cloud (big) answered in place of mock\n"


async def send_rows(transport, prompts, *, jobs=16, max_outage=43200, retry=None, **common):
    """Each row's result, and what was announced."""
    results, notes, rows = {}, [], iter(prompts)
    common |= {"fallback": [], "timeouts": {"queue": "off"}}
    async with supervise(transport, retry=retry or RetryPolicy()) as sup:
        sender = Sender(sup, common, max_outage, notes.append, lambda end: None)

        async def work():
            for prompt in rows:
                results[prompt] = await sender.send({"prompt": prompt})

        async with trio.open_nursery() as workers:
            for _ in range(jobs):
                workers.start_soon(work)
    return results, notes


def numbers(count):
    return [f"row {n}" for n in range(count)]


class OneAtATime(httpx.AsyncBaseTransport):
    """Takes any number of requests, and forgets one whose client hangs up."""

    def __init__(self):
        self.lock, self.mock, self.requests = trio.Lock(), MockUpstream("Done"), 0

    async def handle_async_request(self, request):
        self.requests += 1
        async with self.lock:
            await trio.sleep(45)
            return await self.mock.handle_async_request(request)


@pytest.mark.parametrize("common", [{}, {"model": "chosen"}])
@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_batch_narrows_to_what_its_server_can_do(autojump_clock, common, attempts):
    server = OneAtATime()
    results, notes = await send_rows(
        server, numbers(60), retry=RetryPolicy(attempts=attempts), **common
    )
    assert [outcome(result) for result in results.values()] == [COMPLETED] * 60
    assert notes == []
    # No row is turned away but those of the first crowd, and the server is hardly ever idle.
    assert server.requests <= 60 + 16
    assert trio.current_time() <= 60 * 45 * 1.1


async def test_so_it_does_if_the_server_works_on_for_clients_that_left(autojump_clock):
    free_at = 0

    def turn(request):
        nonlocal free_at
        free_at = max(free_at, trio.current_time()) + 45
        return [wait(free_at - trio.current_time()), "Done"]

    results, _ = await send_rows(mock := MockUpstream(turn), numbers(60))
    assert [outcome(result) for result in results.values()] == [COMPLETED] * 60
    assert len(mock.requests) <= 60 + 2 * 16


TROUBLES = {
    "503": [http_error(503)],
    "500": [http_error(500)],
    "429": [http_error(429, headers={"Retry-After": "2"})],
    "silence": [stall()],
}


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("common", [{}, {"model": "chosen"}])
@pytest.mark.parametrize("jobs", [1, 16])
async def test_an_outage_costs_no_row(autojump_clock, trouble, common, jobs):
    over = 3600 if trouble == "silence" else 200
    mock = MockUpstream(lambda r: TROUBLES[trouble] if 1 <= r.time < over else [wait(1), "Done"])
    results, notes = await send_rows(mock, numbers(24), jobs=jobs, **common)
    assert [outcome(result) for result in results.values()] == [COMPLETED] * 24
    assert [note is None for note in notes] == [False, True]
    late = [request for request in mock.requests if over * 0.75 <= request.time < over]
    assert {prompt_of(request) for request in late} == {PROBE}
    assert len(late) <= 26
    if trouble != "silence":
        assert min(r.time for r in mock.requests if r.time >= over) <= over + 15


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("jobs", [1, 16])
async def test_a_row_that_always_fails_pauses_nobody(autojump_clock, trouble, jobs):
    mock = MockUpstream(lambda r: TROUBLES[trouble] if prompt_of(r) == "bad" else ["Done"])
    results, notes = await send_rows(mock, [*numbers(5), "bad", "last"], jobs=jobs)
    assert [row for row, result in results.items() if outcome(result) != COMPLETED] == ["bad"]
    assert (len(results), notes) == (7, [])


async def test_a_pause_ends_at_max_outage(autojump_clock):
    with pytest.RaisesGroup(pytest.RaisesExc(Refused, match="gave up after 10m.*HTTP 503")):
        await send_rows(MockUpstream([http_error(503)]), numbers(1), jobs=1, max_outage=600)
    assert 600 <= trio.current_time() <= 615


async def test_a_typo_in_the_model_does_not_reach_the_fallback(serve, via):
    mock = await serve([http_error(404, "model not found")], "Hi", via=via, extra=CLOUD)
    ran = await streamsup("ask", "A secret", "-m", "smoll")
    assert ran.complains(1, "model not found") and ran.out == ""
    assert [request.path for request in mock.requests] == ["/v1/chat/completions"]


@pytest.mark.parametrize(
    ("first", "setting"), [([http_error(503)], ""), ([stall()], "hedge_after = 0.05\n")]
)
async def test_ask_says_when_another_upstream_answered(serve, via, first, setting):
    await serve(lambda r: ["Hi"] if "cloud" in r.path else first, via=via, extra=setting + CLOUD)
    ran = await streamsup("ask", "hi")
    assert (ran.status, ran.out, ran.err) == (0, "Hi", IN_ITS_PLACE)
    assert (await streamsup("ask", "hi", "-u", "cloud")).err == ""


async def test_so_it_does_if_the_first_was_never_tried(serve):
    held = http_error(429, headers={"Retry-After": "86400"})
    await serve(lambda r: ["Hi"] if "cloud" in r.path else [held], extra=CLOUD)
    await streamsup("ask", "hi")
    ran = await streamsup("ask", "hi", "--json")
    assert [chunk["type"] for chunk in ran.json] == ["text", "end"]
    assert (ran.json[-1]["attempts"], ran.err) == (1, IN_ITS_PLACE)


async def test_a_job_can_decline_to_wait(serve):
    await serve([http_error(503)])
    id = (await streamsup("submit", "hi", "--max-outage", "off")).out.strip()
    assert (await streamsup("wait", id)).status == 1
    assert (await streamsup("submit", "hi", "--max-outage", "soon")).complains(2, "max_outage")


async def replicas(nursery, daemon, second):
    """Configures two, of which the first is well. Their URLs hold secrets."""
    mock = MockUpstream(lambda r: second if r.path.startswith("/b/") else ["OK"])
    url = (await nursery.start(mock.serve)).replace("//", "//user:SECRET@")
    daemon.configure("$URL", "concurrency = 4\n[retry]\nbackoff = 0.01\ncooldown_after = 1")
    urls = json.dumps([f"{url}/a/v1?key=SECRET", f"{url}/b/v1?key=SECRET"])
    daemon.config.write_text(daemon.config.read_text().replace('"$URL/v1"', urls))
    return ["--config", daemon.config]


async def test_probe_says_which_replica_failed(nursery, daemon):
    config = await replicas(nursery, daemon, [http_error(503)])
    ran = await streamsup("check", "--probe", *config)
    assert ran.status == 1 and "SECRET" not in ran.out + ran.err
    assert re.search(r"\nmock\[0\]: m answered .*\nmock\[1\]: .*HTTP 503", ran.out)
    probes = (await streamsup("check", "--probe", "--json", *config)).json[0]["probes"]
    assert {name: end["timeline"][-1]["replica"] for name, end in probes.items()} == {
        "mock[0]": 0,
        "mock[1]": 1,
    }


async def test_top_shows_each_replica(nursery, daemon):
    config = await replicas(nursery, daemon, [http_error(503)])
    await daemon.start()
    for prompt in ("one", "two"):
        await daemon.read(op="submit", prompt=prompt)
    out = (await streamsup("top", *config)).out
    assert re.search(r"\nmock\[0\] +up +0 +4 .*\nmock\[1\] +down +0 +4 .* cooling down for", out)
    assert "SECRET" not in out


async def test_top_shows_the_pace(serve, daemon):
    await serve([http_error(429, headers={"Retry-After": "0.1"})], "Hi")
    await daemon.read(op="submit", prompt="hi")
    assert re.search(r"\nmock .* paced at [\d.]+/s", (await streamsup("top")).out)


async def test_commands_work_with_a_daemon_that_has_no_scheduler(serve, daemon, nursery, home):
    """Such as 0.1.0, not restarted since an upgrade."""
    busy = [http_error(503)]
    mock = await serve([stall()], *[busy] * 4, "Hi")
    await daemon.ask(op="submit", prompt="hi", detach=True)
    await mock.wait_for_requests(1)

    async def copy(source, sink, change):
        rest = b""
        try:
            async for data in source:
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    await sink.send_all(json.dumps(change(json.loads(line))).encode() + b"\n")
            await sink.send_eof()
        except trio.BrokenResourceError:
            pass

    def known(request):
        assert "max_outage" not in request
        return request

    def aged(reply):
        for entry in reply.get("upstreams", {}).values():
            for name in ("pace", "replicas", "waiting", "digest"):
                del entry[name]
        for stream in reply.get("streams", ()):
            stream.pop("waiting_for", None)
        for attempt in reply.get("timeline", ()):
            del attempt["digest"]
        return reply

    async def relay(client):
        async with await trio.open_unix_socket(daemon.socket) as real, trio.open_nursery() as both:
            both.start_soon(copy, client, real, known)
            both.start_soon(copy, real, client, aged)

    with trio.socket.socket(trio.socket.AF_UNIX) as listener:
        await listener.bind(str(home / "old"))
        listener.listen()
        await nursery.start(trio.serve_listeners, relay, [trio.SocketListener(listener)])
        old = ["--socket", home / "old"]
        assert re.search(r"\nmock +- +1 +- +0 +open\n", (await streamsup("top", *old)).out)
        assert "thinking" in (await streamsup("ps", *old)).out
        (home / "in.csv").write_text("prompt\nhi\n")
        ran = await streamsup("batch", home / "in.csv", "-o", home / "out", *old)
        assert ran.status == 0 and "resumed" in ran.err
        assert (await streamsup("ask", "hi", *old)).out == "Hi"
        nursery.cancel_scope.cancel()


async def test_status_has_only_documented_words_in_every_phase(autojump_clock):
    async def slow_sink(info, chunks):
        async for _ in chunks:
            await trio.sleep(1)

    # After the finish it waits for the end marker, and after that for the end of the response.
    answer = [wait(1), think("Hm"), wait(1), "A", "B", "C", wait(5)]
    mock = MockUpstream(
        [http_error(503)], [*answer, finish(marker=False), stall()], [*answer, finish(), stall()]
    )
    seen = []
    async with supervise(mock, upstream(concurrency=1), retry=RetryPolicy()) as sup:
        sup.add_sink("slow", slow_sink, capacity=1, required=True)
        for prompt in ("one", "two"):
            await sup.submit(prompt)
        while streams := sup.statistics().streams:
            seen += streams
            await trio.sleep(0.01)
    phases = {s.phase for s in seen} - {"connecting"}
    assert phases == {"queued", "thinking", "answering", "blocked", "backoff"}
    clocks = {None, "queue", "connect", "first_token", "idle", "stall", "think", "total"}
    assert {s.clock for s in seen} <= clocks
    assert all((s.clock is None) == (s.deadline is None) for s in seen)
    assert {s.waiting_for for s in seen if s.phase != "queued"} == {None}
    assert {s.waiting_for for s in seen if s.waiting_for} == {"concurrency"}
