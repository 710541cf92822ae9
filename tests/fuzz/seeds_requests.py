"""Seeds for paths, queries, ranges and batches, and the models that they are about."""

import json
import sys
import time
from pathlib import Path

import numpy as np

from support import quantized
from support.files import Raw, write_pieces, write_safetensors

corpus = Path(sys.argv[1])
models = corpus / "models"
projection = "model.layers.0.self_attn.q_proj.weight"
layer = quantized.gptq((8, 64), group=32)
tensors = {
    f"l.{name}": Raw(quantized.TYPE_NAMES[array.dtype], array.shape, array.tobytes())
    for name, array in layer.tensors.items()
} | {
    "w": Raw("F32", (4, 6, 2), np.arange(48, dtype="f4").tobytes()),
    "ints": Raw("I16", (8,), bytes(range(16))),
    "nibbles": Raw("F4", (4, 6), bytes(range(12))),
    "scalar": Raw("BOOL", (), b"\1"),
    "empty": Raw("F16", (0, 3), b""),
    projection: Raw("BF16", (8, 8), bytes(range(128))),
}
write_safetensors(models / "llama/model.safetensors", tensors, {"key": "value"})
config = {"num_attention_heads": 4, "quantization_config": layer.settings}
write_pieces(models / "llama/config.json", [json.dumps(config).encode()])
for name in ["a", "a/tensors", "a/tensors/b", "a/info/export", "é %2F", "twin.fp16", "twin"]:
    write_safetensors(models / f"{name}.safetensors", {"w": tensors["ints"]})

entries = [
    {"name": "w", "as": "x\0é", "rows": [3, -1], "dtype": "f16", "expect_shape": [4, 6, 2]},
    {"name": "l.weight", "shard": "1/2", "axis": 1, "dtype": "compute", "expect_dtype": "I32"},
    {"name": "ints", "slice": "::2", "expect_elements": 8, "rows": None},
    {"name": "empty", "rows": []},
]
now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())  # or the signature is never looked at
credential = f"ci/{now[:8]}/us-east-1/s3/aws4_request"
signed = (
    f"\nAuthorization:AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders=host;x-amz-date, "
    f"Signature={'0' * 64}\nX-Amz-Date:{now}\nHost:localhost"
)
presigned = (
    f"X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential={credential}&X-Amz-Date={now}"
    f"&X-Amz-Expires=600&X-Amz-SignedHeaders=host&X-Amz-Signature={'0' * 64}"
)
seeds = {
    "request": [
        "GET /repos?list-type=2&prefix=llama/&delimiter=/&max-keys=1&continuation-token=c6c",
        "GET /repos/?marker=a/%3C&encoding-type=url&delimiter=-",
        "GET /repos?prefix=llama@bf16&start-after=%C3%A9",
        "GET /repos?location",
        "GET http://localhost:1/repos/llama@main/config.json\nRange:bytes=0-3",
        "HEAD /repos/llama/config.json\nIf-Unmodified-Since:Wed, 31 Jan 2024 00:00:00 GMT",
        "GET /" + signed,
        "PUT /other/a%40b?x-id=PutObject" + signed,
        "GET /repos/llama/config.json?" + presigned,
        "GET /hf/api/models?limit=1&search=a&cursor=a\nHost:localhost\nX-Forwarded-Prefix:/up",
    ],
    "tokens": [
        "# a\r\n0123456789abcdef name=ci models=llama/*,a/[a-z]?*\r\n0123456789abcdeg==",
        f"0123456789abcdef models=a@{'0' * 40}/*,*tensors* name=a@b",
    ],
    "path": [
        "llama/model.safetensors/tensors/w",
        "a/tensors/b/tensors/info/w",
        "a%2Ftensors/info/%00",
        "a/info/export/",
        "%C3%A9%20%252F/export",
        "twin/other",
    ],
    "query": [
        "tensors/w?slice=1:-1:2,...,0&dtype=f64&format=npy&device=cpu",
        "tensors/w?rows=3,0,-1&format=json&expect_shape=[4,6,2]&expect_dtype=f32",
        "tensors/nibbles?slice=:,1:4&dtype=bf16&format=safetensors",
        "tensors/l.weight?shard=1/4&axis=-1&dtype=compute",
        "tensors/ints?dtype=i64&slice=%2B9223372036854775807:",
        "tensors/scalar?slice=...&format=npy",
        "tensors/empty?shard=0/3&axis=1",
        "info/l.qweight?expect_elements=64",
        "tensors?match=*.[qs]*&limit=2&after=l.",
        "metadata?key=key",
        "files/config.json",
        "export?format=bpk&dtype=f32,i64&match=*",
        "export?shard=1/2&plan=llama&split=w:1&split=l.*:none&dtype=f16",
        "export?strip_prefix=l.&names=transformers&dtype=f32",
        "tensors/absent?strip_prefix=l.",
        "tensors/w?lora=llama&lora_scale=0.5&lora_revision=0",
        "tensors/l.weight?plane=codes&slice=:,0:4",
    ],
    "range": [
        "bytes=0-3, 9-, -5,,61-99",
        "BYTES=9223372036854775806-18446744073709551616",
        "bytes=" + "1-1," * 1024,
        "8-12",
        "-1",
        'W/"tag", "other", *',
    ],
    "batch": [json.dumps({"tensors": some}) for some in [entries, *([e] for e in entries), []]],
}
for target, texts in seeds.items():
    for number, text in enumerate(texts):
        write_pieces(corpus / target / str(number), [text.encode()])
