"""Seeded random input: however it is cut or damaged, the decoder keeps its promises."""

import json
import random

import pytest

from supervisor.chunks import encode_lines
from supervisor.wire.framing import NdjsonFramer, SseFramer
from supervisor.wire.payload import mend
from tests.wire.reading import read, split
from tests.wire.samples import ALL, JSON, SAMPLES, chat, chat_tool, dump, retyped, says

SCRAPS = [
    *b'\n \r \r\n \n\n : { } [ ] " \\ , \xff \xef\xbb\xbf \\ud83d \\ude00 NaN null'.split(b" "),
    *(b"data: ", b"data:", b"event: error", b"event: done", b"error:", b"[DONE]", b"<think>"),
]


def damaged(body, rng):
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(body) + 1)
        body = body[:at] + rng.choice([b"", *SCRAPS]) + body[at + rng.choice([0, 0, 1, 30]) :]
    return body


def check_chunks(reading):
    chunks = [json.loads(line) for line in encode_lines(reading.chunks).splitlines()]
    assert [chunk["seq"] for chunk in chunks] == list(range(1, len(chunks) + 1))
    assert all(chunk.get("text") != "" for chunk in chunks)
    assert encode_lines([reading.out.finish_raw, reading.failure and reading.failure.detail])
    assert not (reading.failure and reading.calls)


@pytest.mark.parametrize("dialect", ALL)
def test_damaged_bytes_give_the_same_chunks_however_they_are_cut(dialect):
    rng = random.Random(dialect)
    for _ in range(400):
        body = damaged(SAMPLES[dialect].tool_turn + says(dialect, "é🙂", "b"), rng)
        options = {"raw": rng.random() < 0.3, "content_type": rng.choice(["", "application/json"])}
        reading = read(dialect, body, **options)
        check_chunks(reading)
        assert (
            read(dialect, split(body, rng, 200), **options).fingerprint() == reading.fingerprint()
        )


@pytest.mark.parametrize("dialect", JSON)
def test_values_of_the_wrong_type_raise_only_failure(dialect):
    rng, sample = random.Random(dialect), SAMPLES[dialect]
    lines = (sample.early_usage + sample.tool_turn + sample.end).splitlines()
    events = [json.loads(line[line.index(b"{") :]) for line in lines if b"{" in line]
    for _ in range(400):
        check_chunks(read(dialect, b"".join(sample.frame(retyped(e, rng)) for e in events)))
        body = dump(retyped(sample.whole, rng))
        check_chunks(read(dialect, body, content_type="application/json"))


@pytest.mark.parametrize("dialect", JSON)
def test_deep_nesting_raises_only_failure(dialect):
    for depth in (300, 900, 90_000):
        event = SAMPLES[dialect].frame({"error": "@"}).replace(b'"@"', b"[" * depth + b"]" * depth)
        assert read(dialect, event).failure.reason in ("malformed", "upstream")


@pytest.mark.parametrize("kind", [SseFramer, NdjsonFramer])
def test_a_very_long_line_gives_the_same_bytes_in_pieces_as_whole(kind):
    def events(body, size):
        framer, starts = kind(16 << 20), range(0, len(body), size)
        return [e for at in starts for e in framer.feed(body[at : at + size])] + framer.close()

    rng, long = random.Random(2), b'{"a": "%s"}' % (b"x" * 600_000)
    for first in [*SCRAPS, b"event: ", b"data: {}\n", b"{\n"] * 4:
        body = b"".join([first, long, *rng.choices([*SCRAPS, *[b"\n"] * 9, long], k=6)])
        in_pieces = events(body, 100_000)
        assert in_pieces == events(body, len(body))
        assert {type(part) for event in in_pieces for part in event} <= {bytes}


@pytest.mark.parametrize("as_json", [True, False])
def test_any_cut_gives_the_same_events(as_json):
    def events(pieces):
        framer = SseFramer(1000, json=as_json)
        return [event for piece in pieces for event in framer.feed(piece)] + framer.close()

    rng = random.Random(1)
    for _ in range(3000):
        body = b"".join(rng.choices([*SCRAPS, *[b"\n", b"data: {}"] * 5], k=20))
        assert events(split(body, rng)) == events([body])


@pytest.mark.parametrize("as_json", [True, False])
@pytest.mark.parametrize("names", [[b""], [b"event: a\n", b"event: error\n", b"event: \n"]])
def test_a_long_run_of_events_reads_as_it_does_line_by_line(as_json, names):
    def events(pieces):
        framer = SseFramer(10_000, json=as_json)
        return [event for piece in pieces for event in framer.feed(piece)] + framer.close()

    rng = random.Random(3)
    for _ in range(1000):
        run = b"".join(b'%sdata: {"n":%d}\n\n' % (rng.choice(names), n) for n in range(12))
        lines = run.splitlines(keepends=True)
        for _ in range(rng.randint(0, 2)):
            lines[rng.randrange(len(lines))] = rng.choice([*SCRAPS, b"event:b", b"id: 1"]) + b"\n"
        body, cut = b"".join(lines), rng.randrange(60)
        assert events([body[:cut], body[cut:]]) == events(lines)


def test_text_is_the_same_however_events_cut_it():
    rng = random.Random(2)
    words = ["<think>", "</think>", "<", "</th", " ", "\n" * 5, "a", "\ud83d", "\ude00"]
    for _ in range(1500):
        text = rng.choice(["", "<think>"]) + "".join(rng.choices(words, k=6))
        whole = read("openai", says("openai", text)).result
        cut = read("openai", says("openai", *split(text, rng, 10))).result
        assert (cut.reasoning, cut.text) == (whole.reasoning, whole.text)
        assert "<think>" in text or cut.text == (mend(text) if text.strip() else "")


def test_tool_arguments_are_mended_however_events_cut_them():
    rng = random.Random(3)
    for _ in range(50):
        pieces = split('{"a":"\ud83d\ude00\ud83d"}', rng, 12)
        body = b"".join(chat_tool(0, "a", "f", piece) for piece in pieces) + chat("stop")
        assert read("openai", body).calls == [("f", '{"a":"😀\ufffd"}')]


def test_an_echo_is_dropped_however_events_cut_it():
    rng = random.Random(4)
    for _ in range(50):
        body = says("openai", *split("So far, so good", rng, 10))
        assert read("openai", body, echo="So far,").outcome == (" so good", "stop")
