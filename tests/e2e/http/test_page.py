"""The web page, in headless Chromium against the real daemon."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from selenium.webdriver import ActionChains, Keys

from support import gguf_repos
from support.browser import PHONE
from support.daemon import ROOT, Daemon, wait_until
from support.files import ARRAY, STRING, U64, Raw, write_gguf, write_pieces, write_safetensors
from support.quantized import gptq
from support.tables import lora, weights, write_table

pytestmark = [pytest.mark.slow, pytest.mark.external]

SCRIPT = "<script>document.title='ran'</script>"
IMAGE = "<img src=x onerror=\"document.title='ran'\">"
ODD_ID = "it's 100%25 #1?/$(x) & <b>+é.safetensors"
ODD_NAMES = [SCRIPT, "..", "a/../b", "%2F #?&+'\"`$HOME\\{1,2}[3]", "__proto__", ""]
MAGENTA = [255, 0, 200, 255]

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.standard_normal((1000, 1000), np.float32)
MATRIX[[501, 501, 803], [333, 777, 5]] = np.nan, np.inf, np.nan  # where no stride lands
PLAIN = {
    "matrix": MATRIX,
    "conv": RANDOM.standard_normal((6, 5, 3, 2)).astype(np.float16),
    "vector": np.array([np.nan, -0.0, 0.1, -np.inf]),
    "scalar": np.array(2**63 - 1),
    "unsigned": np.array([2**64 - 1], np.uint64),
    "empty": np.zeros((0, 3), np.float32),
    "complex": np.ones(2, np.complex64),
}
BLOCKS = gguf.quantize(MATRIX[:4, :64], gguf.GGMLQuantizationType.Q8_0)
PACKED = gptq((32, 256))
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    save_file(PLAIN, root / "plain.safetensors")
    odd = {name: Raw("I8", [2], bytes([i, 100])) for i, name in enumerate(ODD_NAMES)}
    write_safetensors(root / ODD_ID, odd, {IMAGE: SCRIPT})
    words = (ARRAY, (STRING, [f"word{i}" for i in range(100)]))
    keys = {"seed": (U64, 2**64 - 1), "words": words}
    write_gguf(root / "blocks.gguf", {"w": Raw("Q8_0", [4, 64], BLOCKS.tobytes())}, keys)
    PACKED.write(root / "packed")
    write_pieces(root / "cut.safetensors", [(root / "plain.safetensors").read_bytes()[:5000]])
    write_table(root / "huge.safetensors", {"w": [40000, 30000]})

    base = weights({"model.embed_tokens": (100, 64), Q_PROJ: (128, 64)})
    write_table(root / "base.safetensors", base)
    write_table(root / "narrow.safetensors", base | weights({Q_PROJ: (32, 64)}))
    write_table(root / "lora.safetensors", lora(weights({Q_PROJ: (128, 64)})))

    before = {name: np.ones(4) for name in ("a", "b", "c", "lost", "reshaped", "spoilt")}
    after = {"a": np.ones(4), "b": np.full(4, 4.0), "c": np.full(4, 1.5), "new": np.ones(4)}
    after |= {"reshaped": np.ones(5), "spoilt": np.full(4, np.nan)}
    before["touched"], after["touched"] = np.ones(4), np.array([1, 1, np.inf, 1])
    save_file(before, root / "before.safetensors")
    save_file(after, root / "after.safetensors")
    return root


@pytest.fixture(scope="module")
def daemon(directory):
    with Daemon(directory) as running:
        yield running


@contextlib.contextmanager
def proxy(daemon, intercept=lambda handler: False):
    """The daemon below /prefix. `intercept` may answer a request itself, and then returns true."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/prefix/"):
                return self.send_error(404)
            if intercept(self):
                return None
            with contextlib.closing(daemon.connect()) as connection:
                connection.request("GET", self.path.removeprefix("/prefix"))
                answer = connection.getresponse()
                return self.answer(answer.status, answer.headers, answer.read())

        def answer(self, status, headers, body):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            return True

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/prefix"
        finally:
            server.shutdown()


def value_at_cursor(page):
    """The index and the text of the value that the heat map spells out."""
    index, value = page.read(".readout:has(b)")[0].split(" = ")
    return tuple(json.loads(index)), value


