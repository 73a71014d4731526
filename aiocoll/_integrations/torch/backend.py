"""aiocoll as the backend of some devices in a process group of torch's own, since torch 2.14."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from aiocoll import blocking
from aiocoll._integrations.torch.calls import NAME, Calls, calls_of, in_seconds
from aiocoll._integrations.torch.observers import Span
from aiocoll._integrations.torch.uncompiled import uncompiled, uncompiled_function
from aiocoll._integrations.torch.work import Ending, Work, torchs_errors

_RECORDER_SIZES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"

# The wrapper of torch's debug mode keeps only a backend's C++ half.
_wrapped: set["Backend"] = set()


@uncompiled
class Backend(Calls, c10d.Backend):
    supports_splitting = True
    # It would only make `batch_isend_irecv` return one work for all, where Gloo returns one for each.
    supports_coalescing = False

    _recorder: Any = None
    _unnamed_group: Any = None
    _last_split: tuple[str, "Backend"] | None = None

    @classmethod
    def over(cls, ctx: blocking.Context, timeout: float) -> "Backend":
        self = cls(ctx._inner.rank, ctx._inner.size)
        self._attach(ctx, timeout)
        return self

    @property
    def options(self) -> Any:
        finite = self._timeout < timedelta.max.total_seconds()
        return c10d.Backend.Options(NAME, timedelta(seconds=self._timeout if finite else 0))

    def will_serve(self, group: Any) -> None:
        """torch has yet to put this backend into `group`. It names the group when that is done."""
        self._unnamed_group = group
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            _wrapped.add(self)

    def _set_group_uid(self, name: str) -> None:
        super()._set_group_uid(name)
        if (group := self._unnamed_group) is not None:
            self._unnamed_group = None
            self.record_flights_of(group)

    def record_flights_of(self, group: Any) -> None:
        """Have torch's flight recorder note the calls of `group`, if the environment gives it room."""
        size = next(filter(None, map(os.environ.get, _RECORDER_SIZES)), "0")
        if size.strip().isdigit() and int(size):
            self._recorder = c10d.FlightRecorderHook.attach(group)

    def _work(self, pending: Ending, outputs: list[Any], hurried: bool, span: Span | None = None) -> Work:
        work = super()._work(pending, outputs, hurried, span)
        if hurried and self._recorder is not None:  # which takes a call for ended once we return
            work.wait()
        return work

    def split(self, store: Any, ranks: list[int], options: Any) -> "Backend":
        """torch asks once for each device that we serve, and crashes if the answer is None."""
        if self._last_split is None or self._last_split[0] != options.group_name:
            if self._ctx.rank not in ranks:
                return _Outsider(0, 1)
            timeout = in_seconds(options._timeout)
            with torchs_errors():
                part = Backend.over(self._blocking.subgroup(ranks, timeout=timeout), timeout)
            self._last_split = options.group_name, part
        return self._last_split[1]

    def _get_sequence_number_for_group(self) -> int:
        """torch's debug mode compares it between ranks."""
        return int(self._ctx._comm.collectives_made - self._made_before_agreement)

    def _agree(self, flag: object, timeout: Any) -> bool:
        try:
            return super()._agree(flag, timeout)
        finally:
            self._made_before_agreement = self._ctx._comm.collectives_made

    def _attach(self, ctx: blocking.Context, timeout: float) -> None:
        super()._attach(ctx, timeout)
        self._made_before_agreement = 0

    def eager_connect_single_device(self, device: Any) -> None:
        """The ranks have met already."""

    def perform_nocolor_split(self, device: Any) -> None:
        """A new group needs nothing from the ranks outside it."""

    def shutdown(self) -> None:
        self._let_go()
        super().shutdown()

    def abort(self) -> None:
        self._let_go()
        super().abort()

    def _let_go(self) -> None:
        self._unnamed_group = None
        _wrapped.discard(self)
        if self._recorder is not None:
            self._recorder.remove()
            self._recorder = None


class _Outsider(Backend):
    """Stands for None in `split`, until `split_group` returns."""


@functools.cache
def adapt_groups() -> None:
    """Mend the methods of torch's groups that cannot reach a backend written in Python."""
    for name in "gather_single", "gather_into_tensor":
        _replace(name, _gather_single)
    _replace("split_group", _split_group)
    for name in "name", "_get_backend_name":
        _replace(name, _name)


def _replace(name: str, replacement: Any) -> None:
    unchanged = getattr(dist.ProcessGroup, name)

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        is_torchs = type(group) is dist.ProcessGroup and calls_of(group) is not None
        return (
            replacement(unchanged, group, *args, **kwargs) if is_torchs else unchanged(group, *args, **kwargs)
        )

    setattr(dist.ProcessGroup, name, uncompiled_function(functools.wraps(unchanged)(method)))


def _gather_single(unchanged: Any, group: Any, output: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if (calls := calls_of(group, [input.device])) is None:
        return unchanged(group, output, input, *args, **kwargs)
    return calls.gather_single(output, input, *args, **kwargs)


def _split_group(unchanged: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        part = unchanged(group, *args, **kwargs)
    finally:
        if isinstance(parent := calls_of(group), Backend):
            parent._last_split = None
    if isinstance(backend := calls_of(part), _Outsider):
        return None
    if isinstance(backend, Backend):
        backend.record_flights_of(part)
    return part


def _name(unchanged: Any, group: Any) -> str:
    name: str = unchanged(group)
    return NAME if name == "custom" else name
