"""The revisions f32, f16 and bf16."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import errors
from safetensors import deserialize
from safetensors.numpy import save

from support import quantized as q
from support.files import Raw, write_gguf, write_safetensors
from support.hub import EMBEDDER, PIPELINE, PLAIN, client, contents, rewrite, weights, write
from support.numbers import converted

TORCH_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def tensors_of(data):
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in deserialize(data)}


def expected(values, dtype):
    return dtype.upper(), list(values.shape), converted(values, dtype)


@pytest.mark.parametrize(
    "layer",
    [
        q.fp8_block((256, 256)),
        q.gptq((64, 256), shuffled=True),
        replace(q.gptq((64, 256)), files={"quantize_config.json": {"bits": 4}}),
        q.mlx((16, 128), 4, 64),
    ],
    ids=lambda layer: layer.scheme,
)
def test_quantized_weights_arrive_as_plain_ones(serve, tmp_path, layer):
    api = client(serve(layer.write(tmp_path / "repo", sharded=True)))
    for dtype, name in TORCH_NAMES.items():
        files = contents(api.snapshot_download("repo", revision=dtype, cache_dir=tmp_path / "c"))
        assert sorted(files) == ["config.json", "model.safetensors"]
        assert json.loads(files["config.json"]) == {"dtype": name, "torch_dtype": name}
        assert tensors_of(files["model.safetensors"]) == {"l.weight": expected(layer.values, dtype)}
        metadata = api.parse_safetensors_file_metadata("repo", "model.safetensors", revision=dtype)
        assert metadata.metadata == {"format": "pt"}


def test_the_rest_of_the_repo_stays(serve, tmp_path):
    kept = {"model.yaml": b"a: 1", "speaker.safetensors": weights(5)}
    copies = {"model.fp16.safetensors": weights(6), "pytorch_model.bin": weights(7)}
    write(tmp_path / "m/embedder", EMBEDDER | kept | copies)
    part = {"vae/config.json": b"{}", "vae/diffusion_pytorch_model.fp16.safetensors": weights(8)}
    write(tmp_path / "m/parts", PLAIN | part)
    api = client(serve(tmp_path / "m"))

    files = contents(api.snapshot_download("embedder", revision="f16", cache_dir=tmp_path / "c"))
    assert tensors_of(files["model.safetensors"]) == {
        "w": expected(np.arange(50_000, dtype=np.float32), "f16"),
        "b": ("I64", [3], np.ones(3, np.int64).tobytes()),
    }
    assert files | PLAIN == EMBEDDER | kept

    files = contents(api.snapshot_download("parts", revision="bf16", cache_dir=tmp_path / "c"))
    assert set(files) == {*PLAIN, "vae/config.json", "vae/diffusion_pytorch_model.safetensors"}
    got = tensors_of(files["vae/diffusion_pytorch_model.safetensors"])["w"]
    assert got == expected(np.arange(8, 50_008, dtype=np.float32), "bf16")


def test_a_subfolder_that_cannot_be_converted_stays(serve, tmp_path):
    odd = {"sub/config.json": b"", "sub/model.safetensors": weights()}
    write(tmp_path / "served/repo", PLAIN | odd)
    api = client(serve(tmp_path / "served"))
    copy = api.snapshot_download("repo", revision="bf16", cache_dir=tmp_path / "cache")
    assert odd.items() <= contents(copy).items()


def test_the_config_changes_only_where_it_must(serve, tmp_path):
    same = {
        "time_step_limit": [0.0, float("inf"), -float("inf")],
        "numbers": [10**30, -(2**63) - 1, 2**63 - 1, 1e-05, 0.1 + 0.2, -0.0, 1.0, 1, float("nan")],
        "text": ['NaN \\" Infinity', "\0", "é😀", True, False, None, [], {}],
        "dataset": {"dtype": "uint16"},
    }
    quantized = {"quantization_config": {"bits": 4}, "torch_dtype": "float16"}
    config = same | quantized | {"text_config": quantized, "transformers_weights": "x.safetensors"}
    config["vision_config"] = {"dtype": None}
    write(tmp_path / "repo", PLAIN | {"config.json": json.dumps(config).encode("utf-8-sig")})
    got = serve(tmp_path).get("/hf/repo/resolve/bf16/config.json").json()
    dtype = {"torch_dtype": "bfloat16"}
    want = same | dtype | {"text_config": dtype, "vision_config": {"dtype": None}}
    assert json.dumps(got) == json.dumps(want | {"dtype": "bfloat16"})


def test_a_large_model_is_sharded_with_an_index(serve, tmp_path):
    """Of holes, but for one small tensor."""
    large = {f"layer.{n:02}": Raw("BF16", (1 << 14, 1 << 15), 1 << 30) for n in range(30)}
    values = np.linspace(-1, 1, 1000).astype(np.float16)
    small = {"norm": Raw("F16", values.shape, values.tobytes())}
    write_safetensors(tmp_path / "repo/model.safetensors", large | small)
    daemon = serve(write(tmp_path / "repo", {"config.json": b"{}"}))
    api, base = client(daemon), "/hf/repo/resolve/f32/"

    index = daemon.get(base + "model.safetensors.index.json").json()
    assert index["metadata"]["total_size"] == (30 << 31) + 4000
    assert set(index["weight_map"]) == set(large | small)
    shards = sorted(set(index["weight_map"].values()))
    count = len(shards)
    assert shards == [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    listed = {entry.path: entry for entry in api.list_repo_tree("repo", revision="f32")}
    assert set(listed) == {*shards, "model.safetensors.index.json", "config.json"}
    assert len({entry.blob_id for entry in listed.values()}) == len(listed)

    for shard in shards:
        head = daemon.get(base + shard, {"Range": "bytes=0-9999"})
        start = 8 + struct.unpack_from("<Q", head.body)[0]
        header = json.loads(head.body[8:start])
        del header["__metadata__"]
        assert set(header) == {k for k, v in index["weight_map"].items() if v == shard}
        size = start + max(tensor["data_offsets"][1] for tensor in header.values())
        assert size == listed[shard].size == int(head.headers["Content-Range"].split("/")[1])
        assert size < 50e9
    first, end = (start + offset for offset in header["norm"]["data_offsets"])
    tail = daemon.get(base + shards[-1], {"Range": f"bytes={first}-{end - 1}"})
    assert tail.body == converted(values, "f32")


def test_a_download_resumes_at_any_byte(serve, tmp_path):
    daemon = serve(q.gptq((256, 512)).write(tmp_path / "repo"))
    for name in ["model.safetensors", "config.json"]:
        url = f"/hf/repo/resolve/bf16/{name}"
        whole = daemon.get(url)
        head = daemon.request("HEAD", url).headers
        assert int(head["Content-Length"]) == len(whole.ok())
        for at in [1, 9, len(whole.body) // 2 + 1, len(whole.body) - 1]:
            rest = daemon.get(url, {"Range": f"bytes={at}-", "If-Range": head["ETag"]})
            assert (rest.status, rest.body) == (206, whole.body[at:])


def test_etags_and_commits_follow_what_changed(serve, tmp_path):
    layer = q.gptq((64, 256))
    repo = write(layer.write(tmp_path / "repo"), {"README.md": b"one"})
    api = client(serve(repo, "--watch=false"))

    def state(revision):
        tree = api.list_repo_tree("repo", revision=revision)
        sha = api.model_info("repo", revision=revision).sha
        return {entry.path: entry.blob_id for entry in tree} | {"sha": sha}

    def changed_by(change):
        before = state("f32")
        change()
        assert not api.revision_exists("repo", before["sha"])
        return {name for name, _ in state("f32").items() - before.items()} - {"sha"}

    states = [state(revision) for revision in ["main", *TORCH_NAMES]]
    distinct = {name: len({each[name] for each in states}) for name in states[0]}
    assert distinct == {"README.md": 1, "config.json": 4, "model.safetensors": 4, "sha": 4}

    def edit(name, old, new):
        return lambda: rewrite(repo / name, (repo / name).read_bytes().replace(old, new))

    scales = layer.tensors["scales"]
    assert changed_by(edit("README.md", b"one", b"two")) == {"README.md"}
    doubling = edit("model.safetensors", scales.tobytes(), (scales * 2).tobytes())
    assert changed_by(doubling) == {"model.safetensors"}
    path = api.hf_hub_download("repo", "model.safetensors", revision="f32", cache_dir=tmp_path)
    with open(path, "rb") as file:
        assert tensors_of(file.read())["l.weight"] == expected(layer.values * 2, "f32")
    # The settings decide the values, though the converted config does not show them.
    settings = layer.settings | {"checkpoint_format": "gptq_v2"}
    config = {"config.json": json.dumps({"quantization_config": settings}).encode()}
    assert changed_by(lambda: write(repo, config)) == {"model.safetensors"}


def assert_only_main(api, reasons):
    for repo, reason in reasons.items():
        with pytest.raises(errors.RevisionNotFoundError, match=reason):
            api.model_info(repo, revision="bf16")
        assert [branch.name for branch in api.list_repo_refs(repo).branches] == ["main"]


def test_a_repo_that_cannot_be_converted_says_why(serve, tmp_path):
    write(tmp_path / "bare", {"model.safetensors": weights()})
    write(tmp_path / "garbled", PLAIN | {"config.json": b"{"})
    write(tmp_path / "listed", PLAIN | {"config.json": b"[]"})
    write(tmp_path / "painter", PIPELINE | {"unet/config.json": b"[]"})
    one = save({"w": np.ones(1)})
    write(tmp_path / "several", {"config.json": b"{}", "a.safetensors": one, "b.safetensors": one})
    write(tmp_path / "gguf", {"config.json": b"{}"})
    write_gguf(tmp_path / "gguf/model.gguf", {"w": Raw("F32", (1,), bytes(4))})
    replace(q.gptq((64, 256)), settings={"quant_method": "hqq"}).write(tmp_path / "hqq")
    api = client(serve(tmp_path))
    reasons = {
        "bare": "no config.json",
        "garbled": "not valid JSON",
        "listed": "not a JSON object",
        "painter": "none of its parts",
        "several": "no main weights",
        "gguf": "architecture",
        "hqq": "l.qweight.*cannot be decoded",
    }
    assert_only_main(api, reasons)


def write_layer(folder, layer, prefix, more=None, **config):
    arrays = {prefix + name: array for name, array in layer.tensors.items()} | (more or {})
    raws = {k: Raw(q.TYPE_NAMES[a.dtype], a.shape, a.tobytes()) for k, a in arrays.items()}
    write_safetensors(folder / "model.safetensors", raws)
    write(folder, {"config.json": json.dumps({layer.config_key: layer.settings} | config).encode()})


def test_a_revision_that_would_not_load_as_its_source_does_not_exist(serve, tmp_path):
    gptq, mlx, mlp = q.gptq((64, 256)), q.mlx((16, 128), 4, 64), "model.layers.0.mlp."
    write_layer(tmp_path / "conv1d", q.fp8_block((64, 64)), "h.0.attn.c_proj.", model_type="gpt2")
    write_layer(tmp_path / "code", gptq, "h.0.mlp.c_fc.", model_type="gpt2", auto_map={"a": "b"})
    write_layer(tmp_path / "blocks", q.gpt_oss((2, 8, 64)), mlp + "experts.", model_type="gpt_oss")
    write_layer(tmp_path / "unstacked", gptq, mlp + "experts.0.up_proj.", model_type="llama4")
    write_layer(tmp_path / "mlx", mlx, mlp + "up_proj.", model_type="qwen3_next")
    write_layer(tmp_path / "leftover", gptq, mlp + "up_proj.", {"norm.smooth": q.floats([4])})
    write(tmp_path / "foreign", {"config.json": b"{}", "consolidated.safetensors": weights()})
    naming = {"config.json": b'{"transformers_weights": "b.safetensors"}'}
    write(tmp_path / "other", PLAIN | naming | {"b.safetensors": weights(1)})
    write_layer(tmp_path / "experts", gptq, mlp + "experts.0.up_proj.", model_type="qwen3_moe")
    write_layer(tmp_path / "mlx-llama", mlx, mlp + "up_proj.", model_type="llama")
    api = client(serve(tmp_path))
    reasons = {
        "conv1d": "transpose.*no bias",
        "code": "transpose.*auto_map",
        "blocks": "up_blocks.*another name",
        "unstacked": "experts one by one",
        "mlx": "MLX's names",
        "leftover": "norm.smooth",
        "foreign": "no file of that name",
        "other": "b.safetensors instead",
    }
    assert_only_main(api, reasons)
    assert all(api.revision_exists(repo, "bf16") for repo in ["experts", "mlx-llama"])


def test_f32_in_a_16_bit_checkpoint_stays(serve, tmp_path):
    tensors = {"w": np.ones((8, 8), np.float16), "anything": np.full(3, 1.0001, np.float32)}
    write(tmp_path / "repo", PLAIN | {"model.safetensors": save(tensors)})
    got = tensors_of(serve(tmp_path).get("/hf/repo/resolve/bf16/model.safetensors").ok())
    assert got == {
        "w": expected(tensors["w"], "bf16"),
        "anything": expected(tensors["anything"], "f32"),
    }


def test_settings_stay_where_nothing_was_decoded(serve, tmp_path):
    settings = {"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}
    files = {"config.json": json.dumps(settings).encode(), "hf_quant_config.json": b"{}"}
    daemon = serve(write(tmp_path / "repo", PLAIN | files))
    assert settings.items() <= daemon.get("/hf/repo/resolve/f16/config.json").json().items()
    assert daemon.get("/hf/repo/resolve/f16/hf_quant_config.json").ok() == b"{}"


def test_scales_for_activations_go_and_parameters_of_like_names_stay(serve, tmp_path):
    own = {
        "attn.v_bias": q.floats([8]),
        "attn.q_scale": q.floats([8]),
        "output_scale": q.floats([1]),
    }
    added = {"attn.k_scale": q.floats([1]), "attn.o.input_scale": q.floats([1])}
    write_layer(tmp_path / "repo", q.fp8_block((256, 256)), "attn.o.", own | added)
    got = tensors_of(serve(tmp_path).get("/hf/repo/resolve/f32/model.safetensors").ok())
    assert set(got) == {*own, "attn.o.weight"}
