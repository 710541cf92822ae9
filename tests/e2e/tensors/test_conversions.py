"""Plain types through the daemon, on each instruction set, against NumPy and exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from support.files import Raw, write_safetensors
from support.isas import ISAS, daemon_on
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted

FLOATS = ("f32", "f16", "bf16", "f64")
SMALL_FLOATS = {
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
TYPES = NUMPY_TYPES | SMALL_FLOATS
WIDE = ("U32", "I32", "U64", "I64", "F64")  # not exact in f32, so ml_dtypes is no oracle for bf16

each_isa = pytest.mark.parametrize("isa", ISAS)


def write_arrays(directory, arrays):
    """Each tensor is named for its type."""
    tensors = {dtype: Raw(dtype, a.shape, a.tobytes()) for dtype, a in arrays.items()}
    return write_safetensors(directory / "m.safetensors", tensors)


def sample(dtype):
    """Every code of a narrow type; random bits and ordinary numbers of a wide one."""
    kind, random = np.dtype(TYPES[dtype]), np.random.default_rng(0)
    if dtype == "BOOL":
        return random.integers(0, 2, 100).astype(bool)
    if kind.itemsize <= 2:
        return np.arange(256**kind.itemsize, dtype=f"u{kind.itemsize}").view(kind)
    bits = np.frombuffer(random.bytes(50_001 * kind.itemsize), kind)
    if kind.kind == "f":
        ordinary = random.standard_normal(50_000) * 2.0 ** random.integers(-30, 20, 50_000)
        return np.concatenate([bits, np.array([*ordinary, 0, -0.0, np.inf, -np.inf], kind)])
    shifts = random.integers(0, 8 * kind.itemsize, bits.size).astype(kind)
    return np.concatenate(
        [bits >> shifts, np.array([np.iinfo(kind).min, np.iinfo(kind).max], kind)]
    )


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    arrays = {dtype: sample(dtype) for dtype in TYPES}
    return write_arrays(tmp_path_factory.mktemp("samples"), arrays), arrays


@each_isa
def test_every_plain_type_converts_as_numpy_does(serve, isa, samples):
    path, arrays = samples
    daemon = daemon_on(serve, isa, path)
    for dtype, array in arrays.items():
        values = array.astype(np.float32) if dtype in SMALL_FLOATS else array
        is_integer = array.dtype.kind in "biu" and dtype != "U64"
        for to in [*FLOATS, *["i64"] * is_integer]:
            if to.upper() != dtype and not (to == "bf16" and dtype in WIDE):
                got = daemon.tensor("m", dtype, dtype=to).ok()
                assert_same_bytes(got, converted(values, to), f"{dtype} to {to}")


def rounded_once(number, to):
    """The nearest value of the type, ties to even, by exact arithmetic. It is exact in a float."""
    info = ml_dtypes.finfo(NUMPY_TYPES[to.upper()])
    size = abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    spacing = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    nearest = round(size / spacing) * spacing
    return math.copysign(math.inf if nearest > float(info.max) else nearest, number)


def near_ties(dtype):
    """Midpoints between values of f16, bf16 and f32, and their closest neighbours in `dtype`.

    A first rounding to a type in between would move a neighbour onto the midpoint.
    """
    numbers = []
    exponents = [*range(-152, -118), *range(-28, 18), 127, 128] if dtype == "F64" else range(64)
    for exponent in exponents:
        # A one alone is the midpoint between zero and the least subnormal, at the right exponent.
        mantissas = [1, 3, 5, 7]
        for bits in (8, 11, 24):
            mantissas += [2**bits + 1, 2**bits + 3, 2 ** (bits + 1) - 1]
        for mantissa in mantissas:
            tie = math.ldexp(mantissa, exponent + 1 - mantissa.bit_length())
            if dtype == "F64":
                numbers += [math.nextafter(tie, 0), tie, math.nextafter(tie, math.inf)]
            else:
                numbers += [int(tie) - 1, int(tie), int(tie) + 1]
    numbers += [-number for number in numbers]
    if dtype != "F64":
        limits = np.iinfo(TYPES[dtype])
        numbers = [n for n in numbers if limits.min <= n <= limits.max]
    return np.array(numbers, TYPES[dtype])


@pytest.fixture(scope="module")
def ties(tmp_path_factory):
    arrays = {}
    for dtype in WIDE:
        others = sample(dtype)[::-100]
        arrays[dtype] = np.concatenate([near_ties(dtype), others[np.isfinite(others)]])
    expected = {
        (dtype, to): converted(np.array([rounded_once(n, to) for n in array.tolist()]), to)
        for dtype, array in arrays.items()
        for to in ("f32", "f16", "bf16")
    }
    return write_arrays(tmp_path_factory.mktemp("ties"), arrays), expected


@each_isa
def test_wide_types_are_rounded_only_once(serve, isa, ties):
    path, expected = ties
    daemon = daemon_on(serve, isa, path)
    for (dtype, to), want in expected.items():
        assert_same_bytes(daemon.tensor("m", dtype, dtype=to).ok(), want, f"{dtype} to {to}")


@each_isa
def test_the_documented_edge_cases(serve, isa, tmp_path):
    cases = [
        ("F64", 1 + 2**-11 + 2**-30, "f16", 0x3C01),
        ("F64", 1 + 2**-8 + 2**-30, "bf16", 0x3F81),
        ("I32", 2**24 + 2**16 + 1, "bf16", 0x4B81),
        ("I64", 2**60 + 2**36 + 1, "f32", 0x5D800001),
        ("F32", 2**-24, "f16", 0x0001),
        ("F32", -(2**-133), "bf16", 0x8001),
        ("F64", 2**-149, "f32", 0x00000001),
        ("F8_E8M0", 2**-127, "bf16", 0x0040),
        ("F32", 65519, "f16", 0x7BFF),
        ("F32", 65520, "f16", 0x7C00),
        ("BF16", -65536, "f16", 0xFC00),
        ("F32", -math.nan, "bf16", 0x7FC0),
    ]
    count = 64  # enough to reach the vector code
    tensors = {
        str(i): Raw(dtype, [count], np.full(count, value, TYPES[dtype]).tobytes())
        for i, (dtype, value, _, _) in enumerate(cases)
    }
    daemon = daemon_on(serve, isa, write_safetensors(tmp_path / "m.safetensors", tensors))
    for i, (_, _, to, bits) in enumerate(cases):
        want = bits.to_bytes(4 if to == "f32" else 2, "little") * count
        assert daemon.tensor("m", str(i), dtype=to).ok() == want, cases[i]


def test_the_best_instruction_set_is_the_default(serve, samples):
    assert serve(samples[0]).get("/info").json()["isa"] == ISAS[-1]


def test_asking_for_the_stored_type_keeps_even_the_bits_of_nans(serve, samples):
    path, arrays = samples
    daemon = serve(path)
    for dtype in ("F16", "BF16", "F32", "F64"):
        stored = arrays[dtype].tobytes()
        assert stored != converted(arrays[dtype], dtype)
        assert_same_bytes(daemon.tensor("m", dtype, dtype=dtype).ok(), stored, dtype)


def test_conversions_that_could_lose_integers_are_refused(serve, samples):
    daemon = serve(samples[0])
    for dtype in ("U64", "F16", "BF16", "F32", "F64", *SMALL_FLOATS):
        message = daemon.tensor("m", dtype, dtype="i64").error(422, "unsupported_conversion")
        assert f"{dtype} to I64" in message


def test_any_byte_but_zero_is_true(serve, tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"b": Raw("BOOL", [3], b"\0\2\xff")})
    assert serve(path).tensor("m", "b", dtype="i64").ok() == converted(np.array([0, 1, 1]), "i64")


def test_types_without_a_defined_value_are_served_only_as_stored(serve, tmp_path):
    data = bytes(range(24))
    shapes = {"F6_E2M3": [32], "F6_E3M2": [32], "C64": [3]}
    tensors = {dtype: Raw(dtype, shape, data) for dtype, shape in shapes.items()}
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors))
    for dtype in shapes:
        assert daemon.tensor("m", dtype).ok() == data
        assert dtype in daemon.tensor("m", dtype, dtype="f32").error(422, "unsupported_dtype")


def test_f4_converts_from_the_middle_of_a_byte(serve, tmp_path):
    codes = np.random.default_rng(0).permutation(np.arange(6 * 37, dtype=np.uint8) % 16)
    stored = (codes[::2] | codes[1::2] << 4).tobytes()
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32).reshape(6, 37)
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", {"w": Raw("F4", (6, 37), stored)}))
    parts = {":": values, "1:2": values[1:2], "3:,1:4": values[3:, 1:4], ":,36:": values[:, 36:]}
    for text, part in parts.items():
        for to in FLOATS:
            got = daemon.tensor("m", "w", dtype=to, slice=text).ok()
            assert_same_bytes(got, converted(part, to), f"{text} to {to}")
    answer = daemon.tensor("m", "w", {"Range": "bytes=5-14"}, dtype="f32")
    assert (answer.status, answer.body) == (206, converted(values, "f32")[5:15])
    daemon.tensor("m", "w", slice="1:2").error(422, "dtype_required")


def test_fp8_with_a_sibling_scale_is_never_a_bare_cast(serve, tmp_path):
    codes = np.arange(16, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    tensors = {
        "a.weight": Raw("F8_E4M3", (4, 4), codes.tobytes()),
        "a.weight_scale": Raw("F32", (), np.float32(3).tobytes()),
    }
    daemon = serve(write_safetensors(tmp_path / "m.safetensors", tensors))
    answer = daemon.tensor("m", "a.weight", dtype="f32")
    assert answer.ok() == (codes.astype(np.float32) * 3).tobytes()
