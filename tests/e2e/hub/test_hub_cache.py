"""Every snapshot and ref of a Hugging Face cache is served."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load, save

from support import loras
from support.daemon import Daemon, tensord
from support.gguf_repos import Q, assert_holds, llama, write_llama
from support.hub import PLAIN, cache_snapshot, client, contents, weights, write

FIRST, SECOND, THIRD, BARE, GONE = (digit * 40 for digit in "12345")
REPO = "acme/m"


def version(number):
    return {"config.json": b'{"version": %d}' % number, "model.safetensors": weights(number)}


def number_at(daemon, revision, repo=REPO):
    return load(daemon.get(f"/hf/{repo}/resolve/{revision}/model.safetensors").ok())["w"][0]


def move(folder, ref, commit):
    os.replace(write(folder, {".new": commit.encode()}) / ".new", folder / "refs" / ref)


def three_versions(cache):
    for number, commit in enumerate([FIRST, SECOND, THIRD], 1):
        folder = cache_snapshot(cache, REPO, commit, version(number))
    return folder


SERVED_REFS = {
    "v1": (FIRST.encode(), 1),
    "newline": (f"{SECOND}\n".encode(), 2),
    "notepad": (f"\ufeff{FIRST} \r\n".encode(), 1),
    "team/exp/7": (SECOND.encode(), 2),
    "refs/pr/1": (FIRST.encode(), 1),
    "refs/convert/onnx": (SECOND.encode(), 2),
    "me@home é": (SECOND.encode(), 2),
    "bf16-tuned": (FIRST.encode(), 1),
    "latest": (THIRD.encode(), 3),
}
OTHER_REFS = {
    "dangling": GONE.encode(),
    "empty": b"",
    "escapes": b"../snapshots/" + FIRST.encode(),
    "no-weights": BARE.encode(),
    "v1.lock": FIRST.encode(),
    "merged": FIRST.encode(),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    folder = three_versions(cache)
    cache_snapshot(cache, REPO, BARE, {"config.json": b"{}"}, is_main=False)
    refs = {name: text for name, (text, _) in SERVED_REFS.items()} | OTHER_REFS
    write(folder / "refs", refs | {"f16": FIRST.encode(), "v1:f16": SECOND.encode()})
    with Daemon(cache) as running:
        yield running


@pytest.mark.parametrize("ref", SERVED_REFS)
def test_a_ref_gives_its_snapshot(daemon, tmp_path, ref):
    api, number = client(daemon), SERVED_REFS[ref][1]
    folder = api.snapshot_download(REPO, revision=ref, cache_dir=tmp_path)
    assert contents(folder) == version(number) and folder.endswith(str(number) * 40)
    api.hf_hub_download(REPO, "config.json", revision=ref, local_dir=tmp_path / "one")
    assert json.loads((tmp_path / "one/config.json").read_text()) == {"version": number}
    assert api.list_repo_files(REPO, revision=ref) == list(PLAIN)
    assert api.get_paths_info(REPO, "config.json", revision=ref)[0].path == "config.json"


def test_the_refs_route_names_what_is_served(daemon):
    api = client(daemon)
    refs = api.list_repo_refs(REPO, include_pull_requests=True)
    assert [ref.name for ref in refs.branches] == ["main", "f32", "f16", "bf16"]
    assert [(ref.name, ref.ref) for ref in refs.pull_requests] == [("1", "refs/pr/1")]
    assert [ref.ref for ref in refs.converts] == ["refs/convert/onnx"]
    assert {ref.name: ref.target_commit for ref in refs.tags} == {
        name: str(number) * 40
        for name, (_, number) in SERVED_REFS.items()
        if not name.startswith("refs/")
    }
    for ref in refs.branches + refs.tags + refs.converts + refs.pull_requests:
        assert api.model_info(REPO, revision=ref.ref).sha == ref.target_commit
    for name in [*OTHER_REFS, BARE, GONE, "team", "v1:v1", "v1:", ":f16", "v1\0"]:
        with pytest.raises(errors.RevisionNotFoundError):
            api.model_info(REPO, revision=name)


@pytest.mark.parametrize(
    "revision, number", [("f16", 3), ("v1:f16", 1), (f"{SECOND}:f16", 2), ("refs/pr/1:f16", 1)]
)
def test_computed_revisions_outrank_refs_and_can_be_pinned(daemon, tmp_path, revision, number):
    folder = client(daemon).snapshot_download(REPO, revision=revision, cache_dir=tmp_path)
    got = load(contents(folder)["model.safetensors"])["w"]
    np.testing.assert_array_equal(got, load(weights(number))["w"].astype("f2"), strict=True)
    assert number_at(daemon, revision) == number_at(daemon, "f16", f"{REPO}@{str(number) * 40}")


def test_older_snapshots_are_listed_and_pins_are_aliases(daemon):
    models = daemon.models()
    assert {id: (m["repo"], m.get("repo_revision")) for id, m in models.items()} == {
        f"{REPO}/model.safetensors": (REPO, None),
        f"{REPO}@{FIRST}/model.safetensors": (REPO, FIRST),
        f"{REPO}@{SECOND}/model.safetensors": (REPO, SECOND),
    }
    assert models[f"{REPO}/model.safetensors"]["aliases"] == [REPO, f"{REPO}/model"]
    for pin, number in [("v1", 1), ("team/exp/7", 2), (f"{THIRD}/model.safetensors", 3)]:
        assert np.frombuffer(daemon.tensor(f"{REPO}@{pin}", "w").ok(), "f4")[0] == number


def test_changes_show_at_once_without_events(serve, tmp_path):
    folder = three_versions(tmp_path)
    write(folder / "refs", {"prod": FIRST.encode(), "next": GONE.encode()})
    daemon = serve(tmp_path, "--watch=false")
    computed = client(daemon).model_info(REPO, revision="f16").sha
    for ref, commit, number in [("prod", SECOND, 2), ("main", FIRST, 1), ("new", THIRD, 3)]:
        move(folder, ref, commit)
        assert number_at(daemon, ref) == number
    assert number_at(daemon, computed) == 3  # which was main's when it was asked for
    cache_snapshot(tmp_path, REPO, GONE, version(5), is_main=False)
    assert number_at(daemon, "next") == 5
    scans = daemon.metric("tensord_scans_total")
    write(folder, {"refs/a/b": SECOND.encode()})
    assert number_at(daemon, "prod") == 2 and daemon.metric("tensord_scans_total") == scans
    assert number_at(daemon, "a/b") == 2

    (folder / "refs/main").unlink()
    assert not client(daemon).repo_exists(REPO)
    refs = client(daemon).list_repo_refs(REPO)
    assert not refs.branches and [t.name for t in refs.tags] == ["a/b", "new", "next", "prod"]
    move(folder, "main", SECOND)
    assert number_at(daemon, "main") == 2
    (folder / "refs/prod").unlink()
    assert not client(daemon).revision_exists(REPO, "prod")


@pytest.mark.parametrize("way", ["", "deep/hub/"])
def test_a_models_name_follows_a_ref_at_once(serve, tmp_path, way):
    folder = three_versions(tmp_path / way)
    write(folder / "refs", {"prod": FIRST.encode()})
    daemon, name = serve(tmp_path, "--watch=false"), way + REPO

    def number_of(model):
        return np.frombuffer(daemon.tensor(model, "w").ok(), "f4")[0]

    pinned = daemon.model(name)["pinned_id"]
    assert pinned == f"{name}@{THIRD}/model.safetensors"
    move(folder, "prod", SECOND)
    assert number_of(f"{name}@prod") == 2
    move(folder, "main", FIRST)
    assert number_of(f"{name}/model.safetensors") == 1 and number_of(pinned) == 3
    move(folder, "new", THIRD)
    assert number_of(f"{name}@new") == 3
    move(folder, "newer", THIRD)
    daemon.get(f"/models/{name}/diff?against={name}@newer").ok()
    cache_snapshot(tmp_path / way, REPO, GONE, version(5), is_main=False)
    assert number_of(f"{name}@{GONE}") == 5
    scans = daemon.metric("tensord_scans_total")
    daemon.get(f"/models/{name}@absent").error(404, "model_not_found")
    assert daemon.metric("tensord_scans_total") == scans


def test_a_name_that_fits_two_caches_is_no_pinned_id(serve, tmp_path):
    for cache in (tmp_path, tmp_path / "copy"):
        cache_snapshot(cache, REPO, FIRST, PLAIN)
    daemon = serve(tmp_path)
    pinned = [daemon.model(id).get("pinned_id") for id in sorted(daemon.models())]
    assert pinned == [None, f"copy/{REPO}@{FIRST}/model.safetensors"]


def test_a_reader_gets_one_whole_version_while_main_moves(serve, tmp_path):
    folder = three_versions(tmp_path)
    write(folder / "refs", {"v1": FIRST.encode()})
    daemon, stop = serve(tmp_path), threading.Event()

    def publish():
        for number in range(4, 400):
            cache_snapshot(tmp_path, REPO, f"{number:a>40}", version(number), is_main=False)
            move(folder, "main", f"{number:a>40}")
            if stop.wait(0.005):
                return

    publisher = threading.Thread(target=publish)
    publisher.start()
    seen = set()
    try:
        while len(seen) < 15 and publisher.is_alive():
            sha = daemon.get(f"/hf/api/models/{REPO}").json()["sha"]
            number = daemon.get(f"/hf/{REPO}/resolve/{sha}/config.json").json()["version"]
            assert number_at(daemon, sha) == number and number_at(daemon, "v1") == 1
            seen.add(number)
    finally:
        stop.set()
        publisher.join()
    assert len(seen) > 1


def test_a_clients_unfinished_copy_does_not_stand_in_for_a_computed_revision(serve, tmp_path):
    write(three_versions(tmp_path), {"refs/v1": FIRST.encode()})
    daemon = serve(tmp_path)
    api = client(daemon)
    api.hf_hub_download(REPO, "model.safetensors", revision="v1:f16", cache_dir=tmp_path)
    daemon.rescan()
    folder = api.snapshot_download(REPO, revision="v1:f16", cache_dir=tmp_path)
    assert contents(folder).keys() == PLAIN.keys()
    assert [tag.name for tag in api.list_repo_refs(REPO).tags] == ["v1"]
    assert number_at(daemon, "main") == 3


def test_a_blob_that_snapshots_share_is_read_once(serve, tmp_path):
    large = save({f"layer.{i}.weight": np.ones(1) for i in range(5000)}, {"note": "kept"})
    for number in range(100):
        files = {"model.safetensors": large, "config.json": b"%d" % number}
        folder = cache_snapshot(tmp_path, REPO, f"{number:a>40}", files)
    daemon = serve(tmp_path)
    assert len(daemon.models()) == 100 and daemon.bytes_read() < 10 * len(large)

    # The link through which it was read may go.
    before = daemon.bytes_read()
    shutil.rmtree(folder / "snapshots" / f"{99:a>40}")
    cache_snapshot(tmp_path, REPO, FIRST, files)
    daemon.rescan()
    assert len(daemon.models()) == 100 and daemon.bytes_read() - before < len(large)
    assert b"kept" in daemon.get(f"/models/{REPO}/metadata").ok()


def test_a_shared_index_belongs_to_each_snapshot(serve, tmp_path):
    index = json.dumps({"weight_map": {"w": "s.safetensors"}}).encode()
    for number, commit in [(1, FIRST), (2, SECOND)]:
        files = {"model.safetensors.index.json": index, "s.safetensors": weights(number)}
        folder = cache_snapshot(tmp_path, REPO, commit, files)
    daemon = serve(tmp_path)
    daemon.models()
    shutil.rmtree(folder / "snapshots" / SECOND)
    assert daemon.get(f"/hf/{REPO}/resolve/{FIRST}/model.safetensors.index.json").ok() == index


def test_a_command_given_a_repos_folder_takes_main(tmp_path):
    out = tmp_path / "out.safetensors"
    assert tensord("convert", three_versions(tmp_path / "hub"), out).returncode == 0
    assert load(out.read_bytes())["w"][0] == 3


def test_an_adapters_base_may_be_at_a_ref(serve, tmp_path):
    factors = loras.pair(Q.removesuffix(".weight"), 64, 64)
    folder = tmp_path / "models--acme--m"
    for seed, commit in enumerate([FIRST, SECOND]):
        loras.write_base(folder / "snapshots" / commit, llama(seed))
    write(folder / "refs", {"main": SECOND.encode(), "v1": FIRST.encode()})
    for name, revision in {"a": "v1", "b": "refs/tags/v1:f16", "c": "v9"}.items():
        loras.write_peft(tmp_path / name, factors, base_model_name_or_path=REPO, revision=revision)
    daemon = serve(tmp_path, "--watch=false")

    def merged(name):
        return daemon.get(f"/hf/{name}/resolve/merged/model.safetensors")

    old, new = (loras.applied(llama(seed)[Q], factors, 1.5) for seed in (0, 1))
    np.testing.assert_array_equal(load(merged("a").ok())[Q], old, strict=True)
    np.testing.assert_array_equal(load(merged("b").ok())[Q], old.astype("f2"), strict=True)
    assert "not served at the revision 'v9'" in merged("c").error(404, "model_not_found")
    move(folder, "v1", SECOND)
    np.testing.assert_array_equal(load(merged("a").ok())[Q], new)
    move(folder, "v9", FIRST)
    np.testing.assert_array_equal(load(merged("c").ok())[Q], old)


def test_a_ggufs_revision_outranks_a_ref_of_its_name(serve, tmp_path):
    folder = tmp_path / "models--acme--m"
    for seed, commit in enumerate([FIRST, SECOND]):
        write_llama(folder / "snapshots" / commit / "m-Q8_0.gguf", original=llama(seed))
    write(folder / "refs", {"main": SECOND.encode(), "f32-Q8_0": FIRST.encode()})
    daemon = serve(tmp_path)
    for revision, seed in [("f32-Q8_0", 1), (f"{FIRST}:f32", 0)]:
        sha = client(daemon).model_info(REPO, revision=revision).sha
        assert_holds(daemon.get(f"/hf/{REPO}/resolve/{sha}/model.safetensors").ok(), llama(seed))
