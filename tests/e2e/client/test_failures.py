"""Whatever fails on the way, a load gives the right tensors or an error."""

import itertools
import json
import os
import pickle
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import tensord
from support.certificates import make_certificate
from support.daemon import BINARY, ROOT, Daemon, wait_until
from support.figures import save
from support.files import framed
from support.proxy import Proxy
from tensord import fetcher

RNG = np.random.default_rng(0)
ARRAYS = {f"large{n}": RNG.standard_normal((64, 512), np.float32) for n in range(3)}
ARRAYS |= {f"small{n}": RNG.standard_normal((4, 500), np.float32) for n in range(6)}
OTHERS = {name: -array for name, array in ARRAYS.items()}
TOKEN = "a-token-of-this-test-0123"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(fetcher, "PIECE_BYTES", 64 << 10)
    monkeypatch.setattr(fetcher, "BATCH_BYTES", 32 << 10)


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "served/m.safetensors", ARRAYS)


@pytest.fixture
def proxy(serve, path):
    with Proxy(serve(path.parent).port) as proxy:
        yield proxy


def load(server, **options):
    return tensord.load(server.url + "/models/m", "np", **options)


def assert_loads(server, **options):
    np.testing.assert_equal(load(server, **options), ARRAYS)


def refusal(server, **options):
    with pytest.raises(tensord.Error) as raised:
        load(server, **options)
    return raised.value


def at_third_body(action):
    """A `meddle` that cuts the third binary answer in half, after calling `action`."""
    numbers = itertools.count()

    def meddle(exchange):
        if exchange.is_binary and next(numbers) == 2:
            exchange.cut_at = len(exchange.body) // 2
            action()

    return meddle


def replace(path, arrays):
    save(path.with_name(".new"), arrays).rename(path)


# ---- Resuming ----


@pytest.mark.parametrize("dtype", [None, "f32"])
@pytest.mark.parametrize("cut", ["close", "reset"])
def test_a_link_that_keeps_dropping_gives_the_right_tensors(proxy, cut, dtype):
    def meddle(exchange):
        exchange.cut_at, exchange.cut = 10_001, cut

    proxy.meddle = meddle
    assert_loads(proxy, dtype=dtype)
    assert any("Range" in e.request_headers for e in proxy.exchanges if e.method == "POST")


def test_no_byte_is_fetched_twice_after_a_drop(proxy):
    assert_loads(proxy, connections=1)
    undisturbed, proxy.exchanges = proxy.binary_bytes, []
    proxy.meddle = at_third_body(lambda: None)
    assert_loads(proxy, connections=1)
    assert proxy.binary_bytes < undisturbed + 1000  # batches may be grouped otherwise


def test_a_stalled_connection_is_replaced(proxy):
    def meddle(exchange):
        cut_third(exchange)
        exchange.cut = "stall"

    cut_third, proxy.meddle = at_third_body(lambda: None), meddle
    assert_loads(proxy, timeout=1)


