"""What each key may do: its models, its rate, its streams at once and its budget.

The rules are all here. What they go by is in the store's `Ledger`.
"""

import datetime
import functools
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from supervisor.config import Config, KeyConfig, Upstream, matches
from supervisor.core.prices import Tariff, how_to_price, is_free
from supervisor.core.records import STARTS, Claim, Spender, Stake
from supervisor.errors import OverLimit, Refused
from supervisor.service.callers import KEY_PREFIX, owner_of
from supervisor.service.store import DAY, RATE_WINDOW, RESERVED, RUNNING, Ledger, spending_topic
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


class Balance(msgspec.Struct):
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
            account = self._accounts[owner] = old.pop(owner, Account(owner, key, self._ledger))
            # Streams tell a change by the key's identity.
            if key != account.key:
                account.use_key(key)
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
        return Tab(account, account.key, is_new)

    def find(self, owner: str | None) -> "Account | None":
        """None for an owner who is not a key. Raises `Refused` for a key that has been removed."""
        if owner is None or not owner.startswith(KEY_PREFIX):
            return None
        if owner not in self._accounts:
            raise Refused("invalid_token", _REVOKED)
        return self._accounts[owner]

    def get(self, owner: str) -> "Account | None":
        return self._accounts.get(owner)

    def allows(self, owner: str, name: str, upstream: Upstream, model: str | None) -> bool:
        """Whether `owner` may ask the upstream `name` for `model`, whatever that costs."""
        account = self.find(owner)
        return account is None or _allows(account.key, name, upstream, model)

    def budgets(self, viewer: str | None) -> list[dict[str, Any]]:
        return [
            {"owner": owner, **msgspec.structs.asdict(balance)}
            for owner, account in self._accounts.items()
            for balance in (account.balances() if viewer in (None, owner) else ())
        ]


class Account:
    """Owns one key's streams in this daemon: those that have their turn, and those that wait."""

    def __init__(self, owner: str, key: KeyConfig, ledger: Ledger) -> None:
        self.owner, self.ledger = owner, ledger
        self.standing = ledger.standing(owner)
        self.use_key(key)
        self.is_revoked = False
        self.waiting: OrderedDict[Tab, None] = OrderedDict()
        # Those of them that cost nothing, and so need not wait for money.
        self.waiting_free: dict[Tab, None] = {}
        self.running: dict[Tab, None] = {}
        # What the last stream cost. It shows what no estimate can, such as hidden reasoning.
        self.last_cost = 0.0
        # As worked out on that day, until the next `review`.
        self._balances: list[Balance] = []
        self._balanced_on: int | None = None
        # Dollars moved since this daemon started, and how many of them the ledger has been urged
        # to store, and is sure to have.
        self._turnover = self._urged = self._saved = 0.0

    def use_key(self, key: KeyConfig) -> None:
        self.key, budget = key, key.budget
        least = min(budget.day or math.inf, budget.month or math.inf) if budget else math.inf
        self.slack = _SLACK * least

    def balances(self) -> list[Balance]:
        """The one that renews last comes first."""
        if (budget := self.key.budget) is None:
            return []
        if (today := _today()) == self._balanced_on:
            return self._balances
        spent, self._balanced_on = self.standing.spent, today
        found = self._balances = []
        if budget.month is not None:
            month = _month_around(today)
            total = sum([dollars for day, dollars in spent.items() if day in month], 0.0)
            found.append(Balance("month", budget.month, total, month.stop * DAY))
        if budget.day is not None:
            found.append(Balance("day", budget.day, spent.get(today, 0.0), (today + 1) * DAY))
        return found

    def over_rate(self, now: float) -> OverLimit | None:
        most, recent = self.key.requests_per_minute, self.ledger.recent_requests(self.owner, now)
        if most is None or len(recent) < most:
            return None
        return self.rate_refusal(recent[-most] + RATE_WINDOW - now)

    def rate_refusal(self, wait: float) -> OverLimit:
        most = self.key.requests_per_minute
        message = f"{self.owner} may make {most} requests a minute; wait {math.ceil(wait)} s"
        return OverLimit("rate_limit_exceeded", message, wait)

    @property
    def limits_turns(self) -> bool:
        return self.key.concurrency is not None or self.key.budget is not None

    def stake(self) -> Stake:
        """What the other nodes of a cluster need to know."""
        stake = Stake()
        if not self.limits_turns:
            return stake
        if held := [tab.reserved for tab in self.running if tab.is_confirmed]:
            stake.has = {RUNNING: len(held), RESERVED: sum(held)}
        if self.waiting:
            stake.wants = {RUNNING: 1, RESERVED: next(iter(self.waiting)).expected}
        stake.is_asking = len(self.running) > len(held)
        return stake

    def review(self) -> None:
        """End the streams that may not go on, and give a turn to each that can have one.

        Call this whenever the key or its standing has changed.
        """
        self._balanced_on = None
        balances = self.balances()
        if self.is_revoked:
            for tab in [*self.waiting, *self.running]:
                tab.stop(Failure("revoked", _REVOKED, "cancelled"))
        elif spent := _passed(balances, _SPENT):
            waiting = self.waiting if len(self.waiting) > len(self.waiting_free) else ()
            running = self.running if _passed(balances, _CUT_OFF) else ()
            why = spent.explain(self.owner)
            for tab in [*waiting, *running]:
                tab.stop_paying(why)
        while self.waiting:
            line = self.waiting if self.has_turn_free(balances) else self.waiting_free
            if not (line and self.has_turn_free([])):
                break
            (tab := next(iter(line))).leave_line()
            tab.take_turn()
            tab.go()

    def has_turn_free(self, balances: list[Balance]) -> bool:
        """A stream waits while those that run could use up the budget between them. Were all let
        in, they would overspend together, or all be cut off with half an answer."""
        standing = self.standing
        if self.is_revoked or standing.running >= (self.key.concurrency or math.inf):
            return False
        return _passed(balances, _SPENT, standing.reserved) is None

    def spend(self, day: int, dollars: float) -> None:
        if day != self._balanced_on or dollars < 0:
            self._balanced_on = None
        for balance in self._balances:
            balance.spent += dollars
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


