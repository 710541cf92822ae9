"""Seeded random requests for parts of a tensor, checked against NumPy."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.daemon import Daemon
from support.numbers import assert_same_bytes, converted

FLOATS = ("f32", "f16", "bf16", "f64")


def little_endian(array: NDArray[Any]) -> bytes:
    return (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()


def _subscript(rng: random.Random, size: int) -> tuple[Any, str]:
    if size and rng.random() < 0.25:
        index = rng.randrange(-size, size)
        return index, str(index)
    start, stop = (rng.choice([None, rng.randint(-size - 2, size + 2)]) for _ in range(2))
    step = rng.choice([None, None, 1, 2, 3, 32, 5000])
    parts = ["" if part is None else str(part) for part in (start, stop, step)]
    return slice(start, stop, step), ":".join(parts if step else parts[:2])


def random_selection(
    rng: random.Random, array: NDArray[Any]
) -> tuple[dict[str, Any], NDArray[Any]]:
    """Query parameters, and what they select."""
    kind = rng.random()
    if array.ndim and len(array) and kind < 0.15:
        rows = [rng.randrange(-len(array), len(array)) for _ in range(rng.randint(1, 6))]
        return {"rows": ",".join(map(str, rows))}, array[rows]
    if array.ndim and kind < 0.3:
        axis = rng.randrange(-array.ndim, array.ndim)
        parts = rng.choice([n for n in range(1, 13) if array.shape[axis] % n == 0])
        part = rng.randrange(parts)
        return {"shard": f"{part}/{parts}", "axis": axis}, np.split(array, parts, axis)[part]
    items = [_subscript(rng, size) for size in array.shape]
    first = rng.randint(0, len(items))
    if not items or rng.random() < 0.3:
        items[first : rng.randint(first, len(items))] = [(..., "...")]
    elif rng.random() < 0.3:
        items = items[: max(first, 1)]
    values = np.asarray(array[tuple(key for key, _ in items)])
    return {"slice": ",".join(text for _, text in items)}, values


def check_selections(
    daemon: Daemon,
    model: str,
    name: str,
    array: NDArray[Any],
    rounds: int = 40,
    dtypes: Sequence[str | None] = (None, None, *FLOATS),
) -> None:
    """The whole tensor, then random selections, each with a byte range. None is "as stored"."""
    rng = random.Random(f"{model}/{name}/{array.shape}")
    for number in range(rounds + 1):
        params, values = random_selection(rng, array) if number else ({}, array)
        dtype = rng.choice(dtypes) if number else dtypes[0]
        want = little_endian(values)
        if dtype and array.dtype.kind != "c":
            params["dtype"], want = dtype, converted(values, dtype)
        answer = daemon.tensor(model, name, None, **params)
        assert_same_bytes(answer.ok(), want, (model, name, params))
        assert answer.headers["X-Tensor-Shape"] == f"[{','.join(map(str, values.shape))}]"
        if want:
            first = rng.randrange(len(want))
            last = min(len(want) - 1, first + rng.choice([0, 5, 3000, len(want)]))
            params["range"] = f"{first}-{last}"
            part = daemon.tensor(model, name, None, **params)
            assert_same_bytes(part.ok(), want[first : last + 1], (model, name, params))
