"""Whether a delta fits a base or a family."""

import json
import re

import pytest
from safetensors import safe_open

from support.daemon import tensord
from support.files import Raw, write_pieces
from support.programs import lacking
from support.tables import lora, recorded_cases, weights, write_cases, write_table

KOHYA = ("lora_unet_", "lora_down", "lora_up")
CONTEXT = "input_blocks.4.1.transformer_blocks.0.attn2.to_k"
SDXL = weights({CONTEXT: (640, 2048), "input_blocks.4.0.in_layers.2": (640, 320, 3, 3)})
FLUX = weights(
    {
        "img_in": (3072, 64),
        "double_blocks.0.img_attn.qkv": (9216, 3072),
        "double_blocks.0.img_mod.lin": (18432, 3072),
        "single_blocks.0.linear1": (21504, 3072),
    }
)
FLUX_DIFFUSERS = weights(
    {
        "x_embedder": (3072, 64),
        "transformer_blocks.0.norm1.linear": (18432, 3072),
        "single_transformer_blocks.0.proj_mlp": (12288, 3072),
    }
    | {f"{s}transformer_blocks.0.attn.to_{p}": (3072, 3072) for s in ("", "single_") for p in "qkv"}
)
Q_PROJ = "model.layers.0.self_attn.q_proj"
LLAMA = weights({"model.embed_tokens": (100, 64), Q_PROJ: (128, 64)})


def counts(answer):
    return tuple(answer[key] for key in ("compatible", "matched", "wrong_shape", "absent"))


@pytest.fixture
def fit(tmp_path):
    """The answer for two tables, from the command line."""

    def run(delta, base, extension="safetensors"):
        paths = tmp_path / "delta.safetensors", tmp_path / f"base.{extension}"
        result = tensord("compatible", "--json", *map(write_table, paths, (delta, base)))
        answer = json.loads(result.stdout)
        assert result.returncode == (0 if answer["compatible"] else 1)
        return answer

    return run


@pytest.fixture(scope="module")
def cases():
    return recorded_cases() or lacking("architectures", "set TD_ARCHITECTURES to recorded tables")


def test_recorded_pairs(cases, serve, tmp_path):
    """The counts are of the denoiser's modules. With text encoders, the verdict is the same."""
    pairs = {
        ("lora-sd1-kohya", "sd1-single-file"): (True, 192, 0, 0),
        ("lora-sd1-kohya", "sd2-single-file"): (False, 160, 32, 0),
        ("lora-sd1-kohya", "sdxl-single-file"): (False, 50, 46, 96),
        ("lora-sdxl-loha", "sdxl-single-file"): (True, 788, 0, 0),
        ("lora-flux-hyper-sd", "flux-dev-bfl"): (True, 504, 0, 0),
        ("lora-flux-diffusers", "qwen-image-diffusers"): (False, 152, 0, 342),
        ("lora-flux-bfl-control", "flux-dev-bfl"): (True, 313, 1, 0),
        ("lora-krea2-comfy", "krea2-diffusers"): (True, 256, 0, 0),
        ("lora-ltx-2.3-comfy", "ltx-2.3-diffusers"): (True, 1440, 0, 0),
        ("lora-wan-14b-lycoris-lokr", "wan-14b-diffusers"): (True, 8, 0, 0),
        ("lora-wan-5b-comfy", "wan-14b-diffusers"): (False, 0, 300, 0),
        ("lora-llm-qwen2.5-3b", "llm-qwen3-4b"): (False, 0, 72, 0),
    }
    write_cases(tmp_path, {name: cases[name] for pair in pairs for name in pair})
    for delta, _ in pairs:
        table = {n: s for n, s in cases[delta]["tensors"].items() if not n.startswith("lora_te")}
        write_table(tmp_path / f"{delta}-bare.safetensors", table)
    daemon = serve(tmp_path)
    for (delta, base), expected in pairs.items():
        assert counts(daemon.get(f"/models/{delta}-bare/compatible", base=base).json()) == expected
        answer = daemon.get(f"/models/{delta}/compatible", base=base).json()
        assert answer["compatible"] == expected[0], answer


