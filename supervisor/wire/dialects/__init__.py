"""The dialects, by the names that a config uses."""

import importlib

from supervisor.wire.dialect import Dialect

# Most programs use one, so each of ours is imported only when it is first asked for.
DIALECTS: dict[str, type[Dialect] | str] = {
    "openai": "openai:OpenAI",
    "openai-responses": "openai_responses:OpenAIResponses",
    "anthropic": "anthropic:Anthropic",
    "gemini": "gemini:Gemini",
    "ollama": "ollama:Ollama",
    "sse": "sse:PlainSse",
}


def dialect_named(name: str) -> type[Dialect]:
    if not isinstance(found := DIALECTS[name], str):
        return found
    module, _, attribute = found.partition(":")
    dialect: type[Dialect] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return dialect


def register_dialect(name: str, dialect: type[Dialect]) -> None:
    """Let upstreams use `dialect` by `name`. A name can be taken only once."""
    if not (isinstance(dialect, type) and issubclass(dialect, Dialect)):
        raise TypeError("expected a subclass of Dialect")
    DIALECTS.setdefault(name, dialect)
    if dialect_named(name) is not dialect:
        raise ValueError(f"there already is a dialect named {name!r}")
