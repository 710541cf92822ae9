"""Published models, and files that other people's tools wrote."""

import hashlib
import json
from pathlib import Path

import pytest
from safetensors import safe_open

from support.numbers import assert_same_bytes, converted


def state_of(directory):
    return {path: (path.lstat().st_size, path.lstat().st_ctime_ns) for path in directory.rglob("*")}


@pytest.mark.parametrize(
    "repo", ["sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"]
)
def test_every_tensor_of_a_cached_model_equals_safetensors(serve, hub_file, repo):
    path, config = hub_file(repo, "model.safetensors"), hub_file(repo, "config.json")
    cache = path.parents[3]
    before = state_of(path.parents[2])
    daemon = serve(cache)
    assert daemon.model(f"{repo}/model.safetensors")["status"] == "ok"
    assert daemon.get(f"/models/{repo}/files/config.json").ok() == config.read_bytes()
    infos = daemon.tensors(repo)
    with safe_open(path, "numpy") as reference:
        assert list(infos) == sorted(reference.keys())
        assert daemon.get(f"/models/{repo}/metadata").json()["raw"] == (reference.metadata() or {})
        for number, (name, info) in enumerate(infos.items()):
            array = reference.get_tensor(name)
            assert info["shape"] == list(array.shape)
            assert_same_bytes(daemon.tensor(repo, name).ok(), array.tobytes(), name)
            if number % 10 == 0:
                assert_same_bytes(
                    daemon.tensor(repo, name, dtype="bf16").ok(), converted(array, "bf16"), name
                )
    assert state_of(path.parents[2]) == before


def test_the_corpus_matches_its_expected_tensors(serve, corpus):
    daemon = serve(corpus)
    models = daemon.models()
    assert [model for model in models.values() if model["status"] != "ok"] == []
    # A shard has an entry of its own in the corpus, but is served as part of its model.
    owners = {
        str(Path(id).parent / file["path"]): id
        for id in models
        for file in daemon.model(id)["files"]
    }
    checked = 0
    for path, entry in json.loads((corpus / "expected.json").read_text()).items():
        for name, want in entry["tensors"].items():
            answer = daemon.tensor(owners[path], name or Path(path).stem)
            got = {
                "dtype": answer.headers["X-Tensor-Dtype"],
                "shape": json.loads(answer.headers["X-Tensor-Shape"] or "null"),
                "sha256": hashlib.sha256(answer.ok()).hexdigest(),
            }
            assert got == want, (path, name)
            checked += 1
    assert checked > 100
