"""HTTP/1 requests out of bytes, with no I/O.

httptools refuses what is malformed, and lengths that are doubled or come with chunks. This adds the
rest of what a proxy in front of us might read otherwise, and the limits.
"""

from collections import deque
from urllib.parse import unquote

import attrs
import httptools

from supervisor.errors import BadRequest, Refused
from supervisor.net.accepting import FIRST_READ

MAX_HEAD = 64 * 1024
_MAX_HEADERS = 200
_LONGEST_READ = 256 * 1024


@attrs.define
class HttpRequest:
    """A head, and as much of the body as has come. With a `fault`, no more will."""

    method: str = ""
    path: str = ""
    # As it came: a path, or for a proxy a whole URL. Either may have a query.
    target: bytes = attrs.field(default=b"", repr=False)
    query: bytes = attrs.field(default=b"", repr=False)
    # Names are in lower case, and the values of one that is repeated are joined by commas.
    headers: dict[str, str] = attrs.field(factory=dict, repr=False)
    is_http_1_1: bool = True
    keeps_alive: bool = False
    # None if it comes in chunks.
    length: int | None = 0
    body: bytearray = attrs.field(factory=bytearray, repr=False)
    is_complete: bool = False
    fault: Refused | None = None


class RequestParser:
    """Adds to `requests` as each head is complete. It ignores whatever follows a fault."""

    def __init__(self) -> None:
        self.requests: deque[HttpRequest] = deque()
        self._parser = httptools.HttpRequestParser(self)
        # The one whose body is arriving.
        self._open: HttpRequest | None = None
        self._url = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._body_left = self._fruitless = 0

    @property
    def read_size(self) -> int:
        """How much to feed next, so that little is taken of a request that was sent ahead."""
        return min(max(self._body_left, FIRST_READ), _LONGEST_READ)

    @property
    def head_size(self) -> int:
        """At most so much is held of a head that is not complete."""
        return self._fruitless

    def feed(self, data: bytes) -> None:
        if self._open is not None and self._open.fault is not None:
            return
        self._fruitless += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self.fail(
                Refused(cause.code, cause.message)
                if isinstance(cause, Refused)
                else BadRequest(f"this is not valid HTTP/1.1: {error}")
            )
        else:
            # httptools collects a header until it ends, and skips padding, without telling us.
            if self._fruitless > 2 * MAX_HEAD:
                self.fail(_too_large())

    def _parse(self, data: bytes) -> bytes:
        """Returns what has yet to be parsed."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # httptools takes all after this head for the other protocol, which we have declined.
            # A new parser reads the body, behind a head that only says how long it is.
            assert self._open is not None
            length = self._open.length
            framing = "transfer-encoding:chunked" if length is None else f"content-length:{length}"
            self._parser = httptools.HttpRequestParser(self)
            return f"POST / HTTP/1.1\r\n{framing}\r\n\r\n".encode() + data[upgrade.args[0] :]
        return b""

    def fail(self, fault: Refused) -> None:
        if self._open is None:
            self._open = HttpRequest()
            self.requests.append(self._open)
        self._open.fault, self._open.keeps_alive = fault, False

    # httptools calls the rest.

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        # Those after a body are trailers, which nothing in front of us has checked.
        if self._open is None:
            self._fields.append((name, value))
            if len(self._fields) > _MAX_HEADERS:
                raise _too_large()

    def on_headers_complete(self) -> None:
        target, fields = self._url, self._fields
        self._url, self._fields, self._fruitless = b"", [], 0
        if self._open is not None:
            return
        headers: dict[str, str] = {}
        size = len(target)
        for raw_name, raw_value in fields:
            size += len(raw_name) + len(raw_value)
            name, value = raw_name.lower().decode(), raw_value.strip().decode(errors="replace")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        if size > MAX_HEAD:
            raise _too_large()
        method, version = self._parser.get_method().decode(), self._parser.get_http_version()
        _check(method, version, headers)
        try:
            url = httptools.parse_url(target)
        except httptools.HttpParserInvalidURLError:
            raise BadRequest("the request's target is not a path or a URL") from None
        self._body_left = int(headers.get("content-length", "").lstrip("0") or 0)
        self._open = HttpRequest(
            method,
            unquote((url.path or b"/").decode(errors="replace")),
            target,
            url.query or b"",
            headers,
            is_http_1_1=version == "1.1",
            keeps_alive=version == "1.1" and self._parser.should_keep_alive(),
            length=None if "transfer-encoding" in headers else self._body_left,
        )
        self.requests.append(self._open)

    def on_body(self, piece: bytes) -> None:
        assert self._open is not None
        self._open.body += piece
        self._body_left -= len(piece)
        self._fruitless = 0

    def on_message_complete(self) -> None:
        assert self._open is not None
        if not self._parser.should_upgrade():
            self._open.is_complete, self._open = True, None
            self._body_left = self._fruitless = 0


def _check(method: str, version: str, headers: dict[str, str]) -> None:
    if version not in ("1.0", "1.1"):
        raise BadRequest("only HTTP/1.1 and HTTP/1.0 are spoken here")
    if "," in headers.get("host", "") or (version == "1.1" and "host" not in headers):
        raise BadRequest("expected exactly one Host header")
    coding = headers.get("transfer-encoding")
    if coding is not None and (
        coding.lower() != "chunked" or version != "1.1" or "content-length" in headers
    ):
        raise BadRequest("Transfer-Encoding can only be chunked, in HTTP/1.1 and with no length")
    # Java's clients offer h2c or TLS with plain requests, and go on if that is ignored.
    if method == "CONNECT" or headers.get("upgrade", "").lower() == "websocket":
        raise BadRequest("this server does not switch to another protocol")


def _too_large() -> Refused:
    return Refused(
        "headers_too_large", f"the head is over {MAX_HEAD} bytes or {_MAX_HEADERS} lines"
    )
