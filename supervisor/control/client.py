"""The embedding API, through a daemon."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

import attrs
import msgspec
import trio

from supervisor import locations
from supervisor.chunks import Chunk, End, Gap, Reason, Status, Text, load_chunk, replace
from supervisor.control.client_protocol import Operation, Reply
from supervisor.control.relay import Relay
from supervisor.core.background import open_background, refusing_plain_with, require_trio
from supervisor.core.reading import Handle, Receiver, Stream, not_stored
from supervisor.core.tracing import applications_headers
from supervisor.errors import BadRequest, DaemonUnavailable, Refused
from supervisor.request import Request, RequestFields
from supervisor.result import Result, is_hole
from supervisor.typed import ClassSchema, Conversion, Value

_DECODER = msgspec.json.Decoder()

# Seconds to wait for a daemon to confirm a cancel.
_CANCEL_LIMIT = 2

_READ_SIZE = 64 * 1024


def _decode_lines(lines: bytearray) -> list[Reply]:
    try:
        return _DECODER.decode_lines(lines)
    except msgspec.DecodeError as error:  # Not a `ValueError` in older versions.
        raise ValueError from error


class _DaemonSocket:
    """Drives one `Operation`. Methods raise `Refused` and `DaemonUnavailable`."""

    def __init__(self, path: str, op: str, fields: dict[str, Any]) -> None:
        self._path = path
        self._call = Operation(path, op, fields, _decode_lines)
        self._unsent: bytes | memoryview = b""
        self._socket = socket.socket(socket.AF_UNIX)
        self._is_cut = False

    async def connect(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._call.needs_connection:
            try:
                self._socket.setblocking(False)
                self._socket.connect(self._path)
                self._call.connected()
            except OSError as error:
                await self._recover(error)

    async def send(self) -> None:
        """Whatever the call has to say."""
        while True:
            if self._call.needs_connection:
                await self.connect()
            if not (rest := self._unsent or memoryview(self._call.outgoing())):
                return
            try:
                self._unsent = rest[self._socket.send(rest) :] or b""
            except BlockingIOError:
                self._unsent = rest
                await trio.lowlevel.wait_writable(self._socket)
            except OSError as error:
                await self._recover(error)

    async def receive(self, most: int | None = None) -> list[Reply]:
        """The replies that have come, and one at least. If cancelled, nothing is lost."""
        while not (replies := self._call.take(most)):
            await self.send()
            await trio.lowlevel.wait_readable(self._socket)
            try:
                self._call.feed(self._socket.recv(_READ_SIZE))
            except BlockingIOError:
                pass
            except OSError as error:
                await self._recover(error)
        return replies

    async def _recover(self, error: OSError) -> None:
        if self._socket.fileno() < 0:
            raise trio.ClosedResourceError("the stream's block has ended")
        if not self._is_cut:
            pause = self._call.recover(error)
            self.close()
            self._unsent, self._socket = b"", socket.socket(socket.AF_UNIX)
            await trio.sleep(pause)
        if self._is_cut:
            raise self._call.failure("was hung up on, as the client's block has ended")

    def cut(self) -> None:
        """Hang up from another task. The call gets what has come, and then fails."""
        self._is_cut = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()


class Client:
    """Get one from `connect`. Its methods are a `Supervisor`'s, and may also raise
    `DaemonUnavailable`. Any number of tasks may share it."""

    def __init__(self, path: str, nursery: trio.Nursery) -> None:
        self._path = path
        self._nursery = nursery
        self._calls: set[_DaemonSocket] = set()
        self._is_shut_down = False

    @contextlib.asynccontextmanager
    async def stream(
        self, prompt: str | Request[Value] | None = None, **fields: Unpack[RequestFields[Value]]
    ) -> AsyncIterator[Stream[Value]]:
        """Start a stream to read. If the daemon dies, it ends `failed`/`interrupted`."""
        request = Request.of(prompt, **fields)
        async with self._send("submit", **_fields_of(request)) as daemon:
            [accepted] = await daemon.receive(1)
            remote = _Remote(self, accepted["id"], daemon, owned=True, schema=request.class_schema)
            try:
                async with _receiver(remote, request) as receiver:
                    yield Stream(remote, receiver, may_restart=request.recover == "restart")
            finally:
                await remote.hang_up("cancelled", "client", "cancelled by its client")

    async def complete(
        self, prompt: str | Request[Value] | None = None, **fields: Unpack[RequestFields[Value]]
    ) -> Result[Value]:
        request = Request.of(prompt, **fields)
        async with self.stream(request, recover=request.recover or "restart") as stream:
            return await stream.wait()

    async def submit(
        self,
        prompt: str | Request[Value] | None = None,
        *,
        idempotency_key: str | None = None,
        **fields: Unpack[RequestFields[Value]],
    ) -> Handle[Value]:
        """Start a detached stream, which outlives this client."""
        given = _fields_of(request := Request.of(prompt, **fields))
        if any(map(callable, request.sinks)):
            raise BadRequest(
                "sinks: a submitted stream outlives its client, and so cannot have a function as a"
                " sink; name one of the daemon's, or use stream() or complete()"
            )
        reply = await self.request("submit", **given, detach=True, idempotency_key=idempotency_key)
        return Handle(_Remote(self, reply["id"], None, owned=False, schema=request.class_schema))

    @contextlib.asynccontextmanager
    async def attach(self, id: str, after: int = 0) -> AsyncIterator[Stream]:
        """Read a live or past stream's chunks past `after`. Leaving does not cancel it.

        The result is that of the whole stream, and raises `Refused` if it was not all stored.
        """
        if type(after) is not int or after < 0:
            raise BadRequest(f"after: must be a whole number, 0 or more, not {after!r}")
        # The result needs the earlier chunks too, and they may be gone once the stream has ended.
        async with self._send("attach", id=id) as daemon:
            remote = _Remote(self, id, daemon, owned=False, after=after)
            yield Stream(remote, remote, may_restart=False, resumed=after > 0)

    async def request(self, /, op: str, **fields: Any) -> dict[str, Any]:
        """Send any operation that has one reply, such as `status`, and return that."""
        async with self._send(op, **fields) as daemon:
            return (await daemon.receive(1))[0]

    @contextlib.asynccontextmanager
    async def _send(self, op: str, **fields: Any) -> AsyncIterator[_DaemonSocket]:
        if self._is_shut_down:
            raise Refused("draining", "the block of this client has ended")
        self._calls.add(daemon := _DaemonSocket(self._path, op, fields))
        try:
            await daemon.send()
            yield daemon
        finally:
            self._calls.remove(daemon)
            daemon.close()

    def _shut_down(self) -> None:
        self._is_shut_down = True
        for daemon in self._calls:
            daemon.cut()

    async def _cancel(self, id: str) -> None:
        with (
            trio.move_on_after(_CANCEL_LIMIT, shield=True),
            contextlib.suppress(Refused, DaemonUnavailable),
        ):
            await self.request("cancel", id=id)


@attrs.define(eq=False, repr=False)
class _Remote:
    """A stream that runs in the daemon."""

    _client: Client
    id: str
    _daemon: _DaemonSocket | None
    _owned: bool = attrs.field(kw_only=True)
    _after: int = attrs.field(kw_only=True, default=0)
    _schema: ClassSchema | None = attrs.field(kw_only=True, default=None)
    _conversion: Conversion | None = attrs.field(init=False, default=None)
    _chunks: list[Chunk] = attrs.field(init=False, factory=list)
    ended: bool = attrs.field(init=False, default=False)

    async def receive(self) -> Sequence[Chunk]:
        assert self._daemon is not None
        while not self.ended:
            try:
                replies = await self._daemon.receive()
            except DaemonUnavailable as error:
                if not self._owned:
                    raise
                if self._client._is_shut_down:
                    return self.end_here("cancelled", "shutdown", "the client shut down")
                return self.end_here("failed", "interrupted", str(error))
            batch = list(filter(None, map(load_chunk, replies)))
            if batch and (wanted := _past(self._after, self._note(batch))):
                return wanted
        raise trio.EndOfChannel

    def end_here(self, status: Status, reason: Reason, detail: str) -> Sequence[Chunk]:
        seq = self._chunks[-1].seq if self._chunks else 0
        return self._note([End(seq=seq + 1, status=status, reason=reason, detail=detail)])

    async def hang_up(self, status: Status, reason: Reason, detail: str) -> None:
        """Unless the stream has ended, end it so here, and have the daemon cancel it."""
        assert self._daemon is not None
        if not self.ended:
            self.end_here(status, reason, detail)
            self._daemon.close()
            await self._client._cancel(self.id)

    @property
    def end(self) -> End:
        end = self._chunks[-1]
        assert type(end) is End
        return end

    def fail(self, reason: Reason, detail: str, sink_errors: dict[str, str] | None = None) -> None:
        """Overrule the daemon's `end`, for something that only this process knows."""
        end = replace(self.end, status="failed", reason=reason, detail=detail, cause=None)
        errors = end.sink_errors | (sink_errors or {})
        self._chunks[-1] = replace(end, finish=None, finish_raw=None, sink_errors=errors)

    def cancel(self) -> None:
        if not (self.ended or (self._owned and self._client._is_shut_down)):
            self._client._nursery.start_soon(self._client._cancel, self.id)

    def result(self) -> Result:
        try:
            return Result.from_chunks(self._chunks).converted(self._conversion)
        except ValueError:
            raise not_stored(self.id) from None

    async def wait(self) -> Result:
        if self.ended:
            await trio.lowlevel.checkpoint()
            return self.result()
        chunks: list[Chunk] = []
        async with self._client.attach(self.id) as stream:
            while not chunks or type(chunks[-1]) is not End:
                chunks += (batch := await anext(stream.batches()))
                if any(map(is_hole, batch)):
                    raise not_stored(self.id)
        # Another task may have waited too.
        if not self.ended:
            self._note(chunks)
        return self.result()

    def _note(self, batch: list[Chunk]) -> list[Chunk]:
        if not self._chunks and batch[0].seq > 1:
            # Skipping a type of chunk that a later version made up leaves no hole in the result.
            self._chunks.append(Text(1, ""))
        self._chunks += batch
        if self._schema and type(end := batch[-1]) is End and end.finish == "stop":
            self._judge(self._schema)
            batch[-1] = self.end
        self.ended = type(batch[-1]) is End
        return batch

    def _judge(self, schema: ClassSchema) -> None:
        """The daemon knows only the JSON Schema, so the class has its say here."""
        if (result := self.result()).refusal and not result.text:
            return
        self._conversion = schema.convert(result.text)
        if problem := self._conversion.problem:
            self.fail("invalid", problem)


