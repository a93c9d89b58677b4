"""Whether a schema can be used, and whether an answer matches it. Run as a program, a worker.

The validator holds the GIL, cannot be interrupted, and can overflow the stack. So only what
`is_cheap` vouches for may be judged in a process that has anything else to do.
"""

import functools
import json
import math
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from supervisor.subschemas import COMBINING, subschemas

# Well within what `json.loads` manages, however deep its caller's stack is.
_DEEPEST_ANSWER = 200
_DEEPEST_CHEAP_SCHEMA = 40
_LONGEST_PHRASE = 200
# So many characters take about as long as one JSON value.
_CHARACTERS_PER_STEP = 32
_MOST_STEPS = 10_000
# Each step may make an error, which may copy any part of the schema and the answer.
_MOST_COPIED = 30_000_000
_LONGEST_CHEAP_SCHEMA = 16_000

_COUNTS = [end + what for end in ("min", "max") for what in ("Items", "Length", "Properties")]

# Keywords whose cost is not linear, or that change what a `$ref` means, with the type that tells
# each from a property of the same name.
_COSTLY: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("pattern", "$id", "id", "$dynamicRef", "$recursiveRef"), str),
    **dict.fromkeys(("patternProperties", "unevaluatedItems", "unevaluatedProperties"), object),
    "uniqueItems": bool,
    "multipleOf": (int, float),
}
_PLAIN_REF = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")
_DRAFT = re.compile(r"https?://json-schema\.org/(?:draft[-/](0[467]|2019-09|2020-12)/)?schema#?")
# The errors whose message, with the value masked, quotes nothing but the schema.
_DISCREET = re.compile(r"type|required|enum|const|pattern|multipleOf|(min|max|exclusive)\w+")


class _Unfit(Exception):
    """Says what is wrong, in words that quote nothing of the answer."""


def find_problem(schema: str, answer: str | None) -> str | None:
    """What is wrong with `answer`, or with `schema` if there is no answer."""
    try:
        validator = (_compile if len(schema) > _LONGEST_CHEAP_SCHEMA else _compile_once)(schema)
        if answer is not None:
            _match(validator, _parse(answer), schema)
    except _Unfit as problem:
        return str(problem)
    return None


def is_cheap(schema: str, answer: str) -> bool:
    """Whether `find_problem` is sure to be quick.

    Without recursion, each part of a schema meets each value of the answer once at most, for each
    way that leads to it.
    """
    if len(schema) > _LONGEST_CHEAP_SCHEMA or len(answer) > _MOST_STEPS * _CHARACTERS_PER_STEP:
        return False
    values = 1 + sum(map(answer.count, ",:[")) + len(answer) // _CHARACTERS_PER_STEP
    steps = values * _parts_of(schema)
    return steps <= _MOST_STEPS and steps * (len(schema) + len(answer)) <= _MOST_COPIED


@functools.lru_cache(maxsize=8)
def _parts_of(schema: str) -> float:
    """Once for each way that leads to a part. Infinite if the cost does not go by that."""
    root, parts = json.loads(schema), 0
    todo = [(root, 0)]
    while todo:
        node, depth = todo.pop()
        if isinstance(node, dict):
            if any(isinstance(node[key], _COSTLY[key]) for key in _COSTLY.keys() & node.keys()):
                return math.inf
            if isinstance(ref := node.get("$ref"), str):
                plain = _PLAIN_REF.fullmatch(ref)
                if not (plain and isinstance(table := root.get(plain[1]), dict)):
                    return math.inf
                todo.append((table.get(plain[2]), depth + 1))
            todo += [(child, depth + 1) for child in node.values()]
        elif isinstance(node, list):
            todo += [(child, depth + 1) for child in node]
        elif isinstance(node, int | float) and abs(node) > 2**64:
            return math.inf
        if (parts := parts + 1) > _MOST_STEPS or depth > _DEEPEST_CHEAP_SCHEMA:
            return math.inf
    return parts


def _compile(text: str) -> jsonschema_rs.Validator:
    nodes = list(subschemas(schema := json.loads(text)))
    for node in nodes:
        _standardise(node)
    draft, *_ = [_take_draft(node) for node in nodes]
    kind: Any = jsonschema_rs.Draft202012Validator
    if draft in ("04", "06", "07"):
        kind = jsonschema_rs.Draft7Validator
    elif draft == "2019-09" or any(isinstance(node.get("items"), list) for node in nodes):
        kind = jsonschema_rs.Draft201909Validator
    try:
        validator: jsonschema_rs.Validator = kind(
            schema,
            offline=True,
            validate_formats=False,
            mask="the value",
            # Giving up would pass for "no match". The worker's own limit is the one that counts.
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=sys.maxsize),
        )
    except jsonschema_rs.ValidationError as error:
        error = _deepest(error)
        message = error.message
        if error.kind.name == "$ref":
            message = f"a reference must point to a part of the schema itself ({message})"
        elif error.instance_path[-1:] == ["type"] and error.kind.name == "anyOf":
            message = "expected object, array, string, number, integer, boolean or null"
        raise _Unfit(_located(error.instance_path, message)) from None
    except ValueError as error:
        raise _Unfit(_shortened(str(error))) from None
    return validator


