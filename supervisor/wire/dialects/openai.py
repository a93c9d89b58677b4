"""OpenAI's Chat Completions, and the many servers that imitate it."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from supervisor.chunks import WHOLE_FINISHES, Usage
from supervisor.wire import hosts
from supervisor.wire.dialect import Call, Dialect, Post, present
from supervisor.wire.dialects.openai_request import post_for
from supervisor.wire.output import ReplyBuilder, tally
from supervisor.wire.payload import UNDECODED, Count, Parser, objects, parse_leniently, to_json
from supervisor.wire.repair import THINK_TAGS, Transcript

_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text", "summary_text")
_PROSE_KEYS = ("text", "summary")


class _ChatFunction(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ChatToolCall(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _ChatFunction | None = None
    extra_content: dict[str, Any] | None = None


class _ChatPart(msgspec.Struct, gc=False):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_ChatPart] | None" = None
    summary: "str | list[_ChatPart] | None" = None


class _ChatDelta(msgspec.Struct, gc=False):
    content: str | list[_ChatPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    thinking: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ChatToolCall] | None = None
    function_call: _ChatFunction | None = None
    annotations: Any = None
    context: Any = None


class _ChatDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    # Qwen has this among the details, and gateways in front of Claude beside them.
    cache_creation_input_tokens: Count | None = None


class _ChatUsage(_ChatDetails, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_cache_hit_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    num_cached_tokens: Count | None = None
    prompt_tokens_details: _ChatDetails | None = None
    completion_tokens_details: _ChatDetails | None = None

    def counted(self) -> Usage:
        cached = (self.prompt_tokens_details or self).cached_tokens or self.cached_tokens
        cached = cached or self.prompt_cache_hit_tokens or self.cache_read_input_tokens
        reasoning = (self.completion_tokens_details or self).reasoning_tokens
        details = self.prompt_tokens_details or self
        written = details.cache_write_tokens or details.cache_creation_input_tokens
        return tally(
            self.prompt_tokens or self.input_tokens or 0,
            self.completion_tokens or self.output_tokens or 0,
            cached or self.num_cached_tokens or 0,
            reasoning or self.reasoning_tokens or 0,
            self.total_tokens,
            written or self.cache_creation_input_tokens or 0,
        )


class _ChatChoice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _ChatDelta | None = None
    message: _ChatDelta | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None
    usage: _ChatUsage | None = None
    error: Any = None


class _Groq(msgspec.Struct, gc=False):
    usage: _ChatUsage | None = None
    error: Any = None


class _ChatEvent(msgspec.Struct, gc=False):
    choices: list[_ChatChoice] | None = None
    usage: _ChatUsage | None = None
    error: Any = None
    x_groq: _Groq | None = None
    # MiniMax's status, and the sources of Perplexity, xAI and GLM.
    base_resp: dict[str, Any] | None = None
    citations: Any = None
    search_results: Any = None
    web_search: Any = None


_NOTHING = _ChatDelta()
_parser = Parser(_ChatEvent)
_decode = _parser.decode


class ReasoningState:
    """Gathers from one reply what the server wants back in the next turn of a tool loop:
    DeepSeek's thoughts, OpenRouter's details, Gemini's extras."""

    def __init__(self, out: ReplyBuilder) -> None:
        self.thoughts = [out.expected.thoughts]
        self._out = out
        self._details: list[tuple[dict[str, Any], dict[str, list[str]]]] = []
        self._extras: dict[str, dict[str, Any]] = {}

    def detail(self, piece: dict[str, Any]) -> None:
        # A signature covers a whole block, so the pieces of one must go back joined.
        if not (self._details and _continues(self._details[-1][0], piece)):
            self._details.append(({}, {}))
            self._out.hold_json(self._details[-1])
        fields, prose = self._details[-1]
        for key, value in piece.items():
            if key in _PROSE_KEYS and isinstance(value, str):
                prose.setdefault(key, []).append(value)
                self._out.hold(value)
            elif value not in (None, "", fields.get(key)):
                fields[key] = value
                self._out.hold_json({key: value})

    def extra(self, call_id: str, content: dict[str, Any]) -> None:
        self._extras[call_id] = content
        self._out.hold_json(content)

    def release(self) -> None:
        """Hand over what has been gathered, if the next turn will need it."""
        expected = self._out.expected
        if not (
            self._out.tools.drafts
            or (expected.tools and hosts.host_of(expected.url).wants_reasoning)
        ):
            return
        state = present(
            reasoning_content=self._out.joined(self.thoughts) or None,
            reasoning_details=[
                fields | {key: self._out.joined(pieces) for key, pieces in prose.items()}
                for fields, prose in self._details
            ],
            extra_content=self._extras or None,
        )
        self.thoughts, self._details, self._extras = [], [], {}
        if state:
            self._out.opaque(state)


