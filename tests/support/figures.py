"""Expected statistics and distances, from NumPy in f64."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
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
    if b.any():
        assert_close(
            got["relative_error"], float(np.linalg.norm(a - b) / np.linalg.norm(b)), 0, got
        )
    cosine = (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
    assert_close(got["cosine"], cosine, 1e-14, got)


def save_quantized(directory: Path) -> dict[str, tuple[NDArray[np.float32], bytes]]:
    """Writes the models `gptq` and `fp8`, each with the one weight `a.weight`, of two spans.

    Returns each one's real values and stored codes. Row 3 has an infinite scale.
    """
    rng = np.random.default_rng(13)
    rows, columns, group = 1032, 1024, 128
    codes = rng.integers(0, 16, (columns, rows), np.uint32)
    scales = rng.uniform(0.5, 2, (columns // group, rows)).astype(np.float16)
    scales[:, 3] = np.inf
    shifts = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
    packed = (codes.reshape(-1, 8, rows) << shifts).sum(1, np.uint32).view(np.int32)
    zeros = np.full((columns // group, rows // 8), 0x77777777, np.int32)  # 8, stored less one
    tensors = {"a.qweight": packed, "a.qzeros": zeros, "a.scales": scales}
    save(directory / "gptq" / "model.safetensors", tensors)
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": group}}
    (directory / "gptq" / "config.json").write_text(json.dumps(config))

    narrow = rng.standard_normal((rows, columns)).astype(ml_dtypes.float8_e4m3fn)
    row_scales = scales[:1].T.astype(np.float32)
    write_safetensors(
        directory / "fp8.safetensors",
        {
            "a.weight": Raw("F8_E4M3", narrow.shape, narrow.tobytes()),
            "a.weight_scale": Raw("F32", row_scales.shape, row_scales.tobytes()),
        },
    )
    with np.errstate(invalid="ignore"):
        unpacked = (codes.astype(np.float32) - 8) * scales.repeat(group, 0)
        return {
            "gptq": (unpacked.T, packed.tobytes()),
            "fp8": (narrow.astype(np.float32) * row_scales, narrow.tobytes()),
        }
