"""Has each quantizer's own package quantize random weights, and decode them again.

    python tests/tools/make_quantized_goldens.py

It needs tests/requirements-quantized.txt. Each file in tests/golden/ holds a layer called `l`, and
the package's values as `want`. Its metadata has the config that the package writes, the package's
version, and how far apart two right decoders may be.
"""

import importlib
import importlib.metadata
import importlib.util
import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

GOLDEN = Path(__file__).resolve().parents[1] / "golden"
ROUNDING = 3e-7  # where the package multiplies in another order


def weights(*shape: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 20


def module_alone(name: str) -> ModuleType:
    """Without its packages' __init__, which need a GPU or an old transformers."""
    top, *middle, _ = name.split(".")
    found = importlib.util.find_spec(top)
    assert found and found.origin
    for depth in range(len(middle) + 1):
        package = ModuleType(".".join([top, *middle[:depth]]))
        package.__path__ = [str(Path(found.origin).parent.joinpath(*middle[:depth]))]
        sys.modules[package.__name__] = package
    return importlib.import_module(name)


def save(
    name: str,
    package: str,
    tensors: Mapping[str, Any],
    want: Any,
    config: Mapping[str, Any],
    rtol: float = 0,
    weight: str = "weight",
) -> None:
    metadata = {
        "written_by": f"{package} {importlib.metadata.version(package)}",
        "config": json.dumps(config),
        "weight": f"l.{weight}",
        "rtol": str(rtol),
    }
    named = {f"l.{key}": tensor for key, tensor in tensors.items()} | {"want": want}
    contiguous = {key: tensor.detach().contiguous().clone() for key, tensor in named.items()}
    save_file(contiguous, GOLDEN / f"{name}.safetensors", metadata)


def settings_of(config: Any) -> dict[str, Any]:
    return {"quantization_config": json.loads(config.to_json_string(use_diff=False))}


def mlx() -> None:
    mx = importlib.import_module("mlx.core")
    modes = [(bits, 64, "affine") for bits in (2, 3, 4, 5, 6, 8)]
    for bits, group, mode in [*modes, (4, 32, "mxfp4"), (8, 32, "mxfp8"), (4, 16, "nvfp4")]:
        settings = {"bits": bits, "group_size": group, "mode": mode}
        parts = mx.quantize(mx.array(weights(6, 128).numpy()), **settings)
        want = mx.dequantize(*parts, **settings, dtype=mx.float32)
        *stored, want = (torch.from_numpy(np.array(each)) for each in [*parts, want])
        tensors = dict(zip(["weight", "scales", "biases"], stored, strict=False))
        save(f"mlx-{mode}-{bits}", "mlx", tensors, want, {"quantization": settings})


def bitsandbytes() -> None:
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    for kind, nested in itertools.product(["nf4", "fp4"], [False, True]):
        shape = (90, 192) if nested and kind == "nf4" else (6, 96)  # past one nested block
        packed, state = functional.quantize_4bit(
            weights(*shape), quant_type=kind, compress_statistics=nested
        )
        tensors = {f"weight.{key}": t for key, t in state.as_dict(packed=True).items()}
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
        )
        name, want = f"bitsandbytes-{kind}" + "-nested" * nested, functional.dequantize_4bit
        tensors |= {"weight": packed}
        save(name, "bitsandbytes", tensors, want(packed, state), settings_of(config), ROUNDING)

    codes, scales, _ = functional.int8_vectorwise_quant(weights(8, 64).half())
    values = functional.int8_vectorwise_dequant(codes, scales)
    settings = settings_of(BitsAndBytesConfig(load_in_8bit=True))
    tensors = {"weight": codes, "SCB": scales}
    save("bitsandbytes-int8", "bitsandbytes", tensors, values, settings, ROUNDING)


def compress(name: str, form: str, rtol: float = 0, **arguments: object) -> None:
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments, format=form)
    args, weight = scheme.weights, weights(8, 320 if "pack" in form else 64)
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    cells = weight.reshape(len(weight) // rows, rows, -1, columns)
    low, high = cells.amin((1, 3)), cells.amax((1, 3))
    outer = generate_gparam(weight.min(), weight.max()) if "nvfp4" in form else None
    scale, zero = calculate_qparams(low, high, args, outer)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    if args.strategy == "tensor":
        state |= {"weight_scale": scale.reshape(1), "weight_zero_point": zero.reshape(1)}
    if outer is not None:
        state["weight_global_scale"] = outer

    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    want = compressor.decompress(dict(stored), scheme)["weight"]
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, format=form)
    settings = {"quantization_config": config.model_dump(mode="json")}
    save(f"compressed-tensors-{name}", "compressed-tensors", stored, want, settings, rtol)


