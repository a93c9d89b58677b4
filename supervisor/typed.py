"""A class as a request's schema: its JSON Schema, and the making of an answer into an instance."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import msgspec
from typing_extensions import TypeVar

from supervisor.structure import Invalid, plain_json

# The class that a request gave as its schema.
Value = TypeVar("Value", covariant=True, default=Any)


@attrs.frozen
class Conversion:
    """What a class made of an answer: a `value`, or else an `error`."""

    value: Any = None
    error: Exception | None = None
    # For the stream's `end`. The error's own words could quote the answer, which logs must not get.
    problem: str | None = None


class ClassSchema(dict[str, Any]):
    """A JSON Schema that knows its class. All the requests that give that class share it."""

    cls: Any

    def convert(self, answer: str) -> Conversion:
        try:
            return Conversion(_prepared(self.cls)[1](answer))
        except Exception as error:  # A validator may raise anything.
            name, kind = self.cls.__name__, type(error).__name__
            return Conversion(None, error, f"the answer is not a valid {name} ({kind})")


def schema_of(cls: Any) -> ClassSchema:
    return _prepared(cls)[0]


@functools.lru_cache(maxsize=256)
def _prepared(cls: Any) -> tuple[ClassSchema, Callable[[str], object]]:
    parse: Callable[[str], object]
    try:
        if hasattr(cls, "__pydantic_validator__"):
            import pydantic

            adapter = pydantic.TypeAdapter(cls)
            described, parse = adapter.json_schema(), adapter.validate_json
        else:
            described, parse = msgspec.json.schema(cls), msgspec.json.Decoder(cls).decode
            if field := next(_fields_with_converters(msgspec.inspect.type_info(cls), set()), None):
                raise TypeError(f"the converter of {field} would not be run; use a validator")
    except (TypeError, NameError, RuntimeError) as error:
        why = " ".join(str(error).split())
        raise Invalid(f"{cls.__name__} cannot describe an answer: {why}") from None
    schema = ClassSchema(_fitted(plain_json(described)))
    if schema.get("type") != "object":
        raise Invalid(f"{cls.__name__} is not a JSON object; make it a field of a class")
    schema.cls = cls
    return schema, parse


def _fitted(schema: dict[str, Any]) -> dict[str, Any]:
    """`schema` as providers want it: with its class at the root, and no room for other keys."""
    classes = schema.pop("$defs", {})
    for node in (schema, *classes.values()):
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    if ref := schema.pop("$ref", None):
        name = ref.removeprefix("#/$defs/")
        schema = classes[name] | schema
        if msgspec.json.encode(ref) not in msgspec.json.encode(classes):
            del classes[name]
    return schema | {"$defs": classes} if classes else schema


def _fields_with_converters(node: object, seen: set[int]) -> Iterator[str]:
    """msgspec makes an attrs instance without its `__init__`, and so without these."""
    if id(node) in seen:
        return
    if isinstance(node, msgspec.inspect.DataclassType) and attrs.has(node.cls):
        yield from (f"{node.cls.__name__}.{f.name}" for f in attrs.fields(node.cls) if f.converter)
    if isinstance(node, msgspec.Struct):
        seen.add(id(node))
        node = msgspec.structs.astuple(node)
    for child in node if isinstance(node, tuple) else ():
        yield from _fields_with_converters(child, seen)
