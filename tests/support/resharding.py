"""What the tests of resharding share."""

import numpy as np

from aiocoll import Shard


def shard(whole, *index, dtype=None, blank=False):
    """A copy of a box of `whole`, which `index` selects with slices; or with `blank`, room for it."""
    index = (*index, *[slice(None)] * (whole.ndim - len(index)))
    part = whole[(*index, ...)].astype(dtype or whole.dtype, order="C")
    offset = [side.indices(length)[0] for side, length in zip(index, whole.shape, strict=True)]
    return Shard(np.zeros_like(part) if blank else part, offset=offset, global_shape=whole.shape)


def box_of(whole, part):
    sides = [slice(start, start + n) for start, n in zip(part.offset, part.array.shape, strict=True)]
    return whole[(*sides, ...)]


def share(length, place, count):
    return slice(length * place // count, length * (place + 1) // count)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def weights(version, shape=(256, 384), dtype=np.float32):
    """From one version to the next, 2% of the values change."""
    rng = np.random.default_rng(0)
    array = rng.standard_normal(shape, np.float32)
    for _ in range(version):
        array[rng.random(shape) < 0.02] += 1
    return array.astype(dtype)
