"""A client's side of the control protocol, with no I/O. Quick to import: `ask` needs no more."""

import enum
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from supervisor import locations
from supervisor.errors import BadRequest, ConfigError, DaemonUnavailable, Refused, SupervisorError

Reply = dict[str, Any]

# Seconds: between tries to connect, and in all for a daemon that is restarting or has a full
# backlog. Under systemd the socket never goes away, and this limit does not come into play.
_PAUSE = 0.02
_CONNECT_LIMIT = 10
# Connections that may break in a row before the client gives up.
_LOSSES = 3


class Unconfirmed(DaemonUnavailable):
    """The daemon was given a detached stream, and never said whether it had committed it."""


def encode_request(op: str, **fields: Any) -> bytes:
    line = json.dumps({"op": op, **fields}, ensure_ascii=False, separators=(",", ":"))
    try:
        return line.encode() + b"\n"
    except UnicodeEncodeError:
        raise BadRequest("the request has text that is not valid Unicode") from None


def _decode_lines(lines: bytearray) -> list[Reply]:
    # As one array, they take a third of the time.
    replies: list[Reply] = json.loads(b"[" + lines.replace(b"\n", b",") + b"]")
    return replies


def _checked(replies: list[Reply]) -> list[Reply]:
    """Raises `KeyError` or `TypeError` for JSON that no daemon would send."""
    for error in [reply for reply in replies if reply["type"] == "error"]:
        if not (isinstance(error["code"], str) and isinstance(error["message"], str)):
            raise TypeError
    return replies


class _Stage(enum.Enum):
    CONNECTING = enum.auto()
    CONNECTED = enum.auto()
    # A detached request is sent only to a daemon that has just answered. Left in a backlog by a
    # client that then gave up, it would run all the same.
    PROBING = enum.auto()
    READY = enum.auto()
    SENT = enum.auto()
    ANSWERED = enum.auto()
    # Refused as `draining`. The connection closes when that process has finished.
    WAITING = enum.auto()


