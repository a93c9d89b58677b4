import subprocess
from pathlib import Path

import pytest

from tests.clients.programs import NOTES, Desk
from tests.gateway.conftest import door as door


@pytest.fixture(autouse=True)
def no_way_out():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    routes += Path("/proc/net/ipv6_route").read_text().splitlines()
    if any("lo" not in route.split() for route in routes):
        pytest.fail("these clients must not reach a network: use `make test-clients`")


@pytest.fixture
def desk(door, tmp_path):
    desk = Desk(tmp_path, door)
    desk.write("project/notes.txt", f"{NOTES}\n")
    for command in ("init", "add ."):
        subprocess.run(
            ["git", *command.split()], cwd=tmp_path / "project", check=True, capture_output=True
        )
    return desk
