"""Asking a vendor how many tokens a prompt has."""

from urllib.parse import urlsplit

import msgspec

from supervisor.wire.payload import json_or_text

# For each dialect: what is added to its path, and the fields that may be sent there.
_COUNTING = {
    "anthropic": (
        "/count_tokens",
        "model messages system tools tool_choice thinking output_config output_format"
        " cache_control context_management mcp_servers",
    ),
    "openai-responses": (
        "/input_tokens",
        "model input instructions tools tool_choice reasoning text parallel_tool_calls",
    ),
}


def counting_request(dialect: str, url: str, body: bytes) -> tuple[str, object] | None:
    """The URL and body that count the prompt of this request, if its dialect has any."""
    parts, fields = urlsplit(url), msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    if dialect == "gemini":
        path = parts.path.rpartition(":")[0]
        query = "&".join(pair for pair in parts.query.split("&") if pair != "alt=sse")
        url = parts._replace(path=f"{path}:countTokens", query=query).geturl()
        if "/publishers/" in path:
            return url, {name: value for name, value in fields.items() if name != "toolConfig"}
        model = f"models/{path.rpartition('/')[2]}"
        return url, {"generateContentRequest": {"model": model, **fields}}
    if dialect not in _COUNTING:
        return None
    suffix, names = _COUNTING[dialect]
    counted = {name: fields[name] for name in names.split() if name in fields}
    return parts._replace(path=parts.path + suffix).geturl(), counted


def count_in(reply: bytes) -> int | None:
    match json_or_text(reply):
        case {"input_tokens": int(tokens)} | {"totalTokens": int(tokens)} if 0 <= tokens < 2**48:
            return tokens
    return None
