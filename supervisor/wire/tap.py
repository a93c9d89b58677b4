"""What a door learns of its stream besides the chunks: who answered, and in which words."""

import math
from collections.abc import Callable

import attrs
import msgspec

from supervisor.chunks import Packed

# An upstream's event, with the chunks that were read from it.
Tapped = tuple[bytes, bytes, list[Packed]]


class TappedAttempt(msgspec.Struct, eq=False):
    """One attempt. It has `events` if they are in the door's own format, and can be passed on."""

    upstream: str
    events: list[Tapped] | None
    # Roughly the bytes of the events that the door has not let go of.
    size: int = 0
    # Past this size, an event is kept without its data. It is for a relay that can do without.
    room: float = math.inf
    # Shortens a long event for keeping, and gives the bytes that it has kept elsewhere.
    abridge: Callable[[bytes], tuple[bytes, int]] | None = None
    # The `Retry` chunks that came before its own.
    retries: int = 0


@attrs.define(eq=False, repr=False)
class Tap:
    """The stream writes to this, always before the chunks that it concerns, and the door reads."""

    # Those of the first attempt that the client hears, and those of any after it.
    wants_events: bool = True
    wants_later_events: bool = True
    retries: int = 0
    # The attempts that brought content or completed. Any other was never there, for the client.
    sources: list[TappedAttempt] = attrs.Factory(list)
    # The request, as the stream keeps it.
    request: bytes = b""
    # Of the failure that ended the stream: the provider's own code, and the wait that it asked for.
    code: str | None = None
    wait: float | None = None

    def note(self, source: TappedAttempt) -> None:
        if source not in self.sources:
            if self.sources and not self.wants_later_events:
                source.events, source.size = None, 0
            source.retries = self.retries
            self.sources.append(source)
