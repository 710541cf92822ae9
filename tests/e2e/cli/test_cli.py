"""The command line."""

import json
import re
import shlex
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from support.daemon import BINARY, ROOT, environment, tensord, wait_until
from support.files import Raw, write_pieces, write_safetensors

TENSORS = {"w": Raw("F16", (1000, 2), bytes(4000))}


def test_the_demo_prints_lines_that_work_and_leaves_nothing(serve, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    daemon = serve("--demo", env={"TMPDIR": str(temporary)})
    wait_until(lambda: "shard.npy" in daemon.log)
    lines = re.findall(r"^ +(curl .*)$", daemon.log, re.MULTILINE)
    assert len(lines) == 5
    for line in lines:
        subprocess.run(
            [*shlex.split(line), "--fail", "--silent"],
            cwd=tmp_path,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    [directory] = temporary.iterdir()
    floats = load_file(directory / "float.safetensors")
    for tensor in gguf.GGUFReader(directory / "quantized.gguf").tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.abs(values - floats[tensor.name]).max() < 0.004
    assert np.array_equal(np.load(tmp_path / "shard.npy"), values[:, 64:128].astype(np.float16))
    daemon.stop()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("", "tensord serve"),
        ("serve", "--demo"),
        ("srve", "'serve'"),
        ("serve {d} --wrokers 2", "--workers?"),
        ("serve {d} --workers", "needs a value"),
        ("serve {d} --workers=-1", "0 to 1024"),
        ("serve {d} --etag strong", "local|portable"),
        ("serve {d} --device gpu", "cuda"),
        ("serve {d} --compute-dtype f64", "f32|f16|bf16"),
        ("serve {d} --compute-dtype-for f16", "GLOB="),
        ("serve {d} --isa sse", "avx2"),
        ("serve {d} --token-file /dev/null --allow-anonymous", "either"),
        ("serve -- --demo", "No such file"),
        ("serve {d} --staging-cache 1X", "512M"),
        ("serve {d} --listen 8470", "HOST:PORT"),
        ("serve {d} --listen 0.0.0.0:0", "--token-file"),
        ("serve {d} --token-file {d}/nothing", "No such file"),
        ("serve {d} --token-file /dev/null", "no token"),
        ("serve {d}/nothing", "No such file"),
        ("serve a={d} a={d}", "NAME="),
        ("inspect", "PATH"),
        ("inspect {d} --demo", "no option"),
    ],
)
def test_wrong_usage_exits_with_2_and_says_what_to_do(tmp_path, arguments, hint):
    result = tensord(*arguments.format(d=tmp_path).split())
    assert result.returncode == 2 and hint in result.stderr


@pytest.mark.parametrize(
    "arguments", ["inspect {m}", "check {m}", "compatible {m} {m}", "check-config {m}"]
)
def test_output_that_cannot_be_written_is_a_failure(tmp_path, arguments):
    model = write_safetensors(tmp_path / "m.safetensors", TENSORS)
    with open("/dev/full", "w") as full:
        command = [BINARY, *arguments.format(m=model).split()]
        result = subprocess.run(command, env=environment(), stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and b"No space left" in result.stderr


def test_the_demo_says_where_it_could_not_write(tmp_path):
    result = tensord("serve", "--demo", env={"TMPDIR": str(tmp_path / "nothing")})
    assert result.returncode == 1 and "TMPDIR" in result.stderr


def test_a_port_in_use_exits_with_1(serve, tmp_path):
    result = tensord("serve", tmp_path, "--listen", f"127.0.0.1:{serve(tmp_path).port}")
    assert result.returncode == 1 and "--listen" in result.stderr


def test_a_flag_outranks_its_variable(serve, tmp_path):
    for name in "ab":
        write_safetensors(tmp_path / name / "m.safetensors", TENSORS)
    env = {
        "TENSORD_WORKERS": "3",
        "TENSORD_ISA": "scalar",
        "TENSORD_DIRS": f"{tmp_path}/a:x={tmp_path}/b",
    }
    for daemon, workers, ids in [
        (serve(env=env), 3, ["m.safetensors", "x/m.safetensors"]),
        (serve("--workers=5", tmp_path / "b", env=env), 5, ["m.safetensors"]),
    ]:
        info = daemon.get("/info").json()
        assert (info["isa"], info["devices"][0]["workers"], list(daemon.models())) == (
            "scalar",
            workers,
            ids,
        )
    result = tensord("serve", tmp_path, env={"TENSORD_WORKERS": "many"})
    assert result.returncode == 2 and "TENSORD_WORKERS" in result.stderr


def test_the_manual_has_every_flag():
    flags = set(re.findall(r"^  (--[a-z-]+)", tensord("--help").stdout, re.MULTILINE))
    assert {"--listen", "--json"} < flags
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert {flag for flag in flags if not re.search(rf"`{flag}[ `]", manual)} == set()


def test_inspect(serve, tmp_path):
    good = write_safetensors(tmp_path / "good.safetensors", TENSORS)
    write_pieces(tmp_path / "broken\x1b.gguf", [b"<html>"])
    result = tensord("inspect", tmp_path)
    assert result.returncode == 1
    assert [line.split()[:5] for line in result.stdout.splitlines()] == [
        ["broken\\x1b.gguf", "gguf", "error:", "broken\\x1b.gguf:", "the"],
        ["good.safetensors", "safetensors", "unknown", "1", "tensor"],
    ]
    assert (
        json.loads(tensord("inspect", "--json", tmp_path).stdout)
        == serve(tmp_path).get("/models").json()
    )
    result = tensord("inspect", good)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 1)


def test_inspecting_a_shard_shows_its_whole_model(tmp_path):
    names = {n: f"model-0000{i}-of-00002.safetensors" for i, n in enumerate("ab", 1)}
    for tensor, name in names.items():
        write_safetensors(tmp_path / name, {tensor: TENSORS["w"]})
    write_safetensors(tmp_path / "other.safetensors", TENSORS)

    def listed(*paths):
        result = tensord("inspect", "--json", *(tmp_path / path for path in paths))
        assert result.stderr == ""
        return [(m["id"], m["tensor_count"]) for m in json.loads(result.stdout)["models"]]

    assert listed(names["b"]) == [(names["a"], 2)]
    assert listed(*names.values(), "other.safetensors") == [
        (names["a"], 2),
        ("other.safetensors", 1),
    ]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert (
        listed(names["b"])
        == listed("model.safetensors.index.json")
        == [("model.safetensors.index.json", 2)]
    )