@attrs.define(eq=False, repr=False)
class Tab:
    """One stream's `Allowance`. Each attempt is held to the key as it is then."""

    _account: Account
    _first_key: KeyConfig
    _is_new: bool
    go: Callable[[], None] = attrs.field(init=False)
    _stream: Spender = attrs.field(init=False)
    # Whether it can cost nothing; and if that is since the budget is spent, the words for that.
    _is_free: bool = False
    _no_money: str | None = None
    _expected: float = 0.0
    _charged: float = 0.0
    # What it holds of the budget beyond what it has been charged, and the day of its last charge.
    reserved: float = 0.0
    _day: int = 0
    # For a cluster: when it was counted against the rate, and whether the store knows of its turn.
    _admitted: float = 0.0
    is_confirmed: bool = False

    @property
    def has_budget(self) -> bool:
        return self._account.key.budget is not None

    @property
    def has_changed(self) -> bool:
        return self._first_key is not self._account.key or self._no_money is not None

    def admit(self, first: Tariff | None) -> None:
        if not self._is_new:
            return
        account, now = self._account, time.time()
        if (spent := _passed(account.balances(), _SPENT)) and not is_free(first):
            raise OverLimit("insufficient_quota", spent.explain(account.owner), spent.renews - now)
        if account.key.requests_per_minute is not None:
            if refusal := account.over_rate(now):
                raise refusal
            account.ledger.count_request(account.owner, now)
        self._admitted = now

    def objection(
        self, name: str, upstream: Upstream, model: str | None, tariff: Tariff | None
    ) -> str | None:
        owner, wanted = self._account.owner, f"{name}/{model}" if model else name
        if not _allows(key := self._account.key, name, upstream, model):
            allowed = ", ".join(key.upstreams or ["no upstream"])
            return f"{owner} may not use {wanted}; it may use {allowed}"
        if key.budget is not None and tariff is None:
            return f"{owner} has a budget, and the price of {wanted} is unknown; {how_to_price()}"
        return self._no_money if self._no_money and not is_free(tariff) else None

    def may_use_any_model(self, name: str) -> bool:
        allowed = self._account.key.upstreams
        return not self.has_budget and (allowed is None or f"{name}/*" in allowed)

    def join(self, expected: float, go: Callable[[], None], stream: Spender) -> bool:
        account = self._account
        self._expected, self.go, self._stream = expected, go, stream
        self._is_free = not expected and account.key.budget is not None
        if not account.waiting and account.has_turn_free(account.balances()):
            self.take_turn()
            return True
        account.waiting[self] = None
        if self._is_free:
            account.waiting_free[self] = None
        account.ledger.note_waiting(account.owner)
        return False

    def leave_line(self) -> None:
        self._account.waiting.pop(self, None)
        self._account.waiting_free.pop(self, None)

    def stop(self, failure: Failure) -> None:
        self.leave_line()
        self._stream.abort(failure)

    def stop_paying(self, why: str) -> None:
        """End the stream, unless it can go on for nothing."""
        if self._is_free:
            return
        if not self._stream.is_at_free_model():
            self.stop(Failure("budget", why))
            return
        self._is_free, self._no_money = True, why
        if self in self._account.waiting:
            self._account.waiting_free[self] = None

    @property
    def expected(self) -> float:
        return 0.0 if self._is_free else max(self._expected, self._account.last_cost)

    def take_turn(self) -> None:
        account = self._account
        account.running[self] = None
        self._expected = self.reserved = self.expected
        account.ledger.hold(account.owner, 1, self.reserved)

    def review(self) -> None:
        self._account.review()

    def refusal(self, dollars: float) -> Failure | None:
        owner, balances = self._account.owner, self._account.balances()
        if self._is_free or not (short := _passed(balances, _CUT_OFF, dollars)):
            return None
        if whole := _passed(
            [msgspec.structs.replace(b, spent=0) for b in balances], _CUT_OFF, dollars
        ):
            return Failure(
                "budget",
                f"{owner}: this prompt would cost about ${dollars:.3g}, more than the whole budget"
                f" of ${whole.limit:g} a {whole.period}; shorten it, or choose a cheaper model",
            )
        return Failure("budget", short.explain(owner, "has too little left for this prompt"))

    def charge(self, dollars: float, *, is_last: bool) -> None:
        account, ledger = self._account, self._account.ledger
        # An estimate that was too high is paid back to the day that it was charged to.
        self._day = _today() if dollars >= 0 else self._day
        self._charged += dollars
        held, self.reserved = self.reserved, max(0.0, self._expected - self._charged)
        account.spend(self._day, dollars)
        ledger.hold(account.owner, 0, self.reserved - held)
        # With an attempt's last charge its outcome is settled, and `close` or the next one follows.
        if not is_last and self.leeway() <= 0:
            account.review()

    def leeway(self) -> float:
        account = self._account
        if self._is_free:
            return math.inf
        left = account.slack
        for balance in account.balances():
            left = min(left, _CUT_OFF * balance.limit - balance.spent)
        return left / account.standing.running

    def close(self) -> None:
        account = self._account
        if account.waiting:
            self.leave_line()
        if self in account.running:
            del account.running[self]
            account.last_cost = self._charged or account.last_cost
            account.ledger.hold(account.owner, -1, -self.reserved)
            if account.waiting or (account.running and not self._is_free):
                account.review()

    @property
    def is_unsaved(self) -> bool:
        return self._account.is_unsaved

    async def save(self) -> None:
        await self._account.save()

    def rate_claims(self) -> list[Claim]:
        most = self._account.key.requests_per_minute
        return [Claim(self._account.owner, STARTS, 1, most)] if most and self._is_new else []

    def forget_request(self) -> None:
        self._account.ledger.forget_request(self._account.owner, self._admitted)

    def rate_refusal(self) -> Refused:
        return self._account.over_rate(time.time()) or self._account.rate_refusal(1)

    def claims(self) -> list[Claim]:
        """`Account.has_turn_free`, as ceilings."""
        account, owner, today = self._account, self._account.owner, _today()
        if self.is_confirmed or not account.limits_turns:
            return []
        balances = () if self._is_free else account.balances()
        left = min((_SPENT * b.limit - b.spent for b in balances), default=math.inf)
        for_today = left + account.standing.spent.get(today, 0.0)
        return [
            Claim(owner, RUNNING, 1, account.key.concurrency or math.inf),
            Claim(owner, RESERVED, self.reserved, for_today, spending_topic(owner, today)),
        ]

    def confirm(self) -> None:
        self.is_confirmed = True

    def wait_again(self) -> None:
        account = self._account
        del account.running[self]
        account.ledger.hold(account.owner, -1, -self.reserved)
        account.waiting[self] = None
        account.waiting.move_to_end(self, last=False)
        if self._is_free:
            account.waiting_free[self] = None
        account.review()


def _allows(key: KeyConfig, name: str, upstream: Upstream, model: str | None) -> bool:
    """Whether the key's `upstreams` let it ask the upstream `name` for `model`."""
    if key.upstreams is None or (name in key.upstreams and model == upstream.model):
        return True
    patterns = [p.removeprefix(f"{name}/") for p in key.upstreams if p.startswith(f"{name}/")]
    if name in key.upstreams:
        return matches(model or "", [*upstream.models, *patterns])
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
