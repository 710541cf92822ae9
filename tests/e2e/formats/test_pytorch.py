"""PyTorch checkpoints: those that torch writes against torch, then dialects and damage."""

import argparse
import collections
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pytest

from support import checkpoints as c
from support.checkpoints import Call, Storage, tensor
from support.files import write_pieces
from support.numbers import assert_same_bytes
from support.selections import check_selections

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

GIB = 1 << 30
DATA = np.arange(6, dtype="<f4").tobytes()
WEIGHT = tensor(Storage("0", 6), (2, 3), (3, 1))
Pair = collections.namedtuple("Pair", "first second")


class Attributes(dict):
    """Holds each value twice, as an item and as an attribute."""

    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


@pytest.fixture(params=["zip", "legacy", "deflated"])
def save(request, torch, tmp_path):
    def write(root, name="m.pt", **options):
        path = tmp_path / name
        torch.save(root, path, _use_new_zipfile_serialization=request.param != "legacy", **options)
        if request.param == "deflated":
            c.write_zip(path, c.read_zip(path), zipfile.ZIP_DEFLATED)
        return path

    return write


def assert_serves(daemon, model, tensors):
    import torch

    shapes = {name: info["shape"] for name, info in daemon.tensors(model).items()}
    assert shapes == {name: list(t.shape) for name, t in tensors.items()}
    for name, t in tensors.items():
        dense = torch.empty(t.shape, dtype=t.dtype).copy_(t.detach())
        want = dense.reshape(-1).view(torch.uint8).numpy().tobytes() if t.numel() else b""
        assert_same_bytes(daemon.tensor(model, name).ok(), want, name)


def errors(daemon):
    return {id: model.get("error", {}).get("message") for id, model in daemon.models().items()}


def warnings(daemon, model="m.pt"):
    return " ".join(daemon.model(model)["warnings"])


# ---- Written by torch ----


def test_every_dtype_in_every_protocol(tmp_path, serve, torch, save):
    # fmt: off
    names = {
        "bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
        "uint16": "U16", "uint32": "U32", "uint64": "U64", "float16": "F16", "bfloat16": "BF16",
        "float32": "F32", "float64": "F64", "complex64": "C64", "complex128": "C128",
        "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
        "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    }
    # fmt: on
    tensors = {n: torch.arange(12.0).reshape(3, 4).to(getattr(torch, n))[1:].T for n in names}
    for protocol in range(1, 6):
        save(tensors, f"{protocol}.pt", pickle_protocol=protocol)
    daemon = serve(tmp_path)
    for protocol in range(1, 6):
        assert {n: t["dtype"] for n, t in daemon.tensors(f"{protocol}.pt").items()} == names
        assert_serves(daemon, f"{protocol}.pt", tensors)


def test_pairs_of_f4_are_counted_as_safetensors_does(tmp_path, serve, torch, save):
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    save({"w": pairs[1:], "turned": pairs.T})
    daemon = serve(tmp_path)
    info = daemon.tensors("m.pt")["w"]
    assert (info["dtype"], info["shape"]) == ("F4", [2, 8])
    assert daemon.tensor("m.pt", "w").ok() == bytes(range(4, 12))
    daemon.tensor("m.pt", "turned").error(422, "unsupported_dtype")


def test_views_of_one_storage(tmp_path, serve, torch, save):
    base = torch.arange(48000.0).reshape(20, 40, 60)
    views = {
        "base": base,
        "tail": base[7:],
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::3, 5:, ::7],
        "column": base[:, 3, 4],
        "diagonal": base.diagonal(0, 1, 2),
        "expanded": base[2, :, None, 5].expand(3, 40, 70),
        "constant": base[1, 1, 1].expand(300, 400),
        "windows": base[0, 0].unfold(0, 8, 2),
        "scalar": base[3, 2, 1],
    }
    save(views | {"empty": base[20:], "none": torch.empty(0, 3)})
    daemon = serve(tmp_path)
    assert_serves(daemon, "m.pt", views | {"empty": base[20:], "none": torch.empty(0, 3)})
    for name, view in views.items():
        check_selections(daemon, "m.pt", name, view.numpy(), rounds=25)


