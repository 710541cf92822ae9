"""Statistics of selections, tensors and whole models."""

import hashlib
import http.client
import json
import os
import select
import socket
import statistics
import time
from fractions import Fraction

import numpy as np
import pytest
from safetensors import safe_open

from support.daemon import Daemon, is_sanitized, wait_until
from support.figures import assert_close, assert_figures, save, save_quantized
from support.files import Raw, write_gguf, write_safetensors
from support.numbers import NUMPY_TYPES

MIB = 1 << 20
FIELDS = "count nan inf zeros first_nonfinite min max mean std histogram sha256".split()  # noqa: SIM905


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def whole(daemon, model="m", **params):
    return {t["name"]: t for t in daemon.get(f"/models/{model}/stats", **params).json()["tensors"]}


def endless(directory):
    """Nearly a terabyte of holes, which no test waits for."""
    tensors = {f"w{i}": Raw("F32", (1 << 36,), 1 << 38) for i in range(3)}
    return write_safetensors(directory / "m.safetensors", tensors)


def start_request(daemon, target):
    client = socket.create_connection((daemon.host, daemon.port), 60)
    before = daemon.bytes_read()
    client.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    wait_until(lambda: daemon.bytes_read() > before + 8 * MIB)
    return client


def is_quiet(daemon):
    before = daemon.bytes_read()
    time.sleep(0.2)
    return daemon.bytes_read() == before


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(6)
    made = {}
    for name, type_ in NUMPY_TYPES.items():
        if name[0] in "UI":
            limits = np.iinfo(type_)
            made[name] = rng.integers(limits.min, limits.max, (37, 129), type_, endpoint=True)
        else:
            made[name] = (rng.standard_t(4, (37, 129)) * (rng.random((37, 129)) < 0.9)).astype(
                type_
            )
    long = rng.standard_normal((2203, 1001)).astype(np.float32)  # three spans
    long[1500, 7], long[1500, 8], long[2202, 1000] = -np.inf, np.nan, np.inf
    spotted = rng.standard_normal((6, 50, 40)).astype(np.float16)
    spotted.flat[rng.choice(spotted.size, 300)] = np.tile([np.nan, np.inf, -np.inf], 100)
    made |= {f"short{n:02}": rng.standard_normal(n) for n in range(1, 19)}
    return made | {
        "long": long,
        "spotted": spotted,
        "on_edges": np.arange(-640, 641, dtype=np.float64) / 10,
        "empty": np.zeros(0, np.float32),
        "empty_matrix": np.zeros((3, 0), np.int8),
        "scalar": np.array(2.5, np.float32),
        "nan_scalar": np.array(np.nan, np.float32),
        "all_nan": np.full((5, 7), np.nan, np.float16),
        "constant": np.full(5000, 0.25, np.float32),
        "signed_zeros": np.array([0.0, -0.0] * 9),
    }


@pytest.fixture(scope="module")
def model(arrays, tmp_path_factory):
    return save(tmp_path_factory.mktemp("stats") / "m.safetensors", arrays)


@pytest.fixture(scope="module")
def daemon(model):
    with Daemon(model) as running:
        yield running


def test_every_tensor_of_a_model_equals_numpy(daemon, arrays):
    entries = whole(daemon)
    assert list(entries) == sorted(arrays)
    for name, array in arrays.items():
        assert list(entries[name]) == ["name", *FIELDS]
        assert_figures(entries[name], array, name)
        assert entries[name]["sha256"] == sha256(array.tobytes())
        assert {"name": name} | daemon.get(f"/models/m/stats/{name}").json() == entries[name]


@pytest.mark.parametrize(
    ("params", "index"),
    [
        ({"slice": "1:5,::3,7:"}, np.s_[1:5, ::3, 7:]),
        ({"slice": "...,-1"}, np.s_[..., -1]),
        ({"slice": "2,3,4"}, np.s_[2, 3, 4]),
        ({"slice": "4:2"}, np.s_[4:2]),
        ({"rows": "5,0,5"}, [5, 0, 5]),
        ({"rows": "0,5,5"}, [0, 5, 5]),
        ({"shard": "3/5", "axis": "1"}, np.s_[:, 30:40]),
    ],
)
def test_a_selection_is_measured_and_indexed_as_its_result(daemon, arrays, params, index):
    got = daemon.get("/models/m/stats/spotted", **params).json()
    assert_figures(got, arrays["spotted"][index])
    assert got["sha256"] == sha256(arrays["spotted"][index].tobytes())


def test_match_picks_tensors(daemon):
    assert list(whole(daemon, match="*F16")) == ["BF16", "F16"]
    assert whole(daemon, match="nothing*") == {}


