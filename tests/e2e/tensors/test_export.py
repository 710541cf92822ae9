"""A model as one file, whole or as one tensor-parallel rank."""

import json
import os
import shutil

import cbor2
import gguf
import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

from support.containers import READERS, assert_same_tensors, raw, raws, read_safetensors
from support.daemon import Daemon
from support.files import ARRAY, STRING, U32, Raw, write_gguf, write_pieces, write_safetensors
from support.numbers import NUMPY_TYPES, assert_same_bytes

RNG = np.random.default_rng(5)
# Odd counts, narrowest first: stored in this order, most of them are misaligned.
ARRAYS = {name.lower(): RNG.integers(0, 99, (3, 5)).astype(t) for name, t in NUMPY_TYPES.items()}
ARRAYS |= {
    "empty": np.zeros(0, np.float32),
    "scalar": np.array(1.5, np.float32),
    'odd "/\\\0 \u00e9': np.arange(3, dtype=np.int16),
    "large": RNG.standard_normal((701, 1001)).astype(bfloat16),
}
METADATA = {"format": "pt", "note": 'a "b"\n\0 \u00e9', "": ""}
FORMATS = pytest.mark.parametrize("container", READERS)
LLAMA_CONFIG = {"num_attention_heads": 8, "num_key_value_heads": 4, "limit": float("inf")}
# Hugging Face's name, GGUF's, the shape, and the axis that is cut.
LLAMA = [
    ("model.embed_tokens.weight", "token_embd.weight", (48, 64), 0),
    ("lm_head.weight", "output.weight", (48, 64), 0),
    ("model.norm.weight", "output_norm.weight", (64,), None),
    ("model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight", (64, 64), 0),
    ("model.layers.0.self_attn.q_proj.bias", "blk.0.attn_q.bias", (64,), 0),
    ("model.layers.0.self_attn.k_proj.weight", "blk.0.attn_k.weight", (32, 64), 0),
    ("model.layers.0.self_attn.k_proj.bias", "blk.0.attn_k.bias", (32,), 0),
    ("model.layers.0.self_attn.v_proj.weight", "blk.0.attn_v.weight", (32, 64), 0),
    ("model.layers.0.self_attn.o_proj.weight", "blk.0.attn_output.weight", (64, 64), 1),
    ("model.layers.0.self_attn.o_proj.bias", "blk.0.attn_output.bias", (64,), None),
    ("model.layers.0.mlp.gate.weight", "blk.0.ffn_gate_inp.weight", (8, 64), None),
    ("model.layers.0.mlp.gate_proj.weight", "blk.0.ffn_gate.weight", (96, 64), 0),
    ("model.layers.0.mlp.up_proj.weight", "blk.0.ffn_up.weight", (96, 64), 0),
    ("model.layers.0.mlp.down_proj.weight", "blk.0.ffn_down.weight", (64, 96), 1),
]
WEIGHTS = {name: RNG.standard_normal(shape).astype(np.float32) for name, _, shape, _ in LLAMA}
BLOCKS = {
    name: gguf.quantize(WEIGHTS[other], gguf.GGMLQuantizationType.Q8_0)
    for other, name, _, _ in LLAMA
}
GGUF_KEYS = {
    "general.architecture": (STRING, "llama"),
    "general.file_type": (U32, 7),
    "general.quantization_version": (U32, 2),
    "llama.attention.head_count": (U32, 8),
    "llama.attention.head_count_kv": (ARRAY, (U32, [8] * 70 + [4])),
    "tags": (ARRAY, (STRING, ["a", "b"])),
}


