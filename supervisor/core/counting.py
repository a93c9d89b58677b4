"""The tokens of a prompt: its upstream's own count if it has one, and otherwise an estimate."""

import contextlib
from typing import Any, NamedTuple

import httpx
import msgspec
import trio

from supervisor.core.prepared import PreparedRequest
from supervisor.core.prices import guess_tokens
from supervisor.net.exchange import Body
from supervisor.wire.tokens import count_in, counting_request

_PATIENCE = 10
_LONGEST_REPLY = 64 * 1024


class TokenCount(NamedTuple):
    tokens: int
    is_estimate: bool


async def count_tokens(request: PreparedRequest, transport: httpx.AsyncBaseTransport) -> TokenCount:
    """Many servers imitate a vendor's API and leave out its counting, so a failure is no error."""
    if asking := counting_request(request.endpoint.upstream.dialect, request.url, request.body):
        url, body = asking
        asked = msgspec.structs.replace(request, url=url, body=msgspec.json.encode(body))
        reply = bytearray()

        def collect(data: bytes, is_last: bool) -> bool:
            reply.extend(data)
            return len(reply) < _LONGEST_REPLY

        with trio.move_on_after(_PATIENCE), contextlib.suppress(httpx.RequestError):
            response = await transport.handle_async_request(asked.http_request(_ignore, {}))
            async with Body(response) as stream:
                await stream.feed(collect)
            if response.is_success and (tokens := count_in(bytes(reply))) is not None:
                return TokenCount(tokens, is_estimate=False)
    return TokenCount(guess_tokens(request.body), is_estimate=True)


async def _ignore(event: str, info: dict[str, Any]) -> None:
    pass