def test_channels_last_has_no_offset(tmp_path, serve, torch):
    plain = torch.randn(8, 3, 3, 3)
    tensors = {"plain": plain, "last": plain.to(memory_format=torch.channels_last)}
    torch.save(tensors, tmp_path / "m.pt")
    daemon = serve(tmp_path)
    assert_serves(daemon, "m.pt", tensors)
    infos = daemon.tensors("m.pt")
    assert (infos["last"]["offset"], infos["last"]["in_place"]) == (None, True)
    stored = (tmp_path / "m.pt").read_bytes()[infos["plain"]["offset"] :]
    assert stored.startswith(plain.numpy().tobytes())


def test_names_join_the_keys_of_any_container(tmp_path, serve, torch, save):
    t = [torch.full((2,), i) for i in range(9)]
    t[8].note = t[0]
    root = {
        "a": {"b": [t[0], (None, t[1])], -3: t[2], (1, 2): t[3]},
        "named": Pair(t[4], 5),
        "default": collections.defaultdict(list, x=t[5]),
        "args": argparse.Namespace(mean=t[6]),
        "both": Attributes(w=t[7]),
        "noted": t[8],
    }
    root["again"] = root["a"]["b"]
    root["a"]["up"] = root
    save(root)
    save(t[1], "bare.v2.ckpt")
    save(t[2].untyped_storage(), "storage.pt")
    daemon = serve(tmp_path)
    names = ["a.b.0", "a.b.1.1", "a.-3", "a.#2", "named.0", "default.x", "args.mean", "both.w"]
    more = {"noted": t[8], "noted.note": t[0], "again.0": t[0], "again.1.1": t[1]}
    assert_serves(daemon, "m.pt", dict(zip(names, t, strict=False)) | more)
    assert warnings(daemon) == ""
    assert_serves(daemon, "bare.v2.ckpt", {"bare.v2": t[1]})
    assert_serves(daemon, "storage.pt", {"storage": t[2].view(torch.uint8)})


def small_network(torch):
    nn = torch.nn
    shared = nn.Linear(4, 4)
    return nn.Sequential(shared, nn.ReLU(), nn.Sequential(nn.BatchNorm1d(4), shared)).eval()


def test_a_whole_module_has_the_names_of_its_state_dict(tmp_path, serve, torch, save):
    network = small_network(torch)
    save({"model": network, "epoch": 3})
    daemon = serve(tmp_path)
    assert_serves(daemon, "m.pt", network.state_dict(prefix="model."))
    assert daemon.get("/models/m.pt/metadata").json()["raw"] == {"epoch": 3}


def test_torchscript_too(tmp_path, serve, torch):
    from torch.jit._freeze import freeze
    from torch.jit._script import script

    network, linear = small_network(torch), torch.nn.Linear(3, 2, bias=False).eval()
    script(network).save(tmp_path / "m.pt")
    freeze(script(linear)).save(tmp_path / "frozen.pt")
    daemon = serve(tmp_path)
    assert_serves(daemon, "m.pt", network.state_dict())
    assert_serves(daemon, "frozen.pt", {"constants.0": linear.weight})


def test_tensors_whose_bytes_are_not_their_values_are_refused(tmp_path, serve, torch, save):
    dense, complex = torch.eye(2, 3), torch.randn(2, 3, dtype=torch.complex64)
    odd = {
        "conj": complex.conj(),
        "neg": complex.clone().conj().imag,
        "sparse_tensor": dense.to_sparse(),
        "csr.sparse_tensor": dense.to_sparse_csr(),
        "meta_tensor_no_storage": dense.to("meta"),
        "complex32": complex.to(torch.complex32),
    }
    save(odd | {"z": dense})
    daemon = serve(tmp_path)
    assert "6 of its tensors cannot be served" in warnings(daemon)
    assert daemon.tensor("m.pt", "z").ok() == dense.numpy().tobytes()
    infos = daemon.tensors("m.pt")
    for name in odd:
        want = {"dtype": "torch." + name.split(".")[-1], "shape": [2, 3], "offset": None}
        assert {key: infos[name][key] for key in want} == want
        daemon.tensor("m.pt", name).error(422, "unsupported_dtype")
        daemon.tensor("m.pt", name, dtype="f32").error(422, "unsupported_dtype")


