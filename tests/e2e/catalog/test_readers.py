"""A scan that meets many new files reads them on threads, and lists what it would have without."""

import pytest

from faults.samples import SAMPLES, W
from support.files import write_pieces, write_safetensors
from support.numbers import converted

ENV = {"TSAN_OPTIONS": "halt_on_error=1:io_sync=0"}
QUIET = ["--watch", "false", "--rescan-interval", 0]


def broken(root):
    write_pieces(root / "pointer.safetensors", [b"version https://git-lfs.github.com/spec/v1"])
    write_safetensors(root / "lost-00001-of-00002.safetensors", {"w": W})
    write_pieces(root / "training_args.bin", [b"no model"])


def test_many_files_at_once_are_listed_as_when_they_come_one_by_one(serve, tmp_path):
    gradual, samples = serve(tmp_path, *QUIET, env=ENV), {}
    for copy in range(3):
        for name, write in (SAMPLES | {"broken": broken}).items():
            if name != "plugin":
                (tmp_path / f"{copy}{name}").mkdir()
                samples[f"{copy}{name}"] = write(tmp_path / f"{copy}{name}")
                gradual.rescan()

    sudden = serve(tmp_path, *QUIET, env=ENV)
    assert sudden.models() == gradual.models()
    for id in gradual.models():
        assert sudden.model(id) == gradual.model(id)
    for directory, sample in samples.items():
        if sample:
            body = sudden.tensor(f"{directory}/{sample.model}", sample.tensor, dtype="f64").ok()
            assert body == converted(sample.values, "f64")


@pytest.mark.parametrize("at_start", [True, False])
def test_each_header_is_read_once(serve, tmp_path, at_start):
    count, note = 40, "x" * 200_000
    daemon = None if at_start else serve(tmp_path, *QUIET, env=ENV)
    for number in range(count):
        write_safetensors(tmp_path / f"{number}.safetensors", {"w": W}, {"note": note})
    if daemon:
        daemon.rescan()
    daemon = daemon or serve(tmp_path, *QUIET, env=ENV)
    assert len(daemon.models()) == count
    daemon.rescan()
    assert count * len(note) < daemon.bytes_read() < 1.2 * count * len(note)
