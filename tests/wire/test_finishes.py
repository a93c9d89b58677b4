"""Every vendor's words for the end of an answer, in every dialect."""

import typing

import pytest
from anthropic.types import StopReason
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason
from openai.types.chat import chat_completion, chat_completion_chunk
from openai.types.responses import ResponseStatus
from openai.types.responses.response import IncompleteDetails

from supervisor.wire import finishes
from tests.wire.reading import read
from tests.wire.samples import DONE, JSON, SAMPLES, chat, data, ending


def literals(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [word for inner in typing.get_args(annotation) for word in literals(inner)]


VENDORS = {
    "anthropic": literals(StopReason) + literals(BetaStopReason),
    "gemini": [reason.value for reason in FinishReason],
    "chat": literals(chat_completion.Choice.model_fields["finish_reason"].annotation),
    "chunks": literals(chat_completion_chunk.Choice.model_fields["finish_reason"].annotation),
    "statuses": literals(ResponseStatus),
    "incomplete": literals(IncompleteDetails.model_fields["reason"].annotation),
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_table_places_every_word_of_the_vendors_sdks(vendor):
    assert len(VENDORS[vendor]) > 3
    assert {finishes._folded(word) for word in VENDORS[vendor]} <= finishes._MEANINGS.keys()


@pytest.mark.parametrize("dialect", JSON)
@pytest.mark.parametrize(
    ("word", "outcome"),
    [
        ("MAX_TOKENS", "length"),
        ("maxPredictedTokensReached", "length"),
        ("MODEL_ARMOR", "content_filter"),
        ("guardrail_intervened", "content_filter"),
        ("CONTINUATION", "other"),
        ("pause_turn", "other"),
        ("reasoning_deadline_exceeded", "other"),
        ("novel", "other"),
        ("MALFORMED_RESPONSE", "upstream"),
        ("MISSING_THOUGHT_SIGNATURE", "upstream"),
        ("TOO_MANY_TOOL_CALLS", "upstream"),
        ("network_error", "upstream"),
        ("Abort", "upstream"),
        ("repetition", "repetition"),
    ],
)
def test_a_word_means_the_same_in_every_dialect(dialect, word, outcome):
    reading = read(dialect, SAMPLES[dialect].text("Hal") + ending(dialect, word))
    assert reading.outcome == ("Hal", outcome)
    assert word in (reading.failure.detail if reading.failure else reading.out.finish_detail)


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "gemini", "ollama"])
@pytest.mark.parametrize(("word", "finish"), [("eos_token", "stop"), ("tool_calls", "other")])
def test_a_call_that_is_announced_and_missing_is_not_a_whole_answer(dialect, word, finish):
    assert read(dialect, SAMPLES[dialect].text("a") + ending(dialect, word)).outcome == (
        "a",
        finish,
    )


@pytest.mark.parametrize(
    ("finish", "native", "outcome"),
    [
        ("stop", "network_error", "upstream"),
        ("stop", "MAX_TOKENS", "length"),
        ("tool_calls", "length", "length"),
        ("stop", "novel", "other"),
        ("length", "incomplete", "length"),
        ("length", "stop", "length"),
        ("stop", "end_turn", "stop"),
        ("stop", "", "stop"),
    ],
)
def test_a_routers_native_reason_counts(finish, native, outcome):
    last = data({"choices": [{"finish_reason": finish, "native_finish_reason": native}]})
    assert read("openai", chat(content="Hal") + last + DONE).outcome == ("Hal", outcome)


@pytest.mark.parametrize("word", ["null", "None", " ", "FINISH_REASON_UNSPECIFIED"])
@pytest.mark.parametrize("dialect", ["openai", "anthropic", "gemini"])
def test_a_word_for_no_finish_is_none(dialect, word):
    body = SAMPLES[dialect].text("Hal") + ending(dialect, word)
    assert read(dialect, body).outcome == ("Hal", "truncated")


@pytest.mark.parametrize(("first", "outcome"), [("length", "length"), ("error", "upstream")])
def test_a_later_stop_does_not_hide_a_worse_finish(first, outcome):
    assert read("openai", chat(first, content="a") + chat("stop") + DONE).outcome == ("a", outcome)


def test_a_finish_on_every_piece_breaks_no_tag():
    body = b"".join(chat("stop", content=piece) for piece in ("<thi", "nk>hm</", "think>ok"))
    result = read("openai", body).result
    assert (result.reasoning, result.text) == ("hm", "ok")
