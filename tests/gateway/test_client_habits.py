"""What real clients send at the doors. tests/clients runs the clients themselves."""

import pytest

from supervisor.testing import call_tool, http_error, think
from tests.gateway.door import HELLO
from tests.gateway.sdks import post


async def test_the_end_of_a_thread_is_never_taken_for_the_whole_conversation(door):
    await door.open(lambda r: [http_error(401)] if r.dialect == "anthropic" else ["Hi."])
    assert (await post(door, "messages", model="mock", thread={"type": "create"})).is_success
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    reply = await post(door, "messages", model="mock", thread=thread)
    assert reply.status_code == 400
    assert reply.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
    await post(door, "messages", {"x-streamsup-fallback": "mock"}, model="anthropic", thread=thread)
    assert [request.dialect for request in door.mock.requests] == ["openai", "anthropic"]
    assert door.mock.requests[1].json["thread"] == thread


async def test_an_output_of_no_call_is_shown_by_the_user(door):
    await door.open(["Hi."])
    output = {"type": "function_call_output", "name": "goal_objective", "output": "Find it"}
    assert (await post(door, "responses", history=[*HELLO, output], model="mock")).is_success
    assert door.mock.requests[0].json["messages"] == [
        {"role": "user", "content": "Hello\n\nOutput of the tool goal_objective:\n\nFind it"}
    ]


async def test_agents_write_to_each_other_in_plain_text(door):
    await door.open([call_tool("send", '{"message": "Go"}')])
    schema = {"properties": {"message": {"type": "string", "encrypted": True}}}
    fields = {
        "model": "mock",
        "tools": [{"type": "function", "name": "send", "parameters": schema}],
    }
    letter = {"type": "agent_message", "content": [{"type": "input_text", "text": "Hello"}]}
    [call] = (await post(door, "responses", history=[letter], **fields)).json()["output"]
    assert call["encrypted_function_args"] == []
    [sent] = door.mock.requests
    assert sent.json["messages"] == HELLO and b"encrypted" not in sent.body
    # What OpenAI has encrypted would be noise to another model.
    letter["content"] = [{"type": "encrypted_content", "encrypted_content": "gAAAA"}]
    assert (await post(door, "responses", history=[letter], **fields)).status_code == 400


@pytest.mark.parametrize("id", ["call_0", "toolu_01A09q90qw90lq917835lq9"])
async def test_reasoning_that_a_responses_client_drops_returns_with_its_call(door, id):
    await door.open([think("private"), "Wait.", call_tool("weather", "{}", id=id)])
    *_, said, call = (await post(door, "responses", model="anthropic")).json()["output"]
    del call["id"]
    turn = [{"role": "assistant", "content": "<think>\nprivate\n</think>"}, said, call]
    turn += [{"type": "function_call_output", "call_id": id, "output": "Rain"}]

    async def reply_as_sent(opening):
        await post(door, "responses", history=[*opening, *turn], model="anthropic")
        blocks = door.mock.requests[-1].json["messages"][1]["content"]
        return [block.get("text") or block["type"] for block in blocks]

    assert await reply_as_sent(HELLO) == ["thinking", "Wait.", "tool_use"]
    if id == "call_0":
        assert "thinking" not in await reply_as_sent([{"role": "user", "content": "Another"}])


async def test_an_upstream_s_settings_make_up_for_an_agent_s_defaults(door):
    settings = 'drop_params = ["max_tokens"]\n'
    await door.start_mock(["Hi."])
    settings += f'[upstreams.claude]\ndialect = "anthropic"\nurl = "{door.upstream_url}"\n'
    settings += 'model = "m"\nparams = { cache_control = { type = "ephemeral" } }'
    door.configure(extra=settings)
    await door.daemon.start()
    await post(door, "messages", model="mock", max_tokens=128_000)
    await post(door, "responses", model="claude")
    local, claude = (request.json for request in door.mock.requests)
    assert "max_tokens" not in local and claude["cache_control"] == {"type": "ephemeral"}