def first_values(page, count):
    """Of a short vector, read with the arrow keys."""
    page.settle()
    page.find(".surface").send_keys(Keys.LEFT * count)
    values = []
    for _ in range(count):
        values.append(value_at_cursor(page)[1])
        page.press(Keys.RIGHT)
    return values


def pixel(page, across, down):
    """At fractions of the heat map."""
    page.settle()
    return page.run(
        "const c = document.querySelector('canvas'), [x, y] = arguments;"
        "return [...c.getContext('2d').getImageData(x * c.width, y * c.height, 1, 1).data]",
        across,
        down,
    )


def commands(page, language):
    page.settle()
    page.find(".commands button", language).click()
    return dict(zip(page.texts(".command > span"), page.texts(".command code"), strict=True))


def run_command(command, cwd, **variables):
    env = os.environ | {"no_proxy": "*"} | variables
    return subprocess.run(command, cwd=cwd, env=env, check=True, capture_output=True).stdout


def fetched_by_both(page, name, cwd, **variables):
    """Runs the page's curl line and its Python lines, and gives what they agree on."""
    output = run_command(["bash", "-c", commands(page, "curl")[name]], cwd, **variables)
    by_curl = np.load(cwd / "values.npy").tolist() if name == "values" else json.loads(output)
    report = f"import json; print(json.dumps({name}, default=lambda array: array.tolist()))"
    script = f"{commands(page, 'Python')[name]}\n{report}"
    assert json.loads(run_command([sys.executable, "-c", script], cwd, **variables)) == by_curl
    return by_curl


def test_every_file_is_served_under_the_policy(daemon):
    web = ROOT / "server/web"
    for path in (path for path in web.rglob("*") if path.is_file()):
        answer = daemon.get(f"/web/{path.relative_to(web)}")
        assert answer.ok() == path.read_bytes()
        assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
        assert "octet-stream" not in answer.headers["Content-Type"]
    etag = daemon.get("/").headers["ETag"]
    assert daemon.get("/", {"If-None-Match": etag}).status == 304
    daemon.get("/web/absent.js").error(404, "file_not_found")


def test_models_are_listed_searched_and_sorted(page, daemon, tmp_path):
    models = daemon.models()
    page.open(daemon.url)
    assert set(page.read("td .name")) == set(models)
    assert page.texts(".cause") == [models["cut.safetensors"]["error"]["message"]]

    page.press("/", "Q8_0 BLOCKS")
    why = models["blocks.gguf"]["why"]
    row = [f"blocks.gguf {why}", "unknown", "gguf", "Q8_0", "1", "256", "272 B"]
    assert [" ".join(text.split()) for text in page.texts("td")] == row
    page.driver.refresh()
    assert page.read("td .name") == ["blocks.gguf"]

    page.go(q="no such thing")
    page.sees(".empty", "No model matches")
    page.go(kind="llm", q="BASE")
    assert [model["id"] for model in fetched_by_both(page, "models", tmp_path)["models"]] == [
        "base.safetensors"
    ]
    page.go()
    page.find("th button", "Size").click()
    assert page.texts("td .name")[:2] == ["huge.safetensors", "plain.safetensors"]
    page.find("a", "cut").click()
    page.sees("[role=alert]", "truncated")


def test_names_and_metadata_stay_text(page, daemon):
    page.open(daemon.url)
    page.find("a", ODD_ID).click()
    page.find("[role=treeitem]", SCRIPT[:16]).click()
    assert page.read(".pane h2") == [SCRIPT]
    assert page.texts("h1") == [ODD_ID]
    assert page.driver.title == f"{SCRIPT} · {ODD_ID} · tensord"
    assert page.run("return document.querySelector('body script, h1 b')") is None
    page.find(".tabs a", "Metadata").click()
    assert page.read("td") == [IMAGE, SCRIPT]
    assert page.run("return document.querySelector('body script, main img')") is None


def test_any_name_is_shown_and_its_commands_run(page, daemon, tmp_path):
    page.open(daemon.url, model=ODD_ID)
    for number, name in enumerate(ODD_NAMES):
        page.go(model=ODD_ID, tensor=name)
        assert first_values(page, 2) == [str(number), "100"]
        assert page.facts(".of-whole")["Min"] == str(number)
        assert fetched_by_both(page, "values", tmp_path) == [number, 100]


