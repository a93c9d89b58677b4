"""Phrasing a request for OpenAI's Chat Completions."""

from typing import Any
from urllib.parse import urlsplit

import msgspec

from supervisor.wire import hosts
from supervisor.wire.conversation import Turn, read_conversation
from supervisor.wire.dialect import Call, Post, overlaid, present
from supervisor.wire.repair import opening_for
from supervisor.wire.schemas import suits_strict

_PREFILL_FLAGS = {"deepseek": "prefix", "mistral": "prefix", "qwen": "partial"}
_CONTINUE_FINAL = {"continue_final_message": True, "add_generation_prompt": False}


class _ChatState(msgspec.Struct):
    """What `ReasoningState` kept of an earlier reply."""

    reasoning_content: str = ""
    reasoning_details: list[dict[str, Any]] = []
    extra_content: dict[str, dict[str, Any]] = {}


def post_for(call: Call) -> Post:
    url, headers = hosts.address(call, "/chat/completions")
    host = hosts.host_of(url, call.model or "")
    turns = read_conversation(call, None, host.ids).turns
    params = {host.renames.get(name, name): value for name, value in call.params.items()}
    wants_reasoning = host.wants_reasoning and bool(call.tools)
    body = present(
        model=call.model if hosts.names_deployment(call.url) else call.need_model(),
        messages=[_restored(turn, always_reasoning=wants_reasoning) for turn in turns],
        stream=call.stream,
        tools=call.tools,
        tool_choice=call.tool_choice,
    )
    if call.schema is not None:
        strict = suits_strict(call.schema) or None
        schema = present(name="response", schema=call.schema, strict=strict)
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if call.max_tokens:
        is_chosen = params.get("max_completion_tokens") is not None
        params["max_completion_tokens" if is_chosen else host.token_limit] = call.max_tokens

    # TOML has no null, so false also leaves it out.
    if not call.stream or params.get("stream_options") is False:
        params["stream_options"] = None
    elif host.takes_stream_options:
        body["stream_options"] = {"include_usage": True}

    echo = _add_prefill(call, turns[-1], body) if call.prefill else ""
    if call.thoughts:
        _add_thoughts(call, body)
    if call.prefill and host.prefill_path:
        url = urlsplit(url)._replace(path=host.prefill_path).geturl()
    return Post(url=url, headers=headers, body=overlaid(body, params), echo=echo)


def _restored(turn: Turn, *, always_reasoning: bool) -> dict[str, Any]:
    """The message as it was given, with its opaque state back in the vendor's own fields, and
    with ids that the server takes."""
    message = turn.without_opaque()
    if turn.answers is not None:
        message["tool_call_id"] = turn.answers.sent_id
    if turn.role != "assistant":
        return message
    states = turn.states(_ChatState)
    message |= present(
        reasoning_content="".join(state.reasoning_content for state in states) or None,
        reasoning_details=[detail for state in states for detail in state.reasoning_details],
    )
    if always_reasoning and message.get("reasoning_content") is None:
        message["reasoning_content"] = ""
    extras = {id: extra for state in states for id, extra in state.extra_content.items()}
    if turn.calls:
        fitted = {
            id(use.source): present(id=use.sent_id, extra_content=extras.get(use.id))
            for use in turn.calls
        }
        message["tool_calls"] = [call | fitted.get(id(call), {}) for call in message["tool_calls"]]
    return message


def _add_prefill(call: Call, last: Turn, body: dict[str, Any]) -> str:
    """End the messages with the answer so far. Returns what the reply will repeat."""
    text, style = call.prefill, call.prefill_style or ""
    if last.role == "assistant" and not last.calls:
        # The answer continued the caller's own prefill, and Mistral's already holds that.
        start = last.text("openai")
        text = text if style == "mistral" and text.startswith(start) else start + text
        body["messages"].pop()
    flag = {_PREFILL_FLAGS[style]: True} if style in _PREFILL_FLAGS else {}
    body["messages"].append({"role": "assistant", "content": text, **flag})
    if style == "vllm":
        body |= _CONTINUE_FINAL
    return text if style == "mistral" else ""


def _add_thoughts(call: Call, body: dict[str, Any]) -> None:
    """End the messages with a closed think block."""
    if call.prefill_style == "vllm":
        start, end = call.think_tags
        message = {"content": f"{start or opening_for(end)}\n{call.thoughts}\n{end}\n\n"}
        body |= _CONTINUE_FINAL
    else:
        # With no content, llama.cpp would think on.
        message = {"reasoning_content": call.thoughts, "content": "\n\n"}
    body["messages"].append({"role": "assistant", **message})
