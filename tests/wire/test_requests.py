"""Addresses, params, prefills and refusals."""

import random
import re
from pathlib import Path

import pytest

from supervisor.errors import BadRequest
from supervisor.request import Request
from supervisor.wire.dialect import Call
from supervisor.wire.dialects import DIALECTS, dialect_named, register_dialect
from tests.wire.reading import read
from tests.wire.samples import ALL, JSON, SAMPLES, dump, retyped, says

HELLO = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f"}}
AZURE = "https://r.openai.azure.com"
VERTEX = "https://aiplatform.googleapis.com/v1/projects/p/locations/l"
STREAM = "m:streamGenerateContent?alt=sse"


def post(dialect, **fields):
    defaults = {"url": "http://h", "model": "m", "messages": [HELLO]}
    call = Call(**defaults | fields)
    # As in a stream, a dialect sees only what a `Request` has let through.
    Request(
        messages=[*map(as_given, call.messages)], tools=call.tools, tool_choice=call.tool_choice
    )
    return dialect_named(dialect).request(call)


def as_given(message):
    if isinstance(message, dict) and isinstance(states := message.get("opaque"), list):
        return message | {"opaque": [{"upstream": "up", "data": state} for state in states]}
    return message


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def image(url, **more):
    return user({"type": "image_url", "image_url": {"url": url, **more}})


@pytest.mark.parametrize(
    ("dialect", "base", "endpoint", "header"),
    [
        ("openai", "http://h/v1", "/chat/completions", "authorization"),
        ("openai", AZURE, "/openai/v1/chat/completions", "api-key"),
        (
            "openai",
            f"{AZURE}/openai/deployments/d",
            "/chat/completions?api-version=2025-04-01-preview",
            "api-key",
        ),
        ("openai-responses", "http://h/v1", "/responses", "authorization"),
        ("openai-responses", f"{AZURE}/openai/v1", "/responses", "api-key"),
        ("anthropic", "http://h", "/v1/messages", "x-api-key"),
        ("anthropic", "http://h/v1", "/messages", "x-api-key"),
        ("gemini", "http://h", f"/v1beta/models/{STREAM}", "x-goog-api-key"),
        ("gemini", "http://h/v1", f"/models/{STREAM}", "x-goog-api-key"),
        ("gemini", VERTEX, f"/publishers/google/models/{STREAM}", "authorization"),
        ("ollama", "http://h", "/api/chat", "authorization"),
    ],
)
def test_addresses(dialect, base, endpoint, header):
    for url in (base, f"{base}/", base + endpoint):
        sent = post(dialect, url=url, key="k")
        assert sent.url == base + endpoint
        assert sent.headers[header] == ("Bearer k" if header == "authorization" else "k")
        assert header not in post(dialect, url=url).headers


def test_azure_with_a_dated_version():
    sent = post("openai", url=f"{AZURE}?api-version=2024-02-01", key="eyJ.a.b", max_tokens=5)
    assert sent.url == f"{AZURE}/openai/deployments/m/chat/completions?api-version=2024-02-01"
    assert sent.headers == {"authorization": "Bearer eyJ.a.b"}
    assert sent.body.keys() == {"model", "messages", "stream", "max_tokens"}


@pytest.mark.parametrize("model", ["..", "a/../b", "a?b", "a#b", "a%2Fb", "a:b", "a b", "a\n"])
@pytest.mark.parametrize(
    ("dialect", "url"), [("gemini", "http://h"), ("openai", f"{AZURE}?api-version=2025")]
)
def test_a_model_cannot_alter_the_path(dialect, url, model):
    with pytest.raises(BadRequest, match=r"^model:"):
        post(dialect, url=url, model=model)


@pytest.mark.parametrize("dialect", JSON)
def test_a_missing_model(dialect):
    with pytest.raises(BadRequest, match="no model is named"):
        post(dialect, model=None)


@pytest.mark.parametrize("dialect", JSON)
def test_asking_for_a_whole_reply(dialect):
    sent = post(dialect, stream=False)
    assert sent.url.endswith("m:generateContent") or sent.body["stream"] is False
    assert "stream_options" not in sent.body


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "max_tokens"),
        ({"url": "https://api.openai.com/v1"}, "max_completion_tokens"),
        ({"url": AZURE}, "max_completion_tokens"),
        ({"model": "o3"}, "max_completion_tokens"),
        ({"params": {"max_completion_tokens": 99}}, "max_completion_tokens"),
    ],
)
def test_the_name_of_the_token_limit(fields, name):
    body = post("openai", max_tokens=5, **fields).body
    assert {key: value for key, value in body.items() if key.startswith("max")} == {name: 5}


