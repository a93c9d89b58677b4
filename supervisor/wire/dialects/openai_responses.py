"""OpenAI's Responses API."""

from collections.abc import Collection, Hashable
from typing import Any, NoReturn

import msgspec

from supervisor.wire.dialect import PENALTIES, Call, Dialect, Post, present
from supervisor.wire.dialects.openai_responses_request import BETWEEN, as_call, post_for
from supervisor.wire.finishes import meaning_of
from supervisor.wire.output import ReplyBuilder, tally
from supervisor.wire.payload import (
    UNDECODED,
    Count,
    Malformed,
    Parser,
    mend,
    objects,
    parse_leniently,
    reshape,
)
from supervisor.wire.repair import Transcript

# No item has this index.
_NO_ITEM = -1

_TEXT = "response.output_text.delta"
_TEXT_DONE = "response.output_text.done"
_REFUSAL = "response.refusal.delta"
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ANNOTATION = "response.output_text.annotation.added"
_ARGUMENTS = "response.function_call_arguments.delta"
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesContent(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class _Item(msgspec.Struct):
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    phase: str | None = None
    summary: list[_ResponsesContent] | None = None
    content: list[_ResponsesContent] | None = None

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.content or ())


class _ResponsesDetails(msgspec.Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    reason: str | None = None


class _ResponsesUsage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    input_tokens_details: _ResponsesDetails | None = None
    output_tokens_details: _ResponsesDetails | None = None


class _WholeResponse(msgspec.Struct):
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: _ResponsesUsage | None = None
    incomplete_details: _ResponsesDetails | None = None
    error: Any = None


class _ResponsesEvent(msgspec.Struct, gc=False):
    type: str | None = None
    delta: str | None = None
    output_index: int | None = None
    summary_index: int | None = None
    content_index: int | None = None
    text: Any = None
    annotation: Any = None
    arguments: str | None = None
    item: dict[str, Any] | None = None
    response: _WholeResponse | None = None
    error: Any = None


_parser = Parser(_ResponsesEvent, (_TEXT, _REFUSAL, *_THOUGHTS, _ARGUMENTS, _ADDED, _DONE, *_ENDS))
_decode = _parser.decode
_parse_response = Parser(_WholeResponse).parse


class OpenAIResponses(Dialect):
    def __init__(self, out: ReplyBuilder) -> None:
        super().__init__(out)
        # The message and the summary that the last text and reasoning belonged to.
        self._speaking: Hashable = _NO_ITEM
        self._thinking: Hashable = None
        self._messages: list[Transcript] = []
        # The pieces of the last of those.
        self._said: list[str] = []
        # The items that had deltas. The content of any other is taken from its `done`.
        self._streamed: set[Hashable] = set()
        self._any_done = self._any_cut = self._reasoned = False

    @classmethod
    def request(cls, call: Call) -> Post:
        return post_for(call)

    @classmethod
    def lacks(cls, call: Call) -> Collection[str]:
        return ("name", "cache_control", "seed", *PENALTIES)

    def event(self, name: bytes, data: bytes) -> None:
        event: _ResponsesEvent | None
        # `_parser.parse`, less the call, which would add a fortieth to every event.
        try:
            event = _decode(data)
        except UNDECODED:
            if (event := _parser.salvage(data)) is None:
                return
        kind, delta, key = event.type, event.delta, event.output_index
        if kind == _TEXT:
            if delta:
                if key != self._speaking:
                    self._streamed.add(key)
                    self._speak(key)
                self._said.append(delta)
                self.out.text(delta)
            return
        out, delta = self.out, delta or ""
        if delta:
            self._streamed.add(key)
        if kind in _THOUGHTS:
            self._think((key, event.summary_index or 0), delta)
        elif kind == _TEXT_DONE and isinstance(event.text, str) and not event.content_index:
            self._restate(key, event.text)
        elif kind == _REFUSAL:
            out.refusal(delta)
        elif kind == _ANNOTATION:
            self._cite(event.annotation)
        elif kind == _ARGUMENTS:
            out.tool(key, arguments=delta)
        elif kind == "response.function_call_arguments.done":
            self._call(key, _Item(arguments=event.arguments))
        elif kind == _ADDED and event.item and event.item.get("type") == "function_call":
            item = reshape(event.item, _Item)
            out.tool(key, item.call_id or "", item.name or "")
        elif kind == _DONE and event.item:
            self._item_done(key, event.item)
        elif kind in _ENDS:
            self._end(event.response or _WholeResponse(), str(kind).removeprefix("response."))
        elif kind == "error" or event.error:
            self.error(event.error or parse_leniently(data))
        elif kind is None:
            self.reply(data)

    def reply(self, data: bytes) -> None:
        if (response := _parse_response(data)) is None:
            raise Malformed
        if response.error or meaning_of(response.status):
            self._end(response, response.status or "failed")

    def error(self, payload: Any) -> NoReturn:
        # Reading stops here, before the `response.failed` that would say so.
        self.out.finish_raw = "failed"
        super().error(payload)

    def _speak(self, key: Hashable) -> None:
        if self.out.characters:
            self.out.text(BETWEEN)
        self._speaking = key
        self._messages.append(Transcript(self.out.expected.tags, self.out.make_room))
        self._said = self._messages[-1].pieces

    def _restate(self, key: Hashable, text: str) -> None:
        """Read the whole text of a message, of which any part may already have been streamed."""
        speaking = self._speaking
        if speaking == _NO_ITEM or (key != speaking and None not in (key, speaking)):
            if not (text and self._streamed.isdisjoint((key, None))):
                return
            self._speak(key)
        self.out.text(self._messages[-1].rest_of(text))

    def _think(self, part: Hashable, text: str) -> None:
        if text and part != self._thinking:
            self._thinking, text = part, BETWEEN + text if self.out.thoughts else text
        self.out.reasoning(text)

    def _cite(self, annotations: object) -> None:
        for source in objects(annotations):
            self.out.citation(source.get("url"), source.get("title") or source.get("filename"))

    def _call(self, key: Hashable, item: _Item) -> None:
        """Read a finished call, of which any part may already have been streamed."""
        if (draft := self.out.tools.get(key)) is None or not draft.name:
            self.out.tool(key, item.call_id or "", item.name or "")
        if draft is None or not draft.is_closed or len(item.arguments or "") > draft.size:
            self.out.tool(key, arguments=item.arguments or "")

    def _item_done(self, key: Hashable, fields: dict[str, Any]) -> None:
        out, kind = self.out, fields.get("type")
        self._any_done = True
        self._any_cut |= _is_cut(fields)
        item = reshape(fields, _Item) if kind in ("message", "reasoning", "function_call") else None
        is_new = self._streamed.isdisjoint((key, None))
        if item is not None and kind == "message":
            self._restate(key, item.text)
            if item.text and self._speaking in (key, None):
                self._speaking = _NO_ITEM
        for number, part in enumerate(
            [*(item.summary or ()), *(item.content or ())] if item else ()
        ):
            if is_new and kind == "reasoning":
                self._think((key, number), part.text or "")
            elif is_new:
                out.refusal(part.refusal or "")
            self._cite(part.annotations)
        if item is not None and kind == "function_call":
            self._call(key, item)
        elif (call := as_call(fields)) is not None:
            out.tool(key, *call)
        if item is None or kind == "reasoning":
            self._reasoned = True
            out.placed({k: v for k, v in fields.items() if v is not None})
        elif self._reasoned or item.phase:
            # A reasoning item is accepted only along with the id of the item that followed it.
            out.placed(present(type=kind, id=item.id, phase=item.phase))

    def _catch_up_text(self, output: list[dict[str, Any]]) -> None:
        out = self.out
        messages = [reshape(fields, _Item) for fields in output if fields.get("type") == "message"]
        said = Transcript(out.expected.tags, out.make_room)
        said.pieces += (piece for message in self._messages for piece in message.pieces)
        out.text(said.rest_of(BETWEEN.join(item.text for item in messages if item.text)))
        parts = [part for item in messages for part in item.content or ()]
        if out.only_text:
            out.refusal("".join(part.refusal or "" for part in parts))
        for part in parts:
            self._cite(part.annotations)

    def _catch_up_calls(self, output: list[dict[str, Any]]) -> None:
        """Gateways change both indexes and ids, so a call with an unknown id goes by its order."""
        calls = [(fields, item) for fields in output if (item := _call_in(fields))]
        ids, drafts = {item.call_id for _, item in calls if item.call_id}, self.out.tools.drafts
        by_id = {draft.given_id: draft for draft in drafts if draft.given_id in ids}
        others = [draft for draft in reversed(drafts) if draft.given_id not in ids]
        for number, (fields, item) in enumerate(calls):
            draft = by_id.pop(item.call_id or "", None)
            if draft is None and others and others[-1].name in ("", item.name):
                is_other = others[-1].fragments and others[-1].is_closed
                if not is_other or others[-1].is_repeated_by(item.arguments or ""):
                    draft = others.pop()
            if draft is None:
                self._item_done(("end", number), fields)
            elif self.out.tools.get(draft.key) is draft:
                self._call(draft.key, item)

    def _end(self, response: _WholeResponse, status: str) -> None:
        out = self.out
        status = response.status if response.status and meaning_of(response.status) else status
        if usage := response.usage:
            out.usage = tally(
                usage.input_tokens or 0,
                usage.output_tokens or 0,
                (usage.input_tokens_details or _ResponsesDetails()).cached_tokens or 0,
                (usage.output_tokens_details or _ResponsesDetails()).reasoning_tokens or 0,
                usage.total_tokens,
                (usage.input_tokens_details or _ResponsesDetails()).cache_write_tokens or 0,
            )
        if response.error:
            self.error(response.error)
        output = response.output or []
        if self._any_done or self._streamed or self._messages or out.tools.drafts:
            self._catch_up_text(output)
            self._catch_up_calls(output)
        else:
            for index, fields in enumerate(output):
                self._item_done(index, fields)
        out.stopped(status)
        if self._any_cut or any(map(_is_cut, output)):
            out.stopped("incomplete")
        if reason := (response.incomplete_details or _ResponsesDetails()).reason:
            out.stopped(reason)
            out.finish_raw, out.finish_detail = status, f"stopped with {mend(reason):.200}"
        # The reason for a failure can follow it, as an event of its own.
        if not out.has_broken_down:
            out.end()


def _call_in(fields: dict[str, Any]) -> _Item | None:
    if call := as_call(fields):
        return _Item(call_id=call[0], name=call[1], arguments=call[2])
    return reshape(fields, _Item) if fields.get("type") == "function_call" else None


def _is_cut(fields: dict[str, Any]) -> bool:
    """Whether this is part of the answer, and says that it is not whole."""
    is_marked = fields.get("status") == "incomplete"
    return is_marked and (fields.get("type") == "message" or _call_in(fields) is not None)
