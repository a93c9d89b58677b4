"""The token, CORS, and the limits on what a client sends."""

import contextlib

import trio

from tests.gateway.door import AUTH, CHAT, TOKEN, chat_bytes, head, read_until
from tests.harness.daemon import PATIENCE, eventually

ORIGIN = "https://app.example"


async def test_all_but_healthz_needs_the_token(door):
    await door.open(["Hi."])
    assert (await door.request("GET", "/healthz", headers={})).json() == {"status": "ok"}
    stream = f"/v1/streams/{'0' * 16}"
    for method, path in [
        ("POST", CHAT),
        ("GET", "/v1/models"),
        ("GET", "/v1/models/mock"),
        ("POST", "/v1/streams"),
        ("GET", f"{stream}/events"),
        ("DELETE", stream),
        ("GET", "/metrics"),
        ("OPTIONS", CHAT),
        ("GET", "/nowhere"),
    ]:
        for given in ("", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"):
            reply = await door.request(method, path, headers={"authorization": given.encode()})
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert "that token is not valid" in reply.text
    assert "no token was sent" in (await door.request("GET", "/v1/models", headers={})).text
    assert (await door.request("GET", "/v1/models/mock")).json()["id"] == "mock"
    assert (await door.request("GET", "/nowhere")).status_code == 404
    reply = await door.request("GET", CHAT)
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")


async def test_only_listed_origins_get_cors(door):
    await door.open(["Hi."], http=f'cors_origins = ["{ORIGIN}"]')
    reply = await door.request("OPTIONS", CHAT, headers={"origin": ORIGIN})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (204, ORIGIN)
    assert "authorization" in reply.headers["access-control-allow-headers"]
    reply = await door.request("POST", CHAT, headers={"origin": ORIGIN})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (401, ORIGIN)
    for method in ("OPTIONS", "GET"):
        reply = await door.request(method, "/v1/models", headers=AUTH | {"origin": f"{ORIGIN}.net"})
        assert not any(name.startswith("access-control") for name in reply.headers)


async def test_a_body_is_capped_as_it_arrives(door):
    await door.open(["Hi."], extra="[limits]\nrequest_bytes = 1000")
    announced = head("POST", CHAT, content_length=1001)
    unannounced = head("POST", CHAT, transfer_encoding="chunked") + b"fffff\r\n" + b" " * 1001
    for start in (announced, unannounced):
        async with door.connect(start) as client:
            assert (await read_until(client, b"too_large")).startswith(b"HTTP/1.1 413")


async def test_a_client_that_sends_all_before_it_reads_learns_why_and_can_go_on(door):
    await door.open(["Hi."], extra="[limits]\nrequest_bytes = 1000")
    async with door.connect(head("POST", CHAT, content_length=5_000_000)) as client:
        await client.send_all(b" " * 5_000_000)
        await read_until(client, b"too_large")
        for stream, last in [(True, b"0\r\n\r\n"), (False, b"total_tokens")] * 2:
            await client.send_all(chat_bytes(stream=stream))
            assert b"Hi." in await read_until(client, last)


async def test_half_sent_bodies_share_one_allowance(door):
    await door.open(["Hi."], extra="[limits]\nmemory_bytes = 4000000")
    half = head("POST", CHAT, content_length=800_000) + b" " * 600_000
    big = {"messages": [{"role": "user", "content": "x" * 600_000}]}

    async def first_refusal(client, scope):
        assert (await read_until(client, b"overloaded")).startswith(b"HTTP/1.1 503")
        scope.cancel()

    async with door.connect(half) as one, door.connect(half) as other:
        async with trio.open_nursery() as nursery:
            for client in (one, other):
                nursery.start_soon(first_refusal, client, nursery.cancel_scope)
        assert (await door.chat()).status_code == 200
        # Whoever is stuck gives way to whoever is not.
        assert (await door.chat(**big)).status_code == 200


async def test_other_protocols_do_no_harm(door):
    await door.open(["Hi."])
    before = door.daemon.descriptors
    upgrade = {"connection": "upgrade", "sec_websocket_version": 13, "sec_websocket_key": "a" * 24}
    for data in (
        b"\x16\x03\x01 a TLS greeting\r\n\r\n",
        head("GET", CHAT, upgrade="websocket", **upgrade),
        head("GET", CHAT, upgrade="websocket", **upgrade) + b"early",
        head("GET", "/healthz", connection="upgrade", upgrade="h2c", http2_settings=""),
        head("POST", CHAT, transfer_encoding="chunked") + b"not a size\r\n",
        chat_bytes(stream=True) * 2,
    ):
        async with door.connect(data) as client:
            with trio.fail_after(PATIENCE), contextlib.suppress(trio.BrokenResourceError):
                await client.receive_some()
        assert (await door.request("GET", "/healthz")).status_code == 200
    await eventually(lambda: door.daemon.descriptors <= before + door.mock.open_connections)
