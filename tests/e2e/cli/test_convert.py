"""tensord convert: the export, in a file that appears whole or not at all."""

import contextlib
import os
import pty
import signal
import subprocess
import time

import numpy as np
import pytest

from support.containers import READERS, assert_same_tensors, raws, read_safetensors
from support.daemon import BINARY, environment, tensord, wait_until
from support.files import Raw, write_gguf, write_safetensors

W = np.random.default_rng(3).standard_normal((1200, 1000)).astype(np.float32)
ARRAYS = {"a.weight": W, "a.bias": W[0], "steps": np.arange(3, dtype=np.int32)}


@pytest.fixture
def model(tmp_path):
    return write_safetensors(tmp_path / "in" / "model.safetensors", raws(ARRAYS), {"k": "v"})


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "x.safetensors"


def fails(status, *args):
    result = tensord("convert", *args)
    assert result.returncode == status, result.stderr
    return result.stderr


def converts(*args):
    result = tensord("convert", *args)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("container", READERS)
def test_it_writes_what_export_sends(serve, model, out, container):
    out = out.with_suffix("." + container)
    options = ["--dtype", "f16", "--match", "a.*", "--shard", "1/2"]
    converts(model, out, *options, "--split", "*.bias:none", "--split", "*:1")
    got = READERS[container](out.read_bytes())
    want = {"a.weight": np.float16(W[:, 500:]), "a.bias": np.float16(W[0])}
    assert_same_tensors(got.tensors, raws(want))
    assert (got.metadata, os.listdir(out.parent)) == ({"k": "v"}, [out.name])
    assert out.stat().st_mode == model.stat().st_mode

    params = {"dtype": "f16", "match": "a.*", "shard": "1/2", "split": ["*.bias:none", "*:1"]}
    sent = serve(model).get("/models/model/export", format=container, **params).ok()
    assert sent == out.read_bytes()


def test_a_directory_means_its_main_weights_or_its_only_model(model, out):
    other = write_safetensors(model.with_name("a.safetensors"), raws({"x": W[0]}))
    converts(model.parent, out, "--workers", 1)
    assert_same_tensors(read_safetensors(out.read_bytes()).tensors, raws(ARRAYS))
    model = model.rename(model.with_name("b.safetensors"))
    assert "a.safetensors and b.safetensors" in fails(1, model.parent, out, "--force")
    model.unlink()
    converts(model.parent, out, "--force")
    assert list(read_safetensors(out.read_bytes()).tensors) == ["x"]
    other.unlink()
    assert "no tensors" in fails(1, model.parent, out, "--force")


def test_a_link_out_of_the_directory_needs_its_flag(model, out):
    link = out.with_name("link.safetensors")
    link.symlink_to(model)
    assert "--allow-links-to" in fails(1, link.parent, out)
    converts(link.parent, out, "--allow-links-to", model.parent)


def test_it_overwrites_only_with_force(model, out):
    out.write_bytes(b"mine")
    assert "--force" in fails(1, model, out)
    assert "not divide" in fails(1, model, out, "--force", "--shard", "0/7", "--split", "*:0")
    assert out.read_bytes() == b"mine"
    converts(model, out, "--force")
    assert_same_tensors(read_safetensors(out.read_bytes()).tensors, raws(ARRAYS))


def test_no_file_of_the_input_is_overwritten_by_any_name(tmp_path):
    first, second = (
        write_safetensors(tmp_path / f"m-0000{i}-of-00002.safetensors", raws({f"t{i}": W[i]}))
        for i in (1, 2)
    )
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "soft.bpk").symlink_to(second)
    (tmp_path / "hard.bpk").hardlink_to(second)
    (tmp_path / "config.bpk").symlink_to("config.json")
    (tmp_path / "here").symlink_to(".")
    before = {p: (p.lstat().st_ino, p.lstat().st_mtime_ns) for p in tmp_path.iterdir()}
    for name in [first.name, second.name, "soft.bpk", "hard.bpk", "config.bpk", "here/soft.bpk"]:
        assert "never overwritten" in fails(1, first, tmp_path / name, "--force", "--dtype", "f16")
    assert {p: (p.lstat().st_ino, p.lstat().st_mtime_ns) for p in tmp_path.iterdir()} == before


def test_only_a_regular_file_is_overwritten(model, out):
    os.mkfifo(out)
    assert "not a regular file" in fails(1, model, out, "--force")
    assert out.is_fifo()


def test_wrong_usage_is_status_2(model, out):
    assert "MODEL OUT" in fails(2, model)
    assert ".safetensors or .bpk" in fails(2, model, out.with_suffix(".gguf"))
    assert "f16" in fails(2, model, out, "--dtype", "half")
    assert "plan" in fails(2, model, out, "--shard", "0/2")
    assert "absent" in fails(2, model.with_name("absent"), out)
    assert not os.listdir(out.parent)


@pytest.mark.parametrize(
    ("write", "name"), [(write_gguf, "m.gguf"), (write_safetensors, "m.safetensors")]
)
def test_a_truncated_model_leaves_nothing(tmp_path, out, write, name):
    path = write(tmp_path / name, raws(ARRAYS))
    os.truncate(path, path.stat().st_size // 2)
    assert "truncated" in fails(1, path, out)
    assert not os.listdir(out.parent)


def test_a_write_that_fails_leaves_nothing(model, out):
    command = ["prlimit", "--fsize=2000000", BINARY, "convert", model, out]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 1 and f"cannot write {out}" in result.stderr
    assert "cannot write" in fails(1, model, out.parent / "absent" / out.name)
    assert "too long" in fails(1, model, out.with_stem("x" * 300))
    assert not os.listdir(out.parent)


def test_a_file_larger_than_the_disk_is_refused_at_once(tmp_path, out):
    tensors = {"w": Raw("BF16", (1 << 41,), 1 << 42)}
    assert "no space" in fails(1, write_safetensors(tmp_path / "m", tensors), out, "--dtype", "f64")
    assert not os.listdir(out.parent)


@contextlib.contextmanager
def paused_conversion(tmp_path, out, size=1 << 30, stderr=subprocess.PIPE):
    """Yields the source, and the process, stopped after it has begun to write."""
    source = write_safetensors(tmp_path / "big.safetensors", {"w": Raw("U8", (size,), size)})
    with subprocess.Popen(
        [BINARY, "convert", source, out], env=environment(), stderr=stderr
    ) as job:
        try:
            wait_until(lambda: any(p.stat().st_size for p in out.parent.iterdir()))
            job.send_signal(signal.SIGSTOP)
            assert not out.exists()
            yield source, job
        finally:
            job.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(tmp_path, out, number):
    with paused_conversion(tmp_path, out) as (_, job):
        job.send_signal(number)
        job.send_signal(signal.SIGCONT)
        assert job.wait(60) == -number
    assert not os.listdir(out.parent)


def test_a_source_that_changes_meanwhile_leaves_nothing(tmp_path, out):
    with paused_conversion(tmp_path, out) as (source, job):
        os.truncate(source, 1000)
        job.send_signal(signal.SIGCONT)
        assert job.wait(60) == 1 and b"changing" in job.stderr.read()
    assert not os.listdir(out.parent)


def test_a_terminal_is_shown_progress(tmp_path, out):
    screen, terminal = pty.openpty()
    with paused_conversion(tmp_path, out, stderr=terminal) as (_, job):
        os.close(terminal)
        time.sleep(0.15)  # short work draws no bar
        job.send_signal(signal.SIGCONT)
        assert b"of 1.07 GB" in os.read(screen, 4096)
    os.close(screen)
