"""Weights that a plain transformers model holds under another name, or transposed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from support import quantized as q
from support.numbers import assert_same_bytes, converted

EXPERTS = "l.experts.down_proj"


def experts(shape):
    layer = q.gpt_oss(shape)
    tensors = {name.replace("up", "experts.down_proj"): t for name, t in layer.tensors.items()}
    config = {"model_type": "gpt_oss", "quantization_config": layer.settings}
    return replace(layer, tensors=tensors, files={"config.json": config})


# A whole matrix in one read, padded rows, several bands, and rows that take several steps.
@pytest.mark.parametrize("shape", [(3, 21, 96), (2, 50, 128), (2, 4099, 1056), (1, 140_000, 32)])
def test_gpt_oss_experts_are_transposed(serve, tmp_path, shape):
    layer = experts(shape)
    daemon, want = serve(layer.write(tmp_path / "m")), layer.values.transpose(0, 2, 1)
    before = daemon.bytes_read()
    whole = daemon.tensor("m", EXPERTS, dtype="bf16", names="transformers").ok()
    stored = sum(tensor.nbytes for tensor in layer.tensors.values())
    assert daemon.bytes_read() - before < 1.2 * stored + 20_000
    assert_same_bytes(whole, converted(want, "bf16"))

    for text, index in [
        ("-1,5:9", np.s_[-1, 5:9]),
        (":,3,7:11", np.s_[:, 3, 7:11]),
        (":,:,2:17", np.s_[:, :, 2:17]),
        (":,1::7,::5", np.s_[:, 1::7, ::5]),
    ]:
        part = daemon.tensor("m", EXPERTS, dtype="f32", names="transformers", slice=text).ok()
        assert_same_bytes(part, converted(want[index], "f32"), text)
    path = f"/models/m/tensors/{EXPERTS}?dtype=bf16&names=transformers"
    assert daemon.get(path, {"Range": "bytes=1001-3000"}).body == whole[1001:3001]
    assert daemon.get("/models/m/tensors", names="transformers").ok()


@pytest.mark.parametrize("is_linear", [True, False])
def test_a_bias_shows_which_way_round_conv1d_layers_are(serve, tmp_path, is_linear):
    wide, square = q.fp8_block((96, 32)), q.fp8_block((32, 32))
    tensors = {f"c_attn.{name}": tensor for name, tensor in wide.tensors.items()}
    tensors |= {f"c_proj.{name}": tensor for name, tensor in square.tensors.items()}
    tensors["c_attn.bias"] = q.floats([96 if is_linear else 32])
    config = {"model_type": "gpt2", "quantization_config": wide.settings}
    replace(wide, tensors=tensors, files={"config.json": config}).write(tmp_path / "m")
    got = load(serve(tmp_path).get("/hf/m/resolve/f32/model.safetensors").ok())
    for name, layer in ("c_attn", wide), ("c_proj", square):
        want = layer.values.T if is_linear else layer.values
        np.testing.assert_array_equal(got[f"l.{name}.weight"], want, strict=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_quantized_tensors_make_no_revision(serve, tmp_path, torch):
    weight = torch.quantize_per_tensor(torch.eye(2), 0.1, 3, torch.qint8)
    (tmp_path / "m").mkdir()
    torch.save({"fc._packed_params._packed_params": (weight,)}, tmp_path / "m/pytorch_model.bin")
    (tmp_path / "m/config.json").write_text(json.dumps({"model_type": "bert"}))
    answer = serve(tmp_path).get("/hf/m/resolve/f32/model.safetensors")
    assert "torch's quantized" in answer.error(404, "model_not_found")


@pytest.mark.slow
@pytest.mark.external
def test_revisions_give_the_logits_of_their_quantized_models(run_transformers):
    cases = ["gpt_oss", "gpt2_in_gptq", "gpt2_in_bitsandbytes", "starcoder2_in_awq"]
    errors = run_transformers(Path(__file__).with_name("hub_unquantized.py"), cases)
    assert errors == pytest.approx(dict.fromkeys(cases, 0), abs=1e-4)
