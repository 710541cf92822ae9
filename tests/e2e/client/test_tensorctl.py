"""The command tensorctl, run as a user runs it, against the real daemon."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.certificates import make_certificate
from support.daemon import ROOT, Daemon, environment, tensord, wait_until
from support.files import Raw, write_safetensors
from support.proxy import Proxy

PIECE = 16 << 20
RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((6, 4), np.float32)
SMALL = {"m.a.weight": WEIGHT, "m.steps": np.arange(5), "other": np.ones(1200, np.float16)}
TUNED = {"m.a.weight": WEIGHT + RNG.random((6, 4), np.float32), "m.steps": np.arange(6)}
LORA_A, LORA_B = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in [(2, 4), (6, 2)])
BIG = {"w": RNG.random(9 << 20, np.float32)}  # two pieces and a bit
HOSTILE = "a\x1b[2J\n\x9b\u202e"
TOKEN = "0123456789abcdef-secret"


def start(*args, env=None, before="", **options):
    """`before` is Python to run first, in the same process."""
    program = ["-c", f"{before}; import tensord.__main__"] if before else ["-m", "tensord"]
    paths = {"PYTHONPATH": str(ROOT / "core/client"), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, *program, *map(str, args)],
        env=environment(paths | (env or {})),
        encoding="utf-8",
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=60)
    finally:
        process.kill()
    return process.returncode, out, err


def ok(*args, **options):
    status, out, err = finish(start(*args, **options))
    assert (status, err) == (0, "")
    return out


def one_line(process, status=1):
    ended, out, err = finish(process)
    assert ended == status and not out and re.fullmatch(r"tensorctl: .+\n", err), (ended, out, err)
    return err


def fails(*args, status=1, **options):
    return one_line(start(*args, **options), status)


def cells(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines()]


def assert_holds(path, expected):
    tensors = load_file(path)
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        assert tensors[name].dtype == array.dtype and np.array_equal(tensors[name], array)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_file(SMALL, root / "small.safetensors")
    save_file(TUNED, root / "tuned #1.safetensors")
    save_file(BIG, root / "big.safetensors")
    odd = {HOSTILE: np.array([np.nan], np.float32), "权重": WEIGHT, "z": np.ones(2, np.complex64)}
    save_file(odd, root / "odd.safetensors")
    (root / "cut.safetensors").write_bytes((root / "small.safetensors").read_bytes()[:-9])
    (root / "lora").mkdir()
    pair = {
        "base_model.model.m.a.lora_A.weight": LORA_A,
        "base_model.model.m.a.lora_B.weight": LORA_B,
    }
    save_file(pair, root / "lora/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["a"]}
    (root / "lora/adapter_config.json").write_text(json.dumps(config))
    return root


@pytest.fixture(scope="module")
def daemon(models):
    with Daemon(models) as daemon:
        yield daemon


@pytest.fixture
def url(daemon):
    return f"{daemon.url}/models"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/m.safetensors"


# ---- Tables ----


def test_ls_of_a_server(daemon):
    rows = {row[0]: row[1:] for row in cells(ok("ls", daemon.url))}
    assert rows["small.safetensors"][2:5] == ["3", "1.2K", "2.5 kB"]
    assert rows["cut.safetensors"][1].startswith("error: ") and "6 models" in rows
    listed = json.loads(ok("ls", f"{daemon.url}/models", "--json", "--match", "s*"))
    assert listed == daemon.get("/models", match="s*").json() and listed["total"] == 1


def test_ls_of_a_model(url):
    assert ok("ls", f"{url}/small", "--strip-prefix", "m.").splitlines() == [
        "TENSOR    DTYPE  SHAPE  SIZE",
        "a.weight  F32    [6,4]  96 B",
        "steps     I64    [5]    40 B",
        "2 tensors, 29 elements, 136 B",
    ]


def test_names_stay_text_and_stay_aligned(url):
    assert ok("ls", f"{url}/odd", env={"PYTHONIOENCODING": "utf-8"}).splitlines()[1:4] == [
        r"a\x1b[2J\n\x9b\u202e  F32    [1]     4 B",
        r"z                     C64    [2]    16 B",
        r"权重                  F32    [6,4]  96 B",
    ]
    stats = ok("stats", f"{url}/odd", env={"PYTHONIOENCODING": "ascii"})
    assert cells(stats)[1][1:] == ["1", "-", "-", "-", "-", "0", "1", "0"]
    assert cells(stats)[2][2].startswith("error: ")
    as_json = ok("ls", f"{url}/odd", "--json")
    assert json.loads(as_json)["tensors"][0]["name"] == HOSTILE
    for text in (stats, as_json, finish(start("check", f"{url}/odd"))[1]):
        assert re.fullmatch(r"[ -~\n权重]+", text)


def test_stats(url):
    _, row, _ = cells(ok("stats", f"{url}/small", "--match", "*.weight"))
    expected = [24, WEIGHT.min(), WEIGHT.max(), WEIGHT.mean(), WEIGHT.std(), 0, 0, 0]
    assert list(map(float, row[1:])) == pytest.approx(expected, rel=1e-3)

    rows = cells(ok("stats", f"{url}/small", "--slice", "1:", "m.a.weight"))
    assert float(dict(rows[:9])["std"]) == pytest.approx(WEIGHT[1:].std())
    counts, edges = np.histogram(WEIGHT[1:].astype(float), 16)
    assert [int(row[2]) for row in rows[-16:]] == list(counts)
    assert [float(row[1]) for row in rows[-16:]] == pytest.approx(edges[1:], rel=1e-3)


def test_diff(daemon, url):
    _, row, *rest = cells(ok("diff", f"{url}/small", f"{url}/tuned%20%231"))
    ours, theirs = WEIGHT.ravel(), TUNED["m.a.weight"].ravel()
    gap, norm = ours - theirs, np.linalg.norm
    cosine = ours @ theirs / norm(ours) / norm(theirs)
    expected = [abs(gap).max(), norm(gap) / 24**0.5, norm(gap) / norm(theirs), cosine, 0]
    assert list(map(float, row[1:])) == pytest.approx(expected, rel=1e-3)
    assert rest == [
        ["m.steps", "of another shape"],
        ["other", "only in the first model"],
        ["1 pair, 1 with differences; 1 of another shape; 1 only in the first model"],
    ]
    answer = daemon.get("/models/small/diff", against="tuned #1", match="m.*").json()
    assert json.loads(ok("diff", f"{url}/small", "tuned #1", "--match=m.*", "--json")) == answer


# ---- check ----


def test_check_says_what_the_local_command_says(serve, tmp_path):
    def assert_same(status, *flags):
        local = tensord("check", tmp_path, *flags)
        ended, out, err = finish(start("check", daemon.url, *flags))
        read = json.loads if flags else str
        assert (ended, local.returncode) == (status, status) and read(out) == read(local.stdout)
        assert err.partition(": ")[2] == local.stderr.partition(": ")[2]
        return err

    daemon = serve(tmp_path)
    assert "nothing was checked" in fails("check", daemon.url)
    save_file(SMALL, tmp_path / "step-08.safetensors")
    save_file({"z": np.ones(2, np.complex64)}, tmp_path / "step.safetensors")
    daemon.rescan()
    assert "all 2 models" in assert_same(0)
    bad = {"w": np.array([[1, np.nan], [np.inf, -1e6]], np.float32)}
    for step in (9, 10):
        save_file(bad, tmp_path / f"step-{step}.safetensors")
    (tmp_path / "step-100.safetensors").write_bytes(
        (tmp_path / "step.safetensors").read_bytes()[:-1]
    )
    daemon.rescan()
    assert "3 of 5 models; the first is step-9." in assert_same(1)
    assert_same(1, "--json")
    assert ok("check", f"{daemon.url}/models/step-08") == "step-08.safetensors: ok, 3 tensors\n"
    status, out, _ = finish(start("check", f"{daemon.url}/models/step-100", "--json"))
    assert (status, json.loads(out)["status"]) == (1, "error")


def test_check_goes_on_after_a_model_that_has_gone(serve, tmp_path):
    def remove(_):
        (tmp_path / "a.safetensors").unlink(missing_ok=True)
        daemon.rescan()

    for name in "ab":
        save_file(SMALL, tmp_path / f"{name}.safetensors")
    daemon = serve(tmp_path)
    with Proxy(daemon.port, remove) as proxy:
        status, out, _ = finish(start("check", proxy.url))
    assert status == 1 and re.fullmatch(r"a.safetensors: broken: .+\nb.safetensors: ok, .+\n", out)


# ---- Failures ----


@pytest.mark.parametrize(
    "words, status, told",
    [
        ("ls URL --lora x", 2, "--lora needs a model"),
        ("ls URL/small --token SECRET", 2, "TENSORD_TOKEN"),
        ("ls URL/small --revision 0", 1, "[model_changed]"),
        ("diff URL/small http://127.0.0.1:1/models/small", 2, "on the daemon of URL"),
        ("get URL/small m.gguf", 2, ".safetensors or .bpk"),
        ("get URL/small m.bpk --dtype f7", 2, "f7"),
        ("get URL/small m.bpk --lora-scale 2", 2, "a --lora for each"),
        ("get URL/small absent/m.bpk", 1, "create its directory"),
        ("get URL/cut m.bpk", 1, "[invalid_model]"),
    ],
)
def test_a_mistake_gets_one_line(url, tmp_path, words, status, told):
    line = fails(*words.replace("URL", url).split(), status=status, cwd=tmp_path)
    assert told in line and "SECRET" not in line and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "words, body",
    [
        ("ls URL --json", b"[]"),
        ("ls URL/small", b'{"tensors": [{"name": 1, "dtype": "", "shape": [], "bytes": 1}]}'),
        ("stats URL/small other", b'{"count": "many"}'),
        ("diff URL/small small", b"null"),
        ("check URL", b'{"models": [{"id": "small"}]}'),
    ],
)
def test_an_answer_of_another_shape(proxy, words, body):
    proxy.meddle = lambda e: e.target.endswith("/models/small") or e.replace(200, body)
    assert "[bad_response]" in fails(*words.replace("URL", f"{proxy.url}/models").split())


def test_output_that_cannot_be_written(url):
    with open("/dev/full", "w") as full:
        assert "No space left" in fails("ls", url, stdout=full)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert finish(start("ls", url, stdout=pipe)) == (141, None, "")


def test_a_token_and_a_certificate(serve, models, tmp_path):
    certificate, key = make_certificate(tmp_path, "server")
    tokens = tmp_path / "tokens"
    tokens.write_text(f"# for the test\n\n{TOKEN}\n")
    url = serve(models, "--token-file", tokens, "--tls-cert", certificate, "--tls-key", key).url
    trust = ("--ca-file", certificate)
    assert "--ca-file" in fails("ls", url)
    assert "pass --token-file, or set TENSORD_TOKEN" in fails("ls", url, *trust)
    assert "6 models" in ok("ls", url, *trust, env={"TENSORD_TOKEN": TOKEN})
    assert "6 models" in ok("ls", url, *trust, "--token-file", tokens, env={"TENSORD_TOKEN": "x"})


# ---- get ----


def test_get_takes_the_flags_of_convert(daemon, models, url, out, tmp_path):
    flags = ["--strip-prefix=m.", "--match=*.weight", "--dtype=f16", "--shard=1/2"]
    flags += ["--split=steps:none", "--split=a.*:1"]
    ok("get", f"{url}/small", out, *flags, before="import sys; sys.modules['torch'] = None")
    assert_holds(out, {"a.weight": WEIGHT[:, 2:].astype(np.float16)})

    ok("get", f"{url}/small", out.with_suffix(".bpk"), *flags)
    tensord("convert", models / "small.safetensors", tmp_path / "local.bpk", *flags)
    assert out.with_suffix(".bpk").read_bytes() == (tmp_path / "local.bpk").read_bytes()
    assert sorted(os.listdir(out.parent)) == ["m.bpk", "m.safetensors"]


def test_get_merges_adapters(url, out):
    flags = [
        "--lora",
        "lora",
        "--lora",
        f"{url}/lora",
        "--lora-scale",
        "0.5",
        "--match",
        "*.weight",
    ]
    ok("get", f"{url}/small", out, *flags)
    delta = LORA_B @ LORA_A
    assert_holds(out, {"m.a.weight": WEIGHT + delta / 2 + delta})


def test_get_passes_on_the_flags_of_forms(proxy, out):
    flags = "--names transformers --lora lora --lora lora --lora-scale 0.5 --shard 0/2 --plan llama"
    finish(start("get", f"{proxy.url}/models/small", out, *flags.split()))
    asked = set(proxy.exchanges[-1].target.partition("?")[2].split("&"))
    assert asked > {"names=transformers", "lora_scale=0.5", "lora_scale=1.0", "plan=llama"}


def test_get_shows_progress_on_a_terminal(daemon, url, out):
    master, slave = pty.openpty()
    with open(master, "rb", 0) as screen, open(slave, "wb") as terminal:
        assert finish(start("get", f"{url}/big", out, stderr=terminal))[0] == 0
        assert b"100% of 37.7 MB" in screen.read(1 << 16)
    assert out.read_bytes() == daemon.get("/models/big/export").ok()


def test_get_needs_little_memory(serve, tmp_path, out):
    write_safetensors(tmp_path / "m.safetensors", {"w": Raw("U8", [128 << 20], 128 << 20)})
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    url = f"{serve(tmp_path / 'm.safetensors').url}/models/m"
    status = ok("get", url, out, "--connections=8", before=report)
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 96 << 10
    out.unlink()


def part_of(out):
    return out.with_name(f"{out.name}.tensorctl-part")


def first_byte(exchange):
    return int(re.match(r"bytes=(\d+)", exchange.request_headers.get("Range", "bytes=0"))[1])


@contextlib.contextmanager
def stalled(proxy, out, *flags):
    """A `get` of the big model that has stored its first and last pieces, and awaits the middle."""

    def stall(exchange):
        if first_byte(exchange) == PIECE:
            exchange.cut_at, exchange.cut = 3 << 20, "stall"

    def has_both():
        with contextlib.suppress(OSError), part_of(out).open("rb") as part:
            part.seek(-32 - 12, os.SEEK_END)
            return list(np.frombuffer(part.read(12), "<u4") > 0) == [True, False, True]

    proxy.meddle = stall
    with start("get", f"{proxy.url}/models/big", out, *flags) as process:
        try:
            wait_until(lambda: has_both() and any(e.cut_at for e in proxy.exchanges))
            proxy.meddle = lambda _: None
            yield process
        finally:
            process.kill()


def resume(proxy, out, *flags, expected=BIG):
    """The pieces that a further `get` fetches, by number."""
    proxy.exchanges.clear()
    told = json.loads(ok("get", f"{proxy.url}/models/big", out, "--json", *flags))
    assert_holds(out, expected)
    assert os.listdir(out.parent) == [out.name]
    assert told["fetched_bytes"] == proxy.binary_bytes - 1  # one byte brings the length and ETag
    return sorted(
        first_byte(e) // PIECE for e in proxy.exchanges if "If-Match" in e.request_headers
    )


def test_ctrl_c_stops_at_once_and_keeps_the_old_file(proxy, out):
    out.write_text("old")
    out.chmod(0o440)
    assert "--force" in fails("get", f"{proxy.url}/models/big", out)
    with stalled(proxy, out, "--force") as process:
        assert part_of(out).stat().st_mode & 0o777 == 0o640
        began = time.monotonic()
        process.send_signal(signal.SIGINT)
        assert "resumes" in one_line(process, 130) and time.monotonic() < began + 5
    assert out.read_text() == "old"
    assert resume(proxy, out, "--force") == [1]
    assert out.stat().st_mode & 0o777 == 0o440


def test_a_second_get_and_a_mistyped_one_leave_the_first_alone(proxy, out):
    with stalled(proxy, out):
        assert "[busy]" in fails("get", f"{proxy.url}/models/big", out, "--force")
    assert not out.exists()  # after kill -9
    assert "resumes" not in fails("get", f"{proxy.url}/models/big", out, "--dtype=f7", status=2)
    assert resume(proxy, out) == [1]


def test_get_gives_up_on_a_dead_daemon_and_resumes_later(proxy, out):
    def refuse(exchange):
        if first_byte(exchange) >= PIECE:
            exchange.replace(502, b"")

    proxy.meddle = refuse
    line = fails("get", f"{proxy.url}/models/big", out, "--timeout=2", "--connections=1")
    assert "--timeout allows 2 s" in line and "resumes" in line
    proxy.meddle = lambda _: None
    assert resume(proxy, out) == [1, 2]


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_SET if at >= 0 else os.SEEK_END)
        file.write(data)


@pytest.mark.parametrize(
    "damage, fetched",
    [
        pytest.param(lambda part: overwrite(part, 1 << 20, bytes(4096)), [0, 1], id="lost page"),
        pytest.param(lambda part: overwrite(part, -40, b"torn!!"), [1, 2], id="torn record"),
        pytest.param(lambda part: os.truncate(part, PIECE + 5), [0, 1, 2], id="truncated"),
    ],
)
def test_resuming_believes_nothing_that_a_power_cut_may_have_spoiled(proxy, out, damage, fetched):
    with stalled(proxy, out):
        pass
    damage(part_of(out))
    assert resume(proxy, out) == fetched


def test_other_flags_start_over(proxy, out):
    with stalled(proxy, out):
        pass
    assert resume(proxy, out, "--dtype=f16", expected={"w": BIG["w"].astype(np.float16)}) == [0, 1]


def test_a_model_that_changed_between_two_runs_starts_over(serve, tmp_path, out):
    path, changed = tmp_path / "big.safetensors", {"w": -BIG["w"]}
    save_file(BIG, path)
    daemon = serve(path)
    with Proxy(daemon.port) as proxy:
        with stalled(proxy, out):
            save_file(changed, path)
            daemon.rescan()
        assert resume(proxy, out, expected=changed) == [0, 1, 2]


def test_a_model_that_changes_under_the_last_piece_leaves_nothing(serve, tmp_path, out):
    def change(exchange):
        if "If-Match" in exchange.request_headers:
            save_file(TUNED, path)
            daemon.rescan()

    path = tmp_path / "m.safetensors"
    save_file(SMALL, path)
    daemon = serve(path)
    with Proxy(daemon.port, change) as proxy:
        assert "[model_changed]" in fails("get", f"{proxy.url}/models/m", out)
    assert not os.listdir(out.parent)


def test_a_file_that_appears_meanwhile_is_not_replaced(proxy, out):
    proxy.meddle = lambda exchange: exchange.is_binary and out.write_text("theirs")
    assert "--force" in fails("get", f"{proxy.url}/models/small", out)
    assert out.read_text() == "theirs"


def test_a_part_that_is_a_link_is_not_written_through(url, out, tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("kept")
    part_of(out).symlink_to(kept)
    assert "cannot write" in fails("get", f"{url}/small", out)
    part_of(out).unlink()
    os.link(kept, part_of(out))
    ok("get", f"{url}/small", out)
    assert_holds(out, SMALL)
    assert kept.read_text() == "kept"


def test_a_disk_that_is_too_small(serve, url, out, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    assert "File too large" in fails("get", f"{url}/big", out, before=limit)
    write_safetensors(tmp_path / "m.safetensors", {"w": Raw("F16", [1 << 41], 1 << 42)})
    huge = f"{serve(tmp_path / 'm.safetensors').url}/models/m"
    assert "17.6 TB are needed" in fails("get", huge, out, "--dtype=f64", before=limit)
    assert not os.listdir(out.parent)
