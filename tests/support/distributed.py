"""Distributed checkpoints in any layout, written with NumPy and pickle alone."""

import io
import itertools
import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

Array = np.typing.NDArray[Any]
# A tensor's name, the rank that saves the piece, and where the piece lies.
Piece = tuple[str, int, tuple[slice, ...]]

METADATA = "torch.distributed.checkpoint.metadata"
STORAGES = {"float32": "Float", "float16": "Half", "int64": "Long", "uint8": "Byte"}


class Raw(bytes):
    """Opcodes, which go into a pickle as they are."""


def dumped(value: object) -> bytes:
    if isinstance(value, Raw):
        return value
    if isinstance(value, dict):
        return b"}(" + b"".join(dumped(k) + dumped(v) for k, v in value.items()) + b"u"
    if isinstance(value, list | tuple):
        return b"(" + b"".join(map(dumped, value)) + (b"l" if isinstance(value, list) else b"t")
    if isinstance(value, str):
        return b"X" + len(value.encode()).to_bytes(4, "little") + value.encode()
    return pickle.dumps(value, 2)[2:-1]


def named(module: str, name: str) -> Raw:
    return Raw(f"c{module}\n{name}\n".encode())


def call(module: str, name: str, *arguments: object) -> Raw:
    return Raw(named(module, name) + dumped(arguments) + b"R")


def instance(name: str, state: object, module: str = METADATA) -> Raw:
    return Raw(named(module, name) + b")\x81" + dumped(state) + b"b")


def size(numbers: Sequence[int]) -> Raw:
    return call("torch", "Size", tuple(numbers))


def record(values: Array) -> bytes:
    """What torch.save writes for one tensor."""
    storage = ("storage", named("torch", STORAGES[values.dtype.name] + "Storage"), "0", "cpu")
    strides = [int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim)]
    data = Raw(dumped((*storage, values.size)) + b"Q")
    root = call("torch._utils", "_rebuild_tensor_v2", data, 0, values.shape, strides, False, {})
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + root + b".")
        archive.writestr("archive/data/0", values.tobytes())
    return out.getvalue()


def grid(name: str, *edges: Sequence[int]) -> list[Piece]:
    """Cuts each axis at its edges, which include both ends. Each piece is another rank's."""
    spans = [[slice(*pair) for pair in itertools.pairwise(axis)] for axis in edges]
    return [(name, rank, box) for rank, box in enumerate(itertools.product(*spans))]


def write_distcp(
    folder: Path,
    tensors: Mapping[str, Array],
    pieces: Sequence[Piece],
    info: Mapping[str, object] | None = None,
    **attributes: object,
) -> Path:
    """`info` is added to each _StorageInfo, and `attributes` to the Metadata."""
    files: dict[str, bytearray] = {}
    chunks: dict[str, list[Raw]] = {name: [] for name in tensors}
    storage = {}
    for name, rank, box in pieces:
        values, start = np.asarray(tensors[name][box]), size([span.start for span in box])
        path, data = f"__{rank}_0.distcp", record(values)
        file = files.setdefault(path, bytearray())
        place = {"relative_path": path, "offset": len(file), "length": len(data), **(info or {})}
        file += data
        key = instance("MetadataIndex", {"fqn": name, "offset": start})
        storage[key] = instance("_StorageInfo", place, "torch.distributed.checkpoint.filesystem")
        chunk = {"offsets": start, "sizes": size(values.shape)}
        chunks[name].append(instance("ChunkStorageMetadata", chunk))

    items = {}
    for name, whole in tensors.items():
        properties = instance("TensorProperties", (named("torch", whole.dtype.name),))
        fields = {"properties": properties, "size": size(whole.shape), "chunks": chunks[name]}
        items[name] = instance("TensorStorageMetadata", fields)
    root = {"state_dict_metadata": items, "storage_data": storage, **attributes}
    folder.mkdir(parents=True, exist_ok=True)
    for path, file in files.items():
        (folder / path).write_bytes(file)
    (folder / ".metadata.tmp").write_bytes(b"\x80\x02" + instance("Metadata", root) + b".")
    (folder / ".metadata.tmp").rename(folder / ".metadata")
    return folder


def rank_file(rank: int) -> str:
    return f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"


def write_rank_safetensors(
    folder: Path, tensors: Mapping[str, Array], pieces: Sequence[Piece]
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for rank in {rank for _, rank, _ in pieces}:
        own = {name: box for name, its_rank, box in pieces if its_rank == rank}
        values = {name: np.asarray(tensors[name][box]).copy() for name, box in own.items()}
        starts = {name: {"saved_offsets": [s.start for s in box]} for name, box in own.items()}
        notes = {"DCP_SHARDING_INFO": json.dumps(starts)}
        (folder / rank_file(rank)).write_bytes(save(values, notes))
    return folder
