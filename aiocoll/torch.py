"""Importing this registers the `torch.distributed` backend "aiocoll"."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("aiocoll.torch needs PyTorch; pip install 'aiocoll[torch]'", name="torch")

from aiocoll._integrations.torch.group import register

__all__ = ["register"]

register()
