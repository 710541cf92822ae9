"""A lookup, or a change on disk, costs about as much in a large catalog as in a small one."""

from pathlib import Path

import pytest

from support.files import Raw, write_safetensors

ONE = Raw("U8", (1,), b"x")
MAX_RATIO, CPU_NOISE = 3, 0.001


def cpu_seconds(daemon):
    tasks = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def request_cost(daemon, path, status):
    costs = []
    for _ in range(6):
        before = cpu_seconds(daemon)
        assert daemon.get(path).status == status
        costs.append(cpu_seconds(daemon) - before)
    return min(costs[1:])


def write_experts(root, layers):
    parts = [f"experts.{e}.{p}_proj.weight" for e in range(50) for p in ("up", "down")]
    names = [f"model.text.layers.{layer}.{part}" for layer in range(layers) for part in parts]
    return write_safetensors(root / "m.safetensors", dict.fromkeys(["head.weight", *names], ONE))


def write_models(root, count, pattern="org/m{}/model.safetensors"):
    for number in range(count):
        write_safetensors(root / pattern.format(number), {"w": ONE})
    return root


def test_a_missing_tensor_costs_no_more_among_many(serve, tmp_path):
    path = "/models/m/tensors/layers.7.experts.7.up_proj.bias"
    few, many = (
        request_cost(serve(write_experts(tmp_path / str(n), n)), path, 404) for n in (20, 200)
    )
    assert many < MAX_RATIO * few + CPU_NOISE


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
