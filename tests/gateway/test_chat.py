"""Chat completions that go well, as the official SDK and curl see them."""

import json
import re
import shutil
from pathlib import Path

import pydantic
import pytest
import trio

from supervisor.testing import (
    call_tool,
    cut,
    finish,
    http_error,
    raw,
    refuse,
    say,
    think,
    usage,
    wait,
)
from tests.core.test_hints import DROPPED, HINT_PARAMS, HINTED, left_out
from tests.gateway.door import CHAT, HELLO, TOKEN, events

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def ask(client, streamed, **fields):
    fields = {"model": "mock", "messages": HELLO, **fields}
    if not streamed:
        return client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


async def both_ways(door, **fields):
    return await door.sdk(lambda client: [ask(client, way, **fields) for way in (False, True)])


async def test_every_dialect_answers_streamed_and_whole(door):
    await door.open([think("Hm", "m."), say("Grüß ", '"dich"\n\u2028'), usage(12, 7, cached=2)])
    models = await door.sdk(lambda client: [model.id for model in client.models.list()])
    assert models == ["mock", "openai-responses", "anthropic", "gemini", "ollama", "sse"]
    for model in models[:-1]:
        for reply in await both_ways(door, model=model):
            (choice,) = reply.choices
            assert (reply.model, choice.finish_reason) == (model, "stop")
            assert choice.message.role == "assistant"
            assert choice.message.content == 'Grüß "dich"\n\u2028'
            assert choice.message.reasoning_content == "Hmm."
            counts = reply.usage
            assert (counts.prompt_tokens, counts.completion_tokens) == (12, 7)
            assert counts.total_tokens == 19
    for reply in await both_ways(door, model="sse"):
        assert reply.choices[0].message.content == 'Grüß "dich"\n\u2028'


async def test_a_tool_loop_returns_signed_thinking_to_anthropic(door):
    first = [think("Look ", "it up."), "One moment.", call_tool("weather", '{"city":', '"Oslo"}')]
    await door.open(lambda request: first if len(request.json["messages"]) == 1 else ["Rain."])

    def loop(client, streamed):
        fields = {"model": "anthropic", "tools": [WEATHER]}
        (choice,) = ask(client, streamed, **fields).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
        return ask(client, streamed, **fields, messages=[*HELLO, choice.message, result])

    for streamed in (False, True):
        reply = await door.sdk(lambda client, streamed=streamed: loop(client, streamed))
        assert reply.choices[0].message.content == "Rain."
        _, assistant, results = door.mock.requests[-1].json["messages"]
        assert assistant["content"] == [
            {"type": "thinking", "thinking": "Look it up.", "signature": "bW9jayBzaWduYXR1cmU="},
            {"type": "text", "text": "One moment."},
            {"type": "tool_use", "id": "call_0", "name": "weather", "input": {"city": "Oslo"}},
        ]
        assert results["content"][0]["tool_use_id"] == "call_0"


async def test_an_appended_reply_goes_upstream_without_what_was_added_for_the_caller(door):
    calls = [call_tool("weather", "{}"), call_tool("weather", '{"a":1}')]
    await door.open(lambda request: calls if "tools" in request.json else [think("Hm."), "Hi."])
    wanted = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "weather", "arguments": text}}
        for i, text in enumerate(["{}", '{"a":1}'])
    ]
    for fields, sent in [
        ({}, {"content": "Hi."}),
        ({"tools": [WEATHER]}, {"content": None, "tool_calls": wanted}),
    ]:
        for reply in await both_ways(door, **fields):
            await door.chat(messages=[*HELLO, reply.choices[0].message.model_dump(), *HELLO])
            assert door.mock.requests[-1].json["messages"][1] == {"role": "assistant", **sent}