def compressed_tensors() -> None:
    from compressed_tensors.quantization.quant_scheme import MXFP4A16, MXFP8A16, NVFP4A16

    strategies: dict[str, dict[str, Any]] = {
        "tensor": {},
        "channel": {},
        "group": {"group_size": 32},
        "block": {"block_structure": [4, 32]},
    }
    for kind, (strategy, sizes) in itertools.product(["float", "int"], strategies.items()):
        compress(f"{kind}8-{strategy}", f"{kind}-quantized", type=kind, strategy=strategy, **sizes)
    compress("int8-asymmetric", "int-quantized", group_size=32, symmetric=False)
    for bits, symmetric in itertools.product([2, 3, 4, 5, 8], [True, False]):
        name = f"packed-{bits}" + "-asymmetric" * (not symmetric)
        compress(name, "pack-quantized", num_bits=bits, group_size=32, symmetric=symmetric)
    # It decodes NVFP4 in bf16.
    compress("nvfp4", "nvfp4-pack-quantized", 2**-6, **NVFP4A16["weights"].model_dump())
    compress("mxfp4", "mxfp4-pack-quantized", **MXFP4A16["weights"].model_dump())
    compress("mxfp8", "mxfp8-quantized", **MXFP8A16["weights"].model_dump())


def linear_on_a_grid(bits: int, groups: Any) -> tuple[Any, Any, Any]:
    """Packers take a layer that is rounded already, with its [out, group] scales and zeros."""
    layer = torch.nn.Linear(len(groups), 32, bias=False)
    count, top = int(groups.max()) + 1, 2**bits - 1
    scales = (weights(32, count).abs() / top + 0.2 / top).half().float()
    zeros = torch.randint(1, top + 1, (32, count), generator=torch.Generator().manual_seed(bits))
    codes = (weights(32, len(groups)) / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros.float()


def auto_gptq() -> None:
    from transformers import GPTQConfig

    quantized = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    groups = torch.randperm(64, generator=torch.Generator().manual_seed(0)).int() // 32
    for bits in 2, 3, 4, 8:
        module = quantized(bits, 32, 64, 32, bias=False)
        module.pack(*linear_on_a_grid(bits, groups), groups)
        stored = {key: tensor.clone() for key, tensor in module.state_dict().items()}
        config = GPTQConfig(bits, group_size=32, desc_act=True, sym=False, dataset="c4")
        want = module.float()(torch.eye(64)).T
        save(f"auto-gptq-{bits}", "auto-gptq", stored, want, settings_of(config))


def autoawq() -> None:
    from transformers import AwqConfig

    layer, scales, zeros = linear_on_a_grid(4, torch.arange(64) // 32)
    gemm = module_alone("awq.modules.linear.gemm")
    module = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T, zeros.T)
    want = gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 32).T
    save("autoawq", "autoawq", module.state_dict(), want, settings_of(AwqConfig(group_size=32)))


def gpt_oss() -> None:
    """transformers quantizes only on a GPU, so these codes are MLX's."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    mx = importlib.import_module("mlx.core")
    words, scales = map(np.array, mx.quantize(mx.array(weights(3, 4, 96).numpy()), mode="mxfp4"))
    blocks = torch.from_numpy(words.view(np.uint8).reshape(3, 4, 3, 16))
    tensors = {"up_blocks": blocks, "up_scales": torch.from_numpy(scales)}
    want = convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32).transpose(1, 2)
    save("gpt-oss", "transformers", tensors, want, settings_of(Mxfp4Config()), weight="up_blocks")


def comfy_kitchen() -> None:
    from comfy_kitchen.backends.eager import quantization as eager

    def marker(form: str) -> dict[str, Any]:
        return {"comfy_quant": torch.tensor(list(json.dumps({"format": form}).encode())).byte()}

    outer = torch.tensor(0.002)
    packed, scales = eager.quantize_nvfp4(weights(144, 80), outer)
    want = eager.dequantize_nvfp4(packed, outer, scales, torch.float32)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": outer} | marker("nvfp4")
    save("comfy-kitchen-nvfp4", "comfy-kitchen", tensors, want, {}, ROUNDING)

    codes = eager.quantize_per_tensor_fp8(weights(8, 64), outer)
    want = eager.dequantize_per_tensor_fp8(codes, outer, torch.float32)
    tensors = {"weight": codes, "weight_scale": outer} | marker("float8_e4m3fn")
    save("comfy-kitchen-fp8", "comfy-kitchen", tensors, want, {})

    codes, scales = eager.quantize_mxfp8(weights(160, 96))
    want = eager.dequantize_mxfp8(codes, scales, torch.bfloat16)
    tensors = {"weight": codes, "weight_scale": scales.view(torch.uint8)} | marker("mxfp8")
    save("comfy-kitchen-mxfp8", "comfy-kitchen", tensors, want, {})


def deepseek() -> None:
    """transformers only decodes FP4 experts, so these codes are random."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (weights(8, 64) * 2000).to(torch.int32).to(torch.int8)
    scales = (weights(8, 4) * 40 + 120).to(torch.uint8).view(torch.float8_e8m0fnu)
    want = Fp8Dequantize(None)._dequantize_one(codes, scales)
    settings = settings_of(FineGrainedFP8Config(scale_fmt="ue8m0", expert_dtype="fp4"))
    tensors = {"experts.0.w1.weight": codes, "experts.0.w1.scale": scales}
    save("deepseek-fp4", "transformers", tensors, want, settings, weight="experts.0.w1.weight")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    GOLDEN.mkdir(exist_ok=True)
    for write in (
        mlx,
        bitsandbytes,
        compressed_tensors,
        auto_gptq,
        autoawq,
        gpt_oss,
        comfy_kitchen,
        deepseek,
    ):
        write()
