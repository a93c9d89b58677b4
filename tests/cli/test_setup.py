"""The commands that one meets first: help, `check`, `serve`, `reload`, `mock` and `demo`."""

import re
import signal
import sys

import trio
from click.testing import CliRunner

from supervisor.cli import main
from supervisor.cli.requests import CLOCKS
from supervisor.request import CLOCKS as ALL_CLOCKS
from supervisor.testing import http_error, raw, respond
from tests.cli.running import started, streamsup


def test_every_command_has_help_with_an_example():
    listing = CliRunner().invoke(main, ["--help"]).output
    names = re.findall(r"^  (\w+)  +[A-Z]", listing, re.MULTILINE)
    assert len(names) == 18
    for name in names:
        text = CliRunner().invoke(main, [name, "--help"]).output
        assert f"streamsup {name}" in text.partition("Examples:")[2]
        assert "--json" in text or name in ("serve", "mock", "completion")


def test_every_clock_has_an_option():
    assert tuple(CLOCKS) == ALL_CLOCKS


async def test_the_shell_completes_ids(serve):
    await serve(["Hi"])
    id = (await streamsup("submit", "hi")).out.strip()
    await streamsup("wait", id)
    assert "_STREAMSUP_COMPLETE=" in (await streamsup("completion", "zsh")).out
    env = {"_STREAMSUP_COMPLETE": "bash_complete", "COMP_CWORD": "2"}
    ran = await streamsup(env=env | {"COMP_WORDS": f"streamsup show {id[:2]}"})
    assert ran.out == f"plain,{id}\n"


async def test_check_lists_what_would_stop_the_daemon_and_touches_nothing(daemon, home):
    daemon.configure("http://127.0.0.1:1", '[sinks.log]\ntype = "jsonl"\npath = "a/b.jsonl"')
    ran = await streamsup("check", "--config", daemon.config)
    assert (ran.status, ran.out) == (0, f"{daemon.config} is valid: 1 upstream, 1 sink\n")

    daemon.configure(
        "http://127.0.0.1:1",
        """api_key_env = "NO_KEY"
        [sinks]
        a = {type = "command", argv = ["no-such-program"]}
        b = {type = "python", function = "no_such_module:f"}
        c = {type = "jsonl", path = "CONFIG/log"}
        [http]
        token_env = "NO_TOKEN"
        """.replace("CONFIG", str(daemon.config)),
    )
    ran = await streamsup("check", "--config", daemon.config, "--socket", "x" * 120, "--json")
    words = [
        "NO_KEY",
        "shorter",
        "no-such-program",
        "no_such_module",
        "not a directory",
        "NO_TOKEN",
    ]
    assert ran.status == 2
    assert all(w in problem for w, problem in zip(words, ran.json[0]["problems"], strict=True))
    assert list(home.iterdir()) == [daemon.config]


async def test_a_missing_http_extra(daemon):
    daemon.configure("http://127.0.0.1:1", '[http]\ntoken_env = "PATH"')
    program = (
        "import sys, supervisor.cli as cli; sys.modules['prometheus_client'] = None; cli.main()"
    )
    process = await trio.run_process(
        [sys.executable, "-c", program, "serve", "--config", daemon.config],
        capture_stderr=True,
        check=False,
    )
    assert process.returncode == 2
    assert re.fullmatch(rb".*pip install 'stream-supervisor\[http\]'\n", process.stderr)


async def test_probe_tries_each_upstream_by_itself(serve):
    extra = '[upstreams.bad]\nurl = "$URL/v1"\nmodel = "gone"\nfallback = ["mock"]'
    await serve(
        lambda r: ["OK"] if r.method == "POST" and r.json["model"] == "m" else [http_error(404)],
        via="standalone",
        extra=extra,
    )
    ran = await streamsup("check", "--probe")
    assert (ran.status, ran.err) == (1, "")
    assert re.search(r"\nmock: m answered in .*\nbad: .*HTTP 404.*check the model", ran.out)


async def test_probe_warns_of_an_ollama_in_another_dialect(serve, home):
    def turn(request):
        if request.method == "POST":
            return ["OK"]
        page = b"Ollama is running" if request.path in ("/", "/proxied/") else b"Hello"
        return [respond(200, "text/plain"), raw(page)]

    extra = f"""[upstreams]
    claude = {{url = "$URL", dialect = "anthropic", model = "m"}}
    responses = {{url = "$URL/proxied/v1/?key=SECRET", dialect = "openai-responses", model = "m"}}
    native = {{url = "$URL", dialect = "ollama", model = "m"}}
    vllm = {{url = "$URL/vllm/v1", model = "m"}}
    [sinks]
    audit = {{type = "jsonl", path = "{home}/audit"}}"""
    await serve(turn, via="standalone", extra=extra)
    ran = await streamsup("check", "--probe")
    assert ran.status == 0
    assert re.findall(r'upstreams\.(\w+) is an Ollama.*url = "http://[\d.:]+(.*)"', ran.err) == [
        ("claude", ""),
        ("mock", ""),
        ("responses", "/proxied"),
    ]
    assert len((await streamsup("check", "--probe", "--json")).json[0]["warnings"]) == 3
    assert not (home / "audit").exists()


async def test_serve_and_reload_report_what_is_wrong(serve, daemon):
    await serve(["Hi"])
    assert (await streamsup("serve")).complains(1, "already")
    good = daemon.config.read_text()
    daemon.config.write_text(good.replace("model", "modle"))
    for command in ("serve", "reload", "check"):
        assert (await streamsup(command)).complains(2, "did you mean 'model'")
    daemon.config.write_text(good.replace('/state"', '/other"'))
    assert (await streamsup("reload", "--json")).json == [{"restart_needed": ["daemon.state_dir"]}]


async def test_mock_plays_a_script(home):
    script = home / "script.json"
    script.write_text('[[{"sya": "Hi"}]]')
    assert (await streamsup("mock", "--script", script)).complains(2, "turn 1, step 1")
    script.write_text('\ufeff[["Once ", "upon"]]', encoding="utf-8")
    async with started("mock", "--script", script) as mock:
        await mock.until("\n")
        url = mock.seen.decode().strip()
        assert (await streamsup("ask", "hi", "--url", url, "-m", "m")).out == "Once upon"
        taken = await streamsup("mock", "--port", url.rpartition(":")[2])
        assert taken.complains(1, "--port")
        mock.process.send_signal(signal.SIGINT)
        assert (await mock.finish()).status == 130


async def test_demo():
    ran = await streamsup("demo")
    assert (ran.status, ran.err) == (0, "")
    assert re.findall(r"^(\w[\w ]*?) +(completed|\w+/\w+) ", ran.out, re.MULTILINE) == [
        ("healthy", "completed"),
        ("stalled", "timed_out/idle"),
        ("overthinking", "timed_out/think"),
        ("wrapped up", "completed"),
        ("looping", "failed/repetition"),
        ("cancelled", "cancelled/client"),
        ("slow sink", "completed"),
    ]
    assert "Sockets left open: 0 of 8" in ran.out
    assert "\x1b" not in ran.out
