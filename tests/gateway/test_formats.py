"""Three doors over six dialects, as the vendors' SDKs see them."""

import functools
import itertools
import json
import os

import pytest
import trio

from supervisor.testing import (
    MockUpstream,
    call_tool,
    cut,
    http_error,
    raw,
    respond,
    say,
    stall,
    think,
    usage,
)
from supervisor.testing.dialects import dialect_for
from tests.gateway.door import HELLO, TOKEN, events, head, read_until
from tests.gateway.sdks import (
    DIALECT_OF,
    DOORS,
    ERRORS,
    PATHS,
    UPSTREAM_OF,
    WEATHER,
    body_for,
    open_sdks,
    post,
    results_for,
)
from tests.harness.daemon import eventually
from tests.wire.samples import data

UPSTREAMS = ("mock", "openai-responses", "anthropic", "gemini", "ollama")
SIGNATURE = "bW9jayBzaWduYXR1cmU="
TEXT = 'Grüß "dich"\n\u2028'

# Each format's opening event, and nothing more.
SAMPLE_OPENINGS = {
    "openai": data({"id": "doomed", "choices": [{"index": 0, "delta": {"role": "assistant"}}]}),
    "anthropic": data({"type": "message_start", "message": {"id": "doomed"}}),
    "openai-responses": data({"type": "response.created", "response": {"id": "doomed"}}),
}


async def test_every_door_has_a_tool_loop_with_every_dialect(door):
    def turn(request):
        if b"Rain" in request.body or request.dialect == "sse":
            return [think("Hm", "m."), say(TEXT[:5], TEXT[5:]), usage(12, 7, cached=2)]
        return [think("Look ", "it up."), "Wait.", call_tool("weather", '{"city":', '"Oslo"}')]

    await door.open(turn)
    async with open_sdks(door.url, TOKEN) as ask:
        for name in DOORS:
            assert (await ask(name, "sse")).text == TEXT
            for model in UPSTREAMS:
                for stream in (True, False):
                    case, fields = (
                        (name, model, stream),
                        {"tools": [WEATHER[name]], "stream": stream},
                    )
                    first = await ask(name, model, **fields)
                    assert (first.reasoning, first.text) == ("Look it up.", "Wait."), case
                    assert [call[1:] for call in first.calls] == [("weather", {"city": "Oslo"})]
                    history = [*HELLO, *first.turn, *results_for(name, first)]
                    second = await ask(name, model, history, **fields)
                    assert (second.reasoning, second.text) == ("Hmm.", TEXT), case
                    assert (second.usage, second.reply.model) == ((12, 7), model), case
                    sent = door.mock.requests[-1].body.decode()
                    assert "streamsup" not in sent, case
                    assert (SIGNATURE in sent) == (model in ("anthropic", "openai-responses")), case
                    assert ("Look it up." in sent) == (model != "gemini"), case


PASSED = {
    "chat": {
        "messages": [{"role": "user", "content": [{"type": "hologram", "n": 1.50}]}],
        "tools": [{"type": "function", "function": {"name": "f"}, "novel": 1}],
    },
    "messages": {
        "messages": [{"role": "user", "content": [{"type": "hologram", "n": 1.50}]}],
        "tools": [{"type": "web_search_20990101", "name": "web_search"}],
        "context_management": {"edits": []},
    },
    "responses": {
        "input": [{"type": "hologram", "n": 1.50}],
        "tools": [{"type": "web_search"}],
        "client_metadata": {"a": "b"},
    },
}


async def test_a_matching_upstream_gets_the_very_bytes_and_the_headers_of_its_format(door):
    await door.open([say("Hi.")])
    given = {"anthropic-beta": "a-1,b-2", "anthropic-version": "2026-10-21", "openai-beta": "c"}
    for name, fields in PASSED.items():
        body = body_for(name, model=f"{UPSTREAM_OF[name]}/own", stream=True, **fields)
        # No encoder would write this again.
        spelled = json.dumps(body, indent=3).replace("1.5", "1.500")
        headers = {"x-api-key": TOKEN, "cookie": "c=1", "openai-project": "p", **given}
        reply = await door.request("POST", PATHS[name], headers=headers, content=spelled)
        assert reply.headers["x-streamsup-upstream"] == UPSTREAM_OF[name]
        sent = door.mock.requests[-1]
        assert sent.json == body | {"model": "own"} | {
            key: sent.json[key] for key in ["stream_options"] if name == "chat"
        }
        assert b'"n": 1.500\n' in sent.body
        kept = {"chat": [], "messages": list(given)[:2], "responses": ["openai-beta"]}[name]
        assert {key: sent.headers[key] for key in headers if key in sent.headers} == {
            key: given[key] for key in kept
        }