def test_bad_requests_name_their_cause(daemon):
    assert "spotted" in daemon.get("/models/m/stats/spoted").error(404, "tensor_not_found")
    assert "'spotted'" in daemon.get("/models/m/stats/spotted", rows=6).error(422, "out_of_bounds")
    daemon.get("/models/m/stats/spotted", slice="a").error(400, "invalid_parameter")
    daemon.get("/models/m/stats", slice="0").error(400, "unknown_parameter")
    daemon.get("/models/m/stats", revision="old").error(409, "model_changed")


def test_the_answer_is_the_same_for_any_workers_and_instruction_set(serve, daemon, model):
    want = daemon.get("/models/m/stats").ok()
    for options in (["--workers", 1], ["--workers", 7], ["--isa", "scalar"]):
        assert serve(model, *options).get("/models/m/stats").ok() == want, options


def test_more_tensors_than_one_batch(serve, tmp_path):
    arrays = {f"t{i:03}": np.array([i, 2 * i], np.int16) for i in range(600)}
    entries = whole(serve(save(tmp_path / "m.safetensors", arrays)))
    assert [(name, t["max"]) for name, t in entries.items()] == [
        (name, a.max()) for name, a in arrays.items()
    ]


def test_extreme_values_equal_exact_arithmetic(serve, tmp_path):
    rng = np.random.default_rng(7)
    noise, largest, least = rng.standard_normal(2500), np.finfo(np.float64).max, 5e-324
    arrays = {
        "mean dwarfs spread": 1e12 + noise * 1e-3,
        "neighbours": np.array([1e9 + 0.1] * 2499 + [np.nextafter(1e9 + 0.1, np.inf)]),
        "large integers": 2**52 + rng.integers(0, 9, 2500),
        "sum overflows": largest * rng.uniform(0.9, 1, 2500),
        "range overflows": np.array([largest, -largest, largest / 3] * 7),
        "squares overflow": noise * 1e200,
        "squares underflow": noise * 1e-200,
        "subnormal": rng.integers(-50, 50, 2500) * least,
        "constant": np.full(2500, 0.1),
        "largest constant": np.full(2500, -largest),
    }
    for name, got in whole(serve(save(tmp_path / "m.safetensors", arrays))).items():
        exact = [Fraction(value) for value in arrays[name].tolist()]
        mean, std = float(statistics.mean(exact)), statistics.pstdev(exact)
        assert abs(got["mean"] - mean) <= max(1e-14 * std, least), name
        assert_close(got["std"], std, least if std else 0, name)
        edges, counts = got["histogram"]["edges"], got["histogram"]["counts"]
        assert np.isfinite(edges).all(), name
        assert counts == np.histogram(arrays[name], edges)[0].tolist(), name
        assert sum(counts) == len(exact), name


