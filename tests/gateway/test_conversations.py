"""Conversations that move between upstreams: each gets back its own state, and nobody else's."""

import itertools
import json
from collections.abc import Iterator

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest

from supervisor.service.states import StateMemory
from supervisor.testing import MockUpstream, call_tool, cut, http_error, raw, stall, think
from supervisor.wire.formats.state import seal
from tests.gateway.door import HELLO, TOKEN, events
from tests.gateway.sdks import DOORS, UPSTREAM_OF, WEATHER, open_sdks, post, results_for
from tests.wire.samples import data

SIGNATURE = "bW9jayBzaWduYXR1cmU="
DIALECTS = ("openai", "anthropic", "openai-responses")


@pytest.fixture(scope="module")
def check_types():
    """Holds a request's conversation to the types of its vendor's SDK."""
    adapters = {
        "openai": pydantic.TypeAdapter(list[openai.types.chat.ChatCompletionMessageParam]),
        "anthropic": pydantic.TypeAdapter(list[anthropic.types.MessageParam]),
        "openai-responses": pydantic.TypeAdapter(openai.types.responses.ResponseInputParam),
    }

    def exhaust(value):
        # Pydantic checks an `Iterable` only as it is read.
        if isinstance(value, dict | list | Iterator):
            for item in value.values() if isinstance(value, dict) else value:
                exhaust(item)

    def check(request):
        history = request.json.get("messages") or request.json["input"]
        try:
            exhaust(adapters[request.dialect].validate_python(history))
        except pydantic.ValidationError:
            # Its own message has a paragraph for each member of each union.
            pytest.fail(f"not what the SDK would send: {history}", pytrace=False)
        assert b"streamsup1m" not in request.body and b"streamsup1s" not in request.body
        if request.dialect == "anthropic":
            blocks = [b for m in history if isinstance(m["content"], list) for b in m["content"]]
            assert all(b["signature"] == SIGNATURE for b in blocks if b["type"] == "thinking")
            ids = [b["id"] for b in blocks if b["type"] == "tool_use"]
            assert len(set(ids)) == len(ids)
            assert [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"] == ids

    return check


class Cast:
    """A daemon with the upstreams `DIALECT-a` and `DIALECT-b`, whose models are `a` and `b`."""

    def __init__(self, door, nursery):
        self.door, self._nursery = door, nursery
        self.turns, self.sent = {}, {}

    async def open(self, **settings):
        url = await self._nursery.start(MockUpstream(self._play).serve)
        tables = [
            f'[upstreams.{dialect}-{model}]\ndialect = "{dialect}"\nurl = "{url}"\n'
            f'model = "{model}"\n{settings.get(f"{dialect}-{model}", "")}\n'
            for dialect, model in itertools.product(DIALECTS, "ab")
        ]
        await self.door.open(["Unused"], extra="".join(tables))

    def _play(self, request):
        self.sent[request.json["model"]] = request
        return self.turns[request.json["model"]]


@pytest.fixture
def cast(door, nursery):
    return Cast(door, nursery)


def step(thought):
    return [think(thought), call_tool("weather", "{}", id=f"call_{thought}")]


@pytest.mark.parametrize("name", DOORS)
async def test_a_conversation_falls_back_and_returns(cast, check_types, name):
    await cast.open()
    async with open_sdks(cast.door.url, TOKEN) as ask:
        for number, (first, second) in enumerate(itertools.product(DIALECTS, DIALECTS)):
            history = [{"role": "user", "content": f"Case {number}"}]
            fields = {
                "tools": [WEATHER[name]],
                "stream": number % 3 != 1,
                "extra_headers": {"x-streamsup-fallback": f"{second}-b"},
            }
            # The upstreams take turns, and each finds its own thoughts alone in the history.
            for turn, model in enumerate("abab"):
                cast.turns = {"a": [http_error(401)], model: step(f"{model}{turn}")}
                heard = await ask(name, f"{first}-a", history, **fields)
                assert heard.reply.model == (f"{first}-a" if model == "a" else f"{second}-b")
                history += heard.turn + results_for(name, heard)
                check_types(sent := cast.sent[model])
                thoughts = [t for t in ("a0", "b1", "a2") if f'"{t}"' in sent.body.decode()]
                assert thoughts == [[], [], ["a0"], ["b1"]][turn], (first, second, turn)


@pytest.mark.parametrize("name", DOORS)
async def test_a_conversation_is_handed_over_in_mid_thought(cast, check_types, name):
    pairs = list(zip(DIALECTS, DIALECTS[1:] + DIALECTS[:1], strict=True))
    await cast.open(**{f"{a}-a": f'on_think_timeout = "{b}-b"' for a, b in pairs})
    async with open_sdks(cast.door.url, TOKEN) as ask:
        for first, second in pairs:
            fields = {"tools": [WEATHER[name]]}
            # A loop in its reasoning spends the think budget, with no clock to race.
            endless = think(*["and so on, "] * 120)
            cast.turns = {"a": [endless, stall()], "b": step("quick")}
            headers = {"x-streamsup-repetition": "500"}
            heard = await ask(name, f"{first}-a", extra_headers=headers, **fields)
            assert heard.reasoning.startswith("and so on") and heard.reasoning.endswith("quick")
            history = [*HELLO, *heard.turn, *results_for(name, heard)]
            for model, upstream in [("a", f"{first}-a"), ("b", f"{second}-b")]:
                cast.turns = {model: ["Rain."]}
                assert (await ask(name, upstream, history, **fields)).text == "Rain."
                check_types(sent := cast.sent[model])
                assert b"and so on" not in sent.body
                assert (b'"quick"' in sent.body) == (model == "b")


@pytest.mark.parametrize("name", DOORS[1:])
async def test_the_signed_thinking_of_a_failed_attempt_does_not_return(door, name):
    doomed = [think("doomed"), raw(b""), "", think("more"), cut()]
    await door.open(lambda request: doomed if len(door.mock.requests) % 3 == 1 else step("kept"))
    async with open_sdks(door.url, TOKEN) as ask:
        for model in ("anthropic", "openai-responses"):
            heard = await ask(name, model)
            await ask(name, model, [*HELLO, *heard.turn, *results_for(name, heard)])
            sent = door.mock.requests[-1].body
            assert (b"doomed" in sent, sent.count(SIGNATURE.encode())) == (False, 1)


@pytest.mark.parametrize("name", DOORS[1:])
async def test_a_change_of_model_takes_no_state_to_another_account(cast, name):
    await cast.open()
    dialect = UPSTREAM_OF[name]
    cast.turns = {"a": step("first"), "b": ["Rain."]}
    async with open_sdks(cast.door.url, TOKEN) as ask:
        heard = await ask(name, f"{dialect}-a")
        history = [*HELLO, *heard.turn, *results_for(name, heard)]
        for model in "ba":
            await ask(name, f"{dialect}-{model}", history)
            assert (SIGNATURE.encode() in cast.sent[model].body) == (model == "a")


async def test_thinking_without_a_signature_returns_only_to_its_server(cast):
    await cast.open()
    block = {"type": "content_block_start", "index": 0}
    unsigned = [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 1}}},
        block | {"content_block": {"type": "thinking", "thinking": "local"}},
        block | {"type": "content_block_stop"},
        block | {"index": 1, "content_block": {"type": "text", "text": "Hi."}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 1},
        },
    ]
    cast.turns = dict.fromkeys("ab", (raw(b"".join(map(data, unsigned))),))
    async with open_sdks(cast.door.url, TOKEN) as ask:
        history = [*HELLO, *(await ask("messages", "anthropic-a")).turn, *HELLO]
        for model in "ab":
            await ask("messages", f"anthropic-{model}", history)
            assert (b"local" in cast.sent[model].body) == (model == "a")


