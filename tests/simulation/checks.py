"""What must hold of every play. Each check yields its complaints.

They go by what the servers and clients saw. The supervisor is believed only about what it has
learnt, which is each replica's health and limit and each upstream's pace, and about its memory.
"""

import itertools
import math
from collections import Counter, defaultdict

from supervisor import End, Result
from tests.simulation.idle import no_place_is_idle
from tests.simulation.outages import outages_are_waited_out
from tests.simulation.reckoning import INSTANT, config_at, has_failed, max_outage, rounds, route
from tests.simulation.servers import LONG_TEXT, SHORT_TEXT


def each_stream_has_one_end(play):
    for stream in play.stuck:
        yield f"it never ended: {stream}"
    for story in play.stories:
        job, ends, result = story.job, story.ends, story.result
        expected = 0 if story.refusal or story.was_withdrawn else 1
        if job.kind == "complete" and job.cancel_after == 0 and not story.visits:
            # It may have been cancelled before it was accepted.
            expected = min(len(ends), 1)
        if len(ends) != expected or (result and [result.end] != ends):
            yield f"#{job.number} has the ends {ends}, and its client got {result}"
        elif story.was_withdrawn and not play.scenario.drain:
            yield f"#{job.number} was withdrawn with no drain"
        elif story.refusal and story.visits:
            yield f"#{job.number} was refused, and sent all the same"
        elif ends:
            yield from (
                f"#{job.number} {fault}: {ends[0]}" for fault in _faults_of_end(story, play)
            )


def _faults_of_end(story, play):
    job, [end], result, chunks = story.job, story.ends, story.result, story.chunks
    if end.reason == "internal":
        yield "hit a bug"
    if end.reason == "client" and job.cancel_after is None:
        yield "was cancelled by nobody"
    if story.ended > play.shut_down_at:
        yield "outlived the shutdown"
    if any(visit.end > story.ended for visit in story.visits):
        yield "ended with a socket open"
    text = LONG_TEXT if job.is_long else SHORT_TEXT
    if end.status == "completed" and result and result.text != text:
        yield f"has the text {result.text!r}"
    if chunks is not None and job.cancel_after is None:
        if [chunk.seq for chunk in chunks] != list(range(1, end.seq + 1)):
            yield "skipped or repeated chunks"
        if [c for c in chunks if isinstance(c, End)] != [end] or Result.from_chunks(
            chunks
        ) != result:
            yield "gave its reader something else"


def every_request_is_in_a_timeline(play):
    for story in play.stories:
        if not story.ends:
            continue
        upstreams, timeline = story.config.upstreams, story.ends[0].timeline
        told = sorted(
            (upstreams[r.upstream].urls[r.replica], r.started, r.duration) for r in timeline
        )
        seen = sorted(
            (v.url, v.start - story.visits[0].start, v.end - v.start) for v in story.visits
        )
        if len(told) != len(seen) or not all(map(_are_alike, told, seen)):
            yield f"#{story.job.number} sent {seen}, and its timeline has {told}"
        # The last retry may have been announced and never made.
        if seen and len(rounds(story)) - len(story.retries) not in (0, 1):
            yield f"#{story.job.number} sent {seen}, and announced {story.retries}"


def _are_alike(one, other):
    return one[0] == other[0] and abs(one[1] - other[1]) + abs(one[2] - other[2]) < INSTANT


def concurrency_and_slots_are_kept(play):
    running = []
    for visit in play.servers.visits:
        config = config_at(play, visit.start)
        running = [other for other in running if other.closed > visit.opened]
        streams = {other.stream for other in running}
        if visit.stream not in streams and len(streams) >= config.limits.streams:
            yield f"{visit} is past limits.streams"
        concurrency = config.upstreams[visit.upstream].concurrency or math.inf
        if sum(other.url == visit.url for other in running) >= concurrency:
            yield f"{visit} is past the concurrency of {concurrency}"
        running.append(visit)


