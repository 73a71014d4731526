"""The process group that `torch.distributed` calls."""

import contextlib
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiocoll import blocking
from aiocoll._engine.finalizers import in_collector
from aiocoll._integrations.torch import collectives, shortcuts
from aiocoll._integrations.torch.holders import adapt_reducer
from aiocoll._integrations.torch.meeting import meet
from aiocoll._integrations.torch.request import Request
from aiocoll._integrations.torch.uncompiled import uncompiled, uncompiled_function
from aiocoll._integrations.torch.work import MessageWork, Work, for_torch
from aiocoll.blocking._pending import Pending, start
from aiocoll_transports.errors import AiocollError

NAME = "aiocoll"
_DEVICES = ["cpu", "cuda"]


def register() -> None:
    """Make "aiocoll" a backend of `torch.distributed`. Doing so again changes nothing."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_DEVICES)


def _create(given: Any, options: object) -> "ProcessGroup":
    timeout = given.timeout.total_seconds() or math.inf
    world = dist.group.WORLD if given.global_ranks_in_group else None
    try:
        ctx = meet(given, options, timeout, world._ctx if isinstance(world, ProcessGroup) else None)
    except AiocollError as error:
        raise for_torch(error) from error
    adapt_reducer(Work)
    return ProcessGroup(ctx, given.store, timeout)


def _collective(
    name: str, translate: Callable[..., list[Any]], shortcut: Callable[..., Work | None] | None = None
) -> Any:
    """A method of `ProcessGroup`. It takes the arguments of `translate`, and then torch's options."""
    count = translate.__code__.co_argcount - 1

    def method(self: "ProcessGroup", *args: Any, **options: Any) -> Work:
        request = Request(self._ctx, name)
        pending, outputs = self._start(request, translate, args[:count], (*args[count:], *options.values()))
        return self._work(pending, outputs, request.hurry)

    return method if shortcut is None else shortcuts.WithShortcut(uncompiled_function(method), shortcut)


@uncompiled
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, ctx: blocking.Context, store: Any, timeout: float) -> None:
        super().__init__(ctx._inner.rank, ctx._inner.size)
        self._blocking, self._ctx, self._store = ctx, ctx._inner, store
        self._size, self._numbers = ctx._inner.size, itertools.count()
        self._set_timeout(timeout)
        self._unfinished: weakref.WeakSet[Pending] = weakref.WeakSet()
        self._name = self._description = ""

    allgather = _collective("all_gather", collectives.allgather)
    allgather_coalesced = _collective("all_gather", collectives.allgather_coalesced)
    allreduce = _collective("all_reduce", collectives.allreduce, shortcuts.allreduce)
    allreduce_coalesced = _collective("all_reduce", collectives.allreduce_coalesced)
    alltoall = _collective("all_to_all", collectives.alltoall)
    barrier = _collective("barrier", collectives.barrier, shortcuts.barrier)
    broadcast = _collective("broadcast", collectives.broadcast, shortcuts.broadcast)
    gather = _collective("gather", collectives.gather)
    reduce = _collective("reduce", collectives.reduce, shortcuts.reduce)
    reduce_scatter = _collective("reduce_scatter", collectives.reduce_scatter)
    scatter = _collective("scatter", collectives.scatter)

    # Each under its name since torch 2.13, and the one before.
    all_gather_single = _allgather_base = _collective(
        "all_gather", collectives.all_gather_single, shortcuts.all_gather_single
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        "all_gather", collectives.all_gather_single_coalesced
    )
    all_to_all_single = alltoall_base = _collective("all_to_all", collectives.all_to_all_single)
    reduce_scatter_single = _reduce_scatter_base = _collective(
        "reduce_scatter", collectives.reduce_scatter_single, shortcuts.reduce_scatter_single
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter", collectives.reduce_scatter_single_coalesced
    )

    def send(self, tensors: list[Any], dstRank: int, tag: int) -> Work:
        return self._message("send", f"to rank {dstRank}", collectives.send, tensors, dstRank, tag)

    def recv(self, tensors: list[Any], srcRank: int, tag: int) -> Work:
        return self._message("recv", f"from rank {srcRank}", collectives.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Work:
        return self._message("recvAnySource", "from any rank", collectives.recv, tensors, None, tag)

    def _work(self, pending: Pending, outputs: list[Any], hurried: bool) -> Work:
        if not pending.succeeded:
            self._unfinished.add(pending)
        return Work(pending, outputs, hurried)

    def _message(self, name: str, peer: str, translate: Callable[..., list[Any]], *args: Any) -> Work:
        request = Request(self._ctx, name)
        request.is_message = True
        work = MessageWork(*self._start(request, translate, args, ()), hurried=False)
        work.what, work.patience = f"{name} {peer} with tag {args[-1]}", self._timeout
        return work

    def _start(
        self, request: Request, translate: Callable[..., list[Any]], args: Any, options: Iterable[object]
    ) -> tuple[Pending, list[Any]]:
        """All on the caller's thread, so the calls keep their order and follow its CUDA stream."""
        outputs, refusal = [], None
        with _profiled(request.name):
            try:
                if not request.is_message:
                    request.timeout = self._changed_timeout
                for option in options:
                    request.read(option)
                outputs = translate(request, *args)
            except BaseException as error:
                refusal = error
            try:
                portal = self._blocking._portal
                return start(portal, request.begin, self._numbers, refusal, refuse=request.refuse), outputs
            except AiocollError as error:
                raise for_torch(error) from error

    def shutdown(self) -> None:
        """Collectives that were never waited for get time to finish, unless an exception is on its way."""
        error = None if in_collector() else sys.exception()  # which would be the interrupted code's
        unfinished, member = list(self._unfinished), self._ctx._member

        async def leave() -> None:
            if error is None:
                await member.endpoint.wait_until(
                    lambda: all(pending.done() for pending in unfinished), member.settings.close_timeout
                )
            await self._ctx.__aexit__(None if error is None else type(error), error, None)

        self._store = None
        self._blocking._leave(leave)

    def abort(self) -> None:
        self._store = None
        self._blocking.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._set_timeout(timeout.total_seconds() or math.inf)

    def _set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        self._changed_timeout = None if seconds == self._ctx._member.settings.timeout else seconds

    # A group written in C++ has a backend for each device, which keeps its names and answers the rest.

    def getBackendName(self) -> str:
        return NAME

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
        return [torch.device(device) for device in _DEVICES]

    def _get_backend(self, device: Any) -> Any:
        return _Abilities

    def _start_coalescing(self, device: Any) -> None:
        raise NotImplementedError("aiocoll coalesces without being told the device; leave out device=")

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("aiocoll does not split groups this way; use dist.new_group(ranks)")

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self._start(Request(self._ctx, "monitored_barrier"), collectives.monitored_barrier, (), ())


class _Abilities:
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    @staticmethod
    def supports_tensor_alloc(device: Any) -> bool:
        return False


_NOT_PROFILED = contextlib.nullcontext()


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    if not torch.autograd._profiler_enabled():
        return _NOT_PROFILED
    comm: contextlib.AbstractContextManager[object] = torch.profiler.record_function(f"{NAME}:{name}")
    return comm
