"""A request is admitted before it works, costs what it asks for, and stops with its client.

Costs are CPU time, bytes read and peak memory. Wall time would depend on the machine's load.
"""

import contextlib
import io
import json
import resource
import select
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.checkpoints import Storage, patch_directory, tensor, write_checkpoint, write_zip
from support.containers import read_safetensors
from support.cost import assert_about_as_cheap, read_cost, request_cost, write_experts, write_models
from support.daemon import is_sanitized, wait_until
from support.files import Raw, write_safetensors
from support.hub import rewrite
from support.quantized import gptq

MIB = 1 << 20
FIRST_PAGE = {"Range": "bytes=0-4095"}
FLOAT = Raw("F32", (1,), bytes(4))
CONFIG = '{"model_type": "llama"}'


def send(daemon, target, headers=None, body=None):
    """Makes a request on a connection of its own, and reads nothing."""
    connection = daemon.connect()
    connection.request("POST" if body else "GET", target, body, headers or {})
    return contextlib.closing(connection)


def shuffled_rows(count, among):
    return ",".join(map(str, np.random.default_rng(0).permutation(among)[:count]))


# ---- Memory ----

CLIENTS, TENSORS, BUFFER_MEMORY = 24, 10_000, 16 * MIB
# What docs/service.md puts outside --buffer-memory: 16 MiB of plans, the stats cache and the
# connections. The rest is for memory that malloc has not given back.
ALLOWANCE = 32 * MIB
TRANSPOSING = 34 * MIB  # for a conversion, which a worker may hold too


