"""A request as a stream keeps it, made fit to show."""

import msgspec

from supervisor.wire.formats.chat_request import ChatRequest
from supervisor.wire.formats.messages_request import MessagesRequest
from supervisor.wire.formats.responses_request import ResponsesRequest

_BY_DIALECT = {cls.dialect: cls for cls in (ChatRequest, MessagesRequest, ResponsesRequest)}


class _Format(msgspec.Struct):
    format: str


class _MaybeNative(msgspec.Struct):
    native: _Format | None = None


def shown_request(encoded: bytes) -> object:
    """In the terms of the control socket, whichever door it came through."""
    if (native := msgspec.json.decode(encoded, type=_MaybeNative).native) is None:
        return msgspec.Raw(encoded)
    return _BY_DIALECT[native.format].decode(encoded).shown().to_json()
