"""What a batch costs, before it runs and while it does."""

import pytest

from supervisor.testing import http_error, usage, wait
from tests.cli.running import read_lines, streamsup

# A row of 100 tokens in and 40 out costs 50 cents.
PRICE = "price = { input = 1000, output = 10000 }"
ANSWER = [usage(100, 40), wait(0.01), "Yes."]


@pytest.fixture
def batch(home):
    (home / "in.csv").write_text("prompt\n" + f"{'word' * 100}\n" * 40)

    async def batch(*more):
        return await streamsup("batch", home / "in.csv", "-o", home / "out.jsonl", *more)

    return batch


async def test_it_is_estimated_limited_and_added_up(serve, batch, via, home):
    mock = await serve(ANSWER, via=via, extra=PRICE)
    [report] = (await batch("--dry-run", "--json", "--max-tokens", 90)).json
    assert report["estimate"]["cost"] == pytest.approx(40 * (0.1 + 0.9), rel=0.01)
    assert mock.requests == []

    for _ in range(2):
        ran = await batch("--max-cost", 5, "-j", 32)
        assert (ran.status, "stopped at --max-cost, with $5.00 spent" in ran.err) == (1, True)
        assert len(mock.requests) == len(read_lines(home / "out.jsonl")) == 10
    assert "with answers of 40 tokens, about $15.0" in (await batch("--dry-run")).err

    ran = await batch("--max-cost", 20)
    assert (ran.status, len(mock.requests)) == (0, 40)
    assert "; cost $15.00; earlier answers took 1,000 tokens in and 400 out, for $5.00" in ran.err


async def test_probes_count_too(serve, batch):
    await serve([http_error(503)], [http_error(503)], ANSWER, via="standalone", extra=PRICE)
    assert (await batch("--limit", 1, "--json")).json[0]["cost"] == pytest.approx(2 * 0.5)


async def test_an_unknown_price_is_not_zero(serve, batch, home):
    mock = await serve(ANSWER, via="standalone")
    assert (await batch("--dry-run", "--json")).json[0]["estimate"]["cost"] is None
    ran = await batch("--max-cost", 5)
    assert (ran.status, "needs the model's price" in ran.err, mock.requests) == (2, True, [])

    (home / "in.jsonl").write_text('{"prompt": "a"}\n' * 9)
    ran = await streamsup("batch", home / "in.jsonl", "-o", home / "o", "--max-cost", 5, "--json")
    assert (ran.status, "unknown price" in ran.err, len(mock.requests)) == (1, True, 1)
    assert ran.json[0]["cost"] is None


async def test_an_answer_stays_until_it_is_replaced_and_its_cost_for_good(serve, batch, home):
    mock, out = await serve(ANSWER, via="standalone", extra=PRICE), home / "out.jsonl"
    await batch("--limit", 4)
    assert (await batch("--limit", 4, "--json")).json[0]["cost"] == 0
    old = out.read_bytes()
    (home / "in.csv").write_text("prompt\n" + "edited\n" * 4)
    assert ((await batch("--max-cost", 1)).status, out.read_bytes()) == (1, old)
    for _ in range(2):
        assert "with $3.00 spent" in (await batch("--max-cost", 3)).err
        assert (len(mock.requests), len(read_lines(out))) == (6, 4)
        # As a kill would leave it, with the old lines still ahead of the new.
        out.write_bytes(old + out.read_bytes())
    assert (await batch("--max-cost", 4)).status == 0
    assert [line["input"]["prompt"] for line in read_lines(out)] == ["edited"] * 4
