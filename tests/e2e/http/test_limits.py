"""Overload, and clients that are idle, stall or trickle."""

import contextlib
import json
import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.daemon import Answer, wait_until
from support.files import Raw, framed, write_pieces, write_safetensors

VALUES = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
HALVES = VALUES.astype(np.float16).tobytes()
ENDLESS = "/models/m/tensors/zeros?dtype=f16"
CONVERTED = "/models/m/tensors/w?dtype=f16"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, size, zeros = tmp_path_factory.mktemp("limits"), VALUES.nbytes, 1 << 40
    header = {
        "w": {"dtype": "F32", "shape": [len(VALUES)], "data_offsets": [0, size]},
        "zeros": {"dtype": "F32", "shape": [zeros // 4], "data_offsets": [size, size + zeros]},
    }
    write_pieces(root / "m.safetensors", [framed(header), VALUES.tobytes(), zeros])
    return root


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def connect(daemon, sent=b""):
    client = socket.create_connection((daemon.host, daemon.port), 30)
    client.sendall(sent)
    return client


def fetch(daemon, target):
    with contextlib.closing(daemon.connect()) as connection:
        connection.request("GET", target)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


def fetch_while_time_passes(daemon, clock, target):
    """For a request that has to wait in the queue. The clock moves only while it does."""
    with ThreadPoolExecutor() as pool:
        response = pool.submit(fetch, daemon, target)
        wait_until(lambda: response.done() or daemon.metric("tensord_queue_length"))
        clock.advance_until(lambda: not daemon.metric("tensord_queue_length"))
        return response.result()


def assert_overloaded(answer, limit):
    assert limit in answer.error(503, "overloaded")
    assert int(answer.headers["Retry-After"]) >= 1


def assert_light_routes_answer(daemon):
    for target in ["/healthz", "/readyz", "/metrics", "/models", "/models/m/tensors"]:
        fetch(daemon, target).ok()


@contextlib.contextmanager
def busy(daemon):
    """Holds a slot, with work that would take minutes."""
    with connect(daemon, b"GET /models/m/stats/zeros HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        wait_until(lambda: daemon.metric("tensord_conversions_active") == 1)
        yield


def test_idle_connections_and_stalled_downloads_starve_nobody(serve, root, held, clock):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    daemon = serve(root, "--idle-timeout", 600, env=clock.env)
    for _ in range(2000):
        held(connect(daemon))
    for i in range(200):
        assert held(daemon.begin(ENDLESS if i % 4 else "/models/m/tensors/zeros")).status == 200
    clock.advance_until(lambda: daemon.metric("tensord_answers_stalled") == 200, 500)
    assert daemon.metric("tensord_connections") == 2201
    assert daemon.metric("tensord_conversions_active") == 0

    assert_light_routes_answer(daemon)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: fetch(daemon, CONVERTED).ok(), range(32))) == {HALVES}
    assert fetch(daemon, "/models/m/tensors/w").ok() == VALUES.tobytes()
    assert daemon.metric('tensord_errors_total{code="overloaded"}') == 0


def test_past_the_last_connection(serve, root, held, clock):
    daemon = serve(root, "--max-connections", 3, env=clock.env)
    daemon.get("/healthz").ok()
    first, _ = held(connect(daemon)), held(connect(daemon))
    wait_until(lambda: daemon.metric("tensord_connections") == 3)
    for target in [CONVERTED, "/models/m/tensors/w", "/models/m/stats/w"]:
        answer = fetch(daemon, target)
        assert_overloaded(answer, "--max-connections")
        assert answer.headers["Connection"] == "close"
    assert_light_routes_answer(daemon)
    assert daemon.get(CONVERTED).ok() == HALVES
    spare = held(connect(daemon))
    clock.advance_until(lambda: select.select([spare], [], [], 0)[0], 10)
    assert spare.recv(1) == b"", "a spare connection that asks nothing is closed"

    first.close()
    wait_until(lambda: daemon.metric("tensord_connections") == 2)
    assert fetch(daemon, CONVERTED).ok() == HALVES


def test_the_queue(serve, root):
    daemon = serve(root, "--max-conversions", 1, "--max-queue", 2, "--queue-timeout", 60)
    with ThreadPoolExecutor() as pool:
        with busy(daemon):
            waiting = pool.submit(fetch, daemon, CONVERTED)
            with connect(daemon, f"GET {CONVERTED} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()):
                wait_until(lambda: daemon.metric("tensord_queue_length") == 2)
                assert_overloaded(fetch(daemon, CONVERTED), "--max-conversions")
                assert_light_routes_answer(daemon)
                assert daemon.tensor("m", "w").ok() == VALUES.tobytes()
                assert daemon.tensor("m", "w", slice=":8", dtype="f16").ok() == HALVES[:16]
                assert daemon.request("HEAD", CONVERTED).status == 200
            wait_until(lambda: daemon.metric("tensord_queue_length") == 1)
            assert not waiting.done()
        assert waiting.result().ok() == HALVES
    wait_until(lambda: daemon.metric("tensord_buffer_bytes") == 0)
    assert daemon.metric("tensord_conversions_active") == 0


def test_a_wait_ends(serve, root, tmp_path, clock):
    np.savez_compressed(tmp_path / "deflated.npz", w=VALUES)
    limits = ["--max-conversions", 1, "--queue-timeout", 5]
    daemon = serve(root, f"more={tmp_path}", *limits, env=clock.env)
    with busy(daemon):
        for target in [CONVERTED, "/models/more/deflated/tensors/w?range=0-0"]:
            assert_overloaded(fetch_while_time_passes(daemon, clock, target), "--max-conversions")


def test_a_stalled_client_lends_its_slot_and_gets_it_back(serve, root, clock):
    daemon = serve(root, "--max-conversions", 1, "--queue-timeout", 60, env=clock.env)
    with daemon.begin(ENDLESS) as stalled:
        assert fetch_while_time_passes(daemon, clock, CONVERTED).ok() == HALVES
        with busy(daemon):
            assert stalled.read(32 << 20) == bytes(32 << 20)


def test_buffer_memory_is_a_limit(serve, root, held):
    daemon = serve(root, "--buffer-memory", "8M", "--max-queue", 0)
    admitted = 0
    while (answer := held(daemon.begin(ENDLESS))).status == 200:
        admitted += 1
    assert_overloaded(Answer(answer.status, answer.headers, answer.read()), "--buffer-memory")
    assert admitted > 8, "later answers make do with smaller chunks"
    assert 6 << 20 < daemon.metric("tensord_buffer_bytes") <= 7 << 20
    assert_light_routes_answer(daemon)


def test_a_stalled_client_loses_memory_that_another_needs(serve, root, held, clock):
    daemon = serve(root, "--buffer-memory", "1M", "--queue-timeout", 60, env=clock.env)
    held(daemon.begin(ENDLESS))
    clock.advance_until(lambda: daemon.metric("tensord_answers_stalled") == 1)
    held(daemon.begin(ENDLESS))
    assert fetch_while_time_passes(daemon, clock, CONVERTED).ok() == HALVES
    assert daemon.metric("tensord_answers_evicted_total") == 1


def test_the_size_of_a_body(serve, root):
    daemon = serve(root, "--max-body", "2K")
    body = json.dumps({"tensors": [{"name": "w", "slice": "0:1"}]}).encode()
    daemon.request("POST", "/models/m/batch", body=body.ljust(2048)).ok()
    answer = daemon.request("POST", "/models/m/batch", body=body.ljust(2049))
    assert "2048" in answer.error(413, "body_too_large")


def test_bodies_count_as_buffer_memory(serve, root, held):
    daemon = serve(root, "--buffer-memory", "1M")
    head = b"POST /models/m/batch HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n"
    held(connect(daemon, head + bytes(900000)))
    wait_until(lambda: daemon.metric("tensord_buffer_bytes") > 800000)
    daemon.request("POST", "/models/m/batch", body=bytes(900000)).error(503, "overloaded")


@pytest.mark.parametrize(
    ("flag", "start"),
    [
        ("--idle-timeout", b"GET /"),
        ("--request-timeout", b"GET /healthz HTTP/1.1\r\nX: "),
        ("--request-timeout", b"POST /rescan HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"),
    ],
)
def test_a_client_that_trickles_is_cut(serve, root, clock, flag, start):
    daemon = serve(root, flag, 1, env=clock.env)
    with connect(daemon, start) as client, pytest.raises(ConnectionError):
        for _ in range(80):
            client.sendall(b"x")
            clock.advance(0.25)
    assert daemon.metric("tensord_connections_timed_out_total") == 1


def test_deadlines_spare_a_slow_download_and_end_a_stalled_one(serve, root, clock):
    daemon = serve(root, "--request-timeout", 1, "--idle-timeout", 2, env=clock.env)
    with daemon.begin(ENDLESS) as slow, daemon.begin(ENDLESS):
        cuts = 'tensord_answers_cut_short_total{method="GET",route="/models/{id}/tensors/{name}"}'
        clock.advance_until(lambda: slow.read(1 << 20) and daemon.metric(cuts))
        assert slow.read(32 << 20) == bytes(32 << 20)
        assert daemon.metric(cuts) == 1


def test_a_client_that_reads_slowly_has_not_stalled(serve, root, clock):
    daemon = serve(root, "--idle-timeout", 2, env=clock.env)
    with daemon.begin(ENDLESS) as slow:
        for _ in range(60):
            slow.read(16 << 10)
            clock.advance(0.05)
        assert slow.read(32 << 20) == bytes(32 << 20)


def test_a_client_that_stalls_on_json_gives_way_too(serve, root, tmp_path, held, clock):
    many = {f"{i:0200}": Raw("U8", (1,), b"x") for i in range(20000)}
    write_safetensors(tmp_path / "many.safetensors", many)
    limits = ["--max-conversions", "1", "--buffer-memory", "4M", "--queue-timeout", "60"]
    daemon = serve(root, f"more={tmp_path}", *limits, env=clock.env)
    assert held(daemon.begin("/models/more/many/stats")).status == 200
    assert daemon.metric("tensord_conversions_active") == 0
    assert daemon.metric("tensord_buffer_bytes") > 4 << 20
    assert fetch_while_time_passes(daemon, clock, CONVERTED).ok() == HALVES
    assert daemon.metric("tensord_answers_evicted_total") == 1


def test_connections_leave_descriptors_for_files(serve, root, held):
    daemon = serve(root, wrapper=["prlimit", "--nofile=128"])
    assert "taking only 72 connections" in daemon.log
    daemon.get("/healthz").ok()
    for _ in range(90):
        held(connect(daemon))
    assert_overloaded(fetch(daemon, CONVERTED), "--max-connections")
    assert daemon.get(CONVERTED).ok() == HALVES


def test_a_request_that_has_begun_is_answered_after_sigterm(serve, root):
    daemon = serve(root)
    daemon.models()  # a request that has to wait for the first scan would be turned away
    with connect(daemon, b"GET /models/m/info/w HTTP/1.1\r\n") as client:
        wait_until(lambda: daemon.metric("tensord_connections") == 2)
        daemon.process.terminate()
        wait_until(lambda: "stopping" in daemon.log)
        client.sendall(b"Host: localhost\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 200")
