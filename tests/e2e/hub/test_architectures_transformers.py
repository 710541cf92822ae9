"""Virtual revisions and ranks of many architectures. The checks are in hub_sweep.py."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.external]

CUT = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text granite cohere stablelm starcoder2
    apertus mixtral qwen2_moe qwen3_moe glm4_moe ernie4_5_moe phimoe hunyuan_v1_moe jamba
    phi opt gptj xglm biogpt"""
NOT_CUT = """gpt2 gpt_neox phi3 falcon bloom bitnet olmo2 olmoe deepseek_v3 gpt_oss
    llama4_text qwen3_next afmoe mamba t5 bart"""
ARCHITECTURES = dict.fromkeys(CUT.split(), "served") | dict.fromkeys(NOT_CUT.split(), "refused")


@pytest.fixture(scope="module")
def outcomes(run_transformers):
    return run_transformers(Path(__file__).with_name("hub_sweep.py"), ARCHITECTURES)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_revision_and_a_rank_are_right_or_refused(outcomes, model_type):
    assert outcomes[model_type] == {
        "rank": ARCHITECTURES[model_type],
        "f32 as bf16": "served",
        "f32 as f16": "served",
        "bf16 as f16": "served",
        "fp8 as bf16": "served",
    }