def test_metadata_is_exact_and_whole(page, daemon):
    page.open(daemon.url, model="blocks", tab="metadata")
    assert page.read("td")[:2] == ["seed", str(2**64 - 1)]
    page.find("button", "Show all 100 items").click()
    assert json.loads(page.read(".whole")[0]) == [f"word{i}" for i in range(100)]
    page.go(model="plain", tab="metadata")
    page.sees(".empty", "No metadata")


def test_stats_and_histogram_are_numpys(page, daemon):
    page.open(daemon.url, model="plain", tensor="matrix", slice="500:600,:400")
    for selector, values in (".of-whole", MATRIX), (".of-slice", MATRIX[500:600, :400]):
        finite = values[np.isfinite(values)].astype(float)
        shown = {k: float(v.replace(",", "")) for k, v in page.facts(selector).items()}
        expected = {"Min": finite.min(), "Max": finite.max(), "Mean": finite.mean()}
        expected |= {"Std": finite.std(), "Values": values.size, "Zeros": 0}
        expected |= {"NaN": np.isnan(values).sum(), "Infinite": np.isinf(values).sum()}
        assert shown == pytest.approx(expected, 1e-4)
        assert page.texts(f"{selector} .hash code") == [
            hashlib.sha256(values.tobytes()).hexdigest()
        ]
        counts = np.log1p(np.histogram(finite, 64)[0])
        heights = page.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.style.height)",
            f"{selector} .bins i",
        )
        percents = [float(height.rstrip("%")) for height in heights]
        assert percents == pytest.approx(100 * counts / counts.max(), 1e-4)


def test_zooming_reaches_single_values_and_back_undoes_it(page, daemon, tmp_path):
    page.open(daemon.url, model="plain", tensor="matrix")
    page.settle()
    surface = page.find(".surface")
    drag = ActionChains(page.driver, duration=0).move_to_element_with_offset(surface, -200, -100)
    drag.click_and_hold().move_by_offset(100, 60).release().perform()
    box = page.route["slice"]
    top, bottom, left, right = map(int, re.split("[:,]", box))
    width, height = surface.size["width"], surface.size["height"]
    expected = [-100 / height, -40 / height, -200 / width, -100 / width]
    assert [top, bottom, left, right] == pytest.approx(1000 * (0.5 + np.array(expected)), abs=8)

    for _ in range(2):
        page.settle()
        ActionChains(page.driver, duration=0).click(surface).perform()
    assert page.read(".sampling") == ["Every value"]
    page.press(Keys.DOWN, Keys.RIGHT)
    index, value = value_at_cursor(page)
    assert np.float32(value) == MATRIX[index]
    top, bottom, left, right = map(int, re.split("[:,]", page.route["slice"]))
    assert (bottom - top) * (right - left) < 200
    assert fetched_by_both(page, "values", tmp_path) == MATRIX[top:bottom, left:right].tolist()

    page.driver.back()
    page.driver.back()
    page.until(lambda: page.find(".slice").get_property("value") == box)
    surface.send_keys("0")
    assert "slice" not in page.route


def test_a_sampled_value_is_named_by_its_own_index(page, daemon):
    page.open(daemon.url, model="plain", tensor="matrix", slice="3:,7:")
    assert page.read(".sampling") == ["One value in each 4 × 2"]
    page.find(".surface").send_keys(Keys.UP, Keys.RIGHT)
    index, value = value_at_cursor(page)
    assert np.float32(value) == MATRIX[index]


def test_nans_between_the_samples_are_found_and_marked(page, daemon):
    page.open(daemon.url, model="plain", tensor="matrix")
    page.sees(".nonfinite", "2 NaN and 1 infinite, the first at [501, 333]")
    page.find(".flag")
    page.find("button", "Show the first").click()
    assert value_at_cursor(page) == ((501, 333), "NaN")
    for expected in "[501, 777] = inf", "[803, 5] = NaN", "[501, 333] = NaN":
        page.find("button", "Next").click()
        page.sees(".readout", expected)
    page.driver.refresh()
    assert value_at_cursor(page) == ((501, 333), "NaN")
    page.go(model="plain", tensor="matrix", slice="500:502,332:334")
    assert pixel(page, 0.55, 0.55) == MAGENTA
    assert MAGENTA not in (pixel(page, 0.05, 0.55), pixel(page, 0.55, 0.05))


