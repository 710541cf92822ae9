"""A Q4_K_M as a transformers repo, beside transformers' own gguf_file= from local disk.

Each load is a new process, with a new daemon and an empty cache. Importing is not timed.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download

from bench.report import Row, take_turns
from support.daemon import Daemon
from support.ggml import Ggml, library_path
from support.gguf_models import SMOLLM2, SMOLLM2_FILES, write_smollm2
from support.hub import client_environment

ROUNDS = 1  # which takes most of a minute
NAME = "SmolLM2-135M-Instruct-Q4_K_M.gguf"

# The forward pass touches every weight, so that a file that is only mapped gains nothing.
LOAD = """
import sys, time, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
source, options = sys.argv[1], {sys.argv[2]: sys.argv[3]}
start = time.perf_counter()
tokenizer = AutoTokenizer.from_pretrained(source, **options)
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **options)
with torch.no_grad():
    model(**tokenizer("Hello", return_tensors="pt"))
print(time.perf_counter() - start)
"""


def run(scratch: Path) -> Iterator[Row]:
    library = library_path()
    if not library:
        print("skipped: it needs libggml; install micromamba, or set TD_LIBGGML")
        return
    snapshot = [Path(hf_hub_download(SMOLLM2, name)) for name in SMOLLM2_FILES][0].parent
    repo = write_smollm2(scratch / "served/smol" / NAME, snapshot, Ggml(library)).parent
    peaks = []

    def load(*arguments: str) -> float:
        with Daemon(repo.parent) as daemon, tempfile.TemporaryDirectory(dir=scratch) as home:
            done = subprocess.run(
                [sys.executable, "-c", LOAD, *arguments],
                env=client_environment(daemon, Path(home)),
                cwd=home,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr[-3000:]
            peaks.append(daemon.peak_resident_bytes())
        return 1 / float(done.stdout.split()[-1])

    ours, peer, ratio = take_turns(
        lambda: load("smol", "revision", "bf16"), lambda: load(str(repo), "gguf_file", NAME), ROUNDS
    )
    work = "SmolLM2-135M Q4_K_M: model and tokenizer, as bf16"
    yield Row(work, f"{1 / ours:.2f} s", f"gguf_file=: {1 / peer:.2f} s", ratio, 5)
    yield Row("the daemon's peak resident memory", "", "", max(peaks) / 2**20, 128, " MiB", True)
