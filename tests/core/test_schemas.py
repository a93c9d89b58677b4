"""An answer that completes matches its schema, and no schema holds up anything else."""

import decimal
import json
import os
import sys
from pathlib import Path

import pydantic
import pytest
import trio

from supervisor import BadRequest, RetryPolicy, StreamError
from supervisor.testing import MockUpstream, call_tool, cut, finish, refuse
from tests.harness.streams import COMPLETED, outcome, read, result_of, supervise, upstream

INVALID = ("failed", "invalid")
RETRYING = {"retry": RetryPolicy()}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
GOOD, BAD = '{"age": 7}', '{"age": "secret"}'

# It takes 2**60 steps to find that a run of 60 letters does not match.
CATASTROPHIC = {"pattern": r"^(a|a)+\1(?=b)"}
LETTERS = json.dumps("a" * 60)


class Pet(pydantic.BaseModel):
    price: decimal.Decimal
    tags: set[str] = set()
    size: tuple[int, int] = (1, 1)
    parent: "Pet | None" = None


def chain(length, width):
    links = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * width} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "array"}}, "$ref": "#/$defs/d0"}


def workers():
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == os.getpid() and b"validation" in (process / "cmdline").read_bytes():
                found.append(process)
        except OSError:
            continue
    return found


@pytest.mark.parametrize("extra", [{}, {"uniqueItems": True}], ids=["here", "in a worker"])
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (BAD, 'at /age: the value is not of type "integer"'),
        ("{}", 'at the top: "age" is a required property'),
        ('{"age": 7, "secret": [1]}', "at /*/0: the value is not of type"),
        ('{"age": 7, "4111": [1]}', "at /*/0: the value is not of type"),
        ('{"age": 7, "secret": [{"secret": 1}]}', "it has a property that is not allowed"),
        ("The secret is 7", "not JSON (Expecting value: line 1, column 1)"),
        (f"```json\n{GOOD}\n```", "Markdown fence"),
        ('{"age": "secret", "age": 7}', "the same key twice"),
        ('{"age": 7, "x": 1e999}', "out of range"),
        ('{"age": 7, "x": NaN}', "out of range"),
        pytest.param('{"age": ' + "9" * 5000 + "}", "out of range", id="long number"),
        pytest.param("[" * 201 + "]" * 201, "nested more than 200", id="deep"),
        pytest.param("[" * 50_000, "nested more than 200", id="very deep"),
    ],
)
async def test_a_wrong_answer_fails_without_being_quoted(extra, answer, words):
    others = {"items": {"type": "object", "additionalProperties": False}}
    schema = AGE | {"additionalProperties": others} | extra
    result = await result_of(MockUpstream([answer]), schema=schema)
    assert (outcome(result), result.text) == (INVALID, answer)
    assert words in result.end.detail
    assert "secret" not in result.end.detail


async def test_a_detail_is_short():
    name = "n" * 5000
    schema = {"properties": {name: {"const": "c" * 5000}}}
    result = await result_of(MockUpstream([json.dumps({name: 1})]), schema=schema)
    assert outcome(result) == INVALID
    assert len(result.end.detail) < 500


