"""Gloo's CUDA allreduces. Each is a shared algorithm, and a choice of where and when replicas are reduced."""

from typing import NamedTuple


class Preset(NamedTuple):
    algorithm: str
    on_host: bool = False
    """Copy all replicas to the host side by side, and reduce there."""
    pipelined: bool = False
    """Go block by block, so that reducing and filling the replicas overlaps the network's steps."""


PRESETS = {
    "cuda_ring": Preset("ring", on_host=True),
    "cuda_ring_chunked": Preset("ring_chunked", pipelined=True),
    "cuda_halving_doubling": Preset("halving_doubling"),
    "cuda_halving_doubling_pipelined": Preset("halving_doubling", pipelined=True),
}
