"""`mock` and `demo`, which need no key, model or network."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import attrs
import click
import msgspec
import trio
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from supervisor import chunks
from supervisor.cli import exits, options, wording
from supervisor.cli.requests import read_text
from supervisor.cli.tables import Cell, make_console, state, table
from supervisor.cli.terminal import print_json, print_text
from supervisor.control.client import Client, connect
from supervisor.core.background import open_background
from supervisor.core.reading import Chunks
from supervisor.core.sink import StreamInfo
from supervisor.errors import BadRequest, SupervisorError
from supervisor.result import StreamError
from supervisor.testing import (
    MockUpstream,
    ReceivedRequest,
    ScriptError,
    Step,
    Turn,
    loop,
    parse_script,
    repeat,
    respond,
    say,
    stall,
    think,
)

_GREETING = say("Hello", " from", " the", " mock", " upstream", ".", every=0.05)


@click.command(
    epilog=options.examples(
        "streamsup mock --port 8000 &",
        "streamsup ask --url http://127.0.0.1:8000/v1 --model any Hello",
        """echo '[["Once upon", {"stall": true}]]' > stall.json""",
        "streamsup mock --script stall.json",
    )
)
@click.option("--script", type=options.FILE, help="A JSON list of turns; the last one repeats.")
@click.option("--host", default="127.0.0.1", help="The address to listen on. [127.0.0.1]")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", default=0, help="[any free one]"
)
def mock(script: Path | None, host: str, port: int) -> None:
    """Run a scripted LLM server, and print its URL.

    It speaks every dialect, and takes any model and any key.
    """
    turns: list[Turn] = [[_GREETING]]
    if script is not None:
        try:
            turns = list(parse_script(read_text(script)))
        except ScriptError as error:
            raise BadRequest(f"{script}: {error}") from None
    try:
        trio.run(_serve, MockUpstream(*turns, record=False), host, port)
    except OSError as error:
        raise SupervisorError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None


async def _serve(upstream: MockUpstream, host: str, port: int) -> None:
    async with upstream.listen(host, port) as url:
        print_text(f"{url}\n")
        await trio.sleep_forever()


CONFIG = f"""
default = "mock"

[daemon]
socket = "sock"
state_dir = "state"

[upstreams.mock]
url = "{{url}}/v1"
model = "demo"

[upstreams.thinker]
url = "{{url}}"
dialect = "ollama"
model = "demo"
wrap_up = true

