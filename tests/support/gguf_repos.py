"""A tiny Llama as a GGUF, and the files of its revisions."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load

from support.daemon import Answer, Daemon
from support.gguf_models import Tensors, converted, keys_of, tokenizer_keys, write_model

CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}
BYTE_LEVEL = tokenizer_keys(
    model="gpt2",
    pre="gpt-2",
    tokens=["a", "b", "ab", "<|endoftext|>"],
    token_type=[1, 1, 1, 3],
    merges=["a b"],
    eos_token_id=3,
)
KEYS = keys_of("llama", CONFIG) | BYTE_LEVEL
Q = "model.layers.0.self_attn.q_proj.weight"


def normal(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def llama(seed: int = 0, vocabulary: int = 32, width: int = 64) -> Tensors:
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    block |= {f"self_attn.{p}_proj": (width, width) for p in "qo"}
    block |= {f"self_attn.{p}_proj": (width // 2, width) for p in "kv"}
    block |= {"mlp.gate_proj": (96, width), "mlp.up_proj": (96, width)}
    block |= {"mlp.down_proj": (width, 96)}
    shapes |= {f"layers.0.{name}": shape for name, shape in block.items()}
    return {
        f"model.{name}.weight": normal(*shape, seed=100 * seed + i)
        for i, (name, shape) in enumerate(shapes.items())
    }


def write_llama(
    path: Path,
    keys: dict[str, Any] | None = None,
    tensors: Tensors | None = None,
    original: Tensors | None = None,
    **options: Any,
) -> Path:
    """None removes a key or a tensor."""
    stored = converted("llama", CONFIG, original or llama()) | (tensors or {})
    stored = {name: values for name, values in stored.items() if values is not None}
    return write_model(path, KEYS | (keys or {}), stored, **options)


def file(daemon: Daemon, repo: str, name: str, revision: str = "f32") -> Answer:
    return daemon.get(f"/hf/{repo}/resolve/{revision}/{name}")


def assert_holds(body: bytes, tensors: Tensors) -> None:
    np.testing.assert_equal(load(body), tensors)
