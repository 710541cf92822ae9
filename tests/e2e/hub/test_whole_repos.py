"""transformers finds all that it needs in a repo. The checks are in whole_repo_loads.py."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.external]


@pytest.fixture(scope="module")
def raised(run_transformers):
    return run_transformers(Path(__file__).with_name("whole_repo_loads.py"), [])


@pytest.mark.parametrize("check", ["remote_code", "resuming", "a_token_among_the_arguments"])
def test_it_works_as_from_disk(raised, check):
    assert raised[check] is None, raised[check]
