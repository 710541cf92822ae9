"""Burnpack files that cbor2 and NumPy build from the layout."""

import io
import itertools
import struct

import cbor2
import numpy as np
import pytest

from support.burnpack import (
    CODE_BITS,
    SCALE_TYPES,
    Scheme,
    Stored,
    framed,
    quantized,
    write_burnpack,
)
from support.files import write_pieces
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted
from support.selections import check_selections

W = np.arange(1, 13, dtype=np.float32).reshape(3, 4) / 7
PLAIN = Stored("F32", W.shape, W.tobytes())
LAYOUTS = pytest.mark.parametrize("alignment", [256, 1], ids=["aligned", "0.19"])


def errors(daemon):
    return {id: m["error"]["message"] for id, m in daemon.models().items() if "error" in m}


def written_by(version):
    return {"format": "burnpack", "producer": "burn", "version": version}


@LAYOUTS
def test_every_plain_type_lies_in_place(serve, tmp_path, alignment):
    rng = np.random.default_rng(1)
    spellings = [(name, name) for name in NUMPY_TYPES if name != "BOOL"] + [("Flex32", "F32")]
    spellings += [(form, "BOOL") for form in ("Bool", {"Bool": "Native"}, {"Bool": "U8"})]
    tensors, dtypes = {}, {}
    for (spelling, dtype), shape in itertools.product(spellings, [(3, 5), (), (0, 2)]):
        name = f"layers.{len(tensors)}.weight"
        data = rng.integers(0, 100, shape).astype(NUMPY_TYPES[dtype]).tobytes()
        param_id = int(rng.integers(2**64, dtype=np.uint64)) if shape else None
        tensors[name], dtypes[name] = Stored(spelling, shape, data, param_id), dtype
    content = write_burnpack(tmp_path / "model.weights", tensors, alignment).read_bytes()

    daemon = serve(tmp_path)
    model, infos = daemon.model("model"), daemon.tensors("model")
    assert (model["format"], model["format_version"], model["warnings"]) == ("burnpack", 1, [])
    assert model["alignment"] == (256 if alignment == 256 else None)
    assert set(infos) == set(tensors)
    for name, t in tensors.items():
        info = infos[name]
        assert (info["dtype"], info["shape"]) == (dtypes[name], list(t.shape))
        assert info.get("param_id") == (None if t.param_id is None else str(t.param_id))
        assert (
            daemon.tensor("model", name).ok() == content[info["offset"] :][: len(t.data)] == t.data
        )


@pytest.mark.parametrize("cache", ["512M", "1"])
def test_four_byte_bools_are_served_as_bools(serve, tmp_path, cache):
    rng = np.random.default_rng(2)
    words = rng.choice(np.uint32([0, 0, 0, 1, 256, 2**32 - 1]), (7, 50, 90))
    tensors = {"mask": Stored({"Bool": "U32"}, words.shape, words.tobytes(), 5), "w": PLAIN}
    write_burnpack(tmp_path / "m.bpk", tensors)
    daemon = serve(tmp_path, "--staging-cache", cache)
    info = daemon.tensors("m")["mask"]
    assert (info["dtype"], info["bytes"], info["param_id"]) == ("BOOL", words.size, "5")
    assert (info["in_place"], info["offset"]) == (False, None)
    loaded = np.load(io.BytesIO(daemon.tensor("m", "mask", format="npy").ok()))
    np.testing.assert_array_equal(loaded, words != 0, strict=True)
    check_selections(daemon, "m", "mask", words != 0, 40, [None, "i64", "f32"])