def test_usage_is_asked_for_unless_the_server_refuses():
    assert post("openai").body["stream_options"] == {"include_usage": True}
    assert "stream_options" not in post("openai", url="https://api.mistral.ai/v1").body
    assert "stream_options" not in post("openai", params={"stream_options": False}).body


@pytest.mark.parametrize(
    ("dialect", "params", "expected"),
    [
        ("anthropic", {"seed": None, "presence_penalty": 0}, {"max_tokens": 32_000}),
        ("anthropic", {"thinking": {"budget_tokens": 50_000}}, {"max_tokens": 58_192}),
        ("anthropic", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("anthropic", {"stop": "x", "top_p": 1}, {"stop_sequences": ["x"], "top_p": 1}),
        ("anthropic", {"user": "u"}, {"metadata": {"user_id": "u"}}),
        ("openai-responses", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        (
            "gemini",
            {"top_p": 1, "generationConfig": {"topK": 2}},
            {"generationConfig": {"topP": 1, "topK": 2}},
        ),
        (
            "gemini",
            {"reasoning_effort": "low"},
            {"generationConfig": {"thinkingConfig": {"thinkingLevel": "LOW"}}},
        ),
        ("ollama", {"seed": 0, "options": {"num_ctx": 2}}, {"options": {"seed": 0, "num_ctx": 2}}),
        (
            "ollama",
            {"reasoning_effort": "none", "keep_alive": 0},
            {"think": False, "keep_alive": 0},
        ),
    ],
)
def test_params_find_their_place(dialect, params, expected):
    body = post(dialect, params=params).body
    assert {key: body[key] for key in expected} == expected


@pytest.mark.parametrize("dialect", JSON)
def test_a_providers_own_tools_join_the_requests(dialect):
    ours, theirs = post(dialect, tools=[TOOL], params={"tools": [{"search": {}}]}).body["tools"]
    assert b'"f"' in dump(ours)
    assert theirs == {"search": {}}


@pytest.mark.parametrize(
    ("dialect", "choice", "key", "expected"),
    [
        ("anthropic", TOOL, "tool_choice", {"type": "tool", "name": "f"}),
        ("anthropic", "required", "tool_choice", {"type": "any"}),
        ("anthropic", "none", "tool_choice", {"type": "none"}),
        ("openai-responses", TOOL, "tool_choice", {"type": "function", "name": "f"}),
        ("gemini", "none", "toolConfig", {"functionCallingConfig": {"mode": "NONE"}}),
        ("ollama", "none", "tools", None),
    ],
)
def test_tool_choice(dialect, choice, key, expected):
    assert post(dialect, tools=[TOOL], tool_choice=choice).body.get(key) == expected


@pytest.mark.parametrize(
    ("style", "flags", "echo"),
    [
        ("trailing", {}, ""),
        ("deepseek", {"prefix": True}, ""),
        ("mistral", {"prefix": True}, "So "),
        ("qwen", {"partial": True}, ""),
        ("vllm", {}, ""),
    ],
)
def test_prefill_styles(style, flags, echo):
    sent = post("openai", prefill="So ", prefill_style=style)
    assert sent.body["messages"] == [HELLO, {"role": "assistant", "content": "So ", **flags}]
    assert sent.echo == echo
    assert sent.body.get("continue_final_message", False) == (style == "vllm")
    assert sent.body.get("add_generation_prompt", True) == (style != "vllm")


def test_deepseek_takes_a_prefill_only_in_beta():
    sent = post("openai", url="https://api.deepseek.com/v1", prefill="a", prefill_style="deepseek")
    assert sent.url == "https://api.deepseek.com/beta/chat/completions"


def test_anthropic_is_not_sent_trailing_space_and_does_not_repeat_it():
    sent = post("anthropic", prefill="So ")
    assert sent.body["messages"][-1]["content"] == [{"type": "text", "text": "So"}]
    assert read("anthropic", says("anthropic", " far"), echo=sent.echo).result.text == "far"


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "gemini", "ollama"])
def test_a_prefill_extends_the_callers_own(dialect):
    body = post(
        dialect, messages=[HELLO, {"role": "assistant", "content": "ONE"}], prefill="TWO"
    ).body
    _, last = body.get("messages") or body["contents"]
    assert re.search(b"ONE.*TWO", dump(last))


