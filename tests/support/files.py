"""Model files written byte by byte, for what no reference library will write."""

import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from support.ggml import TYPE_IDS

GGUF_TYPE_IDS = {
    "F32": 0,
    "F16": 1,
    "I8": 24,
    "I16": 25,
    "I32": 26,
    "I64": 27,
    "F64": 28,
    "BF16": 30,
}
GGUF_TYPE_IDS |= TYPE_IDS
U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64 = range(13)
_VALUE_CODES = "BbHhIif?  Qqd"


class Raw(NamedTuple):
    """A tensor as stored. In a GGUF, `dtype` may be a type id. A number for `data` is a hole."""

    dtype: str | int
    shape: Sequence[int]
    data: bytes | int

    @property
    def size(self) -> int:
        return self.data if isinstance(self.data, int) else len(self.data)


def write_pieces(path: Path, pieces: Sequence[bytes | int]) -> Path:
    """A number leaves a hole of that many bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, int):
                file.seek(piece, 1)
            else:
                file.write(piece)
        file.truncate()
    return path


def framed(header: object) -> bytes:
    """A safetensors header, unpadded, after its length."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def write_safetensors(path: Path, tensors: Mapping[str, Raw], metadata: object = None) -> Path:
    header: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    at = 0
    for name, t in tensors.items():
        header[name] = {"dtype": t.dtype, "shape": list(t.shape), "data_offsets": [at, at + t.size]}
        at += t.size
    return write_pieces(path, [framed(header), *(t.data for t in tensors.values())])


def write_gguf(
    path: Path,
    tensors: Mapping[str, Raw],
    keys: Mapping[str, tuple[int, Any]] | None = None,
    alignment: int = 32,
    version: int = 3,
    order: str = "<",
) -> Path:
    """A key's value is (type, value), and an array's value is (item type, items)."""
    count = "I" if version == 1 else "Q"

    def pack(code: str, *values: object) -> bytes:
        return struct.pack(order + code, *values)

    def value(kind: int, item: Any) -> bytes:
        if kind == STRING:
            text: bytes = item if isinstance(item, bytes) else item.encode()
            return pack(count, len(text)) + text
        if kind == ARRAY:
            head = pack("I" + count, item[0], len(item[1]))
            return head + b"".join(value(item[0], each) for each in item[1])
        return pack(_VALUE_CODES[kind], item)

    keys = dict(keys or {}) | ({} if alignment == 32 else {"general.alignment": (U32, alignment)})
    header = b"GGUF" + pack("I" + 2 * count, version, len(tensors), len(keys))
    for key, (kind, item) in keys.items():
        header += value(STRING, key) + pack("I", kind) + value(kind, item)
    at = 0
    data: list[bytes | int] = []
    for name, t in tensors.items():
        type_id = GGUF_TYPE_IDS[t.dtype] if isinstance(t.dtype, str) else t.dtype
        header += value(STRING, name)
        header += pack(f"I{len(t.shape)}{count}IQ", len(t.shape), *t.shape[::-1], type_id, at)
        data += [t.data, -t.size % alignment]
        at += t.size + -t.size % alignment
    return write_pieces(path, [header, -len(header) % alignment, *data])