def write_llama(directory, tensors, config=LLAMA_CONFIG):
    write_safetensors(directory / "model.safetensors", tensors)
    if config:
        (directory / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return directory


def zeros(dtype, *shape):
    return raw(np.zeros(shape, NUMPY_TYPES[dtype]))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    write_safetensors(root / "m.safetensors", raws(ARRAYS), METADATA)
    write_llama(root / "llama", raws(WEIGHTS))
    write_llama(root / "bare", raws(WEIGHTS), None)
    blocks = {name: Raw("Q8_0", shape, BLOCKS[name].tobytes()) for _, name, shape, _ in LLAMA}
    write_gguf(root / "q8.gguf", blocks, GGUF_KEYS, alignment=64)
    with Daemon(root) as running:
        yield running


def export(daemon, model, container="safetensors", **params):
    answer = daemon.get(f"/models/{model}/export", format=container, **params)
    return READERS[container](answer.ok())


def cast(arrays, dtype):
    is_float = [np.float16, bfloat16, np.float32, np.float64]
    return {name: a.astype(dtype) if a.dtype in is_float else a for name, a in arrays.items()}


@FORMATS
def test_every_type_and_the_metadata_survive(daemon, container):
    got = export(daemon, "m", container)
    assert_same_tensors(got.tensors, raws(ARRAYS))
    assert got.metadata == METADATA


@FORMATS
def test_dtype_converts_floats_and_widens_integers_only_if_asked(daemon, container):
    halves = cast(ARRAYS, np.float16)
    assert_same_tensors(export(daemon, "m", container, dtype="F16").tensors, raws(halves))
    wide = {n: a.astype(np.int64) for n, a in ARRAYS.items() if n[0] == "i"}
    wide |= {n: a for n, a in halves.items() if n[0] in "bf"}
    got = export(daemon, "m", container, dtype="f16,i64", match="[bfi]*")
    assert_same_tensors(got.tensors, raws(wide))
    refusal = daemon.get("/models/m/export", dtype="f16,i64")
    assert "'u64'" in refusal.error(422, "unsupported_conversion")


@FORMATS
@pytest.mark.parametrize("params", [{}, {"dtype": "f32"}], ids=str)
def test_random_ranges_stitch_into_the_whole(daemon, container, params):
    params = params | {"format": container}
    whole = daemon.get("/models/m/export", **params)
    size, rng = len(whole.ok()), np.random.default_rng(1)
    head = daemon.request("HEAD", "/models/m/export", **params)
    assert int(head.headers["Content-Length"]) == size
    cuts = [
        *rng.integers(1, 6000, 40),
        *rng.integers(1, size, 20),
        *size - rng.integers(1, 999, 20),
    ]
    cuts = sorted({0, size, *cuts})
    parts = []
    for first, end in zip(cuts, cuts[1:], strict=False):
        headers = {"Range": f"bytes={first}-{end - 1}", "If-Range": whole.headers["ETag"]}
        parts.append(daemon.get("/models/m/export", headers, **params).body)
    assert_same_bytes(b"".join(parts), whole.body)
    assert daemon.get("/models/m/export", range="-7", **params).ok() == whole.body[-7:]


def test_the_etag_follows_the_bytes(daemon):
    asks = [{}, {"format": "bpk"}, {"dtype": "f16"}, {"dtype": "bf16"}, {"match": "*bias"}]
    for part in ("0/2", "1/2"):  # ranks have equal headers
        asks += [{"shard": part, "split": f"lm_head.*:{axis}"} for axis in (0, 1)]
    tags = [daemon.get("/models/llama/export", **ask).headers["ETag"] for ask in asks]
    assert len(set(tags)) == len(asks)
    assert daemon.get("/models/llama/export", {"If-None-Match": tags[0]}, match="*").status == 304


@FORMATS
def test_the_end_of_a_terabyte_is_read_alone(serve, tmp_path, container):
    tensors = {f"w{i}": Raw("BF16", (1 << 20, 1 << 16), 1 << 37) for i in range(4)}
    last = np.arange(8).astype(bfloat16)
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors | {"z": raw(last)}))
    daemon.models()
    before = daemon.bytes_read()
    answer = daemon.get("/models/m/export", {"Range": "bytes=-32"}, dtype="f32", format=container)
    assert answer.body == last.astype(np.float32).tobytes()
    assert int(answer.headers["Content-Range"].split("/")[1]) > 1 << 40
    assert daemon.bytes_read() - before < 1 << 20


def test_many_tensors_in_many_shards_need_one_descriptor(serve, tmp_path):
    want = {}
    for shard in range(1, 41):
        part = {f"t{i}.{shard}": raw(np.array([shard, i], np.int32)) for i in range(250)}
        write_safetensors(tmp_path / f"m-{shard:05}-of-00040.safetensors", part)
        want |= part
    daemon = serve(tmp_path, wrapper=["prlimit", "--nofile=32"])
    assert_same_tensors(export(daemon, "m").tensors, want)


