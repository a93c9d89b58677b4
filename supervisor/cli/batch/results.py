"""OUT: locked, appended to, and only ever replaced whole. A row's last line is what counts."""

import contextlib
import fcntl
import os
import stat
import tempfile
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from supervisor.chunks import End, ToolCall, encode_lines
from supervisor.cli.batch.source import Row
from supervisor.errors import BadRequest, SupervisorError
from supervisor.locations import sync_directory
from supervisor.result import Result

_OPENING = b'{"id":'
_MARK = b',"batch":{"source":'


class Provenance(msgspec.Struct, frozen=True):
    """What a line was made from. `template` and `options` are digests, and so is `config`, of the
    settings of the upstream that answered. A line may lack that."""

    source: str
    template: str
    upstream: str | None
    model: str | None
    options: str
    config: str | None = None


class ResultLine(msgspec.Struct):
    """As much of a line as resuming and exporting need."""

    id: str | int
    batch: Provenance
    input: dict[str, Any] | None
    end: End
    text: str = ""
    refusal: str = ""
    tool_calls: list[ToolCall] = []
    # Dollars for the row's earlier lines.
    replaced_cost: float = 0.0

    @property
    def spent(self) -> float:
        return (self.end.cost or 0.0) + self.replaced_cost


_decode = msgspec.json.Decoder(ResultLine).decode


class ResultsFile:
    """Locks the file if it exists. Nothing is created or changed until `prepare`.

    If it is `read_only`, it takes no lock, so that it can be read while a batch runs.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.name = path
        # A rewrite replaces the file that a link leads to, and leaves the link.
        self._path = Path(os.path.realpath(path))
        self._fd: int | None = None
        if os.path.exists(path):
            if not path.is_file():
                raise BadRequest(f"{path} is not a regular file; give -o the name of one")
            if read_only:
                self._fd = os.open(path, os.O_RDONLY)
            else:
                self._open(0)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def lines(self) -> Iterator[ResultLine]:
        """Each row's last. Raises `BadRequest` on meeting anything that a batch did not write."""
        return (line for _, line in self._with_verdicts(lambda _: True) if line is not None)

    def places(self) -> dict[str, range]:
        """Where each row's line is in the file, by id."""
        return {str(line.id): range(at, at + len(raw)) for at, raw, line in self._read() if line}

    def line_at(self, place: range) -> ResultLine:
        assert self._fd is not None
        return _decode(os.pread(self._fd, len(place), place.start).removeprefix(BOM_UTF8))

    def prepare(self, keep: Callable[[ResultLine], bool]) -> None:
        """Be ready to append, with only each row's last whole line left, if it passes `keep`."""
        if self._fd is None:
            self._open(os.O_CREAT | os.O_EXCL)
        elif not all(line and raw.endswith(b"\n") for raw, line in self._with_verdicts(keep)):
            with self._writing():
                self._rewrite(keep)

    def append(self, row: Row, provenance: Provenance, result: Result, replaced: float) -> None:
        """Unbuffered, so that a kill loses no answer that has been paid for."""
        assert self._fd is not None
        line = {
            "id": row.id,
            "batch": provenance,
            "line": row.line,
            "input": row.input,
            "text": result.text,
            **({"refusal": result.refusal} if result.refusal else {}),
            **({"citations": result.citations} if result.citations else {}),
            "tool_calls": result.tool_calls,
            "end": result.end,
            **({"replaced_cost": replaced} if replaced else {}),
        }
        data, size = memoryview(encode_lines([line])), os.fstat(self._fd).st_size
        with self._writing():
            try:
                while data:
                    data = data[os.write(self._fd, data) :]
            except OSError:
                os.ftruncate(self._fd, size)
                raise

    def sync(self) -> None:
        assert self._fd is not None
        with self._writing():
            os.fsync(self._fd)

    def _open(self, flags: int) -> None:
        try:
            fd = os.open(self._path, os.O_RDWR | os.O_APPEND | flags, 0o666)
        except OSError as error:
            raise BadRequest(f"cannot write {self.name}: {error.strerror}") from None
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # If it is no longer the file of that name, another batch has just rewritten it.
            if os.path.samestat(os.fstat(fd), self._path.stat()):
                self._fd = fd
                return
        os.close(fd)
        raise BadRequest(f"another batch is writing {self.name}; wait for it, or choose another -o")

    def _read(self) -> Iterator[tuple[int, bytes, ResultLine | None]]:
        """Each line that is not blank, its offset, and what it says: None for a torn last one."""
        if self._fd is None:
            return
        ours, end = False, 0
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            for number, raw in enumerate(file, 1):
                start, end = end, end + len(raw)
                if not (text := raw.removeprefix(BOM_UTF8)).strip():
                    continue
                try:
                    line = _decode(text)
                except (ValueError, msgspec.DecodeError, RecursionError):
                    if not _is_torn(text, after_ours=ours):
                        raise BadRequest(
                            f"line {number} of {self.name} was not written by a batch, so the file"
                            " is left as it is; choose another -o"
                        ) from None
                    line = None
                ours = True
                yield start, raw, line
                if not raw.endswith(b"\n"):
                    # Anything more is the rest of it, which a running batch has just written.
                    return

    def _with_verdicts(
        self, keep: Callable[[ResultLine], bool]
    ) -> Iterator[tuple[bytes, ResultLine | None]]:
        """Each line, and what it says: None if it is torn, replaced, or does not pass `keep`."""
        last = {place.start for place in self.places().values()}
        for at, raw, line in self._read():
            yield raw, line if line and at in last and keep(line) else None

    def _rewrite(self, keep: Callable[[ResultLine], bool]) -> None:
        """A crash at any point leaves the old file or the new one, whole."""
        assert self._fd is not None
        directory, old = self._path.parent, os.fstat(self._fd)
        fd, temporary = tempfile.mkstemp(".tmp", f".{self._path.name[:64]}.", directory)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
            with contextlib.suppress(PermissionError):
                os.fchown(fd, old.st_uid, old.st_gid)
            os.fchmod(fd, stat.S_IMODE(old.st_mode))
            with open(fd, "wb", closefd=False) as file:
                for raw, line in self._with_verdicts(keep):
                    if line is not None:
                        file.write(raw.removeprefix(BOM_UTF8).rstrip() + b"\n")
            os.fsync(fd)
            os.replace(temporary, self._path)
            fd, self._fd = self._fd, fd
        finally:
            os.close(fd)
            Path(temporary).unlink(missing_ok=True)
        sync_directory(directory)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SupervisorError(
                f"cannot write {self.name}: {error.strerror}; fix that, then run this again"
            ) from None


def _is_torn(text: bytes, *, after_ours: bool) -> bool:
    """Whether `text` is the start of one of our lines, and so safe to drop."""
    # A power cut can leave zeros in place of the last bytes.
    start = text.rstrip(b"\0")
    if text.endswith(b"\n") or not _OPENING.startswith(start[: len(_OPENING)]):
        return False
    if _MARK in start:
        return True
    try:
        msgspec.json.decode(start)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return after_ours
    return False
