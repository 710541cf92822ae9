"""The Hub protocol, as huggingface_hub speaks it."""

import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import HfApi, HfFileSystem, errors, hf_hub_url
from safetensors.numpy import save

from support.daemon import Daemon
from support.files import Raw, write_gguf
from support.hub import (
    EMBEDDER,
    PIPELINE,
    PLAIN,
    cache_snapshot,
    client,
    client_environment,
    contents,
    rewrite,
    weights,
    write,
)

COMMIT, OLDER = "a" * 40, "b" * 40


PRIVATE = {
    ".env": b"secret",
    ".git/config.json": b"secret",
    "1_Pooling/.config.json": b"secret",
    "notes.txt": b"secret",
    "page.jinja": b"secret",
    "runs/log.json": b"secret",
    "train.py": b"secret",
}
REPOS = {"acme/embedder": EMBEDDER, "painter": PIPELINE, "cached/embedder": EMBEDDER}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    served = root / "served"
    write(served / "acme/embedder", EMBEDDER | PRIVATE)
    write(served / "acme/other", PLAIN)
    write(served / "painter", PIPELINE)
    write(served / "too/deep/down", PLAIN)
    write(served / "configs", {"config.json": b"{}"})
    write(root / "outside", PLAIN)
    (served / "acme/embedder/vocab.json").symlink_to(root / "outside/config.json")
    (served / "acme/embedder/spare.safetensors").symlink_to(root / "outside/model.safetensors")
    (served / "acme/embedder/linked").symlink_to(root / "outside")
    (served / "acme/embedder/loop").symlink_to(served)
    cache_snapshot(served / "caches/hub", "cached/embedder", COMMIT, EMBEDDER)
    cache_snapshot(served / "caches/hub", "cached/pinned", OLDER, PLAIN, is_main=False)
    with Daemon(served) as running:
        yield running


@pytest.mark.parametrize("repo", REPOS)
def test_a_snapshot_is_the_repo_and_nothing_private(daemon, tmp_path, repo):
    api = client(daemon)
    assert contents(api.snapshot_download(repo, cache_dir=tmp_path / "cache")) == REPOS[repo]
    api.snapshot_download(repo, cache_dir=tmp_path / "unused", local_dir=tmp_path / "local")
    assert contents(tmp_path / "local") == REPOS[repo]
    assert api.list_repo_files(repo) == sorted(REPOS[repo])


def test_single_files_and_patterns(daemon, tmp_path):
    api = client(daemon)
    path = api.hf_hub_download("painter", "config.json", subfolder="unet", cache_dir=tmp_path)
    assert Path(path).read_bytes() == b"{}"
    folder = api.snapshot_download("acme/embedder", allow_patterns="*.json", cache_dir=tmp_path)
    assert contents(folder) == {k: v for k, v in EMBEDDER.items() if k.endswith(".json")}


def test_the_hf_command_with_a_token(serve, tmp_path):
    write(tmp_path, {"token": b"a-long-enough-token\n"})
    daemon = serve(write(tmp_path / "llama", PLAIN), "--token-file", tmp_path / "token")
    env = client_environment(daemon, tmp_path / "home") | {"HF_TOKEN": "a-long-enough-token"}
    command = [Path(sys.executable).with_name("hf"), "download", "llama", "--local-dir", "out"]
    subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=120)
    assert contents(tmp_path / "out") == PLAIN

    for token in [False, "wrong"]:
        with pytest.raises(errors.HfHubHTTPError, match="(?i)bearer") as caught:
            client(daemon, token).hf_hub_download("llama", "config.json", cache_dir=tmp_path / "c")
        assert caught.value.response.status_code == 401
    for method, path in [("GET", "nowhere"), ("POST", "llama/paths-info/main")]:
        daemon.request(method, f"/hf/api/models/{path}").error(401, "unauthorized")


