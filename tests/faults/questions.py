"""Random requests, each with NumPy's test of whether a body is that of a given version."""

import hashlib
import io
import json
import math
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from faults.shelf import COLUMNS, ROWS, Version
from support.containers import raws, read_safetensors


class Question(NamedTuple):
    path: str  # below the model
    fits: Callable[[bytes, Version], bool]
    headers: Mapping[str, str] = {}
    body: bytes | None = None
    status: int = 200


def stored(rng: random.Random) -> Question:
    name = rng.choice(["bias", "weight", "weight"])
    return Question(f"/tensors/{name}", lambda body, v: body == v[name].tobytes())


def ranged(rng: random.Random) -> Question:
    first, last = sorted(rng.sample(range(ROWS * COLUMNS * 2), 2))
    return Question(
        "/tensors/weight",
        lambda body, v: body == v["weight"].tobytes()[first : last + 1],
        {"Range": f"bytes={first}-{last}"},
        status=206,
    )


def sliced(rng: random.Random) -> Question:
    start, step = rng.randrange(COLUMNS), rng.randint(1, 5)
    return Question(
        f"/tensors/weight?slice=::{step},{start}:&format=npy",
        lambda body, v: np.array_equal(np.load(io.BytesIO(body)), v["weight"][::step, start:]),
    )


def converted(rng: random.Random) -> Question:
    bits = rng.choice([32, 64])
    return Question(
        f"/tensors/weight?dtype=f{bits}",
        lambda body, v: body == v["weight"].astype(f"float{bits}").tobytes(),
    )


def exported(rng: random.Random) -> Question:
    widen = rng.random() < 0.5

    def fits(body: bytes, v: Version) -> bool:
        arrays = {name: array.astype("f4") if widen else array for name, array in v.items()}
        return read_safetensors(body).tensors == raws(arrays)

    return Question("/export?dtype=f32" if widen else "/export", fits)


def batch(rng: random.Random) -> Question:
    rows = rng.choices(range(ROWS), k=rng.randint(1, 100))
    entries = [{"name": "bias"}, {"name": "weight", "as": "rows", "rows": rows, "dtype": "f32"}]

    def fits(body: bytes, v: Version) -> bool:
        arrays = {"bias": v["bias"], "rows": v["weight"][rows].astype("f4")}
        return read_safetensors(body).tensors == raws(arrays)

    return Question("/batch", fits, body=json.dumps({"tensors": entries}).encode())


def stats(rng: random.Random) -> Question:
    start = rng.choice([0, rng.randrange(ROWS)])  # often one that is cached

    def fits(body: bytes, v: Version) -> bool:
        got, values = json.loads(body), v["weight"][start:]
        return (
            got["sha256"] == hashlib.sha256(values.tobytes()).hexdigest()
            and got["histogram"]["counts"] == np.histogram(values.astype("f8"), 64)[0].tolist()
            and math.isclose(got["mean"], values.mean(dtype="f8"), abs_tol=1e-12)
        )

    return Question(f"/stats/weight?slice={start}:", fits)


def listing(rng: random.Random) -> Question:
    def fits(body: bytes, v: Version) -> bool:
        listed = {t["name"]: (t["dtype"], tuple(t["shape"])) for t in json.loads(body)["tensors"]}
        return listed == {name: (t.dtype, t.shape) for name, t in raws(v).items()}

    return Question("/tensors", fits)


def mistaken(rng: random.Random) -> Question:
    path, status, code = rng.choice(
        [
            ("/tensors/wieght", 404, "tensor_not_found"),
            (f"/tensors/weight?rows={ROWS}", 422, "out_of_bounds"),
            ("/tensors/weight?dtype=f24", 400, "invalid_parameter"),
        ]
    )
    return Question(path, lambda body, _: json.loads(body)["error"]["code"] == code, status=status)


KINDS = [stored, ranged, sliced, converted, exported, batch, stats, listing, mistaken]
