"""Starting, reading and ending streams: `ask`, `submit`, `follow`, `wait`, `cancel` and `rm`.

On their way to a daemon these import nothing heavy, and a test holds `ask` to that.
"""

from collections.abc import Callable, Sequence

import click

from supervisor.cli import exits, options
from supervisor.cli.answer import AnswerPrinter, Release
from supervisor.cli.destination import BlockingClient, Destination
from supervisor.cli.requests import Fields, prompt_fields
from supervisor.cli.terminal import note, one_line, print_json, print_text
from supervisor.control.client_protocol import Reply
from supervisor.errors import BadRequest, DaemonUnavailable, Refused


@click.command(
    cls=options.PromptCommand,
    epilog=options.examples(
        'streamsup ask "Why is the sky blue?" --think 2m',
        'git diff | streamsup ask "Write a commit message" --buffer',
        "streamsup ask --url http://127.0.0.1:11434 --model llama3.2 Hello",
    ),
)
@options.prompt
@options.reading
@options.request
@options.daemon_or_standalone
def ask(
    words: tuple[str, ...],
    images: tuple[str, ...],
    no_stdin: bool,
    reasoning: bool,
    buffer: bool,
    as_json: bool,
    fields: Fields,
    destination: Destination,
) -> int:
    """Send a prompt, and print the answer as it comes.

    Piped or redirected input is sent too, ahead of PROMPT. With no PROMPT, or with -, standard
    input is the prompt. A TIME is seconds, a duration such as 5m, or off.
    """
    if buffer:
        fields.setdefault("recover", "restart")
    elif fields.get("recover") == "restart" and not as_json:
        raise BadRequest("printed text cannot be taken back; add --buffer to --recover restart")
    standalone = destination.daemon_socket() is None
    fields |= prompt_fields(words, images, stdin=not no_stdin)

    with AnswerPrinter(
        release="success" if buffer else "live", reasoning=reasoning, as_json=as_json
    ) as answer:
        if standalone:
            from supervisor.cli.standalone import stream_here

            stream_here(destination, fields, answer)
        else:
            _stream_through_daemon(destination, fields, answer)
        return answer.conclude()


def _stream_through_daemon(destination: Destination, fields: Fields, answer: AnswerPrinter) -> None:
    with destination.connect() as client:
        answer.asked = fields.get("upstream") or _default_upstream(client)
        id = client.request("submit", **fields)["id"]
        try:
            answer.relay(client, id, destination)
        except DaemonUnavailable as error:
            # The prompt has been sent, so this is not the status that invites a blind retry.
            end = {"status": "failed", "reason": "interrupted", "detail": str(error)}
            answer.take([{"type": "end", "seq": answer.seq + 1, **end}])


def _default_upstream(client: BlockingClient) -> str:
    upstreams: dict[str, Reply] = client.request("status", limit=0)["upstreams"]
    return next(name for name, upstream in upstreams.items() if upstream["default"])


# Attaching past every chunk gives the `end` alone.
_PAST_EVERYTHING = 2**62


@click.command(
    cls=options.PromptCommand,
    epilog=options.examples(
        'id=$(streamsup submit --label report "Write a long report")',
        "streamsup submit --idempotency-key nightly-42 < prompt.txt",
    ),
)
@options.prompt
@click.option("--idempotency-key", metavar="KEY", help="An exact repeat gives the first id.")
@click.option(
    "--max-outage", metavar="TIME", help="Wait out an outage this long. [retry.max_outage]"
)
@options.as_json
@options.request
@options.daemon
def submit(
    words: tuple[str, ...],
    images: tuple[str, ...],
    no_stdin: bool,
    idempotency_key: str | None,
    max_outage: str | None,
    as_json: bool,
    fields: Fields,
    destination: Destination,
) -> None:
    """Leave a prompt with the daemon, and print its id.

    Piped or redirected input is sent too, ahead of PROMPT.
    """
    fields |= prompt_fields(words, images, stdin=not no_stdin)
    if max_outage is not None:
        fields["max_outage"] = max_outage
    with destination.connect() as client:
        id = client.request("submit", **fields, detach=True, idempotency_key=idempotency_key)["id"]
    if as_json:
        print_json({"id": id})
    else:
        print_text(f"{id}\n")


@click.command(
    epilog=options.examples("streamsup follow 3fa9", "streamsup follow --buffer 3fa9 > report.md")
)
@options.one_id
@options.reading
@options.daemon
def follow(
    id: str | None, reasoning: bool, buffer: bool, as_json: bool, destination: Destination
) -> int:
    """Print a stream's answer, from its start to its end.

    With no ID, it is your latest stream. Leaving does not cancel it. If it restarts after text has
    gone into a pipe, this fails: use --buffer there.
    """
    with destination.connect() as client:
        stream = client.request("show", id=id)
        # What has already ended can be printed without the text that a restart discarded.
        release: Release = "success" if buffer else "end" if stream["end"] else "live"
        with AnswerPrinter(release=release, reasoning=reasoning, as_json=as_json) as answer:
            client.send("attach", id=stream["id"])
            answer.relay(client, stream["id"], destination)
            return answer.conclude()


@click.command(epilog=options.examples("streamsup wait 3fa9 77c0 && echo both completed"))
@options.any_ids
@options.as_json
@options.daemon
def wait(ids: tuple[str, ...], as_json: bool, destination: Destination) -> int:
    """Wait for streams to end, and say how they did.

    With no ID, it waits for your latest stream. The exit status is that of the first one listed
    that did not complete.
    """

    def wait_for(client: BlockingClient, prefix: str | None) -> int:
        id = client.request("show", id=prefix)["id"]
        client.send("attach", id=id, after=_PAST_EVERYTHING)
        chunks: list[Reply] = []
        while not chunks or chunks[-1]["type"] != "end":
            chunks = client.receive()
        end = chunks[-1]
        if as_json:
            print_json({"id": id, "end": end})
        else:
            print_text(f"{id} {one_line(exits.report(end))}\n")
        return exits.for_end(end)

    if not ids:
        with destination.connect() as client:
            return wait_for(client, None)
    return _for_each(ids, destination, wait_for)


@click.command(epilog=options.examples("streamsup cancel 3fa9"))
@options.ids
@options.as_json
@options.daemon
def cancel(ids: tuple[str, ...], as_json: bool, destination: Destination) -> int:
    """Cancel streams. Their sockets are closed when this returns."""
    return _for_each(ids, destination, _sending("cancel", as_json))


@click.command(epilog=options.examples("streamsup rm 3fa9 77c0"))
@options.ids
@options.as_json
@options.daemon
def rm(ids: tuple[str, ...], as_json: bool, destination: Destination) -> int:
    """Erase ended streams. Only their token counts are kept."""
    return _for_each(ids, destination, _sending("delete", as_json))


def _sending(op: str, as_json: bool) -> Callable[[BlockingClient, str], int]:
    def send(client: BlockingClient, prefix: str) -> int:
        id = client.request(op, id=prefix)["id"]
        if as_json:
            print_json({"id": id})
        return exits.OK

    return send


def _for_each(
    ids: Sequence[str], destination: Destination, act: Callable[[BlockingClient, str], int]
) -> int:
    """One bad id does not spare the others. Gives the first status that is not success."""
    statuses = []
    with destination.connect() as client:
        for id in ids:
            try:
                statuses.append(act(client, id))
            except Refused as error:
                note(str(error) if id in str(error) else f"{id}: {error}")
                statuses.append(exits.for_error(error))
    return next(filter(None, statuses), exits.OK)
