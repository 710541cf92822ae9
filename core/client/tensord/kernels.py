"""The project's C kernels. core/client/native/part.h describes these structs and functions."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from .errors import Error

PLANES = (
    *("codes", "scales", "zeros", "biases"),
    *("outer", "group_index", "code_map", "scale_map"),
)
WHOLE = (1 << 63) - 1  # a span that covers any weight

_HERE = Path(__file__).resolve().parent
# Where pip puts it, and where CMake does if this is a checkout.
PLACES = (_HERE / "libtensord.so", _HERE / "../../../build/core/client/libtensord.so")


def _words(*names: str) -> list[tuple[str, type[c_uint64]]]:
    return [(name, c_uint64) for name in names]


class Plane(ctypes.Structure):
    _fields_ = [
        *_words("row_span", "column_span", "line_bytes"),
        ("dtype", c_int),
        ("packing", c_int),
        ("bits", c_uint),
        ("transposed", c_bool),
        ("words_transposed", c_bool),
    ]


class Layout(ctypes.Structure):
    _fields_ = [
        *_words("rows", "columns", "matrix_rows"),
        ("planes", Plane * len(PLANES)),
        ("zero_offset", c_float),
        ("constant", c_float),
        ("last_step", c_int),
        ("scales_divide", c_bool),
    ]


class Recipe(ctypes.Structure):
    _fields_ = [("layout", Layout), ("plane_bytes", c_uint64 * len(PLANES)), ("dtype", c_int)]


class Box(ctypes.Structure):
    _fields_ = _words("line", "height", "byte", "width")


class Part(ctypes.Structure):
    _fields_ = [
        *_words("top", "bottom", "left", "right"),
        ("boxes", Box * len(PLANES)),
        ("offsets", c_uint64 * len(PLANES)),
        *_words("stored_end", "buffer_bytes"),
    ]


def open_library(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))  # whose calls release the GIL
    part, recipe = POINTER(Part), POINTER(Recipe)
    signatures: dict[str, list[Any]] = {
        "td_enum_value": [c_int, c_char_p, c_char_p],
        "td_library_fact": [c_size_t, c_char_p],
        "td_recipe_check": [c_char_p, recipe, c_int],
        "td_part_plan": [c_char_p, part, recipe],
        "td_part_check": [c_char_p, part, recipe, c_void_p],
        "td_part_decode": [None, c_void_p, part, recipe, c_int, c_void_p],
        "td_part_launch": [c_char_p, c_void_p, part, recipe, c_int, c_void_p, c_int, c_void_p],
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    sizes = loaded.td_library_fact(b"recipe"), loaded.td_library_fact(b"part")
    if sizes != (ctypes.sizeof(Recipe), ctypes.sizeof(Part)):
        raise OSError(f"{path} is of another version")
    return loaded


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return open_library(next(filter(Path.exists, PLACES), PLACES[0]))
    except (OSError, AttributeError) as error:
        raise cannot_decode(f"the kernels do not load ({error})", "install the package") from None


def cannot_decode(cause: str, cure: str) -> Error:
    return Error("cannot_decode", f"{cause}; {cure}, or pass decode='server'")


def enum_value(kind: str, name: object) -> int:
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    value: int = library().td_enum_value(kind.encode(), str(name).encode()) if is_word else -1
    if value < 0:
        raise ValueError(f"the {kind} {name!r:.40} is unknown")
    return value
