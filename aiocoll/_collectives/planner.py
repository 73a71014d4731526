"""What planning a call needs to know of its context."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from aiocoll._buffers.descriptions import describe
from aiocoll._collectives.arguments import Array
from aiocoll._collectives.plans import plan_for
from aiocoll._engine.executor import Executor
from aiocoll._engine.plans import Plan
from aiocoll._gpu.chunks import GpuChunks
from aiocoll._settings import CHUNK_SIZE, Settings
from aiocoll.algorithms._selection import Algorithm, Situation, choose, size_limits, sizes_like

_LONGEST_PART = 400
_ANSWERS_KEPT = 1024


class Choice(NamedTuple):
    algorithm: Algorithm
    signature: str
    collective: str
    array: Array
    element_bytes: int
    chunk_size: int

    def plan(self, body: Callable[..., object], **options: Any) -> Plan:
        """It serves arrays of other shapes too, as long as they would get the same algorithm."""
        unit = max(self.element_bytes, 1)
        least, most = sizes_like(self.collective, self.array.size * unit)
        return plan_for(
            self.array,
            self.signature,
            body,
            counts=range(-(-least // unit), most // unit + 1),
            is_recordable=self.algorithm.is_recordable,
            scales_to=self.algorithm.scales_to(self.chunk_size),
            **options,
        )


class Planner:
    def __init__(
        self,
        rank: int,
        hosts: tuple[int, ...],
        situation: Situation,
        chunk_size: int,
        executor: Executor,
        settings: Settings,
    ) -> None:
        self.rank = rank
        self.size = len(hosts)
        self.hosts = hosts
        self.chunk_size = chunk_size
        self.gpu_chunks = GpuChunks(settings, self.size, chunk_size)
        self.executor = executor
        self._choose_anew = partial(_choose, situation)
        self._choose_again = lru_cache(_ANSWERS_KEPT)(self._choose_anew)
        self.staged_calls: dict[Hashable, Any] = {}

    def choose(self, collective: str, algorithm: object, nbytes: int, base: object = None) -> Algorithm:
        """`nbytes` must be the same on all ranks, as all that selection goes by must be."""
        if type(algorithm) is str and base is None:
            return self._choose_again(collective, algorithm, nbytes, None)
        return self._choose_anew(collective, algorithm, nbytes, base)

    def chooser(self, collective: str, algorithm: object) -> Callable[[int], Algorithm]:
        """`choose` as a function of `nbytes`, which is quick for a number that it has never seen too."""
        limits = size_limits(collective)
        chosen = [self.choose(collective, algorithm, nbytes) for nbytes in (*limits, 2**62)]
        return lambda nbytes: chosen[bisect_left(limits, nbytes)]

    def prepare(
        self,
        collective: str,
        algorithm: object,
        array: Array,
        element_bytes: int,
        base: object = None,
        **settings: Hashable,
    ) -> Choice:
        """For a call on `array`, whose shape all ranks share. Each element counts for `element_bytes`."""
        nbytes = array.size * element_bytes
        chosen = self.choose(collective, algorithm, nbytes, base)
        settings["algorithm"] = chosen.name
        signature = _sign_for_array(self.chunk_size, collective, array.dtype, array.shape, **settings)
        return Choice(chosen, signature, collective, array, element_bytes, self.chunk_size)

    def asked_for(self, collective: str, algorithm: object, base: object = None) -> str:
        """`algorithm`, checked, for the signature of a call that chooses later or more than once."""
        name = self.choose(collective, algorithm, 0, base).name
        return "auto" if str(algorithm).strip().lower() == "auto" else name

    def signature(self, collective: str, *operands: str, **settings: Any) -> str:
        """The call as ranks compare it and errors show it. Settings that are None are left out."""
        return _sign(self.chunk_size, collective, *operands, **settings)


def _choose(situation: Situation, collective: str, algorithm: object, nbytes: int, base: object) -> Algorithm:
    return choose(collective, algorithm, situation._replace(nbytes=nbytes), base=base)


def _sign(chunk_size: int, collective: str, *operands: str, **settings: object) -> str:
    if chunk_size != CHUNK_SIZE:
        settings["chunk_size"] = chunk_size
    parts = [*operands, *(f"{name}={value}" for name, value in settings.items() if value is not None)]
    return f"{collective}({', '.join(map(abridged, parts))})"


@lru_cache(_ANSWERS_KEPT)
def _sign_for_array(
    chunk_size: int, collective: str, dtype: np.dtype[Any], shape: tuple[int, ...], **settings: Hashable
) -> str:
    return _sign(chunk_size, collective, describe(dtype, shape), **settings)


def abridged(text: str) -> str:
    if len(text) <= _LONGEST_PART and text.isascii():
        return text
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
    return f"{text[:100]}… (digest {digest})"
