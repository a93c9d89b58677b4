"""The control socket as the kernel sees it: its file, its peers and descriptors."""

import contextlib
import fcntl
import os
import socket
import stat
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from supervisor.errors import ConfigError, SupervisorError
from supervisor.locations import socket_address

_LOCK_TRIES = 300


@contextlib.contextmanager
def listen_at(path: Path) -> Iterator[socket.socket]:
    """Listen on `path`, for this user alone, in place of a dead daemon but never a live one."""
    address = socket_address(path)
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _taking_turns(path.parent):
                _clear_stale(path)
                listener.bind(address)
                # Nobody can connect before `listen`, so the mode is in time.
                path.chmod(0o600)
                listener.listen(socket.SOMAXCONN)
                ours = path.stat()
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error.strerror}") from None
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), ours):
                    path.unlink()


@contextlib.contextmanager
def _taking_turns(directory: Path) -> Iterator[None]:
    """Until it listens, a daemon's new socket looks stale to another that starts with it."""
    with contextlib.ExitStack() as stack:
        # Anybody can lock a shared directory, so neither that nor a refusal may stop a start.
        with contextlib.suppress(OSError):
            stack.callback(os.close, fd := os.open(directory, os.O_RDONLY))
            for _ in range(_LOCK_TRIES):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def _clear_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ConfigError(f"{path} exists and is not a socket; choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(os.fspath(path))
        except ConnectionRefusedError:
            path.unlink()
            return
        except BlockingIOError:
            pass
    raise SupervisorError(f"another daemon is already listening on {path}")


def peer_uid(sock: socket.socket) -> int:
    if sys.platform == "linux":
        level, option = socket.SOL_SOCKET, socket.SO_PEERCRED
    else:
        level, option = 0, socket.LOCAL_PEERCRED
    # The uid is the second field of Linux's ucred, and of BSD's xucred.
    return int(struct.unpack_from("II", sock.getsockopt(level, option, 128))[1])


_SPARES = 8


class Reserve:
    """Descriptors kept back, so that the daemon can be asked what is wrong when it runs out."""

    def __init__(self) -> None:
        self._spares: list[int] = []
        self.refill()

    def refill(self) -> bool:
        """Take back what can be had, and say whether that was everything."""
        try:
            while len(self._spares) < _SPARES:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            return False
        return True

    def is_ample(self) -> bool:
        """Whether it is full, and a stream could still open a socket."""
        if not self.refill():
            return False
        try:
            os.close(os.dup(self._spares[0]))
        except OSError:
            return False
        return True

    def spend(self) -> bool:
        """Free one descriptor, if there is one left."""
        if not self._spares:
            return False
        os.close(self._spares.pop())
        return True

    def close(self) -> None:
        while self.spend():
            pass
