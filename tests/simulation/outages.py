"""No stream that can wait fails while an outage is younger than its `max_outage`."""

import math

from tests.simulation.reckoning import LONGEST_BACKOFF, has_failed, max_outage, reason_for, route
from tests.simulation.servers import UNREACHABLE


def outages_are_waited_out(play):
    for story in play.stories:
        if not (story.ends and max_outage(story)):
            continue
        end, job = story.ends[0], story.job
        own = job.fields["timeouts"].chosen() if "timeouts" in job.fields else ()
        if end.status in ("completed", "cancelled") or end.reason in own or job.breaks:
            continue
        if job.kind == "read" and "recover" not in job.fields and end.reason == "truncated":
            continue
        if not any(visit.trouble or end.reason == "idle" for visit in story.visits):
            yield f"#{job.number} met no trouble: {end}"
        last_visits = {v.upstream: v for v in sorted(story.visits, key=lambda v: v.closed)}
        for visit in last_visits.values():
            if has_failed(play, visit) and story.ended < _promised_until(play, story, visit):
                yield f"#{job.number} gave up at {story.ended}, after {visit}: {end}"
        # It stops sooner for a fallback, a back-off too long for its clocks, or after many excuses.
        if len(route(story)) == 1 and not own and len(story.visits) <= 20:
            spent = sum(not _was_free(play, story, visit) for visit in story.visits)
            if spent < story.config.retry.attempts:
                yield f"#{job.number} was charged for an outage that it outlasted: {end}"


def _was_free(play, story, visit):
    """Whether it failed in an outage that was over in time."""
    if visit.trouble == "429" or not has_failed(play, visit):
        return False
    return story.ended < _promised_until(play, story, visit) and any(
        other.url == visit.url
        and visit.end < other.start < other.end < story.ended
        and reason_for(play, other) is None
        for other in play.servers.visits
    )


def _promised_until(play, story, visit):
    """Until when the manual has `story` wait for the server that failed `visit`."""
    retry = story.config.retry
    if retry.attempts == 1 and visit.trouble not in UNREACHABLE:
        return -math.inf
    if visit.trouble == "429":
        first = next(v for v in story.visits if (v.upstream, v.trouble) == (visit.upstream, "429"))
        return first.start + max_outage(story) - (visit.retry_after or LONGEST_BACKOFF)
    here = [v for v in play.servers.visits if v.url == visit.url and v.start <= story.ended]
    if visit.trouble not in UNREACHABLE:
        witnesses = [v for v in _failed_along(play, story, visit, here) if not _is_suspect(play, v)]
        unavailable = {v.stream for v in witnesses if v.trouble == "503"}
        if len(unavailable) < 2 and len({v.stream for v in witnesses}) < max(
            2, retry.cooldown_after
        ):
            return -math.inf
    # The outage cannot be older than the last request to have been served whole.
    served = [v.start for v in here if v.end < visit.end and reason_for(play, v) is None]
    since = max(served, default=-math.inf)
    return min(v.end for v in here if v.end >= since) + max_outage(story)


def _is_suspect(play, visit):
    """Whether its stream had twice failed at that upstream, which then answered others."""
    earlier = [
        own
        for own in play.stories[visit.stream].visits
        if own.upstream == visit.upstream and own.trouble and own.closed < visit.closed
    ]
    answers = [(v.url, v.answered) for v in play.servers.visits] if len(earlier) > 1 else []
    return (
        sum(
            any(url == own.url and own.start <= time <= visit.end for url, time in answers)
            for own in earlier
        )
        >= 2
    )


def _failed_along(play, story, visit, here):
    """The requests that failed along with `visit`, with no sign of life from the server between."""
    answers = [v.answered for v in here if v.answered <= v.end]
    events = [(v.answered, "answered", v) for v in here if v.answered <= v.end]
    events += [(v.end, "ended", v) for v in here]
    run, breaks = [], []
    for time, what, other in sorted(events, key=lambda event: event[:2]):
        if time > story.ended or (time == story.ended and what == "ended" and other is not visit):
            continue
        is_fresh = not run or other.start >= min(failure.start for failure in run)
        if what == "answered":
            is_alive = is_fresh and not (breaks and breaks[-1].start >= breaks[0].end)
        elif reason_for(play, other) in (None, "unknown"):
            is_alive, breaks = is_fresh, [] if is_fresh else breaks
        elif not (is_alive := other.trouble == "429") and _is_witness(play, other, answers):
            run.append(other)
            if other.trouble == "reset":
                breaks = sorted([*breaks, other], key=lambda v: v.start)
        if is_alive and visit in run:
            break
        run = [] if is_alive else run
    return run if visit in run else []


def _is_witness(play, visit, answers):
    if visit.trouble == "stall" and any(visit.start <= time <= visit.end for time in answers):
        # It may only have stood in the server's own queue.
        return False
    return has_failed(play, visit) and visit.model == "m" and visit.trouble != "400"
