"""What a model is. Expected kinds come from the architectures' published layouts."""

import json
import random
import re

import pytest

from support.daemon import tensord
from support.files import Raw, write_pieces
from support.programs import lacking
from support.tables import accepted_kinds, lora, recorded_cases, weights, write_table

UNET = "input_blocks.4.1.transformer_blocks.0."
JOINT = "transformer_blocks.{}.attn."
LLAMA = {
    "model.embed_tokens": (1000, 64),
    "model.layers.{}.self_attn.q_proj": (64, 64),
    "model.norm": (64,),
}
FLUX = {
    "double_blocks.{}.img_attn.qkv": (9216, 3072),
    "double_blocks.{}.img_mod.lin": (18432, 3072),
    "single_blocks.{}.linear1": (21504, 3072),
}
VAE = {"encoder.conv_in": (128, 3, 3, 3), "decoder.conv_in": (512, 4, 3, 3)}
DENOISERS = {
    "sd1": {UNET + "attn2.to_k": (640, 768)},
    "sd2": {UNET + "attn2.to_k": (640, 1024)},
    "sdxl": {UNET + "attn2.to_k": (640, 2048)},
    "sdxl-refiner": {UNET + "attn2.to_k": (768, 1280)},
    "sd3": {"joint_blocks.{}.x_block.attn.qkv": (4608, 1536)},
    "flux": FLUX,
    "flux2": {"single_blocks.{}.linear1": (55296, 6144)},
    "chroma": {"distilled_guidance_layer.in_proj": (5120, 64), **FLUX},
    "hunyuan-video": {
        "double_blocks.{}.img_attn_qkv": (9216, 3072),
        "double_blocks.{}.img_mlp.fc1": (12288, 3072),
        "single_blocks.{}.linear1": (21504, 3072),
    },
    "qwen-image": {"transformer_blocks.{}.img_mod.1": (18432, 3072)},
    "dit-adaln": {"blocks.{}.adaln_modulation_cross_attn.1": (256, 5120)},
    "wan": {"blocks.{}.cross_attn.k": (1536, 1536), "blocks.{}.ffn.0": (8960, 1536)},
    "ltx": {"patchify_proj": (2048, 128), "transformer_blocks.{}.attn2.to_k": (2048, 2048)},
    "z-image": {"layers.{}.attention.qkv": (11520, 3840)},
    "krea2": {"blocks.{}.attn.gate": (6144, 6144), "blocks.{}.attn.wk": (1536, 6144)},
    "minimax-h3": {JOINT + "to_q": (7168, 5376)},
    "ernie-image": {
        "layers.{}.adaLN_sa_ln": (4096,),
        "layers.{}.mlp.linear_fc2": (4096, 12288),
        "layers.{}.mlp.gate_proj": (12288, 4096),
    },
}
STRANGERS = {
    "svd": {
        UNET + "attn2.to_k": (640, 1024),
        "input_blocks.4.1.time_stack.0.ff.net.2": (640, 2560),
    },
    "audioldm2": {
        UNET + "attn2.to_k": (640, 768),
        "input_blocks.1.1.transformer_blocks.{}.attn2.to_k": (256, 768),
    },
    "cross-attention": {"blocks.{}.cross_attn.q_proj": (512, 512)},
    "x4-upscaler": {UNET + "attn2.to_k": (512, 1024)},
    "latent-diffusion": {UNET + "attn2.to_k": (640, 1280)},
    "auraflow": {
        "joint_transformer_blocks.{}.attn.add_k_proj": (3072, 3072),
        "single_transformer_blocks.{}.attn.to_k": (3072, 3072),
    },
    "hunyuan3d": {
        "double_blocks.{}.img_attn.qkv": (3072, 1024),
        "double_blocks.{}.img_mod.lin": (6144, 1024),
        "single_blocks.{}.linear1": (7168, 1024),
    },
    "longcat": {
        "context_embedder": (3072, 3584),
        "single_transformer_blocks.{}.proj_mlp": (12288, 3072),
    },
    "mochi": {
        "transformer_blocks.{}.attn1.add_k_proj": (3072, 1536),
        "transformer_blocks.{}.ff_context.net.0.proj": (8192, 1536),
        "transformer_blocks.{}.norm1_context.linear": (6144, 3072),
    },
    "pixart": {
        "adaln_single.linear": (6912, 1152),
        "pos_embed.proj": (1152, 4, 2, 2),
        "transformer_blocks.{}.attn2.to_k": (1152, 1152),
    },
    "cogvideox": {"transformer_blocks.{}.attn1.to_k": (3072, 3072)},
    "hunyuan-dit": {"blocks.{}.attn1.to_k": (1408, 1408), "blocks.{}.attn2.to_k": (1408, 1024)},
    "lumina2": {"layers.{}.attention.qkv": (3840, 2304), "cap_embedder.1": (2304, 2304)},
    "omnigen": {"llm." + n: s for n, s in LLAMA.items()} | {"x_embedder.proj": (64, 4, 2, 2)},
    "whisper": {
        "model.decoder.embed_tokens": (1000, 64),
        "model.decoder.layers.{}.self_attn.q_proj": (64, 64),
        "model.decoder.layers.{}.encoder_attn.q_proj": (64, 64),
        "model.encoder.conv1": (64, 80, 3),
    },
    "siglip": {
        "text_model.embeddings.token_embedding": (32000, 768),
        "text_model.encoder.layers.{}.self_attn.q_proj": (768, 768),
        "vision_model.encoder.layers.{}.self_attn.q_proj": (768, 768),
    },
    "bundle": {"vae." + n: s for n, s in VAE.items()} | {"model.diffusion_model.x.{}.w": (8, 8)},
}


