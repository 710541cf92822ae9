"""Tensor tables as files: a header over a hole. And the recorded tables of published models."""

import gzip
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from support.files import Raw, write_gguf, write_safetensors

# A shape of None was not recorded. A Raw is a tensor whose type matters.
Table = Mapping[str, Sequence[int] | Raw | None]


def write_table(path: Path, table: Table, metadata: object = None) -> Path:
    """As GGUF or safetensors, by the path's extension."""
    tensors = {}
    for name, shape in table.items():
        if isinstance(shape, Raw):
            tensors[name] = shape
        else:
            shape = [1] if shape is None else shape
            tensors[name] = Raw("F16", shape, 2 * math.prod(shape))
    if path.suffix == ".gguf":
        return write_gguf(path, tensors)
    return write_safetensors(path, tensors, metadata)


def recorded_cases() -> dict[str, Any]:
    """By id, from the directory that TD_ARCHITECTURES names. Empty without it."""
    directory = os.environ.get("TD_ARCHITECTURES")
    paths = sorted(Path(directory).glob("*.json.gz")) if directory else []
    return {
        p.name.removesuffix(".json.gz"): json.loads(gzip.decompress(p.read_bytes())) for p in paths
    }


def accepted_kinds(case: Mapping[str, Any]) -> list[str]:
    return [case["kind"], *case.get("also_ok", [])]


def write_cases(directory: Path, cases: Mapping[str, Any]) -> Path:
    for name, case in cases.items():
        write_table(directory / f"{name}.safetensors", case["tensors"], case.get("metadata"))
    return directory


def weights(modules: Mapping[str, Sequence[int]], blocks: Sequence[int] = (0,)) -> dict[str, Any]:
    """The table of a model with these modules. '{}' in a name is each of the blocks."""
    return {f"{name.format(b)}.weight": list(s) for name, s in modules.items() for b in blocks}


def lora(
    table: Mapping[str, Any], prefix: str = "", down: str = "lora_A", up: str = "lora_B"
) -> dict[str, Any]:
    """A LoRA for each matrix of a table. A prefix ending in '_' flattens names, as in kohya."""
    delta = {}
    for name, shape in table.items():
        if name.endswith(".weight") and shape and len(shape) >= 2:
            module = name.removesuffix(".weight")
            module = prefix + (module.replace(".", "_") if prefix.endswith("_") else module)
            delta[f"{module}.{down}.weight"] = [4, *shape[1:]]
            delta[f"{module}.{up}.weight"] = [shape[0], 4] + [1] * (len(shape) - 2)
    return delta
