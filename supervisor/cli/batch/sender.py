"""Getting one row's result, and telling a bad row from a bad time to send it.

The scheduler paces the rows, and waits out outages. But it cannot tell an outage from one request
that always gets a 503, so what waits there is a probe, which is never to blame. Meanwhile each
worker holds on to the row that it failed with, so an outage uses up no rows.
"""

from collections.abc import Callable
from typing import NoReturn

import attrs
import msgspec
import trio

from supervisor.chunks import End
from supervisor.cli import exits, wording
from supervisor.cli.batch.resume import own_route
from supervisor.cli.outcomes import outcome_of, probe_fields
from supervisor.cli.requests import Fields
from supervisor.control.client import Client
from supervisor.core.supervisor import Supervisor
from supervisor.errors import Refused
from supervisor.result import Result

# How often a row may fail as in an outage, while probes get through, before it takes the blame.
_STRIKES = 2
_RATE_LIMIT_STRIKES = 5
# Seconds between probes that the scheduler does not hold: if an upstream was tried, and if not.
_PAUSE = 10
_PAUSE_FOR_DAEMON = 1
# To a request, an endless `max_outage` is "off": no waiting.
_FOR_EVER = 1e9


@attrs.define
class Sender:
    _runner: Supervisor | Client
    _common: Fields
    _max_outage: float
    # Told why the batch is paused, and then None when it no longer is.
    _announce: Callable[[str | None], None]
    # Told of the end of every request.
    _count: Callable[[End], None]
    # Whether the runner knows a request's `max_outage`.
    _can_wait: bool = True
    _probing: trio.Lock = attrs.Factory(trio.Lock)
    _pauses: int = 0

    async def send(self, own: Fields) -> Result:
        """The row's final result. Raises `Refused` if the whole batch must stop."""
        fields, route, strikes = merged(self._common, own), own_route(own), 0
        while True:
            pauses, result = self._pauses, await self._ask(fields)
            end = result.end
            if end.status == "completed" or not (
                _will_pass(end) or _needs_mending(end, is_own_route=bool(route))
            ):
                return result
            async with self._probing:
                if self._pauses == pauses:
                    await self._probe(probe_fields(self._common | route))
            strikes += self._pauses == pauses
            most = _RATE_LIMIT_STRIKES if end.cause == "rate_limit" else _STRIKES
            if strikes >= (most if _will_pass(end) else 1):
                return result

    async def _ask(self, fields: Fields) -> Result:
        result = await outcome_of(self._runner, fields)
        self._count(result.end)
        return result

    async def _probe(self, probe: Fields) -> None:
        """Return once `probe` has got through."""
        end = (await self._ask(probe)).end
        if is_out := _will_pass(end):
            self._announce(end.detail)
            waits = {"max_outage": min(self._max_outage, _FOR_EVER)} if self._can_wait else {}
            with trio.move_on_after(self._max_outage):
                while True:
                    end = (await self._ask(probe | waits)).end
                    if not _will_pass(end):
                        break
                    await trio.sleep(_PAUSE if end.attempts else _PAUSE_FOR_DAEMON)
        if _will_pass(end):
            _stop(f"gave up after {wording.span(self._max_outage)} (--max-outage)", end)
        if _needs_mending(end, is_own_route=False):
            _stop("stopped", end)
        if is_out:
            self._pauses += 1
            self._announce(None)


def _will_pass(end: End) -> bool:
    if end.reason == "think" and end.timings.first_token is None:
        # A silent server uses up the think budget before the attempts.
        silences = ("first_token", "idle", "stall")
        return any(a.http_status is None or a.reason in silences for a in end.timeline)
    passing = ("interrupted", "shutdown", "overloaded", "draining")
    return end.cause in ("unavailable", "rate_limit") or end.reason in passing


def _needs_mending(end: End, *, is_own_route: bool) -> bool:
    """Whether somebody may have to put the account or the setup right, for all rows."""
    lasting = (*exits.MISTAKES, "forbidden", "connect", "sink", "storage")
    is_setup = end.reason in lasting or exits.is_misaddressed(msgspec.to_builtins(end))
    return end.cause in ("auth", "billing") or (is_setup and not is_own_route)


def merged(common: Fields, own: Fields) -> Fields:
    """A row's own fields over the command's, and so too within `params` and `timeouts`."""
    tables = {
        name: common[name] | own[name] for name in {"params", "timeouts"} & {*common} & {*own}
    }
    return common | own | tables


def _stop(why: str, end: End) -> NoReturn:
    is_mistake = end.reason in exits.MISTAKES
    words = end.detail if is_mistake else exits.complaint(msgspec.to_builtins(end))
    raise Refused(end.reason or "", f"{why}: {words}")
