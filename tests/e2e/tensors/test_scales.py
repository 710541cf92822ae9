"""A weight whose values need another tensor, in a way that is not known, is never cast bare."""

import pytest

from support.files import Raw, write_gguf, write_safetensors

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


@pytest.mark.parametrize("companion", ["up.scale", "up.weight.scale"])
def test_nvfp4_blocks_are_not_decoded_without_their_tensors_scale(serve, tmp_path, companion):
    blocks = Raw("NVFP4", (1, 64), bytes(36))
    tensors = {"up.weight": blocks, companion: SCALE, "down.weight": blocks}
    daemon = serve(write_gguf(tmp_path / "m.gguf", tensors))
    assert companion in daemon.tensor("m", "up.weight", dtype="f32").error(422, "needs_scales")
    assert daemon.tensor("m", "down.weight", dtype="f32").ok() == bytes(256)
