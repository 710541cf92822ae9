"""Rare files and directories: each is served rightly, or its error names the cause."""

import io
import json
import os
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest

from support import burnpack, checkpoints, files
from support.daemon import tensord
from support.files import Raw, framed, write_gguf, write_pieces, write_safetensors

W = Raw("I8", (1,), b"w")
TENSOR = checkpoints.tensor(checkpoints.Storage("0", 1), (1,), (1,))
ROOM = 120_000_000  # a hole, so that counts pass for ones that the file could hold


def gguf(tensors, keys, *rest):
    return [b"GGUF" + struct.pack("<IQQ", 3, tensors, keys), *rest, ROOM]


def key(kind, *numbers):
    return struct.pack(f"<QcI{'I' * (len(numbers) - 1)}Q", 1, b"k", kind, *numbers)


def npy(header):
    return [b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header, 64]


def npz(edit, member=None):
    """`edit` gets the archive's bytes, and where its directory and its end record start."""
    array, archive = io.BytesIO(), io.BytesIO()
    np.save(array, np.zeros(4))
    with zipfile.ZipFile(archive, "w") as opened:
        opened.writestr("w.npy", array.getvalue()[:member])
    data = bytearray(archive.getvalue())
    edit(data, data.index(b"PK\1\2"), data.index(b"PK\5\6"))
    return [bytes(data)]


def tensor_entry(begin, end):
    return framed({"w": {"dtype": "I8", "shape": [1], "data_offsets": [begin, end]}})


