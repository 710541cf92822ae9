"""A GGUF as a transformers repo, without transformers: its tensors, its files and its refusals."""

import hashlib
import itertools
import json
import re

import numpy as np
import pytest
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.numpy import save

from support.daemon import is_sanitized, tensord
from support.gguf_models import keys_of, tokenizer_keys, write_model
from support.gguf_repos import (
    CONFIG,
    Q,
    assert_holds,
    file,
    llama,
    normal,
    write_llama,
)
from support.hub import client, write

# ---- Tensors ----


def test_an_export_is_the_original_without_the_vocabulary(serve, tmp_path):
    source = write_llama(tmp_path / "served/m.gguf")
    write(tmp_path / "served", {"original.safetensors": save(llama())})
    daemon = serve(source.parent)
    body = daemon.get("/models/m/export", names="transformers").ok()
    assert_holds(body, llama())
    metadata = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])["__metadata__"]
    assert metadata["format"] == "pt"
    assert not [key for key in metadata if key.startswith("tokenizer.")]
    assert b"tokenizer.ggml.tokens" in daemon.get("/models/m/export").ok()

    done = tensord("convert", source, tmp_path / "out.safetensors", "--names", "transformers")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.safetensors").read_bytes() == body


def test_a_split_gguf_is_one_model(serve, tmp_path):
    write_llama(tmp_path / "m/m.gguf", split_max_tensors=4)
    assert len(list((tmp_path / "m").iterdir())) == 3
    daemon = serve(tmp_path)
    assert_holds(file(daemon, "m", "model.safetensors").ok(), llama())
    assert file(daemon, "m", "tokenizer.json").json()["model"]["merges"] == [["a", "b"]]


def test_permuted_rows_and_experts_keep_their_blocks(serve, tmp_path, ggml):
    stacks = {"gate": normal(3, 96, 64), "up": normal(3, 96, 64, seed=1), "down": normal(3, 64, 96)}
    tensors = {f"blk.0.ffn_{name}.weight": None for name in stacks}
    tensors |= {f"blk.0.ffn_{name}_exps.weight": values for name, values in stacks.items()}
    tensors["blk.0.ffn_gate_inp.weight"] = normal(3, 64)
    types = {"blk.0.attn_q.weight": "Q4_0", "blk.0.ffn_down_exps.weight": "Q8_0"}
    keys = {"llama.expert_count": 3, "llama.expert_used_count": 2}
    write_llama(tmp_path / "m.gguf", keys, tensors, types=types, ggml=ggml)
    daemon = serve(tmp_path)

    def get(name, **params):
        return daemon.tensor("m", name, names="transformers", **params).ok()

    blocks = ggml.quantize("Q4_0", llama()[Q])
    assert get(Q) == blocks
    values = ggml.dequantize("Q4_0", blocks).reshape(64, 64)
    assert get(Q, dtype="f32", slice="5:40:3,7:50") == values[5:40:3, 7:50].tobytes()
    expert = "model.layers.0.block_sparse_moe.experts.2"
    assert get(f"{expert}.w2.weight") == ggml.quantize("Q8_0", stacks["down"][2])
    assert get(f"{expert}.w3.weight") == stacks["up"][2].tobytes()


def test_a_slice_and_a_rank_read_about_their_own_bytes(serve, tmp_path):
    """Half a head is every second stored row, and a read goes through gaps as short as these."""
    original = llama(width=1024)
    write_llama(tmp_path / "m.gguf", {"llama.embedding_length": 1024}, original=original)
    daemon = serve(tmp_path)
    daemon.tensor("m", Q, names="transformers", rows=0).ok()

    before = daemon.bytes_read()
    body = daemon.tensor("m", Q, names="transformers", slice="300:364").ok()
    assert body == original[Q][300:364].tobytes()
    assert daemon.bytes_read() - before < 2.1 * len(body)

    before = daemon.bytes_read()
    rank = {"shard": "1/2", "plan": "llama", "match": "*q_proj*"}
    body = daemon.get("/models/m/export", names="transformers", **rank).ok()
    assert_holds(body, {Q: original[Q][512:]})
    assert daemon.bytes_read() - before < 2.1 * len(body)


