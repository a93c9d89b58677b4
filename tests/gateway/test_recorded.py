"""Real providers' streams through every door. They are kept outside the repository."""

import json

import pytest

from supervisor.testing import replay, respond
from tests.gateway.door import TOKEN, events
from tests.gateway.sdks import DIALECT_OF, DOORS, ERRORS, PATHS, body_for, open_sdks, parsed
from tests.wire.test_recordings import ROOT, ROWS

# An SDK would misread some events of these, or be shown what the manual says it never is. The door
# words those events anew.
REWORDED = {
    "chat": {
        "openai-three-choices",
        "deepseek-parallel-tools-cut-by-length",
        "openrouter-repeated-tool-name-no-finish",
        "snowflake-no-finish-reason",
        "gateway-claude-tool-index-from-1",
        "mistral-thinking-content-array",
        # Its usage leaves out the reasoning.
        "xai-reasoning-tool-call",
        # It opens with "<", which could have begun a think tag.
        "vllm-length",
        # Its first delta has no role.
        "gpustack-reasoning-no-done",
    },
    "messages": set(),
    # Their ids change on the way.
    "responses": {"copilot-rotating-item-ids", "openrouter-comments-reasoning"},
}


def model_for(number):
    dialect = ROWS[number]["file"].partition("/")[0]
    return f"{'mock' if dialect == 'openai' else dialect}/r{number}"


def play(request):
    model = request.json.get("model") or request.path.rpartition("/")[2].partition(":")[0]
    row = ROWS[int(model[1:])]
    return [respond(int(row["http_status"])), replay(ROOT / row["file"])]


def expected_of(row):
    return json.loads((ROOT / row["file"]).with_suffix(".expected.json").read_bytes())


# One recording has a kind of source that OpenAI's own SDK does not know.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("name", DOORS)
async def test_the_sdk_reads_what_was_recorded(door, name):
    await door.open(play)
    async with open_sdks(door.url, TOKEN) as ask:
        for number, row in enumerate(ROWS):
            expected, model = expected_of(row), model_for(number)
            for stream in (True, False):
                case = row["file"], stream
                if expected["error"]:
                    with pytest.raises(ERRORS):
                        await ask(name, model, stream=stream)
                    continue
                heard = await ask(name, model, stream=stream)
                refusal = expected.get("refusal", "")
                # Anthropic's format has a refusal only as text.
                assert heard.text + heard.refusal == expected["text"] + refusal, case
                assert heard.refusal == ("" if name == "messages" else refusal), case
                assert heard.reasoning.replace("\n", "") == expected["reasoning"].replace("\n", "")
                wanted = [(c["name"], parsed(c["arguments"])) for c in expected["tool_calls"]]
                whole = [call for call in wanted if not isinstance(call[1], str)]
                got = [call[1:] for call in heard.calls]
                # Only an upstream's own events can show a call that was cut, and they say so.
                assert got[: len(whole)] == whole and len(got) <= len(wanted), case
                assert heard.is_cut or got == wanted, case
                usage = expected.get("usage_corrected", expected["usage"]) or {}
                counts = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
                assert (heard.usage or (0, 0)) == counts, case
                assert heard.reply.model == model, case


def without(value, *names):
    if isinstance(value, list):
        return [without(item, *names) for item in value]
    if isinstance(value, dict):
        return {k: without(v, *names) for k, v in value.items() if k not in names}
    return value


@pytest.mark.parametrize("name", DOORS)
async def test_the_matching_door_sends_the_upstream_s_own_events(door, name):
    await door.open(play)
    differing = set()
    for number, row in enumerate(ROWS):
        if not row["file"].startswith(f"{DIALECT_OF[name]}/") or expected_of(row)["error"]:
            continue
        body = body_for(name, model=model_for(number), stream=True)
        body |= {"stream_options": {"include_usage": True}} if name == "chat" else {}
        got = events((await door.request("POST", PATHS[name], json=body)).text)
        own = events((ROOT / row["file"]).read_text().replace("data:{", "data: {"))
        got, own = ([event for event in found if event != "[DONE]"] for found in (got, own))
        ignored = ["model"]
        if name == "chat":
            # What the chat door adds to any upstream's events.
            ignored += ["native_finish_reason", "reasoning_content", "role"]
            got = [event for event in got if '"delta": {"opaque"' not in json.dumps(event)]
            got = got[:-1] if got[-1].get("usage", 0) is None and not got[-1]["choices"] else got
        if without(got, *ignored) != without(own, *ignored):
            differing.add(row["file"].partition("/")[2].removesuffix(".sse"))
    assert differing == REWORDED[name]
