"""Each scheme against its own package's decoder; see tests/requirements-quantized.txt."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support import quantized as q


def package(name):
    return pytest.importorskip(name, reason=f"no {name}: see tests/requirements-quantized.txt")


def module_alone(name, path):
    """One file of a package whose __init__ needs a GPU or an old transformers."""
    found = importlib.util.find_spec(name)
    if not found:
        pytest.skip(f"no {name}: see tests/requirements-quantized.txt")
    spec = importlib.util.spec_from_file_location(f"{name}_part", Path(found.origin).parent / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def to_numpy(torch, tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(np.dtype(name)).reshape(tensor.shape)


def to_torch(torch, array):
    data = torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8)
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def weights(torch, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def agrees(serve, tmp_path):
    def check(layer, want, dtype="f32", rtol=0.0, atol=0.0):
        server = serve(layer.write(tmp_path / "m"))
        body = server.tensor("m", f"l.{layer.name}", dtype=dtype).ok()
        got = np.frombuffer(body, q.TYPES[dtype.upper()]).reshape(want.shape)
        assert np.ptp(q.f32(want)[np.isfinite(q.f32(want))].astype(np.float64)) > 0
        np.testing.assert_allclose(q.f32(got), q.f32(want), rtol, atol)

    return check


@pytest.mark.parametrize(
    ("bits", "group", "mode"),
    [(bits, 64, "affine") for bits in (2, 3, 4, 5, 6, 8)]
    + [(4, 32, "mxfp4"), (8, 32, "mxfp8"), (4, 16, "nvfp4")],
)
def test_mlx(agrees, bits, group, mode):
    mx = package("mlx.core")
    settings = {"bits": bits, "group_size": group, "mode": mode}
    parts = mx.quantize(mx.array(q.floats((24, 256)) - 0.04), **settings)
    want = np.array(mx.dequantize(*parts, **settings, dtype=mx.float32))
    tensors = dict(zip(("weight", "scales", "biases"), map(np.array, parts), strict=False))
    agrees(q.Layer("", tensors, want, settings, config_key="quantization"), want)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_4bit(agrees, torch, kind, nested):
    functional = package("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(
        weights(torch, 150, 192), quant_type=kind, compress_statistics=nested
    )
    tensors = {f"weight.{k}": to_numpy(torch, t) for k, t in state.as_dict(packed=True).items()}
    want = functional.dequantize_4bit(packed, state).numpy()
    agrees(q.Layer("", tensors | {"weight": packed.numpy()}, want), want, rtol=3e-7)


def test_bitsandbytes_8bit(agrees, torch):
    functional = package("bitsandbytes.functional")
    codes, scales, _ = functional.int8_vectorwise_quant(weights(torch, 24, 64).half())
    want = functional.int8_vectorwise_dequant(codes, scales).numpy()
    agrees(q.Layer("", {"weight": codes.numpy(), "SCB": scales.numpy()}, want), want, rtol=3e-7)


COMPRESSED = {
    **{
        f"{dtype}-{strategy}": q.compressed_bytes((40, 128), dtype, strategy)
        for dtype in ("F8_E4M3", "I8")
        for strategy in ("tensor", "channel", "group", "block")
    },
    "int8-asymmetric": q.compressed_bytes((40, 128), "I8", "group", symmetric=False),
    **{
        f"packed-{bits}-{symmetric}": q.compressed_packed((37, 320), bits, 32, symmetric)
        for bits in (2, 3, 4, 5, 8)
        for symmetric in (True, False)
    },
    "nvfp4": q.compressed_nvfp4((37, 80)),
    "mxfp4": q.compressed_mxfp4((37, 96)),
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(agrees, torch, case):
    compressors = package("compressed_tensors.compressors")
    quantization = package("compressed_tensors.quantization")
    layer = COMPRESSED[case]
    arguments = dict(layer.settings["config_groups"]["group_0"]["weights"])
    if layer.scheme != "compressed-tensors" and layer.scheme != "int8":
        arguments["type"] = "float"
    if case == "nvfp4":
        arguments["strategy"] = "tensor_group"
    if case == "mxfp4":  # it reads 255 as 2^128, and computes in bf16
        scales = layer.tensors["weight_scale"] % 64 + 96
        layer = replace(layer, tensors=layer.tensors | {"weight_scale": scales})
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = compressors.BaseCompressor.get_value_from_registry(layer.settings["format"])
    state = {name: to_torch(torch, array) for name, array in layer.tensors.items()}
    want = to_numpy(torch, compressor.decompress(state, scheme)["weight"])
    agrees(layer, want, q.TYPE_NAMES[want.dtype], rtol=2**-6 if case == "nvfp4" else 0)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_gptq(agrees, torch, bits):
    package("transformers")
    linear = module_alone("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear
    layer = q.gptq((64, 256), bits, 64, shuffled=True)
    module = linear(bits, 64, 256, 64, bias=False)
    module.load_state_dict({name: to_torch(torch, array) for name, array in layer.tensors.items()})
    agrees(layer, module.float()(torch.eye(256)).numpy().T)


def test_autoawq(agrees, torch):
    utils = module_alone("awq", "utils/packing_utils.py")
    layer = q.awq((64, 256))
    parts = [to_torch(torch, layer.tensors[name]) for name in ("qweight", "qzeros", "scales")]
    agrees(layer, utils.dequantize_gemm(*parts, 4, 128).numpy().T, "f16")


def test_transformers_gpt_oss(agrees, torch):
    mxfp4 = package("transformers.integrations.mxfp4")
    layer = q.gpt_oss((3, 20, 96))
    layer.tensors["up_scales"] = layer.tensors["up_scales"] % 255  # 255 is NaN
    parts = [to_torch(torch, array) for array in layer.tensors.values()]
    want = mxfp4.convert_moe_packed_tensors(*parts, dtype=torch.float32)
    agrees(layer, want.transpose(1, 2).numpy())


def test_comfy_kitchen_nvfp4(agrees, torch):
    eager = package("comfy_kitchen.backends.eager.quantization")
    outer = torch.tensor(0.002)
    packed, scales = eager.quantize_nvfp4(weights(torch, 144, 80), outer)
    want = eager.dequantize_nvfp4(packed, outer, scales, torch.float32).numpy()
    parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": outer}
    layer = q.Layer("", {name: to_numpy(torch, t) for name, t in parts.items()}, want)
    agrees(q.as_comfy(layer, {"format": "nvfp4"}, False), want, rtol=3e-7)


def test_comfy_kitchen_fp8(agrees, torch):
    eager = package("comfy_kitchen.backends.eager.quantization")
    layer = q.fp8_tensor((24, 64))
    parts = [to_torch(torch, array) for array in layer.tensors.values()]
    want = eager.dequantize_per_tensor_fp8(*parts, torch.float32).numpy()
    agrees(q.as_comfy(layer, {"format": "float8_e4m3fn"}, True), want)
