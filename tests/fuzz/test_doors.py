"""The doors' targets, on their seeds with each value in turn replaced by one of another kind."""

import json
import random

import pytest

from tests.fuzz import doors
from tests.fuzz.targets import dialect_seeds
from tests.gateway.door import events
from tests.wire.samples import data

COUNT = 150
ODD = [None, True, -1, 1.5, "", "x", "streamsup1s!", [], [None], [{}], {}, {"type": []}]


def mutants(value):
    """Each with one value changed or left out."""
    yield from ODD
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield value[:index] + value[index + 1 :]
            yield from ([*value[:index], odd, *value[index + 1 :]] for odd in mutants(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield {k: v for k, v in value.items() if k != key}
            yield from (value | {key: odd} for odd in mutants(item))


def some(values, count):
    values = list(values)
    return random.Random(15).sample(values, min(count, len(values)))


@pytest.mark.parametrize("door", doors.FORMATS)
def test_an_odd_request_is_sent_or_refused(door):
    seed = doors.REQUESTS[door]
    assert len(doors.request(door, json.dumps(seed).encode())) >= 7
    for mutant in some(mutants(seed), COUNT):
        doors.request(door, json.dumps(mutant).encode())


@pytest.mark.parametrize("door", doors.FORMATS)
def test_an_odd_event_breaks_no_relay(door):
    seed = events(dialect_seeds(doors.FORMATS[door].request.dialect)[0].decode())
    for mutant in some(mutants(seed), 3 * COUNT):
        doors.reply(door, b"".join(map(data, mutant if isinstance(mutant, list) else ())))
