"""A layout that is unknown, ambiguous or damaged is refused, and the reason is given."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load

from support import quantized as q
from support.daemon import Daemon
from support.files import Raw, write_safetensors

GPTQ, AWQ = q.gptq((64, 256)), q.awq((64, 256))
BLOCK, FP8 = q.fp8_block((256, 256)), q.fp8_tensor((8, 8))
PACKED, MLX = q.compressed_packed((8, 64), 4, 32), q.mlx((8, 128), 4, 64)
NF4, NVFP4 = q.bitsandbytes_4bit((8, 64), "nf4", True), q.modelopt_nvfp4((128, 64))
OSS, INT8 = q.gpt_oss((8, 64)), q.compressed_bytes((8, 64), "I8", "channel")
MODELOPT = replace(NVFP4, settings={"quant_method": "modelopt", "quant_algo": "NVFP4"})
INVERSE, MXFP8 = q.fp8_inverse((48, 96), "block"), q.mxfp8((8, 64), {"quant_method": "mxfp8"})
STATE = "weight.quant_state.bitsandbytes__nf4"


def having(layer, tensors):
    """None takes a tensor away."""
    kept = {name: t for name, t in (layer.tensors | tensors).items() if t is not None}
    return replace(layer, tensors=kept)


def saying(layer, **settings):
    return replace(layer, settings=(layer.settings or {}) | settings)


def unconfigured(layer):
    return replace(layer, settings=None, files={})


def with_group(number):
    index = GPTQ.tensors["g_idx"].copy()
    index[-1] = number
    return having(GPTQ, {"g_idx": index})


def groups_of(*sizes):
    return {str(size): {"weights": {"num_bits": 4, "group_size": size}} for size in sizes}


def grouped(layer, **weights):
    [group] = layer.settings["config_groups"].values()
    return saying(layer, config_groups={"g": {"weights": group["weights"] | weights}})


def stating(**state):
    return having(NF4, {STATE: q.as_bytes({"blocksize": 64, "shape": [8, 64]} | state)})


def in_parts(layer, vision):
    parts = {"text_config": layer.settings, "vision_config": vision}
    config = {name: {"quantization_config": settings} for name, settings in parts.items()}
    return replace(layer, files={"config.json": config})


def widened(layer):
    return having(layer, {"weight": q.f32(layer.tensors["weight"])})


CASES = [
    (q.fp8_tensor((8, 8), "w_scale"), "w_scale"),
    (q.fp8_tensor((8, 8), "weight_quantizer._scale"), "weight_quantizer"),
    (widened(q.fp8_tensor((8, 8), "scale_weight")), "has been applied"),
    (widened(BLOCK), "has been applied"),
    (saying(q.fp8_tensor((2, 4, 4)), quant_method="fbgemm_fp8"), "stacked experts"),
    (saying(GPTQ, sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]}), "gptq_v2"),
    (
        q.as_comfy(q.fp8_tensor((8, 8)), {"format": "float8_e4m3fn", "orig_shape": [7, 8]}, True),
        "padded",
    ),
    (unconfigured(GPTQ), "no config.json"),
    (unconfigured(AWQ), "no config.json"),
    (unconfigured(PACKED), "no config.json"),
    (unconfigured(MLX), "no config.json"),
    (unconfigured(NVFP4), "ComfyUI"),
    (unconfigured(BLOCK), "size of its blocks"),
    (unconfigured(q.compressed_bytes((8, 64), "I8", "channel")), "no config.json"),
    (unconfigured(q.compressed_bytes((8, 48), "F8_E4M3", "group")), "size of its blocks"),
    (
        replace(unconfigured(GPTQ), files={"config.json": b'{"quantization_config": {'}),
        "valid JSON",
    ),
    (replace(GPTQ, files={"quantize_config.json": {"checkpoint_format": "gptq_v2"}}), "disagree"),
    (saying(GPTQ, format="gptq_v2"), "both"),
    (saying(GPTQ, checkpoint_format="marlin"), "marlin"),
    (saying(GPTQ, is_marlin_format=True), "marlin"),
    (saying(GPTQ, bits=8), "has shape"),
    (saying(GPTQ, bits=0), "bits"),
    (saying(GPTQ, group_size=0), "group_size"),
    (saying(GPTQ, quant_method="awq", checkpoint_format=None), "has shape"),
    (saying(GPTQ, quant_method="auto-round"), "auto-round"),
    (saying(having(GPTQ, {"g_idx": None}), desc_act=True), "desc_act"),
    (with_group(2), "entry 255 of 'l.g_idx' is 2"),
    (having(GPTQ, {"g_idx": np.zeros(256, np.int32)}), "all zeros"),
    (having(q.fp8_block((8, 512)), {"weight_scale_inv": q.floats([2, 2])}), "needs [1,4]"),
    (having(q.fp8_tensor([8]), {"weight_scale": q.floats([8, 1])}), "size of its blocks"),
    (with_group(-1), "entry 255 of 'l.g_idx' is -1"),
    (having(GPTQ, {"scales": GPTQ.tensors["scales"].T}), "'l.scales' has shape [64,2]"),
    (having(GPTQ, {"qzeros": None}), "'l.qzeros' is not in this model"),
    (saying(AWQ, quant_method="gptq"), "has shape"),
    (saying(AWQ, version="gemv"), "gemv"),
    (saying(AWQ, zero_point=False), "zero_point"),
    (saying(BLOCK, weight_block_size=[64, 128]), "needs [4,2]"),
    (saying(BLOCK, weight_block_size=[0, 128]), "weight_block_size"),
    (having(BLOCK, {"weight_scale_inv": None}), "the model is quantized (fp8)"),
    (saying(FP8, quant_method="quark"), "quark"),
    (having(FP8, {"weight_scale": q.floats([8])}), "each row or for each column"),
    (having(FP8, {"weight_scale": q.floats([1, 8])}), "size of its blocks"),
    (having(FP8, {"weight_scale": q.codes([1], 8)}), "is U8"),
    (having(FP8, {"weight_zero_point": q.floats([1])}), "'l.weight_zero_point' lies beside"),
    (having(FP8, {"scale_weight": q.floats([1])}), "lies beside"),
    (q.as_comfy(q.fp8_tensor((8, 8)), {"format": "mxfp6"}, True), "mxfp6"),
    (
        q.as_comfy(q.fp8_tensor((8, 8)), {"format": "float8_e4m3fn", "convrot": True}, False),
        "convrot",
    ),
    (replace(NVFP4, metadata={"_quantization_metadata": '{"layers": {}}'}), "ComfyUI"),
    (having(PACKED, {"weight_shape": np.array([9, 64])}), "weight_shape"),
    (having(PACKED, {"weight_shape": np.array([8, 1 << 62])}), "impossibly large"),
    (saying(PACKED, config_groups=groups_of(32, 48)), "two config_groups"),
    (saying(PACKED, format="marlin-24"), "marlin-24"),
    (saying(PACKED, transform_config={"config_groups": {}}), "transform_config"),
    (having(q.compressed_packed((8, 64), 4, 32, False), {"weight_zero_point": None}), "asymmetric"),
    (q.compressed_packed((8, 16), 3, 16), "both ways"),
    (having(NF4, {STATE: q.codes([9], 8)}), "JSON"),
    (having(NF4, {STATE: q.as_bytes({"blocksize": 64, "shape": [1 << 40] * 2})}), "shape"),
    (having(NF4, {STATE: None}), "l.weight.absmax"),
    (having(q.bitsandbytes_8bit((8, 8)), {"weight_format": np.array(2, np.uint8)}), "tiled"),
    (saying(MLX, bits=8), "has shape"),
    (saying(MLX, mode="other"), "other"),
    (saying(MLX, renamed={"bits": 8, "group_size": 32}), "renamed"),
    (having(MLX, {"scales": None, "biases": None}), "the model is quantized (mlx)"),
    (saying(MLX, l=False), "not quantized"),
    (saying(MLX, bits=7), "no usable bits"),
    (saying(MLX, bits=3), "not whole groups"),
    (stating(), "nested_offset"),
    (stating(blocksize=0), "no blocksize"),
    (stating(note="x" * 5000), "at most 4096"),
    (having(NF4, {"weight": NF4.tensors["weight"].T}), "single column"),
    (having(q.fp8_tensor((8, 8), "scale_weight"), {"weight": q.codes((8, 8), 8)}), "an FP8 weight"),
    (having(FP8, {"weight": q.codes((8, 8), 8)}), "it is U8 with"),
    (having(FP8, {"weight": FP8.tensors["weight"][0, :1].reshape(())}), "no axes"),
    (replace(FP8, metadata={"_quantization_metadata": "{}"}), "lists no layers"),
    (grouped(PACKED, strategy="token"), "'token' is unknown"),
    (grouped(PACKED, actorder="group"), "no weight_g_idx"),
    (grouped(PACKED, type="float"), "not of integers"),
    (saying(PACKED, config_groups={"g": {"weights": None}}), "none of the config_groups"),
    (saying(PACKED, config_groups={}), "not of integers"),
    (having(INT8, {"weight_zero_point": q.floats((8, 1))}), "'l.weight_zero_point' is in a layout"),
    (saying(q.compressed_bytes((8, 64), "I8", "group"), config_groups={}), "needs [8,1]"),
    (replace(BLOCK, settings=INT8.settings), "no name of compressed-tensors"),
    (saying(NVFP4, quant_method="modelopt", quant_algo="W4A8"), "W4A8"),
    (saying(OSS, quant_method="fp8"), "only from mxfp4"),
    (having(OSS, {"up_blocks": OSS.tensors["up_blocks"].reshape(8, 4, 8)}), "16 bytes"),
    (saying(GPTQ, bits=3), "whole number of 3-bit"),
    (having(GPTQ, {"qweight": GPTQ.tensors["qweight"][None]}), "more than two axes"),
    (having(GPTQ, {"qweight": GPTQ.tensors["qweight"][:0]}), "empty"),
    (having(GPTQ, {"g_idx": GPTQ.tensors["g_idx"].astype(np.int64)}), "where I32 belongs"),
    (q.compressed_packed((1, 4104), 4, 1, shuffled=True), "more than 4096 groups"),
    (saying(AWQ, backend="llm-awq"), "llm-awq"),
    (saying(AWQ, bits=8), "not 4"),
]
# Settings that are not applied, and neighbours that may bear on the values.
CASES += [
    (saying(layer, new_trick=value), "'new_trick'")
    for layer in [
        GPTQ,
        AWQ,
        BLOCK,
        PACKED,
        MLX,
        MODELOPT,
        OSS,
        saying(NF4, quant_method="bitsandbytes"),
    ]
    for value in [True, {"a": 1}]
]
CASES += [
    (saying(BLOCK, weight_scale_semantics="log2"), "'weight_scale_semantics' (log2)"),
    (saying(BLOCK, weight_scale_method="block"), "'weight_scale_method' (block)"),
    (saying(INVERSE, dynamic={"l": {"weight_block_size": [24, 48]}}), "'weight_block_size'"),
    (saying(FP8, **INVERSE.settings), "GPTQModel's inverse scales"),
    (saying(MXFP8, weight_scale_semantics="inverse"), "'weight_scale_semantics'"),
    (saying(MXFP8, quant_method="modelopt", quant_algo="FP8"), "is U8"),
    (saying(MXFP8, quant_method="fp8", weight_block_size=[1, 32]), "is U8"),
    (having(MXFP8, {"weight_scale": q.codes((8, 4), 8)}), "needs [8,2]"),
    (replace(q.deepseek_fp4((8, 64)), files={}, settings=BLOCK.settings), "expert_dtype fp4"),
    (q.awq_after_activation((8, 64), "unheard_of"), "'l.act.scales' may act"),
    (saying(BLOCK, scale_fmt="log2"), "'scale_fmt' (log2)"),
    (saying(GPTQ, rotation="random"), "'rotation'"),
    (saying(GPTQ, meta={"rotation": "hadamard"}), "'rotation'"),
    (saying(GPTQ, adapter={"name": "lora"}), "'adapter'"),
    (saying(GPTQ, dynamic={"+:l": {"bits": 4, "format": "gptq_v2"}}), "'format'"),
    (replace(GPTQ, files={"quantize_config.json": {"rotation": "hadamard"}}), "'rotation'"),
    (grouped(PACKED, sub_block_structure=[1, 8]), "'sub_block_structure'"),
    (grouped(PACKED, actorder=True), "no weight_g_idx"),
    (saying(INT8, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    (saying(MLX, l={"bits": 4, "group_size": 64, "transposed": True}), "'transposed'"),
    (saying(NF4, quant_method="newer"), "'newer'"),
    (stating(interleaved=True), "'interleaved'"),
    (in_parts(BLOCK, vision={"quant_method": "fp8", "swizzled": True}), "'swizzled'"),
    (in_parts(BLOCK, vision={"quant_method": "gptq"}), "fp8 and gptq"),
    (in_parts(GPTQ, vision=GPTQ.settings | {"group_size": 64}), "disagree"),
    (having(GPTQ, {"hadamard": q.floats((4, 4))}), "'l.hadamard' lies beside"),
    (having(GPTQ, {"lora_A.weight": q.floats((4, 256))}), "'l.lora_A.weight' lies beside"),
    (having(FP8, {"input_quantizer._pre_quant_scale": q.floats([8])}), "_pre_quant_scale"),
    (q.fp8_tensor((8, 8), "step"), "'l.step' lies beside"),
    (having(AWQ, {"act.scales": q.floats([256])}), "'l.act.scales'"),
]
# Every companion of every family, one element short.
CASES += [
    (having(layer, {name: tensor.ravel()[1:]}), f"'l.{name}'")
    for layer in [
        GPTQ, AWQ, BLOCK, MLX, NF4, NVFP4, q.gpt_oss((2, 8, 64)), q.bitsandbytes_8bit((8, 8)),
        q.compressed_packed((8, 64), 4, 32, False, True), q.comfy_nvfp4((8, 64), True),
    ]
    for name, tensor in layer.tensors.items()
    if name not in (layer.stored, "weight_format")
]  # fmt: skip


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("refused")
    for number, (layer, _) in enumerate(CASES):
        layer.write(root / f"m{number}")
    with Daemon(root) as running:
        yield running


@pytest.mark.parametrize("number", range(len(CASES)))
def test_it_is_refused_with_the_reason(daemon, number):
    (layer, reason), model = CASES[number], f"m{number}"
    for name, dtype in [(layer.stored, "f32"), (layer.name, "compute")]:
        answer = daemon.tensor(model, f"l.{name}", dtype=dtype, slice="0")
        assert reason in answer.error(422, "needs_scales")
    info = daemon.tensors(model)[f"l.{layer.stored}"]
    assert not info["convertible"] and reason in info["quantization"]["why"]
    assert daemon.tensor(model, f"l.{layer.stored}").ok() == layer.tensors[layer.stored].tobytes()


def test_a_packed_weight_does_not_hide_one_of_its_logical_name(serve, tmp_path):
    weight = q.floats((64, 256))
    server = serve(having(GPTQ, {"weight": weight}).write(tmp_path / "m"))
    assert server.tensor("m", "l.weight", dtype="f32").ok() == weight.tobytes()
    server.tensor("m", "l.qweight", dtype="f32").error(422, "needs_scales")


def test_fp8_without_scales_or_configuration_is_a_plain_cast(serve, tmp_path):
    weight = np.array([[1.5, -448]], q.TYPES["F8_E4M3"])
    server = serve(q.Layer("", {"weight": weight}, weight).write(tmp_path / "m"))
    assert server.tensor("m", "l.weight", dtype="f32").ok() == q.f32(weight).tobytes()
    assert "quantization" not in server.tensors("m")["l.weight"]


def test_an_export_fails_on_a_refused_weight_that_its_glob_means(serve, tmp_path):
    server = serve(
        having(unconfigured(GPTQ), {"norm.weight": q.floats((4,))}).write(tmp_path / "m")
    )
    server.get("/models/m/export", dtype="f16", match="*.weight").error(422, "needs_scales")


def test_a_wide_weight_with_a_scale_of_one_is_its_own_value(serve, tmp_path):
    weight = q.floats((4, 4))
    layer = q.Layer("", {"weight": weight, "scale_weight": np.ones((), np.float32)}, weight)
    answer = serve(layer.write(tmp_path / "m")).tensor("m", "l.weight", dtype="f64")
    assert answer.ok() == weight.astype(np.float64).tobytes()


def test_only_a_packed_weight_has_a_logical_name(serve, tmp_path):
    """A float is not packed, whatever it is called; nor is a name that merely ends alike."""
    weight = q.floats((4, 4))
    tensors = {"weight": weight, "a.qweight": weight, "freqweight": np.ones((4, 4), np.int8)}
    server = serve(q.Layer("", tensors, weight).write(tmp_path / "m"))
    exported = server.get("/models/m/export", dtype="f32", match="*[.e]weight").ok()
    assert list(load(exported)) == ["l.weight"]
    server.tensor("m", "l.freweight", dtype="f32").error(404, "tensor_not_found")


ORDINARY = [
    saying(GPTQ, damp_percent=0.01, dataset=["text"], exllama_config={"version": 1}, rotation=None),
    saying(GPTQ, lm_head=True, pack_dtype="int32", meta={"quantizer": ["gptqmodel:5.8.0"]}),
    saying(GPTQ, dynamic={"-:.*gate$": {}, "+:.*mlp.*": {"bits": 8}}),
    saying(GPTQ, autoround_version="0.4.7", iters=200, data_type="int", amp=True),
    saying(AWQ, do_fuse=True, fuse_max_seq_len=512, modules_to_not_convert=["gate"]),
    saying(BLOCK, fmt="e4m3", scale_fmt="ue8m0", activation_scheme="static", off=False, none=[]),
    saying(INT8, version="0.9", sparsity_config={"format": "dense", "global_sparsity": 0.5}),
    saying(MODELOPT, kv_cache_quant_algo="FP8", producer={"name": "modelopt"}),
    saying(MLX, **{"model.norm": False, "model.layers.0.mlp.gate": True, "l": True}),
    saying(NF4, load_in_8bit=False, load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16"),
    having(BLOCK, {name: q.floats([1]) for name in ["bias", "input_scale", "k_scale"]}),
    in_parts(BLOCK, vision=BLOCK.settings),
    saying(BLOCK, fmt="float8_e4m3fn", store_dtype="fp8"),
    saying(MODELOPT, quant_library="modelopt"),
]


def test_harmless_settings_and_neighbours_refuse_nothing(serve, tmp_path):
    for number, layer in enumerate(ORDINARY):
        layer.write(tmp_path / str(number))
    server = serve(tmp_path)
    for number, layer in enumerate(ORDINARY):
        got = server.tensor(str(number), "l.weight", dtype="f32").ok()
        assert np.array_equal(np.frombuffer(got, "f4"), layer.values.ravel(), True), number


@pytest.mark.parametrize("name", ["gelu_impl.scales", "act.scale", "act_scales", "act.shift"])
def test_an_activations_scales_refuse_only_the_layer_that_they_feed(serve, tmp_path, name):
    up, down = q.awq((256, 128)), q.awq((128, 256))
    tensors = {
        f"{at}.{k}": t for at, one in [("up", up), ("down", down)] for k, t in one.tensors.items()
    }
    layer = replace(up, tensors=tensors | {name: q.floats([256])})
    server = serve(layer.write(tmp_path / "m"))
    assert server.tensor("m", "l.up.weight", dtype="f32").ok() == up.values.tobytes()
    message = server.tensor("m", "l.down.weight", dtype="f32").error(422, "needs_scales")
    assert name in message


def test_known_activation_scales_divide_only_the_layer_that_they_feed(serve, tmp_path):
    """Even where the layer before them is as wide."""
    up, down = q.awq((64, 64), 32), q.awq_after_activation((64, 64))
    layer = having(down, {f"c_fc.{name}": tensor for name, tensor in up.tensors.items()})
    got = load(serve(layer.write(tmp_path / "m")).get("/models/m/export", dtype="f32").ok())
    want = {"l.c_fc.weight": up.values.tobytes(), "l.c_proj.weight": down.values.tobytes()}
    assert {name: array.tobytes() for name, array in got.items()} == want


@pytest.mark.parametrize(
    ("beside", "status"),
    [
        ("dit_fp8_map.pt", 422),
        ("dit.scales.json", 422),
        ("weight_scales.npz", 422),
        ("Quant_Scales.json", 422),
        ("vae_fp8_map.pt", 200),
        ("dit_fp8_scaled.txt", 200),
        ("kv_cache_scales.json", 200),
    ],
)
def test_a_file_of_scales_refuses_a_bare_cast(serve, tmp_path, beside, status):
    tensors = {"l.weight": Raw("F8_E4M3", (1, 2), bytes(2)), "l.bias": Raw("F16", (1,), bytes(2))}
    write_safetensors(tmp_path / "dit_fp8.safetensors", tensors)
    (tmp_path / beside).write_bytes(b"{}")
    server = serve(tmp_path)
    assert server.tensor("dit_fp8.safetensors", "l.weight", dtype="f32").status == status
    server.tensor("dit_fp8.safetensors", "l.bias", dtype="f32").ok()
