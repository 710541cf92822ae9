"""transformers loads GGUFs from the daemon: `gguf_loads.py DIRECTORY RESULTS [NAME=PATH]...`.

A PATH is SmolLM2's snapshot, or a served pair: an original in hf/, and the GGUF that llama.cpp made
of it. This saves more GGUFs into the served DIRECTORY, and writes to RESULTS what each check
raised, or null.
"""

import functools
import io
import json
import os
import random
import sys
import urllib.request
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from support import gguf_models
from support.checks import run_checks
from support.ggml import Ggml, library_path
from support.gguf_models import SMOLLM2, converted, keys_of, tokenizer_keys, write_model

TOKENS = torch.arange(3, 43).flip(0)[None]  # longer than any window or original context here
PROSE = (Path(__file__).parents[3] / "README.md").read_text()
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def texts():
    """Prose, and random mixtures of what tokenizers treat differently."""
    pieces = [" ", "  ", "\n", "\n\n", "\t", "\r\n", "the", "The", "I'LL", "'s", "7", "12345", "/"]
    pieces += ["é", "e\u0301", "日本語", "🙂", "\u00a0", "\0", '"', "\\", "...", "HTTPServer", "x"]
    draw = random.Random(0)
    mixed = ["".join(draw.choices(pieces, k=draw.randint(1, 12))) for _ in range(300)]
    return ["", *PROSE.splitlines()[:60], *mixed]


def rescan():
    urllib.request.urlopen(os.environ["HF_ENDPOINT"].removesuffix("/hf") + "/rescan", b"").close()


def assert_same_model(repo, original):
    """Eager attention, because the others ignore Gemma's soft cap."""
    loaded, report = AutoModelForCausalLM.from_pretrained(
        repo, revision="f32", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    assert loaded.config.tie_word_embeddings == original.config.tie_word_embeddings
    # Gemma's norms are stored plus one, which rounds the smallest.
    error = 6e-8 if "gemma" in loaded.config.model_type else 0
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=error)
    for tokens in TOKENS[:, :6], TOKENS:
        torch.testing.assert_close(loaded(tokens).logits, original(tokens).logits)


def assert_same_ids(tokenizer, original):
    for text in texts():
        ids = original(text).input_ids
        assert tokenizer(text).input_ids == ids, text
        assert tokenizer.decode(ids) == original.decode(ids), text
    options = {"add_generation_prompt": True, "return_dict": False}
    assert tokenizer.apply_chat_template(CHAT, **options) == original.apply_chat_template(
        CHAT, **options
    )


def assert_sentencepiece_ids(tokenizer, original):
    for text in texts():
        ids = original.encode(text)
        assert tokenizer(text).input_ids == [original.bos_id(), *ids], text
        assert tokenizer.decode(ids) == original.decode(ids), text


def pair(repo, path):
    original = path / "hf"
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    assert_same_model(repo, AutoModelForCausalLM.from_pretrained(original, **options))
    tokenizer = AutoTokenizer.from_pretrained(repo, revision="bf16")
    settings = json.loads((original / "tokenizer_config.json").read_text())
    for key in "chat_template", "bos_token", "eos_token":
        assert getattr(tokenizer, key) == settings[key]
    if (original / "tokenizer.model").exists():
        processor = sentencepiece.SentencePieceProcessor(str(original / "tokenizer.model"))
        assert_sentencepiece_ids(tokenizer, processor)
    else:
        assert_same_ids(tokenizer, AutoTokenizer.from_pretrained(original))


# ---- Models that no pair covers ----


def tiny(model_type, **settings):
    """The model, its config as a dict, and its tensors."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 400, "pad_token_id": None}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, **sizes | {"max_position_embeddings": 64} | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    for values in model.parameters():
        values.copy_((torch.randn_like(values) / 4).bfloat16())
    return model, config.to_dict(), {k: v.detach().numpy() for k, v in model.named_parameters()}


def check_made(directory, model, keys, tensors):
    write_model(directory / "model.gguf", keys, tensors)
    rescan()
    assert_same_model(f"tiny/{directory.name}", model)


def qwen2_yarn(directory):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
    rope["original_max_position_embeddings"] = 16
    model, config, tensors = tiny("qwen2", rope_parameters=rope, tie_word_embeddings=True)
    own = {"rope.freq_base": 1e6, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    own["rope.scaling.original_context_length"] = 16
    check_made(
        directory, model, keys_of("qwen2", config, **own), converted("qwen2", config, tensors)
    )


def gemma2(directory):
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.5}
    model, config, tensors = tiny(
        "gemma2", head_dim=12, query_pre_attn_scalar=12, sliding_window=4, **caps
    )
    keys = keys_of("gemma2", config, **caps, **{"attention.sliding_window": 4})
    check_made(directory, model, keys, converted("gemma2", config, tensors))


def phi3_longrope(directory):
    factors = {"long": [1.0, 3.5, 9.0], "short": [1.0, 1.25, 1.5]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    rope |= {f"{name}_factor": values for name, values in factors.items()}
    model, config, tensors = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    own = {"rope.dimension_count": 6, "rope.scaling.original_context_length": 16}
    stored = converted("phi3", config, tensors)
    stored |= {f"rope_factors_{k}.weight": np.array(v, np.float32) for k, v in factors.items()}
    check_made(directory, model, keys_of("phi3", config, **own), stored)


def unusual_llama3_rope(directory):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 2.0}
    rope |= {"high_freq_factor": 3.0, "original_max_position_embeddings": 32}
    model, config, tensors = tiny("llama", rope_parameters=rope, head_dim=10)
    plain = 1e4 ** -(np.arange(5) / 5)
    divisors = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    stored = converted("llama", config, tensors) | {"rope_freqs.weight": divisors}
    check_made(directory, model, keys_of("llama", config), stored)


def ollamas_llama(directory):
    """Its biases are not permuted, and its dimension_count ignores the size of a head."""
    model, config, tensors = tiny("llama", head_dim=12, attention_bias=True)
    stored = converted("llama", config, tensors)
    stored |= converted("qwen2", config, {k: v for k, v in tensors.items() if "bias" in k})
    keys = keys_of("llama", config, **{"attention.head_dim": 12, "rope.dimension_count": 8})
    check_made(directory, model, keys, stored)


def train_like_gemma():
    """Its user-defined pieces include runs of spaces, and it adds no space before a text."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        user_defined_symbols=["\n", "\n\n", "▁▁", "HTTPServer"],
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


