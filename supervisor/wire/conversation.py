"""A call's OpenAI-shaped messages and tools, as values for dialects. `Request` checked them."""

import base64
import contextlib
import hashlib
import itertools
import math
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from supervisor.errors import BadRequest
from supervisor.request import DATA_URL, Message
from supervisor.wire.dialect import Call, cannot
from supervisor.wire.hosts import ANY_ID, IdRule
from supervisor.wire.payload import Malformed, is_strict_json, parse_mended

T = TypeVar("T")

_LONGEST_PARSED = 1 << 20


class MessagePart(msgspec.Struct, frozen=True):
    """A piece of a message. `kind` is `text`, `image`, `file`, `audio` or an unknown type.

    Media has a `url`, and if that is a data URL also its `media_type` and base64 `data`.
    """

    kind: str
    where: str
    source: dict[str, Any] = {}
    text: str = ""
    url: str = ""
    media_type: str = ""
    data: str = ""
    detail: str = "auto"
    filename: str = ""

    def refuse(self, dialect: str) -> BadRequest:
        what = f"this {self.kind[:40]} part"
        if self.url and not self.data:
            what += " by URL"
        return cannot(dialect, what, self.where)


class ToolUse(msgspec.Struct, frozen=True):
    """A tool call that the assistant made earlier. `sent_id` is the id that this server takes."""

    id: str
    sent_id: str
    name: str
    arguments: str
    source: dict[str, Any]

    def parsed(self) -> dict[str, Any] | msgspec.Raw:
        return parsed_arguments(self.arguments)


def parsed_arguments(arguments: str) -> dict[str, Any] | msgspec.Raw:
    """The arguments as an object. A model's mistake must not end its conversation."""
    text = arguments.strip()
    # Parsing keeps the GIL, so it would hold up the event loop even from a thread.
    if len(text) > _LONGEST_PARSED and text[0] == "{" and is_strict_json(text):
        return msgspec.Raw(text)
    with contextlib.suppress(Malformed):
        # Groq says "null" for a call without arguments.
        if isinstance(value := parse_mended(text or "null"), dict | None):
            return value or {}
    return {"invalid_json": arguments}


class Placed(msgspec.Struct):
    """Opaque state that stood after so many characters and tool calls of its message."""

    item: dict[str, Any] | None = None
    after_text: int = 0
    after_calls: int = 0


class Turn(msgspec.Struct, frozen=True):
    """One message. A tool's result has the call that it `answers`."""

    role: str
    where: str
    source: dict[str, Any]
    parts: list[MessagePart]
    calls: list[ToolUse]
    answers: ToolUse | None = None

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    def text(self, dialect: str) -> str:
        """The content, which must be all text."""
        parts = self.parts or _content(self.source, self.where)
        for part in parts:
            if part.kind != "text":
                raise cannot(dialect, f"{part.kind[:40]} in a {self.role} message", part.where)
        return "".join(part.text for part in parts)

    def without_opaque(self) -> dict[str, Any]:
        return {key: value for key, value in self.source.items() if key != "opaque"}

    def states(self, shape: type[T]) -> list[T]:
        """The opaque state. It has been through the caller's hands, so it is checked again."""
        try:
            return [msgspec.convert(state, shape) for state in self.source.get("opaque") or ()]
        except (msgspec.ValidationError, UnicodeError):
            raise BadRequest(f"{self.where}.opaque: not as the upstream issued it") from None

    def in_order(self, dialect: str) -> Iterator[str | ToolUse | dict[str, Any]]:
        """An assistant's text, calls and `Placed` items, in the order they were produced."""
        text, chars, calls = self.text(dialect), 0, 0
        for state in [*self.states(Placed), Placed(None, len(text), len(self.calls))]:
            if piece := text[chars : max(chars, state.after_text)]:
                yield piece
            yield from self.calls[calls : max(calls, state.after_calls)]
            chars, calls = max(chars, state.after_text), max(calls, state.after_calls)
            if state.item:
                yield state.item


class OfferedTool(msgspec.Struct, frozen=True):
    name: str
    description: str | None
    parameters: dict[str, Any]
    strict: bool
    where: str
    source: dict[str, Any]

    def declare(self, parameters_key: str) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        return {"name": self.name, **described, parameters_key: self.parameters}


class Conversation(msgspec.Struct, frozen=True):
    """`choice` is `auto`, `none`, `required` or None; `forced` names the one required tool."""

    turns: list[Turn]
    tools: list[OfferedTool]
    choice: str | None
    forced: str | None


class _EarlierCalls(msgspec.Struct):
    """The calls of a history so far. An id depends only on what came before it, so it is the
    same in every turn."""

    _rule: IdRule
    # By the id that was given, the calls of the last turn to use it; the unanswered ones first.
    _by_id: dict[str, deque[ToolUse]] = {}
    _uses: dict[str, int] = {}

    def add(self, uses: list[ToolUse]) -> None:
        self._by_id |= {use.id: deque() for use in uses}
        for use in uses:
            self._by_id[use.id].append(use)

    def answered(self, id: str, name: str) -> ToolUse:
        if id not in self._by_id:
            self.add([ToolUse(id, self.fitted(id), name, "", {})])
        uses = self._by_id[id]
        return uses.popleft() if len(uses) > 1 else uses[0]

    def fitted(self, id: str) -> str:
        self._uses[id] = self._uses.get(id, 0) + 1
        nth = self._uses[id] if self._rule.unique else 1
        if nth == 1 and re.fullmatch(self._rule.pattern, id):
            return id
        digest = hashlib.sha256(f"{nth}:{id}".encode(errors="replace")).digest()
        return base64.b32encode(digest).decode().lower()[: self._rule.length]


