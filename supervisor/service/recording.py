"""What every store does alike: which streams it keeps, their records, and their rows of chunks."""

import logging
import time
from collections.abc import Iterable

import msgspec

from supervisor.chunks import Chunk, End, Gap, Reason, Status, Text, load_chunk, replace
from supervisor.config import JournalConfig
from supervisor.core.records import Phase, StreamRecord
from supervisor.errors import Refused
from supervisor.request import Request
from supervisor.service.store import Record

logger = logging.getLogger("supervisor.journal")

# The share of `limits.memory_bytes` that may wait for a store to work again.
BACKLOG_SHARE = 1 / 8
# Chunks that are encoded at once, and the bytes after which a new row begins.
BATCH = 128
ROW_BYTES = 256 << 10
# The line for an end that its record has whole. An end is often longer than all the rest.
END_AS_RECORDED = b"{}\n"

_decode_lines = msgspec.json.Decoder().decode_lines


def check_storing(request: Request, config: JournalConfig) -> None:
    if request.store and config.store == "none":
        raise Refused("forbidden", 'this daemon stores no content (journal.store = "none")')


def live_record(stream: StreamRecord, config: JournalConfig, known: Record | None) -> Record:
    """What was settled when the store first heard of it comes from the `known` record."""
    store, kept, key, fingerprint = config.store, stream.store, None, None
    if known is not None:
        kept, key, fingerprint = known.kept, known.idempotency_key, known.fingerprint
    elif store == "none" or kept is None:
        kept = store == "all" or (store == "detached" and stream.detached)
    return Record(
        id=stream.id,
        owner=stream.owner,
        idempotency_key=key,
        fingerprint=fingerprint,
        label=stream.label,
        detached=stream.detached,
        created=stream.created,
        state="queued" if stream.phase in (Phase.QUEUED, Phase.WITHDRAWN) else "running",
        kept=kept,
        upstream=stream.upstream,
        model=stream.model,
    )


def ended_record(record: Record, end: End) -> Record:
    # A provider's error can quote the prompt, and a sink's the answer.
    summary = replace(end, detail=None, sink_errors=dict.fromkeys(end.sink_errors, ""))
    return replace(
        record,
        state="ended",
        ended=time.time(),
        upstream=end.upstream,
        model=end.model,
        end=summary,
    )


def stored_request(encoded: bytes) -> Request:
    # Not `parse_object`: it was accepted under the limits of its day.
    return Request.from_json(msgspec.json.decode(encoded))


def interrupted_end(record: Record, seq: int, detail: str) -> End:
    """For a stream that no supervisor will end, and so none will log."""
    logger.warning(
        "stream id=%s owner=%s upstream=%s end=failed/interrupted",
        record.id,
        record.owner,
        record.upstream,
    )
    return unrun_end(record, seq, "failed", "interrupted", detail)


def unrun_end(
    record: Record,
    seq: int,
    status: Status = "cancelled",
    reason: Reason = "client",
    detail: str = "cancelled by its client",
) -> End:
    # One that had been sent and was queued again would have a `retry` in its log.
    is_unsent = record.state == "queued" and record.detached and record.kept and seq == 1
    return End(
        seq=seq,
        status=status,
        reason=reason,
        detail=detail,
        cost=0.0 if is_unsent else None,
        upstream=record.upstream,
        model=record.model,
    )


def load_rows(rows: Iterable[tuple[int, bytes | str]], after: int, end: End | None) -> list[Chunk]:
    """The chunks past `after`, with a gap for what is missing.

    A row is its last `seq` and its lines. Each line is a chunk in JSON, and a text chunk is just
    its string. `end` is the record's. It stands in for `END_AS_RECORDED`, and for an end that is
    not stored at all.
    """
    seq = after if end is None else min(after, end.seq - 1)
    stored: list[Chunk | None] = []
    for last_seq, lines in rows:
        items = _decode_lines(lines)
        stored += [
            Text(number, item) if isinstance(item, str) else (load_chunk(item) if item else end)
            for number, item in enumerate(items, last_seq - len(items) + 1)
            if number > seq
        ]
    batch: list[Chunk] = []
    for chunk in list(filter(None, stored)) or ([] if end is None else [end]):
        if chunk.seq > seq + 1:
            batch.append(Gap(chunk.seq - 1, "not_stored", chunk.seq - 1 - seq))
        batch.append(chunk)
        seq = chunk.seq
    return batch


def text_length(record: Record) -> int:
    key = record.idempotency_key  # Its index has it too.
    return sum(
        len(text or "") for text in (record.label, record.model, key, key, record.fingerprint)
    )


def memory_for(record: Record) -> int:
    """Roughly what Python needs for it."""
    return 1500 + text_length(record)
