"""What tokens cost at an upstream: by its `price`, or else as genai-prices lists it."""

import functools
import importlib.util
import operator
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisor.chunks import Usage
from supervisor.config import Config, Price, Upstream, public_url
from supervisor.wire.choosers import parsed

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# The params by which a request can buy a dearer or a cheaper service.
TIER_PARAMS = ("service_tier", "speed")

# A base64 picture, sound or document, which is billed by what it shows and not by its length.
# One pattern each, since a search is many times quicker for a fixed start.
_MEDIA_STARTS = b";base64,", b'data":"', rb'images":\["'
_LEAST_MEDIA_TOKENS = 1000
_MEDIA_BYTES_PER_TOKEN = 200
# What any request has beside its prompt: the model, the stream's options and punctuation.
_ENVELOPE_BYTES = 80
BYTES_PER_TOKEN = 4
_MOST_TOKENS = 2**53


class Rates(NamedTuple):
    """Dollars for a million of each."""

    input: float
    output: float
    cached: float
    cache_write: float
    hour_cache_write: float
    reasoning: float
    request: float = 0.0
    search: float = 0.0

    def cost(self, usage: Usage, hour_cache_writes: int = 0, searches: int = 0) -> float:
        cached, written = usage.cached_tokens, usage.cache_write_tokens
        plain, thought = usage.input_tokens - cached - written, usage.reasoning_tokens
        said, brief = usage.output_tokens - thought, written - hour_cache_writes
        counts = [plain, said, cached, brief, hour_cache_writes, thought, 1, searches]
        # The counts are the upstream's word, and no absurd one may earn a refund.
        if min(counts) < 0 or max(counts) > _MOST_TOKENS:
            counts = [min(max(count, 0), _MOST_TOKENS) for count in counts]
        dollars: float = sum(map(operator.mul, self, counts))
        return dollars / 1e6


# The rates of one model now, for a prompt of so many tokens.
Tariff = Callable[[int], Rates]


class PriceList:
    """The prices at one server. Making the first for a host on HTTPS imports genai-prices."""

    def __init__(self, upstream: Upstream, url: str) -> None:
        self._own_model = upstream.model
        self._own = _flat(upstream.price) if upstream.price else None
        self._provider = _provider_at(public_url(url))

    @property
    def is_cloud(self) -> bool:
        return self._provider is not None

    def tariff(self, model: str | None, params: Mapping[str, Any]) -> Tariff | None:
        """None if the price is unknown. `price` is that of the upstream's own model, so for
        another it counts only if nothing better is known."""
        is_priced = self._own is not None and self._own_model in (None, model)
        if is_priced or not (self._provider and model):
            return self._own
        if (listing := _listing(self._provider, model.lower())) is None:
            return self._own
        tier = {name: str(parsed(params[name])) for name in TIER_PARAMS if name in params}
        return functools.partial(_listed_rates, listing, tier)


def how_to_price() -> str:
    advice = "set the upstream's price"
    if importlib.util.find_spec("genai_prices"):
        return advice
    return f"{advice}, or for a provider's own host: pip install 'stream-supervisor[prices]'"


def rates_for(
    config: Config, upstream: str | None, model: str | None, params: Mapping[str, Any]
) -> Rates | None:
    """Those of a short request with these fields. It needs no key, and sends nothing."""
    if (settings := config.upstreams.get(upstream or config.default_upstream)) is None:
        return None
    prices = PriceList(settings, settings.urls[0])
    tariff = prices.tariff(model or settings.model, {**settings.params, **params})
    return tariff(0) if tariff else None


def guess_tokens(request: bytes, envelope: int = _ENVELOPE_BYTES) -> int:
    """Roughly how many tokens a request in JSON comes to."""
    tokens, text = 0, len(request) - envelope
    for pattern in _media_patterns():
        for found in pattern.finditer(request):
            text -= (size := found.end() - found.start())
            tokens += max(_LEAST_MEDIA_TOKENS, size // _MEDIA_BYTES_PER_TOKEN)
    return tokens + max(1, text // BYTES_PER_TOKEN)


@functools.cache
def _media_patterns() -> list[re.Pattern[bytes]]:
    return [re.compile(start + rb"[A-Za-z0-9+/=]{200,}+") for start in _MEDIA_STARTS]


def cost_of(tariff: Tariff | None, input_tokens: int, output_tokens: int = 0) -> float:
    """With nothing cached. Where the price is unknown, nothing can be charged."""
    if tariff is None:
        return 0.0
    rates = tariff(input_tokens)
    return (rates.input * input_tokens + rates.output * output_tokens + rates.request) / 1e6


def is_free(tariff: Tariff | None) -> bool:
    return tariff is not None and not any(tariff(0))


def _flat(price: Price) -> Tariff:
    cached = price.input if price.cached is None else price.cached
    write = price.input if price.cache_write is None else price.cache_write
    rates = Rates(price.input, price.output, cached, write, write, price.output)
    return lambda _: rates


def _provider_at(url: str) -> str | None:
    """Only the host tells. By its name, a local `deepseek-r1` would be billed as DeepSeek's."""
    if not url.startswith("https://") or not importlib.util.find_spec("genai_prices"):
        return None
    from genai_prices.data_snapshot import get_snapshot

    for provider in get_snapshot().providers:
        # Many patterns are open at the end, and would take `api.openai.com.lan`.
        if (match := re.match(provider.api_pattern, url)) and not (
            re.match(r"[\w.-]", url[match.end() :]) and match[0][-1] not in "./"
        ):
            return provider.id
    return None


@functools.lru_cache(maxsize=1024)
def _listing(provider: str, model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    # Not `find_provider_model`, which remembers every name that a client makes up.
    found = snapshot.find_provider(None, provider, None).find_model(
        model, all_providers=snapshot.providers
    )
    # It lists some models with no price, and only some of those are free.
    if found and (found.get_prices(datetime.now(UTC)).input_mtok or "free" in found.id):
        return found
    return None


def _listed_rates(listing: "ModelInfo", tier: dict[str, str], input_tokens: int) -> Rates:
    """`calc_price` would take a tenth of the time of a whole short request."""
    prices = vars(listing.get_prices(datetime.now(UTC), tier))

    def rate(name: str, otherwise: float = 0.0) -> float:
        if (price := prices.get(name)) is None:
            return otherwise
        if hasattr(price, "tiers"):
            steps = [step.price for step in price.tiers if input_tokens > step.start]
            price = steps[-1] if steps else price.base
        return float(price)

    input, output = rate("input_mtok"), rate("output_mtok")
    write = rate("cache_write_mtok", input)
    return Rates(
        input=input,
        output=output,
        cached=rate("cache_read_mtok", input),
        cache_write=write,
        hour_cache_write=rate("cache_write_1h_mtok", write),
        reasoning=rate("output_reasoning_mtok", output),
        request=1000 * rate("requests_kcount"),
        search=1000 * rate("web_searches_kcount"),
    )
