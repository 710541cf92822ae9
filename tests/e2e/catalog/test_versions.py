"""A client gets one whole version or an error, and what changes no content breaks nothing."""

import http.client
import mmap
import os
import shutil
import signal
import time

import numpy as np
import pytest

from support.daemon import tensord, wait_until
from support.files import Raw, write_safetensors
from support.hub import client, rewrite
from support.programs import need_program

SMALL, LARGE = 4096, 12 << 20  # values; the second is far more than the sockets hold
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in [1, 2, 3]]
STRANGER = 54321


def filled(path, value, count=SMALL, name="w"):
    data = np.full(count, value, "f4").tobytes()
    return write_safetensors(path, {name: Raw("F32", (count,), data)})


def values(answer):
    return set(np.frombuffer(answer.ok(), "f4").tolist())


def assert_held(daemon, cause="is being written"):
    for path in ["/models/m/stats", "/models/m/export", "/hf/api/models/m"]:
        assert cause in daemon.get(path).error(409, "model_changed")


@pytest.fixture(params=["leases", "no leases"])
def start(request, serve, tmp_path):
    """Without CAP_LEASE, even root gets no lease on another user's file."""
    if request.param == "leases":
        return lambda: serve(tmp_path, "--rescan-interval", 0)
    if os.geteuid() != 0:
        pytest.skip("only root can make a file that is another user's")

    def without_leases():
        for path in tmp_path.rglob("*"):
            os.chown(path, STRANGER, -1)
        wrapper = [need_program("setpriv"), "--bounding-set", "-lease"]
        return serve(tmp_path, "--rescan-interval", 0, wrapper=wrapper)

    return without_leases


@pytest.mark.parametrize("through", ["m/model.safetensors", ".elsewhere/link"])
def test_a_file_is_held_back_while_it_is_rewritten(start, tmp_path, through):
    path, new = filled(tmp_path / "m/model.safetensors", 1), filled(tmp_path / ".new", 2)
    (tmp_path / ".elsewhere").mkdir()
    os.link(path, tmp_path / ".elsewhere/link")
    before, daemon = path.stat(), start()
    old = daemon.get("/models/m/stats/w")
    with open(tmp_path / through, "r+b", buffering=0) as writer:
        writer.write(new.read_bytes()[:SMALL])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert_held(daemon)
        assert daemon.models()["m/model.safetensors"]["status"] == "error"
        writer.write(new.read_bytes()[SMALL:])
        assert_held(daemon)
    fresh = daemon.get("/models/m/stats/w")
    assert (old.json()["mean"], fresh.json()["mean"]) == (1, 2)
    assert old.headers["X-Model-Revision"] != fresh.headers["X-Model-Revision"]


def test_a_new_file_of_full_size_waits_for_its_writer(start, tmp_path):
    whole = filled(tmp_path / "m/.whole", 2).read_bytes()
    daemon = start()
    daemon.models()
    with open(tmp_path / "m/.hidden", "wb", buffering=0) as writer:
        if os.geteuid() == 0:
            os.fchown(writer.fileno(), STRANGER, -1)
        writer.truncate(len(whole))
        writer.write(whole[:SMALL])
        os.rename(writer.name, tmp_path / "m/model.safetensors")
        daemon.rescan()
        assert_held(daemon)
        writer.write(whole[SMALL:])
    assert values(daemon.tensor("m", "w")) == {2}


def test_a_close_gives_a_new_revision_though_no_timestamp_moved(start, tmp_path):
    path = filled(tmp_path / "m/model.safetensors", 1)
    daemon, twos = start(), np.full(SMALL, 2, "f4").tobytes()
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = bytes(mapped)  # dirties every page, so that later writes leave no trace
        old, before = daemon.get("/models/m/stats/w"), path.stat()
        mapped[-len(twos) :] = twos
    fresh = daemon.get("/models/m/stats/w")
    assert fresh.json()["mean"] == 2 and path.stat().st_ctime_ns == before.st_ctime_ns
    assert old.headers["X-Model-Revision"] != fresh.headers["X-Model-Revision"]


