"""A communication hook with which DDP compresses its gradients."""

from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from aiocoll._collectives.compression import check_format
from aiocoll._collectives.residual import Residual
from aiocoll._integrations.torch.calls import check_group
from aiocoll._integrations.torch.request import Request
from aiocoll._integrations.torch.uncompiled import uncompiled_function

_Parameters: TypeAlias = tuple[int, ...]


class CompressionState:
    """The settings of `compression_hook`, and the rounding errors that it carries between steps.

    Args:
        compress: "int8" or "bfloat16".
        group: The process group that DDP was given, or None for the default group.
        error_feedback: Whether to add each step's rounding error to the next step's gradients.
    """

    def __init__(self, compress: str = "int8", group: Any = None, *, error_feedback: bool = True) -> None:
        self._compress, self._group = check_format(compress).name, group
        self._error_feedback, self._lost_group = error_feedback, False
        self._residuals: dict[_Parameters, Residual] = {}

    def __getstate__(self) -> dict[str, Any]:
        """DDP copies its hooks' states with itself. The copy has other parameters, and the default group."""
        is_default = self._group is None or self._group is dist.group.WORLD
        return vars(self) | {
            "_group": None,
            "_lost_group": self._lost_group or not is_default,
            "_residuals": {},
        }

    def _residual(self, bucket: dist.GradBucket) -> Residual:
        """By the bucket's parameters, not its index: DDP regroups and reorders them after the first step."""
        key = tuple(map(id, bucket.parameters()))
        if key not in self._residuals:
            moved = set(key)
            self._residuals = {old: kept for old, kept in self._residuals.items() if moved.isdisjoint(old)}
            self._residuals[key] = Residual()
        return self._residuals[key]


@uncompiled_function
def compression_hook(state: CompressionState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that averages gradients with compression.

    Install it with `ddp.register_comm_hook(CompressionState(), compression_hook)`.
    """
    if not isinstance(state, CompressionState):
        raise TypeError(
            f"the hook's state is {state!r:.80}; register it with aiocoll.torch.CompressionState()"
        )
    if state._lost_group:
        raise ValueError("this CompressionState is a copy, which lost its group; make a new one with group=")
    calls, gradients = check_group(state._group), bucket.buffer()

    def average(request: Request, tensor: Any) -> list[Any]:
        residual = state._residual(bucket) if state._error_feedback else None
        request.add(request.ctx.allreduce, tensor, "avg", compress=state._compress, residual=residual)
        return [tensor]

    if gradients.is_sparse:
        work = calls.allreduce([gradients.div_(calls._size)])
    else:
        work = calls._start(Request(calls._ctx, "all_reduce"), average, [gradients], ())
    return work.get_future().then(lambda ended: ended.value()[0])
