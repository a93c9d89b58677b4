"""The units under systemd's own checkers, and the daemon under its socket activator."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.daemon.scripted import detach, mock, reaches, text_of  # noqa: F401
from tests.harness.daemon import PATIENCE, eventually

UNITS = Path(__file__).parents[2] / "systemd"
INSTALLED = Path(sys.executable).with_name("streamsup")


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("directory", [UNITS, UNITS / "user"], ids=["system", "user"])
def test_the_units_verify(directory, tmp_path, monkeypatch):
    for unit in directory.glob("*.s[eo]*"):
        # The programs have to exist.
        text = re.sub(r"[%/]\S*/streamsup/bin", str(INSTALLED.parent), unit.read_text())
        (tmp_path / unit.name).write_text(text)
    units = sorted(tmp_path.iterdir())
    assert len(units) == (6 if directory == UNITS else 3)
    # A template is checked as an instance that is really used.
    instances = {"streamsup@.": "streamsup@1.", "refuse@.": "refuse@streamsup."}
    units = [re.sub(r"\w+@\.", lambda m: instances[m[0]], str(unit)) for unit in units]
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    scope = "--system" if directory == UNITS else "--user"
    run(tool("systemd-analyze"), scope, "verify", "--recursive-errors=no", *units)


def test_the_system_unit_is_hardened():
    unit = UNITS / "streamsup.service"
    run(tool("systemd-analyze"), "security", "--offline=true", "--threshold=20", unit)


def test_a_node_has_the_settings_of_the_system_unit():
    def settings(name):
        lines = (UNITS / name).read_text().splitlines()
        return {line for line in lines if re.match(r"\w+=", line)}

    differences = settings("streamsup.service") ^ settings("streamsup@.service")
    own = "Description Requires After Also ExecStart ExecReload StateDirectory Sockets NonBlocking"
    assert {line.partition("=")[0] for line in differences} == set(own.split())


def test_sysusers_makes_the_user_and_the_group(tmp_path):
    (tmp_path / "etc").mkdir()
    users = UNITS / "streamsup.sysusers"
    said = run(tool("systemd-sysusers"), "--dry-run", f"--root={tmp_path}", users)
    assert re.findall(r"Creating (\w+) '?streamsup", said) == ["group", "user"]


@pytest.mark.parametrize("abstract", [False, True], ids=["path", "abstract"])
async def test_a_life_under_socket_activation(daemon, mock, abstract):  # noqa: F811
    (daemon.home / "provider").write_text("the-key\n")
    address = str(daemon.home / "notify")
    settings = {
        "NOTIFY_SOCKET": "@" * abstract + address,
        "WATCHDOG_USEC": 200_000,
        "CREDENTIALS_DIRECTORY": daemon.home,
        "STATE_DIRECTORY": daemon.state_dir,
    }
    config = f'[upstreams.u]\nurl = "{mock.url}/v1"\nmodel = "m"\ncredential = "provider"\n'
    daemon.config.write_text(config)
    activate = [tool("systemd-socket-activate"), "-l", daemon.socket]
    activate += [f"--setenv={name}={value}" for name, value in settings.items()]
    reload = [INSTALLED, "reload", "--socket", daemon.socket]

    with trio.socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        await manager.bind("\0" * abstract + address)
        heard = []

        async def listen():
            while True:
                lines = (await manager.recv(4096)).decode().splitlines()
                heard.append(dict(line.split("=", 1) for line in lines))

        async def hear(**wanted):
            """The first such message, forgetting all up to it."""
            message = await eventually(
                lambda: next((m for m in heard if wanted.items() <= m.items()), None)
            )
            del heard[: heard.index(message) + 1]
            return message

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            await daemon.start(wrapper=activate, wait=False)
            await eventually(lambda: "Listening on" in daemon.log)
            # This connection starts the daemon, and waits for it.
            assert text_of(await daemon.read(op="submit", prompt="say woken")) == "woken"
            assert mock.requests[0].headers["authorization"] == "Bearer the-key"
            assert (daemon.state_dir / "journal.db").exists()
            assert (await hear(READY="1"))["STATUS"].startswith("Serving")

            id = await detach(daemon, "stall")
            await reaches(daemon, id, phase="thinking")
            for _ in range(3):
                await hear(WATCHDOG="1", STATUS="Serving: 1 running, 0 queued")

            for text, works in [("= =", False), (config, True)]:
                daemon.config.write_text(text)
                done = await trio.run_process(reload, check=False, capture_stderr=True)
                assert (done.returncode == 0) == works, done.stderr
                assert int((await hear(RELOADING="1"))["MONOTONIC_USEC"]) > 0
                await hear(READY="1")

            daemon.process.send_signal(signal.SIGTERM)
            assert (await hear(STOPPING="1"))["STATUS"].startswith("Draining: 1 running")
            await hear(WATCHDOG="1")
            await daemon.ask(op="cancel", id=id)
            with trio.fail_after(PATIENCE):
                assert await daemon.process.wait() == 0
            nursery.cancel_scope.cancel()
    assert daemon.socket.is_socket(), "the socket is systemd's to remove"