def _receiver(remote: _Remote, request: Request) -> AbstractAsyncContextManager[Receiver]:
    if any(map(callable, request.sinks)):
        return Relay(remote, request).open()
    return contextlib.nullcontext(remote)


def _past(after: int, batch: list[Chunk]) -> list[Chunk]:
    """What of `batch` is past `after`, and the `End` in any case."""
    if not after:
        return batch
    rest = [chunk for chunk in batch if chunk.seq > after or type(chunk) is End]
    if rest and type(gap := rest[0]) is Gap:
        rest[0] = replace(gap, count=min(gap.count, gap.seq - after))
    return rest


def _fields_of(request: Request) -> dict[str, Any]:
    if request.api_key is not None:
        raise BadRequest("a daemon uses its own keys, so a client cannot give an api_key")
    return request.to_json() | applications_headers()


@refusing_plain_with
@contextlib.asynccontextmanager
async def connect(socket_path: str | os.PathLike[str] | None = None) -> AsyncIterator[Client]:
    """Reach the daemon at `socket_path`, or else in the usual places.

    Leaving by an exception or a cancellation ends the calls of other tasks too. Their streams end
    `cancelled`/`shutdown`, but for those that were submitted.
    """
    require_trio()
    found = (
        socket_path or locations.named_socket(locations.find_config()) or locations.usual_socket()
    )
    path = locations.socket_address(found or locations.default_socket())
    with contextlib.closing(_DaemonSocket(path, "status", {})) as daemon:
        await daemon.connect()
    with contextlib.ExitStack() as on_error:
        async with open_background() as nursery:
            client = Client(path, nursery)
            # After the nursery, whose tasks are cancels that must still get through.
            on_error.callback(client._shut_down)
            yield client
        on_error.pop_all()
