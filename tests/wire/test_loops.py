"""The loop guard on its own: real outputs, outputs that only look like loops, and planted ones."""

import json
import random
import tracemalloc
from pathlib import Path

import pytest

import supervisor
from supervisor.chunks import Reasoning, ToolDelta
from supervisor.wire.loops import LONGEST_PERIOD, LoopGuard

SAMPLES = Path(__file__).parents[3] / "shared" / "loops" / "samples.jsonl"


def cut(text, rng, longest=8):
    start = 0
    while start < len(text):
        yield text[start : (start := start + rng.randint(1, longest))]


def watch(chunks, rng, least=4096, most_in_a_read=50):
    """The loop that is found in `chunks`, and how many characters had been read by then."""
    guard, size, chunks = LoopGuard(least), 0, iter(chunks)
    while batch := [c for _, c in zip(range(rng.randint(1, most_in_a_read)), chunks, strict=False)]:
        guard.unread += batch
        size += sum(len(getattr(c, "text", getattr(c, "arguments", c))) for c in batch)
        if size >= guard.due and (loop := guard.look(size)):
            return loop, size
    return guard.look(size, is_last=True) if size >= guard.due else None, size


def prose(rng, length):
    return "".join(rng.choices("etaoin shrdlu\né🙂", k=length))


@pytest.mark.skipif(not SAMPLES.exists(), reason="the samples of real loops are not here")
@pytest.mark.parametrize("seed", range(5))
def test_real_outputs(seed):
    rng = random.Random(seed)
    samples = [json.loads(line) for line in SAMPLES.read_text().splitlines()]
    assert {sample["label"] for sample in samples} == {"loop", "no-loop"}
    for sample in samples:
        loop, _ = watch(cut(sample["text"], rng, longest=4 + 4 * seed), rng)
        expected = sample["period"] if sample["label"] == "loop" else None
        assert (loop and len(loop.unit)) == expected, sample["source"]


def lookalikes():
    rng, numbers = random.Random(0), range(600)
    yield "".join(f"| {n} | widget | in stock | {'-' * 70} |\n" for n in numbers)
    yield "".join(f"| {rng.choice('✓✗')} | {rng.choice('✓✗')} | n/a | n/a |\n" for _ in numbers)
    prefix = "- The system shall, in every configuration that the operator has enabled, log event"
    yield "".join(f"{prefix} {n}.\n" for n in numbers)
    yield "".join(f"{'=' * 120}\nSection {n}\n{'=' * 120}\n\n" for n in numbers)
    yield "─" * 3000 + "\nThe end.\n" + "─" * 3000
    row = {"name": "Test User", "email": "test@example.com", "roles": ["reader"], "note": None}
    yield json.dumps([{"id": n} | row for n in numbers], indent=4)
    yield json.dumps([[int(i == j) for i in range(100)] for j in range(100)])
    yield 3 * prose(rng, 3000)
    for path in sorted(Path(supervisor.__file__).parent.rglob("*.py")):
        yield path.read_text()


def test_what_only_looks_like_a_loop():
    rng = random.Random(1)
    for text in lookalikes():
        assert watch(cut(text, rng), rng) == (None, len(text)), text[:200]


