"""Keys: who may call what, where each may go, and how often."""

import json
import re
import tomllib
from unittest.mock import Mock

import pytest
import trio

from supervisor import ConfigError, load_config
from supervisor.gateway.app import Gateway
from supervisor.service.callers import hash_of
from supervisor.testing import http_error, repeat, respond, stall, think, wait
from tests.cli.running import streamsup
from tests.gateway.door import CHAT, HELLO, TOKEN, head, read_until
from tests.harness.daemon import eventually


def key(name, settings=""):
    return f'[keys.{name}]\nsha256 = "{hash_of(f"token-of-{name}")}"\n{settings}\n'


def auth(name):
    return {"authorization": f"Bearer token-of-{name}"}


async def reload(door, **tables):
    door.configure(**tables)
    assert (await door.daemon.ask(op="reload"))["type"] == "ok"


async def start(door, name, headers=None, **fields):
    body = {"prompt": "Hello", **fields}
    return await door.request(
        "POST", "/v1/streams", headers=auth(name) | (headers or {}), json=body
    )


def code(reply):
    return reply.status_code, reply.json()["error"]["code"]


OK, THEIRS, ADMINS = "ok", 404, 403
CHAT_BODY = {"model": "mock", "messages": HELLO}
MESSAGES_BODY = CHAT_BODY | {"max_tokens": 9}
MESSAGES, COUNT, RESPONSES = "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"

# Each route, a path and a body for it, and what it gives to: no key, and a key that is not Ann's.
# `ID` is a stream of Ann's. A removed key fares as no key does, and Ann and an admin get in.
ROUTES = {
    ("POST", CHAT): (CHAT, CHAT_BODY, 401, OK),
    ("POST", MESSAGES): (MESSAGES, MESSAGES_BODY, 401, OK),
    ("POST", COUNT): (COUNT, CHAT_BODY, 401, OK),
    ("POST", RESPONSES): (RESPONSES, {"model": "mock", "input": "Hello"}, 401, OK),
    ("GET", "/v1/models"): ("/v1/models", None, 401, OK),
    ("GET", "/v1/models/(?P<id>.+)"): ("/v1/models/mock", None, 401, OK),
    ("POST", "/v1/streams"): ("/v1/streams", {"prompt": "Hello"}, 401, OK),
    ("GET", "/v1/streams/(?P<id>[^/]+)/events"): ("/v1/streams/ID/events", None, 401, THEIRS),
    ("DELETE", "/v1/streams/(?P<id>[^/]+)"): ("/v1/streams/ID", None, 401, THEIRS),
    ("GET", "/v1/streams"): ("/v1/streams?state=ended", None, 401, OK),
    ("GET", "/v1/streams/(?P<id>[^/]+)"): ("/v1/streams/ID", None, 401, THEIRS),
    ("GET", "/v1/usage"): ("/v1/usage?by=user", None, 401, OK),
    ("GET", "/"): ("/", None, OK, OK),
    ("GET", "/static/(?P<name>[^/]+)"): ("/static/main.js", None, OK, OK),
    ("GET", "/metrics"): ("/metrics", None, 401, ADMINS),
    ("GET", "/healthz"): ("/healthz", None, OK, OK),
    ("HEAD", "/healthz"): ("/healthz", None, OK, OK),
}


def test_the_table_has_every_route():
    assert set(ROUTES) == {(r.method, r.path) for r in Gateway(Mock(), None, None, None).routes}


async def test_every_route_with_every_kind_of_caller(door):
    keys = key("ann") + key("bob") + key("root", "admin = true")
    await door.open(["Hi."], http=keys + key("gone"))
    anns = (await start(door, "ann", label="of-ann")).json()["id"]
    assert (await door.chat(auth("gone"))).status_code == 200
    await reload(door, http=keys)

    for (method, _), (path, body, for_nobody, for_bob) in ROUTES.items():
        callers = [
            ({}, for_nobody),
            (auth("gone"), for_nobody),
            ({"x-api-key": "token-of-gone"}, for_nobody),
            # What the config holds is not a token.
            ({"authorization": f"Bearer {hash_of('token-of-ann')}"}, for_nobody),
            (auth("bob"), for_bob),
            (auth("ann"), ADMINS if for_bob == ADMINS else OK),
            (auth("root"), OK),
            ({"authorization": "Bearer placeholder", "x-api-key": "token-of-root"}, OK),
            ({"authorization": f"Bearer {TOKEN}"}, OK),
        ]
        for number, (headers, expected) in enumerate(callers):
            reply = await door.request(method, path.replace("ID", anns), headers=headers, json=body)
            assert (OK if reply.is_success else reply.status_code) == expected, (path, headers)
            if number <= callers.index((auth("bob"), for_bob)):
                said = reply.text.replace(anns, "", "ID" in path)
                assert not re.search(f"{anns}|of-ann|key:ann", said), (path, headers)
    assert "token-of" not in door.daemon.log


