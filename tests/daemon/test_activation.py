"""Failed starts, restarts and nodes, with this process in systemd's part: it holds the sockets."""

import contextlib
import os
import select
import signal
import socket
import sys
from pathlib import Path

import httpx
import pytest
import trio

import supervisor
from supervisor import DaemonUnavailable, Text, locations
from supervisor.control import client_protocol
from tests.cli.running import started, streamsup
from tests.daemon.scripted import detach, prompts, reaches
from tests.harness.daemon import PATIENCE, Daemon, HeldSockets, eventually

HTTP = '[http]\ntoken_file = "token"'


@pytest.fixture
def control(daemon, monkeypatch):
    monkeypatch.setenv("STREAMSUP_SOCKET", str(daemon.socket))
    with socket.create_server(str(daemon.socket), family=socket.AF_UNIX) as listener:
        yield listener


@pytest.fixture
def tcp(home):
    (home / "token").write_text("t")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def web(tcp):
    url = f"http://127.0.0.1:{tcp.getsockname()[1]}"
    headers = {"authorization": "Bearer t"}
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=PATIENCE, verify=False)


async def chat(client, prompt):
    body = {"model": "mock", "messages": [{"role": "user", "content": prompt}]}
    return await client.post("/v1/chat/completions", json=body)


def waiting_at(listener):
    """Whether systemd would start the daemon now."""
    return bool(select.select([listener], [], [], 0)[0])


async def until_a_client_waits(listener):
    await eventually(lambda: waiting_at(listener))


@pytest.mark.parametrize(
    ("mistake", "cause", "status"),
    [
        ("concurency = 1", "concurency", 2),
        ('api_key_env = "UNSET_KEY"', "UNSET_KEY", 2),
        ("", "journal", 1),
    ],
    ids=["key", "secret", "journal"],
)
async def test_a_daemon_that_cannot_start_tells_those_who_wait(
    daemon, mock, control, tcp, mistake, cause, status
):
    held, damaged = HeldSockets(control=control, http=tcp), daemon.state_dir / "journal.db"
    daemon.state_dir.mkdir()
    damaged.write_text("" if mistake else "not a database" * 100)
    async with started("submit", "say never") as submit, web(tcp) as client:
        await until_a_client_waits(control)
        async with trio.open_nursery() as posts:

            async def post():
                reply = await client.post("/v1/streams", json={"prompt": "say never " * 99_999})
                assert (reply.status_code, reply.json()["error"]["code"]) == (503, "unavailable")
                assert cause not in reply.text

            posts.start_soon(post)
            await until_a_client_waits(tcp)
            await daemon.start(mock.url, f"{mistake}\n{HTTP}", held=held, wait=False)
        assert (await submit.finish()).complains(69, "cannot start", cause)
    assert await daemon.process.wait() == status
    assert not waiting_at(control) and not waiting_at(tcp)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ("ActiveState=failed\nStatusText=\nExecMainStatus=243", "LoadCredential="),
        ("ActiveState=failed\nStatusText=a = b\nExecMainStatus=2", None),
        ("ActiveState=failed\nExecMainStatus=0\nResult=resources", "EnvironmentFile="),
        ("", "systemctl status streamsup.service"),
        ("ActiveState=activating\nStatusText=\nExecMainStatus=9", None),
    ],
)
async def test_clients_are_told_when_systemd_cannot_run_the_daemon(home, control, facts, cause):
    (home / "systemctl").write_text(f"#!/bin/sh\nprintf '{facts}'")
    (home / "systemctl").chmod(0o755)
    held = HeldSockets(control=control)
    refuse = [sys.executable, "-m", "supervisor.daemon.refusal", "streamsup.service"]
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(control.getsockname())
        client.shutdown(socket.SHUT_WR)
        env = os.environ | {"PATH": f"{home}:{os.environ['PATH']}"}
        await trio.run_process([*held.wrapper, *refuse], pass_fds=held.descriptors, env=env)
        assert waiting_at(control) == (cause is None)
        assert cause is None or cause in client.recv(1000).decode()


async def test_what_a_client_gave_up_on_does_not_run(daemon, mock, control, tcp):
    async with started("submit", "say never"):
        await until_a_client_waits(control)
    async with supervisor.connect() as client, web(tcp) as http:
        for give_up_on in (
            client.submit,
            client.complete,
            lambda prompt: http.post("/v1/streams", json={"prompt": prompt}),
            lambda prompt: chat(http, prompt),
        ):
            with trio.move_on_after(0.2):
                await give_up_on("say never")
        await daemon.start(mock.url, HTTP, held=HeldSockets(control=control, http=tcp))
        assert (await client.complete("say served")).text == "served"
    assert await daemon.stop() == 0
    assert prompts(mock) == ["say served"]


