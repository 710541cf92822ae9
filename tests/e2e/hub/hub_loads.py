"""transformers as the daemon's client: `hub_loads.py DIRECTORY RESULTS [REPO=PATH]...`.

It runs in a process of its own, because HF_ENDPOINT is read on import. It saves models into the
served DIRECTORY, and writes to RESULTS what each check raised, or null.
"""

import functools
import json
import os
import sys
import urllib.request
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    LlamaConfig,
)

from support import quantized
from support.checks import run_checks

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TOKENS = torch.tensor([[1, 5, 9, 2]])


def tiny_llama(tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 96}
    config = LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, tie_word_embeddings=tied
    )
    return AutoModelForCausalLM.from_config(config).eval()


def publish(directory, model, **settings):
    """Writes the config beside the weights, and has the daemon take note."""
    config = json.loads(model.config.to_json_string()) | settings
    (directory / "config.json").write_text(json.dumps(config))
    urllib.request.urlopen(os.environ["HF_ENDPOINT"].removesuffix("/hf") + "/rescan", b"").close()


def assert_loads_as(directory, revision, reference, dtype):
    loaded, report = AutoModelForCausalLM.from_pretrained(
        f"tiny/{directory.name}", revision=revision, output_loading_info=True
    )
    assert not any(report.values()), report
    assert not hasattr(loaded.config, "quantization_config")
    on_disk = directory.parent.parent / ".reference"
    reference.save_pretrained(on_disk)
    want = AutoModelForCausalLM.from_pretrained(on_disk, dtype=dtype)
    torch.testing.assert_close(loaded.state_dict(), want.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(TOKENS).logits, want(TOKENS).logits)
    return loaded


def assert_converts(directory, reference):
    return [assert_loads_as(directory, name, reference, dtype) for name, dtype in DTYPES.items()]


def tied_bin(directory):
    model = tiny_llama(tied=True)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    publish(directory, model)
    for loaded in assert_converts(directory, model):
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_loads_as(directory, "main", model, torch.float32)


def sharded_bin(directory):
    model = tiny_llama()
    state = model.state_dict()
    shards = {name: f"pytorch_model-0000{n % 3 + 1}-of-00003.bin" for n, name in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({k: v for k, v in state.items() if shards[k] == shard}, directory / shard)
    index = {"metadata": {}, "weight_map": shards}
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    publish(directory, model)
    assert_converts(directory, model)
    assert_loads_as(directory, "main", model, torch.float32)


def check_quantized(directory, quantize, settings):
    """quantize(weight) gives the tensors that stand for it, and their values."""
    model = tiny_llama()
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            tensors, module.weight.data = quantize(stored.pop(f"{name}.weight"))
            stored |= {f"{name}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    save_file(stored, directory / "model.safetensors")
    publish(directory, model, quantization_config=settings)
    assert_converts(directory, model)


def fp8(directory):
    def quantize(weight):
        scales = torch.rand(weight.shape[0] // 32, weight.shape[1] // 32) / 1000 + 0.001
        spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    check_quantized(directory, quantize, {"quant_method": "fp8", "weight_block_size": [32, 32]})


def gptq(directory):
    def quantize(weight):
        layer = quantized.gptq(tuple(weight.shape), group=32, shuffled=True)
        tensors = {key: torch.tensor(array) for key, array in layer.tensors.items()}
        return tensors, torch.tensor(layer.values).contiguous()

    check_quantized(directory, quantize, quantized.gptq((32, 32), group=32, shuffled=True).settings)


def published(repo, path):
    def outputs(source, **options):
        tokenizer = AutoTokenizer.from_pretrained(source, revision=options.get("revision"))
        text = dict(tokenizer("Dull is good.", return_tensors="pt"))
        kind = AutoModel if "MiniLM" in repo else AutoModelForCausalLM
        if "t5" in repo:
            kind, text["decoder_input_ids"] = AutoModelForSeq2SeqLM, text["input_ids"]
        return text["input_ids"], kind.from_pretrained(source, **options)(**text)[0]

    for revision, dtype in [("main", "auto"), ("bf16", torch.bfloat16)]:
        got, want = outputs(repo, revision=revision), outputs(path, dtype=dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def main(served, results, *repos):
    checks = {}
    for check in [tied_bin, sharded_bin, fp8, gptq]:
        directory = Path(served, "tiny", check.__name__)
        directory.mkdir(parents=True)
        checks[check.__name__] = functools.partial(check, directory)
    for repo, path in (argument.split("=", 1) for argument in repos):
        checks[repo] = functools.partial(published, repo, path)
    run_checks(checks, results)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(*sys.argv[1:])
