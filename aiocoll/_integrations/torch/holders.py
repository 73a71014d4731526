"""Works that pass through torch's C++.

Given a work written in Python, C++ keeps only its C++ half, whose `wait` never ends once Python has freed
the other. So torch wraps what a group or a backend returns in a holder, which keeps the work alive. But a
holder forwards only `wait` and `get_future`: it is never completed, and has no result and no source rank.
"""

import contextlib
import functools
import sys
import threading
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from aiocoll._integrations.torch.uncompiled import uncompiled, uncompiled_function

_NOT_FORWARDED = [
    *("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank"),
    *("synchronize", "block_current_stream"),
]
_NO_FUTURE = torch.futures.Future()
_probe = threading.local()


@uncompiled
class Holdable(dist.Work):
    """A work that can be found again from its holder."""

    _future: Any = None

    def get_future(self) -> Any:
        if _is_probe(sys._getframe().f_back):
            _probe.found = self
            return _NO_FUTURE
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def boxed(self) -> Any:
        return dist.ProcessGroup.barrier(_WorkCarrier(self), dist.BarrierOptions()).boxed()

    def _make_future(self) -> Any:
        raise NotImplementedError


class _WorkCarrier(dist.ProcessGroup):
    """Has torch make a holder."""

    def __init__(self, work: Any) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, options: Any) -> Any:
        return self._work


@uncompiled_function
def _ours(work: Any) -> Holdable | None:
    """`work` or what it holds, if that is ours. Nothing but a forwarded call leads inside a holder."""
    if type(work) is not dist.Work:
        return work if isinstance(work, Holdable) else None
    with contextlib.suppress(RuntimeError):  # another backend's work may have no future
        work.get_future()
    held: Holdable | None = vars(_probe).pop("found", None)
    return held


def _is_probe(caller: FrameType | None) -> bool:
    """Only if `_ours` calls through nothing but C++. Another library's work might keep what it is given."""
    while caller and caller.f_globals.get("__name__", "").startswith("torch._dynamo"):  # see `uncompiled`
        caller = caller.f_back
    return caller is not None and caller.f_code.co_name == "_ours" and caller.f_globals is globals()


@functools.cache
def adapt_holders() -> None:
    """Have a holder of one of our works forward every question."""
    for name in _NOT_FORWARDED:
        setattr(dist.Work, name, _forwarding(name))


def _forwarding(name: str) -> Any:
    unchanged = getattr(dist.Work, name)

    def ask(work: Any) -> Any:
        held = _ours(work)
        return getattr(held, name)() if getattr(type(held), name, method) is not method else unchanged(work)

    method = uncompiled_function(functools.wraps(unchanged)(ask))
    return method


@functools.cache
def adapt_reducer() -> None:
    """Have DDP's reducer get our works as works of C++, from which `join` can read a result."""
    keep = dist.Reducer._set_forward_pass_work_handle

    def keep_in_cpp(reducer: Any, work: Any, use_static_world_size: bool) -> None:
        if _ours(work) is not None:
            work = torch._C._distributed_c10d._create_work_from_future(work.get_future())
        keep(reducer, work, use_static_world_size)

    dist.Reducer._set_forward_pass_work_handle = keep_in_cpp
