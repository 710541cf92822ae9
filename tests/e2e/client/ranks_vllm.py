"""One rank of test_vllm.py, in vLLM's environment. It builds vLLM's real layers on the CPU, and
compares what --load-format tensord puts into them with what the default loader does."""

import functools
import os
import pickle
import sys
import unittest.mock
from pathlib import Path

import torch
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.mixtral import MixtralForCausalLM
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.utils.torch_utils import set_default_torch_dtype

import tensord
from support.ranks import report

SERVED, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def configure(model, **arguments):
    common = {"skip_tokenizer_init": True, "enforce_eager": True, "tensor_parallel_size": 2}
    return EngineArgs(str(model), **common, **arguments).create_engine_config()


def load(config):
    # vLLM's workers get the config in this way, and with it the commit.
    config.model_config.revision = pickle.loads(pickle.dumps(config.model_config.revision))
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            init_distributed_environment(2, RANK, f"file://{Path.cwd()}/store", RANK, "gloo")
        ensure_model_parallel_initialized(2, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():  # so that what no loader writes is equal too
            parameter.data.fill_(1)
        loader.load_weights(model, config.model_config)
    return {name: parameter.data for name, parameter in model.named_parameters()}


def compare(name, revision=None, reference=None, **arguments):
    ours = {"load_format": "tensord", "model_loader_extra_config": {"connections": 3}}
    got = load(configure(f"tiny/{name}", revision=revision, **ours, **arguments))
    want = load(configure(SERVED / "tiny" / (reference or name), **arguments))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def refused(config, code, words):
    try:
        load(config)
    except tensord.Error as error:
        assert error.code == code and words in error.message, error
    else:
        raise AssertionError("it loaded")


def withheld(name, parameter):
    refused(configure(f"tiny/{name}", load_format="tensord"), "tensor_not_found", parameter)


def changed():
    config = configure("tiny/changing", load_format="tensord")
    torch.distributed.barrier()
    os.utime(SERVED / "tiny/changing/model.safetensors")
    refused(config, "model_not_found", config.model_config.revision.resolved)


def own_token():
    with unittest.mock.patch.dict(os.environ, TENSORD_TOKEN="another-of-20-letters"):
        refused(configure("tiny/tied", load_format="tensord"), "unauthorized", "TENSORD_TOKEN")


def local_folder():
    config = configure(SERVED / "tiny/llama", load_format="tensord")
    refused(config, "invalid_parameter", "HF_ENDPOINT")


def native(check, *args):
    """Llama is built from transformers' modules unless vLLM's own class is asked for."""
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    check(*args)


# Of a class that is registered only by name, vLLM asks a new process, which takes 10 s.
for known in (MixtralForCausalLM, TransformersForCausalLM):
    ModelRegistry.register_model(known.__name__, known)
call = functools.partial
report(
    {
        "mixtral": call(compare, "mixtral"),  # first, since the first model sets up the groups
        "llama": call(compare, "llama"),
        "tied": call(compare, "tied"),
        "gptq": call(compare, "gptq"),
        "experts": call(compare, "experts", enable_expert_parallel=True),
        "gptq at bf16": call(compare, "gptq", "bf16", "gptq-decoded", dtype="bfloat16"),
        "gguf at bf16-Q8_0": call(compare, "gguf", "bf16-Q8_0", "gguf-decoded", dtype="bfloat16"),
        "lora at merged": call(compare, "lora", "merged", "lora-merged", dtype="float32"),
        "no down_proj": call(withheld, "no-down_proj", "down_proj.weight"),
        "no k_proj": call(withheld, "no-k_proj", "_proj.weight"),
        "no expert": call(withheld, "no-expert", "w13_weight"),
        "changed": changed,
        "own token": own_token,
        "local folder": local_folder,
        "native": call(native, compare, "native"),
        "native, no k_proj": call(native, withheld, "no-k_proj", "qkv_proj.weight"),
    }
)
