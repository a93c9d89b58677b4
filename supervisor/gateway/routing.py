"""From the `model` of a request at a door to an upstream."""

from supervisor.config import Config, matches
from supervisor.errors import Refused
from supervisor.service.streams import StreamService
from supervisor.structure import unknown


def route(name: str, config: Config) -> tuple[str, str | None]:
    """The upstream that takes `name`, and the model to ask it for: None for its own."""
    first, _, model = (name, "", "") if name in config.upstreams else name.partition("/")
    if first in config.upstreams:
        return first, model or None
    for taker, upstream in config.upstreams.items():
        if name not in upstream.aliases and matches(name, upstream.models):
            return taker, name
        if matches(name, upstream.aliases):
            return taker, None
    raise Refused(
        "unknown_upstream",
        f"{unknown('model', name, model_names(config))}"
        " (an upstream takes other names through its `models` and `aliases`)",
    )


def may_name(owner: str, name: str, service: StreamService) -> bool:
    """Whether the allow-list of `owner` has what `name` leads to."""
    config = service.supervisor.config
    taker, model = route(name, config)
    upstream = config.upstreams[taker]
    return service.accounts.allows(owner, taker, upstream, model or upstream.model)


def model_names(config: Config) -> list[str]:
    """Every name that is taken, but for those that only a pattern stands for."""
    listed = [
        n for upstream in config.upstreams.values() for n in upstream.models + upstream.aliases
    ]
    return [*config.upstreams, *(name for name in listed if "*" not in name)]
