"""The reader's side of a stream, the same in this process and through a daemon."""

import contextlib
import contextvars
import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Generic, Protocol, Self, TypeVar

import trio

from supervisor.chunks import Chunk, End, Retry, Text
from supervisor.errors import BadRequest, Refused
from supervisor.result import Result, StreamError, is_hole
from supervisor.typed import Value

T = TypeVar("T")
R = TypeVar("R", bound="Receiver")


class Receiver(Protocol):
    async def receive(self) -> Sequence[Chunk]:
        """The next batch, never empty, or `trio.EndOfChannel`. A cancel loses nothing."""


class Source(Protocol):
    """A stream in progress, wherever it runs."""

    @property
    def id(self) -> str: ...

    @property
    def ended(self) -> bool: ...

    def cancel(self) -> None: ...

    def result(self) -> Result: ...

    async def wait(self) -> Result: ...


def not_stored(id: str) -> Refused:
    return Refused("not_found", f"stream {id} has ended, and some or all of it was not stored")


class _Repeatedly(Generic[T]):
    # Not an async generator: Trio warns of those that a `break` leaves unfinished.
    def __init__(self, get: Callable[[], Awaitable[T]]) -> None:
        self._get = get

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        return self._get()


class Chunks:
    """An async iterator of chunks. It checkpoints once per batch, and a cancel loses nothing."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._rest: Iterator[Chunk] = iter(())
        self._last: Chunk | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        for chunk in self._rest:
            return chunk
        try:
            batch = await self._receiver.receive()
        except trio.EndOfChannel:
            raise self._ending() from None
        self._rest, self._last = iter(batch), batch[-1]
        return next(self._rest)

    def batches(self) -> AsyncIterator[list[Chunk]]:
        """The same chunks, as many at a time as arrived together."""
        return _Repeatedly(self._next_batch)

    @property
    def unread(self) -> int:
        """How many chunks of the batch in hand are still to come."""
        return operator.length_hint(self._rest)

    async def _next_batch(self) -> list[Chunk]:
        if rest := list(self._rest):
            return rest
        try:
            batch = await self._receiver.receive()
        except trio.EndOfChannel:
            raise self._ending() from None
        self._last = batch[-1]
        return list(batch)

    def _ending(self) -> Exception:
        return StopAsyncIteration()


class Handle(Generic[Value]):
    """A stream that runs without a reader."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def id(self) -> str:
        return self._source.id

    @property
    def result(self) -> Result[Value]:
        """The result, however the stream ended. Raises `RuntimeError` until it has."""
        return self._source.result()

    def cancel(self) -> None:
        """End the stream as `cancelled`. Harmless if it has ended."""
        self._source.cancel()

    async def wait(self) -> Result[Value]:
        """Wait for the end, and raise `StreamError` unless the stream completed.

        Cancelling this wait leaves the stream running.
        """
        return (await self._source.wait()).check()


class Stream(Chunks, Handle[Value]):
    """A stream being read. Iteration yields the `End`, then raises `StreamError` unless it says
    completed."""

    def __init__(
        self, source: Source, receiver: Receiver, *, may_restart: bool, resumed: bool = False
    ) -> None:
        Chunks.__init__(self, receiver)
        Handle.__init__(self, source)
        self._may_restart = may_restart
        # A reader who resumes may hold text from before.
        self._gave_text = resumed

    def text(self) -> AsyncIterator[str]:
        """The answer's text alone. Raises `Refused` at a part that was not stored."""
        if self._may_restart:
            raise BadRequest('text() cannot take text back, so it refuses recover="restart"')
        return _Repeatedly(self._next_text)

    async def wait(self) -> Result[Value]:
        """Read to the end, and raise `StreamError` unless the stream completed."""
        # Once its block has ended there is nothing to read, but there is a result.
        with contextlib.suppress(trio.ClosedResourceError):
            async for _ in self.batches():
                pass
        return self.result.check()

    async def _next_text(self) -> str:
        while True:
            for chunk in self._rest:
                if type(chunk) is Text:
                    self._gave_text = True
                    return chunk.text
                if type(chunk) is Retry and chunk.discard and self._gave_text:
                    raise BadRequest("the stream restarted, and text() cannot take text back")
                if is_hole(chunk):
                    raise not_stored(self.id)
            self._rest = iter(await self._next_batch())

    def _ending(self) -> Exception:
        if isinstance(self._last, End) and self._last.status == "completed":
            return StopAsyncIteration()
        return StreamError(self.result)


# For the bridges, whose readers are not on Trio.

# The thread or the asyncio task for which a Trio task works.
host_caller: contextvars.ContextVar[object] = contextvars.ContextVar("host_caller", default=None)


def current_caller() -> object:
    return host_caller.get() or trio.lowlevel.current_task()


def replace_receiver(chunks: Chunks, wrap: Callable[[Receiver], R]) -> R:
    chunks._receiver = wrapped = wrap(chunks._receiver)
    return wrapped


def replace_source(handle: Handle, wrap: Callable[[Source], Source]) -> None:
    handle._source = wrap(handle._source)


def next_in_hand(chunks: Chunks) -> Chunk | None:
    return next(chunks._rest, None)
