"""For the tests that `make test-rdma` runs on real verbs."""

import multiprocessing
import os
import re
import time
import traceback
from pathlib import Path

import pytest

import aiocoll
from aiocoll_transports.rdma.ports import list_ports
from support.net import free_port

ON_VERBS = bool(os.environ.get("TEST_RDMA"))
# The machine may be emulated, on a host that is busy.
PATIENCE = 240


def two_adapters():
    """The names of two ports to stripe over."""
    usable = [str(port) for port in list_ports() if port.problem is None]
    if len(usable) < 2:
        pytest.skip("striping needs two active RDMA ports")
    return usable[:2]


def link_to(ctx, peer):
    return ctx._comm.channels[peer].link


def grant_all(ctx):
    """Let one of two ranks send its grants, with no turn of the loop. Returns their targets."""
    link, deadline = link_to(ctx, 1 - ctx.rank), time.monotonic() + PATIENCE
    ctx._comm.channels[1 - ctx.rank].flush()
    while not all(target.is_granted for target in link.targets.all()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
        link.drain()
    return link.targets.all()


def pinned_bytes():
    """As the kernel counts them."""
    return int(re.search(r"VmPin:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def forked(fn, size, *, before=None, victim=None, run=aiocoll.run, **options):
    """The results of `fn(ctx)` in `size` processes. Unlike spawned ones, they need not import anything."""
    options = {"transport": "rdma", "token": "secret", "timeout": PATIENCE, **options}
    store = f"tcp://127.0.0.1:{free_port()}"

    async def main(rank):
        async with aiocoll.connect(store, rank=rank, size=size, **options) as ctx:
            return await fn(ctx)

    def be_rank(rank, pipe):
        try:
            if before is not None:
                before()
            pipe.send((run(main(rank)), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))

    processes, pipes, results = [], [], []
    try:
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            processes.append(multiprocessing.get_context("fork").Process(target=be_rank, args=(rank, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        for rank, pipe in enumerate(pipes):
            results.append((None, None) if rank == victim else pipe.recv())
            processes[rank].join(PATIENCE)
            assert processes[rank].exitcode == (-9 if rank == victim else 0)
    finally:
        for process, pipe in zip(processes, pipes, strict=False):
            process.kill()
            process.join()
            pipe.close()
    failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(results) if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in results]
