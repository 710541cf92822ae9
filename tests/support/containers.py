"""Reads what tensord writes with outside libraries, and checks the layout on the way."""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import cbor2
import safetensors
from numpy.typing import NDArray

from support.files import Raw
from support.numbers import NUMPY_TYPES, assert_same_bytes


class Contents(NamedTuple):
    tensors: dict[str, Raw]
    metadata: dict[str, str]
    param_ids: dict[str, int]


def raw(array: NDArray[Any]) -> Raw:
    dtype = next(name for name, type_ in NUMPY_TYPES.items() if array.dtype == type_)
    return Raw(dtype, array.shape, array.tobytes())


def raws(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Raw]:
    return {name: raw(array) for name, array in arrays.items()}


def read_safetensors(body: bytes) -> Contents:
    """The library refuses gaps, trailing bytes, and metadata that is not strings."""
    tensors = {
        name: Raw(t["dtype"], tuple(t["shape"]), bytes(t["data"]))
        for name, t in safetensors.deserialize(body)
    }
    start = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(body[8:start])
    assert start % 8 == 0
    for name, t in tensors.items():
        width = max(t.size // max(math.prod(t.shape), 1), 1)
        assert header[name]["data_offsets"][0] % width == 0, f"{name} is misaligned"
    return Contents(tensors, header.get("__metadata__", {}), {})


def read_burnpack(body: bytes) -> Contents:
    magic, version, length = struct.unpack_from("<4sHI", body)
    assert (magic, version) == (b"NRUB", 1)
    index = cbor2.loads(body[10 : 10 + length])
    assert cbor2.dumps(index) == body[10 : 10 + length]  # definite lengths, shortest integers
    assert list(index["tensors"]) == sorted(index["tensors"], key=str.encode)
    contents = Contents({}, index.get("metadata", {}), {})
    assert all(isinstance(value, str) for value in contents.metadata.values())

    data, end = body[math.ceil((10 + length) / 256) * 256 :], 0
    for name, t in index["tensors"].items():
        first, last = t["data_offsets"]
        assert first % 256 == 0 and first >= end
        end = last
        dtype = "BOOL" if t["dtype"] == {"Bool": "Native"} else t["dtype"]
        contents.tensors[name] = Raw(dtype, tuple(t["shape"]), data[first:last])
        if "param_id" in t:
            contents.param_ids[name] = t["param_id"]
    assert len(data) == end
    return contents


READERS = {"safetensors": read_safetensors, "bpk": read_burnpack}


def assert_same_tensors(got: Mapping[str, Raw], want: Mapping[str, Raw]) -> None:
    assert sorted(got) == sorted(want)
    for name, (dtype, shape, data) in got.items():
        assert (dtype, shape) == (want[name].dtype, tuple(want[name].shape)), name
        expected = want[name].data
        assert isinstance(data, bytes) and isinstance(expected, bytes)
        assert_same_bytes(data, expected, name)
