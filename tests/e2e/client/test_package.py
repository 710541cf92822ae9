"""The package as pip builds it, installed and used outside the checkout."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import quantized
from support.daemon import ROOT, Daemon, tensord
from support.files import Raw, write_gguf
from support.programs import lacking, run

pytestmark = [pytest.mark.slow, pytest.mark.external]

REPO = "distilbert/distilgpt2"
GPTQ = quantized.gptq((64, 256), shuffled=True)
# Without site-packages, so that it has only the standard library, NumPy and what pip installed.
WITH_NUMPY = """
import importlib.util, sys, numpy, tensord
assert not importlib.util.find_spec("torch") and tensord.__file__.startswith(sys.argv[2])
for model, name in [("gptq", "l.weight"), ("blocks.gguf", "w")]:
    arrays = tensord.load(f"{sys.argv[1]}/models/{model}", "np", dtype="f32", decode="client")
    numpy.save(model, arrays[name])
"""
LOGITS = """
import sys, tensord, torch, transformers
assert tensord.__file__.startswith(sys.argv[2])
local = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[3]).eval()
remote = transformers.AutoModelForCausalLM.from_config(local.config).eval()
missing = remote.load_state_dict(tensord.load(sys.argv[1]), strict=False).missing_keys
assert missing == ["lm_head.weight"], missing  # which is tied
ids = torch.tensor([[464, 3290, 318, 257, 922]])
assert torch.equal(remote(ids).logits, local(ids).logits)
"""


def pip(*arguments, **variables):
    """With this environment's setuptools, and nothing from the network."""
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--verbose"]
    done = run(sys.executable, "-m", "pip", *arguments, *options, env=os.environ | variables)
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new one, of the working tree's files."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists() and not name.startswith("tests/"):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist, which so proves to be complete. One kind of GPU is quicker to build."""
    out = tmp_path_factory.mktemp("dist")
    script = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, out, cwd=repository)
    (sdist,) = out.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "/server/" in name]
    said = pip("wheel", sdist, "--wheel-dir", out, TENSORD_CUDA_ARCHITECTURES="80")
    assert "Building without CUDA" not in said
    (made,) = out.glob("*.whl")
    return made


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    target = tmp_path_factory.mktemp("from-wheel")
    pip("install", wheel, "--target", target)
    return target


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    """With an nvcc that fails at everything."""
    target = tmp_path_factory.mktemp("from-git")
    said = pip("install", f"git+file://{repository}", "--target", target, CUDACXX="false")
    assert "Building without CUDA, because" in said
    return target


@pytest.fixture(params=["from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_one_wheel_serves_every_python_and_has_the_daemons_version(wheel):
    version = re.search(r"\d+\.\d+\.\d+", tensord("--version").stdout)[0]
    assert re.fullmatch(rf"tensord-{version}-py3-none-linux_\w+\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"tensord/py.typed", "tensord/libtensord.so", "tensord/cli/get.py"} <= names
    assert {name.split("/")[0] for name in names} == {"tensord", f"tensord-{version}.dist-info"}


def test_the_library_needs_only_libc_and_shows_only_its_own_functions(from_wheel):
    library = from_wheel / "tensord/libtensord.so"
    needed = re.findall(r"NEEDED.*\[(.+?)[.-]", run("readelf", "-d", library).stdout)
    assert "libc" in needed and set(needed) <= {
        "libc",
        "libm",
        "libdl",
        "librt",
        "libpthread",
        "ld",
    }
    shown = run("nm", "-D", "--defined-only", "--just-symbols", library).stdout.split()
    assert "td_part_decode" in shown and all(name.startswith("td_") for name in shown)
    if shutil.which("nvcc"):
        assert b"decode_area" in library.read_bytes()


def test_it_decodes_with_numpy_alone(installed, ggml, tmp_path):
    blocks = ggml.quantize("Q4_K", quantized.floats((8, 512)))
    write_gguf(tmp_path / "served/blocks.gguf", {"w": Raw("Q4_K", (8, 512), blocks)})
    GPTQ.write(tmp_path / "served/gptq")
    (tmp_path / "only").mkdir()
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / "only" / folder.name).symlink_to(folder)
    with Daemon(tmp_path / "served") as daemon:
        command = [sys.executable, "-S", "-c", WITH_NUMPY, daemon.url, installed]
        variables = {"PYTHONPATH": f"{installed}:{tmp_path / 'only'}"}
        run(*command, env=variables, cwd=tmp_path)
        listed = run(installed / "bin/tensorctl", "ls", daemon.url, "--json", env=variables)
    assert np.array_equal(np.load(tmp_path / "gptq.npy"), GPTQ.values)
    assert (
        np.load(tmp_path / "blocks.gguf.npy").tobytes() == ggml.dequantize("Q4_K", blocks).tobytes()
    )
    assert "blocks.gguf" in json.dumps(json.loads(listed.stdout))


def test_a_real_model_gives_the_logits_that_it_gives_from_disk(installed, hub_file, tmp_path):
    if not importlib.util.find_spec("transformers"):
        lacking("torch", "run with TD_WITH_TORCH=1")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "gpt2").mkdir(exist_ok=True)
        shutil.copy(hub_file(REPO, name), tmp_path / "gpt2" / name)
    with Daemon(tmp_path) as daemon:
        command = [sys.executable, "-c", LOGITS, f"{daemon.url}/models/gpt2", installed]
        run(
            *command,
            tmp_path / "gpt2",
            env=os.environ | {"PYTHONPATH": str(installed)},
            cwd=tmp_path,
        )
