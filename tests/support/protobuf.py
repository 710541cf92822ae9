"""ONNX files written field by field, for encodings that the onnx library reads but never writes."""

from collections.abc import Sequence


def varint(value: int) -> bytes:
    value &= 2**64 - 1
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def head(number: int, length: int) -> bytes:
    """What precedes a payload of that length."""
    return varint(number << 3 | 2) + varint(length)


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    payload = value.encode() if isinstance(value, str) else value
    return head(number, len(payload)) + payload


def fixed(number: int, value: bytes) -> bytes:
    """One float or double, unpacked."""
    return varint(number << 3 | {4: 5, 8: 1}[len(value)]) + value


def tensor(name: str, data_type: int, dims: Sequence[int], data: bytes = b"") -> bytes:
    """`data` is the fields that hold or locate the numbers."""
    return b"".join(field(1, dim) for dim in dims) + field(2, data_type) + field(8, name) + data


def external(**entries: object) -> bytes:
    pairs = (field(13, field(1, key) + field(2, str(value))) for key, value in entries.items())
    return b"".join(pairs) + field(14, 1)


def node(op_type: str, output: str, attribute: str, value: bytes) -> bytes:
    """A graph's field. `value` is the fields of its one attribute."""
    return field(1, field(2, output) + field(4, op_type) + field(5, field(1, attribute) + value))


def model(graph: bytes) -> bytes:
    return field(1, 10) + field(7, graph) + field(8, field(2, 21))


def model_of(*tensors: bytes) -> bytes:
    return model(b"".join(field(5, each) for each in tensors))
