"""--load-format tensord, with the official wheel on two ranks. The checks are in ranks_vllm.py."""

import os
import re
from pathlib import Path

import pytest

from support.daemon import ROOT, Daemon
from support.programs import lacking
from support.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.external]

TOKEN = "a-secret-of-20-chars"


@pytest.fixture(scope="module")
def python():
    return os.environ.get("TD_VLLM_PYTHON") or lacking("vllm", "run with TD_WITH_VLLM=1")


@pytest.fixture(scope="module")
def served(python, torch, ggml, tmp_path_factory):
    from support import tiny_models as tiny

    repos = tmp_path_factory.mktemp("served") / "tiny"
    for name in ("llama", "native", "changing", "no-down_proj", "no-k_proj"):
        tiny.make().save_pretrained(repos / name)
    for name in ("mixtral", "experts", "no-expert"):
        tiny.make("mixtral", num_local_experts=4).save_pretrained(repos / name)
    tiny.make(tie_word_embeddings=True).save_pretrained(repos / "tied")
    tiny.withhold(repos / "no-down_proj", "down_proj.weight")
    tiny.withhold(repos / "no-k_proj", "k_proj.weight")
    tiny.withhold(repos / "no-expert", "experts.2.w3.weight")
    tiny.save_gptq(repos / "gptq").save_pretrained(repos / "gptq-decoded")
    for kind in ("Q4_0", "Q8_0"):
        model = tiny.make(dtype=torch.float32)
        tiny.save_gguf(repos / f"gguf/tiny-{kind}.gguf", model, ggml, kind)
    model.save_pretrained(repos / "gguf-decoded")
    base = tiny.make(dtype=torch.float32)
    base.save_pretrained(repos / "base")
    tiny.save_lora(repos / "lora", base, "tiny/base").save_pretrained(repos / "lora-merged")
    return repos.parent


def install_entry_points(folder):
    """As pip would, without compiling the package."""
    project = (ROOT / "pyproject.toml").read_text()
    groups = re.findall(r'^\[project.entry-points."(.+)"\]\n(\w+) = "(.+)"', project, re.M)
    (info := folder / "tensord-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tensord\nVersion: 0\n")
    (info / "entry_points.txt").write_text("".join("[{}]\n{} = {}\n".format(*g) for g in groups))


@pytest.fixture(scope="module")
def ranks(python, served, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")
    install_entry_points(scratch)
    (scratch / "tokens").write_text(TOKEN)
    env = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": str(scratch), "HF_TOKEN": TOKEN}
    script = Path(__file__).with_name("ranks_vllm.py")
    with Daemon(served, "--token-file", scratch / "tokens") as daemon:
        return run_ranks(python, script, daemon, served, scratch, **env)


def assert_passed(ranks, check):
    for rank in ranks:
        assert rank.raised[check] is None, rank.raised[check]


@pytest.mark.parametrize("name", ["llama", "native", "mixtral", "experts"])
def test_each_rank_gets_its_part_and_no_file(ranks, served, name):
    assert_passed(ranks, name)
    size = (served / "tiny" / name / "model.safetensors").stat().st_size
    for rank in ranks:
        print(name, rank.received(f"tiny/{name}") / size)
        assert 0.49 < rank.received(f"tiny/{name}") / size <= 0.55
        files = [e for e in rank.exchanges if e.target.startswith(f"/hf/tiny/{name}/")]
        assert 0 < sum(len(e.body) for e in files) < 10_000


@pytest.mark.parametrize("check", ["tied", "gptq"])
def test_tied_and_packed_weights_load_as_stored(ranks, check):
    assert_passed(ranks, check)


@pytest.mark.parametrize("check", ["gptq at bf16", "gguf at bf16-Q8_0", "lora at merged"])
def test_a_computed_revision_loads_as_its_values_do(ranks, check):
    assert_passed(ranks, check)


@pytest.mark.parametrize("check", ["no down_proj", "no k_proj", "native, no k_proj", "no expert"])
def test_a_withheld_tensor_is_an_error(ranks, check):
    assert_passed(ranks, check)


def test_weights_of_another_revision_than_the_config_are_refused(ranks):
    assert_passed(ranks, "changed")


def test_tensords_own_token_outranks_the_hubs(ranks):
    assert_passed(ranks, "own token")


def test_a_model_that_is_not_on_the_daemon_is_refused(ranks):
    assert_passed(ranks, "local folder")
