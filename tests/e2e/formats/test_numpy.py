"""npy and npz files, against NumPy."""

import io
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest

from support import checkpoints as c
from support.files import write_pieces
from support.numbers import NUMPY_TYPES
from support.selections import check_selections, little_endian

TYPES = {name: np.dtype(t) for name, t in NUMPY_TYPES.items() if name != "BF16"}
TYPES |= {"C64": np.dtype("c8"), "C128": np.dtype("c16")}
GIB = 1 << 30


def values(shape, dtype):
    numbers = np.random.default_rng(0).integers(0, 30000, (2, *shape))
    return np.asarray(numbers[0] + 1j * numbers[1] if dtype.kind == "c" else numbers[0] % 1999)


def npy(array, version=None):
    out = io.BytesIO()
    np.lib.format.write_array(out, array, version)
    return out.getvalue()


def header(text):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text.encode()


def described(shape, descr="<f4"):
    return header(repr({"descr": descr, "fortran_order": False, "shape": shape}))


def errors(daemon):
    return {id: model.get("error", {}).get("message") for id, model in daemon.models().items()}


def test_every_type_in_every_order_and_container(tmp_path, serve):
    arrays = {
        f"{name}-{order}-{endian}": values((6, 4, 5), dtype).astype(
            dtype.newbyteorder(endian), order=order
        )
        for name, dtype in TYPES.items()
        for order in "CF"
        for endian in "LB"
    }
    np.savez(tmp_path / "stored.npz", **arrays)
    np.savez_compressed(tmp_path / "deflated.npz", **arrays)
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    daemon = serve(tmp_path)
    assert {m["format"] for m in daemon.models().values()} == {"npy", "npz"}
    for name, array in arrays.items():
        for model in ("stored.npz", "deflated.npz", f"{name}.npy"):
            info = daemon.get(f"/models/{model}/info/{name}").json()
            assert (info["dtype"], info["shape"]) == (name.split("-")[0], [6, 4, 5])
            assert info["in_place"] == (model != "deflated.npz")
            if info["in_place"] and array.flags.c_contiguous and array.dtype.isnative:
                assert (tmp_path / model).read_bytes()[info["offset"] :].startswith(array.tobytes())
            else:
                assert info["offset"] is None
            check_selections(daemon, model, name, array, rounds=5)


@pytest.mark.parametrize("shape", [(1100, 600), (3, 70000), (70000, 3), (30, 2, 50, 1, 120)])
def test_large_swapped_fortran_arrays(tmp_path, serve, shape):
    array = values(shape, TYPES["F32"]).astype(">f4", order="F")
    np.save(tmp_path / "a.npy", array)
    check_selections(serve(tmp_path), "a.npy", "a", array)


def test_scalars_empty_arrays_and_names(tmp_path, serve):
    arrays = {"scalar": np.array(2.5, ">f8"), "a/é.b": np.zeros((3, 0), "i2", "F")}
    np.savez(tmp_path / "s.npz", np.arange(3), **arrays)
    np.savez_compressed(tmp_path / "d.npz", np.arange(3), **arrays)
    daemon = serve(tmp_path)
    for model in ("s.npz", "d.npz"):
        want = arrays | {"arr_0": np.arange(3)}
        shapes = {name: tuple(info["shape"]) for name, info in daemon.tensors(model).items()}
        assert shapes == {name: array.shape for name, array in want.items()}
        for name, array in want.items():
            assert daemon.tensor(model, name).ok() == little_endian(array)


def test_header_versions_and_dialects(tmp_path, serve):
    array = np.arange(6, dtype="<i4").reshape(2, 3)
    dialects = [
        "{u'descr': u'<i4', 'fortran_order': False, 'shape': (2L, 3L), }  \n",
        '{"shape":(2,3,),"fortran_order":False,"descr":"=i4"}',
    ]
    files = [npy(array, (major, 0)) for major in (1, 2, 3)]
    files += [header(text) + array.tobytes() for text in dialects]
    for number, data in enumerate(files):
        write_pieces(tmp_path / f"{number}.v1.data", [data])
    daemon = serve(tmp_path)
    for number, data in enumerate(files):
        model = f"{number}.v1.data"
        assert daemon.model(model)["format_version"] == data[6]
        assert daemon.tensors(model)[f"{number}.v1"]["shape"] == [2, 3]
        assert daemon.tensor(model, f"{number}.v1").ok() == array.tobytes()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_that_are_no_tensors_are_listed_but_not_served(tmp_path, serve, save):
    odd = {
        "text": np.array(["abc"]),
        "objects": np.array([{}, None]),
        "fields": np.zeros(2, [("a']", "u1"), ("b", [("c", "f2", (2,))])]),
        "dates": np.zeros(2, "M8[s]"),
        "void": np.ones(2, ml_dtypes.bfloat16),
    }
    save(tmp_path / "m.npz", good=np.ones(2), **odd)
    daemon = serve(tmp_path)
    assert "5 of its tensors cannot be served" in daemon.model("m.npz")["warnings"][0]
    assert daemon.tensor("m.npz", "good").ok() == np.ones(2).tobytes()
    for name in odd:
        daemon.tensor("m.npz", name).error(422, "unsupported_dtype")