def read_conversation(call: Call, dialect: str | None, ids: IdRule = ANY_ID) -> Conversation:
    """Parse the messages and tools of `call`.

    What only OpenAI's chat API understands is refused in the name of `dialect`. A dialect that
    forwards that shape as it is passes None. Such things are then passed over, and the turns
    have no `parts`.
    """
    calls = _EarlierCalls(ids)
    turns = [_turn(m, f"messages.{i}", calls, dialect) for i, m in enumerate(call.messages)]
    tools = [
        _tool(function, f"tools.{i}.function", tool)
        for i, tool in enumerate(call.tools or ())
        if (function := _function(tool, f"tools.{i}", dialect))
    ]
    if not isinstance(call.tool_choice, dict):
        return Conversation(turns, tools, call.tool_choice, None)
    function = _function(call.tool_choice, "tool_choice", dialect)
    return Conversation(turns, tools, "required", function["name"] if function else None)


def in_call_order(turns: list[Turn]) -> list[Turn]:
    """`turns`, for a model that pairs the results of tools with their calls by position."""
    places = {id(use): place for turn in turns for place, use in enumerate(turn.calls)}
    return [
        turn
        for _, run in itertools.groupby(turns, lambda turn: turn.role == "assistant")
        for turn in sorted(run, key=lambda turn: places.get(id(turn.answers), math.inf))
    ]


def append_turn(turns: list[dict[str, Any]], role: str, key: str, parts: list[Any]) -> None:
    """Add `parts` to turns that alternate: the results of parallel calls must share one."""
    if turns and turns[-1]["role"] == role:
        turns[-1][key] += parts
    elif parts:
        turns.append({"role": role, key: parts})


def _function(table: dict[str, Any], where: str, dialect: str | None) -> Any:
    """The function in a tool, a tool call or a tool choice; None if it has another type."""
    if (kind := table.get("type")) in (None, "function"):
        return table["function"]
    if dialect:
        raise cannot(dialect, f"the type {kind[:40]!r}", where)
    return None


def _tool(function: dict[str, Any], where: str, source: dict[str, Any]) -> OfferedTool:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    strict = bool(function.get("strict"))
    return OfferedTool(
        function["name"], function.get("description"), parameters, strict, where, source
    )


def _turn(message: Message, where: str, earlier: _EarlierCalls, dialect: str | None) -> Turn:
    role, calls = message["role"], []
    parts = _content(message, where) if dialect else []
    for i, entry in enumerate(message.get("tool_calls") or ()):
        if function := _function(entry, f"{where}.tool_calls.{i}", dialect):
            id, arguments = entry["id"], function.get("arguments") or ""
            calls.append(ToolUse(id, earlier.fitted(id), function["name"], arguments, entry))
    if calls:
        earlier.add(calls)

    if role == "tool":
        answers = earlier.answered(message["tool_call_id"], message.get("name") or "")
        return Turn(role, where, message, parts, calls, answers)
    for key in ("function_call", "audio"):
        if dialect and message.get(key):
            raise cannot(dialect, f"a message's {key}", where)
    return Turn(role, where, message, parts, calls)


def _content(message: Message, where: str) -> list[MessagePart]:
    content, at = message.get("content"), f"{where}.content"
    if isinstance(content, list):
        parts = [_part(part, f"{at}.{i}") for i, part in enumerate(content)]
    else:
        parts = [MessagePart("text", at, text=content or "")]
    if refusal := message.get("refusal"):
        parts.append(MessagePart("text", f"{where}.refusal", text=refusal))
    # Empty text says nothing, and Anthropic rejects it.
    return [part for part in parts if part.text or part.kind != "text"]


def _part(source: dict[str, Any], where: str) -> MessagePart:
    match (kind := source["type"]), source.get(kind):
        case "text" | "refusal", text:
            return MessagePart("text", where, source, text=text or "")
        case "image_url", str(url):
            part = MessagePart("image", where, source, url=url)
        case "image_url", dict(image):
            part = MessagePart(
                "image", where, source, url=image["url"], detail=image.get("detail") or "auto"
            )
        case "input_audio", dict(audio):
            url = f"data:audio/{audio['format']};base64,{audio['data']}"
            part = MessagePart("audio", where, source, url=url)
        case "file", dict(file):
            url = file.get("file_data") or file.get("file_url") or ""
            part = MessagePart("file", where, source, url=url, filename=file.get("filename") or "")
        case _:
            return MessagePart(f"{kind!r}", where, source)
    if inline := re.match(DATA_URL, part.url):
        return msgspec.structs.replace(part, media_type=inline[1], data=part.url[inline.end() :])
    return part
