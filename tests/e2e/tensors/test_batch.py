"""Many selections in one request."""

import json

import numpy as np
import pytest

from support.containers import READERS, assert_same_tensors, raws, read_safetensors
from support.daemon import Daemon
from support.files import write_safetensors

W = np.random.default_rng(2).standard_normal((400, 300)).astype(np.float32)
IDS = np.arange(7, dtype=np.uint8)
URL = "/models/m/batch"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    path = tmp_path_factory.mktemp("batch") / "m.safetensors"
    with Daemon(write_safetensors(path, raws({"ids": IDS, "w": W}))) as running:
        yield running


def batch(daemon, entries, headers=None, **params):
    return daemon.request("POST", URL, headers, json.dumps({"tensors": entries}).encode(), **params)


@pytest.mark.parametrize("container", READERS)
def test_entries_select_as_numpy_does(daemon, container):
    cases = [
        ({"name": "ids"}, IDS),
        ({"name": "w", "as": None}, W),
        ({"name": "ids", "as": "wide", "dtype": "i64"}, IDS.astype(np.int64)),
        ({"name": "ids", "as": "as stored", "dtype": "compute"}, IDS),
        ({"name": "w", "as": "a", "slice": "1:9:2,-3:", "dtype": "f16"}, np.float16(W[1:9:2, -3:])),
        ({"name": "w", "as": "a\0b", "rows": [5, -1, 5]}, W[[5, -1, 5]]),
        ({"name": "w", "as": "a\0c", "rows": "7,2", "expect_shape": [400, 300]}, W[[7, 2]]),
        ({"name": "w", "as": "none", "rows": []}, W[:0]),
        ({"name": "w", "as": "part", "shard": "2/3", "axis": 1}, W[:, 200:]),
        ({"name": "w", "as": "one", "slice": "3,4"}, W[3, 4]),
    ]
    entries = [entry for entry, _ in cases]
    whole = batch(daemon, entries, format=container)
    want = {entry.get("as") or entry["name"]: array for entry, array in cases}
    assert_same_tensors(READERS[container](whole.ok()).tensors, raws(want))
    again = batch(daemon, entries[::-1], {"Range": "bytes=100-"}, format=container)
    assert (again.body, again.headers["ETag"]) == (whole.body[100:], whole.headers["ETag"])


def test_one_entry_is_the_tensor_route_s_file(daemon):
    alone = daemon.tensor("m", "w", format="safetensors", rows="3,1").ok()
    assert batch(daemon, [{"name": "w", "rows": [3, 1]}]).ok() == alone
    assert read_safetensors(batch(daemon, []).ok()).tensors == {}


def test_equal_headers_with_other_rows_have_other_etags(daemon):
    rows = [[0, 1], [1, 2], [2, 0], [0, 2]]
    assert len({batch(daemon, [{"name": "w", "rows": r}]).headers["ETag"] for r in rows}) == 4


@pytest.mark.parametrize(
    ("entry", "status", "code", "hint"),
    [
        ({"name": "idz"}, 404, "tensor_not_found", "'ids'"),
        ({"name": "w"}, 400, "invalid_parameter", "tensors[0] is also named"),
        ({"name": "ids", "as": "w"}, 400, "invalid_parameter", '"as"'),
        ({"name": "ids", "as": "x" * 5000}, 400, "invalid_parameter", "4096"),
        ({"name": "ids", "as": "__metadata__"}, 422, "unsupported_conversion", "reserves"),
        ({"name": "ids", "slices": "1"}, 400, "unknown_parameter", "'slice'"),
        ({"name": "ids", "slice": [1, 2]}, 400, "invalid_parameter", "string"),
        ({"name": "ids", "rows": [1.5]}, 400, "invalid_parameter", "integers"),
        ({"name": "ids", "rows": [7]}, 422, "out_of_bounds", "index 7"),
        ({"name": "ids", "rows": [], "slice": "1"}, 400, "invalid_parameter", "at most one"),
        ({"name": "ids", "shard": "0/2"}, 422, "uneven_shard", "size 7"),
        ({"name": "ids", "dtype": "f32\0"}, 400, "invalid_parameter", "dtype"),
        ({"name": "ids", "expect_dtype": "f32"}, 422, "expectation_failed", "U8"),
        ({"name": 3}, 400, "invalid_parameter", "string"),
        ({}, 400, "invalid_parameter", "needs a name"),
        ("ids", 400, "invalid_parameter", "needs a name"),
    ],
)
def test_a_bad_entry_is_named_before_any_byte_is_sent(daemon, entry, status, code, hint):
    message = batch(daemon, [{"name": "w"}, entry]).error(status, code)
    assert "tensors[1]" in message and hint in message


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"tensors":{}}', b'{"tensors":[],"dtype":"f16"}', b"\xff", b"[" * 99999],
    ids=lambda body: str(body[:30]),
)
def test_a_body_of_another_form_is_shown_the_right_one(daemon, body):
    assert '{"tensors": [' in daemon.request("POST", URL, body=body).error(400, "bad_request")


def test_entries_and_bytes_are_limited(daemon):
    entries = [{"name": "ids", "as": str(i), "slice": str(i % 7)} for i in range(10_001)]
    assert "10000 entries" in batch(daemon, entries).error(413, "body_too_large")
    got = read_safetensors(batch(daemon, entries[:-1]).ok()).tensors
    assert_same_tensors(got, raws({str(i): IDS[i % 7] for i in range(10_000)}))

    largest = b'{"tensors":[]}'.rjust(1 << 20)
    daemon.request("POST", URL, body=iter([largest[:5], largest[5:]])).ok()  # chunked
    for body in (largest + b" ", largest * 9, iter([largest, b" "])):
        assert "1048576 bytes" in daemon.request("POST", URL, body=body).error(
            413, "body_too_large"
        )


def test_a_batch_needs_the_token(serve, tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef0123456789abcdef\n")
    model = write_safetensors(tmp_path / "m.safetensors", raws({"ids": IDS}))
    daemon = serve(model, "--token-file", tmp_path / "token")
    batch(daemon, [{"name": "ids"}]).error(401, "unauthorized")
    answer = batch(daemon, [{"name": "ids"}], {"Authorization": "Bearer " + "0123456789abcdef" * 2})
    assert_same_tensors(read_safetensors(answer.ok()).tensors, raws({"ids": IDS}))
