"""c10d's `reconfigure`: the program names the members, and the group stays the same object."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import aiocoll.torch
from support.torch_ranks import run_ranks


def start(store, rank, count):
    timeout = timedelta(seconds=30)
    dist.init_process_group("aiocoll", None, timeout, 1, 0, store, enable_reconfigure=True)
    assert dist.distributed_c10d._supports_reconfigure()
    store.set(f"handle {rank}", dist._get_reconfigure_handle())
    return [store.get(f"handle {peer}").decode() for peer in range(count)]


def mean_by_ddp(value):
    """DDP divides by the size that it reads in C++."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(value)])).backward()
    return dist.get_rank(), dist.get_world_size(), pytest.approx(model.module.weight.grad.item())


def lose_one_and_gain_one(store, rank):
    handles, seen = start(store, rank, 4), []
    if rank < 3:
        dist._reconfigure(1, handles[:3]).wait()
        seen.append(mean_by_ddp(rank))
        store.add("trained", 1)
        if rank == 0:
            while store.add("trained", 0) < 3:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.all_reduce(torch.ones(1))
        dist._reconfigure(2, handles[2:0:-1]).wait()
        seen.append(mean_by_ddp(rank))
    dist._reconfigure(3, set(handles[1:])).wait()
    assert dist.get_rank() == sorted(handles[1:]).index(handles[rank])
    dist.gather_single(torch.ones(1), gathered := torch.zeros(3), 0)
    assert gathered.sum() == (0 if dist.get_rank() else 3)
    return [*seen, mean_by_ddp(rank)[1:]]


def test_a_group_shrinks_and_grows():
    assert run_ranks(lose_one_and_gain_one, 4, backend=None) == [
        None,
        [(1, 3, 1), (1, 2, 1.5), (3, 2)],
        [(2, 3, 1), (0, 2, 1.5), (3, 2)],
        [(3, 2)],
    ]


def make_mistakes(store, rank):
    handles = start(store, rank, 2)
    with pytest.raises(dist.DistBackendError, match=r"no members.*_reconfigure"):
        dist.all_reduce(torch.ones(1))
    for bad in [], [handles[1 - rank]], handles * 2:
        with pytest.raises(ValueError, match="repeats a handle or lacks this rank's"):
            dist._reconfigure(1, bad)
    with pytest.raises(dist.DistBackendError, match="RendezvousError"):  # each takes itself for the first
        dist._reconfigure(1, [handles[rank], handles[1 - rank]], timeout=timedelta(seconds=0.3))
    with pytest.raises(ValueError, match="uuid=1 has been used"):
        dist._reconfigure(1, handles)
    dist._reconfigure(2, handles).wait()
    with pytest.raises(ValueError, match=r"use dist\._reconfigure"):
        aiocoll.torch.shrink()
    assert aiocoll.torch.agree()
    dist.barrier()
    dist.group.WORLD.abort()
    dist._reconfigure(3, handles).wait()
    return mean_by_ddp(rank)


def test_mistakes_are_named_and_leave_the_group_usable():
    assert run_ranks(make_mistakes, 2, backend=None) == [(0, 2, 0.5), (1, 2, 0.5)]