def test_listings(daemon):
    api, repo = client(daemon), "acme/embedder"
    info = api.model_info(repo, files_metadata=True)
    assert info.id == repo and re.fullmatch("[0-9a-f]{40}", info.sha)
    assert {s.rfilename: s.size for s in info.siblings} == {k: len(v) for k, v in EMBEDDER.items()}
    assert api.model_info(repo, revision=info.sha, expand=["sha", "siblings"]).sha == info.sha
    assert [commit.commit_id for commit in api.list_repo_commits(repo)] == [info.sha]
    api.auth_check(repo)
    needed_by_old_clients = {"private", "downloads", "likes", "tags"}
    assert needed_by_old_clients <= daemon.get(f"/hf/api/models/{repo}").json().keys()

    def tree(*args, **options):
        return [(type(e).__name__, e.path) for e in api.list_repo_tree(repo, *args, **options)]

    assert [path for _, path in tree()] == sorted({name.split("/")[0] for name in EMBEDDER})
    assert tree("extras") == tree("extras/") == [("RepoFolder", "extras/deep")]
    assert tree("extras", recursive=True)[1:] == [("RepoFile", "extras/deep/é #1.safetensors")]
    for absent in ["extra", "config.json", "runs", ".git", "linked"]:
        with pytest.raises(errors.EntryNotFoundError):
            tree(absent)

    asked = ["2_Dense", "additional_chat_templates/tool use+.jinja", "notes.txt"]
    folder, file = api.get_paths_info(repo, asked, expand=True)
    assert (folder.path, file.path, file.size) == (*asked[:2], len(b"{{ tools }}"))
    assert file.last_commit.oid == info.sha and file.last_commit.date == info.last_modified

    for branch in api.list_repo_refs(repo, include_pull_requests=True).branches:
        for name in [branch.name, branch.ref, branch.target_commit]:
            assert api.model_info(repo, revision=name).sha == branch.target_commit


def test_what_exists(daemon):
    api = client(daemon)
    assert all(api.repo_exists(repo) for repo in [*REPOS, "painter/unet"])
    assert not any(api.repo_exists(r) for r in ["acme", "configs", "too/deep", "acme/nothing"])
    assert api.revision_exists("painter", "main")
    for revision in ["dev", "0" * 40, "refs/pr/1", "main/x", COMMIT]:
        assert not api.revision_exists("painter", revision)
    assert api.file_exists("acme/embedder", "merges.txt")
    assert not any(api.file_exists("acme/embedder", name) for name in [*PRIVATE, "2_Dense"])


def test_errors_say_what_is_missing(daemon):
    sha = client(daemon).model_info("acme/other").sha
    for path, code, commit, hint in [
        ("acme/otter/resolve/main/config.json", "RepoNotFound", None, "'acme/other'"),
        ("api/models/pointer/tree/main", "RepoNotFound", None, "'painter'"),
        ("acme/other/resolve/fp16/config.json", "RevisionNotFound", None, "f16"),
        ("acme/other/resolve/main/config.jsn", "EntryNotFound", sha, "'config.json'"),
        ("acme/other/resolve/main/%0D%0AX-Forged:%201", "EntryNotFound", sha, "%0D%0A"),
        ("api/models/acme/other/discussions", None, None, "only downloads"),
        ("too/deep/down/resolve/main/config.json", None, None, "org/name"),
    ]:
        answer = daemon.request("HEAD", f"/hf/{path}")
        got = answer.status, answer.headers["X-Error-Code"], answer.headers["X-Repo-Commit"]
        assert got == (404, code, commit), path
        assert hint in answer.headers["X-Error-Message"] and "X-Forged" not in answer.headers
    target = "/hf/api/models/acme/other/paths-info/main"
    for body in [b'{"paths": [1]}', b'{"paths": ["a"', b"{}", b'["a"]', b"paths=%zz"]:
        daemon.request("POST", target, body=body).error(400, "bad_request")


def test_an_old_client_gets_errors_as_text(daemon):
    answer = daemon.get("/hf/api/models/nothing", {"User-Agent": "unknown/None; hf_hub/0.23.5"})
    assert json.loads(answer.body) == {"error": answer.headers["X-Error-Message"]}


@pytest.mark.parametrize(
    "path",
    [
        "../other/config.json",
        "%2E%2E%2Fother%2Fconfig.json",
        "1_Pooling/../config.json",
        "/config.json",
        "config.json%00",
        "vocab.json",
        "spare.safetensors",
        "linked/config.json",
        "loop/acme/other/config.json",
    ],
)
def test_no_path_leaves_the_repo(daemon, path):
    daemon.get(f"/hf/acme/embedder/resolve/main/{path}").error(404, "file_not_found")


def test_ranges_conditions_and_unknown_parameters(daemon):
    url, data = "/hf/acme/other/resolve/main/model.safetensors", PLAIN["model.safetensors"]
    whole = daemon.get(url, download="true", range="0-1")
    assert whole.ok() == data
    etag = whole.headers["ETag"]
    assert not re.fullmatch('"[0-9a-f]{64}"', etag)  # which would claim to be the SHA-256
    part = daemon.get(url, {"Range": "bytes=100-99999999", "If-Range": etag})
    assert (part.status, part.body) == (206, data[100:])
    assert part.headers["X-Repo-Commit"] == whole.headers["X-Repo-Commit"]
    assert daemon.get(url, {"If-None-Match": etag}).status == 304