def test_a_quantized_gpt2_matrix_is_transposed_once_decoded(serve, tmp_path, ggml):
    matrices = {"attn_qkv": (96, 32), "attn_output": (32, 32), "ffn_up": (8192, 32)}
    shapes = {f"blk.0.{name}": shape for name, shape in matrices.items()}
    shapes |= {"blk.0.ffn_down": (32, 8192), "output_norm": (32,)}
    shapes |= {"blk.0.attn_norm": (32,), "blk.0.ffn_norm": (32,)}
    tensors = {f"{name}.weight": normal(*shape) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": normal(shape[0]) for name, shape in shapes.items()}
    tensors |= {"token_embd.weight": normal(4, 32), "position_embd.weight": normal(9, 32)}
    sizes = {"block_count": 1, "embedding_length": 32, "attention.head_count": 2}
    types = {"blk.0.ffn_down.weight": "Q8_0"}
    write_model(tmp_path / "m.gguf", keys_of("gpt2", {}, **sizes), tensors, types, ggml)
    daemon = serve(tmp_path)

    def get(**params):
        return daemon.tensor(
            "m", "transformer.h.0.mlp.c_proj.weight", names="transformers", **params
        )

    blocks = ggml.quantize("Q8_0", tensors["blk.0.ffn_down.weight"])
    values = ggml.dequantize("Q8_0", blocks).reshape(32, 8192).T
    get().error(422, "dtype_required")
    assert get(dtype="f32").ok() == values.tobytes()
    before = daemon.bytes_read()
    assert get(dtype="f32", slice="100:164").ok() == values[100:164].tobytes()
    assert daemon.bytes_read() - before < len(blocks) / 10


# ---- Repos ----


def test_several_ggufs_in_a_repo_and_their_commits(serve, tmp_path):
    for seed, name in enumerate(["m-Q8_0.gguf", "m-Q4_K_M.gguf"]):
        write_llama(tmp_path / "m" / name, original=llama(seed))
    write(tmp_path / "m", {"config.json": b'{"model_type": "other"}', "tokenizer.json": b"{}"})
    daemon = serve(tmp_path)
    api = client(daemon)
    with pytest.raises(RevisionNotFoundError, match="f32-Q4_K_M, f32-Q8_0"):
        api.model_info("m", revision="f32")
    commits = [api.model_info("m", revision=f"f32-{name}").sha for name in ["Q8_0", "Q4_K_M"]]
    for seed, commit in enumerate(commits):
        assert_holds(file(daemon, "m", "model.safetensors", commit).ok(), llama(seed))
        assert file(daemon, "m", "config.json", commit).json()["model_type"] == "llama"
        assert file(daemon, "m", "tokenizer.json", commit).json()["model"]["type"] == "BPE"

    write_llama(tmp_path / "new.gguf", original=llama(2)).rename(tmp_path / "m/m-Q8_0.gguf")
    daemon.rescan()
    assert file(daemon, "m", "model.safetensors", commits[0]).status == 404
    assert_holds(file(daemon, "m", "model.safetensors", "f32-Q8_0").ok(), llama(2))


def test_an_ollama_model_is_a_repo(serve, tmp_path):
    keys = {"tokenizer.ggml.eos_token_ids": [3, 1], "tokenizer.ggml.add_padding_token": False}
    keys |= tokenizer_keys(tokens=["a", "b", "ab", "<s>", "[PAD0]"], token_type=[1, 1, 1, 3, 4])
    blob = write_llama(tmp_path / "blobs/new", keys)
    digest = hashlib.sha256(blob.read_bytes()).hexdigest()
    blob.rename(blob.with_name(f"sha256-{digest}"))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest = json.dumps({"layers": [layer]}).encode()
    write(tmp_path, {"manifests/registry.ollama.ai/library/tiny/1b": manifest})
    daemon = serve(tmp_path)
    assert_holds(file(daemon, "tiny-1b", "model.safetensors").ok(), llama())
    assert file(daemon, "tiny-1b", "generation_config.json").json() == {"eos_token_id": [3, 1]}
    assert "[PAD0]" not in file(daemon, "tiny-1b", "tokenizer.json").ok().decode()


def test_tokens_and_templates_arrive_unchanged(serve, tmp_path):
    secret = "hf_" + "aB3dE6gH9" * 4
    tokens = ["a", "b", "ab", secret, "--token", "password=hunter2", '"\\\0\n', "\ufffd", "🙂"]
    templates = {"default": f"api_key={secret} {{{{ x }}}}", "tool_use": "{{ tools }}\n"}
    keys = tokenizer_keys(tokens=tokens, token_type=[1] * 3 + [4] * 6)
    keys["tokenizer.chat_template"] = templates["default"]
    keys["tokenizer.chat_template.tool_use"] = templates["tool_use"]
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    write_llama(tmp_path / "m/m.gguf", keys)
    daemon = serve(tmp_path)
    tokenizer = file(daemon, "m", "tokenizer.json").json()
    assert tokenizer["model"]["vocab"] == {token: i for i, token in enumerate(tokens)}
    assert [token["content"] for token in tokenizer["added_tokens"]] == tokens[3:]
    listed = file(daemon, "m", "tokenizer_config.json").json()["chat_template"]
    assert {item["name"]: item["template"] for item in listed} == templates
    sampling = {"temperature": 0.6, "top_k": 20, "do_sample": True}
    assert file(daemon, "m", "generation_config.json").json() == {"eos_token_id": 3} | sampling
    assert file(daemon, "m", "config.json").json()["rms_norm_eps"] == 1e-5


def test_harmless_keys_are_allowed(serve, tmp_path):
    own = {"vocab_size": 32, "expert_count": 0, "expert_used_count": 0, "pooling_type": 3}
    own |= {"rope.scaling.type": "none", "rope.scaling.finetuned": True, "attention.causal": True}
    own |= {"attention.sliding_window": 128, "tensor_data_layout": "Meta AI original pth"}
    keys = keys_of("llama", CONFIG, **own) | {"quantize.imatrix.file": "x", "general.tags": ["y"]}
    keys |= tokenizer_keys(fim_pre_token_id=1, add_sep_token=False, padding_token_id=-1)
    write_llama(tmp_path / "m/m.gguf", keys)
    config = file(serve(tmp_path), "m", "config.json").json()
    assert (config["rope_scaling"], config["pad_token_id"]) == (None, None)


def test_llama_3_is_known_without_its_pre(serve, tmp_path):
    tokens = ["a", "b", "ab", *map(str, range(3, 128_009)), "<|eot_id|>"]
    keys = tokenizer_keys(pre=None, tokens=tokens, token_type=[1] * len(tokens), bos_token_id=4)
    original = llama(vocabulary=len(tokens), width=8)
    write_llama(tmp_path / "m/m.gguf", keys | {"llama.embedding_length": 8}, original=original)
    daemon = serve(tmp_path)
    tokenizer = file(daemon, "m", "tokenizer.json").json()
    assert tokenizer["model"]["ignore_merges"]
    assert r"\p{N}{1,3}" in tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    assert file(daemon, "m", "generation_config.json").json()["eos_token_id"] == [3, 128_009]


def sentencepiece_keys(tokens, scores=None):
    scores = scores or [-float(i) for i in range(len(tokens))]
    return tokenizer_keys(model="llama", tokens=tokens, scores=scores, token_type=[1] * len(tokens))


@pytest.mark.slow
def test_a_large_vocabulary_takes_little_memory(serve, tmp_path):
    """As many tokens as Gemma 3 has, and more merges: every cut of every word gives two tokens."""
    words = (itertools.product("▁éabcdefghijkl", repeat=n) for n in range(1, 6))
    tokens = ["".join(word) for word in itertools.islice(itertools.chain(*words), 262_144)]
    original = llama(vocabulary=len(tokens), width=8)
    keys = sentencepiece_keys(tokens) | {"llama.embedding_length": 8}
    write_llama(tmp_path / "m/m.gguf", keys, original=original)
    daemon = serve(tmp_path)
    body = file(daemon, "m", "tokenizer.json").ok()
    assert body.partition(b'"merges"')[2].count(b"[") - 1 == sum(len(t) - 1 for t in tokens)
    assert daemon.peak_resident_bytes() < 128 << 20 or is_sanitized()


# ---- Refusals ----

YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
BAD_TENSORS = {
    "'mamba'": ({"general.architecture": "mamba"}, {}),
    "general.type": ({"general.type": "adapter"}, {}),
    "'blk.0.attn_q_norm.weight' has no place": ({}, {"blk.0.attn_q_norm.weight": normal(16)}),
    "'output_norm.bias' has no place": ({}, {"output_norm.bias": normal(64)}),
    "'blk.1.attn_norm.weight' is past": ({}, {"blk.1.attn_norm.weight": normal(64)}),
    "'blk.0.ffn_up.weight' is missing": ({}, {"blk.0.ffn_up.weight": None}),
    "'token_embd.weight' is missing": ({}, {"token_embd.weight": None}),
    "'blk.1.attn_norm.weight' is missing": ({"llama.block_count": 2**31 - 1}, {}),
    "'blk.0.attn_k.bias' is missing": ({}, {"blk.0.attn_q.bias": normal(64)}),
    r"attn_k.weight.*\[32,64\].*\[64,64\]": ({"llama.attention.head_count_kv": 4}, {}),
    "'output_norm.weight' is I32": ({}, {"output_norm.weight": np.ones(64, np.int32)}),
    r"head_count' is \[4,4\]": ({"llama.attention.head_count": [4, 4]}, {}),
    "head_count' is 0": ({"llama.attention.head_count": 0}, {}),
    "embedding_length' is absent": ({"llama.embedding_length": None}, {}),
    "value_length": ({"llama.attention.value_length": 8}, {}),
    "'blk.0.ffn_down.weight' has no place": ({"llama.expert_count": 8}, {}),
}
BAD_SETTINGS = {
    "llama.logit_scale": ({"llama.logit_scale": 0.5}, {}),
    "causal' is false": ({"llama.attention.causal": False}, {}),
    "sliding_window' is 16": ({"llama.attention.sliding_window": 16}, {}),
    "epsilon' is absent": ({"llama.attention.layer_norm_rms_epsilon": None}, {}),
    "dimension_count' is 8": ({"llama.rope.dimension_count": 8}, {}),
    "longrope": ({"llama.rope.scaling.type": "longrope"}, {}),
    "original_context_length' is absent": (YARN, {}),
    "yarn_beta_fast": (
        YARN
        | {"llama.rope.scaling.original_context_length": 32}
        | {"llama.rope.scaling.yarn_beta_fast": 8.0},
        {},
    ),
    "must be 8 F32 factors": ({}, {"rope_freqs.weight": np.ones(3, np.float32)}),
    "a factor of 0": ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}),
    "ggml.model.*bert": (tokenizer_keys(model="bert"), {}),
    "ggml.pre.*falcon": (tokenizer_keys(pre="falcon"), {}),
    "ggml.pre' is absent": (tokenizer_keys(pre=None), {}),
    "remove_extra_whitespaces": (tokenizer_keys(remove_extra_whitespaces=True), {}),
    "bos_token_id' is absent": (tokenizer_keys(add_bos_token=True), {}),
    "merges' is absent": (tokenizer_keys(merges=None), {}),
    "merge 0, 'b a'": (tokenizer_keys(merges=["b a"]), {}),
    "token_type' has too few": (tokenizer_keys(token_type=[1]), {}),
    "tokens' is not a list of the right type": (tokenizer_keys(tokens=[1, 2]), {}),
    "tokens 0 and 3 are both 'a'": (tokenizer_keys(tokens=["a", "b", "ab", "a"]), {}),
    "more tokens than": (tokenizer_keys(tokens=list(map(str, range(33)))), {}),
    "is not UTF-8": (tokenizer_keys(tokens=[b"a", b"b", b"ab", b"\xff"]), {}),
    "holds text that is not UTF-8": (tokenizer_keys(merges=[b"a b"] * 70 + [b"\xff b"]), {}),
    "scores are all equal": (sentencepiece_keys(["a", "b"], [-1000.0] * 2), {}),
    "too long": (sentencepiece_keys(["a", "a" * 100_000]), {}),
}


def test_what_is_not_known_to_be_right_is_refused_by_name(serve, tmp_path):
    cases = BAD_TENSORS | BAD_SETTINGS
    for i, (keys, tensors) in enumerate(cases.values()):
        write_llama(tmp_path / f"m{i}/m.gguf", keys, tensors)
    daemon = serve(tmp_path)
    for i, reason in enumerate(cases):
        answer = file(daemon, f"m{i}", "config.json")
        assert re.search(reason, answer.error(404, "model_not_found"))
        assert answer.headers["X-Error-Code"] == "RevisionNotFound"
        answer = daemon.get(f"/models/m{i}/m.gguf/tensors", names="transformers")
        if reason in BAD_TENSORS:
            assert re.search(reason, answer.error(422, "unsupported_architecture"))
        else:
            answer.ok()
