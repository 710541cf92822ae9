"""One rank of test_ranks.py. Each check compares with what the engine loads from disk."""

import datetime
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, empty
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import tensord
from support.ranks import report

SERVED, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
MODELS = os.environ["HF_ENDPOINT"].removesuffix("/hf") + "/models"
TOKENS = torch.tensor([[1, 5, 9, 2]])


def local(state):
    return {k: v.to_local() if isinstance(v, DTensor) else v for k, v in state.items()}


def assert_equal(got, want):
    torch.testing.assert_close(local(got), local(want), rtol=0, atol=0)


def tensor_parallel(name, **more):
    got, want = (
        load(f"{root}/{name}", distributed_config=DistributedConfig(tp_size=2, **more))
        for load, root in [
            (tensord.from_pretrained, MODELS),
            (AutoModelForCausalLM.from_pretrained, SERVED),
        ]
    )
    assert any(isinstance(parameter, DTensor) for parameter in want.parameters())
    assert_equal(got.state_dict(), want.state_dict())
    assert torch.equal(got(TOKENS).logits, want(TOKENS).logits)


def dtensors():
    mesh = dist.init_device_mesh("cpu", (2,))
    state, want = {}, {}
    for name, tensor in load_file(SERVED / "dcp/model.safetensors").items():
        place = [Shard(int("down" in name)) if tensor.ndim == 2 else Replicate()]
        want[name] = distribute_tensor(tensor.float(), mesh, place)
        state[name] = empty(tensor.shape, device_mesh=mesh, placements=place)
    state["model.norm.weight"] = state["model.norm.weight"].to_local()
    dcp.load(state, storage_reader=tensord.StorageReader(f"{MODELS}/dcp"))
    assert_equal(state, want)


def reader_on_two_revisions():
    reader = tensord.StorageReader(f"{MODELS}/changing") if RANK == 0 else None
    if reader:
        os.utime(SERVED / "changing/model.safetensors")
    dist.barrier()
    reader = reader or tensord.StorageReader(f"{MODELS}/changing")
    with pytest.raises(dcp.CheckpointException, match="opened at two revisions"):
        dcp.load({"model.norm.weight": torch.empty(128)}, storage_reader=reader)


def transformers_on_two_revisions():
    class Staggered(type(AutoModelForCausalLM.from_pretrained(SERVED / "changing"))):
        """Rank 0 has all its weights when the model changes, and rank 1 has not begun."""

        @classmethod
        def from_pretrained(cls, *args, distributed_config, **kwargs):
            loaded = cls.__base__.from_pretrained(*args, **kwargs)
            if RANK == 0:
                os.utime(SERVED / "changing/model.safetensors")
                dist.barrier()
            return loaded

    if RANK == 1:
        dist.barrier()
    with pytest.raises(tensord.Error, match="opened at two revisions"):
        tensord.from_pretrained(
            f"{MODELS}/changing",
            model_class=Staggered,
            distributed_config=DistributedConfig(tp_size=2),
        )


torch.set_grad_enabled(False)
patience = datetime.timedelta(minutes=3)
dist.init_process_group("gloo", f"file://{Path.cwd()}/store", patience, 2, RANK)
report(
    {
        "llama": lambda: tensor_parallel("llama"),
        "mixtral": lambda: tensor_parallel("mixtral", ep_size=2),
        "dcp": dtensors,
        "reader_on_two_revisions": reader_on_two_revisions,
        "transformers_on_two_revisions": transformers_on_two_revisions,
    }
)
dist.destroy_process_group()
