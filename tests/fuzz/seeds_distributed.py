"""Seeds for distributed checkpoints."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from support.distributed import grid, rank_file, write_distcp, write_rank_safetensors
from support.files import write_pieces

corpus = Path(sys.argv[1]) / "distributed"
tensors = {"w": np.ones((4, 6), np.float32), "s": np.array(1)}
layouts = {
    "rows": grid("w", [0, 3, 4, 4], [0, 6]),
    "columns": grid("w", [0, 4], [0, 1, 2, 3, 4, 6]),
    "both": grid("w", [0, 1, 4], [0, 2, 6]),
}


def seed(name: str, first: Path, second: Path) -> None:
    write_pieces(corpus / name, [first.read_bytes(), b"<next>", second.read_bytes()])


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    for name, pieces in layouts.items():
        in_one_file = [("s", 0, ()), *((tensor, 0, box) for tensor, _, box in pieces)]
        write_distcp(folder, tensors, in_one_file, version="1.0.0", mcore_data={"w": {}})
        seed(name, folder / "__0_0.distcp", folder / ".metadata")

    halves = grid("w", [0, 4], [0, 2, 6])
    write_rank_safetensors(folder, tensors, [*halves, ("s", 0, ()), ("s", 1, ())])
    seed("safetensors", folder / rank_file(0), folder / rank_file(1))

    # A record of safetensors has the length of its values.
    write_rank_safetensors(folder, tensors, [("s", 0, ())])
    write_distcp(folder, {"s": tensors["s"]}, [("s", 0, ())], {"length": 8})
    seed("shared_record", folder / rank_file(0), folder / ".metadata")
