"""Clients cache files under their tags, and users pin commits, so neither may change in an upgrade.

The expected values are those that the released program gives for these same files.
"""

import json
import os

import numpy as np
import pytest

from support.checkpoints import Storage, tensor, write_checkpoint
from support.files import Raw, write_safetensors

MTIME_NS = 1_700_000_000_123_456_789
VALUES = np.arange(24, dtype="<f4").tobytes()


def write_plain(repo):
    tensors = {"w": Raw("F32", (4, 6), VALUES), "ids": Raw("I64", (2,), bytes(16))}
    write_safetensors(repo / "model.safetensors", tensors, {"format": "pt"})
    return {}


def write_strided(repo):
    storage = Storage("0", 24)
    state = {"transposed": tensor(storage, [6, 4], [1, 6]), "part": tensor(storage, [3], [2], 5)}
    write_checkpoint(repo / "pytorch_model.bin", state, {"0": VALUES})
    return {}


def write_gptq(repo):
    tensors = {
        "l.qweight": Raw("I32", (4, 8), bytes(range(128))),
        "l.qzeros": Raw("I32", (1, 1), b"\x77" * 4),
        "l.scales": Raw("F16", (1, 8), np.ones(8, "<f2").tobytes()),
        "l.g_idx": Raw("I32", (32,), bytes(128)),
    }
    write_safetensors(repo / "model.safetensors", tensors)
    return {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}


def identifiers(serve, repo, write):
    """By revision: its commit, and then the tags of its config and its weights."""
    config = {"model_type": "llama"} | write(repo)
    (repo / "config.json").write_text(json.dumps(config))
    for path in repo.iterdir():
        os.utime(path, ns=(MTIME_NS, MTIME_NS))
    daemon, found = serve(repo.parent, "--etag", "portable"), {}
    for revision in ["main", "f32", "f16", "bf16"]:
        info = daemon.get(f"/hf/api/models/m/revision/{revision}", blobs="true").json()
        found[revision] = [info["sha"], *(file["blobId"] for file in info["siblings"])]
    return found


RELEASED = {
    write_plain: {
        "main": [
            "c9c935aaaaddb8b2578b2236722e196b00000000",
            "a794c68346a5dfcb85e6f55eb1cc1c84",
            "c40a97718bca0ab396b904bdf6cd28b2",
        ],
        "f32": [
            "17fc455d2bc3f814f25486d33b8e81ab00000001",
            "b3709993e07467ef6251ab94b15caa32",
            "b79b2f0370f5b89a0f68955fc32f2e40",
        ],
        "f16": [
            "995abb2bdec8225a79992e41907193a000000002",
            "4d3f6e066dbf32b9ff7e961c5d3eee30",
            "9447ab56b77edcc093dc89f4cda9d84b",
        ],
        "bf16": [
            "fbf62ae3b7ac956ed69705a7b452b4e200000003",
            "cffd37cb492baf5d008b216b888adfb4",
            "cf34ff045b30a4a306226b26f0b6c962",
        ],
    },
    write_strided: {
        "main": [
            "6f7e8a50cd90d1d00a4691b73b05a6cf00000000",
            "a794c68346a5dfcb85e6f55eb1cc1c84",
            "7394fcfa50538a2f148f6615e2abe2cd",
        ],
        "f32": [
            "70cf1b8d7d0a52ce9618d5e771fdbf0200000001",
            "b3709993e07467ef6251ab94b15caa32",
            "95623ed46757a23b88f48c0a8a7ad89d",
        ],
        "f16": [
            "00f6dbf897168f7644aaf98803b9c52800000002",
            "4d3f6e066dbf32b9ff7e961c5d3eee30",
            "b1e9cacfc77448f3b5f3385c36cebc8b",
        ],
        "bf16": [
            "2b192e0b822bf2fd3a7ea2a9d9900d4d00000003",
            "cffd37cb492baf5d008b216b888adfb4",
            "664c93b5951caadececa9cde7eb6951c",
        ],
    },
    write_gptq: {
        "main": [
            "6d049cdbcd6723a2164ec7b44aab707200000000",
            "73143c24e50ba03533d98a07243ccc36",
            "d7c125a0fd8de4048b1633375ac65a3d",
        ],
        "f32": [
            "b52c3beb91364099e74ba595bf7bff7a00000001",
            "b3709993e07467ef6251ab94b15caa32",
            "6e701388b4fa75edbd6cb26faafd1216",
        ],
        "f16": [
            "821c986d9b8c256dee93d039df45592a00000002",
            "4d3f6e066dbf32b9ff7e961c5d3eee30",
            "bc66bd33807f29119763a39b4e71f923",
        ],
        "bf16": [
            "ec96c81b4b9d3034566f4221a08ef7ea00000003",
            "cffd37cb492baf5d008b216b888adfb4",
            "4e98b1fb0f356f11f6f5eba960310e9d",
        ],
    },
}


@pytest.mark.parametrize("write", RELEASED)
def test_commits_and_tags_are_those_of_the_released_program(serve, tmp_path, write):
    assert identifiers(serve, tmp_path / "m", write) == RELEASED[write]
