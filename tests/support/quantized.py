"""Quantized layers with random codes, and their real values by each scheme's formula in NumPy."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from support.files import Raw, write_safetensors
from support.numbers import NUMPY_TYPES

Array = NDArray[Any]
Shape = Sequence[int]
TYPES = NUMPY_TYPES | {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
TYPE_NAMES = {np.dtype(kind): name for name, kind in TYPES.items()}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class Layer:
    """The tensors of a layer called `l`, by what follows "l." in their names."""

    scheme: str
    tensors: dict[str, Array]
    values: Array
    settings: dict[str, Any] | None = None
    stored: str = "weight"
    name: str = "weight"
    config_key: str = "quantization_config"
    metadata: dict[str, str] | None = None
    files: dict[str, Any] = field(default_factory=dict)

    def write(self, directory: Path, sharded: bool = False) -> Path:
        """Sharded, each tensor has a file of its own."""
        raws = {
            f"l.{name}": Raw(TYPE_NAMES[array.dtype], array.shape, array.tobytes())
            for name, array in self.tensors.items()
        }
        if sharded and len(raws) > 1:
            for number, name in enumerate(raws, 1):
                path = directory / f"model-{number:05}-of-{len(raws):05}.safetensors"
                write_safetensors(path, {name: raws[name]}, self.metadata)
        else:
            write_safetensors(directory / "model.safetensors", raws, self.metadata)
        config = {"config.json": {self.config_key: self.settings}} if self.settings else {}
        for name, content in (config | self.files).items():
            text = content if isinstance(content, bytes) else json.dumps(content).encode()
            (directory / name).write_bytes(text)
        return directory


def codes(shape: Shape, bits: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).integers(0, 1 << bits, shape, np.uint8)


def floats(shape: Shape, dtype: str = "F32", seed: int = 1) -> Array:
    values = np.random.default_rng([seed, *shape]).uniform(0.001, 0.1, shape)
    return np.asarray(values).astype(TYPES[dtype])


def f32(array: Array) -> Array:
    return array.astype(np.float32)


def as_bytes(value: object) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def stream(fields: Array, bits: int, word: str = "I32") -> Array:
    """Packs the last axis as a little-endian string of bits."""
    spread = np.unpackbits(fields[..., None], axis=-1, count=bits, bitorder="little")
    spread = spread.reshape(*fields.shape[:-1], -1)
    padding = -spread.shape[-1] % (8 * np.dtype(TYPES[word]).itemsize)
    spread = np.pad(spread, [(0, 0)] * (fields.ndim - 1) + [(0, padding)])
    packed: Array = np.packbits(spread, axis=-1, bitorder="little").copy("C").view(TYPES[word])
    return packed


def grid(shape: Shape, block: Shape) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def spread(cells: Array, shape: Shape, block: Shape) -> Array:
    """Each element's cell, in f32."""
    return f32(cells).repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def fp8_tensor(shape: Shape, scale: str = "weight_scale", dtype: str = "F8_E4M3") -> Layer:
    weight, factor = codes(shape, 8).view(TYPES[dtype]), floats(())
    return Layer("fp8", {"weight": weight, scale: factor}, f32(weight) * factor)


def fp8_block(shape: Shape, block: Shape = (128, 128), dtype: str = "F32") -> Layer:
    weight, scales = codes(shape, 8).view(TYPES["F8_E4M3"]), floats(grid(shape, block), dtype)
    return Layer(
        "fp8",
        {"weight": weight, "weight_scale_inv": scales},
        f32(weight) * spread(scales, shape, block),
        {"quant_method": "fp8", "weight_block_size": list(block)},
    )


