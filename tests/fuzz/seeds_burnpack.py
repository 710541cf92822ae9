"""Seeds for burnpack."""

import sys
from pathlib import Path

import numpy as np

from support.burnpack import Scheme, Stored, quantized, write_burnpack

corpus = Path(sys.argv[1]) / "burnpack"
plain = {
    "w": Stored("F32", (2, 3), bytes(range(24)), 2**63 + 1),
    "mask": Stored({"Bool": "U32"}, (3,), bytes(12)),
    "flag": Stored("Bool", (), b"\1"),
}
metadata = {"producer": "burn", "version": "0.20.0-pre.4", "more": [[-1, None, b"x"], {"a": 0.1}]}
scalars = {"step": {"UInt": 7}, "rate": {"Float": 0.5}, "on": {"Bool": True}}
write_burnpack(corpus / "aligned", plain, metadata=metadata, scalars=scalars)
write_burnpack(corpus / "unpadded", plain, 1)

schemes = [
    Scheme(),
    Scheme("Q4S", "Native", block=[2], burn="0.19"),
    Scheme("Q2F", scale="F16", block=[1, 3], burn="0.21"),
    Scheme("E2M1", "PackedNative", "UE4M3", [2, 4], two_levels=True),
    Scheme("E4M3", scale="UE8M0", block=[2, 2, 2]),
    Scheme("E5M2", "Native", "BF16"),
]
for number, scheme in enumerate(schemes):
    tensor, _ = quantized(np.random.default_rng(number), scheme, (2, 3, 6))
    write_burnpack(corpus / f"qfloat{number}", {"q": tensor}, 1)
