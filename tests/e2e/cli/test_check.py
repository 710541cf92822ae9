"""tensord check."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest

from support.daemon import BINARY, environment, tensord, wait_until
from support.figures import save, save_quantized
from support.files import Raw, write_gguf, write_safetensors
from support.numbers import NUMPY_TYPES

MIB = 1 << 20


def report(*paths, status):
    result = tensord("check", *paths, "--json")
    assert result.returncode == status, result.stderr
    return {model["id"]: model for model in json.loads(result.stdout)["models"]}


def test_a_sound_model_passes_quietly(tmp_path):
    arrays = {
        "edge": np.array([65504, -65519.99], np.float32),
        "empty": np.zeros(0, np.float32),
        "ids": np.array([1 << 40]),  # integers are never narrowed to f16
        "scalar": np.array(1.0),
    }
    path = save(tmp_path / "m.safetensors", arrays)
    result = tensord("check", path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "m.safetensors: ok, 4 tensors\n"
    model = report(path, status=0)["m.safetensors"]
    assert (model["status"], model["tensors_read"], model["tensors"]) == ("ok", 4, [])


@pytest.mark.parametrize(
    ("value", "finding"),
    [
        (np.nan, "1 NaN, the first at [5,7]"),
        (-np.inf, "1 infinite, the first at [5,7]"),
        (-65520, "1 would overflow f16, with magnitudes up to 65520"),
    ],
)
def test_each_finding_is_a_fault(tmp_path, value, finding):
    bad = np.ones((8, 9), np.float32)
    bad[5, 7] = value
    result = tensord("check", save(tmp_path / "m.safetensors", {"bad": bad, "good": np.ones(3)}))
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        f"m.safetensors: bad: {finding}",
        "m.safetensors: faults in 1 of 2 tensors",
    ]


def test_the_counts_equal_numpy(tmp_path):
    rng = np.random.default_rng(12)
    values = rng.standard_normal((1100, 1000)) * 30000
    values.flat[rng.choice(values.size, 90)] = np.tile([np.nan, np.inf, -np.inf], 30)
    arrays = {name: values.astype(NUMPY_TYPES[name]) for name in ("BF16", "F32", "F64")}
    sound = {f"A{i}": np.ones(1) for i in range(300)}  # more than one batch
    model = report(save(tmp_path / "m.safetensors", arrays | sound), status=1)["m.safetensors"]
    assert (model["status"], model["tensors_read"]) == ("faulty", 303)
    for got, (name, array) in zip(model["tensors"], arrays.items(), strict=True):
        wide = array.astype(np.float64)
        finite = wide[np.isfinite(wide)]
        with np.errstate(over="ignore"):
            overflows = np.isinf(finite.astype(np.float16)).sum()
        assert got == {
            "name": name,
            "fault": True,
            "nan": np.isnan(wide).sum(),
            "inf": np.isinf(wide).sum(),
            "f16_overflow": overflows,
            "first_nonfinite": np.argwhere(~np.isfinite(wide))[0].tolist(),
            "max_abs": np.abs(finite).max(),
        }


def test_a_block_whose_scale_is_nan_is_found(tmp_path):
    blocks = b"".join(np.float16(scale).tobytes() + b"\1" * 32 for scale in (1, np.nan))
    path = write_gguf(tmp_path / "m.gguf", {"w": Raw("Q8_0", (2, 32), blocks)})
    assert "w: 32 NaN, the first at [1,0]" in tensord("check", path).stdout


def test_a_bad_scale_shows_in_its_weight(tmp_path):
    models = save_quantized(tmp_path)
    for id, model in report(tmp_path, status=1).items():
        values, _ = models["gptq" if "gptq" in id else "fp8"]
        assert [(t["name"], t["nan"], t["inf"]) for t in model["tensors"]] == [
            ("a.weight", np.isnan(values).sum(), np.isinf(values).sum())
        ]


def test_a_broken_file_is_a_fault_and_the_others_are_still_read(tmp_path):
    os.truncate(save(tmp_path / "cut.safetensors", {"w": np.ones(1000)}), 4000)
    with save(tmp_path / "long.safetensors", {"w": np.ones(1)}).open("ab") as file:
        file.write(b"extra")
    models = report(tmp_path, status=1)
    assert models["cut.safetensors"]["status"] == "error"
    assert "truncated" in models["cut.safetensors"]["error"]["message"]
    assert models["long.safetensors"]["status"] == "ok"
    assert models["long.safetensors"]["warnings"]
    result = tensord("check", tmp_path)
    assert [line.split(": ")[1] for line in result.stdout.splitlines()] == [
        "broken",
        "warning",
        "ok, 1 tensor",
    ]
    assert "1 of 2 models" in result.stderr


def test_every_tensor_is_read_once_even_if_it_cannot_be_decoded(tmp_path):
    size = 8 * MIB
    write_gguf(tmp_path / "g.gguf", {"new": Raw(200, (32,), size), "w": Raw("I8", (size,), size)})
    tensors = {
        "a.qweight": Raw("I32", (size // 4,), size),
        "w": Raw("F32", (size // 4,), size),
        "z": Raw("C64", (size // 8,), size),
    }
    write_safetensors(tmp_path / "s.safetensors", tensors)
    command = [BINARY, "check", tmp_path, "--json"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        models = json.load(process.stdout)["models"]
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with open(f"/proc/{process.pid}/io") as counters:
            assert int(counters.readline().removeprefix("rchar:")) // size == 5
    assert process.returncode == 0
    assert [(t["name"], t["fault"], t["error"]["code"]) for m in models for t in m["tensors"]] == [
        ("new", False, "unsupported_dtype"),
        ("a.qweight", False, "needs_scales"),
        ("z", False, "unsupported_dtype"),
    ]
    assert "ok, 3 tensors (2 not decoded)" in tensord("check", tmp_path).stdout


def test_a_terminal_gets_a_bar_and_a_file_cut_meanwhile_is_a_fault(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": Raw("F32", (1 << 37,), 1 << 39)})
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [BINARY, "check", path], env=environment(), stdout=subprocess.PIPE, stderr=theirs
    ) as process:
        os.close(theirs)
        try:
            drawn = os.read(ours, 4096)
        finally:
            os.truncate(path, 0)
        assert b"w: broken: " in process.stdout.read()
    os.close(ours)
    assert b"of 549.76 GB" in drawn
    assert process.returncode == 1


def test_checking_nothing_is_no_success(tmp_path):
    assert tensord("check").returncode == 2
    assert tensord("check", tmp_path / "absent").returncode == 2
    result = tensord("check", tmp_path)
    assert result.returncode == 1
    assert "nothing was checked" in result.stderr


def test_a_stored_zip_member_is_compared_with_its_crc(tmp_path):
    path, values = tmp_path / "m.npz", np.arange(100_000, dtype=np.int32)
    np.savez(path, w=values)
    report(path, status=0)
    path.write_bytes(path.read_bytes().replace(values[-9:].tobytes(), bytes(36)))
    assert "CRC" in report(path, status=1)["m.npz"]["error"]["message"]


def test_a_run_is_checked_in_the_order_of_its_steps(tmp_path):
    steps = ["step-0", "step-2", "step-009", "step-9", "step-10", "step-100", "step-" + "9" * 30]
    for step in steps:
        save(tmp_path / step / "m.safetensors", {"w": np.ones(2)})
    assert tensord("check", tmp_path).stderr == "tensord: all 7 models are ok, with 7 tensors\n"

    for step in steps[3:]:
        save(tmp_path / step / "m.safetensors", {"w": np.array([np.nan])})
    assert list(report(tmp_path, status=1)) == [f"{step}/m.safetensors" for step in steps]
    result = tensord("check", tmp_path, "--json")
    assert json.loads(result.stdout)["first_faulty"] == "step-9/m.safetensors"
    assert result.stderr.endswith("4 of 7 models; the first is step-9/m.safetensors\n")


def test_the_route_reports_what_the_command_does(serve, tmp_path):
    save(tmp_path / "good.safetensors", {"w": np.ones(3)})
    save(tmp_path / "bad.safetensors", {"w": np.array([[1, 2], [np.inf, 1e6]])})
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "bad.safetensors").read_bytes()[:-1])
    daemon = serve(tmp_path)
    answers = {id: daemon.get(f"/models/{id}/check").json() for id in daemon.models()}
    assert answers == report(tmp_path, status=1)
    assert [answer["status"] for answer in answers.values()] == ["faulty", "error", "ok"]
    assert answers["bad.safetensors"]["tensors"][0]["first_nonfinite"] == [1, 0]
    daemon.get("/models/good/check", revision="0" * 32).error(409, "model_changed")


def test_the_route_stops_when_its_client_leaves(serve, tmp_path):
    size = 1 << 40  # a hole, which would take minutes to read
    write_safetensors(tmp_path / "m.safetensors", {"w": Raw("F32", (size // 4,), size)})
    daemon = serve(tmp_path, "--max-conversions", 1)
    client = daemon.connect()
    client.request("GET", "/models/m/check")
    wait_until(lambda: daemon.bytes_read() > 64 * MIB)
    client.close()
    assert daemon.get("/models/m/stats/w", slice=":4").json()["count"] == 4  # needs the one slot