def test_a_huge_tensor_is_only_sampled(page, daemon):
    page.open(daemon.url, model="huge", tensor="w")
    page.sees(".sampling", "One value in each")
    page.find("button", "Compute stats")
    requests = page.requests()
    assert sum(request["decodedBodySize"] for request in requests) < 2 << 20
    assert all(request["name"].startswith(daemon.url) for request in requests)


def test_every_rank_and_type(page, daemon):
    page.open(daemon.url, model="plain", tensor="vector")
    assert first_values(page, 4) == ["NaN", "-0", "0.1", "-inf"]
    page.go(model="plain", tensor="unsigned")
    assert first_values(page, 1) == [str(2**64 - 1)]
    page.go(model="plain", tensor="scalar")
    assert page.read(".scalar") == [str(2**63 - 1)]
    for name, text in ("empty", "No values"), ("complex", "C64"), ("absent", "No such tensor"):
        page.go(model="plain", tensor=name)
        page.sees(".pane :is(.empty, .failure)", text)
    page.go(model="plain", tensor="matrix", slice="5000")
    page.sees("[role=alert]", "selects nothing of axis 0")

    page.go(model="plain", tensor="conv")
    page.find(".axes input").send_keys(Keys.UP, Keys.UP)
    assert page.route["slice"] == "0:6,0:5,2,0"
    page.find(".axes select").send_keys(Keys.END)
    assert page.route["slice"] == "0,0,0:3,0:2"

    decoded = gguf.dequantize(BLOCKS, gguf.GGMLQuantizationType.Q8_0)
    for model, name, selection, values in [
        ("plain", "conv", "-1,...,1", PLAIN["conv"]),
        ("blocks", "w", "1:3,30:35", decoded),
        ("packed", "l.qweight", "20:,200:", PACKED.values),
        ("packed", "l.weight", "7", PACKED.values),
    ]:
        page.go(model=model, tensor=name, slice=selection)
        page.settle()
        page.find(".surface").send_keys(Keys.RIGHT)
        index, value = value_at_cursor(page)
        assert np.float32(value) == values[index]
    assert page.facts(".pane > .facts")["Shape"] == "32 × 256"


def test_a_diff_puts_nans_first_and_then_the_most_changed(page, daemon, tmp_path):
    page.open(daemon.url, model="before", tab="diff")
    page.find("[type=search]").send_keys("after", Keys.ENTER)
    page.sees("th", "RMSE")
    assert page.route["against"] == "after.safetensors"
    assert page.texts("td .name") == ["spoilt", "touched", "b", "c", "a"]
    assert page.texts("td[data-key=rmse]") == ["–", "0", "3", "0.5", "0"]
    for group, name in ("Identical", "a"), ("Shape", "reshaped"), ("Only here", "lost"):
        page.find(".choices button", group).click()
        assert page.texts("td .name") == [name]
    assert fetched_by_both(page, "diff", tmp_path)["only_there"] == ["new"]
    page.find(".choices button", "Only there").click()
    page.find("td a").click()
    assert page.route == {"model": "after.safetensors", "tensor": "new"}


def test_a_diff_pairs_a_gguf_with_its_original_by_the_names_of_transformers(page, serve, tmp_path):
    original = gguf_repos.llama()
    gguf_repos.write_llama(tmp_path / "m.gguf", original=original)
    save_file(original | {gguf_repos.Q: original[gguf_repos.Q] + 2}, tmp_path / "tuned.safetensors")
    page.open(serve(tmp_path).url, model="m.gguf", tab="diff", against="tuned.safetensors")
    page.sees(".empty", "Nothing to compare")
    page.find("label", "Pair by").click()
    page.sees("th", "RMSE")
    assert page.route["names"] == "transformers"
    assert page.texts("td .name")[0] == gguf_repos.Q
    assert page.texts("td[data-key=rmse]") == ["2"] + ["0"] * (len(original) - 1)
    assert page.texts("td a") == []  # the GGUF has no tensors of these names to open
    assert len(fetched_by_both(page, "diff", tmp_path)["tensors"]) == len(original)


def test_a_lora_is_fitted_to_a_chosen_base(page, daemon):
    page.open(daemon.url, model="lora")
    page.find(".tabs a", "Fit").click()
    page.find(".offers a", "base").click()
    page.sees(".verdict strong", "It fits")
    assert page.route["base"] == "base.safetensors"
    page.find("button", "Change").click()
    page.find(".offers a", "narrow").click()
    page.sees(".verdict strong", "It does not fit")
    assert page.facts(".verdict")["Wrong shape"] == "1"