def test_a_later_shard_that_changed_is_noticed_before_the_first_byte(serve, tmp_path):
    write_safetensors(tmp_path / "m-00001-of-00002.safetensors", {"a": raw(ARRAYS["large"])})
    last = write_safetensors(tmp_path / "m-00002-of-00002.safetensors", {"b": zeros("U8", 9)})
    daemon = serve(tmp_path, "--watch", "false")
    daemon.models()
    os.truncate(last, last.stat().st_size - 1)
    assert "truncated" in daemon.get("/models/m/export").error(422, "invalid_model")


def test_a_sloppy_file_comes_out_strict(serve, tmp_path):
    tensors = {"a": zeros("U8", 3), "b": raw(ARRAYS["f32"]), "c": Raw("F4", (2, 3), b"abc")}
    path = write_safetensors(tmp_path / "m.safetensors", tensors, {"epoch": 3, "x": {"y": [None]}})
    path.write_bytes(path.read_bytes() + b"12345")
    daemon = serve(path)
    got = export(daemon, "m")
    assert_same_tensors(got.tensors, tensors)
    assert got.metadata == {"epoch": "3", "x": '{"y":[null]}'}
    assert "'c'" in daemon.get("/models/m/export", format="bpk").error(422, "dtype_required")


def test_gguf_is_dequantized_and_says_nothing_false(daemon):
    refusal = daemon.get("/models/q8/export").error(422, "dtype_required")
    assert "Q8_0" in refusal and "blk.0.attn_k.bias" in refusal
    got = export(daemon, "q8", dtype="f32")
    want = {name: gguf.dequantize(b, gguf.GGMLQuantizationType.Q8_0) for name, b in BLOCKS.items()}
    assert_same_tensors(got.tensors, raws(want))
    long_list = json.loads(got.metadata.pop("llama.attention.head_count_kv"))
    assert long_list == {"length": 71, "head": [8] * 64}
    assert got.metadata == {
        "general.architecture": "llama",
        "llama.attention.head_count": "8",
        "tags": '["a","b"]',
    }


def test_a_hash_of_the_data_stays_only_while_it_is_true(serve, tmp_path):
    metadata = {"modelspec.hash_sha256": "0x12", "sshs_model_hash": "34"}
    tensors = {"z": zeros("F32", 2), "a": zeros("F16", 2)}
    write_safetensors(tmp_path / "m.safetensors", tensors, metadata)
    write_safetensors(tmp_path / "reordered.safetensors", dict(reversed(tensors.items())), metadata)
    daemon = serve(tmp_path)
    assert export(daemon, "m").metadata == metadata
    assert export(daemon, "reordered").metadata == {}
    for params in [{"dtype": "f32"}, {"match": "z"}, {"shard": "0/2", "split": "a:0"}]:
        assert export(daemon, "m", **params).metadata == {}


def test_metadata_too_large_for_a_header_is_named_and_left_out(serve, tmp_path):
    keys = {"huge": (STRING, "\1" * 11_000_000), "small": (STRING, "x")}  # each is 6 bytes of JSON
    daemon = serve(write_gguf(tmp_path / "m.gguf", {"w": zeros("F32", 1)}, keys))
    assert export(daemon, "m").metadata == {"small": "x", "tensord.omitted": "huge"}


