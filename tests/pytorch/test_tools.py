"""torch's profiler and CommDebugMode see the calls."""

import time

import pytest

from support.torch_ranks import Checks

torch = pytest.importorskip("torch")
dist = torch.distributed

checks = Checks(2)

LATE = 0.3


def profile_with_a_straggler(call):
    """Rank 1 starts its clock only once it hears that rank 0 has made the call."""
    gloo = dist.new_group(backend="gloo")
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        if dist.get_rank():
            dist.barrier(gloo)
            time.sleep(LATE)
        call(lambda: dist.get_rank() or dist.barrier(gloo, async_op=True))
    return [event for event in profile.function_events if event.name.startswith("aiocoll:")]


def assert_shows_the_wait(events, name, shapes):
    (event,) = events
    assert (event.name, event.input_shapes) == (name, shapes)
    assert dist.get_rank() or event.cpu_time_total > LATE * 1e6


@checks.add
def the_profiler_shows_a_wait_and_the_shapes():
    def call(announce):
        work = dist.all_gather([torch.ones(2, 3), torch.ones(2, 3)], torch.ones(2, 3), async_op=True)
        announce()
        work.wait()

    assert_shows_the_wait(profile_with_a_straggler(call), "aiocoll:all_gather", [[2, 3]])


@checks.add
def the_profiler_shows_a_wait_on_a_future():
    def call(announce):
        future = dist.all_reduce(torch.ones(5), async_op=True).get_future()
        announce()
        future.wait()

    assert_shows_the_wait(profile_with_a_straggler(call), "aiocoll:all_reduce", [[5]])


@checks.add
def the_profiler_shows_a_wait_for_a_message():
    def call(announce):
        work = (dist.isend if dist.get_rank() else dist.irecv)(torch.ones(7), 1 - dist.get_rank())
        announce()
        work.wait()

    name = "aiocoll:send" if dist.get_rank() else "aiocoll:recv"
    assert_shows_the_wait(profile_with_a_straggler(call), name, [[7]])


@checks.add
def a_call_in_the_profile_ends_with_the_call():
    with torch.autograd.profiler.profile() as profile:
        with pytest.raises(ValueError, match="pass one with 2"):
            dist.all_gather_single(torch.ones(3), torch.ones(1))
        dist.all_reduce(torch.ones(1))
        with torch.profiler.record_function("afterwards"):
            time.sleep(0.01)
    spans = {event.name: event.time_range for event in profile.function_events}
    assert spans["aiocoll:all_gather"].end <= spans["aiocoll:all_reduce"].end <= spans["afterwards"].start


@checks.add
def a_call_that_outlives_the_profile_leaves_it_first():
    from aiocoll._integrations.torch import observers

    with torch.autograd.profiler.profile() as profile:
        work = dist.irecv(tensor := torch.zeros(1), 1 - dist.get_rank())
        assert len(observers._open) == 1
    assert not observers._open
    dist.barrier()
    dist.send(torch.ones(1), 1 - dist.get_rank())
    work.wait()
    assert tensor == 1
    assert "aiocoll:recv" in [event.name for event in profile.function_events]


@checks.add
def comm_debug_mode_counts_as_on_gloo():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor.debug import CommDebugMode

    def count(group):
        with CommDebugMode() as mode:
            for _ in range(30):
                dist.all_reduce(total := torch.ones(2), group=group)
            dist.all_gather([torch.ones(2), torch.ones(2)], total, group)
            dist.all_gather_single(joined := torch.ones(4), total, group)
            dist.broadcast(total, 0, group, async_op=True).wait()
            dist.all_to_all_single(torch.ones(2), total, group=group)
            functional.all_reduce(total, "sum", group).wait()
            dist.send(total, 0, group) if dist.get_rank() else dist.recv(total, group=group)
        assert joined.tolist() == [2] * 4
        return mode.get_total_counts(), dict(mode.get_comm_counts())

    assert count(dist.group.WORLD) == count(dist.new_group(backend="gloo"))
    assert count(dist.group.WORLD)[0] >= 35


outcomes, test_tool = checks.as_tests()
