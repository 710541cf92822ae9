"""Quantized models against their revision f32: `hub_unquantized.py DIRECTORY RESULTS CASE...`.

Each case builds the model that its quantizer would run, and saves that model's tensors into the
served DIRECTORY. RESULTS gets the largest error in the revision's logits, relative to the largest
of them.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import requests
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.pytorch_utils import Conv1D

from support import quantized as q

TOKENS = torch.tensor([[3, 5, 9, 4]])
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}


def tiny(model_type, **more):
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=1, **SIZES, **more)
    model = AutoModelForCausalLM.from_config(config).eval()
    return model, {name: tensor.clone() for name, tensor in model.state_dict().items()}


def replace_layer(model, stored, name, layer):
    """By a linear one with the layer's values."""
    linear = torch.nn.Linear(*layer.values.shape[::-1])
    linear.weight.data = torch.from_numpy(layer.values)
    linear.bias = model.get_submodule(name).bias
    model.set_submodule(name, linear)
    del stored[f"{name}.weight"]
    stored |= {f"{name}.{k}": torch.from_numpy(t.copy()) for k, t in layer.tensors.items()}


def gpt_oss():
    sizes = {"intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2}
    model, stored = tiny("gpt_oss", num_key_value_heads=2, head_dim=16, **sizes)
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.from_numpy(q.codes((experts, outputs, inputs // 32, 16), 8))
            scales = torch.from_numpy(q.codes(blocks.shape[:-1], 2) + np.uint8(120))
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            del stored[name]
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return model, stored, {"quant_method": "mxfp4"}


def gpt2_in(quantize):
    model, stored = tiny("gpt2")
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            layer = quantize(tuple(module.weight.shape[::-1]))
            replace_layer(model, stored, name, layer)
    return model, stored, layer.settings or {"quant_method": "bitsandbytes"}


def gpt2_in_gptq():
    return gpt2_in(lambda shape: q.gptq(shape, group=32, shuffled=True))


def gpt2_in_bitsandbytes():
    return gpt2_in(lambda shape: q.bitsandbytes_4bit(shape, "nf4", False))


def starcoder2_in_awq():
    model, stored = tiny("starcoder2", intermediate_size=128, num_key_value_heads=2)
    at, divisors = "model.layers.0.mlp.", (torch.rand(128) * 4 + 0.3).half()
    for name, shape in ("c_fc", (128, 64)), ("c_proj", (64, 128)):
        replace_layer(model, stored, at + name, layer := q.awq(shape, 32))
    model.get_submodule(at + "act").register_forward_hook(lambda _, __, out: out / divisors)
    return model, stored | {at + "act.scales": divisors}, layer.settings


def measure(case, served):
    model, stored, settings = globals()[case]()
    folder = Path(served, case)
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    requests.post(os.environ["HF_ENDPOINT"].removesuffix("/hf") + "/rescan").raise_for_status()

    plain, report = AutoModelForCausalLM.from_pretrained(
        case, revision="f32", output_loading_info=True
    )
    assert not any(report.values()), report
    got, want = plain(TOKENS).logits, model(TOKENS).logits
    return float((got - want).abs().max() / want.abs().max())


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directory, results_path, *cases = sys.argv[1:]
    Path(results_path).write_text(json.dumps({case: measure(case, directory) for case in cases}))
