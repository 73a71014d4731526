"""A repeated synchronous call skips the request, and behaves as one that does not."""

import ctypes
import functools
import os
import signal
import tempfile
from datetime import timedelta
from unittest import mock

import pytest

import aiocoll
from support.torch_ranks import Checks, calls_of, context_of

torch = pytest.importorskip("torch")
dist, Op = torch.distributed, torch.distributed.ReduceOp

# A call goes the long way if it is the first of its kind, or while the loop's thread is at work.
REPEATS = 50


@functools.cache
def aside():
    return dist.new_group(backend="gloo")


checks = Checks(2, prepare=aside)


def own(rank=None):
    return torch.arange(8.0).reshape(2, 4) + 10 * (dist.get_rank() if rank is None else rank)


@checks.add
def a_synchronous_call_through_cpp_gets_a_real_work():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    for _ in range(REPEATS):
        assert dist.ProcessGroup.allreduce(dist.group.WORLD, [tensor := torch.ones(2)], options).wait()
        assert tensor.tolist() == [2, 2]


def all_reduce(make, **options):
    return dist.all_reduce(tensor := make(own()), Op.MAX, **options), tensor, own(1)


def reduce(make, **options):
    expected = own(0) + own(1) if dist.get_rank() else own(0)
    return dist.reduce(tensor := make(own()), 1, **options), tensor, expected


def broadcast(make, **options):
    return dist.broadcast(tensor := make(own()), 1, **options), tensor, own(1)


def all_gather_single(make, **options):
    output = make(torch.zeros(4, 4))
    return dist.all_gather_single(output, make(own()), **options), output, torch.cat([own(0), own(1)])


def reduce_scatter_single(make, **options):
    output, expected = make(torch.zeros(2, 2)), (own(0) + own(1))[dist.get_rank()] / 2
    return dist.reduce_scatter_single(output, make(own()), Op.AVG, **options), output, expected


def barrier(make, **options):
    return dist.barrier(**options), own(), own()


CALLS = [all_reduce, reduce, broadcast, all_gather_single, reduce_scatter_single, barrier]


def run(call, make=torch.clone, **options):
    work, result, expected = call(make, **options)
    if work is not None:
        work.wait()
    assert result.flatten().tolist() == expected.flatten().tolist(), call.__name__


def warm_up(group=None):
    for _ in range(REPEATS):
        for call in CALLS:
            run(call, group=group)


def assert_in_step():
    dist.reduce_scatter(total := torch.zeros(1), [torch.ones(1)] * 2)  # whose parts are numbered
    assert total == 2


@checks.add
def repeated_calls_make_no_request():
    changed = dist.new_group()
    changed.set_timeout(timedelta(seconds=29))
    for group in dist.group.WORLD, changed:
        for call in CALLS:
            with mock.patch.object(calls_of(group), "_start", wraps=calls_of(group)._start) as long_way:
                for _ in range(REPEATS):
                    run(call, group=group)
            assert long_way.call_count < REPEATS, call.__name__


@checks.add
def ranks_may_differ_in_async_op_shape_and_strides():
    warm_up()
    for options in [
        {"async_op": True},
        {"make": torch.flatten},
        {"make": lambda tensor: tensor.t().contiguous().t()},
        {"make": torch.nn.Parameter},
    ]:
        for call in CALLS:
            run(call, **(options if dist.get_rank() else {}))
        assert_in_step()


@checks.add
def the_work_of_a_synchronous_call_is_whole():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    for _ in range(REPEATS):
        work = dist.group.WORLD.allreduce([tensor := torch.ones(2)], options)
        assert isinstance(work, dist.Work)
        assert (work.wait(), work.is_completed(), work.exception()) == (True, True, None)
        assert work.result()[0] is tensor
        assert work.get_future().wait()[0].tolist() == [2, 2]


@checks.add
def a_graph_may_wait_for_the_tensor_of_a_synchronous_call():
    from torch.distributed import _functional_collectives as functional

    with functional.allow_inflight_collective_as_graph_input_ctx():
        for _ in range(REPEATS):
            dist.all_reduce(tensor := torch.ones(2))
            assert torch.ops._c10d_functional.wait_tensor(tensor).tolist() == [2, 2]


@checks.add
def a_factor_is_not_lost():
    warm_up()
    for op, expected in [(Op.SUM, 2), (dist._make_nccl_premul_sum(3.0), 6)] * 3:
        dist.all_reduce(tensor := torch.ones(1), op)
        assert tensor == expected


@checks.add
def a_mismatch_is_torchs_kind_of_error():
    for length in [4, 5] * REPEATS:
        dist.all_reduce(torch.ones(length))
    with pytest.raises(dist.DistBackendError, match=r"MismatchError.*float32\[5\]"):
        dist.all_reduce(torch.ones(4 + dist.get_rank()))
    assert_in_step()


@checks.add
def uneven_pieces_are_refused_though_the_context_knows_them():
    ctx, output = context_of(dist.group.WORLD), torch.zeros(2 - dist.get_rank())
    for _ in range(REPEATS):
        ctx.reduce_scatter(torch.ones(3), "sum", out=output)
    with pytest.raises(ValueError, match="the input has 3 elements"):
        dist.reduce_scatter_single(output, torch.ones(3))
    assert_in_step()


@checks.add
def a_changed_timeout_holds():
    group = dist.new_group()
    warm_up(group)
    if dist.get_rank() == 0:
        group.set_timeout(timedelta(seconds=0.1))
        for _ in range(2):
            with pytest.raises(dist.DistBackendError, match=r"after 0\.1 s") as caught:
                run(all_reduce, group=group)
            assert isinstance(caught.value.__cause__, aiocoll.CollectiveTimeoutError)
    dist.barrier(aside())


@checks.add
def ctrl_c_cancels_the_call():
    def interrupt_the_wait(number, frame):
        while frame is not None and frame.f_code.co_name != "_wait_for_end":
            frame = frame.f_back
        if frame is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    warm_up()
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, interrupt_the_wait)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        with pytest.raises(KeyboardInterrupt):
            run(all_reduce)
    dist.barrier(aside())
    if dist.get_rank() == 1:
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            run(all_reduce, lambda tensor: tensor.repeat(1000, 1000))
    assert_in_step()


@checks.add
def the_profiler_sees_every_call():
    warm_up()
    with torch.autograd.profiler.profile() as profile:
        for _ in range(REPEATS):
            run(all_reduce)
    assert [event.name for event in profile.function_events].count("aiocoll:all_reduce") == REPEATS


@checks.add
def an_asynchronous_call_advances_while_its_caller_keeps_the_gil():
    """Rank 0 reads from a pipe, without letting go of the GIL, what rank 1 writes once it has the result."""
    warm_up()
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := f"{folder}/pipe")
        dist.broadcast_object_list(paths := [path], 0, aside())
        pipe, tensor = os.open(paths[0], os.O_RDWR), torch.ones(1000, 2000)
        libc = ctypes.PyDLL(None)
        dist.barrier(aside())
        work = dist.all_reduce(tensor, async_op=True)
        if dist.get_rank() == 0:
            assert libc.read(pipe, ctypes.create_string_buffer(1), 1) == 1
        try:
            work.wait(timedelta(seconds=20))
        finally:
            os.write(pipe, b"!")
            os.close(pipe)
    assert (tensor == 2).all()


outcomes, test_shortcut = checks.as_tests()