def test_metadata_and_scalars(serve, tmp_path):
    metadata = written_by("0.22.1") | {"author": "Å", "description": ""}
    values = [("UInt", 2**64 - 1), ("Int", -(2**63)), ("Int", 7), ("Bool", True), ("Bool", False)]
    values += [("Float", x) for x in (0.5, 2.0**-24, 100000.0, 0.1)]  # written in all three widths
    scalars = {f"s{i}": {kind: value} for i, (kind, value) in enumerate(values)}
    scalars["loss"] = {"Float": float("inf")}
    write_burnpack(
        tmp_path / "m.bpk", {"w": PLAIN}, metadata=metadata, scalars=scalars, new=[{1: b""}]
    )
    write_burnpack(tmp_path / "bare.bpk", {"w": PLAIN})
    daemon = serve(tmp_path)
    got = daemon.get("/models/m/metadata").json()
    want = {f"s{i}": value for i, (_, value) in enumerate(values)} | {"loss": "inf"}
    assert got["raw"] == metadata | {"scalars": want}
    assert (got["common"]["producer"], got["common"]["author"]) == ("burn", "Å")
    assert daemon.get("/models/m/metadata", key="scalars").json() == want
    assert daemon.get("/models/bare/metadata").json()["raw"] == {}


def test_other_encodings_of_the_index_read_alike(serve, tmp_path):
    descriptor = {"dtype": "F32", "shape": [3, 4], "data_offsets": [0, 48], "param_id": None}
    index = {"tensors": {"w": descriptor | {"later": [1.5]}}}
    blobs = {
        "indefinite": b"\xbf"
        + cbor2.dumps(index)[1:].replace(b"\x82\3\4", b"\x9f\3\4\xff")
        + b"\xff",
        "tagged": b"\xd9\xd9\xf7" + cbor2.dumps(index),
        "long": cbor2.dumps({"metadata": {"note": "x" * 700_000}} | index),
    }
    for name, blob in blobs.items():
        write_pieces(tmp_path / f"{name}.bpk", [framed(blob), -(10 + len(blob)) % 256, W.tobytes()])
    daemon = serve(tmp_path)
    for name in blobs:
        assert daemon.tensor(name, "w").ok() == W.tobytes()


def serve_quantized(serve, directory, cases):
    """Checks each (tensor, values) whole, as stored and decoded."""
    write_burnpack(directory / "m.bpk", {str(i): tensor for i, (tensor, _) in enumerate(cases)})
    daemon = serve(directory)
    assert daemon.model("m")["warnings"] == []
    infos = daemon.tensors("m")
    for i, (tensor, values) in enumerate(cases):
        info = infos[str(i)]
        assert (info["dtype"], info["shape"]) == ("QFloat", list(tensor.shape))
        assert info["convertible"] and info["bytes"] == len(tensor.data)
        assert daemon.tensor("m", str(i)).ok() == tensor.data, tensor[:2]
        got = daemon.tensor("m", str(i), dtype="f32").ok()
        assert_same_bytes(got, converted(values, "f32"), tensor[:2])
    return daemon


def test_qfloat_of_each_generation_gives_its_real_values(serve, tmp_path):
    rng = np.random.default_rng(3)
    stores = [*itertools.product(CODE_BITS, ["Native", "PackedU32"]), ("E2M1", "PackedNative")]
    cases = []
    for (value, store), burn in itertools.product(stores, ["0.19", "0.21", "0.22"]):
        if (store, burn) == ("PackedNative", "0.19"):
            continue
        for block in [(), (16,), (1, 8), (2, 48)]:
            scheme = Scheme(value, store, str(rng.choice(list(SCALE_TYPES))), block, burn=burn)
            cases.append(quantized(rng, scheme, (3, 4, 48)))
    for scale in ("UE4M3", "UE8M0"):  # enough blocks for every scale, NaN included
        cases.append(quantized(rng, Scheme(scale=scale, block=[2]), (64, 128)))
    for shape in [(), (1,), (0, 4), (4, 0)]:
        cases += [
            quantized(rng, Scheme("Q4F", block=block), shape) for block in {(), shape[:1] and (2,)}
        ]
    cases.append(quantized(rng, Scheme(burn="0.21"), (3, 5), pad_rows=False))
    tensor, values = quantized(rng, Scheme(), (2, 8))
    cases.append((tensor._replace(dtype=Scheme().dtype(tensor=None)), values))
    serve_quantized(serve, tmp_path, cases)


