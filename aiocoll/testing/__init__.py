"""Tools for testing distributed code in one process."""

from aiocoll.testing._ranks import run_ranks

__all__ = ["run_ranks"]
