"""What torch gets when it asks for the backend "aiocoll", by what its release allows."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from aiocoll import blocking
from aiocoll._integrations.torch.backend import Backend, adapt_groups
from aiocoll._integrations.torch.calls import DEVICES, NAME, Calls, calls_of, in_seconds
from aiocoll._integrations.torch.group import ProcessGroup
from aiocoll._integrations.torch.holders import adapt_holders, adapt_reducer
from aiocoll._integrations.torch.meeting import check_options, meet
from aiocoll._integrations.torch.reconfigure import ReconfigurableGroup
from aiocoll._integrations.torch.work import torchs_errors

BACKENDS_MAY_BE_PYTHON = torch.__version__ >= (2, 14)

# Not in `pg_options`, which torch gives to the backends of the other devices too.
_connected: contextvars.ContextVar[blocking.Context | None] = contextvars.ContextVar("ctx", default=None)


def register() -> None:
    """Make "aiocoll" a backend of `torch.distributed`. Doing so again changes nothing."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)


@contextlib.contextmanager
def adopting(ctx: blocking.Context) -> Iterator[None]:
    """The group that is made in this block gets `ctx`, whose ranks have met already."""
    token = _connected.set(ctx)
    try:
        yield
    except BaseException as error:
        ctx.__exit__(type(error), error, None)
        raise
    finally:
        _connected.reset(token)


def _create(given: Any, options: object) -> Calls | ReconfigurableGroup:
    backends = _backends_by_device(sys._getframe(1).f_locals)
    _check_mixture(backends)
    if set(backends.values()) - {NAME} and isinstance(options, c10d.Backend.Options):
        options = None  # they are the other backend's
    adapt_reducer()
    if BACKENDS_MAY_BE_PYTHON:
        adapt_holders()
        adapt_groups()
        if given.enable_reconfigure:
            return _reconfigurable(given, options, backends)
    timeout = in_seconds(given.timeout)
    ctx = _connected.get() or _meet(given, options, timeout)
    if not BACKENDS_MAY_BE_PYTHON:
        return ProcessGroup(ctx, given.store, timeout)
    backend = Backend.over(ctx, timeout)
    backend.will_serve(given.process_group)
    return backend


def _meet(given: Any, options: object, timeout: float) -> blocking.Context:
    world = calls_of(dist.group.WORLD) if given.global_ranks_in_group else None
    if isinstance(dist.group.WORLD, ReconfigurableGroup):  # whose ranks are no longer torch's global ones
        world = None
    with torchs_errors():
        return meet(given, options, timeout, None if world is None else world._ctx)


def _reconfigurable(given: Any, options: object, backends: dict[str, str]) -> ReconfigurableGroup:
    if set(backends.values()) - {NAME}:
        raise ValueError(
            f"torch cannot reconfigure a group of several backends, as in {_spell(backends)!r}; "
            "leave out enable_reconfigure, and use aiocoll.torch.shrink"
        )
    return ReconfigurableGroup(given, check_options(options))


def _backends_by_device(callers_locals: dict[str, Any]) -> dict[str, str]:
    """torch does not tell a backend of the others in its group, but the function that calls us knows."""
    config = callers_locals.get("backend_config")
    return {} if config is None else dict(config.get_device_backend_map())


def _check_mixture(backends: dict[str, str]) -> None:
    """Refuse the mixtures in which torch would give one backend the tensors meant for another."""
    custom = dist.ProcessGroup.BackendType.CUSTOM
    for other in sorted(set(backends.values()) - {NAME}):
        if not BACKENDS_MAY_BE_PYTHON:
            reason = f"needs torch 2.14, as torch {torch.__version__} would give all devices to aiocoll"
        elif dist.Backend.backend_type_map.get(other, custom) == custom:
            reason = "cannot work, as torch keeps only one backend of a third party in a group"
        else:
            continue
        raise ValueError(
            f"the backend {_spell(backends)!r} {reason}; add a group with new_group(backend={other!r})"
        )


def _spell(backends: dict[str, str]) -> str:
    return ",".join(f"{device}:{backend}" for device, backend in backends.items())
