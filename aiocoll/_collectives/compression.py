"""A call's `compress`, checked against its other arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aiocoll._collectives.arguments import Array
from aiocoll._collectives.operators import Reduction, check_mixed_reduction
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.residual import Feedback
from aiocoll._collectives.staging import on_gpu
from aiocoll.algorithms import Group, Span, _compressed
from aiocoll.algorithms._selection import Algorithm
from aiocoll_transports.devices.dtypes import type_name
from aiocoll_transports.devices.kernels import QUANTISED_BLOCK, Quantiser, quantisers

_FLOATS = "float16", "bfloat16", "float32", "float64"
_CHOICES = " or ".join(map(repr, quantisers))


class Compression(NamedTuple):
    quantiser: Quantiser
    averages: bool
    crosses_hosts: bool
    """If not, there is nothing to compress."""

    @property
    def name(self) -> str:
        return self.quantiser.name

    @property
    def alignment(self) -> int:
        """Of the arrays in a bucket, in elements, so that no two share a scale."""
        return QUANTISED_BLOCK if self.name == "int8" else 1

    def check_arrays(self, arrays: list[Array], name: Callable[[int], str]) -> None:
        floats = set()  # a type's name takes a microsecond to find
        for index, array in enumerate(arrays):
            if array.dtype not in floats and type_name(array.dtype) not in _FLOATS:
                raise TypeError(
                    f"compress={self.name!r} is for {', '.join(_FLOATS)}, but {name(index)} is "
                    f"{type_name(array.dtype)}; convert it to one of those, or reduce it without compress"
                )
            floats.add(array.dtype)
            if on_gpu(array):
                raise TypeError(
                    f"compress={self.name!r} works in host memory, but {name(index)} is on a GPU; "
                    "copy it to the host, or leave compress out"
                )

    def prepare(
        self, dtype: np.dtype[Any], replicas: int, feedback: Feedback | None, start: int = 0
    ) -> tuple[Algorithm, Reduction]:
        """The algorithm for a buffer that lies at `start` in `feedback`, and the sum of its replicas.

        The algorithm divides by itself, for a sum of float16 might not fit where the mean does.
        """

        async def run(group: Group, buf: Span) -> None:
            errors = () if feedback is None else feedback.errors(start, len(buf))
            divisor = group.size * replicas if self.averages else 1
            await _compressed.allreduce(group, buf, self.quantiser, divisor, errors)

        reduction = check_mixed_reduction("sum", dtype, "float32" if replicas > 1 else None)
        return Algorithm(self.name, run, is_recordable=feedback is None), reduction


def check_format(compress: object) -> Quantiser:
    is_text = isinstance(compress, str)
    if not is_text or (quantiser := quantisers.get(str(compress).strip().lower())) is None:
        raise (ValueError if is_text else TypeError)(
            f"compress={compress!r:.80} is not a format; give {_CHOICES}"
        )
    return quantiser


def check_compression(
    planner: Planner, compress: object, op: str, algorithm: object, base: object
) -> Compression:
    """For a call that has `compress` or a `residual`."""
    if compress is None:
        raise ValueError(
            f"a residual keeps the error of compression, but compress is None; give {_CHOICES}, "
            "or leave residual out"
        )
    quantiser = check_format(compress)
    if op not in ("sum", "avg"):
        raise ValueError(f"compress={compress!r} is for 'sum' and 'avg', not op={op!r}; leave compress out")
    if planner.asked_for("allreduce", algorithm, base) != "auto":
        raise ValueError(
            f"compress={compress!r} has its own algorithm; leave out algorithm={algorithm!r}, or compress"
        )
    return Compression(quantiser, op == "avg", crosses_hosts=len(set(planner.hosts)) > 1)