async def test_each_key_is_an_owner(door):
    await door.open(["Hi."], http=key("ann") + key("bob"))
    once = {"idempotency-key": "once"}
    ids = [(await start(door, name, once)).json()["id"] for name in ("ann", "bob", "ann")]
    assert ids[0] == ids[2] != ids[1]
    for id in ids:
        await door.daemon.read(op="attach", id=id)
    groups = (await door.daemon.ask(op="usage", by="user"))["groups"]
    assert [(g["name"], g["streams"]) for g in groups] == [("key:ann", 1), ("key:bob", 1)]


async def test_removing_a_key_ends_its_streams_and_closes_its_urls(door):
    await door.open([respond(), stall()], http=key("ann", "concurrency = 2") + key("bob"))
    running, bobs = (await start(door, "ann")).json(), (await start(door, "bob")).json()

    async def chat():
        assert code(await door.chat(auth("ann"))) == (401, "invalid_token")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(chat)
        await eventually(lambda: len(door.mock.requests) == 3)
        waiting = (await start(door, "ann")).json()
        await reload(door, http=key("bob"))
    for stream in (running, waiting):
        end = (await door.daemon.read(op="attach", id=stream["id"]))[-1]
        assert (end["status"], end["reason"]) == ("cancelled", "revoked")
        assert (await door.request("GET", stream["events_url"], headers={})).status_code == 401
    await eventually(lambda: door.mock.open_connections == 1)
    assert len(door.mock.requests) == 3
    assert [s["id"] for s in (await door.daemon.ask(op="status"))["streams"]] == [bobs["id"]]
    await door.request("DELETE", f"/v1/streams/{bobs['id']}")


async def test_urls_outlast_a_new_token_and_a_restart_but_never_a_removal(door):
    await door.open(["Hi."], http=key("ann") + key("bob"))
    urls = [(await start(door, name)).json()["events_url"] for name in ("ann", "bob")]
    renewed = key("bob").replace(hash_of("token-of-bob"), hash_of("new"))
    await reload(door, http=renewed)
    await reload(door, http=renewed + key("ann"))
    await door.daemon.stop()
    await door.daemon.start()
    urls.append(urls[0][:-16])
    replies = [await door.request("GET", url, headers={}) for url in urls]
    assert [reply.status_code for reply in replies] == [401, 200, 401]


async def test_a_reload_stops_readers_who_have_lost_the_right(door):
    admins = "".join(key(name, "admin = true") for name in ("gone", "demoted"))
    await door.open([repeat("word", every=0.02)], http=key("ann") + admins)
    path = f"/v1/streams/{(await start(door, 'ann')).json()['id']}"
    asks = [head("GET", f"{path}/events", **auth(name)) for name in ("gone", "demoted", "ann")]
    async with (
        door.connect(asks[0]) as gone,
        door.connect(asks[1]) as demoted,
        door.connect(asks[2]) as ann,
    ):
        for reader in (gone, demoted, ann):
            await read_until(reader, b"word")
        await reload(door, http=key("ann") + key("demoted"))
        for reader in (gone, demoted):
            await read_until(reader, b": invalid_token\n\n\r\n0\r\n\r\n")
        await door.request("DELETE", path)
        await read_until(ann, b'"cancelled"')


async def test_a_tighter_key_holds_for_streams_that_were_accepted(door):
    await door.open([stall()])
    extra = upstreams(door).replace("hedge_after = 0.01", "")
    await reload(
        door, extra=extra, http=key("ann", "concurrency = 1") + key("bob", "concurrency = 1")
    )
    # The first of each key's runs until it is cancelled, and the others wait.
    asked = [("ann", {}), ("bob", {}), ("ann", {"upstream": "dear"}), ("bob", {})]
    asked += [("ann", {"upstream": "cheap", "params": {"models": ["big"]}})]
    ids = [(await start(door, name, **fields)).json()["id"] for name, fields in asked]
    await eventually(lambda: len(door.mock.requests) == 2)
    keys = key("ann", 'concurrency = 1\nupstreams = ["cheap"]')
    await reload(door, extra=extra, http=keys + key("bob", "concurrency = 1\nbudget = { day = 1 }"))
    for id in ids[:2]:
        await door.request("DELETE", f"/v1/streams/{id}")
    for id in ids[2:]:
        assert (await door.daemon.read(op="attach", id=id))[-1]["reason"] == "forbidden"
    assert len(door.mock.requests) == 2


