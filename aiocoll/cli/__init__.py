"""The `aiocoll` command."""

from aiocoll.cli._main import main

__all__ = ["main"]