async def test_an_upstream_s_params_and_headers_apply_to_what_is_passed(door):
    await door.open(["Hi."])
    door.configure(
        extra=f"""
[upstreams.tuned]
dialect = "anthropic"
url = "{door.upstream_url}"
model = "m"
headers = {{ anthropic-beta = "ours" }}
params = {{ temperature = 0.1, top_k = 4, user = "team", reasoning_effort = "low" }}
drop_params = ["stop", "context_management"]
"""
    )
    await door.daemon.ask(op="reload")
    fields = {"top_k": 9, "stop_sequences": ["x"], "context_management": {}, "metadata": {"a": 1}}
    # Some servers take a field's name in any letter case, and the last one wins.
    await post(door, "messages", {"anthropic-beta": "theirs"}, model="tuned", Model="x", **fields)
    sent = door.mock.requests[-1]
    assert sent.headers["anthropic-beta"] == "ours,theirs"
    assert list(sent.json)[-1] == "model"
    assert sent.json == body_for("messages", model="m", Model="x", stream=True, top_k=9) | {
        "temperature": 0.1,
        "metadata": {"user_id": "team", "a": 1},
        "output_config": {"effort": "low"},
    }


MARK = {"cache_control": {"type": "ephemeral"}}
CUT_TEXTS = {
    "cut \ud83d": "cut \ufffd",
    "\ude00 cut": "\ufffd cut",
    "\ud83d😀\ude00 \\ud83d\ude00 \\\ud83d": "\ufffd😀\ufffd \\ud83d\ufffd \\\ufffd",
}
PIXEL = {"type": "base64", "media_type": "image/png", "data": "AAAA"}


async def test_drop_params_takes_only_its_own_from_what_is_passed(door):
    await door.open(["Hi."])
    tables = [
        f'[upstreams.{name}]\ndialect = "{DIALECT_OF[name]}"\nurl = "{door.upstream_url}"\n'
        'model = "m"\ndrop_params = ["cache_control", "detail", "strict", "max_tokens"]\n'
        for name in DOORS[1:]
    ]
    door.configure(extra="".join(tables))
    await door.daemon.ask(op="reload")

    def messages(**mark):
        text = {"type": "text", "text": "Hi", **mark}
        use = {"type": "tool_use", "id": "t", "name": "f", "input": MARK, **mark}
        result = {"type": "tool_result", "tool_use_id": "t", "content": [text], **mark}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        tools = [{"type": "bash_20250124", **mark}, {"name": "f", "input_schema": MARK}]
        thinking = {"type": "enabled", "budget_tokens": 50_000}
        return {"messages": turns, "system": [text], "tools": tools, "thinking": thinking, **mark}

    def responses(**hints):
        shown = {"role": "user", "content": [{"type": "input_image", **hints}]}
        tools = [{"type": "web_search"}, {"type": "function", "name": "f", **hints}]
        return {"input": [shown], "tools": tools}

    ours = {"model": "m", "stream": True}
    await post(door, "messages", model="messages", **messages(**MARK))
    assert door.mock.requests[-1].json == messages() | ours | {"max_tokens": 58_192}
    fields = responses(detail="low", strict=True)
    await post(door, "responses", model="responses", max_output_tokens=9, **fields)
    assert door.mock.requests[-1].json == responses() | ours


