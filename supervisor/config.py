"""The configuration, as values, and its strict loading from TOML."""

import contextlib
import fnmatch
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs

from supervisor import locations
from supervisor.errors import ConfigError
from supervisor.request import Timeouts, check_params, names, parse_repetition
from supervisor.structure import (
    Invalid,
    checked,
    expect,
    parse_duration,
    parse_wait,
    structure,
    unknown,
)

Overflow = Literal["block", "drop_newest", "drop_oldest"]

PREFILL_STYLES = ("trailing", "deepseek", "mistral", "qwen", "vllm")
OLLAMA_PORT = 11434


def positive(_: object, field: "attrs.Attribute[Any]", value: float | None) -> None:
    if value is not None and value <= 0:
        raise Invalid("must be above zero", field.name)


def _not_negative(_: object, field: "attrs.Attribute[Any]", value: int) -> None:
    if value < 0:
        raise Invalid("cannot be negative", field.name)


def _count(default: int | None) -> Any:
    return attrs.field(default=default, validator=positive)


def _path(value: str | os.PathLike[str] | None) -> Path | None:
    if value is None:
        return None
    text = os.fspath(value) if isinstance(value, os.PathLike) else expect(value, str)
    if "\0" in text:
        raise Invalid("a path cannot hold a NUL")
    return Path(os.path.expanduser(text))


def _prefill(value: bool | str | None) -> str | None:
    if value is None or isinstance(value, bool):
        return "trailing" if value else None
    if expect(value, str) not in PREFILL_STYLES:
        raise Invalid(unknown("prefill style", value, PREFILL_STYLES))
    return value


