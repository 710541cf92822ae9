"""Language models as GGUF files. llama.cpp's own package names their tensors."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize

from support.ggml import Ggml

Tensors = dict[str, NDArray[Any]]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]

SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def keys_of(architecture: str, config: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """The sizes in a config.json, and more keys of the architecture."""
    own = {key: config[name] for key, name in SIZES.items() if config.get(name)} | more
    keys = {"general.architecture": architecture, "general.name": "tiny"}
    return keys | {f"{architecture}.{key}": value for key, value in own.items()}


def tokenizer_keys(**keys: Any) -> dict[str, Any]:
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def permuted(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """In llama.cpp's order: the two halves of each head, interleaved."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def converted(architecture: str, config: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """What llama.cpp's converter makes of a dense model's tensors."""
    ids = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(ids[architecture], config["num_hidden_layers"])
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    stored = {}
    for name, values in tensors.items():
        if architecture == "llama" and (found := re.search(r"\.([qk])_proj", name)):
            values = permuted(values, heads[found[1]])
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        stored[str(names.get_name(name, (".weight", ".bias")))] = values
    return stored


def write_model(
    path: Path,
    keys: Mapping[str, Any],
    tensors: Tensors,
    types: Mapping[str, str] | None = None,
    ggml: Ggml | None = None,
    **options: Any,
) -> Path:
    """None leaves a key out. `types` names the tensors for ggml to quantize."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "", **options)
    writer.kv_data[0].clear()
    for key, value in keys.items():
        if type(value) is int and 0 <= value < 2**32:  # llama.cpp refuses a signed size
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if types and ggml and name in types:
            blocks = np.frombuffer(ggml.quantize(types[name], values), np.uint8)
            dtype = gguf.GGMLQuantizationType[types[name]]
            writer.add_tensor(name, blocks.reshape(*values.shape[:-1], -1), raw_dtype=dtype)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_bf16(path: Path) -> Tensors:
    """A safetensors file's values, as F32."""
    return {
        name: np.frombuffer(t["data"], ml_dtypes.bfloat16).reshape(t["shape"]).astype(np.float32)
        for name, t in deserialize(path.read_bytes())
    }


def byte_level_keys(directory: Path, pre: str) -> dict[str, Any]:
    """The tokenizer of a transformers repo."""
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    settings = json.loads((directory / "tokenizer_config.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    named = {key: settings.get(f"{role}_token") for key, role in roles.items()}
    return {"tokenizer.chat_template": settings.get("chat_template")} | tokenizer_keys(
        model="gpt2",
        pre=pre,
        tokens=tokens,
        token_type=[3 if token in added else 1 for token in tokens],
        merges=[m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        **{f"{key}_token_id": ids[token] for key, token in named.items() if token},
    )


def write_smollm2(path: Path, snapshot: Path, ggml: Ggml) -> Path:
    """With the types that llama-quantize picks for Q4_K_M. Rows of 576 fit no K-quant, so most
    fall back on Q5_0 and Q8_0."""
    config = json.loads((snapshot / "config.json").read_text())
    tensors = converted("llama", config, read_bf16(snapshot / "model.safetensors"))
    types = {name: "Q5_0" for name, values in tensors.items() if values.ndim == 2}
    types["token_embd.weight"] = "Q8_0"
    for block in range(config["num_hidden_layers"]):
        is_finer = block < 3 or block >= 26 or block % 3 == 2
        types[f"blk.{block}.attn_v.weight"] = "Q8_0" if is_finer else "Q5_0"
        types[f"blk.{block}.ffn_down.weight"] = "Q6_K" if is_finer else "Q4_K"
    own = {"rope.freq_base": float(config["rope_theta"]), "vocab_size": config["vocab_size"]}
    keys = keys_of("llama", config, **own) | byte_level_keys(snapshot, "smollm")
    return write_model(path, keys, tensors, types, ggml)
