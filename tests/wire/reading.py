"""Runs bytes through a decoder the way an attempt does."""

import itertools
import random
import re
from collections.abc import Iterable

import attrs

from supervisor.chunks import Chunk, End, Opaque, encode_lines, unpack
from supervisor.result import Result
from supervisor.wire.dialect import Decoder
from supervisor.wire.dialects import dialect_named
from supervisor.wire.failures import Failure
from supervisor.wire.output import Expected, ReplyBuilder


@attrs.frozen
class Reading:
    out: ReplyBuilder
    failure: Failure | None

    @property
    def chunks(self) -> list[Chunk]:
        return unpack(self.out.batch, 0)

    @property
    def result(self) -> Result:
        return Result.from_chunks([*self.chunks, End(seq=len(self.chunks) + 1, status="completed")])

    @property
    def outcome(self) -> tuple[str, str]:
        """The text, and the finish or else the reason for failing."""
        return self.result.text, self.failure.reason if self.failure else self.out.finish_reason

    @property
    def calls(self) -> list[tuple[str, str]]:
        return [(call.name, call.arguments) for call in self.result.tool_calls]

    @property
    def message(self) -> dict:
        """The assistant message as a dialect gets it back."""
        states = [chunk.data for chunk in self.chunks if isinstance(chunk, Opaque)]
        return self.result.message | {"opaque": states}

    def fingerprint(self) -> tuple:
        """All that a reader could notice, but for the ids that are made up at random."""
        lines = re.sub(rb"call_[0-9a-f]{24}\b", b"call", encode_lines(self.chunks))
        failure = self.failure and (self.failure.reason, self.failure.detail)
        return lines, failure, self.out.usage, self.out.finish_reason, self.out.answering


def start(dialect, content_type="text/event-stream", limit=1 << 24, raw=False, **expected):
    out = ReplyBuilder(
        Expected(**{"upstream": "up", "tags": dialect_named(dialect).reasoning_tags} | expected)
    )
    return Decoder(dialect_named(dialect), out, content_type, limit, raw), out


def read(dialect: str, body: bytes | Iterable[bytes], **options) -> Reading:
    decoder, out = start(dialect, **options)
    try:
        for piece in [body] if isinstance(body, bytes) else body:
            decoder.feed(piece)
        decoder.close()
        out.flush()
        out.complete()
    except Failure as failure:
        out.flush()
        return Reading(out, failure)
    return Reading(out, None)


def split(body, rng: random.Random, cuts: int = 40) -> list:
    points = sorted(rng.randint(0, len(body)) for _ in range(rng.randint(1, cuts)))
    return [body[a:b] for a, b in itertools.pairwise([0, *points, len(body)])]


def bytewise(body: bytes) -> list[bytes]:
    return [body[i : i + 1] for i in range(len(body))]
