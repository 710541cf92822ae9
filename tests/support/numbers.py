"""Expected bytes, from NumPy and ml_dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# fmt: off
NUMPY_TYPES: dict[str, Any] = {
    "BOOL": np.bool_, "U8": np.uint8, "I8": np.int8, "U16": np.uint16, "I16": np.int16,
    "U32": np.uint32, "I32": np.int32, "U64": np.uint64, "I64": np.int64,
    "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64,
}
# fmt: on
_THE_NAN = {"F16": 0x7E00, "BF16": 0x7FC0, "F32": 0x7FC00000, "F64": 0x7FF8000000000000}


def converted(values: NDArray[Any], dtype: str) -> bytes:
    """`values` in `dtype`, each NaN being the one that tensord documents.

    ml_dtypes rounds twice on the way to BF16, so for that target the values must be exact in F32.
    """
    dtype = dtype.upper()
    with np.errstate(all="ignore"):
        result = np.array(values, order="C").reshape(-1).astype(NUMPY_TYPES[dtype])
        if dtype in _THE_NAN:
            result.view(f"u{result.itemsize}")[np.isnan(result)] = _THE_NAN[dtype]
    return result.tobytes()


def assert_same_bytes(got: bytes, want: bytes, label: object = "") -> None:
    """Says where they first differ, which pytest takes minutes to do for long ones."""
    assert len(got) == len(want), f"{label}: {len(got)} bytes, expected {len(want)}"
    if got != want:
        at = int(np.flatnonzero(np.frombuffer(got, np.uint8) != np.frombuffer(want, np.uint8))[0])
        raise AssertionError(
            f"{label}: byte {at}: {got[at:][:8].hex()}, expected {want[at:][:8].hex()}"
        )
