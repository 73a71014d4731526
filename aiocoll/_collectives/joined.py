"""A list of one array for each rank, in place of the `buf` and `counts` of `alltoallv` and `scatterv`."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from aiocoll._buffers import describe, kind_of, view
from aiocoll._collectives.staging import copy
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group
from aiocoll_transports.devices.dtypes import same_type


class Joined:
    """Room for the pieces end to end. The call copies them there, in steps, before it does anything else."""

    def __init__(self, pieces: Sequence[object], counts: object, size: int) -> None:
        if counts is not None:
            raise TypeError(
                f"buf is a list of pieces, whose lengths are the counts, but counts={counts!r:.80} is given "
                "too; leave it out, and pass any root as root="
            )
        if len(pieces) != size:
            raise ValueError(
                f"buf is a list of {len(pieces)} but there are {size} ranks; pass one array for each"
            )
        self._pieces = [view(piece, f"buf[{rank}]", writable=False) for rank, piece in enumerate(pieces)]
        first = self._pieces[0]
        for rank, piece in enumerate(self._pieces):
            if not piece.ndim:
                raise ValueError(
                    f"buf[{rank}] is a scalar, so it has no rows; pass an array, which may be empty"
                )
            if (
                not (is_same_type := same_type(piece.dtype, first.dtype))
                or piece.shape[1:] != first.shape[1:]
            ):
                raise (ValueError if is_same_type else TypeError)(
                    f"buf[{rank}] is {describe(piece.dtype, piece.shape):.200} but buf[0] is "
                    f"{describe(first.dtype, first.shape):.200}; pieces may differ only in their first axis"
                )
        self.counts = tuple(map(len, self._pieces))
        shape, kind = (sum(self.counts), *first.shape[1:]), kind_of(pieces[0])
        self.kind = kind
        self.array = kind.new(shape, first.dtype)[0] if kind.is_on_gpu else np.empty(shape, first.dtype)

    def before(self, invocation: Invocation) -> Invocation:
        invocation.begin_with(self._join)
        return invocation

    async def _join(self, group: Group, body: Callable[..., Awaitable[Any]], *args: object) -> Any:
        for piece, stop in zip(self._pieces, accumulate(self.counts), strict=True):
            await copy(group, self.array[stop - len(piece) : stop], piece)
        return await body(group, *args)
