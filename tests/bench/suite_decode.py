"""Q4_K loaded as bf16, decoded by the client and by the daemon."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import tensord
from bench.link import NoLink, slow_link
from bench.report import Row, take_turns
from bench.suite_client import LLAMA, compare, seconds_keeping
from support.daemon import Daemon
from support.files import Raw, write_gguf
from tensord.decoder import Decode

BLOCK_ELEMENTS, BLOCK_BYTES = 256, 144
SIZE = sum(2 * int(np.prod(shape)) for shape, _ in LLAMA.values())
WORK = f"Q4_K to {SIZE / 1e9:.2f} GB of bf16"
SLOW_ROUNDS = 1  # the link sets the pace, so rounds hardly differ


@functools.cache
def random_blocks(elements: int) -> bytes:
    """With finite scales, as a real model has; the others take a slower path."""
    shape = (elements // BLOCK_ELEMENTS, BLOCK_BYTES)
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    blocks[:, :4] = np.array([1e-3, 2e-3], np.float16).view(np.uint8)
    return blocks.tobytes()


def write_model(path: Path) -> Path:
    tensors = {
        name: Raw("Q4_K", shape, random_blocks(shape[0] * shape[1]))
        if len(shape) == 2
        else Raw("F32", shape, 4 * shape[0])
        for name, (shape, _) in LLAMA.items()
    }
    random_blocks.cache_clear()
    return write_gguf(path, tensors)


def loader(daemon: Daemon, decode: Decode, device: str = "cpu") -> Callable[[], object]:
    url = f"{daemon.url}/models/q4.gguf"
    return lambda: tensord.load(url, device=device, dtype="bf16", decode=decode, progress=False)


def over_a_slow_link(path: Path) -> Row:
    with slow_link("1gbit"), Daemon(path.parent) as daemon:
        auto, server = loader(daemon, "auto"), loader(daemon, "server")
        a, b, ratio = take_turns(
            lambda: SIZE / 1e9 / seconds_keeping(auto),
            lambda: SIZE / 1e9 / seconds_keeping(server),
            SLOW_ROUNDS,
        )
    return Row(f"{WORK}, 1 Gbit/s", f"auto, {a:.2f} GB/s", f"server, {b:.2f} GB/s", ratio, 3)


def run(scratch: Path) -> Iterator[Row]:
    path = write_model(scratch / "q4.gguf")
    try:
        yield over_a_slow_link(path)
    except NoLink as reason:
        print(f"No row for 1 Gbit/s: {reason}")
    with Daemon(path.parent) as daemon:
        ways = {"server": loader(daemon, "server"), "client": loader(daemon, "client")}
        yield compare(
            f"{WORK}, loopback, auto", SIZE, loader(daemon, "auto"), ways, seconds_keeping, 0.9
        )
