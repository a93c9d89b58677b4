"""Reading records and rows of chunks from the store."""

from typing import Any, NamedTuple

import msgspec

from supervisor.chunks import Chunk, End, replace
from supervisor.cluster.link import Argument, Link, Script
from supervisor.service.recording import load_rows
from supervisor.service.store import Record

_ROWS = Script("streams", "rows")

decode_record = msgspec.json.Decoder(Record).decode


class StoredPage(NamedTuple):
    """Some chunks; whether their stream has ended, and the last `seq` that the store has of it."""

    chunks: list[Chunk]
    has_ended: bool
    seq: int


def load_records(found: list[Any]) -> list[Record]:
    """Whether an ended stream still has its content is kept beside its record."""
    records = []
    for encoded, size in found:
        record = decode_record(encoded)
        records.append(
            replace(record, kept=bool(size), bytes=int(size or 0)) if record.end else record
        )
    return records


async def read_records(link: Link, script: Script, *args: Argument) -> list[Record]:
    return load_records(await link.run(script, *args))


async def read_page(link: Link, id: str, after: int, *watcher: str) -> StoredPage | None:
    """None if there is no such stream. A `watcher` is a node that is to be sent later rows."""
    if (reply := await link.run(_ROWS, id, after, *watcher)) is None:
        return None
    rows, record, seq = reply
    end: End | None = record and decode_record(record).end
    return StoredPage(load_rows(rows, after, end), end is not None, seq)
