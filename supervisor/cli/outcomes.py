"""Whole requests whose every failure is a value, for commands that send many."""

from typing import cast

from supervisor.chunks import End, Reason
from supervisor.cli.requests import Fields
from supervisor.control.client import Client
from supervisor.core.supervisor import Supervisor
from supervisor.errors import DaemonUnavailable, Refused
from supervisor.request import Request
from supervisor.result import Result, StreamError

# The lowest limit that every provider takes.
_PROBE_TOKENS = 16


async def outcome_of(runner: Supervisor | Client, fields: Fields) -> Result:
    try:
        return await runner.complete(Request.from_json(fields))
    except StreamError as error:
        return error.result
    except Refused as error:
        return unsent(error.code, error.message)
    except DaemonUnavailable as error:
        return unsent("interrupted", str(error))


def unsent(reason: str, detail: str) -> Result:
    """The result of a request that never became a stream, and so has no stream's `reason`."""
    return Result(end=End(seq=1, status="failed", reason=cast(Reason, reason), detail=detail))


def probe_fields(fields: Fields) -> Fields:
    """The smallest request that goes where one with `fields` would."""
    params = fields.get("params", {}) | {"max_tokens": _PROBE_TOKENS}
    return fields | {"prompt": "Say OK.", "params": params, "store": False}
