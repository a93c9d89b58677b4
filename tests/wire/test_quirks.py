"""What is particular to one provider's replies."""

import json

import pytest

from supervisor.chunks import Usage
from tests.wire.reading import read, start
from tests.wire.samples import (
    DONE,
    SAMPLES,
    block,
    candidate,
    chat,
    chat_tool,
    data,
    dump,
    item,
    typed,
)


def test_mistral_content_lists():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    result = read("openai", chat("stop", content=[thinking, {"type": "text", "text": "a"}])).result
    assert (result.reasoning, result.text) == ("Hm.", "a")


def test_reasoning_sent_twice_is_read_once():
    for twin in ({"content": "<think>Hm.</think>"}, {"reasoning": "Hm."}):
        assert (
            read("openai", chat("stop", reasoning_content="Hm.", **twin)).result.reasoning == "Hm."
        )


@pytest.mark.parametrize(("total", "output"), [(35, 25), (30, 20), (None, 20)])
def test_reasoning_tokens_are_counted_once(total, output):
    usage = {
        "prompt_tokens": 10,
        "completion_tokens": 20,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    for event in ({"usage": usage}, {"x_groq": {"usage": usage}}):
        assert read("openai", data(event)).out.usage == Usage(10, output, 4, 5)


def test_anthropic_usage_is_overwritten_field_by_field():
    first = {"input_tokens": 1, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 4}
    body = typed("message_start", message={"usage": first})
    body += typed("message_delta", usage={"output_tokens": 9, "input_tokens": None})
    assert read("anthropic", body).out.usage == Usage(7, 9, 2, cache_write_tokens=4)


@pytest.mark.parametrize(
    ("dialect", "ending", "transient"),
    [
        ("openai", chat("error"), True),
        ("openai", chat("insufficient_system_resource"), True),
        ("openai", chat("stop") + data({"error": {"code": 502}}), True),
        ("openai", data({"choices": [{"finish_reason": "error", "error": {"code": 400}}]}), False),
        ("openai", data({"x_groq": {"error": "over capacity"}}), False),
        ("openai", data({"object": "error", "message": "no", "code": 400}), False),
        ("anthropic", typed("error", error={"type": "overloaded_error"}), True),
        ("gemini", data(candidate(finishReason="MALFORMED_FUNCTION_CALL")), False),
        ("openai-responses", data({"type": "error", "code": "rate_limit_exceeded"}), True),
        (
            "openai-responses",
            typed("response.failed", response={"error": {"code": "server_error"}}),
            True,
        ),
    ],
)
def test_endings_that_are_errors(dialect, ending, transient):
    reading = read(dialect, SAMPLES[dialect].text("a") + ending + DONE)
    assert (reading.outcome, reading.failure.transient) == (("a", "upstream"), transient)


@pytest.mark.parametrize(
    ("dialect", "ending", "finish"),
    [
        ("openai", DONE, "stop"),
        ("openai", chat("model_length"), "length"),
        ("openai", chat("novel"), "other"),
        ("anthropic", typed("message_delta", delta={"stop_reason": "refusal"}), "content_filter"),
        ("anthropic", typed("message_delta", delta={"stop_reason": "pause_turn"}), "other"),
        ("gemini", data(candidate(finishReason="RECITATION")), "content_filter"),
        ("gemini", data({"promptFeedback": {"blockReason": "OTHER"}}), "content_filter"),
        ("ollama", dump({"done": True, "done_reason": "length"}), "length"),
        ("ollama", dump({"done": True, "done_reason": "unload"}), "other"),
        (
            "openai-responses",
            typed(
                "response.incomplete",
                response={"incomplete_details": {"reason": "max_output_tokens"}},
            ),
            "length",
        ),
    ],
)
def test_finishes(dialect, ending, finish):
    assert read(dialect, SAMPLES[dialect].text("a") + ending).outcome == ("a", finish)


@pytest.mark.parametrize(
    ("dialect", "ending"),
    [
        ("openai", chat("length")),
        ("anthropic", typed("message_delta", delta={"stop_reason": "max_tokens"})),
        ("gemini", data(candidate(finishReason="MAX_TOKENS"))),
        ("openai-responses", typed("response.incomplete")),
    ],
)
def test_a_call_cut_by_the_limit_is_not_complete(dialect, ending):
    [call] = read(dialect, SAMPLES[dialect].half_call + ending).result.tool_calls
    assert not call.complete


def test_other_shapes_of_a_chat_tool_call():
    for event in (chat(function_call={"name": "f"}), chat_tool(0, "a", "f", {})):
        assert read("openai", event + chat("function_call")).calls == [("f", "{}")]


def test_refusals():
    responses = typed("response.refusal.delta", delta="No.") + typed("response.completed")
    assert read("openai-responses", responses).result.refusal == "No."
    assert read("openai", chat("stop", refusal="No.")).result.refusal == "No."


def test_responses_arguments_that_come_only_when_done():
    body = item("added", 0, type="function_call", call_id="a", name="f")
    body += typed("response.function_call_arguments.done", output_index=0, arguments='{"x":1}')
    body += item("done", 0, type="function_call", call_id="a", name="f", arguments='{"x":1}')
    assert read("openai-responses", body + typed("response.completed")).calls == [("f", '{"x":1}')]


def test_a_servers_own_tool_is_state_and_not_a_call():
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    body = block(0, use, {"partial_json": '{"q":1}'}) + SAMPLES["anthropic"].end
    result = read("anthropic", body).result
    assert result.tool_calls == []
    assert result.opaque[0].data["item"] == use | {"input": {"q": 1}}


def test_state_that_is_held_back_counts_against_the_output_limit():
    decoder, out = start("anthropic")
    decoder.feed(typed("content_block_start", index=0, content_block={"type": "thinking"}))
    decoder.feed(typed("content_block_delta", index=0, delta={"signature": "x" * 1000}))
    assert out.size > 1000


def partial_call(*args):
    calls = [{"name": "f"}, *({"partialArgs": [arg]} for arg in args)]
    parts = [{"functionCall": call | {"willContinue": True}} for call in calls]
    return read("gemini", data(candidate(*parts, {"functionCall": {}}, finishReason="STOP")))


def test_vertex_partial_arguments():
    [(_, arguments)] = partial_call(
        {"jsonPath": "$.to.city", "stringValue": "Os"},
        {"jsonPath": "$.to.city", "stringValue": "lo"},
        {"jsonPath": "$.days[0]", "numberValue": 0},
        {"jsonPath": "$.days[1]['a b']", "boolValue": False},
        {"jsonPath": "$.note", "nullValue": None},
    ).calls
    expected = {"to": {"city": "Oslo"}, "days": [0, {"a b": False}], "note": None}
    assert json.loads(arguments) == expected


@pytest.mark.parametrize("path", ["$", "$[0]", "$.a[999999999]", "$.a["])
def test_vertex_paths_that_make_no_sense(path):
    assert partial_call({"jsonPath": path, "numberValue": 1}).failure.reason == "malformed"


def test_a_gemini_array_needs_its_finish_reason():
    events = [candidate({"text": "a"}), candidate({"text": "b"}, finishReason="STOP")]
    assert read("gemini", dump(events), content_type="application/json").outcome == ("ab", "stop")
    assert read("gemini", dump(events[:1]), content_type="application/json").outcome == (
        "a",
        "truncated",
    )


def test_plain_sse_text_is_exactly_as_sent():
    body = b'data: <think>\n\ndata:  a \ndata:\ndata: {"error":1}\n\nevent: ping\ndata: x\n\n'
    body += b"event: message\ndata: {\n\n" + DONE
    assert read("sse", body).outcome == ('<think> a \n\n{"error":1}{', "stop")
    assert read("sse", b'{"a": 1}', content_type="application/json").outcome == ('{"a": 1}', "stop")


def test_responses_items_that_overlap_are_read_once():
    body = typed("response.reasoning_text.delta", output_index=0, delta="Hm.")
    body += SAMPLES["openai-responses"].text("a")
    body += item("done", 1, type="message", content=[{"text": "a"}])
    body += item("done", 0, type="reasoning", content=[{"text": "Hm."}])
    body += item("done", 2, type="message", content=[{"text": "b"}])
    result = read("openai-responses", body).result
    assert (result.reasoning, result.text) == ("Hm.", "a\n\nb")