def quantized_tensors(torch):
    torch.manual_seed(0)
    wide, kernel = torch.randn(7, 1501) * 3, torch.randn(40, 17, 3, 3) * 3

    def by_channel(values, axis, dtype, step=0.03, floats=False):
        scales = (torch.rand(values.shape[axis], dtype=torch.double) + 0.5) * step
        zeros = torch.randint(0, 3, scales.shape)
        lists = (scales.float(), zeros + 0.3) if floats else (scales, zeros)
        return torch.quantize_per_channel(values, *lists, axis, dtype)

    steps = {"qint8": 0.0371, "quint8": 0.0371, "qint32": 1e-8, "quint4x2": 0.371, "quint2x4": 1.3}
    found = {n: torch.quantize_per_tensor(wide, s, 1, getattr(torch, n)) for n, s in steps.items()}
    large = torch.randint(-(2**30), 2**30, (5000,), dtype=torch.int32)
    return found | {
        "large": torch._make_per_tensor_quantized_tensor(large, 0.0371, 123456789),
        "rows": by_channel(wide, 0, torch.qint8),
        "columns": by_channel(wide, 1, torch.quint8),
        "middle": by_channel(kernel, 1, torch.qint32, 1e-8),
        "embedding": by_channel(wide, 0, torch.quint8, floats=True),
        "embedding4": by_channel(wide, 0, torch.quint4x2, 0.3, True),
        "one_channel": by_channel(wide[:1], 0, torch.qint8),
        "channels_last": by_channel(kernel.to(memory_format=torch.channels_last), 0, torch.qint8),
        "last_inputs": by_channel(kernel.to(memory_format=torch.channels_last), 1, torch.qint8),
        "transposed": found["qint8"].t(),
        "part": found["qint32"][2:, 5::3],
        "scalar": torch.quantize_per_tensor(torch.tensor(1.0), 0.3, 1, torch.qint8),
        "empty": torch.quantize_per_tensor(wide[:0], 0.3, 1, torch.qint8),
    }


