"""The `streamsup` command: finding a subcommand, and turning whatever stops it into one line
and an exit status."""

import atexit
import gc
import importlib
import sys

import click

from supervisor.cli import exits
from supervisor.cli.terminal import note, prepare_standard_streams
from supervisor.errors import SupervisorError

# The module that defines each command under its own name, in the order of `--help`.
_COMMANDS = {
    "ask": "commands.streams",
    "batch": "batch.command",
    **dict.fromkeys(["submit", "follow", "wait", "cancel", "rm"], "commands.streams"),
    **dict.fromkeys(["ps", "show"], "commands.reports"),
    "top": "commands.top",
    "usage": "commands.reports",
    **dict.fromkeys(["serve", "reload", "key"], "commands.admin"),
    "check": "commands.check",
    **dict.fromkeys(["mock", "demo"], "commands.demo"),
    "completion": "commands.admin",
}


class LazyGroup(click.Group):
    """Imports a command on first use: Trio alone takes longer to load than `ask` takes to run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"supervisor.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _tune_process()
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.option_name} goes after the command's name") from None

    def invoke(self, ctx: click.Context) -> None:
        """A command returns its exit status, or None for success."""
        prepare_standard_streams()
        try:
            status = super().invoke(ctx)
        except (BaseExceptionGroup, KeyboardInterrupt, OSError, SupervisorError) as error:
            status = _report(error)
        ctx.exit(status or exits.OK)


def _tune_process() -> None:
    """Most of a command's time would go on starting and on exiting."""
    # httpx imports its own command line if it can, and rich with it: 30 ms and 5 MB for nothing.
    # It has no switch for that, and this entry is how Python says that a module is not to be had.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # The imports make many objects, and hardly any garbage.
    gc.set_threshold(20_000, 10, 10)
    # Python would search all of it for garbage several times more as it exits.
    atexit.register(gc.freeze)


def _report(error: BaseException) -> int:
    match error:
        case BaseExceptionGroup():
            # Tasks that fail together have one cause, such as a full disk. Bugs stay loud.
            if error.split((KeyboardInterrupt, OSError, SupervisorError))[1] is not None:
                raise error
            return _report(error.exceptions[0])
        case SupervisorError():
            note(str(error))
            return exits.for_error(error)
        case OSError() if not isinstance(error, BrokenPipeError):
            note(": ".join(str(part) for part in (error.filename, error.strerror or error) if part))
            return exits.FAILED
        case _:
            return exits.CANCELLED


@click.group(
    "streamsup",
    cls=LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExamples:\n  streamsup demo\n  streamsup ask --help",
)
@click.version_option(package_name="stream-supervisor", prog_name="streamsup")
def main() -> None:
    """Supervise streaming LLM calls."""
