"""Running compressed calls between hosts, and the manual's bound on their error."""

import ml_dtypes
import numpy as np
import pytest

from aiocoll.testing import Network

BLOCK = 128

in_each_format = pytest.mark.parametrize("compress", ["bfloat16", "int8"])


def simulate(rank, hosts="abc", **options):
    """`hosts` has a letter for each rank."""
    return Network().run(rank, len(hosts), hosts=list(hosts), **options)


def noise(seed, shape=1000, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def error_bound(inputs, compress, op="sum"):
    """For each element of the result, as docs/compression.md states it."""
    ranks, exact = len(inputs), exact_result(inputs, op)
    magnitudes = np.abs(np.array(inputs, np.float64)).reshape(ranks, -1)
    if compress == "int8":
        blocks = np.pad(magnitudes, [(0, 0), (0, -exact.size % BLOCK)]).reshape(ranks, -1, BLOCK)
        magnitudes = blocks.max(axis=2).repeat(BLOCK, axis=1)[:, : exact.size]
    bound = (1 / 127 + ranks * 2.0**-21) * magnitudes.sum(axis=0).reshape(exact.shape) + ranks * 2.0**-126
    bound /= ranks if op == "avg" else 1
    if inputs[0].itemsize == 2:
        info = ml_dtypes.finfo(inputs[0].dtype)
        bound += (np.abs(exact) + bound) * float(info.eps) / 2 + float(info.smallest_subnormal) / 2
    return bound


def exact_result(inputs, op="sum"):
    return np.array(inputs, np.float64).sum(axis=0) / (len(inputs) if op == "avg" else 1)


def assert_within_bound(results, inputs, compress, op="sum"):
    """Each rank's result has the same bits, and the type and shape of the inputs."""
    assert {(each.dtype, each.shape, each.tobytes()) for each in results} == {
        (inputs[0].dtype, inputs[0].shape, results[0].tobytes())
    }
    error = np.abs(results[0].astype(np.float64) - exact_result(inputs, op))
    assert (error <= error_bound(inputs, compress, op)).all()
