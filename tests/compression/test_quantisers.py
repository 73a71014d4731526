"""The kernels of compression, in each instruction set, against NumPy."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Span
from aiocoll.testing import run_ranks
from aiocoll_transports.devices import kernels

BLOCK = 128
LARGEST, TINY = np.finfo(np.float32).max, np.finfo(np.float32).tiny
LENGTHS = 0, 1, 31, 127, 128, 129, 1000


@pytest.fixture(
    params=[(variant, name) for variant in kernels._variants for name in kernels.quantisers], ids=str
)
def quantiser(request):
    variant, name = request.param
    with np.errstate(all="ignore"):
        yield kernels._variants[variant].quantisers[name]


def rounded(name, values):
    """What `values` are once they have been encoded and decoded."""
    if name == "bfloat16":
        most = np.float32(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
        clipped = np.where(np.isfinite(values), values.clip(-most, most), values)
        return clipped.astype(ml_dtypes.bfloat16).astype(np.float32)
    blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    scales = np.where(np.isfinite(largest), np.maximum(largest * np.float32(1 / 127), TINY), np.nan)
    return ((np.rint(blocks * (1 / scales)) + 0) * scales).ravel()[: len(values)]


def canonical(values):
    return np.where(np.isnan(values), np.float32("nan"), values).tobytes()


def unaligned(values):
    """A copy at an odd address, and the bytes around it."""
    memory = np.full(values.nbytes + 129, 0xAB, np.uint8)
    inner = memory[1:-128].view(values.dtype)
    inner[:] = values
    return inner, memory


def in_a_call(body):
    asyncio.run(run_ranks(lambda ctx: ctx._collective(lambda _: Invocation("kernels", body), 0, None), 1))


def encode(quantiser, values):
    blocks = np.empty(quantiser.encoded_bytes(len(values)), np.uint8)

    async def body(group):
        await group._encode(quantiser, Span.of(blocks), Span.of(values))

    in_a_call(body)
    return blocks


def samples():
    random = np.random.default_rng(0)
    yield from (random.normal(size=length).astype(np.float32) for length in LENGTHS)
    yield random.integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    # Every bfloat16, and the ties and near ties above it.
    yield (np.arange(2**16, dtype=np.uint32) << 16 | np.uint32([[0], [0x7FFF], [0x8000]])).view("f4").ravel()
    limits = np.float32([0, -0.0, 1e-45, TINY, 127 * TINY, 127.9 * TINY, 128 * TINY, 127, LARGEST])
    yield (limits[:, None] * np.linspace(-1, 1, BLOCK, dtype=np.float32)).ravel()


def test_each_kernel_gives_numpys_bits_and_stays_within_its_spans(quantiser):
    async def body(group):
        for sample in samples():
            expected = rounded(quantiser.name, sample)
            arrays = (
                sample,
                sample,
                sample[::-1],
                sample,
                np.zeros(quantiser.encoded_bytes(len(sample)), "u1"),
            )
            copies, memories = zip(*map(unaligned, arrays), strict=True)
            values, decoded, total, error, blocks = map(Span.of, copies)
            await group._encode(quantiser, blocks, values)
            await group._decode(quantiser, decoded, blocks)
            await group._decode(quantiser, total, blocks, total)
            await group._rounding_error(quantiser, error, blocks, values)
            assert decoded.array.tobytes() == canonical(expected)
            assert total.array.tobytes() == canonical(expected + sample[::-1])
            assert np.array_equal(error.array, np.nan_to_num(sample - expected, posinf=0, neginf=0))
            assert all(memory[0] == 0xAB and (memory[-128:] == 0xAB).all() for memory in memories)

    in_a_call(body)


@pytest.mark.parametrize("name", kernels.quantisers)
def test_instruction_sets_agree_on_the_bytes_that_are_sent(name):
    values = np.concatenate(list(samples()))
    forms = {encode(variant.quantisers[name], values).tobytes() for variant in kernels._variants.values()}
    assert [len(form) for form in forms] == [-(-len(values) // BLOCK) * {"bfloat16": 256, "int8": 132}[name]]


def test_spans_that_do_not_fit_are_refused():
    quantiser, values = kernels.quantisers["int8"], Span.of(np.zeros(129, np.float32))
    blocks = Span.of(np.zeros(264, np.uint8))

    async def body(group):
        with pytest.raises(ValueError, match="is not the int8 form of"):
            group._encode(quantiser, blocks[:132], values)
        with pytest.raises(ValueError, match="unequal sizes"):
            group._decode(quantiser, values, blocks, values[1:])

    in_a_call(body)


@pytest.mark.parametrize("variant", kernels._variants)
def test_float64_is_cast_as_numpy_casts_it(variant):
    convert = kernels._variants[variant].convert
    special = [0.0, -0.0, 1e-300, 1e-40, 1e39, -1e300, np.inf, -np.nan]
    doubles = np.concatenate([special, np.random.default_rng(0).normal(size=35)])
    singles, back = np.empty(len(doubles), np.float32), np.empty_like(doubles)
    convert(singles, doubles)
    convert(back, singles)
    with np.errstate(over="ignore"):
        assert singles.tobytes() == canonical(doubles.astype(np.float32))
    assert back.tobytes() == singles.astype(np.float64).tobytes()
