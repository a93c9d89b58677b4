"""Google's Gemini API, and the same models on Vertex AI."""

import mimetypes
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from supervisor.chunks import Usage
from supervisor.errors import BadRequest
from supervisor.wire.conversation import (
    Conversation,
    MessagePart,
    Turn,
    append_turn,
    in_call_order,
    read_conversation,
)
from supervisor.wire.dialect import HINTS, Call, Dialect, Post, present, with_params
from supervisor.wire.failures import MAX_VALUES, too_many
from supervisor.wire.finishes import meaning_of
from supervisor.wire.output import ReplyBuilder, tally
from supervisor.wire.payload import Count, Malformed, Parser, objects, to_json, updated

_NAME = "gemini"
_PLACES = {
    "temperature": "generationConfig.temperature",
    "top_p": "generationConfig.topP",
    "stop": "generationConfig.stopSequences",
    "top_k": "generationConfig.topK",
    "seed": "generationConfig.seed",
    "presence_penalty": "generationConfig.presencePenalty",
    "frequency_penalty": "generationConfig.frequencyPenalty",
}
_BUDGETS = {"none": 0, "minimal": 1024, "low": 1024, "medium": 8192, "high": 24576, "xhigh": 24576}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
# From Gemini 3 on, a call needs a signature. This is Google's stand-in for one made elsewhere.
_UNSIGNED = "skip_thought_signature_validator"
_BEFORE_3 = re.compile(r"gemini-[12]\b")
_API_KEYS, _ACCESS_TOKENS = ("AIza", "AQ."), "ya29."
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")


class _PartialArg(msgspec.Struct, gc=False, rename="camel"):
    json_path: str = ""
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None


class _FunctionCall(msgspec.Struct, gc=False, rename="camel"):
    id: str | None = None
    name: str | None = None
    args: dict[str, Any] | None = None
    partial_args: list[_PartialArg] | None = None
    will_continue: bool | None = None


