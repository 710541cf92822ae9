"""Decoding on the client, against libggml, the schemes' formulas, their packages and the daemon."""

import contextlib
import functools
import json
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import deserialize

import tensord
from e2e.tensors.test_blocks import FORMULAS, random_blocks
from e2e.tensors.test_quantized import LAYERS
from e2e.tensors.test_quantized_packages import GOLDEN, notes
from support import gguf_models
from support import quantized as q
from support.daemon import BUILD, ROOT, Daemon, is_sanitized
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import TYPE_IDS
from support.hub import write
from support.numbers import assert_same_bytes, converted
from tensord import kernels, memory, pieces, rates, reads, recipes, workspaces
from tensord.specs import Spec

TARGETS = ("f32", "f16", "bf16", "f64")
SHAPE = (3, 24, 1024)
SHARDED = {
    "gptq": q.gptq((1024, 2048)),
    "gptq-shuffled": q.gptq((1024, 2048), shuffled=True),
    "awq": q.awq((1024, 2048)),
    "fp8": q.fp8_block((1024, 2048)),
    "experts": q.gpt_oss((4, 256, 2048)),
    "tiles": q.comfy_nvfp4((1024, 2048), False),
    "nf4": q.bitsandbytes_4bit((1024, 2304), "nf4", False),
    "nf4-nested": q.bitsandbytes_4bit((1021, 2048), "nf4", True),
    "nf4-nested-wide": q.bitsandbytes_4bit((64, 32768), "nf4", True),
}


@pytest.fixture(scope="module", autouse=True)
def library():
    if is_sanitized() and not any(place.exists() for place in kernels.PLACES):
        pytest.skip("Python cannot load sanitized kernels; ./run test builds plain ones")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("decode")
    for name, layer in LAYERS.items():
        layer.write(root / name)
    for name, layer in SHARDED.items():
        layer.write(root / f"sharded-{name}")
    for name, path in GOLDEN.items():
        files = {
            "model.safetensors": path.read_bytes(),
            "config.json": notes(name)["config"].encode(),
        }
        write(root / f"golden-{name}", files)
    return root


@pytest.fixture(scope="module")
def daemon(root):
    with Daemon(root) as running:
        yield running


