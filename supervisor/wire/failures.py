"""Why an attempt failed, and whether another could do better.

An error's code says most, then a phrase that its vendor is known to use, then its status. Wording
is otherwise no guide: one vendor's per-minute limit reads just like another's empty account.
"""

import email.utils
import math
import re
import string
import time
from collections.abc import Mapping
from datetime import UTC
from typing import Any, TypeVar

import attrs

from supervisor.chunks import Cause, Reason, Status
from supervisor.structure import holds_more_values
from supervisor.wire.payload import Malformed, json_or_text, mend, objects, parse_leniently

T = TypeVar("T")

# More JSON values than this cannot be parsed and acted on without holding up every other stream.
MAX_VALUES = 100_000

_MAX_WORDS = 2000

# Where an error may have its words and its codes, the most telling first.
_WORD_FIELDS = ("message", "Message", "detail", "code")
_CODE_FIELDS = (
    ("code",),
    ("innererror", "code"),
    ("metadata", "error_type"),
    ("error_type",),
    ("type",),
    ("__type",),
    ("status_code",),
    ("http_code",),
    ("status",),
)


def _by_code(table: dict[T, dict[str, str]]) -> dict[str, T]:
    return {
        code: meaning
        for meaning, vendors in table.items()
        for codes in vendors.values()
        for code in codes.lower().split()
    }


# Codes that settle the cause whatever the HTTP status is. Letter case does not count.
_CODES_OF_CAUSE: dict[Cause, dict[str, str]] = {
    "billing": {
        "OpenAI": "insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded"
        " project_spend_limit_exceeded organization_usage_limit_exceeded"
        " billing_hard_limit_reached billing_not_active usage_limit_reached",
        "Anthropic": "billing_error enforced_spend_limit_reached",
        "Google": "BILLING_DISABLED",
        "GLM": "1113 1304 1308 1309 1310 1311",
        "Moonshot": "exceeded_current_quota_error",
        "MiniMax": "insufficient_balance_error base_resp.1008 base_resp.2056",
        "Qwen": "Arrearage AllocationQuota.FreeTierOnly PrepaidBillOverdue PostpaidBillOverdue"
        " CommodityNotPurchased BudgetLimitExceeded",
        "Groq": "blocked_api_access",
        "Together": "credit_limit",
        "LiteLLM": "budget_exceeded",
    },
    "context": {
        "OpenAI, Azure, OpenRouter, Groq, Cerebras": "context_length_exceeded",
        "GLM": "1261 model_context_window_exceeded",
        "llama.cpp": "exceed_context_size_error",
        "Copilot": "model_max_prompt_tokens_exceeded",
    },
    # Moderation.
    "request": {
        "OpenAI": "content_policy_violation image_content_policy_violation invalid_prompt"
        " moderation_blocked bio_policy cyber_policy misalignment_policy_violation",
        "Azure, Moonshot": "content_filter ResponsibleAIPolicyViolation",
        "OpenRouter": "refusal",
        "GLM": "1301",
        "MiniMax": "base_resp.1026 base_resp.1027",
        "Qwen": "data_inspection_failed DataInspectionFailed",
    },
    "auth": {"Google": "API_KEY_INVALID", "GLM": "1110 1111 1112 1121"},
}
_CAUSE_OF_CODE = _by_code(_CODES_OF_CAUSE)