# A batch or an application asks for the same few schemas again and again.
_compile_once = functools.lru_cache(maxsize=8)(_compile)


def _take_draft(node: dict[str, Any]) -> str | None:
    if (declared := node.pop("$schema", None)) is None:
        return None
    if not (draft := _DRAFT.fullmatch(str(declared))):
        raise _Unfit("$schema must name one of JSON Schema's drafts, from 4 to 2020-12")
    return draft[1]


def _standardise(node: dict[str, Any]) -> None:
    """Reword what OpenAPI, Gemini and schema generators write, and providers accept."""
    for key in [key for key, value in node.items() if value is None and key != "const"]:
        del node[key]
    if isinstance(kind := node.get("type"), str):
        node["type"] = kind.lower()
    elif isinstance(kind, list):
        node["type"] = [item.lower() if isinstance(item, str) else item for item in kind]
    for key in _COUNTS:
        if isinstance(count := node.get(key), str) and re.fullmatch("[0-9]{1,18}", count):
            node[key] = int(count)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if str(node.get("$id")).startswith("#/"):
        del node["$id"]
    for key in ("$ref", "$id"):
        if isinstance(address := node.get(key), str):
            node[key] = quote(address, safe="%/#:?@!$&'()*+,;=")
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = re.sub(r"\\[dsw]-|\\.", _standard_escape, pattern, flags=re.IGNORECASE)
    if node.get("nullable") is True:
        keys = [key for key in ("type", "enum", "const", "$ref", *COMBINING) if key in node]
        node["anyOf"] = [{key: node.pop(key) for key in keys}, {"type": "null"}]


def _standard_escape(match: re.Match[str]) -> str:
    r"""Python and JavaScript take `[\w-.]` and `\_`, and the standard's patterns do not."""
    escape, last = match[0], match[0][-1]
    if last.isascii() and not last.isalnum():
        character_class = escape[:2] if len(escape) == 3 else ""
        return rf"{character_class}\x{ord(last):02x}"
    return {r"\A": "^", r"\Z": "$", r"\z": "$"}.get(escape, escape)


def _parse(answer: str) -> Any:
    """As `Result.json` does, but refusing whatever it would lose or parsers disagree on."""
    too_deep = _Unfit(f"the answer is nested more than {_DEEPEST_ANSWER} deep")
    try:
        value = json.loads(
            answer, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
        )
    except json.JSONDecodeError as error:
        why = f"{error.msg}: line {error.lineno}, column {error.colno}"
        why = "it is in a Markdown fence" if re.match(r"\s*```", answer) else why
        raise _Unfit(f"the answer is not JSON ({why})") from None
    except ValueError:
        raise _Unfit("the answer has a number that is out of range") from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(_DEEPEST_ANSWER):
        members = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [item for items in members for item in items]):
            return value
    raise too_deep


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise _Unfit("the answer has an object with the same key twice")
    return table


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _match(validator: jsonschema_rs.Validator, value: Any, schema: str) -> None:
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        error = _deepest(error)
        keyword, message = error.kind.name, error.message
        if keyword in ("additionalProperties", "unevaluatedProperties"):
            message = "it has a property that is not allowed"
        elif not _DISCREET.fullmatch(keyword):
            message = f"the value does not satisfy {keyword}"
        where = _located(list(_public_path(error.instance_path, value, schema)), message)
        raise _Unfit(f"the answer does not match the schema {where}") from None
    except UnicodeEncodeError:
        raise _Unfit("the answer has a string that is not valid Unicode") from None


def _deepest(error: jsonschema_rs.ValidationError) -> jsonschema_rs.ValidationError:
    """Of alternatives that all failed, the one that got furthest was probably meant."""
    branches = getattr(error.kind, "context", ())
    causes = [_deepest(errors[0]) for errors in branches if errors]
    return max([error, *causes], key=lambda cause: len(cause.instance_path))


def _public_path(path: list[str | int], value: Any, schema: str) -> Iterator[str | int]:
    """A key that the schema does not name is the answer's own content, which logs must not get."""
    for step in path:
        if isinstance(value, list):
            yield step
            value = value[int(step)]
        else:
            yield step if json.dumps(str(step), ensure_ascii=False) in schema else "*"
            value = value.get(str(step)) if isinstance(value, dict) else None


def _located(path: list[str | int], message: str) -> str:
    where = _shortened("".join(f"/{step}" for step in path)) or "the top"
    return f"at {where}: {_shortened(message)}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_PHRASE else text[:_LONGEST_PHRASE] + "…"


def _serve() -> None:
    """A job is a line of JSON, and then a schema and an answer. Its reply is a line of JSON."""
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    with open(0, encoding="utf-8", newline="") as jobs:
        while line := jobs.readline():
            schema_length, answer_length, seconds, memory = json.loads(line)
            memory = memory if ceiling == resource.RLIM_INFINITY else min(memory, ceiling)
            resource.setrlimit(resource.RLIMIT_AS, (memory, ceiling))
            # The signal kills, so even a worker whose supervisor has died does not spin on.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            schema = jobs.read(schema_length)
            answer = None if answer_length is None else jobs.read(answer_length)
            print(json.dumps(find_problem(schema, answer)), flush=True)
            del schema, answer


if __name__ == "__main__":
    _serve()
