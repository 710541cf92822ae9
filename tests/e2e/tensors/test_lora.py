"""Merged tensors, bit for bit against NumPy."""

import json
import math
import random
import re

import gguf
import numpy as np
import pytest

from support import gguf_models, quantized
from support.containers import assert_same_tensors, raws, read_safetensors
from support.daemon import tensord
from support.figures import assert_distance, assert_figures
from support.files import STRING, U32, Raw, write_gguf, write_safetensors
from support.isas import ISAS, daemon_on
from support.loras import (
    EMBED,
    LAYER,
    K,
    Q,
    applied,
    kohya,
    llama,
    merged,
    normal,
    pair,
    product,
    renormed,
    write,
    write_base,
    write_gguf_lora,
    write_peft,
)
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted
from support.programs import lacking
from support.selections import random_selection
from support.tables import lora, recorded_cases, write_table


def check_tensor(daemon, model, name, want, own, rounds=12, **form):
    """Whole, then random selections and byte ranges. `own` is its type, or None if it needs one."""
    rng = random.Random(name)
    for number in range(rounds + 1):
        params, values = random_selection(rng, want) if number else ({}, want)
        dtype = rng.choice([own or "f32", "f32", "f16", "bf16", "f64"]) if number else own or "f32"
        params |= form | ({} if dtype == own else {"dtype": dtype})
        expected = converted(values, dtype)
        answer = daemon.tensor(model, name, None, **params)
        assert_same_bytes(answer.ok(), expected, (name, params))
        assert answer.headers["X-Tensor-Shape"] == f"[{','.join(map(str, values.shape))}]"
        if expected:
            first = rng.randrange(len(expected))
            last = min(len(expected) - 1, first + rng.choice([0, 50, 3000, len(expected)]))
            part = daemon.tensor(model, name, None, **params, range=f"{first}-{last}")
            assert_same_bytes(part.ok(), expected[first : last + 1], (name, params, first))


def check_model(daemon, base, changed, own="BF16", model="base", **form):
    """Everything that is not in `changed` must be as in `base`."""
    form = {"lora": "lora"} | form
    want = base | {name: array.astype(NUMPY_TYPES[own]) for name, array in changed.items()}
    got = read_safetensors(daemon.get(f"/models/{model}/export", **form).ok()).tensors
    assert_same_tensors(got, raws(want))
    for name, array in changed.items():
        check_tensor(daemon, model, name, array, own, **form)


def weights(arrays):
    return {f"{name}.weight": array for name, array in arrays.items()}


@pytest.mark.parametrize("isa", ISAS)
def test_each_instruction_set_and_type_gives_the_same_bits(serve, tmp_path, isa):
    base = {dtype: normal(611, 1001, dtype=dtype) for dtype in ("F32", "F16", "BF16")}
    factors = {dtype: pair(dtype, 611, 1001, rank=5) for dtype in base}
    factors["F16"] = {key: value.astype(np.float16) for key, value in factors["F16"].items()}
    write(tmp_path / "base", weights(base))
    write(tmp_path / "lora", {k: v for each in factors.values() for k, v in each.items()})
    daemon = daemon_on(serve, isa, tmp_path)
    for dtype, array in base.items():
        want = applied(array, factors[dtype], 0.3)
        check_tensor(daemon, "base", f"{dtype}.weight", want, dtype, 6, lora="lora", lora_scale=0.3)


def test_a_factor_larger_than_its_window(serve, tmp_path):
    base, factors = normal(3, 16500, dtype="BF16"), pair("w", 3, 16500, rank=257)
    write(tmp_path / "base", {"w.weight": base})
    write(tmp_path / "lora", factors)
    check_tensor(
        serve(tmp_path), "base", "w.weight", applied(base, factors), "BF16", 2, lora="lora"
    )