def test_safetensors_metadata(daemon):
    metadata = client(daemon).get_safetensors_metadata("acme/other")
    assert metadata.parameter_count == {"F32": 50_000, "I64": 3}


def test_the_file_system(daemon):
    fs = HfFileSystem(endpoint=daemon.url + "/hf", token=False)
    assert fs.ls("acme/embedder/2_Dense", detail=False) == [
        "acme/embedder/2_Dense/config.json",
        "acme/embedder/2_Dense/model.safetensors",
    ]
    assert sorted(fs.glob("acme/embedder/**/*.safetensors")) == sorted(
        f"acme/embedder/{name}" for name in EMBEDDER if name.endswith(".safetensors")
    )
    with fs.open("acme/embedder/model.safetensors", block_size=1000) as file:
        file.seek(-5000, os.SEEK_END)
        assert file.read(3000) == EMBEDDER["model.safetensors"][-5000:-2000]
    assert json.loads(fs.read_text("acme/other@bf16/config.json"))["dtype"] == "bfloat16"
    assert fs.info("acme/embedder/README.md", refresh=True)["size"] == len(b"# Embedder")
    assert not fs.exists("acme/embedder/notes.txt")


def test_the_commits_of_a_cache_can_be_pinned(daemon, tmp_path):
    api = client(daemon)
    for repo, commit, files in [
        ("cached/embedder", COMMIT, EMBEDDER),
        ("cached/pinned", OLDER, PLAIN),
    ]:
        assert contents(api.snapshot_download(repo, revision=commit, cache_dir=tmp_path)) == files
    with pytest.raises(errors.RepositoryNotFoundError, match=f"ask for revision {OLDER}"):
        api.model_info("cached/pinned")
    # The Hub may well have this file at this commit.
    with pytest.raises(errors.EntryNotFoundError):
        api.hf_hub_download("cached/pinned", "vocab.json", revision=OLDER, cache_dir=tmp_path)
    assert not list(tmp_path.glob("*/.no_exist"))


def test_names(serve, tmp_path):
    def repo(path):
        return write(tmp_path / path, PLAIN | {"README.md": path.encode()})

    for path in ["first/both/x", "disk2/both/x", "disk2/twin/x", "disk3/twin/x", "disk2/deep/x"]:
        repo(path)
    for path in ["first/a", "first/a/refs", "first/resolve/resolve", "disk2/llama"]:
        repo(path)
    hidden = write(tmp_path / "file", {".spare.safetensors": weights()}) / ".spare.safetensors"
    daemon = serve(
        tmp_path / "first",
        f"acme={tmp_path / 'disk2'}",
        tmp_path / "disk3",
        repo("itself"),
        f"my/name={repo('named')}",
        repo("file") / "model.safetensors",
        hidden,
    )
    api = client(daemon)
    for name, path in {
        "both/x": "first/both/x",
        "deep/x": "disk2/deep/x",
        "acme/llama": "disk2/llama",
        "a/refs": "first/a/refs",
        "resolve/resolve": "first/resolve/resolve",
        "itself": "itself",
        "my/name": "named",
        "file": "file",
    }.items():
        assert api.list_repo_files(name) == ["README.md", *PLAIN]
        assert api.model_info(name).id == name
        assert daemon.get(f"/hf/{name}/resolve/main/README.md").ok() == path.encode()
    assert not api.repo_exists("llama")
    daemon.get("/hf/api/models/twin/x").error(409, "ambiguous_alias")


