"""A lookup, or a change on disk, costs about as much in a large catalog as in a small one."""

import itertools
import shutil
import time

import pytest

from support.cost import ONE, assert_about_as_cheap, request_cost, write_experts, write_models
from support.daemon import wait_until
from support.files import write_safetensors
from support.programs import need_program


def test_a_missing_tensor_costs_no_more_among_many(serve, tmp_path):
    path = "/models/m/tensors/layers.7.experts.7.up_proj.bias"
    few, many = (
        request_cost(serve(write_experts(tmp_path / str(n), n)), path, 404) for n in (20, 200)
    )
    assert_about_as_cheap(many, few)


@pytest.mark.parametrize(
    "mistake",
    [
        "model.text.layers.17.experts.33.up_proj.wieght",
        "model.text.layers.17.experts.33.up_proj",
        "model.text.layers.17.experts.33.up_prj.weight",
        "model.text.layer.17.experts.33.up_proj.weight",
        "model.text.layers.17.mlp.experts.33.up_proj.weight",
        "Model.text.layers.17.experts.33.up_proj.weight",
        "text.layers.17.experts.33.up_proj.weight",
        "layers.17.experts.33.up_proj.weight",
        "base_model.model.model.text.layers.17.experts.33.up_proj.weight",
    ],
)
def test_the_right_name_is_suggested_among_many(serve, tmp_path, mistake):
    message = serve(write_experts(tmp_path, 30)).tensor("m", mistake).error(404, "tensor_not_found")
    assert "did you mean 'model.text.layers.17.experts.33.up_proj.weight'" in message


def test_models_and_repos_are_suggested_among_many(serve, tmp_path):
    daemon = serve(write_models(tmp_path, 1100))
    for mistake in ["org/m777x", "orgs/m777", "m777"]:
        for path in [f"/models/{mistake}", f"/hf/api/models/{mistake}"]:
            assert "'org/m777'" in daemon.get(path).error(404, "model_not_found")


def traced(serve, root):
    """A daemon, and a function that counts its system calls on paths so far."""
    trace = root.with_suffix(".trace")
    wrapper = [need_program("strace"), "-D", "-f", "-e", "%file", "-o", str(trace)]
    env = {"ASAN_OPTIONS": "detect_leaks=0"}
    daemon = serve(root, "--rescan-interval", 0, wrapper=wrapper, env=env)
    daemon.models()
    return daemon, lambda: trace.read_bytes().count(b"\n")


def rewrite_readme(folder):
    (folder / "README.md").write_text("new")


def replace_state(folder):
    (folder / "state.tmp").write_text("{}")
    (folder / "state.tmp").rename(folder / "trainer_state.json")


def add_checkpoint(folder):
    write_safetensors(folder / "checkpoint-2/model.safetensors", {"w": ONE})


def remove_checkpoint(folder):
    shutil.rmtree(folder / "checkpoint-1")


def test_a_change_costs_the_reading_of_one_folder(serve, tmp_path):
    costs = []
    for count in [30, 300]:
        folder = write_models(tmp_path / str(count), count) / "org/m7"
        write_safetensors(folder / "checkpoint-1/model.safetensors", {"w": ONE})
        (folder / "README.md").write_text("old")
        daemon, calls = traced(serve, tmp_path / str(count))
        before = calls()
        for change in [rewrite_readme, replace_state, add_checkpoint, remove_checkpoint]:
            scans = daemon.metric("tensord_scans_total")
            change(folder)
            wait_until(lambda d=daemon, scans=scans: d.metric("tensord_scans_total") > scans)
        rewrite_readme(folder)
        assert daemon.get("/models/org/m7/files/README.md").ok() == b"new"
        assert [id for id in daemon.models() if "checkpoint" in id] == [
            "org/m7/checkpoint-2/model.safetensors"
        ]
        costs.append(calls() - before)
    assert costs[1] < 2 * costs[0]


def test_growing_logs_cost_no_scan_until_one_becomes_a_model(serve, tmp_path):
    names = ["metrics.jsonl", "train.log", "events.out.tfevents.17.host", "nohup.out", "x.unknown"]
    logs = [write_models(tmp_path, 3, "m{}.safetensors") / name for name in names]
    for log in logs:
        log.touch()
    (tmp_path / "latest.safetensors").symlink_to("m2.safetensors")
    daemon = serve(tmp_path, "--rescan-interval", 0)
    daemon.models()
    scans = daemon.metric("tensord_scans_total")
    for log in itertools.islice(itertools.cycle(logs), 40):
        with log.open("a") as file:
            file.write('{"loss": 1}\n')
        time.sleep(0.02)
    assert daemon.metric("tensord_scans_total") == scans
    logs[-1].write_bytes((tmp_path / "m0.safetensors").read_bytes())
    wait_until(lambda: "x.unknown" in daemon.models())


def test_a_large_repo_is_not_walked_for_each_request(serve, tmp_path):
    daemon, calls = traced(serve, write_models(tmp_path / "root", 300, "big/f{}/m.safetensors"))
    write_safetensors(tmp_path / "root/big/model.safetensors", {"w": ONE})
    daemon.rescan()
    path = "/hf/big/resolve/main/f7/m.safetensors"
    before = calls()
    for _ in range(30):
        daemon.get(path).ok()
    assert calls() - before < 30 * 300 / 2


@pytest.mark.parametrize("watch", ["true", "false"])
def test_a_large_repo_shows_a_change_at_once(serve, tmp_path, watch):
    repo = write_models(tmp_path / "big", 200, "sub/m{}.safetensors")
    write_safetensors(repo / "model.safetensors", {"w": ONE})
    daemon, commits = serve(tmp_path, "--watch", watch), set()
    for name in ["m3", "new", "m4", "deeper/new"]:
        commits |= {daemon.get("/hf/api/models/big").json()["sha"] for _ in range(2)}
        write_safetensors(repo / f"sub/{name}.safetensors", {"changed": ONE})
    assert len(commits | {daemon.get("/hf/api/models/big").json()["sha"]}) == 5
