"""A model's overview on the web page: its check, its download, its revisions, and the lines that
load it, which are run as they are shown."""

import ast
import json
import os
import shlex
import subprocess
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from support import gguf_repos, hub
from support.browser import PHONE
from support.daemon import ROOT, Daemon, wait_until
from support.files import Raw, write_gguf
from support.gguf_models import tokenizer_keys
from support.programs import lacking, need_program
from support.quantized import gptq
from support.tables import write_table

pytestmark = [pytest.mark.slow, pytest.mark.external]

TOKEN, SCOPED = "hf_" + "a1" * 17, "s3cret-~+/._0123456789=="
OLD, NEW = "1" * 40, "2" * 40
ODD_ID = '-it\'s "$(touch ran)" `x` \\ 100%25 #?;é\u202e\n.safetensors'
ODD_GGUF = 'it\'s $(touch ran) "é".gguf'
VALUES = np.random.default_rng(0).standard_normal((300, 64), np.float32)
BLOCKS = gguf.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0)


def snapshot(seed):
    config = gguf_repos.CONFIG | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    return {
        "config.json": json.dumps(
            config | {"tie_word_embeddings": True, "vocab_size": 32}
        ).encode(),
        "model.safetensors": save(gguf_repos.llama(seed), {"format": "pt"}),
    }


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("overview")
    save_file({"w": VALUES}, root / ODD_ID)
    write_gguf(root / "blocks.gguf", {"w": Raw("Q8_0", [300, 64], BLOCKS.tobytes())})
    cache = root / "models--acme--llama"
    hub.write(cache / "snapshots" / OLD, snapshot(1))
    hub.write(cache / "snapshots" / NEW, snapshot(2))
    refs = {"main": NEW, "v10": NEW, "v2": OLD}
    hub.write(cache / "refs", {name: commit.encode() for name, commit in refs.items()})
    (root / "acme/quants").mkdir(parents=True)
    gguf_repos.write_llama(root / "acme/quants/llama-F32.gguf", original=gguf_repos.llama(3))
    gguf_repos.write_llama(root / "acme/quants" / ODD_GGUF)
    hub.write(root / "acme/llama2", snapshot(4) | {"extra.safetensors": save({"w": VALUES})})
    (root / "acme/lora").mkdir()
    factors = {"lora_A": np.ones((4, 64), np.float32), "lora_B": np.ones((64, 4), np.float32)}
    factors = {gguf_repos.Q.replace("weight", f"{k}.weight"): v for k, v in factors.items()}
    save_file(factors, root / "acme/lora/adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 4,
        "base_model_name_or_path": "acme/llama",
    }
    (root / "acme/lora/adapter_config.json").write_text(json.dumps(settings))

    spoilt = VALUES.copy()
    spoilt[[201, 250], [33, 5]] = np.nan, np.inf
    faulty = {"big": np.array([7e4], np.float32), "fine": VALUES, "spoilt": spoilt}
    save_file(faulty | {"complex": np.ones(2, np.complex64)}, root / "faulty.safetensors")
    packed = gptq((32, 256))
    packed.tensors["scales"][1, 7] = np.nan
    packed.write(root / "packed")
    return root


@pytest.fixture(scope="module")
def daemon(directory):
    with Daemon(directory) as running:
        yield running


@pytest.fixture(scope="module")
def guarded(directory, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("tokens") / "tokens"
    tokens.write_text(f"{TOKEN} name=ci\n{SCOPED} name=team models=acme/*\n")
    with Daemon(directory, "--token-file", tokens) as running:
        yield running


@pytest.fixture(params=["daemon", "guarded"])
def either(request, page):
    """The address of a daemon without tokens, or of one whose token the page has been given."""
    url = request.getfixturevalue(request.param).url
    page.open(url)
    if request.param == "guarded":
        page.find("#token").send_keys(TOKEN, Keys.ENTER)
    page.settle()
    return url


def lines(page, **route):
    page.go(**route)
    page.settle()
    names = page.texts(".load .command > span")
    return dict(zip(names, page.texts(".load .command code"), strict=True))


def run(folder, *command):
    """As a user who has the Python package, and has set TOKEN. No client may ask elsewhere."""
    programs = folder / "bin"
    programs.mkdir(exist_ok=True)
    (programs / "tensorctl").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tensord "$@"\n')
    (programs / "tensorctl").chmod(0o755)
    env = {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "core/client"),
        "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", ""),
        "HOME": str(folder),
        "TOKEN": TOKEN,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DISABLE_SAFETENSORS_CONVERSION": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    done = subprocess.run(command, cwd=folder, env=env, input=b"", capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    assert not (folder / "ran").exists()
    return done.stdout.decode(errors="replace")


