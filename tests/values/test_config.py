import math
from pathlib import Path

import pytest

from supervisor import Config, ConfigError, Timeouts, Upstream, load_config

MINIMAL = '[upstreams.local]\nurl = "http://127.0.0.1:11434/v1"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.toml")

    return load


def test_the_shipped_config_points_at_a_local_ollama():
    config = load_config(Path(__file__).parents[2] / "config.toml")
    assert config.upstreams[config.default_upstream].dialect == "ollama"


def test_durations(load):
    config = load(MINIMAL + '[timeouts]\nidle = "90s"\nthink = "5m"\ntotal = "off"\nstall = 0.5')
    assert config.timeouts == Timeouts(idle=90, think=300, total=math.inf, stall=0.5)


def test_a_file_saved_on_windows(load):
    assert load(MINIMAL.replace("\n", "\r\n"), "utf-8-sig") == load(MINIMAL)
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(MINIMAL, "utf-16")


def test_paths_are_relative_to_the_file(load, tmp_path):
    config = load(MINIMAL + 'ca_file = "ca.pem"\n[daemon]\nsocket = "~/s"\nstate_dir = "state"')
    assert config.upstreams["local"].ca_file == tmp_path / "ca.pem"
    assert (config.daemon.socket, config.daemon.state_dir) == (
        Path.home() / "s",
        tmp_path / "state",
    )


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ('modle = "m"', "upstreams.local: unknown key 'modle'; did you mean 'model'?"),
        ("[timeout]", "unknown key 'timeout'; did you mean 'timeouts'?"),
        ("[timeouts]\nidle = -1", "timeouts.idle: expected seconds"),
        ("[timeouts]\nidle = nan", "timeouts.idle: expected seconds"),
        ("[timeouts]\nidle = true", "timeouts.idle: expected seconds"),
        ("[timeouts]\nidle = 0", '"off" disables it'),
        ('concurrency = "4"', "upstreams.local.concurrency: expected a whole number"),
        ("concurrency = 0", "upstreams.local.concurrency: must be above zero"),
        ('stream = "false"', "upstreams.local.stream: expected true or false"),
        ('fallback = "local"', "upstreams.local.fallback: expected a list"),
        ('fallback = ["locl"]', "did you mean 'local'?"),
        ('prefill = "quen"', "did you mean 'qwen'?"),
        ("params = { stream = false }", "'stream' is set by the supervisor"),
        ("params = { when = 2027-01-01 }", "type date cannot be written as JSON"),
        ('api_key = "sk-secret"', "did you mean 'api_key_env'?"),
        ('api_key_env = "A"\ncredential = "b"', "one way only"),
        ('[upstreams.b]\nurl = "localhost:80"', "upstreams.b.url: expected a URL"),
        ('[upstreams.b]\nulr = "http://b"', "upstreams.b: unknown key 'ulr'; did you mean 'url'?"),
        ('[upstreams."a.b"]\nurl = 1', "upstreams.a.b.url: expected a string"),
        ('[upstreams.b]\nmodel = "m"', "upstreams.b: 'url' is required"),
        ('[upstreams.b]\nurl = "http://b"', 'default = "NAME"'),
        ('models = "claude-*"', "upstreams.local.models: expected a list"),
        ('aliases = [""]', "upstreams.local.aliases: expected names"),
        ('models = ["a*"]\naliases = ["a*"]', "aliases: 'a*' is in models too"),
        ('models = ["local/*"]', "'local/*' is already taken by the upstream 'local'"),
        (
            'aliases = ["a*"]\n[upstreams.b]\nurl = "http://b"\nmodels = ["ab*"]',
            "upstreams.b: 'ab*' is already taken by the upstream 'local'",
        ),
        ('[sinks.s]\ntype = "jsonl"', "sinks.s: a jsonl sink needs 'path'"),
        ('[sinks.s]\ntype = "command"\nargv = "cat -n"', "sinks.s.argv: expected a list"),
        ('[journal]\nstore = "everything"', "choose from all, detached, none"),
        ("[http]", "http: needs a token"),
        ('[http]\ntoken_env = "T"\npath_prefix = "//host"', "http.path_prefix: expected a path"),
        ("model = ", "line 3"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, tmp_path, extra, words):
    with pytest.raises(ConfigError) as caught:
        load(f"{MINIMAL}{extra}\n")
    assert str(caught.value).startswith(f"{tmp_path / 'config.toml'}: ")
    assert words in str(caught.value) and "sk-secret" not in str(caught.value)


def test_where_a_config_is_found(tmp_path, monkeypatch):
    def write(path, model):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'{MINIMAL}model = "{model}"')

    monkeypatch.setattr("supervisor.locations.SYSTEM_CONFIG", tmp_path / "etc/config.toml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "config.toml", "here")
    with pytest.raises(ConfigError, match=r"no config found.*STREAMSUP_CONFIG"):
        load_config()
    for place in ("etc", "streamsup", "named"):
        write(tmp_path / place / "config.toml", place)
        if place == "named":
            monkeypatch.setenv("STREAMSUP_CONFIG", "named/config.toml")
        assert load_config().upstreams["local"].model == place


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Upstream(url="http://a", concurrency="2"), "concurrency: expected a whole"),
        (lambda: Upstream(url="http://a", headers={"a": 1}), "headers.a: expected a string"),
        (lambda: Upstream(url="http://a", stream="false"), "stream: expected true or false"),
        (lambda: Upstream(url=5), "url: expected a string"),
        (lambda: Config(upstreams=[]), "upstreams: expected a table"),
        (lambda: Config(upstreams={"a": {"url": "http://a"}}, retry=3), "retry: expected a table"),
        (lambda: Timeouts(idle=-1), "idle: expected seconds"),
    ],
)
def test_python_is_checked_as_a_file_is(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_python_may_give_what_a_file_would():
    config = Config(upstreams={"a": {"url": "http://a", "ca_file": "ca", "timeouts": {"idle": 3}}})
    assert config.upstreams["a"] == Upstream(
        url="http://a", ca_file=Path("ca"), timeouts=Timeouts(idle=3)
    )