# The same for vendors that have no code for the case, as patterns in lower case.
_PHRASES_OF_CAUSE: dict[Cause, tuple[str, ...]] = {
    "billing": (
        r"credit balance is too low",  # Anthropic
        r"reached your specified (\w+ )?api usage limits",  # Anthropic
        r"prepayment credits are depleted|exceeded its (monthly )?spending cap",  # Gemini
        r"requires billing to be enabled|enable billing on your project",  # Vertex, Gemini
        r"^key limit exceeded|free-models-per-day",  # OpenRouter
        r"^insufficient balance",  # DeepSeek, GLM, MiniMax
        r"usage limit.*\(2056\)$",  # MiniMax
        r"usage limit for this billing cycle",  # Moonshot
        r"free allocated quota exceeded",  # Qwen
        r"used all available credits|doesn't have any credits",  # xAI
        r"is suspended, possibly due to reaching the monthly spending limit",  # Fireworks
        r"^(tokens|requests) per day limit exceeded|too many tokens per day",  # Cerebras, Bedrock
    ),
    "context": (
        # OpenAI, OpenRouter, DeepSeek, Mistral, Fireworks, vLLM, SGLang
        r"maximum context length",
        r"exceeds the context window|input tokens exceed the configured limit",  # OpenAI
        r"prompt (is )?too long",  # Anthropic, GLM, Fireworks, Ollama's cloud
        r"`max_tokens` exceed context limit",  # Anthropic
        r"input token count.{0,40} (exceeds the maximum|but model only supports)",  # Google
        r"prompt exceeds max length",  # GLM
        r"exceeded model token limit|input token length too long",  # Moonshot
        r"context window exceeds limit",  # MiniMax
        r"range of input length should be",  # Qwen
        r"reduce the length of the messages",  # Groq, Cerebras
        r"maximum prompt length is",  # xAI
        r"input is too long for requested model|too many input tokens",  # Bedrock
        r"longer than the maximum model length|context length is only",  # vLLM
        r"longer than the model's context length",  # SGLang, Together
        r"input length.{0,30} exceeds the maximum allowed",  # SGLang
        r"exceeds the available context size",  # llama.cpp
        r"tokens \(\d+\) exceed context window",  # llama-cpp-python
        r"greater than the context length|when context (the )?overflows",  # LM Studio
        r"`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # TGI, Together
        r"input length exceeds the context length",  # Ollama
        r"context_?window_?exceeded|context[ _]length[ _]exceeded",  # Gateways, quoting a code
    ),
    "request": (
        r"your input was flagged|^request blocked",  # OpenRouter
        r"content violates usage guidelines",  # xAI
        r"(input|output) new_sensitive",  # MiniMax
    ),
    "auth": (r"^incorrect api key provided",),  # xAI, with a 400
}
# Left uncompiled until an error comes, as compiling would add to every start-up.
_PHRASE_OF_CAUSE = {cause: "|".join(phrases) for cause, phrases in _PHRASES_OF_CAUSE.items()}

# Where a validator starts to quote the request, whose words prove nothing.
_QUOTATION = r"""['"]input['"]:|input_value="""

# How a context error states the model's window, and the room that was asked for the answer.
_WINDOW = r"(?:context length (?:is|of)(?: only)?|must be <=|\+ \d+ >) (\d{1,12})"
_ANSWER_ROOM = (
    r"(?:too large:|\d \+) (\d{1,12})"
    r"|\b(\d{1,12}) (?:(?:tokens )?(?:in|for) the (?:completion|output)|output tokens|['`]max_)"
)

# The status that an error inside a 200 would have had, had it come first.
_CODES_OF_STATUS = {
    400: {
        "OpenAI": "invalid_request_error invalid_value data_residency_mismatch invalid_image"
        " invalid_image_format invalid_base64_image invalid_image_url image_too_large"
        " image_too_small image_parse_error invalid_image_mode image_file_too_large"
        " unsupported_image_media_type empty_image_file failed_to_download_image"
        " image_file_not_found model_not_found",
        "Anthropic": "not_found_error request_too_large",
        "Google": "INVALID_ARGUMENT FAILED_PRECONDITION OUT_OF_RANGE NOT_FOUND",
        "OpenRouter": "invalid_request max_tokens_exceeded string_too_long precondition_failed"
        " payload_too_large unprocessable unsupported_image_format image_not_found"
        " image_download_failed",
        "GLM": "1210 1211 1212 1213 1214 1215",
        "MiniMax": "base_resp.1042 base_resp.2013",
        "Qwen": "InvalidParameter invalid_parameter_error",
        "Bedrock": "ValidationException ResourceNotFoundException",
        "vLLM, SGLang, TGI": "BadRequestError validation",
    },
    401: {
        "OpenAI": "invalid_api_key account_deactivated",
        "Anthropic": "authentication_error permission_error",
        "Google": "UNAUTHENTICATED PERMISSION_DENIED",
        "OpenRouter": "authentication",
        "Moonshot": "invalid_authentication_error permission_denied_error",
        "MiniMax": "base_resp.1004 base_resp.2049",
        "Qwen": "InvalidApiKey AccessDenied access_denied",
        "Bedrock": "AccessDeniedException",
    },
    402: {"OpenRouter": "payment_required"},
    429: {
        "OpenAI": "rate_limit_exceeded slow_down",
        "Azure": "too_many_requests no_capacity RateLimitReached",
        "Anthropic": "rate_limit_error",
        "Google": "RESOURCE_EXHAUSTED",
        "GLM": "1302 1303 1305 1313",
        "Moonshot": "rate_limit_reached_error",
        "MiniMax": "base_resp.1002 base_resp.1039 base_resp.1041 base_resp.2045",
        "Qwen": "insufficient_quota limit_requests limit_burst_rate Throttling"
        " Throttling.RateQuota Throttling.BurstRate Throttling.AllocationQuota"
        " Throttling.Concurrency",
        "Mistral": "rate_limited service_tier_capacity_exceeded",
        "Cerebras": "too_many_requests_error too_many_tokens_error queue_exceeded",
        "Bedrock": "ThrottlingException ServiceQuotaExceededException",
    },
    503: {
        "OpenAI": "server_error internal_error internal_server_error server_is_overloaded"
        " service_unavailable_error vector_store_timeout",
        "Anthropic": "api_error overloaded_error timeout_error conflict_error",
        "Google": "INTERNAL UNAVAILABLE DEADLINE_EXCEEDED ABORTED",
        "OpenRouter": "provider_overloaded provider_unavailable server timeout",
        "DeepSeek": "insufficient_system_resource",
        "GLM": "1120 1230 1234 1312",
        "Moonshot": "engine_overloaded_error",
        "MiniMax": "base_resp.1000 base_resp.1001 base_resp.1013 base_resp.1024 base_resp.1033",
        "Qwen": "InternalError InternalError.Algo RequestTimeOut ModelUnavailable",
        "Groq": "capacity_exceeded service_unavailable",
        "Bedrock": "InternalServerException ServiceUnavailableException ModelTimeoutException"
        " ModelNotReadyException ModelStreamErrorException",
        "vLLM, llama.cpp, TGI": "InternalServerError unavailable_error overloaded"
        " incomplete_generation",
    },
}
_STATUS_OF_CODE = _by_code(_CODES_OF_STATUS)


