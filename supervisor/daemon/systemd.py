"""The three things that systemd asks of a service: take its sockets, report, and stay alive."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import NamedTuple, Self

import trio

_FIRST_FD = 3
_STATUS_INTERVAL = 5


class Inherited(NamedTuple):
    """The listening sockets that were passed to this very process."""

    control: socket.socket | None
    http: socket.socket | None
    # Whether other daemons accept from `http` too, as its `FileDescriptorName=shared` says.
    is_shared: bool

    @classmethod
    def take(cls, stack: contextlib.ExitStack) -> Self:
        meant_for_us = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        count = int(os.environ.pop("LISTEN_FDS", "0")) * meant_for_us
        names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
        sockets = [stack.enter_context(socket.socket(fileno=_FIRST_FD + i)) for i in range(count)]
        for sock in sockets:
            sock.set_inheritable(False)
        return cls(
            control=next((s for s in sockets if s.family == socket.AF_UNIX), None),
            http=next((s for s in sockets if s.family in (socket.AF_INET, socket.AF_INET6)), None),
            is_shared=meant_for_us and "shared" in names,
        )


class Notifier:
    """Does nothing unless systemd is listening."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        # Made now: the watchdog must be fed even when descriptors have run out.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)

    def notify(self, **fields: object) -> None:
        if self._address:
            lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
            with contextlib.suppress(OSError):
                self._socket.sendto("\n".join(lines).encode(errors="replace"), self._address)

    async def keep_in_touch(self, status: Callable[[], str]) -> None:
        """Feed the watchdog from the event loop, so that a stuck loop is noticed."""
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        watchdog = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 if ours else 0
        while self._address:
            self.notify(**{"WATCHDOG": 1} if watchdog else {}, STATUS=status())
            await trio.sleep(min(watchdog / 2 or _STATUS_INTERVAL, _STATUS_INTERVAL))

    def close(self) -> None:
        self._socket.close()
