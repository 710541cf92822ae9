"""Block types through the daemon, on each instruction set, against libggml."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open

from support.daemon import ROOT
from support.files import STRING, Raw, write_gguf
from support.ggml import TYPE_IDS
from support.isas import ISAS, daemon_on
from support.numbers import assert_same_bytes, converted

TARGETS = ("f32", "f16", "bf16", "f64")
WIDTH = 1536


def f16_scales(blocks):
    return blocks[:, :2].copy().view("<f2").astype(np.float32)


def q8_1(blocks):
    return f16_scales(blocks) * blocks[:, 4:].view(np.int8)


def q2_0(blocks):
    pairs = blocks[:, 2:, None] >> np.array([0, 2, 4, 6]) & 3
    return f16_scales(blocks) * (pairs.reshape(len(blocks), -1) - 1).astype(np.float32)


# The types that libggml cannot decode: elements, bytes and formula.
FORMULAS = {"Q8_1": (32, 36, q8_1), "Q2_0": (64, 18, q2_0)}
DECODED_BY_GGML = [dtype for dtype in TYPE_IDS if dtype not in FORMULAS]


def random_blocks(dtype, count, size):
    """One in 32 has an infinite or NaN scale, and as many a subnormal one."""
    return np.random.default_rng(TYPE_IDS[dtype]).integers(0, 256, (count, size), np.uint8)


def write_model(directory, cases):
    """`cases` maps a type to its stored bytes and their values."""
    tensors = {
        t: Raw(t, (values.size // WIDTH, WIDTH), data) for t, (data, values) in cases.items()
    }
    path = write_gguf(directory / "m.gguf", tensors)
    return path, {t: {to: converted(cases[t][1], to) for to in TARGETS} for t in cases}


@pytest.fixture(scope="module")
def random_model(ggml, tmp_path_factory):
    cases = {}
    for dtype in DECODED_BY_GGML:
        elements, size = ggml.block(dtype)
        # Over the size of a job, so that the pool splits the tensor.
        data = random_blocks(dtype, 100 * WIDTH // elements, size).tobytes()
        cases[dtype] = data, ggml.dequantize(dtype, data)
    return write_model(tmp_path_factory.mktemp("random"), cases)


@pytest.fixture(scope="module")
def real_model(ggml, hub_file, tmp_path_factory, pytestconfig):
    path = hub_file("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    with safe_open(path, "numpy") as file:
        weights = file.get_tensor("encoder.layer.0.output.dense.weight")
    # Setting up libggml's IQ quantizers takes many seconds, so their output is kept between runs.
    key = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
    kept = pytestconfig.cache.mkdir(f"quantized-{key}")
    cases = {}
    for dtype in DECODED_BY_GGML:
        if not (kept / dtype).exists():
            (kept / "partial").write_bytes(ggml.quantize(dtype, weights[:32]))
            (kept / "partial").rename(kept / dtype)
        data = (kept / dtype).read_bytes()
        cases[dtype] = data, ggml.dequantize(dtype, data)
    data = ggml.quantize("Q8_1", weights)
    values = q8_1(np.frombuffer(data, np.uint8).reshape(-1, 36)).reshape(weights.shape)
    assert np.abs(values - weights).max() < np.abs(weights).max() / 200  # a check of the formula
    cases["Q8_1"] = data, values
    return write_model(tmp_path_factory.mktemp("real"), cases)


@pytest.fixture(scope="module")
def formula_model(tmp_path_factory):
    cases = {}
    for dtype, (elements, size, formula) in FORMULAS.items():
        blocks = random_blocks(dtype, 100 * WIDTH // elements, size)
        with np.errstate(invalid="ignore"):
            cases[dtype] = blocks.tobytes(), formula(blocks)
    return write_model(tmp_path_factory.mktemp("formula"), cases)


def check_model(serve, isa, model):
    path, expected = model
    daemon = daemon_on(serve, isa, path)
    for dtype, targets in expected.items():
        for to, want in targets.items():
            assert_same_bytes(daemon.tensor("m", dtype, dtype=to).ok(), want, f"{dtype} to {to}")


@pytest.mark.parametrize("isa", ISAS)
def test_random_blocks_decode_to_the_bits_of_libggml(serve, isa, random_model):
    check_model(serve, isa, random_model)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.external
def test_quantized_real_weights_decode_to_the_bits_of_libggml(serve, isa, real_model):
    check_model(serve, isa, real_model)


@pytest.mark.parametrize("isa", ISAS)
def test_types_that_libggml_cannot_decode_follow_their_formula(serve, isa, formula_model):
    check_model(serve, isa, formula_model)


@pytest.mark.parametrize("isa", ISAS)
def test_ollamas_mxfp4_is_ggmls_in_another_order(serve, isa, ggml, tmp_path):
    blocks = random_blocks("MXFP4", 10 * WIDTH // 32, 17)
    codes = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], 1)
    stored = np.concatenate([blocks[:, :1], codes[:, ::2] | codes[:, 1::2] << 4], 1)
    for architecture in "gptoss", "llama":
        keys = {"general.architecture": (STRING, architecture)}
        write_gguf(
            tmp_path / f"{architecture}.gguf", {"w": Raw(4, (10, WIDTH), stored.tobytes())}, keys
        )
    daemon, want = daemon_on(serve, isa, tmp_path), ggml.dequantize("MXFP4", blocks.tobytes())
    for to in TARGETS:
        assert_same_bytes(daemon.tensor("gptoss", "w", dtype=to).ok(), converted(want, to), to)
    daemon.tensor("llama", "w", dtype="f32").error(422, "unsupported_dtype")


def test_a_slice_may_cut_the_blocks_of_every_type(serve, random_model):
    path, expected = random_model
    daemon = serve(path)
    for dtype, targets in expected.items():
        want = np.frombuffer(targets["f16"], np.uint16).reshape(-1, WIDTH)[3:9, 21:777]
        got = daemon.tensor("m", dtype, dtype="f16", slice="3:9,21:777").ok()
        assert_same_bytes(got, want.tobytes(), dtype)


def test_blocks_do_not_become_integers(serve, formula_model):
    answer = serve(formula_model[0]).tensor("m", "Q8_1", dtype="i64")
    assert "Q8_1 to I64" in answer.error(422, "unsupported_conversion")


def test_the_grids_are_those_of_the_gguf_package():
    script = ROOT / "tests/tools/make_grids.py"
    made = subprocess.run([sys.executable, script], capture_output=True, check=True).stdout
    assert_same_bytes((ROOT / "kernels/blocks/grids.h").read_bytes(), made, "grids.h")
