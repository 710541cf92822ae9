"""safetensors files: sound, unusual and broken."""

import struct

import numpy as np
import pytest

from support.daemon import Daemon
from support.files import Raw, framed, write_pieces, write_safetensors
from support.numbers import converted

BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"],
    16: ["I16", "U16", "F16", "BF16"],
    32: ["I32", "U32", "F32"],
    64: ["C64", "F64", "I64", "U64"],
}


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_every_dtype_is_served_as_stored(serve, tmp_path):
    rng = np.random.default_rng(0)
    tensors = {name: Raw(name, (2, 4), rng.bytes(bits)) for bits in BITS for name in BITS[bits]}
    path = write_safetensors(tmp_path / "m.safetensors", tensors)
    daemon = serve(tmp_path)
    for name, info in daemon.tensors("m").items():
        data = tensors[name].data
        assert (info["dtype"], info["shape"], info["bytes"]) == (name, [2, 4], len(data))
        assert path.read_bytes()[info["offset"] :][: len(data)] == data
        assert daemon.tensor("m", name, slice=1).ok() == data[len(data) // 2 :]
    summary = daemon.models()["m.safetensors"]
    assert summary["dtypes"] == dict.fromkeys(tensors, 1)
    assert (summary["parameters"], summary["bytes"]) == (
        8 * 22,
        sum(t.size for t in tensors.values()),
    )
    daemon.tensor("m", "C64", dtype="f32").error(422, "unsupported_dtype")


@pytest.mark.parametrize("isa", ["scalar", "avx2", "avx512"])
def test_an_unpadded_header_leaves_data_at_an_odd_offset(serve, tmp_path, isa):
    values = np.arange(-100, 100, dtype=np.float32).reshape(2, 100)
    tensors = {
        "a": Raw("F32", (2, 100), values.tobytes()),
        "b": Raw("BF16", (2, 100), converted(values, "bf16")),
    }
    daemon = serve(
        write_safetensors(tmp_path / "m.safetensors", tensors, {"k": "vv"}), "--isa", isa
    )
    assert daemon.tensors("m")["a"]["offset"] % 2 == 1
    for name in tensors:
        assert daemon.tensor("m", name, slice=":,1:", dtype="f16").ok() == converted(
            values[:, 1:], "f16"
        )


def test_empty_and_scalar_tensors(serve, tmp_path):
    one = struct.pack("<f", 1.5)
    tensors = {
        "empty": Raw("F32", (0,), b""),
        "scalar": Raw("F32", (), one),
        "deep": Raw("F32", (1,) * 40, one),
    }
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors))
    assert {name: t["shape_2d"] for name, t in daemon.tensors("m").items()} == {
        "empty": [0, 1],
        "scalar": [1, 1],
        "deep": [1, 1],
    }
    assert daemon.tensor("m", "empty").ok() == daemon.tensor("m", "empty", dtype="f16").ok() == b""
    answer = daemon.tensor("m", "scalar", dtype="f64")
    assert (answer.ok(), answer.headers["X-Tensor-Shape"]) == (struct.pack("<d", 1.5), "[]")
    assert daemon.tensor("m", "deep").ok() == one


def test_metadata_of_any_json_type(serve, tmp_path):
    metadata = {
        "modelspec.title": "Style \U0001f600",
        "epoch": 3,
        "big": 2**64 - 1,
        "nested": {"a": [None, -0.5]},
    }
    write_safetensors(
        tmp_path / "m.safetensors",
        {"w": Raw("U8", (1,), b"x")},
        metadata | {"long": list(range(65))},
    )
    daemon = serve(tmp_path)
    answer = daemon.get("/models/m/metadata").json()
    assert answer["raw"] == metadata | {"long": {"length": 65, "head": list(range(64))}}
    nothing = dict.fromkeys(["architecture", "author", "description", "license", "producer"])
    assert answer["common"] == {"name": "Style \U0001f600", **nothing}
    assert daemon.get("/models/m/metadata", key="long").json() == list(range(65))
    assert "'epoch'" in daemon.get("/models/m/metadata", key="epohc").error(404, "key_not_found")


TOLERATED = {
    "trailing": (framed({"w": entry()}) + b"abcd12345", "5 trailing bytes"),
    "gap": (framed({"w": entry(offsets=(4, 8))}) + b"____abcd", "4 unused bytes between"),
    "unknown": (framed({"w": entry(), "new": entry("F3", (8,), (4, 7))}) + b"abcd123", "F3"),
    "spaces": (
        framed(b' \n{"w": {"dtype":"F32","shape":[1],"data_offsets":[0,4]}}\n\t\0') + b"abcd",
        None,
    ),
    "extra_keys": (framed({"__metadata__": None, "w": entry() | {"x": [{}]}}) + b"abcd", None),
}

