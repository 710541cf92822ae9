"""ONNX models, against what the onnx library reads from the same bytes."""

import contextlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from support import protobuf as pb
from support.files import Raw, write_pieces, write_safetensors
from support.numbers import assert_same_bytes, converted
from support.selections import check_selections

# fmt: off
DTYPES = {
    T.FLOAT: "F32", T.DOUBLE: "F64", T.FLOAT16: "F16", T.BFLOAT16: "BF16", T.BOOL: "BOOL",
    T.UINT8: "U8", T.UINT16: "U16", T.UINT32: "U32", T.UINT64: "U64",
    T.INT8: "I8", T.INT16: "I16", T.INT32: "I32", T.INT64: "I64",
    T.COMPLEX64: "C64", T.COMPLEX128: "C128", T.FLOAT8E8M0: "F8_E8M0",
    T.FLOAT8E4M3FN: "F8_E4M3", T.FLOAT8E4M3FNUZ: "F8_E4M3FNUZ",
    T.FLOAT8E5M2: "F8_E5M2", T.FLOAT8E5M2FNUZ: "F8_E5M2FNUZ",
    T.UINT4: "U4", T.INT4: "I4", T.FLOAT4E2M1: "F4", T.UINT2: "U2", T.INT2: "I2",
}
# fmt: on
W = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
RAW_W = pb.tensor("w", T.FLOAT, W.shape, pb.field(9, W.tobytes()))


def graph_of(initializers=(), nodes=(), **more):
    return helper.make_graph(nodes, "main", [], [], initializers, **more)


def model_of(initializers=(), nodes=(), **more):
    return helper.make_model(graph_of(initializers, nodes), **more)


def save(path, model):
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return write_pieces(path, [content])


def named(name, value=W):
    return numpy_helper.from_array(np.asarray(value), name)


def constant(output, **attribute):
    return helper.make_node("Constant", [], [output], **attribute)


def raw_bytes(tensor):
    return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data


def assert_serves(daemon, model, tensors):
    infos = daemon.tensors(model)
    assert set(infos) == set(tensors)
    for name, t in tensors.items():
        assert (infos[name]["dtype"], infos[name]["shape"]) == (DTYPES[t.data_type], list(t.dims))
        assert_same_bytes(daemon.tensor(model, name).ok(), raw_bytes(t), name)


def errors(daemon):
    return {id: m["error"]["message"] for id, m in daemon.models().items() if "error" in m}


