"""A merged model gives the outputs of PEFT and diffusers. The checks are in lora_loads.py."""

import importlib.util
from pathlib import Path

import pytest

from support.programs import lacking

pytestmark = [pytest.mark.slow, pytest.mark.external]


def test_merged_models_give_the_outputs_of_their_adapters_unmerged(run_transformers):
    if not importlib.util.find_spec("peft") or not importlib.util.find_spec("diffusers"):
        lacking("torch", "run with TD_WITH_TORCH=1")
    raised = run_transformers(Path(__file__).with_name("lora_loads.py"), [])
    failed = [f"{name}: {trace}" for name, trace in raised.items() if trace]
    assert raised and not failed, "\n".join(failed)
