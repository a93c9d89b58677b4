"""A timer that costs nothing while there is nothing to time."""

import math
from collections.abc import Callable
from typing import NoReturn

import trio


class Alarm:
    """Works while `run` is running."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._scope, self._deadline = trio.CancelScope(), math.inf

    def ring_by(self, deadline: float) -> None:
        """Ring once, then or sooner."""
        if deadline < self._deadline:
            self._deadline = self._scope.deadline = deadline

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> NoReturn:
        while True:
            with self._scope:
                await trio.sleep_forever()
            self._scope, self._deadline = trio.CancelScope(), math.inf
            self._ring()
