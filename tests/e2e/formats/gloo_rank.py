"""usage: gloo_rank.py RANK FOLDER. One of two ranks that save a training state in several ways.

Rank 0 also saves what torch loads from the first of them, as .loaded.pt.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/.rendezvous", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)


def spread(placement, *shape, dtype=torch.float32):
    return distribute_tensor((9 * torch.randn(shape)).to(dtype), mesh, [placement])


layer = torch.nn.Linear(5, 7)
layer.weight = torch.nn.Parameter(spread(Shard(0), 7, 5))
layer.bias = torch.nn.Parameter(spread(Replicate(), 7))
optimizer = torch.optim.AdamW(layer.parameters(), foreach=False)
layer.weight.grad, layer.bias.grad = spread(Shard(0), 7, 5), spread(Replicate(), 7)
optimizer.step()

tensors = {
    "model": layer.state_dict(),
    "optimizer": {"state": optimizer.state_dict()["state"]},
    "columns": spread(Shard(1), 6, 9, dtype=torch.bfloat16),
    "middle": spread(Shard(1), 3, 5, 4, dtype=torch.int32),
    "one_row": spread(Shard(0), 1, 4),
    "transposed": spread(Shard(0), 6, 4).t(),
    "plain": {
        "strided": torch.randn(4, 6).t(),
        "none": torch.zeros(0, 3),
        "on": torch.tensor(True),
    },
}
state = tensors | {"groups": optimizer.state_dict()["param_groups"], "step": 100}

dcp.save(state, checkpoint_id=folder / "default")
writers = {
    "threads": {"thread_count": 3},
    "file_each": {"single_file_per_rank": False},
    "as_safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
}
for name, options in writers.items():
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / name, sync_files=False, **options))
dcp.save(state, checkpoint_id=folder / "by_rank", use_collectives=False)
hugging_face = dcp.HuggingFaceStorageWriter(str(folder / "hugging_face"), save_distributed=True)
dcp.save(tensors, storage_writer=hugging_face)
dist.barrier()
dist.destroy_process_group()
if rank == 0:
    dcp_to_torch_save(folder / "default", folder / ".loaded.pt")
