"""Setting up the process, which only the daemon may do: limits, the collector, the log."""

import contextlib
import ctypes
import faulthandler
import gc
import logging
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
from supervisor.daemon.systemd import Notifier, inherited_sockets
from supervisor.daemon.trace_settings import read_trace_settings
from supervisor.sinks.configured import state_dir_of

logger = logging.getLogger("supervisor.daemon")

# Left to itself, glibc keeps large blocks in a heap that they fragment, and has a heap for each
# thread. That doubles the resident memory. These are its trim and mmap thresholds, and its heaps.
_MALLOC = {-1: 2 << 20, -3: 1 << 20, -8: 1}


def run_daemon(config_path: Path | None, socket_path: Path | None) -> None:
    """Serve until a signal says stop. Raises `SupervisorError` if the daemon cannot start."""
    config_path = config_path or locations.find_config()
    config = load_config(config_path)
    assert config_path is not None
    _tune()
    with contextlib.ExitStack() as stack:
        log_stream = stack.enter_context(log_to_stderr())
        inherited = [stack.enter_context(sock) for sock in inherited_sockets()]
        listener = next((sock for sock in inherited if sock.family == socket.AF_UNIX), None)
        if listener is None:
            path = socket_path or config.daemon.socket or locations.default_socket()
            listener = stack.enter_context(listen_at(path))
        launch = Launch(
            config_path=config_path.absolute(),
            config=config,
            state_dir=state_dir_of(config.daemon),
            listener=listener,
            http_listener=_http_listener(config, inherited, stack),
            notifier=stack.enter_context(contextlib.closing(Notifier())),
            traces=read_trace_settings(),
            log_stream=log_stream,
        )
        trio.run(serve, launch)


def _http_listener(
    config: Config, inherited: list[socket.socket], stack: contextlib.ExitStack
) -> socket.socket | None:
    given = next((s for s in inherited if s.family in (socket.AF_INET, socket.AF_INET6)), None)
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
    # With thousands of streams, the default makes long pauses to find very little garbage.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(parameter, value)
