"""Tiny random models of many architectures: `hub_sweep.py DIRECTORY RESULTS TYPE...`.

transformers saves each into the served DIRECTORY, and is the oracle for its virtual revisions and
its ranks. RESULTS gets each check's outcome: "served", "refused", or what went wrong.
"""

import fnmatch
import json
import os
import re
import shutil
import sys
import traceback
from pathlib import Path

import requests
import torch
import transformers
from huggingface_hub import revision_exists
from safetensors.torch import load, load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

DAEMON = os.environ["HF_ENDPOINT"].removesuffix("/hf")
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
TOKENS = torch.tensor([[3, 5, 9, 4]])
MEGATRON = dict.fromkeys(
    ["o_proj", "out_proj", "dense", "down_proj", "w2", "fc2", "fc_out"], "rowwise"
) | dict.fromkeys(["_proj", "w[13]", "fc1", "fc_in"], "colwise")
SIZES = {
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size attention_hidden_size",
    96: "vocab_size intermediate_size ffn_dim d_ff n_inner intermediate_size_mlp encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size d_inner",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size",
    16: "head_dim d_kv v_head_dim d_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head num_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts encoder_attention_heads decoder_attention_heads "
    "attention_heads",
    2: "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
}


def tiny_config(model_type):
    usual = AutoConfig.for_model(model_type).to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in usual}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    return AutoConfig.for_model(model_type, **sizes)


def auto_class(config):
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def save_sources(model_type, root):
    """As F32, as transformers saves it after a load in bf16, and with FP8 matrices."""
    torch.manual_seed(0)
    config = tiny_config(model_type)
    model = auto_class(config).from_config(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():  # biases and norms begin as values that any type holds
            tensor += torch.rand_like(tensor) / 50
    model.save_pretrained(root / "f32")
    auto_class(config).from_pretrained(root / "f32", dtype=torch.bfloat16).save_pretrained(
        root / "bf16"
    )

    stored = load_file(root / "f32/model.safetensors")
    real = dict(stored)
    for name, tensor in real.items():
        if name.endswith(("proj.weight", ".w1.weight", ".wo.weight")) and tensor.ndim == 2:
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            stored |= {f"{name}_scale": scale, name[:-6] + "input_scale": scale + 1}
            real[name] = stored[name].float() * scale
    for folder, tensors in [("fp8", stored), (".fp8", real)]:
        shutil.copytree(root / "f32", root / folder)
        save_file(tensors, root / folder / "model.safetensors", {"format": "pt"})
    if len(stored) > len(real):
        settings = {"quant_method": "fp8", "activation_scheme": "static"}
        path = root / "fp8/config.json"
        quantized = json.loads(path.read_text()) | {"quantization_config": settings}
        path.write_text(json.dumps(quantized))
    requests.post(f"{DAEMON}/rescan").raise_for_status()
    return model


def check_revision(config, repo, revision, on_disk):
    if not revision_exists(repo, revision):
        return "refused"
    loader = auto_class(config).from_pretrained
    got, report = loader(repo, revision=revision, output_loading_info=True)
    want = loader(on_disk, dtype=DTYPES[revision])
    assert not any(report.values()), report
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
    inputs = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {"use_cache": False}
    logits = [model(TOKENS, **inputs).logits for model in (got, want)]
    torch.testing.assert_close(*logits, rtol=0, atol=0, equal_nan=True)
    return "served"


def planned_axis(config, name):
    """Along which the architecture's own plan cuts a tensor, or else Megatron's rule; or None."""
    module, _, member = name.rpartition(".")
    plan = [*(config.base_model_tp_plan or {}).items(), *MEGATRON.items()]
    style = next((style for glob, style in plan if fnmatch.fnmatch(module, f"*{glob}")), "")
    if style.endswith("colwise"):
        return 0
    return 1 if style.endswith("rowwise") and member == "weight" else None


def check_rank(config, repo, on_disk):
    answer = requests.get(f"{DAEMON}/models/{repo}/export?shard=1/2&plan=llama")
    if answer.status_code == 422:
        return "refused"
    whole, rank = load_file(on_disk / "model.safetensors"), load(answer.content)
    cut = [name for name in whole if rank[name].shape != whole[name].shape]
    blocks = {name.rsplit(".", 2)[0] + "." for name in cut if re.search(r"\.\d+\.", name)}
    assert cut
    assert all(name in cut for name in whole if re.search(r"\.fc(1|2|_in|_out)\.weight", name))
    for name in whole:
        if not name.startswith(tuple(blocks)):
            continue
        axis = planned_axis(config, name)
        want = whole[name] if axis is None else whole[name].chunk(2, axis)[1]
        assert torch.equal(rank[name], want), name
    return "served"


def outcome(check, *args):
    try:
        return check(*args)
    except Exception:
        return traceback.format_exc()


def sweep(model_type, served):
    root = Path(served, model_type)
    config = save_sources(model_type, root).config
    results = {"rank": outcome(check_rank, config, f"{model_type}/f32", root / "f32")}
    for source, revision in [("f32", "bf16"), ("f32", "f16"), ("bf16", "f16"), ("fp8", "bf16")]:
        on_disk = root / (".fp8" if source == "fp8" else source)
        results[f"{source} as {revision}"] = outcome(
            check_revision, config, f"{model_type}/{source}", revision, on_disk
        )
    shutil.rmtree(root)
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directory, results_path, *model_types = sys.argv[1:]
    found = {model_type: outcome(sweep, model_type, directory) for model_type in model_types}
    Path(results_path).write_text(json.dumps(found))