@pytest.mark.parametrize("key", [[], ["--idempotency-key", "k"]], ids=["plain", "with a key"])
async def test_a_submit_that_may_have_been_committed_is_sent_again_only_with_a_key(control, key):
    async def take_a_submit(reply):
        await until_a_client_waits(control)
        with control.accept()[0] as sock, sock.makefile("rb") as lines:
            await trio.to_thread.run_sync(lines.readline)
            sock.sendall(b'{"type":"status"}\n')
            assert b'"detach":true' in await trio.to_thread.run_sync(lines.readline)
            sock.sendall(reply)

    async with started("submit", "Hi", *key) as submit:
        await take_a_submit(b"")
        if key:
            await take_a_submit(b'{"type":"accepted","id":"5f"}\n')
            assert (await submit.finish()).out == "5f\n"
        else:
            assert (await submit.finish()).complains(1, "may still run")


@pytest.mark.parametrize("is_held", [True, False], ids=["systemd", "by hand"])
async def test_clients_wait_through_a_restart(daemon, mock, control, monkeypatch, is_held):
    # By hand, a start on a busy machine can outlast this, which is why no command is tried then.
    monkeypatch.setattr(client_protocol, "_CONNECT_LIMIT", PATIENCE)
    held = HeldSockets(control=control) if is_held else None
    if not is_held:
        control.close()
    await daemon.start(mock.url, "concurrency = 1", daemon='drain = "off"', held=held)
    await reaches(daemon, long := await detach(daemon, "stall"), phase="thinking")
    texts = []

    def connections():
        return Path("/proc/net/unix").read_text().count(f" {daemon.socket}\n") - 1

    async def note(call, *arguments):
        texts.append((await call(*arguments)).text)

    async with supervisor.connect() as client, contextlib.AsyncExitStack() as stack:

        async def submit_and_wait(prompt):
            return await (await client.submit(prompt)).wait()

        queued = await client.submit("say queued")
        early = await stack.enter_async_context(client.attach(queued.id))
        daemon.process.send_signal(signal.SIGTERM)
        await eventually(lambda: "draining" in daemon.log)
        lines = [["ask", "say asked"], ["submit", "say left"], ["follow", queued.id]]
        commands = [
            await stack.enter_async_context(started(*line))
            for line in [*lines, ["wait", queued.id]] * is_held
        ]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(note, early.wait)
            nursery.start_soon(note, queued.wait)
            nursery.start_soon(note, client.complete, "say whole")
            nursery.start_soon(note, submit_and_wait, "say handed")
            await eventually(lambda: connections() >= 4 + len(commands))
            await daemon.ask(op="cancel", id=long)
            assert await daemon.process.wait() == 0
            await daemon.start(held=held)
        ran = [await command.finish() for command in commands]

    assert sorted(texts) == ["handed", "queued", "queued", "whole"]
    words = ["queued", "whole", "handed"]
    if is_held:
        assert [(done.status, done.err) for done in ran] == [(0, "")] * 4
        ask, submit, follow, wait = (done.out.strip() for done in ran)
        assert (ask, follow, wait) == ("asked", "queued", f"{queued.id} completed")
        await daemon.read(op="attach", id=submit)
        words += ["asked", "left"]
    assert sorted(prompts(mock)) == sorted(["stall", *(f"say {word}" for word in words)])


async def test_a_follower_gets_each_chunk_once_across_a_restart(daemon, mock, control):
    held = HeldSockets(control=control)
    await daemon.start(mock.url, "[retry]\nbackoff = 600", held=held)
    async with supervisor.connect() as client:
        handle = await client.submit("cut first")
        async with client.attach(handle.id) as stream:
            with trio.fail_after(PATIENCE):
                assert [(await anext(stream)).seq for _ in range(2)] == [1, 2]
                assert await daemon.stop() == 0
                await daemon.start(held=held)
                assert await anext(stream) == Text(3, "first")


