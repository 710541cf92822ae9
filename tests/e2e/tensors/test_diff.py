"""Two models compared, tensor by tensor."""

import math
import statistics
from fractions import Fraction

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.figures import assert_close, assert_distance, save, save_quantized
from support.files import Raw, write_gguf, write_safetensors
from support.numbers import NUMPY_TYPES


def diff(daemon, model="a", against="b", **params):
    answer = daemon.get(f"/models/{model}/diff", against=against, **params).json()
    return answer | {"tensors": {t["name"]: t for t in answer["tensors"]}}


def save_pairs(directory, pairs):
    for side, name in enumerate("ab"):
        save(directory / f"{name}.safetensors", {key: pair[side] for key, pair in pairs.items()})
    return directory


def test_distances_equal_numpy_for_any_workers_and_instruction_set(serve, tmp_path):
    rng = np.random.default_rng(9)
    base = rng.standard_normal((1103, 1001)).astype(np.float32)  # two spans
    spotted, other = base[:9].copy(), base[9:18].copy()
    spotted[0, 3], spotted[8, 1000], spotted[4, 4] = np.nan, np.inf, -np.inf
    other[4, 4], other[5, 5] = -np.inf, np.nan
    pairs = {
        "narrowed": (base, base.astype(NUMPY_TYPES["BF16"])),
        "spotted": (spotted, other),
        "integers": (rng.integers(-99, 99, 777), rng.integers(0, 99, 777, np.uint8)),
        "scalar": (np.array(2.0), np.array(-3, np.int8)),
    }
    pairs |= {f"short{n}": (base[0, :n], base[1, :n]) for n in range(1, 19)}
    got = diff(serve(save_pairs(tmp_path, pairs)))
    assert list(got["tensors"]) == sorted(pairs)
    for name, pair in pairs.items():
        assert_distance(got["tensors"][name], *pair)
    for options in (["--workers", 1], ["--workers", 7], ["--isa", "scalar"]):
        assert diff(serve(tmp_path, *options)) == got, options


def test_equal_and_undefined_figures(serve, tmp_path):
    noise = np.random.default_rng(10).standard_normal(999)
    cases = {
        "equal": (noise, noise, [0, 0, 1, 0]),
        "zeros": (np.zeros(4), np.ones(4), [1, 1, None, 0]),
        "empty": (np.zeros(0), np.zeros(0), [None, None, None, 0]),
        "all_nan": (np.full(3, np.nan), np.ones(3), [None, None, None, 3]),
        "too_far": (np.array([2.0**1023, 0, 0, 0]), np.array([-(2.0**1023), 0, 0, 0]),
                    ["inf", 2.0**1023, -1, 0]),
    }  # fmt: skip
    got = diff(serve(save_pairs(tmp_path, cases)))["tensors"]
    for name, (_, _, want) in cases.items():
        assert [got[name][key] for key in ("max_abs", "rmse", "cosine", "nonfinite")] == want, name


def test_extreme_values_equal_exact_arithmetic(serve, tmp_path):
    x, y = np.random.default_rng(11).standard_normal((2, 50))
    pairs = {
        "huge": (x * 1e300, y * 1e300),
        "tiny": (x * 1e-300, y * 1e-300),
        "huge and tiny": (x * 1e300, y * 1e-300),
        "tiny gaps": (np.append(x * 1e-300, 1e300), np.append(y * 1e-300, 1e300)),
    }
    for name, got in diff(serve(save_pairs(tmp_path, pairs)))["tensors"].items():
        a, b = (np.array([Fraction(value) for value in side]) for side in pairs[name])
        assert_close(got["rmse"], statistics.pstdev([*(a - b), *(b - a)]), 0, name)
        assert_close(abs(got["cosine"]), math.sqrt((a @ b) ** 2 / (a @ a) / (b @ b)), 0, name)


def test_tensors_without_a_partner_are_listed(serve, tmp_path):
    six, many = np.ones(6), {f"same{i:03}": np.array([i + 1.0]) for i in range(300)}
    here = {"a": six, "m": six, "flat": six, "turned": six.reshape(2, 3)}
    there = {"b": six, "z": six, "flat": six.reshape(6, 1), "turned": six.reshape(3, 2)}
    save(tmp_path / "a.safetensors", here | many)
    save(tmp_path / "b.safetensors", there | {name: 2 * array for name, array in many.items()})
    daemon = serve(tmp_path)

    def lists(answer):
        return [
            list(answer[key]) for key in ("tensors", "only_here", "only_there", "shape_differs")
        ]

    got = diff(daemon)
    assert lists(got) == [list(many), ["a", "m"], ["b", "z"], ["flat", "turned"]]
    assert [t["max_abs"] for t in got["tensors"].values()] == list(range(1, 301))
    assert lists(diff(daemon, match="[mzt]*")) == [[], ["m"], ["z"], ["turned"]]


