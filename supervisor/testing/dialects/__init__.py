"""How each kind of server words its reply. The doors' formats use the doors' own writers."""

from ...wire.formats.chat_reply import ChatWriter
from ...wire.formats.messages_reply import MessagesWriter
from ...wire.formats.responses_reply import ResponsesWriter
from ...wire.formats.writer import Json, ReplyBlock, ReplyWriter
from .gemini import GeminiWriter
from .ollama import OllamaWriter
from .sse import PlainWriter

_SIGNATURE = "bW9jayBzaWduYXR1cmU="


class _MockChat(ChatWriter):
    """Its events are of the size of OpenAI's, and open as those do."""

    _first_content: str | None = ""

    def enter(self, block: ReplyBlock) -> list[bytes]:
        self._first_content = None if block.kind == "tool" else ""
        return super().enter(block)

    def opening(self) -> list[bytes]:
        return [self.choice({"role": "assistant", "content": self._first_content, "refusal": None})]

    def envelope(self, object: str) -> Json:
        return super().envelope(object) | {
            "id": "chatcmpl-mock0000000000000000000000001",
            "service_tier": "default",
            "system_fingerprint": "fp_mock000001",
            "usage": None,
        }


class _MockMessages(MessagesWriter):
    def sign(self) -> str:
        return _SIGNATURE


class _MockResponses(ResponsesWriter):
    id_prefix = ""

    def sign(self) -> str:
        return _SIGNATURE


_BY_PATH_SUFFIX: dict[str, type[ReplyWriter]] = {
    "/chat/completions": _MockChat,
    "/responses": _MockResponses,
    "/messages": _MockMessages,
    ":streamGenerateContent": GeminiWriter,
    ":generateContent": GeminiWriter,
    "/api/chat": OllamaWriter,
}


def dialect_for(path: str) -> type[ReplyWriter]:
    for suffix, writer in _BY_PATH_SUFFIX.items():
        if path.endswith(suffix):
            return writer
    return PlainWriter
