"""An open model, and its tensors, which are fetched when they are indexed."""

import difflib
import itertools
from collections.abc import Iterable
from typing import Any

from . import memory
from .boxes import parse_index, shape_of
from .decoder import Decode
from .errors import Error
from .fetcher import Fetcher
from .progress import Progress
from .source import Loras, Source, dtype_parameter, split_url
from .specs import Spec
from .transport import DEFAULT_TIMEOUT, Server, Verify


class RemoteTensor:
    """Behaves as a slice of safetensors does. Any thread may index it."""

    def __init__(self, fetcher: Fetcher, spec: Spec, allocate: memory.Allocate) -> None:
        self.fetcher, self.spec, self.allocate = fetcher, spec, allocate

    def __repr__(self) -> str:
        return f"<remote tensor {self.spec.name!r}, {self.spec.dtype} {list(self.spec.shape)}>"

    def get_shape(self) -> list[int]:
        return list(self.spec.shape)

    def get_dtype(self) -> str:
        return self.spec.dtype

    def __getitem__(self, index: Any) -> memory.Array:
        axes, rest = parse_index(index, self.spec.shape)
        boxes = list(itertools.product(*axes))
        group = self.fetcher.group()
        if len(boxes) == 1:
            fetched = self.allocate(self.spec, shape_of(boxes[0]))
            group.add(self.spec, fetched, boxes[0])
        else:  # with the listed axis first, each position has a contiguous place
            listed = next(axis for axis, ranges in enumerate(axes) if len(ranges) != 1)
            shape = [1 if axis == listed else len(ranges[0]) for axis, ranges in enumerate(axes)]
            stacked = self.allocate(self.spec, [len(boxes), *shape])
            for place, box in zip(stacked, boxes, strict=True):
                group.add(self.spec, place, box)
            fetched = stacked.swapaxes(0, listed + 1)[0]
        group.wait()
        return fetched if all(item in (slice(None), ...) for item in rest) else fetched[rest]


class RemoteModel:
    """One revision of a model, with the methods of `safetensors.safe_open`.

    docs/client.md describes the arguments.
    """

    def __init__(
        self,
        url: str,
        framework: str = "pt",
        device: Any = "cpu",
        *,
        dtype: object = None,
        match: str | None = None,
        names: str | None = None,
        lora: Loras | None = None,
        strip_prefix: str | None = None,
        revision: str | None = None,
        decode: Decode = "auto",
        connections: int | None = None,
        token: str | None = None,
        verify: Verify = True,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if decode not in ("auto", "server", "client"):
            raise Error(
                "invalid_parameter", f"decode is 'auto', 'server' or 'client', not {decode!r}"
            )
        self.allocate = memory.allocator(framework, device)
        root, name = split_url(url)
        server = Server(root, token, verify, timeout)
        try:
            self.source = Source(
                server, name, revision=revision, names=names, lora=lora, strip_prefix=strip_prefix
            )
            self.specs = {s.name: s for s in self._list(dtype_parameter(dtype), match)}
            self.fetcher = Fetcher(self.source, connections, decode)
        except BaseException:
            server.close()
            raise

    def _list(self, dtype: str | None, match: str | None) -> list[Spec]:
        return self.source.specs(dtype, match)

    def __enter__(self) -> "RemoteModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.fetcher.close()

    @property
    def revision(self) -> str:
        return self.source.revision

    def keys(self) -> list[str]:
        return sorted(self.specs)

    def offset_keys(self) -> list[str]:
        return list(self.specs)

    def metadata(self) -> dict[str, str] | None:
        return self.source.metadata() or None

    def _spec(self, name: str) -> Spec:
        if name in self.specs:
            return self.specs[name]
        near = difflib.get_close_matches(name, itertools.islice(self.specs, 2000), 1, cutoff=0.85)
        hint = f"did you mean {near[0]!r}?" if near else "keys() lists them"
        raise Error("tensor_not_found", f"{self.source.id!r} has no tensor {name!r}; {hint}")

    def get_slice(self, name: str) -> RemoteTensor:
        return RemoteTensor(self.fetcher, self._spec(name), self.allocate)

    def get_tensor(self, name: str) -> memory.Array:
        return self.get_slice(name)[...]

    def get_tensors(
        self, names: Iterable[str] | None = None, *, progress: bool | None = False
    ) -> dict[str, memory.Array]:
        """These or all of them, over all connections."""
        specs = [self._spec(name) for name in (self.specs if names is None else names)]
        with Progress(self.source.id, sum(spec.nbytes for spec in specs), progress) as bar:
            tensors = {spec.name: self.allocate(spec, spec.shape) for spec in specs}
            group = self.fetcher.group(bar.advance)
            for spec in specs:
                group.add(spec, tensors[spec.name])
            group.wait()
        self.source.verify()
        return tensors


safe_open = RemoteModel


def load(
    url: str,
    framework: str = "pt",
    device: Any = "cpu",
    *,
    dtype: object = None,
    match: str | None = None,
    names: str | None = None,
    lora: Loras | None = None,
    strip_prefix: str | None = None,
    revision: str | None = None,
    decode: Decode = "auto",
    connections: int | None = None,
    token: str | None = None,
    verify: Verify = True,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> dict[str, memory.Array]:
    """A model's tensors by name, all of one revision. docs/client.md describes the arguments."""
    with RemoteModel(
        url,
        framework,
        device,
        dtype=dtype,
        match=match,
        names=names,
        lora=lora,
        strip_prefix=strip_prefix,
        revision=revision,
        decode=decode,
        connections=connections,
        token=token,
        verify=verify,
        timeout=timeout,
    ) as model:
        return dict(sorted(model.get_tensors(progress=progress).items()))
