"""Replies of Anthropic's Messages API."""

from typing import Any

import attrs
import msgspec

from supervisor.chunks import Packed, Usage, replace
from supervisor.result import Result
from supervisor.wire.conversation import parsed_arguments
from supervisor.wire.formats.state import good_id, mark
from supervisor.wire.formats.writer import (
    Fault,
    Json,
    ReplyBlock,
    ReplyWriter,
    TypedRelay,
    named_event,
    parse_event,
    reason_field,
)
from supervisor.wire.native import Fields, field
from supervisor.wire.payload import encode, objects
from supervisor.wire.tap import TappedAttempt

_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "refusal": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_NO_CACHE = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
# The field of each kind of block that holds opaque state.
TOKEN_FIELDS = {"thinking": "signature", "redacted_thinking": "data"}


class MessagesWriter(ReplyWriter):
    dialect = "anthropic"
    marker = (named_event("message_stop"),)

    def heed(self, body: Fields) -> None:
        match field(body, "tool_choice", object):
            case {"disable_parallel_tool_use": True}:
                self.most_calls = 1

    def opening(self) -> list[bytes]:
        return [named_event("message_start", message=self._message([], None))]

    def block_start(self, block: ReplyBlock) -> list[bytes]:
        content = self._content(block, done=False)
        return [named_event("content_block_start", index=block.index, content_block=content)]

    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        block.lead = block.lead or _delta(block, *_DELTAS[block.kind], "").removesuffix(b'""}}\n\n')
        return [b"%b%b}}\n\n" % (block.lead, encode(text))]

    def block_stop(self, block: ReplyBlock) -> list[bytes]:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind == "reasoning":
            return [_delta(block, "signature_delta", "signature", block.token), stop]
        return [stop]

    def ending(self, result: Result) -> list[bytes]:
        calls = [
            replace(call, id=good_id(call.id, self.id), arguments=_as_object(call.arguments))
            for call in result.tool_calls
        ]
        if calls and result.text.isspace():
            # Anthropic refuses blank text, which is taken out of a conversation that has our state.
            self.states.append({})
        return super().ending(attrs.evolve(result, tool_calls=calls))

    def closing(self, reason: str) -> list[bytes]:
        delta = {"stop_reason": self._stop_reason(reason), "stop_sequence": None}
        return [named_event("message_delta", delta=delta, usage=self._counts())]

    def whole(self, reason: str) -> Json:
        self.leave()
        content = [self._content(block, done=True) for block in self.blocks]
        return self._message(content, self._stop_reason(reason))

    def ping(self) -> bytes:
        return named_event("ping")

    def error_event(self, error: Fault) -> bytes:
        return named_event("error", error=self.error_body(error)["error"])

    def break_off(self, error: Fault) -> bytes:
        fields = self.error_body(error)["error"]
        retried = {"type": "overloaded_error"} if error.status >= 500 else {}
        return named_event("error", error=fields | retried)

    @classmethod
    def error_body(cls, error: Fault) -> Json:
        type, message = error.type, error.message
        if type in (None, "server_error"):
            usual = "api_error" if error.status >= 500 else "invalid_request_error"
            type = _ERROR_TYPES.get(error.status, usual)
        if error.code == "context_length_exceeded" and "prompt is too long" not in message:
            # Agents shorten their history when they see these words.
            message = f"prompt is too long: {message}"
        details = {} if error.code is None else {"details": {"error_code": error.code}}
        fields = {"type": type, "message": message, **details, **reason_field(error)}
        return {"type": "error", "error": fields}

    def _content(self, block: ReplyBlock, *, done: bool) -> Json:
        if block.kind == "state":
            return {"type": "redacted_thinking", "data": block.token}
        text = block.text if done else ""
        if block.kind == "tool":
            call = {"type": "tool_use", "id": block.id, "name": block.name}
            return call | {"input": self.texts.as_object(text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": block.token}
        return {"type": "text", "text": text}

    def _stop_reason(self, reason: str) -> str:
        is_refusal = reason == "stop" and any(block.kind == "refusal" for block in self.blocks)
        return "refusal" if is_refusal else _REASONS[reason]

    def _message(self, content: list[Json], reason: str | None) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": None,
            "usage": self._counts() | ({} if reason else {"output_tokens": 1}),
        }

    def _counts(self) -> Json:
        usage = self.usage or Usage()
        written = usage.cache_write_tokens
        return {
            "input_tokens": max(0, usage.input_tokens - usage.cached_tokens - written),
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
        }


def _delta(block: ReplyBlock, type: str, name: str, value: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": type, name: value})


def _as_object(arguments: str) -> str:
    value = parsed_arguments(arguments)
    return arguments.strip() if isinstance(value, msgspec.Raw) else encode(value).decode()


class MessagesRelay(TypedRelay):
    deltas = frozenset({b"content_block_delta"})
    index_field = "index"

    def __init__(self, writer: ReplyWriter, source: TappedAttempt, *, is_first: bool) -> None:
        super().__init__(writer, source, is_first=is_first)
        self._in_call = self._is_unsigned = self._has_stopped = False
        # For a reply in one piece: the message, and by index each block and its pieces of text.
        self._message: Json = {}
        self._blocks: dict[str, tuple[Json, dict[str, list[str]]]] = {}

    def must_wait(self, event: Json) -> bool:
        ends_call = self._in_call and event["type"] == "content_block_stop"
        return ends_call or event["type"] in ("message_delta", "message_stop")

    def edit(self, event: Json, *, is_seen: bool) -> list[Json]:
        writer = self.writer
        match event:
            case {"type": "message_start", "message": dict(message)} if self.was_opened:
                self._message = message
                return []
            case {"type": "message_delta"} if self.was_opened:
                # The counts that the client was given at the start are a failed attempt's.
                tables = objects([self._message.get("usage"), event.get("usage")])
                usage = {k: v for table in tables for k, v in table.items() if v is not None}
                return [event | {"usage": _NO_CACHE | usage}]
            case {"type": "message_start", "message": dict(message)}:
                writer.has_opened = True
                if message.get("model") != writer.model:
                    return [event | {"message": message | {"model": writer.model}}]
            case {"type": "content_block_start", "content_block": {"type": str(kind)} as block}:
                self._in_call, self._is_unsigned = kind == "tool_use", kind == "thinking"
                self.said = []
                if is_seen and isinstance(index := event.get("index"), int):
                    # Any other kind of block needs nothing but its stop.
                    ours: Any = {"thinking": "reasoning", "text": "text"}.get(kind, "state")
                    writer.block, writer.next_index = ReplyBlock(ours, index), index + 1
                if (name := TOKEN_FIELDS.get(kind)) and block.get(name):
                    return self._signed(event, "content_block", name)
            case {"type": "content_block_delta", "delta": {"signature": str(token)}} if token:
                return self._signed(event, "delta", "signature")
            case {"type": "content_block_stop"}:
                writer.block = None if is_seen else writer.block
                if self._is_unsigned:
                    # Anthropic would refuse this block, so it has to say where it came from.
                    self._is_unsigned, token = False, mark(self.source.upstream, "")
                    delta = {"type": "signature_delta", "signature": token}
                    return [event | {"type": "content_block_delta", "delta": delta}, event]
            case {"type": "message_stop"}:
                self._has_stopped = True
        return [event]

    def ending(self, result: Result) -> list[bytes]:
        if not self.held:
            return self.writer.ending(result)
        return self.held if self._has_stopped else [*self.held, *self.writer.marker]

    def hand_over(self) -> list[bytes]:
        return []

    def fold(self) -> None:
        events, self.source.events, self.source.size = self.source.events, [], 0
        for _, data, made in events or ():
            if event := parse_event(data):
                for edited in self.edit(event, is_seen=False):
                    self._fold(edited, made)

    def whole(self) -> Json | None:
        for block, pieces in self._blocks.values():
            if arguments := "".join(pieces.pop("partial_json", ())):
                block["input"] = self.writer.texts.as_object(arguments)
            texts = {name: self.writer.texts.join(parts) for name, parts in pieces.items()}
            block |= {name: f"{block.get(name) or ''}{text}" for name, text in texts.items()}
        content = [block for block, _ in self._blocks.values()]
        return self._message | {"content": content} if "model" in self._message else None

    def _fold(self, event: Json, made: list[Packed]) -> None:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self._message = message
            case {"type": "content_block_start", "content_block": dict(block)}:
                # Some gateways use an index twice.
                if earlier := self._blocks.get(index := str(event.get("index"))):
                    self._blocks = {
                        f"{key}/{len(self._blocks)}" if value is earlier else key: value
                        for key, value in self._blocks.items()
                    }
                self._blocks[index] = block, {}
            case {"type": "content_block_delta", "delta": dict(delta)}:
                block, pieces = self._blocks.get(str(event.get("index")), ({}, {}))
                for name, value in delta.items():
                    if name in ("text", "thinking", "partial_json") and isinstance(value, str):
                        # The stream's own string, if it has one, takes no more memory.
                        said = (getattr(c, "text", getattr(c, "arguments", c)) for c in made)
                        same = next((str(text) for text in said if text == value), value)
                        pieces.setdefault(name, []).append(same)
                    elif name == "citation" and isinstance(block.get("citations"), list):
                        block["citations"].append(value)
                    elif name != "type":
                        block |= {"citations": [value]} if name == "citation" else {name: value}
            case {"type": "message_delta", "delta": dict(delta), **rest}:
                usage = {k: v for k, v in (rest.pop("usage", None) or {}).items() if v is not None}
                self._message |= delta | rest
                self._message["usage"] = (self._message.get("usage") or {}) | usage

    def _signed(self, event: Json, part: str, name: str) -> list[Json]:
        self._is_unsigned, token = False, str(event[part][name])
        if self.is_first:
            self.tokens.append(token)
            return [event]
        return [event | {part: event[part] | {name: mark(self.source.upstream, token)}}]
