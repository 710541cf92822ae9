"""Deflated tensors: staged in a bounded cache, or streamed when it has no room."""

import http.client
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from support import checkpoints as c
from support.numbers import assert_same_bytes
from support.selections import check_selections, little_endian

MIB = 1 << 20
CACHES = pytest.mark.parametrize("cache", ["0", "2500K", "512M"])


def values(seed, shape=(512, 512)):
    """One MiB, by default."""
    return np.random.default_rng(seed).integers(0, 200, shape).astype("<f4")


def write_npz(path, **arrays):
    members = {}
    for name, array in arrays.items():
        np.save(out := io.BytesIO(), array)
        members[f"{name}.npy"] = out.getvalue()
    return c.write_zip(path, members, zipfile.ZIP_DEFLATED)


def staged_bytes(daemon):
    return daemon.get("/info").json()["staging"]["bytes"]


def is_read_again(daemon, name):
    before = daemon.bytes_read()
    daemon.tensor("m.npz", name, slice="0").ok()
    return daemon.bytes_read() - before > MIB // 10


@CACHES
def test_selections_are_exact_whatever_the_cache(tmp_path, serve, cache):
    arrays = {"plain": values(0), "turned": values(1, (64, 40, 100)).astype(">f4", order="F")}
    write_npz(tmp_path / "m.npz", **arrays)
    whole = values(2, (300, 400))
    storage = c.Storage("0", whole.size)
    views = {
        "middle": c.tensor(storage, (100, 400), (400, 1), 400 * 50),
        "columns": c.tensor(storage, (20, 300), (3, 400), 7),
        "expanded": c.tensor(storage, (50, 400), (0, 1), 400),
    }
    c.write_checkpoint(tmp_path / "m.pt", views, {"0": whole.tobytes()}, zipfile.ZIP_DEFLATED)
    daemon = serve(tmp_path, "--staging-cache", cache)
    for name, array in arrays.items():
        check_selections(daemon, "m.npz", name, array, rounds=20)
    check_selections(daemon, "m.pt", "middle", whole[50:150], rounds=10)
    check_selections(daemon, "m.pt", "columns", whole[:, 7:67:3].T, rounds=10)
    check_selections(daemon, "m.pt", "expanded", np.broadcast_to(whole[1], (50, 400)), rounds=10)

    for info in (daemon.tensors("m.npz") | daemon.tensors("m.pt")).values():
        assert (info["in_place"], info["offset"]) == (False, None)
    answer = daemon.tensor("m.npz", "plain", {"Range": "bytes=900000-900099,100-199"})
    data = arrays["plain"].tobytes()
    assert answer.status == 206
    assert data[900000:900100] in answer.body and data[100:200] in answer.body


def test_the_least_recently_used_goes_first(tmp_path, serve):
    write_npz(tmp_path / "m.npz", a=values(0), b=values(1), c=values(2), big=values(3, (MIB,)))
    daemon = serve(tmp_path, "--staging-cache", "2500K")
    daemon.request("HEAD", "/models/m.npz/tensors/a").ok()
    assert staged_bytes(daemon) == 0
    reads = [is_read_again(daemon, name) for name in "abacab"]
    assert reads == [True, True, False, True, False, True]
    assert is_read_again(daemon, "big") and is_read_again(daemon, "big")
    assert not is_read_again(daemon, "a")
    assert staged_bytes(daemon) == 2 * MIB


def test_listing_inflates_only_headers(tmp_path, serve):
    daemon = serve(tmp_path)
    before = daemon.bytes_read()
    size = write_npz(tmp_path / ".new", a=values(0, (4 * MIB,))).stat().st_size
    (tmp_path / ".new").rename(tmp_path / "m.npz")
    daemon.rescan()
    assert daemon.tensors("m.npz")["a"]["bytes"] == 16 * MIB
    assert daemon.bytes_read() - before < size // 100


def test_a_tensor_too_large_for_the_cache_is_streamed_in_one_pass(tmp_path, serve):
    array = np.resize(values(0, (1021,)), 16 * MIB)
    size = write_npz(tmp_path / "m.npz", a=array, small=values(1)).stat().st_size
    daemon = serve(tmp_path, "--staging-cache", "2M")
    daemon.tensor("m.npz", "small").ok()
    memory, before = daemon.peak_resident_bytes(), daemon.bytes_read()
    assert_same_bytes(daemon.tensor("m.npz", "a").ok(), array.tobytes())
    assert daemon.bytes_read() - before < size
    assert daemon.peak_resident_bytes() - memory < array.nbytes // 2


