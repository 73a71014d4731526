"""JAX's arrays on a GPU. JAX cannot use the simulation, so there a stand-in exports arrays as it does."""

import importlib.util
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import aiocoll
import machine
from machine import LONG, cupy, to_gpu, to_host
from support.groups import assert_same, total, values


class StandIn:
    """Its capsule is from before DLPack 1.0, so only the array interface says that it is read-only."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.__cuda_array_interface__ = {"data": (array.data.ptr, True)}

    def __dlpack__(self, stream=None, **_):
        return self._array.__dlpack__(stream=stream)

    def devices(self):
        return {self._array.device.id}

    def __array__(self, dtype=None, copy=None):
        return to_host(self._array)


def array_maker(rank):
    if machine.knobs:
        sys.modules["jax"] = SimpleNamespace(Array=StandIn, numpy=SimpleNamespace(from_dlpack=StandIn))
        return lambda host: StandIn(to_gpu(host, rank))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first rank takes most of a shared GPU
    import jax

    device = jax.devices("cuda")[rank % machine.DEVICES]
    # The result of a kernel, which may still be running at the call.
    return lambda host: jax.device_put(host / 2, device) * 2


async def use_arrays(ctx):
    """Returns why it cannot."""
    try:
        new = array_maker(ctx.rank)
    except RuntimeError as error:
        return f"JAX has no GPU: {error}"
    for count in 9, LONG:
        inputs = [values(rank, count, np.float32) for rank in (0, 1)]
        gathered = await ctx.allgather(array := new(inputs[ctx.rank]))
        assert isinstance(gathered, cupy.ndarray)
        assert gathered.device.id == ctx.rank % machine.DEVICES
        assert_same(to_host(gathered), np.stack(inputs))

        mean = await ctx.allreduce(array, "mean")
        assert type(mean) is type(array)
        assert_same(np.asarray(mean), total(2, count, np.float32) / 2)
        with pytest.raises(ValueError, match="read-only"):
            ctx.allreduce(inputs[0], out=array)
        out = await ctx.allreduce(array, out=to_gpu(np.zeros(count, np.float32), ctx.rank))
        assert_same(to_host(out), total(2, count, np.float32))
        assert_same(to_host((await ctx.sendrecv(array, 1 - ctx.rank)).data), inputs[1 - ctx.rank])
        assert_same(np.asarray(array), inputs[ctx.rank])
    return None


def test_arrays_are_inputs_and_never_written():
    """In other processes: once JAX's threads run, it warns at every fork."""
    if not (machine.knobs or importlib.util.find_spec("jax")):
        pytest.skip("JAX is not installed")
    if reason := next(filter(None, aiocoll.spawn(use_arrays, 2)), None):
        pytest.skip(reason)
