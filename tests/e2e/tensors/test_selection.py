"""Slices, rows, shards, byte ranges and formats give what NumPy gives."""

import io

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from support.daemon import Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted
from support.selections import FLOATS, check_selections

SHAPES = {
    "scalar": ((), "F32"),
    "vector": ((1001,), "BF16"),
    "matrix": ((48, 96), "F32"),
    "wide": (
        (6, 70001),
        "F16",
    ),  # rows longer than a read window, and gaps too wide to read through
    "tall": ((40000, 12), "BF16"),
    "cube": ((7, 12, 33), "F64"),
    "conv": ((4, 3, 1, 5, 6), "I16"),
    "bytes": ((16, 50), "U8"),
    "empty": ((4, 0, 3), "F32"),
}
RNG = np.random.default_rng(1)
ARRAYS = {
    name: np.asarray(np.abs(RNG.normal(0, 40, shape)).astype(np.float32)).astype(NUMPY_TYPES[dtype])
    for name, (shape, dtype) in SHAPES.items()
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("selection")
    save_file(ARRAYS, root / "m.safetensors")
    with Daemon(root, "--workers", 3) as daemon:
        yield daemon


@pytest.mark.parametrize("name", SHAPES)
def test_random_selections_and_ranges_equal_numpy(daemon, name):
    check_selections(daemon, "m", name, ARRAYS[name], 120)


@pytest.mark.parametrize("dtype", ["Q4_0", "Q6_K"])
@pytest.mark.parametrize("shape", [(512,), (9, 768), (3, 4, 256), (5, 102400)])
def test_random_selections_of_blocks_equal_libggml(serve, tmp_path, ggml, dtype, shape):
    blocks = ggml.quantize(dtype, np.random.default_rng(2).normal(size=shape))
    array = ggml.dequantize(dtype, blocks).reshape(shape)
    daemon = serve(write_gguf(tmp_path / "q.gguf", {"w": Raw(dtype, shape, blocks)}))
    check_selections(daemon, "q", "w", array, 80, FLOATS)


def test_whole_blocks_are_served_as_stored_and_cut_ones_need_a_dtype(serve, tmp_path):
    blocks = np.random.default_rng(3).integers(0, 256, (6, 4, 34), np.uint8)
    daemon = serve(write_gguf(tmp_path / "q.gguf", {"w": Raw("Q8_0", (6, 128), blocks.tobytes())}))
    for params, want in [
        ({}, blocks),
        ({"dtype": "q8_0"}, blocks),
        ({"slice": "1::2,32:96"}, blocks[1::2, 1:3]),
        ({"rows": "5,0"}, blocks[[5, 0]]),
        ({"shard": "3/4", "axis": 1}, blocks[:, 3]),
        ({"slice": "2:2,3:9"}, blocks[:0]),
    ]:
        answer = daemon.tensor("q", "w", **params)
        assert answer.ok() == want.tobytes()
        assert answer.headers["X-Tensor-Dtype"] == "Q8_0"
    for params in [
        {"slice": ":,1:33"},
        {"slice": ":,::2"},
        {"slice": "0,0"},
        {"shard": "0/8", "axis": 1},
    ]:
        assert "dtype=" in daemon.tensor("q", "w", **params).error(422, "dtype_required")
    for wrapper in ["npy", "safetensors", "json"]:
        daemon.tensor("q", "w", format=wrapper).error(422, "dtype_required")


def test_a_range_of_a_converted_tensor_reads_only_that_range(serve, tmp_path):
    tensor = Raw("BF16", (1 << 20, 1 << 19), 1 << 40)
    daemon = serve(write_safetensors(tmp_path / "huge.safetensors", {"w": tensor}))
    daemon.models()
    before = daemon.bytes_read()
    assert daemon.tensor("huge", "w", slice=":,1:", dtype="f32", range="-4000").ok() == bytes(4000)
    head = daemon.request("HEAD", "/models/huge/tensors/w", dtype="f64")
    assert int(head.headers["Content-Length"]) == 1 << 42
    assert daemon.bytes_read() - before < 8192


@pytest.mark.parametrize("name", SHAPES)
def test_wrapped_formats_open_in_their_own_readers(daemon, name):
    array, dtype = ARRAYS[name], SHAPES[name][1]
    params, values = ({"slice": "1:3"}, array[1:3]) if array.ndim else ({}, array)

    body = daemon.tensor("m", name, format="safetensors", **params).ok()
    [(its_name, tensor)] = safetensors.deserialize(body)
    assert (its_name, tensor["dtype"], tuple(tensor["shape"])) == (name, dtype, values.shape)
    assert_same_bytes(bytes(tensor["data"]), values.tobytes())

    text = daemon.tensor("m", name, format="json", **params).json()
    assert (text["dtype"], tuple(text["shape"])) == (dtype, values.shape)
    assert np.array_equal(text["data"], values.astype(np.float64).ravel())

    if dtype == "BF16":
        daemon.tensor("m", name, format="npy").error(422, "dtype_required")
        params, values = params | {"dtype": "f32"}, values.astype(np.float32)
    body = daemon.tensor("m", name, format="npy", **params).ok()
    loaded = np.load(io.BytesIO(body))
    assert (loaded.dtype, loaded.shape) == (values.dtype, values.shape)
    assert np.array_equal(loaded, values)
    assert daemon.tensor("m", name, format="npy", range="101-", **params).ok() == body[101:]


def test_json_keeps_every_value_and_is_capped(serve, tmp_path, daemon):
    arrays = {
        "f": np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324, 1e22, 0.1]),
        "u": np.array([2**64 - 1], np.uint64),
        "i": np.array([-(2**63), 2**53 + 1]),
        "b": np.array([True, False]),
    }
    save_file(arrays, tmp_path / "m.safetensors")
    edges = serve(tmp_path)
    data = {name: edges.tensor("m", name, format="json").json()["data"] for name in arrays}
    assert repr(data["f"]) == repr(["nan", "inf", "-inf", -0.0, 5e-324, 1e22, 0.1])
    assert repr([data[name] for name in "uib"]) == repr([arrays[name].tolist() for name in "uib"])
    assert "slice=" in daemon.tensor("m", "tall", format="json").error(422, "result_too_large")


