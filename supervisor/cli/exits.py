"""How a stream or a command ended: as an exit status, and in words."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from supervisor.control.client_protocol import Unconfirmed
from supervisor.errors import DaemonUnavailable, Refused, SupervisorError

if TYPE_CHECKING:
    from supervisor.chunks import ToolCall

OK = 0
FAILED = 1
USAGE = 2
CUT_SHORT = 3
NO_DAEMON = 69
TIMED_OUT = 124
CANCELLED = 130

# The refusals that the same command would meet again.
MISTAKES = ("bad_request", "bad_config", "conflict", "unknown_upstream", "too_large")

_OF_STATUS = {"completed": OK, "timed_out": TIMED_OUT, "cancelled": CANCELLED}
_CUTS = {
    "length": "the token limit cut the answer short; raise it with --max-tokens",
    "content_filter": "the provider's content filter cut the answer short",
    "other": "the provider stopped before the answer was whole",
}


def for_error(error: SupervisorError) -> int:
    if isinstance(error, DaemonUnavailable):
        # This status invites a retry, which must not make a stream run twice.
        return FAILED if isinstance(error, Unconfirmed) else NO_DAEMON
    return (
        USAGE if isinstance(error, Refused) and error.code in (*MISTAKES, "not_found") else FAILED
    )


def is_cut(finish: str | None, refusal: str = "", calls: "Iterable[ToolCall]" = ()) -> bool:
    """Whether a stream that completed has less than a whole answer."""
    return finish in _CUTS or bool(refusal) or not all(call.complete for call in calls)


def for_end(end: dict[str, Any]) -> int:
    if end["status"] == "completed" and is_cut(end["finish"]):
        return CUT_SHORT
    return _OF_STATUS.get(end["status"], FAILED)


def outcome(end: dict[str, Any]) -> str:
    """Such as `completed`, `completed/length` or `timed_out/idle`."""
    qualifier = end.get("reason") or end.get("finish")
    return str(end["status"]) + ("" if qualifier in (None, "stop") else f"/{qualifier}")


def was_timed(end: dict[str, Any]) -> bool:
    """A crash takes a stream's timings with it."""
    return bool(end["reason"] != "interrupted")


def is_misaddressed(end: dict[str, Any]) -> bool:
    """Whether the last server tried knows no such path or model."""
    return end.get("reason") == "http" and end["timeline"][-1]["http_status"] in (404, 405)


def complaint(end: dict[str, Any]) -> str | None:
    """What went wrong and what to do next; None if nothing did."""
    if end["status"] != "completed":
        return report(end)
    if not is_cut(end["finish"]):
        return None
    why = end.get("detail") or (end["finish"] == "other" and end.get("finish_raw"))
    return _CUTS[end["finish"]] + (f" ({why})" if why else "")


def report(end: dict[str, Any]) -> str:
    """The outcome, with its detail if it has one."""
    return ": ".join(filter(None, [outcome(end), end.get("detail")]))
