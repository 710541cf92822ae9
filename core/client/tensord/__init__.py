"""Loads models from a tensord daemon. torch and the engines are imported only when asked for."""

import importlib
from typing import TYPE_CHECKING

from .errors import Error
from .remote import RemoteModel, RemoteTensor, load, safe_open

# `import *` must work without torch, so this leaves out the engines.
__all__ = ["Error", "RemoteModel", "RemoteTensor", "load", "safe_open"]

if TYPE_CHECKING:
    from .engines.pretrained import from_pretrained as from_pretrained
    from .engines.storage_reader import StorageReader as StorageReader
else:

    def __getattr__(name):
        module = {"from_pretrained": "pretrained", "StorageReader": "storage_reader"}.get(name)
        if not module:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f".engines.{module}", __name__), name)
        except ImportError as error:
            needs = "torch and transformers 5" if module == "pretrained" else "torch"
            raise Error("invalid_parameter", f"{name} needs {needs}: {error}") from error
