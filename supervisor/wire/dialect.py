"""What a dialect is: a way to phrase a request, and to read the events of the reply."""

import abc
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NoReturn
from urllib.parse import urlsplit, urlunsplit

import msgspec

from supervisor.errors import BadRequest
from supervisor.request import PARAM_TABLES, Message
from supervisor.wire.failures import MAX_VALUES, Failure, check_values, too_many
from supervisor.wire.framing import HEARTBEAT, Event, Framer, SseFramer, WholeFramer, without_marker
from supervisor.wire.output import ReplyBuilder
from supervisor.wire.payload import (
    PART,
    Malformed,
    count_halves,
    is_strict_json,
    json_or_text,
    objects,
    starts_as_json,
)
from supervisor.wire.tap import TappedAttempt

# Stop sequences by each vendor's name.
_STOP_PARAMS = ("stop", "stop_sequences", "stopSequences")

# The params that every dialect knows by OpenAI's name, each with the value that asks for nothing.
_NEUTRAL_PARAMS: dict[str, object] = {
    "temperature": None,
    "top_p": None,
    "stop": [],
    "seed": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "parallel_tool_calls": True,
    "reasoning_effort": None,
}

PENALTIES = ("presence_penalty", "frequency_penalty")

# What a request can do without: fields of its messages and tools, and params.
HINTS = frozenset({"strict", "name", "detail", "cache_control"})
HINTS |= {"user", "metadata", "prompt_cache_key", "verbosity"}

_NOT_FOR_EVENT = frozenset({HEARTBEAT[0], b"error", WholeFramer.REPLY})

# Of a body, what is cut into events at once.
_LONGEST_PIECE = 1 << 20

# Of events that are kept for a door: what Python needs for each, and how much may pile up. The door
# takes them only when there are chunks too.
_EVENT_OVERHEAD = 200
_MOST_BARREN = 1 << 25


class _Discreet(msgspec.Struct, frozen=True):
    """Its fields that can hold a key are never shown."""

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        fields = msgspec.structs.asdict(self).items()
        return [(name, value) for name, value in fields if name not in ("key", "url", "headers")]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({fields})"


