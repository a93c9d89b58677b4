"""Each client finishes a tool loop on each kind of upstream, and loses nothing on the way."""

import json

import pytest

from supervisor.testing import call_tool, raw
from tests.clients.upstreams import (
    ANSWER,
    MODELS,
    THOUGHT,
    call,
    has_notes,
    open_door,
    tool_loop,
)

pytestmark = pytest.mark.clients
# What the mock signs and seals its thoughts with.
SIGNATURE = "bW9jayBzaWduYXR1cmU="
READ = call("read", path="notes.txt")
every_upstream = pytest.mark.parametrize("dialect", MODELS)


def custom_call(name, input):
    """The mock has no step for this kind of call."""
    item = {"type": "custom_tool_call", "id": "ctc_1", "call_id": "call_1", "name": name}
    item |= {"namespace": "functions", "input": input}
    events = [
        {"type": f"response.output_item.{stage}", "output_index": 2, "item": item}
        for stage in ("added", "done")
    ]
    sent = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
    return lambda _: ["Looking.", raw(sent.encode())]


def second_turn(door, dialect):
    [request] = [r for r in door.mock.requests if r.dialect == dialect and has_notes(r)]
    return request


def check(door, ran, dialects, marks=0):
    """`marks` is how many cache markers the client puts in its second request."""
    assert (ran.status, ran.out.count(ANSWER)) == (0, len(dialects)), ran
    for dialect in dialects:
        request = second_turn(door, dialect)
        assert request.json["model"] == MODELS[dialect]
        if dialect == "openai":
            *_, said, result = (m for m in request.json["messages"] if m["role"] != "system")
            assert result["tool_call_id"] == said["tool_calls"][0]["id"]
            assert THOUGHT not in str(said["content"])
        elif dialect == "openai-responses":
            items = request.json["input"]
            said, result = (item for item in items if "call_id" in item)
            assert result["call_id"] == said["call_id"]
            [thought] = [i for i in items[: items.index(said)] if i.get("type") == "reasoning"]
            assert thought["encrypted_content"] == SIGNATURE
        else:
            *_, said, results = request.json["messages"]
            thought, use = said["content"]
            assert thought == {"type": "thinking", "thinking": THOUGHT, "signature": SIGNATURE}
            assert results["content"][0]["tool_use_id"] == use["id"]
            assert request.body.count(b'"cache_control"') == marks


@pytest.mark.parametrize(
    ("library", "marks"),
    [("anthropic", 1), ("langchain", 1), ("openai_agents", 0), ("pydantic_ai", 0)],
)
async def test_python_library(door, desk, library, marks):
    await open_door(door, tool_loop(READ))
    check(door, await desk.library(library, *MODELS.values()), MODELS, marks)


async def test_instructor(door, desk):
    right = call_tool("Reply", f'{{"text": "{ANSWER}"}}')
    await open_door(door, tool_loop(call("Reply", text="notes.txt"), [right]))
    check(door, await desk.library("instructor", *MODELS.values()), MODELS)


@every_upstream
async def test_aider(door, desk, dialect):
    """It has no tools. When the model names a file, it sends that file in a second request."""
    await open_door(door, tool_loop(lambda _: ["Show me notes.txt"]))
    ran = await desk.aider(MODELS[dialect])
    assert (ran.status, ANSWER in ran.out) == (0, True), ran
    assert b"Show me notes.txt" in second_turn(door, dialect).body


@pytest.mark.node
@pytest.mark.parametrize(
    ("provider", "marks"), [("openai", 0), ("anthropic", 1), ("openai-compatible", 0)]
)
async def test_vercel(door, desk, provider, marks):
    await open_door(door, tool_loop(READ))
    check(door, await desk.vercel(provider, *MODELS.values()), MODELS, marks)


@pytest.mark.node
@every_upstream
async def test_claude_code(door, desk, dialect):
    await open_door(door, tool_loop(call("Read", file_path="notes.txt")), dialect)
    check(door, await desk.claude_code(), [dialect], marks=3)


@pytest.mark.node
@every_upstream
async def test_codex(door, desk, dialect):
    script = 'text(await tools.exec_command({cmd: "cat notes.txt"}))'
    ask = custom_call if dialect == "openai-responses" else call
    await open_door(door, tool_loop(ask("exec", input=script)), dialect)
    check(door, await desk.codex(), [dialect])


@pytest.mark.node
@every_upstream
@pytest.mark.parametrize(
    ("provider", "marks"), [("openai", 0), ("anthropic", 3), ("openai-compatible", 3)]
)
async def test_opencode(door, desk, provider, marks, dialect):
    await open_door(door, tool_loop(call("read", filePath="notes.txt")))
    check(door, await desk.opencode(MODELS[dialect], provider), [dialect], marks)