def fp8_inverse(shape: Shape, method: str, dtype: str = "F8_E4M3") -> Layer:
    """With the settings that GPTQModel writes."""
    block = {"tensor": shape, "row": (1, shape[1]), "block": (16, 32)}[method]
    weight, scales = codes(shape, 8).view(TYPES[dtype]), floats(grid(shape, block))
    stored = scales.reshape({"tensor": (), "row": shape[:1], "block": scales.shape}[method])
    form = np.dtype(TYPES[dtype]).name
    settings = {
        **{"quant_method": "fp8", "method": "fp8", "format": form, "checkpoint_format": form},
        **{"bits": 8, "group_size": -1, "sym": True, "pack_dtype": "int32", "meta": {"a": 1}},
        "weight_scale_method": method,
        "weight_block_size": block if method == "block" else None,
        "weight_scale_semantics": "inverse",
    }
    values = f32(weight) / spread(scales, shape, block)
    return Layer("fp8-inverse", {"weight": weight, "weight_scale_inv": stored}, values, settings)


def compressed_settings(form: str, **weights: object) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def compressed_bytes(shape: Shape, dtype: str, strategy: str, symmetric: bool = True) -> Layer:
    block = {"tensor": shape, "channel": (1, shape[1]), "group": (1, 32), "block": (16, 64)}[
        strategy
    ]
    weight, scales = codes(shape, 8).view(TYPES[dtype]), floats(grid(shape, block), "BF16")
    tensors, values = {"weight": weight, "weight_scale": scales}, f32(weight)
    if not symmetric:
        tensors["weight_zero_point"] = codes(scales.shape, 8, 2).view(np.int8)
        values = values - spread(tensors["weight_zero_point"], shape, block)
    settings = compressed_settings(
        "int-quantized" if dtype == "I8" else "float-quantized",
        num_bits=8,
        strategy=strategy,
        symmetric=symmetric,
        group_size=32 if strategy == "group" else None,
        block_structure=block if strategy == "block" else None,
    )
    values = values * spread(scales, shape, block)
    return Layer("int8" if dtype == "I8" else "fp8", tensors, values, settings)


def group_index(columns: int, group: int, shuffled: bool) -> Array:
    index = np.arange(columns, dtype=np.int32) // group
    return np.random.default_rng(3).permutation(index) if shuffled else index


def compressed_packed(
    shape: Shape,
    bits: int,
    group: int,
    symmetric: bool = True,
    shuffled: bool = False,
    straddling: bool = True,
) -> Layer:
    def pack(fields: Array) -> Array:
        if straddling:
            return stream(fields, bits)
        each = 32 // bits
        fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % each)])
        return stream(fields.reshape(len(fields), -1, each), bits)[..., 0]

    q, scales = codes(shape, bits), floats(grid(shape, (1, group)), "BF16")
    zeros = np.full(scales.shape, 1 << (bits - 1)) if symmetric else codes(scales.shape, bits, 2)
    index = group_index(shape[-1], group, shuffled)
    tensors = {"weight_packed": pack(q), "weight_scale": scales, "weight_shape": np.array(shape)}
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T).T
    if shuffled:
        tensors["weight_g_idx"] = index
    settings = compressed_settings(
        "pack-quantized", num_bits=bits, strategy="group", group_size=group, symmetric=symmetric
    )
    values = (f32(q) - f32(zeros)[..., index]) * f32(scales)[..., index]
    return Layer("compressed-tensors", tensors, values, settings, "weight_packed")


def gptq(
    shape: Shape, bits: int = 4, group: int = 128, form: str = "gptq", shuffled: bool = False
) -> Layer:
    span = shape[1] if group == -1 else group
    q, scales = codes(shape, bits), floats(grid(shape, (1, span)), "F16")
    zeros, index = codes(scales.shape, bits, 2), group_index(shape[1], span, shuffled)
    return Layer(
        form,
        {
            "qweight": stream(q, bits).T,
            "qzeros": stream(zeros.T, bits),
            "scales": scales.T,
            "g_idx": index,
        },
        (f32(q) - (f32(zeros) + (form == "gptq"))[:, index]) * f32(scales)[:, index],
        {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": group,
            "checkpoint_format": form,
            "desc_act": shuffled,
        },
        "qweight",
    )


