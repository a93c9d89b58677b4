"""No place stays idle while a stream waits that could have it.

Who waits and who holds each place are worked out from the servers' record, not asked.
"""

import bisect
import math
from collections import defaultdict
from typing import NamedTuple

from tests.simulation.reckoning import INSTANT, LONGEST_BACKOFF, config_at, rounds, route

# The most that a stream adds to the memory by starting.
RUNNING_BYTES = 66 * 1024
LONGEST_PROBE_INTERVAL = 5


class Wish(NamedTuple):
    """Where a waiting stream could go. For a retry only the `first` choice is announced."""

    first: str
    route: tuple[str, ...]
    is_retry: bool
    urls: tuple[tuple[str, ...], ...]
    has_own_model: bool
    think: float
    # The replica that has just failed it.
    failed_at: str | None = None


def no_place_is_idle(play):
    times = [now for now, _ in play.snapshots]

    def snapshots_within(start, end):
        return range(bisect.bisect(times, start + INSTANT), bisect.bisect(times, end - INSTANT))

    waiting, running = defaultdict(dict), defaultdict(list)
    for story in play.stories:
        for start, end, wish in _waits(story):
            for index in snapshots_within(start, end):
                waiting[index][wish] = story.job.number
    for visit in play.servers.visits:
        for index in snapshots_within(visit.start - 2 * INSTANT, visit.end + 2 * INSTANT):
            running[index].append(visit)
    for index, wishes in waiting.items():
        moment = Moment(play, *play.snapshots[index], running[index])
        for wish, number in wishes.items() if moment.can_start() else ():
            if name := moment.place_for(wish):
                yield f"at {moment.now} #{number} waited, with room at {name}: {wish}"


def _waits(story):
    if not story.ends:
        return
    names, fields, tries = route(story), story.job.fields, rounds(story)
    urls = tuple(story.config.upstreams[name].urls for name in names)
    own = fields["timeouts"].chosen() if "timeouts" in fields else {}
    think = min(own.get("think", math.inf), own.get("total", math.inf))
    wish = Wish(names[0], names, False, urls, "model" in fields, think)
    starts = [visits[0].start for visits in tries] + [story.ended]
    yield story.job.at, starts[0], wish
    for visits, retry, end in zip(tries, story.retries, starts[1:], strict=False):
        start = max(visit.end for visit in visits) + retry.delay
        last = max(visits, key=lambda visit: visit.closed)
        failed_at = None if last.trouble == "429" else last.url
        yield start, end, wish._replace(first=retry.upstream, is_retry=True, failed_at=failed_at)


class Moment:
    def __init__(self, play, now, statistics, running):
        self.now, self._statistics = now, statistics
        self._config = config_at(play, now)
        # A place that only a slow reader holds is to be given up when it is wanted, unless memory
        # is so short that streams take turns to grow.
        is_short = statistics.memory_bytes > self._config.limits.memory_bytes / 2
        self._running = [visit for visit in running if is_short or visit.all_sent > now - INSTANT]
        self._visits = play.servers.visits
        self._pasts = {}

    def can_start(self):
        limits = self._config.limits
        has_memory = self._statistics.memory_bytes + RUNNING_BYTES <= 0.75 * limits.memory_bytes
        return has_memory and len({visit.stream for visit in self._running}) < limits.streams

    def place_for(self, wish):
        """An upstream that the stream should have been sent to by now, if there is one."""
        states = {name: self._state(name, wish) for name in wish.route}
        if wish.is_retry and states[wish.first] != "free":
            # It may go to any of the others or to none, so all must agree.
            is_due = states[wish.first] == "due a probe" and set(states.values()) <= {
                "free",
                "due a probe",
            }
            return wish.first if is_due else None
        for name in (wish.first,) if wish.is_retry else wish.route:
            if states[name] in ("free", "busy"):
                return name if states[name] == "free" else None
        return next((name for name, state in states.items() if state == "due a probe"), None)

    def _state(self, name, wish):
        """Whether it is free, busy and worth waiting for, or passed over for some reason."""
        status, upstream = self._statistics.upstreams[name], self._config.upstreams[name]
        is_own = wish.has_own_model and name == wish.route[0]
        if not is_own and status.held > wish.think:
            return "held"
        known = dict(zip(upstream.urls, status.replicas, strict=True))
        urls = wish.urls[wish.route.index(name)]
        if wish.failed_at in urls and len(urls) > 1:
            # It waits for one of the others, if that was up when it chose.
            urls = [url for url in urls if url != wish.failed_at]
            if all(url in known and known[url].health == "down" for url in urls):
                return "busy"
        may_send = self._may_send(name, is_own)
        states = {self._replica_state(name, url, known.get(url), may_send) for url in urls}
        return next(s for s in ("free", "busy", "due a probe", "out") if s in states)

    def _replica_state(self, name, url, status, may_send):
        if status is None:
            # A reload has dropped it, and its health is no longer shown.
            return "busy"
        load = sum(visit.url == url for visit in self._running)
        if status.health != "down":
            return "free" if may_send and load < (status.limit or math.inf) else "busy"
        last = max((visit.end for visit in self._past(name) if visit.url == url), default=0)
        is_due = may_send and last + LONGEST_PROBE_INTERVAL < self.now
        if status.cooldown:
            return "due a probe" if is_due else "out"
        return "free" if is_due else "busy"

    def _may_send(self, name, is_own):
        status, past, now = self._statistics.upstreams[name], self._past(name), self.now
        rate = self._config.upstreams[name].requests_per_minute
        if rate and len(past) >= rate and past[-rate].start + 60 + INSTANT > now:
            return False
        if not (is_own or status.pace):
            return not status.held
        alike = [visit for visit in past if (visit.model == "own") == is_own]
        if not is_own:
            return not status.held and alike[-1].start + 1 / status.pace + INSTANT < now
        if any(
            visit.trouble and visit.end + 300 > now for visit in alike if visit.trouble != "429"
        ):
            # The health of a request's own model is not shown.
            return False
        # Nor is its pace, but that is no slower than its longest wait.
        waits = [v.retry_after or LONGEST_BACKOFF for v in alike if v.trouble == "429"]
        return not waits or max(visit.end for visit in alike) + max(waits) + INSTANT < now

    def _past(self, name):
        if name not in self._pasts:
            self._pasts[name] = [
                visit
                for visit in self._visits
                if visit.upstream == name and visit.start <= self.now
            ]
        return self._pasts[name]