BROKEN = {
    "tensors.gguf": (gguf(1_000_001, 0), "1000000 tensors"),
    "keys.gguf": (gguf(0, 100_001), "100000 metadata keys"),
    "array.gguf": (gguf(0, 1, key(files.ARRAY, files.U8, 110_000_000)), "bytes of header"),
    "string.gguf": (gguf(0, 1, key(files.STRING, 110_000_000)), "bytes of header"),
    "name.gguf": (gguf(1, 0, struct.pack("<Q", 4097)), "4096 bytes in a tensor name"),
    "far.safetensors": ([tensor_entry(2**63 - 3, 2**63 - 2), b"w"], "offset overflows"),
    "huge.safetensors.index.json": ([b"{", ROOM], "bytes of JSON"),
    "wide.safetensors.index.json": (["{}".encode("utf-16")], "UTF-16"),
    "list.safetensors.index.json": ([b"[]"], "expected an object"),
    "empty.safetensors.index.json": ([b"{}"], "no weight_map"),
    "nul.safetensors.index.json": ([b'{"weight_map": {"w": "a\\u0000b"}}'], "holds a NUL"),
    "bare.npy": (npy(b"{descr: '<f4'}"), "not a dict"),
    "open.npy": (npy(b"{'descr': [('a', '<f4')"), "not a dict"),
    "shape.npy": (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': 4}"), "not a dict"),
    "cut.npz": (npz(lambda *_: None, member=20), "truncated"),
    "renamed.npz": (npz(lambda d, *_: struct.pack_into("<H", d, 26, 4)), "not where"),
    "name.npz": (npz(lambda d, entry, _: struct.pack_into("<H", d, entry + 28, 999)), "truncated"),
    "beyond.npz": (npz(lambda d, _, end: struct.pack_into("<I", d, end + 16, end)), "not fit"),
}


def errors(daemon):
    return {id: m["error"]["message"] for id, m in daemon.models().items() if m["status"] != "ok"}


def unexplained(daemon, causes):
    found = errors(daemon)
    assert found.keys() == causes.keys()
    return {id: message for id, message in found.items() if causes[id] not in message}


def test_a_broken_file_names_its_cause(serve, tmp_path):
    causes = {name: cause for name, (_, cause) in BROKEN.items()}
    for name, (pieces, _) in BROKEN.items():
        write_pieces(tmp_path / name, pieces)
    for name, keys, cause in [
        ("text.gguf", {"general.alignment": (files.STRING, "32")}, "not an integer"),
        ("part.gguf", {"split.no": (files.U16, 2), "split.count": (files.U16, 2)}, "impossible"),
    ]:
        causes[write_gguf(tmp_path / name, {"w": W}, keys).name] = cause
    for name, code, cause in [
        ("endless.pt", pickle.GLOBAL + b"x" * 2000, "endless name"),
        ("empty.pt", pickle.MARK + pickle.OBJ, "empty stack"),
    ]:
        checkpoints.write_checkpoint(tmp_path / name, b"\x80\2" + code + pickle.STOP, {})
        causes[name] = cause
    assert unexplained(serve(tmp_path), causes) == {}


def test_a_broken_directory_names_its_cause(serve, tmp_path):
    write_safetensors(tmp_path / "m/mixed-1-of-2.bin", {"a": W})
    write_gguf(tmp_path / "m/mixed-2-of-2.bin", {"b": W})
    deep = "d/" * 64 + "d"
    (tmp_path / "m" / deep).mkdir(parents=True)
    holder = tmp_path / "m"
    for number in range(4):
        (tmp_path / str(number)).mkdir()
        (holder / "link").symlink_to(tmp_path / str(number))
        holder = tmp_path / str(number)
    causes = {
        "mixed-1-of-2.bin": "is gguf, but the other shards are safetensors",
        deep: "64 nested directories",
        "link/link/link/link": "3 linked directories",
    }
    assert unexplained(serve(tmp_path / "m", "--allow-links-to", tmp_path), causes) == {}


def test_shards_that_count_from_zero_may_end_one_short(serve, tmp_path):
    for number in range(2):
        write_safetensors(tmp_path / f"m-{number}-of-2.safetensors", {f"t{number}": W})
    daemon = serve(tmp_path)
    assert list(daemon.tensors("m")) == ["t0", "t1"]
    assert "count from 0" in daemon.model("m")["warnings"][0]


def test_a_named_shard_brings_its_stale_index_and_no_other(serve, tmp_path):
    for stem in "ab":
        for number in (1, 2):
            write_safetensors(tmp_path / f"{stem}-{number}-of-2.safetensors", {f"t{number}": W})
        index = {"weight_map": {"t1": "gone.safetensors"}}
        (tmp_path / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    daemon = serve(tmp_path / "a-2-of-2.safetensors")
    assert list(daemon.models()) == ["a.safetensors.index.json"]
    assert list(daemon.tensors("a")) == ["t1", "t2"]


def test_of_two_models_with_one_id_the_first_is_served(serve, tmp_path):
    write_safetensors(tmp_path / "first/x/m.safetensors", {"first": W})
    write_safetensors(tmp_path / "x/m.safetensors", {"second": W})
    daemon = serve(tmp_path / "first", tmp_path / "x")
    assert list(daemon.tensors("x/m.safetensors")) == ["first"]
    assert "two models have the id x/m.safetensors" in daemon.log


def test_what_cannot_be_served_is_refused_at_the_start(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for argument, cause in [(tmp_path / "pipe", "neither"), (f"a/={tmp_path}", "cannot be a NAME")]:
        result = tensord("inspect", argument)
        assert result.returncode and cause in result.stderr


def test_names_and_types_are_made_fit_to_show(serve, tmp_path):
    path = write_gguf(tmp_path / "latin.gguf", {"caf?": W})
    path.write_bytes(path.read_bytes().replace(b"caf?", b"caf\xe9"))
    write_safetensors(tmp_path / "type.safetensors", {"w": Raw('A"\r\nB', (1,), b"w")})
    daemon = serve(tmp_path)
    assert daemon.tensor("latin", "caf\ufffd").ok() == b"w"
    assert daemon.tensors("type")["w"]["dtype"] == "A???B"


def test_a_size_is_read_alike_wherever_a_read_of_the_header_ends(serve, tmp_path):
    sizes = {"1234567890123": True, "7 ": True, "07": False, "7.0": False, str(2**64): False}
    for number, size in enumerate(sizes):
        entry = f'"w":{{"shape":[{size},0],"dtype":"I8","data_offsets":[0,0]}}}}'
        for padding in range(1990, 2030):  # the first read takes 2,048 bytes
            header = framed(("{" + entry.replace(":{", ":{" + " " * padding)).encode())
            write_pieces(tmp_path / f"{number}/{padding}.safetensors", [header])
    daemon = serve(tmp_path)
    broken = errors(daemon)
    for number, (size, sound) in enumerate(sizes.items()):
        for id in (f"{number}/{padding}.safetensors" for padding in range(1990, 2030)):
            if sound:
                assert daemon.tensors(id)["w"]["shape"] == [int(size), 0]
            else:
                assert "whole number" in broken[id]


def test_an_npy_of_e5m2(serve, tmp_path):
    values = np.array([0.5, -3, 57344], ml_dtypes.float8_e5m2)
    np.save(tmp_path / "w.npy", values)
    assert serve(tmp_path).tensor("w", "w", dtype="f32").ok() == values.astype("f4").tobytes()


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"depth": 3}


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_else_a_checkpoint_may_hold(serve, tmp_path, protocol):
    root = {
        "many": {f"t{n}": TENSOR for n in range(2500)},  # pickled a thousand at a time
        "keys": {None: TENSOR, True: TENSOR, 0.5: TENSOR},
        "step": np.uint64(2**63),
        "done": np.True_,
        "vast": 2**3000,
    } | ({"object": Keywords()} if protocol == 4 else {})
    data = struct.pack("<f", 1.5)
    checkpoints.write_checkpoint(
        tmp_path / "m.pt", checkpoints.pickled(root, protocol), {"0": data}
    )
    daemon = serve(tmp_path)
    assert len(daemon.tensors("m")) == 2503
    for name in ["many.t0", "many.t2499", "keys.None", "keys.True", "keys.0.5"]:
        assert daemon.tensor("m", name).ok() == data
    raw = daemon.get("/models/m/metadata").json()["raw"]
    assert (raw["step"], raw["done"], raw["vast"]) == (2**63, True, "inf")
    assert protocol == 2 or raw["object"] == {"depth": 3}


def test_nested_burnpack_metadata(serve, tmp_path):
    metadata = {"list": [-300, -70000, -(2**64), None, {"a": True}], "map": {"b": []}}
    tensors = {"w": burnpack.Stored("I8", (1,), b"w")}
    burnpack.write_burnpack(tmp_path / "m.bpk", tensors, metadata=metadata | {7: "no text key"})
    assert serve(tmp_path).get("/models/m/metadata").json()["raw"] == metadata


def test_a_bad_plugin_manifest_says_what_is_wrong(serve, tmp_path):
    sound = {"abi": 1, "format": "demo", "library": "demo.so", "extensions": [".demo"]}
    manifests = {
        "needs abi": {"format": "demo"},
        "must be a word": sound | {"format": "two words"},
        "with its dot": sound | {"extensions": ["demo"]},
        "list of extensions": sound | {"extensions": []},
        "write each signature": sound | {"signatures": [{"hex": "444"}]},
        "file of up to": sound | {"note": "x" * 70_000},
    }
    for number, manifest in enumerate(manifests.values()):
        (tmp_path / f"{number}.json").write_text(json.dumps(manifest))
    plugins = serve(tmp_path, "--plugin-dir", tmp_path).get("/info").json()["plugins"]
    for cause, plugin in zip(manifests, plugins, strict=True):
        assert cause in plugin["error"]