@pytest.mark.parametrize("watch", ["true", "false"])
def test_a_lease_finds_a_writer_that_has_only_a_mapping(serve, tmp_path, watch):
    path = filled(tmp_path / "m/model.safetensors", 1)
    mapped = np.memmap(path, "f4", "r+", offset=path.stat().st_size - 4 * SMALL)
    daemon = serve(tmp_path, "--watch", watch, "--rescan-interval", 0)
    assert_held(daemon)
    assert "is being written" in tensord("convert", path, tmp_path / ".out.bpk").stderr
    mapped[:] = 2
    del mapped
    wait_until(lambda: daemon.tensor("m", "w").status == 200)
    assert values(daemon.tensor("m", "w")) == {2}


def test_a_side_file_that_is_being_written_holds_back_only_what_needs_it(serve, tmp_path):
    filled(tmp_path / "m/model.safetensors", 1)
    with open(tmp_path / "m/config.json", "wb", buffering=0) as writer:
        writer.write(b"{}")
        daemon = serve(tmp_path)
        assert values(daemon.tensor("m", "w")) == {1}
        for path in ["/models/m/files", "/hf/m/resolve/main", "/hf/m/resolve/f16"]:
            daemon.get(f"{path}/config.json").error(409, "model_changed")
    assert daemon.get("/models/m/files/config.json").ok() == b"{}"


def test_a_lease_is_taken_once_and_dropped(serve, tmp_path):
    filled(tmp_path / "m/model.safetensors", 1)
    wrapper = [need_program("strace"), "-D", "-f", "-e", "fcntl", "-o", str(tmp_path / ".trace")]
    with serve(tmp_path, wrapper=wrapper, env={"ASAN_OPTIONS": "detect_leaks=0"}) as daemon:
        for _ in range(5):
            daemon.tensor("m", "w").ok()
            daemon.get("/hf/m/resolve/main/model.safetensors").ok()
            daemon.rescan()
    calls = (tmp_path / ".trace").read_text()
    assert [calls.count(f"F_SETLEASE, {kind}") for kind in ["F_RDLCK", "F_UNLCK"]] == [1, 1]


def link_elsewhere(path):
    os.link(path, path.parents[2] / f"{path.name}-{path.stat().st_nlink}")


def chmod_and_back(path):
    for mode in [0o400, path.stat().st_mode]:
        path.chmod(mode)


