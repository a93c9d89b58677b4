"""A reply's long texts, left in the pieces that their stream holds until the client takes them.

Joined, a text takes as much memory again, or four times that if it has one emoji. As JSON it takes
up to six times more. So the reply is made with a short stand-in for each, filled in as it is sent.
"""

import base64
import functools
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from supervisor.wire.payload import PART, encode, in_parts, is_strict_json, json_or_text

_LONG = 4 * PART

_STRING = rb'"[^"]*+"'
# The fields in which an event of the Responses API states again what its deltas have said.
_RESTATING = rb'"(text|refusal|arguments|input)": ?\Z'

_Filler = Callable[[], Iterator[bytes]]


class LongTexts:
    """True once it has made a stand-in. Before a `join`, set `size` to what the pieces take."""

    __slots__ = ("_fillers", "_pieces", "_restated", "mark", "size")

    def __init__(self) -> None:
        self.size = 0
        # What its stand-ins begin with, once there are any.
        self.mark = ""
        # By stand-in: what makes the JSON that goes in its place, and the pieces of a text.
        self._fillers: dict[str, _Filler] = {}
        self._pieces: dict[str, list[str]] = {}
        self._restated: dict[bytes, str] = {}

    def __bool__(self) -> bool:
        return bool(self.mark)

    def join(self, pieces: list[str]) -> str:
        """Their text, or a stand-in for it."""
        is_long = self.size > _LONG and sum(map(len, pieces[:PART])) >= PART
        # Writers must still see that a text is blank.
        if not (is_long and any(map(str.strip, pieces))):
            return "".join(pieces)
        stand_in = self._stand_in(lambda: (encode(part)[1:-1] for part in in_parts(pieces)))
        self._pieces[stand_in] = pieces
        return stand_in

    def whole(self, text: str) -> str:
        """The reverse of `join`."""
        return "".join(self._pieces.get(text, [text]))

    def length(self, text: str) -> int:
        return sum(map(len, self._pieces.get(text, [text])))

    def as_object(self, arguments: str) -> dict[str, Any] | msgspec.Raw:
        """A call's arguments as a JSON object, which is empty if they are none."""
        text = self.whole(arguments)
        if self.size > _LONG and len(text) >= PART and text[0] == "{" and is_strict_json(text):
            return msgspec.Raw(self._stand_in(lambda: map(_on_one_line, in_parts([text]))))
        return value if isinstance(value := json_or_text(text), dict) else {}

    def shortened(self, value: Any, depth: int = 8) -> Any:
        """Parsed JSON, with stand-ins for its long strings."""
        if self.size <= _LONG or not depth:
            return value
        if isinstance(value, dict):
            return {key: self.shortened(item, depth - 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.shortened(item, depth - 1) for item in value]
        return self.join([value]) if isinstance(value, str) else value

    def packed(self, value: object) -> str:
        """JSON in base64, or a stand-in for that."""
        json = encode(self.shortened(value))
        if not (self and self.mark.encode() in json):
            return pack(json)
        # A reference to `self` would keep all the texts until the garbage collector came.
        return self._stand_in(functools.partial(_packed, json, self.mark, {**self._fillers}))

    def abridge(self, event: bytes) -> tuple[bytes, int]:
        """`event` with stand-ins for the long texts that it restates, and the bytes of those that
        had not been seen before."""
        parts, done, added = list[bytes](), 0, 0
        plain = event.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        spans = [s.span() for s in re.finditer(_STRING, plain) if s.end() - s.start() > PART]
        del plain
        for start, end in spans:
            if re.compile(_RESTATING).search(event, max(0, start - 16), start):
                text = event[start + 1 : end - 1]
                if text not in self._restated:
                    self._restated[text] = self._stand_in(functools.partial(_slices, text))
                    added += len(text)
                parts += event[done : start + 1], self._restated[text].encode()
                done = end - 1
        return b"".join([*parts, event[done:]]), added

    def fill(self, encoded: bytes) -> Iterator[bytes]:
        """JSON with the texts in place of their stand-ins, a part at a time."""
        return _filled(encoded, self.mark, self._fillers) if self else iter([encoded])

    def _stand_in(self, filler: _Filler) -> str:
        self.mark = self.mark or secrets.token_hex(16)
        self._fillers[stand_in := f"{self.mark}{len(self._fillers):08}"] = filler
        return stand_in


def pack(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _filled(json: bytes, mark: str, fillers: dict[str, _Filler]) -> Iterator[bytes]:
    for index, part in enumerate(re.split(rb"(%b\d{8})" % mark.encode(), json)):
        yield from fillers[part.decode()]() if index % 2 else [part]


def _packed(json: bytes, mark: str, fillers: dict[str, _Filler]) -> Iterator[bytes]:
    rest = b""
    for part in _filled(json, mark, fillers):
        rest += part
        # Only whole groups of three bytes can be encoded apart.
        whole = len(rest) // 3 * 3
        yield pack(rest[:whole]).encode()
        rest = rest[whole:]
    yield pack(rest).encode()


def _slices(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PART] for start in range(0, len(data), PART))


def _on_one_line(json: str) -> bytes:
    return json.encode().replace(b"\r", b" ").replace(b"\n", b" ")
