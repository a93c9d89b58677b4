"""Turning the `[sinks]` of a config into running sinks, at start and on each reload."""

import contextlib
import functools
import inspect
import shutil
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import trio

from supervisor import locations
from supervisor.config import DaemonConfig, SinkConfig
from supervisor.core.sink import SinkFunction
from supervisor.core.supervisor import Supervisor
from supervisor.errors import ConfigError
from supervisor.sinks.builtin import JsonlFile, run_command

# Seconds. Without it, one sink that hangs would hold up every later reload.
_PREPARE_LIMIT = 30


def load_function(name: str, config: SinkConfig, state_dir: Path) -> SinkFunction:
    """The function of a `command` or `python` sink. Blocks, and raises `ConfigError`."""
    if config.type == "command":
        program = config.argv[0]
        if shutil.which(state_dir / program if "/" in program else program) is None:
            raise ConfigError(f"sinks.{name}: no program named {program!r} can be run")
        return functools.partial(run_command, config.argv, state_dir)
    import pkgutil  # Here, as nothing else needs it.

    try:
        function: SinkFunction = pkgutil.resolve_name(config.function or "")
    except (Exception, SystemExit) as error:
        raise ConfigError(f"sinks.{name}: cannot import {config.function}: {error}") from None
    if not _may_be_async(function):
        raise ConfigError(f"sinks.{name}: {config.function} is not an async function")
    return function


def _may_be_async(function: SinkFunction) -> bool:
    # A plain function would block every stream. Other callables cannot be told by looking.
    inner = inspect.unwrap(function, stop=inspect.iscoroutinefunction)
    return callable(inner) and (inspect.iscoroutinefunction(inner) or not inspect.isroutine(inner))


def state_dir_of(daemon: DaemonConfig) -> Path:
    return daemon.state_dir or locations.default_state_dir()


class ConfiguredSinks:
    """One supervisor's configured sinks, and their files. `nursery` cannot end before `aclose`."""

    def __init__(self, daemon: DaemonConfig, nursery: trio.Nursery) -> None:
        self._daemon = daemon
        self._nursery = nursery
        # One writer per file for good, so that a reload reopens it for running streams too.
        self._files: dict[Path, JsonlFile] = {}
        self._installed: list[str] = []

    async def install(self, supervisor: Supervisor, configs: dict[str, SinkConfig]) -> None:
        async with self.replacing(supervisor, configs):
            pass

    @contextlib.asynccontextmanager
    async def replacing(
        self, supervisor: Supervisor, configs: dict[str, SinkConfig]
    ) -> AsyncIterator[None]:
        """Open the new sinks before the block, and install them unless it raises."""
        functions = await self._prepare_all(configs)
        yield
        for name in self._installed:
            supervisor.remove_sink(name)
        for name, config in configs.items():
            supervisor.add_sink(
                name,
                functions[name],
                capacity=config.capacity,
                overflow=config.overflow,
                patience=config.patience,
                required=config.type == "jsonl" if config.required is None else config.required,
                default=config.default,
            )
        self._installed = list(configs)

    async def aclose(self) -> None:
        try:
            for file in self._files.values():
                await file.aclose()
        finally:
            for file in self._files.values():
                file.stop()

    @functools.cached_property
    def _state_dir(self) -> Path:
        # Not before a sink needs it: a process that embeds us may have no home.
        return state_dir_of(self._daemon)

    async def _prepare_all(self, configs: dict[str, SinkConfig]) -> dict[str, SinkFunction]:
        """Open or import everything, or raise `ConfigError`. No stream is affected."""
        functions: dict[str, SinkFunction] = {}
        for name, config in configs.items():
            with trio.move_on_after(_PREPARE_LIMIT) as scope:
                functions[name] = await self._prepare(name, config)
            if scope.cancelled_caught:
                raise ConfigError(f"sinks.{name}: not ready after {_PREPARE_LIMIT} s")
        in_use = {self._state_dir / config.path for config in configs.values() if config.path}
        for path in self._files.keys() - in_use:
            await self._files[path].aclose()
        return functions

    async def _prepare(self, name: str, config: SinkConfig) -> SinkFunction:
        in_thread = functools.partial(trio.to_thread.run_sync, abandon_on_cancel=True)
        if config.type == "command" or (config.path and not config.path.is_absolute()):
            with _opening(name, self._state_dir):
                await in_thread(lambda: self._state_dir.mkdir(0o700, parents=True, exist_ok=True))
        if config.path is None:
            return await in_thread(lambda: load_function(name, config, self._state_dir))
        path = self._state_dir / config.path
        if path not in self._files:
            self._files[path] = JsonlFile(path)
            self._nursery.start_soon(self._files[path].run)
        with _opening(name, path):
            await self._files[path].reopen()
        return self._files[path].sink


@contextlib.contextmanager
def _opening(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ConfigError(f"sinks.{name}: cannot open {path}: {why}") from None