def long_name(number):
    """Long names make large responses from few tensors."""
    return f"model.layers.{number}.{'x' * 300}.weight"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Folders to serve, each with models that are large in one way."""
    root = tmp_path_factory.mktemp("large")
    tensors = {long_name(n): FLOAT for n in range(TENSORS)}
    write_safetensors(root / "tensors/m/model.safetensors", tensors)
    (root / "tensors/m/config.json").write_text(CONFIG)
    halves = {"lora_A": Raw("F32", (1, 1), bytes(4)), "lora_B": Raw("F32", (1, 1), bytes(4))}
    lora = {long_name(0).replace("weight", f"{k}.weight"): v for k, v in halves.items()}
    write_safetensors(root / "tensors/lora.safetensors", lora)

    storage = Storage("0", 1)
    state = {long_name(n): tensor(storage, [1], [1]) for n in range(TENSORS)}
    write_checkpoint(root / "pickle/m.pt", {"model": state, "step": 7}, {"0": bytes(4)})
    notes = {f"note{n}": "x" * 1000 for n in range(3000)}
    write_safetensors(root / "notes/m.safetensors", {"w": FLOAT}, notes)

    folders = "/".join(["m", *["x" * 250] * 6])
    write_models(root / "files", 1500, folders + "/{}.safetensors")
    write_safetensors(root / "files/m/model.safetensors", {"w": FLOAT})

    (root / "matrix").mkdir()
    np.save(root / "matrix/m.npy", np.ones((2048, 1024), np.float32, order="F"))
    np.save(root / "matrix/v.npy", np.full(1 << 17, 1 << 62, np.int64))
    return root


def growth_in_a_crowd(daemon, target, headers=None, body=None):
    """How far the peak rises when many clients ask at once, and are slow to read."""

    def finish(connection):
        with contextlib.suppress(ConnectionError):  # a refused body may close the connection
            response = connection.getresponse()
            while response.read(MIB):
                pass
            return response.status

    daemon.get("/models", limit=1).ok()  # waits for the first scan
    before = daemon.reset_peak()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        crowd = [
            stack.enter_context(send(daemon, target.format(n=n), headers, body))
            for n in range(CLIENTS)
        ]

        def all_are_answered_or_queued():
            answered = select.select([connection.sock for connection in crowd], [], [], 0)[0]
            return len(answered) + daemon.metric("tensord_queue_length") >= CLIENTS

        wait_until(all_are_answered_or_queued, 60)
        statuses = set(pool.map(finish, crowd))
    served = 206 if headers else 200
    assert served in statuses and statuses <= {served, 429 if target.startswith("/hf/") else 503}
    return daemon.peak_resident_bytes() - before


@pytest.fixture
def limited(serve, large):
    if is_sanitized():
        pytest.skip("a sanitizer's own memory hides the daemon's")
    limits = ["--buffer-memory", BUFFER_MEMORY, "--stats-cache", "1M", "--queue-timeout", 60]
    return lambda folder: serve(large / folder, *limits, "--workers", 2)


@pytest.mark.parametrize(
    ("folder", "target"),
    [
        ("pickle", "/models/m/metadata"),
        ("pickle", "/models/m/metadata?key=step"),
        ("notes", "/models/m/metadata"),
        ("tensors", "/models/m/tensors"),
        ("tensors", "/models/m/decoding"),
        ("tensors", "/models/m/stats?match=*[12].x*"),
        ("tensors", "/models/m/diff?against=m&match=*[1-5].x*"),
        ("tensors", "/models/lora/compatible?base=m"),
        ("tensors", "/hf/m/resolve/f16/config.json"),
        ("tensors", "/hf/api/models/m/refs"),
        ("files", "/models"),
        ("files", "/hf/api/models/m?blobs=true"),
        ("files", "/hf/api/models/m/tree/main?recursive=true"),
        ("matrix", "/models/v/tensors/v?format=json"),
    ],
)
def test_a_crowd_stays_within_buffer_memory(limited, folder, target):
    assert growth_in_a_crowd(limited(folder), target) < BUFFER_MEMORY + ALLOWANCE


def test_lists_that_grow_side_by_side_leave_no_holes_in_the_heap(limited):
    """One list of 5 MB goes ahead when all wait. Holes would double the memory."""
    assert growth_in_a_crowd(limited("files"), "/models") < BUFFER_MEMORY + 14 * MIB


@pytest.mark.parametrize("match", ["*", "[m{n}]*"], ids=["one plan", "a plan each"])
def test_a_crowd_of_exports_stays_within_buffer_memory(limited, match):
    growth = growth_in_a_crowd(limited("tensors"), f"/models/m/export?match={match}", FIRST_PAGE)
    assert growth < BUFFER_MEMORY + ALLOWANCE


def test_a_crowd_of_batches_stays_within_buffer_memory(limited):
    items = [{"name": "v", "slice": "0:1", "as": str(n)} for n in range(10_000)]
    body = json.dumps({"tensors": items})
    growth = growth_in_a_crowd(limited("matrix"), "/models/v/batch", body=body)
    assert growth < BUFFER_MEMORY + ALLOWANCE


@pytest.mark.parametrize("route", ["stats/m?slice={n}:", "diff?against=m", "tensors/m"])
def test_a_crowd_on_a_transposed_tensor_stays_within_buffer_memory(limited, route):
    growth = growth_in_a_crowd(limited("matrix"), f"/models/m/{route}")
    assert growth < BUFFER_MEMORY + ALLOWANCE + TRANSPOSING


# ---- Work that does not grow with the model ----


@pytest.mark.parametrize("layers", [200, 1000], ids=["a plan that fits", "one over the cache"])
def test_a_repeated_range_of_an_export_costs_no_more_in_a_large_one(serve, tmp_path, layers):
    def cost(layers):
        daemon = serve(write_experts(tmp_path / str(layers), layers), "--buffer-memory", "64M")
        return request_cost(daemon, "/models/m/export", 206, FIRST_PAGE)

    assert_about_as_cheap(cost(layers), cost(10))


def test_little_metadata_needs_little_memory_among_many_tensors(serve, large, laborious):
    limits = ["--buffer-memory", BUFFER_MEMORY, "--max-queue", 0]
    daemon = serve(f"a={large / 'tensors'}", f"b={laborious}", *limits)
    with send(daemon, "/models/b/zeros/stats"):
        wait_until(lambda: daemon.metric("tensord_conversions_active") == 1)
        daemon.get("/models/a/m/metadata").ok()


@pytest.mark.parametrize(("name", "status"), [("part7.safetensors", 200), ("vocab.json", 404)])
def test_one_file_costs_no_more_in_a_large_repo(serve, tmp_path, name, status):
    def cost(count):
        root = write_models(tmp_path / str(count), count, "m/part{}.safetensors")
        return request_cost(serve(root), f"/hf/m/resolve/main/{name}", status)

    assert_about_as_cheap(cost(3000), cost(150))


def test_planning_a_weight_reads_no_other_layer(serve, tmp_path):
    layer = gptq((1024, 1024), group=32, shuffled=True)
    layer.settings["sym"] = False
    layer.settings["meta"] = {"quantizer": ["gptqmodel:2.2.0"]}
    parts = layer.tensors
    parts["qzeros"] = np.full_like(parts["qzeros"], 0x33333333)  # GPTQModel never stores 15

    def cost(layers):
        layer.tensors = {f"{n}.{name}": part for n in range(layers) for name, part in parts.items()}
        daemon = serve(layer.write(tmp_path / str(layers) / "m").parent)
        return read_cost(daemon, "/models/m/tensors/l.0.weight?dtype=f16&slice=0", "HEAD")

    assert cost(20) < cost(2) + parts["qzeros"].nbytes


def test_rows_of_a_fortran_matrix_take_one_pass(serve, tmp_path):
    matrix = np.zeros((1024, 2048), np.float32, order="F")
    np.save(tmp_path / "m.npy", matrix)
    target = "/models/m/tensors/m?rows=" + shuffled_rows(100, 1024)
    assert read_cost(serve(tmp_path), target) < 1.5 * matrix.nbytes


def test_rows_of_a_streamed_table_take_one_pass(serve, tmp_path):
    path = tmp_path / "m.npz"
    np.savez_compressed(path, t=np.zeros((4096, 1024), np.float32))
    target = "/models/m/tensors/t?rows=" + shuffled_rows(100, 4096)
    assert read_cost(serve(path, "--staging-cache", "1M"), target) < 3 * path.stat().st_size


def test_a_batch_goes_on_in_a_streamed_table_from_its_last_item(serve, tmp_path):
    table = np.arange(4096 * 256, dtype=np.float32).reshape(4096, 256)
    np.savez_compressed(tmp_path / "m.npz", t=table)
    daemon = serve(tmp_path, "--staging-cache", "1M")
    daemon.models()
    rows, before = range(0, 4096, 100), daemon.bytes_read()
    items = [{"name": "t", "slice": str(row), "as": f"{row:04}"} for row in rows]
    body = json.dumps({"tensors": items}).encode()
    got = read_safetensors(daemon.request("POST", "/models/m/batch", body=body).ok()).tensors
    assert [got[f"{row:04}"].data for row in rows] == [table[row].tobytes() for row in rows]
    assert daemon.bytes_read() - before < 4 * (tmp_path / "m.npz").stat().st_size


def test_stats_a_little_larger_than_their_cache_are_mostly_kept(serve, tmp_path):
    tensors = {f"w{n}": Raw("F32", (2048,), 8192) for n in range(1500)}
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors), "--stats-cache", "1M")
    first, *repeats = (read_cost(daemon, "/models/m/stats") for _ in range(3))
    assert all(8192 < repeat < first / 2 for repeat in repeats)


# ---- Work that needs a slot, and that stops ----


def write_huge_table(path, mebibytes=4000):
    """A deflated table `t` of zeros, which takes seconds to inflate. To save deflating all of it,
    one compressed piece is repeated. The CRC is wrong, which only a read of the last row shows."""
    header, deflater = io.BytesIO(), zlib.compressobj(wbits=-15)
    form = {"descr": "<f4", "fortran_order": False, "shape": (mebibytes * 256, 1024)}
    np.lib.format.write_array_header_1_0(header, form)
    start, piece = (
        deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH)
        for data in (header.getvalue(), bytes(MIB))
    )
    write_zip(path, {"t.npy": start + piece * mebibytes + deflater.flush()})
    method_field, size_field = 10, 24
    patch_directory(path, "t.npy", method_field, zipfile.ZIP_DEFLATED)
    patch_directory(path, "t.npy", size_field, header.tell() + mebibytes * MIB)


@pytest.fixture(scope="module")
def laborious(tmp_path_factory):
    root = tmp_path_factory.mktemp("laborious")
    write_huge_table(root / "m.npz")
    write_safetensors(root / "zeros.safetensors", {"w": Raw("F32", (1 << 36,), 1 << 38)})
    return root


def test_json_needs_a_slot_as_bytes_do(serve, laborious):
    daemon = serve(laborious, "--max-conversions", 1, "--max-queue", 0)
    with send(daemon, "/models/zeros/stats"):
        wait_until(lambda: daemon.metric("tensord_conversions_active") == 1)
        for form in ["raw", "json"]:
            daemon.tensor("m", "t", slice="-1,:2", format=form).error(503, "overloaded")
        assert daemon.tensor("zeros", "w", slice=":2", format="json").json()["data"] == [0, 0]


def test_a_batch_whose_model_changes_while_it_waits_is_answered_anew(serve, laborious, tmp_path):
    def write(value):
        np.savez_compressed(tmp_path / ".new.npz", w=np.full(1 << 16, value, np.float32))
        (tmp_path / ".new.npz").rename(tmp_path / "changing.npz")

    write(1)
    limits = ["--max-conversions", 1, "--queue-timeout", 60]
    daemon = serve(f"a={laborious}", f"b={tmp_path}", *limits)
    body = json.dumps({"tensors": [{"name": "w"}]})
    with send(daemon, "/models/a/zeros/stats") as holder:
        wait_until(lambda: daemon.metric("tensord_conversions_active") == 1)
        with send(daemon, "/models/b/changing/batch", body=body) as waiting:
            wait_until(lambda: daemon.metric("tensord_queue_length") == 1)
            write(2)
            holder.close()
            got = read_safetensors(waiting.getresponse().read()).tensors["w"].data
    assert got == np.full(1 << 16, 2, np.float32).tobytes()


LATE_ROWS = "/models/m/tensors/t?rows=" + ",".join(str(-2 - 3 * n) for n in range(64))
LONG_WORK = {
    "before the headers": "/models/m/tensors/t?slice=-2,:2",
    "as JSON": "/models/m/tensors/t?slice=-2,:2&format=json",
    "stats": "/models/m/stats/t?slice=-2",
    "after the headers": LATE_ROWS,
}


@contextlib.contextmanager
def inflating(daemon, target):
    """A client whose request has the daemon inflate the huge table. It reads nothing."""
    daemon.models()
    before = daemon.bytes_read()
    with send(daemon, target):
        wait_until(lambda: daemon.bytes_read() > before + 100_000)
        yield


@pytest.mark.parametrize("target", LONG_WORK.values(), ids=LONG_WORK)
def test_work_stops_when_its_client_leaves(serve, laborious, target):
    daemon = serve(laborious, "--staging-cache", "1M")
    daemon.models()
    threads = daemon.threads()
    with inflating(daemon, target):
        before = daemon.bytes_read()
    wait_until(lambda: daemon.threads() <= threads, 60)
    assert daemon.bytes_read() - before < (laborious / "m.npz").stat().st_size / 2


def test_work_stops_at_the_next_chunk_for_a_client_that_read_all_that_it_was_sent(serve, laborious):
    """Its close looks like a half-close, until the daemon sends more."""
    daemon = serve(laborious, "--staging-cache", "1M")
    daemon.models()
    threads, before = daemon.threads(), daemon.bytes_read()
    daemon.begin("/models/m/tensors/t?slice=::2").close()
    wait_until(lambda: daemon.threads() <= threads, 60)
    assert daemon.bytes_read() - before < (laborious / "m.npz").stat().st_size / 2


@pytest.mark.parametrize("target", LONG_WORK.values(), ids=LONG_WORK)
def test_work_stops_at_the_shutdown_timeout(serve, laborious, target):
    def cpu_of_ended_children():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    daemon = serve(laborious, "--staging-cache", "1M", "--shutdown-timeout", 0)
    with inflating(daemon, target):
        before = cpu_of_ended_children() + daemon.cpu_seconds()
        daemon.stop()
    assert cpu_of_ended_children() - before < 0.7


# ---- Kept plans ----


def replace_by_rename(path, content):
    path.with_name(".new").write_bytes(content)
    path.with_name(".new").rename(path)


@pytest.mark.parametrize("watch", ["true", "false"])
@pytest.mark.parametrize("change", [rewrite, replace_by_rename])
def test_no_kept_plan_outlives_a_change_of_its_model(serve, tmp_path, change, watch):
    repo = tmp_path / "served/m"
    first, other_weights = gptq((64, 256)), gptq((64, 256))
    other_weights.tensors["scales"] = first.tensors["scales"] * 2
    other_weights.values = first.values * 2
    other_config = gptq((64, 256), form="gptq_v2")  # the same codes, with other zero points
    other_config.tensors, other_config.values = other_weights.tensors, other_config.values * 2
    first.metadata = {"step": "1"}
    other_weights.metadata = other_config.metadata = {"step": "2"}
    daemon, commits = serve(first.write(repo).parent, "--watch", watch), set()

    def check(layer):
        for target in ["/models/m/export?dtype=f32", "/hf/m/resolve/f32/model.safetensors"]:
            response = daemon.get(target)
            if response.status == 307:
                response = daemon.get(response.headers["Location"])
            assert (
                read_safetensors(response.ok()).tensors["l.weight"].data == layer.values.tobytes()
            )
        assert daemon.tensor("m", "l.weight", dtype="f32").ok() == layer.values.tobytes()
        assert (
            read_safetensors(daemon.get("/models/m/export").ok()).metadata["step"]
            == layer.metadata["step"]
        )
        assert daemon.get("/models/m/metadata").json()["raw"] == layer.metadata
        assert daemon.get("/models/m/metadata", key="step").json() == layer.metadata["step"]
        commits.add(daemon.get("/hf/api/models/m").json()["sha"])

    check(first)
    weights = other_weights.write(tmp_path / "next") / "model.safetensors"
    change(repo / "model.safetensors", weights.read_bytes())
    check(other_weights)
    replace_by_rename(
        repo / "config.json", (other_config.write(tmp_path / "next") / "config.json").read_bytes()
    )
    check(other_config)
    assert len(commits) == 3