@pytest.mark.parametrize(
    ("schema", "good", "bad", "where"),
    [
        (
            Pet.model_json_schema(),
            {"price": "1.5", "tags": ["é\r\n"], "parent": {"price": 2, "parent": None}},
            {"price": 1, "parent": {"price": 1, "size": [1, "x"]}},
            "/parent/size/1",
        ),
        ({"$schema": DRAFT_7, "items": [{"type": "string"}]}, ["a", 1], [1], "/0"),
        ({"items": [{"type": "string"}]}, ["a", 1], [1], "/0"),
        ({"$schema": DRAFT_7, "format": "email", "type": "string"}, "a", 1, "the top"),
        ({"pattern": r"^(?!\.)(?!.*\.\.)[\w-.]+\@\w+\Z"}, "a-b.c@d", "a..b@d", "the top"),
        ({"type": "ARRAY", "minItems": "1", "items": {"type": "STRING"}}, ["a"], [], "the top"),
        ({"items": {"type": "string", "enum": ["a"], "nullable": True}}, [None, "a"], ["b"], "/0"),
        ({"minimum": 0, "exclusiveMinimum": True, "description": None}, 1, 0, "the top"),
        ({"$defs": {"Box[é]": AGE}, "$ref": "#/$defs/Box[é]"}, {"age": 1}, {"age": ""}, "/age"),
        ({"properties": {"type": {"const": None}}}, {"type": None}, {"type": 1}, "/type"),
        ({"maximum": 10**30}, 10**30, 10**30 + 1, "the top"),
        ({"multipleOf": 0.01}, 19.99, 19.999, "the top"),
    ],
)
async def test_schemas_as_people_write_them(schema, good, bad, where):
    mock = MockUpstream([json.dumps(good, ensure_ascii=False)], [json.dumps(bad)])
    async with supervise(mock) as sup:
        assert (await sup.complete("Hi", schema=schema)).json() == good
        _, result = await read(sup, schema=schema)
    assert outcome(result) == INVALID
    assert f"at {where}:" in result.end.detail
    assert mock.requests[0].json["response_format"]["json_schema"]["schema"] == schema


async def test_a_bad_schema_is_refused_and_nothing_is_fetched(tmp_path):
    (file := tmp_path / "age.json").write_text(json.dumps(AGE))
    mock = MockUpstream([GOOD])
    with trio.socket.socket() as listener:
        await listener.bind(("127.0.0.1", 0))
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/age.json"
        async with supervise(mock) as sup:
            for schema, words in [
                ({"properties": {"a": {"type": "text"}}}, "at /properties/a/type"),
                ({"pattern": "("}, "at /pattern"),
                ({"$ref": "#/$defs/missing"}, "a part of the schema itself"),
                ({"$ref": url}, "a part of the schema itself"),
                ({"$ref": file.as_uri()}, "a part of the schema itself"),
                ({"$dynamicRef": url}, "a part of the schema itself"),
                ({"$id": url + "/../other", "$ref": "age.json"}, "a part of the schema itself"),
                ({"$schema": url}, "$schema must name"),
                ({"items": {"$id": "urn:a:b", "$schema": url}}, "$schema must name"),
            ]:
                with pytest.raises(BadRequest, match=r"^schema: ") as refused:
                    await sup.complete("Hi", schema=schema)
                assert words in str(refused.value)
            assert sup.statistics().memory_bytes == 0
        with trio.move_on_after(0.05) as nobody_came:
            await listener.accept()
    assert nobody_came.cancelled_caught
    assert mock.requests == []


@pytest.mark.parametrize(
    ("turn", "fields"),
    [
        (['{"age":', finish("length")], {}),
        ([refuse("No.")], {}),
        (["Let me look.", call_tool("find", "{}")], {}),
        ([BAD], {"check_schema": False}),
        ([BAD], {"check_schema": False, "schema": {"type": "text"}}),
    ],
)
async def test_what_is_not_checked(turn, fields):
    assert outcome(await result_of(MockUpstream(turn), **{"schema": AGE} | fields)) == COMPLETED


async def test_a_restart_tries_again_then_falls_back_and_blames_no_upstream(autojump_clock):
    mock = MockUpstream(lambda request: [GOOD if request.json["model"] == "good" else BAD])
    upstreams = {"a": upstream(fallback=["b"]), "b": upstream(model="good")}
    async with supervise(mock, upstreams, **RETRYING) as sup:
        for _ in range(10):
            result = await sup.complete("Hi", schema=AGE)
            tried = [(record.upstream, record.reason) for record in result.end.timeline]
            assert (result.json(), tried) == ({"age": 7}, [("a", "invalid")] * 3 + [("b", None)])
        assert sup.statistics().upstreams["a"].cooldown == 0


@pytest.mark.parametrize(
    ("recover", "turns", "expected"),
    [
        ("fail", [[BAD]], INVALID),
        ("continue", [[BAD]], INVALID),
        ("continue", [['{"age":', cut()], ["7}"]], COMPLETED),
        ("continue", [['{"age":', cut()], [GOOD]], INVALID),
        ("restart", [['{"age":', cut()], [GOOD]], COMPLETED),
    ],
)
async def test_the_answer_is_checked_whole(autojump_clock, recover, turns, expected):
    where = upstream(dialect="anthropic", prefill=True)
    mock = MockUpstream(*turns)
    result = await result_of(mock, where, config=RETRYING, schema=AGE, recover=recover)
    assert (outcome(result), result.end.attempts) == (expected, len(turns))


