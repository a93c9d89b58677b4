"""What a request means under a config: where it may go, and what each upstream is told."""

import functools
import hashlib
import math
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import msgspec
import trio
from msgspec.structs import replace

from supervisor.config import Config
from supervisor.core.endpoint import Endpoint, Endpoints, redact
from supervisor.core.health import Replica
from supervisor.core.prepared import NO_PREFILL, Prefill, PreparedRequest
from supervisor.core.prices import Tariff, cost_of, guess_tokens
from supervisor.core.records import Allowance
from supervisor.core.scheduler import Demand, Target, roughly
from supervisor.errors import BadRequest, Refused
from supervisor.net.exchange import check_header
from supervisor.request import Message, Recover, Request
from supervisor.structure import Invalid, unknown
from supervisor.wire.choosers import field_that_chooses
from supervisor.wire.dialect import Call, Post
from supervisor.wire.hints import phrase, shaping_params
from supervisor.wire.output import Expected
from supervisor.wire.tap import Tap

if TYPE_CHECKING:
    from supervisor.wire.native import NativeRequest

_ONLY_FOR_STREAMS = dict.fromkeys(("first_token", "idle", "stall", "think"), math.inf)

# A request with more commas than this is translated in a thread, as that can take seconds.
_MANY_VALUES = 5000
_LONG_PROMPT = 16 * 1024

_MOST_DROPPED = 32

# The answer that a budget keeps room for. A longer one is charged as it grows.
_RESERVED_TOKENS = 4096

_USUAL_REPETITION = 4096
_MAY_NOT_CHOOSE = (
    "a key with a budget or with only some models may not set this, as it could get round them"
)
_TIME_IS_UP = "My time for thinking is up, so I will now answer with what I have."