def test_blocks_are_decoded_and_hashed_unless_cut(serve, ggml, tmp_path):
    weights = np.random.default_rng(8).standard_normal((8, 512))
    stored = {dtype: ggml.quantize(dtype, weights) for dtype in ("Q4_0", "Q4_K", "Q6_K")}
    tensors = {dtype: Raw(dtype, weights.shape, data) for dtype, data in stored.items()}
    daemon = serve(write_gguf(tmp_path / "m.gguf", tensors))
    for dtype, data in stored.items():
        values = ggml.dequantize(dtype, data).reshape(weights.shape)
        for selection, want, digest in [
            (":", values, sha256(data)),
            ("4:", values[4:], sha256(data[len(data) // 2 :])),
            (":,5:300", values[:, 5:300], None),
        ]:
            got = daemon.get(f"/models/m/stats/{dtype}", slice=selection).json()
            assert_figures(got, want, (dtype, selection))
            assert got["sha256"] == digest


def test_a_weight_with_scales_is_measured_by_its_real_values(serve, tmp_path):
    models = save_quantized(tmp_path)
    daemon = serve(tmp_path)
    for model, (values, codes) in models.items():
        entries = whole(daemon, model)
        assert list(entries) == ["a.weight"]
        assert_figures(entries["a.weight"], values, model)
        route = f"/models/{model}/stats/a.weight"
        assert entries["a.weight"]["sha256"] == sha256(codes)
        assert daemon.get(route, slice=":").json()["sha256"] == sha256(codes)
        part = daemon.get(route, slice="2:4").json()
        assert_figures(part, values[2:4], model)
        assert part["sha256"] == (sha256(codes[2048:4096]) if model == "fp8" else None)
    assert daemon.get("/models/gptq/stats/a.scales").json()["inf"] == 8


def test_what_cannot_be_decoded_gets_its_own_entry(serve, tmp_path):
    one = Raw("F32", (1,), np.float32(1).tobytes())
    write_gguf(tmp_path / "g.gguf", {"new": Raw(200, (32,), bytes(32)), "one": one})
    tensors = {"a.qweight": Raw("I32", (2,), bytes(8)), "z": Raw("C64", (1,), bytes(8)), "one": one}
    write_safetensors(tmp_path / "s.safetensors", tensors)
    daemon = serve(tmp_path)
    for model, name, code, count, digest in [
        ("g", "new", "unsupported_dtype", 32, None),
        ("s", "z", "unsupported_dtype", 1, sha256(bytes(8))),
        ("s", "a.qweight", "needs_scales", 2, sha256(bytes(8))),
    ]:
        entries = whole(daemon, model)
        assert entries["one"]["mean"] == 1
        assert entries[name].pop("error")["code"] == code
        known = {"name": name, "count": count, "sha256": digest}
        assert entries[name] == dict.fromkeys(FIELDS) | known
        assert name in daemon.get(f"/models/{model}/stats/{name}").error(422, code)


@pytest.mark.parametrize("etag", ["local", "portable"])
def test_a_repeat_reads_nothing_and_a_changed_file_is_read_again(serve, tmp_path, etag):
    path = save(tmp_path / "m.safetensors", {"w": np.full(MIB, 1, np.float32)})
    daemon = serve(tmp_path, "--watch=false", "--rescan-interval=0", "--etag", etag)
    first = whole(daemon)
    before = daemon.bytes_read()
    assert whole(daemon) == first
    assert daemon.get("/models/m/stats/w", slice="0:").json()["mean"] == 1
    assert daemon.bytes_read() == before

    old = path.stat()
    changed = np.full(MIB, 2, np.float32)
    save(path, {"w": changed})
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))  # only ctime tells
    got = whole(daemon)["w"]
    assert (got["mean"], got["sha256"]) == (2, sha256(changed.tobytes()))


def test_the_cache_drops_what_was_used_longest_ago(serve, tmp_path):
    path = save(tmp_path / "m.safetensors", {"w": np.ones((40, 4096), np.float32)})
    daemon = serve(path, "--stats-cache", "8K")

    def is_read(row):
        before = daemon.bytes_read()
        daemon.get("/models/m/stats/w", rows=row).ok()
        return daemon.bytes_read() - before >= 4 * 4096

    assert is_read(0)
    for row in range(1, 40):
        assert is_read(row)
        assert not is_read(0)
    assert is_read(1)


@pytest.mark.parametrize("route", ["stats", "stats/w1", "diff?against=m"])
def test_work_stops_when_the_client_leaves(serve, tmp_path, route):
    daemon = serve(endless(tmp_path))
    daemon.models()
    descriptors = daemon.descriptors()
    start_request(daemon, f"/models/m/{route}").close()
    wait_until(lambda: is_quiet(daemon) and daemon.descriptors() <= descriptors)


def test_a_client_that_closes_its_side_is_told_why_work_stopped(serve, tmp_path):
    with start_request(serve(endless(tmp_path)), "/models/m/stats") as client:
        client.shutdown(socket.SHUT_WR)
        assert b"keep it open" in client.makefile("rb").read()


def test_stopping_does_not_wait_for_a_scan(serve, tmp_path):
    daemon = serve(endless(tmp_path), "--shutdown-timeout", 3600)
    with start_request(daemon, "/models/m/stats") as client:
        daemon.stop()
        assert client.makefile("rb").readline().split()[1] == b"503"


def test_long_work_outlasts_the_idle_timeout_in_bounded_memory(serve, tmp_path, clock):
    path = endless(tmp_path)
    daemon = serve(path, "--idle-timeout", 1, "--workers", 2, env=clock.env)
    with start_request(daemon, "/models/m/stats/w0") as client:
        clock.advance(10)
        wait_until(lambda: daemon.bytes_read() > 256 * MIB)
        if not is_sanitized():
            assert daemon.peak_resident_bytes() < 64 * MIB
        # The request starts over on the new file, and so comes to an end.
        os.truncate(path, 0)
        answer = http.client.HTTPResponse(client)
        answer.begin()
        assert json.loads(answer.read())["error"]["code"] == "invalid_model"
        clock.advance_until(lambda: select.select([client], [], [], 0)[0], 10)
        assert client.recv(1) == b""  # the timeout is back


def test_a_real_model_equals_numpy(serve, hub_file):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    path = hub_file(repo, "model.safetensors")
    entries = whole(serve(path.parents[3]), repo)
    with safe_open(path, "numpy") as reference:
        assert list(entries) == sorted(reference.keys())
        for name, got in entries.items():
            array = reference.get_tensor(name)
            assert_figures(got, array, name)
            assert got["sha256"] == sha256(array.tobytes())
