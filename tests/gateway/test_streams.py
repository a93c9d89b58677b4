"""The endpoints for web pages."""

import re
import signal

from supervisor.testing import say, stall
from tests.gateway.door import AUTH, events, head, read_until
from tests.harness.daemon import eventually


async def follow(door, stream, last=None):
    headers = {} if last is None else {"last-event-id": last}
    return await door.request("GET", stream["events_url"], headers=headers)


def ids(reply):
    return re.findall(r"^id: (.*)$", reply.text, re.MULTILINE)


async def test_events_resume_and_stop(door):
    await door.open([say("a", "b\n\ndata: c")])
    stream = await door.detach()
    reply = await follow(door, stream)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert ids(reply) == ["1", "2", "3"]
    assert events(reply.text) == await door.daemon.read(op="attach", id=stream["id"])
    assert events(reply.text)[1]["text"] == "b\n\ndata: c"
    assert ids(await follow(door, stream, "1")) == ["2", "3"]
    assert ids(await follow(door, stream, "99")) == ["3"]
    assert (await follow(door, stream, "3")).status_code == 204
    for last in ("-1", "x", "9" * 5000):
        assert (await follow(door, stream, last)).status_code == 400


async def test_a_reader_may_leave_and_only_delete_cancels(door):
    await door.open(["Once", stall()])
    stream = await door.detach()
    async with door.connect(head("GET", stream["events_url"])) as client:
        await read_until(client, b"Once")
    assert await door.phases() == ["answering"]
    for _ in range(2):
        assert (await door.request("DELETE", f"/v1/streams/{stream['id']}")).status_code == 204
    await eventually(lambda: door.mock.open_connections == 0)
    assert events((await follow(door, stream)).text)[-1]["status"] == "cancelled"


async def test_a_secret_reads_one_stream_and_the_token_everybodys(door):
    async def status(method, path, headers):
        return (await door.request(method, path, headers=headers)).status_code

    await door.open(["Hi."])
    mine, other = await door.detach(), await door.detach()
    query = "?" + mine["events_url"].partition("?")[2]
    assert await status("GET", f"/v1/streams/{other['id']}/events{query}", {}) == 401
    assert await status("GET", f"/v1/streams/{mine['id']}/events?secret=%ff", {}) == 401
    assert await status("DELETE", f"/v1/streams/{mine['id']}{query}", {}) == 401
    assert await status("GET", f"/v1/streams/{mine['id']}/events", AUTH) == 200
    assert await status("GET", f"/v1/streams/{mine['id'][:8]}/events", AUTH) == 404

    theirs = (await door.daemon.ask(op="submit", prompt="Hello", detach=True))["id"]
    assert await status("GET", f"/v1/streams/{theirs}/events", AUTH) == 200
    assert await status("DELETE", f"/v1/streams/{theirs}", AUTH) == 204


async def test_starting_is_checked_and_can_be_repeated_safely(door):
    async def start(headers, **body):
        return await door.request("POST", "/v1/streams", headers=AUTH | headers, json=body)

    await door.open(["Hi."])
    assert (await start({}, prompt="Hello", api_key="k")).status_code == 400
    assert (await start({"x-streamsup-think": "5"}, prompt="Hello")).status_code == 400
    first, second = [await start({"idempotency-key": "k"}, prompt="Hello") for _ in range(2)]
    assert first.json() == second.json()
    other = await start({"idempotency-key": "k"}, prompt="Goodbye")
    assert (other.status_code, other.json()["error"]["code"]) == (409, "conflict")


async def test_the_url_leads_back_through_a_proxy_that_strips_a_prefix(door):
    await door.open(["Hi."], http='path_prefix = "/llm/"')
    url = (await door.detach())["events_url"]
    assert url.startswith("/llm/v1/")
    reply = await door.request("GET", url.removeprefix("/llm"), headers={})
    assert events(reply.text)[0]["text"] == "Hi."


async def test_after_a_crash_the_url_works_and_every_reader_gets_the_end(door):
    await door.open(["Once", stall()])
    stream = await door.detach()
    async with door.connect(head("GET", stream["events_url"])) as client:
        await read_until(client, b"Once")
    await door.daemon.ask(op="list")  # Waits for the journal.
    await door.daemon.stop(signal.SIGKILL)
    await door.daemon.start()

    end = events((await follow(door, stream)).text)[-1]
    assert end["reason"] == "interrupted"
    # These readers were sent one chunk, and several, that the journal never got.
    for last in (end["seq"], end["seq"] + 5):
        reply = await follow(door, stream, str(last))
        assert events(reply.text) == [end]
        assert (await follow(door, stream, *ids(reply))).status_code == 204
    assert (door.daemon.state_dir / "http.key").stat().st_mode & 0o777 == 0o600


async def test_a_reader_of_a_stream_set_aside_by_a_drain_is_left_to_reconnect(door):
    await door.open([stall()], ["Later."], extra="[limits]\nstreams = 1")
    running, queued = await door.detach(), await door.detach()
    await door.mock.wait_for_requests(1)
    door.daemon.process.send_signal(signal.SIGTERM)
    await eventually(lambda: "draining" in door.daemon.log)
    reply = await follow(door, queued)
    assert (reply.status_code, events(reply.text)) == (200, [])

    async with door.connect(head("GET", running["events_url"])) as client:
        await read_until(client, b"retry:")
        assert await door.daemon.stop() == 0
        await read_until(client, b'"reason":"shutdown"')
    await door.daemon.start()
    assert events((await follow(door, queued)).text)[0]["text"] == "Later."
