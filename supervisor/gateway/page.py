"""The page at `/`: its files, and the endpoints that it reads."""

import contextlib
import importlib.resources
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from supervisor.errors import BadRequest, Refused
from supervisor.gateway.exchange import Exchange
from supervisor.service.reports import Reports
from supervisor.service.streams import StreamService
from supervisor.wire.formats.texts import LongTexts

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

_HEADERS = {
    # The last two make the browser refuse to parse any string as HTML or as a script.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
}

# The other parameters are text, even if they look like numbers.
_NOT_TEXT = ("limit", "before", "every", "content")


class Page:
    def __init__(self, service: StreamService) -> None:
        self._service = service
        # Read now, so that an upgrade under a running daemon cannot mix two versions.
        files = (importlib.resources.files("supervisor.gateway") / "static").iterdir()
        self._files = {
            file.name: (file.read_bytes(), f"{kind}; charset=utf-8")
            for file in files
            if (kind := _TYPES.get(file.name.rpartition(".")[2]))
        }

    async def file(self, exchange: Exchange, name: str = "index.html") -> None:
        if name not in self._files:
            raise Refused("not_found", "the page has no such file")
        exchange.reply_headers |= _HEADERS
        await exchange.reply(200, *self._files[name])

    async def streams(self, exchange: Exchange) -> None:
        fields, reports = _fields(exchange), self._reports(exchange)
        if (state := fields.pop("state", "live")) not in ("live", "ended"):
            raise BadRequest("state: expected live or ended")
        report = reports.status if state == "live" else reports.list
        await exchange.reply_json(200, await report(fields))

    async def stream(self, exchange: Exchange, id: str) -> None:
        fields = _fields(exchange) | {"id": id}
        texts = LongTexts()
        await exchange.reply_json(200, await self._reports(exchange).show(fields, texts), texts)

    async def usage(self, exchange: Exchange) -> None:
        await exchange.reply_json(200, await self._reports(exchange).usage(_fields(exchange)))

    def _reports(self, exchange: Exchange) -> Reports:
        return Reports(self._service, exchange.caller.owner, exchange.caller.viewer)


def _fields(exchange: Exchange) -> dict[str, Any]:
    """The query's parameters, as the control socket would have them."""
    fields: dict[str, Any] = dict(parse_qsl(exchange.request.query.decode(errors="replace")))
    for name in fields.keys() & _NOT_TEXT:
        # What stays text is then refused, by its name.
        with contextlib.suppress(msgspec.DecodeError):
            fields[name] = msgspec.json.decode(fields[name], type=int | bool)
    return fields
