"""`agree`, `shrink`, `grow` and `join` on torch's groups, with real deaths."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

from support.commands import ROOT
from support.torch_ranks import LOOPBACK_ONLY, has_backends, run_ranks

torch = pytest.importorskip("torch")
dist = torch.distributed

import aiocoll.torch  # noqa: E402

BACKENDS = ["aiocoll", "cpu:aiocoll,cuda:gloo"] if has_backends() else ["aiocoll"]
TIMEOUT = timedelta(seconds=30)


def members(own, group=None):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(group), own, group)
    return everyone


def die_if(condition):
    aiocoll.torch.agree()  # after which nobody needs this rank
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


def lose_two_and_gain_one(store, me, backend):
    seen = []
    if me == 4:
        aiocoll.torch.join(store, backend, timeout=TIMEOUT)
    else:
        dist.init_process_group(backend, None, TIMEOUT, 4, me, store)
        stale = dist.new_group()
        for victim in 0, 2:
            die_if(me == victim)
            try:
                members(me)
            except dist.DistBackendError:  # programs recover right here
                assert not aiocoll.torch.agree(False)
                assert aiocoll.torch.shrink() is dist.group.WORLD
            seen.append((members(me), aiocoll.torch.parent_ranks(), dist.get_rank()))
        with pytest.raises(dist.DistBackendError, match="closed"):
            stale.allreduce([torch.ones(1)])
        aiocoll.torch.grow(store)
    seen.append((members(me), aiocoll.torch.parent_ranks(), dist.get_rank()))
    world = dist.group.WORLD
    assert aiocoll.torch.grow(store, min=0) is world
    assert dist.get_backend() == backend
    with contextlib.redirect_stderr(io.StringIO()) as report:
        sys.excepthook(KeyError, KeyError(), None)
    assert report.getvalue() == f"[rank{dist.get_rank()}]: KeyError\n"
    for kind in None, "gloo":  # groups that need a store, and the new ranks
        group = dist.new_group([0, 2], backend=kind)
        assert dist.get_rank() == 1 or members(me, group) == [1, 4]
    dist.barrier()
    dist.destroy_process_group()
    assert "aiocoll" not in [thread.name for thread in threading.enumerate()]
    return seen


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_default_group_shrinks_and_grows(backend):
    first, second, third = ([1, 2, 3], (1, 2, 3)), ([1, 3], (0, 2)), ([1, 3, 4], (0, 1, None))
    assert run_ranks(lose_two_and_gain_one, 5, backend, backend=None) == [
        None,
        [(*first, 0), (*second, 0), (*third, 0)],
        None,
        [(*first, 2), (*second, 1), (*third, 1)],
        [([1, 3, 4], None, 2)],
    ]


def shrink_subgroups():
    me, groups = dist.get_rank(), [dist.new_group([1, 2, 3], group_desc="trainers") for _ in range(2)]
    die_if(me == 2)
    seen = []
    for group in groups if me else []:
        smaller = aiocoll.torch.shrink(group)
        assert (dist.get_rank(), dist.get_world_size(), smaller.group_desc) == (me, 4, "trainers")
        dist.broadcast(tensor := torch.tensor(me), 3, smaller)  # the root is a global rank
        seen.append((members(me, smaller), dist.get_process_group_ranks(smaller), tensor.item()))
    return seen, members(me, dist.new_group([0, 1, 3]))


def test_subgroups_shrink_and_the_world_keeps_its_ranks_and_makes_new_groups():
    inside = [([1, 3], [1, 3], 3)] * 2, [0, 1, 3]
    assert run_ranks(shrink_subgroups, 4) == [([], [0, 1, 3]), inside, None, inside]


def exclude_a_stuck_rank(store, me):
    dist.init_process_group("aiocoll", None, TIMEOUT, 3, me, store)
    if me == 1:
        store.wait(["gone on"])
        with pytest.raises(dist.DistBackendError, match="PeerLostError"):
            dist.all_reduce(torch.ones(1))
        return None
    aiocoll.torch.shrink(exclude=[1])
    store.set("gone on", "")
    return members(me)


def test_a_stuck_rank_is_excluded():
    assert run_ranks(exclude_a_stuck_rank, 3, backend=None) == [[0, 2], None, [0, 2]]


def fall_out_of_step():
    def in_parts():
        dist.reduce_scatter(total := torch.zeros(1), [torch.ones(1)] * 2)
        return total.item()

    if dist.get_rank() == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=0.05))
        for _ in range(2):
            with pytest.raises(dist.DistBackendError):
                in_parts()
        dist.group.WORLD.set_timeout(TIMEOUT)
    return aiocoll.torch.agree(dist.get_rank() == 1), in_parts(), aiocoll.torch.agree(timeout=TIMEOUT)


def test_agree_lines_up_ranks_that_made_different_numbers_of_calls():
    assert run_ranks(fall_out_of_step, 2) == [(False, 2, True)] * 2


def make_mistakes(store, me):
    with pytest.raises(ValueError, match="init_process_group"):
        aiocoll.torch.agree()
    for error, text, call in [
        (TypeError, "dist.TCPStore", lambda: aiocoll.torch.join("tcp://127.0.0.1:1")),
        (TypeError, "timedelta", lambda: aiocoll.torch.join(store, timeout=3)),
        (ValueError, "lacks aiocoll", lambda: aiocoll.torch.join(store, "gloo")),
        (
            dist.DistBackendError,
            "Rendezvous",
            lambda: aiocoll.torch.join(store, timeout=timedelta(seconds=0.1)),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()
    dist.init_process_group("aiocoll", None, TIMEOUT, 1, 0, store)
    for error, text, call in [
        (ValueError, "destroy_process_group", lambda: aiocoll.torch.join(store)),
        (ValueError, "backend is 'gloo'", lambda: aiocoll.torch.shrink(dist.new_group(backend="gloo"))),
        (TypeError, "member", lambda: aiocoll.torch.agree(group=dist.GroupMember.NON_GROUP_MEMBER)),
        (TypeError, "dist.TCPStore", lambda: aiocoll.torch.grow(1)),
        (ValueError, "exclude", lambda: aiocoll.torch.shrink(exclude=[5])),
    ]:
        with pytest.raises(error, match=text):
            call()
    return members(me)


def test_mistakes_are_named_and_leave_the_group_usable():
    assert run_ranks(make_mistakes, 1, backend=None) == [[0]]


@pytest.mark.slow
@pytest.mark.timeout(150)
def test_the_example_trains_through_a_kill_and_a_replacement():
    command = [sys.executable, ROOT / "examples/torch_elastic.py"]
    output = subprocess.check_output(command, text=True, env=os.environ | LOOPBACK_ONLY)
    groups = re.findall(r"(\d) workers, before: (.*)", output)
    assert groups == [("4", "None"), ("3", "(1, 2, 3)"), ("4", "(0, 1, 2, None)")]
    assert float(re.search(r"([\d.]+)%", output)[1]) > 88
    assert output.endswith("all 4 ranks have the same weights\n")