def download(page, folder):
    """Presses the button, and gives the file once the browser has saved it."""
    folder.mkdir()
    behaviour = {"behavior": "allow", "downloadPath": str(folder)}
    page.driver.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
    page.settle()
    page.find(".download .primary").click()
    wait_until(lambda: [path.suffix for path in folder.iterdir()] == [".safetensors"], 60)
    return next(folder.iterdir())


def test_a_check_leads_to_each_nan(page, daemon):
    page.open(daemon.url, model="faulty")
    page.find("button", "Check").click()
    assert page.read(".findings strong") == ["Faults in 2 of 4 tensors"]
    assert page.texts(".findings a") == ["spoilt", "big", "complex"]
    assert page.texts(".findings li span")[:2] == [
        "1 NaN and 1 infinite, the first at [201, 33]",
        "1 value too large for F16",
    ]
    page.find(".findings a").click()
    page.sees(".readout", "[201, 33] = NaN")
    page.driver.back()
    page.find(".findings")
    assert sum("/check?" in request["name"] for request in page.requests()) == 1

    page.go(model="packed")
    page.find("button", "Check").click()
    page.find(".findings a", "l.weight").click()
    page.sees(".readout", "= NaN")
    page.go(model="blocks")
    page.find("button", "Check").click()
    assert page.read(".findings.good") == ["No faults in 1 tensor"]


def test_a_download_has_the_chosen_dtype(page, either, tmp_path):
    page.go(model=ODD_ID)
    assert load_file(download(page, tmp_path / "stored"))["w"].tobytes() == VALUES.tobytes()
    Select(page.find(".download select")).select_by_visible_text("F16")
    narrowed = download(page, tmp_path / "f16")
    assert load_file(narrowed)["w"].tobytes() == VALUES.astype(np.float16).tobytes()
    assert page.texts(".offer .dim") == [
        f"{narrowed.name} · {narrowed.stat().st_size / 1024:.1f} KiB"
    ]
    assert TOKEN not in str([page.driver.page_source, page.requests(), page.driver.get_cookies()])
    # The browser saved the files itself: of each, the page was given one byte.
    assert {r["decodedBodySize"] for r in page.requests() if "/export" in r["name"]} <= {0, 1}

    page.go(model="blocks")
    page.settle()
    dtypes = Select(page.find(".download select"))
    assert dtypes.first_selected_option.text == "BF16"
    assert not dtypes.options[0].is_enabled()
    dtypes.select_by_visible_text("F32")
    decoded = gguf.dequantize(BLOCKS, gguf.GGMLQuantizationType.Q8_0)
    assert load_file(download(page, tmp_path / "f32"))["w"].tobytes() == decoded.tobytes()

    page.go(model=f"acme/quants/{ODD_GGUF}")
    page.find("label", "Use the names").click()
    gguf_repos.assert_holds(download(page, tmp_path / "renamed").read_bytes(), gguf_repos.llama())


def test_the_download_route_takes_the_token_from_a_form(guarded):
    def post(body):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        path = "/models/acme/llama/download/m.safetensors"
        return guarded.request("POST", path, form, body.encode())

    answer = post("access_token=" + SCOPED.replace("+", "%2B").replace("=", "%3D"))
    gguf_repos.assert_holds(answer.ok(), gguf_repos.llama(2))
    assert answer.headers["Content-Disposition"] == "attachment"
    for body in "", "access_token=", "access_token=%", f"access_token={TOKEN}x", f"token={TOKEN}":
        post(body).error(401, "unauthorized")


