"""The GPU's kernels give the host's bits, and compile for real GPUs."""

import re

import numpy as np
import pytest

from aiocoll_transports.devices import kernels as host
from aiocoll_transports.devices.cuda import kernels
from machine import TYPES, awkward, cupy, run, to_gpu, to_host
from simulation import nvrtc_build
from support.calls import OPS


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


MODULES = [kernels.Module(kind, dtype) for kind in ("reductions", "allreduces") for dtype in TYPES]


@pytest.mark.parametrize("module", [*MODULES, kernels.COPIES], ids=str)
def test_compiles_for_real_gpus_without_flushing_or_fusing(module):
    source = kernels.source_of(module)
    for architecture in "sm_80", "sm_90":
        assert nvrtc_build(source, architecture).startswith(b"\x7fELF")
    ptx = nvrtc_build(source, "compute_80").decode()
    assert not re.findall(r"\.ftz|\bfma\.|\bmad\.\w+\.f|\.approx|div\.full|(?:add|mul|sub)\.f\d\d", ptx)
    assert re.search(r"ld\.global\.(v4\.[a-z]32|v2\.[a-z]64)", ptx), "no wide loads"
    if module.kind == "allreduces":
        assert ".local" not in ptx, "a table or a value has left the registers"
        assert ".nc" not in ptx, "a peer's outbox is read through a cache that does not see its writes"
        assert re.search(r"membar\.sys|fence\.\w+\.sys", ptx)


def test_that_check_would_see_a_flush(monkeypatch):
    monkeypatch.setattr(kernels, "_OPTIONS", ("--ftz=true",))
    source = kernels.source_of(kernels.Module("reductions", np.dtype(np.float32)))
    assert b".ftz" in nvrtc_build.__wrapped__(source, "compute_80")
