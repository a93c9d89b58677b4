"""What a supervisor's streams and clients hold, against `limits.memory_bytes`.

Requests get at most half. No more streams start once three quarters are in use, so the last
quarter is there for the output of those that run. They take turns at seven eighths, which leaves
room for one to finish, and once they have half for themselves: the process keeps that heap while
their output is copied into replies.

What is held for a daemon's clients comes back when they have read it, or turn out to be stuck. So
it makes work wait, but never has it refused or ended.
"""

import enum
import math
from collections.abc import Callable

import trio

from supervisor.errors import Refused

# Resident bytes, as measured: of a stream that waits, and what it adds while it runs over TLS.
# Without TLS it adds 15 KiB.
QUEUED_OVERHEAD = 10 * 1024
RUNNING_OVERHEAD = 56 * 1024

# Seconds for which a stream that has gone quiet keeps its turn to grow.
_TURN = 5.0


class Shares:
    """How much of something each owner holds.

    When it is used up, the owner who holds most is refused. The others may draw on a reserve of a
    quarter more, each up to what is left of that, so that no one owner can lock out the rest.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[str | None, int] = {}

    def admits(self, owner: str | None, amount: int, limit: int) -> bool:
        if self.total + amount <= limit:
            return True
        held = self._held.get(owner, 0)
        left = limit + math.ceil(limit / 4) - self.total
        return held + amount <= left and held < max(self._held.values(), default=0)

    def add(self, owner: str | None, amount: int) -> int:
        """Returns what `owner` then holds."""
        self.total += amount
        if held := self._held.pop(owner, 0) + amount:
            self._held[owner] = held
        return held


class Growth(enum.Enum):
    GO = enum.auto()
    WAIT = enum.auto()
    STOP = enum.auto()


class Memory:
    """Owns the count. Whoever adds to `used` takes the same away again."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.running = 0
        # Frees memory that stuck clients are sitting on, until `used` is down to the given size.
        # Returns how much of that will take a moment to come off the count.
        self.reclaim: Callable[[float], int] = lambda size: 0
        self.held_for_clients: Callable[[], int] = lambda: 0
        self.on_freed: Callable[[], None] = lambda: None
        self._requests = Shares()
        self._copies = 0
        self._grower, self._turn_ends = "", -math.inf

    def admit(self, owner: str | None, size: int) -> None:
        """Count a request, or raise `Refused`. Half is no bar to one that is alone."""
        if size > self.limit:
            raise Refused("too_large", f"the request needs over limits.memory_bytes ({self.limit})")
        requests = self._requests
        has_share = not requests.total or requests.admits(owner, size, self.limit // 2)
        if not (has_share and (self._fits(size, self.limit) or self._will_fit(size, self.limit))):
            raise Refused("overloaded", "limits.memory_bytes is used up; try again later")
        self.count_request(owner, size)

    def count_request(self, owner: str | None, size: int) -> None:
        self._requests.add(owner, size)
        self.used += size

    def count_copies(self, size: int) -> None:
        """These are soon gone, so they can pause a stream, but never end one."""
        self._copies += size
        self.used += size

    def can_start(self, size: int) -> bool:
        if self._fits(size, 0.75 * self.limit):
            return True
        return not self.running and (self.has_room() or not self._will_fit(0, self.limit))

    def has_room(self) -> bool:
        """Whether a stream may read ahead. The bar is high, as a queue cannot drain past it."""
        return self._fits(0, self.limit)

    def may_grow(self, id: str, output: int) -> Growth:
        """When memory is short, streams with more than their share take turns to finish, and
        stop only if even that goes a quarter past the limit."""
        if 16 * output * self.running > self.limit and any(
            not self._fits(0, mark * self.limit) and self._will_fit(0, mark * self.limit)
            for mark in (0.75, 0.875, 1.25)
        ):
            return Growth.WAIT
        has_room = self._fits(0, 0.875 * self.limit)
        is_modest = 4 * output * self.running <= self.limit
        if is_modest or (has_room and self.used - self._requests.total <= self.limit / 2):
            return Growth.GO
        now = trio.current_time()
        if id != self._grower and now < self._turn_ends:
            return Growth.WAIT
        self._grower, self._turn_ends = id, now + _TURN
        return Growth.STOP if self.used - self._copies > 1.25 * self.limit else Growth.GO

    def may_copy(self, size: int) -> bool:
        """Whether there is room for copies that cannot be made in steps. They are not counted, as
        they are gone before anything else runs."""
        return self.used - self._copies + size <= 1.4 * self.limit

    def pass_turn(self, id: str) -> None:
        """The stream has stopped growing, for now or for good."""
        if id == self._grower:
            self._turn_ends = -math.inf

    def free(self, size: int) -> None:
        self.used -= size
        self.on_freed()

    def _fits(self, size: int, ceiling: float) -> bool:
        if self.used + size <= ceiling:
            return True
        coming = self.reclaim(ceiling - size)
        return self.used - coming + size <= ceiling

    def _will_fit(self, size: int, ceiling: float) -> bool:
        """Whether it is only what is held for clients that stands in the way."""
        held = self.held_for_clients()
        return held > 0 and self.used - held + size <= ceiling
