"""Replies of OpenAI's chat API."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from supervisor.chunks import Packed, Reasoning, Refusal, is_all_text
from supervisor.result import Result
from supervisor.wire.formats.chat_request import ChatRequest, includes_usage
from supervisor.wire.formats.writer import (
    EventRelay,
    Json,
    ReplyBlock,
    ReplyWriter,
    calls_to_send,
    reason_of,
)
from supervisor.wire.native import Fields
from supervisor.wire.payload import UNDECODED, encode
from supervisor.wire.tap import Tapped, TappedAttempt

_FIELDS = {"text": "content", "reasoning": "reasoning_content", "refusal": "refusal"}
_PROSE = (str, Reasoning, Refusal)

# Bytes of events that are kept for a client that is behind. The rest are written anew.
_BACKLOG = 1 << 20

_MODEL = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*+"')
_ROLE = re.compile(rb'"role": ?"assistant"')


class ChatWriter(ReplyWriter):
    dialect = "openai"
    marker = (b"data: [DONE]\n\n",)

    def __init__(self, id: str, model: str, created: int) -> None:
        super().__init__(id, model, created)
        self._issued: list[tuple[str, bytes]] = []
        self.includes_usage = True
        # What goes beside the prose and the calls in the message, and beside the finish reason.
        self._extras: Json = {}
        self._native_reason: Json = {}

    def heed(self, body: Fields) -> None:
        self.includes_usage = includes_usage(body)

    def prepare(self, request: bytes, result: Result) -> None:
        if result.opaque and result.tool_calls:
            key = ChatRequest.decode(request).state_key(result.tool_calls[0])
            self._issued = [(key, encode(self.texts.shortened(result.message["opaque"])))]

    def issued(self) -> Iterator[tuple[str, bytes]]:
        return iter(self._issued)

    def opening(self) -> list[bytes]:
        return [self.choice({"role": "assistant"})]

    def block_start(self, block: ReplyBlock) -> list[bytes]:
        if block.kind != "tool":
            start = self.frame(encode(self.envelope("chat.completion.chunk")))[:-3]
            field = _FIELDS[block.kind].encode()
            block.lead = b'%b,"choices":[{"index":0,"delta":{"%b":' % (start, field)
            return []
        return [self._call_event(block, _call(block, ""))]

    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        if block.kind == "tool":
            return [self._call_event(block, {"function": {"arguments": text}})]
        return [b'%b%b},"finish_reason":null}]}\n\n' % (block.lead, encode(text))]

    def discard(self, retry: object) -> list[bytes]:
        return [self._chunk([_choice({})], retry=retry)] if self.has_opened else []

    def ending(self, result: Result) -> list[bytes]:
        self.note(result)
        events = self.leave()
        for index, call in enumerate(calls_to_send(result)):
            arguments = self.texts.join([call.arguments])
            block = ReplyBlock("tool", index, [arguments], call.id, call.name, index)
            self.blocks.append(block)
            events.append(self._call_event(block, _call(block, arguments)))
        return [*events, *self.extras(), *self.closing(reason_of(result)), *self.marker]

    def closing(self, reason: str) -> list[bytes]:
        finish = self._chunk([_choice({}, reason) | self._native_reason])
        return [finish, self.usage_event()] if self.includes_usage else [finish]

    def whole(self, reason: str) -> Json:
        calls = [_call(block, block.text) for block in self.blocks if block.kind == "tool"]
        message: Json = {"role": "assistant", "content": self.text_of("text") or None}
        message |= {"tool_calls": calls} if calls else {"content": message["content"] or ""}
        for kind in ("refusal", "reasoning"):
            if text := self.text_of(kind):
                message[_FIELDS[kind]] = text
        choice = {"index": 0, "message": message | self._extras, "logprobs": None}
        choice |= {"finish_reason": reason, **self._native_reason}
        return self.envelope("chat.completion") | {"choices": [choice], "usage": self._counts()}

    def note(self, result: Result) -> None:
        """Take from a completed stream all that is neither prose nor a call."""
        self.usage = result.end.usage
        self._native_reason = {"native_finish_reason": result.end.finish_raw}
        # Where in the text a source is used is not kept, so each covers all of it.
        if sources := [{"url": s.url, "title": s.title or ""} for s in result.citations if s.url]:
            span = {"start_index": 0, "end_index": self.texts.length(result.text)}
            notes = [{"type": "url_citation", "url_citation": source | span} for source in sources]
            self._extras["annotations"] = notes
        if result.opaque or result.reasoning:
            # Even when empty, this tells the next request that the reasoning is ours to remove.
            self._extras["opaque"] = self.texts.shortened(result.message.get("opaque", []))

    def extras(self, without: str = "") -> list[bytes]:
        return [self.choice({k: v}) for k, v in self._extras.items() if k != without]

    def usage_event(self) -> bytes:
        return self._chunk([], usage=self._counts())

    def choice(self, delta: Json) -> bytes:
        return self._chunk([_choice(delta)])

    def envelope(self, object: str) -> Json:
        id = self.upstream_id or f"chatcmpl-{self.id}"
        return {"id": id, "object": object, "created": self.created, "model": self.model}

    def _call_event(self, block: ReplyBlock, call: Json) -> bytes:
        return self.choice({"tool_calls": [{"index": block.call_index, **call}]})

    def _chunk(self, choices: list[Json], **fields: object) -> bytes:
        return self.frame(
            encode({**self.envelope("chat.completion.chunk"), "choices": choices, **fields})
        )

    def _counts(self) -> Json | None:
        if (usage := self.usage) is None:
            return None
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _choice(delta: Json, reason: str | None = None) -> Json:
    return {"index": 0, "delta": delta, "finish_reason": reason}


def _call(block: ReplyBlock, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.id, "type": "function", "function": function}


# An event as OpenAI's SDKs read it. The dialect takes far more.


class _StrictFunction(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _StrictCall(msgspec.Struct, gc=False):
    index: int
    id: str | None = None
    type: str | None = None
    function: _StrictFunction = msgspec.field(default_factory=_StrictFunction)


class _StrictDelta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_StrictCall] | None = None
    function_call: None = None
    annotations: list[msgspec.Raw] | None = None


class _StrictChoice(msgspec.Struct, gc=False):
    index: int
    delta: _StrictDelta
    finish_reason: str | None = None


class _StrictUsage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int


class _StrictChunk(msgspec.Struct, gc=False):
    choices: tuple[_StrictChoice, ...]
    id: str = ""
    created: int = 0
    model: str = ""
    usage: _StrictUsage | None = None


_decode = msgspec.json.Decoder(_StrictChunk).decode
_MOST_UNLIKE = 8
_MANY = 32

# What was read from an event has no lone surrogate, for which `encode` would be needed.
_ENCODER = msgspec.json.Encoder()
_encode_text = _ENCODER.encode


class ChatRelay(EventRelay):
    """Hardly two servers agree on this format. So an event passes only if an SDK would read from
    it just what we did. For any other, the writer says what we read."""

    __slots__ = (
        "_around", "_has_sources", "_held_prose", "_model", "_new_field", "_old_field", "_unlike",
    )  # fmt: skip

    writer: ChatWriter
    held: list[tuple[_StrictChunk, bytes]]

    def __init__(self, writer: ReplyWriter, source: TappedAttempt, *, is_first: bool) -> None:
        super().__init__(writer, source, is_first=is_first)
        source.room = _BACKLOG
        self._held_prose: list[Packed] = []
        self._has_sources = False
        # The upstream's name for its model, that field as it spells it, and as we do.
        self._model: str | None = None
        self._old_field, self._new_field = b"", b'"model":' + encode(writer.model)
        # What stood around the text of an event that had nothing else: as it came, and as it went.
        self._around = b"", b"", b"", b""
        self._unlike = 0

    def sort(self, events: list[Tapped]) -> list[bytes]:
        ready: list[bytes] = []
        if len(events) > _MANY and (run := self._passed_in_bulk(events)):
            return run
        before, after, new_before, new_after = self._around
        for _, data, made in events:
            # Most servers change only the text from one event to the next, so its verdict stands.
            is_text = before and len(made) == 1 and type(made[0]) is str and not self.held
            if is_text and data == before + (text := _encode_text(made[0])) + after:
                ready += new_before, text, new_after
                self._unlike = 0
                continue
            try:
                event = _decode(data)
            except UNDECODED:
                ready += self._reworded(made)
                continue
            if len(event.choices) == 1 and not (choice := event.choices[0]).index:
                delta = choice.delta
                if (
                    made == [delta.content]
                    and not (choice.finish_reason or delta.role or delta.tool_calls or self.held)
                    and not (delta.reasoning or delta.reasoning_content or delta.annotations)
                    and event.model == self._model
                    and self.writer.has_opened
                    and b"\n" not in data
                ):
                    # Nearly every event is this: one piece of text.
                    ready += b"data: ", data.replace(self._old_field, self._new_field, 1), b"\n\n"
                    if self._unlike < _MOST_UNLIKE:
                        before, after, new_before, new_after = self._learn(data, ready[-2], made[0])
                else:
                    ready += self._sort_one(event, data, made)
            else:
                ready += (
                    self._reworded(made) if event.choices else self._sort_one(event, data, made)
                )
        return ready

    def ending(self, result: Result) -> list[bytes]:
        writer = self.writer
        if not self._adds_up_to(result):
            return self.hand_over() + writer.ending(result)
        writer.note(result)
        events: list[bytes] = []
        for event, data in self.held:
            if event.choices and event.choices[0].finish_reason:
                fields = msgspec.json.decode(data)
                fields["choices"][0].setdefault("native_finish_reason", result.end.finish_raw)
                data = encode(fields)
                if extras := writer.extras("annotations" if self._has_sources else ""):
                    events += writer.open() + extras
            if event.choices or writer.includes_usage:
                events += self._passed(event, data)
        if writer.includes_usage and self.held[-1][0].usage is None:
            events.append(writer.usage_event())
        return [*events, *writer.marker]

    def hand_over(self) -> list[bytes]:
        prose, self._held_prose, self.held = self._held_prose, [], []
        return self.write(prose)

    def _passed_in_bulk(self, events: list[Tapped]) -> list[bytes] | None:
        """Them all, if each has only its own text between what `_learn` has noted."""
        before, after, new_before, new_after = self._around
        if self.held or not before:
            return None
        try:
            made = [chunk for _, _, (chunk,) in events]
        except ValueError:
            return None
        if not is_all_text(made):
            return None
        texts = _ENCODER.encode_lines(made)[:-1]
        expected = before + texts.replace(b"\n", after + b"\n" + before) + after
        if b"\n".join([data for _, data, _ in events]) != expected:
            return None
        return [new_before, texts.replace(b"\n", new_after + new_before), new_after]

    def _learn(self, data: bytes, passed: bytes, text: Packed) -> tuple[bytes, bytes, bytes, bytes]:
        """Note what is around `text`, unless that keeps changing, as OpenAI's padding does."""
        self._unlike += 1
        self._around, key = (b"", b"", b"", b""), b'"content":'
        if self._unlike < _MOST_UNLIKE and data.count(b'"content"') == 1:
            old, new = (event.split(key + encode(text)) for event in (data, passed))
            if len(old) == len(new) == 2:
                self._around = old[0] + key, old[1], b"data: " + new[0] + key, new[1] + b"\n\n"
        return self._around

    def _sort_one(self, event: _StrictChunk, data: bytes, made: list[Packed]) -> list[bytes]:
        prose = [chunk for chunk in made if isinstance(chunk, _PROSE)]
        choice = event.choices[0] if event.choices else None
        if prose != (_prose_in(choice.delta) if choice else []):
            return self._reworded(prose)
        # Some servers say `stop` with every piece.
        ready = self.hand_over() if prose and self._held_prose else []
        if choice is None:
            must_wait = event.usage is not None
        else:
            must_wait = bool(choice.finish_reason or choice.delta.tool_calls)
            self._has_sources |= bool(choice.delta.annotations)
        if not (must_wait or (self.held and not prose)):
            return ready + self._passed(event, data)
        self.held.append((event, data))
        self._held_prose += prose
        return ready

    def _reworded(self, made: Iterable[Packed]) -> list[bytes]:
        prose = [chunk for chunk in made if isinstance(chunk, _PROSE)]
        return (self.hand_over() if prose and self._held_prose else []) + self.write(prose)

    def _passed(self, event: _StrictChunk, data: bytes) -> list[bytes]:
        writer, before = self.writer, []
        writer.upstream_id = event.id or writer.upstream_id
        writer.created = event.created or writer.created
        if event.model != self._model:
            found = _MODEL.search(data)
            self._model, self._old_field = event.model, found[0] if found else self._new_field
        data = data.replace(self._old_field, self._new_field, 1).replace(b"\n", b"\ndata: ")
        for choice in event.choices:
            delta = choice.delta
            if delta.role and writer.has_opened:
                # SDKs would join them, as they do any other text.
                data = _ROLE.sub(b'"role":null', data, 1)
            writer.has_opened |= bool(delta.role)
            before = writer.open()
            if delta.reasoning and not delta.reasoning_content:
                fields = msgspec.json.decode(data.replace(b"\ndata: ", b" "))
                fields["choices"][0]["delta"]["reasoning_content"] = delta.reasoning
                data = encode(fields)
        return [*before, writer.frame(data)]

    def _adds_up_to(self, result: Result) -> bool:
        """Whether the events that are held would tell an SDK how the stream really ended."""
        calls: list[list[Any]] = []
        reasons, usage = [], None
        for event, _ in self.held:
            usage = event.usage or usage
            for choice in event.choices:
                reasons += [choice.finish_reason] if choice.finish_reason else []
                for call in choice.delta.tool_calls or ():
                    if call.index == len(calls) and call.type == "function":
                        calls.append([[], [], []])
                    if not 0 <= call.index < len(calls):
                        return False
                    pieces = call.id, call.function.name, call.function.arguments
                    for joined, piece in zip(calls[call.index], pieces, strict=True):
                        joined.append(piece or "")
        counted = result.end.usage
        return (
            reasons == [reason_of(result)]
            and [list(map("".join, call)) for call in calls]
            == [[call.id, call.name, call.arguments] for call in calls_to_send(result)]
            and usage == (counted and _StrictUsage(counted.input_tokens, counted.output_tokens))
        )


def _prose_in(delta: _StrictDelta) -> list[Packed]:
    thought, prose = delta.reasoning_content or delta.reasoning, list[Packed]()
    prose += [Reasoning(0, thought)] if thought else []
    prose += [delta.content] if delta.content else []
    prose += [Refusal(0, delta.refusal)] if delta.refusal else []
    return prose