def test_compute_follows_the_settings_and_leaves_integers(serve, tmp_path):
    for name in ("flux", "llama"):
        save_file({k: ARRAYS[k] for k in ("cube", "conv")}, tmp_path / f"{name}.safetensors")
    configured = serve(tmp_path, "--compute-dtype", "F16", "--compute-dtype-for", "flux*=bf16")
    plain = serve(tmp_path, "--device", "cpu")
    for server, model, dtype in [
        (plain, "flux", "F32"),
        (configured, "llama", "F16"),
        (configured, "flux", "BF16"),
    ]:
        answer = server.tensor(model, "cube", dtype="compute")
        assert answer.headers["X-Tensor-Dtype"] == dtype
        assert answer.ok() == converted(ARRAYS["cube"], dtype)
        assert server.tensor(model, "conv", dtype="compute").ok() == ARRAYS["conv"].tobytes()


@pytest.mark.parametrize(
    "query",
    [
        "slice=",
        "slice=a",
        "slice=1:2:3:4",
        "slice=::0",
        "slice=::-1",
        "slice=...,...",
        "slice=1,,2",
        "slice=1.5",
        "slice=99999999999999999999",
        "slice=0%00",
        "rows=",
        "rows=1,x",
        "rows=1:2",
        "shard=1",
        "shard=1/0",
        "shard=-1/2",
        "shard=1/2/3",
        "axis=1",
        "shard=0/2&axis=x",
        "slice=0&rows=0",
        "rows=0&shard=0/1",
        "dtype=f8",
        "dtype=u8",
        "dtype",
        "format=xml",
        "device=tpu",
        "range=5-2",
        "range=-",
        "range=1",
        "range=0-1,4-5",
        "range=bytes=0-1",
        "range=0x1-2",
        "dtype=f16&dtype=f32",
        "expect_shape=4x4",
        "expect_elements=-1",
        "expect_dtype=float",
    ],
)
def test_malformed_parameters_are_400(daemon, query):
    daemon.get(f"/models/m/tensors/matrix?{query}").error(400, "invalid_parameter")


@pytest.mark.parametrize(
    ("query", "code"),
    [
        *(
            (query, "out_of_bounds")
            for query in [
                "slice=48",
                "slice=-49",
                "slice=0,96",
                "slice=0,0,0",
                "slice=-9223372036854775808",
                "rows=0,48",
                "rows=-49",
                "shard=2/2",
                "shard=0/2&axis=2",
                "shard=0/2&axis=-3",
                "range=0-18432",
                "range=18432-",
                "range=-18433",
                "range=-0",
                "range=0-99999999999999999999999",
                "dtype=f16&range=0-9216",
            ]
        ),
        ("shard=0/5", "uneven_shard"),
        ("dtype=i64", "unsupported_conversion"),
        ("expect_shape=96,48", "expectation_failed"),
        ("expect_shape=48", "expectation_failed"),
        ("expect_shape=48,96,1", "expectation_failed"),
        ("slice=0&expect_elements=96", "expectation_failed"),
        ("dtype=f16&expect_dtype=f16", "expectation_failed"),
    ],
)
def test_impossible_requests_are_422_and_name_the_tensor(daemon, query, code):
    message = daemon.get(f"/models/m/tensors/matrix?{query}").error(422, code)
    assert "m.safetensors" in message and "matrix" in message


def test_extreme_but_valid_parameters(daemon):
    matrix, big = ARRAYS["matrix"], 2**63 - 1
    for params, want in [
        ({"slice": f"{-big - 1}:{big}:{big}, 2 : 4"}, matrix[:1, 2:4]),
        ({"range": ""}, matrix),
        ({"range": "-18432"}, matrix),
        ({"expect_shape": "48,96", "expect_elements": 4608, "expect_dtype": "f32"}, matrix),
        ({"expect_shape": "[48,96]", "dtype": "F32", "format": "RAW", "device": "CPU"}, matrix),
    ]:
        assert daemon.tensor("m", "matrix", **params).ok() == want.tobytes()
    assert daemon.tensor("m", "scalar", expect_shape="").ok() == ARRAYS["scalar"].tobytes()
    daemon.tensor("m", "scalar", rows="0").error(422, "out_of_bounds")
