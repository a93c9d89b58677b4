"""Times, counts, money, owners and phases, as a person reads them."""

import functools
import math
import pwd
from typing import Any

TOKENS = ("input", "cached", "cache_write", "output", "reasoning")

_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def span(seconds: float | None) -> str:
    """Such as `0.4s`, `95s`, `12m` or `3h`."""
    if seconds is None:
        return "-"
    for unit, size in _UNITS:
        if seconds >= 3 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"


def dollars(amount: float | None, *, is_estimate: bool = False) -> str:
    """Such as `$12.34` or `~$0.00042`: two significant digits at least."""
    if amount is None:
        return "unknown"
    places = max(2, 1 - math.floor(math.log10(amount))) if amount > 0 else 2
    return f"{'~' * is_estimate}${amount:,.{places}f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rounded(number: int) -> str:
    """Such as `950`, `12.3k` or `4.0M`."""
    if number < 10_000:
        return f"{number:,}"
    return f"{number / 1e3:.1f}k" if number < 999_950 else f"{number / 1e6:,.1f}M"


@functools.cache
def user_name(owner: str | None) -> str:
    if owner is None or not owner.startswith("uid:"):
        return (owner or "-").removeprefix("user:")
    try:
        return pwd.getpwuid(int(owner.removeprefix("uid:"))).pw_name
    except KeyError:
        return owner


def phase(stream: dict[str, Any]) -> str:
    """A live stream's phase, with the sink that holds it up or what it is queued for."""
    why = stream["blocking_sink"] or (stream["phase"] == "queued" and stream.get("waiting_for"))
    return f"{stream['phase']}: {why}" if why else str(stream["phase"])


def activity(stream: dict[str, Any]) -> str:
    """What a live stream is doing, such as `thinking 12 s of 120`."""
    if stream["phase"] != "thinking":
        return f"{phase(stream)}, {stream['age']:.0f} s"
    limit = stream["think_limit"]
    return f"thinking {stream['think']:.0f} s" + (f" of {limit:g}" if limit else "")
