"""Which algorithms there are: ours, and those that users add."""

import inspect
import math
import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

from aiocoll.algorithms import (
    _barrier,
    _bcube,
    _direct,
    _doubling,
    _halving,
    _hierarchical,
    _ring,
    _shared,
    _trees,
)
from aiocoll.algorithms._presets import PRESETS

Body: TypeAlias = Callable[..., Coroutine[Any, Any, None]]
_Body = TypeVar("_Body", bound=Body)

ALGORITHMS: dict[str, dict[str, Body]] = {
    "allreduce": {
        "ring": _ring.allreduce,
        "ring_chunked": _ring.allreduce_chunked,
        "halving_doubling": _halving.allreduce,
        "rabenseifner": _bcube.rabenseifner,
        "bcube": _bcube.bcube,
        "recursive_doubling": _doubling.allreduce,
        "tree": _trees.allreduce,
        "hierarchical": _hierarchical.allreduce,
        "direct": _direct.allreduce,
        "all_to_one": _direct.allreduce_at_one,
        "shared_one_shot": _shared.allreduce_one_shot,
        "shared_two_shot": _shared.allreduce_two_shot,
    },
    "reduce_scatter": {
        "halving_doubling": _halving.reduce_scatter,
        "ring": _ring.reduce_scatter,
        "direct": _direct.reduce_scatter,
        "shared": _shared.reduce_scatter,
    },
    "allgather": {
        "ring": _ring.allgather,
        "bruck": _doubling.bruck,
        "direct": _direct.allgather,
        "shared": _shared.allgather,
    },
    "broadcast": {
        "one_to_all": _direct.broadcast,
        "binomial": _trees.broadcast_binomial,
        "pipeline": _trees.broadcast_pipeline,
        "shared": _shared.broadcast,
    },
    "reduce": {
        "binomial": _trees.reduce_binomial,
        "pipeline": _trees.reduce_pipeline,
        "shared": _shared.reduce,
    },
    "scan": {"recursive_doubling": _doubling.scan, "pipeline": _trees.scan_pipeline},
    "gather": {"all_to_one": _direct.gather},
    "scatter": {"one_to_all": _direct.scatter},
    "alltoall": {
        "direct": _direct.alltoall,
        "pairwise": _direct.alltoall_pairwise,
        "shared": _shared.alltoall,
    },
    "barrier": {
        "all_to_all": _barrier.all_to_all,
        "all_to_one": _barrier.all_to_one,
        "dissemination": _barrier.dissemination,
        "shared": _shared.barrier,
    },
}

# Programs could register these names before they were ours. Where one does, it keeps its own function.
_YIELDED = ("shared", "shared_one_shot", "shared_two_shot", "cuda_one_shot", "cuda_two_shot")
BUILT_IN = {collective: dict(bodies) for collective, bodies in ALGORITHMS.items()}

# These depend on nothing but the lengths of their spans, so their work can be recorded.
RECORDABLE = frozenset(body for bodies in ALGORITHMS.values() for body in bodies.values())
# Up to `chunk_size` and so many bytes, these work on the whole buffer in the same way at any length.
SCALABLE: dict[Body, float] = {
    _doubling.allreduce: math.inf,
    _doubling.scan: math.inf,
    _direct.allreduce_at_one: math.inf,
    _trees.broadcast_binomial: math.inf,
    _shared.broadcast: math.inf,
    _shared.allreduce_one_shot: _shared.ONE_SHOT_BYTES,
}

PARAMETERS = {
    "allreduce": ("group", "buf"),
    "reduce_scatter": ("group", "src", "counts", "dst"),
    "allgather": ("group", "src", "counts", "dst"),
    "broadcast": ("group", "buf", "root"),
    "reduce": ("group", "src", "dst", "root"),
    "scan": ("group", "buf"),
    "gather": ("group", "src", "pieces", "root"),
    "scatter": ("group", "pieces", "dst", "root"),
    "alltoall": ("group", "outgoing", "incoming"),
    "barrier": ("group",),
}


def names(collective: str) -> list[str]:
    """Return the names that `algorithm=` takes for `collective`, apart from "auto" and the GPU presets."""
    return list(ALGORITHMS[_check_collective(collective)])


def register(collective: str, name: str) -> Callable[[_Body], _Body]:
    """A decorator that makes an async function the algorithm `name` of `collective`, in this process.

    Ranks compare only names, so each process must register the same function before it is used.
    """
    collective = _check_collective(collective)
    if not isinstance(name, str):
        raise TypeError(f"name={name!r:.80} is not a string; write @register({collective!r}, 'my_algorithm')")
    key = normalise(name)
    if not re.fullmatch(r"[a-z0-9_]{1,64}", key):
        raise ValueError(f"name={name!r:.80} will not do; use 1 to 64 letters, digits and underscores")

    def add(function: _Body) -> _Body:
        holder = ALGORITHMS[collective].get(key)
        is_free = holder is None or (key in _YIELDED and holder in RECORDABLE)
        if key == "auto" or (key in PRESETS and key not in _YIELDED) or not is_free:
            raise ValueError(f"name={name!r:.80} is taken for {collective}; choose another")
        _check_function(function, collective)
        ALGORITHMS[collective][key] = function
        return function

    return add


def normalise(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def _check_collective(collective: object) -> str:
    key = normalise(collective) if isinstance(collective, str) else None
    if key is None or key not in ALGORITHMS:
        raise (TypeError if key is None else ValueError)(
            f"collective={collective!r:.80} is not known; choose from {', '.join(ALGORITHMS)}"
        )
    return key


def _check_function(function: Body, collective: str) -> None:
    parameters = PARAMETERS[collective]
    advice = f"an algorithm for {collective} is `async def f({', '.join(parameters)})`"
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"{function!r:.80} is not an async function; {advice}")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{function!r:.80} cannot be called ({error}); {advice}") from None
