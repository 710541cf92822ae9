"""Three replicas behind HAProxy, with the configuration in deploy/."""

import contextlib
import csv
import http.client
import os
import re
import shutil
import socket
import subprocess
from urllib.parse import quote

import numpy as np
import pytest
import safetensors.numpy

from support.daemon import ROOT, Answer, Daemon, wait_until
from support.programs import need_program

pytestmark = pytest.mark.external

TOKEN = {"Authorization": "Bearer open-sesame-please"}
REPOS = [f"org/repo-{n}" for n in range(24)]


class Cluster:
    def __init__(self, stack, directory, copies):
        token = directory / "token"
        token.write_text("open-sesame-please")
        self.replicas = {
            f"replica{n}": stack.enter_context(
                Daemon(copy, "--etag", "portable", "--token-file", token)
            )
            for n, copy in enumerate(copies, 1)
        }
        for replica in self.replicas.values():
            wait_until(lambda replica=replica: replica.get("/readyz").status == 200)
        front, status = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)
        )
        self.front, self.status = front.getsockname(), status.getsockname()

        config = (ROOT / "deploy/haproxy.cfg").read_text()
        ours = [f"fd@{front.fileno()}", f"fd@{status.fileno()}"]
        ours += [f"127.0.0.1:{replica.port}" for replica in self.replicas.values()]
        config = re.sub(r"(?m)^( +(?:bind|server \w+) )\S+", lambda m: m[1] + ours.pop(0), config)
        assert not ours
        if os.geteuid() != 0:  # only root can become another user
            config = re.sub(r"(?m)^ +(user|group) .*", "", config)
        (directory / "haproxy.cfg").write_text(config)
        proxy = subprocess.Popen(
            [need_program("haproxy"), "-db", "-f", directory / "haproxy.cfg"],
            pass_fds=[front.fileno(), status.fileno()],
            stdout=subprocess.DEVNULL,
        )
        stack.enter_context(proxy)
        stack.callback(proxy.kill)
        wait_until(lambda: all(row["check_code"] == "200" for row in self.servers().values()))

    def servers(self):
        """The proxy's own account of each replica."""
        with contextlib.closing(http.client.HTTPConnection(*self.status, timeout=20)) as connection:
            connection.request("GET", "/;csv")
            rows = csv.DictReader(connection.getresponse().read().decode().splitlines())
        return {row["svname"]: row for row in rows if row["svname"] in self.replicas}

    def begin(self, target, headers=None, body=None):
        connection = http.client.HTTPConnection(*self.front, timeout=60)
        headers = TOKEN | {"Connection": "close"} | (headers or {})
        connection.request("POST" if body else "GET", target, body, headers)
        return connection.getresponse()

    def ask(self, target, headers=None, body=None):
        with self.begin(target, headers, body) as response:
            return Answer(response.status, response.headers, response.read())

    def replica_for(self, target):
        return self.ask(target).headers["X-Replica"]

    def kill(self, name):
        """Without warning, as when its machine fails."""
        replica = self.replicas[name]
        replica.process.kill()
        with pytest.raises(AssertionError):  # which is how stop() reports an unclean exit
            replica.stop()


@pytest.fixture
def models(tmp_path):
    for repo in REPOS:
        (tmp_path / "models" / repo).mkdir(parents=True)
        safetensors.numpy.save_file(
            {"a/b": np.arange(6, dtype="f4")}, tmp_path / "models" / repo / "model.safetensors"
        )
        (tmp_path / "models" / repo / "config.json").write_text("{}")
    return tmp_path / "models"


@pytest.fixture
def start(tmp_path, models):
    """Gives each replica its own copy of the models, as `rsync -t` would."""
    with contextlib.ExitStack() as stack:
        yield lambda: Cluster(
            stack, tmp_path, [shutil.copytree(models, tmp_path / f"copy{n}") for n in range(3)]
        )