def inspect(path):
    result = tensord("inspect", "--json", path)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["models"]


@pytest.fixture
def classify(tmp_path):
    """Summaries of tables, by their keys."""

    def run(tables, extension="safetensors"):
        for number, table in enumerate(tables.values()):
            write_table(tmp_path / f"{number:04}.{extension}", table)
        return dict(zip(tables, inspect(tmp_path), strict=True))

    return run


def kinds(summaries):
    return {key: summary["kind"] for key, summary in summaries.items()}


@pytest.fixture(scope="module")
def cases():
    return recorded_cases() or lacking("architectures", "set TD_ARCHITECTURES to recorded tables")


def test_every_recorded_table_gets_its_kind(cases, classify):
    found = kinds(classify({name: case["tensors"] for name, case in cases.items()}))
    assert {n: kind for n, kind in found.items() if kind not in accepted_kinds(cases[n])} == {}


def test_less_evidence_never_gives_another_family(cases, classify):
    tables, allowed = {}, {}
    for name, case in cases.items():
        kind, family = case["kind"], case["kind"].removesuffix("-checkpoint")
        table = {n: s for n, s in case["tensors"].items() if not re.search(r"[._][13-9]\d[._]", n)}
        tables[name, "blocks"], tables[name, "shapes"] = table, dict.fromkeys(table)
        vague = kind.split(":")[0] + ":unknown" if re.match("lora|controlnet", kind) else "unknown"
        allowed[name, "blocks"], allowed[name, "shapes"] = accepted_kinds(case), [kind, vague]
        if family != kind and case["table"] != "names-only":
            own = {re.sub(r"^model\.diffusion_model\.", "", n): s for n, s in table.items()}
            attention = {n: s for n, s in own.items() if re.search(r"attn\d?\.|attention\.", n)}
            tables[name, "lora"] = lora(own, "lora_unet_", "lora_down", "lora_up")
            tables[name, "attention"] = lora(attention, "transformer.")
            allowed[name, "lora"] = [f"lora:{family}"]
            allowed[name, "attention"] = [f"lora:{family}", "lora:unknown"]
    found = kinds(classify(tables))
    assert {key: kind for key, kind in found.items() if kind not in allowed[key]} == {}