def test_a_streamed_fortran_array_is_not_inflated_again_for_each_chunk(tmp_path, serve):
    array = np.resize(values(0, (1021,)), (3000, 3000)).T  # two pieces, which split a row
    size = write_npz(tmp_path / "m.npz", a=array).stat().st_size
    daemon = serve(tmp_path, "--staging-cache", "0")
    before = daemon.bytes_read()
    assert_same_bytes(daemon.tensor("m.npz", "a").ok(), little_endian(array))
    assert daemon.bytes_read() - before < 5 * size


def test_a_streamed_tensor_is_not_inflated_again_for_each_range(tmp_path, serve):
    size = write_npz(tmp_path / "m.npz", a=values(0)).stat().st_size
    daemon = serve(tmp_path, "--staging-cache", "0")
    daemon.models()
    before, starts = daemon.bytes_read(), range(0, MIB, MIB // 32)
    answer = daemon.tensor(
        "m.npz", "a", {"Range": "bytes=" + ",".join(f"{s}-{s + 39}" for s in starts)}
    )
    assert all(values(0).tobytes()[s : s + 40] in answer.body for s in starts)
    assert daemon.bytes_read() - before < 4 * size


@CACHES
def test_many_clients_at_once(tmp_path, serve, cache):
    arrays = {f"t{i}": values(i) for i in range(4)}
    size = write_npz(tmp_path / "m.npz", **arrays).stat().st_size
    daemon = serve(tmp_path, "--staging-cache", cache)

    def fetch(name):
        with build_opener(ProxyHandler({})).open(f"{daemon.url}/models/m/tensors/{name}") as answer:
            assert_same_bytes(answer.read(), arrays[name].tobytes(), name)

    before = daemon.bytes_read()
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(fetch, sorted(arrays) * 9))
    assert staged_bytes(daemon) == {"0": 0, "2500K": 2 * MIB, "512M": 4 * MIB}[cache]
    if cache == "512M":
        assert daemon.bytes_read() - before < 1.5 * size


def test_a_tensor_that_is_being_sent_is_not_evicted(tmp_path, serve):
    arrays = {name: np.resize(values(i, (1021,)), 4 * MIB) for i, name in enumerate("ab")}
    write_npz(tmp_path / "m.npz", **arrays)
    daemon = serve(tmp_path, "--staging-cache", "20M")
    with daemon.begin("/models/m/tensors/a") as held:
        assert_same_bytes(daemon.tensor("m.npz", "b").ok(), arrays["b"].tobytes())
        assert staged_bytes(daemon) == 16 * MIB
        assert_same_bytes(held.read(), arrays["a"].tobytes())


def test_a_rewritten_file_is_staged_again(tmp_path, serve):
    write_npz(tmp_path / "m.npz", a=values(0))
    daemon = serve(tmp_path)
    daemon.tensor("m.npz", "a").ok()
    write_npz(tmp_path / "m.npz", a=values(1))
    daemon.rescan()
    assert_same_bytes(daemon.tensor("m.npz", "a").ok(), values(1).tobytes())


@pytest.mark.parametrize("cache", ["0", "512M"])
@pytest.mark.parametrize("damage", ["crc", "bit", "cut", "longer", "shorter"])
def test_damaged_data_never_completes_an_answer(tmp_path, serve, cache, damage):
    array = values(0)
    views = {"w": c.tensor(c.Storage("0", array.size), (500, 512), (512, 1), 512)}
    path = c.write_checkpoint(tmp_path / "m.pt", views, {"0": array.data}, zipfile.ZIP_DEFLATED)
    if damage == "bit":
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 4
        path.write_bytes(data)
    else:
        field, value = {
            "crc": (c.CRC_FIELD, 1),
            "cut": (c.PACKED_SIZE_FIELD, 100000),
            "longer": (c.SIZE_FIELD, MIB - 4),
            "shorter": (c.SIZE_FIELD, MIB + 4),
        }[damage]
        c.patch_directory(path, "a/data/0", field, value)
    daemon = serve(tmp_path, "--staging-cache", cache)

    for params in ({"slice": "0"}, {"range": "0-9"}, {"rows": "3,1", "dtype": "f16"}):
        assert "damaged" in daemon.tensor("m.pt", "w", **params).error(422, "invalid_model")
    for params in ({}, {"slice": "0:100"}, {"range": "0-99999"}):
        if cache == "0":
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                daemon.tensor("m.pt", "w", **params)
        else:
            daemon.tensor("m.pt", "w", **params).error(422, "invalid_model")
    assert staged_bytes(daemon) == 0
