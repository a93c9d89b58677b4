"""Anthropic's Messages API."""

import itertools
import re
from collections.abc import Collection
from typing import Any

import attrs
import msgspec

from supervisor.chunks import Usage
from supervisor.wire.conversation import (
    Conversation,
    MessagePart,
    OfferedTool,
    ToolUse,
    Turn,
    append_turn,
    read_conversation,
)
from supervisor.wire.dialect import PENALTIES, Call, Dialect, Post, present, with_params
from supervisor.wire.failures import check_values
from supervisor.wire.hosts import IdRule
from supervisor.wire.output import ReplyBuilder
from supervisor.wire.payload import (
    Count,
    Malformed,
    Parser,
    objects,
    parse_leniently,
    reshape,
    to_json,
    updated,
)
from supervisor.wire.schemas import closed_for_anthropic

_NAME = "anthropic"
# Later versions reject `temperature` and `top_p`. An upstream's `headers` can choose one.
_VERSION = "2023-06-01"
_IDS = IdRule(r"[A-Za-z0-9_-]{1,64}", unique=True)
# Thinking counts against the limit. Every model from Claude 4 on takes this much.
_DEFAULT_MAX_TOKENS = 32_000
_ANSWER_TOKENS = 8192
_CLAUDE_3 = re.compile(r"claude-3")
_TAKES_LATER_SYSTEM = re.compile(r"claude-(opus-4-8|(?!sonnet-5(?!-\d\b))[a-z]+-[5-9])")
# The entries of `usage.iterations` that its other fields leave out.
_SIDE_ITERATIONS = ("compaction", "advisor_message")
_PLACES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "stop": "stop_sequences",
    "user": "metadata.user_id",
    "reasoning_effort": "output_config.effort",
}