def ollamas_gemma3(directory):
    """It lacks the epsilon, the scaling and types of pieces, and has a vision tower."""
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    }
    model, config, tensors = tiny(
        "gemma3_text",
        head_dim=8,
        query_pre_attn_scalar=8,
        sliding_window=4,
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        max_position_embeddings=131072,
        rope_parameters=rope,
    )
    own = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 200.0, "vision.block_count": 1}
    own |= {"attention.sliding_window": 4, "attention.sliding_window_pattern": [False, True, False]}
    own["attention.layer_norm_rms_epsilon"] = None
    pieces = train_like_gemma()
    kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte}
    keys = keys_of("gemma3", config, **own) | tokenizer_keys(
        model="llama",
        tokens=[*map(pieces.id_to_piece, range(400)), "<image_soft_token>"],
        scores=[*map(pieces.get_score, range(400)), -1000.0],
        token_type=[next((k for k in kinds if kinds[k](i)), 1) for i in range(400)] + [4],
        bos_token_id=pieces.bos_id(),
    )
    vision = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.mm_soft_emb_norm.weight"], np.ones(4, "f"))
    check_made(directory, model, keys, converted("gemma3", config, tensors) | vision)
    tokenizer = AutoTokenizer.from_pretrained(f"tiny/{directory.name}", revision="f32")
    assert len(tokenizer) == 400
    assert_sentencepiece_ids(tokenizer, pieces)


def adds_eos(directory):
    _, config, tensors = tiny("llama", tie_word_embeddings=True)
    keys = keys_of("llama", config) | {"general.sampling.temp": 0.5}
    keys |= tokenizer_keys(model="gpt2", pre="tekken", tokens=["a", "B", "aB", "Ba", "<s>", "</s>"])
    keys |= tokenizer_keys(token_type=[1, 1, 1, 1, 3, 3], merges=["a B", "B a"])
    keys |= tokenizer_keys(bos_token_id=4, eos_token_id=5, add_eos_token=True)
    write_model(directory / "model.gguf", keys, converted("llama", config, tensors))
    rescan()
    tokenizer = AutoTokenizer.from_pretrained(f"tiny/{directory.name}", revision="f32")
    assert tokenizer("aBa").input_ids == [4, 0, 3, 5]  # Tekken splits before a capital
    model = AutoModelForCausalLM.from_pretrained(f"tiny/{directory.name}", revision="f32")
    model.save_pretrained("saved")  # which checks the sampling settings


def smollm2(directory, snapshot):
    path = directory / "SmolLM2-135M-Instruct-Q4_K_M.gguf"
    gguf_models.write_smollm2(path, snapshot, Ggml(library_path()))
    rescan()
    options = {"pretrained_model_name_or_path": f"tiny/{directory.name}", "revision": "f32-Q4_K_M"}
    tokenizer = AutoTokenizer.from_pretrained(**options)
    # AutoTokenizer would pick GPT-2's class, which ignores how tokenizer.json splits digits.
    assert_same_ids(tokenizer, PreTrainedTokenizerFast.from_pretrained(snapshot))
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(**options).generate(**prompt, max_new_tokens=8)
    assert "The capital of France is Paris" in tokenizer.decode(ids[0])


def main(served, results, *arguments):
    made = [qwen2_yarn, gemma2, phi3_longrope, unusual_llama3_rope, ollamas_llama, ollamas_gemma3]
    made += [adds_eos]
    checks = {c.__name__: functools.partial(c, Path(served, "tiny", c.__name__)) for c in made}
    for name, path in (argument.split("=", 1) for argument in arguments):
        check, target = (smollm2, Path(served, "tiny/smollm2")) if name == SMOLLM2 else (pair, name)
        checks[name] = functools.partial(check, target, Path(path))
    run_checks(checks, results)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(*sys.argv[1:])
