"""Each scheme against what its own package wrote: see tests/tools/make_quantized_goldens.py."""

import numpy as np
import pytest
from safetensors import deserialize, safe_open

from support import quantized as q
from support.daemon import ROOT, Daemon
from support.hub import write

GOLDEN = {path.stem: path for path in sorted((ROOT / "tests/golden").glob("*.safetensors"))}
PACKAGES = "auto-gptq autoawq bitsandbytes comfy-kitchen compressed-tensors mlx transformers"


def notes(name):
    with safe_open(GOLDEN[name], "np") as file:
        return file.metadata()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("golden")
    for name, path in GOLDEN.items():
        config = notes(name)["config"].encode()
        write(root / name, {"model.safetensors": path.read_bytes(), "config.json": config})
    with Daemon(root) as running:
        yield running


def test_every_package_has_written_some():
    assert {notes(name)["written_by"].split()[0] for name in GOLDEN} == set(PACKAGES.split())


@pytest.mark.parametrize("name", GOLDEN)
def test_the_values_are_the_packages(daemon, name):
    stored = dict(deserialize(GOLDEN[name].read_bytes()))["want"]
    body = daemon.tensor(name, notes(name)["weight"], dtype=stored["dtype"]).ok()
    got, want = (q.f32(np.frombuffer(b, q.TYPES[stored["dtype"]])) for b in (body, stored["data"]))
    assert np.ptp(want) > 0
    np.testing.assert_allclose(got, want, float(notes(name)["rtol"]))
