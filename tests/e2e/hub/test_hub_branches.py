"""Which GGUF a revision shows, and which base `merged` has."""

import hashlib
import json
import re

import numpy as np
import pytest
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.numpy import load

from support import loras
from support.gguf_models import write_model
from support.gguf_repos import CONFIG, Q, assert_holds, file, llama, write_llama
from support.hub import client, write

COMMIT = "a1" * 20
FACTORS = loras.pair(loras.Q, 64, 64)


def snapshot(store, name):
    write(store, {f"models--acme--{name}/refs/main": COMMIT.encode()})
    return store / f"models--acme--{name}/snapshots/{COMMIT}"


def refusal(daemon, repo, revision):
    return daemon.get(f"/hf/api/models/{repo}/revision/{revision}").error(404, "model_not_found")


def branches(daemon, repo):
    return {b.name: b.target_commit for b in client(daemon).list_repo_refs(repo).branches}


# ---- GGUFs ----


@pytest.mark.parametrize(
    "endings",
    [
        {"m-Q4_0.gguf": "m-Q4_0", "draft-m-Q4_0.gguf": "draft-m-Q4_0"},
        {"Q4/model.gguf": "Q4", "Q8/model.gguf": "Q8"},
        {"model.gguf": "model", "Q8/model.gguf": "Q8"},
        {"my model Q4.gguf": "Q4", "my model Q8.gguf": "Q8"},
        {"m.Q4_K_M.gguf": "Q4_K_M", "m.Q5_K_M-imatrix.gguf": "imatrix"},
    ],
)
def test_each_revision_that_is_suggested_gives_its_gguf(serve, tmp_path, endings):
    for seed, name in enumerate(endings):
        write_llama(snapshot(tmp_path / "store", "m") / name, original=llama(seed))
    daemon = serve(tmp_path / "store")
    suggested = re.findall(r"f32-([^,]+)", refusal(daemon, "acme/m", "f32"))
    assert sorted(suggested) == sorted(endings.values())
    assert branches(daemon, "acme/m") == {"main": COMMIT}
    api = client(daemon)
    for seed, ending in enumerate(endings.values()):
        commit = api.model_info("acme/m", revision=f"f32-{ending}").sha
        assert_holds(file(daemon, "acme/m", "model.safetensors", commit).ok(), llama(seed))
        path = api.hf_hub_download(
            "acme/m", "model.safetensors", revision=f"f32-{ending}", local_dir=tmp_path / ending
        )
        assert_holds((tmp_path / path).read_bytes(), llama(seed))


def test_a_snapshot_with_a_split_gguf_in_a_subfolder(serve, tmp_path):
    write_llama(snapshot(tmp_path, "m") / "Q8/m-Q8.gguf", split_max_tensors=4)
    daemon = serve(tmp_path)
    assert_holds(file(daemon, "acme/m", "model.safetensors").ok(), llama())
    assert len(client(daemon).list_repo_files("acme/m", revision=COMMIT)) == 3


def test_what_goes_with_a_model_is_not_counted(serve, tmp_path):
    write_llama(tmp_path / "m/m-Q4_K_M-imatrix.gguf")
    for name, tensor in {"MMPROJ": "mm.0.weight", "vision": "v.x", "sums": "x.in_sum2"}.items():
        tensors = {tensor: loras.normal(4)}
        write_model(tmp_path / f"m/{name}.gguf", {"general.architecture": "clip"}, tensors)
    loras.write_gguf_lora(tmp_path / "m/tuned.gguf", {"token_embd.weight.lora_a": loras.normal(4)})
    write(tmp_path, {"m/mmproj-cut.gguf": b"GGUF\3\0\0\0"})
    daemon = serve(tmp_path)
    found = branches(daemon, "m")
    assert list(found) == ["main", "f32", "f16", "bf16"]
    assert_holds(file(daemon, "m", "model.safetensors", found["f32"]).ok(), llama())


