"""The calls that torch makes on a process group, and since torch 2.14 on a backend."""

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
from aiocoll._integrations.torch.observers import Span, is_profiled
from aiocoll._integrations.torch.request import Request
from aiocoll._integrations.torch.uncompiled import uncompiled, uncompiled_function
from aiocoll._integrations.torch.work import Ending, JointWork, MessageWork, Work, for_torch
from aiocoll.blocking._pending import start
from aiocoll_transports.errors import AiocollError

NAME = "aiocoll"
DEVICES = ["cpu", "cuda"]

_NUMBERS_BETWEEN_AGREEMENTS = 2**40


def in_seconds(timeout: timedelta) -> float:
    return timeout.total_seconds() or math.inf


def _collective(
    name: str, translate: Callable[..., list[Any]], shortcut: Callable[..., Work | None] | None = None
) -> Any:
    """A method of `Calls`. It takes the arguments of `translate`, and then torch's options."""
    count = translate.__code__.co_argcount - 1

    def method(self: "Calls", *args: Any, **options: Any) -> Work:
        request = Request(self._ctx, name)
        return self._start(request, translate, args[:count], (*args[count:], *options.values()))

    return method if shortcut is None else shortcuts.WithShortcut(uncompiled_function(method), shortcut)


@uncompiled
class Calls:
    _coalesced: list[Work] | None = None

    def _attach(self, ctx: blocking.Context, timeout: float) -> None:
        self._blocking, self._ctx, self._size = ctx, ctx._inner, ctx._inner.size
        self._numbers, self._agreements = itertools.count(), 0
        self._unfinished: weakref.WeakSet[Ending] = weakref.WeakSet()
        self._set_timeout(timeout)

    allgather = _collective("all_gather", collectives.allgather)
    allgather_coalesced = _collective("all_gather", collectives.allgather_coalesced)
    allreduce = _collective("all_reduce", collectives.allreduce, shortcuts.allreduce)
    allreduce_sparse = _collective("all_reduce", collectives.allreduce)
    allreduce_coalesced = _collective("all_reduce", collectives.allreduce_coalesced)
    alltoall = _collective("all_to_all", collectives.alltoall)
    barrier = _collective("barrier", collectives.barrier, shortcuts.barrier)
    broadcast = _collective("broadcast", collectives.broadcast, shortcuts.broadcast)
    gather = _collective("gather", collectives.gather)
    gather_single = gather_into_tensor = _collective("gather", collectives.gather_single)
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

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that it misses. `timeout` may be torch's options."""
        self.barrier(timeout).wait()

    # Calls start as they are made, so all that coalescing adds is one work for them.

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> JointWork:
        works, self._coalesced = self._coalesced or [], None
        return JointWork(works)

    def supports_tensor_alloc(self, device: Any) -> bool:
        """DDP asks from C++, with a number. Its next call could not reach Python, so it is told no."""
        return isinstance(device, torch.device) and device.type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: Any, device: Any) -> Any:
        if not self.supports_tensor_alloc(torch.device(device)):
            raise ValueError(f"aiocoll allocates only on the CPU, not on {device}; use torch.empty")
        return self._ctx.empty(size, dtype, like=torch)

    def _message(self, name: str, peer: str, translate: Callable[..., list[Any]], *args: Any) -> Work:
        request = Request(self._ctx, name)
        request.is_message = True
        work = self._start(request, translate, args, ())
        assert isinstance(work, MessageWork)
        work.what, work.patience = f"{name} {peer} with tag {args[-1]}", self._timeout
        return work

    def _start(
        self, request: Request, translate: Callable[..., list[Any]], args: Any, options: Iterable[object]
    ) -> Work:
        """All on the caller's thread, so the calls keep their order and follow its CUDA stream."""
        outputs, refusal, span = [], None, None
        try:
            if is_profiled():
                span = Span(f"{NAME}:{request.name}", args)
            if not request.is_message:
                request.timeout = self._changed_timeout
            for option in options:
                request.read(option)
            outputs = translate(request, *args)
        except BaseException as error:
            refusal = error
        try:
            portal = self._blocking._portal
            pending = start(portal, request.begin, self._numbers, refusal, refuse=request.refuse)
        except BaseException as error:
            if span is not None:
                span.end()
            if isinstance(error, AiocollError):
                raise for_torch(error) from error
            raise
        ending = request.ending(pending)
        if request.is_message:
            work = self._coalesce(MessageWork(ending, outputs, False, span))
        else:
            work = self._work(ending, outputs, request.hurry, span)
        work.devices = request.devices
        return work

    def _work(self, pending: Ending, outputs: list[Any], hurried: bool, span: Span | None = None) -> Work:
        if not pending.succeeded:
            self._unfinished.add(pending)
        return self._coalesce(Work(pending, outputs, hurried, span))

    def _coalesce(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _agree(self, flag: object, timeout: Any) -> bool:
        """Ranks may have made different numbers of calls before a failure, so all count anew."""
        self._agreements += 1
        self._numbers = itertools.count(self._agreements * _NUMBERS_BETWEEN_AGREEMENTS)
        return self._blocking.agree(flag, timeout=self._changed_timeout if timeout is None else timeout)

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

        self._blocking._leave(leave)

    def abort(self) -> None:
        self._blocking.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._set_timeout(in_seconds(timeout))

    def _set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        self._changed_timeout = None if seconds == self._ctx._member.settings.timeout else seconds

    def getBackendName(self) -> str:
        return NAME


def calls_of(group: Any, devices: Iterable[Any] = ()) -> Calls | None:
    """What serves `group` for aiocoll: itself, or the backend of one of its `devices`, by default of any."""
    if group is None or isinstance(group, Calls):
        return group
    backends = (group._get_backend(device) for device in devices or group._device_types)
    unwrapped = (getattr(backend, "wrapped_pg", backend) for backend in backends)  # in torch's debug mode
    return next((backend for backend in unwrapped if isinstance(backend, Calls)), None)


def check_group(group: Any) -> Calls:
    """`calls_of` a group that a user has named. None is the default group."""
    group = dist.distributed_c10d._get_default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group={group!r:.80} is not a process group of which this rank is a member")
    if (calls := calls_of(group)) is None:
        raise ValueError(f"the group's backend is {group.name()!r}; make it with the backend 'aiocoll'")
    return calls
