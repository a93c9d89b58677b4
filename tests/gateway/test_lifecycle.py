"""Starting, reloading and stopping a daemon that has an HTTP door."""

import contextlib
import resource
import signal
import socket
import sys

import pytest

from supervisor.config import Config, HttpConfig, Upstream
from supervisor.daemon.http_settings import check_http
from supervisor.errors import ConfigError
from supervisor.testing import repeat, stall
from tests.gateway.door import AUTH, chat_bytes, read_until
from tests.harness.daemon import HeldSockets, eventually

ORIGIN = "https://app.example"


async def refusal_to_start(daemon, status=2, **options):
    await daemon.start(wait=False, **options)
    await eventually(lambda: daemon.process.returncode is not None)
    assert daemon.process.returncode == status
    return daemon.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"listen": "8642"}, "http.listen"),
        ({"listen": ":8642"}, "http.listen"),
        ({"listen": "localhost:99999"}, "http.listen"),
        ({"listen": "http://localhost:1"}, "http.listen"),
        ({"cors_origins": (f"{ORIGIN}/",)}, "http.cors_origins"),
        ({"cors_origins": ("*",)}, "http.cors_origins"),
        ({"token_env": "DOOR_UNSET"}, "DOOR_UNSET"),
        ({"token_env": "DOOR_TWO_LINES"}, "one line"),
    ],
)
def test_the_section_is_checked_without_binding(monkeypatch, fields, named):
    monkeypatch.setenv("DOOR_TOKEN", "t")
    monkeypatch.setenv("DOOR_TWO_LINES", "a\nb")

    def check(**fields):
        http = HttpConfig(**{"token_env": "DOOR_TOKEN", **fields})
        return check_http(Config(upstreams={"a": Upstream(url="http://a")}, http=http))

    assert [caller.owner for caller in check(listen="[::1]:1").values()] == ["http"]
    with pytest.raises(ConfigError, match=named):
        check(**fields)


async def test_a_port_in_use_is_one_line(door):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        door.upstream_url = f"http://{listen}"
        door.configure(listen=listen)
        line = await refusal_to_start(door.daemon, status=1)
    assert line.endswith(f"cannot listen on {listen}: Address already in use")
    assert door.daemon.log == f"{line}\n"
    assert not door.daemon.socket.exists()


async def test_the_extra_is_needed_only_with_the_section(door, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(prometheus_client=None)\n"
    )
    without = {"PYTHONPATH": str(tmp_path)}
    door.upstream_url = "http://127.0.0.1:9"
    await door.daemon.start(door.upstream_url, env=without)
    door.configure()
    assert "stream-supervisor[http]" in (await door.daemon.ask(op="reload"))["message"]
    assert await door.daemon.stop() == 0
    assert "stream-supervisor[http]" in await refusal_to_start(door.daemon, env=without)


async def test_a_reload_changes_token_and_origins_or_nothing(door):
    async def probe(headers):
        reply = await door.request("GET", "/v1/models", headers=headers | {"origin": ORIGIN})
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    await door.open(["Hi."])
    new, origins = {"authorization": "Bearer new"}, f'cors_origins = ["{ORIGIN}"]'
    door.token_file.write_text("new")
    door.configure(http=origins, extra='api_key_env = "DOOR_UNSET"')
    assert (await door.daemon.ask(op="reload"))["code"] == "bad_config"
    assert (await probe(AUTH), await probe(new)) == ((200, None), (401, None))

    door.configure(http=origins, listen="localhost:0")
    assert (await door.daemon.ask(op="reload"))["restart_needed"] == ["http.listen"]
    assert (await probe(AUTH), await probe(new)) == ((401, ORIGIN), (200, ORIGIN))

    door.token_file.write_text("")
    door.configure(extra='[upstreams.added]\nurl = "http://127.0.0.1:9"')
    assert (await door.daemon.ask(op="reload"))["code"] == "bad_config"
    assert (await door.request("GET", "/v1/models/added", headers=new)).status_code == 404


async def test_a_drain_refuses_new_streams_and_tells_those_it_cuts(door):
    await door.open(["Once", stall()], [repeat("x" * 1000)])

    async def one_is_blocked():
        return "blocked" in await door.phases()

    async with door.connect(chat_bytes(stream=True)) as reader:
        await read_until(reader, b"Once")
        # Neither a client that reads nothing nor one that says nothing may hold up the exit.
        async with door.connect(chat_bytes(stream=True)), door.connect():
            await eventually(one_is_blocked)
            door.daemon.process.send_signal(signal.SIGTERM)
            await eventually(lambda: "draining" in door.daemon.log)
            assert (await door.request("GET", "/healthz")).status_code == 503
            reply = await door.chat()
            assert (reply.status_code, reply.headers["x-should-retry"]) == (503, "true")
            assert await door.daemon.stop() == 0
        last = await read_until(reader, b"0\r\n\r\n")
    assert b'"code":"shutdown"' in last
    assert b"[DONE]" not in last


async def test_an_inherited_socket_is_used_in_place_of_listen(door):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        socket.create_server(("127.0.0.1", 0)) as given,
    ):
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        await door.open(["Hi."], listen=listen, held=HeldSockets(http=given))
    assert (await door.chat()).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_running_out_of_descriptors_only_makes_clients_wait(door):
    await door.open(["Hi."])
    limit = door.daemon.descriptors + 10
    resource.prlimit(door.daemon.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(30):
            await stack.enter_async_context(door.connect())
        await eventually(lambda: "out of file descriptors" in door.daemon.log)
        assert (await door.daemon.ask(op="status"))["problems"]
    await eventually(lambda: door.daemon.descriptors < limit - 5)
    assert (await door.chat()).status_code == 200