async def test_fields_reach_the_upstream(door):
    await door.open(["Hi."])
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    fields = {
        "messages": [{"role": "user", "content": [image]}],
        "tools": [WEATHER],
        "tool_choice": "required",
        "temperature": 0.5,
        "stop": ["x"],
        "logit_bias": {"7": 1},
        "top_k": 3,
    }
    await door.chat(**fields, model="mock/org/other", max_completion_tokens=9, n=1, seed=None)
    sent = door.mock.requests[-1].json
    del sent["stream"], sent["stream_options"]
    assert sent == {**fields, "model": "org/other", "max_tokens": 9}

    reply = await door.chat(
        model="gemini", top_p=0.5, store=False, headers={"X-Streamsup-Label": "é".encode()}
    )
    assert door.mock.requests[-1].json["generationConfig"]["topP"] == 0.5
    shown = await door.daemon.ask(op="show", id=reply.headers["x-streamsup-id"])
    assert (shown["owner"], shown["label"]) == ("http", "é")


async def test_response_formats(door):
    class City(pydantic.BaseModel):
        name: str

    async def sent_for(model):
        reply = await door.sdk(
            lambda c: c.chat.completions.parse(model=model, messages=HELLO, response_format=City)
        )
        assert reply.choices[0].message.parsed == City(name="Oslo")
        return door.mock.requests[-1].json

    await door.open(['{"name":"Oslo"}'])
    schema = City.model_json_schema() | {"additionalProperties": False}
    details = {"name": "City", "strict": True, "schema": schema}
    assert (await sent_for("mock"))["response_format"]["json_schema"] == details
    assert (await sent_for("openai-responses"))["text"]["format"].items() >= details.items()
    assert (await sent_for("anthropic"))["output_config"]["format"]["schema"] == schema

    await door.chat(response_format={"type": "json_object"})
    assert door.mock.requests[-1].json["response_format"] == {"type": "json_object"}
    await door.chat(response_format={"type": "json_object"}, model="openai-responses")
    assert door.mock.requests[-1].json["text"] == {"format": {"type": "json_object"}}