async def test_a_retry_passes_over_what_a_reload_has_forbidden(door):
    await door.open([respond(), stall()], ["Hi."])
    await reload(door, extra=upstreams(door), http=key("ann"))
    fields = {"fallback": ["dear", "open"], "timeouts": {"first_token": 1}}
    id = (await start(door, "ann", **fields)).json()["id"]
    await eventually(lambda: door.mock.requests)
    await reload(door, extra=upstreams(door), http=key("ann", 'upstreams = ["open"]'))
    end = (await door.daemon.read(op="attach", id=id))[-1]
    assert [attempt["upstream"] for attempt in end["timeline"]] == ["mock", "open"]


async def test_a_stream_that_a_restart_leaves_unsent_costs_nothing(door):
    await door.open([stall()], http=key("ann", "concurrency = 1"), daemon="drain = 0")
    ids = [(await start(door, "ann")).json()["id"] for _ in range(2)]
    await door.daemon.stop()
    door.configure()
    await door.daemon.start()
    assert (await door.daemon.read(op="attach", id=ids[1]))[-1]["cost"] == 0


def upstreams(door):
    def table(name, settings):
        return f'[upstreams.{name}]\nurl = "{door.upstream_url}/v1"\n{settings}\n'

    risky = 'fallback = ["dear"]\non_think_timeout = "dear"\nhedge_after = 0.01'
    return (
        table("cheap", f'model = "small"\nmodels = ["small-*"]\naliases = ["gpt-*"]\n{risky}')
        + table("dear", 'model = "big"\nmodels = ["big-*"]\naliases = ["best"]')
        + table("open", 'model = "any"')
    )


async def test_nothing_gets_round_an_allow_list(door):
    def turn(request):
        prompt = json.dumps(request.json)
        if request.json["model"].startswith("big") or "Hello" in prompt:
            return ["Hi."]
        return (
            [http_error(503)] if "fail" in prompt else [wait(0.2), repeat(think("hm "), every=0.01)]
        )

    keys = key("ann", 'upstreams = ["cheap", "open/*", "anthropic/claude-haiku-*"]')
    await door.open(turn)
    await reload(door, extra=upstreams(door), http=keys)

    async def chat(model, headers=None, **fields):
        return await door.chat(auth("ann") | (headers or {}), model=model, **fields)

    for model in ("cheap", "small-2", "gpt-5", "cheap/small", "open/x", "anthropic/claude-haiku-4"):
        assert (await chat(model)).status_code == 200, model
    assert (await chat("open", models=["x", "y"])).status_code == 200
    listed = (await door.request("GET", "/v1/models", headers=auth("ann"))).json()["data"]
    assert [model["id"] for model in listed] == ["cheap", "open"]
    assert (await door.request("GET", "/v1/models/best", headers=auth("ann"))).status_code == 403
    door.mock.requests.clear()

    refused = [
        *[
            await chat(m)
            for m in ("dear", "big-2", "best", "cheap/big", "anthropic", "anthropic/x")
        ],
        await chat("cheap", {"x-streamsup-fallback": "open, dear"}),
        await chat("cheap", models=["big"]),
        await chat("cheap", fallbacks=[{"model": "big"}]),
        await chat("cheap", Model="big"),
        await chat("cheap", tools=[{"type": "advisor_20260301", "model": "big"}]),
        await start(door, "ann"),
        await start(door, "ann", upstream="cheap", model="big"),
        await start(door, "ann", upstream="cheap", fallback=["dear"]),
        await start(door, "ann", upstream="cheap", params={"models": ["big"]}),
    ]
    assert [code(reply) for reply in refused] == [(403, "forbidden")] * len(refused)
    assert door.mock.requests == []

    for first, last in (("big", "cheap"), ("cheap", "big-2")):
        body = b'{"model": "%b", "messages": %b, "mod\\u0065l": "%b"}'
        body %= first.encode(), json.dumps(HELLO).encode(), last.encode()
        await door.request("POST", CHAT, headers=auth("ann"), content=body)
    # The configured fallback, hedge and hand-over are passed over.
    prompts = [[{"role": "user", "content": word}] for word in ("fail", "ponder")]
    patience = {"x-streamsup-think": "0.4"}
    assert [(await chat("cheap", patience, messages=m)).status_code for m in prompts] == [502, 504]
    assert {request.json["model"] for request in door.mock.requests} == {"small"}
    assert not any(b"big" in request.body for request in door.mock.requests)
    for messages in prompts:
        assert (await door.chat(patience, model="cheap", messages=messages)).status_code == 200


