"""What of a request each upstream is told.

A hint does not change what a request means, so an upstream that cannot take one does without it.
For a fallback the sampling params are hints too, since they were chosen for another model.
"""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from supervisor.errors import BadRequest
from supervisor.wire.dialect import HINTS, PENALTIES, Call, Dialect, Post, merged

# The hints that each part of a message or a tool can hold, by the key that leads to that part.
_HELD_IN = {
    "messages": ("name", "cache_control"),
    "content": ("cache_control",),
    "image_url": ("detail",),
    "tool_calls": ("cache_control",),
    "tools": ("cache_control",),
    "function": ("strict", "cache_control"),
}

# The params that shape an answer, and their other names. One of those wins, as it does in a body.
_SHAPING = {
    "max_tokens": """
        max_completion_tokens max_output_tokens generationConfig.maxOutputTokens
        num_predict options.num_predict
    """,
    "stop": "stop_sequences generationConfig.stopSequences options.stop",
    "temperature": "generationConfig.temperature options.temperature",
    "top_p": "generationConfig.topP options.top_p",
    "seed": "random_seed generationConfig.seed options.seed",
    "presence_penalty": "generationConfig.presencePenalty options.presence_penalty",
    "frequency_penalty": "generationConfig.frequencyPenalty options.frequency_penalty",
    "reasoning_effort": """
        reasoning.effort output_config.effort generationConfig.thinkingConfig.thinkingLevel think
    """,
}

# What models answer with a 400, wherever they are served.
_REJECTED_BY = {
    r"claude-(opus-4[-.][7-9]|[a-z]+-[5-9])": ("temperature", "top_p"),
    r"(^|/)(o\d|gpt-[5-9])": ("temperature", "top_p", *PENALTIES),
    r"(^|/)(o3(?!-mini)|o4|gpt-[5-9])": ("stop",),
    r"(^|/)(chat)?gpt-[34]|claude-(3|haiku-4|sonnet-4-5)": ("reasoning_effort",),
    r"gemini-(2\.5|[3-9])": PENALTIES,
}


def shaping_params(params: dict[str, Any]) -> dict[str, Any]:
    """Those of `params` that go to a fallback, in OpenAI's names."""
    found = {}
    for name, others in _SHAPING.items():
        for place in (name, *others.split()):
            value: Any = params
            for key in place.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if name == "reasoning_effort":
                # Ollama's `think = true` names no effort.
                value = value.lower() if isinstance(value, str) else "none" * (value is False)
            elif name == "max_tokens" and not (isinstance(value, int) and value > 0):
                continue
            if value not in (None, "", []):
                found[name] = value
    return found


def names_of(param: str) -> list[str]:
    """The dotted places that a param has, in any vendor's body."""
    return [param, *_SHAPING.get(param, "").split()]


def phrase(
    dialect: type[Dialect],
    call: Call,
    configured: dict[str, Any],
    never: Collection[str],
    *,
    is_fallback: bool,
) -> tuple[Call, Post]:
    """`call` as an upstream gets it, and its translation, which names what was left out.

    The request's params go over the upstream's `configured` ones. Raises `BadRequest`.
    """
    asked, dropped = call.params, set[str]()
    together = replace(call, params=merged(configured, asked)) if configured or asked else call
    lacking = dialect.lacks(together)
    if is_fallback:
        dropped = asked.keys() & {*lacking, *rejected(together, asked)}
        if "stop" in dropped and "stop" not in never:
            raise BadRequest("params.stop: this model takes no stop sequences")
        asked = {name: value for name, value in asked.items() if name not in dropped}

    unwanted = {*never, *HINTS.intersection(lacking)}
    # Keep the nulls, which remove what a dialect would add.
    params = asked | merged(configured, asked)
    dropped |= {name for name in unwanted if params.pop(name, None) is not None}
    max_tokens = params.pop("max_tokens", None)
    if params or unwanted or call.params or max_tokens:
        call = replace(
            call,
            messages=_without(call.messages, "messages", unwanted, dropped),
            tools=_without(call.tools, "tools", unwanted, dropped),
            max_tokens=max_tokens,
            params=params,
        )
    post = dialect.request(call)
    if not (never or dropped or post.dropped):
        return call, post
    # A dialect adds params of its own. Anthropic cannot do without its limit.
    body = {k: v for k, v in post.body.items() if k not in never or k == "max_tokens"}
    return call, replace(post, body=body, dropped=tuple(sorted({*dropped, *post.dropped})))


def rejected(call: Call, asked: Collection[str]) -> list[str]:
    """The params that the model of `call` would answer with a 400."""
    model = call.model or ""
    names = [name for key, names in _REJECTED_BY.items() if re.search(key, model) for name in names]
    if "claude" in model and call.params.keys() >= {"temperature", "top_p"}:
        # It takes only one of the two.
        names.append("top_p" if "top_p" in asked else "temperature")
    return names


def _without(value: Any, place: str, unwanted: set[str], dropped: set[str]) -> Any:
    """`value`, less the `unwanted` hints in it. Those that asked for anything join `dropped`."""
    if not (unwanted and isinstance(value, list | dict)):
        return value
    if isinstance(value, list):
        return [_without(item, place, unwanted, dropped) for item in value]
    kept = {}
    for key, item in value.items():
        # A tool message's name is its tool's, and not a speaker's.
        is_hint = key in _HELD_IN[place] and (key, value.get("role")) != ("name", "tool")
        if not (is_hint and key in unwanted):
            kept[key] = _without(item, key, unwanted, dropped) if key in _HELD_IN else item
        elif item and item != "auto":
            dropped.add(key)
    return kept