def random_array(rng, data_type, shape):
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    name = DTYPES[data_type]
    if name in ("F32", "F64", "C64", "C128"):
        parts = rng.normal(size=(2, *shape))
        return np.asarray(parts[0] + 1j * parts[1] if name[0] == "C" else parts[0]).astype(dtype)
    bits = {"BOOL": 1, "U4": 4, "I4": 4, "F4": 4, "U2": 2, "I2": 2}.get(name, 8)
    count = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 2**bits, count, np.uint8).view(dtype).reshape(shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_type_in_every_storage_equals_onnx(serve, tmp_path):
    rng = np.random.default_rng(1)
    raw, typed = [], []
    for data_type, dtype in DTYPES.items():
        for shape in [(3, 7), (), (0, 2)]:
            name, array = f"{dtype}{list(shape)}", random_array(rng, data_type, shape)
            raw.append(named(name, array))
            typed.append(helper.make_tensor(name, data_type, shape, array))
    save(tmp_path / "raw.onnx", model_of(raw))
    save(tmp_path / "typed.onnx", model_of(typed))
    onnx.save(model_of(raw), tmp_path / "far.onnx", save_as_external_data=True, size_threshold=0)

    daemon = serve(tmp_path)
    assert list(daemon.models()) == ["far.onnx", "raw.onnx", "typed.onnx"]
    for model, tensors in [("raw", raw), ("far", raw), ("typed", typed)]:
        assert_serves(daemon, model, {t.name: t for t in tensors})
    for model in ("raw", "far", "typed"):
        for name, info in daemon.tensors(model).items():
            varints = model == "typed" and info["dtype"] not in ("F32", "F64", "C64", "C128")
            assert info["in_place"] == (not varints or not info["bytes"]), name
            if info["in_place"]:
                stored = (tmp_path / info["file"]).read_bytes()[info["offset"] :][: info["bytes"]]
                assert stored == daemon.tensor(model, name).ok()
            else:
                assert info["offset"] is None
    assert (
        daemon.tensor("typed", "I4[3, 7]", slice="0:2").ok()
        == raw_bytes(next(t for t in typed if t.name == "I4[3, 7]"))[:7]
    )
    daemon.tensor("typed", "I4[3, 7]", slice="1").error(422, "dtype_required")


def in_runs(rng, number, values):
    """A repeated field as a mix of packed runs and single numbers, with other fields between."""
    fields = []
    for run in np.split(values.ravel(), np.sort(rng.integers(0, values.size, 12))):
        packed = len(run) > 3000 or rng.random() < 0.6
        if values.dtype.kind == "f":
            items = [pb.field(number, run.tobytes())]
            fields += items if packed else [pb.fixed(number, item.tobytes()) for item in run]
        elif packed:
            fields.append(pb.field(number, b"".join(map(pb.varint, run.tolist()))))
        else:
            fields += [pb.field(number, item) for item in run.tolist()]
        fields.append(pb.field(12, "a doc_string") + pb.field(99, 1))
    return b"".join(fields)


@pytest.mark.parametrize("cache", ["512M", "1"])
def test_staged_tensors_answer_random_requests(serve, tmp_path, cache):
    rng = np.random.default_rng(2)
    shape = (9, 31, 67)
    fields = {T.FLOAT: 4, T.DOUBLE: 10, T.INT8: 5, T.UINT16: 5, T.INT64: 7, T.UINT32: 11}
    tensors = [
        pb.tensor(DTYPES[kind], kind, shape, in_runs(rng, number, random_array(rng, kind, shape)))
        for kind, number in fields.items()
    ]
    path = save(tmp_path / "m.onnx", pb.model_of(*tensors))
    daemon = serve(tmp_path, "--staging-cache", cache)
    assert not any(info["in_place"] for info in daemon.tensors("m").values())
    for tensor in onnx.load(path).graph.initializer:
        values = numpy_helper.to_array(tensor)
        check_selections(daemon, "m", tensor.name, values, 25, [None, "f32", "f64"])
        loaded = np.load(io.BytesIO(daemon.tensor("m", tensor.name, format="npy").ok()))
        np.testing.assert_array_equal(loaded, values, strict=True)


def test_readers_at_once_share_a_cache_that_holds_few_tensors(serve, tmp_path):
    arrays = [np.arange(i, i + 20_000) * 999 for i in range(6)]
    tensors = [helper.make_tensor(str(i), T.INT64, a.shape, a) for i, a in enumerate(arrays)]
    save(tmp_path / "m.onnx", model_of(tensors))
    daemon = serve(tmp_path, "--staging-cache", "400K")

    def fetch(i):
        with contextlib.closing(daemon.connect()) as connection:
            connection.request("GET", f"/models/m/tensors/{i}")
            assert_same_bytes(connection.getresponse().read(), arrays[i].tobytes(), i)

    with ThreadPoolExecutor(8) as readers:
        list(readers.map(fetch, np.random.default_rng(4).integers(0, 6, 120)))


def test_fields_come_in_any_order_and_the_last_counts(serve, tmp_path):
    shuffled = pb.field(9, bytes(48)) + pb.field(8, "old") + pb.field(9, W.tobytes())
    shuffled += pb.field(2, T.INT8) + pb.field(1, b"\3") + pb.field(1, 4) + pb.field(2, T.FLOAT)
    graphs = pb.field(7, pb.field(5, shuffled + pb.field(8, "new"))) + pb.field(
        7, pb.field(5, RAW_W)
    )
    path = save(tmp_path / "m.onnx", pb.field(8, pb.field(2, 9)) + graphs + pb.field(1, 7))
    daemon = serve(tmp_path)
    assert_serves(daemon, "m", {t.name: t for t in onnx.load(path).graph.initializer})
    assert daemon.model("m")["format_version"] == 7


def test_constant_nodes_are_named_by_their_output(serve, tmp_path):
    nodes = [
        constant("/layer/Constant_output_0", value=named("ignored")),
        constant("float", value_float=1.5),
        constant("int", value_int=-3),
        constant("floats", value_floats=[1.0, -2.0, 3.5]),
        constant("one_float", value_floats=[7.0]),
        constant("ints", value_ints=[2**40, -1, 0]),
        helper.make_node("ConstantOfShape", ["ints"], ["fill"], value=named("v", [1.0])),
        helper.make_node("Constant", [], ["foreign"], domain="com.example", value_int=1),
    ]
    proto3 = pb.node("Constant", "zero", "value_float", b"")
    proto3 += pb.node("Constant", "none", "value_ints", b"")
    proto3 += pb.node("Constant", "packed", "value_ints", pb.field(8, b"\x05\x81\x01"))
    save(tmp_path / "m.onnx", model_of([], nodes).SerializeToString() + pb.field(7, proto3))
    want = {
        "/layer/Constant_output_0": W,
        "float": np.float32(1.5),
        "int": np.int64(-3),
        "floats": np.float32([1, -2, 3.5]),
        "one_float": np.float32([7]),
        "ints": np.int64([2**40, -1, 0]),
        "zero": np.float32(0),
        "none": np.int64([]),
        "packed": np.int64([5, 129]),
    }
    assert_serves(serve(tmp_path), "m", {name: named(name, v) for name, v in want.items()})


def test_a_name_that_graphs_share_gets_its_path_outside_the_top_graph(serve, tmp_path):
    def choice(output, then, otherwise):
        return helper.make_node("If", ["c"], [output], then_branch=then, else_branch=otherwise)

    w = [named("w", W + i) for i in range(8)]
    inner = choice("z", graph_of([w[3]]), graph_of([named("unique")]))
    nodes = [
        choice("y", graph_of([w[1]]), graph_of([], [constant("w", value=w[2]), inner])),
        helper.make_node("Many", [], ["x"], bodies=[graph_of([w[4]]), graph_of([w[5]])]),
    ]
    by_reference = constant("from_caller")
    by_reference.attribute.add(name="value_int", ref_attr_name="n", type=onnx.AttributeProto.INT)
    body = [constant("w", value=w[6]), by_reference]
    function = helper.make_function("org.example", "Norm", [], ["w"], body, [])
    save(tmp_path / "m.onnx", model_of([w[0]], nodes, functions=[function]))
    paths = ["", "y/then_branch/", "y/else_branch/", "y/else_branch/z/then_branch/"]
    paths += ["x/bodies/0/", "x/bodies/1/", "org.example/Norm/"]
    want = {path + "w": w[i] for i, path in enumerate(paths)} | {"unique": named("unique")}
    assert_serves(serve(tmp_path), "m", want)


def test_a_tensorflow_name_is_reachable_as_written_and_encoded(serve, tmp_path):
    name = "net/dense_1/kernel:0"
    save(tmp_path / "m.onnx", model_of([named(name)]))
    daemon = serve(tmp_path)
    for spelling in (name, quote(name, safe="")):
        assert daemon.get(f"/models/m.onnx/tensors/{spelling}").ok() == W.tobytes()
        assert daemon.get(f"/models/m.onnx/info/{spelling}").json()["name"] == name


def test_what_is_not_dense_numbers_is_listed_and_refused(serve, tmp_path):
    def sparse(name):
        return helper.make_sparse_tensor(named(name, W[0]), named("at", [0, 2, 4, 6]), [3, 4])

    segment, future = named("segment"), named("future")
    segment.segment.end = 6
    future.data_type = 200
    strings = helper.make_tensor("strings", T.STRING, [2], [b"a", b"bc"])
    nodes = [
        constant("word", value_string="x"),
        constant("words", value_strings=["x", "", "z"]),
        constant("sparse_constant", sparse_value=sparse("")),
    ]
    graph = graph_of(
        [named("w"), named(""), strings, segment, future],
        nodes,
        sparse_initializer=[sparse("sparse")],
    )
    save(tmp_path / "m.onnx", helper.make_model(graph))
    daemon = serve(tmp_path)
    refused = {n: (t["dtype"], t["shape"]) for n, t in daemon.tensors("m").items() if n != "w"}
    assert refused == {
        "strings": ("STRING", [2]),
        "word": ("STRING", []),
        "words": ("STRING", [3]),
        "sparse": ("SPARSE_F32", [3, 4]),
        "sparse_constant": ("SPARSE_F32", [3, 4]),
        "segment": ("SEGMENT_F32", [3, 4]),
        "future": ("ONNX_TYPE_200", [3, 4]),
    }
    for name in refused:
        daemon.tensor("m", name).error(422, "unsupported_dtype")
        daemon.tensor("m", name, dtype="f32").error(422, "unsupported_dtype")
    assert daemon.tensor("m", "w").ok() == W.tobytes()
    warnings = " ".join(daemon.model("m")["warnings"])
    assert "7 of its tensors cannot be served" in warnings and "with no name" in warnings


def test_a_quantized_weight_is_never_cast(serve, tmp_path):
    codes = W.astype(np.int8)
    tensors = [named(name, codes) for name in ("a_quantized", "b", "c", "zero", "plain")]
    tensors += [named(name, np.float32(0.5)) for name in ("a_scale", "s")]
    nodes = [
        helper.make_node("DequantizeLinear", ["b", "s", "zero"], ["y"]),
        helper.make_node("QLinearMatMul", ["x", "s", "", "c", "s", "zero", "s", "zero"], ["z"]),
    ]
    save(tmp_path / "m.onnx", model_of(tensors, nodes))
    daemon = serve(tmp_path)
    for name in ("a_quantized", "b", "c"):
        daemon.tensor("m", name, dtype="f32").error(422, "needs_scales")
        assert daemon.tensor("m", name).ok() == codes.tobytes()
        assert not daemon.tensors("m")[name]["convertible"]
    for name in ("plain", "zero"):
        assert daemon.tensor("m", name, dtype="f32").ok() == W.tobytes()


def test_metadata_fills_the_common_fields(serve, tmp_path):
    model = model_of(
        [named("w")],
        producer_name="pytorch",
        producer_version="2.1",
        doc_string="Finds things",
        model_version=-2,
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
    )
    properties = {"model_author": "Å", "license": "MIT", "empty": ""}
    helper.set_model_props(model, properties | {"producer_name": "other"})
    save(tmp_path / "m.onnx", model)
    daemon = serve(tmp_path)
    metadata = daemon.get("/models/m/metadata").json()
    assert metadata["common"] == {
        "name": "main",
        "architecture": None,
        "author": "Å",
        "description": "Finds things",
        "license": "MIT",
        "producer": "pytorch",
    }
    assert metadata["raw"] == properties | {
        "ir_version": 9,
        "producer_name": "pytorch",
        "producer_version": "2.1",
        "model_version": -2,
        "doc_string": "Finds things",
        "graph_name": "main",
        "opset_import": [{"domain": "", "version": 17}, {"domain": "com.microsoft", "version": 1}],
        "metadata_props.producer_name": "other",
    }
    assert daemon.get("/models/m/metadata", key="license").json() == "MIT"
    assert (daemon.model("m")["format"], daemon.model("m")["format_version"]) == ("onnx", 9)


def far(name="w", **entries):
    return pb.tensor(name, T.FLOAT, W.shape, pb.external(**entries))


def test_external_data_is_part_of_its_model(serve, tmp_path):
    tensors = [
        far("a", location="weights.bin", offset=3, length=48),
        far("b", location="./weights.bin", offset=51),
        far("c", location="sub/c"),
        far("e", location="sub/e.gguf"),
        RAW_W,
    ]
    graph = b"".join(pb.field(5, tensor) for tensor in tensors)
    graph += pb.node("Constant", "d", "value", pb.field(5, far("", location="sub/c")))
    save(tmp_path / "m.onnx", pb.model(graph))
    write_pieces(tmp_path / "weights.bin", [3, (W + 1).tobytes(), (W + 2).tobytes(), 5])
    write_pieces(tmp_path / "sub/e.gguf", [W.tobytes()])
    daemon = serve(tmp_path)
    assert "sub/c is missing" in errors(daemon)["m.onnx"]

    write_pieces(tmp_path / "sub/c", [(W + 3).tobytes()[:40]])
    daemon.rescan()
    assert "sub/c: the file is truncated: it has 40 bytes and needs 48" in errors(daemon)["m.onnx"]

    for step in (3, 4):
        write_pieces(tmp_path / "sub/c", [(W + step).tobytes()])
        daemon.rescan()
        assert list(daemon.models()) == ["m.onnx"]
        want = {"a": W + 1, "b": W + 2, "c": W + step, "d": W + step, "e": W, "w": W}
        assert_serves(daemon, "m", {name: named(name, v) for name, v in want.items()})
    paths = [file["path"] for file in daemon.model("m")["files"]]
    assert paths == ["m.onnx", "weights.bin", "sub/c", "sub/e.gguf"]
    assert daemon.get("/models/m/files/sub/c").ok() == (W + 4).tobytes()
    got = daemon.tensor("m", "b", slice="1:,::2", dtype="f16").ok()
    assert got == converted((W + 2)[1:, ::2], "f16")


def test_external_data_that_is_a_model_itself_stays_listed(serve, tmp_path):
    shared = write_safetensors(tmp_path / "m.safetensors", {"w": Raw("F32", W.shape, W.tobytes())})
    offset = shared.stat().st_size - W.nbytes
    for name in ("a.onnx", "z.onnx"):
        save(tmp_path / name, pb.model_of(far(location=shared.name, offset=offset)))
    daemon = serve(tmp_path)
    assert list(daemon.models()) == ["a.onnx", "m.safetensors", "z.onnx"]
    for model in daemon.models():
        assert daemon.tensor(model, "w").ok() == W.tobytes()


def test_external_data_obeys_the_link_rule(serve, tmp_path):
    outside, served = write_pieces(tmp_path / "other/data", [W.tobytes()]), tmp_path / "served"
    locations = {"up": "../other/data", "absolute": outside, "around": "sub/../../other/data"}
    for name, location in (locations | {"file": "link", "folder": "linked/data"}).items():
        save(served / f"{name}.onnx", pb.model_of(far(location=location)))
    (served / "link").symlink_to(outside)
    (served / "linked").symlink_to(outside.parent)

    daemon = serve(served)
    for name in locations:
        assert "not below its own directory" in errors(daemon)[f"{name}.onnx"]
    for name in ("file", "folder"):
        assert "--allow-links-to" in daemon.tensor(name, "w").error(422, "invalid_model")
    assert daemon.get("/models/file.onnx/files/link").status in (404, 422)

    allowed = serve(served, "--allow-links-to", outside.parent)
    assert set(errors(allowed)) == {f"{name}.onnx" for name in locations}
    for name in ("file", "folder"):
        assert allowed.tensor(name, "w").ok() == W.tobytes()


def test_external_data_in_a_hugging_face_cache(serve, tmp_path):
    repo = tmp_path / "models--org--name"
    snapshot = repo / "snapshots/abc/onnx"
    snapshot.mkdir(parents=True)
    write_pieces(repo / "refs/main", [b"abc"])
    files = {
        "model.onnx": pb.model_of(far(location="model.onnx_data")),
        "model.onnx_data": W.tobytes(),
    }
    for blob, (name, content) in enumerate(files.items()):
        save(repo / f"blobs/{blob}", content)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    for root, model in [(tmp_path, "org/name/onnx/model.onnx"), (snapshot, "model.onnx")]:
        daemon = serve(root)
        assert list(daemon.models()) == [model]
        assert daemon.tensor(model, "w").ok() == W.tobytes()


def test_content_decides_what_is_a_model(serve, tmp_path):
    relu = [helper.make_node("Relu", ["w"], ["y"], name="first")]
    models = {
        "plain.pb": model_of([named("w")], relu, producer_name="pytorch", producer_version="2"),
        "no_nodes": model_of([named("w")]),
        "constant.bin": model_of([], [constant("w", value=named(""))]),
        "documented.dat": model_of([named("w")], relu, doc_string="Long.\n" * 500),
        "wide.model": model_of([named("w")], [helper.make_node("Sum", ["in" * 9] * 99, ["y"])]),
        "mislabelled.safetensors": model_of([named("w")], relu),
    }
    piece = pb.field(1, pb.field(1, "<unk>") + pb.fixed(2, bytes(4)) + pb.field(3, 2))
    strangers = {
        "tokenizer.model": piece * 100,
        "input_0.pb": named("x").SerializeToString(),
        "graph.pb": graph_of([named("w")], relu).SerializeToString(),
        "saved_model.pb": pb.field(1, 1) + pb.field(2, pb.field(1, pb.field(4, "serve")) * 99),
        "core.mlmodel": pb.field(1, 4) + pb.field(2, piece) + pb.field(500, piece),
        "other.pb": pb.field(1, 3) + pb.field(7, piece * 9),
        "orphan.onnx_data": np.arange(8, 999).tobytes(),
    }
    rng = np.random.default_rng(3)
    for i, start in enumerate([b"\x08", b"\x08\x07", b"\x08\x07\x3a", b"\x08\x07\x32"] * 100):
        strangers[f"random{i}"] = start + rng.bytes(700)
    for name, content in (models | strangers).items():
        save(tmp_path / name, content)
    daemon = serve(tmp_path)
    assert {id: m["format"] for id, m in daemon.models().items()} == dict.fromkeys(models, "onnx")
    assert not errors(daemon)


def test_a_file_cut_anywhere_says_truncated(serve, tmp_path):
    model = model_of([named("w"), named("v")], [constant("c", value_int=1)], producer_name="p")
    helper.set_model_props(model, {"key": "value"})
    whole = model.SerializeToString()
    for size in range(1, len(whole)):
        save(tmp_path / f"{size}.onnx", whole[:size])
    daemon = serve(tmp_path)
    found = errors(daemon)
    graph = model.graph.SerializeToString()
    graph_end = whole.index(graph) + len(graph)
    # Protobuf has no end mark, so a cut between two fields after the graph leaves a sound model.
    sound = [graph_end, graph_end + 2 + model.opset_import[0].ByteSize()]
    for size in range(1, len(whole)):
        if size in sound:
            assert daemon.tensor(f"{size}.onnx", "v").ok() == W.tobytes()
            continue
        message = found[f"{size}.onnx"]
        assert "truncated" in message and f" {size} bytes" in message
        if graph_end - len(graph) <= size < graph_end:
            assert f"needs {graph_end};" in message
    assert "may be truncated" in daemon.model(f"{graph_end}.onnx")["warnings"][0]


def nested(depth):
    graph = pb.field(5, RAW_W)
    for _ in range(depth):
        graph = pb.node("Loop", "y", "body", pb.field(6, graph))
    return pb.model(graph)


def test_bad_files_name_the_cause(serve, tmp_path):
    def of(data_type, dims, data=b"", name="w"):
        return pb.model_of(pb.tensor(name, data_type, dims, data))

    cases = [
        (nested(65), "limit of 64 levels of nesting"),
        (of(T.FLOAT, [1] * 65), "limit of 64 axes"),
        (of(T.FLOAT, [0], name="n" * 4097), "limit of 4096 bytes in a name"),
        (pb.model(pb.field(5, b"") * 1_000_001), "limit of 1000000 tensors"),
        (pb.model(pb.node("If", "y", "g", pb.field(11, b"") * 1_000_001)), "1000000 subgraphs"),
        (of(T.INT64, [2**32], pb.field(7, b"\1\2")), "do not fit its 2 bytes"),
        (of(T.INT64, [2**40, 2**40], pb.field(7, b"\1")), "do not fit"),
        (of(T.INT64, [1], pb.field(7, bytes(11))), "do not fit"),
        (of(T.FLOAT, [3], pb.field(4, bytes(4)) * 2), "do not fit its 8 bytes"),
        (of(T.FLOAT, [1], pb.field(5, 1)), "do not fit its 0 bytes"),
        (of(T.FLOAT, [3], pb.field(9, bytes(8))), "need 12 bytes, but it has 8"),
        (of(T.FLOAT, [-1], pb.field(9, bytes(4))), "shape overflows"),
        (of(T.FLOAT, [1], pb.external(offset=0)), "no location"),
        (of(T.FLOAT, [1], pb.external(location="a\0b")), "no location"),
        (of(T.FLOAT, [1], pb.external(location="a", offset=-4)), "not a number"),
        (of(T.FLOAT, [1], pb.external(location="a", offset=2**64 - 1)), "offset overflows"),
        (of(T.FLOAT, [1], pb.external(location="a", length=8)), "need 4 bytes, but it has 8"),
        (of(T.FLOAT, [1], pb.head(9, 500)), "overruns its message"),
        (of(T.FLOAT, [1], b"\x10" + b"\xff" * 11), "malformed"),
        (pb.model_of(RAW_W, RAW_W), "duplicate"),
        (pb.model(pb.node("Constant", "c", "value", pb.field(5, RAW_W) * 2)), "two values"),
        (pb.model_of(RAW_W)[:20] + bytes(5000), "malformed"),
        (b"Access denied, sorry.", "not an ONNX file"),
        (bytes(5000), "not an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]
    for number, (content, _) in enumerate(cases):
        save(tmp_path / f"{number}.onnx", content)
    save(tmp_path / "deep.onnx", nested(64))
    start = pb.tensor("w", T.INT64, [2**34], pb.head(7, 2**34))
    start = pb.head(5, len(start) + 2**34) + start
    write_pieces(tmp_path / "vast.onnx", [pb.head(7, len(start) + 2**34), start, 2**34])
    daemon = serve(tmp_path)
    found = errors(daemon)
    for number, (_, cause) in enumerate(cases):
        assert cause in found[f"{number}.onnx"], number
    assert f"limit of {64 << 30} bytes in a tensor" in found["vast.onnx"]
    assert daemon.tensor("deep", "w").ok() == W.tobytes()


@pytest.mark.parametrize("cache", ["512M", "1"])
def test_a_wrong_count_of_varints_is_refused_when_read(serve, tmp_path, cache):
    runs = {"fewer": b"\x81\x01\x81\x01", "more": b"\1\2\3\4", "malformed": b"\1\2\x80"}
    tensors = [pb.tensor(name, T.INT64, [3], pb.field(7, run)) for name, run in runs.items()]
    save(tmp_path / "m.onnx", pb.model_of(*tensors, RAW_W))
    daemon = serve(tmp_path, "--staging-cache", cache)
    for name in [*runs, *runs]:
        assert name in daemon.tensor("m", name).error(422, "invalid_model").split(": ", 1)[1]
    assert daemon.tensor("m", "w").ok() == W.tobytes()


@pytest.mark.parametrize("number", [9, 4, None], ids=["raw_data", "float_data", "external"])
def test_listing_and_one_row_read_under_a_hundredth_of_a_gibibyte(serve, tmp_path, number):
    count, rows, row = 256, 1024, np.arange(1024, dtype=np.float32).tobytes()
    size, data = rows * len(row), [(rows - 1) * len(row), row]
    pieces = []
    for i in range(count):
        place = pb.head(number, size) if number else pb.external(location="data", offset=i * size)
        head = pb.tensor(f"w{i}", T.FLOAT, [rows, 1024], place)
        pieces += [pb.head(5, len(head) + (size if number else 0)), head, *(data if number else [])]
    length = sum(piece if isinstance(piece, int) else len(piece) for piece in pieces)
    write_pieces(tmp_path / "m.onnx", [pb.field(1, 8), pb.head(7, length), *pieces])
    if not number:
        write_pieces(tmp_path / "data", data * count)

    daemon = serve(tmp_path)
    assert len(daemon.tensors("m")) == count and daemon.model("m")["bytes"] == 2**30
    daemon.get("/models/m/metadata").ok()
    listed = daemon.bytes_read()
    assert daemon.tensor("m", "w200", slice="-1").ok() == row
    assert listed < 2**30 / 100 and daemon.bytes_read() - listed < size / 100


def test_a_real_model_equals_onnx(serve, hub_file):
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = onnx.load(os.path.realpath(path), "protobuf").graph
    tensors = {t.name: t for t in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    assert len(tensors) > len(graph.initializer) > 100
    assert_serves(serve(path.parents[3]), "Xenova/all-MiniLM-L6-v2/onnx/model.onnx", tensors)


def test_codes_that_are_moved_before_they_are_dequantized_need_scales(serve, tmp_path):
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Transpose", ["rows"], ["turned"]),
        helper.make_node("DequantizeLinear", ["turned", "step"], ["real"]),
    ]
    arrays = {"table": np.ones((2, 2), np.uint8), "ids": np.ones(1, np.int32)}
    save(
        tmp_path / "m.onnx",
        model_of([numpy_helper.from_array(a, n) for n, a in arrays.items()], nodes),
    )
    daemon = serve(tmp_path)
    daemon.tensor("m", "table", dtype="f32").error(422, "needs_scales")
    assert daemon.tensor("m", "ids", dtype="i64").ok() == np.ones(1, np.int64).tobytes()
