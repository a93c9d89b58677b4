"""What each key may do: its models, its rate, its streams at once and its budget.

The rules are all here. What they go by is in the store's `Ledger`.
"""

import datetime
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from supervisor.config import Config, KeyConfig, Upstream, matches
from supervisor.core.prices import HOW_TO_PRICE
from supervisor.errors import OverLimit, Refused
from supervisor.service.callers import KEY_PREFIX, owner_of
from supervisor.service.store import DAY, RATE_WINDOW, Ledger
from supervisor.wire.failures import Failure

# The share of a budget at which running streams are ended.
_CUT_OFF = 1.1
# Ten times 0.1 falls short of 1.
_SPENT = 1 - 1e-9
# The share of a budget that running streams may spend between two charges, and that ended ones
# may have spent without its being stored yet.
_SLACK = 0.01

_EPOCH = datetime.date(1970, 1, 1)
_REVOKED = "its key was removed from the config"


class Balance(NamedTuple):
    """One of a key's budgets, in its present `period`. `renews` is a Unix time."""

    period: str
    limit: float
    spent: float
    renews: int

    def explain(self, owner: str, state: str = "is spent") -> str:
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.renews))
        return (
            f"{owner}: the budget of ${self.limit:g} a {self.period} {state}; it renews at {when}"
        )


class Accounts:
    """Owns an account for each key of the config in force."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._accounts: dict[str, Account] = {}

    def configure(self, config: Config) -> None:
        """The streams of a key that is no longer there are ended."""
        old, self._accounts = self._accounts, {}
        for name, key in config.keys.items():
            owner = owner_of(name)
            account = self._accounts[owner] = old.pop(owner, Account(owner, self._ledger))
            account.key = key
            account.review()
        for account in old.values():
            account.is_revoked = True
            account.review()

    def open_tab(self, owner: str | None, is_new: bool) -> "Tab | None":
        """The allowance for one stream, if `owner` is a key. Raises `Refused`.

        Only one that `is_new` counts against the rate, and is refused if the budget is spent.
        """
        if (account := self.find(owner)) is None:
            return None
        if is_new:
            account.admit()
        return Tab(account, account.key)

    def find(self, owner: str | None) -> "Account | None":
        """None for an owner who is not a key. Raises `Refused` for a key that has been removed."""
        if owner is None or not owner.startswith(KEY_PREFIX):
            return None
        if owner not in self._accounts:
            raise Refused("invalid_token", _REVOKED)
        return self._accounts[owner]

    def allows(self, owner: str, name: str, upstream: Upstream, model: str | None) -> bool:
        """Whether `owner` may ask the upstream `name` for `model`, whatever that costs."""
        account = self.find(owner)
        return account is None or _allows(account.key, name, upstream, model)

    def budgets(self, viewer: str | None) -> list[dict[str, Any]]:
        return [
            {"owner": owner, **balance._asdict()}
            for owner, account in self._accounts.items()
            for balance in (account.balances() if viewer in (None, owner) else ())
        ]


class Account:
    """Owns one key's streams in this daemon: those that have their turn, and those that wait."""

    key: KeyConfig

    def __init__(self, owner: str, ledger: Ledger) -> None:
        self.owner, self.ledger = owner, ledger
        self.is_revoked = False
        self.waiting: dict[Tab, None] = {}
        self.running: dict[Tab, None] = {}
        # What the last stream cost. It shows what no estimate can, such as hidden reasoning.
        self.last_cost = 0.0
        # Dollars moved since this daemon started, and how many of them the ledger has been urged
        # to store, and is sure to have.
        self._turnover = self._urged = self._saved = 0.0

    @property
    def slack(self) -> float:
        budget = self.key.budget
        return (
            _SLACK * min(budget.day or math.inf, budget.month or math.inf) if budget else math.inf
        )

    def balances(self) -> list[Balance]:
        """The one that renews last comes first."""
        if (budget := self.key.budget) is None:
            return []
        today, spent = _today(), self.ledger.standing(self.owner).spent
        found = []
        if budget.month is not None:
            month = _month_around(today)
            total = sum([dollars for day, dollars in spent.items() if day in month], 0.0)
            found.append(Balance("month", budget.month, total, month.stop * DAY))
        if budget.day is not None:
            found.append(Balance("day", budget.day, spent.get(today, 0.0), (today + 1) * DAY))
        return found

    def admit(self) -> None:
        """Count a new request, or raise `Refused`."""
        now = time.time()
        if spent := _passed(self.balances(), _SPENT):
            raise OverLimit("insufficient_quota", spent.explain(self.owner), spent.renews - now)
        if (most := self.key.requests_per_minute) is None:
            return
        if len(recent := self.ledger.recent_requests(self.owner, now)) >= most:
            wait = recent[-most] + RATE_WINDOW - now
            message = f"{self.owner} may make {most} requests a minute; wait {math.ceil(wait)} s"
            raise OverLimit("rate_limit_exceeded", message, wait)
        self.ledger.count_request(self.owner, now)

    def review(self) -> None:
        """End the streams that may not go on, and give a turn to each that can have one.

        Call this whenever the key or its standing has changed.
        """
        balances = self.balances()
        if self.is_revoked:
            self._stop(Failure("revoked", _REVOKED, "cancelled"), self.waiting, self.running)
        elif spent := _passed(balances, _SPENT):
            is_far_over = _passed(balances, _CUT_OFF) is not None
            failure = Failure("budget", spent.explain(self.owner))
            self._stop(failure, self.waiting, self.running if is_far_over else {})
        while self.waiting and self.has_turn_free(balances):
            del self.waiting[tab := next(iter(self.waiting))]
            tab.take_turn()
            tab.go()

    def has_turn_free(self, balances: list[Balance]) -> bool:
        """A stream waits while those that run could use up the budget between them. Were all let
        in, they would overspend together, or all be cut off with half an answer."""
        standing = self.ledger.standing(self.owner)
        if self.is_revoked or standing.running >= (self.key.concurrency or math.inf):
            return False
        return _passed(balances, _SPENT, standing.reserved) is None

    def spend(self, day: int, dollars: float) -> None:
        self._turnover += abs(dollars)
        if is_urgent := self._turnover - self._urged > self.slack:
            self._urged = self._turnover
        self.ledger.spend(self.owner, day, dollars, is_urgent=is_urgent)

    @property
    def is_unsaved(self) -> bool:
        """Whether a crash could lose much of the spending."""
        return self._turnover - self._saved > self.slack

    async def save(self) -> None:
        if self.is_unsaved:
            turnover = self._turnover
            await self.ledger.commit()
            self._saved = max(self._saved, turnover)

    def _stop(self, failure: Failure, *groups: "dict[Tab, None]") -> None:
        tabs = [tab for group in groups for tab in group]
        self.waiting.clear()
        for tab in tabs:
            tab.stop(failure)


