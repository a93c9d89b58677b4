"""What must hold at the doors, for any bytes from a client or from an upstream."""

import contextlib
import json

import trio

from supervisor import Config, Refused, Result
from supervisor.chunks import End
from supervisor.core.endpoint import Endpoints
from supervisor.core.plan import NO_PREFILL, Plan
from supervisor.gateway.doors import CHAT, MESSAGES, RESPONSES
from supervisor.wire.dialect import Decoder
from supervisor.wire.dialects import dialect_named
from supervisor.wire.failures import Failure
from supervisor.wire.formats.state import good_id, mark, seal
from supervisor.wire.formats.texts import LongTexts
from supervisor.wire.native import split_fields
from supervisor.wire.output import Expected, ReplyBuilder
from supervisor.wire.tap import TappedAttempt
from tests.harness.streams import BASES, upstream

FORMATS = {"chat": CHAT, "messages": MESSAGES, "responses": RESPONSES}

_UPSTREAMS = {name: upstream(dialect=name) for name in BASES}
_UPSTREAMS |= {
    f"{name}-2": upstream(dialect=name, params={"user": "u"}, drop_params=["reasoning_effort"])
    for name in ("openai", "anthropic", "openai-responses")
}
_ENDPOINTS = Endpoints(Config(upstreams=_UPSTREAMS, default="openai"))

_ITEM = {"type": "reasoning", "id": "rs_1", "encrypted_content": "e"}
_SEALED = seal([None, *({"upstream": name, "data": {"item": _ITEM}} for name in _UPSTREAMS)])
_URL = "data:image/png;base64,AAAA"
_SCHEMA = {"type": "json_schema", "schema": {"type": "object"}, "strict": True}
_TEXT = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
_CUSTOM = {"type": "custom", "name": "p", "format": {"syntax": "lark", "definition": "x: A"}}

REQUESTS = {
    "chat": {
        "messages": [
            {"role": "user", "content": [_TEXT, {"type": "image_url", "image_url": {"url": _URL}}]},
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "response_format": {"type": "json_schema", "json_schema": _SCHEMA},
        "stream_options": {"include_usage": True},
        "max_completion_tokens": 5,
    },
    "messages": {
        "system": [_TEXT],
        "messages": [
            {
                "role": "user",
                "content": [
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "a/b", "data": "A"},
                    },
                    {"type": "document", "source": {"type": "content", "content": [_TEXT]}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "abc"},
                    {"type": "thinking", "thinking": "Hm", "signature": mark("anthropic-2", "abc")},
                    {"type": "redacted_thinking", "data": _SEALED},
                    _TEXT,
                    {"type": "tool_use", "id": good_id("a", "1"), "name": "f", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": good_id("a", "1"), "content": [_TEXT]}
                ],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}, {"type": "web_search"}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "output_config": {"format": _SCHEMA, "effort": "max"},
        "metadata": {"user_id": "u"},
        "stop_sequences": [],
        "max_tokens": 5,
    },
    "responses": {
        "instructions": "Be brief",
        "input": [
            {
                "type": "additional_tools",
                "tools": [{"type": "namespace", "name": "n", "tools": [_CUSTOM]}],
            },
            {"role": "user", "content": [{"type": "input_image", "image_url": _URL}]},
            _ITEM,
            _ITEM | {"encrypted_content": _SEALED},
            {"type": "item_reference", "id": "rs_2"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]},
            {
                "type": "custom_tool_call",
                "call_id": "a",
                "name": "p",
                "namespace": "n",
                "input": "x",
            },
            {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": [_TEXT]},
            {"type": "function_call_output", "call_id": "b", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": True}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [_CUSTOM]},
        "text": {"format": _SCHEMA, "verbosity": "low"},
        "reasoning": {"effort": "low"},
        "store": False,
    },
}


def request(door, data):
    """It is sent, as JSON, or refused. Returns the upstreams that take it."""
    format, takers = FORMATS[door], []

    async def prepare(first, names):
        body = split_fields(data)
        format.writer("id", "m", 0).heed(body)
        fields = format.request.read(body, first, _UPSTREAMS, lambda key: None)
        asked = format.request(upstream=first, **fields)
        plan = Plan(asked, _ENDPOINTS, owner="a", detached=False, recover="fail", created=0)
        asked.opening()
        for name in names:
            if await plan.try_prepare(name, NO_PREFILL):
                assert isinstance(json.loads((await plan.prepare(name)).body), dict)
                takers.append(name)
        assert plan.shown_request().upstream == first
        if door == "responses" and names[0] in takers:
            asked.client_tools()

    with contextlib.suppress(Refused):
        trio.run(prepare, format.request.dialect, list(_UPSTREAMS))
    return takers


def reply(door, data):
    """Whatever an upstream sends, the relay makes events of it that are whole."""
    format = FORMATS[door]
    for way in ("streamed", "whole"):
        source, out = TappedAttempt("up", []), ReplyBuilder(Expected(upstream="up"))
        decoder = Decoder(dialect_named(format.request.dialect), out, "", 1 << 20, source=source)
        relay = format.relay(format.writer("id", "m", 0), source, is_first=len(data) % 2 == 0)
        try:
            decoder.feed(data)
            decoder.close()
            out.flush()
            out.complete()
            end = End(seq=0, status="completed", finish=out.finish_reason, usage=out.usage)
            result = Result.from_packed([*out.batch, end])
        except Failure:
            result = None
        if way == "whole":
            relay.fold()
            assert result is None or relay.whole() or relay.writer.whole_of(result)
            continue
        events = [relay.take(), *(relay.ending(result) if result else relay.hand_over())]
        for event in b"".join(events + relay.writer.say("text", "!")).split(b"\n\n")[:-1]:
            assert all(line.startswith((b"event: ", b"data: ")) for line in event.split(b"\n"))
        list(relay.issued())


def long_texts(data):
    """An event is the same again once its stand-ins are filled in. Each `@` is a long text."""
    event, texts = data.replace(b"@", b"x" * 70_000, 4), LongTexts()
    abridged, kept = texts.abridge(event)
    assert b"".join(texts.fill(abridged)) == event and kept <= len(event)
