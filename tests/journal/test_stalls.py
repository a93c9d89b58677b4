"""A commit that takes long, on virtual time."""

import contextlib
import sqlite3

import pytest
import trio
import trio.testing

import supervisor
from supervisor.config import JournalConfig
from supervisor.errors import Refused
from supervisor.journal.journal import open_journal
from supervisor.opening import open_supervisor
from supervisor.service.streams import StreamService
from supervisor.testing import MockUpstream


@pytest.fixture
async def held_up(mock_clock, home):
    """A service whose commits wait until `other`, a connection, is rolled back."""
    config = supervisor.Config(upstreams={"mock": supervisor.Upstream(url="http://m", model="m")})
    async with (
        open_journal(home, JournalConfig()) as journal,
        open_supervisor(config, transport=MockUpstream("Hi")) as running,
    ):
        await journal.recover(running)
        with contextlib.closing(sqlite3.connect(home / "journal.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            yield StreamService(running, journal), other


async def pass_time(clock, *stretches):
    for seconds in stretches:
        await trio.testing.wait_all_tasks_blocked()
        clock.jump(seconds)
    await trio.testing.wait_all_tasks_blocked()


async def test_time_in_which_the_process_stood_still_does_not_count(held_up, mock_clock):
    service, other = held_up
    async with trio.open_nursery() as nursery:
        nursery.start_soon(service.detach, supervisor.Request(prompt="Hi"), "me")
        # A page that came first would have no commit to wait for.
        await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(service.store.page, None, None, 1)
        await pass_time(mock_clock, 0.1, 3600, 3600)
        assert (len(nursery.child_tasks), service.store.problem) == (2, None)
        other.rollback()


async def test_a_disk_that_hangs_is_a_problem_until_it_answers(held_up, mock_clock):
    service, other = held_up

    async def is_refused():
        with pytest.raises(Refused, match="took over 30 s"):
            await service.detach(supervisor.Request(prompt="Hi"), "me")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(is_refused)
        await pass_time(mock_clock, *[1] * 29)
        assert nursery.child_tasks
        await pass_time(mock_clock, *[1] * 4)
        assert "took over 30 s" in service.store.problem
        other.rollback()
    assert await service.store.page(None, None, 1) == ([], None)
    assert service.store.problem is None
