"""Keeps `torch.compile` out of the backend, which compiled programs call, as DDP does in `forward`."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def uncompiled(kind: _Class) -> _Class:
    for name, member in list(vars(kind).items()):
        if isinstance(member, FunctionType):
            setattr(kind, name, uncompiled_function(member))
    return kind


def uncompiled_function(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable`; if it can, with no wrapper to call or compiler to import."""
    try:
        _mark(function)
    except (AttributeError, TypeError):  # another torch has changed what is private to it
        return torch.compiler.disable(function)
    return function


def _mark(function: Callable[..., Any]) -> None:
    frames = torch._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, never)
    vars(function)["_torchdynamo_disable"] = True