def public_url(url: str) -> str:
    """`url` without the parts that can hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _urls(value: str | Sequence[str]) -> str | tuple[str, ...]:
    is_list = isinstance(value, list | tuple)
    urls = structure(value, tuple[str, ...]) if is_list else (structure(value, str),)
    if not urls or len(set(urls)) < len(urls):
        raise Invalid("expected a URL, or a list of different ones")
    for url in urls:
        _check_url(url)
    return value if isinstance(value, str) else urls


def _shown(url: str | tuple[str, ...]) -> str:
    return repr(public_url(url) if isinstance(url, str) else tuple(map(public_url, url)))


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\x00-\x20\x7f]", url):
        raise Invalid("expected a URL such as http://127.0.0.1:8080/v1")


def _usual_dialect(upstream: "Upstream") -> str:
    # Only Ollama's own API can be told not to cut a long prompt.
    is_ollama = re.match(rf"[^/]*//[^/?#]*:{OLLAMA_PORT}($|[/?])", upstream.urls[0])
    return "ollama" if is_ollama else "openai"


def _tags(value: Sequence[str] | None) -> tuple[str, ...] | None:
    tags = None if value is None else structure(value, tuple[str, ...])
    if tags and (len(tags) != 2 or not tags[1].strip() or tags[0] != tags[0].lstrip()):
        raise Invalid('expected an opening and a closing tag, as in ["<think>", "</think>"], or []')
    return tags


def _param_names(value: Sequence[str]) -> tuple[str, ...]:
    return tuple(check_params(dict.fromkeys(names(value), 1)))


def _patterns(value: Sequence[str]) -> tuple[str, ...]:
    if "" in (patterns := names(value)):
        raise Invalid('expected names such as "gpt-5" or "claude-*", not an empty one')
    return patterns


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Only `*` is special, as models have names like `opus[1m]`."""
    return any(fnmatch.fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", p)) for p in patterns)


def _obstacle_to_wrapping_up(upstream: "Upstream") -> str | None:
    if not upstream.stream:
        return "with stream = false there is no think budget, and no reasoning to keep"
    if upstream.dialect == "ollama":
        return None
    if upstream.dialect != "openai":
        return f"the {upstream.dialect} dialect cannot hand a model its unfinished reasoning"
    if upstream.prefill not in ("trailing", "vllm"):
        return (
            "only a server that carries on from a closed think block can do this; for llama.cpp"
            ' set prefill = true, for vLLM or SGLang prefill = "vllm", and for Ollama'
            ' dialect = "ollama"'
        )
    if upstream.prefill == "vllm" and upstream.reasoning_tags == ():
        return "this server takes the reasoning between tags, so reasoning_tags cannot be empty"
    return None


def _delay(value: float | str | None) -> float | None:
    return None if value is None else parse_duration(value)


def _dollars(_: object, field: "attrs.Attribute[Any]", value: float | None) -> None:
    if value is not None and not 0 <= value < 1e15:
        raise Invalid("expected US dollars, from zero up", field.name)


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class Price:
    """US dollars per million tokens. Reading from a cache and writing to one cost as much as
    other input, unless they are set."""

    input: float = attrs.field(validator=_dollars)
    output: float = attrs.field(validator=_dollars)
    cached: float | None = attrs.field(default=None, validator=_dollars)
    cache_write: float | None = attrs.field(default=None, validator=_dollars)


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class Upstream:
    """One server to stream from. `url` is its base URL, as the vendor's SDK takes it.

    Several URLs are replicas: servers of one model, with one key.
    """

    url: str | tuple[str, ...] = attrs.field(converter=_urls, repr=_shown)
    model: str | None = None
    models: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    aliases: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    dialect: str = attrs.Factory(_usual_dialect, takes_self=True)
    api_key: str | None = attrs.field(default=None, repr=False, metadata={"private": True})
    api_key_env: str | None = attrs.field(default=None, repr=False)
    api_key_file: Path | None = attrs.field(default=None, converter=_path)
    credential: str | None = None
    headers: dict[str, str] = attrs.field(factory=dict, repr=False)
    params: dict[str, Any] = attrs.field(factory=dict, converter=check_params)
    drop_params: tuple[str, ...] = attrs.field(default=(), converter=_param_names)
    timeouts: Timeouts = Timeouts()
    ca_file: Path | None = attrs.field(default=None, converter=_path)
    proxy: str | None = attrs.field(default=None, repr=False)
    concurrency: int | None = _count(None)
    requests_per_minute: int | None = _count(None)
    fallback: tuple[str, ...] = attrs.field(default=(), converter=names)
    on_think_timeout: str | None = None
    wrap_up: bool = False
    repetition: int | Literal["off"] | None = attrs.field(default=None, converter=parse_repetition)
    hedge_after: float | None = attrs.field(default=None, converter=_delay, validator=positive)
    prefill: str | None = attrs.field(default=None, converter=_prefill)
    reasoning_tags: tuple[str, ...] | None = attrs.field(default=None, converter=_tags)
    stream: bool = True
    price: Price | None = None

    def __attrs_post_init__(self) -> None:
        sources = (self.api_key, self.api_key_env, self.api_key_file, self.credential)
        if sum(source is not None for source in sources) > 1:
            raise Invalid("give the key one way only: api_key_env, api_key_file or credential")
        if self.wrap_up and (obstacle := _obstacle_to_wrapping_up(self)):
            raise Invalid(obstacle, "wrap_up")
        if both := set(self.models) & set(self.aliases):
            raise Invalid(f"{min(both)!r} is in models too", "aliases")

    @property
    def urls(self) -> tuple[str, ...]:
        return (self.url,) if isinstance(self.url, str) else self.url


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class RetryPolicy:
    """Tries per upstream, when a failing one is passed over, and how long it is awaited."""

    attempts: int = _count(3)
    backoff: float = attrs.field(default=1.0, converter=parse_wait)
    cooldown_after: int = _count(5)
    cooldown: float = attrs.field(default=30.0, converter=parse_wait)
    max_outage: float = attrs.field(default=900.0, converter=parse_wait)


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class Limits:
    memory_bytes: int = _count(2 << 30)
    streams: int = _count(10_000)
    queue: int = attrs.field(default=100_000, validator=_not_negative)
    request_bytes: int = _count(32 << 20)
    event_bytes: int = _count(16 << 20)
    output_bytes: int = _count(64 << 20)
    reader_patience: float = attrs.field(default=300.0, converter=parse_duration)
    reader_grace: float = attrs.field(default=5.0, converter=parse_duration)


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class DaemonConfig:
    socket: Path | None = attrs.field(default=None, converter=_path)
    state_dir: Path | None = attrs.field(default=None, converter=_path)
    drain: float = attrs.field(default=30.0, converter=parse_duration)


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class JournalConfig:
    """`retain` and `retain_bytes` limit content; `retain_records` the rows without it."""

    store: Literal["detached", "all", "none"] = "detached"
    retain: float = attrs.field(default=7 * 86400.0, converter=parse_duration)
    retain_bytes: int = _count(1 << 30)
    retain_records: float = attrs.field(default=90 * 86400.0, converter=parse_duration)


# Each type of sink, and the key that says where its chunks go.
_SINK_TARGETS = {"jsonl": "path", "command": "argv", "python": "function"}


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class SinkConfig:
    """A sink that a config names. `required` is true by default for `jsonl` alone."""

    type: Literal["jsonl", "command", "python"]
    path: Path | None = attrs.field(default=None, converter=_path)
    argv: tuple[str, ...] = attrs.field(default=(), repr=False)
    function: str | None = None
    default: bool = True
    required: bool | None = None
    capacity: int = _count(256)
    overflow: Overflow = "block"
    patience: float = attrs.field(default=30.0, converter=parse_duration, validator=positive)

    def __attrs_post_init__(self) -> None:
        for kind, key in _SINK_TARGETS.items():
            if bool(getattr(self, key)) != (kind == self.type):
                verb = "needs" if kind == self.type else "takes no"
                raise Invalid(f"a {self.type} sink {verb} {key!r}")


def _path_prefix(value: str) -> str:
    if not re.fullmatch(r"(/[\w.~%-]+)*/?", expect(value, str), re.ASCII):
        raise Invalid('expected a path such as "/llm"')
    return value.removesuffix("/")


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class HttpConfig:
    listen: str = "127.0.0.1:8642"
    token_env: str | None = attrs.field(default=None, repr=False)
    token_file: Path | None = attrs.field(default=None, converter=_path)
    credential: str | None = None
    cors_origins: tuple[str, ...] = ()
    path_prefix: str = attrs.field(default="", converter=_path_prefix)

    def __attrs_post_init__(self) -> None:
        if self.token_sources > 1:
            raise Invalid("give the token one way only: token_env, token_file or credential")

    @property
    def token_sources(self) -> int:
        return sum(s is not None for s in (self.token_env, self.token_file, self.credential))


KEY_NAME = r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}"
KEY_NAME_RULE = "up to 64 letters, digits and _.@-, starting with a letter or a digit"