@attrs.define(auto_exc=True)
class Failure(Exception):
    """The end of an attempt that did not complete. `wait` is the server's hint, in seconds, and
    `code` its own word for the error."""

    reason: Reason
    detail: str
    status: Status = "failed"
    transient: bool = False
    cause: Cause | None = None
    wait: float | None = None
    code: str | None = None

    def bare(self) -> "Failure":
        """This failure without the frames that it passed through, which would hold the output."""
        self.__traceback__ = self.__context__ = None
        return self


def too_large(what: str, setting: str, limit: int) -> Failure:
    return Failure("too_large", f"{what} is larger than limits.{setting} ({limit})")


def too_many(whole: str, limit: int, parts: str) -> Failure:
    return Failure("too_large", f"{whole} has more than {limit} {parts}")


def check_values(json: bytes, what: str) -> None:
    if holds_more_values(json, MAX_VALUES):
        raise too_many(what, MAX_VALUES, "JSON values")


def http_failure(status: int, headers: Mapping[str, str], body: bytes, url: str = "") -> Failure:
    """Sort a reply whose status is not 2xx."""
    try:
        payload = parse_leniently(body.removeprefix(b"data:"))
    except Malformed:
        is_page = "html" in headers.get("content-type", "")
        payload = "(a web page)" if is_page else body.decode(errors="replace")
    failure = _classify("http", status, _error_in(payload), retry_after(headers), url)
    failure.detail = f"HTTP {status}: {failure.detail}" if failure.detail else f"HTTP {status}"
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        failure.transient = verdict == "true"
    return failure


def stream_failure(payload: Any, url: str = "") -> Failure:
    """Sort an error that came inside a 200: a string, an object, or an object that wraps one."""
    error = _error_in(payload)
    failure = _classify("upstream", _implied_status(error), error, None, url)
    failure.detail = f"error in the stream: {failure.detail or 'no reason given'}"
    return failure


def _classify(
    reason: Reason, status: int, error: dict[str, Any], wait: float | None, url: str
) -> Failure:
    for detail in objects(error.get("details")):
        wait = _seconds(str(detail.get("retryDelay")).removesuffix("s")) if wait is None else wait
    words, cause = _words(error), _stated_cause(error, status, url)
    if raw := _field(error, "metadata", "raw"):
        # A router passes on its provider's error. Its 429 stands, as the quota is not ours.
        words = f"{words}: {raw}"
        if cause is None and status != 429:
            inner = json_or_text(raw) if isinstance(raw, str) else raw
            cause = _stated_cause(_error_in(inner), status, url)
    cause = cause or _cause_of_status(status, wait)
    return Failure(
        reason,
        mend(" ".join(_shortened(words).split())),
        transient=cause in ("rate_limit", "unavailable"),
        cause=cause,
        wait=wait,
        code=_own_code(error),
    )


