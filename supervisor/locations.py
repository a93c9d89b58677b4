"""Where the config file, the socket and the state are found, and making files there last.
Quick to import."""

import errno
import os
import re
import socket
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from supervisor.errors import ConfigError

_KEY_BYTES = 32

SYSTEM_CONFIG = Path("/etc/streamsup/config.toml")
SYSTEM_SOCKET = Path("/run/streamsup.sock")
RUNTIME_ROOT = Path("/run/user")

_SOCKET_NAME = "streamsup.sock"

# The size of sun_path, less its terminator.
_MAX_SOCKET_PATH = 107 if sys.platform == "linux" else 103


def user_config() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config") / "streamsup" / "config.toml"


def find_config() -> Path | None:
    """The config in force. Never one in the current directory: a config can run commands."""
    if named := os.environ.get("STREAMSUP_CONFIG"):
        return Path(named)
    return next((path for path in (user_config(), SYSTEM_CONFIG) if os.path.exists(path)), None)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return _parse_toml(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None


def _parse_toml(text: str) -> dict[str, Any]:
    # Here, as a command that is told where to go reads no config.
    import tomli

    return tomli.loads(text)


def default_state_dir() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0])
    return _xdg("XDG_STATE_HOME", ".local/state") / "streamsup"


def default_socket() -> Path:
    """Where this user's daemon listens when nothing says otherwise."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return (Path(runtime) if runtime else default_state_dir()) / _SOCKET_NAME


def named_socket(config: Path | None, warn: Callable[[str], object] = warnings.warn) -> Path | None:
    """The daemon's socket, if the environment or `config` names one.

    A daemon outlives a mistake in its config, so while there is one to try, that only warns.
    """
    if named := os.environ.get("STREAMSUP_SOCKET"):
        return Path(named)
    if config is None:
        return None
    try:
        settings = read_toml(config)
    except ConfigError as error:
        line = _socket_line(config)
        if line is None or (found := _socket_in(line, config) or usual_socket()) is None:
            raise
        warn(f"{error}; trying the daemon at {found}")
        settings = line
    return _socket_in(settings, config)


def usual_socket() -> Path | None:
    """This user's daemon, or else the system's."""
    # Cron sets no XDG_RUNTIME_DIR, and either the daemon or its client may have been started there.
    runtime = os.environ.get("XDG_RUNTIME_DIR") or RUNTIME_ROOT / str(os.geteuid())
    places = default_socket(), Path(runtime, _SOCKET_NAME), default_state_dir() / _SOCKET_NAME
    own = [path for path in dict.fromkeys(places) if os.path.exists(path)]
    if len(own) > 1:
        own.sort(key=_is_abandoned)
    return own[0] if own else SYSTEM_SOCKET if os.path.exists(SYSTEM_SOCKET) else None


def start_command(socket: Path) -> str:
    """What starts a daemon that would listen at `socket`."""
    unit = socket.stem
    if socket.parent == SYSTEM_SOCKET.parent and unit.partition("@")[0] == SYSTEM_SOCKET.stem:
        return f"sudo systemctl start {unit}"
    own_unit = user_config().parents[1] / "systemd/user/streamsup.socket"
    if socket.name == _SOCKET_NAME and os.path.exists(own_unit):
        return "systemctl --user start streamsup"
    return "streamsup serve"


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(socket_address(path)) == errno.ECONNREFUSED


def _socket_in(settings: dict[str, Any], config: Path) -> Path | None:
    match settings:
        case {"daemon": {"socket": str(path)}}:
            return beside(config, Path(path))
    return None


def _socket_line(config: Path) -> dict[str, Any] | None:
    """As much of a broken config as names the socket, so that no other daemon is taken for it.

    None if the file is missing, or if that very line is broken.
    """
    try:
        line = re.search(rb"^[^#\n]*\bsocket\W*=.*\n?", config.read_bytes(), re.MULTILINE)
        settings = _parse_toml(line[0].decode()) if line else {}
    except PermissionError:
        return {}
    except (OSError, ValueError, RecursionError):
        return None
    return settings if "daemon" in settings else {"daemon": settings}


def beside(config: Path, path: Path) -> Path:
    """Resolve a path in a config file, so that it means the same from any directory."""
    return config.absolute().parent / os.path.expanduser(path)


def socket_address(path: str | os.PathLike[str]) -> str:
    """`path` as a Unix socket's address."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise ConfigError(
            f"the socket path {path} is longer than {_MAX_SOCKET_PATH} bytes; choose a shorter one"
        )
    return os.fspath(path)


def _xdg(variable: str, default: str) -> Path:
    path = Path(os.environ.get(variable, ""))
    return path if path.is_absolute() else Path.home() / default


def lasting_key(path: Path) -> bytes:
    """A random key that the next daemon finds again. The journal's lock keeps others away."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            # A short one was being written when the machine stopped, and was never used.
            if len(key := file.read()) < _KEY_BYTES:
                file.seek(0)
                file.write(key := os.urandom(_KEY_BYTES))
                file.flush()
                os.fsync(file)
            return key
    except OSError as error:
        raise ConfigError(f"cannot use {path}: {error.strerror}") from None


def sync_directory(path: Path) -> None:
    """Make the names in it outlast a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
