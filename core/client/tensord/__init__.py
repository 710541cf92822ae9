"""Loads models from a tensord daemon. torch and the engines are imported only when asked for."""

from .errors import Error
from .remote import RemoteModel, RemoteTensor, load, safe_open

__all__ = ["Error", "RemoteModel", "RemoteTensor", "load", "safe_open"]
