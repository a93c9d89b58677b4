"""Who may ask for what, and which endpoint answers."""

import functools
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from supervisor.core.tracing import note_caller
from supervisor.errors import Refused
from supervisor.gateway.access import HOLDER_OF_SECRET, Access, StreamSecrets
from supervisor.gateway.doors import CHAT, MESSAGES, RESPONSES, Doors
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.page import Page
from supervisor.gateway.problems import Problem
from supervisor.gateway.streams import Streams
from supervisor.service.streams import StreamService

logger = logging.getLogger("supervisor.gateway")

_DOORS = "models answer at /v1/chat/completions, /v1/messages and /v1/responses"


@attrs.frozen
class _Route:
    """`endpoint` gets the exchange and the groups of the pattern `path`. It reads the body."""

    method: str
    path: str
    endpoint: Callable[..., Awaitable[None]]
    needs: Literal["admin", "token", "token or secret", "nothing"] = "token"


class Gateway:
    """`metrics` renders Prometheus's text format. Assign to `access` to change who may come in."""

    def __init__(
        self,
        service: StreamService,
        access: Access,
        secrets: StreamSecrets,
        metrics: Callable[[], bytes],
    ) -> None:
        self.access = access
        self._supervisor = service.supervisor
        self._secrets = secrets
        self._render_metrics = metrics
        doors, page = Doors(service), Page(service)
        streams = Streams(service, secrets, lambda: self.access)
        self.routes = [
            _Route("POST", "/v1/chat/completions", functools.partial(doors.answer, CHAT)),
            _Route("POST", "/v1/messages", functools.partial(doors.answer, MESSAGES)),
            _Route("POST", "/v1/messages/count_tokens", doors.count_tokens),
            _Route("POST", "/v1/responses", functools.partial(doors.answer, RESPONSES)),
            _Route("GET", "/v1/models", doors.models),
            _Route("GET", "/v1/models/(?P<id>.+)", doors.model),
            _Route("POST", "/v1/streams", streams.start),
            _Route("GET", "/v1/streams/(?P<id>[^/]+)/events", streams.follow, "token or secret"),
            _Route("DELETE", "/v1/streams/(?P<id>[^/]+)", streams.cancel),
            _Route("GET", "/v1/streams", page.streams),
            _Route("GET", "/v1/streams/(?P<id>[^/]+)", page.stream),
            _Route("GET", "/v1/usage", page.usage),
            _Route("GET", "/", page.file, "nothing"),
            _Route("GET", "/static/(?P<name>[^/]+)", page.file, "nothing"),
            _Route("GET", "/metrics", self._metrics, "admin"),
            _Route("GET", "/healthz", self._health, "nothing"),
            _Route("HEAD", "/healthz", self._health, "nothing"),
        ]
        # The paths without a group, which are most of what is asked for, need no search.
        self._plain = {r.path: self._search(r.path) for r in self.routes if "(" not in r.path}

    async def answer(self, exchange: Exchange) -> None:
        note_caller(exchange.headers)
        try:
            await self._admit(exchange)(exchange)
            return
        except Refused as error:
            problem = Problem.of_refusal(error)
        except Exception as error:
            # A reply that is under way can only be cut off.
            if exchange.started or isinstance(error, ConnectionError):
                raise
            logger.exception("an endpoint hit a bug")
            problem = Problem.of_refusal(Refused("internal", "a bug in the daemon; see its log"))
        # Out here, as an error's traceback would keep the parsed request while the client is told.
        await problem.send(exchange)

    def _search(self, path: str) -> list[tuple[_Route, dict[str, str]]]:
        matches = ((route, re.fullmatch(route.path, path)) for route in self.routes)
        return [(route, match.groupdict()) for route, match in matches if match]

    def _admit(self, exchange: Exchange) -> Callable[[Exchange], Awaitable[None]]:
        """Find the endpoint. A stranger's body is never kept."""
        if exchange.request.fault is not None:
            raise exchange.request.fault
        cors = self.access.cors_headers(exchange)
        exchange.reply_headers |= cors
        if cors and exchange.method == "OPTIONS":
            # A browser's preflight never carries the token.
            return Exchange.reply_empty
        allowed = []
        for route, arguments in self._plain.get(exchange.path) or self._search(exchange.path):
            if route.method != exchange.method:
                allowed.append(route.method)
                continue
            if route.needs == "token or secret" and self._secrets.opens(
                arguments["id"], exchange.parameter("secret"), self.access
            ):
                exchange.caller = HOLDER_OF_SECRET
            elif route.needs != "nothing":
                self._require_token(exchange)
            if route.needs == "admin" and not exchange.caller.is_admin:
                raise Refused("forbidden", "this endpoint needs a key with admin = true")
            return functools.partial(route.endpoint, **arguments)

        self._require_token(exchange)
        if not allowed:
            raise Refused("not_found", f"no such endpoint; {_DOORS}")
        exchange.reply_headers["allow"] = methods = ", ".join(allowed)
        raise Refused("method_not_allowed", f"this endpoint takes {methods}")

    def _require_token(self, exchange: Exchange) -> None:
        if (caller := self.access.identify(exchange)) is None:
            has_one = exchange.headers.keys() & {"authorization", "x-api-key"}
            problem = "that token is not valid here" if has_one else "no token was sent"
            how = "send a key's token as Authorization: Bearer, or a stream's whole events URL"
            raise Refused("invalid_token", f"{problem}; {how}")
        exchange.caller = caller

    async def _metrics(self, exchange: Exchange) -> None:
        await exchange.reply(
            200, self._render_metrics(), "text/plain; version=0.0.4; charset=utf-8"
        )

    async def _health(self, exchange: Exchange) -> None:
        status, word = (503, "draining") if self._supervisor.draining else (200, "ok")
        await exchange.reply_json(status, {"status": word})
