"""What one attempt costs, as far as can be told at any moment."""

import math

import attrs

from supervisor.chunks import Reason, Usage
from supervisor.core.prepared import PreparedRequest
from supervisor.core.prices import BYTES_PER_TOKEN, cost_of
from supervisor.core.records import Allowance
from supervisor.wire.output import ReplyBuilder

_THOUGHTS_PER_SECOND = 50


class Bill:
    """Owns the estimate of an attempt's tokens, and what a budget has been charged for it."""

    __slots__ = ("_charge_due", "_charged", "_reply", "_request", "_unseen_tokens", "was_sent")

    def __init__(self, request: PreparedRequest, reply: ReplyBuilder) -> None:
        self.was_sent = False
        # The `guessed_output` at which a budget is next looked at.
        self._charge_due = 0.0
        self._request = request
        self._reply = reply
        self._charged = 0.0
        self._unseen_tokens = 0

    @property
    def guessed_output(self) -> int:
        """Tokens so far. Each delta has at least one."""
        reply = self._reply
        seen = max(reply.answers + reply.thoughts, reply.written // BYTES_PER_TOKEN)
        return seen + self._unseen_tokens

    def note_first_answer(self, waited: float) -> None:
        """A cloud bills for reasoning that it does not stream, which only the wait shows."""
        if self._request.endpoint.prices.is_cloud:
            thought = _THOUGHTS_PER_SECOND * waited
            self._unseen_tokens = max(0, int(thought) - self.guessed_output)

    def is_owed(self, reason: Reason | None, status: int | None) -> bool:
        """Whether the upstream may have set to work on it. Nobody charges for a refusal."""
        reply = self._reply
        if reply.answers or reply.thoughts or reply.usage:
            return True
        is_refused = reason in ("connect", "http", "upstream") or (status or 0) >= 300
        return (self.was_sent or status is not None) and not is_refused

    def cost(self, usage: Usage | None) -> tuple[float | None, bool]:
        """By the reply's `usage`: dollars so far if it is owed, or None if unknown; and whether
        that is an estimate."""
        if (tariff := self._request.tariff) is None:
            return None, False
        reply = self._reply
        # Some providers count as they go, and only their last word covers the whole answer.
        is_estimate = not (usage and usage.input_tokens and (reply.finish_reason or reply.ended))
        if usage is None and not reply.searches:
            dollars = cost_of(tariff, self._request.guessed_tokens, self.guessed_output)
            return dollars, dollars > 0
        usage = usage or Usage()
        if is_estimate:
            usage = attrs.evolve(
                usage,
                input_tokens=usage.input_tokens or self._request.guessed_tokens,
                output_tokens=max(usage.output_tokens, self.guessed_output),
            )
        rates = tariff(usage.input_tokens)
        dollars = rates.cost(usage, reply.hour_cache_writes, reply.searches)
        return dollars, is_estimate and dollars > 0

    def meter(self, allowance: Allowance, read: int) -> float:
        """Charge a budget as the answer grows, and the more often the less of it is left. Returns
        how many bytes may follow the `read` ones before the next call."""
        if (tariff := self._request.tariff) is None:
            return math.inf
        tokens = self.guessed_output
        if tokens >= self._charge_due and not self._reply.is_over:
            cost = self.cost(self._reply.usage)[0] or 0.0
            if (more := allowance.leeway() - (cost - self._charged)) <= 0:
                self.charge(allowance, cost, is_last=False)
                more = allowance.leeway()
            rate = tariff(0).output
            self._charge_due = tokens + 1e6 * more / rate if rate else math.inf
        return max(BYTES_PER_TOKEN, read / (tokens or math.inf)) * (self._charge_due - tokens)

    def charge(self, allowance: Allowance, cost: float | None, *, is_last: bool) -> None:
        """Bring what it has been charged up to `cost`, or down."""
        before, self._charged = self._charged, cost or 0.0
        allowance.charge(self._charged - before, is_last=is_last)
