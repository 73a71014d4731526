"""Loads kernels, once for each GPU and for good: unloading would hold up the GPU as loading does."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from aiocoll_transports.devices.cuda import kernels
from aiocoll_transports.devices.cuda.driver import current, load, threads, using
from aiocoll_transports.devices.cuda.gate import gate_of

_T = TypeVar("_T")
Functions: TypeAlias = dict[str, Any]


class Once(Generic[_T]):
    """Something slow that a thread does on first use, and again only if it has failed."""

    _future: Future[_T] | None = None

    def submit(self, make: Callable[[], _T]) -> Future[_T]:
        if self._future is None or (self._future.done() and self._future.exception()):
            self._future = threads().submit(make)
        return self._future


_loaded: dict[tuple[int, kernels.Module], Once[Functions]] = {}


def functions(device: int, module: kernels.Module) -> Future[Functions]:
    """Its kernels, by name."""
    once = _loaded.get((device, module)) or _loaded.setdefault((device, module), Once())
    return once.submit(partial(_load, device, module))


def _load(device: int, module: kernels.Module) -> Functions:
    cuda = load().cuda
    with using(device):
        architecture = f"sm_{cuda.Device(device).compute_capability}"
    image = kernels.build(kernels.source_of(module), architecture)
    with gate_of(device).closed(), current(device):
        (loaded := cuda.Module()).load(image)
        # CUDA puts off loading a kernel until it is first asked for.
        return {name: loaded.get_function(name) for name in kernels.contents(module)}
