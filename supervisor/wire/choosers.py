"""The fields of a request, other than `model`, by which a server lets its caller choose one."""

from collections.abc import Mapping
from typing import Any

import msgspec

from supervisor.request import parse_json

_CHOOSERS = {
    # OpenRouter and Vercel's AI Gateway.
    *("model", "models", "preset", "plugins", "provideroptions"),
    # Anthropic and LiteLLM.
    *("fallbacks", "context_window_fallbacks", "content_policy_fallbacks", "deployment_id"),
    *("engine", "api_base", "base_url", "custom_llm_provider", "user_config", "extra_body"),
    # An adapter is another model to SGLang, LoRAX and llama.cpp.
    *("lora_path", "adapter_id", "lora"),
}
_SUSPECTS = _CHOOSERS | {"tools", "stream_options", "background"}
_NOTHING = (b"null", b"false", b"[]", b"{}", b'""')


class _Tool(msgspec.Struct):
    """An advisor, a sub-agent and a painter are tools that have a model of their own."""

    model: Any = None
    parameters: "_Tool | None" = None


def field_that_chooses(
    body: Mapping[str, Any], configured: Mapping[str, Any], is_metered: bool
) -> str | None:
    """A field of `body`, and not of the `configured` params, that could bring in another model.

    If the reply `is_metered`, also one that could keep its cost from being known.
    """
    for name, value in body.items():
        # Go's servers, Ollama among them, take a name in any letter case.
        if name != "model" and (folded := name.casefold()) in _SUSPECTS:
            is_ours = name in configured and configured[name] == value
            if not is_ours and _chooses(folded, value, is_metered):
                return name
    return None


def parsed(value: object) -> Any:
    """A field of a body. In one that is passed through, it is still as its client wrote it."""
    return parse_json(msgspec.json.encode(value))


def _chooses(name: str, value: object, is_metered: bool) -> bool:
    if name == "tools":
        return _has_own_model(msgspec.json.encode(value))
    if is_metered and name == "stream_options":
        options = value if isinstance(value, dict) else parsed(value)
        return not (isinstance(options, dict) and options.get("include_usage", True) is True)
    is_barred = name in _CHOOSERS or (is_metered and name == "background")
    return is_barred and msgspec.json.encode(value) not in _NOTHING


def _has_own_model(tools: bytes) -> bool:
    try:
        found = msgspec.json.decode(tools, type=list[_Tool] | None)
    except (RecursionError, msgspec.DecodeError):
        return True
    return any(tool.model or (tool.parameters and tool.parameters.model) for tool in found or ())