def rates_are_kept(play):
    starts = defaultdict(list)
    for visit in play.servers.visits:
        # Requests are counted only while there is a limit.
        if rate := config_at(play, visit.start).upstreams[visit.upstream].requests_per_minute:
            earlier = starts[visit.upstream]
            if len(earlier) >= rate and visit.start < earlier[-rate] + 60 - INSTANT:
                yield f"{visit} is past {rate} requests a minute"
            earlier.append(visit.start)


def holds_are_kept(play):
    visits = play.servers.visits
    for index, refused in enumerate(visits):
        if not (refused.retry_after and has_failed(play, refused)):
            continue
        # A request that alone is refused again holds nobody else.
        earlier = play.stories[refused.stream].visits
        if any(v.trouble == "429" and v.closed < refused.closed for v in earlier):
            continue
        for visit in itertools.islice(visits, index, None):
            if visit.start > refused.end + refused.retry_after - INSTANT:
                break
            is_alike = (visit.upstream, visit.model) == (refused.upstream, refused.model)
            if is_alike and visit.start > refused.end:
                yield f"{visit} did not wait as {refused} was told to"


def hedges_are_few(play):
    sent = Counter(visit.upstream for visit in play.servers.visits)
    hedged = Counter(r[0].upstream for story in play.stories for r in rounds(story) if len(r) > 1)
    for name, count in hedged.items():
        if count > 5 + sent[name] / 10:
            yield f"{count} of {sent[name]} requests to {name} got a twin"


def streams_keep_to_their_route_and_attempts(play):
    for story in play.stories:
        number, tries = story.job.number, rounds(story)
        if strays := {visit.upstream for visit in story.visits} - set(route(story)):
            yield f"#{number} went to {strays}"
        if any(len(visits) > 2 for visits in tries):
            yield f"#{number} had more than one twin"
        if not max_outage(story):
            # A 429 can be free, and so can silence, which may be the server's own queue.
            spent = Counter(
                v.upstream
                for v, *twin in tries
                if v.trouble not in (None, "429", "stall")
                and not (twin or v.end < v.answered < math.inf)
            )
            if max(spent.values(), default=0) > story.config.retry.attempts:
                yield f"#{number} made the attempts {spent}"


def queue_and_memory_are_bounded(play):
    # Streams that were accepted before a reload stay.
    for now, statistics in play.snapshots:
        limits = [config.limits for at, config in play.configs if at <= now]
        if statistics.memory_bytes > max(limit.memory_bytes for limit in limits):
            yield f"{statistics.memory_bytes} bytes were held at {now}"
        if statistics.queued > (most := 1.25 * max(limit.queue for limit in limits)):
            # Those that are back for a retry are never refused.
            unsent = sum(
                story.job.at <= now < (story.visits[0].start if story.visits else story.ended)
                for story in play.stories
                if story.ended < math.inf
            )
            if unsent > most:
                yield f"{unsent} new streams were queued at {now}"


def nothing_is_left(play):
    left, upstreams = play.left, play.left.upstreams.values()
    counts = {
        "sockets": play.servers.mock.open_connections,
        "bytes": left.memory_bytes,
        "running": left.running,
        "queued": left.queued + sum(upstream.queued for upstream in upstreams),
        "seats": sum(upstream.active for upstream in upstreams),
        "streams": len(left.streams),
    }
    if any(counts.values()):
        yield str(counts)


CHECKS = (
    each_stream_has_one_end,
    every_request_is_in_a_timeline,
    concurrency_and_slots_are_kept,
    rates_are_kept,
    holds_are_kept,
    hedges_are_few,
    streams_keep_to_their_route_and_attempts,
    queue_and_memory_are_bounded,
    no_place_is_idle,
    outages_are_waited_out,
    nothing_is_left,
)


def complaints(play):
    """The first of each check that has any."""
    return [f"{c.__name__}: {text}" for c in CHECKS for text in itertools.islice(c(play), 1)]
