"""The manual's commands and the units, under a real systemd. `make test-systemd` runs this."""

import re

import pytest

from tests.systemd.machine import PATIENCE, ROOT, boot

pytestmark = pytest.mark.timeout(2 * PATIENCE)

MANUAL = (ROOT / "docs/systemd.md").read_text()
CONFIG = "/etc/streamsup/config.toml"
UNITS = "/etc/systemd/system"
HTTP = '[http]\ntoken_file = "token"\n'

CHAT = """curl -sS -m 120 -w ' %{http_code}' -H 'authorization: Bearer t' \
  -d '{"model":"local","messages":[{"role":"user","content":"door"}]}' \
  http://127.0.0.1:8642/v1/chat/completions"""
SETTLED = '[ -z "$(systemctl list-jobs --no-legend)" ]'


def snippets(heading):
    section = re.search(rf"(?ms)^#+ {heading}\n(.*?)^#+ ", MANUAL)[1]
    return re.findall(r"(?ms)^```(?:sh|ini|toml)\n(.*?)^```", section)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with boot(tmp_path_factory.mktemp("machine")) as machine:
        machine.run("umask 077\n" + snippets("A system service")[0], "ann")
        machine.run(
            "systemd-run -u ollama /opt/streamsup/bin/python"
            " /srv/given/clone/tests/systemd/upstream.py"
        )
        machine.wait_until("ss -ltn | grep -q :11434")
        yield machine


@pytest.fixture
def machine(installed):
    """As installed, with a daemon that its first client starts."""
    installed.run(f"""
        systemctl stop 'streamsup*'
        systemctl reset-failed
        rm -rf {UNITS}/streamsup*.d /etc/streamsup/*.key
        cp /srv/given/clone/config.toml {CONFIG}
        echo t >/etc/streamsup/token
        systemctl daemon-reload
        systemctl start streamsup.socket
        journalctl --rotate --vacuum-time=1us
        : >/run/prompts
    """)
    return installed


def configure(machine, upstream="", rest=""):
    local = '[upstreams.local]\nurl = "http://127.0.0.1:11434"\nmodel = "m"\n'
    machine.write(CONFIG, f"{local}{upstream}\n{rest}")


def edit(machine, unit, text):
    """What `systemctl edit` does."""
    machine.write(f"{UNITS}/{unit}.d/override.conf", text)
    machine.run("systemctl daemon-reload")


def show(machine, unit, name):
    return machine.run(f"systemctl show -P {name} {unit}")


def warnings(machine):
    return machine.run("journalctl --sync; journalctl -u streamsup -p warning -o cat")


def prompts(machine):
    return machine.run("cat /run/prompts").split()


def is_refused_and_at_rest(machine, cause):
    """With a broken setup: clients are told, nothing loops, and the socket lives."""
    assert machine.attempt("systemctl start streamsup")[0] != 0
    for command in ("ask never", "submit never"):
        machine.wait_until(SETTLED)
        status, output = machine.attempt(f"streamsup {command}", "ann")
        assert status == 69 and cause in output, output
    machine.wait_until(SETTLED)
    last_start = show(machine, "streamsup", "InvocationID")
    machine.run("sleep 5")
    assert show(machine, "streamsup", "InvocationID") == last_start
    assert show(machine, "streamsup", "ActiveState") == "failed"
    assert show(machine, "streamsup.socket", "SubState") == "listening"
    return True


def serves_again(machine):
    assert machine.run("streamsup ask mended", "ann") == "mended"
    assert prompts(machine) == ["mended"]
    return True


def test_the_group_may_ask_and_nobody_else(machine):
    assert machine.run(snippets("A system service")[1], "ann") == "Why is the sky blue?"
    status, output = machine.attempt("runuser -u nobody -- streamsup ask Hi")
    assert status == 69 and "group" in output


def test_a_misspelt_key(machine):
    configure(machine, "concurency = 1")
    assert is_refused_and_at_rest(machine, "concurency")
    assert "concurency" in warnings(machine)
    configure(machine, "concurrency = 1")
    assert serves_again(machine)


def test_a_missing_credential(machine):
    configure(machine, 'credential = "anthropic"')
    edit(machine, "streamsup.service", snippets("Keys")[0])
    assert is_refused_and_at_rest(machine, "LoadCredential=")
    assert "CREDENTIALS" in warnings(machine)
    # More starts than systemd's usual limits allow, as fast as they can be had.
    machine.write(
        "/run/eager.py",
        "import socket\n"
        "for _ in range(8):\n"
        "    s = socket.socket(socket.AF_UNIX); s.connect('/run/streamsup.sock')\n"
        "    assert b'LoadCredential' in s.recv(999); s.close()",
    )
    machine.run("python3 /run/eager.py")
    machine.wait_until(SETTLED)
    machine.run("umask 077; echo key >/etc/streamsup/anthropic.key")
    assert serves_again(machine)


