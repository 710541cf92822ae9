"""What classifying adds to indexing, in CPU time with headers in the page cache; and its score."""

import importlib
import importlib.util
import json
import statistics
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bench.report import Row
from support.daemon import BUILD, tensord
from support.tables import accepted_kinds, lora, recorded_cases, weights, write_cases, write_table

ROUNDS = 15
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def measure(work: str, directory: Path) -> Row:
    command = [str(BUILD / "time_kinds"), str(directory), str(ROUNDS)]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rounds = [[float(word) for word in line.split()] for line in lines.splitlines()]
    # A scan classifies too, so indexing alone is the difference.
    classifying = statistics.median(c for _, c in rounds)
    indexing = statistics.median(s - c for s, c in rounds)
    share = statistics.median(100 * c / (s - c) for s, c in rounds)
    ours, peer = f"classifying, {1e3 * classifying:.2f} ms", f"indexing, {1e3 * indexing:.1f} ms"
    return Row(work, ours, peer, share, 20, "%", at_most=True)


def score(cases: Mapping[str, Any], directory: Path) -> Row:
    """How many cases get their kind. A miss is an abstention if it says "unknown"."""

    def tally(kinds: Mapping[str, str]) -> tuple[int, str]:
        missed = [kinds[n] for n, c in cases.items() if kinds[n] not in accepted_kinds(c)]
        unknown = sum(kind.endswith("unknown") for kind in missed)
        right = len(cases) - len(missed)
        return right, f"{right} right, {unknown} unknown, {len(missed) - unknown} wrong"

    models = json.loads(tensord("inspect", "--json", directory).stdout)["models"]
    right, ours = tally({Path(model["id"]).stem: model["kind"] for model in models})
    peer = "safetensors-arch is not installed"
    if importlib.util.find_spec("safetensors_arch"):
        arch = importlib.import_module("safetensors_arch")
        kinds = {path.stem: arch.detect(path)[0] for path in directory.iterdir()}
        peer = f"safetensors-arch {arch.__version__}: {tally(kinds)[1]}"
    return Row("kinds of the published tables", ours, peer, 100 * right / len(cases), 100, "%")


def run(scratch: Path) -> Iterator[Row]:
    cases = recorded_cases()
    if cases:
        yield measure(f"{len(cases)} published tables", write_cases(scratch / "cases", cases))
        yield score(cases, scratch / "cases")
    else:
        print("(the published tables are skipped: they need TD_ARCHITECTURES)")

    experts = {
        f"model.layers.{{}}.mlp.experts.{e}.{p}": (8, 8) for e in range(384) for p in PROJECTIONS
    }
    table = weights(experts | {"model.embed_tokens": (64, 8)}, range(87))
    write_table(scratch / "large" / "model.safetensors", table)
    yield measure(f"a language model of {len(table):,} tensors", scratch / "large")

    attention = "down_blocks.1.attentions.0.transformer_blocks.{}.attn"
    modules = {f"{attention}{n}.to_{p}": (640, 2048) for n in "12" for p in "qkv"}
    table = lora(weights(modules, range(10)), "lora_unet_", "lora_down", "lora_up")
    for i in range(500):
        write_table(scratch / "small" / f"{i}.safetensors", table)
    yield measure(f"500 LoRAs of {len(table)} tensors", scratch / "small")

    # The worst case: each file is opened again, for its metadata.
    table = lora(weights({"encoder.layer.{}.attention.query": (64, 64)}, range(60)))
    for i in range(500):
        write_table(scratch / "unknown" / f"{i}.safetensors", table, {"format": "pt"})
    yield measure("the same, of no known family", scratch / "unknown")
