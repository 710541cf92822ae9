"""tensord.from_pretrained, beside transformers' own through HF_ENDPOINT with an empty cache.

Each load has a new process, whose imports are not timed. It ends when every weight has been read,
since transformers only maps a file.
"""

import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.report import Row, take_turns
from support.daemon import ROOT, Daemon
from support.hub import client_environment
from support.programs import run as run_program

REPO = "acme/llama"
TINYLLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def write_model(folder: Path) -> int:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**TINYLLAMA), dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(torch.int16).random_(0, 0x3F00)
    model.save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def load_once(way: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 - takes seconds

    from tensord import from_pretrained

    url = os.environ["HF_ENDPOINT"].removesuffix("/hf") + f"/models/{REPO}"
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    model = from_pretrained(url) if way == "tensord" else AutoModelForCausalLM.from_pretrained(REPO)
    total = sum(int(p.data.view(torch.int64).sum()) for p in model.parameters())
    print(json.dumps([time.perf_counter() - start, resident_bytes("VmHWM") - before, total]))


def run(scratch: Path) -> Iterator[Row]:
    if not importlib.util.find_spec("transformers"):
        print("no transformers: run with TD_WITH_TORCH=1", file=sys.stderr)
        return
    size = write_model(scratch / "models" / REPO)
    sums: set[int] = set()
    peaks: list[int] = []

    def rate(way: str) -> float:
        with tempfile.TemporaryDirectory(dir=scratch) as home:
            env = client_environment(daemon, Path(home))
            env["PYTHONPATH"] = f"{ROOT / 'tests'}:{ROOT / 'core/client'}"
            done = run_program(sys.executable, "-m", __name__, way, env=env)
        seconds, peak, total = json.loads(done.stdout)
        sums.add(total)
        peaks.extend([peak] if way == "tensord" else [])
        return float(size / seconds)

    with Daemon(scratch / "models") as daemon:
        ours, peer, ratio = take_turns(lambda: rate("tensord"), lambda: rate("hub"), 2)
    assert len(sums) == 1, "the loads gave different weights"
    work = f"`from_pretrained` of {size / 1e9:.1f} GB"
    yield Row(work, f"{size / ours:.2f} s", f"`HF_ENDPOINT`, {size / peer:.2f} s", ratio, 2)
    yield Row("its peak memory beyond the model", "", "", (max(peaks) - size) / 2**20, None, " MiB")


if __name__ == "__main__":
    load_once(sys.argv[1])
