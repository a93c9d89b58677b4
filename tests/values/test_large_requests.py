"""No request may hold the event loop for long. Work is counted, never timed."""

import json
import random

import pytest

from supervisor import BadRequest, Refused, Request
from supervisor.request import parse_object
from supervisor.structure import count_values, holds_more_values, punctuation
from tests.wire.work import calls_made


def load(**fields):
    return Request.from_json(parse_object(json.dumps(fields).encode()))


@pytest.mark.parametrize("item", [b'"a"', b"1", b"[]"])
def test_millions_of_values_are_refused_unparsed(item):
    # Its end is missing, which a parser would have complained of.
    with pytest.raises(Refused, match="more than 250000 values") as refusal:
        parse_object(b'{"prompt":"Hi","fallback":[' + (item + b",") * 7_900_000)
    assert refusal.value.code == "too_large"


@pytest.mark.parametrize("field", ["fallback", "sinks"])
def test_too_many_names_are_refused_unread(field):
    with pytest.raises(BadRequest, match=f"{field}: holds more than 1000 names"):
        Request(prompt="Hi", **{field: [None] * 7_900_000})


def test_punctuation_in_a_prompt_is_only_text():
    prompt = '{"a": [1, "\\\\"], ' * 1_100_000
    assert load(prompt=prompt).prompt == prompt


def test_the_longest_conversation_takes_a_few_calls_a_message():
    messages = [{"role": "user", "content": "Hi"}] * 66_000
    assert calls_made(lambda: load(messages=messages)) < 6 * len(messages)


def test_a_long_duration_is_refused():
    with pytest.raises(BadRequest, match=r"timeouts\.idle: expected seconds"):
        load(prompt="Hi", timeouts={"idle": "1" * 1_000_000 + "x"})


def test_values_are_counted_exactly():
    data = json.dumps([{"a": 'x,\\"[', "b": 1}] * 50_000).encode()
    assert holds_more_values(data, 149_999) and not holds_more_values(data, 150_000)


def test_values_are_counted_exactly_around_long_strings():
    rng = random.Random(0)
    lengths = [2**power + off for power in (0, 12, 13, 18) for off in range(-1, 7)]
    for _ in range(200):
        pieces = [rng.choice('x,\\"') * rng.choice(lengths) for _ in range(6)]
        data = json.dumps(["".join(pieces[:3]), {"a": "".join(pieces[3:])}, 1]).encode()
        assert count_values(data) == 4


def test_strings_are_passed_over_wherever_the_json_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        a, b = ("".join(rng.choices('\\"{},[ ', k=rng.randrange(6))) for _ in range(2))
        data = json.dumps({a: [b, {}]}).encode()
        for cut in range(len(data)):
            first, still_open = punctuation(data[:cut])
            second, still_open = punctuation(still_open + data[cut:])
            assert (first + second, still_open) == (b"{[,{}}", b"")
