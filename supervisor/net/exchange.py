"""One HTTP/1.1 exchange: the request's bytes, the response's head, and its body."""

import contextlib
import re
import zlib
from collections.abc import AsyncGenerator, Callable
from typing import Self

import httptools
import httpx
import trio

from supervisor.net.connection import READ_SIZE, TcpConnection
from supervisor.net.route import basic_auth
from supervisor.net.waiters import Waiters

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_VALUE = re.compile(r"[\t\x20-\x7e]*")
_HEADERS = re.compile(f"(?:\n{_NAME.pattern}\n{_VALUE.pattern})*".encode())


def check_header(name: str, value: str) -> None:
    """Raise `ValueError` for what could end a header early. The value is never shown."""
    if not _NAME.fullmatch(name):
        raise ValueError("a header's name has a character that HTTP does not allow")
    if not _VALUE.fullmatch(value):
        raise ValueError(f"the value for {name} has a line break or another unprintable character")


def request_head(request: httpx.Request, forward_proxy: httpx.URL | None) -> bytes:
    url = request.url
    target = url.raw_path.decode()
    if forward_proxy is not None:
        target = f"http://{url.netloc.decode()}{target}"
    return _head(f"{request.method} {target}", request.headers.raw, forward_proxy)


def tunnel_bytes(host: str, port: int, proxy: httpx.URL) -> bytes:
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return _head(f"CONNECT {authority}", [(b"host", authority.encode())], proxy)


def _head(start: str, headers: list[tuple[bytes, bytes]], proxy: httpx.URL | None) -> bytes:
    fields = b"\n".join([b"", *map(b"\n".join, headers)])
    if fields.count(b"\n") != 2 * len(headers) or not _HEADERS.fullmatch(fields):
        raise httpx.LocalProtocolError("a header has a character that HTTP does not allow")
    lines = [f"{start} HTTP/1.1".encode(), *map(b": ".join, headers)]
    if proxy is not None and proxy.userinfo:
        lines.append(f"proxy-authorization: {basic_auth(proxy)}".encode())
    return b"\r\n".join([*lines, b"", b""])


# Takes a piece of the body and whether that is known to be the last. Says if it wants more now.
Consumer = Callable[[bytes, bool], bool]

# How much may arrive in a row without being body: headers, trailers, chunk extensions.
MAX_HEAD = 256 * 1024

# Any socket has room for this much. A longer upload may have to be given up for an early reply.
_SENT_AT_ONCE = 4096
# So much of a body is copied, to share a write with its head.
_WITH_HEAD = 32 * 1024

# A long read of so many events is topped up, as handing it on costs as much as several of them.
# With fewer they are large, and copying them together would cost more.
_FEW_PIECES = range(8, 64)

_FRAMING = frozenset({b"content-length", b"transfer-encoding"})


