"""From a host's name to a connected socket, so that a name that hangs holds up no other."""

import contextlib
import functools
import ipaddress
import socket
import threading

import msgspec
import trio

# Seconds that one address has to connect before the next is tried beside it (RFC 8305).
_HEAD_START = 0.25


class _Lookup(msgspec.Struct):
    done: trio.Event = msgspec.field(default_factory=trio.Event)
    addresses: list[str] = []
    error: OSError | None = None


class Dialer:
    """Owns the look-ups in progress: one thread for each name, however many wait for it.

    A look-up cannot be interrupted. Trio's own would each keep a place in its shared thread
    limiter until they returned, and so stop files, programs and other names from opening.
    If the app has given Trio a resolver of its own, names are left to that.
    """

    def __init__(self) -> None:
        self._lookups: dict[str, _Lookup] = {}

    async def connect(self, host: str, port: int) -> socket.socket:
        """Raises `OSError`. A cancel takes effect at once, and leaves no socket open."""
        if _is_numeric(host):
            return await _connect(host, port)
        if _has_custom_resolver():
            return _detached(await trio.open_tcp_stream(host, port))
        return await _connect_any(await self._look_up(host), port)

    async def _look_up(self, host: str) -> list[str]:
        lookup = self._lookups.get(host) or self._start(host)
        await lookup.done.wait()
        if lookup.error is not None:
            # A copy, or every waiter would add to one traceback.
            raise OSError(*lookup.error.args)
        return lookup.addresses

    def _start(self, host: str) -> _Lookup:
        lookup, token = _Lookup(), trio.lowlevel.current_trio_token()

        def work() -> None:
            try:
                lookup.addresses = _addresses(host)
            except OSError as error:
                lookup.error = error
            finally:
                with contextlib.suppress(trio.RunFinishedError):
                    token.run_sync_soon(lambda: self._lookups.pop(host).done.set())

        threading.Thread(target=work, name=f"looking up {host}", daemon=True).start()
        self._lookups[host] = lookup
        return lookup


@functools.lru_cache
def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@trio.lowlevel.enable_ki_protection
def _has_custom_resolver() -> bool:
    # Trio shows its resolver only to whoever replaces it. No other task runs before it is back.
    resolver = trio.socket.set_custom_hostname_resolver(None)
    trio.socket.set_custom_hostname_resolver(resolver)
    return resolver is not None


def _addresses(host: str) -> list[str]:
    """Numeric addresses, in the order to try them. Blocks."""
    # As bytes, since the name is already in its ASCII form.
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    # Where IPv6 or IPv4 is broken, all of its addresses are, so the other comes second.
    if other := next((n for n, entry in enumerate(found) if entry[0] != found[0][0]), None):
        found.insert(1, found.pop(other))
    # A link-local address is of no use without its interface, the last of IPv6's four fields.
    return [f"{a[0]}%{a[3]}" if len(a) == 4 and a[3] else str(a[0]) for *_, a in found]


async def _connect(address: str, port: int) -> socket.socket:
    with trio.socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
        await sock.connect((address, port))
        # A stream sets the options that suit TCP.
        return _detached(trio.SocketStream(sock))


def _detached(stream: trio.SocketStream) -> socket.socket:
    return socket.socket(fileno=stream.socket.detach())


async def _connect_any(addresses: list[str], port: int) -> socket.socket:
    connected: list[socket.socket] = []
    errors: list[OSError] = []

    async def attempt(address: str, failed: trio.Event) -> None:
        try:
            connected.append(await _connect(address, port))
            nursery.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address, failed := trio.Event())
                with trio.move_on_after(_HEAD_START):
                    await failed.wait()
        if not connected:
            raise errors[0] if errors else OSError("the name has no address")
        return connected.pop(0)
    finally:
        for spare in connected:
            spare.close()
