"""Tries two ranks against each other, and checks what arrives."""

import statistics
import time

import numpy as np

import aiocoll
from aiocoll.cli._doctor.report import Finding, Problem
from aiocoll_transports.net.bind_address import LOOPBACK

_SMALL, _LARGE = 1, 1 << 20  # Elements of int32.
_SECONDS_PER_SIZE = 0.1
_MOST_ROUNDS = 200
_SELF_TEST_TIMEOUT = 60

UNMEASURED = dict.fromkeys(("transport", "latency_us", "bytes_per_second"))


async def measure(ctx: aiocoll.Context, peer: int, finding: Finding, timeout: float) -> None:
    """Both ranks call this. The lower one adds latency and bandwidth to its `finding`."""
    if peer < ctx.rank:
        for count in _SMALL, _LARGE:
            await _echo(ctx, peer, count, timeout)
        return
    latency, large = [await _one_way(ctx, peer, count, finding, timeout) for count in (_SMALL, _LARGE)]
    transport, bandwidth = ctx.transport_to(peer), 4 * _LARGE / large
    finding.facts |= {"transport": transport, "latency_us": latency * 1e6, "bytes_per_second": bandwidth}
    figures = f"{transport}, {latency * 1e6:,.1f} us, {bandwidth / 1e6:,.1f} MB/s"
    finding.summary = f"{finding.summary}, {figures}" if finding.summary else figures


async def _one_way(ctx: aiocoll.Context, peer: int, count: int, finding: Finding, timeout: float) -> float:
    """Half the median time of a round trip. The first makes the link, so it is not counted."""
    sent, echoed = np.arange(count, dtype=np.int32), np.empty(count, np.int32)
    times: list[float] = []
    intact, last = True, False
    while not last:
        last = len(times) >= _MOST_ROUNDS or (len(times) > 2 and sum(times[1:]) > _SECONDS_PER_SIZE)
        sent[0] = last  # Tells the peer when to stop.
        echoed.fill(-1)
        start = time.perf_counter()
        await ctx.sendrecv(sent, peer, echoed, peer, timeout=timeout)
        times.append(time.perf_counter() - start)
        intact &= np.array_equal(sent, echoed)
    if not intact:
        finding.problems.append(_corruption(f"what rank {peer} echoed is not what was sent"))
    return statistics.median(times[1:]) / 2


async def _echo(ctx: aiocoll.Context, peer: int, count: int, timeout: float) -> None:
    buf = np.zeros(count, np.int32)
    while not buf[0]:
        await ctx.recv(buf, peer, timeout=timeout)
        await ctx.send(buf, peer, timeout=timeout)


async def check_allreduce(ctx: aiocoll.Context, finding: Finding) -> None:
    """Every rank calls this, and learns whether all got the right sum."""
    values = np.arange(_LARGE, dtype=np.int32) % 1000
    problem, right = _corruption("an allreduce gave a wrong sum"), False
    try:
        total = await ctx.allreduce(values + ctx.rank)
        right = np.array_equal(total, values * ctx.size + sum(range(ctx.size)))
    except (aiocoll.MismatchError, aiocoll.AbortedError) as error:
        problem = Problem("error", str(error), "give every rank the same settings and version of aiocoll")
    if not await ctx.agree(right):
        finding.problems.append(problem)
    finding.summary += f"{', ' * bool(finding.summary)}allreduce {'wrong' if finding.problems else 'right'}"


def _corruption(text: str) -> Problem:
    return Problem("error", text, "reinstall aiocoll; if it stays wrong, test the memory and the adapters")


async def _try_each_other(ctx: aiocoll.Context) -> Finding:
    finding = Finding("self-test", "")
    await measure(ctx, 1 - ctx.rank, finding, _SELF_TEST_TIMEOUT)
    await check_allreduce(ctx, finding)
    return finding


def self_test(transport: str) -> Finding:
    """Two new processes, which keep to loopback whatever the environment says."""
    try:
        finding, _ = aiocoll.spawn(
            _try_each_other,
            2,
            transport=transport,
            interface=LOOPBACK,
            advertise=LOOPBACK,
            join=False,
            timeout=_SELF_TEST_TIMEOUT,
        )
    except (aiocoll.AiocollError, OSError, ValueError) as error:
        problem = Problem.worded("error", error, "fix what is reported above, and try again")
        return Finding("self-test", f"{transport} failed", UNMEASURED | {"transport": transport}, [problem])
    return finding
