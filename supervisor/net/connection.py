"""TCP connections, with or without TLS, and the one task that reads them all."""

import contextlib
import select
import selectors
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import NoReturn

import trio

READ_SIZE = 128 * 1024
# Among so many sockets a read is shorter, as all the others wait while it is decoded.
_CROWD, _CROWDED_READ_SIZE = 16, READ_SIZE // 4
# So many sockets, or for so many seconds, are read before their readers get a turn. Reading them
# all would double the wait.
_AT_A_TIME, _LONGEST_TURN = 64, 0.0005

# Where Trio is another loop's guest, this has that loop call a function whenever a descriptor is
# readable. Trio would wait for it in a thread, and each read would cost a trip between the two.
host_watcher = trio.lowlevel.RunVar[
    Callable[[int, Callable[[], None]], contextlib.AbstractContextManager[None]] | None
]("host_watcher", None)


class _Selector:
    """The methods of `select.epoll`, for systems that lack it."""

    def __init__(self) -> None:
        selector = self._selector = selectors.DefaultSelector()
        self.register, self.unregister = selector.register, selector.unregister
        self.fileno, self.close = selector.fileno, selector.close

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [(key.fd, events) for key, events in self._selector.select(timeout)]


class Poller:
    """One task that reads for every socket.

    At real token rates, waking a task costs more than decoding what woke it. So a socket that has
    data gets a plain function call, and only the readers of its chunks are woken.
    """

    def __init__(self) -> None:
        # For every socket to read into. A new one this large would cost each read an mmap.
        self.buffer = self._whole_buffer = memoryview(bytearray(READ_SIZE))
        self._selector = getattr(select, "epoll", _Selector)()
        self._watched: dict[int, TcpConnection] = {}

    def watch(self, fd: int, connection: "TcpConnection") -> None:
        """Call `connection.on_readable`, which must not raise, for as long as `fd` has data."""
        # The same bit as `EPOLLIN`.
        self._selector.register(fd, selectors.EVENT_READ)
        self._watched[fd] = connection
        self._fit_buffer()

    def unwatch(self, fd: int) -> None:
        del self._watched[fd]
        self._selector.unregister(fd)
        self._fit_buffer()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> NoReturn:
        fd = self._selector.fileno()
        if watch := host_watcher.get():
            with watch(fd, self._read_all):
                await trio.sleep_forever()
        while True:
            await trio.lowlevel.wait_readable(fd)
            self._read_all()

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._selector.fileno())
        self._selector.close()

    def _fit_buffer(self) -> None:
        size = READ_SIZE if len(self._watched) < _CROWD else _CROWDED_READ_SIZE
        self.buffer = self._whole_buffer[:size]

    def _read_all(self) -> None:
        """What arrives meanwhile is read too, as a turn of the event loop costs as much as that."""
        until = time.perf_counter() + _LONGEST_TURN
        while ready := self._selector.poll(0, _AT_A_TIME):
            for fd, _ in ready:
                # An earlier call may have closed it.
                if fd in self._watched:
                    self._watched[fd].on_readable()
            if time.perf_counter() > until:
                break


_WRITE_SIZE = 256 * 1024

# Probe after 20 s of silence, and give up on the link 20 s later.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPALIVE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

# No probes go out while data awaits its acknowledgement, so that has a limit of its own.
UNACKNOWLEDGED_SECONDS = 40
_USER_TIMEOUT: int | None = getattr(socket, "TCP_USER_TIMEOUT", None)

# Of Linux's `struct tcp_info`: `snd_mss`, `notsent_bytes` and `snd_wnd`.
_TCP_INFO = struct.Struct("16xI124xI80xI")


def _ignore() -> None:
    pass


def _limit_unacknowledged(sock: socket.socket, seconds: float) -> None:
    if _USER_TIMEOUT is not None:
        sock.setsockopt(socket.IPPROTO_TCP, _USER_TIMEOUT, round(seconds * 1000))


