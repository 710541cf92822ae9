"""llama.cpp downloads with -hf, and generates what it generates from the file on disk."""

import os
import string
import subprocess
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.gguf_models import tokenizer_keys
from support.gguf_repos import llama, write_llama
from support.hub import cache_snapshot, client_environment, write
from support.programs import lacking

pytestmark = [pytest.mark.slow, pytest.mark.external]

TOKEN = "hf_" + "0123456789abcdef" * 4
TOKENS = [*string.ascii_lowercase, "ab", "cd", "ef", "gh", "ij", "<|endoftext|>"]
VOCABULARY = tokenizer_keys(
    tokens=TOKENS, token_type=[1] * 31 + [3], merges=["a b"], eos_token_id=31
)


@pytest.fixture(scope="module")
def program():
    if not os.environ.get("TD_LLAMA_CPP"):
        lacking("llama.cpp", "install micromamba and use ./run test, or set TD_LLAMA_CPP")
    return Path(os.environ["TD_LLAMA_CPP"], "llama-completion")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The daemon, and the file that each argument of -hf stands for."""
    root = tmp_path_factory.mktemp("llama")
    paths = {
        "acme/m-GGUF:Q8_0": root / "srv/acme/m-GGUF/m-Q8_0.gguf",
        "acme/m-GGUF": root / "srv/acme/m-GGUF/m-Q4_K_M.gguf",
        "acme/below:Q6_K": root / "srv/acme/below/Q6_K/m-Q6_K.gguf",
        "acme/cached": root / "cached.gguf",
    }
    for seed, path in enumerate(paths.values()):
        write_llama(path, VOCABULARY, original=llama(seed))
    cache_snapshot(root / "srv", "acme/cached", "a" * 40, {"m.gguf": path.read_bytes()})
    write(root, {"tokens": f"{TOKEN}\n{TOKEN[3:]}\n".encode()})
    with Daemon(root / "srv", "--token-file", root / "tokens") as daemon:
        yield daemon, paths


def generate(program, daemon, home, *source, token=TOKEN):
    env = client_environment(daemon, home) | {"HF_TOKEN": token, "LLAMA_CACHE": str(home)}
    env["MODEL_ENDPOINT"] = env["HF_ENDPOINT"]  # it outranks that, and may have been inherited
    command = [program, *source, "-p", "xyz", "-n", "24", "--temp", "0", "--ignore-eos"]
    command += ["-no-cnv", "--no-warmup", "--threads", "1", "--device", "none"]
    return subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )


def test_it_generates_from_the_file_that_was_asked_for(program, served, tmp_path):
    daemon, paths = served

    def generated(*source):
        """The saved tokens and their state. Under load, what it prints may be cut short."""
        saved = tmp_path / "saved"
        saved.unlink(missing_ok=True)
        options = ("--prompt-cache", saved, "--prompt-cache-all")
        done = generate(program, daemon, tmp_path, *source, *options)
        assert done.returncode == 0, done.stderr
        state = saved.read_bytes()
        assert int.from_bytes(state[8:12], "little") > 24  # the number of tokens
        return state

    states = set()
    for name, path in paths.items():
        local = generated("-m", path)
        assert generated("-hf", name) == local
        assert path.read_bytes() in (blob.read_bytes() for blob in tmp_path.glob("*/blobs/*"))
        states.add(local)
    assert len(states) == len(paths)


def test_it_does_not_send_a_token_of_another_form(program, served, tmp_path):
    """The daemon would accept this one, but the docs warn of llama.cpp's rule."""
    done = generate(program, served[0], tmp_path, "-hf", "acme/m-GGUF", token=TOKEN[3:])
    assert done.returncode != 0 and not list(tmp_path.glob("*/blobs/*"))
    headers = {"Authorization": f"Bearer {TOKEN[3:]}"}
    served[0].get("/hf/api/models/acme/m-GGUF/refs", headers).ok()
