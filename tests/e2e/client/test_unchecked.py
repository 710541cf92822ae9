"""Stored bytes that are sent without a copy, to a client that checks the revision afterwards."""

import http.client
import os
import ssl

import numpy as np
import pytest

import tensord
from support.certificates import make_certificate
from support.figures import save
from support.proxy import Proxy
from tensord.cli import main as tensorctl

RNG = np.random.default_rng(0)
ARRAYS = {"a": RNG.random((5 << 10, 1024), np.float32), "b": RNG.random((64, 1024), np.float32)}
ARRAYS["c"] = RNG.random((5 << 10, 1024), np.float32)
PROMISE = {"X-Check-Afterwards": "true"}


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "served/m.safetensors", ARRAYS)


def ask(daemon, route, headers=PROMISE, **params):
    return daemon.get(
        f"/models/m/{route}", headers, revision=daemon.model("m")["revision"], **params
    )


# ---- The daemon ----


def test_one_run_of_a_file_goes_unchecked_only_to_a_client_that_asks(serve, path):
    daemon = serve(path.parent)
    exported = ask(daemon, "export", {}).ok()
    for route, params, want in [
        ("tensors/a", {}, ARRAYS["a"].tobytes()),
        ("tensors/c", {"slice": "100:200"}, ARRAYS["c"][100:200].tobytes()),
        ("files/m.safetensors", {}, path.read_bytes()),
        ("export", {"range": "5000-999999"}, exported[5000:1000000]),
    ]:
        asked, plain = ask(daemon, route, **params), ask(daemon, route, {}, **params)
        assert asked.ok() == plain.ok() == want
        assert asked.headers["ETag"] == plain.headers["ETag"]
        assert (asked.headers["X-Unchecked"], asked.headers["Cache-Control"]) == (
            "true",
            "no-store",
        )
        assert "X-Unchecked" not in plain.headers and "Cache-Control" not in plain.headers


def test_all_else_is_checked_as_it_is_sent(serve, path, tmp_path):
    daemon = serve(path.parent)
    certificate, key = make_certificate(tmp_path, "unchecked")
    tls = ssl.create_default_context(cafile=certificate)
    for answer in [
        ask(daemon, "tensors/a", dtype="f16"),
        ask(daemon, "tensors/a", slice=":,:512"),
        ask(daemon, "tensors/a", slice="0"),
        ask(daemon, "export"),
        ask(daemon, "tensors/a", {"X-Check-Afterwards": "false"}),
        daemon.tensor("m", "a", PROMISE),  # which names no revision
        ask(serve(path.parent, "--etag=portable"), "tensors/a"),
        ask(serve(path.parent, "--tls-cert", certificate, "--tls-key", key, tls=tls), "tensors/a"),
    ]:
        assert answer.ok() and "X-Unchecked" not in answer.headers


def test_a_range_of_an_export_may_span_tensors_that_are_neighbours_in_the_file(serve, path):
    daemon = serve(path.parent)
    for match, is_one_run in [("*", True), ("[ac]", False)]:
        part = ask(daemon, "export", match=match, range="5000-")
        assert part.ok() == ask(daemon, "export", {}, match=match).ok()[5000:]
        assert ("X-Unchecked" in part.headers) == is_one_run


def test_a_truncation_ends_an_unchecked_answer_short(serve, path):
    daemon = serve(path.parent)
    connection = daemon.connect()
    target = f"/models/m/files/m.safetensors?revision={daemon.model('m')['revision']}"
    connection.request("GET", target, headers=PROMISE | {"Connection": "close"})
    with connection.getresponse() as response:
        os.truncate(path, 1000)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()


# ---- The client ----


def by_load(url, _):
    return tensord.load(url, "np", match="a")["a"]


def by_index(url, _, name="a"):
    with tensord.safe_open(url, "np") as model:
        return model.get_slice(name)[:]


def by_lazy_tensor(url, _):
    pytest.importorskip("torch")
    from tensord.engines.lazy import LazyTensor, Origin, Reader

    with tensord.safe_open(url) as model:
        return LazyTensor(Origin(Reader(model.fetcher), model.specs["a"])).clone().numpy()


def by_tensorctl(url, folder):
    out = folder / "out.safetensors"
    if tensorctl(["get", url, str(out), "--match", "a", "--connections", "1"]):
        assert not out.exists()
        raise tensord.Error("model_changed", "tensorctl failed")
    return np.frombuffer(out.read_bytes()[-ARRAYS["a"].nbytes :], np.float32).reshape(-1, 1024)


def tear(path):
    """A `meddle` that does what a rewrite does to an unchecked answer which is under way."""

    def meddle(exchange):
        if "X-Unchecked" in exchange.headers:
            with path.open("r+b") as file:
                file.seek(5000)
                file.write(bytes(1000))
            exchange.body = exchange.body[:-1000] + bytes(1000)

    return meddle


@pytest.mark.parametrize("read", [by_load, by_index, by_lazy_tensor, by_tensorctl])
def test_the_client_asks_for_it_and_never_returns_torn_bytes(serve, path, tmp_path, read):
    with Proxy(serve(path.parent).port) as proxy:
        url = proxy.url + "/models/m"
        np.testing.assert_equal(read(url, tmp_path), ARRAYS["a"])
        assert any("X-Unchecked" in exchange.headers for exchange in proxy.exchanges)
        proxy.meddle = tear(path)
        with pytest.raises(tensord.Error) as raised:
            read(url, path.parent)
    assert raised.value.code == "model_changed"


def test_a_small_read_needs_no_check_unless_the_daemon_always_uses_sendfile(serve, path):
    with Proxy(serve(path.parent).port) as proxy:
        by_index(proxy.url + "/models/m", None, "b")
        assert proxy.exchanges[-1].is_binary
    with (
        Proxy(serve(path.parent, "--sendfile=true").port, tear(path)) as proxy,
        pytest.raises(tensord.Error, match="revision|written|changing"),
    ):
        by_index(proxy.url + "/models/m", None, "b")
