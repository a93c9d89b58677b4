"""A scripted reply in the making: what the mock knows beyond its format's writer."""

import attrs

from ..chunks import Usage
from ..wire.formats.writer import Json
from .dialects import dialect_for
from .steps import CallTool, Reason, SetUsage, TextKind

CREATED = 1_767_225_600
BROKEN_JSON = b'{"id":"broken","text":"half of an ev'


@attrs.frozen
class _Recurring:
    """A long repeat costs no memory until its text is needed."""

    text: str
    times: int

    def __str__(self) -> str:
        return self.text * self.times


class MockReply:
    """The methods that add to the reply return the events to send."""

    def __init__(self, path: str, request: Json, usage: SetUsage | None) -> None:
        self._path, self._request, self._usage = path, request, usage
        model = request.get("model")
        if ":" in path and not isinstance(model, str):
            model = path.rpartition("/")[2].rpartition(":")[0]
        self.writer = dialect_for(path)(
            "mock", model if isinstance(model, str) else "mock", CREATED
        )
        self._deltas = 0
        self._count(0)

    @property
    def streams(self) -> bool:
        if self.writer.dialect == "gemini":
            return self._path.endswith(":streamGenerateContent")
        if self.writer.dialect in ("ollama", "sse"):
            return self._request.get("stream") is not False
        # SDKs leave `stream` out to get one piece. A body without even a model is a hand-made
        # probe, whose author wants to see the script played.
        return bool(self._request.get("stream", "model" not in self._request))

    @property
    def natural_reason(self) -> Reason:
        if self.writer.calls:
            return "tool_calls"
        is_filtered = self.writer.dialect == "gemini" and self.writer.text_of("refusal")
        return "content_filter" if is_filtered else "stop"

    def say(self, kind: TextKind, text: str) -> list[bytes]:
        self._count(1)
        return self.writer.say(kind, text)

    def say_again(self, texts: list[str], times: int) -> None:
        """Account for events that were sent again without being rendered again."""
        if texts:
            self.writer.blocks[-1].pieces.append(_Recurring("".join(texts), times))
            self._count(len(texts) * times)

    def call_tool(self, call: CallTool) -> list[bytes]:
        self._count(len(call.fragments))
        id = f"call_{self.writer.calls}" if call.id is None else call.id
        return self.writer.call_tool(id, call.name, call.fragments)

    def bad_json(self) -> bytes:
        name = b"event: content_block_delta\n" if self.writer.dialect == "anthropic" else b""
        return name + self.writer.frame(BROKEN_JSON)

    def forget(self) -> None:
        """Drop the record of what was said, so that an endless reply stays small."""
        del self.writer.blocks[:-1], self.writer.output[:-1]
        for block in self.writer.blocks:
            del block.pieces[:-1024]

    def _count(self, deltas: int) -> None:
        self._deltas += deltas
        given = self._usage
        self.writer.usage = Usage(*attrs.astuple(given)) if given else Usage(10, self._deltas)
