"""A request's own sinks, run beside a client for a stream that runs in the daemon."""

import contextlib
import math
import sys
from collections.abc import AsyncIterator
from typing import Protocol

import msgspec
import trio

from supervisor.chunks import End, Reason, Status
from supervisor.core.background import open_background
from supervisor.core.log import READER_CAPACITY, Cursor, StreamLog
from supervisor.core.memory import Memory
from supervisor.core.reading import Receiver, Source
from supervisor.core.sink import StreamSinks, own_sinks
from supervisor.request import Request
from supervisor.wire.failures import Failure


class Relayed(Receiver, Source, Protocol):
    @property
    def end(self) -> End: ...

    def fail(self, reason: Reason, detail: str, sink_errors: dict[str, str]) -> None: ...

    async def hang_up(self, status: Status, reason: Reason, detail: str) -> None: ...


class Relay:
    """Owns a copy of the stream's log, which its reader and its sinks share as in a supervisor."""

    def __init__(self, remote: Relayed, request: Request) -> None:
        self.owner: str | None = None
        self.label, self._encoded = request.label, msgspec.json.encode(request.to_json())
        self._remote = remote
        self._log = StreamLog(remote.id, Memory(sys.maxsize))
        self._scope = trio.CancelScope()
        self._aborted: Failure | None = None
        self._sinks = StreamSinks(own_sinks(request), self._log, self._abort)

    def shown_request(self) -> Request:
        return Request.from_json(msgspec.json.decode(self._encoded))

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Cursor]:
        """Leaving cancels the stream, and waits for the sinks to take its end."""
        cursor = Cursor(self._log, capacity=READER_CAPACITY)
        async with open_background() as nursery:
            self._sinks.start(nursery, self, None)
            nursery.start_soon(self._run)
            try:
                yield cursor
            finally:
                cursor.close()
                self._sinks.start_grace()

    def _abort(self, failure: Failure) -> None:
        self._aborted = self._aborted or failure
        self._scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        remote, sinks = self._remote, self._sinks
        try:
            with self._scope:
                while not remote.ended:
                    await sinks.wait_for_room()
                    self._log.append([c for c in await remote.receive() if type(c) is not End])
        finally:
            with trio.CancelScope(shield=True):
                if aborted := self._aborted:
                    await remote.hang_up(aborted.status, aborted.reason, aborted.detail)
                await remote.hang_up("cancelled", "client", "cancelled by its client")
                if failure := await sinks.end_required(remote.end, math.inf):
                    remote.fail("sink", failure.detail, sinks.errors())
            self._log.close(remote.end)
            sinks.close()
