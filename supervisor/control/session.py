"""One client's requests, and the operations that answer them."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

import attrs

from supervisor.chunks import encode_lines
from supervisor.control.lines import LineSocket
from supervisor.core.prices import rates_for
from supervisor.core.tracing import note_caller
from supervisor.errors import BadRequest, Refused
from supervisor.net.accepting import Hangups
from supervisor.request import Request
from supervisor.service.callers import named_owner
from supervisor.service.reports import Reply, Reports, arguments, between, operation_arguments
from supervisor.service.streams import StreamService
from supervisor.structure import unknown
from supervisor.wire.formats.texts import LongTexts

PROTOCOL = 1

# Resident bytes of a connection that waits for a stream.
_OVERHEAD = 8 * 1024


class SessionHost(Protocol):
    """What a session needs of its server."""

    service: StreamService
    config_path: Path
    hangups: Hangups
    # Applies the config again, and names the settings that need a restart.
    reload: Callable[[], Awaitable[list[str]]]

    def problems(self) -> list[str]: ...

    def check_descriptors(self) -> None:
        """Raise `Refused` if a connection cannot be spared for a whole stream."""


@operation_arguments
class _NoArguments:
    pass


@operation_arguments
class _Submit:
    detach: bool = False
    idempotency_key: str | None = None
    traceparent: str = ""
    tracestate: str = ""


@operation_arguments
class _Target:
    id: str


@operation_arguments
class _Attach(_Target):
    after: int = between(0, 2**62, 0)


@operation_arguments
class _Price:
    upstream: str | None = None
    model: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.max_len(256))
    )
    params: dict[str, Any] = attrs.Factory(dict)


class Session:
    def __init__(self, lines: LineSocket, uid: int, host: SessionHost) -> None:
        self._lines = lines
        self._host = host
        self._service = host.service
        self._owner = named_owner(uid) if host.service.store.peers else f"uid:{uid}"
        self._viewer = None if uid in (0, os.geteuid()) else self._owner
        self._reports = Reports(host.service, self._owner, self._viewer)

    async def answer(self, fields: dict[str, Any]) -> None:
        """Raises `Refused` for the caller to report, and `OSError` if the client has gone."""
        op = fields.pop("op", None)
        if not isinstance(op, str) or op not in OPERATIONS:
            raise BadRequest(unknown("op", op if isinstance(op, str) else "", OPERATIONS))
        if (reply := await OPERATIONS[op](self, fields)) is not None:
            line = encode_lines([reply])
            # Only the line counts against the memory, should the client be slow.
            del reply
            await self._lines.send(line)

    async def _submit(self, fields: dict[str, Any]) -> Reply | None:
        own = {name: fields.pop(name) for name in _Submit.__annotations__ if name in fields}
        options, request = arguments(own, _Submit), Request.from_json(fields)
        # Parsed, a request takes many times the memory that is counted for it.
        fields.clear()
        self._host.check_descriptors()
        note_caller({name: value for name, value in own.items() if value})
        if options.detach:
            detaching = self._service.detach(request, self._owner, options.idempotency_key)
            del request
            return {"type": "accepted", "id": await detaching}
        if options.idempotency_key is not None:
            raise BadRequest('idempotency_key needs "detach": true')
        starting = self._service.start(request, self._owner, _OVERHEAD)
        del request
        with self._host.hangups.move_on_at_hangup(self._lines.socket):
            async with starting as stream:
                await self._lines.send(encode_lines([{"type": "accepted", "id": stream.id}]))
                await self._lines.relay(stream, encode_lines)
        return None

    async def _attach(self, fields: dict[str, Any]) -> None:
        target = arguments(fields, _Attach)
        self._host.check_descriptors()
        stream = await self._service.find(target.id, self._viewer)
        with (
            self._service.follow(stream, target.after) as chunks,
            self._host.hangups.move_on_at_hangup(self._lines.socket),
        ):
            await self._lines.relay(chunks, encode_lines)

    async def _cancel(self, fields: dict[str, Any]) -> Reply:
        stream = await self._service.find(arguments(fields, _Target).id, self._viewer)
        await self._service.cancel(stream)
        return {"type": "ok", "id": stream.id}

    async def _status(self, fields: dict[str, Any]) -> Reply:
        return await self._reports.status(fields) | {
            "protocol": PROTOCOL,
            "pid": os.getpid(),
            "config": os.fsencode(self._host.config_path).decode(errors="replace"),
            "problems": self._host.problems(),
        }

    async def _show(self, fields: dict[str, Any]) -> None:
        texts = LongTexts()
        line = encode_lines([await self._reports.show(fields, texts)])
        await self._lines.send_parts(texts.fill(line), texts.size if texts else 0)

    async def _delete(self, fields: dict[str, Any]) -> Reply:
        stream = await self._service.find(arguments(fields, _Target).id, self._viewer)
        await self._service.delete(stream)
        return {"type": "ok", "id": stream.id}

    async def _price(self, fields: dict[str, Any]) -> Reply:
        route = arguments(fields, _Price)
        rates = rates_for(
            self._service.supervisor.config, route.upstream, route.model, route.params
        )
        return {"type": "price", "rates": rates and rates._asdict()}

    async def _reload(self, fields: dict[str, Any]) -> Reply:
        arguments(fields, _NoArguments)
        if self._viewer is not None:
            raise Refused("forbidden", "only root and the daemon's own user may reload")
        return {"type": "ok", "restart_needed": await self._host.reload()}


OPERATIONS: dict[str, Callable[[Session, dict[str, Any]], Awaitable[Reply | None]]] = {
    "submit": Session._submit,
    "attach": Session._attach,
    "cancel": Session._cancel,
    "status": Session._status,
    "list": lambda session, fields: session._reports.list(fields),
    "show": Session._show,
    "delete": Session._delete,
    "usage": lambda session, fields: session._reports.usage(fields),
    "price": Session._price,
    "reload": Session._reload,
}