class _GeminiPart(msgspec.Struct, gc=False, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None


class _GeminiContent(msgspec.Struct, gc=False):
    parts: list[_GeminiPart] | None = None


class _Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: _GeminiContent | None = None
    index: int | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: dict[str, Any] | None = None
    citation_metadata: dict[str, Any] | None = None


class _GeminiUsage(msgspec.Struct, gc=False, rename="camel"):
    prompt_token_count: Count | None = None
    candidates_token_count: Count | None = None
    thoughts_token_count: Count | None = None
    cached_content_token_count: Count | None = None
    tool_use_prompt_token_count: Count | None = None
    total_token_count: Count | None = None

    def counted(self) -> Usage:
        prompt = (self.prompt_token_count or 0) + (self.tool_use_prompt_token_count or 0)
        thoughts = self.thoughts_token_count or 0
        output = (self.candidates_token_count or 0) + thoughts
        total = self.total_token_count
        if self.prompt_token_count is None and total:
            prompt = max(prompt, total - output)
        return tally(prompt, output, self.cached_content_token_count or 0, thoughts, total)


class _Feedback(msgspec.Struct, gc=False, rename="camel"):
    block_reason: str | None = None


class _GeminiEvent(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _GeminiUsage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


class _GeminiState(msgspec.Struct):
    """A signature of the text or of a `call`. `echo_id` says that Gemini made the call's id."""

    signature: str | None = None
    call: str | None = None
    echo_id: bool = False


# Without `alt=sse`, the events come as one array.
_parse = Parser[_GeminiEvent | list[_GeminiEvent]](_GeminiEvent | list[_GeminiEvent]).parse


class _ArgumentsByPath:
    """Tool arguments that Vertex AI sends as values at JSON paths, instead of as JSON text."""

    def __init__(self) -> None:
        self._values: dict[str, object] = {}
        self._strings: dict[str, list[str]] = {}
        self._steps = 0

    def add(self, path: str, value: object) -> None:
        """Set a value. Strings at one path are pieces of one string."""
        if path not in self._values:
            self._steps += path.count(".") + path.count("[") + 1
            if self._steps > MAX_VALUES:
                raise too_many("a call that is sent by paths", MAX_VALUES, "steps")
        self._values[path] = value
        if isinstance(value, str):
            self._strings.setdefault(path, []).append(value)

    def build(self) -> dict[str, Any]:
        """The arguments. Raises `Malformed` if the paths do not describe one object."""
        root: dict[str, Any] = {}
        for path, value in self._values.items():
            steps = _steps(path)
            leaf = "".join(self._strings[path]) if isinstance(value, str) else value
            node: Any = root
            for step, following in zip(steps, [*steps[1:], None], strict=True):
                child = leaf if following is None else [] if isinstance(following, int) else {}
                node = _enter(node, step, child)
        return root


def _steps(path: str) -> list[str | int]:
    steps: list[str | int] = []
    position = 1
    while match := _STEP.match(path, position):
        steps.append(int(match[2]) if match[2] else match[1] or match[3] or match[4] or "")
        position = match.end()
    if not steps or position != len(path):
        raise Malformed
    return steps


def _enter(node: object, step: str | int, child: object) -> object:
    if isinstance(node, dict) and isinstance(step, str):
        return node.setdefault(step, child)
    # Lists fill in order, so a huge index cannot be made to claim memory.
    if isinstance(node, list) and isinstance(step, int) and step <= len(node):
        if step == len(node):
            node.append(child)
        return node[step]
    raise Malformed


class Gemini(Dialect):
    def __init__(self, out: ReplyBuilder) -> None:
        super().__init__(out)
        self._calls = 0
        self._usage = _GeminiUsage()
        self._partial: _ArgumentsByPath | None = None

    @classmethod
    def request(cls, call: Call) -> Post:
        conversation, params, url = read_conversation(call, _NAME), dict(call.params), _url(call)
        is_old = bool(_BEFORE_3.search(url))
        system = [
            text for turn in conversation.turns if turn.is_system and (text := turn.text(_NAME))
        ]
        contents = _contents(conversation.turns, is_old)
        if call.prefill:
            append_turn(contents, "model", "parts", [{"text": call.prefill}])
        functions = [tool.declare("parametersJsonSchema") for tool in conversation.tools]
        config = present(
            maxOutputTokens=call.max_tokens,
            responseMimeType=None if call.schema is None else "application/json",
            responseJsonSchema=call.schema,
            thinkingConfig=_thinking(params.pop("reasoning_effort", None), is_old),
        )
        body = {"contents": contents} | present(
            systemInstruction={"parts": [{"text": text} for text in system]} if system else None,
            tools=[{"functionDeclarations": functions}] if functions else None,
            toolConfig=_tool_config(conversation),
            generationConfig=config or None,
        )
        key = call.key or ""
        in_project = "/projects/" in urlsplit(url).path
        is_oauth = key.startswith(_ACCESS_TOKENS) or (in_project and not key.startswith(_API_KEYS))
        headers = {"x-goog-api-key": key} if key and not is_oauth else call.bearer()
        return Post(url=url, headers=headers, body=with_params(body, params, _NAME, _PLACES))

    @classmethod
    def lacks(cls, call: Call) -> Collection[str]:
        has_effort = str(call.params.get("reasoning_effort")) in _BUDGETS
        return (HINTS - {"strict"}).union(() if has_effort else ["reasoning_effort"])

    def event(self, name: bytes, data: bytes) -> None:
        parsed = _parse(data)
        if isinstance(parsed, _GeminiEvent):
            self._read(parsed)
        else:
            for event in parsed or ():
                self._read(event)

    def reply(self, data: bytes) -> None:
        # An array of events can be whole JSON and still lack its finish reason.
        self.event(b"", data)

    def _read(self, event: _GeminiEvent) -> None:
        out = self.out
        if (usage := event.usage_metadata) is not None:
            if usage.prompt_token_count is not None:
                self._usage = usage
                out.count_later(usage)
            elif usage != _GeminiUsage():
                self._usage = updated(self._usage, usage)
                out.count_later(self._usage)
        for candidate in event.candidates or ():
            if candidate.index:
                continue
            for part in (candidate.content and candidate.content.parts) or ():
                if part.text:
                    (out.reasoning if part.thought else out.text)(part.text)
                if part.function_call is not None:
                    self._call(part.function_call, part.thought_signature)
                elif part.thought_signature:
                    out.opaque({"signature": part.thought_signature})
            if candidate.grounding_metadata or candidate.citation_metadata:
                self._cite(candidate.grounding_metadata or {}, candidate.citation_metadata or {})
            if reason := candidate.finish_reason:
                self._finish(reason, candidate.finish_message)
        if event.prompt_feedback and (reason := event.prompt_feedback.block_reason):
            out.finish("content_filter", reason)
        if event.error:
            out.error(event.error)

    def _call(self, call: _FunctionCall, signature: str | None) -> None:
        out = self.out
        if call.name:
            self._calls += 1
            self._partial = _ArgumentsByPath()
            out.tool(self._calls, call.id or "", call.name)
        if (draft := out.tools.get(self._calls)) is None or self._partial is None:
            if call.args or call.partial_args:
                raise Malformed
            return
        if signature or call.id:
            echo_id = call.id == draft.id or None
            out.opaque(present(call=draft.id, signature=signature, echo_id=echo_id))
        for arg in call.partial_args or ():
            values = (arg.string_value, arg.number_value, arg.bool_value)
            self._partial.add(arg.json_path, next((v for v in values if v is not None), None))
            out.hold_json([arg.json_path, arg.string_value])
        if not call.will_continue:
            partial, self._partial = self._partial, None
            out.tool(self._calls, arguments=to_json(call.args or partial.build()))

    def _cite(self, grounding: dict[str, Any], recited: dict[str, Any]) -> None:
        chunks = objects(grounding.get("groundingChunks"))
        sources = [source for chunk in chunks for source in objects([*chunk.values()])]
        sources += objects(recited.get("citationSources") or recited.get("citations"))
        for source in sources:
            self.out.citation(source.get("uri"), source.get("title"))

    def _finish(self, reason: str, message: str | None) -> None:
        if meaning_of(reason) is None:
            return
        if (partial := self._partial) is not None:
            # Left open, so that the call cannot pass for a whole one.
            self._partial = None
            self.out.tool(self._calls, arguments=to_json(partial.build())[:-1])
        self.out.stopped(reason, message)


def _url(call: Call) -> str:
    url = urlsplit(call.url)
    base, model = url.path.rstrip("/"), (call.model or "").removeprefix("models/")
    if full := re.fullmatch(r"(.*)/([^/:]+):(?:streamG|g)enerateContent", base):
        base, model = full[1], model or full[2]
    else:
        is_vertex = (url.hostname or "").endswith("aiplatform.googleapis.com")
        base = base.removesuffix("/models")
        if not re.search(r"/v\d+(alpha|beta)?\d*(/|$)", base):
            base += "/v1beta1" if is_vertex else "/v1beta"
        if (is_vertex or "/projects/" in base) and "/publishers/" not in base:
            base += "/publishers/google"
        base += "/models"
    model = replace(call, model=model).model_in_path()
    method = "streamGenerateContent" if call.stream else "generateContent"
    query = [pair for pair in url.query.split("&") if pair and not pair.startswith("alt=")]
    query += ["alt=sse"] if call.stream else []
    path = f"{base}/{model}:{method}"
    return url._replace(path=path, query="&".join(query), fragment="").geturl()


def _thinking(effort: object, is_old: bool) -> dict[str, Any] | None:
    if effort is None:
        return None
    if not isinstance(effort, str) or effort not in _BUDGETS:
        raise BadRequest(f"params.reasoning_effort: gemini takes {', '.join(_BUDGETS)}")
    if is_old or effort == "none":
        return {"thinkingBudget": _BUDGETS[effort]}
    return {"thinkingLevel": effort.upper()}


def _tool_config(conversation: Conversation) -> dict[str, Any] | None:
    mode = _MODES.get(conversation.choice or "")
    if mode in (None, "AUTO") and any(tool.strict for tool in conversation.tools):
        mode = "VALIDATED"
    config = present(mode=mode, allowedFunctionNames=conversation.forced and [conversation.forced])
    return {"functionCallingConfig": config} if config else None


def _contents(turns: list[Turn], is_old: bool) -> list[dict[str, Any]]:
    contents: list[dict[str, Any]] = []
    echoed: set[str | None] = set()
    for turn in in_call_order(turns):
        if turn.role == "assistant":
            echoed.update(state.call for state in turn.states(_GeminiState) if state.echo_id)
            append_turn(contents, "model", "parts", _model_parts(turn, echoed, is_old))
        elif (use := turn.answers) is not None:
            if not use.name:
                raise BadRequest(f"{turn.where}.tool_call_id: no earlier tool call has this id")
            response = present(
                id=use.id if use.id in echoed else None,
                name=use.name,
                response={"output": "".join(part.text for part in turn.parts)},
                parts=[_part(part) for part in turn.parts if part.kind != "text"],
            )
            append_turn(contents, "user", "parts", [{"functionResponse": response}])
        elif turn.role == "user":
            append_turn(contents, "user", "parts", [_part(part) for part in turn.parts])
    return contents


def _model_parts(turn: Turn, echoed: set[str | None], is_old: bool) -> list[dict[str, Any]]:
    signed = {state.call: state.signature for state in turn.states(_GeminiState) if state.signature}
    parts = [_part(part) for part in turn.parts]
    if parts and None in signed:
        parts[-1]["thoughtSignature"] = signed[None]
    if turn.calls and not is_old:
        signed.setdefault(turn.calls[0].id, _UNSIGNED)
    for use in turn.calls:
        call = present(id=use.id if use.id in echoed else None, name=use.name, args=use.parsed())
        parts.append(present(functionCall=call, thoughtSignature=signed.get(use.id)))
    return parts


def _part(part: MessagePart) -> dict[str, Any]:
    if part.kind == "text":
        return {"text": part.text}
    if not (part.data or (part.kind == "image" and part.url)):
        raise part.refuse(_NAME)
    if part.data:
        return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
    # The built-in table, since `guess_type` would read files.
    media_type = mimetypes.types_map.get("." + part.url.partition("?")[0].rpartition(".")[2])
    return {"fileData": present(fileUri=part.url, mimeType=media_type)}
