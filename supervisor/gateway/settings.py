"""The `X-Streamsup-*` headers, which say how a request at any door is to be supervised."""

from collections.abc import Mapping
from typing import Any

from supervisor.request import CLOCKS
from supervisor.structure import Invalid, unknown

HEADER_PREFIX = "x-streamsup-"
_HEADER_FIELDS = (*CLOCKS, "repetition", "fallback", "label", "recover")
_HEADERS = [HEADER_PREFIX + name.replace("_", "-") for name in _HEADER_FIELDS]


def settings_in(headers: Mapping[str, str]) -> dict[str, Any]:
    """As fields of a request."""
    fields: dict[str, Any] = {}
    for header, value in headers.items():
        if not header.startswith(HEADER_PREFIX):
            continue
        if header not in _HEADERS:
            raise Invalid(unknown("header", header, _HEADERS))
        name = header.removeprefix(HEADER_PREFIX).replace("-", "_")
        if name in CLOCKS:
            fields.setdefault("timeouts", {})[name] = value
        elif name == "fallback":
            fields[name] = [] if value == "off" else [item.strip() for item in value.split(",")]
        else:
            fields[name] = value
    return fields
