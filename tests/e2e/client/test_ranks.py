"""transformers' tensor parallelism and DTensors. The checks are in ranks_transformers.py."""

import sys
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.external]


@pytest.fixture(scope="module")
def served(torch, tmp_path_factory):
    from support.tiny_models import make

    served = tmp_path_factory.mktemp("served")
    make("mixtral", num_local_experts=4).save_pretrained(served / "mixtral")
    for name in ("llama", "dcp", "changing"):
        make().save_pretrained(served / name)
    return served


@pytest.fixture(scope="module")
def ranks(served, tmp_path_factory):
    script = Path(__file__).with_name("ranks_transformers.py")
    with Daemon(served) as daemon:
        return run_ranks(sys.executable, script, daemon, served, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ["llama", "mixtral", "dcp"])
def test_each_rank_gets_its_part_and_little_more(ranks, served, name):
    size = (served / name / "model.safetensors").stat().st_size
    for rank in ranks:
        assert rank.raised[name] is None, rank.raised[name]
        print(name, rank.received(name) / size)
        assert 0.49 < rank.received(name) / size <= 0.55


@pytest.mark.parametrize("engine", ["reader", "transformers"])
def test_ranks_on_two_revisions_all_fail(ranks, engine):
    assert [rank.raised[f"{engine}_on_two_revisions"] for rank in ranks] == [None, None]
