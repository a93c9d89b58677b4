"""The endpoints of OpenAI's chat API, and their replies."""

import functools
import time
from collections.abc import Iterable
from typing import Any

import attrs
import msgspec

from supervisor.chunks import Chunk, End, Reasoning, Refusal, Retry, Text, Usage, replace
from supervisor.core.log import Cursor
from supervisor.gateway.chat_request import read_chat
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.problems import Problem
from supervisor.gateway.routing import model_names, route
from supervisor.result import Result
from supervisor.service.streams import StreamService

# Resident bytes of a connection that waits for a stream.
_OVERHEAD = 32 * 1024


class Chat:
    def __init__(self, service: StreamService) -> None:
        self._service = service
        self._supervisor = service.supervisor

    async def complete(self, exchange: Exchange) -> None:
        body = await exchange.read_json()
        chat = read_chat(body, exchange.headers, self._supervisor.config)
        starting = self._service.start(chat.request, exchange.caller.owner, _OVERHEAD)
        model, is_streamed, include_usage = chat.model, chat.stream, chat.include_usage
        # Parsed, a request takes many times the memory that is counted for it.
        body.clear()
        del chat
        async with starting as stream:
            exchange.reply_headers["x-streamsup-id"] = stream.id
            if is_streamed:
                reply = StreamedReply(stream.id, model, include_usage=include_usage)
                await exchange.relay(stream, functools.partial(_render, reply, stream))
            end = await stream.skip_to_end()
            if exchange.started:
                return
            if end.status == "completed":
                async with self._service.clients.turn_to_reply(stream.resident):
                    sending = exchange.reply_json(
                        200, whole_reply(stream.id, model, stream.so_far())
                    )
            else:
                sending = Problem.of_end(end).send(exchange)
        # From here on, only the encoded reply is counted.
        del stream
        await sending

    async def models(self, exchange: Exchange) -> None:
        models = [_model(name) for name in model_names(self._supervisor.config)]
        await exchange.reply_json(200, {"object": "list", "data": models})

    async def model(self, exchange: Exchange, id: str) -> None:
        route(id, self._supervisor.config)
        await exchange.reply_json(200, _model(id))


def _render(reply: "StreamedReply", stream: Cursor, batch: list[Chunk]) -> bytes:
    return reply.ending(stream.so_far()) if type(batch[-1]) is End else reply.events(batch)


def _model(id: str) -> dict[str, Any]:
    return {"id": id, "object": "model", "created": 0, "owned_by": "streamsup"}


_encode = msgspec.json.Encoder().encode

_DELTA_FIELDS = {Text: b"content", Reasoning: b"reasoning_content", Refusal: b"refusal"}


def whole_reply(id: str, model: str, result: Result) -> dict[str, Any]:
    message = _message(result)
    if result.reasoning:
        message["reasoning_content"] = result.reasoning
    return {
        **_envelope(id, model, "chat.completion"),
        "choices": [{"index": 0, "message": message, "logprobs": None, **_finish(result.end)}],
        "usage": _usage(result.end.usage),
    }


class StreamedReply:
    """Renders events. Prose goes out as it comes, and tool calls once the stream has completed.

    SDKs declare a call done as soon as the next begins, so fragments would let a client run a
    tool from a stream that then fails.
    """

    def __init__(self, id: str, model: str, *, include_usage: bool) -> None:
        self._envelope = _envelope(id, model, "chat.completion.chunk")
        self._include_usage = include_usage
        self._opened = False
        # All but the text is the same in every event, so it is rendered once.
        start = b"data: " + _encode(self._envelope)[:-1] + b',"choices":[{"index":0,"delta":{'
        self._before = {kind: b'%b"%b":' % (start, name) for kind, name in _DELTA_FIELDS.items()}

    def events(self, batch: Iterable[Chunk]) -> bytes:
        """Nothing, if `batch` holds nothing that the client is told."""
        pieces: list[bytes] = []
        for chunk in batch:
            if before := self._before.get(type(chunk)):
                text = _encode(chunk.text)  # type: ignore[union-attr]
                pieces += before, text, b'},"finish_reason":null}]}\n\n'
            elif type(chunk) is Retry and chunk.discard and (pieces or self._opened):
                # Only reasoning can have been sent. It cannot be taken back, but it can be marked.
                pieces.append(self._event(choices=[_choice({})], retry=chunk))
        if pieces and not self._opened:
            pieces.insert(0, self._opening())
        return b"".join(pieces)

    def ending(self, result: Result) -> bytes:
        end = result.end
        if end.status != "completed":
            return _data(Problem.of_end(end).body)
        message = _message(result)
        choices = [
            _choice({"tool_calls": [{"index": index, **call}]})
            for index, call in enumerate(message.get("tool_calls", ()))
        ]
        for field in ("annotations", "opaque"):
            if field in message:
                choices.append(_choice({field: message[field]}))
        choices.append(_choice({}) | _finish(end))
        pieces = [self._opening(), *(self._event(choices=[choice]) for choice in choices)]
        if self._include_usage:
            pieces.append(self._event(choices=[], usage=_usage(end.usage)))
        return b"".join([*pieces, b"data: [DONE]\n\n"])

    def _opening(self) -> bytes:
        opened, self._opened = self._opened, True
        return b"" if opened else self._event(choices=[_choice({"role": "assistant"})])

    def _event(self, **fields: object) -> bytes:
        return _data(self._envelope | fields)


def _data(value: object) -> bytes:
    return b"data: %b\n\n" % _encode(value)


def _envelope(id: str, model: str, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{id}", "object": kind, "created": int(time.time()), "model": model}


def _choice(delta: dict[str, Any]) -> dict[str, Any]:
    return {"index": 0, "delta": delta, "finish_reason": None}


def _message(result: Result) -> dict[str, Any]:
    if result.end.finish == "tool_calls":
        # Nothing cut these short. If the model wrote bad JSON, its caller has to see that.
        calls = [replace(call, complete=True) for call in result.tool_calls]
        result = attrs.evolve(result, tool_calls=calls)
    message = result.message
    if sources := [source for source in result.citations if source.url]:
        # Where in the text a source is used is not kept, so each covers all of it.
        span = {"start_index": 0, "end_index": len(result.text)}
        message["annotations"] = [
            {"type": "url_citation", "url_citation": {"url": s.url, "title": s.title or "", **span}}
            for s in sources
        ]
    if result.reasoning:
        # Even when empty, this tells the next request that the reasoning is ours to remove.
        message.setdefault("opaque", [])
    return message


def _finish(end: End) -> dict[str, Any]:
    reason = "length" if end.finish == "other" else end.finish
    return {"finish_reason": reason, "native_finish_reason": end.finish_raw}


def _usage(usage: Usage | None) -> dict[str, Any] | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
