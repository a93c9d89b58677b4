"""A request as one upstream is to get it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import msgspec

from supervisor.core.endpoint import Endpoint
from supervisor.core.prices import Tariff, guess_tokens
from supervisor.net.transport import Trace
from supervisor.wire.output import Expected

_HEADERS = {
    "user-agent": "stream-supervisor",
    "content-type": "application/json",
    "accept": "*/*",
    # Compressing proxies hold events back.
    "accept-encoding": "identity",
}
# Both the config's and a client's count.
_BETAS = "anthropic-beta"


class Prefill(NamedTuple):
    """What an attempt carries on from: the answer so far, or reasoning that is to be wrapped up."""

    text: str = ""
    thoughts: str = ""


NO_PREFILL = Prefill()


class PreparedRequest(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """One request to one upstream, translated and encoded, with what it takes to read the reply."""

    endpoint: Endpoint
    model: str | None
    url: str
    headers: dict[str, str]
    body: bytes
    prefill: Prefill
    expected: Expected
    limits: Mapping[str, float]
    streams: bool
    event_limit: int
    raw: bool
    repetition: int | None
    tariff: Tariff | None
    # `guessed_tokens`, where a budget will ask for that again and again.
    guess: int = 0
    dropped: tuple[str, ...] = ()
    # Whether the reply's events are in the format of the door that waits for them.
    keeps_events: bool = False

    def __repr__(self) -> str:
        """Without its key or its prompt."""
        return f"<request to {self.endpoint.name}>"

    @property
    def guessed_tokens(self) -> int:
        return self.guess or guess_tokens(self.body)

    def moved_to(self, other: Endpoint) -> "PreparedRequest | None":
        """The same for another replica, unless their URLs differ in more than the server."""
        if other is self.endpoint:
            return self
        old, new, url = map(urlsplit, (self.endpoint.url, other.url, self.url))
        if (old.path, old.query) != (new.path, new.query) or other.key != self.endpoint.key:
            return None
        url = url._replace(scheme=new.scheme, netloc=new.netloc)
        return msgspec.structs.replace(self, endpoint=other, url=url.geturl())

    def http_request(self, trace: Trace, tracing: dict[str, str]) -> httpx.Request:
        url, host = _parse_url(self.url)
        # Given `content`, httpx takes twice as long, to work out these two headers.
        framing = {"host": host, "content-length": str(len(self.body))}
        headers = framing | _HEADERS | tracing | self.headers | self.endpoint.headers
        if (asked := self.headers.get(_BETAS)) and asked != headers[_BETAS]:
            headers[_BETAS] += f",{asked}"
        request = httpx.Request(
            "POST",
            url,
            headers=headers,
            stream=httpx.ByteStream(self.body),
            extensions={"route": self.endpoint.route, "trace": trace},
        )
        request.read()
        return request


@functools.lru_cache(maxsize=256)
def _parse_url(url: str) -> tuple[httpx.URL, str]:
    # Parsing takes longer than the rest of building a request.
    parsed = httpx.URL(url).copy_with(userinfo=b"")
    return parsed, parsed.netloc.decode()
