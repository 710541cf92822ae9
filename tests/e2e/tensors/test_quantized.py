"""Quantized safetensors come out as their real values, bit for bit as NumPy computes them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import pytest
from safetensors.numpy import load, load_file

from support import quantized as q
from support.daemon import Daemon, wait_until
from support.files import Raw, write_safetensors
from support.numbers import assert_same_bytes, converted


def without(layer, name):
    return replace(layer, tensors={k: v for k, v in layer.tensors.items() if k != name})


def configured(layer, config):
    return replace(layer, settings=None, files={"config.json": config(layer.settings)})


def ungrouped(layer):
    return replace(layer, settings=layer.settings | {"config_groups": {}})


def gptqmodel(layer):
    """Asymmetric, and with no zero point that borrows."""
    zeros = np.full_like(layer.tensors["qzeros"], 0x66666666)
    words = np.ascontiguousarray(layer.tensors["qweight"].T).view(np.uint8)
    codes = np.stack([words & 15, words >> 4], -1).reshape(layer.values.shape)
    values = (q.f32(codes) - 7) * q.f32(layer.tensors["scales"].T)[:, layer.tensors["g_idx"]]
    settings = layer.settings | {"sym": False, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    return replace(
        layer, tensors=layer.tensors | {"qzeros": zeros}, values=values, settings=settings
    )


LAYERS = {
    "int8-rows-without-groups": ungrouped(q.compressed_bytes((8, 64), "I8", "channel")),
    "fp8-tensor-without-groups": ungrouped(q.compressed_bytes((8, 64), "F8_E4M3", "tensor")),
    "nvfp4-without-groups": ungrouped(q.compressed_nvfp4((8, 64))),
    "mlx-mxfp4-default-group": configured(
        q.mlx((8, 64), 4, 32, "mxfp4"), lambda s: {"quantization": s | {"group_size": None}}
    ),
    "fp8-mistral": q.fp8_tensor((37, 50), "qscale_weight"),
    "fp8-comfy-orig-shape": q.as_comfy(
        q.fp8_tensor((37, 50)), {"format": "float8_e4m3fn", "orig_shape": [37, 50]}, True
    ),
    "gptq-gptqmodel": gptqmodel(q.gptq((64, 256))),
    "awq-nested-config-with-a-huge-number": configured(
        q.awq((64, 256)), lambda s: {"length": 10**30, "llm_config": {"quantization_config": s}}
    ),
    "nvfp4-modelopt-fp4": configured(
        q.modelopt_nvfp4((16, 64)),
        lambda _: {"quantization_config": {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}},
    ),
    "mlx-mixed-recipe": configured(
        q.mlx((8, 128), 6, 64),
        lambda s: {"quantization": s | {"bits": 4, "l": {"bits": 6, "group_size": None}}},
    ),
    "fp8-tensor": q.fp8_tensor((37, 50)),
    "fp8-convolution": q.fp8_tensor((6, 4, 3, 3), dtype="F8_E5M2"),
    "fp8-old-comfy": q.fp8_tensor((37, 50), "scale_weight"),
    "fp8-comfy-marker": q.comfy_fp8((37, 50), False),
    "fp8-comfy-metadata": q.comfy_fp8((37, 50), True),
    "fp8-block": q.fp8_block((200, 300)),
    "fp8-block-that-divides-otherwise": q.fp8_block((192, 192)),
    "fp8-block-experts": q.fp8_block((3, 40, 70), (16, 32), "F8_E8M0"),
    "fp8-rows-without-config": replace(
        q.compressed_bytes((37, 96), "F8_E4M3", "channel"), settings=None
    ),
    "fp8-groups-without-config": replace(
        q.compressed_bytes((37, 96), "F8_E4M3", "group"), settings=None
    ),
    **{
        f"{dtype}-{strategy}": q.compressed_bytes((37, 100), dtype, strategy)
        for dtype in ("F8_E4M3", "I8")
        for strategy in ("tensor", "channel", "group", "block")
    },
    "int8-asymmetric": q.compressed_bytes((37, 100), "I8", "group", symmetric=False),
    **{f"gptq-{bits}": q.gptq((96, 160), bits, 64) for bits in (2, 3, 4, 8)},
    **{f"gptq-{bits}-shuffled": q.gptq((96, 160), bits, 32, shuffled=True) for bits in (3, 4)},
    "gptq-v2": q.gptq((40, 256), form="gptq_v2"),
    "gptq-one-group": q.gptq((40, 256), group=-1),
    "gptq-no-g_idx": without(q.gptq((40, 256)), "g_idx"),
    "awq": q.awq((104, 192), 64),
    **{f"packed-{bits}": q.compressed_packed((37, 300), bits, 32) for bits in range(1, 9)},
    **{f"packed-{b}-zeros": q.compressed_packed((37, 300), b, 32, False) for b in (3, 4, 8)},
    "packed-shuffled": q.compressed_packed((37, 300), 4, 32, False, shuffled=True),
    "packed-old-words": q.compressed_packed((37, 300), 5, 32, False, straddling=False),
    "packed-experts": q.compressed_packed((3, 10, 64), 4, 32),
    "nf4-odd": q.bitsandbytes_4bit((37, 51), "nf4", False),
    "nf4-nested": q.bitsandbytes_4bit((210, 170), "nf4", True),
    "fp4-as-bf16": q.bitsandbytes_4bit((36, 50), "fp4", True, "BF16"),
    "bitsandbytes-8": q.bitsandbytes_8bit((37, 50)),
    "gpt-oss": q.gpt_oss((3, 20, 96)),
    "gpt-oss-original": q.gpt_oss((3, 20, 96), "."),
    **{f"inverse-{m}": q.fp8_inverse((48, 96), m) for m in ("tensor", "row", "block")},
    "inverse-square": q.fp8_inverse((32, 32), "row", "F8_E5M2"),
    "inverse-alias": configured(
        q.fp8_inverse((8, 32), "row"),
        lambda s: {"quantization_config": s | {"quant_method": "gptqmodel_fp8"}},
    ),
    "fp8-multiplier": configured(
        q.fp8_block((200, 300)),
        lambda s: {"quantization_config": s | {"weight_scale_semantics": "multiplier"}},
    ),
    "deepseek-fp4": q.deepseek_fp4((37, 96)),
    "deepseek-fp4-bytes": q.deepseek_fp4((37, 96), "weight_scale_inv", "U8"),
    "deepseek-fp4-floats": q.deepseek_fp4((3, 5, 96), "weight_scale_inv", "F32"),
    "mxfp8-modelopt": q.mxfp8((37, 96), {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    "mxfp8-mixed": q.mxfp8((3, 5, 96), {"quant_algo": "MIXED_PRECISION"}),
    "mxfp8-transformers": q.mxfp8(
        (37, 96), {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv"
    ),
    "fp8-exponents-as-bytes": replace(
        q.mxfp8(
            (37, 96), {"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}
        ),
        scheme="fp8",
    ),
    "awq-activation": q.awq_after_activation((24, 4160)),
    "awq-activation-of-bloom": q.awq_after_activation((24, 96), "dense_4h_to_h", "gelu_impl"),
    "mxfp4": q.compressed_mxfp4((37, 96)),
    "nvfp4-compressed": q.compressed_nvfp4((37, 80)),
    "nvfp4-modelopt": q.modelopt_nvfp4((37, 80)),
    "nvfp4-comfy-marker": q.comfy_nvfp4((150, 80), False),
    "nvfp4-comfy-metadata": q.comfy_nvfp4((128, 64), True),
    **{f"mlx-{bits}": q.mlx((37, 128), bits, 64) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-experts": q.mlx((3, 10, 64), 4, 32, dtype="BF16"),
    "mlx-mxfp4": q.mlx((37, 64), 4, 32, "mxfp4"),
    "mlx-mxfp8": q.mlx((37, 64), 8, 32, "mxfp8"),
    "mlx-nvfp4": q.mlx((37, 64), 4, 16, "nvfp4"),
    # Several chunks, jobs and pieces, with rows that end in the middle of each.
    "large-fp8": q.fp8_block((200, 4500)),
    "large-gptq": q.gptq((200, 4480), shuffled=True),
    "large-awq": q.awq((200, 4480)),
    "large-nf4": q.bitsandbytes_4bit((200, 4501), "nf4", True),
    "tall-awq": q.awq((9000, 64), 32),
    "long-row": q.compressed_packed((2, 530_000), 4, 128, False),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for name, layer in LAYERS.items():
        layer.write(root / name)
        layer.write(root / f"{name}-sharded", sharded=True)
    return root


@pytest.fixture(scope="module")
def daemon(models):
    with Daemon(models, "--workers", 3) as running:
        yield running


@pytest.fixture(scope="module")
def plain_c(models):
    with Daemon(models, env={"TENSORD_ISA": "scalar"}) as running:
        yield running


@pytest.mark.parametrize("case", LAYERS)
def test_values_are_the_formulas_on_every_instruction_set(daemon, plain_c, case):
    layer = LAYERS[case]
    for dtype in ("f32", "f16", "bf16", "f64"):
        want = converted(layer.values, dtype)
        for server, model, name in [
            (daemon, case, layer.name),
            (plain_c, f"{case}-sharded", layer.stored),
        ]:
            answer = server.tensor(model, f"l.{name}", dtype=dtype)
            assert_same_bytes(answer.ok(), want, (model, dtype))
            assert json.loads(answer.headers["X-Tensor-Shape"]) == list(layer.values.shape)
            assert answer.headers["X-Tensor-Dtype"] == dtype.upper()
            assert answer.headers["X-Tensor-Device"] == "cpu"
    assert daemon.tensor(case, f"l.{layer.stored}").ok() == layer.tensors[layer.stored].tobytes()


@pytest.mark.parametrize("case", LAYERS)
def test_selections_and_ranges(daemon, case):
    layer, rng = LAYERS[case], np.random.default_rng(0)
    values = layer.values

    def check(want, headers=None, **params):
        got = daemon.tensor(f"{case}-sharded", f"l.{layer.name}", headers, dtype="f16", **params)
        assert_same_bytes(got.ok(), want, params)

    for _ in range(6):
        ends = [sorted(rng.integers(0, size + 1, 2)) for size in values.shape]
        cut = tuple(slice(a, b, rng.choice([1, 1, 3])) for a, b in ends)
        text = ",".join(f"{s.start}:{s.stop}:{s.step}" for s in cut)
        check(converted(values[cut], "f16"), slice=text)
    rows = rng.integers(0, len(values), 7)
    check(converted(values[rows], "f16"), rows=",".join(map(str, rows)))
    check(converted(values[..., -1], "f16"), slice="...,-1")
    if values.shape[1] % 2 == 0:
        check(converted(np.split(values, 2, 1)[1], "f16"), shard="1/2", axis=1)
    whole = converted(values, "f16")
    for first, last in np.sort(rng.integers(0, len(whole), (4, 2))):
        check(whole[first : last + 1], range=f"{first}-{last}")


@pytest.mark.parametrize("case", LAYERS)
def test_info_shows_the_scheme_and_the_logical_shape(daemon, case):
    layer = LAYERS[case]
    stored = daemon.tensors(case)[f"l.{layer.stored}"]
    logical = daemon.get(f"/models/{case}/info/l.{layer.name}").json()
    assert stored["shape"] == list(layer.tensors[layer.stored].shape)
    assert stored["convertible"] and logical["convertible"]
    about = stored["quantization"]
    assert about == logical["quantization"]
    assert (about["scheme"], about["name"]) == (layer.scheme, f"l.{layer.name}")
    assert about["shape"] == list(layer.values.shape)
    assert {about["stored"], *about["companions"]} == {f"l.{name}" for name in layer.tensors}
    if layer.name != layer.stored:
        assert (logical["shape"], logical["offset"]) == (about["shape"], None)


def test_a_logical_name_needs_a_dtype_and_takes_every_format(daemon):
    values = LAYERS["awq"].values
    assert "l.qweight" in daemon.tensor("awq", "l.weight").error(422, "dtype_required")
    daemon.tensor("awq", "l.weight", dtype="i64").error(422, "unsupported_conversion")
    assert daemon.tensor("awq", "l.weight", dtype="compute").ok() == values.tobytes()
    file = daemon.tensor("awq", "l.qweight", dtype="f32", format="safetensors").ok()
    np.testing.assert_array_equal(load(file)["l.weight"], values)
    text = daemon.tensor("awq", "l.weight", dtype="f32", format="json", slice="3,:5").json()
    assert text["data"] == values[3, :5].tolist()
    daemon.tensor("awq", "l.weight", dtype="f32", expect_shape="104,192").ok()


def test_companions_stay_reachable(daemon):
    for case, name in [("gptq-4", "scales"), ("nvfp4-modelopt", "weight_scale")]:
        want = converted(q.f32(LAYERS[case].tensors[name]), "f32")
        assert_same_bytes(daemon.tensor(case, f"l.{name}", dtype="f32").ok(), want)


def test_the_first_requests_may_come_at_once(serve, models):
    server = serve(models / "large-gptq")
    url = f"{server.url}/models/large-gptq/tensors/l.weight?dtype=bf16"
    with ThreadPoolExecutor(8) as pool:
        bodies = set(pool.map(lambda _: urlopen(url).read(), range(8)))
    assert bodies == {converted(LAYERS["large-gptq"].values, "bf16")}


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_huge_weight_costs_what_the_range_needs(serve, tmp_path, method):
    size = 1 << 16
    shape = (size // 8, size) if method == "gptq" else (size, size // 8)
    tensors = {
        "l.qweight": Raw("I32", shape, size * size // 2),
        "l.qzeros": Raw("I32", (size // 128, size // 8), size * size // 256),
        "l.scales": Raw("F16", (size // 128, size), size * size // 64),
    }
    write_safetensors(tmp_path / "m.safetensors", tensors)
    settings = {"quant_method": method, "bits": 4, "group_size": 128}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    server = serve(tmp_path)
    server.get("/models/m/info/l.weight").ok()
    before, resident = server.bytes_read(), server.peak_resident_bytes()
    assert len(server.tensor("m", "l.weight", dtype="f16", range="-4096").ok()) == 4096
    assert server.bytes_read() - before < 16 << 10
    with server.begin("/models/m/tensors/l.weight?dtype=f32") as download:
        assert len(download.read(4 << 20)) == 4 << 20
    assert server.peak_resident_bytes() - resident < 32 << 20


def test_rows_beyond_one_read_ahead(serve, tmp_path):
    layer = q.awq((64, 2048))
    tensors = {name: np.tile(array, (1, 70)) for name, array in layer.tensors.items()}
    server = serve(replace(layer, tensors=tensors).write(tmp_path / "m"))
    got = server.tensor("m", "l.weight", dtype="bf16").ok()
    assert_same_bytes(got, converted(layer.values, "bf16") * 70)


@pytest.mark.slow
def test_a_changed_companion_or_config_is_noticed(serve, tmp_path):
    layer = q.gptq((32, 64), group=32)
    server = serve(layer.write(tmp_path / "m", sharded=True))
    assert server.tensor("m", "l.weight", dtype="f32").ok() == layer.values.tobytes()

    doubled = layer.tensors["scales"] * 2
    write_safetensors(
        tmp_path / "m" / "model-00003-of-00004.safetensors",
        {"l.scales": Raw("F16", doubled.shape, doubled.tobytes())},
    )
    server.tensor("m", "l.weight", dtype="f32").error(409, "model_changed")
    wait_until(lambda: server.tensor("m", "l.weight").status != 409)
    assert server.tensor("m", "l.weight", dtype="f32").ok() == (layer.values * 2).tobytes()

    second = q.gptq((32, 64), group=32, form="gptq_v2")
    (tmp_path / "m" / "config.json").write_text(
        json.dumps({"quantization_config": second.settings})
    )
    assert server.tensor("m", "l.weight", dtype="f32").ok() == (second.values * 2).tobytes()


def configured(layer, files):
    return replace(layer, settings=None, files=files)


GPTQ, GPTQ_V2, AWQ = LAYERS["gptq-4"], LAYERS["gptq-v2"], LAYERS["awq"]
PACKED, MLX = LAYERS["packed-4"], LAYERS["mlx-8"]
SPELLINGS = {
    "quantize_config": configured(GPTQ, {"quantize_config.json": {"bits": 4, "group_size": 64}}),
    "v2 in one file of two": replace(
        GPTQ_V2,
        settings={"quant_method": "gptq", "bits": 4, "group_size": 128},
        files={"quantize_config.json": {"bits": 4, "format": "gptq_v2"}},
    ),
    "old awq": configured(AWQ, {"quant_config.json": {"w_bit": 4, "q_group_size": 64}}),
    "text_config": configured(
        AWQ, {"config.json": {"text_config": {"quantization_config": AWQ.settings}}}
    ),
    "bom and infinity": configured(
        AWQ,
        {
            "config.json": b"\xef\xbb\xbf"
            + json.dumps({"a": [-np.inf, np.nan], "quantization_config": AWQ.settings}).encode()
        },
    ),
    "mixed groups": replace(
        PACKED,
        settings={
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {
                name: {"format": form, "weights": {"num_bits": bits, "group_size": 32}}
                for name, form, bits in [
                    ("a", "float-quantized", 8),
                    ("b", "pack-quantized", 4),
                    ("c", "pack-quantized", 8),
                ]
            },
        },
    ),
    "mlx override": replace(
        MLX,
        settings={"bits": 4, "group_size": 32, "mode": "mxfp4", "l": {"bits": 8, "group_size": 64}},
    ),
    "activation scales": replace(
        AWQ, tensors=AWQ.tensors | {n: q.floats([1]) for n in ("bias", "input_scale", "k_scale")}
    ),
}


def test_settings_are_found_in_each_spelling(serve, tmp_path):
    for name, layer in SPELLINGS.items():
        layer.write(tmp_path / name)
    server = serve(tmp_path)
    for name, layer in SPELLINGS.items():
        got = server.tensor(name, "l.weight", dtype="f32").ok()
        assert_same_bytes(got, converted(layer.values, "f32"), name)


def test_a_file_that_mlx_wrote(serve, tmp_path, corpus):
    path = shutil.copy(
        corpus / "safetensors/mlx-quant-q4q8.safetensors", tmp_path / "m.safetensors"
    )
    server = serve(tmp_path)
    server.tensor("m", "q4.wq", dtype="f32").error(422, "needs_scales")
    settings = {"bits": 4, "group_size": 64, "q8": {"bits": 8, "group_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization": settings}))
    server.rescan()
    for layer in ("q4", "q8"):
        got = np.frombuffer(server.tensor("m", f"{layer}.wq", dtype="f32").ok(), np.float32)
        np.testing.assert_allclose(got, load_file(path)[f"{layer}.deq"].ravel(), 0, 3e-7)


def test_a_pytorch_checkpoint_is_decoded_unless_it_is_strided(serve, tmp_path, torch):
    for name, order in [("dense", "C"), ("fortran", "F")]:
        directory = GPTQ.write(tmp_path / name)
        (directory / "model.safetensors").unlink()
        state = {f"l.{k}": torch.from_numpy(t.copy(order)) for k, t in GPTQ.tensors.items()}
        torch.save(state, directory / "pytorch_model.bin")
    server = serve(tmp_path)
    assert server.tensor("dense", "l.weight", dtype="f32").ok() == GPTQ.values.tobytes()
    assert "strided" in server.tensor("fortran", "l.weight", dtype="f32").error(422, "needs_scales")