def test_a_missing_directory(machine):
    setting, command = re.search(r"`(ReadWritePaths=/\S+)`.*`(sudo install .*?)`", MANUAL).groups()
    configure(machine, rest='[sinks.audit]\ntype = "jsonl"\npath = "/srv/audit/log"')
    edit(machine, "streamsup.service", f"[Service]\n{setting}")
    assert is_refused_and_at_rest(machine, "ReadWritePaths=")
    machine.run(command, "ann")
    assert serves_again(machine)
    assert "mended" in machine.run("cat /srv/audit/log")


def test_a_missing_environment_file(machine):
    edit(machine, "streamsup.service", "[Service]\nEnvironmentFile=/etc/streamsup/env.key")
    assert is_refused_and_at_rest(machine, "EnvironmentFile=")
    machine.run("touch /etc/streamsup/env.key")
    assert serves_again(machine)


def test_it_comes_back_with_no_client_after_a_port_in_use_or_a_kill(machine):
    configure(machine, rest=f'{HTTP}listen = "127.0.0.1:11434"')
    status, output = machine.attempt("streamsup ask never", "ann")
    assert status == 69 and "in use" in output
    configure(machine, rest=HTTP)
    machine.wait_until("systemctl is-active streamsup")
    old = show(machine, "streamsup", "MainPID")
    machine.run("systemctl kill -s KILL streamsup")
    machine.wait_until(f"systemctl show -P MainPID streamsup | grep -qvxE '0|{old}'")


def test_clients_wait_through_a_restart(machine):
    configure(machine, "concurrency = 1", '[daemon]\ndrain = "off"')
    edit(machine, "streamsup.service", "[Service]\nTimeoutStopSec=infinity")
    output = machine.run("""
        cd "$(mktemp -d)"
        long=$(streamsup submit stall) queued=$(streamsup submit queued)
        old=$(systemctl show -P MainPID streamsup)
        systemctl restart --no-block streamsup
        until systemctl show -P StatusText streamsup | grep -q Draining; do sleep 1; done
        for line in "ask asked" "submit left" "wait $queued" "follow $queued"; do
          streamsup $line >"${line%% *}" 2>&1 & clients+=" $!"
        done
        until [ "$(ss -xH state established src /run/streamsup.sock | wc -l)" = 4 ]; do
          kill -0 $clients; sleep 1
        done
        streamsup cancel $long
        for client in $clients; do wait $client; done
        [ "$(systemctl show -P MainPID streamsup)" != $old ]
        echo $(cat ask) $(cat follow) $(cut -d' ' -f2 wait) $(streamsup follow $(cat submit))
    """)
    assert output == "asked queued completed left"
    assert sorted(prompts(machine)) == ["asked", "left", "queued", "stall"]


def test_the_watchdog_says_where_and_the_waiting_client_is_served(machine):
    machine.run("systemctl start streamsup; systemctl kill -s STOP streamsup; sleep 15")
    assert machine.run("streamsup ask patient", "ann") == "patient"
    assert show(machine, "streamsup", "NRestarts") == "1"
    assert re.search(r'(?s)Fatal Python error: Aborted.*File "\S+/process.py"', warnings(machine))


def test_the_advice_at_a_dead_socket_works(machine):
    machine.run("systemctl stop streamsup.socket")
    status, output = machine.attempt("streamsup ask never", "ann")
    assert status == 69
    machine.run(re.search(r"`(sudo systemctl .*)`", output)[1], "ann")
    assert serves_again(machine)


def test_the_tcp_socket_and_a_local_upstream(machine):
    drop_in, commands = snippets("The TCP socket")
    configure(machine, rest=f'{HTTP}listen = "127.0.0.1:1"')
    edit(machine, "streamsup.socket", drop_in)
    edit(machine, "streamsup.service", snippets("An upstream on the same machine")[0])
    machine.run(commands, "ann")
    assert "ollama.service" in show(machine, "streamsup", "After")
    assert machine.run(CHAT).endswith(" 200")
    machine.run("systemctl stop streamsup")
    configure(machine, "concurency = 1", HTTP)
    assert machine.run(CHAT).endswith('"unavailable"}} 503')
    machine.wait_until(SETTLED)
    configure(machine, rest=HTTP)
    assert machine.run(CHAT).endswith(" 200")