def test_every_spelling_of_a_model_goes_to_one_replica(start):
    cluster = start()
    homes = set()
    for repo in REPOS:
        file = f"{repo}/model.safetensors"
        names = [file, quote(file, safe=""), repo, repo.replace("/", "%2f"), f"{repo}/model"]
        routes = ["", "/tensors", "/tensors/a/b?dtype=f16", "/info/a%2Fb", "/metadata", "/export"]
        routes += ["/files/config.json", "/stats", "/stats/a/b", f"/diff?against={REPOS[0]}"]
        answers = [cluster.ask(f"/models/{name}/tensors") for name in names]
        answers += [cluster.ask(f"/models/{file}{route}") for route in routes]
        answers += [cluster.ask(f"/models/{repo}/batch", body=b'{"tensors": [{"name": "a/b"}]}')]
        others = [
            f"/hf/{repo}/resolve/main/{name}" for name in ("config.json", "model.safetensors")
        ]
        others += [f"/hf/api/models/{repo}{rest}" for rest in ("", "/revision/main", "/tree/main")]
        others += [f"/repos/{repo}{at}/model.safetensors" for at in ("", "@bf16", "%40main")]
        others += [f"/models/{repo}/check"]
        answers += map(cluster.ask, others)
        assert {answer.status for answer in answers} == {200}
        (home,) = {answer.headers["X-Replica"] for answer in answers}
        homes.add(home)
    assert homes == set(cluster.replicas)


def test_shards_and_tags_go_where_their_alias_goes(start):
    cluster = start()
    endings = ["-00001-of-00003.gguf", "/model.safetensors.index.json", "/pytorch_model.bin"]
    for repo in REPOS:
        spellings = [repo + ending for ending in ["", ".onnx", ":latest", "%3Alatest", *endings]]
        assert len({cluster.replica_for(f"/models/{name}") for name in spellings}) == 1


def test_the_proxy_passes_on_what_a_replica_would_say(start):
    cluster = start()
    assert {cluster.replica_for("/models") for _ in range(12)} == set(cluster.replicas)
    cluster.ask("/models", {"Authorization": "Bearer wrong"}).error(401, "unauthorized")
    cluster.ask("/models/nothing/tensors").error(404, "model_not_found")
    cluster.ask("/models/%zz").error(400, "bad_request")
    rows = [3, 1] * 6000  # a URL of 24 KB
    answer = cluster.ask(f"/models/{REPOS[0]}/tensors/a/b?rows={','.join(map(str, rows))}")
    assert answer.ok() == np.array(rows, "f4").tobytes()


def test_only_a_lost_replicas_models_move(start):
    cluster = start()
    before = {repo: cluster.replica_for(f"/models/{repo}") for repo in REPOS}
    cluster.kill("replica2")
    for repo in REPOS:  # most likely before a health check has noticed
        cluster.ask(f"/models/{repo}").ok()
    wait_until(lambda: cluster.servers()["replica2"]["status"] == "DOWN")
    after = {repo: cluster.replica_for(f"/models/{repo}") for repo in REPOS}
    moved = {repo for repo in REPOS if after[repo] != before[repo]}
    assert moved == {repo for repo in REPOS if before[repo] == "replica2"} != set()


def test_an_export_resumes_on_another_replica(start, models):
    # The answer is far larger than the sockets between replica and client can hold.
    random = np.random.default_rng(8)
    weights = {f"w{n}": random.standard_normal((2048, 1024), "f4").astype("f2") for n in range(8)}
    safetensors.numpy.save_file(weights, models / "big.safetensors")
    cluster = start()
    target = "/models/big.safetensors/export?dtype=f64"

    with cluster.begin(target) as first:
        received = first.read(1_000_001)
        cluster.kill(first.headers["X-Replica"])
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)) as cut:
            first.read()
    received += getattr(cut.value, "partial", b"")

    resume = {"Range": f"bytes={len(received)}-", "If-Range": first.headers["ETag"]}
    rest = cluster.ask(target, resume)
    assert rest.status == 206
    assert rest.headers["X-Replica"] != first.headers["X-Replica"]
    exported = safetensors.numpy.load(received + rest.body)
    assert exported.keys() == weights.keys()
    for name, weight in weights.items():
        assert exported[name].tobytes() == weight.astype("f8").tobytes()
