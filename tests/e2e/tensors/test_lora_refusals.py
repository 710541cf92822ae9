"""What a merge refuses, and that it says which module or setting is at fault."""

import json

import numpy as np
import pytest

from support.containers import raws
from support.daemon import Daemon
from support.files import STRING, write_gguf
from support.loras import (
    EMBED,
    LAYER,
    K,
    Q,
    kohya,
    llama,
    normal,
    pair,
    write,
    write_base,
    write_gguf_lora,
    write_peft,
)

PLAIN, KOHYA = pair(Q, 32, 32), kohya("layers.0.self_attn.q_proj", 32, 32)
FLAT = "lora_unet_layers_0_self_attn_q_proj"
DORA = PLAIN | {f"{Q}.lora_magnitude_vector": normal(32)}
TOKENS = {f"{EMBED}.token_adapter.trainable_tokens_delta": normal(2, 32)}
EXPERTS = LAYER + "mlp.experts"
GGUF = {"blk.0.attn_q.weight.lora_a": normal(4, 32), "blk.0.attn_q.weight.lora_b": normal(32, 4)}


def peft(tensors=PLAIN, **settings):
    return lambda path: write_peft(path, tensors, **settings)


def file(tensors, metadata=None):
    return lambda path: write(path, tensors, metadata and {"lora_adapter_metadata": metadata})


def gguf(tensors=GGUF, **keys):
    return lambda path: write_gguf_lora(path.with_suffix(".gguf"), tensors, **keys)


def with_config(text):
    def make(path):
        write_peft(path, PLAIN)
        (path / "adapter_config.json").write_text(text)

    return make


