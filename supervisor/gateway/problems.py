"""Refusals and failed streams, as HTTP statuses with an error body in the door's own shape."""

import math
from typing import Self

import attrs

from supervisor.chunks import End
from supervisor.errors import OverLimit, Refused
from supervisor.gateway.exchange import Exchange
from supervisor.wire.formats.messages_reply import MessagesWriter
from supervisor.wire.formats.writer import ReplyWriter
from supervisor.wire.tap import Tap

_STATUS_OF_REFUSAL = {
    "bad_request": 400,
    "thread_unsupported_request": 400,
    "invalid_token": 401,
    "forbidden": 403,
    "not_found": 404,
    "unknown_upstream": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "conflict": 409,
    "too_large": 413,
    "insufficient_quota": 429,
    "rate_limit_exceeded": 429,
    "headers_too_large": 431,
    "overloaded": 503,
    "draining": 503,
    "storage": 503,
}
_STATUS_OF_REASON = {
    "revoked": 401,
    "forbidden": 403,
    "client": 409,
    "budget": 429,
    "internal": 500,
    "sink": 500,
    "storage": 500,
    "queue": 503,
    "shutdown": 503,
}
_CODE_OF_REASON = {"budget": "insufficient_quota", "revoked": "invalid_token"}
# Any other cause is a 502. An upstream's 401 would otherwise blame the caller's token.
_STATUS_OF_CAUSE = {"request": 400, "context": 400, "rate_limit": 429}


@attrs.frozen
class Problem:
    status: int
    code: str
    message: str
    worth_retrying: bool
    # Our own code, which a provider's may have displaced, and the seconds that it asked to wait.
    reason: str | None = None
    wait: float | None = None
    type: None = None

    @classmethod
    def of_refusal(cls, error: Refused) -> Self:
        status = _STATUS_OF_REFUSAL.get(error.code, 500)
        worth_retrying = status in (408, 503) or error.code == "rate_limit_exceeded"
        wait = error.wait if isinstance(error, OverLimit) else None
        return cls(status, error.code, error.message, worth_retrying, wait=wait)

    @classmethod
    def of_end(cls, end: End, tap: Tap) -> Self:
        code = str(end.reason)
        if end.status == "timed_out":
            status, code = _STATUS_OF_REASON.get(code, 504), f"timeout_{code}"
        elif code in _STATUS_OF_REASON:
            status, code = _STATUS_OF_REASON[code], _CODE_OF_REASON.get(code, code)
        else:
            status = _STATUS_OF_CAUSE.get(end.cause or "", 502)
            code = f"upstream_{end.cause}" if end.cause and code in ("http", "upstream") else code
            # Agents shorten their history when they see this one.
            code = "context_length_exceeded" if end.cause == "context" else code
        # A code about the upstream's key would be taken for one about the caller's.
        theirs = None if end.cause in ("auth", "context") else tap.code
        # We have retried all that deserves it, and an SDK's retries would multiply ours.
        worth_retrying, wait = end.reason == "shutdown", tap.wait if status == 429 else None
        return cls(status, theirs or code, end.detail or code, worth_retrying, code, wait)

    async def send(self, exchange: Exchange) -> None:
        exchange.reply_headers["x-should-retry"] = "true" if self.worth_retrying else "false"
        if self.status == 401:
            exchange.reply_headers["www-authenticate"] = "Bearer"
        if self.wait is not None:
            exchange.reply_headers["retry-after"] = str(math.ceil(self.wait))
        # Both vendors have a /v1/models, and there only the header tells their clients apart.
        is_anthropic = exchange.path.startswith("/v1/messages") or (
            exchange.path.startswith("/v1/models") and "anthropic-version" in exchange.headers
        )
        writer = MessagesWriter if is_anthropic else ReplyWriter
        await exchange.reply_json(self.status, writer.error_body(self))
