"""diffusers and peft load virtual revisions. The checks are in library_loads.py."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.external]


@pytest.fixture(scope="module")
def raised(run_transformers):
    return run_transformers(Path(__file__).with_name("library_loads.py"), [])


@pytest.mark.parametrize(
    "repo", ["pipeline", "pipeline_variant", "model_with_f32_modules", "adapter", "pickled_adapter"]
)
def test_a_revision_loads_as_its_source_does_in_that_type(raised, repo):
    assert raised[repo] is None, raised[repo]