@pytest.mark.parametrize("touch", [link_elsewhere, chmod_and_back])
def test_what_changes_no_content_breaks_no_pin_and_cuts_no_transfer(serve, tmp_path, touch):
    paths = [filled(tmp_path / "served/m" / s, 1, LARGE // 2, s) for s in SHARDS]
    daemon = serve(tmp_path / "served")
    pins = daemon.model("m")["revision"], client(daemon).model_info("m").sha
    with daemon.begin("/models/m/export") as download:
        left = int(download.headers["Content-Length"])
        while left:
            touch(paths[left % 3])
            chunk = download.read(min(left, 4_000_001))
            assert chunk
            left -= len(chunk)
    daemon.rescan()
    assert (daemon.model("m")["revision"], client(daemon).model_info("m").sha) == pins


@pytest.mark.parametrize("watch", ["true", "false"])
def test_a_chmod_does_not_hide_a_write(serve, tmp_path, watch):
    path, new = filled(tmp_path / "m.safetensors", 1, LARGE), filled(tmp_path / ".new", 2, LARGE)
    daemon = serve(tmp_path, "--watch", watch)
    revision = daemon.model("m")["revision"]
    with daemon.begin("/models/m/tensors/w") as download:
        daemon.process.send_signal(signal.SIGSTOP)  # it must not see the states in between
        rewrite(path, new.read_bytes())
        path.chmod(0o600)
        daemon.process.send_signal(signal.SIGCONT)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            download.read()
    assert daemon.model("m")["revision"] != revision


def test_a_portable_revision_ignores_a_writer_that_moved_no_mtime(serve, tmp_path):
    path = filled(tmp_path / "m.safetensors", 1, 1 << 20)
    daemon = serve(tmp_path, "--etag", "portable")
    old = daemon.get("/models/m/stats/w")
    rewrite(path, path.read_bytes()[:-4] + np.float32(2).tobytes())
    fresh = daemon.get("/models/m/stats/w")
    assert fresh.json()["max"] == 2
    assert old.headers["X-Model-Revision"] == fresh.headers["X-Model-Revision"]


@pytest.fixture
def shards(serve, tmp_path):
    """A daemon on three shards that are full of 1."""
    for shard in SHARDS:
        filled(tmp_path / "m" / shard, 1, name=shard)
    daemon = serve(tmp_path, "--rescan-interval", 0)
    daemon.models()
    return daemon


def replace(tmp_path, shard):
    filled(tmp_path / ".new", 2, name=shard).rename(tmp_path / "m" / shard)


def means(daemon):
    return [tensor["mean"] for tensor in daemon.get("/models/m/stats").json()["tensors"]]


def test_shards_are_held_back_until_all_have_changed(shards, tmp_path):
    replace(tmp_path, SHARDS[0])
    assert_held(shards, "1 of its 3")
    shards.tensor("m", SHARDS[2]).error(409, "model_changed")
    (tmp_path / "m" / SHARDS[1]).unlink()
    shards.get("/models/m/export").error(422, "invalid_model")
    replace(tmp_path, SHARDS[1])
    shards.rescan()
    assert_held(shards, "2 of its 3")
    replace(tmp_path, SHARDS[2])
    assert means(shards) == [2, 2, 2]


@pytest.mark.slow
def test_a_repair_is_served_after_five_quiet_seconds_with_no_copier_in_sight(
    shards, serve, tmp_path
):
    temporary = {
        "rsync": f".{SHARDS[1]}.Ab3xYz",
        "rclone": f"{SHARDS[1]}.0a1b2c3d.partial",
        "sidecar": f".{SHARDS[1]}.sha256",
        "abandoned": f".{SHARDS[2]}.Ab3xYz",
    }
    for folder in temporary:
        shutil.copytree(tmp_path / "m", tmp_path / folder)
        (tmp_path / folder / temporary[folder]).touch()
    os.utime(tmp_path / "abandoned" / temporary["abandoned"], (1, 1))
    shards.rescan()
    start = time.monotonic()
    for folder in [*temporary, "m"]:
        filled(tmp_path / folder / SHARDS[0], 2, name=SHARDS[0])
    assert_held(shards, "5 quiet seconds")
    wait_until(lambda: shards.model("m")["status"] == "ok")
    assert time.monotonic() - start > 4.9 and means(shards) == [2, 1, 1]

    held = {f: shards.model(f).get("error") for f in temporary if shards.model(f)["status"] != "ok"}
    assert list(held) == ["rsync", "rclone"]
    for folder, error in held.items():
        assert temporary[folder] in error["message"]
        (tmp_path / folder / temporary[folder]).unlink()
    wait_until(lambda: {model["status"] for model in shards.models().values()} == {"ok"})


def test_a_swapped_directory_is_served_at_once_even_if_it_shares_shards(shards, tmp_path):
    filled(tmp_path / ".next" / SHARDS[0], 2, name=SHARDS[0])
    for shard in SHARDS[1:]:
        os.link(tmp_path / "m" / shard, tmp_path / ".next" / shard)
    (tmp_path / "m").rename(tmp_path / ".old")
    (tmp_path / ".next").rename(tmp_path / "m")
    assert means(shards) == [2, 1, 1]


def test_a_new_config_waits_for_the_shards_that_are_being_copied(shards, tmp_path):
    (tmp_path / "m/config.json").write_text("{}")
    shards.rescan()
    (tmp_path / "m" / f".{SHARDS[0]}.Ab3xYz").touch()
    shards.rescan()
    assert means(shards) == [1, 1, 1]
    (tmp_path / "m/config.json").write_text('{"new": true}')
    assert_held(shards, "more are being copied")


def test_a_repo_is_not_downloaded_without_weights_that_are_being_replaced(serve, tmp_path):
    filled(tmp_path / "served/m/model.safetensors", 1)
    tower = filled(tmp_path / "served/m/vision/model.safetensors", 1)
    daemon = serve(tmp_path / "served")
    daemon.models()
    with tower.open("wb", buffering=0) as writer:
        writer.write(bytes(100))
        assert "vision/model.safetensors" in client(daemon).list_repo_files("m")
        daemon.get("/hf/m/resolve/main/vision/model.safetensors").error(409, "model_changed")
        daemon.get("/hf/m/resolve/main/model.safetensors").ok()
