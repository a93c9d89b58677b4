"""A class as a request's schema: its JSON Schema, and the making of an answer into an instance."""

import dataclasses
import enum
import functools
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import cattrs
import cattrs.gen
import msgspec
from typing_extensions import TypeVar

from supervisor.structure import Invalid, plain_json
from supervisor.subschemas import subschemas

# The class that a request gave as its schema.
Value = TypeVar("Value", covariant=True, default=Any)

_WHOLE_AS_INT = msgspec.json.Decoder(
    float_hook=lambda text: int(n) if (n := float(text)).is_integer() and abs(n) < 2**53 else n
)


class Conversion(msgspec.Struct, frozen=True):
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
            described, parse = _for_msgspec(cls)
    except (TypeError, NameError, RuntimeError) as error:
        why = " ".join(str(error).split())
        raise Invalid(f"{cls.__name__} cannot describe an answer: {why}") from None
    for node in subschemas(described):
        _leave_to_the_class(node)
    schema = ClassSchema(_fitted(plain_json(described)))
    if schema.get("type") != "object":
        raise Invalid(f"{cls.__name__} is not a JSON object; make it a field of a class")
    schema.cls = cls
    return schema, parse


def _leave_to_the_class(node: dict[str, Any]) -> None:
    """Take out what JSON Schema cannot say as the class means it."""
    try:
        plain_json(node.get("default"))
    except Invalid:
        del node["default"]
    # In Python, these know every alphabet. In a schema, "José" is not a word.
    if {r"\w", r"\W", r"\b", r"\B"} & set(re.findall(r"\\.", node.get("pattern", ""))):
        hint = f"Matches the regular expression {node.pop('pattern')}"
        node["description"] = f"{node.get('description', '')}\n\n{hint}".lstrip()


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


def _for_msgspec(cls: Any) -> tuple[dict[str, Any], Callable[[str], object]]:
    described = msgspec.json.schema(cls)
    parts = list(_parts(cls, set()))
    for part in parts:
        if type(part).__module__.partition(".")[0] in ("pydantic", "annotated_types"):
            raise TypeError(
                f"its {type(part).__name__} annotation would be ignored; use msgspec.Meta, or make"
                " the class pydantic's"
            )
        for field in _fields(part):
            # msgspec makes an instance without its `__init__`.
            if getattr(field, "converter", None):
                name = f"{part.__name__}.{field.name}"
                raise TypeError(f"the converter of {name} would not be run; use a validator")
    for owner in (owners := list(filter(_own_fields, parts))):
        _leave_out_own_fields(owner, described)
    decode = _through_init(cls) if owners else msgspec.json.Decoder(cls).decode

    def parse(answer: str) -> object:
        try:
            return decode(answer)
        except msgspec.ValidationError:
            # To JSON Schema, 3.0 is an integer too.
            whole = msgspec.json.encode(_WHOLE_AS_INT.decode(answer))
            if whole == msgspec.json.encode(msgspec.json.decode(answer)):
                raise
        return decode(whole.decode())

    return described, parse


def _through_init(cls: Any) -> Callable[[str], object]:
    """msgspec would want a class's own fields from the answer. So cattrs makes the classes that
    have or hold any, and leaves the rest to msgspec."""

    def is_plain(kind: Any) -> bool:
        return not any(_own_fields(p) or isinstance(p, typing.TypeVar) for p in _parts(kind, set()))

    def convert(value: object, kind: Any) -> object:
        return msgspec.convert(value, kind, str_keys=True)

    def hook_for(kind: Any) -> Any:
        # By itself, cattrs drops `Annotated` from an annotation that is a string.
        hints = typing.get_type_hints(typing.get_origin(kind) or kind, include_extras=True)
        plain: dict[str, Any] = {
            name: cattrs.override(struct_hook=lambda value, _, hint=hint: convert(value, hint))  # type: ignore[misc]
            for name, hint in hints.items()
            if is_plain(hint)
        }
        return cattrs.gen.make_dict_structure_fn(kind, converter, **plain)

    converter = cattrs.Converter(detailed_validation=False)
    converter.register_structure_hook_factory(
        lambda kind: bool(_fields(typing.get_origin(kind) or kind)), hook_for
    )
    converter.register_structure_hook_func(is_plain, convert)
    try:
        hook = converter.get_structure_hook(cls)
    except cattrs.StructureHandlerNotFoundError as error:
        raise TypeError(f"{error.type_} cannot hold a class that has init=False fields") from None
    return lambda answer: hook(msgspec.json.decode(answer), cls)


def _parts(kind: Any, seen: set[int]) -> Iterator[Any]:
    """`kind`, and each type and annotation within it."""
    origin, inner = typing.get_origin(kind) or kind, list(typing.get_args(kind))
    if origin is typing.ClassVar:
        return
    yield origin
    if id(origin) not in seen:
        seen.add(id(origin))
        if not isinstance(origin, type):
            # What a `NewType` or an alias stands for.
            inner += [getattr(origin, name, None) for name in ("__supertype__", "__value__")]
        elif not issubclass(origin, enum.Enum):
            inner += typing.get_type_hints(origin, include_extras=True).values()
    for each in inner:
        yield from _parts(each, seen)


def _fields(kind: Any) -> Sequence[Any]:
    if not isinstance(kind, type):
        return ()
    if dataclasses.is_dataclass(kind):
        return dataclasses.fields(kind)
    return attrs.fields(kind) if attrs.has(kind) else ()


def _own_fields(kind: Any) -> set[str]:
    """Those that a class sets for itself, and that are not the model's to give."""
    return {field.name for field in _fields(kind) if not field.init}


def _leave_out_own_fields(owner: type, schema: dict[str, Any]) -> None:
    own, names = _own_fields(owner), {field.name for field in _fields(owner)}
    for node in schema.get("$defs", {}).values():
        is_namesake = node.get("title", "").partition("[")[0] == owner.__name__
        if is_namesake and node.get("properties", {}).keys() == names:
            node["properties"] = {k: v for k, v in node["properties"].items() if k not in own}
            node["required"] = [name for name in node["required"] if name not in own]
