"""GGUF files: sound, unusual and broken."""

import struct

import gguf
import numpy as np
import pytest

from support import files
from support.daemon import Daemon
from support.files import Raw, write_gguf, write_pieces

W = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ONE = {"w": Raw("F32", W.shape, W.tobytes())}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("order", [gguf.GGUFEndian.LITTLE, gguf.GGUFEndian.BIG])
def test_the_reference_writers_file(serve, tmp_path, order):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", endianess=order)
    writer.add_custom_alignment(64)
    # fmt: off
    values = {
        "uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3,
        "uint64": 2**64 - 1, "int64": -(2**63), "float32": 0.25, "float64": 0.1, "bool": True,
        "string": 'é"\n', "array": [[1, 2], [3]],
    }
    # fmt: on
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(kind, value)
    tokens = [f"t{i}" for i in range(5000)]
    writer.add_array("tokens", tokens)
    writer.add_float32("infinite", float("-inf"))
    arrays = {np.dtype(t).name: W.astype(t) for t in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    for name, array in arrays.items():
        writer.add_tensor(name, array.copy())
    finish(writer)

    daemon = serve(tmp_path)
    model = daemon.model("m")
    assert (model["format"], model["format_version"], model["alignment"]) == ("gguf", 3, 64)
    metadata = daemon.get("/models/m/metadata").json()
    assert repr({kind: metadata["raw"][kind] for kind in values}) == repr(values)
    assert metadata["raw"]["tokens"] == {"length": 5000, "head": tokens[:64]}
    assert (metadata["raw"]["infinite"], metadata["common"]["architecture"]) == ("-inf", "llama")
    assert daemon.get("/models/m/metadata", key="tokens").json() == tokens
    for name, array in arrays.items():
        info = daemon.tensors("m")[name]
        assert (info["shape"], info["shape_2d"]) == ([2, 3, 4], [6, 4])
        assert (info["offset"] is None) == (order == gguf.GGUFEndian.BIG and array.itemsize > 1)
        assert daemon.tensor("m", name).ok() == array.tobytes()
        assert daemon.tensor("m", name, range="3-9").ok() == array.tobytes()[3:10]
        assert (
            daemon.tensor("m", name, slice="1,:,1::2", dtype="f32").ok() == W[1, :, 1::2].tobytes()
        )


@pytest.mark.parametrize("version", [1, 2])
def test_older_versions(serve, tmp_path, version):
    keys = {"names": (files.ARRAY, (files.STRING, ["a", b"\xff"]))}
    daemon = serve(write_gguf(tmp_path / "m.gguf", ONE, keys, version=version))
    assert daemon.model("m")["format_version"] == version
    assert daemon.tensor("m", "w").ok() == W.tobytes()
    assert daemon.get("/models/m/metadata", key="names").json() == ["a", "\ufffd"]


def test_long_names_are_kept_whole(serve, tmp_path):
    tensors = {"n" * 99 + end: Raw("I8", (1,), end.encode()) for end in "ab"}
    daemon = serve(write_gguf(tmp_path / "m.gguf", tensors))
    assert {name: daemon.tensor("m", name).ok() for name in daemon.tensors("m")} == {
        n: t.data for n, t in tensors.items()
    }


@pytest.mark.parametrize(("dtype", "order"), [(200, "<"), (4, "<"), ("Q8_0", ">")])
def test_a_type_that_cannot_be_read_spares_the_other_tensors(serve, tmp_path, dtype, order):
    tensors = {
        "odd": Raw(dtype, (32,), bytes(34)),
        "w": Raw("F32", W.shape, W.astype(order + "f4").tobytes()),
    }
    daemon = serve(write_gguf(tmp_path / "m.gguf", tensors, order=order))
    assert daemon.model("m")["status"] == "ok" and "'odd'" in daemon.model("m")["warnings"][0]
    assert daemon.tensors("m")["odd"]["convertible"] is False
    for params in [{}, {"dtype": "f32"}]:
        daemon.tensor("m", "odd", **params).error(422, "unsupported_dtype")
    assert daemon.tensor("m", "w").ok() == W.tobytes()


def test_a_tensor_that_takes_more_room_than_its_type_needs_gets_a_warning(serve, tmp_path):
    daemon = serve(write_gguf(tmp_path / "m.gguf", {"roomy": Raw("Q4_0", (32,), 90), **ONE}))
    assert "'roomy'" in daemon.model("m")["warnings"][0]


def test_split_files_are_one_model(serve, tmp_path):
    writer = gguf.GGUFWriter(
        tmp_path / "big.gguf", "llama", split_max_tensors=2, small_first_shard=True
    )
    for i in range(4):
        writer.add_tensor(f"t{i}", W + i)
    finish(writer)
    daemon = serve(tmp_path)
    [model] = daemon.models().values()
    assert model["id"] == "big-00001-of-00003.gguf" and "big" in model["aliases"]
    assert daemon.get("/models/big/metadata", key="split.no").json() == 0
    for i in range(4):
        assert daemon.tensor("big", f"t{i}").ok() == (W + i).tobytes()
    assert daemon.tensors("big")["t3"]["file"] == "big-00003-of-00003.gguf"

    (tmp_path / "big-00002-of-00003.gguf").rename(tmp_path / "stray.gguf")
    daemon.rescan()
    errors = {id: model["error"]["message"] for id, model in daemon.models().items()}
    assert "big-00002-of-00003.gguf is missing" in errors.pop(model["id"])
    assert "part 2 of 3" in errors.pop("stray.gguf") and not errors


def test_parts_of_different_models_are_refused(serve, tmp_path):
    for part in range(2):
        keys = {
            "split.no": (files.U16, part),
            "split.count": (files.U16, 2),
            "split.tensors.count": (files.I32, 3),
        }
        write_gguf(tmp_path / f"m-0000{part + 1}-of-00002.gguf", {f"t{part}": ONE["w"]}, keys)
    assert "3 tensors" in serve(tmp_path).tensor("m", "t0").error(422, "invalid_model")


def test_a_file_cut_anywhere_is_an_error(serve, tmp_path):
    keys = {"tokens": (files.ARRAY, (files.STRING, ["a", "b"]))}
    whole = write_gguf(tmp_path / ".whole", ONE, keys).read_bytes()
    for length in range(4, len(whole)):
        (tmp_path / f"{length}.gguf").write_bytes(whole[:length])
    models = serve(tmp_path).models()
    assert len(models) == len(whole) - 4
    assert [
        id for id, model in models.items() if "truncated" not in model["error"]["message"]
    ] == []
    assert (
        f"has {len(whole) - 9} bytes and needs {len(whole)}"
        in models[f"{len(whole) - 9}.gguf"]["error"]["message"]
    )


def header(tensors, keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest + bytes(256)


def key(name, kind, value):
    return struct.pack("<Q", len(name)) + name + struct.pack("<I", kind) + value


def tensor(name, dims, type_id=0, offset=0):
    return struct.pack(f"<Q1sI{len(dims)}QIQ", 1, name, len(dims), *dims, type_id, offset)


LIES = {
    "html": (b"<!DOCTYPE html>", "HTML"),
    "old": (b"tjgg\3\0\0\0", "before GGUF"),
    "version": (header(0, 0, version=9), "version 9"),
    "tensor_count": (header(2**60, 0), "cannot fit"),
    "key_count": (header(0, 2**60), "cannot fit"),
    "key_length": (header(0, 1, struct.pack("<Q", 2**40)), "limit"),
    "string": (header(0, 1, key(b"k", 8, struct.pack("<Q", 2**64 - 1))), "truncated"),
    "array": (header(0, 1, key(b"k", 9, struct.pack("<IQ", 10, 2**61))), "cannot fit"),
    "nesting": (header(0, 1, key(b"k", 9, struct.pack("<IQ", 9, 1) * 100)), "nesting"),
    "value_type": (header(0, 1, key(b"k", 13, b"")), "value type 13"),
    "alignment": (header(0, 1, key(b"general.alignment", 4, bytes(4))), "alignment 0"),
    "shape": (header(1, 0, tensor(b"w", [2**40, 2**40])), "overflows"),
    "rank": (header(1, 0, tensor(b"w", [1] * 65)), "limit"),
    "offset": (header(1, 0, tensor(b"w", [1], offset=2**64 - 32)), "overflows"),
    "misaligned": (header(1, 0, tensor(b"w", [1], offset=4)), "alignment 32"),
    "part_block": (header(1, 0, tensor(b"w", [16, 2], type_id=8)), "whole Q8_0 blocks"),
    "overlap": (header(2, 0, tensor(b"a", [16]) + tensor(b"b", [1], offset=32)), "overlap"),
    "no_data": (header(1, 0, tensor(b"w", [9], type_id=200))[:64], "truncated"),
    "duplicate": (header(2, 0, tensor(b"a", [1]) + tensor(b"a", [1], offset=32)), "duplicate"),
}


@pytest.fixture(scope="module")
def lies(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    for name, (content, _) in LIES.items():
        write_pieces(root / f"{name}.gguf", [content])
    with Daemon(root) as daemon:
        yield daemon.models()


@pytest.mark.parametrize("name", LIES)
def test_a_header_that_lies_is_listed_with_its_cause(lies, name):
    error = lies[f"{name}.gguf"]["error"]
    assert error["code"] == "invalid_model" and LIES[name][1] in error["message"].split(": ", 1)[1]


@pytest.mark.parametrize("write", [write_gguf, files.write_safetensors])
def test_listing_a_gibibyte_and_fetching_a_row_read_little(serve, tmp_path, write):
    daemon = serve(write(tmp_path / "m.bin", {"w": Raw("F32", (1 << 16, 4096), 1 << 30)}))
    assert daemon.tensors("m")["w"]["bytes"] == 1 << 30
    assert daemon.tensor("m", "w", rows=40000, dtype="f16").ok() == bytes(8192)
    assert daemon.bytes_read() < (1 << 30) // 100


def test_comfyuis_tensors_have_their_original_shapes(serve, tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    values = np.random.default_rng(0).standard_normal((9, 256), np.float32)
    blocks = gguf.quantize(values, kind)
    shapes = {"blocks": [64, 4, 3, 3], "video": [8, 8, 4, 3, 3], "misfit": [5, 5], "text": "9"}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "sdxl")
    for name, shape in shapes.items():
        (writer.add_string if name == "text" else writer.add_array)(
            f"comfy.gguf.orig_shape.{name}", shape
        )
        writer.add_tensor(name, *((blocks, None, kind) if name == "blocks" else (values,)))
    finish(writer)

    daemon = serve(tmp_path)
    listed = {name: info["shape"] for name, info in daemon.tensors("m").items()}
    assert listed == shapes | {"misfit": [9, 256], "text": [9, 256]}
    assert "'misfit' does not fit" in daemon.model("m")["warnings"][0]
    real = gguf.dequantize(blocks, kind).reshape(shapes["blocks"])
    part = daemon.tensor("m", "blocks", dtype="f32", slice="3:,1,:,1:").ok()
    assert part == real[3:, 1, :, 1:].tobytes()
    assert daemon.tensor("m", "blocks").ok() == blocks.tobytes()
    assert daemon.tensor("m", "blocks", slice="8:16").ok() == blocks.tobytes()[9 * 34 : 18 * 34]
    daemon.tensor("m", "blocks", slice="1").error(422, "dtype_required")
    assert daemon.get("/models/m/stats/blocks").json()["max"] == pytest.approx(real.max())
    assert daemon.tensor("m", "video", slice="2").ok() == values.reshape(8, -1)[2].tobytes()