def test_broken_main_weights_fail_the_repo(serve, tmp_path):
    shards = {f"model-0000{n}-of-00002.safetensors": save({f"w{n}": np.ones(1)}) for n in [1, 2]}
    first, second = ({name: data} for name, data in shards.items())
    write(tmp_path / "m/sharded", first | {"config.json": b"{}"})
    write(tmp_path / "m/painter", PIPELINE | {"vae/diffusion_pytorch_model.safetensors": b""})
    write(tmp_path / "m/embedder", EMBEDDER | {"2_Dense/model.safetensors": b""})
    write(tmp_path / "m/spare", EMBEDDER | {"pytorch_model.bin": b"", "onnx/model.onnx": b""})
    write(tmp_path / "m/quants", {"a.gguf": b"", "b.gguf": b""})
    daemon = serve(tmp_path / "m", "--watch=false")
    for repo, cause in [
        ("sharded", "00002-of-00002"),
        ("painter", "vae/"),
        ("embedder", "2_Dense/"),
        ("quants", ".gguf"),
    ]:
        for path in [f"api/models/{repo}", f"{repo}/resolve/main/config.json"]:
            answer = daemon.get(f"/hf/{path}")
            assert cause in answer.error(422, "invalid_model")
            assert cause in answer.headers["X-Error-Message"]
    api = client(daemon)
    with pytest.raises(errors.LocalEntryNotFoundError, match="00002-of-00002"):
        api.snapshot_download("sharded", cache_dir=tmp_path / "cache")
    assert api.list_repo_files("spare") == sorted(EMBEDDER)

    write(tmp_path / "m/sharded", second)
    write_gguf(tmp_path / "m/quants/b.gguf", {"w": Raw("I8", (1,), b"w")})
    assert api.list_repo_files("sharded") == ["config.json", *shards]
    assert api.list_repo_files("quants") == ["b.gguf"]


def test_a_change_reaches_a_client_with_a_warm_cache_at_once(serve, tmp_path):
    repo = write(tmp_path / "served/repo", EMBEDDER)
    api, cache = client(serve(repo.parent, "--watch=false")), tmp_path / "cache"
    api.snapshot_download("repo", cache_dir=cache)
    api.snapshot_download("repo", local_dir=tmp_path / "local", cache_dir=tmp_path / "unused")
    with pytest.raises(errors.EntryNotFoundError):
        api.hf_hub_download("repo", "vocab.txt", cache_dir=cache)

    for change, new_blobs in [
        (lambda: rewrite(repo / "model.safetensors", weights(9)), 1),
        (lambda: rewrite(repo / "1_Pooling/config.json", b"{}".ljust(34)), 1),
        (lambda: write(repo, {"vocab.txt": b"[PAD]"}), 1),
        (lambda: write(repo, {"3_New/config.json": b"{}"}), 1),
        (lambda: (repo / "2_Dense/config.json").unlink(), 0),
    ]:
        old, blobs = api.model_info("repo").sha, len(list(cache.glob("*/blobs/*")))
        change()
        assert not api.revision_exists("repo", old)
        assert contents(api.snapshot_download("repo", cache_dir=cache)) == contents(repo)
        assert len(list(cache.glob("*/blobs/*"))) == blobs + new_blobs
    api.snapshot_download("repo", local_dir=tmp_path / "local", cache_dir=tmp_path / "unused")
    assert contents(repo).items() <= contents(tmp_path / "local").items()


def test_a_cache_whose_main_moves(serve, tmp_path):
    newer = PLAIN | {"model.safetensors": weights(1)}
    cache_snapshot(tmp_path / "hub", "org/name", OLDER, PLAIN)
    cache_snapshot(tmp_path / "hub", "org/name", COMMIT, newer, is_main=False)
    api = client(serve(f"hf={tmp_path / 'hub'}", "--watch=false"))
    assert contents(api.snapshot_download("org/name", cache_dir=tmp_path / "cache")) == PLAIN
    rewrite(tmp_path / "hub/models--org--name/refs/main", COMMIT.encode())
    assert contents(api.snapshot_download("org/name", cache_dir=tmp_path / "cache")) == newer


def tree_of(cache):
    """Each link's target, and each file's content."""
    paths = [p for part in ["refs", "snapshots", "blobs"] for p in cache.glob(f"*/{part}/**/*")]
    return {p: p.readlink() if p.is_symlink() else p.is_dir() or p.read_bytes() for p in paths}


@pytest.mark.parametrize("served", ["{}", f"org/name={{}}/models--org--name/snapshots/{COMMIT}"])
def test_a_client_that_shares_the_served_cache_leaves_it_unchanged(serve, tmp_path, served):
    cache_snapshot(tmp_path, "org/name", OLDER, PLAIN)
    cache_snapshot(tmp_path, "org/name", COMMIT, EMBEDDER)
    api, before = client(serve(served.format(tmp_path))), tree_of(tmp_path)
    api.hf_hub_download("org/name", "config.json", cache_dir=tmp_path)
    assert contents(api.snapshot_download("org/name", cache_dir=tmp_path)) == EMBEDDER
    with pytest.raises(errors.EntryNotFoundError):
        api.hf_hub_download("org/name", "vocab.json", cache_dir=tmp_path)
    assert tree_of(tmp_path) == before and not list(tmp_path.glob("*/.no_exist"))