@pytest.mark.parametrize(
    ("params", "status", "code", "hint"),
    [
        ({"format": "npy"}, 400, "invalid_parameter", "bpk"),
        ({"dtype": "f16,f32"}, 400, "invalid_parameter", "i64"),
        ({"dtype": "q8_0"}, 400, "invalid_parameter", "f32"),
        ({"dtype": ["f16", "f32"]}, 400, "invalid_parameter", "twice"),
        ({"match": "weight"}, 404, "tensor_not_found", "whole name"),
        ({"shard": "0/2"}, 400, "invalid_parameter", "plan=llama"),
        ({"plan": "llama"}, 400, "invalid_parameter", "shard"),
        ({"shard": "0/2", "plan": "gpt"}, 400, "invalid_parameter", "llama"),
        ({"shard": "0/0", "plan": "llama"}, 400, "invalid_parameter", "RANKS"),
        ({"shard": "0/2", "split": "*"}, 400, "invalid_parameter", "GLOB:AXIS"),
        ({"shard": "2/2", "split": "*:none"}, 422, "out_of_bounds", "0 to 1"),
        ({"shard": "0/2", "split": "*:1"}, 422, "out_of_bounds", "k_proj.bias"),
        ({"shard": "0/5", "split": "lm*:0"}, 422, "uneven_shard", "split=GLOB:none"),
        ({"shard": "0/8", "plan": "llama"}, 422, "uneven_shard", "4 attention heads"),
    ],
)
def test_a_bad_request_names_its_cure(daemon, params, status, code, hint):
    assert hint in daemon.get("/models/llama/export", **params).error(status, code)


# ---- Ranks ----


def part_of(array, axis, rank, ranks):
    return array if axis is None else np.split(array, ranks, axis)[rank]


@pytest.mark.parametrize("rank", range(4))
def test_plan_llama_cuts_hugging_face_and_gguf_names_alike(daemon, rank):
    params = {"shard": f"{rank}/4", "plan": "llama"}
    want = {name: part_of(WEIGHTS[name], axis, rank, 4) for name, _, _, axis in LLAMA}
    assert_same_tensors(export(daemon, "llama", **params).tensors, raws(want))

    real = {name: gguf.dequantize(b, gguf.GGMLQuantizationType.Q8_0) for name, b in BLOCKS.items()}
    want = {n: part_of(real[n], axis, rank, 4) for _, n, _, axis in LLAMA if n.startswith("blk")}
    got = export(daemon, "q8", "bpk", dtype="f16", match="blk.*", **params)
    assert_same_tensors(got.tensors, raws(cast(want, np.float16)))


def test_the_first_split_wins_and_the_plan_takes_the_rest(daemon):
    splits = ["*.[kv]_proj.*:none", "*_proj.weight:-1", "*.q_proj.weight:0"]
    got = export(daemon, "llama", shard="5/8", plan="llama", split=splits)
    want = {}
    for name, _, _, axis in LLAMA:
        axis = -1 if name.endswith("_proj.weight") else axis
        want[name] = part_of(WEIGHTS[name], None if "k_p" in name or "v_p" in name else axis, 5, 8)
    assert_same_tensors(got.tensors, raws(want))


def test_heads_are_not_cut_on_a_guess(daemon):
    params = {"shard": "1/2", "plan": "llama"}
    assert "config.json" in daemon.get("/models/bare/export", **params).error(422, "cannot_split")
    decided = export(daemon, "bare", split=["*.o_proj.bias:none", "*o_p*:1", "*attn*:0"], **params)
    assert decided == export(daemon, "llama", **params)
    refusal = daemon.get("/models/q8/export", shard="0/8", plan="llama", dtype="f32")
    assert "4 attention heads" in refusal.error(422, "uneven_shard")  # of the last layer


def test_one_rank_needs_no_head_counts(daemon):
    assert export(daemon, "bare", shard="0/1", plan="llama") == export(daemon, "bare")


