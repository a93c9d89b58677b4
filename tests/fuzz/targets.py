"""What must hold for any bytes at all. Each target raises if it does not."""

import contextlib
import functools
import json
import random
import re

import msgspec
import trio

from supervisor import Config, Refused, Request
from supervisor.core.endpoint import Endpoints
from supervisor.core.plan import Plan
from supervisor.request import parse_object
from supervisor.wire.failures import Failure, http_failure
from supervisor.wire.framing import NdjsonFramer, SseFramer
from tests.fuzz import doors, files, peers
from tests.harness.streams import BASES, upstream
from tests.net.test_parser import SEEDS, check_requests
from tests.wire.reading import read, split
from tests.wire.samples import JSON, SAMPLES, dump, says
from tests.wire.test_properties import check_chunks

ENDPOINTS = Endpoints(
    Config(upstreams={name: upstream(dialect=name) for name in BASES}, default="openai")
)

TOOL_LOOP = {
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Hi"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            ],
        },
        {
            "role": "assistant",
            "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}],
            "opaque": [{"upstream": name, "data": {"item": {"type": "x"}}} for name in BASES],
        },
        {"role": "tool", "tool_call_id": "a", "content": "1"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "tool_choice": "auto",
    "schema": {"type": "object"},
    "params": {"max_tokens": 5, "stop": ["x"], "reasoning_effort": "low", "temperature": 1},
    "timeouts": {"idle": "5m"},
}


def framer(make, data):
    def events(pieces):
        cutter = make(1 << 20)
        return [event for piece in pieces for event in cutter.feed(piece)] + cutter.close()

    assert events(split(data, random.Random(len(data)))) == events([data])
    # As they come from a model, an event to a read.
    assert events(re.split(rb"(?<=\n\n)", data)) == events([data])


def dialect(name, data):
    for content_type in ("text/event-stream", "application/json"):
        whole = read(name, data, content_type=content_type, raw=True)
        check_chunks(whole)
        pieces = split(data, random.Random(len(data)))
        cut = read(name, pieces, content_type=content_type, raw=True)
        assert cut.fingerprint() == whole.fingerprint()


def error_body(data):
    failure = http_failure(429, {"retry-after": data[:40].decode("latin-1")}, data)
    assert isinstance(failure, Failure) and failure.detail.encode()
    assert failure.wait is None or failure.wait >= 0


def request(data):
    for name in BASES:
        with contextlib.suppress(Refused):
            asked = Request.from_json(parse_object(data) | {"upstream": name})
            plan = Plan(asked, ENDPOINTS, owner="a", detached=False, recover="fail", created=0)
            assert trio.run(plan.prepare, name).http_request(None, {}).url.host == "mock"
            assert Request.from_json(parse_object(msgspec.json.encode(asked.to_json()))) == asked


def dialect_seeds(name):
    sample = SAMPLES[name]
    return [sample.tool_turn + says(name, "é", "b"), *[dump(sample.whole)] * (name in JSON)]


# Each target, with the inputs to start from.
TARGETS = {
    "sse-framer": (functools.partial(framer, SseFramer), dialect_seeds("anthropic")),
    "ndjson-framer": (functools.partial(framer, NdjsonFramer), dialect_seeds("ollama")),
    **{name: (functools.partial(dialect, name), dialect_seeds(name)) for name in BASES},
    "http-request": (check_requests, SEEDS),
    **{
        f"{door}-request": (functools.partial(doors.request, door), [json.dumps(seed).encode()])
        for door, seed in doors.REQUESTS.items()
    },
    **{
        f"{door}-relay": (
            functools.partial(doors.reply, door),
            dialect_seeds(format.request.dialect),
        )
        for door, format in doors.FORMATS.items()
    },
    "error-body": (error_body, [b'{"error":{"code":"x","details":[{"retryDelay":"4s"}]}}']),
    "request": (request, [json.dumps(TOOL_LOOP).encode(), b'{"prompt":"Hi","model":"m"}']),
    "long-texts": (doors.long_texts, [b'{"text": "@\\\\","item":{"arguments":"\\"@","id":"@"}}']),
    "http-response": (peers.http_response, peers.RESPONSES),
    "daemon-replies": (peers.daemon_replies, [peers.REPLIES]),
    "door-settings": (peers.door_settings, [peers.SETTINGS]),
    "schema-check": (peers.schema_check, [peers.CHECKED]),
    "token-count": (peers.token_count, [b'{"input_tokens":5}']),
    "config": (files.config, [files.CONFIG]),
    **{name: (functools.partial(files.rows, name), seeds) for name, seeds in files.ROWS.items()},
    "xlsx": (files.sheet, [files.sheet_seed()]),
    "batch-results": (files.results, [files.results_seed()]),
    "mock-script": (files.script, [files.SCRIPT]),
}
