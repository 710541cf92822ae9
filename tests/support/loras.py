"""Adapters and their bases, and what NumPy makes of a merge."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.containers import raws
from support.files import F32, STRING, write_gguf, write_safetensors
from support.numbers import NUMPY_TYPES

Array = NDArray[Any]
Arrays = Mapping[str, Array]

LAYER = "model.layers.0."
Q, K = LAYER + "self_attn.q_proj", LAYER + "self_attn.k_proj"
EMBED = "model.embed_tokens"


def normal(*shape: int, seed: object = 0, dtype: str = "F32") -> Array:
    rng = np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(NUMPY_TYPES[dtype])


def product(up: Array, down: Array) -> Array:
    """Each step is a fused multiply-add: F64 holds the product exactly, and rounding the sum twice
    differs about once in 2^29 steps."""
    rows = down.reshape(len(down), -1).astype(np.float64)
    total = np.zeros((len(up), rows.shape[1]), np.float32)
    for column, row in zip(up.reshape(len(up), -1).T.astype(np.float64), rows, strict=True):
        total = (np.outer(column, row) + total).astype(np.float32)
    return total


def merged(base: Array, up: Array, down: Array, scale: float = 1) -> Array:
    """In F32, before any narrowing."""
    delta = np.float32(scale) * product(up, down)
    return np.asarray(base.astype(np.float32) + delta.reshape(base.shape))


def renormed(values: Array, magnitudes: Array, axis: int) -> Array:
    channels = np.moveaxis(values, axis, 0)
    squares = channels.reshape(len(channels), -1).astype(np.float64) ** 2
    norms = np.sqrt(np.cumsum(squares, axis=1)[:, -1])  # unlike sum, it adds in order
    factors = (magnitudes.ravel() / norms).astype(np.float32)
    return np.asarray(values * factors.reshape(-1, *[1] * (values.ndim - axis - 1)))


def pair(
    module: str, out: int, *inputs: int, rank: int = 4, names: str = "A B"
) -> dict[str, Array]:
    """The factors, down and then up."""
    down, up = (f"{module}.lora_{name}.weight" for name in names.split())
    return {
        down: normal(rank, *inputs, seed=down),
        up: normal(out, rank, *[1] * (len(inputs) - 1), seed=up),
    }


def kohya(module: str, out: int, *inputs: int, rank: int = 4) -> dict[str, Array]:
    return pair("lora_unet_" + module.replace(".", "_"), out, *inputs, rank=rank, names="down up")


def applied(base: Array, factors: Arrays, scale: float = 1) -> Array:
    down, up = factors.values()
    return merged(base, up, down, scale)


def llama(dtype: str = "BF16") -> dict[str, Array]:
    """With four heads of 8, and two for keys."""
    shapes = {EMBED: (50, 32), "lm_head": (50, 32), Q: (32, 32), K: (16, 32), "model.norm": (32,)}
    return {f"{name}.weight": normal(*s, seed=name, dtype=dtype) for name, s in shapes.items()}


def write(path: Path, arrays: Arrays, metadata: object = None) -> Path:
    return write_safetensors(path.with_suffix(".safetensors"), raws(arrays), metadata)


def write_base(directory: Path, arrays: Arrays, **config: object) -> None:
    write(directory / "model", arrays)
    heads = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
    (directory / "config.json").write_text(json.dumps(heads | config))


def write_peft(directory: Path, arrays: Arrays, **settings: object) -> None:
    """Its scale is 1.5, unless the settings say otherwise."""
    write(directory / "adapter_model", {f"base_model.model.{k}": v for k, v in arrays.items()})
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 6}
    (directory / "adapter_config.json").write_text(json.dumps(usual | settings))


def write_gguf_lora(path: Path, arrays: Arrays, alpha: float = 6, **texts: str) -> None:
    """In the keys of `texts`, '_' stands for '.'."""
    usual = {"general_architecture": "llama", "general_type": "adapter", "adapter_type": "lora"}
    keys: dict[str, tuple[int, Any]] = {"adapter.lora.alpha": (F32, alpha)}
    keys |= {key.replace("_", "."): (STRING, text) for key, text in (usual | texts).items()}
    write_gguf(path, raws(arrays), keys)
