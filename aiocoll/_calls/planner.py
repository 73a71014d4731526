"""What planning a call needs to know of its context."""

import hashlib
from collections.abc import Hashable
from typing import Any, TypeVar

from aiocoll._buffers import describe
from aiocoll._calls.arguments import Array
from aiocoll._operation import Starter
from aiocoll._settings import CHUNK_SIZE
from aiocoll.algorithms._selection import Algorithm, Situation, choose

_LONGEST_PART = 400
_ANSWERS_KEPT = 1024

_T = TypeVar("_T")


class Planner:
    def __init__(
        self, rank: int, hosts: tuple[int, ...], crowded: bool, chunk_size: int, starter: Starter
    ) -> None:
        self.rank = rank
        self.size = len(hosts)
        self.hosts = hosts
        self.host_count = max(hosts) + 1
        self.crowded = crowded
        self.chunk_size = chunk_size
        self.starter = starter
        self._prepared: dict[tuple[object, ...], tuple[Algorithm, str]] = {}
        self._chosen: dict[tuple[object, ...], Algorithm] = {}

    def choose(self, collective: str, algorithm: object, nbytes: int, base: object = None) -> Algorithm:
        """`nbytes` must be the same on all ranks, as all that selection goes by must be."""
        key = collective, algorithm, nbytes, base
        if _is_plain(algorithm, base) and (chosen := self._chosen.get(key)):
            return chosen
        settings: dict[str, Any] = {} if base is None else {"base": base}
        chosen = choose(
            collective, algorithm, Situation(nbytes, self.size, self.host_count, self.crowded), **settings
        )
        return _keep(self._chosen, key, chosen) if _is_plain(algorithm, base) else chosen

    def prepare(
        self,
        collective: str,
        algorithm: object,
        nbytes: int,
        array: Array | None,
        base: object = None,
        **settings: Hashable,
    ) -> tuple[Algorithm, str]:
        """The algorithm and the signature for a call on `array`, whose shape all ranks share."""
        operands = [] if array is None else [(array.dtype, array.shape)]
        key = collective, algorithm, base, *operands, *settings.values()
        if _is_plain(algorithm, base) and (prepared := self._prepared.get(key)):
            return prepared
        chosen = self.choose(collective, algorithm, nbytes, base)
        described = [describe(*operand) for operand in operands]
        prepared = chosen, self.signature(collective, *described, **settings, algorithm=chosen.name)
        return _keep(self._prepared, key, prepared) if _is_plain(algorithm, base) else prepared

    def asked_for(self, collective: str, algorithm: object, base: object = None) -> str:
        """`algorithm`, checked, for the signature of a call that chooses later or more than once."""
        name = self.choose(collective, algorithm, 0, base).name
        return "auto" if str(algorithm).strip().lower() == "auto" else name

    def signature(self, collective: str, *operands: str, **settings: Any) -> str:
        """The call as ranks compare it and errors show it. Settings that are None are left out."""
        if self.chunk_size != CHUNK_SIZE:
            settings["chunk_size"] = self.chunk_size
        parts = [*operands, *(f"{name}={value}" for name, value in settings.items() if value is not None)]
        return f"{collective}({', '.join(map(_abridged, parts))})"


def _is_plain(algorithm: object, base: object) -> bool:
    """Whether these can be in a key: hashable, and equal only to what means the same."""
    return type(algorithm) is str and (base is None or type(base) is int)


def _keep(answers: dict[tuple[object, ...], _T], key: tuple[object, ...], answer: _T) -> _T:
    if len(answers) >= _ANSWERS_KEPT:
        answers.clear()
    answers[key] = answer
    return answer


def _abridged(text: str) -> str:
    if len(text) <= _LONGEST_PART and text.isascii():
        return text
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
    return f"{text[:100]}… (digest {digest})"
