"""Where a dialect puts what it finds. This repairs, counts and judges it."""

import json
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Protocol

import msgspec

from supervisor.chunks import (
    WHOLE_FINISHES,
    Citation,
    Gap,
    Opaque,
    Packed,
    Raw,
    Reasoning,
    Refusal,
    ToolCall,
    ToolDelta,
    Usage,
)
from supervisor.structure import count_values
from supervisor.wire.failures import Failure, stream_failure, too_many
from supervisor.wire.finishes import is_worse, meaning_of
from supervisor.wire.payload import PART, encode, is_strict_json, mend, to_json
from supervisor.wire.repair import Echo, Opening, Pieces, join_surrogates
from supervisor.wire.tools import Settled, ToolCalls

# One of the methods that take prose. Each kind has its own half of a surrogate pair to wait for.
_Prose = Callable[["ReplyBuilder", str], None]

# After this many deltas in a row of white space alone, more of them are only heartbeats.
_LONG_BLANK_RUN = 32

_LONGEST_WORD = 200

# Each of these takes far longer than a piece of text, and one read can bring tens of thousands.
_MOST_GAPS = 1000
_MOST_STATES = 10_000

# Bytes that CPython takes for a chunk other than text, and for a value of parsed JSON.
_CHUNK_OVERHEAD = 64
_VALUE_OVERHEAD = 200


class _Counts(Protocol):
    def counted(self) -> Usage: ...


