"""Ollama's native chat."""

from ...chunks import Usage
from ...wire.formats.writer import Fault, Json, ReplyBlock, ReplyWriter
from ...wire.payload import encode


class OllamaWriter(ReplyWriter):
    dialect = "ollama"
    content_type = "application/x-ndjson"

    def frame(self, payload: bytes) -> bytes:
        return payload + b"\n"

    def block_start(self, block: ReplyBlock) -> list[bytes]:
        calls = _calls([block])
        return [self._line({"tool_calls": calls})] if calls else []

    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        if block.kind == "tool":
            return []
        return [self._line({"thinking" if block.kind == "reasoning" else "content": text})]

    def closing(self, reason: str) -> list[bytes]:
        return [self._line({}, reason)]

    def whole(self, reason: str) -> Json:
        message = {
            "content": self.text_of("text", "refusal"),
            "thinking": self.text_of("reasoning"),
            "tool_calls": _calls(self.blocks),
        }
        return self._response({key: value for key, value in message.items() if value}, reason)

    def ping(self) -> bytes:
        return self._line({})

    @classmethod
    def error_body(cls, error: Fault) -> Json:
        return {"error": error.message}

    def _line(self, message: Json, reason: str | None = None) -> bytes:
        return self.frame(encode(self._response(message, reason)))

    def _response(self, message: Json, reason: str | None) -> Json:
        response: Json = {
            "model": self.model,
            "created_at": "2026-01-01T00:00:00.000000Z",
            "message": {"role": "assistant", "content": "", **message},
            "done": reason is not None,
        }
        if reason:
            response["done_reason"] = "length" if reason == "length" else "stop"
            usage = self.usage or Usage()
            response["prompt_eval_count"] = usage.input_tokens
            response["eval_count"] = usage.output_tokens
        return response


def _calls(blocks: list[ReplyBlock]) -> list[Json]:
    # A call arrives whole or not at all.
    return [
        {
            "id": call.id,
            "function": {"index": call.call_index, "name": call.name, "arguments": call.arguments},
        }
        for call in blocks
        if call.kind == "tool" and call.arguments is not None
    ]