def test_a_qfloat_worked_out_by_hand(serve, tmp_path):
    words = struct.pack("<2I", 0x000F8721, 0x00054321)
    data = words + struct.pack("<4e", 0.5, 2, 1, 4) + struct.pack("<f", 3)
    scheme = Scheme("Q4F", scale="F16", block=[3], two_levels=True)
    values = np.float32([[1.5, 3, 10.5, -48, -6], [3, 6, 9, 48, 60]])
    serve_quantized(serve, tmp_path, [(Stored(scheme.dtype(), (2, 5), data), values)])


def test_qfloat_answers_random_requests(serve, tmp_path):
    rng = np.random.default_rng(4)
    shapes = [(5, 7, 131), (3, 9001), (5000, 1), (2, 2, 3, 2, 3, 37), (20011,), (1500, 3)]
    cases = []
    for shape, value in zip(shapes * 3, itertools.cycle([*CODE_BITS][1:-1] + ["E2M1"])):
        store = rng.choice(
            ["Native", "PackedU32", "PackedNative" if value == "E2M1" else "PackedU32"]
        )
        block = rng.choice([1, 2, 3, 32, 255], rng.integers(min(len(shape), 5) + 1)).tolist()
        scale = str(rng.choice(list(SCALE_TYPES)))
        two_levels = bool(block) and rng.random() < 0.5
        cases.append(quantized(rng, Scheme(value, str(store), scale, block, two_levels), shape))
    daemon = serve_quantized(serve, tmp_path, cases)
    for i, (_, values) in enumerate(cases):
        check_selections(daemon, "m", str(i), values, 12, ["f32", "f16", "bf16", "f64"])

    tensor, values = cases[0]
    assert daemon.tensor("m", "0", range="5-40").ok() == tensor.data[5:41]
    for params in (
        {"slice": "1"},
        {"format": "npy"},
        {"format": "safetensors"},
        {"format": "json"},
    ):
        daemon.tensor("m", "0", **params).error(422, "dtype_required")
    assert daemon.tensor("m", "0", dtype="i64").status == 422
    loaded = np.load(io.BytesIO(daemon.tensor("m", "0", dtype="compute", format="npy").ok()))
    np.testing.assert_array_equal(loaded, values, strict=True)


def test_an_uncertain_scheme_is_listed_and_never_decoded(serve, tmp_path):
    rng = np.random.default_rng(5)

    def made(scheme, shape=(4, 8), **overrides):
        return quantized(rng, scheme, shape)[0]._replace(dtype=scheme.dtype(**overrides))

    def size(*storage):
        return {"size": {"storage": list(storage), "len": len(storage)}, "dtype": "F32"}

    blocks, old = Scheme(block=[4]), Scheme(burn="0.21")
    cases = [
        (made(Scheme(), mode="Lookup"), "mode"),
        (made(Scheme(), value="Q3F"), "value type"),
        (made(Scheme(), store={"PackedU16": 0}), "store"),
        (made(Scheme(), store={"PackedU32": 1}), "another axis"),
        (made(Scheme(), zero_point=True), "unknown way"),
        (made(blocks, block=size(0)), "unknown way"),
        (made(blocks, block=size(1, 1, 4)), "unknown way"),
        (made(blocks._replace(two_levels=True), tensor="F16"), "unknown way"),
        (made(old, level={"BlockTensor": {}}), "unknown way"),
        (made(old._replace(block=[2, 4])), "disagree"),
        (made(old._replace(block=[3])), "disagree"),
        (made(old, (2, 7)), "may or may not be padded"),
        (made(old._replace(store="Native"), (6,), param="F16"), "may be F32"),
        (made(old, param="F16"), "length"),
        (made(old)._replace(data=bytes(32)), "length"),
        (made(old)._replace(dtype={"QFloat": [1]}), "mode"),
    ]
    for i, (tensor, _) in enumerate(cases):
        write_burnpack(tmp_path / f"{i}.bpk", {"q": tensor, "w": PLAIN})
    for i, dtype in enumerate(["Q4_0", {"Bool": "U64"}, {"F32": "Other"}], len(cases)):
        write_burnpack(tmp_path / f"{i}.bpk", {"q": Stored(dtype, (32,), bytes(18)), "w": PLAIN})
        cases.append((None, "type BURN_"))
    daemon = serve(tmp_path)
    for i, (_, cause) in enumerate(cases):
        model = f"{i}.bpk"
        assert cause in daemon.model(model)["warnings"][0], i
        assert not daemon.tensors(model)["q"]["convertible"]
        daemon.tensor(model, "q", dtype="f32").error(422, "unsupported_dtype")
        assert daemon.tensor(model, "w").ok() == W.tobytes()


