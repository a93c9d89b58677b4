"""OpenAI's Responses API."""

import contextlib
import re
from collections.abc import Collection, Hashable
from typing import Any, NoReturn

import msgspec

from supervisor.wire import hosts
from supervisor.wire.conversation import MessagePart, ToolUse, Turn, read_conversation
from supervisor.wire.dialect import PENALTIES, Call, Dialect, Post, cannot, present, with_params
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
    parse_mended,
    reshape,
    to_json,
)
from supervisor.wire.repair import Transcript
from supervisor.wire.schemas import suits_strict

_NAME = "openai-responses"
_PLACES = {name: name for name in ("temperature", "top_p", "parallel_tool_calls", "user")} | {
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}
_IDS = hosts.IdRule(r".{1,64}")
# Each of these works only with stored responses.
_NEED_STORE = ("store", "previous_response_id", "conversation", "background")
_SEALED_REASONING = "reasoning.encrypted_content"
_NEVER_REASONS = re.compile(r"(chat)?gpt-[34]")
# What stands between two messages, or two summaries, of one reply.
_BETWEEN = "\n\n"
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

# Items that ask the client to act, and are not function calls. Callers see each as an ordinary tool
# call, and answer it with an ordinary tool message.
_ALWAYS_THE_CLIENTS = (
    "custom_tool_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
    "mcp_approval_request",
)
# The fields that say what an item is, and not what it asks for.
_ABOUT = ("type", "id", "call_id", "status", "execution", "environment", "caller", "created_by")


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
        conversation = read_conversation(call, _NAME, _IDS)
        if call.prefill:
            raise cannot(_NAME, "a prefill")
        params = dict(call.params)
        is_stored = any(params.get(name) for name in _NEED_STORE)
        if not is_stored:
            # Or the prompt is kept for 30 days. Reasoning then has to travel with the history.
            params.setdefault("store", False)
            asked = params.get("include", [])
            if isinstance(asked, list) and not _NEVER_REASONS.match(call.need_model()):
                params["include"] = asked + [_SEALED_REASONING] * (_SEALED_REASONING not in asked)
        body = present(
            model=call.need_model(),
            input=_input(conversation.turns, is_stored),
            stream=call.stream,
            max_output_tokens=call.max_tokens,
            tools=[
                {"type": "function", **tool.declare("parameters"), "strict": tool.strict}
                for tool in conversation.tools
            ],
            tool_choice=conversation.choice,
        )
        if conversation.forced:
            body["tool_choice"] = {"type": "function", "name": conversation.forced}
        if call.schema is not None:
            shape = {"name": "response", "schema": call.schema, "strict": suits_strict(call.schema)}
            body["text"] = {"format": {"type": "json_schema", **shape}}
        url, headers = hosts.address(call, "/responses")
        return Post(url=url, headers=headers, body=with_params(body, params, _NAME, _PLACES))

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
            self.out.text(_BETWEEN)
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
            self._thinking, text = part, _BETWEEN + text if self.out.thoughts else text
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
        elif (call := _as_call(fields)) is not None:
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
        out.text(said.rest_of(_BETWEEN.join(item.text for item in messages if item.text)))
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


def _input(turns: list[Turn], is_stored: bool) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    # By id, the calls that were not of functions.
    special: dict[str, dict[str, Any]] = {}
    for turn in turns:
        if turn.role == "assistant":
            items += _assistant_items(turn, special, is_stored)
            continue
        is_plain = all(part.kind == "text" for part in turn.parts) and len(turn.parts) < 2
        content = turn.text(_NAME) if is_plain else [_part(part) for part in turn.parts]
        if (use := turn.answers) is None:
            items.append({"role": turn.role, "content": content})
        elif use.id in special:
            items.append(_as_output(special[use.id], content))
        else:
            items.append(
                {"type": "function_call_output", "call_id": use.sent_id, "output": content}
            )
    return items


