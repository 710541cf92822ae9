"""JSON from clients and from side files is parsed within a memory budget."""

import json

import numpy as np
import pytest

from support.containers import raws, read_safetensors
from support.files import write_safetensors
from support.hub import PLAIN, write

IDS = np.arange(7, dtype=np.uint8)
CONFIG = "/hf/repo/resolve/f16/config.json"


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


@pytest.fixture
def post(serve, tmp_path):
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", raws({"i": IDS})), "--max-body=4M")
    return lambda body: daemon.request("POST", "/models/m/batch", body=body)


def test_the_densest_valid_batches_fit(post):
    fields = ["slice", "shard", "axis", "dtype", "expect_elements", "expect_dtype"]
    short = {"name": "i", "rows": [1]}
    for entry in short, short | dict.fromkeys(fields) | {"expect_shape": [7]}:
        body = compact({"tensors": [entry | {"as": str(i)} for i in range(10_000)]})
        assert len(read_safetensors(post(body).ok()).tensors) == 10_000
    rows = [{"name": "i", "as": str(i), "rows": [1] * 2000} for i in range(1000)]
    assert len(read_safetensors(post(compact({"tensors": rows})).ok()).tensors) == 1000


def test_a_batch_of_empty_entries_is_too_large(post):
    body = compact({"tensors": [{}] * 1_000_000})
    assert "10000 entries" in post(body).error(413, "body_too_large")


def test_a_syntax_error_in_a_batch_is_located(post):
    assert "expected ':', at byte 11" in post(b'{"tensors" []}').error(400, "bad_request")
    assert "duplicate" in post(b'{"tensors":[],"tensors":[]}').error(400, "bad_request")
    post(b'\xef\xbb\xbf{"tensors":[]}').ok()


def labels():
    names = [f"label of class {i}" for i in range(25_000)]
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def modules():
    """MLX writes the settings of each module twice."""
    names = (f"model.layers.{i // 500}.mlp.experts.{i % 500}.up_proj" for i in range(50_000))
    each = {name: {"group_size": 64, "bits": 4} for name in names}
    return {"first": each, "second": each, "ignore": list(each)}


@pytest.mark.parametrize("make", [labels, modules])
def test_large_real_configs_fit(serve, tmp_path, make):
    text = compact(make())
    write(tmp_path / "repo", PLAIN | {"config.json": text})
    dtypes = {"dtype": "float16", "torch_dtype": "float16"}
    assert json.loads(serve(tmp_path).get(CONFIG).ok()) == json.loads(text) | dtypes


def test_a_config_of_empty_objects_is_refused_before_it_takes_memory(serve, tmp_path):
    write(tmp_path / "repo", PLAIN | {"config.json": compact({"filler": [{}] * 1_000_000})})
    daemon = serve(tmp_path)
    before = daemon.peak_resident_bytes()
    response = daemon.get(CONFIG)
    assert response.status == 404 and b"config.json has too many values" in response.body
    assert daemon.peak_resident_bytes() - before < 32 << 20


def test_the_deepest_nesting_fits_the_stack(post):
    body = b'{"a":' * 2047 + b"1" + b"}" * 2047
    assert "must be" in post(body).error(400, "bad_request")
    assert "levels of nesting" in post(b"[" + body + b"]").error(400, "bad_request")
