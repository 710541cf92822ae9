"""This build beside another build of tensord, which TD_BASELINE names, on the other suites' work.

Each result is this build's rate over the other's.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import suite_http, suite_index, suite_quantized, suite_stats
from bench.load import bytes_per_second, ranges_per_second
from bench.report import Row, seconds, take_turns
from support.daemon import BINARY, Daemon
from support.files import Raw, write_safetensors
from support.numbers import assert_same_bytes

ROUNDS = 15


def compare(work: str, unit: str, rate: Callable[[int], float]) -> Row:
    """`rate` is given 0 for this build and 1 for the other."""
    ours, theirs, ratio = take_turns(lambda: rate(0), lambda: rate(1), ROUNDS)
    return Row(work, f"{ours:,.2f}{unit}", f"{theirs:,.2f}{unit}", ratio, None)


def write_models(models: Path) -> Iterator[tuple[str, str]]:
    """Yields each large response's name and URL."""
    yield "stored tensor", suite_http.STORED
    for work, url, _, _ in suite_http.make_cases(models):
        yield work, url
    for number, (work, layer) in enumerate(suite_quantized.make_cases()):
        layer.write(models / str(number))
        yield f"{work} to bf16", f"/models/{number}/tensors/l.weight?dtype=bf16"
    yield "1/8 of a GPTQ weight's columns", "/models/1/tensors/l.weight?dtype=bf16&shard=3/8&axis=1"
    rows = ",".join(str(i * 7919 % 4096) for i in range(512))
    yield "512 rows as f32", f"/models/plain/tensors/square?dtype=f32&rows={rows}"
    suite_http.write_layers(models / "layers.safetensors", 16)
    yield "export as stored", "/models/layers/export"
    yield "export as f16", "/models/layers/export?dtype=f16"


def daemon_rows(programs: list[Path], scratch: Path) -> Iterator[Row]:
    models = scratch / "models"
    bodies = list(write_models(models))
    suite_stats.make_model(models / "gpt2.safetensors", "BF16")
    name = "model.layers.{}.mlp.experts.{}.up_proj.weight"
    many = {name.format(*divmod(i, 1000)): Raw("BF16", (8, 8), 128) for i in range(100_000)}
    write_safetensors(models / "many.safetensors", many)
    flags = models, "--stats-cache", 0, "--idle-timeout", 3600
    with Daemon(*flags, binary=programs[0]) as ours, Daemon(*flags, binary=programs[1]) as theirs:
        daemons = ours, theirs

        def body_row(work: str, url: str) -> Row:
            body = ours.get(url).ok()
            assert_same_bytes(body, theirs.get(url).ok(), work)
            size = len(body)
            return compare(
                work, " GB/s", lambda i: bytes_per_second(daemons[i].port, url, size, 0.3) / 1e9
            )

        def ranges_row(work: str, url: str, connections: int) -> Row:
            arguments = url, suite_http.SIZE, 4096, connections, scratch
            return compare(work, "/s", lambda i: ranges_per_second(daemons[i].port, *arguments))

        yield from (body_row(work, url) for work, url in bodies)
        yield ranges_row("4 KiB ranges, 16 connections", suite_http.STORED, 16)
        yield ranges_row("4 KiB ranges, 256 connections", suite_http.STORED, 256)
        yield ranges_row("4 KiB ranges, converted", suite_http.WIDENED, 16)
        stats = "/models/gpt2/stats"
        yield compare("stats", "/s", lambda i: 1 / seconds(lambda: daemons[i].get(stats).ok()))

        asked = [0, 0]

        def plan_anew(i: int) -> float:
            asked[i] += 1  # a glob that has not been asked for, and matches everything
            url = f"/models/many/export?dtype=f32&match={'*' * asked[i]}"
            return 1 / seconds(lambda: daemons[i].request("HEAD", url).ok())

        yield compare("planning an export of 100,000 tensors", "/s", plan_anew)


def command_rows(programs: list[Path], scratch: Path) -> Iterator[Row]:
    source, out = scratch / "models/layers.safetensors", scratch / "out.safetensors"

    def convert(i: int) -> float:
        out.unlink(missing_ok=True)
        command = [programs[i], "convert", source, out, "--dtype=f32"]
        return 1 / seconds(lambda: subprocess.run(list(map(str, command)), check=True))

    def index(i: int) -> float:
        return 1 / suite_index.index(scratch / "index", 3000, programs[i])[0]

    yield compare("convert", "/s", convert)
    suite_index.write_models(scratch / "index", 3000)
    yield compare("indexing 3,000 models of 500 tensors", "/s", index)


def run(scratch: Path) -> Iterator[Row]:
    if "TD_BASELINE" not in os.environ:
        print("(skipped: set TD_BASELINE to the program of another build)")
        return
    programs = [BINARY, Path(os.environ["TD_BASELINE"])]
    yield from daemon_rows(programs, scratch)
    yield from command_rows(programs, scratch)
