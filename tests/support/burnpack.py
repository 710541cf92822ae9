"""Burnpack files built with cbor2, and Burn's quantized tensors built with NumPy."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cbor2
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from support.files import write_pieces

CODE_BITS = {f"Q{bits}{kind}": bits for bits in (8, 4, 2) for kind in "FS"}
CODE_BITS |= {"E4M3": 8, "E5M2": 8, "E2M1": 4}
_MINIFLOATS: dict[str, Any] = {
    "E4M3": ml_dtypes.float8_e4m3fn,
    "E5M2": ml_dtypes.float8_e5m2,
    "E2M1": ml_dtypes.float4_e2m1fn,
}
SCALE_TYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "UE4M3": ml_dtypes.float8_e4m3fn,
    "UE8M0": ml_dtypes.float8_e8m0fnu,
}


class Stored(NamedTuple):
    """A number for `data` is a hole."""

    dtype: object
    shape: Sequence[int]
    data: bytes | int
    param_id: int | None = None


def framed(index: object) -> bytes:
    blob = index if isinstance(index, bytes) else cbor2.dumps(index, canonical=True)
    return struct.pack("<IHI", 0x4255524E, 1, len(blob)) + blob


def write_burnpack(
    path: Path, tensors: Mapping[str, Stored], alignment: int = 256, **keys: object
) -> Path:
    """An alignment of 1 gives Burn 0.19's layout."""
    descriptors: dict[str, object] = {}
    pieces: list[bytes | int] = []
    end = 0
    for name, t in tensors.items():
        pieces += [-end % alignment, t.data]
        start = end + -end % alignment
        end = start + (t.data if isinstance(t.data, int) else len(t.data))
        descriptor = {"dtype": t.dtype, "shape": list(t.shape), "data_offsets": [start, end]}
        descriptors[name] = descriptor | ({} if t.param_id is None else {"param_id": t.param_id})
    header = framed({"tensors": descriptors, **keys})
    return write_pieces(path, [header, -len(header) % alignment, *pieces])


class Scheme(NamedTuple):
    value: str = "Q8F"
    store: str = "PackedU32"
    scale: str = "F32"
    block: Sequence[int] = ()
    two_levels: bool = False
    burn: str = "0.22"

    def dtype(self, **overrides: object) -> dict[str, Any]:
        size = {"storage": [*self.block, 1, 1, 1, 1, 1][:5], "len": len(self.block)}
        scheme: dict[str, object] = {"value": self.value, "mode": "Symmetric", "store": "Native"}
        if self.store != "Native":
            scheme["store"] = "U32" if self.burn == "0.19" else {self.store: 0}
        if self.burn != "0.22":
            scheme |= {"param": self.scale, "level": {"Block": size} if self.block else "Tensor"}
        elif self.block:
            scheme["tensor"] = "F32" if self.two_levels else None
            scheme["block"] = {"size": size, "dtype": self.scale}
        else:
            scheme |= {"tensor": self.scale, "block": None}
        return {"QFloat": scheme | overrides}


def _packed(codes: NDArray[Any], bits: int, unit_bits: int) -> bytes:
    """Each row of `codes` is padded to whole units."""
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    rows = stream.reshape(len(codes), codes.shape[1] * bits)
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % unit_bits)])
    return np.packbits(rows, bitorder="little").tobytes()


def quantized(
    rng: np.random.Generator, scheme: Scheme, shape: Sequence[int], pad_rows: bool = True
) -> tuple[Stored, NDArray[np.float32]]:
    """Random codes and scales: the tensor, and its real values."""
    bits = CODE_BITS[scheme.value]
    if scheme.value in _MINIFLOATS:
        codes = rng.integers(0, 2**bits, shape, np.uint8)
        values = codes.view(_MINIFLOATS[scheme.value]).astype(np.float32)
    else:
        signed = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8)
        codes, values = signed.view(np.uint8), signed.astype(np.float32)
    data = codes.tobytes()
    if scheme.store != "Native" and codes.size:
        rows = codes.reshape(-1, shape[-1] if shape and pad_rows else codes.size)
        data = _packed(rows, bits, 32 if scheme.store == "PackedU32" else 8)

    extents = [1] * (len(shape) - len(scheme.block)) + list(scheme.block)
    grid = [-(-n // e) for n, e in zip(shape, extents, strict=True)] if scheme.block else []
    scale_type = np.dtype(SCALE_TYPES[scheme.scale])
    if scale_type.itemsize == 1:
        scales = rng.integers(0, 256, grid, np.uint8).view(scale_type)
    else:
        scales = rng.uniform(1e-3, 2, grid).astype(scale_type)
    spread = scales.astype(np.float32)
    for axis in range(len(grid)):
        spread = spread.take(np.arange(shape[axis]) // extents[axis], axis)
    data += scales.tobytes()
    with np.errstate(all="ignore"):
        values = values * spread
        if scheme.two_levels:
            whole = np.float32(rng.uniform(0.1, 3))
            data, values = data + whole.tobytes(), values * whole
    return Stored(scheme.dtype(), shape, data), np.asarray(values)
