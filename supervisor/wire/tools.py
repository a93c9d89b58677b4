"""Assembling tool calls from pieces, whatever a provider does with indexes, ids and names.

A call is *blank* until it has arguments, *open* while their braces are unbalanced, and then
*closed*. A piece goes to the call that its key or id points at, and begins a new call only if it
carries a name and one of these holds:

- The name is another one, and not the rest of a blank call's name.
- It has a new key or id, and does not read as the continuation of the call's arguments.
- The call is closed, and the piece opens an object that is not a repeat, a placeholder or,
  under the call's own id, a longer snapshot of its arguments.

At the end, a call that only repeats an earlier one under the same id is left out.
"""

import json
import secrets
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import msgspec

from supervisor.structure import punctuation
from supervisor.wire.failures import too_many
from supervisor.wire.payload import Malformed, is_whole_json, json_or_text, mend, parse_leniently
from supervisor.wire.repair import join_surrogates

# What servers send for arguments that they do not have, or do not have yet.
_PLACEHOLDERS = ("{}", "null")

# How many nested objects may start exactly as their parents do. More mean a server that restates.
_MOST_ALIKE = 8

# A reply's calls are all settled at once when it ends.
_MOST_CALLS = 4096
# Characters of arguments that are parsed or scanned in one go. Longer ones are compared as text.
_MOST_AT_ONCE = 1 << 18