@pytest.fixture(scope="module")
def blocks(ggml, root, daemon):
    """The values of the model "blocks.gguf", which has a tensor of random bytes of each type."""
    tensors, values = {}, {}
    for dtype in TYPE_IDS:
        elements, size = FORMULAS[dtype][:2] if dtype in FORMULAS else ggml.block(dtype)
        data = random_blocks(dtype, int(np.prod(SHAPE)) // elements, size)
        tensors[dtype] = Raw(dtype, SHAPE, data.tobytes())
        with np.errstate(all="ignore"):
            decode = FORMULAS[dtype][2] if dtype in FORMULAS else None
            found = decode(data) if decode else ggml.dequantize(dtype, data.tobytes())
        values[dtype] = found.reshape(SHAPE)
    write_gguf(root / "blocks.gguf", tensors)
    daemon.rescan()
    return values


@pytest.fixture
def served(monkeypatch):
    """The names of the reads that the daemon has decoded."""
    names, fetch = [], reads.fetch

    def noting(source, wanted, advance):
        names.extend(read.spec.name for read in wanted)
        fetch(source, wanted, advance)

    monkeypatch.setattr(reads, "fetch", noting)
    return names


def opened(at, model, dtype="f32", framework="np", decode="client", **more):
    url = f"{at.url}/models/{model}"
    return tensord.safe_open(url, framework, dtype=dtype, decode=decode, **more)


def raw(array):
    if not isinstance(array, np.ndarray):
        array = array.cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
    return array.tobytes()


def random_index(shape, rng):
    ends = [np.sort(rng.choice(size + 1, 2, replace=False)) for size in shape]
    return tuple(slice(a, b, rng.choice([1, 1, 1, 2, 3])) for a, b in ends)


@pytest.fixture
def any_size(monkeypatch):
    """Even a few values come from their stored bytes, which the daemon could send in fewer."""
    monkeypatch.setattr(pieces, "MAX_GROWTH", float("inf"))


# ---- The values ----


@pytest.mark.parametrize("target", TARGETS)
def test_every_block_type_gives_libggmls_values(daemon, blocks, served, target):
    with opened(daemon, "blocks.gguf", target) as model:
        loaded = model.get_tensors()
    assert served == [] and loaded.keys() == blocks.keys()
    assert np.isnan(blocks["Q4_K"]).any()
    for dtype, values in blocks.items():
        assert_same_bytes(raw(loaded[dtype]), converted(values, target), dtype)
        assert raw(loaded[dtype]) == daemon.tensor("blocks.gguf", dtype, dtype=target).ok()


@pytest.mark.parametrize("case", LAYERS)
def test_every_scheme_gives_its_formulas_values(daemon, served, any_size, case):
    layer, rng = LAYERS[case], np.random.default_rng(0)
    name = f"l.{layer.name}"
    for target in TARGETS:
        with opened(daemon, case, target) as model:
            got = raw(model.get_tensor(name))
            assert_same_bytes(got, converted(layer.values, target), target)
            assert got == daemon.tensor(case, name, dtype=target).ok()
            for index in (random_index(layer.values.shape, rng) for _ in range(3)):
                want = converted(layer.values[index], target)
                assert_same_bytes(raw(model.get_slice(name)[index]), want, (target, index))
    assert served == []


@pytest.mark.parametrize("name", GOLDEN)
def test_the_values_are_the_quantizers_own(daemon, served, any_size, name):
    stored = dict(deserialize(GOLDEN[name].read_bytes()))["want"]
    weight = notes(name)["weight"]
    with opened(daemon, f"golden-{name}", stored["dtype"]) as model:
        got = model.get_tensor(weight)
    want = np.frombuffer(stored["data"], q.TYPES[stored["dtype"]])
    np.testing.assert_allclose(q.f32(got).ravel(), q.f32(want), float(notes(name)["rtol"]))
    assert served == []
    assert raw(got) == daemon.tensor(f"golden-{name}", weight, dtype=stored["dtype"]).ok()


@pytest.mark.parametrize("case", ["large-gptq", "large-awq", "large-nf4", "fp8-block-experts"])
def test_pieces_meet_without_seams(daemon, served, monkeypatch, case):
    monkeypatch.setattr(pieces, "BUFFER_BYTES", 3000 if "experts" in case else 70_000)
    monkeypatch.setattr(pieces, "SCRATCH_BYTES", 9000)
    monkeypatch.setattr(reads, "BATCH_TEXT", 3000)
    values = LAYERS[case].values
    with opened(daemon, case, "f64") as model:
        for index in (..., np.s_[1:, ..., 3:-5], np.s_[1::2]):
            got = model.get_slice("l.weight")[index]
            assert_same_bytes(raw(got), converted(values[index], "f64"), index)
    assert served == []


def test_slices_may_cut_through_blocks(daemon, blocks, served, any_size):
    rng = np.random.default_rng(1)
    with opened(daemon, "blocks.gguf", "bf16") as model:
        for dtype, values in blocks.items():
            for index in (random_index(SHAPE, rng), np.s_[2, 23, 1023], np.s_[:, [5, 1], 250:260]):
                got = np.asarray(model.get_slice(dtype)[index])
                assert_same_bytes(raw(got), converted(values[index], "bf16"), (dtype, index))
    assert served == []


def test_plain_types_are_widened_here_and_narrowed_there(root, daemon, served):
    halves = np.arange(1 << 16, dtype=np.uint16)  # with every NaN
    tensors = {
        "half": Raw("F16", (256, 256), halves.tobytes()),
        "brain": Raw("BF16", halves.shape, halves.tobytes()),
        "single": Raw("F32", (2,), np.array([1.5, -3], np.float32).tobytes()),
        "scalar": Raw("F16", (), halves[0x3C00].tobytes()),
    }
    write_safetensors(root / "plain.safetensors", tensors)
    daemon.rescan()
    for target, by_daemon in [("f64", []), ("f32", ["single"]), ("bf16", ["brain", "single"])]:
        served.clear()
        with opened(daemon, "plain.safetensors", target) as model:
            loaded = model.get_tensors()
        assert sorted(served) == by_daemon
        assert raw(loaded["half"]) == converted(halves.view(np.float16), target)
        for name, array in loaded.items():
            assert raw(array) == daemon.tensor("plain.safetensors", name, dtype=target).ok()


def test_a_gguf_under_transformers_names_decodes_here(root, daemon, ggml, served):
    config = {
        **{"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256},
        **{"num_attention_heads": 4, "num_key_value_heads": 4, "rms_norm_eps": 1e-5},
        "max_position_embeddings": 64,
    }
    matrices = ["model.embed_tokens", *(f"model.layers.0.self_attn.{x}_proj" for x in "qkvo")]
    matrices += [f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")]
    norms = ["model.norm", *(f"model.layers.0.{x}_layernorm" for x in ("input", "post_attention"))]
    tensors = {f"{n}.weight": q.floats((256, 256), seed=i) for i, n in enumerate(matrices)}
    tensors |= {f"{n}.weight": q.floats((256,)) for n in norms}
    stored = gguf_models.converted("llama", config, tensors)
    types = {name: "Q4_K" for name, values in stored.items() if values.ndim == 2}
    keys = gguf_models.keys_of("llama", config)
    gguf_models.write_model(root / "llama.gguf", keys, stored, types, ggml)
    daemon.rescan()

    with opened(daemon, "llama.gguf", names="transformers") as model:
        for name in (f"{matrix}.weight" for matrix in matrices):
            want = ggml.dequantize("Q4_K", ggml.quantize("Q4_K", tensors[name])).reshape(256, 256)
            assert raw(model.get_tensor(name)) == raw(want)
            assert raw(model.get_slice(name)[30:100, 9:]) == raw(want[30:100, 9:])
    assert served == []


def test_a_prefix_is_stripped_from_a_quantized_weight(daemon, served):
    with opened(daemon, "gptq-4-shuffled", strip_prefix="l.") as model:
        assert raw(model.get_tensor("weight")) == raw(LAYERS["gptq-4-shuffled"].values)
    assert served == []


def test_a_merged_weight_comes_from_the_daemon(root, daemon, served):
    weights = {f"model.layers.0.self_attn.{x}_proj.weight": q.floats((8, 8), "BF16") for x in "qk"}
    merged, untouched = weights
    factors = {
        f"base_model.model.{merged[:-7]}.lora_{x}.weight": np.eye(8, dtype="f4") for x in "AB"
    }
    for path, arrays in [("base/model", weights), ("adapter/adapter_model", factors)]:
        raws = {n: Raw(q.TYPE_NAMES[a.dtype], a.shape, a.tobytes()) for n, a in arrays.items()}
        write_safetensors(root / f"{path}.safetensors", raws)
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8}
    (root / "adapter/adapter_config.json").write_text(json.dumps(settings))
    daemon.rescan()
    with opened(daemon, "base", lora="adapter") as model:
        loaded = model.get_tensors()
    assert served == [merged]
    assert raw(loaded[merged]) == raw(q.f32(weights[merged]) + np.eye(8, dtype="f4"))
    assert raw(loaded[untouched]) == raw(q.f32(weights[untouched]))


def fill_odd_targets(torch, model, values, device):
    """Strided, of another dtype, and through a spec of another dtype than the model's."""
    spec, box = model.specs["l.weight"], (range(8, 40), range(3, 150))
    part = torch.from_numpy(values[8:40, 3:150].copy())
    strided = torch.zeros(147, 64, device=device)
    wider, halves = (
        torch.zeros(32, 147, dtype=t, device=device) for t in (torch.double, torch.half)
    )
    group = model.fetcher.group()
    group.add(spec, strided.T[::2], box)
    group.add(spec, wider, box)
    group.add(replace(spec, dtype="F16"), halves, box)
    group.wait()
    assert torch.equal(strided.T[::2].cpu(), part) and not strided.T[1::2].any()
    assert torch.equal(wider.cpu(), part.double()) and torch.equal(halves.cpu(), part.half())


def test_a_target_may_be_strided_or_of_another_dtype(daemon, torch, served):
    with opened(daemon, "gptq-4", framework="pt") as model:
        fill_odd_targets(torch, model, LAYERS["gptq-4"].values, "cpu")
    assert served == []


# ---- What crosses the network ----


def test_small_tensors_travel_together_as_stored(proxy, root, blocks):
    with opened(proxy, "blocks.gguf", "bf16", connections=1) as model:
        proxy.exchanges.clear()
        progress = []
        group = model.fetcher.group(progress.append)
        loaded = {name: model.allocate(spec, SHAPE) for name, spec in model.specs.items()}
        for name in reversed(loaded):  # which is not the order in which they come
            group.add(model.specs[name], loaded[name])
        group.wait()
    assert all(raw(loaded[name]) == converted(blocks[name], "bf16") for name in blocks)
    assert 0.99 < proxy.binary_bytes / (root / "blocks.gguf").stat().st_size < 1.01
    assert len(proxy.exchanges) <= 4
    assert sum(progress) == 2 * np.prod(SHAPE) * len(blocks)


def test_weights_of_one_batch_may_come_in_another_order(root, daemon, served):
    layers = {f"{n}.weight": q.gptq((8 * n, 128), shuffled=True) for n in range(1, 13)}
    tensors = {f"{n[:-7]}.{k}": t for n, each in layers.items() for k, t in each.tensors.items()}
    replace(layers["1.weight"], tensors=dict(reversed(tensors.items()))).write(root / "many")
    daemon.rescan()
    with opened(daemon, "many", strip_prefix="l.", connections=1) as model:
        loaded = model.get_tensors(layers)
    assert served == [] and all(raw(loaded[n]) == raw(layers[n].values) for n in layers)


@pytest.mark.parametrize("axis", [-2, -1])
@pytest.mark.parametrize("case", SHARDED)
def test_a_rank_fetches_about_its_own_share(proxy, served, case, axis):
    layer = SHARDED[case]
    size = layer.values.shape[axis]
    index = (..., slice(size // 4, size // 2), *[slice(None)] * (-1 - axis))
    with opened(proxy, f"sharded-{case}", "bf16") as model:
        proxy.exchanges.clear()
        got = model.get_slice(f"l.{layer.name}")[index]
    assert_same_bytes(raw(got), converted(layer.values[index], "bf16"))
    share = proxy.binary_bytes / sum(tensor.nbytes for tensor in layer.tensors.values())
    assert served == [] and 0.24 < share < (0.3 if case == "gptq-shuffled" else 0.26)


def test_a_slice_that_is_smaller_than_its_blocks_comes_from_the_daemon(daemon, blocks, served):
    with opened(daemon, "blocks.gguf") as model:
        assert raw(model.get_slice("Q4_K")[..., :4]) == converted(blocks["Q4_K"][..., :4], "f32")
    assert served == ["Q4_K"]


def test_a_dropped_answer_resumes_inside_a_plane(proxy):
    def cut_twice(exchange):
        if exchange.method == "POST" and sum(e.cut_at is not None for e in proxy.exchanges) < 2:
            exchange.cut_at = 100_001

    proxy.meddle = cut_twice
    with opened(proxy, "sharded-awq") as model:
        assert raw(model.get_tensor("l.weight")) == raw(SHARDED["awq"].values)
    assert [e.status for e in proxy.exchanges if e.method == "POST"] == [200, 206, 206]


PEAK = """
import re, sys, tensord
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
with tensord.safe_open(sys.argv[1], "np", dtype="f16", decode="client", connections=8) as model:
    result = model.get_slice(sys.argv[2])[:, 1:]
print(peak() - before - result.nbytes)
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_a_weight(serve, tmp_path):
    rows, columns = 16384, 16384
    write_gguf(tmp_path / "m.gguf", {"w": Raw("Q8_0", (rows, columns), rows * columns // 32 * 34)})
    planes = {
        "l.qweight": Raw("I32", (columns // 4, rows), rows * columns),
        "l.qzeros": Raw("I32", (128, rows // 4), 128 * rows),
        "l.scales": Raw("F16", (128, rows), 256 * rows),
    }
    q.gptq((8, 128), 8).write(tmp_path / "gptq")
    write_safetensors(tmp_path / "gptq/model.safetensors", planes)
    daemon = serve(tmp_path)
    for model, name in [("m.gguf", "w"), ("gptq", "l.weight")]:
        command = [sys.executable, "-c", PEAK, f"{daemon.url}/models/{model}", name]
        said = subprocess.check_output(command, env={"PYTHONPATH": str(ROOT / "core/client")})
        assert int(said) < 64 << 20


# ---- auto ----


def test_auto_asks_nothing_about_a_model_with_nothing_to_decode(root, daemon, proxy):
    tensors = {"w": Raw("BF16", (4,), 8), "n": Raw("F32", (4,), 16), "ids": Raw("I64", (4,), 32)}
    write_safetensors(root / "dense.safetensors", tensors)
    daemon.rescan()
    for dtype, is_asked in [(None, False), ("bf16", False), ("f16", False), ("f32", True)]:
        proxy.exchanges.clear()
        with opened(proxy, "dense.safetensors", dtype, decode="auto") as model:
            model.get_tensors()
        assert any("/decoding" in e.target for e in proxy.exchanges) == is_asked


def test_auto_follows_the_slower_of_the_link_and_the_decoder(proxy, served, monkeypatch):
    monkeypatch.setattr(rates, "TRUSTED_BYTES", 1)
    monkeypatch.setattr(rates, "MEMORY_BYTES", 1000)
    clock = SimpleNamespace(now=0.0, link=0.0, decoder=0.0)  # the last two: seconds for a byte
    decode = workspaces.Workspace.decode

    def slow_decode(self, piece):
        clock.now += clock.decoder * piece.read.nbytes
        decode(self, piece)

    def slow_link(exchange):
        clock.now += clock.link * len(exchange.body)

    monkeypatch.setattr(workspaces.Workspace, "decode", slow_decode)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(time, "thread_time", lambda: clock.now)
    proxy.meddle, clock.decoder = slow_link, 1e-9
    with opened(proxy, "sharded-gptq", "bf16", decode="auto") as model:
        for clock.link, by_daemon in [(8e-9, []), (2e-10, ["l.weight"]), (8e-9, [])]:
            for _ in range(2):  # the first read shows the new rate
                served.clear()
                got = model.get_tensor("l.weight")
                assert raw(got) == converted(SHARDED["gptq"].values, "bf16")
            assert served == by_daemon


def expect_only_auto_to_load(proxy, served, words, model="gptq-4-shuffled"):
    with opened(proxy, model, decode="auto") as remote:
        assert raw(remote.get_tensor("l.weight")) == converted(LAYERS[model].values, "f32")
    assert served == ["l.weight"]
    with opened(proxy, model) as remote, pytest.raises(tensord.Error, match=words) as caught:
        remote.get_tensor("l.weight")
    assert caught.value.code == "cannot_decode" and "decode='server'" in caught.value.message


def test_a_daemon_without_the_route_decodes_by_itself(daemon, proxy, served):
    unknown = daemon.get("/models/gptq-4-shuffled/no-such-route")
    proxy.meddle = lambda e: "/decoding" in e.target and e.replace(unknown.status, unknown.body)
    expect_only_auto_to_load(proxy, served, "upgrade it")


def test_a_package_without_its_library_leaves_it_to_the_daemon(
    proxy, served, monkeypatch, tmp_path
):
    monkeypatch.setattr(kernels, "PLACES", (tmp_path / "absent.so",))
    monkeypatch.setattr(kernels, "library", kernels.library.__wrapped__)
    expect_only_auto_to_load(proxy, served, "kernels do not load")


def test_the_descriptions_are_read_a_page_at_a_time(proxy, blocks, served, monkeypatch):
    monkeypatch.setattr(recipes, "PAGE", 10)
    with opened(proxy, "blocks.gguf") as model:
        model.get_tensors()
    assert served == [] and sum("/decoding" in e.target for e in proxy.exchanges) == 3


# ---- A daemon that lies ----


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("converter", 0, "another version"),
        ("shape", [96, 161], "two shapes"),
        ("dtype", "Q4_K", "ends inside a block"),
        ("dtype", "C64", "no such conversion"),
        ("dtype", "Q9_Z", "unknown"),
        ("layout.rows", 0, "empty"),
        ("layout.rows", 1 << 62, "impossibly large"),
        ("layout.rows", (1 << 64) + 96, "no size"),
        ("layout.columns", 128, "not those of its shape"),
        ("layout.matrix_rows", 0, "matrices"),
        ("layout.last_step", "add", "unknown"),
        ("layout.scales_divide", True, "scales that divide"),
        ("layout.rotation", 1, "rotation"),
        ("layout.planes", {}, "missing"),
        ("layout.planes.codes.bits", 9, "do not go together"),
        ("layout.planes.codes.bits", (1 << 32) + 4, "no size"),
        ("layout.planes.codes.bits", 8, "too small"),
        ("layout.planes.codes.transposed", True, "do not go together"),
        ("layout.planes.codes.packing", "tiles", "do not go together"),
        ("layout.planes.codes.line_bytes", 4, "too small"),
        ("layout.planes.codes.line_bytes", 0, "length of a line"),
        ("layout.planes.scales.bytes", 959, "too small"),
        ("layout.planes.scales.column_span", 0, "span"),
        ("layout.planes.scales.dtype", "F64", "do not go together"),
        ("layout.planes.zeros.bits", 0, "no bits"),
        ("layout.planes.zeros.column_span", 64, "other groups"),
        ("layout.planes.group_index.dtype", "F32", "do not go together"),
    ],
)
def test_a_false_description_is_refused(proxy, served, path, value, words):
    def falsify(exchange):
        if "/decoding" in exchange.target:
            page, (*parents, last) = json.loads(exchange.body), path.split(".")
            functools.reduce(dict.get, parents, page["tensors"][0])[last] = value
            exchange.replace(200, json.dumps(page).encode())

    proxy.meddle = falsify
    expect_only_auto_to_load(proxy, served, words)


@pytest.mark.parametrize(
    ("route", "spoil", "words"),
    [
        ("/batch", lambda body: body[:-4] + bytes([5, 0, 0, 0]), "group that does not exist"),
        ("/batch", lambda body: body.replace(b'"0000"', b'"0009"'), "other planes"),
        ("/decoding", lambda body: body.replace(b'"next":null', b'"next":"cc"'), "not a list"),
        ("/decoding", lambda body: body.replace(b'"layout"', b'"lay_ou"'), "not a list"),
    ],
)
def test_a_false_answer_is_an_error(proxy, daemon, route, spoil, words):
    listing = daemon.get("/models/gptq-4-shuffled/decoding").ok()

    def falsify(exchange):
        if route == "/decoding" and route in exchange.target:
            exchange.replace(200, spoil(listing))
        elif route in exchange.target:
            exchange.body = spoil(exchange.body)

    proxy.meddle = falsify
    with opened(proxy, "gptq-4-shuffled") as model, pytest.raises(tensord.Error, match=words):
        model.get_tensor("l.weight")


# ---- The route ----


def test_a_plane_is_the_stored_tensor_as_lines_of_bytes(daemon, blocks):
    (told,) = daemon.get("/models/gptq-4-shuffled/decoding").json()["tensors"]
    assert told["layout"]["planes"].keys() == {"codes", "scales", "zeros", "group_index"}
    for name, plane in told["layout"]["planes"].items():
        stored = LAYERS["gptq-4-shuffled"].tensors[plane["tensor"].removeprefix("l.")]
        lines = np.frombuffer(stored.tobytes(), np.uint8).reshape(-1, plane["line_bytes"])
        answer = daemon.tensor("gptq-4-shuffled", "l.weight", plane=name, slice=":3,5:9")
        assert answer.ok() == raw(lines[:3, 5:9]) and answer.headers["X-Tensor-Dtype"] == "U8"
    lines = random_blocks("Q4_K", 3 * 24 * 4, 144).reshape(72, -1)
    assert daemon.tensor("blocks.gguf", "Q4_K", plane="codes", slice="7:,100:").ok() == raw(
        lines[7:, 100:]
    )
    for wrong in ({"plane": "biases"}, {"plane": "x"}, {"plane": "codes", "dtype": "f32"}):
        daemon.tensor("gptq-4", "l.weight", **wrong).error(400, "invalid_parameter")
    daemon.get("/models/gptq-4/decoding", revision="0").error(409, "model_changed")


def test_a_weight_that_the_daemon_refuses_stays_refused(root, daemon):
    layer = q.gptq((96, 160), 4, 32)
    layer.tensors["g_idx"] = np.zeros(160, np.int32)  # in range, so only the daemon's check objects
    layer.write(root / "refused")
    daemon.rescan()
    (told,) = daemon.get("/models/refused/decoding").json()["tensors"]
    assert told["dtype"] is None and told["layout"] is None
    daemon.tensor("refused", "l.weight", plane="codes").error(422, "needs_scales")
    with opened(daemon, "refused", None) as model, pytest.raises(tensord.Error, match="all zeros"):
        group = model.fetcher.group()
        group.add(Spec("l.weight", "F32", (96, 160), True), np.empty((96, 160), np.float32))
        group.wait()


# ---- On a GPU ----


@pytest.fixture(params=["host", "cuda"])
def gpu(request, torch, monkeypatch):
    """A real GPU, or the host posing as one: the GPU's kernels as C, on memory of the CPU's."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        library = kernels.library()
    else:
        if is_sanitized():
            pytest.skip("Python cannot load sanitized kernels")
        library = kernels.open_library(BUILD / "tests/cuda/libtd_client_double.so")
        stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
        monkeypatch.setattr(kernels, "library", lambda: library)
        monkeypatch.setattr(memory, "device_of", lambda target: target.device)
        monkeypatch.setattr(memory, "is_cuda", lambda _: True)
        monkeypatch.setattr(memory, "pinned", lambda count: torch.empty(count, dtype=torch.uint8))
        monkeypatch.setattr(torch.cuda, "Stream", lambda _: stream)
        monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    on_cpu, decode = [], workspaces.CpuWorkspace._decode

    def noting(self, piece):
        on_cpu.append(piece.read.spec.name)
        decode(self, piece)

    monkeypatch.setattr(workspaces.CpuWorkspace, "_decode", noting)
    device = "cpu" if request.param == "host" else "cuda"
    return SimpleNamespace(device=device, library=library, on_cpu=on_cpu)


@pytest.mark.parametrize("target", TARGETS)
def test_a_gpu_decodes_every_block_type(daemon, blocks, gpu, served, target):
    with opened(daemon, "blocks.gguf", target, "pt", device=gpu.device) as model:
        for dtype, got in model.get_tensors().items():
            assert_same_bytes(raw(got), converted(blocks[dtype], target), dtype)
            part = model.get_slice(dtype)[1:, 2:, 70:-3]
            assert_same_bytes(raw(part), converted(blocks[dtype][1:, 2:, 70:-3], target), dtype)
    assert served == gpu.on_cpu == []


@pytest.mark.slow
def test_a_gpu_decodes_every_scheme(daemon, gpu, served, any_size):
    rng = np.random.default_rng(2)
    for number, (case, layer) in enumerate(LAYERS.items()):
        target = TARGETS[number % len(TARGETS)]
        with opened(daemon, case, target, "pt", device=gpu.device) as model:
            for index in (..., random_index(layer.values.shape, rng)):
                got = model.get_slice(f"l.{layer.name}")[index]
                assert_same_bytes(raw(got), converted(layer.values[index], target), (case, index))
    assert served == gpu.on_cpu == []


def test_a_target_on_a_gpu_may_be_strided_or_of_another_dtype(daemon, torch, gpu, served):
    with opened(daemon, "gptq-4", framework="pt") as model:
        fill_odd_targets(torch, model, LAYERS["gptq-4"].values, gpu.device)
    assert served == gpu.on_cpu == []


@pytest.mark.parametrize("said", [None, b"no kernel image is available"])
def test_the_cpu_decodes_for_a_gpu_that_fails_its_check(daemon, gpu, monkeypatch, caplog, said):
    monkeypatch.setattr(gpu.library, "td_part_launch", lambda *_: said)  # it writes nothing
    with opened(daemon, "awq", framework="pt", device=gpu.device) as model:
        assert raw(model.get_tensor("l.weight")) == raw(LAYERS["awq"].values)
    assert gpu.on_cpu == ["l.weight"]
    assert ("other bytes than the CPU" in caplog.text) == (said is None)