@pytest.mark.parametrize("extension", ["safetensors", "gguf"])
def test_a_family_is_known_in_every_spelling(classify, extension):
    tables, expected = {}, {}
    for family, modules in DENOISERS.items():
        table = weights(modules, [3])
        for wrapper in ["", "model.diffusion_model.", "net."]:
            tables[family, wrapper] = {wrapper + name: shape for name, shape in table.items()}
            expected[family, wrapper] = family + ("" if family == "dit-adaln" else "-checkpoint")
        tables[family, "control"] = table | weights({"controlnet_blocks.0": (8, 8)})
        expected[family, "control"] = f"controlnet:{family}"
        for spelling in [
            ("lora_unet_", "lora_down", "lora_up"),
            ("lora_transformer_", "lora_down", "lora_up"),
            ("diffusion_model.", "lora_A", "lora_B"),
            ("transformer.", "lora.down", "lora.up"),
            ("base_model.model.", "lora_A.style", "lora_B.style"),
        ]:
            tables[family, spelling] = lora(table, *spelling)
            expected[family, spelling] = f"lora:{family}"
    assert kinds(classify(tables, extension)) == expected


def test_a_stranger_is_never_given_the_nearest_family(classify):
    tables = {name: weights(modules, range(4)) for name, modules in STRANGERS.items()}
    expected = dict.fromkeys(tables, "unknown")
    for name in STRANGERS:
        tables[name, "lora"], expected[name, "lora"] = lora(tables[name]), "lora:unknown"
    found = classify(tables)
    assert kinds(found) == expected
    assert found["pixart"]["kind_source"] is None


def test_an_encoder_is_no_language_model(classify):
    ends = weights({"token_embd": (1000, 64), "token_embd_norm": (64,), "output_norm": (64,)})
    block = {"blk.{}.attn_qkv": (192, 64), "blk.{}.attn_norm": (64,), "blk.{}.ffn_norm": (64,)}
    blocks = weights(block, range(3))
    plain = weights({"embed": (64, 48), "layers.0.attn.qkv": (192, 64), "head": (10, 64)})
    tables = {
        "bloom": ends | blocks,
        "modern-bert": {n: s for n, s in (ends | blocks).items() if "0.attn_norm" not in n},
        "neo-bert": blocks | weights({"token_embd": (1000, 64), "enc.output_norm": (64,)}),
        "decoder": plain,
        "vit": plain | {"cls_token": [1, 1, 64], "pos_embed": [1, 65, 64]},
    }
    expected = dict.fromkeys(tables, "unknown") | {"bloom": "llm", "decoder": "llm"}
    assert kinds(classify(tables)) == expected


def test_attention_alone_is_told_by_width_and_depth(classify):
    joint, double = JOINT + "add_k_proj", "double_blocks.{}.img_attn.qkv"
    rows = [
        (joint, (1536, 1536), 2, "sd3"),
        (joint, (3072, 3072), 2, "unknown"),
        (joint, (3072, 3072), 40, "qwen-image"),
        (joint, (4096, 4096), 2, "flux2"),
        (double, (9216, 3072), 2, "unknown"),  # Flux, or FLUX.2 klein 4B
        (double, (9216, 3072), 18, "flux"),
        (double, (9216, 3072), 19, "hunyuan-video"),
        ("double_blocks.{}.img_attn_qkv", (9216, 3072), 2, "hunyuan-video"),
        ("input_blocks.1.1.transformer_blocks.{}.attn1.to_k", (320, 320), 0, "unknown"),
        ("input_blocks.7.1.transformer_blocks.{}.attn1.to_k", (1280, 1280), 1, "sdxl"),
    ]
    found = classify({row: lora(weights({row[0]: row[1]}, [row[2]])) for row in rows})
    assert kinds(found) == {row: f"lora:{row[3]}" for row in rows}


def test_every_form_of_delta_shows_the_shape_that_it_patches(classify):
    forms = [
        {"lora_down.weight": [4, 2048], "lora_up.weight": [640, 4], "alpha": [], "dora_scale": [1]},
        {"hada_w1_a": [640, 4], "hada_w1_b": [4, 2048], "hada_w2_a": [640, 4]},
        {"lokr_w1": [8, 16], "lokr_w2": [80, 128]},
        {"lokr_w1_a": [8, 2], "lokr_w1_b": [2, 16], "lokr_w2_a": [80, 2], "lokr_w2_b": [2, 128]},
        {"lora_a": [2048, 4], "lora_b": [4, 640]},
        {"diff": [640, 2048]},
    ]
    tables = [{f"{UNET}attn2.to_k.{part}": s for part, s in form.items()} for form in forms]
    for summary in classify(dict(enumerate(tables))).values():
        assert (summary["kind"], summary["kind_source"]) == ("lora:sdxl", "tensors")
        assert "attn2.to_k [640,2048]" in summary["why"]


