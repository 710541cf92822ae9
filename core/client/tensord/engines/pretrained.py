"""from_pretrained: transformers builds the model as it does from disk, out of lazy tensors."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import transformers
from transformers import core_model_loading

from .. import memory
from ..decoder import Decode
from ..errors import Error
from ..source import Loras, dtype_parameter
from ..transport import DEFAULT_TIMEOUT, Verify
from .classes import find_class
from .described import CONFIG, GENERATION_CONFIG, DescribedModel
from .lazy import GROUP_READS, LazyTensor, Origin, Reader
from .ranks import check_one_revision, pin_of

FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}


class _Weight(LazyTensor):
    """transformers slices each weight, and then says with `to` where it goes and in which type."""

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        like = torch.empty(0, dtype=self.dtype, device="cpu").to(*args, **kwargs)
        spec = self.origin.spec
        if like.dtype not in FLOAT_NAMES:
            return self.fetch().to(like)
        wanted = replace(spec, dtype=FLOAT_NAMES[like.dtype], is_converted=True)
        # Computed values are rounded only once, and narrowed ones travel as half the bytes.
        if spec.is_converted or (spec.dtype == "F32" and like.itemsize == 2):
            spec = wanted
        target = memory.allocator("pt", like.device)(wanted, self.shape)
        return target if self.copy_to(target, spec) else target.copy_(self)


def _write_configs(remote: DescribedModel, folder: Path, with_code: bool) -> None:
    """transformers reads these only from files."""
    for name, text in remote.configs.items():
        (folder / name).write_text(text, "utf-8")
    for file in remote.source.summary.get("files", []) if with_code else []:
        name = file["path"]
        if name.endswith(".py") and name.removesuffix(".py").isidentifier():
            with remote.source.open(f"files/{quote(name)}", in_form=False) as stream:
                (folder / name).write_bytes(stream.read(stream.length))
    remote.source.verify_unchecked()


def _check_auto_dtype(remote: DescribedModel) -> None:
    """transformers would take the type of the first float in its first file, which may be any."""
    config = json.loads(remote.configs[CONFIG])
    found = {spec.dtype for spec in remote.specs.values()} & FLOATS.keys()
    if len(found) > 1 and not (config.get("dtype") or config.get("torch_dtype")):
        listed = " and ".join(sorted(found))
        raise Error("dtype_required", f"its config names no type, and it has {listed}; pass dtype=")


@contextlib.contextmanager
def _loading(progress: bool | None) -> Iterator[None]:
    """transformers has at most four threads ask for weights, which would leave the link idle. More
    cost no memory: each receives into what becomes the parameter."""
    workers = getattr(core_model_loading, "GLOBAL_WORKERS", None)
    is_shown = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, core_model_loading, "GLOBAL_WORKERS", workers)
        core_model_loading.GLOBAL_WORKERS = 4 * GROUP_READS
        if not is_shown:
            set_hook = transformers.logging.set_tqdm_hook
            stack.callback(set_hook, set_hook(lambda bar, a, k: bar(*a, **k | {"disable": True})))
        yield


@contextlib.contextmanager
def _explaining(model_class: type) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "above report" not in str(error):  # transformers has no class for these
            raise
        raise Error(
            "expectation_failed",
            f"the model's tensors do not fit {model_class.__name__}; transformers has logged "
            "which. Check its config.json, and model_class=",
        ) from error


def _check_filled(model: Any, report: dict[str, Any], name: str) -> None:
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise Error(
            "tensor_not_found",
            f"{name!r} has nothing for {', '.join(missing[:3])}{more} of {type(model).__name__}; "
            "check model_class= and strip_prefix=, or pass strict=False to initialise them anew",
        )


def _check_ranks(remote: DescribedModel) -> None:
    pins: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(pins, pin_of(remote.source))
    check_one_revision(pins)


def _generation_config(folder: Path) -> Any:
    if (folder / GENERATION_CONFIG).exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_pretrained(folder, CONFIG, _from_model_config=True)


def from_pretrained(
    url: str,
    *,
    model_class: type | None = None,
    dtype: object = None,
    strict: bool = True,
    lora: Loras | None = None,
    strip_prefix: str | None = None,
    revision: str | None = None,
    decode: Decode = "auto",
    connections: int | None = None,
    token: str | None = None,
    verify: Verify = True,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
    **kwargs: Any,
) -> Any:
    """A transformers model, with no weights on disk. docs/engines.md describes the arguments."""
    dtype = dtype or kwargs.pop("torch_dtype", None) or "auto"
    if isinstance(dtype, str):
        dtype = FLOATS.get(str(dtype_parameter(dtype)).upper(), dtype)
    trusts_code = bool(kwargs.get("trust_remote_code"))
    wants_report = kwargs.pop("output_loading_info", False)
    remote = DescribedModel(
        url,
        names="transformers",
        lora=lora,
        strip_prefix=strip_prefix,
        revision=revision,
        decode=decode,
        connections=connections,
        token=token,
        verify=verify,
        timeout=timeout,
    )
    with remote, tempfile.TemporaryDirectory(prefix="tensord_") as scratch:
        # transformers names the module of remote code after this folder.
        folder = Path(scratch, "tensord_model")
        folder.mkdir()
        _write_configs(remote, folder, trusts_code)
        config = kwargs.pop("config", None)
        if dtype == "auto" and config is None:
            _check_auto_dtype(remote)
        found = find_class(folder, model_class, config, trusts_code)
        reader = Reader(remote.fetcher)
        with _loading(progress), _explaining(found):
            model, report = found.from_pretrained(
                None,
                config=config or str(folder),
                state_dict={name: _Weight(Origin(reader, s)) for name, s in remote.specs.items()},
                dtype=dtype,
                output_loading_info=True,
                **kwargs,
            )
        is_split = any(kwargs.get(key) for key in ("distributed_config", "tp_plan", "tp_size"))
        if is_split and torch.distributed.is_initialized():
            _check_ranks(remote)
        remote.source.verify()
        if strict:
            _check_filled(model, report, remote.source.id)
        if model.can_generate() and kwargs.get("generation_config") is None:
            model.generation_config = _generation_config(folder)
    model.name_or_path = model.config.name_or_path = url
    return (model, report) if wants_report else model