class Draft(msgspec.Struct, eq=False):
    """A call in progress. `index` counts from 0, whatever the provider's own `key` does.

    `id` differs from `given_id` if the provider gave none, or gave one twice.
    """

    index: int
    key: Hashable
    id: str
    given_id: str
    name: str
    # Whether its name came again after its arguments, as the next call's would.
    named_again: bool = False
    placeholder: str = ""
    fragments: list[str] = []
    size: int = 0
    # The numbers of the fragments that began by stating all the arguments so far again.
    _restated: list[int] = []
    _half: str = ""
    _scanned: int = 0
    _unscanned_size: int = 0
    _depth: int = 0
    # The quote and the backslash that are open where the scan has got to.
    _open: bytes = b""
    _last: str = ""

    @property
    def text(self) -> str:
        return "".join(self.fragments) + mend(self._half)

    @property
    def is_blank(self) -> bool:
        self._scan()
        return not (self._last or self.placeholder)

    @property
    def is_closed(self) -> bool:
        self._scan()
        return self._depth <= 0 and (self._last == "}" if self._last else bool(self.placeholder))

    @property
    def may_nest(self) -> bool:
        """Whether a `{` could come next."""
        self._scan()
        return self._open.startswith(b'"') or self._last in (":", ",", "[")

    def add(self, fragment: str) -> str:
        """Take in `fragment`, and return what it adds to the arguments."""
        if fragment in _PLACEHOLDERS and (not self.size or self.is_closed):
            self.placeholder = fragment
            return ""
        if self.size and fragment[:1] == "{":
            if self.is_closed and self.is_repeated_by(fragment):
                return ""
            if self.is_closed and (known := self.known_of(fragment)):
                self.fragments, self.size = [fragment := mend(fragment)], len(fragment)
                self._restated, self._scanned, self._depth, self._open = [], 0, 0, b""
                return fragment[known:]
            if len(fragment) >= self.size and fragment.startswith(so_far := self._as_sent()):
                self._restated.append(len(self.fragments))
                fragment = fragment[len(so_far) :]
        if self._half or not fragment.isascii():
            fragment, self._half = join_surrogates(self._half, fragment)
        if fragment:
            if self._unscanned_size > _MOST_AT_ONCE:
                self._scan()
            self.fragments.append(fragment)
            self.size += len(fragment)
            self._unscanned_size += len(fragment)
        return fragment

    def is_repeated_by(self, fragment: str) -> bool:
        # The sizes are compared first, so that a flood of short pieces stays cheap.
        if 4 * len(fragment) < self.size:
            return False
        if max(len(fragment), self.size) > _MOST_AT_ONCE:
            return fragment.strip() == self.text.strip()
        return _value(fragment) == _value(self.arguments()[0])

    def known_of(self, fragment: str) -> int:
        """How much of `fragment` is the arguments so far, but for what closes them. Some servers
        send each state of a call as whole JSON."""
        stem = self.text.rstrip('"]} ') if len(fragment) > self.size else ""
        return len(stem) if fragment.startswith(stem) else 0

    def arguments(self) -> tuple[str, bool]:
        """The first reading of the pieces that is a JSON object and True, or else the plain one."""
        text = self.text or self.placeholder
        whole = next(filter(_is_object, self._readings(text)), None)
        return whole or text, whole is not None

    def _readings(self, text: str) -> Iterator[str]:
        yield text
        # What looked like a restatement was an object that starts as its parent does.
        if 0 < len(self._restated) <= _MOST_ALIKE:
            starts = ("".join(self.fragments[:number]) for number in self._restated)
            yield "".join(starts) + text
        if text.startswith("{}"):
            yield text[2:]
        if text[:1] == "{" == text[(middle := len(text) // 2)] and text[:middle] == text[middle:]:
            yield text[:middle]
        # A restatement with other spacing.
        if self.fragments and (last := self.fragments[-1]).startswith("{"):
            before = text[: len(text) - len(last)]
            yield last if last.replace(" ", "").startswith(before.replace(" ", "")) else ""
        # Encoded twice.
        if text.startswith('"') and isinstance(inner := json_or_text(text), str):
            yield mend(inner)

    def _as_sent(self) -> str:
        return "".join(self.fragments) + self._half

    def _scan(self) -> None:
        """No fragment is read twice, however often this runs."""
        if not (new := "".join(self.fragments[self._scanned :])):
            return
        self._scanned, self._unscanned_size = len(self.fragments), 0
        self._last = new.rstrip()[-1:] or self._last
        marks, self._open = punctuation(self._open + new.encode())
        self._depth += marks.count(b"{") - marks.count(b"}")


class Settled(NamedTuple):
    draft: Draft
    arguments: str
    is_json: bool


class ToolCalls:
    """The calls of one reply. `offered` has the names of the request's tools."""

    def __init__(self, offered: Collection[str] = ()) -> None:
        self.drafts: list[Draft] = []
        self._offered = offered
        # The key None stands for the call that the last piece went to.
        self._by_key: dict[Hashable, Draft] = {}
        self._by_id: dict[str, Draft] = {}
        # A server that has given one call two ids tells us nothing by its ids.
        self._ids_change = False

    def get(self, key: Hashable) -> Draft | None:
        return self._by_key.get(key)

    def place(self, key: Hashable, id: str, name: str, fragment: str) -> Draft:
        """The call that a piece belongs to."""
        draft = self._by_key.get(key)
        if draft is None or id or name or draft.named_again:
            draft = self._decide(key, mend(id), mend(name), fragment.strip())
        self._by_key[key] = self._by_key[None] = draft
        return draft

    def settled(self) -> list[Settled]:
        """Each call once."""
        calls: dict[Hashable, Settled] = {}
        value = _value if sum(draft.size for draft in self.drafts) <= _MOST_AT_ONCE else str
        for draft, following in zip(self.drafts, [*self.drafts[1:], None], strict=False):
            if not (following and self._was_begun_again(draft, following)):
                call = Settled(draft, *draft.arguments())
                calls.setdefault((self._identity(draft), draft.name, value(call.arguments)), call)
        return list(calls.values())

    @property
    def overhead(self) -> int:
        """About how many bytes it takes to keep track of the calls."""
        return 700 * len(self.drafts) + 200 * (len(self._by_key) + len(self._by_id))

    def _decide(self, key: Hashable, id: str, name: str, fragment: str) -> Draft:
        draft = self._find(key, id, name, fragment)
        if draft is not None and draft.named_again and fragment:
            name, id = name or draft.name, id or draft.given_id
        if draft is None or (name and self._begins_another(draft, key, id, name, fragment)):
            if len(self.drafts) == _MOST_CALLS:
                raise too_many("the reply", _MOST_CALLS, "tool calls")
            # The next turn answers each call by its id, so each needs one of its own.
            own = id if id and id not in self._by_id else f"call_{secrets.token_hex(12)}"
            draft = Draft(len(self.drafts), key, own, id, name)
            self.drafts.append(draft)
        elif name and name != draft.name:
            draft.name = name if name.startswith(draft.name) else draft.name + name
        else:
            draft.named_again = bool(name) and not fragment and draft.is_closed
        if id and not draft.given_id and id not in self._by_id:
            draft.id = draft.given_id = id
        self._ids_change |= bool(id) and id != draft.given_id
        if id:
            self._by_id[id] = draft
        return draft

    def _find(self, key: Hashable, id: str, name: str, fragment: str) -> Draft | None:
        by_key, by_id = self._by_key.get(key), self._by_id.get(id)
        if by_key is not None and (by_id is None or by_key.given_id == id):
            return by_key
        if id or name or (latest := self._by_key.get(None)) is None:
            return by_id
        follows = fragment.startswith("{") and latest.fragments and latest.is_closed
        return None if follows and not latest.is_repeated_by(fragment) else latest

    def _begins_another(
        self, draft: Draft, key: Hashable, id: str, name: str, fragment: str
    ) -> bool:
        has_id = bool(draft.given_id) and not self._ids_change
        new_id = has_id and id not in ("", draft.given_id)
        new_key = key is not None and self._by_key.get(key) is not draft
        opens = fragment.startswith("{")
        if not draft.name:
            return False
        if name != draft.name:
            return new_key or not (draft.is_blank and self._goes_on(draft.name, name, new_id))
        if not fragment:
            return new_id or new_key
        if not opens:
            return False
        if draft.is_blank:
            return new_key or (new_id and is_whole_json(fragment))
        if not draft.is_closed:
            return new_key or (new_id and not draft.may_nest)
        if new_id or new_key or draft.named_again:
            return True
        if draft.is_repeated_by(fragment) or (has_id and draft.known_of(fragment)):
            return False
        if draft.fragments and fragment not in _PLACEHOLDERS:
            return True
        # One of the two is a placeholder, unless this server sends whole calls without ids.
        return not has_id and is_whole_json(fragment)

    def _goes_on(self, start: str, piece: str, new_id: bool) -> bool:
        """Whether `piece` is more of the name that begins with `start`."""
        joined = piece if piece.startswith(start) else start + piece
        fits = any(name.startswith(joined) for name in self._offered)
        return (fits and not new_id) if start in self._offered else (fits or not new_id)

    def _identity(self, draft: Draft) -> Hashable:
        return draft.given_id if draft.given_id and not self._ids_change else (draft.key,)

    def _was_begun_again(self, draft: Draft, following: Draft) -> bool:
        if draft.name != following.name or draft.is_closed:
            return False
        if draft.is_blank:
            return bool(draft.given_id) and draft.given_id == following.given_id
        return following.key in (draft.key, None) and following.text.startswith(draft.text)


def _is_object(text: str) -> bool:
    # Groq says "null" for a call without arguments.
    return text == "null" or (text.lstrip().startswith("{") and is_whole_json(text))


def _value(arguments: str) -> str:
    """The same for two spellings of one value."""
    try:
        return json.dumps(parse_leniently(arguments.strip() or "{}"), sort_keys=True)
    except (Malformed, RecursionError):
        return arguments
