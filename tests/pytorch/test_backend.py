"""Since torch 2.14 aiocoll is a backend in a group of torch's own, beside those of other devices."""

import gc
import json
import os
import subprocess
import sys
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from aiocoll._integrations.torch import holders
from support.torch_ranks import LOOPBACK_ONLY, Checks, calls_of, context_of

SIZE, CPU, CUDA = 3, torch.device("cpu"), torch.device("cuda", 0)

checks = Checks(SIZE)


def collectives_made(group):
    return context_of(group)._inner._comm.collectives_made


def assert_usable(group):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor == group.size()


@checks.add
def each_device_goes_to_its_own_backend():
    """Gloo stands in for NCCL. With no GPU, it is the CPU's tensors that take each way in turn."""
    for cpu, cuda in ("aiocoll", "gloo"), ("gloo", "aiocoll"):
        group = dist.new_group(backend=f"cpu:{cpu},cuda:{cuda}")
        assert [group._get_backend(device).name() for device in (CPU, CUDA)] == [cpu, cuda]
        before = collectives_made(group)
        assert_usable(group)
        assert collectives_made(group) - before == (cpu == "aiocoll")
        assert group._get_backend(CUDA).allreduce([tensor := torch.ones(1)], dist.AllreduceOptions()).wait()
        assert (tensor, collectives_made(group) - before) == (SIZE, 1)
        dist.destroy_process_group(group)


@checks.add
def a_mixed_group_has_whole_works_and_leaves_the_others_options_alone():
    rank, options = dist.get_rank(), dist.ProcessGroupGloo._Options()
    group = dist.new_group(backend="cpu:aiocoll,cuda:gloo", pg_options=options)
    if rank == 0:
        assert {dist.recv(torch.ones(1), group=group) for _ in range(SIZE - 1)} == {1, 2}
    else:
        dist.send(torch.ones(1), 0, group)
    work = dist.all_reduce(tensor := torch.ones(1), group=group, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert tensor == SIZE
    dist.gather_single(torch.tensor([rank]), gathered := torch.zeros(SIZE, dtype=torch.int64), 1, group)
    assert gathered.tolist() == ([0, 1, 2] if rank == 1 else [0, 0, 0])


@checks.add
def the_works_of_other_backends_answer_as_before():
    gloo, rank = dist.new_group(backend="gloo"), dist.get_rank()
    work = dist.all_reduce(torch.ones(1), group=gloo, async_op=True)
    work.wait()
    assert work.is_completed()
    assert work.result()[0] == SIZE
    if rank == 2:
        dist.send(torch.ones(1), 0, gloo)
    elif rank == 0:
        assert dist.recv(torch.ones(1), group=gloo) == 2
    with pytest.raises(RuntimeError, match="does not support gather"):
        gloo.gather_single(torch.ones(SIZE), torch.ones(1), dist.GatherOptions())


@checks.add
def a_work_that_wraps_one_of_ours_is_not_taken_for_it():
    class Doubling(dist.Work):
        future = None

        def get_future(self):
            self.future = self.future or inner.get_future().then(lambda done: done.value()[0] * 2)
            return self.future

    inner = dist.all_reduce(torch.ones(1), async_op=True)
    inner.wait()
    holder = dist.ProcessGroup.barrier(holders._WorkCarrier(Doubling()), dist.BarrierOptions())
    assert not holder.is_completed()
    assert holder.get_future().wait() == 2 * SIZE


@checks.add
def a_mixture_that_torch_would_spoil_is_refused():
    dist.Backend.register_backend("other", lambda *_: None, devices=["cuda"])
    with pytest.raises(ValueError, match=r"only one backend of a third party.*new_group\(backend='other'\)"):
        dist.new_group(backend="cpu:aiocoll,cuda:other")


@checks.add
def the_operators_of_c10d_may_be_called():
    world, op = dist.group.WORLD.boxed(), torch.classes.c10d.ReduceOp()
    _, work = torch.ops.c10d.allreduce_([tensor := torch.ones(2)], world, op, None, True, -1)
    dist.Work.unbox(work).wait()
    assert tensor.tolist() == [SIZE] * 2
    _, work = torch.ops.c10d._allgather_base_(joined := torch.zeros(2 * SIZE), tensor, world, True, -1)
    dist.Work.unbox(work).wait()
    assert joined.tolist() == [SIZE] * 2 * SIZE


@checks.add
def a_group_splits():
    for backend in "aiocoll", "cpu:aiocoll,cuda:gloo":
        parent = dist.new_group(backend=backend)
        for _ in range(2):
            part = parent.split_group([0, 2], timeout=timedelta(seconds=7), group_name=f"ends of {backend}")
            if dist.get_rank() == 1:
                assert part is None
            else:
                assert (part.rank(), part.size()) == (dist.get_rank() // 2, 2)
                assert part._get_backend(CPU).options._timeout == timedelta(seconds=7)
                part.allreduce([tensor := torch.tensor([dist.get_rank() + 1])]).wait()
                assert tensor == 4
                part.shutdown()
            if backend != "aiocoll":
                break  # Gloo could not meet twice under one name
        assert_usable(parent)


@checks.add
def a_group_bound_to_a_device_splits_and_makes_groups():
    """torch asks for an accelerator here, though nothing touches it, so it is told that there is one."""
    rank, store = dist.get_rank(), dist.PrefixStore("bound", dist.distributed_c10d._get_default_store())
    accelerator = {"is_available": lambda: True, "device_count": lambda: 1}
    dist.destroy_process_group()
    with mock.patch.multiple(torch.accelerator, **accelerator, current_accelerator=lambda **_: CUDA):
        dist.init_process_group("aiocoll", store=store, rank=rank, world_size=SIZE, device_id=CUDA)
        assert dist.group.WORLD.bound_device_id == CUDA
        groups = [dist.split_group(split_ranks=[[0, 1], [2]]), dist.split_group(split_ranks=[[1, 2]])]
        groups.append(dist.new_group([0, 2]))
    sizes = [dist.get_world_size(group) for group in groups]
    assert sizes == [[2, -1, 2], [2, 2, -1], [1, 2, 2]][rank]
    for group in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            assert_usable(group)
    dist.destroy_process_group()
    dist.init_process_group("aiocoll", store=dist.PrefixStore("free", store), rank=rank, world_size=SIZE)


@checks.add
def the_timeout_may_be_changed():
    group = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.warns(FutureWarning):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1), group)
        with pytest.raises(dist.DistBackendError, match=r"after 0\.1 s"):
            assert_usable(group)
    dist.monitored_barrier()


