"""Where a `DTensor`'s local elements lie in its global tensor."""

import itertools
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from aiocoll._buffers.libraries import imported
from aiocoll._reshard.boxes import Box, index_in
from aiocoll_transports.devices.memory import Array


def is_dtensor(value: object) -> bool:
    return isinstance(value, imported("torch.distributed.tensor", "DTensor"))


def local_boxes(tensor: Any, argument: str) -> list[tuple[Any, Box]]:
    """Views of the local tensor, each with its box. Only a strided placement makes more than one."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    cuts = []
    for placement, count, place in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts.append((placement.dim, int(getattr(placement, "split_factor", 1)), count, place))
        elif not placement.is_replicate():
            raise ValueError(
                f"{argument} is a DTensor with the placement {placement}, so no rank has its values; "
                "redistribute it to Shard or Replicate"
            )
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
        local = local.wait() if hasattr(local, "trigger_wait") else local  # the result of a redistribute
    shape, pairs = _layout(tuple(tensor.shape), tuple(cuts))
    if tuple(local.shape) != shape and (local.numel() or pairs):
        raise ValueError(
            f"{argument} is a DTensor whose local shape is {tuple(local.shape)}, where its placements "
            f"{tensor.placements} mean {shape}; pass its to_local() as a Shard"
        )
    if len(pairs) == 1:
        return [(local, pairs[0][1])]
    whole = tuple((0, length) for length in shape)
    return [(local.detach()[index_in(whole, here)], box) for here, box in pairs]


@lru_cache(1024)
def _layout(
    shape: tuple[int, ...], cuts: tuple[tuple[int, int, int, int], ...]
) -> tuple[tuple[int, ...], list[tuple[Box, Box]]]:
    """The local shape, and each local box with its global one. This cuts indices as torch cuts elements."""
    indices = [np.arange(length) for length in shape]
    for axis, stripes, count, place in cuts:
        parts = [_chunk(_chunk(indices[axis], stripes, stripe), count, place) for stripe in range(stripes)]
        indices[axis] = np.concatenate(parts)
    pairs = [
        (tuple(here for here, _ in sides), tuple(there for _, there in sides))
        for sides in itertools.product(*map(_runs, indices))
    ]
    return tuple(map(len, indices)), pairs


def _chunk(indices: Array, count: int, place: int) -> Array:
    length = -(-len(indices) // count)
    return indices[place * length : (place + 1) * length]


def _runs(indices: Array) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Each stretch of consecutive indices: where it lies among them, and what it spans."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [
        ((start, stop), (int(indices[start]), int(indices[start]) + stop - start))
        for start, stop in itertools.pairwise(edges)
        if start < stop
    ]
