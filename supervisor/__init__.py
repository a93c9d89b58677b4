"""Supervised streaming LLM calls: on Trio here, on asyncio in `aio`, in plain code in `sync`."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from supervisor import aio as aio, sync as sync
    from supervisor.api import *  # noqa: F403
else:
    # Loaded on first use, so that a command that only talks to the daemon starts quickly.
    def __getattr__(name: str) -> object:
        if name in ("aio", "sync"):
            return importlib.import_module(f"{__name__}.{name}")
        # `from supervisor import locations` asks here before it looks for the submodule.
        if importlib.util.find_spec(f"{__name__}.{name}") is None:
            api = vars(importlib.import_module("supervisor.api"))
            public = {n: value for n, value in api.items() if not n.startswith("_")}
            globals().update(public, __all__=sorted(public))
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
