"""The code in docs/recipes.md, run as it is written but for the daemon's address."""

import json
import os
import re
import subprocess
import sys
import threading

import gguf
import numpy as np
import pytest
import requests
import safetensors.numpy
from ml_dtypes import bfloat16

from support.containers import raws
from support.daemon import ROOT, Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.numbers import assert_same_bytes

SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
RECIPES = {
    section.split("\n")[0]: "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    for section in SECTIONS
}
NUMPY, PYTORCH, RANK, EMBEDDINGS, DOWNLOAD, TRANSFORMERS = RECIPES.values()  # no more, no fewer

VOCABULARY, WIDTH, INNER = 512, 64, 96
# Each tensor's shape, and the axis that Megatron-style tensor parallelism cuts.
LAYER = {f"self_attn.{p}_proj": ((WIDTH, WIDTH), 0) for p in "qkv"} | {
    "self_attn.o_proj": ((WIDTH, WIDTH), 1),
    "mlp.gate_proj": ((INNER, WIDTH), 0),
    "mlp.up_proj": ((INNER, WIDTH), 0),
    "mlp.down_proj": ((WIDTH, INNER), 1),
    "input_layernorm": ((WIDTH,), None),
    "post_attention_layernorm": ((WIDTH,), None),
}
LLAMA = {f"model.layers.{n}.{name}.weight": t for n in (0, 1) for name, t in LAYER.items()} | {
    "model.embed_tokens.weight": ((VOCABULARY, WIDTH), 0),
    "model.norm.weight": ((WIDTH,), None),
    "lm_head.weight": ((VOCABULARY, WIDTH), 0),
}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(0, 0.3, shape).astype(np.float16) for name, (shape, _) in LLAMA.items()}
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
    want = {name: torch.from_numpy(array) for name, array in WEIGHTS.items()}
    for name, (_, axis) in LLAMA.items():
        if axis is not None:
            want[name] = want[name].chunk(4, axis)[rank]
    assert_same_state(torch, run(RANK, daemon)["state_dict"], want)


def test_embedding_rows(daemon):
    result = run(EMBEDDINGS, daemon)
    want = gguf.dequantize(BLOCKS, Q4_0)[result["token_ids"]]
    np.testing.assert_array_equal(result["embeddings"], want, strict=True)


class Download:
    """The download recipe on a model of three pieces, over a line that can be made to fail."""

    SECOND_PIECE = f"bytes={16 << 20}-"

    def __init__(self, serve, directory, monkeypatch):
        self.directory, self.asked, self.before_second_piece = directory, [], lambda: None
        self.line = threading.Lock()  # so that a mishap falls between requests, not in one
        self.replace_model()
        self.daemon, self.get = serve(directory / "models"), requests.get
        monkeypatch.setattr(requests, "get", self.watched_get)

    def replace_model(self):
        self.values = RNG.random(9 << 20, np.float32).astype(bfloat16)
        model = self.directory / "models/llama/model.safetensors"
        write_safetensors(model.with_name(".new"), raws({"w": self.values})).replace(model)

    def watched_get(self, url, headers):
        with self.line:
            self.asked.append(headers["Range"])
            if headers["Range"].startswith(self.SECOND_PIECE):
                self.before_second_piece()
            return self.get(url, headers=headers)

    def fail(self, mishap, error, message):
        self.before_second_piece = mishap
        with pytest.raises(error, match=message):
            run(DOWNLOAD, self.daemon)
        assert not list(self.directory.glob("*.safetensors"))

    def finish(self):
        """Checks the file, and returns the ranges that it took."""
        self.asked, self.before_second_piece = [], lambda: None
        got = safetensors.numpy.load_file(run(DOWNLOAD, self.daemon)["target"])
        assert_same_bytes(got["w"].tobytes(), self.values.astype(np.float32).tobytes())
        return self.asked


@pytest.fixture
def download(serve, tmp_path, monkeypatch):
    return Download(serve, tmp_path, monkeypatch)


def test_an_interrupted_download_fetches_only_what_it_lacks(download, tmp_path):
    def cut_the_line():
        raise requests.ConnectionError("cut")

    download.fail(cut_the_line, requests.ConnectionError, "cut")
    arrived = {text for text in download.asked if not text.startswith(Download.SECOND_PIECE)}
    assert arrived and not arrived & set(download.finish())
    assert sorted(os.listdir(tmp_path)) == ["llama-f32.safetensors", "models"]


def test_a_download_never_mixes_two_revisions(download):
    download.fail(download.replace_model, AssertionError, "precondition_failed")
    assert len(download.finish()) == 3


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
