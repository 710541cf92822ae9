"""Whether a load has filled a vLLM model. vLLM's own check passes over its linear layers and
experts, and takes a fused parameter to be loaded once any part of it is."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.parameter import PerTensorScaleParameter

from .copy_queue import CopyQueue

# Quantization methods make these themselves if the checkpoint has none.
OPTIONAL = ["input_scale_ub", "*g_idx*"]


def _is_padded(experts: Any) -> bool:
    config = getattr(experts, "moe_config", None)
    sizes = ["hidden_dim", "intermediate_size_per_partition"]
    return any(getattr(config, n, None) != getattr(config, f"{n}_unpadded", None) for n in sizes)


def _is_filled(module: Any, parameter: Any, is_reported: bool, queue: CopyQueue) -> bool:
    written = queue.bytes_written(parameter)
    if not written:  # the model may have replaced it, or know that it needs nothing
        return written is None or is_reported
    if isinstance(parameter, PerTensorScaleParameter):  # one scale may stand for all fused parts
        return True
    if _is_padded(module):
        return len({queue.bytes_written(expert) for expert in parameter.detach()}) == 1
    return bool(written >= parameter.nbytes)


def unfilled(model: Any, reported: set[str], queue: CopyQueue) -> Iterator[str]:
    """The parameters' names. `reported` are those that the model says that it has loaded."""
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        method = getattr(module, "quant_method", None)
        is_optional = isinstance(method, BaseKVCacheMethod) or any(
            fnmatch(leaf, glob) for glob in OPTIONAL
        )
        # A layer that is quantized as it loads gets its parameters only afterwards.
        if is_optional or getattr(method, "uses_meta_device", False) or not parameter.numel():
            continue
        if not _is_filled(module, parameter, name in reported, queue):
            yield name
