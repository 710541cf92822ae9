"""Real S3 clients list and fetch a stored and a virtual revision, bit for bit."""

import importlib.util
import json
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save

from support import s3
from support.daemon import Daemon
from support.hub import contents, write
from support.programs import lacking, run
from support.tokens import write_tokens

pytestmark = pytest.mark.external

RNG = np.random.default_rng(0)
# Even as BF16 it takes more than one of the clients' ranges of 8 MiB.
TENSORS = {
    "large": RNG.standard_normal((2200, 2048), np.float32),
    "small": RNG.standard_normal((3, 5), np.float32),
}
STORED = {
    "config.json": b"{}",
    "model.safetensors": save(TENSORS),
    "merges.txt": b"",
    "additional_chat_templates/tool use+é.jinja": b"{{ tools }}",
}
EXPECTED = {
    "acme/m": {name: array.tobytes() for name, array in TENSORS.items()},
    "acme/m@bf16": {name: a.astype(ml_dtypes.bfloat16).tobytes() for name, a in TENSORS.items()},
}
STREAM = """
import sys, torch
from runai_model_streamer import SafetensorsStreamer, list_safetensors, pull_files

prefix, out = sys.argv[1:]
pull_files(prefix, out + "/files", ignore_pattern=["*.safetensors"])
with SafetensorsStreamer() as streamer:
    streamer.stream_files(list_safetensors(prefix))
    for name, tensor in streamer.get_tensors():
        tensor.view(torch.uint8).numpy().tofile(f"{out}/tensors/{name}")
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    top = tmp_path_factory.mktemp("s3")
    write(top / "models/acme/m", STORED)
    write(top / "models/acme/m-2", {"model.safetensors": save({"w": TENSORS["small"]})})
    tokens = write_tokens(top / "tokens", {"engine": "acme/*"})
    with Daemon(top / "models", "--token-file", tokens) as daemon:
        yield daemon


def check(files, repo):
    assert files.keys() == STORED.keys()
    if repo == "acme/m":
        assert files == STORED
        return
    assert json.loads(files["config.json"])["dtype"] == "bfloat16"
    assert {k: v["data"] for k, v in deserialize(files["model.safetensors"])} == EXPECTED[repo]


@pytest.mark.parametrize("repo", EXPECTED)
def test_boto3(daemon, tmp_path, repo):
    client, files = s3.client(daemon, "engine"), {}
    for item in client.list_objects_v2(Bucket="repos", Prefix=repo + "/")["Contents"]:
        client.download_file("repos", item["Key"], tmp_path / "file")
        files[item["Key"].removeprefix(repo + "/")] = (tmp_path / "file").read_bytes()
    check(files, repo)


@pytest.mark.parametrize("provider", ["Other", "Minio"])  # which list in versions 1 and 2
@pytest.mark.parametrize("repo", EXPECTED)
def test_rclone(daemon, tmp_path, repo, provider):
    env = s3.client_environment(daemon, "engine") | {"RCLONE_CONFIG": str(tmp_path / "none")}
    flags = ["--s3-env-auth", "--s3-endpoint", daemon.url, "--s3-provider", provider]
    flags += ["--s3-list-chunk", "2", "--retries", "1", "--low-level-retries", "1"]
    run("rclone", "copy", f":s3:repos/{repo}", tmp_path / "copy", *flags, env=env)
    check(contents(tmp_path / "copy"), repo)
    assert run("rclone", "lsf", ":s3:repos/acme", *flags, env=env).stdout.split() == ["m/", "m-2/"]
    assert run("rclone", "lsf", ":s3:", *flags, env=env).stdout.split() == ["repos/"]


@pytest.mark.parametrize("repo", EXPECTED)
def test_runai_model_streamer(daemon, tmp_path, repo):
    if not importlib.util.find_spec("runai_model_streamer_s3"):
        lacking("torch", "run with TD_WITH_TORCH=1")
    (tmp_path / "tensors").mkdir()
    env = s3.client_environment(daemon, "engine")
    run(sys.executable, "-c", STREAM, f"s3://repos/{repo}/", tmp_path, env=env)
    assert contents(tmp_path / "tensors") == EXPECTED[repo]
    assert contents(tmp_path / "files").keys() == STORED.keys() - {"model.safetensors"}
