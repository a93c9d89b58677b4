"""These tests run on each store."""

import pytest

from tests.daemon.scripted import mock, sql  # noqa: F401
from tests.harness.cluster import Cluster, Valkey, kill


@pytest.fixture(params=["sqlite", "valkey"])
def kind(request):
    if request.param == "valkey":
        request.getfixturevalue("has_valkey")
    return request.param


@pytest.fixture(autouse=True)
async def holds_content(kind, home, daemon):
    """Gives `daemon` its store, and tells whether that has any of a stream's request or chunks."""

    async def in_sqlite(id):
        return bool(sql(daemon, "SELECT 1 FROM content WHERE stream = ?", id))

    async def in_valkey(id):
        return bool(await valkey.command("KEYS", f"*:[rc]:{id}"))

    valkey = Valkey(home / "valkey")
    try:
        if kind == "valkey":
            daemon.tables = Cluster(home, await valkey.start()).table(lease=3)
        yield in_valkey if kind == "valkey" else in_sqlite
    finally:
        await kill(valkey.process)
