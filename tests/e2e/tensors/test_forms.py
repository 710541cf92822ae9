"""strip_prefix=, and what names= and lora= accept, on every route that takes them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load, load_file

from support import quantized as q
from support.daemon import tensord
from support.figures import assert_distance, save
from support.files import Raw, write_safetensors
from support.numbers import converted

PREFIX = "model._orig_mod."
RNG = np.random.default_rng(0)
INNER = {"a.weight": RNG.standard_normal((6, 4), np.float32), "steps": np.arange(5)}
OTHERS = {"model.": np.ones(1), "model._orig_mod.": np.ones(2), "optimizer.a.weight": np.ones(3)}


@pytest.fixture
def daemon(serve, tmp_path):
    save(tmp_path / "run.safetensors", {PREFIX + k: v for k, v in INNER.items()} | OTHERS)
    save(tmp_path / "plain.safetensors", INNER | {"a.weight": INNER["a.weight"] * 2})
    return serve(tmp_path)


def assert_is_inner(tensors):
    assert tensors.keys() == INNER.keys()
    for name, array in INNER.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_every_route_sees_the_names_without_the_prefix(daemon):
    def get(route, **params):
        return daemon.get(f"/models/run/{route}", strip_prefix=PREFIX, **params)

    weight = INNER["a.weight"]
    assert [t["name"] for t in get("tensors").json()["tensors"]] == list(INNER)
    stored = daemon.tensors("run")[PREFIX + "a.weight"]
    assert get("info/a.weight", expect_shape="6,4").json() == stored | {"name": "a.weight"}
    assert get("tensors/a.weight", slice="1:3", dtype="f16").ok() == converted(weight[1:3], "f16")
    assert_is_inner(load(get("export").ok()))
    rank = load(get("export", match="a.*", shard="1/2", split="a.weight:1").ok())
    np.testing.assert_array_equal(rank["a.weight"], weight[:, 2:])
    assert [t["max"] for t in get("stats").json()["tensors"]] == [weight.max(), 4]
    assert get("stats/steps").json()["mean"] == 2
    compared = get("diff", against="plain").json()
    assert_distance(compared["tensors"][0], weight, weight * 2)
    assert compared["only_here"] == compared["only_there"] == []
    body = json.dumps({"tensors": [{"name": name} for name in INNER]}).encode()
    assert_is_inner(
        load(daemon.request("POST", "/models/run/batch", None, body, strip_prefix=PREFIX).ok())
    )

    assert "'a.weight'" in get("tensors/a.wieght").error(404, "tensor_not_found")
    get(f"tensors/{PREFIX}a.weight").error(404, "tensor_not_found")
    assert len(load(daemon.get("/models/run/export").ok())) == len(INNER | OTHERS)


def test_a_prefix_that_nothing_has(daemon):
    for route in ("tensors", "export", "stats"):
        answer = daemon.get(f"/models/run/{route}", strip_prefix="module.")
        assert "'module.'" in answer.error(404, "tensor_not_found")


def test_a_quantized_weight_keeps_its_companions(serve, tmp_path):
    layer = q.gptq((64, 256), shuffled=True)
    raws = {
        f"m.l.{k}": Raw(q.TYPE_NAMES[a.dtype], a.shape, a.tobytes())
        for k, a in layer.tensors.items()
    }
    write_safetensors(tmp_path / "m/model.safetensors", raws)
    (tmp_path / "m/config.json").write_text(json.dumps({layer.config_key: layer.settings}))
    daemon = serve(tmp_path)
    for prefix, stem in [("m.", "l."), ("m.l.", "")]:
        for name in ("weight", "qweight"):
            answer = daemon.tensor("m", stem + name, strip_prefix=prefix, dtype="f32")
            assert answer.ok() == converted(layer.values, "f32")
        codes = daemon.tensor("m", stem + "qweight", strip_prefix=prefix).ok()
        assert codes == layer.tensors["qweight"].tobytes()
        listed = daemon.get("/models/m/tensors", strip_prefix=prefix, match="*qweight").json()
        assert listed["tensors"][0]["shape"] == list(layer.tensors["qweight"].shape)
        export = daemon.get("/models/m/export", strip_prefix=prefix, dtype="f16").ok()
        assert list(load(export)) == [stem + "weight"]
        answer = daemon.get("/models/m/export", strip_prefix=prefix, dtype="i64")
        assert "quantized weight" in answer.error(422, "unsupported_conversion")


def test_convert_takes_the_same_flags(daemon, tmp_path):
    out = tmp_path.with_suffix(".safetensors")
    tensord(
        "convert", tmp_path / "run.safetensors", out, "--strip-prefix", PREFIX
    ).check_returncode()
    assert_is_inner(load_file(out))
    assert out.read_bytes() == daemon.get("/models/run/export", strip_prefix=PREFIX).ok()
    assert tensord("convert", tmp_path / "run.safetensors", out, "--names", "jax").returncode == 2


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"names": "diffusers"}, "give transformers"),
        ({"lora_scale": "1"}, "more scales"),
        ({"lora": "plain", "lora_scale": "strong"}, "not a number"),
        ({"lora": "plain", "lora_scale": "nan"}, "not a number"),
        ({"lora": "plain", "lora_scale": "1e39"}, "not a number"),
        ({"lora": ["plain"] * 17}, "at most 16"),
    ],
)
def test_bad_parameters(daemon, params, cause):
    assert cause in daemon.get("/models/run/export", **params).error(400, "invalid_parameter")


def test_an_adapter_that_is_not_there(daemon):
    assert "lora" in daemon.get("/models/run/export", lora="nothing").error(404, "model_not_found")


def test_names_leaves_a_transformers_model_alone_and_refuses_others(serve, tmp_path):
    one = np.ones((2, 2), np.float32)
    save(tmp_path / "hf.safetensors", {"model.embed_tokens.weight": one})
    save(tmp_path / "meta/consolidated.safetensors", {"tok_embeddings.weight": one})
    (tmp_path / "meta/config.json").write_text("{}")
    save(tmp_path / "unknown.safetensors", {"w": one})
    np.save(tmp_path / "array.npy", one)
    daemon = serve(tmp_path)
    for dtype in ({}, {"dtype": "f16"}):
        same = daemon.get("/models/hf/export", **dtype).ok()
        assert daemon.get("/models/hf/export", names="transformers", **dtype).ok() == same
    for model, cause in [("meta", "tok_embeddings"), ("unknown", "config.json"), ("array", "npy")]:
        answer = daemon.get(f"/models/{model}/tensors", names="transformers")
        assert cause in answer.error(422, "unsupported_architecture")
