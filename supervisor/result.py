"""What a stream has delivered, and what that adds up to."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, cast

import attrs

from supervisor.chunks import (
    WHOLE_FINISHES,
    Chunk,
    Citation,
    End,
    Gap,
    Opaque,
    Packed,
    Raw,
    Reasoning,
    Refusal,
    Retry,
    Text,
    ToolCall,
    ToolDelta,
    unpack,
)
from supervisor.errors import SupervisorError
from supervisor.request import Message
from supervisor.typed import Conversion, Value

Join = Callable[[list[str]], str]


@attrs.frozen(kw_only=True)
class Result(Generic[Value]):
    """A stream's output, less what a restart discarded. Whole only if `end` says completed."""

    end: End
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    tool_calls: list[ToolCall] = attrs.Factory(list)
    citations: list[Citation] = attrs.Factory(list)
    opaque: list[Opaque] = attrs.Factory(list)
    _conversion: Conversion | None = attrs.field(default=None, repr=False, eq=False)

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk]) -> Self:
        """Add up a whole stream, which must include its `End`.

        If chunks are missing, a completed stream raises `ValueError`, and any other keeps only
        the output before them.
        """
        items = list(chunks)
        if items and (missing := items[0].seq - 1) > 0:
            items.insert(0, Gap(missing, "skipped", missing))
        return cls.from_packed(items)

    @classmethod
    def from_packed(cls, items: Iterable[Packed], join: Join = "".join) -> Self:
        text: list[str] = []
        others: list[Chunk] = []
        has_hole, seq = False, 0
        for kind, run in itertools.groupby(items, type):
            alike: list[Any] = list(run)
            seq += len(alike)
            if kind is Retry and any(retry.discard for retry in alike):
                text, others, has_hole = [], [], False
            elif kind is Gap:
                has_hole = has_hole or any(map(is_hole, alike))
            elif has_hole and kind is not End:
                continue
            elif kind is str:
                text += alike
            elif kind is Text:
                text += [chunk.text for chunk in alike]
            else:
                others += alike if kind is Reasoning else unpack(alike, seq - len(alike))
        if not others or not isinstance(end := others[-1], End):
            raise RuntimeError("the stream has not ended yet")
        if has_hole and end.status == "completed":
            raise ValueError("some of the stream's chunks are missing, so it has no result")
        return cls(
            end=end,
            text=join(text),
            reasoning=join([c.text for c in others if isinstance(c, Reasoning)]),
            refusal=join([c.text for c in others if isinstance(c, Refusal)]),
            # A required sink or the journal can still fail a stream after its calls have gone out.
            tool_calls=[c for c in others if isinstance(c, ToolCall) and end.status == "completed"],
            citations=_citations(others),
            opaque=[c for c in others if isinstance(c, Opaque)],
        )

    @property
    def message(self) -> Message:
        """The assistant message to append for the next turn, as plain JSON."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.refusal:
            message["refusal"] = self.refusal
        # A call that was cut cannot be answered, and providers reject it in a history.
        if calls := [call for call in self.tool_calls if call.complete]:
            message["content"] = self.text or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in calls
            ]
        if self.opaque:
            message["opaque"] = [{"upstream": c.upstream, "data": c.data} for c in self.opaque]
        return message

    def check(self) -> Self:
        """Return this result if its stream completed, and otherwise raise `StreamError`."""
        if self.end.status != "completed":
            raise StreamError(self)
        return self

    def json(self) -> Any:
        """The text, parsed. Raises `ValueError` if it was cut short or is not JSON."""
        end = self.end
        if end.status != "completed" or end.finish not in (None, *WHOLE_FINISHES):
            raise ValueError(f"the answer was cut short ({end.reason or end.finish})")
        return json.loads(self.text, parse_constant=_refuse_constant)

    @property
    def value(self) -> Value:
        """The answer as an instance of the request's `schema`, or as JSON if that is no class.

        Raises `ValueError` if the answer was cut short, or the model refused or called a tool.
        """
        if self.end.finish == "tool_calls":
            raise ValueError("the model called a tool, and has not answered yet")
        if self.refusal and not self.text:
            raise ValueError("the model refused to answer")
        if self._conversion and self.end.finish == "stop":
            return cast(Value, self._conversion.value)
        return cast(Value, self.json())

    def converted(self, conversion: Conversion | None) -> Self:
        """This result, with what the request's class made of its text."""
        return self if conversion is None else attrs.evolve(self, conversion=conversion)


class StreamError(SupervisorError):
    """The stream did not complete. `result` holds the partial output and the `end`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result
        if result._conversion and result.end.reason == "invalid":
            self.__cause__ = result._conversion.error

    def __str__(self) -> str:
        end = self.result.end
        return f"{end.status}/{end.reason}" + (f": {end.detail}" if end.detail else "")


def _citations(chunks: list[Chunk]) -> list[Citation]:
    """A continuation may name a source again. One attempt does so only to keep its numbering."""
    found: dict[tuple[str | None, int], Citation] = {}
    times: Counter[str | None] = Counter()
    for chunk in chunks:
        if type(chunk) is Retry:
            times.clear()
        elif type(chunk) is Citation:
            times[source := chunk.url or chunk.title] += 1
            found[source, times[source]] = chunk
    return list(found.values())


def condensed(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Far fewer chunks that add up to the same `Result`."""
    for _, group in itertools.groupby(chunks, lambda chunk: isinstance(chunk, (Retry, Gap))):
        run = list(group)
        for kind in (Text, Reasoning, Refusal):
            if text := "".join([chunk.text for chunk in run if isinstance(chunk, kind)]):
                yield kind(run[0].seq, text)
        yield from (c for c in run if not isinstance(c, (Text, Reasoning, Refusal, Raw, ToolDelta)))


def is_hole(chunk: Chunk) -> bool:
    """Whether `chunk` stands for chunks that the stream had and this reader did not get.

    A `malformed` gap is not one: every reader sees it, and the stream's `end` reports it.
    """
    return type(chunk) is Gap and chunk.reason != "malformed"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