async def test_the_next_try_comes_at_once_and_says_so_as_a_stored_retry_would():
    async with supervise(MockUpstream([BAD], [GOOD]), **RETRYING) as sup:
        chunks, _ = await read(sup, schema=AGE, recover="restart")
    assert [repr(chunk.delay) for chunk in chunks if chunk.type == "retry"] == ["0.0"]


async def test_a_check_that_never_ends_obeys_total_and_cancel_and_holds_up_nobody():
    mock = MockUpstream(lambda request: [LETTERS])
    async with supervise(mock) as sup:
        _, result = await read(sup, schema=CATASTROPHIC, timeouts={"total": 0.5})
        assert outcome(result) == ("timed_out", "total")
        async with sup.stream("Hi", schema=CATASTROPHIC) as stream:
            await anext(aiter(stream))
            assert (await sup.complete("Hi", schema={"pattern": "^a+$"})).json() == "a" * 60
        assert outcome(stream.result) == ("cancelled", "client")
        assert [record.reason for record in stream.result.end.timeline] == ["client"]
    assert workers() == []


@pytest.mark.parametrize(
    ("schema", "answer"),
    [(CATASTROPHIC, LETTERS), (chain(60, 2), "{}"), (chain(60, 2), "[]"), (chain(15_000, 1), "{}")],
    ids=["pattern", "exponential", "exponential match", "deep"],
)
async def test_a_hostile_schema_ends_and_the_next_check_works(monkeypatch, schema, answer):
    monkeypatch.setattr("supervisor.core.schema._CPU_SECONDS", 0.5)
    mock = MockUpstream(lambda request: [answer])
    async with supervise(mock, upstream(dialect="ollama")) as sup:
        try:
            # The validator may find a short cut, and must then be right.
            assert (await sup.complete("Hi", schema=schema)).json() == []
        except BadRequest as error:
            assert "too much time or memory" in str(error)
        except StreamError as error:
            assert outcome(error.result) == INVALID
        assert (await sup.complete("Hi", schema={"uniqueItems": True})).text == answer


async def test_a_large_answer_is_checked_to_its_end():
    pieces = ["[", *(f'"{n}{"é" * 50_000}",' for n in range(40))]
    mock = MockUpstream([*pieces, '"z"]'], [*pieces, "0]"])
    async with supervise(mock) as sup:
        schema = {"items": {"type": "string"}, "uniqueItems": True}
        assert len((await sup.complete("Hi", schema=schema)).json()) == 41
        assert "at /40:" in (await read(sup, schema=schema))[1].end.detail


async def test_a_worker_has_no_keys_and_is_used_again(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    async with supervise(MockUpstream(['"a"'])) as sup:
        await sup.complete("Hi", schema={"type": "string"})
        assert workers() == []
        for _ in range(3):
            await sup.complete("Hi", schema={"pattern": "a"})
        [worker] = workers()
        assert b"secret" not in (worker / "environ").read_bytes()
    assert workers() == []


async def test_no_schema_no_import():
    program = """
import sys, trio
from supervisor.testing import MockUpstream
from tests.harness.streams import result_of
assert trio.run(result_of, MockUpstream(["Hi"])).text == "Hi"
assert "jsonschema_rs" not in sys.modules
"""
    await trio.run_process([sys.executable, "-c", program], cwd=Path(__file__).parents[2])


async def test_text_beside_a_refusal_is_checked():
    result = await result_of(MockUpstream(["[]", refuse("No.")]), schema={"type": "object"})
    assert outcome(result) == ("failed", "invalid")


async def test_a_misspelt_type_is_told_the_right_ones():
    with pytest.raises(BadRequest, match="at /type: expected object, array, string"):
        await result_of(MockUpstream("{}"), schema={"type": "str"})
