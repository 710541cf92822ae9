"""The daemon's clients get whole versions while new ones are published into the served store."""

import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from support.hub import PLAIN, client, contents, weights, write
from support.store import FOLDER, REPO, assert_tidy, publish


def version(number):
    return PLAIN | {
        "config.json": b'{"version": %d}' % number,
        "model.safetensors": weights(number),
        "2_Dense/model.safetensors": weights(100),
    }


@pytest.mark.parametrize("watch", ["true", "false"])
def test_readers_see_only_whole_versions(serve, tmp_path, watch):
    store, versions = tmp_path / "store", [version(number) for number in range(12)]
    sources = [write(tmp_path / f"v{n}", files) for n, files in enumerate(versions)]
    publish(sources[0], store, "--tag", "v0")
    daemon = serve(store, f"--watch={watch}")
    caches = (tmp_path / f"cache-{n}" for n in itertools.count())

    def download(revision):
        folder = client(daemon).snapshot_download(REPO, revision=revision, cache_dir=next(caches))
        return versions.index(contents(folder))

    def publish_the_rest():
        for source in sources[1:]:
            commit = publish(source, store, "--tag", source.name)
            assert client(daemon).model_info(REPO).sha == commit

    seen = [download("main")]
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish_the_rest)
        while not publishing.done():
            assert download("v0") == 0
            seen.append(download("main"))
            assert daemon.get(f"/hf/{REPO}/resolve/main/config.json").json()["version"] >= seen[-1]
        publishing.result()
    assert seen == sorted(seen) and download("main") == 11
    assert [download(f"v{number}") for number in range(12)] == list(range(12))
    assert_tidy(store)


def test_a_served_store_gains_its_first_repo(serve, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    daemon = serve(store)
    assert not daemon.models()
    commit = publish(write(tmp_path / "v1", PLAIN), store, "--tag", "v1")
    daemon.rescan()
    assert [model["status"] for model in daemon.models().values()] == ["ok"]
    answer = daemon.get(f"/hf/{REPO}/resolve/v1/model.safetensors")
    assert answer.headers[constants.HUGGINGFACE_HEADER_X_REPO_COMMIT] == commit
    assert answer.headers["ETag"] == f'"{hashlib.sha256(answer.ok()).hexdigest()}"'
    verdict = client(daemon).verify_repo_checksums(REPO, revision="v1", cache_dir=store)
    assert (verdict.checked_count, verdict.mismatches, verdict.extra_paths) == (2, [], [])


def test_a_mended_version_is_served_again(serve, tmp_path):
    source, store = write(tmp_path / "v1", PLAIN), tmp_path / "store"
    commit = publish(source, store)
    daemon = serve(store)
    url = f"/hf/{REPO}/resolve/main/model.safetensors"
    tag = daemon.get(url).headers["ETag"]
    blob = store / FOLDER / "blobs" / tag.strip('"')
    blob.unlink()
    blob.write_bytes(weights()[:-1])
    daemon.get(url).error(422, "invalid_model")
    publish(source, store)
    answer = daemon.get(url)
    assert answer.ok() == weights()
    assert (answer.headers["ETag"], answer.headers["X-Repo-Commit"]) == (tag, commit)


@pytest.mark.slow
@pytest.mark.external
def test_from_pretrained_stays_on_v1_while_v2_is_published(run_transformers):
    stages = run_transformers(Path(__file__).with_name("publish_loads.py"), [])
    assert {stage["v1"] for stage in stages} == {"v1"}
    assert [stage["main"] for stage in stages] == ["v1"] * (len(stages) - 1) + ["v2"]
    assert [key for key, _ in itertools.groupby(stage["step"] for stage in stages)] == [
        "copying",
        "blobs",
        "snapshot",
        "tag",
        "main",
    ]
