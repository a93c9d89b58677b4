"""An upstream made ready to call: its key read, its dialect found, its route chosen."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import attrs
import httpx
import trio

from supervisor.config import Config, Upstream, key_file, public_url, read_secret
from supervisor.core.prices import PriceList
from supervisor.errors import ConfigError
from supervisor.net.exchange import check_header
from supervisor.net.route import Route, basic_auth, choose_proxy, tls_context
from supervisor.request import DEFAULT_TIMEOUTS, digest, without_caps
from supervisor.structure import unknown
from supervisor.wire.dialect import Dialect
from supervisor.wire.dialects import DIALECTS, dialect_named

_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection")

SECRET_NAME = re.compile("auth|key|token|secret|cookie|pass|sig|code", re.IGNORECASE)

# Shorter strings are placeholders such as "none", and hiding those would garble messages.
_SHORTEST_SECRET = 6


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Endpoint:
    """One replica of an upstream, with its key, dialect and route, and the limit of each clock."""

    name: str
    url: str
    upstream: Upstream
    digest: str
    dialect: type[Dialect]
    limits: dict[str, float]
    route: Route
    prices: PriceList
    key: str | None
    headers: dict[str, str]
    secrets: frozenset[str]


class Endpoints:
    """The endpoints of one config. Each is made when first needed, so one that lacks its key
    stops only the requests that could go to it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        # More threads would only take turns at the GIL, and crowd the event loop out.
        self.translating = trio.CapacityLimiter(1)
        self._made: dict[str, tuple[Endpoint, ...]] = {}
        self._versions: dict[str, object] = {}
        # Those that are made, and have no key file that could change.
        self._settled: set[str] = set()
        self._tls_context = functools.cache(tls_context)

    def __getitem__(self, name: str) -> tuple[Endpoint, ...]:
        if name in self._settled:
            return self._made[name]
        upstream = self.config.upstreams[name]
        # Tokens expire, and whatever renews one rewrites its file.
        version = (path := key_file(upstream.api_key_file, upstream.credential)) and _version(path)
        if name not in self._made or self._versions[name] != version:
            try:
                self._made[name] = tuple(self._make(name, upstream, url) for url in upstream.urls)
            except (ValueError, httpx.InvalidURL) as error:
                # A file that is in the middle of being rewritten leaves the old key in force.
                if name not in self._made:
                    prefix = "" if isinstance(error, ConfigError) else f"upstreams.{name}: "
                    raise ConfigError(f"{prefix}{error}") from None
            self._versions[name] = version
        if path is None:
            self._settled.add(name)
        return self._made[name]

    def check(self) -> None:
        """Make them all now, raising `ConfigError` for the first that cannot be made."""
        for name in self.config.upstreams:
            self[name]

    def _make(self, name: str, upstream: Upstream, address: str) -> Endpoint:
        if upstream.dialect not in DIALECTS:
            raise ValueError(unknown("dialect", upstream.dialect, DIALECTS))
        key = (upstream.api_key or "").strip() or read_secret(
            f"upstreams.{name}",
            env=upstream.api_key_env,
            file=upstream.api_key_file,
            credential=upstream.credential,
        )
        url = httpx.URL(address)
        headers = {"authorization": basic_auth(url)} if url.userinfo else {}
        headers |= {header.lower(): value for header, value in upstream.headers.items()}
        for header, value in [*headers.items(), ("api_key", key or "")]:
            check_header(header, value)
            if header in _FRAMING_HEADERS:
                raise ValueError(f"the {header} header is set by the supervisor")
        try:
            tls = self._tls_context(upstream.ca_file) if url.scheme == "https" else None
        except OSError as error:
            raise ValueError(f"cannot load ca_file {upstream.ca_file}: {error.strerror}") from None
        proxy = choose_proxy(url, upstream.proxy)

        secrets = [key or "", url.password]
        if proxy is not None and proxy.userinfo:
            secrets += proxy.password, basic_auth(proxy).removeprefix("Basic ")
        as_sent = [pair.partition("=")[::2] for pair in url.query.decode().split("&")]
        for label, value in [*headers.items(), *url.params.multi_items(), *as_sent]:
            if SECRET_NAME.search(label):
                secrets.append(value.rpartition(" ")[2])
        return Endpoint(
            name=name,
            url=address,
            upstream=upstream,
            digest=digest_of(upstream),
            dialect=dialect_named(upstream.dialect),
            limits=upstream.timeouts.over(self.config.timeouts.over(DEFAULT_TIMEOUTS)).chosen(),
            route=Route(tls, proxy),
            prices=PriceList(upstream, address),
            key=key,
            headers=headers,
            secrets=frozenset(secrets),
        )


def digest_of(upstream: Upstream) -> str:
    # No credential goes in: every client sees this, and could test guesses against it.
    # Replicas are alike, so one may be added in mid-batch.
    first = upstream.urls[0]
    query = [pair for pair in parse_qsl(urlsplit(first).query) if not SECRET_NAME.search(pair[0])]
    url = public_url(first).rstrip("/")
    params = without_caps(upstream.params)
    settings = [url, sorted(query), upstream.dialect, params, upstream.reasoning_tags]
    return digest([*settings, *sorted(upstream.drop_params)])


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide keys in `text`: some servers repeat the one they have just refused."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]")
    return text
