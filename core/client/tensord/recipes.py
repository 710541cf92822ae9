"""How the daemon says that tensors follow from stored bytes. Nothing of it is taken on trust."""

import json
import math
import sys
import threading
from typing import Any

from . import kernels
from .errors import Error, bad_response
from .forks import ForkSafe
from .source import Source
from .specs import Spec

PAGE = 4096  # tensors in one answer; parsed, each takes some kB


def _size(value: Any, limit: int = kernels.WHOLE) -> int:
    """ctypes would silently keep the low bits of a larger one."""
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"{value!r:.40} is no size")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r:.40} is neither true nor false")
    return value


def _plane(
    *,
    row_span: Any,
    column_span: Any,
    line_bytes: Any,
    dtype: Any,
    packing: Any,
    bits: Any,
    transposed: Any,
    words_transposed: Any,
) -> kernels.Plane:
    return kernels.Plane(
        *(kernels.WHOLE if span is None else _size(span) for span in (row_span, column_span)),
        _size(line_bytes),
        0 if dtype is None else kernels.enum_value("dtype", dtype),
        kernels.enum_value("packing", packing),
        _size(bits, 1 << 16),
        _flag(transposed),
        _flag(words_transposed),
    )


def _with_layout(
    *,
    rows: Any,
    columns: Any,
    matrix_rows: Any,
    planes: Any,
    zero_offset: Any,
    constant: Any,
    last_step: Any,
    scales_divide: Any,
) -> kernels.Recipe:
    """The fields are arguments, so that one which this version does not know is refused."""
    recipe = kernels.Recipe()
    layout = recipe.layout
    layout.rows, layout.columns, layout.matrix_rows = map(_size, (rows, columns, matrix_rows))
    layout.zero_offset, layout.constant = float(zero_offset), float(constant)
    layout.last_step = kernels.enum_value("last_step", last_step)
    layout.scales_divide = _flag(scales_divide)
    for name, fields in planes.items():
        at = kernels.enum_value("plane", name)
        recipe.plane_bytes[at] = _size(fields.pop("bytes"))
        layout.planes[at] = _plane(**fields)
    return recipe


def _with_dtype(dtype: Any, shape: tuple[int, ...]) -> kernels.Recipe:
    layout = kernels.Layout(_size(math.prod(shape[:-1])), math.prod(shape[-1:]))
    return kernels.Recipe(layout, dtype=kernels.enum_value("dtype", dtype))


class Recipe:
    """How tensors of one shape and scheme become one dtype. The kernels see such a tensor as a
    matrix, whose rows are its first `row_axes` axes."""

    def __init__(self, told: Any, spec: Spec) -> None:
        if told["converter"] != kernels.library().td_library_fact(b"converter"):
            raise ValueError("the daemon's converter is of another version")
        if told["shape"] != list(spec.shape):
            raise ValueError("it is described with two shapes")
        dtype, shape = told["dtype"], spec.shape
        self.native = _with_dtype(dtype, shape) if dtype else _with_layout(**told["layout"])
        self.to, self.item_bytes = kernels.enum_value("dtype", spec.dtype), spec.item_bytes
        if fault := kernels.library().td_recipe_check(self.native, self.to):
            raise ValueError(fault.decode())

        layout = self.native.layout
        folds = [(math.prod(shape[:n]), math.prod(shape[n:])) for n in range(len(shape) + 1)]
        if (layout.rows, layout.columns) not in folds:
            raise ValueError("its rows and columns are not those of its shape")
        self.row_axes = folds.index((layout.rows, layout.columns))
        # Recipes of one kind decode about equally fast.
        self.kind = (dtype, layout.planes[0].bits, layout.planes[0].packing, spec.dtype)
        self.gpu_verdicts: dict[object, bool] = {}

    def plan(self, top: int, bottom: int, left: int, right: int) -> kernels.Part:
        part = kernels.Part(top, bottom, left, right)
        if fault := kernels.library().td_part_plan(part, self.native):
            raise ValueError(fault.decode())
        return part


def _shared_text(told: dict[str, Any]) -> str:
    """The description without its names, which leaves a model only a few distinct ones."""
    del told["name"]
    for plane in (told["layout"] or {"planes": {}})["planes"].values():
        del plane["tensor"]
    return sys.intern(json.dumps(told))


class Recipes(ForkSafe):
    """Those of a source. The daemon is asked when the first is wanted. Any thread may use it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._texts: dict[str, str] | None = None
        self._lack: Error | None = None
        self._made: dict[tuple[object, ...], Recipe] = {}
        super().__init__()

    def _begin(self) -> None:
        self._lock = threading.Lock()

    def find(self, spec: Spec) -> Recipe | None:
        """None if there is nothing to decode, or only the daemon can compute it. The error
        `cannot_decode` means that the daemon can still send the values."""
        with self._lock:
            text = self._listing().get(spec.name)
            key = (text, spec.dtype, spec.shape)
            if text and key not in self._made:
                try:
                    self._made[key] = Recipe(json.loads(text), spec)
                except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as fault:
                    shown = "".join(filter(str.isprintable, str(fault)[:200]))
                    raise kernels.cannot_decode(
                        f"the daemon's description of {spec.name!r} is refused ({shown})",
                        "install the package that goes with the daemon",
                    ) from None
            recipe = self._made.get(key)
        # As it is stored, a tensor keeps NaNs that a conversion would make alike.
        return recipe if recipe and recipe.native.dtype != recipe.to else None

    def _listing(self) -> dict[str, str]:
        if self._texts is None and not self._lack:
            try:
                kernels.library()
                self._texts = self._ask()
            except Error as error:
                if error.code not in ("cannot_decode", "route_not_found", "model_not_found"):
                    raise
                self._lack = error
        if self._lack and self._lack.code == "cannot_decode":
            raise Error(self._lack.code, self._lack.message)
        if self._texts is None:
            raise kernels.cannot_decode("the daemon has no route `decoding`", "upgrade it")
        return self._texts

    def _ask(self) -> dict[str, str]:
        texts, after = {}, ""
        try:
            while after is not None:
                page = self._source.json("decoding", {"limit": PAGE, "after": after or None})
                for told in page["tensors"]:
                    name = told["name"]
                    if told["dtype"] or told["layout"]:
                        texts[name] = _shared_text(told)
                if page["next"] is not None and page["next"] <= after:
                    raise ValueError
                after = page["next"]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise bad_response("the answer is not a list of how tensors decode") from None
        return texts