def test_a_tree_of_100000_tensors_by_keyboard(page, serve, tmp_path):
    table = {f"layers.{i}.experts.{j}.w": [1] for i in range(100) for j in range(1000)}
    page.open(serve(write_table(tmp_path / "moe.safetensors", table)).url, model="moe")
    assert page.read(".rows .name") == ["layers"]
    page.find(".tree").send_keys(Keys.RIGHT, Keys.DOWN * 3, Keys.RIGHT)
    assert page.texts(".rows .name")[1:6] == ["0.experts", "1.experts", "2.experts", "0.w", "1.w"]
    page.press(Keys.DOWN, Keys.LEFT, Keys.LEFT)
    assert page.texts(".rows .name")[3:5] == ["2.experts", "3.experts"]

    page.find("button", "Expand all").click()
    page.find(".tree").send_keys(Keys.END, Keys.ENTER)
    page.sees(".pane h2", "layers.99.experts.999.w")
    assert page.texts(".rows [aria-selected=true] .name") == ["999.w"]
    assert page.run("return document.querySelectorAll('.tree *').length") < 400
    page.press("/", "layers.42.experts.7")
    assert page.texts(".tally span") == ["111 of 100,000 tensors"]


def test_the_tree_folds_flattened_names_and_keeps_a_tensor_beside_its_group(page, serve, tmp_path):
    names = ["te_blocks_10_q.up", "te_blocks_2_q.down", "te_blocks_2_q.up", "w", "w.a", "w.b"]
    page.open(serve(write_table(tmp_path / "m.safetensors", dict.fromkeys(names))).url, model="m")
    rows = ["te_blocks", "2_q", "down", "up", "10_q.up", "w", "w", "a", "b"]
    assert page.read(".rows .name") == rows


def test_3000_models_come_in_pages_and_back_keeps_the_place(page, serve, tmp_path):
    for number in range(3000):
        write_table(tmp_path / f"m{number}.safetensors", {"w": [1]})
    page.open(serve(tmp_path).url, page=29)
    page.find("button", "Next").click()
    assert page.texts("td .name") == [f"m{number}.safetensors" for number in range(2900, 3000)]
    page.find("a", "m2999").click()
    page.find(".tree")
    page.driver.back()
    page.until(lambda: page.run("return scrollY") > 3000)