BROKEN = {
    "lfs": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n",
        "git lfs pull",
    ),
    "html": (b"\n<!DOCTYPE html><html></html>", "HTML"),
    "empty": (b"", "empty"),
    "zeros": (bytes(4096), "not a safetensors file"),
    "tiny": (b"\1\0\0", "truncated"),
    "cut_data": (
        framed({"w": entry(shape=(9,), offsets=(0, 36))}) + b"abcd",
        "truncated: it has 74 bytes and needs 106",
    ),
    "cut_header": (framed({"w": entry()})[:-9], "truncated"),
    "huge_header": (struct.pack("<Q", 2**63) + b'{"w":', "limit"),
    "not_json": (framed(b'{"w": {"dtype": "F32",, }'), "JSON"),
    "after_json": (
        framed(b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}x') + b"a",
        "JSON",
    ),
    "not_utf8": (
        framed(b'{"\xff":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}') + b"a",
        "UTF-8",
    ),
    "nested": (framed(b'{"__metadata__":' + b"[" * 100000), "nesting"),
    "duplicate": (
        framed(
            b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},"w":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}'
        )
        + b"ab",
        "duplicate",
    ),
    "overlap": (framed({"a": entry(), "b": entry(offsets=(2, 6))}) + bytes(6), "overlap"),
    "same_range": (framed({"a": entry(), "b": entry()}) + bytes(4), "overlap"),
    "backwards": (framed({"w": entry(offsets=(4, 0))}) + bytes(4), "backwards"),
    "wrong_length": (framed({"w": entry(shape=(2,))}) + bytes(4), "need 8 bytes"),
    "half_a_byte": (framed({"w": entry("F4", (3,), (0, 2))}) + bytes(2), "whole bytes"),
    "shape_overflow": (framed({"w": entry(shape=(2**32, 2**32), offsets=(0, 0))}), "overflows"),
    "offset_overflow": (framed({"w": entry(offsets=(2**64 - 5, 2**64 - 1))}), "overflows"),
    "negative": (framed({"w": entry(shape=(-1,))}) + bytes(4), "whole number"),
    "fraction": (framed({"w": entry(shape=(1.0,))}) + bytes(4), "whole number"),
    "no_dtype": (framed({"w": {"shape": [1], "data_offsets": [0, 4]}}) + bytes(4), "dtype"),
    "rank": (framed({"w": entry(shape=(1,) * 65)}) + bytes(4), "limit of 64 axes"),
    "long_name": (framed({"w" * 5000: entry()}) + bytes(4), "limit of 4096"),
    "unknown_and_cut": (framed({"w": entry("F3")}), "truncated"),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("safetensors")
    for name, (content, _) in (TOLERATED | BROKEN).items():
        write_pieces(root / f"{name}.safetensors", [content])
    with Daemon(root) as daemon:
        yield daemon


@pytest.mark.parametrize("name", TOLERATED)
def test_harmless_oddities_are_served_beside_broken_files(daemon, name):
    assert daemon.tensor(name, "w").ok() == b"abcd"
    warnings, expected = daemon.model(name)["warnings"], TOLERATED[name][1]
    assert expected in warnings[0] if expected else not warnings


def test_an_unknown_dtype_is_not_corruption(daemon):
    info = daemon.tensors("unknown")["new"]
    assert (info["dtype"], info["convertible"]) == ("F3", False)
    assert "F3" in daemon.tensor("unknown", "new").error(422, "unsupported_dtype")


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_listed_with_its_cause(daemon, name):
    summary = daemon.models()[f"{name}.safetensors"]
    assert (summary["status"], summary["error"]["code"]) == ("error", "invalid_model")
    assert BROKEN[name][1] in summary["error"]["message"].split(": ", 1)[1]
    assert daemon.model(name)["error"] == summary["error"]
    for route in ["tensors", "tensors/w", "info/w", "metadata", f"files/{name}.safetensors"]:
        assert BROKEN[name][1] in daemon.get(f"/models/{name}/{route}").error(422, "invalid_model")


def test_a_header_costs_no_memory_for_what_it_claims(serve, tmp_path):
    write_safetensors(tmp_path / "ok.safetensors", {"w": Raw("U8", (1,), b"x")})
    daemon = serve(tmp_path)
    daemon.models()
    before = daemon.peak_resident_bytes()
    write_pieces(tmp_path / "claims.safetensors", [struct.pack("<Q", 99_000_000), b'{"a', 1 << 30])
    write_pieces(
        tmp_path / "tree.safetensors", [framed(b'{"__metadata__":[' + b"{}," * 2_000_000 + b"{}]}")]
    )
    daemon.rescan()
    assert daemon.models()["claims.safetensors"]["status"] == "error"
    assert daemon.peak_resident_bytes() - before < 16 << 20
