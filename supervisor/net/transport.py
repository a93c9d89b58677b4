"""The transport: find a kept-alive connection or make one, and start an exchange on it."""

import errno
import functools
import re
import ssl
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import httpx
import trio

from supervisor.net.alarm import Alarm
from supervisor.net.connection import Poller, TcpConnection
from supervisor.net.dialing import Dialer
from supervisor.net.exchange import MAX_HEAD, ClientExchange, request_head, tunnel_bytes
from supervisor.net.route import Route

MAX_IDLE = 1024
IDLE_SECONDS = 30

_NO_DESCRIPTOR = "this process is out of file descriptors; raise its limit, or lower limits.streams"


class Pool:
    """Connections kept alive between requests."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, dict[TcpConnection, None]] = {}
        self._by_age: OrderedDict[TcpConnection, tuple[Hashable, float]] = OrderedDict()
        self.alarm = Alarm(self._expire_old)

    def __len__(self) -> int:
        return len(self._by_age)

    def take(self, key: Hashable) -> TcpConnection | None:
        """The connection used last, as that is the likeliest to be alive."""
        while key in self._by_key:
            connection = next(reversed(self._by_key[key]))
            # The poller may not have had its turn since the server hung up.
            if connection.is_quiet():
                self._remove(connection)
                return connection
            self._discard(connection)
        return None

    def put(self, key: Hashable, connection: TcpConnection) -> None:
        if len(self) == MAX_IDLE:
            self._discard(next(iter(self._by_age)))
        expiry = trio.current_time() + IDLE_SECONDS
        self._by_key.setdefault(key, {})[connection] = None
        self._by_age[connection] = key, expiry
        # An idle server has nothing to say but goodbye.
        connection.listen(lambda: self._discard(connection))
        self.alarm.ring_by(expiry)

    def clear(self) -> None:
        for connection in list(self._by_age):
            self._discard(connection)

    def discard_all(self, key: Hashable) -> None:
        for connection in list(self._by_key.get(key, ())):
            self._discard(connection)

    def _expire_old(self) -> None:
        while self._by_age:
            connection, (_, expiry) = next(iter(self._by_age.items()))
            if expiry > trio.current_time():
                self.alarm.ring_by(expiry)
                return
            self._discard(connection)

    def _discard(self, connection: TcpConnection) -> None:
        self._remove(connection)
        connection.close()

    def _remove(self, connection: TcpConnection) -> None:
        key, _ = self._by_age.pop(connection)
        del self._by_key[key][connection]
        if not self._by_key[key]:
            del self._by_key[key]


# The events of httpcore's `trace` extension that the clocks need, so that its transports suit too.
CONNECTING = "connection.connect_tcp.started"
SENDING = "http11.send_request_headers.started"

# Seconds. A connection that died in the pool fails within a round trip.
_STALE_WITHIN = 0.5

# Seconds between looks at requests that are still going out: well within `UNACKNOWLEDGED_SECONDS`.
UPLOAD_CHECK_SECONDS = 10

# OpenSSL's codes for a chain that ends at nobody we trust.
_UNKNOWN_AUTHORITY = (2, 18, 19, 20, 21)

Trace = Callable[[str, dict[str, Any]], Awaitable[None]]


class UntrustedCertificate(httpx.ConnectError):
    """Trying again will not help."""


class NoDescriptor(httpx.ConnectError):
    """This process could not open a socket, which says nothing about the server."""


class StaleConnection(httpx.TransportError):
    """A kept-alive connection failed at once, with no reply. A new one is likely to work.

    The server may have read the request, so whether to send it again is the caller's choice.
    """


class Transport(httpx.AsyncBaseTransport):
    """HTTP/1.1 with keep-alive, and no redirects. It works only while `run` is running.

    It never sends a request twice. Wherever a cancellation lands, the socket is closed by the
    time `Cancelled` is raised.
    """

    def __init__(self) -> None:
        self._poller = Poller()
        self._pool = Pool()
        self._dialer = Dialer()
        self._connections: set[TcpConnection] = set()
        self._upload_check = Alarm(self._spare_slow_readers)

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    @property
    def idle_connections(self) -> int:
        return len(self._pool)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pool.alarm.run)
            nursery.start_soon(self._upload_check.run)
            await self._poller.run()

    def close_idle(self) -> None:
        self._pool.clear()

    def close(self) -> None:
        for connection in list(self._connections):
            connection.close()
        self._poller.close()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        route: Route = request.extensions["route"]
        trace: Trace = request.extensions["trace"]
        head = request_head(request, route.proxy if route.tls is None else None)
        key: Hashable = (url.raw_host, url.port, route)

        await trio.lowlevel.checkpoint_if_cancelled()
        pooled = self._pool.take(key)
        connection = pooled or await self._connect(url, route, trace)
        exchange = ClientExchange(connection, functools.partial(self._pool.put, key))
        began = trio.current_time()
        try:
            await trace(SENDING, {})
            self._upload_check.ring_by(began + UPLOAD_CHECK_SECONDS)
            return await exchange.start(head, request.content)
        except BaseException as error:
            exchange.close()
            at_once = trio.current_time() - began < _STALE_WITHIN
            went_stale = pooled and at_once and not exchange.heard_back
            if not (went_stale and isinstance(error, httpx.TransportError)):
                raise
            # The others have been idle for longer, and a retry must not meet the same fate.
            self._pool.discard_all(key)
            raise StaleConnection(f"a kept-alive connection failed: {error}") from error

    def _spare_slow_readers(self) -> None:
        uploading = [connection.spare_slow_reader() for connection in self._connections]
        if any(uploading):
            self._upload_check.ring_by(trio.current_time() + UPLOAD_CHECK_SECONDS)

    async def _connect(self, url: httpx.URL, route: Route, trace: Trace) -> TcpConnection:
        await trace(CONNECTING, {})
        host, port = _address(route.proxy or url)
        try:
            sock = await self._dialer.connect(host, port)
            connection = TcpConnection(sock, self._poller, self._connections)
            try:
                if route.tls is not None:
                    if route.proxy is not None:
                        await _tunnel(connection, url, route.proxy)
                    await connection.start_tls(route.tls, url.raw_host.decode())
            except BaseException:
                connection.close()
                raise
        except ssl.SSLCertVerificationError as error:
            problem = f"its certificate is not trusted ({error.verify_message})"
            if error.verify_code in _UNKNOWN_AUTHORITY:
                problem += "; name its authority in ca_file or --ca-file"
            raise UntrustedCertificate(problem) from error
        except (OSError, UnicodeError) as error:
            if getattr(_first_cause(error), "errno", None) in (errno.EMFILE, errno.ENFILE):
                # Another try may then find one.
                self.close_idle()
                raise NoDescriptor(_NO_DESCRIPTOR) from error
            whom = f"{'the proxy at ' if route.proxy else ''}{host}:{port}"
            raise httpx.ConnectError(f"cannot connect to {whom}: {_why(error)}") from error
        return connection


async def _tunnel(connection: TcpConnection, url: httpx.URL, proxy: httpx.URL) -> None:
    await connection.send_all(tunnel_bytes(*_address(url), proxy))
    head = bytearray()
    while not head.endswith((b"\r\n\r\n", b"\n\n")):
        data = await connection.receive()
        head += data
        status = re.match(rb"HTTP/1\.[01] (\d{3})", head)
        if status and not status[1].startswith(b"2"):
            raise httpx.ProxyError(f"the proxy refused the tunnel with HTTP {status[1].decode()}")
        if not data or len(head) > MAX_HEAD:
            raise httpx.ProxyError("the proxy did not open a tunnel")


def _address(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)


def _first_cause(error: BaseException) -> BaseException:
    # Trio reports that all attempts failed, and keeps the reasons in a group.
    while isinstance(group := error.__cause__, BaseExceptionGroup):
        error = group.exceptions[0]
    return error


def _why(error: BaseException) -> str:
    error = _first_cause(error)
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); is it really https?"
    return (getattr(error, "strerror", None) or str(error)).rpartition(": ")[2]