def test_nodes(machine):
    def served_by(node):
        log = machine.run(f"journalctl --sync; journalctl -u streamsup@{node} -o cat")
        return re.findall(r"stream id=(\w+)", log)

    store, drop_in, settings, commands = snippets("Several nodes on one machine")
    # The emulated machine can stand still for seconds.
    settings += "lease = 30\n"
    machine.write(CONFIG, settings)
    machine.run(store, "ann")
    machine.run("test -s /etc/streamsup/door.key; echo t >/etc/streamsup/door.key")
    assert machine.attempt("cat /etc/streamsup/door.key", "ann")[0] != 0
    edit(machine, "streamsup@.service", drop_in)
    machine.run(commands, "ann")
    assert "redis-server.service" in show(machine, "streamsup@1", "After")
    assert machine.attempt("redis-cli -s /run/redis/redis.sock ping", "ann")[0] != 0
    machine.run(re.search(r"`(sudo systemctl reload 'streamsup@.*?)`", MANUAL)[1], "ann")
    for paused in (1, 2):
        signal = f"systemctl kill streamsup@{paused} -s"
        assert machine.run(f"{signal} STOP; {CHAT}; {signal} CONT").endswith(" 200")
    [first], [second] = served_by(1), served_by(2)
    machine.wait_until(f"[ $(streamsup ps --json | grep -cE '{first}|{second}') = 2 ]")

    # Node 2 has the only seat, and loses it and its stream when it is killed.
    held = machine.run("streamsup submit --socket /run/streamsup@2.sock stall")
    machine.wait_until("grep -q stall /run/prompts")
    waiting = machine.run("streamsup submit waiting")
    machine.wait_until(f"streamsup ps --json | grep {waiting} | grep -q concurrency")
    machine.run("systemctl kill -s KILL streamsup@2")
    machine.wait_until("[ $(grep -c stall /run/prompts) = 2 ]")
    machine.run(f"streamsup cancel {held}")
    assert machine.run(f"streamsup follow {waiting}") == "waiting"

    # Nodes that start before their store come up by themselves.
    machine.run("systemctl stop streamsup@1 streamsup@2 redis-server")
    machine.run("systemctl start --no-block streamsup@1 streamsup@2")
    machine.wait_until("journalctl -u streamsup@2 -p warning | grep -q 'cannot use the store'")
    machine.run("systemctl start redis-server")
    machine.wait_until("systemctl is-active streamsup@1 && systemctl is-active streamsup@2")
    assert held in machine.run("streamsup ps --json")
    restarts = show(machine, "streamsup@2", "NRestarts")

    # Neither a node's restart nor its failure to start costs a request.
    for config in (settings, settings.replace("concurrency", "concurency")):
        machine.write(CONFIG, config)
        statuses = machine.run(f"""
            systemctl restart --no-block streamsup@1
            until {CHAT} -o /dev/null; {SETTLED}; do sleep 0.5; done
        """)
        assert set(statuses.split()) == {"200"}
    status, output = machine.attempt("streamsup ps --socket /run/streamsup@1.sock", "ann")
    assert status == 69 and "concurency" in output
    assert show(machine, "streamsup@2", "NRestarts") == restarts

    machine.run("systemctl stop streamsup@2")
    assert machine.run(CHAT).endswith('"unavailable"}} 503')
    machine.wait_until(SETTLED)
    machine.write(CONFIG, settings)
    machine.run("systemctl start streamsup@2")
    assert machine.run(CHAT).endswith(" 200")

    machine.run(re.search(r"`(sudo systemctl stop 'streamsup@.*?)`", MANUAL)[1], "ann")
    assert machine.attempt("streamsup ps --socket /run/streamsup@2.sock", "ann")[0] == 69
    assert show(machine, "streamsup@2", "ActiveState") == "inactive"


def test_a_service_for_one_user(machine):
    machine.run("systemctl stop streamsup.socket; rm /run/streamsup.sock")
    machine.run(snippets("A service for one user")[0], "ann")
    ask = "~/.local/bin/streamsup ask"
    assert machine.run(f"{ask} own", "ann") == "own"
    drop_in = "~/.config/systemd/user/streamsup.service.d"
    settle = f"until {SETTLED.replace('systemctl', 'systemctl --user')}; do sleep 1; done"
    for spoil, mend, cause in [
        (
            "echo 'misspelt = 1' >>~/.config/streamsup/config.toml",
            "sed -i '$d' ~/.config/streamsup/config.toml",
            "misspelt",
        ),
        (
            f"mkdir {drop_in}; printf '[Service]\\nLoadCredential=k:%%h/key' >{drop_in}/key.conf",
            "echo key >~/key",
            "LoadCredential=",
        ),
    ]:
        machine.run(f"{spoil}; systemctl --user daemon-reload", "ann")
        assert machine.attempt("systemctl --user restart streamsup", "ann")[0] != 0
        status, output = machine.attempt(f"{ask} never", "ann")
        assert status == 69 and cause in output, output
        assert machine.run(f"{mend}; {settle}; {ask} mended", "ann") == "mended"