def _continues(block: dict[str, Any], piece: dict[str, Any]) -> bool:
    return "data" not in piece and all(block.get(k) == piece.get(k) for k in ("type", "index"))


class OpenAI(Dialect):
    __slots__ = (
        "_callers", "_has_plain_reasoning", "_is_whole", "_messages", "_pieces", "_said",
        "_speaker", "_state",
    )  # fmt: skip

    reasoning_tags = THINK_TAGS

    def __init__(self, out: ReplyBuilder) -> None:
        super().__init__(out)
        self._state = ReasoningState(out)
        self._is_whole = False
        self._said = Transcript(out.expected.tags, out.make_room)
        self._pieces, out.on_logged = self._said.pieces, self._said.share
        # How many pieces of the text came in a `message`, or -1 if those restate it.
        self._messages = 0
        self._has_plain_reasoning = False
        # The choices that have called a tool.
        self._callers: set[int] = set()
        # The choice whose text stands in for the first one's.
        self._speaker: int | None = None

    @classmethod
    def request(cls, call: Call) -> Post:
        return post_for(call)

    @classmethod
    def lacks(cls, call: Call) -> Collection[str]:
        return hosts.host_of(call.url, call.model or "").lacks

    def event(self, name: bytes, data: bytes) -> None:
        event: _ChatEvent | None
        # `_parser.parse`, less the call, which would add a twentieth to every event.
        try:
            event = _decode(data)
        except UNDECODED:
            if data.strip() == b"[DONE]":
                self._end()
                return
            if (event := _parser.salvage(data)) is None:
                return
        if event.usage is not None:
            self._count(event.usage)
        for choice in event.choices or ():
            if choice.index:
                self._other_choice(choice.index, choice)
                continue
            if (delta := choice.delta) is None:
                delta = _NOTHING
            if (
                delta.reasoning_content
                or delta.reasoning
                or delta.reasoning_details
                or delta.reasoning_text is not None
                or delta.thinking is not None
            ):
                self._reasoning(delta)
            if type(content := delta.content) is str and content:
                self._pieces.append(content)
                self.out.text(content)
            elif content:
                self._parts(content, thinking=False)
            if (
                delta.tool_calls
                or delta.refusal
                or delta.function_call is not None
                or delta.annotations
                or delta.context is not None
            ):
                self._besides_text(delta)
            if (
                choice.finish_reason
                or choice.message is not None
                or choice.usage is not None
                or choice.error is not None
            ):
                self._close(choice)
        if (
            event.choices is None
            or event.error is not None
            or event.x_groq is not None
            or event.base_resp is not None
            or event.citations is not None
            or event.search_results is not None
            or event.web_search is not None
        ):
            self._besides_choices(event, data)

    def reply(self, data: bytes) -> None:
        self.event(b"", data)
        if self._is_whole:
            self._end()

    def _reasoning(self, delta: _ChatDelta) -> None:
        if delta.reasoning_content:
            self._state.thoughts.append(delta.reasoning_content)
        plain = delta.reasoning_content or delta.reasoning or delta.reasoning_text or delta.thinking
        if isinstance(plain, str):
            self._has_plain_reasoning = True
            self.out.reasoning(plain)
        for detail in delta.reasoning_details or ():
            self._state.detail(detail)
            prose = detail.get("text") or detail.get("summary")
            if isinstance(prose, str) and not self._has_plain_reasoning:
                self.out.reasoning(prose)

    def _parts(self, content: str | list[_ChatPart], thinking: bool) -> None:
        for part in [_ChatPart(text=content)] if isinstance(content, str) else content:
            self._parts(part.thinking or part.summary or [], thinking=True)
            is_thought = thinking or part.type in _REASONING_PARTS
            if part.text:
                (self.out.reasoning if is_thought else self._say)(part.text)
            self.out.refusal(part.refusal or "")

    def _say(self, text: str) -> None:
        self._pieces.append(text)
        self.out.text(text)

    def _besides_text(self, delta: _ChatDelta) -> None:
        if delta.refusal:
            self.out.refusal(delta.refusal)
        self._tools(0, delta)
        if delta.annotations or delta.context:
            self._sources(delta)

    def _sources(self, delta: _ChatDelta) -> None:
        sources = [note.get("url_citation", note) for note in objects(delta.annotations)]
        for context in objects(delta.context):
            sources += objects(context.get("citations"))
        for source in objects(sources):
            self.out.citation(source.get("url"), source.get("title"))

    def _tools(self, choice: int, delta: _ChatDelta) -> None:
        legacy = [_ChatToolCall(function=delta.function_call)] if delta.function_call else []
        for place, call in enumerate(delta.tool_calls or legacy):
            self._callers.add(choice)
            function, key = call.function or _ChatFunction(), (choice, call.index)
            arguments = function.arguments
            text = to_json(arguments) if isinstance(arguments, dict) else arguments or ""
            if place and function.name and call.index is None and not call.id:
                # Nothing else tells it from the call before it in the list.
                key = (choice, -len(self.out.tools.drafts))
            self.out.tool(
                None if key == (0, None) else key, call.id or "", function.name or "", text
            )
            if call.extra_content and (draft := self.out.tools.get(None)):
                self._state.extra(draft.id, call.extra_content)

    def _other_choice(self, index: int, choice: _ChatChoice) -> None:
        """Only one answer is ever asked for, but some gateways give each of its parts a choice."""
        out, delta = self.out, choice.delta or _numbered(choice.message or _NOTHING)
        is_first_done = self._is_whole or out.finish_reason or 0 in self._callers
        if delta.content and is_first_done and not (out.characters or self._speaker):
            self._speaker = index if out.finish_reason in (None, *WHOLE_FINISHES) else None
        if index == self._speaker:
            self._parts(delta.content or "", thinking=False)
        if 0 not in self._callers:
            self._tools(index, delta)
        if index in self._callers or index == self._speaker:
            self._finish(choice)

    def _close(self, choice: _ChatChoice) -> None:
        if choice.message and (choice.delta is None or choice.finish_reason):
            self._whole_message(choice.message, is_last=bool(choice.finish_reason))
        if choice.usage:
            self._count(choice.usage)
        self._finish(choice)

    def _whole_message(self, message: _ChatDelta, *, is_last: bool) -> None:
        """Read what the events before it, if there were any, have not already said."""
        out, content = self.out, message.content or ""
        has_streamed, self._is_whole = bool(out.answers or out.thoughts), True
        if not out.thoughts:
            self._reasoning(message)
        self._said.take_back()
        if not self._pieces:
            self._parts(content, thinking=False)
            self._messages = len(self._pieces)
        elif text := content if isinstance(content, str) else _text_of(content):
            self._more_text(text, is_last)
        if has_streamed:
            message.refusal = None
        self._besides_text(_numbered(message))

    def _more_text(self, text: str, is_last: bool) -> None:
        """A message states all the text so far, unless its server sends each piece as one."""
        pieces = self._pieces
        if self._messages == len(pieces):
            # Text that grows shows it by its second message. The last may sum up the pieces.
            may_restate = len(pieces) == 1 or (is_last and len(text) >= self.out.characters)
            said = "".join(pieces) if may_restate else ""
            if not (said and text.startswith(said) and (is_last or text != said)):
                self._say(text)
                self._messages += 1
                return
        self._messages = -1
        self.out.text(self._said.rest_of(text))

    def _finish(self, choice: _ChatChoice) -> None:
        if choice.finish_reason or choice.error:
            self.out.stopped(choice.finish_reason or "error")
            if self.out.finished:
                self.out.stopped(choice.native_finish_reason)
                self._state.release()
        if choice.error:
            self.out.error(choice.error)

    def _besides_choices(self, event: _ChatEvent, data: bytes) -> None:
        out, groq = self.out, event.x_groq or _Groq()
        if groq.usage:
            self._count(groq.usage)
        found = objects(event.search_results) + objects(event.web_search)
        urls = [str(page.get("url") or page.get("link") or "") for page in found]
        titles = {url: page.get("title") for url, page in zip(urls, found, strict=True)}
        # The text refers to these by their place in the list, so one that is there twice stays so.
        for listed in (event.citations, urls):
            places: Counter[str] = Counter()
            for url in listed if isinstance(listed, list) else ():
                places[str(url)] += 1
                out.citation(url, titles.get(str(url)), nth=places[str(url)])
        if error := event.error or groq.error:
            out.error(error)
        if event.base_resp and event.base_resp.get("status_code"):
            out.error({"base_resp": event.base_resp})
        if event.choices is None and b"error" in data:
            # Some servers put an error's fields at the top, with no wrapper.
            fields = parse_leniently(data)
            if "error" in (fields.get("object"), fields.get("type")):
                out.error(fields)

    def _count(self, usage: _ChatUsage) -> None:
        # Zeros after a real count are a server's filler.
        if usage.prompt_tokens or usage.counted() != Usage() or self.out.usage is None:
            self.out.count_later(usage)

    def _end(self) -> None:
        self._state.release()
        self.out.end()


def _text_of(parts: list[_ChatPart]) -> str:
    return "".join(part.text or "" for part in parts if part.type not in _REASONING_PARTS)


def _numbered(message: _ChatDelta) -> _ChatDelta:
    for index, call in enumerate(message.tool_calls or ()):
        call.index = index
    return message
