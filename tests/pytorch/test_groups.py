"""Groups and works: overlap, timeouts, bad input, and making and destroying groups."""

import functools
import gc
import threading
import time
import weakref
from datetime import timedelta

import psutil
import pytest

import aiocoll
from support.torch_ranks import Checks, calls_of, context_of, has_backends

torch = pytest.importorskip("torch")
dist, Op = torch.distributed, torch.distributed.ReduceOp

SIZE = 3
LONG = 20_000  # elements, at which each tensor of a list gets a call of its own
SWEEP_EVERY = 1024  # tagged calls
BRIEF = timedelta(seconds=0.2)


@functools.cache
def aside():
    """A group on which to line up without touching the one under test."""
    return dist.new_group()


checks = Checks(SIZE, prepare=aside)


def assert_usable(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor == dist.get_world_size(group)


@checks.add
def a_call_advances_while_its_caller_does_other_things():
    tensor = torch.ones(2_000_000)
    if dist.get_rank():
        dist.barrier(aside())
    work = dist.all_reduce(tensor, async_op=True)
    if dist.get_rank() == 0:
        assert not work.is_completed()
        dist.barrier(aside())
    while not work.is_completed():
        time.sleep(0.001)
    assert work.is_success()
    assert work.result()[0] is tensor
    assert (tensor == SIZE).all()


@checks.add
def a_callback_may_wait_for_another_call():
    def twice(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert (dist.all_reduce(torch.ones(500_000), async_op=True).get_future().then(twice).wait() == 9).all()


@checks.add
def a_timeout_names_who_is_missing():
    group = dist.new_group([0, 1])
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1") as caught:
            group.barrier(timeout=BRIEF).wait()
        assert isinstance(caught.value.__cause__, aiocoll.CollectiveTimeoutError)
        group.set_timeout(BRIEF)
        with pytest.raises(dist.DistBackendError, match=r"after 0\.2 s"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier(aside())
    dist.destroy_process_group(group)


@checks.add
def a_wait_that_times_out_leaves_the_call_running():
    tensor = torch.ones(1)
    if dist.get_rank():
        dist.barrier(aside())
    work = dist.all_reduce(tensor, async_op=True)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"timed out after 0\.2 s"):
            work.wait(BRIEF)
        with pytest.raises(RuntimeError, match=r"timed out after 0\.01 s"):
            work.wait(0.01)
        dist.barrier(aside())
    work.wait()
    assert tensor == SIZE


@checks.add
def a_receive_times_out_and_loses_no_message():
    group, tensor = dist.new_group(), torch.tensor([dist.get_rank()])
    if dist.get_rank() == 0:
        group.set_timeout(BRIEF)
        with pytest.raises(RuntimeError, match="recv from rank 1 with tag 7 timed out"):
            dist.recv(tensor, 1, group, tag=7)
        group.set_timeout(timedelta(seconds=30))
    dist.barrier(aside())
    if dist.get_rank() < 2:
        (dist.send if dist.get_rank() else dist.recv)(tensor, 1 - dist.get_rank(), group, tag=7)
        assert tensor == 1
    dist.destroy_process_group(group)


@checks.add
def a_mismatch_fails_the_future_too():
    future = dist.all_reduce(torch.ones(5 if dist.get_rank() == 1 else 4), async_op=True).get_future()
    with pytest.raises(RuntimeError, match=r"MismatchError.*float32\[5\]"):
        future.wait()
    assert_usable()


@checks.add
def ranks_that_disagree_on_a_call_of_several_parts_stay_in_step():
    def all_gather(length):
        dist.all_gather([torch.ones(length) for _ in range(SIZE)], torch.ones(length))

    def scatter(root):
        dist.scatter(torch.ones(1), [torch.ones(1)] * SIZE if dist.get_rank() == root else None, root)

    odd = dist.get_rank() == 1
    for message, call in [
        ("all_gather.in 3 parts", lambda: all_gather(LONG if odd else 1)),
        ("scatter.from rank 1", lambda: scatter(int(odd))),
        ("truncated average", lambda: dist.all_reduce(torch.tensor(1), Op.AVG if odd else Op.SUM)),
        ("scatter.from rank 0", lambda: dist.barrier() if odd else scatter(0)),
    ]:
        with pytest.raises(dist.DistBackendError, match=f"MismatchError.*{message}"):
            call()
        assert_usable()


@checks.add
def calls_of_several_parts_outlast_the_sweeping_of_their_tags():
    pieces = [torch.ones(1)] * SIZE
    for _ in range(SWEEP_EVERY // SIZE + 30):
        dist.reduce_scatter(total := torch.zeros(1), pieces)
        assert total == SIZE


@checks.add
def a_refused_call_fails_its_peers_and_keeps_the_order():
    def row(length=SIZE):
        return torch.ones(length)

    def rows(count=SIZE):
        return [row() for _ in range(count)]

    backend = calls_of(dist.group.WORLD)  # since torch 2.14, its dispatcher refuses a sparse tensor first
    cases = [
        ("bool", lambda bad: dist.all_reduce(row().bool() if bad else row(), dist.ReduceOp.AVG)),
        ("to_dense", lambda bad: backend.broadcast(row().to_sparse() if bad else row(), 0).wait()),
        ("input_list has 2 entries", lambda bad: dist.reduce_scatter(row(), rows(SIZE - bad))),
        ("tensor_list has 2", lambda bad: dist.all_gather([row(LONG)] * (SIZE - bad), row(LONG))),
        ("float32", lambda bad: dist.reduce_scatter(row(), rows(), Op.BAND if bad else Op.SUM)),
        ("output_tensor_list has 2", lambda bad: dist.all_to_all(rows(SIZE - bad), rows())),
        ("pass one with 9", lambda bad: dist.all_gather_single(row(9 - bad), row())),
        ("input_split_sizes", lambda bad: dist.all_to_all_single(row(), row(), None, [1, 1, 1 + bad])),
    ]
    for message, call in cases:
        if dist.get_rank() == 0:
            with pytest.raises((TypeError, ValueError), match=message):
                call(True)
        else:
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                call(False)
        assert_usable()


@checks.add
def calls_that_never_reach_the_context_keep_the_order_too():
    class Interrupted(torch.Tensor):
        def dim(self):
            raise KeyboardInterrupt

    def in_the_middle_of_other_work():
        def finalizer():
            with pytest.raises(RuntimeError, match="before or after"):
                world.allreduce([torch.ones(1)])

        context_of(world)._portal.borrow(finalizer)
        raise RuntimeError

    world = dist.group.WORLD
    for error, call in [
        (KeyboardInterrupt, lambda: world.allreduce([torch.ones(1).as_subclass(Interrupted)])),
        (TypeError, calls_of(world).allreduce),
        (RuntimeError, in_the_middle_of_other_work),
    ]:
        if dist.get_rank() == 0:
            with pytest.raises(error):
                call()
        else:
            with pytest.raises(dist.DistBackendError, match="rank 0"):
                dist.all_reduce(torch.ones(1))
        assert_usable()
        dist.reduce_scatter(total := torch.zeros(1), [torch.ones(1)] * SIZE)  # whose parts are numbered
        assert total == SIZE


@checks.add
def a_finalizer_on_our_thread_may_destroy_a_group():
    group, tensor = dist.new_group(), torch.ones(2_000_000)
    if dist.get_rank():
        dist.barrier(aside())
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if dist.get_rank() == 0:
        destroyed = threading.Event()
        context_of(group)._portal.defer(lambda: (dist.destroy_process_group(group), destroyed.set()))
        assert destroyed.wait(20)
        dist.barrier(aside())
    work.wait()
    assert (tensor == SIZE).all()
    if dist.get_rank():
        dist.destroy_process_group(group)
    context_of(group)._portal._thread.join()
    with pytest.raises(dist.DistBackendError, match="closed"):
        group.allreduce(tensor)


@checks.add
def cpp_keeps_a_work_as_long_as_it_needs_it_and_no_longer():
    def boxed(tensor):
        box = dist.all_reduce(tensor, async_op=True).boxed()
        return lambda: dist.Work.unbox(box).wait()

    def registered(tensor):
        torch._C._distributed_c10d._register_work(tensor, dist.all_reduce(tensor, async_op=True))
        return lambda: torch.ops._c10d_functional.wait_tensor(tensor)

    for hand_over in boxed, registered:
        wait = hand_over(tensor := torch.ones(500_000))
        gc.collect()
        wait()
        assert (tensor == SIZE).all()
        watch = weakref.ref(tensor)
        del wait, tensor
        while watch() is not None:
            context_of(dist.group.WORLD).stats()  # lets the loop's thread finish its turn
            gc.collect()


@checks.add
def a_monitored_barrier_names_all_who_are_missing():
    group = dist.new_group()
    group.monitored_barrier(timedelta(seconds=30))
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="ranks 1-2 did not"):
            group.monitored_barrier(BRIEF, wait_all_ranks=True)
    dist.barrier(aside())
    dist.destroy_process_group(group)


@checks.add
def coalesced_calls_have_one_work():
    rank, cpu = dist.get_rank(), torch.device("cpu")
    told, got = torch.tensor([rank]), torch.tensor([-1])
    if rank:
        dist.barrier(aside())
    with dist._coalescing_manager(device=cpu, async_ops=True) as manager:
        dist.broadcast(told, 2, async_op=True)
        dist.irecv(got, (rank + 1) % SIZE)
        dist.isend(torch.tensor([rank]), (rank - 1) % SIZE)
    (work,) = manager.works
    future = work.get_future()
    if rank == 0:
        assert (work.is_completed(), future.done()) == (False, False)
        dist.barrier(aside())
    assert [tensor.item() for tensor in future.wait()] == [2, (rank + 1) % SIZE, rank]
    assert work.wait()
    assert work.is_completed()
    with pytest.raises(dist.DistBackendError, match="MismatchError"), dist._coalescing_manager(device=cpu):
        dist.all_reduce(torch.ones(1 + rank))
    assert_usable()


@checks.add
def splits_that_disagree_are_found():
    with pytest.raises(ValueError, match="output_split_sizes"):
        dist.all_to_all_single(torch.ones(SIZE), torch.ones(SIZE), [2, 1, 0], None)


@checks.add
def what_cannot_work_says_what_does():
    if not has_backends():
        with pytest.raises(NotImplementedError, match=r"torch 2\.14.*new_group"):
            dist.group.WORLD.split_group([0, 1])
        with pytest.raises(ValueError, match=r"needs torch 2\.14.*new_group\(backend='gloo'\)"):
            dist.new_group(backend="cpu:aiocoll,cuda:gloo")
    with pytest.raises(TypeError, match="give a dict"):
        dist.new_group(pg_options="tcp")
    with pytest.raises(TypeError, match="torch decides"):
        dist.new_group(pg_options={"rank": 0})


@checks.add
def subgroups_have_their_own_ranks_and_settings():
    group = dist.new_group([0, 2], pg_options={"transport": "tcp"}, group_desc="ends")
    if dist.get_rank() != 1:
        dist.broadcast(tensor := torch.tensor(dist.get_rank()), 2, group)
        assert (tensor, group.group_desc, group.name()) == (2, "ends", "aiocoll")
        assert context_of(group).transport_to(1 - group.rank()) == "tcp"
    assert_usable(dist.new_group([dist.get_rank()], use_local_synchronization=True))


@checks.add
def destroying_a_group_finishes_its_calls():
    group, tensor = dist.new_group(), torch.ones(2_000_000)
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert (tensor == SIZE).all()
    with pytest.raises(dist.DistBackendError, match="closed"):
        group.allreduce(tensor)


@checks.add
def starting_again_on_one_store_leaks_nothing():
    rank, store, held = dist.get_rank(), dist.distributed_c10d._get_default_store(), []
    for _ in range(3):
        dist.destroy_process_group()
        assert "aiocoll" not in [thread.name for thread in threading.enumerate()]
        held.append(psutil.Process().num_fds())
        dist.init_process_group("aiocoll", store=store, rank=rank, world_size=SIZE)
        assert_usable()
    assert held[2] <= held[1]


outcomes, test_group = checks.as_tests()