async def test_a_crash_loses_neither_an_unread_request_nor_a_waiter(daemon, mock, control):
    held = HeldSockets(control=control)
    await daemon.start(mock.url, "concurrency = 1", held=held)
    await reaches(daemon, await detach(daemon, "stall"), phase="thinking")
    queued = await detach(daemon, "say queued")
    async with supervisor.connect() as client, client.attach(queued) as stream:
        await daemon.ask(op="status")
        await daemon.stop(signal.SIGKILL)
        await daemon.start(held=held)
        assert (await stream.wait()).text == "queued"

        daemon.process.send_signal(signal.SIGSTOP)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.complete, "say once")
            await until_a_client_waits(control)
            with control.accept()[0] as unread:
                await trio.lowlevel.wait_readable(unread)
            daemon.process.send_signal(signal.SIGCONT)
    assert prompts(mock) == ["stall", "say queued", "say once"]


async def test_clients_give_up_on_a_daemon_that_does_not_come_back(daemon, mock, monkeypatch):
    monkeypatch.setattr(client_protocol, "_CONNECT_LIMIT", 0.1)
    await daemon.start(mock.url, "concurrency = 1", daemon="drain = 0.1")
    await reaches(daemon, await detach(daemon, "stall"), phase="thinking")
    queued = await detach(daemon, "say queued")
    async with supervisor.connect(daemon.socket) as client, client.attach(queued) as stream:
        await daemon.ask(op="status")
        await daemon.stop()
        with pytest.raises(DaemonUnavailable, match="none is running"):
            await stream.wait()


@pytest.mark.parametrize(
    ("name", "has_own_unit", "advice"),
    [
        ("run/streamsup.sock", False, "sudo systemctl start streamsup`"),
        ("run/streamsup@2.sock", False, "sudo systemctl start streamsup@2`"),
        ("user/streamsup.sock", True, "systemctl --user start streamsup`"),
        ("user/streamsup.sock", False, "streamsup serve"),
        ("run/other.sock", True, "streamsup serve"),
    ],
)
async def test_the_advice_at_a_dead_socket(home, monkeypatch, name, has_own_unit, advice):
    monkeypatch.setattr(locations, "SYSTEM_SOCKET", home / "run/streamsup.sock")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home))
    if has_own_unit:
        (home / "systemd/user").mkdir(parents=True)
        (home / "systemd/user/streamsup.socket").touch()
    (home / name).parent.mkdir()
    socket.create_server(str(home / name), family=socket.AF_UNIX).close()
    with pytest.raises(DaemonUnavailable, match=advice):
        async with supervisor.connect(home / name):
            pass


async def test_nodes_share_a_socket_and_leave_its_clients_to_each_other(daemon, mock, tcp, home):
    (home / "other").mkdir()
    (home / "other/token").write_text("t")
    first, second, held = daemon, Daemon(home / "other"), HeldSockets(shared=tcp)
    async with web(tcp) as client, trio.open_nursery() as nursery:

        async def expect(prompt, status):
            assert (await chat(client, prompt)).status_code == status

        nursery.start_soon(expect, "stall", 409)
        await until_a_client_waits(tcp)
        await first.start(mock.url, "misspelt = 1", held=held, wait=False)
        assert await first.process.wait() == 2
        assert waiting_at(tcp)

        await first.start(mock.url, HTTP, daemon='drain = "off"', held=held)
        await eventually(lambda: mock.requests)
        [long] = (await first.ask(op="status"))["streams"]
        await expect("say kept alive", 200)
        try:
            await second.start(mock.url, HTTP, held=held)
            first.process.send_signal(signal.SIGTERM)
            while "draining" not in first.log:
                await expect("say busy", 200)
                await trio.sleep(0.02)
            before = first.log.count("stream id=")
            for _ in range(10):
                async with web(tcp) as fresh:
                    assert (await chat(fresh, "say fresh")).status_code == 200
            assert first.log.count("stream id=") == before
            await first.ask(op="cancel", id=long["id"])
            assert await first.process.wait() == 0
        finally:
            with trio.CancelScope(shield=True):
                await second.stop(signal.SIGKILL)


async def test_a_state_directory_on_the_command_line_wins(daemon, mock, home):
    daemon.configure(mock.url, '[sinks.audit]\ntype = "jsonl"\npath = "audit.jsonl"')
    async with started("serve", "--config", daemon.config, "--state-dir", home / "own"):
        await eventually(daemon.socket.exists)
        assert (await streamsup("reload", "--socket", daemon.socket)).err == ""
    assert {"journal.db", "audit.jsonl"} <= {path.name for path in (home / "own").iterdir()}
    assert not daemon.state_dir.exists()
