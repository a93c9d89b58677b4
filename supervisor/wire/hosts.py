"""What is particular to each host that speaks one of OpenAI's APIs."""

import functools
import re
from collections.abc import Mapping
from urllib.parse import parse_qs, urlsplit, urlunsplit

import msgspec
from msgspec.structs import replace

from supervisor.wire.dialect import Call

_AZURE = (
    "openai.azure.com",
    "openai.azure.us",
    "cognitiveservices.azure.com",
    "api.cognitive.microsoft.com",
    "services.ai.azure.com",
)
_AZURE_SERVERLESS = ("models.ai.azure.com", "inference.ai.azure.com")
# The o-series needs one from 2024-12 on.
_AZURE_VERSION = "2025-04-01-preview"


class IdRule(msgspec.Struct, frozen=True):
    """The ids of tool calls that a server takes, and how long to make one that it would not."""

    pattern: str = r"(?s).*"
    length: int = 24
    # Many servers number their calls afresh in each turn, and some refuse an id used twice.
    unique: bool = False


ANY_ID = IdRule()


class HostRules(msgspec.Struct, frozen=True, kw_only=True):
    takes_stream_options: bool = True
    token_limit: str = "max_tokens"
    ids: IdRule = ANY_ID
    # The hints and sampling params that it rejects.
    lacks: tuple[str, ...] = ()
    # Params that go by another name.
    renames: Mapping[str, str] = {}
    # With tools, every assistant turn must have `reasoning_content`.
    wants_reasoning: bool = False
    prefill_path: str | None = None


_MISTRAL_IDS = IdRule(r"[A-Za-z0-9]{9}", 9, unique=True)
_OPENAI = HostRules(
    token_limit="max_completion_tokens", ids=IdRule(r".{1,40}"), lacks=("cache_control",)
)
_MISTRAL = HostRules(
    takes_stream_options=False,
    ids=_MISTRAL_IDS,
    renames={"seed": "random_seed"},
    lacks=("cache_control", "name", "user", "metadata", "verbosity", "reasoning_effort"),
)
_OLD_AZURE = HostRules(takes_stream_options=False, ids=_OPENAI.ids, lacks=_OPENAI.lacks)

_MISTRAL_MODEL = r"(?i)(mi[sx]|code?s|devs|magis|minis|pix|vox)tral"
_OPENAI_MODEL = r"(openai/|azure/)?(o\d|(chat)?gpt-\d)"
# These reject the old name of the token limit, wherever they are served.
_REASONING_MODEL = r"o\d|gpt-[5-9]"

_BY_DOMAIN = {
    ("openai.com",): _OPENAI,
    ("mistral.ai",): _MISTRAL,
    ("deepseek.com",): HostRules(wants_reasoning=True, prefill_path="/beta/chat/completions"),
    ("moonshot.ai", "moonshot.cn", "kimi.com"): HostRules(wants_reasoning=True),
    ("databricks.com", "azuredatabricks.net"): HostRules(takes_stream_options=False),
}


@functools.lru_cache(maxsize=1024)
def host_of(url: str, model: str = "") -> HostRules:
    is_mistral = re.search(_MISTRAL_MODEL, f"{model} {urlsplit(url).path}")
    if is_mistral and (_is_azure(url) or _is_at(url, _AZURE_SERVERLESS)):
        return replace(_MISTRAL, renames={})
    if (version := _api_version(url)) and version < "2024-09":
        return _OLD_AZURE
    if _is_azure(url):
        return _OPENAI
    host = next((host for domains, host in _BY_DOMAIN.items() if _is_at(url, domains)), HostRules())
    # A model's own limits hold behind any server or gateway.
    if is_mistral:
        return replace(host, ids=_MISTRAL_IDS)
    if re.match(_REASONING_MODEL, model):
        host = replace(host, token_limit=_OPENAI.token_limit)
    return replace(host, ids=_OPENAI.ids) if re.match(_OPENAI_MODEL, model) else host


@functools.lru_cache(maxsize=1024)
def names_deployment(url: str) -> bool:
    return "/openai/deployments/" in urlsplit(url).path


def address(call: Call, path: str) -> tuple[str, dict[str, str]]:
    """The URL and the key header for one of OpenAI's paths, at Azure or anywhere else."""
    if not _is_azure(call.url):
        return call.endpoint(path), call.bearer()
    url = urlsplit(call.url)
    if url.path.rstrip("/") in ("", "/openai"):
        if not _api_version(call.url):
            url = url._replace(path="/openai/v1")
        elif path == "/responses":
            url = url._replace(path="/openai")
        else:
            url = url._replace(path=f"/openai/deployments/{call.model_in_path()}")
    elif names_deployment(call.url) and "api-version=" not in url.query:
        url = url._replace(query=f"{url.query}&api-version={_AZURE_VERSION}".lstrip("&"))
    # An Entra ID token is a JWT, and is taken only as a bearer token.
    is_key = call.key and not (call.key.startswith("eyJ") and call.key.count(".") == 2)
    headers = {"api-key": call.key} if call.key and is_key else call.bearer()
    return replace(call, url=urlunsplit(url)).endpoint(path), headers


@functools.lru_cache(maxsize=1024)
def _is_azure(url: str) -> bool:
    return _is_at(url, _AZURE) or names_deployment(url)


def _api_version(url: str) -> str | None:
    """The dated version in `url`. Dates in this form compare as text."""
    version = parse_qs(urlsplit(url).query).get("api-version", [""])[0]
    return version if version[:1].isdigit() else None


def _is_at(url: str, domains: tuple[str, ...]) -> bool:
    return f".{urlsplit(url).hostname}".endswith(tuple(f".{name}" for name in domains))
