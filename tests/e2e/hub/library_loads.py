"""diffusers and peft as the daemon's clients: `library_loads.py DIRECTORY RESULTS`.

It runs in a process of its own, as hub_loads.py does, and writes its results in the same way.
"""

import functools
import os
import sys
import urllib.request
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from hub_loads import TOKENS, tiny_llama

from support.checks import run_checks


def rescan():
    urllib.request.urlopen(os.environ["HF_ENDPOINT"].removesuffix("/hf") + "/rescan", b"").close()


def assert_same_weights(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def tiny_pipeline():
    torch.manual_seed(0)
    widths = {"block_out_channels": (8, 16), "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        **widths,
        sample_size=8,
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    vae = diffusers.AutoencoderKL(
        **widths,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    text_encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(
            **sizes, num_hidden_layers=1, vocab_size=96, bos_token_id=0, eos_token_id=2
        )
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        vae, text_encoder, None, unet, scheduler, None, None, requires_safety_checker=False
    )


def paint(pipeline):
    prompt = pipeline.text_encoder(TOKENS)[0]
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    return pipeline(prompt_embeds=prompt, generator=torch.manual_seed(1), **options).images


def check_pipeline(directory, **saving):
    tiny_pipeline().save_pretrained(directory, **saving)
    rescan()
    load = functools.partial(diffusers.DiffusionPipeline.from_pretrained, tokenizer=None)
    got = load(f"tiny/{directory.name}", revision="bf16", dtype=torch.bfloat16)
    want = load(directory, dtype=torch.bfloat16, variant=saving.get("variant"))
    for part in ("unet", "vae", "text_encoder"):
        assert_same_weights(getattr(got, part), getattr(want, part))
    assert torch.equal(paint(got), paint(want))
    fetched = Path(diffusers.DiffusionPipeline.download(f"tiny/{directory.name}", revision="bf16"))
    stored = sum(path.stat().st_size for path in directory.glob("*/*") if path.suffix != ".json")
    assert sum(path.stat().st_size for path in fetched.glob("*/*.safetensors")) < 0.7 * stored


def pipeline(directory):
    check_pipeline(directory, max_shard_size="100KB")


def pipeline_variant(directory):
    check_pipeline(directory, variant="ema")


def model_with_f32_modules(directory):
    """Wan's transformer is loaded with its norms and time embedding in F32."""
    torch.manual_seed(0)
    kind = diffusers.WanTransformer3DModel
    sizes = {"attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    kind(**sizes, num_attention_heads=2, num_layers=1).save_pretrained(directory)
    rescan()
    got = kind.from_pretrained(f"tiny/{directory.name}", revision="f16", dtype=torch.float16)
    assert_same_weights(got, kind.from_pretrained(directory, dtype=torch.float16))
    assert {tensor.dtype for tensor in got.state_dict().values()} == {torch.float16, torch.float32}


def check_adapter(directory, **saving):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny_llama(), config).save_pretrained(directory, **saving)
    rescan()
    got = peft.PeftModel.from_pretrained(tiny_llama(), f"tiny/{directory.name}", revision="bf16")
    want = peft.PeftModel.from_pretrained(tiny_llama(), directory)
    assert not torch.equal(got(TOKENS).logits, want(TOKENS).logits)
    for name, parameter in want.named_parameters():
        if "lora_" in name:
            parameter.copy_(parameter.bfloat16())
    assert torch.equal(got(TOKENS).logits, want(TOKENS).logits)


def adapter(directory):
    check_adapter(directory)


def pickled_adapter(directory):
    check_adapter(directory, safe_serialization=False)


def main(served, results):
    made = [pipeline, pipeline_variant, model_with_f32_modules, adapter, pickled_adapter]
    checks = {c.__name__: functools.partial(c, Path(served, "tiny", c.__name__)) for c in made}
    run_checks(checks, results)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(*sys.argv[1:])
