"""The endpoints for web pages: start a detached stream, follow it, and cancel it."""

import re
from collections.abc import Callable

import msgspec
import trio

from supervisor.chunks import Chunk, End
from supervisor.errors import BadRequest, Refused
from supervisor.gateway.access import HOLDER_OF_SECRET, Access, StreamSecrets
from supervisor.gateway.exchange import SSE_COMMENT, Exchange
from supervisor.gateway.settings import HEADER_PREFIX
from supervisor.request import Request
from supervisor.service.store import Record
from supervisor.service.streams import StreamService

_encode = msgspec.json.Encoder().encode


class Streams:
    def __init__(
        self, service: StreamService, secrets: StreamSecrets, access: Callable[[], Access]
    ) -> None:
        self._access = access
        self._service = service
        self._secrets = secrets

    async def start(self, exchange: Exchange) -> None:
        body = await exchange.read_json()
        if any(name.startswith(HEADER_PREFIX) for name in exchange.headers):
            raise BadRequest("X-Streamsup headers are not for this endpoint; use the body's fields")
        request, key = Request.from_json(body), exchange.headers.get("idempotency-key")
        # A client that gave up while the daemon was starting takes this for failed, and may retry.
        exchange.require_client()
        detaching = self._service.detach(request, exchange.caller.owner, key)
        # Parsed, a request takes many times the memory that is counted for it.
        body.clear()
        del request
        # A hang-up in mid-commit would leave a request in the journal that nothing runs.
        with trio.CancelScope(shield=True):
            id = await detaching
        exchange.reply_headers["x-streamsup-id"] = id
        http = self._service.supervisor.config.http
        prefix = http.path_prefix if http else ""
        secret = self._secrets.of(id, exchange.caller.owner, self._access())
        url = f"{prefix}/v1/streams/{id}/events?secret={secret}"
        await exchange.reply_json(201, {"id": id, "events_url": url})

    async def follow(self, exchange: Exchange, id: str) -> None:
        last = exchange.headers.get("last-event-id") or "0"
        if not (after := re.fullmatch(r"([0-9]{1,18})(-end)?", last)):
            raise BadRequest("Last-Event-ID: expected the id of an event")
        try:
            admitted_by, stream = self._access(), await self._find(exchange, id)
        except Refused as error:
            if error.code != "storage":
                raise
            return await _close_early(exchange, error)

        def render(batch: list[Chunk]) -> bytes:
            nonlocal admitted_by
            if (access := self._access()) is not admitted_by:
                if not self._may_read(exchange, stream, access, batch):
                    raise Refused("invalid_token", "a reload has closed this stream to its reader")
                admitted_by = access
            return b"".join(map(_event, batch))

        if stream.end is not None and last == _event_id(stream.end):
            await exchange.reply_empty()
            return None
        try:
            with self._service.follow(stream, int(after[1])) as chunks:
                await exchange.write(b"retry: 1000\n\n")
                await exchange.relay(chunks, render, lambda: render([]) + SSE_COMMENT)
        except Refused as error:
            await _close_early(exchange, error)

    async def cancel(self, exchange: Exchange, id: str) -> None:
        await self._service.cancel(await self._find(exchange, id))
        await exchange.reply_empty()

    async def _find(self, exchange: Exchange, id: str) -> Record:
        # The service would take a prefix too.
        if not re.fullmatch(r"[0-9a-f]{16}", id):
            raise Refused("not_found", "a stream's id has 16 hexadecimal digits")
        return await self._service.find(id, exchange.caller.viewer)

    def _may_read(
        self, exchange: Exchange, stream: Record, access: Access, batch: list[Chunk]
    ) -> bool:
        """Whether one who was let in before a reload may be sent `batch`."""
        is_theirs = exchange.caller is HOLDER_OF_SECRET or exchange.caller.owner == stream.owner
        if is_theirs and batch and type(end := batch[0]) is End and end.reason == "revoked":
            return True
        if exchange.caller is HOLDER_OF_SECRET:
            return self._secrets.opens(stream.id, exchange.parameter("secret"), access)
        caller = access.identify(exchange)
        return caller is not None and caller.viewer in (None, stream.owner)


async def _close_early(exchange: Exchange, error: Refused) -> None:
    """`EventSource` gives up at an error status, but returns after an early close."""
    await exchange.write(b"retry: 1000\n: %b\n\n" % error.code.encode())


def _event(chunk: Chunk) -> bytes:
    return b"id: %b\ndata: %b\n\n" % (_event_id(chunk).encode(), _encode(chunk))


def _event_id(chunk: Chunk) -> str:
    # After a crash, the end can have the `seq` of a chunk that was sent and never stored. A
    # reader who has that chunk must not be taken for one who has the end.
    if type(chunk) is End and chunk.reason == "interrupted":
        return f"{chunk.seq}-end"
    return str(chunk.seq)
