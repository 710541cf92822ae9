"""Ranges, conditions, paths, listings and access, as HTTP clients meet them."""

import email
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.daemon import Daemon, tensord
from support.files import Raw, write_safetensors
from support.numbers import assert_same_bytes, converted

W = np.random.default_rng(0).normal(size=(700, 1000)).astype(np.float32)
ODD_NAMES = ["", "a/b:0", "info", "tensors/x", "a b+c%d?e#f", "é\n", "nul\0x", "nul", "../x"]
URL = "/models/m/tensors/w"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("http")
    (root / "m").mkdir()
    save_file({"w": W}, root / "m" / "model.safetensors")
    (root / "m" / "config.json").write_text('{"a": 1}')
    (root / "m" / "credentials.json").write_text("secret")
    (root / "outside.txt").write_text("secret")
    odd = {name: Raw("U8", (1,), bytes([i])) for i, name in enumerate(ODD_NAMES)}
    write_safetensors(root / "odd.safetensors", odd)
    write_safetensors(root / "m" / "tensors" / "v.safetensors", {"inner": Raw("U8", (1,), b"i")})
    return root


@pytest.fixture(scope="module")
def daemon(root):
    with Daemon(root, "--device", "cpu") as daemon:
        yield daemon


BODIES = [({}, W.tobytes()), ({"slice": ":,3:", "dtype": "f16"}, converted(W[:, 3:], "f16"))]
both_bodies = pytest.mark.parametrize(("params", "want"), BODIES, ids=["stored", "computed"])


@both_bodies
def test_range_header(daemon, params, want):
    size = len(want)
    for header, first, last in [
        ("bytes=0-0", 0, 0),
        ("bytes=7-200001", 7, 200001),
        ("bytes=1001-", 1001, size - 1),
        ("bytes=-9", size - 9, size - 1),
        (f"bytes=-{size + 1}", 0, size - 1),
        ("BYTES=5-99999999999999999999999", 5, size - 1),
        (f"bytes={size}-, 3-4,", 3, 4),
    ]:
        answer = daemon.get(URL, {"Range": header}, **params)
        assert (answer.status, answer.headers["Content-Range"]) == (
            206,
            f"bytes {first}-{last}/{size}",
        )
        assert_same_bytes(answer.body, want[first : last + 1])
    for header in [f"bytes={size}-", "bytes=-0", "bytes=5-2", "bytes=x", "bytes=" + "0-0," * 1025]:
        answer = daemon.get(URL, {"Range": header}, **params)
        answer.error(416, "range_not_satisfiable")
        assert answer.headers["Content-Range"] == f"bytes */{size}"
    assert_same_bytes(daemon.get(URL, {"Range": "rows=0-1"}, **params).ok(), want)
    assert daemon.get(URL, {"Range": "bytes=2-"}, range="10-19", **params).body == want[12:20]


@both_bodies
def test_multipart_ranges(daemon, params, want):
    spans = [(900001, 1200000), (0, 2), (1, 5)]
    answer = daemon.get(URL, {"Range": "bytes=" + ",".join(f"{a}-{b}" for a, b in spans)}, **params)
    assert answer.status == 206
    head = f"Content-Type: {answer.headers['Content-Type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + answer.body).get_payload()
    for (first, last), part in zip(spans, parts, strict=True):
        assert part["Content-Range"] == f"bytes {first}-{last}/{len(want)}"
        assert_same_bytes(part.get_payload(decode=True), want[first : last + 1])


@both_bodies
def test_head_and_conditions(daemon, params, want):
    get, head = (daemon.request(method, URL, **params) for method in ("GET", "HEAD"))
    del get.headers["Date"], head.headers["Date"]
    assert (head.body, head.headers.items()) == (b"", get.headers.items())
    assert get.headers["Accept-Ranges"] == "bytes"
    assert get.headers["X-Model-Revision"] == daemon.model("m")["revision"]
    assert get.headers["X-Tensor-Device"] == ("cpu" if params else None)

    etag = get.headers["ETag"]
    for headers, status, length in [
        ({"If-None-Match": etag}, 304, 0),
        ({"If-None-Match": f'"x", W/{etag}'}, 304, 0),
        ({"If-None-Match": "*", "Range": "bytes=0-0"}, 304, 0),
        ({"If-None-Match": '"x"'}, 200, len(want)),
        ({"If-Match": f'"x", {etag}'}, 200, len(want)),
        ({"If-Range": etag, "Range": "bytes=0-3"}, 206, 4),
        ({"If-Range": '"x"', "Range": "bytes=0-3"}, 200, len(want)),
        ({"If-Range": f"W/{etag}", "Range": "bytes=0-3"}, 200, len(want)),
    ]:
        answer = daemon.get(URL, headers, **params)
        assert (answer.status, len(answer.body), answer.headers["ETag"]) == (status, length, etag)
    for tag in ['"x"', f"W/{etag}"]:
        daemon.get(URL, {"If-Match": tag}, **params).error(412, "precondition_failed")