def test_loras_apply_in_order_and_round_once(serve, tmp_path):
    base, first, second = llama(), pair(Q, 32, 32), pair(Q, 32, 32, rank=3)
    write_base(tmp_path / "base", base)
    write_peft(tmp_path / "one", first)
    write_peft(tmp_path / "two", second, r=3, use_rslora=True)
    want = applied(applied(base[Q + ".weight"], first, -0.75), second, 6 / math.sqrt(3))
    daemon = serve(tmp_path)
    check_model(daemon, base, weights({Q: want}), lora=["one", "two"], lora_scale=-0.5)
    forms = [{}, {"lora": "one"}, {"lora": "two"}, {"lora": "one", "lora_scale": 2}]
    tags = {daemon.tensor("base", Q + ".weight", None, **form).headers["ETag"] for form in forms}
    assert len(tags) == len(forms)
    write_peft(tmp_path / "one", first, lora_alpha=2)
    daemon.rescan()
    check_model(daemon, base, weights({Q: applied(base[Q + ".weight"], first, 0.5)}), lora="one")


def test_patterns_match_as_in_python(serve, tmp_path):
    paths = [f"m.layers.{i}.{end}" for i in (1, 11, 20) for end in ("q_proj", "up.q", "up_q", "v")]
    keys = [r"^layers.*", r"layers\.1\.up\.q", "11.up.q", "^m.layers.20.v", r"\d{2}\.(?:q|k)_proj"]
    keys += [
        "proj",
        r"[^2]+\.v",
        r"2[0-9].u\w+?",
        r"(layers\.)?1.q_proj|none",
        "(u|p|_|q){3,}",
        "q$",
    ]
    factors = {path: pair(path, 2, 2) for path in paths}
    base = {path: normal(2, 2) for path in paths}
    write(tmp_path / "base", weights(base))
    daemon = serve(tmp_path)
    for seed in range(6):
        random.Random(seed).shuffle(keys)
        alphas = {key: 10 + i for i, key in enumerate(keys[: 11 - seed])}
        tensors = {k: v for each in factors.values() for k, v in each.items()}
        write_peft(tmp_path / str(seed), tensors, alpha_pattern=alphas)
        daemon.rescan()
        for path in paths:
            alpha = next((a for k, a in alphas.items() if re.match(rf"(.*\.)?({k})$", path)), 6)
            want = applied(base[path], factors[path], alpha / 4)
            check_tensor(daemon, "base", path + ".weight", want, "F32", 0, lora=seed)


def test_a_pattern_for_each_of_many_modules(serve, tmp_path):
    paths = [f"model.layers.{i}.proj" for i in range(10_000)]
    one = np.ones((1, 1), np.float32)
    write(tmp_path / "base", weights(dict.fromkeys(paths, one)))
    factors = {f"{path}.lora_{side}.weight": one for path in paths for side in "AB"}
    write_peft(tmp_path / "lora", factors, r=1, alpha_pattern={p: i for i, p in enumerate(paths)})
    got = read_safetensors(serve(tmp_path).get("/models/base/export", lora="lora").ok()).tensors
    want = {path: one + np.float32(i) for i, path in enumerate(paths)}
    assert_same_tensors(got, raws(weights(want)))


def test_peft_embeddings_biases_tokens_and_a_larger_vocabulary(serve, tmp_path):
    base = llama() | {f"{name}.bias": normal(n, dtype="BF16") for name, n in [(Q, 32), (K, 16)]}
    table, head, norm, bias = normal(57, 32), normal(57, 32, seed=1), normal(32, seed=2), normal(16)
    down, up, rows, q = normal(4, 57), normal(32, 4), normal(3, 32), pair(Q, 32, 32)
    tensors = {f"{EMBED}.lora_embedding_A": down, f"{EMBED}.lora_embedding_B": up}
    tensors |= {
        f"{EMBED}.base_layer.weight": table,
        "lm_head.token_adapter.base_layer.weight": head,
    }
    tensors |= {"lm_head.token_adapter.trainable_tokens_delta": rows, "model.norm.weight": norm}
    tensors |= q | {f"{Q}.lora_B.bias": norm, f"{K}.base_layer.bias": bias}
    write_base(tmp_path / "base", base)
    write_peft(
        tmp_path / "lora", tensors, lora_bias=True, trainable_token_indices={"lm_head": [56, 3, 4]}
    )
    head[[56, 3, 4]] = rows
    changed = {EMBED: merged(table, down.T, up.T, 1.5), "lm_head": head, "model.norm": norm}
    changed = weights(changed | {Q: applied(base[Q + ".weight"], q, 1.5)})
    changed |= {f"{Q}.bias": base[f"{Q}.bias"].astype("f") + 1.5 * norm, f"{K}.bias": bias}
    check_model(serve(tmp_path), base, changed)