@checks.add
def the_nan_check_works():
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
        group = dist.new_group()
    for _ in range(30):
        assert_usable(group)
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([float("nan")]), group=group)


@checks.add
def the_flight_recorder_has_the_calls():
    def ours():
        entries = json.loads(c10d._dump_fr_trace_json()).get("entries", [])
        return [entry for entry in entries if entry["process_group"][0] == group.group_name]

    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="100"):
        group = dist.new_group()
    dist.all_reduce(torch.ones(2, 5), group=group)
    if dist.get_rank() == 0:
        group.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(3), group=group)
    seen = [(entry["input_sizes"], entry["retired"]) for entry in ours()]
    assert seen == [([[2, 5]], True), ([[3]], False)][: 1 + (dist.get_rank() == 0)]
    dist.barrier()
    dist.destroy_process_group(group)


@checks.add
def torchs_debug_mode_wraps_it():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
        for _ in range(30):
            assert_usable(group)
        assert collectives_made(group) >= 30
        backend = weakref.ref(calls_of(group))
        dist.destroy_process_group(group)
        gc.collect()
        assert backend() is None
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


def test_torch_finds_the_backend_without_an_import():
    program = """import torch.distributed as dist
dist.init_process_group("aiocoll", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend_impl().name())"""
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | LOOPBACK_ONLY)
    assert output == b"aiocoll\n"


outcomes, test_backend = checks.as_tests()