@attrs.define(eq=False)
class Tab:
    """One stream's `Allowance`. Where it may go is settled by the `key` that it came with."""

    _account: Account
    _key: KeyConfig
    go: Callable[[], None] = attrs.field(init=False)
    stop: Callable[[Failure], None] = attrs.field(init=False)
    _expected: float = 0.0
    _charged: float = 0.0
    # What it holds of the budget beyond what it has been charged, and the day of its last charge.
    _reserved: float = 0.0
    _day: int = 0

    @property
    def has_budget(self) -> bool:
        return self._account.key.budget is not None

    def objection(
        self, name: str, upstream: Upstream, model: str | None, is_priced: bool
    ) -> str | None:
        owner, wanted = self._account.owner, f"{name}/{model}" if model else name
        if not _allows(self._key, name, upstream, model):
            allowed = ", ".join(self._key.upstreams or ["no upstream"])
            return f"{owner} may not use {wanted}; it may use {allowed}"
        if self.has_budget and not is_priced:
            return f"{owner} has a budget, and the price of {wanted} is unknown; {HOW_TO_PRICE}"
        return None

    def may_use_any_model(self, name: str) -> bool:
        allowed = self._key.upstreams
        return not self.has_budget and (allowed is None or f"{name}/*" in allowed)

    def join(
        self, expected: float, go: Callable[[], None], stop: Callable[[Failure], None]
    ) -> bool:
        account = self._account
        self._expected, self.go, self.stop = expected, go, stop
        if not account.waiting and account.has_turn_free(account.balances()):
            self.take_turn()
            return True
        account.waiting[self] = None
        return False

    def take_turn(self) -> None:
        account = self._account
        account.running[self] = None
        self._expected = self._reserved = max(self._expected, account.last_cost)
        account.ledger.hold(account.owner, 1, self._reserved)

    def review(self) -> None:
        self._account.review()

    def refusal(self, dollars: float) -> Failure | None:
        if short := _passed(self._account.balances(), _CUT_OFF, dollars):
            detail = short.explain(self._account.owner, "has too little left for this prompt")
            return Failure("budget", detail)
        return None

    def charge(self, dollars: float, *, is_last: bool) -> float:
        account, ledger = self._account, self._account.ledger
        # An estimate that was too high is paid back to the day that it was charged to.
        self._day = _today() if dollars >= 0 else self._day
        self._charged += dollars
        held, self._reserved = self._reserved, max(0.0, self._expected - self._charged)
        account.spend(self._day, dollars)
        ledger.hold(account.owner, 0, self._reserved - held)
        # With an attempt's last charge its outcome is settled, and `close` or the next one follows.
        if is_last or not (balances := account.balances()):
            return math.inf
        if (left := min(_CUT_OFF * b.limit - b.spent for b in balances)) <= 0:
            account.review()
        return min(left, account.slack) / len(account.running)

    def close(self) -> None:
        account = self._account
        account.waiting.pop(self, None)
        if self in account.running:
            del account.running[self]
            account.last_cost = self._charged or account.last_cost
            account.ledger.hold(account.owner, -1, -self._reserved)
            if account.waiting or account.running:
                account.review()

    @property
    def is_unsaved(self) -> bool:
        return self._account.is_unsaved

    async def save(self) -> None:
        await self._account.save()


def _allows(key: KeyConfig, name: str, upstream: Upstream, model: str | None) -> bool:
    """Whether the key's `upstreams` let it ask the upstream `name` for `model`."""
    if key.upstreams is None:
        return True
    patterns = [p.removeprefix(f"{name}/") for p in key.upstreams if p.startswith(f"{name}/")]
    if name in key.upstreams:
        return model == upstream.model or matches(model or "", [*upstream.models, *patterns])
    return matches(model or "", patterns)


def _passed(balances: list[Balance], share: float, more: float = 0.0) -> Balance | None:
    """The first budget of which `share` is spent, or would be after so much `more`."""
    for balance in balances:
        if balance.spent + more >= share * balance.limit:
            return balance
    return None


def _today() -> int:
    return int(time.time() // DAY)


@functools.lru_cache(maxsize=2)
def _month_around(day: int) -> range:
    first = (_EPOCH + datetime.timedelta(day)).replace(day=1)
    following = (first + datetime.timedelta(31)).replace(day=1)
    return range((first - _EPOCH).days, (following - _EPOCH).days)
