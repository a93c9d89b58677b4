import pytest

from tests.bridges.ways import Elsewhere


@pytest.fixture(scope="module")
def elsewhere():
    with Elsewhere().running() as elsewhere:
        yield elsewhere
