"""Distributed checkpoints: one model of whole tensors, or an error that names what is wrong."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from support.daemon import tensord, wait_until
from support.distributed import grid, rank_file, write_distcp, write_rank_safetensors

MIB = 1 << 20
WRITERS = [write_distcp, write_rank_safetensors]
W = {"w": np.arange(48, dtype=np.float32).reshape(6, 8)}
THIRDS = grid("w", [0, 2, 4, 6], [0, 8])


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(1).integers(0, 2000, shape).astype(dtype)


def refusal(daemon, model):
    return daemon.get(f"/models/{model}/export").error(422, "invalid_model")


def flattened(torch, value, name=""):
    if isinstance(value, torch.Tensor):
        yield name[1:], value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(torch, item, f"{name}.{key}")


def assert_exports(torch, daemon, model, wanted):
    from safetensors.torch import load as load_torch

    got = load_torch(daemon.get(f"/models/{model}/export").ok())
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda text: f"{model}: {text}")


# ---- Saved by torch


@pytest.mark.slow
def test_what_two_gloo_ranks_save_equals_what_torch_loads(serve, torch, tmp_path):
    script = Path(__file__).with_name("gloo_rank.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen([sys.executable, script, r, tmp_path], env=env) for r in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    wanted = dict(flattened(torch, torch.load(tmp_path / ".loaded.pt")))
    assert len(wanted) == 15

    daemon = serve(tmp_path)
    folders = ["default", "threads", "file_each", "as_safetensors", "by_rank", "hugging_face"]
    assert len(daemon.models()) == len(folders)
    for folder in folders:
        assert_exports(torch, daemon, folder, wanted)
        got = daemon.tensor(folder, "transposed", slice="1:,2:5").ok()
        assert got == wanted["transposed"][1:, 2:5].numpy().tobytes()
    assert tensord("check", tmp_path).returncode == 0

    (tmp_path / "by_rank/__1.metadata").unlink()
    daemon.rescan()
    assert "no __1.metadata" in refusal(daemon, "by_rank")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_one_process_saves(serve, torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"w": torch.rand(4, 2)}
    for writer in [
        dcp.FileSystemWriter(tmp_path / "native"),
        dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")),
        dcp.HuggingFaceStorageWriter(str(tmp_path / "one_rank"), save_distributed=True),
    ]:
        dcp.save(state, storage_writer=writer, no_dist=True)
    odd = state | {"odd": torch.zeros(2, dtype=torch.complex32)}
    dcp.save(odd, checkpoint_id=tmp_path / "odd", no_dist=True)

    daemon = serve(tmp_path)
    assert_exports(torch, daemon, "native", state)
    assert_exports(torch, daemon, "whole", state)
    offset = daemon.tensors("native")["w"]["offset"]
    stored = (tmp_path / "native/__0_0.distcp").read_bytes()
    assert stored[offset : offset + 32] == daemon.tensor("odd", "w").ok()
    assert "torch.complex32" in daemon.tensor("odd", "odd").error(422, "unsupported_dtype")
    assert "only one rank" in refusal(daemon, "one_rank")


# ---- Layouts

UNEVEN_ROWS = grid("w", [0, 7], [0, 5, 30]) + [
    (name, rank + 2, box) for name, rank, box in grid("w", [7, 20], [0, 11, 12, 30])
]
LAYOUTS = {
    "vector": ((50,), grid("w", [0, 1, 20, 50, 50])),
    "rows": ((20, 30), grid("w", [0, 7, 14, 20], [0, 30])),
    "columns": ((20, 30), grid("w", [0, 20], range(31))),
    "both": ((20, 30), grid("w", [0, 3, 20], [0, 4, 8, 9, 17, 29, 30])),
    "bricks": ((20, 30), UNEVEN_ROWS),
    "layers": ((3, 20, 30), grid("w", [0, 1, 3], [0, 9, 20], [0, 5, 10, 30])),
    "middle": ((4, 12, 3), grid("w", [0, 4], range(0, 13, 2), [0, 3])),
    "long_runs": ((12, 50000), grid("w", [0, 12], range(0, 50001, 10000))),
    "tall": ((9000, 96), grid("w", [0, 4000, 9000], range(0, 97, 16))),
}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_selection_equals_numpy(serve, tmp_path, layout, write):
    shape, pieces = LAYOUTS[layout]
    whole = noise(*shape)
    daemon = serve(write(tmp_path / "m", {"w": whole}, pieces))
    assert daemon.tensor("m", "w").ok() == whole.tobytes()
    assert daemon.get("/models/m/stats/w").json()["mean"] == pytest.approx(whole.mean(dtype=float))

    rng = np.random.default_rng(2)
    for _ in range(40):
        ends = [sorted(rng.integers(0, n + 1, 2)) if rng.random() < 0.7 else (0, n) for n in shape]
        box = tuple(slice(a, b, rng.choice([1, 1, 1, 2, 7])) for a, b in ends)
        text = ",".join(f"{s.start}:{s.stop}:{s.step}" for s in box)
        assert daemon.tensor("m", "w", slice=text).ok() == whole[box].tobytes(), text
        got = daemon.tensor("m", "w", slice=text, dtype="f64").ok()
        assert got == whole[box].astype(float).tobytes(), text
        rows = rng.integers(0, shape[0], 5)
        assert daemon.tensor("m", "w", rows=",".join(map(str, rows))).ok() == whole[rows].tobytes()
        first, last = sorted(rng.integers(0, whole.nbytes, 2))
        got = daemon.tensor("m", "w", range=f"{first}-{last}").ok()
        assert got == whole.tobytes()[first : last + 1]
    got = daemon.tensor("m", "w", shard=f"1/{shape[-1]}", axis=len(shape) - 1).ok()
    assert got == whole[..., 1].tobytes()


@pytest.mark.parametrize("write", WRITERS)
def test_convert_gives_a_model_that_is_whole(tmp_path, write):
    tensors = W | {"step": np.array(7)}
    replicas = [("w", 3, THIRDS[0][2]), ("step", 0, ()), ("step", 1, ())]
    folder = write(tmp_path / "m", tensors, THIRDS + replicas)
    one_file = next(path for path in folder.iterdir() if path.name[0] != ".")
    for source in [folder, one_file]:
        assert tensord("convert", source, tmp_path / "out.safetensors", "--force").returncode == 0
        np.testing.assert_equal(load((tmp_path / "out.safetensors").read_bytes()), tensors)
    assert tensord("check", tmp_path / "out.safetensors").returncode == 0


@pytest.mark.parametrize("write", WRITERS)
def test_the_hub_offers_the_files_as_they_are_stored(serve, tmp_path, write):
    (write(tmp_path / "m", W, THIRDS) / "config.json").write_text("{}")
    daemon = serve(tmp_path)
    listed = {file["rfilename"] for file in daemon.get("/hf/api/models/m").json()["siblings"]}
    assert listed == set(os.listdir(tmp_path / "m"))
    for name in listed:
        got = daemon.get(f"/hf/m/resolve/main/{name}").ok()
        assert got == (tmp_path / "m" / name).read_bytes()
    assert daemon.get("/hf/api/models/m/revision/f16").status == 404


def test_the_folder_names_consolidated_weights_first(serve, tmp_path):
    for folder, other in [("both", "model.safetensors"), ("run", "rng.safetensors")]:
        save_file({"other": np.ones(1)}, write_distcp(tmp_path / folder, W, THIRDS) / other)
    (tmp_path / "run/__9_0.distcp").write_bytes(b"left by an earlier save")
    (tmp_path / "editor/.metadata").mkdir(parents=True)
    save_file(W, tmp_path / "editor/.metadata/hidden.safetensors")
    (tmp_path / ".metadata").write_text("another program's")
    daemon = serve(tmp_path)
    assert len(daemon.models()) == 4
    assert daemon.model("both")["id"] == "both/model.safetensors"
    assert daemon.model("run")["id"] == "run/.metadata"
    assert daemon.tensor("both/.metadata", "w").ok() == W["w"].tobytes()


# ---- Refusals


def boxes(*corners):
    return [("w", r, (slice(a, b), slice(c, d))) for r, (a, b, c, d) in enumerate(corners)]


@pytest.mark.parametrize("write", WRITERS)
def test_pieces_must_fill_the_tensor_once(serve, tmp_path, write):
    cases = {
        "gap at [2,0]": boxes((0, 2, 0, 8), (4, 6, 0, 8)),
        "gap at [0,0]": boxes((1, 2, 0, 8), (2, 6, 0, 8)),
        "gap at [3,4]": boxes((0, 3, 0, 4), (0, 3, 4, 8), (3, 6, 0, 4)),
        "overlap in part": boxes((0, 4, 0, 8), (3, 6, 0, 8)),
        "interlock": boxes((0, 2, 0, 5), (0, 4, 5, 8), (4, 6, 3, 8), (2, 6, 0, 3), (2, 4, 3, 5)),
    }
    for number, pieces in enumerate(cases.values()):
        write(tmp_path / str(number), W, pieces)
    daemon = serve(tmp_path)
    for number, words in enumerate(cases):
        message = refusal(daemon, number)
        assert words in message and "'w'" in message


@pytest.mark.parametrize(
    ("write", "name"), [(write_distcp, "__1_0.distcp"), (write_rank_safetensors, rank_file(1))]
)
def test_a_damaged_file_is_named(serve, tmp_path, write, name):
    (write(tmp_path / "lost", W, THIRDS) / name).unlink()
    os.truncate(write(tmp_path / "cut", W, THIRDS) / name, 100)
    with (write(tmp_path / "open", W, THIRDS) / name).open("ab"):
        daemon = serve(tmp_path)
        assert name in daemon.tensor("open", "w").error(409, "model_changed")
    assert len(daemon.models()) == 3
    assert name[:11] in refusal(daemon, "lost") and "missing" in refusal(daemon, "lost")
    assert name in refusal(daemon, "cut") and "truncated" in refusal(daemon, "cut")


def test_the_last_safetensors_file_is_missed_where_that_can_be_seen(serve, tmp_path):
    last = rank_file(2)
    os.truncate(write_rank_safetensors(tmp_path / "empty", W, THIRDS) / last, 0)
    (write_rank_safetensors(tmp_path / "copy", W, THIRDS) / last).rename(
        tmp_path / f"copy/{last}.part"
    )
    write_rank_safetensors(tmp_path / "first", W, THIRDS[:1])
    write_rank_safetensors(tmp_path / "unseen", W, THIRDS[:2])
    write_rank_safetensors(tmp_path / "indexed", W, THIRDS[:1])
    index = json.dumps({"weight_map": {"w": rank_file(0)}})
    (tmp_path / "indexed/model.safetensors.index.json").write_text(index)
    daemon = serve(tmp_path)
    assert last in refusal(daemon, "empty") and last in refusal(daemon, "copy")
    assert "only one rank" in refusal(daemon, "first")
    assert "no model by itself" in refusal(daemon, "indexed")
    assert "only if 2 ranks" in daemon.model("unseen")["warnings"][0]


def test_what_is_not_known_is_refused_by_name(serve, tmp_path):
    cases = {
        "stream.zstd/1": {"info": {"transform_descriptors": ["stream.zstd/1"]}},
        "checksum": {"info": {"checksum": 1}},
        "not below": {"info": {"relative_path": "../0/__0_0.distcp"}},
        "2.0.0": {"version": "2.0.0"},
        "codec": {"codec": None},
    }
    for number, options in enumerate(cases.values()):
        write_distcp(tmp_path / str(number), W, THIRDS, **options)
    notes = {"w": {}, "flat": {"nd_reformulated_orig_global_shape": (3, 16)}}
    pieces = THIRDS + grid("flat", [0, 6], [0, 8])
    write_distcp(tmp_path / "megatron", W | {"flat": W["w"]}, pieces, mcore_data=notes)
    daemon = serve(tmp_path)
    for number, words in enumerate(cases):
        assert words in refusal(daemon, number)
    assert daemon.tensor("megatron", "w").ok() == W["w"].tobytes()
    assert "flattened_range" in daemon.tensor("megatron", "flat").error(422, "unsupported_dtype")


def test_a_record_must_hold_the_piece_that_is_expected(serve, tmp_path):
    other = write_distcp(tmp_path / ".other", {"w": noise(12, 4)}, grid("w", [0, 4, 8], [0, 4]))
    (other / "__1_0.distcp").rename(write_distcp(tmp_path / "mixed", W, THIRDS) / "__1_0.distcp")
    flipped = write_distcp(tmp_path / "flipped", W, THIRDS) / "__2_0.distcp"
    flipped.write_bytes(flipped.read_bytes().replace(W["w"][5].tobytes(), bytes(32)))
    daemon = serve(tmp_path)
    assert "__1_0.distcp" in daemon.tensor("mixed", "w").error(422, "invalid_model")
    assert daemon.get("/models/mixed/check").json()["status"] == "faulty"
    message = daemon.get("/models/flipped/check").json()["error"]["message"]
    assert "__2_0.distcp" in message and "CRC" in message


# ---- Changes


def test_a_save_is_served_only_once_it_is_whole(serve, tmp_path):
    folder = write_distcp(tmp_path / "m", W, THIRDS)
    (folder / ".metadata").rename(folder / ".metadata.tmp")
    daemon = serve(tmp_path)
    assert "no .metadata" in refusal(daemon, "m")
    (folder / ".metadata.tmp").rename(folder / ".metadata")
    wait_until(lambda: daemon.models()["m/.metadata"]["status"] == "ok")

    later = write_distcp(tmp_path / ".later", {"w": -W["w"]}, THIRDS)
    for name in ["__0_0.distcp", "__1_0.distcp", "__2_0.distcp"]:
        (folder / name).write_bytes((later / name).read_bytes())
        daemon.tensor("m", "w").error(409, "model_changed")
    (later / ".metadata").rename(folder / ".metadata")
    wait_until(lambda: daemon.tensor("m", "w").body == (-W["w"]).tobytes())


def test_a_change_without_an_event_is_seen_before_the_headers(serve, tmp_path):
    folder = write_distcp(
        tmp_path / "m", {"w": noise(600, 800)}, grid("w", [0, 599, 600], [0, 800])
    )
    daemon = serve(tmp_path, "--watch=false")
    (folder / "__1_0.distcp").unlink()
    assert "__1_0.distcp is missing" in daemon.tensor("m", "w").error(422, "invalid_model")


# ---- Cost


def test_a_slice_reads_only_its_pieces_and_the_whole_takes_one_pass(serve, tmp_path):
    whole = noise(4096, 1000)
    daemon = serve(
        write_distcp(tmp_path / "m", {"w": whole}, grid("w", [0, 4096], range(0, 1001, 4)))
    )
    daemon.models()
    assert daemon.bytes_read() < 2 * MIB

    def cost(wanted, **selection):
        calls, read = daemon.read_calls(), daemon.bytes_read()
        assert daemon.tensor("m", "w", **selection).ok() == wanted.tobytes()
        return daemon.read_calls() - calls, daemon.bytes_read() - read

    calls, read = cost(whole[:, 400:404], slice=":,400:404")
    assert calls < 40 and read < 80_000
    cost(whole[0], slice="0")  # reads every record's header
    calls, read = cost(whole[[5, 4000]], rows="5,4000")
    assert read < 20_000
    calls, read = cost(whole)
    assert calls < 8 * 250 and read < 1.05 * whole.nbytes
    assert daemon.descriptors() < 24
