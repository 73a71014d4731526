"""Importing this registers the `torch.distributed` backend "aiocoll". Its functions recover from failures."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("aiocoll.torch needs PyTorch; pip install 'aiocoll[torch]'", name="torch")

from aiocoll._integrations.torch.creation import register
from aiocoll._integrations.torch.recovery import agree, grow, join, parent_ranks, shrink

__all__ = ["agree", "grow", "join", "parent_ranks", "register", "shrink"]

register()
