"""Seeds for PyTorch checkpoints, npy and npz."""

import argparse
import collections
import io
import sys
import zipfile
from pathlib import Path

import numpy as np

from support import checkpoints as c
from support.checkpoints import Call, Global, Storage, tensor
from support.files import write_pieces

corpus = Path(sys.argv[1])
storage, data = Storage("0", 6), bytes(range(24))
weight = tensor(storage, (2, 3), (1, 2))
plain = weight.arguments
v3 = (Storage("0", 24, "Untyped"), 0, (2, 3), (3, 1), False, None)
cycle: list[object] = [weight]
cycle.append(cycle)
roots = {
    "bare": weight,
    "nested": collections.OrderedDict(a={"b": weight, 1: (storage, cycle)}, **{"a.b": weight}),
    "module": Call(
        "m.Net",
        state={
            "_parameters": {"w": Call("torch._utils._rebuild_parameter", (weight, True, None))},
            "_modules": Call("collections.OrderedDict", ([["x", weight]],)),
        },
    ),
    "kinds": [
        Call("torch._utils._rebuild_tensor_v3", (*v3, Global("torch.float4_e2m1fn_x2"))),
        Call("torch._utils._rebuild_sparse_tensor", (None, (weight, weight, (2, 2)))),
        Call("torch._utils._rebuild_meta_tensor_no_storage", (Global("torch.int8"), (2,), (1,))),
        Call("torch._tensor._rebuild_from_type_v2", (Global(weight.function), None, plain, {})),
        tensor(Storage("0", 6, view=("v", 1, 2)), (9, 2), (0, 1), 0, {"neg": False}),
    ],
    "quantized": [
        Call("torch._utils._rebuild_qtensor", (Storage("0", 24, "QInt8"), 0, (2, 3), (1, 2), how))
        for how in [
            (Global("torch.per_tensor_affine"), 0.5, 3),
            (Global("torch.per_channel_affine"), *[tensor(storage, (3,), (1,))] * 2, 1),
        ]
    ],
    "metadata": {
        "w": weight,
        "args": argparse.Namespace(lr=0.5, big=-(2**70), tags={"é"}, raw=b"\xff", on=True),
        "numpy": [np.float32(0.5), np.int64(-3), np.ones(2)],
    },
}
for number, (name, root) in enumerate(roots.items()):
    protocol = 1 + number % 5
    legacy = [c.legacy_header(root, ["0"], protocol), c.legacy_storage(6, data)]
    write_pieces(corpus / "pytorch" / f"legacy-{name}", legacy)
    c.write_checkpoint(corpus / "pytorch" / name, root, {"0": data})
script = {"a/data.pkl": c.pickled(weight), "a/constants.pkl": c.pickled((weight,))}
script |= {"a/data/0": data, "a/constants/0": data, "a/byteorder": b"big"}
c.write_zip(corpus / "pytorch" / "deflated", script, zipfile.ZIP_DEFLATED)

arrays = {
    "plain": np.arange(6, dtype="<f4"),
    "fortran": np.asfortranarray(np.arange(24, dtype=">i2").reshape(2, 3, 4)),
    "scalar": np.array(1j, ">c16"),
    "fields": np.zeros(2, [("a'", "u1"), ("b", "f2", (2,))]),
}
members = {}
for number, (name, array) in enumerate(arrays.items()):
    out = io.BytesIO()
    np.lib.format.write_array(out, array, (1 + number % 3, 0))
    members[f"{name}.npy"] = out.getvalue()
    write_pieces(corpus / "npy" / name, [out.getvalue()])
c.write_zip(corpus / "npz" / "stored", members)
c.write_zip(corpus / "npz" / "deflated", members, zipfile.ZIP_DEFLATED)
zipfile.ZIP64_LIMIT = 0  # so that small files have every zip64 record
c.write_zip(corpus / "npz" / "zip64", {"a.npy": members["plain.npy"], "b": b""})