def test_an_edited_snapshot_gets_a_commit_of_its_own(serve, tmp_path):
    cache_snapshot(tmp_path / "hub", "org/name", COMMIT, PLAIN)
    api, cache = client(serve(tmp_path / "hub")), tmp_path / "cache"
    api.snapshot_download("org/name", cache_dir=cache)
    time.sleep(0.02)
    rewrite(tmp_path / "hub/models--org--name/snapshots" / COMMIT / "model.safetensors", weights(1))
    copy = contents(api.snapshot_download("org/name", cache_dir=cache))
    assert copy == PLAIN | {"model.safetensors": weights(1)}


def test_a_clients_copy_in_a_served_cache_does_not_hide_its_source(serve, tmp_path):
    (tmp_path / "hub").mkdir()
    source = write(tmp_path / "models/acme/own", PLAIN)
    daemon = serve(tmp_path / "hub", tmp_path / "models")
    client(daemon).snapshot_download("acme/own", cache_dir=tmp_path / "hub")
    write(source, {"model.safetensors": weights(1)})
    daemon.rescan()
    assert daemon.get("/hf/acme/own/resolve/main/model.safetensors").ok() == weights(1)


def test_a_blob_goes_by_its_name_until_it_is_edited(serve, tmp_path):
    cache_snapshot(tmp_path, "org/name", COMMIT, PLAIN)
    daemon, url = serve(tmp_path), "/hf/org/name/resolve/main/model.safetensors"
    digest = hashlib.sha256(PLAIN["model.safetensors"]).hexdigest()
    headers = daemon.get(url).headers
    assert (headers["ETag"], headers["X-Repo-Commit"]) == (f'"{digest}"', COMMIT)
    time.sleep(0.02)  # a tick of the file system's clock
    rewrite(tmp_path / "models--org--name/blobs" / digest, weights(1))
    assert daemon.get(url, {"If-None-Match": f'"{digest}"'}).ok() == weights(1)


@pytest.mark.parametrize("revision", ["main", "f16", COMMIT])
def test_the_client_is_sent_to_a_url_that_never_gives_other_bytes(serve, tmp_path, revision):
    name = "é #1.safetensors" if revision == "main" else "model.safetensors"
    cache_snapshot(tmp_path, "org/name", COMMIT, PLAIN | {name: weights()})
    daemon = serve(tmp_path)
    url = hf_hub_url("org/name", name, revision=revision, endpoint=daemon.url + "/hf")
    pinned = client(daemon).get_hf_file_metadata(url=url).location.removeprefix(daemon.url)
    url = url.removeprefix(daemon.url)
    assert daemon.get(pinned).ok() == daemon.get(url).ok()
    assert daemon.request("HEAD", url).status == 200
    proxied = {"User-Agent": "hf_hub/0.20", "X-Forwarded-Prefix": "//a b/"}
    assert daemon.request("HEAD", url, proxied).headers["Location"] == "/a%20b" + pinned

    time.sleep(0.02)
    rewrite(tmp_path / "models--org--name/snapshots" / COMMIT / name, weights(1))
    daemon.get(pinned, {"Range": "bytes=100-"}).error(409, "model_changed")


def test_portable_replicas_agree_and_keep_lookalike_files_apart(serve, tmp_path):
    files = PLAIN | {"a/config.json": b"[1]", "b/config.json": b"[2]"}
    refs = []
    for replica in ["one", "two"]:
        for name in files:
            os.utime(write(tmp_path / replica / "repo", {name: files[name]}) / name, (1e9, 1e9))
        api = client(serve(tmp_path / replica, "--etag", "portable"))
        refs.append(api.list_repo_refs("repo"))
        assert contents(api.snapshot_download("repo", cache_dir=tmp_path / "cache")) == files
    assert refs[0] == refs[1] and len(refs[0].branches) == 4


def test_an_endpoint_without_hf_is_told_the_cure(daemon):
    api = HfApi(endpoint=daemon.url, token=False)
    for ask in (
        lambda: api.model_info("acme/other"),
        lambda: list(api.list_models()),
        lambda: api.get_hf_file_metadata(url=f"{daemon.url}/acme/other/resolve/main/config.json"),
    ):
        with pytest.raises(errors.HfHubHTTPError, match="end HF_ENDPOINT with /hf"):
            ask()