@pytest.mark.parametrize(
    "names",
    [
        ("sd1-single-file", "sd1-unet-diffusers"),
        ("sdxl-single-file", "sdxl-unet-diffusers"),
        ("flux-dev-bfl", "flux-dev-diffusers"),
        ("flux2-klein4b-bfl-fp8", "flux2-klein4b-diffusers"),
        ("wan-14b-native-fp8", "wan-14b-diffusers"),
        ("z-image-comfy", "z-image-diffusers"),
    ],
    ids=lambda names: names[0],
)
def test_every_matrix_is_found_under_the_other_naming(cases, fit, names):
    for ours, theirs in (names, names[::-1]):
        if cases[theirs]["table"] == "subset":
            continue
        table = cases[ours]["tensors"]
        table = {n: s for n, s in table.items() if not re.match("first_stage|cond_|conditioner", n)}
        delta = lora(table)
        assert counts(fit(delta, cases[theirs]["tensors"])) == (True, len(delta) // 2, 0, 0)


def test_fused_and_separate_projections_fit_each_other(fit):
    assert counts(fit(lora(FLUX, *KOHYA), FLUX_DIFFUSERS)) == (True, 4, 0, 0)
    assert counts(fit(lora(FLUX_DIFFUSERS, "transformer."), FLUX)) == (True, 9, 0, 0)
    half = lora(weights({"transformer_blocks.0.attn.to_q": (4608, 3072)}))
    assert counts(fit(half, FLUX)) == (False, 0, 1, 0)


def test_unet_blocks_are_renumbered(fit):
    attention = "down_blocks.1.attentions.{}.transformer_blocks.0.attn2.to_k"
    modules = {attention: (640, 2048), "down_blocks.1.resnets.{}.conv1": (640, 320, 3, 3)}
    assert counts(fit(lora(weights(modules), *KOHYA), SDXL)) == (True, 2, 0, 0)
    assert counts(fit(lora(weights(modules, [1]), *KOHYA), SDXL)) == (None, 0, 0, 2)
    answer = fit(lora(weights(modules, [0, 1]), *KOHYA), SDXL)
    assert counts(answer) == (False, 2, 0, 2) and "down_blocks_1_attentions_1" in answer["why"]


def test_a_tucker_core_holds_the_kernel(fit):
    for parts in [
        {
            "lora_down.weight": [4, 320, 1, 1],
            "lora_up.weight": [640, 4, 1, 1],
            "lora_mid.weight": 0,
        },
        {"hada_w1_a": [4, 640], "hada_w1_b": [4, 320], "hada_t1": 0},
        {"lokr_w1": [8, 8], "lokr_w2_a": [4, 80], "lokr_w2_b": [4, 40], "lokr_t2": 0},
    ]:
        module = "lora_unet_input_blocks_4_0_in_layers_2"
        delta = {f"{module}.{part}": shape or [4, 4, 3, 3] for part, shape in parts.items()}
        assert counts(fit(delta, SDXL)) == (True, 1, 0, 0)


def test_a_text_encoder_decides_only_where_the_base_has_one(fit):
    layer = "text_model.encoder.layers.0.self_attn.q_proj"
    text = lora(weights({layer: (1280, 1280)}), "lora_te2_")
    delta = lora(SDXL, *KOHYA) | text
    answer = fit(delta, SDXL)
    assert (answer["compatible"], answer["targets"], answer["skipped"]) == (True, 2, 1)
    assert "lora_te2_text_model" in answer["why"]
    assert fit(text, SDXL)["compatible"] is None
    fused = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"
    assert counts(fit(delta, SDXL | {fused: [3840, 1280]})) == (True, 3, 0, 0)
    assert counts(fit(delta, SDXL | {fused: [3072, 1024]})) == (False, 2, 1, 0)


def test_only_the_first_layer_may_be_widened(fit):
    answer = fit(lora(FLUX | {"img_in.weight": [3072, 128]}), FLUX)
    assert counts(answer) == (True, 3, 1, 0) and "[3072,128] against [3072,64]" in answer["why"]
    assert fit(lora(FLUX), FLUX | {"img_in.weight": [3072, 384]})["compatible"] is False
    wider = {"single_blocks.0.linear1.weight": [21504, 6144]}
    assert fit(lora(FLUX | wider), FLUX)["compatible"] is False


@pytest.mark.parametrize(
    "packed",
    [
        {"weight": Raw("U8", [4096, 1], 4096), "weight.absmax": [128]},
        {"qweight": Raw("I32", [8, 128], 4096), "scales": [1, 128], "g_idx": [64]},
        {"qweight": Raw("I32", [64, 16], 4096), "scales": [1, 128]},
        {"weight": Raw("U32", [128, 8], 4096), "scales": [128, 1]},
        {"weight_packed": Raw("I32", [128, 8], 4096), "weight_scale": [128, 1]},
    ],
    ids=["bitsandbytes", "gptq", "awq", "mlx", "compressed-tensors"],
)
def test_a_packed_base_is_compared_by_its_real_shape(fit, packed):
    base = {"model.embed_tokens.weight": [100, 64]}
    base |= {f"{Q_PROJ}.{part}": tensor for part, tensor in packed.items()}
    assert counts(fit(lora(weights({Q_PROJ: (128, 64)})), base)) == (True, 1, 0, 0)
    assert counts(fit(lora(weights({Q_PROJ: (256, 64)})), base)) == (False, 0, 1, 0)


def test_gguf_bases(fit):
    delta = lora(weights({Q_PROJ: (128, 64), "lm_head": (100, 64)}), "base_model.model.")
    base = weights({"token_embd": (100, 64), "blk.0.attn_q": (128, 64)})
    assert counts(fit(delta, base, "gguf")) == (True, 2, 0, 0)
    refolded = SDXL | {"input_blocks.4.0.in_layers.2.weight": [7200, 256]}
    assert counts(fit(lora(SDXL), refolded, "gguf")) == (True, 2, 0, 0)
    assert counts(fit(lora(SDXL), refolded)) == (False, 1, 1, 0)


@pytest.mark.parametrize(
    ("name", "shape", "verdict"),
    [
        ("model.embed_tokens.weight", [100, 64], True),
        ("score.weight", [2, 64], True),
        ("model.embed_tokens.weight", [108, 64], False),
        ("model.embed_tokens.base_layer.weight", [108, 64], False),
        ("model.embed_tokens.modules_to_save.default.weight", [108, 64], False),
        ("lm_head.weight", [108, 64], False),
        ("model.decoder.embed_tokens.weight", [100, 64], True),
        ("model.decoder.embed_tokens.weight", [108, 64], False),
        ("model.norm.weight", [32], False),
        (f"{Q_PROJ}.base_layer.bias", [64], False),
    ],
)
def test_whole_tensors_in_an_adapter_are_compared(fit, name, shape, verdict):
    factors = {f"{Q_PROJ}.lora_A.weight": [4, 64], f"{Q_PROJ}.lora_B.weight": [128, 4]}
    delta = {f"base_model.model.{key}": size for key, size in (factors | {name: shape}).items()}
    answer = fit(delta, LLAMA | {"model.norm.weight": [64], f"{Q_PROJ}.bias": [128]})
    assert counts(answer) == (verdict, 1, 0 if verdict else 1, 0)


def test_doubt_is_null(fit):
    stranger, other = weights({"a.b": (8, 8)}), weights({"c.d": (8, 8)})
    assert counts(fit(lora(stranger), other)) == (None, 0, 0, 1)
    assert counts(fit(lora(stranger), stranger)) == (True, 1, 0, 0)
    assert counts(fit(lora(stranger), FLUX)) == (False, 0, 0, 1)
    assert counts(fit(lora(FLUX), dict.fromkeys(FLUX))) == (None, 4, 0, 0)
    chroma = FLUX | weights({"distilled_guidance_layer.in_proj": (5120, 64)})
    assert counts(fit(lora(FLUX), chroma)) == (None, 4, 0, 0)
    assert "other way round" in fit(FLUX, lora(FLUX))["why"]
    assert fit(lora(FLUX), lora(FLUX))["compatible"] is None


def test_a_lora_for_published_gpt2(hub_file, tmp_path):
    def verdict(repo, delta):
        base = hub_file(repo, "model.safetensors")
        result = tensord("compatible", delta, base, "--allow-links-to", base.parents[2])
        return result.stdout.split(";")[0].split(" (")[0]

    with safe_open(hub_file("openai-community/gpt2", "model.safetensors"), "numpy") as file:
        names = [name for name in file.keys() if name.endswith("c_attn.weight")]  # noqa: SIM118
        table = {name: file.get_slice(name).get_shape()[::-1] for name in names}
    delta = write_table(tmp_path / "d.safetensors", lora(table, "base_model.model.transformer."))
    assert verdict("openai-community/gpt2", delta) == "compatible: 12 of 12 modules attach"
    assert verdict("distilbert/distilgpt2", delta) == "not compatible: 6 of 12 modules attach"


def test_the_route(serve, tmp_path):
    write_table(tmp_path / "style.safetensors", lora(FLUX))
    write_table(tmp_path / "odd.safetensors", lora(weights({"a": (8, 8)})))
    base = write_table(tmp_path / "flux" / "model.safetensors", FLUX)
    write_table(tmp_path / "twin.safetensors", FLUX)
    write_table(tmp_path / "twin.gguf", FLUX)
    write_pieces(tmp_path / "broken.gguf", [b"<html>"])
    daemon = serve(tmp_path, "--watch", "false", "--rescan-interval", "0")

    def ask(model="style", **params):
        return daemon.get(f"/models/{model}/compatible", **params)

    families = {"flux": True, "flux-checkpoint": True, "flux2": False, "vae": False}
    for family, verdict in (families | {"unknown": None, "lora:flux": None}).items():
        assert counts(ask(family=family).json()) == (verdict, None, None, None)
    assert ask("odd", family="flux").json()["compatible"] is None
    assert "sdxl, " in ask(family="sd15").error(400, "invalid_parameter")
    ask().error(400, "invalid_parameter")
    ask(base="flux", family="flux").error(400, "invalid_parameter")
    assert "flux" in ask(base="flix").error(404, "model_not_found")
    ask(base="twin").error(409, "ambiguous_alias")
    assert "base 'broken.gguf'" in ask(base="broken.gguf").error(422, "invalid_model")
    ask("broken.gguf", base="flux").error(422, "invalid_model")

    printed = tensord("compatible", "--json", tmp_path / "style.safetensors", base.parent).stdout
    assert ask(base="flux").json() == ask(base="flux/model.safetensors").json()
    assert ask(base="flux").json() == json.loads(printed)
    assert counts(json.loads(printed)) == (True, 4, 0, 0)
    write_table(base, LLAMA)
    assert ask(base="flux").json()["compatible"] is False
    base.unlink()
    ask(base="flux").error(404, "model_not_found")


def test_the_command_says_what_is_wrong(tmp_path):
    delta = write_table(tmp_path / "style.safetensors", lora(FLUX))
    broken = write_pieces(tmp_path / "broken.gguf", [b"<html>"])
    for arguments, status, text in [
        ([delta, "--family", "flux"], 0, "compatible: lora:flux is for flux"),
        ([delta, "--family", "wan"], 1, "not compatible: "),
        ([delta, "--family", "flax"], 2, "give one of"),
        ([delta], 2, "DELTA BASE"),
        ([delta, tmp_path], 2, "holds 2 models"),
        ([delta, tmp_path / "nothing"], 2, "No such file"),
        ([delta, broken], 1, "broken.gguf"),
    ]:
        result = tensord("compatible", *arguments)
        assert result.returncode == status and text in result.stdout + result.stderr, result
