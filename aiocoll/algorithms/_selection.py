"""Which algorithms there are, and which one `auto` takes."""

import math
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from aiocoll.algorithms._barrier import dissemination
from aiocoll.algorithms._broadcast import binomial, pipeline
from aiocoll.algorithms._recursive_doubling import recursive_doubling
from aiocoll.algorithms._ring import ring_chunked

KiB = 1024


class Algorithm(NamedTuple):
    name: str
    run: Callable[..., Coroutine[Any, Any, None]]


class Situation(NamedTuple):
    """All that `auto` may go by: every rank must see the same."""

    nbytes: int
    ranks: int
    hosts: int


class Rule(NamedTuple):
    algorithm: str
    max_bytes: float = math.inf
    max_ranks: float = math.inf


ALGORITHMS: dict[str, dict[str, Callable[..., Coroutine[Any, Any, None]]]] = {
    "allreduce": {"recursive_doubling": recursive_doubling, "ring_chunked": ring_chunked},
    "barrier": {"dissemination": dissemination},
    "broadcast": {"binomial": binomial, "pipeline": pipeline},
}

# The first rule that fits wins.
AUTO = {
    "allreduce": [Rule("recursive_doubling", max_bytes=64 * KiB), Rule("ring_chunked")],
    "barrier": [Rule("dissemination")],
    "broadcast": [Rule("binomial", max_bytes=512 * KiB), Rule("pipeline")],
}


def choose(collective: str, algorithm: object, situation: Situation) -> Algorithm:
    known = ALGORITHMS[collective]
    name = algorithm.strip().lower().replace("-", "_") if isinstance(algorithm, str) else None
    if name == "auto":
        name = next(
            rule.algorithm
            for rule in AUTO[collective]
            if situation.nbytes <= rule.max_bytes and situation.ranks <= rule.max_ranks
        )
    if name is None or name not in known:
        raise (TypeError if name is None else ValueError)(
            f"algorithm={algorithm!r:.80} is not known for {collective}; choose from auto, {', '.join(known)}"
        )
    return Algorithm(name, known[name])
