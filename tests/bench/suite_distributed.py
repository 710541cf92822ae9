"""A distributed checkpoint to one file: tensord convert beside torch's dcp_to_torch_save."""

import itertools
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.report import THREAD_COUNTS, Row, counted, fastest, seconds, take_turns
from support.daemon import BINARY, environment

RANKS, LAYERS, WIDTH, ROUNDS = 8, 12, 1024, 5

# A child starts with its parent's peak memory, so a small parent runs and times the command.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def save_checkpoint(folder: Path) -> None:
    """576 MiB of F32. Each weight is cut into columns, the layout that costs tensord the most."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

    shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    state: dict[str, Any] = {}
    for layer, (number, shape) in itertools.product(range(LAYERS), enumerate(shapes)):
        pieces = [piece.contiguous() for piece in torch.rand(shape).chunk(RANKS, 1)]
        starts: Any = [(0, at) for at in range(0, shape[1], shape[1] // RANKS)]
        state[f"layers.{layer}.{number}.weight"] = LocalShardsWrapper(pieces, starts)
        state[f"layers.{layer}.{number}.bias"] = torch.rand(shape[0])
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=RANKS), no_dist=True)


def run(scratch: Path) -> Iterator[Row]:
    import torch
    from safetensors.torch import load_file
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    warnings.filterwarnings("ignore", "torch.distributed is", UserWarning)
    folder, ours_file, their_file = scratch / "step", scratch / "m.safetensors", scratch / "m.pt"
    save_checkpoint(folder)
    peaks = []

    def convert() -> float:
        ours_file.unlink(missing_ok=True)
        command = [sys.executable, "-Sc", MEASURE, f"{BINARY}", "convert", f"{folder}"]
        command.append(f"{ours_file}")
        took, peak_kib = subprocess.check_output(command, env=environment()).split()
        peaks.append(int(peak_kib) / 1024)
        return 1 / float(took)

    def consolidate(threads: int) -> float:
        torch.set_num_threads(threads)
        their_file.unlink(missing_ok=True)
        return 1 / seconds(lambda: dcp_to_torch_save(folder, their_file))

    threads = fastest(THREAD_COUNTS, consolidate, tries=2)
    ours, theirs, ratio = take_turns(convert, lambda: consolidate(threads), ROUNDS)
    torch.testing.assert_close(
        load_file(ours_file), torch.load(their_file, mmap=True), rtol=0, atol=0
    )
    work = "a distributed checkpoint to one file, 576 MiB"
    peer = f"`dcp_to_torch_save`, {counted(threads, 'thread')}, {1000 / theirs:.0f} ms"
    yield Row(work, f"{1000 / ours:.0f} ms", peer, ratio, 2)
    yield Row("its peak resident memory", "", "", max(peaks), 128, " MiB", at_most=True)
