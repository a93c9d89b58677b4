"""Setting up the process, which only the daemon may do: limits, the collector, the log."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import logging
import os
import platform
import resource
import socket
from pathlib import Path

import trio

from supervisor import locations
from supervisor.config import Config, load_config
from supervisor.control.listener import listen_at
from supervisor.daemon.http_settings import check_http, listen_on
from supervisor.daemon.life import Launch, serve
from supervisor.daemon.logs import log_to_stderr
from supervisor.daemon.refusal import refuse_waiting
from supervisor.daemon.systemd import Inherited, Notifier
from supervisor.daemon.trace_settings import read_trace_settings
from supervisor.errors import SupervisorError
from supervisor.sinks.configured import state_dir_of

logger = logging.getLogger("supervisor.daemon")

# Left to itself, glibc keeps large blocks in a heap that they fragment, and has a heap for each
# thread. That doubles the resident memory. These are its trim and mmap thresholds, and its heaps.
_MALLOC = {-1: 2 << 20, -3: 1 << 20, -8: 1}

# Enough for a client and an upstream for each of 30,000 streams. The kernel keeps 8 bytes for each.
_DESCRIPTORS = 1 << 16


def run_daemon(config_path: Path | None, socket_path: Path | None, state_dir: Path | None) -> None:
    """Serve until a signal says stop. Raises `SupervisorError` if the daemon cannot start."""
    with contextlib.ExitStack() as stack:
        inherited = Inherited.take(stack)
        notifier = stack.enter_context(contextlib.closing(Notifier()))
        try:
            config_path = config_path or locations.find_config()
            config = load_config(config_path)
            assert config_path is not None
            _tune()
            log_stream = stack.enter_context(log_to_stderr())
            path = socket_path or config.daemon.socket
            launch = Launch(
                config_path=config_path.absolute(),
                config=config,
                state_dir=state_dir.absolute() if state_dir else state_dir_of(config.daemon),
                listener=inherited.control
                or stack.enter_context(listen_at(path or locations.default_socket())),
                http_listener=_http_listener(config, inherited.http, stack),
                is_http_shared=inherited.is_shared,
                notifier=notifier,
                traces=read_trace_settings(),
                log_stream=log_stream,
            )
            trio.run(serve, launch)
        except SupervisorError as error:
            notifier.notify(STATUS=error)
            # The clients of a shared socket are for the other daemons to serve.
            own_http = None if inherited.is_shared else inherited.http
            refuse_waiting(inherited.control, own_http, str(error))
            raise


def _http_listener(
    config: Config, given: socket.socket | None, stack: contextlib.ExitStack
) -> socket.socket | None:
    if config.http is None:
        if given is not None:
            logger.warning("systemd passed a TCP socket, but the config has no [http] to serve it")
        return None
    check_http(config)
    return given or stack.enter_context(listen_on(config.http))


def _tune() -> None:
    # The watchdog's SIGABRT then logs where the loop was stuck.
    faulthandler.enable()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and then refuses that.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _make_room_for_descriptors()
    # With thousands of streams, the default makes long pauses to find very little garbage.
    gc.freeze()
    # The middle generation is kept small, as the loop stands still while it is searched.
    gc.set_threshold(10_000, 1, 250)
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _make_room_for_descriptors() -> None:
    """Once there are threads, Linux stops the loop for some 20 ms each time their table doubles."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as any_file:
        os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD, min(limit, _DESCRIPTORS) - 1))
