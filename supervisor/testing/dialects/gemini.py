"""Gemini's generateContent."""

from ...chunks import Usage
from ...wire.formats.writer import Fault, Json, ReplyBlock, ReplyWriter
from ...wire.payload import encode

_REASONS = {
    "stop": "STOP",
    "length": "MAX_TOKENS",
    "tool_calls": "STOP",
    "content_filter": "SAFETY",
}
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class GeminiWriter(ReplyWriter):
    dialect = "gemini"

    def frame(self, payload: bytes) -> bytes:
        return b"data: %b\r\n\r\n" % payload

    def block_start(self, block: ReplyBlock) -> list[bytes]:
        parts = _parts(block, "") if block.kind == "tool" else []
        return [self._event(parts)] if parts else []

    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        return [] if block.kind == "tool" else [self._event(_parts(block, text))]

    def closing(self, reason: str) -> list[bytes]:
        return [self._event([{"text": ""}], reason)]

    def whole(self, reason: str) -> Json:
        parts = [part for block in self.blocks for part in _parts(block, block.text)]
        return self._response(parts, reason)

    def ping(self) -> bytes:
        return self._event([{"text": ""}])

    @classmethod
    def error_body(cls, error: Fault) -> Json:
        code = error.code if isinstance(error.code, int) else error.status
        status = error.type
        if status in (None, "server_error"):
            status = _STATUSES.get(code, "INTERNAL" if code >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": code, "message": error.message, "status": status}}

    def _event(self, parts: list[Json], reason: str | None = None) -> bytes:
        return self.frame(encode(self._response(parts, reason)))

    def _response(self, parts: list[Json], reason: str | None) -> Json:
        usage = self.usage or Usage()
        candidate = {"content": {"parts": parts, "role": "model"}, "index": 0}
        counts = {"promptTokenCount": usage.input_tokens, "totalTokenCount": usage.input_tokens}
        if reason:
            candidate["finishReason"] = _REASONS[reason]
            counts |= {
                "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
                "thoughtsTokenCount": usage.reasoning_tokens,
                "cachedContentTokenCount": usage.cached_tokens,
                "totalTokenCount": usage.input_tokens + usage.output_tokens,
            }
        return {
            "candidates": [candidate],
            "usageMetadata": counts,
            "modelVersion": self.model,
            "responseId": "mock",
        }


def _parts(block: ReplyBlock, text: str) -> list[Json]:
    if block.kind != "tool":
        return [{"text": text, "thought": True} if block.kind == "reasoning" else {"text": text}]
    if block.arguments is None:  # A call arrives whole or not at all.
        return []
    return [{"functionCall": {"id": block.id, "name": block.name, "args": block.arguments}}]
