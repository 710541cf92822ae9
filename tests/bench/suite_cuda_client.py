"""tensord.load into GPU memory: beside local loaders at their fastest, and decoding on the GPU."""

import functools
import os
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import tensord
from bench import suite_decode
from bench.report import Row
from bench.suite_client import Work, compare, local_loaders, seconds_keeping, write_llama
from support import gpus
from support.daemon import Daemon

DEVICE = "cuda:0"
ROUNDS = 3


def until_on_the_gpu(work: Work) -> float:
    """In seconds. Each load allocates its memory from the driver, as a first load does."""
    import torch

    torch.cuda.empty_cache()
    return seconds_keeping(lambda: (work(), torch.cuda.synchronize()))


def expect_the_same_tensors(got: Any, want: Any) -> None:
    import torch

    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].device == tensor.device == torch.device(DEVICE), name
        assert torch.equal(got[name].view(torch.uint8), tensor.view(torch.uint8)), name


def row(work: str, size: int, ours: Work, peers: Mapping[str, Work], target: float | None) -> Row:
    expect_the_same_tensors(ours(), next(iter(peers.values()))())  # which also warms both up
    return compare(work, size, ours, peers, until_on_the_gpu, target, ROUNDS)


def fastsafetensors_loaders(path: Path) -> dict[str, Work]:
    """Without GPUDirect Storage and O_DIRECT, since the file is in the page cache."""
    from fastsafetensors import SafeTensorsFileLoader

    def load(threads: int, buffer_mib: int) -> object:
        with mock.patch.dict(os.environ, FASTSAFETENSORS_ODIRECT="0"):
            loader = SafeTensorsFileLoader(None, DEVICE, buffer_mib << 10, threads, nogds=True)
            loader.add_filenames({0: [str(path)]})
            # Each block has one thread, and by default this file would be one block.
            files = loader.copy_files_to_device(max_copy_block_size=64 << 20)
        tensors = {name: files.get_tensor(name) for name in loader.get_keys()}
        files.close()
        loader.close()
        return tensors

    return {
        f"fastsafetensors, {threads} threads, {mib} MiB": functools.partial(load, threads, mib)
        for threads in (8, 16)
        for mib in (16, 128)
    }


def runai_loaders(path: Path) -> dict[str, Work]:
    from runai_model_streamer import SafetensorsStreamer

    def load(threads: int, device: str) -> object:
        settings = mock.patch.dict(os.environ, RUNAI_STREAMER_CONCURRENCY=str(threads))
        with settings, SafetensorsStreamer() as streamer:
            # A tensor that is only on its way to the GPU may be in a buffer that is reused.
            streamer.stream_file(str(path), device=device, owned=device == DEVICE)
            return {name: tensor.to(DEVICE) for name, tensor in streamer.get_tensors()}

    return {
        f"Run:ai, {threads} threads, to {device}": functools.partial(load, threads, device)
        for device in ("cpu", DEVICE)
        for threads in (8, 16)
    }


def decode_rows(scratch: Path) -> Iterator[Row]:
    with Daemon(suite_decode.write_model(scratch / "gguf/q4.gguf").parent) as daemon:
        client, auto, server = (
            suite_decode.loader(daemon, decode, DEVICE) for decode in ("client", "auto", "server")
        )
        work, size = suite_decode.WORK, suite_decode.SIZE
        yield row(f"{work}, decode=client", size, client, {"server": server}, 3)
        yield row(f"{work}, decode=auto", size, auto, {"server": server, "client": client}, 0.9)


def load_rows(scratch: Path) -> Iterator[Row]:
    path = write_llama(scratch / "served/llama.safetensors")
    size, failed = path.stat().st_size, []
    with Daemon(path.parent) as daemon:
        url, work = f"{daemon.url}/models/llama", f"load of {size / 1e9:.2f} GB to the GPU"
        load = functools.partial(tensord.load, url, device=DEVICE, progress=False)
        yield row(work, size, load, local_loaders(path, DEVICE), 2.5)
        for loaders in (fastsafetensors_loaders, runai_loaders):
            try:
                yield row(work, size, load, loaders(path), None)
            except Exception as error:  # the next peer is still worth its time on the GPU
                traceback.print_exc()
                failed.append(f"{loaders.__name__}: {error!r}")
    assert not failed, failed


def run(scratch: Path) -> Iterator[Row]:
    if not gpus.card():
        print("(skipped: there is no GPU)")
        return
    yield from decode_rows(scratch)
    yield from load_rows(scratch)
