"""A conversation in another format, rebuilt as OpenAI-shaped messages that any server takes."""

import itertools
from typing import Any

from supervisor.request import Message
from supervisor.wire.dialect import cannot
from supervisor.wire.formats.state import State, TokenReader, standing

Part = dict[str, Any]

# These leave the layout of a prompt to a model's template, which can be strict.
_TEMPLATED = ("openai", "ollama")
# These cannot be told to make one call at a time, so the reply's writer sees to that.
ALWAYS_PARALLEL = ("gemini", "ollama")
# The efforts that few servers but their vendors' know.
_EFFORTS = {"xhigh": "high", "max": "high"}


class History:
    """Gathers messages for an upstream of `dialect`. An assistant's pieces in a row make one."""

    def __init__(self, dialect: str, first: str) -> None:
        self.dialect = dialect
        self.tokens = TokenReader(first)
        self._messages: list[Message] = []
        # Of the assistant's message that is being gathered.
        self._characters = 0

    def add(self, role: str, parts: list[Part], **fields: Any) -> None:
        if self.dialect == "openai" and any("file_url" in part.get("file", ()) for part in parts):
            raise cannot(self.dialect, "a file by URL")
        self._messages.append({"role": role, "content": parts, **fields})

    def say(self, part: Part) -> None:
        self._assistant()["content"].append(part)
        self._characters += len(part.get("text", ""))

    def call(self, id: object, name: object, arguments: object, **marks: Any) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": id, "type": "function", "function": function, **marks}
        self._assistant().setdefault("tool_calls", []).append(call)

    def keep(self, states: list[State]) -> None:
        self._assistant().setdefault("opaque", []).extend(states)

    def place(self, upstream: str, item: dict[str, Any]) -> None:
        """Keep a block or an item for this spot, as its dialect would have."""
        calls = len(self._assistant().get("tool_calls", ()))
        data = {"item": item, "after_text": self._characters, "after_calls": calls}
        self.keep([{"upstream": upstream, "data": data}])

    def messages(self) -> list[Message]:
        messages = self._messages
        if self.dialect in _TEMPLATED:
            messages = _with_one_system(messages)
        if self.dialect == "openai":
            messages = _with_plain_results(messages)
        if self.dialect in _TEMPLATED:
            messages = _with_users_joined(messages)
        for message in messages:
            if states := standing(message.pop("opaque", [])):
                message["opaque"] = states
            message["content"] = _simplest(message)
        # An assistant's turn with nothing left of it is refused.
        return [m for m in messages if m["content"] or len(m) > 2 or m["role"] != "assistant"]

    def effort(self, word: object) -> object:
        if self.dialect == "ollama":
            # It refuses an effort for a model that cannot think, and any other thinks unasked.
            return word if word == "none" else None
        return _EFFORTS.get(str(word), word)

    def _assistant(self) -> Message:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self.add("assistant", [])
            self._characters = 0
        return self._messages[-1]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def function(name: object, description: object, parameters: object, strict: object) -> Part:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v}}


def _simplest(message: Message) -> str | list[Part] | None:
    """A string if that loses nothing, as some servers take nothing else."""
    parts: list[Part] = message["content"]
    if any(part.keys() != {"type", "text"} or part["type"] != "text" for part in parts):
        return parts
    text = ("" if message["role"] == "assistant" else "\n\n").join(part["text"] for part in parts)
    return text or (None if "tool_calls" in message else "")


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Many templates take one system message, at the top. The user says any later one."""
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    parts = [part for message in opening for part in message["content"]]
    rest = messages[len(opening) :]
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    return [{"role": "system", "content": parts}, *rest] if parts else rest


def _with_users_joined(messages: list[Message]) -> list[Message]:
    """Some templates refuse two user messages in a row, with which agents open a conversation."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            joined[-1]["content"] += message["content"]
        else:
            joined.append(message)
    return joined


def _with_plain_results(messages: list[Message]) -> list[Message]:
    """A tool's result can hold only text. The user shows the rest, once all results are in."""
    placed: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        media: list[Part] = []
        for message in run:
            if is_result:
                media += [part for part in message["content"] if part["type"] != "text"]
                message["content"] = [part for part in message["content"] if part["type"] == "text"]
            placed.append(message)
        placed += [{"role": "user", "content": media}] if media else []
    return placed