def test_models_are_grouped_by_folder_in_natural_order(page, serve, tmp_path):
    steps = [f"step-{number}/model.safetensors" for number in range(1, 121)]
    ids = [f"runs/[big]/{step}" for step in steps] + [f"runs/small/{steps[i]}" for i in (1, 9)]
    for name in [*ids, "alone/deep/model.safetensors", "top.safetensors"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_table(tmp_path / name, {"w": [1]})
    page.open(serve(tmp_path).url)
    rows = ["alone/deep/model.safetensors", "runs/", "[big]/", "small/", steps[1], steps[9]]
    assert page.read("td .name") == [*rows, "top.safetensors"]
    assert page.texts(".folder .dim") == ["122 models", "120 models", "2 models"]

    page.find("a", "[big]/").click()
    page.sees(".trail", "[big]")
    assert page.texts("td .name") == steps[:100]
    assert fetched_by_both(page, "models", tmp_path)["total"] == 120
    page.find(".trail a", "runs").click()
    page.sees("td .name", "small/")
    page.find("th button", "Size").click()
    assert page.texts("td .name")[:2] == [f"[big]/{step}" for step in steps[:2]]

    page.go(q="step-10/")
    assert page.read("td .name") == ["runs/", f"[big]/{steps[9]}", f"small/{steps[9]}"]
    page.find("a", "small").click()
    page.sees(".model-bar", "1 tensor · 1 parameter ·")
    assert page.route == {"model": f"runs/small/{steps[9]}"}


def test_an_empty_server_and_a_model_that_changes_and_vanishes(page, serve, tmp_path):
    daemon = serve(tmp_path, "--watch", "false")
    page.open(daemon.url)
    page.sees(".empty", "No models yet")
    path = write_table(tmp_path / "m.safetensors", {"w": [2]})
    page.find("button", "Rescan").click()
    page.find("a", "m.safetensors").click()
    page.find(".tree")

    write_table(path, {"w": [3]})
    page.find(".rows a").click()
    page.sees("[role=alert]", "This model has changed")
    page.find("button", "Reload").click()
    page.sees(".rows a", "3 F16")

    page.settle()
    path.unlink()
    page.find(".tabs a", "Metadata").click()
    page.sees("[role=alert]", "No such model")
    daemon.stop()
    page.go()
    page.sees("[role=alert]", "The server does not answer")


def test_the_token_is_asked_for_and_never_shown(page, serve, directory, tmp_path):
    token = "s3cret-~+/._0123456789=="
    (tmp_path / "token").write_text(token)
    daemon = serve(directory, "--token-file", tmp_path / "token")
    page.open(daemon.url, model="plain", tensor="matrix", slice="0:1,0:2")
    page.find("#token").send_keys(Keys.ESCAPE)
    page.find("button", "Try again").click()
    page.find("#token").send_keys("wrong", Keys.ENTER)
    page.sees("dialog", "not accepted")
    page.press(token, Keys.ENTER)
    page.find(".surface")
    page.driver.refresh()
    page.settle()

    seen = [page.driver.page_source, page.driver.current_url, page.requests()]
    assert "s3cret" not in str([*seen, page.run("return JSON.stringify(localStorage)")])
    assert all("$TOKEN" in commands(page, each)["values"] for each in ("curl", "Python"))
    assert fetched_by_both(page, "values", tmp_path, TOKEN=token) == MATRIX[:1, :2].tolist()
    page.find("button", "Forget token").click()
    page.find("#token")


def test_behind_a_proxy_that_is_busy_at_first(page, daemon, tmp_path):
    ready = threading.Event()

    def refuse(handler):
        body = json.dumps({"error": {"code": "not_ready", "message": "still scanning"}}).encode()
        busy = "/models" in handler.path and "/web/" not in handler.path and not ready.is_set()
        return busy and handler.answer(503, {"Retry-After": "1"}, body)

    with proxy(daemon, refuse) as url:
        page.open(url, model="plain", tensor="unsigned")
        page.sees("#busy", "still scanning")
        ready.set()
        assert first_values(page, 1) == [str(2**64 - 1)]
        assert page.texts("#busy") == []
        assert fetched_by_both(page, "values", tmp_path) == [2**64 - 1]


def test_leaving_a_view_hangs_up_on_its_request(page, daemon):
    events = []

    def stall(handler):
        if "/diff?" not in handler.path:
            return False
        events.append("asked")
        with contextlib.suppress(ConnectionError):
            handler.rfile.read()
        events.append("hung up")
        return True

    with proxy(daemon, stall) as url:
        page.open(url, model="before", tab="diff", against="after")
        wait_until(lambda: events)
        page.sees(".waiting", "Reading both models")
        page.find(".tabs a", "Tensors").click()
        wait_until(lambda: "hung up" in events)
        page.find(".tree")
        assert page.texts("[role=alert]") == []


def test_the_theme_follows_the_system_until_one_is_chosen(page, daemon):
    def darkness():
        paper = page.run("return getComputedStyle(document.documentElement).backgroundColor")
        return int(re.findall(r"\d+", paper)[0]) < 128, pixel(page, 0.5, 0.5)[0] < 128

    page.emulate(scheme="dark")
    page.open(daemon.url, model="base", tensor=f"{Q_PROJ}.weight")  # all zeros
    assert darkness() == (True, True)
    page.find("#theme").click()
    assert darkness() == (False, False)
    page.driver.refresh()
    assert darkness() == (False, False)


def test_nothing_is_wider_than_a_phone(page, daemon):
    page.emulate(PHONE)
    page.open(daemon.url, q="")
    for route in [
        {},
        {"model": ODD_ID},
        {"model": ODD_ID, "tab": "metadata"},
        {"model": "plain", "tensor": "matrix"},
        {"model": "plain", "tensor": "conv"},
        {"model": "before", "tab": "diff"},
        {"model": "before", "tab": "diff", "against": "after"},
        {"model": "lora", "tab": "fit", "base": "narrow"},
    ]:
        page.go(**route)
        page.settle()
        spare = page.run("const e = document.documentElement; return e.clientWidth - e.scrollWidth")
        assert spare >= 0, route