class _Tls:
    """TLS over memory buffers, so that one read from the socket can yield many records."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self.incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()
        self.session = context.wrap_bio(self.incoming, self.outgoing, server_hostname=host)
        self.closed = False

    def encrypt(self, data: memoryview) -> bytes:
        self.session.write(data)
        return self.outgoing.read()

    def decrypt(self, data: memoryview) -> bytes:
        self.incoming.write(data)
        records = []
        try:
            while self.incoming.pending:
                # No record is longer than this, so none is left half read.
                if not (record := self.session.read(16384)):
                    self.closed = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            if not records:
                raise
            # What came before the bad record is sound, and is the last there will be.
            self.closed = True
        return b"".join(records)


class TcpConnection:
    """Read and closed without awaiting. Methods raise `OSError`. Its holder must `close` it."""

    __slots__ = (
        "_poller", "_registry", "_socket", "_tls", "_uploading", "_watched", "at_eof",
        "on_readable",
    )  # fmt: skip

    def __init__(self, sock: socket.socket, poller: Poller, registry: set["TcpConnection"]) -> None:
        """Take over a connected socket, and stay in `registry` until closed."""
        self._socket = sock
        self._poller = poller
        self._registry = registry
        self._tls: _Tls | None = None
        self._watched = False
        self._uploading = False
        self.on_readable: Callable[[], None] = _ignore
        self.at_eof = False
        registry.add(self)
        sock.setblocking(False)
        # macOS refuses options on a socket that the peer has already reset.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            _limit_unacknowledged(sock, UNACKNOWLEDGED_SECONDS)

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        tls = _Tls(context, host)
        while True:
            try:
                tls.session.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self.send_all(tls.outgoing.read())
                if not (data := await self.receive()):
                    raise ConnectionResetError("closed during the TLS handshake") from None
                tls.incoming.write(data)
        await self.send_all(tls.outgoing.read())
        self._tls = tls

    async def send_all(self, data: bytes | memoryview) -> None:
        """Send `data`. This is a checkpoint only if the socket's buffer is full."""
        whole = memoryview(data)
        for start in range(0, len(data), _WRITE_SIZE):
            piece = whole[start : start + _WRITE_SIZE]
            if self._tls is not None:
                piece = memoryview(self._tls.encrypt(piece))
            while piece:
                self._uploading = True
                try:
                    piece = piece[self._socket.send(piece) :]
                except BlockingIOError:
                    await trio.lowlevel.wait_writable(self._socket)

    def spare_slow_reader(self) -> bool:
        """Lift the limit on acknowledgements while the peer has no room for what we send.

        Linux applies it then too, and would drop a busy server that has yet to read a long
        request. Returns whether data is still waiting, and so whether to call this again.
        """
        if not self._uploading or _USER_TIMEOUT is None:
            return False
        self._uploading = False
        with contextlib.suppress(OSError):
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            # An older kernel leaves out the last fields.
            segment, unsent, room = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
            self._uploading = unsent > 0
            held_up = self._uploading and room < segment
            _limit_unacknowledged(self._socket, 0 if held_up else UNACKNOWLEDGED_SECONDS)
        return self._uploading

    def receive_nowait(self) -> bytes | memoryview:
        """What has arrived, which may be nothing. Sets `at_eof` once no more will.

        It is valid until any connection is next read.
        """
        buffer = self._poller.buffer
        try:
            data = buffer[: self._socket.recv_into(buffer)]
        except BlockingIOError:
            return b""
        if not data:
            self.at_eof = True
        elif self._tls is not None:
            plain = self._tls.decrypt(data)
            self.at_eof = self._tls.closed
            return plain
        return data

    async def receive(self) -> bytes:
        """Wait for data; empty at the end. For setting up a connection, before `listen`."""
        while not self.at_eof:
            await trio.lowlevel.wait_readable(self._socket)
            if data := self.receive_nowait():
                return bytes(data)
        return b""

    def is_quiet(self) -> bool:
        """Whether the peer has neither closed the connection nor sent anything that is unread."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def listen(self, on_readable: Callable[[], None] | None) -> None:
        """Have `on_readable` called whenever there is data. With None, data waits."""
        # Unwatching is put off until data comes, as most pauses are over before that.
        self.on_readable = on_readable or self._unwatch
        if on_readable is not None and not self._watched:
            self._poller.watch(self._socket.fileno(), self)
            self._watched = True

    def close(self) -> None:
        if self not in self._registry:
            return
        self._registry.remove(self)
        self.on_readable = _ignore
        self._unwatch()
        trio.lowlevel.notify_closing(self._socket)
        # A forked child holds a copy of the descriptor, so closing ours is not enough.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _unwatch(self) -> None:
        if self._watched:
            self._watched = False
            self._poller.unwatch(self._socket.fileno())
