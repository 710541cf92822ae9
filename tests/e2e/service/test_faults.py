"""Each allocation, read, open and stat of the daemon fails in turn. The answer is the right one or
an error that says so, and nothing of the failure is left afterwards. Under `./run sanitize`, the
daemon's exit status shows that no failure leaked."""

import http.client
import json
import os
import re
import shutil
import subprocess

import pytest

from faults.injector import ALLOCATION, FAULTS, LOOKUP, Injector
from faults.samples import SAMPLES, W
from support import files, hub, loras
from support.daemon import ROOT, wait_until
from support.files import write_gguf, write_safetensors
from support.numbers import converted


def clean_errors(target):
    return {(500, "io_error"), (429 if target.startswith("/hf/") else 503, "overloaded")}


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    shutil.copytree(ROOT / "docs/example-plugin", directory, dirs_exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-I{ROOT}/core/include", "whisper.c", "-o", "whisper.so"]
    subprocess.run(command, cwd=directory, check=True)
    return directory


class Subject:
    """A daemon that does nothing unasked, so that calls are counted alike each time."""

    def __init__(self, serve, tmp_path, plugins):
        self.root, self.clock = tmp_path / "models", 0
        self.root.mkdir()
        self.injector = Injector(tmp_path / "plan")
        flags = ["--watch", "false", "--rescan-interval", 0, "--workers", 1, "--sendfile=true"]
        self.daemon = serve(self.root, "--plugin-dir", plugins, *flags, env=self.injector.env)
        self.daemon.models()
        self.idle = self.daemon.descriptors(), self.daemon.threads()

    def add(self, write):
        made = write(self.root)
        self.files = [path for path in self.root.rglob("*") if path.is_file()]
        return made

    def touch(self):
        """So that no table, staged tensor or figure is in a cache."""
        self.clock += 1
        for path in self.files:
            os.utime(path, (self.clock, self.clock))

    def content(self, *request):
        """The body, less what `touch` changes."""
        return without_stamps(self.daemon.request(*request).ok())

    def catalog(self):
        pages = [f"/models/{id}{page}" for id in self.daemon.models() for page in ("", "/tensors")]
        return [without_stamps(self.daemon.get(page).body) for page in pages]

    def under(self, fault, number, *request):
        """The same, or None after a clean failure."""
        try:
            with self.injector.failing(fault, number):
                answer = self.daemon.request(*request)
        except http.client.IncompleteRead:
            return None
        except ConnectionError:
            # There was no memory for an error either, or the guard of a transfer cut it.
            assert fault.kind in (ALLOCATION, LOOKUP)
            return None
        if answer.status in (200, 206):
            return without_stamps(answer.body)
        error = answer.status, json.loads(answer.body)["error"]["code"]
        assert error in clean_errors(request[1]), (number, answer.body)
        return None

    def sweep(self, fault, *request):
        """Returns the right body, and how many of the faults made the request fail."""
        self.daemon.rescan()
        right, failures = self.content(*request), 0
        for number in self.injector.numbers():
            self.touch()
            self.daemon.rescan()
            body = self.under(fault, number, *request)
            assert body in (right, None), (request, number)
            assert self.content(*request) == right, (request, number)
            failures += body is None
        return right, failures

    def is_idle(self):
        self.daemon.models()
        return (self.daemon.descriptors(), self.daemon.threads()) == self.idle


def without_stamps(body):
    """Revisions, commits and dates."""
    return re.sub(rb'"([0-9a-f]{16,}|\d{4}-\d\d-\d\dT[^"]+)"', b'""', body)


@pytest.fixture
def subject(serve, tmp_path, plugins):
    subject = Subject(serve, tmp_path, plugins)
    yield subject
    wait_until(subject.is_idle)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_scan_lists_the_whole_model_or_says_what_failed(subject, name):
    sample = subject.add(SAMPLES[name])
    subject.daemon.rescan()
    right = subject.catalog()
    assert list(subject.daemon.models()) == [sample.model]

    for label, fault in FAULTS.items():
        failures = 0
        for number in subject.injector.numbers():
            subject.touch()
            if subject.under(fault, number, "POST", "/rescan") is not None:
                seen = subject.catalog()
                if seen == right:
                    continue
                cause = "out of memory" if fault.kind == ALLOCATION else os.strerror(fault.errnum)
                assert cause.encode() in b"".join(seen), (label, number, seen)
            failures += 1
            subject.daemon.rescan()
            assert subject.catalog() == right, (label, number)
        assert failures, label


def versions(root):
    """Two snapshots that share their weights, and a folder whose name is taken."""
    code = {"config.json": b'{"auto_map": {"AutoModel": "a.A"}}', "a.py": b"from .b import B"}
    shared = hub.PLAIN | code | {"b.py": b"pass", "training_args.bin": b"."}
    for commit in "12":
        folder = hub.cache_snapshot(root, "a/b-c", commit * 40, shared)
    hub.write(folder, {"refs/team/v1": b"1" * 40})
    hub.write(root / "a/b/c", {"model.safetensors": hub.weights()})


@pytest.mark.slow
def test_a_scan_of_a_cache_recovers_and_never_lacks_memory_in_silence(subject):
    subject.add(versions)
    targets = ["/models", "/hf/api/models/a/b-c/refs", "/hf/api/models/a/b-c/revision/team/v1"]

    def answers():
        return [subject.content("GET", target) for target in targets]

    subject.daemon.rescan()
    right = answers()
    assert b"b.py" in right[2]
    for label, fault in FAULTS.items():
        for number in subject.injector.numbers():
            subject.touch()
            is_done = subject.under(fault, number, "POST", "/rescan") is not None
            if is_done and fault.kind == ALLOCATION:
                listed = subject.content("GET", "/models")
                assert b"out of memory" in listed or answers() == right, (label, number)
            subject.daemon.rescan()
            assert answers() == right, (label, number)


@pytest.mark.parametrize("name", SAMPLES)
def test_metadata_and_a_tensor_are_right_or_refused(subject, name):
    sample = subject.add(SAMPLES[name])
    model = f"/models/{sample.model}"
    for label, fault in FAULTS.items():
        subject.sweep(fault, "GET", f"{model}/metadata")
        subject.sweep(fault, "GET", f"{model}/tensors")
        body, failures = subject.sweep(fault, "GET", f"{model}/tensors/{sample.tensor}?dtype=f64")
        assert body == converted(sample.values, "f64")
        assert failures, label


@pytest.mark.parametrize("label", ["allocation", "allocations"])
def test_a_shortage_at_first_use_is_not_for_ever(subject, label):
    """Plugins and OpenSSL's parts are set up once."""
    sample = subject.add(SAMPLES["plugin"])
    tensor = f"/models/{sample.model}/tensors/{sample.tensor}"
    two_ranges = ("GET", tensor, {"Range": "bytes=0-3,8-11"})
    for request in [("POST", "/rescan"), two_ranges]:
        for number in subject.injector.numbers():
            subject.touch()
            subject.daemon.get("/healthz")  # connects again, if need be
            if request == two_ranges:
                subject.daemon.rescan()
            subject.under(FAULTS[label], number, *request)
    assert subject.daemon.get(tensor).ok() == sample.values.tobytes()
    assert subject.daemon.request(*two_ranges).status == 206


def family(root):
    """A model that streams, one that plan=llama can cut, and a LoRA for it."""
    projection = "model.layers.0.self_attn.q_proj"
    large = files.Raw("F16", (512, 512), bytes(range(64)) * 8192)
    write_safetensors(root / "large.safetensors", {"w": large})
    keys = {
        "general.architecture": (files.STRING, "llama"),
        "llama.attention.head_count": (files.U32, 2),
    }
    write_gguf(root / "cut.gguf", {"blk.0.attn_q.weight": W}, keys)
    metadata = {"a key of some length": "a value of some length"}
    write_safetensors(root / "m/model.safetensors", {f"{projection}.weight": W, "w": W}, metadata)
    (root / "m/config.json").write_text('{"num_attention_heads": 2}')
    lora = {"A": files.Raw("F32", (1, 6), bytes(24)), "B": files.Raw("F32", (4, 1), bytes(16))}
    write_safetensors(
        root / "lora.safetensors", {f"{projection}.lora_{x}.weight": lora[x] for x in lora}
    )


BATCH = {
    "tensors": [
        {"name": "w", "as": "a name of some length", "rows": [3, 1], "dtype": "f16"},
        {"name": "model.layers.0.self_attn.q_proj.weight", "slice": "1:3"},
    ]
}
REQUESTS = [
    "/models?match=m*",
    "/models/m",
    "/models/m/tensors",
    "/models/m/info/w",
    "/models/m/decoding",
    "/models/m/tensors/w?plane=codes&slice=1:,2:",
    "/models/m/tensors/w?rows=2,0&format=json",
    "/models/m/tensors/w?shard=1/2&axis=1&format=safetensors",
    "/models/large/tensors/w",
    "/models/large/tensors/w?dtype=f32&format=npy",
    "/models/m/files/config.json",
    "/models/m/export?format=bpk&dtype=f16",
    "/models/m/export?shard=1/2&plan=llama",
    "/models/cut/export?shard=1/2&plan=llama",
    "/models/m/batch",
    "/models/m/pretrained?dtype=f16",
    "/models/m/stats",
    "/models/large/stats/w?slice=::2",
    "/models/m/diff?against=m",
    "/models/lora/compatible?base=m",
    "/hf/api/models",
    "/hf/api/models/m?blobs=true",
    "/hf/api/models/m/tree/main?recursive=true",
    "/hf/m/resolve/main/config.json",
    "/hf/m/resolve/main/model.safetensors",
    "/info",
]


@pytest.mark.parametrize("target", REQUESTS)
def test_every_route_is_right_or_refuses(subject, target):
    subject.add(family)
    request = ("GET", target)
    if target.endswith("batch"):
        request = ("POST", target, None, json.dumps(BATCH).encode())
    assert sum(subject.sweep(fault, *request)[1] for fault in FAULTS.values())


def adapted(root):
    """A tied base, and adapters that between them need each kind of array."""
    base, normal = loras.llama(), loras.normal
    del base["lm_head.weight"]
    loras.write_base(root / "m", base, tie_word_embeddings=True)
    tokens = {f"{loras.EMBED}.token_adapter.trainable_tokens_delta": normal(2, 32)}
    settings = {"trainable_token_indices": [7, 2], "alpha_pattern": {"q_proj": 1, ".*head": 2}}
    loras.write_peft(root / "peft", tokens | loras.pair("lm_head", 50, 32), **settings)
    flat = "lora_unet_layers_0_self_attn_q_proj"
    dora = {flat + ".dora_scale": normal(1, 32), flat + ".alpha": normal()}
    loras.write(root / "kohya", loras.kohya("layers.0.self_attn.q_proj", 32, 32) | dora)


def test_a_merge_is_right_or_refused(subject):
    subject.add(adapted)
    target = "/models/m/export?lora=peft&lora=kohya&shard=1/2&split=*:0"
    assert sum(subject.sweep(fault, "GET", target)[1] for fault in FAULTS.values())
