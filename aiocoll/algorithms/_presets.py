"""Allreduces for GPUs. Gloo's are an algorithm, and a choice of where and when replicas are reduced.

The single kernels reduce in the order of the ranks. So does `ring`, which stands in where they cannot run.
"""

from typing import Literal, NamedTuple


class Preset(NamedTuple):
    algorithm: str
    on_host: bool = False
    """Copy all replicas to the host side by side, and reduce there."""
    pipelined: bool = False
    """Go block by block, so that reducing and filling the replicas overlaps the network's steps."""
    single_kernel: Literal["one shot", "two shot"] | None = None


PRESETS = {
    "cuda_ring": Preset("ring", on_host=True),
    "cuda_ring_chunked": Preset("ring_chunked", pipelined=True),
    "cuda_halving_doubling": Preset("halving_doubling"),
    "cuda_halving_doubling_pipelined": Preset("halving_doubling", pipelined=True),
    "cuda_one_shot": Preset("ring", single_kernel="one shot"),
    "cuda_two_shot": Preset("ring", single_kernel="two shot"),
}