def test_components(classify):
    clip = {
        "text_model.embeddings.token_embedding": (49408, 1280),
        "text_model.encoder.layers.{}.self_attn.q_proj": (1280, 1280),
    }
    face_id = lora(weights({"ip_adapter.0.to_q": (320, 320)}))
    tables = {
        "vae": weights(VAE),
        "text-encoder:clip": weights(clip),
        "text-encoder:t5": weights({"enc.blk.0.attn_q": (64, 64), "token_embd": (100, 64)}),
        "vision-encoder": weights({"vision_model.encoder.layers.0.mlp.fc1": (64, 16)}),
        "ip-adapter": face_id | weights({"ip_adapter.1.to_k_ip": (320, 768)}),
        "embedding": {"clip_l": [2, 768], "clip_g": [2, 1280]},
        "controlnet:unknown": weights({"zero_convs.0.0": (8, 8, 1, 1)}),
        "unknown": weights({"ff.down": (8, 32), "ff.up": (32, 8)}) | {"ff.alpha": []},
    }
    assert kinds(classify(tables)) == {kind: kind for kind in tables}


def test_a_quantized_denoiser_keeps_its_kind(classify):
    key, linear = "blocks.0.cross_attn.k.", "single_transformer_blocks.0.mlp_fc1."
    wan = {"blocks.0.ffn.0.weight": [8960, 1536]}
    tables = {
        "nvfp4": wan
        | {key + "weight": Raw("U8", [1536, 768], 1536 * 768), key + "weight_scale_2": []},
        "nf4": wan | {key + "weight": Raw("U8", [1179648, 1], 1179648), key + "weight.absmax": [9]},
        "svdquant": {linear + "qweight": [12288, 1536], linear + "lora_down": [3072, 32]},
    }
    assert list(kinds(classify(tables)).values()) == ["wan-checkpoint"] * 2 + ["flux-checkpoint"]


def test_a_language_model_has_layers_width_and_vocabulary(classify):
    table = weights(LLAMA, range(12))
    packed = {
        "model.embed_tokens.weight": Raw("U32", [1000, 8], 32000),
        "model.embed_tokens.scales": [1000, 1],
    }
    tables = {
        "plain": table,
        "packed": table | packed,
        "gguf": weights({"token_embd": (1000, 64), "blk.{}.attn_q": (64, 64)}, range(12)),
        "with an adapter": table
        | weights({"model.layers.{}.mlp.up_proj": (8, 64)}, range(12))
        | lora(weights({"model.layers.0.self_attn.v_proj": (64, 64)})),
    }
    for summary in classify(tables).values():
        found = [summary[key] for key in ("kind", "layers", "width", "vocabulary_size")]
        assert found == ["llm", 12, 64, 1000]
        assert "12 layers, width 64, vocabulary 1000" in summary["why"]


def test_metadata_speaks_only_for_a_delta_whose_keys_name_no_family(tmp_path):
    vague = weights({JOINT + "to_k": (3072, 3072)})
    rows = [
        (lora(vague), "Qwen-Image/lora", "lora:qwen-image", "metadata"),
        (lora(vague), "Flux.2-klein-4b/lora", "lora:flux2", "metadata"),
        (lora(vague), "flux-1-dev/lora", "lora:flux", "metadata"),
        (lora(vague), "animatediff/lora", "lora:unknown", "tensors"),
        (lora(weights(FLUX)), "stable-diffusion-xl-v1-base/lora", "lora:flux", "tensors"),
        (vague, "flux-1-dev", "unknown", None),
    ]
    for number, (table, declared, *_) in enumerate(rows):
        write_table(tmp_path / f"{number}.safetensors", table, {"modelspec.architecture": declared})
    for summary, (_, declared, kind, source) in zip(inspect(tmp_path), rows, strict=True):
        assert (summary["kind"], summary["kind_source"]) == (kind, source)
        assert source != "metadata" or declared in summary["why"]


