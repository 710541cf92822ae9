"""Loading into transformers, torch.distributed.checkpoint and vLLM. See docs/engines.md."""


def register_with_vllm() -> None:
    """vLLM calls this through its entry point, in each of its processes."""
    from . import vllm_loader  # noqa: F401 - importing registers it, and so only once