async def test_what_agents_send_is_taken_by_other_upstreams(door):
    await door.open([call_tool("weather", "{}"), call_tool("weather", '{"city":"Oslo"}')])
    one_call = {
        "messages": {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        "responses": {"parallel_tool_calls": False},
    }
    url = "https://example.com/a.pdf"
    pdfs = {
        "messages": {"type": "document", "source": {"type": "url", "url": url}},
        "responses": {"type": "input_file", "file_url": url},
    }
    for name, other in itertools.permutations(DOORS[1:]):
        for model in ("gemini", "ollama"):
            reply = await post(door, name, model=model, tools=[WEATHER[name]], **one_call[name])
            assert (reply.status_code, reply.text.count('"weather"')) == (200, 1)
        history = [{"role": "user", "content": [pdfs[name]]}]
        await post(door, name, history=history, model=UPSTREAM_OF[other])
        sent = door.mock.requests[-1].json
        assert (sent.get("input") or sent["messages"])[0]["content"] == [pdfs[other]]
        for model in ("mock", "gemini", "ollama"):
            reply = await post(door, name, history=history, model=model)
            assert (reply.status_code, "file" in reply.text) == (400, True)

    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    fields = {"model": "mock", "reasoning": {"effort": "high"}}
    await post(door, "responses", history=[update, *HELLO], **fields)
    assert door.mock.requests[-1].json["reasoning_effort"] == "low"

    for name, (given, taken) in itertools.product(DOORS, CUT_TEXTS.items()):
        body = json.dumps(body_for(name, [{"role": "user", "content": given}], model="mock"))
        await door.request("POST", PATHS[name], content=body)
        assert door.mock.requests.pop().json["messages"][0]["content"] == taken
    reply = await door.request("POST", "/v1/streams", content=json.dumps({"prompt": "\ud83d"}))
    assert reply.status_code == 201

    async with open_sdks(door.url, TOKEN) as ask:
        page = await trio.to_thread.run_sync(ask.sdks.anthropic.models.list)
    assert type(page.data[0]).model_validate(page.data[0].to_dict()).display_name == "mock"


async def test_a_coding_agent_s_messages_suit_a_local_server(door):
    await door.open(["Hi."], extra='[journal]\nstore = "all"\n')
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    shown = [{"type": "text", "text": "See"}, {"type": "image", "source": PIXEL}]
    history = [
        *HELLO,
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "", "signature": "s"}, use],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": shown}],
        },
        {"role": "system", "content": [{"type": "text", "text": "Be brief", **MARK}]},
    ]
    fields = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e"},
            {"type": "text", "text": "You code.", **MARK},
        ],
        "tools": [WEATHER["messages"] | {"defer_loading": True}, {"type": "web_search_20250305"}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "u"},
    }
    reply = await post(door, "messages", history=history, model="mock", **fields)
    call = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert door.mock.requests[-1].json == {
        "model": "m",
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "You code.", **MARK}]},
            *HELLO,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "toolu_1", "type": "function", "function": call}],
            },
            {"role": "tool", "content": "See", "tool_call_id": "toolu_1"},
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
                    {"type": "text", "text": "Be brief", **MARK},
                ],
            },
        ],
        "tools": [WEATHER["chat"]],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_effort": "high",
        "max_tokens": 1000,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    shown = await door.daemon.ask(op="show", id=reply.headers["x-streamsup-id"])
    dropped = ["context_management", "web_search_20250305"]
    assert shown["end"]["timeline"][0]["dropped"] == dropped
    assert shown["request"]["messages"][1] == HELLO[0]
    # A model that cannot think would be refused an effort, and one that reasons a temperature.
    await post(door, "messages", model="ollama", output_config={"effort": "high"})
    assert "think" not in door.mock.requests[-1].json
    await post(door, "messages", model="openai-responses/gpt-5", temperature=1)
    assert "temperature" not in door.mock.requests[-1].json


