"""Tokens, keys and private files stay private, and a log cannot end the daemon."""

import json
import os
import resource
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import files
from support.daemon import BINARY, environment, tensord, wait_until
from support.files import Raw, write_gguf, write_safetensors
from support.hub import PLAIN, client, write

SECRET = "Zq7-0nly-f0r-th3-0wner"
TOKEN = "0123456789abcdef"
WEIGHT = {"w": Raw("F32", (1,), bytes(4))}


@pytest.mark.parametrize(
    "line",
    [
        TOKEN[:-1],
        f"{TOKEN} # for the build server",
        f'"{TOKEN}"',
        f"HF_TOKEN={TOKEN}",
        f"Bearer {TOKEN}",
        f"{TOKEN}\N{NO-BREAK SPACE}",
        f"<{TOKEN}>",
        "-" * 40,
        "=" * 40,
    ],
)
def test_a_stray_line_refuses_the_token_file(tmp_path, line):
    (tmp_path / "tokens").write_text(f"# ours\n{TOKEN}\n\n{line}\n")
    for command in ["check-config", "serve"]:
        done = tensord(command, "--dirs", tmp_path, "--token-file", tmp_path / "tokens")
        assert done.returncode == 2 and "tokens:4:" in done.stderr
        assert TOKEN[:-1] not in done.stdout + done.stderr


def test_every_character_of_the_alphabet_is_taken(serve, tmp_path):
    tokens = [TOKEN, "AZaz09-._~+/AZaz09=="]
    (tmp_path / "tokens").write_text("\n".join(tokens))
    daemon = serve(tmp_path, "--token-file", tmp_path / "tokens")
    for token in tokens:
        daemon.get("/models", {"Authorization": f"Bearer {token}"}).ok()


