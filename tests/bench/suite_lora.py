"""A rank-16 LoRA on every linear layer of a Llama in BF16, merged by `convert` and over HTTP.

PEFT is timed in this process, after its imports; tensord's time includes its start.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.load import Meter, bytes_per_second
from bench.report import THREAD_COUNTS, Row, counted, fastest, seconds, take_turns
from bench.suite_http import MIB, byte_cell, length_of
from support.containers import read_safetensors
from support.daemon import Daemon, tensord
from support.loras import Array, normal, pair, write_base, write_peft

WIDTH, INNER, KEYS, TOKENS, LAYERS, RANK = 2048, 5632, 256, 4096, 6, 16  # 536 MiB
LINEARS = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
ROUNDS = 5


def write_models(root: Path) -> None:
    table, norm = normal(TOKENS, WIDTH, dtype="BF16"), normal(WIDTH, dtype="BF16")
    base = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": norm}
    factors: dict[str, Array] = {}
    for name, (out, inputs) in LINEARS.items():
        weight = normal(out, inputs, dtype="BF16")
        for layer in (f"model.layers.{i}." for i in range(LAYERS)):
            base[f"{layer}{name}.weight"] = weight
            base |= {f"{layer}{at}_layernorm.weight": norm for at in ("input", "post_attention")}
            factors |= pair(layer + name, out, inputs, rank=RANK)
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": TOKENS}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": 32, "num_key_value_heads": 4}
    write_base(root / "base", base, **sizes, dtype="bfloat16", tie_word_embeddings=False)
    write_peft(root / "lora", factors, r=RANK, target_modules=list(LINEARS))


def convert_rows(root: Path, scratch: Path) -> Iterator[Row]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    try:
        import peft
        import torch
        import transformers
    except ImportError:
        print("(convert is skipped: it needs peft)")
        return
    transformers.logging.disable_progress_bar()
    outs = scratch / "ours", scratch / "peer"

    def ours() -> None:
        out = outs[0] / "model.safetensors"
        tensord("convert", root / "base", out, "--lora", root / "lora").check_returncode()

    def load_merge_save() -> None:
        base = transformers.LlamaForCausalLM.from_pretrained(root / "base")
        peft.PeftModel.from_pretrained(base, root / "lora").merge_and_unload().save_pretrained(
            outs[1]
        )

    def rate(index: int) -> float:
        shutil.rmtree(outs[index], ignore_errors=True)
        outs[index].mkdir()
        os.sync()  # or each would wait for the other's dirty pages
        return 1 / seconds((ours, load_merge_save)[index])

    def peft_rate(threads: int) -> float:
        torch.set_num_threads(threads)
        return rate(1)

    threads = fastest(THREAD_COUNTS, peft_rate, tries=2)  # the first try also imports
    mine, theirs, ratio = take_turns(lambda: rate(0), lambda: peft_rate(threads), ROUNDS)
    got, want = (read_safetensors((out / "model.safetensors").read_bytes()).tensors for out in outs)
    for name, tensor in want.items():  # the order of PEFT's sums is up to its BLAS
        a, b = (np.frombuffer(bytes(each.data), np.uint16) for each in (got[name], tensor))
        assert np.mean(a != b) < 1e-3, name
    peer = f"PEFT, {counted(threads, 'thread')}, {1 / theirs:.2f} s"
    yield Row("`convert` with the adapter merged in", f"{1 / mine:.2f} s", peer, ratio, 2)


def http_rows(root: Path) -> Iterator[Row]:
    with Daemon(root) as daemon:
        plain = "/models/base/export?dtype=bf16"

        def meter(target: str) -> Meter:
            size = length_of(daemon, target)
            return Meter(daemon, lambda: bytes_per_second(daemon.port, target, size, 0))

        merged, unmerged = meter(plain + "&lora=lora"), meter(plain)
        a, b, ratio = take_turns(merged, unmerged, 2 * ROUNDS + 1)
        peak = daemon.peak_resident_bytes() / MIB
    cells = byte_cell(a, merged), f"unmerged, {byte_cell(b, unmerged)}"
    yield Row("export with the adapter merged in", *cells, ratio, 0.5)
    yield Row("its peak resident memory", "", "", peak, 128, " MiB", at_most=True)


def run(scratch: Path) -> Iterator[Row]:
    root = scratch / "served"
    write_models(root)
    yield from http_rows(root)
    yield from convert_rows(root, scratch)
