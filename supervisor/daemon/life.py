"""The daemon's life: start, serve, reload, drain."""

import contextlib
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import msgspec
import trio

from supervisor.config import Config, HttpConfig, load_config
from supervisor.control.server import ControlServer
from supervisor.core.background import open_background
from supervisor.core.records import Ended
from supervisor.core.supervisor import Supervisor
from supervisor.core.tracing import Tracer, applications_tracer
from supervisor.daemon.cluster_settings import check_cluster, check_journal
from supervisor.daemon.http_settings import check_http
from supervisor.daemon.marks import update_marks
from supervisor.daemon.systemd import Notifier
from supervisor.daemon.trace_settings import TraceSettings
from supervisor.errors import ConfigError, Refused
from supervisor.journal.journal import Journal, open_journal
from supervisor.locations import lasting_key
from supervisor.opening import open_supervisor
from supervisor.service.callers import owner_of
from supervisor.service.streams import StreamService

if TYPE_CHECKING:
    from supervisor.cluster.store import ClusterStore
    from supervisor.daemon.door import Door

logger = logging.getLogger("supervisor.daemon")


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """What is settled when the process starts, and stays so until it exits."""

    config_path: Path
    config: Config
    state_dir: Path
    listener: socket.socket
    http_listener: socket.socket | None
    # Whether other daemons accept from it too.
    is_http_shared: bool
    notifier: Notifier
    traces: TraceSettings | None
    log_stream: Callable[[Ended], None]


async def serve(launch: Launch) -> None:
    """Run until told to stop. Things stop in the reverse of the order they are opened here."""
    settings = attrs.evolve(launch.config.daemon, state_dir=launch.state_dir)
    config = attrs.evolve(launch.config, daemon=settings)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with (
            _open_tracer(launch.traces) as tracer,
            _open_store(launch.state_dir, config) as store,
            open_supervisor(config) as supervisor,
            contextlib.AsyncExitStack() as sharing,
            open_background() as background,
        ):
            daemon = Daemon(launch, supervisor, store)
            await daemon.apply(config)
            supervisor.subscribe(launch.log_stream)
            supervisor.trace_with(tracer)
            if not isinstance(store, Journal):
                await sharing.enter_async_context(store.ledger.serve(daemon.service))
            await store.recover(supervisor)

            async with trio.open_nursery() as doors:
                doors.start_soon(daemon.control.serve, launch.listener)
                if daemon.http is not None:
                    doors.start_soon(daemon.http.serve, launch.is_http_shared)
                    logger.info("serving HTTP at %s", daemon.http.url)
                logger.info("ready on %s", launch.listener.getsockname())
                launch.notifier.notify(READY=1, STATUS=daemon.status())
                background.start_soon(launch.notifier.keep_in_touch, daemon.status)

                await daemon.wait_for_stop(signals, background)
                await daemon.drain(signals)
                daemon.control.stop()
                if daemon.http is not None:
                    daemon.http.stop()
    logger.info("stopped")