@pytest.fixture
def public():
    """A directory that everyone can reach, as pytest's own are not."""
    path = Path(tempfile.mkdtemp(dir="/tmp"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


def mode_of_output(source, output, *flags, umask=0o022):
    command = [BINARY, "convert", source, output, *flags]
    subprocess.run(command, env=environment(), umask=umask, check=True)
    return stat.S_IMODE(output.stat().st_mode)


@pytest.mark.parametrize(
    ("source", "umask", "replaced", "want"),
    [
        (0o644, 0o022, None, 0o644),
        (0o444, 0o002, None, 0o664),
        (0o644, 0o077, None, 0o600),
        (0o640, 0o022, None, 0o640),
        (0o400, 0o000, None, 0o600),
        (0o644, 0o022, 0o600, 0o600),
        (0o644, 0o022, 0o664, 0o664),
        (0o600, 0o022, 0o644, 0o600),
    ],
)
def test_convert_adds_no_reader(public, source, umask, replaced, want):
    write_safetensors(public / "in.safetensors", WEIGHT).chmod(source)
    output = public / "out.safetensors"
    if replaced:
        output.touch()
        output.chmod(replaced)
    assert mode_of_output(public / "in.safetensors", output, "--force", umask=umask) == want


def test_convert_heeds_every_shard_and_the_way_to_it(public):
    for number in [1, 2]:
        shard = public / f"m/model-0000{number}-of-00002.safetensors"
        write_safetensors(shard, {f"w{number}": WEIGHT["w"]}).chmod(0o644)
    (public / "m").chmod(0o755)
    assert mode_of_output(public / "m", public / "a.safetensors") == 0o644
    (public / "m").chmod(0o700)
    assert mode_of_output(public / "m", public / "b.safetensors") == 0o600
    (public / "m").chmod(0o755)
    shard.chmod(0o600)
    assert mode_of_output(public / "m", public / "c.safetensors") == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_convert_opens_nothing_to_another_group(public):
    source = write_safetensors(public / "in.safetensors", WEIGHT)
    os.chown(source, -1, os.getegid() + 1)
    source.chmod(0o640)
    assert mode_of_output(source, public / "out.safetensors") == 0o600


HIDDEN = [
    {"hub_token": SECRET},
    {"token": SECRET},
    {"model": {"kwargs": {"use_auth_token": SECRET}}},
    {"logger": [{"apiKey": SECRET}]},
    {"WANDB_API_KEY": SECRET},
    {"aws_secret_access_key": SECRET},
    {"comet_key": SECRET},
    {"slack_webhook_url": SECRET},
    {"credentials": {"who": "me", "what": [SECRET]}},
    {"db": f"postgres://me:{SECRET}@db/runs"},
    {"argv": ["train.py", "--lr", "0.1", "--hf-token", SECRET]},
    {"command": f"train.py --password {SECRET} --lr 0.1"},
    {"args": f"Namespace(lr=0.1, hub_token='{SECRET}')"},
    {"yaml": f"lr: 0.1\napi_key: {SECRET}\n"},
    {"json": json.dumps({"nested": json.dumps({"access_token": SECRET})})},
    {"header": f"Authorization: Bearer {SECRET}"},
    {"api_key_prod": SECRET},
    {"env": [("MY_API_KEY", SECRET)]},
    {"data": f"https://a.test/x?sig={SECRET}"},
    {"pem": f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----\n"},
    {"note": "log in with hf_" + "aB3" * 11},
]
KEPT = {
    "lr": 0.1,
    "max_tokens": 512,
    "hub_token": None,
    "pad_token": "<pad>",
    "placeholder_token": "my-little-cat",
    "tokenizer": "gpt2",
    "author": "me",
    "layers.1.key.weight": "layers.0.key.weight",
    "checkpoint_key": "model_ema_state_dict_v2",
    "usage": "Trigger token: ohwxperson, (cookie:1.2), git+ssh://git@a.test/b",
    "cond_stage_key": "txt",
    "name": "hf_llama_3_finetune_v2",
    "args": '{"hub_token": null, "api_key": "", "secret": 12, "url": "https://a.test/b@c"}',
}


def test_a_checkpoints_secrets_go_no_further(serve, torch, tmp_path):
    settings = {f"s{number}": each for number, each in enumerate(HIDDEN)} | {"kept": KEPT}
    (tmp_path / "m").mkdir()
    torch.save({"w": torch.ones(2), "hparams": settings}, tmp_path / "m/pytorch_model.bin")
    (tmp_path / "m/config.json").write_text("{}")
    daemon = serve(tmp_path / "m")
    assert tensord("convert", tmp_path / "m", tmp_path / "out.bpk").returncode == 0
    for body in [
        daemon.get("/models/m/export").ok(),
        daemon.get("/models/m/metadata").ok(),
        daemon.get("/models/m/metadata", key="hparams").ok(),
        daemon.get("/hf/m/resolve/f32/model.safetensors").ok(),
        (tmp_path / "out.bpk").read_bytes(),
    ]:
        assert body.count(b"[redacted]") == len(HIDDEN) + 1
        assert SECRET.encode() not in body and b"aB3aB3" not in body
    assert daemon.get("/models/m/metadata", key="hparams").json()["kept"] == KEPT


def test_other_formats_lose_secrets_and_keep_their_tokenizers(serve, tmp_path):
    notes = {"ss_wandb_api_key": SECRET, "n": json.dumps({"secrets": {"a": [SECRET]}, "b": 1})}
    write_safetensors(tmp_path / "a.safetensors", WEIGHT, notes)
    template = "{% set api_key = 'a-sample-for-the-prompt' %}"
    keys = {
        "training.hf_token": (files.STRING, SECRET),
        "tokenizer.chat_template": (files.STRING, template),
        "tokenizer.ggml.tokens": (files.ARRAY, (files.STRING, ["--password", "password=x"])),
    }
    write_gguf(tmp_path / "b.gguf", WEIGHT, keys)
    daemon = serve(tmp_path)
    raw = {name: daemon.get(f"/models/{name}/metadata").json()["raw"] for name in "ab"}
    assert raw["a"] == {"ss_wandb_api_key": "[redacted]", "n": '{"secrets": {}, "b": 1}'}
    assert list(raw["b"].values()) == ["[redacted]", template, ["--password", "password=x"]]


def test_run_folders_are_no_part_of_a_repo(serve, tmp_path):
    private = [
        "wandb/offline-run-20260101_1-abc/files/config.yaml",
        "wandb/run-2/files/config.json",
        "mlruns/0/1/artifacts/config.json",
        "runs/first/params.json",
        "tracker/7/config.yaml",
        "runs/second/config.yaml",
    ]
    write(tmp_path / "m", PLAIN | dict.fromkeys(private, SECRET.encode()))
    for folder in ["m/wandb/run-2/files", "m/runs/second", "wandb/llama"]:
        write(tmp_path / folder, {"model.safetensors": PLAIN["model.safetensors"]})
    daemon = serve(tmp_path)
    assert client(daemon).list_repo_files("m") == list(PLAIN)
    for path in private:
        daemon.get(f"/hf/m/resolve/main/{path}").error(404, "file_not_found")
    daemon.get("/models/m/runs/second/files/config.yaml").error(404, "file_not_found")
    folders = [id.removesuffix("/model.safetensors") for id in daemon.models()]
    assert folders == ["m", "m/runs/second", "wandb/llama"]


def test_a_link_opens_no_hidden_file(serve, tmp_path):
    served = write(tmp_path / ".cache/served", {f"m/{name}": data for name, data in PLAIN.items()})
    links = {
        "README.md": ".env",
        "vocab.json": ".ssh/id_ed25519",
        "config.yaml": "wandb/run-1/files/config.yaml",
    }
    write(served, dict.fromkeys([*links.values(), ".aws/config.json"], SECRET.encode()))
    annexed = ".git/annex/objects/Xx/SHA256E-s1"
    write(served, {annexed: PLAIN["model.safetensors"], ".store/w": PLAIN["model.safetensors"]})
    links |= {"sub": ".aws", "annexed.safetensors": annexed, "stored.safetensors": ".store/w"}
    for name, target in links.items():
        (served / "m" / name).symlink_to(served / target)

    daemon = serve(served)
    assert client(daemon).list_repo_files("m") == ["annexed.safetensors", *PLAIN]
    daemon.get("/models/m/files/README.md").error(404, "file_not_found")
    assert "hidden file" in str(daemon.model("m")["warnings"])
    cure = f"--allow-links-to {served}/.store/"
    assert cure in daemon.tensor("m/stored", "w").error(422, "invalid_model")
    serve(served, *cure.split()).tensor("m/stored", "w").ok()


def test_the_log_shows_only_the_values_that_a_route_takes(serve, tmp_path):
    log = tmp_path / "log"
    daemon = serve(write(tmp_path / "m", PLAIN), "--access-log", log)
    queries = [f"{name}={SECRET}" for name in ["api_key", "key", "X-Amz-Signature", "%74oken"]]
    for query in [
        *queries,
        SECRET,
        f"{SECRET}==",
        f"limit=1;t={SECRET}",
        "pwd=Zq7",
        "match=model.layers.*",
    ]:
        daemon.get(f"/models?{query}", {"Referer": f"https://me:{SECRET}@a.test/#jwt={SECRET}"})
    wait_until(lambda: "match=model.layers.*" in log.read_text())
    assert "Zq7" not in log.read_text() and "?api_key=... " in log.read_text()


def test_a_file_size_limit_costs_log_lines_and_nothing_else(serve, tmp_path):
    log = tmp_path / "log"
    daemon = serve(write(tmp_path / "m", PLAIN), "--access-log", log)
    daemon.models()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (300, 300))
    for number in range(20):  # each is also a warning on standard error, which is a file here
        write(tmp_path / "m", {f"{number}.gguf": b""})
        daemon.rescan()
    assert log.stat().st_size == 300 and len(daemon.models()) == 21