async def test_items_are_remembered_for_references_and_for_their_owner_alone(door):
    (door.daemon.home / "other").write_text("another-person-s-token")
    await door.open([think("Hm."), "Hi."], extra='[keys.other]\ntoken_file = "other"\n')
    for model in ("anthropic", "openai-responses"):
        output = (await post(door, "responses", model=model)).json()["output"]
        references = [{"type": "item_reference", "id": item["id"]} for item in output]
        history = [*HELLO, *references, *HELLO]
        await post(door, "responses", history=history, model=model)
        sent = door.mock.requests[-1].body.decode()
        assert SIGNATURE in sent and "Hi." in sent
        stranger = {"authorization": "Bearer another-person-s-token"}
        reply = await post(door, "responses", stranger, history, model="anthropic")
        assert reply.status_code == 400


async def test_a_call_s_state_is_not_given_to_another_conversation_with_the_same_id(door):
    await door.open([think("private"), call_tool("weather", "{}")])
    async with open_sdks(door.url, TOKEN) as ask:
        heard = await ask("chat", "anthropic")
        for opening in (HELLO, [{"role": "user", "content": "Another"}]):
            await ask("chat", "anthropic", [*opening, *heard.turn, *results_for("chat", heard)])
            assert (b"private" in door.mock.requests[-1].body) == (opening == HELLO)


