"""tensord.from_pretrained gives the model that transformers gives from disk."""

import json
import os

import pytest

import tensord
from support.daemon import Daemon
from support.proxy import Proxy

pytestmark = [pytest.mark.slow, pytest.mark.external]

DTYPES = [None, "auto", "float32", "float16", "bfloat16"]
T5 = {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 0}
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class AcmeConfig(LlamaConfig):
    model_type = "acme"
class AcmeModel(LlamaForCausalLM):
    config_class = AcmeConfig
"""


@pytest.fixture(scope="module")
def hf(torch):
    import transformers

    return transformers


@pytest.fixture(scope="module")
def tiny(hf):
    from support import tiny_models

    return tiny_models


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    served = tmp_path_factory.mktemp("served")
    with Daemon(served) as daemon:
        daemon.served = served
        yield daemon


@pytest.fixture
def folder(daemon, tmp_path):
    """Deeper than a repo may be."""
    return daemon.served / "deep/er" / tmp_path.name


@pytest.fixture
def load(daemon, folder):
    def load(name="", root=daemon.url, **arguments):
        daemon.rescan()
        path = (folder / name).relative_to(daemon.served)
        return tensord.from_pretrained(f"{root}/models/{path}", **arguments)

    return load


@pytest.fixture
def assert_same(torch, tiny):
    def settings(config):
        return {k: v for k, v in config.to_dict().items() if k != "_name_or_path"}

    def ties(model):
        return [name for name, _ in model.named_parameters()]

    def check(got, want, configs=True):
        assert (type(got).__name__, ties(got)) == (type(want).__name__, ties(want))
        assert {type(parameter) for parameter in got.parameters()} == {torch.nn.Parameter}
        torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
        more = {"decoder_input_ids": tiny.TOKENS} if want.config.is_encoder_decoder else {}
        with torch.no_grad():
            outputs = [model(tiny.TOKENS, **more)[0] for model in (got, want)]
        torch.testing.assert_close(*outputs, rtol=0, atol=0, equal_nan=True)
        if configs:
            assert settings(got.config) == settings(want.config)
        if configs and want.can_generate():
            assert settings(got.generation_config) == settings(want.generation_config)

    return check


@pytest.mark.parametrize(
    "case", ["plain", "tied", "f32", "shards", "bin", "no dtype", "base", "experts", "kept in f32"]
)
def test_a_checkpoint_loads_as_from_disk(torch, hf, tiny, folder, load, assert_same, case):
    model = {
        "tied": lambda: tiny.make(tie_word_embeddings=True),
        "bin": lambda: tiny.make(tie_word_embeddings=True),
        "f32": lambda: tiny.make(dtype=torch.float32),
        "base": lambda: tiny.make(auto=hf.AutoModel),
        "experts": lambda: tiny.make("mixtral", num_local_experts=4),
        "kept in f32": lambda: tiny.make("t5", torch.float32, hf.AutoModelForSeq2SeqLM, **T5),
    }.get(case, tiny.make)()
    if case == "plain":
        model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(folder, max_shard_size="300KB" if case == "shards" else "1GB")
    if case == "bin":  # as old repos are, with what generation needs in config.json
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        for name in ("model.safetensors", "generation_config.json"):
            (folder / name).unlink()
        tiny.edit_config(folder, num_beams=3)
    if case == "no dtype":
        tiny.edit_config(folder, dtype=None)
    for dtype in DTYPES:
        want = type(model).from_pretrained(folder, dtype=dtype)
        assert_same(load(dtype=dtype), want)
        if case == "kept in f32" and dtype == "float16":
            assert {p.dtype for p in want.parameters()} == {torch.float16, torch.float32}


def test_other_arguments_go_to_transformers(torch, hf, tiny, folder, load, assert_same, tmp_path):
    tiny.make().save_pretrained(folder)
    places = {"model": "cpu", "lm_head": "disk"}
    for arguments in [
        {"device_map": "cpu", "attn_implementation": "eager", "rms_norm_eps": 0.5},
        {"generation_config": hf.GenerationConfig(max_new_tokens=7), "torch_dtype": torch.float16},
        {"config": hf.AutoConfig.from_pretrained(folder, num_hidden_layers=1)},
    ]:
        want = hf.AutoModelForCausalLM.from_pretrained(folder, **arguments)
        assert_same(load(**arguments), want)
    offloaded = load(dtype="bf16", device_map=places, offload_folder=tmp_path)
    assert torch.equal(offloaded(tiny.TOKENS).logits, load()(tiny.TOKENS).logits)


def test_another_class_adds_or_drops_the_base_models_prefix(hf, tiny, folder, load, assert_same):
    tiny.make(tie_word_embeddings=True).save_pretrained(folder / "whole")
    tiny.make(tie_word_embeddings=True, auto=hf.AutoModel).save_pretrained(folder / "base")
    for name, chosen in [
        ("whole", hf.AutoModel),
        ("whole", hf.LlamaModel),
        ("base", hf.AutoModelForCausalLM),
    ]:
        assert_same(load(name, model_class=chosen), chosen.from_pretrained(folder / name))


def test_a_trainers_checkpoint_loads_without_its_prefix(torch, hf, tiny, folder, load, assert_same):
    model = tiny.make()
    model.save_pretrained(folder)
    torch.save({"net": model.state_dict(), "step": torch.tensor(9)}, folder / "step-9.pt")
    assert_same(load("step-9.pt", strip_prefix="net."), type(model).from_pretrained(folder))
    with pytest.raises(tensord.Error, match="strip_prefix="):
        load("step-9.pt")


def test_a_parameter_is_initialised_only_on_request(hf, tiny, folder, load):
    tiny.make().save_pretrained(folder)
    classifier = {"model_class": hf.AutoModelForSequenceClassification, "num_labels": 5}
    with pytest.raises(tensord.Error, match="nothing for score.weight"):
        load(**classifier)
    model, report = load(**classifier, strict=False, output_loading_info=True)
    assert model.score.out_features == 5 and report["missing_keys"] == {"score.weight"}
    tiny.withhold(folder, "down_proj.weight")
    with pytest.raises(tensord.Error, match="nothing for model.layers.0.mlp.down_proj.weight"):
        load()


@pytest.mark.parametrize("ending", ["experts.2.w3.weight", "experts.3.w2.weight"])
def test_a_missing_expert_is_an_error(tiny, folder, load, ending):
    tiny.make("mixtral", num_local_experts=4).save_pretrained(folder)
    tiny.withhold(folder, ending)
    with pytest.raises(tensord.Error, match="do not fit MixtralForCausalLM"):
        load()


def test_what_cannot_be_known_is_asked_for(torch, tiny, folder, load):
    model = tiny.make()
    model.model.norm.float()
    model.save_pretrained(folder)
    tiny.edit_config(folder, dtype=None, architectures=None)
    with pytest.raises(tensord.Error, match="BF16 and F32; pass dtype="):
        load()
    with pytest.raises(tensord.Error, match="pass model_class="):
        load(dtype=torch.float32)
    (folder / "config.json").unlink()
    with pytest.raises(tensord.Error, match="no config.json"):
        load()


def test_remote_code_runs_only_if_trusted(
    hf, tiny, folder, load, assert_same, monkeypatch, tmp_path
):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    tiny.make().save_pretrained(folder)
    (folder / "modeling_acme.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "AcmeConfig", "AutoModelForCausalLM": "AcmeModel"}
    auto_map = {auto: f"modeling_acme.{name}" for auto, name in classes.items()}
    tiny.edit_config(folder, model_type="acme", architectures=["AcmeModel"], auto_map=auto_map)
    with pytest.raises(tensord.Error, match="trust_remote_code=True"):
        load()
    assert not list(tmp_path.rglob("modeling_acme.py"))
    got = load(trust_remote_code=True)
    assert_same(got, hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True))


def test_a_narrower_type_travels_as_half_the_bytes(torch, tiny, daemon, folder, load, capfd):
    tiny.make(dtype=torch.float32).save_pretrained(folder)
    capfd.readouterr()
    with Proxy(daemon.port) as proxy:
        load(root=proxy.url, dtype="bfloat16")
    assert 0.49 < proxy.binary_bytes / (folder / "model.safetensors").stat().st_size < 0.51
    assert capfd.readouterr().err == ""
    load(progress=True)
    assert "100%" in capfd.readouterr().err


@pytest.mark.parametrize("when", ["after the config", "after the weights"])
def test_a_model_that_changes_is_an_error(tiny, daemon, folder, load, when):
    model = tiny.make()
    model.save_pretrained(folder)

    def meddle(exchange):
        sent = proxy.binary_bytes + len(exchange.body)
        is_last = exchange.is_binary and sent >= 2 * model.num_parameters()
        if is_last if when == "after the weights" else "/pretrained" in exchange.target:
            os.utime(folder / "model.safetensors")

    with Proxy(daemon.port, meddle) as proxy, pytest.raises(tensord.Error) as raised:
        load(root=proxy.url)
    assert raised.value.code == "model_changed"


def test_a_quantized_checkpoint_is_decoded(tiny, folder, load, assert_same, tmp_path):
    plain = tiny.save_gptq(folder)
    plain.save_pretrained(tmp_path)
    for dtype in DTYPES[2:]:
        assert_same(load(dtype=dtype), type(plain).from_pretrained(tmp_path, dtype=dtype), False)
    assert_same(model := load(), type(plain).from_pretrained(tmp_path, dtype="float16"), False)
    assert not hasattr(model.config, "quantization_config")


def test_any_gguf_loads_as_ggml_decodes_it(torch, tiny, ggml, folder, load, assert_same, tmp_path):
    for kind in ("Q4_0", "Q8_0"):
        plain = tiny.make(dtype=torch.float32)
        tiny.save_gguf(folder / f"tiny-{kind}.gguf", plain, ggml, kind)
        plain.save_pretrained(tmp_path / kind)
        for dtype in ("float32", "float16", None):
            got = load(f"tiny-{kind}.gguf", dtype=dtype)
            want = type(plain).from_pretrained(tmp_path / kind, dtype=dtype or "bfloat16")
            assert_same(got, want, False)
            assert got.generation_config.eos_token_id in (2, [2])


def test_ollamas_model_loads_by_its_name(torch, tiny, ggml, serve, assert_same, tmp_path):
    plain, digest = tiny.make(dtype=torch.float32), "ab" * 32
    tiny.save_gguf(blob := tmp_path / f"blobs/sha256-{digest}", plain, ggml, "Q8_0")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest = tmp_path / "manifests/registry.ollama.ai/library/tiny/1b"
    manifest.parent.mkdir(parents=True)
    layers = [layer | {"size": blob.stat().st_size}]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    got = tensord.from_pretrained(f"{serve(tmp_path).url}/models/tiny:1b", dtype="float32")
    assert_same(got, plain, False)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("case", ["plain", "more tokens", "own head"])
def test_a_lora_is_merged_as_peft_does(torch, tiny, daemon, folder, load, assert_same, case):
    base = tiny.make(dtype=torch.float32, tie_word_embeddings=case == "own head")
    base.save_pretrained(folder / "base")
    if case == "more tokens":
        base.resize_token_embeddings(104)
    saved = {"more tokens": ["embed_tokens", "lm_head"], "own head": ["lm_head"]}.get(case)
    want = tiny.save_lora(folder / "lora", base, "any", modules_to_save=saved)
    got = load("base", lora=str((folder / "lora").relative_to(daemon.served)))
    assert_same(got, want, False)
    assert got.config.vocab_size == want.config.vocab_size and not got.config.tie_word_embeddings
    with pytest.raises(tensord.Error, match="give this one as lora="):
        load("lora")


@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_published_model_gives_its_disk_logits(hf, hub_file, serve, assert_same, repo):
    names = ["config.json", "generation_config.json", "model.safetensors"]
    snapshot = [hub_file(repo, name) for name in names][0].parent
    got = tensord.from_pretrained(f"{serve(snapshot.parents[2]).url}/models/{repo}")
    assert_same(got, hf.AutoModelForCausalLM.from_pretrained(snapshot))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_lands_on_a_gpu(torch, cuda, tiny, folder, load, kind):
    model = tiny.make(kind)
    model.save_pretrained(folder)
    for dtype in ("auto", "float32"):
        want = type(model).from_pretrained(folder, dtype=dtype, device_map=cuda)
        got = load(dtype=dtype, device_map=cuda)
        torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
        with torch.no_grad():
            logits = [each(tiny.TOKENS.to(cuda))[0] for each in (got, want)]
        torch.testing.assert_close(*logits, rtol=0, atol=0)