def _assistant_items(
    turn: Turn, special: dict[str, dict[str, Any]], is_stored: bool
) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    has_spoken = lost_reasoning = False
    for piece in turn.in_order(_NAME):
        if isinstance(piece, str):
            text, has_spoken = piece.removeprefix(_BETWEEN if has_spoken else ""), True
            items.append({"type": "message", "role": "assistant", "content": text})
        elif isinstance(piece, ToolUse):
            call = {"name": piece.name, "arguments": piece.arguments or "{}"}
            items.append({"type": "function_call", "call_id": piece.sent_id, **call})
        elif (asked := _as_call(piece)) is not None:
            # It takes the place of the function call that stood for it, if that was kept.
            if items and items[-1].get("call_id") == asked[0]:
                special[asked[0]] = items[-1] = piece
        elif piece.get("type") == "reasoning" and not (
            is_stored or piece.get("encrypted_content") or piece.get("content")
        ):
            # Only its id is left, and no server has kept what that names.
            lost_reasoning = True
        elif piece.get("type") not in ("message", "function_call"):
            items.append(piece)
        elif items and (last := items[-1]).get("type") == piece["type"] and "id" not in last:
            last |= {
                key: value for key, value in piece.items() if key != "id" or not lost_reasoning
            }
            if "id" in last and isinstance(last.get("content"), str):
                part = {"type": "output_text", "text": last["content"], "annotations": []}
                last.update(content=[part], status="completed")
    # Reasoning is rejected if it led nowhere, as when the turn was cut, or to a message whose id
    # a door's client has not kept.
    has_lost_id = bool(items) and items[-1].get("type") == "message" and "id" not in items[-1]
    last_words = [items.pop()] if has_lost_id else []
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items + last_words


def _part(part: MessagePart) -> dict[str, Any]:
    if part.kind == "text":
        return {"type": "input_text", "text": part.text}
    if part.kind == "image":
        return {"type": "input_image", "image_url": part.url, "detail": part.detail}
    if part.kind == "file":
        return {**part.source["file"], "type": "input_file"}
    raise part.refuse(_NAME)


def _as_call(item: dict[str, Any]) -> tuple[str, str, str] | None:
    """The id, name and arguments of the call that `item` is; None if the server acts on it."""
    kind = str(item.get("type"))
    is_hosted = any(place.get("type") != "local" for place in objects(item.get("environment")))
    is_clients = kind in _ALWAYS_THE_CLIENTS or item.get("execution") == "client"
    if is_hosted or not is_clients or kind.endswith("_output"):
        return None
    asked = {key: value for key, value in item.items() if key not in _ABOUT and value is not None}
    name = asked.pop("name", "") if kind == "custom_tool_call" else kind.removesuffix("_call")
    return str(item.get("call_id") or item.get("id")), str(name), to_json(asked)


def _call_in(fields: dict[str, Any]) -> _Item | None:
    if call := _as_call(fields):
        return _Item(call_id=call[0], name=call[1], arguments=call[2])
    return reshape(fields, _Item) if fields.get("type") == "function_call" else None


def _is_cut(fields: dict[str, Any]) -> bool:
    """Whether this is part of the answer, and says that it is not whole."""
    is_marked = fields.get("status") == "incomplete"
    return is_marked and (fields.get("type") == "message" or _call_in(fields) is not None)


def _as_output(call: dict[str, Any], content: str | list[dict[str, Any]]) -> dict[str, Any]:
    """The item that answers `call`. A result that is a JSON object gives that item's fields."""
    kind, id = str(call["type"]), call.get("call_id") or call.get("id")
    output: dict[str, Any] = {"type": f"{kind}_output", "call_id": id, "output": content}
    match kind, content:
        case "custom_tool_call" | "local_shell_call", _:
            return output
        case "shell_call", _:
            outcome = {"type": "exit", "exit_code": 0}
            output["output"] = [{"stdout": content, "stderr": "", "outcome": outcome}]
        case "apply_patch_call", _:
            output["status"] = "completed"
        case "computer_call", [*_, {"image_url": url}]:
            output["output"] = {"type": "computer_screenshot", "image_url": url}
        case "tool_search_call", _:
            output = {
                "type": "tool_search_output",
                "call_id": id,
                "execution": "client",
                "tools": [],
            }
        case "mcp_approval_request", _:
            output = {"type": "mcp_approval_response", "approval_request_id": id, "approve": False}
    with contextlib.suppress(Malformed):
        fields = parse_mended(content) if isinstance(content, str) else None
        if isinstance(fields, dict) and fields.keys() & {"output", "status", "tools", "approve"}:
            output |= fields
    return output
