"""tensord.load beside local loaders and a bare reader of nginx, on a model of over 2 GB."""

import functools
import http.client
import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensord
from bench.link import slow_link
from bench.load import bytes_per_second, nginx
from bench.report import CORES, THREAD_COUNTS, Row, counted, fastest, seconds, take_turns
from support.daemon import ROOT, Daemon
from support.files import Raw, write_safetensors

WIDTH, INNER, VOCABULARY, LAYERS = 2048, 8192, 32768, 14
ROUNDS = 5
Work = Callable[[], object]
# Each weight's shape, and the axis that tensor parallelism cuts.
LAYER = {f"self_attn.{p}_proj": ((WIDTH, WIDTH), int(p == "o")) for p in "qkvo"} | {
    "mlp.gate_proj": ((INNER, WIDTH), 0),
    "mlp.up_proj": ((INNER, WIDTH), 0),
    "mlp.down_proj": ((WIDTH, INNER), 1),
    "input_layernorm": ((WIDTH,), None),
    "post_attention_layernorm": ((WIDTH,), None),
}
LLAMA = {f"model.layers.{n}.{k}.weight": t for n in range(LAYERS) for k, t in LAYER.items()} | {
    "model.embed_tokens.weight": ((VOCABULARY, WIDTH), 0),
    "model.norm.weight": ((WIDTH,), None),
    "lm_head.weight": ((VOCABULARY, WIDTH), 0),
}
PEAK_SCRIPT = """
import re, sys, tensord, torch
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
loaded = tensord.load(sys.argv[1])
print(peak() - before - sum(tensor.nbytes for tensor in loaded.values()))
"""


def write_llama(path: Path) -> Path:
    noise = functools.cache(np.random.default_rng(0).bytes)
    tensors = {k: Raw("BF16", s, noise(2 * int(np.prod(s)))) for k, (s, _) in LLAMA.items()}
    return write_safetensors(path, tensors)


def read_bare(port: int, name: str, size: int, connections: int) -> object:
    """The least that a client can do: ranges into one flat array, with no names and no checks."""
    piece, result = 32 << 20, np.empty(size, np.uint8)

    def work(first: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for at in range(first * piece, size, connections * piece):
            connection.request("GET", f"/{name}", headers={"Range": f"bytes={at}-{at + piece - 1}"})
            connection.getresponse().readinto(result[at : at + piece].data)
        connection.close()

    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(work, range(connections)))
    return result


def seconds_keeping(work: Work) -> float:
    """Freeing the result is not timed."""
    kept = []
    return seconds(lambda: kept.append(work()))


def in_new_process(work: Work) -> float:
    """Otherwise malloc would hand out the last round's pages, which are not fresh memory."""
    forking = multiprocessing.get_context("fork")
    taken = forking.Value("d")
    child = forking.Process(target=lambda: setattr(taken, "value", seconds_keeping(work)))
    child.start()
    child.join()
    assert child.exitcode == 0
    return float(taken.value)


def after_itself(work: Work) -> float:
    in_new_process(work)
    return in_new_process(work)


def after_a_pause(work: Work) -> float:
    """A virtual machine may give free pages back to its host, and then pays to get them again."""
    time.sleep(3)
    return in_new_process(work)


def compare(
    work: str,
    size: int,
    ours: Work,
    peers: Mapping[str, Work],
    timed: Callable[[Work], float],
    target: float | None = 1,
    rounds: int = ROUNDS,
) -> Row:
    """Against whichever of the peer's settings proves fastest."""
    best, gigabytes = fastest(peers, lambda name: 1 / timed(peers[name])), size / 1e9
    a, b, ratio = take_turns(
        lambda: gigabytes / timed(ours), lambda: gigabytes / timed(peers[best]), rounds
    )
    return Row(work, f"{a:.2f} GB/s", f"{best}, {b:.2f} GB/s", ratio, target)


def local_loaders(path: Path, device: str) -> dict[str, Work]:
    import torch
    from safetensors.torch import load_file

    def mapped(threads: int) -> object:  # until it is copied, a mapped tensor has not been read
        torch.set_num_threads(threads)
        return {k: v.clone() if v.is_cpu else v for k, v in load_file(path, device).items()}

    return {
        f"safetensors, mapped, {counted(n, 'thread')}": functools.partial(mapped, n)
        for n in (THREAD_COUNTS if device == "cpu" else [CORES])
    } | {"safetensors, pread": lambda: load_file(path, device, backend="pread")}


def load_rank(url: str, rank: int, ranks: int) -> object:
    """Slice by slice, as an engine asks."""
    with tensord.safe_open(url) as model, ThreadPoolExecutor(4) as pool:

        def part(name: str) -> object:
            shape, axis = LLAMA[name]
            if axis is None:
                return model.get_tensor(name)
            size = shape[axis] // ranks
            return model.get_slice(name)[
                (slice(None),) * axis + (slice(rank * size, (rank + 1) * size),)
            ]

        return list(pool.map(part, LLAMA))


def rank_row(path: Path) -> Row:
    with slow_link(), Daemon(path.parent) as daemon:
        url = f"{daemon.url}/models/llama"
        part = seconds(lambda: load_rank(url, 3, 8))
        whole = seconds(lambda: tensord.load(url, progress=False))
    work = "one rank of 8, at 1 Gbit/s"
    return Row(work, f"{part:.2f} s", f"the whole model, {whole:.2f} s", whole / part, 6)


def run(scratch: Path) -> Iterator[Row]:
    path = write_llama(scratch / "served/llama.safetensors")
    size = path.stat().st_size
    with Daemon(path.parent) as daemon, nginx(path.parent, scratch) as peer:
        url, local = f"{daemon.url}/models/llama", local_loaders(path, "cpu")
        load = functools.partial(tensord.load, url, progress=False)
        yield compare("`load` to CPU memory, against a local file", size, load, local, after_itself)
        yield compare("the same after a pause", size, load, local, after_a_pause, rounds=3)
        settings, port = peer.fastest(
            lambda port: bytes_per_second(port, f"/{path.name}", 32 << 20, 0.1, 0)
        )
        bare = {
            f"nginx ({settings}), {counted(n, 'connection')}": functools.partial(
                read_bare, port, path.name, size, n
            )
            for n in (1, 2, 4, 8)
        }
        yield compare("`load` to CPU memory, against nginx", size, load, bare, after_itself)
        command = [sys.executable, "-c", PEAK_SCRIPT, url]
        beyond = json.loads(subprocess.check_output(command, cwd=ROOT / "core/client")) / 2**20
        yield Row("peak memory beyond the result", "", "", beyond, 128, " MiB", at_most=True)
    yield rank_row(path)