class Call(_Discreet, frozen=True, kw_only=True):
    """What one attempt asks of one upstream. Dialects read it, and change nothing in it.

    `messages` has the shape of OpenAI's chat API, and opens with the system prompt, if any.
    An assistant message may have `opaque`: a list of what this same upstream gave to
    `ReplyBuilder.opaque`. `prompt` is set as well if the request was a bare prompt. `prefill` is
    the answer so far, to be continued in the upstream's `prefill_style`. `thoughts` is
    reasoning for a closed think block, between `think_tags` if need be, that the answer follows.
    """

    url: str
    messages: list[Message]
    prompt: str | None = None
    model: str | None = None
    key: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    schema: dict[str, Any] | None = None
    max_tokens: int | None = None
    params: dict[str, Any] = {}
    stream: bool = True
    prefill: str = ""
    prefill_style: str | None = None
    thoughts: str = ""
    think_tags: tuple[str, ...] = ()

    def endpoint(self, path: str) -> str:
        """`path` under the base URL, which may already end in all or the start of it."""
        return _joined(self.url, path)

    def need_model(self) -> str:
        if not self.model:
            raise BadRequest("no model is named; set `model` on the upstream or on the request")
        return self.model

    def model_in_path(self) -> str:
        """The model as one segment of a path. Escaping is not enough: some proxies undo it."""
        if not re.fullmatch(r"\w[\w.@-]*", model := self.need_model(), re.ASCII):
            raise BadRequest("model: it goes in a URL, so only letters, digits and . _ - @ will do")
        return model

    def bearer(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    def tool_names(self) -> frozenset[str]:
        if not self.tools:
            return frozenset()
        functions = objects([tool.get("function") for tool in self.tools])
        return frozenset(str(function.get("name")) for function in functions)

    def has_stop(self) -> bool:
        if not self.params:
            return False
        tables = [self.params, *objects([self.params.get(name) for name in PARAM_TABLES])]
        return any(table.get(name) for table in tables for name in _STOP_PARAMS)

    def allows_no_answer(self) -> bool:
        """Whether the model may rightly have nothing to say, or nothing more."""
        is_begun = bool(self.prefill) or self.messages[-1]["role"] in ("tool", "assistant")
        return is_begun or self.has_stop()


class Post(_Discreet, frozen=True, kw_only=True):
    """A request to send. `echo` is text already delivered, which the reply may open with.
    `dropped` names the hints that it leaves out."""

    url: str
    body: dict[str, Any]
    headers: dict[str, str] = {}
    echo: str = ""
    dropped: tuple[str, ...] = ()


class Dialect(abc.ABC):
    """One provider's wire format. An instance reads one reply, into `self.out`."""

    __slots__ = ("out",)

    # What marks reasoning in the text, unless the upstream says otherwise.
    reasoning_tags: ClassVar[tuple[str, ...]] = ()

    def __init__(self, out: ReplyBuilder) -> None:
        self.out = out

    @classmethod
    @abc.abstractmethod
    def request(cls, call: Call) -> Post:
        """Phrase `call`. Raises `BadRequest` for anything that this dialect cannot express."""

    @classmethod
    def lacks(cls, call: Call) -> Collection[str]:
        """The hints and sampling params that it cannot express. `request` is not given those that
        the call can do without."""
        return ()

    @classmethod
    def framer(cls, limit: int) -> Framer:
        return SseFramer(limit)

    @abc.abstractmethod
    def event(self, name: bytes, data: bytes) -> None:
        """Read one event. Those named `error` go to `error` instead."""

    def error(self, payload: Any) -> NoReturn:
        """Fail the attempt with the text, or the parsed JSON, of an event named `error`."""
        self.out.error(payload)

    def reply(self, data: bytes) -> None:
        """Read a whole JSON reply, which came instead of a stream. By default, as one event."""
        self.event(b"", data)
        self.out.end()


class Decoder:
    """Reads one 2xx body into `out`: a framer, then a dialect. Methods may raise `Failure`."""

    __slots__ = ("_barren", "_dialect", "_framer", "_out", "_piece", "_raw", "_source")

    def __init__(
        self,
        dialect: type[Dialect],
        out: ReplyBuilder,
        content_type: str,
        limit: int,
        raw: bool = False,
        source: TappedAttempt | None = None,
    ) -> None:
        self._out = out
        self._source = source
        # The bytes of the latest events from which nothing was read.
        self._barren = 0
        self._dialect = dialect(out)
        self._raw = raw
        self._piece = min(limit, _LONGEST_PIECE)
        self._framer = dialect.framer(limit)
        media_type = content_type.partition(";")[0].strip().lower()
        if media_type == "application/json" or media_type.endswith("+json"):
            self._framer = WholeFramer(limit, self._framer)
        elif "html" in media_type or media_type.startswith(("image/", "audio/", "video/")):
            raise Failure("malformed", f"answered with {media_type}, not a stream; check its url")

    def buffered(self) -> int:
        """The bytes held of an event that is not finished."""
        return self._framer.buffered()

    def feed(self, data: bytes) -> bool:
        """Read more of the body, and say whether that finished any event."""
        if len(data) > self._piece:
            return self._feed_in_pieces(data)
        if events := self._framer.feed(data):
            self._read(events)
            return True
        return False

    def close(self) -> None:
        """Read what the end of the body leaves."""
        self._read(self._framer.close())

    def _feed_in_pieces(self, data: bytes) -> bool:
        """So that an event over a limit does not take those before it along."""
        starts = range(0, len(data), self._piece)
        return sum(self.feed(data[start : start + self._piece]) for start in starts) > 0

    def _check(self, data: bytes) -> None:
        """Refuse a long event that would take too much time or memory to read."""
        if is_json := starts_as_json(data):
            check_values(data, "an event")
            if b"\\" in data and count_halves(data) > MAX_VALUES and not is_strict_json(data):
                raise too_many("an event that is not valid JSON", MAX_VALUES, "surrogates")
        try:
            # As a rule there is room for the worst case, which saves looking.
            self._out.make_room(4 * len(data), is_ascii=False)
        except Failure:
            # One that is not valid is parsed twice over, from a copy, and then mended.
            copies = 4 if is_json and not is_strict_json(data) else 2
            self._out.make_room(copies * len(data), data.isascii() and b"\\u" not in data)

    def _shortened(self, data: bytes, longest: int) -> bytes:
        """What to keep for a door, of an event that is longer than it has room for."""
        if not longest:
            return b""
        if self._source and self._source.abridge:
            data, elsewhere = self._source.abridge(data)
            self._out.count_copy(elsewhere)
        return data

    def _read(self, events: list[Event]) -> None:
        out, dialect, source = self._out, self._dialect, self._source
        kept = None
        if source is not None:
            kept, batch, size = source.events, out.batch, 0
            longest = PART if source.size <= source.room else 0
        for name, data in events:
            if out.ended:
                break
            if (length := len(data)) > PART:
                self._check(data)
            out.answering = False
            if self._raw and name != HEARTBEAT[0]:
                out.raw(name, data)
            try:
                if not name or name not in _NOT_FOR_EVENT:
                    if kept is None:
                        dialect.event(name, data)
                        continue
                    before = len(batch)
                    dialect.event(name, data)
                    if length > longest:
                        length = len(data := self._shortened(data, longest))
                    kept.append((name, data, batch[before:]))
                    size += length + _EVENT_OVERHEAD
                elif name == b"error":
                    dialect.error(json_or_text(data))
                elif name == WholeFramer.REPLY:
                    dialect.reply(data)
                    if source is not None:
                        source.events = kept = None
            except (Malformed, RecursionError):
                if (payload := without_marker(data)) == data:
                    out.gap()
                else:
                    self._read([(name, payload), (b"", b"[DONE]")])
        if source is not None and size:
            source.size += size
            self._barren = 0 if batch else self._barren + size
            if self._barren > _MOST_BARREN:
                raise too_many("the reply", _MOST_BARREN, "bytes in a row that say nothing")


def cannot(dialect: str, what: str, where: str = "") -> BadRequest:
    problem = f"the {dialect} dialect cannot express {what}"
    return BadRequest(f"{where}: {problem}" if where else problem)


def with_params(
    body: dict[str, Any], params: Mapping[str, Any], dialect: str, places: Mapping[str, str]
) -> dict[str, Any]:
    """`body` with `params`, each at its dotted place. A common one that has none is refused."""
    native = {}
    for name, value in params.items():
        if name not in _NEUTRAL_PARAMS and name not in places:
            native[name] = value
        elif name in places and value is not None:
            if name == "stop" and isinstance(value, str):
                value = [value]
            for key in reversed(places[name].split(".")):
                value = {key: value}
            body = merged(body, value)
        elif value not in (None, _NEUTRAL_PARAMS.get(name)):
            raise cannot(dialect, "this param", f"params.{name}")
    return overlaid(body, native)


def overlaid(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """`body` with `params` as they are. A provider's own tools join the request's."""
    if isinstance(params.get("tools"), list):
        params = {**params, "tools": [*body.get("tools", ()), *params["tools"]]}
    return merged(body, params)


def present(**fields: Any) -> dict[str, Any]:
    """The fields that are neither None nor an empty list."""
    return {name: value for name, value in fields.items() if value is not None and value != []}


def merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """`extra` laid over `base`, tables within tables too. A None removes its key."""
    result = dict(base)
    for key, value in extra.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


# Every request asks the same of the same few URLs, and taking a URL apart is slow.
@functools.lru_cache(maxsize=1024)
def _joined(base_url: str, path: str) -> str:
    url = urlsplit(base_url)
    base = url.path.rstrip("/")
    starts = (path[:i] for i in range(len(path), 0, -1) if path[i : i + 1] in ("", "/"))
    shared = next((start for start in starts if base.endswith(start)), "")
    return urlunsplit(url._replace(path=base + path[len(shared) :], fragment=""))
