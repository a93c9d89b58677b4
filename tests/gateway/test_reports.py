"""The endpoints that report on streams, and the page's files. tests/real drives the page itself."""

import re

from supervisor.testing import http_error, say, stall, think, usage, wait
from tests.gateway.test_keys import auth, key, start
from tests.harness.daemon import eventually


async def get(door, path, name="root"):
    reply = await door.request("GET", path, headers=auth(name))
    assert reply.status_code == 200, reply.text
    return reply.json()


KEYS = key("ann") + key("bob") + key("root", "admin = true")


async def test_they_say_what_the_socket_does_and_a_key_sees_only_its_own(door):
    done = [wait(0.02), think("Hm."), wait(0.02), say("Hi."), usage(3, 2)]
    await door.open(done, done, [stall()], http=KEYS)
    for name in ("ann", "bob"):
        id = (await start(door, name, label="7")).json()["id"]
        end = (await door.daemon.read(op="attach", id=id))[-1]
    [attempt] = end["timeline"]
    assert 0 < attempt["first_token"] <= attempt["first_answer"] <= attempt["duration"]
    assert 0 < end["timings"]["first_attempt"] < end["timings"]["queued"] + end["timings"]["total"]
    for path, question in {
        "/v1/streams?state=ended&limit=1": {"op": "list", "limit": 1},
        f"/v1/streams/{id}": {"op": "show", "id": id},
        f"/v1/streams/{id[:9]}?content=false": {"op": "show", "id": id, "content": False},
        "/v1/usage?by=label&since=1h&every=60": {"op": "usage", "by": "label", "every": 60},
        "/v1/usage?by=label&after=6": {"op": "usage", "by": "label"},
    }.items():
        assert await get(door, path) == await door.daemon.ask(**question)
    assert (await get(door, f"/v1/streams/{id}", "bob"))["result"]["text"] == "Hi."
    assert not {"request", "result"} & set(await get(door, f"/v1/streams/{id}?content=false"))

    await start(door, "ann", label="Straße 1")
    await start(door, "bob", label="Straße 2")
    for name, query, owners in [
        ("root", "", ["key:ann", "key:bob"]),
        ("root", "search=STRASSE+2", ["key:bob"]),
        ("root", "limit=1", ["key:ann"]),
        ("ann", "search=straße", ["key:ann"]),
        ("ann", "search=bob", []),
        ("ann", "state=ended", ["key:ann"]),
    ]:
        streams = (await get(door, f"/v1/streams?{query}", name))["streams"]
        assert [stream["owner"] for stream in streams] == owners, query
    assert [g["name"] for g in (await get(door, "/v1/usage?by=user", "ann"))["groups"]] == [
        "key:ann"
    ]
    status = await get(door, "/v1/streams", "ann")
    assert (status["owner"], status["admin"], status["running"]) == ("key:ann", False, 2)
    assert str(door.daemon.home) not in str(status)

    for path, named in {
        "/v1/streams?limit=many": "limit",
        "/v1/streams?limit=true": "limit",
        f"/v1/streams?state=ended&before={'9' * 5000}": "before",
        "/v1/streams?state=gone": "state",
        "/v1/streams?serach=%ff": "serach",
        f"/v1/streams?search={'a' * 257}": "search",
        f"/v1/streams/{id}?content=1": "content",
        "/v1/usage?since=soon": "since",
        "/v1/usage?every=0": "every",
    }.items():
        reply = await door.request("GET", path)
        assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True), path


async def test_a_live_stream_shows_its_attempts_so_far(door):
    await door.open([http_error(503)], [think("Hm."), stall()], http=KEYS)
    id = (await door.detach())["id"]

    async def thinking():
        shown = await get(door, f"/v1/streams/{id}")
        return shown["result"]["reasoning"] and shown["progress"]["status"]["seq"] == 2 and shown

    progress = (await eventually(thinking))["progress"]
    [failed], [running] = progress["timeline"], progress["running"]
    assert (failed["http_status"], progress["status"]["phase"]) == (503, "thinking")
    assert running["started"] >= failed["duration"]
    assert (running["first_token"] > 0, running["first_answer"]) == (True, None)


async def test_the_page_is_whole_and_may_load_nothing_from_elsewhere(door):
    await door.open("a")
    page = await door.request("GET", "/", headers={})
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = dict(
        rule.split(maxsplit=1) for rule in page.headers["content-security-policy"].split(";")
    )
    assert policy["default-src"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}

    names = re.findall(r'"static/([^"]+)"', page.text)
    for name in names:
        reply = await door.request("GET", f"/static/{name}", headers={})
        assert reply.status_code == 200, name
        names += set(re.findall(r'from "\./(.+)"', reply.text)) - set(names)
    assert "usage.js" in names
    assert (await door.request("GET", "/static/page.py")).status_code == 404
