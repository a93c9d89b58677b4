"""The doors at which a model answers. One flow serves the three formats."""

import functools
import time
from typing import Any, NamedTuple

from supervisor.errors import BadRequest, Refused
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.problems import Problem
from supervisor.gateway.reply import DoorReply
from supervisor.gateway.routing import may_name, model_names, route
from supervisor.gateway.settings import settings_in
from supervisor.net.exchange import check_header
from supervisor.service.streams import StreamService
from supervisor.structure import expect
from supervisor.wire.formats.chat_reply import ChatRelay, ChatWriter
from supervisor.wire.formats.chat_request import ChatRequest
from supervisor.wire.formats.messages_reply import MessagesRelay, MessagesWriter
from supervisor.wire.formats.messages_request import MessagesRequest
from supervisor.wire.formats.responses_reply import ResponsesRelay, ResponsesWriter
from supervisor.wire.formats.responses_request import ResponsesRequest
from supervisor.wire.formats.writer import EventRelay, ReplyWriter
from supervisor.wire.native import NativeRequest, field, split_fields
from supervisor.wire.tap import Tap

# Resident bytes of a connection that waits for a stream.
_OVERHEAD = 12 * 1024


class DoorFormat(NamedTuple):
    request: type[NativeRequest]
    writer: type[ReplyWriter]
    relay: type[EventRelay]


CHAT = DoorFormat(ChatRequest, ChatWriter, ChatRelay)
MESSAGES = DoorFormat(MessagesRequest, MessagesWriter, MessagesRelay)
RESPONSES = DoorFormat(ResponsesRequest, ResponsesWriter, ResponsesRelay)


class Doors:
    def __init__(self, service: StreamService) -> None:
        self._service = service
        self._supervisor = service.supervisor

    async def answer(self, format: DoorFormat, exchange: Exchange) -> None:
        service, owner = self._service, exchange.caller.owner
        request, writer, is_streamed = await self._read(format, exchange)
        tap, first = request.tap, str(request.upstream)
        starting = service.start(request, owner, _OVERHEAD)
        # From here on, only the stream's own copy is counted.
        del request
        async with starting as stream:
            exchange.reply_headers["x-streamsup-id"] = writer.id = stream.id
            remember = functools.partial(service.states.remember, owner)
            reply = DoorReply(writer, format.relay, stream, tap, first, exchange, remember)
            if is_streamed:
                await exchange.relay(stream, reply.render, reply.keep_alive, service.states.spread)
            while stream.end is None:
                await stream.feed(reply.gather)
            if exchange.started:
                return
            if stream.end.status == "completed":
                async with service.clients.turn_to_reply(stream.resident):
                    sending = exchange.reply_json(200, reply.whole(), writer.texts)
            else:
                exchange.reply_headers["x-streamsup-upstream"] = str(stream.end.upstream)
                sending = Problem.of_end(stream.end, tap).send(exchange)
        if reply.must_spread:
            await service.states.spread()
        # And from here on, only the reply.
        del stream, reply, writer, tap
        await sending

    async def count_tokens(self, exchange: Exchange) -> None:
        request, _, _ = await self._read(MESSAGES, exchange)
        exchange.reply_headers["x-streamsup-upstream"] = str(request.upstream)
        counting = self._supervisor.count_tokens(request, exchange.caller.owner)
        del request
        tokens, is_estimate = await counting
        await exchange.reply_json(200, {"input_tokens": tokens, "estimated": is_estimate})

    async def models(self, exchange: Exchange) -> None:
        names, owner = model_names(self._supervisor.config), exchange.caller.owner
        models = [_model(name) for name in names if may_name(owner, name, self._service)]
        first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        await exchange.reply_json(200, {"object": "list", "data": models, **page})

    async def model(self, exchange: Exchange, id: str) -> None:
        if not may_name(exchange.caller.owner, id, self._service):
            raise Refused("forbidden", f"{exchange.caller.owner} may not use that model")
        await exchange.reply_json(200, _model(id))

    async def _read(
        self, format: DoorFormat, exchange: Exchange
    ) -> tuple[NativeRequest, ReplyWriter, bool]:
        """The request, the writer of its reply, and whether that is streamed."""
        body = split_fields(await exchange.read_body())
        config, given = self._supervisor.config, exchange.headers
        recall = self._service.states.for_request(
            exchange.caller.owner, config.limits.request_bytes
        )
        try:
            name = expect(field(body, "model", str), str, "model")
            is_streamed = bool(field(body, "stream", bool))
            upstream, model = route(name, config)
            # The client's words for these two go no further.
            del body["model"]
            body.pop("stream", None)
            writer = format.writer("", name, int(time.time()))
            writer.heed(body)
            headers = {key: given[key] for key in format.request.passed_headers if key in given}
            for header in headers.items():
                check_header(*header)
            fields: dict[str, Any] = {
                "recover": "fail" if is_streamed else "restart",
                **settings_in(given),
            }
            fields |= format.request.read(body, upstream, config.upstreams, recall)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        if is_streamed and fields["recover"] == "restart":
            raise BadRequest("a streamed reply cannot take text back, so it cannot restart")
        can_fold = format.relay.can_fold
        tap = Tap(wants_events=is_streamed or can_fold, wants_later_events=can_fold)
        fields |= {"upstream": upstream, "model": model, "headers": headers, "tap": tap}
        request = format.request(**fields)
        return request, writer, is_streamed


def _model(id: str) -> dict[str, Any]:
    """With OpenAI's fields and with Anthropic's, as the two share this path."""
    return {"id": id, "object": "model", "created": 0, "owned_by": "streamsup"} | {
        "type": "model",
        "display_name": id,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }
