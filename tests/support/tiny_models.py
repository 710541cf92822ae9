"""Small transformers models with random weights. Importing this imports torch."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import gguf_models, quantized

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "vocab_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
TOKENS = torch.tensor([[1, 5, 9, 2]])


def make(
    kind: str = "llama", dtype: Any = torch.bfloat16, auto: Any = None, **settings: Any
) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = (auto or transformers.AutoModelForCausalLM).from_config(config, dtype=dtype)
    for parameter in model.parameters():  # norms and biases would all be alike
        parameter.data.normal_(std=0.05)
    model.config.architectures = [type(model).__name__]
    return model.eval()


def edit_config(folder: Path, **settings: Any) -> None:
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))


def withhold(folder: Path, ending: str) -> None:
    """Removes the first tensor whose name ends so."""
    tensors = load_file(folder / "model.safetensors")
    del tensors[next(name for name in tensors if name.endswith(ending))]
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def save_gptq(folder: Path) -> Any:
    """Returns the plain F32 model that it stands for."""
    model = make(dtype=torch.float16).float()
    stored = {name: tensor.half() for name, tensor in model.state_dict().items()}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            layer = quantized.gptq(tuple(stored.pop(f"{name}.weight").shape), group=32)
            stored |= {
                f"{name}.{k}": torch.tensor(v).contiguous() for k, v in layer.tensors.items()
            }
            module.weight.data = torch.tensor(layer.values).contiguous()
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    settings = {"sym": True, "desc_act": False} | (layer.settings or {})  # vLLM needs both
    edit_config(folder, dtype="float16", quantization_config=settings)
    return model


def save_gguf(path: Path, model: Any, ggml: Any, kind: str) -> None:
    """Quantizes the F32 Llama's matrices, and leaves it with the values that ggml decodes."""
    config, state = model.config.to_dict(), model.state_dict()
    tensors = gguf_models.converted(
        "llama", config, {k: v.numpy().copy() for k, v in state.items()}
    )
    words = [f"w{number}" for number in range(config["vocab_size"] - 3)]
    keys = gguf_models.keys_of("llama", config) | gguf_models.tokenizer_keys(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *words],
        scores=[-float(number) for number in range(config["vocab_size"])],
        token_type=[2, 3, 3] + [1] * len(words),
        bos_token_id=1,
        eos_token_id=2,
    )
    types = {name: kind for name, values in tensors.items() if values.ndim == 2}
    gguf_models.write_model(path, keys, tensors, types, ggml)
    for tensor in (tensor for tensor in state.values() if tensor.ndim == 2):
        values = ggml.dequantize(kind, ggml.quantize(kind, tensor.numpy()))
        tensor.copy_(torch.tensor(values).view_as(tensor))


def save_lora(folder: Path, base: Any, base_name: str, **settings: Any) -> Any:
    """Returns peft's merge, which replaces `base`. The factors' products are exact in F32."""
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"], **settings)
    adapted = peft.get_peft_model(base, config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(torch.randint(-8, 8, parameter.shape) / 64)
        elif "modules_to_save" in name:
            parameter.data.normal_(std=0.05)
    adapted.peft_config["default"].base_model_name_or_path = base_name
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return adapted.merge_and_unload().eval()