def test_a_daemon_that_is_killed_and_restarted_finishes_the_load(path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [BINARY, "serve", path.parent, "--listen", f"127.0.0.1:{port}", "--device", "cpu"]
    daemons = [subprocess.Popen(command, stderr=subprocess.PIPE)]
    restart = threading.Timer(0.3, lambda: daemons.append(subprocess.Popen(command)))

    def kill(_):
        if daemons[0].poll() is None:
            daemons[0].kill()
            daemons[0].wait()
            restart.start()

    try:
        next(line for line in daemons[0].stderr if b"listening on" in line)
        with tensord.safe_open(f"127.0.0.1:{port}/models/m", "np", connections=1) as model:
            got, group = {n: np.empty_like(a) for n, a in ARRAYS.items()}, model.fetcher.group(kill)
            for name, target in got.items():
                group.add(model.specs[name], target)
            group.wait()
        np.testing.assert_equal(got, ARRAYS)
        assert len(daemons) == 2
    finally:
        restart.cancel()
        for daemon in daemons:
            daemon.kill()
            daemon.communicate()


@pytest.mark.parametrize(("etag", "arrays"), [("portable", ARRAYS), ("local", OTHERS)])
def test_a_replica_takes_over_only_with_the_same_revision(serve, path, tmp_path, etag, arrays):
    shutil.copystat(path, save(tmp_path / "replica/m.safetensors", arrays))
    first, replica = (serve(tmp_path / name, "--etag", etag) for name in ("served", "replica"))
    with Proxy(first.port) as proxy:
        proxy.meddle = at_third_body(lambda: setattr(proxy, "port", replica.port))
        if arrays is ARRAYS:
            assert_loads(proxy)
        else:
            assert refusal(proxy).code == "model_changed"
        assert proxy.port == replica.port


# ---- Waiting, and giving up ----


@pytest.mark.parametrize("status", [503, 429])
def test_retry_after_is_waited_out(proxy, status):
    times = []

    def meddle(exchange):
        times.append(time.monotonic())
        if len(times) == 1:
            exchange.replace(status, b"busy", Retry_After="1")

    proxy.meddle = meddle
    assert_loads(proxy)
    assert times[1] - times[0] >= 1


def test_an_overload_that_lasts_is_given_up_on_with_its_code(proxy):
    body = json.dumps({"error": {"code": "overloaded", "message": "no slot"}}).encode()
    proxy.meddle = lambda e: e.is_binary and e.replace(503, body)
    error = refusal(proxy, timeout=0.5)
    assert error.code == "overloaded" and "no slot; gave up" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_body_that_never_gets_further_is_given_up_on(proxy):
    proxy.meddle = lambda e: e.is_binary and setattr(e, "cut_at", 0)
    assert refusal(proxy, timeout=0.5).code == "connection_failed"


def test_a_port_that_nobody_listens_on_is_not_waited_for():
    with socket.socket() as bound, pytest.raises(tensord.Error) as raised:
        bound.bind(("127.0.0.1", 0))
        tensord.load(f"http://127.0.0.1:{bound.getsockname()[1]}/models/m", "np", timeout=3600)
    assert raised.value.code == "connection_failed" and "refused" in str(raised.value)


def test_ctrl_c_stops_a_load_that_is_waiting_for_bytes(proxy):
    def meddle(exchange):
        if exchange.is_binary:
            exchange.cut_at, exchange.cut = 100, "stall"

    proxy.meddle = meddle
    script = "import signal, sys, tensord; signal.signal(2, signal.default_int_handler); "
    script += "tensord.load(sys.argv[1], 'np', timeout=3600)"
    command = [sys.executable, "-c", script, proxy.url + "/models/m"]
    with subprocess.Popen(command, cwd=ROOT / "core/client", stderr=subprocess.PIPE) as client:
        try:
            wait_until(lambda: proxy.binary_bytes)
            client.send_signal(signal.SIGINT)
            assert client.communicate(timeout=20)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            client.kill()


# ---- Changes ----


def test_a_model_that_changes_in_mid_load_is_an_error(proxy, path):
    proxy.meddle = at_third_body(lambda: replace(path, OTHERS))
    assert refusal(proxy).code == "model_changed"


def test_a_change_after_the_last_request_is_an_error_too(proxy, path):
    """With --sendfile, the last bytes could be from the new file."""
    proxy.meddle = lambda e: e.is_binary and replace(path, OTHERS)
    assert refusal(proxy, match="small0").code == "model_changed"


def test_an_open_model_never_gives_tensors_of_a_later_revision(proxy, path):
    with tensord.safe_open(proxy.url + "/models/m", "np") as model:
        replace(path, OTHERS)
        with pytest.raises(tensord.Error) as raised:
            model.get_tensor("small0")
    assert raised.value.code == "model_changed"


# ---- Answers that lie ----


def set_header(name, value):
    return lambda e: e.headers.__setitem__(name, value)


def resize(change):
    def meddle(exchange):
        exchange.body = (exchange.body + bytes(8))[: len(exchange.body) + change]
        exchange.headers["Content-Length"] = str(len(exchange.body))

    return meddle


def edit_entries(edit):
    def meddle(exchange):
        end = 8 + int.from_bytes(exchange.body[:8], "little")
        entries = json.loads(exchange.body[8:end])
        edit(entries, next(name for name in entries if name != "__metadata__"))
        exchange.body = framed(entries) + exchange.body[end:]
        exchange.headers["Content-Length"] = str(len(exchange.body))

    return meddle


def set_field(field, value):
    return edit_entries(lambda entries, name: entries[name].__setitem__(field, value))


ANY_BODY = {
    "a shorter body": resize(-4),
    "a longer body": resize(4),
    "another revision": set_header("X-Model-Revision", "0" * 32),
    "an encoding": set_header("Content-Encoding", "gzip"),
    "a web page": lambda e: e.replace(200, b"<html>" * 50, ETag='"1"'),
    "no content": lambda e: e.replace(204, b""),
}
CONTAINER = {
    "an endless header": lambda e: setattr(e, "body", b"\x7f" * 8 + e.body[8:]),
    "a header that is no JSON": lambda e: setattr(e, "body", e.body[:8] + b"[" + e.body[9:]),
    "overlapping tensors": set_field("data_offsets", [4, 8004]),
    "offsets that are text": set_field("data_offsets", "0"),
    "a huge shape": set_field("shape", [1 << 62, 1 << 62]),
    "a negative shape": set_field("shape", [-4, -500]),
    "another dtype": set_field("dtype", "I32"),
    "another name": edit_entries(lambda entries, name: entries.update(x=entries.pop(name))),
}
TENSOR = {
    "another dtype": set_header("X-Tensor-Dtype", "I32"),
    "another shape": set_header("X-Tensor-Shape", "[512,32]"),
}
LIES = [
    pytest.param(route, lie, id=f"{name} from {route}")
    for route, lies in [("/tensors/", TENSOR), ("/batch", CONTAINER), ("/export", CONTAINER)]
    for name, lie in (ANY_BODY | lies).items()
]


@pytest.mark.parametrize(("route", "lie"), LIES)
def test_an_answer_that_lies_is_an_error(proxy, route, lie):
    proxy.meddle = lambda e: route in e.target and lie(e)
    assert refusal(proxy, dtype="f32", decode="server").code in ("bad_response", "tensor_not_found")


@pytest.mark.parametrize(
    ("lie", "code"),
    [
        (set_header("ETag", '"other"'), "model_changed"),
        (set_header("Content-Range", "bytes 0-32767/65536"), "bad_response"),
        (set_header("Content-Range", "bytes"), "bad_response"),
        (lambda e: setattr(e, "status", 200), "bad_response"),
    ],
)
def test_a_resumed_answer_must_continue_the_first(proxy, lie, code):
    cut_third = at_third_body(lambda: None)
    proxy.meddle = lambda e: lie(e) if e.status == 206 else cut_third(e)
    assert refusal(proxy).code == code


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"[]",
        b'{"tensors": [7]}',
        b'{"tensors": [{"name": "w", "dtype": "F32"}]}',
        b'{"tensors": [{"name": "w", "dtype": "F32", "shape": [1099511627776, 1099511627776]}]}',
    ],
)
def test_a_list_that_cannot_be_true_is_an_error(proxy, body):
    proxy.meddle = lambda e: "/tensors?" in e.target and e.replace(200, body)
    assert refusal(proxy).code == "bad_response"


