"""What planning a call needs to know of its context."""

import hashlib
from typing import Any

from aiocoll._operation import Starter
from aiocoll._settings import Settings
from aiocoll.algorithms._selection import Algorithm, Situation, choose

_DEFAULT_CHUNK_SIZE = Settings().chunk_size
_LONGEST_PART = 400


class Planner:
    def __init__(self, rank: int, hosts: tuple[int, ...], settings: Settings, starter: Starter) -> None:
        self.rank = rank
        self.size = len(hosts)
        self.hosts = hosts
        self.host_count = max(hosts) + 1
        self.chunk_size = settings.chunk_size
        self.starter = starter

    def choose(self, collective: str, algorithm: object, nbytes: int) -> Algorithm:
        """`nbytes` must be the same on all ranks, as all that selection goes by must be."""
        return choose(collective, algorithm, Situation(nbytes, self.size, self.host_count))

    def signature(self, collective: str, *operands: str, **settings: Any) -> str:
        """The call as ranks compare it and errors show it. Settings that are None are left out."""
        if self.chunk_size != _DEFAULT_CHUNK_SIZE:
            settings["chunk_size"] = self.chunk_size
        parts = [*operands, *(f"{name}={value}" for name, value in settings.items() if value is not None)]
        return f"{collective}({', '.join(map(_abridged, parts))})"


def _abridged(text: str) -> str:
    if len(text) <= _LONGEST_PART and text.isascii():
        return text
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
    return f"{text[:100]}… (digest {digest})"