class Plan:
    """Owns one request, as bytes: where it may go, and its translation for each upstream.

    Raises `Refused` if the request cannot be served as it stands.
    """

    __slots__ = (
        "_encoded", "_endpoints", "_is_trimmed", "_key", "_longest_wait", "_model", "_native",
        "_prepared", "_prompt", "_refusing", "_secrets", "allowance", "checks_schema",
        "class_schema", "config", "conversation", "created", "detached", "extra_size", "first",
        "handover", "label", "max_outage", "own_limits", "owner", "queue_limit", "recover", "route",
        "scope", "size", "spare", "store", "tap", "total_limit",
    )  # fmt: skip

    def __init__(
        self,
        request: Request,
        endpoints: Endpoints,
        *,
        owner: str | None,
        detached: bool,
        recover: Recover,
        created: float,
        allowance: Allowance | None = None,
    ) -> None:
        self.config = config = endpoints.config
        self._encoded = _encode(request, config.limits.request_bytes)
        # Its bytes, and the most that it takes beyond those until `trim`.
        self.size = self.spare = len(self._encoded)
        self._is_trimmed = False
        self._prompt: str | None = None
        if owner is None and len(request.prompt or "") > _LONG_PROMPT:
            # The caller is in this process and has the text already, so it is shared, not copied.
            self._prompt, self.spare = request.prompt, max(self.size, sys.getsizeof(request.prompt))
            self._encoded = msgspec.json.encode(request.to_json() | {"prompt": ""})
        self.owner, self.detached, self.created = owner, detached, created
        self.label, self.store = request.label, request.store
        self.recover = request.recover or recover
        self.checks_schema = request.schema is not None and request.check_schema is not False
        self.class_schema = request.class_schema
        # Of a request that came in a door's own format.
        self._native: type[NativeRequest] | None = None
        self.tap: Tap | None = None
        if _is_native(request):
            self._native, self.tap = type(request), request.tap
            self.tap.request = self.encoded

        self.first = config.default_upstream if request.upstream is None else request.upstream
        for name in (self.first, *(request.fallback or ())):
            if name not in config.upstreams:
                raise Refused("unknown_upstream", unknown("upstream", name, config.upstreams))
        upstream = config.upstreams[self.first]
        fallback = upstream.fallback if request.fallback is None else request.fallback
        self.route = tuple(dict.fromkeys((self.first, *fallback)))
        # An empty list asks that the prompt go nowhere else.
        self.handover = None if request.fallback == () else upstream.on_think_timeout
        for name in filter(None, (*self.route[1:], self.handover)):
            endpoints[name]

        self.own_limits = request.timeouts.chosen()
        configured = endpoints[self.first][0].limits
        limits = configured | self.own_limits
        self.queue_limit = math.inf if detached else limits["queue"]
        self.queue_limit = self.own_limits.get("queue", self.queue_limit)
        self.total_limit = min(limits["total"], math.inf if owner is None else configured["total"])
        usual_wait = config.retry.max_outage if detached else 0.0
        self.max_outage = usual_wait if request.max_outage is None else request.max_outage
        self._longest_wait = roughly(min(limits["think"], self.total_limit))
        self.conversation = _conversation(request, owner, self.route, config)

        self._endpoints = endpoints
        self._key, self._model = request.api_key, request.model or upstream.model
        self._secrets: list[frozenset[str]] = []
        self._prepared: dict[str, PreparedRequest] = {}
        # The bytes of its translations for fallbacks.
        self.extra_size = 0
        self.allowance = allowance
        if allowance is not None:
            self._keep_within(allowance, asked=(self.first, *(request.fallback or ())))
        # Why it cannot go to each of these upstreams.
        self._refusing: dict[str, str] = {}
        # A 429 for a model or key that the request chose holds only those that choose the same.
        is_own = self._key is not None or self.has_own_model
        self.scope = (self.first, _digest(self._model, self._key)) if is_own else None

    @property
    def encoded(self) -> bytes:
        """The request as JSON, with no key."""
        # Read once, as a translation's thread may be here too.
        if (prompt := self._prompt) is not None:
            fields = msgspec.json.decode(self._encoded, type=dict[str, msgspec.Raw])
            self._encoded = msgspec.json.encode({**fields, "prompt": prompt})
            self._prompt = None
        return self._encoded

    @property
    def total_was_lowered(self) -> bool:
        return self.total_limit < self.own_limits.get("total", 0)

    @property
    def has_own_model(self) -> bool:
        return self._model != self.config.upstreams[self.first].model

    def target(self, name: str) -> Target:
        return Target(name, self.config.upstreams[name].urls)

    def may_go_to(self, name: str) -> bool:
        """False once it is known that `name` cannot express the request, or is not allowed."""
        return name not in self._refusing

    def rule_out(self, name: str, why: str) -> None:
        self._refusing[name] = why

    def why_not(self, name: str) -> str:
        return self._refusing[name]

    def demand(self, names: tuple[str, ...], excluded: frozenset[Replica] = frozenset()) -> Demand:
        targets = tuple(map(self.target, filter(self.may_go_to, names)))
        return Demand(targets, self.max_outage, self._longest_wait, self.scope, excluded)

    def model_at(self, name: str) -> str | None:
        return self._model if name == self.first else self.config.upstreams[name].model

    def tariff_at(self, name: str) -> Tariff | None:
        """The one that its translation has, or else the usual one."""
        if known := self._prepared.get(name):
            return known.tariff
        return self._endpoints[name][0].prices.tariff(self.model_at(name), {})

    def expected_cost(self) -> float:
        """Of an attempt with a fairly long answer, at the dearest upstream that it may go to."""
        first = self._prepared[self.first]
        most = cost_of(first.tariff, first.guessed_tokens, _RESERVED_TOKENS)
        for name in filter(None, (*self.route[1:], self.handover)):
            most = max(most, cost_of(self.tariff_at(name), first.guessed_tokens, _RESERVED_TOKENS))
        return most

    async def prepare(
        self,
        name: str,
        prefill: Prefill = NO_PREFILL,
        replica: int = 0,
        request: Request | None = None,
    ) -> PreparedRequest:
        """The request for upstream `name`: to answer, or to carry on from `prefill`.

        This is a checkpoint only for a large request that has not been translated yet.
        """
        endpoint, known = self._endpoints[name][replica], self._prepared.get(name)
        if endpoint.secrets not in self._secrets:
            self._secrets.append(endpoint.secrets)
        if self.allowance and self.allowance.has_changed:
            if objection := self._objection(self.allowance, name, self.tariff_at(name)):
                raise Refused("forbidden", objection)
            # Its fields are checked as it is translated.
            self._refusing.pop(name, None)
        elif known and known.prefill == prefill and (same := known.moved_to(endpoint)):
            return same
        if self._encoded.count(b",") > _MANY_VALUES:
            translate = functools.partial(self._translate, request, endpoint, prefill)
            turn = self._endpoints.translating
            known = await trio.to_thread.run_sync(translate, limiter=turn, abandon_on_cancel=True)
            # A reload may have come meanwhile.
            if self.allowance and (why := self._objection(self.allowance, name, known.tariff)):
                raise Refused("forbidden", why)
        else:
            known = self._translate(request, endpoint, prefill)
        if self._is_trimmed or name != self.first:
            known = msgspec.structs.replace(known, body=_trimmed(known.body))
        self._prepared[name] = known
        if name != self.first:
            self.extra_size = sum(len(r.body) for n, r in self._prepared.items() if n != self.first)
        return known

    async def try_prepare(
        self, name: str, prefill: Prefill, replica: int = 0
    ) -> PreparedRequest | None:
        """None, and `name` is ruled out, if it cannot express the request or is not allowed."""
        if prefill.text and not self.config.upstreams[name].prefill:
            return None
        try:
            return await self.prepare(name, prefill, replica)
        except Refused as error:
            self._refusing[name] = error.message
            return None

    def trim(self) -> None:
        """Give back the room to grow that msgspec leaves in JSON, which is half as much again."""
        if self._is_trimmed:
            return
        self._encoded, self._is_trimmed = _trimmed(self.encoded), True
        if self.tap:
            self.tap.request = self.encoded
        first = self._prepared[self.first]
        self._prepared[self.first] = msgspec.structs.replace(first, body=_trimmed(first.body))

    def redact(self, text: str) -> str:
        return redact(text, {self._key or ""}.union(*self._secrets))

    def shown_request(self) -> Request:
        request = self._decode()
        return request.shown() if _is_native(request) else request

    def _decode(self) -> Request:
        if self._native is not None:
            return self._native.decode(self.encoded)
        return Request.from_json(msgspec.json.decode(self.encoded))

    def _keep_within(self, allowance: Allowance, asked: tuple[str, ...]) -> None:
        """Refuse an upstream that was `asked` for and is not allowed, and pass over any other.

        Every retry, hand-over and hedge goes to one of `route` or to `handover`.
        """
        first = self.tariff_at(self.first)
        for name in (*self.route, self.handover) if self.handover else self.route:
            tariff = first if name == self.first else self.tariff_at(name)
            if objection := self._objection(allowance, name, tariff):
                if name in asked:
                    raise Refused("forbidden", objection)
                self.route = tuple(other for other in self.route if other != name)
                self.handover = None if name == self.handover else self.handover
        allowance.admit(first)

    def _objection(self, allowance: Allowance, name: str, tariff: Tariff | None) -> str | None:
        return allowance.objection(name, self.config.upstreams[name], self.model_at(name), tariff)

    def _translate(
        self, request: Request | None, endpoint: Endpoint, prefill: Prefill
    ) -> PreparedRequest:
        request, name, upstream = request or self._decode(), endpoint.name, endpoint.upstream
        is_same_format = self._native is not None and self._native.dialect == upstream.dialect
        try:
            call, post = self._phrase(request, endpoint, prefill, is_same_format)
        except Invalid as error:
            raise BadRequest(str(error)) from None
        if (allowance := self.allowance) and not allowance.may_use_any_model(name):
            # A null param is no longer in the body, and has taken a field out.
            fields = (request.params if name == self.first else {}) | post.body
            if field := field_that_chooses(fields, upstream.params, allowance.has_budget):
                raise Refused("forbidden", f"{field}: {_MAY_NOT_CHOOSE}")
        tags, body = call.think_tags, msgspec.json.encode(post.body)
        repetition = request.repetition or upstream.repetition or _USUAL_REPETITION
        limits = endpoint.limits | self.own_limits if self.own_limits else endpoint.limits
        return PreparedRequest(
            endpoint=endpoint,
            model=call.model,
            url=post.url,
            headers=post.headers,
            body=body,
            guess=guess_tokens(body) if allowance and allowance.has_budget else 0,
            prefill=prefill,
            expected=Expected(
                upstream=name,
                url=endpoint.url,
                tags=tags,
                thoughts=call.thoughts,
                echo=post.echo if prefill.text else None,
                tools=call.tool_names(),
                may_be_empty=call.allows_no_answer(),
                has_stop=call.has_stop(),
            ),
            limits=limits if upstream.stream else limits | _ONLY_FOR_STREAMS,
            streams=upstream.stream,
            event_limit=self.config.limits.event_bytes,
            raw=request.raw,
            dropped=post.dropped,
            tariff=endpoint.prices.tariff(call.model, post.body),
            keeps_events=(
                is_same_format
                and bool(self.tap and self.tap.wants_events)
                and prefill == NO_PREFILL
                # Only the chat format's events are mended where the text has tags in it.
                and (not tags or upstream.dialect == "openai")
            ),
            repetition=None if repetition == "off" else repetition,
        )

    def _phrase(
        self, request: Request, endpoint: Endpoint, prefill: Prefill, is_same_format: bool
    ) -> tuple[Call, Post]:
        upstream, dialect = endpoint.upstream, endpoint.dialect
        is_for_another_model = endpoint.name != self.first
        lost: tuple[str, ...] = ()
        if _is_native(request):
            if is_same_format and prefill == NO_PREFILL:
                call = self._call(request, endpoint, prefill)
                if passed := request.passed(dialect, call, endpoint.name, upstream):
                    return passed
            is_for_another_model |= not request.has_portable_params
            request, lost = request.translated(upstream.dialect)
        call = self._call(request, endpoint, prefill)
        call, post = phrase(
            dialect, call, upstream.params, upstream.drop_params, is_fallback=is_for_another_model
        )
        if lost:
            post = replace(post, dropped=tuple(sorted({*post.dropped, *lost}))[:_MOST_DROPPED])
        return call, post

    def _call(self, request: Request, endpoint: Endpoint, prefill: Prefill) -> Call:
        name, upstream, is_first = endpoint.name, endpoint.upstream, endpoint.name == self.first
        asked = request.params if is_first else shaping_params(request.params)
        if name == self.handover and not is_first:
            # It is there to think less.
            asked.pop("reasoning_effort", None)
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages = request.messages or [{"role": "user", "content": request.prompt}]
        if prefill.thoughts and messages[-1]["role"] == "assistant":
            raise BadRequest("the request has begun the answer, so no think block can come first")
        tags = upstream.reasoning_tags
        tags = endpoint.dialect.reasoning_tags if tags is None else tags
        return Call(
            url=endpoint.url,
            messages=system + [_with_own_state(message, name) for message in messages],
            prompt=request.prompt,
            model=self.model_at(name),
            key=(is_first and self._key) or endpoint.key,
            tools=request.tools or None,
            tool_choice=request.tool_choice,
            schema=cast("dict[str, Any] | None", request.schema),
            params=asked,
            stream=upstream.stream,
            prefill=prefill.text,
            thoughts=prefill.thoughts and f"{prefill.thoughts.strip()}\n\n{_TIME_IS_UP}",
            think_tags=tags,
            prefill_style=upstream.prefill,
        )