@pytest.mark.parametrize(
    ("alignment", "tensors", "keys"),
    [
        (256, {"v": PLAIN, "w": PLAIN}, {}),
        (256, {"w": PLAIN}, {"metadata": written_by("0.21.0")}),
        (1, {"v": PLAIN, "w": PLAIN}, {}),
    ],
    ids=["gaps", "no gaps", "0.19"],
)
def test_a_file_cut_anywhere_says_truncated(serve, tmp_path, alignment, tensors, keys):
    whole = write_burnpack(tmp_path / "whole", tensors, alignment, **keys).read_bytes()
    for size in range(1, len(whole)):
        write_pieces(tmp_path / f"{size}.bpk", [whole[:size]])
    found = errors(serve(tmp_path))
    header_end = 10 + struct.unpack_from("<I", whole, 6)[0]
    for size in range(1, len(whole)):
        needs = f"{len(whole)};" if size > header_end else ""
        assert f"truncated: it has {size} bytes and needs {needs}" in found[f"{size}.bpk"]


def test_the_layouts_are_not_mistaken_for_each_other(serve, tmp_path):
    zeros_first = Stored("U8", (512,), bytes(300) + bytes(range(212)))
    files = {
        "aligned_extra": ({"v": zeros_first, "x": PLAIN, "w": PLAIN}, 256, {}, 5, "5 trailing"),
        "stated_extra": ({"w": PLAIN}, 256, written_by("0.20.0-pre.5"), 5, "5 trailing"),
        "old_extra": ({"w": PLAIN, "v": zeros_first}, 1, {}, 5, "5 trailing"),
        "old_stated": ({"v": zeros_first, "w": PLAIN}, 1, written_by("0.20.0-pre.4"), 0, None),
        "old_unaligned": ({"v": zeros_first, "x": PLAIN, "w": PLAIN}, 1, {}, 0, None),
        "old_in_doubt": ({"v": zeros_first, "w": PLAIN}, 1, {}, 0, "0.19's layout"),
        "unknowable": ({"v": zeros_first, "w": PLAIN}, 256, {}, 5, None),
    }
    for name, (tensors, alignment, metadata, extra, _) in files.items():
        path = write_burnpack(tmp_path / f"{name}.bpk", tensors, alignment, metadata=metadata)
        path.write_bytes(path.read_bytes() + b"x" * extra)
    daemon = serve(tmp_path)
    assert "only its size says where its data starts" in errors(daemon)["unknowable.bpk"]
    del files["unknowable"]
    for name, (tensors, *_, warning) in files.items():
        assert [warning in text for text in daemon.model(name)["warnings"]] == [True] * bool(
            warning
        )
        for tensor, stored in tensors.items():
            assert daemon.tensor(name, tensor).ok() == stored.data, name


def test_bytes_appended_to_an_old_file_do_not_pass_for_padding(serve, tmp_path):
    whole = write_burnpack(tmp_path / "0.bpk", {"v": PLAIN, "w": PLAIN}, 1).read_bytes()
    padding = -(len(whole) - 2 * W.nbytes) % 256
    write_pieces(tmp_path / "m.bpk", [whole, padding])
    assert serve(tmp_path).tensor("m", "v").ok() == W.tobytes()


