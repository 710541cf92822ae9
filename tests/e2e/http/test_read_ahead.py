"""Computed bodies that a second thread reads while the connection's thread sends."""

import contextlib
import ssl

import numpy as np
import pytest

from support.certificates import make_certificate
from support.daemon import wait_until
from support.figures import save
from support.numbers import assert_same_bytes

VALUES = np.random.default_rng(0).standard_normal((3001, 4099), np.float32).astype(np.float16)
WIDENED = VALUES.astype(np.float32).tobytes()
TARGET = "/models/m/tensors/w?dtype=f32"
MIB = 1 << 20
# Workers for two requests, since the previous one may still count as under way for a moment.
AMPLE = 8


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save(tmp_path_factory.mktemp("ahead") / "m.safetensors", {"w": VALUES})


@pytest.mark.parametrize("uses_tls", [False, True])
def test_the_bytes_are_right_and_the_connection_is_kept(serve, path, tmp_path, uses_tls):
    flags, tls = [], None
    if uses_tls:
        certificate, key = make_certificate(tmp_path, "ahead")
        flags = ["--tls-cert", certificate, "--tls-key", key]
        tls = ssl.create_default_context(cafile=certificate)
    daemon = serve(path, "--workers", AMPLE, *flags, tls=tls)
    whole = daemon.get(TARGET)
    assert_same_bytes(whole.ok(), WIDENED)
    assert whole.headers["Connection"] != "close"
    for first, last in [(1, 8 * MIB), (12345, 9 * MIB), (len(WIDENED) - 9 * MIB - 1, 1 << 40)]:
        part = daemon.get(TARGET, {"Range": f"bytes={first}-{last}"})
        assert_same_bytes(part.body, WIDENED[first : last + 1])
    columns = daemon.tensor("m", "w", slice=":,7:1500").ok()
    assert_same_bytes(columns, VALUES[:, 7:1500].tobytes())


@pytest.mark.parametrize(
    ("workers", "target", "threads"),
    [(AMPLE, TARGET, 2), (2, TARGET, 1), (AMPLE, "/models/m/tensors/w", 1)],
    ids=["idle cores", "two cores", "stored bytes"],
)
def test_only_computed_bytes_and_idle_cores_get_a_thread(serve, path, workers, target, threads):
    daemon = serve(path, "--workers", workers)
    daemon.models()
    idle = daemon.threads()
    with daemon.begin(target):
        assert daemon.threads() == idle + threads
    wait_until(lambda: daemon.threads() == idle)


def test_the_chunks_count_as_buffer_memory(serve, path):
    def held(workers):
        daemon = serve(path, "--workers", workers)
        with daemon.begin(TARGET):
            return daemon.metric("tensord_buffer_bytes")

    assert held(AMPLE) - held(2) == 2 * MIB


def test_reading_ahead_pauses_and_resumes_as_other_requests_come_and_go(serve, path):
    daemon = serve(path, "--workers", 4)
    parts = []
    with daemon.begin(TARGET) as response:
        for is_busy in [False, True, False, True, False, True]:
            with daemon.begin(TARGET) if is_busy else contextlib.nullcontext():
                parts.append(response.read(7 * MIB))
        parts.append(response.read())
    assert_same_bytes(b"".join(parts), WIDENED)
