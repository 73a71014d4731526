"""Keeps `torch.compile` out of the backend, which compiled programs call, as DDP does in `forward`."""

from types import FunctionType
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def uncompiled(kind: _Class) -> _Class:
    """`torch.compiler.disable` for each method; if it can, with no wrapper to call or compiler to import."""
    for name, member in list(vars(kind).items()):
        if isinstance(member, FunctionType):
            try:
                _mark(member)
            except (AttributeError, TypeError):  # another torch has changed what is private to it
                setattr(kind, name, torch.compiler.disable(member))
    return kind


def _mark(function: FunctionType) -> None:
    frames = torch._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, never)
    vars(function)["_torchdynamo_disable"] = True