async def test_codex_s_tools_work_as_functions_and_come_back_in_their_own_shape(door):
    patch = {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "x: A"}}
    team = {"type": "namespace", "name": "team", "tools": [WEATHER["responses"], patch]}
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    calls = [
        call_tool("patch", '{"input":', '"*** \\"a\\"\\n"}'),
        call_tool("team__weather", '{"city":"Oslo"}'),
        call_tool("team__patch", '{"input":"b"}'),
        call_tool("tool_search", '{"query":"q"}'),
    ]
    await door.open(calls)
    opening = [{"type": "additional_tools", "role": "developer", "tools": [team]}, *HELLO]
    fields = {"tools": [patch, search, {"type": "web_search"}], "store": False}
    async with open_sdks(door.url, TOKEN) as ask:
        for model, stream in [("mock", True), ("anthropic", False)]:
            heard = await ask("responses", model, opening, stream=stream, **fields)
            shapes = [
                {
                    k: item[k]
                    for k in ("type", "name", "namespace", "input", "arguments")
                    if k in item
                }
                for item in heard.turn
            ]
            assert shapes == [
                {"type": "custom_tool_call", "name": "patch", "input": '*** "a"\n'},
                {
                    "type": "function_call",
                    "name": "weather",
                    "namespace": "team",
                    "arguments": '{"city":"Oslo"}',
                },
                {"type": "custom_tool_call", "name": "patch", "namespace": "team", "input": "b"},
                {"type": "tool_search_call", "arguments": {"query": "q"}},
            ]
        parts = [{"type": "input_text", "text": "Done"}]
        found = {"execution": "client", "tools": [{"type": "function", "name": "late"}]}
        results = [
            {"type": "custom_tool_call_output", "call_id": "call_0", "output": parts},
            {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
            {"type": "custom_tool_call_output", "call_id": "call_2", "output": "Done"},
            {"type": "tool_search_output", "call_id": "call_3", **found},
        ]
        await ask("responses", "mock", [*opening, *heard.turn, *results], **fields)
    sent = door.mock.requests[-1].json
    tools = {tool["function"]["name"]: tool["function"] for tool in sent["tools"]}
    assert list(tools) == ["patch", "tool_search", "team__weather", "team__patch", "late"]
    assert "x: A" in tools["patch"]["description"]
    _, assistant, *answers = sent["messages"]
    assert [tuple(call["function"].values()) for call in assistant["tool_calls"]] == [
        (call.name, "".join(call.fragments)) for call in calls
    ]
    assert [answer["content"] for answer in answers[:3]] == ["Done", "Rain", "Done"]


async def test_images_and_schemas_are_translated_and_a_strict_schema_is_checked(door):
    await door.open(lambda request: ["[]" if b"wrong" in request.body else "{}"])
    schema = {"type": "object", "properties": {}, "additionalProperties": False, "required": []}
    wanted = {"type": "json_schema", "schema": schema}
    fields = {
        "messages": {"output_config": {"format": wanted}},
        "responses": {"text": {"format": wanted | {"name": "n", "strict": True}}},
    }
    images = {
        "messages": {"type": "image", "source": PIXEL},
        "responses": {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    }
    for name, image in images.items():
        for model in UPSTREAMS:
            history = [{"role": "user", "content": [image]}]
            reply = await post(door, name, history=history, model=model, **fields[name])
            assert reply.status_code == 200, reply.text
            sent = door.mock.requests[-1].body
            assert b"AAAA" in sent and b"additionalProperties" in sent
        wrong = [{"role": "user", "content": "wrong"}]
        for model in ("mock", UPSTREAM_OF[name]):
            reply = await post(door, name, history=wrong, model=model, **fields[name])
            assert (reply.status_code, code_in(reply.json())) == (502, "invalid")


def code_in(body):
    error = body["error"]
    return error["details"]["error_code"] if body.get("type") == "error" else error["code"]


async def test_errors_have_the_door_s_shape_and_the_provider_s_code_and_wait(door):
    turns = {
        "slow": [http_error(429, "Slow down", code="slow_down", headers={"retry-after": "4000"})],
        "long": [http_error(400, "This model's maximum context length is 8")],
        "key": [http_error(401, code="invalid_api_key")],
    }
    await door.open(lambda request: turns[request.json["model"].partition("-")[0]])
    for name in DOORS:
        reply = await post(door, name, model=f"mock/slow-{name}", stream=True)
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "4000")
        error = reply.json()["error"]
        assert (code_in(reply.json()), error["type"]) == ("slow_down", "rate_limit_error")
        assert error["reason"] == "upstream_rate_limit"
        reply = await post(door, name, model="mock/long")
        assert (reply.status_code, code_in(reply.json())) == (400, "context_length_exceeded")
        assert ("prompt is too long" in reply.text) == (name == "messages")
        reply = await post(door, name, model="mock/key")
        assert (reply.status_code, code_in(reply.json())) == (502, "upstream_auth")
        reply = await door.request("POST", PATHS[name], headers={"x-api-key": "no"}, json={})
        assert (reply.status_code, reply.json()["error"]["type"]) == (401, "authentication_error")
        assert (reply.json().get("type") == "error") == (name == "messages")


async def test_what_a_door_cannot_honour_is_refused(door):
    await door.open(["Hi."])
    unknown = [{"role": "user", "content": [{"type": "hologram"}]}]
    for name, model, fields, named in [
        ("messages", "anthropic", {"history": []}, "messages: is empty"),
        ("messages", "mock", {"history": [{"role": "robot", "content": ""}]}, "messages.0"),
        ("messages", "mock", {"history": unknown}, "'hologram'"),
        ("messages", "mock", {"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
        ("messages", "openai-responses", {"stop_sequences": ["x"]}, "stop"),
        ("messages", "anthropic", {"headers": {"x-streamsup-idle": "soon"}}, "idle"),
        ("responses", "openai-responses", {"background": True}, "background"),
        ("responses", "mock", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", "mock", {"history": [{"type": "item_reference", "id": "m"}]}, "unknown item"),
        ("responses", "mock", {"history": [{"type": "compaction"}]}, "input.0"),
        ("responses", "mock", {"stream": 1}, "stream"),
    ]:
        reply = await post(door, name, model=model, **fields)
        assert reply.status_code == 400, named
        assert named in reply.json()["error"]["message"]
    assert door.mock.requests == []


async def test_tokens_are_counted_by_the_upstream_or_else_estimated(door):
    def count(request):
        if request.json.get("model") == "imitation":
            return [http_error(404)]
        name = "totalTokens" if "countTokens" in request.path else "input_tokens"
        return [raw(json.dumps({name: 77}).encode())]

    await door.open(count)
    history = [{"role": "user", "content": "word " * 800}]
    async with open_sdks(door.url, TOKEN) as ask:

        async def counted(model):
            call = functools.partial(ask.sdks.anthropic.messages.count_tokens, messages=history)
            return await trio.to_thread.run_sync(lambda: call(model=model))

        for model in ("anthropic", "openai-responses", "gemini"):
            assert (await counted(model)).to_dict() == {"input_tokens": 77, "estimated": False}
        assert [(r.path, sorted(r.json)) for r in door.mock.requests] == [
            ("/v1/messages/count_tokens", ["messages", "model"]),
            ("/responses/input_tokens", ["input", "model"]),
            ("/v1beta/models/m:countTokens", ["generateContentRequest"]),
        ]
        for model in ("mock", "anthropic/imitation"):
            guess = await counted(model)
            assert guess.estimated and 1000 <= guess.input_tokens < 1100
    assert len(door.mock.requests) == 4


async def test_a_cut_stream_is_an_error_and_no_call_of_it_is_ever_whole(door):
    await door.open(["Half", call_tool("weather", "{}"), call_tool("weather", "{"), cut()])
    async with open_sdks(door.url, TOKEN) as ask:
        for name, model in itertools.product(DOORS, UPSTREAMS[:3]):
            for stream in (True, False):
                with pytest.raises(ERRORS, match="ended before the model had finished"):
                    await ask(name, model, stream=stream)
            *sent, last = events((await post(door, name, model=model, stream=True)).text)
            if name == "messages":
                assert last["error"]["type"] == "overloaded_error"
                assert [e["index"] for e in sent if e["type"] == "content_block_stop"] in ([], [0])
            elif name == "responses":
                assert (sent[-1]["type"], last["type"]) == ("error", "response.failed")
                done = [e for e in sent if e["type"].endswith(".done")]
                assert "function_call" not in json.dumps([done, last])


async def test_a_hang_up_at_any_door_closes_the_upstream(door):
    await door.open(["Once", stall()])
    cases = itertools.product(DOORS[1:], UPSTREAMS[1:3], (True, False))
    for count, (name, model, stream) in enumerate(cases, 1):
        body = json.dumps(body_for(name, model=model, stream=stream)).encode()
        async with door.connect(
            head("POST", PATHS[name], content_length=len(body)) + body
        ) as client:
            await door.mock.wait_for_requests(count)
            if stream:
                await read_until(client, b"Once")
        await eventually(lambda: door.mock.open_connections == 0)


async def test_a_retry_before_any_content_is_invisible(door):
    def turn(request):
        if len(door.mock.requests) % 2 == 0:
            return ["Hi."]
        opening = SAMPLE_OPENINGS[request.dialect]
        return [raw(opening), cut()]

    await door.open(turn)
    for name in DOORS:
        reply = await post(door, name, model=UPSTREAM_OF[name], stream=True)
        assert "doomed" not in reply.text and "Hi." in reply.text
    assert len(door.mock.requests) == 6


@pytest.mark.parametrize("label", ["application/json", "text/event-stream"])
async def test_an_upstream_that_answers_in_one_piece_is_streamed_all_the_same(door, label):
    def turn(request):
        writer = dialect_for(request.path)("id", "m", 0)
        writer.say("text", "Hi.")
        writer.call_tool("call_0", "weather", ["{}"])
        return [respond(content_type=label), raw(json.dumps(writer.whole("tool_calls")).encode())]

    await door.open(turn)
    async with open_sdks(door.url, TOKEN) as ask:
        for name, stream in itertools.product(DOORS, (True, False)):
            heard = await ask(name, UPSTREAM_OF[name], stream=stream)
            assert (heard.text, [call[1] for call in heard.calls]) == ("Hi.", ["weather"]), name


async def test_a_broken_answer_is_continued_or_begun_again_and_a_hedge_is_not_seen(door, nursery):
    turns = []
    url = await nursery.start(MockUpstream(lambda request: turns.pop(0)).serve)
    tables = [
        f'[upstreams.own-{name}]\ndialect = "{DIALECT_OF[name]}"\nurl = "{url}"\nmodel = "m"\n'
        f'fallback = ["rescue"]\nprefill = {str(name != "responses").lower()}\n'
        f'[upstreams.slow-{name}]\ndialect = "{DIALECT_OF[name]}"\nurl = "{url}"\nmodel = "m"\n'
        f'fallback = ["{UPSTREAM_OF[name]}"]\nhedge_after = "50ms"\n'
        for name in DOORS
    ]
    rescue = f'[upstreams.rescue]\nurl = "{url}"\nmodel = "m"\nprefill = true\n'
    await door.open(["Twin."], extra="".join(tables) + rescue)
    async with open_sdks(door.url, TOKEN) as ask:
        for name in DOORS:
            for stream in (True, False):
                turns[:] = [think("Hm."), "One,", cut()], [" two."]
                headers = {"x-streamsup-recover": "continue"}
                heard = await ask(name, f"own-{name}", stream=stream, extra_headers=headers)
                assert (heard.reasoning, heard.text) == ("Hm.", "One, two."), name
            turns[:] = ["Wrong", cut()], ["Right."]
            assert (await ask(name, f"own-{name}", stream=False)).text == "Right."
            turns[:] = [[raw(SAMPLE_OPENINGS[DIALECT_OF[name]]), stall()]]
            reply = await post(door, name, model=f"slow-{name}", stream=True)
            assert reply.headers["x-streamsup-upstream"] == UPSTREAM_OF[name]
            assert "Twin." in reply.text and "doomed" not in reply.text


async def test_a_sink_gets_a_passed_request_and_its_reply_in_our_own_terms(door, monkeypatch):
    (door.daemon.home / "noting.py").write_text(
        "import json, pathlib\n"
        "async def note(info, chunks):\n"
        "    types = [chunk.type async for chunk in chunks]\n"
        "    path = pathlib.Path(__file__).with_name(info.id)\n"
        "    path.with_suffix('.part').write_text(json.dumps([info.request.messages, types]))\n"
        "    path.with_suffix('.part').rename(path)\n"
    )
    sink = '[sinks.note]\ntype = "python"\nfunction = "noting:note"\n'
    monkeypatch.setenv("PYTHONPATH", str(door.daemon.home), prepend=os.pathsep)
    await door.open(["Hi."], extra=sink)
    for name in DOORS:
        reply = await post(door, name, model=UPSTREAM_OF[name], stream=True)
        noted = door.daemon.home / reply.headers["x-streamsup-id"]
        await eventually(noted.exists)
        assert json.loads(noted.read_text()) == [HELLO, ["text", "end"]]
