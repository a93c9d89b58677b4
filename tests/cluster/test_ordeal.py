import pytest

from tests.cluster import ordeal

pytestmark = pytest.mark.real


async def test_every_stream_ends_once_whatever_fails(cluster):
    await ordeal.run(1, cluster)
