"""Where spans go, as OpenTelemetry's variables say. This imports nothing of the optional extra."""

import importlib.util
import math
import os
import ssl
from urllib.parse import unquote

import httpx
import msgspec

from supervisor.errors import ConfigError
from supervisor.net.exchange import check_header
from supervisor.net.route import choose_proxy

_OFF = "or set OTEL_SDK_DISABLED=true"
_SAMPLERS = ("always_on", "always_off", "traceidratio")
_RATIO = "OTEL_TRACES_SAMPLER_ARG"


class TraceSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Times are seconds, and sizes are spans."""

    url: str
    proxy: httpx.URL | None
    headers: dict[str, str]
    tls: ssl.SSLContext
    gzip: bool
    timeout: float
    delay: float
    batch_size: int
    queue_size: int

    def __repr__(self) -> str:
        """Its URL and its headers can hold keys."""
        return "<trace settings>"


def read_trace_settings() -> TraceSettings | None:
    """None unless the environment asks for traces. Raises `ConfigError`."""
    exporter = _variable("OTEL_TRACES_EXPORTER").lower()
    is_off = exporter == "none" or _variable("OTEL_SDK_DISABLED").lower() == "true"
    if is_off or not (exporter or _otlp("ENDPOINT")):
        return None
    if not all(map(_is_installed, ("opentelemetry.sdk", "opentelemetry.proto"))):
        raise ConfigError(f"traces need an extra: pip install 'stream-supervisor[otel]', {_OFF}")
    _choice("OTEL_TRACES_EXPORTER", exporter, "otlp", "none")
    _choice("OTEL_EXPORTER_OTLP_PROTOCOL", _otlp("PROTOCOL"), "http/protobuf")
    _choice("OTEL_EXPORTER_OTLP_COMPRESSION", _otlp("COMPRESSION"), "gzip", "none")
    _check_sampler()
    url, proxy = _route()
    return TraceSettings(
        url=url,
        proxy=proxy,
        headers=_headers(),
        tls=_tls(),
        gzip=_otlp("COMPRESSION").lower() == "gzip",
        # Seconds, as Python's own exporter reads it.
        timeout=_number("OTEL_EXPORTER_OTLP_TIMEOUT", _otlp("TIMEOUT") or "10"),
        delay=_batching("SCHEDULE_DELAY", "5000") / 1000,
        batch_size=math.ceil(_batching("MAX_EXPORT_BATCH_SIZE", "512")),
        queue_size=math.ceil(_batching("MAX_QUEUE_SIZE", "32768")),
    )


def _check_sampler() -> None:
    """The SDK, which reads these, would trace everything for a value that it does not know."""
    sampler = os.environ.get("OTEL_TRACES_SAMPLER", "").lower()
    _choice("OTEL_TRACES_SAMPLER", sampler, *_SAMPLERS, *(f"parentbased_{s}" for s in _SAMPLERS))
    try:
        if not sampler.endswith("ratio") or 0 <= float(_variable(_RATIO) or 1) <= 1:
            return
    except ValueError:
        pass
    raise ConfigError(f"{_RATIO}: expected a number from 0 to 1, such as 0.1")


def _route() -> tuple[str, httpx.URL | None]:
    base = _variable("OTEL_EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318"
    url = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or f"{base.rstrip('/')}/v1/traces"
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and 0 < (parsed.port or 80) < 2**16:
            return url, choose_proxy(parsed, None)
    except httpx.InvalidURL:
        pass
    except ValueError as error:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_ENDPOINT: {error}") from None
    raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT: expected a URL such as http://localhost:4318")


def _headers() -> dict[str, str]:
    headers = {}
    try:
        for pair in filter(str.strip, _otlp("HEADERS").split(",")):
            name, equals, value = (unquote(part).strip() for part in pair.partition("="))
            if not equals:
                raise ValueError("expected NAME=VALUE,NAME=VALUE")
            check_header(name, value)
            headers[name.lower()] = value
    except ValueError as error:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_HEADERS: {error}") from None
    return headers


def _tls() -> ssl.SSLContext:
    name = "CERTIFICATE"
    try:
        tls = ssl.create_default_context(cafile=_otlp(name) or None)
        if certificate := _otlp(name := "CLIENT_CERTIFICATE"):
            tls.load_cert_chain(certificate, _otlp("CLIENT_KEY") or None, password="")
    except OSError as error:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_{name}: cannot load it: {error.strerror}") from None
    return tls


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _batching(name: str, default: str) -> float:
    return _number(f"OTEL_BSP_{name}", _variable(f"OTEL_BSP_{name}") or default)


def _number(name: str, text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise ConfigError(f"{name}: expected a number above zero")


def _choice(name: str, value: str, *choices: str) -> None:
    if value and value.lower() not in choices:
        raise ConfigError(f"{name}: expected {' or '.join(choices)}; change it, {_OFF}")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
