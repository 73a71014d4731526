"""aiocoll as a whole process group, which is all that Python can be before torch 2.14."""

import contextlib
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from aiocoll import blocking
from aiocoll._integrations.torch.calls import DEVICES, Calls
from aiocoll._integrations.torch.observers import counts_calls, show_dispatcher
from aiocoll._integrations.torch.request import Request
from aiocoll._integrations.torch.uncompiled import uncompiled
from aiocoll._integrations.torch.work import JointWork, Work

# The names that every supported release has.
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


@uncompiled
class ProcessGroup(Calls, dist.ProcessGroup):
    def __init__(self, ctx: blocking.Context, store: Any, timeout: float) -> None:
        super().__init__(ctx._inner.rank, ctx._inner.size)
        self._attach(ctx, timeout)
        self._store, self._name, self._description = store, "", ""

    def _start(
        self, request: Request, translate: Callable[..., list[Any]], args: Any, options: Iterable[object]
    ) -> Work:
        work = super()._start(request, translate, args, options)
        if counts_calls():
            name = translate.__name__
            if request.is_message and args[1] is None:
                name, args = "recv_anysource", args[::2]
            with contextlib.suppress(Exception):  # the call has begun, and must not fail for a count
                show_dispatcher(self, _OLDER_NAMES.get(name, name), (*args, *options))
        return work

    def shutdown(self) -> None:
        self._store = None
        super().shutdown()

    def abort(self) -> None:
        self._store = None
        super().abort()

    # A group written in C++ has a backend for each device, which keeps its names and answers the rest.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(device) for device in DEVICES]

    def _get_backend(self, device: Any) -> Any:
        return SimpleNamespace(
            supports_splitting=False,
            supports_coalescing=False,
            supports_time_estimate=False,
            supports_shrinking=False,
            supports_tensor_alloc=self.supports_tensor_alloc,
            allocate_tensor=self.allocate_tensor,
        )

    def _start_coalescing(self, device: Any) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: Any) -> JointWork:
        return self.end_coalescing()

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("split_group needs torch 2.14 on aiocoll; use dist.new_group(ranks)")