def test_the_memory_is_bounded_and_its_greediest_owner_pays():
    memory = StateMemory(lambda: 100_000)
    memory.remember("modest", "key", [b"ke", b"pt"])
    for number in range(1000):
        memory.remember("greedy", str(number), [b"x" * 1000])
        assert memory.recall("greedy", "0")
    memory.remember("modest", "too large", itertools.repeat(b"x" * 1000))
    assert memory.recall("modest", "too large") is None
    assert memory.recall("modest", "key") == b"kept"
    assert 50 < sum(bool(memory.recall("greedy", str(n))) for n in range(1000)) < 100
    assert memory.recall("modest", "0") is None


async def test_a_previous_response_goes_only_to_the_upstream_that_has_it(cast):
    await cast.open(**{"openai-responses-a": 'fallback = ["openai-responses-b"]'})
    cast.turns = {"a": [http_error(401)], "b": ["Hi."]}
    door, model = cast.door, "openai-responses-a"
    reply = await post(door, "responses", model=model, previous_response_id="resp_elsewhere")
    assert (reply.status_code, list(cast.sent)) == (502, ["a"])
    assert cast.sent["a"].json["previous_response_id"] == "resp_elsewhere"

    answered = events((await post(door, "responses", model=model, stream=True)).text)[-1][
        "response"
    ]
    again = {"previous_response_id": answered["id"]}
    assert (await post(door, "responses", model=model, **again)).status_code == 400
    assert (await post(door, "responses", model=answered["model"], **again)).status_code == 200
    assert json.loads(cast.sent["b"].body)["previous_response_id"] == answered["id"]


async def test_a_retried_response_keeps_its_items_and_can_be_built_on(door):
    items = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "shell_call", "id": "sh_1", "call_id": "c", "action": {"commands": ["ls"]}},
    ]
    live = [{"type": "response.created", "response": {"id": "resp_live", "output": []}}]
    for (index, item), stage in itertools.product(enumerate(items), ("added", "done")):
        live.append({"type": f"response.output_item.{stage}", "output_index": index, "item": item})
    whole = {"id": "resp_live", "status": "completed", "output": items}
    live.append({"type": "response.completed", "response": whole})
    doomed = [think("doomed"), cut()]
    await door.open(doomed, doomed, [raw(b"".join(map(data, live)))], ["Hi."])
    fields = {"model": "openai-responses"}
    sent = events((await post(door, "responses", stream=True, **fields)).text)
    response = sent[-1]["response"]
    assert response["output"][-2:] == items
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    done = [(e["output_index"], e["item"]) for e in sent if e["type"].endswith("item.done")]
    assert done == list(enumerate(response["output"]))
    assert {event["response"]["id"] for event in sent if "response" in event} == {response["id"]}

    await post(door, "responses", previous_response_id=response["id"], **fields)
    assert door.mock.requests[-1].json["previous_response_id"] == "resp_live"
    await post(door, "responses", history=[*HELLO, *response["output"]], **fields)
    assert door.mock.requests[-1].json["input"] == [*HELLO, *items]


async def test_a_retried_message_keeps_its_blocks_and_the_failed_one_s_do_not_return(door):
    def message(tokens, blocks, *ending):
        usage = {"input_tokens": tokens, "output_tokens": 1}
        sent = [{"type": "message_start", "message": {"content": [], "usage": usage}}]
        for index, block in enumerate(blocks):
            sent.append({"type": "content_block_start", "index": index, "content_block": block})
            sent.append({"type": "content_block_stop", "index": index})
        return raw(b"".join(map(data, [*sent, *ending])))

    search = {"type": "server_tool_use", "id": "live", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "live", "content": []}
    blocks = [search, found, {"type": "text", "text": "Hi."}]
    doomed = [search | {"id": "dead"}, {"type": "thinking", "thinking": "Hm", "signature": "s"}]
    stop = {"stop_reason": "stop_sequence", "stop_sequence": "END"}
    ending = {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 2}}
    await door.open([message(5, doomed), cut()], [message(7, blocks, ending)])
    async with open_sdks(door.url, TOKEN) as ask:
        heard = await ask("messages", "anthropic", stop_sequences=["END"])
        assert (heard.reply.stop_sequence, heard.usage) == ("END", (7, 2))
        await ask("messages", "anthropic", [*HELLO, *heard.turn, *HELLO])
    assert door.mock.requests[-1].json["messages"][1]["content"] == blocks


