"""DDP and FSDP2 end at Gloo's weights, and DDP fails well."""

import gc
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest

from aiocoll._buffers import shared
from support.commands import ROOT
from support.net import free_port
from support.torch_ranks import LOOPBACK_ONLY, failures, run_ranks

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn

pytestmark = pytest.mark.slow


class Net(nn.Module):
    """Has buffers, a branch that only some ranks take in a step, and one that none does."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(7, 301), nn.BatchNorm1d(301), nn.Tanh(), nn.Linear(301, 301))
        self.sometimes, self.never, self.head = nn.Linear(301, 301), nn.Linear(3, 3), nn.Linear(301, 1)

    def forward(self, inputs, detour):
        hidden = self.body(inputs)
        return self.head(self.sometimes(hidden) if detour else hidden)


def train(model, detours=True):
    data = torch.Generator().manual_seed(dist.get_rank())
    for step in range(4):
        model.zero_grad()
        inputs = torch.randn(8, 7, generator=data)
        outputs = model(inputs, not detours or (step + dist.get_rank()) % 2)
        (outputs - inputs.sum(1, keepdim=True)).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.01 * parameter.grad
    return model.state_dict()


def ddp(group, hook=None):
    torch.manual_seed(dist.get_rank())  # so DDP must broadcast the start
    model = nn.parallel.DistributedDataParallel(
        Net(), process_group=group, find_unused_parameters=True, bucket_cap_mb=0.1
    )
    if hook:
        model.register_comm_hook(group, hook)
    return train(model)


def ddp_with_hook(group):
    def clip_and_average(group, bucket):
        work = dist.all_reduce(bucket.buffer().clamp_(-0.1, 0.1), group=group, async_op=True)
        return work.get_future().then(lambda future: future.value()[0] / group.size())

    return ddp(group, clip_and_average)


def ddp_with_uneven_inputs(group):
    data, gradients = torch.Generator().manual_seed(dist.get_rank()), []
    for divide in False, True:
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(7, 3), process_group=group)
        with model.join(divide_by_initial_world_size=divide):
            for _ in range(2 + 2 * dist.get_rank()):
                model.zero_grad()
                model(torch.randn(8, 7, generator=data)).square().sum().backward()
                gradients.append(model.module.weight.grad.clone())
    del model
    gc.collect()
    kept = [work for work in gc.get_objects() if type(work).__module__ == "aiocoll._integrations.torch.work"]
    assert len(kept) <= 1  # the last may be in a callback that is just returning
    return gradients


def compiled_ddp(group):
    def step(inputs):
        outputs = model(inputs)  # whose first act is a broadcast of the buffers
        work = dist.all_reduce(total := outputs.detach().sum(0), group=group, async_op=True)
        work.wait()
        return outputs * total

    torch.compiler.reset()
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2), process_group=group)
    for _ in range(2):
        torch.compile(step, backend="eager")(torch.eye(2) * dist.get_rank()).square().sum().backward()
    return model.state_dict(), model.module.weight.grad


def ddp_with_sparse_gradients(group):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Embedding(9, 3, sparse=True), process_group=group)
    model(torch.tensor([1, dist.get_rank(), 8])).square().sum().backward()
    return model.module.weight.grad.to_dense()


def fsdp2(group, allocates=False):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, mesh = Net(), dist.DeviceMesh.from_group(group, "cpu")
    del model.never
    for part in model.body, model.sometimes, model:
        fully_shard(part, mesh=mesh)
        part.set_allocate_memory_from_process_group_for_comm(allocates)
    state = train(model, detours=False)
    return {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()
    }


def fsdp2_in_shared_memory(group):
    if group.name() == "gloo":
        return fsdp2(group)
    with mock.patch.object(shared, "_in_heap", wraps=shared._in_heap) as allocate:
        weights = fsdp2(group, allocates=True)
    assert allocate.call_count >= 4 * 3 * 2  # an all-gather and a reduce-scatter, of each part in each step
    return weights


TRAININGS = [ddp, ddp_with_hook, ddp_with_uneven_inputs, compiled_ddp, ddp_with_sparse_gradients]
TRAININGS += [fsdp2, fsdp2_in_shared_memory]


def compare_trainings():
    gloo = dist.new_group(backend="gloo")

    def comparison(training):
        def compare():
            torch.testing.assert_close(training(dist.group.WORLD), training(gloo))

        compare.__name__ = training.__name__
        return compare

    return failures(map(comparison, TRAININGS))


@pytest.fixture(scope="module", params=[2, 3])
def outcomes(request):
    return run_ranks(compare_trainings, request.param)


@pytest.mark.parametrize("name", [each.__name__ for each in TRAININGS])
def test_training_ends_at_the_weights_of_gloo(outcomes, name):
    failure = "\n".join(rank[name] for rank in outcomes).strip()
    assert not failure, failure


# A whole program, since what matters includes how its interpreter exits.
FAULTY = """
import os, sys, torch._dynamo, torch.distributed as dist, aiocoll.torch
fault, store = sys.argv[1:]
arrivals, arrive = os.pipe()
rank = 2 if os.fork() == 0 else 1 if os.fork() == 0 else 0
dist.init_process_group("aiocoll", store, rank=rank, world_size=3)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
for step in range(3):
    loss = model(torch.ones(500)).sum()
    dist.barrier()
    if step == 2 and rank < 2:
        os.write(arrive, b".")
    elif step == 2:
        os.read(arrivals, 1), os.read(arrivals, 1)  # the others are past the barrier
        if fault == "death":
            os.kill(os.getpid(), 9)
        if fault == "exception":
            raise KeyError
        dist.all_reduce(loss.detach())
    try:
        loss.backward()
    except RuntimeError as error:
        os.write(1, f"{str(error).splitlines()[0]}\\n".encode())
        raise
"""


@pytest.mark.parametrize("fault", ["death", "exception", "mismatch"])
def test_backward_names_the_rank_at_fault_and_the_program_exits(fault, tmp_path):
    command = [sys.executable, "-c", FAULTY, fault, f"file://{tmp_path}/store"]
    options = {"env": os.environ | LOOPBACK_ONLY, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as program:
        try:
            output, errors = program.communicate(timeout=50)  # the pipes end only once all ranks have
        except subprocess.TimeoutExpired:
            os.killpg(program.pid, signal.SIGKILL)
            raise
    assert (program.returncode, len(output.splitlines())) == (1, 2), errors
    for message in output.splitlines():
        assert "rank 2" in message
        assert ("MismatchError" if fault == "mismatch" else "PeerLostError") in message


def test_the_example_trains_under_torchrun():
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    command = [sys.executable, *launch.split(), ROOT / "examples/torch_ddp.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    assert losses[-1] < losses[0] / 10
    assert "all 2 ranks have the same weights" in done.stdout


@pytest.mark.slow
def test_the_compiler_is_kept_out_on_a_torch_without_the_private_hook(monkeypatch):
    from aiocoll._integrations.torch.uncompiled import uncompiled

    class Backend:
        def is_traced(self):
            return torch.compiler.is_compiling()

    def step(backend):
        return torch.ones(1) + backend.is_traced()

    compiled = torch.compile(step, backend="eager")
    assert compiled(Backend()) == 2
    torch.compiler.reset()
    with monkeypatch.context() as patch:
        patch.delattr(torch._C._dynamo.eval_frame, "_FrameExecStrategy")
        uncompiled(Backend)
    assert compiled(Backend()) == 1
