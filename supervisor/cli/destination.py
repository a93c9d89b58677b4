"""Where a command's requests go: to a daemon, or to a supervisor in this process."""

import functools
import os
import select
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

from supervisor import locations
from supervisor.cli.terminal import STDERR, is_live, note
from supervisor.control.client_protocol import Operation, Reply, unreachable
from supervisor.errors import BadRequest

# Seconds to wait for the first reply of a daemon that is alive but stuck.
_PATIENCE = 60
_READ_SIZE = 1 << 20


class BlockingClient:
    """Drives one `Operation` after another, for the commands that do one thing at a time.

    Methods raise `Refused` and `DaemonUnavailable`. Closing it cancels the stream that it
    submitted, if that is not detached.
    """

    def __init__(self, path: Path) -> None:
        self._path = locations.socket_address(path)
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(self._path)
        except OSError as error:
            self._socket.close()
            raise unreachable(self._path, error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def request(self, op: str, **fields: Any) -> Reply:
        """Send an operation, and return its first reply."""
        self.send(op, **fields)
        while not (replies := self._call.take(1)):
            if self._call.is_waiting and is_live(STDERR):
                _note_once("the daemon is stopping; waiting for the next one")
            if not self._exchange(None if self._call.is_waiting else _PATIENCE):
                raise self._call.failure("does not answer; see its log")
        return replies[0]

    def send(self, op: str, **fields: Any) -> None:
        """It goes out at the next `receive`."""
        self._call = Operation(self._path, op, fields)
        self._call.connected()

    def receive(self, timeout: float | None = None) -> list[Reply]:
        """The replies that have come, waiting up to `timeout` for more. There may be none."""
        if replies := self._call.take():
            return replies
        self._exchange(timeout)
        return self._call.take()

    def _exchange(self, timeout: float | None) -> bool:
        """False if nothing happened within `timeout`."""
        try:
            if self._call.needs_connection:
                self._socket.connect(self._path)
                self._call.connected()
            if outgoing := self._call.outgoing():
                self._socket.sendall(outgoing)
            if not select.select([self._socket], [], [], timeout)[0]:
                return False
            self._call.feed(self._socket.recv(_READ_SIZE))
        except OSError as error:
            time.sleep(self._call.recover(error))
            self._socket.close()
            self._socket = socket.socket(socket.AF_UNIX)
        return True


# A command may look for its daemon many times.
_note_once = functools.cache(note)


class Destination(NamedTuple):
    """The options that say where. Not an attrs class, since `ask` has no time to import that."""

    socket: Path | None = None
    config: Path | None = None
    standalone: bool = False
    url: str | None = None
    dialect: str | None = None
    api_key_env: str | None = None
    ca_file: Path | None = None

    def config_file(self) -> Path | None:
        return self.config or locations.find_config()

    def daemon_socket(self) -> Path | None:
        """None means standalone. A daemon that is down never does: the prompt would go astray."""
        if self.url is None and (self.dialect or self.api_key_env or self.ca_file):
            raise BadRequest("--dialect, --api-key-env and --ca-file go with --url; add that")
        if self.standalone or self.url is not None:
            if self.socket is not None:
                raise BadRequest("--url and --standalone use no daemon; leave out --socket")
            return None
        if self.socket is not None:
            return self.socket
        if (named := locations.named_socket(self.config_file(), _note_once)) is not None:
            return named
        if (found := locations.usual_socket()) is not None:
            self._check_config(found)
        return found

    def _check_config(self, socket: Path) -> None:
        """A daemon that merely happens to be there must not stand in for the config asked for."""
        if asked := self.config or os.environ.get("STREAMSUP_CONFIG"):
            with BlockingClient(socket) as client:
                running = client.request("status", limit=0)["config"]
            if os.path.realpath(asked) != os.path.realpath(running):
                raise BadRequest(
                    f"the daemon at {socket} runs {running}, not {asked};"
                    " choose with --standalone or --socket"
                )

    def connect(self) -> BlockingClient:
        return BlockingClient(self.daemon_socket() or locations.default_socket())