async def test_refusals_and_unfinished_calls(door):
    turns = {
        "refuse": [refuse("No", ".")],
        "cut": [call_tool("weather", '{"a":'), finish("length")],
        "bad": [call_tool("weather", "{oops}")],
    }
    await door.open(lambda request: turns[request.json["model"]])
    for reply in await both_ways(door, model="mock/refuse"):
        assert reply.choices[0].message.refusal == "No."
    for reply in await both_ways(door, model="mock/bad"):
        assert reply.choices[0].message.tool_calls[0].function.arguments == "{oops}"
    (choice,) = (await door.chat(model="mock/cut")).json()["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)
    reply = await door.chat(model="mock/cut", stream=True)
    assert "weather" not in reply.text
    assert events(reply.text)[-2]["choices"][0]["finish_reason"] == "length"


async def test_a_whole_reply_restarts_and_a_streamed_one_marks_discarded_reasoning(door):
    await door.open(["Wrong", cut()], ["Right"], [think("Hm"), cut()], ["Right"])
    assert (await door.chat()).json()["choices"][0]["message"]["content"] == "Right"
    _, thought, retry, text, *_ = events((await door.chat(stream=True)).text)
    assert thought["choices"][0]["delta"] == {"reasoning_content": "Hm"}
    assert retry["retry"]["discard"] is True
    assert text["choices"][0]["delta"] == {"content": "Right"}


async def test_the_manual_s_python_runs(door, monkeypatch, capsys):
    await door.open(["Hi."], [call_tool("weather", "{}")], ["Yes."])
    monkeypatch.setenv("STREAMSUP_TOKEN", TOKEN)
    manual = (Path(__file__).parents[2] / "docs/http.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    code = code.replace("http://127.0.0.1:8642", door.url).replace('"local"', '"mock"')
    await trio.to_thread.run_sync(exec, f"{code}client.close()", {})
    assert capsys.readouterr().out == "Hi.\n"
    assert door.mock.requests[-1].json["messages"][-1]["content"] == "Light rain"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
async def test_curl(door):
    await door.open([say("Hel", "lo")])
    body = json.dumps({"model": "mock", "messages": HELLO, "stream": True})
    for options in ([], ["--http1.0"], ["--http2"], ["-H", "Expect: 100-continue"]):
        command = ["curl", "-sSN", *options, "--oauth2-bearer", TOKEN, "-d", body, door.url + CHAT]
        output = (await trio.run_process(command, capture_stdout=True)).stdout.decode()
        *chunks, last = events(output)
        assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
            {"role": "assistant", "content": "", "refusal": None},
            {"content": "Hel"},
            {"content": "lo"},
            {},
        ]
        assert last == "[DONE]"


async def test_hints_are_left_out_at_the_door_and_the_socket(door):
    await door.open("ok")
    for dialect, dropped in DROPPED.items():
        name = "mock" if dialect == "openai" else dialect
        reply = await door.chat(model=name, **HINTED, **HINT_PARAMS)
        assert reply.status_code == 200, reply.text
        assert left_out(door.mock.requests[-1].json) == [h for h in dropped if h != "strict"]
        request = {"upstream": name, "params": HINT_PARAMS, **HINTED}
        end = (await door.daemon.read(op="submit", **request))[-1]
        assert end["timeline"][0]["dropped"] == dropped


async def test_a_fallback_gets_the_doors_params(door):
    await door.open([http_error(503)], [http_error(503)], [http_error(503)], "ok")
    fields = {"max_completion_tokens": 9, "stop": "END", "seed": 7}
    reply = await door.chat({"x-streamsup-fallback": "openai-responses,anthropic"}, **fields)
    sent = door.mock.requests[-1].json
    assert (reply.status_code, sent["max_tokens"], sent["stop_sequences"]) == (200, 9, ["END"])


def event(text, more="", model="theirs", finish="null"):
    choice = f'{{"index":0,"delta":{{"content":{text}{more}}},"finish_reason":{finish}}}'
    return f'data: {{"id":"a","model":"{model}","choices":[{choice}]}}\n\n'


@pytest.mark.parametrize("odd", ["", event('"!"', ',"role":"assistant"', "other")])
async def test_a_long_run_of_like_events_is_passed_on_whole(door, odd):
    texts = [f'{n}","\n\\é' for n in range(100)]
    run = [event(json.dumps(text, ensure_ascii=False)) for text in texts]
    opening = event('""', ',"role":"assistant"') + event('"a"') + event('"b"')
    ending = event('"z"', finish='"stop"') + "data: [DONE]\n\n"
    parts = [opening, "".join([*run[:50], odd, *run[50:]]), ending]
    await door.open([step for part in parts for step in (raw(part.encode()), wait(0.05))])
    *got, _ = events((await door.chat(stream=True)).text)
    deltas = [each["choices"][0]["delta"] for each in got]
    expected = ["", "a", "b", *texts[:50], *"!" * bool(odd), *texts[50:], "z"]
    assert [delta["content"] for delta in deltas] == expected
    assert sum("role" in delta and bool(delta["role"]) for delta in deltas) == 1
    assert {each["model"] for each in got} == {"mock"}


async def test_events_that_differ_in_more_than_their_text_are_each_looked_at(door):
    texts = ['"a"', '"b"', '"\\"%s\\n"', '"é"', '"\\u00e9"', '"theirs"']
    sent = [event('""', ',"role":"assistant"'), *map(event, texts)]
    sent += [event('"c"', ',"role":"assistant"'), event('"d"', model="other"), event('"e"')]
    sent += [event(f'"{n}"', f',"padding":"{n}"') for n in range(12)]
    sent += [event('"f"'), event('"g"', finish='"stop"'), "data: [DONE]\n\n"]
    await door.open([raw("".join(sent).encode())])
    *got, _ = events((await door.chat(stream=True)).text)
    deltas = [each["choices"][0]["delta"] for each in got]
    assert "".join(d["content"] for d in deltas) == 'ab"%s\néétheirscde01234567891011fg'
    assert [d["padding"] for d in deltas if "padding" in d] == list(map(str, range(12)))
    assert [d["role"] for d in deltas if d.get("role")] == ["assistant"]
    assert {each["model"] for each in got} == {"mock"}
