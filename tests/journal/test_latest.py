from tests.daemon.scripted import finished
from tests.journal.test_file import execute


async def test_the_latest_stream_is_the_callers_own_that_was_created_last(daemon, mock):
    await daemon.start(mock.url)
    mine, older, theirs = [await finished(daemon, "say a") for _ in range(3)]
    await daemon.stop()
    journal = daemon.state_dir / "journal.db"
    # As if it had waited long in the queue, and so been written down later.
    execute(journal, f"UPDATE streams SET created = created - 600 WHERE id = '{older}'")
    execute(journal, f"UPDATE streams SET owner = 'uid:54321' WHERE id = '{theirs}'")
    await daemon.start()
    assert (await daemon.ask(op="show"))["id"] == mine
