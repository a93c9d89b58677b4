"""The connections to Valkey. Its client blocks, so each call is made in a worker thread."""

import contextlib
import hashlib
import importlib.resources
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
import trio
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel

from supervisor.config import ClusterConfig, public_url
from supervisor.errors import ConfigError, Refused

T = TypeVar("T")

Argument = bytes | str | int | float

_CALLS_AT_ONCE = 8
_MESSAGES_AT_ONCE = 256
_SENTINEL_PORT = 26379

# Any client may be told these, so they do not say where the store is.
AWAY = "cannot use the store; the daemon's log says why"
FULL = "the store is full (maxmemory)"


class StoreFull(Refused):
    """Unlike with any other failure, the call is known not to have run."""


class Script:
    """One function of a file in `lua/`. If it `needs_room`, a store that is full refuses it."""

    def __init__(self, file: str, function: str, *, needs_room: bool = False) -> None:
        folder = importlib.resources.files(__package__) / "lua"
        parts = [(folder / f"{name}.lua").read_text() for name in ("common", file)]
        flags = "" if needs_room else " flags=allow-oom"
        self.source = "\n".join([f"#!lua{flags}", *parts, f"return {function}(unpack(ARGV))"])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


Invocation = tuple[Script, Sequence[Argument]]


class Link:
    """Calls raise `Refused`. One that fails or is cancelled may have run, or may run yet.

    `problem` says why the store is away. Until a `probe` succeeds, other calls then fail at once.
    Only the `__cause__` of an error from `run` or `run_all` names the store's address.
    """

    def __init__(self, config: ClusterConfig, password: str | None) -> None:
        self.prefix = f"{{{config.name}}}:"
        self.url = public_url(config.url)
        self.problem: str | None = None
        self.timeout = max(1.0, config.lease / 4)
        self._client, self._sentinels = _make_client(config, password, self.timeout)
        self._turns = trio.CapacityLimiter(_CALLS_AT_ONCE)
        self._inbox: Any = None

    async def run(self, script: Script, *args: Argument) -> Any:
        return await self._call(lambda: self._evaluate(script, args))

    async def run_all(self, invocations: Sequence[Invocation]) -> list[Any]:
        """In one round trip. A script that fails has a `Refused` in the place of its reply."""

        def run() -> list[Any]:
            pipeline = self._client.pipeline(transaction=False)
            for script, args in invocations:
                pipeline.evalsha(script.sha, 1, self.prefix, *args)
            replies = pipeline.execute(raise_on_error=False)
            for n, reply in enumerate(replies):
                if isinstance(reply, redis.exceptions.NoScriptError):
                    replies[n] = self._evaluate(*invocations[n])
                elif isinstance(reply, redis.exceptions.ReadOnlyError):
                    raise reply
                elif isinstance(reply, Exception):
                    replies[n] = _for_clients(self._refusal(reply))
            return replies

        return await self._call(run)

    async def probe(self, script: Script, *args: Argument) -> Any:
        """As `run`, but it waits for no turn, and is tried even while the store is away."""
        try:
            reply = await self._in_thread(lambda: self._evaluate(script, args))
        except Refused as error:
            self.problem = str(error)
            raise
        self.problem = None
        return reply

    async def check(self) -> None:
        """Raise `ConfigError` if the server is not one to keep a cluster in."""
        info: Any = await self._in_thread(self._client.info)
        if int(str(info["redis_version"]).partition(".")[0]) < 7 or info.get("cluster_enabled"):
            raise ConfigError(f"cluster.url: {self.url} must be one Valkey, or Redis 7 or later")
        if complaint := self._complaint_about(info.get("maxmemory_policy")):
            raise ConfigError(complaint)
        # A script that was refused this would stop half-way.
        await self._in_thread(lambda: self._client.memory_usage(self.prefix))

    def warning_in(self, memory: bytes) -> str | None:
        """What is wrong with a store that answers, going by its `INFO memory`."""
        info = dict(line.partition(":")[::2] for line in memory.decode().splitlines())
        used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
        full = FULL if 0 < int(info["maxmemory"]) < used else None
        return self._complaint_about(info["maxmemory_policy"]) or full

    async def subscribe(self, channel: str) -> None:
        """Start to listen afresh."""
        self._close_inbox()
        inbox = self._inbox = self._client.pubsub()

        def subscribe() -> None:
            inbox.subscribe(self.prefix + channel)
            if inbox.get_message(timeout=self.timeout) is None:
                raise redis.TimeoutError("it did not answer")

        await self._in_thread(subscribe)

    async def receive(self, patience: float) -> list[bytes]:
        """The next messages, or none after `patience` seconds."""
        inbox = self._inbox

        def receive() -> list[bytes]:
            found: list[bytes] = []
            while len(found) < _MESSAGES_AT_ONCE and (
                message := inbox.get_message(timeout=0 if found else patience)
            ):
                if message["type"] != "message":
                    raise redis.ConnectionError("it connected again, and may have missed some")
                found.append(message["data"])
            return found

        return await self._in_thread(receive)

    def close(self) -> None:
        self._close_inbox()
        for client in (self._client, *self._sentinels):
            client.connection_pool.disconnect()

    def _complaint_about(self, policy: str) -> str | None:
        if policy == "noeviction":
            return None
        return (
            f"cluster.url: {self.url} would drop streams when it is full, as its"
            f" maxmemory-policy is {policy}; set that to noeviction"
        )

    def _close_inbox(self) -> None:
        if self._inbox is not None:
            with contextlib.suppress(redis.RedisError):
                self._inbox.close()

    def _evaluate(self, script: Script, args: Sequence[Argument]) -> Any:
        try:
            return self._client.evalsha(script.sha, 1, self.prefix, *args)
        except redis.exceptions.NoScriptError:
            return self._client.eval(script.source, 1, self.prefix, *args)

    async def _call(self, function: Callable[[], T]) -> T:
        async with self._turns:
            if self.problem is not None:
                raise Refused("storage", AWAY)
            try:
                return await self._in_thread(function)
            except Refused as error:
                raise _for_clients(error) from error

    async def _in_thread(self, function: Callable[[], T]) -> T:
        try:
            # Trio's own limiter is shared with name lookups, which could hold up a heartbeat.
            turn = trio.CapacityLimiter(1)
            return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=turn)
        except (redis.RedisError, OSError) as error:
            raise self._refusal(error) from None

    def _refusal(self, error: Exception) -> Refused:
        if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
            return ConfigError(f"cluster: {self.url} does not let this user in: {error}")
        if isinstance(error, redis.exceptions.OutOfMemoryError):
            return StoreFull("storage", FULL)
        # Sentinel's error quotes its clients, with all their settings.
        why = str(error).partition(" : ")[0]
        return Refused("storage", f"cannot use the store at {self.url}: {why}")


