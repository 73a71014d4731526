"""Whether an allreduce between two hosts advances while Python computes. `targets.py` reports it."""

import os
import secrets
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from cases import step, total
from contenders import CONTENDERS
from hosts import Cluster
from rank import make

RATE = "200mbit"
TRIAL_LOOPS = 1_000_000


def compute(loops):
    """Pure Python, and a fixed amount: processor time that the library takes makes it longer."""
    began = perf_counter()
    for _ in range(loops):
        pass
    return perf_counter() - began


async def time_rounds(library, nbytes, rounds):
    buf = library.zeros(nbytes // 4)
    start = partial(library.start_allreduce, buf)
    data, fresh, _, check = step(library, buf, start, buf, total(library.size, len(buf)))
    line_up = library.bind("allreduce", library.zeros(1))

    async def allreduce_beside(loops):
        await make(library, line_up)
        began = perf_counter()
        data[:] = fresh
        wait = start()
        compute(loops)
        returned = await make(library, wait)
        seconds = perf_counter() - began
        await make(library, line_up)
        if not check(returned):
            raise SystemExit(f"the allreduce returned a wrong result on rank {library.rank}")
        return seconds

    pace = min(compute(TRIAL_LOOPS) for _ in range(3)) / TRIAL_LOOPS
    await allreduce_beside(0)  # dials, and opens TCP's window
    times = []
    for _ in range(rounds):
        alone = await allreduce_beside(0)
        loops = round(alone / pace)
        times.append((alone, compute(loops), await allreduce_beside(loops)))
    return times


def be_rank(name, environment, folder, nbytes, rounds):
    os.environ.update(environment)
    library = CONTENDERS[name]

    async def main():
        async with library.join(folder):
            return await time_rounds(library, nbytes, rounds)

    return library.run(main())


def measure(name, nbytes, rounds):
    """For each round, the slower rank's seconds for the allreduce, the computing, and both at once."""
    with tempfile.TemporaryDirectory() as folder, Cluster(2, rate=RATE) as cluster:
        shared = {
            "AIOCOLL_STORE": f"tcp://{cluster.address(0)}:29500",
            "AIOCOLL_TOKEN": secrets.token_hex(),
            "AIOCOLL_SIZE": "2",
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
        }
        started = []
        for host in cluster.hosts:
            environment = {**shared, "AIOCOLL_RANK": str(host), "RANK": str(host)}
            started.append(cluster.start(host, be_rank, name, environment, Path(folder), nbytes, rounds))
        return np.max([result() for result in started], axis=0)
