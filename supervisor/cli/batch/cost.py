"""What a batch costs: an estimate before it runs, and a limit while it does."""

import contextlib
import math
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import msgspec
import trio

from supervisor.chunks import End, Usage
from supervisor.cli import wording
from supervisor.cli.destination import BlockingClient
from supervisor.cli.requests import Fields
from supervisor.config import Config
from supervisor.core.prices import TIER_PARAMS, Rates, guess_tokens, how_to_price, rates_for
from supervisor.errors import Refused, SupervisorError

# Tokens of an answer, if nothing says how long they will be.
_USUAL_ANSWER = 500
_PROMPT_FIELDS = ("system", "prompt", "messages", "tools", "schema")


@attrs.define
class PriceLookup:
    """Rates by a daemon's config, or by one of our own. With neither, none is known."""

    _where: Path | Config | None
    _known: dict[bytes, Rates | None] = attrs.Factory(dict)

    def rates(self, fields: Fields) -> Rates | None:
        """Those of the upstream that a request goes to first."""
        params = {k: v for k, v in fields.get("params", {}).items() if k in TIER_PARAMS}
        route = {"upstream": fields.get("upstream"), "model": fields.get("model"), "params": params}
        if (key := msgspec.json.encode(route)) not in self._known:
            self._known[key] = self._look_up(route)
        return self._known[key]

    def _look_up(self, route: Fields) -> Rates | None:
        if not isinstance(self._where, Path):
            return rates_for(self._where, **route) if self._where else None
        # A daemon that has not been restarted since an upgrade refuses this.
        with contextlib.suppress(Refused), BlockingClient(self._where) as client:
            if rates := client.request("price", **route)["rates"]:
                return Rates(*(rates[name] for name in Rates._fields))
        return None


@attrs.define
class Estimate:
    """Of the rows that are to be sent. `earlier` is the mean length of the answers so far."""

    _prices: PriceLookup
    _earlier: int | None
    input_tokens: int = 0
    output_tokens: int = 0
    _for_prompts: float = 0.0
    _in_all: float | None = 0.0

    def add(self, fields: Fields) -> None:
        prompt = msgspec.json.encode([fields[name] for name in _PROMPT_FIELDS if name in fields])
        asked, cap = guess_tokens(prompt, envelope=0), fields.get("params", {}).get("max_tokens")
        answered = min(self._earlier or cap or _USUAL_ANSWER, cap or math.inf)
        self.input_tokens += asked
        self.output_tokens += int(answered)
        if self._in_all is None or (rates := self._prices.rates(fields)) is None:
            self._in_all = None
        else:
            self._for_prompts += rates.cost(Usage(asked))
            self._in_all += rates.cost(Usage(asked, int(answered)))

    def figures(self) -> dict[str, float | None]:
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cost": self._in_all,
        }

    def summary(self, rows: int) -> str:
        tokens = f"about {self.input_tokens:,} tokens in"
        if self._in_all is None:
            return f"{tokens}; for their cost, {how_to_price()}"
        return (
            f"{tokens}, which cost {wording.dollars(self._for_prompts)}; with answers of"
            f" {self.output_tokens // rows:,} tokens, about {wording.dollars(self._in_all)} in all"
        )


@attrs.define
class Spending:
    """Dollars of this run, with its probes and repeated rows, against a `limit` for all runs."""

    # Of earlier runs: for the answers that are in the output, and for all its lines, ever.
    earlier: float | None
    _spent_before: float
    limit: float | None = None
    known: float | None = None
    lacks_some: bool = False
    is_estimate: bool = False
    _has_sent: bool = False
    _dearest: float | None = None
    _in_flight: int = 0
    _landed: trio.Event = attrs.Factory(trio.Event)

    @property
    def total(self) -> float:
        return self._spent_before + (self.known or 0.0)

    @property
    def of_this_run(self) -> float | None:
        if self.lacks_some:
            return None
        return self.known if self._has_sent else 0.0

    def count(self, end: End) -> None:
        self._has_sent |= end.attempts > 0 or end.reason == "interrupted"
        if end.cost is None:
            # One that was refused outright has cost nothing, whatever the price.
            self.lacks_some |= end.usage is not None or end.timings.first_token is not None
        else:
            self.known = (self.known or 0.0) + end.cost
            self.is_estimate |= end.cost_estimated

    @contextlib.asynccontextmanager
    async def room_for_row(self) -> AsyncIterator[bool]:
        """Wait until the rows in flight could not use up the limit. False once it is reached."""
        while self._in_flight and not self._has_room():
            await self._landed.wait()
        if not self._has_room():
            yield False
            return
        self._in_flight += 1
        try:
            yield True
        finally:
            self._in_flight -= 1
            self._landed.set()
            self._landed = trio.Event()

    def note_answer(self, end: End) -> None:
        self._dearest = max(self._dearest or 0.0, end.cost or 0.0)

    def why_stopped(self) -> SupervisorError:
        if self.lacks_some:
            return SupervisorError(f"stopped, as --max-cost met an unknown price; {how_to_price()}")
        return SupervisorError(
            f"stopped at --max-cost, with {wording.dollars(self.total)} spent on this output;"
            " raise it to go on"
        )

    def _has_room(self) -> bool:
        if self.limit is None:
            return True
        # Until one has been answered, nothing says what a row costs, so it goes alone.
        if self.lacks_some or (self._in_flight and self._dearest is None):
            return False
        # Ten times 0.1 falls short of 1.
        return self.total + self._in_flight * (self._dearest or 0.0) < self.limit * (1 - 1e-9)
