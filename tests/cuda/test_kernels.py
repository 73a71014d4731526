"""The GPU's kernels give the host's bits, and compile for real GPUs."""

import re

import numpy as np
import pytest

from aiocoll_transports.devices import kernels as host
from aiocoll_transports.devices.cuda import kernels
from machine import cupy, run, to_gpu, to_host
from simulation import nvrtc_build
from support.calls import NUMBERS, OPS

TYPES = [np.dtype(dtype) for dtype in NUMBERS]


def awkward(dtype, seed):
    """Every pair of special values, then random bits: subnormals, NaNs with payloads, and bools above 1."""
    random = np.random.default_rng(seed).integers(0, 256, 3000 * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind in "fVc":
        real = random.view(random.real.dtype)
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-40, 6e-8], real.dtype)
        real[:81] = np.tile(special, 9) if seed % 2 else np.repeat(special, 9)
    return random


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_same_bits_as_the_host(dtype):
    ops = [op for op, (_, dtypes) in OPS.items() if isinstance(op, str) and dtype in map(np.dtype, dtypes)]

    async def rank(ctx):
        data = awkward(dtype, ctx.rank)
        for op in ops:
            for start in 0, 1:  # aligned for wide loads, and not
                expected = await ctx.allreduce(data[start:].copy(), op, algorithm="all_to_one")
                result = await ctx.allreduce(to_gpu(data, ctx.rank)[start:], op, algorithm="all_to_one")
                assert to_host(result).tobytes() == expected.tobytes(), op

    run(rank, 3)


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPES if dtype.name.endswith("float16")], ids=str)
def test_accumulating_in_float32_rounds_as_the_host_does(dtype):
    async def rank(ctx):
        data = np.roll(np.arange(2**16, dtype=np.uint16), 1029 * ctx.rank).view(dtype)
        result = await ctx.allreduce(to_gpu(data, ctx.rank), accumulate="float32")
        assert to_host(result).tobytes() == (await ctx.allreduce(data, accumulate="float32")).tobytes()

    run(rank, 2)


def test_elements_that_straddle_their_alignment():
    async def rank(ctx):
        raw = to_gpu(np.frombuffer(b"\0" + np.full(50, ctx.rank + 1.0).tobytes(), np.uint8))
        buf = cupy.ndarray(50, np.float64, raw.data + 1)
        assert (to_host(await ctx.allreduce(buf, "avg")) == 1.5).all()

    run(rank, 2)


def test_more_strided_axes_than_a_kernel_takes():
    data = np.arange(2**10, dtype=np.int16).reshape((2,) * 10).T

    async def rank(ctx):
        assert (to_host(await ctx.allreduce(to_gpu(data))) == 2 * data).all()

    run(rank, 2)


def test_the_gpu_has_every_operation_of_the_host():
    for op, (_, dtypes) in OPS.items():
        for dtype in map(np.dtype, dtypes if isinstance(op, str) else ()):
            assert host.find(dtype, op) in kernels.operations(dtype)


@pytest.mark.parametrize("module", [*TYPES, kernels.COPIES], ids=str)
def test_compiles_for_real_gpus_without_flushing_or_fusing(module):
    source = kernels.source_of(module)
    for architecture in "sm_80", "sm_90":
        assert nvrtc_build(source, architecture).startswith(b"\x7fELF")
    ptx = nvrtc_build(source, "compute_80").decode()
    assert not re.findall(r"\.ftz|\bfma\.|\bmad\.\w+\.f|\.approx|div\.full|(?:add|mul|sub)\.f\d\d", ptx)
    assert re.search(r"ld\.global\.(v4\.[a-z]32|v2\.[a-z]64)", ptx), "no wide loads"


def test_that_check_would_see_a_flush(monkeypatch):
    monkeypatch.setattr(kernels, "_OPTIONS", ("--ftz=true",))
    assert b".ftz" in nvrtc_build.__wrapped__(kernels.source_of(np.dtype(np.float32)), "compute_80")
