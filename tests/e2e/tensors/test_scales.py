"""A weight whose values need another tensor is never cast bare."""

import numpy as np
import pytest
from safetensors.numpy import load

from support import quantized as q
from support.files import Raw, write_gguf, write_safetensors
from support.numbers import assert_same_bytes, converted

SCALE = Raw("F32", (1,), b"\0\0\0\x40")


@pytest.mark.parametrize(
    ("weight", "dtype", "companion"),
    [
        ("a.weight", "F8_E4M3", "a.weight_scaler"),
        ("weight", "I8", "SCB"),
        ("a.weight", "U32", "a.scales"),
        ("a.weight", "BF16", "a.weight.absmax"),
        ("a.qweight", "I32", "unrelated"),
        ("a.weight_packed", "I32", "a.weight_scale"),
        ("a.up_blocks", "U8", "a.up_scales"),
    ],
)
def test_a_scaled_weight_is_refused_or_stored(serve, tmp_path, weight, dtype, companion):
    elements = {"BF16": 2, "I32": 1, "U32": 1}.get(dtype, 4)
    write_safetensors(
        tmp_path / "m-00001-of-00002.safetensors", {weight: Raw(dtype, (elements,), b"abcd")}
    )
    write_safetensors(tmp_path / "m-00002-of-00002.safetensors", {companion: SCALE})
    daemon = serve(tmp_path)
    for target in ["f32", "bf16", "compute"]:
        daemon.tensor("m", weight, dtype=target).error(422, "needs_scales")
    assert daemon.tensor("m", weight).ok() == b"abcd"
    assert {name: t["convertible"] for name, t in daemon.tensors("m").items()} == {
        weight: False,
        companion: True,
    }


def test_a_wide_float_beside_a_scale_is_its_own_value(serve, tmp_path):
    tensors = {"norm.weight": SCALE, "norm.scale": SCALE, "norm.weight_scale": SCALE}
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors))
    assert daemon.tensor("m", "norm.weight", dtype="f16").ok() == b"\0\x40"


@pytest.mark.parametrize("dtype", ["NVFP4", "Q4_K", "TQ2_0", "F16"])
@pytest.mark.parametrize(("shape", "scales"), [((3, 256), 1), ((3, 300, 256), 3), ((3, 2, 256), 1)])
def test_a_gguf_weight_is_multiplied_by_its_scale(serve, tmp_path, ggml, dtype, shape, scales):
    values = np.random.default_rng(0).standard_normal(shape, np.float32).astype("f2")
    data = values.tobytes() if dtype == "F16" else ggml.quantize(dtype, values)
    real = values.astype("f4") if dtype == "F16" else ggml.dequantize(dtype, data)
    factors = np.array([0.0371, 3.3, 1e-3][:scales], "f4")
    want = (real.reshape(scales, -1) * factors[:, None]).reshape(shape)
    tensors = {
        "up.weight": Raw(dtype, shape, data),
        "up.scale": Raw("F32", (scales,), factors.tobytes()),
        "up.input_scale": SCALE,
    }
    daemon = serve(write_gguf(tmp_path / "m.gguf", tensors))
    for to in "f32", "bf16", "f64":
        assert_same_bytes(daemon.tensor("m", "up.weight", dtype=to).ok(), converted(want, to))
    part = daemon.tensor("m", "up.weight", dtype="f32", slice="1:,...,5:77").ok()
    assert_same_bytes(part, want[1:, ..., 5:77].tobytes())
    assert_same_bytes(daemon.tensor("m", "up.weight").ok(), data)
    assert daemon.tensors("m")["up.weight"]["quantization"]["companions"] == ["up.scale"]
    exported = load(daemon.get("/models/m/export", dtype="f32").ok())
    assert set(exported) == {"up.weight", "up.input_scale"}


@pytest.mark.parametrize(
    ("weight", "companion", "scales", "status"),
    [
        (Raw("NVFP4", (1, 64), 36), "a.weight.scale", 1, 422),
        (Raw("Q4_0", (2, 32), 36), "a.scale", 2, 422),
        (Raw("Q4_0", (2, 32), 36), "a.scale", 32, 422),
        (Raw("Q4_0", (2, 1, 32), 36), "a.scale", 4, 422),
        (Raw("I8", (2, 32), 64), "a.scale", 1, 422),
        # A vector for the input of a plain matrix is a parameter of its own, as in Gemma's router.
        (Raw("F16", (2, 32), 128), "a.scale", 32, 200),
    ],
)
def test_other_scales_in_a_gguf_refuse_their_weight(
    serve, tmp_path, weight, companion, scales, status
):
    scale = Raw("F32", (scales,), SCALE.data * scales)
    tensors = {"a.weight": weight, companion: scale, "b.weight": weight}
    daemon = serve(write_gguf(tmp_path / "m.gguf", tensors))
    answer = daemon.tensor("m", "a.weight", dtype="f32")
    assert answer.status == status and (status == 200 or companion.encode() in answer.body)
    assert daemon.get("/models/m/export", dtype="f32").status == status
    daemon.tensor("m", "a.weight").ok()
    daemon.tensor("m", "b.weight", dtype="f32").ok()


def test_fp4_experts_may_be_labelled_f4(serve, tmp_path):
    layer = q.deepseek_fp4((4, 64))
    codes, scales = layer.tensors.values()
    tensors = {
        "experts.0.w1.weight": Raw("F4", (4, 64), codes.tobytes()),
        "experts.0.w1.scale": Raw("F8_E8M0", scales.shape, scales.tobytes()),
    }
    write_safetensors(layer.write(tmp_path / "m") / "model.safetensors", tensors)
    got = serve(tmp_path).tensor("m", "experts.0.w1.weight", dtype="f32").ok()
    assert_same_bytes(got, converted(layer.values, "f32"))
