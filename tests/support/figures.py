"""Expected statistics and distances, from NumPy in f64."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.files import Raw, write_safetensors
from support.numbers import NUMPY_TYPES


def save(path: Path, arrays: Mapping[str, NDArray[Any]]) -> Path:
    """As safetensors, in any of the plain types."""
    names = {np.dtype(type_): name for name, type_ in NUMPY_TYPES.items()}
    return write_safetensors(
        path, {name: Raw(names[a.dtype], a.shape, a.tobytes()) for name, a in arrays.items()}
    )


def assert_close(got: float, want: float, margin: float, label: object) -> None:
    assert math.isclose(got, want, rel_tol=1e-12, abs_tol=margin), (label, got, want)


def assert_figures(got: dict[str, Any], array: NDArray[Any], label: object = "") -> None:
    """Checks all but the hash."""
    with np.errstate(invalid="ignore"):
        values = np.asarray(array).astype(np.float64)
    is_finite = np.isfinite(values)
    finite = values[is_finite]
    exact: dict[str, Any] = {
        "count": values.size,
        "nan": np.isnan(values).sum(),
        "inf": np.isinf(values).sum(),
        "zeros": (values == 0).sum(),
        "first_nonfinite": None if is_finite.all() else np.argwhere(~is_finite)[0].tolist(),
    }
    if finite.size:
        exact |= {"min": finite.min(), "max": finite.max()}
    else:
        exact |= dict.fromkeys(["min", "max", "mean", "std"])
        exact["histogram"] = {"edges": [], "counts": []}
    assert {key: got[key] for key in exact} == exact, label
    if not finite.size:
        return
    assert_close(got["mean"], finite.mean(), 1e-13 * finite.std(), label)
    assert_close(got["std"], finite.std(), 0, label)
    counts, edges = np.histogram(finite, 64)
    assert got["histogram"] == {"edges": edges.tolist(), "counts": counts.tolist()}, label


def assert_distance(got: dict[str, Any], here: NDArray[Any], there: NDArray[Any]) -> None:
    a, b = here.astype(np.float64).ravel(), there.astype(np.float64).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = a[finite], b[finite]
    assert (got["nonfinite"], got["max_abs"]) == ((~finite).sum(), np.abs(a - b).max()), got
    assert_close(got["rmse"], np.sqrt(np.mean((a - b) ** 2)), 0, got)
    cosine = (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
    assert_close(got["cosine"], cosine, 1e-14, got)
