"""The second turn of a tool loop, checked against each vendor's own SDK."""

import collections.abc
import copy
import types
import typing

import ollama._types
import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from google.genai import types as genai
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from supervisor.wire.dialect import Call
from supervisor.wire.dialects import dialect_named
from tests.wire.reading import read
from tests.wire.samples import JSON, SAMPLES, chat, chat_tool, dump, item, typed

PIXEL = "iVBORw0KGgo="
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}


def second_turn(dialect, reply=None, **fields):
    sample = SAMPLES[dialect]
    reading = read(dialect, (reply or sample.tool_turn) + sample.end)
    call = Call(
        url="http://up.example",
        model="m",
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Here?"}, IMAGE]},
            reading.message,
            *(
                {"role": "tool", "tool_call_id": c.id, "content": "Rain"}
                for c in reading.result.tool_calls
            ),
        ],
        tools=[{"type": "function", "function": TOOL}],
        schema=SCHEMA,
        max_tokens=50,
        **fields,
    )
    before = copy.deepcopy(call)
    body = dialect_named(dialect).request(call).body
    assert call == before
    return body


def fits(value, shape) -> bool:
    """Whether `value` is of the type `shape`, with no key that a TypedDict does not name."""
    origin, args = typing.get_origin(shape), typing.get_args(shape)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, args[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, arg) for arg in args)
    if origin is typing.Literal:
        return value in args
    if typing_extensions.is_typeddict(shape):
        hints = typing_extensions.get_type_hints(shape, include_extras=True)
        required = {k for k, hint in hints.items() if typing.get_origin(hint) is typing.Required}
        if not (isinstance(value, dict) and required <= value.keys() <= hints.keys()):
            return False
        return all(fits(item, hints[key]) for key, item in value.items())
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(fits(item, args[1]) for item in value.values())
    if origin is not None:
        return isinstance(value, list) and all(fits(item, args[0]) for item in value)
    return isinstance(value, int | float if shape is float else shape)


def fits_gemini(body) -> bool:
    # The SDK has no model of the whole body, but its models of the parts forbid unknown keys.
    models = {
        "contents": genai.Content,
        "systemInstruction": genai.Content,
        "tools": genai.Tool,
        "toolConfig": genai.ToolConfig,
        "generationConfig": genai.GenerationConfig,
    }
    try:
        for key, value in body.items():
            for part in value if isinstance(value, list) else [value]:
                models[key].model_validate(part)
    except (KeyError, ValueError):
        return False
    return True


def fits_ollama(body) -> bool:
    # The SDK drops keys that it does not know, so a body fits if it comes through unchanged.
    body = copy.deepcopy(body)
    # The server's own types have these and the two ids, which this SDK lacks.
    del body["truncate"], body["shift"]
    try:
        for message in body["messages"]:
            message.pop("tool_call_id", None)
            for call in message.get("tool_calls", ()):
                del call["id"]
        messages = [
            ollama.Message(
                **m | {"images": [ollama.Image(value=i) for i in m.get("images", ())] or None}
            )
            for m in body["messages"]
        ]
        parts = {"messages": messages, "options": ollama.Options(**body["options"])}
        request = ollama._types.ChatRequest(**body | parts)
    except ValueError:
        return False
    return request.model_dump(exclude_none=True, warnings=False) == body


