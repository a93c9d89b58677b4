"""Coding agents with tools that only their vendor knows, and with an upstream that fails."""

import pytest

from supervisor.testing import cut, http_error, wait
from tests.clients.programs import NOTES
from tests.clients.upstreams import ANSWER, call, has_notes, open_door, tool_loop

pytestmark = [pytest.mark.clients, pytest.mark.node]

AGENTS = {
    "codex": (["--model", "qwen3"], call("exec_command", cmd="cat notes.txt")),
    "claude_code": ([], call("Read", file_path="notes.txt")),
    "opencode": (["qwen3"], call("read", filePath="notes.txt")),
}
# In llama.cpp's words, which none of the agents knows.
TOO_LONG = {
    "code": 400,
    "type": "exceed_context_size_error",
    "message": "request (9000 tokens) exceeds the available context size (8192 tokens)",
}


async def run(door, desk, agent, fault):
    options, ask = AGENTS[agent]
    await open_door(door, tool_loop(ask, fault, [ANSWER]), "openai")
    return await getattr(desk, agent)(*options)


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_cut_answer_is_asked_for_again(door, desk, agent):
    ran = await run(door, desk, agent, ["Half an ans", wait(0.1), cut()])
    assert (ran.status, ran.out) == (0, f"{ANSWER}\n"), ran
    assert sum(map(has_notes, door.mock.requests)) == 2


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_full_context_is_known_for_what_it_is(door, desk, agent):
    ran = await run(door, desk, agent, [http_error(400, body={"error": TOO_LONG})])
    if agent == "codex":
        assert "ran out of room in the model's context window" in ran.err
    else:
        _, compacting, *_ = filter(has_notes, door.mock.requests)
        assert "summary" in str(compacting.json["messages"][-1])


async def test_codex_applies_a_patch_that_came_as_a_function_call(door, desk):
    patch = f"*** Begin Patch\n*** Add File: {NOTES}\n+Grey, «tall»\n*** End Patch\n"
    await open_door(door, tool_loop(call("apply_patch", input=patch)), "openai")
    ran = await desk.codex("--model", "gpt-5.5", "--sandbox", "workspace-write")
    assert (ran.status, ran.out) == (0, f"{ANSWER}\n"), ran
    assert (desk.home / "project" / NOTES).read_text() == "Grey, «tall»\n"


async def test_codex_runs_a_tool_of_a_namespace(door, desk):
    """Codex follows this tool's result with an output that belongs to no call."""
    await open_door(door, tool_loop(call("create_goal", objective=f"Find {NOTES}")))
    ran = await desk.codex("--model", "qwen3")
    assert (ran.status, ran.out) == (0, f"{ANSWER}\n"), ran
    *_, result, goal = door.mock.requests[1].json["messages"]
    assert '"status":"active"' in result["content"] and NOTES in goal["content"]


async def test_codex_hands_a_task_to_another_agent_and_hears_back(door, desk):
    def turn(request):
        said = str(request.json["messages"][1:])
        if "NEW_TASK" in said:
            return [f"It says {NOTES}" if "Read the notes" in said else "Which task?"]
        if "spawn_agent" not in said:
            return call("spawn_agent", task_name="reader", message="Read the notes")(request)
        return [ANSWER] if has_notes(request) else call("wait_agent")(request)

    await open_door(door, turn, "openai")
    ran = await desk.codex()
    assert (ran.status, ran.out) == (0, f"{ANSWER}\n"), ran
