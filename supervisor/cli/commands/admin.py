"""Setting things up: `serve`, `reload`, `key` and `completion`."""

import contextlib
import os
import re
import secrets
from pathlib import Path

import click

from supervisor import locations
from supervisor.cli import options
from supervisor.cli.destination import Destination
from supervisor.cli.terminal import STDERR, note, print_json, print_text, write
from supervisor.errors import BadRequest, ConfigError


@click.command(epilog=options.examples("streamsup serve --config config.toml"))
@options.config
@options.listen_socket
@click.option(
    "--state-dir", type=click.Path(path_type=Path), help="Where its state is. [daemon.state_dir]"
)
def serve(config: Path | None, socket: Path | None, state_dir: Path | None) -> None:
    """Run the daemon.

    SIGHUP reloads the config. SIGTERM or Ctrl-C lets running streams finish, and a second one
    stops at once.
    """
    from supervisor.daemon.process import run_daemon

    run_daemon(config, socket, state_dir)


@click.command(epilog=options.examples("streamsup check && streamsup reload"))
@options.as_json
@options.daemon
def reload(as_json: bool, destination: Destination) -> None:
    """Make the daemon read its config again.

    Running streams are not affected, and a bad config leaves the old one in force.
    """
    with destination.connect() as client:
        pending = client.request("reload")["restart_needed"]
    if as_json:
        print_json({"restart_needed": pending})
    elif pending:
        note(f"reloaded, but restart the daemon to apply {', '.join(pending)}")


@click.command(epilog=options.examples("streamsup key alice >> config.toml && streamsup reload"))
@click.argument("name")
@click.option("--replace", is_flag=True, help="Make a new token for a key that exists.")
@options.config
@options.as_json
def key(name: str, replace: bool, config: Path | None, as_json: bool) -> None:
    """Make a key for the HTTP door.

    The table for the config goes to stdout. The token goes to stderr, and is kept nowhere.
    """
    from supervisor.config import KEY_NAME, KEY_NAME_RULE
    from supervisor.service.callers import hash_of

    if not re.fullmatch(KEY_NAME, name):
        raise click.BadParameter(f"expected {KEY_NAME_RULE}", param_hint="NAME")
    is_appending_twice = _has_key(Path("/dev/stdout"), name)
    if is_appending_twice or (not replace and _has_key(config or locations.find_config(), name)):
        raise BadRequest(
            f"the config already has a key {name}; for a new token, run `streamsup key {name}"
            " --replace` without >>, and put its sha256 in place of the old one"
        )
    token = f"ssup-{secrets.token_urlsafe(32)}"
    heading = f'"{name}"' if {".", "@"} & set(name) else name
    table = f'\n[keys.{heading}]\nsha256 = "{hash_of(token)}"\n'
    if as_json:
        print_json({"name": name, "token": token, "sha256": hash_of(token), "table": table})
    else:
        write(STDERR, f"The token for {name}, which is not shown again:\n{token}\n")
        print_text(table)


def _has_key(path: Path | None, name: str) -> bool:
    """A key can be made where there is no config, or none that this user may read."""
    with contextlib.suppress(ConfigError):
        keys = locations.read_toml(path).get("keys") if path and os.path.isfile(path) else None
        return isinstance(keys, dict) and name in keys
    return False


@click.command(
    epilog=options.examples(
        'eval "$(streamsup completion bash)"',
        "streamsup completion fish > ~/.config/fish/completions/streamsup.fish",
    )
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes commands, options and ids."""
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    script = completer(ctx.find_root().command, {}, "streamsup", "_STREAMSUP_COMPLETE").source()
    print_text(f"{script}\n")
