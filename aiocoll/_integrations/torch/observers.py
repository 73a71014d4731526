"""What torch's profiler and `CommDebugMode` are told of a call."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

is_profiled: Callable[[], bool] = torch.autograd._profiler_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


class Span:
    """A call in the profile, with the shapes of its inputs. Any thread may end it, and more than once."""

    def __init__(self, name: str, args: Sequence[object]) -> None:
        tensors = [[leaf for leaf in tree_leaves(arg) if isinstance(leaf, torch.Tensor)] for arg in args]
        inputs: list[Any] = next(filter(None, reversed(tensors)), [])  # outputs come first
        _end_spans_with_the_profile()
        record = torch._C._autograd._record_function_with_args_enter(name, *inputs)
        # A future's callback gets this thread's profiler, wherever it runs.
        self._ended, self._lock = torch.futures.Future(), threading.RLock()
        with torch._C.DisableTorchFunctionSubclass():
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)
        _open.add(self)

    def end(self) -> None:
        with self._lock:
            if not self._ended.done():
                self._ended.set_result(None)
            _open.discard(self)


_open: set[Span] = set()


@functools.cache
def _end_spans_with_the_profile() -> None:
    """A span that ended later would write into the events that the profiler has freed."""
    disable = torch.autograd.profiler._disable_profiler

    def end_and_disable() -> Any:
        for span in tuple(_open):
            span.end()
        return disable()

    torch.autograd.profiler._disable_profiler = end_and_disable


def counts_calls() -> bool:
    modes = _get_current_dispatch_mode_stack() if dispatch_modes() else []
    return any(kind.__name__ == "CommDebugMode" for mode in modes for kind in type(mode).__mro__)


def show_dispatcher(group: Any, method: str, args: Sequence[object]) -> None:
    """Calls on a group written in Python pass the dispatcher by, and that is where they are counted.

    So make the same call, with blank tensors, on a group of C++ that sends nothing.
    """
    rank, size, custom = group.rank(), group.size(), dist.ProcessGroup.BackendType.CUSTOM
    silent, fake = (
        dist.ProcessGroup(dist.HashStore(), rank, size),
        torch._C._distributed_c10d.FakeProcessGroup,
    )
    silent._register_backend(torch.device("cpu"), custom, fake._create_internal(rank, size))
    silent._set_default_backend(custom)
    with torch._C._DisableTorchDispatch():
        blanks = tree_map_only(torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype), args)
    getattr(silent, method)(*blanks)