def test_the_export_of_a_gguf_is_cut_by_the_head_counts_that_it_keeps(daemon, serve, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(daemon.get("/models/q8/export", dtype="f32").ok())
    server = serve(tmp_path)
    refusal = server.get("/models/m/export", shard="0/16", plan="llama", match="*attn_q*")
    assert "8 attention heads" in refusal.error(422, "uneven_shard")
    # Only the first 64 of the layers' key-value counts are there, and the last one differs.
    server.get("/models/m/export", shard="0/8", plan="llama").error(422, "cannot_split")


@pytest.mark.parametrize(
    ("tensors", "hint"),
    [
        ({"a.qkv_proj.weight": zeros("F16", 48, 8)}, "fused"),
        ({"a.experts.gate_up_proj": zeros("F16", 2, 16, 8)}, "fused"),
        (
            {"a.ffn_up.weight": zeros("F16", 32, 8), "a.ffn_down.weight": zeros("F16", 8, 16)},
            "fused",
        ),
        (
            {"a.up_proj.qweight": zeros("I32", 8, 8), "a.up_proj.scales": zeros("F16", 1, 8)},
            "dtype=",
        ),
        ({"a.up_proj.weight": zeros("U32", 8, 8)}, "dtype="),
        (
            {"a.up_proj.weight": zeros("BF16", 8, 1), "a.up_proj.weight.absmax": zeros("F32", 2)},
            "absmax",
        ),
        (
            {"a.up_proj.weight": zeros("I8", 8, 8), "a.up_proj.weight_scale": zeros("F32", 8, 1)},
            "scale",
        ),
        (
            {"a.q_proj.weight": zeros("F16", 64, 8), "a.k_proj.weight": zeros("F16", 8, 8)},
            "not fit",
        ),
        ({"a.up_proj.weight": zeros("F16", 2, 8, 8)}, "expects a matrix"),
        ({"vision_tower.q_proj.weight": zeros("F16", 64, 8)}, "number of attention heads"),
        ({"layer.output.dense.weight": zeros("F16", 8, 8)}, "knows none"),
    ],
)
def test_plan_llama_refuses_what_it_would_cut_wrongly(serve, tmp_path, tensors, hint):
    daemon = serve(write_llama(tmp_path / "m", tensors))
    refusal = daemon.get("/models/m/export", shard="0/2", plan="llama")
    assert hint in refusal.error(422, "cannot_split")
    whole = export(daemon, "m", shard="0/2", plan="llama", split="*:none")
    assert_same_tensors(whole.tensors, tensors)


def test_the_names_of_opt_are_cut_only_beside_its_attention(serve, tmp_path):
    def layer(prefix, out):
        names = [f"self_attn.{n}" for n in ["q_proj", "k_proj", "v_proj", out]] + ["fc1", "fc2"]
        return {f"{prefix}.{name}.weight": zeros("F16", 64, 64) for name in names}

    tensors = layer("0", "out_proj") | layer("1", "o_proj") | layer("2", "dense")
    tensors |= {f"{n}.weight": zeros("F16", 64, 64) for n in ["3.mixer.out_proj", "pooler.dense"]}
    daemon = serve(write_llama(tmp_path / "m", tensors))
    rank = export(daemon, "m", shard="0/2", plan="llama", split="2.self_attn.*:0").tensors
    whole = {name.removesuffix(".weight") for name, t in rank.items() if list(t.shape) == [64, 64]}
    assert whole == {"1.fc1", "1.fc2", "2.fc1", "2.fc2", "3.mixer.out_proj", "pooler.dense"}


def test_one_scale_for_a_whole_weight_holds_for_every_rank(serve, tmp_path):
    codes, scale = RNG.integers(-99, 99, (8, 4), np.int8), np.array(0.5, np.float32)
    daemon = serve(
        write_llama(tmp_path / "m", raws({"up_proj.weight": codes, "up_proj.weight_scale": scale}))
    )
    got = export(daemon, "m", shard="1/2", plan="llama").tensors
    assert_same_tensors(got, raws({"up_proj.weight": codes[4:], "up_proj.weight_scale": scale}))


def test_packed_weights_are_cut_as_their_real_values(serve, tmp_path):
    codes, scales = RNG.integers(0, 16, (16, 32), np.uint32), RNG.random((2, 32), np.float32)
    words = sum(codes[i::8] << np.uint32(4 * i) for i in range(8)).view(np.int32)
    layer = {"qweight": words, "scales": scales, "qzeros": np.full((2, 4), 0x77777777, np.int32)}
    tensors = raws({f"down_proj.{k}": a for k, a in layer.items()} | {"ids": ARRAYS["i16"]})
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 8}
    write_llama(tmp_path / "m", tensors, {"quantization_config": settings})
    write_safetensors(tmp_path / "m" / "model.safetensors", tensors, {"gptq_bits": "4", "k": "v"})
    write_llama(tmp_path / "odd", tensors, {"quantization_config": settings | {"format": "marlin"}})
    real = ((codes.astype(np.float32) - 8) * scales.repeat(8, 0)).T
    daemon = serve(tmp_path)

    assert export(daemon, "m")[:2] == (tensors, {"gptq_bits": "4", "k": "v"})
    params = {"dtype": "f32,i64", "shard": "1/2", "plan": "llama"}
    got = export(daemon, "m", **params)
    want = {"down_proj.weight": real[:, 8:], "ids": ARRAYS["i16"].astype(np.int64)}
    assert_same_tensors(got.tensors, raws(want))
    assert got.metadata == {"k": "v"}
    daemon.get("/models/odd/export", **params).error(422, "needs_scales")

    entry = {"name": "down_proj.weight", "rows": [3, 1], "dtype": "f32"}
    answer = daemon.request("POST", "/models/m/batch", body=json.dumps({"tensors": [entry]}))
    got = read_safetensors(answer.ok())
    assert_same_tensors(got.tensors, raws({"down_proj.weight": real[[3, 1]]}))