class Daemon:
    def __init__(
        self, launch: Launch, supervisor: Supervisor, store: "Journal | ClusterStore"
    ) -> None:
        self._launch = launch
        self._supervisor = supervisor
        self._store = store
        self._reloading = trio.Lock()
        self.service = StreamService(supervisor, store)
        self.control = ControlServer(self.service, launch.config_path, self.reload)
        self.http = _open_door(launch, self.service)
        has_own_key = self.http and launch.config.cluster is None
        self._url_key = lasting_key(launch.state_dir / "http.key") if has_own_key else b""

    def status(self) -> str:
        statistics = self._supervisor.statistics(limit=0)
        state = "Draining" if self._supervisor.draining else "Serving"
        summary = f"{state}: {statistics.running} running, {statistics.queued} queued"
        return "; ".join([summary, *self.control.problems()])

    async def apply(self, config: Config) -> None:
        """Put all of `config` in force, or raise `ConfigError` and put none."""
        callers = await trio.to_thread.run_sync(check_http, config) if config.http else {}
        await self._supervisor.reconfigure(config)
        self._store.configure(config.journal)
        self.service.accounts.configure(config)
        owners, state_dir = map(owner_of, config.keys), self._launch.state_dir

        def admit(key: bytes, marks: dict[str, str]) -> None:
            if self.http:
                # Without its table, the door listens until a restart, and lets nobody in.
                self.http.admit(config.http or HttpConfig(), callers, key, marks)

        if isinstance(self._store, Journal):
            admit(self._url_key, update_marks(state_dir / "http.marks", owners))
        else:
            await self._store.links.configure(owners, admit)

    async def reload(self) -> list[str]:
        """Read the config again, and name the changed settings that need a restart."""
        launch = self._launch
        async with self._reloading:
            if self._supervisor.draining:
                raise Refused("draining", "the daemon is shutting down")
            launch.notifier.notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
            try:
                config = await trio.to_thread.run_sync(load_config, launch.config_path)
                await self.apply(config)
            except ConfigError as error:
                logger.error("the old config stays in force: %s", error)
                raise
            finally:
                launch.notifier.notify(READY=1, STATUS=self.status())
        logger.info("reloaded %s", launch.config_path)
        before, after = _fixed_settings(launch.config), _fixed_settings(config)
        pending = [name for name in before if before[name] != after[name]]
        if pending:
            logger.warning("restart to apply: %s", ", ".join(pending))
        return pending

    async def wait_for_stop(self, signals: AsyncIterator[int], nursery: trio.Nursery) -> None:
        async def reload() -> None:
            try:
                await self.reload()
            except Refused:
                # It has been logged, and a signal has nobody to answer.
                pass
            except Exception:
                logger.exception("reloading hit a bug, and the old config stays in force")

        while await anext(signals) == signal.SIGHUP:
            nursery.start_soon(reload)

    async def drain(self, signals: AsyncIterator[int]) -> None:
        supervisor, seconds = self._supervisor, self._supervisor.config.daemon.drain
        if self.http is not None and self._launch.is_http_shared:
            await self.http.hand_over()
        elif self.http is not None and self._store.peers:
            self.http.stop_listening()
        supervisor.draining = True
        self._store.set_aside(running_too=False)
        logger.info("draining for up to %g s; signal again to stop at once", seconds)
        self._launch.notifier.notify(STOPPING=1, STATUS=self.status())

        async def skip_on_signal() -> None:
            await self.wait_for_stop(signals, nursery)
            patience.cancel()

        with trio.move_on_after(seconds) as patience:
            async with open_background() as nursery:
                nursery.start_soon(skip_on_signal)
                await supervisor.wait_idle()
        self._store.set_aside(running_too=True)
        supervisor.shut_down()
        await supervisor.wait_idle()


def _open_door(launch: Launch, streams: StreamService) -> "Door | None":
    if launch.http_listener is None:
        return None
    # Here, as it needs the optional extra.
    from supervisor.daemon.door import Door

    return Door(streams, launch.http_listener)


def _open_store(
    state_dir: Path, config: Config
) -> "contextlib.AbstractAsyncContextManager[Journal | ClusterStore]":
    if config.cluster is None:
        return open_journal(state_dir, config.journal)
    password = check_cluster(config.cluster)
    if check_journal(state_dir, config):
        logger.warning("the journal in %s is left as it is; a cluster does not read it", state_dir)
    # Here, as it needs the optional extra.
    from supervisor.cluster.store import open_cluster_store

    return open_cluster_store(config.cluster, password, config.journal, state_dir)


def _open_tracer(settings: TraceSettings | None) -> contextlib.AbstractAsyncContextManager[Tracer]:
    if settings is None:
        return contextlib.nullcontext(applications_tracer)
    # Here, as it needs the optional extra.
    from supervisor.daemon.traces import open_tracer

    return open_tracer(settings)


def _fixed_settings(config: Config) -> dict[str, object]:
    return {
        "daemon.socket": config.daemon.socket,
        "daemon.state_dir": config.daemon.state_dir,
        "http.listen": config.http and config.http.listen,
        "cluster": config.cluster,
    }
