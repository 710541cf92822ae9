"""The engines' lazy tensor, its queue and the checkpoint reader, against torch's own tensors."""

import contextlib
import random
import subprocess
import sys

import pytest

import tensord
from support.daemon import ROOT, Daemon

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def stored(torch):
    values = torch.arange(6 * 8 * 1000, dtype=torch.float32)
    return {"w": values.view(6, 8, 1000), "thin": values[:12].view(1, 12, 1), "one": values[7]}


@pytest.fixture(scope="module")
def daemon(stored, tmp_path_factory):
    from safetensors.torch import save_file

    served = tmp_path_factory.mktemp("served")
    save_file({name: tensor.clone() for name, tensor in stored.items()}, served / "m.safetensors")
    with Daemon(served) as daemon:
        yield daemon


@pytest.fixture
def lazy(proxy):
    from tensord.engines.lazy import LazyTensor, Origin, Reader

    with tensord.safe_open(f"{proxy.url}/models/m.safetensors", connections=2) as remote:
        yield lambda name: LazyTensor(Origin(Reader(remote.fetcher), remote.specs[name]))


def random_view(rng, tensor):
    """A function that can be applied to it, and to its lazy twin."""
    if not tensor.dim() or not tensor.numel():
        return lambda t: t[None]
    dim, other = rng.randrange(tensor.dim()), rng.randrange(tensor.dim())
    size = tensor.shape[dim]
    at, step = rng.randrange(size), rng.randint(1, 3)
    count = rng.randint(0 if rng.random() < 0.1 else 1, size - at)
    return rng.choice(
        [
            lambda t: t.narrow(dim, at, count),
            lambda t: t[(slice(None),) * dim + (slice(at, None, step),)],
            lambda t: t.unbind(dim)[at] if size < 20 else t.select(dim, at),
            lambda t: t.chunk(step, dim)[-1],
            lambda t: t.transpose(dim, other),
            lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], step, *t.shape[dim:]),
            lambda t: t.unflatten(dim, (2, -1)) if size % 2 == 0 else t.squeeze(),
            lambda t: t.flatten(min(dim, other), max(dim, other)),
            lambda t: t.diagonal(0, dim, other) if dim != other else t.detach(),
        ]
    )


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("is_queued", [False, True])
def test_any_chain_of_views_copies_as_torch_does(torch, stored, lazy, mode, is_queued):
    from tensord.engines.copy_queue import CopyQueue

    rng, pairs = random.Random(mode + str(is_queued)), []
    with getattr(torch, mode)(), CopyQueue([]) if is_queued else contextlib.nullcontext():
        for name in rng.choices(list(stored), [8, 2, 1], k=150):
            got, want = lazy(name), stored[name]
            for _ in range(rng.randint(0, 4)):
                view = random_view(rng, want)
                got, want = view(got), view(want)
            target = torch.zeros(*want.shape, 2, dtype=torch.float64)[..., 1]
            pairs.append((target.copy_(got), want.double()))
    assert all(torch.equal(*pair) for pair in pairs)


def test_only_the_view_is_fetched(torch, stored, lazy, proxy):
    def view(tensor):
        return tensor[1::2].permute(2, 0, 1).narrow(0, 100, 50)[:, :, 3]

    assert torch.equal(view(lazy("w")) + 1, view(stored["w"]) + 1)
    assert proxy.binary_bytes == view(stored["w"]).nbytes


def test_a_change_in_place_shows_in_other_views(torch, stored, lazy):
    got, want = lazy("w"), stored["w"].clone()
    for tensor in (got, want):
        tensor[2].mul_(3)
        tensor[0, 1] = 5
    assert torch.equal(torch.empty(3, 8, 1000).copy_(got[:3]), want[:3])
    assert got[0, 1, :2].tolist() == [5, 5] and lazy("one").item() == 7
    assert torch.equal(lazy("thin").view(torch.int16) + 0, stored["thin"].view(torch.int16))


def test_queued_copies_share_requests_and_land_before_they_are_read(torch, stored, lazy, proxy):
    from tensord.engines.copy_queue import CopyQueue

    want, target = stored["w"], torch.zeros(6, 8, 1000)
    queue = CopyQueue([target])
    with queue:
        with proxy.lock:  # no answer comes, so a copy that waited would hang
            for row in range(40):
                target[row // 8, row % 8].copy_(lazy("w")[row // 8, row % 8])
        assert queue.bytes_written(target) == 40 * 4000 and not queue.bytes_written(target[5])
        target.neg_()
        assert len([e for e in proxy.exchanges if e.is_binary]) <= 4
        target[5].copy_(lazy("w")[0])
        target[5, :4].copy_(lazy("w")[1, :4])
    assert torch.equal(target[:5], -want[:5])
    assert torch.equal(target[5], torch.cat([want[1, :4], want[0, 4:]]))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_reader_fills_plain_tensors_with_any_planner(torch, stored, daemon):
    import torch.distributed.checkpoint as dcp

    class OneBuffer(dcp.DefaultLoadPlanner):
        buffer = torch.empty(48000)

        def resolve_tensor(self, item):
            return self.buffer[: item.lengths.numel()].view(item.lengths)

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    reader = tensord.StorageReader(f"{daemon.url}/models/m.safetensors")
    for planner in (None, OneBuffer()):
        state = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
        dcp.load(state, storage_reader=reader, planner=planner)
        torch.testing.assert_close(state, stored, rtol=0, atol=0)
    with pytest.raises(tensord.Error, match="model_not_found"):
        tensord.StorageReader(f"{daemon.url}/models/other")


def test_the_reader_fills_tensors_on_a_gpu(torch, cuda, stored, daemon):
    import torch.distributed.checkpoint as dcp

    state = {name: torch.zeros_like(tensor, device=cuda) for name, tensor in stored.items()}
    dcp.load(state, storage_reader=tensord.StorageReader(f"{daemon.url}/models/m.safetensors"))
    torch.testing.assert_close(state, stored, rtol=0, atol=0, check_device=False)


def test_a_missing_engine_is_named():
    code = "import sys, tensord; sys.modules['torch'] = None; tensord.from_pretrained"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT / "core/client", capture_output=True
    )
    assert b"tensord.Error: from_pretrained needs torch and transformers 5" in done.stderr


def test_importing_the_package_imports_no_engine():
    code = (
        "import sys, tensord, tensord.engines; from tensord import *\n"
        "assert not {'torch', 'transformers', 'vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "core/client", check=True)
