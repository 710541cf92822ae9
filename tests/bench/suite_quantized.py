"""Quantized safetensors served as bf16, beside nginx sending the converted file."""

from collections.abc import Iterator
from pathlib import Path

from bench.load import nginx
from bench.report import Row
from bench.suite_http import SIZE, WIDTH, stream_row
from support import quantized
from support.daemon import Daemon
from support.numbers import assert_same_bytes, converted

SHAPE = (SIZE // 2 // WIDTH, WIDTH)


def make_cases() -> Iterator[tuple[str, quantized.Layer]]:
    yield "FP8 in blocks of 128 x 128", quantized.fp8_block(SHAPE)
    yield "4-bit GPTQ", quantized.gptq(SHAPE)
    yield "4-bit GPTQ with a shuffled g_idx", quantized.gptq(SHAPE, shuffled=True)
    yield "4-bit AWQ", quantized.awq(SHAPE)


def run(scratch: Path) -> Iterator[Row]:
    models, files = scratch / "models", scratch / "files"
    files.mkdir()
    works = []
    for number, (work, layer) in enumerate(make_cases()):
        layer.write(models / str(number))
        (files / str(number)).write_bytes(converted(layer.values, "bf16"))
        works.append(work)
    with Daemon(models) as daemon, nginx(files, scratch) as peer:
        for number, work in enumerate(works):
            url = f"/models/{number}/tensors/l.weight?dtype=bf16"
            assert_same_bytes(daemon.get(url).ok(), (files / str(number)).read_bytes(), work)
            yield stream_row(f"{work} to bf16", daemon, url, peer, f"/{number}", 0.3)