def test_etags_differ_exactly_when_answers_do(daemon):
    def etag(query):
        return daemon.request("HEAD", f"{URL}?{query}").headers["ETag"]

    different = [
        "&",
        "dtype=f16",
        "dtype=bf16",
        "format=npy",
        "format=safetensors",
        "slice=0",
        "slice=1",
        "slice=0:1",
        "slice=:,0",
        "rows=1,0",
        "rows=2,0",
        "range=0-3",
        "range=4-7",
        "slice=::2",
        "slice=:350",
    ]
    assert len({etag(query) for query in different}) == len(different)
    assert etag("") == etag("dtype=compute") == etag("slice=...") == etag("device=cpu")
    assert etag("shard=0/2") == etag("slice=:350")


def test_revision_parameter(daemon):
    revision = daemon.model("m")["revision"]
    daemon.get(URL, revision=revision, slice=0).ok()
    for url in [URL, "/models/m/metadata", "/models/m/files/config.json"]:
        assert revision in daemon.get(url, revision="old").error(409, "model_changed")


def test_parallel_conversions_stay_apart(serve, root):
    daemon = serve(root, "--workers", 4)

    def fetch(row):
        with daemon.begin(f"{URL}?slice={row}:&dtype=f64") as response:
            assert_same_bytes(response.read(), converted(W[row:], "f64"))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(fetch, range(18)))


def test_any_name_is_listed_and_reachable(daemon):
    assert list(daemon.tensors("odd")) == sorted(ODD_NAMES, key=str.encode)
    for value, name in enumerate(ODD_NAMES):
        assert daemon.tensor("odd", name).ok() == bytes([value])
    assert daemon.get("/models/odd/tensors/a/b:0").ok() == b"\1"
    assert daemon.get("/models/odd/tensors/tensors/x").ok() == b"\3"
    assert daemon.get("/models/odd/info/info").json()["name"] == "info"


def test_paths_split_after_an_id_before_an_alias(daemon):
    assert daemon.get("/models/m%2Fmodel.safetensors").json()["id"] == "m/model.safetensors"
    assert daemon.get("/models/m/tensors/v.safetensors/tensors/inner").ok() == b"i"
    assert daemon.get("/models/m/tensors/v/tensors/inner").ok() == b"i"
    daemon.get("/models/m%2Ftensors%2Fnothing").error(404, "model_not_found")


def test_errors_name_the_nearest_thing(daemon):
    assert "'m/model'" in daemon.get("/models/m/modle/tensors").error(404, "model_not_found")
    assert "'a/b:0'" in daemon.tensor("odd", "a/b:1").error(404, "tensor_not_found")
    assert "'dtype'" in daemon.get(URL, dtpye="f16").error(400, "unknown_parameter")
    assert "/tensors" in daemon.get("/models/m/model.safetensors/tensor/w").error(
        404, "route_not_found"
    )
    daemon.get("/nothing").error(404, "route_not_found")
    daemon.get("/models/m/tensors/%zz").error(400, "bad_request")
    daemon.get("/models/%ff%0d%0a").error(404, "model_not_found")
    daemon.get(URL, device="cuda", dtype="f16").error(422, "device_unavailable")


def test_an_unknown_path_lists_each_route_once(daemon):
    routes = daemon.get("/hf").error(404, "route_not_found").split(" are ")[1].split(", ")
    assert "/hf/api/models/{path}" in routes and len(routes) == len(set(routes))


def test_methods_and_bodies(daemon):
    for method, url, allowed in [("GET", "/rescan", "POST"), ("DELETE", URL, "GET, HEAD")]:
        answer = daemon.request(method, url)
        answer.error(405, "method_not_allowed")
        assert answer.headers["Allow"] == allowed
    assert daemon.request("POST", "/rescan", body=b"{}").json() == {"models": 3, "broken": 0}
    daemon.request("POST", "/rescan", {"Content-Length": str(1 << 40)}).error(413, "body_too_large")


