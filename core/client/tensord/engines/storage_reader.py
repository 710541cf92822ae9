"""A model on a daemon as a checkpoint for torch.distributed.checkpoint.load."""

from dataclasses import replace
from typing import Any

import torch
from torch.distributed import checkpoint as dcp

from .. import memory
from ..errors import Error
from ..remote import RemoteModel
from ..specs import Spec
from .ranks import check_one_revision, pin_of


def _describe(spec: Spec) -> Any:
    """As one chunk, so that the planner asks for exactly each rank's box."""
    size = torch.Size(spec.shape)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = dcp.metadata.TensorProperties(memory.torch_dtype(spec))
    return dcp.TensorStorageMetadata(properties, size, [chunk])


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """It pins the model's revision when it is made. `options` are those of `safe_open`."""

    def __init__(self, url: str, **options: Any) -> None:
        # torch would hide an error that read_metadata raised, so all that can fail is done here.
        self._model = RemoteModel(url, **options)
        self._tensors = {name: _describe(spec) for name, spec in self._model.specs.items()}

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return str(checkpoint_id).startswith(("http://", "https://"))

    def reset(self, checkpoint_id: object = None) -> None:
        if checkpoint_id is not None:
            raise Error("invalid_parameter", "leave out checkpoint_id; the reader has its own URL")

    def read_metadata(self) -> Any:
        return dcp.Metadata(dict(self._tensors))

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return replace(plan, storage_data=pin_of(self._model.source))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        check_one_revision([plan.storage_data for plan in plans])
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        # Another planner may hand out one buffer again and again.
        at_once = max(len(plan.items), 1) if type(planner) is dcp.DefaultLoadPlanner else 1
        for first in range(0, len(plan.items), at_once):
            self._read(plan.items[first : first + at_once], planner)
        self._model.source.verify()
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _read(self, items: list[Any], planner: Any) -> None:
        targets = [planner.resolve_tensor(item).detach() for item in items]
        group = self._model.fetcher.group()
        for item, target in zip(items, targets, strict=True):
            runs = zip(item.storage_offsets, item.lengths, strict=True)
            box = tuple(range(first, first + count) for first, count in runs)
            group.add(self._model.specs[item.storage_index.fqn], target, box)
        group.wait()
        for item, target in zip(items, targets, strict=True):
            planner.commit_tensor(item, target)
