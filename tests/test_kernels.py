import contextlib
import ctypes
import platform

import ml_dtypes
import numpy as np
import pytest

from aiocoll_transports.devices import kernels

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype("float16"), BFLOAT16]
FLOATS = [*HALVES, np.dtype("float32"), np.dtype("float64")]
COMPLEXES = [np.dtype("complex64"), np.dtype("complex128")]
INTEGERS = [np.dtype(bool)] + [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
FLOAT_OPS = ["sum", "prod", "min", "max"]
CASES = (
    [(dtype, op) for dtype in INTEGERS for op in UFUNCS]
    + [(dtype, op) for dtype in FLOATS for op in FLOAT_OPS]
    + [(dtype, op) for dtype in COMPLEXES for op in ("sum", "prod")]
)
PATTERNS = np.arange(65536, dtype=np.uint16)
LENGTHS = [*range(35), 63, 64, 65, 97]


@pytest.fixture(params=kernels._variants)
def variant(request):
    return kernels._variants[request.param]


@pytest.fixture(autouse=True)
def quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


def parts(array):
    return array.view(array.real.dtype) if array.dtype in COMPLEXES else array


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, info.min, info.min + 1, info.max // 2 + 1, info.max], dtype)
    if dtype in COMPLEXES:
        return np.stack(all_pairs(special_values(np.finfo(dtype).dtype)), axis=1).view(dtype).ravel()
    info = ml_dtypes.finfo(dtype)
    values = [0, 1, 1.5, info.eps / 2, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    bits = np.array(values, dtype).view(f"u{dtype.itemsize}")
    nans_with_payloads = bits[-2:] + 1
    positive = np.concatenate([bits, nans_with_payloads]).view(dtype)
    return np.concatenate([positive, -positive])


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def operands(dtype):
    """Every pair of special values, random bits and ordinary numbers, shuffled together."""
    rng = np.random.default_rng(0)
    noise = np.frombuffer(rng.bytes(4000 * dtype.itemsize), dtype).reshape(2, -1)
    ordinary = rng.uniform(0, 100, (2, 2000)).astype(dtype)
    pairs = np.concatenate([all_pairs(special_values(dtype)), noise, ordinary], axis=1)
    return pairs.take(rng.permutation(pairs.shape[1]), axis=1)


def canonical(array):
    if array.dtype not in INTEGERS:
        parts(array)[np.isnan(parts(array))] = np.nan
    return array


def reference(op, a, b):
    if a.dtype.kind == "b":
        return UFUNCS[op](a.view(np.uint8) != 0, b.view(np.uint8) != 0)
    result = UFUNCS[op](a, b)
    if a.dtype in COMPLEXES and op == "prod":  # NumPy fuses the multiply and the add where it can.
        result.real = a.real * b.real - a.imag * b.imag
        result.imag = a.real * b.imag + a.imag * b.real
    if a.dtype in FLOATS and op in ("min", "max"):  # NumPy leaves the order of the two zeros open.
        zeros = (a == 0) & (b == 0)
        result[zeros] = np.where(np.signbit(a) == (op == "min"), a, b)[zeros]
    return canonical(result)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    if actual.tobytes() != expected.tobytes():
        bits = f"u{parts(actual).itemsize}"
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


class Fenced:
    """A copy of an array at an odd address, between bytes that must not change."""

    def __init__(self, array, offset):
        self.memory = np.full(array.nbytes + 128, 0xA5, np.uint8)
        self.inside = slice(32 + offset, 32 + offset + array.nbytes)
        self.memory[self.inside] = array.view(np.uint8)
        self.array = self.memory[self.inside].view(array.dtype)

    def holds(self, expected):
        return self.memory.tobytes() == Fenced(expected, self.inside.start - 32).memory.tobytes()


@pytest.mark.parametrize(("dtype", "op"), CASES, ids=str)
def test_reductions_match_numpy_at_any_length_and_address(variant, dtype, op):
    kernel = variant.find(dtype, op)
    assert kernel.itemsize == dtype.itemsize
    a, b = operands(dtype)
    expected = reference(op, a, b)
    out = np.empty_like(a)
    kernel(out, a, b)
    assert_same_bits(out, expected)
    for length in LENGTHS:
        piece = slice(7 * length, 8 * length)
        left, right, spare = (Fenced(array[piece], (length + i) % 32) for i, array in enumerate((a, b, a)))
        target = (left, right, spare)[length % 3]
        kernel(target.array, left.array, right.array)
        assert target.holds(expected[piece]), length


@pytest.mark.parametrize("op", FLOAT_OPS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_pattern(variant, dtype, op):
    a = PATTERNS.view(dtype)
    others = [np.full_like(a, value) for value in special_values(dtype)[::2]]
    others += [-a, np.roll(a, 1), np.roll(a, 1111), np.random.default_rng(1).permutation(a)]
    out = np.empty_like(a)
    for b in others:
        expected = reference(op, a, b)
        for pair in ((a, b), (b, a)):
            variant.find(dtype, op)(out, *pair)
            assert_same_bits(out, expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_conversions_round_to_nearest_even(variant, dtype):
    narrow = PATTERNS.view(dtype)
    wide = np.empty(len(narrow), np.float32)
    variant.convert(wide, narrow)
    assert_same_bits(wide, canonical(narrow.astype(np.float32)))

    # Every tie between two neighbours, each with the floats on either side of it.
    ties = (wide[:-1] / 2 + wide[1:] / 2).view(np.uint32)
    spread = np.arange(0, 2**32, 20011, dtype=np.uint32)
    edges = np.array([65519.996, 65520, 65536, 3.39e38, 3.4e38], np.float32).view(np.uint32)
    odd_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32)
    source = np.concatenate([wide.view(np.uint32), ties - 1, ties, ties + 1, spread, edges, odd_nans])
    result = np.empty(len(source), dtype)
    variant.convert(result, source.view(np.float32))
    assert_same_bits(result, canonical(source.view(np.float32).astype(dtype)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_conversions_at_any_length_and_address(variant, dtype):
    for length in LENGTHS:
        narrow = (np.arange(length) - 7.5).astype(dtype)
        wide = narrow.astype(np.float32)
        for source, expected in ((narrow, wide), (wide, narrow)):
            target = Fenced(np.zeros_like(expected), length % 32)
            variant.convert(target.array, Fenced(source, 1).array)
            assert target.holds(expected), length


@pytest.mark.parametrize("n", [1, 3, 8, 100_000])
@pytest.mark.parametrize("dtype", FLOATS + COMPLEXES, ids=str)
def test_divide(variant, dtype, n):
    values = PATTERNS.view(dtype) if dtype in HALVES else operands(dtype)[0]
    dividends = values.astype(np.float32) if dtype in HALVES else parts(values)
    expected = canonical((dividends / n).astype(parts(values).dtype).view(dtype))
    for length in (0, 1, 13, len(values)):
        target = Fenced(values[:length], 3)
        variant.divide(target.array, n)
        assert target.holds(expected[:length]), length


# Which 32-bit word of `fenv_t` is the control register, and its bits that flush subnormals to zero.
FLUSH_TO_ZERO = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}


@contextlib.contextmanager
def flushing_to_zero():
    """As after `torch.set_flush_denormal(True)`, or loading a library built with -ffast-math."""
    if platform.machine() not in FLUSH_TO_ZERO:
        pytest.skip("this processor's control register is not known")
    word, bits = FLUSH_TO_ZERO[platform.machine()]
    libm, before = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    flushing = type(before)(*before)
    flushing[word] |= bits
    libm.fesetenv(flushing)
    try:
        yield
    finally:
        libm.fesetenv(before)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_thread_that_flushes_to_zero_gets_the_same_bits(variant, dtype):
    a, b = all_pairs(special_values(dtype))
    results = {op: np.empty_like(a) for op in FLOAT_OPS}
    subnormal = np.array([1e-45], np.float32)
    with flushing_to_zero():
        for op, out in results.items():
            variant.find(dtype, op)(out, a, b)
        still_flushing = (subnormal + subnormal).tobytes() == bytes(4)
    assert still_flushing
    for op, out in results.items():
        assert_same_bits(out, reference(op, a, b))


def test_the_module_uses_the_best_variant():
    assert kernels.find("float32", "sum") is kernels._variants[kernels.instruction_set()].find("f4", "avg")
    with open("/proc/cpuinfo") as cpuinfo:
        flags = set(cpuinfo.read().split())
    needs = {"avx512": {"avx512bw", "avx512dq", "avx512_vbmi2"}, "avx2": {"avx2", "f16c"}, "portable": set()}
    assert kernels.instruction_set() == next(name for name in needs if needs[name] <= flags)


@pytest.mark.parametrize(
    ("dtype", "op", "message"),
    [
        ("complex64", "min", "op='min' is not defined for complex64; choose from sum, prod, avg$"),
        ("float32", "band", "op='band' is not defined for float32"),
        (BFLOAT16, "bxor", "op='bxor' is not defined for bfloat16"),
        ("int32", "avg", "op='avg' is not defined for int32; convert it to a float type"),
        (np.dtype("float32").newbyteorder(), "sum", "float32 in foreign byte order.*astype"),
        (BFLOAT16.newbyteorder(), "sum", "bfloat16 in foreign byte order"),
        ("V2", "sum", r"cannot reduce \|V2; convert"),
        ("timedelta64[s]", "sum", "cannot reduce timedelta64"),
        (object, "sum", "cannot reduce object"),
        (ml_dtypes.float8_e5m2, "sum", "cannot reduce float8_e5m2"),
        ("float32", None, "op=None is not a reduction"),
    ],
)
def test_refused_types(dtype, op, message):
    kernels.find(BFLOAT16, "sum")  # Once cached, it must not answer for another type of two bytes.
    with pytest.raises(TypeError, match=message):
        kernels.find(dtype, op)


@pytest.mark.parametrize("op", ["mean", "divide", ""])
def test_unknown_ops(op):
    with pytest.raises(ValueError, match=f"op='{op}' is not a reduction; choose from sum, prod"):
        kernels.find("float32", op)


def test_arrays_that_would_give_wrong_results_are_refused():
    add = kernels.find("float32", "sum")
    x, y = np.zeros((2, 8), np.float32)
    for error, message, call in [
        (ValueError, "b has 4 elements", lambda: add(x, x, y[:4])),
        (TypeError, "a holds int32", lambda: add(x, y.view(np.int32), y)),
        (ValueError, "out is not contiguous", lambda: add(x[::2], y[:4], y[:4])),
        (ValueError, "out is read-only", lambda: add(np.frombuffer(bytes(32), np.float32), x, y)),
        (ValueError, "a partly overlaps", lambda: add(x[1:], x[:-1], y[1:])),
        (ValueError, "src partly overlaps", lambda: kernels.convert(x, x.view(np.float16)[:8])),
        (TypeError, "cannot convert float32 to float32", lambda: kernels.convert(x, y)),
        (TypeError, "not defined for int32", lambda: kernels.divide(x.view(np.int32), 2)),
        (ValueError, "n=0", lambda: kernels.divide(x, 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
