"""Plain server-sent events, whose data is the text itself."""

import re

from ...wire.formats.writer import Fault, Json, ReplyBlock, ReplyWriter

_LINE_END = re.compile(rb"\r\n|\r|\n")


def _event(text: str, name: str | None = None) -> bytes:
    # Without JSON there is no escape for a surrogate, so it goes out as bad UTF-8.
    lines = _LINE_END.split(text.encode(errors="surrogatepass"))
    head = f"event: {name}\n".encode() if name else b""
    return head + b"".join(b"data: %b\n" % line for line in lines) + b"\n"


class PlainWriter(ReplyWriter):
    dialect = "sse"
    marker = (_event("[DONE]", "done"),)

    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        return [_event(text, None if block.kind in ("text", "refusal") else block.kind)]

    def closing(self, reason: str) -> list[bytes]:
        return []

    def whole(self, reason: str) -> Json:
        return {"text": self.text_of("text", "refusal")}

    def error_event(self, error: Fault) -> bytes:
        return _event(error.message, "error")

    @classmethod
    def error_body(cls, error: Fault) -> Json:
        return {"error": {"message": error.message}}
