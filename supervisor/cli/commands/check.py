"""`check`: what would keep the daemon from starting, and whether its upstreams answer."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
import httpx
import msgspec
import trio

from supervisor import locations
from supervisor.cli import exits, options, wording
from supervisor.cli.outcomes import outcome_of, probe_fields
from supervisor.cli.terminal import note, one_line, print_json, print_text
from supervisor.config import ClusterConfig, Config, load_config, public_url
from supervisor.core.endpoint import Endpoint, Endpoints
from supervisor.daemon.cluster_settings import check_cluster, check_journal
from supervisor.daemon.http_settings import check_http
from supervisor.daemon.trace_settings import read_trace_settings
from supervisor.errors import ConfigError, Refused
from supervisor.opening import open_supervisor
from supervisor.sinks.configured import load_function, state_dir_of

# Seconds: enough for a local server to load its model.
_PROBE_LIMIT = 120


@click.command(epilog=options.examples("streamsup check --config config.toml --probe"))
@options.config
@options.listen_socket
@click.option("--probe", is_flag=True, help="Also send each server a very short prompt.")
@options.as_json
def check(config: Path | None, socket: Path | None, probe: bool, as_json: bool) -> int:
    """Find what would keep the daemon from starting.

    Run it as the daemon's user, with the daemon's environment. It changes no file.
    """
    # Importing a sink would otherwise leave a cache beside it.
    sys.dont_write_bytecode = True
    path = config or locations.find_config()
    probes: dict[str, Any] = {}
    warnings: list[str] = []
    try:
        loaded = load_config(path)
    except ConfigError as error:
        problems = [str(error)]
    else:
        problems = [f"{path}: {problem}" for problem in _problems(_tests(loaded, socket))]
        problems += _problems([_check_traces])
        if not problems and not as_json:
            upstreams, sinks = len(loaded.upstreams), len(loaded.sinks)
            contents = f"{wording.count(upstreams, 'upstream')}, {wording.count(sinks, 'sink')}"
            print_text(f"{one_line(str(path))} is valid: {contents}\n")
        if probe and not problems:
            probes, warnings = trio.run(_probe_all, loaded)

    failed = any(end["status"] != "completed" for end in probes.values())
    if as_json:
        ok = not (problems or failed)
        print_json({"ok": ok, "problems": problems, "warnings": warnings, "probes": probes})
    else:
        for message in problems + warnings:
            note(message)
        for name, end in probes.items():
            print_text(one_line(f"{name}: {_verdict(end)}") + "\n")
    return exits.USAGE if problems else exits.FAILED if failed else exits.OK


def _problems(tests: Iterable[Callable[[], object]]) -> Iterator[str]:
    for test in tests:
        try:
            test()
        except Refused as error:
            yield str(error)


def _tests(config: Config, socket: Path | None) -> Iterator[Callable[[], object]]:
    endpoints, state_dir = Endpoints(config), state_dir_of(config.daemon)
    for name in config.upstreams:
        yield partial(endpoints.__getitem__, name)
    yield partial(_check_socket, socket or config.daemon.socket or locations.default_socket())
    yield partial(_check_writable, "daemon.state_dir", state_dir, directory=True)
    yield partial(check_journal, state_dir, config)
    for name, sink in config.sinks.items():
        if sink.path is None:
            yield partial(load_function, name, sink, state_dir)
        else:
            yield partial(_check_writable, f"sinks.{name}", state_dir / sink.path, directory=False)
    yield partial(check_http, config)
    if config.cluster:
        yield partial(_check_store, config.cluster)


def _check_store(cluster: ClusterConfig) -> None:
    password = check_cluster(cluster)
    # Here, as it needs the optional extra.
    from supervisor.cluster.node import check_store

    trio.run(check_store, cluster, password)


def _check_traces() -> None:
    if read_trace_settings():
        # Here, as it needs the optional extra.
        from supervisor.daemon.traces import read_sdk_settings

        read_sdk_settings()


def _check_socket(path: Path) -> None:
    locations.socket_address(path)
    # One that is there may be systemd's, in a directory that the daemon need not write to.
    if not os.path.lexists(path):
        _check_writable("daemon.socket", path.parent, directory=True)
    elif not path.is_socket():
        raise ConfigError(f"daemon.socket: {path} exists and is not a socket; choose another path")


def _check_writable(key: str, path: Path, *, directory: bool) -> None:
    """The daemon makes what is missing, so the nearest thing that exists is what counts."""
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))
    if nearest.is_dir() != (directory or nearest != path):
        problem = "is a directory" if nearest.is_dir() else "is not a directory"
    elif not os.access(nearest, os.W_OK):
        problem = "is not writable by this user"
    else:
        return
    raise ConfigError(f"{key}: {nearest} {problem}; choose another path")


async def _probe_all(config: Config) -> tuple[dict[str, Any], list[str]]:
    """How each server's probe ended, and any warnings. A replica's name is as in `local[0]`."""
    ends: dict[str, Any] = {}
    endpoints, warnings = Endpoints(config), []

    async def probe(name: str, replica: int, title: str) -> None:
        upstream = config.upstreams[name]
        alone = config.upstreams | {name: attrs.evolve(upstream, url=upstream.urls[replica])}
        fields = {"upstream": name, "fallback": [], "timeouts": {"total": _PROBE_LIMIT}}
        # A sink's file, made by whoever runs the check, could be one that the daemon cannot open.
        async with open_supervisor(attrs.evolve(config, upstreams=alone, sinks={})) as supervisor:
            end = (await outcome_of(supervisor, probe_fields(fields))).end
        timeline = tuple(attrs.evolve(attempt, replica=replica) for attempt in end.timeline)
        ends[title] = msgspec.to_builtins(msgspec.structs.replace(end, timeline=timeline))
        if end.status == "completed" and (url := await _native_url(endpoints[name][replica])):
            warnings.append(
                f"upstreams.{title} is an Ollama behind /v1, where it cuts a long prompt to its"
                f' window without a word; set dialect = "ollama" and url = "{url}"'
            )

    async with trio.open_nursery() as nursery:
        for name, upstream in config.upstreams.items():
            for replica in range(len(upstream.urls)):
                title = f"{name}[{replica}]" if len(upstream.urls) > 1 else name
                ends[title] = None
                nursery.start_soon(probe, name, replica, title)
    return ends, sorted(warnings)


def _verdict(end: dict[str, Any]) -> str:
    if end["status"] != "completed":
        return exits.complaint(end) or ""
    timings = end["timings"]
    took = wording.span(timings["first_token"] or timings["total"])
    return f"{end['model'] or 'it'} answered in {took}"


_IMITATED = ("openai", "openai-responses", "anthropic")
_GREETING = b"Ollama is running"
_LONGEST_PAGE = 100
_GREETING_LIMIT = 5


async def _native_url(endpoint: Endpoint) -> str | None:
    """The URL of its native API, if `endpoint` is an Ollama spoken to in another vendor's dialect.

    Only its own server is asked.
    """
    if endpoint.upstream.dialect not in _IMITATED:
        return None
    url = httpx.URL(public_url(endpoint.url))
    root = url.copy_with(path=re.sub(r"/v1(/.*)?$", "", url.path).rstrip("/") + "/")
    # A proxy in front of it may want the key.
    headers = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    route, page = endpoint.route, b""
    with trio.move_on_after(_GREETING_LIMIT), contextlib.suppress(httpx.HTTPError):
        async with (
            httpx.AsyncClient(verify=route.tls or True, proxy=route.proxy, trust_env=False) as http,
            http.stream("GET", root, headers=headers | endpoint.headers) as response,
        ):
            if int(response.headers.get("content-length", 0)) <= _LONGEST_PAGE:
                page = await response.aread()
    return str(root).rstrip("/") if page.strip() == _GREETING else None
