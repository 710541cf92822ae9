"""Files that change under the daemon, clients that misbehave, and stopping."""

import http.client
import json
import os
import shutil
import signal
import socket

import pytest

from support.daemon import wait_until
from support.files import Raw, write_safetensors

SIZE = 48 << 20  # far more than the sockets hold
PATHS = {
    "copied": ([], ""),
    "sendfile": (["--sendfile=true"], ""),
    "npy": ([], "?format=npy"),
    "converted": ([], "?dtype=f32"),
    "read ahead": (["--workers=16"], "?dtype=f32"),
}
every_path = pytest.mark.parametrize(("flags", "query"), PATHS.values(), ids=PATHS)


def small(path, value=b"a", name="w"):
    return write_safetensors(path, {name: Raw("U8", (len(value),), value)})


def large(path):
    return write_safetensors(path, {"w": Raw("F16", (SIZE // 2,), SIZE)})


def status_of(daemon, id):
    return daemon.models().get(id, {}).get("status")


@pytest.mark.parametrize(
    "flags",
    [("--rescan-interval", 0), ("--watch", "false", "--rescan-interval", 1)],
    ids=["inotify", "periodic"],
)
def test_changes_show_by_themselves(serve, tmp_path, flags):
    daemon = serve(tmp_path, *flags)
    assert daemon.models() == {}
    id = "new/deep/m.safetensors"
    whole = small(tmp_path / ".whole").read_bytes()
    (tmp_path / id).parent.mkdir(parents=True)
    with (tmp_path / id).open("wb", buffering=0) as download:
        download.write(whole[:-1])
        wait_until(lambda: status_of(daemon, id) == "error")
        download.write(whole[-1:])
    wait_until(lambda: status_of(daemon, id) == "ok")
    (tmp_path / id).unlink()
    wait_until(lambda: not daemon.models())


def test_a_change_behind_a_link_shows_by_itself(serve, tmp_path):
    target = small(tmp_path / "store/blob")
    (tmp_path / "served").mkdir()
    (tmp_path / "served/m.safetensors").symlink_to(target)
    daemon = serve(tmp_path / "served", "--allow-links-to", target.parent, "--rescan-interval", 0)
    assert status_of(daemon, "m.safetensors") == "ok"
    os.truncate(target, 20)
    wait_until(lambda: status_of(daemon, "m.safetensors") == "error")


def everything(daemon):
    """The models, and the files of the repos."""
    repos = ["a", "a/sub", "b", "pipe", "org/name", "moved"]
    return daemon.models(), [daemon.get(f"/hf/api/models/{repo}").body for repo in repos]


def test_reading_only_the_changed_folders_gives_what_a_full_scan_does(serve, tmp_path):
    root, cache = tmp_path / "root", tmp_path / "root/hub/models--org--name"
    for folder in ["a", "a/sub", "b", "b/deep/er", "pipe/unet", "v1", "v2"]:
        small(root / folder / "model.safetensors", folder.encode())
    for commit in "12":
        (cache / "snapshots" / (commit * 40)).mkdir(parents=True)
        blob = small(cache / "blobs" / (commit * 64), commit.encode())
        (cache / "snapshots" / (commit * 40) / "model.safetensors").symlink_to(blob)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("1" * 40)
    os.link(root / "b/model.safetensors", tmp_path / "outside")
    (root / "v1/current").symlink_to("../v2")
    (root / "b/through.safetensors").symlink_to("../v1/current/model.safetensors")
    (root / "v2/dangling.safetensors").symlink_to("../a/late.safetensors")
    index = root / "a/model.safetensors.index.json"

    def retarget():
        (root / "v1/.next").symlink_to("../pipe/unet")
        (root / "v1/.next").rename(root / "v1/current")

    changes = [
        lambda: index.write_text(json.dumps({"weight_map": {"w": "sub/model.safetensors"}})),
        lambda: small(root / "a/sub/model.safetensors", b"claimed"),
        index.unlink,
        lambda: (root / "pipe/model_index.json").write_text("{}"),
        lambda: small(root / "pipe/unet/model.safetensors", b"a part"),
        lambda: (cache / "refs/main").write_text("2" * 40),
        lambda: small(tmp_path / "outside", b"through a hard link"),
        lambda: small(root / "a/late.safetensors"),
        retarget,
        lambda: (root / "b/deep").rename(root / "moved"),
        lambda: small(root / "moved/model.safetensors"),
        lambda: shutil.rmtree(root / "a"),
    ]
    daemon = serve(root, "--rescan-interval", 0)
    reference = serve(root, "--rescan-interval", 0, "--watch", "false")
    for change in changes:
        before, scans = everything(daemon), daemon.metric("tensord_scans_total")
        change()
        reference.rescan()
        expected = everything(reference)
        assert expected != before
        wait_until(lambda scans=scans: daemon.metric("tensord_scans_total") > scans, 5)
        wait_until(lambda expected=expected: daemon.models() == expected[0], 5)
        assert everything(daemon) == expected


def test_a_rescan_reads_only_what_changed(serve, tmp_path):
    tensors = {f"layer.{i}.weight": Raw("U8", (1,), b"x") for i in range(2000)}
    paths = [write_safetensors(tmp_path / f"{n}.safetensors", tensors) for n in range(5)]
    daemon = serve(tmp_path, "--watch", "false")
    daemon.models()
    before = daemon.bytes_read()
    os.utime(paths[0], (1, 1))
    daemon.rescan()
    assert 0.9 < (daemon.bytes_read() - before) / paths[0].stat().st_size < 1.1


def test_a_request_notices_a_change_that_no_scan_has(serve, tmp_path):
    path = small(tmp_path / "m.safetensors")
    daemon = serve(tmp_path, "--watch", "false", "--rescan-interval", 0)
    old = daemon.tensor("m", "w")
    small(path, b"longer")
    assert daemon.tensor("m", "w", {"If-None-Match": old.headers["ETag"]}).ok() == b"longer"
    daemon.tensor("m", "w", revision=old.headers["X-Model-Revision"]).error(409, "model_changed")
    small(tmp_path / ".new", b"rename").rename(path)
    assert daemon.tensor("m", "w").ok() == b"rename"
    small(path, name="renamed")
    assert daemon.tensor("m", "renamed").ok() == b"a"
    small(path, name="listed")
    assert list(daemon.tensors("m")) == ["listed"]
    os.truncate(path, 20)
    assert "truncated" in daemon.tensor("m", "listed").error(422, "invalid_model")
    small(path)
    assert daemon.tensor("m", "w").ok() == b"a"
    path.unlink()
    daemon.tensor("m", "w").error(404, "model_not_found")


def move_aside(path):
    path.rename(path.with_name(".old"))


def make_private(path):
    path.chmod(0o600)


def truncate(path):
    os.truncate(path, 1000)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"\1" * 1000)


@every_path
@pytest.mark.parametrize("damage", [truncate, overwrite])
def test_writing_to_a_file_ends_its_answer_short_and_nothing_else(
    serve, tmp_path, flags, query, damage
):
    path = large(tmp_path / "m.safetensors")
    large(tmp_path / "other.safetensors")
    daemon = serve(tmp_path, *flags)
    daemon.models()
    threads = daemon.threads()
    with (
        daemon.begin(f"/models/m/tensors/w{query}") as victim,
        daemon.begin(f"/models/other/tensors/w{query}") as bystander,
    ):
        damage(path)
        assert len(bystander.read()) == int(bystander.headers["Content-Length"])
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            victim.read()
    wait_until(lambda: daemon.threads() == threads)  # one that spun would never end


@every_path
@pytest.mark.parametrize("first", [None, move_aside, make_private])
def test_an_answer_outlives_the_replacement_of_its_file(serve, tmp_path, flags, query, first):
    path = large(tmp_path / "m.safetensors")
    daemon = serve(tmp_path, *flags)
    with daemon.begin(f"/models/m/tensors/w{query}") as response:
        if first:
            first(path)
            response.read(SIZE // 4)
        small(tmp_path / ".new").rename(path)
        daemon.rescan()
        assert daemon.tensor("m", "w").ok() == b"a"
        assert response.read().endswith(bytes(SIZE // 2))


@every_path
def test_clients_that_leave_cost_nothing(serve, tmp_path, flags, query):
    daemon = serve(large(tmp_path / "m.safetensors"), "--workers", 1, *flags)
    daemon.models()
    idle = (daemon.descriptors(), daemon.threads())
    stalled = [daemon.begin(f"/models/m/tensors/w{query}") for _ in range(8)]
    assert daemon.tensor("m", "w", dtype="f32", range="0-2999999").ok() == bytes(3000000)
    for response in stalled:
        response.close()
    wait_until(lambda: daemon.models() and (daemon.descriptors(), daemon.threads()) == idle)


def test_memory_does_not_grow_with_the_tensor(serve, tmp_path):
    tensor = Raw("BF16", (1 << 27,), 1 << 28)
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", {"w": tensor}), "--device", "cpu")
    daemon.models()
    before, total = daemon.peak_resident_bytes(), 0
    with daemon.begin("/models/m/tensors/w?dtype=f16") as response:
        while chunk := response.read(1 << 20):
            total += len(chunk)
    assert total == 1 << 28
    assert daemon.peak_resident_bytes() - before < 16 << 20


@every_path
def test_sigterm_refuses_new_clients_and_lets_transfers_finish(serve, tmp_path, flags, query):
    daemon = serve(large(tmp_path / "m.safetensors"), "--shutdown-timeout", 60, *flags)
    with daemon.begin(f"/models/m/tensors/w{query}") as response:
        daemon.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping" in daemon.log)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((daemon.host, daemon.port))
        assert response.read().endswith(bytes(SIZE))
    assert daemon.process.wait(20) == 0


@every_path
def test_a_stalled_client_does_not_hold_up_shutdown(serve, tmp_path, flags, query):
    daemon = serve(large(tmp_path / "m.safetensors"), "--shutdown-timeout", 0, *flags)
    with daemon.begin(f"/models/m/tensors/w{query}"):
        daemon.stop()
    assert daemon.process.returncode == 0


def test_a_name_cannot_forge_a_log_line(serve, tmp_path):
    (tmp_path / "x\ntensord: forged\x1b[2J.gguf").write_bytes(b"")
    daemon = serve(tmp_path)
    daemon.models()
    assert "x\\x0atensord: forged\\x1b[2J.gguf" in daemon.log and "\x1b" not in daemon.log


def test_a_served_directory_may_go_and_come_back(serve, tmp_path):
    served = small(tmp_path / "served/m.safetensors").parent
    daemon = serve(served, "--rescan-interval", 0)
    daemon.models()
    served.rename(tmp_path / "old")
    wait_until(lambda: status_of(daemon, "served") == "error")
    small(served / "new.safetensors")
    wait_until(lambda: list(daemon.models()) == ["new.safetensors"])


def test_a_connection_lets_go_of_its_last_file(serve, tmp_path):
    daemon = serve(small(tmp_path / "m.safetensors"))
    daemon.models()
    idle = daemon.descriptors()
    assert daemon.tensor("m", "w").ok() == daemon.tensor("m", "w").ok() == b"a"
    assert daemon.descriptors() == idle + 1
    daemon.models()
    daemon.models()
    assert daemon.descriptors() == idle


def test_a_change_cannot_reach_bytes_that_are_queued(serve, tmp_path):
    data = os.urandom(200_000)
    path = write_safetensors(tmp_path / "m.safetensors", {"w": Raw("U8", (len(data),), data)})
    daemon = serve(tmp_path)
    with daemon.begin("/models/m/tensors/w") as download:
        wait_until(lambda: daemon.metric("tensord_requests_in_flight") == 1)
        os.truncate(path, 50_001)
        assert download.read() == data