def test_only_listed_files_are_reachable(daemon, root):
    files = daemon.model("m")["files"]
    assert [file["path"] for file in files] == ["model.safetensors", "config.json"]
    for file in files:
        want = (root / "m" / file["path"]).read_bytes()
        assert file["bytes"] == len(want)
        assert_same_bytes(daemon.get(f"/models/m/files/{file['path']}").ok(), want)
    assert daemon.get("/models/m/files/config.json", {"Range": "bytes=1-3"}).body == b'"a"'
    for path in [
        "credentials.json",
        "../outside.txt",
        "%2e%2e%2foutside.txt",
        "config.json%00",
        "",
        f"{root}/outside.txt",
    ]:
        daemon.get(f"/models/m/files/{path}").error(404, "file_not_found")


@pytest.mark.parametrize(
    ("url", "key", "field"),
    [("/models", "models", "id"), ("/models/odd/tensors", "tensors", "name")],
)
def test_pages_join_up(daemon, url, key, field):
    whole = daemon.get(url).json()
    assert whole["next"] is None and whole["total"] == len(whole[key])
    pages = [daemon.get(url, limit=1).json()]
    while pages[-1]["next"]:
        pages.append(daemon.get(url, limit=1, after=pages[-1]["next"]).json())
    assert [page[key] for page in pages] == [[item] for item in whole[key]]
    assert {page["total"] for page in pages} == {whole["total"]}

    matched = daemon.get(url, match="*/*").json()
    assert matched[key] == [item for item in whole[key] if "/" in item[field]]
    assert matched["total"] == len(matched[key])
    for params in [{"limit": 0}, {"limit": "x"}, {"after": "zz"}]:
        daemon.get(url, **params).error(400, "invalid_parameter")


def test_probes_and_info(daemon):
    assert daemon.get("/healthz").json() == daemon.get("/readyz").json() == {"status": "ok"}
    info = daemon.get("/info").json()
    assert f"tensord {info['version']}\n" == tensord("--version").stdout
    assert (info["compute_dtype"], info["devices"][0]["device"]) == ("F32", "cpu")


def test_a_foreign_host_is_refused_on_loopback(daemon):
    for host in ["localhost", "LOCALHOST:1", "127.0.0.1:8470", "[::1]:8470"]:
        daemon.get("/models", {"Host": host}).ok()
    for host in ["models.example", "localhost.example:8470", "127.0.0.1.example"]:
        daemon.get("/models", {"Host": host}).error(403, "forbidden_host")


def test_tokens(serve, root, tmp_path):
    (tmp_path / "tokens").write_bytes(
        b"\xef\xbb\xbfthe-primary-token\r\n# note\r\n\r\n the-second-token \r\n"
    )
    daemon = serve(root, "--token-file", tmp_path / "tokens")
    for token in ["the-primary-token", "the-second-token"]:
        daemon.get(
            URL, {"Authorization": f"bearer {token}", "Host": "models.example"}, slice=0
        ).ok()
    for headers in [
        {},
        *(
            {"Authorization": v}
            for v in [
                "Bearer the-primary-toke",
                "Bearer ",
                "Bearer # note",
                "Basic the-primary-token",
            ]
        ),
    ]:
        for url in [URL, "/models", "/info", "/nothing", "/models/nothing"]:
            answer = daemon.get(url, headers)
            answer.error(401, "unauthorized")
            assert answer.headers["WWW-Authenticate"] == "Bearer"
    daemon.get("/healthz").ok()
    assert "primary" not in daemon.log


def test_ipv6(serve, root):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert serve(root, "--listen", "[::1]:0").get(URL, slice=0).ok() == W[0].tobytes()


def test_only_a_crowd_of_small_requests_yields_its_wake_ups(serve, root):
    daemon = serve(root)
    clients = [daemon.connect() for _ in range(6)]

    def yielding_after(busy):
        for client in busy * 70:
            client.request("GET", f"{URL}?range=0-3")
            assert client.getresponse().read() == W[0, :1].tobytes()
        threads = os.listdir(f"/proc/{daemon.process.pid}/task")
        return sum(os.sched_getscheduler(int(thread)) == os.SCHED_BATCH for thread in threads)

    assert [yielding_after(busy) for busy in (clients[:1], clients, clients[:1])] == [0, 6, 5]
