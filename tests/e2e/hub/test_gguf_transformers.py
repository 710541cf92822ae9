"""A GGUF gives its original's tensors, logits and token ids. The checks are in gguf_loads.py."""

import contextlib
import os
from pathlib import Path

import pytest

from support.ggml import library_path
from support.gguf_models import SMOLLM2, SMOLLM2_FILES
from support.programs import lacking

pytestmark = [pytest.mark.slow, pytest.mark.external]

PAIRS = os.environ.get("TD_PAIRS")
NAMES = sorted(path.parent.name for path in Path(PAIRS).glob("*/hf")) if PAIRS else []
MADE = "qwen2_yarn gemma2 phi3_longrope unusual_llama3_rope ollamas_llama ollamas_gemma3 adds_eos"


def fetch_smollm2(hub_file):
    return [hub_file(SMOLLM2, name) for name in SMOLLM2_FILES][0].parent


@pytest.fixture(scope="module")
def raised(run_transformers, hub_file):
    arguments = [f"pairs/{name}={PAIRS}/{name}" for name in NAMES]
    with contextlib.suppress(pytest.skip.Exception):  # its own test says so
        arguments += [f"{SMOLLM2}={fetch_smollm2(hub_file)}"] if library_path() else []
    script = Path(__file__).with_name("gguf_loads.py")
    return run_transformers(script, arguments, roots=[f"pairs={PAIRS}"] if PAIRS else [])


@pytest.mark.parametrize("name", NAMES or [None])
def test_what_llama_cpp_converted_loads_as_its_original(raised, name):
    if not name:
        lacking("pairs", "set TD_PAIRS to a directory of NAME/hf/ and NAME/model-f32.gguf")
    assert raised[f"pairs/{name}"] is None, raised[f"pairs/{name}"]


@pytest.mark.parametrize("name", MADE.split())
def test_an_unusual_model_loads_as_its_original(raised, name):
    assert raised[name] is None, raised[name]


@pytest.mark.usefixtures("ggml")
def test_a_real_q4_k_m_answers_a_question(raised, hub_file):
    fetch_smollm2(hub_file)
    assert raised[SMOLLM2] is None, raised[SMOLLM2]