def test_three_ranks_of_a_real_model_join_into_it(serve, hub_file):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub_file(repo, "config.json")
    path = hub_file(repo, "model.safetensors")
    daemon, whole = serve(path), read_safetensors(path.read_bytes()).tensors
    ranks = [export(daemon, "model", shard=f"{r}/3", plan="llama").tensors for r in range(3)]
    for name, tensor in whole.items():
        parts = [np.frombuffer(r[name].data, np.uint16).reshape(r[name].shape) for r in ranks]
        if "norm" in name:
            assert [part.tobytes() for part in parts] == [tensor.data] * 3
        else:
            axis = int("o_proj" in name or "down_proj" in name)
            assert_same_bytes(np.concatenate(parts, axis).tobytes(), tensor.data, name)
    daemon.get("/models/model/export", shard="0/2", plan="llama").error(422, "uneven_shard")


# ---- Other sources ----


def test_param_ids_survive_and_burnpack_round_trips(serve, tmp_path):
    values, ids = np.arange(6, dtype=np.float32), {"a": 2**64 - 1, "b": 0}
    descriptors = {
        name: {"dtype": "F32", "shape": [2], "data_offsets": [8 * i, 8 * i + 8]}
        | ({"param_id": ids[name]} if name in ids else {})
        for i, name in enumerate("abc")
    }
    index = cbor2.dumps({"tensors": descriptors, "metadata": {"producer": "burn"}})
    preamble = b"NRUB\1\0" + len(index).to_bytes(4, "little")
    write_pieces(tmp_path / "old.bpk", [preamble, index, (values + 0.1).tobytes()])
    daemon = serve(tmp_path)
    got = export(daemon, "old", "bpk", dtype="f16")
    want = dict(zip("abc", np.split((values + 0.1).astype(np.float16), 3), strict=True))
    assert_same_tensors(got.tensors, raws(want))
    assert (got.param_ids, got.metadata) == (ids, {"producer": "burn"})

    first = daemon.get("/models/old/export", format="bpk").ok()
    (tmp_path / "new.bpk").write_bytes(first)
    daemon.rescan()
    assert daemon.model("new")["warnings"] == []
    assert daemon.get("/models/new/export", format="bpk").ok() == first


def test_a_file_that_burn_wrote_keeps_all_it_holds(serve, corpus):
    path = corpus / "burnpack" / "mnist.bpk"
    body = path.read_bytes()
    length = int.from_bytes(body[6:10], "little")
    index, data = cbor2.loads(body[10 : 10 + length]), body[(10 + length + 255) // 256 * 256 :]
    got = export(serve(path), "mnist", "bpk")
    stored = index["tensors"].items()
    want = {n: Raw(t["dtype"], t["shape"], data[slice(*t["data_offsets"])]) for n, t in stored}
    assert_same_tensors(got.tensors, want)
    assert (got.param_ids, got.metadata) == (
        {n: t["param_id"] for n, t in stored},
        index.get("metadata", {}),
    )


@pytest.mark.parametrize("cache", ["512M", "1"])
def test_deflated_fortran_and_varint_tensors_are_laid_out_plainly(serve, tmp_path, cache):
    arrays = {"f": np.asfortranarray(RNG.standard_normal((300, 200))), "i": ARRAYS["i32"]}
    np.savez_compressed(tmp_path / "z.npz", **arrays)
    varints = onnx.helper.make_tensor("i", onnx.TensorProto.INT32, (3, 5), arrays["i"].flatten())
    graph = onnx.helper.make_graph([], "g", [], [], [varints])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "o.onnx")
    daemon = serve(tmp_path, "--staging-cache", cache)
    assert_same_tensors(export(daemon, "z").tensors, raws(arrays))
    got = export(daemon, "z", dtype="f32", shard="1/2", split="f:1", match="f")
    assert_same_tensors(got.tensors, raws({"f": arrays["f"][:, 100:].astype(np.float32)}))
    got = export(daemon, "o", "bpk", dtype="f32,i64")
    assert_same_tensors(got.tensors, raws({"i": arrays["i"].astype(np.int64)}))


