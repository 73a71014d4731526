"""`new_group` joins the ranks that were listed, in the order listed, or nobody."""

import os
import signal
import time
from datetime import timedelta

import pytest

from support.torch_ranks import failures, run_ranks

torch = pytest.importorskip("torch")
dist = torch.distributed

SIZE = 4


def members(group):
    dist.all_gather_single(ranks := torch.zeros(group.size()), torch.tensor([1.0 * dist.get_rank()]), group)
    return ranks.tolist()


def ranks_that_list_different_groups_get_their_own():
    for local in False, True, True:  # torch uses a name again once its group is destroyed
        ranks = [0, 3] if dist.get_rank() in (0, 3) else [1, 2]
        time.sleep(0.2 * (dist.get_rank() % 2))  # 0 and 2 come first, and would fit together
        group = dist.new_group(ranks, use_local_synchronization=local)
        assert members(group) == ranks
        dist.destroy_process_group(group)


def ranks_that_list_absentees_are_not_joined_in_their_place():
    ranks = {0: [0, 3], 2: [1, 2]}.get(dist.get_rank())
    if ranks is None:
        dist.new_group([0])
    else:
        with pytest.raises(dist.DistBackendError, match=rf"{ranks[0]}, {ranks[1]}\].*never came"):
            dist.new_group(ranks, timeout=timedelta(seconds=1))
    dist.barrier()


def an_order_is_kept():
    assert members(dist.new_group([2, 0, 3, 1], sort_ranks=False)) == [2, 0, 3, 1]


def ranks_that_disagree_on_the_order_all_fail():
    with pytest.raises(dist.DistBackendError, match="same order"):
        dist.new_group([0, 1, 3, 2] if dist.get_rank() == 0 else [0, 1, 2, 3], sort_ranks=False)
    assert members(dist.new_group()) == [0, 1, 2, 3]


def a_new_world_does_not_join_the_stragglers_of_the_old_one():
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    for world in [0, 1, 2, 3], [0, 1] if rank < 2 else [2, 3]:
        dist.destroy_process_group()
        if world == [2, 3]:
            store.wait(["the first world has formed"])
        dist.init_process_group("aiocoll", store=store, rank=world.index(rank), world_size=len(world))
        if world == [0, 1]:
            store.set("the first world has formed", "yes")
    if rank in (0, 3):  # rank 0 of one world, and rank 1 of the other
        with pytest.raises(dist.DistBackendError, match="never came"):
            dist.new_group(timeout=timedelta(seconds=1))
    store.set(f"done {rank}", "yes")
    store.wait([f"done {rank}" for rank in range(SIZE)])


CHECKS = [
    ranks_that_list_different_groups_get_their_own,
    ranks_that_list_absentees_are_not_joined_in_their_place,
    an_order_is_kept,
    ranks_that_disagree_on_the_order_all_fail,
    a_new_world_does_not_join_the_stragglers_of_the_old_one,
]


def run_checks():
    return failures(CHECKS)


@pytest.fixture(scope="module")
def outcomes():
    return run_ranks(run_checks, SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("name", [each.__name__ for each in CHECKS])
def test_new_group(outcomes, name):
    failure = "\n".join(rank[name] for rank in outcomes).strip()
    assert not failure, failure


def meet_without(gone, killed):
    dist.barrier()
    if dist.get_rank() == gone:
        return os.kill(os.getpid(), signal.SIGKILL) if killed else None
    with pytest.raises(dist.DistBackendError) as caught:
        dist.new_group(timeout=timedelta(hours=1))
    return str(caught.value)


@pytest.mark.parametrize(("gone", "killed"), [(0, True), (2, False)])
def test_a_rank_that_has_gone_is_not_waited_for(gone, killed):
    errors = run_ranks(meet_without, 3, gone, killed)
    del errors[gone]
    assert all("cannot form" in error for error in errors), errors
    assert any(f"rank {gone} of the world" in error for error in errors), errors