def test_a_tied_head_is_untied(serve, tmp_path):
    base, factors = llama(), pair("lm_head", 50, 32)
    del base["lm_head.weight"]
    write_base(tmp_path / "base", base, tie_word_embeddings=True)
    write_peft(tmp_path / "lora", factors, base_model_name_or_path="base")
    daemon = serve(tmp_path)
    check_model(daemon, base, weights({"lm_head": applied(base[EMBED + ".weight"], factors, 1.5)}))
    config = daemon.get("/hf/lora/resolve/merged/config.json").json()
    assert config["tie_word_embeddings"] is False


@pytest.mark.parametrize("prefixes", [["app.model."], ["policy.", "reference."]])
def test_a_tied_head_is_found_under_a_prefix(serve, tmp_path, prefixes):
    base, down, up = llama("F32"), normal(4, 50), normal(32, 4)
    del base["lm_head.weight"]
    write(tmp_path / "run/step", {p + name: base[name] for p in prefixes for name in base})
    write_peft(
        tmp_path / "lora", {f"{EMBED}.lora_embedding_A": down, f"{EMBED}.lora_embedding_B": up}
    )
    daemon, table = serve(tmp_path), base[EMBED + ".weight"]
    for name, want in {EMBED: merged(table, down.T, up.T, 1.5), "lm_head": table}.items():
        got = daemon.tensor("run/step", name + ".weight", strip_prefix=prefixes[0], lora="lora")
        assert got.ok() == want.tobytes()


def test_settings_as_other_versions_and_editors_save_them(serve, tmp_path):
    base, factors = llama(), pair(Q, 32, 32)
    write_base(tmp_path / "base", base)
    early = {"enable_lora": None, "merge_weights": True, "init_lora_weights": "Gaussian"}
    swift = {"lora_dtype": "float32", "lorap_lr_ratio": 16.0, "lorap_emb_lr": 1e-6}
    write_peft(tmp_path / "lora", factors, rank_pattern=None, r=4.0, **early, **swift)
    config = tmp_path / "lora/adapter_config.json"
    config.write_bytes(config.read_text().replace(", ", ",\r\n").encode("utf-8-sig"))
    check_model(serve(tmp_path), base, weights({Q: applied(base[Q + ".weight"], factors, 1.5)}))


def test_lora_revision_pins_each_adapter(serve, tmp_path):
    base, first, second = llama("F32"), pair(Q, 32, 32), pair(K, 16, 32)
    write_base(tmp_path / "base", base)
    write_peft(tmp_path / "a", first)
    write_peft(tmp_path / "b", second)
    daemon = serve(tmp_path)
    pins = [daemon.model(name)["revision"] for name in "ab"]

    def get(headers=None, **params):
        return daemon.tensor("base", K + ".weight", headers, lora=["a", "b"], **params)

    before = get(lora_revision=pins)
    assert before.ok() == applied(base[K + ".weight"], second, 1.5).tobytes()
    assert "one lora_revision for each" in get(lora_revision=pins[0]).error(
        400, "invalid_parameter"
    )
    assert "lora 'a/" in get(lora_revision=pins[::-1]).error(409, "model_changed")
    daemon.get("/models/base/export", lora_revision=pins[0]).error(400, "invalid_parameter")

    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 12}
    (tmp_path / "b/adapter_config.json").write_text(json.dumps(settings))
    assert "lora 'b/" in get(lora_revision=pins).error(409, "model_changed")
    after = get({"If-None-Match": before.headers["ETag"]})
    assert after.ok() == applied(base[K + ".weight"], second, 3).tobytes()


@pytest.mark.parametrize("is_conv1d", [True, False])
def test_the_base_shows_whether_a_square_layer_is_transposed(serve, tmp_path, is_conv1d):
    stored = {"h.0.attn.c_attn": normal(24, 8), "h.0.attn.c_proj": normal(8, 8)}
    factors = {name: pair("transformer." + name, *array.shape) for name, array in stored.items()}
    changed = {name: applied(array, factors[name], 1.5) for name, array in stored.items()}
    if is_conv1d:
        stored, changed = ({k: v.T for k, v in each.items()} for each in (stored, changed))
    write(tmp_path / "base", weights(stored))
    tensors = {k: v for each in factors.values() for k, v in each.items()}
    write_peft(tmp_path / "lora", tensors, fan_in_fan_out=not is_conv1d)
    check_model(serve(tmp_path), {}, weights(changed), "F32")