@pytest.mark.parametrize(
    ("path", "own", "body"),
    [
        (MESSAGES, "anthropic", MESSAGES_BODY),
        (COUNT, "anthropic", CHAT_BODY),
        (RESPONSES, "openai-responses", {"input": "Hello"}),
    ],
)
async def test_nor_does_a_body_that_is_passed_through(door, path, own, body):
    await door.open(["Hi."], http=key("ann", f'upstreams = ["{own}"]'))

    async def status(more=b"", **fields):
        content = json.dumps(body | {"model": own} | fields).encode()[:-1] + more + b"}"
        return (await door.request("POST", path, headers=auth("ann"), content=content)).status_code

    refused = [
        await status(model="mock"),
        await status(model=f"{own}/big"),
        await status(b', "model": "mock"'),
        await status(b', "\\u006dodels": ["big"]'),
        await status(MODEL="big"),
        await status(fallbacks=[{"model": "big"}]),
        await status(tools=[{"type": "advisor_20260301", "name": "advisor", "model": "big"}]),
    ]
    assert (refused, door.mock.requests) == ([403] * len(refused), [])
    assert await status(b', "model": "%b"' % own.encode(), model="big") == 200
    assert not any(b"big" in request.body for request in door.mock.requests)


async def test_a_rate_says_how_long_to_wait(door):
    keys = key("ann", "requests_per_minute = 2") + key("bob", "requests_per_minute = 2")
    await door.open(["Hi."], http=keys)
    assert [(await door.chat(auth("ann"))).status_code for _ in range(2)] == [200, 200]
    await reload(door, http=keys)
    reply = await door.chat(auth("ann"))
    assert (code(reply), reply.headers["x-should-retry"]) == ((429, "rate_limit_exceeded"), "true")
    assert 0 < int(reply.headers["retry-after"]) <= 60
    assert (await door.chat(auth("bob"))).status_code == 200


async def test_streams_past_a_keys_concurrency_wait_in_the_queue_and_outlast_a_restart(door):
    keys, limit = key("ann", "concurrency = 2") + key("bob"), "[limits]\nqueue = 2"
    await door.open([respond(), stall()], http=keys, extra=limit, daemon="drain = 0")
    ids = [(await start(door, "ann")).json()["id"] for _ in range(4)]
    assert code(await start(door, "ann")) == (503, "overloaded")
    await start(door, "bob")
    await eventually(lambda: len(door.mock.requests) == 3)
    status = await door.daemon.ask(op="status")
    assert [s["id"] for s in status["streams"] if s["waiting_for"] == "key"] == ids[2:]
    assert (status["queued"], status["upstreams"]["mock"]["waiting"]) == (2, {"key": 2})

    await door.request("DELETE", f"/v1/streams/{ids[0]}", headers=auth("ann"))
    await eventually(lambda: len(door.mock.requests) == 4)
    await door.daemon.stop()
    await door.daemon.start()
    await eventually(lambda: len(door.mock.requests) == 5)
    assert [s["id"] for s in (await door.daemon.ask(op="status"))["streams"]] == ids[3:]


async def test_the_command_makes_a_key_and_stores_no_token(door):
    await door.open(["Hi."])
    made = await streamsup("key", "ann@example.com")
    token = made.err.split()[-1]
    assert token not in made.out
    assert list(tomllib.loads(made.out)["keys"]) == ["ann@example.com"]
    config = door.daemon.config
    config.write_text(config.read_text().replace('token_file = "token"', "") + made.out)
    assert (await door.daemon.ask(op="reload"))["type"] == "ok"
    assert (await door.chat({"authorization": f"Bearer {token}"})).status_code == 200
    assert (await door.chat()).status_code == 401
    assert (await streamsup("key", "a b")).status == 2
    again = "key", "ann@example.com", "--config", config
    refused = await streamsup(*again)
    assert (refused.status, refused.out, "already" in refused.err) == (2, "", True)
    assert "sha256" in (await streamsup(*again, "--replace")).out


@pytest.mark.parametrize(
    ("tables", "complaint"),
    [
        ("[http]", "needs a token"),
        (key("ann"), r"add an \[http\]"),
        ("[http]\n[keys.ann]", "keys.ann: needs a token"),
        ('[http]\n[keys.ann]\nsha256 = "ssup-secret"', "not a token$"),
        ("[http]\n" + key('"a b"'), "a name has"),
        ("[http]\n" + key("ann", 'upstreams = ["locl/*"]'), "did you mean 'local'"),
        ("[http]\n" + key("ann", "budget = {}"), "day, month or both"),
        ("[http]\n" + key("ann", "budget = { day = nan }"), "budget.day"),
        ("[http]\n" + key("ann", "budget = { week = 1 }"), "week"),
    ],
)
def test_keys_are_checked(tmp_path, tables, complaint):
    (path := tmp_path / "config.toml").write_text(f'[upstreams.local]\nurl = "http://a"\n{tables}')
    with pytest.raises(ConfigError, match=complaint):
        load_config(path)


async def test_two_keys_cannot_share_a_token(door):
    await door.open(["Hi."], http=key("ann"))
    door.configure(http=key("ann") + '[keys.bob]\ntoken_file = "token"')
    assert "also that of http" in (await door.daemon.ask(op="reload"))["message"]
    assert (await door.chat(auth("ann"))).status_code == 200
