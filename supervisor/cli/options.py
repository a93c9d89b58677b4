"""The options that several commands share, each set gathered into one argument."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from supervisor.cli.destination import Destination
from supervisor.cli.requests import CLOCKS, request_fields
from supervisor.cli.terminal import one_line
from supervisor.errors import BadRequest, SupervisorError

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

# Whoever opens the file reports on it, in one line.
FILE = click.Path(path_type=Path, readable=False)


def examples(*lines: str) -> str:
    """A command's epilog."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _gathered(
    argument: str, build: Callable[..., object], options: Mapping[str, Decorator]
) -> Decorator:
    """Add `options` to a command, which gets `build(**their values)` as `argument`."""

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def gather(**values: Any) -> Any:
            built = build(**{name: values.pop(name) for name in options})
            return callback(**values, **{argument: built})

        command: Callback = gather
        for option in reversed(list(options.values())):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
config = click.option("--config", type=FILE, help="The config file. [$STREAMSUP_CONFIG]")
listen_socket = click.option(
    "--socket", type=FILE, envvar="STREAMSUP_SOCKET", help="Where to listen. [$STREAMSUP_SOCKET]"
)

_DAEMON: dict[str, Decorator] = {
    "socket": click.option("--socket", type=FILE, help="The daemon's socket. [$STREAMSUP_SOCKET]"),
    "config": config,
}
_STANDALONE: dict[str, Decorator] = {
    "standalone": click.option("--standalone", is_flag=True, help="Use no daemon."),
    "url": click.option("--url", metavar="URL", help="Call this server, with no daemon or config."),
    "dialect": click.option(
        "--dialect",
        metavar="NAME",
        help="What --url speaks. [ollama on port 11434, or else openai]",
    ),
    "api_key_env": click.option(
        "--api-key-env", metavar="NAME", help="The variable that holds the key for --url."
    ),
    "ca_file": click.option("--ca-file", type=FILE, help="The authority to trust for --url."),
}
_REQUEST: dict[str, Decorator] = {
    "upstream": click.option("-u", "--upstream", metavar="NAME", help="The upstream to call."),
    "model": click.option("-m", "--model", metavar="NAME", help="In place of the upstream's own."),
    "system": click.option("-s", "--system", help="A system prompt."),
    "system_file": click.option("--system-file", type=FILE, help="A file that holds one."),
    "schema": click.option(
        "--schema",
        metavar="FILE|JSON",
        shell_complete=FILE.shell_complete,
        help="A JSON Schema for the answer.",
    ),
    "max_tokens": click.option("--max-tokens", type=int, metavar="N", help="Cap the answer."),
    "param": click.option(
        "-p", "--param", metavar="KEY=VALUE", multiple=True, help="Add to the request's body."
    ),
    "fallback": click.option(
        "--fallback", metavar="NAME", multiple=True, help="An upstream to try next."
    ),
    "no_fallback": click.option("--no-fallback", is_flag=True, help="Try no other upstream."),
    "recover": click.option(
        "--recover",
        metavar="HOW",
        type=click.Choice(["fail", "restart", "continue"]),
        help="If it breaks in mid-answer: fail, restart or continue.",
    ),
    "repetition": click.option(
        "--repetition", metavar="N", help="Stop a loop after so many characters, or `off`."
    ),
    "label": click.option("-l", "--label", help="A name for `ps`, `top` and `usage`."),
    "sink": click.option("--sink", metavar="NAME", multiple=True, help="Feed this sink too."),
    "store": click.option("--store/--no-store", default=None, help="Keep the content, or not."),
    **{
        clock: click.option(f"--{clock.replace('_', '-')}", metavar="TIME", help=f"Limit {what}.")
        for clock, what in CLOCKS.items()
    },
}

daemon = _gathered("destination", Destination, _DAEMON)
daemon_or_standalone = _gathered("destination", Destination, _DAEMON | _STANDALONE)
request = _gathered("fields", request_fields, _REQUEST)


class PromptCommand(click.Command):
    """Refuses a prompt of several words if one of them would be taken for an option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            words = self._words(ctx, args, allow_interspersed_args=True)
            if len(words) > 1 and words != self._words(ctx, args, allow_interspersed_args=False):
                raise BadRequest(
                    "an option follows the first word of an unquoted prompt, and may be part of"
                    " it; put the prompt in quotes, or the options before it"
                )
        return super().parse_args(ctx, args)

    def _words(self, ctx: click.Context, args: list[str], **how: bool) -> tuple[str, ...]:
        # A trial, in which no option acts, not even --help.
        trial = self.make_context(ctx.info_name, [*args], ctx.parent, resilient_parsing=True, **how)
        return tuple(trial.params.get("words") or ())


def prompt(callback: Callback) -> Callback:
    words = click.argument("words", metavar="[PROMPT]...", nargs=-1)
    images = click.option(
        "-i",
        "--image",
        "images",
        metavar="FILE|URL",
        multiple=True,
        shell_complete=FILE.shell_complete,
        help="Attach an image.",
    )
    no_stdin = click.option("--no-stdin", is_flag=True, help="Leave standard input unread.")
    return words(images(no_stdin(callback)))


def reading(callback: Callback) -> Callback:
    reasoning = click.option("--reasoning", is_flag=True, help="Print the reasoning, on stderr.")
    buffer = click.option("--buffer", is_flag=True, help="Print only once it has completed.")
    return reasoning(buffer(as_json(callback)))


def _complete_id(ctx: click.Context, _: click.Parameter, prefix: str) -> list[Any]:
    # Here, so that no command has to load it.
    from click.shell_completion import CompletionItem

    try:
        with Destination(ctx.params.get("socket"), ctx.params.get("config")).connect() as client:
            streams = client.request("status")["streams"] + client.request("list")["streams"]
    except SupervisorError:
        return []
    return [
        CompletionItem(stream["id"], help=one_line(stream["label"] or ""))
        for stream in streams
        if stream["id"].startswith(prefix)
    ]


# With none, these two mean the latest stream.
one_id = click.argument("id", required=False, shell_complete=_complete_id)
any_ids = click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=_complete_id)
ids = click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=_complete_id)
