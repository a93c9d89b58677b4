"""Three doors over six dialects, as the vendors' SDKs see them."""

from supervisor.testing import call_tool, say, think, usage
from tests.gateway.door import HELLO, TOKEN
from tests.gateway.sdks import DOORS, WEATHER, open_sdks, results_for

UPSTREAMS = ("mock", "openai-responses", "anthropic", "gemini", "ollama")
SIGNATURE = "bW9jayBzaWduYXR1cmU="
TEXT = 'Grüß "dich"\n\u2028'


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
