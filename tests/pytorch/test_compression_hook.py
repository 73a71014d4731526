"""DDP with `compression_hook`, between ranks that count as hosts of their own."""

import copy
import os
from datetime import timedelta

import pytest

from support.torch_ranks import Checks, calls_of

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn

from aiocoll.torch import CompressionState, compression_hook  # noqa: E402

pytestmark = pytest.mark.slow
checks = Checks(2)

STEPS = 12


def apart():
    os.environ["AIOCOLL_HOST"] = f"host{dist.get_rank()}"
    return dist.new_group(timeout=timedelta(seconds=20))


def wrap(model, group, state):
    # At first all parameters share one bucket. After a step, DDP reverses and regroups them.
    ddp = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)
    if state:
        ddp.register_comm_hook(state, compression_hook)
    return ddp


def gradients(group, state):
    """Of each step, on a batch and weights that never change."""
    torch.manual_seed(dist.get_rank())
    ddp = wrap(nn.Sequential(nn.Linear(60, 70), nn.Tanh(), nn.Linear(70, 50)), group, state)
    inputs, steps = torch.randn(8, 60), []
    for _ in range(STEPS):
        ddp.zero_grad()
        ddp(inputs).square().mean().backward()
        steps.append(torch.cat([parameter.grad.ravel() for parameter in ddp.parameters()]))
    return torch.stack(steps)


@checks.add
def it_averages_in_fewer_bytes_and_gives_all_ranks_the_same():
    group = apart()
    ctx = calls_of(group)._blocking
    exact = gradients(group, None)
    plain_bytes = ctx.stats().bytes_sent
    for compress, share in ("bfloat16", 0.6), ("int8", 0.35):
        before = ctx.stats().bytes_sent
        own = gradients(group, CompressionState(compress, group))
        assert ctx.stats().bytes_sent - before < share * plain_bytes
        assert (own - exact).abs().max() < exact.abs().max() / 50
        dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
        assert torch.equal(*both)


@checks.add
def error_feedback_follows_the_rebuilt_buckets():
    group = apart()
    exact, state = gradients(group, None), CompressionState("int8", group)
    with_feedback, without = (
        (gradients(group, each) - exact)[1:].sum(0).norm()
        for each in (state, CompressionState("int8", group, error_feedback=False))
    )
    assert with_feedback < without / 5
    assert sorted(map(len, state._residuals)) in ([1, 3], [2, 2]), "the first step's bucket is forgotten"


@checks.add
def sparse_gradients_are_averaged_exactly():
    group = apart()
    ddp = wrap(nn.Embedding(4, 3, sparse=True), group, CompressionState("int8", group))
    ddp(torch.tensor([dist.get_rank()])).sum().backward()
    assert ddp.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0]


@checks.add
def ranks_that_differ_fail_in_backward():
    group = apart()
    with pytest.raises(RuntimeError, match=r"MismatchError.*compress=int8"):
        gradients(group, CompressionState(["int8", "bfloat16"][dist.get_rank()], group))


@checks.add
def a_copy_of_a_state_starts_afresh():
    group = apart()
    gradients(group, state := CompressionState("bfloat16", group))
    with pytest.raises(ValueError, match="is a copy, which lost its group"):
        gradients(group, copy.deepcopy(state))
    gradients(None, state := CompressionState("bfloat16", dist.group.WORLD))
    assert vars(copy.deepcopy(state)) == vars(CompressionState("bfloat16"))


@checks.add
def bad_arguments_are_named():
    with pytest.raises(ValueError, match="'fp8' is not a format"):
        CompressionState("fp8")
    with pytest.raises(TypeError, match=r"register it with aiocoll\.torch\.CompressionState"):
        gradients(None, "int8")
    gloo = dist.new_group(backend="gloo")
    with pytest.raises(ValueError, match="make it with the backend 'aiocoll'"):
        gradients(gloo, CompressionState("int8", gloo))


outcomes, test = checks.as_tests()