def _sha256(value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", expect(value, str)):
        raise Invalid("expected the 64 hexadecimal digits that `streamsup key` prints, not a token")
    return value and value.lower()


def _names_if_any(value: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if value is None else names(value)


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class Budget:
    """US dollars, by the UTC calendar."""

    day: float | None = attrs.field(default=None, validator=_dollars)
    month: float | None = attrs.field(default=None, validator=_dollars)

    def __attrs_post_init__(self) -> None:
        if self.day is None and self.month is None:
            raise Invalid("set day, month or both, in US dollars")


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class KeyConfig:
    """One person's or program's way in at the HTTP door."""

    sha256: str | None = attrs.field(default=None, converter=_sha256, repr=False)
    token_env: str | None = attrs.field(default=None, repr=False)
    token_file: Path | None = attrs.field(default=None, converter=_path)
    credential: str | None = None
    upstreams: tuple[str, ...] | None = attrs.field(default=None, converter=_names_if_any)
    budget: Budget | None = None
    requests_per_minute: int | None = _count(None)
    concurrency: int | None = _count(None)
    admin: bool = False

    def __attrs_post_init__(self) -> None:
        sources = (self.sha256, self.token_env, self.token_file, self.credential)
        if sum(source is not None for source in sources) != 1:
            raise Invalid("needs a token: set one of sha256, token_env, token_file or credential")


_HOST = r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[1-9][0-9]{0,4})?"


def _store_url(value: str) -> str:
    login, socket = r"([^/?#@\[\]\s]*@)?", r"/[^?#\0]+(\?db=[0-9]+)?"
    shape = rf"rediss?://{login}{_HOST}(/[0-9]*)?|unix://{login}{socket}"
    with contextlib.suppress(ValueError):
        if re.fullmatch(shape, expect(value, str), re.ASCII) and urlsplit(value).port != 0:
            return value
    raise Invalid("expected a URL such as redis://10.0.0.5:6379/0, rediss://… or unix:///path")


def _sentinels(value: Sequence[str]) -> tuple[str, ...]:
    for address in (addresses := names(value)):
        if not (found := re.fullmatch(_HOST, address)) or int((found[2] or ":1")[1:]) > 65535:
            raise Invalid('expected addresses such as "10.0.0.5:26379"')
    return addresses


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class ClusterConfig:
    """With `sentinels`, the host in `url` is the name by which they know the primary."""

    url: str = attrs.field(converter=_store_url, repr=_shown)
    password_env: str | None = attrs.field(default=None, repr=False)
    password_file: Path | None = attrs.field(default=None, converter=_path)
    credential: str | None = None
    ca_file: Path | None = attrs.field(default=None, converter=_path)
    sentinels: tuple[str, ...] = attrs.field(default=(), converter=_sentinels)
    sentinel_login: bool = False
    name: str = "streamsup"
    lease: float = attrs.field(default=10.0, converter=parse_duration)

    def __attrs_post_init__(self) -> None:
        url = urlsplit(self.url)
        sources = (url.password, self.password_env, self.password_file, self.credential)
        if sum(source is not None for source in sources) > 1:
            raise Invalid(
                "give the password one way only: password_env, password_file, credential or in url"
            )
        if self.sentinels and (url.scheme == "unix" or url.port):
            raise Invalid("with sentinels, name their primary, as in redis://mymaster/0", "url")
        if self.ca_file and url.scheme != "rediss":
            raise Invalid("needs a url that starts with rediss://", "ca_file")
        if not re.fullmatch(KEY_NAME, self.name):
            raise Invalid(f"a name has {KEY_NAME_RULE}", "name")
        if not 1 <= self.lease <= 3600:
            raise Invalid("must be from a second to an hour", "lease")


@attrs.frozen(kw_only=True, slots=False, field_transformer=checked)
class Config:
    """Everything a supervisor needs. `daemon`, `journal`, `http`, `keys` and `cluster` are the
    daemon's."""

    upstreams: dict[str, Upstream]
    default: str | None = None
    timeouts: Timeouts = Timeouts()
    retry: RetryPolicy = RetryPolicy()
    limits: Limits = Limits()
    daemon: DaemonConfig = DaemonConfig()
    journal: JournalConfig = JournalConfig()
    sinks: dict[str, SinkConfig] = attrs.field(factory=dict)
    http: HttpConfig | None = None
    keys: dict[str, KeyConfig] = attrs.field(factory=dict)
    cluster: ClusterConfig | None = None

    def __attrs_post_init__(self) -> None:
        if not self.upstreams:
            raise ConfigError("no upstream is configured; add an [upstreams.NAME] table")
        references = [("default", self.default)]
        for name, upstream in self.upstreams.items():
            references += [(f"upstreams.{name}.fallback", other) for other in upstream.fallback]
            references += [(f"upstreams.{name}.on_think_timeout", upstream.on_think_timeout)]
        for key, target in references:
            if target is not None and target not in self.upstreams:
                raise ConfigError(f"{key}: {unknown('upstream', target, self.upstreams)}")
        self._refuse_unreachable_names()
        self._check_keys()
        if self.default is None and len(self.upstreams) > 1:
            raise ConfigError('with several upstreams, name one first: default = "NAME"')

    def _check_keys(self) -> None:
        if self.keys and self.http is None:
            raise ConfigError("keys: they open the HTTP door, so add an [http] table")
        if self.http and not (self.keys or self.http.token_sources):
            raise ConfigError(
                "http: needs a token: set one of token_env, token_file or credential,"
                " or add a key with `streamsup key NAME`"
            )
        for name, key in self.keys.items():
            if not re.fullmatch(KEY_NAME, name):
                raise ConfigError(f"keys: a name has {KEY_NAME_RULE}")
            for entry in key.upstreams or ():
                if not any(f"{entry}/".startswith(f"{known}/") for known in self.upstreams):
                    problem = unknown("upstream", entry.partition("/")[0], self.upstreams)
                    raise ConfigError(f"keys.{name}.upstreams: {problem}")

    def _refuse_unreachable_names(self) -> None:
        taken = {name: [name, f"{name}/*"] for name in self.upstreams}
        for name, upstream in self.upstreams.items():
            listed = upstream.models + upstream.aliases
            for pattern, (other, earlier) in itertools.product(listed, taken.items()):
                if matches(pattern, earlier):
                    raise ConfigError(
                        f"upstreams.{name}: {pattern!r} is already taken by the upstream {other!r}"
                    )
            taken[name] += listed

    @property
    def default_upstream(self) -> str:
        return self.default or next(iter(self.upstreams))


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read a config file: the one given, or else the one in the usual places."""
    file = locations.find_config() if path is None else Path(path)
    if file is None:
        ways = f"write {locations.user_config()}, set STREAMSUP_CONFIG, or give a command --config"
        raise ConfigError(f"no config found; {ways}")
    data = locations.read_toml(file)
    try:
        config = structure(data, Config)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None

    def anchored(section: Any) -> Any:
        paths = attrs.asdict(section, recurse=False, filter=lambda _, v: isinstance(v, Path))
        return attrs.evolve(section, **{k: locations.beside(file, v) for k, v in paths.items()})

    return attrs.evolve(
        config,
        upstreams={name: anchored(upstream) for name, upstream in config.upstreams.items()},
        daemon=anchored(config.daemon),
        http=config.http and anchored(config.http),
        cluster=config.cluster and anchored(config.cluster),
        keys={name: anchored(key) for name, key in config.keys.items()},
    )


def key_file(file: Path | None, credential: str | None) -> Path | None:
    directory = credential and os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(directory, credential) if directory and credential else file


def read_secret(
    owner: str,
    *,
    env: str | None,
    file: Path | None,
    credential: str | None,
) -> str | None:
    """Fetch a key or token from whichever source is given; None if none is."""
    if (file := key_file(file, credential)) is None and credential is not None:
        raise ConfigError(f"{owner}: credential {credential!r} needs LoadCredential= in a unit")
    if file is not None:
        try:
            secret = Path(file).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ConfigError(f"{owner}: cannot read {file}: {error.strerror}") from None
        missing = f"{file} is empty"
    elif env is not None:
        secret = os.environ.get(env, "")
        # People paste the key itself here, so only what looks like a name is repeated.
        if re.fullmatch(r"[A-Z_][A-Z0-9_]*", env):
            missing = f"set the environment variable {env}"
        else:
            missing = "that environment variable is not set; give its name, not its value"
    else:
        return None
    if not secret.strip():
        what = {"upstreams": "key", "cluster": "password"}.get(owner.partition(".")[0], "token")
        raise ConfigError(f"{owner}: no {what}: {missing}")
    return secret.strip()