@pytest.mark.parametrize("is_zip", [True, False])
def test_quantized_tensors_give_what_torch_dequantizes(tmp_path, serve, torch, is_zip):
    tensors = quantized_tensors(torch)
    torch.save(tensors, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    daemon = serve(tmp_path)
    infos = daemon.tensors("m.pt")
    for name, t in tensors.items():
        want = t.dequantize().numpy()
        assert (infos[name]["dtype"], infos[name]["shape"]) == (str(t.dtype), list(t.shape))
        assert_same_bytes(daemon.tensor("m.pt", name, dtype="f32").ok(), want.tobytes(), name)
        if want.ndim > 1:
            part = daemon.tensor("m.pt", name, dtype="f32", slice="1::2,3:").ok()
            assert_same_bytes(part, want[1::2, 3:].tobytes(), name)
    assert daemon.tensor("m.pt", "rows").ok() == tensors["rows"].int_repr().numpy().tobytes()
    assert "strides" in daemon.tensor("m.pt", "transposed").error(422, "dtype_required")
    stats = daemon.get("/models/m.pt/stats/transposed").json()
    assert stats["max"] == pytest.approx(float(tensors["transposed"].dequantize().max()))


def test_quantized_tensors_that_cannot_be_read_in_place_are_only_listed(tmp_path, serve, torch):
    path = tmp_path / "m.pt"
    torch.save({"w": torch.quantize_per_tensor(torch.eye(2), 0.1, 3, torch.qint8)}, path)
    c.write_zip(path, c.read_zip(path), zipfile.ZIP_DEFLATED)
    serve(tmp_path).tensor("m.pt", "w", dtype="f32").error(422, "unsupported_dtype")


@pytest.mark.parametrize("protocol", [2, 5])
def test_metadata_is_what_is_no_tensor(tmp_path, serve, torch, protocol):
    network = small_network(torch)
    groups = [{"lr": 0.001, "betas": (0.9, 0.999), "params": [0]}]
    optimizer = {"state": {0: {"step": 7, "exp_avg": torch.ones(1)}}, "param_groups": groups}
    plain = {"epoch": 3, "loss": -0.25, "name": "né", "done": False, "steps": -(2**40), "no": None}
    plain["config"] = {"sizes": [1, 2], "deep": {"x": 2**63 - 1}}
    objects = {
        "args": (argparse.Namespace(lr=0.5), {"lr": 0.5}),
        "best": (np.float64(-0.1), -0.1),
        "count": (np.int32(-200), -200),
        "huge": (2**70, 2.0**70),
        "dtype": (torch.float16, "torch.float16"),
        "size": (torch.Size([2, 3]), [2, 3]),
        "tags": ({"a"}, ["a"]),
    }
    root = plain | {key: value for key, (value, _) in objects.items()}
    root |= {"model": network.state_dict(), "optimizer": optimizer, "array": np.ones(3)}
    torch.save(root, tmp_path / "m.pt", pickle_protocol=protocol)
    daemon = serve(tmp_path)
    answer = daemon.get("/models/m.pt/metadata").json()
    assert answer["common"]["name"] == "né"
    assert answer["raw"].pop("array").startswith("<numpy.")
    assert answer["raw"] == plain | {key: shown for key, (_, shown) in objects.items()} | {
        "optimizer.state.0.step": 7,
        "optimizer.param_groups": json.loads(json.dumps(groups)),
    }
    assert "NumPy array" in warnings(daemon)


def test_shards_and_their_index_are_one_model(tmp_path, serve, torch, save):
    tensors = small_network(torch).state_dict()
    places = {n: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, n in enumerate(tensors)}
    for shard in set(places.values()):
        last = save({n: t for n, t in tensors.items() if places[n] == shard}, shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    save(argparse.Namespace(lr=0.1), "training_args.bin")
    daemon = serve(f"bert={tmp_path}")
    assert errors(daemon) == {"bert/pytorch_model.bin.index.json": None}
    assert daemon.model("bert")["format"] == "pytorch"
    assert_serves(daemon, "bert", tensors)
    last.unlink()
    daemon.rescan()
    assert last.name in errors(daemon)["bert/pytorch_model.bin.index.json"]


def test_a_real_model(tmp_path, serve, torch, hub_file):
    from safetensors.torch import load_file

    weights = load_file(hub_file("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
    forms = {"zip": True, "legacy": False}
    for form, zipped in forms.items():
        (tmp_path / form).mkdir()
        path = tmp_path / form / "pytorch_model.bin"
        torch.save(weights, path, _use_new_zipfile_serialization=zipped)
    daemon = serve(tmp_path)
    for form in forms:
        assert_serves(daemon, form, torch.load(tmp_path / "zip" / "pytorch_model.bin"))


def test_big_endian_storages(tmp_path, serve, torch):
    tensors = {"f": torch.randn(5, 4).T, "c": torch.randn(3, dtype=torch.complex64)}
    torch.save(tensors, tmp_path / "m.pt")
    members = c.read_zip(tmp_path / "m.pt") | {"m/byteorder": b"big"}
    for key in ("m/data/0", "m/data/1"):
        members[key] = np.frombuffer(members[key], "u4").byteswap().tobytes()
    c.write_zip(tmp_path / "m.pt", members)
    assert torch.equal(torch.load(tmp_path / "m.pt")["c"], tensors["c"])
    assert_serves(serve(tmp_path), "m.pt", tensors)


def test_a_file_cut_anywhere_is_an_error_entry(tmp_path, serve, torch, save):
    whole = save({"a": torch.ones(3), "b": torch.ones(2)})
    data = whole.read_bytes()
    whole.unlink()
    lengths = [*range(1, 40), *range(40, len(data) - 100, 7), *range(len(data) - 100, len(data))]
    for length in lengths:
        write_pieces(tmp_path / f"{length}.pth", [data[:length]])
    found = errors(serve(tmp_path))
    assert [n for n in lengths if "truncated" not in (found.get(f"{n}.pth") or "")] == []


def test_other_things_that_torch_writes(tmp_path, serve, torch):
    (tmp_path / "dumped.pt").write_bytes(pickle.dumps({"w": torch.ones(2)}))
    writer = torch._C.PyTorchFileWriter(str(tmp_path / "exported.pt2"))
    writer.write_record("archive_format", "pt2", 3)
    writer.write_end_of_file()
    torch.save(torch.ones(2000), tmp_path / "any.name")
    (tmp_path / "cut.bin").write_bytes((tmp_path / "any.name").read_bytes()[:4000])
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    daemon = serve(tmp_path)
    found = errors(daemon)
    assert "pickle.dump" in found["dumped.pt"]
    assert "torch.export" in found["exported.pt2"]
    assert "truncated" in found["cut.bin"]
    assert (found["any.name"], found["m.pt"], warnings(daemon)) == (None, None, "")


# ---- Written by hand ----


def test_what_is_listed(tmp_path, serve):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 9\n"
    claimed = ["a.pt", "a.pth", "a.ckpt", "pytorch_model.bin", "adapter_model.bin", "a.npz"]
    claimed.append("diffusion_pytorch_model.fp16.bin")
    for name in [*claimed, "training_args.bin"]:
        write_pieces(tmp_path / name, [pointer])
    unlisted = {
        "distutils-precedence.pth": b"import os; enabled = True\n",
        "project.pth": b"/home/me/my project/src\n",
        "pywin32.pth": b"# .pth file\r\nwin32\r\n",
        "relative.pth": b"src",
        "settings.pt": pickle.dumps({"lr": 0.1}),
        "firmware.bin": bytes(range(256)),
        "broken.zip": b"PK\3\4" + bytes(100),
    }
    for name, data in unlisted.items():
        write_pieces(tmp_path / name, [data])
    c.write_zip(tmp_path / "photos.pt", {"a/1.jpg": b"x"})
    c.write_zip(tmp_path / "dataset.zip", {"set/data.pkl": b"(dp0\n."})
    c.write_checkpoint(tmp_path / "scheduler.pt", {"step": 1}, {})
    c.write_checkpoint(tmp_path / "checkpoint.npz", WEIGHT, {"0": DATA})
    write_pieces(tmp_path / "failed.pth", [b"Entry not found"])
    with tarfile.open(tmp_path / "old.pth", "w") as tar:
        tar.addfile(tarfile.TarInfo("storages"), io.BytesIO())
    daemon = serve(tmp_path)
    found = errors(daemon)
    assert found.keys() == {*claimed, "checkpoint.npz", "failed.pth", "old.pth"}
    assert all("git lfs pull" in found[name] for name in claimed)
    assert "not a PyTorch checkpoint" in found["failed.pth"]
    assert "tar archive" in found["old.pth"]
    assert daemon.model("checkpoint.npz")["format"] == "pytorch"


def test_archives_as_archivers_rewrite_them(tmp_path, serve):
    members = {"data/": b"", "data/0": DATA, "version": b"3", "data.pkl": c.pickled({"w": WEIGHT})}
    c.write_zip(tmp_path / "flat.zip", members, zipfile.ZIP_DEFLATED)
    c.write_zip(
        tmp_path / "windows.zip", {f"a/{n}".replace("/", "\\"): members[n] for n in members}
    )
    path = c.write_zip(tmp_path / "mac.zip", {f"a/{n}": members[n] for n in members})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/a/._data.pkl", b"\0\5\x16\7")
        archive.comment = b"x" * 5000
    daemon = serve(tmp_path)
    for model in ("flat.zip", "windows.zip", "mac.zip"):
        assert daemon.tensor(model, "w").ok() == DATA


def test_a_legacy_file_from_python_2(tmp_path, serve):
    view = Storage("0", 6, view=("1", 2, 4))
    old = Call("torch._utils._rebuild_tensor", (view, 1, (3,), (1,)))
    parameter = Call("torch.nn.parameter.Parameter", (old, True))
    header = c.legacy_header(Call("collections.OrderedDict", ([["w", parameter]],)), ["0"])
    header = header.replace(b"X\1\0\0\0w", b"U\1w")
    write_pieces(tmp_path / "m.pth", [header, c.legacy_storage(6, DATA)])
    assert serve(tmp_path).tensor("m.pth", "w").ok() == DATA[12:]


def test_nothing_in_a_pickle_is_called(tmp_path, serve):
    root = {"w": WEIGHT, "hook": Call("os.mkdir", (str(tmp_path / "made"), 0o700))}
    c.write_checkpoint(tmp_path / "m.pt", root, {"0": DATA})
    daemon = serve(tmp_path)
    assert daemon.get("/models/m.pt/metadata").json()["raw"] == {"hook": "<os.mkdir>"}
    assert daemon.tensor("m.pt", "w").ok() == DATA
    assert not (tmp_path / "made").exists()


def test_names_that_collide_are_told_apart(tmp_path, serve):
    t = [tensor(Storage("0", 6), (), (), i) for i in range(4)]
    root = {"a.b": t[0], "a": {"b": t[1]}, 1: t[2], "1": t[3]}
    c.write_checkpoint(tmp_path / "m.pt", root, {"0": DATA})
    daemon = serve(tmp_path)
    assert (
        b"".join(daemon.tensor("m.pt", n).ok() for n in ["a.b", "a.b#2", "1", "1#3"]) == DATA[:16]
    )
    assert "'a.b#2'" in warnings(daemon) and "'1#3'" in warnings(daemon)


def nested(leaf, depth, copies=1):
    for _ in range(depth):
        leaf = [leaf] * copies
    return leaf


def test_tangles_without_tensors_do_not_hide_the_weights(tmp_path, serve):
    clique = [[] for _ in range(30)]
    for member in clique:
        member.extend(clique)
    root = {"doubled": nested(1, 50, 2), "clique": clique, "w": WEIGHT}
    c.write_checkpoint(tmp_path / "m.pt", root, {"0": DATA})
    daemon = serve(tmp_path)
    assert daemon.tensor("m.pt", "w").ok() == DATA
    assert "unfolded" in daemon.get("/models/m.pt/metadata").error(422, "invalid_model")


def test_bad_pickles_are_named(tmp_path, serve):
    storage = Storage("0", 6)
    cases = [
        (nested(WEIGHT, 50, 2), "values, once shared containers are unfolded"),
        (nested(WEIGHT, 70), "limit of 64 levels of nesting"),
        ({"n" * 5000: WEIGHT}, "limit of 4096 bytes in a tensor name"),
        (tensor(storage, (1,) * 65, (1,) * 65), "limit of 64 axes"),
        (b"\x80\2" + b"]" * 3_000_000, "bytes of memory for a pickle"),
        (tensor(storage, (2, 3), (3, 1), 1), "runs past the 24 bytes"),
        (tensor(storage, (2, 3), (2**62, 1)), "runs past the 24 bytes"),
        (tensor(storage, (2**40, 2**40), (0, 0)), "shape overflows"),
        (tensor(storage, (1,), (1,), 2**62), "offset overflows"),
        (tensor(storage, (2,), (-1,), 3), "whole number from 0 up"),
        (tensor(storage, (2, 3), (1,)), "2 axes but 1 stride;"),
        (tensor(Storage("7", 6), (2,), (1,)), "storage 'a/data/7' is missing"),
        (tensor(None, (2,), (1,)), "has no storage"),
        (b"\x80\2R.", "empty stack"),
        (b"\x80\2Nt.", "lacks a mark"),
        (b"\x80\2NNa.", "no container"),
        (b"\x80\2h\5.", "never stored"),
        (b"\x80\2Nr\xff\xff\xff\x7f.", "impossible memo index"),
        (b"\x80\2X\xff\xff\xff\x7f.", "truncated"),
        (b"\x80\2\xfe.", "unknown opcode 0xFE"),
    ]
    methods = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]
    for number, (root, _) in enumerate(cases):
        for method in methods:
            c.write_checkpoint(tmp_path / f"{number}-{method}.pt", root, {"0": DATA}, method)
    found = errors(serve(tmp_path))
    for number, (_, words) in enumerate(cases):
        for method in methods:
            assert words in found[f"{number}-{method}.pt"]


def test_bad_containers_are_named(tmp_path, serve):
    def legacy(name, root, count):
        write_pieces(tmp_path / name, [c.legacy_header(root, ["0"]), c.legacy_storage(count, DATA)])

    legacy("class.pt", tensor(Storage("0", 6, "Posit"), (6,), (1,)), 6)
    legacy("count.pt", WEIGHT, 5)
    c.write_sparse_zip(tmp_path / "long.pt", {"a/data.pkl": (b"\x80\2", GIB, b".")})
    c.write_zip(tmp_path / "two.pt", {"a/data.pkl": b"N.", "b/data.pkl": b"N."})
    c.write_zip(tmp_path / "order.pt", {"a/data.pkl": b"N.", "a/byteorder": b"middle"})
    bomb = c.write_checkpoint(tmp_path / "bomb.pt", WEIGHT, {"0": DATA}, zipfile.ZIP_DEFLATED)
    c.patch_directory(bomb, "a/data/0", c.SIZE_FIELD, 2**31)
    flipped = c.write_checkpoint(tmp_path / "m.pt", {"name": WEIGHT}, {"0": DATA})
    flipped.write_bytes(flipped.read_bytes().replace(b"name", b"lame"))
    daemon = serve(tmp_path)
    found = errors(daemon)
    assert "'torch.PositStorage' is unknown" in found["class.pt"]
    assert "not of the size" in found["count.pt"]
    assert "limit of 100000000 bytes in a pickle" in found["long.pt"]
    assert "holds 2 checkpoints" in found["two.pt"]
    assert "byteorder" in found["order.pt"]
    assert "claims 2147483648 bytes" in found["bomb.pt"]
    assert "CRC" in warnings(daemon)


@pytest.mark.parametrize("container", ["zip", "legacy"])
@pytest.mark.parametrize("size", [GIB // 2, 5 * GIB], ids=["1GiB", "10GiB"])
def test_listing_and_one_row_read_under_a_hundredth(tmp_path, serve, container, size):
    row = np.arange(2**14, dtype="<f4").tobytes()
    count, hole = size // 4, size - len(row)
    root = {key: tensor(Storage(key, count), (count >> 14, 2**14), (2**14, 1)) for key in "01"}
    daemon = serve(tmp_path)
    before = daemon.bytes_read()
    if container == "zip":
        members = {f"a/data/{key}": (b"", hole, row) for key in root}
        c.write_sparse_zip(tmp_path / ".new", members | {"a/data.pkl": (c.pickled(root), 0, b"")})
    else:
        storages = [c.legacy_storage(count), hole, row] * 2
        write_pieces(tmp_path / ".new", [c.legacy_header(root, list(root)), *storages])
    (tmp_path / ".new").rename(tmp_path / "m.pt")
    daemon.rescan()
    assert daemon.model("m.pt")["bytes"] == 2 * size
    assert daemon.tensor("m.pt", "1", slice="-1").ok() == row
    assert len(row) <= daemon.bytes_read() - before < GIB // 100


def test_modules_that_refer_to_each_other_do_not_multiply(serve, tmp_path, torch):
    model = torch.nn.ModuleList([torch.nn.LSTM(2, 2), *(torch.nn.Linear(2, 2) for _ in range(80))])
    for number, layer in enumerate(model):
        layer.earlier = list(model)[:number]
    torch.save(model, tmp_path / "m.pt")
    assert set(serve(tmp_path).tensors("m")) == set(model.state_dict())


def test_a_large_numpy_array_spares_the_tensors_beside_it(serve, tmp_path, torch):
    torch.save({"w": torch.ones(2), "replay": np.zeros(70 << 20, np.uint8)}, tmp_path / "m.pt")
    daemon = serve(tmp_path)
    assert daemon.tensor("m", "w").ok() == np.ones(2, np.float32).tobytes()
    assert "NumPy" in daemon.model("m")["warnings"][0]