def _own_code(error: dict[str, Any]) -> str | None:
    code = error.get("code") or _field(error, "details", "error_code")
    return code if isinstance(code, str) and re.fullmatch(r"[\w.-]{1,64}", code, re.ASCII) else None


def _stated_cause(error: dict[str, Any], status: int, url: str) -> Cause | None:
    """The cause, if the error itself settles it."""
    codes = _codes(error)
    words = re.split(_QUOTATION, _words(error)[:_MAX_WORDS].lower())[0]
    if "/compatible-mode/" in url:
        # Qwen has one code for its tokens-per-minute limit and for a spent free tier.
        codes = [code for code in codes if code != "insufficient_quota"]
    # A quota of zero is left out of Gemini's details, like any zero in a protobuf.
    no_quota = "resource_exhausted" in codes and re.search(r"\blimit: 0(?!\.?\d)", words)
    if no_quota or _quota_is_spent(objects(error.get("details"))):
        return "billing"

    coded = [_CAUSE_OF_CODE.get(code) for code in codes]
    worded = [c for c, phrase in _PHRASE_OF_CAUSE.items() if re.search(phrase, words)]
    if 429 in (status, _implied_status(error)):
        # A limit on tokens per minute also asks for a shorter prompt.
        worded = [cause for cause in worded if cause != "context"]
    cause = next(filter(None, coded + worded), None)
    return "request" if cause == "context" and _no_prompt_would_fit(words) else cause


def _no_prompt_would_fit(words: str) -> bool:
    """Whether `max_tokens` fills the window by itself."""
    window, room = re.search(_WINDOW, words), re.search(_ANSWER_ROOM, words)
    return bool(window and room and int(room[1] or room[2]) >= int(window[1]))


def _cause_of_status(status: int, wait: float | None) -> Cause | None:
    if status == 402 and wait is None:
        return "billing"
    if status in (402, 429):
        return "rate_limit"
    if status in (408, 409, 498) or status >= 500:
        return "unavailable"
    if status in (401, 403, 407):
        return "auth"
    return "request" if status else None


def _implied_status(error: dict[str, Any]) -> int:
    """The HTTP status that the error holds or that its code stands for, or else 0."""
    codes = _codes(error)
    held = [int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)]
    return next(filter(None, [*held, *map(_STATUS_OF_CODE.get, codes)]), 0)


def _words(error: dict[str, Any]) -> str:
    return str(next(filter(None, map(error.get, _WORD_FIELDS)), error or ""))


def _shortened(words: str) -> str:
    if len(words) <= _MAX_WORDS:
        return words
    # Never in the middle of a key, as only whole ones can be found and hidden.
    return words[:_MAX_WORDS].rstrip(string.ascii_letters + string.digits + "+/=.%~_-:") + "…"


def _error_in(payload: Any) -> dict[str, Any]:
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if code := _field(payload, "base_resp", "status_code"):
        # MiniMax's numbers mean other things to other vendors.
        return {"code": f"base_resp.{code}", "message": _field(payload, "base_resp", "status_msg")}
    if (
        isinstance(payload, dict)
        and isinstance(inner := payload.get("error"), dict | str)
        and inner
    ):
        # A string there can be a mere title, with the real words beside it.
        payload = inner if isinstance(inner, dict) else {"message": inner, **payload}
    if isinstance(payload, dict):
        return payload
    return {"message": payload} if payload else {}


def _codes(error: dict[str, Any]) -> list[str]:
    codes = [_field(error, *path) for path in _CODE_FIELDS]
    for detail in objects(error.get("details")):
        codes += [detail.get("error_code"), detail.get("reason")]
    if _field(error, "metadata", "flagged_input") is not None:
        # OpenRouter marks a refusal by moderation with this field, and not always with a code.
        codes.append("content_policy_violation")
    return [str(code).lower() for code in codes if isinstance(code, str | int)]


def _field(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _quota_is_spent(details: list[dict[str, Any]]) -> bool:
    return any(
        "PerDay" in str(violation.get("quotaId")) or violation.get("quotaValue") in ("0", 0)
        for detail in details
        for violation in objects(detail.get("violations"))
    )


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait, if it does. Header names are in lower case."""
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _seconds(value)) is not None:
        return seconds
    try:
        date = email.utils.parsedate_to_datetime(value)
        # An HTTP date is in UTC even where it does not say so.
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None
