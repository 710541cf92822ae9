"""Checkpoints written without PyTorch, for what it will not write and where it is absent."""

import io
import pickle
import struct
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
FLAGS_FIELD, CRC_FIELD, PACKED_SIZE_FIELD, SIZE_FIELD = 8, 16, 20, 24


@dataclass(eq=False)
class Global:
    name: str


@dataclass(eq=False)
class Call:
    function: str
    arguments: tuple[Any, ...] = ()
    state: object = None


@dataclass(eq=False)
class Storage:
    key: str
    count: int
    kind: str = "Float"
    view: tuple[str, int, int] | None = None


def tensor(
    storage: object, shape: Sequence[int], strides: Sequence[int], offset: int = 0, *more: object
) -> Call:
    arguments = (storage, offset, tuple(shape), tuple(strides), False, None, *more)
    return Call("torch._utils._rebuild_tensor_v2", arguments)


class _Pickler(pickle._Pickler):
    """Python's own, but for names that it need not be able to import."""

    legacy = False
    write: Any

    def persistent_id(self, obj: Any) -> object:
        if not isinstance(obj, Storage):
            return None
        fields = ("storage", Global(f"torch.{obj.kind}Storage"), obj.key, "cpu", obj.count)
        return (*fields, obj.view) if self.legacy else fields

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, Global):
            self.write(pickle.GLOBAL + "\n".join(obj.name.rsplit(".", 1)).encode() + b"\n")
        elif isinstance(obj, Call):
            self.save(Global(obj.function))
            self.save(obj.arguments)
            self.write(pickle.REDUCE)
            if obj.state is not None:
                self.save(obj.state)
                self.write(pickle.BUILD)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]


def pickled(root: object, protocol: int = 2, legacy: bool = False) -> bytes:
    out = io.BytesIO()
    pickler = _Pickler(out, protocol)
    pickler.legacy = legacy
    pickler.dump(root)
    return out.getvalue()


def legacy_header(root: object, keys: Sequence[str], protocol: int = 2) -> bytes:
    parts = [LEGACY_MAGIC, 1001, {"little_endian": True}, root, list(keys)]
    return b"".join(pickled(part, protocol, legacy=True) for part in parts)


def legacy_storage(count: int, data: bytes = b"") -> bytes:
    return struct.pack("<Q", count) + data


def write_zip(path: Path, members: Mapping[str, bytes], method: int = zipfile.ZIP_STORED) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method, 1)  # with a fixed date
    return path


def read_zip(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_checkpoint(
    path: Path, root: object, storages: Mapping[str, bytes], method: int = zipfile.ZIP_STORED
) -> Path:
    """`root` may be a finished pickle."""
    members = {"a/data.pkl": root if isinstance(root, bytes) else pickled(root), "a/version": b"3"}
    return write_zip(path, members | {f"a/data/{k}": v for k, v in storages.items()}, method)


def write_sparse_zip(path: Path, members: Mapping[str, tuple[bytes, int, bytes]]) -> Path:
    """Stored members, each some bytes, a hole and more bytes. Their CRCs leave the holes out."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, (head, gap, tail) in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(head)
                file.seek(gap, 1)
                member._file_size += gap  # type: ignore[attr-defined]
                member.write(tail)
    return path


def patch_directory(path: Path, member: str, field: int, value: int) -> None:
    """Sets the 32 bits at an offset within a member's entry in the zip directory."""
    data = bytearray(path.read_bytes())
    entry = data.rindex(member.encode()) - 46
    assert data[entry : entry + 4] == b"PK\1\2"
    struct.pack_into("<I", data, entry + field, value)
    path.write_bytes(data)
