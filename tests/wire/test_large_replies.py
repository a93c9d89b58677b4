"""No reply may hold the event loop for long, or take more memory than is counted."""

import json
import random

import msgspec
import pytest

from supervisor.chunks import encode_lines
from supervisor.errors import Refused
from supervisor.wire.failures import Failure
from supervisor.wire.native import split_fields
from supervisor.wire.payload import Malformed, is_whole_json, parse_leniently
from supervisor.wire.repair import Transcript
from tests.wire.reading import read, start
from tests.wire.samples import JSON, SAMPLES, says
from tests.wire.test_requests import HELLO, post
from tests.wire.work import calls_made, memory_taken


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def delta(**fields):
    return event(choices=[{"delta": fields}])


def call(index, **function):
    return delta(tool_calls=[{"index": index, "function": function}])


def gemini_call(**fields):
    return event(candidates=[{"content": {"parts": [{"functionCall": fields}]}}])


def dense(size):
    return '{"a":[' + '{"b":[1]},' * (size // 10) + "1]}"


def pieces(text, size):
    return [text[i : i + size] for i in range(0, len(text), size)]


CALLED = event(choices=[{"finish_reason": "tool_calls"}])


def test_an_event_of_half_a_million_lines_is_not_read_line_by_line():
    reading = read("openai", pieces(b"data: {\n" + b"{\n" * 500_000 + b"\n", 1 << 17))
    assert (reading.failure.reason, reading.chunks) == ("too_large", [])


@pytest.mark.parametrize("dialect", JSON)
def test_a_flood_of_malformed_events_is_cut_short(dialect):
    reading = read(dialect, (b"[\n" if dialect == "ollama" else b"data: [\n\n") * 50_000)
    assert (reading.failure.reason, reading.out.gaps) == ("malformed", 1000)


@pytest.mark.parametrize(("tail", "reason"), [(b"", "truncated"), (b"}\n{", "malformed")])
def test_a_broken_whole_reply_is_not_read_again_line_by_line(tail, reason):
    def run():
        body = [b"[\n" * 1_000_000, tail]
        assert read("ollama", body, content_type="application/json").failure.reason == reason

    # The first run in a process compiles patterns.
    run()
    assert calls_made(run) < 200


@pytest.mark.parametrize("dialect", JSON)
@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
@pytest.mark.parametrize("value", [b"[" + b"[]," * 200_000 + b"1]", b"[" * 200_000], ids=len)
def test_an_event_with_too_many_values_is_refused(dialect, content_type, value):
    body = SAMPLES[dialect].frame({"x": "@"}).replace(b'"@"', value)
    failure = read(dialect, body + says(dialect, "Hi"), content_type=content_type).failure
    assert (failure.reason, "100000 JSON values" in failure.detail) == ("too_large", True)


@pytest.mark.parametrize("dialect", JSON)
def test_punctuation_in_an_answer_is_only_text(dialect):
    text = '{"a": [1, "\\"], ' * 100_000
    assert read(dialect, says(dialect, text)).result.text == text


@pytest.mark.parametrize(
    ("dialect", "body", "words"),
    [
        ("openai", b"".join(call(i, name="f") for i in range(5000)), "4096 tool calls"),
        ("openai", event(citations=[f"u{i}" for i in range(20_000)]), "10000 citations"),
        ("anthropic", event(content=[{}] * 20_000), "opaque items"),
        (
            "openai-responses",
            event(type="response.completed", response={"output": [{}] * 20_000}),
            "opaque items",
        ),
        (
            "anthropic",
            event(type="content_block_start", content_block={"type": "server_tool_use"})
            + event(type="content_block_delta", delta={"partial_json": dense(1_000_000)})
            + event(type="content_block_stop"),
            "the server's own tool",
        ),
        (
            "gemini",
            gemini_call(name="f", partialArgs=[{"jsonPath": "$" + ".a" * 200_000}]),
            "100000 steps",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_many_of_anything_is_refused(dialect, body, words):
    failure = read(dialect, body).failure
    assert failure.reason == "too_large" and words in failure.detail


@pytest.mark.parametrize("piece", [30_000, 31_000_000])
@pytest.mark.parametrize(("ending", "whole"), [("1]}", True), ("NaN]}", True), ("1]", False)])
def test_long_arguments_are_checked_without_being_parsed(piece, ending, whole):
    arguments = dense(30_000_000).removesuffix("1]}") + ending
    body = [call(0, name="f"), *(call(0, arguments=p) for p in pieces(arguments, piece))]
    body += [call(1, name="g", arguments="{}"), CALLED]
    readings = []
    _, peak = memory_taken(lambda: readings.append(read("openai", body, limit=1 << 26)))
    first, second = readings[0].result.tool_calls
    assert (first.arguments == arguments, first.complete, second.complete) == (True, whole, True)
    # Parsed, they would take 28 times their size.
    assert peak < 8 * len(arguments)


@pytest.mark.parametrize("dialect", ["anthropic", "gemini", "ollama"])
def test_long_arguments_go_back_without_being_parsed(dialect):
    arguments = dense(2_000_000)
    use = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    messages, sent = [HELLO, {"role": "assistant", "tool_calls": [use]}], []
    _, peak = memory_taken(lambda: sent.append(post(dialect, messages=messages)))
    assert b":" + arguments.encode() in msgspec.json.encode(sent[0].body)
    assert peak < len(arguments)


@pytest.mark.parametrize("spacing", ["{}", " {}", "{}".center(200_000)], ids=len)
@pytest.mark.parametrize("more", ["", "more"])
def test_a_long_text_that_is_restated_is_compared_without_a_copy(spacing, more):
    words = [f"word {i}\n" * 10 for i in range(20_000)]
    transcript = Transcript((), lambda size, is_ascii: None)
    transcript.pieces += words
    whole, rests = spacing.format("".join(words)) + more, []
    _, peak = memory_taken(lambda: rests.append(transcript.rest_of(whole)))
    assert rests == [more] and peak < len(whole) / 2
    with pytest.raises(Failure, match="differs"):
        transcript.rest_of(whole.replace("word 19998", "ward 19998"))


def test_an_event_of_millions_of_half_emoji_is_refused():
    failure = read("openai", delta(content="\ud83d" * 1_000_000)).failure
    assert failure.reason == "too_large" and "surrogates" in failure.detail
    assert read("openai", says("openai", "🙂" * 1_000_000)).failure is None


def test_half_an_emoji_is_not_looked_for_among_millions_of_whole_ones():
    assert split_fields(json.dumps({"a": "🙂" * 1_000_000}).encode())
    with pytest.raises(Refused, match="lone surrogates"):
        split_fields(json.dumps({"a": "🙂" * 1_000_000 + "\ud83d"}).encode())


def test_the_quick_check_agrees_with_the_parser():
    rng = random.Random(0)
    words = [*'{}[]",:\\-1.e \n\x01é\ud800\ufeff', "NaN", "Infinity", "null", "\\ud800", "\\u00"]
    frames = ["@", "[@]", '"@"', '{"a":@}', '["@",@]']
    verdicts = set()
    for _ in range(30_000):
        text = rng.choice(frames).replace("@", "".join(rng.choices(words, k=rng.randrange(4))))
        for data in (text, text.encode(errors="surrogatepass")):
            try:
                parse_leniently(data)
                parses = True
            except Malformed:
                parses = False
            assert is_whole_json(data) == parses, data
            verdicts.add(parses)
    assert verdicts == {True, False}


OUTPUTS = {
    "text": lambda i: delta(content=f"word {i}"),
    "wide text": lambda i: delta(content=f"漢{i}"),
    "one emoji": lambda i: delta(content="x" * 1000 + "😀"),
    "reasoning": lambda i: delta(reasoning_content=f"word {i}"),
    "refusal": lambda i: delta(refusal=f"word {i}"),
    "fragments": lambda i: call(0, name="" if i else "f", arguments=f"{i},"),
    "wide fragments": lambda i: call(0, name="" if i else "f", arguments="x" * 1000 + "😀"),
    "calls": lambda i: call(i, name="f", arguments='{"a":1}'),
    "citations": lambda i: delta(annotations=[{"url": f"http://{i}", "title": "Title"}]),
    "held state": lambda i: delta(reasoning_details=[{"index": i, "data": [{"a": {}}] * 5}]),
}


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_resident_is_a_fair_upper_estimate(kind, raw):
    body = [OUTPUTS[kind](i) for i in range(2000)] + [delta(content="."), CALLED]
    decoder, out = start("openai", raw=raw)

    def run():
        for piece in body:
            decoder.feed(piece)
        out.complete()
        encode_lines(out.batch)

    held, _ = memory_taken(run)
    assert held <= out.resident + 100 * len(out.batch) <= 3 * held


def test_the_thinking_of_a_whole_reply_counts_as_output_and_as_state_and_no_more():
    blocks = [
        {"type": "thinking", "thinking": "hm" * 5000, "signature": "s"},
        {"type": "text", "text": "Yes"},
    ]
    body = json.dumps({"type": "message", "content": blocks, "stop_reason": "end_turn"}).encode()
    assert 20_000 < read("anthropic", body, content_type="application/json").out.size < 21_000