def test_bad_files_name_the_cause(serve, tmp_path):
    good = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}

    def of(name="w", **fields):
        return framed({"tensors": {name: good | fields}}) + b"\1" * 8

    def with_tensors(pairs, count):
        return framed(b"\xa1" + cbor2.dumps("tensors") + bytes([0xA0 + count]) + pairs) + b"\1" * 8

    pair = cbor2.dumps("w") + cbor2.dumps(good)
    cases = [
        (b"BURN" + of()[4:], "lacks the magic"),
        (b"NRUB\2\0" + of()[6:], "version 2"),
        (b"NRUB\1\0\xff\xff\xff\xff", "limit of 100000000 bytes of header"),
        (framed(b"\xa1\x61k" + b"\x81" * 5000 + b"\0"), "limit of 64 levels of nesting"),
        (of(shape=[1] * 65), "limit of 64 axes"),
        (of("n" * 4097), "limit of 4096 bytes in a tensor name"),
        (framed(b"\xbb" + b"\xff" * 8), "not a well-formed CBOR map"),
        (framed(b"\xa1\x7b" + b"\xff" * 8 + b"abc"), "not a well-formed CBOR map"),
        (framed(b"\xbf\x61k\xff"), "not a well-formed CBOR map"),
        (framed([1]), "not a well-formed CBOR map"),
        (framed({"metadata": {}}), "one map of tensors"),
        (of(7), "name is not text"),
        (of(dtype=3), "no dtype"),
        (of(shape=[-2]), "one shape"),
        (of(data_offsets=[0, 8, 8]), "pair of data_offsets"),
        (of(data_offsets=[8, 0]), "backwards"),
        (of(data_offsets=[2**64 - 9, 2**64 - 1]), "overflows"),
        (of(shape=[3]), "need 12 bytes, but it has 8"),
        (of(shape=[2**40, 2**40]), "overflows"),
        (of(shape=[2**40, 2**40], dtype=Scheme().dtype()), "overflows"),
        (of(shape=[2**33], dtype={"Bool": "U32"}), "not 4 for each element"),
        (with_tensors(pair * 2, 2), "overlap"),
        (with_tensors(b"\x61w\xa4" + pair[3:] + b"\x65shape\x81\x02", 1), "one shape"),
    ]
    for number, (content, _) in enumerate(cases):
        write_pieces(tmp_path / f"{number}.bpk", [content])
    write_pieces(tmp_path / "claim.bpk", [b"NRUB\1\0" + struct.pack("<I", 10**8), 10**8])
    daemon = serve(tmp_path)
    found = errors(daemon)
    for number, (_, cause) in enumerate(cases):
        assert cause in found[f"{number}.bpk"], number
    assert "not a well-formed" in found["claim.bpk"] and daemon.bytes_read() < 10**7


@LAYOUTS
def test_listing_and_one_row_read_under_a_hundredth_of_a_gibibyte(serve, tmp_path, alignment):
    tensors = {f"w{i}": Stored("F32", (1024, 1024), 2**22) for i in range(127)}
    tensors["q"] = Stored(Scheme(block=[32]).dtype(), (2**17, 4096), 2**29 + 2**26)
    path = write_burnpack(tmp_path / "m.bpk", tensors, alignment)
    assert path.stat().st_size > 2**30
    with path.open("r+b") as file:
        file.seek(-(2**26) - 4096, 2)
        file.write(b"\xfd" * 4096)
        file.seek(-128 * 4, 2)
        file.write(np.arange(128, dtype=np.float32).tobytes())

    daemon = serve(tmp_path)
    assert len(daemon.tensors("m")) == 128
    listed = daemon.bytes_read()
    assert daemon.tensor("m", "w100", slice="5").ok() == bytes(4096)
    row = daemon.tensor("m", "q", slice="-1", dtype="f32").ok()
    assert row == (np.arange(128, dtype=np.float32) * -3).repeat(32).tobytes()
    assert listed < 2**30 / 100 and daemon.bytes_read() - listed < 2**15
