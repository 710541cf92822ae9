"""/metrics and the access log."""

import json
import os
import re
import socket

import pytest

from support.daemon import ROOT, tensord, wait_until
from support.files import Raw, write_pieces, write_safetensors
from support.programs import run

SIZE = 64 << 20
TENSOR = 'method="GET",route="/models/{id}/tensors/{name}"'


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "models"
    write_safetensors(root / "m.safetensors", {"w": Raw("F32", (SIZE // 4,), bytes(SIZE))})
    write_pieces(root / 'bro"ken\n.gguf', [b"<html>"])
    return root


def use(daemon):
    daemon.tensor("m", "w", slice=":10").ok()
    daemon.tensor("m", "w", slice=":100000", dtype="f16").ok()
    daemon.request("HEAD", "/models/m/tensors/w").ok()
    daemon.tensor("m", 'no"thing').error(404, "tensor_not_found")
    daemon.request("BREW", "/nowhere").error(404, "route_not_found")
    daemon.get("/metrics").ok()


def test_the_counts(serve, root):
    daemon = serve(root)
    use(daemon)
    missing = len(daemon.tensor("m", 'no"thing').body)
    for series, value in {
        f'tensord_requests_total{{{TENSOR},status="200"}}': 3,
        f'tensord_requests_total{{{TENSOR},status="404"}}': 2,
        'tensord_requests_total{method="other",route="other",status="404"}': 1,
        f"tensord_sent_bytes_total{{{TENSOR}}}": 40 + 200000 + 2 * missing,
        f'tensord_request_duration_seconds_bucket{{{TENSOR},le="60"}}': 5,
        f"tensord_first_byte_duration_seconds_count{{{TENSOR}}}": 5,
        'tensord_errors_total{code="tensor_not_found"}': 2,
        'tensord_conversions_total{device="cpu"}': 1,
        'tensord_models{status="ok"}': 1,
        'tensord_models{status="error"}': 1,
        "tensord_tensors": 1,
        "tensord_requests_in_flight": 1,
        "process_open_fds": daemon.descriptors() - 1,  # the kept file goes with this request
    }.items():
        assert abs(daemon.metric(series) - value) <= (series == "process_open_fds"), series


@pytest.mark.parametrize("query", ["", "?dtype=f64"])
def test_an_answer_cut_short_counts_what_arrived(serve, root, query):
    daemon = serve(root)
    with daemon.begin(f"/models/m/tensors/w{query}") as download:
        download.read(8 << 20)
    wait_until(lambda: daemon.metric(f"tensord_answers_cut_short_total{{{TENSOR}}}") == 1)
    assert 7 << 20 < daemon.metric(f"tensord_sent_bytes_total{{{TENSOR}}}") < 9 << 20


def test_labels_are_bounded_and_every_metric_is_in_the_manual(serve, root):
    daemon = serve(root)
    use(daemon)
    text = daemon.get("/metrics").ok().decode()
    assert not re.search("thing|nowhere|BREW|bro", text)
    series = [line.rsplit(" ", 1)[0] for line in text.splitlines() if line[0] != "#"]
    assert len(series) == len(set(series))
    manual = (ROOT / "docs/service.md").read_text()
    assert set(re.findall(r"# TYPE (\S+)", text)) == set(
        re.findall(r"`((?:tensord|process)_\w+)`", manual)
    )


def test_promtool_accepts_it(serve, root):
    daemon = serve(root)
    use(daemon)
    result = run("promtool", "check", "metrics", input=daemon.get("/metrics").ok().decode())
    assert result.stdout + result.stderr == ""


def logged(serve, root, form):
    """The lines of a good request and a hostile one."""
    log, tokens = root.parent / "access.log", root.parent / "tokens"
    tokens.write_text("s3cret-and-long-enough")
    daemon = serve(root, "--access-log", log, "--access-log-format", form, "--token-file", tokens)
    daemon.tensor("m", "w", {"Authorization": "Bearer s3cret-and-long-enough"}, slice="0:10").ok()
    wait_until(log.read_text)
    with socket.create_connection((daemon.host, daemon.port)) as client:
        client.sendall(
            b'GET /a"\\\x1b\xff?access_token=s3cret&x=%0A HTTP/1.1\r\nHost: localhost\r\n'
            b'User-Agent: " 200 \xe2\x80\xa8\x1b[2J\r\nReferer: /?Token=s3cret\r\n\r\n'
        )
        wait_until(lambda: log.read_text().count("\n") == 2)
    assert "s3cret" not in log.read_text() + daemon.log
    assert all(32 <= byte < 127 for byte in log.read_bytes().replace(b"\n", b""))
    return log.read_text().splitlines()


def test_the_plain_log(serve, root):
    date = r"\[\d\d/\w{3}/\d{4}(?::\d\d){3} \+0000\]"
    form = rf'127.0.0.1 - - {date} "([^"]*)" (\d+) (\d+) "([^"]*)" "([^"]*)" \d+\.\d+ (\S+)'
    good, bad = (re.fullmatch(form, line).groups() for line in logged(serve, root, "plain"))
    assert good == ("GET /models/m/tensors/w?slice=0%3A10 HTTP/1.1", "200", "40", "-", "-", "-")
    assert bad[:2] == (r"GET /a\x22\x5C\x1B\xFF?access_token=...&x=%0A HTTP/1.1", "401")
    assert bad[3:] == ("/?Token=...", r"\x22 200 \xE2\x80\xA8\x1B[2J", "unauthorized")


def test_the_json_log(serve, root):
    good, bad = map(json.loads, logged(serve, root, "json"))
    assert good | {"time": None, "seconds": None} == {
        "token": None,
        **dict.fromkeys(["time", "seconds", "error", "referer", "agent"]),
        "client": "127.0.0.1",
        "method": "GET",
        "target": "/models/m/tensors/w?slice=0%3A10",
        "status": 200,
        "bytes": 40,
        "whole": True,
    }
    assert bad["target"] == '/a"\\\x1b\ufffd?access_token=...&x=%0A'
    assert (bad["agent"], bad["error"]) == ('" 200 \u2028\x1b[2J', "unauthorized")


def test_the_log_is_reopened_on_sighup(serve, root):
    log = root.parent / "access.log"
    daemon = serve(root, "--access-log", log)
    daemon.get("/healthz").ok()
    wait_until(log.read_text)
    old = log.rename(root.parent / "access.log.1")
    daemon.reload()
    daemon.get("/info").ok()
    wait_until(log.read_text)
    assert "/info" in log.read_text() and "/info" not in old.read_text()


def test_a_full_disk_under_the_log_stops_nothing(serve, root):
    daemon = serve(root, "--access-log", "/dev/full")
    for _ in range(3):
        daemon.get("/healthz").ok()
    assert daemon.log.count("being lost") == 1


def test_a_log_that_nobody_reads_stops_nothing(serve, root):
    pipe = root.parent / "pipe"
    os.mkfifo(pipe)
    assert "cannot write" in tensord("serve", root, "--access-log", pipe).stderr
    with open(pipe, "r+b", buffering=0) as reader:
        daemon = serve(root, "--access-log", pipe, "--access-log-format", "json")
        for _ in range(30):
            daemon.get("/healthz", {"User-Agent": "x" * 9000}).ok()
        assert "being lost" in daemon.log
        reader.read(1 << 20)
        daemon.get("/info").ok()
        daemon.stop()
        assert json.loads(reader.read(1 << 20).splitlines()[-1])["target"] == "/info"
