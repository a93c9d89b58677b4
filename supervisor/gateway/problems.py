"""Refusals and failed streams, as HTTP statuses with the error body that OpenAI's SDKs read."""

from typing import Any, Self

import attrs

from supervisor.chunks import End
from supervisor.errors import Refused
from supervisor.gateway.exchange import Exchange

_STATUS_OF_REFUSAL = {
    "bad_request": 400,
    "invalid_token": 401,
    "forbidden": 403,
    "not_found": 404,
    "unknown_upstream": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "conflict": 409,
    "too_large": 413,
    "headers_too_large": 431,
    "overloaded": 503,
    "draining": 503,
    "storage": 503,
}
_STATUS_OF_REASON = {
    "client": 409,
    "internal": 500,
    "sink": 500,
    "storage": 500,
    "queue": 503,
    "shutdown": 503,
}
# Any other cause is a 502. An upstream's 401 would otherwise blame the caller's token.
_STATUS_OF_CAUSE = {"request": 400, "context": 400, "rate_limit": 429}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@attrs.frozen
class Problem:
    status: int
    code: str
    message: str
    worth_retrying: bool

    @classmethod
    def of_refusal(cls, error: Refused) -> Self:
        status = _STATUS_OF_REFUSAL.get(error.code, 500)
        return cls(status, error.code, error.message, worth_retrying=status in (408, 503))

    @classmethod
    def of_end(cls, end: End) -> Self:
        code = str(end.reason)
        if end.status == "timed_out":
            status, code = _STATUS_OF_REASON.get(code, 504), f"timeout_{code}"
        elif code in _STATUS_OF_REASON:
            status = _STATUS_OF_REASON[code]
        else:
            status = _STATUS_OF_CAUSE.get(end.cause or "", 502)
            code = f"upstream_{end.cause}" if end.cause and code in ("http", "upstream") else code
            # Agents shorten their history when they see this one.
            code = "context_length_exceeded" if end.cause == "context" else code
        # We have retried all that deserves it, and an SDK's retries would multiply ours.
        return cls(status, code, end.detail or code, worth_retrying=end.reason == "shutdown")

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        type = _TYPES.get(self.status, usual)
        return {"error": {"message": self.message, "type": type, "param": None, "code": self.code}}

    async def send(self, exchange: Exchange) -> None:
        exchange.reply_headers["x-should-retry"] = "true" if self.worth_retrying else "false"
        if self.status == 401:
            exchange.reply_headers["www-authenticate"] = "Bearer"
        await exchange.reply_json(self.status, self.body)