def awq(shape: Shape, group: int = 128) -> Layer:
    def pack(fields: Array) -> Array:
        return stream(fields.T.reshape(fields.shape[1], -1, 8)[..., AWQ_ORDER], 4)[..., 0]

    q, scales = codes(shape, 4), floats(grid(shape, (1, group)), "F16")
    zeros = codes(scales.shape, 4, 2)
    return Layer(
        "awq",
        {"qweight": pack(q), "qzeros": pack(zeros), "scales": scales.T},
        (f32(q) - spread(zeros, shape, (1, group))) * spread(scales, shape, (1, group)),
        {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"},
        "qweight",
    )


def awq_after_activation(shape: Shape, own: str = "c_proj", activation: str = "act") -> Layer:
    layer, divisors = awq(shape, 32), floats(shape[1:], "F16", 5)
    layer.tensors = {f"{own}.{name}": tensor for name, tensor in layer.tensors.items()}
    layer.tensors[f"{activation}.scales"] = divisors
    layer.stored, layer.name = f"{own}.qweight", f"{own}.weight"
    layer.values = layer.values / f32(divisors)
    return layer


def bitsandbytes_4bit(shape: Shape, kind: str, nested: bool, storage: str = "U8") -> Layer:
    count = int(np.prod(shape))
    q, table, blocks = codes([count + count % 2], 4), floats([16]) - 0.05, -(-count // 64)
    state: dict[str, object] = {"quant_type": kind, "blocksize": 64, "shape": list(shape)}
    scales = floats([blocks])
    tensors = {
        "weight": (q[::2] << 4 | q[1::2]).view(TYPES[storage])[:, None],
        "weight.quant_map": table,
        "weight.absmax": scales,
    }
    if nested:
        state |= {"nested_blocksize": 256, "nested_offset": 0.0371}
        inner, outer, levels = codes([blocks], 8), floats([-(-blocks // 256)]), floats([256])
        scales = levels[inner] * outer.repeat(256)[:blocks] + np.float32(0.0371)
        tensors["weight.absmax"], tensors["weight.nested_absmax"] = inner, outer
        tensors["weight.nested_quant_map"] = levels
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = as_bytes(state)
    values = table[q[:count]] * scales.repeat(64)[:count]
    return Layer(f"bitsandbytes-{kind}", tensors, values.reshape(shape))


def bitsandbytes_8bit(shape: Shape) -> Layer:
    weight, scales = codes(shape, 8).view(np.int8), floats(shape[:1])
    tensors = {"weight": weight, "SCB": scales, "weight_format": np.array(0, np.uint8)}
    return Layer("bitsandbytes-int8", tensors, f32(weight) * scales[:, None] / np.float32(127))


def mx(shape: Shape, group: int, scale_type: str) -> tuple[Array, Array, Array]:
    """E2M1 codes, their one-byte scales, and the products."""
    q, scales = codes(shape, 4), codes(grid(shape, (1, group)), 8, 2).view(TYPES[scale_type])
    with np.errstate(over="ignore"):
        return q, scales, E2M1[q] * spread(scales, shape, (1, group))


def gpt_oss(shape: Shape, joint: str = "_") -> Layer:
    q, scales, values = mx(shape, 32, "F8_E8M0")
    name = f"up{joint}blocks"
    tensors = {
        name: stream(q, 4, "U8").reshape(*shape[:-1], -1, 16),
        f"up{joint}scales": scales.view(np.uint8),
    }
    settings = {"quant_method": "mxfp4"} if joint == "_" else None
    return Layer("mxfp4", tensors, values, settings, name, name)


def deepseek_fp4(shape: Shape, scale: str = "scale", dtype: str = "F8_E8M0") -> Layer:
    q, scales, values = mx(shape, 32, "F8_E8M0")
    name = "experts.0.w1.weight"
    tensors = {
        name: stream(q, 4, "I8"),
        f"experts.0.w1.{scale}": f32(scales) if dtype == "F32" else scales.view(TYPES[dtype]),
    }
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"expert_dtype": "fp4", "quantization_config": settings}
    return Layer("mxfp4", tensors, values, None, name, name, files={"config.json": config})


def mxfp8(shape: Shape, settings: dict[str, Any] | None, scale: str = "weight_scale") -> Layer:
    weight, scales = codes(shape, 8).view(TYPES["F8_E4M3"]), codes(grid(shape, (1, 32)), 8, 2)
    with np.errstate(over="ignore"):
        values = f32(weight) * spread(scales.view(TYPES["F8_E8M0"]), shape, (1, 32))
    return Layer("mxfp8", {"weight": weight, scale: scales}, values, settings)


def compressed_mxfp4(shape: Shape) -> Layer:
    q, scales, values = mx(shape, 32, "F8_E8M0")
    tensors = {"weight_packed": stream(q, 4, "U8"), "weight_scale": scales.view(np.uint8)}
    settings = compressed_settings("mxfp4-pack-quantized", num_bits=4, group_size=32)
    return Layer("mxfp4", tensors, values, settings, "weight_packed")


def compressed_nvfp4(shape: Shape) -> Layer:
    (q, scales, values), outer = mx(shape, 16, "F8_E4M3"), floats([1])
    tensors = {
        "weight_packed": stream(q, 4, "U8"),
        "weight_scale": scales,
        "weight_global_scale": outer,
    }
    settings = compressed_settings("nvfp4-pack-quantized", num_bits=4, group_size=16)
    return Layer("nvfp4", tensors, values / outer, settings, "weight_packed")


def modelopt_nvfp4(shape: Shape) -> Layer:
    (q, scales, values), outer = mx(shape, 16, "F8_E4M3"), floats(())
    tensors = {"weight": stream(q, 4, "U8"), "weight_scale": scales, "weight_scale_2": outer}
    files = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}}
    return Layer("nvfp4", tensors, values * outer, files=files)


def as_comfy(layer: Layer, settings: object, in_metadata: bool) -> Layer:
    if in_metadata:
        layer.metadata = {"_quantization_metadata": json.dumps({"layers": {"l": settings}})}
    else:
        layer.tensors["comfy_quant"] = as_bytes(settings)
    return layer


def comfy_fp8(shape: Shape, in_metadata: bool) -> Layer:
    layer = fp8_tensor(shape)
    layer.tensors["weight"] = layer.tensors["weight"].view(np.uint8)
    return as_comfy(layer, {"format": "float8_e4m3fn"}, in_metadata)


def comfy_nvfp4(shape: Shape, in_metadata: bool) -> Layer:
    (q, scales, values), outer = mx(shape, 16, "F8_E4M3"), floats(())
    down, across = grid(scales.shape, (128, 4))
    tiled = np.zeros(down * across * 512, scales.dtype)
    r, c = np.indices(scales.shape)
    tiled[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    tensors = {
        "weight": q[:, ::2] << 4 | q[:, 1::2],
        "weight_scale": tiled.reshape(down * 128, across * 4),
        "weight_scale_2": outer,
    }
    layer = Layer("comfyui-nvfp4", tensors, values * outer)
    return as_comfy(layer, {"format": "nvfp4"}, in_metadata)


def mlx(shape: Shape, bits: int, group: int, mode: str = "affine", dtype: str = "F32") -> Layer:
    q, cells, block = codes(shape, bits), grid(shape, (1, group)), (1, group)
    tensors = {"weight": stream(q, bits, "U32")}
    if mode == "affine":
        scales, biases = floats(cells, dtype), floats(cells, dtype, 2)
        tensors |= {"scales": scales, "biases": biases}
        values = f32(q) * spread(scales, shape, block) + spread(biases, shape, block)
    else:
        tensors["scales"] = codes(cells, 8, 2)
        scales = tensors["scales"].view(TYPES["F8_E4M3" if mode == "nvfp4" else "F8_E8M0"])
        with np.errstate(over="ignore"):
            values = E2M1[q] if bits == 4 else f32(q.view(TYPES["F8_E4M3"]))
            values = values * spread(scales, shape, block)
    settings = {"bits": bits, "group_size": group, "mode": mode}
    scheme = "mlx" if mode == "affine" else f"mlx-{mode}"
    return Layer(scheme, tensors, values, settings, config_key="quantization")
