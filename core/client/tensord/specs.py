"""What a tensor is, as a daemon's answers describe it. Nothing in them is taken on trust."""

import json
import math
from dataclasses import dataclass

from .errors import Error, bad_response
from .transport import Stream

MAX_HEADER_BYTES = 100_000_000
MAX_NDIM, MAX_ELEMENTS = 64, 1 << 58

# The types that an array can hold: their bytes, and their name in torch, NumPy and ml_dtypes.
DTYPES = {
    "BOOL": (1, "bool"),
    **{f"U{bits}": (bits // 8, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (bits // 8, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (bits // 8, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": (2, "bfloat16"),
    "C64": (8, "complex64"),
    "C128": (16, "complex128"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": (1, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": (1, "float8_e5m2fnuz"),
}


@dataclass(frozen=True)
class Spec:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    is_converted: bool = False  # it is asked for with dtype=, and not as stored

    def _type(self) -> tuple[int, str]:
        if self.dtype not in DTYPES:
            raise Error(
                "dtype_required",
                f"{self.name!r} is stored as {self.dtype}, which no array holds; pass dtype='bf16'"
                " or another float type",
            )
        return DTYPES[self.dtype]

    @property
    def item_bytes(self) -> int:
        return self._type()[0]

    @property
    def type_name(self) -> str:
        return self._type()[1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def _is_shape(sizes: list[object]) -> bool:
    counts = [max(size, 1) for size in sizes[:MAX_NDIM] if type(size) is int and size >= 0]
    return len(counts) == len(sizes) and math.prod(counts) < MAX_ELEMENTS


def parse_spec(name: object, fields: object) -> Spec:
    match name, fields:
        case str(), {"dtype": str(dtype), "shape": list(shape)} if _is_shape(shape):
            return Spec(name, dtype, tuple(shape))
    raise bad_response("a tensor is described without a name, a dtype or a shape")


def read_header(stream: Stream) -> list[Spec]:
    """The tensors of a safetensors answer, in the order in which their bytes follow."""
    length = int.from_bytes(stream.read(8), "little")
    if length > min(MAX_HEADER_BYTES, stream.length - 8):
        raise bad_response(f"a safetensors header claims {length} bytes")
    try:
        entries = json.loads(stream.read(length))
        entries.pop("__metadata__", None)
        placed = sorted(entries.items(), key=lambda entry: entry[1]["data_offsets"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise bad_response("a safetensors header is malformed") from None
    specs, at = [], 0
    for name, fields in placed:
        specs.append(parse_spec(name, fields))
        start, at = at, at + specs[-1].nbytes
        if fields["data_offsets"] != [start, at]:
            raise bad_response(f"a safetensors header misplaces {name!r}")
    if 8 + length + at != stream.length:
        raise bad_response("a safetensors header does not fit the length of its answer")
    return specs
