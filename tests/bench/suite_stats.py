"""Whole-model stats over HTTP, beside NumPy computing the same figures on the mapped file."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from bench.report import THREAD_COUNTS, Row, counted, fastest, take_turns
from support.daemon import Daemon
from support.figures import save
from support.numbers import NUMPY_TYPES

ROUNDS = 3


def make_model(path: Path, dtype: str) -> Path:
    """Six layers and the embeddings of GPT-2 small: 81 million values."""
    shapes = {"wte": (50257, 768)}
    for layer in range(6):
        for name, shape in enumerate([(768, 2304), (768, 768), (768, 3072), (3072, 768)]):
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": (1, shape[1])}
    noise = (np.random.default_rng(0).standard_t(4, 1 << 22) * 0.02).astype(NUMPY_TYPES[dtype])
    return save(path, {name: np.resize(noise, shape) for name, shape in shapes.items()})


def numpy_figures(stored: np.typing.NDArray[Any]) -> dict[str, Any]:
    """Does no work that a finite tensor lets it skip."""
    values = stored.astype(np.float64)
    low, high = values.min(), values.max()
    assert np.isfinite([low, high]).all()
    counts, edges = np.histogram(values, 64, (low, high))
    return {
        "count": values.size,
        "zeros": np.count_nonzero(values == 0),
        "min": low,
        "max": high,
        "mean": values.mean(),
        "std": values.std(),
        "histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "sha256": hashlib.sha256(stored.view(np.uint8).data).hexdigest(),
    }


def numpy_stats(path: Path, threads: int) -> dict[str, Any]:
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    data = np.asarray(file[start:])
    arrays = {
        name: data[slice(*t["data_offsets"])].view(NUMPY_TYPES[t["dtype"]])
        for name, t in json.loads(file[8:start].tobytes()).items()
    }
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(arrays, pool.map(numpy_figures, arrays.values()), strict=True))


def runs_per_second(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1 / (time.perf_counter() - began)


def stats_row(path: Path, work: str) -> Row:
    with Daemon(path, "--stats-cache", 0) as daemon:

        def ask() -> Any:
            return daemon.get(f"/models/{path.name}/stats").json()["tensors"]

        def numpy_rate(threads: int) -> float:
            return runs_per_second(lambda: numpy_stats(path, threads))

        want = numpy_stats(path, THREAD_COUNTS[-1])
        for got in ask():
            figures = want.pop(got["name"])
            for key in ("mean", "std"):
                assert math.isclose(got[key], figures.pop(key), rel_tol=1e-9), got
            assert {key: got[key] for key in figures} == figures
        assert not want
        threads = fastest(THREAD_COUNTS, numpy_rate)
        ours, theirs, ratio = take_turns(
            lambda: runs_per_second(ask), lambda: numpy_rate(threads), ROUNDS
        )
    peer = f"NumPy, {counted(threads, 'thread')}, {1000 / theirs:,.0f} ms"
    return Row(work, f"{1000 / ours:,.0f} ms", peer, ratio, 3)


def run(scratch: Path) -> Iterator[Row]:
    for dtype in ("F32", "BF16", "F16"):
        path = make_model(scratch / "m.safetensors", dtype)
        yield stats_row(path, f"whole-model stats, 81 million {dtype} values")