class _AnthropicDelta(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    citation: Any = None
    # These two belong to a compaction block.
    content: Any = None
    encrypted_content: Any = None


class _Block(_AnthropicDelta, gc=False):
    type: str = ""
    citations: Any = None
    id: str = ""
    name: str = ""
    input: Any = None


class _UsageDetails(msgspec.Struct, gc=False):
    thinking_tokens: Count | None = None
    ephemeral_1h_input_tokens: Count | None = None
    web_search_requests: Count | None = None


class _AnthropicUsage(msgspec.Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens_details: _UsageDetails | None = None
    cache_creation: _UsageDetails | None = None
    server_tool_use: _UsageDetails | None = None
    iterations: "list[_AnthropicUsage] | None" = None
    type: str | None = None

    def counted(self) -> Usage:
        cached, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        own = Usage(
            (self.input_tokens or 0) + written + cached,
            self.output_tokens or 0,
            cached,
            (self.output_tokens_details or _UsageDetails()).thinking_tokens or 0,
            written,
        )
        if not self.iterations:
            return own
        side = [step.counted() for step in self.iterations if step.type in _SIDE_ITERATIONS]
        totals = Usage.sum([own, *side]), Usage.sum(step.counted() for step in self.iterations)
        return Usage(*map(max, *(attrs.astuple(total or own) for total in totals)))


class _Start(msgspec.Struct, gc=False):
    usage: _AnthropicUsage | None = None


class _AnthropicEvent(msgspec.Struct, gc=False):
    type: str | None = None
    index: int | None = None
    delta: _AnthropicDelta | None = None
    content_block: dict[str, Any] | None = None
    message: _Start | str | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None
    # These two belong to a whole reply.
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None


class _Kept(msgspec.Struct):
    """An open block that must go back whole: thinking, or a server's own tool."""

    fields: dict[str, Any]
    thinking: list[str] = []
    signature: list[str] = []
    input: list[str] = []


_BLOCK_EVENTS = ("content_block_start", "content_block_delta", "content_block_stop")
_parse = Parser(
    _AnthropicEvent, (*_BLOCK_EVENTS, "message", "message_start", "message_delta")
).parse


class Anthropic(Dialect):
    def __init__(self, out: ReplyBuilder) -> None:
        super().__init__(out)
        self._usage = _AnthropicUsage()
        self._kept: dict[int | None, _Kept] = {}
        # Each tool block's index, and its number: some gateways use an index twice.
        self._calls: dict[int | None, int] = {}

    @classmethod
    def request(cls, call: Call) -> Post:
        conversation, params = read_conversation(call, _NAME, _IDS), dict(call.params)
        opening = list(itertools.takewhile(lambda turn: turn.is_system, conversation.turns))
        system = [block for turn in opening for block in _system_blocks(turn)]
        messages = _messages(conversation.turns[len(opening) :], call.need_model())
        # A prefill may not end in white space, so the model will write that again.
        prefill = call.prefill.rstrip()
        if prefill:
            append_turn(messages, "assistant", "content", [{"type": "text", "text": prefill}])
        schema = None if call.schema is None else closed_for_anthropic(call.schema)
        if call.schema is not None and schema is None:
            wish = "Answer with nothing but JSON, with no code fence, that fits this JSON Schema: "
            system.append({"type": "text", "text": wish + to_json(call.schema)})
        tools = [_tool(tool) for tool in conversation.tools]
        body = present(
            model=call.need_model(),
            max_tokens=call.max_tokens or _default_limit(call.need_model(), params),
            system=system,
            stream=call.stream,
            tools=tools,
            tool_choice=_tool_choice(
                conversation, params.pop("parallel_tool_calls", None) is False
            ),
        )
        body["messages"] = messages
        if schema is not None:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if params.get("reasoning_effort") == "none":
            body["thinking"], params["reasoning_effort"] = {"type": "disabled"}, None
        elif params.get("reasoning_effort") == "minimal":
            params["reasoning_effort"] = "low"
        strict = sum(tool.strict for tool in conversation.tools)
        dropped = ["strict"] if sum("strict" in tool for tool in tools) < strict else []
        # OpenAI's metadata has any keys, and Anthropic's only one.
        if isinstance(metadata := params.get("metadata"), dict) and metadata.keys() - {"user_id"}:
            dropped.append("metadata")
            params["metadata"] = present(user_id=metadata.get("user_id"))
        return Post(
            url=call.endpoint("/v1/messages"),
            headers={"anthropic-version": _VERSION} | ({"x-api-key": call.key} if call.key else {}),
            body=with_params(body, params, _NAME, _PLACES),
            echo=call.prefill[len(prefill) :],
            dropped=tuple(dropped),
        )

    @classmethod
    def lacks(cls, call: Call) -> Collection[str]:
        lacking = ["name", "detail", "prompt_cache_key", "verbosity", "seed", *PENALTIES]
        if any(mode.get("type") != "disabled" for mode in objects(call.params.get("thinking"))):
            lacking += ["temperature", "top_p"]
        # OpenAI's range goes up to 2.
        elif isinstance(heat := call.params.get("temperature"), int | float) and heat > 1:
            lacking.append("temperature")
        return lacking

    def event(self, name: bytes, data: bytes) -> None:
        event = _parse(data)
        if event is None:
            return
        kind = event.type
        if kind == "content_block_delta" and event.delta:
            self._delta(event.index, event.delta)
        elif kind == "content_block_start" and event.content_block:
            self._open(event.index, event.content_block)
        elif kind == "content_block_stop":
            self._close(event.index)
        elif kind == "message_start" and isinstance(event.message, _Start):
            self._count(event.message.usage)
        elif kind == "message_delta":
            self._count(event.usage)
            self.out.stopped(event.delta.stop_reason if event.delta else None)
        elif kind == "message_stop":
            self.out.end()
        elif kind == "error" or event.error:
            self.out.error(parse_leniently(data))
        elif kind in ("message", None) and event.content is not None:
            for index, block in enumerate(event.content):
                self._open(index, block)
                self._close(index)
            self._count(event.usage)
            self.out.stopped(event.stop_reason)
            self.out.end()

    def _open(self, index: int | None, fields: dict[str, Any]) -> None:
        block = reshape(fields, _Block)
        if block.type == "tool_use":
            key = self._calls[index] = len(self.out.tools.drafts)
            self.out.tool(key, block.id, block.name, to_json(block.input) if block.input else "")
        elif block.type != "text":
            self._kept[index] = _Kept(fields)
            # Thinking is counted as it is read, below.
            self.out.hold_json(fields | {"thinking": ""} if block.thinking else fields)
        self._delta(index, block)
        self._cite(block.citations)

    def _delta(self, index: int | None, delta: _AnthropicDelta) -> None:
        out = self.out
        if text := delta.text:
            out.text(text)
            return
        kept = self._kept.get(index)
        if delta.thinking:
            out.reasoning(delta.thinking)
            if kept:
                kept.thinking.append(delta.thinking)
        if delta.signature and kept:
            kept.signature.append(out.hold(delta.signature))
        if delta.partial_json and kept:
            kept.input.append(out.hold(delta.partial_json))
        elif delta.partial_json:
            out.tool(self._calls.get(index), arguments=delta.partial_json)
        if kept and kept.fields.get("type") == "compaction":
            summary = present(content=delta.content, encrypted_content=delta.encrypted_content)
            kept.fields |= summary
            out.hold_json(summary)
        if delta.citation:
            self._cite(delta.citation)

    def _cite(self, citations: object) -> None:
        for source in objects(citations):
            title = source.get("title") or source.get("document_title")
            self.out.citation(source.get("url") or source.get("source"), title)

    def _close(self, index: int | None) -> None:
        if (kept := self._kept.pop(index, None)) is None:
            return
        # A block that the token limit cut short would be rejected in a history.
        if kept.fields.get("type") == "thinking":
            if not kept.signature:
                return
            kept.fields["thinking"] = self.out.joined(kept.thinking)
            kept.fields["signature"] = self.out.joined(kept.signature)
        elif arguments := self.out.joined(kept.input):
            check_values(arguments.encode(errors="replace"), "the input of the server's own tool")
            try:
                kept.fields["input"] = parse_leniently(arguments)
            except Malformed:
                return
        self.out.placed(kept.fields)

    def _count(self, latest: _AnthropicUsage | None) -> None:
        if latest is not None:
            self._usage = updated(self._usage, latest)
            self.out.count_later(self._usage)
            if latest.cache_creation:
                self.out.hour_cache_writes = latest.cache_creation.ephemeral_1h_input_tokens or 0
            if latest.server_tool_use:
                self.out.searches = latest.server_tool_use.web_search_requests or 0


def _default_limit(model: str, params: dict[str, Any]) -> int:
    thinking = params.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    least = _ANSWER_TOKENS + (budget if isinstance(budget, int) else 0)
    return least if _CLAUDE_3.search(model) else max(least, _DEFAULT_MAX_TOKENS)


def _tool(tool: OfferedTool) -> dict[str, Any]:
    declared = tool.declare("input_schema")
    if tool.strict and (closed := closed_for_anthropic(tool.parameters)) is not None:
        declared |= {"input_schema": closed, "strict": True}
    return declared | _cache_control(tool.source, tool.source["function"])


def _tool_choice(conversation: Conversation, one_at_a_time: bool) -> dict[str, Any] | None:
    if conversation.choice == "none":
        return {"type": "none"}
    if not (conversation.choice or (one_at_a_time and conversation.tools)):
        return None
    kind = "tool" if conversation.forced else "any" if conversation.choice == "required" else "auto"
    return present(
        type=kind, name=conversation.forced, disable_parallel_tool_use=one_at_a_time or None
    )


def _messages(turns: list[Turn], model: str) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for turn in turns:
        if turn.role == "assistant":
            append_turn(messages, "assistant", "content", _assistant_blocks(turn))
        elif turn.is_system:
            append_turn(messages, "system", "content", _system_blocks(turn))
        else:
            blocks = [_block(part) for part in turn.parts]
            if (use := turn.answers) is not None:
                blocks = [present(type="tool_result", tool_use_id=use.sent_id, content=blocks)]
            append_turn(messages, "user", "content", _marked(blocks, turn.source))
    return _with_system_in_place(messages, bool(_TAKES_LATER_SYSTEM.search(model)))


def _with_system_in_place(messages: list[dict[str, Any]], has_role: bool) -> list[dict[str, Any]]:
    """Moving a later system message to the top would change the prefix that thinking and the
    cache are bound to. Where the model or the place does not allow the role, the user says it."""
    roles = ["", *(message["role"] for message in messages), "assistant"]
    placed: list[dict[str, Any]] = []
    for before, message, after in zip(roles, messages, roles[2:], strict=False):
        role = message["role"]
        if role == "system" and not (has_role and (before, after) == ("user", "assistant")):
            role = "user"
        append_turn(placed, role, "content", message["content"])
    for message in placed:
        if message["role"] == "user":
            message["content"].sort(key=lambda block: block["type"] != "tool_result")
    return placed


def _system_blocks(turn: Turn) -> list[dict[str, Any]]:
    return _marked([_block(part) for part in turn.parts] if turn.text(_NAME) else [], turn.source)


def _assistant_blocks(turn: Turn) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    for piece in turn.in_order(_NAME):
        if isinstance(piece, ToolUse):
            use = present(type="tool_use", id=piece.sent_id, name=piece.name, input=piece.parsed())
            blocks.append(use | _cache_control(piece.source, piece.source["function"]))
        elif isinstance(piece, dict):
            blocks.append(piece)
        elif piece.strip():
            blocks.append({"type": "text", "text": piece})
    return _marked(blocks, turn.source, *(part.source for part in turn.parts))


def _marked(blocks: list[dict[str, Any]], *sources: dict[str, Any]) -> list[dict[str, Any]]:
    """A whole message's cache mark goes on its last block. Thinking takes none."""
    for index in reversed(range(len(blocks))):
        if "thinking" not in str(blocks[index].get("type")):
            blocks[index] = _cache_control(*sources) | blocks[index]
            break
    return blocks


def _block(part: MessagePart) -> dict[str, Any]:
    block: dict[str, Any]
    inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
    if part.kind == "text":
        block = {"type": "text", "text": part.text}
    elif part.kind == "image":
        source = inline if part.data else {"type": "url", "url": part.url}
        block = {"type": "image", "source": source}
    elif part.kind == "file" and part.media_type == "application/pdf":
        block = present(type="document", source=inline, title=part.filename or None)
    elif part.kind == "file" and part.url == part.source["file"].get("file_url"):
        block = {"type": "document", "source": {"type": "url", "url": part.url}}
    else:
        raise part.refuse(_NAME)
    return block | _cache_control(part.source)


def _cache_control(*sources: dict[str, Any]) -> dict[str, Any]:
    marks = (source.get("cache_control") for source in sources)
    return present(cache_control=next(filter(None, marks), None))