@pytest.mark.parametrize("seed", range(60))
def test_a_planted_loop_is_found_soon_after_it_is_long_enough_and_not_before(seed):
    rng = random.Random(seed)
    period = rng.choice([1, 2, 63, 64, 65, rng.randint(1, LONGEST_PERIOD), LONGEST_PERIOD])
    least = rng.choice([1000, 4096, 50_000])
    opening, unit = prose(rng, rng.randint(0, 20_000)) + "|", prose(rng, period - 1) + "#"
    needed = len(opening) + max(least, 4 * period)
    text = opening + unit * (needed // period + 4000 // period + 2)
    loop, size = watch(cut(text, rng), rng, least, most_in_a_read=5)
    assert loop == ("answer", unit)
    assert needed <= size < needed + max(256, least // 16) + 40
    broken = text[: needed - 1] + "|" + prose(rng, 5000)
    assert watch(cut(broken, rng), rng, least, most_in_a_read=2000)[0] is None


@pytest.mark.parametrize("most_in_a_read", [1, 100, 100_000])
def test_how_the_deltas_fall_into_reads_makes_no_difference(most_in_a_read):
    rng = random.Random(2)
    deltas = list(cut(prose(rng, 900) + "again, " * 700 + prose(rng, 9000), rng))
    assert watch(deltas, rng, most_in_a_read=most_in_a_read)[0].unit == "again, "


def test_a_loop_of_lines_that_share_their_endings():
    rng, ending = (
        random.Random(3),
        " is a number that we have already considered in the list above, twice.\n",
    )
    unit = "".join(f"{n}{ending}" for n in range(20))
    assert watch(cut(unit * 10, rng), rng)[0].unit == unit


@pytest.mark.parametrize(("count", "is_loop"), [(1, False), (99, False), (101, True), (140, True)])
def test_a_loop_takes_a_hundred_deltas(count, is_loop):
    rng = random.Random(4)
    deltas = [*cut(prose(rng, 2000) + "|", rng), *["ab" * 3000] * count]
    assert bool(watch(deltas, rng)[0]) == is_loop


@pytest.mark.parametrize("size", [300, 2100, 6000, 70_000])
def test_long_deltas_that_only_end_alike_are_no_loop(size):
    rng = random.Random(8)
    deltas = [(f"{n}:" if n % 40 == 0 else "").ljust(size, "0") for n in range(400)]
    assert watch(deltas, rng)[0] is None
    loop, read = watch(deltas + ["0" * size] * 1000, rng, most_in_a_read=1)
    assert loop.unit == "0" and read <= 600 * size


@pytest.mark.parametrize("seed", range(20))
def test_a_loop_of_large_deltas_is_found_wherever_it_falls(seed):
    rng = random.Random(seed)
    size, most = rng.choice([2100, 5000]), rng.choice([1, 30, 400])
    before, after = (
        [rng.randbytes(size // 2).hex() for _ in range(rng.randrange(200))] for _ in "ab"
    )
    loop, read = watch([*before, *["abc, " * (size // 5)] * 105, *after], rng, most_in_a_read=most)
    assert loop.unit in "abc, abc, " and read <= (len(before) + 105 + most) * size


def test_each_kind_of_output_is_watched_apart():
    rng = random.Random(5)

    def mixed(make):
        for n in range(3000):
            yield from (f"{n} ", Reasoning(0, f"{n},"), ToolDelta(0, 1, "", "g", f"{n};"), make())

    assert watch(mixed(lambda: ToolDelta(0, 0, "", "f", "0, ")), rng)[0] == ("tool call", "0, ")
    assert watch([Reasoning(0, "Hmm. ")] * 1000, rng)[0] == ("reasoning", "Hmm. ")
    same_calls = [ToolDelta(0, n, "", "f", piece) for n in range(900) for piece in ('{"a"', ":1}")]
    assert watch(same_calls, rng)[0] is None


def test_a_keep_alive_in_reasoning_is_no_loop():
    rng = random.Random(6)
    keep_alive = [Reasoning(0, "Thinking... ")] * 5000
    assert watch(keep_alive, rng)[0] is None
    assert watch(keep_alive + [Reasoning(0, "Hmm. ")] * 2000, rng)[0].place == "reasoning"
    assert watch(["Thinking... "] * 5000, rng)[0] is not None


def test_the_guard_holds_a_bounded_tail():
    deltas = (f"the number after {n} is {n + 1}; " for n in range(100_000))
    tracemalloc.start()
    try:
        loop, size = watch(deltas, random.Random(7))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert loop is None and size > 3_000_000 and peak < 250_000


@pytest.mark.parametrize("most_in_a_read", [1, 30])
def test_a_loop_of_large_deltas_is_found_once_it_has_a_hundred(most_in_a_read):
    rng = random.Random(1)
    unit = prose(rng, 4000)
    loop, size = watch([prose(rng, 3000), *[unit] * 300], rng, most_in_a_read=most_in_a_read)
    assert loop.unit in unit * 2
    assert len(loop.unit) == len(unit)
    assert 100 < size / len(unit) < 200
