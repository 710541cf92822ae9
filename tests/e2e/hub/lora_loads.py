"""Merged models beside PEFT and diffusers, which run each adapter unmerged:
`lora_loads.py DIRECTORY RESULTS`. See hub_loads.py."""

import copy
import functools
import os
import sys
import urllib.parse
import urllib.request
import warnings
from pathlib import Path

import diffusers
import peft
import safetensors.torch
import torch
import transformers
from diffusers.loaders import single_file_utils

from support.checks import run_checks

SERVED = Path(sys.argv[1])
DAEMON = os.environ["HF_ENDPOINT"].removesuffix("/hf")
TOKENS = torch.tensor([[1, 5, 9, 2, 40, 7, 33, 60]])
SIZES = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 70, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
BASES = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True),
    "tied": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(n_embd=48, n_layer=2, n_head=4, vocab_size=70),
    "moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **EXPERTS),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=3),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **SIZES, num_local_experts=3, num_experts_per_tok=2, head_dim=12
    ),
}
STACKS = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
TABLES = ["embed_tokens", "lm_head"]
# fmt: off
PEFT_CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {
        "target_modules": "all-linear",
        "rank_pattern": {r"layers\.[01]\.mlp\.(up|down)_proj": 6, "1.self_attn.q_proj": 2},
        "alpha_pattern": {"^model.layers.0.*_proj": 3, "q_proj": 20, "proj": 99}}),
    "dora": ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj", *TABLES]}),
    "lora_bias": ("llama", {"lora_bias": True}),
    "biases": ("llama", {"bias": "all"}),
    "saved_modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tables": ("llama", {"target_modules": TABLES}),
    "tokens": ("llama", {"trainable_token_indices": [9, 1, 60]}),
    "tokens_by_module": ("llama", {
        "trainable_token_indices": {"embed_tokens": [5], "lm_head": [3, 2]}}),
    "larger": ("llama", {"vocabulary": 77, "target_modules": ["q_proj", *TABLES]}),
    "tied_plain": ("tied", {}),
    "tied_embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied_head": ("tied", {"target_modules": ["lm_head"]}),
    "tied_both": ("tied", {"target_modules": TABLES}),
    "tied_ensured": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied_saved_embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied_saved_head": ("tied", {"modules_to_save": ["lm_head"]}),
    "tied_saved_ensured": ("tied", {
        "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied_tokens": ("tied", {"trainable_token_indices": [9, 1, 60]}),
    "tied_larger": ("tied", {"vocabulary": 77}),
    "tied_larger_embedding": ("tied", {"vocabulary": 77, "target_modules": ["embed_tokens"]}),
    "tied_larger_tokens": ("tied", {"vocabulary": 77, "trainable_token_indices": [75, 5]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "lm_head"]}),
    "conv1d_dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "experts": ("moe", STACKS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts_by_old_names": ("moe", {
        "target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "experts_of_mixtral": ("mixtral", STACKS),
    "experts_transposed": ("gpt-oss", STACKS),
}
# fmt: on


def shake(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.1 * torch.randn_like(parameter)


def rescan():
    urllib.request.urlopen(DAEMON + "/rescan", b"").close()


def assert_same_outputs(got, want, plain):
    assert (plain - want).abs().max() > 1e-2, "the adapter changes nothing"
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


@functools.cache
def language_model(name):
    model = transformers.AutoModelForCausalLM.from_config(BASES[name]()).eval()
    shake(model.parameters())
    model.save_pretrained(SERVED / "base" / name)
    return model


def check_peft(name, base, settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings
    vocabulary = settings.pop("vocabulary", None)
    model = copy.deepcopy(language_model(base))
    model.name_or_path = model.config._name_or_path = f"base/{base}"
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    plain = model(TOKENS).logits
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    shake(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    adapted.save_pretrained(
        SERVED / "lora" / name, save_embedding_layers=bool(vocabulary) or "auto"
    )
    rescan()

    merged, report = transformers.AutoModelForCausalLM.from_pretrained(
        f"lora/{name}", revision="merged", output_loading_info=True
    )
    assert not any(report.values()), report
    assert_same_outputs(merged(TOKENS).logits, adapted(TOKENS).logits, plain)
    if name in ("tied_plain", "tied_tokens"):
        assert merged.config.tie_word_embeddings


def export(base, lora):
    rescan()
    query = urllib.parse.urlencode({"lora": lora})
    try:
        with urllib.request.urlopen(f"{DAEMON}/models/{base}/export?{query}") as answer:
            return safetensors.torch.load(answer.read())
    except urllib.error.HTTPError as error:
        raise AssertionError(error.read()) from None


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    inputs = (torch.randn(1, 4, 8, 8), 3, torch.randn(1, 5, 12))
    return model.eval(), lambda m: m(*inputs).sample


def check_unet(name, **settings):
    """As diffusers saves a LoRA, with its settings in the metadata."""
    model, run = unet()
    model.save_pretrained(SERVED / name)
    merged = copy.deepcopy(model)
    plain = run(model)
    targets = ["to_q", "to_k", "to_out.0", "proj_in", "conv1", "conv_shortcut", "time_emb_proj"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, **settings)
    model.add_adapter(config)
    shake(parameter for key, parameter in model.named_parameters() if "lora_" in key)
    diffusers.StableDiffusionPipeline.save_lora_weights(
        SERVED / f"{name}-lora",
        unet_lora_layers=peft.get_peft_model_state_dict(model),
        unet_lora_adapter_metadata=config.to_dict(),
    )
    merged.load_state_dict(export(name, f"{name}-lora/pytorch_lora_weights.safetensors"))
    assert_same_outputs(run(merged), run(model), plain)


def check_kohya():
    """diffusers reads the file with its own converter."""
    model, run = unet()
    model.save_pretrained(SERVED / "sd")
    merged = copy.deepcopy(model)
    plain = run(model)
    lora = {}
    for path, module in model.named_modules():
        if path.endswith(("to_k", "to_out.0", "ff.net.2", "proj_out", "conv2")):
            key, (out, *rest) = "lora_unet_" + path.replace(".", "_"), module.weight.shape
            lora[f"{key}.lora_down.weight"] = 0.2 * torch.randn(2, *rest)
            lora[f"{key}.lora_up.weight"] = 0.2 * torch.randn(out, 2, *[1] * (len(rest) - 1))
            lora[f"{key}.alpha"] = torch.tensor(3.0 if "attn" in path else 1.0)
    safetensors.torch.save_file(lora, SERVED / "kohya.safetensors")
    state, alphas = diffusers.StableDiffusionPipeline.lora_state_dict(dict(lora))
    model.load_lora_adapter(state, prefix="unet", network_alphas=alphas)
    merged.load_state_dict(export("sd", "kohya"))
    assert_same_outputs(run(merged), run(model), plain)


def check_flux():
    """A diffusers LoRA on a base with the original names, which diffusers' converter then reads.
    It needs a single block of the real size, which is added only for it."""
    narrow = 4
    shapes = {"time_in.in_layer": 8, "time_in.out_layer": 8, "vector_in.in_layer": 8}
    shapes |= {"vector_in.out_layer": 8, "txt_in": 8, "img_in": 8, "final_layer.linear": 8}
    shapes |= {"final_layer.adaLN_modulation.1": 2 * narrow}
    base = {}
    for side in ("img", "txt"):
        parts = {"mod.lin": 8, "attn.qkv": 3 * narrow, "attn.proj": 8, "mlp.0": 8, "mlp.2": 8}
        shapes |= {f"double_blocks.0.{side}_{part}": rows for part, rows in parts.items()}
        for norm in ("query", "key"):
            base[f"double_blocks.0.{side}_attn.norm.{norm}_norm.scale"] = torch.ones(2)
    for name, rows in shapes.items():
        base |= {f"{name}.weight": torch.randn(rows, narrow), f"{name}.bias": torch.randn(rows)}

    def convert(state):
        extra = {"single_blocks.0.linear1.weight": torch.zeros(7 * 3072, 1)}
        extra["single_blocks.0.linear1.bias"] = torch.zeros(7 * 3072)
        for part in ("modulation.lin", "linear2"):
            extra |= {f"single_blocks.0.{part}.{end}": torch.zeros(1) for end in ("weight", "bias")}
        for norm in ("query", "key"):
            extra[f"single_blocks.0.norm.{norm}_norm.scale"] = torch.zeros(1)
        return single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(state | extra)

    want, lora = convert(base), {}
    for key in [
        key for key in want if key.endswith(".weight") and want[key].shape[1:] == (narrow,)
    ]:
        up, down = torch.randn(len(want[key]), 2), torch.randn(2, narrow)
        module = "transformer." + key.removesuffix(".weight")
        lora |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        want[key] = want[key] + up @ down
    safetensors.torch.save_file(base, SERVED / "flux.safetensors")
    safetensors.torch.save_file(lora, SERVED / "flux-lora.safetensors")
    torch.testing.assert_close(convert(export("flux", "flux-lora")), want)


def main():
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    checks = {name: functools.partial(check_peft, name, *case) for name, case in PEFT_CASES.items()}
    checks["unet"] = functools.partial(check_unet, "unet", alpha_pattern={"to_k": 9})
    checks["unet_dora"] = functools.partial(check_unet, "dora", use_dora=True, use_rslora=True)
    checks |= {"kohya": check_kohya, "flux": check_flux}
    run_checks(checks, sys.argv[2])


main()