class Expected(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """What the request says about its reply. `echo` is given only for a continuation."""

    upstream: str = ""
    url: str = ""
    tags: tuple[str, ...] = ()
    echo: str | None = None
    tools: frozenset[str] = frozenset()
    may_be_empty: bool = False
    has_stop: bool = False
    # What is in the closed think block that the request ended with, if it did.
    thoughts: str = ""

    def __repr__(self) -> str:
        """Without its URL, which can hold a key."""
        return f"<reply from {self.upstream}>"


class ReplyBuilder:
    """The chunks of one attempt.

    A dialect calls `text`, `reasoning`, `refusal`, `tool`, `citation`, `opaque`, `stopped` or
    `finish`, `end` and `error`, and sets `usage`. Empty strings are harmless. The rest is for the
    supervisor.
    """

    __slots__ = (
        "_blank_run", "_blank_run_ended", "_cited", "_claim", "_content_at_finish",
        "_ended_in_thought", "_finishes_early", "_halves", "_opening", "_other_bytes", "_overhead",
        "_unwritten", "_usage", "answering", "answers", "batch", "characters", "ended", "expected",
        "finish_detail", "finish_raw", "finish_reason", "gaps", "hour_cache_writes", "on_logged",
        "only_text", "searches", "states", "thoughts", "tools",
    )  # fmt: skip

    def __init__(self, expected: Expected, claim: Callable[[int], None] | None = None) -> None:
        """`claim` raises `Failure` unless so many more bytes may be used for a moment."""
        self.expected = expected
        self._claim = claim
        # Now and then it is shown the stream's log, so that a dialect need keep no text itself.
        self.on_logged: Callable[[list[Packed]], None] | None = None
        self.finish_reason: str | None = None
        self.finish_raw: str | None = None
        # Why the model stopped, for a person.
        self.finish_detail = ""
        self.ended = False
        self.tools = ToolCalls(expected.tools)

        self.batch: list[Packed] = []
        # Characters of text, and the bytes of everything else.
        self.characters = 0
        self._other_bytes = 0
        # Those of them that the model did not write, or that are counted twice.
        self._unwritten = 0
        # What Python takes on top of those.
        self._overhead = 0
        self.answers = 0
        self.thoughts = 0
        self.states = 0
        self.gaps = 0
        # Whether the latest event brought an answer. The decoder clears it for each one.
        self.answering = False
        # Whether all that was answered is text, which is all that a prefill can carry.
        self.only_text = True

        # What is billed apart from the usage: cache writes that last an hour, and web searches.
        self.hour_cache_writes = self.searches = 0
        self._usage: Usage | _Counts | None = None
        self._content_at_finish = -1
        self._finishes_early = self._ended_in_thought = False
        self._halves: dict[_Prose, str] | None = None
        self._cited: set[tuple[str, str, int]] = set()
        self._blank_run = self._blank_run_ended = 0
        self._opening: Opening | Echo | None = (
            Opening(expected.tags, follows_thoughts=bool(expected.thoughts))
            if expected.echo is None
            else Echo(expected.echo)
        )

    @property
    def usage(self) -> Usage | None:
        if not (self._usage is None or isinstance(self._usage, Usage)):
            self._usage = self._usage.counted()
        return self._usage

    @usage.setter
    def usage(self, usage: Usage | None) -> None:
        self._usage = usage

    def count_later(self, counts: _Counts) -> None:
        """Set `usage` without working it out, for providers that report it in every event."""
        self._usage = counts

    def text(self, text: str) -> None:
        if self._opening is not None:
            self._open_with(self._opening, text)
            return
        if self._halves is not None or not text.isascii():
            text = self._repair(_TEXT, text)
        if not text:
            return
        self.characters += len(text)
        self.batch.append(text)
        if not text.isspace() or self._blank_is_answer():
            self.answers += 1
            self.answering = True

    def reasoning(self, text: str) -> None:
        self._think(text if self._opening is None else self._opening.reasoning(text))

    def refusal(self, text: str) -> None:
        if text := self._repair(ReplyBuilder.refusal, text):
            self._other_bytes += len(text)
            self._overhead += _CHUNK_OVERHEAD
            self.batch.append(Refusal(0, text))
            self._note_other_answer(blank=text.isspace())

    def tool(self, key: Hashable, id: str = "", name: str = "", arguments: str = "") -> None:
        """Add a piece of a tool call. Pieces with the same `key` usually make up one call."""
        if not (id or name or arguments):
            return
        if self._opening is not None:
            self._begin_answer()
        draft = self.tools.place(key, id, name, arguments)
        arguments = draft.add(arguments)
        self._other_bytes += len(id) + len(name) + len(arguments.encode())
        self._overhead += _CHUNK_OVERHEAD + _wide_bytes(arguments)
        if id or name:
            self._overhead += 4 * (len(id) + len(draft.name))
        self.batch.append(ToolDelta(0, draft.index, draft.id, draft.name, arguments))
        self._note_other_answer(blank=arguments.isspace())

    def citation(self, url: object, title: object = None, *, nth: int = 1) -> None:
        """Name a source of the answer. One that has been named before is passed over, unless this
        is its `nth` place in a list that the text refers to by number."""
        url, title = (mend(text) if isinstance(text, str) else "" for text in (url, title))
        if (url or title) and (source := (url, "" if url else title, nth)) not in self._cited:
            self._cited.add(source)
            self._note_state()
            self.hold(url)
            self.hold(title)
            self._overhead += _VALUE_OVERHEAD
            self.batch.append(Citation(0, url or None, title or None))

    def opaque(self, data: dict[str, Any]) -> None:
        """Keep state for the next turn, where it returns in the message's `opaque` list."""
        self._note_state()
        if not is_strict_json(self.hold_json(data)):
            data = json.loads(mend(to_json(data)))
        self.batch.append(Opaque(0, self.expected.upstream, msgspec.to_builtins(data)))

    def placed(self, item: dict[str, Any]) -> None:
        """Keep state that must return to this very spot in the message. See `Turn.in_order`."""
        calls = len(self.tools.drafts)
        self.opaque({"item": item, "after_text": self.characters, "after_calls": calls})

    def hold(self, text: str) -> str:
        """Count `text`, which the dialect keeps for later, against the limit on output."""
        self._other_bytes += len(text)
        self._unwritten += len(text)
        self._overhead += _CHUNK_OVERHEAD + _wide_bytes(text)
        return text

    def hold_json(self, value: object) -> bytes:
        """Like `hold`, for parsed JSON. Returns it encoded."""
        encoded = encode(value)
        self._other_bytes += len(encoded)
        self._unwritten += len(encoded)
        self._overhead += _CHUNK_OVERHEAD + _VALUE_OVERHEAD * count_values(encoded)
        self._overhead += 0 if encoded.isascii() else 4 * len(encoded)
        return encoded

    def joined(self, pieces: list[str]) -> str:
        """The text of `pieces`, for opaque state."""
        self.make_room(4 * sum(map(len, pieces)), all(map(str.isascii, pieces)))
        return "".join(pieces)

    def make_room(self, size: int, is_ascii: bool) -> None:
        """Fail, unless there is memory for copies of text of `size` characters in all. One wide
        character widens all the others, in most of those copies."""
        if size > PART and self._claim is not None:
            self._claim(size if is_ascii else 3 * size)

    def count_copy(self, size: int) -> None:
        """Count bytes that are kept as long as the output, and are not part of it."""
        self._overhead += size

    def stopped(self, word: str | None, message: str | None = None) -> None:
        """Note the provider's word for why the model stopped. Of several, the worst counts."""
        if word is None or (meaning := meaning_of(word)) is None:
            return
        if self.has_broken_down or (self.finished and not is_worse(meaning, self.finish_reason)):
            return
        self.finish(meaning, word)
        self.finish_detail += f": {mend(message)[: 10 * _LONGEST_WORD]}" if message else ""

    def finish(self, reason: str, raw: str) -> None:
        """Note why the model stopped: in our words, and in the provider's."""
        self.finish_reason, self.finish_raw = reason, mend(raw[:_LONGEST_WORD]) or None
        self.finish_detail = f"stopped with {self.finish_raw}" if raw else "stopped"
        self._finishes_early |= 0 < self._content_at_finish < self.answers + self.thoughts
        self._content_at_finish = self.answers + self.thoughts

    def end(self) -> None:
        """Note the end marker. Whatever follows it is ignored."""
        self.ended = True

    def error(self, payload: Any) -> NoReturn:
        """Fail the attempt with the provider's error, as a string or as parsed JSON."""
        raise stream_failure(payload, self.expected.url)

    @property
    def size(self) -> int:
        """The bytes of output so far, with what is being held back."""
        return self.characters + self._other_bytes

    @property
    def written(self) -> int:
        """The bytes of prose and tool calls so far."""
        return self.size - self._unwritten

    @property
    def resident(self) -> int:
        """An upper estimate of the memory that the output takes, beyond 100 bytes a chunk."""
        return self.size + self._overhead + _CHUNK_OVERHEAD * self.thoughts + self.tools.overhead

    @property
    def finished(self) -> bool:
        """Whether there was a finish reason, and no content since."""
        return self._content_at_finish == self.answers + self.thoughts

    @property
    def has_broken_down(self) -> bool:
        return self.finish_reason in ("unusable", "repetition", "breakdown")

    @property
    def is_over(self) -> bool:
        """Whether no more answer is to be expected. Some servers say `stop` after reasoning."""
        has_result = self.answers > 0 or self.finish_reason not in WHOLE_FINISHES
        return self.ended or (self.finished and has_result and not self._is_finish_idle)

    @property
    def _is_finish_idle(self) -> bool:
        """Some servers say `stop` with every piece. Then only the end of the body tells."""
        return self._finishes_early and self.finish_reason in WHOLE_FINISHES and not self.ended

    def take(self) -> list[Packed]:
        """The chunks since the last call."""
        batch, self.batch = self.batch, []
        return batch

    def raw(self, name: bytes, data: bytes) -> None:
        self._other_bytes += len(name) + len(data)
        self._unwritten += len(name) + len(data)
        event = name.decode(errors="replace") or "message"
        text = data.decode(errors="replace")
        self._overhead += 2 * _CHUNK_OVERHEAD + _wide_bytes(event) + _wide_bytes(text)
        self.batch.append(Raw(0, event, text))

    def gap(self) -> None:
        self.gaps += 1
        self.batch.append(Gap(0, "malformed", 1))
        if self.gaps == _MOST_GAPS:
            raise self._unreadable()

    def flush(self) -> None:
        """Give up what was held back to see how it would go on."""
        finished = self.finished
        if (opening := self._opening) is not None:
            self._opening = None
            self._ended_in_thought, whole = opening.is_inside, finished or self.ended
            blanks = finished and self.expected.may_be_empty
            self._release(opening.flush(blanks=blanks, whole=whole))
        halves, self._halves = self._halves or {}, None
        for kind, half in halves.items():
            kind(self, mend(half))
        if finished:
            self._content_at_finish = self.answers + self.thoughts

    def complete(self, *, broken: bool = False) -> None:
        """Close a body that has ended, or has `broken` off. Raises `Failure` unless it is whole."""
        if broken and self._is_finish_idle:
            self._content_at_finish = -1
        calls = self._settled_calls() if self.tools.drafts else []
        self._judge(calls)
        if self.finish_reason == "tool_calls" and not calls:
            self.finish_reason = "other"
            self.finish_detail += ", but sent no call"
        elif self.finish_reason in (None, "stop"):
            self.finish_reason = "tool_calls" if calls else "stop"
        for draft, arguments, is_json in calls:
            # A call is past the token limit's reach once the model has begun another.
            uncut = self.finish_reason in WHOLE_FINISHES or (
                self.finish_reason == "length" and draft is not calls[-1].draft
            )
            if uncut and (not arguments or arguments.isspace()):
                arguments, is_json = "{}", True
            whole = uncut and is_json
            self._overhead += _CHUNK_OVERHEAD + draft.size + 2 * _wide_bytes(arguments)
            self.batch.append(ToolCall(0, draft.index, draft.id, draft.name, arguments, whole))

    def _settled_calls(self) -> list[Settled]:
        pieces = [piece for draft in self.tools.drafts for piece in draft.fragments]
        self.make_room(3 * sum(map(len, pieces)), all(map(str.isascii, pieces)))
        return self.tools.settled()

    def _judge(self, calls: list[Settled]) -> None:
        finish = self.finish_reason
        if finish == "repetition":
            detail = f"the model began to loop, and {self.finish_detail}"
            raise Failure("repetition", detail, transient=True)
        if self.has_broken_down:
            code = "server_error" if finish == "breakdown" else None
            self.error({"code": code, "message": self.finish_detail})
        if self.gaps:
            raise self._unreadable()
        # Some servers never send a finish reason. A proxy may also add the marker to a wreck.
        if not self.finished and not (
            self.ended and (self.answers or finish) and all(call.is_json for call in calls)
        ):
            detail = "the stream ended before the model had finished"
            raise Failure("truncated", detail, transient=True, cause="unavailable")
        if not all(call.draft.name for call in calls):
            raise Failure("malformed", "a tool call has no name")
        if not (self.answers or self._may_be_empty()):
            what = "only reasoned" if self.thoughts else "gave no answer"
            raise Failure("empty", f"the model {what}, and {self.finish_detail}", transient=True)

    def _unreadable(self) -> Failure:
        return Failure("malformed", f"{self.gaps} of its events could not be read")

    def _may_be_empty(self) -> bool:
        if self.finish_reason == "other":
            # A turn that was paused is carried on from its state.
            return bool(self.thoughts or self.states)
        if self.finish_reason == "stop":
            # Only a stop sequence is a reason to leave a thought unclosed.
            return self.expected.has_stop if self._ended_in_thought else self.expected.may_be_empty
        return self.finish_reason != "tool_calls"

    def _think(self, text: str) -> None:
        if self._halves is not None or not text.isascii():
            text = self._repair(_THINK, text)
        if text:
            self.thoughts += 1
            self.answering = False
            self._other_bytes += len(text)
            self.batch.append(Reasoning(0, text))

    def _note_state(self) -> None:
        if self.states == _MOST_STATES:
            raise too_many("the reply", _MOST_STATES, "citations and opaque items")
        self.states += 1

    def _note_other_answer(self, *, blank: bool) -> None:
        self.only_text = False
        if not blank or self._blank_is_answer():
            self.answers += 1
            self.answering = True

    def _blank_is_answer(self) -> bool:
        """Count a delta of white space. Any other answer since the last one ends their run."""
        self._blank_run = self._blank_run + 1 if self._blank_run_ended == self.answers else 1
        is_answer = self._blank_run <= _LONG_BLANK_RUN
        self._blank_run_ended = self.answers + is_answer
        return is_answer

    def _open_with(self, opening: Opening | Echo, text: str) -> None:
        if not text:
            return
        pieces = opening.feed(text)
        if opening.over:
            self._opening = None
        elif not pieces:
            self.hold(text)
        self._release(pieces)

    def _begin_answer(self) -> None:
        if isinstance(opening := self._opening, Opening):
            self._opening = None
            self._release(opening.flush(blanks=True, whole=True))

    def _repair(self, kind: _Prose, text: str) -> str:
        """Make `text` valid, and count what it takes beyond a byte for each character."""
        if self._halves is not None:
            text = self._halves.pop(kind, "") + text
            self._halves = self._halves or None
        try:
            self._other_bytes += len(text.encode()) - len(text)
        except UnicodeEncodeError:
            text, half = join_surrogates("", text)
            text = self._repair(kind, text)
            if half:
                self._halves = (self._halves or {}) | {kind: half}
            return text
        self._overhead += text.__sizeof__()
        return text

    def _release(self, pieces: Pieces) -> None:
        for is_reasoning, piece in pieces:
            (self._think if is_reasoning else self.text)(piece)


_TEXT, _THINK = ReplyBuilder.text, ReplyBuilder._think


def _wide_bytes(text: str) -> int:
    """Text that is not ASCII is kept at the width of its widest character, and once it has been
    sent on, as UTF-8 too. This is the first of the two."""
    return 0 if text.isascii() else text.__sizeof__()


def tally(
    input: int, output: int, cached: int, reasoning: int, total: int | None, written: int = 0
) -> Usage:
    """A usage that leaves out nothing that shows in its `total`."""
    hidden = max(0, (total or 0) - input - output)
    if hidden and hidden in (cached, cached + written) and hidden != reasoning:
        input += hidden
    elif hidden:
        output, reasoning = output + hidden, reasoning or hidden
    elif reasoning > output and total != input + output:
        output += reasoning
    return Usage(input, output, cached, reasoning, written)
