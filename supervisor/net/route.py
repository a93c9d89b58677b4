"""How to reach a server: whom to trust, and through which proxy."""

import base64
import ipaddress
import ssl
import urllib.request
from pathlib import Path
from typing import NamedTuple

import httpx


class Route(NamedTuple):
    """Goes in a request's `route` extension. `tls` is needed for an https URL."""

    tls: ssl.SSLContext | None = None
    proxy: httpx.URL | None = None

    def __repr__(self) -> str:
        # A proxy's URL can hold a secret.
        return f"Route(tls={self.tls!r})"


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """A context that trusts `ca_file`, or else the system's store. Slow to make: share it."""
    context = ssl.create_default_context(cafile=ca_file)
    context.set_alpn_protocols(["http/1.1"])
    return context


def choose_proxy(url: httpx.URL, configured: str | None) -> httpx.URL | None:
    """The configured proxy (none if that is empty), or else the environment's for `url`."""
    proxy = _from_environment(url) if configured is None else configured
    if not proxy:
        return None
    try:
        parsed = httpx.URL(proxy if "://" in proxy else f"http://{proxy}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme != "http" or not parsed.host:
        raise ValueError('its proxy must be an http:// URL; set proxy = "" to connect directly')
    return parsed


def basic_auth(url: httpx.URL) -> str:
    return "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


def _from_environment(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies_environment()
    exempt = ["127.0.0.0/8", "::1", "0.0.0.0", *proxies.get("no", "").split(",")]
    if (
        f".{url.host}".endswith(".localhost")
        or any(_in_network(url.host, network) for network in exempt)
        or urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies)  # type: ignore[attr-defined]
    ):
        return None
    return proxies.get(url.scheme) or proxies.get("all")


def _in_network(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False)
    except ValueError:
        return False