CHECKS = {
    "openai": lambda body: fits(body, CompletionCreateParamsStreaming),
    "openai-responses": lambda body: fits(body, ResponseCreateParamsStreaming),
    "anthropic": lambda body: fits(body, MessageCreateParamsStreaming),
    "gemini": fits_gemini,
    "ollama": fits_ollama,
}
SAMPLING = {"temperature": 0.5, "top_p": 0.9}
MORE_SAMPLING = {"stop": "x", "seed": 1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
CALLER = {"user": "u", "parallel_tool_calls": False}
PARAMS = {
    "openai": SAMPLING | MORE_SAMPLING | CALLER,
    "openai-responses": SAMPLING | CALLER,
    "anthropic": {"stop": "x"} | CALLER,
    "gemini": SAMPLING | MORE_SAMPLING,
    "ollama": SAMPLING | MORE_SAMPLING,
}
FORCED = {"type": "function", "function": {"name": "weather"}}
# Reasoning that goes back is an extension, which OpenAI's own types do not have.
PLAIN_REPLIES = {"openai": chat_tool(0, "c1", "weather", "{}")}


@pytest.mark.parametrize(
    ("dialect", "choice"),
    [(d, c) for d in JSON for c in ("auto", "required", FORCED) if d != "ollama" or c == "auto"],
)
def test_the_body_fits_the_vendors_types(dialect, choice):
    params = PARAMS[dialect] | {"reasoning_effort": "low"}
    body = second_turn(dialect, PLAIN_REPLIES.get(dialect), tool_choice=choice, params=params)
    assert CHECKS[dialect](body)
    for needed in ("Be brief.", "Here?", PIXEL, "Rain", "The forecast", ": 50", '"city"'):
        assert needed.encode() in dump(body)
    assert b"opaque" not in dump(body)


@pytest.mark.parametrize("dialect", JSON)
def test_the_check_can_fail(dialect):
    body = second_turn(dialect, PLAIN_REPLIES.get(dialect))
    key = next(key for key in ("messages", "input", "contents") if key in body)
    assert CHECKS[dialect](body)
    assert not CHECKS[dialect](body | {"novel": 1})
    for wrong in ({"novel": 1}, {"role": 5}):
        assert not CHECKS[dialect](body | {key: [body[key][0] | wrong]})


def test_anthropic_thinking_goes_back_in_its_place():
    _, assistant, results = second_turn("anthropic")["messages"]
    assert assistant["content"] == SAMPLES["anthropic"].whole["content"]
    assert results["content"][0]["tool_use_id"] == "c1"


def test_gemini_signatures_go_back_on_their_calls():
    _, model, results = second_turn("gemini", SAMPLES["gemini"].tool_turn * 2)["contents"]
    call = {
        "functionCall": {"name": "weather", "args": {"city": "Oslo"}},
        "thoughtSignature": "c2ln",
    }
    assert model["parts"] == [{"text": "Looking.Looking."}, call, call]
    answer = {"functionResponse": {"name": "weather", "response": {"output": "Rain"}}}
    assert results["parts"] == [answer, answer]


def test_gemini_gets_its_own_ids_back_and_a_stand_in_for_a_missing_signature():
    reply = SAMPLES["gemini"].tool_turn.replace(b'}, "thoughtSignature": "c2ln"', b', "id": "g1"}')
    _, model, results = second_turn("gemini", reply)["contents"]
    assert model["parts"][1]["thoughtSignature"] == "skip_thought_signature_validator"
    assert model["parts"][1]["functionCall"]["id"] == "g1"
    assert results["parts"][0]["functionResponse"]["id"] == "g1"


def test_responses_reasoning_goes_back_with_the_items_that_followed_it():
    items = second_turn("openai-responses")["input"][2:]
    assert [item.get("id") for item in items] == ["rs_1", "msg_1", "fc_1", None]
    assert items[0]["encrypted_content"] == "c2ln"
    assert items[2]["call_id"] == items[3]["call_id"] == "c1"


def test_responses_reasoning_that_led_nowhere_stays_behind():
    reply = item("done", 0, type="reasoning", id="rs_1", summary=[]) + typed("response.incomplete")
    assert [item["role"] for item in second_turn("openai-responses", reply)["input"]] == [
        "system",
        "user",
    ]


@pytest.mark.parametrize(
    ("dialect", "key"), [("openai", "reasoning_content"), ("ollama", "thinking")]
)
def test_plain_reasoning_goes_back_only_in_a_tool_loop(dialect, key):
    assert second_turn(dialect)["messages"][2][key] == "Hm."
    thought = SAMPLES[dialect].tool_turn.splitlines(keepends=True)[0]
    assert key not in second_turn(dialect, thought)["messages"][2]


def test_openrouter_details_go_back_joined():
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    pieces = [
        text | {"text": "H", "signature": ""},
        text | {"text": "m."},
        text | {"signature": "s"},
    ]
    reply = b"".join(chat(reasoning_details=[piece]) for piece in [*pieces, sealed, sealed])
    message = second_turn("openai", reply + chat_tool(0, "c1", "weather"))["messages"][2]
    assert message["reasoning_details"] == [
        text | {"text": "Hm.", "signature": "s"},
        sealed,
        sealed,
    ]


def test_gemini_signatures_go_back_through_its_openai_endpoint():
    extra = {"google": {"thought_signature": "c2ln"}}
    message = second_turn("openai", chat_tool(None, "", "weather", extra_content=extra))[
        "messages"
    ][2]
    assert message["tool_calls"][0]["extra_content"] == extra
