"""The two ways to get a supervisor: in a nursery of its own, or in yours."""

import contextlib
import functools
from collections.abc import AsyncIterator

import httpx
import trio

from supervisor.config import Config
from supervisor.core.background import open_background, refusing_plain_with, require_trio
from supervisor.core.supervisor import Supervisor
from supervisor.errors import ConfigError
from supervisor.net.transport import Transport
from supervisor.sinks.configured import ConfiguredSinks


class _SupervisorWithSinks(Supervisor):
    """Runs the sinks that its config names. They are built on `core`, which cannot import them."""

    def __init__(
        self,
        config: Config,
        nursery: trio.Nursery,
        transport: httpx.AsyncBaseTransport,
        sinks: ConfiguredSinks,
    ) -> None:
        super().__init__(config, nursery, transport)
        self._configured_sinks = sinks

    async def reconfigure(self, config: Config) -> None:
        async with self._configured_sinks.replacing(self, config.sinks):
            await super().reconfigure(config)


@trio.lowlevel.enable_ki_protection
async def run_supervisor(
    config: Config,
    *,
    transport: httpx.AsyncBaseTransport | None = None,
    task_status: trio.TaskStatus[Supervisor] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run a supervisor until cancelled: `sup = await nursery.start(run_supervisor, config)`.

    The config's sinks run for its streams. If one cannot be opened, this raises `ConfigError`.
    Cancelling it ends every stream as `cancelled`/`shutdown`. Sockets close at once, and sinks
    get up to 5 s to take the end. A `transport` that you pass is yours to close.
    """
    require_trio()
    if not isinstance(config, Config):
        raise ConfigError("expected a Config; read a file with supervisor.load_config(path)")
    if not isinstance(transport, httpx.AsyncBaseTransport | None):
        raise ConfigError("transport: expected an httpx.AsyncBaseTransport")
    with contextlib.ExitStack() as stack:
        async with open_background() as nursery:
            if transport is None:
                transport = own = stack.enter_context(contextlib.closing(Transport()))
                nursery.start_soon(own.run)
            sinks = ConfiguredSinks(config.daemon, nursery)
            supervisor = _SupervisorWithSinks(config, nursery, transport, sinks)
            try:
                await sinks.install(supervisor, config.sinks)
                task_status.started(supervisor)
                await trio.sleep_forever()
            finally:
                supervisor.shut_down()
                # A stream being admitted still needs the nursery. Every stream's end is bounded.
                with trio.CancelScope(shield=True):
                    await supervisor.wait_idle()
                    await sinks.aclose()


@refusing_plain_with
@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_supervisor(
    config: Config,
    *,
    transport: httpx.AsyncBaseTransport | None = None,
) -> AsyncIterator[Supervisor]:
    """Run a supervisor for the length of the block.

    Leaving normally waits for submitted streams. Leaving by an exception or a cancellation
    ends them, as cancelling `run_supervisor` does.
    """
    require_trio()
    run = functools.partial(run_supervisor, config, transport=transport)
    async with open_background() as nursery:
        supervisor: Supervisor = await nursery.start(run)
        yield supervisor
        await supervisor.finish()
