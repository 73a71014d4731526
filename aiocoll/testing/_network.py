"""`Network`: runs ranks over simulated links, on a virtual clock."""

import asyncio
import itertools
import math
import operator
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from aiocoll._collectives.arguments import check_rank
from aiocoll._connect import closing_all, link_locally, local_settings
from aiocoll._settings import Duration, Settings
from aiocoll._settings.hosts import Hosts, name_hosts
from aiocoll._settings.units import parse_duration, parse_size
from aiocoll.testing import _deadlock
from aiocoll.testing._clock import VirtualLoop
from aiocoll.testing._fabric import Fabric
from aiocoll.testing._ranks import RankFunction, Ranks, check_function
from aiocoll.testing._wire import Shuffle
from aiocoll_transports.engine.reactor import reactor_for

Rate: TypeAlias = float | str
SomeRanks: TypeAlias = int | Iterable[int]

_BIT_RATE = re.compile(r"(\d+\.?\d*) *([kKmMgGtT]?)(?:[Bb]its?(?:/s)?|bps|b/s)")
_ENDLESS_SLICE_NS = 2**62


class Traffic(NamedTuple):
    """What ranks have sent. Headers and control messages take time on the network, but are not counted.

    Attributes:
        messages: How many messages were sent.
        bytes: Their bytes of payload.
    """

    messages: int
    bytes: int


@dataclass(eq=False)
class Network:
    """A simulated network with a virtual clock, on which ranks run aiocoll's real protocol.

    The same program and settings always give the same run.
    """

    _: KW_ONLY
    latency: Duration | Callable[[int, int], Duration] = "50us"
    """The time that a frame is on its way, or a function of the sending and the receiving rank."""
    bandwidth: Rate | Callable[[int, int], Rate] = "10Gbit/s"
    """A rate in bytes a second, or such a function. A host sends to other hosts one frame at a time."""
    local_latency: Duration | None = None
    """The latency between ranks on one host, if it differs."""
    local_bandwidth: Rate | None = None
    """The bandwidth between ranks on one host, if it differs."""
    seed: int | None = None
    """With a seed, frames are delayed at random, in order within a link, and some sends end late."""
    jitter: Duration = "200us"
    """The mean of the random delays that `seed` turns on."""
    buffering: bool = True
    """If false, no send ends before its receive has been posted."""
    _run: "_Run | None" = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            value = getattr(self, name)
            if not (value is None if name.startswith("local") else callable(value) and name != "jitter"):
                parse(value, name)
        if not isinstance(self.seed, SupportsIndex | None):
            raise TypeError(f"seed={self.seed!r:.80} must be an int, or None for no shuffling")

    def run(
        self,
        fn: RankFunction,
        size: int,
        *,
        hosts: Hosts | None = None,
        return_exceptions: bool = False,
        **connect_options: Any,
    ) -> list[Any]:
        """Run `await fn(ctx)` on `size` ranks over this network, and return their results by rank.

        It is like `run_ranks`, but makes its own event loop, so call it from a plain function. By default
        each rank has its own host. It raises `DeadlockError` as soon as nothing is left to happen but the
        default timeout.
        """
        check_function(fn)
        if asyncio._get_running_loop() is not None:
            raise RuntimeError(
                "Network.run makes its own event loop; call it from a plain def, not an async def"
            )
        if "transport" in connect_options:
            raise TypeError("a simulated network is its own transport; leave out transport=")
        settings = local_settings(size, connect_options)
        names = name_hosts(range(settings.size) if hosts is None else hosts, settings.size)
        self._run = run = _Run(self, names, settings, connect_options.get("timeout") is not None)
        try:
            with asyncio.Runner(loop_factory=lambda: run.loop) as runner:
                return runner.run(run.main(fn, return_exceptions))
        except BaseException as error:
            if self.seed is not None:
                error.add_note(f"Simulated with seed={self.seed}.")
            raise

    @property
    def elapsed(self) -> float:
        """Virtual seconds since the ranks began `fn`; after a run, until the last of them ended it."""
        run = self._latest()
        return min(run.loop.now, run.ended) - run.began

    def traffic(
        self, src: SomeRanks | None = None, dst: SomeRanks | None = None, *, between_hosts: bool = False
    ) -> Traffic:
        """Return the `Traffic` from ranks `src` to ranks `dst` in the present or last run.

        None means all ranks. With `between_hosts`, traffic within a host is left out.
        """
        fabric = self._latest().fabric
        sources, targets = self._ranks(src, "src"), self._ranks(dst, "dst")
        routes = [
            route
            for (a, b), route in fabric.routes.items()
            if a in sources and b in targets and not (between_hosts and fabric.hosts[a] == fabric.hosts[b])
        ]
        return Traffic(sum(route.messages for route in routes), sum(route.nbytes for route in routes))

    def partition(self, *sides: SomeRanks) -> None:
        """Silently cut each side, a list of ranks, off from all others. This replaces any earlier partition.

        Connections across the cut, and attempts to make one, wait and then fail after the contexts'
        `liveness_timeout`.
        """
        if not sides:
            raise TypeError("partition needs the ranks to cut off, as in partition([0, 1])")
        side_of: dict[int, int] = {}
        for number, side in enumerate(sides):
            for rank in self._ranks(side, "sides"):
                if side_of.setdefault(rank, number) != number:
                    raise ValueError(f"rank {rank} is on two sides of the partition; name it once")
        ways = itertools.permutations(self._ranks(None, "sides"), 2)
        self._running().fabric.block({(a, b) for a, b in ways if side_of.get(a) != side_of.get(b)})

    def block(self, src: SomeRanks | None = None, dst: SomeRanks | None = None) -> None:
        """Silently drop all that ranks `src` send to ranks `dst`. This replaces any earlier partition.

        None means all ranks, so `block(dst=2)` makes rank 2 stop hearing. A connection needs both directions,
        so those between the two sets fail as across a partition. All others go on working.
        """
        self._running().fabric.block(set(self._pairs(src, dst)))

    def reset(self, src: SomeRanks | None = None, dst: SomeRanks | None = None) -> None:
        """Reset the connections between ranks `src` and `dst`. Data on its way between them is lost."""
        fabric = self._running().fabric
        for pair in self._pairs(src, dst):
            fabric.reset(*pair)

    def heal(self) -> None:
        """End the partition. Links that have not yet failed deliver what they held, and lose nothing."""
        self._running().fabric.block(set())

    def _latest(self) -> "_Run":
        if self._run is None:
            raise RuntimeError("this network has not run yet; call its run() first")
        return self._run

    def _running(self) -> "_Run":
        if self._run is None or self._run.loop.is_closed():
            raise RuntimeError("this network is not running; partition and heal it from a rank's code")
        return self._run

    def _ranks(self, ranks: SomeRanks | None, argument: str) -> set[int]:
        size = len(self._latest().fabric.hosts)
        if ranks is None:
            return set(range(size))
        return {
            check_rank(rank, argument, size) for rank in (ranks if isinstance(ranks, Iterable) else [ranks])
        }

    def _pairs(self, src: SomeRanks | None, dst: SomeRanks | None) -> list[tuple[int, int]]:
        pairs = itertools.product(sorted(self._ranks(src, "src")), sorted(self._ranks(dst, "dst")))
        return [(a, b) for a, b in pairs if a != b]

    def _measure(self, src: int, dst: int, on_one_host: bool) -> tuple[float, float]:
        def read(name: str) -> float:
            if on_one_host and getattr(self, f"local_{name}") is not None:
                name = f"local_{name}"
            value = getattr(self, name)
            if callable(value):
                return _PARSERS[name](value(src, dst), f"{name}({src}, {dst})")
            return _PARSERS[name](value, name)

        return read("latency"), read("bandwidth")


