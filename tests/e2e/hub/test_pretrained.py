"""The route `pretrained`, and the way to it from a repo. tests/e2e/client loads models with it."""

import json
import math

import pytest
from safetensors import deserialize

from support import hub, quantized
from support.daemon import Daemon

CONFIG = {"model_type": "llama", "limit": math.inf}
GENERATION = '{"temperature": 0.5}'


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    served = tmp_path_factory.mktemp("served")
    configs = {"config.json": json.dumps(CONFIG), "generation_config.json": GENERATION}
    hub.write(served / "plain", hub.PLAIN | {k: text.encode() for k, text in configs.items()})
    hub.write(served / "bare", {"model.safetensors": hub.weights()})
    hub.write(served / "pipeline", hub.PIPELINE)
    quantized.gptq((32, 64), group=32).write(served / "gptq")
    with Daemon(served) as daemon:
        yield daemon


def test_plain_tensors_keep_their_types_and_configs_their_text(daemon):
    described = daemon.get("/models/plain/pretrained").json()
    assert json.loads(described["files"]["config.json"]) == CONFIG
    assert described["files"]["generation_config.json"] == GENERATION
    assert described["tensors"] == [
        {"name": "b", "dtype": "I64", "shape": [3], "computed": False},
        {"name": "w", "dtype": "F32", "shape": [50000], "computed": False},
    ]


@pytest.mark.parametrize("repo", ["plain", "gptq"])
def test_a_repos_revision_leads_to_the_tensors_of_its_files(daemon, repo):
    source = daemon.get(f"/hf/api/models/{repo}/revision/f16").json()["tensord"]
    pinned = {key: daemon.model(repo)[key] for key in ("id", "revision")}
    assert source == {"model": pinned, "lora": None, "converted": True, "dtype": "F16"}
    described = daemon.get(f"/models/{repo}/pretrained", dtype="F16").json()
    config = daemon.get(f"/hf/{repo}/resolve/f16/config.json").ok().decode()
    assert described["files"]["config.json"] == config and "quantization" not in config
    fetched = {}
    for info in described["tensors"]:
        asked = {"dtype": info["dtype"]} if info["computed"] else {}
        data = daemon.tensor(repo, info["name"], names="transformers", **asked).ok()
        fetched[info["name"]] = {"dtype": info["dtype"], "shape": info["shape"], "data": data}
    assert fetched == dict(
        deserialize(daemon.get(f"/hf/{repo}/resolve/f16/model.safetensors").ok())
    )


def test_main_is_as_stored_and_may_have_no_model(daemon):
    source = daemon.get("/hf/api/models/gptq").json()["tensord"]
    assert (source["converted"], source["dtype"]) == (False, None)
    assert daemon.get("/hf/api/models/pipeline").json()["tensord"]["model"] is None


def test_refusals(daemon):
    answer = daemon.get("/models/bare/pretrained")
    assert "no config.json" in answer.error(422, "unsupported_architecture")
    daemon.get("/models/plain/pretrained", dtype="i64").error(400, "invalid_parameter")
    daemon.get("/models/plain/pretrained", revision="0" * 32).error(409, "model_changed")
