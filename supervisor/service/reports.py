"""The questions that the socket and the HTTP door both answer: status, list, show and usage."""

import time
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import attrs
import msgspec
import trio

from supervisor.errors import BadRequest, Refused
from supervisor.service.callers import KEY_PREFIX
from supervisor.service.store import NodeStatus
from supervisor.service.streams import StreamService
from supervisor.structure import checked, parse_duration, structure
from supervisor.wire.formats.texts import LongTexts

T = TypeVar("T")

Reply = dict[str, Any]

# Other tasks get a turn between listing so many and encoding them.
_MANY_STREAMS = 500


# For a class that `arguments` makes.
operation_arguments = attrs.frozen(field_transformer=checked, slots=False, eq=False, repr=False)


def between(low: int, high: int, default: int | None) -> Any:
    check = attrs.validators.and_(attrs.validators.ge(low), attrs.validators.le(high))
    return attrs.field(default=default, validator=attrs.validators.optional(check))


def arguments(fields: dict[str, Any], shape: type[T]) -> T:
    try:
        return structure(fields, shape)
    except ValueError as error:
        raise BadRequest(str(error)) from None


@operation_arguments
class _Status:
    limit: int = between(0, 10_000, 1000)
    search: str = attrs.field(default="", validator=attrs.validators.max_len(256))


@operation_arguments
class _List:
    limit: int = between(1, 1000, 50)
    before: int | None = between(0, 2**62, None)


@operation_arguments
class _Show:
    id: str | None = None
    content: bool = True


@operation_arguments
class _Usage:
    by: Literal["user", "upstream", "model", "label"] = "upstream"
    since: float = attrs.field(default=30 * 86400, converter=parse_duration)
    after: str | None = None
    every: int | None = between(1, 2**31, None)


class Reports(msgspec.Struct, frozen=True):
    """For `owner`, who sees what `viewer` does. Methods take a question's `fields` as they came,
    and raise `Refused`."""

    _service: StreamService
    _owner: str
    _viewer: str | None

    async def status(self, fields: dict[str, Any]) -> Reply:
        query, supervisor = arguments(fields, _Status), self._service.supervisor
        found = supervisor.statistics(limit=query.limit, owner=self._viewer, search=query.search)
        if len(found.streams) > _MANY_STREAMS:
            await trio.lowlevel.checkpoint()
        nodes: Sequence[NodeStatus] = ()
        # A key may be an outsider's.
        is_outsider = self._viewer is not None and self._viewer.startswith(KEY_PREFIX)
        if peers := self._service.store.peers:
            found, nodes = await peers.statistics(found, query.limit, self._viewer, query.search)
        problem = peers.trouble if peers and not is_outsider else self._service.store.problem
        return {
            "type": "status",
            "owner": self._owner,
            "admin": self._viewer is None,
            "draining": supervisor.draining,
            "problems": [problem] if problem else [],
            "nodes": () if is_outsider else nodes,
            **attrs.asdict(found, recurse=False),
        }

    async def list(self, fields: dict[str, Any]) -> Reply:
        page = arguments(fields, _List)
        records, cursor = await self._service.store.page(self._viewer, page.before, page.limit)
        return {"type": "list", "streams": records, "next": cursor}

    async def show(self, fields: dict[str, Any], texts: LongTexts) -> Reply:
        query, service = arguments(fields, _Show), self._service
        id = await service.latest(self._owner) if query.id is None else query.id
        stream = await service.find(id, self._viewer)
        progress = None if stream.end else service.supervisor.progress(stream.id)
        if not (stream.end or progress):
            if peers := service.store.peers:
                progress = await peers.progress(stream)
            elif service.store.problem:
                # It is over, and its record would say that it is not.
                raise Refused("storage", service.store.problem)
        shown = await service.describe(stream, texts) if query.content else {}
        record = msgspec.structs.asdict(stream)
        return {"type": "stream", **record, "progress": progress, **shown}

    async def usage(self, fields: dict[str, Any]) -> Reply:
        query, service = arguments(fields, _Usage), self._service
        since = time.time() - query.since
        groups = await service.store.usage(self._viewer, query.by, since, query.after, query.every)
        budgets = service.accounts.budgets(self._viewer)
        return {"type": "usage", "by": query.by, "groups": groups, "budgets": budgets}