# ---- Tokens and TLS ----


@pytest.fixture
def guarded(serve, path, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN + "\n")
    os.chmod(tmp_path / "tokens", 0o600)
    return serve(path.parent, "--token-file", tmp_path / "tokens")


def test_the_token_comes_from_the_argument_or_else_the_environment(guarded, monkeypatch):
    monkeypatch.delenv("TENSORD_TOKEN", raising=False)
    assert "TENSORD_TOKEN" in str(refusal(guarded))
    monkeypatch.setenv("TENSORD_TOKEN", TOKEN + "\n")
    assert_loads(guarded)
    assert refusal(guarded, token="another").code == "unauthorized"


def test_the_token_goes_to_no_other_host(guarded, monkeypatch):
    with Proxy(guarded.port) as proxy, Proxy(guarded.port) as other:
        monkeypatch.setenv("http_proxy", other.url)
        proxy.meddle = lambda e: e.replace(307, b"", Location=other.url + e.target)
        assert "redirect" in str(refusal(proxy, token=TOKEN))
    assert other.exchanges == []


def test_the_token_is_in_no_message(proxy):
    def echo(exchange):
        told = {"code": "x", "message": "\x1b[2J" + exchange.request_headers["Authorization"]}
        exchange.replace(400, json.dumps({"error": told}).encode())

    proxy.meddle = echo
    errors = [refusal(proxy, token=TOKEN), refusal(proxy, token=TOKEN + "\nX: y")]
    proxy.url = proxy.url.replace("//", f"//me:{TOKEN}@")
    for error in [*errors, refusal(proxy)]:
        shown = "".join(traceback.format_exception(error)) + repr(error)
        assert TOKEN not in shown and "\x1b" not in shown


def test_tls_is_verified_unless_that_is_turned_off(path, tmp_path):
    certificate, key = make_certificate(tmp_path, "daemon")
    trusting = ssl.create_default_context(cafile=certificate)
    with Daemon(path.parent, "--tls-cert", certificate, "--tls-key", key, tls=trusting) as daemon:
        assert refusal(daemon).code == "tls_error"
        assert refusal(daemon, verify=tmp_path / "absent.pem").code == "tls_error"
        assert_loads(daemon, verify=certificate)
        assert_loads(daemon, verify=False)
        daemon.url = daemon.url.replace("127.0.0.1", "127.1")  # not the certificate's name
        assert refusal(daemon, verify=certificate).code == "tls_error"