def test_members_decide_what_a_zip_is(tmp_path, serve):
    one = {"a.npy": npy(np.ones(2))}
    c.write_zip(tmp_path / "arrays.pt", one)
    c.write_zip(tmp_path / "mac.zip", one | {"d/": b"", "__MACOSX/._a.npy": b"\0\5\x16\7"})
    c.write_zip(tmp_path / "mixed.npz", one | {"notes.txt": b"hi"})
    c.write_zip(tmp_path / "package.whl", one | {"setup.py": b""})
    c.write_zip(tmp_path / "photos.npz", {"a.jpg": b"x"})
    np.savez(tmp_path / "nothing.npz")
    daemon = serve(tmp_path)
    listed = {id: (m["format"], m["tensor_count"]) for id, m in daemon.models().items()}
    assert listed == dict.fromkeys(["arrays.pt", "mac.zip", "mixed.npz"], ("npz", 1))
    assert "notes.txt" in daemon.model("mixed.npz")["warnings"][0]


def test_a_second_array_in_one_file_is_served_too(tmp_path, serve):
    write_pieces(tmp_path / "two.npy", [npy(np.ones(2)), npy(np.zeros(2))])
    daemon = serve(tmp_path)
    assert "144 trailing bytes" in daemon.model("two.npy")["warnings"][0]
    assert daemon.tensor("two.npy", "two").ok() == np.ones(2).tobytes()
    assert daemon.tensor("two.npy", "two#2").ok() == np.zeros(2).tobytes()


def test_bad_headers_are_named(tmp_path, serve):
    cases = [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"some text that is no array", "not an npy file"),
        (b"\x93NUMPY\x09\0" + bytes(8), "version 9"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "limit of 1048576 bytes in an npy header"),
        (header("{'descr': '<f4', 'shape': ()}"), "not a dict of"),
        (described((-1,)), "not a dict of"),
        (described((1,), "BF16") + bytes(2), "no NumPy type"),
        (described((1,) * 65), "limit of 64 axes"),
        (described((2**40, 2**40)), ("overflows", "runs past")),
        (described((2**40,)), ("truncated", "runs past")),
    ]
    for number, (data, _) in enumerate(cases):
        write_pieces(tmp_path / f"{number}.npy", [data])
        c.write_zip(tmp_path / f"{number}.npz", {"a.npy": data}, zipfile.ZIP_DEFLATED)
    found = errors(serve(tmp_path))
    for number, (_, words) in enumerate(cases):
        alone, zipped = words if isinstance(words, tuple) else (words, words)
        assert alone in found[f"{number}.npy"]
        assert (zipped if number else "not an npy file") in found[f"{number}.npz"]


def test_bad_archives_are_named(tmp_path, serve):
    def archive(name, method=zipfile.ZIP_DEFLATED):
        return c.write_zip(tmp_path / name, {"a.npy": described((2**29,))}, method)

    c.patch_directory(archive("bomb.npz"), "a.npy", c.SIZE_FIELD, 2**31 + 100)
    c.patch_directory(archive("locked.npz"), "a.npy", c.FLAGS_FIELD, 1)
    c.patch_directory(archive("long.npz"), "a.npy", c.PACKED_SIZE_FIELD, 2**20)
    archive("bzip.npz", zipfile.ZIP_BZIP2)
    with zipfile.ZipFile(archive("twice.npz"), "a") as again, pytest.warns(UserWarning):
        again.writestr("a.npy", npy(np.ones(1)))
    write_pieces(tmp_path / "text.npz", [b"Entry not found"])
    found = errors(serve(tmp_path))
    assert "claims 2147483748 bytes" in found["bomb.npz"]
    assert "encrypted" in found["locked.npz"]
    assert "does not fit" in found["long.npz"]
    assert "zip method 12" in found["bzip.npz"]
    assert "twice" in found["twice.npz"]
    assert "not an npz file" in found["text.npz"]


def test_a_file_cut_anywhere_is_an_error_entry(tmp_path, serve):
    wholes = {"npy": npy(np.arange(4))}
    for name, save in {"stored.npz": np.savez, "deflated.npz": np.savez_compressed}.items():
        out = io.BytesIO()
        save(out, a=np.arange(4))
        wholes[name] = out.getvalue()
    for name, data in wholes.items():
        for length in range(1, len(data)):
            write_pieces(tmp_path / f"{length}.{name}", [data[:length]])
    found = errors(serve(tmp_path))
    assert len(found) == sum(len(data) - 1 for data in wholes.values())
    assert [id for id, message in found.items() if "truncated" not in (message or "")] == []


@pytest.mark.parametrize("model", ["a.npy", "a.npz"])
def test_listing_and_one_row_read_under_a_hundredth(tmp_path, serve, model):
    row = np.arange(2**14, dtype="<f4").tobytes()
    pieces = (described((2**14, 2**14)), GIB - len(row), row)
    daemon = serve(tmp_path)
    before = daemon.bytes_read()
    if model == "a.npy":
        write_pieces(tmp_path / ".new", pieces)
    else:
        c.write_sparse_zip(tmp_path / ".new", {"a.npy": pieces})
    (tmp_path / ".new").rename(tmp_path / model)
    daemon.rescan()
    assert daemon.tensors(model)["a"]["bytes"] == GIB
    assert daemon.tensor(model, "a", slice="-1").ok() == row
    assert len(row) <= daemon.bytes_read() - before < GIB // 100


def test_a_wide_fortran_array_takes_few_passes(serve, tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (256, 65536), np.uint8)
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    daemon = serve(tmp_path)
    daemon.models()
    before = daemon.bytes_read()
    assert daemon.tensor("a", "a").ok() == array.tobytes()
    assert daemon.bytes_read() - before < 1.5 * array.nbytes
    assert daemon.get("/models/a/stats/a").json()["zeros"] == np.count_nonzero(array == 0)
    assert daemon.bytes_read() - before < 5 * array.nbytes