def test_odd_names_and_shapes_are_survived(serve, tmp_path):
    rng = random.Random(0)
    stems = [n.format(b) for m in [*DENOISERS.values(), LLAMA] for n in m for b in (0, "9" * 30)]
    stems += ["", ".", "model." * 600, "<", "a\0b", "é" * 300, "down_blocks.", "te.resblocks.0"]
    endings = ["", ".weight", ".qweight", ".scales", ".weight.absmax", ".diff", "_lora1.up.weight"]
    endings += [".lora_A.weight", ".lora_B.x.weight", ".lokr_w1", ".lokr_w2", ".lokr_t2"]
    for number in range(60):
        names = [s + e for s in rng.sample(stems, 6) for e in rng.sample(endings, 4) if s + e]
        shapes = [
            [],
            [1],
            [3072],
            [0, 1 << 40],
            [1 << 40, 0],
            [0, 1 << 28, 1 << 28],
            [2] * 8,
            [64, 3],
        ]
        write_table(tmp_path / f"{number}.safetensors", {n: rng.choice(shapes) for n in names})
    daemon = serve(tmp_path)
    models = daemon.models()
    assert all(m["kind"] and m["why"] for m in models.values())
    whole = write_table(tmp_path / "flux.safetensors", weights(FLUX)).name
    daemon.rescan()
    for name in models:
        for base in [whole, *rng.sample(sorted(models), 5)]:
            assert daemon.get(f"/models/{name}/compatible", base=base).json()["why"]


def test_shards_are_judged_together(tmp_path):
    for number, (name, shape) in enumerate(weights(LLAMA).items(), 1):
        write_table(tmp_path / f"model-0000{number}-of-00003.safetensors", {name: shape})
    assert [summary["kind"] for summary in inspect(tmp_path)] == ["llm"]


def test_models_are_listed_by_kind(serve, tmp_path):
    write_table(tmp_path / "base.safetensors", weights(FLUX))
    write_table(tmp_path / "a.safetensors", lora(weights(FLUX)))
    write_table(tmp_path / "b.gguf", lora(weights(LLAMA)))
    write_pieces(tmp_path / "broken.gguf", [b"<html>"])
    daemon = serve(tmp_path)

    def listed(**params):
        page = daemon.get("/models", **params).json()
        return page["total"], [model["id"] for model in page["models"]]

    assert listed(kind="lora:flux") == (1, ["a.safetensors"])
    assert listed(kind="lora:*", limit=1) == (2, ["a.safetensors"])
    assert listed(kind="vae") == (0, [])
    assert daemon.model("broken.gguf")["kind"] is None

    lines = tensord("inspect", tmp_path).stdout.splitlines()[:3]
    assert [line.split()[2] for line in lines] == ["lora:flux", "lora:llm", "flux-checkpoint"]
    whys = [model["why"] for model in daemon.models().values()]
    assert len({line.index(why) for line, why in zip(lines, whys, strict=False)}) == 1


@pytest.mark.parametrize(
    ("repo", "kind"),
    [
        ("openai-community/gpt2", "llm"),
        ("distilbert/distilgpt2", "llm"),
        ("sentence-transformers/all-MiniLM-L6-v2", "unknown"),
    ],
)
def test_published_models(hub_file, repo, kind):
    path = hub_file(repo, "model.safetensors")
    config = json.loads(hub_file(repo, "config.json").read_text())
    result = tensord("inspect", "--json", "--allow-links-to", path.parents[2], path)
    (summary,) = json.loads(result.stdout)["models"]
    assert summary["kind"] == kind
    assert [summary.get(key) for key in ("layers", "width")] == [
        config.get(key) for key in ("n_layer", "n_embd")
    ]
    assert kind != "llm" or summary["vocabulary_size"] == config["vocab_size"]
