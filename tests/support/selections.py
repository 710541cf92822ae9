"""Random requests for one tensor, checked against NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.daemon import Daemon
from support.numbers import assert_same_bytes, converted


def _random_selection(rng: np.random.Generator, shape: Sequence[int]) -> tuple[dict[str, str], Any]:
    """Query parameters, and the NumPy index that means the same."""
    if rng.random() < 0.2:
        rows = rng.integers(0, shape[0], 4).tolist()
        return {"rows": ",".join(map(str, rows))}, rows
    index: list[int | slice] = []
    for length in shape[: int(rng.integers(1, len(shape) + 1))]:
        start, stop = sorted(rng.integers(0, length, 2).tolist())
        step = int(rng.choice([1, 1, 2, 5]))
        choices: list[int | slice] = [start, slice(0, length, 1), slice(start, stop + 1, step)]
        index.append(choices[min(int(rng.integers(4)), 2)])
    parts = [f"{i.start}:{i.stop}:{i.step}" if isinstance(i, slice) else str(i) for i in index]
    return {"slice": ",".join(parts)}, tuple(index)


def check_random_requests(
    rng: np.random.Generator,
    daemon: Daemon,
    model: str,
    name: str,
    values: NDArray[Any],
    dtypes: Sequence[str | None],
    count: int,
) -> None:
    """A dtype of None asks for the tensor as stored."""
    for _ in range(count):
        params, index = _random_selection(rng, values.shape)
        dtype = dtypes[int(rng.integers(len(dtypes)))]
        want = converted(values[index], dtype) if dtype else values[index].tobytes()
        if dtype:
            params["dtype"] = dtype
        if rng.random() < 0.5:
            first, last = sorted(rng.integers(0, len(want), 2).tolist())
            params["range"], want = f"{first}-{last}", want[first : last + 1]
        assert_same_bytes(daemon.tensor(model, name, None, **params).ok(), want, (name, params))
