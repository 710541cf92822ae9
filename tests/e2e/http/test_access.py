"""TLS and CORS."""

import functools
import http.client
import os
import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.certificates import make_certificate
from support.daemon import tensord

VALUES = np.random.default_rng(0).standard_normal((3000, 2048), np.float32)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "models").mkdir()
    save_file({"w": VALUES}, tmp_path / "models/m.safetensors")
    return tmp_path / "models"


def serve_tls(serve, root, certificate, key, *args, trusted=None):
    context = ssl.create_default_context(cafile=trusted or certificate)
    return serve(root, "--tls-cert", certificate, "--tls-key", key, *args, tls=context)


def test_every_kind_of_body_over_tls_with_a_chain(serve, root, tmp_path):
    top, top_key = make_certificate(tmp_path, "top")
    middle, middle_key = make_certificate(tmp_path, "middle", "-CA", top, "-CAkey", top_key)
    leaf, key = make_certificate(tmp_path, "leaf", "-CA", middle, "-CAkey", middle_key)
    leaf.write_text(leaf.read_text() + middle.read_text())
    daemon = serve_tls(serve, root, leaf, key, trusted=top)
    assert daemon.url.startswith("https://")
    assert daemon.tensor("m", "w").ok() == VALUES.tobytes()
    assert daemon.tensor("m", "w", rows=7).ok() == VALUES[7].tobytes()
    assert daemon.tensor("m", "w", dtype="f16").ok() == VALUES.astype(np.float16).tobytes()
    assert daemon.tensor("m", "w", {"Range": "bytes=5-999999"}).body == VALUES.tobytes()[5:1000000]

    plain = http.client.HTTPConnection(daemon.host, daemon.port, timeout=30)
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        plain.request("GET", "/healthz")
        plain.getresponse()

    def handshake(version):
        command = f"openssl s_client -connect 127.0.0.1:{daemon.port} -cipher ALL:@SECLEVEL=0"
        return subprocess.run([*command.split(), version], input=b"", capture_output=True)

    assert [handshake(v).returncode for v in ["-tls1_1", "-tls1_2", "-tls1_3"]] == [1, 0, 0]


def test_a_truncated_file_ends_a_tls_answer_short(serve, root, tmp_path):
    daemon = serve_tls(serve, root, *make_certificate(tmp_path, "a"))
    client = daemon.connect()
    client.request("GET", "/models/m/tensors/w")
    answer = client.getresponse()
    os.truncate(root / "m.safetensors", 1000)
    with pytest.raises((http.client.IncompleteRead, OSError)):
        answer.read()


def test_a_reload_takes_a_renewed_certificate_but_not_half_of_one(serve, root, tmp_path):
    old, new = make_certificate(tmp_path, "old"), make_certificate(tmp_path, "new")
    daemon = serve_tls(serve, root, *old)
    daemon.get("/healthz").ok()
    before = old[0].read_text()
    shutil.copy(new[0], old[0])
    daemon.reload()
    assert "is not the key of" in daemon.log
    assert ssl.get_server_certificate((daemon.host, daemon.port)) == before
    shutil.copy(new[1], old[1])
    daemon.reload()
    assert ssl.get_server_certificate((daemon.host, daemon.port)) == new[0].read_text()
    daemon.get("/healthz").ok()


def test_a_handshake_that_trickles_is_cut(serve, root, tmp_path, clock):
    serve = functools.partial(serve, env=clock.env)
    daemon = serve_tls(serve, root, *make_certificate(tmp_path, "a"), "--idle-timeout", 1)
    with socket.create_connection((daemon.host, daemon.port)) as client:
        client.settimeout(0.01)
        client.sendall(b"\x16\x03\x01\x10\x00")
        for _ in range(100):
            try:
                client.sendall(b"\x01")
                if not client.recv(100):
                    return
            except TimeoutError:
                clock.advance(0.2)
            except ConnectionError:
                return
    pytest.fail("it was never cut")


def test_unusable_certificates_are_named(root, tmp_path):
    certificate, key = make_certificate(tmp_path, "a")
    locked = tmp_path / "locked.key"
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:x", "-out", locked], check=True
    )
    for pair, hint in [
        ((key, key), "not a PEM certificate"),
        (("/dev/null", key), "not a PEM certificate"),
        ((certificate, certificate), "not a PEM key"),
        ((certificate, locked), "without a password"),
        ((certificate, make_certificate(tmp_path, "b")[1]), "is not the key of"),
    ]:
        result = tensord("serve", root, "--tls-cert", pair[0], "--tls-key", pair[1])
        assert result.returncode == 2 and hint in result.stderr


def preflight(daemon, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "GET"}
    return daemon.request("OPTIONS", "/models/m/tensors/w", headers)


def test_cors_is_off_unless_configured(serve, root):
    daemon = serve(root)
    for answer in [preflight(daemon, "https://a.test"), daemon.get("/models", {"Origin": "null"})]:
        assert not [name for name in answer.headers if name.startswith("Access-Control")]


def test_cors_for_named_origins(serve, root, tmp_path):
    (tmp_path / "tokens").write_text("a-secret-of-20-chars")
    env = {"TENSORD_CORS_ORIGIN": "https://a.test, http://b.test:8080"}
    daemon = serve(root, "--token-file", tmp_path / "tokens", env=env)
    allowed = preflight(daemon, "http://b.test:8080")
    assert (allowed.status, allowed.body) == (204, b"")
    assert allowed.headers["Access-Control-Allow-Origin"] == "http://b.test:8080"
    assert "Authorization" in allowed.headers["Access-Control-Allow-Headers"]
    assert preflight(daemon, "https://a.test.evil.test").status == 401

    for token, status in [("a-secret-of-20-chars", 200), ("wrong", 401)]:
        headers = {"Origin": "https://a.test", "Authorization": f"Bearer {token}"}
        answer = daemon.tensor("m", "w", headers, rows=0)
        assert (answer.status, answer.headers["Vary"]) == (status, "Origin")
        assert answer.headers["Access-Control-Allow-Origin"] == "https://a.test"
        assert answer.headers["Access-Control-Expose-Headers"] == "*"
    other = daemon.get("/healthz", {"Origin": "https://c.test"})
    assert "Access-Control-Allow-Origin" not in other.headers