def _conversation(
    request: Request, owner: str | None, route: tuple[str, ...], config: Config
) -> Hashable:
    """The same in every turn of a conversation, as far as its opening tells."""
    if _is_native(request):
        # It takes some finding, and matters only for choosing a replica.
        has_replicas = any(len(config.upstreams[name].urls) > 1 for name in route)
        return hash((owner, request.opening() if has_replicas else None))
    if request.messages is None:
        return hash((owner, request.prompt))
    contents = (m.get("content") for m in request.messages if m["role"] == "user")
    opening = next(contents, None)
    return hash((owner, opening if isinstance(opening, str) else msgspec.json.encode(opening)))


def _with_own_state(message: Message, upstream: str) -> Message:
    """`message` without any provider state but that which `upstream` itself issued."""
    if "opaque" not in message:
        return message
    stripped: dict[str, Any] = {k: v for k, v in message.items() if k != "opaque"}
    if own := [s["data"] for s in message["opaque"] or () if s.get("upstream") == upstream]:
        stripped["opaque"] = own
    return stripped


def _encode(request: Request, limit: int) -> bytes:
    try:
        if request.api_key:
            check_header("api_key", request.api_key)
        encoded = msgspec.json.encode(request.to_json())
    except UnicodeEncodeError:
        raise BadRequest("the request has text that is not valid Unicode") from None
    except ValueError as error:
        raise BadRequest(str(error)) from None
    if len(encoded) > limit:
        raise Refused("too_large", f"the request is larger than limits.request_bytes ({limit})")
    return encoded


def _trimmed(encoded: bytes) -> bytes:
    return bytes(memoryview(encoded))


def _is_native(request: Request) -> TypeGuard["NativeRequest"]:
    """Without `isinstance`, so that a program with no door need not load that class."""
    return hasattr(request, "tap")


def _digest(model: str | None, key: str | None) -> str:
    """The same in every process, as the nodes of a cluster compare them."""
    return hashlib.blake2b(repr((model, key)).encode(), digest_size=8).hexdigest()
