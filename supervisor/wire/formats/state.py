"""How a provider's opaque state travels through a client, and finds the upstream that issued it.

A format has a field for such state, such as a thinking block's `signature`. It holds one of:

- What the request's first upstream put there, untouched.
- The same from another upstream, *marked* with that upstream's name.
- The `opaque` chunks of a reply that we wrote ourselves, *sealed* in one string.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import msgspec

from supervisor.config import Upstream
from supervisor.errors import BadRequest, Refused
from supervisor.request import MAX_REQUEST_VALUES
from supervisor.structure import punctuation
from supervisor.wire.formats.texts import LongTexts, pack
from supervisor.wire.native import Fields, Recall
from supervisor.wire.payload import json_or_text

# In every string of ours, so that one search tells whether a conversation has any.
OURS = "streamsup1"
_MARKED, _SEALED, _CALL_ID = f"{OURS}m", f"{OURS}s", f"toolu_{OURS}"

_MOST_TOKENS = 20_000
# Characters of arguments that are parsed to tell two calls apart.
_LONGEST_COMPARED = 1000

# An `opaque` entry of a message. None says that those before it were of a discarded attempt.
State = dict[str, Any] | None

# Many servers number their calls afresh in each turn, or use characters that Anthropic refuses.
is_good_id = re.compile(r"[A-Za-z0-9_-]{16,64}").fullmatch


def mark(upstream: str, token: str) -> str:
    return f"{_MARKED}{upstream.encode().hex()}_{token}"


def seal(states: list[State], texts: LongTexts | None = None) -> str:
    return _SEALED + (LongTexts() if texts is None else texts).packed(states)


@attrs.define
class TokenReader:
    """Reads the state in one request, whose upstream is `first`."""

    first: str
    # What is sealed counts against a limit of its own, since it hides from the request's.
    _values: int = 0

    def read(self, token: object) -> tuple[str, str] | list[State]:
        """The issuer of `token` and what it issued; or else the states that it seals."""
        token = token if isinstance(token, str) else ""
        try:
            if token.startswith(_MARKED):
                name, _, token = token.removeprefix(_MARKED).partition("_")
                return bytes.fromhex(name).decode(), token
            if not token.startswith(_SEALED):
                return self.first, token
            data = _unpack(token.removeprefix(_SEALED))
            self._values += len(punctuation(data)[0])
            if self._values > MAX_REQUEST_VALUES:
                raise Refused("too_large", "the request's opaque state holds too many values")
            return msgspec.json.decode(data, type=list[State])
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise BadRequest("a signature or encrypted_content is not as it was issued") from None

    def read_reply(self, tokens: Iterable[object]) -> list[tuple[str, str] | list[State]]:
        """Those of one reply. Any that a failed attempt left become an empty seal."""
        read = list(map(self.read, tokens))
        seals = ((n, states) for n, states in enumerate(read) if isinstance(states, list))
        discard = max((n for n, states in seals if None in states), default=0)
        return [*([] for _ in range(discard)), *read[discard:]]

    def is_from(self, upstream: str, state: tuple[str, str] | list[State]) -> bool:
        """Whether what follows `state` in a reply is the work of `upstream`."""
        if isinstance(state, tuple):
            return state[0] == upstream
        # After a discard, it is as if the reply began.
        return state[-1:] == [None] and upstream == self.first


def standing(states: list[State]) -> list[dict[str, Any]]:
    """Those after the last discard."""
    start = max((place for place, state in enumerate(states) if state is None), default=0)
    return [state for state in states[start:] if state]


def items_of(read: Iterable[object], upstream: str) -> list[dict[str, Any]]:
    """The blocks or items that `upstream` issued, among those that were sealed in one reply."""
    items = []
    for state in standing([s for states in read if isinstance(states, list) for s in states]):
        match state:
            case {"upstream": issuer, "data": {"item": dict(item)}} if issuer == upstream:
                items.append(item)
    return items


def good_id(id: str, unique: str) -> str:
    """An id for a call that any server takes. `given_id` is the way back."""
    return id if is_good_id(id) else f"{_CALL_ID}{unique[:8]:_<8}{pack(id.encode())}"


def given_id(id: object) -> object:
    if not (isinstance(id, str) and id.startswith(_CALL_ID)):
        return id
    try:
        return _unpack(id[len(_CALL_ID) + 8 :]).decode()
    except ValueError:
        return id


def key_of(*parts: object) -> str:
    """A short key for the memory."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def call_key(id: str, name: str, arguments: str, place: int, opening: str) -> str:
    """The key for the state that came with a call, at this `place` in a conversation."""
    if is_good_id(id):
        return f"call {id}"
    # Other conversations have this id too, and must not be given each other's reasoning.
    value = json_or_text(arguments) if len(arguments) <= _LONGEST_COMPARED else None
    return key_of("call", id, name, value, place, opening)


def token_key(token: str) -> str:
    return key_of("issuer", token.encode(errors="replace")[-64:])


def mark_strangers(
    body: Fields,
    history: str,
    pattern: re.Pattern[bytes],
    first: str,
    upstreams: Mapping[str, Upstream],
    recall: Recall,
) -> None:
    """Mark the untouched state that another upstream issued, before the client changed models.

    `pattern` finds what leads up to a token, and the token.
    """
    if sum(other.dialect == upstreams[first].dialect for other in upstreams.values()) < 2:
        return

    def marked(found: re.Match[bytes]) -> bytes:
        token = found[2].decode()
        issuer = (recall(token_key(token)) or first.encode()).decode()
        return found[0] if issuer == first else found[1] + mark(issuer, token).encode()

    body[history] = msgspec.Raw(pattern.sub(marked, bytes(body[history]), _MOST_TOKENS))


def _unpack(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")
