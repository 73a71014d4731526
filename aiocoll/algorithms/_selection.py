"""From a call's `algorithm=` to a coroutine function, and which one `auto` takes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from aiocoll._settings.units import whole_number
from aiocoll.algorithms._presets import PRESETS
from aiocoll.algorithms._registry import ALGORITHMS, BUILT_IN, RECORDABLE, SCALABLE, Body, normalise
from aiocoll.algorithms._shared import PLACE_BYTES

KiB = 1024
MiB = 1024 * KiB

Layout: TypeAlias = Literal["one host", "shared hosts", "a host each"]


class Algorithm(NamedTuple):
    name: str
    """With its settings, as ranks compare it: "bcube(base=3)"."""
    run: Body
    is_recordable: bool = False

    def scales_to(self, chunk_size: int) -> int:
        """Up to how many bytes one recording serves all lengths."""
        return int(min(chunk_size, SCALABLE.get(self.run, 0)))


class Situation(NamedTuple):
    """All that `auto` may go by: every rank must see the same."""

    nbytes: int
    ranks: int
    hosts: int
    crowded: bool = False
    """Whether the ranks outnumber their processors, where they are on one host."""
    shared: bool = False
    """Whether they are on one host, and their links go through its memory."""

    @property
    def layout(self) -> Layout:
        return "one host" if self.hosts == 1 else "shared hosts" if self.hosts < self.ranks else "a host each"


class Rule(NamedTuple):
    algorithm: str
    max_bytes: float = math.inf
    max_ranks: float = math.inf
    layout: Layout | None = None
    crowded: bool = False
    shared: bool = False

    def fits(self, situation: Situation) -> bool:
        return (
            situation.nbytes <= self.max_bytes
            and situation.ranks <= self.max_ranks
            and self.layout in (None, situation.layout)
            and (not self.crowded or (situation.crowded and situation.hosts == 1))
            and (not self.shared or situation.shared)
        )


# The first rule that fits wins.
AUTO = {
    "allreduce": [
        Rule("all_to_one", max_bytes=128 * KiB, max_ranks=16, crowded=True),
        Rule("shared_one_shot", max_bytes=8 * KiB, shared=True),
        Rule("shared_one_shot", max_bytes=32 * KiB, max_ranks=2, shared=True),
        Rule("shared_two_shot", shared=True),
        Rule("recursive_doubling", max_bytes=256 * KiB, max_ranks=2),
        # Doubling sends every rank's whole buffer through its host's interface, lg H times.
        Rule("recursive_doubling", max_bytes=16 * KiB),
        Rule("hierarchical", layout="shared hosts"),
        Rule("recursive_doubling", max_bytes=64 * KiB),
        Rule("ring_chunked", layout="one host", max_ranks=16),
        Rule("halving_doubling", max_bytes=512 * KiB),
        Rule("ring_chunked", max_ranks=8),
        Rule("hierarchical", layout="a host each"),  # It turns to a ring only once that is full.
        Rule("ring_chunked"),
    ],
    "reduce_scatter": [
        Rule("shared", shared=True),
        Rule("direct", layout="one host", max_ranks=16),
        Rule("halving_doubling", max_bytes=256 * KiB),
        Rule("ring"),
    ],
    "allgather": [
        Rule("shared", shared=True),
        Rule("direct", max_bytes=64 * KiB, layout="one host", max_ranks=16),
        Rule("bruck", max_bytes=256 * KiB),
        Rule("ring"),
    ],
    "broadcast": [
        Rule("shared", shared=True),
        Rule("binomial", layout="one host"),
        Rule("binomial", max_bytes=512 * KiB),
        Rule("pipeline"),
    ],
    "reduce": [Rule("shared", shared=True), Rule("binomial", max_bytes=512 * KiB), Rule("pipeline")],
    "scan": [Rule("recursive_doubling", max_bytes=32 * KiB), Rule("pipeline")],
    "gather": [Rule("all_to_one")],
    "scatter": [Rule("one_to_all")],
    "alltoall": [
        Rule("shared", shared=True),
        Rule("direct", layout="one host"),
        Rule("direct", max_bytes=1 * MiB),
        Rule("pairwise"),
    ],
    "barrier": [Rule("shared", shared=True), Rule("dissemination")],
}


def _check_base(base: Any) -> int:
    if base is None:
        return 2
    if (ranks := whole_number(base)) is None:
        raise TypeError(f"base={base!r:.80} is not an integer; give the ranks in each of bcube's groups")
    if not 2 <= ranks < 1 << 31:
        raise ValueError(f"base={base!r:.80} is out of range; give a number of ranks, at least 2")
    return ranks


# An algorithm's own settings. Each check turns what the caller gave, or None, into the value to use.
SETTINGS: dict[tuple[str, str], dict[str, Callable[[Any], object]]] = {
    ("allreduce", "bcube"): {"base": _check_base},
}


def choose(collective: str, algorithm: object, situation: Situation, **settings: object) -> Algorithm:
    """A setting that is None counts as not given."""
    known, built_in = ALGORITHMS[collective], BUILT_IN[collective]
    if collective == "allreduce":
        presets = {name: built_in[preset.algorithm] for name, preset in PRESETS.items()}
        known, built_in = known | presets | known, built_in | presets
    name = normalise(algorithm) if isinstance(algorithm, str) else None
    if name == "auto":
        name = next(rule.algorithm for rule in AUTO[collective] if rule.fits(situation))
        known = known | {name: built_in[name]}
    if name is None or name not in known:
        raise (TypeError if name is None else ValueError)(
            f"algorithm={algorithm!r:.80} is not known for {collective}; choose from auto, {', '.join(known)}"
        )
    checks = SETTINGS.get((collective, name), {})
    for setting, value in settings.items():
        if value is not None and setting not in checks:
            takers = [other for other in known if setting in SETTINGS.get((collective, other), ())]
            raise ValueError(
                f"{setting}={value!r:.80} means nothing to algorithm={algorithm!r:.80}; leave it out"
                + "".join(f", or pass algorithm={taker!r}" for taker in takers)
            )
    is_recordable = known[name] in RECORDABLE
    if known[name] is not built_in.get(name, known[name]):
        return Algorithm(f"{name}(registered)", known[name])
    if not checks:
        return Algorithm(name, known[name], is_recordable)
    bound = {setting: check(settings.get(setting)) for setting, check in checks.items()}
    shown = ", ".join(f"{setting}={value}" for setting, value in bound.items())
    return Algorithm(f"{name}({shown})", partial(known[name], **bound), is_recordable)


def size_limits(collective: str) -> list[int]:
    """The numbers of bytes past which `auto` may choose otherwise, or a recording not scale, ascending."""
    limits = {int(rule.max_bytes) for rule in AUTO[collective] if rule.max_bytes < math.inf}
    return sorted(limits.union(PLACE_BYTES if collective == "allreduce" else ()))


def sizes_like(collective: str, nbytes: int) -> tuple[int, int]:
    """The least and the most bytes for which `auto` is sure to choose as it does for `nbytes`."""
    limits = size_limits(collective)
    least = max((limit + 1 for limit in limits if limit < nbytes), default=0)
    return least, min((limit for limit in limits if limit >= nbytes), default=2**62)
