"""Importing this registers the `torch.distributed` backend "aiocoll".

It also has the functions that recover from failures, and a hook with which DDP compresses gradients.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("aiocoll.torch needs PyTorch; pip install 'aiocoll[torch]'", name="torch")

from aiocoll._integrations.torch.compression import CompressionState, compression_hook
from aiocoll._integrations.torch.creation import register
from aiocoll._integrations.torch.recovery import agree, grow, join, parent_ranks, shrink

__all__ = [
    "CompressionState",
    "agree",
    "compression_hook",
    "grow",
    "join",
    "parent_ranks",
    "register",
    "shrink",
]

register()
