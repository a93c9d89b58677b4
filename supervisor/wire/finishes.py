"""What each vendor's word for the end of an answer means. One table serves every dialect,
because routers and gateways pass their providers' words on."""

from typing import Literal, get_args

# From the best outcome to the worst. The last three fail the attempt: the model wrote something
# that the server could not use, or began to loop, or the server gave up.
Meaning = Literal[
    "stop", "tool_calls", "other", "length", "content_filter", "unusable", "repetition", "breakdown"
]
_SEVERITY = get_args(Meaning)

_WORDS: dict[Meaning | None, str] = {
    # Some servers spell out that they have not finished yet.
    None: "null none unspecified finish_reason_unspecified not_finished in_progress queued",
    "stop": """
        stop end_turn stop_sequence eos eos_token end complete completed finished normal
        eos_found stop_string_found
    """,
    "tool_calls": "tool_calls tool_call tool_use function_call function_calls",
    "other": """
        other incomplete pause_turn compaction continuation steered max_messages
        reasoning_deadline_exceeded time_limit load unload no_image image_other
    """,
    "length": """
        length max_tokens max_output_tokens max_output max_length model_length token_limit
        model_context_window_exceeded context_length_exceeded error_limit
        max_predicted_tokens_reached context_length_reached
    """,
    "content_filter": """
        content_filter content_filtered refusal sensitive guardrail_intervened error_toxic
        safety recitation language blocklist prohibited_content spii escalation model_armor
        jailbreak image_safety image_prohibited_content image_recitation
    """,
    "unusable": """
        malformed_function_call unexpected_tool_call too_many_tool_calls malformed_response
        missing_thought_signature schema_enforcement_failed malformed_model_output
        malformed_tool_use pup_limited_disabled
    """,
    "repetition": "repetition",
    "breakdown": """
        error failed abort aborted cancelled canceled user_cancel user_stopped timeout
        server_timeout server_error network_error insufficient_system_resource engine_overloaded
        model_unloaded
    """,
}


def _folded(word: str) -> str:
    return word.strip().lower().replace("_", "").replace("-", "")


_MEANINGS = {_folded(word): meaning for meaning, words in _WORDS.items() for word in words.split()}


def meaning_of(word: str | None) -> Meaning | None:
    """None if `word` is no finish at all. One that we do not know vouches for nothing."""
    return _MEANINGS.get(_folded(word), "other") if word and word.strip() else None


def is_worse(meaning: str, than: str | None) -> bool:
    return than not in _SEVERITY or _SEVERITY.index(meaning) > _SEVERITY.index(than)
