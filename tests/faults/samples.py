"""A small directory for each importer and layout, which takes it down its rarer paths too."""

import argparse
import collections
import hashlib
import io
import json
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from support import burnpack, checkpoints, distributed, files, protobuf, quantized
from support.checkpoints import Call, Storage
from support.containers import raw
from support.files import Raw, write_gguf, write_pieces, write_safetensors

VALUES = np.arange(24, dtype="f4").reshape(4, 6)
W, DATA = raw(VALUES), VALUES.tobytes()
LONG = "a value that outgrows every buffer " * 120


class Sample(NamedTuple):
    """A model, and the tensor of it that is hardest to read."""

    model: str
    tensor: str = "w"
    values: NDArray[Any] = VALUES


def safetensors(root: Path) -> Sample:
    lora = {f"model.layers.0.self_attn.q_proj.lora_{x}.weight": W for x in "AB"}
    write_safetensors(root / "m.safetensors", {"w": W} | lora, {"note": LONG, "é": "\U0001f600"})
    return Sample("m.safetensors")


def shard_index(root: Path) -> Sample:
    places = {"w": "one.safetensors", "x": "sub/two.safetensors"}
    for name, file in places.items():
        write_safetensors(root / file, {name: W}, {name: "its own"})
    index = {"metadata": {"note": LONG}, "weight_map": places}
    (root / "model.safetensors.index.json").write_text(json.dumps(index))
    return Sample("model.safetensors.index.json")


def distcp(root: Path) -> Sample:
    pieces = distributed.grid("w", [0, 4], [0, 2, 6]) + distributed.grid("x", [0, 4], [0, 6])
    distributed.write_distcp(root, {"w": VALUES, "x": VALUES}, pieces)
    return Sample(".metadata")


def rank_safetensors(root: Path) -> Sample:
    pieces = distributed.grid("w", [0, 4], [0, 2, 6])
    distributed.write_rank_safetensors(root, {"w": VALUES}, pieces)
    return Sample(distributed.rank_file(0))


def gguf(root: Path) -> Sample:
    keys: dict[str, tuple[int, Any]] = {
        "general.architecture": (files.STRING, "llama"),
        "tokens": (files.ARRAY, (files.STRING, [LONG[:40]] * 100)),
        "nested": (files.ARRAY, (files.ARRAY, [(files.I16, [-1, 2]), (files.F64, [0.5])])),
    }
    blocks = {"q": Raw("Q4_K", (1, 256), bytes(144))}
    write_gguf(root / "m.gguf", {"w": W} | blocks, keys)
    return Sample("m.gguf")


def burn(root: Path) -> Sample:
    scheme = burnpack.Scheme("Q4S", block=[2])
    packed, values = burnpack.quantized(np.random.default_rng(0), scheme, (4, 8))
    tensors = {"plain": burnpack.Stored("F32", VALUES.shape, DATA, 7), "w": packed}
    metadata = {"producer": "burn", "note": LONG}
    burnpack.write_burnpack(root / "m.bpk", tensors, metadata=metadata, scalars={"n": {"UInt": 7}})
    return Sample("m.bpk", "w", values)


def onnx(root: Path) -> Sample:
    field, tensor = protobuf.field, protobuf.tensor
    varints = field(7, b"".join(protobuf.varint(int(n)) for n in VALUES.flat))
    branch = field(5, tensor("inner", 1, VALUES.shape, field(9, DATA)))
    graph = (
        field(5, tensor("w", 7, VALUES.shape, varints))
        + field(5, tensor("e", 1, VALUES.shape, protobuf.external(location="m.data")))
        + protobuf.node("Constant", "c", "value_ints", field(8, 1) + field(8, 300))
        + protobuf.node("If", "y", "then_branch", field(6, branch))
    )
    header = field(2, "producer") + field(6, LONG) + field(14, field(1, "key") + field(2, "value"))
    write_pieces(root / "m.data", [DATA])
    write_pieces(root / "m.onnx", [protobuf.model(graph), header])
    return Sample("m.onnx")


def _checkpoint() -> object:
    transposed = checkpoints.tensor(Storage("0", 24), (6, 4), (1, 6))
    return collections.OrderedDict(
        args=argparse.Namespace(note=LONG, lr=0.5, tags={"é"}),
        net=Call("m.Net", state={"_parameters": {"p": transposed}}),
        w=transposed,
    )


def pytorch(root: Path) -> Sample:
    checkpoints.write_checkpoint(root / "m.pt", _checkpoint(), {"0": DATA}, zipfile.ZIP_DEFLATED)
    return Sample("m.pt", "w", VALUES.T)


def pytorch_legacy(root: Path) -> Sample:
    header = checkpoints.legacy_header(_checkpoint(), ["0"])
    write_pieces(root / "m.pt", [header, checkpoints.legacy_storage(24, DATA)])
    return Sample("m.pt", "w", VALUES.T)


def npy(root: Path) -> Sample:
    np.save(root / "w.npy", np.asfortranarray(VALUES.astype(">f4")))
    return Sample("w.npy")


def npz(root: Path) -> Sample:
    """Under a name that says nothing, so that only its content can."""
    archive = io.BytesIO()
    np.savez_compressed(archive, w=VALUES, noise=np.random.default_rng(0).random(600))
    write_pieces(root / "arrays", [archive.getvalue()])
    return Sample("arrays")


def ollama(root: Path) -> Sample:
    blob = write_gguf(root / "blobs/new", {"w": W})
    digest = hashlib.sha256(blob.read_bytes()).hexdigest()
    blob.rename(blob.with_name(f"sha256-{digest}"))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest = json.dumps({"note": LONG, "layers": [layer]}).encode()
    write_pieces(root / "manifests/registry.ollama.ai/library/m/latest", [manifest])
    return Sample("m:latest")


def hub_cache(root: Path) -> Sample:
    repo = root / "models--org--m"
    write_safetensors(repo / "blobs/b", {"w": W})
    write_pieces(repo / "refs/main", [b"c0ffee"])
    (repo / "snapshots/c0ffee").mkdir(parents=True)
    (repo / "snapshots/c0ffee/model.safetensors").symlink_to("../../blobs/b")
    return Sample("org/m/model.safetensors")


def plugin(root: Path) -> Sample:
    """For docs/example-plugin."""
    settings = struct.pack("<11I", 2, 1500, 8, 1, 1, 448, 8, 1, 1, 4, 0)
    filters = struct.pack("<2I", *VALUES.shape) + DATA
    words = struct.pack("<2I", 1, len(LONG)) + LONG.encode()
    write_pieces(root / "ggml-tiny", [b"lmgg", settings, filters, words])
    return Sample("ggml-tiny", "mel_filters")


def _layer(layer: quantized.Layer) -> Callable[[Path], Sample]:
    def write(root: Path) -> Sample:
        layer.write(root)
        return Sample("model.safetensors", f"l.{layer.name}", layer.values)

    return write


SAMPLES: dict[str, Callable[[Path], Sample]] = {
    write.__name__: write
    for write in (
        safetensors,
        shard_index,
        distcp,
        rank_safetensors,
        gguf,
        burn,
        onnx,
        pytorch,
        pytorch_legacy,
        npy,
        npz,
    )
    + (ollama, hub_cache, plugin)
} | {
    "gptq": _layer(quantized.gptq((8, 64), group=32, shuffled=True)),
    "bitsandbytes": _layer(quantized.bitsandbytes_4bit((8, 64), "nf4", nested=True)),
    "comfyui": _layer(quantized.comfy_fp8((8, 64), in_metadata=True)),
}