# What the message must have, the adapter, and the base if it is not the usual one.
# fmt: off
CASES = [
    ("no adapter_config.json", file({f"base_model.model.{k}": v for k, v in PLAIN.items()})),
    ("adapter_config.json is not valid", with_config("{")),
    *(("adapter_config.json is empty or not", with_config(text)) for text in ["", "[]", "null"]),
    ("peft_type is ADALORA", peft(peft_type="ADALORA")),
    ("rank is 4, but r and rank_pattern say 8", peft(r=8)),
    ("rank_pattern say 2", peft(rank_pattern={"q_proj": 2})),
    ("no number for its lora_alpha", peft(lora_alpha=None)),
    ("alpha_pattern is neither", peft(alpha_pattern="q_proj")),
    *((f"alpha_pattern: the regex '{key}'", peft(alpha_pattern={key: 1}))
      for key in ["(a+)+b", "(?=q)q_proj", r"(q)\1", "q)(", "[q", "*q", "q*+", "q{2",
                  "(" * 99 + ")" * 99]),
    ("regexes are longer", peft(alpha_pattern={f".*{i}": 1 for i in range(2000)})),
    *((f"init_lora_weights is '{init}'", peft(init_lora_weights=init))
      for init in ["pissa", "pissa_niter_4", "olora", "corda", "astra", "lora_ga", "loftq", "new"]),
    *((f"setting {key} is on", peft(**{key: value})) for key, value in {
        "kasa_config": {}, "alora_invocation_tokens": [1], "arrow_config": {"top_k": 3},
        "use_qalora": True, "use_bdlora": {"nblocks": 2}, "layer_replication": [[0, 1]],
        "use_next_years": 1}.items()),
    ("contradicts use_dora", peft(use_dora=True)),
    ("contradicts use_dora", peft(DORA)),
    ("lora_bias is off", peft(PLAIN | {f"{Q}.lora_B.bias": normal(32)})),
    ("has no bias", peft(PLAIN | {f"{Q}.lora_B.bias": normal(32)}, lora_bias=True)),
    ("lora_alpha is given too", peft(PLAIN | {f"{Q}.alpha": normal()})),
    ("score.weight': the base has no such", peft(PLAIN | {"score.weight": normal(2, 32)})),
    ("ia3_l': the base has no such", peft(PLAIN | {f"{K}.ia3_l": normal(16, 1)})),
    ("v_proj': the base has no such", peft(PLAIN | pair(LAYER + "self_attn.v_proj", 16, 32))),
    ("lora_A.weight' would be left over", peft(PLAIN | {f"{K}.lora_A.weight": normal(4, 32)})),
    ("the same meaning", peft(PLAIN | {f"{Q}.lora_A.other.weight": normal(4, 32)})),
    ("[32,32] does not fit the base's [16,32]", peft(pair(K, 32, 32))),
    ("[57,32] does not fit the base's [50,32]", peft(pair("lm_head", 57, 32))),
    ("no 'lm_head.weight' of that size", peft(PLAIN | {f"{EMBED}.weight": normal(57, 32)})),
    ("[33] does not fit", peft(PLAIN | {"model.norm.weight": normal(33)})),
    ("with one rank", peft(PLAIN | {f"{Q}.lora_B.weight": normal(32, 5)})),
    ("it is empty", peft(pair(Q, 32, 32, rank=0))),
    ("is F64", peft({k: v.astype(np.float64) for k, v in PLAIN.items()})),
    *(("must list 2 different rows below 50", peft(TOKENS, trainable_token_indices=indices))
      for indices in [None, [1], [1, 1], [1, 50], [1, -1], {"lm_head": [1, 2]}]),
    ("orientation", peft(pair(EXPERTS, 32, 32, rank=8)), "odd"),
    ("several of the experts' parameters", peft(pair(EXPERTS, 20, 32, rank=8)), "odd"),
    ("is F64", peft(pair(K, 16, 32)), "odd"),
    ("has no head", peft(pair("lm_head", 50, 32)), "odd"),
    ("does not fit", peft(pair("grouped", 6, 4, 3, 3)), "odd"),
    ("does not fit", peft(pair("grouped", 6, 2, 9, 1)), "odd"),
    ("Meta's", peft(pair("model.layers.1.self_attn.q_proj", 32, 32)), "odd"),
    ("fits several", file(kohya("a.b.c", 4, 4)), "odd"),
    ("[4,8] does not fit", file(kohya("img_in", 4, 8)), "odd"),
    ("only a decoder-only model", peft(pair("lm_head", 50, 32)), "t5"),
    ("architecture 'olmo'", peft(), "olmo"),
    ("its alpha is 0", file(KOHYA | {FLAT + ".alpha": np.zeros((), np.float32)})),
    ("not a finite number", file(KOHYA | {FLAT + ".alpha": np.array(np.nan, np.float32)})),
    ("oft_blocks' would be left over", file(KOHYA | {FLAT + ".oft_blocks": normal(2, 4, 4)})),
    ("scalar' would be left over", file(KOHYA | {FLAT + ".scalar": normal()})),
    ("is a LoHa", file({FLAT + ".hada_w1_a": normal(32, 4), FLAT + ".hada_w1_b": normal(4, 32)})),
    ("it is a LoKr", file({FLAT + ".lokr_w1": normal(4, 4), FLAT + ".lokr_w2": normal(8, 8)})),
    ("has no bias", file(KOHYA | {FLAT + ".diff_b": normal(32)})),
    ("its axis is unknown", file(KOHYA | {FLAT + ".dora_scale": normal(32)})),
    ("text encoder", file(KOHYA | pair("lora_te_text_model_encoder_layers_0_mlp_fc1", 8, 8))),
    ("another of its modules", file(KOHYA | PLAIN)),
    ("no settings for it", file(PLAIN, json.dumps({"unet.r": 4}))),
    ("setting use_qalora is on", file(PLAIN, json.dumps({"r": 4, "use_qalora": True}))),
    ("no LoRA's tensors", file(llama())),
    ("is llama, and the base's is olmo", gguf(), "olmo"),
    ("no GGUF LoRA", gguf(adapter_type="control_vector")),
    ("adapter.alora.invocation", gguf(adapter_alora_invocation="x")),
    ("Ollama", gguf(general_version="v0.2")),
    ("attn_norm.weight' would be left over", gguf(GGUF | {"blk.0.attn_norm.weight": normal(32)})),
]
# fmt: on


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("refusals")
    for number, (_, save, *_) in enumerate(CASES):
        save(root / f"lora{number}")
    write_base(root / "base", llama())
    shapes = {"grouped.weight": (6, 2, 3, 3), "a.b_c.weight": (4, 4), "a_b.c.weight": (4, 4)}
    shapes |= {f"{EXPERTS}.{name}_proj": (2, 20, 32) for name in ("gate", "up")}
    shapes |= {f"{EXPERTS}.down_proj": (2, 32, 32), "layers.1.attention.wq.weight": (32, 32)}
    odd = llama() | {name: normal(*shape) for name, shape in shapes.items()}
    odd |= {K + ".weight": normal(16, 32, dtype="F64"), "img_in.weight": normal(4, 4)}
    del odd["lm_head.weight"]
    write_base(root / "odd", odd, tie_word_embeddings=False)
    tables = {"shared.weight": normal(50, 32), "lm_head.weight": normal(50, 32)}
    write_base(root / "t5", tables, is_encoder_decoder=True)
    stored = {"token_embd.weight": normal(50, 32), "blk.0.attn_q.weight": normal(32, 32)}
    write_gguf(root / "olmo.gguf", raws(stored), {"general.architecture": (STRING, "olmo")})
    write_peft(root / "plain", PLAIN, a_new_setting=None, loftq_config={}, use_qalora=False)
    write_peft(root / "dora", DORA, use_dora=True)
    write_peft(root / "saved", {Q + ".weight": normal(32, 32)})
    with Daemon(root) as served:
        yield served


def refusal(daemon, base="base", **form):
    return daemon.get(f"/models/{base}/tensors", **form).error(422, "cannot_merge")


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case[0][:40] for case in CASES])
def test_it_is_refused_by_name(daemon, number):
    words, _, *base = CASES[number]
    message = refusal(daemon, *base, lora=f"lora{number}")
    assert words in message and f"lora{number}" in message


def test_what_is_refused_only_in_combination(daemon):
    for alone in ("plain", "dora", "saved", ["saved", "plain"]):
        daemon.get("/models/base/export", lora=alone).ok()
    assert "leave lora_scale out" in refusal(daemon, lora="dora", lora_scale=0.5)
    assert "second adapter" in refusal(daemon, lora=["dora", "plain"])
    assert "second adapter" in refusal(daemon, lora=["plain", "dora"])
    assert "put this one first" in refusal(daemon, lora=["plain", "saved"])
