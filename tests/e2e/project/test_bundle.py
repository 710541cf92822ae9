"""The bundle for GPU machines, unpacked somewhere else and run without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import BINARY, BUILD, ROOT, Daemon, is_sanitized, wait_until
from support.programs import lacking, need_program, run

pytestmark = [pytest.mark.slow, pytest.mark.external]

GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv))\.so")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, ggml, torch):
    if is_sanitized() or b"libcuda.so.1" not in BINARY.read_bytes():
        lacking("nvcc", "a bundle is made from a plain build with CUDA")
    for program in ("nginx", "patchelf"):
        need_program(program)
    folder = tmp_path_factory.mktemp("bundle") / "another place"
    folder.mkdir()
    archive, version = folder / "bundle.tar.gz", "{}.{}".format(*sys.version_info)
    options = ["--build", BUILD, "--python", version]
    run(
        ROOT / "tests/cuda/bundle.sh",
        *options,
        archive,
        env=os.environ | {"PYTHON": sys.executable},
    )
    assert archive.stat().st_size < 40 << 20
    run("tar", "xf", archive, cwd=folder)
    return folder / "tensord-bundle"


@pytest.fixture
def fake_gpu(tmp_path):
    """The environment of a machine that reports a card. Scripts in tmp_path are on its PATH."""
    write_script(tmp_path / "nvidia-smi", "echo 'Fake card, 1.2.3'")
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def report(bundle, *arguments, env):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TD_")}
    command = [sys.executable, bundle / "report", *arguments]
    done = subprocess.run(command, env=inherited | env, capture_output=True, text=True, timeout=600)
    assert done.stderr == "" and len(done.stdout) < 10_000
    return done.returncode, done.stdout


def test_the_programs_take_only_glibc_from_the_machine(bundle, tmp_path):
    with Daemon(tmp_path, binary=bundle / "build/tensord") as daemon:
        maps = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    loaded = [set(re.findall(r" (/.*\.so[.\d]*)$", maps, re.M))]
    others = [bundle / "bin/nginx", *bundle.glob("build/*/*/*")]
    assert len(others) == 4
    loaded.append(set(re.findall(r"=> (.*) \(", run("ldd", *others).stdout)))
    for paths in loaded:
        theirs = [Path(p) for p in paths if not re.search("libcuda|libnv", p)]  # the driver's
        folders = {path.resolve().parent for path in theirs if not GLIBC.match(path.name)}
        assert folders == {bundle / "lib"}


def test_the_benchmarks_import_the_bundles_own_packages(bundle):
    script = """
import bench.suite_cuda, bench.suite_cuda_client, cbor2, gguf, tensord.kernels
import fastsafetensors, runai_model_streamer
print(tensord.kernels.library()._name)
for module in bench, cbor2, gguf, tensord, fastsafetensors, runai_model_streamer:
    print(module.__file__)
"""
    folders = ":".join(str(bundle / name) for name in ("tests", "core/client", "site"))
    said = run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": folders}, cwd="/")
    assert [Path(p).resolve().is_relative_to(bundle) for p in said.stdout.splitlines()] == [
        True
    ] * 7


def test_without_a_gpu_it_runs_the_tests_and_says_what_it_left_out(bundle, tmp_path):
    status, said = report(
        bundle, "--logs", tmp_path, "--limit=300", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    verdicts = dict(re.findall(r"^## (\S+): (\w+)", said, re.M))
    assert verdicts == {
        **dict.fromkeys(["client-tests", "daemon-tests"], "passed"),
        **dict.fromkeys(
            ["parity", "memcheck", "racecheck", "daemon-bench", "client-bench"], "left"
        ),
    }, said
    assert status == 3 and "GPU: none" in said
    assert [why for why in re.findall(r"^skipped, .*", said, re.M) if "no GPU" not in why] == []
    assert {log.name for log in tmp_path.iterdir()} == {"client-tests.log", "daemon-tests.log"}


def test_a_failed_step_gives_its_cause_and_stops_no_other(bundle, fake_gpu, tmp_path):
    write_script(
        tmp_path / "compute-sanitizer",
        """[ "$2" = racecheck ] && echo '========= RACECHECK SUMMARY: 0 hazards' && exit
        yes '========= Invalid __global__ write' | head -n 5000; exit 1""",
    )
    status, said = report(bundle, "parity", "memcheck", "racecheck", env=fake_gpu)
    assert status == 1 and "GPU: Fake card, driver 1.2.3" in said
    assert re.search(r"## parity: FAILED.*\nFAILED: cannot use cuda:0", said)
    assert re.search(r"## memcheck: FAILED.*\n=+ Invalid __global__ write", said)
    assert re.search(r"## racecheck: passed.*\n=+ RACECHECK SUMMARY", said)
    assert report(bundle, "racecheck", env=fake_gpu)[0] == 0


def test_with_a_gpu_a_skipped_test_is_a_failure(bundle, fake_gpu):
    status, said = report(bundle, "client-tests", env=fake_gpu)
    assert status == 1 and "FAILED, because tests were skipped" in said


def test_a_step_is_stopped_at_its_limit_with_its_children(bundle, fake_gpu, tmp_path):
    write_script(tmp_path / "compute-sanitizer", f"sleep 100 & echo $! >{tmp_path}/child; wait")
    status, said = report(bundle, "memcheck", "--limit=1", env=fake_gpu)
    assert status == 1 and "stopped at its time limit" in said
    program = Path("/proc", (tmp_path / "child").read_text().strip(), "exe")
    wait_until(lambda: not program.exists())
