"""Seeds for ONNX."""

import sys
from pathlib import Path

from support.files import write_pieces
from support.protobuf import external, field, fixed, model, model_of, node, tensor, varint

raw = tensor("w", 1, [2, 3], field(9, bytes(24)))
varints = field(7, b"".join(map(varint, [1, -1, 300] * 4)))
branch = field(5, raw) + node("Constant", "c", "value", field(5, tensor("", 7, [12], varints)))
literals = [
    ("value_float", fixed(2, bytes(4))),
    ("value_int", b""),
    ("value_ints", field(8, 1) + field(8, b"\x02\x83\x01")),
    ("value_floats", field(7, bytes(8)) + fixed(7, bytes(4))),
    ("value_strings", field(9, "a")),
    ("sparse_value", field(22, field(1, raw) + field(3, 9))),
]
function = field(1, "f") + field(7, field(2, "c") + field(4, "Constant") + field(5, field(5, raw)))
header = field(2, "producer") + field(5, 3) + field(6, "doc") + field(25, function)
header += field(14, field(1, "domain") + field(2, "value"))

seeds = {
    "typed": model_of(
        raw,
        tensor("d", 11, [3], field(10, bytes(16)) + fixed(10, bytes(8))),
        tensor("h", 10, [3], field(5, 7) + field(5, b"\x80\x78\x01")),
        tensor("i4", 22, [3], field(5, b"\x21\x03")),
        tensor("c", 14, [1], field(4, bytes(8))),
        tensor("s", 8, [1], field(6, "text")),
    ),
    "external": model_of(tensor("e", 2, [4], external(location="./a/b", offset=8, length=4))),
    "constants": model(b"".join(node("Constant", name, name, value) for name, value in literals)),
    "subgraphs": model(
        node("If", "y", "then_branch", field(6, branch))
        + node("Custom", "z", "bodies", field(11, branch) * 2)
        + field(1, field(1, "w") + field(4, "DequantizeLinear"))
        + field(2, "name")
        + field(15, field(1, raw) + field(3, 9))
    )
    + header,
}
for name, content in seeds.items():
    write_pieces(Path(sys.argv[1]) / "onnx" / name, [content])