async def test_a_response_that_another_format_finished_cannot_be_built_on(cast):
    await cast.open(**{"openai-responses-a": 'fallback = ["anthropic-b"]'})
    cast.turns = {"a": [think("Hm"), cut()], "b": ["Hi."]}
    door, model = cast.door, "openai-responses-a"
    response = events((await post(door, "responses", model=model, stream=True)).text)[-1][
        "response"
    ]
    assert (response["status"], response["model"]) == ("completed", "anthropic-b")
    reply = await post(door, "responses", model=model, previous_response_id=response["id"])
    assert reply.status_code == 400


async def test_a_fallback_s_reasoning_returns_to_it_though_the_client_drops_it(cast):
    await cast.open(**{"openai-responses-a": 'fallback = ["anthropic-b"]'})
    cast.turns = {"a": [http_error(401)], "b": step("private")}
    async with open_sdks(cast.door.url, TOKEN) as ask:
        heard = await ask("responses", "openai-responses-a")
        history = [*HELLO, heard.turn[-1], *results_for("responses", heard)]
        await ask("responses", "openai-responses-a", history)
        assert SIGNATURE.encode() in cast.sent["b"].body
        assert b'"private"' not in cast.sent["a"].body


@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_answer_is_whole_in_each_place_that_repeats_it(door, stream):
    pieces = ["🙂", *(f'{number} "\\\x01é\n' * 50 for number in range(500)), "y" * 70_000]
    cited = raw(data({"citations": ["https://a.example/"], "choices": []}))
    await door.open([think(*pieces[::-1]), *pieces, cited])
    text, thought = "".join(pieces), "".join(pieces[::-1])

    reply = await post(door, "responses", model="mock", stream=stream)
    response = events(reply.text)[-1]["response"] if stream else reply.json()
    reasoning, message = response["output"]
    [part] = message["content"]
    assert (reasoning["summary"][0]["text"], part["text"]) == (thought, text)
    assert part["annotations"][0]["end_index"] == len(text)

    history = [*HELLO, {"type": "item_reference", "id": message["id"]}, *HELLO]
    assert (await post(door, "responses", history=history, model="mock")).status_code == 200
    assert door.mock.requests[-1].json["messages"][1]["content"] == text

    message = (await door.chat()).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (thought, text)
    assert message["annotations"][0]["url_citation"]["end_index"] == len(text)


@pytest.mark.parametrize("model", ["mock", "anthropic"])
async def test_a_long_message_is_whole_and_leaves_its_connection_usable(door, model):
    pieces = [f"{number} 🙂\n" * 100 for number in range(500)]
    await door.open([think(*pieces[::-1]), *pieces])
    async with open_sdks(door.url, TOKEN) as ask:
        for stream in (False, True, False):
            assert (await ask("messages", model, stream=stream)).text == "".join(pieces)


async def test_state_cannot_multiply_a_request(door):
    await door.open(["x" * 100_000], extra="[limits]\nrequest_bytes = 2000000\n")
    [item] = (await post(door, "responses", model="mock")).json()["output"]
    references = [{"type": "item_reference", "id": item["id"]}] * 1000
    dense = seal([{"upstream": "mock", "data": {"a": [[]] * 50_000}}])
    blocks = [{"type": "redacted_thinking", "data": dense}] * 5
    for name, history in [
        ("responses", references),
        ("messages", [*HELLO, {"role": "assistant", "content": blocks}, *HELLO]),
    ]:
        assert (await post(door, name, history=history, model="anthropic")).status_code == 413


async def test_a_local_model_s_blank_text_does_not_reach_anthropic(door):
    await door.open(["\n\n", call_tool("weather", "{}", id="call_" + "a" * 24)])
    async with open_sdks(door.url, TOKEN) as ask:
        heard = await ask("messages", "mock")
        assert heard.text == "\n\n"
        for model in ("mock", "anthropic"):
            await ask("messages", model, [*HELLO, *heard.turn, *results_for("messages", heard)])
    assert [b["type"] for b in door.mock.requests[-1].json["messages"][1]["content"]] == [
        "tool_use"
    ]
