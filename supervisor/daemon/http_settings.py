"""The `[http]` section, checked and resolved. This imports nothing of the optional extra."""

import importlib.util
import os
import re
import socket
from urllib.parse import urlsplit

from supervisor.config import HttpConfig, read_secret
from supervisor.errors import ConfigError, SupervisorError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\sA-Z]+")


def check_http(http: HttpConfig) -> str:
    """Return the token, or raise `ConfigError` if the door could not open. Binds nothing."""
    if not importlib.util.find_spec("prometheus_client"):
        raise ConfigError("[http] needs an extra: pip install 'stream-supervisor[http]'")
    _address(http)
    if not all(map(_ORIGIN.fullmatch, http.cors_origins)):
        raise ConfigError(
            "http.cors_origins: expected origins such as https://app.example.com, "
            "in lower case and with no path or wildcard"
        )
    token = read_secret(
        "http", env=http.token_env, file=http.token_file, credential=http.credential
    )
    assert token is not None
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("http: the token must be one line of ASCII, to fit in a header")
    return token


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
