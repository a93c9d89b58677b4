"""The vendors' SDKs at the three doors, and what each makes of a reply, in one shape."""

import contextlib
import json

import anthropic
import attrs
import openai
import trio
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.gateway.door import AUTH, HELLO

DOORS = ("chat", "messages", "responses")
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
DIALECT_OF = {"chat": "openai", "messages": "anthropic", "responses": "openai-responses"}
UPSTREAM_OF = DIALECT_OF | {"chat": "mock"}
ERRORS = (openai.APIError, anthropic.APIError)

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {
    "chat": {"type": "function", "function": {"name": "weather", "parameters": _PARAMETERS}},
    "messages": {"name": "weather", "input_schema": _PARAMETERS},
    "responses": {"type": "function", "name": "weather", "parameters": _PARAMETERS},
}


def body_for(door, history=HELLO, **fields):
    limit = {"max_tokens": 1000} if door == "messages" else {}
    return {"input" if door == "responses" else "messages": list(history), **limit, **fields}


def post(door, name, headers=None, history=HELLO, **fields):
    body = body_for(name, history, **fields)
    return door.request("POST", PATHS[name], headers=AUTH | (headers or {}), json=body)


def parsed(arguments):
    try:
        return json.loads(arguments or "{}") or {}
    except ValueError:
        return arguments


@attrs.frozen(kw_only=True)
class Heard:
    """`turn` is what to append to the history. `calls` are ids, names and arguments."""

    reply: object
    turn: list
    text: str
    reasoning: str
    refusal: str = ""
    calls: list
    usage: tuple | None
    is_cut: bool


class Sdks:
    """Methods block. One pair of clients serves a test, as making them is slow."""

    def __init__(self, url, token):
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=token, max_retries=0)

    def ask(self, door, model, history=HELLO, **fields):
        streamed = fields.pop("stream", True)
        return getattr(self, f"_{door}")(streamed, body_for(door, history, model=model, **fields))

    def _chat(self, streamed, fields):
        if streamed:
            # The helper around this would refuse an answer that was cut short.
            state = ChatCompletionStreamState()
            options = {"stream": True, "stream_options": {"include_usage": True}}
            for chunk in self.openai.chat.completions.create(**fields, **options):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**fields)
        [choice] = reply.choices
        message, usage = choice.message, reply.usage
        assert message.role == "assistant"
        # Most clients keep only what OpenAI itself would have sent.
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        turn = {"role": "assistant", "content": message.content}
        if calls:
            turn["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in calls
            ]
        return Heard(
            reply=reply,
            turn=[turn],
            text=message.content or "",
            reasoning=getattr(message, "reasoning_content", None) or "",
            refusal=message.refusal or "",
            calls=[(id, name, parsed(arguments)) for id, name, arguments in calls],
            usage=usage and (usage.prompt_tokens, usage.completion_tokens),
            is_cut=choice.finish_reason == "length",
        )

    def _messages(self, streamed, fields):
        if streamed:
            with self.anthropic.messages.stream(**fields) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.anthropic.messages.create(**fields)
        blocks, usage = reply.content, reply.usage
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        content = [b.model_dump(exclude_none=True, exclude={"parsed_output"}) for b in blocks]
        return Heard(
            reply=reply,
            turn=[{"role": "assistant", "content": content}],
            text="".join(block.text for block in blocks if block.type == "text"),
            reasoning="".join(block.thinking for block in blocks if block.type == "thinking"),
            calls=[(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"],
            usage=(usage.input_tokens + cached, usage.output_tokens),
            is_cut=reply.stop_reason == "max_tokens",
        )

    def _responses(self, streamed, fields):
        if streamed:
            with self.openai.responses.stream(**fields) as stream:
                *_, last = stream
            reply = last.response
        else:
            reply = self.openai.responses.create(**fields)
        assert reply.status in ("completed", "incomplete")
        items = [item.to_dict(exclude_none=True, warnings=False) for item in reply.output]
        parts = [
            (item["type"], part)
            for item in items
            if item["type"] in ("message", "reasoning")
            for part in item.get("summary", []) + item.get("content", [])
        ]
        calls = [item for item in items if item["type"] == "function_call"]
        return Heard(
            reply=reply,
            turn=items,
            text=reply.output_text,
            reasoning="".join(part["text"] for kind, part in parts if kind == "reasoning"),
            refusal="".join(part.get("refusal", "") for _, part in parts),
            calls=[(c["call_id"], c["name"], parsed(c["arguments"])) for c in calls],
            usage=reply.usage and (reply.usage.input_tokens, reply.usage.output_tokens),
            is_cut=reply.status == "incomplete",
        )


def results_for(door, heard, text="Rain"):
    """What to append to the history, to answer the calls that were `heard`."""
    ids = [id for id, _, _ in heard.calls]
    if door == "chat":
        return [{"role": "tool", "tool_call_id": id, "content": text} for id in ids]
    if door == "responses":
        return [{"type": "function_call_output", "call_id": id, "output": text} for id in ids]
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id in ids]
    return [{"role": "user", "content": blocks}]


@contextlib.asynccontextmanager
async def open_sdks(url, token):
    """Gives `Sdks.ask` as an async function, with the clients as its attribute `sdks`."""
    sdks = Sdks(url, token)

    async def ask(*args, **fields):
        return await trio.to_thread.run_sync(lambda: sdks.ask(*args, **fields))

    ask.sdks = sdks
    with sdks.openai, sdks.anthropic:
        yield ask
