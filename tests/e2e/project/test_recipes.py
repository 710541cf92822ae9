"""The code in docs/recipes.md, run as it is written but for the daemon's address."""

import json
import os
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

from support.containers import raws
from support.daemon import ROOT, Daemon
from support.files import Raw, write_gguf, write_safetensors

SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
RECIPES = {
    section.split("\n")[0]: "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    for section in SECTIONS
}
NUMPY, PYTORCH, RANK, EMBEDDINGS, TRANSFORMERS = RECIPES.values()  # no more, no fewer

VOCABULARY, WIDTH, INNER = 512, 64, 96
LAYER = {f"self_attn.{p}_proj": (WIDTH, WIDTH) for p in "qkv"} | {
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
LLAMA = {f"model.layers.{n}.{name}.weight": t for n in (0, 1) for name, t in LAYER.items()} | {
    "model.embed_tokens.weight": (VOCABULARY, WIDTH),
    "model.norm.weight": (WIDTH,),
    "lm_head.weight": (VOCABULARY, WIDTH),
}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(0, 0.3, shape).astype(np.float16) for name, shape in LLAMA.items()}
Q4_0 = gguf.GGMLQuantizationType.Q4_0
BLOCKS = gguf.quantize(WEIGHTS["model.embed_tokens.weight"].astype(np.float32), Q4_0)
SIDE_FILES = {
    "config.json": {
        "model_type": "llama",
        "dtype": "float16",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_safetensors(root / "llama/model.safetensors", raws(WEIGHTS), {"format": "pt"})
    for name, content in SIDE_FILES.items():
        (root / "llama" / name).write_text(json.dumps(content))
    table = Raw("Q4_0", (VOCABULARY, WIDTH), BLOCKS.tobytes())
    write_gguf(root / "llama-q4.gguf", {"token_embd.weight": table})
    return root


@pytest.fixture(scope="module")
def daemon(models):
    with Daemon(models) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def addressed(recipe, daemon):
    assert "http://localhost:8470" in recipe
    return recipe.replace("http://localhost:8470", daemon.url)


def run(recipe, daemon):
    """Returns the recipe's variables."""
    variables = {}
    exec(addressed(recipe, daemon), variables)
    return variables


def assert_same_state(torch, got, want):
    assert got.keys() == want.keys()
    for name in want:
        torch.testing.assert_close(got[name], want[name], rtol=0, atol=0)


def test_numpy(daemon):
    want = WEIGHTS["model.embed_tokens.weight"][0:16, 32:64].astype(np.float32)
    np.testing.assert_array_equal(run(NUMPY, daemon)["corner"], want, strict=True)


def test_pytorch(daemon, torch):
    names = [f"model.layers.0.{name}.weight" for name in LAYER]
    want = {name: torch.from_numpy(WEIGHTS[name]).bfloat16() for name in names}
    assert_same_state(torch, run(PYTORCH, daemon)["state_dict"], want)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_rank(daemon, torch, monkeypatch, rank):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "4")
    want = torch.from_numpy(WEIGHTS["model.layers.0.mlp.down_proj.weight"]).chunk(4, 1)[rank]
    assert torch.equal(run(RANK, daemon)["columns"], want)


def test_embedding_rows(daemon):
    result = run(EMBEDDINGS, daemon)
    want = gguf.dequantize(BLOCKS, Q4_0)[result["token_ids"]]
    np.testing.assert_array_equal(result["embeddings"], want, strict=True)


@pytest.mark.slow
@pytest.mark.external
def test_transformers(daemon, models, torch, tmp_path):
    """In a process of its own, since the endpoint is read when transformers is imported."""
    comparison = f"""
import torch
disk = AutoModelForCausalLM.from_pretrained({str(models / "llama")!r}, dtype=torch.bfloat16)
ids = tokenizer("a b a", return_tensors="pt").input_ids
assert ids.tolist() == [[1, 2, 1]]
torch.testing.assert_close(model(ids).logits, disk(ids).logits, rtol=0, atol=0)
"""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "TRANSFORMERS_"))}
    subprocess.run(
        [sys.executable, "-c", addressed(TRANSFORMERS, daemon) + comparison],
        env=inherited | {"HF_HOME": str(tmp_path / "cache")},
        check=True,
    )