class _ResponseParser:
    """What httptools has found so far."""

    __slots__ = ("body", "complete", "headers", "keep_alive", "on_body", "parser", "status")

    def __init__(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.keep_alive = False
        self.complete = False
        self.body: list[bytes] = []
        # Called once per event, so no Python code runs for it.
        self.on_body = self.body.append
        self.parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        # Some proxies add a length to a chunked reply. The chunks count (RFC 9112, 6.3).
        self.parser.set_dangerous_leniencies(lenient_chunked_length=True)

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("data after the response")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self.parser is not None
        if (status := self.parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status = status
            # With both, others on the way may disagree with us on where the reply ends.
            self.keep_alive = self.parser.should_keep_alive() and self._framing() != _FRAMING

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    def ends_at_close(self) -> bool:
        return bool(self.status) and not self._framing()

    def _framing(self) -> frozenset[bytes]:
        return _FRAMING.intersection(dict(self.headers))


class ClientExchange(httpx.AsyncByteStream):
    """Owns `connection` until `close`, which hands it to `reuse` if it is fit for more."""

    __slots__ = (
        "_connection", "_consume", "_consumer_error", "_error", "_news", "_response", "_reuse",
        "_upload", "_uploaded", "_without_body", "heard_back",
    )  # fmt: skip

    def __init__(self, connection: TcpConnection, reuse: Callable[[TcpConnection], None]) -> None:
        self._connection = connection
        self._reuse: Callable[[TcpConnection], None] | None = reuse
        self._response = _ResponseParser()
        self._upload: trio.CancelScope | None = None
        self._uploaded = False
        self._news = Waiters()
        self._consume: Consumer | None = None
        self._consumer_error: Exception | None = None
        self._error: httpx.TransportError | None = None
        self._without_body = 0
        self.heard_back = False

    async def start(self, head: bytes, body: bytes) -> httpx.Response:
        """Send the request, and wait for the head of the response."""
        self._connection.listen(self._on_readable)
        self._upload = trio.CancelScope() if len(head) + len(body) > _SENT_AT_ONCE else None
        try:
            with self._upload or contextlib.nullcontext():
                await self._connection.send_all(head + body[:_WITH_HEAD])
                if len(body) > _WITH_HEAD:
                    await self._connection.send_all(memoryview(body)[_WITH_HEAD:])
                self._uploaded = True
        except OSError:
            # The server may have said why it hung up. If not, reading reports the failure.
            pass
        response = self._response
        while not response.status:
            if self._error is not None:
                raise self._error
            await self._news.wait()
        return httpx.Response(response.status, headers=response.headers, stream=self)

    async def feed(self, consume: Consumer) -> bool:
        """Give `consume` the body as it arrives. True if it asks for a pause; False at the end.

        `consume` runs in the poller's task, but what it raises is raised here. If cancelled,
        nothing is lost.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._consume = consume
        try:
            self._offer()
            if self._consume is not None and not (self._response.complete or self._error):
                self._connection.listen(self._on_readable)
                await self._news.wait()
            paused = self._consume is None
        finally:
            self._consume = None
        if self._consumer_error is not None:
            raise self._consumer_error
        if not paused and self._error is not None:
            raise self._error
        return paused

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        pieces: list[bytes] = []

        def take(data: bytes, is_last: bool) -> bool:
            pieces.append(data)
            return False

        if not await self.feed(take):
            raise StopAsyncIteration
        return pieces[0]

    def close(self) -> None:
        reuse, self._reuse = self._reuse, None
        if reuse is None:
            return
        response, connection = self._response, self._connection
        # These hold cycles, and the memory should not have to wait for the collector.
        response.parser = self._consumer_error = self._error = None
        if response.complete and response.keep_alive and self._uploaded and not connection.at_eof:
            reuse(connection)
        else:
            connection.close()

    async def aclose(self) -> None:
        self.close()

    def cut(self) -> None:
        """Close the socket now, unless the reply is whole. Its reader must have been cancelled."""
        if not self._response.complete:
            self._connection.close()

    def _on_readable(self) -> None:
        response = self._response
        if self._consume is None and response.status:
            # Nobody is ready for more. Leaving it in the socket is what holds the server back.
            self._connection.listen(None)
            return
        if self._read() > READ_SIZE // 2 and len(response.body) in _FEW_PIECES:
            self._read()
        self._offer()
        if response.complete or self._error or (self._consume is None and response.status):
            self._connection.listen(None)
            self._news.wake()
            if self._upload and (self._error is not None or response.status >= 300):
                self._upload.cancel()

    def _read(self) -> int:
        """Returns the bytes read, or 0 if there will be no more."""
        response = self._response
        assert response.parser is not None
        try:
            data = self._connection.receive_nowait()
            if data:
                self.heard_back = True
                response.parser.feed_data(data)
        except OSError as error:
            self._error = httpx.ReadError(error.strerror or str(error))
            return 0
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            response.keep_alive = False
            if not response.complete:
                self._error = httpx.RemoteProtocolError(f"the reply is not valid HTTP: {error}")
            return 0
        self._without_body = 0 if response.body else self._without_body + len(data)
        if self._without_body > MAX_HEAD:
            self._error = httpx.RemoteProtocolError(f"headers are longer than {MAX_HEAD} bytes")
        elif self._connection.at_eof and not response.complete:
            response.complete = response.ends_at_close()
            if not response.complete:
                self._error = httpx.RemoteProtocolError("the server closed the connection")
        return 0 if response.complete or self._error else len(data)

    def _offer(self) -> None:
        consume, body = self._consume, self._response.body
        if consume is None or not body:
            return
        data = b"".join(body)
        body.clear()
        try:
            if not consume(data, self._response.complete):
                self._consume = None
        except Exception as error:
            self._consume, self._consumer_error = None, error


_GZIP_OR_ZLIB = zlib.MAX_WBITS + 32

# Seconds that another transport gets to close its response.
_CLOSE_LIMIT = 1


class _Inflater:
    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)
        self.input = b""

    def read(self) -> bytes:
        """The next piece of output; empty when more input is needed."""
        while True:
            try:
                output = self._zlib.decompress(self.input, READ_SIZE)
            except zlib.error as error:
                raise httpx.DecodingError(f"its compression is corrupt: {error}") from None
            self.input = self._zlib.unconsumed_tail
            if self._zlib.eof:
                self.input = self._zlib.unused_data
                self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)
            if output or not self.input:
                return output


class Body:
    """Reads a response from any transport, inflating it a bounded piece at a time.

    Leaving the `async with` block closes it.
    """

    def __init__(self, response: httpx.Response) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._stream = response.stream
        self._pieces = aiter(self._stream)
        # A plain dict, as each look-up in httpx's own headers goes through them all.
        raw = response.headers.raw
        self.headers = {name.decode("latin-1").lower(): v.decode("latin-1") for name, v in raw}
        self._encoding = self.headers.get("content-encoding", "").strip().lower() or "identity"
        self._inflater = _Inflater() if self._encoding in ("gzip", "x-gzip", "deflate") else None

    async def __aenter__(self) -> "Body":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if isinstance(self._stream, ClientExchange):
            self._stream.close()
            return
        with trio.move_on_after(_CLOSE_LIMIT, shield=True):
            if isinstance(self._pieces, AsyncGenerator):
                await self._pieces.aclose()
            await self._stream.aclose()

    def cut(self) -> None:
        """Do not wait for its cancelled reader to close the socket, if that is one of our own."""
        if isinstance(self._stream, ClientExchange):
            self._stream.cut()

    async def feed(self, consume: Consumer) -> bool:
        """Give `consume` the body as it arrives. True if it asks for a pause; False at the end."""
        if self._inflater is None:
            if self._encoding != "identity":
                raise httpx.DecodingError(f"it is compressed with {self._encoding!r:.40}")
            if isinstance(self._stream, ClientExchange):
                return await self._stream.feed(consume)
        while (piece := await self._next()) is not None:
            if not consume(piece, False):
                return True
        return False

    async def _next(self) -> bytes | None:
        await trio.lowlevel.checkpoint()
        if self._inflater is None:
            return await anext(self._pieces, None)
        while not (piece := self._inflater.read()):
            if (data := await anext(self._pieces, None)) is None:
                return None
            self._inflater.input = data
        return piece
