"""Walking a JSON Schema."""

from collections.abc import Iterator
from typing import Any

# The keywords that hold more schemas: by name, or else one or a list.
_TABLES = (
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
)
COMBINING = ("allOf", "anyOf", "oneOf", "not")
_NESTING = (
    *COMBINING,
    *("if", "then", "else", "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)


def subschemas(node: object) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, child in node.items():
            if key in _TABLES and isinstance(child, dict):
                yield from subschemas(list(child.values()))
            elif key in _NESTING:
                yield from subschemas(child)