@pytest.mark.parametrize("shape", [(9, 37), (700, 531), (2, 270_000), (6, 5, 3, 3)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_dora(serve, tmp_path, shape, axis):
    base, factors = normal(*shape, dtype="BF16"), kohya("w", *shape, rank=2)
    magnitudes = normal(*(size if i == axis else 1 for i, size in enumerate(shape)))
    write(tmp_path / "base", {"w.weight": base})
    write(tmp_path / "lora", factors | {"lora_unet_w.dora_scale": magnitudes})
    want = renormed(applied(base, factors), magnitudes, axis)
    check_model(serve(tmp_path), {}, {"w.weight": want})


@pytest.mark.parametrize("layout", ["stacked", "transposed", "separate"])
def test_experts(serve, tmp_path, layout):
    at, count, base, changed = LAYER + "mlp.experts", 3, llama(), {}
    factors = {"gate_up_proj": pair(at + ".base_layer", 40, 32, rank=count * 2)}
    factors["down_proj"] = pair(at, 32, 20, rank=count * 4)
    for (name, each), rank in zip(factors.items(), (2, 4), strict=True):
        down, up = each.values()
        stack = normal(count, len(up), down.shape[1], dtype="BF16")
        experts = zip(stack, np.split(down, count), strict=True)
        want = np.stack(
            [merged(w, up[:, e::count], a, 6 / rank) for e, (w, a) in enumerate(experts)]
        )
        for into, array in [(base, stack), (changed, want)]:
            if layout != "separate":
                into[f"{at}.{name}"] = array if layout == "stacked" else array.swapaxes(1, 2)
                continue
            parts = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
            for part, rows in zip(parts, np.split(array, len(parts), axis=1), strict=True):
                into |= {f"{at}.{e}.{part}.weight": rows[e] for e in range(count)}
    write_base(tmp_path / "base", base)
    tensors = factors["gate_up_proj"] | factors["down_proj"]
    write_peft(tmp_path / "lora", tensors, rank_pattern={"experts.gate_up_proj": 2})
    daemon = serve(tmp_path)
    check_model(daemon, base, changed)
    assert daemon.get("/models/lora/compatible", base="base").json()["compatible"] is True


def test_locon_alphas_and_differences(serve, tmp_path):
    shapes = {
        "a.conv.weight": (6, 5, 3, 3),
        "b.conv.weight": (6, 5, 3, 2),
        "c.weight": (6, 5, 1, 1),
    }
    shapes |= {"d.weight": (7, 41), "d.bias": (7,), "norm.weight": (7,), "norm.bias": (7,)}
    base = {name: normal(*shape, seed=name, dtype="BF16") for name, shape in shapes.items()}
    a, b, c = kohya("a.conv", 6, 5, 3, 3), kohya("b.conv", 6, 5, 1, 1), kohya("c", 6, 5)
    mid, (down, up) = normal(4, 4, 3, 2), b.values()
    tensors = a | b | c | {"lora_unet_b_conv.lora_mid.weight": mid}
    tensors |= {"lora_unet_a_conv.alpha": np.array(3, np.int64), "lora_unet_c.alpha": normal(1)}
    folded = np.stack([product(down.reshape(4, 5).T, each) for each in mid])
    changed = {"a.conv.weight": applied(base["a.conv.weight"], a, 0.75 * 0.7)}
    changed["b.conv.weight"] = merged(base["b.conv.weight"], up, folded, 0.7)
    changed["c.weight"] = applied(base["c.weight"], c, float(normal(1)[0]) / 4 * 0.7)
    endings = {"d.weight": "d.diff", "d.bias": "d.diff_b"}
    for name, key in (endings | {"norm.weight": "norm.w_norm", "norm.bias": "norm.b_norm"}).items():
        difference = tensors["lora_unet_" + key] = normal(*shapes[name], seed=key)
        changed[name] = base[name].astype("f") + np.float32(0.7) * difference
    write(tmp_path / "base", base)
    write(tmp_path / "lora", tensors)
    check_model(serve(tmp_path), base, changed, lora_scale=0.7)


# The original names, and the rows that diffusers' modules have in them.
FLUX = {
    "double_blocks.0.img_attn.qkv": {f"transformer_blocks.0.attn.to_{p}": 8 for p in "qkv"},
    "single_blocks.0.linear1": {f"single_transformer_blocks.0.attn.to_{p}": 8 for p in "qkv"}
    | {"single_transformer_blocks.0.proj_mlp": 32},
}
LAST, NORM_OUT = "final_layer.adaLN_modulation.1", "norm_out.linear"


def split_flux(fused):
    split = {NORM_OUT: np.roll(fused[LAST], 8, axis=0)}
    for name, parts in FLUX.items():
        split |= zip(parts, np.split(fused[name], np.cumsum([*parts.values()])[:-1]), strict=True)
    return split


def test_fused_and_split_projections_and_swapped_halves(serve, tmp_path):
    fused = {name: normal(sum(parts.values()), 8, dtype="BF16") for name, parts in FLUX.items()}
    fused[LAST] = normal(16, 8, dtype="BF16")
    split = split_flux(fused)
    whole = {name: kohya(name, *array.shape) for name, array in fused.items()}
    parts = {name: pair("transformer." + name, *array.shape) for name, array in split.items()}
    del parts["single_transformer_blocks.0.attn.to_k"]
    settings = {"r": 4, "lora_alpha": 8, "alpha_pattern": {"^transformer_blocks.0.attn.to_v": 2}}
    metadata = json.dumps({f"transformer.{key}": value for key, value in settings.items()})
    write(tmp_path / "fused", weights(fused))
    write(tmp_path / "split", weights(split))
    write(tmp_path / "whole", {k: v for each in whole.values() for k, v in each.items()})
    tensors = {k: v for each in parts.values() for k, v in each.items()}
    write(tmp_path / "parts", tensors, {"lora_adapter_metadata": metadata})
    daemon = serve(tmp_path)

    want = split_flux({name: applied(array, whole[name]) for name, array in fused.items()})
    check_model(daemon, {}, weights(want), model="split", lora="whole")
    each = {name: array.astype("f") for name, array in split.items()}
    for name, factors in parts.items():
        each[name] = applied(
            each[name], factors, 0.5 if name == "transformer_blocks.0.attn.to_v" else 2
        )
    want = {name: np.concatenate([each[part] for part in rows]) for name, rows in FLUX.items()}
    want[LAST] = np.roll(each[NORM_OUT], 8, axis=0)
    check_model(daemon, {}, weights(want), model="fused", lora="parts")


def test_only_the_last_context_block_of_sd3_has_swapped_halves(serve, tmp_path):
    base, tensors, changed = {}, {}, {}
    for block, rows, shift in [(0, 48, 0), (1, 16, 8)]:
        name = f"joint_blocks.{block}.context_block.adaLN_modulation.1.weight"
        factors = pair(f"transformer.transformer_blocks.{block}.norm1_context.linear", rows, 8)
        down, up = factors.values()
        base[name] = normal(rows, 8, dtype="BF16")
        changed[name] = merged(base[name], np.roll(up, shift, axis=0), down)
        tensors |= factors
    write(tmp_path / "base", base)
    write(tmp_path / "lora", tensors)
    check_model(serve(tmp_path), base, changed)


def test_text_encoders_in_a_bundle(serve, tmp_path):
    layer = "text_model.encoder.layers.0.self_attn.k_proj"
    first = f"conditioner.embedders.0.transformer.{layer}.weight"
    second = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"
    base = {first: normal(8, 8), second: normal(24, 8)}
    one, two = (pair(f"lora_te{i}_{layer.replace('.', '_')}", 8, 8, names="down up") for i in "12")
    write(tmp_path / "base", base)
    write(tmp_path / "lora", one | two)
    changed = {first: applied(base[first], one), second: base[second].copy()}
    changed[second][8:16] = applied(base[second][8:16], two)
    check_model(serve(tmp_path), base, changed, "F32")


def test_gguf_adapters_and_bases_in_each_combination(serve, tmp_path):
    base = llama("F32")
    names = {Q: ("blk.0.attn_q", 4), K: ("blk.0.attn_k", 2), EMBED: ("token_embd", 0)}
    factors = {name: pair(name, *base[name + ".weight"].shape) for name in names}
    changed = {name: applied(base[name + ".weight"], factors[name], 1.5) for name in names}
    stored, adapter, want = {"output.weight": base["lm_head.weight"]}, {}, {}
    for name, (theirs, heads) in names.items():
        down, up = factors[name].values()
        w, want[theirs], up = (
            gguf_models.permuted(a, heads) if heads else a
            for a in (base[name + ".weight"], changed[name], up)
        )
        a, b = (down, up) if heads else (up, down.T)
        stored[theirs + ".weight"] = w
        adapter |= {theirs + ".weight.lora_a": a, theirs + ".weight.lora_b": b}
    down, up = factors[EMBED].values()
    embedding = {f"{EMBED}.lora_embedding_A": up.T, f"{EMBED}.lora_embedding_B": down.T}
    keys = {"general.architecture": (STRING, "llama"), "llama.attention.head_count": (U32, 4)}
    keys["llama.attention.head_count_kv"] = (U32, 2)
    write_gguf(tmp_path / "stored.gguf", raws(stored), keys)
    write_gguf_lora(tmp_path / "adapter.gguf", adapter)
    write_base(tmp_path / "base", base)
    write_peft(tmp_path / "peft", factors[Q] | factors[K] | embedding)
    daemon = serve(tmp_path)
    for delta in ("adapter", "peft"):
        check_model(daemon, base, weights(changed), "F32", lora=delta)
        check_model(daemon, stored, weights(want), "F32", model="stored", lora=delta)
        assert daemon.get(f"/models/{delta}/compatible", base="stored").json()["compatible"] is True


def test_a_quantized_gguf_as_transformers(serve, tmp_path, ggml):
    config = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"max_position_embeddings": 8, "rms_norm_eps": 1e-5}
    shapes = {f"mlp.{part}_proj": (32, 32) for part in ("gate", "up", "down")}
    shapes |= {"self_attn.v_proj": (16, 32), "self_attn.o_proj": (32, 32)}
    shapes |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    base = llama("F32") | weights({LAYER + name: normal(*s) for name, s in shapes.items()})
    del base["lm_head.weight"]
    stored, keys = (
        gguf_models.converted("llama", config, base),
        gguf_models.keys_of("llama", config),
    )
    gguf_models.write_model(
        tmp_path / "base.gguf", keys, stored, {"blk.0.attn_q.weight": "Q4_0"}, ggml
    )
    q, head = pair(Q, 32, 32), pair("lm_head", 50, 32)
    write_peft(tmp_path / "lora", q | head)
    decoded = ggml.dequantize("Q4_0", ggml.quantize("Q4_0", base[Q + ".weight"])).reshape(32, 32)
    daemon, form = serve(tmp_path), {"lora": "lora", "names": "transformers"}
    check_tensor(daemon, "base", Q + ".weight", applied(decoded, q, 1.5), None, **form)
    want = applied(base[EMBED + ".weight"], head, 1.5)
    check_tensor(daemon, "base", "lm_head.weight", want, "F32", **form)


def test_a_gguf_adapter_for_experts_without_alpha(serve, tmp_path):
    name, stack = "blk.0.ffn_up_exps.weight", normal(3, 10, 32)
    down, up = normal(3, 2, 32), normal(3, 10, 2)
    write_gguf(tmp_path / "base.gguf", raws({name: stack}))
    write_gguf_lora(tmp_path / "lora.gguf", {name + ".lora_a": down, name + ".lora_b": up}, alpha=0)
    want = np.stack([merged(*each) for each in zip(stack, up, down, strict=True)])
    check_model(serve(tmp_path), {}, {name: want}, "F32")


def test_quantized_bases(serve, tmp_path):
    layer, kind = quantized.gptq((64, 256), shuffled=True), gguf.GGMLQuantizationType.Q4_0
    blocks, factors = gguf.quantize(normal(64, 256), kind), pair("l", 64, 256)
    layer.write(tmp_path / "gptq")
    write_gguf(tmp_path / "blocks.gguf", {"l.weight": Raw("Q4_0", (64, 256), blocks.tobytes())})
    write(tmp_path / "lora", factors)
    daemon = serve(tmp_path)
    for model, values in [("gptq", layer.values), ("blocks", gguf.dequantize(blocks, kind))]:
        check_tensor(daemon, model, "l.weight", applied(values, factors), None, 25, lora="lora")
        daemon.tensor(model, "l.weight", lora="lora").error(422, "dtype_required")
        figures = daemon.get(f"/models/{model}/stats/l.weight", lora="lora").json()
        assert_figures(figures, applied(values, factors))


def test_ranks_stats_diff_and_convert(serve, tmp_path):
    name, base, factors = Q + ".weight", llama("F32"), pair(Q, 32, 32)
    want = applied(base[name], factors, 3)
    write_base(tmp_path / "base", base)
    write_peft(tmp_path / "lora", factors)
    daemon, form = serve(tmp_path), {"lora": "lora", "lora_scale": 2}
    for axis in (0, 1):
        rank = daemon.get("/models/base/export", match=name, shard="1/2", split=f"*:{axis}", **form)
        got = read_safetensors(rank.ok()).tensors
        assert_same_tensors(got, raws({name: np.split(want, 2, axis)[1]}))
    assert_figures(daemon.get(f"/models/base/stats/{name}", **form).json(), want)
    diff = daemon.get("/models/base/diff", against="base", match=name, **form).json()
    assert_distance(diff["tensors"][0], want, base[name])

    out = tmp_path / ".out.safetensors"
    flags = "--lora", tmp_path / "lora", "--lora-scale", 2
    done = tensord("convert", tmp_path / "base", out, *flags)
    assert done.returncode == 0, done.stderr
    assert_same_tensors(read_safetensors(out.read_bytes()).tensors, raws(base | {name: want}))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_part_reads_only_what_it_needs(serve, tmp_path, axis):
    """With DoRA along the second axis, that holds once the norms have been found."""
    rows, columns, rank = 2048, 8192, 4
    holes = {"w.weight": Raw("BF16", (rows, columns), 2 * rows * columns)}
    write_safetensors(tmp_path / "base.safetensors", holes)
    dora = {0: normal(rows, 1), 1: normal(1, columns)}.get(axis)
    factors = kohya("w", rows, columns, rank=rank)
    write(tmp_path / "lora", factors | ({} if dora is None else {"lora_unet_w.dora_scale": dora}))
    daemon = serve(tmp_path)
    daemon.tensor("base", "w.weight", lora="lora", range="0-1").ok()
    parts = [{"range": "20000000-20000100"}, {"rows": "7,2000"}, {"slice": "5:9"}]
    for part in parts + ([{"slice": ":,64:96"}] if axis != 0 else []):
        before = daemon.bytes_read()
        daemon.tensor("base", "w.weight", lora="lora", **part).ok()
        assert daemon.bytes_read() - before < 500_000, part


@pytest.mark.parametrize(
    "names",
    [
        ("sd1-single-file", "sd1-unet-diffusers"),
        ("sdxl-single-file", "sdxl-unet-diffusers"),
        ("flux-dev-bfl", "flux-dev-diffusers"),
    ],
    ids=lambda names: names[0],
)
def test_published_tables_merge_under_the_other_naming(serve, tmp_path, names):
    """Each matrix of one table, as a LoRA, changes exactly the matrices of the other."""
    cases = recorded_cases() or lacking("architectures", "set TD_ARCHITECTURES to recorded tables")
    for name in names:
        table = cases[name]["tensors"]
        table = {n: s for n, s in table.items() if not re.match("first_stage|cond_|conditioner", n)}
        write_table(tmp_path / f"{name}.safetensors", table)
        write_table(tmp_path / f"for-{name}.safetensors", lora(table))
    daemon = serve(tmp_path)

    def changed(base, delta):
        tensors = daemon.get(f"/models/{base}/tensors", lora=f"for-{delta}").json()["tensors"]
        return {tensor["name"] for tensor in tensors if tensor["offset"] is None}

    for ours, theirs in (names, names[::-1]):
        assert changed(ours, theirs) == changed(ours, ours) != set()
