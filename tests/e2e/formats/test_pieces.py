"""A piece is never served as the whole, and a sound file is never called corrupt."""

import gzip
import io
import itertools
import json
import re
import tarfile

import numpy as np
import pytest
from safetensors.numpy import save

from support.files import Raw, write_gguf, write_pieces, write_safetensors

ONE = {"w": Raw("F32", (4,), bytes(16))}


def refusal(daemon, model):
    message = daemon.get(f"/models/{model}/export").error(422, "invalid_model")
    assert not re.search("corrupt|truncated|download it again", message)
    return message


def test_concatenated_files_are_refused(serve, torch, tmp_path):
    def saved(writer, value):
        writer(out := io.BytesIO(), value)
        return out.getvalue()

    def legacy(out, value):
        torch.save(torch.tensor(value), out, _use_new_zipfile_serialization=False)

    writers = {
        "zip.pt": lambda out, value: torch.save(torch.tensor(value), out),
        "legacy.pt": legacy,
        "m.npz": lambda out, value: np.savez(out, w=value),
        "m.safetensors": lambda out, value: out.write(save({"w": value})),
        "m.gguf": lambda out, value: out.write(write_gguf(tmp_path / ".g", ONE).read_bytes()),
    }
    for name, writer in writers.items():
        write_pieces(tmp_path / f"one/{name}", [saved(writer, np.ones(4))])
        for size in [4, 400]:
            pieces = [saved(writer, np.ones(4)), saved(writer, np.zeros(size))]
            write_pieces(tmp_path / f"{size}/{name}", pieces)
        for other in writers.keys() - {name}:
            pieces = [saved(writers[each], np.ones(40)) for each in (name, other)]
            write_pieces(tmp_path / f"{other}/{name}", pieces)
    daemon = serve(tmp_path)
    for name, other in itertools.permutations(writers, 2):
        assert "concatenated" in refusal(daemon, f"{other}/{name}"), (name, other)
    for name in writers:
        daemon.get(f"/models/one/{name}/export").ok()
        assert all("concatenated" in refusal(daemon, f"{size}/{name}") for size in [4, 400])


def test_a_model_that_lacks_what_its_index_names_is_refused(serve, tmp_path):
    write_safetensors(tmp_path / "m/a.safetensors", ONE)
    index = {"weight_map": {"w": "a.safetensors", "lost": "a.safetensors"}}
    (tmp_path / "m/model.safetensors.index.json").write_text(json.dumps(index))
    daemon = serve(tmp_path)
    assert "'lost'" in refusal(daemon, "m")
    daemon.get("/hf/m/resolve/main/a.safetensors").error(422, "invalid_model")


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("index", ["", '{"weight_map": {"w": "layers-0.safe'])
def test_no_shard_stands_in_for_an_index_that_cannot_be_read(serve, tmp_path, shards, index):
    for number in range(shards):
        write_safetensors(tmp_path / f"m/layers-{number}.safetensors", ONE)
    write_safetensors(tmp_path / "whole/model.safetensors", ONE)
    for folder in ["m", "whole"]:
        (tmp_path / folder / "model.safetensors.index.json").write_text(index)
    daemon = serve(tmp_path)
    for path in ["/models/m/export", "/hf/api/models/m"]:
        assert "model.safetensors.index.json" in daemon.get(path).error(422, "invalid_model")
    daemon.get("/models/whole/export").ok()


@pytest.mark.parametrize(
    "name", ["m.gguf.part1of3", "m-part1of3.gguf", "m.gguf-split-a", "m.gguf.001", "m.gguf.aa"]
)
def test_the_first_piece_of_a_split_file_says_to_join_them(serve, tmp_path, name):
    whole = write_gguf(tmp_path / ".whole", {"w": Raw("F32", (4096,), 16384)}).read_bytes()
    (tmp_path / name).write_bytes(whole[:6000])
    (tmp_path / "cut.gguf").write_bytes(whole[:6000])
    daemon = serve(tmp_path)
    assert "join the pieces" in refusal(daemon, name)
    assert "truncated" in daemon.models()["cut.gguf"]["error"]["message"]


def test_a_model_in_an_archive_is_listed_with_the_cure(serve, tmp_path):
    plain = write_safetensors(tmp_path / "m/best.safetensors", ONE)
    for name, mode in [("asr.nemo", "w"), ("old.nemo", "w:gz"), ("model.tar.gz", "w:gz")]:
        with tarfile.open(tmp_path / "m" / name, mode) as archive:
            archive.add(plain, "weights")
    for name in ["a.safetensors.gz", "renamed/b.safetensors", "data.tar.gz", "rows.npy.gz"]:
        write_pieces(tmp_path / name, [gzip.compress(plain.read_bytes())])
    daemon = serve(tmp_path)
    broken = [id for id, model in daemon.models().items() if model["status"] != "ok"]
    assert len(broken) == 5 and all("unpack it" in refusal(daemon, id) for id in broken)
    daemon.tensor("m", "w").ok()


@pytest.mark.parametrize(
    ("dtype", "elements", "size", "names"),
    [
        ("Q2_0", 128, 34, "ab"),
        ("Q2_0", 128, 34, "b"),
        ("Q4_0", 32, 20, "ab"),
        ("Q8_0", 32, 33, "a"),
        ("Q4_0", 32, 20, "b"),
    ],
)
def test_a_block_type_of_another_size_is_not_decoded(serve, tmp_path, dtype, elements, size, names):
    foreign = Raw(dtype, (16, 512), 16 * 512 // elements * size)
    tensors = {"a": foreign, "norm": ONE["w"], "b": foreign}
    write_gguf(tmp_path / "m.gguf", {k: t for k, t in tensors.items() if k in [*names, "norm"]})
    daemon = serve(tmp_path)
    assert dtype in daemon.model("m")["warnings"][0]
    assert daemon.tensor("m", "norm").ok() == bytes(16)
    for name in names:
        assert dtype in daemon.tensor("m", name, dtype="f32").error(422, "unsupported_dtype")
