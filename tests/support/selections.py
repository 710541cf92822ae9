"""Random requests for parts of a tensor, checked against NumPy."""

import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.daemon import Daemon
from support.numbers import assert_same_bytes, converted


def little_endian(array: NDArray[Any]) -> bytes:
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


def _select(rng: random.Random, array: NDArray[Any]) -> tuple[dict[str, object], NDArray[Any]]:
    how = rng.choice(["whole", "slice", "slice", "rows", "shard"]) if array.ndim else "whole"
    if how == "slice":
        index: list[Any] = []
        for size in array.shape[: rng.randint(1, array.ndim)]:
            start, stop = sorted(rng.randint(0, size) for _ in range(2))
            cut = slice(start, stop + 1, rng.choice([1, 1, 2, 7]))
            index.append(rng.choice([cut, cut, slice(0, size, 1), rng.randrange(-size, size)]))
        text = [f"{i.start}:{i.stop}:{i.step}" if isinstance(i, slice) else str(i) for i in index]
        return {"slice": ",".join(text)}, np.asarray(array[tuple(index)])
    if how == "rows":
        rows = [rng.randrange(len(array)) for _ in range(rng.randint(1, 5))]
        return {"rows": ",".join(map(str, rows))}, array[rows]
    if how == "shard":
        axis = rng.randrange(array.ndim)
        parts = rng.choice([n for n in range(1, 9) if array.shape[axis] % n == 0])
        part = rng.randrange(parts)
        return {"shard": f"{part}/{parts}", "axis": axis}, np.split(array, parts, axis)[part]
    return {}, array


def check_selections(
    daemon: Daemon, model: str, name: str, array: NDArray[Any], rounds: int = 40
) -> None:
    """The array has no empty axis, and its values are exact in F32."""
    rng = random.Random(f"{model}/{name}")
    assert_same_bytes(daemon.tensor(model, name).ok(), little_endian(array), (model, name))
    for _ in range(rounds):
        params, part = _select(rng, array)
        want = little_endian(part)
        if array.dtype.kind != "c" and rng.random() < 0.5:
            params["dtype"] = dtype = rng.choice(["f32", "f16", "bf16", "f64"])
            want = converted(part.astype(np.float32), dtype)
        if want and rng.random() < 0.4:
            first, last = sorted(rng.randrange(len(want)) for _ in range(2))
            params["range"], want = f"{first}-{last}", want[first : last + 1]
        got = daemon.tensor(model, name, None, **params).ok()
        assert_same_bytes(got, want, (model, name, params))
