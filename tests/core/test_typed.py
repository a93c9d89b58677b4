"""A class as the schema: `Result.value` is a checked instance, or there is none."""

import dataclasses
import datetime
import json
import subprocess
import sys
from typing import Annotated, Generic, Literal, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest

import supervisor
from supervisor import BadRequest, End, Request, RetryPolicy, StreamError
from supervisor.chunks import load_chunk
from supervisor.testing import MockUpstream, call_tool, finish, refuse
from tests.harness.streams import outcome, read, result_of, supervise

T = TypeVar("T")
DAY = datetime.date(2024, 2, 29)
SHIPPED = '{"stars": 2, "day": "2024-02-29"}'
TOO_EARLY = '{"stars": 2, "day": "1999-02-01"}'


def recent(day):
    if day.year < 2000:
        raise KeyError(f"secret {day}")
    return day


@attrs.frozen
class WithAttrs:
    stars: Literal[1, 2]
    day: datetime.date = attrs.field(validator=lambda _, __, day: recent(day))


@dataclasses.dataclass
class Plain:
    stars: Literal[1, 2]
    day: datetime.date

    def __post_init__(self):
        recent(self.day)


class Struct(msgspec.Struct):
    stars: Literal[1, 2]
    day: datetime.date

    def __post_init__(self):
        recent(self.day)


class Model(pydantic.BaseModel):
    stars: Literal[1, 2]
    day: datetime.date
    _check = pydantic.field_validator("day")(recent)


class Table(TypedDict):
    stars: Literal[1, 2]
    day: datetime.date


@dataclasses.dataclass
class Tree:
    leaf: Plain | None
    branches: "list[Tree]"


class ModelTree(pydantic.BaseModel):
    leaf: Model | None
    branches: "list[ModelTree]"


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]


@attrs.frozen
class Lowered:
    word: str = attrs.field(converter=str.lower)


@dataclasses.dataclass
class Doubled:
    n: int
    word: "Annotated[str, msgspec.Meta(pattern=r'^\\w+$')]"
    twice: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.twice = 2 * self.n


@attrs.define
class Holder:
    day: datetime.date
    items: list[Doubled | None]
    seen: bool = attrs.field(init=False, default=False)


@dataclasses.dataclass
class Numbers:
    n: int
    stars: Literal[1, 2]
    either: int | str | None
    top: float = float("inf")


class Name(pydantic.BaseModel):
    name: str = pydantic.Field(pattern=r"^\w+$")
    top: float = float("inf")


def sent_schema(mock):
    return mock.requests[0].json["response_format"]["json_schema"]


@pytest.mark.parametrize("cls", [WithAttrs, Plain, Struct, Model, Table])
async def test_each_kind_of_class(cls):
    mock = MockUpstream([SHIPPED.replace("2,", "3,")], [SHIPPED])
    async with supervise(mock, retry=RetryPolicy()) as sup:
        result = await sup.complete("Hi", schema=cls)
    assert (result.value, result.end.attempts) == (cls(stars=2, day=DAY), 2)
    schema = sent_schema(mock)["schema"]
    assert (schema["type"], schema["additionalProperties"]) == ("object", False)
    assert schema.keys().isdisjoint({"$ref", "$defs"})


@pytest.mark.parametrize(("tree", "leaf"), [(Tree, Plain), (ModelTree, Model)])
async def test_nested_and_recursive_classes(tree, leaf):
    answer = {"leaf": None, "branches": [{"leaf": json.loads(SHIPPED), "branches": []}]}
    mock = MockUpstream([json.dumps(answer)])
    result = await result_of(mock, schema=tree)
    assert result.value == tree(
        leaf=None, branches=[tree(leaf=leaf(stars=2, day=DAY), branches=[])]
    )
    assert sent_schema(mock)["schema"]["type"] == "object"
    assert "$ref" not in sent_schema(mock)["schema"]


@pytest.mark.parametrize(
    ("good", "value", "bad"),
    [
        ({"name": "José"}, Name(name="José"), {"name": "a b"}),
        ({"n": 3.0, "stars": 2, "either": "3"}, Numbers(3, 2, "3"), {"n": "3"}),
        ({"n": 3, "stars": 2.0, "either": "null"}, Numbers(3, 2, "null"), {"n": 3.5}),
        ({"n": 2.0, "word": "é"}, Doubled(2, "é"), {"word": "a b"}),
        (
            {"day": "2024-02-29", "items": [None, {"n": 2, "word": "a"}]},
            Holder(DAY, [None, Doubled(2, "a")]),
            {"seen": True},
        ),
    ],
)
async def test_an_answer_is_valid_just_if_its_class_takes_it(good, value, bad):
    mock = MockUpstream([json.dumps(good)], [json.dumps(good | bad)])
    assert repr((await result_of(mock, schema=type(value))).value) == repr(value)
    assert outcome(await result_of(mock, schema=type(value))) == ("failed", "invalid")


