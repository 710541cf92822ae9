"""One revision of one model, in one form. Every request that it makes names that revision."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

from .errors import Error, bad_response
from .specs import DTYPES, Spec, parse_spec, read_header
from .transport import Query, Server, Stream

# Each adapter's id, with its scale if that is not 1.
Loras = str | Sequence[str | tuple[str, float]] | Mapping[str, float]


def split_url(url: str) -> tuple[str, str]:
    """The daemon's root and the model's id, which is empty if the URL names none."""
    if "?" in url or "#" in url:
        raise Error(
            "invalid_parameter",
            "a URL takes no query here; pass parameters as arguments, and write ? and # in an id "
            "as %3F and %23",
        )
    scheme, slashes, rest = url.rpartition("://")
    root, _, name = f"{rest}/".partition("/models/")
    return f"{scheme or 'http'}{slashes or '://'}{root}", unquote(name.rstrip("/"))


def model_path(name: str) -> str:
    return "/models/" + quote(name, safe="")


def dtype_parameter(dtype: object) -> str | None:
    """The daemon's name for "bf16", "bfloat16", torch.bfloat16, numpy.float16 and the like."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    return next((ours.lower() for ours, (_, theirs) in DTYPES.items() if theirs == name), name)


def _summary(server: Server, name: str, revision: str | None = None) -> dict[str, Any]:
    summary = server.json(model_path(name), {"revision": revision})
    match summary:
        case {"error": {"code": str(code), "message": str(message)}}:
            raise Error(code, f"model {name!r}: {message}")
        case {"id": str(), "revision": str()} if revision in (None, summary["revision"]):
            return dict(summary)
    raise bad_response(f"the answer about {name!r} is not the summary of the model asked for")


def _lasting_name(summary: Mapping[str, Any]) -> str:
    """In a cache, an id without a commit passes to the next version that is published."""
    return str(summary.get("pinned_id", summary["id"]))


def _adapters(server: Server, lora: Loras | None) -> list[tuple[str, float]]:
    listed = (
        [lora] if isinstance(lora, str) else lora.items() if isinstance(lora, Mapping) else lora
    )
    adapters = []
    for item in listed or []:
        name, scale = (item, 1.0) if isinstance(item, str) else item
        if "://" in name:
            root, name = split_url(name)
            if root != server.url:
                raise Error("invalid_parameter", "an adapter must be on the daemon of its base")
        adapters.append((name, scale))
    return adapters


class Source:
    def __init__(
        self,
        server: Server,
        name: str,
        *,
        revision: str | None = None,
        names: str | None = None,
        lora: Loras | None = None,
        strip_prefix: str | None = None,
    ) -> None:
        if not name:
            raise Error("invalid_parameter", "name a model by its URL: http://HOST:PORT/models/ID")
        self.server = server
        self._verified_streams = 0
        self.summary = _summary(server, name, revision)
        self.id: str = self.summary["id"]
        self.revision: str = self.summary["revision"]
        self._path = model_path(_lasting_name(self.summary))
        adapters = _adapters(server, lora)
        self.asked_names = [name, *(name for name, _ in adapters)]
        self.adapters = [(_summary(server, name), scale) for name, scale in adapters]
        self._form = {
            "strip_prefix": strip_prefix,
            "names": names,
            "lora": [_lasting_name(adapter) for adapter, _ in self.adapters],
            "lora_scale": [scale for _, scale in self.adapters],
            "lora_revision": [adapter["revision"] for adapter, _ in self.adapters],
        }

    def _query(self, query: Query | None, in_form: bool) -> Query:
        return {"revision": self.revision, **(self._form if in_form else {}), **(query or {})}

    def json(
        self, route: str, query: Query | None = None, *, in_form: bool = True, is_slow: bool = False
    ) -> Any:
        """`route` follows the model's path. `in_form` is for the routes that take a form."""
        path = f"{self._path}/{route}"
        return self.server.json(path, self._query(query, in_form), is_slow=is_slow)

    def open(
        self,
        route: str,
        query: Query | None = None,
        *,
        in_form: bool = True,
        body: bytes | None = None,
        span: tuple[int, int | None] = (0, None),
        etag: str | None = None,
        checks_afterwards: bool = False,
    ) -> Stream:
        """With `checks_afterwards`, call `verify_unchecked` between reading and using the bytes."""
        path, query = f"{self._path}/{route}", self._query(query, in_form)
        stream = self.server.open(
            path, query, body=body, span=span, etag=etag, checks_afterwards=checks_afterwards
        )
        if stream.headers["X-Model-Revision"] != self.revision:
            with stream:
                raise bad_response("an answer is from another revision than was asked for")
        return stream

    def specs(self, dtype: str | None = None, match: str | None = None) -> list[Spec]:
        """The tensors that `export` would send, in the order of their bytes on the daemon."""
        if dtype:
            with self.open("export", {"dtype": dtype, "match": match}) as stream:
                exported = read_header(stream)
            asked = dtype.replace("compute", "f16,bf16,f32,f64").upper().split(",")
            return [replace(spec, is_converted=spec.dtype in asked) for spec in exported]
        # Unlike an export, the list can describe a model of which only some tensors can be read.
        match self.json("tensors", {"match": match}):
            case {"tensors": list(infos)} if all(isinstance(info, dict) for info in infos):
                if match and not infos:
                    raise Error("tensor_not_found", f"no tensor of {self.id!r} matches {match!r}")
                infos.sort(key=lambda info: (str(info.get("file")), f"{info.get('offset')!s:>20}"))
                return [parse_spec(info.get("name"), info) for info in infos]
        raise bad_response("the answer is not a list of tensors")

    def metadata(self) -> dict[str, str]:
        """As an export holds it: each value is a string, or else its JSON text."""
        match self.json("metadata", in_form=False):
            case {"raw": dict(raw)}:
                return {k: v if isinstance(v, str) else json.dumps(v) for k, v in raw.items()}
        raise bad_response("the answer is not a model's metadata")

    def verify(self) -> None:
        """Fails if the model has changed, which a daemon cannot tell while it uses sendfile."""
        for pinned in [self.summary, *(adapter for adapter, _ in self.adapters)]:
            _summary(self.server, _lasting_name(pinned), pinned["revision"])

    def verify_unchecked(self) -> None:
        """The same, but only if a stream that has ended since the last time needs it."""
        ended = self.server.unchecked_streams
        if ended > self._verified_streams:
            self.verify()
            self._verified_streams = ended
