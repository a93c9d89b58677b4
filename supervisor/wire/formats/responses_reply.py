"""Replies of OpenAI's Responses API."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Any

import msgspec

from supervisor.chunks import Reasoning
from supervisor.result import Result
from supervisor.wire.formats.responses_request import (
    ClientTool,
    ResponsesRequest,
    item_key,
    lost_reasoning_key,
    returns_reasoning,
)
from supervisor.wire.formats.state import OURS, key_of, mark
from supervisor.wire.formats.texts import LongTexts
from supervisor.wire.formats.writer import (
    Fault,
    Json,
    ReplyBlock,
    ReplyWriter,
    TypedRelay,
    named_event,
    parse_event,
)
from supervisor.wire.native import Fields, field
from supervisor.wire.payload import UNDECODED, encode, is_strict_json, json_or_text, objects
from supervisor.wire.tap import TappedAttempt

# For each kind of block: the stem of its events' names, and the field that holds its whole value.
_STREAMS = {
    "text": ("output_text", "text"),
    "reasoning": ("reasoning_summary_text", "text"),
    "refusal": ("refusal", "refusal"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_PREFIXES = {"reasoning": "rs", "state": "rs", "tool": "fc"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesWriter(ReplyWriter):
    dialect = "openai-responses"
    id_prefix = OURS

    def __init__(self, id: str, model: str, created: int) -> None:
        super().__init__(id, model, created)
        self._may_be_referred_to = self._may_lose_reasoning = True
        # By the name that the upstream knows it by.
        self._tools: Mapping[str, ClientTool] | None = None
        self._request = b""
        self.sequence = -1

    @property
    def response_id(self) -> str:
        return self.upstream_id or f"resp_{self.id_prefix}{self.id}"

    def heed(self, body: Fields) -> None:
        self._may_be_referred_to = field(body, "store", bool) is not False
        self._may_lose_reasoning = not returns_reasoning(body)
        if bytes(body.get("parallel_tool_calls", b"")) == b"false":
            self.most_calls = 1

    def prepare(self, request: bytes, result: Result) -> None:
        self._request = request

    def opening(self) -> list[bytes]:
        response = self._response("in_progress")
        return [
            self._event("response.created", response=response),
            self._event("response.in_progress", response=response),
        ]

    def block_start(self, block: ReplyBlock) -> list[bytes]:
        added = self._event(_ADDED, output_index=block.index, item=self._item(block, done=False))
        return [added, *self._part_event(block, "added", "")]

    def delta(self, block: ReplyBlock, text: str) -> list[bytes]:
        if not block.lead:
            if block.kind == "tool" and self._stream_of(block) != "function_call":
                return []
            name = f"response.{_STREAMS[self._stream_of(block)][0]}.delta"
            event = named_event(name, **self._place(block), delta="")
            block.lead = event.removesuffix(b'""}\n\n')
        self.sequence += 1
        return [b'%b%b,"sequence_number":%d}\n\n' % (block.lead, encode(text), self.sequence)]

    def block_stop(self, block: ReplyBlock) -> list[bytes]:
        events, item = [], self._item(block, done=True)
        if (kind := self._stream_of(block)) in _STREAMS:
            (stem, name), place = _STREAMS[kind], self._place(block)
            text = item[name] if block.kind == "tool" else block.text
            if kind == "custom_tool_call":
                events.append(self._event(f"response.{stem}.delta", **place, delta=text))
            for index, note in enumerate(_annotations(block)):
                fields = {**place, "annotation_index": index, "annotation": note}
                events.append(self._event("response.output_text.annotation.added", **fields))
            place |= {"name": item["name"]} if kind == "function_call" else {}
            events.append(self._event(f"response.{stem}.done", **place, **{name: text}))
            events += self._part_event(block, "done", text)
        return [*events, self.done(block.index, item)]

    def done(self, index: int, item: Json) -> bytes:
        self.output.append(item)
        return self._event(_DONE, output_index=index, item=item)

    def closing(self, reason: str) -> list[bytes]:
        response = self.whole(reason)
        return [self._event(f"response.{response['status']}", response=response)]

    def whole(self, reason: str) -> Json:
        self.leave()
        usage, cause = self.usage, _INCOMPLETE.get(reason)
        return self._response("incomplete" if cause else "completed") | {
            "incomplete_details": {"reason": cause} if cause else None,
            "output": self.output,
            "usage": usage
            and {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        }

    def ping(self) -> bytes:
        # Before `response.created`, the SDK's stream helper accepts only comments.
        return named_event("keepalive") if self.has_opened else super().ping()

    def keep_alive(self) -> bytes:
        # A comment does not reset Codex's idle timer.
        return b"".join([*self.open(), self.ping()])

    def error_event(self, error: Fault) -> bytes:
        # The SDK's type has the fields at the top, and the SDK raises only if they are nested.
        fields = self.error_body(error)["error"]
        flat = {name: fields[name] for name in ("code", "message", "param")}
        return self._event("error", **flat, error=fields)

    def break_off(self, error: Fault) -> bytes:
        failed = self._response("failed") | {
            "error": {"code": error.code, "message": error.message},
            "output": self.output,
        }
        return self.error_event(error) + self._event("response.failed", response=failed)

    def issued(self) -> Iterator[tuple[str, bytes]]:
        for item in self.output if self._may_be_referred_to else ():
            yield item_key(item.get("id")), encode(item)
        # What an upstream of this format wrote is passed on, and so is what returns to it.
        if self._may_lose_reasoning and self.calls:
            reasoning = [item for item in self.output if item.get("type") == "reasoning"]
            calls = [item for item in self.output if item.get("type") == "function_call"]
            if reasoning and calls:
                request = ResponsesRequest.decode(self._request)
                call = calls[0] | {"arguments": self.texts.whole(str(calls[0].get("arguments")))}
                yield request.reasoning_key(call), encode(reasoning)
                yield lost_reasoning_key(request.upstream), b"true"
        if self._may_be_referred_to and self.upstream_id:
            # Unless a relay says otherwise, what is stored under this id is a failed attempt.
            yield key_of("response", self.upstream_id), encode(["", ""])

    def _response(self, status: str) -> Json:
        return {
            "id": self.response_id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.model,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": None,
        }

    def _event(self, type: str, **fields: object) -> bytes:
        self.sequence += 1
        return named_event(type, sequence_number=self.sequence, **fields)

    def _part_event(self, block: ReplyBlock, stage: str, text: str) -> list[bytes]:
        if block.kind in ("tool", "state"):
            return []
        stem = "reasoning_summary_part" if block.kind == "reasoning" else "content_part"
        place = {k: v for k, v in self._place(block).items() if k != "logprobs"}
        return [self._event(f"response.{stem}.{stage}", **place, part=_part(block, text))]

    def _tool(self, block: ReplyBlock) -> ClientTool:
        if self._tools is None:
            self._tools = (
                ResponsesRequest.decode(self._request).client_tools() if self._request else {}
            )
        return self._tools.get(block.name) or ClientTool("function_call", block.name)

    def _stream_of(self, block: ReplyBlock) -> str:
        return self._tool(block).call if block.kind == "tool" else block.kind

    def _item_id(self, block: ReplyBlock) -> str:
        if block.id and block.kind != "tool":
            return block.id
        return f"{_PREFIXES.get(block.kind, 'msg')}_{self.id_prefix}{self.id}_{block.index}"

    def _place(self, block: ReplyBlock) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "tool":
            place["summary_index" if block.kind == "reasoning" else "content_index"] = 0
        return place | {"logprobs": []} if block.kind == "text" else place

    def _item(self, block: ReplyBlock, *, done: bool) -> Json:
        item: Json = {"id": self._item_id(block), "status": "completed" if done else "in_progress"}
        text = block.text if done else ""
        if block.kind == "tool":
            return item | {"call_id": block.id} | _call(self._tool(block), text, self.texts)
        parts = [_part(block, text)] if text else []
        if block.kind in ("reasoning", "state"):
            sealed = {"encrypted_content": block.token} if block.token else {}
            return {"id": item["id"], "type": "reasoning", "summary": parts, **sealed}
        return item | {"type": "message", "role": "assistant", "content": parts}


def _call(tool: ClientTool, arguments: str, texts: LongTexts) -> Json:
    if tool.call == "tool_search_call":
        return {"type": tool.call, "execution": "client", "arguments": texts.as_object(arguments)}
    call: Json = {"type": tool.call, "name": tool.name}
    call |= {"namespace": tool.namespace} if tool.namespace else {}
    # Without this, Codex passes the arguments to its other agents as if they were encrypted.
    call |= {"encrypted_function_args": []} if tool.has_secrets else {}
    if tool.call == "function_call":
        return call | {"arguments": arguments}
    text = _input_in(texts.whole(arguments))
    return call | {"input": texts.join([text]) if isinstance(text, str) else arguments}


class _FreeText(msgspec.Struct):
    input: str | None = None


def _input_in(arguments: str) -> object:
    if is_strict_json(arguments):
        # This builds no other value, however many there are.
        with contextlib.suppress(*UNDECODED):
            return msgspec.json.decode(arguments, type=_FreeText).input
        return None
    return value.get("input") if isinstance(value := json_or_text(arguments), dict) else None


def _part(block: ReplyBlock, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "summary_text", "text": text}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": text}
    return {"type": "output_text", "text": text, "annotations": _annotations(block)}


def _annotations(block: ReplyBlock) -> list[Json]:
    if not block.sources:
        return []
    # Where in the text a source is used is not kept, so each covers all of it.
    span = {"type": "url_citation", "start_index": 0, "end_index": block.length}
    return [span | {"url": source.url, "title": source.title or ""} for source in block.sources]


class ResponsesRelay(TypedRelay):
    writer: ResponsesWriter
    deltas = frozenset(f"response.{stem}.delta".encode() for stem, _ in _STREAMS.values())
    index_field = "output_index"

    def __init__(self, writer: ReplyWriter, source: TappedAttempt, *, is_first: bool) -> None:
        super().__init__(writer, source, is_first=is_first)
        source.abridge = writer.texts.abridge
        self._earlier, self._sequence = [*writer.output], self.writer.sequence
        self._earlier_ids = {str(item.get("id")) for item in self._earlier}
        # SDKs refuse an id that changes, so the reply and each item keep their first.
        self._true_id = ""
        self._item_ids: dict[int, tuple[object, object]] = {}
        self._open: dict[int, Json] = {}
        self._items = [*self._earlier]
        self._response: Json = {}

    def must_wait(self, event: Json) -> bool:
        match event:
            case {"type": "response.output_item.done", "item": {"type": str(kind)} as item}:
                return "call_id" in item or kind == "mcp_approval_request"
        return event["type"] in (*_ENDS, "response.function_call_arguments.done")

    def edit(self, event: Json, *, is_seen: bool) -> list[Json]:
        writer, kind, changes = self.writer, event["type"], dict[str, Any]()
        if self.was_opened and kind in ("response.created", "response.in_progress"):
            return []
        if self.first_index:
            self._sequence += 1
            event = event | {"sequence_number": self._sequence}
            index = event.get("output_index")
            if "item_id" in event and isinstance(index, int) and index in self._item_ids:
                event["item_id"] = self._item_ids[index][1]
        if is_seen and isinstance(number := event.get("sequence_number"), int):
            writer.sequence, self.last_delta = number, b""
        if isinstance(response := event.get("response"), dict):
            self._true_id = str(response.get("id"))
            if not writer.has_opened:
                writer.has_opened, writer.upstream_id = True, self._true_id
            self._response = response | {"id": writer.response_id, "model": writer.model}
            if output := objects(response.get("output")):
                placed = enumerate(output, self.first_index)
                self._response["output"] = [*self._earlier, *starmap(self._marked, placed)]
            changes = {} if self._response == response else {"response": self._response}
        elif isinstance(item := event.get("item"), dict):
            index = event.get("output_index")
            if kind == _ADDED and isinstance(index, int):
                # Some servers use the same ids in every reply.
                is_taken = isinstance(id := item.get("id"), str) and id in self._earlier_ids
                self._item_ids[index] = item.get("type"), f"{id}_{index}" if is_taken else id
            if (marked := self._marked(index if isinstance(index, int) else -1, item)) is not item:
                changes = {"item": marked}
            self._items += [marked] if kind == _DONE else []
            if is_seen and isinstance(index, int):
                if kind == _ADDED:
                    self._open[index], self.said = marked, []
                elif kind == _DONE:
                    self._open.pop(index, None)
                    writer.output.append(marked)
                writer.next_index = max(writer.next_index, index + 1)
        return [event | changes if changes else event]

    def ending(self, result: Result) -> list[bytes]:
        if not self._has_ended:
            return self.hand_over() + self.writer.ending(result)
        self._note_items()
        return self.held

    def hand_over(self) -> list[bytes]:
        writer = self.writer
        if isinstance(number := (parse_event(self.last_delta) or {}).get("sequence_number"), int):
            writer.sequence = number
        kinds: Any = {"message": "text", "reasoning": "reasoning"}
        events = []
        for index, item in self._open.items():
            if index == writer.next_index - 1 and (kind := kinds.get(str(item.get("type")))):
                said = [c.text if type(c) is Reasoning else c for c in self.said]
                pieces: list[object] = [piece for piece in said if isinstance(piece, str)]
                writer.block = ReplyBlock(kind, index, pieces, str(item.get("id")))
            elif "call_id" not in item:
                # A client's call must never be seen to end.
                events.append(writer.done(index, item | {"status": "incomplete"}))
        return events

    def fold(self) -> None:
        events, self.source.events, self.source.size = self.source.events, [], 0
        for name, data, _ in events or ():
            if name not in self.deltas and (event := parse_event(data)):
                self.edit(event, is_seen=False)

    def whole(self) -> Json | None:
        if not self._has_ended:
            return None
        self._note_items()
        return self._response | {"output": self.writer.output}

    def issued(self) -> Iterator[tuple[str, bytes]]:
        yield from super().issued()
        # So that `previous_response_id` finds its upstream, and its name there.
        known_as = key_of("response", self.writer.response_id)
        yield known_as, encode([self.source.upstream, self._true_id])

    @property
    def _has_ended(self) -> bool:
        return self._response.get("status") in ("completed", "incomplete")

    def _note_items(self) -> None:
        self.writer.output = objects(self._response.get("output")) or self._items

    def _marked(self, index: int, item: Json) -> Json:
        kind, id = self._item_ids.get(index, (None, None))
        if kind == item.get("type") and id not in (None, item.get("id")):
            item = item | {"id": id}
        if item.get("type") not in ("reasoning", "compaction"):
            return item
        token = str(item.get("encrypted_content") or "")
        if self.is_first:
            self.tokens += [token] if token else []
            return item
        return item | {"encrypted_content": mark(self.source.upstream, token)}