def test_the_clients_lines_run_for_any_name(page, either, tmp_path):
    shown = lines(page, model=ODD_ID, dtype="f16")
    run(tmp_path, "bash", "-c", shown["tensorctl"])
    (saved,) = tmp_path.glob("*.safetensors")
    assert load_file(saved)["w"].tobytes() == VALUES.astype(np.float16).tobytes()
    assert "transformers" not in shown


def test_the_python_lines_load_the_model_on_the_page(page, either, tmp_path, torch):
    script = [
        lines(page, model=ODD_ID, dtype="f16")["tensord.load"],
        "print(state['w'][0, 0].item())",
    ]
    expected = [float(np.float16(VALUES[0, 0]))]
    q = [torch.tensor(gguf_repos.llama(seed)[gguf_repos.Q][1, 0]) for seed in range(4)]
    for model, value in {
        "acme/llama": q[2],
        f"acme/llama@{OLD}": q[1],
        "acme/lora": q[2] + 4,
        "acme/quants/llama-F32.gguf": q[3].bfloat16(),
        f"acme/quants/{ODD_GGUF}": q[0].bfloat16(),
    }.items():
        script += [
            lines(page, model=model)["transformers"],
            "print(model.model.layers[0].self_attn.q_proj.weight[1, 0].item())",
        ]
        expected.append(value.item())
    printed = run(tmp_path, sys.executable, "-c", "\n".join(script))
    assert [float(word) for word in printed.split()] == expected


def test_each_line_is_shown_only_where_it_applies(page, daemon):
    page.open(daemon.url)
    always = ["tensord.load", "tensorctl"]
    for model, more in {
        "acme/llama": ["transformers", "vLLM", "S3"],
        "acme/llama2/extra.safetensors": ["S3"],
        "acme/quants/llama-F32.gguf": ["transformers", "vLLM", "llama.cpp", "S3"],
        "packed": ["S3"],
    }.items():
        assert list(lines(page, model=model)) == always + more, model


def test_the_vllm_line_passes_each_name_as_one_word(page, either, tmp_path):
    """Serving needs a GPU, so a function stands in for vllm. test_vllm.py tests the loader."""
    line = lines(page, model=f"acme/quants/{ODD_GGUF}")["vLLM"]
    script = 'vllm() { printf "%s\\n" "$HF_ENDPOINT" "$@"; }\n' + line
    *words, revision = run(tmp_path, "bash", "-c", script).splitlines()
    assert words == [
        f"{either}/hf",
        "serve",
        "acme/quants",
        "--load-format",
        "tensord",
        "--revision",
    ]
    assert revision == 'bf16-"é"'


def test_the_s3_line_fetches_the_snapshot_on_the_page(page, either, directory, tmp_path):
    need_program("aws")
    run(tmp_path, "bash", "-c", lines(page, model=f"acme/llama@{OLD}")["S3"])
    assert hub.contents(tmp_path / "llama-1111111") == snapshot(1)
    run(tmp_path, "bash", "-c", lines(page, model=f"acme/quants/{ODD_GGUF}")["S3"])
    assert (tmp_path / ODD_GGUF).read_bytes() == (directory / "acme/quants" / ODD_GGUF).read_bytes()