def test_a_gguf_beside_other_weights(serve, tmp_path):
    for repo in ("main", "other"):
        write_llama(tmp_path / repo / "m-Q8_0.gguf", original=llama(1))
    loras.write_base(tmp_path / "main", llama(), **CONFIG)
    loras.write(tmp_path / "other/a", llama())
    loras.write(tmp_path / "other/b", llama())
    daemon = serve(tmp_path)
    assert_holds(file(daemon, "main", "model.safetensors").ok(), llama())
    assert "ask for one of f32-Q8_0" in refusal(daemon, "other", "f32")
    for repo in ("main", "other"):
        commit = client(daemon).model_info(repo, revision="f32-q8_0").sha
        assert_holds(file(daemon, repo, "model.safetensors", commit).ok(), llama(1))


def test_endings_that_fit_none_or_several_or_a_broken_file(serve, tmp_path):
    for name in ("m-Q4_K_M", "m-Q5_K_M"):
        write_llama(tmp_path / f"m/{name}.gguf")
    write(tmp_path, {"m/m-Q8_0.gguf": b"GGUF\3\0\0\0"})
    write_model(tmp_path / "clip/v.gguf", {"general.architecture": "clip"}, {"v": loras.normal(4)})
    loras.write_base(tmp_path / "plain", llama())
    daemon = serve(tmp_path)
    assert "several GGUFs end so" in refusal(daemon, "m", "f16-K_M")
    assert "no GGUF's name ends so" in refusal(daemon, "m", "f16-4_K_M")
    assert "it has no GGUF; ask for f16" in refusal(daemon, "plain", "f16-Q8_0")
    assert "'clip'" in refusal(daemon, "clip", "f16").partition("revision")[2]
    assert "truncated" in file(daemon, "m", "config.json", "f16-Q8_0").error(422, "invalid_model")
    for name in ("f16-", "main-Q8_0", "merged-Q8_0", "0" * 39 + "9"):
        assert "ask for main" in refusal(daemon, "m", name)


def test_ollama_models_from_another_host_or_with_an_adapter(serve, tmp_path):
    def layer(role, blob):
        digest = hashlib.sha256(blob.read_bytes()).hexdigest()
        blob.rename(blob.with_name(f"sha256-{digest}"))
        return {"mediaType": f"application/vnd.ollama.image.{role}", "digest": f"sha256:{digest}"}

    down, up = loras.normal(4, 64), loras.normal(32, 4)
    factors = {"blk.0.attn_v.weight.lora_a": down, "blk.0.attn_v.weight.lora_b": up}
    model = layer("model", write_llama(tmp_path / "blobs/new"))
    loras.write_gguf_lora(tmp_path / "blobs/new", factors)
    manifests = {
        "hf.co/acme/m-GGUF/Q8_0": [model],
        "registry.ollama.ai/library/tuned/1b": [model, layer("adapter", tmp_path / "blobs/new")],
    }
    for name, layers in manifests.items():
        write(tmp_path / "manifests", {name: json.dumps({"layers": layers}).encode()})
    daemon = serve(tmp_path)
    assert_holds(file(daemon, "acme/m-GGUF-Q8_0", "model.safetensors").ok(), llama())
    assert "lora=tuned:1b/adapter" in refusal(daemon, "tuned-1b", "f32")
    described = "/models/tuned:1b/pretrained"
    assert "lora=tuned:1b/adapter" in daemon.get(described).error(422, "unsupported_architecture")
    daemon.get(described, lora="tuned:1b/adapter").ok()
    name = Q.replace("q_proj", "v_proj")
    got = daemon.tensor("tuned:1b", name, names="transformers", lora="tuned:1b/adapter").ok()
    assert got == loras.merged(llama()[name], up, down, 1.5).tobytes()


# ---- merged ----


def merged_q(daemon, repo, revision="merged"):
    return load(file(daemon, repo, "model.safetensors", revision).ok())[Q]