def _for_clients(error: Refused) -> Refused:
    told = StoreFull("storage", FULL) if isinstance(error, StoreFull) else Refused("storage", AWAY)
    told.__cause__ = error
    return told


def _make_client(
    config: ClusterConfig, password: str | None, timeout: float
) -> tuple[redis.Redis, list[redis.Redis]]:
    """The client, and those that it has for the sentinels. None has connected yet."""
    address: dict[str, Any] = parse_url(config.url)  # type: ignore[no-untyped-call]
    login = {"username": address.pop("username", None), "password": address.pop("password", None)}
    login["password"] = password or login["password"]
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
    }
    if config.url.startswith("rediss:"):
        options |= {"ssl": True, "ssl_ca_certs": config.ca_file and str(config.ca_file)}
    db = address.get("db", 0)
    if not config.sentinels:
        place = {name: address[name] for name in ("host", "port") if name in address}
        path = address.get("path")
        return redis.Redis(**place, unix_socket_path=path, db=db, **login, **options), []
    places = [urlsplit(f"//{sentinel}") for sentinel in config.sentinels]
    sentinel = Sentinel(
        [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places],
        sentinel_kwargs=options | (login if config.sentinel_login else {}),
    )
    # Not its `hostname`, which is in lower case.
    primary = urlsplit(config.url).netloc.rpartition("@")[2]
    return sentinel.master_for(primary, db=db, **login, **options), sentinel.sentinels