def test_plain_sse_requests():
    sent = post("sse", url="http://h/x/?y", model=None, prompt="Hi", params={"stop": "x"})
    assert (sent.url, sent.body) == ("http://h/x/?y", {"prompt": "Hi", "stop": "x"})
    system = {"role": "system", "content": "Be brief."}
    body = post("sse", prompt="Hi", messages=[system, HELLO | {"opaque": [{}]}]).body
    assert body == {"model": "m", "messages": [system, HELLO]}


@pytest.mark.parametrize(
    ("dialect", "fields", "named"),
    [
        ("anthropic", {"params": {"seed": 0}}, "params.seed"),
        ("anthropic", {"tools": [{"type": "custom"}]}, "tools.0"),
        (
            "anthropic",
            user({"type": "input_audio", "input_audio": {"format": "wav", "data": "AA"}}),
            "audio",
        ),
        ("gemini", {"params": {"parallel_tool_calls": False}}, "parallel_tool_calls"),
        ("gemini", {"messages": [HELLO | {"audio": {"id": "a"}}]}, "audio"),
        ("gemini", user({"type": "image"}), "messages.0.content.0"),
        ("openai-responses", {"params": {"stop": "x"}}, "params.stop"),
        ("openai-responses", {"prefill": "a"}, "prefill"),
        ("ollama", {"tool_choice": TOOL}, "tool_choice"),
        ("ollama", image("http://h/a.png"), "by URL"),
        ("sse", {"tools": [TOOL]}, "tools"),
        ("sse", {"schema": {}}, "schema"),
    ],
)
def test_what_cannot_be_expressed_is_refused(dialect, fields, named):
    with pytest.raises(BadRequest, match=f"the {dialect} dialect cannot express") as refusal:
        post(dialect, **fields)
    assert named in str(refusal.value)


@pytest.mark.parametrize("dialect", JSON)
@pytest.mark.parametrize(
    ("fields", "where"),
    [
        (user("text"), "messages.0.content.0: expected"),
        (user({"type": "text", "text": 1}), "messages.0.content.0.text: expected"),
        (image("data:nonsense"), "messages.0.content.0: expected a data URL"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages.0: 'tool_call_id' is required"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [TOOL]}]},
            "messages.0.tool_calls.0: 'id'",
        ),
        ({"tools": [{"type": "function"}]}, "tools.0: 'function' is required"),
        ({"tool_choice": {"function": {}}}, "tool_choice.function: 'name' is required"),
    ],
)
def test_a_malformed_request_says_where(dialect, fields, where):
    with pytest.raises(BadRequest, match=f"^{where}"):
        post(dialect, **fields)


@pytest.mark.parametrize("dialect", ALL)
def test_a_damaged_request_raises_only_bad_request(dialect):
    rng, sample = random.Random(dialect), SAMPLES[dialect]
    messages = [
        *image("data:image/png;base64,AA")["messages"],
        read(dialect, sample.tool_turn + sample.end).message,
        {"role": "tool", "tool_call_id": "c1", "name": "weather", "content": "Rain"},
    ]
    params = {"reasoning_effort": "low", "stop": "x" if dialect != "openai-responses" else None}
    refused = 0
    for _ in range(500):
        try:
            post(
                dialect,
                messages=[retyped(message, rng) for message in messages],
                tools=[retyped(TOOL, rng)] if dialect != "sse" else None,
                params={name: retyped(value, rng) for name, value in params.items()},
            )
        except BadRequest:
            refused += 1
    assert 0 < refused < 500


def test_the_manuals_own_dialect(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "providers.md").read_text()
    [snippet] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    try:
        exec(snippet, {"__name__": "manual"})
        assert post("tokens").url == "http://h/generate"
        assert capsys.readouterr().out == "{'input': 'Hi'}\n"
        assert read("tokens", b'data: {"token":"a","last":true}\n\n').outcome == ("a", "stop")
        assert read("tokens", b'data: {"token":"a"}\n\n').outcome == ("a", "truncated")
        assert read("tokens", b"data: {\n\n").outcome == ("", "malformed")
    finally:
        DIALECTS.pop("tokens", None)


def test_a_name_is_taken_once():
    register_dialect("openai", dialect_named("openai"))
    with pytest.raises(ValueError, match="already"):
        register_dialect("openai", dialect_named("sse"))


def test_no_key_shows_in_a_call_or_a_post():
    call = Call(url="http://u:s3cret@host/v1", key="s3cret", model="m", messages=[HELLO])
    for value in (call, dialect_named("openai").request(call)):
        assert "'m'" in repr(value) and "s3cret" not in repr(value) + str(value.__rich_repr__())