def test_the_llama_cpp_line_runs_the_file_on_the_page(page, serve, tmp_path):
    programs = os.environ.get("TD_LLAMA_CPP") or lacking("llama.cpp", "set TD_LLAMA_CPP")
    folder = tmp_path / "served/acme/quants"
    folder.mkdir(parents=True)
    words = [chr(code) for code in range(ord("a"), ord("z") + 1)] + [*"<>|_", "ab", "<|endoftext|>"]
    keys = tokenizer_keys(tokens=words, token_type=[1] * 31 + [3], merges=["a b"], eos_token_id=31)
    keys |= {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    gguf_repos.write_llama(folder / ODD_GGUF, keys)
    gguf_repos.write_llama(folder / "a-Q4_K_M.gguf")  # which llama.cpp would pick by itself
    (tmp_path / "tokens").write_text(TOKEN)
    page.open(serve(tmp_path / "served", "--token-file", tmp_path / "tokens").url)
    page.find("#token").send_keys(TOKEN, Keys.ENTER)
    line = lines(page, model=f"acme/quants/{ODD_GGUF}")["llama.cpp"]
    run(
        tmp_path,
        "bash",
        "-c",
        f"PATH={shlex.quote(programs)}; {line} -p xyz -n 1 -t 1 --single-turn",
    )
    (fetched,) = (tmp_path / ".cache").rglob("*.gguf")
    assert fetched.read_bytes() == (folder / ODD_GGUF).read_bytes()


def test_revisions_lead_to_older_snapshots_which_the_list_leaves_out(page, daemon):
    page.open(daemon.url, q="acme/llama/")
    assert page.read("td .name") == ["acme/llama/model.safetensors"]
    page.go(q="acme/llama model")
    assert not any("@" in name for name in page.read("td .name"))
    page.find("label", "Older snapshots (1)").click()
    assert "llama@1111111/model.safetensors" in page.read("td .name")

    page.go(model="acme/llama")
    assert page.facts(".pairs")["Repo"] == "acme/llama"
    assert page.read(".revisions .name") == ["main", "bf16", "f16", "f32", "v2", "v10"]
    assert page.texts(".revisions .commit")[-2:] == [OLD, NEW]
    assert page.texts(".revisions li:has(.badge) .name") == ["main", "v10"]
    page.find(".revisions a", "v2").click()
    page.find("td a").click()
    page.sees("h1", OLD)
    assert page.read(".revisions li:has(.badge) .name") == ["v2"]

    page.emulate(PHONE)
    assert page.run("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")


def test_a_scoped_token_keeps_its_list_when_it_may_not_rescan(page, guarded):
    page.open(guarded.url)
    page.find("#token").send_keys(SCOPED, Keys.ENTER)
    before = page.read("td .name")
    page.find("button", "Rescan").click()
    page.sees("[role=status]", "may not start a scan")
    assert page.read("td .name") == before
    assert page.texts("[role=alert]") == []
    lines(page, model="acme/quants/llama-F32.gguf")
    page.sees(".load .note", "llama.cpp will not send your token")


def test_a_class_name_in_a_config_does_not_become_code(page, serve, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertModel; import os"]}
    hub.write(tmp_path / "acme/bert", {"config.json": json.dumps(config).encode()})
    write_table(tmp_path / "acme/bert/model.safetensors", {"w": [1]})
    page.open(serve(tmp_path).url)
    assert (
        "\nfrom transformers import AutoModel\n" in lines(page, model="acme/bert")["transformers"]
    )


def test_a_gguf_in_an_older_snapshot_is_loaded_from_that_snapshot(page, serve, tmp_path):
    cache = hub.write(tmp_path / "models--acme--m", {"refs/main": NEW.encode()})
    for seed, commit in enumerate([OLD, NEW]):
        path = cache / "snapshots" / commit / "m.gguf"
        gguf_repos.write_llama(path, original=gguf_repos.llama(seed))
    page.open(serve(tmp_path).url)
    shown = lines(page, model=f"acme/m@{OLD}/m.gguf")
    assert shown["vLLM"].endswith(f"--revision {OLD}:bf16")
    assert "llama.cpp" not in shown  # which would fetch main


def test_quoted_text_reaches_the_shell_and_python_unchanged(page, daemon, tmp_path):
    texts = [ODD_ID, ODD_GGUF, "", "~", "a=b", "*", "{1,2}", "!!", "\x1b[201~\x03\r\x7f\u2028🙂"]
    page.open(daemon.url)
    words, strings = page.run(
        "return import('./web/lib/quote.js')"
        ".then(q => [arguments[0].map(q.shellWord), arguments[0].map(q.pythonString)])",
        texts,
    )
    assert all(quoted.isprintable() for quoted in words + strings)
    assert (
        run(tmp_path, "bash", "-c", f"printf '%s\\0' {' '.join(words)}").split("\0")[:-1] == texts
    )
    assert [ast.literal_eval(string) for string in strings] == texts