[sinks.slow]
type = "python"
function = "{__name__}:slow_sink"
default = false
capacity = 2
"""


@attrs.frozen
class Scene:
    """One stream of the demo: what the mock does to it, and what its client asks for.

    `expected` is the outcome that shows supervision to be working.
    """

    name: str
    story: str
    steps: list[Step]
    expected: str
    fields: dict[str, Any] = attrs.Factory(dict)
    cancel_after: float | None = None
    wrapped_up: list[Step] = attrs.Factory(list)


def _words(text: str) -> list[str]:
    return [f"{word} " for word in text.split()]


_SKY = _words(
    "Sunlight holds every colour, and the air scatters the short blue waves far more than the long"
    " red ones, so blue reaches your eyes from every part of the sky."
)
_STORY = _words("Once upon a time, in a data centre far away, a server began to")
_DOUBTS = _words("But wait, let me think about that again.")
_VERDICT = _words("All things considered, it is 42.")
_SONG = _words("and the song goes on")

SCENES = [
    Scene("healthy", "answers at a steady pace", [say(*_SKY, every=0.15)], "completed"),
    Scene(
        "stalled",
        "goes silent in mid-sentence; idle = 3 s",
        [say(*_STORY, every=0.15), stall()],
        "timed_out/idle",
        {"timeouts": {"idle": 3}},
    ),
    Scene(
        "overthinking",
        "reasons for ever; think = 6 s",
        [repeat(think(*_DOUBTS, every=0.15), every=0.15)],
        "timed_out/think",
        {"timeouts": {"think": 6}},
    ),
    Scene(
        "wrapped up",
        "reasons for ever, and is made to answer; think = 4 s",
        [repeat(think(*_DOUBTS, every=0.15), every=0.15)],
        "completed",
        {"upstream": "thinker", "timeouts": {"think": 4}},
        wrapped_up=[say(*_VERDICT, every=0.15)],
    ),
    Scene(
        "looping",
        "keeps perfect time, and says the same thing over and over",
        [loop(" As I was saying, the point is this:", every=0.004)],
        "failed/repetition",
    ),
    Scene(
        "cancelled",
        "never stops; its client cancels after 3 s",
        [repeat(say(*_SONG, every=0.1), every=0.1)],
        "cancelled/client",
        cancel_after=3,
    ),
    Scene(
        "slow sink",
        "is held back by a slow sink, while the others go on",
        [say(*_SKY, every=0.15)],
        "completed",
        {"sinks": ["slow"]},
    ),
]


def play(request: ReceivedRequest) -> Turn:
    name = request.json["messages"][0]["content"]
    scene = next(scene for scene in SCENES if scene.name == name)
    # With keep-alive off, any socket that is open at the end has leaked.
    head = respond(headers={"Connection": "close"})
    return [head, *(scene.wrapped_up if request.is_wrap_up else scene.steps)]


async def slow_sink(info: StreamInfo, chunks: Chunks) -> None:
    async for _ in chunks:
        await trio.sleep(0.4)


# Seconds: between two frames, and for the mock to notice the last hang-up.
_FRAME = 0.1
_SETTLE = 5


@attrs.define
class _SceneView:
    """One scene, as its client sees it."""

    scene: Scene
    text: str = ""
    pieces: int = 0
    end: dict[str, Any] | None = None


@click.command(epilog=options.examples("streamsup demo", "streamsup demo --cluster"))
@click.option("--cluster", is_flag=True, help="Kill one of three nodes instead. Needs Valkey.")
@options.as_json
def demo(cluster: bool, as_json: bool) -> int:
    """Watch seven streams go well and badly, in ten seconds.

    It runs a real daemon against the mock upstream, and needs no key, model or network.
    """
    # The daemon that we start must not outlive us.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if cluster and as_json:
        raise click.UsageError("--cluster has no --json")
    if cluster:
        from supervisor.cli.commands.demo_cluster import perform

        return trio.run(perform)
    console, views = make_console(), [_SceneView(scene) for scene in SCENES]
    console.quiet = as_json
    console.print("Seven streams, through a real daemon, from a mock LLM server:\n")
    console.print(table({"STREAM": s.name, "WHAT IT DOES": s.story} for s in SCENES), "")
    opened, left_open = trio.run(_perform, views, console)

    ends = {view.scene.name: view.end for view in views if view.end}
    if as_json:
        print_json({"streams": ends, "sockets_opened": opened, "sockets_left_open": left_open})
    console.print(_board(views, {}, min(console.width, 120)), "")
    console.print(f"Sockets left open: {left_open} of {opened}, as the server counts them.")
    as_expected = all(exits.outcome(ends[scene.name]) == scene.expected for scene in SCENES)
    return exits.OK if as_expected and not left_open else exits.FAILED


async def _perform(views: list[_SceneView], console: Console) -> tuple[int, int]:
    mock = MockUpstream(play)
    async with mock.listen() as url, _daemon(url) as socket, connect(socket) as client:
        async with open_background() as background, trio.open_nursery() as readers:
            if console.is_interactive:
                background.start_soon(_draw, client, views, console)
            for view in views:
                readers.start_soon(_read, client, view)
        # Counted while the daemon lives, since its exit would close whatever it had leaked.
        with trio.move_on_after(_SETTLE):
            await mock.wait_closed()
        return mock.connections, mock.open_connections


@contextlib.asynccontextmanager
async def _daemon(url: str) -> AsyncIterator[Path]:
    with open_directory() as directory:
        async with run_daemon(CONFIG.format(url=url), directory / "daemon") as (socket, _):
            yield socket


@contextlib.contextmanager
def open_directory() -> Iterator[Path]:
    # Not $TMPDIR, which can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="streamsup-demo-", dir="/tmp") as directory:
        yield Path(directory)


@contextlib.asynccontextmanager
async def run_daemon(config: str, stem: Path) -> AsyncIterator[tuple[Path, trio.Process]]:
    """Gives its socket and its process. Its files are named after `stem`."""
    path, socket = stem.with_suffix(".toml"), stem.with_suffix(".sock")
    await trio.Path(path).write_text(config)
    serve = ["serve", "--config", str(path), "--socket", str(socket)]
    command = [sys.executable, "-P", "-m", "supervisor.cli", *serve]
    async with run_server(command, b"ready on") as process:
        yield socket, process


@contextlib.asynccontextmanager
async def run_server(command: list[str], ready: bytes) -> AsyncIterator[trio.Process]:
    """Enter once the server has said that it is `ready`. Leaving kills it."""
    process = await trio.lowlevel.open_process(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdout is not None
    try:
        log = b""
        while ready not in log:
            if not (more := await process.stdout.receive_some()):
                raise SupervisorError(f"a server did not start: {log.decode(errors='replace')}")
            log += more
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


async def _read(client: Client, view: _SceneView) -> None:
    scene = view.scene
    async with client.stream(scene.name, label=scene.name, **scene.fields) as stream:
        began = trio.current_time()
        with contextlib.suppress(StreamError):
            async for chunk in stream:
                if isinstance(chunk, chunks.End):
                    view.end = msgspec.to_builtins(chunk)
                elif isinstance(chunk, chunks.Text | chunks.Reasoning):
                    view.text += chunk.text
                    view.pieces += 1
                    if scene.cancel_after and trio.current_time() > began + scene.cancel_after:
                        stream.cancel()


async def _draw(client: Client, views: list[_SceneView], console: Console) -> None:
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            streams = {s["label"]: s for s in (await client.request("status"))["streams"]}
            live.update(_board(views, streams, min(console.width, 120)), refresh=True)
            await trio.sleep(_FRAME)


def _board(views: list[_SceneView], streams: dict[str, Any], width: int) -> RenderableType:
    rows: list[dict[str, Cell]] = []
    for view in views:
        stream, words, seconds = streams.get(view.scene.name), "", None
        if view.end is not None:
            words, seconds = exits.outcome(view.end), view.end["timings"]["total"]
        elif stream is not None:
            words, seconds = wording.phase(stream), stream["age"]
            if stream["phase"] == "thinking":
                words = wording.activity(stream)
            elif stream["phase"] == "answering" and stream["last_event"] > 1:
                words = f"quiet for {wording.span(stream['last_event'])}"
        cell = state(words)
        # So that the columns stand still as the words change.
        cell.pad_right(18 - len(cell))
        room = max(10, width - 50)
        rows.append(
            {
                "STREAM": view.scene.name,
                "STATE": cell,
                "TIME": wording.span(seconds),
                "CHUNKS": str(view.pieces),
                "LAST WORDS": Text(_last_words(view.text, room), "dim"),
            }
        )
    return table(rows, numbers={"TIME", "CHUNKS"}, elastic={"LAST WORDS"})


def _last_words(text: str, room: int) -> str:
    text = text.strip()
    return text if len(text) <= room else "..." + text[3 - room :].partition(" ")[2]
