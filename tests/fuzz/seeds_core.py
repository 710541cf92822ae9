"""Seeds for safetensors, GGUF, shard indexes, Ollama manifests and plain JSON."""

import json
import sys
from pathlib import Path

from support import files
from support.files import Raw, write_gguf, write_pieces, write_safetensors

corpus = Path(sys.argv[1])
plain = {"a.weight": Raw("F32", (2, 3), bytes(24)), "é": Raw("BF16", (), bytes(2))}
small = {"a": Raw("F4", (2, 3), bytes(3)), "b": Raw("F8_E4M3", (0, 1), b"")}
metadata = {"text": "\U0001f600\n", "list": [1, -2, 0.5, None, True, {"k": []}] * 12}
write_safetensors(corpus / "safetensors" / "plain", plain, metadata)
write_safetensors(corpus / "safetensors" / "small", small)

keys = {
    "general.name": (files.STRING, "seed"),
    "tokens": (files.ARRAY, (files.STRING, ["a", "bc"])),
    "nested": (files.ARRAY, (files.ARRAY, [(files.I16, [-1] * 70), (files.F64, [0.5])])),
    "split.count": (files.U16, 1),
}
blocks = {"q": Raw("Q4_K", (1, 256), bytes(144)), "odd": Raw(200, (3,), bytes(5))}
for version, order in [(1, "<"), (2, "<"), (3, ">")]:
    write_gguf(corpus / "gguf" / f"v{version}", plain | blocks, keys, 8, version, order)

index = {"metadata": {"total_size": 1}, "weight_map": {"a": "one.bin", "b": "./sub/two.bin"}}
write_pieces(corpus / "shard_index" / "index", [json.dumps(index).encode("utf-8-sig")])
layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:" + "a" * 64}
write_pieces(corpus / "ollama_manifest" / "manifest", [json.dumps({"layers": [layer]}).encode()])

numbers = [2**63 - 1, -(2**63), 10**30, -0.0, 1e308, float("nan"), float("-inf")]
for name, value in {"metadata": metadata, "index": index, "numbers": numbers}.items():
    write_pieces(corpus / "json" / name, [json.dumps(value, indent=1).encode()])