class _Run:
    def __init__(
        self, network: Network, hosts: list[str], settings: Settings, timeout_was_given: bool
    ) -> None:
        shuffle = None
        if network.seed is not None:
            shuffle = Shuffle(random.Random(operator.index(network.seed)), _delay(network.jitter, "jitter"))
        self.loop = VirtualLoop(self._check_progress)
        self.fabric = Fabric(
            self.loop,
            hosts,
            network._measure,
            shuffle=shuffle,
            buffering=network.buffering,
            liveness_timeout=settings.liveness_timeout,
        )
        self.began, self.ended = 0.0, math.inf
        self._settings = settings
        self._timeout_was_given = timeout_was_given
        self._ranks: Ranks | None = None
        self._deadlock: _deadlock.DeadlockError | None = None

    async def main(self, fn: RankFunction, return_exceptions: bool) -> list[Any]:
        reactor = reactor_for(self.loop)
        reactor.slice_ns = _ENDLESS_SLICE_NS  # real time must play no part
        async with closing_all(
            await link_locally(self.fabric, self.fabric.hosts, self._settings)
        ) as contexts:
            self.began = self.loop.now
            self._ranks = Ranks(fn, contexts, return_exceptions, self._stop_clock)
            return await self._ranks.wait()

    def _stop_clock(self) -> None:
        self.ended = min(self.ended, self.loop.now)

    def _check_progress(self, wait: float) -> None:
        ranks = self._ranks
        if wait == math.inf or (
            wait > _deadlock.PROBES_WITHIN
            and ranks is not None
            and _deadlock.is_deadlocked(ranks, self.loop.timer_callbacks(), self._timeout_was_given)
        ):
            self._stop_clock()
            # Ranks may get stuck again while they are cancelled, but the first report is the one that helps.
            self._deadlock = self._deadlock or _deadlock.DeadlockError(
                _deadlock.describe(ranks) if ranks else "the ranks could not link to each other"
            )
            raise self._deadlock


def _delay(value: object, argument: str) -> float:
    seconds = parse_duration(value, argument)
    if seconds == math.inf:
        raise ValueError(f"{argument}={value!r:.80} must be finite; to cut ranks off, use partition()")
    return seconds


def _rate(value: object, argument: str) -> float:
    """Bytes a second. As is usual, the prefixes of bit rates are decimal; those of sizes are binary."""
    problem = (
        f"{argument}={value!r:.80} is not a rate; give bytes a second, or text such as '10Gbit/s' or '1GiB/s'"
    )
    rate: float
    if not isinstance(value, str):
        if isinstance(value, bool) or not isinstance(value, float | SupportsIndex):
            raise TypeError(problem)
        rate = float(value)
    elif bits := _BIT_RATE.fullmatch(value.strip()):
        rate = float(bits[1]) * 1000 ** " kmgt".index(bits[2].lower() or " ") / 8
    else:
        try:
            rate = math.inf if value.strip() == "inf" else parse_size(value.strip().removesuffix("/s"))
        except ValueError:
            raise ValueError(problem) from None
    if not rate > 0:
        raise ValueError(problem)
    return rate


_PARSERS = {
    "latency": _delay,
    "local_latency": _delay,
    "jitter": _delay,
    "bandwidth": _rate,
    "local_bandwidth": _rate,
}
