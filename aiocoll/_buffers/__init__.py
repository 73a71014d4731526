"""Between users' buffers and the NumPy arrays that calls work on."""

from aiocoll._buffers.advice import check_container
from aiocoll._buffers.descriptions import describe, parse
from aiocoll._buffers.results import Kind, Unmade, check_like, kind_of, made
from aiocoll._buffers.views import check_lasting, view

__all__ = [
    "Kind",
    "Unmade",
    "check_container",
    "check_lasting",
    "check_like",
    "describe",
    "kind_of",
    "made",
    "parse",
    "view",
]
