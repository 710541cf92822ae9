"""Quantized safetensors served as bf16, beside the daemon's own rate for Q4_K."""

from collections.abc import Iterator
from pathlib import Path

from bench.load import Meter, bytes_per_second
from bench.report import Row, take_turns
from bench.suite_decode import random_blocks
from bench.suite_http import ROUNDS, SIZE, TURN_SECONDS, WIDTH, byte_cell
from support import quantized
from support.daemon import Daemon
from support.files import Raw, write_gguf
from support.numbers import assert_same_bytes, converted

SHAPE = (SIZE // 2 // WIDTH, WIDTH)
TARGETS = {"4-bit GPTQ": 0.8, "4-bit AWQ": 0.8}


def make_cases() -> Iterator[tuple[str, quantized.Layer]]:
    yield "FP8 in blocks of 128 x 128", quantized.fp8_block(SHAPE)
    yield "4-bit GPTQ", quantized.gptq(SHAPE)
    yield "4-bit GPTQ with a shuffled g_idx", quantized.gptq(SHAPE, shuffled=True)
    yield "4-bit AWQ", quantized.awq(SHAPE)


def beside_q4_k(work: str, daemon: Daemon, url: str) -> Row:
    def meter(url: str) -> Meter:
        return Meter(daemon, lambda: bytes_per_second(daemon.port, url, SIZE, TURN_SECONDS))

    ours, theirs = meter(url), meter("/models/q4/tensors/w?dtype=bf16")
    a, b, ratio = take_turns(ours, theirs, ROUNDS)
    cells = byte_cell(a, ours), f"Q4_K, {byte_cell(b, theirs)}"
    return Row(f"{work} to bf16", *cells, ratio, TARGETS.get(work))


def run(scratch: Path) -> Iterator[Row]:
    write_gguf(scratch / "q4.gguf", {"w": Raw("Q4_K", SHAPE, random_blocks(SIZE // 2))})
    wanted = {}
    for number, (work, layer) in enumerate(make_cases()):
        layer.write(scratch / str(number))
        wanted[work] = converted(layer.values, "bf16")
    with Daemon(scratch) as daemon:
        for number, (work, want) in enumerate(wanted.items()):
            url = f"/models/{number}/tensors/l.weight?dtype=bf16"
            assert_same_bytes(daemon.get(url).ok(), want, work)
            yield beside_q4_k(work, daemon, url)
