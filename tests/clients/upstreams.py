"""A mock that calls a client's tool and then answers, behind a door for each kind of upstream."""

import json

from supervisor.testing import call_tool, http_error, say, think
from tests.clients.programs import NOTES

# Each upstream is named for its dialect, and has a model whose name the clients know.
MODELS = {"openai": "qwen3", "openai-responses": "gpt-5.5", "anthropic": "claude-sonnet-4-5"}
THOUGHT = "The notes will say."
ANSWER = "They name a bird."


def has_notes(request):
    return NOTES.encode() in request.body


def tool_names(request):
    tools = request.json.get("tools", [])
    for item in request.json.get("input", []):
        tools = tools + item.get("tools", [])
    tools = [inner for tool in tools for inner in tool.get("tools", [tool])]
    return [tool.get("function", tool).get("name", "") for tool in tools]


def call(name, **arguments):
    """An `ask` for `tool_loop`. It calls the tool by whatever name the upstream was given."""

    def step(request):
        [offered] = [offered for offered in tool_names(request) if offered.endswith(name)]
        return [call_tool(offered, json.dumps(arguments))]

    return step


def tool_loop(ask, *answers):
    """Think and `ask`. Each request that then has the notes gets the next of `answers`."""
    answers = list(answers) or [[say(*ANSWER.partition(" "))]]

    def turn(request):
        # The mock keeps no conversations, and says so as Anthropic does.
        if "thread" in request.json:
            return [http_error(400, "no threads here", code="thread_unsupported_request")]
        if has_notes(request):
            return answers.pop(0) if answers[1:] else answers[0]
        if b"title generator" in request.body:
            return ["A title"]
        return [think(THOUGHT), *ask(request)]

    return turn


async def open_door(door, turn, only=None):
    """Each of `MODELS` leads to its upstream, or else every name to the upstream `only`."""
    await door.start_mock(turn)
    aliases = {only: "*"} if only else MODELS
    tables = [
        f'[upstreams.{dialect}]\ndialect = "{dialect}"\nurl = "{door.upstream_url}/v1"\n'
        f'model = "{MODELS[dialect]}"\naliases = ["{alias}"]\n'
        for dialect, alias in aliases.items()
    ]
    http = '[http]\nlisten = "127.0.0.1:0"\ntoken_file = "token"'
    await door.daemon.start(door.upstream_url, "".join(tables) + http)
