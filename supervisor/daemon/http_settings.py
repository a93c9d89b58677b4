"""`[http]` and `[keys]`, checked and resolved. This imports nothing of the optional extra."""

import importlib.util
import os
import re
import socket
from urllib.parse import urlsplit

from supervisor.config import Config, HttpConfig, KeyConfig, read_secret
from supervisor.errors import ConfigError, SupervisorError
from supervisor.service.callers import Caller, hash_of, owner_of

_ORIGIN = r"[a-z][a-z0-9+.-]*://[^/?#@*\sA-Z]+"


def check_http(config: Config) -> dict[str, Caller]:
    """Who may come in, by the hash of their token. Raises `ConfigError` if the door could not
    open. Binds nothing."""
    if (http := config.http) is None:
        return {}
    if not importlib.util.find_spec("prometheus_client"):
        raise ConfigError("[http] needs an extra: pip install 'stream-supervisor[http]'")
    _address(http)
    if not all(re.fullmatch(_ORIGIN, origin) for origin in http.cors_origins):
        raise ConfigError(
            "http.cors_origins: expected origins such as https://app.example.com, "
            "in lower case and with no path or wildcard"
        )
    callers = {_read_hash("http", http): Caller("http", True)} if http.token_sources else {}
    for name, key in config.keys.items():
        if (hashed := key.sha256 or _read_hash(f"keys.{name}", key)) in callers:
            raise ConfigError(f"keys.{name}: its token is also that of {callers[hashed].owner}")
        callers[hashed] = Caller(owner_of(name), key.admin)
    return callers


def _read_hash(section: str, source: HttpConfig | KeyConfig) -> str:
    token = read_secret(
        section, env=source.token_env, file=source.token_file, credential=source.credential
    )
    assert token is not None
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"{section}: the token must be one line of ASCII, to fit in a header")
    return hash_of(token)


def listen_on(http: HttpConfig) -> socket.socket:
    host, port = _address(http)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except socket.gaierror as error:
        problem = error.strerror
    except OSError as error:
        # `create_server` pads the error's own text with the address.
        problem = os.strerror(error.errno or 0)
    # Not a `ConfigError`, after which systemd would not try again: the port may come free.
    raise SupervisorError(f"http.listen: cannot listen on {http.listen}: {problem}")


def _address(http: HttpConfig) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{http.listen}")
        if parts.netloc == http.listen and parts.hostname and parts.port is not None:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise ConfigError('http.listen: expected HOST:PORT, such as "127.0.0.1:8642" or "[::1]:8642"')
