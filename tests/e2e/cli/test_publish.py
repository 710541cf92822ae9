"""tensord publish: what it takes, what it refuses, and the store that it makes."""

import hashlib
import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from huggingface_hub.utils import HFValidationError, validate_repo_id
from safetensors.numpy import save

from support.daemon import BINARY, environment, is_sanitized, tensord
from support.files import Raw, write_safetensors
from support.hub import EMBEDDER, PIPELINE, PLAIN, client, contents, weights, write
from support.programs import run
from support.store import FOLDER, REPO, assert_tidy, publish, read

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SHARDED = {
    "config.json": b'{"limit": Infinity}',
    "model.safetensors.index.json": json.dumps(
        {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    ).encode(),
    SHARDS[0]: save({"a": np.ones(9, np.float32)}),
    SHARDS[1]: save({"b": np.zeros(9, np.float32)}),
}
ADAPTER = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": weights(5)}
PARTS = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDIMScheduler"]}
NAMED_PIPELINE = PIPELINE | {"model_index.json": json.dumps(PARTS | {"vae": [None, None]}).encode()}
NESTED = {"config.json": b"{}", "fp16/model.safetensors": weights()}
V2 = PLAIN | {"model.safetensors": weights(1)}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "new" / "store"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", PLAIN)


def without(files, *starts):
    return {name: data for name, data in files.items() if not name.startswith(starts)}


def refusal(status, source, store, *options, repo=REPO):
    result = tensord("publish", source, store, *options, "--", repo)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert not store.exists()
    return result.stderr


def blob_of(store, commit, name):
    return (store / FOLDER / "snapshots" / commit / name).resolve()


# ---- What is published ----


@pytest.mark.parametrize(
    "files",
    [PLAIN, SHARDED, EMBEDDER, NAMED_PIPELINE, ADAPTER, NESTED],
    ids=["plain", "sharded", "embedder", "pipeline", "adapter", "nested"],
)
def test_the_client_reads_the_store_offline(tmp_path, store, files):
    commit = publish(write(tmp_path / "source", files), store, "--tag", "v1")
    moved = store.rename(tmp_path / "moved")
    assert read(moved) == read(moved, "v1") == read(moved, commit) == files
    assert_tidy(moved)


def test_it_takes_what_the_daemon_offers_and_names_the_rest(serve, tmp_path, store):
    rest = [".env", "notes.docx", "runs/cut.safetensors", "1_Pooling/photo.png"]
    rest += ["pytorch_model.bin.index.json"]
    files = EMBEDDER | dict.fromkeys(rest, b"x") | {rest[-1]: b'{"weight_map": {"w": "a.bin"}}'}
    source = write(tmp_path / "source", files)
    said = tensord("publish", source, store, REPO).stderr
    assert sorted(read(store)) == sorted(client(serve(source)).list_repo_files("source"))
    left_out = ".env, 1_Pooling/photo.png, notes.docx, pytorch_model.bin.index.json, runs/\n"
    assert f"leaving out what is not part of the repo: {left_out}" in said


def test_a_file_stands_for_its_model_and_side_files(tmp_path):
    source = write(
        tmp_path,
        SHARDED | {"other.safetensors": weights(), "cut.gguf": b"GGUF", "a.gguf.part": b""},
    )
    publish(source / SHARDS[1], source / "store")
    assert read(source / "store") == SHARDED


def test_blobs_have_the_names_that_git_gives(tmp_path, store):
    large = b"word\n" * (11 << 18)
    source = write(tmp_path / "source", PLAIN | {"merges.txt": b"", "vocab.txt": large})
    commit = publish(source, store)
    names = {name: blob_of(store, commit, name).name for name in sorted(contents(source))}
    for name in ("config.json", "merges.txt"):
        assert names[name] == run("git", "hash-object", source / name).stdout.strip()
    for name in ("model.safetensors", "vocab.txt"):
        assert names[name] == hashlib.sha256((source / name).read_bytes()).hexdigest()
    listing = "".join(f"{name}\0{blob}\0" for name, blob in names.items())
    assert commit == hashlib.sha256(listing.encode()).hexdigest()[:40]


def test_a_real_model_keeps_the_hubs_names(hub_file, store):
    names = ["config.json", "tokenizer.json", "model.safetensors"]
    paths = [hub_file("sentence-transformers/all-MiniLM-L6-v2", name) for name in names]
    commit = publish(paths[0].parent, store)
    for path in paths:
        assert blob_of(store, commit, path.name).name == path.readlink().name
    shutil.rmtree(store)


def test_each_content_is_stored_once(tmp_path, store):
    first = publish(write(tmp_path / "a", PLAIN | {"tokenizer.json": b"{}"}), store)
    before = blob_of(store, first, "config.json").stat()
    second = publish(write(tmp_path / "b", V2), store)
    after = blob_of(store, second, "config.json").stat()
    assert (before.st_ino, before.st_ctime_ns) == (after.st_ino, after.st_ctime_ns)
    assert len(os.listdir(store / FOLDER / "blobs")) == 3


def test_the_same_files_are_the_same_version(tmp_path, source, store):
    commit = publish(source, store)
    inode = (store / FOLDER / "snapshots" / commit).stat().st_ino
    again = tensord("publish", write(tmp_path / "copy", PLAIN), store, REPO)
    assert again.stdout == commit + "\n" and "copied" not in again.stderr
    assert "acme/llama@main was this version already" in again.stderr
    assert [path.stat().st_ino for path in (store / FOLDER / "snapshots").iterdir()] == [inode]


def test_refs_move_and_a_snapshot_rolls_back(tmp_path, source, store):
    first = publish(source, store, "--tag", "v1", "--tag", "prod", "--tag", "v1")
    said = tensord("publish", write(tmp_path / "b", V2), store, REPO, "--tag=prod", "--tag=v2")
    assert said.stderr.splitlines()[-3:] == [
        f"tensord: acme/llama@prod has moved from {first}",
        "tensord: acme/llama@v2 is new",
        f"tensord: acme/llama@main has moved from {first}",
    ]
    assert [read(store, ref) for ref in ("v1", "v2", "prod", "main")] == [PLAIN, V2, V2, V2]
    assert publish(store / FOLDER / "snapshots" / first, store, "--tag", "prod") == first
    assert [read(store, ref) for ref in ("v1", "v2", "prod", "main")] == [PLAIN, V2, PLAIN, PLAIN]
    assert_tidy(store)


def test_the_client_removes_an_old_version(tmp_path, source, store):
    first = publish(source, store, "--tag", "v1")
    publish(write(tmp_path / "b", V2), store)
    scan_cache_dir(store).delete_revisions(first).execute()
    assert (read(store, "v1"), read(store)) == (None, V2)
    assert_tidy(store)


def test_it_joins_a_cache_that_the_client_has_filled(serve, tmp_path, source, store):
    endpoint = serve(f"{REPO}={source}").url + "/hf"
    old = hf_hub_download(REPO, "model.safetensors", cache_dir=store, endpoint=endpoint)
    publish(write(tmp_path / "b", V2), store)
    assert read(store) == V2 and contents(os.path.dirname(old))["model.safetensors"] == weights()
    assert not scan_cache_dir(store).warnings


def test_a_later_edit_of_the_source_changes_nothing(source, store):
    publish(source, store)
    for name in PLAIN:
        with (source / name).open("r+b") as file:
            file.write(b"!!")
    assert read(store) == PLAIN


# ---- A damaged store ----


@pytest.mark.parametrize("damage", [b"", weights(7)], ids=["cut", "same size"])
def test_a_damaged_blob_is_replaced(tmp_path, source, store, damage):
    first = publish(source, store)
    blob = blob_of(store, first, "model.safetensors")
    blob.unlink()
    blob.write_bytes(damage)
    result = tensord("publish", write(tmp_path / "b", PLAIN | {"README.md": b"hi"}), store, REPO)
    assert "copy of model.safetensors is damaged, and is replaced" in result.stderr
    assert read(store, first) == PLAIN
    assert_tidy(store)


def test_a_damaged_snapshot_is_no_source(tmp_path, source, store):
    commit = publish(source, store)
    blob = blob_of(store, commit, "model.safetensors")
    blob.unlink()
    blob.write_bytes(weights(7))
    said = refusal(1, store / FOLDER / "snapshots" / commit, tmp_path / "other")
    assert "model.safetensors is damaged or was edited" in said


@pytest.mark.parametrize("damage", ["lost link", "lost blob", "replaced", "added"])
def test_publishing_again_restores_a_snapshot(source, store, damage):
    commit = publish(source, store)
    link = store / FOLDER / "snapshots" / commit / "config.json"
    if damage != "added":
        (link.resolve() if damage == "lost blob" else link).unlink()
    if not damage.startswith("lost"):
        link.with_name("vocab.json" if damage == "added" else link.name).write_text("[]")
    assert publish(source, store) == commit and read(store) == PLAIN
    assert_tidy(store)


# ---- What is refused ----

BROKEN = {
    "cut": (PLAIN | {"model.safetensors": weights()[:-1]}, "truncated"),
    "missing shard": (without(SHARDED, SHARDS[1]), f"{SHARDS[1]} is missing"),
    "no shard": (without(SHARDED, *SHARDS), f"{SHARDS[0]} is missing"),
    "other weights cut": (PLAIN | {"extra/b.safetensors": weights()[:99]}, "extra/b.safetensors"),
    "cut json": (PLAIN | {"tokenizer.json": b'{"a": {}'}, "tokenizer.json is not valid JSON"),
    "empty json": (PLAIN | {"config.json": b""}, "config.json is not valid JSON"),
    "download": (PLAIN | {"tokenizer.json.part": b"{"}, "still being copied"),
    "rsync": (PLAIN | {".b.safetensors.Ab3dE9": b""}, "still being copied"),
    "no part": (without(NAMED_PIPELINE, "scheduler"), "the part scheduler, whose files"),
    "no weights in a part": (
        without(NAMED_PIPELINE, "unet/diff") | {"vae/model.safetensors": weights()},
        "the part unet, whose files",
    ),
    "no weights in any part": (without(PIPELINE, "unet/diff"), "has no weights"),
    "no model": ({"config.json": b"{}"}, "holds no tensors"),
    "a shelf": ({"a/model.safetensors": weights(), "b/m.safetensors": weights()}, "source/a\n"),
    "nan": ({"m.safetensors": save({"w": np.float32([1, np.nan])})}, "w: 1 NaN, the first at [1]"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_source_publishes_nothing(tmp_path, store, case):
    files, cause = BROKEN[case]
    said = refusal(1, write(tmp_path / "source", files), store)
    assert cause in said and "nothing was published" in said


def test_a_zip_that_fails_its_checksum_publishes_nothing(tmp_path, store):
    np.savez(tmp_path / "m.npz", w=np.full(99, 7, np.uint8))
    (tmp_path / "m.npz").write_bytes(
        (tmp_path / "m.npz").read_bytes().replace(b"\7" * 9, b"\6" * 9)
    )
    assert "cannot be read in full" in refusal(1, tmp_path / "m.npz", store, "--allow-nonfinite")


def test_unusual_values_can_be_published(tmp_path, store):
    large = write(tmp_path / "a", {"m.safetensors": save({"step": np.float32([70_000])})})
    publish(large, store)
    mask = write(tmp_path / "b", {"m.safetensors": save({"mask": np.float32([-np.inf])})})
    assert "add --allow-nonfinite" in refusal(1, mask, tmp_path / "other")
    publish(mask, store, "--allow-nonfinite")
    assert read(store) == contents(mask)


@pytest.mark.parametrize("name", PLAIN)
def test_a_file_that_is_open_for_writing_publishes_nothing(source, store, name):
    with (source / name).open("r+b"):
        assert f"{name} is being written" in refusal(1, source, store)


@pytest.mark.parametrize("name", ["tokenizer.json", "b.safetensors"])
def test_a_link_is_followed_only_where_allowed(tmp_path, source, store, name):
    content = b"[]" if name.endswith("json") else weights(1)
    (source / name).symlink_to(tmp_path / "outside" / name)
    assert "leads nowhere" in refusal(1, source, store)
    write(tmp_path / "outside", {name: content})
    assert "--allow-links-to" in refusal(1, source, store)
    publish(source, store, "--allow-links-to", tmp_path / "outside")
    shutil.rmtree(tmp_path / "outside")
    assert read(store) == PLAIN | {name: content}


def test_the_store_cannot_lie_in_the_source(tmp_path, source):
    (tmp_path / "link").symlink_to(source)
    for store in (source / "a" / "b", tmp_path / "link" / "a"):
        assert "lies within the source" in refusal(2, source, store)


def test_wrong_paths_are_named(tmp_path, source, store):
    assert "cannot read" in refusal(2, tmp_path / "absent", store)
    (tmp_path / "file").touch()
    assert "cannot make the directory" in refusal(1, source, tmp_path / "file" / "store")
    assert "SOURCE STORE ORG/NAME" in tensord("publish", source, store).stderr


BAD_NAMES = ["a/b/c", "../x", "a/..", "/a", "a/", "a--b/c", "a/b--c", "a-/b", "a/-b", "a/.b"]
BAD_NAMES += ["a/b.", "a/b..c", "a/b.git", "a/é", "a/b c", "a/b@v1", "a/b\n", "a/" + "x" * 97]


def test_repo_names_are_those_that_the_client_takes(source, store):
    for name in BAD_NAMES:
        with pytest.raises(HFValidationError):
            validate_repo_id(name)
    for name in [*BAD_NAMES, "llama", "datasets/x", "api/x"]:
        assert "cannot name a repo" in refusal(2, source, store, repo=name)
    good = {"_a/B-1.5_", "1/2", "x" * 96 + "/" + "y" * 96}
    for name in good:
        validate_repo_id(name)
        assert tensord("publish", source, store, name).returncode == 0
    assert {repo.repo_id for repo in scan_cache_dir(store).repos} == good


def test_tags_cannot_be_taken_for_anything_else(source, store):
    bad = ["", ".", "..", "../main", "a/b", ".v1", "-v", "a--b", "v 1", "v@1", "x" * 97, "main"]
    bad += ["f32", "f16", "bf16", "merged", "bf16-Q4_K_M", "v1:bf16", "v.tmp", "0" * 40, "aB" * 20]
    for tag in bad:
        assert "tag" in refusal(2, source, store, "--tag", "v1", "--tag", tag)
    good = ["v1.0-rc_1", "20260101", "a1b2c3d", "bf16x", "v1-bf16", "main-2", "g" * 40]
    publish(source, store, *(f"--tag={tag}" for tag in good))
    assert [read(store, tag) for tag in good] == [PLAIN] * len(good)


# ---- Modes, memory and the terminal ----


@pytest.mark.parametrize(("top", "folders"), [(0o750, 0o755), (0o777, 0o755), (0o2770, 0o2775)])
def test_the_stores_directory_alone_decides_who_reads(tmp_path, store, top, folders):
    source = write(tmp_path / "source", EMBEDDER)
    (source / "model.safetensors").chmod(0o600)
    store.mkdir(parents=True)
    store.chmod(top)
    run(BINARY, "publish", source, store, REPO, umask=0o077, env=environment())
    modes = {path.stat().st_mode & 0o7777 for path in store.rglob("*")}
    assert modes == {folders, folders & 0o666, 0o444}
    assert store.stat().st_mode & 0o7777 == top


def test_a_new_store_follows_the_umask(source, store):
    run(BINARY, "publish", source, store, REPO, umask=0o077, env=environment())
    assert store.stat().st_mode & 0o777 == 0o700


def test_a_large_model_shows_a_bar_and_takes_little_memory(tmp_path, store):
    size = 256 << 20
    write_safetensors(tmp_path / "source" / "m.safetensors", {"w": Raw("U8", [size], size)})
    # A child of this process would start with its peak.
    peak = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2][2])"
    command = [BINARY, "publish", tmp_path / "source", store, REPO, "--workers=2"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", peak, *command],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=theirs,
    ) as process:
        os.close(theirs)
        shown = b""
        while b"@main is new" not in shown:
            shown += os.read(ours, 4096)
        _, kilobytes = process.stdout.read().split()
    os.close(ours)
    shutil.rmtree(store)
    assert b" of 0.27 GB" in shown and b"MB/s\033[Ktensord" not in shown
    assert is_sanitized() or int(kilobytes) * 1024 < size / 4
