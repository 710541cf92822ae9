"""libggml, the oracle for block types, through ctypes."""

import ctypes
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The ids of GGUF's block types. Their sizes are asked of the library.
# fmt: off
TYPE_IDS = {
    "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q8_1": 9, "Q2_K": 10, "Q3_K": 11,
    "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "Q8_K": 15, "IQ2_XXS": 16, "IQ2_XS": 17, "IQ3_XXS": 18,
    "IQ1_S": 19, "IQ4_NL": 20, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23, "IQ1_M": 29, "TQ1_0": 34,
    "TQ2_0": 35, "MXFP4": 39, "NVFP4": 40, "Q1_0": 41, "Q2_0": 42,
}
# fmt: on


def library_path() -> str | None:
    return os.environ.get("TD_LIBGGML")


def _pointer(array: NDArray[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


class Ggml:
    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.library.ggml_blck_size.restype = ctypes.c_int64
        self.library.ggml_type_size.restype = ctypes.c_size_t

    def block(self, dtype: str) -> tuple[int, int]:
        """Elements and bytes."""
        type_id = TYPE_IDS[dtype]
        return self.library.ggml_blck_size(type_id), self.library.ggml_type_size(type_id)

    def _row_function(self, pattern: str, dtype: str) -> Any:
        return getattr(self.library, pattern.format(dtype.lower().replace("_k", "_K")))

    def dequantize(self, dtype: str, data: bytes) -> NDArray[np.float32]:
        elements, size = self.block(dtype)
        values = np.empty(len(data) // size * elements, np.float32)
        decode = self._row_function("dequantize_row_{}", dtype)
        decode(data, _pointer(values), ctypes.c_int64(values.size))
        return values

    def quantize(self, dtype: str, matrix: NDArray[Any]) -> bytes:
        values = np.ascontiguousarray(matrix, np.float32)
        elements, size = self.block(dtype)
        rows, width = values.size // values.shape[-1], values.shape[-1]
        out = np.zeros(values.size // elements * size, np.uint8)
        if dtype in ("Q8_1", "Q8_K"):  # scratch formats, which only a row function writes
            encode = self._row_function("quantize_row_{}_ref", dtype)
            encode(_pointer(values), _pointer(out), ctypes.c_int64(values.size))
        else:
            importance = np.ones(width, np.float32)
            sizes = [ctypes.c_int64(n) for n in (0, rows, width)]
            self.library.ggml_quantize_chunk(
                TYPE_IDS[dtype], _pointer(values), _pointer(out), *sizes, _pointer(importance)
            )
        return out.tobytes()
