"""Works for torch's C++ to keep.

Given a work written in Python, C++ keeps only its C++ half, whose `wait` never ends once Python has freed
the other, and whose `result` is never ours. torch guards against this for what a group's methods return,
and in `_register_work`. That leaves `Work.boxed`, and the work that DDP's `join` passes to the reducer.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist


class _WorkCarrier(dist.ProcessGroup):
    def __init__(self, work: Any) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, options: Any) -> Any:
        return self._work


def owner_of(work: Any) -> Any:
    """A work of C++ that keeps `work` alive, and forwards `wait` and `get_future` to it."""
    return dist.ProcessGroup.barrier(_WorkCarrier(work), dist.BarrierOptions())


@functools.cache
def adapt_reducer(kind: type[Any]) -> None:
    """Have DDP's reducer get works of this kind as works of C++, from which it can read a result."""
    keep = dist.Reducer._set_forward_pass_work_handle

    def keep_in_cpp(reducer: Any, work: Any, use_static_world_size: bool) -> None:
        if isinstance(work, kind):
            work = torch._C._distributed_c10d._create_work_from_future(work.get_future())
        keep(reducer, work, use_static_world_size)

    dist.Reducer._set_forward_pass_work_handle = keep_in_cpp
