from pathlib import Path

import pytest

from tests.fuzz import files
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_for_its_seeds_and_for_all_that_once_broke_it(name):
    target, seeds = TARGETS[name]
    findings = Path(__file__).parent.glob(f"findings/{name}.*")
    for data in [*seeds, *(path.read_bytes() for path in findings)]:
        target(data)


@pytest.mark.parametrize("name", ["config", *files.ROWS, "xlsx", "batch-results", "mock-script"])
def test_the_seeds_of_a_file_are_not_refused(name):
    target, seeds = TARGETS[name]
    assert all(map(target, seeds))