def test_a_pair_that_cannot_be_decoded_gets_its_own_entry(serve, tmp_path):
    save(tmp_path / "a.safetensors", {"v": np.ones(1), "w": np.ones(1)})
    tensors = {"v": Raw("C64", (1,), bytes(8)), "w": Raw("F32", (1,), bytes(4))}
    write_safetensors(tmp_path / "b.safetensors", tensors)
    got = diff(serve(tmp_path))["tensors"]
    assert (got["v"]["rmse"], got["v"]["error"]["code"]) == (None, "unsupported_dtype")
    assert "b.safetensors" in got["v"]["error"]["message"]
    assert got["w"]["rmse"] == 1


def test_against_must_name_one_readable_model(serve, tmp_path):
    for name in ("a", "twin"):
        save(tmp_path / f"{name}.safetensors", {"w": np.ones(1)})
    write_gguf(tmp_path / "twin.gguf", {"w": Raw("F32", (1,), bytes(4))})
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><html></html>")
    daemon = serve(tmp_path)
    assert "against=" in daemon.get("/models/a/diff").error(400, "invalid_parameter")
    for against, status, code, mention in [
        ("twin.ggu", 404, "model_not_found", "twin.gguf"),
        ("twin", 409, "ambiguous_alias", "twin.safetensors"),
        ("page", 422, "invalid_model", "page.gguf"),
    ]:
        assert mention in daemon.get("/models/a/diff", against=against).error(status, code)
    assert diff(daemon, against="twin.gguf")["against"]["id"] == "twin.gguf"


@pytest.mark.parametrize("changed", ["a", "b"])
def test_a_repeat_reads_nothing_until_either_file_changes(serve, tmp_path, changed):
    ones = np.ones(1 << 16)
    save_pairs(tmp_path, {"w": (ones, ones)})
    daemon = serve(tmp_path, "--watch=false", "--rescan-interval=0")
    first = diff(daemon)
    before = daemon.bytes_read()
    assert (diff(daemon), daemon.bytes_read()) == (first, before)
    save(tmp_path / f"{changed}.safetensors", {"w": 4 * ones})
    assert diff(daemon)["tensors"]["w"]["rmse"] == 3


def test_a_weight_with_scales_is_paired_by_its_logical_name_and_shape(serve, tmp_path):
    models = save_quantized(tmp_path)
    original = models["gptq"][0] + np.float32(0.25)
    save(tmp_path / "b.safetensors", {"a.weight": original})
    daemon = serve(tmp_path)
    for model, (values, _) in models.items():
        got = diff(daemon, model)
        assert got["only_here"] == got["only_there"] == got["shape_differs"] == []
        assert_distance(got["tensors"]["a.weight"], values, original)
        assert_distance(diff(daemon, "b", model)["tensors"]["a.weight"], original, values)


def test_a_quantized_copy_of_a_real_model_equals_numpy(serve, hub_file, ggml, tmp_path):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    path = hub_file(repo, "model.safetensors")
    original = load_file(path)
    tensors, values = {}, {}
    for name in (name for name in original if name.startswith("encoder.layer.0.")):
        array = original[name]
        if array.ndim == 1:
            values[name] = array.astype(np.float16)
            tensors[name] = Raw("F16", array.shape, values[name].tobytes())
            continue
        dtype = "Q8_0" if array.shape[1] % 256 else "Q4_K"
        tensors[name] = Raw(dtype, array.shape, ggml.quantize(dtype, array))
        values[name] = ggml.dequantize(dtype, tensors[name].data)
    write_gguf(tmp_path / "small.gguf", tensors)
    got = diff(serve(path.parents[3], f"q={tmp_path}"), "q/small", repo)
    assert got["only_there"] == sorted(original.keys() - values.keys())
    assert list(got["tensors"]) == sorted(values)
    for name, array in values.items():
        assert_distance(got["tensors"][name], array, original[name])
