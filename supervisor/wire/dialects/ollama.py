"""Ollama's native chat API."""

from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from supervisor.chunks import Usage
from supervisor.wire.conversation import Turn, in_call_order, read_conversation
from supervisor.wire.dialect import HINTS, Call, Dialect, Post, cannot, present, with_params
from supervisor.wire.framing import Framer, NdjsonFramer
from supervisor.wire.output import ReplyBuilder
from supervisor.wire.payload import Count, Parser, objects, to_json
from supervisor.wire.repair import THINK_TAGS

_NAME = "ollama"
# Anywhere else in the body, Ollama would pass over these in silence.
_OPTIONS = """
    temperature top_p top_k min_p typical_p stop seed presence_penalty frequency_penalty
    repeat_penalty repeat_last_n num_ctx num_keep num_predict num_batch num_gpu num_thread
"""
_PLACES = {name: f"options.{name}" for name in _OPTIONS.split()} | {
    "max_completion_tokens": "options.num_predict",
    "reasoning_effort": "think",
}


class _OllamaFunction(msgspec.Struct, gc=False):
    name: str = ""
    arguments: str | dict[str, Any] | None = None


class _OllamaToolCall(msgspec.Struct, gc=False):
    function: _OllamaFunction
    id: str | None = None


class _OllamaMessage(msgspec.Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_OllamaToolCall] | None = None


class _OllamaEvent(msgspec.Struct, gc=False):
    message: _OllamaMessage | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None
    error: Any = None


_parse = Parser(_OllamaEvent).parse


class Ollama(Dialect):
    reasoning_tags = THINK_TAGS

    def __init__(self, out: ReplyBuilder) -> None:
        super().__init__(out)
        self._thoughts = [out.expected.thoughts]

    @classmethod
    def request(cls, call: Call) -> Post:
        conversation, params = read_conversation(call, _NAME), dict(call.params)
        if conversation.choice == "required":
            raise cannot(_NAME, "a required tool call", "tool_choice")
        messages = [_message(turn) for turn in in_call_order(conversation.turns)]
        if call.prefill and messages[-1]["role"] == "assistant":
            messages[-1]["content"] += call.prefill
        elif call.prefill:
            messages.append({"role": "assistant", "content": call.prefill})
        elif call.thoughts:
            # With no content, the template would leave the block open.
            messages.append({"role": "assistant", "thinking": call.thoughts, "content": "\n\n"})
        tools = [] if conversation.choice == "none" else conversation.tools
        body = present(
            model=call.need_model(),
            messages=messages,
            stream=call.stream,
            tools=[{"type": "function", "function": tool.declare("parameters")} for tool in tools],
            format=_format(params.pop("response_format", None)) or call.schema,
            # Or it drops what does not fit its window, before the answer and during it.
            truncate=False,
            shift=False,
            options={"num_predict": call.max_tokens} if call.max_tokens else None,
        )
        if (effort := params.get("reasoning_effort")) in ("none", "minimal"):
            params["reasoning_effort"] = "low" if effort == "minimal" else False
        return Post(
            url=_url(call),
            headers=call.bearer(),
            body=with_params(body, params, _NAME, _PLACES),
        )

    @classmethod
    def lacks(cls, call: Call) -> Collection[str]:
        return HINTS

    @classmethod
    def framer(cls, limit: int) -> Framer:
        return NdjsonFramer(limit)

    def event(self, name: bytes, data: bytes) -> None:
        event = _parse(data)
        if event is None:
            return
        out = self.out
        if message := event.message:
            if message.thinking:
                self._thoughts.append(message.thinking)
                out.reasoning(message.thinking)
            if message.content:
                out.text(message.content)
            for call in message.tool_calls or ():
                # Calls come whole, and some versions give them all the same index.
                key, arguments = len(out.tools.drafts), call.function.arguments or {}
                text = arguments if isinstance(arguments, str) else to_json(arguments)
                out.tool(key, call.id or "", call.function.name, text)
        if isinstance(event.error, str) and event.error:
            # It has no code. A fault in the request would have had a status, so the runner died.
            out.error({"code": "server_error", "message": event.error})
        elif event.error:
            out.error(event.error)
        if event.done:
            if event.prompt_eval_count or event.eval_count:
                out.usage = Usage(event.prompt_eval_count or 0, event.eval_count or 0)
            if any(self._thoughts) and out.tools.drafts:
                out.opaque({"thinking": out.joined(self._thoughts)})
            out.stopped(event.done_reason or "stop")
            out.end()

    def reply(self, data: bytes) -> None:
        # The first line of a stream is whole JSON too, so only `done` ends a reply.
        self.event(b"", data)


def _url(call: Call) -> str:
    """A URL that was written for Ollama's OpenAI-compatible API leads to the native one too."""
    url = urlsplit(call.url)
    if url.path.rstrip("/") in ("/v1", "/v1/chat/completions"):
        call = replace(call, url=url._replace(path="").geturl())
    return call.endpoint("/api/chat")


def _format(response_format: object) -> object:
    for wanted in objects(response_format):
        for details in objects(wanted.get("json_schema")):
            return details.get("schema")
        return "json" if wanted.get("type") == "json_object" else None
    return None


def _message(turn: Turn) -> dict[str, Any]:
    for part in turn.parts:
        if part.kind != "text" and not (part.kind == "image" and part.data):
            raise part.refuse(_NAME)
    return present(
        role="system" if turn.is_system else turn.role,
        content="\n".join(part.text for part in turn.parts if part.text),
        images=[part.data for part in turn.parts if part.data],
        thinking="".join(state.thinking or "" for state in turn.states(_OllamaMessage)) or None,
        tool_calls=[
            {"id": use.id, "function": {"name": use.name, "arguments": use.parsed()}}
            for use in turn.calls
        ],
        tool_name=(turn.answers and turn.answers.name) or None,
        tool_call_id=turn.answers and turn.answers.id,
    )
