"""Every algorithm returns what NumPy returns, for any number of ranks."""

import numpy as np
import pytest

from aiocoll.algorithms import Span
from support.algorithms import Trial, every_algorithm, ranks_on, reducer_for, run_all

SIZES = [*range(1, 18), 24, 32]
LAYOUTS = ["abab", "aab", "abcabcabc", "abacabab", "abcde", "baaaaab", "cbacbacbacbaab"]


@pytest.mark.parametrize("size", SIZES)
async def test_any_number_of_ranks_in_many_segments(size):
    async with ranks_on(size, chunk_size=16) as contexts:
        for collective, algorithm in every_algorithm():
            # Enough for three blocks, where a block holds two elements for each rank.
            long = 4 * size + 3 if collective == "allreduce" and algorithm.name != "ring" else 5
            for count in (0, 1, long):
                await Trial(contexts, count, in_place=size % 2).check(collective, algorithm)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 7, 8, 11, 13])
async def test_no_algorithm_relies_on_buffering(size):
    async with ranks_on(size, chunk_size=24, credit=False) as contexts:
        for case in every_algorithm():
            for count in (0, 29):
                await Trial(contexts, count, in_place=not size % 2).check(*case)


@pytest.mark.parametrize("hosts", LAYOUTS)
@pytest.mark.parametrize("credit", [True, False])
async def test_uneven_hosts_in_any_order(hosts, credit):
    async with ranks_on(hosts, chunk_size=32, credit=credit) as contexts:
        for case in every_algorithm("allreduce", "reduce_scatter", "allgather", "broadcast", "reduce"):
            await Trial(contexts, 37, seed=credit).check(*case)


@pytest.mark.parametrize("chunk_size", [1, 40, "1M"])
@pytest.mark.parametrize("in_place", [False, True])
async def test_a_users_operation(chunk_size, in_place):
    async with ranks_on("aabbb", chunk_size=chunk_size) as contexts:
        for case in every_algorithm("allreduce", "reduce_scatter", "reduce", "scan"):
            await Trial(contexts, 13, op=np.add, in_place=in_place).check(*case)


async def test_messages_too_large_to_go_unasked():
    async with ranks_on("abaab") as contexts:
        for case in every_algorithm():
            await Trial(contexts, 100_003).check(*case)


@pytest.mark.parametrize("hosts", ["aa", "aba", "abcabc", "aabbbcc", "a" * 8, "abc" * 4 + "a"])
@pytest.mark.parametrize(("dtype", "op"), [("float32", "sum"), ("complex64", "prod"), ("float64", "max")])
async def test_all_ranks_get_the_same_bits_whatever_the_timing(hosts, dtype, op):
    random = np.random.default_rng(len(hosts))
    data = random.normal(size=(len(hosts), 96)).astype(np.empty(0, dtype).real.dtype).view(dtype)
    if op == "max":  # the winner among NaNs, or among zeros, depends on the order of the operands
        data[:, :32] = np.copysign(0.0, data[:, :32])
        data[:, 32:64] = (random.integers(1 << 50, size=(len(hosts), 32)) | 0x7FF8 << 48).view(dtype)
    results = {}
    for credit in (True, False):
        async with ranks_on(hosts, chunk_size=128, credit=credit) as contexts:
            for _, algorithm in every_algorithm("allreduce"):
                result = data.copy()
                spans = [[Span.of(row)] for row in result]
                order = contexts if credit else contexts[::-1]
                await run_all(order, algorithm.run, spans.__getitem__, reducer_for(op, dtype))
                np.testing.assert_allclose(
                    result[0], getattr(data, op)(0), rtol=1e-4, atol=1e-5 * (op == "sum")
                )
                results.setdefault(algorithm.name, set()).update(row.tobytes() for row in result)
    assert [name for name, outcomes in results.items() if len(outcomes) > 1] == []