def test_torch_views_come_out_contiguous_and_marked_pt(serve, tmp_path, torch):
    base = torch.arange(216, dtype=torch.float32).reshape(8, 3, 3, 3)
    state = {"last": base.to(memory_format=torch.channels_last), "view": base[2:, 1].mT, "b": base}
    torch.save(state | {"epoch": 3, "format": "mine"}, tmp_path / "m.pt")
    got = export(serve(tmp_path), "m")
    assert_same_tensors(got.tensors, raws({name: t.numpy() for name, t in state.items()}))
    assert got.metadata == {"epoch": "3", "format": "pt"}


@pytest.mark.slow
@pytest.mark.external
def test_transformers_gives_the_same_logits_from_exports(serve, tmp_path, torch, hub_file):
    from transformers import GPT2LMHeadModel

    config = hub_file("distilbert/distilgpt2", "config.json")
    weights = hub_file("distilbert/distilgpt2", "model.safetensors")
    tokens = torch.tensor([[464, 2068, 7586, 21831, 18045]])
    original = GPT2LMHeadModel.from_pretrained(weights.parent)
    want = original(tokens).logits
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")

    for source in (weights, tmp_path / "pytorch_model.bin"):
        copy = tmp_path / "copy"
        copy.mkdir()
        shutil.copy(config, copy)
        with (copy / "model.safetensors").open("wb") as file:
            shutil.copyfileobj(serve(source).begin(f"/models/{source.name}/export"), file)
        loaded, report = GPT2LMHeadModel.from_pretrained(copy, output_loading_info=True)
        assert not report["missing_keys"]
        assert torch.equal(loaded(tokens).logits, want)
        shutil.rmtree(copy)
    (tmp_path / "pytorch_model.bin").unlink()


@pytest.mark.parametrize(
    ("name", "shape", "is_cut"),
    [
        ("model.layers.0.self_attn.q_norm.weight", (8,), True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", (4,), True),
        ("model.layers.0.self_attn.k_norm.weight", (32,), False),
        ("model.layers.0.self_attn.q_norm.weight", (4,), False),
        ("model.layers.0.self_attn.bias", (8, 6, 6), False),
        ("model.layers.0.mlp.ffn_norm.weight", (96,), False),
        ("model.layers.0.self_attn.sinks", (8,), False),
        ("model.layers.0.self_attn.gate_proj.weight", (64, 64), False),
        ("model.layers.0.mlp.ffn_sub_norm.weight", (96,), False),
        ("model.layers.0.mlp.gate.weight", (96, 64), False),
        ("blk.0.attn_q_norm.weight", (8,), True),
        ("blk.0.attn_q_norm.weight", (64,), False),
        ("blk.0.attn_sinks.weight", (8,), False),
        ("blk.0.ffn_sub_norm.weight", (96,), False),
    ],
)
def test_a_block_is_cut_only_if_all_of_it_is_known(serve, tmp_path, name, shape, is_cut):
    shapes = {row[name.startswith("blk")]: row[2] for row in LLAMA} | {name: shape}
    tensors = {key: Raw("F32", size, 4 * int(np.prod(size))) for key, size in shapes.items()}
    write_safetensors(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    daemon, params = serve(tmp_path), {"shard": "1/2", "plan": "llama"}
    if not is_cut:
        daemon.get("/models/model/export", **params).error(422, "cannot_split")
        params["split"] = f"{name}:none"
    assert name in export(daemon, "model", **params).tensors