class Operation:
    """One request and its replies, carried over to the daemon's next process if need be.

    Its driver connects if it `needs_connection`, sends what is `outgoing`, and feeds it what
    arrives. At any `OSError`, the driver closes the socket and asks it to `recover`. A driver
    with time to import a quicker `decode_lines` may give one, which fails with `ValueError`.
    """

    def __init__(
        self,
        path: str,
        op: str,
        fields: dict[str, Any],
        decode_lines: Callable[[bytearray], list[Reply]] = _decode_lines,
    ) -> None:
        self._path = path
        self._decode_lines = decode_lines
        self._line = encode_request(op, **fields)
        self._is_detached = bool(fields.get("detach"))
        self._is_repeatable = op == "attach" or fields.get("idempotency_key") is not None
        self._attached_to: str | None = fields.get("id") if op == "attach" else None
        self._stage = _Stage.CONNECTING
        self._partial = bytearray()
        self._replies: list[Reply] = []
        self._seq = 0
        self._is_restarting = False
        self._is_in_doubt = False
        self._losses = 0
        self._paused = 0.0

    @property
    def needs_connection(self) -> bool:
        return self._stage is _Stage.CONNECTING

    @property
    def is_waiting(self) -> bool:
        """Whether a drain is in the way, so that a long silence is in order."""
        return self._stage is _Stage.WAITING

    def connected(self) -> None:
        self._stage = _Stage.CONNECTED if self._is_detached else _Stage.READY

    def outgoing(self) -> bytes:
        if self._stage is _Stage.CONNECTED:
            self._stage = _Stage.PROBING
            return encode_request("status", limit=0)
        if self._stage is _Stage.READY:
            self._stage = _Stage.SENT
            return self._line
        return b""

    def feed(self, data: bytes) -> None:
        """Raises `ConnectionError` if `data` is empty, as at the end."""
        if not data:
            raise ConnectionError
        self._partial += data
        if b"\n" in data:
            lines, _, self._partial = self._partial.rpartition(b"\n")
            try:
                self._note(_checked(self._decode_lines(lines)))
            except (ValueError, KeyError, TypeError, RecursionError):
                self._replies.append(unavailable(f"what listens at {self._path} is not streamsup"))

    def take(self, most: int | None = None) -> list[Reply]:
        """The replies that are whole, which may be none. A refusal is raised in its turn."""
        taken = self._replies[:most]
        # Nothing follows a refusal until the client speaks again, so only the last can be one.
        if taken and taken[-1].get("type") == "error":
            if len(taken) == 1:
                raise _error(self._replies.pop(0))
            del taken[-1]
        del self._replies[: len(taken)]
        return taken

    def recover(self, error: OSError) -> float:
        """Seconds to pause before connecting again. Raises `DaemonUnavailable` if it is no use."""
        if self._stage is _Stage.CONNECTING:
            self._paused += _PAUSE
            # A Unix socket connects at once, or says that its backlog is full.
            may_pass = self._is_restarting or isinstance(error, BlockingIOError)
            if may_pass and self._paused < _CONNECT_LIMIT:
                return _PAUSE
            raise self.failure("went away") if self._losses else unreachable(self._path, error)
        if self._stage is not _Stage.WAITING:
            # These mean that the request was closed on unread, so that nothing has come of it.
            was_unread = isinstance(error, ConnectionResetError | BrokenPipeError)
            may_have_acted = self._stage is _Stage.SENT and not was_unread
            self._losses += 1
            # After a crash, the next process may give other chunks the numbers that were seen.
            if self._stage is _Stage.ANSWERED or (may_have_acted and not self._is_repeatable):
                raise self.failure("went away")
            self._is_in_doubt |= may_have_acted
        self._stage, self._partial = _Stage.CONNECTING, bytearray()
        if self._losses > _LOSSES:
            raise self.failure("went away")
        return _PAUSE

    def failure(self, what: str) -> DaemonUnavailable:
        message = f"the daemon at {self._path} {what}"
        if self._is_detached and (self._stage is _Stage.SENT or self._is_in_doubt):
            return Unconfirmed(f"{message}; it may still run the stream, so look in `streamsup ps`")
        return DaemonUnavailable(message)

    def _note(self, replies: list[Reply]) -> None:
        if not replies:
            return
        last = replies[-1]
        if self._stage is _Stage.PROBING and last.get("type") != "error":
            self._stage = _Stage.READY
            return
        is_draining = last.get("type") == "error" and last["code"] == "draining"
        if is_draining:
            del replies[-1]
        self._replies += replies
        self._seq = replies[-1].get("seq", 0) if replies else self._seq
        self._stage = _Stage.WAITING if is_draining else _Stage.ANSWERED
        if is_draining:
            self._is_restarting, self._losses, self._paused = True, 0, 0
            if self._attached_to and self._seq:
                self._line = encode_request("attach", id=self._attached_to, after=self._seq)
        elif not self._attached_to:
            # It may be large, and is not sent again.
            self._line = b""


def unavailable(message: str) -> Reply:
    """What a client is told in place of a daemon's reply, when there is no daemon to give one."""
    return {"type": "error", "code": "unavailable", "message": message}


def _error(reply: Reply) -> SupervisorError:
    code, message = reply["code"], reply["message"]
    kinds = {"bad_request": BadRequest, "bad_config": ConfigError, "unavailable": DaemonUnavailable}
    return kinds[code](message) if code in kinds else Refused(code, message)


def unreachable(path: str, error: OSError) -> DaemonUnavailable:
    if isinstance(error, PermissionError):
        advice = "you may not open it; act as its user or, under systemd, join its group"
    elif isinstance(error, FileNotFoundError | ConnectionRefusedError):
        advice = f"none is running; start one with `{locations.start_command(Path(path))}`"
    else:
        advice = error.strerror or "it does not answer"
    return DaemonUnavailable(f"cannot reach a daemon at {path}: {advice}")
