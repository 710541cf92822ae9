"""vLLM's --load-format tensord. vLLM has read the config through the daemon's /hf routes."""

import copy
import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import huggingface_hub
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..errors import Error, bad_response
from ..remote import RemoteModel
from ..source import Source, model_path
from ..transport import DEFAULT_TIMEOUT, Server
from .copy_queue import CopyQueue
from .described import DescribedModel
from .lazy import LazyTensor, Origin, Reader
from .ranks import check_one_revision, pin_of
from .vllm_filled import unfilled

OPTIONS = {"connections", "decode", "timeout", "verify"}
USAGE = "set HF_ENDPOINT=http://host:8470/hf, and give the name of a repo there as the model"


def _open(repo: str, commit: str, options: dict[str, Any]) -> RemoteModel:
    """The model behind a repo's weights, in the form that they have at that commit."""
    root, found, rest = huggingface_hub.constants.ENDPOINT.rstrip("/").rpartition("/hf")
    if not found or rest:
        raise Error("invalid_parameter", f"HF_ENDPOINT does not lead to tensord; {USAGE}")
    timeout = options.get("timeout", DEFAULT_TIMEOUT)
    with Server(root, options["token"], options.get("verify", True), timeout) as server:
        info = server.json(f"/hf/api/models/{quote(repo)}/revision/{quote(commit, safe='')}")
    match info:
        case {"tensord": {"model": {"id": str(name), "revision": str(revision)}} as source}:
            url = root + model_path(name)
        case {"tensord": {"model": None}}:
            raise Error(
                "model_not_found", f"{repo!r} has no main weights, such as model.safetensors"
            )
        case _:
            raise bad_response(f"the answer about {repo!r} does not name its model")
    if not source.get("converted"):
        return RemoteModel(url, revision=revision, **options)
    lora = {source["lora"]["id"]: source["lora"]["revision"]} if source.get("lora") else {}
    form = {"names": "transformers", "lora": list(lora), "dtype": source.get("dtype")}
    remote = DescribedModel(url, revision=revision, **form, **options)
    check_one_revision([lora, pin_of(remote.source)])
    return remote


class TensordLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        extra = load_config.model_loader_extra_config
        self._options = {key: extra[key] for key in OPTIONS & extra.keys()}
        load_config = copy.copy(load_config)
        load_config.model_loader_extra_config = {k: extra[k] for k in extra.keys() - OPTIONS}
        super().__init__(load_config)
        self.enable_weights_track = extra.get("enable_weights_track", True)
        self._queue = CopyQueue([])
        self._sources: list[Source] = []

    def download_model(self, model_config: Any) -> None:
        pass

    def get_all_weights(self, model_config: Any, model: Any) -> Any:
        # vLLM resolves the revision before it reads the config, and hands that to every rank.
        if not hasattr(model_config.revision, "resolved"):
            raise Error("invalid_parameter", f"vLLM has not found the model on a daemon; {USAGE}")
        # The Hub's client has sent its token to the same daemon.
        given = model_config.hf_token if isinstance(model_config.hf_token, str) else None
        token = os.environ.get("TENSORD_TOKEN") or given or huggingface_hub.get_token()
        self._options["token"] = token
        return super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, LazyTensor]]:
        if source.subfolder or source.allow_patterns_overrides:
            raise Error(
                "unsupported_architecture",
                "this model reads other files than its repo's main weights; leave out "
                "--load-format, which downloads them",
            )
        commit = getattr(source.revision, "resolved", source.revision or "main")
        # It stays open for as long as its tensors live, since vLLM may put off reading some.
        remote = _open(source.model_or_path, commit, self._options)
        self._sources.append(remote.source)
        reader = Reader(remote.fetcher)
        for name, spec in remote.specs.items():
            yield source.prefix + name, LazyTensor(Origin(reader, spec))
        self._queue.drain()
        remote.source.verify()

    def load_weights(self, model: Any, model_config: Any) -> None:
        self.counter_before_loading_weights = time.perf_counter()
        self._queue, self._sources = CopyQueue(list(model.parameters())), []
        # Quantizing as a layer loads may run kernels that the queue would not see.
        self._queue.defers = not any(parameter.is_meta for parameter in model.parameters())
        with self._queue:
            super().load_weights(model, model_config)
        for source in self._sources:  # a model may gather all names before it copies any
            source.verify()
        self._queue, self._sources = CopyQueue([]), []  # vLLM keeps its loader; the sockets can go

    def track_weights_loading(self, model: Any, loaded_weights: Any, quantized: bool) -> None:
        if names := list(unfilled(model, loaded_weights or set(), self._queue)):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise Error(
                "tensor_not_found",
                f"the checkpoint does not fill {', '.join(names[:3])}{more}; if it need not, pass "
                """--model-loader-extra-config '{"enable_weights_track": false}'""",
            )


register_model_loader("tensord")(TensordLoader)
