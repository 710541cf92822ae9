"""A directory of small models that between them bring out every field of every answer."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import burnpack, checkpoints, quantized
from support.containers import raw, raws
from support.files import ARRAY, F32, STRING, U64, Raw, write_gguf, write_pieces, write_safetensors
from support.numbers import NUMPY_TYPES
from support.tables import lora, weights, write_table

MATRIX = np.linspace(-3, 5, 8 * 64, dtype=np.float32).reshape(8, 64)
LLAMA = weights(
    {"model.embed_tokens": (8, 64), "lm_head": (8, 64)}
    | {f"model.layers.0.self_attn.{p}_proj": (64, 64) for p in "qkvo"}
    | {f"model.layers.0.mlp.{p}_proj": (64, 64) for p in ("gate", "up", "down")}
)


def _write_safetensors(root: Path) -> None:
    largest = np.finfo(np.float64).max
    for model, sign in (("types", 1), ("negated", -1)):
        tensors = {name: raw(abs(MATRIX).astype(kind)) for name, kind in NUMPY_TYPES.items()}
        tensors |= raws(
            {
                "w": MATRIX * sign,
                "extremes": np.array([-largest, largest, 5e-324]) * sign,
                "not finite": np.array([[1, np.nan], [np.inf, -np.inf]], np.float16),
                "only/nan": np.full(2, np.nan, np.float32),
                "scalar %é": np.array(2**64 - 1, np.uint64),
                "empty": np.zeros((0, 4), np.float32),
            }
        )
        tensors["complex"] = Raw("C64", (2,), bytes(16))
        tensors["fp8"] = Raw("F8_E4M3", (4, 64), bytes(range(256)))
        metadata = {"author": "nobody", "nested": {"a": [1, None]}}
        write_safetensors(root / f"{model}.safetensors", tensors, metadata)

    write_table(root / "org/llama/model.safetensors", LLAMA, {"format": "pt"})
    (root / "org/llama/config.json").write_text(json.dumps({"num_attention_heads": 4}))
    write_pieces(root / "org/llama/pooling/config.json", [b"{}"])
    write_table(root / "lora.safetensors", lora(LLAMA, "base_model.model."))
    quantized.gptq((32, 64), group=32).write(root / "gptq", sharded=True)
    quantized.fp8_tensor((8, 64)).write(root / "fp8")
    (quantized.awq((32, 64), 32).write(root / "unsettled") / "config.json").unlink()
    write_pieces(root / "broken/model.safetensors", [b"version https://git-lfs"])


def _write_other_formats(root: Path) -> None:
    rng = np.random.default_rng(0)
    blocks = {
        "w": Raw("Q8_0", (8, 64), rng.bytes(16 * 34)),
        "k": Raw("Q4_K", (2, 256), rng.bytes(2 * 144)),
        "unknown": Raw(200, (4,), bytes(32)),
    }
    keys = {
        "general.architecture": (STRING, "llama"),
        "scores": (ARRAY, (F32, [float("nan")] * 70)),
        "seed": (U64, 2**64 - 1),
    }
    write_gguf(root / "twin.gguf", blocks, keys)
    np.savez_compressed(root / "twin.npz", w=MATRIX.T, swapped=MATRIX.astype(">f4"))
    np.save(root / "array.npy", MATRIX)

    transposed = checkpoints.tensor(checkpoints.Storage("0", MATRIX.size), (64, 8), (1, 64))
    checkpoints.write_checkpoint(
        root / "torch/pytorch_model.bin", {"w": transposed, "epoch": 3}, {"0": MATRIX.tobytes()}
    )
    (root / "torch/config.json").write_text("{}")

    packed, _ = burnpack.quantized(rng, burnpack.Scheme(), (8, 64))
    plain = burnpack.Stored("F32", MATRIX.shape, MATRIX.tobytes(), param_id=2**64 - 1)
    burnpack.write_burnpack(root / "burn.bpk", {"w": plain, "packed": packed})

    graph = helper.make_graph([], "main", [], [], [numpy_helper.from_array(MATRIX, "w")])
    onnx.save(helper.make_model(graph), root / "graph.onnx")


def write_assortment(root: Path) -> Path:
    """The alias `twin` is ambiguous, `broken` cannot be read, and `unsettled` lacks its config."""
    _write_safetensors(root)
    _write_other_formats(root)
    return root
