"""load and safe_open, against what safetensors and NumPy give from the local file."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors

import tensord
from support import loras, quantized
from support.daemon import ROOT, Daemon, wait_until
from support.figures import save
from support.files import Raw, write_gguf, write_safetensors
from support.proxy import Proxy
from tensord import fetcher, memory

RNG = np.random.default_rng(0)
ARRAYS = {
    "cube": RNG.standard_normal((7, 10, 12), np.float32),
    "wide": RNG.standard_normal((3, 5000), np.float32).astype(np.float16),
    "brain": RNG.standard_normal((4, 6), np.float32).astype(ml_dtypes.bfloat16),
    "steps": np.arange(5),
    "mask": np.array([True, False]),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
    "..": np.ones(1, np.float32),
    "a/b %2F?#é+": np.ones(2, np.uint8),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save(root / "org/a model/model.safetensors", ARRAYS)
    write_safetensors(root / "noted.safetensors", {"w": Raw("U8", (1,), b"x")}, {"step": "7"})
    write_gguf(root / "q.gguf", {"w": Raw("Q8_0", (32,), 34), "n": Raw("F32", (1,), 4)})
    np.savez(root / "complex.npz", a=np.array([1j, 2]), b=np.array([3j]), c=np.ones(1))
    (root / "broken.safetensors").write_bytes(b"\xff" * 20)
    return root


@pytest.fixture(scope="module")
def daemon(root):
    with Daemon(root) as daemon:
        yield daemon


@pytest.fixture
def url(daemon):
    return daemon.url + "/models/org/a model"


@pytest.fixture(params=["whole", "in pieces"])
def any_size(request, monkeypatch):
    """Small limits make small tensors take the ways that large ones do."""
    if request.param != "whole":
        monkeypatch.setattr(fetcher, "PIECE_BYTES", 1000)
        monkeypatch.setattr(fetcher, "BATCH_BYTES", 500)
        monkeypatch.setattr(memory, "STEP_BYTES", 104)


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array, name, strict=True)


def test_load_gives_the_saved_arrays(url, any_size):
    loaded = tensord.load(url, framework="np")
    assert_same(loaded, ARRAYS)
    assert all(array.flags.writeable for array in loaded.values())


@pytest.mark.parametrize("dtype", ["f16", "F16", "float16", np.float16, np.dtype("float16")])
def test_a_dtype_converts_the_floats(url, dtype):
    want = {k: v.astype(np.float16) if v.dtype.kind in "fV" else v for k, v in ARRAYS.items()}
    assert_same(tensord.load(url, framework="np", dtype=dtype), want)


def test_torch_gets_what_safetensors_gives_it(url, root, torch, any_size):
    from safetensors.torch import load_file

    want = load_file(root / "org/a model/model.safetensors")
    torch.testing.assert_close(tensord.load(url), want, rtol=0, atol=0)
    assert torch.equal(tensord.load(url, dtype=torch.bfloat16)["cube"], want["cube"].bfloat16())


def test_a_strided_target_of_another_dtype_is_filled(url, torch, any_size):
    parameter = torch.nn.Parameter(torch.zeros(12, 2, 7, 4, dtype=torch.float64))
    with tensord.safe_open(url) as model:
        group = model.fetcher.group()
        box = (range(7), range(3, 7), range(12))
        group.add(model.specs["cube"], parameter[:, 1].permute(1, 2, 0), box)
        group.wait()
    want = np.zeros(parameter.shape)
    want[:, 1] = ARRAYS["cube"][:, 3:7].transpose(2, 0, 1)
    np.testing.assert_array_equal(parameter.detach(), want)


def test_tensors_land_on_a_gpu(url, root, torch, cuda, any_size):
    from safetensors.torch import load_file

    want = load_file(root / "org/a model/model.safetensors", cuda)
    torch.testing.assert_close(tensord.load(url, device=cuda), want, rtol=0, atol=0)


def test_match_and_strip_prefix_choose_the_tensors(url):
    assert_same(tensord.load(url, "np", match="c*"), {"cube": ARRAYS["cube"]})
    assert_same(tensord.load(url, "np", strip_prefix="s", match="t*"), {"teps": ARRAYS["steps"]})


def test_a_quantized_weight_comes_under_its_logical_name(serve, tmp_path, any_size):
    layer = quantized.gptq((64, 256))
    url = serve(layer.write(tmp_path / "m").parent).url + "/models/m"
    assert_same(tensord.load(url, "np", dtype="f32", decode="server"), {"l.weight": layer.values})
    assert "l.qweight" in tensord.load(url, "np")


@pytest.mark.parametrize(
    ("lora", "scale"), [("l", 1), (["l"], 1), ([("l", 0.5)], 0.5), ({"l": -2}, -2), ("URL", 1)]
)
def test_an_adapter_is_merged_in_and_pinned(serve, tmp_path, lora, scale):
    base, factors, name = loras.llama("F32"), loras.pair(loras.Q, 32, 32), f"{loras.Q}.weight"
    loras.write_base(tmp_path / "m", base)
    loras.write_peft(tmp_path / "l", factors)
    models = serve(tmp_path).url + "/models/"
    with tensord.safe_open(
        models + "m", "np", lora=models + "l" if lora == "URL" else lora
    ) as model:
        assert_same(
            model.get_tensors(), base | {name: loras.applied(base[name], factors, 1.5 * scale)}
        )
        loras.write_peft(tmp_path / "l", factors, lora_alpha=12)
        with pytest.raises(tensord.Error) as raised:
            model.get_slice(name)[1]
    assert raised.value.code == "model_changed"


def test_a_type_that_safetensors_lacks_is_loaded(daemon, root):
    assert_same(tensord.load(daemon.url + "/models/complex", "np"), np.load(root / "complex.npz"))


def random_index(rng, shape):
    def item(size):
        ends = [None, *range(-size - 2, size + 3)]
        part = slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 1, 2, 5]))
        return part if rng.random() < 0.7 else int(rng.integers(-size, size))

    items = [item(size) for size in shape]
    if rng.random() < 0.3:
        axis = rng.integers(len(shape))
        items[axis] = rng.integers(-shape[axis], shape[axis], rng.integers(4)).tolist()
    start, stop = sorted(rng.integers(len(shape) + 1, size=2))
    items[start:stop] = [...] if rng.random() < 0.3 else items[start:stop]
    if rng.random() < 0.2:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def test_a_slice_is_what_numpy_gives(url, any_size):
    rng, cube = np.random.default_rng(1), ARRAYS["cube"]
    indices = [random_index(rng, cube.shape) for _ in range(200)] + [3, [2], np.array([4, 0]), ()]
    with tensord.safe_open(url, "np") as model, ThreadPoolExecutor(4) as pool:
        for index, got in zip(
            indices, pool.map(model.get_slice("cube").__getitem__, indices), strict=False
        ):
            np.testing.assert_array_equal(got, cube[index], str(index), strict=True)


@pytest.mark.parametrize(
    ("index", "raised"),
    [
        (7, IndexError),
        ((0, 0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (slice(None, None, -1), ValueError),
        (([0], [0]), TypeError),
        ([True] * 7, TypeError),
        (1.5, TypeError),
    ],
)
def test_an_index_that_cannot_be_served_is_refused(url, index, raised):
    with tensord.safe_open(url, "np") as model, pytest.raises(raised):
        model.get_slice("cube")[index]


@pytest.mark.parametrize("name", ["noted.safetensors", "org/a model/model.safetensors"])
def test_safe_open_describes_a_model_as_safetensors_does(daemon, root, name):
    def described(model):
        slices = [model.get_slice(key) for key in model.keys()]  # noqa: SIM118
        return model.keys(), model.metadata(), [(s.get_shape(), s.get_dtype()) for s in slices]

    with tensord.safe_open(f"{daemon.url}/models/{name}", "np") as model:
        assert described(model) == described(safetensors.safe_open(root / name, "np"))


def test_a_slice_fetches_only_its_own_bytes(daemon):
    with (
        Proxy(daemon.port) as proxy,
        tensord.safe_open(proxy.url + "/models/org%2Fa%20model/", "np") as model,
    ):
        part = model.get_slice("wide")[:, 100:350]
        assert proxy.binary_bytes == part.nbytes


def test_small_tensors_travel_together(serve, tmp_path):
    arrays = {f"w{n}": np.full(3, n, np.int32) for n in range(3000)}
    with Proxy(serve(save(tmp_path / "m.safetensors", arrays)).port) as proxy:
        assert_same(tensord.load(proxy.url + "/models/m", "np"), arrays)
    assert len(proxy.exchanges) < 20


def test_a_forked_child_has_its_own_connections(url):
    def reads_right(name):
        return all(np.array_equal(model.get_tensor(name), ARRAYS[name]) for _ in range(50))

    with tensord.safe_open(url, "np") as model:
        assert reads_right("cube")
        if not (child := os.fork()):
            try:
                os._exit(0 if reads_right("wide") else 1)
            finally:
                os._exit(2)
        assert reads_right("cube")
        assert os.waitpid(child, 0)[1] == 0


def test_no_thread_or_socket_outlives_a_load(url):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    before = held()
    tensord.load(url, "np")
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=False)))


@pytest.mark.parametrize(
    ("path", "arguments", "code", "words"),
    [
        ("/models/note", {}, "model_not_found", "noted"),
        ("/models/broken", {}, "invalid_model", "broken"),
        ("/models/q", {}, "dtype_required", "dtype='bf16'"),
        ("/models/noted", {"match": "x*"}, "tensor_not_found", "x*"),
        ("/models/noted", {"match": "x*", "dtype": "f32"}, "tensor_not_found", "x*"),
        ("/models/noted", {"dtype": "int4"}, "invalid_parameter", "bf16"),
        ("/models/noted", {"revision": "0" * 32}, "model_changed", "revision"),
        ("/models/noted", {"framework": "jax"}, "invalid_parameter", "'np'"),
        ("/models/noted", {"device": "cuda"}, "invalid_parameter", "'cpu'"),
        ("/models/noted", {"decode": "gpu"}, "invalid_parameter", "'client'"),
        ("/models/noted", {"connections": 0}, "invalid_parameter", "connections"),
        ("/models/noted", {"lora": "http://elsewhere/models/l"}, "invalid_parameter", "its base"),
        ("/models/noted?dtype=f16", {}, "invalid_parameter", "arguments"),
        ("", {}, "invalid_parameter", "/models/ID"),
    ],
)
def test_an_error_has_a_code_and_a_cure(daemon, path, arguments, code, words):
    with pytest.raises(tensord.Error) as raised:
        tensord.load(daemon.url + path, **{"framework": "np"} | arguments)
    assert raised.value.code == code and words in str(raised.value)


def test_the_plain_tensors_of_a_quantized_model_need_no_dtype(daemon):
    with tensord.safe_open(daemon.url + "/models/q", "np") as model:
        assert model.get_slice("w").get_dtype() == "Q8_0"
        assert model.get_tensor("n").tolist() == [0]
        with pytest.raises(tensord.Error, match="no tensor 'x'"):
            model.get_tensor("x")
    with pytest.raises(tensord.Error, match="closed"):
        model.get_tensor("n")


@pytest.mark.parametrize(
    ("is_terminal", "progress", "is_shown"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_a_terminal_gets_a_progress_bar(url, monkeypatch, is_terminal, progress, is_shown):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.isatty = lambda: is_terminal
    tensord.load(url, "np", progress=progress)
    assert ("100% of 33.5 kB" in sys.stderr.getvalue()) == is_shown


def test_numpy_needs_no_torch_and_little_memory_beyond_the_result(serve, tmp_path):
    size = 256 << 20
    tensors = {"large": Raw("F16", (size // 4,), size // 2)}
    tensors |= {f"w{n}": Raw("F16", (size // 512,), size // 256) for n in range(128)}
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors))
    script = """if True:
        import re, sys, tensord
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        before = peak()
        loaded = tensord.load(sys.argv[1], framework="np")
        print(peak() - before, "torch" in sys.modules)"""
    command = [sys.executable, "-c", script, daemon.url + "/models/m"]
    growth, has_torch = subprocess.check_output(command, cwd=ROOT / "core/client").split()
    assert size < int(growth) < size + (32 << 20) and has_torch == b"False"