def test_the_base_is_found_at_the_revision_that_the_adapter_names(serve, tmp_path):
    loras.write_base(snapshot(tmp_path, "plain"), llama(), **CONFIG)
    write_llama(tmp_path / "one/m.gguf")
    for seed, name in enumerate(["Q8_0", "Q4_0"]):
        write_llama(tmp_path / f"two/m-{name}.gguf", original=llama(seed))
    found = [("acme/plain", revision, 0, "f4") for revision in (None, "", "main", COMMIT)]
    found += [("acme/plain", "f16", 0, "f2"), ("one", None, 0, "f4"), ("two", "f32-Q4_0", 1, "f4")]
    refused = {
        "set revision in adapter_config.json to one of bf16-Q4_0, bf16-Q8_0": ("two", None),
        "not served at the revision 'b2b2": ("acme/plain", "b2" * 20),
        "'/home/me/llama', is not a served repo": ("/home/me/llama", None),
        "is an adapter too": ("a0", None),
        "has no base_model_name_or_path": (None, None),
    }
    for i, (base, revision, *_) in enumerate([*found, *refused.values()]):
        loras.write_peft(
            tmp_path / f"a{i}", FACTORS, base_model_name_or_path=base, revision=revision
        )
    daemon = serve(tmp_path)
    for i, (*_, seed, dtype) in enumerate(found):
        want = loras.applied(llama(seed)[Q], FACTORS, 1.5).astype(dtype)
        for revision in ("merged", branches(daemon, f"a{i}")["merged"]):
            np.testing.assert_array_equal(merged_q(daemon, f"a{i}", revision), want, strict=True)
    for i, cause in enumerate(refused, len(found)):
        assert cause in refusal(daemon, f"a{i}", "merged")


def test_merged_leaves_out_copies_that_lack_the_adapter(serve, tmp_path):
    loras.write_base(tmp_path / "base", llama(), **CONFIG)
    write_llama(tmp_path / "base/m-Q8_0.gguf")
    for name in ("consolidated", "original/consolidated", "projector", "codec/model"):
        loras.write(tmp_path / "base" / name, llama())
    loras.write_peft(tmp_path / "lora", FACTORS, base_model_name_or_path="base")
    files = client(serve(tmp_path)).list_repo_files("lora", revision="merged")
    kept = ["codec/model.safetensors", "config.json", "model.safetensors", "projector.safetensors"]
    assert files == kept


def test_merged_takes_only_a_whole_tokenizer_in_place_of_the_base_s(serve, tmp_path):
    loras.write_base(tmp_path / "base", llama(), **CONFIG)
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "vocab.json"]
    write(tmp_path / "base", dict.fromkeys(names, b'"base"'))
    own = {"none": [], "whole": names[:2], "settings": names[1:3], "template": names[2:3]}
    for repo, files in own.items():
        loras.write_peft(tmp_path / repo, FACTORS, base_model_name_or_path="base")
        write(tmp_path / repo, dict.fromkeys(files, b'"own"'))
    daemon = serve(tmp_path)
    for repo, files in own.items():
        answers = {name: file(daemon, repo, name, "merged") for name in names}
        got = {name: answer.json() for name, answer in answers.items() if answer.status == 200}
        kept = {} if repo == "whole" else dict.fromkeys(names, "base")
        assert got == kept | dict.fromkeys(files, "own")


@pytest.mark.parametrize("is_gguf", [False, True])
def test_merged_follows_the_adapter_and_the_base(serve, tmp_path, is_gguf):
    def write_base(seed):
        if is_gguf:
            write_llama(tmp_path / "base/m.gguf", original=llama(seed))
        else:
            loras.write_base(tmp_path / "base", llama(seed), **CONFIG)

    write_base(0)
    loras.write_peft(tmp_path / "lora", FACTORS, base_model_name_or_path="base")
    daemon = serve(tmp_path)
    api = client(daemon)

    def check_change(commit, seed, scale):
        with pytest.raises(RevisionNotFoundError, match="ask for merged again"):
            api.model_info("lora", revision=commit)
        want = loras.applied(llama(seed)[Q], FACTORS, scale)
        np.testing.assert_array_equal(merged_q(daemon, "lora"), want)
        return api.model_info("lora", revision="merged").sha

    commit = api.model_info("lora", revision="merged").sha
    loras.write_peft(tmp_path / "lora", FACTORS, base_model_name_or_path="base", lora_alpha=12)
    commit = check_change(commit, 0, 3)
    write_base(1)
    check_change(commit, 1, 3)