async def test_a_generic_class_suits_strict_mode():
    mock = MockUpstream(['{"items": [1]}'])
    assert (await result_of(mock, schema=Page[int])).value == Page([1])
    assert sent_schema(mock)["strict"] is True


@pytest.mark.parametrize("cls", [WithAttrs, Plain, Struct, Model])
async def test_a_validator_fails_the_answer_and_a_restart_mends_it(cls):
    async with supervise(
        MockUpstream([TOO_EARLY], [TOO_EARLY], [SHIPPED]), retry=RetryPolicy()
    ) as sup:
        with pytest.raises(StreamError, match=f"invalid: .* valid {cls.__name__}") as raised:
            await sup.complete("Hi", schema=cls, recover="fail")
        assert "secret" in str(raised.value.__cause__) and "secret" not in str(raised.value)
        with pytest.raises(ValueError, match="invalid"):
            _ = raised.value.result.value
        result = await sup.complete(Request(prompt="Hi", schema=cls), label="kept")
    assert result.value.day == DAY
    assert [attempt.reason for attempt in result.end.timeline] == ["invalid", None]


async def test_a_schema_is_worked_out_once_and_an_answer_converted_once():
    calls = []

    class Counted(pydantic.BaseModel, json_schema_extra=lambda _: calls.append("schema")):
        def model_post_init(self, _):
            calls.append("instance")

    async with supervise(MockUpstream(["{}"])) as sup:
        for _ in range(2):
            result = await sup.complete("Hi", schema=Counted)
            assert result.value is result.value
    assert calls == ["schema", "instance", "instance"]


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ([SHIPPED, finish("length")], "cut short"),
        ([SHIPPED, call_tool("look", {})], "called a tool"),
        ([refuse("No.")], "refused"),
    ],
)
async def test_an_answer_that_was_not_checked_has_no_value(turn, words):
    result = await result_of(MockUpstream(turn), schema=Plain)
    assert result.end.status == "completed"
    with pytest.raises(ValueError, match=words):
        _ = result.value


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"schema": list[Plain]}, "list is not a JSON object"),
        ({"schema": pydantic.RootModel[int]}, "is not a JSON object"),
        ({"schema": Page[Model]}, "Page cannot describe an answer: .*Model"),
        ({"schema": Page[Lowered]}, "converter of Lowered.word"),
        ({"schema": Page[Annotated[int, pydantic.Field(le=5)]]}, "FieldInfo .* ignored"),
        ({"schema": Page[Page[pydantic.PositiveInt]]}, "Gt .* ignored"),
        ({"schema": Page[Plain | Tree]}, "more than one dataclass"),
        ({"schema": dataclasses.make_dataclass("Lost", [("x", "Nowhere")])}, "Nowhere"),
        ({"schema": Plain(2, DAY)}, "Plain cannot be written as JSON"),
        ({"schema": Plain, "check_schema": False}, "unchecked"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(fields, words):
    with pytest.raises(BadRequest, match=words):
        Request(prompt="Hi", **fields)


async def test_through_a_daemon(daemon, nursery):
    mock = MockUpstream(lambda request: [request.json["messages"][-1]["content"]])
    await daemon.start(await nursery.start(mock.serve))
    async with supervisor.connect(daemon.socket) as client:
        assert (await client.complete(SHIPPED, schema=Plain)).value == Plain(2, DAY)
        assert (await (await client.submit(SHIPPED, schema=Model)).wait()).value.day == DAY
        chunks, result = await read(client, TOO_EARLY, schema=Plain)
        assert (outcome(result), chunks[-1]) == (("failed", "invalid"), result.end)
        with pytest.raises(StreamError, match="invalid") as raised:
            await (await client.submit(TOO_EARLY, schema=Model)).wait()
    assert "secret" in str(raised.value.__cause__)


def test_only_a_model_imports_pydantic():
    program = """
import sys, typing, supervisor
supervisor.Request(prompt="Hi", schema=typing.TypedDict("Age", {"age": int}))
print("pydantic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"


def test_a_later_versions_words_are_still_read():
    words = {"reason": "new", "cause": "newer", "finish": "newest"}
    end = load_chunk({"type": "end", "seq": 1, "status": "failed", **words})
    assert end == End(seq=1, status="failed", **words)
