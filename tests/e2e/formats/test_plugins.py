"""Plugins, built outside the tree against the installed header."""

import json
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.daemon import BINARY, BUILD, ROOT, tensord
from support.files import Raw, write_pieces, write_safetensors

EXAMPLE = ROOT / "docs" / "example-plugin"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(
        ["cmake", "--install", BUILD, "--prefix", prefix], check=True, capture_output=True
    )
    return prefix


def compile_plugin(prefix, source, library):
    flags = ["-std=c11", "-shared", "-fPIC", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
    command = ["cc", *flags, f"-I{prefix}/include", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def test_the_example_serves_whisper_models_and_loads_on_demand(serve, tmp_path, prefix):
    plugins, models = tmp_path / "plugins", tmp_path / "models"
    shutil.copytree(EXAMPLE, plugins)
    compile_plugin(prefix, (plugins / "whisper.c").read_text(), plugins / "whisper.so")
    write_safetensors(models / "other.safetensors", {"w": Raw("U8", (1,), b"x")})
    daemon = serve(models, "--plugin-dir", plugins, binary=prefix / "bin" / "tensord")

    def loaded():
        daemon.rescan()
        [plugin] = daemon.get("/info").json()["plugins"]
        assert (plugin["format"], plugin["error"]) == ("whisper", None)
        assert plugin["loaded"] == (
            "whisper.so" in Path(f"/proc/{daemon.process.pid}/maps").read_text()
        )
        return plugin["loaded"]

    assert not loaded()
    filters, weight = (
        np.arange(6, dtype="f4").reshape(2, 3),
        np.arange(24, dtype="f2").reshape(3, 8),
    )
    codes = np.arange(-16, 16, dtype="i1")
    whole = b"".join(
        [
            b"lmgg" + struct.pack("<11I", 2, 1500, 8, 1, 1, 448, 8, 1, 1, 2, 2007),
            struct.pack("<2I", 2, 3)
            + filters.tobytes()
            + struct.pack("<II1sI2s", 2, 1, b"a", 2, b"bc"),
            struct.pack("<5I6s", 2, 6, 1, 8, 3, b"weight") + weight.tobytes(),
            struct.pack("<4I6se", 1, 6, 8, 32, b"blocks", 0.5) + codes.tobytes(),
        ]
    )
    write_pieces(models / "ggml-tiny.bin", [whole])
    write_pieces(models / "cut.bin", [whole[:-1]])
    assert loaded()
    assert daemon.model("ggml-tiny")["format"] == "whisper"
    assert daemon.tensor("ggml-tiny", "mel_filters").ok() == filters.tobytes()
    assert daemon.tensor("ggml-tiny", "weight", slice=":,1").ok() == weight[:, 1].tobytes()
    assert daemon.tensor("ggml-tiny", "blocks", dtype="f64").ok() == (codes / 2).tobytes()
    assert daemon.get("/models/ggml-tiny/metadata", key="n_audio_ctx").json() == 1500
    assert "truncated" in daemon.model("cut")["error"]["message"]
    assert "whisper" in tensord("inspect", models / "ggml-tiny.bin", "--plugin-dir", plugins).stdout


TEMPLATE = """
#include <tensord_plugin.h>
td_status not_in_tensord(void);
static td_status table(td_builder *out, td_cursor *in, td_error *err)
{{
    uint64_t shape[] = {{td_cursor_size(in)}};
    td_tensor_spec t = {{.struct_size = sizeof t, .name = "w", .name_length = 1, .dtype = "U8",
                         .rank = 1, .shape = shape, .bytes = shape[0]}};
    {body};
    return td_builder_add(out, &t, err);
}}
const td_importer {symbol} = {{.abi = {abi}, .struct_size = {size}, .read_table = table,
                              .read_metadata = {metadata}}};
"""
SOUND = {"body": "", "symbol": "td_plugin", "abi": 1, "size": "sizeof(td_importer)", "metadata": 0}
FAULTS = {
    "abi": ({"abi": 2}, "ABI 2"),
    "symbol": ({"symbol": "other"}, "td_plugin"),
    "function": ({"body": "TD_TRY(not_in_tensord())"}, "not_in_tensord"),
    "size": ({"size": 8}, "read_table"),
    "extent": ({"body": "t.offset = 1"}, "truncated"),
    "length": ({"body": 't.dtype = "F32"'}, "need 16 bytes"),
    "twice": ({"body": "TD_TRY(td_builder_add(out, &t, err))"}, "duplicate"),
    "no_shape": ({"body": "t.shape = 0"}, "cannot be"),
    "no_stream": ({"body": "t.flags = TD_TENSOR_STAGED"}, "cannot be"),
    "spec_size": ({"body": "t.struct_size = 4"}, "struct_size"),
    "escape": ({"body": 't.file = "../x"'}, "not below"),
    "ignored": ({"body": "t.rank = 99; if (td_builder_add(out, &t, err)) return TD_OK"}, "limit"),
    "memory": ({"body": 'if (in) return td_fail(err, TD_NO_MEMORY, "no room")'}, "no room"),
    "silent": ({"body": "if (in) return -7"}, "no reason"),
}


def test_faulty_plugins_yield_error_entries(serve, tmp_path, prefix):
    plugins, models = tmp_path / "plugins", tmp_path / "models"

    def manifest(name, **fields):
        fields = {
            "abi": 1,
            "format": name,
            "library": f"{name}.so",
            "extensions": [f".{name}"],
        } | fields
        write_pieces(plugins / f"{name}.json", [json.dumps(fields).encode("utf-8-sig")])
        write_pieces(models / f"m.{name}", [b"abcd"])

    # An older plugin's struct ends early, and what lies after it must not be called.
    older = {"size": "offsetof(td_importer, read_metadata)", "metadata": "(void *)1"}
    for name, changes in {"older": older, **{n: fault[0] for n, fault in FAULTS.items()}}.items():
        manifest(name)
        compile_plugin(prefix, TEMPLATE.format(**SOUND | changes), plugins / f"{name}.so")
    manifest("absent")
    manifest("future", abi=7)
    manifest("unusable", signatures=[{"hex": "xy"}])
    write_pieces(plugins / "torn.json", [b'{"abi": '])

    daemon = serve(models, "--plugin-dir", plugins)
    listed = daemon.models()
    causes = {name: fault[1] for name, fault in FAULTS.items()} | {
        "absent": "absent.so",
        "future": "ABI 7",
    }
    for name, cause in causes.items():
        assert cause in listed.pop(f"m.{name}")["error"]["message"]
    assert list(listed) == ["m.older"]
    assert daemon.tensor("m.older", "w").ok() == b"abcd"
    assert daemon.get("/models/m.older/metadata").json()["raw"] == {}
    states = {p["manifest"]: p for p in daemon.get("/info").json()["plugins"]}
    for name in ["abi", "symbol", "absent", "future", "unusable", "torn"]:
        assert states[f"{name}.json"]["error"] and not states[f"{name}.json"]["loaded"]


def test_the_program_exports_the_header_and_no_more(prefix):
    header = (prefix / "include" / "tensord_plugin.h").read_text()
    declared = set(re.findall(r"^TD_API[^;]*?\b(td_\w+)\(", header, re.MULTILINE))
    symbols = subprocess.run(["nm", "-D", "--defined-only", BINARY], capture_output=True, text=True)
    assert set(re.findall(r" T (td_\w+)", symbols.stdout)) == declared and "td_fail" in declared
